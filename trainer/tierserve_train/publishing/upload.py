"""Uploads an export to the Hugging Face Hub, or to the one that HF_ENDPOINT names."""

from pathlib import Path

from tierserve.errors import TierserveError
from tierserve.model.formats.files import HUB_CONFIG_FILE, INDEX_FILE, SPEC_FILE, WEIGHTS_FILE
from tierserve.model.tokenization.vocabulary import VOCABULARY_FILES
from tierserve_train.publishing.folder import CARD_FILE
from tierserve_train.publishing.supernet import CODE_FILE

# An upload deletes these: left over from the repository's last model, they would be read as part of the new one.
SUPERSEDED = (SPEC_FILE, INDEX_FILE, CODE_FILE, *VOCABULARY_FILES)


def check_name(repo: str) -> None:
    from huggingface_hub.utils import validate_repo_id  # type: ignore[attr-defined]

    try:
        validate_repo_id(repo)
    except ValueError:
        raise TierserveError(f"--push-to-hub takes a repository's OWNER/NAME, not {repo!r}.") from None


def check_export(folder: Path) -> None:
    """A run's folder also holds its data, which must never be uploaded by mistake."""
    if not all((folder / name).is_file() for name in (HUB_CONFIG_FILE, WEIGHTS_FILE, CARD_FILE)):
        raise TierserveError(f"{folder} is not an export: give --out DIR to write one, which is then uploaded.")


def upload(folder: Path, repo: str, public: bool) -> str:
    """Gives the repository's address. One that exists keeps its visibility, and its old files in its history."""
    from huggingface_hub import HfApi

    api = HfApi()
    try:
        address = api.create_repo(repo, private=not public, exist_ok=True)
        api.upload_folder(
            repo_id=address.repo_id,
            folder_path=folder,
            commit_message=f"Upload {folder.resolve().name}",
            delete_patterns=list(SUPERSEDED),
        )
    except Exception as error:  # the classes of the network's faults change with the client's version
        refused = getattr(getattr(error, "response", None), "status_code", None) in (401, 403)
        fix = "Run `hf auth login` or set HF_TOKEN, with a token that may write there. Then" if refused else "To retry,"
        raise TierserveError(
            f"Cannot upload to {repo} ({' '.join(str(error).split())}). {fix} run: "
            f"tierserve-train export {folder} --push-to-hub {repo}{' --public' * public}"
        ) from error
    return str(address)
