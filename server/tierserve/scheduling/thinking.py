"""Tracks the answers that may start with thinking, and closes the thinking when it would leave no room for the rest.

It is closed by forcing the tokens of the next positions. That survives preemption and moves, which keep positions.
"""

from collections import deque
from collections.abc import Callable
from dataclasses import dataclass
from math import inf

import numpy as np

from tierserve.scheduling.drafting import MAX_DRAFTS
from tierserve.scheduling.forecast import Forecast
from tierserve.scheduling.messages import CutReason, Thinking
from tierserve.scheduling.sequence import Sequence
from tierserve.scheduling.state import State

# The tokens expected after the thinking, until real answers have ended. SmolLM3 often takes over 128.
INITIAL_ANSWER_TOKENS = 192
INITIAL_WEIGHT = 4  # it counts as this many answers, so that a few short ones do not lower the estimate
GRAMMAR_ROOM = 256  # tokens of `max_tokens` that are kept for an answer with a grammar, up to half of them


@dataclass(slots=True)
class _Progress:
    thinking: Thinking
    read: int  # the position up to which its tokens have been looked at
    limit: float  # the position at which it is closed
    reason: CutReason
    closing_ids: list[int]
    no_drafts: bool  # the table's two flags, as the request's sampling options set them
    processes_logits: bool
    text: str = ""  # the last few characters
    shortened: bool = False  # its budget is planned for the answer alone, and it thinks in the time to spare


