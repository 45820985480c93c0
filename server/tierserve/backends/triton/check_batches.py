"""Made-up steps on which two back ends are compared. Nothing here needs Triton."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from tierserve.backends.base import Setup
from tierserve.backends.batch import Batch, padded_counts
from tierserve.model.kv_layout import PAGE_TOKENS, blocks_for
from tierserve.model.spec import Spec

LONGEST_RUN = 300  # a few tiles of attention, and short enough for the torch back end's whole matrix of scores
LOWER_RUNS = 4  # the most runs that a step adds at lower tiers


def covering_batches(spec: Spec, setup: Setup, counts: Sequence[int] | None = None) -> list[Batch]:
    """A step for each padded count of rows, and so for each graph, with every padded count of outputs among them.

    The tile table is looked up by those two counts alone, so every kernel that can launch runs in some step. The
    largest come first, and leave a context for the small ones.
    """
    heads, top = spec.tiers[-1].kv_heads, len(spec.tiers) - 1
    context = min(setup.context(spec), spec.short_context or spec.seq_len)
    longest = min(LONGEST_RUN, context, setup.pages // heads * PAGE_TOKENS)
    steps = []
    for padded in reversed(counts or padded_counts(setup.max_rows)):
        # More than half of the rows are at the top tier, so that its readout has the padded count by itself.
        whole, rest = divmod(padded // 2 + 1, longest)
        runs = [(top, longest)] * whole + [(top, rest)] * (rest > 0)
        for index, length in enumerate((padded // 16, 3, 1, 1), 1):
            if 0 < length <= min(min(padded, setup.max_rows) - sum(rows for _, rows in runs), longest):
                runs.append((top - -(-top * index // LOWER_RUNS), length))
        steps.append(runs)
    return batches_of(spec, setup, steps, longest)


def batches_of(spec: Spec, setup: Setup, steps: Sequence[Sequence[tuple[int, int]]], longest: int) -> list[Batch]:
    """A step is runs of a tier and a length, widest first. Run i of every step goes on with sequence i, rewriting its
    end where it would grow past `longest`. Runs that the pool cannot hold are left out."""
    heads, blocks, generator = spec.tiers[-1].kv_heads, blocks_for(longest), np.random.default_rng(0)
    count = min(max(map(len, steps)), setup.pages // (heads * blocks), setup.max_outputs)
    pages = generator.permutation(count * heads * blocks).reshape(count, heads, blocks)
    done, last_tiers, batches = np.zeros(count, int), np.zeros(count, int), []
    for step in steps:
        tiers, lengths = np.array(step[:count]).T
        runs, rows = len(tiers), int(lengths.sum())
        if rows > setup.max_rows:
            continue
        starts = np.minimum(done[:runs] * (tiers == last_tiers[:runs]), longest - lengths)
        done[:runs], last_tiers[:runs] = starts + lengths, tiers
        outputs = np.arange(rows) if rows <= setup.max_outputs else lengths.cumsum() - 1
        tokens, carried = generator.integers(setup.sampled_ids, size=rows), np.full(rows, -1)
        arrays = tiers, starts, lengths, pages[:runs], tokens, carried, outputs, tiers.repeat(lengths)[outputs]
        fields: list[Any] = [array.astype(np.int32) for array in arrays]
        batches.append(Batch(*fields))
    return batches
