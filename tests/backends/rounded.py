"""A network whose weights are what int8 or int4 makes of them, for a back end that computes in float32."""

from dataclasses import replace

import torch

from tierserve.backends.quantize import boosted_blocks, group_mask, group_sizes, to_int4, to_int8


def rounded(weight, dtype, sizes):
    if dtype == "int8":
        return torch.mul(*to_int8(weight))
    levels, scales = to_int4(weight, mask := group_mask(sizes, weight.shape[1]))
    return (levels * scales[..., None])[:, mask]


def rounded_matrix(matrix, dtype):
    def block(block, weight, boosts):
        if boosts is None:
            return block
        values = rounded(weight * boosts, matrix.held_as(dtype), group_sizes(matrix)) / boosts
        return replace(block, read=lambda: values)

    return replace(matrix, blocks=tuple(block(*each) for each in boosted_blocks(matrix, dtype)))


def with_rounded_weights(network, dtype):
    layers = tuple(
        replace(layer, **{name: rounded_matrix(getattr(layer, name), dtype) for name in ("qkv", "out", "up", "down")})
        for layer in network.layers
    )
    return replace(network, layers=layers, readout=rounded_matrix(network.readout, dtype))
