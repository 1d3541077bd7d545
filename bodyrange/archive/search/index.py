"""The search index: one entry per series, and one facet group per combination of shared attributes."""

import hashlib
from bisect import bisect
from collections.abc import Iterable, Iterator
from typing import Any

from sqlalchemy import bindparam, delete, exists, func, insert, select, text
from sqlalchemy.orm import Session

from bodyrange.errors import BodyrangeError
from bodyrange.labels.extent import upgrade_anatomy
from bodyrange.labels.filters import Criterion, list_visible_vertebrae
from bodyrange.labels.schema import Label
from bodyrange.labels.selection import PartSelector
from bodyrange.models.anatomy import VERTEBRAE
from bodyrange.store.tables import FacetGroup, OverRanging, SearchEntry, UnindexedSeries

KEYWORD_FILTERS = ("modality", "station", "stated", "image_type", "warning")
"""The filters that match a line of ``FacetGroup.keywords``."""
OVER_RANGING_DIGITS = 5
"""The width of each stored over-ranging length, in tenths of a millimetre."""
_BAND_EDGES = (-1.0, -0.5, -0.2, 0.15, 0.45, 0.65, 0.85, 1.2, 1.45)
"""Body coordinates at which few protocols begin or end, so that one protocol creates few facet groups."""
_BOUND_STEPS = {"id": 4096, "images": 10, "field_mm": 10}
"""Granularity of a facet group's bounds. Coarse steps mean that concurrent writers seldom lock its row."""
_VERTEBRA_BITS = {name: 1 << index for index, name in enumerate(VERTEBRAE)}
_VERTEBRA_SELECTORS = {name: PartSelector.parse(name) for name in VERTEBRAE}

# Prebuilt: these run for every label, and building a statement takes longer than executing it.
_GROUP_COLUMNS = FacetGroup.__table__.columns.keys()
_INSERT_GROUP = text(
    f"INSERT INTO kinds ({', '.join(_GROUP_COLUMNS)}) VALUES (:{', :'.join(_GROUP_COLUMNS)}) ON CONFLICT DO NOTHING"
)
_WIDENED_BOUNDS = {name: f"({name} | :{name})" for name in ("vertebrae", "whole_vertebrae", "centres")} | {
    bound: f"CASE WHEN {bound} {operator} :{bound} THEN :{bound} ELSE {bound} END"
    for name in _BOUND_STEPS
    for bound, operator in ((f"least_{name}", ">"), (f"most_{name}", "<"))
}
"""The SQL expression for each bound of a facet group after adding one series."""
_WIDEN_GROUP = text(
    f"UPDATE kinds SET {', '.join(f'{column} = {sql}' for column, sql in _WIDENED_BOUNDS.items())} "
    f"WHERE id = :id AND ({' OR '.join(f'{column} <> {sql}' for column, sql in _WIDENED_BOUNDS.items())})"
)
_DELETE_ENTRY = delete(SearchEntry).filter_by(series_id=bindparam("id"))
_INSERT_ENTRY = insert(SearchEntry)
_DELETE_OVER_RANGING = delete(OverRanging).filter_by(series_id=bindparam("id"))
_INSERT_OVER_RANGING = insert(OverRanging)


def index_label(session: Session, series_id: int, label: Label) -> None:
    """Index ``label`` as the current label of the series ``series_id``."""
    facet_group, entry = build_index_rows(series_id, label)
    connection = session.connection()
    connection.execute(_INSERT_GROUP, facet_group)
    connection.execute(_WIDEN_GROUP, facet_group)
    connection.execute(_DELETE_ENTRY, {"id": series_id})
    connection.execute(_INSERT_ENTRY, entry)
    connection.execute(_DELETE_OVER_RANGING, {"id": series_id})
    if lengths := format_over_ranging(label):
        connection.execute(_INSERT_OVER_RANGING, {"series_id": series_id, "lengths": lengths})


def delete_unused_facet_groups(session: Session) -> None:
    """Delete facet groups without entries, because their descriptions may identify a patient.

    The transaction must exclude all other writers.
    """
    statement = delete(FacetGroup).where(~exists().where(SearchEntry.kind_id == FacetGroup.id))
    session.execute(statement.execution_options(synchronize_session=False))


def require_complete_index(session: Session) -> None:
    """Raise ``indexing`` while labels remain unindexed, because partial results would look complete."""
    if unindexed_count := session.scalar(select(func.count()).select_from(UnindexedSeries)):
        raise BodyrangeError(
            "indexing",
            f"{unindexed_count:,} labels of an earlier release are still being indexed. Try again soon.",
        )


