"""Other models as teachers, and as what `eval` scores."""

import pytest
import torch
from torch.nn import functional as F

from tests import architectures
from tests.model.support import IDS, VARIANTS, noisy_model
from tests.train.training import GOLDEN, SHORT, assert_same_weights, command, evaluated, refusal, stop_at, write_jsonl
from tierserve.model.module import Supernet
from tierserve.model.source import open_model
from tierserve_train.learning.frozen import FrozenModel
from tierserve_train.runs.monitor import read_metrics

CPU = torch.device("cpu")


@pytest.mark.parametrize("case", architectures.CASES)
def test_every_architecture_has_the_logits_of_transformers(case):
    reference, folder = architectures.saved(case)
    model = FrozenModel(open_model(str(folder)), CPU, torch.float32)
    for length in (architectures.ORIGINAL_CONTEXT, architectures.ORIGINAL_CONTEXT + 1):
        ids = torch.randint(1, architectures.VOCAB_SIZE, (2, length), generator=torch.Generator().manual_seed(0))
        ours = model.top_head(ids).logits(slice(None))
        torch.testing.assert_close(ours, reference(ids).logits.flatten(0, 1), atol=2e-4, rtol=0)


def test_every_supernet_has_the_logits_of_the_module():
    for name, config in VARIANTS.items():
        model, ids = noisy_model(config | {"n_layers": 1}), torch.tensor([IDS])
        module, tiers = Supernet(model.spec), model.spec.tiers
        module.load_state_dict(model.weights)
        for tier, head in zip(tiers, FrozenModel(model, CPU, torch.float32).heads(ids, tiers), strict=True):
            torch.testing.assert_close(head.logits(slice(None)), module(ids, tier)[0], atol=2e-4, rtol=0, msg=name)


def test_eval_scores_an_ordinary_model(tmp_path, capsys):
    reference, folder = architectures.saved("gemma 3")
    vocabulary, text = open_model(str(folder)).vocabulary, "Tom saw the moon."
    scores = evaluated(capsys, folder, "--data", write_jsonl(tmp_path / "a.jsonl", [text]))
    ends = dict.fromkeys([vocabulary.eos_ids[0], vocabulary.start_id])
    ids = torch.tensor([vocabulary.start_id, *vocabulary.tokenizer.encode(text).ids, *ends])
    (score,) = scores["tiers"].values()
    assert score["loss"] == pytest.approx(
        float(F.cross_entropy(reference(ids[None, :-1]).logits[0], ids[1:])), rel=1e-4
    )


def test_every_tier_learns_from_an_ordinary_teacher_and_the_run_resumes(run, tmp_path, monkeypatch, capsys):
    teacher = architectures.saved("qwen3")[1]
    arguments = [*run, "--teacher", teacher, "--set", "objective.distill_weights=[50,50,50]", "--out"]
    command(*arguments, tmp_path / "whole")
    first, *_, last = (record["distillation"] for record in read_metrics(tmp_path / "whole") if "loss" in record)
    assert len(first) == 3 and all(last[tier] < first[tier] for tier in first)
    assert open_model(str(tmp_path / "whole")).vocabulary.size == architectures.VOCAB_SIZE

    stop_at(3, monkeypatch, *arguments, tmp_path / "broken")
    other = architectures.saved("llama")[1]
    assert "differs in --teacher" in refusal(capsys, *arguments, tmp_path / "broken", "--teacher", other)
    command(*arguments, tmp_path / "broken")
    assert_same_weights(tmp_path / "broken", tmp_path / "whole")
    command(*arguments, tmp_path / "dry", "--dry-run")
    assert "Teacher     qwen3" in capsys.readouterr().out


def test_a_teacher_that_does_not_fit_stops_the_command_before_it_writes(run, trained, corpus, tmp_path, capsys):
    out, teacher = ("--out", tmp_path / "run"), ("--teacher", GOLDEN / "shell")
    for command_line in (
        [*run, "--tokenizer", trained],
        [*run, "--data", trained / "data/train"],
        ["run", "--init-from", trained, "--data", corpus, *SHORT],
        ["grow", trained, "--data", corpus, *SHORT],
        ["sweep", *run[1:], "--tokenizer", trained],
    ):
        assert "teacher shell has another tokenizer" in refusal(capsys, *command_line, *teacher, *out)
    assert "context of 16" in refusal(capsys, *run, "--teacher", trained, "--set", "model.seq_len=32", *out)
    assert "leave one out" in refusal(capsys, *run, *teacher, "--set", "objective.distill=max", *out)
    ordinary = ("--init-from", architectures.saved("llama")[1], "--data", corpus)
    assert "as its --teacher" in refusal(capsys, "run", *ordinary, *out)
    assert not (tmp_path / "run").exists()
