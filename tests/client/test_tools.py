"""Tool calls and reasoning through both clients, against a real server whose model says what it is told."""

import asyncio
import json
from itertools import groupby

import pytest

from tests.puppet import DOWN, call
from tierserve_client import AsyncClient, Client, InvalidRequest, Options, ToolCall

ASKED = [{"role": "user", "content": "Look them up."}]
TOOLS = [{"type": "function", "function": {"name": name, "parameters": {"type": "object"}}} for name in ("find", "now")]
WORD = 'é "quoted" 🦊'
SCRIPT = f"<think>Two calls.</think>One moment.{call('find', word=WORD)}{DOWN}\n{call('now')}"
CALLS = [("find", {"word": WORD}), ("now", {})]


@pytest.fixture
def client(puppet):
    with Client(puppet.url) as client:
        yield client


@pytest.fixture(params=["whole", "streamed", "async whole", "async streamed"])
def chat(request, puppet, client):
    async def asynchronously(messages, options):
        async with AsyncClient(puppet.url) as other:
            if request.param == "async whole":
                return await other.chat(messages, **options)
            async with other.stream_chat(messages, **options) as stream:
                return await stream.result()

    def chat(messages, **options):
        if request.param == "whole":
            return client.chat(messages, **options)
        if request.param == "streamed":
            with client.stream_chat(messages, **options) as stream:
                return stream.result()
        return asyncio.run(asynchronously(messages, options))

    return chat


def parsed(calls):
    return [(each.name, json.loads(each.arguments)) for each in calls]


def test_calls_and_their_results_make_a_round_trip(puppet, chat):
    puppet.will_say(SCRIPT, "Done.")
    answer = chat(ASKED, tools=TOOLS, latency_budget_ms=60_000)
    assert (answer.reasoning, answer.text, parsed(answer.tool_calls)) == ("Two calls.", "One moment.", CALLS)
    assert (answer.finish_reason, answer.tier) == ("tool_calls", "low")
    assert answer.message["reasoning_content"] == "Two calls."

    find, now = answer.tool_calls
    last = chat([*ASKED, answer.message, find.result_message("a fox"), now.result_message({"é": 9})], tools=TOOLS)
    assert (last.message, last.tool_calls, last.reasoning) == ({"role": "assistant", "content": "Done."}, (), "")
    assert puppet.prompts()[1].count("<tool_call>{") == 2
    assert puppet.prompts()[1].endswith('[tool] a fox\n[tool] {"é": 9}\n[assistant]')


def test_each_choice_keeps_its_own_calls(puppet, chat):
    puppet.will_say(SCRIPT, call("now"), "<think>No need.</think>No.")
    choices = chat(ASKED, tools=TOOLS, n=3).choices
    assert [parsed(choice.tool_calls) for choice in choices] == [CALLS, CALLS[1:], []]
    assert [choice.reasoning for choice in choices] == ["Two calls.", "", "No need."]


def test_the_chunks_join_to_the_whole_answer(puppet, client):
    puppet.will_say(SCRIPT)
    with client.stream_chat(ASKED, tools=TOOLS) as stream:
        chunks, whole = list(stream), stream.result()
    assert "".join(chunk.reasoning for chunk in chunks) == whole.reasoning == "Two calls."
    deltas = [delta for chunk in chunks for delta in chunk.tool_call_deltas]
    runs = [list(run) for _, run in groupby(deltas, lambda delta: delta.index)]
    joined = [ToolCall(run[0].id, run[0].name, "".join(delta.arguments for delta in run)) for run in runs]
    assert joined == list(whole.tool_calls) and parsed(joined) == CALLS


def test_a_result_with_no_call_is_refused(client):
    with pytest.raises(InvalidRequest, match="call_9"):
        client.chat([*ASKED, ToolCall("call_9", "now", "{}").result_message("noon")])


def test_every_option_is_a_field_that_the_server_reads(puppet):
    schemas = puppet.http.get("/openapi.json").json()["components"]["schemas"]
    fields = schemas["ChatRequest"]["properties"].keys() | schemas["CompletionRequest"]["properties"].keys()
    assert Options.__optional_keys__ - fields == {"extra_body"}
