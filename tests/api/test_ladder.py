"""A real server on a ladder of tiny siblings, the largest of them at two precisions."""

import json
from concurrent.futures import ThreadPoolExecutor

import pytest

import tierserve
from tests.api.calls import CHAT, COMPLETIONS, HELLO, choice, complete, error, stream
from tests.ladders import CONTEXT, write_siblings
from tests.serving import serving
from tierserve.cli import generate
from tierserve.cli.main import main
from tierserve_client import Client

TIERS = ["low", "medium", "high", "max"]
SEEDED = {"max_tokens": 24, "ignore_eos": True, "seed": 7}
PROMPT = "A prompt that fills two blocks of the cache"


@pytest.fixture(scope="module")
def rungs(tmp_path_factory):
    small, middle, large = write_siblings(tmp_path_factory.mktemp("ladder"))
    return dict(zip(TIERS, [f"{small}:float32", str(middle), f"{large}:int8", str(large)], strict=True))


@pytest.fixture(scope="module")
def ladder(rungs):
    models = json.dumps([rungs[tier] for tier in ("high", "low", "max", "medium")])
    with serving(None, "--device", "cpu", "--kv-cache-mb", 32, env={"TIERSERVE_MODEL": models}) as server:
        yield server


def offline(model):
    return tierserve.LLM(model, device="cpu", threads=1, kv_cache_mb=8)


def test_the_routes_the_client_and_the_banner_name_each_tiers_model(ladder):
    expected = [
        ["low", "small", "float32"],
        ["medium", "middle", "bfloat16"],
        ["high", "large", "int8"],
        ["max", "large", "bfloat16"],
    ]
    listing = ladder.http.get("/v1/tiers").json()
    assert [[tier["name"], tier["model"], tier["dtype"]] for tier in listing["tiers"]] == expected
    assert listing["dtype"] == "bfloat16"
    with Client(ladder.url) as client:
        assert [[tier.name, tier.model, tier.dtype] for tier in client.tiers()] == expected
    assert [line.split()[:3] for line in ladder.log().splitlines() if line.startswith("  ")][1:5] == expected
    cards = ladder.http.get("/v1/models").json()["data"]
    assert [card["id"] for card in cards] == ["large", *(f"large:{tier}" for tier in TIERS)]
    assert cards[0]["max_model_len"] == CONTEXT


@pytest.mark.parametrize("temperature", [0, 1])
def test_a_pinned_rung_is_that_model_whatever_else_runs_or_is_cached(ladder, rungs, temperature):
    options = SEEDED | {"temperature": temperature}
    alone = {tier: offline(rung).generate(PROMPT, **options)[0].token_ids for tier, rung in rungs.items()}
    assert len({tuple(alone[tier]) for tier in ("low", "medium", "max")}) == 3

    def ask(tier):
        return choice(ladder, prompt=PROMPT, tier=tier, return_token_ids=True, **options)["token_ids"]

    with ThreadPoolExecutor(8) as pool:
        assert list(pool.map(ask, TIERS * 4)) == [alone[tier] for tier in TIERS * 4]


def test_a_pinned_rung_has_that_models_log_probabilities_to_the_bit(ladder, rungs):
    body = {"prompt": PROMPT, "logprobs": 2, **SEEDED}
    choice(ladder, tier="max", **body)  # leaves the same model's KV in the cache, at another precision
    with serving(rungs["high"], "--device", "cpu", "--no-calibrate", "--kv-cache-mb", 8) as alone:
        assert choice(ladder, tier="high", **body)["logprobs"] == choice(alone, **body)["logprobs"]


def test_budgets_choose_a_rung_within_the_bounds(rungs):
    """With no calibration and so few steps, the rungs rank by size. Timed, such tiny ones can come in any order."""
    with serving(list(rungs.values()), "--device", "cpu", "--kv-cache-mb", 32, "--no-calibrate") as ladder:

        def served(**terms):
            return complete(ladder, prompt="Once", max_tokens=2, ignore_eos=True, **terms)["tier"]

        assert served() == served(latency_budget_ms=600_000) == "max"
        assert served(latency_budget_ms=600_000, max_tier="low") == served(model="large:low") == "low"
        assert served(latency_budget_ms=0.001) == "low"
        assert served(latency_budget_ms=0.001, min_tier="medium") == "medium"
        body = {"prompt": "Once", "latency_budget_ms": 0.001, "on_budget_miss": "reject"}
        assert error(ladder.http.post(COMPLETIONS, json=body), 429)["code"] == "budget_unmeetable"


def test_metrics_count_under_the_rung_that_wrote(ladder):
    before = [ladder.metric("generation_tokens_total", tier=tier) for tier in TIERS]
    for count, tier in enumerate(TIERS, 1):
        assert {event["tier"] for event in stream(ladder, tier=tier, max_tokens=count, ignore_eos=True)} == {tier}
    after = [ladder.metric("generation_tokens_total", tier=tier) for tier in TIERS]
    assert [new - old for new, old in zip(after, before, strict=True)] == [1, 2, 3, 4]
    assert ladder.metric("info", model="large", dtype="bfloat16") == 1


@pytest.mark.parametrize("tier", TIERS)
def test_structured_output_holds_on_every_rung(ladder, tier):
    schema = {"properties": {"legs": {"enum": [2, 4]}}, "required": ["legs"], "additionalProperties": False}
    form = {"type": "json_schema", "json_schema": {"name": "pet", "schema": schema | {"type": "object"}}}
    answer = choice(ladder, CHAT, messages=HELLO, tier=tier, response_format=form, seed=1)
    assert json.loads(answer["message"]["content"]) in ({"legs": 2}, {"legs": 4})


@pytest.mark.parametrize("tier", TIERS)
def test_every_rung_takes_each_id_of_the_tops_table_and_no_other(ladder, tier):
    body = {"tier": tier, "max_tokens": 4, "logit_bias": {"271": 5}, "repetition_penalty": 1.1, "ignore_eos": True}
    answer = choice(ladder, prompt=[5, 271], logprobs=20, echo=True, return_token_ids=True, **body)
    assert max(answer["token_ids"]) <= 256
    assert error(ladder.http.post(COMPLETIONS, json=body | {"prompt": [272]}), 400)["param"] == "prompt"


def test_lower_rungs_cannot_be_scored_from_the_tops_pass(ladder):
    assert error(ladder.http.post(COMPLETIONS, json={"tier_logprobs": True}), 400)["param"] == "tier_logprobs"


def test_python_and_the_terminal_take_a_ladder(ladder, rungs, capsys, monkeypatch):
    llm = offline(list(rungs.values()))
    texts = [answer.text for answer in llm.generate([PROMPT] * 4, tier=llm.tiers, **SEEDED)]
    assert texts == [choice(ladder, prompt=PROMPT, tier=tier, **SEEDED)["text"] for tier in TIERS]

    monkeypatch.setattr(generate, "configure_logging", lambda: None)
    assert main(["generate", rungs["max"], rungs["low"], "--tier", "all", "--max-tokens", "3", "--threads", "1"]) == 0
    assert [word for word in capsys.readouterr().err.split() if word.startswith("[")] == ["[low:", "[max:"]
