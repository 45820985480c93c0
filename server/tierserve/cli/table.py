"""Tables for the terminal."""

from collections.abc import Mapping, Sequence

Cell = str | int | float | None


def table(rows: Sequence[Mapping[str, Cell]]) -> list[str]:
    """The keys are the headings. Words stand to the left and numbers to the right. An empty column is left out."""
    columns = []
    for heading in rows[0]:
        values = [row[heading] for row in rows]
        if any(value is not None for value in values):
            cells = [heading, *map(_cell, values)]
            align = str.ljust if isinstance(values[0], str) else str.rjust
            columns.append([align(cell, max(map(len, cells))) for cell in cells])
    return ["  ".join(line).rstrip() for line in zip(*columns, strict=True)]


def _cell(value: Cell) -> str:
    if isinstance(value, int):
        return f"{value:,}"
    return f"{value:.3f}" if isinstance(value, float) else value or "-"
