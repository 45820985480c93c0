"""The completions and chat routes."""

import asyncio
import re

from fastapi import APIRouter, Request, Response
from starlette.types import Message, Receive, Scope, Send

from tierserve.api import documents
from tierserve.api.body import HEAVY_BYTES, parse_json
from tierserve.api.dispatch import Exchange
from tierserve.api.planner import Plan
from tierserve.api.schemas import ChatRequest, CompletionRequest
from tierserve.api.service import Service, service_of
from tierserve.api.wire import DONE, ChatWire, CompletionWire, Wire, event

router = APIRouter(tags=["Generation"])

EVENTS_PER_WRITE = 64  # a reader that has fallen behind catches up in pieces, between other streams' turns
TRACE_HEADERS = ("traceparent", "tracestate")
_MAY_HAVE_SCHEMA = re.compile(rb"response_format|\\u00[567]")  # JSON may spell a key with escapes
STREAM_HEADERS = [
    (b"content-type", b"text/event-stream; charset=utf-8"),
    (b"cache-control", b"no-cache"),
    (b"x-accel-buffering", b"no"),  # or nginx would hold the tokens back
]


@router.post("/v1/completions", **documents.operation(documents.Completion, CompletionRequest, streams=True))
async def completions(request: Request) -> Response:
    """Continues a prompt, at a named tier or at the highest that keeps a latency budget."""
    return await _prepare(request, CompletionRequest, CompletionWire)


@router.post("/v1/chat/completions", **documents.operation(documents.ChatCompletion, ChatRequest, streams=True))
async def chat_completions(request: Request) -> Response:
    """Answers a conversation, at a named tier or at the highest that keeps a latency budget."""
    return await _prepare(request, ChatRequest, ChatWire)


async def _prepare(request: Request, kind: type[CompletionRequest | ChatRequest], wire: type[Wire]) -> Response:
    service = service_of(request)
    raw = await service.bodies.read(request)  # first: a reply to a client that is still sending can be lost
    planner = service.accepting().planner

    def prepare() -> tuple[CompletionRequest | ChatRequest, Plan]:
        body = kind.read(parse_json(raw))
        return body, planner.plan(body, request.headers, request.state.arrival)

    body, plan = await service.lanes.run(len(raw), prepare, schema=bool(_MAY_HAVE_SCHEMA.search(raw, 0, HEAVY_BYTES)))
    trace_headers = {name: request.headers[name] for name in TRACE_HEADERS if name in request.headers}
    exchange = Exchange(*plan, request.state.request_id, trace_headers, body.stream)
    return Reply(service, exchange, wire(body, plan, planner))


class Reply(Response):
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
        most = 1 if wire.body.echo else EVENTS_PER_WRITE  # one echo can hold a whole context's scores
        await send({"type": "http.response.start", "status": 200, "headers": STREAM_HEADERS})
        while not gone.done():
            if exchange.error:
                await send({"type": "http.response.body", "body": event({"error": exchange.error.fields}) + DONE})
                return
            events = wire.chunks(most)
            if wire.sent_all:
                await send({"type": "http.response.body", "body": b"".join(events) + wire.ending()})
                return
            if events:
                await send({"type": "http.response.body", "body": b"".join(events), "more_body": True})
            await (asyncio.sleep(0) if len(events) >= most else exchange.change())
