import random

import numpy as np
import pytest

from benchmarks.budgets.simulator import Machine
from tierserve.engine.calibration import shape_of
from tierserve.model.describe import describe
from tierserve.model.source import open_model
from tierserve.scheduling.latency import LatencyModel


@pytest.fixture(params=["shell", "matformer"])
def latency(request):
    return LatencyModel(shape_of(describe(open_model(f"random:{request.param}-119m-285m"))), 512)


def random_work(latency, rng):
    tiers = rng.sample(range(5), rng.randint(1, 3))
    runs = [(rng.choice(tiers), rng.randint(0, 1000), 1) for _ in range(rng.choice([1, 2, 5, 20]))]
    return latency.work(*runs, *[(tiers[0], 0, rng.randint(2, 200))] * (rng.random() < 0.3))


def test_real_steps_correct_a_model_that_was_never_calibrated(latency):
    machine, rng, now = Machine(bytes_per_second=90e9, flops=2e11), random.Random(0), 0.0
    errors = []
    for _ in range(1500):
        work = random_work(latency, rng)
        seconds = machine.seconds(latency.shape, work)
        errors.append(abs(latency.seconds(work) / seconds - 1))
        now += seconds
        latency.observe(work, seconds * rng.lognormvariate(0, 0.1), now)
    assert np.median(errors[-200:]) < 0.06 < np.median(errors[:20])


def test_the_shortcuts_agree_with_the_whole_sum(latency):
    runs = [(4, 99, 1), (2, 49, 1), (2, 9, 1)]
    work = latency.work(*runs)
    [vectorised] = latency.decode_seconds(np.array([work.rows], float), np.array([work.kv_read]))
    assert vectorised == pytest.approx(latency.seconds(work))
    assert latency.single_step(4, 100) == pytest.approx(latency.seconds(latency.work(runs[0])))


def test_long_spells_of_one_kind_of_step_teach_the_fit_and_not_only_the_speed(latency):
    decode, prefill = latency.work((4, 100, 1)), latency.work((4, 0, 100))
    real = [(decode, 1.6 * latency.seconds(decode), 100), (prefill, 0.7 * latency.seconds(prefill), 10)]
    for work, seconds, steps in real * 4:
        for _ in range(steps):
            latency.observe(work, seconds, 0.0)
    assert latency.seconds(decode) == pytest.approx(real[0][1], rel=0.15)


def test_short_steps_that_lose_time_slices_count_in_full(latency):
    work = latency.work((0, 0, 1))
    usual = latency.seconds(work)
    for step in range(400):
        latency.observe(work, usual + 0.05 * (step % 5 == 0), 0.0)
    assert latency.seconds(work) == pytest.approx(usual + 0.01, rel=0.2)


def test_one_stall_is_soon_forgotten(latency):
    work = latency.work((4, 0, 1))
    usual = latency.seconds(work)
    latency.observe(work, 60.0, 60.0)
    assert usual < latency.seconds(work) < 2.5 * usual
    latency.rest(90.0)
    assert latency.seconds(work) == pytest.approx(usual, rel=0.01)
