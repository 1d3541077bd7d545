"""Translation of filters to SQL conditions on the search index: the equivalent of ``Filters.matches``."""

import datetime
import operator
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from typing import Any, NamedTuple

from sqlalchemy import ColumnElement, Select, and_, false, func, or_, select, true

from bodyrange.archive.search.index import (
    KEYWORD_FILTERS,
    compute_vertebra_mask,
    find_band_index,
    format_keyword,
    format_part_token,
)
from bodyrange.labels.extent import VERTEBRA_NAMES
from bodyrange.labels.filters import COVERAGES, Criterion, Filters, list_contrast_phases
from bodyrange.labels.schema import Coverage
from bodyrange.labels.selection import PartSelector
from bodyrange.store.tables import FacetGroup, SearchEntry, SeriesIdentity, SeriesLabel

Clause = ColumnElement[bool]

_MAX_ID_RANGE_ROWS = 250_000
_SUBSTRING_COLUMNS = {
    "kernel": FacetGroup.kernel,
    "description": FacetGroup.descriptions,
    "manufacturer": FacetGroup.folded_manufacturer,
    "model": FacetGroup.folded_model,
    "protocol": FacetGroup.folded_protocol,
}
_COMPARISONS: dict[str, tuple[Any, Callable[[Any, Any], Clause]]] = {
    **{
        name: (getattr(FacetGroup, name), operator.eq)
        for name in ("status", "agrees", "corrected", "plane", "found", "bank")
    },
    "min_thickness_mm": (FacetGroup.thickness_mm, operator.ge),
    "max_thickness_mm": (FacetGroup.thickness_mm, operator.le),
    "sex": (SearchEntry.sex, operator.eq),
    "min_age_years": (SearchEntry.age_years, operator.ge),
    "max_age_years": (SearchEntry.age_years, operator.le),
}
"""The column and the operator of each filter that needs no index."""


class _IndexedRange(NamedTuple):
    """Two filters that bound one indexed column of an entry."""

    minimum_name: str
    maximum_name: str
    column: Any
    convert: Callable[[Any], float]
    group_bounds: tuple[Any, Any] | None = None
    """The columns of a facet group that bound the values of its entries."""


_INDEXED_RANGES = (
    _IndexedRange("date_from", "date_to", SearchEntry.date, datetime.date.toordinal),
    _IndexedRange("labelled_from", "labelled_to", SearchEntry.labelled_at, datetime.datetime.timestamp),
    _IndexedRange(
        "min_images", "max_images", SearchEntry.images, int, (FacetGroup.min_images, FacetGroup.max_images)
    ),
    _IndexedRange(
        "min_field_of_view_mm",
        "max_field_of_view_mm",
        SearchEntry.field_of_view_mm,
        float,
        (FacetGroup.min_field_mm, FacetGroup.max_field_mm),
    ),
)
_RANGES_BY_FILTER = {
    name: item for item in _INDEXED_RANGES for name in (item.minimum_name, item.maximum_name)
}


class Condition(NamedTuple):
    """One condition on a series, in the alternative forms that the query planner chooses from."""

    predicate: Clause
    """A test of one entry. It is written so that no index applies, and so cannot change the scan order."""
    id_queries: tuple[Select[Any], ...] = ()
    """Indexed queries whose union is the IDs of all matching series; empty if no index exists."""
    id_range: Select[Any, Any] | None = None
    """A query for the minimum and maximum matching ID. It returns no row if that would be slow to compute."""


class _Term(NamedTuple):
    """A criterion in SQL. If there is an entry condition it decides, and the group clause only prunes."""

    group_clause: Clause | None = None
    entry_condition: Condition | None = None


class Alternative(NamedTuple):
    """A series matches if its entry meets all ``entry_conditions`` and its group all ``group_clauses``."""

    entry_conditions: list[Condition]
    group_clauses: list[Clause]

    @property
    def conditions(self) -> list[Condition]:
        """All requirements as conditions on an entry."""
        group_conditions = [_match_facet_group(*self.group_clauses)] if self.group_clauses else []
        return [*self.entry_conditions, *group_conditions]


def build_alternatives(filters: Filters) -> list[Alternative]:
    """Translate ``filters``. A series matches if it matches any of the alternatives.

    The free-text filter ``q`` gives two: it either identifies few series or describes many.
    """
    terms = list(_iter_terms([item for item in filters.criteria if item.name != "q"]))
    if excluded_texts := filters.get_excluded("q"):
        terms += map(_negate, _translate_free_text(excluded_texts))
    term_lists = [[term, *terms] for term in _translate_free_text(filters.q)] if filters.q else [terms]
    return [
        Alternative(
            [term.entry_condition for term in term_list if term.entry_condition],
            [term.group_clause for term in term_list if term.group_clause is not None],
        )
        for term_list in term_lists
    ]


