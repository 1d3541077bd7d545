"""Sampling and patient detection (sections 4.1 and 4.2): the grid points that lie inside the skin."""

import numpy as np
from numpy.typing import NDArray

from bodyrange.models.array_types import Indices
from bodyrange.models.numerics.jit import compile_kernel
from bodyrange.models.volume import MAX_HU, Volume

GRID_STEP = 5
"""Pixels between sample points: 10 mm."""
SKIN_HU = -600
_SUCCESSORS = 5  # 10 mm, which is thicker than a table
_DORSAL_SUCCESSORS = 2  # 3 mm, since the chest wall can be thin
MIN_PATIENT_POINTS = 8
"""A slice with fewer grid points inside the skin shows no patient."""

_TAPER_LENGTH_MM, _MAX_TAPER_RATIO, _MAX_TAPER_POINTS = 15.0, 0.7, 200
"""The body ends where a cross-section of at most ``_MAX_TAPER_POINTS`` shrinks by this ratio over this length."""


def compute_patient_mask(hu: NDArray[np.int16], slices: Indices | None = None) -> NDArray[np.bool_]:
    """Return ``[slice, i, j]``: whether pixel ``[GRID_STEP * i, GRID_STEP * j]`` lies in the patient.

    Only the grid's rows and columns are scanned, because the mask is not needed elsewhere.

    Args:
        hu: ``[z, y, x]``.
        slices: The indices of the slices to process; all by default.
    """
    slices = np.arange(len(hu)) if slices is None else slices
    along_rows = _is_within_skin(hu[:, ::GRID_STEP], slices, _SUCCESSORS)
    along_columns = _is_within_skin(hu[:, :, ::GRID_STEP].swapaxes(1, 2), slices, _DORSAL_SUCCESSORS)
    return np.ascontiguousarray(along_rows & along_columns.swapaxes(1, 2))


def trim_blank_slices(volume: Volume) -> Volume:
    """Return ``volume`` without the slices at either end that show no patient, such as padding.

    The air beyond the top of the head or the toes is kept, because it shows that the body ends there.
    A volume without any patient is returned unchanged.
    """
    last_index = len(volume.z_mm) - 1
    if _count_patient_points(volume, np.array([0, last_index])).min() >= MIN_PATIENT_POINTS:
        return volume
    counts = _count_patient_points(volume, np.arange(last_index + 1))
    if not len(patient_indices := np.flatnonzero(counts >= MIN_PATIENT_POINTS)):
        return volume
    bounds = []
    for index, inward, scan_end in ((patient_indices[0], 1, 0), (patient_indices[-1], -1, last_index)):
        inner_count = np.interp(volume.z_mm[index] + inward * _TAPER_LENGTH_MM, volume.z_mm, counts)
        is_tapering = inner_count <= _MAX_TAPER_POINTS and counts[index] < _MAX_TAPER_RATIO * inner_count
        bounds.append(scan_end if is_tapering else index)
    return volume.select_slices(slice(bounds[0], bounds[1] + 1))


def _count_patient_points(volume: Volume, slices: Indices) -> Indices:
    """Count the grid points inside the skin. A slice of one value, such as zero padding, has none."""
    counts = compute_patient_mask(volume.hu, slices).sum(axis=(1, 2))
    grid = volume.hu[slices, ::GRID_STEP, ::GRID_STEP][:, 1:-1, 1:-1]  # Resampling can blur the border.
    return counts * (grid.min(axis=(1, 2), initial=MAX_HU) != grid.max(axis=(1, 2), initial=SKIN_HU))


def list_sample_points(inside: NDArray[np.bool_]) -> NDArray[np.int64]:
    """Return ``[point, (z, y, x)]``: the pixel indices of the grid points in ``inside``, in grid order."""
    points = np.empty((np.count_nonzero(inside), 3), np.int64)
    _list_points(inside, points)
    return points


def _is_within_skin(lines: NDArray[np.int16], slices: Indices, first_successors: int) -> NDArray[np.bool_]:
    """Return ``[slice, line, grid point]`` for ``lines[z, line, pixel]``."""
    spans = np.empty((len(slices), lines.shape[1], 2), np.int16)
    _find_skin(lines, slices, first_successors, spans)
    positions = np.arange(0, lines.shape[2], GRID_STEP, dtype=np.int16)
    return (spans[..., :1] <= positions) & (positions <= spans[..., 1:])


@compile_kernel
def _find_skin(
    lines: NDArray[np.int16], slices: Indices, first_successors: int, spans: NDArray[np.int16]
) -> None:
    """Set ``spans[slice, line]`` to the first and last tissue pixel whose inward successors are tissue."""
    length = lines.shape[2]
    for k in range(len(slices)):
        z = np.uint64(slices[k])
        for line in range(lines.shape[1]):
            # Skip air in steps that are too short to miss a sufficiently long run of tissue.
            start, stop = 0, length - 1
            while start < length and lines[z, line, np.uint64(start)] <= SKIN_HU:
                start += first_successors + 1
            while stop > start and lines[z, line, np.uint64(stop)] <= SKIN_HU:
                stop -= _SUCCESSORS + 1
            first, last, run = length, -1, 0
            for index in range(max(start - first_successors, 0), length):
                run = run + 1 if lines[z, line, np.uint64(index)] > SKIN_HU else 0
                if run > first_successors:
                    first = index - first_successors
                    break
            run = 0
            for index in range(min(stop + _SUCCESSORS, length - 1), first - 1, -1):
                run = run + 1 if lines[z, line, np.uint64(index)] > SKIN_HU else 0
                if run > _SUCCESSORS:
                    last = index + _SUCCESSORS
                    break
            spans[k, line, 0], spans[k, line, 1] = first, last


@compile_kernel
def _list_points(inside: NDArray[np.bool_], points: NDArray[np.int64]) -> None:
    n = 0
    for z in range(inside.shape[0]):
        for i in range(inside.shape[1]):
            for j in range(inside.shape[2]):
                if inside[z, i, j]:
                    points[n, 0], points[n, 1], points[n, 2] = z, GRID_STEP * i, GRID_STEP * j
                    n += 1
