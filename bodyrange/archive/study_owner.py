"""The one patient that a study belongs to. Every retrieval filters by it.

The PACS's current answer decides. If the PACS does not have the study, the first patient in the local
store owns it.
"""

import time
from collections.abc import Sequence
from contextlib import suppress
from typing import NamedTuple

from sqlalchemy import Select, select
from sqlalchemy.orm import Session

from bodyrange.archive import ownership
from bodyrange.archive.ownership import SeriesOwner
from bodyrange.errors import BodyrangeError
from bodyrange.io.patient_key import has_patient_id, includes_patient, is_same_patient
from bodyrange.pacs import PacsClient
from bodyrange.pacs.caching import LockedTTLCache
from bodyrange.store import labels
from bodyrange.store.context import AppContext
from bodyrange.store.database import Database
from bodyrange.store.tables import DeliveryItem, ReceivedSeries, SeriesLabel, StoredInstance

_MAX_CACHED_STUDIES = 1024
_MAX_CHECK_INTERVAL_S = 3600.0
_CHECK_INTERVAL_PER_AGE = 0.1
"""A study with a UID conflict is checked at the PACS again after this fraction of the conflict's age."""


class StudyOwner(NamedTuple):
    """The owner of a study."""

    patient_key: str | None
    """None if neither the PACS nor the database states a patient."""
    is_mixed_at_pacs: bool = False
    """Whether the PACS lists several patients under the study's UID."""

    def excludes(self, patient_key: str | None) -> bool:
        """Return whether ``patient_key`` is known to be of another patient."""
        return bool(self.patient_key and patient_key and not is_same_patient(self.patient_key, patient_key))


def choose_study_owner(session: Session, study_uid: str, pacs_keys: Sequence[str]) -> StudyOwner:
    """Return the owner of a study, given the keys of the patients that the PACS lists for it.

    Of several, the owner is the one that the PACS had first, as far as the database shows.
    """
    pacs_keys = [key for key in pacs_keys if not _is_listed_due_to_conflict(session, study_uid, key)]
    if len(pacs_keys) == 1:
        return StudyOwner(pacs_keys[0])
    local_keys = ownership.list_study_patients(session, study_uid)
    if not pacs_keys:
        return StudyOwner(next(iter(local_keys), None) or _find_uploaded_patient(session, study_uid))
    known_keys = [*ownership.list_pacs_owners(session, study_uid), *local_keys]
    listed_keys = [key for key in known_keys if includes_patient(pacs_keys, key)] or sorted(pacs_keys)
    return StudyOwner(max(listed_keys, key=has_patient_id), is_mixed_at_pacs=True)


def _find_uploaded_patient(session: Session, study_uid: str) -> str | None:
    """Return the key of the first uploaded series of the study whose instances have not expired."""
    stored_uids = select(StoredInstance.series_uid).filter_by(study_uid=study_uid)
    statement = select(SeriesLabel).where(SeriesLabel.series_uid.in_(stored_uids)).order_by(SeriesLabel.id)
    keys = [key for row in session.scalars(statement) if (key := labels.get_patient_key(session, row))]
    return max(keys, key=has_patient_id, default=None)


def _is_listed_due_to_conflict(session: Session, study_uid: str, patient_key: str) -> bool:
    """Return whether the PACS lists ``patient_key`` for a forwarded conflict, while the owner's instances wait."""
    forwarded_keys = session.scalars(
        _select_forwarded_conflict_keys().where(StoredInstance.study_uid == study_uid)
    )
    return includes_patient(forwarded_keys, patient_key) and ownership.has_unforwarded_instances(
        session, study_uid
    )


def _select_forwarded_conflict_keys() -> Select[str | None]:
    conditions = StoredInstance.conflict_patient_key.is_not(None), DeliveryItem.accepted_at.is_not(None)
    return select(StoredInstance.conflict_patient_key).join(DeliveryItem).where(*conditions).distinct()


class StudyOwnerResolver:
    """Resolves the owners of studies, and caches the PACS's answers for a minute. Thread-safe."""

    def __init__(self, database: Database, pacs: PacsClient | None) -> None:
        self._database, self._pacs = database, pacs
        self._pacs_keys: LockedTTLCache[list[str]] = LockedTTLCache(_MAX_CACHED_STUDIES)

    def expire_answer(self, study_uid: str) -> None:
        """Make the next call of ``get_owner`` query the PACS."""
        self._pacs_keys.evict(study_uid)

    def get_owner(self, study_uid: str, listed_key: str | None = None) -> StudyOwner:
        """Return the owner of a study.

        ``listed_key`` is a patient that the PACS has just reported in the study. A cached answer without
        that patient is out of date.
        """
        pacs_keys = self._pacs_keys.get(study_uid)
        if pacs_keys is None or (listed_key and not includes_patient(pacs_keys, listed_key)):
            pacs_keys = self._pacs.list_study_patients(study_uid) if self._pacs else []
            self._pacs_keys.put(study_uid, pacs_keys)
        with self._database.read_session() as session:
            return choose_study_owner(session, study_uid, pacs_keys)


