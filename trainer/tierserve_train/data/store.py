"""A prepared corpus on disk: one flat file of ids, a record of what it holds, and its tokenizer."""

import hashlib
from collections.abc import Iterable
from contextlib import ExitStack
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from tierserve.model.formats.files import read_json
from tierserve.model.model import Vocabulary
from tierserve.model.tokenization.tokenizer import TOKENIZER_FILE
from tierserve.model.tokenization.vocabulary import read_vocabulary
from tierserve_train import files
from tierserve_train.data.chat_corpus import ChatCorpus
from tierserve_train.data.corpus import Ids, write_vocabulary
from tierserve_train.data.errors import DataError
from tierserve_train.data.text_corpus import TextCorpus
from tierserve_train.progress import progress_bar

RECORD_FILE = "corpus.json"
TOKENS_FILE = "tokens.bin"
SCORED_FILE = "scored.bin"  # of conversations: a byte for each id
BOUNDS_FILE = "bounds.bin"  # of conversations: 0, and where each sequence ends
BOUND = np.dtype("<i8")

# Conversations have a version of their own, so that a release that would train on their prompts refuses them.
TEXT_VERSION, CHAT_VERSION = 1, 2

Prepared = TextCorpus | ChatCorpus


class Chunk(NamedTuple):
    ids: Ids
    text_bytes: int  # that the predicted ids stand for
    scored: NDArray[np.bool_] | None = None  # of conversations
    lengths: NDArray[np.int64] | None = None  # of their sequences


def is_corpus(path: Path) -> bool:
    """The record alone does not say so: a folder of data may well have a file of that name."""
    return (path / RECORD_FILE).is_file() and any((path / name).exists() for name in (TOKENS_FILE, TOKENIZER_FILE))


def open_corpus(folder: Path) -> Prepared:
    record = read_json(folder / RECORD_FILE)
    if (version := record.get("format_version")) not in (TEXT_VERSION, CHAT_VERSION):
        known = f"we read {TEXT_VERSION} and {CHAT_VERSION}"
        raise DataError(f"{folder / RECORD_FILE} has format_version {version!r} and {known}: upgrade tierserve.")
    ids = _mapped(folder / TOKENS_FILE, np.dtype(record["dtype"]), record["tokens"])
    common = {"vocabulary": read_vocabulary(folder), "id_limit": record["id_limit"], "text_bytes": record["bytes"]}
    if version == CHAT_VERSION:
        scored = _mapped(folder / SCORED_FILE, np.dtype(np.bool_), len(ids))
        bounds = _mapped(folder / BOUNDS_FILE, BOUND, record["sequences"] + 1)
        return ChatCorpus(ids=ids, scored=scored, bounds=bounds, targets=record["scored"], **common)
    row_length = record["row_length"]
    targets = len(ids) if row_length else len(ids) - 1  # the id that opens a stream is never predicted
    return TextCorpus(ids=ids, row_length=row_length, targets=targets, **common)


def write_corpus(
    folder: Path, chunks: Iterable[Chunk], vocabulary: Vocabulary, limit: int, row_length: int = 0
) -> None:
    dtype = np.dtype("<u2" if limit <= 2**16 else "<u4")
    tokens = text_bytes = top_id = scored = sequences = 0
    digests, opened = dict[str, Any](), dict[str, Any]()
    with ExitStack() as stack, progress_bar("tokenizing", " tokens") as bar:

        def append(name: str, values: NDArray[Any]) -> None:
            if name not in opened:
                opened[name], digests[name] = stack.enter_context((folder / name).open("wb")), hashlib.sha256()
            opened[name].write(values.data)
            digests[name].update(values.data)

        for chunk in chunks:
            append(TOKENS_FILE, chunk.ids.astype(dtype))
            if chunk.scored is not None and chunk.lengths is not None:
                append(SCORED_FILE, chunk.scored)
                append(BOUNDS_FILE, np.array([0] * (not tokens) + [*(tokens + chunk.lengths.cumsum())], BOUND))
                scored, sequences = scored + int(chunk.scored.sum()), sequences + len(chunk.lengths)
            tokens, text_bytes = tokens + len(chunk.ids), text_bytes + chunk.text_bytes
            top_id = max(top_id, int(chunk.ids.max(initial=0)))
            bar.update(len(chunk.ids))
    if tokens < 2:
        lack = f"no sequence of {row_length} ids or more" if row_length else "no text"
        raise DataError(f"The data holds {lack}: check the files.")
    write_vocabulary(vocabulary, folder)
    # A run knows a prepared corpus by this file's bytes, so the same text must always give the same keys in one order.
    record = {"format_version": TEXT_VERSION, "dtype": dtype.str, "tokens": tokens, "bytes": text_bytes}
    record |= {"id_limit": top_id + 1, "row_length": row_length, "sha256": digests[TOKENS_FILE].hexdigest()}
    if sequences:
        record |= {"format_version": CHAT_VERSION, "sequences": sequences, "scored": scored}
        record |= {"scored_sha256": digests[SCORED_FILE].hexdigest(), "bounds_sha256": digests[BOUNDS_FILE].hexdigest()}
    files.write_record(folder / RECORD_FILE, record)


def _mapped(path: Path, dtype: np.dtype[Any], count: int) -> NDArray[Any]:
    if not path.exists() or path.stat().st_size != count * dtype.itemsize:
        raise DataError(f"{path} is not the size that {RECORD_FILE} says: copy or prepare it again.")
    return np.memmap(path, dtype, mode="r")
