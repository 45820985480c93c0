"""The playground and /docs in headless Chromium, against real servers of base models."""

import json
import re

import psutil
import pytest
from playwright.sync_api import expect

from tests.api.calls import CONTEXT, TIERS, scripted_server
from tests.ladders import write_llama
from tests.playground.visits import click, connected, press, sent, visit
from tests.serving import SHELL, serving, wait_for


@pytest.fixture(scope="module")
def server():
    """The bundled supernet."""
    with serving(None) as server:
        yield server


@pytest.fixture(scope="module")
def parrot():
    """A server with a key, whose answers repeat the prompt."""
    with serving(SHELL, "--api-key", "sesame", "--step-ms", 5, command=["benchmarks.stand_in"]) as server:
        yield server


def enter_key(page, key):
    expect(page.get_by_label("API key", exact=True)).to_be_focused()
    page.keyboard.type(key)
    page.keyboard.press("Enter")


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


def test_a_base_model_continues_text_and_its_loss_is_explained(browser, server):
    with visit(browser, server) as page:
        connected(page)
        expect(page.locator("#mode")).to_have_value("text")
        expect(page.locator("#message")).to_be_hidden()
        expect(page.locator("#cards h3").first).to_contain_text("loss")
        expect(page.get_by_text("Lower is better")).to_be_visible()


def test_the_budget_that_is_shown_is_sent_and_leaves_slack(browser, server):
    tiers = server.http.get("/v1/tiers").json()

    def forecast(tpot_ms):
        for tier in tiers["tiers"]:
            tier.update(ttft_ms=tpot_ms, tpot_ms=tpot_ms)

    forecast(10)
    with visit(browser, server) as page:
        page.route("**/v1/tiers", lambda route: route.fulfill(json=tiers))
        page.reload()
        connected(page)
        assert float(page.input_value("#budget-ms")) >= 1.5 * 10 * int(page.input_value("#length"))
        page.fill("#length", "20")
        bodies = sent(page, "/v1/completions")
        forecast(50)  # which the page learns when the button is pressed, if not before
        shown = page.eval_on_selector("#budget-ms", "field => (field.form.requestSubmit(), field.valueAsNumber)")
        expect(page.locator("#budget [role=status]")).to_contain_text(f"of the {shown:,} allowed")
        assert bodies[0]["latency_budget_ms"] == shown


def test_a_budget_is_reported_as_kept_or_missed(browser, server):
    with visit(browser, server) as page:
        page.fill("#length", "8")
        page.fill("#budget-ms", "60000")
        assert press(page, "budget").startswith("Budget kept")
        expect(page.locator(".tally .legend")).to_have_text("max: 8 tokens")
        page.fill("#budget-ms", "0.1")
        assert press(page, "budget").startswith("Budget missed")
        expect(page.locator(".tally .legend")).to_have_text("low: 8 tokens")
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
        expect(page.locator("#turns .answer [data-tier]")).to_have_text(["é b", "c"])
        colours = "spans => spans.map(span => getComputedStyle(span).backgroundColor)"
        assert len(set(page.eval_on_selector_all("#turns .answer span", colours))) == 3  # the prompt has none


def test_a_burst_is_bounded_and_charted_truly_on_a_dark_phone(browser, server):
    with visit(browser, server, viewport={"width": 340, "height": 700}, color_scheme="dark") as page:
        before = {outcome: server.metric("budgets_total", outcome=outcome) for outcome in ("met", "missed")}
        kept, total = map(int, re.match(r"(\d+) of (\d+) budgets kept", press(page, "burst")).groups())
        met, missed = (server.metric("budgets_total", outcome=outcome) - count for outcome, count in before.items())
        assert (kept, total) == (met, met + missed)
        sizes = [int(size) for size in page.locator("#waves .count").all_inner_texts()]
        assert sum(sizes) == total and sizes[0] == sizes[-1] == 1 and max(sizes) <= 128 and len(sizes) < 24
        assert page.evaluate("document.documentElement.scrollWidth") <= 340
        background = page.evaluate("getComputedStyle(document.body).backgroundColor")
        assert max(map(int, re.findall(r"\d+", background))) < 64


