"""The block description: one form for every family, and all that a back end knows of a model.

Weights are read on demand, so a back end can convert them one at a time. The parts compare by
identity, so a back end can key its converted copies on them.
"""

from collections.abc import Callable
from dataclasses import dataclass

from torch import Tensor

from tierserve.model.lineup import DType
from tierserve.model.spec import Activation, Span, Spec

Read = Callable[[], Tensor]  # gives a CPU tensor of any float type and any strides
Angles = Callable[[int], Tensor]  # gives the table of `rotary.rotary_table` for sequences up to the given length


@dataclass(frozen=True, eq=False)
class Block:
    """For the rows of `tiers`: y[start:stop] = scale * weight @ x[:inputs] + bias."""

    tiers: range
    start: int
    stop: int
    inputs: int
    read: Read  # [stop - start, inputs]
    scale: float = 1.0
    bias: Read | None = None  # [stop - start]

    @property
    def size(self) -> int:
        return (self.stop - self.start) * self.inputs


@dataclass(frozen=True, eq=False)
class Matrix:
    """For each tier, the blocks that serve it cover its outputs from 0, with no gap or overlap."""

    blocks: tuple[Block, ...]  # lowest tiers first
    sensitive: bool = False  # int4 would harm the model too much here, so it is held in int8

    def held_as(self, dtype: DType) -> DType:
        """The type in which this matrix is held, in a model of that dtype."""
        return "int8" if dtype == "int4" and self.sensitive else dtype

    @property
    def outputs(self) -> int:
        return max(block.stop for block in self.blocks)


@dataclass(frozen=True, eq=False)
class Norm:
    """Spans and gains, each indexed by tier. `Spec.norm` says whether the mean is taken out."""

    spans: tuple[tuple[Span, ...], ...]
    gains: tuple[Read, ...]  # [the tier's width]; tiers that share a gain hold prefixes of it


@dataclass(frozen=True, eq=False)
class Attention:
    """Normalises q and k per head, rotates them, stores k and v, attends, and applies the gate.

    Its input has one record per KV head, so that a tier's share is a prefix. With G query heads to
    a KV head, a record is G queries, a key, a value and, if attention is gated, G gates, each of
    `head_dim` features. Its output is the query heads in order.
    """

    layer: int
    q_gain: Read | None  # [heads * head_dim] of the top tier; None where heads are not normalised
    k_gain: Read | None
    angles: Angles  # layers that rotate alike share it
    window: int  # how many positions a query sees, its own included
    scale: float  # of the scores


@dataclass(frozen=True, eq=False)
class Layer:
    attn_norm: Norm
    qkv: Matrix  # gives the records that `Attention` describes
    attention: Attention
    out: Matrix
    attn_branch_norm: Norm | None  # of the branch, before it is added
    ffn_norm: Norm
    up: Matrix  # output 2j goes through the activation and multiplies output 2j + 1
    activation: Activation
    down: Matrix
    ffn_branch_norm: Norm | None


@dataclass(frozen=True, eq=False)
class Network:
    spec: Spec
    embedding: Read  # [vocab_size, the top tier's width]
    embedding_scale: float
    layers: tuple[Layer, ...]
    final_norm: Norm
    readout: Matrix

    @property
    def trunk(self) -> list[Matrix]:
        return [matrix for layer in self.layers for matrix in (layer.qkv, layer.out, layer.up, layer.down)]
