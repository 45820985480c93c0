"""Randomness that is a function of its keys, so that there is no state to save."""

import hashlib


def keyed_random(*key: int) -> int:
    return int.from_bytes(hashlib.blake2b(repr(key).encode(), digest_size=8).digest())


def shuffled(index: int, count: int, *key: int) -> int:
    """Entry `index` of a keyed permutation of range(count), with no table: a Feistel network, run until in range."""
    bits = (count.bit_length() + 1) // 2
    while True:
        left, right = divmod(index, 1 << bits)
        for turn in range(4):
            left, right = right, left ^ keyed_random(*key, turn, right) % (1 << bits)
        if (index := left << bits | right) < count:
            return index
