"""Storage SCP (PS3.4 B) and Storage Commitment Push Model SCP (PS3.4 J.3)."""

import logging
from collections import defaultdict
from collections.abc import Iterator, Mapping
from itertools import chain
from pathlib import Path

from pydicom import Dataset

from bodyrange.app.dimse.access import SENDER_NOT_AUTHORIZED, CallingAE, report_failure, skip_on_storage_error
from bodyrange.archive.ingest import AssociationTracker
from bodyrange.archive.storage_commitment import CommitmentReport, CommitmentRequestQueue, SopReference
from bodyrange.concurrency import map_concurrently
from bodyrange.errors import BodyrangeError
from bodyrange.io import is_uid
from bodyrange.pacs.connection import Destination, ProtocolError
from bodyrange.pacs.dimse.association import (
    LITTLE_ENDIAN_SYNTAXES,
    N_EVENT_REPORT_RQ,
    STATUS_PROCESSING_FAILURE,
    STATUS_SUCCESS,
    Association,
    Command,
    encode_data_set,
    receive_data_set,
)
from bodyrange.pacs.dimse.commitment_scu import (
    STORAGE_COMMITMENT_CLASS,
    STORAGE_COMMITMENT_INSTANCE,
    build_sop_reference,
)
from bodyrange.pacs.dimse.negotiation import open_association
from bodyrange.pacs.dimse.retrieve_scu import MoveInboxes
from bodyrange.store.spool import Spool
from bodyrange.store.tables import CommitmentRequest
from bodyrange.store.traffic import TrafficRecorder

log = logging.getLogger(__name__)

_REQUEST_ACTION_TYPE, _EVENT_TYPE_SUCCESS, _EVENT_TYPE_FAILURES_EXIST = 1, 1, 2
_STATUS_INVALID_ARGUMENT, _STATUS_NO_SUCH_ACTION = 0x0115, 0x0123
_MAX_CONCURRENT_SCANNERS = 8


class StorageScp:
    """Handles the C-STORE requests of one association, for any SOP class and transfer syntax.

    Args:
        calling_ae: The sender.
        tracker: Ingests each instance and tracks the series of this association.
        move_inboxes: Receives the instances that belong to a C-MOVE of this service.
        spool: Checks the free disk space.
        traffic: Counts the received and refused instances.
        path: The temporary file in the spool, reused for each instance.
        max_bytes: The maximum size of an instance.
    """

    def __init__(
        self,
        calling_ae: CallingAE,
        tracker: AssociationTracker,
        move_inboxes: MoveInboxes,
        spool: Spool,
        traffic: TrafficRecorder,
        path: Path,
        max_bytes: int,
    ) -> None:
        self._calling_ae, self._tracker, self._move_inboxes = calling_ae, tracker, move_inboxes
        self._spool, self._traffic, self._path, self._max_bytes = spool, traffic, path, max_bytes

    def handle_c_store(self, association: Association, request: Command) -> None:
        """Receive the data set of ``request``, ingest it and send the response."""
        fragments = association.iter_data_set(request) if request.has_data_set else iter(())
        try:
            status, comment = self._receive_instance(request, fragments)
        except ProtocolError:
            self._record_lost_instance()
            raise
        except Exception as error:
            self._record_lost_instance()
            status, comment = report_failure(error, f"An instance from {self._calling_ae.ae_title!r}")
        finally:
            self._path.unlink(missing_ok=True)
        if status != STATUS_SUCCESS:
            self._traffic.record("refused", self._calling_ae.principal, reason=comment or "Internal error.")
        for _ in fragments:  # After a failure, read the rest of the data set before responding.
            pass
        association.send_response(request, status, comment)

    def _receive_instance(self, request: Command, fragments: Iterator[memoryview]) -> tuple[int, str]:
        calling_ae = self._calling_ae
        if not (calling_ae.can_store or calling_ae.is_pacs):
            return SENDER_NOT_AUTHORIZED
        self._write_file(request, fragments)
        if self._move_inboxes.deliver(request, calling_ae.ae_title, self._path):
            return STATUS_SUCCESS, ""
        if not calling_ae.can_store:
            return SENDER_NOT_AUTHORIZED
        if error := self._tracker.ingest_file(self._path).error:
            raise error
        self._traffic.record("received", calling_ae.principal)
        return STATUS_SUCCESS, ""

    def _write_file(self, request: Command, fragments: Iterator[memoryview]) -> None:
        with self._path.open("xb") as file:
            size = file.write(request.encode_file_meta())
            for fragment in fragments:
                if (size := size + len(fragment)) > self._max_bytes:
                    raise BodyrangeError("too_large", "The instance exceeds BODYRANGE_MAX_REQUEST_BYTES.")
                self._spool.check_free_space(len(fragment))
                file.write(fragment)

    def _record_lost_instance(self) -> None:
        if self._calling_ae.can_store:
            with skip_on_storage_error():
                self._tracker.record_lost_instance()


def handle_commitment_request(
    association: Association, request: Command, calling_ae: CallingAE, commitments: CommitmentRequestQueue
) -> None:
    """Handle the N-ACTION ``request``. Success is sent only after ``commitments`` has stored it."""
    transaction = _parse_commitment_request(receive_data_set(association, request))
    status, comment = STATUS_SUCCESS, ""
    if not calling_ae.can_store:
        status, comment = SENDER_NOT_AUTHORIZED
    elif request.get_int("ActionTypeID") != _REQUEST_ACTION_TYPE:
        status = _STATUS_NO_SUCH_ACTION
    elif transaction is None:
        status, comment = _STATUS_INVALID_ARGUMENT, "TransactionUID and ReferencedSOPSequence are required."
    else:
        try:
            commitments.add_request(calling_ae.ae_title, *transaction)
        except Exception as error:
            _, comment = report_failure(error, f"A request for Storage Commitment by {calling_ae.ae_title!r}")
            status = STATUS_PROCESSING_FAILURE
    association.send_response(request, status, comment, ActionTypeID=request.get_int("ActionTypeID"))


