"""What a protocol supplies: a body that becomes a `GenerationRequest`, and a writer for its answers."""

import uuid
from abc import ABC, abstractmethod
from collections.abc import Mapping
from typing import Any, ClassVar

import orjson

from tierserve.api.errors import ApiError
from tierserve.serving.events import AnswerBlock, Event, EventReader
from tierserve.serving.generation import Generation
from tierserve.serving.options import Options
from tierserve.serving.request import GenerationRequest

Json = dict[str, Any]


class GenerationBody(Options):
    # This protocol's names for the fields that an error from `InputProcessor` may give as its `param`.
    protocol_names: ClassVar[Mapping[str, str]] = {}

    stream: bool = False

    @abstractmethod
    def request(self) -> GenerationRequest: ...


class ResponseWriter(ABC):
    """Renders one request's answers, either whole or as server-sent events."""

    events_per_write = 64  # a client that has fallen behind catches up in pieces, so that other streams get a turn

    def __init__(self, generation: Generation) -> None:
        self.generation = generation

    @property
    def estimated_bytes(self) -> int:
        """The rough size of a whole response. It decides whether the response is rendered in a thread."""
        return sum(len(answer.ids) for answer in self.generation.answers)

    @abstractmethod
    def whole(self) -> bytes: ...

    @abstractmethod
    def chunks(self, most: int) -> list[bytes]:
        """The events that have not been sent, up to about `most` of them."""

    @property
    @abstractmethod
    def sent_all(self) -> bool: ...

    @abstractmethod
    def ending(self) -> bytes:
        """What follows the last chunk."""

    @abstractmethod
    def failure(self, error: ApiError) -> bytes:
        """What ends a stream that has failed."""


class BlockWriter(ResponseWriter):
    """For a protocol that has one answer, as a list of blocks."""

    def __init__(self, generation: Generation) -> None:
        super().__init__(generation)
        [self.answer] = generation.answers
        self.key = uuid.uuid4().hex  # the unique part of the response's id and its blocks' ids
        self._events = EventReader(self.answer)
        self._begun = False

    def whole(self) -> bytes:
        return orjson.dumps(self.result(self._events.read_whole()))

    def chunks(self, most: int) -> list[bytes]:
        if not (self.answer.ids or self.answer.end):  # the opening has the tier and the prompt's usage
            return []
        chunks, self._begun = [] if self._begun else self.opening(), True
        for event in self._events.read(most):
            chunks += self.translate(event)
        return chunks

    @property
    def sent_all(self) -> bool:
        return self._events.done

    @property
    def blocks(self) -> list[AnswerBlock]:
        return self._events.blocks

    @property
    def begun(self) -> bool:
        return self._begun

    @abstractmethod
    def result(self, blocks: list[AnswerBlock]) -> Json: ...

    @abstractmethod
    def opening(self) -> list[bytes]: ...

    @abstractmethod
    def translate(self, event: Event) -> list[bytes]: ...


def named_event(kind: str, **fields: object) -> bytes:
    return b"event: %b\ndata: %b\n\n" % (kind.encode(), orjson.dumps({"type": kind, **fields}))
