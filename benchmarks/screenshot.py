"""Takes the manual's picture of the playground: starts a server, presses each panel's button, and saves the page."""

import argparse
import shutil
from pathlib import Path

from playwright.sync_api import sync_playwright

from benchmarks.harness import serve


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, epilog="Other arguments go to `tierserve serve`.")
    parser.add_argument("--out", type=Path, default=Path("docs/images/playground.png"))
    args, server_arguments = parser.parse_known_args()
    chromium = shutil.which("chromium") or parser.error("chromium is not on PATH")
    with serve(*server_arguments) as server, sync_playwright() as playwright:
        browser = playwright.chromium.launch(executable_path=chromium, args=["--disable-gpu"])
        page = browser.new_page(viewport={"width": 1280, "height": 900}, device_scale_factor=1.25)
        page.goto(server.url)
        page.wait_for_timeout(1000)  # a browser that is starting competes with the server for the CPU
        for panel in ("compare", "budget", "burst"):
            page.click(f"#{panel} button")
            print(page.locator(f"#{panel} [role=status]:not(:empty)").text_content())
        page.mouse.move(0, 0)
        page.screenshot(path=args.out, full_page=True)


if __name__ == "__main__":
    main()
