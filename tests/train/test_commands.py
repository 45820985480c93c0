"""The commands as a user runs them."""

import json
import math
import shutil

import pytest
import torch
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

from tests.model.support import edit_json
from tests.serving import serving
from tests.train.training import (
    GOLDEN,
    SHORT,
    assert_same_weights,
    command,
    evaluated,
    refusal,
    stories,
    weights,
    write_jsonl,
)
from tierserve.model.module import Supernet
from tierserve.model.source import open_model
from tierserve_train.learning.learner import Learner
from tierserve_train.presets import PRESETS
from tierserve_train.recipes import build_config
from tierserve_train.runs.monitor import read_metrics
from tierserve_train.scoring import ensembles


def logits(folder, ids):
    model = open_model(str(folder))
    module = Supernet(model.spec)
    module.load_state_dict(dict(model.weights))
    return {tier.name: module(ids, tier).detach() for tier in model.spec.tiers}


def test_a_run_learns_and_serves_as_it_is(trained):
    tiers = open_model(str(trained)).spec.tiers
    assert all(tier.loss < 0.5 * math.log(300) for tier in tiers)
    with serving(trained) as server:
        assert [tier["loss"] for tier in server.http.get("/v1/tiers").json()["tiers"]] == [tier.loss for tier in tiers]
        request = {"messages": [{"role": "user", "content": "Tom"}], "tier": "low", "max_tokens": 4}
        assert server.http.post("/v1/chat/completions", json=request).json()["tier"] == "width_16"


def test_losses_are_in_json_lines_tensorboard_and_a_plot(trained, tmp_path):
    logged = [record["tier_loss"]["width_24"] for record in read_metrics(trained) if "loss" in record]
    events = EventAccumulator(str(trained / "tensorboard")).Reload()
    assert len(logged) == 40
    assert [event.value for event in events.Scalars("tier_loss/width_24")] == pytest.approx(logged)
    command("plot", trained, "--out", tmp_path / "curves.svg")
    assert "width_24" in (tmp_path / "curves.svg").read_text()


@pytest.mark.parametrize("parameterization", ["mu_elastic", "sp"])
@pytest.mark.parametrize("family", ["shell", "stairformer", "matformer", "fully-elastic", "standalone-proxy"])
def test_every_family_trains(corpus, tmp_path, family, parameterization):
    changes = ("n_layers=1", "vocab_size=300", f"parameterization={parameterization}")
    options = (*SHORT, *(f"--set=model.{change}" for change in changes))
    command("run", "--preset", f"{family}-small", "--data", corpus, "--out", tmp_path, *options)
    spec = open_model(str(tmp_path)).spec
    assert family.startswith(spec.family)
    assert spec.internal_scaling == (parameterization == "mu_elastic")
    assert all(tier.loss < math.log(300) for tier in spec.tiers)


def test_sequences_are_cut_short_until_the_decay(run, tmp_path, monkeypatch):
    shapes, accumulate = [], Learner.accumulate

    def watched(self, batch, sizes):
        shapes.append(batch[0].shape)
        return accumulate(self, batch, sizes)

    monkeypatch.setattr(Learner, "accumulate", watched)
    command(*run, "--set", "data.early_seq_len=4", "--out", tmp_path)
    assert shapes == [(16, 4)] * 6 + [(4, 16)] * 2


def test_a_weight_of_zero_leaves_a_tier_out(run, tmp_path):
    command(*run, "--set", "objective.loss_weights=[1,0,1]", "--out", tmp_path)
    assert open_model(str(tmp_path)).spec.trained == (2, 4)


def test_prepared_data_trains_to_the_same_weights(run, trained, corpus, tmp_path):
    command("prepare", "--data", corpus, "--vocab-size", 300, "--out", tmp_path / "tokens")
    command(*run, "--data", tmp_path / "tokens", "--steps", 40, "--out", tmp_path / "run")
    assert_same_weights(tmp_path / "run", trained)


