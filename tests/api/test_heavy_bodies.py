"""Bodies within the limit on bytes that would take seconds, or hundreds of megabytes, to parse or tokenize."""

import json
import random
from concurrent.futures import FIRST_COMPLETED, ThreadPoolExecutor, wait

import psutil
import pytest
from tokenizers import Tokenizer

from tests.api.calls import CHAT, COMPLETIONS, HELLO, MESSAGES, RESPONSES, complete, error, scripted_server
from tests.ladders import write_llama
from tests.serving import wait_for
from tests.text.runaways import slow_schema
from tierserve.api.http.limits import MAX_BODY_BYTES
from tierserve.errors import InvalidRequest
from tierserve.serving import json_size
from tierserve.serving.limits import MAX_JSON_ITEMS, MAX_JSON_NODES

pytestmark = pytest.mark.timeout(180)

CONTEXT = 8192
RULE = "-" * 100  # one token. Real tokenizers have such, so the length of a text says little of its tokens.
COUNT = f"{MESSAGES}/count_tokens"
EMOJI = "🦊" * 1_000_000
ROOM = MAX_BODY_BYTES - 1000


@pytest.fixture(scope="module")
def roomy(tmp_path_factory):
    folder = write_llama(tmp_path_factory.mktemp("roomy"), layers=1, width=32, heads=2, kv_heads=1, head_dim=16)
    config = json.loads((folder / "config.json").read_text())
    (folder / "config.json").write_text(json.dumps(config | {"max_position_embeddings": CONTEXT}))
    tokenizer = Tokenizer.from_file(str(folder / "tokenizer.json"))
    tokenizer.add_tokens([RULE])
    tokenizer.add_special_tokens(["<|turn|>"])
    tokenizer.save(str(folder / "tokenizer.json"))
    with scripted_server("--engine-timeout", 600, model=folder) as server:
        yield server


def send(server, route, body, *, megabytes=100):
    content = body if isinstance(body, bytes) else json.dumps(body, ensure_ascii=False).encode()
    with server.capped(megabytes=megabytes, cpu_seconds=1.5):
        return server.http.post(route, content=content)


def saying(route, text):
    if route in (COMPLETIONS, "/tokenize"):
        return {"prompt": text, "max_tokens": 1}
    if route == RESPONSES:
        return {"input": text, "max_output_tokens": 1}
    return {"messages": [{"role": "user", "content": text}], "max_tokens": 1}


