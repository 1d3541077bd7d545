"""Conversion between a ``Label`` and the models' extent, and the z ranges of vertebrae.

"Ascending" z is the label's z multiplied by ``Label.direction``, so it increases towards the head.
"""

from dataclasses import dataclass
from functools import lru_cache
from itertools import pairwise
from typing import Any

import numpy as np

from bodyrange.labels.schema import Label, PartInView, Range
from bodyrange.models.anatomy import LANDMARKS_V1, ORGAN_SIDES, PARTS, TABLE_VERSION, VERTEBRAE
from bodyrange.models.localization.extent import CoordinateMapping, Extent, compute_default_margin_mm

_PARTS_ADDED_IN_V2 = [name for name, part in PARTS.items() if part.top not in LANDMARKS_V1]

VERTEBRA_NAMES = list(VERTEBRAE)
"""Ordered from head to feet."""

_VERTEBRA_MARGIN_MM = 4.0
_COVERAGE_TOLERANCE_MM = 3.0
_VERTEBRA_COORDINATES = np.array([vertebra.coordinate for vertebra in VERTEBRAE.values()])


def get_ascending_mapping(label: Label) -> CoordinateMapping:
    """Return the mapping of ``label`` in ascending z. The label must have a mapping."""
    assert label.mapping
    return CoordinateMapping.from_knots(label.mapping, label.direction)


def get_coordinate_overlap(first: Label, second: Label) -> tuple[float, float] | None:
    """Return the range of body coordinates that both labels cover, or None if there is none."""
    if first.body_coordinates is None or second.body_coordinates is None:
        return None
    spans = [
        sorted((coordinate_range.bottom, coordinate_range.top))
        for coordinate_range in (first.body_coordinates, second.body_coordinates)
    ]
    low, high = max(span[0] for span in spans), min(span[1] for span in spans)
    return (low, high) if low <= high else None


def build_mean_extent(label: Label) -> Extent:
    """Build an extent from the mapping of ``label``, with every landmark at its mean body coordinate."""
    return Extent.from_mapping(get_ascending_mapping(label), label.error_mm, label.direction)


def build_mapping_fields(extent: Extent) -> dict[str, Any]:
    """Convert ``extent`` to the label fields ``mapping`` and ``body_coordinates``."""
    knots = [(round(z, 1), round(coordinate, 4)) for z, coordinate in extent.get_knots()]
    return {"mapping": knots, "body_coordinates": Range(bottom=knots[0][1], top=knots[-1][1])}


def build_landmarks(extent: Extent) -> dict[str, float]:
    """Convert ``extent`` to the label field ``landmarks``."""
    return {name: round(z, 1) for name, z in extent.get_visible_landmarks().items()}


def build_parts(extent: Extent) -> dict[str, PartInView]:
    """Convert ``extent`` to the label field ``parts``, without boxes."""
    return {
        name: PartInView(
            coverage="complete" if part.complete else "partial",
            z_mm=Range(bottom=round(part.z_mm[0], 2), top=round(part.z_mm[1], 2)),
            cut_sideways=name in extent.coverage.truncated,
        )
        for name, part in extent.get_visible_parts().items()
    }


def upgrade_anatomy(label: Label) -> Label:
    """Add the parts and landmarks that an older anatomy table lacked.

    Organs are estimated from the mapping, and each side gets the range of its pair. A label of the current
    version is returned unchanged. Vertebrae are not added, because ``get_vertebra_range`` estimates
    missing ones on demand.
    """
    if label.anatomy >= TABLE_VERSION or not label.mapping or not label.parts:
        return label
    parts, landmarks = label.parts, label.landmarks
    if label.anatomy == 1:
        extent = build_mean_extent(label)
        parts = {n: part for n, part in build_parts(extent).items() if n in _PARTS_ADDED_IN_V2} | parts
        landmarks = {n: z for n, z in build_landmarks(extent).items() if n not in LANDMARKS_V1} | landmarks
    sides = {
        name: parts[side.organ].model_copy(update={"box_mm": None})
        for name, side in ORGAN_SIDES.items()
        if side.organ in parts
    }
    return label.model_copy(update={"parts": parts | sides, "landmarks": landmarks, "anatomy": TABLE_VERSION})


@dataclass(frozen=True)
class VertebraRange:
    """The z range of one or more consecutive vertebrae, in the label's z."""

    z_mm: tuple[float, float]
    """The range to retrieve, including a margin."""
    is_complete: bool
    is_numbering_certain: bool
    """If False, the range includes one adjacent vertebra at each end."""


def get_vertebra_levels(label: Label) -> dict[str, float]:
    """Return the z of each vertebra that was detected or set by a user."""
    user_levels_mm = {name: z for name, z in label.landmarks.items() if name in VERTEBRAE}
    return {name: centre[2] for name, centre in label.vertebrae.items()} | user_levels_mm


