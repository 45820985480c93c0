"""Streamed answers. One decoder turns bytes into chunks for both the sync and the async stream."""

import json
from collections.abc import AsyncIterator, Iterator
from typing import Any

import httpx

from tierserve_client._errors import ConnectionFailed, TierserveError, connection_errors, reply_errors, response_error
from tierserve_client._results import Chunk, Completion, Json, parse_chunk, parse_completion


class _Decoder:
    def __init__(self, response: httpx.Response) -> None:
        self._response = response
        self._rest = b""
        self._last: Json = {}
        self._choices: dict[int, dict[str, Any]] = {}
        self._done = False

    def feed(self, block: bytes) -> Iterator[Chunk]:
        # Split as bytes: text is also split at characters such as U+2028, which a model may write.
        *lines, self._rest = (self._rest + block).split(b"\n")
        for data in (line[5:].strip() for line in lines if line.startswith(b"data:")):
            if data == b"[DONE]":
                self._done = True
            else:
                yield from self._event(data)

    def _event(self, data: bytes) -> list[Chunk]:
        with reply_errors(self._response):
            event = self._last = json.loads(data)
            if event.get("error"):
                raise response_error(self._response, event["error"])
            chunks = [parse_chunk(event, choice) for choice in event["choices"]]
            for choice, chunk in zip(event["choices"], chunks, strict=True):
                whole = self._choices.setdefault(chunk.index, {"text": ""})
                _join(whole, chunk)
                _extend(whole, {key: value for key, value in choice.items() if key not in ("text", "delta")})
            return chunks

    def end(self) -> None:
        if not self._done:
            raise ConnectionFailed(f"The stream from {self._response.url} ended before the answer did.")

    def completion(self) -> Completion:
        if not self._done:
            raise TierserveError("The stream was closed or failed before its end, so there is no whole answer.")
        with reply_errors(self._response):
            choices = list(self._choices.values())
            for choice in choices:
                # As in a whole reply, a tier has None for the tokens written after the request moved below it.
                if scores := choice.get("tier_logprobs"):
                    most = max(map(len, scores.values()))
                    for row in scores.values():
                        row += [None] * (most - len(row))
            return parse_completion({**self._last, "choices": choices})


def _join(whole: dict[str, Any], chunk: Chunk) -> None:
    """Adds what the model wrote in a chunk, in the shape of a whole reply."""
    whole["text"] += chunk.text
    if not (chunk.reasoning or chunk.tool_call_deltas):
        return
    message = whole.setdefault("message", {"reasoning_content": "", "tool_calls": []})
    message["reasoning_content"] += chunk.reasoning
    calls = message["tool_calls"]
    for delta in chunk.tool_call_deltas:
        if delta.index == len(calls):
            calls.append({"id": delta.id, "type": "function", "function": {"name": delta.name, "arguments": ""}})
        calls[delta.index]["function"]["arguments"] += delta.arguments


def _extend(whole: dict[str, Any], part: Json) -> None:
    """Lists join, objects merge, and any other value replaces the last."""
    for key, value in part.items():
        if isinstance(value, list):
            whole.setdefault(key, []).extend(value)
        elif isinstance(value, dict):
            _extend(whole.setdefault(key, {}), value)
        elif value is not None:
            whole[key] = value


class Stream:
    """Iterate over it for chunks. Leaving its `with` block early stops the work on the server."""

    def __init__(self, response: httpx.Response) -> None:
        self._decoder = _Decoder(response)
        self._chunks = self._read(response)

    def __iter__(self) -> Iterator[Chunk]:
        return self._chunks

    def result(self) -> Completion:
        """Reads whatever is left, and returns the whole answer."""
        for _ in self:
            pass
        return self._decoder.completion()

    def _read(self, response: httpx.Response) -> Iterator[Chunk]:
        with connection_errors(response.url):
            for block in response.iter_bytes():
                yield from self._decoder.feed(block)
        self._decoder.end()


class AsyncStream:
    """`Stream`, for `async for`."""

    def __init__(self, response: httpx.Response) -> None:
        self._decoder = _Decoder(response)
        self._chunks = self._read(response)

    def __aiter__(self) -> AsyncIterator[Chunk]:
        return self._chunks

    async def result(self) -> Completion:
        """Reads whatever is left, and returns the whole answer."""
        async for _ in self:
            pass
        return self._decoder.completion()

    async def _read(self, response: httpx.Response) -> AsyncIterator[Chunk]:
        with connection_errors(response.url):
            async for block in response.aiter_bytes():
                for chunk in self._decoder.feed(block):
                    yield chunk
        self._decoder.end()
