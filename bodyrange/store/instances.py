"""Locally stored DICOM instances: their rows and their files in the spool."""

from collections.abc import Collection, Sequence
from enum import Enum, auto
from functools import partial
from io import BytesIO
from typing import BinaryIO
from zipfile import ZIP_DEFLATED, ZipInfo

from sqlalchemy import ColumnElement, delete, or_, select, true, update
from sqlalchemy.orm import Session

from bodyrange.errors import BodyrangeError
from bodyrange.io.files import InputFile, UncompressedMember
from bodyrange.store import ledger
from bodyrange.store.database import run_after_commit
from bodyrange.store.monitoring import record_audit_entry
from bodyrange.store.spool import Spool
from bodyrange.store.tables import FileDeletion, StoredInstance, UploadReference


class Proof(Enum):
    """Why deleting a stored instance loses no image."""

    IN_PACS = auto()
    """The ledger shows that the PACS has it."""
    COMMITTED_BY_PACS = auto()
    """The same, and the PACS has committed to it."""
    UPLOAD = auto()
    """It is an upload, which is stored only until it expires or is replaced."""
    NO_PACS = auto()
    """It was neither meant for a PACS nor committed to. Valid only while forwarding is off."""
    FILE_MISSING = auto()
    """The caller has found that the file does not exist."""
    FORCED = auto()
    """None: an operator has forced the deletion. Use ``delete_on_request``, which audits that."""


_PROOF_CONDITIONS: dict[Proof, ColumnElement[bool]] = {
    Proof.IN_PACS: ledger.build_instance_condition(ledger.build_pacs_proof()),
    Proof.COMMITTED_BY_PACS: ledger.build_instance_condition(ledger.build_pacs_proof(needs_commitment=True)),
    Proof.UPLOAD: StoredInstance.upload.is_not(None),
    Proof.NO_PACS: ~StoredInstance.is_committed & ledger.build_instance_condition(~ledger.is_known_to_pacs()),
    Proof.FILE_MISSING: true(),
    Proof.FORCED: true(),
}


def get_stored_instances(session: Session, series_uid: str) -> Sequence[StoredInstance]:
    """Return the instances that are served for a series: one per SOP Instance UID, in order of receipt."""
    query = select(StoredInstance).filter_by(series_uid=series_uid, superseded=False)
    return session.scalars(query.order_by(StoredInstance.id)).all()


def get_upload_file_names(session: Session, job_id: str) -> Sequence[str]:
    """Return the spool-relative names of the files that an upload job stored."""
    return session.scalars(select(StoredInstance.file).filter_by(upload=job_id).distinct()).all()


def get_instance_file(spool: Spool, row: StoredInstance) -> InputFile:
    """Return a stored instance as an input file, named by its SOP Instance UID."""
    path = spool.root / row.file
    if row.offset is None:
        return InputFile(row.sop_uid, path)
    if row.deflated_size is None or row.crc is None:
        return InputFile(row.sop_uid, path, UncompressedMember(row.sop_uid, row.size, row.offset, path))
    member = ZipInfo(row.sop_uid)
    member.header_offset, member.file_size, member.CRC = row.offset, row.size, row.crc
    member.compress_type, member.compress_size = ZIP_DEFLATED, row.deflated_size
    return InputFile(row.sop_uid, path, member)


def get_location_columns(file: InputFile) -> dict[str, int | None]:
    """Return the column values with which ``get_instance_file`` locates an instance within its file."""
    member = file.member
    if isinstance(member, ZipInfo):
        assert member.compress_type == ZIP_DEFLATED
        deflate_columns = {"deflated_size": member.compress_size, "crc": member.CRC}
        return {"offset": member.header_offset, "size": member.file_size, **deflate_columns}
    assert file.path is not None
    offset, size = (member.offset, member.file_size) if member else (None, file.path.stat().st_size)
    return {"offset": offset, "size": size, "deflated_size": None, "crc": None}


