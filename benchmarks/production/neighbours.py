"""The soak's bad neighbours: clients that stall, flood, or send what is costly to read."""

import asyncio
import gzip
import random
from collections import Counter
from collections.abc import Callable, Container
from contextlib import suppress
from itertools import cycle, islice
from typing import Literal, NamedTuple

import orjson

from benchmarks.production.clients import note
from benchmarks.production.traffic import ROUTES, Json, saying
from tierserve.api.http.limits import MAX_BODY_BYTES

PATIENCE = 120  # seconds for the server to end a connection
CHUNKED = b"POST /v1/completions HTTP/1.1\r\nhost: soak\r\ntransfer-encoding: chunked\r\n\r\n2\r\n{}\r\n0\r\n"
LARGE_PAGE = b"GET /playground/swagger-ui-bundle.js HTTP/1.1\r\nhost: soak\r\n\r\n"
ARRAYS = b'{"x": [%b0]}' % (b"[[]]," * (MAX_BODY_BYTES // 5 - 10))


class Neighbour(NamedTuple):
    """It sends some bytes, and then reads until the server closes, hangs up, sends `filler` for ever, or stalls."""

    name: str
    sent: Callable[[], bytes]  # made only when its turn comes, since it may be megabytes
    statuses: Container[int | None] = ()  # that it may read; None is a close with no response
    then: Literal["read", "hang up", "flood", "never read"] = "read"
    filler: bytes = b""


def neighbours(rng: random.Random, count: int, tier: str) -> list[Neighbour]:
    """Each kind in turn, and at least once. Any work that they cause is on `tier`."""

    def post(
        body: bytes | Callable[[str], Json], headers: str = "connection: close\r\n", version: str = "1.1"
    ) -> bytes:
        route = rng.choice(ROUTES)
        content = body if isinstance(body, bytes) else orjson.dumps(body(route) | {"tier": tier})
        head = f"POST /v1/{route} HTTP/{version}\r\nhost: soak\r\n{headers}content-length: {len(content)}\r\n\r\n"
        return head.encode() + content

    def long(route: str) -> Json:
        return saying(route, "Once", 120) | {"ignore_eos": True}

    def wide(route: str) -> Json:
        key = rng.getrandbits(16)  # or the server would remember it
        schema = {"type": "object", "properties": {f"{key}_{index}": {"type": "null"} for index in range(4000)}}
        return saying(route, "Once", 4) | {"guided_json": schema}

    kinds = [
        Neighbour("silence", bytes, [None]),
        Neighbour("half a head", lambda: post(long)[:30], [408]),
        Neighbour("half a body", lambda: post(long)[:-10], [408]),
        Neighbour("endless trailers", lambda: CHUNKED, then="flood", filler=b"trailer: %b\r\n" % (b"x" * 60_000)),
        Neighbour("never reading", lambda: LARGE_PAGE * 100, then="never read"),
        Neighbour("a wide schema", lambda: post(wide), [200, 400]),
        Neighbour("8 MiB of arrays", lambda: post(ARRAYS), [400, 429]),
        Neighbour("a million emoji", lambda: post(lambda route: saying(route, "🦊" * 10**6, 1)), [400, 429]),
        Neighbour("pipelining", lambda: post(long, "") + post(long, ""), then="hang up"),
        Neighbour(
            "HTTP/1.0", lambda: post(lambda route: saying(route, "Once", 8) | {"stream": True}, "", "1.0"), [200]
        ),
        Neighbour("gzip", lambda: post(gzip.compress(b"{}"), "content-encoding: gzip\r\nconnection: close\r\n"), [415]),
        Neighbour("HEAD", lambda: b"HEAD %b HTTP/1.0\r\n\r\n" % rng.choice([b"/", b"/metrics"]), [200]),
    ]
    return list(islice(cycle(kinds), max(count, len(kinds))))


async def misbehave(port: int, neighbour: Neighbour, seen: Counter[str]) -> None:
    seen.update(["requests", "bad neighbours"])
    reader, writer = await asyncio.open_connection("127.0.0.1", port)
    try:
        async with asyncio.timeout(PATIENCE):
            writer.write(neighbour.sent())
            if neighbour.then == "read":
                _judge(neighbour, await reader.read(), seen)
            elif neighbour.then == "hang up":
                seen["abandoned"] += 2
                await asyncio.sleep(0.02)
            else:
                await _until_cut_off(writer, neighbour)
    except TimeoutError:
        note(seen, "hung", neighbour.name)
    except ConnectionError as error:
        note(seen, "cut off", f"{neighbour.name} got {error!r}")
    finally:
        writer.transport.abort()


async def _until_cut_off(writer: asyncio.StreamWriter, neighbour: Neighbour) -> None:
    """A client that does not read learns of a close only by writing. A blank line between requests means nothing."""
    with suppress(ConnectionError):
        while not writer.is_closing():
            writer.write(neighbour.filler or b"\r\n")
            await writer.drain()
            await asyncio.sleep(0 if neighbour.then == "flood" else 0.5)


def _judge(neighbour: Neighbour, response: bytes, seen: Counter[str]) -> None:
    head = response.partition(b"\r\n\r\n")[0]
    status = int(head.split()[1]) if head else None
    seen["malformed"] += status == 400
    if status not in neighbour.statuses or b"chunked" in head:
        note(seen, "5xx" if status and status >= 500 else "wrong status", f"{neighbour.name} got {response[:500]!r}")
