"""Whatever is wrong with the kernels, the server says so and answers from the torch back end."""

import asyncio
import sys
from contextlib import aclosing
from dataclasses import replace

import pytest
import torch
import triton
import triton.language as tl

from tests.backends.contract import GOLDEN
from tests.gpu.devices import DEVICE
from tests.gpu.faulty import FaultyLaunch, poison
from tests.gpu.offline import TARGETS, network_of
from tierserve import LLM
from tierserve.backends import choose
from tierserve.backends.base import Setup
from tierserve.backends.choose import build_backends
from tierserve.backends.kv_pool import KVPool
from tierserve.backends.triton import backend, recorder
from tierserve.backends.triton.check_batches import covering_batches
from tierserve.backends.triton.launch import Launch
from tierserve.engine.config import EngineConfig
from tierserve.engine.process import EngineProcess
from tierserve.errors import KernelFault, TierserveError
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
def test_a_fault_is_logged_and_frees_the_pool_whoever_holds_it(fault, monkeypatch, caplog):
    plant, cause = FAULTS[fault]
    plant(monkeypatch)
    pools, zeros = [], KVPool.zeros
    monkeypatch.setattr(KVPool, "zeros", lambda *arguments: pools.append(zeros(*arguments)) or pools[-1])
    with pytest.raises(KernelFault, match="--backend torch"):
        build_backends(LADDER, SETUP, "triton")
    assert [record.levelname for record in caplog.records] == ["ERROR"]
    assert "FAILED THEIR START-UP CHECK" in caplog.text
    assert cause in caplog.text
    assert fault == "no import" or pools[-1].memory.untyped_storage().nbytes() == 0


SMALL = {"device": DEVICE, "backend": "triton", "kv_cache_mb": 4}


@pytest.mark.parametrize("dtype", ["bfloat16", "int4"])
def test_after_a_fault_that_spoils_the_device_a_fresh_process_serves_on_torch(dtype, capfd):
    async def describe(engine):
        async with aclosing(engine.messages(60)) as messages:
            return await anext(messages), await anext(messages)

    with EngineProcess(
        FaultyLaunch([f"{GOLDEN / 'shell_uneven'}:{dtype}"], config=EngineConfig(**SMALL)), int
    ) as engine:
        first = engine._process
        description, update = asyncio.run(describe(engine))
        assert first.poll() is not None
    assert (description.backend, description.dtype) == ("torch", dtype)
    assert update.quotes
    assert "illegal memory access" in capfd.readouterr().err


def test_in_process_torch_takes_over_from_wrong_kernels(monkeypatch):
    FAULTS["wrong logits"][0](monkeypatch)
    assert LLM(GOLDEN / "shell_uneven", **SMALL)._engine.backends.rungs[0].name == "torch"


def test_in_process_a_spoilt_device_is_a_clear_error(monkeypatch):
    poison(monkeypatch.setattr)
    with pytest.raises(TierserveError, match=r"--backend torch.*new process"):
        LLM(GOLDEN / "shell_uneven", **SMALL)


def test_a_card_older_than_the_kernels_is_named(monkeypatch, caplog):
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda: (7, 5))
    monkeypatch.setattr(torch.cuda, "get_device_name", lambda: "Tesla T4")
    setup = replace(SETUP, device=torch.device("cuda"), threads=torch.get_num_threads())
    with pytest.raises(TierserveError, match=r"sm_80.*Tesla T4 is sm_75: use --backend torch"):
        choose._loader(setup, "triton")
    assert choose._loader(setup, "auto") is choose.load_torch
    assert "Tesla T4 is sm_75" in caplog.text


@pytest.mark.parametrize("shape", ["shell-375m-906m", "matformer-119m-285m", "Qwen3-0.6B"])
def test_the_check_gives_work_to_every_graph_and_every_readout_tile(shape, monkeypatch):
    def variant(launch):
        return launch.kernel, *(value for name, value in launch.arguments.items() if name.isupper())

    network, launched = network_of(shape), set()
    setup = Setup(torch.device("meta"), "bfloat16", 1, 20_000, choose.GPU_ROWS, choose.MAX_OUTPUTS, 1000)
    monkeypatch.setattr(backend, "INTERPRETED", True)
    monkeypatch.setattr(backend, "INTERPRETER", TARGETS[90])
    monkeypatch.setattr(Launch, "__call__", lambda launch: launched.add(variant(launch)))
    served = backend.TritonBackend(network, setup)
    for batch in covering_batches(network.spec, setup):
        served.forward(batch, None)
    _sampler, *launches = backend.every_launch(served.recordings, served.memory)
    assert launched == set(map(variant, launches))
    for rows, recording in served.recordings.items():
        assert recording.step._host["long_count"][0] > 0 or rows <= 16
        assert recording.step._host["short_count"][0] > 0


def test_a_cpu_without_the_interpreter_is_refused_and_not_served_slowly(monkeypatch):
    monkeypatch.setattr(backend, "INTERPRETED", False)
    with pytest.raises(TierserveError, match="TRITON_INTERPRET=1"):
        build_backends(LADDER, replace(SETUP, device=torch.device("cpu")), "triton")


@pytest.mark.parametrize("pages", [2, 3, 20, 10_000])
@pytest.mark.parametrize("context", [8, 100, 2048])
def test_the_check_fits_any_pool_and_context(pages, context):
    batches = covering_batches(replace(MODEL.spec, seq_len=context), replace(SETUP, pages=pages, max_rows=512))
    assert batches
    for batch in batches:
        assert batch.pages.max() < pages
        assert batch.positions.max() < min(context, 16 * batch.pages.shape[2])
