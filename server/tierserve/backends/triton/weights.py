"""The weights as the kernels read them, each converted once and shared by all graphs."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from functools import cache
from itertools import accumulate
from typing import NamedTuple

import torch
from torch import Tensor

from tierserve.backends.batch import power_of_two
from tierserve.backends.loading import PackedBlock, fill, float_type
from tierserve.backends.quantize import GROUP_INPUTS, boosted_blocks, group_sizes
from tierserve.model.blocks import Angles, Block, Matrix, Norm, Read
from tierserve.model.lineup import INTEGER_DTYPES, DType
from tierserve.model.spec import Spec

ALIGN = 16  # features; the most that a vector load can gain from


class PlacedBlock(NamedTuple):
    """A block, and where its parts begin in its matrix's tensors."""

    first_tier: int
    stop_tier: int
    start: int
    stop: int
    inputs: int
    row_length: int  # in `values`
    value: int  # this and the next two are offsets into `values`, `scales` and `factors`
    scale: int
    factor: int


PlacedBlocks = tuple[PlacedBlock, ...]


def pitch(features: int) -> int:
    """The distance between the rows of an activation."""
    return -(-features // ALIGN) * ALIGN


@dataclass(frozen=True)
class PackedMatrix:
    """The blocks end to end, each row-major. In a floating type a block's scale is multiplied in, and `scales` and
    `factors` are never read. In an integer type the three tensors hold the blocks' `PackedBlock`."""

    dtype: DType
    values: Tensor
    scales: Tensor
    factors: Tensor
    group_starts: Tensor | None  # int4: each group's first input, then the end; None if only the last group is short
    bias: Tensor | None  # [outputs] in float32
    shape: PlacedBlocks
    input_align: int
    output_align: int


@dataclass(frozen=True)
class PackedNorm:
    spans: Tensor  # [tiers, the most spans of any tier, 3]
    gains: Tensor  # [tiers, pitch]
    features: int  # covers the longest span's statistics
    align: int


class Weights:
    """On the meta device nothing is read, which is enough to compile the kernels."""

    def __init__(self, spec: Spec, device: torch.device, dtype: DType, context: int) -> None:
        self.spec, self.device, self.dtype = spec, device, dtype
        self.matrix: Callable[[Matrix], PackedMatrix] = cache(self._matrix)
        self.panels: Callable[[PlacedBlocks, int], Tensor] = cache(self._panels)
        self.norm: Callable[[Norm], PackedNorm] = cache(self._norm)
        self.tensor: Callable[[Read, tuple[int, ...], torch.dtype], Tensor] = cache(self._tensor)
        self.angles: Callable[[Angles], Tensor] = cache(lambda angles: angles(context).to(device))

    def _fill(self, target: Tensor, read: Read) -> Tensor:
        return target if target.is_meta else fill(target, read())

    def _tensor(self, read: Read, shape: tuple[int, ...], dtype: torch.dtype) -> Tensor:
        return self._fill(torch.empty(shape, dtype=dtype, device=self.device), read)

    def _matrix(self, matrix: Matrix) -> PackedMatrix:
        dtype, sizes = matrix.held_as(self.dtype), group_sizes(matrix)
        blocks = sorted(matrix.blocks, key=lambda block: -block.inputs)  # the longest programs start first
        outlines = [self._outline(block, dtype, sizes) for block in blocks]
        counts = [[part.numel() for part in parts] for parts in zip(*outlines, strict=True)]
        values, scales, factors = wholes = [
            torch.empty(max(sum(each), 1), dtype=part.dtype, device=self.device)
            for each, part in zip(counts, outlines[0], strict=True)
        ]
        offsets = list(zip(*(accumulate(each, initial=0) for each in counts), strict=True))
        for boosted in () if values.is_meta else boosted_blocks(matrix, dtype):
            index = blocks.index(boosted.block)
            places = zip(wholes, offsets[index], outlines[index], strict=True)
            packed = PackedBlock(*(whole[first:][: part.numel()].view(part.shape) for whole, first, part in places))
            if dtype in INTEGER_DTYPES:
                packed.fill(boosted, sizes)
            else:
                fill(packed.levels, boosted.weight, boosted.block.scale)
        bias = torch.zeros(matrix.outputs, device=self.device) if any(block.bias for block in blocks) else None
        for block in blocks:
            if bias is not None and block.bias:
                self._fill(bias[block.start : block.stop], block.bias)
        regular = dtype != "int4" or all(size == GROUP_INPUTS for size in sizes[:-1])
        starts = None if regular else torch.tensor([0, *accumulate(sizes)], dtype=torch.int32).to(self.device)
        shape = tuple(
            PlacedBlock(b.tiers.start, b.tiers.stop, b.start, b.stop, b.inputs, outline.levels.shape[1], *offset)
            for b, outline, offset in zip(blocks, outlines, offsets, strict=False)
        )
        input_align = math.gcd(ALIGN, *(block.inputs for block in blocks))
        output_align = math.gcd(ALIGN, *(block.stop for block in blocks))
        return PackedMatrix(dtype, values, scales, factors, starts, bias, shape, input_align, output_align)

    def _outline(self, block: Block, dtype: DType, sizes: list[int]) -> PackedBlock:
        """The shapes and types of a block's parts."""
        if dtype in INTEGER_DTYPES:
            return PackedBlock.empty(block, dtype, sizes, torch.device("meta"))
        values = torch.empty(block.stop - block.start, block.inputs, dtype=float_type(dtype), device="meta")
        return PackedBlock(values, *torch.empty(2, 0, device="meta"))

    def _panels(self, shape: PlacedBlocks, columns: int) -> Tensor:
        """The table that `staircase_matmul` walks."""
        panels = [
            (
                *(block.first_tier, block.stop_tier, first, min(first + columns, block.stop)),
                *(block.inputs, block.row_length, block.value + (first - block.start) * block.row_length),
                *(block.scale + first - block.start, block.stop - block.start, block.factor),
            )
            for block in shape
            for first in range(block.start, block.stop, columns)
        ]
        return torch.tensor(panels, dtype=torch.int64).to(self.device)

    def _norm(self, norm: Norm) -> PackedNorm:
        most = max(map(len, norm.spans))
        bounds = [[(span.stats_start, span.start, span.stop) for span in spans] for spans in norm.spans]
        gains = torch.zeros(len(bounds), pitch(self.spec.tiers[-1].width), device=self.device)
        for tier, read in zip(self.spec.tiers, norm.gains, strict=True):
            self._fill(gains[tier.index, : tier.width], read)
        table = torch.tensor([spans + [(0, 0, 0)] * (most - len(spans)) for spans in bounds], dtype=torch.int32)
        longest = int((table[..., 2] - table[..., 0]).max())
        align = math.gcd(ALIGN, *table.flatten().tolist())
        return PackedNorm(table.to(self.device), gains, power_of_two(longest), align)
