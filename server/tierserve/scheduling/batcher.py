"""Fills each step. The request that is due soonest leads, and others join as far as the claims' slack allows.

`forecast.py` defines claims and slack. A request's *gap* is its tokens that have no KV yet.
"""

from functools import cached_property
from math import inf

import numpy as np

from tierserve.scheduling.forecast import Forecast
from tierserve.scheduling.state import State
from tierserve.scheduling.table import Flags, Floats, Ints


class Batcher:
    def __init__(self, state: State, max_rows: int, max_outputs: int) -> None:
        self.state, self.max_rows, self.max_outputs = state, max_rows, max_outputs
        self.rungs = state.rungs
        self.levels = np.array([tier.level for tier in state.lineup.tiers])
        self._served = np.zeros(self.rungs[-1] + 1)  # seconds by rung, so that rungs take turns evenly
        self._credit = 0.0  # seconds that are owed to the ready requests that steps leave out

    def fill(self, forecast: Forecast, longest: float) -> tuple[Ints, Ints]:
        """The slots of the step, and how many rows each gets. No prompt makes it longer than `longest`."""
        reqs = forecast.reqs
        ready = reqs.running & (reqs.computed < reqs.length)
        foreground = ready & (reqs.priority <= 0)
        wanted = foreground if foreground.any() else ready
        step = _StepBuilder(self, forecast, self._leader(forecast, wanted))
        longest = min(longest, self.state.policy.step_share * self.state.traffic.shortest_span(forecast.now))
        step.fill(wanted, longest)
        self._served[step.rung] += step.seconds
        np.maximum(self._served, self._served[step.rung] - 2 * step.seconds, out=self._served)
        step = self._give_turn(step, ready)
        chosen = step.rows.nonzero()[0]
        return forecast.slots[chosen], step.rows[chosen]

    def fits_whole(self, slots: Ints, gaps: Ints) -> bool:
        """Whether one step can run all of these gaps: foreground requests of one rung, with no extra outputs."""
        table = self.state.table
        if gaps.sum() > self.max_rows or len(slots) + table.drafted[slots].sum() > self.max_outputs:
            return False
        rungs = self.rungs[table.tier]
        unusual = (table.score_from < table.prompt - 1) | (table.priority > 0) | table.tier_logprobs
        return not np.count_nonzero((unusual | (rungs != rungs[slots[0]]))[slots])

    def _leader(self, forecast: Forecast, wanted: Flags) -> int:
        """The request that is due soonest, or the first on a rung that has had less time if every claim can wait."""
        leader, rungs = int(wanted.argmax()), self.rungs[forecast.reqs.tier]
        if len(self._served) > 1 and (others := wanted & (self._served[rungs] < self._served[rungs[leader]])).any():
            other = int(others.argmax())
            tier, costs = forecast.reqs.tier[other], self.state.costs
            step = costs.slowdown * (costs.prices.step[tier] + costs.prices.stream[tier])
            if step <= forecast.spare_for_prompts.min(initial=inf):
                return other
        return leader

    def _give_turn(self, step: "_StepBuilder", ready: Flags) -> "_StepBuilder":
        """Prevents starvation: a share of the time goes to the request that has waited longest for a step."""
        forecast, policy = step.forecast, self.state.policy
        if not (sitting := ready & (step.rows == 0)).any():
            self._credit = 0.0
            return step
        self._credit += policy.turn_share * step.seconds  # spent as soon as it covers a turn, so turns are short
        index = int(np.where(sitting, forecast.reqs.advanced_at, inf).argmin())
        turn = step if self.rungs[forecast.reqs.tier[index]] == step.rung else _StepBuilder(self, forecast, index)
        spent = turn.squeeze_in(index, self._credit)
        self._credit -= spent
        return turn if spent else step


