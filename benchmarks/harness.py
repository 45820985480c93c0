"""What every benchmark needs: a server of its own, that server's memory, and a record of the machine."""

import os
import platform
import socket
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, contextmanager, suppress
from dataclasses import dataclass
from http.client import HTTPConnection
from importlib import metadata
from pathlib import Path

import psutil

TIERSERVE = (sys.executable, "-m", "tierserve")


@dataclass(frozen=True)
class Server:
    port: int
    process: psutil.Popen
    log: Path  # its output; gone once it has stopped
    startup: float  # seconds from launch to ready

    @property
    def url(self) -> str:
        return f"http://127.0.0.1:{self.port}"

    def peak_memory(self) -> int:
        """The sum of each process's highest resident size, in bytes. Linux only.

        It errs high: the peaks need not coincide, and shared pages count once for each process.
        """
        sizes = (_field(Path(f"/proc/{process.pid}/status"), "VmHWM") for process in _tree(self.process))
        return sum(1024 * int(size.removesuffix("kB")) for size in sizes if size)

    def memory(self) -> int:
        """The resident size of its processes now, in bytes."""
        return sum(process.memory_info().rss for process in _tree(self.process))

    def cpu_seconds(self) -> float:
        return sum(sum(process.cpu_times()[:2]) for process in _tree(self.process))

    def metrics(self) -> dict[str, float]:
        """Each series by its name and labels, written as Prometheus writes them."""
        lines = _get(self.port, "/metrics")[1].decode().splitlines()
        samples = (line.rsplit(" ", 1) for line in lines if line and not line.startswith("#"))
        return {series: float(value) for series, value in samples}


def serve(
    *arguments: object,
    port: int | None = None,
    env: Mapping[str, str] | None = None,
    timeout: float = 300,
    program: Sequence[object] = TIERSERVE,
) -> AbstractContextManager[Server]:
    """Runs `tierserve serve ARGUMENTS` on a free loopback port, for the length of a `with` block."""
    port = port or free_port()
    command = [*program, "serve", *arguments, "--host", "127.0.0.1", "--port", port]
    return launch(command, port, env=env, timeout=timeout)


@contextmanager
def launch(
    command: Sequence[object],
    port: int,
    ready: str = "/ready",
    *,
    env: Mapping[str, str] | None = None,
    timeout: float = 300,
) -> Iterator[Server]:
    """Runs any server that listens on `port`, and enters the block once the route `ready` answers 200."""
    with tempfile.NamedTemporaryFile(suffix=".log") as output:
        log, began = Path(output.name), time.monotonic()
        process = psutil.Popen([*map(str, command)], stdout=output, stderr=output, env={**os.environ, **(env or {})})
        try:
            while not _answers(port, ready):
                if process.poll() is not None or time.monotonic() - began > timeout:
                    raise RuntimeError(f"The server never became ready. Its output:\n{log.read_text()[-4000:]}")
                time.sleep(0.05)
            yield Server(port, process, log, time.monotonic() - began)
        finally:
            _stop(process)


def free_port() -> int:
    with socket.create_server(("127.0.0.1", 0)) as listener:
        return int(listener.getsockname()[1])


def machine() -> dict[str, object]:
    """What a reader needs to place a figure. Save it beside every result."""
    cpuinfo = Path("/proc/cpuinfo")
    wanted = {"avx2", "avx512f", "avx512_bf16", "avx512_vnni", "avx_vnni", "amx_bf16", "amx_int8"}
    return {
        "cpu": _field(cpuinfo, "model name") or platform.processor(),
        "cores": len(os.sched_getaffinity(0)) if sys.platform == "linux" else os.cpu_count(),
        "instructions": sorted(wanted.intersection(_field(cpuinfo, "flags").split())),
        "memory_gib": round(psutil.virtual_memory().total / 2**30),
        "system": f"{platform.system()} {platform.machine()}",
        "python": platform.python_version(),
        "torch": metadata.version("torch"),
    }


def _field(path: Path, name: str) -> str:
    """A value from one of Linux's `name: value` files, or nothing."""
    lines = path.read_text().splitlines() if path.exists() else []
    return next((line.partition(":")[2].strip() for line in lines if line.startswith(name)), "")


def _get(port: int, path: str) -> tuple[int, bytes]:
    connection = HTTPConnection("127.0.0.1", port, timeout=10)
    try:
        connection.request("GET", path)
        response = connection.getresponse()
        return response.status, response.read()
    finally:
        connection.close()


def _answers(port: int, path: str) -> bool:
    try:
        return _get(port, path)[0] == 200
    except OSError:
        return False


def _tree(process: psutil.Process) -> list[psutil.Process]:
    try:
        return [process, *process.children(recursive=True)]
    except psutil.NoSuchProcess:
        return []


def _stop(process: psutil.Popen) -> None:
    """Asks first. Then it kills what is left, so that nothing disturbs the next measurement."""
    tree = _tree(process)
    with suppress(psutil.NoSuchProcess, psutil.TimeoutExpired, subprocess.TimeoutExpired):
        process.terminate()
        process.wait(10)
    for member in tree:
        with suppress(psutil.NoSuchProcess):
            member.kill()
    process.wait()
