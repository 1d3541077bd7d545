"""Organ detection: run the organ network, and derive organ bounds and landmarks from its outputs."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np
from numpy.typing import NDArray
from scipy import ndimage
from scipy.special import expit

from bodyrange.models.anatomy import LANDMARKS, ORGANS, TRUNK_MM
from bodyrange.models.array_types import Doubles, FixedArray, Floats, Indices, Span
from bodyrange.models.atlas import networks
from bodyrange.models.atlas.convolution import compute_plane_max
from bodyrange.models.atlas.networks import (
    FRACTION_BITS,
    MAP_NAMES,
    ORGAN_COORDINATE_RANGE,
    ORGAN_PIXEL_MM,
    ORGAN_SHAPE_MULTIPLE,
    ORGAN_STEP_MM,
    VOXEL_MM,
    Layers,
)
from bodyrange.models.atlas.upright_volume import UprightVolume, apply_input_windows
from bodyrange.models.numerics.fixed_point import to_fixed, to_floats
from bodyrange.models.numerics.posterior import compute_posterior_moments
from bodyrange.models.volume import PIXEL_MM

_MIN_SLICES = 3
_MAX_SLICE_SPACING_MM = 12.5
_MAX_ORGAN_OFFSET_MM = np.array([144, 184])
"""The maximum distance of an organ from the centre of the body, along y and x."""
_OUTER_TISSUE_FRACTION = 0.004
"""At least this fraction of the muscle and bone lies outside the organs on each side."""
_FIELD_PROBE_MM = 12.0

_LANDMARK_COORDINATES = np.array([landmark.coordinate for landmark in LANDMARKS.values()])
_SIDE_VALID_RANGE = 0.25
"""A slice's side output is valid only within this distance of the landmark's mean body coordinate."""
_CANDIDATE_STEP_MM = 1.5
_CANDIDATE_SHIFTS_MM = _CANDIDATE_STEP_MM * np.arange(-80, 81, dtype=np.float64)
_SATURATED_MM = 10 * networks.SIDE_SCALE_MM
"""Beyond this distance from the scan, the likelihood of a level is constant."""
_SLICE_EVIDENCE_WEIGHT = 0.8
_PRIOR_DEGREES_OF_FREEDOM = 5
"""The prior is Student's t, whose heavy tails allow for a displaced organ."""

_VOXEL_ML = VOXEL_MM**2 * ORGAN_STEP_MM / 1000
_MIN_ORGAN_ML = 1.5
_LEVEL_DEVIATIONS, _LEVEL_TOLERANCE_MM = 2.0, 40.0
"""An organ's map must come within this many σ of its mean range, plus the tolerance for the mapping."""
_MIN_COMPONENT_FRACTIONS = {"lungs": 0.03, "kidneys": 0.05, "liver": 0.1, "pancreas": 0.1, "thyroid": 0.1}
"""The minimum size of a connected component, relative to the largest. Other organs have only one."""
_FIELD_BORDER_MM, _TRUNCATION_ML = 7.0, 3.0
"""An organ is laterally truncated if ``_TRUNCATION_ML`` of it lies within ``_FIELD_BORDER_MM`` of the
field's border or outside it. Organs never lie that close to the skin."""
_LOGIT_BIASES = {"liver": 0.8, "spleen": 0.3, "pancreas": 2.2}
"""Added to the logits of organs whose thin ends the network under-segments."""
_TAIL_TO_SPLEEN_MM = (24, 14)
"""In three of four patients the pancreatic tail comes this close to the spleen's centre, in y and x."""
_BOUNDARY_PROBABILITY = 0.5
_CONNECTIVITY = np.ones((3, 3, 3), bool)


@dataclass(frozen=True)
class OrganMaps:
    """The organ network's inputs and outputs, in the coordinates of an ``UprightVolume``."""

    z_mm: Doubles
    y_mm: Doubles
    x_mm: Doubles
    """The positions of the voxels' centres along each axis."""
    coordinates: Doubles
    """The body coordinate that the network was given for each slice."""
    hu: Floats
    """``[z, y, x]``, with 2×2 pixels per voxel."""
    fixed_logits: FixedArray
    """``[z, y, x, map]``, in fixed point."""
    slice_max_logits: Floats
    """``[z, map]``: the maximum logit in each slice."""
    slice_outputs: Floats
    """``[z, output]``: the network's per-slice logits."""

    def get_logits(self, name: str, *index: slice | Indices) -> Floats:
        """Return the logits of the map ``name`` at ``index``, which indexes z, y and x."""
        return to_floats(self.fixed_logits[..., MAP_NAMES.index(name)][index], FRACTION_BITS)

    @cached_property
    def projected_max_logits(self) -> Floats:
        """``[y, x, map]``: the maximum logit along z."""
        return to_floats(self.fixed_logits.max(axis=0), FRACTION_BITS)


