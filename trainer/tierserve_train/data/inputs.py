"""The data that a run was given, and how it becomes training and validation tokens."""

import hashlib
import os
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from tierserve.model.model import Vocabulary
from tierserve.model.spec import Spec
from tierserve_train.config import Data
from tierserve_train.data.corpus import Corpus
from tierserve_train.data.errors import DataError
from tierserve_train.data.loader import CorpusLoader, chat_parts, check_one_template, parts_of, prepared_folders
from tierserve_train.data.preparing import ReadOptions
from tierserve_train.data.sources import fingerprint, name_of
from tierserve_train.data.store import open_corpus
from tierserve_train.data.text_corpus import TextCorpus
from tierserve_train.progress import say


@dataclass(frozen=True)
class Inputs:
    data: Sequence[Path]
    valid: Sequence[Path] = ()
    weights: Sequence[float] = ()  # one for each of `data`
    reading: ReadOptions = field(default_factory=ReadOptions)
    packing: bool = True
    _said: set[str] = field(default_factory=set, compare=False, repr=False)

    def __post_init__(self) -> None:
        if self.weights and len(self.weights) != len(self.data):
            raise DataError(
                f"--weights has {len(self.weights)} numbers and --data {len(self.data)} entries: give one for each. "
                "A folder is one entry, and so is a pattern in quotes."
            )

    def identity(self, vocabulary: Vocabulary | None) -> dict[str, Any]:
        """What decides the tokens, under the flags that set it. A flag that is not given adds no key."""
        digests, template = [fingerprint([source], "train") for source in self.data], self.reading.chat_template
        shares = zip(self.weights, digests, strict=False)
        optional = {
            "--weights": [(round(weight / sum(self.weights), 12), len(files)) for weight, files in shares],
            "--chat-template": template and _digest(template),
            "--no-packing": not self.packing,
        }
        return {
            "--data": [digest for files in digests for digest in files],
            "--valid": fingerprint(self.valid, "validation"),
            "--tokenizer": vocabulary and _digest(repr(sorted(vocabulary.tokenizer.get_vocab().items()))),
        } | {flag: value for flag, value in optional.items() if value}

    def names(self) -> list[str]:
        """The training data as a model card may name it, with no folder of this machine."""
        return list(map(name_of, self.data))

    def prepared_vocabulary(self) -> Vocabulary | None:
        folders = [folder for source in self.data for folder in prepared_folders(source)]
        return open_corpus(folders[0]).vocabulary if folders else None

    def corpora(self, cache: Path, vocabulary: Vocabulary | None, spec: Spec, recipe: Data) -> tuple[Corpus, Corpus]:
        """The training and the validation tokens. Text is tokenized into `cache` the first time."""
        # The recipe's default of "text" means `text` or `messages`, unless --text-field asked for it.
        named = recipe.text_field if recipe.text_field != Data.text_field or self.reading.field else None
        loader = CorpusLoader(spec, replace(self.reading, field=named), self.packing)
        train = loader.corpus(self.data, self.weights, cache / "train", vocabulary, "train")
        _check_template_is_used(self.reading, train)
        if self.valid:
            valid = loader.corpus(self.valid, (), cache / "valid", train.vocabulary, "validation")
            if chat_parts(train):
                check_one_template([*chat_parts(train), *chat_parts(valid)])
        else:
            train, valid = train.split(recipe.valid_tokens)
        seq_len = recipe.seq_len or spec.seq_len
        for part in parts_of(train):
            if isinstance(part, TextCorpus) and len(part.ids) <= seq_len:
                raise DataError(
                    f"There are {len(part.ids)} tokens to train on{' in a part of the mix' * (part is not train)}, "
                    f"and one sequence takes {seq_len + 1}: give more text, or lower data.seq_len."
                )
        if not (self.packing or chat_parts(train)):
            self._say_once("--no-packing was not used: it applies to conversations, and the data has none.")
        if chat_parts(train) and self.reading.teacher_template not in (None, train.vocabulary.chat_template):
            self._say_once(
                "The teacher has another chat template than these conversations, so it may not end its answers as "
                "they do. To train on its template, give the teacher as the --tokenizer of `run` and of any `prepare`."
            )
        if long := sum(part.longer_than(seq_len) for part in chat_parts(train)):
            self._say_once(
                f"{long:,} of the conversations are longer than the sequence of {seq_len:,} tokens. They are trained "
                "in overlapping windows, so their later answers do not see how they began."
            )
        return train, valid

    def _say_once(self, note: str) -> None:
        if note not in self._said and os.environ.get("RANK", "0") == "0":
            say(note)
        self._said.add(note)


def scoring_corpus(
    sources: Sequence[Path], cache: Path, vocabulary: Vocabulary, spec: Spec, reading: ReadOptions
) -> Corpus:
    """Data to score a model on. A conversation has a row to itself, as it has when it is served."""
    corpus = CorpusLoader(spec, reading, packing=False).corpus(sources, (), cache, vocabulary, "validation")
    _check_template_is_used(reading, corpus)
    return corpus


def _check_template_is_used(reading: ReadOptions, corpus: Corpus) -> None:
    if reading.chat_template and not chat_parts(corpus):
        raise DataError("--chat-template lays out conversations, and the data has none: leave it out.")
    if reading.chat_template and reading.chat_template != corpus.vocabulary.chat_template:
        raise DataError("The conversations were prepared with another template: give --chat-template to `prepare`.")


def _digest(text: str) -> str:
    return hashlib.sha256(text.encode()).hexdigest()
