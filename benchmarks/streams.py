"""Times requests that all start together, and streams that run alone."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import uvloop

from benchmarks.figures import Figure
from benchmarks.roofline import measure_roofline
from tierserve.bench.client import Target
from tierserve.bench.load import replay
from tierserve.bench.workload import Call


class LoneStream(NamedTuple):
    tokens_per_second: float
    bandwidth_share: float

    def figure(self, name: str, least_share: float) -> Figure:
        text = f"{self.tokens_per_second:.1f} tokens/s, {self.bandwidth_share:.0%} of bandwidth"
        return Figure(name, self.bandwidth_share, least_share, form="{:.0%}", text=text)


def seconds_for(url: str, calls: Sequence[Call], stream: bool = True) -> float:
    """From the first request sent to the last token received. Every call must get all that it asked for."""
    results = uvloop.run(replay(Target(url, stream=stream), calls))
    for result in results:
        if result.status != "ok" or result.tokens != result.call.output:
            raise RuntimeError(f"A request got {result.tokens} of {result.call.output} tokens. {result.error}")
    return max(result.sent + result.latency for result in results) - min(result.sent for result in results)


def token_seconds(url: str, call: Call) -> float:
    """The time from one streamed token to the next."""
    (result,) = uvloop.run(replay(Target(url), [call]))
    if result.per_token is None:
        raise RuntimeError(f"A stream failed: {result.error}")
    return result.per_token


def lone_streams(url: str, streams: list[tuple[Call, int]], threads: int, rounds: int) -> list[LoneStream]:
    """Takes calls and the bytes that each step reads.

    On a shared host the bandwidth drifts from minute to minute, so each round measures it again.
    """
    found = []
    for _ in range(rounds):
        bandwidth = measure_roofline(threads).bytes_per_second
        speeds = [1 / token_seconds(url, each) for each, _ in streams]
        found.append([(speed, speed * read / bandwidth) for speed, (_, read) in zip(speeds, streams, strict=True)])
    return [LoneStream(*each) for each in np.median(found, axis=0).tolist()]
