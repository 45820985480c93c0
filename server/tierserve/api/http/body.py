"""Reads and parses a JSON body within the limits."""

import asyncio
from codecs import BOM_UTF8
from typing import Any

import orjson
from starlette.datastructures import Headers
from starlette.requests import ClientDisconnect, Request
from starlette.types import Scope

from tierserve.api.errors import ApiError, retry_in
from tierserve.api.http.limits import HEAVY_BYTES, MAX_BODY_BYTES, MAX_HELD_BYTES, MAX_NESTING
from tierserve.errors import InvalidRequest
from tierserve.serving import json_size


class BodyReader:
    """Reads bodies, and bounds the total size of the heavy ones. Each counts until its request has been answered."""

    def __init__(self, timeout: float) -> None:
        self._timeout = timeout
        self._held: dict[int, int] = {}  # bytes, by the `id` of each request's `scope["state"]`

    async def read(self, request: Request) -> bytes:
        _check_size(int(request.headers.get("content-length", 0)))
        _check_coding(request.headers)
        body = bytearray()
        try:
            async with asyncio.timeout(self._timeout):
                async for chunk in request.stream():
                    body += chunk
                    self._reserve(request.scope, len(body))
        except (TimeoutError, ClientDisconnect):
            message = f"The body did not arrive whole within {self._timeout:g} s."
            raise ApiError(408, message, "body_timeout", headers={"connection": "close"}) from None
        return bytes(body)

    def release(self, scope: Scope) -> None:
        self._held.pop(id(scope["state"]), None)

    def _reserve(self, scope: Scope, size: int) -> None:
        _check_size(size)
        if size > HEAVY_BYTES:
            self._held[id(scope["state"])] = size
            if sum(self._held.values()) > MAX_HELD_BYTES:
                message = "Too many large requests are in flight. Try again shortly."
                raise ApiError(429, message, "too_many_large_bodies", headers=retry_in(1))


def _check_size(size: int) -> None:
    if size > MAX_BODY_BYTES:
        raise ApiError(413, f"The body is larger than the limit of {MAX_BODY_BYTES} bytes.", "body_too_large")


def _check_coding(headers: Headers) -> None:
    """Refuses a compressed body, since a few kilobytes of it could cause megabytes' worth of work."""
    if headers.get("content-encoding", "").lower() not in ("", "identity"):
        message = "The body has a Content-Encoding, which is not supported: send it uncompressed."
        raise ApiError(415, message, "unsupported_encoding", headers={"accept-encoding": "identity"})
    if headers.get("transfer-encoding", "chunked").lower() != "chunked":
        message = "The only Transfer-Encoding that is supported is chunked: send the body uncompressed."
        raise ApiError(400, message, "unsupported_encoding")


def parse_json(body: bytes) -> Any:
    json_size.check_size([body], "the body")
    try:
        data = orjson.loads(body.removeprefix(BOM_UTF8))
    except orjson.JSONDecodeError as error:
        raise InvalidRequest(f"The body is not valid JSON: {error}.") from None
    if json_size.nesting(body) > MAX_NESTING:
        raise InvalidRequest(f"The body is nested deeper than the limit of {MAX_NESTING} levels.")
    return data
