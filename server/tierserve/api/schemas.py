"""Request bodies. Types are strict, null means "left out", and unknown options are ignored."""

from typing import Annotated, Any, Literal, Self

from pydantic import (
    BaseModel,
    BeforeValidator,
    ConfigDict,
    Discriminator,
    Field,
    Tag,
    ValidationError,
    model_validator,
)

from tierserve.api import limits
from tierserve.errors import InvalidRequest
from tierserve.scheduling.budget import OnMiss

# Options of OpenAI and vLLM that would change the answer, with the values at which they would not.
UNSUPPORTED: dict[str, tuple[object, ...]] = {
    "allowed_token_ids": (),
    "audio": (),
    "bad_words": ([],),
    "best_of": (1,),
    "chat_template": (),
    "continue_final_message": (False,),
    "documents": ([],),
    "function_call": ("none", "auto"),
    "functions": ([],),
    "grammar": ("",),
    "guided_choice": (),
    "guided_grammar": (),
    "guided_json": (),
    "guided_regex": (),
    "logits_processors": ([],),
    "modalities": (["text"],),
    "prompt_embeds": (),
    "prompt_logprobs": (),
    "reasoning_effort": ("none",),
    "structured_outputs": (),
    "suffix": ("",),
    "tool_calls": ([],),
    "tool_choice": ("none", "auto"),
    "tools": ([],),
    "use_beam_search": (False,),
    "verbosity": ("medium",),
    "web_search_options": (),
}


def _shape(value: object) -> str:
    """Picks a union's member by the value's first item, so that an error speaks of that member alone."""
    if not isinstance(value, list):
        return "<one>"
    first = value[0] if value else None
    return "<ids>" if isinstance(first, int) else "<lists>" if isinstance(first, list) else "<many>"


def _count(value: object) -> str:
    return "<many>" if isinstance(value, list) else "<one>"


def _few_biases(value: object) -> object:
    """Counted first, or pydantic would describe each of a million bad entries."""
    if isinstance(value, dict) and len(value) > limits.MAX_LISTED_IDS:
        message = f"logit_bias has {len(value)} entries; the limit is {limits.MAX_LISTED_IDS}."
        raise InvalidRequest(message, "logit_bias")
    return value


FAIL_FAST = Field(fail_fast=True)  # or a list of a million bad items would make a million errors
Name = Annotated[str, Field(max_length=limits.MAX_NAME_LENGTH)]
Ids = Annotated[list[int], FAIL_FAST]
Milliseconds = Annotated[float, Field(gt=0, le=limits.MAX_BUDGET_MS)]
StopString = Annotated[str, Field(max_length=limits.MAX_STOP_LENGTH)]
Prompts = Annotated[
    Annotated[str, Tag("<one>")]
    | Annotated[list[int], FAIL_FAST, Tag("<ids>")]
    | Annotated[list[str], FAIL_FAST, Field(min_length=1, max_length=limits.MAX_CHOICES), Tag("<many>")]
    | Annotated[list[Ids], FAIL_FAST, Field(max_length=limits.MAX_CHOICES), Tag("<lists>")],
    Discriminator(_shape),
]
StopStrings = Annotated[
    Annotated[StopString, Tag("<one>")]
    | Annotated[list[StopString], FAIL_FAST, Field(max_length=limits.MAX_STOPS), Tag("<many>")],
    Discriminator(_count),
]


class Body(BaseModel):
    model_config = ConfigDict(strict=True, allow_inf_nan=False, defer_build=True)

    @classmethod
    def read(cls, data: object) -> Self:
        try:
            return cls.model_validate(data)
        except ValidationError as error:
            fault = error.errors(include_url=False, include_input=False)[0]
        if isinstance(cause := fault.get("ctx", {}).get("error"), InvalidRequest):
            raise cause
        path = [str(part)[:64] for part in fault["loc"] if not str(part).startswith("<")]
        problem = "Input should be a JSON object" if fault["type"] == "model_type" else fault["msg"]
        raise InvalidRequest(f"Invalid {'.'.join(path) or 'body'}: {problem}.", path[0] if path else None)

    @model_validator(mode="before")
    @classmethod
    def _screen(cls, data: object) -> object:
        if not isinstance(data, dict):
            return data
        for name in sorted(UNSUPPORTED.keys() & data.keys()):
            if data[name] is not None and data[name] not in UNSUPPORTED[name]:
                raise InvalidRequest(f"{name} is not supported: leave it out.", name)
        return {name: value for name, value in data.items() if value is not None}


class StreamOptions(Body):
    include_usage: bool = False
    continuous_usage_stats: bool = False


class JsonSchema(Body):
    definition: dict[str, Any] = Field({}, alias="schema")


