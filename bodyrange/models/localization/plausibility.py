"""The check that a result is anatomically possible.

It is the last step of localization. A finding that fails is replaced by its prior, which is the mean
level according to the mapping. If many fail, the mapping itself is unreliable.
"""

from collections.abc import Collection, Mapping
from dataclasses import dataclass, replace
from math import hypot

import numpy as np

from bodyrange.models.anatomy import (
    LANDMARKS,
    ORGAN_SIDES,
    ORGANS,
    PARTS,
    REGIONS,
    TRUNK_MM,
    VERTEBRAE,
)
from bodyrange.models.array_types import Doubles, Floats
from bodyrange.models.atlas.pipeline import AtlasFindings
from bodyrange.models.localization.body_part import REGION_TERMS, check_declared_body_part
from bodyrange.models.localization.confidence import MARGIN_DEVIATIONS
from bodyrange.models.localization.extent import Extent
from bodyrange.models.localization.readout import VOTE_LEVELS, SlicePredictions

MAX_DEVIATIONS = 4.5
"""The limit on a level's deviation from its mean, and on that of a distance between two, in σ.

Neither exceeds 3.5 in the labelled scans.
"""
_MAX_MARGIN_DEVIATIONS = 8.0
"""A rejected organ end may be real, as in splenomegaly, so the margin includes it up to this limit."""
_FIXED_ORDER_DEVIATIONS = 3.5
"""Two landmarks whose mean distance exceeds this many σ cannot be in reverse order."""
_WIDTH_RANGES_MM = {
    "lungs": (90, 440),
    "heart": (60, 230),
    "liver": (90, 340),
    "kidneys": (25, 330),
    "spleen": (25, 230),
    "pancreas": (25, 260),
    "bladder": (15, 190),
    "thyroid": (10, 110),
    "brain": (100, 240),
}
"""The possible length of the longer in-plane side of an adult organ's box."""
_MIN_FAILURE_COUNT, _MIN_FAILURE_FRACTION = 3, 0.25
"""The result is uncertain if the failed findings in view reach both limits."""
_TERM_TOLERANCE = 0.1
"""In body coordinates."""

_MAX_TILT = np.sin(np.radians(20))
"""The sine of the steepest slices on which the atlas measures the organs of the trunk reliably."""
_ORGAN_OFFSET_MM = 100.0
"""The distance of an organ's end from the centre of the slice, which converts tilt to an error in z."""

_JUNCTION_CANDIDATE_COUNT, _JUNCTION_WINDOW_SLICES = 3, 4
_MIN_JUNCTION_CONTRAST = 2.3
"""The difference between two adjacent slices at a junction, relative to the scan's median."""
_MIN_JUNCTION_STEP, _MAX_JUNCTION_SCATTER = 0.13, 0.04
"""In body coordinates: the step in the votes at a junction, and their scatter on either side."""
_JUNCTION_LEVEL_RANGE = (-0.25, 1.4)
"""Outside this range of body coordinates the votes of adjacent slices can jump without a junction."""

_NAMES = list(LANDMARKS)
_COORDINATES = np.array([landmark.coordinate for landmark in LANDMARKS.values()])
_SPREADS_MM = np.array([landmark.spread_mm for landmark in LANDMARKS.values()])
_MEAN_DISTANCES_MM = TRUNK_MM * (_COORDINATES - _COORDINATES[:, None])
_PART_BOUNDS = {(part.bottom, part.top) for part in PARTS.values()}
_HAS_FIXED_ORDER = np.array([[(lower, upper) in _PART_BOUNDS for upper in _NAMES] for lower in _NAMES]) | (
    _FIXED_ORDER_DEVIATIONS * np.hypot(_SPREADS_MM, _SPREADS_MM[:, None]) < _MEAN_DISTANCES_MM
)
"""``[lower, upper]``, like ``_MEAN_DISTANCES_MM``."""


@dataclass(frozen=True)
class CheckedAnatomy:
    """The result of ``check_anatomy``."""

    extent: Extent
    findings: AtlasFindings
    uncertainty_reason: str | None


