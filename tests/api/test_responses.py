"""The Responses API, through OpenAI's SDK and against its types."""

import json

import openai
import pydantic
import pytest
from openai.types.responses import Response, ResponseStreamEvent

from tests.api.calls import HELLO, RESPONSES, WEATHER, complete, error, named_events
from tests.puppet import CONTEXT, DOWN, call

TOOLS = [{"type": "function", **WEATHER, "strict": True}]
EVERYTHING = f"<think>Two cities.</think>Look{DOWN}ing.{call('weather', city='Oslo')}\n{call('weather', city='Lima')}"


def client_of(server):
    return openai.OpenAI(base_url=f"{server.url}/v1", api_key="unused", _strict_response_validation=True)


@pytest.fixture(scope="module")
def responses(puppet):
    with client_of(puppet) as client:
        yield client.responses


@pytest.fixture(params=["whole", "streamed"])
def ask(request, responses):
    def streamed(**body):
        with responses.stream(model="large", **body) as events:
            return events.get_final_response()

    return streamed if request.param == "streamed" else lambda **body: responses.create(model="large", **body)


def test_an_agent_loop_that_sends_the_output_back(puppet, ask):
    puppet.will_say(EVERYTHING, "Cold and warm.")
    first = ask(input="Hello", instructions="Be brief.", tools=TOOLS)
    thought, _, *calls = first.output
    assert (thought.content[0].text, first.output_text, first.status) == ("Two cities.", "Looking.", "completed")
    assert [(each.name, json.loads(each.arguments)["city"]) for each in calls] == [
        ("weather", "Oslo"),
        ("weather", "Lima"),
    ]
    assert first.usage.output_tokens_details.reasoning_tokens == len("<think>Two cities.</think>")
    assert (first.tier, [segment["tier"] for segment in first.routing["segments"]]) == ("low", ["max", "low"])

    results = [{"type": "function_call_output", "call_id": each.call_id, "output": "cold"} for each in calls]
    assert ask(input=[*HELLO, *first.output, *results], tools=TOOLS).output_text == "Cold and warm."
    asked, answered = puppet.prompts()
    assert asked.endswith("[system] Be brief.\n[user] Hello\n[assistant]")
    assert (answered.count("[assistant] Looking.\n<tool_call>"), answered.count("[tool] cold")) == (1, 2)


@pytest.mark.parametrize("limit", [0, 9, 30, None])
def test_events_have_the_sdks_types_and_add_up_to_the_response(puppet, limit):
    puppet.will_say(EVERYTHING)
    body = {"input": "Hello", "tools": TOOLS, "max_output_tokens": limit}
    events = named_events(puppet.http.post(RESPONSES, json=body | {"stream": True}).text)
    pydantic.TypeAdapter(list[ResponseStreamEvent]).validate_python(events)
    assert [event["sequence_number"] for event in events] == list(range(len(events)))
    status = "completed" if limit is None else "incomplete"
    assert (events[0]["type"], events[-1]["type"]) == ("response.created", f"response.{status}")

    output, whole = events[-1]["response"]["output"], complete(puppet, RESPONSES, **body)
    assert Response.model_validate(whole).status == whole["output"][-1]["status"] == status
    assert [event["item"] for event in events if event["type"] == "response.output_item.done"] == output
    for item, same in zip(output, whole["output"], strict=True):
        deltas = [event["delta"] for event in events if "delta" in event and event["item_id"] == item["id"]]
        assert "".join(deltas) == (same.get("arguments") or same["content"][0]["text"])


def test_structured_output_from_a_real_model(server):
    class Pet(pydantic.BaseModel):
        tame: bool

    with client_of(server) as client:
        assert isinstance(client.responses.parse(model="shell", input="A pet", text_format=Pet).output_parsed, Pet)


def test_a_limit_gives_way_to_the_context(puppet, responses):
    puppet.will_say("ok")
    assert responses.create(model="large", input="Hello", max_output_tokens=10 * CONTEXT).output_text == "ok"


@pytest.mark.parametrize(
    ("body", "cause"),
    [
        ({"previous_response_id": "resp_1"}, "stores nothing"),
        ({"conversation": "conv_1"}, "stores nothing"),
        ({"background": True}, "background"),
        ({"tools": [{"type": "web_search"}]}, "'web_search'"),
        ({"tool_choice": {"type": "file_search"}}, "'file_search'"),
        ({"tool_choice": {"type": "function", "name": "other"}, "tools": TOOLS}, "'other'"),
        ({"input": [{"role": "user", "content": [{"type": "input_image", "image_url": "data:,"}]}]}, "'input_image'"),
        ({"input": [{"type": "item_reference", "id": "msg_1"}]}, "'item_reference'"),
        ({"input": [{"type": "function_call_output", "call_id": "call_9", "output": ""}]}, "'call_9'"),
        ({"input": []}, "empty"),
        ({"input": "x" * CONTEXT}, "maximum context length is"),
        ({"include": ["message.output_text.logprobs"]}, "chat/completions"),
    ],
)
def test_a_bad_field_is_named(puppet, body, cause):
    fields = error(puppet.http.post(RESPONSES, json={"input": "Hello"} | body), 400)
    assert fields["param"] == next(iter(body))
    assert cause in fields["message"]


def test_a_failure_in_mid_stream(scripted):
    body = {"model": "shell", "input": "Hello", "stream": True}
    events = named_events(scripted.http.post(RESPONSES, json=body | {"cache_salt": "error"}).text)
    pydantic.TypeAdapter(list[ResponseStreamEvent]).validate_python(events)
    assert [event["type"] for event in events[-2:]] == ["error", "response.failed"]
    with client_of(scripted) as client, pytest.raises(openai.APIError, match="as scripted"):
        list(client.responses.create(**body, extra_body={"cache_salt": "error"}))
