"""Storage Commitment (PS3.4 annex J): requests from modalities, and reports from the PACS.

A modality deletes the instances that bodyrange commits to, so ``CommitmentVerifier`` confirms only
those that are safely stored. ``CommitmentRequestQueue`` persists requests until they are answered.
"""

import logging
import time
from collections import defaultdict
from collections.abc import Collection, Sequence
from contextlib import suppress
from dataclasses import dataclass
from itertools import batched

from sqlalchemy import ColumnElement, delete, select, update
from sqlalchemy.orm import Session

from bodyrange.archive.completeness import schedule_purge_check
from bodyrange.archive.pacs_copies import CopyVerifier
from bodyrange.errors import BodyrangeError
from bodyrange.io.dicom_json import get_json_value
from bodyrange.pacs import PacsClient
from bodyrange.pacs.connection import Destination
from bodyrange.settings import Settings
from bodyrange.store import ledger, outbox
from bodyrange.store.context import AppContext
from bodyrange.store.database import Database
from bodyrange.store.leases import acquire_leases, compute_backoff_s
from bodyrange.store.tables import CommitmentRequest, Delivery, DeliveryItem, LedgerEntry, StoredInstance

log = logging.getLogger(__name__)

_MAX_VALUES_PER_STATEMENT = 500
"""Databases limit the number of parameters in a statement."""
_RESEND_DELAY_S = 5.0
_NOT_COMMITTED_MESSAGE = "The PACS accepted the instance, but would not commit to it."

SopReference = tuple[str, str]
"""A SOP Class UID and a SOP Instance UID."""

PROCESSING_FAILURE, NO_SUCH_INSTANCE = 0x0110, 0x0112
_MAX_BACKOFF_S = 600.0
"""The maximum delay between two checks of a request."""
_BACKOFF_FACTOR = 1.5
_BACKOFF_AGE_FRACTION = 0.05
"""The delay of an old request may exceed ``retry_s``, up to this fraction of the request's age."""
_LEASE_S = 20.0
"""Time after which a crashed process's request is claimed again. A duplicate report is harmless."""
_REPORT_EXPIRY_S = 3 * 24 * 3600
"""How long a modality may be offline, for example over a weekend, and still receive its report."""


def find_commitment_scp(settings: Settings) -> Destination | None:
    """Return the DIMSE destination to request commitment from, if any."""
    if not settings.forward_to:
        return None
    candidates = [
        Destination.from_forward_settings(settings),
        *([Destination.from_pacs_settings(settings)] if settings.pacs_url else []),
    ]
    return next((destination for destination in candidates if destination.is_dimse), None)


def record_commitment_report(
    session: Session, transaction_uid: str, committed: Collection[str], failed: Collection[str]
) -> bool:
    """Apply a Storage Commitment report from the PACS. Failed instances are sent again if still stored.

    Args:
        session: An open write transaction.
        transaction_uid: The TransactionUID of the report.
        committed: SOP Instance UIDs that the PACS committed to.
        failed: SOP Instance UIDs that it did not commit to.

    Returns:
        False if ``transaction_uid`` belongs to no request.
    """
    uid_root = transaction_uid.rpartition(".")[0]
    commitment_delivery = session.scalar(
        select(Delivery).filter_by(destination=outbox.COMMITMENT_DESTINATION, message_id=uid_root)
    )
    if (
        commitment_delivery is None
        or (delivery := outbox.find_delivery(session, commitment_delivery.series_uid)) is None
    ):
        return False
    committed, failed, has_unreported_items = set(committed), set(failed), False
    for item in session.scalars(
        select(DeliveryItem).filter_by(delivery_id=delivery.id, state="accepted")
    ).all():
        if item.commitment_requested_at and item.sop_uid in failed:
            if item.instance_id:
                outbox.requeue_item(item, _NOT_COMMITTED_MESSAGE, _RESEND_DELAY_S)
                outbox.mark_deliveries_due(session, Delivery.id == delivery.id)
            else:
                item.state, item.error = "given_up", _NOT_COMMITTED_MESSAGE
        elif item.commitment_requested_at and item.sop_uid in committed:
            item.state = "committed"
        else:
            has_unreported_items = True
    ledger.record_commitment(session, delivery.series_uid, committed, failed)
    if not has_unreported_items:
        commitment_delivery.due_at, commitment_delivery.failures, commitment_delivery.error = None, 0, None
    schedule_purge_check(session, commitment_delivery.series_uid)
    return True


