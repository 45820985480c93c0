"""Downloads from Hugging Face into its usual cache. Files are asked for by name, so no pickle or code arrives.

The client is imported late: a host that serves only folders need not have it.
"""

import logging
import re
from dataclasses import dataclass
from pathlib import Path

from tierserve.errors import ModelError
from tierserve.model.architectures import hub_spec
from tierserve.model.config import parse_spec
from tierserve.model.formats.files import (
    HUB_CONFIG_FILE,
    INDEX_FILE,
    SPEC_FILE,
    WEIGHTS_FILE,
    read_json,
    refuse_gguf,
    weight_files,
)
from tierserve.model.formats.hub_cache import FIRST_FILES, cached_copy, has_weights, note_whole_copy
from tierserve.model.formats.released import is_released, released_spec
from tierserve.model.spec import Spec
from tierserve.model.tensor_shapes import Shape
from tierserve.model.tokenization.tokenizer import MERGES_FILE, TOKENIZER_FILE, TOKENIZER_FILES, VOCAB_FILE
from tierserve.model.tokenization.vocabulary import VOCABULARY_FILES

log = logging.getLogger("tierserve.model")

LISTING_TIMEOUT = 10  # seconds, after which a cached copy is used


class UnreadHeaders(ModelError):
    """The safetensors headers could not be fetched alone, as some mirrors serve only whole files."""


@dataclass(frozen=True)
class Snapshot:
    """One commit of a repository, so that a push during the download cannot mix two models."""

    repo: str
    commit: str
    files: frozenset[str]
    revision: str | None = None  # as it was asked for
    original: str | None = None  # the repository that its card says it was made from
    online: bool = True

    @property
    def vocabulary_files(self) -> tuple[str, ...]:
        return VOCABULARY_FILES if TOKENIZER_FILE in self.files else (*VOCABULARY_FILES, VOCAB_FILE, MERGES_FILE)

    def fetch(self, *needed: str, optional: tuple[str, ...] = ()) -> Path:
        """Fetches those of the files that exist, with progress bars. One of `needed` must. Gives their folder."""
        from huggingface_hub import hf_hub_download

        if self.files.isdisjoint(needed) and not self.online:
            raise ModelError(f"The cache has no {needed[0]} for {self.repo}: run this once with the hub in reach.")
        if self.files.isdisjoint(needed):
            raise ModelError(f"Found no {' or '.join(needed)} for {self.repo}: check the id, or give a folder.")
        for name in sorted(self.files.intersection(needed + optional)):
            try:
                path = hf_hub_download(self.repo, name, revision=self.commit)
            except Exception as error:
                raise self._download_error(error) from error
        return Path(path).parents[name.count("/")]

    def update_ref(self) -> None:
        """Points the cache's ref for the revision at this commit. Call it once all but the weights are here."""
        from huggingface_hub import hf_hub_download

        if self.online:
            if last := self._last_whole_copy():  # another program, or an older tierserve, may have fetched it
                note_whole_copy(self.repo, self.revision, last)
            try:
                hf_hub_download(self.repo, min(self.files.intersection(FIRST_FILES)), revision=self.revision)
            except Exception as error:
                raise self._download_error(error) from error

    def _last_whole_copy(self) -> Path | None:
        copy = cached_copy(self.repo, self.revision)
        return copy if copy and has_weights(copy) else None

    def _download_error(self, error: Exception) -> ModelError:
        explained = _explained(error, self.repo, self.commit)
        if self._last_whole_copy():
            return ModelError(f"{explained} With HF_HUB_OFFLINE=1 the last whole copy is used.")
        return explained


def is_hub_id(source: str) -> bool:
    """OWNER/NAME, unless OWNER is a folder here: then it is a path, perhaps mistyped."""
    match = re.fullmatch(r"(\w[\w.-]*)/\w[\w.-]*", source, re.ASCII)
    return match is not None and not Path(match[1]).exists()


def download_settings(repo: str, revision: str | None) -> tuple[Snapshot, Path]:
    """Fetches all but the weights. The folder is named after their commit."""
    snapshot = _snapshot(repo, revision)
    refuse_gguf(repo, snapshot.files, snapshot.original)
    index = () if WEIGHTS_FILE in snapshot.files else (INDEX_FILE,)  # one may be left from when there were shards
    folder = snapshot.fetch(SPEC_FILE, HUB_CONFIG_FILE, optional=(*index, *snapshot.vocabulary_files))
    snapshot.update_ref()
    if snapshot.online and snapshot.files.isdisjoint((WEIGHTS_FILE, INDEX_FILE)):
        raise ModelError(
            f"Found no {WEIGHTS_FILE} for {repo}. Weights are read from safetensors only, never from .bin or .pt "
            "files: give a repository, a --revision or a folder that has them."
        )
    return snapshot, folder


