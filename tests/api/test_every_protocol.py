"""What holds in completions, chat, Responses and Messages alike."""

import json
import socket

import pytest

from tests.api.calls import CHAT, CITY, COMPLETIONS, HELLO, MESSAGES, RESPONSES, WEATHER, choice, complete, error
from tests.ladders import write_llama
from tests.serving import serving

BODIES = {
    COMPLETIONS: {"prompt": "Hello", "max_tokens": 24},
    CHAT: {"messages": HELLO, "max_tokens": 24},
    RESPONSES: {"input": "Hello", "max_output_tokens": 24},
    MESSAGES: {"messages": HELLO, "max_tokens": 24},
}
IGNORED = "x-tierserve-ignored-fields"
every_route = pytest.mark.parametrize("route", BODIES)


def post(server, route, headers=None, **fields):
    return server.http.post(route, json=BODIES[route] | fields, headers=headers)


def ask(server, route, headers=None, **fields):
    """The text, the tier and the routing."""
    response = complete(server, route, headers, **BODIES[route] | fields)
    if "choices" not in response:
        block = response["content"][0] if route == MESSAGES else response["output"][0]["content"][0]
        return block["text"], response["tier"], response["routing"]
    [only] = response["choices"]
    return only["message"]["content"] if route == CHAT else only["text"], response["tier"], only["routing"]


@every_route
def test_a_tier_by_field_by_name_and_by_header_is_counted(server, route):
    before = server.metric("requests_total", tier="medium", reason="explicit")
    assert ask(server, route, tier="medium")[1] == "medium"
    assert ask(server, route, {"x-tierserve-tier": "medium"})[1] == "medium"
    assert ask(server, route, {"x-tierserve-tier": "high"}, model="shell:medium")[1] == "medium"
    assert server.metric("requests_total", tier="medium", reason="explicit") == before + 3


@every_route
def test_a_budget_by_field_and_by_header(server, route):
    assert ask(server, route, latency_budget_ms=0.001)[2]["budget_met"] is False
    for header in ("x-tierserve-latency-budget-ms", "x-llm-d-slo-ttft-ms"):
        assert ask(server, route, {header: "60000"})[2]["budget_met"] is True
        assert error(post(server, route, {header: "soon"}), 400)["param"] == header
    rejecting = {"x-tierserve-latency-budget-ms": "0.001", "x-tierserve-on-budget-miss": "reject"}
    assert error(post(server, route, rejecting), 429)["needed_ms"] > 0


def test_one_conversation_gets_one_answer(server):
    assert len({ask(server, route, seed=3)[0] for route in (CHAT, RESPONSES, MESSAGES)}) == 1


@pytest.mark.parametrize(
    ("fields", "allowed"),
    [
        ({"guided_regex": "a[bc]"}, {"ab", "ac"}),
        ({"guided_choice": ["yes", "no"]}, {"yes", "no"}),
        ({"guided_grammar": 'start: "x" "y"'}, {"xy"}),
        ({"guided_json": '{"const": 7}'}, {"7"}),
        ({"grammar": 'root ::= "x" "y"'}, {"xy"}),
        ({"structured_outputs": {"regex": "a[bc]"}}, {"ab", "ac"}),
        ({"structured_outputs": {"choice": ["yes", "no"]}}, {"yes", "no"}),
        ({"structured_outputs": {"grammar": 'root ::= "x" "y"'}}, {"xy"}),
        ({"structured_outputs": {"json": {"const": 7}}}, {"7"}),
        ({"json_schema": {"const": 7}}, {"7"}),
        ({"response_format": {"type": "json_schema", "schema": {"const": 7}}}, {"7"}),
        ({"response_format": {"type": "json_object", "schema": {"const": 7}}}, {"7"}),
        ({"response_format": {"type": "json_schema", "json_schema": {"const": 7}}}, {"7"}),
    ],
)
def test_every_spelling_of_a_form_is_enforced(server, fields, allowed):
    assert {ask(server, route, **fields)[0] for route in BODIES} <= allowed


