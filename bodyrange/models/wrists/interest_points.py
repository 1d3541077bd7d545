"""Interest points (section 2.1) and their descriptors (section 2.2), on an isotropic grid.

Interest points are extrema of the difference of Gaussians across space and scale. The scale space
is never stored in full: each plane of each Gaussian is computed from its octave's base, and only
three planes of differences are retained, so the work fits the CPU cache and splits across threads.
"""

from dataclasses import dataclass
from functools import cache, partial
from itertools import pairwise

import numpy as np
from numpy.typing import NDArray

from bodyrange.concurrency import MAX_THREADS, map_in_threads
from bodyrange.models.array_types import Doubles, Floats, Indices
from bodyrange.models.numerics.jit import compile_kernel
from bodyrange.models.volume import AIR_HU, PIXEL_MM, Volume

MAX_SLICE_GAP_MM = 20.0
"""Slices that are further apart are not interpolated."""

OCTAVES = 4
SCALES_MM = PIXEL_MM * 2 ** (np.arange(1, 3 * OCTAVES + 1) / 3)
"""2.5 to 32 mm. The scale of a difference is that of the narrower of its two Gaussians."""
BONE_WINDOW_HU = (80, 400)
"""Intensity window: soft tissue maps to 0, and all but the thinnest bone to 1."""
MIN_CONTRAST = 0.015
"""Minimum magnitude of an extremum, as a fraction of the window."""
MAX_POINTS = 20_000
"""Only the strongest points are retained. A full body has a tenth of this; it bounds work on noise."""

_FIXED_POINT_ONE = 32 * (BONE_WINDOW_HU[1] - BONE_WINDOW_HU[0])
_KERNEL_RADIUS = 12  # In voxels, rounded up to a multiple of the three taps of one pass.
_PADDING = _KERNEL_RADIUS + 2  # Zeros around a base. Even, so that downsampling keeps the first voxel.
_VOXELS_PER_SLAB = 2_000_000  # Each slab runs in its own thread.
_CHUNK_VOXELS = 1024  # Voxels convolved at a time, sized for the L1 cache.

DESCRIPTOR_RADIUS_MM = 60.0
HISTOGRAM_BINS = len(SCALES_MM)
PYRAMID_LEVELS = 3
SINGLE_HISTOGRAM_LENGTH = 1 + HISTOGRAM_BINS**2
"""Length of the descriptor's prefix: the point's scale and the finest histogram."""
DESCRIPTOR_LENGTH = 1 + sum((HISTOGRAM_BINS >> level) ** 2 for level in range(PYRAMID_LEVELS))


@dataclass(frozen=True)
class IsotropicGrid:
    """A volume with cubic voxels of ``PIXEL_MM``.

    Grid coordinates are ``[z, y, x]`` in mm from the first voxel.
    """

    hu: NDArray[np.int16]
    origin_mm: Doubles
    """Patient coordinates (x, y, z) of the first voxel."""
    axes: Doubles
    """``[3, 3]``: the orthonormal patient directions of the z, y and x indices."""

    def to_patient_coordinates(self, grid_positions_mm: NDArray[np.floating]) -> Doubles:
        return self.origin_mm + grid_positions_mm @ self.axes

    def to_grid_coordinates(self, patient_positions_mm: NDArray[np.floating]) -> Doubles:
        return (patient_positions_mm - self.origin_mm) @ self.axes.T


def build_isotropic_grids(volume: Volume) -> list[IsotropicGrid]:
    """Return one grid for each run of two or more slices without a gap over ``MAX_SLICE_GAP_MM``."""
    breaks = [0, *np.flatnonzero(np.diff(volume.z_mm) > MAX_SLICE_GAP_MM) + 1, len(volume.hu)]
    return [
        _build_isotropic_grid(volume.select_slices(slice(first, end)))
        for first, end in pairwise(breaks)
        if end - first > 1
    ]


