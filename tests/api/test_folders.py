"""What a published folder's conventions come to, through the engine."""

import logging

import pytest

from tests.folders import gemma, llama, qwen, write_json
from tests.ladders import write_llama
from tierserve import LLM
from tierserve.errors import InvalidRequest
from tierserve.model.tokenization.vocabulary import read_vocabulary

HELLO = [{"role": "user", "content": "the tea"}]


def load(folder, make, *, missing_rows=0, **options):
    """Also gives the folder's whole tokenizer."""
    tokenizer = read_vocabulary(make(folder)).tokenizer
    rows = tokenizer.get_vocab_size() - missing_rows
    make(write_llama(folder, layers=1, width=32, heads=2, kv_heads=1, head_dim=16, vocab_size=rows))
    return LLM(folder, device="cpu", dtype="float32", threads=1, kv_cache_mb=4, **options), tokenizer


def test_a_reply_loses_its_first_word_mark_and_a_completion_keeps_it(tmp_path):
    llm, tokenizer = load(tmp_path, llama)
    options = {"logit_bias": {tokenizer.token_to_id("▁the"): 100}, "max_tokens": 2}
    assert llm.chat(HELLO, **options).text == "".join(llm.stream(HELLO, **options)) == "the the"
    assert llm.generate("the tea", **options)[0].text == " the the"
    begun = [*HELLO, {"role": "assistant", "content": "and"}]
    assert llm.chat(begun, continue_final_message=True, **options).text == " the the"


def test_a_models_defaults_apply_unless_the_request_or_the_operator_says_otherwise(tmp_path, caplog):
    def texts(llm, **options):
        return {llm.chat(HELLO, max_tokens=8, ignore_eos=True, seed=seed, **options).text for seed in range(4)}

    write_json(tmp_path, generation_config={"top_k": 1, "num_beams": 2})
    with caplog.at_level(logging.INFO, "tierserve"):
        llm, _ = load(tmp_path, qwen)
    assert "top_k 1" in caplog.text
    assert "not applied: num_beams" in caplog.text
    assert texts(llm) == texts(llm, temperature=0)
    assert texts(llm, top_k=0) == texts(load(tmp_path, qwen, sampling_defaults="neutral")[0]) != texts(llm)


def test_an_id_past_the_table_never_reaches_the_engine(tmp_path):
    llm, tokenizer = load(tmp_path, gemma, missing_rows=1)
    image, text = tokenizer.token_to_id("<image_soft_token>"), "the <image_soft_token>"
    for each in llm.generate([text, [{"role": "user", "content": text}]], max_tokens=4, ignore_eos=True):
        assert len(each.token_ids) == 4
    with pytest.raises(InvalidRequest, match="outside the vocabulary"):
        llm.generate([[image]])
    assert llm.chat(HELLO, structured_outputs={"choice": [text]}, max_tokens=40).text == text


def test_a_suffix_is_a_prompt_in_the_models_own_order_that_ends_with_the_document(tmp_path):
    llm, tokenizer = load(tmp_path, qwen)
    written = llm.generate("<|fim_prefix|>the<|fim_suffix|>tea<|fim_middle|>", temperature=0, max_tokens=3)
    assert llm.generate("the", suffix="tea", temperature=0, max_tokens=3) == written
    ended = llm.generate("the", suffix="tea", logit_bias={tokenizer.token_to_id("<|endoftext|>"): 100})[0]
    assert (ended.text, ended.finish_reason) == ("", "stop")
