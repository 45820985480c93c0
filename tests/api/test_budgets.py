"""How tiers and budgets are asked for and reported. The router's own choices are tested with the engine."""

import pytest

from tests.api.calls import COMPLETIONS, TIERS, choice, complete, error, scripted_server, stream

DAY, INSTANT = 86_400_000, 0.001


def routed(server, headers=None, **body):
    response = complete(server, headers=headers, **{"max_tokens": 4, "ignore_eos": True} | body)
    routing = response["choices"][0]["routing"]
    assert routing["segments"][-1]["tier"] == response["tier"]
    assert sum(segment["tokens"] for segment in routing["segments"]) == 4
    assert routing["predicted_ms"] >= 0 and routing["elapsed_ms"] > 0
    return response["tier"], routing["reason"], routing["budget_met"]


@pytest.mark.parametrize(
    ("body", "expected"),
    [
        ({}, ("max", "default", None)),
        ({"tier": "auto"}, ("max", "default", None)),
        ({"max_tier": "high"}, ("high", "default", None)),
        ({"tier": "Medium"}, ("medium", "explicit", None)),
        ({"model": "shell:low", "tier": "LOW"}, ("low", "explicit", None)),
        ({"model": "shell:auto", "latency_budget_ms": DAY}, ("max", "budget", True)),
        ({"tpot_budget_ms": DAY, "max_tier": "extra"}, ("extra", "budget", True)),
        ({"latency_budget_ms": INSTANT}, ("low", "budget", False)),
        ({"latency_budget_ms": 5e-324}, ("low", "budget", False)),
        ({"ttft_budget_ms": INSTANT, "min_tier": "medium"}, ("medium", "budget", False)),
        ({"latency_budget_ms": INSTANT, "tier": "max"}, ("max", "explicit", False)),
        ({"priority": 1}, ("max", "default", None)),
    ],
    ids=str,
)
def test_routing(server, body, expected):
    assert routed(server, **body) == expected


def test_gateway_headers_are_a_fallback_and_the_new_names_win(server):
    day, instant = str(DAY), str(INSTANT)
    for name in ("x-llm-d-slo-ttft-ms", "x-slo-ttft-ms", "x-llm-d-slo-tpot-ms", "x-slo-tpot-ms"):
        assert routed(server, {name: day}) == ("max", "budget", True)
        for bad in ("soon", "0", "-5", "nan", "inf", "9223372036854775807"):
            assert error(server.http.post(COMPLETIONS, json={}, headers={name: bad}), 400)["param"] == name
    assert routed(server, {"x-slo-ttft-ms": instant})[2] is False
    assert routed(server, {"x-slo-ttft-ms": instant, "x-llm-d-slo-ttft-ms": day})[2] is True
    assert routed(server, {"x-llm-d-slo-ttft-ms": instant}, ttft_budget_ms=DAY)[2] is True


@pytest.mark.parametrize("streamed", [False, True])
def test_a_rejected_budget_costs_no_work(server, streamed):
    before = server.metric("prompt_tokens_total")
    body = {"latency_budget_ms": INSTANT, "on_budget_miss": "reject", "stream": streamed}
    fields = error(response := server.http.post(COMPLETIONS, json=body), 429)
    assert f"{fields['needed_ms']} ms" in fields["message"]
    assert response.headers["x-should-retry"] == "false"
    assert server.metric("prompt_tokens_total") == before


def test_a_budget_that_only_load_prevents_says_when_to_retry(scripted):
    response = scripted.http.post(COMPLETIONS, json={"latency_budget_ms": 100, "cache_salt": "busy"})
    assert error(response, 429)["needed_ms"] == 250
    assert (response.headers["retry-after"], response.headers["retry-after-ms"]) == ("2", "1500")


def test_truncate_returns_the_text_so_far(server):
    body = {"latency_budget_ms": INSTANT, "on_budget_miss": "truncate", "max_tokens": 200, "ignore_eos": True}
    before = server.metric("prompt_tokens_total")
    response = complete(server, **body, prompt="ab", echo=True, logprobs=1, tier_logprobs=True)
    assert server.metric("prompt_tokens_total") == before + response["usage"]["prompt_tokens"]
    assert response["choices"][0]["finish_reason"] == "length"
    assert response["usage"]["completion_tokens"] < 200
    assert stream(server, **body)[-1]["choices"][0]["finish_reason"] == "length"
    assert server.metric("requests_total", outcome="truncated") >= 2


def test_a_move_shows_in_the_chunks_the_report_and_the_metrics(scripted):
    chunks = stream(scripted, prompt="abcde", max_tokens=5, latency_budget_ms=DAY, cache_salt="move")
    assert [chunk["tier"] for chunk in chunks] == ["max"] * 2 + ["medium"] * 3
    assert ["routing" in chunk["choices"][0] for chunk in chunks] == [False] * 4 + [True]
    assert chunks[-1]["choices"][0]["routing"]["segments"] == [
        {"tier": "max", "tokens": 2},
        {"tier": "medium", "tokens": 3},
    ]
    assert scripted.metric("tier_changes_total", from_tier="max", to_tier="medium") == 1
    assert scripted.metric("degraded_tokens_total", tier="medium") == 3
    assert scripted.metric("budgets_total", tier="medium", outcome="met") == 1
    assert scripted.metric("tier_divergence_nats_sum", tier="max", lower_tier="medium") == 0.25
    assert scripted.metric("draft_tokens_total", tier="max") == 3
    assert scripted.metric("accepted_draft_tokens_total", tier="max") == 2


def test_server_wide_defaults():
    environment = {"TIERSERVE_DEFAULT_TIER": "medium", "TIERSERVE_DEFAULT_TTFT_BUDGET_MS": str(INSTANT)}
    with scripted_server("--served-model-name", 'a:"b"', env=environment) as server:
        assert routed(server) == ("max", "budget", False)
        assert routed(server, latency_budget_ms=DAY) == ("max", "budget", True)
        assert routed(server, model='a:"b":low') == ("low", "explicit", False)
        assert routed(server, model='a:"b"', priority=1) == ("medium", "default", None)
        assert routed(server, min_tier="high", priority=1) == ("high", "default", None)
        assert server.metric("info", model='a:"b"') == 1


def test_tiers_are_listed_lowest_first_with_forecasts(server):
    listing = server.http.get("/v1/tiers").json()
    assert listing["dtype"] == "float32"
    assert [tier["name"] for tier in listing["tiers"]] == TIERS
    assert listing["tiers"][0]["parameters"] < listing["tiers"][-1]["parameters"]
    assert all(tier["ttft_ms"] > 0 and tier["tpot_ms"] > 0 for tier in listing["tiers"])
    assert choice(server, tier="low")["routing"]["predicted_ms"] > 0
