"""A request of the Responses API, and the conversation that its items stand for. Nothing is stored."""

from collections.abc import Iterator, Mapping
from typing import Annotated, Any, ClassVar, Literal

from pydantic import ConfigDict, Field, Tag

from tierserve.api.openai.choices import ACCOUNT_FIELDS
from tierserve.api.protocol import GenerationBody, Json
from tierserve.errors import InvalidRequest
from tierserve.serving import limits
from tierserve.serving.conversation import (
    CHOICE_TYPES,
    FUNCTIONS_ONLY,
    TEXT_ONLY,
    WORD_OR_OBJECT,
    Conversation,
    Function,
    ToolMode,
    text_of,
)
from tierserve.serving.fields import FAIL_FAST, Fields, Name, TextOr, of_type
from tierserve.serving.request import GenerationRequest
from tierserve.serving.structured_outputs import ResponseFormat
from tierserve.text.grammars import AnswerFormat
from tierserve.text.reasoning import Effort

NOT_STORED = "this server stores nothing, so send the whole conversation in input"
ITEM_BOOKKEEPING = frozenset({"id", "phase", "status"})


class InputText(Fields):
    silently_ignored = frozenset({"annotations", "logprobs", "parsed"})

    type: Literal["input_text", "output_text", "text"]
    text: str


InputContent = TextOr[Annotated[InputText, of_type("input_text", "output_text", "text", why=TEXT_ONLY)]]


class MessageItem(Fields):
    silently_ignored = ITEM_BOOKKEEPING

    type: Literal["message"] = "message"
    role: Literal["system", "developer", "user", "assistant"]
    content: InputContent


class CallItem(Fields):
    silently_ignored = ITEM_BOOKKEEPING | {"parsed_arguments"}

    type: Literal["function_call"]
    call_id: Name
    name: Name
    arguments: str


class ResultItem(Fields):
    silently_ignored = ITEM_BOOKKEEPING | {"name"}

    type: Literal["function_call_output"]
    call_id: Name
    output: InputContent


class ThoughtText(Fields):
    type: Literal["reasoning_text", "summary_text"]
    text: str


Thoughts = Annotated[list[ThoughtText], FAIL_FAST, Field(max_length=limits.MAX_PARTS)]


class ReasoningItem(Fields):
    silently_ignored = ITEM_BOOKKEEPING

    type: Literal["reasoning"]
    content: Thoughts = Field([])
    summary: Thoughts = Field([])


Item = Annotated[
    MessageItem | CallItem | ResultItem | ReasoningItem,
    Field(discriminator="type"),
    of_type(
        *("message", "function_call", "function_call_output", "reasoning"),
        default="message",
        why="this server stores no items and hosts no tools",
    ),
]


class FunctionTool(Function):
    type: Literal["function"] = "function"


class FunctionChoice(Fields):
    type: Literal["function"] = "function"
    name: Name

    def for_chat(self) -> Json:
        return {"type": "function", "function": {"name": self.name}}


class SubsetChoice(Fields):
    type: Literal["allowed_tools"]
    mode: Literal["auto", "required"]
    tools: Annotated[list[Annotated[FunctionChoice, FUNCTIONS_ONLY]], FAIL_FAST, Field(max_length=limits.MAX_TOOLS)]

    def for_chat(self) -> Json:
        subset = {"mode": self.mode, "tools": [tool.for_chat() for tool in self.tools]}
        return {"type": "allowed_tools", "allowed_tools": subset}


class ReasoningOptions(Fields):
    silently_ignored = frozenset({"generate_summary", "summary"})  # the reasoning itself is returned

    effort: Effort | None = None


class TextOptions(Fields):
    unsupported: ClassVar[Mapping[str, tuple[object, ...]]] = {"verbosity": ("medium",)}

    format: ResponseFormat | None = None


