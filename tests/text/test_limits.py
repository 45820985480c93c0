"""No template or grammar takes more than its share of time and memory, or keeps others waiting."""

import json
import operator
import signal
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from functools import partial

import psutil
import pytest

from tests.folders import CHATML
from tests.serving import wait_for
from tests.text.families import VOCAB_SIZE, speaker
from tests.text.runaways import (
    has_ended,
    leave_little_memory,
    memory_cap,
    no_more_open_files,
    own_pid,
    slow_schema,
    spin,
)
from tierserve.engine.grammar import GrammarError
from tierserve.errors import InvalidRequest, TierserveError
from tierserve.model.model import Vocabulary
from tierserve.text import grammars
from tierserve.text.chat import ChatTemplate
from tierserve.text.grammars import AnswerFormat, GrammarCompiler, SlowGrammar
from tierserve.text.reply import ReplyOptions
from tierserve.text.sandbox import OverLimit, Sandbox
from tierserve.text.tools.calls import Tool, ToolChoice

pytestmark = pytest.mark.timeout(120)
HELLO = [{"role": "user", "content": "Hello"}]
LOOP = "{% for i in range(n) %}{% for j in range(n) %}{% endfor %}{% endfor %}"
DOUBLE = "{% set s = namespace(x='a') %}{% for i in range(n) %}{% set s.x = STEP %}{% endfor %}{{ s.x }}"
# Each is harmless where n is 1.
TEMPLATES = {
    "loops": LOOP,
    "recursion": "{% macro f(k) %}{% if k %}{{ f(k // 2) }}{{ f(k // 2) }}{% endif %}{% endmacro %}{{ f(n ** 4) }}",
    "output in pieces": "{% for i in range(n) %}{{ 'word ' * 9 }}{% endfor %}",
    "output at once": "{{ 'a' * n * 10 }}",
    "a string that is never shown": "{{ ('a' * (n * 5000)) | length }}",
    "a string that doubles": DOUBLE.replace("STEP", "s.x ~ s.x"),
    "a list that doubles": DOUBLE.replace("STEP", "[s.x, s.x] if i < 60 else s.x"),
    "a power": "{{ (9 ** (n * n)) > 0 }}",
    "a method": "{{ 'a'.ljust(n * n) }}",
    "a filter": "{{ messages | tojson(indent=n * n) }}",
}
SLOW = {
    "schema": AnswerFormat("json", slow_schema("p")),
    "grammar": AnswerFormat("grammar", f"start: %json {json.dumps(slow_schema('p'))}"),
    "regex": AnswerFormat("regex", r"(?i)[\p{L}&&\p{Any}]" * 6000),
}


@pytest.fixture(autouse=True)
def capped():
    with memory_cap():
        yield


def template(source, **fields):
    return ChatTemplate(Vocabulary(None, (0,), 0, source, **fields))


def cpu_of_children():
    return sum(sum(child.cpu_times()[:2]) for child in psutil.Process().children(recursive=True))


@pytest.mark.parametrize("source", TEMPLATES.values(), ids=TEMPLATES)
def test_a_render_that_runs_away_is_refused_and_the_next_is_served(source):
    chat = template("{% set n = n or 1 %}" + source + "end")
    with pytest.raises(InvalidRequest, match="limit of time, memory or output for these messages"):
        chat.render(HELLO, {"n": 100_000})
    assert chat.render(HELLO).endswith("end")


@pytest.mark.parametrize("source", ["{% set n = 100000 %}" + LOOP, "{{ 'a' | center(10000000000) }}"])
def test_a_template_that_always_runs_away_is_found_at_load_and_never_run_again(source, caplog, monkeypatch):
    chat = template(CHATML, tool_template=source)
    assert "on one short message" in caplog.text
    assert "Hello" in chat.render(HELLO)
    monkeypatch.delattr(Sandbox, "run")
    with pytest.raises(InvalidRequest, match="use completions"):
        chat.render(HELLO, tools=[{"name": "brew"}])


def test_compiling_is_bounded_too(caplog):
    template("{{ 'a' | center(99999) | wordwrap(1) | center(99999) | replace(' ', 'a ' * 99) | urlize }}" * 200)
    assert "on one short message" in caplog.text


@pytest.mark.parametrize("messages", [HELLO * 4096, [{"role": "user", "content": "😀" + "a" * 2**23}]], ids=len)
def test_the_largest_conversations_are_within_the_limits(messages):
    assert template(CHATML).render(messages).count(messages[0]["content"]) == len(messages)