def _iter_terms(criteria: Sequence[Criterion]) -> Iterator[_Term]:
    """Yield the terms of ``criteria``. The two bounds of a range share one, which is more selective."""
    range_values: dict[str, tuple[Any, ...]] = {}
    for criterion in criteria:
        name = criterion.name
        if name in _RANGES_BY_FILTER and criterion.is_negated:
            yield _negate(_translate_range(_RANGES_BY_FILTER[name], {name: criterion.values}))
        elif name in _RANGES_BY_FILTER:
            range_values[name] = criterion.values
        else:
            term = _combine_any([_translate_value(criterion, value) for value in criterion.values])
            yield _negate(term) if criterion.is_negated else term
    for indexed_range in _INDEXED_RANGES:
        if indexed_range.minimum_name in range_values or indexed_range.maximum_name in range_values:
            yield _translate_range(indexed_range, range_values)


def _translate_value(criterion: Criterion, value: Any) -> _Term:
    """Translate one ``value`` of ``criterion``, ignoring its negation."""
    match name := criterion.name:
        case "part":
            return _translate_part(PartSelector.parse(value), criterion.coverages)
        case "vertebra":
            return _translate_centre(value)
        case "contrast":
            return _Term(FacetGroup.contrast.in_(list_contrast_phases(value)))
        case "study_uid" | "series_uid":
            return _Term(None, _match_series(getattr(SeriesLabel, name) == value))
        case "patient_id" | "accession":
            folded = SeriesIdentity.folded_id if name == "patient_id" else SeriesIdentity.folded_accession
            exact = getattr(SeriesIdentity, name)
            return _Term(None, _match_identity(folded == value.casefold(), exact == value))
        case "file_name":
            return _Term(None, _match_file_name(value))
        case "date":
            return _Term(None, _match_day(value))
        case _ if name in KEYWORD_FILTERS:
            return _Term(_match_substring(FacetGroup.keywords, format_keyword(name, value)))
        case _ if name in _SUBSTRING_COLUMNS:
            return _Term(_match_substring(_SUBSTRING_COLUMNS[name], value))
    column, compare = _COMPARISONS[name]
    clause = compare(column, value)
    return _Term(clause) if column.class_ is FacetGroup else _Term(None, Condition(clause))


def _combine_any(terms: Sequence[_Term]) -> _Term:
    """Return the disjunction of ``terms``, which come from one filter and so have the same form."""
    if len(terms) == 1:
        return terms[0]
    if conditions := [term.entry_condition for term in terms if term.entry_condition]:
        return _Term(None, _match_any(conditions))
    return _Term(or_(*(term.group_clause for term in terms if term.group_clause is not None)))


def _negate(term: _Term) -> _Term:
    """Return the complement of ``term``, which includes the series for which it is NULL."""
    if term.entry_condition:
        return _Term(None, Condition(~func.coalesce(term.entry_condition.predicate, false())))
    assert term.group_clause is not None
    return _Term(~func.coalesce(term.group_clause, false()))


def _translate_range(indexed_range: _IndexedRange, values: dict[str, tuple[Any, ...]]) -> _Term:
    """Translate the ``values`` by filter name of one range. Of several bounds, the widest decides."""
    minimum = min(map(indexed_range.convert, values.get(indexed_range.minimum_name, ())), default=None)
    maximum = max(map(indexed_range.convert, values.get(indexed_range.maximum_name, ())), default=None)
    group_clause = None
    if indexed_range.group_bounds:
        group_minimum, group_maximum = indexed_range.group_bounds
        group_clause = and_(
            *_iter_bound_clauses(group_maximum, minimum, None),
            *_iter_bound_clauses(group_minimum, None, maximum),
        )
    return _Term(group_clause, _match_range(indexed_range.column, minimum, maximum))


def _translate_part(selector: PartSelector, coverages: tuple[Coverage, ...]) -> _Term:
    if not coverages:
        return _Term(false())
    coverage = None if coverages == COVERAGES else coverages[0]
    if selector.coordinates:
        return _translate_coordinates(*selector.coordinates, coverage)
    if selector.vertebrae is None:
        return _Term(_match_substring(FacetGroup.parts, format_part_token(selector.name, coverage or "")))
    if selector.centre_only:
        return _translate_centre(selector.vertebrae[0])
    first, last = map(VERTEBRA_NAMES.index, selector.vertebrae)
    mask = compute_vertebra_mask(VERTEBRA_NAMES[first : last + 1])
    group_clause, predicate = (table.vertebrae.bitwise_and(mask) != 0 for table in (FacetGroup, SearchEntry))
    is_complete = SearchEntry.whole_vertebrae.bitwise_and(mask) == mask
    if coverage == "complete":
        return _Term(FacetGroup.whole_vertebrae.bitwise_and(mask) == mask, Condition(is_complete))
    return _Term(group_clause, Condition(and_(predicate, ~is_complete) if coverage else predicate))


