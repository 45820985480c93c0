"""Past one machine: hybrid sharding, a sweep's GPUs, MFU, the lock and the Slurm script."""

import errno
import fcntl
import os
import shutil
import stat
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from torch.distributed.run import get_args_parser
from torch.utils.flop_counter import FlopCounterMode

from tests.model.support import FAMILIES, SMALL
from tests.train.training import assert_same_weights, command, refusal, scoring_few
from tierserve.model.config import parse_spec
from tierserve.model.source import open_model
from tierserve_train import cli, sweep
from tierserve_train.config import Config
from tierserve_train.data.batches import Batches
from tierserve_train.learning.flops import token_flops
from tierserve_train.learning.learner import Learner
from tierserve_train.learning.world import World
from tierserve_train.runs.monitor import read_metrics

ROOT = Path(__file__).parents[2]


@pytest.mark.timeout(600)
def test_two_nodes_of_two_ranks_match_one_rank(run, tmp_path, monkeypatch):
    """With a slow start on the first rank, a rank that has no scored target, and a teacher that needs all ranks."""
    options = ["system.sharding=hybrid", "objective.distill=oracle", "optim.grad_clip=0.1"]
    arguments = [*map(str, run), "--steps=3", *(f"--set={each}" for each in options), "--out"]
    ranks = [sys.executable, "-m", "tests.train.ranks", tmp_path / "store", *arguments, tmp_path / "four"]
    done = subprocess.run(ranks, cwd=ROOT, env=os.environ | {"OMP_NUM_THREADS": "1"}, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    assert done.stdout.count("holds 150 rows") == 4
    monkeypatch.setattr(Batches, "for_step", scoring_few(Batches.for_step))
    command(*arguments, tmp_path / "one")
    for four, one in zip(read_metrics(tmp_path / "four"), read_metrics(tmp_path / "one"), strict=True):
        for key in one.keys() & {"tier_loss", "distillation", "grad_norm", "valid_loss"}:
            assert four[key] == pytest.approx(one[key], rel=2e-3), key
    assert_same_weights(tmp_path / "four", tmp_path / "one", atol=1e-3)


def test_each_process_of_a_sweep_takes_a_gpu_of_its_own(run, tmp_path, monkeypatch):
    """With three pretended cards. Nothing is trained, and the pool's processes take turns in this one."""
    chosen = []

    class Pool:
        def __init__(self, workers, context, initializer, initargs):
            self.start = lambda: initializer(*initargs)

        def __enter__(self):
            return self

        def __exit__(self, *_):
            pass

        def map(self, call, tasks):
            return [self.start() or call(task) for task in tasks]

    monkeypatch.setattr(sweep, "ProcessPoolExecutor", Pool)
    monkeypatch.setattr(sweep, "plot_sweep", lambda *_: None)
    monkeypatch.setattr(sweep, "train", lambda job, out, world, quiet: chosen.append(world.device) or job.spec())
    for name, value in (("is_available", True), ("device_count", 3), ("set_device", None)):
        monkeypatch.setattr(torch.cuda, name, lambda *_, value=value: value)
    command("sweep", *run[1:], "--device", "auto", "--grid", "seed=1,2,3", "--out", tmp_path)
    assert chosen == [torch.device("cuda", index) for index in range(3)]


@pytest.mark.parametrize("family", FAMILIES)
def test_mfu_counts_the_products_that_a_step_makes(family):
    spec = parse_spec(SMALL | FAMILIES[family] | {"base_width": 32, "ffn_hidden": 32})
    learner, ids = Learner(spec, Config(), World(torch.device("cpu"))), torch.zeros(1, 4, dtype=torch.long)
    learner.initialise()
    in_place = {torch.ops.aten.addmm_: lambda _, a, b, **__: 2 * a[0] * a[1] * b[1]}
    with FlopCounterMode(display=False, custom_mapping=in_place) as counter:
        learner.accumulate((ids, ids), spec.trained)
    assert 4 * token_flops(spec, spec.trained, 4) == pytest.approx(counter.get_total_flops(), rel=0.05)


def test_the_log_has_mfu_against_a_given_or_a_measured_peak(run, trained, tmp_path):
    command(*run, "--steps", 1, "--set", "system.peak_tflops=0.5", "--out", tmp_path)
    record, spec = read_metrics(tmp_path)[0], open_model(str(tmp_path)).spec
    speed = record["mfu"] * 0.5e12 / token_flops(spec, spec.trained, 16)
    assert speed == pytest.approx(record["tokens_per_second"], abs=0.5)
    assert read_metrics(trained)[0]["mfu"] > 0


def test_the_lock_is_one_that_nfs_grants_and_no_run_goes_without_it(run, tmp_path, monkeypatch, capsys):
    flock = fcntl.flock

    def as_on_nfs(file, operation):
        """flock(2): there, an exclusive lock needs a file that is open for writing."""
        if not stat.S_ISREG(os.fstat(file.fileno()).st_mode) or fcntl.fcntl(file, fcntl.F_GETFL) & os.O_ACCMODE == 0:
            raise OSError(errno.EBADF, "Bad file descriptor")
        flock(file, operation)

    def unsupported(*_):
        raise OSError(errno.ENOLCK, "No locks available")

    monkeypatch.setattr(fcntl, "flock", as_on_nfs)
    command(*run, "--steps", 1, "--out", tmp_path)
    monkeypatch.setattr(fcntl, "flock", unsupported)
    assert "Mount it with locking" in refusal(capsys, *run, "--steps", 1, "--out", tmp_path)


def test_the_slurm_script_starts_a_command_that_we_take(tmp_path):
    """Slurm's programs are stood in for."""
    for name, script in (("scontrol", "printf 'node1\\nnode2\\n'"), ("srun", 'printf "%s\\n" "$@"')):
        (tmp_path / name).write_text(f"#!/bin/sh\n{script}\n")
        (tmp_path / name).chmod(0o755)
    job = {"SLURM_JOB_NODELIST": "node[1-2]", "SLURM_JOB_NUM_NODES": "2", "SLURM_JOB_ID": "7"}
    job["PATH"] = f"{tmp_path}:{os.environ['PATH']}"
    script = [shutil.which("bash"), ROOT / "deploy/slurm/train.sbatch", "--data", "my tokens", "--out", "big"]
    words = subprocess.run(script, env=job, capture_output=True, text=True, check=True).stdout.splitlines()
    ours = words.index("tierserve_train")
    launch = get_args_parser().parse_args(words[words.index("torchrun") + 1 : ours + 1])
    assert (launch.nnodes, launch.rdzv_endpoint) == ("2", "node1:29500")
    args = cli.parser().parse_args(words[ours + 1 :])
    assert (args.set, str(args.data[0])) == (["system.sharding=hybrid"], "my tokens")
