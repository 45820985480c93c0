"""What work costs at each tier right now: every rung's fit, times one factor that follows the machine's speed."""

from collections.abc import Sequence
from dataclasses import dataclass
from math import exp

import numpy as np

from tierserve.model.lineup import Lineup
from tierserve.scheduling.cost_fit import CostFit, Footprint, Sample, Work
from tierserve.scheduling.table import Floats, Ints

SPEED_MEMORY = 0.7  # seconds of steps over which the speed is averaged
TREND_MEMORY = 15.0  # the same, for the speed that the fits leave out; a short one would hide their own errors
# The fits take in a little of the trend. Else only their product is measured, and any bias drives them apart for ever.
TREND_KEPT = 0.8
IDLE_MEMORY = 5.0  # seconds without steps in which a slowdown is forgotten, or refusals would last for ever
INITIAL_SWING = 0.03  # until swings have been measured
REFIT_EVERY = 32  # steps of a rung...
REFIT_SECONDS = 0.2  # ...repeated until they have taken this long, since a refit takes a millisecond
OUTLIER = 4.0  # one stalled step counts as no more than this many times its forecast...
STALL = 0.05  # ...and this many seconds, which is longer than another process's time slice
USUAL_BATCH = 32  # a step's cost is taken to be linear from one stream up to this many


@dataclass(slots=True)
class _Ratio:
    """Real time over expected time, in the last `memory` seconds of steps."""

    memory: float
    value: float = 1.0

    def add(self, real: float, expected: float) -> None:
        weight = 1 - exp(-real / self.memory)
        self.value = 1 / ((1 - weight) / self.value + weight * expected / real)


class Prices:
    """The fits in the linear form that forecasts add up: seconds by tier, before the machine's slowdown.

    A step pays `own` for each tier in it, and `shared` for each tier at or below its widest. A decoding request adds
    `stream`, and `context` for each token that it has. A prompt row adds `row`, and `pair` for each that it attends to.
    """

    def __init__(self, lineup: Lineup, fits: Sequence[CostFit]) -> None:
        count = len(lineup.tiers)
        self.own, self.shared, self.stream, self.context, self.pair, self.row = np.zeros((6, count))
        self._saving = np.zeros((count, len(fits[0].curve) - 1))
        for tier in lineup.tiers:
            index, fit = tier.index, fits[tier.rung]
            footprint, curve = fit.footprint, np.array(fit.curve)
            rider = (curve[USUAL_BATCH] - curve[1]) / (USUAL_BATCH - 1)
            # A supernet is served alone, so a part that several tiers use always reaches the top one.
            for tiers, weights in ((range(len(footprint.kv_values)), 0), *footprint.trunk, *footprint.readout):
                if tier.level == tiers.start:
                    fixed = self.shared if len(tiers) > 1 else self.own
                    fixed[index] += weights * (curve[1] - rider) if weights else fit.per_step
            trunk, readout = (
                sum(weights for tiers, weights in parts if tier.level in tiers)
                for parts in (footprint.trunk, footprint.readout)
            )
            self.stream[index] = fit.per_run + fit.per_output + fit.per_row + (trunk + readout) * rider
            self.pair[index] = fit.per_pair * footprint.kv_values[tier.level]
            self.context[index] = fit.per_read * footprint.kv_values[tier.level] + self.pair[index]
            slope = (curve[-1] - curve[1]) / (len(curve) - 2)
            self.row[index] = fit.per_row + trunk * slope
            self._saving[index] = trunk * (slope * np.arange(len(curve) - 1) - (curve[1:] - curve[1]))
        self.stall = max(fit.per_stall for fit in fits)  # paid once, since the steps after the first overlap
        self.step = self.own + self.shared.cumsum()  # of a step with that tier alone in it

    def token(self, tiers: Ints, context: Ints | Floats) -> Floats:
        """What one stream adds to a step."""
        seconds: Floats = self.stream.take(tiers) + self.context.take(tiers) * context
        return seconds

    def reading(self, tiers: Ints, rows: Ints, context: Ints) -> Floats:
        """What it adds to a full step to read `rows` more tokens, up to `context`."""
        seconds: Floats = rows * (self.row.take(tiers) + self.pair.take(tiers) * (context - rows * 0.5))
        return seconds

    def saving(self, tiers: Ints, rows: Ints) -> Floats:
        """How much less that takes in a step of one stream, whose first rows are computed while it waits for memory."""
        longest = self._saving.shape[1]
        return self._saving.take(tiers * longest + np.minimum(rows, longest - 1))


