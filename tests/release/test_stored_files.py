"""What release c414a4f stored opens whole."""

import json
import re
from dataclasses import asdict

import pytest
import torch
import yaml

from tests.deploy.chart import render
from tests.release.record import BULKY, STORED, behaviour
from tierserve import __version__
from tierserve.bench.store import load_runs
from tierserve.cli.main import main

pytestmark = pytest.mark.timeout(120)
MODELS = json.loads((STORED / "models.json").read_text())


def differences(old, new, path=""):
    """The places where `new` lacks or changes something in `old`. It may have more keys."""
    if isinstance(old, dict) and isinstance(new, dict):
        return [place for key in old for place in differences(old[key], new.get(key, ...), f"{path}.{key}")]
    if isinstance(old, list) and isinstance(new, list | tuple) and len(old) == len(new):
        return [place for index, each in enumerate(old) for place in differences(each, new[index], f"{path}.{index}")]
    return [] if old == new else [f"{path}: {old!r} is now {new!r}"]


@pytest.mark.parametrize("name", MODELS)
def test_a_model_has_the_same_tiers_tokens_and_logits(name, capsys):
    old, new = MODELS[name], behaviour(STORED / "models" / name)
    assert new["ids"] == old["ids"]
    torch.testing.assert_close(new["logits"], old["logits"], atol=1e-4, rtol=1e-4)
    assert main(["inspect", str(STORED / "models" / name), "--json"]) == 0
    assert differences(old["inspect"], json.loads(capsys.readouterr().out)) == []


def test_bench_results_load_whole_and_report_the_same_figures(tmp_path, capsys):
    old = json.loads((STORED / "bench.json").read_text())["runs"]
    assert differences(old, [asdict(run) for run in load_runs(STORED / "bench.json")]) == []
    outputs = ["--json", str(tmp_path / "again.json"), "--plot", str(tmp_path / "plot.svg")]
    assert main(["bench", "--from-json", str(STORED / "bench.json"), *outputs]) == 0
    assert set((STORED / "bench.txt").read_text().split()) <= set(capsys.readouterr().out.split())
    assert differences(old, json.loads((tmp_path / "again.json").read_text())["runs"]) == []


@pytest.mark.parametrize("name", ["default", "gpu", "everything"])
def test_helm_values_make_the_same_objects(run, name):
    def by_name(objects):
        # The default image follows the version, and the training Job is named by a hash that covers its image.
        text = json.dumps(objects).replace(":0.1.0-", f":{__version__}-")
        objects = json.loads(re.sub(r"-train-[0-9a-f]{6}\b", "-train-HASH", text))
        return {f"{each['kind']}/{each['metadata']['name']}": each for each in objects if each["kind"] not in BULKY}

    old = json.loads((STORED / f"helm/{name}.objects.json").read_text())
    new = render(run, yaml.safe_load((STORED / f"helm/{name}.values.yaml").read_text()))
    assert differences(by_name(old), by_name(new)) == []
