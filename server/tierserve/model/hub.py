"""Downloads from Hugging Face into its usual cache. Files are asked for by name, so no pickle or code arrives."""

import re
from pathlib import Path

from tierserve.errors import ModelError
from tierserve.model.files import HUB_CONFIG_FILE, INDEX_FILE, SPEC_FILE, read_json, weight_files
from tierserve.model.llama import llama_spec
from tierserve.model.vocabulary import TOKENIZER_FILE, VOCABULARY_FILES


def is_hub_id(source: str) -> bool:
    """OWNER/NAME, unless OWNER is a folder here: then it is a path, perhaps mistyped."""
    match = re.fullmatch(r"(\w[\w.-]*)/\w[\w.-]*", source, re.ASCII)
    return match is not None and not Path(match[1]).exists()


def download_model(repo: str, revision: str | None) -> Path:
    """Gives the folder of the files, which is named after their commit."""
    folder = _require(repo, revision, HUB_CONFIG_FILE, SPEC_FILE)
    for name in (SPEC_FILE, INDEX_FILE, *VOCABULARY_FILES):
        _fetch(repo, folder.name, name)
    # Refuse before gigabytes are fetched. Only its tensors identify the paper's hub layout, so its name must do here.
    if not (folder / SPEC_FILE).exists():
        config = read_json(folder / HUB_CONFIG_FILE)
        if not re.search("elastic|matformer", f"{repo} {config}", re.IGNORECASE):
            try:
                llama_spec(config)
            except ModelError as error:
                raise ModelError(f"{repo}: {error}") from error
    for name in weight_files(folder):
        _require(repo, folder.name, name)
    return folder


def download_tokenizer(repo: str) -> Path:
    folder = _require(repo, None, TOKENIZER_FILE)
    for name in VOCABULARY_FILES:
        _fetch(repo, folder.name, name)
    return folder


def _require(repo: str, revision: str | None, *names: str) -> Path:
    """Fetches the first of `names` that the repository has."""
    for name in names:
        if path := _fetch(repo, revision, name):
            return path.parent
    raise ModelError(
        f"Cannot get {' or '.join(names)} of {repo}: the repository has no such file, or Hugging Face is out of reach "
        "and no copy is cached. Check the id and the network, or give a folder."
    )


def _fetch(repo: str, revision: str | None, name: str) -> Path | None:
    """Shows a progress bar if it has to download. None means that there is no such file to be had."""
    from huggingface_hub import errors, hf_hub_download  # a host that serves folders need not have it

    try:
        return Path(hf_hub_download(repo, name, revision=revision))
    except errors.EntryNotFoundError:
        return None
    except errors.GatedRepoError as error:
        raise ModelError(f"{repo} is gated: accept its terms on huggingface.co and set HF_TOKEN.") from error
    except (errors.RepositoryNotFoundError, errors.HFValidationError) as error:
        raise ModelError(
            f"{repo} is neither a folder nor a Hugging Face repository: check the name, or set HF_TOKEN if private."
        ) from error
    except errors.RevisionNotFoundError as error:
        raise ModelError(f"{repo} has no revision {revision!r}: give --revision a branch, tag or commit.") from error
    except Exception as error:  # the network's and the disk's faults, in classes that change with the library's version
        raise ModelError(f"Cannot download {name} of {repo}: {' '.join(str(error).split())}") from error
