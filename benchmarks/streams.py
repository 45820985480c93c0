"""Times requests that all start together."""

from collections.abc import Sequence

import uvloop

from tierserve.bench.load import replay
from tierserve.bench.wire import Target
from tierserve.bench.workload import Call


def seconds_for(url: str, calls: Sequence[Call], stream: bool = True) -> float:
    """From the first request sent to the last token received. Every call must get all that it asked for."""
    results = uvloop.run(replay(Target(url, stream=stream), calls))
    for result in results:
        if result.status != "ok" or result.tokens != result.call.output:
            raise RuntimeError(f"A request got {result.tokens} of {result.call.output} tokens. {result.error}")
    return max(result.sent + result.latency for result in results) - min(result.sent for result in results)
