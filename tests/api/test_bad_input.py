"""Bad input gets a 4xx that names its cause, and the next request is served."""

import json
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack

import pytest

from tests.api.calls import (
    CHAT,
    COMPLETIONS,
    HELLO,
    VOCAB_SIZE,
    choice,
    complete,
    error,
    paused,
    scripted_server,
    unread,
)
from tests.serving import wait_for
from tierserve.api.http.limits import MAX_BODY_BYTES
from tierserve.serving import limits

BUDGETS = ("latency_budget_ms", "ttft_budget_ms", "tpot_budget_ms")
FUNCTION = [{"type": "function", "function": {"name": "f"}}]

# The field at fault comes first in each body.
BAD_COMPLETIONS = [
    ({"tier": "huge"}, "low, medium, high, extra, max"),
    ({"tier": 3}, "string"),
    ({"tier": "max", "model": "shell:low"}, "disagree"),
    ({"tier": "auto", "model": "shell:low"}, "disagree"),
    ({"tier": "low", "min_tier": "high"}, "outside"),
    ({"min_tier": "max", "max_tier": "low"}, "above max_tier"),
    ({"max_tier": "auto"}, "use one of"),
    ({"on_budget_miss": "panic"}, "'best_effort', 'reject' or 'truncate'"),
    *(({name: value}, "than") for name in BUDGETS for value in (0, -1, 86_400_001, 1e300)),
    ({"latency_budget_ms": "100"}, "number"),
    ({"prompt": []}, "at least 1"),
    ({"prompt": [VOCAB_SIZE]}, "from 0 to 271"),
    ({"prompt": [[1], [-1]]}, "-1"),
    ({"prompt": [2**63]}, "outside the vocabulary"),
    ({"prompt": [1, "a"]}, "integer"),
    ({"prompt": [True]}, "integer"),
    ({"prompt": {"text": "a"}}, "string"),
    ({"prompt": "x" * 300}, "context of 256"),
    ({"prompt": "x" * 3_000_000}, "maximum context length is 256"),
    ({"prompt": ["a"] * (limits.MAX_CHOICES + 1)}, "at most 256"),
    ({"n": 3, "prompt": ["a"] * 100}, "limit of 256"),
    ({"n": 0}, "1"),
    ({"n": limits.MAX_N + 1}, "128"),
    ({"max_tokens": -1}, "0"),
    ({"max_tokens": 10**18}, "context of 256"),
    ({"max_tokens": "5"}, "integer"),
    ({"min_tokens": 6, "max_tokens": 5}, "above max_tokens"),
    ({"temperature": 2.1}, "2"),
    ({"top_p": 1.1}, "1"),
    ({"repetition_penalty": 0}, "greater"),
    ({"seed": 2**63}, "less"),
    ({"priority": 2**40}, "less"),
    ({"stream": "yes"}, "boolean"),
    ({"logprobs": 21}, "20"),
    ({"logit_bias": {"cat": 1}}, "token ids"),
    ({"logit_bias": {"272": 1}}, "outside the vocabulary"),
    ({"logit_bias": {"1": 101}}, "100"),
    ({"logit_bias": dict.fromkeys(map(str, range(2000)), "x")}, "limit is 1024"),
    ({"stop": ["a"] * (limits.MAX_STOPS + 1)}, "at most 64"),
    ({"stop": "a" * (limits.MAX_STOP_LENGTH + 1)}, "at most 1024"),
    ({"stop_token_ids": [-1]}, "outside the vocabulary"),
    ({"truncate_prompt_tokens": 0}, "from 1"),
    ({"suffix": "the end"}, "no fill-in-the-middle"),
    ({"best_of": 2}, "not supported"),
    ({"guided_regex": "a("}, "guided_regex"),
    ({"guided_choice": []}, "at least 1"),
    ({"structured_outputs": {"regex": "a", "choice": ["a"]}}, "exactly one"),
    ({"guided_regex": "a", "guided_choice": ["a"]}, "leave one out"),
    ({"tools": FUNCTION}, "/v1/chat/completions"),
]
BAD_CHATS = [
    ({"messages": None}, "required"),
    ({"messages": []}, "at least 1"),
    ({"messages": [{"role": "tool", "content": "4", "tool_call_id": "call_9"}]}, "'call_9' matches no earlier"),
    ({"messages": [{"role": "user"}]}, "content"),
    ({"messages": [{"role": "user", "content": [{"type": "image_url", "image_url": {}}]}]}, "'image_url'"),
    ({"messages": [{"role": "user", "content": "x" * 300}]}, "context of 256"),
    ({"tools": [{"type": "web_search"}]}, "'web_search'"),
    ({"tools": FUNCTION * 2}, "Two tools"),
    ({"tools": [{"function": {"name": "a b"}}]}, "tools.0.function.name"),
    ({"tools": [{"function": {"name": "f", "parameters": {"description": "x" * 200_000}}}]}, "limit is 131072"),
    ({"tools": [{"function": {"name": "f", "strict": True, "parameters": {"type": "string"}}}]}, "object"),
    ({"tool_choice": "required"}, "no tools"),
    ({"tool_choice": {"type": "function", "function": {"name": "g"}}, "tools": FUNCTION}, "'g'"),
    ({"functions": [{"name": "f"}]}, "use tools"),
    ({"reasoning_effort": "great"}, "'low'"),
    ({"continue_final_message": True, "add_generation_prompt": True}, "add_generation_prompt"),
    ({"top_logprobs": 2}, "logprobs to be true"),
]


