"""Removal of stored data.

``DeletionService`` deletes on request, and expires uploads and jobs.
``InstancePurger`` removes received instances once their destinations have them or, without a
destination, after the retention period. Both go through ``instances.delete_instances``, which needs proof.
"""

import shutil
import time
from collections.abc import Sequence
from contextlib import suppress

from sqlalchemy import ColumnElement, delete, exists, func, select, update
from sqlalchemy.orm import Session

from bodyrange.archive import frame_members, ownership, search, series_state
from bodyrange.archive.completeness import delete_received_series, schedule_purge_check
from bodyrange.archive.patient_identity import (
    anonymize_series,
    select_uploads_without_instances,
)
from bodyrange.archive.publishing import update_dependent_labels
from bodyrange.errors import BodyrangeError
from bodyrange.labels.schema import Label
from bodyrange.store import instances, jobs, labels, ledger, outbox
from bodyrange.store.context import AppContext
from bodyrange.store.instances import Proof
from bodyrange.store.monitoring import record_audit_entry
from bodyrange.store.spool import DISK_RESERVE_BYTES
from bodyrange.store.tables import (
    UNFINISHED_STATES,
    Delivery,
    DeliveryItem,
    Job,
    JobLabel,
    ReceivedSeries,
    RoutingTask,
    SeriesIdentity,
    SeriesLabel,
    StoredInstance,
)

DELETION_BATCH_SIZE = 2000

_RECHECK_INTERVAL_S = 1.0


class DeletionService:
    """Deletes database rows together with their files."""

    def __init__(self, context: AppContext) -> None:
        self._database = context.database
        self._spool = context.spool
        self._queue = context.queue
        self._settings = context.settings

    def delete_series(self, series_uid: str, principal: str, *, force: bool = False) -> None:
        """Delete the instances, label and preview of a series, and cancel its jobs so that none restores it.

        Raises:
            BodyrangeError: ``series_not_found`` if nothing is stored under ``series_uid``; ``only_copy`` if
                an instance may exist nowhere else, unless ``force`` is true.
        """
        with self._database.write_session() as session:
            removed_count = self._delete_on_request(session, series_uid, principal, force)
            deleted_job_ids = session.scalars(
                delete(JobLabel).filter_by(series_uid=series_uid).returning(JobLabel.job_id)
            )
            job_ids = deleted_job_ids.all()
            _remove_file_names(session, job_ids)
            series_exists = bool(
                job_ids or removed_count or series_state.find_received_series(session, series_uid)
            )
            pending_jobs = select(Job).where(Job.series_uid == series_uid, Job.state.in_(UNFINISHED_STATES))
            for job in session.scalars(pending_jobs).all():
                self._queue.finish(session, job, "cancelled")
                series_exists = True
            if row := labels.find_label_row(session, series_uid):
                frame_uid = frame_members.find_frame_uid(session, row.id)
                session.delete(row)
                session.flush()
                update_dependent_labels(session, frame_uid, self._settings)
                search.delete_unused_facet_groups(session)
            elif not series_exists:
                raise BodyrangeError("series_not_found", "There is no series with this UID.")
            delete_received_series(session, series_uid)
            ledger.delete_entries(session, series_uid)
            record_audit_entry(session, principal, "delete", series_uid)
        self._database.truncate_wal()

    def delete_conflict(self, series_uid: str, principal: str, *, force: bool = False) -> None:
        """Delete the other patient's instances in a series. Their ledger entries remain.

        Raises:
            BodyrangeError: ``series_not_found`` if there are none; ``only_copy`` as for ``delete_series``.
        """
        is_conflicting = StoredInstance.conflict_patient_key.is_not(None)
        with self._database.write_session() as session:
            instance_ids = select(StoredInstance.id).where(
                StoredInstance.series_uid == series_uid, is_conflicting
            )
            items = session.scalars(
                select(DeliveryItem).where(DeliveryItem.instance_id.in_(instance_ids))
            ).all()
            if not (count := self._delete_on_request(session, series_uid, principal, force, is_conflicting)):
                raise BodyrangeError(
                    "series_not_found", "No conflicting instances are stored under this series UID."
                )
            for item in items:
                session.delete(item)
            schedule_purge_check(
                session, series_uid
            )  # The owner's files were retained because of the conflict.
            record_audit_entry(session, principal, "delete_clash", series_uid, f"{count} instances")

    def delete_job(self, job_id: str, principal: str) -> Job | None:
        """Cancel an unfinished job, or delete a finished one with the instances and identity that it uploaded.

        Returns:
            The job if it was cancelled, None if it was deleted.
        """
        with self._database.write_session() as session:
            job = jobs.get_job(session, job_id)
            if job.state in UNFINISHED_STATES:
                self._queue.finish(session, job, "cancelled")
                record_audit_entry(session, principal, "cancel", job.series_uid, job.id)
                return job
            uploaded_series = select(StoredInstance.series_uid).filter_by(upload=job.id).distinct()
            for series_uid in session.scalars(uploaded_series).all():
                record_audit_entry(session, principal, "delete_upload", series_uid, job.id)
            instances.release_upload(self._spool, session, job.id)
            _remove_file_names(session, [job.id])
            if job.source == "upload":
                is_job_series = SeriesLabel.series_uid.in_(
                    select(JobLabel.series_uid).filter_by(job_id=job.id)
                )
                anonymize_series(session, select_uploads_without_instances().where(is_job_series))
            session.delete(job)
        self._database.truncate_wal()
        return None

    def delete_expired(self) -> None:
        """Delete the instances, identities and file names of expired uploads, and expired jobs."""
        now, settings = time.time(), self._settings
        cutoff = now - settings.upload_expiry_s
        expired_instances = (
            select(StoredInstance.id)
            .where(StoredInstance.expires_at < now, ~outbox.is_instance_pending())
            .limit(DELETION_BATCH_SIZE)
        )
        jobs_with_names = select(Job.id).where(Job.identifiers_stored_at < cutoff).limit(DELETION_BATCH_SIZE)
        expired_identities = (
            select_uploads_without_instances()
            .where(SeriesIdentity.expires_at < now)
            .limit(DELETION_BATCH_SIZE)
        )
        expired_jobs = (
            select(Job.id).where(Job.finished_at < now - settings.job_expiry_s).limit(DELETION_BATCH_SIZE)
        )
        while True:
            with self._database.read_session() as session:
                if not any(
                    session.scalar(statement)
                    for statement in (expired_instances, jobs_with_names, expired_identities, expired_jobs)
                ):
                    return
            with self._database.write_session() as session:
                instances.delete_instances(
                    self._spool, session, [Proof.UPLOAD], StoredInstance.id.in_(expired_instances)
                )
                _anonymize_expired_jobs(session, session.scalars(jobs_with_names).all())
                anonymize_series(session, expired_identities)
                session.execute(delete(Job).where(Job.id.in_(expired_jobs)))
            self._database.truncate_wal()

    def _delete_on_request(
        self, session: Session, series_uid: str, principal: str, force: bool, *conditions: ColumnElement[bool]
    ) -> int:
        return instances.delete_on_request(
            self._spool,
            session,
            series_uid,
            *conditions,
            is_forwarding=bool(self._settings.forward_to),
            forced_by=principal if force else None,
        )


