"""The operator's choices of how requests are read."""

from dataclasses import dataclass
from typing import Literal, get_args, get_type_hints

from tierserve.errors import TierserveError


@dataclass(frozen=True)
class InputSettings:
    sampling_defaults: Literal["model", "neutral"] = "model"
    special_tokens_in_messages: Literal["text", "tokens"] = "text"

    def __post_init__(self) -> None:
        for name, hint in get_type_hints(InputSettings).items():
            if (value := getattr(self, name)) not in get_args(hint):
                raise TierserveError(f"Unknown {name} {value!r}: use {' or '.join(get_args(hint))}.")
