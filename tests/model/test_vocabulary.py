from dataclasses import replace

import pytest

from tests.backends.contract import GOLDEN
from tests.folders import gemma, qwen_without_tokenizer_json, write_json
from tests.ladders import write_llama
from tests.model.support import copy_golden
from tierserve.errors import ModelError
from tierserve.model.formats.export import write_model
from tierserve.model.rungs import open_ladder
from tierserve.model.source import open_model
from tierserve.model.synthetic import stand_in_vocabulary
from tierserve.model.tokenization.vocabulary import read_vocabulary


@pytest.fixture
def folder(tmp_path):
    return copy_golden("standalone", tmp_path)


def read(folder, **files):
    write_json(folder, **files)
    return open_model(str(folder)).vocabulary


def test_a_bare_tokenizer_ends_and_starts_documents_with_its_usual_token(folder):
    vocabulary = read(folder)
    assert (vocabulary.eos_ids, vocabulary.start_id, vocabulary.chat_template) == ((256,), 256, None)


def test_special_tokens_come_from_both_settings_files(folder):
    settings = {"bos_token": {"content": "A", "lstrip": False}, "eos_token": "B"}
    vocabulary = read(folder, tokenizer_config=settings, generation_config={"eos_token_id": [10, 66, -1, 9999]})
    assert (vocabulary.eos_ids, vocabulary.start_id, vocabulary.bos_token) == ((10, 66), 65, "A")


def test_a_template_is_found_in_each_place_that_transformers_puts_it(folder):
    assert read(folder, tokenizer_config={"chat_template": "inline"}).chat_template == "inline"
    named = [{"name": "tool_use", "template": "tools"}, {"name": "default", "template": "plain"}]
    assert read(folder, tokenizer_config={"chat_template": named}).chat_template == "plain"
    (folder / "chat_template.jinja").write_bytes(b"\xef\xbb\xbfone\r\ntwo")
    assert read(folder).chat_template == "one\ntwo"


@pytest.mark.parametrize("template", ["{{ messages[0].content }} é\n", None])
def test_a_vocabulary_survives_being_written(folder, template):
    model = open_model(str(folder))
    (folder / "chat_template.jinja").write_text("left by an earlier model")
    written = replace(model.vocabulary, eos_ids=(10, 256), start_id=65, bos_token="A", chat_template=template)
    write_model(replace(model, vocabulary=written), folder)
    assert replace(read(folder), tokenizer=None) == replace(written, tokenizer=None)


def test_saved_truncation_and_padding_are_turned_off(folder):
    tokenizer = read(folder).tokenizer
    tokenizer.enable_truncation(4)
    tokenizer.enable_padding(length=20)
    tokenizer.save(str(folder / "tokenizer.json"))
    assert read(folder).tokenizer.encode("ten bytes.").ids == list(b"ten bytes.")


def test_another_tokenizer_may_be_given_if_it_fits(tmp_path):
    stand_in_vocabulary(200).tokenizer.save(str(tmp_path / "tokenizer.json"))
    stand_in_vocabulary(300).tokenizer.save(str(tmp_path / "large.json"))
    for source in (tmp_path, tmp_path / "tokenizer.json"):
        assert open_model(str(GOLDEN / "shell"), tokenizer=str(source)).vocabulary.size == 200
    with pytest.raises(ModelError, match="300 ids and shell only 272"):
        open_model(str(GOLDEN / "shell"), tokenizer=str(tmp_path / "large.json"))
    with pytest.raises(ModelError, match=r"absent\.json"):
        open_model(str(GOLDEN / "shell"), tokenizer=str(tmp_path / "absent.json"))


def short_of_one_row(folder):
    rows = read_vocabulary(gemma(folder)).size - 1
    write_llama(folder, layers=1, width=32, heads=2, kv_heads=1, head_dim=16, vocab_size=rows)
    return str(gemma(folder)), rows


def test_an_added_token_with_no_row_is_plain_text(tmp_path):
    folder, rows = short_of_one_row(tmp_path)
    whole, usual = read_vocabulary(tmp_path).tokenizer, "<start_of_turn>the <table>\n\n\n tea<end_of_turn>"
    ladders = [open_ladder([folder]), open_ladder([folder, folder + ":int8"], tokenizer=folder)]
    for model in (open_model(folder), *(ladder.top for ladder in ladders)):
        tokenizer = model.vocabulary.tokenizer
        ids = tokenizer.encode("a<image_soft_token>").ids
        assert max(ids) < model.vocabulary.size == rows
        assert tokenizer.decode(ids) == "a<image_soft_token>"
        assert tokenizer.encode(usual).ids == whole.encode(usual).ids


@pytest.mark.parametrize("use", ["template", "end"])
def test_a_token_that_the_model_needs_must_have_a_row(tmp_path, use):
    folder, rows = short_of_one_row(tmp_path)
    if use == "template":
        (tmp_path / "chat_template.jinja").write_text("<image_soft_token>")
    else:
        write_json(tmp_path, generation_config={"eos_token_id": rows})
    with pytest.raises(ModelError, match="lacks '<image_soft_token>'"):
        open_model(folder)


def test_one_file_read_twice_gives_two_tokenizers(folder):
    read(folder).tokenizer.add_tokens(["<new>"])
    assert read(folder).size == 257


@pytest.mark.parametrize("added", [[1], {"x": {"content": "<a>"}}, {"257": {"content": "<a>", "special": "yes"}}])
def test_malformed_added_tokens_are_named(folder, added):
    with pytest.raises(ModelError, match=r"added tokens .* are malformed"):
        read(folder, tokenizer_config={"added_tokens_decoder": added})


def test_a_multimodal_folder_gives_its_template_and_end_tokens(folder):
    vocabulary = read(folder, chat_template={"chat_template": "of images"}, config={"text_config": {"eos_token_id": 9}})
    assert (vocabulary.chat_template, vocabulary.eos_ids) == ("of images", (9, 256))


def test_merges_are_read_however_an_editor_saved_them_but_not_if_they_are_lost(tmp_path):
    merges, clean = tmp_path / "merges.txt", read_vocabulary(qwen_without_tokenizer_json(tmp_path)).tokenizer
    merges.write_bytes(b"\xef\xbb\xbf" + merges.read_bytes().replace(b"\n", b" \r\n") + b" \r\n")
    assert read_vocabulary(tmp_path).tokenizer.to_str() == clean.to_str()
    for content in ("", "a b\nc"):
        merges.write_text(content)
        with pytest.raises(ModelError, match="lines of two tokens"):
            read_vocabulary(tmp_path)