def _build_isotropic_grid(volume: Volume) -> IsotropicGrid:
    """Undo gantry-tilt shear to the nearest pixel, then interpolate along the slice normal."""
    axes = np.vstack([np.cross(volume.axes[1], volume.axes[0]), volume.axes])
    centres_mm = volume.centres_mm @ axes.T
    corner_mm = centres_mm.min(axis=0)
    depths_mm = centres_mm[:, 0] - corner_mm[0]
    shifts = np.round((centres_mm[:, 1:] - corner_mm[1:]) / PIXEL_MM).astype(np.intp)
    height, width = volume.hu.shape[1:]
    slices = volume.hu
    if shifts.any():
        slices = np.full((len(slices), *shifts.max(axis=0) + np.array([height, width])), AIR_HU, np.int16)
        for shifted, pixels, (y, x) in zip(slices, volume.hu, shifts, strict=True):
            shifted[y : y + height, x : x + width] = pixels

    levels_mm = np.arange(0, depths_mm.max() + PIXEL_MM / 2, PIXEL_MM)
    order = np.argsort(depths_mm)
    hu = np.empty((len(levels_mm), *slices.shape[1:]), np.int16)
    for plane, slice_index in zip(
        hu, np.interp(levels_mm, depths_mm[order], np.arange(len(order))), strict=True
    ):
        below = min(int(slice_index), len(order) - 2)
        _blend_slices(
            slices[order[below]].ravel(), slices[order[below + 1]].ravel(), slice_index - below, plane.ravel()
        )
    corner_mm[1:] -= PIXEL_MM * (np.array([height, width]) - 1) / 2
    return IsotropicGrid(hu, corner_mm @ axes, axes)


@compile_kernel
def _blend_slices(
    below: NDArray[np.int16], above: NDArray[np.int16], fraction: float, out: NDArray[np.int16]
) -> None:
    weight = np.float32(fraction)
    for i in range(len(out)):
        out[i] = np.int32(np.float32(below[i]) + weight * (np.float32(above[i]) - np.float32(below[i])))


# The window's upper bound in the fixed-point format of a base.


@dataclass(frozen=True)
class InterestPoints:
    """The interest points of one grid, strongest first."""

    positions_mm: Floats
    """``[n, 3]``: grid coordinates (z, y, x)."""
    scales: Indices
    """Indices into ``SCALES_MM``."""
    contrasts: Floats
    """Positive for a bright blob, negative for a dark one."""


