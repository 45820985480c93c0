"""What the engine's Python costs a step on an H100's timeline, as requests with budgets come and go."""

import argparse
import json
import random
import time
from collections import Counter
from collections.abc import Callable
from dataclasses import replace
from typing import Any

from benchmarks.budgets.drive import to_request
from benchmarks.budgets.simulator import MACHINES, Simulator
from tierserve.bench.workload import Call
from tierserve.engine.config import EngineConfig
from tierserve.engine.garbage_collection import freeze_heap
from tierserve.model.ladder import Ladder, Rung
from tierserve.model.source import open_model

WARM_UP, STEPS = 300, 1500
MACHINE = replace(MACHINES["h100"], bytes_per_second=2e12, noise=0, drift=0, overlaps=False, max_rows=512)
SCHEDULING = ("admit", "plan", "record")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--running", type=int, default=256)
    running, rng, spent = parser.parse_args().running, random.Random(0), Counter[str]()
    engine = Simulator(Ladder.of([Rung(open_model("random:shell-375m-906m"))]), EngineConfig(), MACHINE, frames=200_000)
    scheduler, backend = engine.scheduler, engine.backends.rungs[0]

    def time_as(part: str, owner: object, method: str) -> None:
        untimed: Callable[..., Any] = getattr(owner, method)

        def timed(*arguments: Any) -> Any:
            began = time.thread_time()
            result = untimed(*arguments)
            spent[part] += time.thread_time() - began
            return result

        setattr(owner, method, timed)

    time_as("admit", scheduler, "submit")
    time_as("plan", scheduler, "plan")
    for owner, method in ((scheduler.outputs, "launched"), (scheduler.outputs, "record"), (engine.costs, "observe")):
        time_as("record", owner, method)
    time_as("step", engine, "step")
    time_as("device", backend, "forward")
    time_as("device", backend, "sample")
    freeze_heap()
    tokens = 0
    for step in range(WARM_UP + STEPS):
        if step == WARM_UP:
            spent.clear()
            tokens = 0
        for _ in range(min(running - len(scheduler.outputs.sequences), 4)):
            call = Call(0, 128, rng.randint(64, 192))
            call = call.with_fields(latency_budget_ms=call.output * rng.uniform(12, 24))
            engine.submit([to_request(call, engine.lineup, call.prompt_ids(), engine.now)])
        tokens += len(engine.step().tokens)
    spent["scheduling"] = sum(spent[part] for part in SCHEDULING)
    spent["batch"] = spent.pop("step") - spent.pop("device") - spent["plan"] - spent["record"]
    figures = {f"{part}_ms": round(1000 * seconds / STEPS, 3) for part, seconds in spent.items()}
    print(json.dumps({"tokens_per_step": round(tokens / STEPS)} | figures))


if __name__ == "__main__":
    main()
