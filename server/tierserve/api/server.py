"""Runs the server: it listens while the engine loads, serves, and then drains or fails."""

import asyncio
import ctypes
import logging
import math
import platform
import signal
import socket
import sys
import time
from collections.abc import Callable, Iterator
from contextlib import aclosing, contextmanager
from functools import partial

import uvicorn
import uvloop

from tierserve.api.app import create_app
from tierserve.api.errors import unavailable
from tierserve.api.http.connection import Connection
from tierserve.api.service import LoadedState, Service, Settings
from tierserve.engine.garbage_collection import freeze_heap
from tierserve.engine.process import EngineProcess
from tierserve.engine.protocol import Description, Update

log = logging.getLogger("tierserve.api")

BACKLOG = 4096
# While a thread works on a large request, each callback of the event loop waits this long for the GIL. Python's
# default is ten times as long.
SWITCH_INTERVAL = 0.0005
M_MMAP_THRESHOLD, LARGE_BLOCK_BYTES = -3, 128 * 1024  # the option's number in malloc.h, and its value at start-up


class _UvicornServer(uvicorn.Server):
    @contextmanager
    def capture_signals(self) -> Iterator[None]:
        """`_drain` handles signals. Uvicorn would stop listening at once, but /ready must go on answering."""
        yield


def serve(
    listener: socket.socket, engine: EngineProcess, settings: Settings, on_ready: Callable[[LoadedState], None]
) -> None:
    """Returns when a signal has drained the server, and raises if the engine fails."""
    sys.setswitchinterval(SWITCH_INTERVAL)
    _return_large_blocks()
    uvloop.run(_serve(listener, engine, Service(settings), on_ready))


def _return_large_blocks() -> None:
    """Makes glibc give large freed blocks back to the system. By default, each thread comes to keep its own."""
    if platform.libc_ver()[0] == "glibc":
        ctypes.CDLL(None).mallopt(M_MMAP_THRESHOLD, LARGE_BLOCK_BYTES)


async def _serve(
    listener: socket.socket, engine: EngineProcess, service: Service, on_ready: Callable[[LoadedState], None]
) -> None:
    timeouts = service.settings.timeouts
    config = uvicorn.Config(
        create_app(service),
        http=partial(Connection, timeouts),  # type: ignore[arg-type]
        ws="none",
        lifespan="off",
        log_config=None,
        access_log=False,
        proxy_headers=False,
        server_header=False,
        backlog=BACKLOG,
        timeout_keep_alive=math.ceil(timeouts.keep_alive),
        timeout_graceful_shutdown=1,
    )
    http = _UvicornServer(config)
    listening = asyncio.create_task(http.serve([listener]))
    following = asyncio.create_task(_follow_engine(engine, service, on_ready))
    draining = asyncio.create_task(_drain(service))
    done, _ = await asyncio.wait([listening, following, draining], return_when=asyncio.FIRST_COMPLETED)

    service.closed = True
    error = unavailable("The server shut down before this answer was finished.", "draining")
    if following in done:
        service.failure = "The engine has failed, and the server is about to exit."
        error = unavailable(service.failure, "engine_failed")
    if service.loaded:
        service.loaded.dispatcher.fail_all(error)
    following.cancel()
    draining.cancel()
    http.should_exit = True
    await listening
    for task in done:
        task.result()


async def _follow_engine(engine: EngineProcess, service: Service, on_ready: Callable[[LoadedState], None]) -> None:
    async with aclosing(engine.messages(service.settings.engine_timeout)) as messages:
        description = await anext(messages)
        assert isinstance(description, Description)
        loaded = await asyncio.to_thread(service.load, description, engine.send)
        first = await anext(messages)
        assert isinstance(first, Update)
        loaded.dispatcher.receive(first)
        freeze_heap()
        service.loaded = loaded
        on_ready(loaded)
        async for update in messages:
            assert isinstance(update, Update)
            loaded.dispatcher.receive(update)


async def _drain(service: Service) -> None:
    """Waits for a signal, then for the requests in flight. A second interrupt cuts the wait short."""
    settings, signalled, hurried = service.settings, asyncio.Event(), asyncio.Event()
    loop = asyncio.get_running_loop()
    loop.add_signal_handler(signal.SIGTERM, signalled.set)
    loop.add_signal_handler(signal.SIGINT, lambda: (hurried if signalled.is_set() else signalled).set())
    await signalled.wait()

    service.draining = True
    log.info("Draining %d requests", service.in_flight)
    closing = time.monotonic() + (settings.drain_delay if service.loaded else 0)
    while not hurried.is_set() and (now := time.monotonic()) < closing + settings.drain_timeout:
        service.closed = now >= closing
        if service.closed and not service.in_flight:
            return
        await asyncio.sleep(0.05)
    log.warning("Stopping with %d requests unfinished", service.in_flight)
