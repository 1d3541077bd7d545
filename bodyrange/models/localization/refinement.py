"""Refinement of an extent with the atlas's results: landmarks, mapping and lateral coverage."""

from dataclasses import replace
from math import hypot

import numpy as np

from bodyrange.models.anatomy import (
    DISCS,
    LANDMARKS,
    LANDMARKS_V1,
    ORGAN_SIDES,
    ORGANS,
    PARTS,
    REGIONS,
    TRUNK_MM,
    TRUNK_RANGE,
    VERTEBRAE,
)
from bodyrange.models.atlas.organs import estimate_landmark_levels
from bodyrange.models.atlas.pipeline import AtlasResult
from bodyrange.models.atlas.upright_volume import UprightVolume
from bodyrange.models.localization.confidence import MARGIN_DEVIATIONS
from bodyrange.models.localization.extent import CoordinateMapping, Extent, LateralCoverage, SideBounds

_Measurement = tuple[float, float]
"""A level and its standard deviation, in mm."""

_MAP_ERRORS_BY_LANDMARK_MM = {
    "lung_bottom": 5.0,
    "heart_top": 8.0,
    "pancreas_bottom": 7.0,
    "pancreas_top": 6.0,
    "bladder_bottom": 8.0,
    "bladder_top": 7.0,
    "thyroid_bottom": 5.0,
    "thyroid_top": 8.0,
    "brain_bottom": 6.0,
}
_DEFAULT_MAP_ERROR_MM = 3.5
"""The typical error of the end of an organ's map, for landmarks that are not listed above."""
_OUTWARD_BIASES_MM = {"lung_bottom": -2.0, "thyroid_top": 2.0} | {
    f"{organ}_{end}": 1.0 for organ in ("liver", "kidney", "spleen", "pancreas") for end in ("bottom", "top")
}
"""The median distance by which the fused level lies outside the labelled one. The lungs' recesses are
thinner than a voxel, and the other ends are labelled at the centre of their last slice."""
_SIDES_ERROR_MM = 4.0
"""The minimum error of a level derived from the slices' side outputs, however confident they are."""
_DISC_ERROR_MM = 2.0
_REFINED_MARGIN_DEVIATIONS = 3.0
_MIN_LENGTH_FRACTION = 0.5
"""An organ below this fraction of its expected length may be displaced, diseased or misdetected."""
_UNDETECTED_SIDE_MARGIN_MM = 25.0
"""Added to the margins of a pair that has an undetected side, whose ends can differ from the other's."""
_OFFSET_SPREAD, _SLOPE_SPREAD = 0.65, 0.035
"""Standard deviations of the rigid match's offset, as a fraction of its ``error_mm``, and slope."""
_SPINE_SPREAD_MM = 11.0
"""The standard deviation of the common offset of a patient's vertebrae from their mean levels."""
_VERTEBRA_HEIGHT_MM = 30.0

_NARROW_NECK_FIELD_MM = 195.0
_NECK_COORDINATE = 1.06
"""Above this body coordinate the field of view needs to contain only the neck, not the shoulders."""
_TARGET_RADII_MM = {"spine": 38.0, "heart": 45.0, "bladder": 40.0}
"""A structure is the target of a field of view if it lies within this distance of the centre."""
_HIP_RANGE = (-0.16, 0.3)
"""The range of body coordinates for the centre of a scan of one hip."""
_SHOULDER_RANGE, _MAX_SHOULDER_SCAN_MM = (0.88, 1.16), 260.0
_MIN_SHOULDER_OFFSETS_MM = {"spine": 75.0, "lungs": 45.0}
"""A field on a shoulder is centred at least this far to the side of each structure that it shows."""
_TYPICAL_OFFSETS_MM = {
    "lungs": [(-20, -75), (-20, 75)],
    "heart": [(-60, 0), (-95, 25)],
    "liver": [(-50, -65), (-60, -20)],
    "kidneys": [(5, -85), (5, 85)],
    "spleen": [(10, 95)],
    "pancreas": [(-60, 0), (-20, 85)],
    "bladder": [(-55, 0)],
    "thyroid": [(-30, 0)],
}
"""The approximate (y, x) offsets from the spine of points in each organ's core."""
_TYPICAL_OFFSETS_MM |= {
    name: [(y, x) for y, x in _TYPICAL_OFFSETS_MM[side.organ] if side.x_sign * x > 0]
    for name, side in ORGAN_SIDES.items()
}
_ORGANS_BY_REGION = {"head": ("brain",), "chest": ("lungs",), "abdomen": ("liver", "spleen", "kidneys")}


