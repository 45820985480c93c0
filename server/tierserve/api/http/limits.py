"""Bounds on what arrives over HTTP. Each lies well above real use, and docs/server.md lists them."""

from dataclasses import dataclass

MAX_HEAD_BYTES = 1024 * 1024  # the URL and the headers, or the trailers
MAX_HEADERS = 1024
MAX_PIPELINED_BYTES = 1024 * 1024  # sent ahead on one connection
MAX_BODY_BYTES = 8 * 1024 * 1024
HEAVY_BYTES = 256 * 1024  # a larger body is heavy: such bodies are processed one at a time
MAX_HELD_BYTES = 128 * 1024 * 1024  # of all the heavy bodies in flight together
MAX_NESTING = 64
MAX_TOKENIZE_LENGTH = 1_000_000  # bytes of UTF-8, or ids to detokenize


@dataclass(frozen=True)
class Timeouts:
    """How many seconds a client may keep the server waiting."""

    header: float = 30
    body: float = 60  # for a whole request body, or for any progress in reading a response
    # Longer than proxies keep theirs (60 to 600 s), so that we never close a connection as they reuse it.
    keep_alive: float = 620
