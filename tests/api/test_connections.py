"""Clients that are slow, silent or endless, pipelining, and the corners of HTTP."""

import gzip
import json
import socket
import time
from contextlib import ExitStack, suppress
from http.client import HTTPResponse

import psutil
import pytest

from tests.api.calls import CHAT, COMPLETIONS, HELLO, MESSAGES, RESPONSES, error, events, paused, scripted_server
from tests.serving import wait_for
from tierserve.api.http.limits import MAX_HEAD_BYTES, MAX_HEADERS, MAX_PIPELINED_BYTES, Timeouts

pytestmark = pytest.mark.timeout(180)

TIMEOUT, KEEP_ALIVE = 1, 8
HEALTH = b"GET /health HTTP/1.1\r\nhost: test\r\n\r\n"
CHUNKED = b"POST /tokenize HTTP/1.1\r\nhost: test\r\ntransfer-encoding: chunked\r\n\r\n"
CHUNK = b'e\r\n{"prompt":"a"}\r\n'
BODY_ROUTES = [COMPLETIONS, CHAT, RESPONSES, MESSAGES, f"{MESSAGES}/count_tokens", "/tokenize", "/detokenize"]


@pytest.fixture(scope="module")
def impatient():
    flags = ["--header-timeout", TIMEOUT, "--body-timeout", TIMEOUT, "--keep-alive-timeout", KEEP_ALIVE]
    with scripted_server(*flags, "--engine-timeout", 600) as server:
        yield server


@pytest.fixture
def connect():
    with ExitStack() as stack:

        def connect(server, data=b""):
            connection = stack.enter_context(socket.create_connection(("127.0.0.1", server.http.base_url.port), 60))
            connection.sendall(data)
            return connection

        yield connect


def post(route=COMPLETIONS, version="1.1", headers="", **body):
    content = json.dumps(body)
    head = f"POST {route} HTTP/{version}\r\nhost: test\r\n{headers}content-length: {len(content)}\r\n\r\n"
    return (head + content).encode()


def reply(connection):
    response = HTTPResponse(connection)
    response.begin()
    return response.status, response.read()


def until_closed(connection):
    data = b""
    with suppress(ConnectionResetError):
        while more := connection.recv(1 << 20):
            data += more
    return data


def is_held(server, connection):
    """Whether the server still has its end open."""
    sockets = psutil.Process(server.process.pid).net_connections("tcp")
    return any(each.raddr == connection.getsockname() for each in sockets)


def test_the_default_timeouts_free_a_silent_connection_and_outlast_a_proxys_idle_one():
    assert Timeouts().header < 60 < 90 < Timeouts().keep_alive


def test_a_client_that_stalls_is_cut_off_but_a_kept_connection_lasts(impatient, connect):
    stalls = {
        b"": b"",
        b"\r\n": b"",
        b"GET /hea": b"HTTP/1.1 408",
        HEALTH[:-2]: b"HTTP/1.1 408",
        HEALTH + HEALTH[:-2]: b"HTTP/1.1 200",
        post()[:-1]: b"HTTP/1.1 408",
        post("/nowhere")[:-1]: b"HTTP/1.1 404",
        CHUNKED + CHUNK: b"HTTP/1.1 408",
        CHUNKED + CHUNK + b"0\r\ntrailer: ": b"HTTP/1.1 408",
    }
    with impatient.capped(megabytes=20, cpu_seconds=2):
        kept, padded = connect(impatient, HEALTH), connect(impatient, HEALTH)
        assert reply(kept)[0] == reply(padded)[0] == 200
        padded.sendall(b"\r\n")  # as some clients send after a request
        stalled = [(connect(impatient, sent), answer) for sent, answer in stalls.items()]
        for connection, answer in stalled:
            assert until_closed(connection)[:12] == answer
        time.sleep(TIMEOUT)
        kept.sendall(HEALTH)
        assert reply(kept)[0] == 200
        assert until_closed(padded) == until_closed(kept) == b""


