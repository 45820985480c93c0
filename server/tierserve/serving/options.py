"""The fields that mean the same in every protocol: tiers, budgets, sampling, stopping and structure."""

from collections.abc import Mapping
from typing import Annotated, ClassVar

from pydantic import BeforeValidator, Field, Tag

from tierserve.errors import InvalidRequest
from tierserve.scheduling.budget import OnMiss
from tierserve.serving import limits
from tierserve.serving.fields import FAIL_FAST, ONE_OR_MANY, Ids, Name
from tierserve.serving.structured_outputs import StructuredOutputOptions


def _few_biases(value: object) -> object:
    """Counted first, or pydantic would describe each of a million bad entries."""
    if isinstance(value, dict) and len(value) > limits.MAX_LISTED_IDS:
        message = f"logit_bias has {len(value)} entries; the limit is {limits.MAX_LISTED_IDS}."
        raise InvalidRequest(message, "logit_bias")
    return value


Milliseconds = Annotated[float, Field(gt=0, le=limits.MAX_BUDGET_MS)]
StopString = Annotated[str, Field(max_length=limits.MAX_STOP_LENGTH)]
StopList = Annotated[list[StopString], FAIL_FAST, Field(max_length=limits.MAX_STOPS)]


class Options(StructuredOutputOptions):
    """A sampling field that is left out takes the model's default if there is one, and otherwise the value here."""

    unsupported: ClassVar[Mapping[str, tuple[object, ...]]] = {
        "allowed_token_ids": (),
        "audio": (),
        "bad_words": ([],),
        "best_of": (1,),
        "chat_template": (),
        "documents": ([],),
        "function_call": ("none", "auto"),
        "functions": ([],),
        "logits_processors": ([],),
        "modalities": (["text"],),
        "prompt_embeds": (),
        "prompt_logprobs": (),
        "suffix": ("",),
        "use_beam_search": (False,),
        "verbosity": ("medium",),
        "web_search_options": (),
    }
    advice: ClassVar[Mapping[str, str]] = {"function_call": "use tool_choice", "functions": "use tools"}

    model: Name | None = Field(None, description="The served name, or NAME:TIER to pin a tier.")
    tier: Name | None = Field(None, description="A tier's name, which pins it, or auto.", examples=["low"])
    latency_budget_ms: Milliseconds | None = Field(None, description="From arrival to the last token.")
    ttft_budget_ms: Milliseconds | None = Field(None, description="From arrival to the first token.")
    tpot_budget_ms: Milliseconds | None = Field(None, description="On average, for each later token.")
    min_tier: Name | None = Field(None, description="The lowest tier that the router may choose.")
    max_tier: Name | None = Field(None, description="The highest tier that the router may choose.")
    on_budget_miss: OnMiss = "best_effort"
    priority: int = Field(0, ge=-(2**31), lt=2**31, description="Lower goes first; above 0 is background work.")

    min_tokens: int = Field(0, ge=0)
    stop: Annotated[Annotated[StopString, Tag("<one>")] | Annotated[StopList, Tag("<many>")], ONE_OR_MANY] = Field([])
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
    logit_bias: Annotated[dict[str, Annotated[float, Field(ge=-100, le=100)]], BeforeValidator(_few_biases)] = Field({})

    cache_salt: Name = Field("", description="Only requests with the same salt share cached prefixes.")
    truncate_prompt_tokens: int | None = Field(
        None, ge=-1, description="Keep the last so many tokens of the prompt; -1 keeps as many as fit."
    )

    @property
    def stops(self) -> list[str]:
        return [self.stop] if isinstance(self.stop, str) else self.stop
