"""The one forecast, which admission, the choice of tiers and each step's plan all read.

A budget makes *claims*: this much work by that time. Claims are served in the order in which they fall due, so a claim
needs the time of its own work and of all the claims before it. Streams share steps, so a tier's weights count once for
each step of its longest answer. The time that a claim has beyond its need is its slack.
"""

from dataclasses import dataclass
from functools import cached_property
from math import inf

import numpy as np

from tierserve.model.lineup import Lineup, Relation
from tierserve.scheduling.costs import StepCosts
from tierserve.scheduling.kv_cache import KVCache
from tierserve.scheduling.policy import Policy
from tierserve.scheduling.table import Flags, Floats, Ints, RequestTable
from tierserve.scheduling.traffic import Traffic

NEVER = 1e9  # seconds that stand for no deadline, where infinity would breed NaN


@dataclass(frozen=True)
class State:
    """What the parts of the policy share."""

    policy: Policy
    lineup: Lineup
    table: RequestTable
    costs: StepCosts
    traffic: Traffic
    cache: KVCache
    max_running: int

    @cached_property
    def keeps_kv(self) -> Flags:
        """By the tier that a request is on, then the tier that it might move to."""
        return np.array(self.lineup.relations) != Relation.APART

    @property
    def margin(self) -> float:
        return 1 + self.policy.safety * self.costs.swing


