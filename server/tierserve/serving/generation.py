"""The answers to one request, and what is reported about them in every protocol."""

from dataclasses import dataclass
from typing import Any, NamedTuple

from tierserve.serving.tiers import RoutingReason
from tierserve.text.answer import Answer


class Usage(NamedTuple):
    prompt: int
    cached: int  # of the prompt's tokens
    written: int
    reasoning: int  # of those written


@dataclass(frozen=True)
class Generation:
    answers: list[Answer]  # by choice index
    reason: RoutingReason
    model: str  # as the request named it
    tier_names: list[str]
    grammar_param: str | None  # the field that the answers' grammar came from

    @property
    def tier(self) -> str:
        """The lowest tier that any answer is on."""
        return self.tier_names[min(answer.tier for answer in self.answers)]

    @property
    def usage(self) -> Usage:
        counts = ((*answer.usage, len(answer.ids), answer.reasoning_tokens) for answer in self.answers)
        return Usage(*map(sum, zip(*counts, strict=True)))

    def routing(self, answer: Answer) -> dict[str, Any]:
        report = {
            "reason": self.reason,
            "predicted_ms": round(answer.predicted * 1000, 1),
            "elapsed_ms": round(answer.elapsed * 1000, 1),
            "budget_met": answer.budget_met,
            "segments": [{"tier": self.tier_names[tier], "tokens": count} for tier, count in answer.segments],
        }
        return report | {"thinking_cut": answer.thinking_cut} if answer.thinking_cut else report
