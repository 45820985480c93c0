"""Cuts a corpus into batches. A batch is a function of the seed and the step, so there is no loader state to save."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from itertools import islice

import numpy as np
import torch

from tierserve_train.data.corpus import NO_TARGET, Corpus, Row, Rows
from tierserve_train.learning.learner import Batch
from tierserve_train.learning.losses import IGNORED


@dataclass
class Batches:
    corpus: Corpus
    seq_len: int
    batch_size: int  # over all ranks
    seed: int = 0
    rank: int = 0
    ranks: int = 1
    _rows: Rows = field(init=False, repr=False)

    def __post_init__(self) -> None:
        self._rows = self.corpus.rows(self.seq_len)

    @property
    def windows(self) -> int:
        """How many sequences make an epoch."""
        return self._rows.count

    def for_step(self, step: int) -> Batch:
        """This rank's share of the step's batch."""
        first = (step - 1) * self.batch_size
        numbers = range(first + self.rank, first + self.batch_size, self.ranks)
        return self._batch([self._rows.drawn(number, self.seed) for number in numbers], len(numbers))

    def in_order(self, tokens: int | None = None) -> Iterator[Batch]:
        """Predicts each of the first `tokens` once. All ranks get as many batches, of which the last may be blank."""
        rows = self._rows.in_order(tokens)
        while group := list(islice(rows, self.batch_size)):
            yield self._batch([read() for read in group[self.rank :: self.ranks]], -(-len(group) // self.ranks))

    def _batch(self, rows: Sequence[Row], count: int) -> Batch:
        inputs, targets = np.zeros((count, self.seq_len), np.int64), np.full((count, self.seq_len), IGNORED, np.int64)
        for at, (ids, following) in enumerate(rows):
            inputs[at, : len(ids)], targets[at, : len(ids)] = ids, np.where(following == NO_TARGET, IGNORED, following)
        return torch.from_numpy(inputs), torch.from_numpy(targets)