class StepCosts:
    def __init__(self, lineup: Lineup, footprints: Sequence[Footprint], max_rows: int) -> None:
        self._lineup = lineup
        self.fits = [CostFit(footprint, max_rows) for footprint in footprints]
        self.prices = Prices(lineup, self.fits)
        self.swing = INITIAL_SWING  # how far the speed has lately been from its trend, as a share
        self._levels = np.array([tier.level for tier in lineup.tiers])
        self._kv_values = np.array([footprints[tier.rung].kv_values[tier.level] for tier in lineup.tiers], float)
        self._samples: list[list[Sample]] = [[] for _ in footprints]
        self._speed, self._trend, self._observed_at = _Ratio(SPEED_MEMORY), _Ratio(TREND_MEMORY), 0.0

    @property
    def slowdown(self) -> float:
        return self._speed.value

    def work(self, tiers: Ints, starts: Ints, lengths: Ints, outputs: Ints | None) -> Work:
        """A step of these runs, which are all of one rung. With no `outputs`, each is one row that samples."""
        rung = self._lineup.tiers[tiers[0]].rung
        levels, count, values = self._levels[tiers], len(self.fits[rung].footprint.kv_values), self._kv_values[tiers]
        ends = starts + lengths
        if outputs is None:
            rows, read = np.bincount(levels, minlength=count).tolist(), float(values @ ends)
            return Work(rung, rows, rows, len(tiers), read, read)
        rows, read_out = ([*map(int, np.bincount(levels, each, count).tolist())] for each in (lengths, outputs))
        pairs = float(values @ (lengths * (starts + ends + 1))) / 2
        return Work(rung, rows, read_out, len(tiers), float(values @ ends), pairs)

    def seconds(self, work: Work) -> float:
        return self.fits[work.rung].seconds(work) * self._speed.value

    def calibrate(self, samples: Sequence[Sample]) -> None:
        for rung, fit in enumerate(self.fits):
            fit.calibrate([sample for sample in samples if sample[0].rung == rung])
            self._samples[rung].clear()  # they were measured against the uncalibrated fit
        self._speed.value = self._trend.value = 1.0
        self.prices, self.swing = Prices(self._lineup, self.fits), INITIAL_SWING

    def observe(self, work: Work, seconds: float, now: float) -> None:
        expected = self.fits[work.rung].seconds(work)
        forecast = expected * self._speed.value
        seconds = min(max(seconds, forecast / OUTLIER), forecast * OUTLIER + STALL)
        self._speed.add(seconds, expected)
        self._trend.add(seconds, expected)
        self.swing += (abs(self._speed.value / self._trend.value - 1) - self.swing) * (1 - exp(-seconds / TREND_MEMORY))
        self._observed_at = now
        samples = self._samples[work.rung]
        samples.append((work, seconds / self._trend.value**TREND_KEPT))
        if len(samples) % REFIT_EVERY == 0 and sum(seconds for _, seconds in samples) > REFIT_SECONDS:
            self._refit(self.fits[work.rung], samples)

    def note_idle(self, now: float) -> None:
        """Notes that no step has run since the last one observed."""
        for ratio in (self._speed, self._trend):
            if ratio.value > 1:
                ratio.value = 1 + (ratio.value - 1) * exp((self._observed_at - now) / IDLE_MEMORY)
        self._observed_at = now

    def _refit(self, fit: CostFit, samples: list[Sample]) -> None:
        latest = [work for work, _ in samples[-REFIT_EVERY // 4 :]]
        before = sum(map(fit.seconds, latest))
        fit.refit(samples)
        samples.clear()
        self.prices = Prices(self._lineup, self.fits)
        self._speed.value *= before / sum(map(fit.seconds, latest))  # the fit now includes part of the slowdown
