"""The two clients. They only move bytes and wait: every decision is in `_call` and `_stream`."""

import os
import time
from collections.abc import AsyncIterator, Iterator, Mapping
from contextlib import (
    AbstractAsyncContextManager,
    AbstractContextManager,
    aclosing,
    asynccontextmanager,
    closing,
    contextmanager,
)
from typing import Generic, Self, TypeVar, Unpack

import anyio
import httpx

from tierserve_client import _call
from tierserve_client._call import Call, T
from tierserve_client._errors import TierserveError, connection_errors, response_error
from tierserve_client._options import Messages, Options, Prompt
from tierserve_client._results import Completion, Tier
from tierserve_client._stream import AsyncStream, Stream

_Http = TypeVar("_Http", httpx.Client, httpx.AsyncClient)


class _Base(Generic[_Http]):
    _http_class: type[_Http]

    def __init__(
        self,
        url: str | None = None,
        *,
        api_key: str | None = None,
        timeout: float | None = 600.0,
        max_retries: int = 2,
        headers: Mapping[str, str] | None = None,
    ) -> None:
        """`url` defaults to $TIERSERVE_URL and then to http://127.0.0.1:8000, and `api_key` to $TIERSERVE_API_KEY.

        `timeout` is how many seconds the server may stay silent.
        """
        url = url or os.environ.get("TIERSERVE_URL") or "http://127.0.0.1:8000"
        if not url.startswith(("http://", "https://")):
            raise ValueError(f"The URL must start with http:// or https://, and {url!r} does not.")
        api_key = (api_key or os.environ.get("TIERSERVE_API_KEY", "")).strip()
        self._max_retries = max_retries
        self._http: _Http = self._http_class(
            base_url=url.rstrip("/").removesuffix("/v1"),
            headers={**({"Authorization": f"Bearer {api_key}"} if api_key else {}), **(headers or {})},
            timeout=httpx.Timeout(timeout, connect=min(timeout or 5.0, 5.0)),
            # No limit, since a wait for a connection would use up the budget. Idle ones expire before a server's do.
            limits=httpx.Limits(max_connections=None, max_keepalive_connections=20, keepalive_expiry=4),
        )


class Client(_Base[httpx.Client]):
    """A client for one server. It may be shared between threads."""

    _http_class = httpx.Client

    def complete(self, prompt: Prompt | None = None, **options: Unpack[Options]) -> Completion:
        """Continues text or token ids, or each of a list of them. With no prompt, it starts a new document."""
        return self._fetch(_call.completion(prompt, options))

    def chat(self, messages: Messages, **options: Unpack[Options]) -> Completion:
        """Answers messages such as `[{"role": "user", "content": "Hello"}]`, in text or by calling `tools`."""
        return self._fetch(_call.chat(messages, options))

    def stream(self, prompt: Prompt | None = None, **options: Unpack[Options]) -> AbstractContextManager[Stream]:
        """`complete`, chunk by chunk: `with client.stream(prompt) as stream: ...`"""
        return self._stream(_call.completion(prompt, options))

    def stream_chat(self, messages: Messages, **options: Unpack[Options]) -> AbstractContextManager[Stream]:
        """`chat`, chunk by chunk."""
        return self._stream(_call.chat(messages, options))

    def tiers(self) -> list[Tier]:
        """The server's tiers, lowest first."""
        return self._fetch(_call.tiers())

    def close(self) -> None:
        self._http.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def _fetch(self, call: Call[T]) -> T:
        return call.result(self._send(call, stream=False))

    @contextmanager
    def _stream(self, call: Call[Completion]) -> Iterator[Stream]:
        with closing(self._send(call.streamed(), stream=True)) as response:
            yield Stream(response)

    def _send(self, call: Call[T], stream: bool) -> httpx.Response:
        while True:
            try:
                with connection_errors(self._http.base_url):
                    response = self._http.send(call.request(self._http), stream=stream)
                    if response.is_success:
                        return response
                    response.read()
                raise response_error(response)
            except TierserveError as error:
                pause = call.pause_after(error, self._max_retries)
            time.sleep(pause)


class AsyncClient(_Base[httpx.AsyncClient]):
    """`Client`, with the same methods and arguments, for `await` and `async with`."""

    _http_class = httpx.AsyncClient

    async def complete(self, prompt: Prompt | None = None, **options: Unpack[Options]) -> Completion:
        return await self._fetch(_call.completion(prompt, options))

    async def chat(self, messages: Messages, **options: Unpack[Options]) -> Completion:
        return await self._fetch(_call.chat(messages, options))

    def stream(
        self, prompt: Prompt | None = None, **options: Unpack[Options]
    ) -> AbstractAsyncContextManager[AsyncStream]:
        return self._stream(_call.completion(prompt, options))

    def stream_chat(self, messages: Messages, **options: Unpack[Options]) -> AbstractAsyncContextManager[AsyncStream]:
        return self._stream(_call.chat(messages, options))

    async def tiers(self) -> list[Tier]:
        return await self._fetch(_call.tiers())

    async def aclose(self) -> None:
        await self._http.aclose()

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *_: object) -> None:
        await self.aclose()

    async def _fetch(self, call: Call[T]) -> T:
        return call.result(await self._send(call, stream=False))

    @asynccontextmanager
    async def _stream(self, call: Call[Completion]) -> AsyncIterator[AsyncStream]:
        async with aclosing(await self._send(call.streamed(), stream=True)) as response:
            yield AsyncStream(response)

    async def _send(self, call: Call[T], stream: bool) -> httpx.Response:
        while True:
            try:
                with connection_errors(self._http.base_url):
                    response = await self._http.send(call.request(self._http), stream=stream)
                    if response.is_success:
                        return response
                    await response.aread()
                raise response_error(response)
            except TierserveError as error:
                pause = call.pause_after(error, self._max_retries)
            await anyio.sleep(pause)