def build_index_rows(series_id: int, label: Label) -> tuple[dict[str, Any], dict[str, Any]]:
    """Return the column values of the facet group and of the entry for ``label``."""
    metadata, bounds = label.series, label.body_coordinates
    low, high = sorted((bounds.bottom, bounds.top)) if bounds else (None, None)
    part_tokens = [
        format_part_token(name, part.coverage) for name, part in upgrade_anatomy(label).parts.items()
    ]
    coverages = {
        name: part_selector.get_coverage(label) for name, part_selector in _VERTEBRA_SELECTORS.items()
    }
    vertebra_masks = {
        "vertebrae": compute_vertebra_mask(name for name, coverage in coverages.items() if coverage),
        "whole_vertebrae": compute_vertebra_mask(
            name for name, coverage in coverages.items() if coverage == "complete"
        ),
        "centres": compute_vertebra_mask(list_visible_vertebrae(label)),
    }
    facet_group: dict[str, Any] = {
        "status": label.status,
        "agrees": label.body_part.agrees,
        "corrected": label.corrected,
        "low_band": None if low is None else find_band_index(low),
        "high_band": None if high is None else find_band_index(high),
        "thickness_mm": metadata.thickness_mm,
        "plane": metadata.plane,
        "contrast": label.contrast,
        "found": label.body_part.found,
        "bank": label.bank,
        "kernel": (metadata.kernel or "").casefold(),
        "parts": "".join(sorted(part_tokens)),
        "descriptions": f"{metadata.description or ''}\n{metadata.study_description or ''}".casefold(),
        "modality": metadata.modality,
        "manufacturer": metadata.manufacturer,
        "model": metadata.model,
        "station": metadata.station,
        "protocol": metadata.protocol,
        "stated": label.body_part.stated,
        "folded_manufacturer": (metadata.manufacturer or "").casefold(),
        "folded_model": (metadata.model or "").casefold(),
        "folded_protocol": (metadata.protocol or "").casefold(),
        "keywords": "".join(sorted(set(_iter_keywords(label)))),
    }
    facet_group["id"] = _compute_digest(repr(facet_group))
    for name, value in zip(
        _BOUND_STEPS, (series_id, metadata.images, metadata.field_of_view_mm), strict=True
    ):
        lower_bound = int(value or 0) // _BOUND_STEPS[name] * _BOUND_STEPS[name]
        facet_group |= {f"least_{name}": lower_bound, f"most_{name}": lower_bound + _BOUND_STEPS[name]}
    entry = {
        "series_id": series_id,
        "kind_id": facet_group["id"],
        "date": metadata.date and metadata.date.toordinal(),
        "images": metadata.images,
        "field_of_view_mm": metadata.field_of_view_mm,
        "labelled_at": label.labelled_at and label.labelled_at.timestamp(),
        "low": low,
        "high": high,
        "age_years": label.patient.age_years,
        "sex": label.patient.sex,
        "study_key": compute_study_key(label),
    }
    return facet_group | vertebra_masks, entry | vertebra_masks


def compute_study_key(label: Label) -> int:
    """Return a digest of the study UID. A series without one, such as a volume file, is its own study."""
    return _compute_digest(label.study_uid or f"series {label.series_uid}")


def _compute_digest(value: str) -> int:
    return int.from_bytes(hashlib.blake2b(value.encode(), digest_size=8).digest(), signed=True)


def _iter_keywords(label: Label) -> Iterator[str]:
    for name in KEYWORD_FILTERS:
        actual = Criterion(name, ()).get_actual(label) or ()
        yield from (
            format_keyword(name, value) for value in ([actual] if isinstance(actual, str) else actual)
        )


def format_keyword(name: str, value: str) -> str:
    """Format the ``value`` of the filter ``name`` as stored in ``FacetGroup.keywords``."""
    return f"\n{name}={value.casefold()}\n"


def format_part_token(name: str, coverage: str = "") -> str:
    """Format a part as stored in a facet group. Without ``coverage``, the token is a prefix of every coverage."""
    return f" {name}:{coverage}"


def format_over_ranging(label: Label) -> str:
    """Format each complete part as a token, such as ``" lungs:0012500300"`` for 12.5 mm below and 30 mm above."""

    def format_length(length_mm: float) -> str:
        return f"{min(round(10 * length_mm), 10**OVER_RANGING_DIGITS - 1):0{OVER_RANGING_DIGITS}}"

    return "".join(
        format_part_token(name) + format_length(ends.bottom) + format_length(ends.top)
        for name, ends in label.over_ranging_mm.items()
    )


def find_band_index(coordinate: float) -> int:
    """Return the index of the band that contains the body ``coordinate``."""
    return bisect(_BAND_EDGES, coordinate)


def compute_vertebra_mask(vertebrae: Iterable[str]) -> int:
    """Return a bit mask with one bit for each name in ``vertebrae``."""
    return sum(_VERTEBRA_BITS[name] for name in vertebrae)
