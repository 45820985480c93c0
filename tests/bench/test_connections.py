"""The load generator's HTTP, against a server that replies with given bytes."""

import asyncio
import ssl
import subprocess
import sys
from contextlib import suppress
from shutil import which

import pytest
import uvloop

from tierserve.bench.client import Target
from tierserve.bench.load import saturate
from tierserve.bench.workload import Call
from tierserve.errors import TierserveError

pytestmark = pytest.mark.timeout(60)
TOKEN = b'data: {"choices":[{"text":"a","finish_reason":null}]}\n\n'
EVENTS = TOKEN * 2 + b"data: [DONE]\n\n"
STREAM = b"HTTP/1.1 200 OK\r\nContent-Type: text/event-stream; charset=utf-8\r\n"
SIZED = STREAM + b"Content-Length: %d\r\n\r\n%b" % (len(EVENTS), EVENTS)
CHUNKS = b"".join(b"%x\r\n%b\r\n" % (len(part), part) for part in (EVENTS[:20], EVENTS[20:], b""))
CHUNKED = STREAM + b"Transfer-Encoding: chunked\r\n\r\n" + CHUNKS


def exchange(reply, calls=None, *, hang_up=False, url="http://127.0.0.1:{}", tls=None, run=uvloop.run, **target):
    """Gives the results, and each connection's request heads. The reply is sent a few bytes at a time."""
    heads = []

    async def serve(reader, writer):
        heads.append(own := [])
        with suppress(asyncio.IncompleteReadError, ConnectionError, RuntimeError):
            while not (hang_up and own):
                own.append(head := (await reader.readuntil(b"\r\n\r\n")).decode())
                await reader.readexactly(int(head.split("Content-Length: ")[1]))
                for first in range(0, len(reply), 7):
                    writer.write(reply[first : first + 7])
                    await asyncio.sleep(0)
        writer.close()

    async def main():
        async with await asyncio.start_server(serve, "127.0.0.1", 0, ssl=tls) as server:
            address = url.format(server.sockets[0].getsockname()[1])
            return await saturate(Target(address, **target), calls or [Call(0, 1, 2)] * 2, 1)

    return run(main()), heads


@pytest.mark.parametrize("run", [asyncio.run, uvloop.run], ids=["asyncio", "uvloop"])
@pytest.mark.parametrize(
    ("reply", "connections"),
    [
        pytest.param(SIZED, 1, id="sized"),
        pytest.param(CHUNKED, 1, id="chunked"),
        pytest.param(b"HTTP/1.1 103 Early Hints\r\n\r\n" + CHUNKED, 1, id="after an interim reply"),
        pytest.param(SIZED.replace(b"OK", b"OK\r\nConnection: close"), 2, id="not kept"),
        pytest.param(STREAM + b"\r\n" + EVENTS, 2, id="up to the close"),
    ],
)
def test_every_framing_is_read_and_connections_are_kept_where_they_may_be(reply, connections, run):
    results, heads = exchange(reply, hang_up=connections == 2, run=run)
    assert [(result.status, result.tokens) for result in results] == [("ok", 2)] * 2
    assert len(heads) == connections


@pytest.mark.parametrize(
    ("reply", "error"),
    [
        (b"", "closed the connection"),
        (SIZED[:-1], "closed the connection"),
        (CHUNKED[:-5], "closed the connection"),
        (b"SSH-2.0-OpenSSH\r\n", "not HTTP"),
        (STREAM + b"\r\ndata: <html>\n\n", "not an OpenAI completion"),
        (b"HTTP/1.0 308 Moved\r\nLocation: /new/v1/completions\r\n\r\n", "moved to /new/v1/completions"),
    ],
    ids=range(6),
)
def test_a_broken_reply_fails_its_own_call(reply, error):
    results, heads = exchange(reply, hang_up=True)
    assert [(result.status, error in result.error) for result in results] == [("failed", True)] * 2
    assert len(heads) == 2


def test_an_abandoned_call_hangs_up_and_keeps_what_it_had_read():
    results, heads = exchange(STREAM + b"\r\n" + TOKEN, [Call(0, 1, 2, abandon_after=0.5)] * 2)
    assert [(result.status, result.http_status, result.tokens) for result in results] == [("abandoned", 200, 1)] * 2
    assert len(heads) == 2


def test_the_head_has_the_path_the_host_and_either_kind_of_key():
    _, [[head, _]] = exchange(SIZED, url="http://a:b%40@127.0.0.1:{}/my llm/v1/")
    assert head.startswith("POST /my%20llm/v1/completions HTTP/1.1\r\nHost: 127.0.0.1:")
    assert "Authorization: Basic YTpiQA==\r\n" in head
    assert "Authorization: Bearer key\r\n" in exchange(SIZED, api_key="key")[1][0][0]
    with pytest.raises(TierserveError, match="line break"):
        exchange(SIZED, api_key="key\n")


def test_tls_needs_a_trusted_certificate(tmp_path, monkeypatch):
    key, certificate = tmp_path / "key", tmp_path / "certificate"
    options = "req -x509 -newkey ed25519 -nodes -subj /CN=test -addext subjectAltName=IP:127.0.0.1"
    command = [which("openssl") or pytest.skip("needs openssl"), *options.split(), "-keyout", key, "-out", certificate]
    subprocess.run(command, check=True, capture_output=True)
    tls = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    tls.load_cert_chain(certificate, key)
    assert "CERTIFICATE_VERIFY_FAILED" in exchange(CHUNKED, url="https://127.0.0.1:{}", tls=tls)[0][0].error
    monkeypatch.setenv("SSL_CERT_FILE", str(certificate))
    assert [result.status for result in exchange(CHUNKED, url="https://127.0.0.1:{}", tls=tls)[0]] == ["ok"] * 2


def test_the_command_needs_no_other_http_library(stranger):
    script = "import sys; sys.modules.update(aiohttp=None, httpx=None); from tierserve.cli.main import main; "
    script += "sys.exit(main(sys.argv[1:]))"
    subprocess.run([sys.executable, "-c", script, "bench", "--url", stranger.url, "--requests", "2"], check=True)
    assert len(stranger.bodies) > 2


@pytest.mark.parametrize("host", ["a..b", ".a", "a" * 64])
def test_a_malformed_host_name_is_refused_before_any_connection(host):
    with pytest.raises(TierserveError, match="not a valid host name"):
        Target(f"http://{host}:8000").connections()
