"""Search queries: pagination of the series that match a set of filters.

If one condition selects few series, only those are read. Otherwise matches are common, and the series
nearest to the cursor usually fill the page. If they do not, as with an old date or bank, the scan
continues in the ID range that can contain matches. The plan is chosen by counting, because database
statistics cover neither substrings nor correlated filters.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from sqlalchemy import String, and_, bindparam, cast, func, or_, select, text, true, union_all
from sqlalchemy.orm import Session

from bodyrange.archive.search.conditions import Clause, Condition, build_alternatives
from bodyrange.archive.search.index import require_complete_index
from bodyrange.labels.filters import Filters
from bodyrange.labels.schema import Label
from bodyrange.store.database import Database
from bodyrange.store.tables import FacetGroup, SearchEntry, SeriesLabel

MAX_SELECTIVE_COUNT = 5000
"""A condition with fewer matches than this is answered from its index."""
NEARBY_ID_COUNT = 5000
"""Number of series IDs next to the cursor that are scanned first."""
_ITERATION_PAGE_SIZE = 1000
_DISABLED_PLANNER_OPTIONS = ("jit", "enable_bitmapscan", "enable_hashjoin", "enable_mergejoin", "enable_sort")
"""PostgreSQL strategies that do all their work before returning the first row."""
_CONFIGURE_POSTGRESQL_PLANNER = text(
    "SELECT " + ", ".join(f"set_config('{name}', 'off', true)" for name in _DISABLED_PLANNER_OPTIONS)
)


@dataclass(frozen=True)
class SearchPage:
    """One page of search results with the cursors of its neighbours."""

    labels: list[Label]
    """Newest series first."""
    before: int | None
    """The cursor of the next page, if there is one."""
    after: int | None
    """The cursor of the previous page, if there is one."""


def search_labels(
    database: Database,
    filters: Filters,
    limit: int,
    before: int | None = None,
    after: int | None = None,
    *,
    group_clauses: Sequence[Clause] = (),
) -> SearchPage:
    """Return one page of at most ``limit`` labels that match ``filters``.

    ``before`` and ``after`` are cursors from another ``SearchPage``. They are series IDs, so a page costs
    the same at any depth, and new series do not shift it.
    ``group_clauses`` are further requirements on a series' ``FacetGroup``.
    """
    with database.read_session() as session:
        require_complete_index(session)
        matching_ids: set[int] = set()
        for alternative in build_alternatives(filters):
            alternative.group_clauses.extend(group_clauses)
            matching_ids.update(_find_nearest_ids(session, alternative.conditions, limit + 1, before, after))
        nearest_ids = sorted(matching_ids, reverse=after is None)[:limit]
        has_more, ids = len(matching_ids) > limit, sorted(nearest_ids, reverse=True)
        statement = select(SeriesLabel.label).where(SeriesLabel.id.in_(ids)).order_by(SeriesLabel.id.desc())
        labels = list(session.scalars(statement))
    if after is not None:
        return SearchPage(labels, after + 1, ids[0] if has_more else None)
    return SearchPage(labels, ids[-1] if has_more else None, before - 1 if before else None)


def iter_matching_labels(
    database: Database, filters: Filters, before: int | None = None, *, group_clauses: Sequence[Clause] = ()
) -> Iterator[Label]:
    """Yield all labels that match ``filters``, newest first, without holding a connection between pages."""
    while True:
        page = search_labels(database, filters, _ITERATION_PAGE_SIZE, before, group_clauses=group_clauses)
        yield from page.labels
        if (before := page.before) is None:
            return


def count_matching_labels(database: Database, filters: Filters) -> int:
    """Return the number of series that match ``filters``."""
    with database.read_session() as session:
        statement = select(func.count()).select_from(SearchEntry).where(build_scan_clause(session, filters))
        return session.execute(statement).scalar_one()


def build_scan_clause(session: Session, filters: Filters) -> Clause:
    """Return ``filters`` as a clause on ``SearchEntry``, for a query that reads every match."""
    alternative_clauses = []
    for alternative in build_alternatives(filters):
        clauses = []
        for condition in alternative.entry_conditions:
            selective_ids = _fetch_ids_if_selective(session, condition)
            clauses.append(condition.predicate if selective_ids is None else _match_ids(selective_ids))
        if alternative.group_clauses:
            clauses.append(SearchEntry.kind_id.in_(select(FacetGroup.id).where(*alternative.group_clauses)))
        alternative_clauses.append(and_(true(), *clauses))
    return or_(*alternative_clauses)


def _match_ids(series_ids: list[int]) -> Clause:
    return SearchEntry.series_id.in_(bindparam(None, series_ids, expanding=True, literal_execute=True))


def _find_nearest_ids(
    session: Session, conditions: list[Condition], count: int, before: int | None, after: int | None
) -> list[int]:
    """Return the IDs of up to ``count`` matches beyond the cursor, nearest first."""
    if session.get_bind().dialect.name == "postgresql":
        session.execute(_CONFIGURE_POSTGRESQL_PLANNER)
    low = 0 if after is None else after + 1
    high = (session.scalar(select(func.max(SearchEntry.series_id))) or 0) if before is None else before - 1
    order = SearchEntry.series_id.desc() if after is None else SearchEntry.series_id.asc()

    def fetch_ids(*clauses: Clause, excluded: Condition | None = None) -> list[int]:
        predicates = (condition.predicate for condition in conditions if condition is not excluded)
        return list(
            session.scalars(
                select(SearchEntry.series_id).where(*clauses, *predicates).order_by(order).limit(count)
            )
        )

    for condition in conditions:
        if (selective_ids := _fetch_ids_if_selective(session, condition)) is not None:
            ids_in_range = [series_id for series_id in selective_ids if low <= series_id <= high]
            return fetch_ids(_match_ids(ids_in_range), excluded=condition)
    nearby_range = (
        (max(low, high - NEARBY_ID_COUNT), high) if after is None else (low, min(high, low + NEARBY_ID_COUNT))
    )
    nearby_ids = fetch_ids(SearchEntry.series_id.between(*nearby_range))
    if len(nearby_ids) == count or nearby_range == (low, high):
        return nearby_ids
    for id_range in (condition.id_range for condition in conditions if condition.id_range is not None):
        for first_id, last_id in session.execute(id_range):
            low, high = max(low, first_id or 0), min(high, last_id or 0)
    return fetch_ids(SearchEntry.series_id.between(low, high))


def _fetch_ids_if_selective(session: Session, condition: Condition) -> list[int] | None:
    """Return the IDs of all series that meet ``condition``, or None if there are too many or no index applies.

    The IDs are aggregated into one string, which is faster to fetch than rows.
    """
    if not condition.id_queries:
        return None
    [series_id] = union_all(*condition.id_queries).limit(MAX_SELECTIVE_COUNT).subquery().c
    count, ids = session.execute(
        select(func.count(), func.aggregate_strings(cast(series_id, String), " "))
    ).one()
    return list(map(int, (ids or "").split())) if count < MAX_SELECTIVE_COUNT else None
