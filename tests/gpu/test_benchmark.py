"""The command for a GPU's owner, rehearsed in the interpreter."""

import json
import os
import subprocess
import sys
from pathlib import Path

import pytest

from benchmarks.gpu.__main__ import PARTS

pytestmark = pytest.mark.without_gpu
ROOT = Path(__file__).parents[2]
STAND_IN_VLLM = """
import json, pathlib, time, types
__version__, SamplingParams = "stand-in", types.SimpleNamespace

class LLM:
    def __init__(self, model, **options):
        assert json.loads(pathlib.Path(model, "config.json").read_text())["architectures"] == ["Qwen3ForCausalLM"]

    def generate(self, prompts, sampling, use_tqdm):
        if len(prompts) > 1:
            {fault}
        written = types.SimpleNamespace(token_ids=[0] * sampling.max_tokens)
        return [types.SimpleNamespace(outputs=[written]) for _ in prompts]
"""


def benchmark(folder, *arguments, fault="pass"):
    (folder / "vllm.py").write_text(STAND_IN_VLLM.format(fault=fault))
    command = [sys.executable, "-m", "benchmarks.gpu", "--out", folder / "gpu.json", *arguments]
    environment = os.environ | {"PYTHONPATH": str(folder), "CUDA_VISIBLE_DEVICES": ""}
    done = subprocess.run(command, cwd=ROOT, env=environment, capture_output=True, text=True)
    return done, json.loads((folder / "gpu.json").read_text())["parts"], (folder / "gpu.md").read_text()


@pytest.mark.timeout(600)
def test_a_rehearsal_runs_every_part_and_measures_every_target(tmp_path):
    done, parts, report = benchmark(tmp_path, "--rehearse", "--model", "tests/golden/shell_uneven", "--minutes", "30")
    assert done.returncode == 0, report
    assert list(parts) == list(PARTS)
    assert parts["startup"]["figures"]["triton_to_torch"] < 0.08
    assert parts["vllm"]["figures"].keys() == {"version", "one_stream_max", "streams_max", "prefill_max"}
    assert "not measured" not in report
    assert "rehearsal" in report


def test_a_part_that_crashes_keeps_its_figures_and_hides_no_later_one(tmp_path):
    done, parts, report = benchmark(
        tmp_path, "--rehearse", "--parts", "vllm", "trainer", fault="__import__('os').abort()"
    )
    assert "Failed: vllm." in done.stderr
    assert "one_stream_max" in parts["vllm"]["figures"]
    assert parts["trainer"]["passed"]
    assert "in generate" in report
    assert str(ROOT) not in report


def test_a_part_that_hangs_is_stopped_in_its_time(tmp_path):
    _, parts, report = benchmark(tmp_path, "--rehearse", "--parts", "vllm", "--minutes", "0.1", fault="time.sleep(600)")
    assert parts["vllm"]["seconds"] < 30
    assert "was stopped after" in report


def test_with_no_gpu_it_says_so_at_once(tmp_path):
    done, parts, _ = benchmark(tmp_path)
    assert "finds no GPU" in done.stderr
    assert list(parts) == ["machine"]