@pytest.mark.parametrize(
    ("route", "body", "cause"),
    [
        pytest.param(route, body, cause, id=str(body)[:60])
        for route, cases in ((COMPLETIONS, BAD_COMPLETIONS), (CHAT, BAD_CHATS))
        for body, cause in cases
    ],
)
def test_a_bad_field_is_named(server, route, body, cause):
    fields = error(server.http.post(route, json={"messages": HELLO} | body), 400)
    assert fields["param"] == next(iter(body))
    assert cause in fields["message"]
    assert len(fields["message"]) < 300
    assert complete(server, tier="low", max_tokens=1)["tier"] == "low"


@pytest.mark.parametrize(
    "content",
    [
        b"",
        b"[]",
        b"null",
        b'{"prompt": "a"',
        b'{"temperature": NaN}',
        b'{"latency_budget_ms": Infinity}',
        b'{"latency_budget_ms": 1e999}',
        b'{"prompt": "\\ud800"}',
        b'{"prompt": "\xff"}',
        b'{"x": %b%b}' % (b"[" * 64, b"]" * 64),
        b"[" * 100_000,
    ],
    ids=lambda content: repr(content[:30]),
)
def test_a_body_that_is_no_json_object(server, content):
    for route in (COMPLETIONS, CHAT, "/tokenize", "/detokenize"):
        assert "body" in error(server.http.post(route, content=content), 400)["message"]


def test_a_body_as_people_save_it(server):
    text = json.dumps({"tier": "LOW", "max_tokens": 1}, indent=2).replace("\n", "\r\n") + "\r\n\r\n"
    assert server.http.post(COMPLETIONS, content=text.encode("utf-8-sig")).json()["tier"] == "low"


def test_null_unknown_and_harmless_options_are_accepted(server):
    harmless = {"stop": None, "seed": None, "user": "me", "best_of": 1, "suffix": "", "tools": [], "later": {"a": 1}}
    assert choice(server, **harmless, stream_options={"include_usage": None}, max_tokens=1)["index"] == 0


def test_a_body_over_the_limit_with_or_without_a_length(server):
    megabyte = b" " * 2**20
    for content in (megabyte * 9, iter([megabyte] * 9)):
        assert str(MAX_BODY_BYTES) in error(server.http.post(COMPLETIONS, content=content), 413)["message"]


def test_large_bodies_are_bounded_together_and_small_ones_go_on(scripted):
    large = {"prompt": "a", "max_tokens": 1, "padding": " " * (MAX_BODY_BYTES - 100)}
    with ExitStack() as held, paused(scripted.engine):

        def refused_after_one_more():
            held.enter_context(unread(scripted, **large))
            return scripted.http.post("/tokenize", json=large).status_code == 429

        wait_for(refused_after_one_more)
        assert complete(scripted, "/tokenize", prompt="a")["count"] == 1
    wait_for(lambda: scripted.http.post(COMPLETIONS, json=large).is_success)


def test_too_many_logprobs_in_one_response():
    body = {"n": 128, "max_tokens": 1000, "logprobs": 20}
    with scripted_server(model="random:shell-119m-285m") as server:
        assert error(server.http.post(COMPLETIONS, json=body), 400)["param"] == "logprobs"


def test_an_unknown_model_is_a_404_that_lists_the_known(server):
    for model in ("gpt-4", "shell:huge", "other:low"):
        assert "shell, shell:low" in error(server.http.post(COMPLETIONS, json={"model": model}), 404)["message"]


def test_unknown_routes_and_methods_have_the_same_shape(server):
    assert "/docs" in error(server.http.get("/v1/embeddings"), 404)["message"]
    error(response := server.http.get(COMPLETIONS), 405)
    assert response.headers["allow"] == "POST"


def test_health_answers_while_megabytes_are_tokenized_beside_a_full_batch(server):
    """Counts answers instead of timing them: a blocked event loop would give none until the work was done."""
    with ThreadPoolExecutor(3) as pool:
        batch = pool.submit(complete, server, prompt=["a", "b"], n=128, max_tokens=20)
        refused = pool.submit(server.http.post, COMPLETIONS, json={"prompt": "word " * 1_500_000})
        tokenized = pool.submit(server.http.post, "/tokenize", json={"prompt": "word " * 200_000})
        answers = 0
        while not tokenized.done():
            answers += server.http.get("/health").is_success
    assert answers > 10
    assert tokenized.result().json()["count"] == 1_000_000
    assert len(batch.result()["choices"]) == 256
    error(refused.result(), 400)
