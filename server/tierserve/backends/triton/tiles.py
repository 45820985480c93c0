"""Tile sizes by the number of rows. They are chosen for an H100, and shrink to what another card has room for."""

from dataclasses import dataclass, replace
from typing import Literal

import torch
import triton

from tierserve.backends.batch import power_of_two
from tierserve.model.ladder import WEIGHT_BYTES
from tierserve.model.lineup import INTEGER_DTYPES, DType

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

    @property
    def multiplies_from_shared_memory(self) -> bool:
        """Hopper and the data centre's Blackwell do. sm_120 loads operands into registers, as older cards do."""
        return 90 <= self.capability < 120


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


# Keyed by the most rows that an entry serves. Only a "branch" product may be split along its inputs (split-K), since
# the norm kernel that follows it adds up the partial sums.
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
FLOAT32_MATMUL = {16: Tile(16, 32, 32, 4, 2), MANY: Tile(64, 64, 16, 8, 2)}  # no tensor cores; only for checks
# Triton divides its pipeline stages between loading the page table and loading the keys, so five give two buffers.
SHORT_ATTENTION = Tile(16, 64, 128, 4, 5)
LONG_ATTENTION = Tile(128, 64, 128, 8, 3)
SHORT_RUN = 16  # rows; a step of at most this many skips the long attention kernel, and may split contexts
MAX_CONTEXT_SPLITS = 16


def matmul_tile(role: Role, rows: int, dtype: DType, target: Target) -> Tile:
    if target is INTERPRETER:  # its time depends on the number of operations, so large tiles are fastest
        return Tile(64, 256, 64, 1, 1, splits=2 if role == "branch" and rows <= SHORT_RUN else 1)
    table = FLOAT32_MATMUL if dtype == "float32" else MATMUL[role]
    tile = next(tile for most, tile in table.items() if rows <= most)
    if dtype in INTEGER_DTYPES or not target.multiplies_from_shared_memory:  # the operands take registers too
        tile = replace(tile, columns=min(tile.columns, 128))
    if dtype == "int4" and not target.multiplies_from_shared_memory:
        tile = replace(tile, rows=min(tile.rows, 64))
    input_bytes = 4 if dtype == "float32" else 2
    stage_bytes = tile.depth * (tile.rows * input_bytes + tile.columns * WEIGHT_BYTES[dtype])
    unpacked_bytes = tile.depth * tile.columns * input_bytes * (dtype in INTEGER_DTYPES)
    stages = min(tile.stages, int((target.shared_bytes - unpacked_bytes) / stage_bytes))
    return replace(tile, stages=stages, prefetch=tile.prefetch and target.overlaps_kernels)


def attention_tile(long: bool, group: int, head_dim: int, dtype: torch.dtype, target: Target) -> Tile:
    tile, depth = LONG_ATTENTION if long else SHORT_ATTENTION, max(power_of_two(head_dim), 16)
    if dtype == torch.float32:
        tile = Tile(32 if long else 16, 32, depth, 8, 2)
    elif depth > 128:
        tile = Tile(64, 32, depth, 8, 2) if long else replace(tile, columns=32, warps=8)
    elif long and target.capability // 10 != 9:  # only Hopper has the registers for it
        tile = Tile(64, 32, depth, 4, 2)
    return replace(tile, rows=max(tile.rows, power_of_two(group)), depth=depth)


def context_splits(rows: int, kv_heads: int, target: Target) -> int:
    """A few rows have too few heads to fill the card, so each head's context is shared out."""
    return min(max(2 * target.processors // (rows * kv_heads), 1), MAX_CONTEXT_SPLITS) if rows <= SHORT_RUN else 1


def piece_programs(pieces: int, target: Target) -> int:
    """Attention's programs loop over the pieces, so fewer will do. Idle ones cost time in the interpreter."""
    return min(pieces, 2) if target is INTERPRETER else pieces


def rows_per_program(rows: int, target: Target) -> int:
    """For the kernels that work row by row: `rows` on a GPU, and many in the interpreter."""
    return 256 if target is INTERPRETER else rows
