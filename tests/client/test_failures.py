"""Retries and broken streams, against a server on loopback that follows a script."""

import asyncio
import json
import threading
import time
from email.utils import formatdate
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest

from tierserve_client import (
    AsyncClient,
    Client,
    ConnectionFailed,
    InvalidRequest,
    Overloaded,
    ResponseError,
    TierserveError,
    TimedOut,
)

ROUTING = {"reason": "budget", "predicted_ms": 1, "elapsed_ms": 1, "budget_met": True, "segments": []}
USAGE = {"prompt_tokens": 1, "completion_tokens": 1, "prompt_tokens_details": {"cached_tokens": 0}}


def message(*choices):
    return {"id": "1", "model": "m", "tier": "low", "choices": [{"index": 0, **c} for c in choices], "usage": USAGE}


def events(*messages, end="data: [DONE]\n\n"):
    return 200, {}, "".join(f"data: {json.dumps(each, ensure_ascii=False)}\n\n" for each in messages) + end


def busy(headers, status=429):
    return status, headers, json.dumps({"error": {"message": "The queue is full.", "code": "queue_full"}})


LAST = {"text": "hi", "finish_reason": "stop", "routing": ROUTING}
ANSWER = (200, {}, json.dumps(message(LAST)))
HANG_UP, SILENCE = object(), object()


class Handler(BaseHTTPRequestHandler):
    def do_POST(self):
        self.server.bodies.append(json.loads(self.rfile.read(int(self.headers["Content-Length"]))))
        self.server.times.append(time.monotonic())
        reply = self.server.script.pop(0)
        if reply is SILENCE:
            self.rfile.read()  # until the client leaves
        elif reply is not HANG_UP:
            status, headers, text = reply
            self.send_response_only(status)
            for header in headers.items():
                self.send_header(*header)
            self.end_headers()
            self.wfile.write(text.encode())


@pytest.fixture
def server():
    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        server.bodies, server.times, server.url = [], [], f"http://127.0.0.1:{server.server_port}"
        threading.Thread(target=server.serve_forever, args=(0.01,)).start()
        yield server
        server.shutdown()


@pytest.fixture(params=["sync", "async"])
def complete(request, server):
    """Makes one call, whole or streamed, to a server that gives these replies in turn."""

    def synchronously(stream, timeout, options):
        with Client(server.url, timeout=timeout) as client:
            if not stream:
                return client.complete(**options)
            with client.stream(**options) as chunks:
                return chunks.result()

    async def asynchronously(stream, timeout, options):
        async with AsyncClient(server.url, timeout=timeout) as client:
            if not stream:
                return await client.complete(**options)
            async with client.stream(**options) as chunks:
                return await chunks.result()

    def call(*script, stream=False, timeout=60, **options):
        server.script = list(script)
        if request.param == "sync":
            return synchronously(stream, timeout, options)
        return asyncio.run(asynchronously(stream, timeout, options))

    return call


def test_retries_wait_as_told_and_spend_what_is_left(server, complete):
    budgets = {"latency_budget_ms": 60_000, "ttft_budget_ms": 50_000, "tpot_budget_ms": 20}
    script = [busy({"Retry-After": "0.15"}), busy({"Retry-After": "59", "retry-after-ms": "100"}, 503)]
    assert complete(*script, events(message(LAST)), stream=True, **budgets).text == "hi"
    first, second, third = server.bodies
    assert server.times[1] - server.times[0] >= 0.15 and server.times[2] - server.times[1] >= 0.1
    assert budgets.items() <= first.items()
    assert second["latency_budget_ms"] <= 59_850 and third["latency_budget_ms"] <= second["latency_budget_ms"] - 100
    assert third["ttft_budget_ms"] == pytest.approx(third["latency_budget_ms"] - 10_000)
    assert third["tpot_budget_ms"] == 20


@pytest.mark.parametrize(
    "failure", [HANG_UP, (502, {}, "<h1>Bad gateway</h1>"), busy({"Retry-After": "soon"}), busy({"Retry-After": "nan"})]
)
def test_a_passing_failure_is_retried(complete, failure):
    assert complete(failure, ANSWER).text == "hi"


@pytest.mark.parametrize(
    ("reply", "options", "error"),
    [
        (busy({"Retry-After": "1"}), {"latency_budget_ms": 900}, Overloaded),
        (busy({"Retry-After": "1"}), {"ttft_budget_ms": 900}, Overloaded),
        (busy({"Retry-After": formatdate(time.time() + 86_400, usegmt=True)}), {}, Overloaded),
        (busy({"x-should-retry": "false"}), {}, Overloaded),
        (busy({}, 400), {}, InvalidRequest),
        (busy({}, 500), {}, ResponseError),
        ((200, {}, "<h1>Another site</h1>"), {}, ResponseError),
        (SILENCE, {"timeout": 0.3}, TimedOut),
        (events(message({"text": "h"}), end=""), {"stream": True}, ConnectionFailed),
        (events(message({"text": "h"}), {"error": {"message": "Oops"}}), {"stream": True}, ResponseError),
        (events({"error": {"message": "Shed", "code": "shed"}}), {"stream": True}, Overloaded),
    ],
)
def test_what_a_retry_cannot_help_is_raised_at_once(complete, reply, options, error):
    with pytest.raises(error) as raised:
        complete(reply, ANSWER, **options)
    assert type(raised.value) is error


def test_retries_run_out(server, complete):
    with pytest.raises(Overloaded, match="queue is full") as raised:
        complete(*[busy({"Retry-After": "0"})] * 4)
    assert (len(server.bodies), raised.value.retry_after) == (3, 0)


def test_a_stream_cannot_be_read_after_its_block(server):
    server.script = [events(message(LAST))]
    with Client(server.url) as client, client.stream() as stream:
        pass
    with pytest.raises(TierserveError, match="inside its `with` block"):
        stream.result()


def test_only_a_line_feed_ends_an_event(complete):
    text = "a\u2028b\x85c\u2029\r\n"
    assert complete(events(message({"text": text}), message(LAST)), stream=True).text == text + "hi"


def test_scores_stay_aligned_when_a_stream_moves_down(complete):
    first, last = {"tier_logprobs": {"low": [-1], "max": [-2]}}, {**LAST, "tier_logprobs": {"low": [-3]}}
    answer = complete(events(message(first), message(last)), stream=True)
    assert answer.choices[0].tier_logprobs == {"low": [-1, -3], "max": [-2, None]}


def test_the_report_says_why_the_thinking_was_closed(complete):
    last = {**LAST, "routing": {**ROUTING, "thinking_cut": "deadline"}}
    assert complete(events(message(last)), stream=True).routing.thinking_cut == "deadline"
    assert complete(ANSWER).routing.thinking_cut is None
