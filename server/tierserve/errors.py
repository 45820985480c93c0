"""Faults that the user can fix. Commands print them as one line, with no traceback."""


class TierserveError(Exception):
    """The message names the cause and the fix."""


class ModelError(TierserveError):
    """A checkpoint is missing, damaged, or of a kind that we do not run."""


class KernelFault(TierserveError):
    """The GPU kernels failed their start-up check."""


class InvalidRequest(TierserveError, ValueError):
    """A request that no server state would make servable. `param` is the field at fault."""

    def __init__(self, message: str, param: str | None = None) -> None:
        super().__init__(message)
        self.param = param


class UnknownModel(InvalidRequest):
    """The request names a model that is not the one served."""


class ContextLengthExceeded(InvalidRequest):
    """Clients trim their history, or fall back to another model, when they see this message's first words."""

    def __init__(self, context: int, details: str, param: str) -> None:
        super().__init__(f"This model's maximum context length is {context} tokens. {details}", param)
