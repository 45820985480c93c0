"""Sends one call in OpenAI's wire format, and times it."""

import asyncio
import time
from contextlib import suppress
from dataclasses import dataclass
from typing import Any, Literal

import orjson

from tierserve.bench.connections import Connections, HttpResponse
from tierserve.bench.result import Result, Status
from tierserve.bench.workload import Call

# Each is one token in common vocabularies, so a text prompt has about the length asked for.
_WORDS = ("the", "of", "and", "to", "in", "is", "was", "for", "on", "it", "with", "he", "as", "at", "she", "they")


@dataclass(frozen=True)
class Target:
    """A server, and how to speak to it."""

    url: str  # with or without /v1
    model: str | None = None
    api_key: str | None = None
    stream: bool = True  # a whole reply costs both sides less CPU, but gives no time for its first token
    prompt_as: Literal["ids", "text", "chat"] = "ids"
    timeout: float = 600.0  # for one call
    keep_text: bool = False  # a stream then costs the parsing of every chunk

    def route(self, path: str) -> str:
        return f"{self.url.rstrip('/').removesuffix('/v1')}/v1/{path}"

    def connections(self) -> Connections:
        return Connections(self.url, self.api_key)


def request_body(target: Target, call: Call) -> dict[str, Any]:
    ids = call.prompt_ids()
    prompt = ids if target.prompt_as == "ids" else " ".join(_WORDS[id % len(_WORDS)] for id in ids)
    # Only a stream shows whether a first-token or per-token budget was kept.
    stream = target.stream or call.fields.get("ttft_budget_ms") or call.fields.get("tpot_budget_ms")
    body = {
        "model": target.model,
        **({"messages": [{"role": "user", "content": prompt}]} if target.prompt_as == "chat" else {"prompt": prompt}),
        "max_tokens": call.output,
        "temperature": 0,
        "ignore_eos": True,
        **({"stream": True, "stream_options": {"include_usage": True}} if stream else {}),
        **call.fields,
    }
    return {name: value for name, value in body.items() if value is not None}


async def send(connections: Connections, target: Target, call: Call, start: float, due: float = 0.0) -> Result:
    """Never raises for what the server does. `start` is when the run began, and `due` when this call should go."""
    url = target.route("chat/completions" if target.prompt_as == "chat" else "completions")
    body = orjson.dumps(request_body(target, call))
    reply = _Reply(target.keep_text)
    response = HttpResponse(on_stream=reply.feed)
    status: Status
    sent = time.monotonic()
    abandon_timer = asyncio.timeout(call.abandon_after)
    try:
        async with abandon_timer, asyncio.timeout(target.timeout):
            await connections.request(url, body, response)
        reply.finish(response)
    except TimeoutError:
        reply.error = "" if abandon_timer.expired() else f"no answer within {target.timeout:g} s"
    except OSError as error:
        reply.error = str(error) or type(error).__name__
    except (ValueError, KeyError, TypeError, AttributeError):
        reply.error = "the reply is not an OpenAI completion"
    latency = time.monotonic() - sent
    if abandon_timer.expired():
        status = "abandoned"
    elif response.status == 429:
        status = "rejected"
    else:
        status = "failed" if reply.error else "ok"
    return Result(
        call=call,
        status=status,
        sent=sent - start,
        lag=max(0.0, sent - due) if due else 0.0,
        latency=latency,
        first_token=reply.first_token_at and reply.first_token_at - sent,
        tokens=reply.usage.get("completion_tokens", reply.chunks),
        tier_tokens=reply.tier_tokens,
        tier_changes=reply.tier_changes,
        text=reply.text,
        prompt_tokens=reply.usage.get("prompt_tokens", call.prompt_length),
        cached_tokens=(reply.usage.get("prompt_tokens_details") or {}).get("cached_tokens") or 0,
        predicted_ms=reply.predicted_ms,
        needed_ms=reply.needed_ms,
        http_status=response.status,
        error=reply.error,
    )


class _Reply:
    """Gathers the few facts that a result needs, whether they come whole or in chunks."""

    def __init__(self, keep_text: bool) -> None:
        self.keep_text = keep_text
        self.text = ""
        self._partial_line = b""
        self.first_token_at: float | None = None
        self.chunks = 0  # from the first token on: a stand-in for servers that send no usage
        self.finished = False
        self.usage: dict[str, Any] = {}
        self.tier_tokens: dict[str, int] = {}
        self.tier_changes = 0
        self.predicted_ms: float | None = None
        self.needed_ms: float | None = None
        self.error = ""

    def feed(self, block: bytes) -> None:
        *lines, self._partial_line = (self._partial_line + block).split(b"\n")
        for line in lines:
            if line.startswith(b"data:"):
                self._event(line[5:].strip())

    def finish(self, response: HttpResponse) -> None:
        if response.status != 200:
            self.error = _http_error(response)
            with suppress(ValueError, KeyError, TypeError):
                self.needed_ms = float(orjson.loads(response.body)["error"]["needed_ms"])
        elif not response.streamed:
            self._message(bytes(response.body))
        if not (self.finished or self.error):
            self.error = "the reply ended before the answer did"

    def _event(self, data: bytes) -> None:
        if data == b"[DONE]":
            self.finished = True
        elif self.first_token_at and not self.keep_text and b'"finish_reason":null' in data:
            self.chunks += 1  # nearly every chunk: not worth parsing
        elif self._message(data):
            self.first_token_at = self.first_token_at or time.monotonic()
            self.chunks += 1

    def _message(self, data: bytes) -> bool:
        """Returns whether the message held any text."""
        message = orjson.loads(data)
        if message.get("error"):
            self.error = error_message(data)
            return False
        self.usage = message.get("usage") or self.usage
        wrote = False
        for choice in message["choices"]:
            text = choice.get("text") or (choice.get("delta") or choice.get("message") or {}).get("content") or ""
            wrote |= bool(text)
            if self.keep_text:
                self.text += text
            self.finished |= bool(choice.get("finish_reason"))
            if routing := choice.get("routing"):
                self.predicted_ms = routing["predicted_ms"]
                self.tier_changes = max(self.tier_changes, len(routing["segments"]) - 1)
                for segment in routing["segments"]:
                    self.tier_tokens[segment["tier"]] = self.tier_tokens.get(segment["tier"], 0) + segment["tokens"]
        return wrote


def _http_error(response: HttpResponse) -> str:
    """A redirect is not followed, as its time would count as the server's."""
    if moved := response.headers.get(b"location"):
        return f"HTTP {response.status}: it has moved to {moved.decode(errors='replace')}. Change --url to match."
    return f"HTTP {response.status}: {error_message(bytes(response.body))}"


def error_message(body: bytes) -> str:
    try:
        return str(orjson.loads(body)["error"]["message"])
    except (ValueError, KeyError, TypeError):
        return " ".join(body[:200].decode(errors="replace").split())
