"""Measures JSON before it is parsed.

Parsing holds the GIL, and its time and memory go by the number of values: 8 MiB can spell three million arrays.
"""

from collections.abc import Iterable
from itertools import accumulate

from tierserve.errors import InvalidRequest
from tierserve.serving.limits import MAX_JSON_ITEMS, MAX_JSON_NODES

_NODE_MARKS = b"[{.eE"  # outside strings, each array, object, float and Boolean has one
_STEPS = {ord("["): 1, ord("{"): 1, ord("]"): -1, ord("}"): -1}
_NOT_BRACKETS = bytes(byte for byte in range(256) if byte not in _STEPS)


def check_size(texts: Iterable[bytes], what: str, param: str | None = None) -> None:
    """The limits hold for all the texts together. They need not be valid JSON."""
    nodes = items = 0
    for text in map(_without_escapes, texts):
        nodes += text.count(b'"') // 2
        if nodes <= MAX_JSON_NODES:
            structure = _outside_strings(text)
            nodes += len(structure) - len(structure.translate(None, _NODE_MARKS))
            items += structure.count(b",")
        if nodes > MAX_JSON_NODES or items >= MAX_JSON_ITEMS:
            limit = f"{MAX_JSON_ITEMS}, or {MAX_JSON_NODES} that are not integers"
            raise InvalidRequest(f"There are too many JSON values in {what}: the limit is {limit}.", param)


def nesting(text: bytes) -> int:
    """How many arrays and objects lie around the deepest value of valid JSON."""
    brackets = _outside_strings(_without_escapes(text)).translate(None, _NOT_BRACKETS)
    return max(accumulate(map(_STEPS.__getitem__, brackets)), default=0)


def _without_escapes(text: bytes) -> bytes:
    """Every quote that is left opens or closes a string."""
    return text.replace(b"\\\\", b"").replace(b'\\"', b"")


def _outside_strings(text: bytes) -> bytes:
    return b"".join(text.split(b'"')[::2])
