"""Search by study: the studies that have a matching series, each with its best one."""

import datetime
from collections import defaultdict
from collections.abc import Iterator, Sequence
from itertools import islice

from pydantic import BaseModel, Field
from sqlalchemy import or_, select

from bodyrange.archive.search.query import search_labels
from bodyrange.labels.filters import Filters
from bodyrange.labels.schema import Label
from bodyrange.labels.studies import rank_series
from bodyrange.store.database import Database
from bodyrange.store.tables import SeriesLabel

_SERIES_PER_STUDY = 3
"""The expected number of matching series in a study, which sets the size of each query."""


class StudyMatch(BaseModel):
    """A study with at least one matching series."""

    study_uid: str | None
    patient_id: str | None
    accession: str | None
    date: datetime.date | None = Field(description="The date of the best series.")
    matching_series: int = Field(description="The number of the study's series that match.")
    best: Label = Field(description="The label of the best matching series.")


def search_studies(
    database: Database, filters: Filters, limit: int, before: int | None = None
) -> tuple[list[StudyMatch], int | None]:
    """Return up to ``limit`` studies, newest first, and the ``before`` of the next page if there is one.

    A study's position is that of its oldest matching series, so a series that is added later does not move it.
    """
    matches = list(
        islice(_iter_study_matches(database, filters, limit * _SERIES_PER_STUDY, before), limit + 1)
    )
    return [match for _, match in matches[:limit]], matches[limit - 1][0] if len(matches) > limit else None


def _iter_study_matches(
    database: Database, filters: Filters, page_size: int, before: int | None
) -> Iterator[tuple[int, StudyMatch]]:
    """Yield the ID of each study's oldest matching series, and the study."""
    while True:
        page = search_labels(database, filters, page_size, before)
        studies = _load_matching_series(database, filters, page.labels)
        for label in page.labels:
            labels_by_id = studies[_get_study_key(label)]
            if labels_by_id and labels_by_id[oldest_id := min(labels_by_id)].series_uid == label.series_uid:
                best = rank_series(list(labels_by_id.values()), filters.required_parts)[0]
                yield (
                    oldest_id,
                    StudyMatch(
                        study_uid=best.study_uid,
                        patient_id=best.patient_id,
                        accession=best.accession,
                        date=best.series.date,
                        matching_series=len(labels_by_id),
                        best=best,
                    ),
                )
        if (before := page.before) is None:
            return


def _load_matching_series(
    database: Database, filters: Filters, labels: Sequence[Label]
) -> defaultdict[tuple[str | None, ...], dict[int, Label]]:
    """Return all matching labels of the studies of ``labels``, by study key and series ID."""
    statement = select(SeriesLabel.id, SeriesLabel.label).where(
        or_(
            SeriesLabel.study_uid.in_({label.study_uid for label in labels if label.study_uid}),
            SeriesLabel.series_uid.in_([label.series_uid for label in labels if not label.study_uid]),
        )
    )
    studies: defaultdict[tuple[str | None, ...], dict[int, Label]] = defaultdict(dict)
    with database.read_session() as session:
        for series_id, label in session.execute(statement.order_by(SeriesLabel.id)):
            if filters.matches(label):
                studies[_get_study_key(label)][series_id] = label
    return studies


def _get_study_key(label: Label) -> tuple[str | None, ...]:
    """Patients who share a study UID stay apart, and a series without one is its own study."""
    return (label.study_uid, label.patient_id) if label.study_uid else (label.series_uid,)