def refine_landmarks(extent: Extent, atlas_result: AtlasResult) -> Extent:
    """Return ``extent`` with each landmark at the precision-weighted mean of its measurements.

    Each margin reflects the measurements' variance and their disagreement.
    """
    matched = [(extent.levels_mm[name], extent.margins_mm[name] / MARGIN_DEVIATIONS) for name in LANDMARKS]
    by_sides = np.transpose(estimate_landmark_levels(atlas_result.maps, *np.transpose(matched))).tolist()
    levels_mm, margins_mm = {}, {}
    for name, match, sides in zip(LANDMARKS, matched, by_sides, strict=True):
        levels_mm[name], margins_mm[name] = _fuse_measurements(name, match, sides, atlas_result)
    for name, organ in ORGANS.items():
        ends = organ.bottom, organ.top
        (low, high), expected = ([table[end] for end in ends] for table in (levels_mm, extent.levels_mm))
        min_length_mm = _MIN_LENGTH_FRACTION * abs(expected[1] - expected[0])
        if (
            name not in atlas_result.organs
            and _compute_map_overlap_mm(expected, atlas_result) > min_length_mm
        ):
            # The organ may have been resected: use the expected levels of its bed.
            for end in ends:
                levels_mm[end], margins_mm[end] = extent.levels_mm[end], extent.margins_mm[end]
        elif high - low < min_length_mm and name != "bladder":
            margins_mm[organ.bottom] = max(margins_mm[organ.bottom], low - expected[0])
            margins_mm[organ.top] = max(margins_mm[organ.top], expected[1] - high)
        if levels_mm[organ.top] <= levels_mm[organ.bottom]:
            levels_mm |= {end: extent.levels_mm[end] for end in ends}
    return _add_side_bounds(replace(extent, levels_mm=levels_mm, margins_mm=margins_mm), atlas_result)


def _add_side_bounds(extent: Extent, atlas_result: AtlasResult) -> Extent:
    """Return ``extent`` with the bounds of each detected side of a paired organ."""
    sides, margins_mm = {}, dict(extent.margins_mm)
    for name, side in ORGAN_SIDES.items():
        if name in atlas_result.sides:
            bottom, top = (_measure_side_end(name, index, extent, atlas_result) for index in (0, 1))
            sides[name] = SideBounds((bottom[0], top[0]), (bottom[1], top[1]))
        elif atlas_result.sides and side.organ in atlas_result.organs:
            for end in (PARTS[name].bottom, PARTS[name].top):
                margins_mm[end] = extent.margins_mm[end] + _UNDETECTED_SIDE_MARGIN_MM
    return replace(extent, margins_mm=margins_mm, sides=sides)


def _measure_side_end(
    name: str, index: int, extent: Extent, atlas_result: AtlasResult
) -> tuple[float, float]:
    """Return the level and margin of the bottom (``index`` 0) or top (1) of the side ``name``.

    The side that reaches further has the landmark of the pair. The other is inset as much as its map is.
    """
    side, pair = atlas_result.sides[name], atlas_result.organs[ORGAN_SIDES[name].organ]
    landmark, outward = (PARTS[name].bottom, PARTS[name].top)[index], 2 * index - 1
    level_mm, margin_mm = extent.levels_mm[landmark], extent.margins_mm[landmark]
    inset_mm = outward * (pair.z_mm[index] - side.z_mm[index])
    if side.is_truncated or inset_mm < 1:
        return level_mm, margin_mm
    map_margin_mm = _REFINED_MARGIN_DEVIATIONS * _MAP_ERRORS_BY_LANDMARK_MM.get(
        landmark, _DEFAULT_MAP_ERROR_MM
    )
    if not _measure_map_end(landmark, atlas_result):  # The other side is cut off, so the landmark is a guess.
        return side.z_mm[index], map_margin_mm
    return level_mm - outward * inset_mm, min(max(margin_mm, map_margin_mm), margin_mm + inset_mm)


