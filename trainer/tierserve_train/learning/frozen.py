"""Runs any model that the server loads over whole sequences, with no cache and no gradient: to teach, or be scored.

It follows the server's block description, so it knows no family or architecture by name.
"""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import cache
from typing import Self

import torch
from torch import Tensor
from torch.nn import functional as F

from tierserve.backends.forward import forward
from tierserve.backends.torch_backend import ACTIVATIONS
from tierserve.model.blocks import Angles, Attention, Matrix, Norm, Read
from tierserve.model.describe import describe
from tierserve.model.model import Model
from tierserve.model.module import normalise, rotate, standardise
from tierserve.model.spec import Activation, Tier
from tierserve_train.learning.losses import Head


class FrozenModel:
    """A weight moves to the device when a pass first needs it, and stays there. Activations are float32."""

    def __init__(self, model: Model, device: torch.device, dtype: torch.dtype) -> None:
        self.spec, self.network, self.device, self.dtype = model.spec, describe(model), device, dtype
        self.matrix: Callable[[Read], Tensor] = cache(lambda read: read().to(device, dtype).contiguous())
        self.vector: Callable[[Read], Tensor] = cache(lambda read: read().to(device, torch.float32))

    @torch.no_grad()
    def heads(self, ids: Tensor, tiers: Sequence[Tier]) -> Iterator[Head]:
        """A head for each tier, with a row for each of `ids` [sequences, positions]. Nested tiers share one pass."""
        network = self.network
        shared = None if self.spec.type == "dense" else forward(network, _Pass(self, ids, tiers[-1]))
        for tier in tiers:
            own = _Pass(self, ids, tier)
            features = own.norm(forward(network, own) if shared is None else shared, network.final_norm)
            (block,) = (block for block in network.readout.blocks if tier.index in block.tiers)
            yield Head((features * block.scale).flatten(0, 1).to(self.dtype), self.matrix(block.read))

    def loaded(self) -> Self:
        """Moves its top tier to the device now, so that what is free there can be measured."""
        self.top_head(torch.zeros(1, 1, dtype=torch.long, device=self.device))
        return self

    def top_head(self, ids: Tensor) -> Head:
        return next(self.heads(ids, self.spec.tiers[-1:]))


@dataclass
class _Pass:
    """The operations of `forward` for one tier, over [sequences, positions, features]."""

    model: FrozenModel
    ids: Tensor
    tier: Tier

    def __post_init__(self) -> None:
        self._table = cache(self._angles)

    def embed(self, table: Read, scale: float) -> Tensor:
        return self.model.matrix(table)[self.ids, : self.tier.width].float() * scale

    def norm(self, x: Tensor, norm: Norm) -> Tensor:
        index = self.tier.index
        return normalise(x, norm.spans[index], self.model.spec) * self.model.vector(norm.gains[index])

    def linear(self, x: Tensor, matrix: Matrix) -> Tensor:
        x, parts = x.to(self.model.dtype), []
        for block in matrix.blocks:
            if self.tier.index in block.tiers:
                y = F.linear(x[..., : block.inputs], self.model.matrix(block.read)).float().mul_(block.scale)
                parts.append(y.add_(self.model.vector(block.bias)) if block.bias else y)
        return torch.cat(parts, dim=-1)

    def attend(self, records: Tensor, attention: Attention) -> Tensor:
        spec, group = self.model.spec, self.tier.heads // self.tier.kv_heads
        heads = records.unflatten(-1, (self.tier.kv_heads, -1, spec.head_dim))
        q, k, v, gate = (part.flatten(2, 3) for part in heads.tensor_split([group, group + 1, group + 2], dim=3))
        table = self._table(attention.angles)
        q, k = rotate(self._head_norm(q, attention.q_gain), table), rotate(self._head_norm(k, attention.k_gain), table)
        visible = None
        if attention.window < len(table):
            visible = torch.ones(len(table), len(table), dtype=torch.bool, device=q.device)
            visible = visible.tril().triu(1 - attention.window)
        q, k, v = (part.transpose(1, 2).to(self.model.dtype) for part in (q, k, v))
        y = F.scaled_dot_product_attention(
            q, k, v, visible, is_causal=visible is None, scale=attention.scale, enable_gqa=group > 1
        ).transpose(1, 2)
        return (y * gate.sigmoid() if spec.gated_attention else y).flatten(2)

    def glu(self, x: Tensor, matrix: Matrix, activation: Activation) -> Tensor:
        y = self.linear(x, matrix)
        return ACTIVATIONS[activation](y[..., 0::2].contiguous()) * y[..., 1::2]

    def add_linear(self, residual: Tensor, x: Tensor, matrix: Matrix, norm: Norm | None) -> Tensor:
        branch = self.linear(x, matrix)
        return residual + (self.norm(branch, norm) if norm else branch)

    def readout(self, x: Tensor, norm: Norm, matrix: Matrix) -> Tensor:
        """Stops short of the logits, which are too large to make all at once."""
        return x

    def _head_norm(self, heads: Tensor, gain: Read | None) -> Tensor:
        if gain is None:
            return heads
        spec = self.model.spec
        return standardise(heads, spec) * self.model.vector(gain).view(-1, spec.head_dim)[: heads.shape[2]]

    def _angles(self, angles: Angles) -> Tensor:
        length, short = self.ids.shape[1], self.model.spec.short_context or 0
        return angles(length)[short if length > short else 0 :][:length].to(self.ids.device)
