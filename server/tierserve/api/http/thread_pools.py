"""Keeps slow parsing, tokenizing and rendering off the event loop."""

import asyncio
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import TypeVar

from tierserve.api.http.limits import HEAVY_BYTES

Result = TypeVar("Result")

LIGHT_BYTES = 2048  # tokenized in about the time that a hop to a thread and back takes
SCHEMA_THREADS = 64  # they only wait, and a quick schema must find one free while slow ones take turns


class ThreadPools:
    """Runs light work at once, and the rest in threads. Huge bodies and schemas each wait only for their own kind."""

    def __init__(self) -> None:
        self._ordinary = ThreadPoolExecutor(4, "ordinary")
        self._heavy = ThreadPoolExecutor(1, "heavy")
        self._schemas = ThreadPoolExecutor(SCHEMA_THREADS, "schemas")

    async def run(self, size: int, work: Callable[[], Result], *, schema: bool = False, chat: bool = False) -> Result:
        """However small, a schema or a chat waits for another process, which compiles or renders it."""
        if size <= LIGHT_BYTES and not (schema or chat):
            return work()
        pool = self._heavy if size > HEAVY_BYTES else self._schemas if schema else self._ordinary
        return await asyncio.get_running_loop().run_in_executor(pool, work)
