"""Ingest of instances into the local store.

``Ingestor`` stores instances received by STOW-RS and C-STORE. It opens one
``SeriesIngestTransaction`` per series, which classifies each instance as new, duplicate, replacement or
UID conflict. ``AssociationTracker`` records which series a C-STORE association leaves unfinished.
``register_upload`` stores the instances of an upload until they expire.
"""

import time
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import batched
from pathlib import Path
from typing import Any

from sqlalchemy import bindparam, insert, select, update
from sqlalchemy.orm import Session

from bodyrange.archive import ownership, series_state
from bodyrange.archive.completeness import record_instances_received
from bodyrange.archive.instance_files import (
    IngestResult,
    InstanceUids,
    Part10Normalizer,
    compute_image_digest,
    is_from_subset,
    is_same_dataset,
    is_same_instance,
    read_received_instance,
)
from bodyrange.archive.ownership import SeriesOwner
from bodyrange.errors import BodyrangeError, DamagedFileError
from bodyrange.io import InputFile, Instance
from bodyrange.io.patient_key import compute_patient_key, is_same_patient
from bodyrange.settings import Settings
from bodyrange.store import instances, labels, ledger, outbox
from bodyrange.store.context import AppContext
from bodyrange.store.instances import Proof
from bodyrange.store.jobs import JobQueue
from bodyrange.store.monitoring import record_audit_entry, record_series_received
from bodyrange.store.spool import Spool, sync_paths
from bodyrange.store.tables import ReceivedSeries, StoredInstance, UploadReference

# Prebuilt: these run for every instance, and building a statement takes longer than executing it.
# They bypass the ORM, so their parameters are column names ("clash"), not attribute names.
_SELECT_EXISTING_INSTANCE = select(StoredInstance.id).filter_by(
    series_uid=bindparam("series_uid"), sop_uid=bindparam("sop_uid"), superseded=False
)
_INSERT_INSTANCE = insert(StoredInstance)

_SMALL_FILE_BYTES = 4 << 20
INGEST_BATCH_SIZE = 200
"""Files per transaction, limited so that other writers are not starved."""

_SENDER_REJECTED_MESSAGE = "A request from the sender was rejected or aborted before the series was stable."

ASSOCIATION_ABORTED_MESSAGE = "The association that sent the series was aborted."
INSTANCE_REFUSED_MESSAGE = "An instance in the same association was refused."


@dataclass(frozen=True)
class ValidatedInstance:
    """An uncompressed Part 10 file with its UIDs and parsed header."""

    file: Path
    uids: InstanceUids
    header: Instance
    digest: str
    needs_label: bool
    """Whether it may be enriched, so that forwarding waits for its label."""

    @property
    def claimed_owner(self) -> SeriesOwner:
        return SeriesOwner(compute_patient_key(self.header.patient), self.uids.study_uid)


def _needs_label(header: Instance, settings: Settings) -> bool:
    is_fillable_mr = settings.fill_mr_tags and header.mr_frames and not header.declared_body_part
    return bool(header.frames or is_fillable_mr)


