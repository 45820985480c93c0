"""What calls return. Fields that a newer server adds are ignored here, and kept in `raw`."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

Json = Mapping[str, Any]


@dataclass(frozen=True)
class Tier:
    name: str
    parameters: int
    loss: float | None  # on validation text, in nats
    ttft_ms: float  # the two times are the server's forecast under its present load
    tpot_ms: float
    model: str | None = None  # these two are None from a server that does not report them
    dtype: str | None = None


@dataclass(frozen=True)
class Segment:
    """A run of tokens that one tier wrote."""

    tier: str
    tokens: int


@dataclass(frozen=True)
class Routing:
    """Why an answer got its tiers. After a retry, this describes the last attempt."""

    reason: str  # explicit, budget or default
    predicted_ms: float
    elapsed_ms: float
    budget_met: bool | None  # None with no budget
    segments: tuple[Segment, ...]


@dataclass(frozen=True)
class Usage:
    prompt_tokens: int
    completion_tokens: int
    cached_tokens: int


@dataclass(frozen=True)
class Choice:
    index: int
    text: str
    finish_reason: str
    routing: Routing
    token_ids: list[int] | None  # these three come only when asked for
    logprobs: Json | None  # in OpenAI's shape for the route
    tier_logprobs: Mapping[str, list[float | None]] | None


@dataclass(frozen=True)
class Completion:
    """A whole answer, from either route. `text`, `finish_reason` and `routing` are those of its first choice."""

    id: str
    model: str
    tier: str  # the tier that wrote the last token; with several choices, the lowest such
    choices: tuple[Choice, ...]
    usage: Usage
    raw: Json = field(repr=False, compare=False)

    @property
    def text(self) -> str:
        return self.choices[0].text

    @property
    def finish_reason(self) -> str:
        return self.choices[0].finish_reason

    @property
    def routing(self) -> Routing:
        return self.choices[0].routing


@dataclass(frozen=True)
class Chunk:
    """A piece of a streamed answer. The last of each choice has `finish_reason` and `routing`."""

    index: int  # of the choice
    text: str
    tier: str
    finish_reason: str | None
    routing: Routing | None
    raw: Json = field(repr=False, compare=False)


def parse_tiers(data: Json) -> list[Tier]:
    return [
        Tier(t["name"], t["parameters"], t["loss"], t["ttft_ms"], t["tpot_ms"], t.get("model"), t.get("dtype"))
        for t in data["tiers"]
    ]


def parse_completion(data: Json) -> Completion:
    usage = data["usage"]
    choices = (
        Choice(
            choice["index"],
            choice_text(choice),
            choice["finish_reason"],
            _routing(choice["routing"]),
            choice.get("token_ids"),
            choice.get("logprobs"),
            choice.get("tier_logprobs"),
        )
        for choice in data["choices"]
    )
    return Completion(
        data["id"],
        data["model"],
        data["tier"],
        tuple(sorted(choices, key=lambda choice: choice.index)),
        Usage(usage["prompt_tokens"], usage["completion_tokens"], usage["prompt_tokens_details"]["cached_tokens"]),
        data,
    )


def parse_chunk(data: Json, choice: Json) -> Chunk:
    routing = _routing(choice["routing"]) if choice.get("routing") else None
    return Chunk(choice["index"], choice_text(choice), data["tier"], choice.get("finish_reason"), routing, data)


def choice_text(choice: Json) -> str:
    return choice.get("text") or (choice.get("message") or choice.get("delta") or {}).get("content") or ""


def _routing(data: Json) -> Routing:
    segments = tuple(Segment(segment["tier"], segment["tokens"]) for segment in data["segments"])
    return Routing(data["reason"], data["predicted_ms"], data["elapsed_ms"], data.get("budget_met"), segments)
