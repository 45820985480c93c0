"""Chooses tiers: the highest that leave every claim its margin, and room for the requests that are still to come."""

from math import inf
from typing import NamedTuple

import numpy as np

from tierserve.scheduling.forecast import Forecast
from tierserve.scheduling.state import State
from tierserve.scheduling.table import Flags, Floats, Ints


class Review(NamedTuple):
    moves: dict[int, int]  # the new tier, by slot
    given_up: list[int]  # slots


class Router:
    """Decides tiers from one forecast, and changes no state. Requests are identified by their index in the forecast."""

    def __init__(self, state: State, now: float) -> None:
        self._state, self._now = state, now
        self.forecast = forecast = Forecast(state, now)
        reqs, (reading, _, step) = forecast.reqs, forecast.costs_alone
        self._indices, self._levels = np.arange(len(forecast.slots)), np.arange(len(reqs.allowed))[:, None]
        self._alone: Floats = reading + step * forecast.tokens  # to its last token, by tier
        # With the price of a move, the tier that a request is on may be quicker than any below it.
        self._fastest: Ints = np.where(reqs.allowed, self._alone, inf).argmin(0)
        self._load = state.traffic.load(now)
        # A request gets a tier only if the next arrivals can still have the tier below it.
        self._load_below = np.concatenate([[0], self._load[:-1]])

    def review(self) -> Review:
        """Gives up the budgets that cannot be kept, moves requests down where needed, then up where there is room."""
        forecast, reqs, policy = self.forecast, self.forecast.reqs, self._state.policy
        moved = np.where(self._now - reqs.moved_at < policy.patience, reqs.moves, 0)
        # Against flapping, only an answer's first move may stop at a middle tier, and its last may not be upwards.
        quicker = (self._levels < reqs.tier) & (self._alone < self._alone[reqs.tier, self._indices]) & (moved == 0)
        fastest = np.where(moved < policy.moves, self._fastest, reqs.tier)
        cases = self._cases(quicker | (self._levels == reqs.tier), 1.0, fastest)
        if (cases[0] == cases[-1]).all():  # nobody could move down, as under heavy load
            cases = cases[:1]
        need = forecast.need(cases)
        if not (kept := self._keepable(cases[:1], need[0])).all():
            need = forecast.need(cases, kept)
        staying = self._highest(cases, need, 1.0, self._load_below, kept) if len(cases) > 1 else cases[0]
        tiers = np.where(kept, staying, fastest)

        reading, _, step = forecast.costs_alone
        # A climb repays if more of the extra time goes to better tokens than to reading the text again.
        now_on = reqs.tier, self._indices
        repays = reading - reading[now_on] <= (step - step[now_on]) * forecast.tokens
        higher = (self._levels > reqs.tier) & repays & (moved < policy.moves - 1) & (tiers == reqs.tier) & kept
        # A request climbs only once the next arrivals could have that tier too, which shows that the burst is over.
        climbed, highest = self._climb(higher, tiers, self._load, kept)
        tiers = np.where((moved == 0) | (climbed == highest), climbed, tiers)
        slots, changed = forecast.slots, tiers != reqs.tier
        return Review(dict(zip(slots[changed].tolist(), tiers[changed].tolist(), strict=True)), slots[~kept].tolist())

    def assign(self, new: list[int]) -> Ints:
        """Everyone's tiers once the new requests have climbed from their fastest as far as there is room."""
        tiers, higher = self.forecast.reqs.tier.copy(), np.zeros_like(self.forecast.reqs.allowed)
        tiers[new], higher[:, new] = self._fastest[new], self._levels > self._fastest[new]
        return self._climb(higher, tiers, self._load_below)[0]

    def idle_tier(self, index: int) -> int:
        """What a request would get if it had the server to itself, at the machine's usual speed."""
        state, reqs, (reading, _, step) = self._state, self.forecast.reqs, self.forecast.costs_alone
        stretch = (
            state.margin * (1 + state.policy.hysteresis) / (1 - state.policy.cushion) / max(state.costs.slowdown, 1)
        )
        written = int(reqs.length[index] - reqs.prompt[index])
        each = stretch * step[:, index]
        first = each + stretch * reading[:, index] * (not written)
        fits = (first <= reqs.first_token[index]) & (each <= reqs.per_token[index]) & reqs.allowed[:, index]
        fits &= first + each * (written + self.forecast.tokens[index] - 1) <= reqs.total[index]
        return int(max(fits.nonzero()[0], default=reqs.allowed[:, index].argmax()))

    def hopeless(self, index: int) -> bool:
        """Whether a new request would miss its budget even with the server to itself."""
        reqs, tier = self.forecast.reqs, self._fastest[index]
        reading, _, step = (seconds[tier, index] for seconds in self.forecast.costs_alone)
        last = self._alone[tier, index]
        return bool(
            last > reqs.total[index] or reading + step > reqs.first_token[index] or step > reqs.per_token[index]
        )

    def shortfall(self, new: list[int]) -> float | None:
        """None if the new requests can be promised. Otherwise, a time from now that they would need at the least."""
        forecast, reqs = self.forecast, self.forecast.reqs
        need = forecast.need(self._fastest[None])[0]
        need += forecast.unshared(self._fastest, need) * reqs.promised[forecast.owner]
        broken = self._broken(need)
        broken[: forecast.first_claim[new].min()] = False
        if not broken.any() and self._paces(1.0)[self._fastest[new], new].all():
            return None
        # With a later deadline, its next token must fall due after the claims that it breaks, and its own must hold.
        last = max(new)
        own = (forecast.owner == last).nonzero()[0][-1]
        behind = max([own, *broken.nonzero()[0][-1:]])
        pushed = forecast.due[broken & ~np.isin(forecast.owner, new)].max(initial=-inf)
        only_total = reqs.first_token[last] == reqs.per_token[last] == inf  # else other budgets set the next token
        writing = forecast.last_due[last] - forecast.next_due[last] if only_total else 0
        return float(max((need[behind] + forecast.reserve[own]) * self._state.margin, pushed + writing))

    def predicted_end(self, tiers: Ints, index: int) -> float:
        """When a request is likely to end, in seconds from now."""
        forecast = self.forecast
        likely, due = forecast.likely_end(tiers, index, self._now), float(forecast.last_due[index])
        # Other requests may delay it only by its slack.
        if likely <= (latest := due / self._state.margin / (1 + self._state.policy.hysteresis)):
            return likely
        least = forecast.side_by_side(tiers[None], forecast.last_due[None] <= due, int(forecast.tokens[index]))
        return max(latest, float(least[0]))

    def _climb(self, higher: Flags, tiers: Ints, load: Floats, kept: Flags | None = None) -> tuple[Ints, Ints]:
        """The tiers to which there is room to climb, and those to which each request could climb by itself."""
        if not (higher & self.forecast.reqs.allowed)[load < 1].any():
            return tiers, tiers
        caution = 1 + self._state.policy.hysteresis
        cases = self._cases(higher, caution, tiers)
        return self._highest(cases, self.forecast.need(cases, kept), caution, load, kept), cases[-1]

    def _cases(self, choices: Flags, caution: float, otherwise: Ints) -> Ints:
        """Case c puts each request on the highest of its choices, up to tier c, that it could keep by itself."""
        forecast, (reading, _, step) = self.forecast, self.forecast.costs_alone
        alone = reading.take(forecast.owner, 1) + step.take(forecast.owner, 1) * forecast.steps + forecast.reserve
        tiers, claims = (alone * (self._state.margin * caution) > forecast.room).nonzero()
        fits = choices & forecast.reqs.allowed & self._paces(caution)
        fits[tiers, forecast.owner[claims]] = False
        return np.maximum(np.maximum.accumulate(fits * self._levels), otherwise)

    def _paces(self, caution: float) -> Flags:
        """By tier and request, whether a step is quick enough for the budget per token."""
        stretch = self._state.margin * caution / (1 - self._state.policy.cushion)
        return self.forecast.costs_alone[2] * stretch <= self.forecast.reqs.per_token

    def _highest(self, cases: Ints, need: Floats, caution: float, load: Floats, kept: Flags | None) -> Ints:
        """Gives each request the highest case in which every claim that counts it holds, under that case's `load`."""
        forecast, state = self.forecast, self._state
        left = 1 - load[:, None]
        ahead = np.maximum(forecast.room, min(state.traffic.typical_span, state.policy.patience))
        holds = (need + forecast.reserve) * (state.margin * caution) <= np.minimum(forecast.room, ahead * left)
        if kept is not None:
            holds |= ~kept[forecast.owner]
        highest = (np.concatenate([holds, left > 0], 1) * self._levels).max(0)  # the last is for those with no claim
        tiers: Ints = cases[np.minimum.accumulate(highest[::-1])[::-1][forecast.first_claim], self._indices]
        return tiers

    def _broken(self, need: Floats) -> Flags:
        """The claims that are not met. A promise must be met with its margin and its reserve."""
        forecast, reqs = self.forecast, self.forecast.reqs
        promise = (need + forecast.reserve) * self._state.margin > forecast.room
        # A stream that is behind its pace may yet catch up, so its next token is never a reason to give up.
        final = forecast.on_last | (reqs.length == reqs.prompt)[forecast.owner]
        broken: Flags = final & np.where(reqs.promised[forecast.owner], promise, need > forecast.due)
        return broken

    def _keepable(self, fastest: Ints, need: Floats) -> Flags:
        """Which budgets to keep. By Moore's rule, where a claim fails, the largest request in it is given up."""
        forecast, reqs, owner = self.forecast, self.forecast.reqs, self.forecast.owner
        kept, excused = np.ones(len(self._indices), bool), np.zeros(len(need), bool)
        while (broken := self._broken(need) & kept[owner] & ~excused).any():
            claim = int(broken.argmax())
            reading, _, step = (seconds[fastest[0], self._indices] for seconds in forecast.costs_alone)
            lost = owner[broken & (reading[owner] + step[owner] * forecast.steps > forecast.due)]  # even by themselves
            if not len(lost):
                counted = kept & (self._indices <= forecast.last_counted[claim])
                # Other budgets are given up for a promise's margin only if that restores the margin.
                pressing = need[claim] > forecast.due[claim]
                pressing = pressing or not self._broken(forecast.need(fastest, kept & reqs.promised)[0])[claim]
                if pressing and (counted & ~reqs.promised).any():
                    counted &= ~reqs.promised
                elif need[claim] - forecast.due[claim] <= (self._state.margin - 1) * forecast.claim_span[claim]:
                    # One promise is given up for another only if the overrun is beyond the forecast's error.
                    excused[claim] = True
                    continue
                among = counted.nonzero()[0]
                lost = among[np.lexsort(((reading + step * forecast.tokens)[among], reqs.priority[among]))[-1:]]
            kept[lost] = False
            need = forecast.need(fastest, kept)[0]
        return kept
