"""A client for tierserve. Start with `Client` or `AsyncClient`."""

from tierserve_client._client import AsyncClient, Client
from tierserve_client._errors import (
    BudgetRejected,
    ConnectionFailed,
    InvalidRequest,
    Overloaded,
    ResponseError,
    TierserveError,
    TimedOut,
    Unauthorized,
)
from tierserve_client._options import Options
from tierserve_client._results import Choice, Chunk, Completion, Routing, Segment, Tier, ToolCall, ToolCallDelta, Usage
from tierserve_client._stream import AsyncStream, Stream

__all__ = [
    "AsyncClient",
    "AsyncStream",
    "BudgetRejected",
    "Choice",
    "Chunk",
    "Client",
    "Completion",
    "ConnectionFailed",
    "InvalidRequest",
    "Options",
    "Overloaded",
    "ResponseError",
    "Routing",
    "Segment",
    "Stream",
    "Tier",
    "TierserveError",
    "TimedOut",
    "ToolCall",
    "ToolCallDelta",
    "Unauthorized",
    "Usage",
]
