"""How long a request takes on an idle server, fitted from a few probes. Budgets are set as multiples of it."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass

import numpy as np

from tierserve.bench.workload import Call


def _terms(prompt: int, output: int) -> tuple[float, ...]:
    """A fixed cost, the prompt's weights and attention, and the later tokens' weights and attention."""
    steps = output - 1
    return 1.0, prompt, prompt * prompt, steps, steps * (prompt + output / 2)


@dataclass(frozen=True)
class IdleLatency:
    """Called with the lengths of a prompt and its output, it gives seconds."""

    costs: tuple[float, ...]

    def __call__(self, prompt: int, output: int) -> float:
        return sum(cost * term for cost, term in zip(self.costs, _terms(prompt, output), strict=True))

    @classmethod
    def fit(cls, probes: Iterable[tuple[int, int, float]]) -> "IdleLatency":
        """Minimises the relative error over (prompt length, output length, seconds), with no cost below zero."""
        rows = np.array([np.divide(_terms(prompt, output), seconds) for prompt, output, seconds in probes])
        scale = np.maximum(rows.max(axis=0), 1e-12)
        used = np.ones(len(scale), dtype=bool)
        while True:
            costs = np.linalg.lstsq(rows / scale * used, np.ones(len(rows)), rcond=None)[0] * used
            if costs.min() >= 0:
                return cls(tuple((costs / scale).tolist()))
            used[costs.argmin()] = False


def probe_sizes(calls: Sequence[Call]) -> list[tuple[int, int]]:
    """At most six (prompt length, output length) that span the calls, none needing more context than they do."""
    short, middle, long = np.percentile([call.prompt_length for call in calls], [5, 50, 95], method="lower").tolist()
    usual, wordy = np.percentile([call.output for call in calls], [50, 90], method="lower").tolist()
    context = max(call.prompt_length + call.output for call in calls)
    sizes = [(short, 1), (middle, 1), (long, 1), (short, usual), (middle, wordy), (long, usual)]
    return sorted({(prompt, min(output, context - prompt)) for prompt, output in sizes})