def adjust_mapping(extent: Extent, atlas_result: AtlasResult, error_mm: float) -> Extent:
    """Return ``extent`` with its mapping shifted and scaled towards the landmarks and vertebrae in view.

    ``error_mm`` is the error bound of the rigid match, which sets the prior on the shift.
    """
    mapping, (bottom_mm, top_mm) = extent.mapping, atlas_result.maps.z_mm[[0, -1]]
    observations = [
        (extent.levels_mm[name], LANDMARKS[name].coordinate, LANDMARKS[name].spread_mm)
        for name in LANDMARKS_V1
    ]
    observations = [observation for observation in observations if bottom_mm < observation[0] < top_mm]
    if atlas_result.spine and atlas_result.spine.vertebrae:
        numbering_error_mm = _VERTEBRA_HEIGHT_MM * np.sqrt(1 - atlas_result.spine.numbering_probability)
        spread_mm = np.hypot(_SPINE_SPREAD_MM, numbering_error_mm) * np.sqrt(
            len(atlas_result.spine.vertebrae)
        )
        observations += [
            (z, VERTEBRAE[name].coordinate, spread_mm)
            for name, (z, _, _) in atlas_result.spine.vertebrae.items()
        ]
    if not observations:
        return extent
    z_mm, coordinates, spreads_mm = np.array(observations).T
    middle_mm = (bottom_mm + top_mm) / 2
    design_matrix = np.column_stack([np.ones(len(z_mm)), z_mm - middle_mm]) / spreads_mm[:, None]
    residuals = TRUNK_MM * (coordinates - mapping.to_coordinate(z_mm)) / spreads_mm
    prior = np.diag([(_OFFSET_SPREAD * error_mm) ** -2, _SLOPE_SPREAD**-2])
    offset_mm, slope = np.linalg.solve(design_matrix.T @ design_matrix + prior, design_matrix.T @ residuals)
    adjusted = mapping.coordinates + (offset_mm + slope * (mapping.z_mm - middle_mm)) / TRUNK_MM
    return replace(extent, mapping=CoordinateMapping(mapping.z_mm, np.maximum.accumulate(adjusted)))


def _compute_map_overlap_mm(span_mm: list[float], atlas_result: AtlasResult) -> float:
    return min(span_mm[1], atlas_result.maps.z_mm[-1]) - max(span_mm[0], atlas_result.maps.z_mm[0])


def _fuse_measurements(
    name: str, matched: _Measurement, by_sides: _Measurement, atlas_result: AtlasResult
) -> tuple[float, float]:
    """Return the landmark's level and margin."""
    (sides_mm, sides_spread_mm), map_measurements = by_sides, _measure_map_end(name, atlas_result)
    if not atlas_result.maps.z_mm[0] <= sides_mm <= atlas_result.maps.z_mm[-1] and not map_measurements:
        return _extend_to_map_end(name, sides_mm, atlas_result), MARGIN_DEVIATIONS * sides_spread_mm
    measurements = [
        (sides_mm, hypot(sides_spread_mm, _SIDES_ERROR_MM)),
        *map_measurements,
        *_measure_disc(name, atlas_result),
    ]
    precision = sum(spread_mm**-2 for _, spread_mm in [*measurements, matched])
    level_mm = sum(z_mm * spread_mm**-2 for z_mm, spread_mm in [*measurements, matched]) / precision
    outward = -1 if name.endswith("_bottom") else 1
    level_mm -= outward * _OUTWARD_BIASES_MM.get(name, 0.0)
    disagreement_mm = max(0, *(outward * (z_mm - level_mm) for z_mm, _ in measurements))
    return _extend_to_map_end(
        name, level_mm, atlas_result
    ), disagreement_mm + _REFINED_MARGIN_DEVIATIONS * precision**-0.5


