"""The engine's own guard: a request that would index outside a buffer must never reach a kernel."""

from tierserve.errors import InvalidRequest
from tierserve.model.lineup import Lineup
from tierserve.scheduling.messages import Request


def validate(request: Request, lineup: Lineup) -> None:
    prompt = request.prompt
    if not prompt:
        raise InvalidRequest("The prompt is empty: give at least one token.", "prompt")
    if not 0 <= request.max_tokens <= lineup.seq_len - len(prompt):
        raise InvalidRequest(
            f"The prompt has {len(prompt)} tokens and max_tokens is {request.max_tokens}, "
            f"but together they must fit the context of {lineup.seq_len}.",
            "max_tokens",
        )
    if not 0 <= request.min_tier <= request.max_tier < len(lineup.tiers):
        raise InvalidRequest("min_tier must be a tier at or below max_tier.", "min_tier")
    for param, ids in {
        "prompt": prompt,
        "stop_token_ids": request.stop_ids,
        "logit_bias": request.sampling.logit_bias,
    }.items():
        if ids and not 0 <= min(ids) <= max(ids) < lineup.vocab_size:
            raise InvalidRequest(f"{param} has a token id outside 0 to {lineup.vocab_size - 1}.", param)
    if request.tier_logprobs and len(lineup.within(request.max_tier)) <= request.max_tier:
        raise InvalidRequest(
            "tier_logprobs needs tiers that nest in one forward pass, and these do not: score each tier by itself.",
            "tier_logprobs",
        )
