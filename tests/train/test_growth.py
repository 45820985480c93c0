"""A new tier starts as the one below it, learns, and leaves the old ones as they were."""

import re

import pytest
import torch

from tests.model.support import VARIANTS, noisy_model, served_logits
from tests.train.training import GOLDEN, SHORT, command, weights
from tierserve.model.config import parse_spec
from tierserve.model.formats.export import write_model
from tierserve.model.source import open_model
from tierserve.model.synthetic import random_model
from tierserve_train import growth
from tierserve_train.config import Config
from tierserve_train.learning.learner import Learner
from tierserve_train.learning.world import World

SPECS = {name: parse_spec(config) for name, config in VARIANTS.items()}
GROWING = [name for name, spec in SPECS.items() if spec.type == "shell" and spec.trained[-1] == spec.supported[-1]]


@pytest.mark.parametrize("name", GROWING)
def test_a_new_tier_starts_as_the_tier_below_and_can_leave_it(name):
    # The norm's epsilon counts for a little more at the greater width.
    model = noisy_model(VARIANTS[name] | {"n_layers": 1, "norm_eps": 1e-7})
    spec, ids = growth.grown_spec(model.spec), torch.arange(20).view(2, 10)
    learner = Learner(spec, Config(), World(torch.device("cpu")), growth.start_as_tier_below(model, spec))
    learner.initialise()
    below, new = spec.tiers[-2:]
    torch.testing.assert_close(learner.module(ids, new), learner.module(ids, below), atol=1e-4, rtol=0)
    for step in (50, 51):
        learner.step(step, (ids, ids + 1), [new.size])
    assert all(parameter.grad.any() for parameter in learner.trainable.values())


@pytest.mark.parametrize(
    "model",
    [
        "shell",
        "stairformer",
        "standalone",
        {"supported": [2], "trunk_norm": "block", "readout": "shared", "separate_terminal_norms": False},
        {"supported": [1, 2, 4], "trained": [2, 4], "readout": "shared", "readout_scaling": "multiplier"},
        {"supported": [1, 2], "terminal_norm": "trunk", "width_router": True},
    ],
    ids=str,
)
def test_growing_leaves_the_old_tiers_bit_identical(corpus, tmp_path, model):
    source = GOLDEN / model if isinstance(model, str) else tmp_path / "source"
    if isinstance(model, dict):
        shape = {"vocab_size": 272, "seq_len": 16, "n_layers": 1, "base_width": 8, "head_dim": 8, "ffn_hidden": 8}
        write_model(random_model(parse_spec(shape | model)), source)
    command("grow", source, "--data", corpus, "--out", tmp_path / "grown", *SHORT, "--set=optim.weight_decay=1")
    before, after = (served_logits(open_model(str(folder)), list(range(16))) for folder in (source, tmp_path / "grown"))
    top = open_model(str(tmp_path / "grown")).spec.tiers[-1]
    assert set(after) == {*before, f"width_{top.width}"}
    assert all(torch.equal(after[name], before[name]) for name in before)


def test_a_grown_shell_learns_in_every_new_tensor(trained, corpus, tmp_path):
    for out, lr in (("start", 1e-20), ("end", 0.004)):
        command("grow", trained, "--data", corpus, "--out", tmp_path / out, *SHORT, f"--set=optim.lr={lr}", "--size", 6)
    start, end = weights(tmp_path / "start"), weights(tmp_path / "end")
    frozen = [name for name in start if torch.equal(start[name], end[name])]
    assert torch.equal(end["readout.weight"][:, :32], weights(trained)["readout.weight"])
    assert frozen == [name for name in start if re.search(r"weight_[012]$|^readouts|^final_norms", name)]
    assert (
        open_model(str(tmp_path / "end")).spec.tiers[-1].loss < open_model(str(tmp_path / "start")).spec.tiers[-1].loss
    )
