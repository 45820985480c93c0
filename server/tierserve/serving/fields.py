"""How a request's fields are read. Types are strict, null means "left out", and unknown fields are set aside."""

from collections.abc import Collection, Iterator, Mapping
from difflib import get_close_matches
from functools import cache
from typing import Annotated, Any, ClassVar, NamedTuple, Self, TypeVar

from pydantic import BaseModel, BeforeValidator, ConfigDict, Discriminator, Field, Tag, ValidationError, model_validator

from tierserve.errors import InvalidRequest
from tierserve.serving import limits

Item = TypeVar("Item")

FAIL_FAST = Field(fail_fast=True)  # or a list of a million bad items would make a million errors
QUOTED_LENGTH = 64  # the most of a caller's text that an error or a warning quotes

# Names for one thing that are too far apart in spelling for one to suggest another.
SYNONYMS = (
    ("max_tokens", "max_output_tokens", "max_completion_tokens", "max_new_tokens", "n_predict", "num_predict"),
    ("messages", "input", "prompt"),
    ("reasoning_effort", "reasoning", "thinking", "think", "enable_thinking"),
    ("response_format", "output_config", "text", "format"),
    ("instructions", "system"),
    ("stop", "stop_sequences"),
    ("latency_budget_ms", "deadline", "deadline_ms", "budget", "budget_ms"),
)


def _one_or_many(value: object) -> str:
    return "<many>" if isinstance(value, list) else "<one>"


Name = Annotated[str, Field(max_length=limits.MAX_NAME_LENGTH)]
Ids = Annotated[list[int], FAIL_FAST]
# The member is picked by the value's shape, so that an error describes only that member.
ONE_OR_MANY = Discriminator(_one_or_many)
TextOr = Annotated[
    Annotated[str, Tag("<one>")] | Annotated[list[Item], FAIL_FAST, Field(max_length=limits.MAX_PARTS), Tag("<many>")],
    ONE_OR_MANY,
]


def quoted(word: object) -> str:
    return repr(str(word)[:QUOTED_LENGTH])


def of_type(*supported: str, default: str | None = None, why: str) -> BeforeValidator:
    """Refuses an object of any other `type` by name, and fills in a `type` that may be left out."""

    def check(value: object) -> object:
        if not isinstance(value, dict):
            return value
        kind = default if value.get("type") is None else value["type"]
        if kind is None:
            return value
        if kind not in supported:
            raise ValueError(f"The type {quoted(kind)} is not supported: {why}. Use {', '.join(map(repr, supported))}")
        return {**value, "type": kind}

    return BeforeValidator(check)


class UnknownField(NamedTuple):
    parent: str  # such as "messages.", or empty at the top
    name: str
    known: Collection[str]

    def nearest(self) -> str | None:
        synonyms = [name for group in SYNONYMS if self.name in group for name in group if name in self.known]
        return next(iter(synonyms or get_close_matches(self.name[:QUOTED_LENGTH].lower(), self.known, 1)), None)


class Fields(BaseModel):
    model_config = ConfigDict(strict=True, extra="allow", allow_inf_nan=False, defer_build=True)

    # Fields of the protocol that we refuse, each with the harmless values that are accepted anyway. A subclass
    # takes one off the list by declaring it.
    unsupported: ClassVar[Mapping[str, tuple[object, ...]]] = {}
    advice: ClassVar[Mapping[str, str]] = {}  # for some of those, what to do instead
    # Fields of the protocol that cannot change the answer, so they are not reported as unknown.
    silently_ignored: ClassVar[frozenset[str]] = frozenset()

    @classmethod
    def read(cls, data: object) -> Self:
        try:
            return cls.model_validate(data)
        except ValidationError as error:
            fault = error.errors(include_url=False, include_input=False)[0]
        path = [str(part)[:QUOTED_LENGTH] for part in fault["loc"] if not str(part).startswith("<")]
        cause = fault.get("ctx", {}).get("error")
        if isinstance(cause, InvalidRequest):
            raise cause
        not_an_object = fault["type"] in ("model_type", "model_attributes_type")
        problem = "Input should be a JSON object" if not_an_object else str(cause or fault["msg"])[:256]
        raise InvalidRequest(f"Invalid {'.'.join(path) or 'body'}: {problem}.", path[0] if path else None)

    def unknown(self, parent: str = "") -> Iterator[UnknownField]:
        """The fields that were given and that nothing reads, at any depth."""
        for name in self.model_extra or ():
            if name not in self.silently_ignored and name not in self.unsupported:
                yield UnknownField(parent, name, _known_names(type(self)))
        for name in sorted(self.model_fields_set & self.__dict__.keys()):
            value = self.__dict__[name]
            items: list[Any] = value if isinstance(value, list) else [value]
            if items and isinstance(items[0], Fields):
                for item in items:
                    yield from item.unknown(f"{parent}{name}.")

    @model_validator(mode="before")
    @classmethod
    def _refuse_unsupported(cls, data: object) -> object:
        if not isinstance(data, dict):
            return data
        for name in sorted((cls.unsupported.keys() & data.keys()) - cls.model_fields.keys()):
            if data[name] is not None and data[name] not in cls.unsupported[name]:
                raise InvalidRequest(f"{name} is not supported: {cls.advice.get(name, 'leave it out')}.", name)
        return {name: value for name, value in data.items() if value is not None}


@cache
def _known_names(kind: type[Fields]) -> list[str]:
    return [field.alias or name for name, field in kind.model_fields.items()]
