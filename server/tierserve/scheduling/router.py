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
    """The decisions on one forecast. It changes nothing itself. A request goes by its place in the forecast."""

    def __init__(self, state: State, now: float) -> None:
        self._state, self._now = state, now
        self.forecast = forecast = Forecast(state, now)
        of, (reading, _, step) = forecast.of, forecast.options
        self._places, self._levels = np.arange(len(forecast.slots)), np.arange(len(of.allowed))[:, None]
        self._alone: Floats = reading + step * forecast.tokens  # to its last token, by tier
        # With the price of a move, the tier that a request is on may be quicker than any below it.
        self._fastest: Ints = np.where(of.allowed, self._alone, inf).argmin(0)
        self._load = state.traffic.load(now)
        # A tier is worth its time only if those who arrive next can still have the tier below it.
        self._load_below = np.concatenate([[0], self._load[:-1]])

    def review(self) -> Review:
        """Gives up the budgets that cannot be kept, moves down who must, and then moves up who can."""
        forecast, of, policy = self.forecast, self.forecast.of, self._state.policy
        moved = np.where(self._now - of.moved_at < policy.patience, of.moves, 0)
        # The rule against flapping: only an answer's first move may go part of the way, and its last is no climb.
        quicker = (self._levels < of.tier) & (self._alone < self._alone[of.tier, self._places]) & (moved == 0)
        fastest = np.where(moved < policy.moves, self._fastest, of.tier)
        cases = self._cases(quicker | (self._levels == of.tier), 1.0, fastest)
        if (cases[0] == cases[-1]).all():  # nobody could move down, as under heavy load
            cases = cases[:1]
        need = forecast.need(cases)
        if not (kept := self._keepable(cases[:1], need[0])).all():
            need = forecast.need(cases, kept)
        staying = self._highest(cases, need, 1.0, self._load_below, kept) if len(cases) > 1 else cases[0]
        tiers = np.where(kept, staying, fastest)

        reading, _, step = forecast.options
        # A climb repays if more of the extra time goes to better tokens than to reading the text again.
        repays = reading - reading[of.tier, self._places] <= (step - step[of.tier, self._places]) * forecast.tokens
        higher = (self._levels > of.tier) & repays & (moved < policy.moves - 1) & (tiers == of.tier) & kept
        # The burst has passed once those who arrive next could have that tier too.
        climbed, highest = self._climb(higher, tiers, self._load, kept)
        tiers = np.where((moved == 0) | (climbed == highest), climbed, tiers)
        slots, changed = forecast.slots, tiers != of.tier
        return Review(dict(zip(slots[changed].tolist(), tiers[changed].tolist(), strict=True)), slots[~kept].tolist())

    def place(self, new: list[int]) -> Ints:
        """Everyone's tiers once the new requests have climbed from their fastest as far as there is room."""
        tiers, higher = self.forecast.of.tier.copy(), np.zeros_like(self.forecast.of.allowed)
        tiers[new], higher[:, new] = self._fastest[new], self._levels > self._fastest[new]
        return self._climb(higher, tiers, self._load_below)[0]

    def idle_tier(self, place: int) -> int:
        """What a request would get if it had the server to itself, at the machine's usual speed."""
        state, of, (reading, _, step) = self._state, self.forecast.of, self.forecast.options
        stretch = (
            state.margin * (1 + state.policy.hysteresis) / (1 - state.policy.cushion) / max(state.costs.slowdown, 1)
        )
        written = int(of.length[place] - of.prompt[place])
        each = stretch * step[:, place]
        first = each + stretch * reading[:, place] * (not written)
        fits = (first <= of.first_token[place]) & (each <= of.per_token[place]) & of.allowed[:, place]
        fits &= first + each * (written + self.forecast.tokens[place] - 1) <= of.total[place]
        return int(max(fits.nonzero()[0], default=of.allowed[:, place].argmax()))

    def hopeless(self, place: int) -> bool:
        """Whether a new request would miss its budget even with the server to itself."""
        of, (reading, _, step) = self.forecast.of, (each[self._fastest[place], place] for each in self.forecast.options)
        last = self._alone[self._fastest[place], place]
        return bool(last > of.total[place] or reading + step > of.first_token[place] or step > of.per_token[place])

    def shortfall(self, new: list[int]) -> float | None:
        """None if the new requests can be promised. Otherwise, a time from now that they would need at the least."""
        forecast = self.forecast
        need = forecast.need(self._fastest[None])[0]
        broken = self._broken(need)
        broken[: forecast.first_claim[new].min()] = False
        if not broken.any() and self._paces(1.0)[self._fastest[new], new].all():
            return None
        # A later deadline must be past the last claim that it now pushes over, and then hold by itself.
        own = (forecast.owner == max(new)).nonzero()[0][-1]
        behind = max([own, *broken.nonzero()[0][-1:]])
        return float(
            max((need[behind] + forecast.reserve[own]) * self._state.margin, forecast.due[behind] * (behind > own))
        )

    def finish(self, tiers: Ints, place: int) -> float:
        """When a request is likely to end, in seconds from now."""
        forecast = self.forecast
        likely, due = forecast.likely_end(tiers, place, self._now), float(forecast.last_due[place])
        # The others may use its slack, and no more.
        if likely <= (latest := due / self._state.margin / (1 + self._state.policy.hysteresis)):
            return likely
        least = forecast.side_by_side(tiers[None], forecast.last_due[None] <= due, int(forecast.tokens[place]))
        return max(latest, float(least[0]))

    def _climb(self, higher: Flags, tiers: Ints, load: Floats, kept: Flags | None = None) -> tuple[Ints, Ints]:
        """The tiers to which there is room to climb, and those to which each request could climb by itself."""
        if not (higher & self.forecast.of.allowed)[load < 1].any():
            return tiers, tiers
        caution = 1 + self._state.policy.hysteresis
        cases = self._cases(higher, caution, tiers)
        return self._highest(cases, self.forecast.need(cases, kept), caution, load, kept), cases[-1]

    def _cases(self, choices: Flags, caution: float, otherwise: Ints) -> Ints:
        """Case c puts each request on the highest of its choices, up to tier c, that it could keep by itself."""
        forecast, (reading, _, step) = self.forecast, self.forecast.options
        alone = reading.take(forecast.owner, 1) + step.take(forecast.owner, 1) * forecast.steps + forecast.reserve
        tiers, claims = (alone * (self._state.margin * caution) > forecast.room).nonzero()
        fits = choices & forecast.of.allowed & self._paces(caution)
        fits[tiers, forecast.owner[claims]] = False
        return np.maximum(np.maximum.accumulate(fits * self._levels), otherwise)

    def _paces(self, caution: float) -> Flags:
        """By tier and request, whether a step is quick enough for the budget per token."""
        stretch = self._state.margin * caution / (1 - self._state.policy.cushion)
        return self.forecast.options[2] * stretch <= self.forecast.of.per_token

    def _highest(self, cases: Ints, need: Floats, caution: float, load: Floats, kept: Flags | None) -> Ints:
        """Gives each request the highest case that all claims which count it can bear, beside that case's `load`."""
        forecast, state = self.forecast, self._state
        left = 1 - load[:, None]
        ahead = np.maximum(forecast.room, min(state.traffic.typical_span, state.policy.patience))
        holds = (need + forecast.reserve) * (state.margin * caution) <= np.minimum(forecast.room, ahead * left)
        if kept is not None:
            holds |= ~kept[forecast.owner]
        highest = (np.concatenate([holds, left > 0], 1) * self._levels).max(0)  # the last is for those with no claim
        tiers: Ints = cases[np.minimum.accumulate(highest[::-1])[::-1][forecast.first_claim], self._places]
        return tiers

    def _broken(self, need: Floats) -> Flags:
        """The claims that are not met. A promise must be met with its margin and its reserve."""
        forecast, of = self.forecast, self.forecast.of
        promise = (need + forecast.reserve) * self._state.margin > forecast.room
        # A stream that is behind its pace may yet catch up, so its next token is never a reason to give up.
        final = forecast.on_last | (of.length == of.prompt)[forecast.owner]
        broken: Flags = final & np.where(of.promised[forecast.owner], promise, need > forecast.due)
        return broken

    def _keepable(self, fastest: Ints, need: Floats) -> Flags:
        """Keeps as many budgets as it can, by Moore's rule: where a claim fails, the largest request in it goes."""
        forecast, of, owner = self.forecast, self.forecast.of, self.forecast.owner
        kept, excused = np.ones(len(self._places), bool), np.zeros(len(need), bool)
        while (broken := self._broken(need) & kept[owner] & ~excused).any():
            claim = int(broken.argmax())
            reading, _, step = (seconds[fastest[0], self._places] for seconds in forecast.options)
            lost = owner[broken & (reading[owner] + step[owner] * forecast.steps > forecast.due)]  # even by themselves
            if not len(lost):
                counted = kept & (self._places <= forecast.last_counted[claim])
                # Others give way to a promise's margin only if that restores it.
                pressing = need[claim] > forecast.due[claim]
                pressing = pressing or not self._broken(forecast.need(fastest, kept & of.promised)[0])[claim]
                if pressing and (counted & ~of.promised).any():
                    counted &= ~of.promised
                elif need[claim] - forecast.due[claim] <= (self._state.margin - 1) * forecast.claim_span[claim]:
                    # Promises give way to each other only when no error of the forecast could save them.
                    excused[claim] = True
                    continue
                among = counted.nonzero()[0]
                lost = among[np.lexsort(((reading + step * forecast.tokens)[among], of.priority[among]))[-1:]]
            kept[lost] = False
            need = forecast.need(fastest, kept)[0]
        return kept
