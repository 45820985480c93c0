"""The requests' state as numpy columns, so that a step's cost in Python does not grow with their number."""

import numpy as np
from numpy.typing import NDArray

Ints = NDArray[np.int64]
Floats = NDArray[np.float64]
Flags = NDArray[np.bool_]

COUNTS, REALS, FLAGS = 16, 13, 9  # columns of each type, besides those by tier


class Columns:
    """Each attribute has an entry for each request."""

    def __init__(self, counts: Ints, reals: Floats, flags: Flags) -> None:
        self._arrays = counts, reals, flags
        self.prompt: Ints = counts[0]
        self.length: Ints = counts[1]  # the prompt and the answer so far, with a token that is launched but not known
        self.limit: Ints = counts[2]  # the length at which it needs no more steps
        self.computed: Ints = counts[3]  # tokens whose KV it holds
        self.drafted: Ints = counts[4]  # tokens past `length`, yet to be checked
        self.score_from: Ints = counts[5]  # the first prompt position whose logits are still wanted
        self.tier: Ints = counts[6]
        self.moves: Ints = counts[7]  # recent changes of tier; see `Policy.moves`
        self.priority: Ints = counts[8]
        self.page_row: Ints = counts[9]  # of the page table
        self.capacity: Ints = counts[10]  # tokens that its pages hold
        self.sample_step: Ints = counts[11]  # the number of the step that sampled its last token
        self.sample_index: Ints = counts[12]  # which of that step's outputs it was
        self.seed: Ints = counts[13]  # of its sampling noise
        self.horizon: Ints = counts[14]  # the length past which its KV must be computed anew
        self.planned_tokens: Ints = counts[15]  # if not 0, the tokens left to write, in place of the usual estimate
        self.seen: Ints = counts[COUNTS:]  # by tier: tokens that it has KV for, in the prefix cache or as a drafter

        self.arrival: Floats = reals[0]
        self.total: Floats = reals[1]  # its three budgets, all infinite once they are given up
        self.first_token: Floats = reals[2]
        self.per_token: Floats = reals[3]
        self.first_token_at: Floats = reals[4]
        self.advanced_at: Floats = reals[5]  # when it was last in a step
        self.moved_at: Floats = reals[6]
        self.covered_length: Floats = reals[7]  # if not 0, the length that must fit its budget at its lowest tier
        self.prompt_due: Floats = reals[8]  # if not 0, its pace makes its prompt due no sooner than this
        self.filters: Floats = reals[9:REALS]  # temperature, top-k, top-p and min-p

        self.running: Flags = flags[0]  # it is among the `max_running` that hold pages
        self.promised: Flags = flags[1]  # it was admitted under `reject`
        self.open_ended: Flags = flags[2]  # it may stop before its limit
        self.tier_logprobs: Flags = flags[3]  # it wants the log-probabilities of the tiers below its own too
        self.no_drafts: Flags = flags[4]  # the processing of its logits depends on its last token
        self.prompt_only: Flags = flags[5]  # `max_tokens` is 0
        self.no_overlap: Flags = flags[6]  # its last token must be known before the next step is planned
        self.processes_logits: Flags = flags[7]  # its logits go through `LogitsProcessor`
        self.wants_logprobs: Flags = flags[8]  # its answer's log-probabilities are wanted
        self.allowed: Flags = flags[FLAGS:]  # by tier: whether the router may put it there

    def needs_logits(self, slots: Ints) -> Flags:
        """Whether more than the back end's sampler must see each one's logits."""
        return self.wants_logprobs[slots] | self.processes_logits[slots]

    def select(self, slots: Ints) -> "Columns":
        """A copy of the columns for some requests."""
        counts, reals, flags = self._arrays
        return Columns(counts.take(slots, 1), reals.take(slots, 1), flags.take(slots, 1))


class RequestTable(Columns):
    """A request keeps one slot for its life. A free slot is all zeros."""

    def __init__(self, tiers: int) -> None:
        self._free = list[int]()
        super().__init__(np.zeros((COUNTS + tiers, 0), int), np.zeros((REALS, 0)), np.zeros((FLAGS + tiers, 0), bool))

    def take_slot(self) -> int:
        if not self._free:
            size = len(self.length)
            counts, reals, flags = self._arrays
            more = (0, 0), (0, max(size, 16))
            super().__init__(np.pad(counts, more), np.pad(reals, more), np.pad(flags, more))
            self._free = list(reversed(range(size, len(self.length))))
        return self._free.pop()

    def free_slot(self, slot: int) -> None:
        for array in self._arrays:
            array[:, slot] = 0
        self._free.append(slot)

    def drop_budget(self, slot: int) -> None:
        """The request stays on its tier from now on, and runs when the requests with budgets leave time."""
        self.total[slot] = self.first_token[slot] = self.per_token[slot] = np.inf
        self.promised[slot] = self.covered_length[slot] = self.allowed[:, slot] = 0
        self.allowed[self.tier[slot], slot] = True

    def unfinished(self) -> Ints:
        """The slots of the requests that need another step."""
        return (self.length < self.limit).nonzero()[0]
