"""The path of a request through any route that has a body: read it, plan it, submit it, and send its answers."""

import asyncio
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from functools import partial
from itertools import chain
from typing import TypeVar

import orjson
from fastapi import Request, Response
from starlette.types import Message, Receive, Scope, Send

from tierserve.api import unknown_fields
from tierserve.api.body import parse_json
from tierserve.api.dispatch import Exchange
from tierserve.api.headers import unknown_headers, with_headers
from tierserve.api.protocol import GenerationBody, Json, Wire
from tierserve.api.service import Service, service_of
from tierserve.errors import InvalidRequest
from tierserve.serving.conversation import Conversation
from tierserve.serving.fields import Fields
from tierserve.serving.generation import Generation
from tierserve.serving.planner import Planner
from tierserve.serving.request import GenerationRequest

AnyBody = TypeVar("AnyBody", bound=Fields)
Body = TypeVar("Body", bound=GenerationBody)

TRACE_HEADERS = ("traceparent", "tracestate")
STREAM_HEADERS = [
    (b"content-type", b"text/event-stream; charset=utf-8"),
    (b"cache-control", b"no-cache"),
    (b"x-accel-buffering", b"no"),  # or nginx would hold the tokens back
]


async def generate(request: Request, kind: type[Body], wire: Callable[[Body, Generation, Planner], Wire]) -> Response:
    service = service_of(request)
    raw = await service.bodies.read(request)  # first: a reply to a client that is still sending can be lost
    planner = service.accepting().planner

    def read() -> tuple[Body, GenerationRequest, bool]:
        body = _read(request, kind, raw)
        body = with_headers(body, request.headers, model_pins=planner.served.tier_in(body.model) is not None)
        return body, (plain := body.request()), plain.has_grammar

    with _blaming(kind.own_names):
        body, plain, slow = await service.lanes.run(len(raw), read)
        plan = partial(planner.plan, plain, request.state.arrival)
        generation = await service.lanes.run(len(raw), plan, schema=slow, chat=isinstance(plain.input, Conversation))
    trace_headers = {name: request.headers[name] for name in TRACE_HEADERS if name in request.headers}
    exchange = Exchange(generation, request.state.request_id, trace_headers, body.stream)
    return AnswerResponse(service, exchange, wire(body, generation, planner))


async def look_up(request: Request, kind: type[AnyBody], handle: Callable[[Planner, AnyBody], Json]) -> Response:
    """For a route that does not need the engine."""
    service = service_of(request)
    raw = await service.bodies.read(request)
    planner = service.running().planner

    def reply() -> bytes:
        return orjson.dumps(handle(planner, _read(request, kind, raw)))

    return Response(await service.lanes.run(len(raw), reply, chat=True), media_type="application/json")


def _read(request: Request, kind: type[AnyBody], raw: bytes) -> AnyBody:
    body = kind.read(parse_json(raw))
    if ignored := service_of(request).unknown_fields.report(chain(body.unknown(), unknown_headers(request.headers))):
        request.state.headers.append((unknown_fields.HEADER.encode(), ignored.encode()))
    return body


@contextmanager
def _blaming(own_names: Mapping[str, str]) -> Iterator[None]:
    try:
        yield
    except InvalidRequest as error:
        error.param = error.param and own_names.get(error.param, error.param)
        raise


class AnswerResponse(Response):
    """Submits the work, and stops it if the client goes. No status is sent before the engine has admitted it."""

    def __init__(self, service: Service, exchange: Exchange, wire: Wire) -> None:
        super().__init__()
        self._service, self._exchange, self._wire = service, exchange, wire

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        exchange, dispatcher = self._exchange, self._service.running().dispatcher
        gone = asyncio.ensure_future(receive())  # the body has been read, so only a disconnect can come
        gone.add_done_callback(lambda _: dispatcher.cancel(exchange))
        dispatcher.submit(exchange)
        try:
            while not (exchange.error or exchange.over or (exchange.streamed and exchange.admitted)):
                await exchange.change()
            if exchange.error:
                raise exchange.error
            if gone.done():
                return
            if exchange.streamed:  # in a task of its own, or each token would resume all the framework's frames
                await asyncio.create_task(self._stream(send, gone))
            else:
                body = await self._service.lanes.run(self._wire.weight, self._wire.whole)
                await Response(body, media_type="application/json")(scope, receive, send)
        finally:
            gone.cancel()

    async def _stream(self, send: Send, gone: asyncio.Future[Message]) -> None:
        exchange, wire = self._exchange, self._wire
        most = wire.events_per_write
        await send({"type": "http.response.start", "status": 200, "headers": STREAM_HEADERS})
        while not gone.done():
            if exchange.error:
                await send({"type": "http.response.body", "body": wire.failure(exchange.error)})
                return
            events = wire.chunks(most)
            if wire.sent_all:
                await send({"type": "http.response.body", "body": b"".join(events) + wire.ending()})
                return
            if events:
                await send({"type": "http.response.body", "body": b"".join(events), "more_body": True})
            await (asyncio.sleep(0) if len(events) >= most else exchange.change())