def test_errors_use_the_pages_own_labels(browser, parrot):
    with visit(browser, parrot) as page:
        enter_key(page, "sesame")
        connected(page)
        page.fill("#length", "1000")
        assert press(page, "compare") == f"“Max tokens” must be a whole number from 1 to {CONTEXT - 1}."
        page.fill("#length", "8")
        page.fill("#budget-ms", "0")
        assert press(page, "budget").startswith("“Budget, ms” must be a number from 0.1")
        page.fill("#prompt", "x" * CONTEXT)
        assert press(page, "compare").endswith("Shorten “Prompt”.")
        page.fill("#prompt", "x")
        refusal = {"error": {"message": "The prompt and max_tokens do not fit the KV pool.", "code": None}}
        page.route("**/v1/completions", lambda route: route.fulfill(status=400, json=refusal))
        assert press(page, "compare") == "The prompt and “Max tokens” do not fit the KV pool."
        page.route("**/v1/completions", lambda route: route.fulfill(status=502, body="<h1>Bad gateway</h1>"))
        assert "status 502" in press(page, "compare")


def test_the_page_follows_the_server_through_loading_a_restart_and_a_new_model(browser, tmp_path):
    lone = write_llama(tmp_path / "lone", layers=1, width=32, heads=2, kv_heads=1, head_dim=16)
    with scripted_server("--step-ms", 500, model=lone, ready=False, env={"SCRIPTED_LOAD_SECONDS": "1"}) as first:
        engine = wait_for(lambda: psutil.Process(first.process.pid).children())[0]
        engine.suspend()
        with visit(browser, first) as page:
            try:
                expect(page.locator("#notice")).to_contain_text("still loading")
            finally:
                engine.resume()
            connected(page)
            expect(page.locator("#notice")).to_be_empty()

            # One tier has wording of its own.
            words = page.inner_text("body")
            assert "has one tier" in words and not re.search("Every tier|moves down|by tier|width_|at low", words)

            # Stop says so, and ends the work on the server.
            page.fill("#length", "500")
            click(page, "compare")
            expect(page.locator("#cards .answer [data-tier]")).to_be_visible()
            assert press(page, "compare") == "Stopped."
            expect(page.locator("#compare [role=status]")).to_be_in_viewport(ratio=1)
            expect(page.locator("#cards .remark")).to_have_text("Stopped.")
            expect(page.get_by_role("button", name="Time it")).to_be_visible()
            wait_for(lambda: first.metric("requests_total", outcome="aborted") == 1)

            first.process.kill()
            first.process.wait()
            expect(page.locator("#server")).to_have_text("Not connected")
            assert "cannot be reached" in press(page, "budget")
            with scripted_server("--port", first.http.base_url.port):
                expect(page.locator("#cards h3")).to_contain_text(TIERS)
                expect(page.locator("[role=alert]:not(:empty), .remark")).to_have_count(0)
                expect(page.locator("#burst-legend li")).to_have_text(TIERS[::-1])
                expect(page.locator("#length")).to_have_value(str(CONTEXT - 1))  # this context is shorter


def test_the_key_is_asked_for_and_the_keyboard_is_enough(browser, parrot):
    with visit(browser, parrot) as page:
        enter_key(page, "wrong")
        expect(page.locator("dialog .error")).to_contain_text("did not accept")
        page.keyboard.press("Escape")
        expect(page.locator("#notice")).to_contain_text("needs an API key")
        page.reload()
        enter_key(page, "sesame")
        expect(page.locator("#cards li")).to_have_count(5)
        reached = []
        for _ in range(12):
            page.keyboard.press("Tab")
            reached.append(page.evaluate("document.activeElement.id || document.activeElement.innerText"))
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
            assert all(text.count(markup) >= 2 for text in page.locator(f"#{panel} .answer").all_inner_texts())
        assert page.locator(".text img, .text b").count() == 0


def test_the_api_page_needs_no_other_host_and_no_key(browser, parrot):
    with visit(browser, parrot, "/docs") as page:
        expect(page.locator(".version-stamp")).to_contain_text("OAS 3.1")
        paths = page.locator("[data-path]").evaluate_all("rows => rows.map(row => row.dataset.path)")
        assert set(paths) == set(parrot.http.get("/openapi.json").json()["paths"])
        page.click("[data-path='/ready']")
        page.get_by_role("button", name="Try it out").click()
        page.get_by_role("button", name="Execute").click()
        expect(page.locator(".live-responses-table")).to_contain_text('"ready"')
