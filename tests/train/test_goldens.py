"""The trainer against the authors' numbers."""

import json
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file

from tierserve.model.config import parse_spec
from tierserve.model.module import Supernet
from tierserve.model.tensor_shapes import tier_parameters
from tierserve_train.config import Config, Optim
from tierserve_train.learning import mu
from tierserve_train.learning.learner import InitialWeights, Learner
from tierserve_train.learning.selection import select
from tierserve_train.learning.world import World
from tierserve_train.presets import PRESETS
from tierserve_train.recipes import parse

GOLDEN = Path(__file__).parents[1] / "golden"
SP = {"width_multiplier": 1.0, "ffn_expansion": 1.0, "internal_scaling": False, "alpha": 1.0}


def read(*path):
    return json.loads(GOLDEN.joinpath(*path).read_text())


def close(value):
    return pytest.approx(value, rel=1e-4)


RUNS = [(case, run) for case in ("shell", "matformer", "fully_elastic") for run in read(case, "train.json")]
PAPER = read("paper_configs.json")
MU_TABLES = {path.parent.name: (read(path.parent, "model.json"), read(path)) for path in GOLDEN.glob("*/mu_table.json")}
MU_TABLES |= {name: (entry["model"], entry["mu_table"]) for name, entry in PAPER.items() if "mu_table" in entry}


def golden_learner(case, settings):
    objective = dict(settings["objective"])
    recipe = {
        "seed": objective.pop("seed", 0),
        "objective": objective,
        "optim": settings["optim"] | {"grad_clip": settings["grad_clip"]},
        "schedule": settings["schedule"] | {"steps": settings["total_steps"]},
        "system": {"micro_batch": 3},  # does not divide the batch of four
    }
    spec = parse_spec(read(case, "model.json") | settings.get("model_overrides", {}))
    start = InitialWeights(load_file(GOLDEN / case / "model.safetensors"))
    learner = Learner(spec, parse(Config, recipe), World(torch.device("cpu")), start)
    learner.initialise()
    return learner


@pytest.mark.parametrize(("case", "run"), RUNS)
def test_training_matches_the_authors(case, run):
    golden, data = read(case, "train.json")[run], load_file(GOLDEN / case / "train.safetensors")
    learner = golden_learner(case, golden["config"])
    spec, config = learner.spec, learner.config
    for expected, batch in zip(golden["steps"], zip(data["inputs"], data["targets"], strict=True), strict=True):
        sizes = select(spec, config.objective, config.seed, expected["step"])
        assert [tier.name for tier in spec.tiers if tier.size in sizes] == expected["selected"]
        if spec.type == "shell":  # the authors also log the tiers that a step leaves out
            assert learner.accumulate(batch, spec.trained)[:, :2].sum(1).tolist() == close(
                list(expected["tier_loss"].values())
            )
        if expected["step"] == 1:
            learner.accumulate(batch, sizes)
            norms = {name: float(p.grad.norm()) for name, p in learner.parameters.items() if p.grad is not None}
            assert norms == close(golden["step1_grad_norms"])
        report = learner.step(expected["step"], batch, sizes)
        for key in ("lr_factor", "loss", "z_loss", "grad_norm"):
            assert getattr(report, key) == close(expected[key]), key
        assert report.tier_loss == close({name: expected["tier_loss"][name] for name in report.tier_loss})
        assert report.distillation == close(expected.get("kd", {}))

    ids = data["input_ids"]
    assert learner.validate([(ids[:, :-1], ids[:, 1:])]) == close(golden["final_ce"])
    if run == "main":
        for tier in spec.tiers:
            torch.testing.assert_close(learner.module(ids, tier), data[f"logits_after.{tier.name}"], atol=2e-3, rtol=0)


@pytest.mark.parametrize("parameterization", ["mu_elastic", "sp"])
@pytest.mark.parametrize("case", sorted(MU_TABLES))
def test_mu_table_matches_the_authors(case, parameterization):
    model, tables = MU_TABLES[case]
    with torch.device("meta"):
        module = Supernet(parse_spec(model | {"n_layers": 1} | (SP if parameterization == "sp" else {})))
    optim, ours = Optim(lr=0.002, weight_decay=0.01), {}
    for name, rule in mu.rules(module).items():
        parameter = module.get_parameter(name)
        ours[name] = {
            "shape": list(parameter.shape),
            "init": "trunc_normal" if rule.std else "ones" if rule.mean else "zeros",
            "init_std": close(rule.std) if rule.std else None,
            "trainable": parameter.requires_grad,
            "lr": close(rule.lr(optim)) if parameter.requires_grad else None,
            "weight_decay": close(rule.weight_decay(optim)) if parameter.requires_grad else None,
        }
    assert ours == tables[parameterization]["tensors"]


@pytest.mark.parametrize("name", PAPER)
def test_every_model_of_the_paper_is_a_preset(name):
    scales = {"scale1": "119m-285m", "scale2": "375m-906m", "scale3": "675m-1.69b"}
    scale, _, rest = name.partition("_")
    family, width, digits = rest.replace("fully_", "fully-").partition("_d")
    preset = f"{family}-{scales[scale]}{width.replace('_', '-')}{digits}" if rest else "standalone-proxy"
    spec = parse_spec(parse(Config, PRESETS[preset]).model)
    assert spec == parse_spec(PAPER[name]["model"])
    assert [tier_parameters(spec, tier) for tier in spec.tiers] == PAPER[name]["num_params"]
    if "standalone" not in name:
        with torch.device("meta"):
            assert sum(p.numel() for p in Supernet(spec).parameters()) == PAPER[name]["stored_params"]


def test_random_tensors_are_truncated_normals_of_their_own():
    first, second = (mu.initial_value(name, torch.Size([300, 300]), mu.TensorRule(std=0.01), 0) for name in ("a", "b"))
    assert 0.029 < first.abs().max() <= 0.03
    assert first.std() == pytest.approx(0.01 * 0.9866, rel=0.01)  # the variance is not corrected
    assert not torch.equal(first, second)