@pytest.mark.parametrize("form", SLOW.values(), ids=SLOW)
def test_a_slow_grammar_is_refused_and_remembered(form, monkeypatch):
    monkeypatch.setattr(grammars, "MAX_COMPILE_SECONDS", 0.06)
    compiler = GrammarCompiler(speaker("qwen").vocabulary, VOCAB_SIZE)
    with pytest.raises(SlowGrammar):
        compiler.grammar(form)
    monkeypatch.delattr(Sandbox, "run")
    with pytest.raises(SlowGrammar):
        compiler.grammar(form)


def test_tools_share_one_limit_and_a_bad_one_among_many_is_named():
    def forced(*schemas):
        tools = [Tool(f"tool{index}", parameters=schema) for index, schema in enumerate(schemas)]
        speaker("qwen").replies.reply(ReplyOptions(tools=tools, choice=ToolChoice("required")), [0])

    with pytest.raises(SlowGrammar, match="set of schemas in tools"):
        forced({}, slow_schema("p"))
    with pytest.raises(GrammarError, match="the tool tool100 "):
        forced(*({"properties": {str(index): {}}} for index in range(100)), {"properties": {"a": {"type": "wombat"}}})


def test_quick_schemas_do_not_wait_for_slow_ones():
    compiler = GrammarCompiler(speaker("qwen").vocabulary, VOCAB_SIZE)
    with ThreadPoolExecutor(3) as pool:
        with compiler._slow_job_lock:  # as if a long queue stood before them
            slow = [pool.submit(compiler.grammar, AnswerFormat("json", slow_schema(name))) for name in "abc"]
            assert compiler.grammar(AnswerFormat("json", {"properties": {"quick": {}}}))
            assert not any(each.done() for each in slow)
        assert all(isinstance(each.exception(), SlowGrammar) for each in slow)
    before = cpu_of_children()
    time.sleep(0.3)
    assert cpu_of_children() - before < 0.05


def test_work_past_the_limit_really_stops():
    sandbox = Sandbox(int)
    worker = sandbox.run(own_pid)
    with pytest.raises(OverLimit):
        sandbox.run(spin)
    wait_for(lambda: not psutil.pid_exists(worker))
    assert sandbox.run(own_pid) != worker


def test_an_idle_worker_does_not_keep_the_memory_of_a_large_job():
    sandbox = Sandbox(int)
    worker = psutil.Process(sandbox.run(own_pid))
    before = worker.memory_info().rss
    for megabytes in (24, 16, 8, 4):
        assert not sandbox.run(partial(operator.is_, "x" * megabytes * 2**20))
    assert sandbox.run(own_pid) == worker.pid
    assert worker.memory_info().rss - before < 2 * 2**20


def test_a_sandbox_outlives_its_processes_and_they_end_with_it():
    sandbox = Sandbox(int)
    worker = psutil.Process(sandbox.run(own_pid))
    parent = worker.parent()
    worker.kill()
    worker.wait()
    parent.kill()
    worker = psutil.Process(sandbox.run(own_pid))
    parent = worker.parent()
    del sandbox
    wait_for(lambda: all(map(has_ended, [worker, parent])))


def test_nothing_is_left_of_a_server_that_is_killed():
    script = """if True:
        from tierserve.text.sandbox import Sandbox
        sandbox = Sandbox(int)
        print(sandbox.run(bool), flush=True)
        input()"""
    with subprocess.Popen([sys.executable, "-c", script], stdin=subprocess.PIPE, stdout=subprocess.PIPE) as server:
        server.stdout.readline()
        children = psutil.Process(server.pid).children(recursive=True)
        server.send_signal(signal.SIGKILL)
    assert len(children) == 2
    wait_for(lambda: all(map(has_ended, children)))


def test_a_forked_process_renders_in_workers_of_its_own():
    script = """if True:
        import os
        from datetime import datetime
        from tierserve.text.jinja import render_template
        render_template("", {}, datetime.now())
        child = os.fork()
        for text in (f"{child} {index}" for index in range(200)):
            assert render_template("{{ text }}", {"text": text}, datetime.now()) == text
        assert not (child and os.waitpid(child, 0)[1])"""
    subprocess.run([sys.executable, "-c", script], check=True)


def test_a_sandbox_that_cannot_start_does_not_blame_the_request():
    with pytest.raises(TierserveError, match="Cannot start"):
        Sandbox(sys.exit).run(bool)


def test_running_out_of_open_files_does_not_blame_the_request():
    sandbox = Sandbox(int)
    with pytest.raises(OverLimit):
        sandbox.run(spin)  # the fork server is now running, and has no idle worker
    with pytest.raises(TierserveError, match="open files"), no_more_open_files():
        sandbox.run(bool)
    assert sandbox.run(own_pid)


def test_a_job_too_large_for_a_new_worker_is_not_sent_for_ever():
    sandbox = Sandbox(leave_little_memory)
    with pytest.raises(OverLimit):
        sandbox.run(partial(isinstance, bytes(2**25)))
    assert sandbox.run(own_pid)
