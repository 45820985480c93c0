"""JSON Lines, and JSON arrays of any size."""

import json
import re
from collections.abc import Iterable, Iterator
from pathlib import Path

from tierserve_train.data.errors import DataError
from tierserve_train.data.formats.columns import TEXT, Columns, Record
from tierserve_train.data.formats.text_files import lines, pieces

_SPACE = re.compile(r"[ \t\r\n]*")
_LONGEST_WORD = 16  # a piece may end inside `-Infinity` or an escaped surrogate pair


def read_json_lines(path: Path, columns: Columns) -> Iterator[Record]:
    for number, line in enumerate(lines(path), 1):
        if not line.strip():
            continue
        place = f"{path}, line {number}"
        try:
            record = json.loads(line)
        except (ValueError, RecursionError) as error:
            fix = "Each line must hold one object, unless the file's name ends in .json"
            raise DataError(f"{place}: not valid JSON ({_reason(error)}). {fix}.") from None
        if not isinstance(record, dict):
            raise DataError(f'{place}: each line must hold one object, such as {{"{columns.named or TEXT}": "..."}}.')
        yield place, columns.choose(list(record), place), record


def read_json(path: Path, columns: Columns) -> Iterator[Record]:
    """An array of objects or of strings, or objects one after another, however they are laid out on lines."""
    for place, value in _Scanner(pieces(path), path).values():
        if isinstance(value, dict):
            yield place, columns.choose(list(value), place), value
        elif isinstance(value, str | None):
            yield place, TEXT, {TEXT: value}
        else:
            raise DataError(f'{place}: each record must be an object, such as {{"{columns.named or TEXT}": "..."}}.')


class _Scanner:
    """Hands the standard decoder one record at a time, since it would hold a whole file in memory."""

    def __init__(self, source: Iterable[str], path: Path) -> None:
        self._source, self._path = iter(source), path
        self._text, self._at, self._line = "", 0, 1
        self._decode = json.JSONDecoder().raw_decode

    def values(self) -> Iterator[tuple[str, object]]:
        while first := self._peek():
            if first != "[":
                yield self._place(), self._value()
                continue
            self._advance(self._at + 1)
            number = 0
            while self._peek() != "]":
                if number:
                    if self._peek() != ",":
                        raise DataError(f"{self._place()}: not valid JSON (Expecting ',' or ']'). Fix the file.")
                    self._advance(self._at + 1)
                    self._peek()
                number += 1
                yield f"{self._place()}, record {number}", self._value()
            self._advance(self._at + 1)

    def _place(self) -> str:
        return f"{self._path}, line {self._line}"

    def _value(self) -> object:
        while True:
            try:
                value, end = self._decode(self._text, self._at)
            except json.JSONDecodeError as error:
                cut = error.msg.startswith("Unterminated string") or len(self._text) - error.pos < _LONGEST_WORD
                if cut and self._read_more():
                    continue
                self._advance(error.pos)
                raise DataError(f"{self._place()}: not valid JSON ({error.msg}). Fix the file.") from None
            except (ValueError, RecursionError) as error:
                raise DataError(f"{self._place()}: not valid JSON ({_reason(error)}). Fix the file.") from None
            self._advance(end)
            return value

    def _peek(self) -> str:
        """The next character that is not white space, or nothing at the end."""
        while True:
            space = _SPACE.match(self._text, self._at)
            assert space
            self._advance(space.end())
            if self._at < len(self._text) or not self._read_more():
                return self._text[self._at : self._at + 1]

    def _advance(self, to: int) -> None:
        self._line += self._text.count("\n", self._at, to)
        self._at = to

    def _read_more(self) -> bool:
        """At least doubles what is held, so that a long record is not decoded again for each of its pieces."""
        parts, added = [self._text[self._at :]], 0
        while added <= len(parts[0]) and (piece := next(self._source, "")):
            parts.append(piece)
            added += len(piece)
        if added:
            self._text, self._at = "".join(parts), 0
        return added > 0


def _reason(error: Exception) -> str:
    return "nested too deeply" if isinstance(error, RecursionError) else getattr(error, "msg", str(error))
