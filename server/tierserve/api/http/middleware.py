"""Gives every request an arrival time and an id, checks its API key, and formats its errors for its protocol.

It is plain ASGI, since Starlette's BaseHTTPMiddleware would hide disconnects from the routes.
"""

import hmac
import logging
import re
import time
import uuid
from collections.abc import Awaitable
from hashlib import sha256

import orjson
from starlette.datastructures import Headers
from starlette.responses import Response
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from tierserve.api.anthropic import errors as anthropic
from tierserve.api.errors import ApiError, as_api_error
from tierserve.api.service import Service

log = logging.getLogger("tierserve.api")

# An allow-list: a route that is added later needs the key unless it is named here.
PROBES = {"/health", "/ready", "/metrics"}
OPEN_PATHS = PROBES | {"/", "/docs", "/openapi.json"}
OPEN_FOLDER = "/playground/"

_SAFE_ID = re.compile(r"[\w.:/+=-]{1,128}", re.ASCII)  # it goes into a header and the log


class RequestMiddleware:
    def __init__(self, app: ASGIApp, service: Service) -> None:
        self._app = app
        self._service = service
        self._digests = [sha256(key.encode()).digest() for key in service.settings.api_keys]

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        service, headers = self._service, Headers(scope=scope)
        given = headers.get("x-request-id", "")
        request_id = given if _SAFE_ID.fullmatch(given) else uuid.uuid4().hex
        is_anthropic = scope["path"].startswith(anthropic.PATH) or "anthropic-version" in headers
        added = [(b"x-request-id", request_id.encode())]  # a route may add more
        if is_anthropic:
            added.append((b"request-id", request_id.encode()))
        scope["state"] = {"arrival": time.monotonic(), "request_id": request_id, "headers": added}
        started = False

        def send_with_headers(message: Message) -> Awaitable[None]:
            nonlocal started
            if not started:
                started = True
                message["headers"] = [*message["headers"], *added]
                if service.draining:  # so that the client's next request finds another replica
                    message["headers"].append((b"connection", b"close"))
            return send(message)

        service.in_flight += 1
        try:
            self._check_key(scope["path"], headers)
            # HEAD is answered as GET is, and the HTTP server leaves the body out.
            routed = {**scope, "method": "GET"} if scope["method"] == "HEAD" else scope
            await self._app(routed, receive, send_with_headers)
        except Exception as cause:
            if started:
                raise
            error = as_api_error(cause)
            cause.__traceback__ = None  # its frames would keep the body alive in a cycle
            if scope["path"] not in PROBES:
                self._record(error, request_id)
            if is_anthropic:
                body = orjson.dumps({"type": "error", "error": anthropic.error_fields(error), "request_id": request_id})
            else:
                body = orjson.dumps({"error": error.fields})
            await Response(body, error.status, error.headers, "application/json")(scope, receive, send_with_headers)
        finally:
            service.in_flight -= 1
            service.body_reader.release(scope)

    def _check_key(self, path: str, headers: Headers) -> None:
        if not self._digests or path in OPEN_PATHS or path.startswith(OPEN_FOLDER):
            return
        scheme, _, bearer = headers.get("authorization", "").partition(" ")
        keys = (bearer if scheme.lower() == "bearer" else "", headers.get("x-api-key", ""))
        digests = [sha256(key.strip().encode("latin-1")).digest() for key in keys]  # so that a key's length never shows
        if not sum(hmac.compare_digest(digest, known) for digest in digests for known in self._digests):
            message = "The API key is missing or wrong. Send it as 'Authorization: Bearer KEY' or 'x-api-key: KEY'."
            raise ApiError(401, message, "invalid_api_key", headers={"www-authenticate": "Bearer"})

    def _record(self, error: ApiError, request_id: str) -> None:
        """The message and the path stay out of the log: they may quote the request."""
        if self._service.loaded and (counter := self._service.loaded.metrics.errors.get(error.status)):
            counter.value += 1
        fields = {"request_id": request_id, "status": error.status}
        fields |= {name: error.fields[name] for name in ("code", "param") if error.fields[name]}
        log.info("error", extra={"fields": fields})
