"""What the trials share: their options, their figures, and ways to look at a server."""

import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from itertools import repeat
from operator import ge, le
from typing import NamedTuple

import numpy as np
import uvloop

from benchmarks.harness import Server, serve
from tierserve.bench.load import saturate
from tierserve.bench.result import Result
from tierserve.bench.wire import Target
from tierserve.bench.workload import Call

# The bundled supernet is so quick that the HTTP side is what strains. With this one it is the engine.
LARGE_MODEL = "random:shell-119m-285m"
TYPICAL_CALL = Call(0.0, prompt=64, output=32)


class Options(NamedTuple):
    model: str | None
    flags: Sequence[str] = ()
    scale: float = 1.0

    @contextmanager
    def serve(self, *flags: object, port: int | None = None) -> Iterator[Server]:
        """Afterwards it shows the first error that the server logged, if any."""
        with serve(*([self.model] if self.model else []), *flags, *self.flags, port=port) as server:
            try:
                yield server
            finally:
                if (start := (log := server.log.read_text()).find("Traceback")) >= 0:
                    print(log[start : start + 5000])


class Figure(NamedTuple):
    """A measurement, and the range that it must lie in, if it has a target."""

    name: str
    value: float
    at_least: float | None = None
    at_most: float | None = None

    @property
    def met(self) -> bool | None:
        checks = [compare(self.value, bound) for compare, bound in self._bounds()]
        return all(checks) if checks else None

    def __str__(self) -> str:
        verdict = {True: "ok", False: "MISSED", None: ""}[self.met]
        target = ", ".join(f"{'>=' if compare is ge else '<='} {bound:,}" for compare, bound in self._bounds())
        return f"  {self.name:<52}{round(self.value, 2):>12,.10g}  {verdict:<8}{target}".rstrip()

    def _bounds(self) -> list[tuple[Callable[[float, float], bool], float]]:
        return [(compare, bound) for compare, bound in ((ge, self.at_least), (le, self.at_most)) if bound is not None]


def total(metrics: Mapping[str, float], name: str, **labels: str) -> float:
    """Sums the series of one metric that have these labels."""
    wanted = [f'{label}="{value}"' for label, value in labels.items()]
    series = ((key.rstrip("}").partition("{"), value) for key, value in metrics.items())
    values = [
        value
        for (metric, _, pairs), value in series
        if metric == f"tierserve_{name}" and set(wanted) <= set(pairs.split(","))
    ]
    if not values:
        raise KeyError(f"The server has no series {name} with {labels}.")
    return sum(values)


def settle(server: Server, patience: float = 10.0) -> dict[str, float]:
    """The metrics once the server is idle, or as they stand if it never gets there."""
    deadline = time.monotonic() + patience
    while True:
        time.sleep(0.1)
        metrics = server.metrics()
        if not left_over(metrics) or time.monotonic() > deadline:
            return metrics


def left_over(metrics: Mapping[str, float]) -> float:
    return total(metrics, "requests_running") + total(metrics, "requests_waiting")


def idle_figures(metrics: Mapping[str, float]) -> list[Figure]:
    return [
        Figure("requests left in the engine", left_over(metrics), at_most=0),
        Figure("KV pages still held, %", 100 * total(metrics, "kv_cache_usage_ratio"), at_most=0),
    ]


def capacity(target: Target, tier: str, seconds: float) -> float:
    """Typical calls a second at one tier, with the batch kept full and no regard for latency."""
    results = uvloop.run(saturate(target, repeat(TYPICAL_CALL.with_fields(tier=tier)), 32, seconds=seconds))
    return len(results) / max(result.sent + result.latency for result in results)


def idle_latency(target: Target) -> float:
    """Of a typical call at the top tier."""
    results = uvloop.run(saturate(target, [TYPICAL_CALL] * 5, 1))
    return float(np.median([result.latency for result in results]))


def percent_kept(results: Sequence[Result]) -> float:
    return 100 * sum(bool(result.kept) for result in results) / max(len(results), 1)
