"""The trials, written against any way of replaying a workload. Each point is saved, and never run twice."""

import math
import random
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from statistics import median

from tierserve.bench.idle import IdleLatency, probe_sizes
from tierserve.bench.result import Result
from tierserve.bench.store import load_runs, save_runs
from tierserve.bench.summary import Run, Summary, summarize, table
from tierserve.bench.workload import PLAIN_IDS, Call, at_rate, merge, with_budgets, with_bursts, with_fields

Replay = Callable[[Sequence[Call]], list[Result]]

ROUTED, PINNED_MAX, PINNED_LOW = "routed", "pinned max", "pinned low"
FIELDS: dict[str, dict[str, str]] = {ROUTED: {}, PINNED_MAX: {"tier": "max"}, PINNED_LOW: {"tier": "low"}}
BUDGET_MULTIPLE = 2
GOAL = 0.95
RATE_STEP = 1.4
BURST_FACTOR = 15


def idle_latency(replay: Replay, calls: Sequence[Call], repeats: int = 3) -> IdleLatency:
    def alone(prompt: int, output: int) -> float:
        return median(replay([Call(0, prompt, output, {"tier": "max"})])[0].latency for _ in range(repeats))

    return IdleLatency.fit([(*size, alone(*size)) for size in probe_sizes(calls)])


@dataclass
class Trials:
    replay: Replay
    calls: Sequence[Call]
    tiers: Sequence[str]
    path: Path
    about: dict[str, object]

    def __post_init__(self) -> None:
        self.runs = load_runs(self.path) if self.path.exists() else []
        self.calls = with_budgets(self.calls, idle_latency(self.replay, self.calls), BUDGET_MULTIPLE)
        self.typical = sum(call.fields["latency_budget_ms"] for call in self.calls) / len(self.calls) / 1000

    def point(self, label: str, rate: float, workload: Callable[[Sequence[Call]], Sequence[Call]]) -> Summary:
        rate = float(f"{rate:.3g}")
        for run in self.runs:
            if (run.label, run.load) == (label, rate):
                return run.summary
        results = self.replay(workload(at_rate(self.calls, rate)))
        foreground = [result for result in results if "priority" not in result.call.fields]
        self.runs.append(Run(label, rate, summarize(foreground, self.tiers)))
        save_runs(self.path, self.runs, self.about | {"mean_budget_s": self.typical})
        print(table(self.runs[-1:]), flush=True)
        return self.runs[-1].summary

    def kept(self, series: str, rate: float) -> float:
        return self.point(series, rate, lambda calls: with_fields(calls, **FIELDS[series])).kept or 0.0

    def highest_rate(self, series: str, start: float) -> float:
        """Steps the rate until the goal is bracketed, and interpolates between the two points."""
        rate, kept = start, self.kept(series, start)
        factor = RATE_STEP if kept >= GOAL else 1 / RATE_STEP
        for _ in range(12):
            beyond = self.kept(series, rate * factor)
            if (beyond >= GOAL) != (kept >= GOAL):
                return rate * math.pow(factor, (kept - GOAL) / (kept - beyond))
            rate, kept = rate * factor, beyond
        raise RuntimeError(f"{series} never crossed {GOAL:.0%}: give a better first rate.")

    def bursts(self, series: str, rate: float) -> float:
        """Three bursts, each half as long as the mean budget."""

        def workload(calls: Sequence[Call]) -> list[Call]:
            return with_fields(with_bursts(calls, BURST_FACTOR, self.typical / 2, count=3), **FIELDS[series])

        return self.point(f"{series}, bursts", rate, workload).kept or 0.0

    def rejecting(self, rate: float, repeats: int) -> Summary:
        """The trace over and over, so that the run lasts long enough for a steady state."""

        def workload(calls: Sequence[Call]) -> list[Call]:
            span = len(calls) / rate
            looped = [replace(call, arrival=call.arrival + lap * span) for lap in range(repeats) for call in calls]
            return with_fields(looped, on_budget_miss="reject")

        return self.point("routed, reject", rate, workload)

    def effect_of_background(self, rate: float, background_rate: float) -> float:
        """Background requests run at max and come faster than the server could finish them alone.

        The run without them comes just before, because near the server's limit a drift in its speed outweighs them.
        """

        def workload(calls: Sequence[Call]) -> list[Call]:
            end, rng = calls[-1].arrival, random.Random(0)
            times = [n / background_rate for n in range(int(end * background_rate))]
            sizes = rng.choices(calls, k=len(times))
            filler = [Call(t, c.prompt, c.output, {"priority": 1}, end - t) for t, c in zip(times, sizes, strict=True)]
            return merge(calls, filler)

        without = self.point("routed, no background", rate, list).kept or 0.0
        return (self.point("routed, beside background", rate, workload).kept or 0.0) - without

    def autocomplete(self, series: str, clients: int, pause: float = 0.5, count: int = 300) -> Summary:
        """Each client's prompt grows by a few tokens a request. Half of the requests are dropped early."""
        rng, calls = random.Random(0), []
        for _ in range(clients):
            text, now = random.choices(PLAIN_IDS, k=48), rng.uniform(0, pause)
            for _ in range(count // clients):
                text = text + rng.choices(PLAIN_IDS, k=rng.randint(1, 4))
                abandon = rng.uniform(0.02, 0.15) if rng.random() < 0.5 else None
                calls.append(Call(now, text, 8, {"latency_budget_ms": 300, **FIELDS[series]}, abandon))
                now += pause * rng.uniform(0.5, 1.5)
        return self.point(f"{series}, autocomplete", clients / pause, lambda _: merge(calls))
