"""One client's connection: uvicorn's fast HTTP parser, with the limits on size and time that it lacks.

docs/server.md says why we keep this parser.
"""

import asyncio
import sys
from collections import deque
from http import HTTPStatus
from typing import Any, Literal

import httptools
from uvicorn.protocols.http.httptools_impl import HttpToolsProtocol, RequestResponseCycle

from tierserve.api.http.limits import MAX_HEAD_BYTES, MAX_HEADERS, MAX_PIPELINED_BYTES, Timeouts

# The parser cannot be stopped, so it is fed this much at a time and the limits are checked in between.
PIECE_BYTES = 4096
READER_CHECKS = 4  # how many times in one body timeout we check that a client reads its response


class Connection(HttpToolsProtocol):
    def __init__(self, timeouts: Timeouts, **arguments: Any) -> None:
        super().__init__(**arguments)
        self._timeouts = timeouts
        self._arriving: Literal["head", "body"] | None = None
        self._unanswered: deque[RequestResponseCycle] = deque()  # the first is running, and the rest are pipelined
        self._unparsed = bytearray()
        self._discarding = False  # whether all further input is ignored
        self._field_bytes = 0  # of a head, or of the chunk extensions or trailers since the last byte of a body
        self._upgrade_at: int | None = None  # where the parser stopped, after a head that offers an upgrade

    def connection_made(self, transport: asyncio.Transport) -> None:  # type: ignore[override]
        super().connection_made(transport)
        self._deadline = self.loop.call_later(self._timeouts.header, self._time_out)
        self._check_client_reads(0, 0)

    def connection_lost(self, exc: Exception | None) -> None:
        self._deadline.cancel()
        self._reader_check.cancel()
        self._unparsed.clear()
        for cycle in self._unanswered:  # uvicorn would tell only the newest request of the disconnect
            cycle.disconnected = True
            cycle.message_event.set()
        self._unanswered.clear()
        self.pipeline.clear()
        super().connection_lost(exc)

    # Reading

    def data_received(self, data: bytes) -> None:
        if not self._discarding:
            self._unparsed += data
        while self._unparsed and not (self.pipeline or self.transport.is_closing()):
            piece = bytes(self._unparsed[:PIECE_BYTES])
            del self._unparsed[:PIECE_BYTES]
            self._parse(piece)
        if len(self._unparsed) > MAX_PIPELINED_BYTES:
            self._close_after(self._unanswered[0])
        if self.pipeline:
            self.flow.resume_reading()  # or a disconnect would go unseen

    def _parse(self, piece: bytes) -> None:
        self._field_bytes += len(piece)
        super().data_received(piece)
        if self._upgrade_at is not None:
            self._unparsed[:0], self._upgrade_at = self._head_without_upgrade() + piece[self._upgrade_at :], None
            self.parser = httptools.HttpRequestParser(self)
            self.parser.set_dangerous_leniencies(lenient_data_after_close=True)  # as uvicorn sets it
            self._field_bytes = 0
        elif self._field_bytes > MAX_HEAD_BYTES or len(self.headers or ()) > MAX_HEADERS:
            fields = "trailers" if self._arriving == "body" else "URL and headers"
            self.send_400_response(f"The {fields} are over the limit of {MAX_HEAD_BYTES} bytes or {MAX_HEADERS} lines.")

    def on_message_begin(self) -> None:
        super().on_message_begin()
        self._restart_deadline("head")

    def on_headers_complete(self) -> None:
        earlier = self.cycle
        super().on_headers_complete()
        if self.cycle is earlier:  # it offers an upgrade, and will be parsed again
            return
        self.headers = []  # or uvicorn would add the trailers to the request's headers
        self._unanswered.append(self.cycle)
        self._field_bytes = 0
        self._restart_deadline("body")
        if self.scope["http_version"] == "1.0":
            _adapt_to_http_1_0(self.cycle)

    def on_body(self, body: bytes) -> None:
        self._field_bytes = 0
        super().on_body(body)

    def on_message_complete(self) -> None:
        super().on_message_complete()
        self._field_bytes = 0
        self._restart_deadline(None)

    def on_response_complete(self) -> None:
        self._unanswered.popleft()
        super().on_response_complete()
        self._restart_deadline(self._arriving)
        self.data_received(b"")

    # Timeouts

    def _restart_deadline(self, arriving: Literal["head", "body"] | None) -> None:
        """Starts the timeout for what the client sends next. While a request runs, `BodyReader` does the timing."""
        self._arriving = arriving
        self._deadline.cancel()
        if not self._unanswered:
            timeouts = self._timeouts
            seconds = {"head": timeouts.header, "body": timeouts.body, None: timeouts.keep_alive}[arriving]
            self._deadline = self.loop.call_later(seconds, self._time_out)

    def _time_out(self) -> None:
        if self._arriving == "head":
            message = f"The URL and headers did not arrive whole within {self._timeouts.header:g} s."
            self._refuse(HTTPStatus.REQUEST_TIMEOUT, message)
        else:
            self.transport.close()

    def _check_client_reads(self, unsent_before: int, idle_checks: int) -> None:
        """Aborts the connection if the client has stopped reading. `close` would wait for the unsent bytes to go."""
        unsent = self.transport.get_write_buffer_size()
        idle_checks = idle_checks + 1 if unsent and unsent == unsent_before else 0
        if idle_checks == READER_CHECKS:
            self.transport.abort()
            return
        interval = self._timeouts.body / READER_CHECKS
        self._reader_check = self.loop.call_later(interval, self._check_client_reads, unsent, idle_checks)

    # Refusals

    def send_400_response(self, msg: str) -> None:
        self._refuse(HTTPStatus.BAD_REQUEST, msg)

    def _refuse(self, status: HTTPStatus, message: str) -> None:
        """Ends the connection. The error is sent only if the client cannot mistake it for part of another response."""
        if received := [cycle for cycle in self._unanswered if not cycle.more_body]:
            self._close_after(received[-1])
            return
        if not (self.transport.is_closing() or (self._arriving == "body" and self.cycle.response_started)):
            headers = f"content-type: text/plain\r\ncontent-length: {len(message)}\r\nconnection: close"
            self.transport.write(f"HTTP/1.1 {status.value} {status.phrase}\r\n{headers}\r\n\r\n{message}".encode())
        self.transport.close()

    def _close_after(self, last: RequestResponseCycle) -> None:
        """Closes after this response. HTTP requires the client to send again whatever it had pipelined behind it."""
        last.keep_alive = False
        self._discarding = True
        self._unparsed.clear()

    # Upgrades are declined. Uvicorn would lose the body of a request that offers one, as Java's client and
    # `curl --http2` do.

    def _should_upgrade(self) -> bool:
        """If this is true, uvicorn starts no request and calls `handle_websocket_upgrade`."""
        return any(name == b"upgrade" for name, _ in self.headers)

    def handle_websocket_upgrade(self) -> None:
        """Notes where the parser stopped, so that `_parse` can feed it the request again without the offer."""
        stop = sys.exception()
        assert isinstance(stop, httptools.HttpParserUpgrade)
        self._upgrade_at = stop.args[0]

    def _head_without_upgrade(self) -> bytes:
        start = b"%b %b HTTP/%b" % (self.parser.get_method(), self.url, self.parser.get_http_version().encode())
        return b"\r\n".join([start, *(b"%b: %b" % pair for pair in self.headers if pair[0] != b"upgrade"), b"\r\n"])


def _adapt_to_http_1_0(cycle: RequestResponseCycle) -> None:
    """HTTP/1.0 has neither chunks nor 100 Continue. A stream is sent unframed, and ends when the connection closes."""
    send = cycle.send

    async def send_unframed(message: Any) -> None:
        cycle.expected_content_length = len(message.get("body", b""))
        await send(message)

    cycle.chunked_encoding = cycle.waiting_for_100_continue = False
    cycle.send = send_unframed  # type: ignore[method-assign]
