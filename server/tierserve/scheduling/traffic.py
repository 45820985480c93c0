"""Statistics of recent requests, from which the load and the lengths of answers are estimated."""

from collections import deque
from math import inf

import numpy as np

from tierserve.scheduling.policy import Policy
from tierserve.scheduling.table import Columns, Floats, Ints

INITIAL_LENGTH = 256  # tokens, until answers have ended


class Traffic:
    def __init__(self, policy: Policy, tiers: int) -> None:
        self._policy, self._count = policy, 0
        self._times, self._spans = np.full(policy.memory, -inf), np.full(policy.memory, inf)
        self._work = np.zeros((policy.memory, tiers))
        self._lengths = deque([INITIAL_LENGTH], policy.memory)
        self.likely_length = INITIAL_LENGTH
        self.typical_span = inf  # of the recent budgets, in seconds

    def arrived(self, now: float, span: float, work: Floats | float) -> None:
        """Notes a request's budget, if it has a live one, and the seconds that it would take from others by tier."""
        index, self._count = self._count % len(self._times), self._count + 1
        self._times[index], self._spans[index], self._work[index] = now, span, work
        spans = np.sort(self._spans)
        self.typical_span = float(spans[spans.searchsorted(inf) // 2])

    def shortest_span(self, now: float) -> float:
        return float(self._spans.min(where=self._times > now - self._policy.patience, initial=inf))

    def load(self, now: float) -> Floats:
        """By tier, the share of the server that arrivals took over the span of the last typical budget."""
        window = min(self.typical_span, now - self._times.min() + 1e-6, self._policy.patience)
        load: Floats = (self._times > now - window) @ self._work / window
        return load

    def tokens_left(self, reqs: Columns) -> Ints:
        """What each request has yet to write. An answer past the likely length is taken to have a third to go."""
        most = reqs.limit - reqs.length
        if not np.count_nonzero(reqs.open_ended):
            return most
        written = reqs.length - reqs.prompt
        likely = np.maximum(self.likely_length - written, written // 2 + 1)
        return np.where(
            reqs.open_ended, np.minimum(most, np.where(reqs.planned_tokens, reqs.planned_tokens, likely)), most
        )

    def answered(self, tokens: int) -> None:
        self._lengths.append(tokens)
        self.likely_length = sorted(self._lengths)[round(self._policy.length_quantile * (len(self._lengths) - 1))]
