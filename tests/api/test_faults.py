"""Clients that leave or stall, full queues, signals, and engines that die."""

import signal
import socket
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager

import psutil
import pytest

from tests.api.calls import COMPLETIONS, choice, error, events, paused, scripted_server, stream, unread
from tests.serving import wait_for

HOG = {"prompt": "a", "tier": "low", "n": 128, "max_tokens": 200, "ignore_eos": True}  # a minute, one at a time


def wait_until_idle(server):
    wait_for(lambda: not any(map(server.metric, ("requests_running", "requests_waiting", "kv_cache_usage_ratio"))))


def has_exited(process):
    try:
        return process.status() == psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return True


@pytest.mark.parametrize("streamed", [False, True])
def test_a_disconnect_frees_running_and_queued_work(cramped, streamed):
    def aborted(tier):
        return cramped.metric("requests_total", outcome="aborted", tier=tier)

    before = aborted("low"), aborted("max")
    with unread(cramped, **HOG, stream=streamed):
        wait_for(lambda: cramped.metric("kv_cache_usage_ratio"))
        waiting = cramped.metric("requests_waiting")
        with unread(cramped, prompt="b", n=64, stream=streamed):
            wait_for(lambda: cramped.metric("requests_waiting") > waiting)
        wait_for(lambda: aborted("max") == before[1] + 64)
        wait_for(lambda: cramped.metric("requests_waiting") <= waiting)
    wait_until_idle(cramped)
    assert aborted("low") > before[0]
    assert choice(cramped, max_tokens=2, ignore_eos=True)["finish_reason"] == "length"


def test_a_disconnect_before_admission_and_one_in_mid_body(scripted):
    before = scripted.metric("requests_total", outcome="aborted")
    with paused(scripted.engine):
        with unread(scripted, prompt="a", max_tokens=200):
            scripted.http.get("/health")
        wait_for(lambda: scripted.metric("requests_total", outcome="aborted") == before + 1)
    before = scripted.metric("http_errors_total", status="408")
    with socket.create_connection(("127.0.0.1", scripted.http.base_url.port)) as connection:
        connection.sendall(b"POST /v1/completions HTTP/1.1\r\nhost: test\r\ncontent-length: 99\r\n\r\n{")
    wait_for(lambda: scripted.metric("http_errors_total", status="408") == before + 1)
    wait_until_idle(scripted)


def test_a_full_queue_answers_429_with_retry_after(cramped):
    with unread(cramped, **HOG), unread(cramped, **HOG | {"n": 64}):
        wait_for(lambda: cramped.metric("requests_waiting") > 128)  # there is room for some choices, but not for all
        response = cramped.http.post(COMPLETIONS, json=HOG)
        assert error(response, 429)["code"] == "queue_full"
        assert int(response.headers["retry-after"]) >= 1
    wait_until_idle(cramped)


def test_a_client_that_stops_reading_holds_up_nobody(scripted):
    """Its 32,000 events are more than the sockets' buffers hold, and yet its own work ends too."""
    before = scripted.metric("requests_total", outcome="completed")
    with unread(scripted, prompt="a", n=128, max_tokens=250, stream=True, return_token_ids=True):
        assert len(stream(scripted, prompt="b", max_tokens=250)) == 250
        wait_for(lambda: scripted.metric("requests_total", outcome="completed") == before + 129)
        assert choice(scripted, prompt="c", max_tokens=1)["text"] == "c"


@pytest.mark.parametrize(("mishap", "status"), [("error", 500), ("unadmittable", 500), ("shed", 429)])
def test_one_requests_failure_is_its_own(scripted, mishap, status):
    with ThreadPoolExecutor(1) as pool:
        neighbour = pool.submit(choice, scripted, prompt="a", max_tokens=100)
        error(scripted.http.post(COMPLETIONS, json={"prompt": "a", "n": 2, "cache_salt": mishap}), status)
    assert neighbour.result()["text"] == "a" * 100
    wait_until_idle(scripted)


@contextmanager
def open_stream(server, **body):
    with server.http.stream(
        "POST", COMPLETIONS, json={"prompt": "a", "max_tokens": 100, "stream": True} | body
    ) as reply:
        assert reply.status_code == 200
        yield lambda: events(reply.read().decode())


def test_sigterm_drains():
    with scripted_server("--step-ms", 20, "--engine-timeout", 600) as server, open_stream(server) as rest:
        engine = server.engine
        with paused(engine):
            engine.terminate()  # a service manager signals every process
            server.process.terminate()
            wait_for(lambda: server.http.get("/ready").status_code == 503)
            assert server.http.get("/health").is_success
            assert server.metric("ready") == 0
            assert error(server.http.post(COMPLETIONS, json={}), 503)["code"] == "draining"
        assert len(rest()) == 100
        assert server.process.wait(60) == 0
        assert has_exited(engine)


def test_a_drain_delay_takes_work_while_not_ready_and_a_second_interrupt_ends_it():
    with scripted_server("--drain-delay", 600) as server:
        server.process.send_signal(signal.SIGINT)
        wait_for(lambda: server.http.get("/ready").status_code == 503)
        response = server.http.post(COMPLETIONS, json={})
        assert (response.status_code, response.headers["connection"]) == (200, "close")
        server.process.send_signal(signal.SIGINT)
        assert server.process.wait(60) == 0


def test_a_drain_that_runs_out_of_time_tells_its_callers():
    with scripted_server("--step-ms", 500, "--drain-timeout", 0.1) as server, open_stream(server) as rest:
        server.process.terminate()
        assert rest()[-1]["error"]["code"] == "draining"
        assert server.process.wait(60) == 0


@pytest.mark.parametrize(("mishap", "cause"), [("kill", "died"), ("crash", "RuntimeError"), ("hang", "hung")])
def test_an_engine_that_fails_ends_every_caller_and_the_server(mishap, cause):
    flags = ["--step-ms", 100, "--engine-timeout", 2 if mishap == "hang" else 600]
    with scripted_server(*flags) as server, open_stream(server, max_tokens=250) as rest, ThreadPoolExecutor(1) as pool:
        engine = server.engine
        whole = pool.submit(
            server.http.post, COMPLETIONS, json={"prompt": "a", "max_tokens": 250, "cache_salt": mishap}
        )
        if mishap == "kill":
            wait_for(lambda: server.metric("requests_running") == 2)
            engine.kill()
        assert error(whole.result(), 503)["code"] == rest()[-1]["error"]["code"] == "engine_failed"
        assert server.process.wait(60) == 1
        assert cause in server.log().splitlines()[-1]
        assert has_exited(engine)


def test_no_engine_outlives_the_http_process_even_in_a_hung_step():
    with scripted_server() as server, open_stream(server, cache_salt="hang"):
        engine = server.engine
        wait_for(lambda: server.metric("generation_tokens_total") == 2)
        server.process.kill()
        wait_for(lambda: has_exited(engine))


def test_while_loading_it_is_alive_but_not_ready_and_can_be_stopped():
    with scripted_server(ready=False, env={"SCRIPTED_LOAD_SECONDS": "3600"}) as server:
        assert server.http.get("/health").is_success
        assert error(server.http.get("/ready"), 503)["code"] == "loading"
        assert error(server.http.post(COMPLETIONS, json={}), 503)["code"] == "loading"
        server.process.terminate()
        assert server.process.wait(60) == 0
