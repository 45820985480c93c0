"""The weights that a tier multiplies by, where they are not simply what is stored. Stored tensors are never changed."""

import math

from torch import Tensor

from tierserve.model.model import Model
from tierserve.model.spec import Family
from tierserve.model.tensor_shapes import matrix_shapes


def dense_matrix(model: Model, layer: int, name: str, size: int, first_row: int = 0) -> Tensor:
    """A matrix of a MatFormer or fully elastic tier, from `first_row` down."""
    spec = model.spec
    rows, columns = matrix_shapes(spec, size)[name]
    stacked = 3 if name == "attn.qkv" else 1  # a tier has a corner of each of Q, K and V

    def corner(part: str) -> Tensor:
        stored = model.weights[f"blocks.{layer}.{name}.weight_{part}"]
        return stored.reshape(stacked, -1, stored.shape[1])[:, first_row : rows // stacked, :columns]

    units = spec.iota(size if name == "mlp.w2" else spec.units(size))
    return (corner("init").float() / math.sqrt(units)).add_(corner("delta"), alpha=1 / units).flatten(0, 1)


def readout(model: Model, size: int) -> Tensor:
    spec, weights = model.spec, model.weights
    width = spec.width(size)
    if (own := f"readouts.{size}.weight") in weights:
        return weights[own]
    if "readout_delta" not in weights:
        return weights["embed.weight" if spec.tie_embeddings else "readout.weight"][:, :width]
    units = spec.iota(size)
    init = weights["readout.weight"][:, :width].float() / math.sqrt(units)
    return init.add_(weights["readout_delta"][:, :width], alpha=1 / units)


def readout_scale(model: Model, size: int) -> float:
    """The paper's c_s, which multiplies a tier's logits."""
    spec = model.spec
    if spec.alpha == "learnable":
        alpha = float(model.weights["alpha"][0 if spec.family is Family.MATFORMER else spec.supported.index(size)])
    else:
        alpha = float(spec.alpha)
    if spec.readout_scaling == "multiplier":
        return alpha / (spec.iota(spec.units(size)) * spec.width_multiplier)
    return alpha


def terminal_gain_name(model: Model, size: int) -> str:
    """The tensor whose first entries are a tier's last gain."""
    own = f"final_norms.{size}.weight"
    return own if own in model.weights else "final_norm.weight"
