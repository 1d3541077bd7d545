"""The instance ledger: each received copy of each SOP Instance UID, and what the destinations answered.

Two entries of a UID are the same version if they have the same patient, study, series and image digest.
A PACS may answer success for a second version and keep either one, so its answer proves nothing about
a UID that has several. ``build_pacs_proof`` alone decides whether the PACS has an instance.
"""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from sqlalchemy import ColumnElement, and_, delete, exists, false, func, insert, select, update
from sqlalchemy.orm import Session, aliased

from bodyrange.store.outbox import PACS_DESTINATION
from bodyrange.store.tables import Answer, Delivery, DeliveryItem, LedgerEntry, Receipt, StoredInstance

_INSERT_ENTRY = insert(LedgerEntry)
_OtherEntry, _OtherReceipt = aliased(LedgerEntry), aliased(Receipt)
_VERSION_ATTRIBUTES = ("patient_key", "study_uid", "series_uid", "digest")
_ACCEPTING_ANSWERS = ("accepted", "committed")


@dataclass(frozen=True)
class RetainedSeries:
    """A series with forwarded instances that stay on disk, because their UIDs have other versions."""

    series_uid: str
    study_uid: str
    instances: int


def add_entry(session: Session, **columns: Any) -> None:
    """Insert an entry with the ``LedgerEntry`` ``columns``. It runs for every instance, so it bypasses the ORM."""
    session.connection().execute(_INSERT_ENTRY, columns)


def add_unknown_version(session: Session, entry: LedgerEntry) -> LedgerEntry:
    """Record that the PACS may have an image under the UIDs of ``entry`` that the ledger does not know."""
    unknown = LedgerEntry(sop_uid=entry.sop_uid, series_uid=entry.series_uid, study_uid=entry.study_uid)
    session.add(unknown)
    session.flush()
    return unknown


def list_entries(session: Session, *conditions: ColumnElement[bool]) -> Sequence[LedgerEntry]:
    """List the entries that match ``conditions``, oldest first."""
    return session.scalars(select(LedgerEntry).where(*conditions).order_by(LedgerEntry.id)).all()


def get_version(entry: LedgerEntry) -> dict[str, Any]:
    """Return the attributes that are equal in all entries of one version."""
    return {name: getattr(entry, name) for name in _VERSION_ATTRIBUTES}


def record_answers(
    session: Session, destination: str, answers: Mapping[int, Answer], answered_at: float
) -> None:
    """Record what ``destination`` answered for stored instances. ``answers`` is keyed by instance ID."""
    query = select(LedgerEntry.id, LedgerEntry.instance_id).where(LedgerEntry.instance_id.in_(answers))
    instance_ids = dict(session.execute(query).all())
    for receipt in get_receipts(session, destination, instance_ids):
        receipt.answer, receipt.answered_at = answers[instance_ids[receipt.entry_id] or 0], answered_at
        if receipt.answer == "accepted":
            receipt.accepted_at = answered_at


def record_commitment(
    session: Session, series_uid: str, committed: Collection[str], failed: Collection[str]
) -> None:
    """Record the PACS's Storage Commitment report on the SOP Instance UIDs of a series that it accepted."""
    query = select(Receipt, LedgerEntry.sop_uid).join(LedgerEntry).filter_by(series_uid=series_uid)
    query = query.where(Receipt.destination == PACS_DESTINATION, Receipt.answer.in_(_ACCEPTING_ANSWERS))
    for receipt, sop_uid in session.execute(query).all():
        if sop_uid in failed:
            receipt.answer, receipt.accepted_at, receipt.verified_at = "refused", None, None
        elif sop_uid in committed:
            receipt.answer = "committed"


def get_receipts(session: Session, destination: str, entry_ids: Collection[int]) -> list[Receipt]:
    """Return the receipt of ``destination`` for each of ``entry_ids``, adding those that are missing."""
    query = select(Receipt).filter_by(destination=destination).where(Receipt.entry_id.in_(entry_ids))
    receipts = {receipt.entry_id: receipt for receipt in session.scalars(query)}
    for entry_id in set(entry_ids) - receipts.keys():
        receipts[entry_id] = Receipt(entry_id=entry_id, destination=destination)
        session.add(receipts[entry_id])
    return list(receipts.values())


def transfer_series(session: Session, series_uid: str, former_key: str, new_key: str) -> bool:
    """Record that the PACS has corrected the patient of a series from ``former_key`` to ``new_key``.

    Returns:
        False, with nothing changed, if another patient's instances were sent to the PACS under these
        UIDs. They may have replaced the former patient's, which is no correction.
    """
    in_series = LedgerEntry.series_uid == series_uid
    is_sent = has_receipt(PACS_DESTINATION, Receipt.answer.is_not(None))
    if list_entries(session, in_series, LedgerEntry.patient_key != former_key, is_sent):
        return False
    is_corrected = LedgerEntry.patient_key == former_key, is_accepted_by(PACS_DESTINATION)
    session.execute(update(LedgerEntry).where(in_series, *is_corrected).values(patient_key=new_key))
    return True


def delete_entries(session: Session, series_uid: str) -> None:
    """Delete the entries of a deleted series, except those that are versions of another series' UIDs."""
    is_shared = exists().where(
        _OtherEntry.sop_uid == LedgerEntry.sop_uid, _OtherEntry.series_uid != series_uid
    )
    statement = delete(LedgerEntry).where(LedgerEntry.series_uid == series_uid, ~is_shared)
    session.execute(statement.execution_options(synchronize_session=False))


