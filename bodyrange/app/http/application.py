"""The FastAPI application, its middleware stack, and the uvicorn server that runs it."""

import asyncio
import socket
from concurrent.futures import ThreadPoolExecutor
from importlib.metadata import version
from types import FrameType
from typing import Any

import uvicorn
from fastapi import Depends, FastAPI
from starlette.middleware.cors import CORSMiddleware
from starlette.types import ASGIApp
from uvicorn.protocols.http.httptools_impl import HttpToolsProtocol

from bodyrange.app.auth import TokenRegistry
from bodyrange.app.http import dicomweb, pages
from bodyrange.app.http.middleware import MonitoringMiddleware, SecurityMiddleware, install_error_handlers
from bodyrange.app.http.query_parameters import validate_query_parameters
from bodyrange.app.http.routers import (
    audit,
    corrections,
    gateway,
    jobs,
    operations,
    routes,
    search,
    series,
    session,
    studies,
)
from bodyrange.app.status import StatusMonitor
from bodyrange.archive.routes_file import RoutesFile
from bodyrange.settings import Settings
from bodyrange.store.context import AppContext
from bodyrange.store.jobs import JobWatchers
from bodyrange.workers.queue.broker import Broker
lazy from bodyrange.app.oidc import OidcProvider

_ROUTERS = (
    jobs.router,
    search.router,
    series.router,
    studies.router,
    corrections.router,
    gateway.router,
    routes.router,
    dicomweb.router,
    operations.router,
    audit.router,
    session.router,
    pages.router,
)
"""Listed in the order in which they appear in the OpenAPI document."""

HEADER_TIMEOUT_S = 20
"""Time limit for receiving a request's headers, unless ``upload_timeout_s`` is shorter."""
_EXECUTOR_THREAD_COUNT = 32
"""Size of asyncio's default executor. At its default size, disk I/O could block every thread."""
_REUSED_BLOCK_BYTES = 16 << 20
"""After a block of this size is freed, glibc reuses smaller blocks instead of unmapping them.
Otherwise each upload chunk lands on fresh pages, whose faults are a third of the receive cost.
"""


def create_app(
    context: AppContext,
    broker: Broker | None,
    tokens: TokenRegistry,
    routes_file: RoutesFile,
    *,
    is_loopback: bool,
) -> ASGIApp:
    """Build the ASGI application.

    Args:
        context: Database, spool, queue and settings that the handlers use.
        broker: The Redis broker, or None if jobs run on threads.
        tokens: API tokens that authenticate requests.
        routes_file: The routes in force, shared with the outbox.
        is_loopback: Whether the server listens on a loopback address. If so, ``Host`` is always
            checked, to prevent DNS rebinding.
    """
    settings = context.settings
    app = FastAPI(
        title="bodyrange",
        version=version("bodyrange"),
        summary="Determines which part of the body a CT series shows, from its pixels. Not a medical device.",
        docs_url=None,
        redoc_url=None,
        redirect_slashes=False,
        responses=pages.PROBLEM_RESPONSES,
        servers=[{"url": url}] if (url := settings.public_url) else None,
    )
    app.state.context, app.state.broker, app.state.tokens = context, broker, tokens
    app.state.routes_file = routes_file
    app.state.oidc = OidcProvider(settings) if settings.oidc_issuer else None
    app.state.monitor = StatusMonitor(context, broker)
    install_error_handlers(app)
    for router in _ROUTERS:
        app.include_router(router, dependencies=[Depends(validate_query_parameters)])
    cors_middleware = CORSMiddleware(
        app,
        allow_origins=settings.allowed_origins,
        allow_methods=["*"],
        allow_headers=["*"],
        expose_headers=["Warning", "Location", "Content-Disposition", "Retry-After", "Link"],
    )
    security_middleware = SecurityMiddleware(cors_middleware, settings, is_loopback=is_loopback)
    return MonitoringMiddleware(security_middleware, context.traffic)


def create_http_protocol(timeout_s: float) -> type[HttpToolsProtocol]:
    """Return a uvicorn protocol class that closes connections whose request headers arrive too slowly.

    ``timeout_s`` counts from the accept, or on a reused connection from the request's first byte.
    """

    class HeaderTimeoutProtocol(HttpToolsProtocol):
        _header_timer: asyncio.TimerHandle | None = None

        def connection_made(self, transport: Any) -> None:
            super().connection_made(transport)
            self._start_timer()

        def data_received(self, data: bytes | memoryview) -> None:
            # Any byte cancels uvicorn's keep-alive timer, even one that does not begin a request.
            if self.timeout_keep_alive_task:
                self._start_timer()
            super().data_received(data)

        def on_headers_complete(self) -> None:
            self._stop_timer()
            super().on_headers_complete()

        def connection_lost(self, exc: Exception | None) -> None:
            self._stop_timer()
            super().connection_lost(exc)

        def _start_timer(self) -> None:
            self._header_timer = self._header_timer or self.loop.call_later(timeout_s, self.transport.close)

        def _stop_timer(self) -> None:
            if self._header_timer:
                self._header_timer.cancel()
                self._header_timer = None

    return HeaderTimeoutProtocol


class HttpServer(uvicorn.Server):
    """Uvicorn server. On SIGTERM or Ctrl+C, requests that wait for a job return its current state."""

    def __init__(
        self, app: ASGIApp, tls_options: dict[str, Any], watchers: JobWatchers, settings: Settings
    ) -> None:
        config = uvicorn.Config(
            app,
            log_config=None,
            # Access log lines contain query strings, which may identify patients.
            access_log=False,
            http=create_http_protocol(min(HEADER_TIMEOUT_S, settings.upload_timeout_s)),
            lifespan="on",
            ws="none",
            server_header=False,
            timeout_keep_alive=75,
            timeout_graceful_shutdown=3,
            **tls_options,
        )
        super().__init__(config)
        self._watchers = watchers

    async def startup(self, sockets: list[socket.socket] | None = None) -> None:
        asyncio.get_running_loop().set_default_executor(ThreadPoolExecutor(_EXECUTOR_THREAD_COUNT))
        large_block = bytes(_REUSED_BLOCK_BYTES)
        del large_block
        await super().startup(sockets)

    def handle_exit(self, sig: int, frame: FrameType | None) -> None:
        self._watchers.is_closing = True
        super().handle_exit(sig, frame)
