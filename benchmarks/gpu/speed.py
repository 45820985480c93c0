"""Tokens a second at the engine, from submitting the requests to reading the last token."""

import statistics
import time
from collections.abc import Sequence
from dataclasses import replace
from itertools import count

import numpy as np
import torch

from benchmarks.gpu.sizes import Sizes
from tierserve.engine.engine import Engine
from tierserve.scheduling.messages import Request, Sampling

GREEDY = Sampling(temperature=0)
NUCLEUS = Sampling(temperature=0.8, top_p=0.95)
_ids = count()


def seconds(engine: Engine, tiers: Sequence[int], prompt: int, output: int, sampling: Sampling = GREEDY) -> float:
    """One request for each of `tiers`, all at once. Prompts are fresh, so the prefix cache does not help."""
    ids = engine.backends.rungs[0].setup.sampled_ids
    prompts = np.random.default_rng(next(_ids)).integers(ids, size=(len(tiers), prompt))
    requests = [
        Request(
            id=next(_ids), prompt=tokens, max_tokens=output, min_tier=tier, max_tier=tier, arrival=0, sampling=sampling
        )
        for tier, tokens in zip(tiers, prompts.tolist(), strict=True)
    ]
    started, written = time.monotonic(), 0
    engine.submit([replace(request, arrival=started) for request in requests])
    while engine.busy:
        written += len(engine.step(lambda: False).tokens)
    elapsed = time.monotonic() - started
    assert written == len(tiers) * output
    return elapsed


def output_rate(engine: Engine, tiers: Sequence[int], sizes: Sizes, sampling: Sampling = GREEDY) -> float:
    times = [seconds(engine, tiers, sizes.tokens, sizes.tokens, sampling) for _ in range(sizes.repeats)]
    return len(tiers) * sizes.tokens / statistics.median(times)


def prefill_rate(engine: Engine, tier: int, sizes: Sizes) -> float:
    times = [seconds(engine, [tier], sizes.long_prompt, 1) for _ in range(sizes.repeats)]
    return sizes.long_prompt / statistics.median(times)


def bandwidth(sizes: Sizes) -> float:
    """The bytes a second at which the device reads its memory."""
    values, times = torch.ones(2**29 if sizes.device == "cuda" else 2**20, device=sizes.device), []
    for _ in range(10):
        began = time.perf_counter()
        float(sum(values.sum() for _ in range(8)))
        times.append(time.perf_counter() - began)
    return 8 * values.nbytes / min(times)
