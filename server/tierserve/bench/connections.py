"""A minimal HTTP/1.1 client for the load generator, built on httptools.

A stream's chunks go from the socket to a callback, and wake no task, so one core keeps up with thousands of streams.
"""

import asyncio
import ssl
import time
from base64 import b64encode
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Self, cast
from urllib.parse import quote, unquote_to_bytes, urlsplit

import httptools

from tierserve.errors import TierserveError

IDLE_SECONDS = 2  # an older connection is not reused: many servers close theirs at five


@dataclass
class HttpResponse:
    """A response, filled in as it arrives. The body of an event stream goes to `on_stream`, if there is one."""

    on_stream: Callable[[bytes], None] | None = None
    status: int | None = None
    headers: dict[bytes, bytes] = field(default_factory=dict)  # names are in lower case
    streamed: bool = False
    body: bytearray = field(default_factory=bytearray)


class Connections:
    """A pool of connections to one server. It has no size limit, or requests would queue here."""

    def __init__(self, url: str, api_key: str | None) -> None:
        parts = urlsplit(url)
        secure = parts.scheme == "https"
        self._host, self._port = parts.hostname or "", parts.port or (443 if secure else 80)
        self._tls = ssl.create_default_context() if secure else None
        try:
            authority = parts.netloc.rpartition("@")[2].encode("idna")
        except UnicodeError:
            raise TierserveError(f"{self._host} is not a valid host name. Check --url.") from None
        self._headers = b"Host: %b\r\nUser-Agent: tierserve\r\n" % authority
        if api_key and not api_key.isprintable():
            raise TierserveError("The API key has a line break or another control character: take it out.")
        if api_key:
            self._headers += b"Authorization: Bearer %b\r\n" % api_key.encode()
        elif parts.username:
            pair = unquote_to_bytes(f"{parts.username}:{parts.password or ''}")
            self._headers += b"Authorization: Basic %b\r\n" % b64encode(pair)
        self._idle = list[_Connection]()

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *_: object) -> None:
        for connection in self._idle:
            connection.transport.abort()

    async def request(self, url: str, json: bytes | None, response: HttpResponse) -> None:
        """A POST, or with no body a GET. Raises OSError, or what `on_stream` raised. Cancelling it hangs up."""
        path = quote(urlsplit(url).path, safe="/%:@+,=").encode()
        head = b"%b %b HTTP/1.1\r\n%b" % (b"GET" if json is None else b"POST", path, self._headers)
        if json is not None:
            head += b"Content-Type: application/json\r\nContent-Length: %d\r\n" % len(json)
        connection = await self._connection()
        try:
            await connection.exchange(head + b"\r\n" + (json or b""), response)
        except BaseException:
            connection.transport.abort()
            raise
        self._idle.append(connection)

    async def _connection(self) -> "_Connection":
        while self._idle:
            connection = self._idle.pop()
            if not connection.transport.is_closing() and time.monotonic() - connection.idle_since < IDLE_SECONDS:
                return connection
            connection.transport.abort()
        _, connection = await asyncio.get_running_loop().create_connection(
            _Connection, self._host, self._port, ssl=self._tls
        )
        return connection


class _Connection(asyncio.Protocol):
    """The methods that begin with `on_` are the parser's callbacks."""

    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        self.transport, self.idle_since = cast(asyncio.Transport, transport), 0.0
        self._parser, self._response = httptools.HttpResponseParser(self), HttpResponse()
        self._done: asyncio.Future[None] | None = None

    async def exchange(self, request: bytes, response: HttpResponse) -> None:
        if self.transport.is_closing():
            raise ConnectionError("the server closed the connection")
        self._response, self._done = response, asyncio.get_running_loop().create_future()
        self.transport.write(request)
        await self._done

    def data_received(self, data: bytes) -> None:
        try:
            self._parser.feed_data(data)
        except httptools.HttpParserCallbackError as error:
            self._finish(error.__context__, keep=False)
        except (httptools.HttpParserError, httptools.HttpParserUpgrade):
            self._finish(ConnectionError("the reply is not HTTP/1.1"), keep=False)

    def connection_lost(self, error: Exception | None) -> None:
        framed = self._response.headers.keys() & {b"content-length", b"transfer-encoding"}
        if framed or not self._response.status:  # an unframed body ends, with no error, when the connection closes
            error = error or ConnectionError("the server closed the connection")
        self._finish(error, keep=False)

    def on_header(self, name: bytes, value: bytes) -> None:
        self._response.headers[name.lower()] = value

    def on_headers_complete(self) -> None:
        response, status = self._response, self._parser.get_status_code()
        if status >= 200:  # a 1xx comes before the real response
            response.status = status
            kind = response.headers.get(b"content-type", b"").lower()
            response.streamed = status == 200 and kind.startswith(b"text/event-stream")

    def on_body(self, data: bytes) -> None:
        response = self._response
        if response.streamed and response.on_stream:
            response.on_stream(data)
        else:
            response.body += data

    def on_message_complete(self) -> None:
        if self._response.status:
            self._finish(None, keep=self._parser.should_keep_alive())

    def _finish(self, error: BaseException | None, keep: bool) -> None:
        self._response, self.idle_since = HttpResponse(), time.monotonic()
        if not keep:
            self.transport.abort()
        with suppress(asyncio.InvalidStateError):  # it was cancelled, or has its answer
            if self._done and error:
                self._done.set_exception(error)
            elif self._done:
                self._done.set_result(None)
