import pytest
import torch

from tests.model.support import served_logits
from tierserve.model.config import parse_spec
from tierserve.model.presets import PRESETS
from tierserve.model.source import open_model
from tierserve.model.synthetic import NOISE_VALUES, random_model


@pytest.fixture(scope="module")
def model():
    return open_model("random:shell-119m-285m")


def test_weights_are_seeded_and_do_not_repeat(model):
    name = "blocks.0.attn.qkv.weight_0"
    assert torch.equal(model.weights[name], open_model("random:shell-119m-285m").weights[name])
    assert not torch.equal(model.weights[name], model.weights["blocks.1.attn.qkv.weight_0"])
    rows = model.weights["readouts.4.weight"][:5000]
    assert rows.numel() > 2 * NOISE_VALUES
    assert len(set(map(tuple, rows[:, :8].tolist()))) == len(rows)


@pytest.mark.parametrize("family", ["shell", "stairformer", "matformer", "fully-elastic"])
def test_logits_have_a_sane_scale_at_full_depth(family):
    narrow = {"vocab_size": 256, "base_width": 16, "head_dim": 16, "ffn_hidden": 8}
    for logits in served_logits(random_model(parse_spec(PRESETS[f"{family}-119m-285m"] | narrow))).values():
        assert 0.3 < logits.std() < 3


def test_every_id_of_the_stand_in_tokenizer_is_whole_text(model):
    assert model.vocabulary.size == model.spec.vocab_size
    ids = [[token] for token in range(model.vocabulary.size)]
    texts = model.vocabulary.tokenizer.decode_batch(ids, skip_special_tokens=False)
    assert all(text and text.isascii() for text in texts)
    assert {text for text in texts if not text.strip()} == {" ", "\n", "\t"}


def test_the_stand_in_tokenizer_encodes_any_text(model):
    tokenizer, text = model.vocabulary.tokenizer, "Once upon a time,\n\tthere were 3 little pigs who built houses."
    assert tokenizer.decode(tokenizer.encode(text).ids) == text
    assert len(tokenizer.encode(text).ids) < len(text) / 2
    assert tokenizer.decode(tokenizer.encode("café").ids) == "caf?"
