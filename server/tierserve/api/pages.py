"""The playground's files and the pages about the API."""

from pathlib import Path

from fastapi import APIRouter, HTTPException, Request, Response
from fastapi.openapi.docs import get_swagger_ui_html
from fastapi.responses import JSONResponse

from tierserve.api.documents import describe

router = APIRouter(include_in_schema=False)

PLAYGROUND = Path(__file__).with_name("playground")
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
    file = next((file for file in PLAYGROUND.glob("*") if file.name == name and file.suffix in MEDIA_TYPES), None)
    if file is None:
        raise HTTPException(404)
    return Response(file.read_bytes(), headers=PAGE_HEADERS, media_type=MEDIA_TYPES[file.suffix])


@router.get("/docs")
async def docs() -> Response:
    return get_swagger_ui_html(openapi_url="openapi.json", title="tierserve", swagger_favicon_url="playground/icon.svg")


@router.get("/openapi.json")
def openapi(request: Request) -> Response:
    return JSONResponse(describe(request.app))
