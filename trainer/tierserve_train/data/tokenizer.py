"""Trains a byte-level BPE tokenizer, and answers the trainer's questions about any tokenizer."""

from collections.abc import Iterator, Sequence
from pathlib import Path

from tokenizers import Tokenizer, decoders, models, pre_tokenizers, trainers

from tierserve.model.model import Vocabulary
from tierserve_train.data.errors import DataError
from tierserve_train.data.reader import DocumentReader

END_OF_TEXT = "<|endoftext|>"
SAMPLE_CHARACTERS = 2**26  # enough for 50,000 merges, and it bounds the trainer's table of words

# A pretrained model knows no roles: it reads the messages as the paragraphs of a document, and writes the next.
PARAGRAPHS_TEMPLATE = (
    "{{ eos_token }}{% for message in messages %}{{ message['content'] | trim }}{{ '\\n' }}{% endfor %}"
)


def train_vocabulary(paths: Sequence[Path], reader: DocumentReader, size: int) -> Vocabulary:
    alphabet = pre_tokenizers.ByteLevel.alphabet()
    if size <= len(alphabet):
        raise DataError(f"A new tokenizer needs a vocabulary of {len(alphabet) + 1} or more, not {size}.")
    tokenizer = Tokenizer(models.BPE())
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = decoders.ByteLevel()
    trainer = trainers.BpeTrainer(
        vocab_size=size, special_tokens=[END_OF_TEXT], initial_alphabet=alphabet, show_progress=False
    )
    tokenizer.train_from_iterator(_sample(paths, reader), trainer)
    return Vocabulary(tokenizer, (0,), 0, PARAGRAPHS_TEMPLATE, eos_token=END_OF_TEXT)


def end_of_text(vocabulary: Vocabulary) -> int:
    if not vocabulary.eos_ids:
        raise DataError("The tokenizer has no end-of-text token: name one as eos_token in its tokenizer_config.json.")
    return vocabulary.eos_ids[0]


def same_ids(one: Vocabulary, other: Vocabulary) -> bool:
    return bool(one.tokenizer.get_vocab() == other.tokenizer.get_vocab())


def role_template(vocabulary: Vocabulary) -> str | None:
    """The chat template, unless it is only a base model's layout of paragraphs."""
    return None if vocabulary.chat_template == PARAGRAPHS_TEMPLATE else vocabulary.chat_template or None


def _sample(paths: Sequence[Path], reader: DocumentReader) -> Iterator[str]:
    """An equal share from the start of every file."""
    for path in paths:
        left = SAMPLE_CHARACTERS // len(paths)
        for _, document in reader.read(path):
            yield from document.text.split(END_OF_TEXT)
            if (left := left - len(document.text)) <= 0:
                break
