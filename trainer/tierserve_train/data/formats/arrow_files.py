"""Parquet, and Arrow as a stream (which `datasets` saves) or as a file (Feather)."""

from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

from tierserve_train.data.errors import optional
from tierserve_train.data.formats.columns import CHAT_COLUMNS, Columns, Record

ROWS_AT_ONCE = 256


def read_parquet(path: Path, columns: Columns) -> Iterator[Record]:
    with optional("pyarrow.parquet").ParquetFile(path, buffer_size=2**20, pre_buffer=False) as file:
        names = _wanted(file.schema_arrow.names, path, columns)
        yield from _records(file.iter_batches(ROWS_AT_ONCE, columns=names), names, path)


def read_arrow(path: Path, columns: Columns) -> Iterator[Record]:
    ipc = optional("pyarrow.ipc")
    with optional("pyarrow").OSFile(str(path)) as file:  # not mapped, so that what has been read leaves the memory
        is_file = file.read_at(6, 0) == b"ARROW1"
        file.seek(0)
        reader = ipc.open_file(file) if is_file else ipc.open_stream(file)
        batches = map(reader.get_batch, range(reader.num_record_batches)) if is_file else reader
        yield from _records(batches, _wanted(reader.schema.names, path, columns), path)


def _wanted(names: list[str], path: Path, columns: Columns) -> list[str]:
    column = columns.choose(names, str(path))
    return [column, *(name for name in CHAT_COLUMNS if name in names and name != column)]


def _records(batches: Iterable[Any], names: list[str], path: Path) -> Iterator[Record]:
    rows = (
        row
        for batch in batches
        for first in range(0, len(batch), ROWS_AT_ONCE)
        for row in batch.select(names).slice(first, ROWS_AT_ONCE).to_pylist()
    )
    for number, row in enumerate(rows, 1):
        yield f"{path}, row {number}", names[0], row
