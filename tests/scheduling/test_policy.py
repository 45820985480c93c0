"""What the policy does for users, in the simulator."""

import math
import random
from dataclasses import replace
from unittest.mock import patch

import pytest

from benchmarks.budgets.drive import drive
from benchmarks.budgets.simulator import MACHINES, Machine, Simulator, smollm2_shapes
from tests.scheduling.simulating import STEADY, TIERS, alone, simulator, submit
from tierserve.bench.summary import summarize
from tierserve.bench.workload import Call, merge, poisson, with_bursts, with_fields
from tierserve.model.ladder import Ladder
from tierserve.scheduling.messages import Refusal
from tierserve.scheduling.router import Router


@pytest.mark.parametrize("tier", TIERS)
def test_an_idle_server_gives_the_highest_tier_that_fits(tier):
    [result] = drive(simulator(), [Call(0, 64, 32, {"latency_budget_ms": 1.27 * alone(tier)})])
    assert result.kept
    assert result.tier_tokens == {tier: 32}
    assert result.predicted_ms == pytest.approx(1000 * result.latency, rel=0.1)


def test_a_tier_that_is_no_better_than_a_cheaper_one_is_skipped():
    [result] = drive(simulator(losses=(3.07, 3.0, 2.97, 2.96, 2.961)), [Call(0, 8, 4, {"latency_budget_ms": 1e5})])
    assert result.tier_tokens == {"extra": 4}


def test_an_answer_that_may_stop_early_starts_high_and_leaves_time_for_all_of_max_tokens():
    engine, budget = simulator(), 1.5 * alone("low", 16, 300)
    drive(engine, [Call(0, 16, 300, {"stop_token_ids": range(32, 42)})] * 8)
    [result] = drive(engine, [Call(0, 16, 300, {"latency_budget_ms": budget, "stop_token_ids": [0]})])
    assert result.kept
    assert next(iter(result.tier_tokens)) == "max"
    assert len(result.tier_tokens) > 1


@pytest.mark.parametrize("family", ["shell", "ladder"])
@pytest.mark.parametrize("on_miss", ["best_effort", "reject"])
def test_with_no_max_tokens_the_plan_is_for_a_likely_length_and_a_longer_answer_moves_down(family, on_miss):
    fields = {"latency_budget_ms": 1.4 * alone("max", 16, 256, family), "on_budget_miss": on_miss, "max_tokens": None}
    [result] = drive(simulator(family), [Call(0, 16, 420, fields | {"stop_token_ids": [0]})])
    assert result.kept
    assert 128 < result.tier_tokens["max"] < 420


def test_the_likely_length_is_learnt_from_answers_that_ended_by_themselves():
    engine = simulator()
    traffic = engine.scheduler.state.traffic
    drive(engine, [Call(0, 4, 3, {"stop_token_ids": [0]})] * 20)
    assert traffic.likely_length == 256
    lengths = [
        result.tokens
        for result in drive(engine, [Call(n, 4, 500, {"stop_token_ids": range(32, 52)}) for n in range(20)])
    ]
    assert sorted(lengths)[10] <= traffic.likely_length <= max(lengths)


@pytest.mark.parametrize("family", ["shell", "matformer", "ladder"])
def test_an_answer_that_a_burst_pushed_down_climbs_back_without_flapping(family):
    long = Call(0, 16, 400, {"latency_budget_ms": 1.5 * alone("max", 16, 400, family)})
    short = {"latency_budget_ms": 2 * alone("max", 32, 8, family)}
    crowd = round(0.9 * short["latency_budget_ms"] / (alone("low", 32, 1, family) * 1.3))
    engine = simulator(family)
    burst = [Call(1 + n * short["latency_budget_ms"] / 1000 / crowd, 32, 8, short) for n in range(3 * crowd)]
    result, *_ = drive(engine, [long, *burst])
    assert result.kept
    assert 2 <= result.tier_changes <= 4
    assert result.tier_tokens["max"] > 90  # of which no more than 50 came before the burst


@pytest.mark.parametrize(("family", "machine"), [("shell", "cpu"), ("shell", "h100"), ("ladder", "cpu")])
def test_a_client_that_pauses_is_served_at_max_and_told_the_truth(family, machine):
    engine = simulator(family, MACHINES[machine])
    latency = drive(engine, [Call(0, 40, 3)])[0].latency
    results = drive(engine, [Call(1.4 * n, 40, 3, {"latency_budget_ms": 2500 * latency}) for n in range(40)])
    assert all(result.tier_tokens == {"max": 3} for result in results)
    assert summarize(results).prediction_error < 0.3