def check_anatomy(extent: Extent, findings: AtlasFindings, error_mm: float, tilt: float) -> CheckedAnatomy:
    """Replace each impossible finding by its prior.

    Args:
        extent: The scan's mapping and landmarks.
        findings: The boxes and vertebrae.
        error_mm: The error bound of the mapping.
        tilt: The sine of the angle between the slices and the axial plane.
    """
    spreads_mm = np.hypot(_SPREADS_MM, error_mm / 2)
    landmarks = _find_impossible_landmarks(extent, spreads_mm)
    organs = _find_impossible_boxes(extent, findings.boxes_mm)
    vertebrae = _find_impossible_vertebrae(extent, findings.vertebrae_mm, error_mm)
    visible = extent.get_visible_landmarks().keys()
    # The vertebrae are decoded jointly, so they count as one finding.
    failure_count = len(landmarks & visible) + len(organs) + bool(vertebrae)
    finding_count = len(visible) + len(findings.boxes_mm.keys() & ORGANS.keys()) + bool(findings.vertebrae_mm)

    tilted = ORGANS.keys() - {"brain"} if tilt > _MAX_TILT else set()
    landmarks |= _get_end_landmarks(organs | tilted)
    dropped = {
        name for name in (*ORGANS, *ORGAN_SIDES) if not landmarks.isdisjoint(_get_end_landmarks([name]))
    }
    extent = _reset_landmarks(extent, landmarks, dropped, spreads_mm)
    if tilted:
        extent = _mark_as_tilted(extent, tilted, tilt)
    findings = replace(
        findings,
        boxes_mm={name: box for name, box in findings.boxes_mm.items() if name not in dropped},
        vertebrae_mm={name: xyz for name, xyz in findings.vertebrae_mm.items() if name not in vertebrae},
        is_numbering_certain=findings.is_numbering_certain and not vertebrae,
        contrast=None if tilted else findings.contrast,
    )
    reason = None
    if failure_count >= max(_MIN_FAILURE_COUNT, _MIN_FAILURE_FRACTION * finding_count):
        reason = f"{failure_count} of {finding_count} findings are anatomically impossible at this position."
    elif not _is_term_consistent(extent):
        reason = "The landmarks contradict the body coordinates."
    return CheckedAnatomy(extent, findings, reason)


def _get_end_landmarks(parts: Collection[str]) -> set[str]:
    return {end for name in parts for end in (PARTS[name].bottom, PARTS[name].top)}


def _find_impossible_landmarks(extent: Extent, spreads_mm: Doubles) -> set[str]:
    """Return the landmarks that are too far from their level, or from another landmark, or out of order."""
    levels = extent.mapping.to_coordinate([extent.levels_mm[name] for name in _NAMES])
    deviations_mm = TRUNK_MM * (levels - _COORDINATES)
    is_impossible = np.abs(deviations_mm) > MAX_DEVIATIONS * spreads_mm
    limits_mm = MAX_DEVIATIONS * np.hypot(spreads_mm, spreads_mm[:, None])
    while True:
        deviations_mm[is_impossible] = 0
        differences_mm = deviations_mm - deviations_mm[:, None]
        is_conflict = (np.abs(differences_mm) > limits_mm) | (
            _HAS_FIXED_ORDER & (_MEAN_DISTANCES_MM + differences_mm <= 0)
        )
        if not is_conflict.any():
            return {_NAMES[index] for index in np.flatnonzero(is_impossible)}
        is_involved = is_conflict.any(axis=0) | is_conflict.any(axis=1)
        is_impossible[(is_involved * np.abs(deviations_mm) / spreads_mm).argmax()] = True


def _find_impossible_boxes(extent: Extent, boxes_mm: Mapping[str, Doubles]) -> set[str]:
    """Return the organs that are too wide, or too narrow although they are completely in view."""
    z_mm, coordinates = extent.mapping.z_mm, extent.mapping.coordinates
    body_scale = min(np.ptp(z_mm) / max(TRUNK_MM * np.ptp(coordinates), 1e-6), 1)
    impossible = set()
    for name, (min_mm, max_mm) in _WIDTH_RANGES_MM.items():
        if (box_mm := boxes_mm.get(name)) is not None:
            width_mm = (box_mm[:2, 1] - box_mm[:2, 0]).max()
            if width_mm > max_mm or (width_mm < body_scale * min_mm and extent.is_complete(name)):
                impossible.add(name)
    return impossible


