"""Training that starts from a trained model: fine-tuning it, or appending a shell to it."""

from collections.abc import Callable, Container
from dataclasses import replace
from functools import partial
from itertools import product
from math import sqrt

import torch
from torch import Tensor
from torch.nn import functional as F

from tierserve.errors import ModelError
from tierserve.model import tier_weights
from tierserve.model.model import LazyWeights, Model
from tierserve.model.spec import Spec
from tierserve.model.tensor_shapes import tensor_shapes
from tierserve_train.learning.learner import InitialWeights


def fine_tuning_start(model: Model, spec: Spec) -> InitialWeights:
    """`spec` is the model's own, after whatever the recipe changed."""
    if tensor_shapes(spec) != tensor_shapes(model.spec):
        raise ModelError(f"The recipe's [model] changes the tensors of {model.name}: leave those keys out.")
    return InitialWeights(model.weights)


def grown_spec(spec: Spec, size: int | None = None) -> Spec:
    """By default the new shell is as thick as the last."""
    if spec.type != "shell":
        raise ModelError(f"A {spec.family} model has no shells: only ShellElastic, StairFormer and Standalone grow.")
    top = spec.supported[-1]
    if spec.trained[-1] != top:
        raise ModelError("The widest tier is untrained: `tierserve extract` the top trained tier, and grow that.")
    size = size or 2 * top - (0, *spec.supported)[-2]
    if size <= top:
        raise ModelError(f"--size must be above the top tier's, which is {top}.")
    return replace(
        spec,
        supported=(*spec.supported, size),
        trained=(*spec.trained, size),
        # The old tiers must keep their formulas, and a lone tier was normalised as one group.
        trunk_norm="group" if len(spec.supported) == 1 and not spec.keep_trunk_norm else spec.trunk_norm,
        # A shared readout is mixed anew for each width, and a shared gain is frozen. With either, the new tier could
        # not start as the tier below.
        readout="separate",
        separate_terminal_norms=True,
        keep_trunk_norm=False,
        width_router=False,
        tier_names={tier.size: tier.name for tier in spec.tiers} | {size: f"width_{spec.width(size)}"},
        tier_losses={},
    )


def start_as_tier_below(model: Model, spec: Spec) -> InitialWeights:
    """The new tier starts as the old top one. Its copy of that tier's readout is trained already, so is frozen too.

    If the copy were trained, the first steps would disturb it, and the new tier would fall behind the one below.
    """
    start, copy = random_start(model, spec), {"readout.weight": tensor_shapes(model.spec)["readout.weight"]}
    return InitialWeights(start.weights, {**start.frozen, **copy}, LazyWeights(_as_tier_below(model, spec)))


def random_start(model: Model, spec: Spec) -> InitialWeights:
    """Every old tensor, frozen, under the name that it has in the grown `spec`. The new shell is left random."""
    old, new, top = tensor_shapes(model.spec), tensor_shapes(spec), model.spec.supported[-1]
    readers: dict[str, Callable[[], Tensor]] = {
        name: partial(model.weights.__getitem__, name) for name in old if name in new
    }
    if f"readouts.{top}.weight" in new:
        del readers["readout.weight"]
        readers |= {
            f"readouts.{size}.weight": partial(tier_weights.readout, model, size) for size in model.spec.trained
        }
    if f"final_norms.{top}.weight" in new:
        del readers["final_norm.weight"]
        readers |= {f"final_norms.{size}.weight": partial(_gain, model, size) for size in model.spec.trained}
    frozen = {name: old.get(name) or new[name] for name in readers}
    return InitialWeights(LazyWeights(readers), frozen)


def began_at_random(spec: Spec, frozen: Container[str]) -> bool:
    """Whether the first release began a half-done `grow`, which must then end as that release would have ended it."""
    return "readout.weight" not in frozen or spec.readout == "shared"


def _as_tier_below(model: Model, spec: Spec) -> dict[str, Callable[[], Tensor]]:
    """The new values that give the new tier the logits of the old top one, yet leave it gradients to learn from.

    It copies that tier's readout. Either its new features or the readout's columns for them must start at zero, and
    not both. Where the terminal norm takes all features together it must be the features, as they would disturb it.
    """
    shapes, (below, size) = tensor_shapes(spec), spec.supported[-2:]
    width, wider, together = spec.width(below), spec.width(size), spec.terminal_norm == "full"
    scale = sqrt(width / wider) if together else 1.0  # the zeros shrink the norm's divisor
    if spec.readout_scaling == "multiplier":
        scale *= spec.iota(size) / spec.iota(below)
    values: dict[str, Callable[[], Tensor]] = {
        "final_norm.weight": lambda: _gain(model, below).float() * scale,
        "readout.weight": lambda: F.pad(tier_weights.readout(model, below), (0, 0 if together else wider - width)),
        "alpha": lambda: model.weights["alpha"][-1].expand(shapes["alpha"]),
    }
    if not together:
        return values

    def embedding() -> Tensor:
        table = model.weights["embed.weight"].float()
        column = table.mean(1, keepdim=True) * (spec.norm == "layer")
        return column.expand(shapes["embed.weight"])

    def block_row(matrix: str) -> Tensor:
        shape = shapes[f"{matrix}.weight_{len(model.spec.supported)}"]
        row = torch.zeros(shape[1])
        for k in range(len(model.spec.supported) if spec.norm == "layer" else 0):
            block = model.weights[f"{matrix}.weight_{k}"]
            row[: block.shape[1]] += block.float().sum(0) / width
        return row.expand(shape)

    # These tensors write the new features of the residual stream, which must be zero after the norm. So they write
    # zero under an RMS norm, and the mean of the old features under a layer norm.
    values["embed.weight"] = embedding
    for layer, name in product(range(spec.n_layers), ("attn.out", "mlp.w2")):
        matrix = f"blocks.{layer}.{name}"
        values[f"{matrix}.weight_{len(model.spec.supported)}"] = partial(block_row, matrix)
    return values


def _gain(model: Model, size: int) -> Tensor:
    return model.weights[tier_weights.terminal_gain_name(model, size)][: model.spec.width(size)]
