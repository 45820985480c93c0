from dataclasses import replace

import numpy as np
import pytest
import torch

from tests.backends.contract import build, draws
from tests.gpu.devices import DEVICE
from tierserve.backends import sampling
from tierserve.backends.batch import SamplingBatch
from tierserve.backends.triton.backend import TritonBackend

ROWS, IDS = (256, 50_277) if DEVICE == "cuda" else (6, 5000)
SETTINGS = [
    {"temperature": 0},
    {"temperature": 1e-5},
    {"temperature": 1.3},
    {"top_k": 1},
    {"top_k": 40},
    {"top_k": 10**6},
    {"top_p": 0.3},
    {"top_p": 1e-9},
    {"min_p": 0.05},
    {"min_p": 1.0},
    {"temperature": 2.0, "top_k": 100, "top_p": 0.6, "min_p": 0.01},
]


@pytest.fixture(scope="module")
def backend():
    backend = build(TritonBackend, "standalone", device=DEVICE).backend
    backend.setup = replace(backend.setup, sampled_ids=IDS)
    return backend


def random_logits():
    logits = 3 * torch.randn(ROWS, IDS + 3, generator=torch.Generator().manual_seed(0))
    logits[:, IDS:] = 100  # never sampled
    logits[1::3] = logits[1::3].round()  # ties at every cut
    logits[2::3, 5:-9] = -torch.inf  # as a grammar leaves them: fewer ids than top_k
    return logits


@pytest.mark.parametrize("settings", SETTINGS, ids=str)
def test_samples_follow_the_definition(backend, settings):
    logits, wanted = random_logits().to(DEVICE), draws(ROWS, **settings)
    got = backend.sample(logits, wanted)
    assert int((got != sampling.sample(logits[:, :IDS], wanted)).sum()) <= ROWS // 256  # rounding may tip a near tie
    assert torch.equal(logits.cpu(), random_logits())


def test_each_row_has_settings_of_its_own(backend):
    rows = [draws(1, **settings) for settings in SETTINGS]
    mixed = SamplingBatch(*(np.concatenate(field) for field in zip(*(vars(row).values() for row in rows), strict=True)))
    logits = random_logits()[:1].repeat(len(rows), 1)
    assert torch.equal(backend.sample(logits.to(DEVICE), mixed).cpu(), sampling.sample(logits[:, :IDS], mixed))


def test_no_rows_give_no_ids(backend):
    assert backend.sample(torch.zeros(0, IDS, device=DEVICE), draws(0)).shape == (0,)
