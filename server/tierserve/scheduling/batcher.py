"""Fills each step. The token that is due soonest leads, and other work joins as far as the claims' slack allows."""

from functools import cached_property
from math import inf

import numpy as np

from tierserve.scheduling.forecast import Forecast
from tierserve.scheduling.state import State
from tierserve.scheduling.table import Flags, Floats, Ints


class Batcher:
    def __init__(self, state: State, max_rows: int, max_outputs: int) -> None:
        self.state, self.max_rows, self.max_outputs = state, max_rows, max_outputs
        self.rungs = np.array([tier.rung for tier in state.lineup.tiers])
        self.levels = np.array([tier.level for tier in state.lineup.tiers])
        self._served = np.zeros(self.rungs[-1] + 1)  # seconds by rung, so that rungs take turns evenly
        self._credit = 0.0  # seconds that are owed to those who sit out

    def fill(self, forecast: Forecast, longest: float) -> tuple[Ints, Ints]:
        """The slots of the step, and how many rows each gets. No prompt makes it longer than `longest`."""
        of = forecast.of
        ready = of.running & (of.computed < of.length)
        foreground = ready & (of.priority <= 0)
        wanted = foreground if foreground.any() else ready
        step = _Filling(self, forecast, self._leader(forecast, wanted))
        longest = min(longest, self.state.policy.step_share * self.state.traffic.shortest_span(forecast.now))
        step.fill(wanted, longest)
        self._served[step.rung] += step.seconds
        np.maximum(self._served, self._served[step.rung] - 2 * step.seconds, out=self._served)
        step = self._give_turn(step, ready)
        chosen = step.rows.nonzero()[0]
        return forecast.slots[chosen], step.rows[chosen]

    def fits_whole(self, slots: Ints, gaps: Ints) -> bool:
        """Whether these are plain foreground requests of one rung, whose gaps one step can close."""
        table = self.state.table
        if gaps.sum() > self.max_rows or len(slots) + table.drafted[slots].sum() > self.max_outputs:
            return False
        rungs = self.rungs[table.tier]
        unusual = (table.unscored < table.prompt - 1) | (table.priority > 0) | table.all_tiers
        return not np.count_nonzero((unusual | (rungs != rungs[slots[0]]))[slots])

    def _leader(self, forecast: Forecast, wanted: Flags) -> int:
        """The soonest place, or the first on a rung that has had less time, if the claims before it can wait."""
        leader, rungs = int(wanted.argmax()), self.rungs[forecast.of.tier]
        if len(self._served) > 1 and (others := wanted & (self._served[rungs] < self._served[rungs[leader]])).any():
            other = int(others.argmax())
            tier, costs = forecast.of.tier[other], self.state.costs
            if costs.slowdown * (costs.prices.step[tier] + costs.prices.stream[tier]) <= forecast.spare_for_prompts.min(
                initial=inf
            ):
                return other
        return leader

    def _give_turn(self, step: "_Filling", ready: Flags) -> "_Filling":
        """Nobody starves: a share of the time goes to whoever has sat out longest."""
        forecast, policy = step.forecast, self.state.policy
        if not (sitting := ready & (step.rows == 0)).any():
            self._credit = 0.0
            return step
        self._credit += policy.turn_share * step.seconds  # it is spent as soon as it buys a turn, so turns are short
        place = int(np.where(sitting, forecast.of.advanced_at, inf).argmin())
        turn = step if self.rungs[forecast.of.tier[place]] == step.rung else _Filling(self, forecast, place)
        spent = turn.squeeze_in(place, self._credit)
        self._credit -= spent
        return turn if spent else step