def download_weights(snapshot: Snapshot, folder: Path) -> None:
    for name in weight_files(folder):
        snapshot.fetch(name)
    note_whole_copy(snapshot.repo, snapshot.revision, folder)


def remote_spec(snapshot: Snapshot, folder: Path) -> Spec:
    """The spec of a model whose weights are still on the hub."""
    ours = SPEC_FILE in snapshot.files
    config = read_json(folder / (SPEC_FILE if ours else HUB_CONFIG_FILE))
    shapes = _remote_shapes(snapshot) if _may_be_released(snapshot, folder) else {}
    try:
        if is_released(shapes):
            return released_spec(config, shapes)
        return parse_spec(config) if ours else hub_spec(config)
    except ModelError as error:
        raise ModelError(f"{snapshot.repo}: {error}") from error


def _may_be_released(snapshot: Snapshot, folder: Path) -> bool:
    """Only tensor names identify the released layout. This guesses whether it is worth fetching them."""
    if SPEC_FILE in snapshot.files:
        return False
    return bool(re.search("elastic|matformer", f"{snapshot.repo} {read_json(folder / HUB_CONFIG_FILE)}", re.IGNORECASE))


def _remote_shapes(snapshot: Snapshot) -> dict[str, Shape]:
    """Reads only the headers of the weights' files."""
    from huggingface_hub import HfApi

    try:
        files = HfApi().get_safetensors_metadata(snapshot.repo, revision=snapshot.commit).files_metadata
    except Exception as error:
        raise UnreadHeaders(str(_explained(error, snapshot.repo, snapshot.commit))) from error
    return {name: tuple(tensor.shape) for file in files.values() for name, tensor in file.tensors.items()}


def download_tokenizer(repo: str) -> Path:
    snapshot = _snapshot(repo, None)
    if snapshot.files.isdisjoint(TOKENIZER_FILES):
        refuse_gguf(repo, snapshot.files, snapshot.original)
    needed = next((name for name in TOKENIZER_FILES if name in snapshot.files), TOKENIZER_FILE)
    folder = snapshot.fetch(needed, optional=(HUB_CONFIG_FILE, *snapshot.vocabulary_files))
    snapshot.update_ref()
    return folder


def _snapshot(repo: str, revision: str | None) -> Snapshot:
    """Asks the hub once. Probing file by file would, with no network, sit through the retries for each absent one."""
    from huggingface_hub import HfApi
    from huggingface_hub.errors import HFValidationError, OfflineModeIsEnabled

    try:
        info = HfApi().model_info(repo, revision=revision, timeout=LISTING_TIMEOUT)
    except HFValidationError as error:
        raise _explained(error, repo, revision) from error
    except Exception as error:  # the classes of the network's faults change with the client's version
        if folder := cached_copy(repo, revision):
            if not isinstance(error, OfflineModeIsEnabled):
                log.warning("The hub did not give %s, so this is the cached commit %s.", repo, folder.name[:12])
            cached = frozenset(file.relative_to(folder).as_posix() for file in folder.rglob("*"))
            return Snapshot(repo, folder.name, cached, revision, online=False)
        raise _explained(error, repo, revision) from error
    bases = getattr(info.card_data, "base_model", None)
    base = bases[0] if isinstance(bases, list) and bases else bases
    original = base if isinstance(base, str) and is_hub_id(base) else None
    return Snapshot(repo, str(info.sha), frozenset(file.rfilename for file in info.siblings or ()), revision, original)


def _explained(error: Exception, repo: str, revision: str | None) -> ModelError:
    from huggingface_hub import errors

    if isinstance(error, errors.GatedRepoError):
        return ModelError(f"{repo} is gated: accept its terms on huggingface.co and set HF_TOKEN.")
    if isinstance(error, errors.RepositoryNotFoundError | errors.HFValidationError):
        return ModelError(f"{repo} is neither a folder nor a Hugging Face model: check the name, or set HF_TOKEN.")
    if isinstance(error, errors.RevisionNotFoundError):
        return ModelError(f"{repo} has no revision {revision!r}: give --revision a branch, tag or commit.")
    return ModelError(f"Cannot download {repo} ({' '.join(str(error).split())}): try again, or give a folder.")
