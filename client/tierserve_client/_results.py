"""What calls return. Fields that a newer server adds are ignored here, and kept in `raw`."""

import json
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
    thinking_cut: str | None = None  # deadline or length, if the server closed the reasoning early


@dataclass(frozen=True)
class Usage:
    prompt_tokens: int
    completion_tokens: int
    cached_tokens: int


@dataclass(frozen=True)
class ToolCall:
    id: str
    name: str
    arguments: str  # JSON text, which is unfinished if the answer was cut off in the call

    def result_message(self, result: object) -> dict[str, Any]:
        """The message that tells the model what the tool returned. Anything but text is sent as JSON."""
        content = result if isinstance(result, str) else json.dumps(result, ensure_ascii=False)
        return {"role": "tool", "tool_call_id": self.id, "content": content}


@dataclass(frozen=True)
class ToolCallDelta:
    """A piece of a streamed call. The first has `id` and `name`, and the pieces of `arguments` join to the whole."""

    index: int  # of the call
    id: str | None
    name: str | None
    arguments: str


@dataclass(frozen=True)
class Choice:
    index: int
    text: str
    finish_reason: str
    routing: Routing
    token_ids: list[int] | None  # these three come only when asked for
    logprobs: Json | None  # in OpenAI's shape for the route
    tier_logprobs: Mapping[str, list[float | None]] | None
    reasoning: str = ""
    tool_calls: tuple[ToolCall, ...] = ()

    @property
    def message(self) -> dict[str, Any]:
        """The answer as the next message of the conversation."""
        calls = [
            {"id": call.id, "type": "function", "function": {"name": call.name, "arguments": call.arguments}}
            for call in self.tool_calls
        ]
        extras = {"reasoning_content": self.reasoning, "tool_calls": calls}
        return {"role": "assistant", "content": self.text} | {name: value for name, value in extras.items() if value}


@dataclass(frozen=True)
class Completion:
    """A whole answer, from either route. Its properties are those of its first choice."""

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
    def reasoning(self) -> str:
        return self.choices[0].reasoning

    @property
    def tool_calls(self) -> tuple[ToolCall, ...]:
        return self.choices[0].tool_calls

    @property
    def message(self) -> dict[str, Any]:
        return self.choices[0].message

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
    reasoning: str = ""
    tool_call_deltas: tuple[ToolCallDelta, ...] = ()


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
            _text(choice),
            choice["finish_reason"],
            _routing(choice["routing"]),
            choice.get("token_ids"),
            choice.get("logprobs"),
            choice.get("tier_logprobs"),
            _message(choice).get("reasoning_content") or "",
            tuple(map(_tool_call, _message(choice).get("tool_calls") or ())),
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
    return Chunk(
        choice["index"],
        _text(choice),
        data["tier"],
        choice.get("finish_reason"),
        _routing(choice["routing"]) if choice.get("routing") else None,
        data,
        _message(choice).get("reasoning_content") or "",
        tuple(map(_tool_call_delta, _message(choice).get("tool_calls") or ())),
    )


def _message(choice: Json) -> Json:
    return choice.get("message") or choice.get("delta") or {}


def _text(choice: Json) -> str:
    return choice.get("text") or _message(choice).get("content") or ""


def _tool_call(data: Json) -> ToolCall:
    return ToolCall(data["id"], data["function"]["name"], data["function"]["arguments"])


def _tool_call_delta(data: Json) -> ToolCallDelta:
    function = data.get("function") or {}
    return ToolCallDelta(data["index"], data.get("id"), function.get("name"), function.get("arguments") or "")


def _routing(data: Json) -> Routing:
    segments = tuple(Segment(segment["tier"], segment["tokens"]) for segment in data["segments"])
    times = data["predicted_ms"], data["elapsed_ms"]
    return Routing(data["reason"], *times, data.get("budget_met"), segments, data.get("thinking_cut"))
