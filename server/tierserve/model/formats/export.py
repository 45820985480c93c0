"""Writes a model in the authors' export format, with its tokenizer beside it."""

import json
import math
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, BinaryIO

import torch
from torch import Tensor

from tierserve.errors import ModelError
from tierserve.model.config import spec_json
from tierserve.model.formats.files import SPEC_FILE, STORED_DTYPES, WEIGHTS_FILE
from tierserve.model.model import Model
from tierserve.model.tensor_shapes import Shape, tensor_shapes
from tierserve.model.tokenization.vocabulary import vocabulary_files


@dataclass(frozen=True)
class AnnotatedModel(Model):
    """A model with metadata for the header of its safetensors file, which then travels with the weights."""

    metadata: Mapping[str, str] = field(default_factory=dict)


def write_model(model: Model, folder: Path, dtype: torch.dtype = torch.float32) -> None:
    """Each file appears whole or not at all, and `model.json`, which marks a checkpoint, comes last."""
    metadata = model.metadata if isinstance(model, AnnotatedModel) else None
    try:
        folder.mkdir(parents=True, exist_ok=True)
        write_tensors(folder / WEIGHTS_FILE, tensor_shapes(model.spec), model.weights, dtype, metadata)
        for name, content in (vocabulary_files(model.vocabulary) | {SPEC_FILE: spec_json(model.spec)}).items():
            if content is None:
                (folder / name).unlink(missing_ok=True)
                continue
            with _replacing(folder / name) as file:
                file.write((content if isinstance(content, str) else json.dumps(content, indent=2) + "\n").encode())
    except OSError as error:
        raise ModelError(f"Cannot write the model to {folder}: {error.strerror}.") from error


def write_tensors(
    path: Path,
    shapes: Mapping[str, Shape],
    tensors: Mapping[str, Tensor],
    dtype: torch.dtype,
    metadata: Mapping[str, str] | None = None,
) -> None:
    """Streams the safetensors format, whose own writer wants every tensor in memory at once."""
    code = next(code for code, name in STORED_DTYPES.items() if getattr(torch, name) == dtype)
    # transformers refuses metadata that names no format.
    entries: dict[str, Any] = {"__metadata__": {"format": "pt", **metadata}} if metadata else {}
    end = 0
    for name, shape in shapes.items():
        start, end = end, end + math.prod(shape) * dtype.itemsize
        entries[name] = {"dtype": code, "shape": shape, "data_offsets": (start, end)}
    header = json.dumps(entries, separators=(",", ":")).encode()
    header += b" " * (-len(header) % 8)  # aligns the data, for readers that map it
    with _replacing(path) as file:
        file.write(len(header).to_bytes(8, "little") + header)
        for name, shape in shapes.items():
            tensor = tensors[name].detach()
            if tensor.shape != shape:
                raise ModelError(f"Cannot write {name}: it is {list(tensor.shape)} but should be {list(shape)}.")
            file.write(tensor.to("cpu", dtype).contiguous().view(-1).view(torch.uint8).numpy().data)


@contextmanager
def _replacing(path: Path) -> Iterator[BinaryIO]:
    partial = path.with_name(f"{path.name}.partial")
    try:
        with partial.open("wb") as file:
            yield file
        partial.replace(path)
    finally:
        partial.unlink(missing_ok=True)