@dataclass(frozen=True)
class Organ:
    """The visible part of an organ, in the coordinates of an ``UprightVolume``."""

    z_mm: Span
    y_mm: Span
    x_mm: Span
    volume_ml: float
    is_truncated: bool
    hu: Floats
    """A sample of its Hounsfield units."""
    voxels: OrganVoxels


@dataclass(frozen=True)
class OrganVoxels:
    """The block of the maps that contains one organ. Arrays are ``[z, y, x]``, or ``[y, x]`` for the field."""

    positions_mm: tuple[Doubles, Doubles, Doubles]
    logits: Floats
    mask: NDArray[np.bool_]
    hu: Floats
    in_field: NDArray[np.bool_]
    in_field_interior: NDArray[np.bool_]

    def measure(self, area: NDArray[np.bool_] | bool = True) -> Organ | None:
        """Measure the part of the organ inside ``area[y, x]``. Return None if too little of it is visible."""
        visible = self.mask & (self.in_field & area)
        volume_ml = _VOXEL_ML * np.count_nonzero(visible)
        if volume_ml < _MIN_ORGAN_ML:
            return None
        border_ml = _VOXEL_ML * np.count_nonzero(self.mask & (~self.in_field_interior & area))
        is_truncated = bool(border_ml > _TRUNCATION_ML)
        z_mm, y_mm, x_mm = (
            _find_bounds(self.logits.swapaxes(0, axis), visible.swapaxes(0, axis), positions_mm)
            for axis, positions_mm in enumerate(self.positions_mm)
        )
        if is_truncated:
            y_mm = _clip_span(y_mm, self.positions_mm[1][self.in_field.any(axis=1)])
            x_mm = _clip_span(x_mm, self.positions_mm[2][self.in_field.any(axis=0)])
        logits = self.logits[visible]
        hu = self.hu[visible][logits >= np.partition(logits, len(logits) // 2)[len(logits) // 2]]
        return Organ(z_mm, y_mm, x_mm, volume_ml, is_truncated, hu, self)


def compute_organ_maps(
    upright: UprightVolume, to_coordinate: Callable[[Doubles], Doubles], layers: Layers
) -> OrganMaps | None:
    """Run the organ network on the part of the volume that can contain organs.

    Args:
        upright: The volume.
        to_coordinate: Maps z to the body coordinate.
        layers: The organ network's weights.

    Returns:
        None if there are too few slices between thighs and vertex, or they are too far apart.
    """
    scan_mm = upright.z_mm
    z_mm = np.arange(scan_mm[0] + np.ptp(scan_mm) % ORGAN_STEP_MM / 2, scan_mm[-1] + 1e-6, ORGAN_STEP_MM)
    coordinates = to_coordinate(z_mm)
    in_range = (coordinates > ORGAN_COORDINATE_RANGE[0]) & (coordinates < ORGAN_COORDINATE_RANGE[1])
    z_mm, coordinates = z_mm[in_range], coordinates[in_range]
    if len(z_mm) < _MIN_SLICES or np.median(np.diff(scan_mm)) > _MAX_SLICE_SPACING_MM:
        return None
    if not len(tissue_mm := upright.sample_tissue_positions_mm(z_mm[0], z_mm[-1])):
        return None
    y_mm, x_mm = _choose_input_grid(upright, tissue_mm)
    hu, count = upright.sample_hu(z_mm, (0, 0), y_mm, x_mm), len(z_mm)
    padding = -count % ORGAN_SHAPE_MULTIPLE[0]
    levels = to_fixed(networks.encode_levels(np.append(coordinates, [np.inf] * padding)), FRACTION_BITS)
    logits, slices = networks.run_organ_network(layers, apply_input_windows(hu, count + padding), levels)
    y_mm, x_mm = (pixels_mm[::2] + ORGAN_PIXEL_MM / 2 for pixels_mm in (y_mm, x_mm))
    max_logits, slice_outputs = (
        to_floats(output[:count], FRACTION_BITS) for output in (compute_plane_max(logits), slices[:, 0, 0])
    )
    return OrganMaps(z_mm, y_mm, x_mm, coordinates, hu, logits[:count], max_logits, slice_outputs)


def _choose_input_grid(upright: UprightVolume, tissue_mm: Doubles) -> list[Doubles]:
    """Return the y and x of the network's input pixels.

    They cover the area inside the muscles, plus a margin where the field of view truncates the body.
    """
    middle_mm = tissue_mm.mean(axis=0)
    low_mm, high_mm = np.quantile(tissue_mm, [_OUTER_TISSUE_FRACTION, 1 - _OUTER_TISSUE_FRACTION], axis=0)
    outward_mm = np.array([low_mm - _FIELD_PROBE_MM, high_mm + _FIELD_PROBE_MM]) - middle_mm
    is_outside_field = ~upright.is_in_field([middle_mm + np.diag(side_mm) for side_mm in outward_mm])
    margins_mm = np.where(is_outside_field, networks.BEYOND_FIELD_MM + networks.VOXEL_MM, 0)
    low_mm = np.maximum(low_mm - margins_mm[0], middle_mm - _MAX_ORGAN_OFFSET_MM)
    high_mm = np.minimum(high_mm + margins_mm[1], middle_mm + _MAX_ORGAN_OFFSET_MM)
    axes = []
    for low, high, multiple in zip(low_mm, high_mm, ORGAN_SHAPE_MULTIPLE[1:], strict=True):
        count = multiple * max(int(np.ceil((high - low) / ORGAN_PIXEL_MM / multiple)), 2)
        # Samples lie midway between two of the volume's pixels, and so average them.
        first_mm = PIXEL_MM * (round(((low + high) / 2 - ORGAN_PIXEL_MM * count / 2) / PIXEL_MM) + 0.5)
        axes.append(first_mm + ORGAN_PIXEL_MM * np.arange(count))
    return axes


def estimate_landmark_levels(
    maps: OrganMaps, expected_mm: Doubles, spreads_mm: Doubles
) -> tuple[Doubles, Doubles]:
    """Return the posterior means and standard deviations of ``LANDMARKS``, from the side outputs.

    Args:
        maps: The organ network's outputs.
        expected_mm: The prior means, from the rigid match.
        spreads_mm: The prior standard deviations.
    """
    is_valid = np.abs(maps.coordinates[:, None] - _LANDMARK_COORDINATES) < _SIDE_VALID_RANGE
    levels_mm = np.arange(maps.z_mm[0] - _SATURATED_MM, maps.z_mm[-1] + _SATURATED_MM, _CANDIDATE_STEP_MM)
    # The logistic function minus one half.
    sides = np.tanh((maps.z_mm[:, None] - levels_mm).astype(np.float32) / (2 * networks.SIDE_SCALE_MM)) / 2
    evidence = (_SLICE_EVIDENCE_WEIGHT * maps.slice_outputs[:, networks.SIDE_OUTPUTS] * is_valid).T @ sides
    log_likelihoods = [
        np.interp(z_mm + _CANDIDATE_SHIFTS_MM, levels_mm, row)
        for z_mm, row in zip(expected_mm, evidence, strict=True)
    ]
    prior = (
        -(_PRIOR_DEGREES_OF_FREEDOM + 1)
        / 2
        * np.log1p(
            (_CANDIDATE_SHIFTS_MM / spreads_mm[:, None]) ** 2 / _PRIOR_DEGREES_OF_FREEDOM, dtype=np.float32
        )
    )
    shifts_mm, posterior_spreads_mm = compute_posterior_moments(
        np.array(log_likelihoods) + prior, _CANDIDATE_SHIFTS_MM
    )
    return expected_mm + shifts_mm, np.where(is_valid.any(axis=0), posterior_spreads_mm, spreads_mm)


def find_organs(maps: OrganMaps, upright: UprightVolume) -> dict[str, Organ]:
    """Return the organs that ``maps`` show inside the field of view, by name."""
    positions_mm = np.stack(np.meshgrid(maps.y_mm, maps.x_mm, indexing="ij"), axis=-1)
    neighbour_offsets_mm = _FIELD_BORDER_MM * np.array([[1, 0], [-1, 0], [0, 1], [0, -1]])
    in_field = upright.is_in_field(positions_mm)
    in_field_interior = np.logical_and.reduce(
        upright.is_in_field(positions_mm + neighbour_offsets_mm[:, None, None])
    )
    candidates = {name: _extract_organ(name, maps, in_field, in_field_interior) for name in ORGANS}
    organs = {name: organ for name, organ in candidates.items() if organ}
    if "pancreas" in organs and "spleen" in organs:
        organs["pancreas"] = _extend_pancreas_tail(organs["pancreas"], organs["spleen"], maps)
    return organs


def _extend_pancreas_tail(pancreas: Organ, spleen: Organ, maps: OrganMaps) -> Organ:
    """Extend the pancreas towards the spleen's centre: the network often misses a thin or fatty tail."""
    if (
        pancreas.is_truncated
        or spleen.is_truncated
        or pancreas.z_mm[0] == maps.z_mm[0]
        or pancreas.z_mm[1] == maps.z_mm[-1]
    ):
        return pancreas
    back_mm, left_mm = np.mean([spleen.y_mm, spleen.x_mm], axis=1) - _TAIL_TO_SPLEEN_MM
    y_mm, x_mm = pancreas.y_mm, pancreas.x_mm
    return replace(pancreas, y_mm=(y_mm[0], max(y_mm[1], back_mm)), x_mm=(x_mm[0], max(x_mm[1], left_mm)))


def _extract_organ(
    name: str, maps: OrganMaps, in_field: NDArray[np.bool_], in_field_interior: NDArray[np.bool_]
) -> Organ | None:
    max_logits, bias = maps.slice_max_logits[:, MAP_NAMES.index(name)], _LOGIT_BIASES.get(name, 0.0)
    slice_indices = _find_plausible_slices(name, max_logits + bias > 0, maps.coordinates)
    if not len(slice_indices) or max_logits[slice_indices].max() <= 0:
        return None
    projection = maps.projected_max_logits[..., MAP_NAMES.index(name)] + bias > 0
    slab = _get_padded_range(slice_indices)
    (rows, columns) = map(_get_padded_range, np.nonzero(projection))
    logits = maps.get_logits(name, slab, rows, columns) + np.float32(bias)
    return OrganVoxels(
        (maps.z_mm[slab], maps.y_mm[rows], maps.x_mm[columns]),
        logits,
        _select_large_components(logits > 0, _MIN_COMPONENT_FRACTIONS.get(name, 1)),
        maps.hu[:, ::2, ::2][slab, rows, columns],
        in_field[rows, columns],
        in_field_interior[rows, columns],
    ).measure()


def _find_plausible_slices(name: str, is_present: NDArray[np.bool_], coordinates: Doubles) -> Indices:
    """Return the runs of slices that show the organ ``name`` and reach the levels at which it can lie.

    Otherwise a false detection elsewhere, such as a brain taken for a liver, could outweigh the organ.
    """
    low, high = (
        end.coordinate + outward * (_LEVEL_DEVIATIONS * end.spread_mm + _LEVEL_TOLERANCE_MM) / TRUNK_MM
        for outward, end in ((-1, LANDMARKS[ORGANS[name].bottom]), (1, LANDMARKS[ORGANS[name].top]))
    )
    runs = np.cumsum(~is_present)
    plausible_runs = runs[is_present & (coordinates > low) & (coordinates < high)]
    if not len(plausible_runs):
        return plausible_runs
    return np.flatnonzero(is_present & (runs >= plausible_runs[0]) & (runs <= plausible_runs[-1]))


def _get_padded_range(indices: Indices) -> slice:
    """Return the slice from the minimum to the maximum of ``indices``, extended by one on each side."""
    return slice(max(indices.min() - 1, 0), indices.max() + 2)


def _select_large_components(mask: NDArray[np.bool_], min_fraction: float) -> NDArray[np.bool_]:
    """Return the connected components of ``mask`` of at least ``min_fraction`` of the largest one's size."""
    components, count = ndimage.label(mask, _CONNECTIVITY)
    if count == 1:
        return mask
    sizes = np.bincount(components[mask])
    return np.take(sizes >= min_fraction * sizes.max(), components)


def _find_bounds(logits: Floats, organ: NDArray[np.bool_], positions_mm: Doubles) -> Span:
    """Return the bounds along the first axis, interpolated to where the probability falls to one half."""
    bounds, occupied = [], np.flatnonzero(organ.any(axis=(1, 2)))
    for outward, index in ((-1, occupied[0]), (1, occupied[-1])):
        if not 0 <= index + outward < len(positions_mm):
            bounds.append(float(positions_mm[index]))
            continue
        inner = expit(logits[index][organ[index]])
        outer = np.minimum(expit(logits[index + outward][organ[index]]), _BOUNDARY_PROBABILITY)
        fraction = ((inner - _BOUNDARY_PROBABILITY) / (inner - outer + 1e-6)).max()
        bounds.append(
            float(positions_mm[index] + fraction * (positions_mm[index + outward] - positions_mm[index]))
        )
    return bounds[0], bounds[1]


def _clip_span(span: Span, positions_mm: Doubles) -> Span:
    return max(span[0], float(positions_mm[0]) - VOXEL_MM / 4), min(
        span[1], float(positions_mm[-1]) + VOXEL_MM / 4
    )
