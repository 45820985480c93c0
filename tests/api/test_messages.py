"""The Messages API, through Anthropic's SDK and against its types."""

import anthropic
import pydantic
import pytest
from anthropic.types import RawMessageStreamEvent

from tests.api.calls import CITY, HELLO, MESSAGES, named_events
from tests.puppet import CONTEXT, DOWN, call

TOOLS = [{"name": "weather", "input_schema": CITY, "strict": True}]
THINKING = {"type": "enabled", "budget_tokens": 1024}
EVERYTHING = f"<think>Two cities.</think>Look{DOWN}ing.{call('weather', city='Oslo')}\n{call('weather', city='Lima')}"


def client_of(server):
    return anthropic.Anthropic(base_url=server.url, api_key="unused", timeout=60, _strict_response_validation=True)


@pytest.fixture(scope="module")
def messages(puppet):
    with client_of(puppet) as client:
        yield client.messages


@pytest.fixture(params=["whole", "streamed"])
def ask(request, messages):
    def ask(**given):
        body = {"model": "large", "messages": HELLO, "max_tokens": 2000} | given
        if request.param == "whole":
            return messages.create(**body)
        with messages.stream(**body) as events:
            return events.get_final_message()

    return ask


def test_an_agent_loop_that_sends_the_content_back(puppet, ask):
    puppet.will_say(EVERYTHING, "Cold and warm.")
    first = ask(system=[{"type": "text", "text": "Be brief."}], tools=TOOLS, thinking=THINKING)
    thought, text, oslo, lima = first.content
    assert (thought.thinking, text.text, first.stop_reason) == ("Two cities.", "Looking.", "tool_use")
    assert (oslo.name, oslo.input, lima.input) == ("weather", {"city": "Oslo"}, {"city": "Lima"})
    assert first.usage.output_tokens == len(EVERYTHING)  # the end of the text counts, and the move does not

    results = [
        {"type": "tool_result", "tool_use_id": oslo.id, "content": [{"type": "text", "text": "cold"}]},
        {"type": "tool_result", "tool_use_id": lima.id, "content": "down", "is_error": True},
        {"type": "text", "text": "Well?"},
    ]
    history = [*HELLO, {"role": "assistant", "content": first.content}, {"role": "user", "content": results}]
    last = ask(messages=history, tools=TOOLS)
    assert (last.content[0].text, last.stop_reason) == ("Cold and warm.", "end_turn")
    asked, answered = puppet.prompts()
    assert asked.endswith("[system] Be brief.\n[user] Hello\n[assistant]")
    assert answered.endswith("[tool] cold\n[tool] Error: down\n[user] Well?\n[assistant] <think></think>")


def test_each_reason_to_stop(puppet, ask):
    puppet.will_say("one two three")
    stopped = ask(stop_sequences=["four", " two"])
    assert (stopped.content[0].text, stopped.stop_reason, stopped.stop_sequence) == ("one", "stop_sequence", " two")
    assert ask(max_tokens=2).stop_reason == "max_tokens"
    assert (
        ask(messages=[{"role": "user", "content": "x" * (CONTEXT - 40)}]).stop_reason == "model_context_window_exceeded"
    )


def test_a_last_assistant_message_is_continued(puppet, ask):
    puppet.will_say(" blue")
    assert ask(messages=[*HELLO, {"role": "assistant", "content": "It is"}]).content[0].text == " blue"
    assert puppet.prompts() == ["[user] Hello\n[assistant] It is"]


@pytest.mark.parametrize(
    ("body", "thinks"),
    [
        ({"thinking": {"type": "adaptive"}}, True),
        ({"output_config": {"effort": "low"}}, True),
        ({"extra_body": {"chat_template_kwargs": {"enable_thinking": True}}}, True),
        ({"extra_body": {"chat_template_kwargs": {"date_string": "today"}}}, False),
        ({"thinking": {"type": "between_tools"}}, False),
        ({"thinking": {"type": "disabled"}, "output_config": {"effort": "low"}}, False),
    ],
)
def test_a_model_thinks_only_if_it_is_asked_to(puppet, messages, body, thinks):
    puppet.will_say("ok")
    messages.create(model="large", messages=HELLO, max_tokens=5, **body)
    assert puppet.prompts()[0].endswith("</think>") != thinks


def test_claude_codes_billing_line_stays_out_of_the_prompt(puppet, messages):
    puppet.will_say("ok")
    line = "x-anthropic-billing-header: cc_version=2.1.0; cch=1a2b3;"
    for system in [f"{line}\n\nBe brief.", [{"type": "text", "text": text} for text in (line, "Be brief.")]]:
        messages.create(model="large", messages=HELLO, max_tokens=5, system=system)
    assert [prompt.split("[user]")[0] for prompt in puppet.prompts()] == ["[system] Be brief.\n"] * 2


