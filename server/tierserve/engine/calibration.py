"""Times a few made-up steps at start-up. That warms the back end up, and gives the latency model its first fit."""

import time
from collections import Counter
from collections.abc import Iterable

import numpy as np

from tierserve.backends.base import Backend
from tierserve.backends.batch import Batch, Draws
from tierserve.model.blocks import Matrix, Network
from tierserve.model.kv_layout import PAGE_TOKENS
from tierserve.model.spec import Spec
from tierserve.scheduling.latency import LatencyModel, Shape

Runs = list[tuple[int, int, int]]  # tier, start, length
SECONDS_PER_CASE = 0.1
MAX_REPEATS = 5
SLOW_STEP = 0.3  # seconds, past which no larger case is tried


def shape_of(network: Network) -> Shape:
    def shares(matrices: Iterable[Matrix]) -> tuple[tuple[range, int], ...]:
        weights = Counter[range]()
        for matrix in matrices:
            for block in matrix.blocks:
                weights[block.tiers] += (block.stop - block.start) * block.inputs
        return tuple(weights.items())

    trunk = shares(matrix for layer in network.layers for matrix in (layer.qkv, layer.out, layer.up, layer.down))
    return Shape(trunk, shares([network.readout]), tuple(map(network.spec.kv_values, network.spec.tiers)))


def calibrate(latency: LatencyModel, backend: Backend, spec: Spec, whole_step: float) -> None:
    """`whole_step` is what the engine takes for the first case. The excess is its Python, which every step pays."""
    samples = []
    for runs in _cases(backend, spec):
        times = list[float]()
        while len(times) < 2 or (len(times) < MAX_REPEATS and sum(times) < SECONDS_PER_CASE):
            times.append(_time(backend, spec, runs))
        # The lower median, since a first try may pay for page faults.
        samples.append((latency.work(*runs), sorted(times)[(len(times) - 1) // 2]))
        if min(times) > SLOW_STEP and len(samples) > 3:
            break
    python = max(whole_step - samples[0][1], 0.0)
    latency.calibrate([(work, seconds + python) for work, seconds in samples])


def _cases(backend: Backend, spec: Spec) -> list[Runs]:
    """Roughly from the quickest to the slowest."""
    top, setup = len(spec.tiers) - 1, backend.setup
    long = min(spec.seq_len, setup.pages // spec.tiers[-1].kv_heads * PAGE_TOKENS, 1024)
    chunk, crowd = min(long // 2, 128), min(setup.max_outputs, setup.max_rows // 16)
    cases = [
        [(0, 0, 1)],
        [(top, 0, 1)],
        [(tier, 0, 1) for tier in range(top, -1, -1)],
        [(0, 0, min(long, 32))],
        [(top, long - 1, 1)],
        [(top // 2, 0, 1)] * 4,
        [(0, 0, 1)] * 12,
        [(0, chunk, 1)] * crowd,
        [(0, long - chunk, chunk)],
        [(top, 0, chunk)],
        [(0, 0, chunk)] * min(setup.max_rows // chunk, setup.max_outputs),
    ]
    return [runs for runs in cases if sum(length for _, _, length in runs) <= setup.max_rows]


def _time(backend: Backend, spec: Spec, runs: Runs) -> float:
    tiers, starts, lengths = np.array(runs, np.int32).T.copy()
    shape = len(runs), spec.tiers[-1].kv_heads, -(-int((starts + lengths).max()) // PAGE_TOKENS)
    pages = np.arange(np.prod(shape), dtype=np.int32).reshape(shape) % backend.setup.pages
    tokens = np.arange(lengths.sum(), dtype=np.int32) % backend.setup.sampled_ids
    batch = Batch(
        tiers, starts, lengths, pages, tokens, np.full_like(tokens, -1), lengths.cumsum(dtype=np.int32) - 1, tiers
    )
    ones = np.ones(len(runs), np.float32)
    draws = Draws(ones, np.zeros_like(tiers), ones, 0 * ones, np.arange(len(runs), dtype=np.uint64))
    started = time.perf_counter()
    backend.sample(backend.forward(batch, None), draws).tolist()
    return time.perf_counter() - started
