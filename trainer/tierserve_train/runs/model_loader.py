"""Finds the weights that a MODEL argument stands for."""

from dataclasses import replace
from pathlib import Path

from tierserve.errors import ModelError
from tierserve.model.formats.files import SPEC_FILE
from tierserve.model.model import Model, Vocabulary
from tierserve.model.source import BUNDLED, BUNDLED_NAME, open_vocabulary, open_with_origin
from tierserve.model.tokenization.tokenizer import tokenizer_file
from tierserve_train.data.tokenizer import same_ids
from tierserve_train.progress import say
from tierserve_train.runs import checkpoints
from tierserve_train.runs.checkpoints import Checkpoint
from tierserve_train.runs.lineage import read_lineage, with_lineage


def open_trained(source: str | None, tokenizer: str | None = None) -> tuple[Model, Checkpoint | None]:
    """`source` is a checkpoint, a run (which stands for its latest checkpoint), or any MODEL that the server takes."""
    if not source or (checkpoint := _find_checkpoint(Path(source))) is None:
        return open_served(source, tokenizer), None
    if not checkpoint.finished and checkpoint.folder != (run := Path(source).expanduser()):
        served = " `serve` and `export` take the model that it finished before." * (run / SPEC_FILE).exists()
        say(f"Taking the latest checkpoint of {source}, {checkpoint.progress}.{served}")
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
    tokenizer = tokenizer and _tokenizer_source(tokenizer)
    model, folder = open_with_origin(None if _is_bundled(source) else source, None, tokenizer)
    above = Path(folder).parent
    if above.name == checkpoints.EARLIER and checkpoints.saved(above.parent):  # RUN/earlier/model takes its run's name
        model = replace(model, name=above.parent.name)
    return with_lineage(model, read_lineage(Path(folder)))


def _find_checkpoint(path: Path) -> Checkpoint | None:
    """The one at `path`, or the latest of the run there."""
    path = path.expanduser()
    if (path / checkpoints.RECORD_FILE).exists():
        return Checkpoint.read(path)
    return next(reversed(checkpoints.saved(path)), None)


def open_tokenizer(source: str | None) -> Vocabulary | None:
    return open_vocabulary(_tokenizer_source(source)) if source else None


def _tokenizer_source(source: str) -> str:
    """A run that has not finished has its tokenizer only in its checkpoints."""
    if _is_bundled(source):
        return str(BUNDLED)
    path = Path(source).expanduser()
    checkpoint = None if tokenizer_file(path) else _find_checkpoint(path)
    return str(checkpoint.folder) if checkpoint else source


def _is_bundled(source: str | None) -> bool:
    """A folder named shell-demo takes precedence over the bundled model."""
    return source == BUNDLED_NAME and not Path(BUNDLED_NAME).exists()