def _get_map_end(name: str, atlas_result: AtlasResult) -> tuple[float, bool] | None:
    """Return the z of the organ map's end for landmark ``name``, and whether it is the scan's end too."""
    for organ, part in ORGANS.items():
        if name in (part.bottom, part.top) and organ in atlas_result.organs:
            end = 0 if name == part.bottom else -1
            z_mm = atlas_result.organs[organ].z_mm[end]
            return z_mm, z_mm == atlas_result.maps.z_mm[end]
    return None


def _measure_map_end(name: str, atlas_result: AtlasResult) -> list[_Measurement]:
    """Return the end of the organ's map as a measurement, unless the organ is truncated."""
    truncated_ends = [
        end
        for organ, detected in atlas_result.organs.items()
        if detected.is_truncated
        for end in (ORGANS[organ].bottom, ORGANS[organ].top)
    ]
    end = _get_map_end(name, atlas_result)
    return (
        [(end[0], _MAP_ERRORS_BY_LANDMARK_MM.get(name, _DEFAULT_MAP_ERROR_MM))]
        if end and not end[1] and name not in truncated_ends
        else []
    )


def _extend_to_map_end(name: str, level_mm: float, atlas_result: AtlasResult) -> float:
    """Extend ``level_mm`` to the end of a truncated organ's map, which is a bound on the true end."""
    if (end := _get_map_end(name, atlas_result)) is None or _measure_map_end(name, atlas_result):
        return level_mm
    return min(level_mm, end[0]) if name.endswith("_bottom") else max(level_mm, end[0])


def _measure_disc(name: str, atlas_result: AtlasResult) -> list[_Measurement]:
    vertebrae = (
        atlas_result.spine.vertebrae if atlas_result.spine and atlas_result.spine.is_numbering_certain else {}
    )
    if name not in DISCS or not vertebrae.keys() >= set(DISCS[name]):
        return []
    return [(float(np.mean([vertebrae[vertebra][0] for vertebra in DISCS[name]])), _DISC_ERROR_MM)]


def estimate_lateral_coverage(
    upright: UprightVolume, extent: Extent, atlas_result: AtlasResult | None
) -> LateralCoverage:
    """Determine which parts the field of view truncates or misses, and the target of a narrow one."""
    centre_coordinate = float(extent.mapping.coordinates[[0, -1]].mean())
    width_mm = upright.field_size_mm[1]
    is_narrow = upright.is_narrow
    detected = atlas_result.organs | atlas_result.sides if atlas_result else {}
    truncated = {name for name, organ in detected.items() if organ.is_truncated}
    absent = set()
    for name, visible in _check_typical_positions(upright, extent, atlas_result, is_narrow=is_narrow).items():
        if name not in detected and not any(visible) and atlas_result:
            absent.add(name)
        elif not all(visible) and (
            name not in detected or name == "kidneys" or (atlas_result and atlas_result.spine)
        ):
            # The detection may be one of a pair, or a truncated part that looks complete.
            truncated.add(name)
    for name, side in ORGAN_SIDES.items():
        if not (atlas_result and atlas_result.sides) and side.organ in detected:
            # It is unknown which side was detected.
            absent.discard(name)
            truncated |= {name} if side.organ in truncated else set()
    truncated |= {
        region for region, organs in _ORGANS_BY_REGION.items() if truncated.union(absent).intersection(organs)
    }
    if is_narrow:
        truncated |= REGIONS.keys() - {"head", "neck"}
    target = (
        _find_field_target(upright, atlas_result, centre_coordinate)
        if (width_mm <= _NARROW_NECK_FIELD_MM if centre_coordinate > _NECK_COORDINATE else is_narrow)
        else None
    )
    if not target and is_narrow and _is_shoulder(upright, atlas_result, centre_coordinate):
        target = "shoulder"
    if target in ("spine", "shoulder"):
        truncated.add("neck")
    return LateralCoverage(frozenset(detected), frozenset(truncated), frozenset(absent), target)


