"""The two kinds of file that a checkpoint is read from: JSON and safetensors. Neither can carry code."""

from __future__ import annotations

import json
from collections.abc import Iterable
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any

from safetensors import SafetensorError, safe_open

from tierserve.errors import ModelError
from tierserve.model.tensor_shapes import Shape

if TYPE_CHECKING:
    from torch import Tensor

SPEC_FILE = "model.json"
HUB_CONFIG_FILE = "config.json"
WEIGHTS_FILE = "model.safetensors"
INDEX_FILE = "model.safetensors.index.json"
GGUF_SUFFIX = ".gguf"
STORED_DTYPES = {"F64": "float64", "F32": "float32", "F16": "float16", "BF16": "bfloat16"}
LARGEST_WEIGHT = 3.39e38  # anything more would become infinite in bfloat16


@dataclass(frozen=True)
class StoredTensor:
    name: str
    path: Path
    dtype: str
    shape: Shape
    offset: int

    def read(self) -> Tensor:
        """Reads rather than maps: a mapped page counts as our memory, and faults if the file is replaced."""
        import torch

        tensor = torch.empty(self.shape, dtype=getattr(torch, STORED_DTYPES[self.dtype]))
        try:
            with self.path.open("rb") as file:
                file.seek(self.offset)
                count = file.readinto(tensor.view(-1).view(torch.uint8).numpy().data)
        except OSError as error:
            raise ModelError(f"Cannot read {self.path}: {error.strerror}.") from error
        if count != tensor.nbytes:
            raise ModelError(f"{self.path} was cut short while it was being read: start again once it is whole.")
        # `aminmax` makes one pass and allocates nothing. If any value is NaN, the minimum and the maximum are too.
        if count and not all(abs(end.item()) < LARGEST_WEIGHT for end in tensor.aminmax()):
            raise ModelError(
                f"{self.path} has NaN or infinity in the tensor {self.name}: download or copy it again, or use a "
                "checkpoint from before training diverged."
            )
        return tensor


def read_json(path: Path) -> dict[str, Any]:
    try:
        value = json.loads(path.read_bytes())
    except OSError as error:
        raise ModelError(f"Cannot read {path}: {error.strerror}.") from error
    except ValueError as error:
        raise ModelError(f"{path} is not valid JSON: {error}.") from error
    if not isinstance(value, dict):
        raise ModelError(f"{path} must hold a JSON object.")
    return value


def stored_tensors(folder: Path) -> dict[str, StoredTensor]:
    """What a folder's safetensors hold, by their headers alone."""
    return {name: tensor for file in weight_files(folder) for name, tensor in _header(folder / file).items()}


def weight_files(folder: Path) -> list[str]:
    if (folder / WEIGHTS_FILE).exists() or not (folder / INDEX_FILE).exists():
        return [WEIGHTS_FILE]
    shards = read_json(folder / INDEX_FILE).get("weight_map")
    if not isinstance(shards, dict) or not all(Path(str(file)).name == file for file in shards.values()):
        raise ModelError(f"{folder / INDEX_FILE} needs a 'weight_map' that names files in its own folder.")
    return sorted(set(shards.values()))


def refuse_gguf(source: str, files: Iterable[str], original: str | None = None) -> None:
    """Raises if the only weights among `files` are GGUF. `original` is the repository that they were made from."""
    names = [name.lower() for name in files]
    if any(name.endswith(GGUF_SUFFIX) for name in names) and not {WEIGHTS_FILE, INDEX_FILE}.intersection(names):
        raise gguf_refusal(source, original)


def refuse_local_gguf(source: str) -> None:
    """Recognises GGUF by a folder's files, by a file's first bytes, or by the name of a path that does not exist."""
    path = Path(source).expanduser()
    with suppress(OSError):  # whoever reads it next says why it cannot be read
        if path.is_dir():
            files = (*path.glob("*"), *path.glob(f"*/*{GGUF_SUFFIX}"))  # large repositories have a folder for each size
            refuse_gguf(source, (file.name for file in files))
        elif path.is_file():
            with path.open("rb") as file:
                if file.read(4) == b"GGUF" or path.suffix.lower() == GGUF_SUFFIX:
                    raise gguf_refusal(source)
        elif "gguf" in path.name.lower():
            raise gguf_refusal(source)


def gguf_refusal(source: str, original: str | None = None) -> ModelError:
    return ModelError(
        f"{source} is in the GGUF format, which tierserve does not read: give the original repository"
        f"{f', {original},' if original else ''} with --dtype int8 or int4 to quantize it as it loads."
    )


def _header(path: Path) -> dict[str, StoredTensor]:
    if not path.exists():
        raise ModelError(f"{path} is missing. Weights are read from safetensors only, never from .bin or .pt files.")
    try:
        # The library checks that the header is sound and accounts for every byte, but does not tell the offsets.
        with path.open("rb") as file, safe_open(path, framework="numpy"):
            length = int.from_bytes(file.read(8), "little")
            header = json.loads(file.read(length))
    except OSError as error:
        raise ModelError(f"Cannot read {path}: {error.strerror or error}.") from error
    except SafetensorError as error:
        raise ModelError(f"{path} is truncated or damaged ({error}): download or copy it again.") from error
    header.pop("__metadata__", None)
    return {
        name: StoredTensor(name, path, entry["dtype"], tuple(entry["shape"]), 8 + length + entry["data_offsets"][0])
        for name, entry in header.items()
    }
