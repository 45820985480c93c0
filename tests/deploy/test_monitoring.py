"""A real Prometheus, configured as in the Compose file, scrapes a real server."""

import json
import math
import re
import shutil
from pathlib import Path

import httpx
import pytest
import yaml

from benchmarks.harness import free_port, launch
from tests.deploy.chart import CHART, DEPLOY, EVERYTHING, ROOT, only, render
from tests.serving import serving, wait_for

ALERTS = CHART / "monitoring" / "alerts.yaml"
ALERT_TESTS = Path(__file__).with_name("alerts.test.yaml")
RULES = yaml.safe_load(ALERTS.read_text())["groups"][0]["rules"]
PANELS = json.loads((CHART / "monitoring" / "dashboard.json").read_text())["panels"]
COMPOSE = DEPLOY / "compose"


@pytest.fixture(scope="module")
def server():
    with serving() as running:
        yield running


@pytest.fixture(scope="module")
def query(program, server, tmp_path_factory):
    """Gives the values that a PromQL expression has, after some traffic."""
    home, port = tmp_path_factory.mktemp("prometheus"), free_port()
    config = yaml.safe_load((COMPOSE / "prometheus.yaml").read_text())
    config["global"]["scrape_interval"] = "500ms"
    target = {"targets": [server.url.removeprefix("http://")], "labels": {"namespace": "serving"}}
    config["scrape_configs"][0]["static_configs"] = [target]
    (home / "prometheus.yaml").write_text(yaml.safe_dump(config))
    shutil.copy(ALERTS, home)
    flags = [f"--config.file={home}/prometheus.yaml", f"--storage.tsdb.path={home}/data"]
    with (
        launch([program("prometheus"), *flags, f"--web.listen-address=127.0.0.1:{port}"], port, "/-/ready") as running,
        httpx.Client(base_url=running.url, trust_env=False, timeout=60) as http,
    ):

        def query(expression):
            answer = http.get("/api/v1/query", params={"query": expression}).json()
            assert answer["status"] == "success", answer
            return [float(series["value"][1]) for series in answer["data"]["result"]]

        wait_for(lambda: query("up == 1"))
        for terms in ({"tier": "low"}, {"tier": "max"}, {"latency_budget_ms": 60_000}, {"latency_budget_ms": 0.001}):
            body = {"prompt": [5, 6, 7], "max_tokens": 8, "ignore_eos": True, **terms}
            server.http.post("/v1/completions", json=body).raise_for_status()
        wait_for(lambda: query("sum(tierserve_requests_total) == 4"))
        yield query


def expressions(panel):
    """With the variables filled in, as Grafana would."""
    variables = {"__rate_interval": "10m", "__range": "30m", "namespace": ".*", "job": ".*"}
    return [re.sub(r"\$(\w+)", lambda match: variables[match[1]], target["expr"]) for target in panel["targets"]]


def test_promtool_accepts_the_metrics(run, server):
    run("promtool", "check", "metrics", input=server.http.get("/metrics").text)


def test_alerts_fire_when_they_should(run):
    run("promtool", "test", "rules", ALERT_TESTS)


@pytest.mark.parametrize("rule", RULES, ids=lambda rule: rule["alert"])
def test_an_alert_is_tested_documented_and_quiet_on_real_series(query, rule):
    cases = (case for test in yaml.safe_load(ALERT_TESTS.read_text())["tests"] for case in test["alert_rule_test"])
    assert {"exp_alerts" in case for case in cases if case["alertname"] == rule["alert"]} == {True, False}
    assert f"`{rule['alert']}`" in (ROOT / "docs" / "deployment.md").read_text()
    assert all(query(selector) for selector in re.findall(r"\w+\{.*?\}", rule["expr"]))
    assert query(f'ALERTS{{alertname="{rule["alert"]}",alertstate="firing"}}') == []


@pytest.mark.parametrize("panel", PANELS, ids=lambda panel: panel["title"])
def test_a_panel_has_data(query, panel):
    for expression in expressions(panel):
        assert any(map(math.isfinite, query(expression))), expression


def test_the_dashboard_counts_what_happened(query):
    [[kept]] = (expressions(panel) for panel in PANELS if panel["title"] == "Budgets kept")
    assert query(kept) == [pytest.approx(0.5)]


def test_each_scaling_query_gives_one_number(query, run):
    triggers = only(render(run, EVERYTHING), "ScaledObject")["spec"]["triggers"]
    assert [len(query(trigger["metadata"]["query"])) for trigger in triggers] == [1, 1, 1]


def test_compose_mounts_files_that_exist_and_listens_on_loopback():
    services = yaml.safe_load((COMPOSE / "compose.yaml").read_text())["services"].values()
    sources = [volume.split(":")[0] for service in services for volume in service["volumes"]]
    assert [source for source in sources if "/" in source and not (COMPOSE / source).is_file()] == []
    assert all(port.startswith("127.0.0.1:") for service in services for port in service["ports"])