class ResponseFormat(Body):
    type: Literal["text", "json_object", "json_schema"]
    json_schema: JsonSchema | None = None


class Generation(Body):
    """What completions and chat have in common."""

    model: Name | None = Field(None, description="The served name, or NAME:TIER to pin a tier.")
    tier: Name | None = Field(None, description="A tier's name, which pins it, or auto.", examples=["low"])
    latency_budget_ms: Milliseconds | None = Field(None, description="From arrival to the last token.")
    ttft_budget_ms: Milliseconds | None = Field(None, description="From arrival to the first token.")
    tpot_budget_ms: Milliseconds | None = Field(None, description="On average, for each later token.")
    min_tier: Name | None = Field(None, description="The lowest tier that the router may choose.")
    max_tier: Name | None = Field(None, description="The highest tier that the router may choose.")
    on_budget_miss: OnMiss = "best_effort"
    priority: int = Field(0, ge=-(2**31), lt=2**31, description="Lower goes first; above 0 is background work.")
    tier_logprobs: bool = Field(False, description="Score each token at the serving tier and at those below it.")

    max_tokens: int | None = Field(None, ge=0)
    min_tokens: int = Field(0, ge=0)
    n: int = Field(1, ge=1, le=limits.MAX_N)
    stop: StopStrings = []
    stop_token_ids: Ids = Field([], max_length=limits.MAX_LISTED_IDS)
    ignore_eos: bool = False
    include_stop_str_in_output: bool = False
    skip_special_tokens: bool = True

    temperature: float = Field(1.0, ge=0, le=2)
    top_p: float = Field(1.0, ge=0, le=1)
    top_k: int = Field(0, ge=-1, description="0 and -1 keep every token.")
    min_p: float = Field(0.0, ge=0, le=1)
    seed: int | None = Field(None, ge=-(2**63), lt=2**63)
    presence_penalty: float = Field(0.0, ge=-2, le=2)
    frequency_penalty: float = Field(0.0, ge=-2, le=2)
    repetition_penalty: float = Field(1.0, ge=0.001, le=1000)
    logit_bias: Annotated[dict[str, Annotated[float, Field(ge=-100, le=100)]], BeforeValidator(_few_biases)] = {}
    response_format: ResponseFormat | None = None

    stream: bool = False
    stream_options: StreamOptions = Field(default_factory=StreamOptions)
    return_token_ids: bool = False
    cache_salt: Name = Field("", description="Only requests with the same salt share cached prefixes.")
    truncate_prompt_tokens: int | None = Field(
        None, ge=-1, description="Keep the last so many tokens of the prompt; -1 keeps as many as fit."
    )


class CompletionRequest(Generation):
    model_config = ConfigDict(json_schema_extra={"examples": [{"prompt": "Once upon a time", "tier": "low"}]})

    prompt: Prompts = ""
    echo: bool = False
    logprobs: int | None = Field(None, ge=0, le=limits.MAX_LOGPROBS)
    add_special_tokens: bool = True


class TextPart(Body):
    type: Literal["text"]
    text: str


class Message(Body):
    role: Literal["system", "developer", "user", "assistant"]
    content: Annotated[
        Annotated[str, Tag("<one>")] | Annotated[list[TextPart], FAIL_FAST, Tag("<many>")], Discriminator(_count)
    ]

    def plain(self) -> dict[str, str]:
        text = self.content if isinstance(self.content, str) else "\n".join(part.text for part in self.content)
        return {"role": "system" if self.role == "developer" else self.role, "content": text}


Messages = Annotated[list[Message], FAIL_FAST, Field(min_length=1, max_length=limits.MAX_MESSAGES)]


class ChatRequest(Generation):
    model_config = ConfigDict(
        json_schema_extra={"examples": [{"messages": [{"role": "user", "content": "Hello"}], "max_tokens": 32}]}
    )

    messages: Messages
    max_completion_tokens: int | None = Field(None, ge=0)
    logprobs: bool = False
    top_logprobs: int = Field(0, ge=0, le=limits.MAX_LOGPROBS)
    add_special_tokens: bool = False
    add_generation_prompt: bool = True
    chat_template_kwargs: dict[str, Any] = {}
    echo: Literal[False] = False


class TokenizeRequest(Body):
    model: Name | None = None
    prompt: str | None = None
    messages: Messages | None = None
    add_special_tokens: bool | None = Field(None, description="By default, true for a prompt and false for messages.")
    add_generation_prompt: bool = True
    return_token_strs: bool = False


class DetokenizeRequest(Body):
    model: Name | None = None
    tokens: Ids = Field(max_length=limits.MAX_TOKENIZE_LENGTH)
