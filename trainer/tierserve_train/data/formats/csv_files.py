"""CSV and TSV, as spreadsheets and scripts save them."""

import csv
from collections.abc import Iterator
from itertools import islice
from pathlib import Path
from typing import Any, NamedTuple

from tierserve_train.data.errors import DataError
from tierserve_train.data.formats.columns import Columns, Record
from tierserve_train.data.formats.text_files import kind, lines

DELIMITERS = ",;\t|"
NO_DELIMITER = "\0"  # a file with a NUL is refused, so this never splits a line
HEADER_WITHIN = 20  # lines; a title or a `sep=;` may stand above it
LONGEST_CELL = 2**27  # characters; the module's own limit is less than a book


class _Header(NamedTuple):
    line: int
    names: list[str]
    delimiter: str


def read_csv(path: Path, columns: Columns) -> Iterator[Record]:
    csv.field_size_limit(LONGEST_CELL)
    if not (header := _header(path, columns)):
        return
    column, width = columns.choose(header.names, f"{path}, line {header.line}"), len(header.names)
    quoted = kind(path) != ".tsv" or header.delimiter not in ("\t", NO_DELIMITER) or _is_quoted(path, header)
    if not quoted:
        columns.notes[f"{path} does not quote its cells as CSV does, so its quotation marks are read as text."] = None
    for line, cells in _rows(path, header, quoted):
        place, filled = f"{path}, line {line}", any(map(str.strip, cells))
        if filled and (len(cells) < width or any(map(str.strip, cells[width:]))):
            raise DataError(
                f"{place}: the row has {len(cells)} cell{'s' * (len(cells) > 1)}, and the header {width}. "
                f"Put a cell that holds {header.delimiter!r} or a line break in double quotes."
            )
        if filled and cells != header.names:  # files that were joined repeat their header
            yield place, column, dict(zip(header.names, cells, strict=False))


def _header(path: Path, columns: Columns) -> _Header | None:
    """The first line with the wanted column, under whichever delimiter. Only lines of one cell may stand above it."""
    seen = []
    for number, line in enumerate(islice(lines(path), HEADER_WITHIN), 1):
        readings = [_Header(number, _names(line, delimiter), delimiter) for delimiter in DELIMITERS]
        header = max(readings, key=lambda each: (bool(columns.candidates(each.names)), len(each.names)))
        if columns.candidates(header.names):
            # In a file of one column, the commas are the text's own.
            return header if header.delimiter in line else header._replace(delimiter=NO_DELIMITER)
        seen += [header] * bool(header.names)
        if sum(map(bool, header.names)) > 1 and not line.startswith("#"):
            break
    if not seen:
        return None
    likeliest = max(seen, key=lambda each: sum(map(bool, each.names)))
    raise columns.missing(likeliest.names, f"{path}, line {likeliest.line}")


def _names(line: str, delimiter: str) -> list[str]:
    names = next(csv.reader([line.rstrip("\n")], delimiter=delimiter, skipinitialspace=True), [])
    while names and not names[-1].strip():
        names.pop()
    return names


def _is_quoted(path: Path, header: _Header) -> bool:
    """pandas quotes a TSV's cells. Most other programs do not, and then a cell may well begin with a quotation mark."""
    try:
        return all(len(cells) >= len(header.names) or not cells for _, cells in _rows(path, header, quoted=True))
    except _BadQuotes:
        return False


class _BadQuotes(DataError):
    pass


def _rows(path: Path, header: _Header, quoted: bool) -> Iterator[tuple[int, list[str]]]:
    source = islice(lines(path), header.line - 1, None)
    spaced = f"{header.delimiter} " in next(source)  # as typed by hand: `id, text`
    quoting: Any = csv.QUOTE_MINIMAL if quoted else csv.QUOTE_NONE
    reader = csv.reader(source, delimiter=header.delimiter, quoting=quoting, skipinitialspace=spaced, strict=True)
    line = header.line + 1
    try:
        for cells in reader:
            yield line, cells
            line = header.line + reader.line_num + 1
    except csv.Error:
        fix = 'Put the whole cell in double quotes, and write each quotation mark inside it twice, as ""'
        raise _BadQuotes(f"{path}, line {line}: a quoted cell does not end where its cell does. {fix}.") from None
