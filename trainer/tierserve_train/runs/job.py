"""What a run is asked to do, and how its recipe, data and starting model settle into a spec."""

import hashlib
import math
from dataclasses import asdict, dataclass, field, replace
from pathlib import Path
from typing import Any

from tierserve.model.config import parse_spec
from tierserve.model.model import Vocabulary
from tierserve.model.spec import Spec
from tierserve_train.config import Config, ConfigError
from tierserve_train.data.corpus import Corpus
from tierserve_train.data.inputs import Inputs
from tierserve_train.learning import selection
from tierserve_train.learning.learner import Start


@dataclass(frozen=True)
class Job:
    config: Config
    inputs: Inputs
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
        return recipe | self.inputs.identity(self.vocabulary) | {"the starting model": start.hexdigest()}

    def corpora(self, cache: Path) -> tuple[Corpus, Corpus]:
        return self.inputs.corpora(cache, self.vocabulary, self.spec(), self.config.data)
