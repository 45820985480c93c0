"""The kernels' rounding against backends/quantize.py's, and what both promise."""

import numpy as np
import pytest
import torch

from tests.backends.contract import build, ints
from tests.backends.rounded import rounded, rounded_matrix
from tests.native.shapes import COMMON, NESTED, SHAPES, odd_model
from tierserve.backends.native import _kernels as kernels
from tierserve.backends.native.backend import NativeBackend
from tierserve.backends.quantize import group_mask, group_sizes, to_int4
from tierserve.model.blocks import Block, Matrix
from tierserve.model.config import parse_spec
from tierserve.model.describe import describe
from tierserve.model.extract import extract
from tierserve.model.synthetic import random_model


def matrix_of(weight):
    return Matrix((Block(range(1), 0, *weight.shape, lambda: weight),))


def heavy_tailed(*shape):
    generator = torch.Generator().manual_seed(0)
    return torch.randn(shape, generator=generator) * torch.randn(shape, generator=generator).exp()


def product(instruction_set, dtype, weight, x):
    """x @ weight.T in the kernels. The norm in between is made to change nothing."""
    size, rows = len(weight), len(x)
    workspace = kernels.Workspace(2, 64)
    limits, heads = kernels.Limits(size, 1, rows, rows, rows), kernels.Heads(2, 1, False, False, 2.0**80, [0])
    program = kernels.Program(instruction_set, kernels.DType.float32, workspace, limits, [x.shape[1]], heads)
    buffer = program.buffer(x.shape[1])
    program.embed(buffer, 1.0)
    program.load_embedding(0, x.numpy())
    norm = program.norm([[kernels.Span(0, 0, x.shape[1])]], [np.full(x.shape[1], 2.0**40, np.float32)])
    readout = program.readout([kernels.Block(0, 1, 0, *weight.shape, 1.0)], kernels.DType[dtype], norm, buffer)
    program.load_block(readout, 0, 0, weight.numpy())
    zero, each = ints([0]), ints(range(rows))
    program.forward(zero, zero, zero, ints([rows]), np.zeros((1, 1, rows), np.int32), each, each, 0 * each)
    return torch.tensor(program.logits())


@pytest.mark.parametrize("dtype", ["int8", "int4"])
@pytest.mark.parametrize("inputs", [1, 7, 64, 67, 200])
def test_the_kernels_hold_the_very_weights_of_the_twin(instruction_set, dtype, inputs):
    weight = heavy_tailed(205, inputs)
    weight[3], weight[4], weight[5], weight[6] = 0, 1, weight[5] * 1e-12, -weight[6].abs()
    held = product(instruction_set, dtype, weight, torch.eye(inputs)).T
    torch.testing.assert_close(held, rounded(weight, dtype, group_sizes(matrix_of(weight))), rtol=1e-6, atol=0)


@pytest.mark.parametrize("dtype", ["int8", "int4"])
@pytest.mark.parametrize("rows", [1, 5, 100])
def test_the_largest_weights_and_inputs_overflow_no_sum(instruction_set, dtype, rows):
    signs = torch.tensor([[1, 1, 1, 1], [-1, -1, -1, -1], [1, -1, 1, -1], [1, 1, -1, -1], [1, 0, 1, 0]])
    weight = signs.repeat(20, 32).float()
    held = rounded(weight, dtype, [64, 64])
    found = product(instruction_set, dtype, weight, weight[:rows])
    torch.testing.assert_close(found, weight[:rows] @ held.T, rtol=0.01, atol=0.01)


def test_int4_holds_zero_exactly_and_beats_a_scale_that_is_not_searched():
    weight = heavy_tailed(64, 256) * (torch.arange(256) % 5 > 0)
    levels, _ = to_int4(weight, group_mask([64] * 4, 256))
    assert not levels.flatten(1)[weight == 0].any()
    assert (levels.min(), levels.max()) == (-8, 7)
    groups = weight.view(-1, 64)
    step = groups.gather(1, groups.abs().argmax(1, keepdim=True)) / -8
    plain = (groups / step).round().clamp(-8, 7) * step
    assert (rounded(weight, "int4", [64] * 4) - weight).norm() < (plain - groups).norm()


@pytest.mark.parametrize("dtype", ["int8", "int4"])
def test_small_weights_for_a_large_input_survive(dtype):
    generator = torch.Generator().manual_seed(0)
    weight, x = torch.randn(300, 128, generator=generator), torch.randn(128, generator=generator)
    weight[:, 9], x[9] = weight[:, 9] / 50, 500
    boosted = rounded_matrix(matrix_of(weight), dtype).blocks[0].read()
    assert ((boosted - weight) @ x).norm() < ((rounded(weight, dtype, [64, 64]) - weight) @ x).norm() / 3


@pytest.mark.parametrize("dtype", ["int8", "int4"])
@pytest.mark.parametrize("shape", NESTED)
def test_a_tier_owes_no_bit_to_the_weights_above_it(shape, dtype):
    model, run = odd_model(shape), [("a", 0, 0, list(range(40)))]
    alone = extract(model, model.spec.tiers[0])
    wanted = build(NativeBackend, model, dtype).step(run)["a"]
    assert torch.equal(build(NativeBackend, alone, dtype).step(run)["a"], wanted)


def test_int4_keeps_the_first_attention_the_last_down_projection_and_the_readout_in_eight_bits():
    network = describe(random_model(parse_spec(COMMON | SHAPES["llama"] | {"n_layers": 4})))
    first, second, _, last = network.layers
    kept = [matrix for matrix in (*network.trunk, network.readout) if matrix.held_as("int4") == "int8"]
    assert kept == [first.qkv, first.out, second.qkv, second.out, last.down, network.readout]
