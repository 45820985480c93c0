"""The share of a step spent outside the forward pass, with 16 streams that sample with top-p.

It drives the engine in process, so it counts planning, sampling and recording, and no HTTP.
"""

import argparse
import time
from dataclasses import replace
from statistics import mean

from torch import Tensor

from benchmarks.figures import PERCENT, Figure, table
from tierserve.backends.base import Backend
from tierserve.backends.batch import Batch, SamplingBatch
from tierserve.backends.choose import choose_backends
from tierserve.engine.config import EngineConfig
from tierserve.engine.engine import Engine
from tierserve.model.ladder import Ladder, Rung
from tierserve.model.rungs import DTYPES
from tierserve.model.source import open_model
from tierserve.scheduling.messages import Request, Sampling

STREAMS, STEPS = 16, 24


class Timed:
    """A back end that notes how long its calls take."""

    def __init__(self, backend: Backend) -> None:
        self._backend, self.name, self.setup = backend, backend.name, backend.setup
        self.forward_seconds = self.sample_seconds = 0.0

    def forward(self, batch: Batch, previous: Tensor | None) -> Tensor:
        began = time.perf_counter()
        logits = self._backend.forward(batch, previous)
        self.forward_seconds = time.perf_counter() - began
        return logits

    def sample(self, logits: Tensor, draws: SamplingBatch) -> Tensor:
        began = time.perf_counter()
        ids = self._backend.sample(logits, draws)
        self.sample_seconds = time.perf_counter() - began
        return ids


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="random:shell-375m-906m")
    parser.add_argument("--dtype", choices=DTYPES, default="bfloat16")
    parser.add_argument("--threads", type=int, default=2)
    args = parser.parse_args()

    model = open_model(args.model)
    ladder = Ladder.of([Rung(model, args.dtype)])
    backends = choose_backends(ladder, device="cpu", backend="native", threads=args.threads, kv_cache_mb=None)
    backend = Timed(backends.rungs[0])
    engine = Engine(ladder, EngineConfig(speculate="off", calibrate=False), replace(backends, rungs=[backend]))
    top = model.spec.tiers[-1].index
    for id in range(STREAMS):
        sampling = Sampling(top_p=0.9, seed=id)
        request = Request(
            id=id,
            prompt=[id + 1] * 16,
            max_tokens=STEPS + 4,
            min_tier=top,
            max_tier=top,
            arrival=time.monotonic(),
            sampling=sampling,
        )
        engine.submit([request])
    times = []
    while engine.busy:
        began = time.perf_counter()
        engine.step()
        times.append((time.perf_counter() - began, backend.forward_seconds, backend.sample_seconds))
    step, forward, sample = (1000 * mean(column) for column in zip(*times[-STEPS:], strict=True))
    share = 1 - forward / step
    text = f"{share:.1%} of {step:.2f} ms: {sample:.2f} to sample, and {step - forward - sample:.2f} in the engine"
    print(table([Figure("Time between steps", share, at_most=0.05, form=PERCENT, text=text)]))


if __name__ == "__main__":
    main()
