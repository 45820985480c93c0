import json
import random

import numpy as np
import pytest
from llguidance import LLMatcher, LLTokenizer

from tests.folders import FOLDERS
from tierserve.engine.grammar import Constraint, GrammarError, Grammars
from tierserve.model.synthetic import stand_in_vocabulary
from tierserve.model.tokenization.spellings import spellings
from tierserve.model.tokenization.vocabulary import read_vocabulary

PROPERTIES = {
    "the tea": {"enum": ["café", "東京"]},
    "user": {"type": "string", "maxLength": 9},
    "n": {"type": "boolean"},
}
SCHEMA = {"properties": PROPERTIES, "required": list(PROPERTIES), "additionalProperties": False, "type": "object"}


@pytest.fixture(scope="module", params=["llama", "llama, legacy", "phi", "gemma", "qwen", "SmolLM2"])
def vocabulary(request, tmp_path_factory):
    return read_vocabulary(FOLDERS[request.param](tmp_path_factory.mktemp("folder")))


def grammar_of(schema):
    return LLMatcher.grammar_from_json_schema(schema, overrides={"whitespace_flexible": False})


def walk(vocabulary, schema, seed=0):
    """Yields allowed tokens at random, up to the end."""
    constraint, choose = Grammars(vocabulary, vocabulary.size).start(grammar_of(schema)), random.Random(seed)
    while (allowed := np.flatnonzero(constraint.allowed())).tolist() != sorted(vocabulary.eos_ids):
        if not allowed.size:
            raise GrammarError("No token is allowed.")
        token = int(choose.choice(allowed))
        yield allowed, token
        constraint.accept(token)


def test_masks_are_those_of_llguidance_reading_the_file_itself(vocabulary):
    twin = LLTokenizer(vocabulary.tokenizer.to_str(), eos_token=list(vocabulary.eos_ids))
    for seed in range(5):
        theirs = Constraint(LLMatcher(twin, grammar_of(SCHEMA)), vocabulary.size)
        for allowed, token in walk(vocabulary, SCHEMA, seed):
            assert np.array_equal(allowed, np.flatnonzero(theirs.allowed()))
            theirs.accept(token)


@pytest.mark.parametrize("text", ["<table>", "a<think>b", "<|im_end|> </s> <eos> <|end|>", "e\u0301", " the ▁ 😀"])
def test_a_grammar_can_force_any_text(vocabulary, text):
    tokens = [token for _, token in walk(vocabulary, {"const": text})]
    assert json.loads(b"".join(spellings(vocabulary)[token] for token in tokens)) == text
    assert vocabulary.tokenizer.get_added_tokens_decoder().keys().isdisjoint(tokens)


def test_a_text_that_the_vocabulary_cannot_spell_is_an_error():
    with pytest.raises(GrammarError):
        list(walk(stand_in_vocabulary(200), {"const": "café au lait"}))
