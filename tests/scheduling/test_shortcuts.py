"""What is decided with no forecast is what the batcher and the router would have decided."""

import random

import pytest

from benchmarks.budgets.drive import drive
from tests.scheduling.simulating import simulator
from tierserve.bench.workload import Call
from tierserve.scheduling.forecast import Forecast


@pytest.mark.parametrize("family", ["shell", "ladder"])
def test_a_step_with_nothing_to_decide_is_the_batchers_and_costs_the_same(family):
    rng, engine, shortcuts = random.Random(0), simulator(family, speculate="auto"), []
    scheduler, costs = engine.scheduler, engine.costs
    decide, work = scheduler._nothing_to_decide, costs.work

    def checked_decision(ready, gaps, now):
        if easy := decide(ready, gaps, now):
            slots, rows = scheduler._batcher.fill(Forecast(scheduler.state, now), float("inf"))
            assert dict(zip(slots, rows, strict=True)) == dict(zip(ready, gaps, strict=True))
        shortcuts.append(easy and len(ready) > 1)
        return easy

    def checked_work(tiers, starts, lengths, outputs):
        quick = work(tiers, starts, lengths, outputs)
        assert outputs is not None or quick == work(tiers, starts, lengths, lengths)
        return quick

    scheduler._nothing_to_decide, costs.work = checked_decision, checked_work
    kinds = [{"tier": "max"}] * 8 + [{"tier": "low"}, {"priority": 1}]
    calls = [Call(n / 5, rng.randint(1, 20), rng.randint(1, 30), rng.choice(kinds)) for n in range(30)]
    drive(engine, [*calls, Call(4, 8, 40, {"latency_budget_ms": 60_000})])
    assert 0 < sum(shortcuts) < len(shortcuts)


@pytest.mark.parametrize("family", ["shell", "ladder"])
def test_pinned_requests_are_admitted_as_the_router_would_admit_them(family):
    rng = random.Random(0)
    kinds = [{"tier": "max"}, {"tier": "low"}, {"tier": "low", "priority": 1}, {"latency_budget_ms": 900}]
    calls = [Call(n / 20, rng.randint(1, 200), rng.randint(1, 30), rng.choice(kinds)) for n in range(60)]

    def admissions(shortcut):
        engine, found = simulator(family), []
        admitter = engine.scheduler.admitter
        admit, decide = admitter.admit, admitter._nothing_to_decide

        def noted(group, *arguments):
            result = admit(group, *arguments)
            found.extend([*result[0], group[0].degraded_below])
            return result

        admitter.admit, admitter._nothing_to_decide = noted, lambda group: shortcut and decide(group)
        drive(engine, calls)
        return found

    assert admissions(shortcut=True) == pytest.approx(admissions(shortcut=False))
