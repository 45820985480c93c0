"""Nothing is lost: crashes, signals, other numbers of ranks, longer schedules, full disks and taken folders."""

import os
import resource
import shutil
import time

import pytest

from tests.train.training import assert_same_weights, command, contents, launch, refusal, stop_at, stories, write_jsonl
from tierserve_train import files
from tierserve_train.runs.checkpoints import saved
from tierserve_train.runs.monitor import read_metrics

OFTEN = ("--set", "system.checkpoint_every=2")


def losses(out):
    return [(record["step"], record.get("tier_loss") or record["valid_loss"]) for record in read_metrics(out)]


def wait_for_step(step, out, process):
    while not any(record["step"] >= step for record in read_metrics(out)):
        assert process.poll() is None, process.communicate()[0]
        time.sleep(0.005)


def test_a_kill_resumes_to_the_weights_of_an_unbroken_run(run, tmp_path):
    arguments = [*run, *OFTEN, "--steps", 24, "--set", "objective.selection=sandwich", "--out"]
    command(*arguments, tmp_path / "whole")
    with launch(*arguments, tmp_path / "broken") as process:
        wait_for_step(6, tmp_path / "broken", process)
        process.kill()
    command(*arguments, tmp_path / "broken")
    assert_same_weights(tmp_path / "broken", tmp_path / "whole")
    assert losses(tmp_path / "broken") == losses(tmp_path / "whole")


def test_a_crash_at_any_change_to_the_folder_resumes(run, tmp_path, monkeypatch):
    """A kill leaves the folder as it is at that moment, so a copy made around every rename stands for one."""
    arguments, out, moments = [*run, "--steps", 3, "--set", "system.checkpoint_every=1", "--out"], tmp_path / "run", []
    replace = os.replace

    def watched(source, target):
        moments.append(shutil.copytree(out, tmp_path / f"moment-{len(moments)}"))
        replace(source, target)

    with monkeypatch.context() as patch:
        patch.setattr(os, "replace", watched)
        command(*arguments, out)
    assert len(moments) > 12
    for moment in moments:
        command(*arguments, moment)
        assert_same_weights(moment, out)
        assert losses(moment) == losses(out)


def test_sigterm_saves_the_step_it_lands_in(run, tmp_path, monkeypatch):
    arguments = [*run, "--set", "objective.selection=random", "--out"]  # some tensors have had no update yet
    command(*arguments, tmp_path / "whole")
    stop_at(1, monkeypatch, *arguments, tmp_path / "broken")
    assert [checkpoint.step for checkpoint in saved(tmp_path / "broken")] == [1]
    command(*arguments, tmp_path / "broken")
    assert_same_weights(tmp_path / "broken", tmp_path / "whole")


@pytest.mark.timeout(600)
def test_a_run_moves_from_one_rank_to_two_and_back_with_the_same_losses(run, tmp_path, monkeypatch):
    options = ["objective.selection=random", "system.activation_checkpointing=true", "system.micro_batch=1"]
    arguments = [*run, "--steps", 40, *(f"--set={each}" for each in (*options, "system.valid_every=4")), "--out"]
    command(*arguments, tmp_path / "one")
    stop_at(2, monkeypatch, *arguments, tmp_path / "moved")
    with launch(*arguments, tmp_path / "moved", ranks=2) as process:
        wait_for_step(12, tmp_path / "moved", process)
        process.terminate()
        assert "on 2 x cpu" in process.communicate()[0]
    assert saved(tmp_path / "moved")[-1].step >= 12
    command(*arguments, tmp_path / "moved")
    # A stop skips the validation that falls on its step.
    moved, one = ([each for each in read_metrics(tmp_path / name) if "loss" in each] for name in ("moved", "one"))
    assert [each["loss"] for each in moved] == pytest.approx([each["loss"] for each in one], rel=1e-4)
    assert losses(tmp_path / "moved")[8:10] == [
        (8, pytest.approx(x, rel=1e-4)) for _, x in losses(tmp_path / "one")[8:10]
    ]
    assert_same_weights(tmp_path / "moved", tmp_path / "one", atol=1e-3)


def test_more_steps_extend_a_run_from_before_its_decay(run, tmp_path, monkeypatch, capsys):
    command(*run, "--steps", 16, "--out", tmp_path / "long")
    command(*run, *OFTEN, "--out", tmp_path / "extended")
    stop_at(7, monkeypatch, *run, "--steps", 16, "--out", tmp_path / "extended")
    assert "Resuming at step 6 of 16" in capsys.readouterr().err
    command(*run, "--steps", 16, "--out", tmp_path / "extended")
    assert_same_weights(tmp_path / "extended", tmp_path / "long")


def test_an_extended_run_keeps_its_warmup(run, tmp_path):
    for steps in (8, 16, 16):
        command(*run, "--set", "schedule.warmup_steps=2", "--steps", steps, "--out", tmp_path)
    factors = [record["lr_factor"] for record in read_metrics(tmp_path) if "loss" in record]
    assert factors == [0, 0.5, *[1] * 11, 0.75, 0.5, 0.25]


def test_a_full_disk_is_reported_and_leaves_the_last_checkpoint(run, tmp_path, monkeypatch, capsys):
    stop_at(3, monkeypatch, *run, "--out", tmp_path)
    before, limits = contents(tmp_path / "checkpoints"), resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (200_000, limits[1]))
    try:
        line = refusal(capsys, *run, "--out", tmp_path)
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert "File too large" in line and "make room" in line
    assert contents(tmp_path / "checkpoints") == before
    command(*run, "--out", tmp_path)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (["--seed", 1], "differs in seed"),
        (["--set", "optim.lr=0.1"], "differs in optim.lr"),
        (["--set", "model.n_layers=2"], "differs in model.n_layers"),
        (["--data", __file__], "differs in --data"),
        (["--steps", 20], "holds a run of 40 steps"),
    ],
)
def test_a_folder_that_holds_another_run_is_left_as_it_was(run, trained, capsys, change, message):
    before = contents(trained)
    assert message in refusal(capsys, *run, "--steps", 40, "--out", trained, *change)
    assert contents(trained) == before


def test_a_folder_with_other_files_or_another_trainer_is_refused(run, tmp_path, capsys):
    with files.locked(tmp_path):
        assert "Another process" in refusal(capsys, *run, "--out", tmp_path)
    (tmp_path / files.LOCK_FILE).unlink()
    (tmp_path / "thesis.tex").touch()
    assert "not a training run's" in refusal(capsys, *run, "--out", tmp_path)
    assert [path.name for path in tmp_path.iterdir()] == ["thesis.tex"]


def test_a_run_that_failed_on_its_data_can_be_corrected(run, tmp_path, capsys):
    data = write_jsonl(tmp_path / "data.jsonl", ["Too short."])
    assert "give more text" in refusal(capsys, *run, "--data", data, "--out", tmp_path / "run")
    command(*run, "--data", write_jsonl(data, stories()), "--out", tmp_path / "run")


def test_a_damaged_or_newer_checkpoint_is_named(run, tmp_path, capsys):
    command(*run, "--out", tmp_path)
    next(tmp_path.glob("checkpoints/step-8/*.distcp")).write_bytes(b"")
    assert "step-8" in refusal(capsys, *run, "--out", tmp_path)
    shutil.rmtree(tmp_path / "checkpoints/step-8")
    command(*run, "--out", tmp_path)
    (tmp_path / "checkpoints/step-8/checkpoint.json").write_text('{"format_version": 2}')
    assert "upgrade" in refusal(capsys, *run, "--out", tmp_path)