def _translate_centre(vertebra: str) -> _Term:
    mask = compute_vertebra_mask([vertebra])
    group_clause, predicate = (table.centres.bitwise_and(mask) != 0 for table in (FacetGroup, SearchEntry))
    return _Term(group_clause, Condition(predicate))


def _translate_coordinates(start: float, stop: float, coverage: Coverage | None) -> _Term:
    max_low, min_high = (start, stop) if coverage == "complete" else (stop, start)
    predicate = and_(SearchEntry.low <= max_low, SearchEntry.high >= min_high)
    if coverage == "partial":
        predicate &= or_(SearchEntry.low > start, SearchEntry.high < stop)
    group_clause = and_(
        FacetGroup.low_band <= find_band_index(max_low), FacetGroup.high_band >= find_band_index(min_high)
    )
    return _Term(group_clause, Condition(predicate))


def _translate_free_text(texts: Sequence[str]) -> list[_Term]:
    """Return one term that matches any of ``texts`` as an identifier, and one as part of a description."""
    conditions = [condition for text in texts for condition in _iter_identifier_conditions(text)]
    descriptions = or_(*(_match_substring(FacetGroup.descriptions, text) for text in texts))
    return [_Term(None, _match_any(conditions)), _Term(descriptions)]


def _iter_identifier_conditions(text: str) -> Iterator[Condition]:
    """Yield conditions that match ``text`` as a UID, patient ID, accession number, date or in a file name."""
    yield _match_series(SeriesLabel.series_uid == text)
    yield _match_series(SeriesLabel.study_uid == text)
    yield _match_identity(SeriesIdentity.folded_id == text.casefold())
    yield _match_identity(SeriesIdentity.folded_accession == text.casefold())
    yield _match_file_name(text)
    with suppress(ValueError):
        yield _match_day(datetime.date.fromisoformat(text))


def _match_any(conditions: Sequence[Condition]) -> Condition:
    """Return the disjunction of ``conditions``, of which either all or none have an index."""
    id_queries = tuple(query for condition in conditions for query in condition.id_queries)
    return Condition(or_(*(condition.predicate for condition in conditions)), id_queries)


def _match_day(day: datetime.date) -> Condition:
    return _match_range(SearchEntry.date, day.toordinal(), day.toordinal())


def _match_file_name(substring: str) -> Condition:
    """Match a ``substring`` of the file name. Only volume files have one, so the index scan is short."""
    return _match_identity(
        SeriesIdentity.file_name > "", _match_substring(SeriesIdentity.file_name, substring)
    )


def _match_range(column: Any, minimum: float | None, maximum: float | None) -> Condition:
    ids = select(SearchEntry.series_id).where(*_iter_bound_clauses(column, minimum, maximum))
    limited_ids = ids.limit(_MAX_ID_RANGE_ROWS).subquery().c.series_id
    id_range = select(func.min(limited_ids), func.max(limited_ids)).having(func.count() < _MAX_ID_RANGE_ROWS)
    return Condition(and_(*_iter_bound_clauses(column + 0, minimum, maximum)), (ids,), id_range)


def _match_series(*clauses: Clause) -> Condition:
    return Condition(
        _build_exists_clause(SeriesLabel.id == SearchEntry.series_id, *clauses),
        (select(SeriesLabel.id).where(*clauses),),
    )


def _match_identity(*clauses: Clause) -> Condition:
    ids = select(SeriesIdentity.series_id).where(*clauses)
    return Condition(
        _build_exists_clause(SeriesIdentity.series_id == SearchEntry.series_id, *clauses), (ids,)
    )


def _match_facet_group(*clauses: Clause) -> Condition:
    """Match ``clauses`` on the facet group. The outer join forces the groups into the outer loop."""
    ids = (
        select(SearchEntry.series_id)
        .outerjoin_from(FacetGroup, SearchEntry, SearchEntry.kind_id == FacetGroup.id)
        .where(*clauses)
    )
    id_range = select(func.min(FacetGroup.min_series_id), func.max(FacetGroup.max_series_id)).where(*clauses)
    return Condition(_build_exists_clause(FacetGroup.id == SearchEntry.kind_id, *clauses), (ids,), id_range)


def _build_exists_clause(*clauses: Clause) -> Clause:
    """Build the equivalent of EXISTS as a scalar subquery, which PostgreSQL does not rewrite as a join."""
    return select(true()).where(*clauses).correlate(SearchEntry).scalar_subquery().is_not(None)


def _iter_bound_clauses(column: Any, minimum: float | None, maximum: float | None) -> Iterator[Clause]:
    if minimum is not None:
        yield column >= minimum
    if maximum is not None:
        yield column <= maximum


def _match_substring(column: Any, substring: str) -> Clause:
    return column.contains(substring.casefold(), autoescape=True)
