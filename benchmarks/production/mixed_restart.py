"""A rolling restart of two replicas of a ladder behind HAProxy, under the soak's requests.

The bad neighbours stay away, since they would try the proxy and not the server.
"""

import asyncio
import random
from collections import Counter
from collections.abc import Iterator
from contextlib import ExitStack

import uvloop

from benchmarks.figures import Figure
from benchmarks.production.clients import FAULTS, send, session_for
from benchmarks.production.replicas import Replicas
from benchmarks.production.traffic import ROUTES, Errand, errands
from benchmarks.production.trial import Options, on_a_ladder
from tierserve.bench.client import Target
from tierserve.bench.load import tier_names

MODELS = ()
CLIENTS = 16


def run(options: Options) -> list[Figure]:
    seen: Counter[str] = Counter()
    with ExitStack() as stack:
        pair = Replicas(stack.enter_context(on_a_ladder(options)), stack)
        uvloop.run(_load_and_roll(pair, seen))
        rolling = pair.figures()
    return [
        Figure("requests", seen["requests"]),
        *(Figure(f"  {kind}", seen[kind], at_least=1) for kind in (*ROUTES, "with tools")),
        *rolling,
        *(Figure(fault, seen[fault], at_most=0) for fault in FAULTS),
    ]


async def _load_and_roll(pair: Replicas, seen: Counter[str]) -> None:
    target, rng = Target(pair.proxy.url, timeout=60), random.Random(0)
    tiers = await tier_names(target)

    def endless() -> Iterator[Errand]:
        while True:
            yield from errands(rng, 100, tiers, rng.choice(tiers))

    async def client(pending: Iterator[Errand]) -> None:
        while not pair.rolled.is_set():
            await send(session, target, next(pending), seen)

    async with session_for(target) as session:
        await asyncio.gather(asyncio.to_thread(pair.roll), *map(client, [endless()] * CLIENTS))
