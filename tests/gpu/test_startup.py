"""Whatever is wrong with the kernels, the server says so and answers from the torch back end."""

import sys
from dataclasses import replace

import pytest
import torch
import triton
import triton.language as tl

from tests.gpu.devices import DEVICE
from tierserve.backends.base import Setup
from tierserve.backends.choose import build_backends
from tierserve.backends.triton import backend, recorder
from tierserve.backends.triton.startup import STEPS, trial_batches
from tierserve.errors import TierserveError
from tierserve.model.config import parse_spec
from tierserve.model.ladder import Ladder, Rung
from tierserve.model.synthetic import random_model

SHAPE = {"base_width": 16, "head_dim": 16, "ffn_hidden": 16, "supported": [1, 2]}
MODEL = random_model(parse_spec(SHAPE | {"vocab_size": 272, "n_layers": 1, "residual_scale": 1 / 32}))
LADDER = Ladder.of([Rung(MODEL, "float32")])
SETUP = Setup(torch.device(DEVICE), "float32", 4, 256, 64, 16, 272, most_tokens=4096)


@triton.jit
def _uncompilable(logits, settings, chosen, pitch, count, IDS: tl.constexpr):
    tl.store(chosen + tl.arange(0, 3), 0)  # 3 is no power of two


@triton.jit
def _always_zero(logits, settings, chosen, pitch, count, IDS: tl.constexpr):
    tl.store(chosen + tl.program_id(0), 0)


def _without_gates(kernel, grid, arguments, *options, launch=recorder.Launch, **named):
    return launch(kernel, grid, arguments | ({"GATED": False} if "GATED" in arguments else {}), *options, **named)


FAULTS = {
    "wrong logits": (lambda patch: patch.setattr(recorder, "Launch", _without_gates), "logits differ"),
    "wrong samples": (lambda patch: patch.setattr(backend, "sample_rows", _always_zero), "samples differ"),
    "no compile": (lambda patch: patch.setattr(backend, "sample_rows", _uncompilable), "power of 2"),
    "no import": (lambda patch: patch.setitem(sys.modules, backend.__name__, None), "ModuleNotFoundError"),
}


def test_sound_kernels_are_kept(caplog):
    assert build_backends(LADDER, SETUP, "triton").rungs[0].name == "triton"
    assert not caplog.records


@pytest.mark.parametrize("fault", FAULTS)
def test_a_fault_is_logged_and_torch_serves_on_the_same_device(fault, monkeypatch, caplog):
    plant, cause = FAULTS[fault]
    plant(monkeypatch)
    chosen = build_backends(LADDER, SETUP, "triton").rungs[0]
    assert (chosen.name, chosen.setup) == ("torch", SETUP)
    assert [record.levelname for record in caplog.records] == ["ERROR"]
    assert "FAILED THEIR START-UP CHECK" in caplog.text
    assert cause in caplog.text


def test_a_cpu_without_the_interpreter_is_refused_and_not_served_slowly(monkeypatch):
    monkeypatch.setattr(backend, "INTERPRETED", False)
    with pytest.raises(TierserveError, match="TRITON_INTERPRET=1"):
        build_backends(LADDER, replace(SETUP, device=torch.device("cpu")), "triton")


@pytest.mark.parametrize("pages", [2, 3, 20, 10_000])
@pytest.mark.parametrize("context", [8, 100, 2048])
def test_the_check_fits_any_pool_and_context(pages, context):
    batches = trial_batches(replace(MODEL.spec, seq_len=context), replace(SETUP, pages=pages, max_rows=512), STEPS)
    assert batches
    for batch in batches:
        assert batch.pages.max() < pages
        assert batch.positions.max() < min(context, 16 * batch.pages.shape[2])
