"""A supernet of the ShellElastic paper (Jin et al., arXiv:2610.15124) for transformers, at any of its tiers.

    AutoModelForCausalLM.from_pretrained(FOLDER, trust_remote_code=True, tier="low")

`tierserve-train export` copies this file beside the weights, so it needs only torch and transformers. config.json
spells out what each tier reads, and so all five families share one forward pass.
"""

# mypy: disable-error-code="name-defined, misc"

from dataclasses import dataclass, fields
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor, nn
from torch.nn import functional as F

if not TYPE_CHECKING:  # a type checker would read every model that transformers has
    from transformers import DynamicCache, GenerationMixin, PretrainedConfig, PreTrainedModel
    from transformers.modeling_outputs import CausalLMOutputWithPast

# transformers 5 renamed `past_key_values`. Both names are taken, and the installed version's is given back.
CACHE = "cache" if "cache" in {field.name for field in fields(CausalLMOutputWithPast)} else "past_key_values"

Spans = list[list[int]]  # each is [first, start, stop]: [start, stop) is normalised by the statistics of [first, stop)


@dataclass(frozen=True)
class Tier:
    """An entry of `tiers` in config.json. A start and its updates are mixed as start / √iota + updates / iota."""

    name: str
    width: int
    ffn_width: int
    block_rows: int  # how many it reads of each block lower triangular matrix; 0 where matrices are dense
    qkv_run: int  # queries, keys and values take turns in runs of this many features
    iota: int
    ffn_iota: int  # for the matrix that reads the FFN
    trunk_spans: Spans
    terminal_spans: Spans
    terminal_gain: str  # this and the next name a tensor
    readout: str
    readout_iota: int  # 0 where the readout has no separate updates
    alpha_index: int | None  # the entry of the tensor `alpha` that multiplies the logits, if there is one
    logit_scale: float


