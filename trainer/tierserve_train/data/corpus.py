"""A tokenized corpus: a folder with one flat file of ids, a record of what it holds, and its tokenizer."""

import hashlib
import json
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from tierserve.model.model import Vocabulary
from tierserve.model.vocabulary import read_vocabulary, vocabulary_files
from tierserve_train import files
from tierserve_train.data.shards import Ids, is_shard_source, read_shards
from tierserve_train.data.text import DataError, Piece, read_text
from tierserve_train.data.tokenizer import train_vocabulary
from tierserve_train.progress import progress_bar

RECORD_FILE = "corpus.json"
TOKENS_FILE = "tokens.bin"
CHARACTERS_AT_ONCE = 2**19  # the tokenizer takes about 100 bytes of memory for each

Chunk = tuple[Ids, int]  # ids, and how many bytes of text they stand for


@dataclass(frozen=True)
class Corpus:
    ids: NDArray[Any]
    vocabulary: Vocabulary
    id_limit: int  # above every id
    bytes_per_token: float
    row_length: int = 0  # of sequences that came packed; 0 for a stream of documents

    def split(self, tokens: int) -> tuple["Corpus", "Corpus"]:
        """Holds out the end: `tokens`, or a twentieth if that is less."""
        unit = self.row_length or 1
        cut = len(self.ids) - max(2, unit, min(tokens, len(self.ids) // 20) // unit * unit)
        return replace(self, ids=self.ids[:cut]), replace(self, ids=self.ids[cut:])


def is_corpus(path: Path) -> bool:
    return (path / RECORD_FILE).is_file()


def open_corpus(folder: Path) -> Corpus:
    record = files.read_record(folder / RECORD_FILE)
    dtype = np.dtype(record["dtype"])
    if (folder / TOKENS_FILE).stat().st_size != record["tokens"] * dtype.itemsize:
        raise DataError(f"{folder / TOKENS_FILE} is not the size that {RECORD_FILE} says: copy or prepare it again.")
    ids = np.memmap(folder / TOKENS_FILE, dtype, mode="r")
    row_length = record["row_length"]
    text_tokens = len(ids) if row_length else len(ids) - 1  # the id that opens a stream is never predicted
    return Corpus(ids, read_vocabulary(folder), record["id_limit"], record["bytes"] / text_tokens, row_length)


def fingerprint(paths: Sequence[Path]) -> list[str]:
    """Tells sources apart by their content, wherever they lie."""
    digests = []
    for path in paths:
        _check_source(path, alone=len(paths) == 1)
        parts = [path / RECORD_FILE] if is_corpus(path) else sorted(path.glob("*.tar")) if path.is_dir() else [path]
        for part in parts:
            with part.open("rb") as file:
                digests.append(hashlib.file_digest(file, "sha256").hexdigest())
    return digests


def prepare(
    paths: Sequence[Path],
    folder: Path,
    vocabulary: Vocabulary | None,
    *,
    vocab_size: int,
    seq_len: int,
    field: str = "text",
) -> Corpus:
    """Tokenizes `paths` into `folder`, in constant memory. Without a vocabulary it trains one of `vocab_size`."""
    for path in paths:
        _check_source(path, alone=False)
    packed = {is_shard_source(path) for path in paths}
    if len(packed) > 1:
        raise DataError("Tar shards and text cannot share a corpus: give one kind or the other.")
    with files.new_folder(folder) as scratch:
        if packed.pop():
            if vocabulary is None:
                raise DataError("Tar shards hold ids, not text: name their tokenizer with --tokenizer.")
            rows = read_shards(paths, seq_len + 1, vocab_size)
            decode = vocabulary.tokenizer.decode
            chunks = ((row, len(decode(row.tolist()).encode())) for row in rows)
            _write(scratch, chunks, vocabulary, max(vocab_size, vocabulary.size), row_length=seq_len + 1)
        else:
            vocabulary = vocabulary or train_vocabulary(paths, field, vocab_size)
            _write(scratch, _tokenize(read_text(paths, field), vocabulary), vocabulary, vocabulary.size)
    return open_corpus(folder)


def write_vocabulary(vocabulary: Vocabulary, folder: Path) -> None:
    for name, content in vocabulary_files(vocabulary).items():
        if content is not None:
            (folder / name).write_text(content if isinstance(content, str) else json.dumps(content), encoding="utf-8")


def _check_source(path: Path, alone: bool) -> None:
    if not path.exists():
        raise DataError(f"There is no file {path}: check the path.")
    if is_corpus(path) and not alone:
        raise DataError(f"{path} is already prepared: give it alone to `run`, or prepare all the text together.")
    if path.is_dir() and not (is_corpus(path) or is_shard_source(path)):
        raise DataError(f"{path} holds neither a prepared corpus nor tar shards: name its files, as in {path}/*.")


def _tokenize(pieces: Iterable[Piece], vocabulary: Vocabulary) -> Iterator[Chunk]:
    """Every document lies between the id that the server starts one with and the id that it stops at."""
    if not vocabulary.eos_ids:
        raise DataError("The tokenizer has no end-of-text token: name one as eos_token in its tokenizer_config.json.")
    between = list(dict.fromkeys([vocabulary.eos_ids[0], vocabulary.start_id]))
    yield np.array([vocabulary.start_id]), 0
    for group in _groups(pieces):
        encodings = vocabulary.tokenizer.encode_batch_fast([piece.text for piece in group], add_special_tokens=False)
        ids = []
        for piece, encoding in zip(group, encodings, strict=True):
            ids += encoding.ids + between * piece.ends_document
        yield np.array(ids, dtype=np.int64), sum(len(piece.text.encode()) for piece in group)


def _groups(pieces: Iterable[Piece]) -> Iterator[list[Piece]]:
    group, characters = [], 0
    for piece in pieces:
        group.append(piece)
        if (characters := characters + len(piece.text)) >= CHARACTERS_AT_ONCE:
            yield group
            group, characters = [], 0
    yield group


def _write(folder: Path, chunks: Iterable[Chunk], vocabulary: Vocabulary, limit: int, row_length: int = 0) -> None:
    dtype = np.dtype("<u2" if limit <= 2**16 else "<u4")
    tokens = text_bytes = top_id = 0
    digest = hashlib.sha256()
    with (folder / TOKENS_FILE).open("wb") as file, progress_bar("tokenizing", " tokens") as bar:
        for ids, length in chunks:
            content = ids.astype(dtype).tobytes()
            file.write(content)
            digest.update(content)
            tokens, text_bytes, top_id = tokens + len(ids), text_bytes + length, max(top_id, int(ids.max(initial=0)))
            bar.update(len(ids))
    if tokens < 2:
        lack = f"no sequence of {row_length} ids or more" if row_length else "no text"
        raise DataError(f"The data holds {lack}: check the files.")
    write_vocabulary(vocabulary, folder)
    counts = {"tokens": tokens, "bytes": text_bytes, "id_limit": top_id + 1, "row_length": row_length}
    files.write_record(folder / RECORD_FILE, {"dtype": dtype.str, **counts, "sha256": digest.hexdigest()})
