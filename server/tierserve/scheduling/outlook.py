"""When each of a set of jobs can finish, at given tiers. Vectorised, since it runs for every decision."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from tierserve.scheduling.job import Job
from tierserve.scheduling.latency import LatencyModel, Vector

Indices = NDArray[np.intp]
FOREVER = 1e9  # stands for no deadline, where infinity would breed NaN


class Times(NamedTuple):
    """Seconds from now."""

    first: Vector  # to the next token
    last: Vector
    step: Vector  # between its tokens, on average
    allowed: Vector  # by its tightest budget
    strain: Vector  # the time needed, stretched, over the time allowed


class Outlook:
    """A snapshot of some jobs. All decode together, and prompts are read in the order that they fall due."""

    def __init__(self, jobs: Sequence[Job], latency: LatencyModel, now: float, lengths: Sequence[int] = ()) -> None:
        """Each job runs to its horizon, or to its entry in `lengths`."""
        self.latency = latency
        self._kv_values = np.array(latency.shape.kv_values, float)
        self._one_hot = np.eye(latency.tier_count)
        table = np.array([_columns(job) for job in jobs], float).T
        self.tiers, self.floors = table[:2].astype(np.intp)
        context, computed, horizon, self._share, running, generated, per_token = table[2:9]
        steps = np.maximum((np.array(lengths) if lengths else horizon) - generated, 1)
        paced = np.where(generated, FOREVER, steps * per_token)  # after the first token, it is part of `due`
        self._columns = np.vstack([context, computed, steps, np.clip([*table[9:] - now, paced], 1e-6, FOREVER)])
        self._waiting = running == 0
        self._cached = np.zeros((len(jobs), latency.tier_count))
        for index in self._waiting.nonzero()[0]:
            self._cached[index] = jobs[index].cached
        self._known: dict[bytes, Times] = {}

    def times(self, chosen: Indices, tiers: Indices, stretch: float = 1.0) -> Times:
        """Forecasts the chosen jobs alone. `stretch` allows for the work that will arrive meanwhile."""
        key = chosen.tobytes() + tiers.tobytes()
        if (times := self._known.get(key)) is None:
            times = self._known[key] = self._forecast(chosen, tiers)
        return times._replace(strain=times.strain * stretch)

    def _forecast(self, chosen: Indices, tiers: Indices) -> Times:
        context, computed, steps, first_due, due, paced = self._columns[:, chosen]
        values, rows = self._kv_values[tiers], self._one_hot[tiers]

        # The batch shrinks as each answer ends, so sum its steps stretch by stretch.
        longest_first = (-steps).argsort()
        kv = (values * (context + steps / 2))[longest_first].cumsum()
        step = self.latency.decode_seconds(rows[longest_first].cumsum(0), kv)
        stretches = steps[longest_first]
        stretches[:-1] -= stretches[1:].copy()
        decoding = np.empty(len(chosen))
        decoding[longest_first] = (step * stretches)[::-1].cumsum()[::-1]

        done = np.maximum(computed, self._cached[chosen, tiers])
        unread = np.maximum(context - done - 1, 0)  # the last token counts as a decoding step
        first, last = np.full(len(chosen), step[-1]), decoding
        if len(prompts := unread.nonzero()[0]):
            read_by = np.minimum(first_due, due - decoding)[prompts]
            order = read_by.argsort(kind="stable")
            prompts, read_by = prompts[order], read_by[order]
            pairs = (values * unread * (done + unread / 2))[prompts].cumsum()
            reading = self.latency.prefill_seconds((rows[prompts] * unread[prompts, None]).cumsum(0), pairs)
            # A prompt also waits for the steps of the answers that must be over before it is due.
            waits = reading + (decoding * (due <= read_by[:, None])).max(1)
            delays = np.concatenate([[0], reading])[read_by.searchsorted(due)]
            delays[prompts] = np.maximum(delays[prompts], waits)
            first[prompts] += waits
            last = decoding + delays

        queued = self._queueing(chosen, last, due)
        first, last = first + queued, last + queued
        allowed = np.array([due, first_due, paced])
        strains = np.array([last, first, decoding]) / allowed
        tightest = strains.argmax(0), np.arange(len(chosen))
        return Times(first, last, decoding / steps, allowed[tightest], strains[tightest])

    def _queueing(self, chosen: Indices, last: Vector, due: Vector) -> Vector | float:
        """A waiting job starts once enough others have finished to make room."""
        share, waiting = self._share[chosen], self._waiting[chosen]
        if share.sum() <= 1 or not waiting.any():
            return 0.0
        line = np.lexsort((due, waiting))
        excess = np.empty(len(chosen))
        excess[line] = share[line].cumsum() - 1
        inside = np.flatnonzero((excess <= 0) | ~waiting | (np.arange(len(chosen)) == line[0]))
        inside = inside[np.argsort(last[inside])]
        freed = share[inside].cumsum()
        turns = np.maximum(excess / freed[-1], 1)
        return np.where(waiting & (excess > 0), np.interp(excess, freed, last[inside]) * turns, 0.0)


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
