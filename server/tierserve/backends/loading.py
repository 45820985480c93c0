"""Puts weights on a PyTorch device. They are converted there a piece at a time, so a load needs little spare memory."""

from collections.abc import Iterator
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from tierserve.backends.quantize import GROUP_INPUTS, BoostedBlock, group_mask, to_int4, to_int8
from tierserve.model.blocks import Block
from tierserve.model.lineup import INTEGER_DTYPES, DType

PIECE_VALUES = 2**21  # int4's search holds about ten float32 copies of a piece


def float_type(dtype: DType) -> torch.dtype:
    """The type of the embedding, the KV cache and the inputs of products, in a model of this dtype."""
    return torch.bfloat16 if dtype in INTEGER_DTYPES else getattr(torch, dtype)


def pieces(rows: int, values: int) -> Iterator[slice]:
    """Cuts a tensor of `rows` rows and `values` elements into slices of rows, of about PIECE_VALUES elements each."""
    step = max(PIECE_VALUES * rows // max(values, 1), 1)
    return (slice(first, first + step) for first in range(0, rows, step))


def fill(target: Tensor, source: Tensor, scale: float = 1.0) -> Tensor:
    for rows in pieces(len(source), source.numel()):
        target[rows] = source[rows].detach().to(target.device).float() * scale
    return target


class PackedBlock(NamedTuple):
    """A block in int8 or int4. A weight is its level, times its scale, times its input's factor.

    A level is the quantized integer. It is stored unsigned, with 128 added for int8 and 8 for int4. An int4 group
    takes 32 bytes even if it is short: the low nibbles are its first 32 inputs, and the high ones the rest.
    """

    levels: Tensor  # [outputs, bytes] of uint8
    scales: Tensor  # [1, outputs] in float32, or for int4 [groups, outputs] in bfloat16
    factors: Tensor  # [inputs] in float32

    @classmethod
    def empty(cls, block: Block, dtype: DType, sizes: list[int], device: torch.device) -> "PackedBlock":
        """`sizes` are the matrix's `group_sizes`."""
        outputs, groups = block.stop - block.start, len(group_mask(sizes, block.inputs))
        width, scales = (groups * GROUP_INPUTS // 2, groups) if dtype == "int4" else (block.inputs, 1)
        return cls(
            torch.empty(outputs, width, dtype=torch.uint8, device=device),
            torch.empty(scales, outputs, dtype=torch.bfloat16 if dtype == "int4" else torch.float32, device=device),
            torch.empty(block.inputs, dtype=torch.float32, device=device),
        )

    @property
    def is_int4(self) -> bool:
        return self.scales.dtype == torch.bfloat16

    def fill(self, boosted: BoostedBlock, sizes: list[int]) -> "PackedBlock":
        assert boosted.boosts is not None
        weight, boosts = boosted.weight.detach(), boosted.boosts.to(self.levels.device)
        self.factors.copy_(boosted.block.scale / boosts)
        inside = group_mask(sizes, len(boosts)).to(boosts.device)
        for rows in pieces(len(weight), weight.numel()):
            values = weight[rows].to(boosts.device).float() * boosts
            if self.is_int4:
                levels, scales = to_int4(values, inside)
                low, high = (levels + 8).to(torch.uint8).chunk(2, -1)
                self.levels[rows] = (low | high << 4).flatten(1)
            else:
                levels, scales = to_int8(values)
                self.levels[rows] = levels.view(torch.uint8) ^ 128
            self.scales[:, rows] = scales.T
        return self

    def unpack(self, rows: slice, places: Tensor) -> Tensor:
        """Some outputs' weights in float32, with the block's scale in them. `places` are its `input_places`."""
        levels, scales = self.levels[rows], self.scales[:, rows].T.float()
        if not self.is_int4:
            return (levels.float() - 128) * scales * self.factors
        groups = levels.unflatten(1, (len(self.scales), -1))
        weights = (torch.cat([groups & 15, groups >> 4], -1).float() - 8) * scales[..., None]
        return weights.flatten(1)[:, places] * self.factors

    def input_places(self, sizes: list[int]) -> Tensor:
        """Where each input lies among int4's groups, some of which are short."""
        return group_mask(sizes, len(self.factors)).flatten().nonzero()[:, 0].to(self.levels.device)

    def product(self, x: Tensor, places: Tensor) -> Tensor:
        rows = pieces(len(self.levels), len(self.levels) * len(self.factors))
        return torch.cat([F.linear(x, self.unpack(each, places).to(x.dtype)) for each in rows], 1)
