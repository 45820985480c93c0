"""Keeps the server running when nothing reads its standard output or error.

The descriptor itself is replaced by a pipe that is always emptied, so this covers whatever writes to it: the log,
native libraries, and the processes that we start.
"""

import atexit
import faulthandler
import os
import select
import stat
import termios
import threading
import tty
from contextlib import suppress
from queue import SimpleQueue

BACKLOG_BYTES = 1024 * 1024
READ_BYTES = 64 * 1024  # all that a pipe holds, so that a read ends where a write did
EXIT_SECONDS = 1  # for the reader to take the last lines


class LogRelay:
    """Passes on what is written to a descriptor. While `BACKLOG_BYTES` wait unread, new lines are dropped."""

    def __init__(self, descriptor: int) -> None:
        self.original = os.dup(descriptor)
        self._descriptor = descriptor
        self._backlog: SimpleQueue[bytes] = SimpleQueue()
        # Each count is written by one thread alone.
        self._bytes_in = self._bytes_out = self._overflowed = self._unwritable = 0
        self._source, sink = _terminal_like(descriptor) if os.isatty(descriptor) else os.pipe()
        os.dup2(sink, descriptor)
        os.close(sink)
        self._writer = threading.Thread(target=self._write, daemon=True)
        self._writer.start()
        threading.Thread(target=self._read, daemon=True).start()
        atexit.register(self._finish)

    @property
    def dropped_lines(self) -> int:
        return self._overflowed + self._unwritable

    def _read(self) -> None:
        with suppress(OSError):  # a pseudo-terminal raises this at its end, where a pipe gives no bytes
            while data := os.read(self._source, READ_BYTES):
                if self._bytes_in - self._bytes_out > BACKLOG_BYTES:
                    self._overflowed += data.count(b"\n")
                else:
                    self._bytes_in += len(data)
                    self._backlog.put(data)
        self._backlog.put(b"")

    def _write(self) -> None:
        while data := self._backlog.get():
            written = 0
            try:
                while written < len(data):
                    try:
                        written += os.write(self.original, data[written:])
                    except BlockingIOError:  # whoever started us may have made it non-blocking
                        select.select([], [self.original], [])
            except OSError:  # the reader has gone
                self._unwritable += data.count(b"\n", written)
            self._bytes_out += len(data)

    def _finish(self) -> None:
        os.dup2(os.open(os.devnull, os.O_WRONLY), self._descriptor)  # this closes the pipe, so both threads end
        self._writer.join(EXIT_SECONDS)


def relay_output() -> list[LogRelay]:
    """Relays standard output and error until the process exits. A file needs no relay, since it never blocks."""
    relays = {descriptor: LogRelay(descriptor) for descriptor in (1, 2) if _has_reader(descriptor)}
    if 2 in relays:  # a crash would end the relay before it had passed the report on
        faulthandler.enable(relays[2].original)
    return list(relays.values())


def _has_reader(descriptor: int) -> bool:
    try:
        mode = os.fstat(descriptor).st_mode
    except OSError:  # it is closed
        return False
    return stat.S_ISFIFO(mode) or stat.S_ISSOCK(mode) or os.isatty(descriptor)


def _terminal_like(terminal: int) -> tuple[int, int]:
    """A pseudo-terminal to use in place of a pipe, since downloads show their progress only on a terminal."""
    source, sink = os.openpty()
    tty.setraw(sink)
    termios.tcsetwinsize(sink, termios.tcgetwinsize(terminal))
    return source, sink
