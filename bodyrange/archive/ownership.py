"""Ownership of study and series UIDs, and UID conflicts between patients.

The first patient received under a UID owns it. Instances of another patient under that UID are a UID
conflict (a "clash" in the API and the database). They are stored with their patient key and marked as
superseded, forwarded unmodified, and never labelled, served or routed. They remain until an operator
removes them, because a PACS may accept both versions and retain only one.

``study_owner`` resolves a conflict once the PACS shows that it is a corrected patient ID.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

from sqlalchemy import ColumnElement, delete, exists, func, select
from sqlalchemy.orm import Session

from bodyrange.archive import series_state
from bodyrange.io.patient_key import has_patient_id, includes_patient, is_same_patient
from bodyrange.labels.schema import Label
from bodyrange.store import instances, labels, ledger, outbox
from bodyrange.store.instances import Proof
from bodyrange.store.monitoring import record_audit_entry
from bodyrange.store.spool import Spool
from bodyrange.store.tables import (
    Delivery,
    DeliveryItem,
    ReceivedSeries,
    SeriesDetail,
    SeriesLabel,
    StoredInstance,
)


class SeriesOwner(NamedTuple):
    """The patient and the study that a SeriesInstanceUID belongs to."""

    patient_key: str
    """The result of ``compute_patient_key``."""
    study_uid: str | None

    def matches(self, other: SeriesOwner) -> bool:
        """Return whether ``other`` has the same patient and the same study."""
        return is_same_patient(self.patient_key, other.patient_key) and self.study_uid == other.study_uid


@dataclass(frozen=True)
class ConflictSummary:
    """A series with a UID conflict. The field names are those of the ``GET /v1/clashes`` response."""

    series_uid: str
    study_uid: str
    instances: int
    since: float
    forwarded: bool


def find_owner(session: Session, series_uid: str) -> SeriesOwner | None:
    """Return the owner of a received or pulled series, if any. An uploaded series has no owner."""
    if (received_series := session.get(ReceivedSeries, series_uid)) and received_series.patient:
        return SeriesOwner(received_series.patient, received_series.study_uid)
    row = labels.find_label_row(session, series_uid)
    patient_key = row and row.source != "upload" and labels.get_patient_key(session, row)
    return SeriesOwner(patient_key, row.study_uid) if row and patient_key else None


def list_study_patients(session: Session, study_uid: str | None) -> list[str]:
    """List the patient keys of a study's pulled and received series, earliest first and empty IDs last."""
    received = select(ReceivedSeries.patient).filter_by(study_uid=study_uid)
    labelled = select(SeriesLabel).where(
        SeriesLabel.study_uid == study_uid,
        SeriesLabel.source != "upload",
        ~exists().where(
            ReceivedSeries.series_uid == SeriesLabel.series_uid, ReceivedSeries.patient.is_not(None)
        ),
    )
    keys = [
        labels.get_patient_key(session, row) for row in session.scalars(labelled.order_by(SeriesLabel.id))
    ]
    keys += session.scalars(received.order_by(ReceivedSeries.first_received_at))
    return sorted(dict.fromkeys(filter(None, keys)), key=has_patient_id, reverse=True)


def list_pacs_owners(session: Session, study_uid: str | None) -> list[str]:
    """List the keys of the patients that the PACS has reported for a study in place of a received series' own."""
    keys = session.scalars(select(ReceivedSeries.pacs_owner_key).filter_by(study_uid=study_uid))
    return list(filter(None, keys))


def is_foreign_study(session: Session, claimed_owner: SeriesOwner, pending_keys: Sequence[str] = ()) -> bool:
    """Return whether the study of ``claimed_owner`` is recorded only under other patients.

    A patient without an ID does not keep a study from one with an ID.

    Args:
        session: An open session.
        claimed_owner: The patient and the study of a new series.
        pending_keys: The patients of the study's series that this transaction has not yet recorded.
    """
    patient_key, study_uid = claimed_owner
    keys = [*list_study_patients(session, study_uid), *pending_keys]
    if has_patient_id(patient_key):
        keys = list(filter(has_patient_id, keys))
    return not (
        not keys
        or includes_patient(keys, patient_key)
        or includes_patient(list_pacs_owners(session, study_uid), patient_key)
    )


def find_owner_label(session: Session, series_uid: str) -> labels.CurrentLabel | None:
    """Return the label that may be used to enrich and select the instances of a received or pulled series.

    Returns None if the label was computed from an upload or belongs to another patient.
    """
    current_label = labels.get_current_label(session, series_uid)
    if current_label is None or current_label.source == "upload":
        return None
    owner, patient_key = find_owner(session, series_uid), current_label.patient_key
    return (
        None
        if owner and patient_key and not is_same_patient(owner.patient_key, patient_key)
        else current_label
    )


def can_accept_upload(session: Session, label: Label, patient_key: str) -> bool:
    """Return whether the upload with ``label`` may be stored: it may replace only an upload of the same patient."""
    assert label.series_uid is not None
    if session.get(ReceivedSeries, label.series_uid) or has_conflict(session, label.series_uid):
        return False
    if (row := labels.find_label_row(session, label.series_uid)) is None:
        return True
    return row.source == "upload" and is_same_patient(
        labels.get_patient_key(session, row) or patient_key, patient_key
    )


