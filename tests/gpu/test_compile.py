"""Real bfloat16 builds for an A100 and an H100, which need no GPU."""

import json
import os
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from tierserve.model.presets import PRESETS

ROOT = Path(__file__).parents[2]
SUPERNETS = [name for name in PRESETS if not name.startswith("standalone")]
PUBLISHED = {80: ["Qwen2.5-0.5B"], 90: ["Gemma-3-1B"]}  # biases and odd groups; GELU, branch norms and wide heads


def compiled(capability):
    environment = {name: value for name, value in os.environ.items() if name != "TRITON_INTERPRET"}
    command = [sys.executable, "-m", "tests.gpu.offline", str(capability), *SUPERNETS, *PUBLISHED[capability]]
    output = subprocess.run(command, env=environment, cwd=ROOT, stdout=subprocess.PIPE, text=True, check=True).stdout
    return [json.loads(line) for line in output.splitlines()]


def test_every_kernel_compiles_at_real_shapes_with_no_spills():
    with ThreadPoolExecutor() as pool:
        for variants in pool.map(compiled, (80, 90)):
            assert len({variant["kernel"] for variant in variants}) == 7
            assert [variant for variant in variants if variant["spilled_bytes"]] == []
            assert [variant for variant in variants if not variant["fits_shared_memory"]] == []
            assert all(v["pipelined"] for v in variants if v["kernel"] in ("staircase_matmul", "paged_attention"))
