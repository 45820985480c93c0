"""Writes `stored/` with the code of release c414a4f. README.md has the command."""

import json
import runpy
import shutil
import subprocess
import sys
from dataclasses import replace
from pathlib import Path

import torch
import yaml

import tierserve
from tests.backends.contract import build
from tests.deploy.chart import CHART, EVERYTHING
from tests.serving import serving
from tierserve.backends.torch_backend import TorchBackend
from tierserve.model.config import parse_spec
from tierserve.model.source import open_model
from tierserve.model.synthetic import random_model

RELEASE, STORED = Path(tierserve.__file__).parents[2], Path(__file__).resolve().parent / "stored"
TINY = {"vocab_size": 272, "n_layers": 1, "seq_len": 64, "base_width": 8, "head_dim": 4, "ffn_hidden": 8}
SUPERNET = TINY | {"supported": [1, 2]}
BULKY = ("ConfigMap", "PrometheusRule")
SPECS = {
    "shell": SUPERNET,
    "stairformer": SUPERNET | {"trunk_norm": "cumulative", "readout": "shared", "separate_terminal_norms": False},
    "matformer": SUPERNET | {"type": "dense", "mode": "ffn"},
    "fully_elastic": SUPERNET | {"type": "dense"},
    "llama": TINY | {"type": "llama", "n_heads": 2, "n_kv_heads": 1, "tie_embeddings": True},
}


def command(*arguments):
    done = subprocess.run([sys.executable, "-m", "tierserve", *map(str, arguments)], stdout=subprocess.PIPE, check=True)
    return done.stdout.decode()


def behaviour(folder):
    """What a model's files make of a text: its ids, its special ids, and some logits at each tier."""
    model = open_model(str(folder))
    driver, vocabulary = build(TorchBackend, model), model.vocabulary
    ids = vocabulary.tokenizer.encode("a cat, a dog").ids
    logits = [driver.step([(tier.name, tier.index, 0, ids)])[tier.name][-1, :16].tolist() for tier in model.spec.tiers]
    return {"ids": [ids, vocabulary.start_id, list(vocabulary.eos_ids)], "logits": logits}


def record_models():
    from tierserve.model.export import write_model  # where the release has it

    torch.manual_seed(0)
    models = STORED / "models"
    for name, config in SPECS.items():
        model = random_model(parse_spec(config))
        # Gains of one would hide a gain that is read from the wrong place.
        weights = {key: each if each.dim() > 1 else 0.5 + torch.rand(each.shape) for key, each in model.weights.items()}
        write_model(replace(model, weights=weights), models / name)
    command("extract", models / "shell", "--tier", "low", "--dtype", "bfloat16", "--out", models / "extracted")
    seen = {}
    for folder in sorted(models.iterdir()):
        seen[folder.name] = {"inspect": json.loads(command("inspect", folder, "--json")), **behaviour(folder)}
    (STORED / "models.json").write_text(json.dumps(seen) + "\n")


def record_server():
    surface = runpy.run_path(str(STORED.parent / "surface.py"))
    with serving(None, "--backend", "torch", "--no-calibrate") as server:
        parts = {"python": surface["python"](), "commands": surface["commands"](), "http": surface["http"](server.http)}
        for name, lines in parts.items():
            (STORED / f"{name}.txt").write_text("".join(f"{line}\n" for line in sorted(set(lines))))
        load = "--rate 20 --requests 3 --prompt-tokens 8 --output-tokens 4 --tier auto low --budget-ms 500"
        table = command("bench", "--url", server.url, *load.split(), "--json", "bench.json")
    shutil.move("bench.json", STORED)
    (STORED / "bench.txt").write_text(table)


def record_chart():
    """`helm get values --all` gives the defaults too, and `--reuse-values` passes them on to a new chart."""
    (helm := STORED / "helm").mkdir()
    shutil.copy(CHART / "values.yaml", helm / "default.values.yaml")
    shutil.copy(CHART.parent / "gpu.values.yaml", helm)
    (helm / "everything.values.yaml").write_text(yaml.safe_dump(EVERYTHING))
    for values in sorted(helm.glob("*.values.yaml")):
        options = ["--namespace", "serving", "--kube-version", "1.30.0", "--values", values]
        rendered = subprocess.check_output(["helm", "template", "tierserve", CHART, *options])
        # The dashboard and the alerts come from the chart's own files, and not from values.
        objects = [each for each in yaml.safe_load_all(rendered) if each and each["kind"] not in BULKY]
        values.with_name(values.name.replace("values.yaml", "objects.json")).write_text(json.dumps(objects) + "\n")


if __name__ == "__main__":
    assert not (RELEASE / "tests/release").exists(), "This is today's code: put the release's on PYTHONPATH."
    shutil.rmtree(STORED, ignore_errors=True)
    STORED.mkdir()
    record_models()
    record_server()
    record_chart()