@pytest.mark.parametrize("family", ["shell", "ladder"])
@pytest.mark.parametrize("others", [0, 1, 30])
@pytest.mark.parametrize("fields", [{}, {"stop_token_ids": [0]}, {"stop_token_ids": [0], "max_tokens": None}], ids=str)
def test_needed_ms_is_enough_and_not_much_more(family, others, fields):
    engine = simulator(family)
    for n in range(others):
        submit(engine, Call(0, 64, 32, {"latency_budget_ms": 500 + 100 * n, "on_budget_miss": "reject"}))
    engine.step()
    call = Call(0, 64, 400, fields | {"on_budget_miss": "reject"})
    needed = 1000 * submit(engine, call.with_fields(latency_budget_ms=10)).needed
    assert isinstance(submit(engine, call.with_fields(latency_budget_ms=0.6 * needed)), Refusal)
    assert not isinstance(submit(engine, call.with_fields(latency_budget_ms=needed)), Refusal)


def test_choices_count_against_the_queue_but_an_idle_server_takes_any_number():
    engine = simulator(max_queue=4, max_running=2)
    assert len(submit(engine, *[Call(0, 8, 8)] * 9)) == 9
    while engine.busy:
        engine.step()
    submit(engine, *[Call(0, 8, 8)] * 3)
    engine.step()
    assert submit(engine, *[Call(0, 8, 8)] * 4).cause == "queue_full"
    assert len(submit(engine, *[Call(0, 8, 8)] * 3)) == 3


def test_a_rung_that_is_no_faster_than_one_above_it_is_never_routed_to_and_the_log_says_so(caplog):
    small, middle, _ = smollm2_shapes().rungs
    twin = replace(middle, model=replace(middle.model, name="twin"), origin="a twin")
    engine = Simulator(Ladder.of([small, middle, twin]), machine=STEADY)
    assert "medium (360M, int8) measures no faster than tier max" in caplog.text
    hurried = {"latency_budget_ms": 1, "min_tier": "medium"}
    results = drive(engine, [Call(0, 8, 4, hurried), Call(0, 8, 4, {"tier": "medium"})])
    assert [result.tier_tokens for result in results] == [{"max": 4}, {"medium": 4}]


def test_a_small_rung_with_no_budget_is_not_held_to_a_large_ones_pace():
    _, small = drive(simulator("ladder"), [Call(0, 4, 100, {"tier": "max"}), Call(0, 4, 100, {"tier": "low"})])
    assert 1000 * small.latency < 2.5 * alone("low", 4, 100, "ladder")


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
    """Each burst is about all that low can take, so whatever is still running when it begins costs a budget."""
    losses = []
    for seed in range(4):
        calls = with_bursts(poisson(40, 3, 64, 32, seed), factor, 8 / factor, 2, seed)
        calls = with_fields(calls, latency_budget_ms=2 * alone("max"))
        routed, low = (summarize(drive(simulator(), each)).kept for each in (calls, with_fields(calls, tier="low")))
        losses.append(low - routed)
    assert sum(losses) / len(losses) <= 0.08


def test_a_hopeless_request_drags_nobody_down():
    fine = Call(0, 16, 64, {"latency_budget_ms": 1.35 * alone("max", 16, 64)})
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


@pytest.mark.parametrize("family", ["shell", "ladder"])
@pytest.mark.parametrize(("prompt", "output"), [(16, 64), (100, 32), (200, 32), (400, 16)])
@pytest.mark.parametrize("multiple", [2.5, 4, 6])
def test_a_steady_machine_keeps_every_promise_of_a_flood_whatever_its_shape(family, prompt, output, multiple):
    """A prompt that must wait for earlier answers to end cannot share their steps."""
    budget = multiple * alone("low", prompt, output, family)
    calls = poisson(200, 200 / (4 * budget / 1000), prompt, output)
    results = drive(simulator(family), with_fields(calls, latency_budget_ms=budget, on_budget_miss="reject"))
    accepted = [result for result in results if result.status == "ok"]
    assert len(accepted) > 2 * multiple
    assert all(result.kept for result in accepted)


def test_a_steady_machine_keeps_every_promise_of_a_flood_of_mixed_sizes_and_budgets():
    rng = random.Random(0)
    calls = [
        Call(call.arrival, rng.choice([30, 100, 400]), rng.choice([8, 32, 100])).with_fields(
            latency_budget_ms=rng.uniform(1000, 10_000), on_budget_miss="reject"
        )
        for call in poisson(400, 15, 1, 1)
    ]
    accepted = [result for result in drive(simulator(), calls) if result.status == "ok"]
    assert 150 < len(accepted) < 350
    assert all(result.kept for result in accepted)


