"""The parts of the policy, one at a time."""

import random
from math import inf
from types import SimpleNamespace

import numpy as np
import pytest

from tests.scheduling.simulating import alone, simulator, submit
from tierserve.bench.workload import Call
from tierserve.scheduling.forecast import Forecast
from tierserve.scheduling.lookup import NgramLookup
from tierserve.scheduling.policy import Policy
from tierserve.scheduling.router import Router
from tierserve.scheduling.traffic import Traffic


def slow_need(forecast, tiers, due):
    """`Forecast.need` for one case and one claim, request by request."""
    reading, saving, token = forecast.costs(tiers)
    served, costs = forecast.state.lineup.tiers, forecast.state.costs
    counted = [place for place in range(forecast.live) if forecast.next_due[place] <= due]
    tokens = np.where(forecast.last_due < inf, forecast.tokens, 1)
    steps = np.zeros(len(served))
    for tier in set(tiers[counted]):
        mine = [place for place in counted if tiers[place] == tier]
        densest = max(tokens[place] / max(forecast.last_due[place], 1e-6) for place in mine)
        steps[tier] = min(tokens[mine].max(), max(densest * due, 1))
    work = reading[counted].sum() - saving[counted].max()
    for rung in {tier.rung for tier in served}:
        rides = max(steps[tier.index] for tier in served if tier.rung == rung)
        mine = [place for place in counted if served[tiers[place]].rung == rung]
        riding = sum(token[place] * (tokens[place] if forecast.last_due[place] <= due else rides) for place in mine)
        work += min(riding, token[mine] @ tokens[mine])
    weights = sum(costs.prices.own[t] * steps[t] + costs.prices.shared[t] * steps[t:].max() for t in range(len(steps)))
    return work + costs.slowdown * (weights + costs.prices.stall)


@pytest.mark.parametrize("family", ["shell", "matformer", "ladder"])
@pytest.mark.parametrize("seed", range(3))
def test_the_vectorised_need_is_the_plain_sum(family, seed):
    engine, rng = simulator(family), random.Random(seed)
    for _ in range(12):
        scales = {"latency_budget_ms": 20_000, "ttft_budget_ms": 8000, "tpot_budget_ms": 400}
        fields = {name: scale * rng.uniform(0.3, 1) for name, scale in scales.items() if rng.random() < 0.5}
        submit(engine, Call(0, rng.randint(1, 60), rng.randint(1, 40), fields))
        engine.step()
    forecast = Forecast(engine.scheduler.state, engine.now)
    cases = np.random.default_rng(seed).integers(len(engine.lineup.tiers), size=(3, len(forecast.slots)))
    assert len(forecast.due) > 3
    wanted = [[slow_need(forecast, tiers, due) for due in forecast.due] for tiers in cases]
    assert forecast.need(cases) == pytest.approx(np.array(wanted))


@pytest.mark.parametrize(("family", "free"), [("shell", [0, 1, 2, 3, 4]), ("ladder", [2]), ("precisions", [1, 2])])
def test_a_move_is_priced_by_the_relation_between_the_tiers(family, free):
    engine = simulator(family)
    submit(engine, Call(0, 100, 50))
    engine.step()
    reading, _, _ = Forecast(engine.scheduler.state, engine.now).costs_alone
    assert (reading[:, 0] == 0).nonzero()[0].tolist() == free


def test_the_least_slack_goes_first_though_its_deadline_is_later():
    engine = simulator()
    submit(engine, Call(0, 8, 2, {"latency_budget_ms": 1000}))
    submit(engine, Call(0, 8, 150, {"latency_budget_ms": 2000}))
    assert Forecast(engine.scheduler.state, engine.now).tokens.tolist() == [150, 2]


@pytest.mark.parametrize(("priority", "lost"), [(0, [0]), (-1, [1, 2])])
def test_the_largest_request_is_given_up_unless_its_priority_comes_first(priority, lost):
    engine, budget = simulator(), {"latency_budget_ms": 1.15 * alone("low", 600, 1)}
    for call in [Call(0, 600, 1, budget | {"priority": priority}), *[Call(0, 250, 1, budget)] * 2]:
        submit(engine, call)
    assert sorted(Router(engine.scheduler.state, engine.now).review().given_up) == lost


def test_load_is_what_arrived_in_the_last_typical_budget():
    traffic = Traffic(Policy(), 2)
    for now in (0.0, 9.0, 9.5):
        traffic.arrived(now, 2.0, np.array([0.1, 0.4]))
    assert traffic.load(10.0) == pytest.approx([0.1, 0.4])
    assert not traffic.load(12.0).any()


@pytest.mark.parametrize(
    ("tokens", "proposal"),
    [
        ([1, 2, 3], (0, [])),
        ([1, 2, 3, 4, 5, 6, 1, 2], (2, [3, 4, 5])),
        ([7, 1, 2, 3, 9, 9, 1, 2, 4, 7, 1, 2], (3, [3, 9, 9])),
        ([5, 200_000, 5, 200_000], (2, [5, 200_000, 5])),
    ],
)
def test_a_lookup_follows_the_longest_and_latest_match(tokens, proposal):
    sequence = type("Hashable", (SimpleNamespace,), {"__hash__": object.__hash__})(tokens=tokens)
    assert NgramLookup().propose(sequence, 3) == proposal
