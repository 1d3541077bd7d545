"""The DICOM listener: accepts connections and dispatches each DIMSE request to its SCP."""

import logging
import socket
import ssl
import threading
import time
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, closing, contextmanager, suppress
from dataclasses import dataclass
from socketserver import BaseRequestHandler, ThreadingTCPServer
from typing import Any

from bodyrange.app.dimse.access import (
    FIND_CLASSES,
    GET_CLASSES,
    MOVE_CLASSES,
    AssociationRejectedError,
    CallingAE,
    accept_association,
    authorize_calling_ae,
    build_peer_destinations,
    create_server_tls_context,
    read_associate_request,
    reject_association,
    report_failure,
    skip_on_storage_error,
)
from bodyrange.app.dimse.query_retrieve_scp import (
    STATUS_IDENTIFIER_MISMATCH,
    InvalidIdentifierError,
    handle_c_find,
    handle_c_get,
    handle_c_move,
)
from bodyrange.app.dimse.storage_scp import (
    NewAssociationReporter,
    SameAssociationReporter,
    StorageScp,
    handle_commitment_request,
)
from bodyrange.archive.ingest import AssociationTracker, Ingestor
from bodyrange.archive.retrieval.service import RetrievalService
from bodyrange.archive.storage_commitment import (
    CommitmentRequestQueue,
    CommitmentVerifier,
    find_commitment_scp,
    record_commitment_report,
)
from bodyrange.errors import BodyrangeError
from bodyrange.pacs.connection import Destination, ProtocolError, configure_low_latency, describe_tls_error
from bodyrange.pacs.dimse.association import (
    C_CANCEL_RQ,
    C_ECHO_RQ,
    C_FIND_RQ,
    C_GET_RQ,
    C_MOVE_RQ,
    C_STORE_RQ,
    N_ACTION_RQ,
    N_EVENT_REPORT_RQ,
    RESPONSE_FLAG,
    STATUS_CANNOT_UNDERSTAND,
    STATUS_PROCESSING_FAILURE,
    STATUS_SUCCESS,
    Association,
    Command,
)
from bodyrange.pacs.dimse.commitment_scu import (
    STORAGE_COMMITMENT_CLASS,
    CommitmentResult,
    handle_commitment_report,
)
from bodyrange.pacs.dimse.pool import is_storage_class
from bodyrange.pacs.dimse.retrieve_scu import MoveInboxes
from bodyrange.settings import Settings
from bodyrange.store.context import AppContext
from bodyrange.store.database import Database
from bodyrange.store.monitoring import FailureAuditor
from bodyrange.store.spool import Spool
from bodyrange.store.tables import client_address
from bodyrange.store.traffic import TrafficRecorder
from bodyrange.workers.runtime import run_periodically

log = logging.getLogger(__name__)

_REPORT_POLL_INTERVAL_S = 0.25
_QUERY_CLASSES_BY_COMMAND = {
    C_FIND_RQ: FIND_CLASSES,
    C_GET_RQ: GET_CLASSES,
    C_MOVE_RQ: MOVE_CLASSES,
}

_REJECT_LOCAL_LIMIT_EXCEEDED = (2, 3, 2)
"""Result, Source and Reason: rejected-transient, service provider, local-limit-exceeded."""
_COMMITMENT_EXPIRY_INTERVAL_S = 3600


@dataclass(frozen=True)
class ListenerServices:
    """The services that all associations share. Thread-safe."""

    database: Database
    spool: Spool
    ingestor: Ingestor
    retrieval_service: RetrievalService
    move_inboxes: MoveInboxes
    commitments: CommitmentRequestQueue
    peers: Mapping[str, Destination]
    traffic: TrafficRecorder
    failure_auditor: FailureAuditor
    settings: Settings


