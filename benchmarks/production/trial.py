"""What the trials share: their options, and ways to look at a server."""

import multiprocessing
import tempfile
import time
from collections.abc import Iterator, Mapping, Sequence
from contextlib import closing, contextmanager
from dataclasses import dataclass, field, replace
from http.client import HTTPConnection
from itertools import repeat
from multiprocessing.connection import Connection
from pathlib import Path
from typing import NamedTuple

import numpy as np
import uvloop

from benchmarks.figures import Figure
from benchmarks.harness import Server, serve
from tierserve.bench.client import Target
from tierserve.bench.load import saturate
from tierserve.bench.result import Result
from tierserve.bench.workload import Call
from tierserve.model.extract import extract
from tierserve.model.formats.export import write_model
from tierserve.model.source import open_model

# The bundled supernet is so quick that the HTTP side is what strains. With this one it is the engine.
LARGE_MODEL = "random:shell-119m-285m"
TYPICAL_CALL = Call(0.0, prompt=64, output=32)


class Options(NamedTuple):
    models: Sequence[object]  # several make a ladder
    flags: Sequence[str] = ()
    scale: float = 1.0

    @contextmanager
    def serve(self, *flags: object, port: int | None = None) -> Iterator[Server]:
        """Afterwards it shows the first error that the server logged, if any."""
        with serve(*self.models, *flags, *self.flags, port=port) as server:
            try:
                yield server
            finally:
                if (start := (log := server.log.read_text()).find("Traceback")) >= 0:
                    print(log[start : start + 5000])


@contextmanager
def on_a_ladder(options: Options) -> Iterator[Options]:
    """With no model named: the bundled supernet's lowest tier in two precisions, above a sibling of half its layers."""
    if options.models:
        yield options
        return
    supernet = open_model(None)
    large = extract(supernet, supernet.spec.tiers[0])
    small = replace(large, spec=replace(large.spec, n_layers=large.spec.n_layers // 2))
    with tempfile.TemporaryDirectory() as folder:
        write_model(small, Path(folder, "small"))
        write_model(large, Path(folder, "large"))
        yield options._replace(models=[f"{folder}/small:int8", f"{folder}/large:int4", f"{folder}/large:int8"])


def total(metrics: Mapping[str, float], name: str, **labels: str) -> float:
    """Sums the series of one metric that have these labels."""
    wanted = [f'{label}="{value}"' for label, value in labels.items()]
    series = ((key.rstrip("}").partition("{"), value) for key, value in metrics.items())
    values = [
        value
        for (metric, _, pairs), value in series
        if metric == f"tierserve_{name}" and set(wanted) <= set(pairs.split(","))
    ]
    if not values:
        raise KeyError(f"The server has no series {name} with {labels}.")
    return sum(values)


def settle(server: Server, patience: float = 10.0) -> dict[str, float]:
    """The metrics once the server is idle, or as they stand if it never gets there."""
    deadline = time.monotonic() + patience
    while True:
        time.sleep(0.1)
        metrics = server.metrics()
        if not left_over(metrics) or time.monotonic() > deadline:
            return metrics


def left_over(metrics: Mapping[str, float]) -> float:
    return total(metrics, "requests_running") + total(metrics, "requests_waiting")


def idle_figures(metrics: Mapping[str, float]) -> list[Figure]:
    return [
        Figure("requests left in the engine", left_over(metrics), at_most=0),
        Figure("KV pages still held, %", 100 * total(metrics, "kv_cache_usage_ratio"), at_most=0),
    ]


@dataclass
class Probes:
    """The milliseconds that each answer of /health and /metrics took."""

    health: list[float] = field(default_factory=list)
    metrics: list[float] = field(default_factory=list)
    failures: int = 0


@contextmanager
def probing(server: Server) -> Iterator[Probes]:
    """Asks twenty times a second, as a gateway does. The result is filled in at the end of the block."""
    ours, theirs = multiprocessing.Pipe()
    # From a process of its own, or the probes would time the load generator.
    prober = multiprocessing.get_context("fork").Process(target=_probe, args=(server.port, theirs), daemon=True)
    with ours:
        with theirs:
            prober.start()
        yield (probes := Probes())
        ours.send("stop")
        probes.health, probes.metrics, probes.failures = ours.recv()
    prober.join()


def _probe(port: int, caller: Connection) -> None:
    times: dict[str, list[float]] = {"/health": [], "/metrics": []}
    failures = 0
    with closing(HTTPConnection("127.0.0.1", port, timeout=30)) as connection:
        while not (times["/health"] and caller.poll()):
            for path, taken in times.items():
                time.sleep(0.025)
                start = time.monotonic()
                connection.request("GET", path)
                response = connection.getresponse()
                response.read()
                taken.append(1000 * (time.monotonic() - start))
                failures += response.status != 200
    caller.recv()
    caller.send((times["/health"], times["/metrics"], failures))


def capacity(target: Target, tier: str, seconds: float) -> float:
    """Typical calls a second at one tier, with the batch kept full and no regard for latency."""
    results = uvloop.run(saturate(target, repeat(TYPICAL_CALL.with_fields(tier=tier)), 32, seconds=seconds))
    return len(results) / max(result.sent + result.latency for result in results)


def idle_latency(target: Target) -> float:
    """Of a typical call at the top tier."""
    results = uvloop.run(saturate(target, [TYPICAL_CALL] * 5, 1))
    return float(np.median([result.latency for result in results]))


def percent_kept(results: Sequence[Result]) -> float:
    return 100 * sum(bool(result.kept) for result in results) / max(len(results), 1)
