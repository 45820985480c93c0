"""Reading a JSON body within the limits, and keeping heavy ones off the event loop."""

import asyncio
from codecs import BOM_UTF8
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import Any, TypeVar

import orjson
from starlette.requests import ClientDisconnect, Request
from starlette.types import Scope

from tierserve.api.errors import ApiError, retry_in
from tierserve.api.limits import MAX_BODY_BYTES, MAX_BODY_SECONDS, MAX_HELD_BYTES, MAX_NESTING
from tierserve.errors import InvalidRequest

Result = TypeVar("Result")

LIGHT_BYTES = 2048  # tokenized in about the time that a hop to a thread and back takes
HEAVY_BYTES = 256 * 1024


class Bodies:
    """Reads bodies, and bounds the memory of the large ones from their arrival until they are released."""

    def __init__(self) -> None:
        self._held: dict[int, int] = {}  # by the identity of a request's state

    async def read(self, request: Request) -> bytes:
        _check_size(int(request.headers.get("content-length", 0)))
        body = bytearray()
        try:
            async with asyncio.timeout(MAX_BODY_SECONDS):
                async for chunk in request.stream():
                    body += chunk
                    self._make_room(request.scope, len(body))
        except (TimeoutError, ClientDisconnect):
            raise ApiError(408, f"The body did not arrive whole within {MAX_BODY_SECONDS} s.", "body_timeout") from None
        return bytes(body)

    def release(self, scope: Scope) -> None:
        self._held.pop(id(scope["state"]), None)

    def _make_room(self, scope: Scope, size: int) -> None:
        _check_size(size)
        if size > HEAVY_BYTES:
            self._held[id(scope["state"])] = size
            if sum(self._held.values()) > MAX_HELD_BYTES:
                message = "Too many large requests are in flight. Try again shortly."
                raise ApiError(429, message, "too_many_large_bodies", headers=retry_in(1))


def _check_size(size: int) -> None:
    if size > MAX_BODY_BYTES:
        raise ApiError(413, f"The body is larger than the limit of {MAX_BODY_BYTES} bytes.", "body_too_large")


def parse_json(body: bytes) -> Any:
    try:
        data = orjson.loads(body.removeprefix(BOM_UTF8))
    except orjson.JSONDecodeError as error:
        raise InvalidRequest(f"The body is not valid JSON: {error}.") from None
    level: list[list[Any] | dict[str, Any]] = [[data]]
    for _ in range(MAX_NESTING + 1):
        level = [
            item
            for parent in level
            for item in (parent.values() if isinstance(parent, dict) else parent)
            if isinstance(item, (dict, list))
        ]
        if not level:
            return data
    raise InvalidRequest(f"The body is nested deeper than the limit of {MAX_NESTING} levels.")


class Lanes:
    """Runs light work at once, and the rest in threads. Huge bodies and schemas each wait only for their own kind."""

    def __init__(self) -> None:
        self._ordinary = ThreadPoolExecutor(4, "ordinary")
        self._heavy = ThreadPoolExecutor(1, "heavy")
        self._schemas = ThreadPoolExecutor(1, "schemas")

    async def run(self, size: int, work: Callable[[], Result], *, schema: bool = False) -> Result:
        if size <= LIGHT_BYTES and not schema:  # even a small schema can be slow to compile
            return work()
        lane = self._heavy if size > HEAVY_BYTES else self._schemas if schema else self._ordinary
        return await asyncio.get_running_loop().run_in_executor(lane, work)
