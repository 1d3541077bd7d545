"""Study summaries, and the search for prior series among stored labels and at the PACS."""

import datetime
import time
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import islice

from sqlalchemy import select
from sqlalchemy.orm import Session

from bodyrange.archive import ownership, search
from bodyrange.archive.patient_identity import build_identity, is_identified, is_prior_patient
from bodyrange.archive.retrieval.label_resolution import LabelsPendingError
from bodyrange.archive.retrieval.local_query import QidoQuery
from bodyrange.archive.retrieval.pacs_query import search_pacs
from bodyrange.archive.retrieval.service import RetrievalService
from bodyrange.archive.study_owner import StudyOwner
from bodyrange.errors import BodyrangeError, PacsError
from bodyrange.io.dicom_attributes import parse_json_header
from bodyrange.io.dicom_json import JsonAttributes, get_json_key, get_json_value
from bodyrange.io.instance import parse_patient_info, parse_series_metadata
from bodyrange.io.patient_key import PATIENT_KEYWORDS, has_patient_id, includes_patient
from bodyrange.labels.schema import Label
from bodyrange.labels.studies import Prior, Study, rank_priors
from bodyrange.modalities import MODALITIES
from bodyrange.pacs import PacsClient
from bodyrange.pacs.client import ListedStudy
from bodyrange.pacs.dicomweb_client import MAX_PAGE_SIZE
from bodyrange.settings import Settings
from bodyrange.store import jobs, labels
from bodyrange.store.tables import UNFINISHED_STATES, SeriesIdentity, SeriesLabel

MAX_PRIOR_STUDIES = 20
"""Maximum number of PACS studies, newest first, that one request may queue for labelling."""
_MAX_CANDIDATE_COUNT = 1000
_STUDY_RETURN_KEYS = (*PATIENT_KEYWORDS, "StudyTime", "ModalitiesInStudy")


def summarize_study(session: Session, study_uid: str, settings: Settings) -> Study:
    """Summarize the labelled series of a study.

    If several patients share ``study_uid``, the PACS's or else the first is used. Uploads are included only
    if the study has no received or pulled series.

    Raises:
        BodyrangeError: ``study_not_found`` if no series of the study has a label.
    """
    search.require_complete_index(session)
    rows = session.scalars(select(SeriesLabel).filter_by(study_uid=study_uid).order_by(SeriesLabel.id)).all()
    if not rows:
        raise BodyrangeError(
            "study_not_found", "No series of this study has a label. Send it to POST /v1/jobs."
        )
    trusted_rows = [row for row in rows if row.source != "upload"] or rows
    keys = {row: labels.get_patient_key(session, row) for row in trusted_rows}
    labelled_keys = sorted(filter(None, keys.values()), key=has_patient_id, reverse=True)
    pacs_keys = [
        key for key in ownership.list_pacs_owners(session, study_uid) if includes_patient(labelled_keys, key)
    ]
    owner = StudyOwner(next(iter(pacs_keys + labelled_keys), None))
    patient_rows = [row for row, key in keys.items() if not owner.excludes(key)]
    excluded_uids = [row.series_uid for row in rows if row not in patient_rows]
    return Study.from_labels([row.label for row in patient_rows], excluded_uids, settings.terms)


@dataclass(frozen=True)
class PriorSearchResult:
    """Ranked priors. The HTTP response has the first two fields."""

    series: list[Prior]
    warnings: list[str]
    """Reasons why priors may be missing."""
    has_pacs_error: bool = False
    """Whether the PACS could not be searched, so that a later attempt may find more."""


