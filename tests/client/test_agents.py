"""The manual's agent loops run as they are written, and then streamed, against a real server."""

import os
import re
import subprocess
import sys

import pytest

from tests.puppet import DOWN, call
from tests.serving import ROOT

SECTION = (ROOT / "docs/client.md").read_text().split("\n## Tools and agents\n")[1].split("\n## ")[0]
PROGRAMS = dict(re.findall(r"^### ([^\n]+)\n.*?```python\n(.*?)```", SECTION, re.S | re.M))
QUESTION, ANSWER = "What is the weather in Lisbon?", "It is mild in both."

NO_TRACING = {"OPENAI_AGENTS_DISABLE_TRACING": "1", "LANGSMITH_TRACING": "false", "OTEL_SDK_DISABLED": "true"}
# Ends a program that looks up any other host, even if it would have caught the error.
LOOPBACK_ONLY = """
import os, sys
def stay_local(event, arguments):
    if event == "socket.getaddrinfo" and arguments[0] not in ("127.0.0.1", b"127.0.0.1"):
        print("It looked up", arguments[0], file=sys.stderr, flush=True)
        os._exit(1)
sys.addaudithook(stay_local)
"""

# Each goes after its program, and runs the loop again. The SDKs' own streams are tested with their protocols.
STREAMED = {
    "OpenAI Agents SDK": f"""
import asyncio
async def main():
    result = Runner.run_streamed(agent, {QUESTION!r})
    events = [event.data async for event in result.stream_events() if event.type == "raw_response_event"]
    print("".join(event.delta for event in events if event.type == "response.output_text.delta"))
asyncio.get_event_loop().run_until_complete(main())
""",
    "LangChain": f"""
chunks = agent.stream({{"messages": [{QUESTION!r}]}}, stream_mode="messages")
print("".join(chunk.text for chunk, source in chunks if source["langgraph_node"] == "model"))
""",
    "Pydantic AI": f"""
print("".join(agent.run_stream_sync({QUESTION!r}).stream_text(delta=True)))
""",
}


def test_the_manual_has_a_program_for_each_framework():
    assert PROGRAMS.keys() >= {*STREAMED, "tierserve-client", "The openai SDK", "The anthropic SDK"}


@pytest.mark.parametrize("name", PROGRAMS)
def test_an_agent_calls_its_tool_and_answers(puppet, name):
    loops = 1 + (name in STREAMED)
    calls = f"<think>Ask twice.</think>{call('weather', city='Lisbon')}{DOWN}\n{call('weather', city='Évora')}"
    puppet.will_say(*[calls, f"<think>Both came.</think>{ANSWER}"] * loops)
    kept, logged = puppet.metric("budgets_total", outcome="met"), len(puppet.log())

    code = LOOPBACK_ONLY + PROGRAMS[name].replace("http://127.0.0.1:8000", puppet.url) + STREAMED.get(name, "")
    env = {"PATH": os.environ["PATH"], **NO_TRACING}  # no key, proxy or exporter of the developer's
    done = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True, env=env, timeout=120)

    assert done.stdout.splitlines() == [ANSWER] * loops, done.stderr
    prompts = puppet.prompts()
    assert len(prompts) == 2 * loops
    for first, second in zip(prompts[::2], prompts[1::2], strict=True):
        assert "Get the weather in a city." in first and first.endswith(f"[user] {QUESTION}\n[assistant]")
        assert second.startswith(first) and re.findall(r'"city": "(\w+)"', second) == ["Lisbon", "Évora"]
        assert second.endswith("[tool] It is 21 degrees in Lisbon.\n[tool] It is 21 degrees in Évora.\n[assistant]")
    assert puppet.metric("budgets_total", outcome="met") == kept + 2 * loops
    assert "WARNING" not in puppet.log()[logged:]  # such as for a field that the server does not know
