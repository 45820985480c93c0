"""What every request passes through: its arrival time and id, the key, and errors in one shape.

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

from tierserve.api.errors import ApiError, as_api_error
from tierserve.api.service import Service

log = logging.getLogger("tierserve.api")

# An allow-list: a route that is added later needs the key unless it is named here.
PROBES = {"/health", "/ready", "/metrics"}
OPEN_PATHS = PROBES | {"/", "/docs", "/openapi.json"}
OPEN_FOLDER = "/playground/"

_SAFE_ID = re.compile(r"[\w.:/+=-]{1,128}", re.ASCII)  # it goes into a header and the log


class Gate:
    def __init__(self, app: ASGIApp, service: Service) -> None:
        self._app = app
        self._service = service
        self._digests = [sha256(key.encode()).digest() for key in service.settings.api_keys]

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        service, headers = self._service, Headers(scope=scope)
        given = headers.get("x-request-id", "")
        request_id = given if _SAFE_ID.fullmatch(given) else uuid.uuid4().hex
        scope["state"] = {"arrival": time.monotonic(), "request_id": request_id}
        started = False

        def send_with_headers(message: Message) -> Awaitable[None]:
            nonlocal started
            if not started:
                started = True
                message["headers"] = [*message["headers"], (b"x-request-id", request_id.encode())]
                if service.draining:  # so that the client's next request finds another replica
                    message["headers"].append((b"connection", b"close"))
            return send(message)

        service.in_flight += 1
        try:
            self._check_key(scope["path"], headers)
            await self._app(scope, receive, send_with_headers)
        except Exception as cause:
            if started:
                raise
            error = as_api_error(cause)
            cause.__traceback__ = None  # its frames would keep the body alive in a cycle
            if scope["path"] not in PROBES:
                self._record(error, request_id)
            body = orjson.dumps({"error": error.fields})
            await Response(body, error.status, error.headers, "application/json")(scope, receive, send_with_headers)
        finally:
            service.in_flight -= 1
            service.bodies.release(scope)

    def _check_key(self, path: str, headers: Headers) -> None:
        if not self._digests or path in OPEN_PATHS or path.startswith(OPEN_FOLDER):
            return
        scheme, _, key = headers.get("authorization", "").partition(" ")
        digest = sha256(key.strip().encode("latin-1")).digest()  # of one length, whatever the key's
        if not sum(hmac.compare_digest(digest, known) for known in self._digests) or scheme.lower() != "bearer":
            message = "The API key is missing or wrong. Send it in the header 'Authorization: Bearer KEY'."
            raise ApiError(401, message, "invalid_api_key", headers={"www-authenticate": "Bearer"})

    def _record(self, error: ApiError, request_id: str) -> None:
        """The message and the path stay out of the log: they may quote the request."""
        if self._service.loaded and (counter := self._service.loaded.metrics.errors.get(error.status)):
            counter.value += 1
        fields = {"request_id": request_id, "status": error.status}
        fields |= {name: error.fields[name] for name in ("code", "param") if error.fields[name]}
        log.info("error", extra={"fields": fields})
