"""Structured output: which tokens a grammar allows next, by llguidance.

A constraint follows the text alone, so it holds on any tier and across a change of tier.
"""

import threading
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from functools import lru_cache
from typing import TypeVar

import numpy as np
from llguidance import LLMatcher, LLParserLimits, LLTokenizer, TokenizerWrapper
from numpy.typing import NDArray

from tierserve.engine.grammar_tokens import GrammarTokens
from tierserve.errors import InvalidRequest
from tierserve.model.model import Vocabulary

Result = TypeVar("Result")

# llguidance follows each $ref by recursion, and a chain of 2,000 overflows the usual 8 MB and kills the
# process. This is address space, touched only as it is used, and ample for the largest schema that we take.
COMPILER_STACK_BYTES = 512 * 2**20
_stack_size_lock = threading.Lock()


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

    def try_accept(self, tokens: list[int]) -> bool:
        return self._matcher.try_consume_tokens(tokens) == len(tokens)

    def copy(self) -> "Constraint":
        return Constraint(self._matcher.deep_copy(), self._vocab_size)


class Grammars:
    """Compiles grammars for one vocabulary, and caches the latest."""

    def __init__(self, vocabulary: Vocabulary, vocab_size: int) -> None:
        self._tokenizer = _index(vocabulary)
        self._vocab_size = vocab_size
        self._compiled = lru_cache(maxsize=32)(lambda grammar: on_deep_stack(lambda: self.compile(grammar)))

    def start(self, grammar: str) -> Constraint:
        return self._compiled(grammar).copy()

    def compile(self, grammar: str) -> Constraint:
        """Call it through `on_deep_stack`."""
        # Verbose errors would quote the text so far.
        matcher = LLMatcher(self._tokenizer, grammar, log_level=0, limits=LLParserLimits(verbose_errors=False))
        _check(matcher)
        return Constraint(matcher, self._vocab_size)


def prepare(vocabulary: Vocabulary) -> None:
    """Indexes the tokens ahead of need. At 50,000 that holds the GIL for a third of a second."""
    with suppress(GrammarError):
        _index(vocabulary)


@lru_cache(maxsize=1)
def _index(vocabulary: Vocabulary) -> LLTokenizer:
    try:
        return LLTokenizer(TokenizerWrapper(GrammarTokens(vocabulary)), eos_token=list(vocabulary.eos_ids))
    except ValueError as error:
        raise GrammarError(f"Structured output does not work with this model's tokenizer: {error}") from error


def on_deep_stack(work: Callable[[], Result]) -> Result:
    with ThreadPoolExecutor(1) as pool:
        with _stack_size_lock:  # the size is a setting of the whole process
            usual = threading.stack_size(COMPILER_STACK_BYTES)
            try:
                result = pool.submit(work)
            finally:
                threading.stack_size(usual)
        return result.result()


def _check(matcher: LLMatcher) -> None:
    if matcher.is_error():
        raise GrammarError(f"The grammar cannot be followed: {matcher.get_error()[:300]}")
