"""Endpoints that query the whole archive: series, studies, statistics and the correction list."""

from collections.abc import Iterable, Iterator, Sequence
from itertools import batched, chain
from typing import Annotated

from fastapi import APIRouter, Query, Request, Response
from pydantic import BaseModel, Field
from sqlalchemy import select

from bodyrange.app.http.dependencies import DatabaseDep, LabelsPrincipalDep, build_page_url
from bodyrange.app.http.tables import CSV_RESPONSES, TableQuery, stream_csv
from bodyrange.archive import search
from bodyrange.archive.search.statistics import (
    Dimension,
    StatisticsRow,
    compute_statistics,
    list_statistics_columns,
)
from bodyrange.archive.search.studies import StudyMatch, search_studies
from bodyrange.archive.search.tag_corrections import TagCorrection, iter_tag_corrections
from bodyrange.errors import BodyrangeError
from bodyrange.labels.csv_export import iter_csv_lines
from bodyrange.labels.filters import Filters
from bodyrange.labels.schema import Label
from bodyrange.models.anatomy import PARTS
from bodyrange.store.database import Database
from bodyrange.store.monitoring import describe_search, write_audit_entry
from bodyrange.store.tables import SeriesIdentity, SeriesLabel

router = APIRouter(prefix="/v1", tags=["Search and statistics"])

DEFAULT_PAGE_SIZE = 50
_ROWS_PER_AUDIT_ENTRY = 1000


class Search(TableQuery):
    limit: int | None = Field(
        None, ge=1, le=1000, description=f"The default is {DEFAULT_PAGE_SIZE}; for CSV, all."
    )
    before: int | None = Field(None, ge=0, lt=2**31, description="The cursor from `next`.")
    after: int | None = Field(None, ge=0, lt=2**31 - 1, description="The cursor from `previous`.")
    total: bool = Field(True, description="`false` skips counting the matches, which is faster.")


class Results(BaseModel):
    series: list[Label] = Field(description="Newest first.")
    total: int | None = Field(description="The number of matches on all pages; null with `total=false`.")
    next: str | None = Field(description="The URL of the next page.")
    previous: str | None = Field(description="The URL of the previous page.")


class StudySearch(Filters):
    limit: int = Field(DEFAULT_PAGE_SIZE, ge=1, le=1000)
    before: int | None = Field(None, ge=0, lt=2**31, description="The cursor from `next`.")


class StudyResults(BaseModel):
    studies: list[StudyMatch] = Field(description="Newest first.")
    next: str | None = Field(description="The URL of the next page.")


class StatisticsQuery(TableQuery):
    group_by: list[Dimension] = Field([], description="The fields to group by. It may be repeated.")
    over_ranging: str | None = Field(
        None,
        description="Add the median over-ranging of this organ or region. The default is the only `part`.",
        examples=["lungs"],
    )

    def get_over_ranging_part(self) -> str | None:
        if self.over_ranging is None:
            return self.part[0] if len(self.part) == 1 and self.part[0] in PARTS else None
        if self.over_ranging not in PARTS:
            message = f"over_ranging is {self.over_ranging[:40]!r}. Name one of {', '.join(PARTS)}."
            raise BodyrangeError("unknown_part", message)
        return self.over_ranging


class Statistics(BaseModel):
    groups: list[StatisticsRow] = Field(
        description="The `group_by` values, then `series`, `studies`, `located`, `tag_right`, `tag_wrong` and "
        "`tag_empty`. For a part, also `complete`, `median_over_bottom_mm` and `median_over_top_mm`."
    )


class TagCorrections(BaseModel):
    series: list[TagCorrection] = Field(description="Newest first.")


