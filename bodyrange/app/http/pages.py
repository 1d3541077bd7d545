"""HTML pages: the web UI, Swagger UI at ``/docs``, and the examples in the OpenAPI document.

All files are served from installed packages, under a Content-Security-Policy that blocks others.
"""

from functools import cache
from importlib.resources import files
from pathlib import Path
from typing import Any, Literal

from fastapi import APIRouter, Response
from fastapi.openapi.docs import get_swagger_ui_html
from fastapi.responses import FileResponse, HTMLResponse

from bodyrange.app.http.middleware import PROBLEM_MEDIA_TYPE, Problem
from bodyrange.errors import BodyrangeError

router = APIRouter(include_in_schema=False)

_MEDIA_TYPES = {".html": "text/html", ".css": "text/css", ".js": "text/javascript", ".svg": "image/svg+xml"}
_PAGE_HEADERS = {
    "Content-Security-Policy": (
        "default-src 'none'; script-src 'self'; style-src 'self'; img-src 'self' blob:; connect-src 'self'; "
        "base-uri 'none'; form-action 'none'; frame-ancestors 'none'; require-trusted-types-for 'script'"
    ),
    "Cache-Control": "no-cache",
}
_DOCS_SECURITY_POLICY = "default-src 'self' 'unsafe-inline'; img-src 'self' data:"


PROBLEM_RESPONSES: dict[int | str, dict[str, Any]] = {
    statuses: {
        "description": description,
        "content": {PROBLEM_MEDIA_TYPE: {"schema": Problem.model_json_schema()}},
    }
    for statuses, description in (
        ("4XX", "Client error. `detail` gives the cause."),
        ("5XX", "Server error."),
    )
}

LABEL_EXAMPLE = {
    "study_uid": "1.2.3",
    "series_uid": "1.2.3.4",
    "patient_id": "P100",
    "accession": "A42",
    "labelled_at": "2027-01-02T09:30:00Z",
    "series": {
        "number": 3,
        "description": "Thorax 1.0",
        "date": "2027-01-02",
        "plane": "axial",
        "images": 301,
    },
    "status": "located",
    "z_mm": {"bottom": -267.3, "top": 32.8},
    "body_coordinates": {"bottom": 0.523, "top": 1.097},
    "mapping": [[-267.3, 0.523], [-117.3, 0.812], [32.8, 1.097]],
    "error_mm": 11.0,
    "body_part": {"found": "CHEST", "stated": "LUNG", "agrees": True},
    "parts": {"heart": {"coverage": "complete", "z_mm": {"bottom": -171.0, "top": -66.0}}},
    "landmarks": {"heart_bottom": -160.2, "heart_top": -77.9, "carina": -58.0},
    "warnings": [],
    "matches": [{"prototype": "qin-lung-ct-3", "distance": 0.04}],
    "method": "default",
    "bank": "3f9c1a",
}
JOB_EXAMPLE: dict[str, Any] = {
    "id": "5b0e6f0c2d7a4c4f9a1e8d3b6c7f2a10",
    "state": "done",
    "source": "upload",
    "series": [LABEL_EXAMPLE],
    "skipped": [{"file": "README.txt", "reason": "Not DICOM."}],
    "error": None,
    "attempts": 1,
    "created_at": "2027-01-02T09:30:00.0Z",
    "started_at": "2027-01-02T09:30:00.0Z",
    "finished_at": "2027-01-02T09:30:00.2Z",
}


@router.get("/docs")
def get_docs_page() -> HTMLResponse:
    """Serve Swagger UI. Its links are relative, so that it works behind a proxy's path prefix."""
    page = get_swagger_ui_html(
        openapi_url="openapi.json",
        title="bodyrange API",
        swagger_js_url="docs/swagger-ui-bundle.js",
        swagger_css_url="docs/swagger-ui.css",
        swagger_favicon_url="page/icon.svg",
        swagger_ui_parameters={"validatorUrl": None},
    )
    page.headers["Content-Security-Policy"] = _DOCS_SECURITY_POLICY
    return page


@router.get("/docs/{name}")
def get_swagger_file(name: Literal["swagger-ui-bundle.js", "swagger-ui.css"]) -> FileResponse:
    return FileResponse(str(files("fastapi_swagger.resources") / name), headers={"Cache-Control": "no-cache"})


@cache
def _list_static_files() -> dict[str, Path]:
    return {path.name: path for path in Path(__file__).with_name("static").iterdir()}


@router.get("/")
def get_index_page() -> Response:
    return get_static_file("index.html")


@router.get("/page/{name}")
def get_static_file(name: str) -> Response:
    if (path := _list_static_files().get(name)) is None:
        raise BodyrangeError("not_found", "There is no such static file.")
    return Response(path.read_bytes(), headers=_PAGE_HEADERS, media_type=_MEDIA_TYPES.get(path.suffix))
