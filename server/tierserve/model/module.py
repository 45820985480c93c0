"""The paper's five families as a plain PyTorch module: the reference for every back end, and what is trained.

Its `state_dict` has the names of the export format. A new module's weights are zero: load or initialise them.
Throughout, `size` is the paper's s, which picks the tier.
"""

from collections.abc import Sequence

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from tierserve.errors import ModelError
from tierserve.model.rotary import rotary_table
from tierserve.model.spec import Family, Span, Spec, Tier


def _zeros(*shape: int, trainable: bool = True) -> nn.Parameter:
    return nn.Parameter(torch.zeros(shape), requires_grad=trainable)


def _mix(init: Tensor, delta: Tensor, iota: int) -> Tensor:
    """Tiers of different widths share a matrix, but scale its initial values and its updates differently."""
    return init / float(iota**0.5) + delta / iota


def standardise(x: Tensor, spec: Spec) -> Tensor:
    """Normalises the last dimension, in float32."""
    norm = F.rms_norm if spec.norm == "rms" else F.layer_norm
    return norm(x.float(), x.shape[-1:], eps=spec.norm_eps).to(x.dtype)


def normalise(x: Tensor, spans: Sequence[Span], spec: Spec) -> Tensor:
    parts = [
        standardise(x[..., span.stats_start : span.stop], spec)[..., span.start - span.stats_start :] for span in spans
    ]
    return torch.cat(parts, dim=-1)


def rotate(heads: Tensor, table: Tensor) -> Tensor:
    (first, second), (cos, sin) = heads.chunk(2, dim=-1), table[:, None].chunk(2, dim=-1)
    return torch.cat([first * cos - second * sin, second * cos + first * sin], dim=-1)


def attend(q: Tensor, k: Tensor, v: Tensor) -> Tensor:
    """Causal attention over [batch, positions, heads, features]."""
    dtype = torch.float32 if v.is_cpu else v.dtype  # a CPU's backward pass takes three times as long in bfloat16
    with torch.autocast("cpu", enabled=False):
        queries, keys, values = (part.transpose(1, 2).to(dtype) for part in (q, k, v))
        return F.scaled_dot_product_attention(queries, keys, values, is_causal=True).transpose(1, 2).to(v.dtype)


class Weight(nn.Module):
    """One tensor, of which a tier reads the first columns."""

    def __init__(self, *shape: int, trainable: bool = True) -> None:
        super().__init__()
        self.weight = _zeros(*shape, trainable=trainable)

    def upto(self, width: int) -> Tensor:
        return self.weight[..., :width]


class TrunkNorm(Weight):
    def __init__(self, spec: Spec) -> None:
        super().__init__(spec.width(spec.supported[-1]))
        self.spec = spec

    def forward(self, x: Tensor, size: int) -> Tensor:
        return normalise(x, self.spec.trunk_spans(size), self.spec) * self.upto(x.shape[-1])


class StairLinear(nn.Module):
    """A block lower triangular matrix, stored as one block row per tier. `inputs` and `outputs` are per unit."""

    def __init__(self, spec: Spec, inputs: int, outputs: int) -> None:
        super().__init__()
        self.sizes = spec.supported
        for k, (below, size) in enumerate(zip((0, *self.sizes), self.sizes, strict=False)):
            self.register_parameter(f"weight_{k}", _zeros((size - below) * outputs, size * inputs))

    def rows(self, size: int) -> list[Tensor]:
        return [getattr(self, f"weight_{k}") for k in range(self.sizes.index(size) + 1)]

    def forward(self, x: Tensor, size: int) -> Tensor:
        return torch.cat([F.linear(x[..., : row.shape[1]], row) for row in self.rows(size)], dim=-1)


