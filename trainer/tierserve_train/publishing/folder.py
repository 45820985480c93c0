"""Writes a model as a folder fit to publish, which both tierserve and transformers load."""

import json
from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch

from tierserve.model.formats.export import write_model
from tierserve.model.formats.files import HUB_CONFIG_FILE, read_json
from tierserve.model.model import Model
from tierserve.model.tokenization.generation import GENERATION_FILE
from tierserve.model.tokenization.vocabulary import SETTINGS_FILE
from tierserve_train import files
from tierserve_train.data.corpus import write_vocabulary
from tierserve_train.progress import say
from tierserve_train.publishing import ordinary, supernet
from tierserve_train.publishing.card import model_card
from tierserve_train.runs.checkpoints import Checkpoint
from tierserve_train.scoring import Scores

CARD_FILE = "README.md"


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
        if model.spec.type != "llama":
            write_model(model, scratch, dtype)
            supernet.write_code(scratch)
            _write_settings(model, supernet.supernet_config(model.spec), scratch)
        elif config := ordinary.ordinary_config(model.spec):
            ordinary.write_weights(model, config, scratch, dtype)
            write_vocabulary(model.vocabulary, scratch)
            _write_settings(model, config | {"dtype": str(dtype).removeprefix("torch.")}, scratch)
        else:
            write_model(model, scratch, dtype)
            say("No architecture of transformers computes this model, so only tierserve will load the export.")
        files.write_text(scratch / CARD_FILE, model_card(model, checkpoint, scores, licence))


def _write_settings(model: Model, config: Mapping[str, Any], folder: Path) -> None:
    """config.json, and what transformers needs beyond tierserve's settings to generate from a padded batch."""
    vocabulary = model.vocabulary
    own = vocabulary.tokenizer.token_to_id(vocabulary.other_tokens.get("pad_token", ""))
    pad = (*vocabulary.eos_ids, vocabulary.start_id)[0] if own is None else own
    ids = {
        "bos_token_id": vocabulary.start_id,
        "eos_token_id": list(vocabulary.eos_ids) or None,
        "pad_token_id": pad,
    }
    tokenizer = {
        "pad_token": vocabulary.tokenizer.id_to_token(pad),
        "padding_side": "left",
        "model_max_length": model.spec.seq_len,
        "model_input_names": ["input_ids", "attention_mask"],
        "clean_up_tokenization_spaces": False,
    }
    contents = {
        HUB_CONFIG_FILE: {**config, **ids},
        GENERATION_FILE: read_json(folder / GENERATION_FILE) | ids,
        SETTINGS_FILE: read_json(folder / SETTINGS_FILE) | tokenizer,
    }
    for name, content in contents.items():
        files.write_text(folder / name, json.dumps(content, indent=2) + "\n")
