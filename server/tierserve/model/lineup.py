"""The tiers that a server offers, and which can use each other's KV. It is plain data, sent between processes."""

from collections.abc import Sequence
from dataclasses import dataclass
from enum import IntEnum
from typing import Literal, Protocol, TypeVar

from tierserve.errors import InvalidRequest

DType = Literal["float32", "bfloat16", "int8", "int4"]
INTEGER_DTYPES: tuple[DType, ...] = ("int8", "int4")


class _Named(Protocol):
    @property
    def name(self) -> str: ...


Named = TypeVar("Named", bound=_Named)


def find_tier(tiers: Sequence[Named], name: str, param: str) -> Named:
    """Finds a tier by its name in any letter case. `low` and `max` stand for the two ends."""
    names = {tier.name.lower(): tier for tier in tiers}
    found = ({"low": tiers[0], "max": tiers[-1]} | names).get(name.lower())
    if found is None:
        raise InvalidRequest(f"Unknown {param} {name[:64]!r}: use one of {', '.join(names)}.", param)
    return found


class Relation(IntEnum):
    """Whether the KV that one tier wrote can be used by another."""

    APART = 0  # it cannot: the other tier must prefill the text itself
    CLOSE = 1  # approximately: the other tier can continue from it, but its results then differ slightly
    EXACT = 2  # exactly: it equals the other tier's own KV, and the same pass can give that tier's logits


@dataclass(frozen=True, kw_only=True)
class ServedTier:
    index: int  # lowest first
    name: str
    rung: int  # the loaded model that computes it; a supernet is a ladder of one rung
    level: int  # its index among that model's own tiers
    model: str
    dtype: DType
    parameters: int
    loss: float | None
    kv_heads: int
    kv_bytes: int  # for each token
    vocab_size: int


@dataclass(frozen=True)
class Lineup:
    tiers: tuple[ServedTier, ...]
    relations: tuple[tuple[Relation, ...], ...]  # by the tier that wrote the KV, then the tier that would read it
    seq_len: int  # the shortest context
    short_contexts: tuple[int, ...] = ()  # LongRoPE: the lengths past which a rung switches to other rotary angles

    @property
    def vocab_size(self) -> int:
        return self.tiers[-1].vocab_size

    def tier(self, name: str, param: str = "tier") -> ServedTier:
        return find_tier(self.tiers, name, param)

    def horizon(self, length: int) -> int:
        """How long a sequence of this length can grow before its KV must be computed anew."""
        return min((each for each in self.short_contexts if length <= each), default=self.seq_len)

    def within(self, tier: int) -> list[int]:
        """The tiers that a pass at `tier` computes exactly, lowest first. The last is `tier` itself."""
        return [other for other, relation in enumerate(self.relations[tier]) if relation is Relation.EXACT]
