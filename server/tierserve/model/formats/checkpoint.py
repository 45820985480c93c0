"""Opens a folder of weights in any layout, and checks it against its configuration before a tensor is read."""

from __future__ import annotations

from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING

from tierserve.errors import ModelError
from tierserve.model.architectures import find_adapter
from tierserve.model.config import parse_spec
from tierserve.model.formats.files import (
    HUB_CONFIG_FILE,
    SPEC_FILE,
    STORED_DTYPES,
    StoredTensor,
    read_json,
    stored_tensors,
)
from tierserve.model.formats.released import is_released, released_sources, released_spec
from tierserve.model.model import LazyWeights
from tierserve.model.spec import Spec
from tierserve.model.tensor_shapes import Shape, Sources, tensor_shapes

if TYPE_CHECKING:
    from torch import Tensor

Part = tuple[str, slice]  # a stored tensor, and some of its rows


def read_checkpoint(folder: Path) -> tuple[Spec, LazyWeights]:
    """The weights come under the export format's names, whatever they are stored as."""
    file = next((folder / name for name in (SPEC_FILE, HUB_CONFIG_FILE) if (folder / name).exists()), None)
    if file is None:
        raise ModelError(f"{folder} has no {SPEC_FILE} or {HUB_CONFIG_FILE}: give the folder of a checkpoint.")
    config = read_json(file)
    # Older Llama files carry their table of rotary frequencies, which follows from the configuration.
    stored = {name: tensor for name, tensor in stored_tensors(folder).items() if not name.endswith(".inv_freq")}
    shapes = {name: tensor.shape for name, tensor in stored.items()}
    try:
        if is_released(shapes):
            spec = released_spec(config, shapes)
            sources = released_sources(spec)
        elif file.name == SPEC_FILE:
            spec = parse_spec(config)
            sources = {name: {name: shape} for name, shape in tensor_shapes(spec).items()}
        else:
            adapter = find_adapter(config)
            stored = {ours: tensor for name, tensor in stored.items() if (ours := adapter.text_name(name))}
            spec = adapter.spec(config)
            spec = replace(spec, tie_embeddings=spec.tie_embeddings and "lm_head.weight" not in stored)
            sources = adapter.sources(spec)
    except ModelError as error:
        raise ModelError(f"{file}: {error}") from error
    parts, expected = locate(sources)
    if mismatch := _mismatch({name: tensor.shape for name, tensor in stored.items()}, expected):
        raise ModelError(f"{file} does not match the weights beside it: {mismatch}. Use the two files of one model.")
    for name, tensor in stored.items():
        if tensor.dtype not in STORED_DTYPES:
            raise ModelError(
                f"{tensor.path} holds {name} as {tensor.dtype}: use weights in {', '.join(STORED_DTYPES)}."
            )
    return spec, LazyWeights({name: partial(_stacked, stored, each) for name, each in parts.items()})


def locate(sources: Sources) -> tuple[dict[str, list[Part]], dict[str, Shape]]:
    """The parts of each export name, and the shape that each stored tensor must have."""
    parts, shapes, taken = {name: list[Part]() for name in sources}, {}, Counter[str]()
    for name, wanted in sources.items():
        for source, (rows, *columns) in wanted.items():
            parts[name].append((source, slice(taken[source], taken[source] + rows)))
            taken[source] += rows
            shapes[source] = (taken[source], *columns)
    return parts, shapes


def _mismatch(found: Mapping[str, Shape], expected: Mapping[str, Shape]) -> str | None:
    faults = [
        f"{name} is {list(found[name])} but should be {list(shape)}" if name in found else f"{name} is missing"
        for name, shape in expected.items()
        if found.get(name) != shape
    ]
    faults += [f"{name!r} has no place in this model" for name in found if name not in expected]
    if len(faults) > 1:
        return f"{faults[0]}, the first of {len(faults)} tensors that differ"
    return faults[0] if faults else None


def _stacked(stored: Mapping[str, StoredTensor], parts: Sequence[Part]) -> Tensor:
    import torch

    tensors = [stored[name].read()[rows] for name, rows in parts]
    return tensors[0] if len(tensors) == 1 else torch.cat(tensors)
