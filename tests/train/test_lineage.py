"""Starting from another model, and the card that tells of it."""

import re
import shutil

import pytest
from transformers import dynamic_module_utils

from tests import architectures
from tests.train.training import GOLDEN, SHORT, command, refusal
from tierserve.model.source import BUNDLED, open_model


def test_the_card_tells_every_run_that_made_a_model(trained, corpus, tmp_path):
    letters = shutil.copy(corpus, tmp_path / "<b>`my` letters.jsonl")
    command("export", trained, "--out", tmp_path / "base")
    command("run", "--init-from", tmp_path / "base", "--data", letters, *SHORT, "--out", tmp_path / "tuned")
    command("grow", tmp_path / "tuned", "--teacher", trained, "--data", corpus, *SHORT, "--out", tmp_path / "grown")
    shutil.rmtree(tmp_path / "grown/checkpoints")
    command("export", tmp_path / "grown", "--out", tmp_path / "final")
    card = (tmp_path / "final/README.md").read_text()
    assert "1. Trained from scratch on `stories.jsonl`, for 40 of 40 steps" in card
    assert "2. Fine-tuned from `base` on `` <b>`my` letters.jsonl ``, for 3 of 3 steps" in card
    assert "3. Grown from `tuned`" in card and "with `run` as its teacher" in card
    assert str(tmp_path).encode() not in card.encode() + (tmp_path / "final/model.safetensors").read_bytes()


def test_shell_demo_is_a_model_whose_past_is_not_guessed(corpus, tmp_path):
    tuning = ("--init-from", "shell-demo", "--tokenizer", "shell-demo", "--data", corpus, *SHORT, "--steps", 1)
    command("run", *tuning, "--out", tmp_path / "tuned")
    command("export", tmp_path / "tuned", "--out", tmp_path / "final")
    assert "1. Started as `shell-demo`, whose own training was not" in (tmp_path / "final/README.md").read_text()


def test_a_tokenizer_given_with_a_run_is_honoured_or_refused(trained, corpus, tmp_path, capsys):
    tuning = ("run", "--init-from", trained, "--data", corpus, *SHORT, "--out", tmp_path / "tuned", "--tokenizer")
    assert "other token ids" in refusal(capsys, *tuning, BUNDLED)
    (tmp_path / "chatty").mkdir()
    for name in ("tokenizer.json", "tokenizer_config.json"):
        shutil.copy(trained / name, tmp_path / "chatty")
    (tmp_path / "chatty/chat_template.jinja").write_text("{{ messages[0]['content'] }}!")
    command(*tuning, tmp_path / "chatty")
    assert open_model(str(tmp_path / "tuned")).vocabulary.chat_template.endswith("!")


@pytest.mark.parametrize("ordinary", [False, True])
def test_the_cards_python_runs(ordinary, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(dynamic_module_utils, "HF_MODULES_CACHE", str(tmp_path / "modules"))
    command("export", architectures.saved("qwen3")[1] if ordinary else GOLDEN / "shell", "--out", "my model")
    card = (tmp_path / "my model/README.md").read_text()
    exec(re.search(r"```python\n(.*?)```", card, re.S)[1], {})
    assert "Once upon a time" in capsys.readouterr().out
    assert "tierserve serve 'my model'" in card
    assert [each in card for each in ('trust_remote_code=True, tier="low"', "ShellElastic")] == [not ordinary] * 2
