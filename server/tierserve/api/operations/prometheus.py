"""Prometheus' text format, for series that are all known at start-up.

Gateways scrape twenty times a second, on the loop that streams tokens. So each line's name and labels
are written once, where prometheus-client would escape and sort them again for every scrape. A scrape takes
0.6 ms this way and 11.5 ms with that library, which is why we do not use it.
"""

from bisect import bisect_left
from collections.abc import Iterable, Mapping, Sequence
from itertools import accumulate

CONTENT_TYPE = "text/plain; version=0.0.4; charset=utf-8"
_ESCAPES = str.maketrans({"\\": r"\\", '"': r"\"", "\n": r"\n"})

Labels = Mapping[str, str]


def _prefix(name: str, labels: Labels) -> str:
    pairs = ",".join(f'{key}="{value.translate(_ESCAPES)}"' for key, value in sorted(labels.items()))
    return f"{name}{{{pairs}}} " if pairs else f"{name} "


class Value:
    """One series of a counter or a gauge."""

    def __init__(self, name: str, labels: Labels) -> None:
        self.value: float = 0
        self._prefix = _prefix(name, labels)

    def __str__(self) -> str:
        return f"{self._prefix}{self.value}"


class Histogram:
    def __init__(self, name: str, labels: Labels, bounds: Sequence[float]) -> None:
        self._bounds = bounds
        self._counts = [0] * (len(bounds) + 1)
        self._sum = 0.0
        self._prefixes = [
            *(_prefix(f"{name}_bucket", {**labels, "le": str(bound)}) for bound in [*map(float, bounds), "+Inf"]),
            _prefix(f"{name}_sum", labels),
            _prefix(f"{name}_count", labels),
        ]

    def observe(self, value: float) -> None:
        self._counts[bisect_left(self._bounds, value)] += 1
        self._sum += value

    def __str__(self) -> str:
        values = [*accumulate(self._counts), self._sum, sum(self._counts)]
        return "\n".join([f"{prefix}{value}" for prefix, value in zip(self._prefixes, values, strict=True)])


class Registry:
    """Each method declares a family, and gives its series in the order of `series`."""

    def __init__(self) -> None:
        self._lines: list[str | Value | Histogram] = []

    def counters(self, name: str, about: str, series: Iterable[Labels] = ({},)) -> list[Value]:
        return self._values("counter", name, about, series)

    def gauges(self, name: str, about: str, series: Iterable[Labels] = ({},)) -> list[Value]:
        return self._values("gauge", name, about, series)

    def histograms(self, name: str, about: str, series: Iterable[Labels], bounds: Sequence[float]) -> list[Histogram]:
        self._declare("histogram", name, about)
        self._lines += (histograms := [Histogram(name, labels, bounds) for labels in series])
        return histograms

    def render(self) -> str:
        return "\n".join(map(str, self._lines)) + "\n"

    def _values(self, kind: str, name: str, about: str, series: Iterable[Labels]) -> list[Value]:
        self._declare(kind, name, about)
        self._lines += (values := [Value(name, labels) for labels in series])
        return values

    def _declare(self, kind: str, name: str, about: str) -> None:
        self._lines.append(f"# HELP {name} {about}\n# TYPE {name} {kind}")
