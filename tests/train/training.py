"""A tiny recipe and corpus, and ways to run the command on them."""

import json
import os
import random
import signal
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file

from tierserve_train.cli import main
from tierserve_train.learning.learner import Learner
from tierserve_train.learning.losses import IGNORED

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
SHORT = ("--steps", 3, "--device", "cpu", "--set=data.seq_len=16", "--set=data.batch_size=2")
SHORT += ("--set=system.tensorboard=false", "--set=data.valid_tokens=32")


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


def evaluated(capsys, *arguments):
    capsys.readouterr()
    command("eval", *arguments, "--json", "--device", "cpu")
    return json.loads(capsys.readouterr().out)


def stop_at(step, monkeypatch, *arguments):
    """Runs the command, and sends it SIGTERM during `step`."""
    update = Learner.update

    def signalled(self, now, factor):
        if now == step:
            signal.raise_signal(signal.SIGTERM)
        return update(self, now, factor)

    with monkeypatch.context() as patch, pytest.raises(SystemExit) as stop:
        patch.setattr(Learner, "update", signalled)
        command(*arguments)
    assert stop.value.code == 128 + signal.SIGTERM


def scoring_few(for_step):
    """`Batches.for_step` as in chat tuning: the batch's n-th sequence has 5n scored targets."""

    def masked(self, step):
        inputs, targets = for_step(self, step)
        for row, number in enumerate(range(self.rank, self.batch_size, self.ranks)):
            targets[row, 5 * number :] = IGNORED
        return inputs, targets

    return masked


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
