"""Opens a list of MODEL[:DTYPE] as a ladder. One that cannot be served is refused before any weights are fetched."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from itertools import combinations
from pathlib import Path
from typing import get_args

from tierserve.errors import ModelError
from tierserve.model.formats import hub
from tierserve.model.formats.files import gguf_refusal
from tierserve.model.ladder import DEFAULT_DTYPE, Ladder, Rung
from tierserve.model.lineup import DType
from tierserve.model.model import Vocabulary
from tierserve.model.source import (
    RANDOM,
    Checkpoint,
    open_checkpoint,
    open_vocabulary,
    open_with_origin,
    own_vocabulary,
    with_fitted_tokenizer,
)
from tierserve.model.spec import FIVE_TIER_NAMES
from tierserve.model.synthetic import stand_in_vocabulary

MAX_RUNGS = len(FIVE_TIER_NAMES)
DTYPES: dict[str, DType] = {name: name for name in get_args(DType)}


@dataclass(frozen=True)
class _RungArgument:
    text: str  # as the user wrote it, which is how a refusal names it
    source: str
    dtype: DType


def open_ladder(
    sources: Sequence[str], dtype: str = "auto", revision: str | None = None, tokenizer: str | None = None
) -> Ladder:
    """With no sources it is the bundled supernet. No tensor is read, and torch is not imported.

    `dtype` holds for the rungs that name none, and `revision` for every Hugging Face id among them.
    """
    wanted = _parse(sources, dtype)
    if len(wanted) == 1:
        model, origin = open_with_origin(wanted[0].source, revision, tokenizer)
        return Ladder((Rung(model, wanted[0].dtype, origin),))
    found = _find(wanted, revision)
    given = open_vocabulary(tokenizer) if tokenizer else None
    ladder = _assemble(wanted, found, given)
    if all(checkpoint.weights for checkpoint in found.values()):
        return ladder
    # Asks for the commit that was checked, in case its branch has moved since.
    found |= {name: open_checkpoint(name, revision=each.revision) for name, each in found.items() if not each.weights}
    return _assemble(wanted, found, given)


def outline_ladder(
    sources: Sequence[str], dtype: str = "auto", revision: str | None = None, tokenizer: str | None = None
) -> Ladder:
    """A ladder to describe, not to run: no weights are downloaded, and a single model needs no tokenizer."""
    wanted = _parse(sources, dtype)
    found = _find(wanted, revision)
    if len(wanted) == 1 and not tokenizer:
        return Ladder((_rung(wanted[0], found[wanted[0].source], stand_in_vocabulary(2)),))
    return _assemble(wanted, found, open_vocabulary(tokenizer) if tokenizer else None)


def _parse(sources: Sequence[str], dtype: str) -> list[_RungArgument]:
    if len(sources) > MAX_RUNGS:
        raise ModelError(
            f"A ladder has at most {MAX_RUNGS} rungs, but {len(sources)} were given ({', '.join(sources)}): "
            f"leave out {len(sources) - MAX_RUNGS}."
        )
    dtypes = DTYPES | {"auto": DEFAULT_DTYPE}
    if dtype not in dtypes:
        raise ModelError(f"Unknown dtype {dtype!r}: use one of {', '.join(dtypes)}.")
    wanted = []
    for text in sources or [""]:
        source, named = _split(text)
        if named is not None and named.lower() not in DTYPES:
            if "gguf" in source.lower():  # Ollama and llama.cpp name a quantization after the colon
                raise gguf_refusal(text)
            raise ModelError(f"Unknown DTYPE {named!r} in {text}: use one of {', '.join(DTYPES)}.")
        wanted.append(_RungArgument(text, source, dtypes[named.lower() if named else dtype]))
    return wanted


def _split(text: str) -> tuple[str, str | None]:
    """MODEL and DTYPE. The colon of `random:` and those in a folder's name belong to the model."""
    source, colon, dtype = text.rpartition(":")
    if not colon or source + colon == RANDOM or Path(text).expanduser().exists():
        return text, None
    is_model = source.startswith(RANDOM) or hub.is_hub_id(source) or Path(source).expanduser().is_dir()
    return (source, dtype) if is_model or dtype.lower() in DTYPES else (text, None)


def _find(wanted: Sequence[_RungArgument], revision: str | None) -> dict[str, Checkpoint]:
    """By source. A Hugging Face id that is not in the cache comes without its weights."""
    sources = list(dict.fromkeys(each.source for each in wanted))
    # If none is a Hugging Face id, all get the revision, so that `open_checkpoint` refuses it.
    revised = [source for source in sources if hub.is_hub_id(source)] or sources
    return {
        source: open_checkpoint(source, revision=revision if source in revised else None, download=False)
        for source in sources
    }


def _assemble(wanted: Sequence[_RungArgument], found: dict[str, Checkpoint], given: Vocabulary | None) -> Ladder:
    for each in wanted:
        if len(wanted) > 1 and (tiers := len(found[each.source].spec.tiers)) > 1:
            others = ", ".join(other.text for other in wanted if other is not each)
            raise ModelError(
                f"{each.text or found[each.source].name} is a supernet of {tiers} tiers, so it cannot be a rung beside "
                f"{others}: serve it alone, or make its lowest tier a model with `tierserve extract`."
            )
    for first, second in combinations(wanted, 2):
        if (found[first.source].origin, first.dtype) == (found[second.source].origin, second.dtype):
            raise ModelError(
                f"{first.text} and {second.text} are the same rung, one model in {first.dtype}: "
                "leave one out, or give it another DTYPE."
            )
    vocabularies = {
        source: given if given and (len(wanted) == 1 or not checkpoint.has_tokenizer) else own_vocabulary(checkpoint)
        for source, checkpoint in found.items()
    }
    rungs = [_rung(each, found[each.source], vocabularies[each.source]) for each in wanted]
    *lower, top = Ladder.of(rungs).rungs
    texts = {id(rung): each.text for rung, each in zip(rungs, wanted, strict=True)}
    served = given or top.model.vocabulary
    for rung in (*lower, top):
        _check_agreement(texts[id(rung)], rung.model.vocabulary, "--tokenizer" if given else texts[id(top)], served)
    checkpoint = next(each for each in found.values() if each.origin == top.origin)
    return Ladder((*lower, replace(top, model=with_fitted_tokenizer(checkpoint.model(served)))))


def _rung(wanted: _RungArgument, checkpoint: Checkpoint, vocabulary: Vocabulary) -> Rung:
    return Rung(checkpoint.model(vocabulary), wanted.dtype, checkpoint.origin)


def _check_agreement(name: str, vocabulary: Vocabulary, served_name: str, served: Vocabulary) -> None:
    """Every rung reads the ids that the served tokenizer writes, so an id must mean the same to both."""
    if vocabulary.tokenizer is served.tokenizer:
        return
    ours, theirs = ({id: token for token, id in each.tokenizer.get_vocab().items()} for each in (vocabulary, served))
    if disputed := [id for id in ours.keys() & theirs.keys() if ours[id] != theirs[id]]:
        first = min(disputed)
        raise ModelError(
            f"The tokenizers of {name} and {served_name} disagree on {len(disputed):,} of the ids that both define "
            f"(id {first} is {ours[first]!r} in one and {theirs[first]!r} in the other): "
            "make a ladder of models that share a tokenizer, or serve them apart."
        )
