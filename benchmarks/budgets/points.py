"""A benchmark's points, saved as they are measured so that none is run twice, and what is read off them."""

import json
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from math import nan
from pathlib import Path
from typing import Any, Literal

from benchmarks.figures import PERCENT, Figure
from tierserve.bench.idle import IdleLatency
from tierserve.bench.result import Result
from tierserve.bench.store import load_runs, save_runs
from tierserve.bench.summary import Run, summarize, table

POINTS = "{:+.1f} points"
MOST_FAILED = 0.05  # beyond this share of errors, a point would measure a fault and not the server's speed


class Points:
    def __init__(self, path: Path, settings: Mapping[str, Any] | None = None) -> None:
        """Opens `path` if it is there. It must have been measured with the same `settings`."""
        self.path = path
        self.runs = load_runs(path) if path.exists() else []
        self.about: dict[str, Any] = json.loads(path.read_bytes())["about"] if path.exists() else {}
        for name, value in (settings or {}).items():
            if self.about.setdefault(name, value) != value:
                raise SystemExit(f"{path} has {name} = {self.about[name]}, not {value}. Give another --out.")

    def note(self, name: str, measure: Callable[[], Any]) -> Any:
        """A figure that is not a run."""
        if name not in self.about:
            self.about[name] = measure()
            save_runs(self.path, self.runs, self.about)
        return self.about[name]

    def idle_latency(self, measure: Callable[[], IdleLatency], name: str = "idle_latency") -> IdleLatency:
        """It is saved too, so that a resumed run has the same budgets."""
        return IdleLatency(tuple(self.note(name, lambda: measure().costs)))

    def measure(
        self,
        label: str,
        load: float,
        replay: Callable[[], Sequence[Result]],
        tiers: Sequence[str] = (),
        unit: Literal["rate", "concurrency"] = "rate",
    ) -> Run:
        if saved := self.series(label).get(load):
            return saved
        results = replay()
        errors = [result.error for result in results if result.status == "failed"]
        if len(errors) > MOST_FAILED * len(results):
            raise RuntimeError(f"{len(errors)} requests of '{label}' failed. The first: {errors[0]}")
        self.runs.append(Run(label, load, summarize(foreground(results), tiers), results, unit))
        save_runs(self.path, self.runs, self.about)
        print(table(self.runs[-1:]), flush=True)
        return self.runs[-1]

    def series(self, label: str) -> dict[float, Run]:
        """By load, lightest first."""
        return {run.load: run for run in sorted(self.runs, key=lambda run: run.load) if run.label == label}

    def kept(self, label: str) -> dict[float, float]:
        return {load: run.summary.kept or 0.0 for load, run in self.series(label).items()}


def foreground(results: Iterable[Result]) -> list[Result]:
    return [result for result in results if "priority" not in result.call.fields]


@dataclass(frozen=True)
class Range:
    """Where a figure lies. The ends are equal if it is known, and one is 0 or infinite if the grid missed it."""

    least: float
    most: float

    def __truediv__(self, other: "Range") -> "Range":
        return Range(self.least / other.most, self.most / other.least if other.least else float("inf"))

    def against(self, target: float | None) -> float:
        """The end that settles whether it reaches `target`, or NaN if neither does."""
        if target is None or self.least >= target:
            return self.least
        return self.most if self.most < target else nan

    def __str__(self) -> str:
        if self.least == self.most:
            return f"{self.least:.3g}"
        if self.least:
            return f"over {self.least:.3g}"
        return f"under {self.most:.3g}" if self.most < float("inf") else "unknown"


def highest_rate(kept: Mapping[float, float], goal: float) -> Range:
    """Where the share kept first falls below `goal`, interpolated in the logarithm of the rate."""
    last = 0.0
    for rate in sorted(kept):
        if kept[rate] < goal:
            if not last:
                return Range(0, rate)
            crossing = last * (rate / last) ** ((kept[last] - goal) / (kept[last] - kept[rate]))
            return Range(crossing, crossing)
        last = rate
    return Range(last, float("inf"))


def points_above(name: str, ours: Mapping[float, float], theirs: Mapping[float, float], at_least: float) -> Figure:
    """The difference of two shares at each load that both have. The lowest is held to the target."""
    gaps = differences(ours, theirs)
    return Figure(name, min(gaps.values(), default=nan), at_least, form=POINTS, text=by_load(gaps, "{:+.1f}"))


def differences(ours: Mapping[float, float], theirs: Mapping[float, float]) -> dict[float, float]:
    """In points, rounded so that a gap of just the target meets it."""
    return {load: round(100 * (ours[load] - theirs[load]), 6) for load in ours if load in theirs}


def by_load(values: Mapping[float, float], form: str = PERCENT) -> str:
    return ", ".join(f"{form.format(value)} at {load:g}/s" for load, value in values.items())
