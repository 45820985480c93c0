"""What goes wrong with data."""

import importlib
from typing import Any

from tierserve.errors import TierserveError


class DataError(TierserveError):
    """A corpus that cannot be read, or does not suit the model."""


def optional(module: str) -> Any:
    try:
        return importlib.import_module(module)
    except ImportError:
        raise DataError(f"Reading this data needs {module}: install tierserve[train].") from None