@contextmanager
def run_listener(context: AppContext) -> Iterator[None]:
    """Run the DICOM listener and its periodic Storage Commitment tasks during the block."""
    database, spool, settings = context.database, context.spool, context.settings
    ingestor = Ingestor(context)
    peer_destinations = build_peer_destinations(settings)
    commitments = CommitmentRequestQueue(database, CommitmentVerifier(context), settings)
    with ExitStack() as stack:
        retrieval_service = stack.enter_context(closing(RetrievalService(context)))
        services = ListenerServices(
            database,
            spool,
            ingestor,
            retrieval_service,
            MoveInboxes(settings),
            commitments,
            peer_destinations,
            context.traffic,
            context.failure_auditor,
            settings,
        )
        # One limit per peer type, so that workstations cannot block scanners, or the PACS that delivers their
        # C-MOVE. Both ports share the limits.
        semaphores = {
            peer_type: threading.Semaphore(settings.dicom_max_associations)
            for peer_type in ("sender", "reader", "pacs")
        }
        tls_contexts = (None, create_server_tls_context(settings))
        for port, tls_context in zip(settings.dicom_ports, tls_contexts, strict=True):
            if port:
                stack.enter_context(_run_server(port, tls_context, semaphores, services))
        stack.enter_context(
            run_periodically(
                "commitment request expiry",
                commitments.delete_expired_requests,
                _COMMITMENT_EXPIRY_INTERVAL_S,
            )
        )
        if peer_destinations:
            stack.enter_context(
                run_periodically(
                    "commitment reports",
                    NewAssociationReporter(commitments, peer_destinations).send_due_reports,
                    _REPORT_POLL_INTERVAL_S,
                )
            )
        yield


@contextmanager
def _run_server(
    port: int,
    tls_context: ssl.SSLContext | None,
    semaphores: Mapping[str, threading.Semaphore],
    services: ListenerServices,
) -> Iterator[None]:
    settings = services.settings
    host = settings.dicom_host or settings.host
    try:
        listener = _Listener(host, port, tls_context, semaphores, services)
    except OSError as error:
        setting = "BODYRANGE_DICOM_PORT" if port == settings.dicom_port else "BODYRANGE_DICOM_TLS_PORT"
        message = f"Cannot listen for DICOM on {host}:{port} ({setting}): {error.strerror}."
        raise BodyrangeError("cannot_listen", message) from None
    threading.Thread(target=listener.serve_forever, args=[0.1], name="listener", daemon=True).start()
    tls_suffix = ", with TLS" if tls_context else ""
    log.info("Listening for DICOM as %s on %s:%d%s.", settings.dicom_ae_title, host, port, tls_suffix)
    with listener:
        try:
            yield
        finally:
            listener.shutdown()
            for connection in list(listener.connections):
                with suppress(OSError):
                    connection.shutdown(socket.SHUT_RDWR)


