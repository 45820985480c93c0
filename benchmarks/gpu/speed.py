"""Tokens a second at the engine, from submitting the requests to reading the last token."""

import statistics
import time
from collections.abc import Sequence
from dataclasses import replace
from itertools import count

import numpy as np

from tierserve.engine.config import EngineConfig
from tierserve.engine.engine import Engine
from tierserve.model.ladder import Ladder, Rung
from tierserve.model.model import Model
from tierserve.scheduling.messages import Request, Sampling

GREEDY = Sampling(temperature=0)
NUCLEUS = Sampling(temperature=0.8, top_p=0.95)
STREAMS = 256
TOKENS = 128  # in, and out
LONG_PROMPT = 2047
_ids = count(2**40)  # clear of those that the budget benchmark gives the same engine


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
        written += len(engine.step().tokens)
    elapsed = time.monotonic() - started
    assert written == len(tiers) * output
    return elapsed


def output_rate(engine: Engine, tiers: Sequence[int], sampling: Sampling = GREEDY) -> float:
    """The median of three runs."""
    times = [seconds(engine, tiers, TOKENS, TOKENS, sampling) for _ in range(3)]
    return len(tiers) * TOKENS / statistics.median(times)


def prefill_rate(engine: Engine, tier: int, prompts: int) -> float:
    return (
        prompts * LONG_PROMPT / statistics.median(seconds(engine, [tier] * prompts, LONG_PROMPT, 1) for _ in range(5))
    )


def measure(engine: Engine) -> dict[str, float]:
    tiers = engine.lineup.tiers
    top, mixed = len(tiers) - 1, [index % len(tiers) for index in range(STREAMS)]
    return {
        **{f"one_stream_{tier.name}": output_rate(engine, [tier.index]) for tier in tiers},
        "one_stream_max_top_p": output_rate(engine, [top], NUCLEUS),
        "16_streams_mixed": output_rate(engine, mixed[:16]),
        "64_streams_mixed": output_rate(engine, mixed[:64]),
        "256_streams_mixed": output_rate(engine, mixed),
        "256_streams_mixed_top_p": output_rate(engine, mixed, NUCLEUS),
        "256_streams_max": output_rate(engine, [top] * STREAMS),
        "prefill_max": prefill_rate(engine, top, 1),
        "prefill_max_16_prompts": prefill_rate(engine, top, 16),
    }


def torch_one_stream(model: Model) -> float:
    """The first run is not timed: PyTorch plans its attention anew for each length of context."""
    config = EngineConfig("cuda", "torch", kv_cache_mb=512, speculate="off", calibrate=False)
    engine = Engine(Ladder.of([Rung(model)]), config)
    top = [len(model.spec.tiers) - 1]
    seconds(engine, top, TOKENS, TOKENS)
    return TOKENS / seconds(engine, top, TOKENS, TOKENS)
