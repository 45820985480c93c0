"""The servers that are compared. Each starts when it is first needed, and then stays loaded beside the others."""

import uuid
from collections.abc import Sequence
from contextlib import ExitStack
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any
from urllib.request import Request, urlopen

import orjson

from benchmarks.budgets.replayer import Replayer
from benchmarks.harness import Server, free_port, launch, serve
from tierserve.bench.client import Target
from tierserve.bench.result import Result
from tierserve.bench.workload import Call

# The flags of benchmarks/peers.py, with room for the longest request in each slot. No prompt is sent twice, so
# llama-server is spared the saving of them, and it has an HTTP thread for each request that may wait.
LLAMA_FLAGS = ("-np", 16, "-c", 16 * 512, "-fa", "on", "--cache-ram", 0, "--threads-http", 128)


@dataclass
class Client:
    """Sends calls so that none can be served from a prefix cache."""

    server: Server
    is_tierserve: bool = True

    def __post_init__(self) -> None:
        self.target = Target(self.server.url, stream=False, keep_text=True)
        self._replay = Replayer(self.target, routes=self.is_tierserve)
        # The first request pays for pages that have not been touched yet.
        self.replay([Call(0, 16, 4)])

    def replay(self, calls: Sequence[Call], stream: bool = False) -> list[Result]:
        chat = "messages" in calls[0].fields
        self._replay.target = replace(self.target, stream=stream, prompt_as="chat" if chat else "ids")
        return self._replay([call.with_fields(**self._no_cache()) for call in calls])

    def tokenize(self, text: str) -> list[int]:
        body = orjson.dumps({"prompt": text})
        with urlopen(Request(f"{self.server.url}/tokenize", body, {"Content-Type": "application/json"})) as response:
            return list(orjson.loads(response.read())["tokens"])

    def _no_cache(self) -> dict[str, Any]:
        return {"cache_salt": uuid.uuid4().hex} if self.is_tierserve else {"cache_prompt": False}


@dataclass
class Servers:
    stack: ExitStack
    models: Sequence[str]
    dtype: str
    threads: int
    kv_cache_mb: int
    llama_server: Path | None = None
    gguf: Path | None = None
    llama_flags: Sequence[str] = ()
    _started: dict[str, Client] = field(default_factory=dict)

    @property
    def ladder(self) -> Client:
        return self._once("ladder")

    @property
    def without_drafting(self) -> Client:
        return self._once("without drafting", "--speculate", "off")

    @property
    def llama(self) -> Client:
        if "llama" not in self._started:
            port = free_port()
            command = [self.llama_server, "-m", self.gguf, "--host", "127.0.0.1", "--port", port, "-t", self.threads]
            server = self.stack.enter_context(launch([*command, *LLAMA_FLAGS, *self.llama_flags], port, "/health"))
            self._started["llama"] = Client(server, is_tierserve=False)
        return self._started["llama"]

    def alone(self, model: str, stack: ExitStack) -> Client:
        return self._start(stack, model, "--speculate", "off")

    def _once(self, name: str, *flags: str) -> Client:
        if name not in self._started:
            self._started[name] = self._start(self.stack, *self.models, *flags)
        return self._started[name]

    def _start(self, stack: ExitStack, *arguments: str) -> Client:
        flags = ["--dtype", self.dtype, "--threads", self.threads, "--kv-cache-mb", self.kv_cache_mb]
        return Client(stack.enter_context(serve(*arguments, *flags, "--log-level", "warning", timeout=900)))
