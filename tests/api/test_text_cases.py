"""Stops, broken characters and log-probabilities: the text that other servers have got wrong."""

import math

import pytest
import torch

from tests.api.calls import CHAT, END_OF_TEXT, HELLO, TIERS, choice, complete, stream
from tests.serving import SHELL
from tierserve.model.module import Supernet
from tierserve.model.source import open_model


def both_ways(server, **body):
    """The whole choice and the streamed texts, which must agree."""
    whole = choice(server, **body)
    chunks = [chunk["choices"][0] for chunk in stream(server, **body)]
    texts = [chunk["text"] for chunk in chunks]
    assert "".join(texts) == whole["text"]
    assert [chunk["finish_reason"] for chunk in chunks] == [None] * (len(chunks) - 1) + [whole["finish_reason"]]
    return whole, texts


def test_a_stop_that_spans_three_tokens_is_never_sent(scripted):
    whole, texts = both_ways(scripted, prompt="aENbENDc", stop="END")
    assert texts == ["a", "", "", "ENb", "", "", ""]
    assert whole["finish_reason"] == "stop"


def test_the_start_of_a_stop_is_flushed_at_the_end(scripted):
    whole, texts = both_ways(scripted, prompt="abEN", stop=["END"], max_tokens=4)
    assert texts == ["a", "b", "", "EN"]
    assert whole["finish_reason"] == "length"


def test_a_stop_that_ends_inside_a_token(scripted):
    body = {"prompt": "a<|endoftext|>b", "ignore_eos": True, "skip_special_tokens": False, "stop": "oft"}
    whole, _ = both_ways(scripted, **body)
    assert (whole["text"], whole["finish_reason"]) == ("a<|end", "stop")


def test_stop_options(scripted):
    assert choice(scripted, prompt="ab.", stop=".", include_stop_str_in_output=True)["text"] == "ab."
    assert choice(scripted, prompt="ab.", stop=".", min_tokens=4)["text"] == "ab.ab"
    assert choice(scripted, prompt="ab.", stop=["", *"uvwxyz", "b"])["text"] == "a"
    assert choice(scripted, prompt="ab.", stop_token_ids=[ord(".")])["text"] == "ab"
    assert choice(scripted, prompt="a<|endoftext|>")["text"] == "a"
    assert choice(scripted, prompt="a<|endoftext|>", ignore_eos=True, max_tokens=4)["text"] == "aa"


def test_tokens_past_a_stop_count_nowhere(scripted):
    before = scripted.metric("generation_tokens_total")
    assert complete(scripted, prompt="ab.", stop=".", max_tokens=200)["usage"]["completion_tokens"] == 3
    assert scripted.metric("generation_tokens_total") == before + 3


@pytest.mark.parametrize(
    ("prompt", "max_tokens", "text"),
    [("é日😀", 9, "é日😀"), ("é日😀", 8, "é日\ufffd"), ([0xE6, 0x97, 0x61, 0xFF], 4, "\ufffda\ufffd")],
)
def test_characters_that_span_tokens(scripted, prompt, max_tokens, text):
    assert both_ways(scripted, prompt=prompt, max_tokens=max_tokens)[0]["text"] == text


def test_alternatives_that_decode_alike(server):
    body = {"seed": 1, "temperature": 2, "max_tokens": 100, "ignore_eos": True, "return_token_ids": True}
    chat = choice(server, CHAT, messages=HELLO, logprobs=True, top_logprobs=20, **body)
    completion = choice(server, prompt=chat["prompt_token_ids"], logprobs=20, **body)
    assert completion["token_ids"] == chat["token_ids"]
    clashes = 0
    for entry, top in zip(chat["logprobs"]["content"], completion["logprobs"]["top_logprobs"], strict=True):
        assert len({tuple(other["bytes"]) for other in entry["top_logprobs"] if other["bytes"]}) > 10
        assert len(entry["top_logprobs"]) == 20
        others = [*entry["top_logprobs"], entry]
        best = {name: max(other["logprob"] for other in others if other["token"] == name) for name in top}
        assert top == pytest.approx(best, abs=1e-3)
        clashes += len(top) < 20
    assert clashes