def _anonymize_expired_jobs(session: Session, job_ids: Sequence[str]) -> None:
    _remove_file_names(session, job_ids)
    upload_job_ids = select(Job.id).where(Job.id.in_(job_ids), Job.source == "upload")
    labels.update_job_labels(session, JobLabel.job_id.in_(upload_job_ids), Label.strip_identifiers)
    session.execute(update(Job).values(identifiers_stored_at=None).where(Job.id.in_(job_ids)))


def _remove_file_names(session: Session, job_ids: Sequence[str]) -> None:
    """Remove uploaded file and directory names from jobs and labels, because they may contain patient names."""
    statement = update(Job).values(skipped=[], error_message=None)
    session.execute(statement.where(Job.id.in_(job_ids)))
    for job_label in labels.update_job_labels(session, JobLabel.job_id.in_(job_ids), Label.strip_file_names):
        if row := labels.find_label_row(session, job_label.series_uid):
            labels.update_series_labels(session, row, Label.strip_file_names)


class InstancePurger:
    """Removes received instances that have been delivered or have exceeded the retention period."""

    def __init__(self, context: AppContext) -> None:
        self._database = context.database
        self._spool = context.spool
        self._queue = context.queue
        self._settings = context.settings

    def is_low_on_space(self) -> bool:
        """Return whether free disk space is so low that forwarded instances must be purged immediately.

        Space freed by releasing the reserve file does not count.
        """
        min_free_bytes = max(self._settings.min_free_bytes, 2 * DISK_RESERVE_BYTES)
        return shutil.disk_usage(self._spool.root).free < min_free_bytes

    def reclaim_space(self) -> None:
        """Purge delivered instances now, without waiting for ``forward_keep_s``."""
        is_kept = (
            ReceivedSeries.is_stable,
            ReceivedSeries.due_at <= time.time() + self._settings.forward_keep_s,
        )
        has_files = exists().where(StoredInstance.series_uid == ReceivedSeries.series_uid)
        with self._database.read_session() as session:
            series_uids = session.scalars(select(ReceivedSeries.series_uid).where(*is_kept, has_files)).all()
        for series_uid in series_uids:
            with self._database.write_session(series_uid) as session:
                if series := session.scalar(
                    select(ReceivedSeries).filter_by(series_uid=series_uid).where(*is_kept)
                ):
                    self.purge_series(session, series, is_urgent=True)

    def purge_series(
        self, session: Session, received_series: ReceivedSeries, *, is_urgent: bool = False
    ) -> None:
        """Remove the files of a stable series that all destinations have, or schedule the next check.

        It is called again after each completed delivery. With ``is_urgent``, ``forward_keep_s`` does not apply.
        """
        now, settings, series_uid = time.time(), self._settings, received_series.series_uid
        received_series.due_at = None
        if not settings.forward_to or (delivery := outbox.find_delivery(session, series_uid)) is None:
            return
        delivery_items = select(DeliveryItem.id).filter_by(delivery_id=delivery.id).limit(1)
        if session.scalar(delivery_items.filter_by(state="waiting", error=None)):
            return  # Wait for pending items without an error. Refused items do not block the purge.
        if settings.forward_commitment and session.scalar(
            delivery_items.filter_by(state="accepted", commitment_requested_at=None)
        ):
            outbox.get_or_create_delivery(session, series_uid, outbox.COMMITMENT_DESTINATION).due_at = now
        if session.get(RoutingTask, series_uid) or jobs.is_being_labelled(session, series_uid):
            received_series.due_at = now + _RECHECK_INTERVAL_S
            return
        if series_state.consume_late_flag(received_series) and self._relabel_from_pacs(
            session, received_series
        ):
            return
        accepted_at = (
            session.scalar(select(func.max(DeliveryItem.accepted_at)).filter_by(delivery_id=delivery.id))
            or now
        )
        if now < accepted_at + settings.forward_keep_s and not is_urgent:
            received_series.due_at = accepted_at + settings.forward_keep_s
            return
        proof = Proof.COMMITTED_BY_PACS if settings.forward_commitment else Proof.IN_PACS
        if not ownership.has_conflict(session, series_uid) and instances.delete_instances(
            self._spool,
            session,
            [proof],
            StoredInstance.series_uid == series_uid,
            ~outbox.is_instance_pending(),
        ):
            series_state.mark_purged(received_series)
        self._delete_or_schedule_expired_items(session, received_series, accepted_at)

    def purge_expired(self) -> None:
        """Remove instances older than ``retention_s``, except those committed to, awaiting delivery or conflicting."""
        if self._settings.forward_to or self._settings.retention_s is None:
            return
        age_conditions = (
            ReceivedSeries.is_stable,
            ReceivedSeries.last_received_at < time.time() - self._settings.retention_s,
        )
        proofs = Proof.NO_PACS, Proof.IN_PACS
        removable_conditions = instances.build_proof_condition(proofs), ~outbox.is_instance_pending()
        awaits_routing = exists().where(RoutingTask.series_uid == ReceivedSeries.series_uid)
        expired_series = select(ReceivedSeries).join(
            StoredInstance, StoredInstance.series_uid == ReceivedSeries.series_uid
        )
        expired_series = expired_series.where(
            *age_conditions,
            *removable_conditions,
            StoredInstance.conflict_patient_key.is_(None),
            ~awaits_routing,
        )
        with self._database.read_session() as session:
            series_uids = session.scalars(
                expired_series.with_only_columns(ReceivedSeries.series_uid).distinct()
            ).all()
        for series_uid in series_uids:
            with self._database.write_session(series_uid) as session:
                if received_series := session.scalar(
                    expired_series.where(ReceivedSeries.series_uid == series_uid).limit(1)
                ):
                    owner_conditions = (
                        StoredInstance.series_uid == series_uid,
                        StoredInstance.conflict_patient_key.is_(None),
                    )
                    removed_count = instances.delete_instances(
                        self._spool, session, proofs, *owner_conditions, ~outbox.is_instance_pending()
                    )
                    series_state.mark_purged(received_series)
                    record_audit_entry(session, "gateway", "expire", series_uid, f"{removed_count} instances")

    def _relabel_from_pacs(self, session: Session, received_series: ReceivedSeries) -> bool:
        """Queue a pull job if only the PACS has the complete series. If so, return True: the purge must wait."""
        current_label = ownership.find_owner_label(session, received_series.series_uid)
        stored_uids = (
            row.sop_uid for row in instances.get_stored_instances(session, received_series.series_uid)
        )
        if self._settings.pacs_url and not (current_label and current_label.contains_all(stored_uids)):
            with suppress(BodyrangeError):  # If the queue is full, the next retrieval labels it.
                self._queue.submit(
                    session,
                    "pull",
                    study_uid=received_series.study_uid,
                    series_uid=received_series.series_uid,
                )
                series_state.reopen_series(session, received_series.series_uid)
        return not received_series.is_stable

    def _delete_or_schedule_expired_items(
        self, session: Session, received_series: ReceivedSeries, accepted_at: float
    ) -> None:
        """Delete the records of sent instances once they are older than ``job_expiry_s``."""
        if time.time() < (expires_at := accepted_at + self._settings.job_expiry_s):
            received_series.due_at = expires_at
            return
        finished_deliveries = select(Delivery.id).filter_by(
            series_uid=received_series.series_uid, due_at=None
        )
        session.execute(
            delete(DeliveryItem).where(
                DeliveryItem.delivery_id.in_(finished_deliveries), DeliveryItem.instance_id.is_(None)
            )
        )
