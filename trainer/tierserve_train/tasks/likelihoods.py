"""How likely each tier finds the continuations of some contexts."""

from collections import defaultdict
from collections.abc import Sequence

import torch
from torch.nn.utils.rnn import pad_sequence

from tierserve.errors import TierserveError
from tierserve_train.learning.frozen import FrozenModel
from tierserve_train.learning.losses import Head, target_logprobs
from tierserve_train.progress import progress_bar
from tierserve_train.scoring import TOKENS_AT_ONCE

Pair = tuple[list[int], list[int]]  # the ids of a context, and of its continuation
Likelihood = tuple[float, bool]  # the log-probability, and whether greedy decoding would write the continuation


def likelihoods(model: FrozenModel, pairs: Sequence[Pair], device: torch.device) -> list[list[Likelihood]]:
    """As [pairs, tiers]. A context that is too long loses its start.

    Pairs that differ only in their last token, as the choices A to D do, share a sequence.
    """
    spec, readers = model.spec, defaultdict(list)
    for index, (context, continuation) in enumerate(pairs):
        if len(continuation) > spec.seq_len:
            raise TierserveError(
                f"An answer has {len(continuation)} tokens, and the model's context only {spec.seq_len}: "
                "leave its task out of --tasks."
            )
        readers[tuple((context + continuation)[-spec.seq_len - 1 : -1])].append(index)
    results: list[list[Likelihood]] = [[] for _ in pairs]
    waiting = sorted(readers, key=len)
    with progress_bar("scoring", " sequences", len(waiting)) as bar:
        while waiting:  # the longest first, so that a lack of memory shows at once
            count = max(1, TOKENS_AT_ONCE // len(waiting[-1]))
            # LongRoPE rotates by a sequence's length, which padding would change.
            batch = [waiting.pop() for _ in range(1 if spec.short_context else min(count, len(waiting)))]
            ids = pad_sequence([torch.tensor(sequence) for sequence in batch], batch_first=True)
            ends = {index: n * ids.shape[1] + len(each) for n, each in enumerate(batch) for index in readers[each]}
            lengths = [len(pairs[index][1]) for index in ends]
            rows = [row for end, length in zip(ends.values(), lengths, strict=True) for row in range(end - length, end)]
            targets = torch.tensor([id for index in ends for id in pairs[index][1]], dtype=torch.long, device=device)
            for features, matrix in model.heads(ids.to(device), spec.tiers):
                scored = target_logprobs(Head(features[rows], matrix), targets).cpu()
                for index, part in zip(ends, scored.split(lengths), strict=True):
                    chosen, likeliest = part.unbind(1)
                    results[index].append((float(chosen.sum()), bool((chosen >= likeliest).all())))
            bar.update(len(batch))
    return results
