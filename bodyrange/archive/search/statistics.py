"""Counts of the series that match a set of filters, grouped by equipment, tag, contrast or month.

The database only scans the index. The grouping runs in NumPy, because SQL's ``COUNT(DISTINCT)`` sorts every
row, and SQLite has no median.
"""

import datetime
from collections.abc import Sequence
from typing import Any, Literal

import numpy as np
from numpy.typing import NDArray
from sqlalchemy import ColumnElement, Integer, String, case, cast, func, select
from sqlalchemy.orm import Session

from bodyrange.archive.search.conditions import Clause
from bodyrange.archive.search.index import OVER_RANGING_DIGITS, format_part_token, require_complete_index
from bodyrange.archive.search.query import build_scan_clause
from bodyrange.labels.filters import Filters
from bodyrange.store.database import Database
from bodyrange.store.tables import FacetGroup, OverRanging, SearchEntry

Dimension = Literal[
    "station", "manufacturer", "model", "protocol", "modality", "stated", "found", "contrast", "month"
]
StatisticsRow = dict[str, str | int | float | None]

_IS_LOCATED = FacetGroup.status == "located"
_COUNTED_CLAUSES = {
    "located": _IS_LOCATED,
    "tag_right": _IS_LOCATED & FacetGroup.agrees.is_(True),
    "tag_wrong": _IS_LOCATED & FacetGroup.agrees.is_(False),
    "tag_empty": FacetGroup.stated.is_(None),
}
_COUNT_COLUMNS = ("series", "studies", *_COUNTED_CLAUSES)
_OVER_RANGING_COLUMNS = ("complete", "median_over_bottom_mm", "median_over_top_mm")


def list_statistics_columns(dimensions: Sequence[Dimension], over_ranging_part: str | None) -> list[str]:
    """Return the keys of each row of ``compute_statistics``."""
    return [*dimensions, *_COUNT_COLUMNS, *(_OVER_RANGING_COLUMNS if over_ranging_part else ())]


def compute_statistics(
    database: Database,
    filters: Filters,
    dimensions: Sequence[Dimension],
    over_ranging_part: str | None = None,
) -> list[StatisticsRow]:
    """Return one row per combination of values among the matching series, sorted by value with nulls last.

    Args:
        database: The database.
        filters: Selects the series.
        dimensions: The distinct fields to group by.
        over_ranging_part: The part whose median over-ranging is added, if any.
    """
    facet_dimensions = [name for name in dimensions if name != "month"]
    with database.read_session() as session:
        require_complete_index(session)
        facet_ids, facet_flags, facet_value_indices, value_tuples = _load_facet_groups(
            session, facet_dimensions
        )
        entry_columns: dict[str, Any] = {"kind_id": SearchEntry.kind_id, "study_key": SearchEntry.study_key}
        if "month" in dimensions:
            entry_columns["date"] = func.coalesce(SearchEntry.date, 0)
        if over_ranging_part:
            entry_columns["series_id"] = SearchEntry.series_id
        entries = _load_arrays(session, entry_columns, build_scan_clause(session, filters))
        if over_ranging_part:
            entries["over_ranging"] = _load_over_ranging(session, over_ranging_part, entries["series_id"])
    # Without a snapshot, as in PostgreSQL, an entry may refer to a facet group that was added in between.
    is_known = np.isin(entries["kind_id"], facet_ids)
    entries = {name: values[is_known] for name, values in entries.items()}
    facet_indices = np.searchsorted(facet_ids, entries["kind_id"])
    month_indices, months = _index_months(entries.get("date", np.zeros_like(facet_indices)))
    keys, row_indices = np.unique(
        facet_value_indices[facet_indices] * len(months) + month_indices, return_inverse=True
    )
    columns = {
        "series": np.bincount(row_indices).tolist(),
        "studies": _count_distinct(entries["study_key"], row_indices, len(keys)),
        **{
            name: np.bincount(row_indices, flags[facet_indices]).astype(int).tolist()
            for name, flags in zip(_COUNTED_CLAUSES, facet_flags.T, strict=True)
        },
    }
    if over_ranging_part:
        columns |= _summarize_over_ranging(entries["over_ranging"], row_indices, len(keys))
    rows = []
    for index, key in enumerate(keys.tolist()):
        value_index, month_index = divmod(key, len(months))
        values = dict(
            zip(facet_dimensions, value_tuples[value_index], strict=True), month=months[month_index]
        )
        rows.append(
            {name: values[name] for name in dimensions}
            | {name: cells[index] for name, cells in columns.items()}
        )
    return sorted(rows, key=lambda row: [(row[name] is None, row[name]) for name in dimensions])


