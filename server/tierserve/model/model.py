"""A model as it was opened: its spec, weights that are read on demand, and its tokenizer."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field
from functools import cached_property
from typing import TYPE_CHECKING

from tokenizers import Tokenizer

from tierserve.model.spec import Spec

if TYPE_CHECKING:  # the HTTP process opens a model for its spec and tokenizer, and has no need of torch
    from torch import Tensor


@dataclass(frozen=True)
class Vocabulary:
    tokenizer: Tokenizer
    eos_ids: tuple[int, ...]  # any of these ends a generation
    start_id: int  # the prompt of a new document
    chat_template: str | None = None
    bos_token: str | None = None
    eos_token: str | None = None
    tool_template: str | None = None  # takes the chat template's place when there are tools
    other_tokens: Mapping[str, str] = field(default_factory=dict, hash=False)  # such as pad_token, for templates
    sampling_defaults: Mapping[str, float] = field(default_factory=dict, hash=False)  # by the request's field names
    unapplied_settings: tuple[str, ...] = ()  # in generation_config.json, and would change the text in transformers

    @cached_property  # the library may build its whole table to count it
    def size(self) -> int:
        """How many ids decode to text. A model may have more logits, or lack the last added tokens."""
        return self.tokenizer.get_vocab_size()


@dataclass(frozen=True)
class Model:
    name: str
    spec: Spec
    weights: Mapping[str, Tensor]  # under the export format's names; each lookup reads afresh
    vocabulary: Vocabulary
    revision: str = ""


class LazyWeights(Mapping[str, "Tensor"]):
    """Makes a tensor when it is looked up, and keeps none."""

    def __init__(self, readers: Mapping[str, Callable[[], Tensor]]) -> None:
        self._readers = readers

    def __getitem__(self, name: str) -> Tensor:
        return self._readers[name]()

    def __contains__(self, name: object) -> bool:
        return name in self._readers

    def __iter__(self) -> Iterator[str]:
        return iter(self._readers)

    def __len__(self) -> int:
        return len(self._readers)
