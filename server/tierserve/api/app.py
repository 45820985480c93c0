"""The ASGI application."""

from typing import NoReturn

from fastapi import FastAPI, Request
from starlette.exceptions import HTTPException

from tierserve import __version__
from tierserve.api import catalog, generation, pages, tokenizing
from tierserve.api.errors import ApiError
from tierserve.api.gate import Gate
from tierserve.api.service import Service


def create_app(service: Service) -> FastAPI:
    app = FastAPI(
        title="tierserve",
        summary="OpenAI's completions and chat API, with tiers and latency budgets.",
        version=__version__,
        openapi_url=None,  # pages.py serves it
        redirect_slashes=False,
        exception_handlers={HTTPException: _no_such_route},
    )
    app.state.service = service
    for routes in (generation, catalog, tokenizing, pages):
        app.include_router(routes.router)
    app.add_middleware(Gate, service)
    return app


async def _no_such_route(_: Request, error: HTTPException) -> NoReturn:
    """Passes the router's 404 and 405 on to the gate, which gives every error its shape."""
    raise ApiError(error.status_code, f"{error.detail}. The routes are listed at /docs.", headers=error.headers)
