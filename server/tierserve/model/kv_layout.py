"""Where each rung's KV lies in the one pool that all rungs share. No tensor is touched here.

A page is 16 positions of one KV head in all layers, and a tile is one layer's part of it. Rungs differ in layers and
in tile size, so the pool is handed out in equal *frames*, and each rung cuts a frame into pages of its own.

The pool is `rows` by `frames` cells, and a frame is one column. A rung puts as many tiles side by side as a cell
holds, and as many pages end to end as the column holds. For a single model a cell is a tile and a frame is a page.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from math import lcm

from tierserve.model.lineup import DType
from tierserve.model.spec import Spec

PAGE_TOKENS = 16


def value_bytes(dtype: DType) -> int:
    """KV is held in 16 bits unless the weights are float32."""
    return 4 if dtype == "float32" else 2


def blocks_for(tokens: int) -> int:
    """A block is PAGE_TOKENS positions of a sequence. It takes one page for each KV head."""
    return -(-tokens // PAGE_TOKENS)


@dataclass(frozen=True)
class Paging:
    """One rung's view of the pool, as an array of its own tiles.

    The tile of a page and a layer has the index `layer * layer_stride + page`.
    """

    layer_stride: int
    frame_stride: int
    offsets: tuple[int, ...]  # a frame's pages are `frame * frame_stride` plus each of these

    @property
    def page_limit(self) -> int:
        """Every page's number is below this."""
        return self.offsets[-1] - self.frame_stride + 1 + self.layer_stride

    def frames_for(self, heads: int) -> int:
        return -(-heads // len(self.offsets))

    def pages(self, frames: list[int], heads: int) -> list[int]:
        if self.offsets == (0,) and self.frame_stride == 1:  # as for a single model
            return frames[:heads]
        return [frame * self.frame_stride + offset for frame in frames for offset in self.offsets][:heads]


@dataclass(frozen=True)
class KVLayout:
    page_sizes: tuple[tuple[int, int], ...]  # by rung: its layers, and the bytes of its tile
    rows: int
    frames: int

    @classmethod
    def of(cls, rungs: Sequence[tuple[Spec, DType]], frames: int) -> "KVLayout":
        """Chooses the number of rows that takes least memory for one block of positions of every rung."""
        page_sizes = tuple(
            (spec.n_layers, 2 * PAGE_TOKENS * spec.head_dim * value_bytes(dtype)) for spec, dtype in rungs
        )
        deepest = max(layers for layers, _ in page_sizes)

        def cells_for_a_block(rows: int) -> int:
            pagings = cls(page_sizes, rows, 1).pagings
            return rows * sum(
                p.frames_for(spec.tiers[-1].kv_heads) for p, (spec, _) in zip(pagings, rungs, strict=True)
            )

        return cls(page_sizes, min(range(deepest, 4 * deepest + 1), key=cells_for_a_block), frames)

    @property
    def cell_bytes(self) -> int:
        return lcm(*(tile for _, tile in self.page_sizes))

    @property
    def frame_bytes(self) -> int:
        return self.rows * self.cell_bytes

    @property
    def pool_bytes(self) -> int:
        return self.frames * self.frame_bytes

    @cached_property
    def pagings(self) -> tuple[Paging, ...]:
        """By rung."""
        return tuple(self._paging(layers, self.cell_bytes // tile) for layers, tile in self.page_sizes)

    def _paging(self, layers: int, across: int) -> Paging:
        row = self.frames * across
        offsets = tuple(down * layers * row + side for down in range(self.rows // layers) for side in range(across))
        return Paging(row, across, offsets)
