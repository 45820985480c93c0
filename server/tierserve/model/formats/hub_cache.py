"""Which copy of a repository in Hugging Face's cache to use offline.

The cache points a branch at its new commit as soon as one file of that commit arrives, whoever fetches it. So we keep a
note beside it of the last commit that was whole.
"""

import os
from contextlib import suppress
from pathlib import Path
from urllib.parse import quote

from tierserve.errors import ModelError
from tierserve.model.formats.files import HUB_CONFIG_FILE, SPEC_FILE, weight_files
from tierserve.model.tokenization.tokenizer import TOKENIZER_FILES
from tierserve.model.tokenization.vocabulary import VOCABULARY_FILES

FIRST_FILES = (SPEC_FILE, HUB_CONFIG_FILE, *TOKENIZER_FILES)  # every usable repository has one of these


def cached_copy(repo: str, revision: str | None) -> Path | None:
    """The folder that the cache has for the revision, unless it lacks something that the noted one has."""
    from huggingface_hub import try_to_load_from_cache

    files = (try_to_load_from_cache(repo, name, revision=revision) for name in FIRST_FILES)
    latest = next((Path(file).parent for file in files if isinstance(file, str)), None)
    with suppress(OSError, ValueError):
        noted = _storage(repo) / "snapshots" / _note(repo, revision or "main").read_text(encoding="ascii")
        if has_weights(noted) and not (latest and has_weights(latest) and _settings(latest) >= _settings(noted)):
            return noted
    return latest


def note_whole_copy(repo: str, revision: str | None, folder: Path) -> None:
    """For the revision that was asked for, which may have moved on since, and any other that points at the folder."""
    refs, commit = _storage(repo) / "refs", folder.name.encode()
    with suppress(OSError):  # the cache may be read-only, and then nothing updates it
        others = [ref for ref in refs.rglob("*") if ref.is_file() and ref.read_bytes().strip() == commit]
        for name in {revision or "main", *(ref.relative_to(refs).as_posix() for ref in others)}:
            note = _note(repo, name)
            note.parent.mkdir(exist_ok=True)
            partial = note.with_suffix(f".{os.getpid()}")
            partial.write_bytes(commit)
            partial.replace(note)


def has_weights(folder: Path) -> bool:
    """We fetch the weights last and each file appears whole, so a copy of ours that has them has everything."""
    try:
        return all((folder / name).exists() for name in weight_files(folder))
    except ModelError:
        return False


def _settings(folder: Path) -> set[str]:
    return {name for name in (SPEC_FILE, HUB_CONFIG_FILE, *VOCABULARY_FILES) if (folder / name).exists()}


def _storage(repo: str) -> Path:
    from huggingface_hub import constants

    return Path(constants.HF_HUB_CACHE).expanduser() / f"models--{repo.replace('/', '--')}"


def _note(repo: str, revision: str) -> Path:
    return _storage(repo) / "tierserve" / f"{quote(revision, safe='')}.commit"
