"""Times a few made-up steps at start-up. That warms the back ends up, and gives the step costs their first fit."""

from collections import Counter
from collections.abc import Callable, Iterable
from math import ceil

import numpy as np

from tierserve.backends.base import Backends, Setup
from tierserve.backends.batch import Batch, SamplingBatch
from tierserve.model.blocks import Matrix
from tierserve.model.describe import describe
from tierserve.model.kv_layout import PAGE_TOKENS, blocks_for
from tierserve.model.ladder import WEIGHT_BYTES, Rung
from tierserve.model.lineup import Lineup, ServedTier
from tierserve.scheduling.cost_fit import Footprint, Sample
from tierserve.scheduling.costs import StepCosts

Case = tuple[tuple[int, int, int], ...]  # runs, each a tier among its rung's, a start and a length
SECONDS_PER_CASE = 0.1
MAX_REPEATS = 5
SLOW_STEP = 0.3  # seconds, past which no larger case is tried
LEAST_CASES = 5
MOST_KV_BYTES = 128 * 2**20  # more than most processors' caches; the rest of the pool stays untouched


def footprint_of(rung: Rung) -> Footprint:
    def parts(matrices: Iterable[Matrix]) -> tuple[tuple[range, int], ...]:
        weights = Counter[range]()
        for matrix in matrices:
            for block in matrix.blocks:
                weights[block.tiers] += block.size
        return tuple(weights.items())

    network, spec = describe(rung.model), rung.model.spec
    trunk = parts(network.trunk)
    return Footprint(trunk, parts([network.readout]), tuple(map(spec.kv_values, spec.tiers)), WEIGHT_BYTES[rung.dtype])


def calibrate(
    costs: StepCosts, backends: Backends, lineup: Lineup, whole_step: float, clock: Callable[[], float]
) -> None:
    """`whole_step` is what the engine takes for the first case. Its excess over the back end's time is added to all."""
    samples = list[Sample]()
    for rung, backend in enumerate(backends.rungs):
        tiers = [tier for tier in lineup.tiers if tier.rung == rung]
        blocks = backends.layout.frames // backends.layout.pagings[rung].frames_for(tiers[-1].kv_heads)
        for count, case in enumerate(
            _cases(backend.setup, len(tiers) - 1, min(lineup.seq_len, blocks * PAGE_TOKENS)), 1
        ):
            batch, draws = _batch(backends, tiers[-1], case)
            times = list[float]()
            while len(times) < 2 or (len(times) < MAX_REPEATS and sum(times) < SECONDS_PER_CASE):
                began = clock()
                backend.sample(backend.forward(batch, None), draws).tolist()
                times.append(clock() - began)
            levels, starts, lengths = np.array(case).T
            work = costs.work(levels + tiers[0].index, starts, lengths, np.ones_like(lengths))
            samples.append((work, sorted(times)[(len(times) - 1) // 2]))  # a first try may pay for page faults
            if min(times) > SLOW_STEP and count >= LEAST_CASES:
                break
    python = max(whole_step - samples[0][1], 0.0)
    costs.calibrate([(work, seconds + python) for work, seconds in samples])


def _cases(setup: Setup, top: int, context: int) -> list[Case]:
    """Roughly from the quickest to the slowest."""
    long = min(context, 1024)
    chunk, crowd = min(long // 2, 128), min(setup.max_outputs, setup.max_rows // 16)
    cases: list[Case] = [
        ((0, 0, 1),),
        ((top, 0, 1),),
        tuple((tier, 0, 1) for tier in range(top, -1, -1)),
        ((top, long - 1, 1),),
        ((top // 2, 0, 1),) * 4,
        ((0, 0, 1),) * 10,
        ((0, 0, min(long, 32)),),
        ((0, chunk, 1),) * crowd,
        ((0, long - chunk, chunk),),
        ((top, 0, chunk),),
        ((0, 0, chunk),) * min(setup.max_rows // chunk, setup.max_outputs),
    ]
    fitting = (case for case in cases if case and sum(length for _, _, length in case) <= setup.max_rows)
    return [case for case in dict.fromkeys(fitting) if len(case) <= setup.max_outputs]


def _batch(backends: Backends, top: ServedTier, case: Case) -> tuple[Batch, SamplingBatch]:
    levels, starts, lengths = np.array(case, np.int32).T.copy()
    shape = len(case), top.kv_heads, blocks_for(int((starts + lengths).max()))
    paging, count = backends.layout.pagings[top.rung], int(np.prod(shape))
    most = min(ceil(MOST_KV_BYTES / backends.layout.frame_bytes), backends.layout.frames)
    frames = list(range(min(paging.frames_for(count), most)))
    backends.clear(frames)  # memory that was never written is one page of zeros, which reads too fast
    pages = np.resize(np.array(paging.pages(frames, count), np.int32), shape)
    tokens = np.arange(lengths.sum(), dtype=np.int32) % backends.rungs[top.rung].setup.sampled_ids
    last_rows, ones = lengths.cumsum(dtype=np.int32) - 1, np.ones(len(case), np.float32)
    batch = Batch(levels, starts, lengths, pages, tokens, np.full_like(tokens, -1), last_rows, levels)
    return batch, SamplingBatch(ones, np.zeros_like(levels), ones, 0 * ones, np.arange(len(case), dtype=np.uint64))