class SeriesIngestTransaction:
    """Adds instances to one received series within a database transaction.

    Call ``add_instance`` for each instance, including ``first_instance``, and then ``finish``. ``pending_owners``
    is shared by the series of one database transaction, whose owners are not recorded until ``finish``.
    """

    def __init__(
        self,
        session: Session,
        spool: Spool,
        first_instance: ValidatedInstance,
        principal: str,
        pending_owners: list[SeriesOwner],
    ) -> None:
        self._session, self._spool, self._principal = session, spool, principal
        self._series_uid = first_instance.uids.series_uid
        self._received_series = series_state.find_received_series(session, self._series_uid)
        self._owner = self._find_owner(first_instance.claimed_owner, pending_owners)
        """None if the study belongs to another patient."""
        self._study_uid = (self._owner and self._owner.study_uid) or first_instance.uids.study_uid
        self._owner_instances: list[Instance] = []
        """Headers of the added instances that belong to the owner."""
        self._duplicate_count = 0
        """How many of ``_owner_instances`` were already stored."""
        self._delivery_items: list[dict[str, Any]] = []

    def add_instance(self, instance: ValidatedInstance) -> IngestResult:
        """Store ``instance`` as new, as a replacement or as a UID conflict, unless it is a duplicate."""
        session, uids = self._session, instance.uids
        if not (self._owner and self._owner.matches(instance.claimed_owner)):
            return self._add_conflicting_instance(instance)
        self._owner_instances.append(instance.header)
        result = IngestResult("stored", uids)
        if existing_id := session.connection().scalar(_SELECT_EXISTING_INSTANCE, vars(uids)):
            existing = session.get_one(StoredInstance, existing_id)
            if existing.upload:  # Only release 0.1.0 mixed uploaded and received instances.
                instances.delete_instances(
                    self._spool, session, [Proof.UPLOAD], StoredInstance.id == existing.id
                )
            elif is_same_instance(
                InputFile.from_source(instance.file), instances.get_instance_file(self._spool, existing)
            ):
                outbox.requeue_resent_instance(session, existing)
                self._duplicate_count += 1
                return IngestResult("duplicate", uids)
            else:
                result, existing.superseded = IngestResult("replaced", uids), True
                labels.invalidate_label_instances(session, uids.series_uid, {uids.sop_uid})
                record_audit_entry(session, self._principal, "replace", uids.series_uid, uids.sop_uid)
                session.flush()
        self._insert_instance(instance, conflict_key=None)
        return result

    def finish(self, queue: JobQueue, settings: Settings, *, expects_more: bool) -> None:
        """Schedule labelling and forwarding of the series.

        This only writes rows, which three pollers pick up: the broker (``Job``), ``process_due_series``
        (``ReceivedSeries``) and the outbox dispatcher (``Delivery``).

        A duplicate counts as sender activity unless the series is stable and complete.
        """
        session, received_series = self._session, self._received_series
        has_grown = len(self._owner_instances) > self._duplicate_count
        is_complete = received_series and received_series.is_stable and not received_series.incomplete_reason
        if has_grown or (self._owner_instances and not is_complete):
            self._update_received_series(settings, expects_more)
        if has_grown:
            record_series_received(session, self._principal, self._series_uid)
            queue.submit_debounced(session, self._study_uid, self._series_uid)
        if self._delivery_items and settings.forward_to:
            is_unstable = has_grown or (received_series and not received_series.is_stable)
            wait_s = settings.forward_wait_s if is_unstable else 0.0
            outbox.enqueue_for_pacs(session, self._study_uid, self._series_uid, self._delivery_items, wait_s)

    def _find_owner(
        self, claimed_owner: SeriesOwner, pending_owners: list[SeriesOwner]
    ) -> SeriesOwner | None:
        """Return the owner of the series. A series without one is assigned to ``claimed_owner``."""
        if self._received_series and self._received_series.patient:
            return SeriesOwner(self._received_series.patient, self._received_series.study_uid)
        if owner := self._read_legacy_owner() or ownership.find_owner(self._session, self._series_uid):
            return owner
        pending_keys = [key for key, study_uid in pending_owners if study_uid == claimed_owner.study_uid]
        if ownership.is_foreign_study(self._session, claimed_owner, pending_keys):
            return None
        pending_owners.append(claimed_owner)
        ownership.discard_upload(self._session, self._spool, self._series_uid)
        return claimed_owner

    def _read_legacy_owner(self) -> SeriesOwner | None:
        """Read the owner from the series' first file, and mark any other patient's instances as conflicting.

        Release 0.1.0 neither recorded nor compared patients.
        """
        statement = select(StoredInstance).filter_by(
            series_uid=self._series_uid, upload=None, superseded=False
        )
        owner = None
        for row in self._session.scalars(statement.order_by(StoredInstance.id)).all():
            patient_key = compute_patient_key(
                read_received_instance(instances.get_instance_file(self._spool, row)).patient
            )
            owner = owner or SeriesOwner(patient_key, row.study_uid)
            if not is_same_patient(owner.patient_key, patient_key):
                row.conflict_patient_key, row.superseded = patient_key, True
        self._session.flush()
        return owner

    def _add_conflicting_instance(self, instance: ValidatedInstance) -> IngestResult:
        session, uids, patient_key = self._session, instance.uids, instance.claimed_owner.patient_key
        statement = select(StoredInstance).filter_by(series_uid=self._series_uid, sop_uid=uids.sop_uid)
        for existing in session.scalars(statement.filter_by(conflict_patient_key=patient_key)).all():
            if is_same_dataset(
                InputFile.from_source(instance.file), instances.get_instance_file(self._spool, existing)
            ):
                outbox.requeue_resent_instance(session, existing)
                return IngestResult("duplicate", uids)
        if not ownership.has_conflict(session, self._series_uid):
            record_audit_entry(session, self._principal, "clash", self._series_uid)
        self._insert_instance(instance, conflict_key=patient_key)
        return IngestResult("stored", uids)

    def _insert_instance(self, instance: ValidatedInstance, conflict_key: str | None) -> None:
        uids, header = instance.uids, instance.header
        file_columns = {
            "file": self._spool.store_file(instance.file, "received"),
            "size": instance.file.stat().st_size,
        }
        row = (
            vars(uids)
            | file_columns
            | {"number": header.number, "clash": conflict_key, "superseded": bool(conflict_key)}
        )
        primary_key = self._session.connection().execute(_INSERT_INSTANCE, row).inserted_primary_key
        assert primary_key is not None
        ledger.add_entry(
            self._session,
            sop_uid=uids.sop_uid,
            sop_class_uid=uids.sop_class_uid,
            series_uid=uids.series_uid,
            study_uid=uids.study_uid,
            patient_key=conflict_key or (self._owner and self._owner.patient_key),
            digest=instance.digest,
            instance_id=primary_key[0],
        )
        self._delivery_items.append(
            {
                "instance_id": primary_key[0],
                "sop_uid": uids.sop_uid,
                "sop_class_uid": uids.sop_class_uid,
                # A conflicting instance also waits, so that the PACS receives the owner's instances first.
                "needs_label": bool(instance.needs_label or conflict_key),
                "returned": not conflict_key and is_from_subset(header),
            }
        )

    def _update_received_series(self, settings: Settings, expects_more: bool) -> None:
        assert self._owner is not None
        slices = [header for header in self._owner_instances if _needs_label(header, settings)]
        columns: dict[str, Any] = {
            "series_uid": self._series_uid,
            "study_uid": self._study_uid,
            "patient": self._owner.patient_key,
            "sender": self._principal,
            "stated_images": max((header.metadata.declared_image_count for header in slices), default=0),
        }
        # Duplicates indicate a retry after a failure, so the preceding pause is not typical of the sender.
        is_continuation = bool(slices) and not self._duplicate_count
        record_instances_received(
            self._session,
            self._received_series,
            columns,
            receiving_process=self._spool.process_name if expects_more else None,
            has_slices=bool(slices),
            is_continuation=is_continuation,
            settings=settings,
        )


