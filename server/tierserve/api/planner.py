"""From a request's body to the engine's requests. All that can be refused without the engine is refused here."""

import itertools
import random
from collections.abc import Mapping
from dataclasses import replace
from typing import NamedTuple, cast

from tierserve.api.limits import MAX_CHOICES, MAX_LOGPROB_ENTRIES
from tierserve.api.schemas import ChatRequest, CompletionRequest, Generation
from tierserve.api.terms import Offer, Reason, Terms
from tierserve.engine.protocol import Description
from tierserve.errors import InvalidRequest
from tierserve.scheduling.messages import Request, Sampling
from tierserve.text.answer import Answer
from tierserve.text.chat import ChatTemplate
from tierserve.text.codec import Codec
from tierserve.text.prompt import check_ids, read_prompt
from tierserve.text.schema import Schemas
from tierserve.text.stream import Stops

DEFAULT_COMPLETION_TOKENS = 16
NEARLY_GREEDY = 1e-6  # a temperature or top_p below this means greedy, and might not survive float32


class Plan(NamedTuple):
    answers: list[Answer]  # by choice index
    reason: Reason


class _Ask(NamedTuple):
    """Where completions and chat differ."""

    param: str
    prompts: list[str] | list[list[int]]
    max_tokens: int | None
    default_tokens: int
    logprobs: int | None
    stops: list[str]


