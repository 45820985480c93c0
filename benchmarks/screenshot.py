"""Takes the manual's picture of the playground: starts a server, uses each panel, and saves the page."""

import argparse
import shutil
from pathlib import Path

from playwright.sync_api import Page, sync_playwright

from benchmarks.harness import serve

QUESTIONS = ["Name three things to see in Paris. Be brief.", "Tell me more about the first one."]


def press(page: Page, panel: str) -> None:
    page.click(f"#{panel} button:visible")
    print(page.text_content(f"#{panel}:not(.running) :is([role=status], [role=alert]):not(:empty)"))


def converse(page: Page) -> None:
    """The first answer has the suggested budget, and the second a tight one."""
    page.fill("#length", "100")
    page.fill("#temperature", "0")
    for question in QUESTIONS:
        page.fill("#message", question)
        press(page, "budget")
        if question == QUESTIONS[0]:
            page.fill("#budget-ms", str(round(0.52 * float(page.input_value("#budget-ms")))))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, epilog="Other arguments go to `tierserve serve`.")
    parser.add_argument("--out", type=Path, default=Path("docs/images/playground.png"))
    args, server_arguments = parser.parse_known_args()
    chromium = shutil.which("chromium") or parser.error("chromium is not on PATH")
    with serve(*server_arguments) as server, sync_playwright() as playwright:
        browser = playwright.chromium.launch(executable_path=chromium, args=["--disable-gpu"])
        page = browser.new_page(viewport={"width": 1280, "height": 1300}, device_scale_factor=1.25)
        page.goto(server.url)
        page.wait_for_timeout(1000)  # a browser that is starting competes with the server for the CPU
        page.set_default_timeout(120_000)
        if page.input_value("#mode") == "chat":
            converse(page)
        else:
            press(page, "budget")
        press(page, "compare")
        press(page, "burst")
        page.evaluate("scrollTo(0, 0)")
        page.mouse.move(0, 0)
        page.screenshot(path=args.out, full_page=True)


if __name__ == "__main__":
    main()