def _find_impossible_vertebrae(
    extent: Extent, centres_mm: Mapping[str, Doubles], error_mm: float
) -> set[str]:
    levels = extent.mapping.to_coordinate([extent.direction * centre[2] for centre in centres_mm.values()])
    return {
        name
        for name, level in zip(centres_mm, levels.tolist(), strict=True)
        if TRUNK_MM * abs(level - VERTEBRAE[name].coordinate)
        > MAX_DEVIATIONS * hypot(VERTEBRAE[name].spread_mm, error_mm / 2)
    }


def _reset_landmarks(extent: Extent, names: set[str], organs: set[str], spreads_mm: Doubles) -> Extent:
    """Return ``extent`` with the landmarks ``names`` at their mean levels, and ``organs`` undetected."""
    if not names:
        return extent
    levels_mm, margins_mm = dict(extent.levels_mm), dict(extent.margins_mm)
    for name, mean_mm, spread_mm in zip(
        _NAMES, extent.mapping.to_z_mm(_COORDINATES).tolist(), spreads_mm.tolist(), strict=True
    ):
        if name in names:
            outward_mm = (-1 if name.endswith("_bottom") else 1) * (levels_mm[name] - mean_mm)
            levels_mm[name] = mean_mm
            margins_mm[name] = max(
                MARGIN_DEVIATIONS * spread_mm, min(outward_mm, _MAX_MARGIN_DEVIATIONS * spread_mm)
            )
    return replace(
        extent,
        levels_mm=levels_mm,
        margins_mm=margins_mm,
        coverage=replace(extent.coverage, detected=extent.coverage.detected - organs),
        sides={name: bounds for name, bounds in extent.sides.items() if name not in organs},
    )


def _mark_as_tilted(extent: Extent, organs: set[str], tilt: float) -> Extent:
    """Return ``extent`` with ``organs`` and the trunk's regions partial, and their margins widened."""
    ends = _get_end_landmarks(organs)
    partial = organs | ORGAN_SIDES.keys() | (REGIONS.keys() - {"head", "neck", "legs"})
    return replace(
        extent,
        margins_mm=extent.margins_mm
        | {end: extent.margins_mm[end] + tilt * _ORGAN_OFFSET_MM for end in ends},
        coverage=replace(extent.coverage, truncated=extent.coverage.truncated | partial),
    )


def _is_term_consistent(extent: Extent) -> bool:
    """Return whether the region that the landmarks name lies at the scan's body coordinates."""
    term, (bottom, top) = extent.choose_term(), extent.mapping.coordinates[[0, -1]].tolist()
    coordinates = bottom - _TERM_TOLERANCE, top + _TERM_TOLERANCE
    return (
        term not in REGION_TERMS or check_declared_body_part(term, None, coordinates)["in_view"] is not False
    )


def find_junction_mm(extent: Extent, predictions: SlicePredictions, tissue: Floats) -> float | None:
    """Return the z at which the slices jump to another level of the body, or None if they are continuous.

    A volume has such a junction if part of a second phase was appended to it.

    Args:
        extent: The estimate for the scan.
        predictions: The predictions for the slices that show a patient.
        tissue: The tissue histograms of the same slices.
    """
    if len(tissue) < 2 * _JUNCTION_WINDOW_SLICES:
        return None
    differences = np.linalg.norm(np.diff(np.sqrt(tissue), axis=0), axis=1)
    levels = VOTE_LEVELS[predictions.votes.argmax(axis=1)]
    residuals = levels - extent.mapping.to_coordinate(extent.direction * predictions.z_mm)
    min_difference = _MIN_JUNCTION_CONTRAST * np.median(differences)
    for index in np.argsort(-differences)[:_JUNCTION_CANDIDATE_COUNT] + 1:
        if differences[index - 1] <= min_difference:
            break
        windows = (
            slice(max(index - _JUNCTION_WINDOW_SLICES, 0), index),
            slice(index, index + _JUNCTION_WINDOW_SLICES),
        )
        below, above = (residuals[window] for window in windows)
        if (
            abs(np.median(above) - np.median(below)) > _MIN_JUNCTION_STEP
            and all(len(side) > 1 and side.std() < _MAX_JUNCTION_SCATTER for side in (below, above))
            and any(_JUNCTION_LEVEL_RANGE[0] < levels[w].mean() < _JUNCTION_LEVEL_RANGE[1] for w in windows)
        ):
            return float(predictions.z_mm[index - 1 : index + 1].mean())
    return None
