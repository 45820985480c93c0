"""What release c414a4f left half done ends with the weights that it would have ended with."""

import tarfile
from pathlib import Path

import pytest

from tests.train.release.write import ARCHIVE, RUNS
from tests.train.training import assert_same_weights, command, refusal


@pytest.fixture(autouse=True)
def unpacked(tmp_path, monkeypatch):
    with tarfile.open(ARCHIVE) as archive:
        archive.extractall(tmp_path, filter="data")
    monkeypatch.chdir(tmp_path)


@pytest.mark.parametrize("name", RUNS)
def test_a_half_done_run_resumes_to_the_same_weights(name, capsys):
    command(*RUNS[name].split(), "--out", name)
    assert "Resuming at step 3" in capsys.readouterr().err
    # They are equal to the bit on the processor that wrote them. Another may round otherwise.
    assert_same_weights(Path(name), Path("ends", name), atol=2e-5)


def test_its_recipe_and_corpus_train_anew_to_the_same_weights():
    command(*RUNS["shell"].split(), "--out", "anew")
    assert_same_weights(Path("anew"), Path("ends/shell"), atol=2e-5)


def test_a_card_does_not_guess_what_was_not_recorded():
    command("export", "tuned/checkpoints/step-3", "--out", "card")
    card = Path("card/README.md").read_text()
    assert "3 of 8 steps" in card and "was not recorded" in card
    assert "scratch" not in card and "Fine-tuned" not in card


def test_its_checkpoints_branch_unless_they_hide_what_was_frozen(capsys):
    command("run", "--branch-from", "stairs", "--data", "stories.jsonl", "--out", "branch")
    assert_same_weights(Path("branch"), Path("ends/stairs"), atol=2e-5)
    grown = ("--branch-from", "grown-shell", "--data", "stories.jsonl", "--out", "other")
    assert "what it froze" in refusal(capsys, "run", *grown)
