"""Propagation of a user's landmark moves to the other landmarks, the mapping and the vertebra numbering.

All z in this module is ascending: it increases towards the head.
"""

import math
from collections.abc import Mapping
from dataclasses import dataclass, replace
from itertools import pairwise

import numpy as np

from bodyrange.labels.extent import VERTEBRA_NAMES
from bodyrange.models.anatomy import (
    ALL_LEVELS,
    PARTS,
    TRUNK_MM,
    TRUNK_RANGE,
    compute_body_coordinates,
    fit_trunk,
)
from bodyrange.models.localization.extent import CoordinateMapping, Extent

_USER_LANDMARK_MARGIN_MM = 5.0
_LOCAL_MOVE_SIGMAS = 2.5
"""A move of up to this many standard deviations is local. From twice that, the full scan shifts."""
_BONE_SPREAD_MM = 12.0
"""Standard deviation of a bony landmark, and the minimum for any landmark."""
_EXTRAPOLATION_SPREAD_FRACTION = 0.2
"""Additional uncertainty of a level outside the scan, as a fraction of its distance from the scan."""
_INFLUENCE_RADIUS_MM = 100.0
"""Landmarks within this distance of a moved landmark follow it partially."""
_REFERENCE_LANDMARKS = {"symphysis_top", "clavicle"}
"""The landmarks that define body coordinates 0 and 1."""

VertebraCentres = Mapping[str, tuple[float, float, float]]

DISC_LANDMARKS = {"t12_l1": ("T12", "L1"), "l5_s1": ("L5", "S1")}
"""The vertebrae above and below each disc that is a landmark."""

_MATCH_DISTANCE_MM = 22.0
"""A user's level within this distance of a detected vertebra or disc refers to it."""
_SAME_DISC_MM = 15.0
"""A disc that is moved by less than this keeps its numbering."""
_MIN_VERTEBRA_SPACING_MM = 5.0
"""Minimum distance between the centres of two vertebrae."""


@dataclass(frozen=True)
class LandmarkMove:
    """A user's displacement of one landmark, and the standard deviation of that landmark's level."""

    from_mm: float
    displacement_mm: float
    spread_mm: float

    @classmethod
    def from_levels(cls, name: str, from_mm: float, to_mm: float, mapping: CoordinateMapping) -> LandmarkMove:
        """Describe the move of landmark ``name`` from ``from_mm`` to ``to_mm`` in the scan of ``mapping``."""
        distance_from_scan_mm = max(0.0, mapping.z_mm[0] - from_mm, from_mm - mapping.z_mm[-1])
        spread_mm = max(ALL_LEVELS[name].spread_mm, _BONE_SPREAD_MM)
        return cls(
            from_mm,
            to_mm - from_mm,
            math.hypot(spread_mm, _EXTRAPOLATION_SPREAD_FRACTION * distance_from_scan_mm),
        )

    @property
    def global_shift_mm(self) -> float:
        """The component of the displacement that applies to the full scan."""
        return self.displacement_mm * float(
            np.clip(abs(self.displacement_mm) / (_LOCAL_MOVE_SIGMAS * self.spread_mm) - 1, 0, 1)
        )

    @property
    def local_shift_mm(self) -> float:
        """The shift of nearby landmarks: half the rest for a bone, almost none for the tip of the liver."""
        return (self.displacement_mm - self.global_shift_mm) / (1 + (self.spread_mm / _BONE_SPREAD_MM) ** 2)


def interpolate_global_shift_mm(moves: list[LandmarkMove], z_mm: float) -> float:
    """Return the shift of the whole body at ``z_mm``. ``moves`` must be sorted by ``from_mm``."""
    if not moves:
        return 0.0
    return float(np.interp(z_mm, [move.from_mm for move in moves], [move.global_shift_mm for move in moves]))


def _interpolate_local_shift_mm(moves: list[LandmarkMove], z_mm: float) -> float:
    if not moves:
        return 0.0
    weight = max(0.0, 1 - min(abs(z_mm - move.from_mm) for move in moves) / _INFLUENCE_RADIUS_MM)
    local_shift_mm = np.interp(
        z_mm, [move.from_mm for move in moves], [move.local_shift_mm for move in moves]
    )
    return weight * float(local_shift_mm)


