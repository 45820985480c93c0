import asyncio
import itertools
import json
import time

import pytest

from tierserve.bench.client import Target
from tierserve.bench.load import model_contexts, replay, saturate, tier_names
from tierserve.bench.workload import Call

TOKEN = 'data: {"choices":[{"text":"a","finish_reason":null}]}\n\n'
ERROR = json.dumps({"error": {"message": "no room"}})


@pytest.mark.parametrize("stream", [True, False])
@pytest.mark.parametrize("prompt_as", ["ids", "text", "chat"])
def test_any_openai_server_can_be_measured(stranger, stream, prompt_as):
    target = Target(stranger.url + "/v1/", stream=stream, prompt_as=prompt_as)
    [result] = asyncio.run(replay(target, [Call(0, 7, 5, {"ignore_eos": None, "priority": 1})]))
    assert (result.status, result.tokens, result.tier_tokens) == ("ok", 5, {})
    assert (result.first_token is not None) == stream
    [body] = stranger.bodies
    prompt = body["messages"][0]["content"] if prompt_as == "chat" else body["prompt"]
    assert len(prompt if prompt_as == "ids" else prompt.split()) == 7
    assert "ignore_eos" not in body and body["priority"] == 1


def test_a_server_may_have_no_tiers(stranger):
    assert asyncio.run(model_contexts(Target(stranger.url))) == {"stranger": None}
    assert asyncio.run(tier_names(Target(stranger.url))) == []


def test_arrivals_wait_for_their_time_and_never_for_an_answer(stranger):
    # Nothing is answered until all have arrived, and there are more than a connection pool would hold.
    calls = [Call(index / 500, 16, 1, {"wait_for": 120}) for index in range(120)]
    results = asyncio.run(replay(Target(stranger.url), calls))
    assert all(result.status == "ok" and result.sent > result.call.arrival - 0.002 for result in results)
    assert len({tuple(body["prompt"]) for body in stranger.bodies}) == 120


def test_a_fixed_concurrency_is_reached_and_never_passed(stranger):
    results = asyncio.run(saturate(Target(stranger.url), [Call(99, 1, 1, {"wait_for": 3})] * 12, 3))
    assert [result.status for result in results] == ["ok"] * 12
    assert max(sum(r.sent <= at.sent < r.sent + r.latency for r in results) for at in results) == 3


def test_an_endless_workload_stops_on_time(stranger):
    results = asyncio.run(saturate(Target(stranger.url), itertools.repeat(Call(0, 1, 1)), 2, seconds=0.5))
    assert results


def test_giving_up_is_told_apart_from_timing_out(stranger):
    held = {"wait_for": 3}
    [abandoned] = asyncio.run(replay(Target(stranger.url), [Call(0, 1, 1, held, abandon_after=0.05)]))
    [timed_out] = asyncio.run(replay(Target(stranger.url, timeout=0.05), [Call(0, 1, 1, held)]))
    assert (abandoned.status, abandoned.error) == ("abandoned", "")
    assert (timed_out.status, timed_out.error) == ("failed", "no answer within 0.05 s")


@pytest.mark.parametrize(
    ("reply", "status", "error"),
    [
        ((429, "application/json", ERROR), "rejected", "no room"),
        ((502, "text/html", "<h1>Bad\ngateway</h1>"), "failed", "HTTP 502: <h1>Bad gateway"),
        ((200, "text/html", "<h1>Hello</h1>"), "failed", "not an OpenAI completion"),
        ((200, "application/json", "[]"), "failed", "not an OpenAI completion"),
        ((200, "text/event-stream", TOKEN * 2), "failed", "ended before"),
        ((200, "text/event-stream", f"{TOKEN}data: {ERROR}\n\ndata: [DONE]\n\n"), "failed", "no room"),
    ],
)
def test_a_bad_reply_is_a_result_and_spares_the_rest(stranger, reply, status, error):
    bad, good = asyncio.run(replay(Target(stranger.url), [Call(0, 1, 1, {"reply": reply}), Call(0, 1, 1)]))
    assert (bad.status, good.status) == (status, "ok")
    assert error in bad.error


def test_idle_time_is_skipped_only_while_nothing_is_in_flight(stranger):
    # The first is answered only once the second has come, so the time between those two is not idle.
    calls = [Call(0, 1, 1, {"wait_for": 2}), Call(0.3, 1, 1), Call(1000, 1, 1), Call(2000, 1, 1)]
    began = time.monotonic()
    results = asyncio.run(replay(Target(stranger.url), calls, longest_gap=0.1))
    assert results[0].latency > 0.2 and 0.49 < time.monotonic() - began < 20
    assert [result.sent for result in results] == pytest.approx([call.arrival for call in calls], abs=5)


@pytest.mark.parametrize("stream", [True, False])
def test_text_is_kept_on_request(stranger, stream):
    for keep_text, text in [(True, "aaa" if stream else "a"), (False, "")]:
        [result] = asyncio.run(replay(Target(stranger.url, stream=stream, keep_text=keep_text), [Call(0, 1, 3)]))
        assert (result.text, result.tokens) == (text, 3)


def test_changes_of_tier_and_the_budget_needed_are_read(stranger):
    routing = {"predicted_ms": 1, "segments": [{"tier": tier, "tokens": 2} for tier in ("max", "low", "max")]}
    replies = [
        (200, {"choices": [{"finish_reason": "length", "routing": routing}]}),
        (429, {"error": {"needed_ms": 7}}),
    ]
    calls = [Call(0, 1, 6, {"reply": [status, "application/json", json.dumps(body)]}) for status, body in replies]
    moved, refused = asyncio.run(replay(Target(stranger.url, stream=False), calls))
    assert (moved.tier_changes, moved.tier_tokens, moved.needed_ms) == (2, {"max": 4, "low": 2}, None)
    assert (refused.status, refused.needed_ms) == ("rejected", 7)
