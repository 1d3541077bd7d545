"""Endpoints that relate several series: study summaries, priors and slice alignment."""

from typing import Annotated

from fastapi import APIRouter, Path, Query, Request
from pydantic import BaseModel, Field
from sqlalchemy import select

from bodyrange.app.http.dependencies import (
    PRINTABLE_PATTERN,
    DatabaseDep,
    LabelsPrincipalDep,
    ReadPrincipalDep,
    SeriesUid,
    SettingsDep,
    run_with_label_retry,
)
from bodyrange.archive import studies
from bodyrange.archive.retrieval.service import RetrievalService
from bodyrange.archive.studies import find_priors
from bodyrange.labels.alignment import Alignment, align_series
from bodyrange.labels.schema import LabellingResult
from bodyrange.labels.studies import Prior, Study
from bodyrange.store import labels
from bodyrange.store.database import Database
from bodyrange.store.tables import SeriesDetail
lazy from bodyrange.models.features.histogram_stack import (
    HistogramStack,
)  # Slow, and seldom needed by the API.

router = APIRouter(prefix="/v1", tags=["Studies and priors"])


class PriorList(BaseModel):
    series: list[Prior] = Field(description="The most useful first.")
    warnings: list[str] = Field(description="Why priors may be missing.")
    has_pacs_error: bool = Field(description="Whether the PACS failed, so that the list may be incomplete.")


@router.get("/studies/{uid}")
def get_study(
    uid: Annotated[str, Path(pattern=PRINTABLE_PATTERN, description="StudyInstanceUID.", examples=["1.2.3"])],
    database: DatabaseDep,
    settings: SettingsDep,
    _: LabelsPrincipalDep,
) -> Study:
    """Get the anatomy that the study's labelled series cover, the best series per part, and its term."""
    with database.read_session() as session:
        return studies.summarize_study(session, uid, settings)


@router.get("/series/{uid}/priors")
async def list_priors(uid: SeriesUid, request: Request, _: ReadPrincipalDep) -> PriorList:
    """List the patient's earlier series that overlap this one. PACS series are labelled on demand."""

    def find_prior_list(retrieval: RetrievalService) -> PriorList:
        _ensure_labelled(retrieval, uid)
        return PriorList(**vars(find_priors(retrieval, uid)))

    return await run_with_label_retry(request, find_prior_list)


@router.get("/series/{uid}/alignment", name="align_series")
async def get_alignment(
    uid: SeriesUid,
    to: Annotated[str, Query(pattern=PRINTABLE_PATTERN, description="The other series' UID.")],
    request: Request,
    database: DatabaseDep,
    _: ReadPrincipalDep,
) -> Alignment:
    """Map each z position of this series to the matching position in another. It needs no pixels."""

    def compute_alignment(retrieval: RetrievalService) -> Alignment:
        for series_uid in (uid, to):
            _ensure_labelled(retrieval, series_uid)
        return align_series(_load_labelled_series(database, uid), _load_labelled_series(database, to))

    return await run_with_label_retry(request, compute_alignment)


def _ensure_labelled(retrieval: RetrievalService, series_uid: str) -> None:
    if retrieval.get_labelled_at(series_uid) is None:
        retrieval.resolve_series(None, series_uid, None)


def _load_labelled_series(database: Database, series_uid: str) -> LabellingResult:
    with database.read_session() as session:
        row = labels.get_label_row(session, series_uid)
        stack = session.scalar(select(SeriesDetail.stack).filter_by(id=row.id))
    return LabellingResult(row.label, HistogramStack.from_bytes(stack) if stack else None)
