"""Reports for operators: whose series is stored under a UID, and where else its instances are known to be."""

import datetime
from contextlib import suppress
from typing import Any

from pydantic import BaseModel, Field
from sqlalchemy import ColumnElement, func, select
from sqlalchemy.orm import Session

from bodyrange.archive.instance_files import read_received_instance
from bodyrange.errors import BodyrangeError
from bodyrange.store import instances, labels, ledger
from bodyrange.store.spool import Spool
from bodyrange.store.tables import JobSource, LedgerEntry, SeriesIdentity, SeriesLabel, StoredInstance

_IS_CONFLICTING = StoredInstance.conflict_patient_key.is_not(None)


class SeriesHeader(BaseModel):
    """The attributes by which a person recognizes a series. Those that are unknown are null."""

    patient_id: str | None = None
    accession: str | None = None
    date: datetime.date | None = None
    description: str | None = None


class Custody(SeriesHeader):
    source: JobSource | None = Field(description="Where its label was computed from; null without a label.")
    stored: int = Field(description="Instances that are stored here, including those of a clash.")
    clashing: int = Field(description="Stored instances of another patient.")
    in_pacs: int = Field(description="Received instances that the PACS is known to have.")
    only_copy: int = Field(description="Stored instances whose deletion needs `force=true`.")
    identity_expires_at: datetime.datetime | None = Field(description="For an upload that has not expired.")
    identity_expired: bool = Field(
        description="Whether it is an upload whose identifying fields were removed."
    )


def get_custody(session: Session, spool: Spool, series_uid: str, *, is_forwarding: bool) -> Custody:
    """Describe a labelled or stored series. Raises ``series_not_found`` if it is neither."""
    in_series = StoredInstance.series_uid == series_uid

    def count_instances(*conditions: ColumnElement[bool]) -> int:
        return session.scalar(select(func.count(StoredInstance.id)).where(in_series, *conditions)) or 0

    row, stored_count = labels.find_label_row(session, series_uid), count_instances()
    if row is None and not stored_count:
        raise BodyrangeError("series_not_found", "There is no series with this UID.")
    identity = session.get(SeriesIdentity, row.id) if row else None
    in_pacs = select(func.count(LedgerEntry.sop_uid.distinct())).filter_by(series_uid=series_uid)
    has_proof = instances.build_proof_condition(instances.list_request_proofs(is_forwarding=is_forwarding))
    fields: dict[str, Any] = {
        "source": row and row.source,
        "stored": stored_count,
        "clashing": count_instances(_IS_CONFLICTING),
        "in_pacs": session.scalar(in_pacs.where(ledger.build_pacs_proof())),
        "only_copy": stored_count - count_instances(has_proof),
        "identity_expires_at": identity and identity.expires_at,
        "identity_expired": bool(row and row.source == "upload" and identity is None),
    }
    header = _find_owner_header(session, spool, "series_uid", series_uid) or _read_header(
        session, spool, in_series
    )
    return Custody(**dict(header or SeriesHeader()), **fields)


def get_conflict_headers(
    session: Session, spool: Spool, series_uid: str, study_uid: str
) -> tuple[SeriesHeader | None, SeriesHeader | None]:
    """Return the header of the owner of the series UID, or else of the study UID, and that of the conflict."""
    owner = _find_owner_header(session, spool, "series_uid", series_uid) or _find_owner_header(
        session, spool, "study_uid", study_uid
    )
    in_conflict = StoredInstance.series_uid == series_uid, StoredInstance.study_uid == study_uid
    return owner, _read_header(session, spool, *in_conflict, _IS_CONFLICTING)


def _find_owner_header(session: Session, spool: Spool, uid_name: str, uid: str) -> SeriesHeader | None:
    """Describe the first series whose column ``uid_name`` is ``uid``, by its label or else by a stored file."""
    query = select(SeriesLabel.label).filter_by(**{uid_name: uid})
    if label := session.scalar(query.order_by(SeriesLabel.source == "upload", SeriesLabel.id).limit(1)):
        return SeriesHeader.model_validate(dict(label.series) | dict(label))
    return _read_header(session, spool, getattr(StoredInstance, uid_name) == uid, ~_IS_CONFLICTING)


def _read_header(session: Session, spool: Spool, *conditions: ColumnElement[bool]) -> SeriesHeader | None:
    """Read the first stored instance that meets ``conditions``. Returns None if there is no readable one."""
    if row := session.scalar(select(StoredInstance).where(*conditions).order_by(StoredInstance.id).limit(1)):
        with suppress(BodyrangeError, OSError):  # The file may have been purged since the query.
            instance = read_received_instance(instances.get_instance_file(spool, row))
            return SeriesHeader.model_validate(
                instance.metadata._asdict() | {"patient_id": instance.patient.id}
            )
    return None
