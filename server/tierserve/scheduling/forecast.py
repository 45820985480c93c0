"""The forecast of deadlines and slack, which admission, the router and the batcher all read.

Every budget says when a request's next token is due, and its last. A *claim* is a deadline that must hold: the last
token's, and the next one's if a budget names it. A claim *needs* the time of the requests whose next token falls due
before it, and what time it has beyond that is its *slack*.
"""

from functools import cached_property
from math import inf

import numpy as np

from tierserve.scheduling.backlog import Backlog
from tierserve.scheduling.state import State
from tierserve.scheduling.table import Columns, Flags, Floats, Ints

INSTANT = 1e-6  # seconds; no span is taken to be shorter


class Forecast(Backlog):
    """The unfinished requests at one moment. Times are in seconds from then.

    Requests are in the order in which their next tokens fall due, and the first `live` of them have a live budget.
    Claims are in order of time too.
    """

    def __init__(self, state: State, now: float) -> None:
        super().__init__(state)
        self.now, slots, reqs, tokens = now, self.slots, self.reqs, self.tokens
        written = reqs.length - reqs.prompt
        named_due, named_span, last_due, last_span = self._deadlines(reqs, written, tokens)
        next_due = np.minimum(named_due, self._paced(reqs, written, tokens, last_due))

        self.live = live = int(np.count_nonzero(next_due < inf))
        # With no deadline, a lower priority goes first, and then an earlier arrival.
        order = next_due.argsort() if live == len(slots) else np.lexsort((reqs.arrival, reqs.priority, next_due))
        self.slots, self.reqs, self.tokens = slots[order], reqs.select(order), tokens[order]
        self.next_due: Floats = next_due[order]
        self.last_due: Floats = last_due[order]
        self.span: Floats = np.minimum(named_span, last_span)[order]  # of its tightest budget

        dues = np.concatenate([self.last_due[:live], named_due[order[:live]]])
        claims = dues.argsort()[: np.count_nonzero(dues < inf)]
        self.due: Floats = dues[claims]
        self.on_last: Flags = claims < live  # the claim is about a last token, not a next one
        self.owner: Ints = claims - live * ~self.on_last  # the index of each claim's request
        self.claim_span: Floats = np.concatenate([last_span[order[:live]], named_span[order[:live]]])[claims]
        self.room: Floats = self.due - state.policy.cushion * self.claim_span  # the time that may be planned for
        self.steps: Ints = np.where(self.on_last, self.tokens[self.owner], 1)  # that its request takes until then
        self.last_counted: Ints = self.next_due.searchsorted(self.due, "right") - 1  # the last request in its need
        self.first_claim: Ints = self.due.searchsorted(self.next_due)  # by request: the first claim that counts it

    @cached_property
    def costs_alone(self) -> tuple[Floats, Floats, Floats]:
        """By tier and request, on an idle server: its prefill, what its token adds to a step, and that whole step."""
        costs, tiers = self.state.costs, np.arange(len(self.reqs.allowed))[:, None]
        reading, saving, token = self.costs(tiers)
        return reading - saving, token, token + costs.slowdown * costs.prices.step[tiers]

    @cached_property
    def reserve(self) -> Floats:
        """By claim, what an answer needs at its lowest tier if it runs on past its likely length to `max_tokens`."""
        reqs, costs = self.reqs, self.state.costs
        if not reqs.covered_length.any():
            return np.zeros(len(self.due))
        likely, lowest = reqs.length + self.tokens, reqs.allowed.argmax(0)
        rest = np.maximum(reqs.covered_length - likely, 0)
        token = costs.prices.token(lowest, reqs.covered_length) * (rest > 0)
        writing = rest * costs.prices.step[lowest] + np.minimum(rest * token.sum(), rest @ token)  # all may run on
        moving = costs.prices.reading(lowest, likely, likely) * (rest > 0) * ~self.state.keeps_kv[reqs.tier, lowest]
        seconds: Floats = costs.slowdown * (writing + moving)[self.owner] * self.on_last
        return seconds

    @cached_property
    def slack(self) -> Floats:
        """What each claim has to spare at the present tiers, beyond its margin."""
        return self.room - self._present_need * self.state.margin

    @property
    def least_slack(self) -> float:
        return float(self.slack.min(initial=inf))

    @cached_property
    def spare_for_answers(self) -> Floats:
        """By claim, the seconds of each step that later answers may use. Sharing steps pays, so no margin is kept."""
        return np.maximum(self.room - self._present_need, 0) / self.steps

    @cached_property
    def spare_for_prompts(self) -> Floats:
        """By claim, the seconds of each step that later prompts and other rungs may use."""
        return np.maximum(self.slack, 0) / self.steps

    def need(self, tiers: Ints, kept: Flags | None = None) -> Floats:
        """By case and claim, the time of the work that falls due before it, of the requests that are `kept`."""
        if not self.live:
            return np.zeros((len(tiers), 0))
        reading, saving, token = (seconds[:, : self.live] for seconds in self.costs(tiers))
        tiers, demand = tiers[:, : self.live], self._demand
        if kept is not None:
            reading, saving, token, demand = (each * kept[: self.live] for each in (reading, saving, token, demand))
        # Streams share steps, so a tier takes as many as its most demanding answer asks for.
        on_tier = tiers[:, None] == np.arange(len(self.reqs.allowed))[:, None]
        asked = demand[:, None, None] * on_tier
        most = np.maximum.accumulate(asked, -1)
        if (shares := self._shares(tiers)) is not None:  # what cannot run side by side takes turns
            most = np.maximum(most, (asked * shares[:, None]).cumsum(-1))
        steps, steps_a_second = most.take(self.last_counted, -1)
        steps = np.minimum(steps, np.maximum(steps_a_second * self.due, 1))

        # An answer that ends before the claim counts in full. A later one adds a token to each step of its rung.
        ladder = self.state.lineup.tiers[-1].rung > 0
        work = np.array([token, token * demand[0]])[:, :, None] * (on_tier if ladder else 1)
        begun = work.cumsum(-1).take(self.last_counted, -1)
        ended = (work.take(self.owner, -1) * self.on_last).cumsum(-1)
        riders = (begun[0] - ended[0]) * (steps if ladder else steps.max(1, keepdims=True))
        answers = np.minimum(ended[1] + riders, begun[1]).sum(1)
        reading = reading.cumsum(-1) - np.maximum.accumulate(saving, -1)  # prompts share steps too
        seconds: Floats = reading.take(self.last_counted, -1) + answers + self._weights(steps)
        return seconds

    def unshared(self, tiers: Ints, need: Floats) -> Floats:
        """By claim, the time of the steps that `need` takes to be shared, but that pass before its prompt is read.

        An earlier claim that does not count a prompt lets it in only as its slack allows, a little with each step.
        """
        state, tier = self.state, tiers[self.owner]
        step, rung = state.costs.slowdown * state.costs.prices.step[tier], state.rungs[tier]
        reading = self.costs(tiers[None])[0][0]
        waiting, so_far = (reading[self.owner] > 0).nonzero()[0], reading.cumsum()
        # These three are by waiting claim and earlier claim.
        unread = so_far[self.owner[waiting], None] - so_far[self.last_counted]
        blocks = (unread > 0) & (rung[waiting, None] == rung)  # other rungs' steps are never taken to be shared
        shorter_by = np.maximum(self.steps - self.steps[waiting, None], 0)
        waited = np.zeros(len(need))  # steps
        while True:  # an earlier claim may itself be waiting
            slack = np.maximum(self.room - (need + self.reserve + waited * step) * state.margin, INSTANT)
            passed = waited + self.steps * np.minimum(unread / slack, 1)
            longest = (passed - shorter_by).max(1, where=blocks, initial=0)
            settled, waited[waiting] = (longest < waited[waiting] + 1).all(), longest
            if settled:
                seconds: Floats = waited * step
                return seconds

    @cached_property
    def _present_need(self) -> Floats:
        need: Floats = self.need(self.reqs.tier[None])[0] + self.reserve
        return need

    @cached_property
    def _demand(self) -> Floats:
        """By live request: the tokens that its budget covers, and how many of them that makes a second."""
        last = self.last_due[: self.live]
        tokens = np.where(last < inf, self.tokens[: self.live], 1)
        demand: Floats = np.array([tokens, tokens / np.maximum(last, INSTANT)])
        return demand

    def _deadlines(self, reqs: Columns, written: Ints, tokens: Ints) -> tuple[Floats, Floats, Floats, Floats]:
        """When a first-token or per-token budget wants the next token, and its span. Then the same for the last."""
        now, patience = self.now, self.state.policy.patience
        last_due, last_span = reqs.arrival - now + reqs.total, reqs.total
        named_span = np.where(written, reqs.per_token * np.maximum(written, 1), reqs.first_token)
        named_due = np.where(written, reqs.first_token_at, reqs.arrival) - now + named_span
        if (paced := reqs.per_token < inf).any():
            # With no budget of its own, a stream's first token is taken to be due after `patience`.
            start = np.where(named_due < inf, named_due, np.maximum(reqs.arrival - now + patience, patience / 2))
            pacing = np.where(paced, reqs.per_token, 0) * (tokens - 1)
            sooner = paced & (start + pacing < last_due)
            last_span = np.where(sooner, np.minimum(named_span, patience) + pacing, last_span)
            last_due = np.where(sooner, start + pacing, last_due)
        return named_due, named_span, last_due, last_span

    def _paced(self, reqs: Columns, written: Ints, tokens: Ints, last_due: Floats) -> Floats:
        """When the next token is due if the rest are to follow at an easy pace, or else evenly in the time left."""
        costs, prices = self.state.costs, self.state.costs.prices
        batch = (prices.stream[reqs.tier] + prices.context[reqs.tier] * reqs.length) @ (
            (written > 0) & (last_due < inf)
        )
        easy = self.state.policy.pace * costs.slowdown * (prices.step[reqs.tier] + batch)
        reading = costs.slowdown * prices.row[reqs.tier] * (reqs.length - 1 - reqs.computed)
        even = (last_due + (self.now - reqs.advanced_at) - reading) / tokens
        due: Floats = last_due - (tokens - 1) * np.maximum(np.minimum(easy, even), INSTANT)
        held = (written == 0) & (reqs.prompt_due > 0)
        # Never after its last token, or a claim would not count its own request.
        return np.where(held, np.maximum(due, np.minimum(reqs.prompt_due - self.now, last_due)), due)
