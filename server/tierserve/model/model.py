"""A model as it was opened: its spec, weights that are read on demand, and its tokenizer."""

from collections.abc import Mapping
from dataclasses import dataclass

from tokenizers import Tokenizer
from torch import Tensor

from tierserve.model.spec import Spec


@dataclass(frozen=True)
class Vocabulary:
    tokenizer: Tokenizer
    eos_ids: tuple[int, ...]  # any of these ends a generation
    start_id: int  # the prompt of a new document
    chat_template: str | None = None
    bos_token: str | None = None
    eos_token: str | None = None

    @property
    def size(self) -> int:
        """How many ids decode to text. A model may have more logits than this."""
        return self.tokenizer.get_vocab_size()


@dataclass(frozen=True)
class Model:
    name: str
    spec: Spec
    weights: Mapping[str, Tensor]  # under the export format's names; each lookup reads afresh
    vocabulary: Vocabulary
    revision: str = ""