@every_route
def test_too_long_a_prompt_has_the_words_that_clients_look_for(server, route):
    text = "x" * 300
    fields = (
        {"prompt": text} if route == COMPLETIONS else {"messages": [{"role": "user", "content": text}], "input": text}
    )
    fault = error(post(server, route, **fields), 400)
    assert fault["code"] == "context_length_exceeded"
    assert "maximum context length is 256" in fault["message"]


@every_route
def test_unknown_fields_are_named_with_the_nearest(server, route):
    assert IGNORED not in post(server, route, metadata={"user_id": "me"}).headers
    response = post(server, route, latency_budget=5, n_predict=3, stream=True)
    limit = "max_output_tokens" if route == RESPONSES else "max_tokens"
    assert response.headers[IGNORED] == f"latency_budget; nearest=latency_budget_ms, n_predict; nearest={limit}"
    assert (
        server.log().count("unknown field latency_budget in requests. The nearest known field is latency_budget_ms")
        == 1
    )


def test_unknown_names_stay_text_and_are_bounded(server):
    nested = post(server, CHAT, messages=[HELLO[0] | {"contnet": "a"}] * 2, **{"a\r\nb: é": 1})
    assert nested.headers[IGNORED] == "a%0D%0Ab%3A%20%C3%A9, messages.contnet; nearest=content"
    many = post(server, CHAT, **{f"{index}{'é' * 500}": 1 for index in range(100)})
    assert many.headers[IGNORED].endswith(", ...")
    assert len(many.headers[IGNORED]) < 2000


@pytest.mark.parametrize("chunked", [False, True])
def test_an_offer_to_upgrade_is_declined_and_the_body_read(server, chunked):
    body = b'{"prompt": "abc"}'
    head = b"POST /tokenize HTTP/1.1\r\nhost: test\r\nupgrade: h2c\r\nhttp2-settings: AAMAAABk\r\nconnection: upgrade"
    rest = b"\r\ncontent-length: %d\r\n\r\n%b" % (len(body), body)
    if chunked:
        rest = b"\r\ntransfer-encoding: chunked\r\n\r\n%x\r\n%b\r\n0\r\n\r\n" % (len(body), body)
    with socket.create_connection(("127.0.0.1", server.http.base_url.port), timeout=60) as connection:
        connection.sendall(head + rest + head + b", close" + rest)
        replies = connection.makefile("rb").read()
    assert replies.count(b"HTTP/1.1 200") == replies.count(b'"count":3') == 2


def test_a_page_on_another_origin_is_not_let_in_by_default(server):
    assert "access-control-allow-origin" not in post(server, CHAT, {"origin": "https://app.example"}).headers


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    """A model that thinks, has fill-in-the-middle tokens, and is greedy by its own defaults."""
    path = write_llama(tmp_path_factory.mktemp("tuned"), layers=1, width=32, heads=2, kv_heads=1, head_dim=16)
    config, tokenizer = (json.loads((path / name).read_text()) for name in ("config.json", "tokenizer.json"))
    for id, name in enumerate(["<fim_prefix>", "<fim_suffix>", "<fim_middle>"], 257):
        tokenizer["added_tokens"].append(tokenizer["added_tokens"][0] | {"id": id, "content": name})
    (path / "tokenizer.json").write_text(json.dumps(tokenizer))
    (path / "config.json").write_text(json.dumps(config | {"max_position_embeddings": 2048}))
    (path / "generation_config.json").write_text('{"top_k": 1, "eos_token_id": 256}')
    template = "{% for m in messages %}{{ m.content }}{% endfor %}{% if enable_thinking %}<think>{% endif %}"
    (path / "chat_template.jinja").write_text(template)
    return path


@pytest.fixture(scope="module")
def tuned(folder):
    flags = ["--kv-cache-mb", 16, "--api-key", "secret", "--cors-origins", '["HTTPS://App.example:443/"]']
    with serving(folder, "--device", "cpu", *flags) as server:
        server.http.headers["x-api-key"] = "secret"
        yield server


@every_route
def test_the_models_defaults_hold_unless_the_request_sets_the_field(tuned, route):
    greedy = ask(tuned, route, temperature=0)[0]
    assert ask(tuned, route, seed=1)[0] == ask(tuned, route, seed=1, top_k=None)[0] == greedy
    assert ask(tuned, route, seed=1, top_k=0)[0] != greedy
    assert "generation_config.json: top_k 1" in tuned.log()