class Forecast:
    """The claims of the unfinished requests at one moment, soonest first.

    Each request has a claim on its last token; with no live budget it is due never. A request with a budget for its
    first token or its pace has an earlier one on its next token too.

    Methods take tiers as [case, claim], and give seconds from now in the same shape.
    """

    def __init__(self, state: State, now: float) -> None:
        self.state, self.now, table = state, now, state.table
        slots = table.unfinished()
        each = table.select(slots)
        written = each.length - each.prompt
        steps = each.limit - each.length
        if each.open_ended.any():
            # An answer that has outgrown the likely length is taken to have a third still to go.
            likely = np.maximum(state.traffic.likely_length - written, written // 2 + 1)
            steps = np.where(each.open_ended, np.minimum(steps, likely), steps)
        span, due = each.total, each.arrival + each.total

        next_span = np.where(written, each.per_token * np.maximum(written, 1), each.first_token)
        next_due = np.where(written, each.first_token_at, each.arrival) + next_span
        early = (next_due < due).nonzero()[0]
        paced = each.per_token < inf
        self.any_paced = bool(paced.any())
        if self.any_paced:
            # With no budget of its own, a stream's first token is due when a patient request's would be.
            start = np.where(next_due < inf, next_due, np.maximum(each.arrival + state.policy.patience, now))
            pacing = np.where(paced, each.per_token, 0) * (steps - 1)
            sooner = paced & (start + pacing < due)
            span = np.where(sooner, np.minimum(next_span, state.policy.patience) + pacing, span)
            due = np.where(sooner, start + pacing, due)

        owners = np.arange(len(slots))
        if len(early):
            owners = np.concatenate([early, owners])
            span, due = np.concatenate([next_span[early], span]), np.concatenate([next_due[early], due])
        # Among requests with no deadline, a lower priority goes first, and then an earlier arrival.
        order = np.lexsort((each.arrival[owners], np.where(due < inf, 0, each.priority[owners]), due))
        owners = owners[order]
        self.slots: Ints = slots[owners]
        self.of = each.select(owners)  # the figures of each claim's request
        self.last: Flags = order >= len(early)  # it is on the last token
        self.first: Flags = ~self.last | ~np.isin(owners, early) if len(early) else self.last  # its request's soonest
        self.tokens: Ints = steps[owners]  # that its request has yet to write
        self.live: Flags = due[order] < inf
        self.time: Floats = np.minimum(due[order] - now, NEVER)
        self.span: Floats = span[order]
        self.room: Floats = self.time - state.policy.cushion * np.minimum(self.span, NEVER)
        self.steps: Ints = np.where(self.last, self.tokens, 1)

    def reading(self, tiers: Ints) -> Floats:
        """The cost of the tokens that a tier has not seen, which is also the price of a move to it."""
        of, costs = self.of, self.state.costs
        known = np.maximum(of.seen[tiers, np.arange(len(of.tier))], of.computed * self.state.keeps_kv[of.tier, tiers])
        return costs.slowdown * costs.prices.reading(tiers, np.maximum(of.length - 1 - known, 0), of.length)

    def token(self, tiers: Ints) -> Floats:
        """What each of a request's tokens adds to a step."""
        return self.state.costs.slowdown * self.state.costs.prices.token(tiers, self.of.length + self.tokens / 2)

    @cached_property
    def options(self) -> tuple[Floats, Floats, Floats]:
        """By tier and claim: `reading`, `token`, and the time of a step with that token alone."""
        costs = self.state.costs
        tiers = np.arange(len(self.of.allowed))[:, None]
        token = self.token(tiers)
        return self.reading(tiers), token, token + costs.slowdown * costs.prices.step[tiers]

    @cached_property
    def reserve(self) -> Floats | float:
        """The time that an answer needs at its lowest tier, should it run on past its likely length to `max_tokens`."""
        of, costs = self.of, self.state.costs
        rest = np.maximum(of.covered - of.length - self.tokens, 0) * self.last
        if not rest.any():
            return 0.0
        lowest = of.allowed.argmax(0)
        step = costs.prices.step[lowest] + costs.prices.token(lowest, of.covered) @ (self.last & self.live)
        moving = costs.prices.reading(lowest, of.length + self.tokens, of.length + self.tokens)
        apart = ~self.state.keeps_kv[of.tier, lowest]
        seconds: Floats = costs.slowdown * (rest * step + moving * (apart & (rest > 0)))
        return seconds

    @cached_property
    def slack(self) -> Floats:
        """What each claim has to spare at the present tiers, beyond its margin."""
        return np.where(self.live, self.room - self._present_need * self.state.margin, inf)

    @cached_property
    def ridden(self) -> Floats:
        """What each claim can give in one step to later answers. They gain by sharing its steps, so it is all."""
        return np.where(self.live, np.maximum(self.room - self._present_need, 0) / self.steps, inf)

    @cached_property
    def lent(self) -> Floats:
        """What each claim gives in one step to later prompts, and to other rungs."""
        return np.maximum(self.slack, 0) * self.state.policy.lending / self.steps

    @cached_property
    def _present_need(self) -> Floats | float:
        return self.need(self.of.tier[None])[0] + self.reserve if self.live[0] else 0.0

    def need(self, tiers: Ints, counted: Flags | None = None, most_steps: int | None = None) -> Floats:
        """The time by which each claim is met, if only those that are `counted` are served, for `most_steps` each."""
        reading, token = self.reading(tiers), self.token(tiers)
        steps, tokens = self.steps, self.tokens
        if most_steps is not None:
            steps, tokens = np.minimum(steps, most_steps), np.minimum(tokens, most_steps)
        if counted is not None:
            reading, token, steps, tokens = reading * counted, token * counted, steps * counted, tokens * counted
        # A request's first claim has its reading and one token, and its last claim has the other tokens.
        need = ((reading + token) * self.first + token * ((tokens - 1) * self.last)).cumsum(-1)

        at = tiers[:, None] == np.arange(len(self.of.allowed))[:, None]  # [case, tier, claim]
        passes = np.maximum.accumulate(at * steps, -1)
        if (shares := self._shares(tiers)) is not None:  # what cannot run side by side takes turns
            passes = np.maximum(passes, (at * (shares * steps)[:, None]).cumsum(-1))
        if self.any_paced:
            streaming, paced_passes = self._streams(at, token, tokens)
            need, passes = need + streaming, np.maximum(passes, paced_passes)
        costs = self.state.costs
        fixed = costs.prices.own @ passes
        if costs.prices.shared.any():
            widest = passes[:, -1]
            for tier in reversed(range(passes.shape[1])):
                widest = np.maximum(widest, passes[:, tier])
                fixed += costs.prices.shared[tier] * widest
        seconds: Floats = need + costs.slowdown * fixed
        return seconds

    def _shares(self, tiers: Ints) -> Floats | None:
        """Each request's share of the KV pool or of the places, whichever is more. None if all fit at once."""
        state, tokens = self.state, (self.of.length + self.tokens) * self.last
        if tokens.sum() <= state.cache.capacities.min() and self.last.sum() <= state.max_running:
            return None
        shares: Floats = np.maximum(tokens / state.cache.capacities[tiers], self.last / state.max_running)
        return shares

    def _streams(self, at: Flags, token: Floats, tokens: Ints) -> tuple[Floats, Floats]:
        """Between its two claims a paced answer must keep coming. Gives that work, and the steps that it takes."""
        pace = self.of.per_token
        opens = ~self.last & (pace < inf) & (tokens > 1)
        closes = self.last & np.isin(self.slots, self.slots[opens])
        rate = token / pace * (opens.astype(int) - closes)
        began = np.zeros(self.slots.max() + 1)
        began[self.slots[opens]] = self.time[opens]
        time = self.time * self.live
        work = np.maximum(time * rate.cumsum(-1) - (rate * began[self.slots]).cumsum(-1), 0)

        opened = at & opens
        soonest = np.where(opened, time, NEVER).min(-1, keepdims=True)
        fastest = np.where(opened, pace, NEVER).min(-1, keepdims=True)
        return work, np.clip((time - soonest) / fastest, 0, (opened * tokens).max(-1, keepdims=True))
