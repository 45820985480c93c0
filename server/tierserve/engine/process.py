"""The engine in a process of its own, as its parent sees it.

A busy Python thread beside the engine would take the GIL from its steps, so tokenizing, JSON and
sockets stay in the parent.
"""

import asyncio
import os
import pickle
import socket
import subprocess
import sys
from collections.abc import AsyncGenerator, Callable
from contextlib import aclosing
from typing import Self

from tierserve.engine.protocol import Abort, Decoder, Description, Launcher, Relaunch, Submit, Update, encode
from tierserve.errors import TierserveError

WATCH_INTERVAL = 0.25

# PyTorch then puts large tensors in huge pages, which takes a quarter off the time to load weights.
DEFAULT_ENVIRONMENT = {"THP_MEM_ALLOC_ENABLE": "1"}


class EngineProcess:
    """Starts to load at once, and is killed when the `with` block ends.

    The new process calls `set_up` and then `launch`, so both must pickle.
    """

    def __init__(self, launch: Launcher, set_up: Callable[[], None]) -> None:
        self._set_up = set_up
        self._outbox: list[bytes] = []
        self._silence = 0.0
        self._start(launch)

    def _start(self, launch: Launcher) -> None:
        self._socket, theirs = socket.socketpair()
        with theirs:
            self._process = subprocess.Popen(
                [sys.executable, "-P", "-m", "tierserve.engine.worker", str(theirs.fileno())],
                stdin=subprocess.PIPE,
                pass_fds=[theirs.fileno()],
                env=DEFAULT_ENVIRONMENT | os.environ | {"PYTHONPATH": os.pathsep.join(sys.path)},
                bufsize=0,
            )
        assert self._process.stdin
        self._process.stdin.write(pickle.dumps((self._set_up, launch)))

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self._process.kill()
        self._process.communicate()

    def send(self, command: Submit | Abort) -> None:
        """Never waits. The commands of one turn of the event loop go in one write."""
        if not self._outbox:
            asyncio.get_running_loop().call_soon(self._flush)
        self._outbox.append(encode(command))

    async def messages(self, timeout: float) -> AsyncGenerator[Description | Update, None]:
        """The description, then updates. It ends only by raising: the engine failed, died or hung."""
        while True:
            try:
                async with aclosing(self._messages(timeout)) as messages:
                    async for message in messages:
                        yield message
            except Relaunch as relaunch:
                await asyncio.to_thread(self.__exit__)  # the driver frees the card only once the process has gone
                self._start(relaunch.launch)

    async def _messages(self, timeout: float) -> AsyncGenerator[Description | Update, None]:
        reader, self._writer = await asyncio.open_connection(sock=self._socket, limit=1 << 20)
        decoder, watchdog = Decoder(), None
        try:
            while data := await reader.read(1 << 20):
                self._silence = 0.0
                for message in decoder.feed(data):
                    if isinstance(message, TierserveError):
                        raise message
                    if watchdog is None and isinstance(message, Update):  # a load may take any time
                        watchdog = asyncio.create_task(self._watch(reader, timeout))
                    yield message
        except ConnectionError:
            pass
        finally:
            self._writer.close()
            if watchdog:
                watchdog.cancel()
        raise TierserveError("The engine's process died. If the system killed it for memory, lower --kv-cache-mb.")

    def _flush(self) -> None:
        if not self._writer.is_closing():
            self._writer.write(b"".join(self._outbox))
        self._outbox.clear()

    async def _watch(self, reader: asyncio.StreamReader, timeout: float) -> None:
        # Counts its sleeps instead of reading the clock, so that a suspended machine is not taken for a hang.
        while self._silence < timeout:
            await asyncio.sleep(WATCH_INTERVAL)
            self._silence += WATCH_INTERVAL
        message = f"The engine hung: no step in {timeout:g} s. If steps really take that long, raise --engine-timeout."
        reader.set_exception(TierserveError(message))
