"""The completions API."""

from collections.abc import Mapping
from typing import Annotated, ClassVar, cast

from pydantic import ConfigDict, Discriminator, Field, Tag

from tierserve.api.openai.choices import ChoicesBody, ChoicesWriter, finite
from tierserve.api.protocol import Json
from tierserve.errors import InvalidRequest
from tierserve.scheduling.messages import Score
from tierserve.serving import limits
from tierserve.serving.fields import FAIL_FAST, Ids
from tierserve.serving.generation import Generation
from tierserve.serving.input_processor import InputProcessor
from tierserve.serving.request import GenerationRequest
from tierserve.text.answer import Answer
from tierserve.text.detokenizer import Utf8Decoder


def _prompt_tag(value: object) -> str:
    """Picks the union's member by the value's first item, so that an error describes only that member."""
    if not isinstance(value, list):
        return "<one>"
    first = value[0] if value else None
    return "<ids>" if isinstance(first, int) else "<lists>" if isinstance(first, list) else "<many>"


Prompts = Annotated[
    Annotated[str, Tag("<one>")]
    | Annotated[list[int], FAIL_FAST, Tag("<ids>")]
    | Annotated[list[str], FAIL_FAST, Field(min_length=1, max_length=limits.MAX_CHOICES), Tag("<many>")]
    | Annotated[list[Ids], FAIL_FAST, Field(max_length=limits.MAX_CHOICES), Tag("<lists>")],
    Discriminator(_prompt_tag),
]


class CompletionRequest(ChoicesBody):
    model_config = ConfigDict(json_schema_extra={"examples": [{"prompt": "Once upon a time", "tier": "low"}]})
    unsupported: ClassVar[Mapping[str, tuple[object, ...]]] = {
        **ChoicesBody.unsupported,
        "continue_final_message": (False,),
        "reasoning_effort": ("none",),
        "tool_choice": ("none", "auto"),
        "tools": ([],),
    }
    advice: ClassVar[Mapping[str, str]] = dict.fromkeys(
        ["continue_final_message", "reasoning_effort", "tool_choice", "tools"], "use /v1/chat/completions"
    )

    prompt: Prompts = ""
    suffix: str = Field("", description="The text after the answer, for a model that fills in the middle.")
    logprobs: int | None = Field(None, ge=0, le=limits.MAX_LOGPROBS)
    add_special_tokens: bool = True

    def request(self) -> GenerationRequest:
        if self.echo and self.suffix:
            raise InvalidRequest("echo cannot go with suffix: leave one out.", "suffix")
        single = isinstance(self.prompt, str) or isinstance(self.prompt[0], int)
        return GenerationRequest(
            input=cast(list[str] | list[list[int]], [self.prompt] if single else self.prompt),
            options=self,
            max_tokens=self.max_tokens,
            n=self.n,
            suffix=self.suffix,
            add_special_tokens=self.add_special_tokens,
            top_logprobs=self.logprobs,
            echo=self.echo,
            tier_logprobs=self.tier_logprobs,
        )


class CompletionWriter(ChoicesWriter[CompletionRequest]):
    id_prefix, whole_kind, chunk_kind = "cmpl", "text_completion", "text_completion"

    def __init__(self, body: CompletionRequest, generation: Generation, processor: InputProcessor) -> None:
        super().__init__(body, generation, processor)
        self._echo_lengths: dict[int, int] = {}
        if body.echo:  # one echo can hold a whole context's scores
            self.events_per_write = 1

    def _content(self, answer: Answer, start: int, stop: int, last: bool) -> Json:
        text = "".join(answer.texts[start:stop]) + (answer.tail if last else "")
        offsets: list[int] = []
        if self.body.echo and start == 0:
            echo, offsets = self._echo(answer)
            text, self._echo_lengths[answer.request.id] = echo + text, len(echo)
        if self.body.logprobs is None:
            return {"text": text, "logprobs": None}
        scored, shift = self._scored(answer, start, stop), self._echo_lengths.get(answer.request.id, 0)
        logprobs = {
            "tokens": [self._codec.name(id) for id, _ in scored],
            "token_logprobs": [score and finite(score.logprob) for _, score in scored],
            "top_logprobs": [score and self._top(id, score) for id, score in scored],
            "text_offset": offsets + [shift + offset for offset in answer.offsets[start:stop]],
        }
        return {"text": text, "logprobs": logprobs}

    def _echo(self, answer: Answer) -> tuple[str, list[int]]:
        decoder = Utf8Decoder()
        pieces = [decoder.push(self._codec.spellings[id]) for id in answer.prompt.ids]
        decoded = "".join(text for text, _ in pieces) + decoder.rest()
        text = decoded if answer.prompt.text is None else answer.prompt.text
        added = len(decoded) - len(text)  # a start token or a space that the tokenizer put in front
        return text, [max(offset - added, 0) for _, offset in pieces]

    def _top(self, id: int, score: Score) -> dict[str, float]:
        """Where several tokens decode to the same text, the likeliest one is reported."""
        top: dict[str, float] = {}
        for other, logprob in (*score.top, (id, score.logprob)):
            top.setdefault(self._codec.name(other), finite(logprob))
        return top
