"""Defines the weights of int8 and int4. The native kernels have a faster copy, which gives the same integers.

A model learns small weights for its large inputs, so rounding all columns alike harms those most. Such columns are
*boosted* (multiplied by a factor) before rounding, and their inputs are divided by the same factor. That needs no
calibration text.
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
SAMPLED_ROWS = 1024  # enough to estimate a column's mean magnitude within a few percent
UNITS = 1024  # the search for a scale works in whole numbers, with the group's largest weight equal to this
PEAK_LEVELS = (7, 7.5, 8, 8.25, 8.5, 9)  # the levels that the search tries for that largest weight
TINY = 1e-30


class BoostedBlock(NamedTuple):
    block: Block
    weight: Tensor  # as it was read
    boosts: Tensor | None  # [inputs]; a floating type needs none


class Quantized(NamedTuple):
    levels: Tensor  # of int8: [outputs, inputs], or for int4 [outputs, groups, GROUP_INPUTS]
    scales: Tensor  # [outputs, 1] for int8, and [outputs, groups] for int4


def boosted_blocks(matrix: Matrix, dtype: DType) -> Iterator[BoostedBlock]:
    """Reads each block, with its boosts. The blocks of a tier share its inputs, so the lowest block that reads a
    column decides its boost. A tier's quantized weights therefore do not depend on the tiers above it."""
    if dtype not in INTEGER_DTYPES:
        yield from (BoostedBlock(block, block.read(), None) for block in matrix.blocks)
        return
    settled: dict[int, Tensor] = {}
    for block in matrix.blocks:
        weight, known = block.read(), settled.get(block.tiers.start, torch.empty(0))
        boosts = torch.cat([known, _boosts(weight[:, len(known) :])]) if block.inputs > len(known) else known
        settled |= dict.fromkeys(block.tiers, boosts)
        yield BoostedBlock(block, weight, boosts)


def group_sizes(matrix: Matrix) -> list[int]:
    """The sizes of the groups of inputs that share an int4 scale. No group spans two blocks, and so two shells."""
    edges = sorted({0, *(block.inputs for block in matrix.blocks)})
    spans = pairwise(edges)
    return [min(GROUP_INPUTS, stop - first) for start, stop in spans for first in range(start, stop, GROUP_INPUTS)]


def to_int8(weight: Tensor) -> Quantized:
    """One scale for each output."""
    scales = weight.abs().amax(1, keepdim=True).clamp(min=TINY) * (1 / 127)
    return Quantized((weight * scales.reciprocal()).round().to(torch.int8), scales)


def group_mask(sizes: list[int], inputs: int) -> Tensor:
    """[groups, GROUP_INPUTS]: which places in each group are filled, in a block that has `inputs` inputs."""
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
    # The stride is odd, because the rows of gate and up projections alternate and both must be sampled.
    sizes = weight[:: len(weight) // SAMPLED_ROWS | 1].detach().to(torch.float32, copy=True).abs_()
    columns = sizes.div_(sizes.mean(1, keepdim=True).clamp(min=TINY)).mean(0)
    # Rounding to bfloat16 makes the result almost independent of the order in which the sums were taken.
    return (columns.median() / columns.clamp(min=TINY)).clamp(1, MOST_BOOST).bfloat16().float()


def _nearest_level(values: Tensor) -> Tensor:
    return values.clamp(-8, 7).round()


def _search_scales(groups: Tensor) -> Tensor:
    """Fits scales by least squares. The largest weights count 17 times the smallest, as clipping them does most harm.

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