@pytest.mark.parametrize("slowdown", [lambda now: 1.0, lambda now: 1.3 + 0.25 * math.sin(4 * now)])
def test_promises_and_cutoffs_hold_in_a_flood_of_both_on_an_unsteady_machine(slowdown):
    calls = [
        call.with_fields(latency_budget_ms=2 * alone("max"), on_budget_miss="reject" if n % 10 else "truncate")
        for n, call in enumerate(poisson(2000, 100, 64, 32))
    ]
    results = drive(simulator(machine=replace(STEADY, slowdown=slowdown)), calls)
    for mode in ("reject", "truncate"):
        served = [r for r in results if r.status == "ok" and r.call.fields["on_budget_miss"] == mode]
        assert len(served) > 100
        late = [r.call.arrival for r in served if 1000 * r.latency > r.call.fields["latency_budget_ms"]]
        assert len(late) <= 0.05 * len(served)
        assert sum(arrival > 1 for arrival in late) <= 0.01 * len(served)  # by then it knows the machine's speed


def promise_at_low(arrival, multiple):
    fields = {"tier": "low", "latency_budget_ms": multiple * alone("low"), "on_budget_miss": "reject"}
    return Call(arrival, 64, 32, fields)


def test_a_later_promise_never_breaks_an_earlier_one_when_the_machine_slows_a_little():
    def first_is_kept(arrival):
        slowed = simulator().now + arrival + 0.03
        engine = simulator(machine=replace(STEADY, slowdown=lambda now: 1.15 if now > slowed else 1.0))
        return drive(engine, [promise_at_low(0, 1.3), *[promise_at_low(arrival, 2.6)] * 6])[0].kept

    assert all(first_is_kept(step * alone("low") / 20_000) for step in range(2, 20))


@pytest.mark.parametrize("mode", ["best_effort", "truncate"])
def test_a_stream_of_budgets_that_ask_no_promise_breaks_none(mode):
    others = with_fields(poisson(30, 40, 64, 32), latency_budget_ms=1.3 * alone("low"), on_budget_miss=mode)
    assert drive(simulator(), [promise_at_low(0, 1.15), *others])[0].kept


@pytest.mark.parametrize("multiple", [0.1, 1, 2, 5])
def test_a_refusal_takes_few_forecasts_and_asks_for_a_larger_budget(multiple):
    budget = multiple * alone("max")
    calls = with_fields(poisson(200, 200, 64, 32), latency_budget_ms=budget, on_budget_miss="reject")
    with patch("tierserve.scheduling.admission.Router", side_effect=Router) as forecasts:
        needed = [result.needed_ms for result in drive(simulator(), calls) if result.status == "rejected"]
    assert len(needed) > 100
    assert min(needed) > budget
    assert forecasts.call_count < 3 * len(calls)


@pytest.mark.parametrize("machine", ["cpu", "h100"])
@pytest.mark.parametrize("mode", ["best_effort", "reject", "truncate"])
def test_all_of_a_busy_engines_time_counts_towards_its_speed(machine, mode):
    """Admitting a flood takes time between steps, and so does a plan that only cuts answers short."""
    engine, observed = simulator(machine=MACHINES[machine]), []
    engine.costs.observe = lambda work, seconds, now: observed.append(seconds)
    submit(engine, Call(0, 8, 25, {"tier": "low"}))
    began = engine.now
    for _ in range(20):
        engine.step()
        engine.sleep(0.01)
        submit(engine, Call(0, 64, 32, {"latency_budget_ms": 25, "on_budget_miss": mode}))
    while engine.busy:
        engine.step()
    assert sum(observed) == pytest.approx(engine.now - began)


def test_a_budget_that_no_server_could_keep_is_not_worth_a_retry():
    refusal = submit(simulator(), Call(0, 64, 32, {"latency_budget_ms": 10, "on_budget_miss": "reject"}))
    assert (refusal.cause, refusal.retry_after) == ("budget", None)
    assert 1000 * refusal.needed == pytest.approx(1.25 * alone("low"), rel=0.15)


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
    calls = [Call(2.0 * n, 64, 32, {"latency_budget_ms": 1.5 * alone("max")}) for n in range(18)]
    start = simulator().now  # when calibration is over
    machine = replace(STEADY, slowdown=lambda now: 2.0 if 5.5 < now - start < 17.5 else 1.0)
    results = drive(simulator(machine=machine), calls)
    assert all(result.tier_tokens == {"max": 32} for result in results[:3] + results[-3:])
    assert all(result.kept and "max" not in result.tier_tokens for result in results[4:8])