def find_interest_points(hu: NDArray[np.int16]) -> InterestPoints:
    """Find the voxels of ``hu`` that are extrema among their 80 neighbours in space and scale.

    ``hu`` is an isotropic grid. Voxels outside it count as air.
    """
    base = _allocate_padded(hu.shape)
    _apply_bone_window(hu, base)
    octave_rows = []
    for octave in range(OCTAVES):
        shape = np.array(base.shape) - 2 * _PADDING
        halved = _allocate_padded((shape + 1) // 2)
        slab_count = min(MAX_THREADS, 1 + base.size // _VOXELS_PER_SLAB)
        slab_bounds = np.linspace(_PADDING, _PADDING + shape[0], slab_count + 1).astype(int).tolist()
        extrema = map_in_threads(
            partial(_find_extrema, base, halved, _compute_gaussian_taps(octave == 0)),
            list(pairwise(slab_bounds)),
        )
        rows = np.array([row for slab in extrema for row in slab], np.float32).reshape(-1, 5)
        rows[:, :3] = (rows[:, :3] - _PADDING) * PIXEL_MM * 2**octave
        rows[:, 3] += 3 * octave - 1
        octave_rows.append(rows)
        base = halved
    rows = np.concatenate(octave_rows)
    rows = rows[np.argsort(-np.abs(rows[:, 4]), kind="stable")[:MAX_POINTS]]
    return InterestPoints(
        np.ascontiguousarray(rows[:, :3]),
        rows[:, 3].astype(np.intp),
        rows[:, 4] / np.float32(_FIXED_POINT_ONE),
    )


@cache
def _compute_gaussian_taps(is_first_octave: bool) -> Floats:
    """Return ``[6, radius + 1]``: half of each Gaussian of an octave (equation 1), less the base's blur."""
    base_sigma = 0.5 if is_first_octave else 1.0
    sigmas = np.sqrt(np.maximum(4 ** (np.arange(6) / 3) - base_sigma**2, 1e-6))[:, None]
    offsets = np.arange(_KERNEL_RADIUS + 1)
    taps = np.exp(-0.5 * (offsets / sigmas) ** 2) * (offsets <= 3.5 * sigmas + 0.5)
    return (taps / (2 * taps.sum(axis=1, keepdims=True) - 1)).astype(np.float32)


def _allocate_padded(shape: Indices | tuple[int, ...]) -> NDArray[np.int16]:
    return np.zeros(np.add(shape, 2 * _PADDING), np.int16)


@compile_kernel
def _apply_bone_window(hu: NDArray[np.int16], base: NDArray[np.int16]) -> None:
    for z in range(hu.shape[0]):
        for y in range(hu.shape[1]):
            row, out = hu[z, y], base[z + _PADDING, y + _PADDING][_PADDING:]
            for x in range(len(row)):
                out[x] = 32 * (min(max(row[x], BONE_WINDOW_HU[0]), BONE_WINDOW_HU[1]) - BONE_WINDOW_HU[0])


@compile_kernel
def _convolve_axis(source: NDArray, first: int, stride: int, taps: Floats, out: Floats) -> None:
    """Convolve along one axis of a flattened array: ``out[i]`` is centred on ``source[first + i]``."""
    for start in range(0, len(out), _CHUNK_VOXELS):
        chunk, offset = out[start : start + _CHUNK_VOXELS], first + start
        centre, weight = source[offset:], taps[0]
        for i in range(len(chunk)):
            chunk[i] = weight * np.float32(centre[i])
        for k in range(1, len(taps), 3):
            u, v, w = taps[k], taps[k + 1], taps[k + 2]
            if u == 0:
                break
            a, b = source[offset - k * stride :], source[offset + k * stride :]
            c, d = source[offset - (k + 1) * stride :], source[offset + (k + 1) * stride :]
            e, f = source[offset - (k + 2) * stride :], source[offset + (k + 2) * stride :]
            for i in range(len(chunk)):
                chunk[i] += (
                    u * (np.float32(a[i]) + np.float32(b[i]))
                    + v * (np.float32(c[i]) + np.float32(d[i]))
                    + w * (np.float32(e[i]) + np.float32(f[i]))
                )


@compile_kernel
def _find_extrema(
    base: NDArray[np.int16], halved: NDArray[np.int16], taps: Floats, slab: tuple[int, int]
) -> list[tuple[float, float, float, float, float]]:
    """Return z, y, x, level and value of the extrema in the planes of ``slab``. Also fills ``halved``."""
    first, end = slab
    height, width = base.shape[1:]
    area, voxels = height * width, base.reshape(base.size)
    top, bottom = (_PADDING - 1) * width, area - (_PADDING - 1) * width
    along_z, along_y = np.zeros(area, np.float32), np.zeros(area, np.float32)
    narrow, wide = np.zeros(area, np.float32), np.zeros(area, np.float32)
    differences = np.zeros((3, 5, area), np.float32)
    flags = np.zeros(bottom - top - 2 * width, np.bool_)
    extrema = []
    for z in range(first - 1, end + 1):
        for level in range(6):
            _convolve_axis(voxels, z * area + top, area, taps[level], along_z[top:bottom])
            _convolve_axis(along_z, top, width, taps[level], along_y[top:bottom])
            _convolve_axis(along_y, top, 1, taps[level], wide[top:bottom])
            if level > 0:
                difference = differences[z % 3, level - 1]
                for i in range(area):
                    difference[i] = narrow[i] - wide[i]  # Equation 2.
            if level == 3 and z % 2 == 0 and first <= z < end:
                for y in range(_PADDING, height - _PADDING, 2):
                    for x in range(_PADDING, width - _PADDING, 2):
                        value = wide[y * width + x] + 0.5
                        halved[(z + _PADDING) // 2, (y + _PADDING) // 2, (x + _PADDING) // 2] = value
            narrow, wide = wide, narrow
        if z <= first:
            continue
        below, current, above = differences[(z - 2) % 3], differences[(z - 1) % 3], differences[z % 3]
        for level in range(1, 4):
            plane = current[level]
            _mark_candidate_extrema(plane[top:], width, flags)
            for flag in range(len(flags)):
                if not flags[flag]:
                    continue
                i = top + width + flag
                y, x = divmod(i, width)
                if _PADDING <= x < width - _PADDING and _is_extremum(
                    differences, (z - 1) % 3, level, i, width
                ):
                    value = plane[i]
                    dz = _compute_peak_offset(below[level, i], value, above[level, i])
                    dy = _compute_peak_offset(plane[i - width], value, plane[i + width])
                    dx = _compute_peak_offset(plane[i - 1], value, plane[i + 1])
                    extrema.append((z - 1 + dz, y + dy, x + dx, float(level), float(value)))
    return extrema


@compile_kernel
def _mark_candidate_extrema(plane: Floats, width: int, flags: NDArray[np.bool_]) -> None:
    """Prefilter: mark strong extrema among their four in-plane neighbours, from the second row on."""
    left, centre, right, down = plane[width - 1 :], plane[width:], plane[width + 1 :], plane[2 * width :]
    threshold = np.float32(MIN_CONTRAST * _FIXED_POINT_ONE)
    for i in range(len(flags)):
        v, a, b, c, d = centre[i], left[i], right[i], plane[i], down[i]
        bright = (v > threshold) & (v > a) & (v > b) & (v > c) & (v > d)
        flags[i] = bright | ((v < -threshold) & (v < a) & (v < b) & (v < c) & (v < d))


@compile_kernel
def _is_extremum(differences: Floats, plane: int, level: int, i: int, width: int) -> bool:
    value = differences[plane, level, i]
    for neighbour in range(81):
        z, scale = (plane + neighbour % 3) % 3, level + (neighbour // 3 + 1) % 3 - 1
        neighbour_index = i + ((neighbour // 9 + 1) % 3 - 1) * width + (neighbour // 27 + 1) % 3 - 1
        if neighbour > 0 and (differences[z, scale, neighbour_index] - value) * value >= 0:
            return False
    return True


@compile_kernel
def _compute_peak_offset(before: float, centre: float, after: float) -> float:
    """Return the offset from ``centre``, in samples, of the vertex of the parabola through three values."""
    return 0.5 * (before - after) / (before - 2.0 * centre + after)


def compute_point_descriptors(points: InterestPoints) -> Floats:
    """Compute the saliency-based spatial configuration descriptors (equation 3).

    Returns:
        ``[n, DESCRIPTOR_LENGTH]``: each point's scale, then its pyramid of scale-distance histograms.
    """
    count = len(points.scales)
    finest = np.zeros((count, HISTOGRAM_BINS, HISTOGRAM_BINS), np.float32)
    _count_neighbours(points.positions_mm, points.scales, finest)
    parts: list[NDArray[np.floating]] = [SCALES_MM[points.scales, None]]
    for level in range(PYRAMID_LEVELS):
        bins, size = HISTOGRAM_BINS >> level, 1 << level
        parts.append(finest.reshape(count, bins, size, bins, size).sum(axis=(2, 4)).reshape(count, bins**2))
    return np.hstack(parts, dtype=np.float32)


@compile_kernel
def _count_neighbours(positions_mm: Floats, scales: Indices, histograms: Floats) -> None:
    for i in range(len(scales)):
        for j in range(i):
            squared = 0.0
            for axis in range(3):
                squared += (positions_mm[i, axis] - positions_mm[j, axis]) ** 2
            if squared < DESCRIPTOR_RADIUS_MM**2:
                distance_bin = min(
                    int(np.sqrt(squared) * HISTOGRAM_BINS / DESCRIPTOR_RADIUS_MM), HISTOGRAM_BINS - 1
                )
                histograms[i, scales[j], distance_bin] += 1
                histograms[j, scales[i], distance_bin] += 1
