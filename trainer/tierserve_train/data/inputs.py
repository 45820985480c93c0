"""The data that a run was given, and how it becomes training and validation tokens."""

import hashlib
import os
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from tierserve.model.model import Vocabulary
from tierserve.model.spec import Spec
from tierserve_train.config import Data
from tierserve_train.data.conversations import ChatCorpus
from tierserve_train.data.corpus import Corpus
from tierserve_train.data.errors import DataError
from tierserve_train.data.mixture import Mixture, mixture
from tierserve_train.data.preparing import Reading, prepare
from tierserve_train.data.shards import is_shard_source
from tierserve_train.data.sources import expand, fingerprint, local_matches, name_of
from tierserve_train.data.splits import Split
from tierserve_train.data.store import Prepared, is_corpus, open_corpus
from tierserve_train.data.text import TextCorpus
from tierserve_train.data.tokenizer import train_vocabulary
from tierserve_train.progress import say

Part = Sequence[Path]  # one prepared folder, or sources that are tokenized together


@dataclass(frozen=True)
class Inputs:
    data: Sequence[Path]
    valid: Sequence[Path] = ()
    weights: Sequence[float] = ()  # one for each of `data`
    reading: Reading = field(default_factory=Reading)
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
            "--chat-template": template and hashlib.sha256(template.encode()).hexdigest(),
            "--no-packing": not self.packing,
        }
        return {
            "--data": [digest for files in digests for digest in files],
            "--valid": fingerprint(self.valid, "validation"),
            "--tokenizer": vocabulary and hashlib.sha256(repr(sorted(_ids(vocabulary).items())).encode()).hexdigest(),
        } | {flag: value for flag, value in optional.items() if value}

    def names(self) -> list[str]:
        """The training data as a model card may name it, with no folder of this machine."""
        return list(map(name_of, self.data))

    def prepared_vocabulary(self) -> Vocabulary | None:
        return next((open_corpus(folder).vocabulary for source in self.data for folder in _prepared(source)), None)

    def corpora(self, cache: Path, vocabulary: Vocabulary | None, spec: Spec, recipe: Data) -> tuple[Corpus, Corpus]:
        """The training and the validation tokens. Text is tokenized into `cache` the first time."""
        # The recipe's default, unlike the flag, does not say that the user chose a column.
        named = recipe.text_field if recipe.text_field != Data.text_field or self.reading.field else None
        opener = _Opener(spec, replace(self.reading, field=named), self.packing)
        train = opener.corpus(self.data, self.weights, cache / "train", vocabulary, "train")
        _check_template_is_used(self.reading, train)
        if self.valid:
            valid = opener.corpus(self.valid, (), cache / "valid", train.vocabulary, "validation")
            if _chats(train):
                _check_one_template([*_chats(train), *_chats(valid)])
        else:
            train, valid = train.split(recipe.valid_tokens)
        seq_len = recipe.seq_len or spec.seq_len
        for part in _parts(train):
            if isinstance(part, TextCorpus) and len(part.ids) <= seq_len:
                raise DataError(
                    f"There are {len(part.ids)} tokens to train on{' in a part of the mix' * (part is not train)}, "
                    f"and one sequence takes {seq_len + 1}: give more text, or lower data.seq_len."
                )
        if long := sum(part.longer_than(seq_len) for part in _chats(train)):
            self._say_once(
                f"{long:,} of the conversations are longer than the sequence of {seq_len:,} tokens. They are trained "
                "in overlapping windows, so their later answers do not see how they began."
            )
        if _chats(train) and (early := recipe.early_seq_len or seq_len) < seq_len:
            self._say_once(
                f"Until the decay, data.early_seq_len cuts conversations every {early} tokens, which parts some "
                f"answers from their prompts. --set data.early_seq_len={seq_len} keeps them whole."
            )
        return train, valid

    def _say_once(self, note: str) -> None:
        if note not in self._said and os.environ.get("RANK", "0") == "0":
            say(note)
        self._said.add(note)


def tokenized(sources: Sequence[Path], cache: Path, vocabulary: Vocabulary, spec: Spec, reading: Reading) -> Corpus:
    """Data to score a model on. A conversation has a row to itself, as it has when it is served."""
    corpus = _Opener(spec, reading, packing=False).corpus(sources, (), cache, vocabulary, "validation")
    _check_template_is_used(reading, corpus)
    return corpus


