"""Tiers and budgets by header, for gateways and for clients that cannot add a field."""

from collections.abc import Iterator, Mapping
from contextlib import suppress
from typing import TypeVar

from tierserve.errors import InvalidRequest
from tierserve.serving.fields import UnknownField
from tierserve.serving.limits import MAX_BUDGET_MS
from tierserve.serving.options import Options

Body = TypeVar("Body", bound=Options)

PREFIX = "x-tierserve-"
_BUDGETS = ("latency_budget_ms", "ttft_budget_ms", "tpot_budget_ms")
_OWN = ("tier", "min_tier", "max_tier", "on_budget_miss", "priority", *_BUDGETS)
# Of two headers for one field, the earlier wins.
FIELDS = {
    **{PREFIX + field.replace("_", "-"): field for field in _OWN},
    **{f"{prefix}-{kind}-ms": f"{kind}_budget_ms" for prefix in ("x-llm-d-slo", "x-slo") for kind in ("ttft", "tpot")},
}


def with_headers(body: Body, headers: Mapping[str, str], *, model_pins_tier: bool) -> Body:
    """Fills in from the headers the fields that the body leaves out."""
    if FIELDS.keys().isdisjoint(headers):
        return body
    stated = body.model_fields_set | ({"tier"} if model_pins_tier else set())
    values: dict[str, object] = {}
    for header, field in FIELDS.items():
        if header in headers and field not in stated and field not in values:
            values[field] = _read(header, field, headers[header])
    return body.model_copy(update=values)


def unknown_headers(headers: Mapping[str, str]) -> Iterator[UnknownField]:
    return (UnknownField("", name, FIELDS) for name in headers if name.startswith(PREFIX) and name not in FIELDS)


def _read(header: str, field: str, text: str) -> object:
    value: object = text
    with suppress(ValueError):
        value = float(text) if field in _BUDGETS else int(text) if field == "priority" else text
    try:
        return getattr(Options.read({field: value}), field)
    except InvalidRequest as error:
        rule = (
            f"must be milliseconds, above 0 and at most {MAX_BUDGET_MS}." if field in _BUDGETS else f"is wrong. {error}"
        )
        raise InvalidRequest(f"The header {header} {rule}", header) from None
