"""Downloads from Hugging Face into its usual cache. Files are asked for by name, so no pickle or code arrives.

The client is imported late: a host that serves only folders need not have it.
"""

import re
from dataclasses import dataclass
from pathlib import Path

from tierserve.errors import ModelError
from tierserve.model.files import HUB_CONFIG_FILE, INDEX_FILE, SPEC_FILE, read_json, weight_files
from tierserve.model.llama import llama_spec
from tierserve.model.vocabulary import TOKENIZER_FILE, VOCABULARY_FILES

LISTING_TIMEOUT = 10  # seconds, after which a cached copy is used
FIRST_FILES = (SPEC_FILE, HUB_CONFIG_FILE, TOKENIZER_FILE)  # whatever we can use has one of these


@dataclass(frozen=True)
class Snapshot:
    """One commit of a repository, so that a push during the download cannot mix two models."""

    repo: str
    commit: str
    files: frozenset[str]

    def fetch(self, *needed: str, optional: tuple[str, ...] = ()) -> Path:
        """Fetches those of the files that exist, with progress bars. One of `needed` must. Gives their folder."""
        from huggingface_hub import hf_hub_download

        if self.files.isdisjoint(needed):
            raise ModelError(f"Found no {' or '.join(needed)} for {self.repo}: check the id, or give a folder.")
        for name in sorted(self.files.intersection(needed + optional)):
            try:
                path = hf_hub_download(self.repo, name, revision=self.commit)
            except Exception as error:
                raise _explained(error, self.repo, self.commit) from error
        return Path(path).parent


def is_hub_id(source: str) -> bool:
    """OWNER/NAME, unless OWNER is a folder here: then it is a path, perhaps mistyped."""
    match = re.fullmatch(r"(\w[\w.-]*)/\w[\w.-]*", source, re.ASCII)
    return match is not None and not Path(match[1]).exists()


def download_model(repo: str, revision: str | None) -> Path:
    """Gives the folder of the files, which is named after their commit."""
    snapshot = _snapshot(repo, revision)
    folder = snapshot.fetch(SPEC_FILE, HUB_CONFIG_FILE, optional=(INDEX_FILE, *VOCABULARY_FILES))
    # Refuse before gigabytes are fetched. Only its tensors identify the paper's hub layout, so its name must do here.
    if SPEC_FILE not in snapshot.files:
        config = read_json(folder / HUB_CONFIG_FILE)
        if not re.search("elastic|matformer", f"{repo} {config}", re.IGNORECASE):
            try:
                llama_spec(config)
            except ModelError as error:
                raise ModelError(f"{repo}: {error}") from error
    for name in weight_files(folder):
        snapshot.fetch(name)
    return folder


def download_tokenizer(repo: str) -> Path:
    return _snapshot(repo, None).fetch(TOKENIZER_FILE, optional=(HUB_CONFIG_FILE, *VOCABULARY_FILES))


def _snapshot(repo: str, revision: str | None) -> Snapshot:
    """Asks the hub once. Probing file by file would, with no network, sit through the retries for each absent one."""
    from huggingface_hub import HfApi, hf_hub_download, try_to_load_from_cache
    from huggingface_hub.errors import HFValidationError

    try:
        info = HfApi().model_info(repo, revision=revision, timeout=LISTING_TIMEOUT)
        files = frozenset(file.rfilename for file in info.siblings or ())
        if first := next((name for name in FIRST_FILES if name in files), None):
            hf_hub_download(repo, first, revision=revision)  # teaches the cache which commit the revision is
        return Snapshot(repo, str(info.sha), files)
    except HFValidationError as error:
        raise _explained(error, repo, revision) from error
    except Exception as error:  # the classes of the network's faults change with the client's version
        for name in FIRST_FILES:
            if isinstance(cached := try_to_load_from_cache(repo, name, revision=revision), str):
                folder = Path(cached).parent
                return Snapshot(repo, folder.name, frozenset(file.name for file in folder.iterdir()))
        raise _explained(error, repo, revision) from error


def _explained(error: Exception, repo: str, revision: str | None) -> ModelError:
    from huggingface_hub import errors

    if isinstance(error, errors.GatedRepoError):
        return ModelError(f"{repo} is gated: accept its terms on huggingface.co and set HF_TOKEN.")
    if isinstance(error, errors.RepositoryNotFoundError | errors.HFValidationError):
        return ModelError(f"{repo} is neither a folder nor a Hugging Face model: check the name, or set HF_TOKEN.")
    if isinstance(error, errors.RevisionNotFoundError):
        return ModelError(f"{repo} has no revision {revision!r}: give --revision a branch, tag or commit.")
    return ModelError(f"Cannot download {repo} ({' '.join(str(error).split())}): try again, or give a folder.")
