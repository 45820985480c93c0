"""Two replicas behind HAProxy, which can be restarted in turn."""

import os
import threading
import time
from contextlib import ExitStack
from pathlib import Path

from benchmarks.figures import Figure
from benchmarks.harness import Server, free_port, launch
from benchmarks.production.trial import Options, total

CONFIG = Path(__file__).parents[2] / "deploy" / "haproxy.cfg"
PAUSE = 5  # seconds before, between and after the restarts


class Replicas:
    """All its processes end with `stack`."""

    def __init__(self, options: Options, stack: ExitStack) -> None:
        self._options, self._stack = options, stack
        self.first = [self._start(), self._start()]
        port = free_port()
        ports = {"LISTEN": port, "REPLICA_A": self.first[0].port, "REPLICA_B": self.first[1].port}
        env = {name: f"127.0.0.1:{number}" for name, number in ports.items()}
        self.proxy = stack.enter_context(launch(["haproxy", "-db", "-f", CONFIG], port, env=env))
        self.rolled = threading.Event()
        self._held = 0.0
        self._statuses: list[int] = []
        self._renewed: list[Server] = []

    def roll(self) -> None:
        """Nobody tells the proxy: each replica just gets a SIGTERM."""
        pause = PAUSE * self._options.scale
        try:
            for replica in self.first:
                time.sleep(pause)
                self._held += _wait_for_any(replica, "requests_running")  # to stop an idle replica would show nothing
                replica.process.terminate()
                self._statuses.append(replica.process.wait(60))
                self._renewed.append(self._start(replica.port))
                # Until the proxy has found the new replica, the other one is all that it has.
                _wait_for_any(self._renewed[-1], "requests_total", outcome="completed")
            time.sleep(pause)
        finally:
            self.rolled.set()

    def figures(self) -> list[Figure]:
        served = [total(replica.metrics(), "requests_total", outcome="completed") for replica in self._renewed]
        return [
            Figure("running in the replicas at their SIGTERM", self._held),
            Figure("seconds for a replica to start", max(replica.startup for replica in self._renewed)),
            Figure("replicas that exited with status 0", self._statuses.count(0), at_least=2),
            Figure("new replicas that served requests", sum(map(bool, served)), at_least=2),
        ]

    def _start(self, port: int | None = None) -> Server:
        threads = max((os.cpu_count() or 1) // 2, 1)
        return self._stack.enter_context(self._options.serve("--threads", threads, port=port))


def _wait_for_any(replica: Server, metric: str, **labels: str) -> float:
    """The metric's total as soon as it is above zero, or zero after a while."""
    deadline = time.monotonic() + 30
    while not (count := total(replica.metrics(), metric, **labels)) and time.monotonic() < deadline:
        time.sleep(0.01)
    return count
