"""Patient identifiers of labelled series, and their removal when an upload expires."""

import hashlib
import time
from datetime import datetime

from sqlalchemy import Select, delete, exists, select
from sqlalchemy.orm import Session

from bodyrange.archive import search
from bodyrange.io import PatientInfo
from bodyrange.io.patient_key import compute_id_key, compute_patient_key, is_placeholder_id, is_same_patient
from bodyrange.labels.schema import Label
from bodyrange.settings import Settings
from bodyrange.store.labels import update_job_labels, update_series_labels
from bodyrange.store.tables import JobLabel, SeriesIdentity, SeriesLabel, StoredInstance


def build_identity(label: Label, patient: PatientInfo, study_started_at: datetime | None) -> SeriesIdentity:
    """Build the identity row of a series from its label, its patient and the start of its study."""
    birth_key = patient.birth_date and f"{patient.id} {patient.birth_date}"
    return SeriesIdentity(
        patient_id=patient.id,
        folded_id=patient.id and patient.id.casefold(),
        folded_accession=label.accession and label.accession.casefold(),
        patient_key=compute_patient_key(patient),
        issuer=patient.issuer,
        birth=hashlib.sha256(birth_key.encode()).hexdigest()[:16] if birth_key else None,
        sex=patient.sex,
        accession=label.accession,
        file_name=label.series.file_name and label.series.file_name.casefold(),
        study_datetime=study_started_at,
    )


def is_prior_patient(identity: SeriesIdentity, other: SeriesIdentity) -> bool:
    """Return whether ``other`` is the same patient as ``identity``, and no birth date or sex contradicts that.

    No study UID links a prior to its series, so a mistyped ID must not be enough. An identity of release
    0.2.0 has no name, and so matches nobody if its ID is a placeholder.
    """
    first_key, second_key = (
        item.patient_key
        or (not is_placeholder_id(item.patient_id) and compute_id_key(str(item.patient_id), item.issuer))
        for item in (identity, other)
    )
    value_pairs = (identity.birth, other.birth), (identity.sex, other.sex)
    return bool(first_key and second_key and is_same_patient(first_key, second_key)) and all(
        first == second for first, second in value_pairs if first and second
    )


def is_identified(identity: SeriesIdentity) -> bool:
    """Return whether ``identity`` has a real ID, or a placeholder ID with a name or a birth date."""
    nameless_key = compute_patient_key(PatientInfo(identity.patient_id, identity.issuer, sex=identity.sex))
    return not is_placeholder_id(identity.patient_id) or bool(
        identity.patient_id and identity.patient_key != nameless_key
    )


def save_identity(session: Session, row: SeriesLabel, identity: SeriesIdentity, settings: Settings) -> None:
    """Store ``identity`` for the series ``row``.

    The identity of an upload expires with its instances, or when they would have expired had they been stored.
    """
    identity.series_id, identity.expires_at = row.id, None
    if row.source == "upload":
        instance_expiry = select(StoredInstance.expires_at).filter_by(series_uid=row.series_uid).limit(1)
        identity.expires_at = session.scalar(instance_expiry) or time.time() + settings.upload_expiry_s
    session.merge(identity)


def select_uploads_without_instances() -> Select[int]:
    """Build a query for the IDs of uploaded series that have an identity but no stored instances."""
    has_instances = exists().where(StoredInstance.series_uid == SeriesLabel.series_uid)
    return (
        select(SeriesIdentity.series_id)
        .join(SeriesLabel)
        .where(SeriesIdentity.expires_at.is_not(None), ~has_instances)
    )


def anonymize_series(session: Session, series_ids: Select[int]) -> None:
    """Remove patient identifiers from the labels, job results and search index of the ``series_ids``."""
    for series_id in (anonymized_ids := session.scalars(series_ids).all()):
        row = session.get_one(SeriesLabel, series_id)
        update_series_labels(session, row, Label.strip_identifiers)
        update_job_labels(session, JobLabel.series_uid == row.series_uid, Label.strip_identifiers)
        search.index_label(session, series_id, row.label)
    if anonymized_ids:
        session.execute(delete(SeriesIdentity).where(SeriesIdentity.series_id.in_(anonymized_ids)))
        search.delete_unused_facet_groups(session)
