"""Changing a run under way, keeping checkpoints, and branching."""

import shutil

import torch

from tests.train.training import SHORT, assert_same_weights, command, contents, refusal, stop_at, weights
from tierserve_train.runs.checkpoints import saved
from tierserve_train.runs.model_loader import open_trained
from tierserve_train.runs.monitor import read_metrics


def factors(out):
    return [record["lr_factor"] for record in read_metrics(out) if "loss" in record]


def steps(out):
    return [checkpoint.step for checkpoint in saved(out)]


def test_a_new_learning_rate_holds_from_the_resumed_step(run, tmp_path, monkeypatch, capsys):
    steered = [*run, "--out", tmp_path / "steered"]
    stop_at(2, monkeypatch, *steered)
    assert "Add --lr" in refusal(capsys, *steered, "--set", "optim.lr=0.002")
    stop_at(3, monkeypatch, *steered, "--lr", 0.002)
    stop_at(4, monkeypatch, *steered, "--lr", 0.002)
    command(*steered)
    assert factors(tmp_path / "steered") == [1, 1, 0.5, 0.5, 0.5, 0.5, 0.5, 0.25]
    command(*run, "--set", "schedule.lr_changes=[[2, 0.5]]", "--out", tmp_path / "planned")
    assert_same_weights(tmp_path / "steered", tmp_path / "planned")
    assert "has finished" in refusal(capsys, *steered, "--lr", 0.001)
    command(*steered, "--lr", 0.001, "--steps", 12)
    assert factors(tmp_path / "steered")[:8] == [1, 1, 0.5, 0.5, 0.5, 0.5, 0.25, 0.25]


def test_a_cooldown_begins_at_the_resumed_step(run, tmp_path, monkeypatch, capsys):
    long = [*run, "--steps", 400, "--out", tmp_path / "cooled"]
    assert "at step 0" in refusal(capsys, *long, "--cooldown", 2)
    stop_at(6, monkeypatch, *long)
    stop_at(7, monkeypatch, *long, "--cooldown", 2)
    assert "--branch-from" in refusal(capsys, *long, "--cooldown", 5)
    for again in (["--cooldown", 2], []):
        command(*long, *again)
    command(*run, "--out", tmp_path / "short")
    assert_same_weights(tmp_path / "cooled", tmp_path / "short")


def test_kept_checkpoints_outlast_pruning_and_resuming(run, tmp_path, monkeypatch, capsys):
    arguments = [*run, "--set", "system.checkpoint_every=2", "--out", tmp_path]
    stop_at(4, monkeypatch, *arguments, "--keep", 1, 7)
    assert "choose among 1, 2, 4" in refusal(capsys, *arguments, "--keep", 3)
    command(*arguments, "--keep", 2, "--set", "system.keep_every=5")
    assert steps(tmp_path) == [1, 2, 5, 6, 7, 8]


def test_extending_a_run_overwrites_nothing_that_it_had_trained(run, tmp_path):
    out, before = tmp_path / "run", tmp_path / "before"
    command(*run, "--keep", 7, "--out", out)
    shutil.copytree(out, before)
    for _ in range(2):
        command(*run, "--steps", 16, "--out", out)
    assert sorted(path.name for path in (out / "earlier").iterdir()) == ["model", "step-7", "step-8"]
    assert_same_weights(out / "earlier/model", before)
    torch.testing.assert_close(open_trained(str(out / "earlier/step-8"))[0].weights, weights(before), atol=0, rtol=0)


def test_a_branch_carries_on_as_its_parent_or_as_it_is_told(run, corpus, tmp_path, monkeypatch, capsys):
    parent = tmp_path / "parent"
    command(*run, "--keep", 3, "--out", parent)
    before, branch = (
        contents(parent),
        ["run", "--branch-from", parent / "checkpoints/step-3", "--data", corpus, "--out"],
    )
    stop_at(5, monkeypatch, *branch, tmp_path / "same")
    command(*branch, tmp_path / "same")
    assert_same_weights(tmp_path / "same", parent)
    for _ in range(2):
        command(*branch, tmp_path / "cooled", "--cooldown", 2, "--lr", 0.002)
    assert (factors(tmp_path / "cooled"), steps(tmp_path / "cooled")) == ([0.5, 0.25], [5])
    assert "another --out" in refusal(capsys, *branch, parent)
    assert "more --steps" in refusal(capsys, *branch, tmp_path / "no", "--steps", 3)
    assert "leave out the preset" in refusal(capsys, *branch, tmp_path / "no", "--set", "model.n_layers=2")
    assert contents(parent) == before


def test_a_branch_of_a_grown_run_keeps_the_old_tiers_frozen(trained, corpus, tmp_path):
    command("grow", trained, "--data", corpus, *SHORT, "--keep", 1, "--out", tmp_path / "grown")
    command(
        "run", "--branch-from", tmp_path / "grown/checkpoints/step-1", "--data", corpus, "--out", tmp_path / "branch"
    )
    assert_same_weights(tmp_path / "branch", tmp_path / "grown")
