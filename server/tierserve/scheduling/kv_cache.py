"""Who holds which KV pages, and which prefixes are kept for later. No tensor is touched here.

A page holds a block of positions of one KV head. A strip is one block's pages for one group of heads.
Where tiers nest, group k is the heads that tier k adds, and a tier holds the strips of groups 0 to k:
so moving down frees strips, and a cached prefix serves every tier at or below its writer's. Elsewhere
a tier has one group, which no other tier shares.
"""

from array import array
from collections import Counter, OrderedDict
from collections.abc import Sequence
from dataclasses import dataclass, field
from hashlib import sha256

import numpy as np

from tierserve.backends.batch import Ints
from tierserve.model.kv_layout import PAGE_TOKENS

Key = tuple[bytes, int]  # the digest of all tokens up to the block's end, and the group


@dataclass(slots=True, eq=False)
class Strip:
    pages: list[int]
    holders: int = 1
    key: Key | None = None  # once it is cached


@dataclass(slots=True, eq=False)
class Lease:
    """One sequence's pages."""

    slot: int  # its row of the page table
    strips: dict[int, list[Strip]]  # by group, then block
    capacity: int = 0  # tokens
    published: int = 0  # tokens


@dataclass(slots=True)
class Prefix:
    """The chained digests of a sequence's blocks. Digest 0 is the salt's."""

    digests: list[bytes] = field(default_factory=list)

    @classmethod
    def salted(cls, salt: str) -> "Prefix":
        return cls([sha256(b"salt:" + salt.encode(errors="surrogatepass")).digest()])

    def extend(self, tokens: list[int], blocks: int) -> None:
        for start in range((len(self.digests) - 1) * PAGE_TOKENS, blocks * PAGE_TOKENS, PAGE_TOKENS):
            block = array("i", tokens[start : start + PAGE_TOKENS]).tobytes()
            self.digests.append(sha256(self.digests[-1] + block).digest())


def blocks_for(tokens: int) -> int:
    return -(-tokens // PAGE_TOKENS)


class KVCache:
    def __init__(self, pages: int, kv_heads: Sequence[int], nested: bool, slots: int, context: int) -> None:
        self.pages, self.kv_heads = pages, kv_heads
        self._groups = [range(0 if nested else tier, tier + 1) for tier in range(len(kv_heads))]
        self._heads = [slice(kv_heads[t - 1] if nested and t else 0, heads) for t, heads in enumerate(kv_heads)]
        self._table = np.zeros((slots, kv_heads[-1], blocks_for(context)), np.int32)
        self._free_slots = list(range(slots))
        self._free = list(reversed(range(pages)))  # a stack, so that a quiet server touches little memory
        self._cached: dict[Key, Strip] = {}
        self._unheld: OrderedDict[Key, Strip] = OrderedDict()  # in the order of eviction
        self.available = pages  # free, or cached and unheld

    def capacity(self, tier: int) -> int:
        """The most tokens that one sequence could hold."""
        return self.pages // self.kv_heads[tier] * PAGE_TOKENS

    def table(self, slots: list[int], tokens: int) -> Ints:
        return self._table[:, :, : blocks_for(tokens)][slots]

    def cached_tokens(self, prefix: Prefix, tier: int, limit: int) -> int:
        digests, groups = prefix.digests[1 : 1 + limit // PAGE_TOKENS], self._groups[tier]
        for block, digest in enumerate(digests):
            if any((digest, group) not in self._cached for group in groups):
                return block * PAGE_TOKENS
        return len(digests) * PAGE_TOKENS

    def acquire(self, prefix: Prefix, tier: int, reused: int, tokens: int) -> Lease | None:
        """Takes `reused` tokens from the cache and room for `tokens` in all, or nothing."""
        digests = prefix.digests[1 : 1 + reused // PAGE_TOKENS]
        strips = {group: [self._cached[digest, group] for digest in digests] for group in self._groups[tier]}
        shared = sum(len(strip.pages) for held in strips.values() for strip in held if strip.holders)
        if not self._free_slots or blocks_for(tokens) * self.kv_heads[tier] - shared > self.available:
            return None
        lease = Lease(self._free_slots.pop(), strips, reused, reused)
        for group, held in strips.items():
            for strip in held:
                self._hold(strip)
            self._map(lease, group, 0, held)
        self.grow(lease, tokens)
        return lease

    def grow(self, lease: Lease, tokens: int) -> bool:
        first, blocks = lease.capacity // PAGE_TOKENS, blocks_for(tokens)
        heads = self.kv_heads[max(lease.strips)]
        needed = (blocks - first) * heads
        if needed > self.available:
            return False
        while len(self._free) < needed:
            key, evicted = self._unheld.popitem(last=False)
            del self._cached[key]
            self._free += evicted.pages
        self.available -= needed
        for block in range(first, blocks):
            self._table[lease.slot, :heads, block] = pages = self._free[-heads:]
            del self._free[-heads:]
            for group, held in lease.strips.items():
                held.append(Strip(pages[self._heads[group]]))
        lease.capacity = blocks * PAGE_TOKENS
        return True

    def publish(self, lease: Lease, prefix: Prefix, blocks: int) -> None:
        """Offers full blocks to others. Where the cache has a twin already, the lease takes that one."""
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
        """Lets go of the groups above `tier`: shells before cores, and ends before starts, as they will be evicted."""
        for group in sorted(lease.strips, reverse=True):
            if group > tier:
                for strip in reversed(lease.strips.pop(group)):
                    self._drop(strip)

    def release(self, lease: Lease) -> None:
        self.narrow(lease, -1)
        self._free_slots.append(lease.slot)

    def audit(self, leases: Sequence[Lease]) -> None:
        """Asserts that every page is free, cached or held, once, and that the table agrees."""
        holders = Counter(strip for lease in leases for held in lease.strips.values() for strip in held)
        assert all(strip.holders == count for strip, count in holders.items())
        assert set(self._unheld.values()) == set(self._cached.values()) - set(holders)
        idle = self._free + [page for strip in self._unheld.values() for page in strip.pages]
        assert len(idle) == self.available
        assert sorted(idle + [page for strip in holders for page in strip.pages]) == list(range(self.pages))
        for lease in leases:
            for group, held in lease.strips.items():
                assert self._table[lease.slot, self._heads[group], : len(held)].T.tolist() == [s.pages for s in held]

    def _map(self, lease: Lease, group: int, first: int, strips: list[Strip]) -> None:
        if strips:
            cells = self._table[lease.slot, self._heads[group], first : first + len(strips)]
            cells.T[:] = [strip.pages for strip in strips]

    def _hold(self, strip: Strip) -> None:
        if not strip.holders and strip.key:
            del self._unheld[strip.key]
            self.available -= len(strip.pages)
        strip.holders += 1

    def _drop(self, strip: Strip) -> None:
        strip.holders -= 1
        if not strip.holders:
            self.available += len(strip.pages)
            if strip.key:
                self._unheld[strip.key] = strip
            else:
                self._free += strip.pages
