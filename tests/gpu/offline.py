"""Compiles the kernels for a GPU that is not there: `python -m tests.gpu.offline CAPABILITY SHAPE[:DTYPE]...`.

It prints a line of JSON per variant. It needs a process of its own, since under TRITON_INTERPRET nothing compiles.
"""

import json
import re
import subprocess
import sys
import tempfile
from types import SimpleNamespace

import torch
import triton
from triton.backends.compiler import GPUTarget

from benchmarks.published import CONFIGS
from tierserve.backends.base import Setup
from tierserve.backends.choose import GPU_ROWS, MAX_OUTPUTS
from tierserve.backends.triton.backend import every_launch, record
from tierserve.backends.triton.launch import compile_ahead
from tierserve.backends.triton.memory import Memory
from tierserve.backends.triton.tiles import Target
from tierserve.model.architectures import hub_spec
from tierserve.model.config import parse_spec
from tierserve.model.describe import describe
from tierserve.model.model import Model
from tierserve.model.presets import PRESETS
from tierserve.model.synthetic import random_weights

TARGETS = {
    80: Target(80, 108, 166_912),  # A100
    86: Target(86, 72, 101_376),  # A10
    89: Target(89, 58, 101_376),  # L4
    90: Target(90, 132, 232_448),  # H100
    100: Target(100, 148, 232_448),  # B200
    120: Target(120, 170, 101_376),  # RTX 5090
}


def network_of(name):
    """`name` is one of the paper's presets or a published shape. Their later layers repeat the first few."""
    if name in PRESETS:
        spec = parse_spec(PRESETS[name] | {"n_layers": 2})
    else:
        spec = hub_spec(CONFIGS[name] | {"num_hidden_layers": 6})
    return describe(Model(name, spec, random_weights(spec), vocabulary=None))


def launches_of(shape, target):
    name, _, dtype = shape.partition(":")
    spec = (network := network_of(name)).spec
    setup = Setup(torch.device("meta"), dtype or "bfloat16", 1, 1024, GPU_ROWS, MAX_OUTPUTS, spec.vocab_size)
    memory = Memory(spec, setup)
    return every_launch(record(network, setup, memory, target), memory)


def inspect(kernel, launch, target):
    with tempfile.NamedTemporaryFile(suffix=".cubin") as cubin:
        cubin.write(kernel.asm["cubin"])
        cubin.flush()
        usage = subprocess.check_output([triton.knobs.nvidia.cuobjdump.path, "-res-usage", cubin.name], text=True)
    return {
        "kernel": kernel.name,
        "constants": {name: value for name, value in launch.arguments.items() if name.isupper()},
        "registers": int(re.search(r"REG:(\d+)", usage)[1]),
        "spilled_bytes": int(re.search(r"STACK:(\d+)", usage)[1]),
        "fits_shared_memory": kernel.metadata.shared <= target.shared_bytes,
        # Of each operand that is loaded ahead into shared memory.
        "buffers": [
            int(count)
            for count in re.findall(r"local_alloc : \(\) -> !ttg.memdesc<(\d+)x\d+x\d+xbf16", kernel.asm["ttgir"])
        ],
        "pipelined": "cp.async.c" in kernel.asm["ptx"],
    }


def main(capability, *shapes):
    target = TARGETS[int(capability)]
    # All that Triton asks of a driver until it launches. So arguments are specialised just as on a real card.
    driver = SimpleNamespace(
        get_current_device=lambda: 0,
        get_current_stream=lambda device: 0,
        get_current_target=lambda: GPUTarget("cuda", target.capability, 32),
    )
    triton.runtime.driver.set_active(driver)
    launches = [launch for name in shapes for launch in launches_of(name, target)]
    compile_ahead(launches, threads=2)
    for kernel, launch in {launch.compile(): launch for launch in launches}.items():
        print(json.dumps(inspect(kernel, launch, target)), flush=True)


if __name__ == "__main__":
    main(*sys.argv[1:])