def is_numbering_certain(label: Label, first: str, last: str) -> bool:
    """Return whether the numbering of the vertebrae from ``first`` to ``last`` is reliable.

    If no spine was detected, it is reliable only if a user has set both.
    """
    if label.vertebrae:
        return label.numbering != "unsure"
    return first in label.landmarks and last in label.landmarks


def get_vertebra_range(label: Label, first: str, last: str, *, centre_only: bool) -> VertebraRange | None:
    """Return the range from the disc above ``first`` to the disc below ``last``, or None if out of view.

    Args:
        label: The label of the series.
        first: The most cranial vertebra.
        last: The most caudal vertebra.
        centre_only: Return only the centre of ``first``, provided that its numbering is certain.
    """
    if not label.mapping:
        return None
    levels_mm, is_certain = get_vertebra_levels(label), is_numbering_certain(label, first, last)
    if centre_only and is_certain:
        return VertebraRange((levels_mm[first], levels_mm[first]), True, True) if first in levels_mm else None
    bottom, top = sorted(label.direction * label.mapping[end][0] for end in (0, -1))
    discs_mm = _get_disc_levels_mm(label, levels_mm)
    upper_index, lower_index = VERTEBRA_NAMES.index(first), VERTEBRA_NAMES.index(last) + 1
    is_complete = (
        bottom - _COVERAGE_TOLERANCE_MM <= discs_mm[lower_index]
        and discs_mm[upper_index] <= top + _COVERAGE_TOLERANCE_MM
    )
    # If the atlas detected organs but no vertebra, the spine is outside the field of view.
    is_complete &= bool(levels_mm) or not any(part.box_mm for part in label.parts.values())
    low, high = discs_mm[lower_index], discs_mm[upper_index]
    if not levels_mm:
        low, high = (
            low - compute_default_margin_mm(last, label.error_mm),
            high + compute_default_margin_mm(first, label.error_mm),
        )
    elif not is_certain:
        low, high = discs_mm[min(lower_index + 1, len(VERTEBRA_NAMES))], discs_mm[max(upper_index - 1, 0)]
    if high < bottom + _COVERAGE_TOLERANCE_MM or low > top - _COVERAGE_TOLERANCE_MM:
        return None
    z_range_mm = sorted(
        label.direction * z
        for z in (max(low - _VERTEBRA_MARGIN_MM, bottom), min(high + _VERTEBRA_MARGIN_MM, top))
    )
    return VertebraRange((z_range_mm[0], z_range_mm[1]), is_complete, is_certain)


def get_certain_vertebra_ranges(label: Label) -> dict[str, tuple[float, float]]:
    """Return the disc-to-disc z range of each vertebra whose numbering is certain."""
    levels_mm = {
        name: z for name, z in get_vertebra_levels(label).items() if is_numbering_certain(label, name, name)
    }
    if not levels_mm or not label.mapping:
        return {}
    discs_mm = [label.direction * z for z in _get_disc_levels_mm(label, levels_mm)]
    return {
        name: (min(bounds_mm), max(bounds_mm))
        for name, bounds_mm in zip(VERTEBRA_NAMES, pairwise(discs_mm), strict=True)
        if name in levels_mm
    }


def _get_disc_levels_mm(label: Label, levels_mm: dict[str, float]) -> list[float]:
    """Return the ascending z of the disc above each vertebra, and of the disc below the last."""
    return _interpolate_disc_levels_mm(tuple(label.mapping or ()), label.direction, tuple(levels_mm.items()))


# Indexing calls this for every vertebra of a label, and enrichment for every slice.
@lru_cache(maxsize=16)
def _interpolate_disc_levels_mm(
    knots: tuple[tuple[float, float], ...], direction: int, levels_mm: tuple[tuple[str, float], ...]
) -> list[float]:
    """Compute disc levels. Undetected vertebrae get their mean level plus an interpolated residual."""
    centres_mm = CoordinateMapping.from_knots(knots, direction).to_z_mm(_VERTEBRA_COORDINATES)
    if indexed_levels := sorted((VERTEBRA_NAMES.index(name), direction * z) for name, z in levels_mm):
        residuals_mm = [z - centres_mm[index] for index, z in indexed_levels]
        centres_mm += np.interp(
            range(len(VERTEBRA_NAMES)), [index for index, _ in indexed_levels], residuals_mm
        )
    midpoints_mm = (centres_mm[1:] + centres_mm[:-1]) / 2
    outer_discs_mm = 2 * centres_mm[[0, -1]] - midpoints_mm[[0, -1]]
    return [float(outer_discs_mm[0]), *midpoints_mm.tolist(), float(outer_discs_mm[1])]
