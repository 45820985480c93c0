"""The weights as the kernels read them, each converted once and shared by all graphs."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from functools import cache

import torch
from torch import Tensor

from tierserve.backends.triton.tiles import power_of_two
from tierserve.model.blocks import Angles, Matrix, Norm, Read
from tierserve.model.spec import Spec

ALIGN = 16  # features; the most that a vector load can gain from

Shape = tuple[tuple[int, int, int, int, int], ...]  # per block: first tier, tier past the last, start, stop, inputs


def pitch(features: int) -> int:
    """The distance between the rows of an activation."""
    return -(-features // ALIGN) * ALIGN


@dataclass(frozen=True)
class PackedMatrix:
    """The blocks end to end, each row-major, with its scale multiplied in."""

    values: Tensor
    bias: Tensor | None  # [outputs] in float32
    shape: Shape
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

    def __init__(self, spec: Spec, device: torch.device, dtype: torch.dtype, context: int) -> None:
        self.spec, self.device, self.dtype = spec, device, dtype
        self.matrix: Callable[[Matrix], PackedMatrix] = cache(self._matrix)
        self.panels: Callable[[Shape, int], Tensor] = cache(self._panels)
        self.norm: Callable[[Norm], PackedNorm] = cache(self._norm)
        self.tensor: Callable[[Read, tuple[int, ...], torch.dtype], Tensor] = cache(self._tensor)
        self.angles: Callable[[Angles], Tensor] = cache(lambda angles: angles(context).to(device))

    def _fill(self, target: Tensor, read: Read, scale: float = 1.0) -> Tensor:
        if not target.is_meta:
            target.copy_(read().to(self.device).float() * scale)
        return target

    def _tensor(self, read: Read, shape: tuple[int, ...], dtype: torch.dtype) -> Tensor:
        return self._fill(torch.empty(shape, dtype=dtype, device=self.device), read)

    def _matrix(self, matrix: Matrix) -> PackedMatrix:
        blocks = sorted(matrix.blocks, key=lambda block: -block.inputs)  # the longest programs start first
        sizes = [(block.stop - block.start) * block.inputs for block in blocks]
        values = torch.empty(sum(sizes), dtype=self.dtype, device=self.device)
        for block, part in zip(blocks, values.split(sizes), strict=True):
            self._fill(part.view(-1, block.inputs), block.read, block.scale)
        bias = torch.zeros(matrix.outputs, device=self.device) if any(block.bias for block in blocks) else None
        for block in blocks:
            if bias is not None and block.bias:
                self._fill(bias[block.start : block.stop], block.bias)
        return PackedMatrix(
            values,
            bias,
            tuple((block.tiers.start, block.tiers.stop, block.start, block.stop, block.inputs) for block in blocks),
            math.gcd(ALIGN, *(block.inputs for block in blocks)),
            math.gcd(ALIGN, *(block.stop for block in blocks)),
        )

    def _panels(self, shape: Shape, columns: int) -> Tensor:
        """The table that `staircase_matmul` walks."""
        panels, offset = [], 0
        for low, high, start, stop, inputs in shape:
            for first in range(start, stop, columns):
                last = min(first + columns, stop)
                panels.append((low, high, first, last, inputs, offset))
                offset += (last - first) * inputs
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
