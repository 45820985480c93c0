"""Streams documents out of plain text, JSON Lines and Parquet."""

import bz2
import gzip
import importlib
import io
import json
import lzma
import re
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import IO, Any, NamedTuple

from tierserve.errors import TierserveError

PIECE_CHARACTERS = 2**16  # a plain file may be of any size, so it is read in pieces of about this many
NOT_TEXT = re.compile("[\0\ud800-\udfff]")  # bytes that were not UTF-8 arrive as surrogates


class DataError(TierserveError):
    """A corpus that cannot be read, or does not suit the model."""


class Piece(NamedTuple):
    text: str
    ends_document: bool = True


def _optional(module: str) -> Any:
    try:
        return importlib.import_module(module)
    except ImportError:
        raise DataError(f"Reading this file needs {module}: install tierserve[train].") from None


OPENERS: dict[str, Callable[[Path], Any]] = {
    ".gz": gzip.open,
    ".bz2": bz2.open,
    ".xz": lzma.open,
    # Unlike the zstandard package, Arrow notices when a file was cut short.
    ".zst": lambda path: _optional("pyarrow").input_stream(path, compression="zstd"),
}


def read_text(paths: Sequence[Path], field: str) -> Iterator[Piece]:
    """A file's name gives its format. A plain file is one document, and so is a record of the others."""
    for path in paths:
        try:
            yield from _read_file(path, field)
        except TierserveError:
            raise
        except Exception as error:  # each decompressor has errors of its own
            raise DataError(f"Cannot read {path}: {getattr(error, 'strerror', None) or error}.") from error


def _read_file(path: Path, field: str) -> Iterator[Piece]:
    opener = OPENERS.get(path.suffix.lower())
    kind = (path.with_suffix("") if opener else path).suffix.lower()
    if kind == ".parquet":
        yield from _parquet(path, field)
        return
    with io.TextIOWrapper(opener(path) if opener else path.open("rb"), "utf-8-sig", "surrogateescape") as file:
        yield from _json_lines(file, path, field) if kind in (".jsonl", ".ndjson", ".json") else _plain(file, path)


def _plain(file: IO[str], path: Path) -> Iterator[Piece]:
    line, empty = 1, True
    while text := file.read(PIECE_CHARACTERS) + file.readline(PIECE_CHARACTERS):
        if fault := NOT_TEXT.search(text):
            line += text.count("\n", 0, fault.start())
            raise DataError(f"{path}, line {line}: this is not UTF-8 text. Save the file as UTF-8.")
        line, empty = line + text.count("\n"), False
        yield Piece(text, ends_document=False)
    if not empty:
        yield Piece("")


def _json_lines(file: IO[str], path: Path, field: str) -> Iterator[Piece]:
    for number, line in enumerate(file, 1):
        if not line.strip():
            continue
        place = f"{path}, line {number}"
        if NOT_TEXT.search(line):
            raise DataError(f"{place}: this is not UTF-8 text. Save the file as UTF-8.")
        try:
            record = json.loads(line)
        except (ValueError, RecursionError) as error:
            reason = getattr(error, "msg", "nested too deeply")
            raise DataError(f"{place}: not valid JSON ({reason}). Each line must hold one object.") from None
        if not isinstance(record, dict):
            raise DataError(f'{place}: each line must hold one object, such as {{"{field}": "..."}}.')
        if field not in record:
            raise DataError(f"{place}: there is no {field!r} among {list(record)[:10]}. Name one with --text-field.")
        yield from _document(record[field], place, field)


def _parquet(path: Path, field: str) -> Iterator[Piece]:
    with _optional("pyarrow.parquet").ParquetFile(path, buffer_size=2**20, pre_buffer=False) as file:
        if field not in (names := file.schema_arrow.names):
            raise DataError(f"{path} has no column {field!r} among {names[:10]}. Name one with --text-field.")
        values = (value for batch in file.iter_batches(256, columns=[field]) for value in batch[0].to_pylist())
        for number, value in enumerate(values, 1):
            yield from _document(value, f"{path}, row {number}", field)


def _document(text: object, place: str, field: str) -> Iterator[Piece]:
    if not isinstance(text, str):
        raise DataError(f"{place}: {field!r} must be a string, not {text!r:.60}. Fix or remove the record.")
    try:
        text.encode()
    except UnicodeEncodeError:
        raise DataError(f"{place}: {field!r} holds half of a surrogate pair. Fix or remove the record.") from None
    if text:
        yield Piece(text)
