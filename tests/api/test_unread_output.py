"""A server whose standard output and error are not read."""

import os
import socket
import subprocess
import sys
import threading
import tty
from contextlib import contextmanager, suppress

import httpx
import pytest

from benchmarks.harness import free_port
from tests.api.calls import COMPLETIONS, choice, error
from tests.api.scripted import NOISE
from tests.serving import ROOT, SHELL, Server, wait_for

pytestmark = pytest.mark.timeout(180)


def terminal():
    reader, writer = os.openpty()
    tty.setraw(writer)
    return reader, writer


def non_blocking_socket():
    reader, writer = (end.detach() for end in socket.socketpair())
    os.set_blocking(writer, False)
    return reader, writer


@contextmanager
def writing_to(output):
    port = free_port()
    command = [sys.executable, "-m", "tests.api.scripted", SHELL, "--port", str(port)]
    process = subprocess.Popen(command, stdout=output, stderr=output, cwd=ROOT)
    os.close(output)

    def is_ready():
        assert process.poll() is None
        with suppress(httpx.TransportError):
            return http.get("/ready").is_success

    try:
        with httpx.Client(base_url=f"http://127.0.0.1:{port}", timeout=60, trust_env=False) as http:
            wait_for(is_ready)
            yield Server(str(http.base_url), process, http, None)
    finally:
        process.kill()
        process.wait()


def make_noise(server):
    """The engine writes 20 MB to each of its outputs."""
    with server.capped(megabytes=15, cpu_seconds=10):
        assert choice(server, prompt="a", max_tokens=3, cache_salt="noisy")["text"] == "aaa"


@pytest.mark.parametrize("channel", [os.pipe, non_blocking_socket, terminal])
def test_it_serves_on_and_each_line_is_counted_or_comes_out(channel):
    reader, writer = channel()
    heard = bytearray()

    def listen():
        with suppress(OSError), os.fdopen(reader, "rb", buffering=0) as output:
            while data := output.read(1 << 16):
                heard.extend(data)

    with writing_to(writer) as server:
        assert server.metric("dropped_log_lines_total") == 0
        make_noise(server)
        before = wait_for(lambda: server.metric("dropped_log_lines_total"))
        for _ in range(20):  # the HTTP process logs each of these
            error(server.http.get("/nowhere"), 404)
        wait_for(lambda: server.metric("dropped_log_lines_total") >= before + 20)

        listener = threading.Thread(target=listen, daemon=True)
        listener.start()
        noise = 2 * NOISE.count(b"\n")
        wait_for(lambda: heard.count(b"~\n") + server.metric("dropped_log_lines_total") == noise + 21)
        server.process.terminate()
        assert server.process.wait(60) == 0
    listener.join(60)
    assert b"Serving shell" in heard
    assert b"Draining 0 requests" in heard


def test_it_starts_with_a_full_pipe_and_exits_when_the_engine_fails():
    reader, writer = os.pipe()
    os.set_blocking(writer, False)
    with suppress(BlockingIOError):
        while os.write(writer, b"x"):
            pass
    os.set_blocking(writer, True)
    with os.fdopen(reader), writing_to(writer) as server:
        make_noise(server)
        error(server.http.post(COMPLETIONS, json={"prompt": "a", "cache_salt": "crash"}), 503)
        assert server.process.wait(60) == 1


def test_it_serves_on_when_the_reader_has_gone():
    reader, writer = os.pipe()
    os.close(reader)
    with writing_to(writer) as server:
        assert choice(server, prompt="a", max_tokens=1)["text"] == "a"
        wait_for(lambda: server.metric("dropped_log_lines_total"))
