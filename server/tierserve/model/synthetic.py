"""Models with seeded random weights and a stand-in tokenizer, for sizing hardware and for benchmarks."""

from __future__ import annotations

import itertools
import math
import string
import zlib
from functools import cache, partial
from typing import TYPE_CHECKING

from tokenizers import Tokenizer, decoders, models, pre_tokenizers

from tierserve.model.model import LazyWeights, Model, Vocabulary
from tierserve.model.spec import Spec
from tierserve.model.tensor_shapes import Shape, tensor_shapes

if TYPE_CHECKING:
    from torch import Tensor

NOISE_VALUES = 1_048_573  # a prime, so the rows of a tiled matrix all differ
END_OF_TEXT = "<|endoftext|>"
SPACE, TAB, NEWLINE = "Ġ", "ĉ", "Ċ"  # as byte-level tokenizers write them


def random_model(spec: Spec, name: str = "random") -> Model:
    return Model(name, spec, random_weights(spec), stand_in_vocabulary(spec.vocab_size))


def random_weights(spec: Spec) -> LazyWeights:
    shapes = tensor_shapes(spec)
    return LazyWeights({name: partial(_random_tensor, spec, name, shape) for name, shape in shapes.items()})


def stand_in_vocabulary(size: int) -> Vocabulary:
    """ASCII characters and short runs of letters, which cut English into about as many tokens as a real one does.

    No id is a part of a character, so each streams as soon as it is sampled. Text outside ASCII encodes as '?'.
    """
    characters = ["?", SPACE, *string.ascii_letters, *string.digits, *string.punctuation.replace("?", ""), NEWLINE, TAB]
    runs = (
        lead + "".join(letters)
        for length in itertools.count(1)
        for lead in ((SPACE, "") if length > 1 else (SPACE,))
        for letters in itertools.product(string.ascii_lowercase, repeat=length)
    )
    pieces = itertools.islice(itertools.chain([END_OF_TEXT], characters, runs), size)
    tokenizer = Tokenizer(models.Unigram([(piece, -1.0) for piece in pieces], unk_id=1))  # fewest pieces wins
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = decoders.ByteLevel()
    tokenizer.add_special_tokens([END_OF_TEXT])
    return Vocabulary(tokenizer, eos_ids=(0,), start_id=0, eos_token=END_OF_TEXT)


def _random_tensor(spec: Spec, name: str, shape: Shape) -> Tensor:
    """Repeats one block of noise: drawing a billion numbers would take longer than the rest of start-up."""
    import torch

    if len(shape) == 1:
        return torch.ones(shape)
    count = math.prod(shape)
    noise = _noise().roll(zlib.crc32(name.encode()) % NOISE_VALUES)[:count] * _std(spec, name, shape[1])
    return noise.bfloat16().repeat(math.ceil(count / NOISE_VALUES))[:count].view(shape)


@cache
def _noise() -> Tensor:
    import torch

    return torch.randn(NOISE_VALUES, generator=torch.Generator().manual_seed(0))


def _std(spec: Spec, name: str, inputs: int) -> float:
    """Undoes the multipliers that a tier applies, so that every product has a variance near one."""
    if name == "embed.weight" and not spec.tie_embeddings:
        return 1.0
    top, is_down = spec.supported[-1], ".w2." in name
    std = (spec.ffn_expansion if is_down else 1.0) / math.sqrt(inputs)
    if name.endswith(("_init", "_delta")):
        return std * math.sqrt(spec.iota(top if is_down else spec.units(top)))
    return std
