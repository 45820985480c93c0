"""A ladder: the models that one server holds, lowest first. A supernet, or any one model, is a ladder of one rung."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Literal, get_args

from tierserve.errors import ModelError
from tierserve.model.kv_layout import KVLayout, value_bytes
from tierserve.model.lineup import DType, Lineup, Relation, ServedTier
from tierserve.model.model import Model
from tierserve.model.spec import FIVE_TIER_NAMES, Rounding
from tierserve.model.tensor_shapes import tier_parameters

DEFAULT_DTYPE: DType = "bfloat16"
WEIGHT_BYTES: dict[DType, float] = {"float32": 4, "bfloat16": 2, "int8": 1, "int4": 4.25 / 8}  # scales included


@dataclass(frozen=True)
class Rung:
    model: Model
    dtype: DType = DEFAULT_DTYPE
    origin: str = ""  # its weights' source; rungs with the same origin are one model at several precisions

    @property
    def parameters(self) -> int:
        return tier_parameters(self.model.spec, self.model.spec.tiers[-1])


@dataclass(frozen=True)
class Ladder:
    rungs: tuple[Rung, ...]

    @classmethod
    def of(cls, rungs: Sequence[Rung]) -> "Ladder":
        """Sorts the rungs by parameters, then by bits."""
        return cls(tuple(sorted(rungs, key=lambda rung: (rung.parameters, WEIGHT_BYTES[rung.dtype], rung.origin))))

    @property
    def top(self) -> Model:
        """It gives the ladder its name, its tokenizer and its chat template."""
        return self.rungs[-1].model

    @cached_property
    def lineup(self) -> Lineup:
        parts = [(index, rung, tier) for index, rung in enumerate(self.rungs) for tier in rung.model.spec.tiers]
        rung_names = [*FIVE_TIER_NAMES[: len(self.rungs) - 1], FIVE_TIER_NAMES[-1]]
        tiers = tuple(
            ServedTier(
                index=index,
                name=rung_names[place] if len(self.rungs) > 1 else tier.name,
                rung=place,
                level=tier.index,
                model=rung.model.name,
                dtype=rung.dtype,
                parameters=tier_parameters(rung.model.spec, tier),
                loss=tier.loss,
                kv_heads=tier.kv_heads,
                kv_bytes=rung.model.spec.kv_values(tier) * value_bytes(rung.dtype),
                vocab_size=rung.model.spec.vocab_size,
            )
            for index, (place, rung, tier) in enumerate(parts)
        )
        relations = tuple(tuple(self._relation(writer, reader) for reader in tiers) for writer in tiers)
        specs = [rung.model.spec for rung in self.rungs]
        context = min(spec.seq_len for spec in specs)
        shorts = {spec.short_context for spec in specs if spec.short_context and spec.short_context < context}
        return Lineup(tiers, relations, context, tuple(sorted(shorts)))

    def rounded(self, rope_rounding: Rounding | Literal["auto"]) -> "Ladder":
        """The same ladder with another `Spec.rope_rounding` in every rung."""
        if rope_rounding == "auto":
            return self
        if rope_rounding not in get_args(Rounding):
            raise ModelError(f"Unknown rope_rounding {rope_rounding!r}: use auto, {', '.join(get_args(Rounding))}.")
        models = [replace(r.model, spec=replace(r.model.spec, rope_rounding=rope_rounding)) for r in self.rungs]
        return Ladder(tuple(replace(rung, model=model) for rung, model in zip(self.rungs, models, strict=True)))

    def kv_layout(self, frames: int = 1) -> KVLayout:
        return KVLayout.of([(rung.model.spec, rung.dtype) for rung in self.rungs], frames)

    def _relation(self, writer: ServedTier, reader: ServedTier) -> Relation:
        first, second = self.rungs[writer.rung], self.rungs[reader.rung]
        if first is second:
            # MatFormer and fully elastic models are of the dense type, and each of their tiers has its own states.
            nests = first.model.spec.type != "dense" and reader.level < writer.level
            return Relation.EXACT if nests or reader is writer else Relation.APART
        same_weights = first.origin and first.origin == second.origin
        same_kv_format = value_bytes(first.dtype) == value_bytes(second.dtype)
        return Relation.CLOSE if same_weights and same_kv_format else Relation.APART
