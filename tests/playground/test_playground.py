"""The playground in headless Chromium, against real servers."""

import json
import os
import re
import shutil
from contextlib import contextmanager

import pytest
from playwright.sync_api import expect, sync_playwright

from tests.ladders import write_siblings
from tests.serving import SHELL, serving, wait_for

TIERS = ["low", "medium", "high", "extra", "max"]
expect.set_options(timeout=60_000)


@pytest.fixture(scope="module")
def browser():
    chromium = shutil.which("chromium")
    if not chromium:
        (pytest.fail if os.environ.get("CI") == "true" else pytest.skip)("chromium is not on PATH")
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=chromium, args=["--disable-gpu"])


@pytest.fixture(scope="module")
def server():
    with serving() as server:
        yield server


@pytest.fixture(scope="module")
def parrot():
    """A server with a key, whose answers repeat the prompt."""
    with serving(SHELL, "--api-key", "sesame", "--step-ms", 5, command=["benchmarks.stand_in"]) as server:
        yield server


@contextmanager
def visit(browser, server, **options):
    """A page that must raise nothing, break no content security policy and ask no other host."""
    faults = []
    with browser.new_context(**options) as context:
        context.set_default_timeout(60_000)
        page = context.new_page()
        page.on("pageerror", lambda error: faults.append(error))
        page.on("console", lambda entry: "Content Security Policy" in entry.text and faults.append(entry.text))
        page.on("request", lambda request: request.url.startswith(server.url) or faults.append(request.url))
        page.goto(server.url)
        yield page
    assert not faults


def enter_key(page, key):
    expect(page.get_by_label("API key", exact=True)).to_be_focused()
    page.keyboard.type(key)
    page.keyboard.press("Enter")


def press(page, panel):
    """Runs a panel, and returns its closing words."""
    page.click(f"#{panel} button")
    expect(page.locator(f"#{panel} [role=status]")).not_to_be_empty()
    return page.text_content(f"#{panel} [role=status]")


def test_every_tier_answers_in_turn(browser, server):
    with visit(browser, server) as page:
        mixed = server.metric("mixed_tier_steps_total")
        before = [server.metric("requests_total", tier=tier, reason="explicit") for tier in TIERS]
        page.fill("#length", "8")
        press(page, "compare")
        expect(page.locator("#cards h3")).to_contain_text(TIERS)
        expect(page.locator("#cards .speed")).to_contain_text(["tokens/s"] * 5)
        after = [server.metric("requests_total", tier=tier, reason="explicit") for tier in TIERS]
        assert after == [count + 1 for count in before]
        assert server.metric("mixed_tier_steps_total") == mixed


def test_a_ladder_names_each_tiers_model(browser, tmp_path):
    small, _, large = write_siblings(tmp_path)
    with serving([small, f"{large}:int8", large], "--device", "cpu") as server, visit(browser, server) as page:
        page.fill("#length", "8")
        press(page, "compare")
        expect(page.locator("#server")).to_have_text(re.compile("^large .* a ladder of 3$"))
        headings = ["low.*small.*bfloat16", "medium.*large.*int8", "max.*large.*bfloat16"]
        expect(page.locator("#cards h3")).to_have_text(list(map(re.compile, headings)))
        expect(page.locator("#cards .speed")).to_contain_text(["tokens/s"] * 3)
        page.fill("#budget-ms", "60000")
        assert press(page, "budget").startswith("Budget kept")


def test_a_budget_is_reported_as_kept_or_missed(browser, server):
    with visit(browser, server) as page:
        page.fill("#length", "8")
        page.fill("#budget-ms", "60000")
        assert press(page, "budget").startswith("Budget kept")
        expect(page.locator("#segments")).to_have_text("max: 8 tokens")
        page.fill("#budget-ms", "0.1")
        assert press(page, "budget").startswith("Budget missed")
        expect(page.locator("#segments")).to_have_text("low: 8 tokens")
        assert all(page.get_attribute("#budget-slider", end).isdecimal() for end in ("min", "max"))


