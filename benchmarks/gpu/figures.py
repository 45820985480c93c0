"""The measured parts. They share one engine, started as `tierserve serve` would start it."""

import tempfile
import time
from dataclasses import replace
from functools import cached_property, partial
from pathlib import Path
from typing import Any

import torch

from benchmarks.budgets.drive import drive
from benchmarks.budgets.trials import PINNED_MAX, ROUTED, Trials
from benchmarks.budgets.workloads import like_the_trace
from benchmarks.gpu import products, speed
from tierserve.backends.base import Backend
from tierserve.backends.torch_backend import TorchBackend
from tierserve.backends.triton.backend import TritonBackend
from tierserve.backends.triton.startup import STEPS, relative_error, trial_batches
from tierserve.engine.config import EngineConfig
from tierserve.engine.engine import Engine
from tierserve.engine.garbage_collection import freeze_heap
from tierserve.model.describe import describe
from tierserve.model.ladder import Ladder, Rung
from tierserve.model.source import open_model

KV_CACHE_SHARE = 0.7  # of the card, which leaves room for the torch back end beside it
BUDGET_REQUESTS = 1000  # for each rate
FIRST_CONCURRENCY = 25  # requests per mean budget, where the search for the highest rate starts


class WallClockEngine(Engine):
    """Has the clock that `drive` reads and waits on."""

    @property
    def now(self) -> float:
        return time.monotonic()

    def sleep(self, seconds: float) -> None:
        time.sleep(seconds)


class Figures:
    def __init__(self, source: str) -> None:
        self.model = open_model(source)
        self.network = describe(self.model)

    @cached_property
    def engine(self) -> WallClockEngine:
        pool = KV_CACHE_SHARE * torch.cuda.mem_get_info()[0] / 2**20
        engine = WallClockEngine(Ladder.of([Rung(self.model)]), EngineConfig(device="cuda", kv_cache_mb=pool))
        freeze_heap()
        return engine

    @property
    def backend(self) -> TritonBackend:
        [backend] = self.engine.backends.rungs
        assert isinstance(backend, TritonBackend), "The kernels failed their start-up check."
        return backend

    def startup(self) -> dict[str, float]:
        """With no compiled kernel on disk."""
        started = time.monotonic()
        return {"graphs": len(self.backend.replays), "seconds": time.monotonic() - started}

    def speed(self) -> dict[str, float]:
        return speed.measure(self.engine) | {"one_stream_max_torch": speed.torch_one_stream(self.model)}

    def budgets(self) -> dict[str, Any]:
        """The highest request rates at which 95% of budgets are kept. A budget is twice an idle max's latency."""
        tiers = [tier.name for tier in self.model.spec.tiers]
        with tempfile.TemporaryDirectory() as folder:
            calls = like_the_trace(BUDGET_REQUESTS)
            trials = Trials(partial(drive, self.engine), calls, tiers, Path(folder) / "points.json", {})
            pinned = trials.highest_rate(PINNED_MAX, FIRST_CONCURRENCY / trials.typical)
            routed = trials.highest_rate(ROUTED, 2 * pinned)
        points = [
            {"series": run.label, "rate": run.load, "kept": run.summary.kept, "tiers": run.summary.tier_shares}
            for run in trials.runs
        ]
        return {"pinned_max": pinned, "routed": routed, "mean_budget_s": trials.typical, "points": points}

    def accuracy(self) -> dict[str, float]:
        """The worst row of the start-up check's batches. It overwrites the engine's KV, so it comes late."""
        setup = replace(self.backend.setup, pages=2048)
        batches = trial_batches(self.model.spec, setup, STEPS)

        def logits(backend: Backend) -> torch.Tensor:
            return torch.cat([backend.forward(batch, None).cpu() for batch in batches])

        ours, theirs = logits(self.backend), logits(TorchBackend(self.network, setup))
        exact = logits(TorchBackend(self.network, replace(setup, dtype="float32")))
        return {
            "triton_to_torch": relative_error(ours, theirs),
            "triton_to_float32": relative_error(ours, exact),
            "torch_to_float32": relative_error(theirs, exact),
        }

    def products(self) -> dict[int, dict[str, float]]:
        return products.measure(self.network, self.backend)
