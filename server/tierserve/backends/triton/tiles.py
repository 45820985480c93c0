"""Tile sizes by the number of rows. They are chosen for an H100, and shrink to fit a smaller card."""

from dataclasses import dataclass, replace
from typing import Literal

import torch
import triton

Role = Literal["linear", "glu", "branch", "readout"]


@dataclass(frozen=True)
class Target:
    """What the kernels are compiled for."""

    capability: int  # 90 is Hopper; 0 is the interpreter
    processors: int
    shared_bytes: int  # that one program may use

    @classmethod
    def of(cls, device: torch.device) -> "Target":
        card = torch.cuda.get_device_properties(device)
        limits = triton.runtime.driver.active.utils.get_device_properties(torch.cuda.current_device())
        return cls(card.major * 10 + card.minor, card.multi_processor_count, limits["max_shared_mem"])

    @property
    def overlaps_kernels(self) -> bool:
        """Whether it has programmatic dependent launch."""
        return self.capability >= 90


INTERPRETER = Target(0, 4, 2**30)


@dataclass(frozen=True)
class Tile:
    """For attention, `rows` counts queries, `columns` keys, and `depth` is the padded head."""

    rows: int
    columns: int
    depth: int
    warps: int
    stages: int
    splits: int = 1
    prefetch: bool = False


# Keyed by the most rows that an entry serves. Only a branch may be split, since only a norm adds planes up.
MANY = 2**31
MATMUL: dict[Role, dict[int, Tile]] = {
    "linear": {
        16: Tile(16, 32, 256, 4, 3, prefetch=True),
        64: Tile(64, 64, 128, 4, 4, prefetch=True),
        256: Tile(128, 128, 64, 8, 4),
        MANY: Tile(128, 256, 64, 8, 3),
    },
    "glu": {
        16: Tile(16, 32, 256, 4, 3, prefetch=True),
        64: Tile(64, 32, 128, 4, 4, prefetch=True),
        256: Tile(64, 128, 64, 4, 4),
        MANY: Tile(128, 256, 64, 8, 3),
    },
    "branch": {
        16: Tile(16, 32, 128, 4, 3, splits=4, prefetch=True),
        64: Tile(64, 64, 64, 4, 4, splits=4, prefetch=True),
        256: Tile(64, 64, 64, 4, 5),
        MANY: Tile(128, 128, 64, 8, 4),
    },
    "readout": {16: Tile(16, 64, 128, 4, 4), 64: Tile(64, 128, 64, 4, 4), MANY: Tile(128, 128, 64, 8, 4)},
}
FLOAT32_MATMUL = {16: Tile(16, 32, 32, 4, 2), MANY: Tile(64, 64, 16, 8, 2)}  # no tensor cores: for checking
SHORT_ATTENTION = Tile(16, 64, 128, 4, 3)
LONG_ATTENTION = Tile(128, 64, 128, 8, 3)
SHORT_RUN = 16  # rows; a step of no more has the long attention kernel left out, and may split contexts
MAX_CONTEXT_SPLITS = 16


def power_of_two(count: int) -> int:
    """The least that is no smaller than `count`."""
    return 1 << (count - 1).bit_length()


def padded_counts(most: int) -> list[int]:
    """Padding is nearly free, since a program past the last row ends at once. So powers of two are enough."""
    return [1 << exponent for exponent in range(power_of_two(most).bit_length())]


def matmul_tile(role: Role, rows: int, dtype: torch.dtype, target: Target) -> Tile:
    if target is INTERPRETER:  # which pays by the operation, whatever its size
        return Tile(64, 256, 64, 1, 1, splits=2 if role == "branch" and rows <= SHORT_RUN else 1)
    table = FLOAT32_MATMUL if dtype == torch.float32 else MATMUL[role]
    tile = next(tile for most, tile in table.items() if rows <= most)
    if not target.overlaps_kernels:  # before Hopper, the operands take registers too
        tile = replace(tile, columns=min(tile.columns, 128), prefetch=False)
    stage_bytes = (tile.rows + tile.columns) * tile.depth * dtype.itemsize
    return replace(tile, stages=min(tile.stages, target.shared_bytes // stage_bytes))


def attention_tile(long: bool, group: int, head_dim: int, dtype: torch.dtype, target: Target) -> Tile:
    tile, depth = LONG_ATTENTION if long else SHORT_ATTENTION, max(power_of_two(head_dim), 16)
    if dtype == torch.float32:
        tile = Tile(32 if long else 16, 32, depth, 8, 2)
    elif depth > 128:
        tile = Tile(64 if long else 16, 32, depth, 8, 2)
    elif long and not target.overlaps_kernels:
        tile = Tile(64, 32, depth, 4, 2)
    return replace(tile, rows=max(tile.rows, power_of_two(group)), depth=depth)


def context_splits(rows: int, kv_heads: int, target: Target) -> int:
    """A few rows have too few heads to fill the card, so each head's context is shared out."""
    return min(max(2 * target.processors // (rows * kv_heads), 1), MAX_CONTEXT_SPLITS) if rows <= SHORT_RUN else 1


def piece_programs(pieces: int, target: Target) -> int:
    """Attention's programs loop over the pieces, so fewer will do. The interpreter pays for each idle one."""
    return min(pieces, 2) if target is INTERPRETER else pieces


def rows_per_program(rows: int, target: Target) -> int:
    """For the kernels that work row by row: `rows` on a GPU, and many in the interpreter."""
    return 256 if target is INTERPRETER else rows