def _check_typical_positions(
    upright: UprightVolume, extent: Extent, atlas_result: AtlasResult | None, *, is_narrow: bool
) -> dict[str, list[bool]]:
    """Return, for each organ, whether each of its typical positions lies in the field of view.

    Without a spine as the origin, they count as outside a narrow field and inside a wide one.
    """
    visible = {name: [not is_narrow or name not in _TYPICAL_OFFSETS_MM] for name in (*ORGANS, *ORGAN_SIDES)}
    if not (atlas_result and atlas_result.spine):
        return visible
    names, offsets_mm = zip(
        *((name, position) for name, offsets in _TYPICAL_OFFSETS_MM.items() for position in offsets),
        strict=True,
    )
    z_ranges_mm = [extent.get_part_range_mm(name) for name in names]
    size = min(np.ptp(extent.mapping.to_z_mm(TRUNK_RANGE)) / (TRUNK_MM * np.ptp(TRUNK_RANGE)), 1)
    is_visible = upright.is_in_field(
        atlas_result.spine.interpolate_centre_mm(np.mean(z_ranges_mm, axis=1)) + size * np.array(offsets_mm)
    )
    return visible | {name: is_visible[np.equal(names, name)].tolist() for name in _TYPICAL_OFFSETS_MM}


def _is_shoulder(upright: UprightVolume, atlas_result: AtlasResult | None, centre_coordinate: float) -> bool:
    """Return whether a narrow field at the level of the shoulders lies to the side of the spine and lungs."""
    if not atlas_result or not _SHOULDER_RANGE[0] < centre_coordinate < _SHOULDER_RANGE[1]:
        return False
    x_mm = {"lungs": np.mean(lungs.x_mm)} if (lungs := atlas_result.organs.get("lungs")) else {}
    x_mm |= {"spine": atlas_result.spine.centreline[:, 2].mean()} if atlas_result.spine else {}
    return float(np.ptp(upright.z_mm)) < _MAX_SHOULDER_SCAN_MM and all(
        abs(x - upright.field_centre_mm[1]) > _MIN_SHOULDER_OFFSETS_MM[name] for name, x in x_mm.items()
    )


def _find_field_target(
    upright: UprightVolume, atlas_result: AtlasResult | None, centre_coordinate: float
) -> str | None:
    """Return the structure that a narrow field is centred on: ``spine``, ``heart``, ``hip`` or None."""
    if not atlas_result:
        return None
    centres_mm = {
        name: np.array([np.mean(organ.y_mm), np.mean(organ.x_mm)])
        for name, organ in atlas_result.organs.items()
        if name in _TARGET_RADII_MM
    }
    length_mm = np.ptp(upright.z_mm)
    if "heart" in centres_mm and np.ptp(atlas_result.organs["heart"].z_mm) < 0.35 * length_mm:
        del centres_mm["heart"]
    if atlas_result.spine and np.ptp(atlas_result.spine.centreline[:, 0]) > 0.45 * length_mm:
        centres_mm["spine"] = atlas_result.spine.centreline[:, 1:].mean(axis=0)
    relative_distances = {
        name: np.linalg.norm(position - upright.field_centre_mm) / _TARGET_RADII_MM[name]
        for name, position in centres_mm.items()
    }
    nearest = min(relative_distances, key=relative_distances.__getitem__, default=None)
    if nearest and relative_distances[nearest] < 1:
        return None if nearest == "bladder" else nearest
    return "hip" if _HIP_RANGE[0] < centre_coordinate < _HIP_RANGE[1] else None
