"""Start and stop the service, or standalone workers.

A worker takes as long to load as the API, so the first one is spawned before the API's slow
imports run. Those imports must therefore stay deferred.
"""

import ipaddress
import logging
import os
import signal
import socket
import ssl
import threading
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

from bodyrange.app.auth import TokenRegistry
from bodyrange.errors import BodyrangeError
from bodyrange.pacs.connection import create_ssl_context, describe_tls_error
from bodyrange.settings import Settings
from bodyrange.workers.queue.processes import find_private_redis_url, open_configured_launcher, open_launcher
from bodyrange.workers.runtime import configure_logging, disable_gc_then_freeze
lazy from bodyrange.app.dimse.server import run_listener
lazy from bodyrange.archive.routes_file import RoutesFile
lazy from bodyrange.labels.schema import validate_site_terms
lazy from bodyrange.models.localization.bank import Bank
lazy from bodyrange.models.wrists import WristDetector
lazy from bodyrange.store.context import AppContext, open_context
lazy from bodyrange.workers.follower import run_follower
lazy from bodyrange.workers.header_updates import run_header_updates
lazy from bodyrange.workers.outbox.service import run_outbox
lazy from bodyrange.workers.queue.executors import supervise_workers

log = logging.getLogger(__name__)


def run_service(settings: Settings, *, create_first_token: bool = False) -> None:
    """Run the API, its queue and its workers until SIGTERM or Ctrl+C.

    With ``create_first_token``, create an admin token if there are no tokens yet.
    """
    stop_event = _initialize_process(settings)
    tokens = TokenRegistry(settings)
    if create_first_token and not tokens:
        # The file is the only way to hand over this secret, which must not reach the log.
        tokens.create("admin", "admin", is_hashed=False)
    if not all(token.is_hashed for token in tokens.file_tokens):
        log.warning(
            "%s has tokens in plain text, as name:scopes:secret. Copy the secrets that you need, then run "
            "'bodyrange token --hash'.",
            tokens.file,
        )
    tls_options = _build_tls_options(settings)
    with ExitStack() as stack:
        listener = stack.enter_context(_open_listening_socket(settings, tokens))
        address, port = listener.getsockname()[:2]
        launcher = stack.enter_context(open_configured_launcher(settings))
        if launcher and settings.workers:
            launcher.start_worker()

        with disable_gc_then_freeze():
            # Open it early, so that this process migrates the database, and not the worker.
            context = stack.enter_context(open_context(settings))

            # Not lazy imports: these must load inside this block, while garbage collection is disabled.
            from bodyrange.app.http.application import HttpServer, create_app
            from bodyrange.workers.queue.broker import Broker
            from bodyrange.workers.queue.executors import run_workers_and_maintenance

        broker = Broker(launcher.redis_url) if launcher else None
        routes_file = RoutesFile(settings)
        app = create_app(
            context, broker, tokens, routes_file, is_loopback=ipaddress.ip_address(address).is_loopback
        )
        stack.enter_context(run_workers_and_maintenance(context, launcher, broker))
        stack.enter_context(run_gateway(context, routes_file))
        stack.enter_context(run_header_updates(context))
        if settings.pacs_poll_s:
            stack.enter_context(run_follower(context))
        host = f"[{address}]" if ":" in address else address
        log.info(
            "Listening on %s://%s:%d, with data in %s.",
            "https" if tls_options else "http",
            host,
            port,
            settings.data_dir,
        )
        if not stop_event.is_set():
            HttpServer(app, tls_options, context.queue.watchers, settings).run([listener])
    log.info("Stopped.")


@contextmanager
def run_gateway(context: AppContext, routes_file: RoutesFile) -> Iterator[None]:
    """Run the outboxes, and the DIMSE server if ``dicom_port`` is set, for the duration of the block."""
    with ExitStack() as stack:
        stack.enter_context(run_outbox(context, routes_file))
        if context.settings.dicom_port:
            stack.enter_context(run_listener(context))
        yield


