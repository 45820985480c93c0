"""What a run will take, measured on one layer of its model."""

import time
from collections.abc import Callable
from datetime import timedelta

import torch

from tierserve.model.model import Model
from tierserve.model.spec import Spec
from tierserve.model.tensor_shapes import tier_parameters
from tierserve_train.config import Config
from tierserve_train.learning.frozen import FrozenModel
from tierserve_train.learning.memory import fitting_sequences, measure_needs, one_layer_learner, parameter_counts
from tierserve_train.learning.selection import select
from tierserve_train.learning.world import World
from tierserve_train.progress import table


def dry_run(spec: Spec, config: Config, world: World, teacher: Model | None = None) -> str:
    layers, seq_len, steps = spec.n_layers, config.data.seq_len or spec.seq_len, config.schedule.steps
    frozen = FrozenModel(teacher, world.device, world.dtype).loaded() if teacher else None
    learner = one_layer_learner(spec, config, world)
    needs = measure_needs(spec, config, world, learner, has_teacher=bool(teacher))
    learner.most_sequences = fitting_sequences(config, world, lambda: needs)
    share = config.data.batch_size / world.size
    sequences = learner.micro_batch(max(1, int(share)), seq_len)
    ids = torch.randint(learner.spec.vocab_size, (sequences, seq_len), generator=torch.Generator().manual_seed(0))

    teaching, teacher_line = 0.0, ""
    if teacher and frozen:
        inputs = ids.to(world.device) % teacher.spec.vocab_size
        teaching = _seconds(lambda: float(frozen.top_head(inputs).features[0, 0])) * share / sequences
        head = frozen.top_head(inputs)
        learner.teacher = lambda _: head  # timed above, as only the layer's time is multiplied by the depth
        weights = tier_parameters(teacher.spec, teacher.spec.tiers[-1]) * world.dtype.itemsize
        teacher_line = f"Teacher     {teacher.name}, whose weights take a further {_size(weights)} on every rank\n"

    selections = [tuple(select(spec, config.objective, config.seed, step)) for step in range(1, 101)]
    step_seconds = 0.0
    for sizes in {each for each in selections if each}:
        passes = _seconds(lambda: learner.accumulate((ids, ids), sizes)) * share / sequences  # noqa: B023
        passes *= 4 / 3 if config.system.activation_checkpointing else 1
        update = _seconds(lambda: learner.update(1, 0.0))
        step_seconds += (layers * (passes + update) + teaching) * selections.count(sizes) / len(selections)

    stored, trainable = parameter_counts(spec)
    state, activations, step_tokens = needs.state, needs.activations(sequences), config.data.batch_size * seq_len
    tiers = [(tier.name, tier.width, tier.ffn_width, f"{tier_parameters(spec, tier):,}") for tier in spec.tiers]
    return (
        f"{table(('tier', 'width', 'FFN width', 'parameters'), tiers)}\n\n"
        f"Model       {spec.family}, {layers} layers, {stored:,} stored parameters\n"
        f"Data        {steps:,} steps of {step_tokens:,} tokens: {steps * step_tokens:,} tokens\n"
        f"Memory      about {_size(state + activations)} a rank: {_size(state)} of weights, gradients and moments, "
        f"and {_size(activations)} of activations at a micro-batch of {sequences}\n"
        f"{teacher_line}"
        f"Checkpoint  {_size(4 * (stored + 2 * trainable))}, up to four at once besides those you keep\n"
        f"Time        about {timedelta(seconds=round(steps * step_seconds))} on {world.size} x {world.device.type}, "
        f"at {step_tokens / max(step_seconds, 1e-9):,.0f} tokens a second"
    )


def _seconds(action: Callable[[], object]) -> float:
    """The better of two tries."""
    times = []
    for _ in range(2):
        start = time.perf_counter()
        action()
        times.append(time.perf_counter() - start)
    return min(times)


def _size(count: float) -> str:
    return f"{count / 1e9:.1f} GB" if count >= 1e9 else f"{count / 1e6:.0f} MB"