@pytest.mark.parametrize(
    "start",
    [b"GET /", post(padding="x" * 9999)[:-9999], post("/nowhere", padding="x" * 9999)[:-9999]],
    ids=["head", "body", "body after its answer"],
)
def test_a_trickle_buys_no_time(impatient, connect, start):
    connection = connect(impatient, start)
    with pytest.raises(ConnectionError):
        for _ in range(1000):
            connection.sendall(b"x")
            time.sleep(0.02)


def test_the_time_that_the_server_takes_is_not_the_clients(impatient, connect):
    with paused(impatient.engine):
        connection = connect(impatient, post(max_tokens=1) + HEALTH[:-2])
        time.sleep(2.5 * TIMEOUT)
        connection.sendall(b"connection: close\r\n\r\n")
    assert until_closed(connection).count(b"HTTP/1.1 200") == 2


@pytest.mark.parametrize(
    "sent",
    [
        post(prompt="a", n=128, max_tokens=250, stream=True, return_token_ids=True),
        b"GET /playground/swagger-ui-bundle.js HTTP/1.1\r\nhost: test\r\n\r\n" * 1000,
    ],
    ids=["a stream", "a gigabyte of pages"],
)
def test_a_client_that_never_reads_is_cut_off(impatient, connect, sent):
    with impatient.capped(megabytes=50, cpu_seconds=5):
        connection = connect(impatient, sent)
        connection.recv(1, socket.MSG_PEEK)
        wait_for(lambda: not is_held(impatient, connection))
    assert b"[DONE]" not in until_closed(connection)