def run_workers(settings: Settings, worker_count: int) -> None:
    """Run and supervise ``worker_count`` workers until SIGTERM or Ctrl+C."""
    stop_event = _initialize_process(settings)
    redis_url = (
        settings.redis_url.get_secret_value()
        if settings.redis_url
        else find_private_redis_url(settings.data_dir)
    )
    if redis_url is None:
        raise BodyrangeError(
            "no_redis",
            "Set BODYRANGE_REDIS_URL, or pass the --data-dir of a service that runs on this machine.",
        )
    with (
        open_context(settings) as context,
        open_launcher(redis_url, settings.data_dir) as launcher,
        supervise_workers(worker_count, launcher, context.worker_registry, settings),
    ):
        stop_event.wait()


def _initialize_process(settings: Settings) -> threading.Event:
    """Configure logging, and validate the settings that otherwise only a worker would reject.

    Returns:
        An event that SIGTERM and SIGINT set.
    """
    configure_logging(settings.log_level, settings.log_format)
    set_private_umask()
    if settings.terms:
        validate_site_terms(settings.terms)
    if settings.bank:
        Bank.load(settings.bank)
    if settings.wrist_detector:
        WristDetector.load(settings.wrist_detector)
    stop_event = threading.Event()
    for signal_number in (signal.SIGTERM, signal.SIGINT):
        signal.signal(signal_number, lambda *_: stop_event.set())
    return stop_event


def set_private_umask() -> None:
    """Restrict files that this process and its children create to the owner: they hold patient data."""
    os.umask(0o077)


def _open_listening_socket(settings: Settings, tokens: TokenRegistry) -> socket.socket:
    try:
        address_infos = socket.getaddrinfo(settings.host, settings.port, type=socket.SOCK_STREAM)
        family, *_, address = min(address_infos)  # IPv4 first.
        if not (tokens or settings.oidc_issuer or ipaddress.ip_address(address[0]).is_loopback):
            raise BodyrangeError(
                "tokens_required",
                f"Host {settings.host} is not a loopback address, so it needs API tokens. "
                "Create one with 'bodyrange token NAME', or set BODYRANGE_TOKENS or BODYRANGE_OIDC_ISSUER.",
            )
        listener = socket.create_server(address, family=family, backlog=2048)
    except OSError as error:
        raise BodyrangeError(
            "cannot_listen", f"Cannot listen on {settings.host}:{settings.port}: {error.strerror}."
        ) from None
    listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    return listener


def _build_tls_options(settings: Settings) -> dict[str, Any]:
    """Validate the TLS files and return uvicorn's ``ssl_*`` options, which are empty without TLS."""
    cert, key, client_ca = settings.tls_cert_file, settings.tls_key_file, settings.tls_client_ca_file
    if cert is None:
        if key or client_ca:
            raise BodyrangeError(
                "bad_setting", "A TLS key or client CA file requires BODYRANGE_TLS_CERT_FILE."
            )
        return {}
    try:
        context = create_ssl_context(ssl.Purpose.CLIENT_AUTH, client_ca)
        context.load_cert_chain(cert, key)
    except ssl.SSLError as error:
        message = f"The TLS files must be PEM, and the key must match the certificate: {error}"
        raise BodyrangeError("bad_setting", message) from None
    if client_ca:
        context.verify_mode = ssl.CERT_REQUIRED
    context.sslobject_class = _LoggingSslObject
    return {"ssl_context_factory": lambda *_: context}


class _LoggingSslObject(ssl.SSLObject):
    """Logs why a client certificate was rejected, which the event loop does only in debug mode."""

    def do_handshake(self) -> None:
        try:
            super().do_handshake()
        except ssl.SSLCertVerificationError as error:
            log.warning("Rejected an HTTPS client certificate: %s.", describe_tls_error(error))
            raise