@pytest.mark.parametrize("limit", [0, 9, 30, 10 * CONTEXT])
def test_events_have_the_sdks_types_and_blocks_do_not_overlap(puppet, limit):
    puppet.will_say(EVERYTHING)
    body = {"messages": HELLO, "tools": TOOLS, "thinking": THINKING, "max_tokens": limit, "stream": True}
    events = named_events(puppet.http.post(MESSAGES, json=body).text)
    pydantic.TypeAdapter(list[RawMessageStreamEvent]).validate_python(events)
    start, *blocks, delta, stop = events
    assert [start["type"], delta["type"], stop["type"]] == ["message_start", "message_delta", "message_stop"]
    edges = [(event["index"], event["type"]) for event in blocks if "delta" not in event]
    count = blocks[-1]["index"] + 1
    assert edges == [(index, f"content_block_{edge}") for index in range(count) for edge in ("start", "stop")]
    assert delta["tier"] == delta["routing"]["segments"][-1]["tier"]


def test_count_tokens_is_the_prompt_of_the_same_request(puppet, messages):
    puppet.will_say("ok")
    body = {"model": "large", "messages": HELLO, "system": "Be brief.", "tools": TOOLS}
    assert messages.count_tokens(**body).input_tokens == messages.create(**body, max_tokens=5).usage.input_tokens
    assert messages.count_tokens(**body | {"system": "x" * 2 * CONTEXT}).input_tokens > 2 * CONTEXT


def test_structured_output_and_cached_tokens_from_a_real_model(server):
    class Pet(pydantic.BaseModel):
        tame: bool

    body = {"model": "shell", "messages": HELLO, "system": "Name a pet. " * 8, "max_tokens": 64, "output_format": Pet}
    with client_of(server) as client:
        first, second = client.messages.parse(**body), client.messages.parse(**body)
    assert isinstance(first.parsed_output, Pet)
    assert 0 < second.usage.cache_read_input_tokens == first.usage.input_tokens - second.usage.input_tokens


def user(*blocks):
    return [{"role": "user", "content": list(blocks)}]


@pytest.mark.parametrize(
    ("body", "cause"),
    [
        ({"max_tokens": None}, "max_tokens"),
        ({"tools": [{"type": "web_search_20250305", "name": "web_search"}]}, "'web_search_20250305'"),
        ({"mcp_servers": [{"name": "a"}]}, "mcp_servers"),
        ({"tool_choice": {"type": "tool"}}, "name"),
        ({"tool_choice": {"type": "any"}}, "no tools"),
        ({"messages": user({"type": "image", "source": {}})}, "'image'"),
        ({"messages": user({"type": "tool_result", "tool_use_id": "a", "content": [{"type": "image"}]})}, "'image'"),
        ({"messages": user({"type": "tool_result", "tool_use_id": "toolu_9"})}, "'toolu_9'"),
        ({"messages": user({"type": "tool_use", "id": "a", "name": "f", "input": {}})}, "tool_use"),
        ({"messages": user()}, "no content"),
        ({"messages": [*HELLO, {"role": "assistant", "content": "Hi"}, *user()]}, "no content"),
        ({"system": "x" * CONTEXT}, "prompt is too long"),
    ],
)
def test_a_bad_field_is_named(puppet, body, cause):
    response = puppet.http.post(MESSAGES, json={"messages": HELLO, "max_tokens": 5} | body)
    fields = response.json()
    assert (response.status_code, fields["type"], fields["error"]["type"]) == (400, "error", "invalid_request_error")
    assert cause in fields["error"]["message"]
    assert fields["request_id"] == response.headers["request-id"]


def test_other_errors_have_anthropics_types(scripted):
    body = {"model": "shell", "messages": HELLO, "max_tokens": 9}
    with client_of(scripted).with_options(max_retries=0) as client:
        with pytest.raises(anthropic.NotFoundError, match="not_found_error"):
            client.messages.create(**body | {"model": "other"})
        with pytest.raises(anthropic.RateLimitError, match="about 250 ms"):
            client.messages.create(**body, extra_body={"cache_salt": "busy"})
        with pytest.raises(anthropic.APIStatusError, match="as scripted"):
            list(client.messages.create(**body, stream=True, extra_body={"cache_salt": "error"}))


def test_the_sdk_lists_the_models(puppet):
    with client_of(puppet) as client:
        assert [model.id for model in client.models.list()] == ["large", "large:low", "large:max"]
        assert client.models.retrieve("large:low").display_name == "large:low"
