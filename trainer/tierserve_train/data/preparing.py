"""Tokenizes files into a prepared corpus, on every core and in constant memory."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from datetime import datetime
from functools import partial
from itertools import chain, islice
from pathlib import Path
from typing import Any, TypeVar

import numpy as np

from tierserve.backends.threads import available_threads
from tierserve.model.model import Vocabulary
from tierserve_train import files
from tierserve_train.data import workers
from tierserve_train.data.chat_tokenizer import ChatTokenizer, chat_vocabulary
from tierserve_train.data.corpus import Ids
from tierserve_train.data.errors import DataError
from tierserve_train.data.reader import Document, DocumentReader, TextPiece
from tierserve_train.data.shards import is_shard_source, read_shards
from tierserve_train.data.sources import expand
from tierserve_train.data.splits import Split
from tierserve_train.data.store import Chunk, Prepared, is_corpus, open_corpus, write_corpus
from tierserve_train.data.tokenizer import end_of_text, train_vocabulary
from tierserve_train.progress import say

CHARACTERS_AT_ONCE = 2**17  # for one worker; the tokenizer takes about 100 bytes of memory for each
HOW_TO_MIX = "Prepare each by itself or, if they are to be trained on, give each its share with --weights"

Item = TypeVar("Item")


@dataclass(frozen=True)
class ReadOptions:
    """How files are read and tokenized."""

    field: str | None = None  # None looks for `text` and `messages`
    chat_template: str | None = None  # takes the place of the vocabulary's
    skip_unanswered: bool = False
    workers: int | None = None
    teacher_template: str | None = None  # for a vocabulary with no template of its own

    def reader(self) -> DocumentReader:
        return DocumentReader(self.field, skip_unanswered=self.skip_unanswered)

    def parallel_map(self, make: Callable[[], Callable[[Item], Chunk]], tasks: Iterable[Item]) -> Iterator[Chunk]:
        return workers.in_order(make, tasks, self.workers or available_threads())


def prepare(
    sources: Sequence[Path],
    folder: Path,
    vocabulary: Vocabulary | None,
    *,
    vocab_size: int,
    seq_len: int,
    reading: ReadOptions,
    split: Split = "train",
) -> Prepared:
    """Without a vocabulary it trains one of `vocab_size`."""
    paths = expand(sources, split, say)
    if prepared := next(filter(is_corpus, paths), None):
        raise DataError(f"{prepared} is already prepared: give it to `run`, alone or beside other data.")
    packed = {is_shard_source(path) for path in paths}
    if len(packed) > 1:
        raise DataError(f"Tar shards and text cannot share a corpus. {HOW_TO_MIX}.")
    with files.new_folder(folder) as scratch:
        if packed.pop():
            _prepare_shards(paths, scratch, vocabulary, reading, vocab_size, seq_len + 1)
        else:
            _prepare_documents(paths, scratch, vocabulary, reading, vocab_size)
    return open_corpus(folder)


def _prepare_shards(
    paths: Sequence[Path], folder: Path, vocabulary: Vocabulary | None, reading: ReadOptions, size: int, length: int
) -> None:
    if vocabulary is None:
        raise DataError("Tar shards hold ids, not text: name their tokenizer with --tokenizer.")
    groups = _groups(read_shards(paths, length, size), lambda row: 4 * len(row))
    chunks = reading.parallel_map(partial(_RowMeasurer, vocabulary), groups)
    write_corpus(folder, chunks, vocabulary, max(size, vocabulary.size), row_length=length)


def _prepare_documents(
    paths: Sequence[Path], folder: Path, vocabulary: Vocabulary | None, reading: ReadOptions, size: int
) -> None:
    # Every file's first record is read now, so that a wrong column in the last file is not found hours from now.
    firsts = (first for path in paths for first in islice(reading.reader().read(path), 1))
    is_text = [isinstance(document, TextPiece) for document in _of_one_kind(firsts)]
    vocabulary, reader = vocabulary or train_vocabulary(paths, reading.reader(), size), reading.reader()
    stream = _of_one_kind(chain.from_iterable(map(reader.read, paths)))
    groups: Iterator[Any] = _groups(stream, lambda document: len(document.text) + 1)
    if not all(is_text):
        vocabulary = chat_vocabulary(vocabulary, reading.chat_template, reading.teacher_template)
        chunks = reading.parallel_map(partial(ChatTokenizer, vocabulary, datetime.now()), groups)
    else:
        start = Chunk(np.array([vocabulary.start_id]), 0)
        between = list(dict.fromkeys([end_of_text(vocabulary), vocabulary.start_id]))
        chunks = chain([start], reading.parallel_map(partial(_TextTokenizer, vocabulary, between), groups))
    try:
        write_corpus(folder, chunks, vocabulary, vocabulary.size)
    finally:  # the skipped records may explain an error that the data holds no text
        for note in reader.notes():
            say(note)


def _of_one_kind(documents: Iterable[tuple[str, Document]]) -> Iterator[Document]:
    places = dict[bool, str]()
    for place, document in documents:
        places.setdefault(isinstance(document, TextPiece), place)
        if len(places) > 1:
            raise DataError(f"{places[True]} holds text, and {places[False]} a conversation. {HOW_TO_MIX}.")
        yield document


def _groups(items: Iterable[Item], characters: Callable[[Item], int]) -> Iterator[list[Item]]:
    group, held = [], 0
    for item in items:
        group.append(item)
        if (held := held + characters(item)) >= CHARACTERS_AT_ONCE:
            yield group
            group, held = [], 0
    if group:
        yield group


@dataclass(frozen=True)
class _TextTokenizer:
    """Every document lies between the id that the server starts one with and the id that it stops at."""

    vocabulary: Vocabulary
    between: list[int]  # the ids that separate two documents

    def __post_init__(self) -> None:
        self.vocabulary.tokenizer.no_truncation()  # a tokenizer.json may ask for either
        self.vocabulary.tokenizer.no_padding()

    def __call__(self, pieces: Sequence[TextPiece]) -> Chunk:
        texts, ids = [piece.text for piece in pieces], []
        encodings = self.vocabulary.tokenizer.encode_batch_fast(texts, add_special_tokens=False)
        for piece, encoding in zip(pieces, encodings, strict=True):
            ids += encoding.ids + self.between * piece.ends_document
        return Chunk(np.array(ids, dtype=np.int64), sum(len(text.encode()) for text in texts))


@dataclass(frozen=True)
class _RowMeasurer:
    vocabulary: Vocabulary

    def __call__(self, rows: Sequence[Ids]) -> Chunk:
        texts = self.vocabulary.tokenizer.decode_batch([row.tolist() for row in rows])
        return Chunk(np.concatenate(rows), sum(len(text.encode()) for text in texts))
