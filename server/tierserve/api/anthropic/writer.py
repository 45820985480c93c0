"""An answer in the Messages API's format."""

import json
from contextlib import suppress

import orjson

from tierserve.api.anthropic.errors import error_fields
from tierserve.api.anthropic.request import MessagesRequest
from tierserve.api.errors import ApiError
from tierserve.api.protocol import BlockWriter, Json, named_event
from tierserve.serving.events import AnswerBlock, BlockKind, Delta, Event, Opened
from tierserve.serving.generation import Generation
from tierserve.serving.input_processor import InputProcessor

SIGNATURE = "unsigned"  # clients drop thinking that has none, and it is never checked
_DELTAS: dict[BlockKind, tuple[str, str]] = {
    "reasoning": ("thinking_delta", "thinking"),
    "text": ("text_delta", "text"),
    "call": ("input_json_delta", "partial_json"),
}


class MessagesWriter(BlockWriter):
    def __init__(self, body: MessagesRequest, generation: Generation, processor: InputProcessor) -> None:
        super().__init__(generation)
        self._body = body

    def result(self, blocks: list[AnswerBlock]) -> Json:
        content = [_content(block) for block in blocks]
        return self._message() | {"content": content, **self._stop(), "routing": self.generation.routing(self.answer)}

    def opening(self) -> list[bytes]:
        message = self._message()
        message["usage"] |= {"output_tokens": 0, "output_tokens_details": {"thinking_tokens": 0}}
        return [named_event("message_start", message=message)]

    def translate(self, event: Event) -> list[bytes]:
        block = event.block
        if isinstance(event, Delta):
            (kind, key), tier = _DELTAS[block.kind], self.generation.tier_names[event.tier]
            return [
                named_event("content_block_delta", index=block.index, delta={"type": kind, key: event.text}, tier=tier)
            ]
        if isinstance(event, Opened):
            return [named_event("content_block_start", index=block.index, content_block=_content(block, signature=""))]
        stop = named_event("content_block_stop", index=block.index)
        if block.kind != "reasoning":
            return [stop]
        signature = {"type": "signature_delta", "signature": SIGNATURE}
        return [named_event("content_block_delta", index=block.index, delta=signature), stop]

    def ending(self) -> bytes:
        report = {"tier": self.generation.tier, "routing": self.generation.routing(self.answer)}
        return named_event("message_delta", delta=self._stop(), usage=self._usage(), **report) + named_event(
            "message_stop"
        )

    def failure(self, error: ApiError) -> bytes:
        return named_event("error", error=error_fields(error))

    def _message(self) -> Json:
        return {
            "id": f"msg_{self.key}",
            "type": "message",
            "role": "assistant",
            "model": self.generation.model,
            "content": [],
            "stop_reason": None,
            "stop_sequence": None,
            "usage": self._usage(),
            "tier": self.generation.tier,
        }

    def _usage(self) -> Json:
        prompt, cached, written, reasoning = self.generation.usage
        return {
            "input_tokens": prompt - cached,
            "cache_read_input_tokens": cached,
            "cache_creation_input_tokens": 0,
            "output_tokens": written,
            "output_tokens_details": {"thinking_tokens": reasoning},
        }

    def _stop(self) -> Json:
        answer, sequence = self.answer, None
        if answer.finish_reason == "length":
            out_of_room = answer.end == "length" and answer.request.max_tokens < self._body.max_tokens
            reason = "model_context_window_exceeded" if out_of_room else "max_tokens"
        elif answer.finish_reason == "tool_calls":
            reason = "tool_use"
        elif answer.stop_string in self._body.stops:
            reason, sequence = "stop_sequence", answer.stop_string
        else:
            reason = "end_turn"
        return {"stop_reason": reason, "stop_sequence": sequence}


def _content(block: AnswerBlock, signature: str = SIGNATURE) -> Json:
    if block.kind == "text":
        return {"type": "text", "text": block.text}
    if block.kind == "reasoning":
        return {"type": "thinking", "thinking": block.text, "signature": signature}
    arguments: object = {}
    with suppress(ValueError):  # they have yet to come, or the end of the context cut them short
        json.loads(block.text)
        arguments = orjson.Fragment(block.text)  # as they were written, so that no large number is rounded
    return {"type": "tool_use", "id": block.call_id, "name": block.name, "input": arguments}
