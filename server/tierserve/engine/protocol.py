"""What crosses the socket between the engine's process and its parent. Nothing here needs torch."""

import pickle
import struct
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple, Protocol

from tierserve.errors import TierserveError
from tierserve.model.lineup import Lineup
from tierserve.model.model import Vocabulary
from tierserve.scheduling.messages import Admission, Load, Quote, Refusal, Report, Request, Token

_LENGTH = struct.Struct("!Q")

SubmitResult = list[Admission] | Refusal | Exception


@dataclass(frozen=True, kw_only=True)
class Description:
    """All that the text and HTTP layers need to know of a loaded engine. Single values are the top rung's."""

    name: str
    revision: str
    lineup: Lineup
    vocabulary: Vocabulary
    kv_tokens: tuple[int, ...]  # by tier: the longest request that the KV pool can hold
    backend: str
    dtype: str
    device: str
    threads: int
    instruction_set: str | None = None  # of the native kernels


class EngineInterface(Protocol):
    """What the worker asks of an engine. The HTTP benchmark and the fault tests bring their own."""

    @property
    def busy(self) -> bool: ...
    def submit(self, requests: list[Request]) -> list[Admission] | Refusal: ...
    def abort(self, request: int, answered: bool = False, /) -> None: ...
    def step(self, interrupted: Callable[[], bool], /) -> Report: ...
    def load(self) -> Load: ...
    def quotes(self) -> list[Quote]: ...


Launcher = Callable[[], tuple[EngineInterface, Description]]


class Relaunch(TierserveError):
    """A launch failed in a way that may have broken its process. `launch` is what to try in a new process."""

    def __str__(self) -> str:
        return str(self.args[0])

    @property
    def launch(self) -> Launcher:
        launch: Launcher = self.args[1]
        return launch


class Submit(NamedTuple):
    requests: list[Request]


class Abort(NamedTuple):
    request: int
    answered: bool = False  # a stop string ended it, so its length is that of a whole answer


@dataclass
class Update:
    """From the engine after each step, and a few times a second when idle, so that silence means a hang."""

    load: Load
    submit_results: list[tuple[int, SubmitResult]] = field(default_factory=list)  # with the first request's id
    report: Report = field(default_factory=Report)
    quotes: list[Quote] | None = None

    def __reduce__(self) -> tuple[Any, ...]:
        """Tokens travel as columns: pickle would call into Python for each one, between two steps."""
        columns = list(zip(*self.report.tokens, strict=True))
        return _rebuild, (self.load, self.submit_results, replace(self.report, tokens=[]), self.quotes, columns)


def _rebuild(*parts: Any) -> Update:
    update = Update(*parts[:-1])
    update.report.tokens = list(map(Token._make, zip(*parts[-1], strict=True)))
    return update


def encode(message: object) -> bytes:
    payload = pickle.dumps(message, pickle.HIGHEST_PROTOCOL)
    return _LENGTH.pack(len(payload)) + payload


class Decoder:
    """Cuts a byte stream back into messages. Both ends are ours, so pickle is safe."""

    def __init__(self) -> None:
        self._buffer = bytearray()

    @property
    def partial(self) -> bool:
        return bool(self._buffer)

    def feed(self, data: bytes) -> list[Any]:
        self._buffer += data
        messages = []
        while len(self._buffer) >= _LENGTH.size:
            end = _LENGTH.size + _LENGTH.unpack_from(self._buffer)[0]
            if len(self._buffer) < end:
                break
            messages.append(pickle.loads(self._buffer[_LENGTH.size : end]))
            del self._buffer[:end]
        return messages
