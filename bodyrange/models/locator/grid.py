"""Resampling of volumes in any plane onto one isotropic grid in the patient system."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from bodyrange.models.array_types import Doubles, Floats
from bodyrange.models.numerics.jit import compile_kernel
from bodyrange.models.volume import OrientedVolume

_MAX_GRID_MM = np.array([2200.0, 640.0, 640.0])
"""A larger field, which only a wrong header gives, is cropped around its centre."""


@dataclass(frozen=True)
class PatientGrid:
    """Cubic voxels ``[z, y, x]``, whose indices increase with the patient axes."""

    values: Floats
    """0 where ``is_imaged`` is False."""
    is_imaged: NDArray[np.bool_]
    origin_mm: Doubles
    """z, y and x of the first voxel's centre."""


def resample_to_grid(volumes: Sequence[OrientedVolume], voxel_mm: float) -> PatientGrid:
    """Interpolate ``volumes`` on a grid that contains them all. Where they overlap, the first one counts."""
    corners_mm = np.concatenate([volume.corners_mm for volume in volumes])[:, ::-1]
    size_mm = np.minimum(np.ptp(corners_mm, axis=0), _MAX_GRID_MM)
    shape = np.rint(size_mm / voxel_mm).astype(int) + 1
    origin_mm = (corners_mm.min(axis=0) + corners_mm.max(axis=0) - voxel_mm * (shape - 1)) / 2
    grid_affine = np.eye(4)
    grid_affine[:3] = np.column_stack([voxel_mm * np.eye(3), origin_mm])[::-1]
    values, is_imaged = np.zeros(shape, np.float32), np.zeros(shape, bool)
    for volume in volumes:
        binned = _bin_voxels(volume, voxel_mm)
        # A slab thinner than a voxel must still fill one layer of the grid.
        margins = 0.501 * np.maximum(voxel_mm / np.linalg.norm(binned.affine[:3, :3], axis=0), 1)
        _interpolate(binned.values, np.linalg.inv(binned.affine) @ grid_affine, margins, values, is_imaged)
    return PatientGrid(values, is_imaged, origin_mm)


def _bin_voxels(volume: OrientedVolume, voxel_mm: float) -> OrientedVolume:
    """Average neighbouring voxels along each axis that is much finer than the grid, to avoid aliasing."""
    values, affine = volume.values, volume.affine.copy()
    for axis in range(3):
        factor = int(np.clip(voxel_mm / np.linalg.norm(affine[:3, axis]) + 0.1, 1, values.shape[axis]))
        if factor > 1:
            rows, stop = np.moveaxis(values, axis, 0), values.shape[axis] // factor * factor
            total = rows[:stop:factor].astype(np.float32)
            for offset in range(1, factor):
                total += rows[offset:stop:factor]
            values = np.moveaxis(total / np.float32(factor), 0, axis)
            affine[:3, 3] += affine[:3, axis] * (factor - 1) / 2
            affine[:3, axis] *= factor
    return OrientedVolume(np.require(values, np.float32, ["C", "W"]), affine)


@compile_kernel
def _interpolate(
    source: Floats, matrix: Doubles, margins: Doubles, values: Floats, is_imaged: NDArray[np.bool_]
) -> None:
    """Fill the voxels that ``matrix`` maps to within ``margins`` of the indices of ``source``."""
    last_u, last_v, last_w = source.shape[0] - 1, source.shape[1] - 1, source.shape[2] - 1
    for k in range(values.shape[0]):
        for i in range(values.shape[1]):
            for j in range(values.shape[2]):
                u = matrix[0, 0] * k + matrix[0, 1] * i + matrix[0, 2] * j + matrix[0, 3]
                v = matrix[1, 0] * k + matrix[1, 1] * i + matrix[1, 2] * j + matrix[1, 3]
                w = matrix[2, 0] * k + matrix[2, 1] * i + matrix[2, 2] * j + matrix[2, 3]
                if is_imaged[k, i, j] or not (
                    -margins[0] <= u <= last_u + margins[0]
                    and -margins[1] <= v <= last_v + margins[1]
                    and -margins[2] <= w <= last_w + margins[2]
                ):
                    continue
                u, v, w = min(max(u, 0.0), last_u), min(max(v, 0.0), last_v), min(max(w, 0.0), last_w)
                u0, v0, w0 = int(u), int(v), int(w)
                u1, v1, w1 = min(u0 + 1, last_u), min(v0 + 1, last_v), min(w0 + 1, last_w)
                u, v, w = u - u0, v - v0, w - w0
                near = (1 - v) * ((1 - w) * source[u0, v0, w0] + w * source[u0, v0, w1])
                near += v * ((1 - w) * source[u0, v1, w0] + w * source[u0, v1, w1])
                far = (1 - v) * ((1 - w) * source[u1, v0, w0] + w * source[u1, v0, w1])
                far += v * ((1 - w) * source[u1, v1, w0] + w * source[u1, v1, w1])
                values[k, i, j], is_imaged[k, i, j] = (1 - u) * near + u * far, True
