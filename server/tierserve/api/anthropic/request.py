"""A request of the Messages API, and the conversation that its blocks stand for."""

import re
from collections.abc import Iterator, Mapping
from typing import Annotated, Any, ClassVar, Literal

from pydantic import ConfigDict, Field

from tierserve.api.protocol import GenerationBody, Json
from tierserve.errors import InvalidRequest
from tierserve.serving import limits
from tierserve.serving.conversation import OWN_TOOLS_ONLY, Content, Conversation, TextPart, ToolName, text_of
from tierserve.serving.fields import FAIL_FAST, Fields, Name, TextOr, of_type
from tierserve.serving.options import StopList
from tierserve.serving.request import GenerationRequest
from tierserve.serving.structured_outputs import ResponseFormat
from tierserve.text.grammars import AnswerFormat
from tierserve.text.reasoning import Effort

CACHING = frozenset({"cache_control"})  # every prefix is cached anyway
THINKING_VARIABLES = frozenset({"enable_thinking", "reasoning_effort", "thinking"})
# Claude Code starts its system prompt with this line. It changes between requests, so no prefix would ever be cached.
BILLING_LINE = re.compile(r"\Ax-anthropic-billing-header:.*\n*")


class ThinkingBlock(Fields):
    silently_ignored = CACHING | {"signature"}

    type: Literal["thinking"]
    thinking: str


class ToolUseBlock(Fields):
    silently_ignored = CACHING | {"caller"}

    type: Literal["tool_use"]
    id: Name
    name: Name
    input: dict[str, Any]


class ToolResultBlock(Fields):
    silently_ignored = CACHING

    type: Literal["tool_result"]
    tool_use_id: Name
    content: Content = ""
    is_error: bool = False

    def message(self) -> Json:
        """Chat templates have no flag for a failure, so the text says it."""
        text = "Error: " * self.is_error + text_of(self.content)
        return {"role": "tool", "tool_call_id": self.tool_use_id, "content": text}


InputBlock = Annotated[
    TextPart | ThinkingBlock | ToolUseBlock | ToolResultBlock,
    Field(discriminator="type"),
    of_type(
        "text", "thinking", "tool_use", "tool_result", why="the model reads only text, and the server hosts no tools"
    ),
]


class Turn(Fields):
    role: Literal["user", "assistant", "system"]
    content: TextOr[InputBlock]


class CustomTool(Fields):
    silently_ignored = CACHING | {"eager_input_streaming"}

    type: Literal["custom"] = "custom"
    name: ToolName
    description: str = ""
    input_schema: dict[str, Any]
    strict: bool = False

    def for_chat(self) -> Json:
        function = {"name": self.name, "description": self.description, "parameters": self.input_schema}
        return {"function": function | {"strict": self.strict}}


class ToolUseChoice(Fields):
    type: Literal["auto", "any", "tool", "none"] = "auto"
    name: Name | None = None
    disable_parallel_tool_use: bool = False

    def for_chat(self) -> Json | str:
        if self.type != "tool":
            return "required" if self.type == "any" else self.type
        if self.name is None:
            raise InvalidRequest("A tool_choice of type tool needs the tool's name.", "tool_choice")
        return {"type": "function", "function": {"name": self.name}}


class ThinkingConfig(Fields):
    type: Literal["enabled", "adaptive", "disabled", "between_tools"]  # the last also turns thinking off
    budget_tokens: int | None = Field(None, ge=0)


class OutputConfig(Fields):
    effort: Effort | None = None
    format: ResponseFormat | None = None


