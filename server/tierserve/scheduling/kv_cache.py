"""The block manager and prefix cache: which sequence holds which frames of the KV pool. No tensor is touched here.

A strip is one block's pages for one group of heads. Group k is the heads that tier k adds to the tiers within it, and a
tier holds its own group and theirs. So in a supernet moving down frees strips, and a cached prefix serves every tier at
or below its writer's. Any other tier has one group, which it shares with nobody.
"""

from array import array
from collections import Counter, OrderedDict
from collections.abc import Sequence
from dataclasses import dataclass, field
from hashlib import sha256
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from tierserve.model.kv_layout import PAGE_TOKENS, KVLayout, Paging, blocks_for
from tierserve.model.lineup import Lineup

Key = tuple[bytes, int]  # the digest of all tokens up to the block's end, and the group


class Group(NamedTuple):
    heads: slice
    frames: slice  # among those of one block
    paging: Paging


@dataclass(slots=True, eq=False)
class Strip:
    frames: list[int]
    holders: int = 1
    key: Key | None = None  # once it is cached


@dataclass(slots=True, eq=False)
class Lease:
    """One sequence's pages at one tier."""

    row: int  # of the page table
    tier: int  # whose groups it holds; a move to another precision leaves it as it is
    strips: dict[int, list[Strip]]  # by group, then block
    capacity: int = 0  # tokens
    published: int = 0  # tokens
    exact: bool = True  # no other precision has written to it, so others may reuse it


@dataclass(slots=True)
class Prefix:
    """The chained digests of a sequence's blocks. Digest 0 is the salt's."""

    digests: list[bytes] = field(default_factory=list)

    @classmethod
    def salted(cls, salt: str, horizon: int) -> "Prefix":
        """The same tokens have other KV in a sequence with another horizon."""
        return cls([sha256(f"{horizon}:{salt}".encode(errors="surrogatepass")).digest()])

    def extend(self, tokens: list[int], blocks: int) -> None:
        for start in range((len(self.digests) - 1) * PAGE_TOKENS, blocks * PAGE_TOKENS, PAGE_TOKENS):
            block = array("i", tokens[start : start + PAGE_TOKENS]).tobytes()
            self.digests.append(sha256(self.digests[-1] + block).digest())


