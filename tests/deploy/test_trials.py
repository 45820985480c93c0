"""The production trials at a small size. Only what holds on any machine is checked, so nothing that is timed."""

import threading
import time
from contextlib import ExitStack
from functools import partial

import httpx
import pytest

from benchmarks.production import mixed_restart, overload, restart, soak, streams
from benchmarks.production.replicas import Replicas
from benchmarks.production.trial import Figure, Options
from tests.serving import SHELL
from tierserve.bench.load import saturate

FLAGS = ["--threads", "1", "--no-calibrate"]


def missed(figures, but=()):
    return [str(figure) for figure in figures if figure.met is False and not figure.name.startswith(but)]


def test_the_counters_equal_the_totals_of_mixed_clients():
    assert missed(soak.run(Options([], FLAGS, scale=0.008)), but=("memory", "/health")) == []


def test_overload_brings_only_answers_and_refusals():
    figures = overload.run(Options([SHELL], FLAGS, scale=0.005))
    assert missed(figures, but=("their budgets", "/health", "/metrics", "normal latency")) == []


def test_many_streams_all_finish():
    assert missed(streams.run(Options([SHELL], FLAGS, scale=0.05)), but="most streams") == []


def test_no_request_fails_in_a_rolling_restart(program, monkeypatch):
    program("haproxy")
    # At a fixed rate, a machine that slows down would fill the queue and rightly answer 429. These clients wait.
    monkeypatch.setattr(restart, "replay", partial(saturate, concurrency=16))
    assert missed(restart.run(Options([SHELL], FLAGS, scale=0.1)), but="budgets kept") == []


def test_the_proxy_keeps_a_replica_that_pauses_while_the_other_is_away(program):
    program("haproxy")
    with ExitStack() as stack:
        pair = Replicas(Options([SHELL], FLAGS), stack)
        away, paused = (replica.process for replica in pair.first)
        away.terminate()
        away.wait(60)
        paused.suspend()
        stack.callback(paused.resume)
        time.sleep(3)  # several of the proxy's checks
        resuming = threading.Timer(0.5, paused.resume)
        resuming.start()
        stack.callback(resuming.join)
        body = {"prompt": [1, 2], "max_tokens": 1}
        assert httpx.post(f"{pair.proxy.url}/v1/completions", json=body, timeout=60, trust_env=False).status_code == 200


def test_none_is_lost_in_any_protocol_in_a_rolling_restart_of_a_ladder(program, monkeypatch):
    program("haproxy")
    monkeypatch.setattr(mixed_restart, "CLIENTS", 2)
    assert missed(mixed_restart.run(Options([], FLAGS, scale=0.1))) == []


@pytest.mark.parametrize(
    ("figure", "met"),
    [
        (Figure("no target", 1), None),
        (Figure("faults", 0, at_most=0), True),
        (Figure("faults", 1, at_most=0), False),
        (Figure("kept", 94.99, at_least=95), False),
        (Figure("exact", 3, 3, 3), True),
        (Figure("exact", 4, 3, 3), False),
        (Figure("undefined", float("nan"), at_most=5), False),
    ],
)
def test_a_figure_is_judged_by_its_bounds(figure, met):
    assert figure.met is met