@pytest.mark.parametrize("tpot_ms", [0.01, 100], ids=["whole", "streamed"])
def test_tokens_take_the_colour_of_their_tier(browser, server, tpot_ms):
    """Only timing decides when a real request moves down, so this reply is written out."""
    first, rest = (server.http.post("/tokenize", json={"prompt": text}).json()["tokens"] for text in ("é b", "c"))
    segments = [{"tier": "max", "tokens": len(first)}, {"tier": "high", "tokens": len(rest)}]
    routing = {"elapsed_ms": 9, "budget_met": True, "segments": segments}
    pieces = [("max", {"text": "é"}), ("max", {"text": " b"}), ("high", {"text": "c", "routing": routing})]
    stream = "".join(f"data: {json.dumps({'tier': tier, 'choices': [choice]})}\n\n" for tier, choice in pieces)
    whole = json.dumps({"choices": [{"text": "é bc", "token_ids": first + rest, "routing": routing}]})
    tiers = server.http.get("/v1/tiers").json()
    for tier in tiers["tiers"]:
        tier.update(ttft_ms=1, tpot_ms=tpot_ms)
    with visit(browser, server) as page:
        page.route("**/v1/tiers", lambda route: route.fulfill(json=tiers))
        page.route("**/v1/completions", lambda route: route.fulfill(body=stream if tpot_ms > 1 else whole))
        page.fill("#budget-ms", "10")
        press(page, "budget")
        expect(page.locator("#answer [data-tier]")).to_have_text(["é b", "c"])
        colours = "spans => spans.map(span => getComputedStyle(span).backgroundColor)"
        assert len(set(page.eval_on_selector_all("#answer span", colours))) == 3  # the prompt has none


def test_a_burst_is_bounded_and_charted_truly_on_a_dark_phone(browser, server):
    with visit(browser, server, viewport={"width": 340, "height": 700}, color_scheme="dark") as page:
        before = {outcome: server.metric("budgets_total", outcome=outcome) for outcome in ("met", "missed")}
        kept, sent = map(int, re.match(r"(\d+) of (\d+) budgets kept", press(page, "burst")).groups())
        met, missed = (server.metric("budgets_total", outcome=outcome) - count for outcome, count in before.items())
        assert (kept, sent) == (met, met + missed)
        sizes = [int(size) for size in page.locator("#waves .count").all_inner_texts()]
        assert sum(sizes) == sent and sizes[0] == sizes[-1] == 1 and max(sizes) <= 128 and len(sizes) < 24
        assert page.evaluate("document.documentElement.scrollWidth") <= 340
        background = page.evaluate("getComputedStyle(document.body).backgroundColor")
        assert max(map(int, re.findall(r"\d+", background))) < 64


def test_errors_are_shown_in_words(browser, server):
    with visit(browser, server) as page:
        alert = page.locator("#compare [role=alert]")
        page.fill("#length", "1000")
        page.click("#compare button")
        expect(alert).to_contain_text("256")  # the server's own message, with the context length
        page.route("**/v1/completions", lambda route: route.fulfill(status=502, body="<h1>Bad gateway</h1>"))
        page.click("#compare button")
        expect(alert).to_contain_text("status 502")
        page.context.set_offline(True)
        page.click("#compare button")
        expect(alert).to_contain_text("cannot be reached")


def test_the_key_is_asked_for_and_the_keyboard_is_enough(browser, parrot):
    with visit(browser, parrot) as page:
        enter_key(page, "wrong")
        expect(page.locator("dialog .error")).to_contain_text("did not accept")
        page.keyboard.press("Escape")
        expect(page.locator("#page-error")).to_contain_text("needs an API key")
        page.reload()
        enter_key(page, "sesame")
        expect(page.locator("#cards li")).to_have_count(5)
        reached = []
        for _ in range(10):
            page.keyboard.press("Tab")
            reached.append(page.evaluate("document.activeElement.id || document.activeElement.textContent"))
        assert {"prompt", "Compare tiers", "budget-slider", "budget-ms", "Write", "Send a burst"} <= set(reached)
        page.fill("#length", "2")
        page.press("#prompt", "Control+Enter")
        expect(page.locator("#cards .speed b")).to_have_count(5)


def test_markup_from_a_model_stays_text(browser, parrot):
    markup = "<img src=x><b>bold</b>"
    with visit(browser, parrot) as page:
        enter_key(page, "sesame")
        page.fill("#prompt", markup)
        page.fill("#length", "30")
        page.fill("#budget-ms", "9000")
        for panel in ("compare", "budget"):
            press(page, panel)
            assert all(text.count(markup) >= 2 for text in page.locator(f"#{panel} .text").all_inner_texts())
        assert page.locator(".text img, .text b").count() == 0


def test_stopping_ends_the_work_on_the_server(browser):
    with serving(SHELL, "--step-ms", 500, command=["benchmarks.stand_in"]) as slow, visit(browser, slow) as page:
        page.click("#compare button")
        wait_for(lambda: slow.metric("requests_running"))
        assert press(page, "compare") == "Stopped."
        wait_for(lambda: slow.metric("requests_total", outcome="aborted") == 1)
        expect(page.locator("#compare button")).to_have_text("Compare tiers")
