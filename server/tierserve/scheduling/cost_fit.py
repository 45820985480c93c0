"""How long one model's steps take: fitted at start-up, and corrected by real steps after it.

A matrix costs its size times a convex function of the rows that use it. The function is flat while reading its bytes
is the limit, and steep once arithmetic is. That function and the other terms are fitted by least squares.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import accumulate
from math import exp

import numpy as np

from tierserve.scheduling.table import Floats

KNEES = (0, 3, 6, 12, 48, 192)  # row counts at which a matrix's cost may turn upwards
FIT_MEMORY = 1000  # steps
CALIBRATION_WEIGHT = 3.0  # in steps
PRIOR_WEIGHT = 1e-3  # just enough to settle the terms that no step has exercised
LEAST_FACTOR = 1e-6  # no work is free, or tiers could tie and rounding would choose among them

# Seconds on a small CPU for a step, a run, an output, a row, a stall, a KV value read, and one attended to by a row.
PLAIN_UNITS = (2e-4, 2e-5, 2e-5, 1e-6, 2e-5, 1e-10, 1e-11)
BYTE_UNIT, ARITHMETIC_UNIT = 3.5e-11, 1e-12  # seconds to read a byte of weights, and for one weight and one row


@dataclass(frozen=True)
class Footprint:
    """What a model's steps read and compute. A part is (the model's tiers that use it, its weights)."""

    trunk: tuple[tuple[range, int], ...]
    readout: tuple[tuple[range, int], ...]
    kv_values: tuple[int, ...]  # per token, by tier
    weight_bytes: float  # of one weight


@dataclass(slots=True)
class Work:
    """One step, summed up."""

    rung: int
    rows: list[int]  # by the rung's own tiers
    outputs: list[int]
    runs: int = 0
    kv_read: float = 0.0  # values
    kv_pairs: float = 0.0  # values times the rows that attend to them
    stalled: bool = False  # the device had to wait for the host before it


Sample = tuple[Work, float]  # and its seconds


class CostFit:
    def __init__(self, footprint: Footprint, max_rows: int) -> None:
        self.footprint, self._levels = footprint, len(footprint.kv_values)
        # The fit finds factors on these units, so all of its unknowns are near 1.
        self._units = np.array([*PLAIN_UNITS, BYTE_UNIT * footprint.weight_bytes, *[ARITHMETIC_UNIT] * len(KNEES)])
        rows = np.arange(2 * max(max_rows, KNEES[-1]) + 1)
        self._basis = np.stack([rows > 0, *(np.maximum(rows - knee, 0) for knee in KNEES)], 1).astype(float)
        terms = len(self._units)
        prior = np.array([1.0] * (terms - 2) + [0.0] * 2)  # a slow model is not timed at the last two knees
        self._anchor = PRIOR_WEIGHT * np.column_stack([np.eye(terms), prior])
        self._recent = np.zeros_like(self._anchor)
        # As slices of a step's rows by tier, followed by its outputs by tier.
        self._parts = [(tiers.start, tiers.stop, weights) for tiers, weights in footprint.trunk]
        self._parts += [(self._levels + t.start, self._levels + t.stop, weights) for t, weights in footprint.readout]
        self._adopt(prior)

    def seconds(self, work: Work) -> float:
        below = list(accumulate(work.rows + work.outputs, initial=0))
        rows = below[self._levels]
        total = self.per_step + self.per_run * work.runs + self.per_stall * work.stalled
        total += self.per_row * rows + self.per_output * (below[-1] - rows)
        total += self.per_read * work.kv_read + self.per_pair * work.kv_pairs
        curve, last = self.curve, len(self.curve) - 1
        for start, stop, weights in self._parts:
            rows = below[stop] - below[start]
            total += weights * (curve[rows] if rows <= last else curve[last] * rows / last)
        return total

    def calibrate(self, samples: Sequence[Sample]) -> None:
        self._units *= np.median([seconds / self.seconds(work) for work, seconds in samples])  # they are a small CPU's
        self._anchor += CALIBRATION_WEIGHT * self._equations(samples, [seconds for _, seconds in samples])
        self._adopt(_non_negative_fit(self._anchor))

    def refit(self, samples: Sequence[Sample]) -> None:
        # Errors are relative to the forecast. Relative to the noisy times themselves, the short ones would weigh more.
        equations = self._equations(samples, [self.seconds(work) for work, _ in samples])
        self._recent = self._recent * exp(-len(samples) / FIT_MEMORY) + equations
        self._adopt(_non_negative_fit(self._anchor + self._recent))

    def _equations(self, samples: Sequence[Sample], scales: Sequence[float]) -> Floats:
        """The normal equations [XᵀX | Xᵀy] for the least error, with each sample's in units of its scale."""
        works, seconds = zip(*samples, strict=True)
        below = np.array([[0, *work.rows, *work.outputs] for work in works]).cumsum(1)
        starts, stops, weights = np.array(self._parts).T
        counts = np.minimum(below[:, stops] - below[:, starts], len(self._basis) - 1)
        plain = [(1, w.runs, sum(w.outputs), sum(w.rows), w.stalled, w.kv_read, w.kv_pairs) for w in works]
        terms = np.hstack([plain, weights @ self._basis[counts]]) * self._units / np.array(scales)[:, None]
        return np.column_stack([terms.T @ terms, terms.T @ np.divide(seconds, scales)])

    def _adopt(self, factors: Floats) -> None:
        costs: list[float] = (np.maximum(factors, LEAST_FACTOR) * self._units).tolist()
        self.per_step, self.per_run, self.per_output, self.per_row, self.per_stall = costs[:5]
        self.per_read, self.per_pair = costs[5:7]
        self.curve: list[float] = (self._basis @ costs[7:]).tolist()  # seconds for one weight, by rows


def _non_negative_fit(equations: Floats) -> Floats:
    """Solves, drops the most negative term, and repeats: more work can never make a step shorter."""
    factors, kept = np.zeros(len(equations)), list(range(len(equations)))
    while (solved := np.linalg.solve(equations[np.ix_(kept, kept)], equations[kept, -1])).min() < 0:
        del kept[solved.argmin()]
    factors[kept] = solved
    return factors
