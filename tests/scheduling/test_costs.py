import random
from dataclasses import replace

import numpy as np
import pytest

from benchmarks.budgets.simulator import Machine, Simulator
from tests.scheduling.simulating import STEADY, ladder_of, simulator, submit
from tests.serving import SHELL
from tierserve.backends.batch import Batch
from tierserve.bench.workload import Call
from tierserve.engine.calibration import footprint_of
from tierserve.model.ladder import Ladder, Rung
from tierserve.model.source import open_model
from tierserve.scheduling.costs import StepCosts


def uncalibrated(family):
    ladder = ladder_of(family)
    return StepCosts(ladder.lineup, [footprint_of(rung) for rung in ladder.rungs], 512)


@pytest.fixture(params=["shell", "matformer"])
def costs(request):
    return uncalibrated(request.param)


def work_of(costs, *runs):
    tiers, starts, lengths = np.array(runs).T
    return costs.work(tiers, starts, lengths, np.ones_like(tiers))


def test_real_steps_correct_costs_that_were_never_calibrated(costs):
    machine, rng, now = Machine(bytes_per_second=90e9, flops=2e11), random.Random(0), 0.0
    errors = []
    for _ in range(1500):
        tiers = rng.sample(range(5), rng.randint(1, 3))
        runs = [(rng.choice(tiers), rng.randint(0, 1000), 1) for _ in range(rng.choice([1, 2, 5, 20]))]
        runs += [(tiers[0], 0, rng.randint(2, 200))] * (rng.random() < 0.3)
        tiers, starts, lengths = np.array(runs).T
        seconds = machine.seconds(
            costs.fits[0].footprint, Batch(tiers, starts, lengths, None, None, None, tiers, tiers)
        )
        errors.append(abs(costs.seconds(work := work_of(costs, *runs)) / seconds - 1))
        now += seconds
        costs.observe(work, seconds * rng.lognormvariate(0, 0.1), now)
    assert np.median(errors[-200:]) < 0.06 < np.median(errors[:20])


@pytest.mark.parametrize("family", ["shell", "matformer", "ladder"])
@pytest.mark.parametrize(("rows", "streams"), [(1, 1), (1, 32), (5, 1), (200, 1)])
def test_prices_add_up_to_the_fit(family, rows, streams):
    costs = simulator(family).costs
    prices = costs.prices
    for tier in range(len(prices.step)):
        tiers, context = np.array([tier]), np.array([100 + rows])
        each = prices.token(tiers, context) + prices.reading(tiers, np.array([rows - 1]), context)
        each -= prices.saving(tiers, np.array([rows - 1]))
        wanted = costs.seconds(work_of(costs, *[(tier, 100, rows)] * streams))
        assert prices.step[tier] + streams * each[0] == pytest.approx(wanted, rel=0.01)


def test_equal_weights_in_fewer_bytes_are_cheaper_before_any_step_is_timed():
    _, int8, bfloat16 = uncalibrated("precisions").prices.step
    assert bfloat16 == pytest.approx(2 * int8, rel=0.1)


def test_long_spells_of_one_kind_of_step_teach_the_fit_and_not_only_the_speed(costs):
    decode, prefill = work_of(costs, (4, 100, 1)), work_of(costs, (4, 0, 100))
    real = [(decode, 1.6 * costs.seconds(decode), 100), (prefill, 0.7 * costs.seconds(prefill), 10)]
    for work, seconds, steps in real * 4:
        for _ in range(steps):
            costs.observe(work, seconds, 0.0)
    assert costs.seconds(decode) == pytest.approx(real[0][1], rel=0.15)


def test_short_steps_that_lose_time_slices_count_in_full(costs):
    work = work_of(costs, (0, 0, 1))
    usual = costs.seconds(work)
    for step in range(400):
        costs.observe(work, usual + 0.05 * (step % 5 == 0), 0.0)
    assert costs.seconds(work) == pytest.approx(usual + 0.01, rel=0.2)


@pytest.mark.parametrize(
    "noise",
    [
        lambda rng: rng.lognormvariate(0, 0.5),
        lambda rng: 1 + 5 * (rng.random() < 0.1),
        lambda rng: 1 + 1000 * (rng.random() < 0.002),
    ],
    ids=["spread", "time slices", "stalls"],
)
def test_a_long_noisy_spell_leaves_the_forecast_after_a_pause_as_it_was(noise):
    costs, rng, now = uncalibrated("shell"), random.Random(0), 0.0
    usual = costs.seconds(work := work_of(costs, (4, 100, 1)))
    for _ in range(20_000):
        now += (seconds := usual * noise(rng))
        costs.observe(work, seconds, now)
    costs.note_idle(now + 60)
    assert 0.9 * usual < costs.seconds(work) < 1.6 * usual


def test_one_stall_is_soon_forgotten(costs):
    work = work_of(costs, (4, 0, 1))
    usual = costs.seconds(work)
    costs.observe(work, 60.0, 60.0)
    assert usual < costs.seconds(work) < 2.5 * usual
    costs.note_idle(90.0)
    assert costs.seconds(work) == pytest.approx(usual, rel=0.01)


def test_the_margin_follows_the_swings_in_speed(costs):
    work, swings = work_of(costs, (4, 0, 1)), []
    usual = costs.seconds(work)
    for size in (0.0, 0.4):
        for step in range(2000):
            costs.observe(work, usual * (1 + size * (step // 100 % 2)), 0.0)
        swings.append(costs.swing)
    assert swings[0] < 0.01 and swings[1] > 0.05


def test_a_larger_tier_costs_more_even_where_noise_hides_what_weights_cost():
    tiny, busy = Ladder.of([Rung(open_model(str(SHELL)))]), replace(STEADY, noise=1.5, host=1e-5)
    for seed in range(530, 600):
        engine = Simulator(tiny, machine=busy, seed=seed, frames=4096)
        prices = engine.costs.prices
        for seconds in (prices.step + prices.stream, prices.row):
            assert (seconds[1:] > seconds[:-1] * (1 + 1e-12)).all(), seed  # by more than rounding
        assert submit(engine, Call(0, 3, 4, {"latency_budget_ms": 0.001}))[0].tier == 0
