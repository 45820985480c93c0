import openai
import pytest

from tests.api.calls import CHAT, COMPLETIONS, HELLO, TIERS, complete, error, stream

pytestmark = pytest.mark.filterwarnings("ignore:deprecated")  # the SDK says so of all plain completions


@pytest.fixture(scope="module")
def client(server):
    with openai.OpenAI(base_url=f"{server.url}/v1", api_key="unused", _strict_response_validation=True) as client:
        yield client


def test_models(client):
    assert [model.id for model in client.models.list()] == ["shell", *(f"shell:{tier}" for tier in TIERS)]
    assert client.models.retrieve("shell:low").id == "shell:low"
    with pytest.raises(openai.NotFoundError):
        client.models.retrieve("other/model")


def test_choices_are_ordered_by_prompt_and_each_prompt_counts_once(client):
    options = {"model": "shell:medium", "max_tokens": 8, "seed": 3, "echo": True, "extra_body": {"ignore_eos": True}}
    response = client.completions.create(prompt=["one", "three"], n=2, **options)
    assert [choice.index for choice in response.choices] == [0, 1, 2, 3]
    assert [choice.text[:3] for choice in response.choices] == ["one", "one", "thr", "thr"]
    assert len({choice.text for choice in response.choices}) == 4
    assert (response.usage.prompt_tokens, response.usage.completion_tokens, response.usage.total_tokens) == (8, 32, 40)
    assert (response.model, response.tier) == ("shell:medium", "medium")
    assert client.completions.create(prompt=list(b"three"), **options).choices[0].text == response.choices[2].text


def test_a_chat_stream_adds_up_to_the_whole_reply(client):
    options = {"model": "shell", "seed": 1, "n": 2, "max_completion_tokens": 12, "logprobs": True, "top_logprobs": 3}
    messages = [
        {"role": "developer", "content": "Be brief."},
        {"role": "user", "content": [{"type": "text", "text": "Hi"}]},
    ]
    whole = client.chat.completions.create(messages=messages, **options)
    with client.chat.completions.stream(messages=messages, stream_options={"include_usage": True}, **options) as events:
        streamed = events.until_done().current_completion_snapshot
    assert streamed.usage.completion_tokens == whole.usage.completion_tokens
    for ours, theirs in zip(streamed.choices, whole.choices, strict=True):
        assert (ours.message.role, ours.message.content) == ("assistant", theirs.message.content)
        assert ours.finish_reason == theirs.finish_reason
        raw = b"".join(bytes(entry.bytes) for entry in theirs.logprobs.content)
        assert raw.decode(errors="replace").removesuffix("<|endoftext|>") == theirs.message.content


def test_errors_raise_the_right_exceptions_and_a_hopeless_budget_is_not_retried(client, server):
    with pytest.raises(openai.BadRequestError) as caught:
        client.completions.create(model="shell", prompt="a", suffix="b", extra_headers={"x-request-id": "mine-1"})
    assert (caught.value.param, caught.value.request_id) == ("suffix", "mine-1")

    before = server.metric("budgets_total", outcome="rejected")
    with pytest.raises(openai.RateLimitError):
        hopeless = {"latency_budget_ms": 0.001, "on_budget_miss": "reject"}
        client.chat.completions.create(model="shell", messages=HELLO, extra_body=hopeless)
    assert server.metric("budgets_total", outcome="rejected") == before + 1


def test_an_error_in_mid_stream_raises(scripted):
    with openai.OpenAI(base_url=f"{scripted.url}/v1", api_key="unused") as client, pytest.raises(openai.APIError):
        list(client.completions.create(model="shell", prompt="abc", stream=True, extra_body={"cache_salt": "error"}))


def test_the_stream_that_load_generators_time(scripted):
    body = {"messages": HELLO, "max_tokens": 3}
    *chunks, last = stream(scripted, CHAT, **body, stream_options={"include_usage": True})
    deltas = [chunk["choices"][0]["delta"] for chunk in chunks]
    assert deltas == [{"role": "assistant", "content": "U"}, {"content": "s"}, {"content": "e"}]
    assert [chunk["usage"] for chunk in chunks] == [None] * 3
    assert (last["choices"], last["usage"]) == ([], complete(scripted, CHAT, **body)["usage"])

    chunks = stream(scripted, CHAT, **body, stream_options={"include_usage": True, "continuous_usage_stats": True})
    assert [chunk["usage"]["completion_tokens"] for chunk in chunks] == [1, 2, 3, 3]


@pytest.mark.parametrize("route", [COMPLETIONS, CHAT])
def test_plain_chunks_equal_those_that_are_built_in_full(scripted, route):
    """Asking for token ids takes a stream off its fast path."""
    awkward = '""\\\n\x00é😀'
    body = {"prompt": awkward, "messages": [{"role": "user", "content": awkward}], "n": 2, "max_tokens": 20}

    def chunks(**extra):
        found = stream(scripted, route, **body, **extra, stream_options={"include_usage": True})
        for chunk in found:
            del chunk["id"], chunk["created"]
            for choice in chunk["choices"]:
                for key in ("token_ids", "prompt_token_ids", "routing"):
                    choice.pop(key, None)
        return sorted(found, key=lambda chunk: [choice["index"] for choice in chunk["choices"]])

    assert chunks() == chunks(return_token_ids=True)


def test_the_tokenizer_routes(server):
    assert server.http.get("/tokenizer_info").json()["eos_token"] == "<|endoftext|>"
    tokens = complete(server, "/tokenize", prompt="é<|endoftext|>", add_special_tokens=False)["tokens"]
    assert tokens == [0xC3, 0xA9, 256]
    assert complete(server, "/detokenize", tokens=tokens) == {"prompt": "é<|endoftext|>"}
    assert bytes(complete(server, "/tokenize", messages=HELLO)["tokens"]) == b"User: Hello\n\nAssistant:"
    assert error(server.http.post("/detokenize", json={"tokens": [-1]}), 400)["param"] == "tokens"
    assert error(server.http.post("/tokenize", json={}), 400)["param"] == "prompt"
