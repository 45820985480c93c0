"""The ASGI application."""

from typing import NoReturn

from fastapi import FastAPI, Request
from starlette.exceptions import HTTPException
from starlette.middleware.cors import CORSMiddleware

from tierserve import __version__
from tierserve.api import pages
from tierserve.api.anthropic import routes as anthropic
from tierserve.api.errors import ApiError
from tierserve.api.http import unknown_fields
from tierserve.api.http.middleware import RequestMiddleware
from tierserve.api.openai import routes as openai
from tierserve.api.operations import status_routes, tokenizer_routes
from tierserve.api.service import Service

METHODS = ["GET", "HEAD", "POST"]
# The headers that a page on another origin may read.
EXPOSED_HEADERS = [
    "request-id",
    "retry-after",
    "retry-after-ms",
    "x-request-id",
    "x-should-retry",
    unknown_fields.HEADER,
]


def create_app(service: Service) -> FastAPI:
    app = FastAPI(
        title="tierserve",
        summary="OpenAI's and Anthropic's APIs, with tiers and latency budgets.",
        version=__version__,
        openapi_url=None,  # pages.py serves it
        redirect_slashes=False,
        exception_handlers={HTTPException: _no_such_route},
    )
    app.state.service = service
    app.state.bodies = (*openai.BODIES, *anthropic.BODIES, *tokenizer_routes.BODIES)
    for routes in (openai, anthropic, status_routes, tokenizer_routes, pages):
        app.include_router(routes.router)
    app.add_middleware(RequestMiddleware, service=service)
    if origins := service.settings.cors_origins:  # before the key is checked, since a preflight carries none
        app.add_middleware(
            CORSMiddleware, origins, allow_methods=METHODS, allow_headers=["*"], expose_headers=EXPOSED_HEADERS
        )
    return app


async def _no_such_route(_: Request, error: HTTPException) -> NoReturn:
    """Passes the router's 404 and 405 on to `RequestMiddleware`, which formats every error."""
    headers = {"allow": "GET, HEAD"} if error.headers == {"Allow": "GET"} else error.headers
    raise ApiError(error.status_code, f"{error.detail}. The routes are listed at /docs.", headers=headers)