@router.get("/series", response_model=Results, responses=CSV_RESPONSES)
def search_for_series(
    request: Request, database: DatabaseDep, principal: LabelsPrincipalDep, query: Annotated[Search, Query()]
) -> Response:
    """Search for series by patient, equipment, acquisition, anatomy, or a contradicted BodyPartExamined."""
    csv_format = query.get_csv_format(request)
    if csv_format and query.limit is None:
        _require_index_before_streaming(database)
        labels = _audit_export(
            database, principal, query, search.iter_matching_labels(database, query, query.before)
        )
        return stream_csv(iter_csv_lines(labels, csv_format), "series.csv")
    page = search.search_labels(database, query, query.limit or DEFAULT_PAGE_SIZE, query.before, query.after)
    _audit_search(database, principal, "export" if csv_format else "search", query, "series", page.labels)
    next_url = build_page_url(request, "/v1/series", "before", page.before)
    previous_url = build_page_url(request, "/v1/series", "after", page.after)
    headers = {"Link": f'<{next_url}>; rel="next"'} if next_url else {}
    if csv_format:
        return stream_csv(iter_csv_lines(page.labels, csv_format), "series.csv", headers)
    total = None
    if query.total:
        is_only_page = page.before is None and query.before is None and query.after is None
        total = len(page.labels) if is_only_page else search.count_matching_labels(database, query)
    results = Results(series=page.labels, total=total, next=next_url, previous=previous_url)
    return Response(results.model_dump_json(), headers=headers, media_type="application/json")


@router.get("/studies")
def search_for_studies(
    request: Request,
    database: DatabaseDep,
    principal: LabelsPrincipalDep,
    query: Annotated[StudySearch, Query()],
) -> StudyResults:
    """Search for the studies that have a matching series, each with its best one."""
    studies, before = search_studies(database, query, query.limit, query.before)
    _audit_search(database, principal, "search", query, "studies", studies)
    return StudyResults(studies=studies, next=build_page_url(request, "/v1/studies", "before", before))


@router.get("/statistics", response_model=Statistics, responses=CSV_RESPONSES)
def get_statistics(
    request: Request,
    database: DatabaseDep,
    principal: LabelsPrincipalDep,
    query: Annotated[StatisticsQuery, Query()],
) -> Response:
    """Count the matching series, their studies and their right, wrong and empty tags, in groups."""
    dimensions, part = list(dict.fromkeys(query.group_by)), query.get_over_ranging_part()
    rows = compute_statistics(database, query, dimensions, part)
    _audit_search(database, principal, "search", query, "groups", rows)
    if csv_format := query.get_csv_format(request):
        lines = csv_format.iter_lines(rows, list_statistics_columns(dimensions, part))
        return stream_csv(lines, "statistics.csv")
    return Response(Statistics.model_construct(groups=rows).model_dump_json(), media_type="application/json")


@router.get("/tags/corrections", response_model=TagCorrections, responses=CSV_RESPONSES)
def list_tag_corrections(
    request: Request,
    database: DatabaseDep,
    principal: LabelsPrincipalDep,
    query: Annotated[TableQuery, Query()],
) -> TagCorrections | Response:
    """List the located series whose BodyPartExamined is wrong or empty, with the proposed tag, as CSV."""
    _require_index_before_streaming(database)
    corrections = _audit_export(database, principal, query, iter_tag_corrections(database, query))
    if csv_format := query.get_csv_format(request, is_default=True):
        lines = csv_format.iter_lines(map(vars, corrections), list(TagCorrection.model_fields))
        return stream_csv(lines, "corrections.csv")
    return TagCorrections(series=list(corrections))


def _audit_search(
    database: Database, principal: str, action: str, query: Filters, noun: str, rows: Sequence[object]
) -> None:
    """Audit ``query``, with the patients that it names or that ``rows`` disclose."""
    patient_ids = [*query.patient_id, *(getattr(row, "patient_id", None) for row in rows)]
    if series_uids := [row.series_uid for row in rows if isinstance(row, TagCorrection)]:
        owners = (
            select(SeriesIdentity.patient_id).join(SeriesLabel).where(SeriesLabel.series_uid.in_(series_uids))
        )
        with database.read_session() as session:
            patient_ids += session.scalars(owners)
    detail = describe_search(
        len(rows), noun, query.model_dump(exclude_defaults=True).keys() & Filters.model_fields
    )
    write_audit_entry(database, principal, action, detail, patient_ids)


def _audit_export[Row](
    database: Database, principal: str, query: Filters, rows: Iterable[Row]
) -> Iterator[Row]:
    """Yield ``rows``, and audit each batch before it is sent. An empty export is audited too."""
    batches = batched(rows, _ROWS_PER_AUDIT_ENTRY, strict=False)
    for batch in chain([next(batches, ())], batches):
        _audit_search(database, principal, "export", query, "series", batch)
        yield from batch


def _require_index_before_streaming(database: Database) -> None:
    """Raise ``indexing`` now, because the status cannot change once the response has begun."""
    with database.read_session() as session:
        search.require_complete_index(session)
