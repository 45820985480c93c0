"""A real server whose chat model says what a test tells it to. It is a ladder of two that reasons and calls tools."""

import json
import os
import tempfile
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

from benchmarks.stand_in import StandIn, main
from tests.ladders import write_llama
from tests.serving import Server, serving
from tierserve.scheduling.messages import Ending, Prefill, Token

END_OF_TEXT = 256  # the ids below it are bytes
CONTEXT = 4096
DOWN = "\x01"  # in a script: move to the lowest tier here
HOLD = "\x02"  # in a script: write no more, until the request is aborted

TEMPLATE = """\
{% if tools %}[tools] {{ tools | tojson }} Call one in <tool_call></tool_call>.
{% endif %}
{% for message in messages %}
[{{ message.role }}] {{ message.content }}
{% for call in message.tool_calls %}
<tool_call>{{ call.function | tojson }}</tool_call>
{% endfor %}
{% endfor %}
[assistant]{{ " <think></think>" if enable_thinking is false }}"""


def call(name, **arguments):
    """A call, as this model writes it."""
    return f"<tool_call>\n{json.dumps({'name': name, 'arguments': arguments})}\n</tool_call>"


@dataclass
class Puppet(Server):
    folder: Path

    def will_say(self, *answers):
        """The answers to the next requests, in order. The last one is repeated."""
        (self.folder / "script").write_text(json.dumps({"answers": answers, "prompts": []}))

    def prompts(self):
        """What the model has read since `will_say`."""
        return json.loads((self.folder / "script").read_text())["prompts"]


@contextmanager
def puppet_server(*flags):
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        rungs = [_write_rung(folder / rung, layers) for rung, layers in [("small", 1), ("large", 2)]]
        with serving(rungs, *flags, env={"PUPPET_SCRIPT": str(folder / "script")}, command=["tests.puppet"]) as server:
            yield Puppet(**vars(server), folder=folder)


def _write_rung(folder, layers):
    write_llama(folder, layers=layers, width=32, heads=2, kv_heads=1, head_dim=16)
    config = json.loads((folder / "config.json").read_text())
    config |= {"max_position_embeddings": CONTEXT, "eos_token_id": END_OF_TEXT}
    (folder / "config.json").write_text(json.dumps(config))
    (folder / "chat_template.jinja").write_text(TEMPLATE)
    return folder


class Engine(StandIn):
    def __init__(self, *arguments):
        super().__init__(*arguments)
        self.lines = {}

    def submit(self, requests):
        path = Path(os.environ["PUPPET_SCRIPT"])
        script = json.loads(path.read_text())
        for request in requests:
            answer = script["answers"][min(len(script["prompts"]), len(script["answers"]) - 1)]
            self.lines[request.id] = iter(answer.encode())
            script["prompts"].append(bytes(id for id in request.prompt if id < END_OF_TEXT).decode())
        path.write_text(json.dumps(script))
        return super().submit(requests)

    def advance(self, state):
        request = state.request
        token = next(self.lines[request.id], END_OF_TEXT)
        if token == ord(DOWN):
            state.tier = 0
        elif token == ord(HOLD):
            self.lines[request.id] = iter([token])
        else:
            if not state.written:
                self.report.prefills.append(Prefill(request.id, state.tier, 0, self.done, []))
            self.report.tokens.append(Token(request.id, token, state.tier, False, None))
            state.written += 1
            if token == END_OF_TEXT or state.written >= request.max_tokens:
                del self.running[request.id]
                self.report.endings.append(Ending(request.id, "stop" if token == END_OF_TEXT else "length", state.tier))


if __name__ == "__main__":
    from tests import puppet

    main(puppet.Engine)
