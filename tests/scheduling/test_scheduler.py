"""The real scheduler in the simulator: its invariants under any traffic, and its policy."""

import math
import random
from collections import Counter, defaultdict
from dataclasses import replace
from functools import cache

import pytest

from benchmarks.budgets.drive import drive, to_request
from benchmarks.budgets.simulator import Machine, Simulator
from tierserve.bench.summary import summarize
from tierserve.bench.workload import Call, merge, poisson, with_bursts, with_fields
from tierserve.engine.config import EngineConfig
from tierserve.model.source import open_model
from tierserve.scheduling.messages import Refusal

opened = cache(open_model)
TIERS = ["low", "medium", "high", "extra", "max"]


def simulator(family="shell", machine=None, pages=8192, losses=None, **config):
    model = opened(f"random:{family}-119m-285m")
    if losses:
        model = replace(model, spec=replace(model.spec, tier_losses=dict(zip(model.spec.trained, losses, strict=True))))
    return Simulator(model, EngineConfig(**config), machine or Machine(noise=0.03), pages)


def alone(tier, prompt=64, output=32):
    """Milliseconds on an idle server."""
    return 1000 * drive(simulator(), [Call(0, prompt, output, {"tier": tier})])[0].latency


def submit(engine, call):
    return engine.submit([to_request(call, engine.model.spec, call.prompt_ids(), engine.now)])


def random_call(rng):
    lowest, highest = sorted(rng.choices(range(5), k=2))
    fields = {"min_tier": TIERS[lowest], "max_tier": TIERS[highest], "priority": rng.choice([-1, 0, 0, 0, 1, 2])}
    for name, scale in {"latency_budget_ms": 2000, "ttft_budget_ms": 500, "tpot_budget_ms": 40}.items():
        if rng.random() < 0.4:
            fields[name] = scale * rng.choice([1e-4, 0.3, 1, 3, 1e4])
    fields["on_budget_miss"] = rng.choice(["best_effort", "reject", "truncate"])
    fields["stop_token_ids"] = range(32, 32 + rng.choice([0, 1, 20]))
    return Call(0, [rng.choice([50, 51])] * rng.randint(1, 120), rng.choice([0, 1, 2, 10, 40]), fields)


@pytest.mark.parametrize("seed", range(24))
def test_every_request_ends_once_within_its_tiers_and_every_page_is_accounted_for(seed):
    rng = random.Random(seed)
    engine = simulator(
        rng.choice(["shell", "shell", "matformer"]),
        pages=rng.choice([80, 200, 1000]),
        max_running=rng.choice([1, 4, 256]),
        max_queue=rng.choice([2, 100]),
        speculate=rng.choice(["on", "off"]),
    )
    admitted, endings, tiers, unsent = {}, Counter(), defaultdict(list), 60
    for _ in range(20_000):
        for _ in range(min(unsent, rng.choice([0] * 12 + [1, 1, 40]))):
            call, unsent = random_call(rng), unsent - 1
            request = to_request(call, engine.model.spec, call.prompt_ids(), engine.now)
            if not isinstance(engine.submit([request]), Refusal):
                admitted[request.id] = request
        if admitted and rng.random() < 0.05:
            engine.abort(rng.choice(list(admitted)))
        report = engine.step()
        for token in report.tokens:
            assert not endings[token.request]
            tiers[token.request].append(token.tier)
        for ending in report.endings:
            endings[ending.request] += 1
            assert ending.reason != "length" or len(tiers[ending.request]) == admitted[ending.request].max_tokens
        engine.scheduler.cache.audit([sequence.lease for sequence in engine.scheduler.roster.running])
        if not (unsent or engine.busy):
            break
    assert endings == dict.fromkeys(admitted, 1)
    for request in admitted.values():
        used = tiers[request.id]
        assert used == sorted(used, reverse=True)
        assert all(request.min_tier <= tier <= request.max_tier for tier in used)
        assert engine.model.spec.nested or len(set(used)) <= 1