class CommitmentVerifier:
    """Determines which instances are stored safely enough for a modality to delete its copies."""

    def __init__(self, context: AppContext) -> None:
        self._database = context.database
        self._spool = context.spool
        self._settings = context.settings

    def confirm_instances(self, instances: Sequence[tuple[str, str]]) -> set[str]:
        """Return the SOP Instance UIDs among ``instances`` (SOP Class UID, SOP Instance UID) that can be committed.

        Every version of such a UID has the proof that deletion needs, and the PACS has committed to it or lists it.
        Without a PACS they are the locally stored instances, which are then exempt from expiry.
        """
        classes_by_uid = {sop_uid: sop_class_uid for sop_class_uid, sop_uid in instances}
        if not (self._settings.forward_to or self._settings.pacs_url):
            return self._commit_locally(classes_by_uid)
        if not self._settings.forward_to:
            self._compare_with_pacs(classes_by_uid)
        safe_uids = set(self._find_proven_entries(classes_by_uid, needs_commitment=True))
        by_series = defaultdict(set)
        for sop_uid, entry in self._find_proven_entries(classes_by_uid).items():
            if sop_uid not in safe_uids:
                by_series[entry.study_uid, entry.series_uid].add(sop_uid)
        for (study_uid, series_uid), sop_uids in by_series.items():
            listed_uids = self._query_pacs_uids(study_uid, series_uid) & sop_uids
            if listed_uids != sop_uids:
                self._request_pacs_commitment(series_uid)
            safe_uids |= listed_uids
        return safe_uids

    def find_pending_uids(self, sop_uids: Collection[str]) -> set[str]:
        """Return the ``sop_uids`` that may yet be confirmed: they are queued for the PACS or accepted by it."""
        statement = select(DeliveryItem.sop_uid).where(DeliveryItem.state != "given_up")
        statement = statement.join(Delivery).filter_by(destination=outbox.PACS_DESTINATION)
        with self._database.read_session() as session:
            return {
                sop_uid
                for uids in batched(sop_uids, _MAX_VALUES_PER_STATEMENT, strict=False)
                for sop_uid in session.scalars(statement.where(DeliveryItem.sop_uid.in_(uids)))
            }

    def _find_proven_entries(
        self, classes_by_uid: dict[str, str], *, needs_commitment: bool = False
    ) -> dict[str, LedgerEntry]:
        """Return the latest ledger entry of each UID of which the PACS has every version."""
        statement = select(LedgerEntry, ledger.build_pacs_proof(needs_commitment=needs_commitment))
        latest_by_version = {}
        with self._database.read_session() as session:
            for uids in batched(classes_by_uid, _MAX_VALUES_PER_STATEMENT, strict=False):
                rows = session.execute(
                    statement.where(LedgerEntry.sop_uid.in_(uids)).order_by(LedgerEntry.id)
                )
                for entry, has_proof in rows:
                    latest_by_version[entry.sop_uid, *ledger.get_version(entry).values()] = entry, has_proof
        unproven_uids = {entry.sop_uid for entry, has_proof in latest_by_version.values() if not has_proof}
        return {
            entry.sop_uid: entry
            for entry, _ in latest_by_version.values()
            if entry.sop_uid not in unproven_uids and entry.sop_class_uid == classes_by_uid[entry.sop_uid]
        }

    def _compare_with_pacs(self, classes_by_uid: dict[str, str]) -> None:
        """Compare stored instances with the copies of a PACS that they reached by another path."""
        with self._database.read_session() as session:
            stored_uids = {row.sop_uid for row in _list_received_instances(session, classes_by_uid)}
        with suppress(BodyrangeError), PacsClient(self._settings, self._spool.root) as pacs:
            for sop_uid in stored_uids - self._find_proven_entries(classes_by_uid).keys():
                CopyVerifier(self._database, self._spool, pacs).verify_versions(sop_uid)

    def _commit_locally(self, classes_by_uid: dict[str, str]) -> set[str]:
        with self._database.write_session() as session:
            stored_instances = _list_received_instances(session, classes_by_uid)
            for ids in batched((row.id for row in stored_instances), _MAX_VALUES_PER_STATEMENT, strict=False):
                session.execute(
                    update(StoredInstance).where(StoredInstance.id.in_(ids)).values(is_committed=True)
                )
        return {row.sop_uid for row in stored_instances if (self._spool.root / row.file).exists()}

    def _query_pacs_uids(self, study_uid: str, series_uid: str) -> set[str]:
        """Return the SOP Instance UIDs that the PACS lists; none if it is unreachable or refuses the query."""
        settings, sop_uids = self._settings, set()
        destination = (
            Destination.from_pacs_settings(settings)
            if settings.pacs_url
            else Destination.from_forward_settings(settings)
        )
        with suppress(BodyrangeError), PacsClient(settings, self._spool.root, destination) as pacs:
            for row in pacs.search("instances", {}, study_uid, series_uid):
                sop_uids.add(get_json_value(row, "SOPInstanceUID"))
        return sop_uids

    def _request_pacs_commitment(self, series_uid: str) -> None:
        if find_commitment_scp(self._settings):
            with self._database.write_session(series_uid) as session:
                commitment_delivery = outbox.get_or_create_delivery(
                    session, series_uid, outbox.COMMITMENT_DESTINATION
                )
                commitment_delivery.due_at = commitment_delivery.due_at or time.time()


def _list_received_instances(session: Session, classes_by_uid: dict[str, str]) -> list[StoredInstance]:
    statement = select(StoredInstance).filter_by(upload=None)
    rows = (
        row
        for uids in batched(classes_by_uid, _MAX_VALUES_PER_STATEMENT, strict=False)
        for row in session.scalars(statement.where(StoredInstance.sop_uid.in_(uids)))
    )
    return [row for row in rows if row.sop_class_uid == classes_by_uid[row.sop_uid]]


