"""The routes that say what is served and how it is doing. None of them waits for the engine."""

from datetime import UTC, datetime
from typing import Any

from fastapi import APIRouter, Request, Response
from fastapi.responses import JSONResponse, PlainTextResponse

from tierserve.api.errors import unavailable
from tierserve.api.openapi import operation
from tierserve.api.operations.prometheus import CONTENT_TYPE
from tierserve.api.operations.schemas import ModelCard, ModelList, Status, TierList
from tierserve.api.service import LoadedState, service_of

router = APIRouter(tags=["Server"])


@router.get("/health", **operation(Status))
async def health(request: Request) -> Response:
    """Whether the engine is alive. It is while it loads, too."""
    service_of(request).check_alive()
    return JSONResponse({"status": "alive"})


@router.get("/ready", **operation(Status))
async def ready(request: Request) -> Response:
    """Whether the engine is loaded and calibrated, and the server is not draining."""
    service = service_of(request)
    service.require_loaded()
    if service.draining:
        raise unavailable("The server is shutting down.", "draining")
    return JSONResponse({"status": "ready"})


@router.get("/metrics", response_class=PlainTextResponse)
async def metrics(request: Request) -> Response:
    """Prometheus metrics, by tier."""
    service = service_of(request)
    metrics = service.require_loaded().metrics
    metrics.ready.value = int(not service.draining)
    metrics.dropped_log_lines.value = sum(relay.dropped_lines for relay in service.settings.log_relays)
    return Response(metrics.registry.render(), media_type=CONTENT_TYPE)


@router.get("/v1/tiers", **operation(TierList))
async def tiers(request: Request) -> Response:
    """The tiers, lowest first, with the times that a short request would get now."""
    loaded = service_of(request).require_loaded()
    model = loaded.model
    cards = [
        {
            "name": tier.name,
            "model": tier.model,
            "dtype": tier.dtype,
            "parameters": tier.parameters,
            "loss": tier.loss,
            "ttft_ms": round(quote.first_token * 1000, 3),
            "tpot_ms": round(quote.per_token * 1000, 3),
        }
        for tier, quote in zip(model.lineup.tiers, loaded.dispatcher.quotes, strict=True)
    ]
    return JSONResponse({"backend": model.backend, "dtype": model.dtype, "tiers": cards})


@router.get("/v1/models", **operation(ModelList))
async def models(request: Request) -> Response:
    """The model, and NAME:TIER for each of its tiers."""
    loaded = service_of(request).require_loaded()
    names = loaded.processor.served.model_names
    page = {"has_more": False, "first_id": names[0], "last_id": names[-1]}
    return JSONResponse({"object": "list", "data": [_card(loaded, name) for name in names], **page})


@router.get("/v1/models/{name:path}", **operation(ModelCard))
async def model(request: Request, name: str) -> Response:
    loaded = service_of(request).require_loaded()
    loaded.processor.served.tier_suffix(name)
    return JSONResponse(_card(loaded, name or loaded.processor.served.name))


def _card(loaded: LoadedState, name: str) -> dict[str, Any]:
    """It has OpenAI's fields and Anthropic's, whose SDKs share this route."""
    context, created = loaded.model.lineup.seq_len, datetime.fromtimestamp(loaded.since, UTC).isoformat()
    card = {"id": name, "object": "model", "created": loaded.since, "owned_by": "tierserve", "max_model_len": context}
    return card | {"type": "model", "display_name": name, "created_at": created, "lifecycle": "active"}
