"""Compiles the kernels for a GPU that is not there: `python -m tests.gpu.offline CAPABILITY PRESET...`.

It prints a line of JSON per variant. It needs a process of its own, since under TRITON_INTERPRET nothing compiles.
"""

import json
import re
import subprocess
import sys
import tempfile

import torch
import triton
from triton.backends.compiler import GPUTarget
from triton.compiler import ASTSource
from triton.runtime.jit import mangle_type

from tierserve.backends.base import Setup
from tierserve.backends.choose import GPU_ROWS, MAX_OUTPUTS
from tierserve.backends.triton.backend import every_launch, record
from tierserve.backends.triton.memory import Memory
from tierserve.backends.triton.tiles import Target
from tierserve.model.config import parse_spec
from tierserve.model.describe import describe
from tierserve.model.model import Model
from tierserve.model.presets import PRESETS
from tierserve.model.synthetic import random_weights

TARGETS = {80: Target(80, 108, 166_912), 89: Target(89, 58, 101_376), 90: Target(90, 132, 232_448)}  # A100, L4, H100


def specialise(launch):
    """As Triton does at a launch. Without the hints of alignment, no load would be pipelined."""
    signature, constants, hints = {}, {}, {}
    for index, parameter in enumerate(launch.kernel.params):
        value = launch.arguments[parameter.name]
        if parameter.is_constexpr:
            signature[parameter.name], constants[parameter.name] = "constexpr", value
            continue
        signature[parameter.name] = mangle_type(value)
        number = value.storage_offset() * value.element_size() if isinstance(value, torch.Tensor) else value
        exempt = parameter.do_not_specialize or parameter.do_not_specialize_on_alignment
        if isinstance(number, int) and number % 16 == 0 and not exempt:
            hints[index,] = [["tt.divisibility", 16]]
    return signature, constants, hints


def variants(preset, target, dtype="bfloat16"):
    spec = parse_spec(PRESETS[preset] | {"n_layers": 2})  # later layers repeat the second
    network = describe(Model(preset, spec, random_weights(spec), vocabulary=None))
    setup = Setup(torch.device("meta"), dtype, 1, 1024, GPU_ROWS, MAX_OUTPUTS, spec.vocab_size)
    memory = Memory(spec, setup)
    launches = every_launch(record(network, setup, memory, target), memory)
    return {repr((launch.kernel.__name__, specialise(launch), launch.options)): launch for launch in launches}


def build(launch, target):
    source = ASTSource(launch.kernel, *specialise(launch))
    kernel = triton.compile(source, target=GPUTarget("cuda", target.capability, 32), options=launch.options)
    with tempfile.NamedTemporaryFile(suffix=".cubin") as cubin:
        cubin.write(kernel.asm["cubin"])
        cubin.flush()
        usage = subprocess.check_output([triton.knobs.nvidia.cuobjdump.path, "-res-usage", cubin.name], text=True)
    return {
        "kernel": launch.kernel.__name__,
        "constants": {name: value for name, value in launch.arguments.items() if name.isupper()},
        "registers": int(re.search(r"REG:(\d+)", usage)[1]),
        "spilled_bytes": int(re.search(r"STACK:(\d+)", usage)[1]),
        "fits_shared_memory": kernel.metadata.shared <= target.shared_bytes,
        "pipelined": "cp.async.c" in kernel.asm["ptx"],
    }


if __name__ == "__main__":
    capability, *presets = sys.argv[1:]
    card, wanted = TARGETS[int(capability)], {}
    for name in presets:
        wanted |= variants(name, card)
    for each in wanted.values():
        print(json.dumps(build(each, card)), flush=True)
