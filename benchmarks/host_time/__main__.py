"""What the host spends on a GPU step, from admission to the report. It needs no card: launches do nothing."""

import argparse
import gc
import json
import os
import subprocess
import sys
from collections.abc import Iterator
from itertools import product
from pathlib import Path

from benchmarks.figures import TIMES, Figure, table
from benchmarks.harness import machine
from benchmarks.host_time.loop import CONFIG, idle_backend, milliseconds
from tierserve.backends.base import Backends, single_model_layout
from tierserve.engine.engine import Engine
from tierserve.engine.garbage_collection import freeze_heap
from tierserve.model.ladder import Ladder, Rung
from tierserve.scheduling.budget import Budget
from tierserve.scheduling.messages import Request

STREAMS = {"One stream": 1, "256 streams": 256}
BUDGET_SECONDS = {"pinned": None, "with budgets": 60}


def ours(streams: int, seconds: float | None, steps: int) -> float:
    model, backend = idle_backend()
    backends = Backends([backend], single_model_layout(model.spec, backend.setup), lambda frames: None)
    engine = Engine(Ladder.of([Rung(model)]), CONFIG, backends)
    freeze_heap()
    budget = Budget(seconds) if seconds else None
    return milliseconds(engine, lambda: engine.step(lambda: False), Request, budget, streams, steps)


def released(checkout: Path, *case: float | None) -> float:
    # -S, or an editable install's import hook would find this checkout's package first.
    command = [sys.executable, "-S", "-m", "benchmarks.host_time.release", json.dumps(case)]
    path = os.pathsep.join([str(checkout / "server"), *sys.path])
    return float(subprocess.check_output(command, env=os.environ | {"PYTHONPATH": path}))


def measure(release: Path | None, steps: int) -> Iterator[Figure]:
    for (load, streams), (kind, seconds) in product(STREAMS.items(), BUDGET_SECONDS.items()):
        now = ours(streams, seconds, steps)
        if release:
            then = released(release, streams, seconds, steps)
            text = f"{now:.2f} ms, against the release's {then:.2f}: {now / then:.2f}×"
            yield Figure(f"{load}, {kind}", now / then, at_most=1 / 3, form=TIMES, text=text)
        else:
            yield Figure(f"{load}, {kind}", now, form="{:.2f} ms")


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.host_time", description=__doc__)
    parser.add_argument("--release", type=Path, help="a checkout of c414a4f to take turns with; it needs no build")
    parser.add_argument("--steps", type=int, default=1500, help="timed in each case")
    args = parser.parse_args()
    if args.release and not (args.release / "server/tierserve/routing").is_dir():
        parser.error(f"{args.release} is not a checkout of c414a4f. Make one with `git worktree add FOLDER c414a4f`.")
    print(f"{machine()}\n\n{table(measure(args.release, args.steps))}")
    gc.unfreeze()  # or Triton reports leaks at exit


if __name__ == "__main__":
    main()
