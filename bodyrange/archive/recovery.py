"""Reconciliation of the spool with the database, after a crash or after the database was restored.

A received file that the database does not know is ingested again. Any other is quarantined.
"""

import logging
import time
from collections.abc import Collection
from contextlib import suppress
from itertools import batched, chain
from pathlib import Path

from sqlalchemy import delete, select
from sqlalchemy.orm import Session

from bodyrange.archive import series_state
from bodyrange.archive.ingest import INGEST_BATCH_SIZE, Ingestor
from bodyrange.store import instances, ledger
from bodyrange.store.context import AppContext
from bodyrange.store.instances import Proof
from bodyrange.store.monitoring import record_audit_entry
from bodyrange.store.outbox import PACS_DESTINATION
from bodyrange.store.spool import get_file_origin, remove_directory
from bodyrange.store.tables import (
    UNFINISHED_STATES,
    FileDeletion,
    Job,
    LedgerEntry,
    Receipt,
    ReceivedSeries,
    StoredInstance,
)

log = logging.getLogger(__name__)

RECOVERY_PRINCIPAL = "recovery"
"""The sender of the instances that are ingested again."""
_QUERY_BATCH_SIZE = 500


def reconcile_spool(context: AppContext) -> None:
    """Recover the files that have no row, and delete the rows that have no file."""
    database, spool = context.database, context.spool
    _finish_deletions(context)
    with database.read_session() as session:
        known_files = set(session.scalars(select(StoredInstance.file)))
    present_files = {f"instances/{path.name}" for path in spool.instances.iterdir()}
    _delete_missing_instances(context, known_files - present_files)
    if unknown_files := present_files - known_files:
        # Files are linked into the spool only inside a transaction. Check again with the exclusive lock.
        with database.write_session() as session:
            unknown_files.difference_update(
                session.scalars(select(StoredInstance.file)), _list_deleted_files(session)
            )
        _recover_files(context, [spool.root / name for name in unknown_files])
    _recover_uploads(context)
    for path in spool.quarantine.iterdir():
        with suppress(FileNotFoundError):  # Another process has removed it.
            is_expired = path.stat().st_mtime < time.time() - context.settings.upload_expiry_s
            if is_expired and get_file_origin(path) == "upload":
                remove_directory(path) if path.is_dir() else path.unlink()


def restore_contested_versions(context: AppContext) -> None:
    """Record each version that was sent to the PACS after the backup that the database was restored from.

    It may have overwritten a stored instance, which the restored ledger would take to be in the PACS. Call this
    before any instance is purged.
    """
    for sop_uid, sent_at in context.spool.list_contested_uids():
        with context.database.write_session() as session:
            has_uid = LedgerEntry.sop_uid == sop_uid
            is_known = ledger.has_receipt(PACS_DESTINATION, Receipt.answered_at >= sent_at)
            if not (entries := ledger.list_entries(session, has_uid)):
                context.spool.unmark_contested(sop_uid)
            elif not ledger.list_entries(session, has_uid, is_known):
                unknown = ledger.add_unknown_version(session, entries[-1])
                (receipt,) = ledger.get_receipts(session, PACS_DESTINATION, [unknown.id])
                receipt.answer, receipt.answered_at = "unanswered", time.time()


def _list_deleted_files(session: Session) -> set[str]:
    return set(chain.from_iterable(session.scalars(select(FileDeletion.files))))


def _finish_deletions(context: AppContext) -> None:
    with context.database.read_session() as session:
        deletions = session.scalars(select(FileDeletion)).all()
    for batch in batched(deletions, _QUERY_BATCH_SIZE, strict=False):
        context.spool.delete_files(chain.from_iterable(deletion.files for deletion in batch))
        with context.database.write_session() as session:
            session.execute(
                delete(FileDeletion).where(FileDeletion.id.in_([deletion.id for deletion in batch]))
            )


def _delete_missing_instances(context: AppContext, files: Collection[str]) -> None:
    """Delete the rows of ``files``, which were purged after the backup. Their ledger entries remain."""
    for batch in batched(files, _QUERY_BATCH_SIZE, strict=False):
        is_missing = StoredInstance.file.in_(
            [name for name in batch if not (context.spool.root / name).exists()]
        )
        with context.database.write_session() as session:
            for series_uid in session.scalars(
                select(StoredInstance.series_uid).where(is_missing).distinct()
            ).all():
                count = instances.delete_instances(
                    context.spool,
                    session,
                    [Proof.FILE_MISSING],
                    StoredInstance.series_uid == series_uid,
                    is_missing,
                )
                if received_series := session.get(ReceivedSeries, series_uid):
                    series_state.mark_purged(received_series)
                record_audit_entry(session, RECOVERY_PRINCIPAL, "missing", series_uid, f"{count} instances")
                log.warning("The files of %d instances of series %s are not in the spool.", count, series_uid)


def _recover_files(context: AppContext, paths: list[Path]) -> None:
    spool, received_paths = context.spool, []
    for path in paths:
        with suppress(FileNotFoundError):  # Another process has recovered it.
            if get_file_origin(path) == "received":
                received_paths.append((path.stat().st_mtime_ns, path))
            else:
                spool.quarantine_path(path)
    for batch in batched((path for _, path in sorted(received_paths)), INGEST_BATCH_SIZE, strict=False):
        results = Ingestor(context).ingest_files(batch, RECOVERY_PRINCIPAL)
        for path, result in zip(batch, results, strict=True):
            with suppress(FileNotFoundError):
                spool.quarantine_path(path) if result.error else path.unlink()
        stored_count = sum(result.error is None for result in results)
        log.warning("Ingested %d instances that were in the spool but not in the database.", stored_count)


def _recover_uploads(context: AppContext) -> None:
    """Remove the upload directories of finished jobs, and quarantine those of unknown jobs."""
    if not (directories := list(context.spool.uploads.iterdir())):
        return
    with context.database.write_session() as session:
        job_states = {path: session.scalar(select(Job.state).filter_by(id=path.name)) for path in directories}
    for directory, state in job_states.items():
        if state is None:
            with suppress(FileNotFoundError):
                context.spool.quarantine_path(directory, f"upload-{directory.name}")
        elif state not in UNFINISHED_STATES:
            remove_directory(directory)