class Ingestor:
    """Stores received instances. STOW-RS and C-STORE both use this class."""

    def __init__(self, context: AppContext) -> None:
        self._database = context.database
        self._spool = context.spool
        self._queue = context.queue
        self._settings = context.settings

    def ingest_files(
        self,
        files: Sequence[Path],
        principal: str,
        study_uid: str | None = None,
        *,
        expects_more: bool = False,
    ) -> list[IngestResult]:
        """Store ``files``, schedule labelling for when the sender is idle, and enqueue them for ``forward_to``.

        Every file that is not refused is synced to disk when this returns.

        Args:
            files: Paths in the spool.
            principal: The sender.
            study_uid: If given, instances of other studies are refused.
            expects_more: If true, the series do not become stable before ``finish_transfer`` is called.

        Returns:
            One result per file, in the same order.
        """
        results = [
            result
            for batch in batched(files, INGEST_BATCH_SIZE, strict=False)
            for result in self._ingest_batch(batch, principal, study_uid, expects_more)
        ]
        if not expects_more and any(isinstance(result.error, DamagedFileError) for result in results):
            if series_uids := {result.uids.series_uid for result in results if result.uids}:
                self.finish_transfer(list(series_uids), "An instance in the same request was damaged.")
            else:
                self.record_rejection(principal)
        return results

    def finish_transfer(self, series_uids: Sequence[str], interruption: str | None = None) -> None:
        """Record that the transfer of ``series_uids`` has ended. ``interruption`` describes an abnormal end."""
        if series_uids:
            with self._database.write_session(*series_uids) as session:
                series_state.end_transfer(session, series_uids, interruption)

    def extend_transfer(self, principal: str) -> list[str]:
        """Keep the latest unstable series of ``principal`` open during a long request that may continue it.

        Returns:
            The series UIDs to pass to ``finish_transfer`` after the request.
        """
        latest_series = (
            select(ReceivedSeries)
            .filter_by(sender=principal)
            .order_by(ReceivedSeries.last_received_at.desc())
            .limit(1)
        )
        with self._database.read_session() as session:
            if (received_series := session.scalar(latest_series)) is None or received_series.is_stable:
                return []
        with self._database.write_session(received_series.series_uid) as session:
            series_state.extend_transfer(session, received_series.series_uid, self._spool.process_name)
        return [received_series.series_uid]

    def record_rejection(self, principal: str) -> None:
        """Mark all unstable series of ``principal`` as interrupted: the rejected data may belong to any of them."""
        with self._database.read_session() as session:
            unstable_series = select(ReceivedSeries.series_uid).filter_by(sender=principal, is_stable=False)
            series_uids = session.scalars(unstable_series).all()
        if series_uids:
            with self._database.write_session(*series_uids) as session:
                series_state.record_interruption(session, series_uids, _SENDER_REJECTED_MESSAGE)

    def _ingest_batch(
        self, files: Sequence[Path], principal: str, study_uid: str | None, expects_more: bool
    ) -> list[IngestResult]:
        items = [self._validate_file(file, study_uid) for file in files]
        valid_instances = [item for item in items if isinstance(item, ValidatedInstance)]
        unsynced_paths = [item.file for item in valid_instances]
        if not valid_instances:
            return [item for item in items if isinstance(item, IngestResult)]
        # A single small file is synced after linking, in the same journal commit as its directory. Syncing
        # more data inside the transaction would block other writers.
        if len(unsynced_paths) > 1 or unsynced_paths[0].stat().st_size > _SMALL_FILE_BYTES:
            sync_paths(*unsynced_paths)
            unsynced_paths = []
        first_by_series: dict[str, ValidatedInstance] = {}
        for instance in valid_instances:
            first_by_series.setdefault(instance.uids.series_uid, instance)
        # The study is locked too, so that concurrent senders cannot both become its first patient.
        study_uids = {instance.uids.study_uid for instance in valid_instances}
        with self._database.write_session(*first_by_series, *study_uids) as session:
            pending_owners: list[SeriesOwner] = []
            transactions = {
                uid: SeriesIngestTransaction(session, self._spool, first, principal, pending_owners)
                for uid, first in first_by_series.items()
            }
            results = [
                transactions[item.uids.series_uid].add_instance(item)
                if isinstance(item, ValidatedInstance)
                else item
                for item in items
            ]
            for transaction in transactions.values():
                transaction.finish(self._queue, self._settings, expects_more=expects_more)
            sync_paths(*unsynced_paths, self._spool.instances)
        return results

    def _validate_file(self, file: Path, study_uid: str | None) -> ValidatedInstance | IngestResult:
        uids = None
        try:
            instance = read_received_instance(file)
            uids = InstanceUids.from_instance(instance, instance.series_uid)
            if study_uid not in (None, uids.study_uid):
                raise BodyrangeError(
                    "wrong_study", "The instance's StudyInstanceUID differs from the one in the URL."
                )
            normalizer = Part10Normalizer(self._spool, file.parent, self._settings.max_request_bytes)
            path = normalizer.normalize_file(instance.file)
            return ValidatedInstance(
                path,
                uids,
                instance,
                compute_image_digest(InputFile.from_source(path)),
                _needs_label(instance, self._settings),
            )
        except BodyrangeError as error:
            return IngestResult("refused", uids, error)


