"""The timed loop. Release c414a4f runs it too, so it imports only what that has, and is handed the rest."""

import os
import random
import time
from collections.abc import Callable
from itertools import count
from typing import Any

os.environ["TRITON_INTERPRET"] = "1"  # before Triton is imported

import torch

from tierserve.backends.base import Setup
from tierserve.backends.triton.backend import TritonBackend
from tierserve.backends.triton.launch import Launch
from tierserve.engine.config import EngineConfig
from tierserve.model.config import parse_spec
from tierserve.model.describe import describe
from tierserve.model.model import Model
from tierserve.model.presets import PRESETS
from tierserve.model.synthetic import random_model

WARM_UP = 300
SHAPE = PRESETS["shell-375m-906m"] | {"n_layers": 1, "vocab_size": 1024}  # neither changes the host's work
CONFIG = EngineConfig(speculate="off", calibrate=False)


def idle_backend() -> tuple[Model, TritonBackend]:
    """Its launches and graphs do nothing."""

    def stub(launch: Launch) -> None:
        if (chosen := launch.arguments.get("chosen")) is not None:
            chosen.zero_()

    Launch.__call__ = stub  # type: ignore[method-assign, assignment]
    torch.set_num_threads(1)
    model = random_model(parse_spec(SHAPE))
    backend = TritonBackend(describe(model), Setup(torch.device("cpu"), "bfloat16", 1, 120_000, 8192, 256, 1024))
    backend.replays = dict.fromkeys(backend.replays, lambda: None)
    return model, backend


def milliseconds(
    engine: Any, step: Callable[[], Any], request: Callable[..., Any], budget: object, streams: int, steps: int
) -> float:
    """Requests of 128 tokens in and 64 to 192 out come and go. With no `budget`, they are pinned to random tiers."""
    rng, ids, top, running = random.Random(0), count(), len(parse_spec(SHAPE).tiers) - 1, 0
    engine.overlap = True
    for wanted in (WARM_UP, steps):
        taken, spent = 0, 0.0
        while taken < wanted:
            arrivals = []
            for _ in range(min(streams - running, 4)):
                prompt, tokens, tier = rng.choices(range(1024), k=128), rng.randint(64, 192), rng.randint(0, top)
                routing = {"min_tier": tier, "max_tier": tier}
                fields = {"min_tier": 0, "max_tier": top, "budget": budget} if budget else routing
                now = time.monotonic()
                arrivals.append(request(id=next(ids), prompt=prompt, max_tokens=tokens, arrival=now, **fields))
            began = time.thread_time()
            for arrival in arrivals:
                engine.submit([arrival])
            report = step()
            spent += time.thread_time() - began
            taken, running = taken + report.steps, running + len(arrivals) - len(report.endings)
    return 1000 * spent / taken
