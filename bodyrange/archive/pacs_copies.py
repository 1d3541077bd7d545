"""Retrieval of a destination's copies of instances, to compare or preserve them.

An answer of success does not show which version of a UID the PACS has, and sending one version may
overwrite another. ``CopyVerifier`` settles both from the copy itself, and records the result in the ledger.
"""

import logging
import time
from collections.abc import Collection, Sequence
from contextlib import suppress
from functools import cache

from sqlalchemy import func, select, update
from sqlalchemy.orm import Session

from bodyrange.archive import ownership
from bodyrange.archive.completeness import schedule_purge_check
from bodyrange.archive.instance_files import (
    InstanceUids,
    Part10Normalizer,
    compute_image_digest,
    is_same_image,
    read_received_instance,
)
from bodyrange.errors import BodyrangeError, PacsNotFoundError
from bodyrange.io.patient_key import compute_patient_key
from bodyrange.pacs import PacsClient
from bodyrange.pacs.query_levels import get_reported_count
from bodyrange.store import instances, ledger, outbox
from bodyrange.store.database import Database
from bodyrange.store.monitoring import record_audit_entry
from bodyrange.store.outbox import PACS_DESTINATION
from bodyrange.store.spool import Spool, sync_paths
from bodyrange.store.tables import DeliveryItem, LedgerEntry, StoredInstance

log = logging.getLogger(__name__)


