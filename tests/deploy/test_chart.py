"""What the chart renders, with no cluster."""

import json

import pytest
import yaml
from torch.distributed.run import get_args_parser as torchrun_parser

from tests.deploy.chart import CHART, DEPLOY, EVERYTHING, ROOT, container, only, pod, render, template
from tierserve.cli.main import build_parser
from tierserve_train.cli import parser as trainer_parser


@pytest.fixture(scope="module")
def everything(run):
    return render(run, EVERYTHING)


@pytest.mark.parametrize("values", [{}, EVERYTHING], ids=["defaults", "everything"])
def test_lint(run, values, tmp_path):
    (tmp_path / "values.json").write_text(json.dumps(values))
    run("helm", "lint", "--strict", CHART, "--kube-version", "1.30.0", "--values", tmp_path / "values.json")


def test_the_defaults_need_no_operator(run):
    assert sorted(item["kind"] for item in render(run, {})) == ["Deployment", "PodDisruptionBudget", "Service"]


def test_the_plain_manifests_are_current(run, program, tmp_path):
    program("helm")
    run("sh", DEPLOY / "kubernetes" / "render", tmp_path)
    for name in ("cpu.yaml", "gpu.yaml"):
        fresh, kept = ((folder / name).read_text() for folder in (tmp_path, DEPLOY / "kubernetes"))
        assert list(yaml.safe_load_all(fresh)) == list(yaml.safe_load_all(kept)), "run deploy/kubernetes/render"


def test_the_image_has_the_version_of_the_package():
    version = yaml.safe_load((CHART / "Chart.yaml").read_text())["appVersion"]
    assert f'\nversion = "{version}"\n' in (ROOT / "pyproject.toml").read_text()


@pytest.mark.parametrize(("delay", "timeout"), [(1, 1), (20, 600)])
def test_the_drain_fits_the_grace_period(run, delay, timeout):
    deployment = only(render(run, {"drain": {"delaySeconds": delay, "timeoutSeconds": timeout}}), "Deployment")
    assert container(deployment)["lifecycle"]["preStop"]["sleep"]["seconds"] == delay
    assert f"--drain-timeout={timeout}" in container(deployment)["args"]
    assert pod(deployment)["terminationGracePeriodSeconds"] > delay + timeout


@pytest.mark.parametrize(("kind", "gpus"), [("Deployment", 1), ("Job", 8)])
def test_gpus_come_with_the_cuda_image(everything, kind, gpus):
    found = container(only(everything, kind))
    assert found["image"].endswith("-cuda")
    assert found["resources"]["limits"]["nvidia.com/gpu"] == gpus


def test_the_server_understands_its_arguments(everything):
    args = build_parser().parse_args(container(only(everything, "Deployment"))["args"])
    assert (args.models, args.host, args.device, args.drain_timeout) == (["/models/supernet"], "0.0.0.0", "cuda", 45)
    assert (args.max_queue, args.default_tpot_budget_ms, args.served_model_name) == (2_000_000, 12.5, "a: b")


@pytest.mark.parametrize(
    ("source", "models"),
    [("", []), ([], []), ("lab/net", ["lab/net"]), (["lab/small", "lab/large:int8"], ["lab/small", "lab/large:int8"])],
)
def test_the_source_is_one_model_or_a_ladder(run, source, models):
    deployment = only(render(run, {"model": {"source": source}}), "Deployment")
    assert build_parser().parse_args(container(deployment)["args"]).models == models


def test_the_server_takes_every_flag_that_the_schema_allows():
    flags = json.loads((CHART / "values.schema.json").read_text())["properties"]["flags"]["properties"]
    del flags["cors-origins"]  # the next test's
    for flag, schema in flags.items():
        for value in schema.get("enum", [1]):
            args = build_parser().parse_args(["serve", f"--{flag}={value}"])
            assert getattr(args, flag.replace("-", "_")) in (value, str(value))


@pytest.mark.parametrize("origins", ["https://a.example, http://b:3000", ["https://a.example", "http://b:3000"]])
def test_origins_are_text_or_a_list(run, origins):
    deployment = only(render(run, {"flags": {"cors-origins": origins}}), "Deployment")
    args = build_parser().parse_args(container(deployment)["args"])
    assert args.cors_origins == ("https://a.example", "http://b:3000")


def test_keys_come_from_secrets(everything):
    env = {item["name"]: item.get("valueFrom") for item in container(only(everything, "Deployment"))["env"]}
    assert env == {
        "TIERSERVE_API_KEY": {"secretKeyRef": {"name": "keys", "key": "api-key"}},
        "HF_TOKEN": {"secretKeyRef": {"name": "hub", "key": "token"}},
        "OTEL_SERVICE_NAME": None,
    }


