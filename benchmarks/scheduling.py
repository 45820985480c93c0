"""What scheduling and routing cost a step with 256 requests running, all with budgets, as others come and go."""

import json
import random
import time
from collections import Counter

from benchmarks.budgets.drive import to_request
from benchmarks.budgets.simulator import Machine, Simulator
from tierserve.bench.workload import Call
from tierserve.engine.config import EngineConfig
from tierserve.engine.garbage_collection import freeze_heap
from tierserve.engine.sequence import Results
from tierserve.model.source import open_model

RUNNING, WARM_UP, STEPS = 256, 300, 1500
GPU = Machine(bytes_per_second=2e12, flops=5e14, overhead=5e-4, per_output=1e-6)


def main() -> None:
    model, rng = open_model("random:shell-375m-906m"), random.Random(0)
    simulator = Simulator(model, EngineConfig(), GPU, pages=200_000)
    scheduler, now, spent = simulator.scheduler, 1.0, Counter[str]()
    runs = 0
    freeze_heap()
    for step in range(WARM_UP + STEPS):
        if step == WARM_UP:
            spent.clear()
        requests = []
        for _ in range(min(RUNNING - len(scheduler.ledger.sequences), 4)):
            call = Call(0, 128, rng.randint(64, 192))
            call = call.with_fields(latency_budget_ms=call.output * rng.uniform(12, 24))
            requests.append(to_request(call, model.spec, call.prompt_ids(), now))
        clock = [time.thread_time_ns()]
        for request in requests:
            scheduler.submit([request], now)
        clock.append(time.thread_time_ns())
        plan = scheduler.plan(now)
        assert plan
        clock.append(time.thread_time_ns())
        now += (seconds := GPU.seconds(simulator.latency.shape, plan.work))
        simulator.latency.observe(plan.work, seconds, now)
        runs += len(plan.runs) * (step >= WARM_UP)
        scheduler.ledger.launched(plan, now)
        scheduler.ledger.record(plan, Results([1] * sum(plan.work.outputs), {}, {}, [], []), now)
        scheduler.ledger.take_report()
        clock.append(time.thread_time_ns())
        for part, began, ended in zip(("admit", "plan", "record"), clock, clock[1:], strict=False):
            spent[part] += ended - began
    print(
        json.dumps(
            {"runs_per_step": runs // STEPS} | {f"{part}_ms": round(ns / STEPS / 1e6, 3) for part, ns in spent.items()}
        )
    )


if __name__ == "__main__":
    main()
