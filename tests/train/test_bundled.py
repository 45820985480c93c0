"""The bundled supernet is what its preset makes, and it has learnt English."""

from dataclasses import replace
from itertools import pairwise

import torch

from tierserve.model.config import parse_spec
from tierserve.model.module import Supernet
from tierserve.model.source import BUNDLED, open_model
from tierserve_train.presets import DEFAULT, PRESETS


def test_it_has_the_shape_of_its_preset_and_fits_the_package():
    spec = open_model(None).spec
    assert replace(spec, tier_names={}, tier_losses={}) == parse_spec(PRESETS[DEFAULT]["model"])
    assert sum(path.stat().st_size for path in BUNDLED.iterdir()) <= 15e6


def test_its_card_gives_losses_that_fall_from_tier_to_tier():
    losses = [tier.loss for tier in open_model(None).spec.tiers]
    assert len(losses) == 5
    assert all(lower > higher for lower, higher in pairwise(losses))
    assert all(f"{loss:.4f}" in (BUNDLED / "README.md").read_text() for loss in losses)


def test_every_tier_finds_a_new_story_likely():
    model = open_model(None)
    module = Supernet(model.spec)
    module.load_state_dict(dict(model.weights))
    story = "Once upon a time, there was a little dog named Max. He liked to play in the park with his red ball."
    ids = torch.tensor([model.vocabulary.start_id, *model.vocabulary.tokenizer.encode(story).ids])
    for tier in model.spec.tiers:
        assert torch.nn.functional.cross_entropy(module(ids[None, :-1], tier)[0], ids[1:]) < 2
