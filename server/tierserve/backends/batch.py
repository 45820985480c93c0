"""What a back end is given for one step: plain arrays, which do not refer to requests."""

from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

Ints = NDArray[np.int32]
Floats = NDArray[np.float32]


@dataclass(frozen=True)
class Batch:
    """The tokens of one step, one to a row.

    A run is some consecutive tokens of one sequence, and the rows are the runs end to end. Runs
    are sorted by tier, widest first, so the rows of any range of tiers are contiguous. An output
    asks for the logits of a row at the row's tier or, where tiers nest, a lower one. Outputs are
    sorted likewise, and there may be none.
    """

    tiers: Ints  # [runs]
    starts: Ints  # [runs] the position of the run's first token; the KV before it is in the cache
    lengths: Ints  # [runs]
    # The page table, [page rows, kv_heads, blocks]. Entries past a run's last position or its tier's heads are stale.
    pages: Ints
    tokens: Ints  # [rows]
    carried: Ints  # [rows] which output of the previous step sampled this row's token, or -1 to read `tokens`
    output_rows: Ints  # [outputs]
    output_tiers: Ints  # [outputs]
    horizons: Ints | None = None  # [runs] as `Lineup.horizon` gives them; None if no sequence has passed the first
    page_rows: Ints | None = None  # [runs] each run's row of `pages`; None if run i has row i
    # [runs] a version number of each run's row of `pages`. A back end that has a copy of the row with the same stamp
    # need not copy it again. With None, every run's row is copied.
    page_stamps: NDArray[np.int64] | None = None

    @property
    def run_rows(self) -> Ints:
        """Each run's row of `pages`."""
        return np.arange(len(self.tiers), dtype=np.int32) if self.page_rows is None else self.page_rows

    @property
    def row_tiers(self) -> Ints:
        return np.repeat(self.tiers, self.lengths)

    @property
    def row_runs(self) -> Ints:
        return np.repeat(np.arange(len(self.tiers), dtype=np.int32), self.lengths)

    @property
    def first_rows(self) -> Ints:
        return np.cumsum(self.lengths, dtype=np.int32) - self.lengths

    @property
    def positions(self) -> Ints:
        return np.arange(len(self.tokens), dtype=np.int32) + np.repeat(self.starts - self.first_rows, self.lengths)

    def angle_starts(self, short_context: int | None) -> Ints:
        """Each run's first row in the rotary table, in which long sequences come after short ones."""
        if short_context is None or self.horizons is None:
            return self.starts
        return np.where(self.horizons > short_context, self.starts + short_context, self.starts)

    def angle_rows(self, short_context: int | None) -> Ints:
        return self.positions + np.repeat(self.angle_starts(short_context) - self.starts, self.lengths)


@dataclass(frozen=True)
class SamplingBatch:
    """The sampling parameters of each output. `sampling.sample` defines the result."""

    temperature: Floats  # 0 is greedy; anything else is at least 1e-5
    top_k: Ints  # 0 keeps all
    top_p: Floats
    min_p: Floats
    keys: NDArray[np.uint64]  # seed the Gumbel noise; see `sampling.noise_keys`


def stairs(tiers: Ints, tier_count: int) -> Ints:
    """Entry t counts the items at tier t or above, so tiers [a, b) are items [stairs[b], stairs[a])."""
    return np.cumsum(np.bincount(tiers, minlength=tier_count + 1)[::-1], dtype=np.int32)[::-1].copy()


def power_of_two(count: int) -> int:
    """Rounds `count` up to a power of two."""
    return 1 << (count - 1).bit_length()


def padded_counts(most: int) -> list[int]:
    """The sizes that a GPU step is padded to. Powers of two are enough, as a program for padding ends at once."""
    return [1 << exponent for exponent in range(power_of_two(most).bit_length())]
