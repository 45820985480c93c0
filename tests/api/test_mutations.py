"""Takes a request that uses most of a protocol, and spoils each of its values in turn."""

import pytest

from tests.api.calls import CHAT, CITY, COMPLETIONS, MESSAGES, RESPONSES, WEATHER

JUNK = [None, "", -1, 2**63, [], [[]], {"type": {}}]
TEXT = [{"type": "text", "text": "a"}]
FORMAT = {"type": "json_schema", "name": "city", "schema": CITY}
CALL = {"name": "weather", "arguments": "{}"}

BODIES = {
    COMPLETIONS: {
        "prompt": [[1]],
        "stop": ["a"],
        "logit_bias": {"1": 1},
        "structured_outputs": {"choice": ["ok"]},
        "stream_options": {"include_usage": True},
        **dict.fromkeys(["n", "max_tokens", "top_k", "top_p", "seed", "priority", "truncate_prompt_tokens"], 1),
    },
    CHAT: {
        "messages": [
            {"role": "assistant", "reasoning_content": "a", "tool_calls": [{"id": "1", "function": CALL}]},
            {"role": "tool", "tool_call_id": "1", "content": TEXT},
        ],
        "tools": [{"type": "function", "function": WEATHER | {"strict": True}}],
        "tool_choice": {"type": "function", "function": {"name": "weather"}},
        "thinking_token_budget": 5,
        "chat_template_kwargs": {"enable_thinking": True},
    },
    RESPONSES: {
        "input": [
            {"role": "user", "content": TEXT},
            {"type": "reasoning", "summary": [{"type": "summary_text", "text": "a"}]},
            {"type": "function_call", "call_id": "1", **CALL},
            {"type": "function_call_output", "call_id": "1", "output": "a"},
        ],
        "tools": [{"type": "function", "name": "weather"}],
        "tool_choice": {"type": "allowed_tools", "mode": "auto", "tools": [{"name": "weather"}]},
        "text": {"format": FORMAT},
        "reasoning": {"effort": "low"},
        "max_output_tokens": 5,
    },
    MESSAGES: {
        "messages": [
            {"role": "assistant", "content": [{"type": "tool_use", "id": "1", "name": "weather", "input": {}}]},
            {"role": "user", "content": [{"type": "tool_result", "tool_use_id": "1", "content": TEXT}]},
        ],
        "system": TEXT,
        "tools": [{"name": "weather", "input_schema": {}}],
        "tool_choice": {"type": "tool", "name": "weather"},
        "thinking": {"type": "enabled", "budget_tokens": 5},
        "max_tokens": 5,
    },
}


def spoilt(value):
    yield from JUNK
    if isinstance(value, dict):
        for key, item in value.items():
            yield from (value | {key: other} for other in spoilt(item))
    elif isinstance(value, list):
        for index, item in enumerate(value):
            yield from ([*value[:index], other, *value[index + 1 :]] for other in spoilt(item))


@pytest.mark.parametrize("route", BODIES)
def test_a_spoilt_value_is_served_or_refused_as_bad_input(puppet, route):
    puppet.will_say("ok")
    assert puppet.http.post(route, json=BODIES[route]).status_code == 200
    for body in spoilt(BODIES[route]):
        assert puppet.http.post(route, json=body).status_code in (200, 400), body
