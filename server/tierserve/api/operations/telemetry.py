"""A log line and a trace for each answer that ends. Neither holds any of its text."""

import logging
import time

from tierserve.api.dispatch import Exchange
from tierserve.api.operations.metrics import Outcome
from tierserve.errors import TierserveError
from tierserve.model.lineup import Lineup
from tierserve.text.answer import Answer

log = logging.getLogger("tierserve.api")


def log_answer(lineup: Lineup, exchange: Exchange, answer: Answer, outcome: Outcome) -> None:
    fields = {
        "request_id": exchange.request_id,
        "outcome": outcome,
        "tier": lineup.tiers[answer.tier].name,
        "reason": exchange.generation.reason,
        "prompt_tokens": len(answer.prompt.ids),
        "completion_tokens": len(answer.ids),
        "ttft_ms": round(answer.time_to_first_token * 1000, 1),
        "elapsed_ms": round(answer.elapsed * 1000, 1),
    }
    if answer.request.budget and outcome in ("completed", "truncated"):
        fields["budget_met"] = answer.budget_met
    log.info("request", extra={"fields": fields})


class Tracer:
    """Writes each answer's span afterwards, from its times, so that tracing adds nothing to a token's path."""

    def __init__(self, endpoint: str) -> None:
        try:
            from opentelemetry.exporter.otlp.proto.http.trace_exporter import OTLPSpanExporter
            from opentelemetry.sdk.resources import OTELResourceDetector, Resource
            from opentelemetry.sdk.trace import TracerProvider
            from opentelemetry.sdk.trace.export import BatchSpanProcessor
        except ImportError as error:
            raise TierserveError('Traces need the otel extra: run pip install ".[otel]" in a clone.') from error
        resource = Resource.create({"service.name": "tierserve"}).merge(OTELResourceDetector().detect())
        provider = TracerProvider(resource=resource)  # which flushes when the process exits
        provider.add_span_processor(BatchSpanProcessor(OTLPSpanExporter(endpoint)))
        self._tracer = provider.get_tracer("tierserve")

    def trace_answer(self, lineup: Lineup, exchange: Exchange, answer: Answer, outcome: Outcome) -> None:
        from opentelemetry.propagate import extract
        from opentelemetry.trace import SpanKind, StatusCode

        queued = answer.prefill.started - answer.request.arrival if answer.prefill else answer.elapsed
        attributes: dict[str, str | float] = {
            "gen_ai.provider.name": "tierserve",
            "gen_ai.request.id": exchange.request_id,
            "gen_ai.usage.input_tokens": len(answer.prompt.ids),
            "gen_ai.usage.output_tokens": len(answer.ids),
            "tierserve.tier": lineup.tiers[answer.tier].name,
            "tierserve.reason": exchange.generation.reason,
            "tierserve.outcome": outcome,
            "tierserve.queue_seconds": queued,
            "tierserve.prefill_seconds": answer.time_to_first_token - queued,
            "tierserve.decode_seconds": answer.elapsed - answer.time_to_first_token,
        }
        if answer.budget_met is not None and outcome in ("completed", "truncated"):
            attributes["tierserve.budget_met"] = answer.budget_met
        end = time.time_ns()
        span = self._tracer.start_span(
            "generate",
            extract(exchange.trace_headers),
            SpanKind.SERVER,
            attributes,
            start_time=end - round(answer.elapsed * 1e9),
        )
        if outcome == "error":
            span.set_status(StatusCode.ERROR)
        span.end(end)