class SupernetConfig(PretrainedConfig):
    model_type = "tierserve_supernet"
    keys_to_ignore_at_inference = (CACHE,)

    def __init__(self, tier: str | None = None, use_cache: bool = True, **settings: Any) -> None:
        self.tier, self.use_cache = tier, use_cache  # no tier means the top one
        super().__init__(**settings)

    def chosen_tier(self) -> Tier:
        """By its name in any letter case. `low` and `max` stand for the two ends, unless a tier has that name."""
        named = {tier["name"].lower(): tier for tier in self.tiers}
        known = {"low": self.tiers[0], "max": self.tiers[-1]} | named
        if (found := self.tiers[-1] if self.tier is None else known.get(str(self.tier).lower())) is None:
            raise ValueError(f"Unknown tier {self.tier!r}: use one of {', '.join(named)}.")
        return Tier(**found)

    @property
    def hidden_size(self) -> int:
        return self.chosen_tier().width

    @property
    def num_attention_heads(self) -> int:
        return int(self.hidden_size // self.head_dim)


def add_tensors(root: nn.Module, shapes: dict[str, list[int]]) -> None:
    """Makes a parameter at each dotted name."""
    for name, shape in shapes.items():
        *path, last = name.split(".")
        owner = root
        for part in path:
            if not hasattr(owner, part):
                owner.add_module(part, nn.Module())
            owner = owner.get_submodule(part)
        # The random start of a mixed matrix is never trained.
        owner.register_parameter(last, nn.Parameter(torch.zeros(shape), requires_grad=last != "weight_init"))


def standardise(x: Tensor, config: SupernetConfig) -> Tensor:
    x = x.float()
    if config.norm == "layer":
        x = x - x.mean(-1, keepdim=True)
    return x * torch.rsqrt(x.square().mean(-1, keepdim=True) + config.norm_eps)


def normalise(x: Tensor, spans: Spans, gain: Tensor, config: SupernetConfig) -> Tensor:
    parts = [standardise(x[..., first:stop], config)[..., start - first :] for first, start, stop in spans]
    return (torch.cat(parts, -1) * gain[: x.shape[-1]]).to(gain.dtype)


def mixed_product(x: Tensor, start: Tensor, updates: Tensor, iota: int) -> Tensor:
    """Two products, because mixing the matrices for every new token would cost more."""
    return F.linear(x, start) / float(iota**0.5) + F.linear(x, updates) / iota


class Block(nn.Module):
    def __init__(self, config: SupernetConfig, index: int) -> None:
        super().__init__()
        self.config, self.index = config, index
        add_tensors(self, config.layer_shapes)

    def forward(self, x: Tensor, tier: Tier, turn: tuple[Tensor, Tensor], mask: Tensor, cache: Any) -> Tensor:
        config = self.config
        normed = normalise(x, tier.trunk_spans, self.get_parameter("attn_norm.weight"), config)
        x = x.add(self.attention(normed, tier, turn, mask, cache), alpha=config.attention_branch_scale)
        normed = normalise(x, tier.trunk_spans, self.get_parameter("ffn_norm.weight"), config)
        gate, up = (self.product(name, normed, tier, tier.ffn_width) for name in ("mlp.w1", "mlp.w3"))
        return x.add(self.product("mlp.w2", F.silu(gate) * up, tier, tier.width), alpha=config.ffn_branch_scale)

    def attention(self, x: Tensor, tier: Tier, turn: tuple[Tensor, Tensor], mask: Tensor, cache: Any) -> Tensor:
        runs = self.product("attn.qkv", x, tier, tier.width).unflatten(-1, (-1, 3, tier.qkv_run))
        q, k, v = (part.reshape(*x.shape[:2], -1, self.config.head_dim) for part in runs.unbind(-2))
        q, k = self.rotated("attn.q_norm.weight", q, turn), self.rotated("attn.k_norm.weight", k, turn)
        q, k, v = (heads.transpose(1, 2).to(v.dtype) for heads in (q, k, v))
        if cache is not None:
            k, v = cache.update(k, v, self.index)
        mask = F.pad(mask, (0, k.shape[2] - mask.shape[-1]))  # a static cache has room to spare
        attended = F.scaled_dot_product_attention(q, k, v, mask).transpose(1, 2).flatten(2)
        if self.config.gated_attention:
            attended = attended * self.product("attn.gate", x, tier, tier.width).sigmoid()
        return self.product("attn.out", attended, tier, tier.width)

    def rotated(self, gain: str, heads: Tensor, turn: tuple[Tensor, Tensor]) -> Tensor:
        gains = self.get_parameter(gain).view(-1, heads.shape[-1])[: heads.shape[-2]]
        (first, second), (cos, sin) = (standardise(heads, self.config) * gains).chunk(2, -1), turn
        return torch.cat([first * cos - second * sin, second * cos + first * sin], -1)

    def product(self, name: str, x: Tensor, tier: Tier, outputs: int) -> Tensor:
        if tier.block_rows:
            rows = (self.get_parameter(f"{name}.weight_{k}") for k in range(tier.block_rows))
            return torch.cat([F.linear(x[..., : row.shape[1]], row) for row in rows], -1)
        # A tier has the top left corner of a dense matrix, or of each of Q, K and V.
        starts, updates = (
            self.get_parameter(f"{name}.weight_{part}")[:, : x.shape[-1]].chunk(3 if name == "attn.qkv" else 1)
            for part in ("init", "delta")
        )
        iota = tier.ffn_iota if name == "mlp.w2" else tier.iota
        pairs = zip(starts, updates, strict=True)
        return torch.cat([mixed_product(x, start[:outputs], update[:outputs], iota) for start, update in pairs], -1)


class SupernetForCausalLM(PreTrainedModel, GenerationMixin):
    """Holds every tier's weights, and runs the tier that `config.tier` names. A cache is for one tier only."""

    config_class = SupernetConfig
    _no_split_modules = ("Block",)
    _supports_sdpa = True

    def __init__(self, config: SupernetConfig) -> None:
        super().__init__(config)
        config.chosen_tier()  # an unknown one is refused before the weights are read
        self.embed = nn.Embedding(*config.shapes["embed.weight"])
        add_tensors(self, config.shapes)
        self.blocks = nn.ModuleList(Block(config, index) for index in range(config.num_hidden_layers))
        self.post_init()

    def _init_weights(self, module: nn.Module) -> None:
        """New supernets come from tierserve-train, which knows how each tensor must start."""

    def get_input_embeddings(self) -> nn.Module:
        return self.embed

    def forward(
        self,
        input_ids: Tensor | None = None,
        attention_mask: Tensor | None = None,
        position_ids: Tensor | None = None,
        cache: Any = None,
        past_key_values: Any = None,
        inputs_embeds: Tensor | None = None,
        labels: Tensor | None = None,
        use_cache: bool | None = None,
        logits_to_keep: int | Tensor = 0,
        output_hidden_states: bool | None = None,
        output_attentions: bool | None = None,
        return_dict: bool | None = None,
        **others: Any,
    ) -> Any:
        if "tier" in others:
            raise ValueError("The tier is the model's, not a call's: set model.config.tier.")
        if output_attentions:
            raise ValueError("This model does not give its attention weights: leave out output_attentions.")
        config, tier = self.config, self.config.chosen_tier()
        cache = past_key_values if cache is None else cache
        if cache is None and (config.use_cache and not self.training if use_cache is None else use_cache):
            cache = DynamicCache()

        # The residual stream is in float32 whatever the weights are, as it was in training.
        x = (self.embed(input_ids) if inputs_embeds is None else inputs_embeds)[..., : tier.width].float()
        past = 0 if cache is None else int(cache.get_seq_length())
        mask, positions = visible(attention_mask, past, x.shape[1], x.device)
        turn = self.turn(positions if position_ids is None else position_ids)
        states = []
        for block in self.blocks:
            states += [x] if output_hidden_states else []
            x = block(x, tier, turn, mask, cache)
        x = normalise(x, tier.terminal_spans, self.get_parameter(tier.terminal_gain), config)
        logits = self.logits(x[:, -logits_to_keep:] if isinstance(logits_to_keep, int) else x[:, logits_to_keep], tier)

        loss = None if labels is None else self.loss_function(logits, labels, config.vocab_size, **others)
        hidden = (*states, x) if output_hidden_states else None
        output = CausalLMOutputWithPast(loss=loss, logits=logits, hidden_states=hidden, **{CACHE: cache})
        return output.to_tuple() if return_dict is False else output

    def turn(self, positions: Tensor) -> tuple[Tensor, Tensor]:
        """The cosines and sines of the rotary angles, as [batch, positions, 1, pairs], rounded as in training."""
        config = self.config
        precision = torch.bfloat16 if config.rotary_rounding == "bfloat16" else torch.float32
        pairs = torch.arange(0, config.head_dim, 2, device=positions.device)
        frequencies = config.rotary_base ** (-pairs / config.head_dim)
        angles = positions[:, :, None, None].to(precision) * frequencies.to(precision)
        return angles.cos().float(), angles.sin().float()

    def logits(self, x: Tensor, tier: Tier) -> Tensor:
        readout = self.get_parameter(tier.readout)[:, : tier.width]
        if tier.readout_iota:
            logits = mixed_product(x, readout, self.readout_delta[:, : tier.width], tier.readout_iota)
        else:
            logits = F.linear(x, readout)
        return logits.float() * tier.logit_scale * (1.0 if tier.alpha_index is None else self.alpha[tier.alpha_index])


def visible(given: Tensor | None, past: int, count: int, device: torch.device) -> tuple[Tensor, Tensor]:
    """Which keys each of `count` new tokens may see, and the tokens' positions, which do not count padding."""
    keys = torch.arange(past + count, device=device)
    if given is not None and given.ndim == 4:
        mask = given if given.dtype == torch.bool else given == 0  # one of numbers is added to the scores
        return mask[..., : len(keys)], keys[None, past:]
    real = torch.ones_like(keys)[None] if given is None else given
    queries = keys[past:, None]
    # Padding sees itself, since a softmax over nothing is not a number.
    mask = (keys <= queries) & real.bool()[:, None, None] | (keys == queries)
    return mask, (real.long().cumsum(-1) - 1)[:, past:]