@pytest.mark.parametrize(
    ("start", "filler"),
    [
        (b"GET /", b"x"),
        (b"GET /health HTTP/1.1\r\nlong: ", b"x"),
        (b"GET /health HTTP/1.1\r\n", b"a:b\r\n"),
        (b"", b"\r\n"),
        (CHUNKED + CHUNK + b"0\r\n", b"a:b\r\n"),
        (CHUNKED + CHUNK + b"0\r\n", b"a:" + b"x" * 9999 + b"\r\n"),
        (CHUNKED + CHUNK + b"0\r\nlong: ", b"x"),
        (CHUNKED + b"1;extension=", b"x"),
        (CHUNKED.replace(b"/tokenize", b"/nowhere") + b"0\r\nlong: ", b"x"),
    ],
    ids=lambda value: repr(value[-16:]),
)
def test_endless_headers_and_trailers_are_cut_off(scripted, connect, start, filler):
    megabyte = filler * (2**20 // len(filler))
    with scripted.capped(megabytes=20, cpu_seconds=1), pytest.raises(ConnectionError):
        connection = connect(scripted, start)
        for _ in range(64):
            connection.sendall(megabyte)


@pytest.mark.parametrize(("start", "named"), [(HEALTH[:-2], b"headers"), (CHUNKED + CHUNK + b"0\r\n", b"trailers")])
def test_the_limit_on_heads_is_named(scripted, connect, start, named):
    for fields in (b"long: " + b"x" * (MAX_HEAD_BYTES + 8192), b"a:b\r\n" * (MAX_HEADERS + 2)):
        status, message = reply(connect(scripted, start + fields))
        assert status == 400
        assert named in message


def test_trailers_are_allowed_and_are_not_headers(scripted, connect):
    request = CHUNKED.replace(b"/tokenize", COMPLETIONS.encode()) + CHUNK + b"0\r\nx-tierserve-tier: low\r\n\r\n"
    assert json.loads(reply(connect(scripted, request))[1])["tier"] == "max"


def test_pipelined_requests_are_answered_in_order(scripted, connect):
    upgrade = "connection: upgrade\r\nupgrade: h2c\r\n"
    requests = [
        post(prompt=f"<{index:03}>", max_tokens=5, headers=upgrade * (index % 3 == 1), user="x" * (index % 50 * 100))
        for index in range(200)
    ]
    connection = connect(scripted, b"".join(requests) + post(headers="connection: close\r\n", max_tokens=0))
    texts = [part[:5] for part in until_closed(connection).split(b'"text":"')[1:-1]]
    assert texts == [b"<%03d>" % index for index in range(200)]


@pytest.mark.parametrize("streamed", [False, True])
@pytest.mark.parametrize(
    "behind",
    [post(), post()[:-1], post(user="x" * 300_000), post(user="x" * 7_000_000), HEALTH * 100_000, b"nonsense"],
    ids=["one", "half of one", "a large one", "a huge one", "a flood", "nonsense"],
)
def test_a_disconnect_stops_the_work_whatever_is_pipelined_behind_it(scripted, connect, streamed, behind):
    ended, aborted = scripted.metric("requests_total"), scripted.metric("requests_total", outcome="aborted")
    with scripted.capped(megabytes=30, cpu_seconds=2), paused(scripted.engine):
        connection = connect(scripted, post(max_tokens=200, stream=streamed) + behind)
        scripted.http.get("/health")
        connection.close()
        wait_for(lambda: scripted.metric("requests_total", outcome="aborted") == aborted + 1)
    assert scripted.http.post(COMPLETIONS, json={"max_tokens": 1}).is_success
    assert scripted.metric("requests_total") == ended + 2


@pytest.mark.parametrize("behind", [b"nonsense", HEALTH * (MAX_PIPELINED_BYTES // 2)], ids=["nonsense", "a flood"])
def test_an_answer_is_whole_whatever_is_refused_behind_it(scripted, connect, behind):
    with paused(scripted.engine):
        connection = connect(scripted, post(prompt="a", max_tokens=50, stream=True) + behind)
    status, body = reply(connection)
    assert (status, len(events(body.decode()))) == (200, 50)
    assert until_closed(connection) == b""


@pytest.mark.parametrize("route", [COMPLETIONS, CHAT, RESPONSES, MESSAGES])
@pytest.mark.parametrize("streamed", [False, True])
def test_http_1_0_gets_no_chunks_and_no_100_continue(scripted, connect, route, streamed):
    body = {"messages": HELLO, "input": "Hello", "max_tokens": 3, "max_output_tokens": 3, "stream": streamed}
    connection = connect(scripted, post(route, "1.0", "expect: 100-continue\r\nconnection: keep-alive\r\n", **body))
    head, content = until_closed(connection).split(b"\r\n\r\n")
    assert head.startswith(b"HTTP/1.1 200")
    assert b"transfer-encoding" not in head
    if streamed:
        assert all(line.startswith((b"data: ", b"event: ")) for line in content.splitlines() if line)
        assert any(end in content[-2000:] for end in (b"[DONE]", b"message_stop", b"response.incomplete"))
    else:
        assert b"content-length: %d" % len(content) in head
    assert "Traceback" not in scripted.log()


@pytest.mark.parametrize("route", BODY_ROUTES)
def test_a_compressed_body_is_refused_by_name(scripted, route):
    response = scripted.http.post(route, content=gzip.compress(b"{}"), headers={"content-encoding": "gzip"})
    assert "uncompressed" in error(response, 415)["message"]
    assert response.headers["accept-encoding"] == "identity"


def test_other_codings(scripted, connect):
    assert scripted.http.post(COMPLETIONS, json={}, headers={"content-encoding": "Identity"}).is_success
    status, body = reply(connect(scripted, CHUNKED.replace(b"chunked", b"gzip, chunked") + CHUNK + b"0\r\n\r\n"))
    assert (status, json.loads(body)["error"]["code"]) == (400, "unsupported_encoding")


def test_head_is_get_without_the_body(scripted, connect):
    paths = scripted.http.get("/openapi.json").json()["paths"]
    pages = ["/", "/docs", "/openapi.json", "/playground/main.js", "/nowhere"]
    for path in [*pages, *(path.replace("{name}", "shell") for path in paths)]:
        got = scripted.http.get(path)
        request = f"HEAD {path} HTTP/1.1\r\nhost: test\r\nconnection: close\r\n\r\n"
        head, body = until_closed(connect(scripted, request.encode())).decode().split("\r\n\r\n")
        assert (head.split()[1], body) == (str(got.status_code), "")
        assert f"content-type: {got.headers['content-type']}" in head
        assert path == "/metrics" or f"content-length: {len(got.content)}" in head
    assert scripted.http.post("/metrics").headers["allow"] == "GET, HEAD"