@pytest.mark.parametrize("tier", TIERS)
def test_an_idle_server_gives_the_highest_tier_that_fits(tier):
    [result] = drive(simulator(), [Call(0, 64, 32, {"latency_budget_ms": 1.17 * alone(tier)})])
    assert result.kept
    assert result.tier_tokens == {tier: 32}
    assert result.predicted_ms == pytest.approx(1000 * result.latency, rel=0.1)


def test_a_tier_that_is_no_better_than_a_cheaper_one_is_skipped():
    [result] = drive(simulator(losses=[3.07, 3.0, 2.97, 2.96, 2.961]), [Call(0, 8, 4, {"latency_budget_ms": 1e5})])
    assert result.tier_tokens == {"extra": 4}


def test_an_answer_of_unknown_length_starts_high_and_moves_down_in_time():
    budget = 1.5 * alone("low", 16, 300)
    [result] = drive(simulator(), [Call(0, 16, 300, {"latency_budget_ms": budget, "stop_token_ids": [0]})])
    assert result.kept
    assert next(iter(result.tier_tokens)) == "max"
    assert len(result.tier_tokens) > 1


@pytest.mark.parametrize(
    "budget", [{"latency_budget_ms": 1.3 * 32 * 8.5}, {"tpot_budget_ms": 11, "ttft_budget_ms": 200}]
)
def test_a_tight_low_request_is_not_slowed_by_max_requests_with_slack(budget):
    wide = [Call(0, 64, 100, {"tier": "max"}), Call(0, 64, 100, {"latency_budget_ms": 60_000})]
    *others, tight = drive(simulator(), [*wide, Call(1.0, 4, 32, budget)])
    assert tight.kept
    assert all(other.tier_tokens == {"max": 100} for other in others)


def test_a_long_prompt_is_read_in_chunks_that_keep_a_streams_pace():
    stream, _ = drive(simulator(), [Call(0, 4, 60, {"tier": "max", "tpot_budget_ms": 30}), Call(0.1, 1500, 1)])
    assert stream.kept


def test_a_surge_lowers_quality_keeps_budgets_and_passes():
    calls = with_fields(poisson(30, 0.3, 64, 32), latency_budget_ms=2 * alone("max"))
    surge = [replace(calls[0], arrival=40 + n / 20) for n in range(12)]
    results = drive(simulator(), merge(calls, surge))
    assert summarize(results).kept >= 0.95
    assert summarize([r for r in results if 40 <= r.sent < 41]).tier_shares.get("max", 0) < 0.3
    assert summarize([r for r in results if r.sent > 55]).tier_shares["max"] > 0.8
    assert summarize(drive(simulator(), with_fields(merge(calls, surge), tier="max"))).kept < 0.9


@pytest.mark.parametrize("factor", [15, 100])
def test_sharp_bursts_cost_little_more_than_at_pinned_low(factor):
    calls = with_fields(with_bursts(poisson(100, 3, 64, 32), factor, 8 / factor, 2), latency_budget_ms=2 * alone("max"))
    routed, low = (summarize(drive(simulator(), each)).kept for each in (calls, with_fields(calls, tier="low")))
    assert routed >= low - 0.05


def test_a_hopeless_request_drags_nobody_down():
    fine = Call(0, 16, 64, {"latency_budget_ms": 1.3 * alone("max", 16, 64)})
    kept, hopeless = drive(simulator(), [fine, Call(0.1, 1500, 8, {"latency_budget_ms": 50})])
    assert (kept.kept, kept.tier_tokens) == (True, {"max": 64})
    assert hopeless.tier_tokens == {"low": 8}


def test_an_old_backlog_does_not_block_a_fresh_budget():
    backlog = [Call(0, 1000, 1)] * 40
    *_, fresh = drive(simulator(), [*backlog, Call(35, 16, 16, {"latency_budget_ms": 1000})])
    assert fresh.kept


def test_reject_keeps_its_promises_with_room_to_spare_under_a_flood():
    budget = 2 * alone("max")
    calls = with_fields(poisson(500, 100, 64, 32), latency_budget_ms=budget, on_budget_miss="reject")
    accepted = [result for result in drive(simulator(machine=Machine(noise=0.15)), calls) if result.status == "ok"]
    assert 30 < len(accepted) < 200
    assert sum(1000 * result.latency < 0.98 * budget for result in accepted) >= 0.95 * len(accepted)


