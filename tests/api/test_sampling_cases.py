"""Prompts and sampling settings at their edges."""

from concurrent.futures import ThreadPoolExecutor

import pytest

from tests.api.calls import CHAT, COMPLETIONS, CONTEXT, END_OF_TEXT, HELLO, TIERS, choice, complete, error


def ids(server, **body):
    return choice(server, **{"prompt": "ab", "ignore_eos": True, "return_token_ids": True} | body)["token_ids"]


@pytest.mark.parametrize("body", [{}, {"prompt": None}, {"prompt": ""}, {"prompt": [""]}, {"prompt": [[]]}])
def test_an_empty_prompt_starts_a_new_document(server, body):
    answer = choice(server, **body, return_token_ids=True, echo=True, max_tokens=0)
    assert (answer["prompt_token_ids"], answer["text"]) == ([END_OF_TEXT], "")


def test_ids_that_the_tokenizer_lacks_are_never_sampled(server):
    bias = {str(id): 100 for id in range(257, 272)}
    assert max(ids(server, temperature=2, max_tokens=200, logit_bias=bias)) <= END_OF_TEXT


@pytest.mark.parametrize(
    "setting", [{"temperature": 1e-40}, {"top_p": 1e-9}, {"top_p": 0}, {"top_k": 1}, {"min_p": 1}], ids=str
)
def test_settings_that_mean_greedy(server, setting):
    assert ids(server, **setting) == ids(server, temperature=0)


def test_a_seed_gives_one_text_alone_and_among_other_tiers(server):
    alone = ids(server, seed=-7, max_tokens=60, tier="high")
    with ThreadPoolExecutor(10) as pool:
        crowd = [pool.submit(ids, server, seed=-7, max_tokens=60, tier=tier) for tier in TIERS * 2]
    assert crowd[2].result() == crowd[7].result() == alone
    assert ids(server, seed=8, max_tokens=60, tier="high") != alone
    assert ids(server, max_tokens=60) != ids(server, max_tokens=60)


def test_penalties_and_biases_reach_the_sampler(server):
    greedy = {"temperature": 0, "max_tokens": 100}
    for penalty in ({"presence_penalty": 2}, {"frequency_penalty": 2}, {"repetition_penalty": 10}):
        assert len(set(ids(server, **greedy, **penalty))) > len(set(ids(server, **greedy)))
    assert set(ids(server, logit_bias={"65": 100})) == {65}
    assert len(ids(server, logit_bias={str(END_OF_TEXT): 100}, ignore_eos=False, min_tokens=5)) == 6


@pytest.mark.parametrize("streamed", [False, True])
def test_the_edge_of_the_context(server, streamed):
    def post(length, max_tokens):
        return server.http.post(
            COMPLETIONS, json={"prompt": [7] * length, "max_tokens": max_tokens, "stream": streamed}
        )

    assert post(CONTEXT - 1, 1).status_code == post(CONTEXT, 0).status_code == 200
    message = error(post(CONTEXT, 1), 400)["message"]
    assert "256 tokens and max_tokens of 1" in message and "context of 256" in message


def test_only_a_default_length_gives_way_to_the_context(server):
    assert len(ids(server)) == 16
    assert len(ids(server, prompt=[7] * (CONTEXT - 3))) == 3
    assert complete(server, CHAT, messages=HELLO, ignore_eos=True)["usage"]["total_tokens"] == CONTEXT


def test_a_prompt_is_cut_only_when_asked(server):
    def kept(**body):
        return bytes(choice(server, prompt="x" * 20_000 + "end", return_token_ids=True, **body)["prompt_token_ids"])

    assert kept(truncate_prompt_tokens=4) == b"xend"
    assert len(kept(truncate_prompt_tokens=-1, max_tokens=6)) == CONTEXT - 6


def test_a_request_that_could_never_fit_the_kv_pool(cramped):
    body = {"prompt": [7] * 200, "max_tokens": 1}
    assert "KV" in error(cramped.http.post(COMPLETIONS, json=body), 400)["message"]
    assert complete(cramped, **body, tier="low")["tier"] == "low"
    assert choice(cramped, CHAT, messages=HELLO, logit_bias={str(END_OF_TEXT): 100})["finish_reason"] == "stop"


def test_the_prefix_cache_serves_downward_within_a_salt(server):
    def cached(**body):
        return complete(server, prompt="a shared opening, " * 4, **body)["usage"]["prompt_tokens_details"][
            "cached_tokens"
        ]

    before = server.metric("cached_prompt_tokens_total", tier="low")
    assert cached(tier="high", cache_salt="ours") == 0
    assert cached(tier="low", cache_salt="ours") == 64
    assert cached(tier="max", cache_salt="ours") == 0
    assert cached(tier="low", cache_salt="theirs") == 0
    assert server.metric("cached_prompt_tokens_total", tier="low") == before + 64