def test_a_service_cannot_set_the_servers_options(everything):
    assert pod(only(everything, "Deployment"))["enableServiceLinks"] is False


def test_traffic_and_evictions_select_the_servers_alone(everything):
    server, trainer = (
        only(everything, kind)["spec"]["template"]["metadata"]["labels"] for kind in ("Deployment", "Job")
    )
    services = {item["metadata"]["name"]: item for item in everything if item["kind"] == "Service"}
    selectors = [
        only(everything, kind)["spec"]["selector"]["matchLabels"] for kind in ("InferencePool", "PodDisruptionBudget")
    ]
    for selector in [*selectors, services["tierserve"]["spec"]["selector"]]:
        assert selector.items() <= server.items()
        assert not selector.items() <= trainer.items()
    scraped = only(everything, "ServiceMonitor")["spec"]["selector"]["matchLabels"]
    assert [name for name, item in services.items() if scraped.items() <= item["metadata"]["labels"].items()] == [
        "tierserve"
    ]


def test_the_autoscaler_owns_the_replica_count(everything):
    assert "replicas" not in only(everything, "Deployment")["spec"]
    for trigger in only(everything, "ScaledObject")["spec"]["triggers"]:
        assert all(isinstance(value, str) for value in trigger["metadata"].values())  # all that KEDA's schema allows
        assert trigger["metadata"]["ignoreNullValues"] == "false"


def test_alerts_watch_their_own_release(run, tmp_path):
    rules = only(render(run, EVERYTHING, release="stories"), "PrometheusRule")["spec"]
    for rule in rules["groups"][0]["rules"]:
        assert rule["expr"].count("{") == rule["expr"].count('{namespace="serving",job="stories-tierserve"') > 0
    (tmp_path / "rules.yaml").write_text(yaml.safe_dump(rules))
    run("promtool", "check", "rules", tmp_path / "rules.yaml")


def test_the_dashboard_arrives_whole(everything):
    assert only(everything, "ConfigMap")["data"]["tierserve.json"] == (CHART / "monitoring/dashboard.json").read_text()


def test_trainers_meet_at_the_first_pod(everything):
    job = only(everything, "Job")
    _, *words = container(job)["command"] + container(job)["args"]
    launch = torchrun_parser().parse_args([word.replace("$(JOB_COMPLETION_INDEX)", "1") for word in words])
    assert launch.master_addr == f"{job['metadata']['name']}-0.{pod(job)['subdomain']}"
    assert (launch.nnodes, launch.nproc_per_node, launch.node_rank) == ("2", "8", 1)
    assert trainer_parser().parse_args(launch.training_script_args).steps == 1_000_000


def test_long_release_names_stay_short_and_apart(run):
    names = [{item["metadata"]["name"] for item in render(run, EVERYTHING, "r" * 52 + end)} for end in "ab"]
    assert not names[0] & names[1]
    assert all(len(f"{name}-999") <= 63 for name in names[0])


@pytest.mark.parametrize(
    ("values", "named"),
    [
        ({"replicaCount": 3}, "replicaCount"),
        ({"replicas": "two"}, "replicas"),
        ({"flags": {"dtype": "int2"}}, "dtype"),
        ({"flags": {"api-key": "in the clear"}}, "api-key"),
        ({"model": {"source": "/models/supernet"}}, "model.volume"),
        ({"model": {"source": ["lab/small", "/models/large"]}}, "model.volume"),
        ({"model": {"source": ["lab/net", "lab/net"]}}, "source"),
        ({"model": {"source": ["lab/net", ""]}}, "source"),
        ({"model": {"source": [f"lab/net-{size}" for size in range(6)]}}, "source"),
        ({"model": {"source": [], "volume": {"emptyDir": {}}}}, "model.source"),
        ({"model": {"volume": {"emptyDir": {}}}}, "model.source"),
        ({"autoscaling": {"enabled": True}}, "autoscaling.prometheus"),
        ({"autoscaling": {**EVERYTHING["autoscaling"], "minReplicas": 9}}, "autoscaling.maxReplicas"),
        ({"inferencePool": {"enabled": True}}, "endpointPicker.service"),
        ({"training": {"enabled": True}}, "training.volume"),
    ],
)
def test_bad_values_are_named(run, values, named):
    done = template(run, values, check=False)
    assert done.returncode
    assert named in done.stderr
