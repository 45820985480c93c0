"""Turns a model of any family into the block description. Nothing large is read until a back end asks."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cache, partial

import torch
from torch import Tensor

from tierserve.model import tier_weights
from tierserve.model.blocks import Angles, Attention, Block, Layer, Matrix, Network, Norm, Read
from tierserve.model.model import Model
from tierserve.model.rotary import paired_order, rotary_table
from tierserve.model.spec import Family, Rotary, Spec
from tierserve.model.tensor_shapes import matrix_shapes


@dataclass(frozen=True)
class _BlockRow:
    """The outputs that the tier of size `size` has beyond that of size `below`, and the tiers that use them."""

    tiers: range
    below: int
    size: int


def describe(model: Model) -> Network:
    spec = model.spec
    top = spec.tiers[-1]
    stair, separate = _staircase(spec), _one_for_each_tier(spec)
    shared = [_BlockRow(range(len(spec.tiers)), 0, top.size)]
    if spec.family is Family.MATFORMER:
        attention, up, down, readout = shared, stair, separate, shared
    elif spec.family is Family.FULLY_ELASTIC:
        attention = up = down = readout = separate
    else:
        attention, up, down, readout = stair, stair, stair, separate

    @cache  # tiers with the same gain get the same reader, so a back end keeps one copy
    def gain(name: str, width: int) -> Read:
        return lambda: model.weights[name][:width].float() + spec.gain_offset

    def head_gain(name: str, heads: int, order: list[int]) -> Read | None:
        def read() -> Tensor:
            stored = gain(name, heads * spec.head_dim)().view(-1, spec.head_dim)  # of each head, or one for all
            return stored[:, order].expand(heads, -1).flatten()

        return read if name in model.weights else None

    @cache
    def angles(rotary: Rotary) -> Angles:
        return partial(rotary_table, spec, rotary)

    trunk_spans = tuple(spec.trunk_spans(tier.size) for tier in spec.tiers)

    def norm(name: str) -> Norm:
        return Norm(trunk_spans, tuple(gain(name, tier.width) for tier in spec.tiers))

    def layer(index: int) -> Layer:
        prefix, matrix = f"blocks.{index}", partial(_matrix, model, index)
        order = paired_order(spec.head_dim, spec.rotary(index))
        records = ("attn.qkv", "attn.gate") if spec.gated_attention else ("attn.qkv",)
        # Of SmolLM2's matrices, these lose most in four bits for their size.
        early, last = index < 2, index == spec.n_layers - 1
        return Layer(
            attn_norm=norm(f"{prefix}.attn_norm.weight"),
            qkv=matrix(attention, records, partial(_records, order), sensitive=early),
            attention=Attention(
                layer=index,
                q_gain=head_gain(f"{prefix}.attn.q_norm.weight", top.heads, order),
                k_gain=head_gain(f"{prefix}.attn.k_norm.weight", top.kv_heads, order),
                angles=angles(spec.rotary(index)),
                window=spec.window(index),
                scale=spec.attention_scale or spec.head_dim**-0.5,
            ),
            out=matrix(attention, ("attn.out",), _only, spec.branch_scale, sensitive=early),
            attn_branch_norm=norm(f"{prefix}.attn_branch_norm.weight") if spec.branch_norms else None,
            ffn_norm=norm(f"{prefix}.ffn_norm.weight"),
            up=matrix(up, ("mlp.w1", "mlp.w3"), _interleaved),
            activation=spec.activation,
            down=matrix(down, ("mlp.w2",), _only, spec.branch_scale / spec.ffn_expansion, sensitive=last),
            ffn_branch_norm=norm(f"{prefix}.ffn_branch_norm.weight") if spec.branch_norms else None,
        )

    return Network(
        spec=spec,
        embedding=lambda: model.weights["embed.weight"][:, : top.width],
        embedding_scale=spec.embedding_scale,
        layers=tuple(layer(index) for index in range(spec.n_layers)),
        final_norm=Norm(
            tuple(spec.terminal_spans(tier.size) for tier in spec.tiers),
            tuple(gain(tier_weights.terminal_gain_name(model, tier.size), tier.width) for tier in spec.tiers),
        ),
        readout=Matrix(tuple(_readout(model, block_row) for block_row in readout), sensitive=True),
    )


def _staircase(spec: Spec) -> list[_BlockRow]:
    """Each block row serves every tier that reaches it. A shell that was not trained still feeds the tiers above it."""
    sizes = [size for size in (spec.supported if spec.type == "shell" else spec.trained) if size <= spec.trained[-1]]
    return [
        _BlockRow(range(sum(trained < size for trained in spec.trained), len(spec.trained)), below, size)
        for below, size in zip([0, *sizes], sizes, strict=False)
    ]


def _one_for_each_tier(spec: Spec) -> list[_BlockRow]:
    return [_BlockRow(range(tier.index, tier.index + 1), 0, tier.size) for tier in spec.tiers]


def _readout(model: Model, block_row: _BlockRow) -> Block:
    spec, size = model.spec, block_row.size
    read, scale = partial(tier_weights.readout, model, size), tier_weights.readout_scale(model, size)
    return Block(block_row.tiers, 0, spec.vocab_size, spec.width(size), read, scale)


def _matrix(
    model: Model,
    layer: int,
    block_rows: list[_BlockRow],
    names: tuple[str, ...],
    join: Callable[[Spec, list[Tensor]], Tensor],
    scale: float = 1.0,
    sensitive: bool = False,
) -> Matrix:
    """The stored matrices `names`, which read the same input, made into one by `join`."""
    spec = model.spec

    def outputs(size: int) -> int:
        return sum(matrix_shapes(spec, size)[name][0] for name in names) if size else 0

    def bias() -> Tensor:
        return join(spec, [model.weights[f"blocks.{layer}.{name}.bias"][:, None] for name in names])[:, 0]

    def block(block_row: _BlockRow) -> Block:
        def read() -> Tensor:
            return join(spec, [_stored_rows(model, layer, name, block_row) for name in names])

        inputs = matrix_shapes(spec, block_row.size)[names[0]][1]
        start, stop = outputs(block_row.below), outputs(block_row.size)
        return Block(block_row.tiers, start, stop, inputs, read, scale, bias if names[0] in spec.biases else None)

    return Matrix(tuple(map(block, block_rows)), sensitive)


def _stored_rows(model: Model, layer: int, name: str, block_row: _BlockRow) -> Tensor:
    spec = model.spec
    if spec.type == "dense":  # only its up projections have `below` above zero
        return tier_weights.dense_matrix(model, layer, name, block_row.size, block_row.below * spec.ffn_hidden)
    suffix = "weight" if spec.type == "llama" else f"weight_{spec.supported.index(block_row.size)}"
    return model.weights[f"blocks.{layer}.{name}.{suffix}"]


def _only(spec: Spec, matrices: list[Tensor]) -> Tensor:
    return matrices[0]


def _interleaved(spec: Spec, matrices: list[Tensor]) -> Tensor:
    return torch.stack(matrices, dim=1).flatten(0, 1)


def _records(order: list[int], spec: Spec, matrices: list[Tensor]) -> Tensor:
    """Gathers the queries, key, value and gates of each KV head, with query and key features in `order`."""
    qkv, *gate = matrices
    top = spec.tiers[-1]
    group = top.heads // top.kv_heads
    units = len(qkv) // (3 * spec.base_width) if spec.type == "shell" else 1  # a shell stores Q, K, V unit by unit
    keys = len(qkv) // units // (group + 2)
    parts = [*qkv.unflatten(0, (units, -1)).split([group * keys, keys, keys], dim=1), *gate]
    kv_heads = units * keys // spec.head_dim
    heads = [part.reshape(kv_heads, -1, spec.head_dim, qkv.shape[1]) for part in parts]
    return torch.cat([heads[0][:, :, order], heads[1][:, :, order], *heads[2:]], dim=1).flatten(0, 2)
