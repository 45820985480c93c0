import pytest

from tests.folders import byte_level, llama, sentence_piece
from tierserve.errors import InvalidRequest
from tierserve.model.model import Vocabulary
from tierserve.model.tokenization.vocabulary import read_vocabulary
from tierserve.text.infill import infill


def test_the_middle_follows_its_prefix_and_suffix_and_ends_with_the_document():
    tokenizer = byte_level()
    text, stop_ids = infill(Vocabulary(tokenizer, (tokenizer.token_to_id("<|im_end|>"),), 0), "f({0}", "{x})")
    assert text == "<|fim_prefix|>f({0}<|fim_suffix|>{x})<|fim_middle|>"
    assert {"<|endoftext|>", "<|im_end|>", "<|fim_prefix|>"} <= set(map(tokenizer.id_to_token, stop_ids))


@pytest.mark.parametrize(
    ("markers", "expected"),
    [
        (["<fim_prefix>", "<fim_middle>", "<fim_suffix>"], "<fim_prefix>a<fim_suffix>b<fim_middle>"),
        (["[PREFIX]", "[MIDDLE]", "[SUFFIX]"], "[SUFFIX]b[PREFIX]a"),
    ],
)
def test_each_family_has_its_own_order(markers, expected):
    tokenizer = sentence_piece()
    tokenizer.add_special_tokens(markers)
    assert infill(Vocabulary(tokenizer, (2,), 1), "a", "b").text == expected


def test_a_model_without_the_tokens_refuses_a_suffix(tmp_path):
    with pytest.raises(InvalidRequest, match="no fill-in-the-middle tokens") as caught:
        infill(read_vocabulary(llama(tmp_path)), "a", "b")
    assert caught.value.param == "suffix"
