"""How long a step takes: fitted at start-up, and corrected by every real step after it.

A matrix costs its size times a convex function of the rows that use it, flat while memory is the limit
and steep once arithmetic is. That function and the other terms are fitted slowly, by least squares. One
factor on top of them follows the machine's speed within a second.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import accumulate
from math import exp

import numpy as np
from numpy.typing import NDArray

Vector = NDArray[np.float64]

KNEES = (0, 4, 12, 48, 192)  # row counts at which a matrix's cost may turn upwards
SPEED_MEMORY = 0.7  # seconds of steps over which the speed is averaged
TREND_MEMORY = 15.0  # the same, for the speed that the fit leaves out; a short one would hide the fit's own errors
IDLE_MEMORY = 5.0  # seconds without steps in which a slowdown is forgotten, or refusals would last for ever
FIT_MEMORY = 1000  # steps
REFIT_EVERY = 50  # steps
OUTLIER = 4.0  # one stalled step counts as no more than this many times its forecast...
STALL = 0.05  # ...and this many seconds, which is longer than another process's time slice
CALIBRATION_WEIGHT = 3.0  # in steps
PRIOR_WEIGHT = 1e-3  # just enough to settle the terms that no step has exercised


@dataclass(frozen=True)
class Shape:
    """What a model's steps cost, in weights and values. A share is (tiers that use them, weights)."""

    trunk: tuple[tuple[range, int], ...]
    readout: tuple[tuple[range, int], ...]
    kv_values: tuple[int, ...]  # per token, by tier


@dataclass(slots=True)
class Work:
    """One step, summed up."""

    rows: list[int]  # by tier
    outputs: list[int]  # by tier
    runs: int = 0
    kv_read: float = 0.0  # values
    kv_pairs: float = 0.0  # values times the rows that attend to them
    stalled: bool = False  # the device had to wait for the host before it

    def copy(self) -> "Work":
        return Work(self.rows[:], self.outputs[:], self.runs, self.kv_read, self.kv_pairs, self.stalled)


@dataclass(slots=True)
class _Ratio:
    """Real time over expected time, in the last `memory` seconds of steps."""

    memory: float
    value: float = 1.0

    def add(self, real: float, expected: float) -> None:
        weight = 1 - exp(-real / self.memory)
        self.value = 1 / ((1 - weight) / self.value + weight * expected / real)


