"""Opens what the user calls MODEL."""

from pathlib import Path

from tierserve.model.checkpoint import read_checkpoint
from tierserve.model.config import parse_spec
from tierserve.model.model import Model
from tierserve.model.presets import PRESETS
from tierserve.model.synthetic import random_model
from tierserve.model.vocabulary import read_vocabulary

BUNDLED = Path(__file__).parents[1] / "bundled"


def open_model(source: str | None, *, revision: str | None = None, tokenizer: str | None = None) -> Model:
    if source and source.startswith("random:"):
        return random_model(parse_spec(PRESETS[source.removeprefix("random:")]), source.removeprefix("random:"))
    folder = Path(source) if source else BUNDLED
    spec, weights = read_checkpoint(folder)
    return Model(folder.name if source else "shell-demo", spec, weights, read_vocabulary(Path(tokenizer or folder)))
