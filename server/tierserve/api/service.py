"""The state that the routes share, from loading to draining."""

import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from functools import partial

from starlette.requests import Request

from tierserve.api.dispatch import Dispatcher, Observer
from tierserve.api.errors import unavailable
from tierserve.api.http.body import BodyReader
from tierserve.api.http.limits import Timeouts
from tierserve.api.http.thread_pools import ThreadPools
from tierserve.api.http.unknown_fields import UnknownFields
from tierserve.api.operations.log_relay import LogRelay
from tierserve.api.operations.metrics import Metrics
from tierserve.api.operations.telemetry import Tracer, log_answer
from tierserve.engine.protocol import Abort, Description, Submit
from tierserve.scheduling.budget import Budget
from tierserve.serving.input_processor import InputProcessor
from tierserve.serving.input_settings import InputSettings
from tierserve.serving.tiers import ServedModel
from tierserve.text import grammars


@dataclass(frozen=True)
class Settings:
    served_model_name: str | None = None
    default_tier: str | None = None  # by default, the top one
    default_budget: Budget = field(default_factory=Budget)
    input_settings: InputSettings = field(default_factory=InputSettings)
    cors_origins: tuple[str, ...] = ()
    api_keys: tuple[str, ...] = field(default=(), repr=False)
    otlp_traces_endpoint: str | None = None
    drain_delay: float = 0
    drain_timeout: float = 45
    engine_timeout: float = 30
    timeouts: Timeouts = field(default_factory=Timeouts)
    log_relays: Sequence[LogRelay] = ()


@dataclass(frozen=True)
class LoadedState:
    """What exists once the engine has described itself."""

    model: Description
    processor: InputProcessor
    metrics: Metrics
    dispatcher: Dispatcher
    since: int = field(default_factory=lambda: int(time.time()))


class Service:
    def __init__(self, settings: Settings) -> None:
        self.settings = settings
        self.body_reader = BodyReader(settings.timeouts.body)
        self.thread_pools = ThreadPools()
        self.unknown_fields = UnknownFields()
        self.loaded: LoadedState | None = None
        self.failure: str | None = None
        self.draining = False  # /ready fails, but new work is still taken
        self.closed = False  # new work is refused
        self.in_flight = 0
        self._tracer = Tracer(settings.otlp_traces_endpoint) if settings.otlp_traces_endpoint else None

    def load(self, model: Description, send: Callable[[Submit | Abort], None]) -> LoadedState:
        lineup, settings = model.lineup, self.settings
        default = lineup.tier(settings.default_tier, "--default-tier") if settings.default_tier else lineup.tiers[-1]
        served = ServedModel(lineup, settings.served_model_name or model.name, default.index, settings.default_budget)
        observers: list[Observer] = [partial(log_answer, lineup)]
        if self._tracer:
            observers.append(partial(self._tracer.trace_answer, lineup))
        grammars.prepare(model.vocabulary)
        metrics = Metrics(model, served.name)
        processor = InputProcessor(model, served, settings.input_settings)
        return LoadedState(model, processor, metrics, Dispatcher(send, lineup, metrics, observers))

    def check_alive(self) -> None:
        if self.failure:
            raise unavailable(self.failure, "engine_failed")

    def require_loaded(self) -> LoadedState:
        self.check_alive()
        if self.loaded is None:
            raise unavailable("The model is still loading. Wait until /ready answers 200.", "loading")
        return self.loaded

    def require_accepting(self) -> LoadedState:
        if self.closed:
            raise unavailable("The server is shutting down. Try another replica.", "draining")
        return self.require_loaded()


def service_of(request: Request) -> Service:
    service: Service = request.app.state.service
    return service
