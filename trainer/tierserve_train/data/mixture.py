"""Several corpora, drawn from by weight."""

import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Self

import numpy as np

from tierserve.model.model import Vocabulary
from tierserve_train.data.corpus import Corpus, Row, Rows

PERIOD = 2**16  # the order of the parts repeats after about so many rows, which is how finely weights are kept


@dataclass(frozen=True, kw_only=True)
class Mixture(Corpus):
    parts: Sequence[Corpus]
    weights: Sequence[float]  # with none, each part is drawn in proportion to its size

    def rows(self, seq_len: int) -> Rows:
        return _Interleaved([part.rows(seq_len) for part in self.parts], self.weights)

    def split(self, tokens: int) -> tuple[Self, Self]:
        shares = _shares(self.weights or [part.targets for part in self.parts])
        halves = [part.split(math.ceil(tokens * share)) for part, share in zip(self.parts, shares, strict=True)]
        train, valid = zip(*halves, strict=True)
        return replace(self, parts=train), replace(self, parts=valid)


def mixture(parts: Sequence[Corpus], weights: Sequence[float], vocabulary: Vocabulary) -> Corpus:
    if len(parts) == 1:
        return replace(parts[0], vocabulary=vocabulary)
    return Mixture(
        parts=parts,
        weights=weights,
        vocabulary=vocabulary,
        id_limit=max(part.id_limit for part in parts),
        text_bytes=sum(part.text_bytes for part in parts),
        targets=sum(part.targets for part in parts),
    )


class _Interleaved(Rows):
    """The parts take turns as evenly as their weights allow, and each goes through epochs of its own."""

    def __init__(self, parts: Sequence[Rows], weights: Sequence[float]) -> None:
        self._parts, self._shares = parts, _shares(weights or [max(1, part.count) for part in parts])
        self.count = sum(part.count for part in parts)
        exact = not weights and self.count <= PERIOD
        self._turns = [
            part.count if exact else max(1, round(share * PERIOD))
            for part, share in zip(parts, self._shares, strict=True)
        ]
        owners = np.repeat(np.arange(len(parts)), self._turns)
        turns = np.concatenate([np.arange(count) for count in self._turns])
        order = np.argsort((turns + 0.5) / np.array(self._turns)[owners], kind="stable")
        self._order = np.stack([owners, turns], axis=1)[order]

    def drawn(self, number: int, seed: int) -> Row:
        period, slot = divmod(number, len(self._order))
        part, turn = map(int, self._order[slot])
        return self._parts[part].drawn(period * self._turns[part] + turn, seed)

    def in_order(self, tokens: int | None) -> Iterator[Callable[[], Row]]:
        for part, share in zip(self._parts, self._shares, strict=True):
            yield from part.in_order(tokens and math.ceil(tokens * share))


def _shares(weights: Sequence[float]) -> list[float]:
    return [weight / sum(weights) for weight in weights]
