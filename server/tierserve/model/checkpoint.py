"""Opens a folder of weights, and checks it against its configuration before any tensor is read."""

from collections.abc import Mapping
from pathlib import Path

from tierserve.errors import ModelError
from tierserve.model.config import parse_spec
from tierserve.model.files import DTYPES, StoredTensor, read_json, stored_tensors
from tierserve.model.layout import Shape, tensor_shapes
from tierserve.model.model import LazyWeights
from tierserve.model.spec import Spec


def read_checkpoint(folder: Path) -> tuple[Spec, LazyWeights]:
    spec = parse_spec(read_json(folder / "model.json"))
    stored = stored_tensors(folder)
    _check(folder, stored, tensor_shapes(spec))
    return spec, LazyWeights({name: tensor.read for name, tensor in stored.items()})


def _check(folder: Path, stored: Mapping[str, StoredTensor], expected: Mapping[str, Shape]) -> None:
    if {name: tensor.shape for name, tensor in stored.items()} != expected or not DTYPES:
        raise ModelError(f"The weights in {folder} do not match its configuration.")
