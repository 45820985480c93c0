"""An inference server for elastic language models. To use one with no server:

    import tierserve

    llm = tierserve.LLM()
    answers = llm.generate(["Once upon a time", "One day"], tier=["low", "max"], max_tokens=64)

The names in `__all__` are public. Every submodule is private.
"""

from importlib import import_module
from typing import TYPE_CHECKING

from tierserve.errors import InvalidRequest, ModelError, TierserveError

__version__ = "0.2.0"
__all__ = ["LLM", "Completion", "InvalidRequest", "ModelError", "TierserveError", "ToolCall", "__version__"]

if TYPE_CHECKING:
    from tierserve.offline import LLM, Completion, ToolCall
else:

    def __getattr__(name: str) -> object:
        """Imports late, so that the engine and the trainer run on a host without the text and web libraries."""
        if name in ("LLM", "Completion", "ToolCall"):
            return getattr(import_module("tierserve.offline"), name)
        raise AttributeError(f"module 'tierserve' has no attribute {name!r}")
