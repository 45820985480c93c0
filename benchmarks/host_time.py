"""What the host spends on a GPU step, from the plan to the report. It needs no card: launches do nothing."""

import argparse
import os
import random
import time
from dataclasses import replace
from itertools import count

os.environ["TRITON_INTERPRET"] = "1"  # before Triton is imported

import torch

from tierserve.backends.base import Backends, Setup, lone_layout
from tierserve.backends.triton.backend import TritonBackend
from tierserve.backends.triton.launch import Launch
from tierserve.engine.config import EngineConfig
from tierserve.engine.engine import Engine
from tierserve.engine.garbage_collection import freeze_heap
from tierserve.model.config import parse_spec
from tierserve.model.describe import describe
from tierserve.model.ladder import Ladder, Rung
from tierserve.model.presets import PRESETS
from tierserve.model.synthetic import random_model
from tierserve.scheduling.budget import Budget
from tierserve.scheduling.messages import Request

WARM_UP, STEPS = 300, 1500
SHAPE = PRESETS["shell-375m-906m"] | {"n_layers": 1, "vocab_size": 1024}  # neither changes the host's work


def stub(launch: Launch) -> None:
    if (chosen := launch.arguments.get("chosen")) is not None:
        chosen.zero_()


def milliseconds(streams: int, budgets: bool) -> float:
    """Requests of 128 tokens in and 64 to 192 out come and go, over all tiers."""
    model, rng, ids = random_model(parse_spec(SHAPE)), random.Random(0), count()
    setup = Setup(torch.device("cpu"), "bfloat16", 1, 120_000, 8192, 256, 1024)
    backend = TritonBackend(describe(model), setup)
    backend.replays = dict.fromkeys(backend.replays, lambda: None)
    backends = Backends([backend], lone_layout(model.spec, setup), lambda frames: None)
    engine = Engine(Ladder.of([Rung(model)]), EngineConfig(speculate="off", calibrate=False), backends)
    engine.overlap, top, running = True, len(model.spec.tiers) - 1, 0
    freeze_heap()
    for wanted in (WARM_UP, STEPS):
        steps, spent = 0, 0.0
        while steps < wanted:
            arrivals = []
            for _ in range(min(streams - running, 4)):
                prompt, tokens, tier = rng.choices(range(1024), k=128), rng.randint(64, 192), rng.randint(0, top)
                request = Request(
                    id=next(ids),
                    prompt=prompt,
                    max_tokens=tokens,
                    min_tier=tier,
                    max_tier=tier,
                    arrival=time.monotonic(),
                )
                arrivals.append(replace(request, min_tier=0, max_tier=top, budget=Budget(60)) if budgets else request)
            began = time.thread_time()
            for request in arrivals:
                engine.submit([request])
            report = engine.step(lambda: False)
            spent += time.thread_time() - began
            steps, running = steps + report.steps, running + len(arrivals) - len(report.endings)
    return 1000 * spent / steps


def main() -> None:
    argparse.ArgumentParser(description=__doc__).parse_args()
    Launch.__call__ = stub  # type: ignore[method-assign, assignment]
    torch.set_num_threads(1)
    print("| Streams | Pinned, ms a step | With budgets |\n| --- | --- | --- |")
    for streams in (1, 256):
        print(f"| {streams} | {milliseconds(streams, False):.3f} | {milliseconds(streams, True):.3f} |", flush=True)


if __name__ == "__main__":
    main()
