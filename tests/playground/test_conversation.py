"""The playground in headless Chromium, with a chat model whose words each test chooses."""

import json

import pytest
from playwright.sync_api import expect

from tests.playground.visits import click, connected, outcome, press, sent, visit
from tests.puppet import CONTEXT, DOWN, HOLD, puppet_server
from tests.serving import wait_for


@pytest.fixture(scope="module")
def model():
    with puppet_server() as server:
        yield server


@pytest.fixture
def page(browser, model):
    with visit(browser, model, viewport={"width": 340, "height": 700}) as page:
        connected(page)
        page.fill("#budget-ms", "60000")
        yield page
        assert page.evaluate("document.documentElement.scrollWidth") <= 340


def say(page, text):
    page.fill("#message", text)
    page.press("#message", "Enter")
    return outcome(page, "budget")


def test_a_conversation_is_remembered_until_a_new_one_starts(page, model):
    model.will_say("Hello, Ada.", "Ada.", "Who?")
    assert say(page, "I am Ada.").startswith("Budget kept")
    say(page, "Who am I?")
    expect(page.locator("#turns :is(.user, .answer)")).to_have_text(["I am Ada.", "Hello, Ada.", "Who am I?", "Ada."])
    expect(page.locator(".remark")).to_have_count(0)  # each answer ended where the model ended it
    page.click("#new-chat")
    page.keyboard.type("Two")
    page.keyboard.press("Shift+Enter")
    page.keyboard.type("lines")
    press(page, "budget")
    expect(page.locator("#turns > li")).to_have_count(2)
    assert model.prompts()[1:] == [
        "[user] I am Ada.\n[assistant] Hello, Ada.\n[user] Who am I?\n[assistant]",
        "[user] Two\nlines\n[assistant]",
    ]


def test_reasoning_is_apart_and_each_stretch_names_its_tier(page, model):
    model.will_say(f"<think>Two and two.</think>It is{DOWN} four.")
    say(page, "Add them.")
    expect(page.locator("#turns .reasoning [data-tier=max]")).to_have_text("Two and two.")
    stretches = page.locator("#turns .answer span")
    expect(stretches).to_have_text(["It is", " four."])
    names = stretches.evaluate_all("spans => spans.map(span => getComputedStyle(span, '::before').content)")
    assert names == ['"max"', '"low"']
    say(page, "Sure?")
    assert "[assistant] It is four.\n" in model.prompts()[1] and "Two and two" not in model.prompts()[1]


def test_reasoning_leaves_room_for_an_answer_and_can_be_turned_off(page, model):
    """Only timing decides when a real deadline closes the thinking, so that reply is written out."""
    model.will_say("Four.")
    page.fill("#length", "40")
    bodies = sent(page, "/v1/chat/completions")
    page.select_option("#reasoning", "off")
    say(page, "Add them.")
    assert model.prompts() == ["[user] Add them.\n[assistant] <think></think>"]
    routing = {"elapsed_ms": 9, "budget_met": True, "segments": [], "thinking_cut": "deadline"}
    choice = {"delta": {"reasoning_content": "Two and", "content": "Four."}, "routing": routing}
    event = f"data: {json.dumps({'tier': 'max', 'choices': [choice]})}\n\n"
    page.route("**/v1/chat/completions", lambda route: route.fulfill(body=event))
    page.select_option("#reasoning", "on")
    say(page, "Sure?")
    expect(page.locator("#turns .remark")).to_contain_text("to leave time for the answer")
    assert [body["thinking_token_budget"] for body in bodies] == [0, 20]


def test_markup_from_either_side_stays_text(page, model):
    markup = "<img src=x><b>bold</b>" + "w" * 60
    model.will_say(f"<think>{markup}</think>{markup}")
    say(page, markup)
    expect(page.locator("#turns :is(.user, .text)")).to_have_text([markup] * 3)
    assert page.locator("#turns :is(img, b)").count() == 0


def test_stop_says_so_and_keeps_what_was_written(page, model):
    model.will_say(HOLD, f"So far{HOLD}", "Done.")
    aborted = model.metric("requests_total", outcome="aborted")
    page.fill("#message", "Go.")
    click(page, "budget")
    wait_for(lambda: page.wait_for_timeout(10) or model.metric("requests_running"))
    assert press(page, "budget") == "Stopped."
    expect(page.locator("#message")).to_have_value("Go.")  # with no answer at all, the message is handed back
    click(page, "budget")
    expect(page.locator("#turns .answer")).to_have_text("So far")
    page.get_by_role("button", name="Stop").click()
    expect(page.locator("#turns .remark")).to_have_text("Stopped.")
    say(page, "More.")
    assert model.prompts()[2] == "[user] Go.\n[assistant] So far\n[user] More.\n[assistant]"
    assert model.metric("requests_total", outcome="aborted") == aborted + 2


def test_an_answer_says_which_limit_cut_it_off(page, model):
    model.will_say("A long answer, that goes on.")
    page.fill("#length", "6")
    say(page, "Go.")
    page.fill("#length", "100")
    say(page, "x" * (CONTEXT - 60))
    remarks = ["Cut off at “Max tokens”.", "Cut off at the end of the context."]
    expect(page.locator("#turns .remark")).to_have_text(remarks)
    assert say(page, "More.").endswith("the context holds 4,096. Press “New chat”.")
    expect(page.locator("#message")).to_have_value("More.")
    assert say(page, " ") == "Type something in “Message” first."


def test_a_ladders_tiers_answer_a_question_or_continue_text(page, model):
    model.will_say("Small.", "Large.")
    expect(page.locator("#server")).to_contain_text("a ladder of 2")
    expect(page.locator("#cards h3")).to_contain_text(["lowsmall", "maxlarge"])
    expect(page.locator("#loss")).to_be_hidden()
    page.fill("#prompt", "Which?")
    press(page, "compare")
    expect(page.locator("#cards .answer")).to_have_text(["Small.", "Large."])
    page.select_option("#mode", label="Continue text")
    expect(page.locator("#message")).to_be_hidden()
    completions = sent(page, "/v1/completions")
    press(page, "budget")
    assert model.prompts() == ["[user] Which?\n[assistant]"] * 2 + ["Which?"] and "min_tokens" not in completions[0]
