"""Which of a data set's files are data, and which split each belongs to, going by their names."""

import re
from collections.abc import Iterable, Mapping
from pathlib import PurePath
from typing import Literal

from tierserve_train.data.formats.text_files import kind
from tierserve_train.data.reader import READERS

Split = Literal["train", "validation"]  # what the data is wanted for

DATA_KINDS = (*READERS, ".txt", ".text", ".md", ".markdown", ".rst", ".raw")
_ABOUT_THE_DATA = re.compile(
    r"(readme|licen[cs]e)(\.\w+)?|(dataset_infos?|dataset_dict|datapackage|dataset-metadata|sweep)\.json", re.IGNORECASE
)
_SPLIT_WORDS = {"train": "train", "training": "train", "test": "test", "testing": "test"}
_SPLIT_WORDS |= dict.fromkeys(("validation", "valid", "val", "dev", "eval"), "validation")
_PREFERRED = {"train": ("train",), "validation": ("validation", "test")}


def is_data(path: PurePath) -> bool:
    return kind(path) in DATA_KINDS and not _ABOUT_THE_DATA.fullmatch(path.name)


def by_split(names: Iterable[str]) -> dict[str, list[str]]:
    """As in `train-00.jsonl`, `wiki.valid.raw` or `test/a.txt`. Empty unless every name has its split."""
    splits = dict[str, list[str]]()
    for name in names:
        if not (split := _split_of(name)):
            return {}
        splits.setdefault(split, []).append(name)
    return splits


def preferred(splits: Mapping[str, object], wanted: Split) -> str | None:
    """The only split, or the only one of the first kind that suits. None leaves it to the user."""
    if len(splits) == 1:
        return next(iter(splits))
    for usual in _PREFERRED[wanted]:
        if usual in splits:
            return usual
        if like := [name for name in splits if _split_of(name) == usual]:
            return like[0] if len(like) == 1 else None
    return None


def _split_of(name: str) -> str | None:
    return next((_SPLIT_WORDS[word] for word in re.findall("[a-z]+", name.lower()) if word in _SPLIT_WORDS), None)
