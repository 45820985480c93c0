"""What a run is asked to do, and how its recipe, data and starting model settle into a spec."""

import hashlib
import math
from collections.abc import Sequence
from dataclasses import asdict, dataclass, field, replace
from pathlib import Path
from typing import Any

from tierserve.model.config import parse_spec
from tierserve.model.model import Vocabulary
from tierserve.model.spec import Spec
from tierserve_train.config import Config, ConfigError
from tierserve_train.data.corpus import Corpus, fingerprint, is_corpus, open_corpus, prepare
from tierserve_train.data.text import DataError
from tierserve_train.learning import selection
from tierserve_train.learning.learner import Start


@dataclass(frozen=True)
class Job:
    config: Config
    data: Sequence[Path]
    valid: Sequence[Path] = ()
    vocabulary: Vocabulary | None = None  # None takes the prepared data's, or trains one
    start: Start = field(default_factory=Start)

    def spec(self, vocabulary: Vocabulary | None = None) -> Spec:
        """The recipe's model, with room for every id of the tokenizer. Refuses a recipe that does not suit it."""
        spec = parse_spec(self.config.model)
        weights = selection.loss_weights(spec, self.config.objective)
        selection.check(spec, self.config.objective)
        if "trained" not in self.config.model:
            spec = replace(spec, trained=tuple(size for size in spec.supported if weights[size]))
        if (vocabulary := vocabulary or self.vocabulary) and vocabulary.size > spec.vocab_size:
            spec = replace(spec, vocab_size=math.ceil(vocabulary.size / 64) * 64)
        if self.seq_len > spec.seq_len:
            raise ConfigError(f"data.seq_len is above the model's context of {spec.seq_len}: raise model.seq_len too.")
        if self.seq_len % min(self.seq_len, self.config.data.early_seq_len or 1):
            raise ConfigError(f"data.early_seq_len must divide the sequence length, which is {self.seq_len}.")
        return spec

    @property
    def seq_len(self) -> int:
        return self.config.data.seq_len or parse_spec(self.config.model).seq_len

    def identity(self) -> dict[str, Any]:
        """All that decides the weights, but for the schedule."""
        recipe = {key: value for key, value in asdict(self.config).items() if key not in ("system", "schedule")}
        start = hashlib.sha256()
        for name in sorted(self.start.weights):
            start.update(self.start.weights[name].float().contiguous().numpy().data)
        tokenizer = self.vocabulary and hashlib.sha256(repr(sorted(_ids(self.vocabulary).items())).encode()).hexdigest()
        return recipe | {
            "--data": fingerprint(self.data),
            "--valid": fingerprint(self.valid),
            "--tokenizer": tokenizer,
            "the starting model": start.hexdigest(),
        }

    def corpora(self, cache: Path) -> tuple[Corpus, Corpus]:
        """The training and the validation tokens. Text is tokenized into `cache` the first time."""
        spec, text_field = self.spec(), self.config.data.text_field
        train = tokenized(self.data, cache / "train", self.vocabulary, spec, text_field)
        if self.valid:
            valid = tokenized(self.valid, cache / "valid", train.vocabulary, spec, text_field)
        else:
            train, valid = train.split(self.config.data.valid_tokens)
        if len(train.ids) <= self.seq_len:
            raise DataError(
                f"There are {len(train.ids)} tokens to train on, and one sequence takes {self.seq_len + 1}: "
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
