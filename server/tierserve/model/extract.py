"""One tier of a supernet as a model of its own, with the same logits."""

from dataclasses import replace
from functools import partial

from torch import Tensor

from tierserve.model import tier_weights
from tierserve.model.model import LazyWeights, Model
from tierserve.model.spec import Spec, Tier
from tierserve.model.tensor_shapes import Shape, tensor_shapes


def extract(model: Model, tier: Tier) -> Model:
    """A nested tier becomes the top of a smaller supernet, and any other an ordinary decoder. Reads nothing yet."""
    if model.spec.type != "dense":
        spec, read = _cut_spec(model.spec, tier), _cut_tensor
    else:
        spec, read = _standalone_spec(model.spec, tier), _standalone_tensor
    shapes = tensor_shapes(spec)
    weights = LazyWeights({name: partial(read, model, tier, shapes, name) for name in shapes})
    return replace(model, name=f"{model.name}-{tier.name}", spec=spec, weights=weights)


def _cut_spec(spec: Spec, top: Tier) -> Spec:
    """Keeps the tiers below `top` too. That costs little, as their trunks are a part of its own."""
    supported = tuple(size for size in spec.supported if size <= top.size)
    kept = spec.tiers[: top.index + 1]
    return replace(
        spec,
        supported=supported,
        trained=tuple(tier.size for tier in kept),
        tier_names={tier.size: tier.name for tier in kept},
        tier_losses={tier.size: tier.loss for tier in kept if tier.loss is not None},
        keep_trunk_norm=len(supported) == 1 and len(spec.trunk_spans(top.size)) > 1,
        width_router=False,  # the router needs all the supernet's tiers and the top one's features
    )


def _cut_tensor(model: Model, tier: Tier, shapes: dict[str, Shape], name: str) -> Tensor:
    if name == "readout.weight" and "readout_delta" not in shapes:
        return tier_weights.readout(model, tier.size)
    stored = tier_weights.terminal_gain_name(model, tier.size) if name == "final_norm.weight" else name
    return _corner(model.weights[stored], shapes[name])


def _standalone_spec(spec: Spec, tier: Tier) -> Spec:
    return Spec(
        type="shell",
        vocab_size=spec.vocab_size,
        seq_len=spec.seq_len,
        n_layers=spec.n_layers,
        base_width=tier.width,
        head_dim=spec.head_dim,
        ffn_hidden=tier.ffn_width,
        supported=(1,),
        trained=(1,),
        gated_attention=spec.gated_attention,
        norm=spec.norm,
        norm_eps=spec.norm_eps,
        rope_theta=spec.rope_theta,
        rope_rounding=spec.rope_rounding,
        residual_scale=spec.residual_scale,
        width_multiplier=spec.width_multiplier * spec.iota(spec.units(tier.size)),
        init_std=spec.init_std,
        ffn_expansion=1.0,  # these two are folded into the weights
        alpha=1.0,
        tier_names={1: tier.name},
        tier_losses={} if tier.loss is None else {1: tier.loss},
    )


def _standalone_tensor(model: Model, tier: Tier, shapes: dict[str, Shape], name: str) -> Tensor:
    if name == "readout.weight":
        return tier_weights.readout(model, tier.size).float() * tier_weights.readout_scale(model, tier.size)
    if not name.endswith(".weight_0"):
        return _corner(model.weights[name], shapes[name])
    _, layer, matrix = name.removesuffix(".weight_0").split(".", 2)
    weight = tier_weights.dense_matrix(model, int(layer), matrix, tier.size)
    return weight / model.spec.ffn_expansion if matrix == "mlp.w2" else weight


def _corner(tensor: Tensor, shape: Shape) -> Tensor:
    return tensor[tuple(map(slice, shape))]
