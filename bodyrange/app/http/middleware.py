"""Request checks and error responses that apply to every route.

``Host`` and ``Origin`` checks block requests from foreign web pages, in-memory bodies are limited
in size, and errors become RFC 9457 problem documents.
"""

import ipaddress
import logging
import re
from contextlib import suppress
from http import HTTPStatus
from typing import Any
from urllib.parse import urlsplit

from fastapi import FastAPI, Request
from fastapi.exceptions import RequestValidationError
from fastapi.responses import JSONResponse
from pydantic import BaseModel, Field
from sqlalchemy.exc import OperationalError, TimeoutError
from starlette.datastructures import Headers, MutableHeaders
from starlette.exceptions import HTTPException
from starlette.requests import ClientDisconnect
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from bodyrange.errors import ERRORS, BodyrangeError
from bodyrange.settings import Settings
from bodyrange.store.storage_errors import translate_storage_error
from bodyrange.store.tables import client_address
from bodyrange.store.traffic import TrafficRecorder

log = logging.getLogger(__name__)

PROBLEM_MEDIA_TYPE = "application/problem+json"
MAX_IN_MEMORY_BODY_BYTES = 1 << 20
"""Size limit of every request body that is not streamed to disk."""

_STREAMED_PATH_PATTERN = re.compile(r"/v1/jobs|/dicomweb/.*")
_HOST_PATTERN = re.compile(r"(?:\[([0-9a-f:.]+)\]|([a-z0-9._-]+))(?::\d{1,5})?")
_SECURITY_HEADERS = {
    "X-Content-Type-Options": "nosniff",
    "Cache-Control": "no-store",
    "X-Frame-Options": "DENY",
}
_HEADERS_BY_STATUS = {
    401: {"WWW-Authenticate": "Bearer"},
    429: {"Retry-After": "10"},
    503: {"Retry-After": "2"},
}


class Problem(BaseModel):
    """An error, as an RFC 9457 problem document."""

    type: str = "about:blank"
    title: str = Field(examples=["Not Found"])
    status: int = Field(examples=[404])
    code: str = Field(description="A stable, machine-readable error code.", examples=["job_not_found"])
    detail: str = Field(description="The cause and what to do.", examples=["There is no such job."])

    @classmethod
    def from_code(cls, code: str, detail: str, status: int | None = None) -> Problem:
        """Build the problem for error ``code``. ``status`` overrides the code's default HTTP status."""
        status = status or ERRORS[code].status or HTTPStatus.UNPROCESSABLE_ENTITY.value
        return cls(title=HTTPStatus(status).phrase, status=status, code=code, detail=detail)

    def to_response(self, headers: Any = None) -> JSONResponse:
        return JSONResponse(
            self.model_dump(), self.status, headers or _HEADERS_BY_STATUS.get(self.status), PROBLEM_MEDIA_TYPE
        )


def install_error_handlers(app: FastAPI) -> None:
    """Make ``app`` respond to every exception with a problem document."""
    expected_types = (BodyrangeError, HTTPException, RequestValidationError, ClientDisconnect)
    for error_type in (*expected_types, OSError, OperationalError, TimeoutError, Exception):
        app.add_exception_handler(error_type, _handle_error)


async def _handle_error(request: Request, error: Exception) -> JSONResponse:
    match translate_storage_error(error) or error:
        case BodyrangeError(code=code, message=message):
            return Problem.from_code(code, message).to_response()
        case HTTPException(status_code=status, detail=detail, headers=headers):
            if status in (404, 405):
                detail = f"There is no {request.method} endpoint at this path. /docs lists the endpoints."
            code = "too_large" if status == 413 else HTTPStatus(status).name.lower()
            return Problem.from_code(code, detail, status).to_response(headers)
        case RequestValidationError() as validation_error:
            messages = (
                f"{'.'.join(map(str, item['loc']))}: {item['msg']}" for item in validation_error.errors()
            )
            detail = "; ".join(messages).encode(errors="replace").decode()
            return Problem.from_code("invalid_request", detail).to_response()
        case ClientDisconnect():
            return Problem.from_code(
                "body_incomplete",
                "The client disconnected before the request body ended. Nothing was stored.",
            ).to_response()
        case OSError():
            log.error("A request failed.", exc_info=error)
    return Problem.from_code(
        "internal_error", "Internal error in bodyrange. The service's log has the traceback."
    ).to_response()


