"""Checks the simulator against a server, by replaying that server's saved points on it."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from statistics import geometric_mean

import numpy as np

from benchmarks.budgets.drive import drive
from benchmarks.budgets.points import Points, foreground
from benchmarks.budgets.report import above_low, at_max, refused
from benchmarks.budgets.simulator import MACHINES, Machine, Simulator
from benchmarks.budgets.trials import RELEASE
from benchmarks.figures import markdown
from tierserve.bench.idle import IdleLatency
from tierserve.bench.result import Result
from tierserve.bench.summary import Run, summarize
from tierserve.bench.workload import Call
from tierserve.engine.config import EngineConfig
from tierserve.model.ladder import Ladder

FIT_ROUNDS = 6
FIGURES: dict[str, Callable[[Run], float | None]] = {
    "Kept": lambda run: run.summary.kept,
    "Refused": lambda run: refused(run.results),
    "Above low": above_low,
    "At max": at_max,
}


def simulate(
    ladder: Ladder, machine: Machine, calls: Sequence[Call], config: EngineConfig | None = None
) -> list[Result]:
    return drive(Simulator(ladder, config=config or EngineConfig(), machine=machine, seed=0), calls)


def fit_machine(ladder: Ladder, idle: IdleLatency, prompt: int, output: int) -> Machine:
    """A long prompt's time sets the arithmetic, and the later tokens' time sets the memory's speed."""

    def slower(machine: Machine, *size: int) -> float:
        calls = [Call(10 * index * idle(*size), *size, {"tier": "max"}) for index in range(3)]
        results = simulate(ladder, machine, calls, EngineConfig(speculate="off"))
        return geometric_mean(result.latency for result in results) / idle(*size)

    machine = MACHINES["cpu"]
    for _ in range(FIT_ROUNDS):
        machine = replace(machine, flops=machine.flops * slower(machine, prompt, 1))
        machine = replace(machine, bytes_per_second=machine.bytes_per_second * slower(machine, 1, output))
    return machine


def compare(points: Points, ladder: Ladder) -> str:
    runs = [run for run in points.runs if run.unit == "rate" and not run.label.startswith(RELEASE)]
    sizes = [(result.call.prompt_length, result.call.output) for run in runs for result in run.results]
    prompt, output = np.percentile(sizes, 90, axis=0, method="lower").tolist()
    machine = fit_machine(ladder, IdleLatency(tuple(points.about["idle_latency"])), prompt, output)
    replay, rows = partial(simulate, ladder, machine), []
    for real in runs:
        results = replay([result.call for result in real.results])
        twin = replace(real, summary=summarize(foreground(results), points.about["tiers"]), results=results)
        cells = (" / ".join(f"{figure(run) or 0:.0%}" for run in (real, twin)) for figure in FIGURES.values())
        latencies = " / ".join(f"{1000 * (run.summary.latency_p50 or 0):.0f}" for run in (real, twin))
        rows.append([real.label, f"{real.load:g}", *cells, latencies])
    fitted = f"{machine.bytes_per_second / 1e9:.1f} GB/s and {machine.flops / 1e9:.0f} GFLOP/s"
    table = markdown(["Series", "Load", *FIGURES, "Median ms"], rows)
    return f"Each cell is the server's figure, then the simulator's, at {fitted}.\n\n{table}"
