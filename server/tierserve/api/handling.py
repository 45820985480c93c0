"""The path of a request through any route that has a body: read it, tokenize it, submit it, and send its answers."""

import asyncio
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from functools import partial
from itertools import chain
from typing import TypeVar

import orjson
from fastapi import Request, Response
from starlette.types import Message, Receive, Scope, Send

from tierserve.api.dispatch import Exchange
from tierserve.api.http import unknown_fields
from tierserve.api.http.body import parse_json
from tierserve.api.http.tier_headers import unknown_headers, with_headers
from tierserve.api.protocol import GenerationBody, Json, ResponseWriter
from tierserve.api.service import Service, service_of
from tierserve.errors import InvalidRequest
from tierserve.serving.conversation import Conversation
from tierserve.serving.fields import Fields
from tierserve.serving.generation import Generation
from tierserve.serving.input_processor import InputProcessor
from tierserve.serving.request import GenerationRequest

AnyBody = TypeVar("AnyBody", bound=Fields)
Body = TypeVar("Body", bound=GenerationBody)

TRACE_HEADERS = ("traceparent", "tracestate")
STREAM_HEADERS = [
    (b"content-type", b"text/event-stream; charset=utf-8"),
    (b"cache-control", b"no-cache"),
    (b"x-accel-buffering", b"no"),  # or nginx would hold the tokens back
]


async def generate(
    request: Request, body_type: type[Body], writer: Callable[[Body, Generation, InputProcessor], ResponseWriter]
) -> Response:
    service = service_of(request)
    raw = await service.body_reader.read(request)  # before any refusal, which a client that is still sending can miss
    processor = service.require_accepting().processor

    def read() -> tuple[Body, GenerationRequest, bool]:
        body = _read(request, body_type, raw)
        body = with_headers(body, request.headers, model_pins_tier=processor.served.tier_suffix(body.model) is not None)
        return body, (plain := body.request()), plain.has_grammar

    with _errors_in_protocol_names(body_type.protocol_names):
        body, plain, has_grammar = await service.thread_pools.run(len(raw), read)
        process = partial(processor.process, plain, request.state.arrival)
        generation = await service.thread_pools.run(
            len(raw), process, schema=has_grammar, chat=isinstance(plain.input, Conversation)
        )
    trace_headers = {name: request.headers[name] for name in TRACE_HEADERS if name in request.headers}
    exchange = Exchange(generation, request.state.request_id, trace_headers, body.stream)
    return AnswerResponse(service, exchange, writer(body, generation, processor))


async def answer_without_engine(
    request: Request, body_type: type[AnyBody], handle: Callable[[InputProcessor, AnyBody], Json]
) -> Response:
    """Reads the body and replies with what `handle` returns, for routes such as /tokenize."""
    service = service_of(request)
    raw = await service.body_reader.read(request)
    processor = service.require_loaded().processor

    def reply() -> bytes:
        return orjson.dumps(handle(processor, _read(request, body_type, raw)))

    return Response(await service.thread_pools.run(len(raw), reply, chat=True), media_type="application/json")


def _read(request: Request, body_type: type[AnyBody], raw: bytes) -> AnyBody:
    body = body_type.read(parse_json(raw))
    if ignored := service_of(request).unknown_fields.report(chain(body.unknown(), unknown_headers(request.headers))):
        request.state.headers.append((unknown_fields.HEADER.encode(), ignored.encode()))
    return body


@contextmanager
def _errors_in_protocol_names(protocol_names: Mapping[str, str]) -> Iterator[None]:
    try:
        yield
    except InvalidRequest as error:
        error.param = error.param and protocol_names.get(error.param, error.param)
        raise


class AnswerResponse(Response):
    """Submits the work, and stops it if the client goes. No status is sent before the engine has admitted it."""

    def __init__(self, service: Service, exchange: Exchange, writer: ResponseWriter) -> None:
        super().__init__()
        self._service, self._exchange, self._writer = service, exchange, writer

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        exchange, dispatcher = self._exchange, self._service.require_loaded().dispatcher
        disconnect = asyncio.ensure_future(receive())  # the body has been read, so only a disconnect can come
        disconnect.add_done_callback(lambda _: dispatcher.cancel(exchange))
        dispatcher.submit(exchange)
        try:
            while not (exchange.error or exchange.finished or (exchange.streamed and exchange.admitted)):
                await exchange.wait_for_change()
            if exchange.error:
                raise exchange.error
            if disconnect.done():
                return
            if exchange.streamed:  # in a task of its own, or each token would resume all the framework's frames
                await asyncio.create_task(self._stream(send, disconnect))
            else:
                body = await self._service.thread_pools.run(self._writer.estimated_bytes, self._writer.whole)
                await Response(body, media_type="application/json")(scope, receive, send)
        finally:
            disconnect.cancel()

    async def _stream(self, send: Send, disconnect: asyncio.Future[Message]) -> None:
        exchange, writer = self._exchange, self._writer
        most = writer.events_per_write
        await send({"type": "http.response.start", "status": 200, "headers": STREAM_HEADERS})
        while not disconnect.done():
            if exchange.error:
                await send({"type": "http.response.body", "body": writer.failure(exchange.error)})
                return
            events = writer.chunks(most)
            if writer.sent_all:
                await send({"type": "http.response.body", "body": b"".join(events) + writer.ending()})
                return
            if events:
                await send({"type": "http.response.body", "body": b"".join(events), "more_body": True})
            await (asyncio.sleep(0) if len(events) >= most else exchange.wait_for_change())