def test_fine_tuning_starts_from_the_model_and_keeps_its_tokenizer(trained, corpus, tmp_path):
    command("run", "--init-from", trained, "--data", corpus, "--out", tmp_path, *SHORT)
    assert_same_weights(tmp_path, trained, atol=0.02)
    assert not torch.equal(weights(tmp_path)["embed.weight"], weights(trained)["embed.weight"])
    assert (tmp_path / "tokenizer.json").read_text() == (trained / "tokenizer.json").read_text()


def test_a_fine_tuning_run_keeps_the_rotary_table_that_it_began_with(corpus, tmp_path):
    source = shutil.copytree(GOLDEN / "matformer_hub", tmp_path / "source")
    arguments = ("run", "--init-from", source, "--data", corpus, *SHORT)
    command(*arguments, "--out", tmp_path / "old")
    edit_json(source / "config.json", rope_rounding="bfloat16")  # as the released shapes are now read
    for name, rounding in (("old", "none"), ("new", "bfloat16")):
        command(*arguments, "--out", tmp_path / name, "--steps", 4)
        assert open_model(str(tmp_path / name)).spec.rope_rounding == rounding


@pytest.mark.parametrize("case", ["shell", "stairformer", "matformer", "matformer_hub", "fully_elastic"])
def test_eval_gives_each_tier_the_loss_of_its_own_pass(case, tmp_path, capsys):
    text = "Zoë saw the moon."
    scores = evaluated(capsys, GOLDEN / case, "--data", write_jsonl(tmp_path / "a.jsonl", [text]))
    ids = torch.tensor([256, *text.encode(), 256])
    for name, own in logits(GOLDEN / case, ids[None, :-1]).items():
        loss = float(torch.nn.functional.cross_entropy(own[0], ids[1:]))
        expected = {"loss": loss, "perplexity": math.exp(loss), "bits_per_byte": loss * 19 / 18 / math.log(2)}
        assert scores["tiers"][name] == pytest.approx(expected, rel=1e-4)
    mixed, best = scores["ensembles"], min(tier["loss"] for tier in scores["tiers"].values())
    assert mixed["oracle"]["loss"] < mixed["optmix"]["loss"] <= min(best, mixed["uniform"]["loss"]) + 1e-3


def test_ensembles_mix_probabilities():
    targets, tops = torch.tensor([[0.1, 0.3], [0.4, 0.2]]), torch.tensor([[0.6, 0.3], [0.4, 0.4 * 1.5]])
    mixed = {name: values.exp().tolist() for name, values in ensembles(targets.log(), tops.log()).items()}
    expected = {"uniform": [0.2, 0.3], "conf": [0.5 / 3, 0.28], "confpick": [0.1, 0.2], "oracle": [0.3, 0.4]}
    expected["optmix"] = [0.25, 0.25]  # a weight of 1/4 on the first tier maximises their product
    assert mixed == {name: pytest.approx(values, abs=1e-4) for name, values in expected.items()}


def test_export_writes_any_checkpoint_fit_to_publish(trained, tmp_path, capsys):
    valid = write_jsonl(tmp_path / "valid.jsonl", stories(10, seed=1))
    command(
        "export", trained / "checkpoints/step-30", "--out", tmp_path / "early", "--valid", valid, "--license", "mit"
    )
    assert {tensor.dtype for tensor in weights(tmp_path / "early").values()} == {torch.bfloat16}
    scores, card = evaluated(capsys, tmp_path / "early", "--data", valid), (tmp_path / "early/README.md").read_text()
    assert "license: mit" in card and "30 of 40 steps" in card
    for tier in open_model(str(tmp_path / "early")).spec.tiers:
        assert tier.loss == pytest.approx(scores["tiers"][tier.name]["loss"], abs=0.02)
        assert f"{tier.loss:.4f}" in card
    command("export", trained, "--out", tmp_path / "last", "--dtype", "float32")
    assert_same_weights(tmp_path / "last", trained)
    assert "not an empty folder" in refusal(capsys, "export", trained, "--out", tmp_path / "last")


def test_a_dry_run_prints_its_estimates_and_writes_nothing(run, tmp_path, capsys):
    command(*run, "--dry-run", "--out", tmp_path / "run")
    report = capsys.readouterr().out
    assert all(text in report for text in ("width_32", "8 steps of 64 tokens", "Memory", "tokens a second"))
    assert not (tmp_path / "run").exists()


