"""A tiny recipe and corpus, and ways to run the command on them."""

import json
import os
import random
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file

from tierserve_train.cli import main

GOLDEN = Path(__file__).parents[1] / "golden"

RECIPE = """
[model]
vocab_size = 300
seq_len = 16
n_layers = 1
base_width = 8
head_dim = 8
ffn_hidden = 8
supported = [2, 3, 4]

[data]
batch_size = 4
valid_tokens = 100

[optim]
lr = 0.004
eps = 1e-8

[schedule]
steps = 8
warmup_steps = 0
decay_start = 6

[system]
tensorboard = false
device = "cpu"
"""


def stories(count=120, seed=0):
    choose = random.Random(seed).choice
    words = (("Zoë", "Tom", "The cat"), ("saw", "found", "lost"), ("a ball", "the moon", "some cake"))
    return [" ".join(" ".join(map(choose, words)) + "." for _ in range(3)) for _ in range(count)]


def write_jsonl(path, texts):
    path.write_text("".join(json.dumps({"text": text}) + "\n" for text in texts))
    return path


def command(*arguments):
    main([str(argument) for argument in arguments])


def refusal(capsys, *arguments):
    """The one line that a command fails with."""
    capsys.readouterr()
    with pytest.raises(SystemExit) as failure:
        command(*arguments)
    assert failure.value.code == 1
    line = capsys.readouterr().err.splitlines()[-1]
    assert line.startswith("tierserve-train: ")
    return line


def launch(*arguments, ranks=1):
    torchrun = ["torch.distributed.run", "--standalone", "--local-addr=127.0.0.1", f"--nproc-per-node={ranks}", "-m"]
    return subprocess.Popen(
        [sys.executable, "-m", *(torchrun if ranks > 1 else []), "tierserve_train", *map(str, arguments)],
        env=os.environ | {"OMP_NUM_THREADS": "1"},
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        text=True,
    )


def weights(folder):
    return load_file(folder / "model.safetensors")


def assert_same_weights(one, other, atol=0.0):
    torch.testing.assert_close(weights(one), weights(other), atol=atol, rtol=0)


def contents(folder):
    return {path: path.read_bytes() for path in folder.rglob("*") if path.is_file()}
