import json
from dataclasses import replace

import pytest

from tests.backends.contract import GOLDEN
from tests.model.support import copy_golden
from tierserve.errors import ModelError
from tierserve.model.export import write_model
from tierserve.model.source import open_model
from tierserve.model.synthetic import stand_in_vocabulary


@pytest.fixture
def folder(tmp_path):
    return copy_golden("standalone", tmp_path)


def read(folder, **files):
    for name, content in files.items():
        (folder / f"{name}.json").write_text(json.dumps(content))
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
