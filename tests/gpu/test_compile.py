"""Real builds for every generation of card, which need no GPU."""

import json
import os
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

from tierserve.model.presets import PRESETS

pytestmark = pytest.mark.without_gpu
ROOT = Path(__file__).parents[2]
SUPERNETS = [name for name in PRESETS if not name.startswith("standalone")]
# Qwen2.5 has biases and odd groups, and Gemma has GELU, branch norms and wide heads. int4 holds some matrices in int8.
SHAPES = {
    90: [*SUPERNETS, "Gemma-3-1B"],
    80: ["shell-375m-906m", "Qwen2.5-0.5B"],
    86: ["Gemma-3-1B"],
    89: ["shell-119m-285m:int4"],
    100: ["Qwen3-0.6B", "Qwen3-0.6B:int4"],
    120: ["Qwen3-0.6B", "Qwen3-0.6B:int4"],
}


def compiled(capability, shapes):
    environment = {name: value for name, value in os.environ.items() if name != "TRITON_INTERPRET"}
    command = [sys.executable, "-m", "tests.gpu.offline", str(capability), *shapes]
    output = subprocess.run(command, env=environment, cwd=ROOT, stdout=subprocess.PIPE, text=True, check=True).stdout
    return [json.loads(line) for line in output.splitlines()]


def check(variants):
    assert len({variant["kernel"] for variant in variants}) == 7
    assert [variant for variant in variants if variant["spilled_bytes"]] == []
    assert [variant for variant in variants if not variant["fits_shared_memory"]] == []
    assert all(v["pipelined"] for v in variants if v["kernel"] in ("staircase_matmul", "paged_attention"))
    decoding = [variant for variant in variants if variant["constants"].get("QUERIES") == 16]
    assert decoding
    assert all(variant["buffers"] == [2, 2] for variant in decoding), "keys and values must be double-buffered"


@pytest.mark.timeout(600)
def test_every_kernel_compiles_for_every_card_with_no_spills():
    with ThreadPoolExecutor(2) as pool:
        for variants in pool.map(compiled, SHAPES, SHAPES.values()):
            check(variants)


def test_the_kernels_compile_for_an_h100_in_int4():
    """It stands apart so that .ci/check-oldest-triton can run it too."""
    check(compiled(90, ["Qwen3-0.6B:int4"]))