class CopyVerifier:
    """Compares stored instances with the copies that ``client`` retrieves. Thread-safe."""

    def __init__(self, database: Database, spool: Spool, client: PacsClient) -> None:
        self._database, self._spool, self._client = database, spool, client

    def retrieve_copy(self, study_uid: str, series_uid: str, sop_uid: str) -> bytes | None:
        """Return the destination's copy, or None if it has none. Raises ``BodyrangeError`` if that is unknown."""
        try:
            with self._client.retrieve_instance(study_uid, series_uid, sop_uid) as file:
                return file.read()
        except PacsNotFoundError:
            return None

    def record_existing_copies(self, entries: Sequence[LedgerEntry]) -> None:
        """Add an unknown version for each of ``entries``, all of one series, whose UID the PACS already lists.

        The ledger lacks what reached the PACS by another path, or before the series was deleted or the database
        was restored. A PACS that cannot be queried adds nothing.
        """
        study_uid, series_uid = entries[0].study_uid, entries[0].series_uid
        is_accepted = ledger.is_accepted_by(PACS_DESTINATION)
        with suppress(BodyrangeError):
            if (series_row := self._client.find_series(study_uid, series_uid)) is None:
                return
            count_query = select(func.count(LedgerEntry.sop_uid.distinct())).filter_by(series_uid=series_uid)
            with self._database.read_session() as session:
                accepted_count = session.scalar(count_query.where(is_accepted))
            if (pacs_count := get_reported_count(series_row)) == accepted_count:
                return
            listed_uids = set(self._client.list_sop_uids(study_uid, series_uid, pacs_count))
            if not (entry_ids := [entry.id for entry in entries if entry.sop_uid in listed_uids]):
                return
            with self._database.write_session(series_uid) as session:
                is_unexplained = LedgerEntry.id.in_(entry_ids), ~is_accepted, ~ledger.has_other_version()
                for entry in ledger.list_entries(session, *is_unexplained):
                    ledger.add_unknown_version(session, entry)

    def preserve_copies(self, outgoing: LedgerEntry) -> None:
        """Store the PACS's copies of other versions of ``outgoing``, because sending it may overwrite them.

        Raises:
            BodyrangeError: A copy that the PACS may have cannot be retrieved or stored.
        """
        # With the exclusive lock, this waits for a purge that began before ``outgoing`` was received.
        with self._database.write_session() as session:
            entries = ledger.list_entries(session, LedgerEntry.sop_uid == outgoing.sop_uid)
        remote_entries = {
            (entry.study_uid, entry.series_uid): entry for entry in entries if entry.instance_id is None
        }
        for (study_uid, series_uid), entry in remote_entries.items():
            if (copy := self.retrieve_copy(study_uid, series_uid, entry.sop_uid)) is None:
                continue
            stored_files = self._read_stored_versions(entry.sop_uid)
            match = next((stored for stored, file in stored_files if is_same_image(file, copy)), None)
            if match is None:
                self._store_copy(entry, copy)
            elif entry.digest is None or match.id == outgoing.id:
                # The entry was the same image, perhaps in another transfer syntax.
                with self._database.write_session(series_uid) as session:
                    session.execute(
                        update(LedgerEntry).filter_by(id=entry.id).values(ledger.get_version(match))
                    )

    def verify_versions(self, sop_uid: str) -> Collection[int]:
        """Compare each stored version of ``sop_uid`` with the PACS's copy, and return the matching entries' IDs.

        Raises:
            BodyrangeError: The PACS cannot be asked for its copy.
        """
        started_at, retrieve_copy = time.time(), cache(self.retrieve_copy)
        stored_files = self._read_stored_versions(sop_uid)
        matching_ids = {
            entry.id
            for entry, file in stored_files
            if (copy := retrieve_copy(entry.study_uid, entry.series_uid, sop_uid))
            and is_same_image(file, copy)
        }
        with self._database.write_session() as session:
            entries = ledger.list_entries(
                session, LedgerEntry.id.in_([entry.id for entry, _ in stored_files])
            )
            for receipt in ledger.get_receipts(session, PACS_DESTINATION, [entry.id for entry in entries]):
                receipt.verified_at = started_at if receipt.entry_id in matching_ids else None
            for series_uid in {entry.series_uid for entry in entries}:
                schedule_purge_check(session, series_uid)
        return matching_ids

    def _read_stored_versions(self, sop_uid: str) -> list[tuple[LedgerEntry, bytes]]:
        """Read the stored files of ``sop_uid``, newest first."""
        query = select(LedgerEntry, StoredInstance).join(StoredInstance).where(LedgerEntry.sop_uid == sop_uid)
        with self._database.read_session() as session:
            rows = session.execute(query.order_by(LedgerEntry.id.desc())).all()
        files = []
        for entry, instance in rows:
            with suppress(FileNotFoundError):  # It was deleted concurrently.
                files.append((entry, instances.get_instance_file(self._spool, instance).read_bytes()))
        return files

    def _store_copy(self, entry: LedgerEntry, copy: bytes) -> None:
        """Store ``copy`` as the file of ``entry``. It is served if its series has no other under this UID."""
        header = read_received_instance(copy)
        uids, patient_key = (
            InstanceUids.from_instance(header, entry.series_uid),
            compute_patient_key(header.patient),
        )
        version = {"patient_key": patient_key, "digest": compute_image_digest(header.file)}
        with self._spool.create_receive_directory() as directory:
            path = Part10Normalizer(self._spool, directory, len(copy)).normalize_file(header.file)
            sync_paths(path)
            with self._database.write_session(entry.series_uid) as session:
                if (current_entry := session.get(LedgerEntry, entry.id)) is None or current_entry.instance_id:
                    return
                instance = _build_instance_row(session, uids, patient_key)
                instance.file, instance.size = self._spool.store_file(path, "retrieved"), path.stat().st_size
                instance.number = header.number
                session.add(instance)
                session.flush()
                session.execute(
                    update(LedgerEntry).filter_by(id=entry.id).values(instance_id=instance.id, **version)
                )
                _record_as_delivered(session, instance, entry.id)
                record_audit_entry(session, "gateway", "preserve", entry.series_uid, entry.sop_uid)
                sync_paths(self._spool.instances)
        log.warning("Instance %s has another version, so the PACS's copy is stored locally.", entry.sop_uid)


def _record_as_delivered(session: Session, instance: StoredInstance, entry_id: int) -> None:
    """Record that the PACS has ``instance``, so that it is forwarded only if a sender sends it again."""
    (receipt,) = ledger.get_receipts(session, PACS_DESTINATION, [entry_id])
    receipt.accepted_at = receipt.accepted_at or time.time()
    delivery = outbox.get_or_create_delivery(
        session, instance.series_uid, PACS_DESTINATION, study_uid=instance.study_uid
    )
    uids = {"sop_uid": instance.sop_uid, "sop_class_uid": instance.sop_class_uid}
    session.add(DeliveryItem(delivery_id=delivery.id, instance_id=instance.id, state="accepted", **uids))


def _build_instance_row(session: Session, uids: InstanceUids, patient_key: str) -> StoredInstance:
    owner = ownership.find_owner(session, uids.series_uid)
    is_foreign = not (owner and owner.matches(ownership.SeriesOwner(patient_key, uids.study_uid)))
    served_row = select(StoredInstance.id).filter_by(
        series_uid=uids.series_uid, sop_uid=uids.sop_uid, superseded=False
    )
    return StoredInstance(
        **vars(uids),
        conflict_patient_key=patient_key if is_foreign else None,
        superseded=is_foreign or session.scalar(served_row) is not None,
    )