class AssociationTracker:
    """Tracks the series that one association sends. Call ``finish`` when it ends, normally or not."""

    def __init__(self, ingestor: Ingestor, principal: str) -> None:
        self._ingestor, self._principal = ingestor, principal
        self._instance_count = 0
        self._index_ranges: dict[str, tuple[int, int]] = {}
        """The value of ``_instance_count`` at the first and the latest instance of each series."""
        self._latest_series_uid: str | None = None
        self._incomplete_series_uids: set[str] = set()

    def ingest_file(self, file: Path) -> IngestResult:
        """Store one instance.

        A scanner may pause within a series, so the series stays open until the association ends or starts another.
        """
        (result,) = self._ingestor.ingest_files([file], self._principal, expects_more=True)
        if result.uids and not result.error:
            series_uid = result.uids.series_uid
            if self._latest_series_uid and self._latest_series_uid != series_uid:
                self._ingestor.finish_transfer([self._latest_series_uid])
            self._instance_count += 1
            first_index, _ = self._index_ranges.get(series_uid, (self._instance_count, 0))
            self._index_ranges[series_uid] = (first_index, self._instance_count)
            self._latest_series_uid = series_uid
        return result

    def record_lost_instance(self) -> None:
        """Record that an instance was refused or truncated before its SeriesInstanceUID could be read."""
        if self._latest_series_uid:
            self._incomplete_series_uids.update(self._list_active_series())
        else:
            self._ingestor.record_rejection(self._principal)

    def finish(self, *, is_aborted: bool) -> None:
        """End the transfer of the open series, marking them as interrupted if ``is_aborted``."""
        if is_aborted:
            self._ingestor.finish_transfer(self._list_active_series(), ASSOCIATION_ABORTED_MESSAGE)
        elif self._latest_series_uid:
            self._ingestor.finish_transfer([self._latest_series_uid])
        self._ingestor.finish_transfer(
            list(self._incomplete_series_uids),
            ASSOCIATION_ABORTED_MESSAGE if is_aborted else INSTANCE_REFUSED_MESSAGE,
        )

    def _list_active_series(self) -> list[str]:
        """List the latest series and those that were interleaved with it."""
        if self._latest_series_uid is None:
            return []
        start_index, _ = self._index_ranges[self._latest_series_uid]
        return [
            series_uid
            for series_uid, (_, last_index) in self._index_ranges.items()
            if last_index >= start_index
        ]


