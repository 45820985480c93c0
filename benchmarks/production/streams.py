"""1,000 streams, all open at once, over all tiers."""

from itertools import accumulate, cycle, islice

import uvloop

from benchmarks.figures import Figure
from benchmarks.production.trial import Options, idle_figures, settle
from tierserve.bench.client import Target
from tierserve.bench.load import replay, tier_names
from tierserve.bench.workload import Call

MODELS = ()
STREAMS, PROMPT, OUTPUT = 1000, 16, 128


def run(options: Options) -> list[Figure]:
    count = round(STREAMS * options.scale)
    with options.serve() as server:
        target = Target(server.url, timeout=300)
        tiers = cycle(uvloop.run(tier_names(target)))
        calls = [Call(0.0, PROMPT, OUTPUT, {"tier": tier}) for tier in islice(tiers, count)]
        results = uvloop.run(replay(target, calls))
        after = settle(server)

    changes = sorted(change for r in results for change in ((r.sent, 1), (r.sent + r.latency, -1)))
    whole = sum(result.status == "ok" and result.tokens == OUTPUT for result in results)
    seconds = changes[-1][0]
    return [
        Figure("most streams open at once", max(accumulate(step for _, step in changes)), at_least=count),
        Figure("streams that finished with every token", whole, at_least=count),
        Figure("seconds for all", seconds),
        Figure("tokens a second", sum(result.tokens for result in results) / seconds),
        *idle_figures(after),
    ]
