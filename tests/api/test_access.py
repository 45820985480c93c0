"""Keys, logs, traces and the static pages."""

import json
import threading
from http.server import BaseHTTPRequestHandler, HTTPServer
from queue import Queue

import pytest
from opentelemetry.proto.collector.trace.v1.trace_service_pb2 import ExportTraceServiceRequest

from tests.api.calls import CHAT, COMPLETIONS, complete, error, scripted_server
from tests.serving import wait_for

OPEN = {"/health", "/ready", "/metrics"}


def bearer(key):
    return {"authorization": f"Bearer {key}"}


@pytest.fixture(scope="module")
def spans():
    """A collector on loopback: its address, and a queue of the spans that it is sent."""
    received = Queue()

    class Collector(BaseHTTPRequestHandler):
        def do_POST(self):
            export = ExportTraceServiceRequest.FromString(self.rfile.read(int(self.headers["content-length"])))
            for span in export.resource_spans[0].scope_spans[0].spans:
                received.put(span)
            self.send_response(200)
            self.end_headers()

    with HTTPServer(("127.0.0.1", 0), Collector) as collector:
        threading.Thread(target=collector.serve_forever, daemon=True).start()
        yield f"http://127.0.0.1:{collector.server_port}/v1/traces", received
        collector.shutdown()


@pytest.fixture(scope="module")
def guarded(spans):
    environment = {"TIERSERVE_API_KEY": "old-secret, new-secret\n", "OTEL_BSP_SCHEDULE_DELAY": "20"}
    flags = ["--log-format", "json", "--log-level", "debug", "--otlp-traces-endpoint", spans[0]]
    with scripted_server(*flags, env=environment) as server:
        yield server


def test_every_route_needs_the_key_but_the_probes_and_pages(guarded):
    for path, methods in guarded.http.get("/openapi.json").json()["paths"].items():
        for method in methods:
            assert guarded.http.request(method, path).status_code == (200 if path in OPEN else 401)
            assert guarded.http.request(method, path, headers=bearer("new-secret")).status_code != 401
    for path in ("/", "/docs", "/playground/index.html"):
        assert guarded.http.get(path).status_code == 200
    for path in ("/unknown", "/health/", "/metrics/x"):
        assert guarded.http.get(path).status_code == 401


def test_only_a_whole_key_will_do(guarded):
    for value in (b"Bearer old", b"Bearer old-secret2", b"Bearer", b"Basic old-secret", b"old-secret", b"Bearer \xe9"):
        response = guarded.http.get("/v1/models", headers={"authorization": value})
        assert error(response, 401)["code"] == "invalid_api_key"
    assert guarded.http.get("/v1/models", headers={"authorization": "bearer old-secret"}).is_success


def test_the_log_is_json_with_ids_and_without_prompts_or_keys(guarded):
    headers = bearer("old-secret")
    guarded.http.post(COMPLETIONS, json={"prompt": "secret", "tier": "secret"}, headers=headers)
    guarded.http.post(CHAT, json={"messages": "secret"}, headers=headers)
    guarded.http.get("/secret?key=secret", headers=bearer("wrong-secret"))
    odd = guarded.http.get("/health", headers={"x-request-id": 'a "quoted" id'})
    assert odd.headers["x-request-id"].isalnum()
    complete(guarded, prompt="secret", tier="low", headers=headers | {"x-request-id": "find-me"})

    log = wait_for(lambda: "find-me" in guarded.log() and guarded.log())
    assert "secret" not in log
    [line] = [line for line in map(json.loads, log.splitlines()) if line.get("request_id") == "find-me"]
    assert line.items() >= {"tier": "low", "outcome": "completed", "prompt_tokens": 6}.items()


def test_a_trace_joins_the_callers_and_has_the_tier_and_the_times(guarded, spans):
    trace = "4bf92f3577b34da6a3ce929d0e0e4736"
    headers = bearer("old-secret") | {"traceparent": f"00-{trace}-00f067aa0ba902b7-01"}
    complete(guarded, prompt="secret", tier="high", headers=headers)
    while (span := spans[1].get(timeout=60)).trace_id.hex() != trace:
        pass
    values = {attribute.key: attribute.value for attribute in span.attributes}
    assert values["tierserve.tier"].string_value == "high"
    times = [values[f"tierserve.{phase}_seconds"].double_value for phase in ("queue", "prefill", "decode")]
    assert min(times) > 0
    assert sum(times) == pytest.approx((span.end_time_unix_nano - span.start_time_unix_nano) / 1e9, abs=1e-6)
    assert "secret" not in str(span)


def test_the_playground_has_a_strict_policy_and_serves_only_its_own_files(scripted):
    page = scripted.http.get("/")
    assert page.headers["content-type"].startswith("text/html")
    assert "default-src 'self'" in page.headers["content-security-policy"]
    assert "unsafe" not in page.headers["content-security-policy"]
    for name in ("missing.js", "..%2Fapp.py", "%00"):
        error(scripted.http.get(f"/playground/{name}"), 404)
