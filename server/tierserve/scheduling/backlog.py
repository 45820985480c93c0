"""The work that the unfinished requests have left, and how long it takes. It knows no deadlines."""

import numpy as np

from tierserve.scheduling.state import State
from tierserve.scheduling.table import Flags, Floats, Ints


class Backlog:
    """A request is identified by its index in `slots`, and `reqs` has the table's columns in that order.

    A *case* assigns a tier to every request. Methods take tiers as [case, request], to price several cases at once.
    """

    def __init__(self, state: State) -> None:
        self.state = state
        self.slots: Ints = state.table.unfinished()
        self.reqs = state.table.select(self.slots)
        self.tokens: Ints = state.traffic.tokens_left(self.reqs)  # that each has yet to write

    def index_of(self, slot: int) -> int:
        return int((self.slots == slot).argmax())

    def costs(self, tiers: Ints) -> tuple[Floats, Floats, Floats]:
        """Three times for each request: reading, saving and token.

        *Reading* is the prefill of the tokens that its tier has not seen, in a full step. *Saving* is how much less
        that takes in a step of its own. *Token* is what each further token adds to a step.
        """
        reqs, slowdown, prices = self.reqs, self.state.costs.slowdown, self.state.costs.prices
        seen = reqs.seen.take(tiers * len(reqs.tier) + np.arange(len(reqs.tier)))
        known = np.maximum(seen, reqs.computed * self.state.keeps_kv.take(reqs.tier * len(reqs.seen) + tiers))
        unread = np.maximum(reqs.length - 1 - known, 0)
        reading, saving = prices.reading(tiers, unread, reqs.length), prices.saving(tiers, unread)
        return slowdown * reading, slowdown * saving, slowdown * prices.token(tiers, reqs.length + self.tokens / 2)

    def side_by_side(self, tiers: Ints, counted: Flags, steps: int | Ints) -> Floats:
        """By case, the time in which its `counted` requests all read their prompts and take that many steps."""
        reading, saving, token = self.costs(tiers)
        tokens = np.minimum(self.tokens, steps) * counted
        demand = tokens[:, None] * (tiers[:, None] == np.arange(len(self.reqs.allowed))[:, None])
        passes = demand.max(-1, keepdims=True)
        if (shares := self._shares(tiers)) is not None:
            passes = np.maximum(passes, (demand * shares[:, None]).sum(-1, keepdims=True))
        seconds: Floats = (reading * counted + token * tokens).sum(-1) - (saving * counted).max(-1)
        seconds += self._weights(passes)[:, 0]
        return seconds

    def likely_end(self, tiers: Ints, index: int, now: float) -> float:
        """In how many seconds a request ends if it runs beside all that are as urgent as it is."""
        beside = self.reqs.priority <= max(self.reqs.priority[index], 0)
        seconds = float(self.side_by_side(tiers[None], beside[None], int(self.tokens[index]))[0])
        # About half of what arrives meanwhile goes before it.
        return seconds * (1 + min(float(self.state.traffic.load(now)[0]), 1) / 2)

    def _weights(self, passes: Floats) -> Floats:
        """The time spent reading weights. `passes` counts each tier's steps, as [case, tier, claim]."""
        costs = self.state.costs
        seconds: Floats = costs.prices.stall + costs.prices.own @ passes
        if costs.prices.shared[0]:
            for tier in reversed(range(passes.shape[1] - 1)):  # a tier's steps read the shared weights below it too
                np.maximum(passes[:, tier], passes[:, tier + 1], out=passes[:, tier])
            seconds += costs.prices.shared @ passes
        return costs.slowdown * seconds

    def _shares(self, tiers: Ints) -> Floats | None:
        """Each request's share of the KV pool or of `max_running`, whichever is more. None if all fit at once."""
        state, tokens = self.state, (self.reqs.length + self.tokens)[: tiers.shape[1]]
        if len(tokens) <= state.max_running and tokens.sum() <= state.cache.least_capacity:
            return None
        shares: Floats = np.maximum(tokens / state.cache.capacities[tiers], 1 / state.max_running)
        return shares
