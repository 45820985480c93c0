"""Trains a byte-level BPE tokenizer."""

from collections.abc import Iterator, Sequence
from pathlib import Path

from tokenizers import Tokenizer, decoders, models, pre_tokenizers, trainers

from tierserve.model.model import Vocabulary
from tierserve_train.data.text import DataError, read_text

END_OF_TEXT = "<|endoftext|>"
SAMPLE_CHARACTERS = 2**26  # enough for 50,000 merges, and it bounds the trainer's table of words

# A pretrained model knows no roles: it reads the messages as the paragraphs of a document, and writes the next.
CHAT_TEMPLATE = "{{ eos_token }}{% for message in messages %}{{ message['content'] | trim }}{{ '\\n' }}{% endfor %}"


def train_vocabulary(paths: Sequence[Path], field: str, size: int) -> Vocabulary:
    alphabet = pre_tokenizers.ByteLevel.alphabet()
    if size <= len(alphabet):
        raise DataError(f"A new tokenizer needs a vocabulary of {len(alphabet) + 1} or more, not {size}.")
    tokenizer = Tokenizer(models.BPE())
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = decoders.ByteLevel()
    trainer = trainers.BpeTrainer(
        vocab_size=size, special_tokens=[END_OF_TEXT], initial_alphabet=alphabet, show_progress=False
    )
    tokenizer.train_from_iterator(_sample(paths, field), trainer)
    return Vocabulary(tokenizer, (0,), 0, CHAT_TEMPLATE, eos_token=END_OF_TEXT)


def _sample(paths: Sequence[Path], field: str) -> Iterator[str]:
    """An equal share from the start of every file."""
    for path in paths:
        left = SAMPLE_CHARACTERS // len(paths)
        for piece in read_text([path], field):
            yield from piece.text.split(END_OF_TEXT)
            if (left := left - len(piece.text)) <= 0:
                break
