"""How fast each tier writes tokens."""

import statistics
import time

import numpy as np

from tierserve.backends.base import Backends
from tierserve.backends.batch import SamplingBatch
from tierserve.comparison.runner import TierRunner
from tierserve.model.kv_layout import blocks_for
from tierserve.model.lineup import Lineup

ROUNDS = 5
TURN_SECONDS = 0.05  # a quick tier is timed for at least this long in a round
TURN_STEPS = 2  # and a slow one for this many steps


def measure_speed(backends: Backends, lineup: Lineup, streams: int, context: int) -> list[float]:
    """By tier, tokens a second over all streams. The tiers take turns, so that changing load affects them alike."""
    times: list[list[float]] = [[] for _ in lineup.tiers]
    for _ in range(ROUNDS):
        for tier in lineup.tiers:
            times[tier.index] += _step_times(
                TierRunner(backends, lineup, tier, streams, blocks_for(context)), streams, context
            )
    return [streams / statistics.median(each) for each in times]


def _step_times(runner: TierRunner, streams: int, context: int) -> list[float]:
    """A step's time does not depend on what the KV holds, so no prompt is read first."""
    batch, zeros = runner.batch(context - 1, np.zeros((streams, 1))), np.zeros(streams, np.float32)
    greedy = SamplingBatch(zeros, zeros.astype(np.int32), zeros + 1, zeros, zeros.astype(np.uint64))

    def step() -> float:
        began = time.perf_counter()
        runner.backend.sample(runner.backend.forward(batch, None), greedy).cpu()  # the copy waits for a GPU
        return time.perf_counter() - began

    step()  # not timed: the processor's caches still hold the previous tier's weights
    times: list[float] = []
    while len(times) < TURN_STEPS or sum(times) < TURN_SECONDS:
        times.append(step())
    return times
