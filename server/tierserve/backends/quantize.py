"""Defines the weights of int8 and int4. `native` has a fast twin of the rounding, which gives the same integers.

A model learns small weights for its large inputs, so rounding all columns alike harms those most. Such columns are
*boosted* before rounding, and their inputs are divided to match. That needs no text to calibrate on.
"""

from collections.abc import Iterator
from itertools import pairwise
from typing import NamedTuple

import torch
from torch import Tensor

from tierserve.model.blocks import Block, Matrix
from tierserve.model.lineup import INTEGER_DTYPES, DType

GROUP_INPUTS = 64  # kGroupInputs of the kernels
MOST_BOOST = 16
SAMPLED_ROWS = 1024  # give a column's size within a few percent
UNITS = 1024  # in a group's largest weight, while its scale is searched
PEAK_LEVELS = (7, 7.5, 8, 8.25, 8.5, 9)  # where the search tries to put that weight
TINY = 1e-30


class Boosted(NamedTuple):
    block: Block
    weight: Tensor  # as it was read
    boosts: Tensor | None  # [inputs]; a floating type needs none


class Quantized(NamedTuple):
    levels: Tensor  # of int8: [outputs, inputs], or for int4 [outputs, groups, GROUP_INPUTS]
    scales: Tensor  # [outputs, 1] for int8, and [outputs, groups] for int4


def boosted_blocks(matrix: Matrix, dtype: DType) -> Iterator[Boosted]:
    """The blocks of a tier share its inputs, so the first to read a column settles its boost. A tier's weights
    therefore owe nothing to the tiers above it."""
    if dtype not in INTEGER_DTYPES:
        yield from (Boosted(block, block.read(), None) for block in matrix.blocks)
        return
    settled: dict[int, Tensor] = {}
    for block in matrix.blocks:
        weight, known = block.read(), settled.get(block.tiers.start, torch.empty(0))
        boosts = torch.cat([known, _boosts(weight[:, len(known) :])]) if block.inputs > len(known) else known
        settled |= dict.fromkeys(block.tiers, boosts)
        yield Boosted(block, weight, boosts)


def group_sizes(matrix: Matrix) -> list[int]:
    """No group crosses the edge of a block, so no scale spans two shells."""
    edges = sorted({0, *(block.inputs for block in matrix.blocks)})
    spans = pairwise(edges)
    return [min(GROUP_INPUTS, stop - first) for start, stop in spans for first in range(start, stop, GROUP_INPUTS)]


def to_int8(weight: Tensor) -> Quantized:
    """One scale for each output."""
    scales = weight.abs().amax(1, keepdim=True).clamp(min=TINY) * (1 / 127)
    return Quantized((weight * scales.reciprocal()).round().to(torch.int8), scales)


def group_mask(sizes: list[int], inputs: int) -> Tensor:
    """For a block of so many inputs: which places in each of its groups are filled."""
    counts = torch.tensor(sizes)
    return torch.arange(GROUP_INPUTS) < counts[counts.cumsum(0) <= inputs, None]


def to_int4(weight: Tensor, mask: Tensor) -> Quantized:
    """Levels from -8 to 7, and a bfloat16 scale of either sign for each group of the `group_mask`."""
    groups = weight.new_zeros(len(weight), *mask.shape)
    groups[:, mask] = weight
    scales = _search_scales(groups)
    levels = _nearest_level(groups * torch.where(scales == 0, 0, scales.reciprocal()))
    return Quantized(levels.to(torch.int8), scales[..., 0])


def _boosts(weight: Tensor) -> Tensor:
    """Brings each column that is smaller than the median up to it."""
    # An odd step, as gates and values alternate.
    sizes = weight[:: len(weight) // SAMPLED_ROWS | 1].detach().to(torch.float32, copy=True).abs_()
    columns = sizes.div_(sizes.mean(1, keepdim=True).clamp(min=TINY)).mean(0)
    # Rounded, so that the order of these sums hardly ever shows.
    return (columns.median() / columns.clamp(min=TINY)).clamp(1, MOST_BOOST).bfloat16().float()


def _nearest_level(values: Tensor) -> Tensor:
    return values.clamp(-8, 7).round()


def _search_scales(groups: Tensor) -> Tensor:
    """Least squares, in which the largest weights count 17 times the smallest: clipping them does most harm.

    The sums are of whole numbers below 2^24, so they are exact in any order and on any device.
    """
    highest, lowest = groups.amax(-1, keepdim=True).clamp(min=TINY), groups.amin(-1, keepdim=True)
    unit = torch.where(highest >= -lowest, highest, lowest) / UNITS
    units = (groups * unit.reciprocal()).round()
    importances = 1 + (units * units * (16 / UNITS**2)).round()
    best_gain = best_fit = torch.zeros_like(unit)
    for peak in PEAK_LEVELS:
        levels = _nearest_level(units * (-peak / UNITS))
        products, squares = ((importances * levels * each).sum(-1, keepdim=True) for each in (units, levels))
        fit = products / squares.clamp(min=1)
        best_fit = torch.where(fit * products > best_gain, fit, best_fit)
        best_gain = torch.maximum(fit * products, best_gain)
    return (best_fit * unit).bfloat16().float()
