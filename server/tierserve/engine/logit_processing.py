"""Changes to a request's logits before sampling: penalties, biases, `min_tokens`, grammars and forced tokens."""

from collections import Counter
from collections.abc import Iterable
from typing import TYPE_CHECKING
from weakref import WeakKeyDictionary

import numpy as np
import torch
from torch import Tensor

from tierserve.model.model import Vocabulary
from tierserve.scheduling.sequence import Sequence
from tierserve.scheduling.table import Flags

if TYPE_CHECKING:
    from tierserve.engine.grammar import Constraint, Grammars

FLOAT_MAX = torch.finfo(torch.float32).max


class LogitsProcessor:
    def __init__(self, vocabulary: Vocabulary, vocab_size: int) -> None:
        self._vocabulary, self._vocab_size, self._sampled_ids = vocabulary, vocab_size, vocabulary.size
        self._grammars: Grammars | None = None
        self._constraints: WeakKeyDictionary[Sequence, Constraint] = WeakKeyDictionary()

    def process(self, logits: Tensor, sequence: Sequence, position: int) -> None:
        """Changes, in place, the logits for the token at `position`. A row that was not finite stays so."""
        zero_or_nan = logits[: self._sampled_ids].amax() * 0
        self._apply(logits, sequence, position)
        logits[0] += zero_or_nan

    def _apply(self, logits: Tensor, sequence: Sequence, position: int) -> None:
        request, sampling = sequence.request, sequence.request.sampling
        if position in sequence.forced:
            logits.fill_(-torch.inf)[sequence.forced[position]] = 0
            return

        def tensor(values: object) -> Tensor:
            return torch.tensor(values).to(logits.device, non_blocking=logits.is_cuda)

        def known(ids: Iterable[int]) -> list[int]:
            return [id for id in ids if id < len(logits)]  # a lower rung may lack the top one's last ids

        if sampling.repetition_penalty != 1 and (repeats := known(set(sequence.tokens[:position]))):
            seen = tensor(repeats)
            values, penalty = logits[seen], sampling.repetition_penalty
            logits[seen] = torch.where(values > 0, values / penalty, values * penalty).nan_to_num()
        shifts = dict(sampling.logit_bias)
        if sampling.presence_penalty or sampling.frequency_penalty:
            for token, count in Counter(sequence.tokens[sequence.prompt_length : position]).items():
                shifts[token] = shifts.get(token, 0.0) - sampling.presence_penalty - sampling.frequency_penalty * count
        if shifted := known(shifts):
            logits[tensor(shifted)] += tensor([shifts[id] for id in shifted])
        if position - sequence.prompt_length < request.min_tokens and (stops := known(request.stop_ids)):
            logits[tensor(stops)] = -FLOAT_MAX  # finite, so that a finished grammar can still stop
        if sampling.grammar and sequence.phase == "thinking":
            if stops := known(request.stop_ids):  # the answer that the grammar promises is yet to come
                logits[tensor(stops)] = -FLOAT_MAX
        elif sampling.grammar:
            allowed = self._allowed(sequence, sampling.grammar, position)[: len(logits)]
            if not allowed[: self._sampled_ids].any():
                raise ValueError("The grammar allows no further token.")
            logits.masked_fill_(torch.from_numpy(~allowed).to(logits.device, non_blocking=logits.is_cuda), -torch.inf)

    def _allowed(self, sequence: Sequence, grammar: str, position: int) -> Flags:
        thinking, written = sequence.request.thinking, position - sequence.answer_start
        opening = thinking.opening_ids if thinking and sequence.phase == "undecided" else []
        if written < len(opening) and sequence.tokens[sequence.answer_start : position] == opening[:written]:
            # So far the text may be the start of the answer, or of the marker that opens the thinking.
            constraint = self._constraints[sequence] = self._start(grammar)
            fits = constraint.try_accept(opening[:written])
            allowed = constraint.allowed() if fits else np.zeros(self._vocab_size, bool)
            allowed[opening[written]] = True
            return allowed
        if written:
            self._constraints[sequence].accept(sequence.tokens[position - 1])
        else:
            self._constraints[sequence] = self._start(grammar)
        return self._constraints[sequence].allowed()

    def _start(self, grammar: str) -> "Constraint":
        if self._grammars is None:
            from tierserve.engine.grammar import Grammars  # so that the engine runs without llguidance

            self._grammars = Grammars(self._vocabulary, self._vocab_size)
        return self._grammars.start(grammar)
