"""The Python API, which must answer as the server does."""

import subprocess
import sys

import pytest

import tierserve
from tests.api.calls import CHAT, HELLO, TIERS, choice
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
