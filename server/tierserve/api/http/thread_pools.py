"""Keeps slow parsing, tokenizing and rendering off the event loop."""

import asyncio
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import TypeVar

from tierserve.api.http.limits import HEAVY_BYTES

Result = TypeVar("Result")

LIGHT_BYTES = 2048  # this much is tokenized in about the time that a hand-over to a thread takes
SCHEMA_THREADS = 64  # they only wait for the sandbox, and slow schemas must not fill them all


class ThreadPools:
    """Runs light work at once, and the rest in threads. Heavy bodies and schemas have pools of their own."""

    def __init__(self) -> None:
        self._ordinary = ThreadPoolExecutor(4, "ordinary")
        self._heavy = ThreadPoolExecutor(1, "heavy")
        self._schemas = ThreadPoolExecutor(SCHEMA_THREADS, "schemas")

    async def run(self, size: int, work: Callable[[], Result], *, schema: bool = False, chat: bool = False) -> Result:
        """`size` is in bytes. A schema or a chat always gets a thread, since it waits for the sandbox's process."""
        if size <= LIGHT_BYTES and not (schema or chat):
            return work()
        pool = self._heavy if size > HEAVY_BYTES else self._schemas if schema else self._ordinary
        return await asyncio.get_running_loop().run_in_executor(pool, work)
