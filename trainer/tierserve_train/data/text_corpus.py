"""A corpus of text: one stream of documents, or the authors' packed sequences."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, Self

import numpy as np
from numpy.typing import NDArray

from tierserve_train.data.corpus import HELD_OUT_SHARE, NO_TARGET, Corpus, Row, Rows
from tierserve_train.data.errors import DataError
from tierserve_train.data.shards import apply_markers
from tierserve_train.data.shuffle import keyed_random, shuffled


@dataclass(frozen=True, kw_only=True)
class TextCorpus(Corpus):
    ids: NDArray[Any]
    row_length: int = 0  # of sequences that came packed; 0 for a stream of documents

    def rows(self, seq_len: int) -> Rows:
        if 0 < self.row_length <= seq_len:
            limit = self.row_length - 1
            raise DataError(f"The corpus is packed for a context of {limit}: set data.seq_len to at most that.")
        return _Windows(self.ids, self.row_length, seq_len)

    def split(self, tokens: int) -> tuple[Self, Self]:
        unit = self.row_length or 1
        cut = len(self.ids) - max(2, unit, min(tokens, len(self.ids) // HELD_OUT_SHARE) // unit * unit)
        return replace(self, ids=self.ids[:cut]), replace(self, ids=self.ids[cut:])


class _Windows(Rows):
    def __init__(self, ids: NDArray[Any], row_length: int, seq_len: int) -> None:
        self._ids, self._row_length, self._seq_len = ids, row_length, seq_len
        self.count = len(ids) // row_length if row_length else (len(ids) - 1) // seq_len

    def drawn(self, number: int, seed: int) -> Row:
        """Every epoch visits each window once, in a new order and cut at new places."""
        (epoch, index), row_length, seq_len = divmod(number, self.count), self._row_length, self._seq_len
        window = shuffled(index, self.count, seed, epoch)
        if row_length:
            return self._at(window * row_length + keyed_random(seed, epoch, window) % (row_length - seq_len))
        return self._at(min(window * seq_len + keyed_random(seed, epoch) % seq_len, len(self._ids) - 1 - seq_len))

    def in_order(self, tokens: int | None) -> Iterator[Callable[[], Row]]:
        end = min(len(self._ids) - 1, tokens or len(self._ids))
        return (partial(self._at, start) for start in range(0, end, self._row_length or self._seq_len))

    def _at(self, start: int) -> Row:
        ids = self._ids[start : start + self._seq_len + 1].astype(np.int64)
        return apply_markers(ids[:-1], ids[1:], NO_TARGET) if self._row_length else (ids[:-1], ids[1:])