class _StepBuilder:
    """A step as it fills up. Its arrays are by request, in the forecast's order."""

    def __init__(self, batcher: Batcher, forecast: Forecast, leader: int) -> None:
        self.forecast, self._batcher, self._leader = forecast, batcher, leader
        reqs, costs = forecast.reqs, batcher.state.costs
        self.rung = int(batcher.rungs[reqs.tier[leader]])
        self.rows: Ints = np.zeros(len(reqs.tier), int)
        self.seconds = 0.0
        self._free_rows, self._free_outputs = batcher.max_rows, batcher.max_outputs
        self._tiers = set[int]()
        self._gap = reqs.length + reqs.drafted - reqs.computed
        self._decoding = (reqs.length - reqs.computed == 1) & (reqs.length > reqs.prompt)
        self._reads = 1 + reqs.tier_logprobs * batcher.levels[reqs.tier]  # outputs for each row that has any
        self._added: Floats = np.zeros(len(reqs.tier))  # seconds that each request adds to the step
        self._single_step = costs.slowdown * float(
            costs.prices.step[reqs.tier[leader]] + costs.prices.stream[reqs.tier[leader]]
        )

    def fill(self, wanted: Flags, longest: float) -> None:
        forecast, state = self.forecast, self._batcher.state
        reqs = forecast.reqs
        # A step shorter than two single ones would spend most of its time on reading the weights.
        longest = max(longest if reqs.priority[self._leader] <= 0 else 0, 2 * self._single_step)
        wanted = self._widen(wanted & (self._batcher.rungs[reqs.tier] == self.rung))
        prompts, answers = wanted & ~self._decoding, wanted & self._decoding
        if prompts[self._leader]:  # so that answers cannot take all of the rows and outputs
            self._take(self._leader, 1)
        if answers.any():
            token_seconds = state.costs.slowdown * state.costs.prices.token(reqs.tier, reqs.length)
            self._take_in_order(answers, token_seconds, longest)
        if prompts.any():
            self._take_in_order(prompts, self._row_seconds, longest, in_parts=True)

    def squeeze_in(self, index: int, seconds: float) -> float:
        """Adds one more run, as long as `seconds` allows. Returns its cost, or 0 if it does not fit."""
        tier = int(self.forecast.reqs.tier[index])
        widening, row = self._widening(tier), self._row_seconds[index]
        # A prompt waits until it can have enough rows to cost more than reading its tier's weights.
        least = self._gap[index] if self._decoding[index] else min(self._gap[index], int(widening / row) + 1)
        rows = min(int(max(seconds - widening, 0) / row), self._most_rows(index))
        if rows < (least if self._decoding[index] else max(min(least, self._most_rows(index)), 1)):
            return 0.0
        self._take(index, rows)
        return float(widening + rows * row)

    @cached_property
    def _row_seconds(self) -> Floats:
        reqs, costs = self.forecast.reqs, self._batcher.state.costs
        seconds: Floats = costs.slowdown * (costs.prices.row[reqs.tier] + costs.prices.pair[reqs.tier] * reqs.computed)
        return seconds

    @cached_property
    def _before_outputs(self) -> Ints:
        """The rows of each gap that come before its first output."""
        reqs = self.forecast.reqs
        first_output = np.where(reqs.score_from < reqs.prompt - 1, reqs.score_from, reqs.length - 1)
        return np.maximum(first_output - reqs.computed, 0)

    def _widening(self, tier: int) -> float:
        """The extra seconds that the step takes if this tier joins it."""
        costs = self._batcher.state.costs
        if tier in self._tiers:
            return 0.0
        shared = costs.prices.shared[max(self._tiers, default=-1) + 1 : tier + 1].sum()
        return float(costs.slowdown * (costs.prices.own[tier] + shared))

    def _widen(self, wanted: Flags) -> Flags:
        """Adds each tier that the claims before its first request have time for. Returns the requests on those."""
        tiers, waiting = self.forecast.reqs.tier, wanted
        while waiting.any():
            index = int(waiting.argmax())
            tier = int(tiers[index])
            seconds, others = self._widening(tier), tiers != tier
            if not self._tiers or seconds <= self._left(self.forecast.spare_for_answers)[
                self.forecast.due < self.forecast.last_due[index]
            ].min(initial=inf):
                self._tiers.add(tier)
                self._added[index] += seconds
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

    def _most_rows(self, index: int) -> int:
        done = int(self.rows[index])
        if not (done or self._free_outputs >= self._reads[index]):
            return 0
        by_outputs = max(self._before_outputs[index] - done, 0) + max(self._free_outputs, 0) // self._reads[index]
        return int(min(self._gap[index] - done, self._free_rows, by_outputs))

    def _take(self, index: int, rows: int) -> None:
        done = int(self.rows[index])
        outputs = max(done + rows - max(self._before_outputs[index], done), 0) * self._reads[index]
        self.rows[index] += rows
        self._free_rows -= rows
        self._free_outputs -= max(int(outputs), not done)  # outputs bound the runs too
