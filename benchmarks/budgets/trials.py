"""The trials, written against any way of replaying a workload.

Series that are compared run one after the other: near a server's limit, a drift in its speed outweighs the policy.
"""

from collections.abc import Sequence
from pathlib import Path
from statistics import fmean, median

from benchmarks.budgets import workloads
from benchmarks.budgets.points import Points, highest_rate
from benchmarks.budgets.replayer import Replay, budget
from tierserve.bench.idle import IdleLatency, probe_sizes
from tierserve.bench.result import Result
from tierserve.bench.summary import Run
from tierserve.bench.workload import Call, at_rate, lasting, with_budgets, with_fields

ROUTED, RELEASE, PINNED_MAX, PINNED_LOW, REJECT = "routed", "release", "pinned max", "pinned low", "reject"
FIELDS: dict[str, dict[str, str]] = {
    ROUTED: {},
    RELEASE: {},
    PINNED_MAX: {"tier": "max"},
    PINNED_LOW: {"tier": "low"},
    REJECT: {"on_budget_miss": "reject"},
}
GOAL = 0.95
RATE_STEP = 1.4
LEAST_BUDGETS = 12  # mean budgets that a steady point lasts, or a queue that grows would have no time to show
CALM, BETWEEN_BURSTS = 0.1, 0.4  # requests for each mean idle latency at max


def idle_latency(replay: Replay, calls: Sequence[Call], repeats: int = 3) -> IdleLatency:
    def alone(prompt: int, output: int) -> float:
        [result] = replay([Call(0, prompt, output, FIELDS[PINNED_MAX])])
        if result.status != "ok":
            raise RuntimeError(f"A probe of the idle latency failed: {result.error}")
        return result.latency

    sizes = probe_sizes(calls)
    # Sizes take turns, so that a slow spell does not fall on one of them.
    rounds = [[alone(*size) for size in sizes] for _ in range(repeats)]
    return IdleLatency.fit((*size, median(times)) for size, *times in zip(sizes, *rounds, strict=True))


def rounded(rate: float) -> float:
    return float(f"{rate:.3g}")


class Trials:
    def __init__(
        self,
        replay: Replay,
        calls: Sequence[Call],
        tiers: Sequence[str],
        path: Path,
        about: dict[str, object],
        release: Replay | None = None,
    ) -> None:
        self.replay, self.release, self.tiers = replay, release, tiers
        self.points = Points(path, {**about, "tiers": list(tiers)})
        self.idle = self.points.idle_latency(lambda: idle_latency(replay, calls))
        self.calls = with_budgets(calls, self.idle, workloads.BUDGET_MULTIPLE)
        self.typical = self.points.note("mean_budget_s", lambda: fmean(map(budget, self.calls)))
        self.compared = [RELEASE, ROUTED, PINNED_LOW] if release else [ROUTED, PINNED_LOW]

    @property
    def runs(self) -> list[Run]:
        return self.points.runs

    def rate(self, load: float) -> float:
        """The rate of `load` requests for each mean idle latency at max."""
        return rounded(load * workloads.BUDGET_MULTIPLE / self.typical)

    def point(self, series: str, trial: str, rate: float, calls: Sequence[Call]) -> Run:
        replay = self.release if self.release and series == RELEASE else self.replay
        label = f"{series}, {trial}" if trial else series
        return self.points.measure(label, rate, lambda: replay(with_fields(calls, **FIELDS[series])), self.tiers)

    def steady(self, series: str, rate: float) -> Run:
        return self.point(series, "", rate, lasting(at_rate(self.calls, rate), LEAST_BUDGETS * self.typical))

    def highest_rate(self, series: str, start: float) -> float:
        """Searches for it, on a machine that is too little known for a grid of rates."""
        rate = start
        for _ in range(12):
            self.steady(series, rounded(rate))
            found = highest_rate(self.points.kept(series), GOAL)
            if found.least == found.most:
                return found.least
            rate = found.least * RATE_STEP if found.least else found.most / RATE_STEP
        raise RuntimeError(f"{series} never crossed {GOAL:.0%}: give a better first rate.")

    def bursts(self, size: int, count: int) -> None:
        rate = self.rate(BETWEEN_BURSTS)
        calls = workloads.bursty(at_rate(self.calls[:count], rate), size)
        for series in (*self.compared, PINNED_MAX):
            self.point(series, f"bursts of {size}", rate, calls)

    def changes(self, size: int) -> None:
        self.point(ROUTED, "through a burst", size, workloads.through_a_burst(self.calls, self.idle, size))

    def calm(self, count: int) -> None:
        rate = self.rate(CALM)
        self.point(ROUTED, "calm", rate, workloads.at_random_times(self.calls[:count], rate))

    def pausing(self, count: int) -> None:
        calls = workloads.pausing(self.idle, count)
        self.point(ROUTED, "pausing", rounded(1 / calls[1].arrival), calls)

    def needed(self) -> None:
        """Each size is refused for a budget of a microsecond, and sent again with the budget that it was told."""

        def again(prompt: int, output: int) -> Result:
            call = Call(0, prompt, output, FIELDS[REJECT])
            [refusal] = self.replay([call.with_fields(latency_budget_ms=0.001)])
            if refusal.needed_ms is None:
                raise RuntimeError(f"A budget of a microsecond got no needed_ms. {refusal.error}")
            return self.replay([call.with_fields(latency_budget_ms=refusal.needed_ms)])[0]

        sizes = probe_sizes(self.calls)
        self.points.measure("needed_ms", 1, lambda: [again(*size) for size in sizes], self.tiers, "concurrency")

    def background(self, rate: float) -> None:
        """Background requests run at max, and come faster than the server could finish them alone."""
        calls = at_rate(self.calls, rate)
        self.point(ROUTED, "no background", rate, calls)
        self.point(ROUTED, "beside background", rate, workloads.beside_background(calls, self.rate(3)))

    def autocomplete(self, count: int, clients: int = 4, pause: float = 0.5) -> None:
        for series in (ROUTED, PINNED_MAX):
            self.point(series, "autocomplete", clients / pause, workloads.autocomplete(clients, pause, count))