def _load_facet_groups(
    session: Session, dimensions: Sequence[str]
) -> tuple[NDArray[np.int64], NDArray[np.bool_], NDArray[np.int64], list[tuple[str | None, ...]]]:
    """Read all facet groups.

    Returns:
        Their IDs in ascending order; their ``_COUNTED_CLAUSES`` as ``[group, clause]``; each group's index
        into the last result; and the distinct combinations of the values of ``dimensions``.
    """
    value_columns = [
        case((_IS_LOCATED, FacetGroup.found)) if name == "found" else getattr(FacetGroup, name)
        for name in dimensions
    ]
    facets = select(
        FacetGroup.id,
        *(case((clause, 1), else_=0) for clause in _COUNTED_CLAUSES.values()),
        *value_columns,
    ).subquery()
    id_column, *key_columns = facets.c
    rows = session.execute(select(_join_values(id_column), *key_columns).group_by(*key_columns)).all()
    flag_count = len(_COUNTED_CLAUSES)
    value_indices: dict[tuple[str | None, ...], int] = {}
    row_value_indices = [value_indices.setdefault(row[1 + flag_count :], len(value_indices)) for row in rows]
    row_flags = np.array([row[1 : 1 + flag_count] for row in rows], bool).reshape(-1, flag_count)
    ids = np.fromstring(",".join(row[0] for row in rows), np.int64, sep=",")
    order = ids.argsort()
    row_indices = np.repeat(np.arange(len(rows)), [row[0].count(",") + 1 for row in rows] or 0)[order]
    return (
        ids[order],
        row_flags[row_indices],
        np.array(row_value_indices, np.int64)[row_indices],
        list(value_indices),
    )


def _load_arrays(session: Session, columns: dict[str, Any], clause: Clause) -> dict[str, NDArray[np.int64]]:
    """Read the integer ``columns``, none of which may be null, of the rows that meet ``clause``."""
    texts = session.execute(select(*map(_join_values, columns.values())).where(clause)).one()
    return {
        name: np.fromstring(text or "", np.int64, sep=",") for name, text in zip(columns, texts, strict=True)
    }


def _load_over_ranging(session: Session, part: str, series_ids: NDArray[np.int64]) -> NDArray[np.int64]:
    """Return the digits of the two lengths of ``part`` for each series; -1 if the part is not complete."""
    token = format_part_token(part)
    find_substring = func.strpos if session.get_bind().dialect.name == "postgresql" else func.instr
    position = find_substring(OverRanging.lengths, token, type_=Integer)
    digits = func.substr(OverRanging.lengths, position + len(token), 2 * OVER_RANGING_DIGITS)
    rows = _load_arrays(session, {"series_id": OverRanging.series_id, "digits": digits}, position > 0)
    digits_by_id = np.full(max(series_ids.max(initial=0), rows["series_id"].max(initial=0)) + 1, -1)
    digits_by_id[rows["series_id"]] = rows["digits"]
    return digits_by_id[series_ids]


def _join_values(column: Any) -> ColumnElement[str]:
    """Aggregate ``column`` into one comma-separated string, which is ten times faster to fetch than rows."""
    return func.aggregate_strings(cast(column, String), ",")


def _index_months(ordinals: NDArray[np.int64]) -> tuple[NDArray[np.intp], list[str | None]]:
    """Return an index for each date ordinal, and the months (``2027-01``; None for ordinal 0) by index."""
    days = np.flatnonzero(np.bincount(ordinals))
    day_months = [datetime.date.fromordinal(day).isoformat()[:7] if day else None for day in days.tolist()]
    month_indices = {month: index for index, month in enumerate(dict.fromkeys(day_months))}
    indices_by_ordinal = np.zeros(days.max(initial=0) + 1, np.intp)
    indices_by_ordinal[days] = [month_indices[month] for month in day_months]
    return indices_by_ordinal[ordinals], list(month_indices)


def _count_distinct(digests: NDArray[np.int64], row_indices: NDArray[np.intp], row_count: int) -> list[int]:
    """Count the distinct ``digests`` of each row. The row index replaces their top bits, to sort only once."""
    shift = 63 - row_count.bit_length()
    keys = np.sort((row_indices << shift) | (digests & ((1 << shift) - 1)))
    return np.bincount(keys[np.diff(keys, prepend=-1) != 0] >> shift).tolist()


def _summarize_over_ranging(
    digits: NDArray[np.int64], row_indices: NDArray[np.intp], row_count: int
) -> dict[str, list[Any]]:
    """Return the ``_OVER_RANGING_COLUMNS`` for the result ``digits`` of ``_load_over_ranging``."""
    digits, row_indices, base = digits[digits >= 0], row_indices[digits >= 0], 10**OVER_RANGING_DIGITS
    counts = np.bincount(row_indices, minlength=row_count)
    starts, medians_mm = counts.cumsum() - counts, np.full((2, row_count), None)
    middles = np.stack([starts + (counts - 1) // 2, starts + counts // 2])[:, counts > 0]
    for end, tenths_mm in enumerate(np.divmod(digits, base)):
        sorted_tenths_mm = np.sort(row_indices * base + tenths_mm) % base  # By row, then by length.
        medians_mm[end, counts > 0] = sorted_tenths_mm[middles].mean(axis=0) / 10
    return dict(zip(_OVER_RANGING_COLUMNS, (counts.tolist(), *medians_mm.tolist()), strict=True))