def find_priors(retrieval_service: RetrievalService, series_uid: str) -> PriorSearchResult:
    """Find and rank the same patient's earlier series that overlap ``series_uid``.

    Unlabelled candidates at the PACS are queued for labelling.

    Raises:
        LabelsPendingError: Labelling jobs are unfinished and the request's deadline has not passed.
    """
    with retrieval_service.database.read_session() as session:
        search.require_complete_index(session)
        row = labels.get_label_row(session, series_uid)
        label, identity = row.label, session.get(SeriesIdentity, row.id)
    pacs, warnings = retrieval_service.pacs, list[str]()
    pacs_study_uids: list[str] = []
    retrieval_service.owners.expire_answer(row.study_uid or "")
    try:
        # Release 0.1.0 did not record the identity, and the PACS may have moved the study to another patient.
        if (
            row.source != "upload"
            and row.study_uid
            and (identity is None or _is_moved(retrieval_service, row))
        ):
            warnings += _request_labels(retrieval_service, [(row.study_uid, series_uid)])
            if identity:
                return PriorSearchResult([], [*warnings, "The PACS lists the study under another patient."])
        elif pacs and identity and _can_have_priors(identity) and label.status == "located":
            pacs_studies = [
                study for study in _list_earlier_pacs_studies(pacs, identity) if study.uid != row.study_uid
            ]
            pacs_study_uids = [study.uid for study in pacs_studies]
            warnings += _label_pacs_priors(retrieval_service, pacs_studies, identity)
    except PacsError as error:
        pacs = None
        warnings.append(f"Priors that only the PACS has may be missing. {error}")
    if label.status != "located":
        return PriorSearchResult(
            [], [f"The series is {label.status}, so its overlap with priors is unknown."]
        )
    if not (identity and _can_have_priors(identity)):
        return PriorSearchResult(
            [], [*warnings, "The series has no patient ID or no date, so it is excluded from prior matching."]
        )
    with retrieval_service.database.read_session() as session:
        earlier_rows = _list_earlier_series(session, row, identity)
    if pacs:
        unlisted_rows = [other for other in earlier_rows if other.study_uid not in pacs_study_uids]
        for study_uid in {other.study_uid for other in unlisted_rows if other.study_uid}:
            retrieval_service.owners.expire_answer(study_uid)
        moved_rows = [other for other in unlisted_rows if _is_moved(retrieval_service, other)]
        earlier_rows = [other for other in earlier_rows if other not in moved_rows]
    priors = rank_priors(label, [other.label for other in earlier_rows])
    return PriorSearchResult(priors, warnings, has_pacs_error=pacs is not retrieval_service.pacs)


def _can_have_priors(identity: SeriesIdentity) -> bool:
    return is_identified(identity) and identity.study_datetime is not None


def _is_moved(retrieval_service: RetrievalService, row: SeriesLabel) -> bool:
    """Return whether the PACS lists the study of the received or pulled series ``row`` under another patient."""
    if not (retrieval_service.pacs and row.study_uid and row.source != "upload"):
        return False
    with retrieval_service.database.read_session() as session:
        patient_key = labels.get_patient_key(session, row)
    return retrieval_service.owners.get_owner(row.study_uid).excludes(patient_key)


def _label_pacs_priors(
    retrieval_service: RetrievalService, studies: list[ListedStudy], identity: SeriesIdentity
) -> Iterator[str]:
    """Queue the CT and MR series of the PACS's ``studies`` that lack this patient's label, and yield warnings."""
    assert retrieval_service.pacs
    searches = []
    for modality in MODALITIES:
        study_uids = [study.uid for study in studies if modality in study.modalities]
        if len(study_uids) > MAX_PRIOR_STUDIES:
            yield (
                f"Of {len(study_uids)} earlier {modality} studies in the PACS, "
                f"only the latest {MAX_PRIOR_STUDIES} were labelled."
            )
        searches += [(study_uid, modality) for study_uid in study_uids[:MAX_PRIOR_STUDIES]]
    study_uids = [study_uid for study_uid, _ in searches]
    identified_series = (
        select(SeriesLabel.series_uid, SeriesIdentity)
        .join(SeriesIdentity)
        .where(SeriesLabel.source != "upload")
    )
    with retrieval_service.database.read_session() as session:
        rows = session.execute(identified_series.where(SeriesLabel.study_uid.in_(study_uids)))
        labelled_uids = {uid for uid, other in rows if is_prior_patient(identity, other)}
    pacs_series = [
        (study_uid, get_json_value(series, "SeriesInstanceUID"))
        for study_uid, modality in searches
        for series in retrieval_service.pacs.search("series", {"Modality": modality}, study_uid)
    ]
    yield from _request_labels(
        retrieval_service, [uids for uids in pacs_series if uids[1] not in labelled_uids]
    )