class Planner:
    """May be called from several threads."""

    def __init__(self, model: Description, offer: Offer) -> None:
        self.model = model
        self.offer = offer
        # A lower rung's table may be padded further than the top's, and its log-probabilities may name those ids.
        self.codec = Codec(model.vocabulary, max(tier.vocab_size for tier in model.lineup.tiers))
        self.template = ChatTemplate(model.vocabulary)
        self._schemas = Schemas(model.vocabulary, model.lineup.vocab_size)
        self._ids = itertools.count()

    def plan(self, body: CompletionRequest | ChatRequest, headers: Mapping[str, str], arrival: float) -> Plan:
        terms = self.offer.terms(body, headers)
        ask = self._chat(body) if isinstance(body, ChatRequest) else _completion(body)
        if len(ask.prompts) * body.n > MAX_CHOICES:
            message = f"{len(ask.prompts)} prompts with n = {body.n} are more than the limit of {MAX_CHOICES} choices."
            raise InvalidRequest(message, "n")
        keep_last = self._keep_last(body, ask)
        sampling = self._sampling(body)
        stop_ids = self._stop_ids(body)
        stops = [*ask.stops, *([body.stop] if isinstance(body.stop, str) else body.stop)]
        spellings = self.codec.plain_spellings if body.skip_special_tokens else self.codec.spellings
        logprobs = 0 if ask.logprobs is None and body.tier_logprobs else ask.logprobs

        answers = []
        for given in ask.prompts:
            prompt = read_prompt(
                given, self.codec, self.model, special=body.add_special_tokens, keep_last=keep_last, param=ask.param
            )
            max_tokens = self._max_tokens(ask, len(prompt.ids), body.min_tokens, terms)
            seed = random.getrandbits(63) if body.seed is None else body.seed
            for choice in range(body.n):
                request = Request(
                    id=next(self._ids),
                    prompt=prompt.ids,
                    max_tokens=max_tokens,
                    min_tier=terms.min_tier,
                    max_tier=terms.max_tier,
                    arrival=arrival,
                    unlimited=isinstance(body, ChatRequest) and ask.max_tokens is None,
                    min_tokens=body.min_tokens,
                    stop_ids=stop_ids,
                    sampling=replace(sampling, seed=seed, choice=choice),
                    budget=terms.budget,
                    priority=body.priority,
                    cache_salt=body.cache_salt,
                    top_logprobs=logprobs,
                    score_prompt=body.echo and logprobs is not None,
                    tier_logprobs=body.tier_logprobs,
                )
                answers.append(Answer(request, prompt, spellings, Stops(stops, keep=body.include_stop_str_in_output)))
        _check_logprobs(answers, body.tier_logprobs * len(self.model.lineup.tiers))
        return Plan(answers, terms.reason)

    def _chat(self, body: ChatRequest) -> _Ask:
        if body.top_logprobs and not body.logprobs:
            raise InvalidRequest("top_logprobs needs logprobs to be true.", "top_logprobs")
        messages = [message.plain() for message in body.messages]
        text = self.template.render(messages, body.chat_template_kwargs, reply=body.add_generation_prompt)
        max_tokens = body.max_tokens if body.max_completion_tokens is None else body.max_completion_tokens
        logprobs = body.top_logprobs if body.logprobs else None
        stops = [] if body.ignore_eos else self.template.stops
        return _Ask("messages", [text], max_tokens, self.model.lineup.seq_len, logprobs, stops)

    def _keep_last(self, body: Generation, ask: _Ask) -> int | None:
        context, keep = self.model.lineup.seq_len, body.truncate_prompt_tokens
        if keep == -1:
            return max(context - (1 if ask.max_tokens is None else ask.max_tokens), 1)
        if keep is not None and not 0 < keep <= context:
            message = f"truncate_prompt_tokens must be -1, or from 1 to the context of {context}."
            raise InvalidRequest(message, "truncate_prompt_tokens")
        return keep

    def _max_tokens(self, ask: _Ask, prompt_tokens: int, min_tokens: int, terms: Terms) -> int:
        context, max_tokens = self.model.lineup.seq_len, ask.max_tokens
        if max_tokens is None:  # only the default gives way to the room that is left
            room = min(context, *self.model.kv_tokens[terms.min_tier : terms.max_tier + 1]) - prompt_tokens
            max_tokens = max(min(ask.default_tokens, room), min_tokens, 1)
        if prompt_tokens + max_tokens > context:
            raise InvalidRequest(
                f"The prompt's {prompt_tokens} tokens and max_tokens of {max_tokens} come to "
                f"{prompt_tokens + max_tokens}, more than the context of {context} tokens. "
                "Shorten the prompt, lower max_tokens, or set truncate_prompt_tokens.",
                ask.param if prompt_tokens >= context else "max_tokens",
            )
        if min_tokens > max_tokens:
            raise InvalidRequest(f"min_tokens of {min_tokens} is above max_tokens of {max_tokens}.", "min_tokens")
        return max_tokens

    def _stop_ids(self, body: Generation) -> frozenset[int]:
        check_ids(body.stop_token_ids, self.model.lineup.vocab_size, "stop_token_ids")
        return frozenset([*body.stop_token_ids, *(() if body.ignore_eos else self.model.vocabulary.eos_ids)])

    def _sampling(self, body: Generation) -> Sampling:
        vocab_size = self.model.lineup.vocab_size
        try:
            bias = {int(id): value for id, value in body.logit_bias.items()}
        except ValueError:
            raise InvalidRequest('The keys of logit_bias must be token ids, such as "42".', "logit_bias") from None
        check_ids(list(bias), vocab_size, "logit_bias")
        greedy = min(body.temperature, body.top_p) < NEARLY_GREEDY
        return Sampling(
            temperature=0.0 if greedy else body.temperature,
            top_k=body.top_k if 0 < body.top_k < vocab_size else 0,
            top_p=1.0 if greedy else body.top_p,
            min_p=body.min_p,
            presence_penalty=body.presence_penalty,
            frequency_penalty=body.frequency_penalty,
            repetition_penalty=body.repetition_penalty,
            logit_bias=bias,
            grammar=self._grammar(body),
        )

    def _grammar(self, body: Generation) -> str | None:
        form = body.response_format
        if form is None or form.type == "text":
            return None
        if body.ignore_eos or body.min_tokens:
            name = "ignore_eos" if body.ignore_eos else "min_tokens"
            raise InvalidRequest(f"{name} cannot go with response_format, whose answer ends with its JSON.", name)
        if form.type == "json_object":
            return self._schemas.grammar({"type": "object"})
        if form.json_schema is None:
            message = 'A response_format of type json_schema needs "json_schema": {"schema": {...}}.'
            raise InvalidRequest(message, "response_format")
        return self._schemas.grammar(form.json_schema.definition)


def _completion(body: CompletionRequest) -> _Ask:
    single = isinstance(body.prompt, str) or isinstance(body.prompt[0], int)
    prompts = cast(list[str] | list[list[int]], [body.prompt] if single else body.prompt)
    return _Ask("prompt", prompts, body.max_tokens, DEFAULT_COMPLETION_TOKENS, body.logprobs, [])


def _check_logprobs(answers: list[Answer], tiers: int) -> None:
    entries = sum(
        (request.max_tokens + request.score_prompt * len(request.prompt)) * (1 + request.top_logprobs + tiers)
        for request in (answer.request for answer in answers)
        if request.top_logprobs is not None
    )
    if entries > MAX_LOGPROB_ENTRIES:
        message = f"The response could hold {entries} log-probabilities; the limit is {MAX_LOGPROB_ENTRIES}."
        raise InvalidRequest(f"{message} Lower logprobs or max_tokens, or send fewer prompts at once.", "logprobs")
