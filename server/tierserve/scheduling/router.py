"""Chooses tiers: the highest that leave every claim its margin, and room for the requests that are still to come."""

from math import inf
from typing import NamedTuple

import numpy as np

from tierserve.scheduling.forecast import NEVER, Forecast, State
from tierserve.scheduling.table import Flags, Floats, Ints

RESEND_ALLOWANCE = 1.05  # on `needed`, since a request that is sent again meets a slightly different server
MOST_LOAD = 0.9  # beyond which a forecast is stretched no further


class Review(NamedTuple):
    moves: dict[int, int]  # the new tier, by slot
    given_up: list[int]  # slots


class Router:
    """The decisions on one forecast. It changes nothing itself."""

    def __init__(self, state: State, now: float) -> None:
        self._state, self._now = state, now
        self.forecast = forecast = Forecast(state, now)
        of, (reading, _, step) = forecast.of, forecast.options
        self._claims, self._levels = np.arange(len(forecast.slots)), np.arange(len(of.allowed))[:, None]
        self._alone: Floats = reading + step * forecast.tokens  # to its last token, by tier
        # With the price of a move, the tier that a request is on may be quicker than any below it.
        self._fastest: Ints = np.where(of.allowed, self._alone, inf).argmin(0)
        self._load = state.traffic.load(now)

    def review(self) -> Review:
        """Gives up the budgets that cannot be kept, moves down who must, and then moves up who can."""
        forecast, of, moves = self.forecast, self.forecast.of, self._state.policy.moves
        here = self._alone[of.tier, self._claims]
        moved = np.where(self._now - of.moved_at < self._state.policy.patience, of.moves, 0)
        # The rule against flapping: only an answer's first move may go part of the way down, and no climb is its last.
        lower = (self._levels == of.tier) | ((self._levels < of.tier) & (self._alone < here) & (moved == 0))
        fastest = np.where(moved < moves, self._fastest, of.tier)
        cases = self._cases(lower, 1.0, fastest)
        need = forecast.need(cases)
        kept = self._keepable(cases[:1], need[0])
        if not kept.all():
            need = forecast.need(cases, kept)
        tiers = np.where(kept, self._highest(cases, need, 1.0, kept), fastest)

        reading, _, step = forecast.options
        repays = reading - reading[of.tier, self._claims] <= step * forecast.tokens
        higher = (self._levels > of.tier) & repays & (moved < moves - 1) & (tiers == of.tier) & kept
        if (higher & of.allowed).any():
            tiers = self._climb(higher, tiers, kept)
        changed = (tiers != of.tier) & forecast.last
        slots = forecast.slots
        new_tiers = dict(zip(slots[changed].tolist(), tiers[changed].tolist(), strict=True))
        return Review(new_tiers, slots[~kept & forecast.last].tolist())

    def place(self, new: Flags) -> Ints:
        """Everyone's tiers once the new requests have climbed from their fastest as far as there is room."""
        tiers = np.where(new, self._fastest, self.forecast.of.tier)
        higher = (self._levels > tiers) & new & self.forecast.of.allowed
        return self._climb(higher, tiers) if higher.any() else tiers

    def idle_tier(self, mine: Flags) -> int:
        """What a request would get if it had the server to itself, for its whole budget, at the usual speed."""
        forecast, state = self.forecast, self._state
        of, (reading, _, step) = forecast.of, forecast.options
        stretch = state.margin * (1 + state.policy.hysteresis) / max(state.costs.slowdown, 1)
        whole = np.where(forecast.last, forecast.tokens + of.length - of.prompt, 1)[mine]
        need = stretch * (reading[:, mine] * (of.computed[mine] == 0) + step[:, mine] * whole)
        fits = (need <= (1 - state.policy.cushion) * forecast.span[mine]) & of.allowed[:, mine]
        fits &= stretch * step[:, mine] <= of.per_token[mine]
        return int(max(fits.all(1).nonzero()[0], default=0))

    def shortfall(self, new: Flags) -> float | None:
        """None if the new requests can be promised. Otherwise, a time from now for which they could at least be."""
        forecast = self.forecast
        need = forecast.need(self._fastest[None])[0]
        broken = self._broken(need) & (self._claims >= new.argmax())
        paced = self._paces(1.0)[self._fastest, self._claims][new]
        if not broken.any() and paced.all():
            return None
        # A later deadline must clear the last claim that it now pushes over, and then hold by itself.
        own = (new & forecast.last).nonzero()[0][-1]
        reserve = np.broadcast_to(forecast.reserve, need.shape)[own]
        behind = max([own, *broken.nonzero()[0][-1:]])
        return float(max((need[behind] + reserve) * self._state.margin, forecast.time[behind] * (behind > own)))

    def finish(self, tiers: Ints, mine: Flags) -> float:
        """When a request is likely to end, in seconds from now."""
        forecast = self.forecast
        own = (mine & forecast.last).nonzero()[0][-1]
        beside = forecast.of.priority <= max(forecast.of.priority[own], 0)
        together = forecast.need(tiers[None], beside, int(forecast.tokens[own]))[0, -1]
        likely = together / (1 - min(self._load[0], MOST_LOAD))
        if len(tiers) > 1 and forecast.live[own]:  # the others may use its slack, and no more
            least = forecast.need(tiers[None])[0, own]
            likely = max(min(likely, forecast.room[own] / self._state.margin), least)
        return float(likely)

    def _climb(self, higher: Flags, tiers: Ints, kept: Flags | None = None) -> Ints:
        caution = 1 + self._state.policy.hysteresis
        cases = self._cases(higher, caution, tiers)
        return self._highest(cases, self.forecast.need(cases, kept), caution, kept)

    def _cases(self, choices: Flags, caution: float, otherwise: Ints) -> Ints:
        """Case c puts each request on the highest of its choices, up to tier c, that it could keep by itself."""
        forecast = self.forecast
        reading, _, step = forecast.options
        alone = (reading + step * forecast.steps + forecast.reserve) * (self._state.margin * caution)
        fits = (alone <= forecast.room) & self._paces(caution)
        if not forecast.last.all():  # both of a request's claims must fit
            failed = np.zeros((len(fits), forecast.slots.max() + 1), bool)
            np.logical_or.at(failed, (slice(None), forecast.slots), ~fits)
            fits = ~failed[:, forecast.slots]
        cases: Ints = np.maximum.accumulate((choices & fits & forecast.of.allowed) * self._levels)
        return np.maximum(cases, otherwise)

    def _paces(self, caution: float) -> Flags:
        """By tier and claim, whether a step is quick enough for the request's budget per token."""
        state, forecast = self._state, self.forecast
        quick: Flags = forecast.options[2] * (state.margin * caution) <= forecast.of.per_token * (
            1 - state.policy.cushion
        )
        return quick

    def _highest(self, cases: Ints, need: Floats, caution: float, kept: Flags | None) -> Ints:
        """Gives each request the highest case that its own claims, and all later ones, can bear."""
        forecast, state = self.forecast, self._state
        # A tier is worth its time only if those who arrive next can still have the tier below it.
        coming = np.concatenate([[0], self._load[:-1]])[:, None]
        ahead = np.maximum(forecast.room, min(state.traffic.typical_span, NEVER))
        room = np.minimum(forecast.room, ahead * (1 - coming))
        holds = (need + forecast.reserve) * (state.margin * caution) <= room
        if kept is not None:
            holds |= ~kept
        level = np.minimum.accumulate((holds * self._levels).max(0)[::-1])[::-1]
        if not forecast.last.all():  # a request goes by its first claim, which has the later ones behind it
            by_slot = np.zeros(forecast.slots.max() + 1, int)
            by_slot[forecast.slots[forecast.first]] = level[forecast.first]
            level = by_slot[forecast.slots]
        tiers: Ints = cases[level, self._claims]
        return tiers

    def _broken(self, need: Floats) -> Flags:
        """The claims that are not met. A promise must be met with its margin and its reserve."""
        forecast, of = self.forecast, self.forecast.of
        promised = (need + forecast.reserve) * self._state.margin > forecast.room
        # A stream that is behind its pace may yet catch up, so only its last claim can be lost.
        final = forecast.live & (forecast.last | (of.length == of.prompt))
        broken: Flags = final & np.where(of.promised, promised, need > forecast.time)
        return broken

    def _keepable(self, fastest: Ints, need: Floats) -> Flags:
        """Keeps as many budgets as can be kept, by Moore's rule: where a claim fails, the largest up to it goes."""
        forecast, of = self.forecast, self.forecast.of
        kept, excused = np.ones(len(need), bool), np.zeros(len(need), bool)
        reading, _, step = (seconds[fastest[0], self._claims] for seconds in forecast.options)
        size = reading + step * forecast.steps
        while (broken := self._broken(need) & kept & ~excused).any():
            claim = int(broken.argmax())
            lost = broken & (size > forecast.time)  # even by themselves
            if not lost.any():
                promised = of.promised[: claim + 1]
                candidates = kept[: claim + 1] & ~promised
                if not candidates.any():
                    # Promises give way to each other only when the time is really not there.
                    excused[claim] = need[claim] <= forecast.time[claim]
                    candidates = kept[: claim + 1] & ~excused[claim]
                if len(among := candidates.nonzero()[0]):
                    lost[among[np.lexsort((size[among], of.priority[among]))[-1]]] = True
            if lost.any():
                kept &= ~np.isin(forecast.slots, forecast.slots[lost])
                need = forecast.need(fastest, kept)[0]
        return kept
