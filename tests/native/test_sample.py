from dataclasses import replace

import numpy as np
import pytest
import torch

from tests.backends.contract import build, draws
from tests.native.shapes import odd_model
from tierserve.backends.native.backend import NativeBackend
from tierserve.backends.sampling import sample

ROWS = 200
SETTINGS = [
    {"temperature": 0},
    {},
    {"temperature": 1e-5},
    {"temperature": 2.0, "top_k": 1},
    {"top_k": 7},
    {"top_k": 10**6},
    {"top_p": 0.9},
    {"top_p": 0.2, "temperature": 1.5},
    {"top_p": 0.0},
    {"min_p": 0.1},
    {"min_p": 1.0},
    {"temperature": 0.7, "top_k": 40, "top_p": 0.8, "min_p": 0.02},
]


@pytest.fixture
def backend(instruction_set):
    return build(NativeBackend, odd_model("shell"), threads=2).backend


def some_logits(ids=531):
    """Plain rows, rows full of ties, and rows that a grammar has mostly masked."""
    logits = 2 * torch.randn(ROWS, ids, generator=torch.Generator().manual_seed(0))
    logits[1::3] = logits[1::3].round()
    logits[2::3, 5:] = logits[2::3, 5:].masked_fill(logits[2::3, 5:] < 4, -torch.inf)
    return logits


@pytest.mark.parametrize("settings", SETTINGS, ids=str)
def test_samples_are_those_of_the_definition(backend, settings):
    logits, how = some_logits(), draws(ROWS, **settings)
    assert torch.equal(backend.sample(logits, how), sample(logits, how))
    assert torch.equal(logits, some_logits())


def test_each_row_has_its_own_settings(backend):
    rng = np.random.default_rng(0)
    how = draws(ROWS, *(rng.choice(options, ROWS) for options in ([0, 0.5, 1], [0, 3, 50], [0.5, 1], [0, 0.2])))
    assert torch.equal(backend.sample(some_logits(), how), sample(some_logits(), how))


@pytest.mark.parametrize("temperature", [0, 1])
def test_ids_past_the_tokenizers_are_never_sampled(backend, temperature):
    backend.setup = replace(backend.setup, sampled_ids=3)
    logits, how = some_logits(), draws(ROWS, temperature)
    assert torch.equal(backend.sample(logits, how), sample(logits[:, :3], how))