class _Filling:
    """A step as it fills up. Its arrays are by request, in the forecast's order."""

    def __init__(self, batcher: Batcher, forecast: Forecast, leader: int) -> None:
        self.forecast, self._batcher, self._leader = forecast, batcher, leader
        of, costs = forecast.of, batcher.state.costs
        self.rung = int(batcher.rungs[of.tier[leader]])
        self.rows: Ints = np.zeros(len(of.tier), int)
        self.seconds = 0.0
        self._free_rows, self._free_outputs = batcher.max_rows, batcher.max_outputs
        self._tiers = set[int]()
        self._gap = of.length + of.drafted - of.computed
        self._decoding = (of.length - of.computed == 1) & (of.length > of.prompt)
        self._reads = 1 + of.all_tiers * batcher.levels[of.tier]  # outputs for each row that has any
        self._added: Floats = np.zeros(len(of.tier))  # seconds that each request adds to the step
        self._single_step = costs.slowdown * float(
            costs.prices.step[of.tier[leader]] + costs.prices.stream[of.tier[leader]]
        )

    def fill(self, wanted: Flags, longest: float) -> None:
        forecast, state = self.forecast, self._batcher.state
        of = forecast.of
        # A step shorter than two single ones would spend most of its time on reading the weights.
        longest = max(longest if of.priority[self._leader] <= 0 else 0, 2 * self._single_step)
        wanted = self._widen(wanted & (self._batcher.rungs[of.tier] == self.rung))
        prompts, answers = wanted & ~self._decoding, wanted & self._decoding
        if prompts[self._leader]:  # so that answers cannot take all of the rows and outputs
            self._take(self._leader, 1)
        if answers.any():
            self._take_in_order(answers, state.costs.slowdown * state.costs.prices.token(of.tier, of.length), longest)
        if prompts.any():
            self._take_in_order(prompts, self._row_seconds, longest, in_parts=True)

    def squeeze_in(self, place: int, seconds: float) -> float:
        """Adds one more run, as long as `seconds` allows. Gives its cost, which is nothing if it does not fit."""
        tier = int(self.forecast.of.tier[place])
        widening, row = self._widening(tier), self._row_seconds[place]
        # A prompt waits until its rows outweigh the weights that are read for them.
        least = self._gap[place] if self._decoding[place] else min(self._gap[place], int(widening / row) + 1)
        rows = min(int(max(seconds - widening, 0) / row), self._most_rows(place))
        if rows < (least if self._decoding[place] else max(min(least, self._most_rows(place)), 1)):
            return 0.0
        self._take(place, rows)
        return float(widening + rows * row)

    @cached_property
    def _row_seconds(self) -> Floats:
        of, costs = self.forecast.of, self._batcher.state.costs
        seconds: Floats = costs.slowdown * (costs.prices.row[of.tier] + costs.prices.pair[of.tier] * of.computed)
        return seconds

    @cached_property
    def _before_outputs(self) -> Ints:
        """The rows of each gap that come before its first output."""
        of = self.forecast.of
        return np.maximum(np.where(of.unscored < of.prompt - 1, of.unscored, of.length - 1) - of.computed, 0)

    def _widening(self, tier: int) -> float:
        """What a step costs more for having a tier in it."""
        costs = self._batcher.state.costs
        if tier in self._tiers:
            return 0.0
        shared = costs.prices.shared[max(self._tiers, default=-1) + 1 : tier + 1].sum()
        return float(costs.slowdown * (costs.prices.own[tier] + shared))

    def _widen(self, wanted: Flags) -> Flags:
        """Lets each further tier in if the claims before its first request can bear it. Gives who is left."""
        tiers, waiting = self.forecast.of.tier, wanted
        while waiting.any():
            place = int(waiting.argmax())
            tier = int(tiers[place])
            seconds, others = self._widening(tier), tiers != tier
            if not self._tiers or seconds <= self._left(self.forecast.spare_for_answers)[
                self.forecast.due < self.forecast.last_due[place]
            ].min(initial=inf):
                self._tiers.add(tier)
                self._added[place] += seconds
                self.seconds += seconds
            else:
                wanted = wanted & others
            waiting = waiting & others
        return wanted

    def _left(self, spare: Floats) -> Floats:
        """What each claim still has to spare, after the work in the step that its forecast does not count."""
        added = self._added.cumsum()
        left: Floats = spare - (added[-1] - added[self.forecast.last_counted])
        return left

    def _take_in_order(self, wanted: Flags, row_seconds: Floats, longest: float, in_parts: bool = False) -> None:
        """Takes whole gaps until one does not fit, and then perhaps a part of that one."""
        gaps = (self._gap - self.rows) * wanted
        outputs = (
            (gaps - np.maximum(self._before_outputs - self.rows, 0) if in_parts else gaps) * self._reads * wanted
        ).cumsum()
        seconds = gaps * row_seconds
        so_far = seconds.cumsum()
        room = np.full(len(gaps), longest)
        if (forecast := self.forecast).live:
            left = (
                self._left(forecast.spare_for_prompts if in_parts else forecast.spare_for_answers)
                + so_far[forecast.last_counted]
            )
            room = np.minimum.accumulate(np.concatenate([[longest], left]))[forecast.first_claim]
        room[self._leader] = longest if in_parts else inf
        fits = (so_far <= room) & (gaps.cumsum() <= self._free_rows) & (outputs <= self._free_outputs)
        stop = int((wanted & ~fits).argmax()) if (wanted & ~fits).any() else len(gaps)
        if stop:
            self.rows[:stop] += gaps[:stop]
            self._added[:stop] += seconds[:stop]
            self.seconds += float(so_far[stop - 1])
            self._free_rows -= int(gaps[:stop].sum())
            self._free_outputs -= int(outputs[stop - 1])
        if in_parts and stop < len(gaps):
            affordable = (room[stop] - so_far[stop] + seconds[stop]) / row_seconds[stop]
            if (rows := int(min(affordable, self._most_rows(stop)))) > 0:
                self._take(stop, rows)
                self.seconds += rows * float(row_seconds[stop])

    def _most_rows(self, place: int) -> int:
        done = int(self.rows[place])
        if not (done or self._free_outputs >= self._reads[place]):
            return 0
        by_outputs = max(self._before_outputs[place] - done, 0) + max(self._free_outputs, 0) // self._reads[place]
        return int(min(self._gap[place] - done, self._free_rows, by_outputs))

    def _take(self, place: int, rows: int) -> None:
        done = int(self.rows[place])
        outputs = max(done + rows - max(self._before_outputs[place], done), 0) * self._reads[place]
        self.rows[place] += rows
        self._free_rows -= rows
        self._free_outputs -= max(int(outputs), not done)  # outputs bound the runs too
