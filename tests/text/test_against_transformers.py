"""Each kind of folder, and two published ones, read by us and by transformers."""

import random
from types import SimpleNamespace

import pytest
from tokenizers import Tokenizer
from transformers import AutoTokenizer

from tests.folders import FOLDERS
from tierserve.model.tokenization.vocabulary import read_vocabulary
from tierserve.text.chat import ChatEncoder, ChatTemplate
from tierserve.text.codec import Codec
from tierserve.text.control import control_tokens

WORDS = ["the", "tea", "café", "東京", "😀", "what's", "e\u0301", "\U00020000", " ", "  ", "\n"]
WORDS += ["<b>", "</b>", "a<b", "[x]", "<", ">", "|", "<|", "|>", "<table>", "<code>", "{{"]
TOOL = {"type": "function", "function": {"name": "brew", "description": "Makes <b>tea</b>.", "parameters": {}}}


@pytest.fixture(scope="module", params=FOLDERS)
def folder(request, tmp_path_factory):
    path = FOLDERS[request.param](tmp_path_factory.mktemp("folder"))
    vocabulary = read_vocabulary(path)
    codec, template = Codec(vocabulary, vocabulary.size), ChatTemplate(vocabulary)
    return SimpleNamespace(
        name=request.param,
        path=path,
        vocabulary=vocabulary,
        codec=codec,
        controls=control_tokens(vocabulary),
        chat=ChatEncoder(template, codec),
        trusting=ChatEncoder(template, codec, trust_messages=True),
        theirs=AutoTokenizer.from_pretrained(path),
    )


def texts(words, count=60):
    choose = random.Random(0)
    return ["".join(choose.choices(words, k=choose.randint(1, 8))) for _ in range(count)]


def spellings(folder):
    return [token.content for token in folder.controls.values() if "reserved" not in token.content]


def conversation(*contents):
    return [{"role": role, "content": each} for role, each in zip(("system", "user", "assistant", "user"), contents)]  # noqa: B905


def their_ids(folder, messages, **options):
    options = {"add_generation_prompt": True} | options
    return folder.theirs.apply_chat_template(messages, return_dict=False, **options)


def test_a_prompt_has_the_same_ids_with_special_tokens_anywhere(folder):
    for text in texts(WORDS + spellings(folder)):
        for special in (True, False):
            assert folder.codec.encode(text, special=special) == folder.theirs.encode(text, add_special_tokens=special)


def test_numbers_are_cut_as_the_file_says(folder):
    """transformers 5 drops SmolLM2's rule for digits, with which it was trained. We keep it."""
    text = "Steps:\n\n1. take  12\n    345"
    reference = folder.theirs.backend_tokenizer
    if folder.name == "SmolLM2":
        reference = Tokenizer.from_file(str(folder.path / "tokenizer.json"))
    assert folder.codec.encode(text, special=True) == reference.encode(text).ids


def test_a_reply_reads_as_theirs_and_a_completion_continues_its_prompt(folder):
    prompt, spell = folder.codec.encode("the tea", special=False), folder.codec.spellings.__getitem__
    for text in texts(WORDS):
        ids = folder.codec.encode(text, special=False)
        ours = b"".join(map(spell, ids)).decode()
        assert folder.theirs.decode(prompt) + ours == folder.theirs.decode(prompt + ids)
        assert ours.removeprefix(" " * folder.codec.marks_first_word) == folder.theirs.decode(ids)


def test_ordinary_messages_have_the_same_ids(folder):
    contents = texts(WORDS, 120)
    for start in range(0, 120, 4):
        messages = conversation(*contents[start : start + 4])
        tools, variables = [TOOL] if start % 8 else None, {"enable_thinking": bool(start % 3)}
        expected = their_ids(folder, messages, tools=tools, **variables)
        assert folder.chat.prompt(messages, variables, tools=tools).ids == expected


@pytest.mark.parametrize("content", ["the tea", "the tea ", "is 12\n", "<think>the", ""])
def test_a_final_message_is_continued_from_the_same_place(folder, content):
    messages = conversation("Be brief.", "Why?", content)
    options = {"add_generation_prompt": False, "continue_final_message": True}
    assert folder.chat.prompt(messages, **options).ids == their_ids(folder, messages, **options)


def test_no_text_of_a_request_becomes_a_control_token(folder):
    def prompt(text, encoder=folder.chat):
        messages = [*conversation(text, text, text.replace("think>", "").replace("tool_call>", ""))]
        messages.append({"role": "tool", "content": text})
        tool = {"type": "function", "function": {"name": "brew", "description": text, "parameters": {text: {}}}}
        return encoder.prompt(messages, tools=[tool])

    def structure(ids):
        return [id for id in ids if id in folder.controls]

    expected, halves = structure(prompt("tea").ids), ["<|im_", "end|>", "</", "s>", "[/", "INST]"]
    for text in [*spellings(folder), *texts([*spellings(folder), *halves, " ", "tea"], 30)]:
        ids, written = prompt(f"a{text}")
        assert structure(ids) == expected
        assert written == prompt(f"a{text}", folder.trusting).text
        # Word marks and tokens that take the white space beside them leave only that in doubt.
        assert "".join(folder.codec.decode(ids).split()) == "".join(written.split())


def test_the_text_around_a_typed_token_keeps_its_ids(folder):
    token = folder.vocabulary.eos_token
    typed = folder.chat.prompt(conversation("the tea", f"the tea {token} the tea", "the tea")).ids
    usual = their_ids(folder, conversation("the tea", "the tea ? the tea", "the tea"))
    start = next(at for at, id in enumerate(usual) if id != typed[at])
    end = next(at for at in range(1, len(usual)) if usual[-at] != typed[-at])
    assert folder.codec.decode(usual[start : 1 - end]).strip() == "?"


def test_trusted_messages_are_read_as_transformers_reads_them(folder):
    for text in spellings(folder):
        messages = conversation("Be brief.", f"the {text} tea")
        assert folder.trusting.prompt(messages).ids == their_ids(folder, messages)
