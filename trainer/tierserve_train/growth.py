"""Training that starts from a trained model: fine-tuning it, or appending a shell to it."""

from dataclasses import replace
from functools import partial

from tierserve.errors import ModelError
from tierserve.model.layout import tensor_shapes
from tierserve.model.model import LazyWeights, Model
from tierserve.model.spec import Spec
from tierserve_train.learning.learner import Start


def fine_tuning(model: Model, spec: Spec) -> Start:
    """`spec` is the model's own, after whatever the recipe changed."""
    if tensor_shapes(spec) != tensor_shapes(model.spec):
        raise ModelError(f"The recipe's [model] changes the tensors of {model.name}: leave those keys out.")
    return Start(model.weights)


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
    lone = len(spec.trained) == 1
    return replace(
        spec,
        supported=(*spec.supported, size),
        trained=(*spec.trained, size),
        # The old tiers must keep their formulas. A lone tier was normalised as one group, and its readout had no
        # delta: sharing that readout would bring one in, and with it another scale.
        trunk_norm="group" if len(spec.supported) == 1 and not spec.keep_trunk_norm else spec.trunk_norm,
        readout="separate" if lone else spec.readout,
        keep_trunk_norm=False,
        width_router=False,
        tier_names={tier.size: tier.name for tier in spec.tiers} | {size: f"width_{spec.width(size)}"},
        tier_losses={},
    )


def growing(model: Model, spec: Spec) -> Start:
    """Every old tensor, frozen, under the name that it has in the grown `spec`."""
    old, new, top = tensor_shapes(model.spec), tensor_shapes(spec), model.spec.supported[-1]
    moved = {"readout.weight": f"readouts.{top}.weight", "final_norm.weight": f"final_norms.{top}.weight"}
    sources = {moved[name] if moved.get(name) in new else name: name for name in old if name in new}
    weights = LazyWeights({name: partial(model.weights.__getitem__, source) for name, source in sources.items()})
    return Start(weights, frozen={name: old[source] for name, source in sources.items()})
