"""Data sets on the Hugging Face Hub, by name. Only their data files are fetched: no script of theirs is run."""

import hashlib
import json
import re
from collections.abc import Callable, Mapping, Sequence
from fnmatch import fnmatchcase
from pathlib import Path, PurePosixPath
from typing import Any, NamedTuple

from tierserve.model.formats.hub import LISTING_TIMEOUT, is_hub_id
from tierserve_train import files
from tierserve_train.data.errors import DataError, optional
from tierserve_train.data.formats.text_files import kind
from tierserve_train.data.reader import READERS
from tierserve_train.data.splits import DATA_KINDS, Split, by_split, is_data, preferred

# A `Path` keeps one of the prefix's two slashes.
_NAME = re.compile(
    r"(?P<prefix>hf:/+datasets/)?(?P<repo>\w[\w.-]*/\w[\w.-]*)(@(?P<revision>[^/:]+))?"
    r"((?P<choices>(:[^:]+){1,2})|/(?P<pattern>.+))?",
    re.ASCII,
)


class Name(NamedTuple):
    repo: str
    revision: str | None
    choices: tuple[str, ...]  # a subset, a split, or both
    pattern: str | None

    def __str__(self) -> str:
        repo = f"{self.repo}@{self.revision}" if self.revision else self.repo
        return f"hf://datasets/{repo}/{self.pattern}" if self.pattern else ":".join([repo, *self.choices])


def parse(source: Path) -> Name | None:
    """None for what looks like a mistyped path, which is then not sent to the hub."""
    if not (match := _NAME.fullmatch(source.as_posix())):
        return None
    repo = match["repo"]
    if not match["prefix"] and (match["pattern"] or not is_hub_id(repo) or kind(Path(repo)) in (*DATA_KINDS, ".tar")):
        return None
    return Name(repo, match["revision"], tuple((match["choices"] or "").split(":")[1:]), match["pattern"])


def download(name: Name, split: Split, tell: Callable[[str], object]) -> list[Path]:
    """Into the usual cache, all from one commit. When the hub is out of reach, the last whole copy is used."""
    client, errors = optional("huggingface_hub"), optional("huggingface_hub.errors")
    cache = Path(client.constants.HF_HUB_CACHE)
    # The cache alone cannot say whether a download was finished, and half a data set must not pass for the whole.
    key = hashlib.sha256(f"{name} {split}".encode()).hexdigest()[:16]
    receipt = cache / f"datasets--{name.repo.replace('/', '--')}" / f"tierserve-{key}.json"
    try:
        info = client.HfApi().dataset_info(name.repo, revision=name.revision, timeout=LISTING_TIMEOUT)
    except Exception as error:  # the classes of the network's faults change with the client's version
        copy = [cache / path for path in files.read_record(receipt)["files"]] if receipt.exists() else []
        if not (copy and all(path.exists() for path in copy)):
            raise _explained(error, name, errors) from error
        tell(f"The hub did not give {name}, so this is the cached copy.")
        return copy
    listed = sorted(file.rfilename for file in info.siblings or ())
    what, names = _chosen(name, listed, getattr(info.card_data, "configs", None) or [], split)
    tell(f"Reading {what} of {name.repo} at commit {info.sha[:12]}: {len(names):,} file{'s' * (len(names) > 1)}.")
    try:
        paths = [
            Path(client.hf_hub_download(name.repo, each, repo_type="dataset", revision=info.sha)) for each in names
        ]
    except Exception as error:
        raise _explained(error, name, errors) from error
    record = {"format_version": files.FORMAT_VERSION, "files": [str(path.relative_to(cache)) for path in paths]}
    if not receipt.exists() or receipt.read_text() != json.dumps(record):  # the cache may be read-only
        receipt.write_text(json.dumps(record))
    return paths


