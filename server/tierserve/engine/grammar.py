"""Structured output: which tokens a grammar allows next, by llguidance.

A constraint follows the text alone, so it holds on any tier and across a change of tier.
"""

from functools import lru_cache

import numpy as np
from llguidance import LLMatcher, LLParserLimits, LLTokenizer
from numpy.typing import NDArray

from tierserve.errors import InvalidRequest
from tierserve.model.model import Vocabulary


class GrammarError(InvalidRequest):
    def __init__(self, message: str, param: str | None = "response_format") -> None:
        super().__init__(message, param)


class Constraint:
    """One answer's place in its grammar."""

    def __init__(self, matcher: LLMatcher, vocab_size: int) -> None:
        self._matcher = matcher
        self._vocab_size = vocab_size

    def allowed(self) -> NDArray[np.bool_]:
        bits = np.frombuffer(self._matcher.compute_bitmask(), np.uint8)
        _check(self._matcher)
        return np.unpackbits(bits, count=self._vocab_size, bitorder="little").view(np.bool_)

    def accept(self, token: int) -> None:
        self._matcher.consume_token(token)
        _check(self._matcher)

    def copy(self) -> "Constraint":
        return Constraint(self._matcher.deep_copy(), self._vocab_size)


class Grammars:
    """Compiles grammars for one vocabulary, and remembers the latest."""

    def __init__(self, vocabulary: Vocabulary, vocab_size: int) -> None:
        try:
            self._tokenizer = LLTokenizer(vocabulary.tokenizer.to_str(), eos_token=list(vocabulary.eos_ids))
        except ValueError as error:
            raise GrammarError(f"Structured output does not work with this model's tokenizer: {error}") from error
        self._vocab_size = vocab_size
        self._compiled = lru_cache(maxsize=32)(self.compile)

    def start(self, grammar: str) -> Constraint:
        return self._compiled(grammar).copy()

    def compile(self, grammar: str) -> Constraint:
        # Verbose errors would quote the text so far.
        matcher = LLMatcher(self._tokenizer, grammar, log_level=0, limits=LLParserLimits(verbose_errors=False))
        _check(matcher)
        return Constraint(matcher, self._vocab_size)


def _check(matcher: LLMatcher) -> None:
    if matcher.is_error():
        raise GrammarError(f"The response_format cannot be followed: {matcher.get_error()[:500]}")
