"""Writes that survive a crash: a file or folder appears whole, or not at all. Our stored formats carry a version."""

import fcntl
import json
import os
import shutil
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from tierserve.errors import TierserveError
from tierserve.model.formats.files import read_json

FORMAT_VERSION = 1  # of corpus.json, run.json and checkpoint.json, and of the folders that they describe
LOCK_FILE = ".lock"


def partial(path: Path) -> Path:
    """Where `path` is built."""
    return path.with_name(f"{path.name}.partial")


def write_text(path: Path, text: str) -> None:
    try:
        partial(path).write_text(text, encoding="utf-8")
        commit(path)
    finally:
        partial(path).unlink(missing_ok=True)


def write_record(path: Path, record: Mapping[str, Any]) -> None:
    write_text(path, json.dumps({"format_version": FORMAT_VERSION, **record}, indent=2) + "\n")


def read_record(path: Path) -> dict[str, Any]:
    record = read_json(path)
    if (version := record.pop("format_version", None)) != FORMAT_VERSION:
        raise TierserveError(f"{path} has format_version {version!r} and we read {FORMAT_VERSION}: upgrade tierserve.")
    return record


def commit(path: Path) -> None:
    """Moves what was built at `partial(path)` into place, once it is on the disk."""
    built = partial(path)
    for part in (*(built.iterdir() if built.is_dir() else ()), built):
        _sync(part)
    built.replace(path)
    _sync(path.parent)


def discard(folder: Path) -> None:
    """Renames the folder before deleting it, so that a crash leaves no half-deleted folder under its name."""
    if folder.exists():
        doomed = folder.with_name(f"{folder.name}.old")
        shutil.rmtree(doomed, ignore_errors=True)
        shutil.rmtree(folder.replace(doomed))


@contextmanager
def new_folder(folder: Path) -> Iterator[Path]:
    """Gives a scratch folder that becomes `folder` if all goes well."""
    if folder.exists() and (not folder.is_dir() or any(folder.iterdir())):
        raise TierserveError(f"{folder} already exists and is not an empty folder: choose another --out.")
    folder = folder.resolve()
    shutil.rmtree(partial(folder), ignore_errors=True)
    partial(folder).mkdir(parents=True)
    try:
        yield partial(folder)
        commit(folder)
    finally:
        shutil.rmtree(partial(folder), ignore_errors=True)


@contextmanager
def locked(folder: Path) -> Iterator[None]:
    """The system drops the lock when its holder dies, so a lock is never stale.

    NFS passes a lock on to other machines only for a regular file that is open for writing. The file stays
    afterwards, since another process could lock it at the moment that it is deleted.
    """
    with (folder / LOCK_FILE).open("a") as file:
        try:
            fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            raise TierserveError(f"Another process is training in {folder}: stop it, or change --out.") from None
        except OSError as error:
            raise TierserveError(
                f"Cannot lock {folder}: {error.strerror}. Mount it with locking (flock on Lustre), or change --out."
            ) from None
        yield


def _sync(path: Path) -> None:
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)
