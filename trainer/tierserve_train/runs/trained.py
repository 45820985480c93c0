"""Finds the weights that a MODEL argument stands for."""

from pathlib import Path

from tierserve.model.model import Model
from tierserve.model.source import open_model
from tierserve_train.runs import checkpoints
from tierserve_train.runs.checkpoints import Checkpoint


def open_trained(source: str | None, tokenizer: str | None = None) -> tuple[Model, Checkpoint | None]:
    """`source` is a checkpoint, a run (which stands for its latest checkpoint), or any MODEL that the server takes."""
    found = []
    if source:
        is_checkpoint = (Path(source) / checkpoints.RECORD_FILE).exists()
        found = [Checkpoint.read(Path(source))] if is_checkpoint else checkpoints.saved(Path(source))
    return (found[-1].model(), found[-1]) if found else (open_model(source, tokenizer=tokenizer), None)