def reconcile_study(context: AppContext, pacs: PacsClient, study_uid: str) -> set[str]:
    """Apply the PACS's answer to the received series of a study, if the PACS lists exactly one patient.

    That patient's conflicting instances carry a corrected ID, so their series are transferred and labelled.
    Other patients' series record the answer, because the PACS may list both patients once it has them.

    Returns:
        The UIDs of the transferred series. Nothing changes if the PACS fails.
    """
    try:
        pacs_keys = pacs.list_study_patients(study_uid)
    except BodyrangeError:
        return set()
    if len(pacs_keys) != 1:
        return set()
    (pacs_key,) = pacs_keys
    with context.database.read_session() as session:
        series_uids = [*_list_outdated_series(session, study_uid, pacs_key)]
        series_uids += _list_corrected_series(session, study_uid, pacs_key)
        if not series_uids or _is_listed_due_to_conflict(session, study_uid, pacs_key):
            return set()
    with context.database.write_session() as session:
        for series_uid in _list_outdated_series(session, study_uid, pacs_key):
            session.get_one(ReceivedSeries, series_uid).pacs_owner_key = pacs_key
        corrected_series = _list_corrected_series(session, study_uid, pacs_key)
        for series_uid, patient_key in corrected_series.items():
            _transfer_series(session, context, series_uid, SeriesOwner(patient_key, study_uid))
    return set(corrected_series)


def _list_outdated_series(session: Session, study_uid: str, pacs_key: str) -> list[str]:
    return [
        series.series_uid
        for series in session.scalars(select(ReceivedSeries).filter_by(study_uid=study_uid))
        if series.patient and not is_same_patient(series.pacs_owner_key or series.patient, pacs_key)
    ]


def _list_corrected_series(session: Session, study_uid: str, pacs_key: str) -> dict[str, str]:
    """Return the patient key, by series UID, of the conflicting instances that belong to ``pacs_key``."""
    conflicts = select(StoredInstance.series_uid, StoredInstance.conflict_patient_key).where(
        StoredInstance.study_uid == study_uid, StoredInstance.conflict_patient_key.is_not(None)
    )
    return {
        series_uid: key
        for series_uid, key in session.execute(conflicts.distinct()).all()
        if key
        and is_same_patient(key, pacs_key)
        and _can_transfer_series(session, study_uid, series_uid, key)
    }


def _can_transfer_series(session: Session, study_uid: str, series_uid: str, patient_key: str) -> bool:
    """A series keeps an owner whose instances the PACS lacks, or may have overwritten with conflicting ones."""
    if (owner := ownership.find_owner(session, series_uid)) is None:
        return True
    statement = _select_forwarded_conflict_keys().where(StoredInstance.series_uid == series_uid)
    return (
        owner.study_uid == study_uid
        and not ownership.has_unforwarded_instances(session, study_uid)
        and not includes_patient(session.scalars(statement), patient_key)
    )


def _transfer_series(session: Session, context: AppContext, series_uid: str, owner: SeriesOwner) -> None:
    """Assign the series to ``owner`` and queue it for labelling. The PACS may have more of an existing series."""
    assert owner.study_uid is not None
    had_owner = ownership.find_owner(session, series_uid) is not None
    ownership.discard_upload(session, context.spool, series_uid)
    ownership.assign_owner(session, context.spool, series_uid, owner)
    context.queue.submit_debounced(session, owner.study_uid, series_uid)
    if had_owner:
        with suppress(BodyrangeError):  # If the queue is full, the next retrieval labels it.
            context.queue.submit(session, "pull", study_uid=owner.study_uid, series_uid=series_uid)


class ConflictMonitor:
    """Reconciles the studies that have a UID conflict with the PACS, less often as the conflicts age."""

    def __init__(self, context: AppContext, pacs: PacsClient) -> None:
        self._context, self._pacs = context, pacs
        self._next_check_at: dict[str, float] = {}
        """By study UID."""

    def check_studies(self) -> None:
        with self._context.database.read_session() as session:
            # The newest conflict of a study comes last, and so sets its age.
            since_by_study = {
                item.study_uid: item.since for item in reversed(ownership.list_conflicts(session))
            }
        self._next_check_at = {uid: self._next_check_at.get(uid, 0.0) for uid in since_by_study}
        if due_uids := [uid for uid, check_at in self._next_check_at.items() if check_at <= time.time()]:
            study_uid = min(
                due_uids, key=self._next_check_at.__getitem__
            )  # One per call limits the PACS's load.
            interval_s = (time.time() - since_by_study[study_uid]) * _CHECK_INTERVAL_PER_AGE
            self._next_check_at[study_uid] = time.time() + min(interval_s, _MAX_CHECK_INTERVAL_S)
            reconcile_study(self._context, self._pacs, study_uid)
