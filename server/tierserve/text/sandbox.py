"""Runs an untrusted template or grammar in another process, where limits on time and memory can stop it.

A thread cannot be stopped inside one long call of C or Rust. So a fork server loads what the jobs need, once, and
forks a worker whenever none is idle, which takes about a millisecond. The kernel kills a worker whose time is up.
It gives no protection against malicious native code: the workers run as the server's user.
"""

import os
import pickle
import resource
import signal
import socket
import subprocess
import sys
import threading
import weakref
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Generic, NoReturn, TypeVar

from tierserve.errors import TierserveError

State = TypeVar("State")
Result = TypeVar("Result")

MAX_IDLE_WORKERS = 4
ENVIRONMENT = {
    # The fork server must have only one thread, since a fork copies no others.
    "OPENBLAS_NUM_THREADS": "1",
    "TOKENIZERS_PARALLELISM": "false",
    # Unless this is set, glibc raises it, and an idle worker keeps the memory of its largest job.
    "MALLOC_MMAP_THRESHOLD_": str(128 * 1024),
}
_MEMORY_IN_USE = Path("/proc/self/statm")


class OverLimit(Exception):
    """A job took more time or memory than its `resource_limits` allowed."""


@contextmanager
def resource_limits(seconds: float, memory: int) -> Iterator[None]:
    """For use in a job. The seconds are CPU time, so other load does not count. Only Linux bounds the memory."""
    soft, hard = resource.getrlimit(resource.RLIMIT_AS)
    with suppress(OSError, ValueError):
        in_use = int(_MEMORY_IN_USE.read_bytes().split()[0]) * resource.getpagesize()
        resource.setrlimit(resource.RLIMIT_AS, (in_use + memory, hard))
    signal.setitimer(signal.ITIMER_PROF, seconds)
    try:
        yield
    finally:
        signal.setitimer(signal.ITIMER_PROF, 0)
        resource.setrlimit(resource.RLIMIT_AS, (soft, hard))


class Sandbox(Generic[State]):
    """Starts on first use, and ends with this object or this process. Any thread may call it.

    `load` and the jobs must pickle. A job gets what `load` gave.
    """

    def __init__(self, load: Callable[[], State]) -> None:
        self._load = load
        self._fork_server: _ForkServer | None = None
        self._idle = list[Connection]()
        self._starting = threading.Lock()

    def run(self, job: Callable[[State], Result]) -> Result:
        """Raises OverLimit, or whatever the job raised."""
        worker = self._send_to_worker(pickle.dumps(job))
        result: Result
        try:
            result, error = worker.recv()
        except (EOFError, ConnectionError):
            worker.close()
            raise OverLimit from None
        if len(self._idle) < MAX_IDLE_WORKERS:
            self._idle.append(worker)
        else:
            worker.close()
        if error:
            raise error
        return result

    def _send_to_worker(self, job: bytes) -> Connection:
        with suppress(IndexError):  # no worker is idle
            while True:
                worker = self._idle.pop()
                with suppress(ConnectionError):  # it was killed while idle
                    worker.send_bytes(job)
                    return worker
        worker = self._new_worker()
        try:
            worker.send_bytes(job)
        except ConnectionError:  # it ran out of memory while reading the job, and so would the next
            raise OverLimit from None
        return worker

    def _new_worker(self) -> Connection:
        with self._starting:
            try:
                if self._fork_server:
                    with suppress(EOFError, ConnectionError):  # it has died
                        return self._fork_server.fork()
                self._fork_server = _ForkServer(self._load)
                return self._fork_server.fork()
            except (EOFError, OSError) as error:
                advice = "allow more memory, processes or open files"
                raise TierserveError(f"Cannot start a process for templates and grammars: {advice}.") from error


class _ForkServer:
    def __init__(self, load: Callable[[], object]) -> None:
        self._control, theirs = socket.socketpair()
        with theirs:
            process = subprocess.Popen(
                [sys.executable, "-P", "-m", __name__, str(theirs.fileno())],
                stdin=subprocess.PIPE,
                stdout=subprocess.DEVNULL,
                stderr=subprocess.DEVNULL,  # a crash would quote the request
                pass_fds=[theirs.fileno()],
                env=os.environ | ENVIRONMENT | {"PYTHONPATH": os.pathsep.join(sys.path)},
                start_new_session=True,  # out of Ctrl+C's reach, as the server may still be draining
            )
        weakref.finalize(self, _stop, process, self._control)
        assert process.stdin
        with process.stdin:
            pickle.dump(load, process.stdin)

    def fork(self) -> Connection:
        ours, theirs = socket.socketpair()
        worker = Connection(ours.detach())
        with theirs:
            socket.send_fds(self._control, [b"\0"], [theirs.fileno()])
        worker.recv_bytes()
        return worker


def _stop(process: subprocess.Popen[bytes], control: socket.socket) -> None:
    control.close()
    process.kill()
    process.wait()


def _fork_workers(control: socket.socket) -> None:
    signal.signal(signal.SIGTERM, signal.SIG_IGN)  # systemd sends it to all of a service's processes
    signal.signal(signal.SIGCHLD, signal.SIG_IGN)  # the kernel then reaps the workers
    signal.signal(signal.SIGPROF, signal.SIG_DFL)
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    state = pickle.load(sys.stdin.buffer)()
    while descriptors := socket.recv_fds(control, 1, 1)[1]:
        with Connection(descriptors[0]) as caller:
            if os.fork() == 0:
                control.close()
                _work(caller, state)


def _work(caller: Connection, state: object) -> NoReturn:
    """Ends when the caller hangs up, or on a MemoryError."""
    try:
        caller.send_bytes(b"ready")
        while True:
            caller.send(_outcome(caller.recv_bytes(), state))
    finally:
        os._exit(0)


def _outcome(job: bytes, state: object) -> tuple[object, Exception | None]:
    try:
        return pickle.loads(job)(state), None
    except MemoryError:
        raise
    except Exception as error:
        return None, error


if __name__ == "__main__":
    _fork_workers(socket.socket(fileno=int(sys.argv[1])))