class KVCache:
    def __init__(self, lineup: Lineup, layout: KVLayout, leases: int) -> None:
        self.frames = self.available = layout.frames  # available frames are free, or cached and unheld
        self._within = [lineup.within(tier.index) for tier in lineup.tiers]
        self._groups = list[Group]()
        for tier, within in zip(lineup.tiers, self._within, strict=True):
            below, paging = lineup.tiers[within[-2]].kv_heads if len(within) > 1 else 0, layout.pagings[tier.rung]
            frames = slice(paging.frames_for(below), paging.frames_for(tier.kv_heads))  # a supernet's frame is a page
            self._groups.append(Group(slice(below, tier.kv_heads), frames, paging))
        self.block_frames = [group.frames.stop for group in self._groups]  # by tier
        self.capacities = layout.frames // np.array(self.block_frames) * PAGE_TOKENS  # tokens of one sequence, by tier
        self.least_capacity = int(self.capacities.min())
        heads, longest = max(tier.kv_heads for tier in lineup.tiers), min(lineup.seq_len, int(self.capacities.max()))
        self._table = np.zeros((leases, heads, blocks_for(longest)), np.int32)
        self._writes = np.zeros(leases, np.int64)  # how often each row of the table has changed
        self._free_rows = list(reversed(range(leases)))
        self._free = list(reversed(range(layout.frames)))  # a stack, so that a quiet server touches little memory
        self._cached: dict[Key, Strip] = {}
        self._unheld: OrderedDict[Key, Strip] = OrderedDict()  # in the order of eviction
        # With several rungs: the tier that last took each frame, and the frames that have passed to another tier.
        self._owners: list[int] | None = [-1] * layout.frames if len(layout.pagings) > 1 else None
        self._stale = list[int]()

    def table(self, heads: int, tokens: int) -> NDArray[np.int32]:
        return self._table[:, :heads, : blocks_for(tokens)]

    def stamps(self, rows: NDArray[np.int64], ends: NDArray[np.int64]) -> NDArray[np.int64]:
        """For each row, a number that changes when the row does, or when a run reaches further into it."""
        return self._writes[rows] * self._table.shape[2] + (ends - 1) // PAGE_TOKENS

    def take_stale(self) -> list[int]:
        """The frames to zero before the next step, because another rung's bytes could read as NaN."""
        stale, self._stale = self._stale, []
        return stale

    def forget_owners(self) -> None:
        """For when frames were written with no lease, as calibration does."""
        if self._owners:
            self._owners = [-1] * self.frames

    def cached_tokens(self, prefix: Prefix, tier: int, limit: int) -> int:
        digests, groups = prefix.digests[1 : 1 + limit // PAGE_TOKENS], self._within[tier]
        for block, digest in enumerate(digests):
            for group in groups:
                if (digest, group) not in self._cached:
                    return block * PAGE_TOKENS
        return len(digests) * PAGE_TOKENS

    def acquire(self, prefix: Prefix, tier: int, reused: int, tokens: int) -> Lease | None:
        """Takes `reused` tokens from the cache and room for `tokens` in all, or nothing."""
        digests = prefix.digests[1 : 1 + reused // PAGE_TOKENS]
        strips = {group: [self._cached[digest, group] for digest in digests] for group in self._within[tier]}
        shared = sum(len(strip.frames) for held in strips.values() for strip in held if strip.holders)
        if not self._free_rows or blocks_for(tokens) * self.block_frames[tier] - shared > self.available:
            return None
        lease = Lease(self._free_rows.pop(), tier, strips, reused, reused)
        for group, held in strips.items():
            for strip in held:
                self._hold(strip)
            self._map(lease, group, 0, held)
        self.grow(lease, tokens)
        return lease

    def grow(self, lease: Lease, tokens: int) -> bool:
        first, blocks, tier = lease.capacity // PAGE_TOKENS, blocks_for(tokens), lease.tier
        each = self.block_frames[tier]
        needed = (blocks - first) * each
        if needed > self.available:
            return False
        if needed <= 0:
            return True
        while len(self._free) < needed:
            key, evicted = self._unheld.popitem(last=False)
            del self._cached[key]
            self._free += evicted.frames
        self.available -= needed
        taken = self._free[-needed:]
        del self._free[-needed:]
        if self._owners:
            for frame in taken:
                if self._owners[frame] != tier:
                    self._owners[frame] = tier
                    self._stale.append(frame)
        heads, _, paging = self._groups[tier]
        parts = [(held, self._groups[group].frames) for group, held in lease.strips.items()]
        for block, start in enumerate(range(0, needed, each), first):
            frames = taken[start : start + each]
            self._table[lease.row, : heads.stop, block] = paging.pages(frames, heads.stop)
            for held, part in parts:
                held.append(Strip(frames[part]))
        self._writes[lease.row] += 1
        lease.capacity = blocks * PAGE_TOKENS
        return True

    def publish(self, lease: Lease, prefix: Prefix, blocks: int) -> None:
        """Adds full blocks to the prefix cache. If it has an equal block already, the lease switches to that one."""
        for block in range(lease.published // PAGE_TOKENS, blocks):
            for group, held in lease.strips.items():
                key = prefix.digests[block + 1], group
                twin = self._cached.setdefault(key, held[block])
                twin.key = key
                if twin is not held[block]:
                    self._hold(twin)
                    self._drop(held[block])
                    held[block] = twin
                    self._map(lease, group, block, [twin])
        lease.published = blocks * PAGE_TOKENS

    def narrow(self, lease: Lease, tier: int) -> None:
        """Releases the groups above `tier` in the order of eviction: higher groups first, and later blocks first."""
        lease.tier = tier
        for group in sorted(lease.strips, reverse=True):
            if group > tier:
                for strip in reversed(lease.strips.pop(group)):
                    self._drop(strip)

    def release(self, lease: Lease) -> None:
        self.narrow(lease, -1)
        self._free_rows.append(lease.row)

    def audit(self, leases: Sequence[Lease]) -> None:
        """Asserts that every frame is free, cached or held, once, and that the table agrees."""
        holders = Counter(strip for lease in leases for held in lease.strips.values() for strip in held)
        assert all(strip.holders == count for strip, count in holders.items())
        assert set(self._unheld.values()) == set(self._cached.values()) - set(holders)
        idle = self._free + [frame for strip in self._unheld.values() for frame in strip.frames]
        assert len(idle) == self.available
        assert sorted(idle + [frame for strip in holders for frame in strip.frames]) == list(range(self.frames))
        for lease in leases:
            for group, held in lease.strips.items():
                mapped = self._table[lease.row, self._groups[group].heads, : len(held)]
                assert mapped.T.tolist() == self._pages(group, held)

    def _pages(self, group: int, strips: list[Strip]) -> list[list[int]]:
        heads, _, paging = self._groups[group]
        return [paging.pages(strip.frames, heads.stop - heads.start) for strip in strips]

    def _map(self, lease: Lease, group: int, first: int, strips: list[Strip]) -> None:
        if strips:
            cells = self._table[lease.row, self._groups[group].heads, first : first + len(strips)]
            cells.T[:] = self._pages(group, strips)
            self._writes[lease.row] += 1

    def _hold(self, strip: Strip) -> None:
        if not strip.holders and strip.key:
            del self._unheld[strip.key]
            self.available -= len(strip.frames)
        strip.holders += 1

    def _drop(self, strip: Strip) -> None:
        strip.holders -= 1
        if not strip.holders:
            self.available += len(strip.frames)
            if strip.key:
                self._unheld[strip.key] = strip
            else:
                self._free += strip.frames
