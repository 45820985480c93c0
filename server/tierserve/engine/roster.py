"""Which sequences hold a place and pages, and which wait for them."""

from bisect import insort
from operator import attrgetter

from tierserve.engine.sequence import Sequence
from tierserve.model.kv_layout import PAGE_TOKENS
from tierserve.scheduling.kv_cache import KVCache

RANK = attrgetter("rank")


class Roster:
    """Both lists are in order of rank. A sequence takes pages only from those that rank after it."""

    def __init__(self, cache: KVCache, nested: bool, reuse_prefixes: bool, prompt_backlog: int) -> None:
        self.cache, self._nested, self._reuse, self._prompt_backlog = cache, nested, reuse_prefixes, prompt_backlog
        self.running: list[Sequence] = []
        self.waiting: list[Sequence] = []

    def add(self, sequence: Sequence) -> None:
        insort(self.waiting, sequence, key=RANK)

    def remove(self, sequence: Sequence) -> None:
        (self.running if sequence.lease else self.waiting).remove(sequence)
        if sequence.lease:
            self.cache.release(sequence.lease)
        sequence.lease, sequence.running = None, False

    def rerank(self) -> None:
        self.running.sort(key=RANK)
        self.waiting.sort(key=RANK)

    def cached_tokens(self, sequence: Sequence, tier: int) -> int:
        if not self._reuse:
            return 0
        sequence.prefix.extend(sequence.tokens, sequence.reusable // PAGE_TOKENS)
        return self.cache.cached_tokens(sequence.prefix, tier, sequence.reusable)

    def start_waiting(self, now: float) -> None:
        """Starts what there is room for. Only a live budget starts before its prompt's turn is near."""
        if not self.waiting:
            return
        reading = [s for s in self.running if s.computed < s.prompt_length]
        readers = {s.prefix.digests[-1]: s for s in reading}
        backlogged = False
        for sequence in self.waiting[:]:
            if not sequence.guarded:
                ahead = (s.prompt_length - s.computed for s in reading if s.priority <= sequence.priority)
                if backlogged := backlogged or sum(ahead) >= self._prompt_backlog:
                    continue
            if sequence.awaited >= 0 or self._about_to_cache(readers.get(sequence.prefix.digests[-1]), sequence):
                continue  # the first was preempted with a token in flight, which its digests need
            if not self._start(sequence, self.cached_tokens(sequence, sequence.tier), now):
                return
            reading.append(sequence)
            readers.setdefault(sequence.prefix.digests[-1], sequence)

    def make_room(self, sequence: Sequence, tokens: int) -> None:
        """Grows a running sequence's lease. If it ranks last itself, it is the one preempted."""
        while sequence.lease and not self.cache.grow(sequence.lease, tokens):
            self._preempt(self.running[-1])

    def move_down(self, sequence: Sequence, tier: int) -> None:
        sequence.tier = tier
        if sequence.lease:
            self.cache.narrow(sequence.lease, tier)

    def publish(self, sequence: Sequence, known: int) -> None:
        if self._reuse and sequence.lease:
            blocks = min(sequence.computed, known) // PAGE_TOKENS
            sequence.prefix.extend(sequence.tokens, blocks)
            self.cache.publish(sequence.lease, sequence.prefix, blocks)

    def _about_to_cache(self, reader: Sequence | None, sequence: Sequence) -> bool:
        """Whether to wait for another sequence to read the same prompt, as all but the first of n answers should."""
        if reader is None or not reader.running or reader.rank > sequence.rank:
            return False
        serves = reader.tier == sequence.tier or (self._nested and reader.tier > sequence.tier)
        return serves and reader.computed < (len(sequence.prefix.digests) - 1) * PAGE_TOKENS

    def _start(self, sequence: Sequence, reused: int, now: float) -> bool:
        while not (lease := self.cache.acquire(sequence.prefix, sequence.tier, reused, len(sequence.tokens))):
            if not self.running or self.running[-1].rank < sequence.rank or not self._worth_preempting(sequence):
                return False
            self._preempt(self.running[-1])
        self.waiting.remove(sequence)
        insort(self.running, sequence, key=RANK)
        sequence.lease, sequence.running, sequence.computed, sequence.advanced_at = lease, True, reused, now
        if not self._nested:
            sequence.floor = sequence.tier  # its KV will be of use to no other tier
        if now < sequence.started_at:
            sequence.started_at, sequence.reused = now, reused
        return True

    def _worth_preempting(self, sequence: Sequence) -> bool:
        """Not if the pages of all who rank after it would still be too few."""
        rank, heads = sequence.rank, self.cache.kv_heads
        behind = sum(s.lease.capacity * heads[s.tier] for s in self.running if s.lease and s.rank > rank)
        return behind + self.cache.available * PAGE_TOKENS >= len(sequence.tokens) * heads[sequence.tier]

    def _preempt(self, sequence: Sequence) -> None:
        """Its full blocks stay in the prefix cache for as long as there is room, so it may lose little."""
        self.remove(sequence)
        del sequence.tokens[len(sequence.tokens) - sequence.drafted :]
        sequence.computed = sequence.drafted = 0
        self.add(sequence)
