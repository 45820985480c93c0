"""Loads a ladder, measures it, and says which tiers are not worth serving."""

import logging
import math
from collections.abc import Sequence
from dataclasses import asdict, dataclass, replace

from tierserve.backends import memory_budget
from tierserve.backends.choose import choose_backends
from tierserve.comparison.quality import measure_quality
from tierserve.comparison.speed import measure_speed
from tierserve.errors import TierserveError
from tierserve.model.kv_layout import PAGE_TOKENS, blocks_for
from tierserve.model.ladder import Ladder

log = logging.getLogger(__name__)

WINDOW = 512  # tokens that are scored as one document
STREAMS = 16
CONTEXT = 128  # of each stream while it is timed
SPEED_TIE = 1.05  # two timings of one tier differ by about this much
LOSS_TIE = 0.01  # nats; on a short text, rounding the weights moves the loss this far either way


@dataclass(frozen=True, kw_only=True)
class TierReport:
    name: str
    model: str
    dtype: str
    parameters: int
    loss: float
    kl_from_top: float
    same_top_token: float
    tokens_per_second: float
    tokens_per_second_16_streams: float
    weight_bytes: int
    kv_bytes_per_token: int
    dominated_by: str | None = None  # the best tier that is better and no slower


@dataclass(frozen=True, kw_only=True)
class Report:
    backend: str
    device: str
    threads: int
    tokens: int
    window: int
    context: int
    weight_bytes: int  # of all tiers together, counting shared weights once
    tiers: list[TierReport]


def compare(
    ladder: Ladder, ids: list[int], *, device: str, backend: str, threads: int | None, kv_cache_mb: float | None
) -> Report:
    lineup = ladder.lineup
    window = min(WINDOW, lineup.seq_len)
    context, megabytes = _share_pool(ladder, window, kv_cache_mb)
    log.info("Loading %s", ", ".join(f"{rung.model.name}:{rung.dtype}" for rung in ladder.rungs))
    backends = choose_backends(ladder, device=device, backend=backend, threads=threads, kv_cache_mb=megabytes)
    qualities = measure_quality(backends, lineup, ids, ladder.top.vocabulary.start_id, window)
    log.info("Timing each tier")
    alone, together = (measure_speed(backends, lineup, streams, context) for streams in (1, STREAMS))
    tiers = [
        TierReport(
            name=tier.name,
            model=tier.model,
            dtype=tier.dtype,
            parameters=tier.parameters,
            **asdict(qualities[tier.index]),
            tokens_per_second=alone[tier.index],
            tokens_per_second_16_streams=together[tier.index],
            weight_bytes=memory_budget.weight_bytes(ladder.rungs[tier.rung], tier.level),
            kv_bytes_per_token=tier.kv_bytes,
        )
        for tier in lineup.tiers
    ]
    top = backends.rungs[-1]
    return Report(
        backend=top.name,
        device=str(top.setup.device),
        threads=top.setup.threads,
        tokens=len(ids),
        window=window,
        context=context,
        weight_bytes=sum(map(memory_budget.weight_bytes, ladder.rungs)),
        tiers=[replace(tier, dominated_by=dominated_by(tier, tiers)) for tier in tiers],
    )


def dominated_by(tier: TierReport, tiers: Sequence[TierReport]) -> str | None:
    """The best tier that is both better than `tier` and no slower, if there is one."""

    def beats(other: TierReport) -> bool:
        tied = abs(tier.loss - other.loss) <= LOSS_TIE
        worse = tier.kl_from_top > other.kl_from_top if tied else tier.loss > other.loss
        return (
            worse
            and tier.tokens_per_second <= SPEED_TIE * other.tokens_per_second
            and tier.tokens_per_second_16_streams <= SPEED_TIE * other.tokens_per_second_16_streams
        )

    best = min(filter(beats, tiers), key=lambda other: other.loss, default=None)
    return best.name if best else None


def _share_pool(ladder: Ladder, window: int, bound: float | None) -> tuple[int, float]:
    """The context at which streams are timed, and the KV pool's megabytes. A `bound` may shorten the context."""
    block = memory_budget.block_frames(ladder) * ladder.kv_layout().frame_bytes / memory_budget.MB
    each = blocks_for(min(CONTEXT, ladder.lineup.seq_len))
    if bound is not None:
        if bound < (least := max(blocks_for(window), STREAMS) * block):
            raise TierserveError(
                f"--kv-cache-mb {bound:g} is too small to compare in: give {math.ceil(least)} or more."
            )
        each = min(each, int(bound // (STREAMS * block)))
    return min(each * PAGE_TOKENS, ladder.lineup.seq_len), max(STREAMS * each, blocks_for(window)) * block
