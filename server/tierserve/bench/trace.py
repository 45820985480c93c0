"""Reads request traces in the format of the Azure LLM inference data sets."""

import csv
from collections.abc import Iterator
from dataclasses import replace
from datetime import UTC, datetime
from itertools import islice
from pathlib import Path

from tierserve.bench.workload import Call, merge
from tierserve.errors import TierserveError

COLUMNS = ("TIMESTAMP", "ContextTokens", "GeneratedTokens")


def read_trace(
    path: Path | str, *, prompt_divisor: float = 1, output_divisor: float = 1, skip: int = 0, limit: int | None = None
) -> list[Call]:
    """Up to `limit` calls from after the first `skip` rows, the earliest at time zero.

    Lengths are divided and rounded, and are never less than one token.
    """
    try:
        rows = list(islice(_rows(Path(path)), skip, None if limit is None else skip + limit))
    except OSError as error:
        raise TierserveError(f"Cannot read the trace {path}: {error.strerror}.") from None
    except (UnicodeError, csv.Error) as error:
        raise TierserveError(f"{path} is not a UTF-8 CSV file ({error}). Save it as one.") from None
    if not rows:
        raise TierserveError(f"{path} has no requests" + (f" after the first {skip}. Skip fewer." if skip else "."))
    calls = merge(
        [
            Call(time, max(1, round(prompt / prompt_divisor)), max(1, round(output / output_divisor)))
            for time, prompt, output in rows
        ]
    )
    return [replace(call, arrival=call.arrival - calls[0].arrival) for call in calls]


def _rows(path: Path) -> Iterator[tuple[float, int, int]]:
    with path.open(encoding="utf-8-sig", newline="") as file:
        wanted = [name.lower() for name in COLUMNS]
        # Spreadsheets put titles above the header, and choose the delimiter by the language of their user.
        for above, line in enumerate(islice(file, 20), 1):  # noqa: B007
            delimiter = max(",;\t", key=line.count)
            header = [cell.strip() for cell in next(csv.reader([line.lower()], delimiter=delimiter))]
            if set(wanted) <= set(header):
                break
        else:
            raise TierserveError(f"{path} needs the header {','.join(COLUMNS)}.")
        places = [header.index(name) for name in wanted]
        reader = csv.reader(file, delimiter=delimiter, skipinitialspace=True)
        for row in ([cell.strip() for cell in row] for row in reader if "".join(row).strip()):
            where = f"{path}, line {above + reader.line_num}"
            if len(row) <= max(places) or any(row[len(header) :]):
                raise TierserveError(f"{where}: the header has {len(header)} columns, but this row has {len(row)}.")
            time, prompt, output = (row[place] for place in places)
            yield _seconds(time, where), _tokens(prompt, where), _tokens(output, where)


def _seconds(text: str, where: str) -> float:
    try:
        time = datetime.fromisoformat(text)
    except ValueError:
        raise TierserveError(f"{where}: {text!r} is not a time. Write it like 2023-11-16 18:15:46.680.") from None
    # Local time would jump when the clocks change.
    return time.replace(tzinfo=time.tzinfo or UTC).timestamp()


def _tokens(text: str, where: str) -> int:
    digits = text.removesuffix(".0")  # as data frames write whole numbers
    if not digits.isdecimal():
        raise TierserveError(f"{where}: {text!r} is not a number of tokens. Write it in digits alone, like 1020.")
    return int(digits)
