"""Cuts a corpus into batches. A batch is a function of the seed and the step, so there is no loader state to save."""

import hashlib
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import numpy as np
import torch

from tierserve_train.data.corpus import Corpus
from tierserve_train.data.shards import apply_markers
from tierserve_train.data.text import DataError
from tierserve_train.learning.learner import Batch
from tierserve_train.learning.losses import IGNORED


def _noise(*key: int) -> int:
    return int.from_bytes(hashlib.blake2b(repr(key).encode(), digest_size=8).digest())


def shuffled(index: int, count: int, *key: int) -> int:
    """Entry `index` of a keyed permutation of range(count), with no table: a Feistel network, run until in range."""
    bits = (count.bit_length() + 1) // 2
    while True:
        left, right = divmod(index, 1 << bits)
        for turn in range(4):
            left, right = right, left ^ _noise(*key, turn, right) % (1 << bits)
        if (index := left << bits | right) < count:
            return index


@dataclass(frozen=True)
class Batches:
    corpus: Corpus
    seq_len: int
    batch_size: int  # over all ranks
    seed: int = 0
    rank: int = 0
    ranks: int = 1

    def __post_init__(self) -> None:
        if 0 < self.corpus.row_length <= self.seq_len:
            limit = self.corpus.row_length - 1
            raise DataError(f"The corpus is packed for a context of {limit}: set data.seq_len to at most that.")

    @property
    def windows(self) -> int:
        """How many sequences make an epoch."""
        tokens, row_length = len(self.corpus.ids), self.corpus.row_length
        return tokens // row_length if row_length else (tokens - 1) // self.seq_len

    def for_step(self, step: int) -> Batch:
        """This rank's share. Every epoch visits each window once, in a new order and cut at new places."""
        first = (step - 1) * self.batch_size
        numbers = range(first + self.rank, first + self.batch_size, self.ranks)
        return self._batch([self._start(*divmod(number, self.windows)) for number in numbers])

    def in_order(self, tokens: int | None = None) -> Iterator[Batch]:
        """Predicts each of the first `tokens` once. All ranks get as many batches, of which the last may be blank."""
        end = min(len(self.corpus.ids) - 1, tokens or len(self.corpus.ids))
        starts = range(0, end, self.corpus.row_length or self.seq_len)
        for first in range(0, len(starts), self.batch_size):
            group = starts[first : first + self.batch_size]
            yield self._batch(group[self.rank :: self.ranks], rows=-(-len(group) // self.ranks))

    def _start(self, epoch: int, index: int) -> int:
        window, row_length = shuffled(index, self.windows, self.seed, epoch), self.corpus.row_length
        if row_length:
            return window * row_length + _noise(self.seed, epoch, window) % (row_length - self.seq_len)
        start = window * self.seq_len + _noise(self.seed, epoch) % self.seq_len
        return min(start, len(self.corpus.ids) - 1 - self.seq_len)

    def _batch(self, starts: Sequence[int], rows: int | None = None) -> Batch:
        shape = (rows or len(starts), self.seq_len)
        inputs, targets = np.zeros(shape, np.int64), np.full(shape, IGNORED, np.int64)
        for row, start in enumerate(starts):
            ids = self.corpus.ids[start : start + self.seq_len + 1].astype(np.int64)
            pair = apply_markers(ids[:-1], ids[1:], IGNORED) if self.corpus.row_length else (ids[:-1], ids[1:])
            inputs[row, : len(ids) - 1], targets[row, : len(ids) - 1] = pair
        return torch.from_numpy(inputs), torch.from_numpy(targets)