def _request_labels(retrieval_service: RetrievalService, series: list[tuple[str, str]]) -> list[str]:
    """Queue ``series`` (study UID, series UID) for labelling, and return warnings about those without a label."""
    job_ids = {
        series_uid: retrieval_service.request_labelling(study_uid, series_uid)
        for study_uid, series_uid in series
    }
    with retrieval_service.database.read_session() as session:
        jobs_by_series = {uid: jobs.get_job(session, job_id) for uid, job_id in job_ids.items() if job_id}
    pending_job_ids = [job.id for job in jobs_by_series.values() if job.state in UNFINISHED_STATES]
    if pending_job_ids and time.monotonic() < retrieval_service.get_deadline():
        raise LabelsPendingError(pending_job_ids)
    warnings = [f"Series {uid} cannot be labelled now." for uid in job_ids if uid not in jobs_by_series]
    warnings += [
        f"Series {uid} failed: {job.error_code}." for uid, job in jobs_by_series.items() if job.error_code
    ]
    if pending_job_ids:
        warnings.append(f"{len(pending_job_ids)} series are still being labelled. Repeat the request later.")
    return warnings


def _list_earlier_series(session: Session, row: SeriesLabel, identity: SeriesIdentity) -> list[SeriesLabel]:
    """List the series of the patient's earlier studies, newest first.

    Uploads are priors only of uploads, because an uploader can write any patient ID into a file.
    """
    statement = (
        select(SeriesLabel, SeriesIdentity)
        .join(SeriesIdentity)
        .order_by(SeriesIdentity.study_datetime.desc())
    )
    statement = statement.where(
        SeriesIdentity.folded_id == identity.folded_id,
        SeriesIdentity.study_datetime < identity.study_datetime,
        SeriesLabel.study_uid.is_distinct_from(row.study_uid),
    )
    if row.source != "upload":
        statement = statement.where(SeriesLabel.source != "upload")
    return [
        other_row
        for other_row, other in session.execute(statement.limit(_MAX_CANDIDATE_COUNT))
        if other.issuer == identity.issuer
        and is_prior_patient(identity, other)
        and _is_earlier_study(other, identity)
    ]


def _is_earlier_study(other: SeriesIdentity, identity: SeriesIdentity) -> bool:
    """Return whether the study of ``other`` precedes that of ``identity``. On the same day, both need a time."""
    if not (other.study_datetime and identity.study_datetime):
        return False
    if (
        other.study_datetime.date() == identity.study_datetime.date()
        and other.study_datetime.time() == datetime.time()
    ):
        return False
    return other.study_datetime < identity.study_datetime


def _list_earlier_pacs_studies(pacs: PacsClient, identity: SeriesIdentity) -> list[ListedStudy]:
    """List the patient's earlier CT and MR studies at the PACS, newest first.

    A PACS matches loosely and may omit the issuer, so the series headers are checked again after labelling.
    """
    matches = []
    keys = {get_json_key("PatientID"): str(identity.patient_id)}
    query = QidoQuery("studies", keys=keys, fields=set(map(get_json_key, _STUDY_RETURN_KEYS)))
    for study in islice(search_pacs(pacs, query, MAX_PAGE_SIZE), _MAX_CANDIDATE_COUNT):
        other, listed = _build_study_identity(study), ListedStudy.from_row(study)
        if (
            listed.modalities
            and other.patient_id
            and is_prior_patient(identity, other)
            and _is_earlier_study(other, identity)
        ):
            matches.append((other.study_datetime, listed.uid, listed))
    return [listed for *_, listed in sorted(matches, key=lambda match: match[:2], reverse=True)]


def _build_study_identity(study: JsonAttributes) -> SeriesIdentity:
    attributes = parse_json_header(study)
    study_started_at = parse_series_metadata(attributes, is_encoded=False).study_datetime
    return build_identity(
        Label(status="unsupported"), parse_patient_info(attributes, is_encoded=False), study_started_at
    )