def test_a_conversation_that_was_pushed_down_climbs_back():
    story = [60] * 200
    turns = [Call(0, story, 8, {"latency_budget_ms": 400}), Call(5, [*story, 61], 8, {"latency_budget_ms": 400})]
    tight, again, roomy = drive(simulator(), [*turns, Call(10, [*story, 62], 8, {"latency_budget_ms": 2000})])
    assert "max" not in tight.tier_tokens
    assert (again.cached_tokens, again.kept) == (192, True)
    assert (roomy.tier_tokens, roomy.cached_tokens) == ({"max": 8}, 0)


def drafts_and_seconds(calls, family, agreement, mode="auto"):
    engine = simulator(family, replace(STEADY, agreement=agreement), speculate=mode)
    began, drafted = engine.now, 0
    for call in calls:
        submit(engine, call)
    while engine.busy:
        drafted += sum(count for _, count, _ in engine.step().drafts)
    return drafted, engine.now - began


@pytest.mark.parametrize(
    ("family", "streams", "agreement", "least_gain"),
    [("ladder", 1, 0.8, 1.6), ("ladder", 1, 0.0, 0.97), ("ladder", 16, 0.7, 0.97), ("shell", 1, 0.1, 0.97)],
)
def test_auto_drafts_only_while_it_pays(family, streams, agreement, least_gain):
    calls = [Call(0, 8, 400 // streams)] * streams
    _, plain = drafts_and_seconds(calls, family, agreement, "off")
    _, drafting = drafts_and_seconds(calls, family, agreement)
    assert plain / drafting > least_gain


def test_a_promise_with_a_generous_max_tokens_costs_nobody_an_easy_budget():
    engine, fields = simulator(), {"on_budget_miss": "reject", "stop_token_ids": [0]}
    needed = 1000 * submit(engine, Call(0, 16, 1500, fields | {"latency_budget_ms": 1})).needed
    promise = Call(0, 16, 1500, fields | {"latency_budget_ms": 1.1 * needed}, abandon_after=4)
    _, *others = drive(engine, [promise, *[Call(0.1, 16, 16, {"latency_budget_ms": 3000})] * 6])
    assert all(other.kept for other in others)


@pytest.mark.parametrize(
    "fields", [{"ttft_budget_ms": 1}, {"tpot_budget_ms": 1}, {"latency_budget_ms": 1, "priority": 1}], ids=str
)
def test_needed_ms_is_enough_whatever_was_refused(fields):
    engine = simulator()
    submit(engine, *[Call(0, 8, 100)] * 8)
    call = Call(0, 500, 600, {"on_budget_miss": "reject", "stop_token_ids": [0], "priority": fields.get("priority", 0)})
    needed = 1000 * submit(engine, call.with_fields(**fields)).needed
    assert not isinstance(submit(engine, call.with_fields(latency_budget_ms=needed)), Refusal)


def test_a_stream_with_no_budget_keeps_moving_beside_a_budget_with_no_slack():
    tight = Call(0, 4, 600, {"tier": "low", "latency_budget_ms": 1.1 * alone("low", 4, 600)})
    hurried, patient = drive(simulator(), [tight, Call(0.1, 4, 3)])
    assert hurried.kept
    assert patient.latency < 3


@pytest.mark.parametrize("budget", ["latency_budget_ms", "ttft_budget_ms", "tpot_budget_ms"])
def test_an_impossible_budget_leaves_no_mark_on_later_requests(budget):
    _, later = drive(simulator(), [Call(0, 4, 2, {budget: 1}), Call(1, 1500, 1)])
    assert 1000 * later.latency == pytest.approx(alone("max", 1500, 1), rel=0.05)


def test_a_tight_budget_among_loose_ones_moves_down_in_time():
    loose = [Call(n / 10, 4, 1, {"latency_budget_ms": 60_000}) for n in range(5)]
    slowed = replace(STEADY, slowdown=lambda now: 2.0 if now > began + 1.1 else 1.0)
    began = math.inf
    engine = simulator(machine=slowed)
    began = engine.now
    *_, tight = drive(engine, [*loose, Call(1, 4, 32, {"latency_budget_ms": 1.5 * alone("max", 4, 32)})])
    assert tight.kept
    assert len(tight.tier_tokens) > 1
