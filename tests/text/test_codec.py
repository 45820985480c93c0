import pytest
from tokenizers import Tokenizer, decoders, models, normalizers, pre_tokenizers, trainers

from tierserve.engine import grammar
from tierserve.errors import InvalidRequest
from tierserve.model.model import Vocabulary
from tierserve.text.codec import Codec

TEXT = "the café in 東京 serves the tea \ufffd 😀"


def byte_level():
    tokenizer = Tokenizer(models.BPE())
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = decoders.ByteLevel()
    alphabet = pre_tokenizers.ByteLevel.alphabet()
    tokenizer.train_from_iterator([TEXT], trainers.BpeTrainer(vocab_size=275, initial_alphabet=alphabet))
    return tokenizer


def sentence_piece():
    """As Llama 2 has it: a space in front, and one token for each byte that the vocabulary lacks."""
    entries = [*(f"<0x{byte:02X}>" for byte in range(256)), *"▁aehté", "▁t"]
    tokenizer = Tokenizer(models.BPE({entry: id for id, entry in enumerate(entries)}, [("▁", "t")], byte_fallback=True))
    tokenizer.normalizer = normalizers.Sequence([normalizers.Prepend("▁"), normalizers.Replace(" ", "▁")])
    steps = [decoders.Replace("▁", " "), decoders.ByteFallback(), decoders.Fuse(), decoders.Strip(" ", 1, 0)]
    tokenizer.decoder = decoders.Sequence(steps)
    return tokenizer


def words():
    tokenizer = Tokenizer(models.WordLevel({word: id for id, word in enumerate({"?", *TEXT.split()})}, "?"))
    tokenizer.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
    return tokenizer


@pytest.mark.parametrize(("make", "lead"), [(byte_level, ""), (sentence_piece, " "), (words, " ")])
def test_spellings_join_to_the_text(make, lead):
    tokenizer = make()
    tokenizer.add_special_tokens(["<end>"])
    size = tokenizer.get_vocab_size()
    codec = Codec(Vocabulary(tokenizer, (size - 1,), size - 1), size + 3)
    ids = codec.encode(TEXT, special=False)
    assert b"".join(codec.spellings[id] for id in ids).decode() == lead + TEXT
    assert codec.decode(ids) == TEXT
    assert codec.name(size - 1).strip() == "<end>"
    assert codec.plain_spellings[size - 1 :] == [b""] * 4


@pytest.mark.parametrize(("make", "eos_ids"), [(words, (0,)), (byte_level, ())])
def test_a_vocabulary_unfit_for_grammars_still_starts(make, eos_ids):
    vocabulary = Vocabulary(make(), eos_ids, 0)
    grammar.prepare(vocabulary)
    with pytest.raises(InvalidRequest, match="this model's tokenizer"):
        grammar.Grammars(vocabulary, vocabulary.size)