def list_retained_series(session: Session, limit: int | None = None) -> list[RetainedSeries]:
    """List up to ``limit`` series with instances that the PACS accepted but may not have, newest first."""
    uids = LedgerEntry.series_uid, LedgerEntry.study_uid
    query = select(*uids, func.count()).join(StoredInstance).filter_by(conflict_patient_key=None)
    query = query.where(is_accepted_by(PACS_DESTINATION), ~_is_owed(LedgerEntry), ~build_pacs_proof())
    rows = session.execute(query.group_by(*uids).order_by(func.max(LedgerEntry.id).desc()).limit(limit))
    return [RetainedSeries(*row) for row in rows]


# Conditions on ``LedgerEntry``


def build_pacs_proof(*, needs_commitment: bool = False) -> ColumnElement[bool]:
    """Return the condition that the PACS has the entry's image and, with ``needs_commitment``, committed to it.

    Either the PACS accepted it and no other version is known, or its copy was retrieved and compared
    after every other version was sent.
    """
    was_sent_later = exists().where(
        _OtherReceipt.entry_id == _OtherEntry.id,
        _OtherReceipt.destination == PACS_DESTINATION,
        _OtherReceipt.answered_at >= Receipt.verified_at,
    )
    may_be_overwritten = has_other_version(
        was_sent_later.correlate_except(_OtherReceipt) | _is_owed(_OtherEntry)
    )
    is_accepted = Receipt.answer.in_(_ACCEPTING_ANSWERS) & ~has_other_version()
    is_verified = Receipt.verified_at.is_not(None) & ~may_be_overwritten
    commitment = [Receipt.answer == "committed"] if needs_commitment else []
    has_proof = has_receipt(PACS_DESTINATION, is_accepted | is_verified, *commitment)
    return has_proof & ~_is_owed(LedgerEntry) & ~_has_replaced_header()


def has_other_version(*conditions: ColumnElement[bool]) -> ColumnElement[bool]:
    """Return the condition that the entry's UID has another version, which meets the ``conditions``."""
    is_other = (
        _OtherEntry.sop_uid == LedgerEntry.sop_uid,
        _OtherEntry.id != LedgerEntry.id,
        ~_is_same_version(),
    )
    return exists().where(*is_other, *conditions).correlate_except(_OtherEntry)


def has_receipt(destination: str, *conditions: ColumnElement[bool]) -> ColumnElement[bool]:
    """Return the condition that the entry has a ``Receipt`` of ``destination`` that meets the ``conditions``."""
    is_own = Receipt.entry_id == LedgerEntry.id, Receipt.destination == destination
    return exists().where(*is_own, *conditions).correlate_except(Receipt)


def is_accepted_by(destination: str) -> ColumnElement[bool]:
    """Return the condition that ``destination`` has accepted this entry, or another of the same version."""
    statement = exists().where(
        _OtherEntry.sop_uid == LedgerEntry.sop_uid,
        (_OtherEntry.id == LedgerEntry.id) | _is_same_version(),
        _OtherReceipt.entry_id == _OtherEntry.id,
        _OtherReceipt.destination == destination,
        _OtherReceipt.accepted_at.is_not(None),
    )
    return statement.correlate_except(_OtherEntry, _OtherReceipt)


def build_instance_condition(*conditions: ColumnElement[bool]) -> ColumnElement[bool]:
    """Return the condition on ``StoredInstance`` that its entry meets the ``conditions``."""
    return (
        exists()
        .where(LedgerEntry.instance_id == StoredInstance.id, *conditions)
        .correlate_except(LedgerEntry)
    )


def is_known_to_pacs() -> ColumnElement[bool]:
    """Return the condition that the entry is queued for the PACS, was sent to it, or was retrieved from it."""
    return _is_owed(LedgerEntry) | has_receipt(PACS_DESTINATION)


def _is_same_version() -> ColumnElement[bool]:
    comparisons = (getattr(_OtherEntry, name) == getattr(LedgerEntry, name) for name in _VERSION_ATTRIBUTES)
    return func.coalesce(and_(*comparisons), false())


def _is_owed(entry: type[LedgerEntry]) -> ColumnElement[bool]:
    """Return the condition that the delivery of ``entry`` to the PACS is waiting or was given up."""
    statement = exists().where(
        DeliveryItem.instance_id == entry.instance_id,
        DeliveryItem.state.in_(("waiting", "given_up")),
        # A scalar subquery, so that the planner starts from the instance and not from the destination.
        select(Delivery.destination).where(Delivery.id == DeliveryItem.delivery_id).scalar_subquery()
        == PACS_DESTINATION,
    )
    return statement.correlate_except(DeliveryItem)


def _has_replaced_header() -> ColumnElement[bool]:
    """Return the condition that two stored files have this image. No comparison shows which header the PACS kept."""
    own_file, other_file = aliased(StoredInstance), aliased(StoredInstance)
    statement = exists().where(
        _OtherEntry.sop_uid == LedgerEntry.sop_uid,
        _OtherEntry.id != LedgerEntry.id,
        _is_same_version(),
        own_file.id == LedgerEntry.instance_id,
        other_file.id == _OtherEntry.instance_id,
        own_file.conflict_patient_key.is_not_distinct_from(other_file.conflict_patient_key),
    )
    return statement.correlate_except(_OtherEntry, own_file, other_file)
