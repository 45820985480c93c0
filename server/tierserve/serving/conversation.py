"""A conversation and its tools, in the shape that chat templates and OpenAI's chat API share."""

import json
from collections.abc import Mapping
from typing import Annotated, Any, ClassVar, Literal, Self

from pydantic import Discriminator, Field, Tag, model_validator

from tierserve.errors import InvalidRequest
from tierserve.serving import json_size, limits
from tierserve.serving.fields import FAIL_FAST, Fields, Name, TextOr, of_type, quoted
from tierserve.text.reasoning import Effort
from tierserve.text.tools import calls

TEXT_ONLY = "the model reads only text"
OWN_TOOLS_ONLY = "this server hosts no tools, and calls only those that you describe and run"

ToolName = Annotated[str, Field(pattern=r"^[A-Za-z0-9_.:/-]+$", max_length=128)]
ToolMode = Literal["auto", "required", "none"]
FUNCTIONS_ONLY = of_type("function", default="function", why=OWN_TOOLS_ONLY)


def _word_or_object(value: object) -> str:
    return "<word>" if isinstance(value, str) else "<object>"


WORD_OR_OBJECT = Discriminator(_word_or_object)


class TextPart(Fields):
    silently_ignored = frozenset({"annotations", "cache_control", "citations", "logprobs", "parsed", "parsed_output"})

    type: Literal["text"]
    text: str


Content = TextOr[Annotated[TextPart, of_type("text", why=TEXT_ONLY)]]


def text_of(content: str | list[Any]) -> str:
    return content if isinstance(content, str) else "\n".join(part.text for part in content)


class CalledFunction(Fields):
    silently_ignored = frozenset({"parsed_arguments"})

    name: Name
    arguments: Annotated[Annotated[str, Tag("<word>")] | Annotated[dict[str, Any], Tag("<object>")], WORD_OR_OBJECT] = (
        Field("{}", description="JSON text, or the object itself.")
    )


class PastCall(Fields):
    silently_ignored = frozenset({"index"})

    id: Name = ""
    type: Literal["function"] = "function"
    function: CalledFunction

    def plain(self) -> calls.ToolCall:
        given = self.function.arguments
        arguments = given if isinstance(given, str) else json.dumps(given, ensure_ascii=False)
        return calls.ToolCall(self.id, self.function.name, arguments)


class Message(Fields):
    unsupported: ClassVar[Mapping[str, tuple[object, ...]]] = {"audio": (), "function_call": ()}
    silently_ignored = frozenset({"annotations", "cache_control", "parsed", "refusal"})

    role: Literal["system", "developer", "user", "assistant", "tool"]
    content: Content = ""
    name: Name | None = None
    reasoning_content: str = ""
    reasoning: str = Field("", description="Another name for reasoning_content.")
    tool_calls: Annotated[list[Annotated[PastCall, FUNCTIONS_ONLY]], FAIL_FAST] = Field([], max_length=limits.MAX_PARTS)
    tool_call_id: Name = ""

    @model_validator(mode="after")
    def _check(self) -> Self:
        if self.role != "assistant" and "content" not in self.model_fields_set:
            raise ValueError(f"A {self.role} message needs content")
        if self.role != "assistant" and self.tool_calls:
            raise ValueError("Only an assistant message can have tool_calls")
        return self

    def turn(self) -> dict[str, Any]:
        """The message in the form that a chat template takes."""
        optional = {
            "name": self.name,
            "reasoning_content": self.reasoning_content or self.reasoning,
            "tool_calls": [call.plain() for call in self.tool_calls],
        }
        turn = {"role": "system" if self.role == "developer" else self.role, "content": text_of(self.content)}
        result = {"tool_call_id": self.tool_call_id} if self.role == "tool" else {}
        return turn | result | {name: value for name, value in optional.items() if value}


class Function(Fields):
    name: ToolName
    description: str = ""
    parameters: dict[str, Any] = Field({})
    strict: bool = False


class Tool(Fields):
    silently_ignored = frozenset({"cache_control"})

    type: Literal["function"] = "function"
    function: Function


class FunctionName(Fields):
    name: Name


class NamedTool(Fields):
    type: Literal["function"] = "function"
    function: FunctionName


class ToolSubset(Fields):
    mode: Literal["auto", "required"]
    tools: Annotated[list[Annotated[NamedTool, FUNCTIONS_ONLY]], FAIL_FAST, Field(max_length=limits.MAX_TOOLS)]


class AllowedTools(Fields):
    type: Literal["allowed_tools"] = "allowed_tools"
    allowed_tools: ToolSubset


CHOICE_TYPES = of_type("function", "allowed_tools", default="function", why=OWN_TOOLS_ONLY)
ToolChoice = Annotated[
    Annotated[ToolMode, Tag("<word>")]
    | Annotated[NamedTool | AllowedTools, Field(discriminator="type"), CHOICE_TYPES, Tag("<object>")],
    WORD_OR_OBJECT,
]
Messages = Annotated[list[Message], FAIL_FAST, Field(min_length=1, max_length=limits.MAX_MESSAGES)]


class Conversation(Fields):
    messages: Messages
    tools: Annotated[list[Annotated[Tool, FUNCTIONS_ONLY]], FAIL_FAST] = Field([], max_length=limits.MAX_TOOLS)
    tool_choice: ToolChoice = "auto"
    parallel_tool_calls: bool = True
    reasoning_effort: Effort | None = None
    thinking_token_budget: int | None = Field(None, ge=0, description="Close the thinking after so many tokens.")
    chat_template_kwargs: dict[str, Any] = Field({})
    add_generation_prompt: bool = True
    continue_final_message: bool = Field(False, description="Go on with the last message, and start no new turn.")

    @model_validator(mode="after")
    def _check_arguments(self) -> Self:
        """Bounds the arguments that come as JSON text, since they will be parsed for the template."""
        arguments = (call.function.arguments for message in self.messages for call in message.tool_calls)
        texts = (text.encode(errors="replace") for text in arguments if isinstance(text, str))
        json_size.check_size(texts, "the arguments of the tool calls", "messages")
        return self

    def check_length(self, most: int) -> None:
        """Refuses a conversation of more than `most` bytes, for routes that tokenize all of it."""
        rendered = {"messages", "tools", "chat_template_kwargs"}
        if (length := len(self.model_dump_json(include=rendered, exclude_defaults=True).encode())) > most:
            raise InvalidRequest(f"The conversation has {length} bytes; the limit is {most}.", "messages")

    @property
    def starts_turn(self) -> bool:
        """Whether the prompt ends with the start of a new assistant turn."""
        stated = "add_generation_prompt" in self.model_fields_set
        return self.add_generation_prompt if stated else not self.continue_final_message

    def offered(self) -> tuple[list[calls.Tool], calls.ToolChoice]:
        choice, parallel, tools = self.tool_choice, self.parallel_tool_calls, [tool.function for tool in self.tools]
        if isinstance(choice, str):
            chosen = calls.ToolChoice(choice, None, parallel)
        elif isinstance(choice, NamedTool):
            chosen = calls.ToolChoice("required", choice.function.name, parallel)
        else:
            chosen = calls.ToolChoice(choice.allowed_tools.mode, None, parallel)
            allowed = {tool.function.name for tool in choice.allowed_tools.tools}
            if stray := allowed - {tool.name for tool in tools}:
                raise InvalidRequest(f"tool_choice names {quoted(min(stray))}, which is not in tools.", "tool_choice")
            tools = [tool for tool in tools if tool.name in allowed]
        return [calls.Tool(tool.name, tool.description, tool.parameters, tool.strict) for tool in tools], chosen
