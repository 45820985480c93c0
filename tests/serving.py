"""A real server on loopback, for tests."""

import os
import re
import subprocess
import sys
import tempfile
import time
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

import httpx
import psutil
from prometheus_client.parser import text_string_to_metric_families

ROOT = Path(__file__).parents[1]
SHELL = ROOT / "tests/golden/shell"


def wait_for(condition, seconds=60):
    """Returns the condition's first true value. The limit is generous: it only ends a test that has failed."""
    deadline = time.monotonic() + seconds
    while not (value := condition()):
        assert time.monotonic() < deadline, f"Still false after {seconds} s"
        time.sleep(0.02)
    return value


@dataclass
class Server:
    url: str
    process: subprocess.Popen
    http: httpx.Client
    log_path: Path

    @property
    def engine(self):
        return psutil.Process(self.process.pid).children()[0]

    def log(self):
        return self.log_path.read_text()

    @contextmanager
    def capped(self, *, megabytes, cpu_seconds):
        """Fails if the HTTP process grows or computes more in the block. One that runs away is stopped at 2 GB more."""
        process, status = psutil.Process(self.process.pid), Path(f"/proc/{self.process.pid}/status")
        status.with_name("clear_refs").write_text("5")  # resets the peak
        before, cpu, limits = process.memory_info(), sum(process.cpu_times()[:2]), process.rlimit(psutil.RLIMIT_DATA)
        process.rlimit(psutil.RLIMIT_DATA, (before.data + 2**31, limits[1]))
        try:
            yield
        finally:
            process.rlimit(psutil.RLIMIT_DATA, limits)
        peak = 1024 * int(re.search(r"VmHWM:\s*(\d+)", status.read_text())[1])
        assert (peak - before.rss) / 1e6 < megabytes
        assert sum(process.cpu_times()[:2]) - cpu < cpu_seconds

    def samples(self):
        families = text_string_to_metric_families(self.http.get("/metrics").text)
        return [sample for family in families for sample in family.samples]

    def metric(self, name, **labels):
        """The sum of the series that have these labels. The name may leave out `tierserve_`."""
        name = "tierserve_" + name.removeprefix("tierserve_")
        values = [s.value for s in self.samples() if s.name == name and labels.items() <= s.labels.items()]
        assert values, f"No series {name} {labels}"
        return sum(values)


@contextmanager
def serving(model=SHELL, *flags, env=None, command=("tierserve", "serve"), ready=True):
    """Runs `tierserve serve MODEL FLAGS...` on a free port, with one thread.

    A model of None is the bundled one, and a list is a ladder.
    """
    models = model if isinstance(model, list) else [model] if model else []
    arguments = [sys.executable, "-m", *command, *models, "--port", "0", "--threads", "1", *flags]
    inherited = {name: value for name, value in os.environ.items() if not name.startswith("TIERSERVE_")}
    with tempfile.NamedTemporaryFile(suffix=".log") as log:
        process = subprocess.Popen(
            list(map(str, arguments)), stdout=log, stderr=log, env=inherited | (env or {}), cwd=ROOT
        )
        log_path = Path(log.name)

        def listening():
            assert process.poll() is None, f"The server exited:\n{log_path.read_text()}"
            return re.search(r"Listening on (http://\S+)", log_path.read_text())

        def is_ready():
            try:
                return listening() and http.get("/ready").is_success
            except httpx.TransportError:
                return False

        try:
            url = wait_for(listening)[1]
            limits = httpx.Limits(max_connections=None)
            with httpx.Client(base_url=url, timeout=60, limits=limits, trust_env=False) as http:
                if ready:
                    wait_for(is_ready, 180)
                yield Server(url, process, http, log_path)
        finally:
            process.kill()  # the engine follows
            process.wait()
