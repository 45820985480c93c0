"""The shape of a supernet and of its tiers. Fields are named after the keys of `model.json`."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from enum import StrEnum
from functools import cached_property
from typing import Literal

from tierserve.model.lineup import find_tier

FIVE_TIER_NAMES = ("low", "medium", "high", "extra", "max")

Activation = Literal["silu", "gelu_tanh"]
Rounding = Literal["none", "bfloat16"]


class Family(StrEnum):
    SHELL = "shell"
    STAIRFORMER = "stairformer"
    STANDALONE = "standalone"
    MATFORMER = "matformer"
    FULLY_ELASTIC = "fully-elastic"
    LLAMA = "llama"


@dataclass(frozen=True)
class Tier:
    index: int  # among the served tiers, lowest first
    name: str
    size: int  # the paper's s
    width: int
    ffn_width: int
    heads: int
    kv_heads: int
    loss: float | None


@dataclass(frozen=True)
class Span:
    """The features [start, stop), normalised by the statistics of [stats_start, stop)."""

    stats_start: int
    start: int
    stop: int


@dataclass(frozen=True, kw_only=True)
class Rotary:
    """Of a head's first `features`, pair j turns by theta^(-2j / features) / divisors[j] radians a position."""

    theta: float = 10_000.0
    features: int
    divisors: tuple[float, ...] = ()  # empty means that all are 1
    long_divisors: tuple[float, ...] = ()  # for a sequence that is longer than `Spec.short_context`
    scale: float = 1.0  # of the cosines and sines


@dataclass(frozen=True, kw_only=True)
class Spec:
    """A configuration with every default resolved."""

    type: Literal["shell", "dense", "llama"]
    vocab_size: int
    seq_len: int
    n_layers: int
    base_width: int
    head_dim: int
    ffn_hidden: int
    supported: tuple[int, ...]
    trained: tuple[int, ...]
    mode: Literal["full", "ffn"] = "full"
    gated_attention: bool = True
    norm: Literal["rms", "layer"] = "rms"
    norm_eps: float = 1e-5
    residual_scale: float = 1.0
    width_multiplier: float = 1.0
    ffn_expansion: float = 1.0
    internal_scaling: bool = True
    alpha: float | Literal["learnable"] = "learnable"
    init_std: float = 0.0033
    readout_scaling: Literal["init_lr", "multiplier"] = "init_lr"
    trunk_norm: Literal["group", "block", "cumulative"] = "group"
    terminal_norm: Literal["full", "trunk"] = "full"
    separate_terminal_norms: bool = True
    readout: Literal["separate", "shared"] = "separate"
    stage_grad_scale: float = 1.0
    width_router: bool = False
    width_router_hidden: int = 256

    # Keys of our own. Names and losses are keyed by tier size.
    tier_names: Mapping[int, str] = field(default_factory=dict)
    tier_losses: Mapping[int, float] = field(default_factory=dict)
    keep_trunk_norm: bool = False  # an extracted core has one tier, yet keeps its supernet's norm
    rope_theta: float = 10_000.0
    rope_rounding: Rounding = "none"  # of the rotary table, as it was in training

    # For the type llama, which is any ordinary decoder of one tier.
    architecture: str = "llama"  # only a label
    n_heads: int | None = None  # the paper's families have width / head_dim heads of each kind
    n_kv_heads: int | None = None
    tie_embeddings: bool = False
    biases: tuple[str, ...] = ()  # the matrices that have one
    activation: Activation = "silu"
    head_norms: bool = False  # queries and keys are normalised, with one gain for all heads
    branch_norms: bool = False  # a branch is normalised before it is added
    gain_offset: float = 0.0  # added to every stored gain
    embedding_scale: float = 1.0
    attention_scale: float | None = None  # by default, 1 / sqrt(head_dim)
    rotaries: tuple[Rotary, ...] = ()  # repeated over the layers; by default, the whole head turns by `rope_theta`
    windows: tuple[int, ...] = ()  # repeated likewise: how many positions a query sees, or 0 for all
    short_context: int | None = None  # LongRoPE: a longer sequence uses `long_divisors` at every position

    @property
    def family(self) -> Family:
        if self.type == "llama":
            return Family.LLAMA
        if self.type == "dense":
            return Family.MATFORMER if self.mode == "ffn" else Family.FULLY_ELASTIC
        if len(self.supported) == 1:
            return Family.STANDALONE
        return Family.STAIRFORMER if self.trunk_norm == "cumulative" else Family.SHELL

    @cached_property
    def tiers(self) -> tuple[Tier, ...]:
        """The tiers worth serving, which are the trained ones, lowest first."""
        return tuple(self._tier(index, size) for index, size in enumerate(self.trained))

    def tier(self, name: str, param: str = "tier") -> Tier:
        return find_tier(self.tiers, name, param)

    def units(self, size: int) -> int:
        """The model width of a tier, in base widths."""
        return 1 if self.family is Family.MATFORMER else size

    def width(self, size: int) -> int:
        return self.units(size) * self.base_width

    def iota(self, units: int) -> int:
        """The paper's ι: the part of a width that µ-Elastic compensates inside a supernet."""
        return units if self.internal_scaling else 1

    @property
    def branch_scale(self) -> float:
        """The paper's ρ, which multiplies the output of every attention and FFN."""
        return 1.0 if self.type == "llama" else self.residual_scale * 32 / self.n_layers

    def trunk_spans(self, size: int) -> tuple[Span, ...]:
        if self.type != "shell" or (len(self.supported) == 1 and not self.keep_trunk_norm):
            return (Span(0, 0, self.width(size)),)
        ends = [end for end in self.supported if end <= size] if self.trunk_norm == "group" else range(1, size + 1)
        stops = [self.width(end) for end in ends]
        return tuple(
            Span(0 if self.trunk_norm == "cumulative" else start, start, stop)
            for start, stop in zip([0, *stops], stops, strict=False)
        )

    def terminal_spans(self, size: int) -> tuple[Span, ...]:
        return self.trunk_spans(size) if self.terminal_norm == "trunk" else (Span(0, 0, self.width(size)),)

    def rotary(self, layer: int) -> Rotary:
        rotaries = self.rotaries or (Rotary(theta=self.rope_theta, features=self.head_dim),)
        return rotaries[layer % len(rotaries)]

    def window(self, layer: int) -> int:
        """How many positions a query sees, its own included."""
        windows = self.windows or (0,)
        return min(windows[layer % len(windows)] or self.seq_len, self.seq_len)

    def kv_values(self, tier: Tier) -> int:
        """How many numbers one token adds to the KV cache."""
        return 2 * self.n_layers * tier.kv_heads * self.head_dim

    def _tier(self, index: int, size: int) -> Tier:
        width, ffn_width = self.width(size), size * self.ffn_hidden
        heads = self.n_heads or width // self.head_dim
        if len(self.supported) == len(FIVE_TIER_NAMES):
            usual_name = FIVE_TIER_NAMES[self.supported.index(size)]
        else:
            usual_name = f"width_{ffn_width if self.family is Family.MATFORMER else width}"
        name = self.tier_names.get(size, usual_name)
        return Tier(index, name, size, width, ffn_width, heads, self.n_kv_heads or heads, self.tier_losses.get(size))
