"""Finds the weights that a MODEL argument stands for."""

from dataclasses import replace
from pathlib import Path

from tierserve.errors import ModelError
from tierserve.model.model import Model, Vocabulary
from tierserve.model.source import BUNDLED, BUNDLED_NAME, open_vocabulary, open_with_origin
from tierserve_train.runs import checkpoints
from tierserve_train.runs.checkpoints import Checkpoint
from tierserve_train.runs.lineage import read_lineage, with_lineage


def open_trained(source: str | None, tokenizer: str | None = None) -> tuple[Model, Checkpoint | None]:
    """`source` is a checkpoint, a run (which stands for its latest checkpoint), or any MODEL that the server takes."""
    checkpoint = _find_checkpoint(Path(source)) if source else None
    if checkpoint is None:
        return open_served(source, tokenizer), None
    model = checkpoint.model()
    if vocabulary := open_tokenizer(tokenizer):
        if not same_ids(vocabulary, model.vocabulary):
            raise ModelError(
                f"{source} was trained with other token ids than {tokenizer} gives: leave --tokenizer out."
            )
        model = replace(model, vocabulary=vocabulary)
    return model, checkpoint


def open_served(source: str | None, tokenizer: str | None = None) -> Model:
    """What the server would load, with its lineage."""
    tokenizer = str(BUNDLED) if _is_bundled(tokenizer) else tokenizer
    model, folder = open_with_origin(None if _is_bundled(source) else source, None, tokenizer)
    return with_lineage(model, read_lineage(Path(folder)))


def _find_checkpoint(path: Path) -> Checkpoint | None:
    """The one at `path`, or the latest of the run there."""
    path = path.expanduser()
    if (path / checkpoints.RECORD_FILE).exists():
        return Checkpoint.read(path)
    return next(reversed(checkpoints.saved(path)), None)


def open_tokenizer(source: str | None) -> Vocabulary | None:
    return open_vocabulary(str(BUNDLED) if _is_bundled(source) else source) if source else None


def same_ids(one: Vocabulary, other: Vocabulary) -> bool:
    return bool(one.tokenizer.get_vocab() == other.tokenizer.get_vocab())


def _is_bundled(source: str | None) -> bool:
    """A folder of that name comes first."""
    return source == BUNDLED_NAME and not Path(BUNDLED_NAME).exists()
