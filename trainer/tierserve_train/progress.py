"""What the user sees while they wait. Results go to standard output, and all else to standard error."""

import sys
from collections.abc import Sequence
from importlib.util import find_spec
from typing import Any, Self


class _NoBar:
    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None: ...

    def update(self, count: int) -> None: ...

    def set_postfix_str(self, text: str, refresh: bool) -> None: ...


def progress_bar(label: str, unit: str, total: int | None = None, done: int = 0, *, shown: bool = True) -> Any:
    """A tqdm bar. In a log it writes once in 30 s. A GPU host may lack tqdm, and then trains without one."""
    if not (shown and find_spec("tqdm")):
        return _NoBar()
    from tqdm import tqdm

    pace: dict[str, Any] = {} if sys.stderr.isatty() else {"mininterval": 30, "maxinterval": 30, "delay": 30}
    return tqdm(desc=label, unit=unit, total=total, initial=done, unit_scale=total is None, leave=False, **pace)


def say(message: str) -> None:
    print(message, file=sys.stderr, flush=True)


def table(header: Sequence[str], rows: Sequence[Sequence[object]]) -> str:
    """Aligned Markdown, so that it can be read in a terminal and pasted into a report."""
    cells = [[f"{cell:.4f}" if isinstance(cell, float) else str(cell) for cell in row] for row in (header, *rows)]
    widths = [max(3, *map(len, column)) for column in zip(*cells, strict=True)]
    cells.insert(1, ["-" * width for width in widths])
    return "\n".join(f"| {' | '.join(map(str.ljust, row, widths))} |" for row in cells)
