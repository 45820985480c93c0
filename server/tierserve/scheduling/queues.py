"""The running and waiting queues: starting sequences, preempting them, and moving their pages between tiers."""

from bisect import insort
from operator import attrgetter

from tierserve.model.kv_layout import PAGE_TOKENS
from tierserve.model.lineup import Relation
from tierserve.scheduling.kv_cache import Lease, Prefix
from tierserve.scheduling.sequence import Sequence
from tierserve.scheduling.state import State

RANK = attrgetter("rank")


class Queues:
    """Both lists are in order of rank. A sequence takes pages only from those that rank after it."""

    def __init__(self, state: State, reuse_prefixes: bool, prompt_backlog: int) -> None:
        self._state, self._table, self._cache = state, state.table, state.cache
        self._reuse, self._prompt_backlog = reuse_prefixes, prompt_backlog
        self.by_slot: dict[int, Sequence] = {}
        self.running: list[Sequence] = []
        self.waiting: list[Sequence] = []

    def add(self, sequence: Sequence) -> None:
        self.by_slot[sequence.slot] = sequence
        self._rank(sequence)
        insort(self.waiting, sequence, key=RANK)

    def remove(self, sequence: Sequence) -> None:
        if sequence.lease:
            self._stop(sequence)
        else:
            self.waiting.remove(sequence)
        del self.by_slot[sequence.slot]

    def rerank(self, sequence: Sequence) -> None:
        queue = self.running if sequence.lease else self.waiting
        queue.remove(sequence)
        self._rank(sequence)
        insort(queue, sequence, key=RANK)

    def cached_tokens(self, sequence: Sequence, tier: int) -> int:
        if not self._reuse:
            return 0
        table, slot = self._table, sequence.slot
        # A position that needs logits must be computed.
        score_from = int(table.score_from[slot])
        reusable = score_from if score_from < sequence.prompt_length - 1 else int(table.length[slot]) - 1
        sequence.prefix.extend(sequence.tokens, reusable // PAGE_TOKENS)
        return self._cache.cached_tokens(sequence.prefix, tier, reusable)

    def start_waiting(self, now: float) -> None:
        """Starts the waiting sequences that there is room for.

        A new one with no deadline also waits while a whole step of prompt tokens is still unread ahead of it.
        """
        if not self.waiting:
            return
        table = self._table
        unread = (table.running & (table.computed < table.prompt)).nonzero()[0]
        reading = [self.by_slot[slot] for slot in unread.tolist()]
        readers = {sequence.prefix.digests[-1]: sequence for sequence in reading}
        live = ((table.total < float("inf")) | (table.first_token < float("inf"))).tolist()
        backlogged = False
        for sequence in self.waiting[:]:
            if not (live[sequence.slot] or sequence.prefill_sent):
                ahead = (s.prompt_length - table.computed[s.slot] for s in reading if s.rank[0] <= sequence.rank[0])
                if backlogged := backlogged or sum(ahead) >= self._prompt_backlog:
                    continue
            if self._about_to_cache(readers.get(sequence.prefix.digests[-1]), sequence):
                continue
            if not self._start(sequence, now):
                return
            reading.append(sequence)
            readers.setdefault(sequence.prefix.digests[-1], sequence)

    def restart_past_horizon(self) -> None:
        """Past its horizon a sequence uses other rotary angles at every position, so all of its KV is recomputed."""
        table = self._table
        for slot in ((table.horizon < table.length) & (table.length < table.limit)).nonzero()[0].tolist():
            sequence = self.by_slot[slot]
            if sequence.lease:
                self._preempt(sequence)
            table.horizon[slot] = horizon = self._state.lineup.horizon(int(table.length[slot]))
            sequence.prefix, table.seen[:, slot] = Prefix.salted(sequence.request.cache_salt, horizon), 0

    def make_room(self, sequence: Sequence, tokens: int) -> bool:
        """Grows a running sequence's lease. False if it had to preempt a sequence or drop a drafter's pages."""
        harmless = True
        while sequence.lease and not self._cache.grow(sequence.lease, tokens):
            harmless = False
            if not self._drop_a_drafter():
                self._preempt(self.running[-1])  # which may be the sequence itself
        if sequence.lease:
            self._table.capacity[sequence.slot] = sequence.lease.capacity
        return harmless

    def move(self, sequence: Sequence, tier: int) -> None:
        """Changes a sequence's tier, and keeps as much of its KV as the relation between the two tiers allows."""
        table, slot, lease = self._table, sequence.slot, sequence.lease
        relation = self._state.lineup.relations[table.tier[slot]][tier]
        self.discard_drafts(sequence)
        if lease and relation is Relation.EXACT:
            self._cache.narrow(lease, tier)
        elif lease and relation is Relation.CLOSE:
            self.publish(sequence)
            lease.exact = False
        elif lease and sequence.draft_lease and sequence.draft_lease.tier == tier:  # the drafter has kept up
            self._release(sequence, lease, int(table.computed[slot]))
            self._hold(sequence, sequence.draft_lease, min(int(table.seen[tier, slot]), int(table.length[slot]) - 1))
            sequence.draft_lease = None
        elif lease:
            self._preempt(sequence)
        table.tier[slot] = tier

    def lease_drafter(self, sequence: Sequence, tier: int, tokens: int) -> Lease | None:
        """Pages of its own for a drafter, if they can be had without preempting anyone."""
        if sequence.draft_lease and sequence.draft_lease.tier != tier:
            self._drop_drafter(sequence)
        if not sequence.draft_lease:
            reused = self._table.seen[tier, sequence.slot] = self.cached_tokens(sequence, tier)
            sequence.draft_lease = self._cache.acquire(sequence.prefix, tier, reused, tokens)
        return sequence.draft_lease if sequence.draft_lease and self._cache.grow(sequence.draft_lease, tokens) else None

    def discard_drafts(self, sequence: Sequence) -> None:
        table, slot = self._table, sequence.slot
        del sequence.tokens[len(sequence.tokens) - table.drafted[slot] :]
        table.drafted[slot] = 0
        if lease := sequence.draft_lease:
            table.seen[lease.tier, slot] = min(table.seen[lease.tier, slot], table.length[slot] - 1)

    def publish(self, sequence: Sequence) -> None:
        if sequence.lease:
            self._publish(sequence, sequence.lease, int(self._table.computed[sequence.slot]))

    def _publish(self, sequence: Sequence, lease: Lease, computed: int) -> None:
        if self._reuse and lease.exact:
            blocks = min(computed, len(sequence.tokens)) // PAGE_TOKENS
            sequence.prefix.extend(sequence.tokens, blocks)
            self._cache.publish(lease, sequence.prefix, blocks)

    def _rank(self, sequence: Sequence) -> None:
        table, slot, request = self._table, sequence.slot, sequence.request
        allowed = min(table.total[slot], table.first_token[slot], self._state.policy.patience)
        sequence.rank = request.priority, request.arrival + float(allowed), request.id

    def _about_to_cache(self, reader: Sequence | None, sequence: Sequence) -> bool:
        """Whether to wait for another sequence to read the same prompt, as all but the first of n answers should."""
        if reader is None or not reader.lease or reader.rank > sequence.rank:
            return False
        table = self._table
        relation = self._state.lineup.relations[table.tier[reader.slot]][table.tier[sequence.slot]]
        unread = table.computed[reader.slot] < (len(sequence.prefix.digests) - 1) * PAGE_TOKENS
        return relation is Relation.EXACT and bool(unread)

    def _start(self, sequence: Sequence, now: float) -> bool:
        table, slot = self._table, sequence.slot
        tier, length = int(table.tier[slot]), int(table.length[slot])
        while True:
            reused, has_place = self.cached_tokens(sequence, tier), len(self.running) < self._state.max_running
            if has_place and (lease := self._cache.acquire(sequence.prefix, tier, reused, length)):
                break
            if not (has_place and self._drop_a_drafter()):
                if not self.running or self.running[-1].rank < sequence.rank or not self._worth_preempting(sequence):
                    return False
                self._preempt(self.running[-1])
        self.waiting.remove(sequence)
        insort(self.running, sequence, key=RANK)
        self._hold(sequence, lease, reused)
        table.running[slot], table.advanced_at[slot] = True, now
        if now < sequence.started_at:
            sequence.started_at, sequence.reused = now, reused
        return True

    def _hold(self, sequence: Sequence, lease: Lease, computed: int) -> None:
        table, slot, sequence.lease = self._table, sequence.slot, lease
        table.computed[slot], table.page_row[slot], table.capacity[slot] = computed, lease.row, lease.capacity
        table.seen[lease.tier, slot] = 0

    def _worth_preempting(self, sequence: Sequence) -> bool:
        """Whether preempting every sequence that ranks after this one would free enough pages for it."""
        table, frames = self._table, self._cache.block_frames
        behind = sum(
            s.lease.capacity * frames[s.lease.tier] for s in self.running if s.lease and s.rank > sequence.rank
        )
        needed = table.length[sequence.slot] * frames[table.tier[sequence.slot]]
        return bool(behind + self._cache.available * PAGE_TOKENS >= needed)

    def _preempt(self, sequence: Sequence) -> None:
        """Its full blocks stay in the prefix cache for as long as there is room, so it may lose little."""
        self._stop(sequence)
        insort(self.waiting, sequence, key=RANK)

    def _stop(self, sequence: Sequence) -> None:
        assert sequence.lease
        table, slot = self._table, sequence.slot
        self.discard_drafts(sequence)
        self._drop_drafter(sequence)
        self._release(sequence, sequence.lease, int(table.computed[slot]))
        self.running.remove(sequence)
        sequence.lease, table.running[slot], table.computed[slot] = None, False, 0

    def _release(self, sequence: Sequence, lease: Lease, computed: int) -> None:
        self._publish(sequence, lease, computed)
        self._table.seen[list(lease.strips), sequence.slot] = lease.published
        self._cache.release(lease)

    def _drop_drafter(self, sequence: Sequence) -> None:
        if lease := sequence.draft_lease:
            table, slot = self._table, sequence.slot
            self._release(sequence, lease, int(min(table.seen[lease.tier, slot], table.length[slot] - 1)))
            sequence.draft_lease = None

    def _drop_a_drafter(self) -> bool:
        holder = next((sequence for sequence in reversed(self.running) if sequence.draft_lease), None)
        if holder:
            self._drop_drafter(holder)
        return holder is not None
