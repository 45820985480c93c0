"""The Python API, which must answer as the server does."""

import json
import shutil
import subprocess
import sys

import pytest

import tierserve
from tests.api.calls import CHAT, HELLO, TIERS, WEATHER, choice
from tests.serving import SHELL


@pytest.fixture(scope="module")
def llm():
    return tierserve.LLM(SHELL, device="cpu", dtype="float32", threads=1, kv_cache_mb=16)


def test_each_prompt_has_its_own_tier_and_gets_the_servers_answer(llm, server):
    options = {"seed": 4, "max_tokens": 20, "stop": "e", "logit_bias": {65: 2}}
    text, ids, chat = llm.generate(["Once", (1, 2), HELLO], tier=["low", "high", "MAX"], **options)
    assert (llm.tiers, [text.tier, ids.tier, chat.tier]) == (TIERS, ["low", "high", "max"])
    assert text.text == choice(server, prompt="Once", tier="low", **options)["text"]
    assert ids.token_ids == choice(server, prompt=[1, 2], tier="high", return_token_ids=True, **options)["token_ids"]
    assert chat.text == choice(server, CHAT, messages=HELLO, **options)["message"]["content"]


def test_more_prompts_than_the_queue_holds(llm):
    answers = llm.generate(["a", "b"] * 700, tier="low", max_tokens=1, temperature=0)
    assert answers == answers[:2] * 700
    assert llm.generate([]) == []


def test_streams_interleave_and_one_that_is_dropped_leaves_the_engine(llm):
    options = {"seed": 1, "max_tokens": 30, "ignore_eos": True}
    kept, dropped = llm.stream("a", **options), llm.stream("b", **options | {"max_tokens": 200})
    first = next(kept)
    next(dropped)
    [whole] = llm.generate("a", **options)
    dropped.close()
    assert first + "".join(kept) == whole.text
    assert sum(llm._engine.load().running) == 0


@pytest.mark.parametrize(
    ("prompts", "options", "cause"),
    [
        (["a", "b"], {"tier": ["low"]}, "one for each"),
        (["a"], {"tier": "huge"}, "use one of"),
        (["a"], {"max_token": 5}, "Unknown option max_token"),
        (["a"], {"temperature": float("nan")}, "temperature"),
        (["a", "b" * 300], {}, "context of 256"),
        ([1, 2], {}, "list of prompts"),
        (["\ud800"], {}, "prompt"),
    ],
)
def test_bad_input(llm, prompts, options, cause):
    with pytest.raises(tierserve.InvalidRequest, match=cause):
        llm.generate(prompts, **options)


def test_importing_the_package_loads_nothing_heavy():
    script = "import sys, tierserve; print(*{'torch', 'pydantic', 'tokenizers', 'numpy'} & set(sys.modules))"
    assert subprocess.check_output([sys.executable, "-c", script], text=True).strip() == ""


@pytest.fixture(scope="module")
def thinker(tmp_path_factory):
    """Its template opens the thinking, and cuts messages short so that tools fit its context."""
    folder = shutil.copytree(SHELL, tmp_path_factory.mktemp("thinker") / "model")
    template = "{% for m in messages %}{{ m.content[-20:] }}{% endfor %}{% if enable_thinking %}<think>{% endif %}"
    (folder / "chat_template.jinja").write_text(template)
    return tierserve.LLM(folder, device="cpu", dtype="float32", threads=1, kv_cache_mb=16)


def test_chat_calls_a_tool_and_takes_its_result(thinker):
    tools, named = [{"type": "function", "function": WEATHER}], {"type": "function", "function": {"name": "weather"}}
    first = thinker.chat(HELLO, tools=tools, tool_choice=named, reasoning_effort="none", tier="low", seed=1)
    [call] = first.tool_calls
    assert (call.name, first.finish_reason, first.tier) == ("weather", "tool_calls", "low")
    assert json.loads(call.arguments) in ({"city": "Oslo"}, {"city": "Lima"})
    result = {"role": "tool", "tool_call_id": call.id, "content": "cold"}
    assert len(thinker.chat([*HELLO, first.message, result], max_tokens=1).token_ids) == 1
    with pytest.raises(tierserve.InvalidRequest, match="matches no earlier tool call"):
        thinker.chat([*HELLO, result])
    with pytest.raises(tierserve.InvalidRequest, match="use chat"):
        next(thinker.stream(HELLO, tools=tools))


def test_reasoning_comes_apart_from_the_text(thinker):
    options = {"thinking_token_budget": 20, "structured_outputs": {"choice": ["yes"]}, "seed": 1}
    answer = thinker.chat(HELLO, **options)
    assert answer.reasoning
    assert answer.text == "".join(thinker.stream(HELLO, **options)) == "yes"
    assert "".join(thinker.stream(HELLO, include_reasoning=True, **options)) == f"{answer.reasoning.rstrip()}\n\nyes"