class LatencyModel:
    def __init__(self, shape: Shape, max_rows: int) -> None:
        self.shape, self.max_rows = shape, max_rows
        self.tier_count = len(shape.kv_values)
        self.slowdown = 1.0
        # Seconds per unit of each term on a small CPU. The fit finds factors on these, so all are near 1.
        self._units = np.array([2e-4, 2e-5, 2e-5, 1e-6, 2e-5, 1e-10, 1e-11, 7e-11, *[1e-12] * len(KNEES)])
        terms = len(self._units)
        rows = np.arange(2 * max(max_rows, KNEES[-1]) + 1)
        self._basis = np.stack([rows > 0, *(np.maximum(rows - knee, 0) for knee in KNEES)], 1).astype(float)
        self._anchor = PRIOR_WEIGHT * np.column_stack([np.eye(terms), np.ones(terms)])
        self._recent = np.zeros_like(self._anchor)
        self._samples: list[tuple[Work, float]] = []
        self._speed, self._trend, self._observed_at = _Ratio(SPEED_MEMORY), _Ratio(TREND_MEMORY), 0.0
        shares, count = shape.trunk + shape.readout, self.tier_count
        self._uses: Vector = np.array([[float(tier in tiers) for tiers, _ in shares] for tier in range(count)])
        self._weights: Vector = np.array([float(weights) for _, weights in shares])
        # As slices of a step's rows by tier, followed by its outputs by tier.
        self._shares = [(tiers.start, tiers.stop, weights) for tiers, weights in shape.trunk]
        self._shares += [(count + tiers.start, count + tiers.stop, weights) for tiers, weights in shape.readout]
        self._adopt(np.ones(terms))

    def work(self, *runs: tuple[int, int, int]) -> Work:
        """A step of (tier, start, length) runs that each sample one token."""
        work = Work([0] * self.tier_count, [0] * self.tier_count, len(runs))
        for tier, start, length in runs:
            work.rows[tier] += length
            work.outputs[tier] += 1
            work.kv_read += self.shape.kv_values[tier] * (start + length)
            work.kv_pairs += self.shape.kv_values[tier] * length * (start + (length + 1) / 2)
        return work

    def seconds(self, work: Work) -> float:
        below = list(accumulate(work.rows + work.outputs, initial=0))
        rows = below[self.tier_count]
        total = self._per_step + self._per_run * work.runs + self._per_stall * work.stalled
        total += self._per_row * rows + self._per_output * (below[-1] - rows)
        total += self._per_read * work.kv_read + self._per_pair * work.kv_pairs
        curve, last = self._curve, len(self._curve) - 1
        for start, stop, weights in self._shares:
            rows = below[stop] - below[start]
            total += weights * (curve[rows] if rows <= last else curve[last] * rows / last)
        return total * self.slowdown

    def single_step(self, tier: int, context: int = 0) -> float:
        """A step of one token."""
        reading = (self._per_read + self._per_pair) * self.shape.kv_values[tier] * context
        return self.slowdown * (self._single[tier] + reading)

    def prompt_token(self, tier: int, context: int) -> float:
        """What one more token of a prompt adds to a busy server's steps."""
        return self.slowdown * (self._prompt_token[tier] + self._per_pair * self.shape.kv_values[tier] * context)

    def answer_token(self, tier: int, context: int) -> float:
        """What one more stream adds to a step that it shares."""
        return self.single_step(tier, context) + self.slowdown * (self._answer_token[tier] - self._single[tier])

    def decode_seconds(self, rows: Vector, kv: Vector) -> Vector:
        """`seconds` for many steps at once, of `rows[step, tier]` one-token runs that read `kv[step]` values."""
        each = self._per_run + self._per_output + self._per_row
        total = self._per_step + each * rows.sum(1) + (self._per_read + self._per_pair) * kv
        seconds: Vector = total + self._on_curve(rows @ self._uses) @ self._weights
        return self.slowdown * seconds

    def prefill_seconds(self, rows: Vector, pairs: Vector) -> Vector:
        """What `rows[case, tier]` prompt tokens add to steps that already read their tier's weights."""
        trunk = len(self.shape.trunk)
        matrices = np.maximum(self._on_curve(rows @ self._uses[:, :trunk]) - self._curve[1], 0) @ self._weights[:trunk]
        seconds: Vector = matrices + self._per_row * rows.sum(1) + self._per_pair * pairs
        return self.slowdown * seconds

    def calibrate(self, samples: Sequence[tuple[Work, float]]) -> None:
        self._samples.clear()  # of steps that were judged by the units alone
        self._speed.value = self._trend.value = self.slowdown = 1.0
        typical = float(np.median([seconds / self.seconds(work) for work, seconds in samples]))
        self._units *= typical  # a GPU is a hundred times off the units
        self._anchor += CALIBRATION_WEIGHT * self._equations(samples)
        self._adopt(_non_negative_fit(self._anchor))

    def observe(self, work: Work, seconds: float, now: float) -> None:
        forecast = self.seconds(work)
        expected, seconds = forecast / self.slowdown, min(seconds, forecast * OUTLIER + STALL)
        self._speed.add(seconds, expected)
        self._trend.add(seconds, expected)
        self.slowdown, self._observed_at = self._speed.value, now
        self._samples.append((work, min(max(seconds, forecast / OUTLIER), forecast * OUTLIER) / self._trend.value))
        if len(self._samples) == REFIT_EVERY:
            self._refit()

    def rest(self, now: float) -> None:
        """Notes that no step has run since the last one observed."""
        for ratio in (self._speed, self._trend):
            if ratio.value > 1:
                ratio.value = 1 + (ratio.value - 1) * exp((self._observed_at - now) / IDLE_MEMORY)
        self.slowdown, self._observed_at = self._speed.value, now

    def _refit(self) -> None:
        latest = [work for work, _ in self._samples[-REFIT_EVERY // 5 :]]
        before = sum(map(self.seconds, latest))
        self._recent = self._recent * (1 - REFIT_EVERY / FIT_MEMORY) + self._equations(self._samples)
        self._samples.clear()
        self._adopt(_non_negative_fit(self._anchor + self._recent))
        # What the fit has taken over from the speed must not count twice.
        self.slowdown = self._speed.value = self._speed.value * before / sum(map(self.seconds, latest))

    def _on_curve(self, rows: Vector) -> Vector:
        last = len(self._curve) - 1
        return self._curve_array[np.minimum(rows, last).astype(np.intp)] * np.maximum(rows / last, 1)

    def _equations(self, samples: Sequence[tuple[Work, float]]) -> Vector:
        """The normal equations [XᵀX | Xᵀ1] for the least relative error."""
        works, seconds = zip(*samples, strict=True)
        trunk = len(self.shape.trunk)
        rows = np.array([work.rows for work in works]) @ self._uses[:, :trunk]
        outputs = np.array([work.outputs for work in works]) @ self._uses[:, trunk:]
        counts = np.minimum(np.hstack([rows, outputs]), len(self._basis) - 1).astype(np.intp)
        plain = [(1, w.runs, sum(w.outputs), sum(w.rows), w.stalled, w.kv_read, w.kv_pairs) for w in works]
        terms = np.hstack([plain, self._weights @ self._basis[counts]]) * self._units / np.array(seconds)[:, None]
        return np.column_stack([terms.T @ terms, terms.sum(0)])

    def _adopt(self, factors: Vector) -> None:
        costs: list[float] = (factors * self._units).tolist()
        self._per_step, self._per_run, self._per_output, self._per_row, self._per_stall = costs[:5]
        self._per_read, self._per_pair = costs[5:7]
        self._curve_array: Vector = self._basis @ costs[7:]
        self._curve: list[float] = self._curve_array.tolist()
        trunk, curve = len(self.shape.trunk), self._curve
        weights, stream = self._uses * self._weights, self._per_row + self._per_run + self._per_output
        self._single: list[float] = (self._per_step + stream + weights.sum(1) * curve[1]).tolist()
        self._answer_token: list[float] = (stream + weights.sum(1) * (curve[8] - curve[1]) / 7).tolist()
        per_weight = (curve[128] - curve[1]) / 127
        self._prompt_token: list[float] = (self._per_row + weights[:, :trunk].sum(1) * per_weight).tolist()


def _non_negative_fit(equations: Vector) -> Vector:
    """Solves, drops the most negative term, and repeats: more work can never make a step shorter."""
    factors, kept = np.zeros(len(equations)), list(range(len(equations)))
    while (solved := np.linalg.solve(equations[np.ix_(kept, kept)], equations[kept, -1])).min() < 0:
        del kept[solved.argmin()]
    factors[kept] = solved
    return factors
