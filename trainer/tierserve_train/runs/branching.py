"""A run that carries on from another's checkpoint, with its weights, moments, recipe and place in the data."""

from collections.abc import Mapping, Sequence
from dataclasses import asdict, replace

from tierserve.model.config import spec_json
from tierserve.model.model import Model
from tierserve_train.config import ConfigError
from tierserve_train.data.inputs import Inputs
from tierserve_train.learning.learner import InitialWeights
from tierserve_train.recipes import Table, build_config
from tierserve_train.runs.checkpoints import Checkpoint
from tierserve_train.runs.job import Job
from tierserve_train.runs.lineage import Origin


def branch(model: Model, parent: Checkpoint, inputs: Inputs, changes: Table, steps: int | None) -> Job:
    """`model` has the parent's weights. With no changes and the same data, the branch ends as its parent does."""
    before = parent.config.schedule
    recipe = asdict(parent.config) | {"model": spec_json(replace(parent.spec, tier_losses={}))}
    recipe["system"]["keep_steps"] = ()
    config = build_config(recipe, changes, steps)
    schedule, chosen = config.schedule, changes.get("schedule", {})
    if schedule.steps <= parent.step:
        raise ConfigError(
            f"The checkpoint is at step {parent.step}: ask for more --steps, or branch from an earlier one."
        )
    # --steps scales the warmup and the decay's start, but must not change the steps that are already trained.
    if "decay_start" not in chosen:
        schedule = replace(schedule, decay_start=max(schedule.decay_start, min(parent.step, before.decay_start)))
    if "warmup_steps" not in chosen:
        schedule = replace(schedule, warmup_steps=min(before.warmup_steps, schedule.decay_start))
    if "lr" in changes.get("optim", {}) and "lr_changes" not in chosen:
        schedule = replace(schedule, lr_changes=())
    start, origin = InitialWeights(model.weights, _frozen(parent)), Origin.of("branched", model)
    return Job(replace(config, schedule=schedule), inputs, model.vocabulary, start, origin=origin, parent=parent)


def _frozen(parent: Checkpoint) -> Mapping[str, Sequence[int]]:
    if (
        parent.frozen is None
        and parent.spec.type == "shell"
        and "exp_avg.blocks.0.attn.qkv.weight_0" not in parent.entries()
    ):
        raise ConfigError(
            f"{parent.folder} is from an older `grow`, which did not record what it froze: "
            "resume that run, and branch from a checkpoint that it saves now."
        )
    return parent.frozen or {}
