"""Data in each format, and a tokenizer whose ids can be read."""

import io

import pyarrow
import pyarrow.ipc
import pyarrow.parquet

from tests.train.training import GOLDEN
from tierserve.model.tokenization.vocabulary import read_vocabulary
from tierserve_train.data.preparing import ReadOptions, prepare

BYTES = read_vocabulary(GOLDEN / "shell")  # an id is a byte, and 256 ends a text


def parquet(**columns):
    file = io.BytesIO()
    pyarrow.parquet.write_table(pyarrow.table(columns), file)
    return file.getvalue()


def arrow(writer=pyarrow.ipc.new_stream, **columns):
    file, table = io.BytesIO(), pyarrow.table(columns)
    with writer(file, table.schema) as out:
        out.write_table(table, max_chunksize=1)
    return file.getvalue()


def prepared(folder, name, content, seq_len=3, **reading):
    (folder / name).write_bytes(content)
    return prepare(
        [folder / name], folder / "out", BYTES, vocab_size=50432, seq_len=seq_len, reading=ReadOptions(**reading)
    )
