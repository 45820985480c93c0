"""Trains one run for each point of a grid, and compares their validation losses."""

import itertools
import multiprocessing
import re
import tomllib
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ProcessPoolExecutor
from dataclasses import asdict, dataclass, replace
from functools import partial
from importlib.util import find_spec
from multiprocessing.queues import SimpleQueue
from pathlib import Path
from statistics import fmean
from typing import Any

import torch

from tierserve_train import files
from tierserve_train.config import ConfigError
from tierserve_train.learning.learner import Diverged
from tierserve_train.learning.world import World
from tierserve_train.plots import panels
from tierserve_train.progress import say, table
from tierserve_train.recipes import Table, merge, nested, read_setting
from tierserve_train.runs.job import Job
from tierserve_train.runs.train import train


@dataclass(frozen=True)
class Point:
    recipe: str
    settings: dict[str, Any]

    @property
    def name(self) -> str:
        parts = [self.recipe, *(f"{key.rpartition('.')[2]}={value}" for key, value in self.settings.items())]
        return re.sub(r"[^\w.=,+-]", "", ",".join(parts))


@dataclass(frozen=True)
class Result:
    point: Point
    losses: dict[str, float]  # by tier; empty if the run diverged

    @property
    def mean(self) -> float:
        return fmean(self.losses.values()) if self.losses else float("inf")


def grid(axes: Sequence[str]) -> Iterator[tuple[dict[str, Any], Table]]:
    """Every combination of axes such as `optim.lr=0.001,0.002`: as flat settings, and as a table."""
    for combination in itertools.product(*map(_axis, axes)):
        settings = dict(combination)
        yield settings, merge(*(nested(key, value) for key, value in settings.items()))


def _axis(axis: str) -> list[tuple[str, Any]]:
    key, _, text = axis.partition("=")
    if not text:
        raise ConfigError(f"{axis!r} is not a grid: write KEY=A,B,..., such as optim.lr=0.001,0.002.")
    try:
        return [(key, value) for value in tomllib.loads(f"values = [{text}]")["values"]]
    except tomllib.TOMLDecodeError:
        return [(key, read_setting(f"value={word}")["value"]) for word in text.split(",")]


def sweep(jobs: Sequence[tuple[Point, Job]], out: Path, workers: int | None = None) -> list[Result]:
    """Each point is an ordinary run in a folder of its own, so a sweep resumes, and its grid can be widened.

    By default one point trains on each GPU at a time.
    """
    for _, job in jobs:
        job.spec()
    if len({point.name for point, _ in jobs}) < len(jobs):
        raise ConfigError("Two runs of the sweep have the same name: list each recipe and value once.")
    on_cpu = any(job.config.system.device == "cpu" for _, job in jobs)
    workers = min(len(jobs), workers or (1 if on_cpu else max(1, torch.cuda.device_count())))
    if workers == 1:
        results = [_train(point, job, out, 0) for point, job in jobs]
    else:
        results = in_slots([partial(_train, point, job, out) for point, job in jobs], workers)
    files.write_record(
        out / "sweep.json", {"results": [asdict(each.point) | {"losses": each.losses} for each in results]}
    )
    if results[0].point.settings and find_spec("matplotlib"):
        plot_sweep(results, out / "sweep.png")
    return results


def in_slots(tasks: Sequence[Callable[[int], Result]], workers: int) -> list[Result]:
    """Calls each task, in one of so many processes, with that process's number. So a process stays on one GPU."""
    context = multiprocessing.get_context("spawn")  # CUDA does not survive a fork
    slots, threads = context.SimpleQueue(), max(1, torch.get_num_threads() // workers)
    for slot in range(workers):
        slots.put(slot)
    with ProcessPoolExecutor(workers, context, initializer=_take_slot, initargs=(slots, threads)) as pool:
        return list(pool.map(_call_with_slot, tasks))


_slot = 0  # of this process


def _take_slot(slots: "SimpleQueue[int]", threads: int) -> None:
    global _slot
    _slot = slots.get()
    torch.set_num_threads(threads)


def _call_with_slot(task: Callable[[int], Result]) -> Result:
    return task(_slot)


def _train(point: Point, job: Job, out: Path, slot: int) -> Result:
    try:
        spec = train(job, out / point.name, World.alone(job.config.system, slot), quiet=True)
    except Diverged:
        say(f"{point.name}: diverged")
        return Result(point, {})
    result = Result(point, {tier.name: tier.loss for tier in spec.tiers if tier.loss is not None})
    say(f"{point.name}: {result.mean:.4f}")
    return result


def summary(results: Sequence[Result]) -> str:
    best = {}
    for result in sorted(results, key=lambda each: -each.mean):
        best[result.point.recipe] = result
    rows = [
        (
            result.point.recipe,
            *map(str, result.point.settings.values()),
            " ".join(f"{loss:.4f}" for loss in result.losses.values()) or "diverged",
            result.mean,
            "best" * (result is best[result.point.recipe] and bool(result.losses and result.point.settings)),
        )
        for result in results
    ]
    return table(("recipe", *results[0].point.settings, "loss of each tier", "mean", ""), rows)


def plot_sweep(results: Sequence[Result], path: Path) -> None:
    """The mean loss along the first axis, with a line for each recipe and setting of the other axes."""
    axis = next(iter(results[0].point.settings))
    lines: dict[str, list[Result]] = {}
    for result in results:
        others = {key: value for key, value in result.point.settings.items() if key != axis}
        lines.setdefault(replace(result.point, settings=others).name, []).append(result)
    with panels(path, 1) as (panel,):
        panel.set(xlabel=axis, ylabel="mean validation loss (nats)")
        for label, line in lines.items():
            x, y = [str(each.point.settings[axis]) for each in line], [each.mean for each in line]
            (drawn,) = panel.plot(x, y, marker=".", label=label)
            panel.plot(x[y.index(min(y))], min(y), marker="*", markersize=12, color=drawn.get_color())
