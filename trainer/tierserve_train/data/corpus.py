"""What batches are cut from: tokenized text, conversations, or a mixture of those."""

import json
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Self

import numpy as np
from numpy.typing import NDArray

from tierserve.model.model import Vocabulary
from tierserve.model.tokenization.vocabulary import vocabulary_files

Ids = NDArray[np.int64]
Row = tuple[Ids, Ids]  # inputs and their targets, of at most the sequence length
NO_TARGET = -1  # `Batches` turns it into the loss's own mark, so that preparing a corpus need not import torch

HELD_OUT_SHARE = 20  # at most one token in so many


class Rows(ABC):
    """A corpus, cut for one sequence length."""

    count: int  # how many make an epoch

    @abstractmethod
    def drawn(self, number: int, seed: int) -> Row:
        """The row that training sees as its `number`-th, counted over all epochs."""

    @abstractmethod
    def in_order(self, tokens: int | None) -> Iterator[Callable[[], Row]]:
        """Rows that predict each of about the first `tokens` once. Each is lazy, so a rank reads only its own."""


@dataclass(frozen=True, kw_only=True)
class Corpus(ABC):
    vocabulary: Vocabulary
    id_limit: int  # the largest id, plus one
    text_bytes: float  # of the text that the targets spell
    targets: float  # how many tokens are predicted

    @property
    def bytes_per_token(self) -> float:
        return self.text_bytes / self.targets

    @abstractmethod
    def rows(self, seq_len: int) -> Rows: ...

    @abstractmethod
    def split(self, tokens: int) -> tuple[Self, Self]:
        """Holds out the end: `tokens`, or a twentieth if that is less. Both keep the whole's bytes per token."""


def write_vocabulary(vocabulary: Vocabulary, folder: Path) -> None:
    for name, content in vocabulary_files(vocabulary).items():
        if content is not None:
            (folder / name).write_text(content if isinstance(content, str) else json.dumps(content), encoding="utf-8")
