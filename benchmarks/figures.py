"""A measurement beside its target, as every benchmark prints it."""

from collections.abc import Iterable, Sequence
from math import isnan
from typing import NamedTuple

TIMES, PERCENT = "{:.2f}×", "{:.1%}"


class Figure(NamedTuple):
    """A measurement, and the range that it must lie in, if it has a target. NaN stands for one that is not known."""

    name: str
    value: float
    at_least: float | None = None
    at_most: float | None = None
    form: str = ""  # how the value and the bounds are written; by default, to two places at most
    text: str = ""  # written in place of the value, where there is more to say

    @property
    def met(self) -> bool | None:
        if self.at_least is None and self.at_most is None:
            return None
        high_enough = self.at_least is None or self.value >= self.at_least
        return high_enough and (self.at_most is None or self.value <= self.at_most)

    @property
    def result(self) -> str:
        return self.text or ("not measured" if isnan(self.value) else self._written(self.value))

    @property
    def verdict(self) -> str:
        """The target and whether it is met, or nothing if there is none."""
        if self.met is None:
            return ""
        bounds = {"at least": self.at_least, "at most": self.at_most}
        target = ", ".join(f"{word} {self._written(bound)}" for word, bound in bounds.items() if bound is not None)
        return f"{target}: {'met' if self.met else 'unknown' if isnan(self.value) else '**missed**'}"

    def _written(self, number: float) -> str:
        return self.form.format(number) if self.form else f"{round(number, 2):,.10g}"


def table(figures: Iterable[Figure]) -> str:
    return markdown(("Measure", "Result", "Target"), ((each.name, each.result, each.verdict) for each in figures))


def markdown(head: Sequence[str], rows: Iterable[Sequence[str]]) -> str:
    return "\n".join(f"| {' | '.join(row)} |" for row in [head, ["---"] * len(head), *rows])
