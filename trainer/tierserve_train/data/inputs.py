"""The data that a run was given, and how it becomes training and validation tokens."""

import hashlib
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from tierserve.model.model import Vocabulary
from tierserve.model.spec import Spec
from tierserve_train.config import Data
from tierserve_train.data.corpus import Corpus, fingerprint, is_corpus, open_corpus, prepare
from tierserve_train.data.text import DataError


@dataclass(frozen=True)
class Inputs:
    data: Sequence[Path]
    valid: Sequence[Path] = ()

    def identity(self, vocabulary: Vocabulary | None) -> dict[str, Any]:
        """What decides the tokens, under the flags that set it."""
        tokenizer = vocabulary and hashlib.sha256(repr(sorted(_ids(vocabulary).items())).encode()).hexdigest()
        return {"--data": fingerprint(self.data), "--valid": fingerprint(self.valid), "--tokenizer": tokenizer}

    def names(self) -> list[str]:
        """The training data as a model card may name it, with no folder of this machine."""
        return [path.name for path in self.data]

    def prepared_vocabulary(self) -> Vocabulary | None:
        return next((open_corpus(path).vocabulary for path in self.data if is_corpus(path)), None)

    def corpora(self, cache: Path, vocabulary: Vocabulary | None, spec: Spec, recipe: Data) -> tuple[Corpus, Corpus]:
        """The training and the validation tokens. Text is tokenized into `cache` the first time."""
        train = tokenized(self.data, cache / "train", vocabulary, spec, recipe.text_field)
        if self.valid:
            valid = tokenized(self.valid, cache / "valid", train.vocabulary, spec, recipe.text_field)
        else:
            train, valid = train.split(recipe.valid_tokens)
        seq_len = recipe.seq_len or spec.seq_len
        if len(train.ids) <= seq_len:
            raise DataError(
                f"There are {len(train.ids)} tokens to train on, and one sequence takes {seq_len + 1}: "
                "give more text, or lower data.seq_len."
            )
        return train, valid


def tokenized(paths: Sequence[Path], cache: Path, vocabulary: Vocabulary | None, spec: Spec, text_field: str) -> Corpus:
    if len(paths) == 1 and is_corpus(paths[0]):
        corpus = open_corpus(paths[0])
    elif is_corpus(cache):
        corpus = open_corpus(cache)
    else:
        corpus = prepare(paths, cache, vocabulary, vocab_size=spec.vocab_size, seq_len=spec.seq_len, field=text_field)
    if vocabulary and _ids(vocabulary) != _ids(corpus.vocabulary):
        raise DataError(f"{paths[0]} was prepared with another tokenizer: prepare it again with the right --tokenizer.")
    if corpus.id_limit > max(spec.vocab_size, corpus.vocabulary.size):
        raise DataError(f"{paths[0]} has ids up to {corpus.id_limit - 1}: model.vocab_size must be above that.")
    return replace(corpus, vocabulary=vocabulary or corpus.vocabulary)


def _ids(vocabulary: Vocabulary) -> dict[str, int]:
    ids: dict[str, int] = vocabulary.tokenizer.get_vocab()
    return ids
