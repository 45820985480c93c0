"""From what the user names as data, to files: a file, a folder tree, a glob, or a data set on the hub."""

import glob
import hashlib
import os
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path

from tierserve.model.formats.files import read_json
from tierserve_train.data import hub
from tierserve_train.data.errors import DataError
from tierserve_train.data.shards import is_shard_source
from tierserve_train.data.splits import DATA_KINDS, Split, by_split, is_data, preferred
from tierserve_train.data.store import RECORD_FILE, is_corpus

DATASET_FILE, SPLITS_FILE = "state.json", "dataset_dict.json"  # of `save_to_disk` in the datasets library
OUR_FILES = ("run.json", "model.json")  # a run may lie inside its data's folder, and must not become data

Tell = Callable[[str], object]


def expand(sources: Sequence[Path], split: Split, tell: Tell = lambda _: None) -> list[Path]:
    """Files, prepared folders and folders of shards, in a fixed order. `tell` hears what was chosen or left out."""
    paths = []
    for source in sources:
        if matches := local_matches(source):
            paths += [path for match in matches for path in _contents(match, split, tell)]
        elif name := hub.parse(source):
            paths += hub.download(name, split, tell)
        elif glob.has_magic(str(source)):
            raise DataError(f"No file matches {source}: check the pattern.")
        else:
            raise DataError(f"There is no file {source}: check the path.")
    return paths


def local_matches(source: Path) -> list[Path]:
    path = Path(os.path.expanduser(source))  # noqa: PTH111 (Path's own raises for an unknown user)
    if path.exists():
        return [path]
    matches = sorted(map(Path, glob.glob(str(path), recursive=True)))  # noqa: PTH207 (it may be absolute)
    # `**` gives a folder and then what it holds.
    return [match for match in matches if match.is_file()] if "**" in path.parts else matches


def name_of(source: Path) -> str:
    """The name for a model card: a file's name without its path, or a data set's id."""
    name = None if local_matches(source) else hub.parse(source)
    return str(name) if name else source.name or source.resolve().name


def fingerprint(sources: Sequence[Path], split: Split) -> list[str]:
    """A digest of each file's content, so that moving the data does not change a run's identity."""
    digests = []
    for path in expand(sources, split):
        parts = [path / RECORD_FILE] if is_corpus(path) else sorted(path.glob("*.tar")) if path.is_dir() else [path]
        for part in parts:
            with part.open("rb") as file:
                digests.append(hashlib.file_digest(file, "sha256").hexdigest())
    return digests


def _contents(path: Path, split: Split, tell: Tell) -> list[Path]:
    if not path.is_dir() or is_corpus(path) or is_shard_source(path):
        return [path]
    if (path / SPLITS_FILE).is_file():
        splits = {name: [path / name] for name in read_json(path / SPLITS_FILE).get("splits", ())}
    else:
        found = list(_walk(path, set()))
        data = [each for each in found if each.is_file() and is_data(each)]
        if not data:
            raise DataError(
                f"{path} holds no file that ends in {', '.join(DATA_KINDS)}. Name prepared folders one by one, and "
                f"other files by a pattern in quotes, as in '{path}/**/*.py'."
            )
        if others := sorted(set(found).difference(data)):
            examples = ", ".join(str(each.relative_to(path)) for each in others[:3])
            tell(f"Left out {len(others):,} of the entries in {path} as not data, such as {examples}.")
        named = by_split(each.relative_to(path).as_posix() for each in data)
        if len(named) < 2:
            return data
        splits = {name: [path / each for each in names] for name, names in named.items()}
    if not (chosen := preferred(splits, split)):
        raise DataError(f"{path} has the splits {', '.join(splits)}: name the folder or the files of one.")
    tell(f"Reading the split {chosen!r} of {path}, which has {', '.join(splits)}.")
    return [file for each in splits[chosen] for file in _contents(each, split, tell)]


def _walk(folder: Path, seen: set[Path]) -> Iterator[Path]:
    """The files, and the folders that are not entered. Links are followed, each folder once."""
    if folder.resolve() in seen:
        return
    seen.add(folder.resolve())
    if (folder / DATASET_FILE).is_file() and (listed := read_json(folder / DATASET_FILE).get("_data_files")):
        yield from (folder / entry["filename"] for entry in listed)  # and not the caches that `map` leaves beside them
        return
    for path in sorted(folder.iterdir()):
        if path.name.startswith(".") or path.name == "__MACOSX":
            continue
        ours = path.suffix == ".partial" or is_corpus(path) or any((path / name).is_file() for name in OUR_FILES)
        yield from _walk(path, seen) if path.is_dir() and not ours else [path]
