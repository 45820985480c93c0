"""The authors' tokenized data: tar shards in which each member is one packed sequence of ids."""

import gzip
import json
import random
import tarfile
import zlib
from collections.abc import Iterator, Sequence
from pathlib import Path

import numpy as np

from tierserve_train.data.corpus import Ids
from tierserve_train.data.errors import DataError

PROMPT_END = 50300  # targets before the last of these are not trained on
PADDING = 50400


def is_shard_source(path: Path) -> bool:
    return path.suffix == ".tar" or (path.is_dir() and any(path.glob("*.tar")))


def read_shards(sources: Sequence[Path], length: int, vocab_size: int) -> Iterator[Ids]:
    """Rows of `length` ids. A shorter sequence is dropped, and a longer one gives a random window."""
    windows = random.Random(0)
    for source in sources:
        for shard in _shards(source) if source.is_dir() else [source]:
            for ids in _sequences(shard, vocab_size):
                if len(ids) >= length:
                    start = windows.randint(0, len(ids) - length)
                    yield ids[start : start + length]


def apply_markers(inputs: Ids, targets: Ids, ignored: int) -> tuple[Ids, Ids]:
    """What the two marker ids ask for, on one row."""
    targets = targets.copy()
    if (ends := np.flatnonzero(targets == PROMPT_END)).size:
        targets[: ends[-1]] = ignored
        # The marker at target j is input j + 1, so the two rows stay aligned once it is gone from both.
        inputs, targets = (
            np.pad(row[row != PROMPT_END], (0, int((row == PROMPT_END).sum())), constant_values=PADDING)
            for row in (inputs, targets)
        )
    return inputs, np.where(targets == PADDING, ignored, targets)


def _shards(folder: Path) -> list[Path]:
    manifest = folder / "manifest.jsonl"
    if not manifest.exists():
        return sorted(folder.glob("*.tar"))
    shards = []
    for number, line in enumerate(manifest.read_text("utf-8-sig", errors="replace").splitlines(), 1):
        try:
            shards += [folder / f"{json.loads(line)['shard']}.tar"] if line.strip() else []
        except (ValueError, KeyError, TypeError):
            raise DataError(f'{manifest}, line {number}: each line must be like {{"shard": "NAME"}}.') from None
    return shards


def _sequences(shard: Path, vocab_size: int) -> Iterator[Ids]:
    place = str(shard)
    try:
        with tarfile.open(shard, "r|*") as archive:
            for member in archive:
                place = f"{shard}, member {member.name!r}"
                if member.name.endswith((".json.gz", ".txt")) and (file := archive.extractfile(member)):
                    content = file.read()
                    ids = np.array(json.loads(gzip.decompress(content) if member.name.endswith(".gz") else content))
                    if ids.ndim != 1 or (ids.size and ids.dtype.kind != "i"):
                        raise ValueError("it is not a list of token ids")
                    if ids.size and ids.max() >= vocab_size:
                        raise ValueError(f"the id {ids.max()} needs a --vocab-size above {vocab_size}")
                    yield ids % vocab_size
    except (OSError, EOFError, ValueError, tarfile.TarError, zlib.error) as error:
        raise DataError(f"Cannot read {place}: {getattr(error, 'strerror', None) or error}.") from error