class _Listener(ThreadingTCPServer):
    """TCP server with one thread per connection."""

    allow_reuse_address, request_queue_size = True, 128

    def __init__(
        self,
        host: str,
        port: int,
        tls_context: ssl.SSLContext | None,
        semaphores: Mapping[str, threading.Semaphore],
        services: ListenerServices,
    ) -> None:
        self.address_family = socket.AF_INET6 if ":" in host else socket.AF_INET
        self.connections: set[socket.socket] = set()
        self._tls_context, self._semaphores = tls_context, semaphores
        self._services, self._settings = services, services.settings
        super().__init__((host, port), BaseRequestHandler)

    def get_request(self) -> tuple[socket.socket, Any]:
        connection, address = self.socket.accept()
        connection.settimeout(self._settings.upload_timeout_s)
        configure_low_latency(connection)
        if self._tls_context:
            connection = self._tls_context.wrap_socket(
                connection, server_side=True, do_handshake_on_connect=False
            )
        self.connections.add(connection)
        return connection, address

    def finish_request(self, request: Any, address: Any) -> None:
        ip_address = address[0]
        try:
            with client_address.set(ip_address):
                if self._try_tls_handshake(request, ip_address):
                    self._serve_association(Association(request), ip_address)
        finally:
            self.connections.discard(request)

    def handle_error(self, request: Any, address: Any) -> None:
        log.exception("The association with %s failed.", address[0])

    def _try_tls_handshake(self, connection: socket.socket, ip_address: str) -> bool:
        """Perform the TLS handshake if ``connection`` uses TLS, and return whether it is usable."""
        try:
            if isinstance(connection, ssl.SSLSocket):
                connection.do_handshake()
                self._services.traffic.record("accepted", f"tls:{ip_address}")
        except OSError as error:
            if isinstance(error, ssl.SSLError) and not isinstance(error, ssl.SSLEOFError):
                log.warning("TLS with %s failed: %s.", ip_address, describe_tls_error(error))
                self._record_rejection(f"tls:{ip_address}", f"TLS failed: {describe_tls_error(error)}")
            return False
        return True

    def _record_rejection(self, principal: str, reason: str) -> None:
        self._services.traffic.record("rejected", principal, reason=reason)
        self._services.failure_auditor.record(principal, "sign_in_failed", reason)

    def _serve_association(self, association: Association, ip_address: str) -> None:
        calling_ae_title = None
        try:
            request = read_associate_request(association)
            calling_ae_title = request.calling_ae_title
            is_pacs = self._is_pacs(calling_ae_title, ip_address)
            calling_ae = authorize_calling_ae(
                calling_ae_title, request.called_ae_title, ip_address, self._settings, is_pacs=is_pacs
            )
            with self._acquire_slot(calling_ae):
                self._services.traffic.record("accepted", calling_ae.principal)
                accept_association(association, request, calling_ae)
                AssociationHandler(association, calling_ae, self._services).serve()
        except AssociationRejectedError as rejection:
            log.warning("Rejected %r at %s: %s.", calling_ae_title, ip_address, rejection)
            self._record_rejection(f"dicom:{calling_ae_title}".replace("\0", " "), str(rejection))
            with suppress(ProtocolError):
                reject_association(association, *rejection.codes)
        except ProtocolError as error:
            if calling_ae_title:  # Do not log health checks that only open the port.
                log.warning("The association with %r was aborted: %s", calling_ae_title, error)
            association.abort()

    def _is_pacs(self, calling_ae_title: str, ip_address: str) -> bool:
        commitment_pacs = find_commitment_scp(self._settings)
        if (
            commitment_pacs
            and commitment_pacs.address.ae_title == calling_ae_title
            and commitment_pacs.address.matches_ip(ip_address)
        ):
            return True
        return self._services.move_inboxes.is_pacs(calling_ae_title, ip_address)

    @contextmanager
    def _acquire_slot(self, calling_ae: CallingAE) -> Iterator[None]:
        semaphore = self._semaphores[
            "pacs" if calling_ae.is_pacs else "sender" if calling_ae.can_store else "reader"
        ]
        if not semaphore.acquire(blocking=False):
            if calling_ae.can_store:
                with skip_on_storage_error():
                    self._services.ingestor.record_rejection(calling_ae.principal)
            raise AssociationRejectedError(
                "BODYRANGE_DICOM_MAX_ASSOCIATIONS are open", _REJECT_LOCAL_LIMIT_EXCEEDED
            )
        try:
            yield
        finally:
            semaphore.release()