def _chosen(
    name: Name, listed: Sequence[str], configs: Sequence[Mapping[str, Any]], wanted: Split
) -> tuple[str, list[str]]:
    """What is read, in words, and its files."""
    if name.pattern:
        if not (names := _matching(listed, [name.pattern, f"{name.pattern}/**"], any_kind=True)):
            raise DataError(f"No file of {name.repo} matches {name.pattern}: check the pattern.")
        return name.pattern, names
    config, choices = _subset(name, configs)
    splits = {split: names for split, names in _splits(config, listed).items() if names}
    if not splits:
        raise DataError(
            f"{name.repo} has no data file that we read, and its script is never run. Name its files, as in "
            f"'hf://datasets/{name.repo}/data/*', or save it with the datasets library and give the folder."
        )
    split = ":".join(choices) or preferred(splits, wanted)
    if split not in splits:
        subsets = f" and the subsets {_names(configs)}" if len(configs) > 1 else ""
        example = ":".join([name.repo, *([str(config.get("config_name"))] if subsets else []), next(iter(splits))])
        raise DataError(f"{name.repo} has the splits {', '.join(splits)}{subsets}: name one, as in {example}.")
    return f"the split {split!r}", splits[split]


def _subset(name: Name, configs: Sequence[Mapping[str, Any]]) -> tuple[Mapping[str, Any], tuple[str, ...]]:
    """The card's entry for the subset, and the choices that are left."""
    named = {str(config.get("config_name")): config for config in configs}
    if name.choices and name.choices[0] in named:
        return named[name.choices[0]], name.choices[1:]
    usual = [config for key, config in named.items() if config.get("default") or key == "default" or len(named) == 1]
    if named and not usual:
        raise DataError(f"{name.repo} has the subsets {_names(configs)}: name one, as in {name.repo}:{min(named)}.")
    return next(iter(usual), {}), name.choices


def _splits(config: Mapping[str, Any], listed: Sequence[str]) -> dict[str, list[str]]:
    """As the card says, or else as the files' names do."""
    folder = PurePosixPath(config.get("data_dir") or "")

    def matching(patterns: Any) -> list[str]:
        return _matching(listed, [str(folder / each) for each in _as_list(patterns)])

    if not (stated := config.get("data_files")):
        names = matching("**")
        names = [each for each in names if kind(Path(each)) in READERS] or names  # beside tables, prose is about them
        return by_split(names) or by_split(filter(lambda each: by_split([each]), names)) or {"train": names}
    entries = _as_list(stated)
    if all(isinstance(entry, dict) for entry in entries):
        return {str(entry.get("split")): matching(entry.get("path") or []) for entry in entries}
    return {"train": matching(entries)}


def _matching(names: Sequence[str], patterns: Sequence[str], *, any_kind: bool = False) -> list[str]:
    return [
        name
        for name in names
        if (any_kind or is_data(Path(name))) and not any(part.startswith(".") for part in name.split("/"))
        if any(_matches(name.split("/"), pattern.split("/")) for pattern in patterns)
    ]


def _matches(parts: Sequence[str], pattern: Sequence[str]) -> bool:
    if not (parts and pattern):
        return not (parts or pattern)
    if pattern[0] == "**":
        return len(pattern) == 1 or any(_matches(parts[at:], pattern[1:]) for at in range(len(parts)))
    return fnmatchcase(parts[0], pattern[0]) and _matches(parts[1:], pattern[1:])


def _as_list(value: Any) -> list[Any]:
    return value if isinstance(value, list) else [value]


def _names(configs: Sequence[Mapping[str, Any]]) -> str:
    return ", ".join([str(config.get("config_name")) for config in configs[:30]] + ["..."] * (len(configs) > 30))


def _explained(error: Exception, name: Name, errors: Any) -> DataError:
    if isinstance(error, errors.GatedRepoError):
        return DataError(f"{name.repo} is gated: accept its terms on huggingface.co and set HF_TOKEN.")
    if isinstance(error, errors.RepositoryNotFoundError | errors.HFValidationError):
        return DataError(f"{name.repo} is neither a file nor a Hugging Face data set: check the name, or set HF_TOKEN.")
    if isinstance(error, errors.RevisionNotFoundError):
        return DataError(f"{name.repo} has no revision {name.revision!r}: put a branch, tag or commit after the @.")
    reason = " ".join(str(error).split())
    return DataError(f"There is no file {name.repo}, and the hub did not give it ({reason}): check both.")
