"""Splits an answer's text into reasoning, text and calls. It does not matter how the text is chunked."""

import re

from tierserve.scheduling.messages import Thinking
from tierserve.text.cursor import Cursor, Resumable
from tierserve.text.pieces import Piece, Reasoning, Text
from tierserve.text.tools.reader import CallReader, ExpectedCalls

_LINE_BREAKS = re.compile(r"\n*")


class AnswerParser:
    """For one answer. `eager` says that nothing will cut it short, so that calls can stream as they are written."""

    def __init__(self, thinking: Thinking | None, expected: ExpectedCalls | None, *, eager: bool = False) -> None:
        self.thinking = bool(thinking and thinking.begun)  # whether the text so far ends inside the reasoning
        self._cursor, self._pieces = Cursor(), list[Piece]()
        self._calls = CallReader(expected, self._cursor, self._pieces.append, eager=eager) if expected else None
        self._reading = self._read(thinking)

    def push(self, text: str) -> list[Piece]:
        """Adds text, and returns the pieces that later text can no longer change."""
        self._cursor.text += text
        next(self._reading, None)
        pieces = self._pieces.copy()
        self._pieces.clear()
        return pieces

    def finish(self, text: str = "") -> list[Piece]:
        """Takes the last text, and gives all that was held back."""
        self._cursor.ended = True
        return self.push(text)

    def _read(self, thinking: Thinking | None) -> Resumable[None]:
        cursor = self._cursor
        if thinking and (thinking.begun or (yield from cursor.accept([thinking.opening]))):
            self.thinking = True
            yield from self._drop_line_breaks()
            if (yield from cursor.until(thinking.closing, lambda text: self._add(Reasoning(text)))):
                yield from cursor.accept([thinking.closing])
                self.thinking = False
                yield from self._drop_line_breaks()
        if self._calls:
            yield from self._calls.read()
        else:
            yield from cursor.until("", lambda text: self._add(Text(text)))

    def _drop_line_breaks(self) -> Resumable[None]:
        yield from self._cursor.skip(_LINE_BREAKS)
        self._cursor.take()

    def _add(self, piece: Reasoning | Text) -> None:
        if piece.text:
            self._pieces.append(piece)