def test_a_sweep_finds_the_best_point_and_outlives_one_that_diverges(run, trained, tmp_path, capsys):
    shutil.copytree(trained, tmp_path / "tiny,lr=0.004")  # a point that is done is not trained again
    command("sweep", *run[1:], "--steps", 40, "--grid", "optim.lr=1e-5,0.004,1e18", "--out", tmp_path)
    rows = capsys.readouterr().out.splitlines()[2:]
    assert [("best" in row, "diverged" in row) for row in rows] == [(False, False), (True, False), (False, True)]
    assert len(json.loads((tmp_path / "sweep.json").read_text())["results"]) == 3
    assert (tmp_path / "sweep.png").exists()


def test_every_preset_is_listed_and_valid(capsys):
    command("presets")
    assert [row.split()[1] for row in capsys.readouterr().out.splitlines()[2:]] == list(PRESETS)
    sampled = build_config(PRESETS["sampled-standalone-675m-1.69b-d1088"], {})
    assert (sampled.objective.sampled, sampled.optim.lr, sampled.schedule.decay_start) == ((3, 5), 0.00316, 85_000)


def test_a_recipe_saved_on_windows_reads_like_any_other(run, recipe, trained, tmp_path):
    (tmp_path / "windows.toml").write_text(recipe.read_text(), encoding="utf-8-sig", newline="\r\n")
    out = shutil.copytree(trained, tmp_path / "run")
    command(*run, "--config", tmp_path / "windows.toml", "--steps", 40, "--out", out)  # it would refuse another recipe


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["--set", "optim.rate=1"], "Unknown setting 'optim.rate'"),
        (["--set", "optim.lr=fast"], "'optim.lr' must be a number"),
        (["--set", "optim.lr=nan"], "must be a number above 0"),
        (["--set", "optim.betas=[0.9]"], "a list of 2"),
        (["--set", "optim=3"], "must be a table"),
        (["--set", "data.batch_size=0"], "a whole number above zero"),
        (["--set", "data.batch_size=true"], "a whole number"),
        (["--set", "data.seq_len=17"], "above the model's context"),
        (["--set", "schedule.decay_start=9"], "decay_start <= steps"),
        (["--set", "schedule.steps=x"], "'schedule.steps' must be a whole number"),
        (["--set", "schedule.lr_changes=[[3, 0]]"], "then a number above 0"),
        (["--set", "objective.oracle_beta=2"], 'needs objective.distill = "oracle"'),
        (["--set", "objective.selection=best"], "one of all, max"),
        (["--set", "objective.loss_weights=[1]"], "give 3"),
        (["--set", "objective.loss_weights=[0,0,0]"], "trains no tier"),
        (["--set", "objective.schedule=['1/0']"], "the rule '1/0'"),
        (["--set", "model.type=dense", "--set", "objective.distill=max"], "need nested tiers"),
        (["--set", "model.layers=2"], "did you mean 'n_layers'"),
        (["--set", "lr"], "KEY=VALUE"),
        (["--preset", "shell"], "Unknown preset"),
        (["--config", __file__], "not valid TOML"),
        (["--data", "missing.txt"], "no file missing.txt"),
        (["--set", "data.early_seq_len=5"], "must divide"),
    ],
    ids=str,
)
def test_a_bad_recipe_is_refused_before_anything_is_written(run, tmp_path, capsys, arguments, message):
    assert message in refusal(capsys, *run, "--out", tmp_path / "run", *arguments)
    assert not (tmp_path / "run").exists()


def test_what_does_not_fit_the_model_is_refused(trained, corpus, tmp_path, capsys):
    assert "has no shells" in refusal(capsys, "grow", GOLDEN / "matformer", "--data", corpus, "--out", tmp_path)
    assert "another tokenizer" in refusal(capsys, "eval", GOLDEN / "shell", "--data", trained / "data/train")
    deeper = ("--init-from", trained, "--set", "model.n_layers=2")
    assert "changes the tensors" in refusal(capsys, "run", *deeper, "--data", corpus, "--out", tmp_path)
