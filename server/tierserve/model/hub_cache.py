"""Which copy of a repository in Hugging Face's cache to use offline.

The cache points a branch at its new commit as soon as one file of that commit arrives, whoever fetches it. So we keep a
note beside it of the last commit that was whole.
"""

import os
from contextlib import suppress
from pathlib import Path
from urllib.parse import quote

from tierserve.errors import ModelError
from tierserve.model.files import HUB_CONFIG_FILE, SPEC_FILE, weight_files
from tierserve.model.vocabulary import TOKENIZER_FILE

FIRST_FILES = (SPEC_FILE, HUB_CONFIG_FILE, TOKENIZER_FILE)  # whatever we can use has one of these


def cached_copy(repo: str, revision: str | None) -> Path | None:
    """The folder that the cache has for the revision, unless the noted one has more of what a model needs."""
    from huggingface_hub import try_to_load_from_cache

    files = (try_to_load_from_cache(repo, name, revision=revision) for name in FIRST_FILES)
    copies = [Path(file).parent for file in files if isinstance(file, str)]
    note = _note(repo, revision)
    with suppress(OSError, ValueError):
        if has_weights(noted := note.parents[1] / "snapshots" / note.read_text(encoding="ascii")):
            copies.append(noted)
    return max(copies, key=lambda folder: (has_weights(folder), (folder / TOKENIZER_FILE).exists()), default=None)


def note_whole_copy(repo: str, revision: str | None) -> None:
    """Call it before an update, and after one."""
    if (folder := cached_copy(repo, revision)) and has_weights(folder):
        note = _note(repo, revision)
        with suppress(OSError):  # the cache may be read-only, and then nothing updates it
            note.parent.mkdir(exist_ok=True)
            partial = note.with_suffix(f".{os.getpid()}")
            partial.write_text(folder.name, encoding="ascii")
            partial.replace(note)


def has_weights(folder: Path) -> bool:
    """The weights are fetched last and each file appears whole, so a copy that has them has everything."""
    try:
        return all((folder / name).exists() for name in weight_files(folder))
    except ModelError:
        return False


def _note(repo: str, revision: str | None) -> Path:
    from huggingface_hub import constants

    storage = Path(constants.HF_HUB_CACHE) / f"models--{repo.replace('/', '--')}"
    return storage / "tierserve" / f"{quote(revision or 'main', safe='')}.commit"
