"""Writes a model as a folder fit to publish."""

from dataclasses import replace
from pathlib import Path

import torch

from tierserve.model.export import write_model
from tierserve.model.model import Model
from tierserve_train import files
from tierserve_train.publishing.card import model_card
from tierserve_train.runs.checkpoints import Checkpoint
from tierserve_train.scoring import Scores


def publish(
    model: Model,
    folder: Path,
    dtype: torch.dtype,
    checkpoint: Checkpoint | None = None,
    scores: Scores | None = None,
    licence: str | None = None,
) -> None:
    if scores:
        losses = {tier.size: scores.tiers[tier.name].loss for tier in model.spec.tiers}
        model = replace(model, spec=replace(model.spec, tier_losses=losses))
    names = {tier.size: tier.name for tier in model.spec.tiers}
    model = replace(model, name=folder.resolve().name, spec=replace(model.spec, tier_names=names))
    with files.new_folder(folder) as scratch:
        write_model(model, scratch, dtype)
        files.write_text(scratch / "README.md", model_card(model, checkpoint, scores, licence))
