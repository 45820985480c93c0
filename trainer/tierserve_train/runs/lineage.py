"""Where a model came from: the runs that made it, oldest first. It travels in the header of the model's weights."""

import json
from collections.abc import Sequence
from dataclasses import asdict, dataclass, fields
from pathlib import Path
from typing import Literal

from safetensors import safe_open

from tierserve.errors import ModelError
from tierserve.model.formats.export import AnnotatedModel
from tierserve.model.formats.files import WEIGHTS_FILE
from tierserve.model.model import Model

KEY = "tierserve.lineage.v1"  # a later format takes another key, and reads here as not recorded

Kind = Literal["pretrained", "fine-tuned", "grown", "branched"]


@dataclass(frozen=True, kw_only=True)
class Stage:
    """One run in a model's history, up to `step`."""

    kind: Kind
    source: str | None  # the model that it started from
    data: Sequence[str]
    teacher: str | None
    first_step: int
    step: int
    steps: int
    batch_size: int
    seq_len: int
    seed: int
    lrs: Sequence[tuple[int, float]]  # pairs of a step and the base learning rate from that step on
    weight_decay: float


Lineage = tuple[Stage, ...]  # if the first has a source, what made that source is unknown


@dataclass(frozen=True)
class Origin:
    """What a run starts from."""

    kind: Kind = "pretrained"
    source: str | None = None
    lineage: Lineage = ()

    @classmethod
    def of(cls, kind: Kind, model: Model) -> "Origin":
        return cls(kind, full_name(model), lineage_of(model))


def full_name(model: Model) -> str:
    """A folder's own name, or a Hugging Face id with its commit."""
    return f"{model.name}@{model.revision}" if model.revision else model.name


def with_lineage(model: Model, lineage: Lineage) -> Model:
    metadata = {KEY: json.dumps(list(map(asdict, lineage)))} if lineage else {}
    return AnnotatedModel(**{field.name: getattr(model, field.name) for field in fields(Model)}, metadata=metadata)


def lineage_of(model: Model) -> Lineage:
    return _parse(model.metadata.get(KEY, "[]")) if isinstance(model, AnnotatedModel) else ()


def read_lineage(folder: Path) -> Lineage:
    if not (folder / WEIGHTS_FILE).exists():  # random or sharded weights were not written by the trainer
        return ()
    with safe_open(folder / WEIGHTS_FILE, "pt") as weights:
        text = (weights.metadata() or {}).get(KEY, "[]")
    try:
        return _parse(text)
    except (ValueError, TypeError):
        raise ModelError(f"The lineage in {folder / WEIGHTS_FILE} is damaged: copy or export it again.") from None


def _parse(text: str) -> Lineage:
    return tuple(Stage(**stage) for stage in json.loads(text))