class AssociationHandler:
    """Serves the requests of one accepted association."""

    def __init__(self, association: Association, calling_ae: CallingAE, services: ListenerServices) -> None:
        self._association, self._calling_ae, self._services = association, calling_ae, services
        self._reporter: SameAssociationReporter | None = None
        if (
            association.find_context_id(STORAGE_COMMITMENT_CLASS)
            and calling_ae.can_store
            and calling_ae.ae_title not in services.peers
        ):
            self._reporter = SameAssociationReporter(association, calling_ae.ae_title, services.commitments)

    def serve(self) -> None:
        """Handle requests until the requestor releases the association or the idle timeout expires."""
        services, calling_ae = self._services, self._calling_ae
        tracker, is_aborted = AssociationTracker(services.ingestor, calling_ae.principal), True
        try:
            with services.spool.create_temp_directory() as directory:
                path, max_bytes = directory / "instance", services.settings.max_request_bytes
                storage_scp = StorageScp(
                    calling_ae,
                    tracker,
                    services.move_inboxes,
                    services.spool,
                    services.traffic,
                    path,
                    max_bytes,
                )
                for request in self._iter_requests():
                    self._dispatch(request, storage_scp)
            is_aborted = False
        finally:
            with skip_on_storage_error():
                tracker.finish(is_aborted=is_aborted)
                if self._reporter:
                    self._reporter.close()

    def _iter_requests(self) -> Iterator[Command]:
        requests = self._association.iter_commands()
        while self._wait_for_request():
            if (request := next(requests, None)) is None:
                return
            yield request
        self._association.abort()  # Idle timeout. Not an error: some scanners never release.

    def _wait_for_request(self) -> bool:
        """Wait for data from the requestor, and return False on the idle timeout.

        A requestor with open commitment requests is not idle; due reports are sent while waiting.
        """
        settings = self._services.settings
        deadline = time.monotonic() + settings.dicom_commitment_wait_s + settings.upload_timeout_s
        while self._reporter and time.monotonic() < deadline:
            if self._association.is_readable(_REPORT_POLL_INTERVAL_S):
                return True
            if not self._reporter.send_due_report():
                break
        return self._association.is_readable(settings.upload_timeout_s)

    def _dispatch(self, request: Command, storage_scp: StorageScp) -> None:
        """Dispatch ``request``. It must match its presentation context, which negotiation authorized."""
        association, command_field = self._association, request.command_field or 0
        sop_class = association.contexts[request.context_id].abstract_syntax
        if command_field == C_STORE_RQ and is_storage_class(sop_class):
            storage_scp.handle_c_store(association, request)
        elif command_field == C_ECHO_RQ and not request.has_data_set:
            association.send_response(request, STATUS_SUCCESS)
        elif sop_class in _QUERY_CLASSES_BY_COMMAND.get(command_field, ()):
            self._handle_query_retrieve(request)
        elif (sop_class, command_field) == (STORAGE_COMMITMENT_CLASS, N_ACTION_RQ):
            handle_commitment_request(association, request, self._calling_ae, self._services.commitments)
        elif (sop_class, command_field) == (STORAGE_COMMITMENT_CLASS, N_EVENT_REPORT_RQ):
            handle_commitment_report(association, request, self._record_commitment_report)
        elif self._reporter and command_field == N_EVENT_REPORT_RQ | RESPONSE_FLAG:
            self._reporter.handle_response(request)
        elif command_field != C_CANCEL_RQ:  # A C-CANCEL can cross the final response.
            raise ProtocolError(f"CommandField {command_field:04X} is not allowed for SOP class {sop_class}.")

    def _record_commitment_report(self, report: CommitmentResult) -> bool:
        """Record the PACS's Storage Commitment report, and return whether the transaction is known."""
        with self._services.database.write_session() as session:
            return record_commitment_report(session, *report)

    def _handle_query_retrieve(self, request: Command) -> None:
        association, calling_ae = self._association, self._calling_ae
        retrieval_service = self._services.retrieval_service
        try:
            if request.command_field == C_FIND_RQ:
                handle_c_find(association, request, calling_ae, retrieval_service)
            elif request.command_field == C_GET_RQ:
                handle_c_get(association, request, calling_ae, retrieval_service)
            else:
                handle_c_move(association, request, calling_ae, retrieval_service, self._services.peers)
        except ProtocolError:
            raise
        except InvalidIdentifierError as error:
            association.send_response(request, STATUS_IDENTIFIER_MISMATCH, str(error))
        except Exception as error:
            status, comment = report_failure(error, f"A query or retrieval by {calling_ae.ae_title!r}")
            has_specific_status = request.command_field == C_FIND_RQ and status != STATUS_PROCESSING_FAILURE
            association.send_response(
                request, status if has_specific_status else STATUS_CANNOT_UNDERSTAND, comment
            )