def _check_template_is_used(reading: Reading, corpus: Corpus) -> None:
    if reading.chat_template and not _chats(corpus):
        raise DataError("--chat-template lays out conversations, and the data has none: leave it out.")
    if reading.chat_template and reading.chat_template != corpus.vocabulary.chat_template:
        raise DataError("The conversations were prepared with another template: give --chat-template to `prepare`.")


@dataclass(frozen=True)
class _Opener:
    spec: Spec
    reading: Reading
    packing: bool

    def corpus(
        self, sources: Sequence[Path], weights: Sequence[float], cache: Path, given: Vocabulary | None, split: Split
    ) -> Corpus:
        parts = list(_divided(sources, weighted=bool(weights)))
        folders = [
            part[0] if is_corpus(part[0]) else cache if len(parts) == 1 else cache.with_name(f"{cache.name}-{number}")
            for number, part in enumerate(parts, 1)
        ]
        vocabulary = given or next((open_corpus(folder).vocabulary for folder in folders if is_corpus(folder)), None)
        if vocabulary is None and len(parts) > 1:
            texts = [path for path in expand(sources, split) if not is_shard_source(path)]
            vocabulary = train_vocabulary(texts, self.reading.documents(), self.spec.vocab_size)
        opened = [self._part(part, folder, vocabulary, split) for part, folder in zip(parts, folders, strict=True)]
        vocabulary = vocabulary or opened[0].vocabulary
        if chats := [part for part in opened if isinstance(part, ChatCorpus)]:
            _check_one_template(chats)
            # The model is served with the template and end tokens that it was tuned on.
            vocabulary = replace(chats[0].vocabulary, sampling_defaults=vocabulary.sampling_defaults)
        return mixture(opened, weights, vocabulary)

    def _part(self, part: Part, folder: Path, vocabulary: Vocabulary | None, split: Split) -> Prepared:
        spec = self.spec
        if is_corpus(folder):
            corpus = open_corpus(folder)
        else:
            sizes = {"vocab_size": spec.vocab_size, "seq_len": spec.seq_len}
            corpus = prepare(part, folder, vocabulary, reading=self.reading, split=split, **sizes)
        if vocabulary and _ids(vocabulary) != _ids(corpus.vocabulary):
            fix = "prepare it again with the right --tokenizer"
            raise DataError(f"{part[0]} was prepared with another tokenizer: {fix}.")
        if corpus.id_limit > max(spec.vocab_size, corpus.vocabulary.size):
            raise DataError(f"{part[0]} has ids up to {corpus.id_limit - 1}: model.vocab_size must be above that.")
        return replace(corpus, packing=self.packing) if isinstance(corpus, ChatCorpus) else corpus


def _divided(sources: Sequence[Path], *, weighted: bool) -> Iterator[Part]:
    """With weights each source is a part. Without, each prepared folder is one, and all the rest another."""
    rest = []
    for source in sources:
        folders = _prepared(source)
        if weighted and len(folders) > 1:
            raise DataError(f"{source} matches {len(folders)} prepared folders: name each, and give each its weight.")
        if folders or weighted:
            yield from ([path] for path in folders or [source])
        else:
            rest.append(source)
    if rest:
        yield rest


def _prepared(source: Path) -> list[Path]:
    matches = local_matches(source)
    return matches if all(map(is_corpus, matches)) else []


def _parts(corpus: Corpus) -> Sequence[Corpus]:
    return corpus.parts if isinstance(corpus, Mixture) else [corpus]


def _chats(corpus: Corpus) -> list[ChatCorpus]:
    return [part for part in _parts(corpus) if isinstance(part, ChatCorpus)]


def _check_one_template(chats: Sequence[ChatCorpus]) -> None:
    if len({(chat.vocabulary.chat_template, chat.vocabulary.tool_template) for chat in chats}) > 1:
        raise DataError(
            "The conversations were prepared with different chat templates: "
            "prepare them with one --tokenizer and one --chat-template."
        )


def _ids(vocabulary: Vocabulary) -> dict[str, int]:
    ids: dict[str, int] = vocabulary.tokenizer.get_vocab()
    return ids
