"""The playground's files and the pages about the API."""

from importlib.resources import files
from pathlib import Path

from fastapi import APIRouter, HTTPException, Request, Response
from fastapi.responses import JSONResponse

from tierserve.api.openapi import describe
from tierserve.api.service import service_of
from tierserve.text.chat import THINKING_TAGS

router = APIRouter(include_in_schema=False)

PLAYGROUND = Path(__file__).with_name("playground")
SWAGGER_UI = Path(str(files("fastapi_offline"))) / "static"  # so that /docs needs no other host
MEDIA_TYPES = {".html": "text/html", ".css": "text/css", ".js": "text/javascript", ".svg": "image/svg+xml"}
PAGE_HEADERS = {
    "content-security-policy": (
        "default-src 'self'; img-src 'self' data:; object-src 'none'; base-uri 'none'; "
        "form-action 'none'; frame-ancestors 'none'"
    ),
    "x-content-type-options": "nosniff",
    "referrer-policy": "no-referrer",
    "cache-control": "no-cache",
}


@router.get("/")
async def playground() -> Response:
    return await playground_file("index.html")


@router.get("/playground/{name}")
async def playground_file(name: str) -> Response:
    # The name is looked up among the files and never joined to a path.
    known = [*PLAYGROUND.glob("*"), *SWAGGER_UI.glob("swagger-ui*")]
    file = next((file for file in known if file.name == name and file.suffix in MEDIA_TYPES), None)
    if file is None:
        raise HTTPException(404)
    return Response(file.read_bytes(), headers=PAGE_HEADERS, media_type=MEDIA_TYPES[file.suffix])


@router.get("/playground.json")
async def playground_facts(request: Request) -> Response:
    """Whether the model chats and reasons. The API does not show this, since it gives base models a template too."""
    template = service_of(request).require_loaded().model.vocabulary.chat_template or ""
    chat = "role" in template  # the trainer's template only joins the messages' texts
    return JSONResponse({"chat": chat, "reasons": any(tag in template for tag in THINKING_TAGS)})


@router.get("/docs")
async def docs() -> Response:
    return await playground_file("docs.html")


@router.get("/openapi.json")
def openapi(request: Request) -> Response:
    return JSONResponse(describe(request.app))
