"""Opens a file of text, compressed or not."""

import bz2
import gzip
import io
import lzma
import re
from collections.abc import Callable, Iterator
from pathlib import Path, PurePath
from typing import IO, Any

from tierserve_train.data.errors import DataError, optional

PIECE_CHARACTERS = 2**16  # a file may be of any size, so it is read in pieces of about this many
NOT_TEXT = re.compile("[\0\ud800-\udfff]")  # bytes that were not UTF-8 arrive as surrogates


def _zstd(path: Path) -> Any:
    """Unlike the zstandard package, Arrow notices when a file was cut short."""
    return optional("pyarrow").input_stream(path, compression="zstd")


OPENERS: dict[str, Callable[[Path], Any]] = {
    ".gz": gzip.open,
    ".bz2": bz2.open,
    ".xz": lzma.open,
    ".zst": _zstd,
    ".zstd": _zstd,
}


def kind(path: PurePath) -> str:
    """The suffix that gives a file's format, under that of its compression."""
    return (path.with_suffix("") if path.suffix.lower() in OPENERS else path).suffix.lower()


def lines(path: Path) -> Iterator[str]:
    with _open(path) as file:
        for number, line in enumerate(file, 1):
            yield _checked(line, path, number)


def pieces(path: Path) -> Iterator[str]:
    """Each ends with its line, unless that is very long."""
    with _open(path) as file:
        number = 1
        while text := file.read(PIECE_CHARACTERS) + file.readline(PIECE_CHARACTERS):
            yield _checked(text, path, number)
            number += text.count("\n")


def _open(path: Path) -> IO[str]:
    opener = OPENERS.get(path.suffix.lower())
    return io.TextIOWrapper(opener(path) if opener else path.open("rb"), "utf-8-sig", "surrogateescape")


def _checked(text: str, path: Path, first_line: int) -> str:
    if ("\0" in text or not text.isascii()) and (fault := NOT_TEXT.search(text)):
        line = first_line + text.count("\n", 0, fault.start())
        fix = "It has a NUL character: remove that, or save" if fault[0] == "\0" else "Save"
        raise DataError(f"{path}, line {line}: this is not UTF-8 text. {fix} the file as UTF-8.")
    return text
