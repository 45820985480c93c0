"""A corpus of conversations, and how they are packed into rows."""

from array import array
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, Self

import numpy as np
from numpy.typing import NDArray

from tierserve_train.data.corpus import HELD_OUT_SHARE, NO_TARGET, Corpus, Row, Rows
from tierserve_train.data.errors import DataError
from tierserve_train.data.shuffle import shuffled


@dataclass(frozen=True, kw_only=True)
class ChatCorpus(Corpus):
    """Sequences back to back. Each starts with a prompt and ends with an answer's end token."""

    ids: NDArray[Any]
    scored: NDArray[np.bool_]  # for each id, whether the assistant wrote it
    bounds: NDArray[np.int64]  # where each sequence starts, and then where the last one ends
    packing: bool = True  # whether sequences may share a row

    def rows(self, seq_len: int) -> Rows:
        return _Packed(self, seq_len)

    def split(self, tokens: int) -> tuple[Self, Self]:
        if len(self.bounds) < 3:
            raise DataError("One conversation leaves none to validate on: give more, or name some with --valid.")
        start, end = int(self.bounds[0]), int(self.bounds[-1])
        cut = int(np.searchsorted(self.bounds, end - min(tokens, (end - start) // HELD_OUT_SHARE)))
        cut = min(cut, len(self.bounds) - 2)
        return replace(self, bounds=self.bounds[: cut + 1]), replace(self, bounds=self.bounds[cut:])

    def longer_than(self, seq_len: int) -> int:
        return int((np.diff(self.bounds) > seq_len + 1).sum())


class _Packed(Rows):
    """Whole sequences, as many as fit in their order. Every row has a target, and every target is in one row."""

    def __init__(self, corpus: ChatCorpus, seq_len: int) -> None:
        self._corpus, self._seq_len = corpus, seq_len
        spans, bounds, at = array("q"), np.asarray(corpus.bounds), 0
        while at < len(bounds) - 1:
            start = int(bounds[at])
            if bounds[at + 1] - start > seq_len + 1:
                for window in self._windows(start, int(bounds[at + 1])):
                    spans.extend(window)
                at += 1
            else:
                at = int(bounds.searchsorted(start + seq_len + 1, "right")) - 1 if corpus.packing else at + 1
                spans.extend((start, start, int(bounds[at])))
        self._spans = np.array(spans).reshape(-1, 3)  # each row's start, first possible target, and end
        self.count = len(self._spans)

    def drawn(self, number: int, seed: int) -> Row:
        epoch, index = divmod(number, self.count)
        return self._row(shuffled(index, self.count, seed, epoch))

    def in_order(self, tokens: int | None) -> Iterator[Callable[[], Row]]:
        count = self._spans[:, 1].searchsorted(self._spans[0, 0] + tokens) if tokens else self.count
        return (partial(self._row, index) for index in range(max(1, count)))

    def _windows(self, start: int, end: int) -> Iterator[tuple[int, int, int]]:
        """Rows that overlap by half or more, for a sequence too long for one. Truncating would lose its end token."""
        done = start + 1
        while done < end:
            first = done + int(self._corpus.scored[done:end].argmax())
            from_start = first <= start + self._seq_len
            begin = start if from_start else min(first - max(1, self._seq_len // 2), end - self._seq_len - 1)
            done = begin + self._seq_len + 1
            yield begin, first, done

    def _row(self, index: int) -> Row:
        start, first, end = self._spans[index]
        ids = self._corpus.ids[start:end].astype(np.int64)
        targets = np.where(self._corpus.scored[start:end], ids, NO_TARGET)
        targets[: first - start] = NO_TARGET
        return ids[:-1], targets[1:]
