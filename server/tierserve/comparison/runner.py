"""Runs one tier directly on its back end, without the engine."""

import numpy as np
from numpy.typing import ArrayLike
from torch import Tensor

from tierserve.backends.base import Backends
from tierserve.backends.batch import Batch, Ints
from tierserve.model.lineup import Lineup, ServedTier


class TierRunner:
    """Runs `streams` sequences of `blocks` blocks each. Runners use the same frames, so only the newest is valid."""

    def __init__(self, backends: Backends, lineup: Lineup, tier: ServedTier, streams: int, blocks: int) -> None:
        self.backend, self._level = backends.rungs[tier.rung], tier.level
        paging = backends.layout.pagings[tier.rung]
        frames = list(range(streams * blocks * paging.frames_for(tier.kv_heads)))
        backends.clear(frames)
        pages = np.reshape(paging.pages(frames, streams * blocks * tier.kv_heads), (streams, blocks, tier.kv_heads))
        # Triton reads a table as wide as the model's top tier. The heads that this tier lacks are never used.
        top_heads = max(other.kv_heads for other in lineup.tiers if other.rung == tier.rung)
        self._pages = _ints(np.pad(pages, ((0, 0), (0, 0), (0, top_heads - tier.kv_heads))).transpose(0, 2, 1))

    def batch(self, start: int, tokens: ArrayLike) -> Batch:
        """`tokens` is [streams, length], from position `start` on. Every row is read out."""
        streams, length = np.shape(tokens)
        rows = streams * length
        return Batch(
            tiers=_ints([self._level] * streams),
            starts=_ints([start] * streams),
            lengths=_ints([length] * streams),
            pages=self._pages,
            tokens=_ints(tokens).ravel(),
            carried=_ints([-1] * rows),
            output_rows=_ints(range(rows)),
            output_tiers=_ints([self._level] * rows),
        )

    def logits(self, start: int, tokens: list[int]) -> Tensor:
        """The logits of every token of a single stream. They are valid until the next step."""
        return self.backend.forward(self.batch(start, [tokens]), None)


def _ints(values: ArrayLike) -> Ints:
    return np.ascontiguousarray(values, np.int32)