def discard_upload(session: Session, spool: Spool, series_uid: str) -> None:
    """Discard what was uploaded under ``series_uid``, because the series arrived from a modality or the PACS."""
    if (row := labels.find_label_row(session, series_uid)) and row.source == "upload":
        instances.delete_instances(spool, session, [Proof.UPLOAD], StoredInstance.series_uid == series_uid)
        session.get_one(SeriesDetail, row.id).instances = {}
        session.execute(delete(Delivery).filter_by(series_uid=series_uid, origin="upload"))


def has_conflict(session: Session, series_uid: str) -> bool:
    """Return whether instances of another patient are stored under ``series_uid``."""
    return bool(
        session.scalar(select(exists().where(StoredInstance.series_uid == series_uid, _is_conflicting())))
    )


def list_conflicts(session: Session, limit: int | None = None) -> list[ConflictSummary]:
    """List up to ``limit`` series with a UID conflict, newest first."""
    is_accepted = ledger.build_instance_condition(ledger.is_accepted_by(outbox.PACS_DESTINATION))
    since = func.min(StoredInstance.received_at)
    statement = select(
        StoredInstance.series_uid,
        StoredInstance.study_uid,
        func.count(),
        since,
        func.count().filter(~is_accepted),
    )
    statement = statement.where(_is_conflicting()).group_by(
        StoredInstance.series_uid, StoredInstance.study_uid
    )
    rows = session.execute(statement.order_by(since.desc()).limit(limit))
    return [
        ConflictSummary(series_uid, study_uid, instance_count, received_at, forwarded=not unsent_count)
        for series_uid, study_uid, instance_count, received_at, unsent_count in rows
    ]


def has_unforwarded_instances(session: Session, study_uid: str | None) -> bool:
    """Return whether non-conflicting instances of the study still await forwarding to the PACS.

    Until they are forwarded, the patient that the PACS reports for the study is not authoritative.
    """
    unsent_items = (
        select(DeliveryItem.id)
        .join(Delivery)
        .join(StoredInstance, DeliveryItem.instance_id == StoredInstance.id)
    )
    unsent_items = unsent_items.where(
        StoredInstance.study_uid == study_uid, ~_is_conflicting(), DeliveryItem.state == "waiting"
    )
    return (
        session.scalar(unsent_items.where(Delivery.destination == outbox.PACS_DESTINATION).limit(1))
        is not None
    )


def assign_owner(session: Session, spool: Spool, series_uid: str, new_owner: SeriesOwner) -> None:
    """Make ``new_owner``, whom the PACS reports, the owner of a series.

    Stored instances of any other patient become the UID conflict; those of the former owner are deleted
    if the PACS has them, under the corrected patient.
    """
    former_owner = find_owner(session, series_uid)
    statement = (
        select(StoredInstance).filter_by(series_uid=series_uid, upload=None).order_by(StoredInstance.id)
    )
    rows = session.scalars(statement).all()
    new_owner_rows = [
        row
        for row in rows
        if row.conflict_patient_key
        and new_owner.matches(SeriesOwner(row.conflict_patient_key, row.study_uid))
    ]
    if former_owner and not former_owner.matches(new_owner):
        for row in rows:
            row.conflict_patient_key = row.conflict_patient_key or former_owner.patient_key
            row.superseded = True
    elif not new_owner_rows:
        return
    latest_by_sop_uid = {row.sop_uid: row for row in new_owner_rows}
    for row in new_owner_rows:
        row.conflict_patient_key, row.superseded = None, latest_by_sop_uid[row.sop_uid] is not row
    if former_owner and not former_owner.matches(new_owner):
        _delete_corrected_instances(session, spool, series_uid, former_owner, new_owner)
    if (received_series := session.get(ReceivedSeries, series_uid)) is None and new_owner_rows:
        received_series = series_state.create_series(session, series_uid, new_owner.study_uid or "")
    if received_series:
        received_series.patient = new_owner.patient_key
        received_series.study_uid = new_owner.study_uid or ""
        series_state.mark_purged(received_series)
        if new_owner_rows:
            series_state.reopen_series(session, series_uid)
    if delivery := outbox.find_delivery(session, series_uid):
        delivery.study_uid, delivery.snapshot_at, delivery.snapshot_label = new_owner.study_uid, None, None
    record_audit_entry(session, "gateway", "take_over", series_uid)
    session.flush()


def _delete_corrected_instances(
    session: Session, spool: Spool, series_uid: str, former_owner: SeriesOwner, new_owner: SeriesOwner
) -> None:
    if ledger.transfer_series(session, series_uid, former_owner.patient_key, new_owner.patient_key):
        instances.delete_instances(
            spool,
            session,
            [Proof.IN_PACS],
            StoredInstance.series_uid == series_uid,
            StoredInstance.conflict_patient_key == former_owner.patient_key,
            StoredInstance.study_uid == former_owner.study_uid,
            ~outbox.is_instance_pending(),
        )


def _is_conflicting() -> ColumnElement[bool]:
    return StoredInstance.conflict_patient_key.is_not(None)
