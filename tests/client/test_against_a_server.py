"""Both clients against a real server."""

import asyncio
import subprocess
import sys

import pytest

from tests.serving import SHELL, serving, wait_for
from tierserve_client import AsyncClient, BudgetRejected, Client, InvalidRequest, Segment, Unauthorized

TIERS = ["low", "medium", "high", "extra", "max"]
MESSAGES = [{"role": "user", "content": "Hi"}]
FIXED = {"max_tokens": 6, "ignore_eos": True, "seed": 1}


@pytest.fixture(scope="module")
def server():
    with serving(SHELL, "--api-key", "sesame", "--no-calibrate", "--no-prefix-cache", "--speculate", "off") as server:
        yield server


@pytest.fixture
def client(server):
    with Client(server.url, api_key="sesame") as client:
        yield client


def test_tiers(client):
    tiers = client.tiers()
    assert [tier.name for tier in tiers] == TIERS
    assert 0 < tiers[0].parameters < tiers[-1].parameters and tiers[0].tpot_ms > 0


def test_a_pinned_answer(client):
    answer = client.complete([40, 41, 42], tier="high", **FIXED)
    assert (answer.tier, answer.finish_reason) == ("high", "length")
    assert (answer.routing.reason, answer.routing.budget_met) == ("explicit", None)
    assert answer.routing.segments == (Segment("high", 6),)
    assert (answer.usage.prompt_tokens, answer.usage.completion_tokens) == (3, 6)


def test_an_answer_on_a_budget(client):
    answer = client.chat(MESSAGES, latency_budget_ms=60_000, max_tier="extra", tier=None, **FIXED)
    assert (answer.tier, answer.routing.reason, answer.routing.budget_met) == ("extra", "budget", True)


@pytest.mark.parametrize(
    ("whole", "streamed", "content"), [("complete", "stream", ["a", "bc"]), ("chat", "stream_chat", MESSAGES)]
)
def test_sync_and_async_whole_and_streamed_all_agree(server, client, whole, streamed, content):
    options = {**FIXED, "n": 2, "return_token_ids": True, "tier_logprobs": True}

    async def asynchronously():
        async with AsyncClient(server.url + "/v1", api_key="sesame") as other:
            assert [tier.name for tier in await other.tiers()] == TIERS
            async with getattr(other, streamed)(content, **options) as stream:
                text = "".join([chunk.text async for chunk in stream if chunk.index == 0])
                return text, await stream.result(), await getattr(other, whole)(content, **options)

    expected = getattr(client, whole)(content, **options)
    with getattr(client, streamed)(content, **options) as stream:
        first = next(iter(stream))
        answers = [stream.result()]
    text, *more = asyncio.run(asynchronously())
    assert (first.tier, text) == ("max", expected.text)
    for answer in answers + more:
        assert (answer.tier, answer.usage) == (expected.tier, expected.usage)
        for got, want in zip(answer.choices, expected.choices, strict=True):
            assert (got.text, got.token_ids, got.routing.segments) == (want.text, want.token_ids, want.routing.segments)
            assert got.tier_logprobs["low"] == pytest.approx(want.tier_logprobs["low"], abs=0.05)


def test_each_refusal_has_its_own_exception(server, client):
    with pytest.raises(InvalidRequest, match="medium") as invalid, client.stream(tier="huge"):
        pass
    assert (invalid.value.status, invalid.value.param) == (400, "tier") and invalid.value.request_id
    with pytest.raises(Unauthorized), Client(server.url, api_key="wrong") as stranger:
        stranger.tiers()
    with pytest.raises(BudgetRejected) as rejected:
        client.complete(latency_budget_ms=0.001, on_budget_miss="reject", **FIXED)
    assert rejected.value.needed_ms > 0.001
    assert server.metric("budgets_total", outcome="rejected") == 1


def test_a_misspelt_option_is_not_sent(client):
    with pytest.raises(TypeError, match="Did you mean 'latency_budget_ms'"):
        client.complete(latency_budget=300)
    assert client.complete(extra_body={"tier": "low"}).tier == "low"


def test_settings_come_from_the_environment(server, monkeypatch):
    monkeypatch.setenv("TIERSERVE_URL", server.url)
    monkeypatch.setenv("TIERSERVE_API_KEY", "sesame\n")
    with Client() as client:
        assert client.tiers()


def test_leaving_a_stream_stops_the_work():
    async def leave(url):
        async with AsyncClient(url) as client, client.stream("a", max_tokens=40, ignore_eos=True) as stream:
            await anext(aiter(stream))

    with serving(SHELL, "--step-ms", 300, command=["benchmarks.stand_in"]) as server, Client(server.url) as client:
        with client.stream("a", max_tokens=40, ignore_eos=True) as stream:
            next(iter(stream))
        asyncio.run(leave(server.url))
        wait_for(lambda: server.metric("requests_total", outcome="aborted") == 2)


def test_the_client_needs_neither_torch_nor_the_server():
    code = "import sys; sys.modules.update(torch=None, tierserve=None, numpy=None); import tierserve_client"
    subprocess.run([sys.executable, "-c", code], check=True)
