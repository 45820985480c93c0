"""Follows the answers that may start with reasoning, and closes it when it would leave no room for the rest.

It is closed by naming the tokens of the next positions. That survives preemption and moves, which keep positions.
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

FIRST_ANSWER = 192  # tokens that follow the thinking, until such answers have ended; SmolLM3 often takes over 128
FIRST_WEIGHT = 4  # answers that it stands for, so that a few short ones leave a long one its time
GRAMMAR_ROOM = 256  # tokens of `max_tokens` that are kept for an answer with a grammar, up to half of them


@dataclass(slots=True)
class _Thought:
    thinking: Thinking
    read: int  # the position up to which its tokens have been looked at
    limit: float  # the position at which it is closed
    reason: CutReason
    closing_ids: list[int]
    usual: tuple[bool, bool]  # whether the sequence is stepwise, and edited, for other reasons
    text: str = ""  # the last few characters
    shortened: bool = False  # its budget is planned for the answer alone, and it thinks in the time to spare


class Thoughts:
    """`spell` gives a token's text, since a model may write a marker in several tokens."""

    def __init__(self, state: State, spell: Callable[[int], str]) -> None:
        self._state, self._table, self._spell = state, state.table, spell
        self.followed: dict[Sequence, _Thought] = {}
        self._lengths, self._likely_answer = deque([FIRST_ANSWER] * FIRST_WEIGHT, state.policy.memory), FIRST_ANSWER
        self._check_at = inf

    def follow(self, sequence: Sequence, thinking: Thinking) -> None:
        request = sequence.request
        most = inf if thinking.max_tokens is None else thinking.max_tokens
        if request.sampling.grammar:
            most = min(most, request.max_tokens - min(GRAMMAR_ROOM, request.max_tokens // 2))
        closing = thinking.closing_ids
        limit = sequence.prompt_length + most - len(closing)
        usual = bool(self._table.stepwise[sequence.slot]), bool(self._table.edited[sequence.slot])
        self.followed[sequence] = _Thought(thinking, sequence.prompt_length, limit, "length", closing, usual)
        sequence.phase = "undecided"
        if thinking.begun:
            self._open(sequence)

    def review(self, now: float) -> None:
        """Comes before each step is planned."""
        for sequence, thought in list(self.followed.items()):
            if sequence.ended:
                self._forget(sequence)
            elif sequence.phase != "answering":
                self._read(sequence, thought)
        if now >= self._check_at:
            self._check_deadlines(now)
        for sequence, thought in list(self.followed.items()):
            self._steer(sequence, thought)

    def shorten(self, sequence: Sequence) -> bool:
        """For a budget that is about to be given up. Says if less thinking might yet keep it."""
        thought, table, slot = self.followed.get(sequence), self._table, sequence.slot
        if not thought or thought.shortened or sequence.phase == "answering" or not self._has_deadline(sequence):
            return False
        thought.shortened, table.planned[slot] = True, self._reserve(sequence) + _ending(thought.thinking)
        table.allowed[table.tier[slot] + 1 :, slot] = False  # a climb would only shorten it further
        return True

    def _read(self, sequence: Sequence, thought: _Thought) -> None:
        thinking, known = thought.thinking, int(self._table.length[sequence.slot])  # drafts lie beyond that
        for token in sequence.tokens[thought.read : known]:
            thought.read += 1
            thought.text += self._spell(token)
            if sequence.phase == "undecided":
                thought.text = thought.text.lstrip()
                if thought.text.startswith(thinking.opening):
                    self._open(sequence)
                elif not thinking.opening.startswith(thought.text):
                    sequence.phase = "answering"
                    return
            elif thinking.closing in thought.text:
                self._close(sequence, thought, [])
                return
            else:
                thought.text = thought.text[-len(thinking.closing) :]

    def _open(self, sequence: Sequence) -> None:
        sequence.phase = "thinking"
        if self._has_deadline(sequence):
            self._check_at = -inf

    def _close(self, sequence: Sequence, thought: _Thought, ids: list[int]) -> None:
        if sequence.request.sampling.grammar:  # it would not let the model write its usual white space
            ids = ids + thought.thinking.gap_ids
        sequence.forced = dict(enumerate(ids, thought.read))
        sequence.phase, sequence.answer_start = "answering", thought.read + len(ids)

    def _steer(self, sequence: Sequence, thought: _Thought) -> None:
        table, slot, thinking = self._table, sequence.slot, thought.thinking
        length = int(table.length[slot])
        if sequence.phase == "thinking" and len(sequence.tokens) == length:  # no draft, and no token in flight
            if length >= thought.limit:
                sequence.cut = thought.reason
                self._close(sequence, thought, thought.closing_ids)
            elif sequence.request.sampling.grammar and thought.text.endswith(thinking.closing[:-1]):
                # A longer token could end the marker and start the answer, unseen by the grammar.
                last = thinking.closing_ids[-1]
                sequence.forced = {length: last} if self._spell(last) == thinking.closing[-1] else {}

        # Near its limit it goes one known token at a time, so that it cannot overshoot or be closed twice.
        answering = sequence.phase == "answering"
        careful = length < sequence.answer_start if answering else length + MAX_DRAFTS + 1 >= thought.limit
        table.stepwise[slot], table.edited[slot] = thought.usual[0] or careful, thought.usual[1] or careful
        table.careful[slot] = careful or (thought.usual[0] and not answering)
        if not answering:
            return
        if sequence.answer_start > sequence.prompt_length and self._has_deadline(sequence):
            written = length - sequence.answer_start  # the thinking says nothing of the answer's length
            table.planned[slot] = max(self._reserve(sequence) - written, written // 2 + 1)
        elif not careful:
            table.planned[slot] = 0
            del self.followed[sequence]

    def _check_deadlines(self, now: float) -> None:
        """Closes the thinking of each request whose answer would no longer fit at the next check."""
        state, table, self._check_at = self._state, self._table, inf
        sequences = [each for each in self.followed if each.phase == "thinking" and self._has_deadline(each)]
        if not (sequences := [each for each in sequences if table.length[each.slot] < table.limit[each.slot]]):
            return
        slots = [each.slot for each in sequences]
        reserves = [self._reserve(each) + _ending(self.followed[each].thinking) for each in sequences]
        planned, table.planned[slots] = table.planned[slots], reserves
        forecast = Forecast(state, now)
        table.planned[slots] = planned
        places = [forecast.place(slot) for slot in slots]
        counted = forecast.next_due <= forecast.last_due[places, None]
        needs = forecast.side_by_side(forecast.of.tier[None], counted, np.array(reserves)[:, None])
        policy = state.policy
        for sequence, need in zip(sequences, needs.tolist(), strict=True):
            total, thought = sequence.request.budget.total, self.followed[sequence]
            left, interval = sequence.request.arrival + total * (1 - policy.cushion) - now, total / policy.reviews
            if need * state.margin * (1 + policy.hysteresis) + interval < left:
                self._check_at = min(self._check_at, now + interval)
            elif thought.limit > thought.read:
                self._hurry(sequence, thought)

    def _hurry(self, sequence: Sequence, thought: _Thought) -> None:
        """Has the thinking closed now, and with words that say why if they fit under its cap and `max_tokens`."""
        words, room = thought.thinking.hurry_ids, self._table.limit[sequence.slot] - self._reserve(sequence)
        if thought.read + MAX_DRAFTS + 1 + len(words) <= min(thought.limit, room):
            thought.closing_ids = words + thought.closing_ids
        thought.limit, thought.reason = 0, "deadline"

    def _reserve(self, sequence: Sequence) -> int:
        """The tokens that are planned for after the thinking."""
        return max(min(self._likely_answer, sequence.request.max_tokens // 2), 1)

    def _has_deadline(self, sequence: Sequence) -> bool:
        return sequence.request.budget.total < inf

    def _forget(self, sequence: Sequence) -> None:
        del self.followed[sequence]
        written, whole = len(sequence.tokens) - sequence.answer_start, sequence.tokens[-1] in sequence.request.stop_ids
        # An answer that was cut off says only that it needed more, and is taken to have had a third to go.
        if sequence.answer_start > sequence.prompt_length and (whole or written >= self._likely_answer):
            self._lengths.append(max(written, 1) if whole else written * 3 // 2)
            rank = round(self._state.policy.length_quantile * (len(self._lengths) - 1))
            self._likely_answer = sorted(self._lengths)[rank]


def _ending(thinking: Thinking) -> int:
    """The tokens that it takes to close the thinking for a deadline."""
    return len(thinking.hurry_ids) + len(thinking.closing_ids)