def test_two_flags_restore_neutral_defaults_and_special_tokens_in_messages(tuned, folder):
    forged = {"messages": [{"role": "user", "content": "<fim_prefix>"}]}
    assert complete(tuned, "/tokenize", **forged)["tokens"] == list(b"<fim_prefix>")
    flags = ["--sampling-defaults", "neutral", "--special-tokens-in-messages", "tokens", "--no-calibrate"]
    with serving(folder, "--device", "cpu", "--kv-cache-mb", 16, *flags) as plain:
        assert complete(plain, "/tokenize", **forged)["tokens"] == [257]
        assert ask(plain, CHAT, seed=1)[0] == ask(tuned, CHAT, seed=1, top_k=0)[0]


def test_a_suffix_makes_a_fill_in_the_middle_prompt(tuned):
    assert choice(tuned, prompt="a", suffix="z", return_token_ids=True)["prompt_token_ids"] == [257, 97, 258, 122, 259]


def test_a_forced_call_fits_its_schema_in_each_protocol(tuned):
    tools, chosen = [{"function": WEATHER}], {"type": "function", "function": {"name": "weather"}}
    chat = choice(tuned, CHAT, messages=HELLO, tools=tools, tool_choice=chosen, reasoning_effort="none")
    one = {"tool_choice": "required", "parallel_tool_calls": False, "reasoning": {"effort": "none"}}
    response = complete(tuned, RESPONSES, input="Hi", tools=[WEATHER], **one)
    tools, chosen = [{"name": "weather", "input_schema": CITY}], {"type": "tool", "name": "weather"}
    message = complete(tuned, MESSAGES, messages=HELLO, max_tokens=200, tools=tools, tool_choice=chosen)
    texts = [chat["message"]["tool_calls"][0]["function"]["arguments"], response["output"][0]["arguments"]]
    for arguments in [*map(json.loads, texts), message["content"][0]["input"]]:
        assert arguments in ({"city": "Oslo"}, {"city": "Lima"})


@pytest.mark.parametrize("route", [CHAT, RESPONSES, MESSAGES])
def test_routing_says_that_a_deadline_closed_the_thinking(tuned, route):
    fields = {"chat_template_kwargs": {"enable_thinking": True}, "guided_choice": ["yes"], "latency_budget_ms": 1}
    response = complete(tuned, route, **BODIES[route] | fields | {"max_tokens": 1000, "max_output_tokens": 1000})
    assert response.get("choices", [response])[0]["routing"]["thinking_cut"] == "deadline"
    assert '"yes"' in json.dumps(response)


@every_route
def test_a_key_in_either_header(tuned, route):
    assert post(tuned, route, {"x-api-key": "other", "authorization": "Bearer secret"}).is_success
    assert error(post(tuned, route, {"x-api-key": "other"}), 401)["type"] == "authentication_error"


def test_a_listed_origin_may_call_and_read_errors(tuned):
    asking = {"access-control-request-method": "POST", "access-control-request-headers": "x-api-key", "x-api-key": ""}
    allowed = tuned.http.options(MESSAGES, headers=asking | {"origin": "https://app.example"})
    assert (allowed.status_code, allowed.headers["access-control-allow-headers"]) == (200, "x-api-key")
    assert "access-control-allow-origin" not in post(tuned, CHAT, {"origin": "https://other.example"}).headers
    refused = post(tuned, CHAT, {"origin": "https://app.example", "x-api-key": ""})
    assert (refused.status_code, refused.headers["access-control-allow-origin"]) == (401, "https://app.example")
    assert IGNORED in refused.headers["access-control-expose-headers"]


@every_route
def test_a_mistyped_header_is_named_like_a_mistyped_field(server, route):
    response = post(server, route, {"X-Tierserve-Latency-Budget": "5"})
    assert response.headers[IGNORED] == "x-tierserve-latency-budget; nearest=x-tierserve-latency-budget-ms"


def test_a_schema_sent_as_text_is_read_like_the_body_around_it(server):
    form = {"type": "json_schema", "name": "f", "schema": f'{{"type": "object", "default": {2**70}}}'}
    assert post(server, "/v1/responses", text={"format": form}).status_code == 200
