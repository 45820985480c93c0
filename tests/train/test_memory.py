"""The micro-batch is chosen to fit a card, and changes no gradient."""

from dataclasses import replace

import pytest
import torch

from tierserve.model.config import parse_spec
from tierserve_train.config import Config, Data, System
from tierserve_train.learning.learner import Learner
from tierserve_train.learning.memory import USABLE_SHARE, _kept_bytes, fitting_sequences, measure_needs
from tierserve_train.learning.world import World

SHAPE = {"base_width": 32, "head_dim": 16, "ffn_hidden": 48, "supported": [1, 2], "n_layers": 4}
SPEC = parse_spec(SHAPE | {"vocab_size": 256, "seq_len": 32, "residual_scale": 1 / 8})
CONFIG, WORLD = Config(data=Data(16)), World(torch.device("cpu"))


def learner(most=None):
    made = Learner(SPEC, CONFIG, WORLD, most_sequences=most)
    made.initialise()
    return made


def test_one_layer_predicts_what_the_whole_model_keeps():
    whole = learner()
    kept = _kept_bytes(whole, 5, 32) - _kept_bytes(whole, 4, 32)
    assert kept <= measure_needs(SPEC, CONFIG, WORLD).per_sequence < 1.5 * kept


@pytest.mark.parametrize(("room", "chosen"), [(0.5, 1), (1.5, 1), (5.5, 4), (8.5, 8)])
def test_the_micro_batch_is_the_largest_power_of_two_that_fits(monkeypatch, caplog, room, chosen):
    needs = measure_needs(SPEC, CONFIG, WORLD)
    monkeypatch.setattr(World, "least_free_bytes", lambda self: (needs.state + needs.activations(room)) / USABLE_SHARE)
    assert fitting_sequences(CONFIG, WORLD, lambda: needs) == chosen
    assert ("activation_checkpointing" in caplog.text) == (room < 1)
    assert fitting_sequences(replace(CONFIG, system=System(micro_batch=3)), WORLD, lambda: needs) is None


def test_a_smaller_micro_batch_gives_the_same_gradient():
    ids = torch.randint(256, (16, 33), generator=torch.Generator().manual_seed(0))
    whole, cut = learner(), learner(2)
    assert (whole.micro_batch(16, 32), cut.micro_batch(16, 32)) == (16, 2)
    for each in (whole, cut):
        each.accumulate((ids[:, :-1], ids[:, 1:]), SPEC.trained)
    for name, parameter in whole.trainable.items():
        torch.testing.assert_close(cut.trainable[name].grad, parameter.grad, atol=1e-6, rtol=1e-4)
