"""Tools and reasoning in chat completions, through OpenAI's SDK."""

import json

import openai
import pytest

from tests.api.calls import CHAT, HELLO, WEATHER, choice, complete, error, stream
from tests.puppet import DOWN, call

TOOLS = [{"type": "function", "function": WEATHER}]
STRICT_TOOLS = [{"type": "function", "function": WEATHER | {"strict": True}}]
TWO_CALLS = call("weather", city="Oslo") + "\n" + call("weather", city="Lima")


def client_of(server):
    return openai.OpenAI(base_url=f"{server.url}/v1", api_key="unused", _strict_response_validation=True)


@pytest.fixture(scope="module")
def chat(puppet):
    with client_of(puppet) as client:
        yield client.chat.completions


@pytest.fixture(params=["whole", "streamed"])
def ask(request, chat):
    def streamed(**body):
        with chat.stream(model="large", stream_options={"include_usage": True}, **body) as events:
            return events.get_final_completion()

    return streamed if request.param == "streamed" else lambda **body: chat.create(model="large", **body)


def test_an_agent_loop_with_reasoning_and_parallel_calls(puppet, ask):
    puppet.will_say(f"<think>Two cities, é.</think>\n\nLooking.{TWO_CALLS}", "Cold and warm.")
    first = ask(messages=HELLO, tools=STRICT_TOOLS)
    message = first.choices[0].message
    assert (message.reasoning_content, message.reasoning, message.content) == ("Two cities, é.",) * 2 + ("Looking.",)
    assert [json.loads(each.function.arguments)["city"] for each in message.tool_calls] == ["Oslo", "Lima"]
    assert len({each.id for each in message.tool_calls}) == 2
    assert first.choices[0].finish_reason == "tool_calls"
    assert first.usage.completion_tokens_details.reasoning_tokens == len("<think>Two cities, é.</think>".encode())

    results = [
        {"role": "tool", "tool_call_id": each.id, "content": f"{n} C"} for n, each in enumerate(message.tool_calls)
    ]
    last = ask(messages=[*HELLO, message, *results], tools=STRICT_TOOLS).choices[0]
    assert (last.message.content, last.message.tool_calls, last.finish_reason) == ("Cold and warm.", None, "stop")
    prompt = puppet.prompts()[1]
    assert 'weather"' in prompt.splitlines()[0]
    assert '{"city": "Lima"}' in prompt
    assert "[tool] 0 C\n[tool] 1 C" in prompt


def test_content_is_null_beside_calls_alone(puppet):
    puppet.will_say(TWO_CALLS)
    assert choice(puppet, CHAT, messages=HELLO, tools=TOOLS)["message"]["content"] is None


@pytest.mark.parametrize(
    ("text", "body"),
    [
        ('<tool_call>\n{"name": "weather", "arguments": {oops}}\n</tool_call>', {"tools": TOOLS}),
        (call("unknown"), {"tools": TOOLS}),
        (TWO_CALLS, {"tools": TOOLS, "tool_choice": "none"}),
        (TWO_CALLS, {}),
    ],
)
def test_what_is_no_call_comes_back_as_text(puppet, text, body):
    puppet.will_say(text)
    answer = choice(puppet, CHAT, messages=HELLO, **body)
    assert (answer["message"], answer["finish_reason"]) == ({"role": "assistant", "content": text}, "stop")


@pytest.mark.parametrize("max_tokens", range(1, 110, 9))
def test_a_stream_joins_to_the_whole_wherever_it_is_cut(puppet, max_tokens):
    puppet.will_say(f"<think>é</think>a{call('weather', city='Oslo')}")
    body = {"messages": HELLO, "tools": TOOLS, "max_tokens": max_tokens}
    whole = choice(puppet, CHAT, **body)["message"]
    deltas = [chunk["choices"][0]["delta"] for chunk in stream(puppet, CHAT, **body)]
    for key in ("content", "reasoning_content"):
        assert "".join(delta.get(key) or "" for delta in deltas) == (whole.get(key) or "")
    streamed = [each["function"] for delta in deltas for each in delta.get("tool_calls", ())]
    assert streamed == [each["function"] for each in whole.get("tool_calls", ())]


def test_each_stretch_of_reasoning_and_text_has_its_tier(puppet):
    puppet.will_say(f"<think>a{DOWN}b</think>c")
    stretches = [
        (chunk["tier"], key, text)
        for chunk in stream(puppet, CHAT, messages=HELLO)
        for key, text in chunk["choices"][0]["delta"].items()
        if text and key in ("content", "reasoning_content")
    ]
    assert stretches == [("max", "reasoning_content", "a"), ("low", "reasoning_content", "b"), ("low", "content", "c")]


def test_what_the_template_is_told(puppet):
    puppet.will_say("ok")
    other = {"type": "function", "function": {"name": "other"}}
    subset = {"type": "allowed_tools", "allowed_tools": {"mode": "auto", "tools": [other]}}
    for body in [
        {"reasoning_effort": "none"},
        {"chat_template_kwargs": {"enable_thinking": False}},
        {"messages": [*HELLO, {"role": "assistant", "content": "Well"}], "continue_final_message": True},
        {"messages": [*HELLO, {"role": "assistant", "content": None}, *HELLO]},
        {"tools": [*TOOLS, other], "tool_choice": subset},
    ]:
        complete(puppet, CHAT, **{"messages": HELLO} | body)
    no_effort, switched_off, continued, null, allowed = puppet.prompts()
    assert no_effort == switched_off == "[user] Hello\n[assistant] <think></think>"
    assert continued == "[user] Hello\n[assistant] Well"
    assert null == "[user] Hello\n[assistant] \n[user] Hello\n[assistant]"
    assert ("other" in allowed, "weather" in allowed) == (True, False)


def test_continuing_a_message_never_cuts_its_calls_off(puppet):
    called = {"role": "assistant", "tool_calls": [{"id": "a", "function": {"name": "weather"}}]}
    response = puppet.http.post(CHAT, json={"messages": [*HELLO, called], "continue_final_message": True})
    assert error(response, 400)["param"] == "continue_final_message"


def test_tokenize_counts_the_tools(puppet):
    puppet.will_say("ok")
    body = {"messages": HELLO, "tools": TOOLS}
    assert complete(puppet, "/tokenize", **body)["count"] == complete(puppet, CHAT, **body)["usage"]["prompt_tokens"]


def test_several_streamed_choices_have_each_logprob_once(server):
    options = {"n": 3, "logprobs": True, "seed": 1, "extra_body": {"stop_token_ids": list(range(0, 256, 4))}}
    with client_of(server) as client:
        whole = client.chat.completions.create(model="shell", messages=HELLO, **options)
        with client.chat.completions.stream(model="shell", messages=HELLO, **options) as events:
            streamed = events.get_final_completion()
    for joined, expected in zip(streamed.choices, whole.choices, strict=True):
        assert [entry.bytes for entry in joined.logprobs.content] == [
            entry.bytes for entry in expected.logprobs.content
        ]
        assert (joined.message.role, joined.message.content) == ("assistant", expected.message.content)