def open_instance_file(spool: Spool, row: StoredInstance) -> BinaryIO:
    """Open a stored instance as a Part 10 stream. The caller closes it."""
    file = get_instance_file(spool, row)
    if isinstance(file.member, ZipInfo):
        return BytesIO(file.read_bytes())  # Only small instances are stored deflated.
    return file.member.open() if file.member else (spool.root / row.file).open("rb")


def release_upload(spool: Spool, session: Session, job_id: str) -> None:
    """Delete the instances of an upload job. Those that a later upload also contained pass to that job."""
    session.execute(delete(UploadReference).filter_by(job_id=job_id))
    next_job = select(UploadReference.job_id).where(UploadReference.instance_id == StoredInstance.id).limit(1)
    statement = update(StoredInstance).where(StoredInstance.upload == job_id, next_job.exists())
    session.execute(
        statement.values(upload=next_job.scalar_subquery()).execution_options(synchronize_session=False)
    )
    delete_instances(spool, session, [Proof.UPLOAD], StoredInstance.upload == job_id)


def list_request_proofs(*, is_forwarding: bool) -> list[Proof]:
    """List the proofs with which ``delete_on_request`` deletes an instance without being forced."""
    return [Proof.UPLOAD, Proof.IN_PACS, *([] if is_forwarding else [Proof.NO_PACS])]


def delete_on_request(
    spool: Spool,
    session: Session,
    series_uid: str,
    *conditions: ColumnElement[bool],
    is_forwarding: bool,
    forced_by: str | None,
) -> int:
    """Delete all instances of a series that match ``conditions`` for an operator, and return their count.

    Args:
        spool: The spool.
        session: A write session, which must be rolled back if this raises.
        series_uid: The series.
        conditions: Further conditions on ``StoredInstance``.
        is_forwarding: Whether ``forward_to`` is set, so that the PACS is owed every received instance.
        forced_by: The operator who forces the deletion of instances without proof, if any.

    Raises:
        BodyrangeError: ``only_copy`` if an instance has no proof and ``forced_by`` is None.
    """
    conditions += (StoredInstance.series_uid == series_uid,)
    deleted_count = delete_instances(
        spool, session, list_request_proofs(is_forwarding=is_forwarding), *conditions
    )
    if unproven_count := len(session.scalars(select(StoredInstance.id).where(*conditions)).all()):
        if forced_by is None:
            raise BodyrangeError(
                "only_copy",
                f"This may be the only copy of {unproven_count} instances: the PACS is not known to have them. "
                "To delete them anyway, add force=true.",
            )
        record_audit_entry(session, forced_by, "force_delete", series_uid, f"{unproven_count} instances")
        delete_instances(spool, session, [Proof.FORCED], *conditions)
    return deleted_count + unproven_count


def build_proof_condition(proofs: Collection[Proof]) -> ColumnElement[bool]:
    """Return the condition on ``StoredInstance`` that it has one of ``proofs``."""
    return or_(*(_PROOF_CONDITIONS[proof] for proof in proofs))


def delete_instances(
    spool: Spool, session: Session, proofs: Collection[Proof], *conditions: ColumnElement[bool]
) -> int:
    """Delete the instances that match ``conditions`` and have one of ``proofs``, and their files after the commit.

    No other function deletes stored instances. A zip file is deleted with its last instance. Returns the number
    of rows deleted.
    """
    columns = StoredInstance.file, StoredInstance.offset, StoredInstance.series_uid
    statement = delete(StoredInstance).where(*conditions, build_proof_condition(proofs))
    rows = session.execute(statement.returning(*columns).execution_options(synchronize_session="fetch")).all()
    files = {row.file for row in rows}
    if zipped_series_uids := {row.series_uid for row in rows if row.offset is not None}:
        remaining_files = select(StoredInstance.file).where(StoredInstance.series_uid.in_(zipped_series_uids))
        files -= set(session.scalars(remaining_files))
    if files:
        session.add(FileDeletion(files=sorted(files)))
        run_after_commit(session, partial(spool.delete_files, files))
    return len(rows)
