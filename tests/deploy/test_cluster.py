"""The chart and the plain manifests against a real API server. It has no nodes, so no pod ever runs."""

import json
import os
import subprocess
import time
from contextlib import ExitStack

import pytest

from benchmarks.harness import free_port, launch
from tests.deploy.chart import CHART, DEPLOY, EVERYTHING, container, only, pod, render

CUSTOM_KINDS = [
    ("keda.sh", "v1alpha1", "ScaledObject"),
    ("monitoring.coreos.com", "v1", "ServiceMonitor"),
    ("monitoring.coreos.com", "v1", "PrometheusRule"),
    ("inference.networking.k8s.io", "v1", "InferencePool"),
]


def definition(group, version, kind):
    """Stands in for an operator's own definition, and takes any fields."""
    schema = {"openAPIV3Schema": {"type": "object", "x-kubernetes-preserve-unknown-fields": True}}
    return {
        "apiVersion": "apiextensions.k8s.io/v1",
        "kind": "CustomResourceDefinition",
        "metadata": {"name": f"{kind.lower()}s.{group}", "annotations": {"api-approved.kubernetes.io": "unapproved"}},
        "spec": {
            "group": group,
            "scope": "Namespaced",
            "names": {"kind": kind, "plural": f"{kind.lower()}s"},
            "versions": [{"name": version, "served": True, "storage": True, "schema": schema}],
        },
    }


@pytest.fixture(scope="module")
def cluster(program, run, tmp_path_factory):
    """Runs kubectl or helm, in a namespace that enforces the restricted Pod Security Standard."""
    etcd, apiserver = program("etcd"), program("kube-apiserver")
    home = tmp_path_factory.mktemp("cluster")
    store, peers, port = free_port(), free_port(), free_port()
    (home / "tokens.csv").write_text("secret,admin,admin,system:masters\n")
    run("openssl", "ecparam", "-name", "prime256v1", "-genkey", "-noout", "-out", home / "key.pem")
    config = {
        "clusters": [
            {"name": "test", "cluster": {"server": f"https://127.0.0.1:{port}", "insecure-skip-tls-verify": True}}
        ],
        "users": [{"name": "admin", "user": {"token": "secret"}}],
        "contexts": [{"name": "test", "context": {"cluster": "test", "user": "admin", "namespace": "serving"}}],
        "current-context": "test",
    }
    (home / "config").write_text(json.dumps(config))
    # Nothing of the developer's own clusters may leak in.
    env = {"PATH": os.environ["PATH"], "HOME": str(home), "KUBECONFIG": str(home / "config")}

    def call(*command, **options):
        return run(*command, env=env, **options)

    etcd_flags = {
        "data-dir": home / "etcd",
        "unsafe-no-fsync": "true",
        "listen-client-urls": f"http://127.0.0.1:{store}",
        "advertise-client-urls": f"http://127.0.0.1:{store}",
        "listen-peer-urls": f"http://127.0.0.1:{peers}",
    }
    apiserver_flags = {
        "etcd-servers": f"http://127.0.0.1:{store}",
        "bind-address": "127.0.0.1",
        "advertise-address": "127.0.0.1",
        "secure-port": port,
        "cert-dir": home,
        "token-auth-file": home / "tokens.csv",
        "service-account-issuer": "https://127.0.0.1",
        "service-account-key-file": home / "key.pem",
        "service-account-signing-key-file": home / "key.pem",
        "service-cluster-ip-range": "10.0.0.0/24",
        "endpoint-reconciler-type": "none",
    }
    with ExitStack() as stack:
        stack.enter_context(launch([etcd, *as_flags(etcd_flags)], store, "/health"))
        log = stack.enter_context((home / "apiserver.log").open("w"))
        process = stack.enter_context(subprocess.Popen([apiserver, *as_flags(apiserver_flags)], stderr=log))
        stack.callback(process.kill)
        deadline = time.monotonic() + 120
        while call("kubectl", "get", "--raw", "/readyz", check=False).returncode:
            assert process.poll() is None and time.monotonic() < deadline, (home / "apiserver.log").read_text()[-4000:]
            time.sleep(0.3)
        labels = {f"pod-security.kubernetes.io/{mode}": "restricted" for mode in ("enforce", "warn")}
        items = [
            {"apiVersion": "v1", "kind": "Namespace", "metadata": {"name": "serving", "labels": labels}},
            {"apiVersion": "v1", "kind": "ServiceAccount", "metadata": {"name": "default"}},
            *(definition(*kind) for kind in CUSTOM_KINDS),
        ]
        call("kubectl", "create", "--filename", "-", input="".join(map(json.dumps, items)))
        call("kubectl", "wait", "--for", "condition=Established", "--all", "customresourcedefinitions")
        yield call


def as_flags(flags):
    return [f"--{name}={value}" for name, value in flags.items()]


def admit(cluster, spec):
    manifest = json.dumps({"apiVersion": "v1", "kind": "Pod", "metadata": {"name": "trial"}, "spec": spec})
    return cluster("kubectl", "create", "--dry-run=server", "--filename", "-", input=manifest, check=False)


def test_install_upgrade_roll_back_and_uninstall(cluster):
    def install(values):
        done = cluster("helm", "upgrade", "--install", "demo", CHART, "--values", "-", input=json.dumps(values))
        assert "PodSecurity" not in done.stderr
        return objects()

    def objects():
        kinds = ",".join(["deployment,service,pdb,job,configmap", *(kind.lower() for _, _, kind in CUSTOM_KINDS)])
        listing = cluster("kubectl", "get", kinds, "--selector", "app.kubernetes.io/instance=demo", "--output", "json")
        return [item for item in json.loads(listing.stdout)["items"] if "deletionTimestamp" not in item["metadata"]]

    first = only(install({}), "Deployment")
    assert container(first)["image"].endswith("-cpu")

    upgraded = install(EVERYTHING)
    assert {kind for _, _, kind in CUSTOM_KINDS} < {item["kind"] for item in upgraded}
    assert only(upgraded, "Deployment")["metadata"]["uid"] == first["metadata"]["uid"]

    # A Job's pod cannot be edited, so a new image must bring a new Job.
    retagged = install({**EVERYTHING, "image": {"tag": "next"}})
    assert [container(only(retagged, kind))["image"] for kind in ("Deployment", "Job")] == ["tierserve:next"] * 2

    cluster("helm", "rollback", "demo", "1")
    restored = objects()
    assert sorted(item["kind"] for item in restored) == ["Deployment", "PodDisruptionBudget", "Service"]
    assert container(only(restored, "Deployment")) == container(first)

    cluster("helm", "uninstall", "demo")
    assert objects() == []


@pytest.mark.parametrize("kind", ["Deployment", "Job"])
def test_pods_are_restricted(cluster, run, kind):
    spec = pod(only(render(run, EVERYTHING), kind))
    assert admit(cluster, spec).stderr == ""
    assert "violates PodSecurity" in admit(cluster, {**spec, "securityContext": {}}).stderr


@pytest.mark.parametrize("name", ["cpu.yaml", "gpu.yaml"])
def test_plain_manifests_apply(cluster, name):
    done = cluster("kubectl", "apply", "--validate=strict", "--filename", DEPLOY / "kubernetes" / name)
    assert (done.stderr, len(done.stdout.splitlines())) == ("", 3)


def test_the_chart_sets_no_unknown_field(cluster, run):
    manifests = "".join(map(json.dumps, render(run, EVERYTHING, release="strict")))
    done = cluster("kubectl", "create", "--dry-run=server", "--validate=strict", "--filename", "-", input=manifests)
    assert done.stderr == ""
