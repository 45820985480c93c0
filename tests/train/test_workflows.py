"""Where the trainer's parts meet: conversations with teachers, growth, sweeps and exports, and runs as models."""

import pickle
import re
import shutil

import pytest
import torch
from transformers import dynamic_module_utils

from tests import architectures
from tests.folders import CHATML
from tests.train.test_chat_tuning import lines, talk
from tests.train.training import SHORT, assert_same_weights, command, contents, evaluated, refusal, stop_at
from tierserve.model.tokenization.vocabulary import read_vocabulary
from tierserve_train.data.chat_tokenizer import DEFAULT_TEMPLATE
from tierserve_train.runs.model_loader import open_trained


@pytest.fixture
def chats(tmp_path):
    (path := tmp_path / "chats.jsonl").write_bytes(lines(*[talk("sky", "Blue."), talk("grass", "Green.")] * 10))
    return path


@pytest.fixture
def chatml(tmp_path):
    (path := tmp_path / "chatml.jinja").write_text(CHATML)
    return path


def test_only_text_is_cut_to_the_early_length(run, corpus, chats, tmp_path):
    for name, data in {"chat": [chats], "mix": [corpus, chats, "--weights", 1, 1], "text": [corpus]}.items():
        for length in (4, 16):
            command(*run, "--data", *data, f"--set=data.early_seq_len={length}", "--out", tmp_path / f"{name}-{length}")
    for name in ("chat", "mix"):
        assert_same_weights(tmp_path / f"{name}-4", tmp_path / f"{name}-16")
    with pytest.raises(AssertionError):
        assert_same_weights(tmp_path / "text-4", tmp_path / "text-16")


def test_a_base_model_takes_its_teachers_template_and_a_clash_is_told(trained, corpus, chats, chatml, tmp_path, capsys):
    command("export", trained, "--chat-template", chatml, "--valid", corpus, "--out", tmp_path / "teacher")
    taught = ("--teacher", tmp_path / "teacher", "--data", chats, *SHORT, "--out")
    command("run", "--init-from", trained, *taught, tmp_path / "tuned")
    command("grow", trained, *taught, tmp_path / "grown")
    assert {read_vocabulary(tmp_path / name).chat_template for name in ("teacher", "tuned", "grown")} == {CHATML}
    assert "another chat template" not in capsys.readouterr().err

    command("run", "--init-from", trained, "--data", chats, *SHORT, "--out", tmp_path / "own")
    command("run", "--init-from", tmp_path / "own", *taught, tmp_path / "clash")
    assert read_vocabulary(tmp_path / "clash").chat_template == DEFAULT_TEMPLATE
    assert capsys.readouterr().err.count("another chat template") == 1
    command("run", "--init-from", tmp_path / "own", "--tokenizer", tmp_path / "teacher", *taught, tmp_path / "settled")
    assert read_vocabulary(tmp_path / "settled").chat_template == CHATML


@pytest.mark.parametrize("teacher", ["run", "shell-demo", "ordinary"])
def test_a_teacher_can_be_sent_to_a_sweeps_processes(teacher, trained):
    source = {"run": trained, "ordinary": architectures.saved("qwen3")[1]}.get(teacher, teacher)
    model, _ = open_trained(str(source))
    torch.testing.assert_close(dict(pickle.loads(pickle.dumps(model)).weights), dict(model.weights), atol=0, rtol=0)


def test_the_card_of_a_chat_model_shows_a_chat(trained, chats, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(dynamic_module_utils, "HF_MODULES_CACHE", str(tmp_path / "modules"))
    command("run", "--branch-from", trained / "checkpoints/step-30", "--data", chats, "--out", "chat")
    command("export", "chat", "--out", "published")
    card = (tmp_path / "published/README.md").read_text()
    assert "with 1 layer," in card and "only the assistant's tokens count" in card and "before this export" in card
    exec(re.search(r"```python\n(.*?)```", card, re.S)[1], {})
    assert "User:\nTell me a story.\n\nAssistant:\n" in capsys.readouterr().out


def test_every_command_says_when_a_run_stands_for_an_unfinished_checkpoint(run, corpus, tmp_path, monkeypatch, capsys):
    out, data = tmp_path / "base", ("--data", corpus)
    stop_at(3, monkeypatch, *run, "--out", out)
    command("prepare", *data, "--tokenizer", out, "--out", tmp_path / "tokens")
    command(*run, "--out", out)
    finished = evaluated(capsys, out, *data)
    command("eval", out, *data)
    assert "Taking" not in capsys.readouterr().err
    stop_at(10, monkeypatch, *run, "--out", out, "--steps", 16)
    for arguments in (
        ("eval", out, *data),
        ("run", "--init-from", out, *data, *SHORT, "--out", tmp_path / "tuned"),
        ("grow", out, *data, *SHORT, "--out", tmp_path / "grown"),
        (*run, "--teacher", out, "--out", tmp_path / "student"),
    ):
        command(*arguments)
        assert "step 10 of 16 (unfinished). `serve` and `export` take" in capsys.readouterr().err
    assert evaluated(capsys, out / "earlier/step-8", *data) == finished

    command(*run, "--out", out, "--steps", 16)
    command("run", "--init-from", out / "earlier/model", *data, *SHORT, "--out", tmp_path / "old")
    command("export", tmp_path / "old", "--out", tmp_path / "published")
    assert "Fine-tuned from `base`" in (tmp_path / "published/README.md").read_text()


def test_a_model_is_never_the_out_of_a_run_that_starts_from_it(trained, corpus, tmp_path, capsys):
    base, data = shutil.copytree(trained, tmp_path / "base"), ("--data", corpus, *SHORT)
    before = contents(base)
    for start in (("run", "--init-from", base), ("grow", base)):
        assert "never overwritten: choose another --out" in refusal(capsys, *start, *data, "--out", base)
    line = refusal(capsys, "run", "--init-from", base / "checkpoints/step-40", *data, "--out", base)
    assert "holds another run" in line and "--lr" not in line
    assert contents(base) == before
    assert "--init-from" in refusal(capsys, "run", "--branch-from", "shell-demo", *data, "--out", tmp_path / "branch")


def test_a_flag_that_has_nothing_to_act_on_is_named(run, trained, tmp_path, capsys):
    command(*run, "--no-packing", "--out", tmp_path / "text")
    assert capsys.readouterr().err.count("--no-packing was not used") == 1
    command("export", trained, "--max-tokens", 10, "--out", tmp_path / "published")
    assert "--max-tokens was not used" in capsys.readouterr().err