class SlicedLinear(nn.Module):
    """`stacked` dense matrices, of which a tier uses the top left corners. The dictionaries are keyed by tier size."""

    def __init__(
        self, spec: Spec, inputs: dict[int, int], outputs: dict[int, int], iotas: dict[int, int], stacked: int = 1
    ) -> None:
        super().__init__()
        self.inputs, self.outputs, self.iotas, self.stacked = inputs, outputs, iotas, stacked
        top = spec.supported[-1]
        self.weight_init = _zeros(stacked * outputs[top], inputs[top], trainable=False)
        self.weight_delta = _zeros(stacked * outputs[top], inputs[top])

    def forward(self, x: Tensor, size: int) -> Tensor:
        init, delta = (
            weight.unflatten(0, (self.stacked, -1))[:, : self.outputs[size], : self.inputs[size]]
            for weight in (self.weight_init, self.weight_delta)
        )
        return F.linear(x, _mix(init, delta, self.iotas[size]).flatten(0, 1))


def _linear(spec: Spec, *, from_ffn: bool = False, to_ffn: bool = False, stacked: int = 1) -> nn.Module:
    if spec.type == "shell":
        inputs, outputs = (spec.ffn_hidden if is_ffn else spec.base_width for is_ffn in (from_ffn, to_ffn))
        return StairLinear(spec, inputs, stacked * outputs)
    model = {size: spec.width(size) for size in spec.supported}
    ffn = {size: size * spec.ffn_hidden for size in spec.supported}
    iotas = {size: spec.iota(size if from_ffn else spec.units(size)) for size in spec.supported}
    return SlicedLinear(spec, ffn if from_ffn else model, ffn if to_ffn else model, iotas, stacked)


class SelfAttention(nn.Module):
    def __init__(self, spec: Spec) -> None:
        super().__init__()
        self.spec = spec
        self.qkv = _linear(spec, stacked=3)
        self.gate = _linear(spec) if spec.gated_attention else None
        self.out = _linear(spec)
        self.q_norm = Weight(spec.width(spec.supported[-1]))
        self.k_norm = Weight(spec.width(spec.supported[-1]))

    def forward(self, x: Tensor, size: int, table: Tensor) -> Tensor:
        spec, width = self.spec, x.shape[-1]
        # Shell models interleave q, k and v by base unit, so that a tier's share is a prefix.
        run = spec.base_width if spec.type == "shell" else width
        q, k, v = (
            part.reshape(*x.shape[:-1], -1, spec.head_dim)
            for part in self.qkv(x, size).unflatten(-1, (-1, 3, run)).unbind(-2)
        )
        q, k = (
            rotate(standardise(heads, spec) * gain.upto(width).view(-1, spec.head_dim), table).to(v.dtype)
            for heads, gain in ((q, self.q_norm), (k, self.k_norm))
        )
        attended = attend(q, k, v).flatten(2)
        if self.gate is not None:
            attended = attended * torch.sigmoid(self.gate(x, size))
        output: Tensor = self.out(attended, size)
        return output


class FeedForward(nn.Module):
    def __init__(self, spec: Spec) -> None:
        super().__init__()
        self.w1 = _linear(spec, to_ffn=True)
        self.w3 = _linear(spec, to_ffn=True)
        self.w2 = _linear(spec, from_ffn=True)

    def forward(self, x: Tensor, size: int) -> Tensor:
        output: Tensor = self.w2(F.silu(self.w1(x, size)) * self.w3(x, size), size)
        return output


class DecoderLayer(nn.Module):
    def __init__(self, spec: Spec) -> None:
        super().__init__()
        self.spec = spec
        self.attn_norm = TrunkNorm(spec)
        self.attn = SelfAttention(spec)
        self.ffn_norm = TrunkNorm(spec)
        self.mlp = FeedForward(spec)

    def forward(self, x: Tensor, size: int, table: Tensor) -> Tensor:
        scale = self.spec.branch_scale
        x = x.add(self.attn(self.attn_norm(x, size), size, table), alpha=scale)
        return x.add(self.mlp(self.ffn_norm(x, size), size), alpha=scale / self.spec.ffn_expansion)


