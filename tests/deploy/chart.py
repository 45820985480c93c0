"""The chart, and values that turn on all of it."""

import json
from pathlib import Path

import yaml

ROOT = Path(__file__).parents[2]
DEPLOY = ROOT / "deploy"
CHART = DEPLOY / "helm" / "tierserve"

EVERYTHING = {
    "image": {"repository": "images.example/tierserve", "pullSecrets": ["images"]},
    "model": {
        "source": "/models/supernet",
        "volume": {"persistentVolumeClaim": {"claimName": "models"}},
        "cache": {"persistentVolumeClaim": {"claimName": "cache"}},
        "hubToken": {"secret": "hub"},
    },
    "apiKey": {"secret": "keys"},
    "flags": {"dtype": "bfloat16", "max-queue": 2_000_000, "default-tpot-budget-ms": 12.5, "served-model-name": "a: b"},
    "env": [{"name": "OTEL_SERVICE_NAME", "value": "stories"}],
    "gpu": {"enabled": True},
    "podLabels": {"team": "stories"},
    "podAnnotations": {"note": "yes"},
    "nodeSelector": {"pool": "gpu"},
    "tolerations": [{"key": "nvidia.com/gpu", "operator": "Exists"}],
    "serviceMonitor": {"enabled": True, "labels": {"release": "prometheus"}},
    "alerts": {"enabled": True, "labels": {"release": "prometheus"}},
    "dashboard": {"enabled": True},
    "autoscaling": {"enabled": True, "prometheus": "http://prometheus.monitoring:9090"},
    "inferencePool": {"enabled": True, "endpointPicker": {"service": "picker"}},
    "training": {
        "enabled": True,
        "args": ["--data", "/data/corpus.jsonl", "--out", "/data/run", "--steps", 1_000_000],
        "volume": {"persistentVolumeClaim": {"claimName": "runs"}},
        "nodes": 2,
        "gpusPerNode": 8,
    },
}


def template(run, values, release="tierserve", **options):
    arguments = ["--namespace", "serving", "--kube-version", "1.30.0", "--values", "-"]
    return run("helm", "template", release, CHART, *arguments, input=json.dumps(values), **options)


def render(run, values, release="tierserve"):
    return [item for item in yaml.safe_load_all(template(run, values, release).stdout) if item]


def only(objects, kind):
    [found] = (item for item in objects if item["kind"] == kind)
    return found


def pod(workload):
    return workload["spec"]["template"]["spec"]


def container(workload):
    [found] = pod(workload)["containers"]
    return found