@pytest.mark.parametrize("slowdown", [lambda now: 1.0, lambda now: 1.3 + 0.25 * math.sin(4 * now)])
def test_promises_and_cutoffs_hold_in_a_flood_of_both_on_an_unsteady_machine(slowdown):
    calls = [
        call.with_fields(latency_budget_ms=2 * alone("max"), on_budget_miss="reject" if n % 10 else "truncate")
        for n, call in enumerate(poisson(2000, 100, 64, 32))
    ]
    results = drive(simulator(machine=Machine(slowdown=slowdown)), calls)
    for mode in ("reject", "truncate"):
        served = [r for r in results if r.status == "ok" and r.call.fields["on_budget_miss"] == mode]
        assert len(served) > 100
        late = [r.call.arrival for r in served if 1000 * r.latency > r.call.fields["latency_budget_ms"]]
        assert len(late) <= 0.05 * len(served)
        assert sum(arrival > 1 for arrival in late) <= 0.01 * len(served)  # by then it knows the machine's speed


def test_a_budget_that_no_server_could_keep_is_not_worth_a_retry():
    refusal = submit(simulator(), Call(0, 64, 32, {"latency_budget_ms": 10, "on_budget_miss": "reject"}))
    assert (refusal.cause, refusal.retry_after) == ("budget", None)
    assert 1000 * refusal.needed == pytest.approx(alone("low"), rel=0.1)


def test_truncate_returns_what_it_has_by_the_deadline():
    [result] = drive(simulator(), [Call(0, 8, 500, {"latency_budget_ms": 500, "on_budget_miss": "truncate"})])
    assert 0.47 < result.latency <= 0.5
    assert 30 < result.tokens < 500


def test_background_work_takes_only_spare_time_but_never_starves():
    busy = [Call(0.01, 16, 600)]
    [without] = drive(simulator(), busy)
    background, beside = drive(simulator(), [Call(0, 200, 3, {"priority": 1}), *busy])
    assert beside.latency < 1.08 * without.latency
    assert background.first_token < beside.latency


def test_a_full_queue_sheds_background_work_before_it_refuses():
    engine = simulator(max_queue=2)
    for priority in (1, 0, 0):
        assert not isinstance(submit(engine, Call(0, 8, 8, {"priority": priority})), Refusal)
    assert submit(engine, Call(0, 8, 8)).cause == "queue_full"
    assert [ending.reason for ending in engine.step().endings] == ["shed"]


def test_routing_adapts_within_seconds_to_losing_half_the_cpu_and_to_getting_it_back():
    calls = [Call(2.0 * n, 64, 32, {"latency_budget_ms": 1.5 * alone("max")}) for n in range(14)]
    results = drive(simulator(machine=Machine(slowdown=lambda now: 2.0 if 6.5 < now < 18.5 else 1.0)), calls)
    assert all(result.tier_tokens == {"max": 32} for result in results[:3] + results[-3:])
    assert all(result.kept and "max" not in result.tier_tokens for result in results[5:9])


def test_a_conversation_that_was_pushed_down_climbs_back():
    story = [60] * 200
    turns = [Call(0, story, 8, {"latency_budget_ms": 400}), Call(5, [*story, 61], 8, {"latency_budget_ms": 400})]
    tight, again, roomy = drive(simulator(), [*turns, Call(10, [*story, 62], 8, {"latency_budget_ms": 2000})])
    assert "max" not in tight.tier_tokens
    assert (again.cached_tokens, again.kept) == (192, True)
    assert (roomy.tier_tokens, roomy.cached_tokens) == ({"max": 8}, 0)


@pytest.mark.parametrize(("acceptance", "drafts"), [(0.2, False), (0.95, True)])
def test_auto_speculates_only_while_it_pays(acceptance, drafts):
    engine = simulator()
    for n in range(100):
        engine.scheduler._speculator.note(n % 20 < 20 * acceptance)
    submit(engine, Call(0, 8, 400))
    reports = []
    while engine.busy:
        reports.append(engine.step())
    assert any(report.drafts for report in reports[:20]) == drafts
    assert not any(report.drafts for report in reports[-20:])  # the simulator's drafts are all but never right
