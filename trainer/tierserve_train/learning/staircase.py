"""Faster twins of the module's block-triangular product and grouped norm.

The plain ones slice their input, and autograd answers every slice with a full-size tensor of zeros to add up.
These read and write each block in place.
"""

from functools import partial
from typing import Any

import torch
from torch import Tensor

from tierserve.model.module import StairLinear, Supernet, TrunkNorm, standardise
from tierserve_train.learning.losses import working_dtype


class _StairProduct(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, *rows: Tensor) -> Tensor:
        heights = [len(row) for row in rows]
        y = x.new_empty(len(x), sum(heights))
        for row, part in zip(rows, y.split(heights, dim=1), strict=True):
            torch.mm(x[:, : row.shape[1]], row.T, out=part)
        ctx.save_for_backward(x, *rows)
        return y

    @staticmethod
    def backward(ctx: Any, y_gradient: Tensor) -> tuple[Tensor | None, ...]:
        x, *rows = ctx.saved_tensors
        blocks = list(zip(rows, y_gradient.split([len(row) for row in rows], dim=1), strict=True))
        x_gradient = blocks[-1][1] @ rows[-1]  # the last row reads every input
        for row, part in blocks[:-1]:
            x_gradient[:, : row.shape[1]].addmm_(part, row)
        return x_gradient, *(
            part.T @ x[:, : row.shape[1]] if needed else None
            for (row, part), needed in zip(blocks, ctx.needs_input_grad[1:], strict=True)
        )


def _product(layer: StairLinear, x: Tensor, size: int) -> Tensor:
    dtype = working_dtype(x)
    rows = [row.to(dtype) for row in layer.rows(size)]
    y: Tensor = _StairProduct.apply(x.flatten(0, -2).to(dtype), *rows)  # type: ignore[no-untyped-call]
    return y.view(*x.shape[:-1], -1)


def _grouped_norm(layer: TrunkNorm, x: Tensor, size: int) -> Tensor:
    groups = x.split([span.stop - span.start for span in layer.spec.trunk_spans(size)], dim=-1)
    y = torch.cat([standardise(group, layer.spec) for group in groups], dim=-1) * layer.upto(x.shape[-1])
    return y.to(working_dtype(y))  # once here, not once for each product that reads it


def use_fast_paths(module: Supernet) -> None:
    for layer in module.modules():
        if isinstance(layer, StairLinear):
            layer.forward = partial(_product, layer)  # type: ignore[method-assign]
        elif isinstance(layer, TrunkNorm) and module.spec.trunk_norm != "cumulative":
            layer.forward = partial(_grouped_norm, layer)  # type: ignore[method-assign]