class CountTokensRequest(GenerationBody):
    model_config = ConfigDict(json_schema_extra={"examples": [{"messages": [{"role": "user", "content": "Hello"}]}]})
    unsupported: ClassVar[Mapping[str, tuple[object, ...]]] = {
        **GenerationBody.unsupported,
        "container": (),
        "mcp_servers": ([],),
        "thread": (),  # nothing is stored, and a later turn would come without the earlier ones
    }
    advice: ClassVar[Mapping[str, str]] = dict.fromkeys(["container", "mcp_servers"], OWN_TOOLS_ONLY)
    silently_ignored = CACHING | {"inference_geo", "metadata", "service_tier"}

    messages: Annotated[list[Turn], FAIL_FAST, Field(min_length=1, max_length=limits.MAX_MESSAGES)]
    system: Content = ""
    max_tokens: int | None = Field(None, ge=0)
    stop_sequences: StopList = Field([])
    tools: Annotated[
        list[Annotated[CustomTool, of_type("custom", default="custom", why=OWN_TOOLS_ONLY)]], FAIL_FAST
    ] = Field([], max_length=limits.MAX_TOOLS)
    tool_choice: ToolUseChoice = Field(default_factory=ToolUseChoice)
    thinking: ThinkingConfig | None = None
    chat_template_kwargs: dict[str, Any] = Field({})
    output_config: OutputConfig = Field(default_factory=OutputConfig)
    output_format: ResponseFormat | None = Field(None, description="The older name of output_config.format.")

    @property
    def stops(self) -> list[str]:
        return [*super().stops, *self.stop_sequences]

    def formats(self) -> Iterator[AnswerFormat]:
        yield from super().formats()
        for param, form in {
            "output_config.format": self.output_config.format,
            "output_format": self.output_format,
        }.items():
            if form:
                yield from form.formats(param)

    def request(self) -> GenerationRequest:
        return GenerationRequest(input=self.conversation(), options=self, soft_max_tokens=self.max_tokens)

    def conversation(self) -> Conversation:
        system = BILLING_LINE.sub("", text_of(self.system))
        messages = [{"role": "system", "content": system}] if system else []
        for role, blocks in self._turns():
            messages += _messages(role, blocks)
        last = messages[-1]
        return Conversation.read(
            {
                "messages": messages,
                "tools": [tool.for_chat() for tool in self.tools],
                "tool_choice": self.tool_choice.for_chat(),
                "parallel_tool_calls": not self.tool_choice.disable_parallel_tool_use,
                "chat_template_kwargs": self.chat_template_kwargs,
                "continue_final_message": last["role"] == "assistant" and not last["tool_calls"],
                **self._thinking(),
            }
        )

    def _thinking(self) -> Json:
        """In this protocol a model thinks only if it is asked to."""
        thinking, effort = self.thinking, self.output_config.effort
        if thinking and thinking.type in ("enabled", "adaptive"):
            tokens = thinking.budget_tokens
            return {"reasoning_effort": effort or ("high" if tokens is None else None), "thinking_token_budget": tokens}
        asked = thinking is None and (effort or THINKING_VARIABLES & self.chat_template_kwargs.keys())
        return {"reasoning_effort": effort if asked else "none"}

    def _turns(self) -> list[tuple[str, list[InputBlock]]]:
        """Messages of one role that follow each other are one turn."""
        turns: list[tuple[str, list[InputBlock]]] = []
        for message in self.messages:
            if not turns or turns[-1][0] != message.role:
                turns.append((message.role, []))
            content = message.content
            turns[-1][1].extend([TextPart(type="text", text=content)] if isinstance(content, str) else content)
        return turns


class MessagesRequest(CountTokensRequest):
    model_config = ConfigDict(
        json_schema_extra={"examples": [{"messages": [{"role": "user", "content": "Hello"}], "max_tokens": 32}]}
    )

    max_tokens: int = Field(ge=0, description="It gives way to the room left in the context.")


def _messages(role: str, blocks: list[InputBlock]) -> list[Json]:
    if not blocks and role != "assistant":
        raise InvalidRequest(f"A message with the role {role} has no content.", "messages")
    allowed = {"assistant": ("text", "thinking", "tool_use"), "user": ("text", "tool_result")}.get(role, ("text",))
    if stray := next((block.type for block in blocks if block.type not in allowed), None):
        raise InvalidRequest(f"A message with the role {role} cannot have a {stray} block.", "messages")
    texts = [block for block in blocks if isinstance(block, TextPart)]
    message: Json = {"role": role, "content": text_of(texts)}
    if role != "assistant":
        results = [block.message() for block in blocks if isinstance(block, ToolResultBlock)]
        return [*results, message] if texts else results
    message["reasoning_content"] = "\n".join(block.thinking for block in blocks if isinstance(block, ThinkingBlock))
    message["tool_calls"] = [
        {"id": block.id, "function": {"name": block.name, "arguments": block.input}}
        for block in blocks
        if isinstance(block, ToolUseBlock)
    ]
    return [message]