def propagate_moves(extent: Extent, moves: list[LandmarkMove], user_levels_mm: Mapping[str, float]) -> Extent:
    """Return ``extent`` with the user's levels set and the other levels shifted. The mapping is unchanged.

    A local shift widens the landmark's margin by the same distance, so its part loses no slices. It never
    moves a landmark across an end of the scan, since that would change the organ's coverage.

    Args:
        extent: The estimated extent.
        moves: The moves to propagate, sorted by ``from_mm``.
        user_levels_mm: Levels that are set exactly, by landmark name.
    """
    bottom, top = extent.mapping.z_mm[[0, -1]].tolist()
    levels_mm, margins_mm = {}, {}
    for name, z_mm in extent.levels_mm.items():
        shifted_mm, local_shift_mm = (
            z_mm + interpolate_global_shift_mm(moves, z_mm),
            _interpolate_local_shift_mm(moves, z_mm),
        )
        if not (bottom < shifted_mm < top and bottom < shifted_mm + local_shift_mm < top):
            local_shift_mm = 0.0
        levels_mm[name] = user_levels_mm.get(name, shifted_mm + local_shift_mm)
        margins_mm[name] = (
            _USER_LANDMARK_MARGIN_MM
            if name in user_levels_mm
            else extent.margins_mm[name] + abs(local_shift_mm)
        )
    for part in PARTS.values():
        # The bounds crossed: move the estimated one.
        if levels_mm[part.top] <= levels_mm[part.bottom]:
            length_mm = TRUNK_MM * (ALL_LEVELS[part.top].coordinate - ALL_LEVELS[part.bottom].coordinate)
            if part.top in user_levels_mm:
                levels_mm[part.bottom] = levels_mm[part.top] - length_mm
            else:
                levels_mm[part.top] = levels_mm[part.bottom] + length_mm
    return replace(extent, levels_mm=levels_mm, margins_mm=margins_mm)


def fit_mapping(levels_mm: Mapping[str, float], bottom_mm: float, top_mm: float) -> CoordinateMapping:
    """Fit a mapping to the landmarks at ``levels_mm``, clipped to ``bottom_mm`` and ``top_mm``."""
    pelvis_mm, clavicle_mm = trunk_mm = fit_trunk(levels_mm)
    breakpoints_mm = [pelvis_mm + coordinate * (clavicle_mm - pelvis_mm) for coordinate in TRUNK_RANGE]
    knots_mm = np.unique([bottom_mm, top_mm, *breakpoints_mm, *levels_mm.values()])
    coordinates = np.maximum.accumulate(compute_body_coordinates(knots_mm, trunk_mm, levels_mm))
    return CoordinateMapping(knots_mm, coordinates).resize(bottom_mm, top_mm)


def update_mapping(
    mapping: CoordinateMapping,
    before_mm: Mapping[str, float],
    after_mm: Mapping[str, float],
    user_levels_mm: Mapping[str, float],
) -> CoordinateMapping:
    """Add to ``mapping`` the difference between the mappings fitted after and before a correction.

    Args:
        mapping: The estimated mapping.
        before_mm: Landmark levels before the correction.
        after_mm: Landmark levels after the correction.
        user_levels_mm: The levels that the user set. If they include both reference landmarks, the mapping
            fitted to ``after_mm`` replaces the estimate.
    """
    if before_mm == after_mm:
        return mapping
    before, after = (fit_mapping(levels, *mapping.z_mm[[0, -1]]) for levels in (before_mm, after_mm))
    if user_levels_mm.keys() >= _REFERENCE_LANDMARKS:
        return after
    knots_mm = np.unique(np.concatenate([mapping.z_mm, after.z_mm]).round(1))
    coordinate_deltas = after.to_coordinate(knots_mm) - before.to_coordinate(knots_mm)
    return CoordinateMapping(
        knots_mm, np.maximum.accumulate(mapping.to_coordinate(knots_mm) + coordinate_deltas)
    )


