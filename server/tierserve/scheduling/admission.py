"""Admits or refuses requests, and predicts how long they will take."""

from collections import abc
from math import inf

import numpy as np

from tierserve.errors import InvalidRequest
from tierserve.scheduling.backlog import Backlog
from tierserve.scheduling.budget import Budget
from tierserve.scheduling.forecast import Forecast
from tierserve.scheduling.messages import Admission, Quote, Refusal, Request
from tierserve.scheduling.router import Router
from tierserve.scheduling.sequence import Sequence
from tierserve.scheduling.state import State
from tierserve.scheduling.table import Flags

QUOTED_TOKENS = 32  # in the prompt and in the answer of the request that `/v1/tiers` quotes for
SAME_SPEED_FACTOR = 1.03  # rungs whose speeds are within this factor cannot be told apart
LONGEST_RETRY = 1.0  # seconds
# A request that is sent again meets a slightly different server, and may wait a little longer to be seen.
RESEND_ALLOWANCE, RESEND_SECONDS = 1.05, 0.005


class Admitter:
    def __init__(self, state: State) -> None:
        self._state = state
        self.dominated = self.find_dominated()

    def find_dominated(self) -> Flags:
        """As [tier, other tier]: whether the other is as good and as fast, so that the first is not worth taking."""
        prices, tiers = self._state.costs.prices, self._state.lineup.tiers
        speeds = np.stack([prices.step + prices.stream, prices.row], 1)  # alone, and in a full step
        dominated = np.zeros((len(tiers), len(tiers)), bool)
        for low in tiers:
            for high in tiers[low.index + 1 :]:
                if low.rung != high.rung:
                    as_fast = speeds[high.index] <= speeds[low.index] * SAME_SPEED_FACTOR
                    dominated[low.index, high.index] = as_fast.all()
                elif low.loss is not None and high.loss is not None:
                    dominated[high.index, low.index] = high.loss >= low.loss
        return dominated

    def tiers_for(self, request: Request) -> Flags:
        """The tiers that are within a request's bounds, can hold it, and are worth taking."""
        length, capacities = len(request.prompt) + request.max_tokens, self._state.cache.capacities
        allowed: Flags = length <= capacities
        allowed[: request.min_tier] = allowed[request.max_tier + 1 :] = False
        if not allowed.any():
            raise InvalidRequest(
                f"The prompt and max_tokens come to {length} tokens, but the KV pool holds "
                f"{capacities[request.min_tier]} at tier {self._state.lineup.tiers[request.min_tier].name}: "
                "shorten them, or start the server with a larger --kv-cache-mb.",
                "max_tokens",
            )
        return allowed & ~(self.dominated @ allowed)

    def admit(self, group: abc.Sequence[Sequence], contended: bool, now: float) -> list[Admission] | Refusal:
        """Gives tiers to sequences that are in the table. `contended` says that other foreground requests are here."""
        table, first = self._state.table, group[0].request
        slots = [sequence.slot for sequence in group]
        if self._nothing_to_decide(group):
            return self._admit_pinned(group, now)
        for sequence in group:
            self._cover(sequence)
        router = Router(self._state, now)
        forecast = router.forecast
        indices = [forecast.index_of(slot) for slot in slots]
        rejecting, background = bool(table.promised[slots[0]]), first.priority > 0
        if background:  # it may not delay the others, so it takes the tier of an idle server and stays there
            for slot, index in zip(slots, indices, strict=True):
                table.tier[slot] = router.idle_tier(index)
                table.drop_budget(slot)
            router = Router(self._state, now)
            indices = [router.forecast.index_of(slot) for slot in slots]
        elif rejecting and (shortfall := router.shortfall(indices)) is not None:
            return self._refusal(group, self._needed(group, shortfall, now), now)

        tiers = router.assign(indices)
        for sequence, index in zip(group, indices, strict=True):
            table.tier[sequence.slot] = tiers[index]
            # A promise was checked at this place in the order. If its prompt moved up, it would break earlier ones.
            if table.promised[sequence.slot] and tiers[index] == forecast.reqs.tier[index]:
                table.prompt_due[sequence.slot] = now + forecast.next_due[index]
            if not background:
                sequence.degraded_below = router.idle_tier(index)
        admissions = self._admissions(
            group, lambda slot: router.predicted_end(tiers, router.forecast.index_of(slot)), now
        )
        if background and rejecting and admissions[-1].predicted > first.budget.total:
            tiers[indices] = first.max_tier  # a larger budget might raise its tier
            needed = now - first.arrival + RESEND_SECONDS + router.predicted_end(tiers, indices[-1])
            return self._refusal(group, needed * RESEND_ALLOWANCE, now)
        if not (background or router.hopeless(indices[0])):
            self._note_traffic(router.forecast, indices, contended, now)
        return admissions

    def quotes(self, now: float) -> list[Quote]:
        """By tier, the times to the first token and between tokens that a short request would see now."""
        table, tokens = self._state.table, QUOTED_TOKENS
        sample = Request(id=-1, prompt=[0] * tokens, max_tokens=tokens, min_tier=0, max_tier=0, arrival=now)
        slot = Sequence.from_request(sample, table, self._state.lineup).slot
        backlog = Backlog(self._state)
        table.free_slot(slot)
        cases = np.where(backlog.slots == slot, np.arange(len(table.allowed))[:, None], backlog.reqs.tier)
        first, last = (backlog.side_by_side(cases, backlog.reqs.priority[None] <= 0, steps) for steps in (1, tokens))
        return list(map(Quote, first.tolist(), ((last - first) / (tokens - 1)).tolist()))

    def _nothing_to_decide(self, group: abc.Sequence[Sequence]) -> bool:
        """Whether all are pinned foreground requests with no budget."""
        requests = [sequence.request for sequence in group]
        return all(each.min_tier == each.max_tier and not each.budget and each.priority <= 0 for each in requests)

    def _admit_pinned(self, group: abc.Sequence[Sequence], now: float) -> list[Admission]:
        """Gives the admissions that the router would, without the cost of a forecast."""
        backlog = Backlog(self._state)
        for sequence in group:
            sequence.degraded_below = sequence.request.max_tier
        admissions = self._admissions(
            group, lambda slot: backlog.likely_end(backlog.reqs.tier, backlog.index_of(slot), now), now
        )
        self._state.traffic.arrived(now, inf, 0.0)
        return admissions

    def _admissions(
        self, group: abc.Sequence[Sequence], seconds_left: abc.Callable[[int], float], now: float
    ) -> list[Admission]:
        """Each sequence's tier and predicted latency. `seconds_left` takes a slot."""
        admissions, waited = list[Admission](), now - group[0].request.arrival
        for sequence in group:
            if not (admissions and sequence.request.sampling.choice):  # the answers to one prompt end together
                predicted = waited + seconds_left(sequence.slot)
            admissions.append(Admission(int(self._state.table.tier[sequence.slot]), predicted))
        return admissions

    def _cover(self, sequence: Sequence) -> None:
        """Reserves time for all of `max_tokens` at the lowest tier. If that cannot fit, keeps the request there."""
        request, table, slot = sequence.request, self._state.table, sequence.slot
        if table.open_ended[slot] and not request.unlimited and request.budget.total < inf:
            if table.promised[slot] or self._fits_when_idle(sequence, Budget(request.budget.total)):
                table.covered_length[slot] = table.limit[slot]
            else:
                table.allowed[table.allowed[:, slot].argmax() + 1 :, slot] = False

    def _fits_when_idle(self, sequence: Sequence, budget: Budget) -> bool:
        state, request, prompt = self._state, sequence.request, np.array([sequence.prompt_length])
        tier, prices = state.table.allowed[:, sequence.slot].argmax(0, keepdims=True), state.costs.prices
        tokens = min(request.max_tokens, state.traffic.likely_length) if request.unlimited else request.max_tokens
        stretch = state.margin / (1 - state.policy.cushion) * min(state.costs.slowdown, 1)
        step = stretch * float((prices.step[tier] + prices.token(tier, prompt + tokens / 2))[0])
        unread = np.maximum(prompt - 1 - state.table.seen[tier, sequence.slot], 0)
        first = step + stretch * float((prices.reading(tier, unread, prompt) - prices.saving(tier, unread))[0])
        return budget.met(first, first + step * max(tokens - 1, 0), tokens)

    def _needed(self, group: abc.Sequence[Sequence], shortfall: float | None, now: float) -> float:
        """About the smallest total budget that would be admitted now. It overwrites the slots' budgets."""
        table, slots, budget = self._state.table, [sequence.slot for sequence in group], group[0].request.budget
        # Each try costs a forecast, and a flood is mostly refusals. So it starts at a total that
        # has failed, and each try adds more than the last.
        needed = budget.total if budget.first_token == budget.per_token == inf else 0.0
        table.first_token[slots] = table.per_token[slots] = inf
        table.covered_length[slots] = table.limit[slots] * (table.open_ended[slots] & (not group[0].request.unlimited))
        waited, growth = now - float(table.arrival[slots[0]]), 1 / (1 - self._state.policy.cushion)
        while shortfall is not None:
            growth *= RESEND_ALLOWANCE
            needed = max(waited + RESEND_SECONDS + shortfall, needed) * growth
            table.total[slots] = needed
            router = Router(self._state, now)
            shortfall = router.shortfall([router.forecast.index_of(slot) for slot in slots])
        return needed

    def _refusal(self, group: abc.Sequence[Sequence], needed: float, now: float) -> Refusal:
        hopeful = all(self._fits_when_idle(sequence, sequence.request.budget) for sequence in group)
        tier = int(self._state.table.allowed[:, group[0].slot].argmax())
        return Refusal("budget", tier, needed, min(needed, LONGEST_RETRY) if hopeful else None)

    def _note_traffic(self, forecast: Forecast, indices: list[int], contended: bool, now: float) -> None:
        """Only an arrival that meets another counts as load: a client that waits for each answer delays nobody."""
        span, work = float(forecast.span[indices[0]]), np.zeros(len(forecast.reqs.allowed))
        if contended and span < inf:
            prices, reqs, tiers = self._state.costs.prices, forecast.reqs, np.arange(len(work))[:, None]
            length = reqs.length[indices]
            reading = prices.reading(tiers, np.maximum(length - 1 - reqs.seen[:, indices], 0), length)
            writing = prices.token(tiers, length) * forecast.tokens[indices]
            allowed = forecast.reqs.allowed[:, indices[0]]
            nearest = np.maximum(np.maximum.accumulate(allowed * np.arange(len(allowed))), allowed.argmax())
            work = self._state.costs.slowdown * (reading[:, 0] + writing.sum(1))[nearest]
        self._state.traffic.arrived(now, span, work)
