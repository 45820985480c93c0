"""What training takes of a device's memory, measured on one layer, and the micro-batch that fits."""

import logging
from collections.abc import Callable
from dataclasses import replace
from math import prod
from typing import NamedTuple

import torch
from torch import Tensor

from tierserve.model.module import Supernet
from tierserve.model.spec import Spec
from tierserve.model.tensor_shapes import tensor_shapes
from tierserve_train.config import Config
from tierserve_train.learning.learner import Learner
from tierserve_train.learning.losses import LOGITS_AT_ONCE
from tierserve_train.learning.world import World

log = logging.getLogger(__name__)

USABLE_SHARE = 0.8  # the rest is for the backward pass's temporaries, gathered shards and fragmentation


class MemoryNeeds(NamedTuple):
    """The memory that one rank needs, in bytes."""

    state: float  # weights, gradients and moments
    fixed: float  # activations that do not grow with the micro-batch, such as the weights' copies in bfloat16
    per_sequence: float

    def activations(self, sequences: int) -> float:
        return self.fixed + sequences * self.per_sequence

    def sequences_in(self, free: int) -> int:
        """How many sequences fit: at least one, and a power of two, so that a resumed run likely chooses the same."""
        most = int((free * USABLE_SHARE - self.state - self.fixed) // self.per_sequence)
        return 1 << max(most, 1).bit_length() - 1


def one_layer_learner(spec: Spec, config: Config, world: World) -> Learner:
    """One layer with its share of the vocabulary, so the whole costs `n_layers` times as much."""
    layer = replace(spec, n_layers=1, vocab_size=max(8, spec.vocab_size // spec.n_layers // 8 * 8))
    eager = replace(config.system, compile=False, activation_checkpointing=False)
    learner = Learner(layer, replace(config, system=eager), world.single_rank())
    learner.initialise()
    return learner


def parameter_counts(spec: Spec) -> tuple[int, int]:
    """How many parameters are stored, and how many are trained."""
    with torch.device("meta"):
        trainable = sum(p.numel() for p in Supernet(spec).parameters() if p.requires_grad)
    return sum(map(prod, tensor_shapes(spec).values())), trainable


def measure_needs(
    spec: Spec, config: Config, world: World, learner: Learner | None = None, has_teacher: bool = False
) -> MemoryNeeds:
    """`learner` is the spec's `one_layer_learner`, if there is one already."""
    learner = learner or one_layer_learner(spec, config, world)
    layers, length = spec.n_layers, config.data.seq_len or spec.seq_len
    one, two = (_kept_bytes(learner, sequences, length) for sequences in (1, 2))
    fixed, each = 2 * one - two, two - one
    if config.system.activation_checkpointing:
        each += layers * 4 * length * spec.tiers[-1].width
    else:
        fixed, each = layers * fixed, layers * each
    copies = 6 if has_teacher or config.objective.distill != "none" else 3  # of a slice of logits
    logits = copies * 4 * min(LOGITS_AT_ONCE, config.data.batch_size * length * spec.vocab_size)
    stored, trainable = parameter_counts(spec)
    return MemoryNeeds(4 * (stored + 3 * trainable) / world.shards, fixed + logits, each)


def fitting_sequences(config: Config, world: World, measure: Callable[[], MemoryNeeds]) -> int | None:
    """The most that a micro-batch may have on a GPU, unless the user has chosen. All ranks get the same number."""
    if config.system.micro_batch or (free := world.least_free_bytes()) is None:
        return None
    needs = measure()
    if (least := (needs.state + needs.activations(1)) / USABLE_SHARE) > free:
        log.warning(
            "Even one sequence at a time needs about %.1f GB, and the GPU has %.1f GB free. If training runs out of "
            "memory, set system.activation_checkpointing=true, shorten data.seq_len, or use more GPUs.",
            least / 1e9,
            free / 1e9,
        )
    return needs.sequences_in(free)


def _kept_bytes(learner: Learner, sequences: int, length: int) -> int:
    """What the widest forward pass keeps for its backward pass, weights aside."""
    storages: dict[int, Tensor] = {}  # held, so that no address is used twice

    def note(tensor: Tensor) -> Tensor:
        storages[tensor.untyped_storage().data_ptr()] = tensor
        return tensor

    ids = torch.zeros(sequences, length, dtype=torch.long, device=learner.world.device)
    with torch.autograd.graph.saved_tensors_hooks(note, lambda tensor: tensor), learner.world.autocast():
        learner.loss(ids, ids, learner.loss.passes(learner.spec.trained)[-1])
    weights = {parameter.untyped_storage().data_ptr() for parameter in learner.parameters.values()}
    return sum(tensor.untyped_storage().nbytes() for address, tensor in storages.items() if address not in weights)