@pytest.mark.parametrize("route", [COMPLETIONS, CHAT, RESPONSES, MESSAGES, COUNT, "/tokenize", "/detokenize"])
def test_millions_of_values_are_refused_unparsed(roomy, route):
    for value in (b"[[]],", b"{},", b'"ab",', b"0,", b"1.234567,"):
        body = b'{"x": [%b0]}' % (value * (ROOM // len(value)))
        assert "too many JSON values" in error(send(roomy, route, body), 400)["message"]


@pytest.mark.parametrize("calls", [1, 100])
def test_so_are_those_inside_the_arguments_of_calls(roomy, calls):
    function = {"name": "f", "arguments": f"[{'[[]],' * (ROOM // 6 // calls)}0]"}
    chat = {"messages": [{"role": "assistant", "tool_calls": [{"function": function}] * calls}, *HELLO]}
    responses = {"input": [{"type": "function_call", "call_id": "a", **function}] * calls}
    for route, body in [(CHAT, chat), ("/tokenize", chat), (RESPONSES, responses)]:
        assert "too many JSON values" in error(send(roomy, route, body), 400)["message"]


def test_so_are_those_inside_a_schema_that_comes_as_text(roomy):
    body = {"structured_outputs": {"json": f"[{'[[]],' * (ROOM // 6)}0]"}}
    assert "too many JSON values" in error(send(roomy, COMPLETIONS, body), 400)["message"]


def test_text_that_looks_like_json_and_a_million_ids_are_read(roomy):
    assert send(roomy, COMPLETIONS, {"max_tokens": 1, "user": '[["\\"]],' * 600_000}).is_success
    assert send(roomy, COMPLETIONS, {"prompt": [97] * 1_000_000, "truncate_prompt_tokens": 5}).is_success


@pytest.mark.parametrize("route", [COMPLETIONS, CHAT, RESPONSES, MESSAGES])
def test_a_million_emoji_are_refused_or_cut_before_they_are_all_tokenized(roomy, route):
    assert error(send(roomy, route, saying(route, EMOJI)), 400)["code"] == "context_length_exceeded"
    assert send(roomy, route, saying(route, EMOJI + "<|turn|>") | {"truncate_prompt_tokens": -1}).is_success


def test_so_are_those_outside_the_messages(roomy):
    tools = [{"function": {"name": f"f{index}", "description": EMOJI[:10_000]}} for index in range(100)]
    assert error(send(roomy, CHAT, {"messages": HELLO, "tools": tools}), 400)["code"] == "context_length_exceeded"


@pytest.mark.parametrize("role", ["system", "assistant"])
def test_thousands_of_items_become_one_message_quickly(roomy, role):
    response = send(roomy, RESPONSES, {"input": [{"role": role, "content": "a" * 2000}] * 4000})
    assert error(response, 400)["code"] == "context_length_exceeded"


def test_the_tokenizers_routes_count_bytes(roomy):
    for route, body in [
        ("/tokenize", {"prompt": EMOJI}),
        ("/tokenize", saying(CHAT, EMOJI)),
        (COUNT, saying(CHAT, EMOJI)),
    ]:
        assert "bytes; the limit is 1000000" in error(send(roomy, route, body), 400)["message"]


@pytest.mark.parametrize("route", [COMPLETIONS, CHAT])
def test_a_long_prompt_has_the_ids_that_it_would_have_if_read_whole(roomy, route):
    rng = random.Random(0)
    fits = "<|turn|>" + "<" * 7000 + RULE * 800  # its masked copy has far more tokens than the context
    mixed = "".join(rng.choices(["🦊", "<|turn|>", "word ", RULE, "森"], k=9000))
    for text, extra in [(fits, {}), (mixed, {"truncate_prompt_tokens": CONTEXT - 1})]:
        whole = complete(roomy, "/tokenize", **saying(route, text))["tokens"]
        [answer] = complete(roomy, route, **saying(route, text), **extra, return_token_ids=True)["choices"]
        assert answer["prompt_token_ids"] == whole[-(CONTEXT - 1) :]


def test_the_memory_of_large_bodies_is_given_back(roomy):
    process, body = psutil.Process(roomy.process.pid), saying(CHAT, EMOJI)
    before = process.memory_info().rss
    with ThreadPoolExecutor(8) as pool:
        assert {each.status_code for each in pool.map(lambda _: roomy.http.post(CHAT, json=body), range(8))} == {400}
    wait_for(lambda: process.memory_info().rss - before < 15e6, 10)


def test_json_is_measured_as_a_parser_would(monkeypatch):
    rng = random.Random(0)

    def text():
        return "".join(rng.choices('"\\[]{},:.e🦊', k=rng.randrange(6)))

    def made(depth):
        children = range(rng.randrange(4) if depth else 0)
        kinds = [text, lambda: 1.5, lambda: True, lambda: 7, lambda: None]
        kinds += [lambda: [made(depth - 1) for _ in children], lambda: {text(): made(depth - 1) for _ in children}] * 3
        return rng.choice(kinds)()

    def measured(value):
        """Its nodes and its nesting."""
        if not isinstance(value, list | dict):
            return int(type(value) not in (int, type(None))), 0
        inner = [measured(item) for item in ([*value, *value.values()] if isinstance(value, dict) else value)]
        return 1 + sum(nodes for nodes, _ in inner), 1 + max((depth for _, depth in inner), default=0)

    assert MAX_JSON_NODES < 1_000_000 < MAX_JSON_ITEMS
    for value in (made(5) for _ in range(300)):
        nodes, nesting = measured(value)
        written = json.dumps(value, ensure_ascii=rng.random() < 0.5).encode()
        assert json_size.nesting(written) == nesting
        monkeypatch.setattr(json_size, "MAX_JSON_NODES", nodes)
        json_size.check_size([written], "it")
        monkeypatch.setattr(json_size, "MAX_JSON_NODES", nodes - 1)
        with pytest.raises(InvalidRequest):
            json_size.check_size([written], "it")


def test_a_quick_schema_does_not_wait_for_slow_ones(roomy):
    """By order, and not by time: it ends while most of those that came before it are still waiting."""
    with ThreadPoolExecutor(6) as pool:
        bodies = [{"guided_json": slow_schema(name), "max_tokens": 1} for name in "abcdef"]
        slow = [pool.submit(roomy.http.post, COMPLETIONS, json=body) for body in bodies]
        wait(slow, return_when=FIRST_COMPLETED)
        complete(roomy, guided_json={"type": "boolean"}, max_tokens=1)
        assert sum(not each.done() for each in slow) >= 2
    assert {each.result().status_code for each in slow} == {400}
