"""Streams the documents or conversations out of a file, whatever its format."""

from collections import Counter
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any, NamedTuple

from tierserve.errors import TierserveError
from tierserve_train.data.errors import DataError
from tierserve_train.data.formats.arrow_files import read_arrow, read_parquet
from tierserve_train.data.formats.columns import MESSAGES, Columns, Reader, folded
from tierserve_train.data.formats.csv_files import read_csv
from tierserve_train.data.formats.json_files import read_json, read_json_lines
from tierserve_train.data.formats.text_files import kind, pieces
from tierserve_train.data.messages import Conversation, read_conversation

READERS: dict[str, Reader] = {
    ".jsonl": read_json_lines,
    ".ndjson": read_json_lines,
    ".json": read_json,
    ".csv": read_csv,
    ".tsv": read_csv,
    ".parquet": read_parquet,
    ".arrow": read_arrow,
    ".feather": read_arrow,
}

EMPTY_FILE = "empty file{s}"
NULL_TEXT = "record{s} with a null or empty text"
UNANSWERED = "conversation{s} with no assistant turn"


class TextPiece(NamedTuple):
    """A document's text, or a part of it if the file is too long to hold."""

    text: str
    ends_document: bool = True


Document = TextPiece | Conversation


class DocumentReader:
    """Reads files, and keeps count of the records that it leaves out."""

    def __init__(self, field: str | None = None, *, skip_unanswered: bool = False) -> None:
        self._columns, self._skip_unanswered = Columns(field), skip_unanswered
        self._skipped = Counter[str]()
        self._first_skipped = dict[str, str]()

    def read(self, path: Path) -> Iterator[tuple[str, Document]]:
        """Yields each document after its file and line. A plain file is one document, and so is a record."""
        empty = True
        try:
            if reader := READERS.get(kind(path)):
                for place, column, record in reader(path, self._columns):
                    empty = False
                    if document := self._document(place, column, record):
                        yield place, document
            else:
                for text in pieces(path):
                    empty = False
                    yield str(path), TextPiece(text, ends_document=False)
                if not empty:
                    yield str(path), TextPiece("")
        except TierserveError:
            raise
        except Exception as error:  # each decompressor has errors of its own
            raise DataError(f"Cannot read {path}: {getattr(error, 'strerror', None) or error}.") from error
        if empty:
            self._skip(EMPTY_FILE, str(path))

    def notes(self) -> list[str]:
        return [*self._columns.notes] + [
            f"Skipped {count:,} {what.format(s='s' * (count > 1))} (first: {self._first_skipped[what]})."
            for what, count in self._skipped.items()
        ]

    def _document(self, place: str, column: str, record: Mapping[str, Any]) -> Document | None:
        value = record[column]
        if value is None or value == "" or value != value:  # pandas leaves NaN for a missing text
            self._skip(NULL_TEXT, place)
            return None
        if isinstance(value, list) or folded(column) == MESSAGES:
            conversation = read_conversation(place, column, record)
            if conversation and conversation.answers:
                return conversation
            if conversation and not self._skip_unanswered:
                raise DataError(
                    f"{place}: the conversation has no assistant turn to learn from. "
                    "Add the answer, or leave such conversations out with --skip-unanswered."
                )
            self._skip(UNANSWERED if conversation else NULL_TEXT, place)
            return None
        if not isinstance(value, str):
            fix = "Fix the record, or name another column with --text-field"
            raise DataError(f"{place}: {column!r} must be a string, not {value!r:.60}. {fix}.")
        try:
            value.encode()
        except UnicodeEncodeError:
            raise DataError(f"{place}: {column!r} holds half of a surrogate pair. Fix or remove the record.") from None
        return TextPiece(value)

    def _skip(self, what: str, place: str) -> None:
        self._skipped[what] += 1
        self._first_skipped.setdefault(what, place)