class SecurityMiddleware:
    """ASGI middleware that checks ``Host`` and ``Origin``, limits bodies and adds security headers."""

    def __init__(self, app: ASGIApp, settings: Settings, *, is_loopback: bool) -> None:
        self._app = app
        self._allows_any_host = "*" in settings.allowed_hosts or not (is_loopback or settings.allowed_hosts)
        self._hosts = {"localhost", *map(_parse_host_name, [settings.host, *settings.allowed_hosts])} - {None}
        self._origins = set(settings.allowed_origins)
        if settings.public_url:
            public_url = urlsplit(settings.public_url.lower())
            self._hosts.add(public_url.hostname)
            self._origins.add(f"{public_url.scheme}://{public_url.netloc}")

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        async def send_with_security_headers(message: Message) -> None:
            if message["type"] == "http.response.start":
                headers = MutableHeaders(scope=message)
                for name, value in _SECURITY_HEADERS.items():
                    headers.setdefault(name, value)
            await send(message)

        if scope["type"] != "http":
            await self._app(scope, receive, send)
        elif problem := self._check_headers(Headers(scope=scope)):
            await problem.to_response()(scope, receive, send_with_security_headers)
        else:
            is_streamed = _STREAMED_PATH_PATTERN.fullmatch(scope["path"])
            await self._app(
                scope, receive if is_streamed else limit_body_size(receive), send_with_security_headers
            )

    def _check_headers(self, headers: Headers) -> Problem | None:
        """Return the problem to respond with if ``Host`` or ``Origin`` is not allowed, otherwise None."""
        host = headers.get("host", "").lower()
        host_name = _parse_host_name(host)
        if host_name is None or not (
            self._allows_any_host or host_name in self._hosts or _is_loopback(host_name)
        ):
            return Problem.from_code(
                "bad_host", "The Host header is not allowed. Add it to BODYRANGE_ALLOWED_HOSTS."
            )
        origin = headers.get("origin")
        if origin is None:
            # An <img> or <script> request has no Origin, but Sec-Fetch-Site marks it as cross-site.
            is_embedded = headers.get("sec-fetch-mode") == "no-cors"
            is_allowed = not is_embedded or headers.get("sec-fetch-site") not in ("cross-site", "same-site")
        else:
            is_same_origin = origin in (f"http://{host}", f"https://{host}")
            is_allowed = is_same_origin or bool(self._origins & {origin, "*"})
        if not is_allowed:
            return Problem.from_code(
                "bad_origin", "The request's origin is not allowed. Add it to BODYRANGE_ALLOWED_ORIGINS."
            )
        return None


class MonitoringMiddleware:
    """ASGI middleware that sets ``client_address`` for the request, and counts error responses."""

    def __init__(self, app: ASGIApp, traffic: TrafficRecorder) -> None:
        self._app, self._traffic = app, traffic

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        async def send_and_count(message: Message) -> None:
            # A failing readiness check reports a state that has metrics of its own.
            if message.get("status", 0) >= 400 and not scope["path"].startswith("/readyz"):
                self._traffic.record("http_error", str(message["status"]))
            await send(message)

        with client_address.set(scope["client"][0] if scope.get("client") else None):
            await self._app(scope, receive, send_and_count)


def limit_body_size(receive: Receive) -> Receive:
    """Wrap ``receive`` so that a body over ``MAX_IN_MEMORY_BODY_BYTES`` raises a 413 error."""
    size = 0

    async def receive_with_limit() -> Message:
        nonlocal size
        message = await receive()
        size += len(message.get("body", b""))
        if size > MAX_IN_MEMORY_BODY_BYTES:
            raise HTTPException(
                413, f"The request body exceeds this endpoint's limit of {MAX_IN_MEMORY_BODY_BYTES:,} bytes."
            )
        return message

    return receive_with_limit


def _parse_host_name(host: str) -> str | None:
    """Return the name in a ``Host`` header, or None if it is malformed.

    The port is dropped, because dicomweb-client sends none.
    """
    match = _HOST_PATTERN.fullmatch(host.lower())
    return (match[1] or match[2]) if match else None


def _is_loopback(name: str) -> bool:
    with suppress(ValueError):
        return ipaddress.ip_address(name).is_loopback
    return False
