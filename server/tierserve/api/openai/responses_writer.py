"""An answer in the Responses API's format: each block is an output item."""

import time
from itertools import count

from tierserve.api.errors import ApiError
from tierserve.api.openai.responses_request import ResponsesRequest
from tierserve.api.protocol import BlockWriter, Json, named_event
from tierserve.serving.events import AnswerBlock, BlockKind, Delta, Event, Opened
from tierserve.serving.generation import Generation
from tierserve.serving.input_processor import InputProcessor

_ID_PREFIXES: dict[BlockKind, str] = {"reasoning": "rs", "text": "msg", "call": "fc"}
_STREAM_NAMES: dict[BlockKind, str] = {
    "reasoning": "reasoning_text",
    "text": "output_text",
    "call": "function_call_arguments",
}


class ResponsesWriter(BlockWriter):
    def __init__(self, body: ResponsesRequest, generation: Generation, processor: InputProcessor) -> None:
        super().__init__(generation)
        self._body, self._created, self._numbers = body, int(time.time()), count()

    def result(self, blocks: list[AnswerBlock]) -> Json:
        cut, (prompt, cached, written, reasoning) = self.answer.finish_reason == "length", self.generation.usage
        return self._response("incomplete" if cut else "completed") | {
            "completed_at": None if cut else int(time.time()),
            "incomplete_details": {"reason": "max_output_tokens"} if cut else None,
            "output": [self._item(block) for block in blocks],
            "usage": {
                "input_tokens": prompt,
                "input_tokens_details": {"cached_tokens": cached, "cache_write_tokens": 0},
                "output_tokens": written,
                "output_tokens_details": {"reasoning_tokens": reasoning},
                "total_tokens": prompt + written,
            },
            "routing": self.generation.routing(self.answer),
        }

    def opening(self) -> list[bytes]:
        response = self._response("in_progress")
        return [self._event("created", response=response), self._event("in_progress", response=response)]

    def translate(self, event: Event) -> list[bytes]:
        block = event.block
        name, is_call = _STREAM_NAMES[block.kind], block.kind == "call"
        place: Json = {"item_id": self._id(block), "output_index": block.index} | (
            {} if is_call else {"content_index": 0}
        )
        scores: Json = {"logprobs": []} if block.kind == "text" else {}
        if isinstance(event, Delta):
            tier = self.generation.tier_names[event.tier]
            return [self._event(f"{name}.delta", **place, delta=event.text, **scores, tier=tier)]
        if isinstance(event, Opened):
            item: Json = self._item(block) | {"status": "in_progress"} | ({} if is_call else {"content": []})
            added = self._event("output_item.added", output_index=block.index, item=item)
            return [added] if is_call else [added, self._event("content_part.added", **place, part=_part(block))]
        if is_call:
            done = [self._event(f"{name}.done", **place, name=block.name, arguments=block.text)]
        else:
            done = [
                self._event(f"{name}.done", **place, text=block.text, **scores),
                self._event("content_part.done", **place, part=_part(block)),
            ]
        return [*done, self._event("output_item.done", output_index=block.index, item=self._item(block))]

    def ending(self) -> bytes:
        response = self.result(self.blocks)
        return self._event(response["status"], response=response)

    def failure(self, error: ApiError) -> bytes:
        """The error event also has an `error` object, which makes OpenAI's SDK raise."""
        events, fields = [] if self.begun else self.opening(), error.fields
        details = {name: fields[name] for name in ("code", "message", "param")}
        events.append(named_event("error", sequence_number=next(self._numbers), **details, error=fields))
        code = {400: "invalid_prompt", 429: "rate_limit_exceeded"}.get(error.status, "server_error")
        response = self._response("failed") | {"error": {"code": code, "message": fields["message"]}}
        return b"".join([*events, self._event("failed", response=response)])

    def _event(self, name: str, /, **fields: object) -> bytes:
        return named_event(f"response.{name}", sequence_number=next(self._numbers), **fields)

    def _response(self, status: str) -> Json:
        body, sampling = self._body, self.answer.request.sampling
        choice, form = body.tool_choice, body.text.format
        return {
            "id": f"resp_{self.key}",
            "object": "response",
            "created_at": self._created,
            "status": status,
            "model": self.generation.model,
            "tier": self.generation.tier,
            "output": [],
            **dict.fromkeys(["error", "incomplete_details", "previous_response_id", "usage"]),
            "instructions": body.instructions,
            "max_output_tokens": body.max_output_tokens,
            "metadata": body.metadata,
            "parallel_tool_calls": body.parallel_tool_calls,
            "reasoning": {"effort": body.reasoning.effort, "summary": None},
            "temperature": sampling.temperature,
            "text": {"format": form.model_dump(by_alias=True, exclude_none=True) if form else {"type": "text"}},
            "tool_choice": choice if isinstance(choice, str) else choice.model_dump(),
            "tools": [tool.model_dump() for tool in body.tools],
            "top_p": sampling.top_p,
            "background": False,
            "store": False,
            "truncation": "disabled",
        }

    def _id(self, block: AnswerBlock) -> str:
        return f"{_ID_PREFIXES[block.kind]}_{self.key}{block.index}"

    def _item(self, block: AnswerBlock) -> Json:
        item = {"id": self._id(block), "status": "incomplete" if block.cut_short else "completed"}
        if block.kind == "call":
            return {
                "type": "function_call",
                **item,
                "call_id": block.call_id,
                "name": block.name,
                "arguments": block.text,
            }
        if block.kind == "reasoning":
            return {"type": "reasoning", **item, "summary": [], "content": [_part(block)]}
        return {"type": "message", **item, "role": "assistant", "content": [_part(block)]}


def _part(block: AnswerBlock) -> Json:
    part = {"type": _STREAM_NAMES[block.kind], "text": block.text}
    return {**part, "annotations": [], "logprobs": []} if block.kind == "text" else part