class WidthRouter(nn.Module):
    """The weights of the paper's learned ensemble. They are held so that its checkpoints load, and never run."""

    def __init__(self, spec: Spec) -> None:
        super().__init__()
        hidden, tiers = spec.width_router_hidden, len(spec.supported)
        self.fc1_weight = _zeros(hidden, spec.width(spec.supported[-1]), trainable=False)
        self.fc1_bias = _zeros(hidden, trainable=False)
        self.fc2_weight = _zeros(tiers, hidden, trainable=False)
        self.fc2_bias = _zeros(tiers, trainable=False)


class Supernet(nn.Module):
    def __init__(self, spec: Spec) -> None:
        super().__init__()
        if spec.type == "llama":
            raise ModelError("An ordinary model cannot be trained: give a supernet, and this one as its --teacher.")
        self.spec = spec
        top, shell = spec.supported[-1], spec.type == "shell"
        width = spec.width(top)
        lower = [size for size in spec.trained if size != top] if shell and len(spec.trained) > 1 else []
        own_readouts = lower if spec.readout == "separate" else []
        own_gains = lower if spec.separate_terminal_norms else []
        tiers_share_readout = spec.trained != (top,) and not own_readouts and spec.family is not Family.MATFORMER
        has_delta = tiers_share_readout and spec.readout_scaling == "init_lr"

        self.embed = Weight(spec.vocab_size, width)
        self.blocks = nn.ModuleList(DecoderLayer(spec) for _ in range(spec.n_layers))
        self.final_norm = Weight(width)
        self.final_norms = nn.ModuleDict({str(size): Weight(spec.width(size)) for size in own_gains})
        self.readout = Weight(spec.vocab_size, width, trainable=not has_delta)
        self.readouts = nn.ModuleDict({str(size): Weight(spec.vocab_size, spec.width(size)) for size in own_readouts})
        self.readout_delta = _zeros(spec.vocab_size, width) if has_delta else None
        alphas = 1 if spec.family is Family.MATFORMER else len(spec.supported)
        self.alpha = _zeros(alphas) if spec.alpha == "learnable" else None
        self.width_router = WidthRouter(spec) if shell and spec.width_router else None

    def forward(self, ids: Tensor, tier: Tier) -> Tensor:
        """Maps ids [batch, positions] to float32 logits [batch, positions, vocabulary]."""
        return self.logits(self.trunk(ids, tier.size), tier.size)

    def trunk(self, ids: Tensor, size: int) -> Tensor:
        x = F.embedding(ids, self.embed.upto(self.spec.width(size)))
        table = rotary_table(self.spec, self.spec.rotary(0), ids.shape[-1], ids.device)
        for block in self.blocks:
            x = block(x, size, table)
        return x

    def logits(self, hidden: Tensor, size: int) -> Tensor:
        """Where tiers nest, `hidden` may come from the trunk of any tier at or above `size`."""
        features = self.terminal_norm(hidden, size) * self.terminal_gain(size)
        return F.linear(features, self.readout_matrix(size)).float() * self.logit_scale(size)

    def terminal_norm(self, hidden: Tensor, size: int) -> Tensor:
        return normalise(hidden, self.spec.terminal_spans(size), self.spec)

    def terminal_gain(self, size: int) -> Tensor:
        if str(size) in self.final_norms:
            return self.final_norms[str(size)].get_parameter("weight")
        return self.final_norm.upto(self.spec.width(size))

    def readout_matrix(self, size: int) -> Tensor:
        if str(size) in self.readouts:
            return self.readouts[str(size)].get_parameter("weight")
        width = self.spec.width(size)
        if self.readout_delta is None:
            return self.readout.upto(width)
        return _mix(self.readout.upto(width), self.readout_delta[:, :width], self.spec.iota(size))

    def logit_scale(self, size: int) -> Tensor | float:
        spec = self.spec
        position = 0 if spec.family is Family.MATFORMER else spec.supported.index(size)
        alpha = float(spec.alpha) if self.alpha is None else self.alpha[position]
        if spec.readout_scaling == "multiplier":
            return alpha / (spec.iota(spec.units(size)) * spec.width_multiplier)
        return alpha