def register_upload(
    session: Session,
    spool: Spool,
    job_id: str,
    files: Sequence[tuple[InputFile, InstanceUids]],
    settings: Settings,
    *,
    replaces: bool = True,
) -> bool:
    """Store the instances of an uploaded series until they expire. With ``replaces``, they replace those that differ.

    The caller must have synced ``files`` to disk and checked ``can_accept_upload``.

    Returns:
        False, with nothing stored, if the series was received or is stored under another study.
    """
    _, first_uids = files[0]
    existing = {row.sop_uid: row for row in instances.get_stored_instances(session, first_uids.series_uid)}
    if any(row.upload is None or row.study_uid != first_uids.study_uid for row in existing.values()):
        return False
    new_files, changed_rows, unchanged_ids = [], [], []
    for file, uids in files:
        row = existing.get(uids.sop_uid)
        if row and (not replaces or is_same_instance(file, instances.get_instance_file(spool, row))):
            unchanged_ids.append(row.id)
            continue
        new_files.append((file, uids))
        if row:
            changed_rows.append(row)
    expires_at = time.time() + settings.upload_expiry_s
    if changed_rows:
        labels.invalidate_label_instances(
            session, first_uids.series_uid, {row.sop_uid for row in changed_rows}
        )
        instances.delete_instances(
            spool, session, [Proof.UPLOAD], StoredInstance.id.in_([row.id for row in changed_rows])
        )
    if unchanged_ids:
        statement = (
            update(StoredInstance).where(StoredInstance.id.in_(unchanged_ids)).values(expires_at=expires_at)
        )
        session.execute(statement.execution_options(synchronize_session=False))
        references = [{"instance_id": instance_id, "job_id": job_id} for instance_id in unchanged_ids]
        session.execute(insert(UploadReference), references)
    if new_files:
        _insert_uploaded_instances(session, spool, new_files, {"upload": job_id, "expires_at": expires_at})
    return True


def _insert_uploaded_instances(
    session: Session,
    spool: Spool,
    files: Sequence[tuple[InputFile, InstanceUids]],
    columns: dict[str, object],
) -> None:
    stored_names, rows = {}, []
    for file, uids in files:
        assert file.path is not None
        if file.path not in stored_names:
            stored_names[file.path] = spool.store_file(
                file.path, "upload", (file.path.suffix or ".zip") if file.member else ".dcm"
            )
        rows.append(
            {"file": stored_names[file.path], **instances.get_location_columns(file), **vars(uids), **columns}
        )
    session.connection().execute(_INSERT_INSTANCE, rows)
    sync_paths(spool.instances)
