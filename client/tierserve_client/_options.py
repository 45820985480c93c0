"""A request's options, and the JSON body that is built from them."""

from collections.abc import Mapping, Sequence
from difflib import get_close_matches
from typing import Any, Literal, TypedDict

Prompt = str | Sequence[int] | Sequence[str] | Sequence[Sequence[int]]
Messages = Sequence[Mapping[str, Any]]


class Options(TypedDict, total=False):
    """The keyword arguments of every generating call. They are the server's fields, and None leaves one unset."""

    tier: str | None
    latency_budget_ms: float | None
    ttft_budget_ms: float | None
    tpot_budget_ms: float | None
    min_tier: str | None
    max_tier: str | None
    on_budget_miss: Literal["best_effort", "reject", "truncate"] | None
    priority: int | None
    tier_logprobs: bool | None

    model: str | None
    max_tokens: int | None
    min_tokens: int | None
    n: int | None
    stop: str | Sequence[str] | None
    stop_token_ids: Sequence[int] | None
    ignore_eos: bool | None
    temperature: float | None
    top_p: float | None
    top_k: int | None
    min_p: float | None
    seed: int | None
    presence_penalty: float | None
    frequency_penalty: float | None
    repetition_penalty: float | None
    logit_bias: Mapping[int, float] | None
    response_format: Mapping[str, Any] | None
    logprobs: int | bool | None  # a count for completions, and a flag for chat
    top_logprobs: int | None
    echo: bool | None
    return_token_ids: bool | None
    cache_salt: str | None
    truncate_prompt_tokens: int | None
    structured_outputs: Mapping[str, Any] | None
    suffix: str | None  # for completions

    # For chat
    tools: Sequence[Mapping[str, Any]] | None
    tool_choice: Literal["auto", "required", "none"] | Mapping[str, Any] | None
    parallel_tool_calls: bool | None
    reasoning_effort: str | None
    thinking_token_budget: int | None
    chat_template_kwargs: Mapping[str, Any] | None
    continue_final_message: bool | None

    extra_body: Mapping[str, Any] | None  # any other field, sent as it is


def request_body(options: Options, **content: Any) -> dict[str, Any]:
    """A server accepts fields that it does not know, so a misspelt budget is caught here."""
    for name in options.keys() - Options.__optional_keys__:
        close = get_close_matches(name, Options.__optional_keys__, n=1)
        hint = f"Did you mean {close[0]!r}?" if close else "Pass other fields in `extra_body`."
        raise TypeError(f"Unknown option {name!r}. {hint}")
    fields = {**content, **options, "extra_body": None, **(options.get("extra_body") or {})}
    return {name: value for name, value in fields.items() if value is not None}