def compute_numbering_shifts(
    detected: VertebraCentres, user_levels_mm: Mapping[str, float], estimated_mm: Mapping[str, float]
) -> dict[int, int]:
    """Return by how many levels towards the feet the user renumbered each detected vertebra.

    Args:
        detected: The detected vertebra centres by name.
        user_levels_mm: The user's levels. Discs are used only if it contains no vertebra.
        estimated_mm: The estimated levels of the discs.

    Returns:
        Shifts by index into ``VERTEBRA_NAMES``, for the vertebrae that a user's level refers to.
    """
    centres = {VERTEBRA_NAMES.index(name): z for name, (_, _, z) in detected.items()}
    user_levels_by_index = {
        VERTEBRA_NAMES.index(name): z for name, z in user_levels_mm.items() if name in VERTEBRA_NAMES
    }
    if not user_levels_by_index:  # Each disc represents the vertebra below it.
        for disc, (_, lower) in DISC_LANDMARKS.items():
            if disc in user_levels_mm and abs(user_levels_mm[disc] - estimated_mm[disc]) > _SAME_DISC_MM:
                user_levels_by_index[VERTEBRA_NAMES.index(lower)] = user_levels_mm[disc]
        centres = {i: (z + centres[i - 1]) / 2 for i, z in centres.items() if i - 1 in centres}
    shifts = {}
    for index, z_mm in user_levels_by_index.items():
        distance_mm, nearest_index = min(
            ((abs(z - z_mm), i) for i, z in centres.items()), default=(np.inf, 0)
        )
        if distance_mm <= _MATCH_DISTANCE_MM:
            shifts[nearest_index] = index - nearest_index
    return shifts


def apply_numbering_shifts(
    detected: VertebraCentres, shifts: Mapping[int, int], user_levels_mm: Mapping[str, float]
) -> dict[str, tuple[float, float, float]]:
    """Rename each ``detected`` vertebra by the nearest of ``shifts``, and place those the user set."""
    centres = {}
    for name, centre in detected.items():
        index = VERTEBRA_NAMES.index(name)
        _, nearest_shift = min(((abs(i - index), shift) for i, shift in shifts.items()), default=(0, 0))
        index += nearest_shift
        if 0 <= index < len(VERTEBRA_NAMES):
            centres[VERTEBRA_NAMES[index]] = centre
    user_centres = {
        name: _interpolate_spine_centre(detected, z_mm)
        for name, z_mm in user_levels_mm.items()
        if name in VERTEBRA_NAMES
    }
    centres = {
        name: centre
        for name, centre in centres.items()
        if _is_in_anatomical_order(name, centre[2], user_centres)
    } | user_centres
    return {name: centres[name] for name in VERTEBRA_NAMES if name in centres}


def compute_disc_levels(centres: VertebraCentres) -> dict[str, float]:
    """Return the z of each disc landmark.

    It is the midpoint of its two vertebrae or, if one is missing, at the mean distance from the nearest.
    """
    discs_mm = {}
    for disc, (upper, lower) in DISC_LANDMARKS.items():
        if upper in centres and lower in centres:
            discs_mm[disc] = (centres[upper][2] + centres[lower][2]) / 2
        else:
            coordinate_offsets = {
                name: ALL_LEVELS[disc].coordinate - ALL_LEVELS[name].coordinate for name in centres
            }
            nearest = min(coordinate_offsets, key=lambda name: abs(coordinate_offsets[name]))
            discs_mm[disc] = centres[nearest][2] + TRUNK_MM * coordinate_offsets[nearest]
    return discs_mm


def _interpolate_spine_centre(detected: VertebraCentres, z_mm: float) -> tuple[float, float, float]:
    x_mm, y_mm, levels_mm = np.array(sorted(detected.values(), key=lambda centre: centre[2])).T
    return (
        round(float(np.interp(z_mm, levels_mm, x_mm)), 1),
        round(float(np.interp(z_mm, levels_mm, y_mm)), 1),
        z_mm,
    )


def _is_in_anatomical_order(name: str, z_mm: float, user_centres: VertebraCentres) -> bool:
    """Return whether vertebra ``name`` at ``z_mm`` is correctly ordered relative to ``user_centres``."""
    levels = {other: centre[2] for other, centre in user_centres.items()} | {name: z_mm}
    ordered_levels = [levels[other] for other in VERTEBRA_NAMES if other in levels]
    return all(upper - lower >= _MIN_VERTEBRA_SPACING_MM for upper, lower in pairwise(ordered_levels))
