"""The current label of each series, and the instances that it was computed from."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from datetime import datetime

from sqlalchemy import ColumnElement, select
from sqlalchemy.orm import Session

from bodyrange.errors import BodyrangeError
from bodyrange.io.instance import UNKNOWN_PATIENT, PatientInfo
from bodyrange.io.patient_key import compute_id_key
from bodyrange.labels.schema import Label
from bodyrange.store.tables import JobLabel, JobSource, SeriesDetail, SeriesIdentity, SeriesLabel


@dataclass(frozen=True)
class CurrentLabel:
    """The stored label of a series."""

    id: int
    label: Label
    labelled_at: float
    source: JobSource
    instances: dict[str, list[float]]
    """z of each frame by SOP Instance UID; empty for an instance without a position, such as a localizer."""
    patient_key: str | None = None

    def contains_all(self, sop_uids: Iterable[str]) -> bool:
        """Return whether the label was computed from all of these instances.

        Only then may it be used to tag or withhold any of them.
        """
        return all(uid in self.instances for uid in sop_uids)


@dataclass(frozen=True)
class NewLabel:
    """A label to be stored, with the data that is stored alongside it."""

    label: Label
    instances: dict[str, list[float]]
    stack: bytes | None = None
    views: bytes | None = None
    patient: PatientInfo = UNKNOWN_PATIENT
    study_datetime: datetime | None = None
    frame_uid: str | None = None
    dependent_span_mm: tuple[float, float] | None = None
    """The results of ``get_frame_uid`` and ``compute_dependent_span`` in ``labels.frame_of_reference``."""


def find_label_row(session: Session, series_uid: str) -> SeriesLabel | None:
    """Return the series' label row, or None."""
    return session.scalar(select(SeriesLabel).filter_by(series_uid=series_uid))


def get_label_row(session: Session, series_uid: str) -> SeriesLabel:
    """Return the series' label row. Raises ``series_not_found`` if there is none."""
    if row := find_label_row(session, series_uid):
        return row
    raise BodyrangeError("series_not_found", "No series with this UID has a label. Send it to POST /v1/jobs.")


def get_current_label(session: Session, series_uid: str) -> CurrentLabel | None:
    """Return the series' label with its instance positions, or None."""
    if (row := find_label_row(session, series_uid)) is None or (
        detail := session.get(SeriesDetail, row.id)
    ) is None:
        return None
    return CurrentLabel(
        row.id, row.label, row.labelled_at, row.source, detail.instances, get_patient_key(session, row)
    )


def get_patient_key(session: Session, row: SeriesLabel) -> str | None:
    """Return the key of the patient whose images were labelled, or None if that is not recorded."""
    identity = session.get(SeriesIdentity, row.id)
    if identity and identity.patient_key:
        return identity.patient_key
    return row.label.patient_id and compute_id_key(
        row.label.patient_id, identity.issuer if identity else None
    )


def invalidate_label_instances(session: Session, series_uid: str, sop_uids: set[str]) -> None:
    """Remove ``sop_uids`` from the label's instances, because different data was stored under them."""
    if row := find_label_row(session, series_uid):
        detail = session.get_one(SeriesDetail, row.id)
        detail.instances = {uid: z_mm for uid, z_mm in detail.instances.items() if uid not in sop_uids}


def update_series_labels(session: Session, row: SeriesLabel, transform: Callable[[Label], Label]) -> None:
    """Apply ``transform`` to the current label and to the estimate of the series ``row``."""
    detail = session.get_one(SeriesDetail, row.id)
    row.label, detail.estimate = transform(row.label), transform(detail.estimate)


def update_job_labels(
    session: Session, condition: ColumnElement[bool], transform: Callable[[Label], Label]
) -> Sequence[JobLabel]:
    """Apply ``transform`` to the job results that meet ``condition``, and return their rows."""
    rows = session.scalars(select(JobLabel).where(condition)).all()
    for row in rows:
        row.label = transform(row.label)
    return rows