@dataclass(frozen=True)
class CommitmentReport:
    """The result of a Storage Commitment request, for an N-EVENT-REPORT."""

    transaction_uid: str
    committed: list[SopReference]
    failed: dict[SopReference, int]
    """The FailureReason of each instance that is not committed."""


class CommitmentRequestQueue:
    """Pending requests. Each is persisted before it is acknowledged, and any process may answer it."""

    def __init__(self, database: Database, verifier: CommitmentVerifier, settings: Settings) -> None:
        self._database, self._verifier, self._settings = database, verifier, settings

    def add_request(self, ae_title: str, transaction_uid: str, instances: Sequence[SopReference]) -> None:
        """Persist a request from ``ae_title``, replacing an earlier one with the same ``transaction_uid``."""
        request = CommitmentRequest(
            scanner=ae_title, transaction_uid=transaction_uid, instances=list(instances)
        )
        request.requested_at = request.due_at = time.time()
        request.attempt_count = 0
        with self._database.write_session() as session:
            session.merge(request)

    def has_requests_from(self, ae_title: str) -> bool:
        requests = select(CommitmentRequest.scanner).filter_by(scanner=ae_title).limit(1)
        with self._database.read_session() as session:
            return session.scalar(requests) is not None

    def list_due_requests(self, ae_titles: Collection[str]) -> list[CommitmentRequest]:
        """List the requests from ``ae_titles`` that are due for a check, oldest first."""
        statement = select(CommitmentRequest).where(CommitmentRequest.scanner.in_(ae_titles), _is_due())
        with self._database.read_session() as session:
            return list(session.scalars(statement.order_by(CommitmentRequest.requested_at)))

    def claim_report(self, request: CommitmentRequest) -> CommitmentReport | None:
        """Lease a due request and build its report. Send the report, then call ``delete_request`` or ``defer_request``.

        Returns:
            None if another process has the lease, or if instances are still pending and the request was deferred.
        """
        with self._database.write_session() as session:
            key, expiry = CommitmentRequest.scanner, CommitmentRequest.due_at
            if not acquire_leases(session, key, expiry, _LEASE_S, *_match_request(request)):
                return None
        instances = [(sop_class_uid, sop_uid) for sop_class_uid, sop_uid in request.instances]
        # Query in this order, so that an instance that reaches the PACS in between is in at least one set.
        pending_uids = self._verifier.find_pending_uids([sop_uid for _, sop_uid in instances])
        confirmed_uids = self._verifier.confirm_instances(instances)
        if (
            pending_uids - confirmed_uids
            and time.time() < request.requested_at + self._settings.dicom_commitment_wait_s
        ):
            self.defer_request(request)
            return None
        failed = {
            reference: PROCESSING_FAILURE if reference[1] in pending_uids else NO_SUCH_INSTANCE
            for reference in instances
            if reference[1] not in confirmed_uids
        }
        return CommitmentReport(
            request.transaction_uid, [reference for reference in instances if reference not in failed], failed
        )

    def defer_request(self, request: CommitmentRequest) -> None:
        """Schedule the next check of ``request`` with exponential backoff, because each check may query the PACS."""
        age_limit_s = min(_BACKOFF_AGE_FRACTION * (time.time() - request.requested_at), _MAX_BACKOFF_S)
        max_delay_s = max(self._settings.retry_s, age_limit_s)
        delay_s = compute_backoff_s(request.attempt_count, max_delay_s, _BACKOFF_FACTOR)
        with self._database.write_session() as session:
            values = {"due_at": time.time() + delay_s, "attempt_count": request.attempt_count + 1}
            session.execute(update(CommitmentRequest).where(*_match_request(request)).values(values))

    def delete_request(self, request: CommitmentRequest) -> None:
        with self._database.write_session() as session:
            session.execute(delete(CommitmentRequest).where(*_match_request(request)))

    def delete_expired_requests(self) -> None:
        """Delete requests whose report could not be delivered. Without a report, the modality retains its images."""
        is_expired = (
            CommitmentRequest.requested_at
            < time.time() - self._settings.dicom_commitment_wait_s - _REPORT_EXPIRY_S
        )
        with self._database.write_session() as session:
            ae_titles = session.scalars(
                delete(CommitmentRequest).where(is_expired).returning(CommitmentRequest.scanner)
            )
            for ae_title in set(ae_titles):
                log.warning(
                    "The Storage Commitment report for %r was undeliverable for three days and is discarded.",
                    ae_title,
                )


def _is_due() -> ColumnElement[bool]:
    return CommitmentRequest.due_at <= time.time()


def _match_request(request: CommitmentRequest) -> list[ColumnElement[bool]]:
    """Build conditions that match ``request`` but not a newer request with the same transaction UID."""
    return [
        CommitmentRequest.scanner == request.scanner,
        CommitmentRequest.transaction_uid == request.transaction_uid,
        CommitmentRequest.requested_at == request.requested_at,
    ]
