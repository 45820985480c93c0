import pytest

from tests.folders import qwen, write_json
from tests.ladders import TOKENIZER, write_llama
from tierserve.model.formats.export import write_model
from tierserve.model.rungs import open_ladder
from tierserve.model.source import open_model
from tierserve.model.tokenization.vocabulary import read_vocabulary

LLAMA = {"width": 32, "heads": 2, "kv_heads": 1, "head_dim": 16}
QWEN = {"temperature": 0.7, "top_k": 20, "top_p": 0.8, "repetition_penalty": 1.1}


@pytest.mark.parametrize(
    ("stated", "defaults", "unapplied"),
    [
        ({"top_k": 1}, {"top_k": 1}, ()),
        (QWEN | {"do_sample": True, "transformers_version": "4.37.0", "pad_token_id": 3}, QWEN, ()),
        ({"do_sample": False, "temperature": 0.6}, {"temperature": 0}, ()),
        ({"_from_model_config": True, "cache_implementation": "hybrid", "num_beams": 1, "top_p": None}, {}, ()),
        ({"num_beams": 4, "suppress_tokens": [1], "min_p": 0.1}, {"min_p": 0.1}, ("num_beams", "suppress_tokens")),
        ({"temperature": float("nan"), "top_k": 10**400, "top_p": "1"}, {}, ("temperature", "top_k", "top_p")),
        ({"top_k": True, "repetition_penalty": 0}, {}, ("top_k", "repetition_penalty")),
    ],
)
def test_each_setting_is_applied_or_named_or_harmless(tmp_path, stated, defaults, unapplied):
    write_json(qwen(tmp_path), generation_config=stated)
    vocabulary = read_vocabulary(tmp_path)
    assert (vocabulary.sampling_defaults, vocabulary.unapplied_settings) == (defaults, unapplied)


def test_an_older_folder_has_its_choices_in_config_json(tmp_path):
    write_json(qwen(tmp_path), config={"temperature": 0.6, "top_k": 50, "do_sample": False, "hidden_size": 8})
    vocabulary = read_vocabulary(tmp_path)
    assert (vocabulary.sampling_defaults, vocabulary.unapplied_settings) == ({"temperature": 0.6}, ())


@pytest.mark.parametrize("tokenizer", [None, str(TOKENIZER)])
def test_the_defaults_are_the_top_models_whoever_gives_the_tokenizer(tmp_path, tokenizer):
    small, large = (write_llama(tmp_path / str(layers), layers=layers, **LLAMA) for layers in (1, 2))
    write_json(small, generation_config={"top_k": 1})
    write_json(large, generation_config=QWEN)
    for sources in ([large], [large, small]):
        assert open_ladder(list(map(str, sources)), tokenizer=tokenizer).top.vocabulary.sampling_defaults == QWEN


def test_the_defaults_survive_being_written(tmp_path):
    write_json(write_llama(tmp_path / "first", layers=1, **LLAMA), generation_config=QWEN)
    write_model(open_model(str(tmp_path / "first")), tmp_path / "second")
    assert open_model(str(tmp_path / "second")).vocabulary.sampling_defaults == QWEN
