"""What every protocol, and `LLM`, asks of the model."""

from collections.abc import Sequence
from dataclasses import dataclass

from tierserve.serving.conversation import Conversation
from tierserve.serving.options import Options


@dataclass(frozen=True, kw_only=True)
class GenerationRequest:
    input: Conversation | Sequence[str | list[int]]  # or prompts to continue, as text or ids
    options: Options
    max_tokens: int | None = None
    soft_max_tokens: int | None = None  # like `max_tokens`, but lowered to fit the context instead of refused
    n: int = 1
    suffix: str = ""  # the text after the answer, for a model that fills in the middle
    add_special_tokens: bool | None = None  # by default to a prompt, and not to a conversation
    top_logprobs: int | None = None  # None scores nothing; 0 scores only the chosen tokens
    echo: bool = False  # score the prompt too
    tier_logprobs: bool = False

    @property
    def has_grammar(self) -> bool:
        """Whether a grammar constrains the answer. Compiling one may take a second."""
        if self.options.answer_format():
            return True
        if not isinstance(self.input, Conversation):
            return False
        tools, choice = self.input.offered()
        return bool(tools) and (choice.forced or not choice.parallel or any(tool.strict for tool in tools))