def send_commitment_report(association: Association, report: CommitmentReport) -> int:
    """Send ``report`` as an N-EVENT-REPORT, and return its MessageID.

    ``association`` must have a Storage Commitment context.
    """
    context_id, dataset = association.find_context_id(STORAGE_COMMITMENT_CLASS), Dataset()
    assert context_id is not None
    dataset.TransactionUID = report.transaction_uid
    if report.committed:
        dataset.ReferencedSOPSequence = [build_sop_reference(*uids) for uids in report.committed]
    if report.failed:
        dataset.FailedSOPSequence = [build_sop_reference(*uids) for uids in report.failed]
        for item, reason in zip(dataset.FailedSOPSequence, report.failed.values(), strict=True):
            item.FailureReason = reason
    return association.send_request(
        context_id,
        N_EVENT_REPORT_RQ,
        [encode_data_set(dataset, association.contexts[context_id].transfer_syntax)],
        AffectedSOPInstanceUID=STORAGE_COMMITMENT_INSTANCE,
        EventTypeID=_EVENT_TYPE_FAILURES_EXIST if report.failed else _EVENT_TYPE_SUCCESS,
    )


class NewAssociationReporter:
    """Sends commitment reports to the scanners in ``peers``, each on a new association."""

    def __init__(self, commitments: CommitmentRequestQueue, peers: Mapping[str, Destination]) -> None:
        self._commitments, self._peers = commitments, peers
        self._last_errors: dict[str, str] = {}
        """The last error message for each scanner, so that a repeated error is logged once."""

    def send_due_reports(self) -> None:
        requests_by_scanner = defaultdict(list)
        for request in self._commitments.list_due_requests(self._peers):
            requests_by_scanner[request.scanner].append(request)
        list(
            map_concurrently(
                self._send_scanner_reports, list(requests_by_scanner.values()), _MAX_CONCURRENT_SCANNERS
            )
        )

    def _send_scanner_reports(self, requests: list[CommitmentRequest]) -> None:
        """Send one scanner's reports. Stop at the first failure, so that it does not delay other scanners."""
        for request in requests:
            if (report := self._commitments.claim_report(request)) is None:
                continue
            try:
                self._send_report(self._peers[request.scanner], report)
            except BodyrangeError as error:
                if self._last_errors.get(request.scanner) != error.message:
                    log.warning("A Storage Commitment report will be retried. %s", error)
                self._last_errors[request.scanner] = error.message
                self._commitments.defer_request(request)
                return
            self._last_errors.pop(request.scanner, None)
            self._commitments.delete_request(request)

    def _send_report(self, scanner: Destination, report: CommitmentReport) -> None:
        """Send one report. Any status counts as delivered: an unknown transaction is always refused."""
        with open_association(
            scanner, [], scp_contexts=[(STORAGE_COMMITMENT_CLASS, LITTLE_ENDIAN_SYNTAXES)]
        ) as association:
            if association.find_context_id(STORAGE_COMMITMENT_CLASS) is None:
                raise ProtocolError("The Storage Commitment context was not accepted.")
            send_commitment_report(association, report)
            receive_data_set(association, association.receive_command())


class SameAssociationReporter:
    """Sends commitment reports to a scanner without a configured address, on its own association."""

    def __init__(self, association: Association, scanner: str, commitments: CommitmentRequestQueue) -> None:
        self._association, self._scanner, self._commitments = association, scanner, commitments
        self._outstanding_request: CommitmentRequest | None = None

    def send_due_report(self) -> bool:
        """Send one due report unless one is outstanding. Return whether the scanner has open requests."""
        for request in (
            [] if self._outstanding_request else self._commitments.list_due_requests([self._scanner])
        ):
            if report := self._commitments.claim_report(request):
                send_commitment_report(self._association, report)
                self._outstanding_request = request
                break
        return self._commitments.has_requests_from(self._scanner)

    def handle_response(self, response: Command) -> None:
        """Close the outstanding request on its N-EVENT-REPORT response."""
        receive_data_set(self._association, response)
        if self._outstanding_request:
            self._commitments.delete_request(self._outstanding_request)
            self._outstanding_request = None

    def close(self) -> None:
        """Reschedule the outstanding report at the end of the association."""
        if self._outstanding_request:
            self._commitments.defer_request(self._outstanding_request)
        if self._commitments.has_requests_from(self._scanner):
            log.warning(
                "%r disconnected before its Storage Commitment report. Add its address to BODYRANGE_DICOM_PEERS.",
                self._scanner,
            )


def _parse_commitment_request(dataset: Dataset) -> tuple[str, list[SopReference]] | None:
    """Return the Transaction UID and the referenced instances, or None if any is missing or invalid."""
    try:
        items, transaction_uid = dataset.ReferencedSOPSequence, str(dataset.TransactionUID)
        instances = [(str(item.ReferencedSOPClassUID), str(item.ReferencedSOPInstanceUID)) for item in items]
    except Exception:  # pydicom raises many exception types.
        return None
    is_valid = instances and all(map(is_uid, [transaction_uid, *chain.from_iterable(instances)]))
    return (transaction_uid, list(dict.fromkeys(instances))) if is_valid else None
