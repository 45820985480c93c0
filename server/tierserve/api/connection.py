"""Uvicorn's fast HTTP parser, with a limit on headers and with upgrades declined."""

import sys

import httptools
from uvicorn.protocols.http.httptools_impl import HttpToolsProtocol

from tierserve.api.limits import MAX_HEAD_BYTES


class Connection(HttpToolsProtocol):
    """Uvicorn would buffer headers without end, before any key is checked. It would also lose the body of a request
    that offers an upgrade, as Java's client and `curl --http2` do.
    """

    _head_bytes: int | None = None  # while a head is arriving
    _upgrade_at: int | None = None  # where the parser stopped, after a head that offers an upgrade

    def on_message_begin(self) -> None:
        self._head_bytes = 0
        super().on_message_begin()

    def on_headers_complete(self) -> None:
        self._head_bytes = None
        super().on_headers_complete()

    def data_received(self, data: bytes) -> None:
        super().data_received(data)
        while self._upgrade_at is not None:
            data, self._upgrade_at = self._head_without_upgrade() + data[self._upgrade_at :], None
            self.parser = httptools.HttpRequestParser(self)
            self.parser.set_dangerous_leniencies(lenient_data_after_close=True)  # as uvicorn sets it
            super().data_received(data)
        if self._head_bytes is not None:
            self._head_bytes += len(data)
            if self._head_bytes > MAX_HEAD_BYTES and not self.transport.is_closing():
                self.send_400_response(f"The URL and headers are larger than the limit of {MAX_HEAD_BYTES} bytes.")

    def _should_upgrade(self) -> bool:
        """Uvicorn then starts no request, and calls the next method in place of reading a body."""
        return any(name == b"upgrade" for name, _ in self.headers)

    def handle_websocket_upgrade(self) -> None:
        stop = sys.exception()
        assert isinstance(stop, httptools.HttpParserUpgrade)
        self._upgrade_at = stop.args[0]

    def _head_without_upgrade(self) -> bytes:
        start = b"%b %b HTTP/%b" % (self.parser.get_method(), self.url, self.parser.get_http_version().encode())
        return b"\r\n".join([start, *(b"%b: %b" % pair for pair in self.headers if pair[0] != b"upgrade"), b"\r\n"])
