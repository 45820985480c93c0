"""The chat completions API."""

from collections.abc import Sequence
from typing import Literal

from pydantic import ConfigDict, Field

from tierserve.api.openai.choices import ChoicesBody, ChoicesWriter, finite
from tierserve.api.protocol import Json
from tierserve.errors import InvalidRequest
from tierserve.serving import limits
from tierserve.serving.conversation import Conversation
from tierserve.serving.events import pieces_between
from tierserve.serving.generation import Generation
from tierserve.serving.input_processor import InputProcessor
from tierserve.serving.request import GenerationRequest
from tierserve.text.answer import Answer
from tierserve.text.pieces import Arguments, CallStart, Piece, Reasoning, Text


class ChatRequest(ChoicesBody, Conversation):
    model_config = ConfigDict(
        json_schema_extra={"examples": [{"messages": [{"role": "user", "content": "Hello"}], "max_tokens": 32}]}
    )

    max_completion_tokens: int | None = Field(None, ge=0)
    logprobs: bool = False
    top_logprobs: int = Field(0, ge=0, le=limits.MAX_LOGPROBS)
    add_special_tokens: bool = False
    echo: Literal[False] = False

    def request(self) -> GenerationRequest:
        if self.top_logprobs and not self.logprobs:
            raise InvalidRequest("top_logprobs needs logprobs to be true.", "top_logprobs")
        return GenerationRequest(
            input=self,
            options=self,
            max_tokens=self.max_tokens if self.max_completion_tokens is None else self.max_completion_tokens,
            n=self.n,
            add_special_tokens=self.add_special_tokens,
            top_logprobs=self.top_logprobs if self.logprobs else None,
            tier_logprobs=self.tier_logprobs,
        )


class ChatWriter(ChoicesWriter[ChatRequest]):
    """The role is sent with the first token, because load generators would time a chunk with only a role as a token.

    With several choices, each does get a role chunk first. OpenAI's SDK needs them to begin in order, and would count
    the log-probabilities of a later choice's first chunk twice.
    """

    id_prefix, whole_kind, chunk_kind = "chatcmpl", "chat.completion", "chat.completion.chunk"

    def __init__(self, body: ChatRequest, generation: Generation, processor: InputProcessor) -> None:
        super().__init__(body, generation, processor)
        self._separate_role_chunks = self._opening_due = body.stream and body.n > 1

    def _opening(self) -> list[bytes]:
        if not any(answer.ids or answer.end for answer in self._answers):
            return []
        self._opening_due = False
        opening = {"delta": {"role": "assistant", "content": ""}, "logprobs": None, "finish_reason": None}
        return [
            self._event(answer.tiers[0] if answer.ids else answer.tier, {"index": index, **opening})
            for index, answer in enumerate(self._answers)
        ]

    def _content(self, answer: Answer, start: int, stop: int, last: bool) -> Json:
        message = self._message(pieces_between(answer, start, stop, last=last))
        if not (start or self._separate_role_chunks):
            message = {"role": "assistant", "content": None if "tool_calls" in message else "", **message}
        logprobs = None
        if self.body.logprobs:
            content = [
                self._entry(id, score.logprob) | {"top_logprobs": [self._entry(*other) for other in score.top]}
                for id, score in self._scored(answer, start, stop)
                if score
            ]
            logprobs = {"content": content}
        return {"delta" if self.body.stream else "message": message or {"content": ""}, "logprobs": logprobs}

    def _message(self, pieces: Sequence[Piece]) -> Json:
        message: Json = {}
        if text := "".join([piece.text for piece in pieces if isinstance(piece, Text)]):
            message["content"] = text
        if reasoning := "".join([piece.text for piece in pieces if isinstance(piece, Reasoning)]):
            message["reasoning_content"] = message["reasoning"] = reasoning  # clients read one name or the other
        calls: dict[int, Json] = {}
        for piece in pieces:
            if isinstance(piece, CallStart):
                function = {"name": piece.name, "arguments": ""}
                calls[piece.index] = {"id": piece.id, "type": "function", "function": function}
            elif isinstance(piece, Arguments):
                calls.setdefault(piece.index, {"function": {"arguments": ""}})["function"]["arguments"] += piece.text
        if calls:
            numbered = [{"index": index, **call} for index, call in calls.items()]
            message["tool_calls"] = numbered if self.body.stream else list(calls.values())
        return message

    def _entry(self, id: int, logprob: float) -> Json:
        return {"token": self._codec.name(id), "logprob": finite(logprob), "bytes": list(self._codec.spellings[id])}