class ResponsesRequest(GenerationBody):
    model_config = ConfigDict(json_schema_extra={"examples": [{"input": "Hello", "max_output_tokens": 32}]})
    protocol_names: ClassVar[Mapping[str, str]] = {"messages": "input", "max_tokens": "max_output_tokens"}
    unsupported: ClassVar[Mapping[str, tuple[object, ...]]] = {
        **GenerationBody.unsupported,
        "background": (False,),
        "conversation": (),
        "previous_response_id": (),
        "prompt": (),
        "top_logprobs": (0,),
    }
    advice: ClassVar[Mapping[str, str]] = {
        **dict.fromkeys(["conversation", "previous_response_id", "prompt"], NOT_STORED),
        "background": "this server stores nothing, so wait for the response or stream it",
        "top_logprobs": "use /v1/chat/completions",
    }
    silently_ignored = ACCOUNT_FIELDS | {
        "max_tool_calls",
        "stream_options",
    }  # max_tool_calls counts only hosted tools

    input: TextOr[Item]
    instructions: str | None = None
    max_output_tokens: int | None = Field(None, ge=0, description="It gives way to the room left in the context.")
    tools: Annotated[list[Annotated[FunctionTool, FUNCTIONS_ONLY]], FAIL_FAST] = Field([], max_length=limits.MAX_TOOLS)
    tool_choice: Annotated[
        Annotated[ToolMode, Tag("<word>")]
        | Annotated[FunctionChoice | SubsetChoice, Field(discriminator="type"), CHOICE_TYPES, Tag("<object>")],
        WORD_OR_OBJECT,
    ] = "auto"
    parallel_tool_calls: bool = True
    reasoning: ReasoningOptions = Field(default_factory=ReasoningOptions)
    thinking_token_budget: int | None = Field(None, ge=0)
    chat_template_kwargs: dict[str, Any] = Field({})
    text: TextOptions = Field(default_factory=TextOptions)
    include: Annotated[list[str], FAIL_FAST] = Field([])
    metadata: dict[str, Any] = Field({})
    truncation: Literal["auto", "disabled"] = Field("disabled", description="Either way, too long an input is refused.")

    def formats(self) -> Iterator[AnswerFormat]:
        yield from super().formats()
        if self.text.format:
            yield from self.text.format.formats("text.format")

    def request(self) -> GenerationRequest:
        if "message.output_text.logprobs" in self.include:
            raise InvalidRequest("Log-probabilities are not supported here: use /v1/chat/completions.", "include")
        if not (messages := self._messages()):
            raise InvalidRequest("input is empty: give text, or at least one item.", "input")
        conversation = {
            "messages": messages,
            "tools": [{"function": tool} for tool in self.tools],
            "tool_choice": self.tool_choice if isinstance(self.tool_choice, str) else self.tool_choice.for_chat(),
            "parallel_tool_calls": self.parallel_tool_calls,
            "reasoning_effort": self.reasoning.effort,
            "thinking_token_budget": self.thinking_token_budget,
            "chat_template_kwargs": self.chat_template_kwargs,
        }
        return GenerationRequest(
            input=Conversation.read(conversation), options=self, soft_max_tokens=self.max_output_tokens
        )

    def _messages(self) -> list[Json]:
        """The reasoning, text and calls of one assistant turn are separate items, and become one message."""
        # Texts are gathered in lists and joined once, since adding each to the last would copy them all again.
        messages: list[Json] = [{"role": "system", "content": [self.instructions]}] if self.instructions else []
        for item in [MessageItem(role="user", content=self.input)] if isinstance(self.input, str) else self.input:
            last: Json = messages[-1] if messages else {"role": None}
            if isinstance(item, ResultItem):
                messages.append({"role": "tool", "tool_call_id": item.call_id, "content": [text_of(item.output)]})
            elif isinstance(item, MessageItem) and item.role != "assistant":
                role, text = "user" if item.role == "user" else "system", text_of(item.content)
                if role == last["role"] == "system":  # many templates read only the first system message
                    last["content"].append(text)
                else:
                    messages.append({"role": role, "content": [text]})
            else:
                if last["role"] != "assistant":
                    messages.append({"role": "assistant", "content": [], "reasoning_content": [], "tool_calls": []})
                _add(messages[-1], item)
        return list(map(_joined, messages))


def _add(turn: Json, item: MessageItem | CallItem | ReasoningItem) -> None:
    if isinstance(item, CallItem):
        turn["tool_calls"].append({"id": item.call_id, "function": {"name": item.name, "arguments": item.arguments}})
    elif isinstance(item, ReasoningItem):
        turn["reasoning_content"].append(text_of(item.content or item.summary))
    elif text := text_of(item.content):
        turn["content"].append(text)


def _joined(message: Json) -> Json:
    if message["role"] != "assistant":
        return message | {"content": "\n\n".join(message["content"])}
    return message | {
        "content": "\n".join(message["content"]),
        "reasoning_content": "".join(message["reasoning_content"]),
    }