@pytest.mark.parametrize("tier", ["low", "max"])
def test_echo_with_no_tokens_scores_the_prompt_as_the_plain_module_does(server, tier):
    prompt = "Once upon"
    response = complete(server, prompt=prompt, echo=True, logprobs=1, max_tokens=0, tier=tier)
    assert response["usage"]["completion_tokens"] == 0
    assert response["choices"][0]["text"] == prompt

    model, ids = open_model(str(SHELL)), torch.tensor([list(prompt.encode())])
    module = Supernet(model.spec)
    module.load_state_dict(dict(model.weights))
    expected = module(ids, model.spec.tier(tier))[0, :-1].log_softmax(-1).gather(1, ids[0, 1:, None])[:, 0]
    first, *rest = response["choices"][0]["logprobs"]["token_logprobs"]
    assert first is None
    assert rest == pytest.approx(expected.tolist(), abs=1e-3)


@pytest.mark.parametrize("bias", [{}, {str(END_OF_TEXT): 100}])
def test_ten_ids_give_eleven_entries_cached_or_not(server, bias):
    body = {"prompt": list(b"0123456789"), "echo": True, "logprobs": 1, "max_tokens": 1, "temperature": 0}
    first = choice(server, **body, logit_bias=bias)
    complete(server, prompt=list(b"0123456789" * 4))
    again = choice(server, **body, logit_bias=bias)
    logprobs = first["logprobs"]
    assert [len(column) for column in logprobs.values()] == [11] * 4
    assert logprobs["token_logprobs"][0] is logprobs["top_logprobs"][0] is None
    assert again["logprobs"]["token_logprobs"][1:] == pytest.approx(logprobs["token_logprobs"][1:], abs=1e-4)
    assert logprobs["text_offset"] == list(range(11))
    assert first["text"].startswith("0123456789")
    if not bias:  # the harness takes a token for greedy only if these are exactly equal
        assert logprobs["token_logprobs"][-1] == max(logprobs["top_logprobs"][-1].values())


def test_a_long_prompt_is_scored_whole_though_it_is_cached(server):
    body = {"prompt": "scored twice " * 8, "echo": True, "logprobs": 0, "max_tokens": 0}
    first, again = (choice(server, **body)["logprobs"]["token_logprobs"] for _ in range(2))
    assert len(first) == len(body["prompt"])
    assert again[1:] == pytest.approx(first[1:], abs=1e-4)


def test_offsets_and_logprobs_agree_between_a_stream_and_a_whole_reply(server):
    body = {"prompt": "né 日a", "echo": True, "logprobs": 2, "seed": 5, "temperature": 2, "ignore_eos": True}
    whole = choice(server, **body)
    chunks = [chunk["choices"][0]["logprobs"] for chunk in stream(server, **body)]
    for column in ("tokens", "text_offset"):
        assert [entry for chunk in chunks for entry in chunk[column]] == whole["logprobs"][column]
    for token, offset in zip(whole["logprobs"]["tokens"], whole["logprobs"]["text_offset"], strict=True):
        assert len(token) > 1 or not token.isascii() or whole["text"][offset] == token


def test_logprobs_are_finite_and_the_models_own(server):
    body = {"prompt": "ab", "logprobs": 5, "max_tokens": 1}
    sharp = choice(server, **body, temperature=0.01, top_p=0.3, repetition_penalty=1.01)["logprobs"]["top_logprobs"][0]
    assert all(map(math.isfinite, sharp.values()))
    assert sharp == pytest.approx(choice(server, **body, temperature=0)["logprobs"]["top_logprobs"][0], abs=1e-4)


def test_tier_logprobs_are_what_each_tier_gives_that_text(server):
    body = {"prompt": "ab", "tier": "high", "max_tokens": 6, "ignore_eos": True, "seed": 2, "tier_logprobs": True}
    answer = choice(server, **body, return_token_ids=True)
    assert list(answer["tier_logprobs"]) == TIERS[:3]
    assert answer["logprobs"] is None
    ids = answer["prompt_token_ids"] + answer["token_ids"]
    for tier, values in answer["tier_logprobs"].items():
        scored = choice(server, prompt=ids, tier=tier, echo=True, logprobs=0, max_tokens=0)
        assert values == pytest.approx(scored["logprobs"]["token_logprobs"][2:], abs=1e-3)
    streamed = [chunk["choices"][0]["tier_logprobs"]["low"][0] for chunk in stream(server, **body)]
    assert streamed == pytest.approx(answer["tier_logprobs"]["low"], abs=1e-3)
