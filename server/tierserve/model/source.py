"""Opens what the user calls MODEL: a folder, a Hugging Face id, `random:PRESET`, or nothing for the bundled one."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from pathlib import Path

from tierserve.errors import ModelError
from tierserve.model.config import parse_spec
from tierserve.model.formats import hub
from tierserve.model.formats.checkpoint import read_checkpoint
from tierserve.model.formats.files import refuse_local_gguf
from tierserve.model.formats.hub_cache import has_weights
from tierserve.model.model import LazyWeights, Model, Vocabulary
from tierserve.model.presets import PRESETS
from tierserve.model.spec import Spec
from tierserve.model.synthetic import random_weights, stand_in_vocabulary
from tierserve.model.tokenization.tokenizer import TOKENIZER_FILE, tokenizer_file
from tierserve.model.tokenization.vocabulary import fit_to_table, read_vocabulary, with_defaults_of

BUNDLED = Path(__file__).parents[1] / "bundled"
BUNDLED_NAME = "shell-demo"
RANDOM = "random:"
PAPER_VOCAB_SIZE = 50432
PAPER_TOKENIZER = "EleutherAI/pythia-70m"  # carries GPT-NeoX-20B's tokenizer


@dataclass(frozen=True)
class Checkpoint:
    """A model without its tokenizer. Random weights have no folder, and weights not yet downloaded are empty."""

    name: str
    spec: Spec
    weights: LazyWeights
    folder: Path | None = None
    revision: str = ""

    @property
    def origin(self) -> str:
        """The same for every spelling of one model."""
        return str(self.folder.resolve()) if self.folder else RANDOM + self.name

    @property
    def has_tokenizer(self) -> bool:
        return self.folder is not None and tokenizer_file(self.folder) is not None

    def model(self, vocabulary: Vocabulary) -> Model:
        return Model(self.name, self.spec, self.weights, with_defaults_of(self.folder, vocabulary), self.revision)


def open_model(source: str | None, *, revision: str | None = None, tokenizer: str | None = None) -> Model:
    """Checks every tensor's name and shape, but reads none and does not import torch."""
    return open_with_origin(source, revision, tokenizer)[0]


def open_with_origin(source: str | None, revision: str | None, tokenizer: str | None) -> tuple[Model, str]:
    def complete(checkpoint: Checkpoint) -> Model:
        return with_fitted_tokenizer(
            checkpoint.model(open_vocabulary(tokenizer) if tokenizer else own_vocabulary(checkpoint))
        )

    checkpoint = open_checkpoint(source, revision=revision, check=complete)
    return complete(checkpoint), checkpoint.origin


def with_fitted_tokenizer(model: Model) -> Model:
    """The same model, with a tokenizer that gives no id beyond its embedding."""
    return replace(model, vocabulary=fit_to_table(model.vocabulary, model.spec.vocab_size, model.name))


def open_checkpoint(
    source: str | None,
    *,
    revision: str | None = None,
    download: bool = True,
    check: Callable[[Checkpoint], object] = bool,
) -> Checkpoint:
    """Without `download`, a Hugging Face id has its weights only if they are in the cache already.

    `check` may refuse such a checkpoint, before gigabytes are fetched.
    """
    if source and hub.is_hub_id(source):
        snapshot, folder = hub.download_settings(source, revision)
        if not has_weights(folder):
            try:
                outline = Checkpoint(source, hub.remote_spec(snapshot, folder), LazyWeights({}), folder, folder.name)
            except hub.UnreadHeaders:
                if not download:
                    raise
            else:
                if not download:
                    return outline
                check(outline)
        hub.download_weights(snapshot, folder)
        return Checkpoint(source, *read_checkpoint(folder), folder, revision=folder.name)
    if revision:
        raise ModelError("--revision applies only to a Hugging Face id: leave it out.")
    if not source:
        return Checkpoint(BUNDLED_NAME, *read_checkpoint(BUNDLED), BUNDLED)
    if source.startswith(RANDOM):
        preset = source.removeprefix(RANDOM)
        if preset not in PRESETS:
            raise ModelError(f"Unknown preset {preset!r}: use one of {', '.join(PRESETS)}.")
        spec = parse_spec(PRESETS[preset])
        return Checkpoint(preset, spec, random_weights(spec))
    folder = Path(source).expanduser()
    refuse_local_gguf(source)
    if folder.is_file():
        raise ModelError(f"{folder} is a file: give the folder that holds the checkpoint.")
    if not folder.is_dir():
        raise ModelError(f"There is no folder {folder}: give a folder, a Hugging Face OWNER/NAME or random:PRESET.")
    return Checkpoint(folder.resolve().name, *read_checkpoint(folder), folder)


def open_vocabulary(source: str) -> Vocabulary:
    """`source` is a tokenizer.json, a folder with one, or a Hugging Face id."""
    if hub.is_hub_id(source):
        return read_vocabulary(hub.download_tokenizer(source))
    path = Path(source).expanduser()
    if not tokenizer_file(path):
        refuse_local_gguf(source)
    return read_vocabulary(path)


def own_vocabulary(checkpoint: Checkpoint) -> Vocabulary:
    if checkpoint.folder is None:
        return stand_in_vocabulary(checkpoint.spec.vocab_size)
    if checkpoint.has_tokenizer:
        return read_vocabulary(checkpoint.folder)
    lack = f"{checkpoint.name} has no {TOKENIZER_FILE}"
    if checkpoint.spec.vocab_size != PAPER_VOCAB_SIZE:
        raise ModelError(
            f"{lack}: give --tokenizer a file, a folder or a Hugging Face id. To make one from a SentencePiece "
            "tokenizer.model, load it with transformers' AutoTokenizer and call save_pretrained."
        )
    try:
        return read_vocabulary(hub.download_tokenizer(PAPER_TOKENIZER))
    except ModelError as error:
        raise ModelError(f"{lack}, so it needs GPT-NeoX's or a --tokenizer. {error}") from error
