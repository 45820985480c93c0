"""When each of a set of jobs can finish, at given tiers. Vectorised, since it runs for every decision."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from tierserve.routing.job import Job
from tierserve.routing.latency import LatencyModel, Vector

Indices = NDArray[np.intp]
FOREVER = 1e9  # stands for no deadline, where infinity would breed NaN


class Times(NamedTuple):
    """Seconds from now."""

    first: Vector  # to the next token
    last: Vector
    step: Vector  # between its tokens, on average
    allowed: Vector  # by its tightest budget
    strain: Vector  # the time needed over the time allowed


class Outlook:
    """A snapshot of some jobs. All decode together, and prompts are read in the order that they fall due."""

    def __init__(self, jobs: Sequence[Job], latency: LatencyModel, now: float, horizons: Sequence[int] = ()) -> None:
        self.latency = latency
        self._kv_values = np.array(latency.shape.kv_values, float)
        self._one_hot = np.eye(latency.tier_count)
        columns = np.array([_columns(job) for job in jobs], float).T
        self.tiers, self.floors = columns[:2].astype(np.intp)
        self._context, self._computed, horizon, self._share, running, generated, self._per_token = columns[2:9]
        self._first_due, self._due = np.clip(columns[9:] - now, 1e-6, FOREVER)
        self._steps = np.maximum((np.array(horizons) if horizons else horizon) - generated, 1)
        self._waiting, self._started = running == 0, generated > 0
        self._cached = np.zeros((len(jobs), latency.tier_count))
        for index in np.flatnonzero(self._waiting):
            self._cached[index] = jobs[index].cached

    def times(self, chosen: Indices, tiers: Indices, stretch: float = 1.0) -> Times:
        """Forecasts the chosen jobs alone. `stretch` allows for the work that will arrive meanwhile."""
        steps, context, due = self._steps[chosen], self._context[chosen], self._due[chosen]
        values, rows = self._kv_values[tiers], self._one_hot[tiers]

        longest_first = np.argsort(-steps)
        kv = (values * (context + steps / 2))[longest_first].cumsum()
        step = self.latency.decode_seconds(rows[longest_first].cumsum(0), kv)
        decoding = np.empty(len(chosen))
        decoding[longest_first] = (step * -np.diff(steps[longest_first], append=0))[::-1].cumsum()[::-1]

        done = np.maximum(self._computed[chosen], self._cached[chosen, tiers])
        unread = np.maximum(context - done - 1, 0)  # the last token is a decoding step
        first, last = np.full(len(chosen), step[-1]), decoding
        if unread.any():
            read_by = np.where(unread > 0, np.minimum(self._first_due[chosen], due - decoding), 2 * FOREVER)
            order = np.argsort(read_by, kind="stable")
            pairs = (values * unread * (done + unread / 2))[order].cumsum()
            reading = np.append(0, self.latency.prefill_seconds((rows * unread[:, None])[order].cumsum(0), pairs))
            # A prompt also waits for the steps of answers that must be over before it is due.
            by_due = np.argsort(due)
            decoded = np.append(0, np.maximum.accumulate(decoding[by_due]))
            waits = np.empty(len(chosen))
            waits[order] = reading[1:] + decoded[np.searchsorted(due[by_due], read_by[order])]
            first = first + waits * (unread > 0)
            urgent = reading[np.searchsorted(read_by[order], due)]
            last = decoding + np.where(unread > 0, np.maximum(waits, urgent), urgent)

        queued = self._queueing(chosen, last)
        first, last = (first + queued) * stretch, (last + queued) * stretch
        # Once the first token is out, the per-token budget is part of `due`.
        paced = np.where(self._started[chosen], FOREVER, np.minimum(steps * self._per_token[chosen], FOREVER))
        allowed = np.stack([due, self._first_due[chosen], paced])
        strains = np.stack([last, first, decoding * stretch]) / allowed
        tightest = strains.argmax(0), np.arange(len(chosen))
        return Times(first, last, decoding / steps, allowed[tightest], strains[tightest])

    def _queueing(self, chosen: Indices, last: Vector) -> Vector | float:
        """A waiting job starts once enough others have finished to make room."""
        share, waiting = self._share[chosen], self._waiting[chosen]
        if share.sum() <= 1 or not waiting.any():
            return 0.0
        line = np.lexsort((self._due[chosen], waiting))
        excess = np.empty(len(chosen))
        excess[line] = share[line].cumsum() - 1
        inside = np.flatnonzero((excess <= 0) | ~waiting | (np.arange(len(chosen)) == line[0]))
        inside = inside[np.argsort(last[inside])]
        freed = share[inside].cumsum()
        turns = np.maximum(excess / freed[-1], 1)
        return np.interp(excess, freed, last[inside]) * turns * (waiting & (excess > 0))


def _columns(job: Job) -> tuple[float, ...]:
    return (
        job.tier,
        job.floor,
        job.prompt_length + job.generated,
        job.computed,
        job.horizon,
        job.share,
        job.running,
        job.generated,
        job.budget.per_token,
        job.first_token_due,
        min(job.deadline, job.due(job.horizon)),
    )
