"""Opens sources as one corpus: tokenizes what is not yet prepared, and mixes the parts."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

from tierserve.model.model import Vocabulary
from tierserve.model.spec import Spec
from tierserve_train.data.chat_corpus import ChatCorpus
from tierserve_train.data.corpus import Corpus
from tierserve_train.data.errors import DataError
from tierserve_train.data.mixture import Mixture, mixture
from tierserve_train.data.preparing import ReadOptions, prepare
from tierserve_train.data.shards import is_shard_source
from tierserve_train.data.sources import expand, local_matches
from tierserve_train.data.splits import Split
from tierserve_train.data.store import Prepared, is_corpus, open_corpus
from tierserve_train.data.tokenizer import same_ids, train_vocabulary

Part = Sequence[Path]  # one prepared folder, or sources that are tokenized together


@dataclass(frozen=True)
class CorpusLoader:
    spec: Spec
    reading: ReadOptions
    packing: bool

    def corpus(
        self, sources: Sequence[Path], weights: Sequence[float], cache: Path, given: Vocabulary | None, split: Split
    ) -> Corpus:
        parts = list(_group_sources(sources, weighted=bool(weights)))
        folders = [
            part[0] if is_corpus(part[0]) else cache if len(parts) == 1 else cache.with_name(f"{cache.name}-{number}")
            for number, part in enumerate(parts, 1)
        ]
        vocabulary = given or next((open_corpus(folder).vocabulary for folder in folders if is_corpus(folder)), None)
        if vocabulary is None and len(parts) > 1:
            texts = [path for path in expand(sources, split) if not is_shard_source(path)]
            vocabulary = train_vocabulary(texts, self.reading.reader(), self.spec.vocab_size)
        opened = [self._part(part, folder, vocabulary, split) for part, folder in zip(parts, folders, strict=True)]
        vocabulary = vocabulary or opened[0].vocabulary
        if chats := [part for part in opened if isinstance(part, ChatCorpus)]:
            check_one_template(chats)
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
        if vocabulary and not same_ids(vocabulary, corpus.vocabulary):
            fix = "prepare it again, with the model or the other prepared folder as its --tokenizer"
            raise DataError(f"{part[0]} was prepared with another tokenizer: {fix}.")
        if corpus.id_limit > max(spec.vocab_size, corpus.vocabulary.size):
            raise DataError(f"{part[0]} has ids up to {corpus.id_limit - 1}: model.vocab_size must be above that.")
        return replace(corpus, packing=self.packing) if isinstance(corpus, ChatCorpus) else corpus


def _group_sources(sources: Sequence[Path], *, weighted: bool) -> Iterator[Part]:
    """With weights, each source is a part. Without them, each prepared folder is a part, and all else forms one."""
    rest = []
    for source in sources:
        folders = prepared_folders(source)
        if weighted and len(folders) > 1:
            raise DataError(f"{source} matches {len(folders)} prepared folders: name each, and give each its weight.")
        if folders or weighted:
            yield from ([path] for path in folders or [source])
        else:
            rest.append(source)
    if rest:
        yield rest


def prepared_folders(source: Path) -> list[Path]:
    matches = local_matches(source)
    return matches if all(map(is_corpus, matches)) else []


def parts_of(corpus: Corpus) -> Sequence[Corpus]:
    return corpus.parts if isinstance(corpus, Mixture) else [corpus]


def chat_parts(corpus: Corpus) -> list[ChatCorpus]:
    return [part for part in parts_of(corpus) if isinstance(part, ChatCorpus)]


def check_one_template(chats: Sequence[ChatCorpus]) -> None:
    if len({(chat.vocabulary.chat_template, chat.vocabulary.tool_template) for chat in chats}) > 1:
        raise DataError(
            "The conversations were prepared with different chat templates: "
            "prepare them with one --tokenizer and one --chat-template."
        )