class ThinkingTracker:
    """It matches markers in text, through `token_text`, since a model may write one in several tokens."""

    def __init__(self, state: State, token_text: Callable[[int], str]) -> None:
        self._state, self._table, self._token_text = state, state.table, token_text
        self.tracked: dict[Sequence, _Progress] = {}
        self._lengths = deque([INITIAL_ANSWER_TOKENS] * INITIAL_WEIGHT, state.policy.memory)
        self._likely_answer = INITIAL_ANSWER_TOKENS
        self._check_at = inf

    def track(self, sequence: Sequence, thinking: Thinking) -> None:
        request = sequence.request
        most = inf if thinking.max_tokens is None else thinking.max_tokens
        if request.sampling.grammar:
            most = min(most, request.max_tokens - min(GRAMMAR_ROOM, request.max_tokens // 2))
        closing = thinking.closing_ids
        limit = sequence.prompt_length + most - len(closing)
        flags = bool(self._table.no_drafts[sequence.slot]), bool(self._table.processes_logits[sequence.slot])
        self.tracked[sequence] = _Progress(thinking, sequence.prompt_length, limit, "length", closing, *flags)
        sequence.phase = "undecided"
        if thinking.begun:
            self._open(sequence)

    def review(self, now: float) -> None:
        """Call it before each step is planned."""
        for sequence, progress in list(self.tracked.items()):
            if sequence.ended:
                self._forget(sequence)
            elif sequence.phase != "answering":
                self._read(sequence, progress)
        if now >= self._check_at:
            self._check_deadlines(now)
        for sequence, progress in list(self.tracked.items()):
            self._update(sequence, progress)

    def shorten(self, sequence: Sequence) -> bool:
        """For a budget that is about to be given up. Returns whether less thinking might still keep it."""
        progress, table, slot = self.tracked.get(sequence), self._table, sequence.slot
        if not progress or progress.shortened or sequence.phase == "answering" or not self._has_deadline(sequence):
            return False
        progress.shortened = True
        table.planned_tokens[slot] = self._answer_tokens(sequence) + _closing_length(progress.thinking)
        table.allowed[table.tier[slot] + 1 :, slot] = False  # a climb would only shorten it further
        return True

    def _read(self, sequence: Sequence, progress: _Progress) -> None:
        thinking, known = progress.thinking, int(self._table.length[sequence.slot])  # drafts lie beyond that
        for token in sequence.tokens[progress.read : known]:
            progress.read += 1
            progress.text += self._token_text(token)
            if sequence.phase == "undecided":
                progress.text = progress.text.lstrip()
                if progress.text.startswith(thinking.opening):
                    self._open(sequence)
                elif not thinking.opening.startswith(progress.text):
                    sequence.phase = "answering"
                    return
            elif thinking.closing in progress.text:
                self._close(sequence, progress, [])
                return
            else:
                progress.text = progress.text[-len(thinking.closing) :]

    def _open(self, sequence: Sequence) -> None:
        sequence.phase = "thinking"
        if self._has_deadline(sequence):
            self._check_at = -inf

    def _close(self, sequence: Sequence, progress: _Progress, ids: list[int]) -> None:
        if sequence.request.sampling.grammar:  # it would not let the model write its usual white space
            ids = ids + progress.thinking.gap_ids
        sequence.forced = dict(enumerate(ids, progress.read))
        sequence.phase, sequence.answer_start = "answering", progress.read + len(ids)

    def _update(self, sequence: Sequence, progress: _Progress) -> None:
        """Closes thinking that has reached its limit, and sets the sequence's flags and planned length."""
        table, slot, thinking = self._table, sequence.slot, progress.thinking
        length = int(table.length[slot])
        if sequence.phase == "thinking" and len(sequence.tokens) == length:  # no draft, and no token in flight
            if length >= progress.limit:
                sequence.cut = progress.reason
                self._close(sequence, progress, progress.closing_ids)
            elif sequence.request.sampling.grammar and progress.text.endswith(thinking.closing[:-1]):
                # A longer token could end the marker and start the answer, unseen by the grammar.
                last = thinking.closing_ids[-1]
                sequence.forced = {length: last} if self._token_text(last) == thinking.closing[-1] else {}

        # Near its limit it goes one known token at a time, so that it cannot overshoot or be closed twice.
        answering = sequence.phase == "answering"
        one_at_a_time = length < sequence.answer_start if answering else length + MAX_DRAFTS + 1 >= progress.limit
        table.no_drafts[slot] = progress.no_drafts or one_at_a_time
        table.processes_logits[slot] = progress.processes_logits or one_at_a_time
        table.no_overlap[slot] = one_at_a_time or (progress.no_drafts and not answering)
        if not answering:
            return
        if sequence.answer_start > sequence.prompt_length and self._has_deadline(sequence):
            written = length - sequence.answer_start  # the thinking says nothing of the answer's length
            table.planned_tokens[slot] = max(self._answer_tokens(sequence) - written, written // 2 + 1)
        elif not one_at_a_time:
            table.planned_tokens[slot] = 0
            del self.tracked[sequence]

    def _check_deadlines(self, now: float) -> None:
        """Closes the thinking of each request whose answer would no longer fit at the next check."""
        state, table, self._check_at = self._state, self._table, inf
        sequences = [each for each in self.tracked if each.phase == "thinking" and self._has_deadline(each)]
        if not (sequences := [each for each in sequences if table.length[each.slot] < table.limit[each.slot]]):
            return
        slots = [each.slot for each in sequences]
        reserves = [self._answer_tokens(each) + _closing_length(self.tracked[each].thinking) for each in sequences]
        planned, table.planned_tokens[slots] = table.planned_tokens[slots], reserves
        forecast = Forecast(state, now)
        table.planned_tokens[slots] = planned
        indices = [forecast.index_of(slot) for slot in slots]
        counted = forecast.next_due <= forecast.last_due[indices, None]
        needs = forecast.side_by_side(forecast.reqs.tier[None], counted, np.array(reserves)[:, None])
        policy = state.policy
        for sequence, need in zip(sequences, needs.tolist(), strict=True):
            total, progress = sequence.request.budget.total, self.tracked[sequence]
            left, interval = sequence.request.arrival + total * (1 - policy.cushion) - now, total / policy.reviews
            if need * state.margin * (1 + policy.hysteresis) + interval < left:
                self._check_at = min(self._check_at, now + interval)
            elif progress.limit > progress.read:
                self._close_for_deadline(sequence, progress)

    def _close_for_deadline(self, sequence: Sequence, progress: _Progress) -> None:
        """Makes `_update` close the thinking, with the out-of-time note if it fits the cap and `max_tokens`."""
        words = progress.thinking.out_of_time_ids
        room = self._table.limit[sequence.slot] - self._answer_tokens(sequence)
        if progress.read + MAX_DRAFTS + 1 + len(words) <= min(progress.limit, room):
            progress.closing_ids = words + progress.closing_ids
        progress.limit, progress.reason = 0, "deadline"

    def _answer_tokens(self, sequence: Sequence) -> int:
        """The tokens that are planned for after the thinking."""
        return max(min(self._likely_answer, sequence.request.max_tokens // 2), 1)

    def _has_deadline(self, sequence: Sequence) -> bool:
        return sequence.request.budget.total < inf

    def _forget(self, sequence: Sequence) -> None:
        del self.tracked[sequence]
        written, whole = len(sequence.tokens) - sequence.answer_start, sequence.tokens[-1] in sequence.request.stop_ids
        # An answer that was cut off gives only a lower bound, and is taken to have had a third to go.
        if sequence.answer_start > sequence.prompt_length and (whole or written >= self._likely_answer):
            self._lengths.append(max(written, 1) if whole else written * 3 // 2)
            rank = round(self._state.policy.length_quantile * (len(self._lengths) - 1))
            self._likely_answer = sorted(self._lengths)[rank]


def _closing_length(thinking: Thinking) -> int:
    """The tokens that it takes to close the thinking for a deadline."""
    return len(thinking.out_of_time_ids) + len(thinking.closing_ids)
