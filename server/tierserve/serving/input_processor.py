"""Turns a `GenerationRequest` into the engine's requests. Every check that needs no engine is made here."""

import itertools
import logging
import random
from collections.abc import Mapping
from dataclasses import replace

from tierserve.engine.protocol import Description
from tierserve.errors import ContextLengthExceeded, InvalidRequest
from tierserve.model.model import Vocabulary
from tierserve.scheduling.messages import Request, Sampling
from tierserve.serving.conversation import Conversation
from tierserve.serving.generation import Generation
from tierserve.serving.input_settings import InputSettings
from tierserve.serving.limits import MAX_CHOICES, MAX_LOGPROB_ENTRIES
from tierserve.serving.options import Options
from tierserve.serving.prompts import PreparedPrompt, PromptBuilder
from tierserve.serving.request import GenerationRequest
from tierserve.serving.tiers import ServedModel, TierRange
from tierserve.text.answer import Answer
from tierserve.text.codec import Codec
from tierserve.text.detokenizer import StopChecker
from tierserve.text.prompt import check_ids

log = logging.getLogger("tierserve.serving")

DEFAULT_COMPLETION_TOKENS = 16
NEARLY_GREEDY = 1e-6  # a temperature or top_p below this means greedy, and might not survive float32


class InputProcessor:
    """May be called from several threads."""

    def __init__(self, model: Description, served: ServedModel, input_settings: InputSettings) -> None:
        self.model = model
        self.served = served
        # A lower rung's table may be padded further than the top's, and its log-probabilities may name those ids.
        self.codec = Codec(model.vocabulary, max(tier.vocab_size for tier in model.lineup.tiers))
        self.prompter = PromptBuilder(
            model, self.codec, trust_messages=input_settings.special_tokens_in_messages == "tokens"
        )
        self._defaults = _model_defaults(model.vocabulary) if input_settings.sampling_defaults == "model" else {}
        self._tier_names = [tier.name for tier in model.lineup.tiers]
        self._ids = itertools.count()

    def process(self, request: GenerationRequest, arrival: float) -> Generation:
        options, tiers = request.options, self.served.tier_range(request.options)
        if not isinstance(request.input, Conversation) and len(request.input) * request.n > MAX_CHOICES:
            choices = f"{len(request.input)} prompts with n = {request.n}"
            raise InvalidRequest(f"{choices} are more than the limit of {MAX_CHOICES} choices.", "n")
        check_ids(options.stop_token_ids, self.model.lineup.vocab_size, "stop_token_ids")
        sampling, form = self.sampling(options), options.answer_format()
        grammar_param = form.param if form else "tools"

        answers = []
        for prepared in self.prompter.prepare(request):
            if prepared.grammar and (options.ignore_eos or options.min_tokens):
                name = "ignore_eos" if options.ignore_eos else "min_tokens"
                raise InvalidRequest(
                    f"{name} cannot go with {grammar_param}, which decides where the answer ends.", name
                )
            seed = random.getrandbits(63) if options.seed is None else options.seed
            for choice in range(request.n):
                own = replace(sampling, seed=seed, choice=choice, grammar=prepared.grammar)
                answers.append(self._answer(self._request(request, prepared, own, tiers, arrival), prepared, request))
        _check_logprobs(answers, request.tier_logprobs * len(self._tier_names))
        return Generation(answers, tiers.reason, options.model or self.served.name, self._tier_names, grammar_param)

    def sampling(self, options: Options) -> Sampling:
        defaults = {name: value for name, value in self._defaults.items() if name not in options.model_fields_set}
        options, vocab_size = options.model_copy(update=defaults) if defaults else options, self.model.lineup.vocab_size
        try:
            bias = {int(id): value for id, value in options.logit_bias.items()}
        except ValueError:
            raise InvalidRequest('The keys of logit_bias must be token ids, such as "42".', "logit_bias") from None
        check_ids(list(bias), vocab_size, "logit_bias")
        greedy = min(options.temperature, options.top_p) < NEARLY_GREEDY
        return Sampling(
            temperature=0.0 if greedy else options.temperature,
            top_k=options.top_k if 0 < options.top_k < vocab_size else 0,
            top_p=1.0 if greedy else options.top_p,
            min_p=options.min_p,
            presence_penalty=options.presence_penalty,
            frequency_penalty=options.frequency_penalty,
            repetition_penalty=options.repetition_penalty,
            logit_bias=bias,
        )

    def _request(
        self, request: GenerationRequest, prepared: PreparedPrompt, sampling: Sampling, tiers: TierRange, arrival: float
    ) -> Request:
        options = request.options
        max_tokens = self._max_tokens(request, len(prepared.prompt.ids), tiers)
        logprobs = 0 if request.top_logprobs is None and request.tier_logprobs else request.top_logprobs
        return Request(
            id=next(self._ids),
            prompt=prepared.prompt.ids,
            max_tokens=max_tokens,
            min_tier=tiers.min_tier,
            max_tier=tiers.max_tier,
            arrival=arrival,
            unlimited=bool(prepared.reply) and max_tokens not in (request.max_tokens, request.soft_max_tokens),
            min_tokens=options.min_tokens,
            stop_ids=frozenset([*options.stop_token_ids, *(() if options.ignore_eos else prepared.end_ids)]),
            sampling=sampling,
            budget=tiers.budget,
            priority=options.priority,
            cache_salt=options.cache_salt,
            top_logprobs=logprobs,
            score_prompt=request.echo and logprobs is not None,
            tier_logprobs=request.tier_logprobs,
            thinking=prepared.reply.thinking if prepared.reply else None,
        )

    def _answer(self, engine_request: Request, prepared: PreparedPrompt, request: GenerationRequest) -> Answer:
        options, reply, skip = request.options, prepared.reply, request.options.skip_special_tokens
        strings = [*(() if options.ignore_eos else prepared.end_strings), *options.stops]
        stops = StopChecker(strings, keep=options.include_stop_str_in_output)
        if reply is None:
            return Answer(
                engine_request, prepared.prompt, self.codec.plain_spellings if skip else self.codec.spellings, stops
            )
        return Answer(
            engine_request,
            prepared.prompt,
            reply.spellings(skip),
            stops,
            reply.parser(engine_request),
            reply.drops_space,
        )

    def _max_tokens(self, request: GenerationRequest, prompt_tokens: int, tiers: TierRange) -> int:
        context, max_tokens, min_tokens = self.model.lineup.seq_len, request.max_tokens, request.options.min_tokens
        chat = isinstance(request.input, Conversation)
        if max_tokens is None:
            room = min(context, *self.model.kv_tokens[tiers.min_tier : tiers.max_tier + 1]) - prompt_tokens
            fitting = max(min(context if chat else DEFAULT_COMPLETION_TOKENS, room), min_tokens, 1)
            max_tokens = fitting if request.soft_max_tokens is None else min(fitting, request.soft_max_tokens)
        if prompt_tokens + max_tokens > context:
            raise ContextLengthExceeded(
                context,
                f"The prompt's {prompt_tokens} tokens and max_tokens of {max_tokens} come to "
                f"{prompt_tokens + max_tokens}, more than the context of {context} tokens. "
                "Shorten the prompt, lower max_tokens, or set truncate_prompt_tokens.",
                "max_tokens" if prompt_tokens < context else "messages" if chat else "prompt",
            )
        if min_tokens > max_tokens:
            raise InvalidRequest(f"min_tokens of {min_tokens} is above max_tokens of {max_tokens}.", "min_tokens")
        return max_tokens


def _model_defaults(vocabulary: Vocabulary) -> Mapping[str, float]:
    if defaults := vocabulary.sampling_defaults:
        log.info(
            "Sampling defaults from generation_config.json: %s. --sampling-defaults neutral turns them off.",
            ", ".join(f"{name} {value}" for name, value in defaults.items()),
        )
    if unapplied := vocabulary.unapplied_settings:
        log.warning("These settings in generation_config.json are not applied: %s.", ", ".join(unapplied))
    return defaults


def _check_logprobs(answers: list[Answer], tiers: int) -> None:
    entries = sum(
        (request.max_tokens + request.score_prompt * len(request.prompt)) * (1 + request.top_logprobs + tiers)
        for request in (answer.request for answer in answers)
        if request.top_logprobs is not None
    )
    if entries > MAX_LOGPROB_ENTRIES:
        message = f"The response could hold {entries} log-probabilities; the limit is {MAX_LOGPROB_ENTRIES}."
        raise InvalidRequest(f"{message} Lower logprobs or max_tokens, or send fewer prompts at once.", "logprobs")
