"""Verification of the cascade's candidates from the surrounding bone. Not part of the paper.

The features are invariant to rotation and reflection. Each tissue channel is expanded in spherical
harmonics on concentric shells. A rotation mixes only the coefficients of one degree, by an
orthogonal matrix, so their dot products between shells do not change.
"""

from dataclasses import dataclass
from functools import cache

import numpy as np
from numpy.typing import NDArray
from scipy.special import sph_harm_y

from bodyrange.models.array_types import Floats, Indices
from bodyrange.models.numerics.jit import compile_kernel
from bodyrange.models.volume import AIR_HU, PIXEL_MM

SHELL_RADII_MM = np.arange(5.0, 46.0, 8.0)
DEGREE_COUNT = 9
CHANNEL_COUNT = 5
INVARIANT_COUNT = (
    CHANNEL_COUNT
    * len(SHELL_RADII_MM)
    * (2 + (DEGREE_COUNT - 1) * (CHANNEL_COUNT + len(SHELL_RADII_MM)))
    // 2
)

_CELLS_PER_SIDE = 26  # Side of the cube that contains the shells, in cells of 2×2×2 voxels.
_MEAN_SHIFT_SIGMA_MM = 12.0  # Width of the Gaussian mean-shift kernel.
_DUPLICATE_TOLERANCE_MM = 5.0
_NORM_EPSILON = 0.01  # Bands with a much smaller norm get a similarity near 0.
_BATCH_SIZE = 32

Hu = NDArray[np.int16]


def find_bone_centres(hu: Hu, positions_mm: Floats) -> Floats:
    """Move ``positions_mm`` to the local centre of bone by mean shift, and drop the duplicates.

    A carpus is thus described from its centre, whichever of its bones produced the interest point.
    """
    shifted_mm = np.array(positions_mm, np.float32)
    for position_mm in shifted_mm:
        _apply_mean_shift(hu, position_mm)
    return shifted_mm[
        np.sort(np.unique(np.round(shifted_mm / _DUPLICATE_TOLERANCE_MM), axis=0, return_index=True)[1])
    ]


def compute_shell_invariants(hu: Hu, positions_mm: Floats) -> Floats:
    """Compute the rotation-invariant features at ``positions_mm`` (grid coordinates) in ``hu``.

    Returns:
        ``[n, INVARIANT_COUNT]``: each shell's mean, then for each degree the norms and the cosine
        similarities between shells and between channels.
    """
    coefficients = _compute_harmonics(hu, positions_mm).reshape(
        len(positions_mm), CHANNEL_COUNT * len(SHELL_RADII_MM), DEGREE_COUNT**2
    )
    channel, shell = np.divmod(np.arange(coefficients.shape[1]), len(SHELL_RADII_MM))
    first, second = np.nonzero(np.triu((channel[:, None] == channel) | (shell[:, None] == shell), 1))
    parts = [coefficients[:, :, 0]]
    for degree in range(1, DEGREE_COUNT):
        band = coefficients[:, :, degree**2 : (degree + 1) ** 2]
        norms = np.linalg.norm(band, axis=2)
        unit = band / (norms[:, :, None] + _NORM_EPSILON)
        parts += [norms, (unit @ unit.transpose(0, 2, 1))[:, first, second]]
    return np.hstack(parts)


def _compute_harmonics(hu: Hu, positions_mm: Floats) -> Floats:
    """Return the coefficients around each position as ``[n, channel, shell, DEGREE_COUNT²]``."""
    offsets, shells = _build_shells()
    centres = np.floor(positions_mm / PIXEL_MM).astype(np.intp)
    out = np.empty((len(centres), CHANNEL_COUNT, len(shells), DEGREE_COUNT**2), np.float32)
    for first in range(0, len(centres), _BATCH_SIZE):
        batch = centres[first : first + _BATCH_SIZE]
        channel_values = np.empty((len(batch), CHANNEL_COUNT, len(offsets)), np.float32)
        for centre, cells in zip(batch, channel_values, strict=True):
            _measure_channels(_extract_cube(hu, centre), offsets, cells)
        for shell, (cell_range, basis) in enumerate(shells):
            product = channel_values.reshape(-1, len(offsets))[:, cell_range] @ basis
            out[first : first + _BATCH_SIZE, :, shell] = product.reshape(len(batch), CHANNEL_COUNT, -1)
    return out


def _extract_cube(hu: Hu, centre: Indices) -> Hu:
    """Return the voxels that the shells cover, with air outside the grid."""
    corner = centre + 1 - _CELLS_PER_SIDE
    low, high = np.clip(corner, 0, hu.shape), np.clip(corner + 2 * _CELLS_PER_SIDE, 0, hu.shape)
    cube = np.full((2 * _CELLS_PER_SIDE,) * 3, AIR_HU, np.int16)
    cube[tuple(map(slice, low - corner, high - corner, strict=True))] = hu[
        tuple(map(slice, low, high, strict=True))
    ]
    return cube


@cache
def _build_shells() -> tuple[Indices, list[tuple[slice, Floats]]]:
    """Return the cells by increasing radius, and each shell's cell range and weighted harmonics."""
    cells = np.argwhere(np.ones((_CELLS_PER_SIDE,) * 3, bool))
    offsets_mm = (cells - (_CELLS_PER_SIDE - 1) / 2) * 2 * PIXEL_MM
    radii_mm = np.linalg.norm(offsets_mm, axis=1)
    order = np.argsort(radii_mm, kind="stable")[: np.count_nonzero(radii_mm < SHELL_RADII_MM[-1] + 7)]
    (z, y, x), radii_mm = offsets_mm[order].T, radii_mm[order]
    polar, azimuth = np.arccos(z / radii_mm), np.arctan2(y, x)
    columns = []
    for degree in range(DEGREE_COUNT):
        for m in range(-degree, degree + 1):
            value = sph_harm_y(degree, abs(m), polar, azimuth) * np.sqrt(4 * np.pi * (2 if m else 1))
            columns.append(value.imag if m < 0 else value.real)
    basis, shells = np.column_stack(columns), []
    for shell_mm in SHELL_RADII_MM:
        cell_range = slice(*np.searchsorted(radii_mm, [shell_mm - 8, shell_mm + 8]))
        weights = 8 - np.abs(radii_mm[cell_range] - shell_mm)
        shells.append(
            (cell_range, (basis[cell_range] * (weights / weights.sum())[:, None]).astype(np.float32))
        )
    return cells[order], shells


@compile_kernel
def _measure_channels(cube: Hu, cells: Indices, out: Floats) -> None:
    """Write each cell's tissue, bone and dense-bone fractions and radial and tangential bone gradients."""
    for i in range(len(cells)):
        z, y, x = cells[i, 0], cells[i, 1], cells[i, 2]
        tissue = bone = dense = gz = gy = gx = 0
        for corner in range(8):
            dz, dy, dx = corner >> 2, corner >> 1 & 1, corner & 1
            hu = cube[np.uintp(2 * z + dz), np.uintp(2 * y + dy), np.uintp(2 * x + dx)]
            tissue += min(max(hu + 700, 0), 500)
            bone += min(max(hu - 80, 0), 160)
            level = min(max(hu - 80, 0), 720)
            dense += level
            gz, gy, gx = gz + (2 * dz - 1) * level, gy + (2 * dy - 1) * level, gx + (2 * dx - 1) * level
        radial = tangential = 0.0
        if dense:
            rz, ry, rx = (
                z - (_CELLS_PER_SIDE - 1) / 2,
                y - (_CELLS_PER_SIDE - 1) / 2,
                x - (_CELLS_PER_SIDE - 1) / 2,
            )
            radial = (gz * rz + gy * ry + gx * rx) ** 2 / (rz * rz + ry * ry + rx * rx)
            tangential = max(gz * gz + gy * gy + gx * gx - radial, 0.0)
        out[0, i], out[1, i], out[2, i] = tissue / 4000, bone / 1280, dense / 5760
        out[3, i], out[4, i] = np.sqrt(radial) / 1440, np.sqrt(tangential) / 1440


@compile_kernel
def _apply_mean_shift(hu: Hu, position_mm: Floats) -> None:
    radius = int(2.5 * _MEAN_SHIFT_SIGMA_MM / PIXEL_MM)
    weights = np.empty((3, 2 * radius + 1), np.float32)
    low, high = np.empty(3, np.intp), np.empty(3, np.intp)
    for _ in range(4):
        for axis in range(3):
            nearest = round(position_mm[axis] / PIXEL_MM)
            low[axis], high[axis] = max(nearest - radius, 0), min(nearest + radius + 1, hu.shape[axis])
            for i in range(low[axis], high[axis]):
                weights[axis, i - low[axis]] = np.exp(
                    -0.5 * ((i * PIXEL_MM - position_mm[axis]) / _MEAN_SHIFT_SIGMA_MM) ** 2
                )
        mass = sum_z = sum_y = sum_x = 0.0
        for z in range(low[0], high[0]):
            for y in range(low[1], high[1]):
                row, line, moment = hu[z, y, low[2] : high[2]], 0.0, 0.0
                for i in range(len(row)):
                    bone = weights[2, i] * min(max(row[i] - 80, 0), 120)
                    line, moment = line + bone, moment + bone * (low[2] + i)
                weight = weights[0, z - low[0]] * weights[1, y - low[1]]
                mass, sum_x = mass + weight * line, sum_x + weight * moment
                sum_z, sum_y = sum_z + weight * line * z, sum_y + weight * line * y
        if mass > 0:
            scale = PIXEL_MM / mass
            position_mm[0], position_mm[1], position_mm[2] = scale * sum_z, scale * sum_y, scale * sum_x


@dataclass(frozen=True)
class BoneCheck:
    """A linear classifier on the shell invariants; it generalizes from few people better than a forest.

    A linear score is unbounded, so an outlier such as an implant could outscore any wrist. The last
    weight therefore applies to the PCA reconstruction error.
    """

    mean: Floats
    std: Floats
    """The mean and the standard deviation of each invariant among wrists."""
    modes: Floats
    """``[mode, invariant]``: the principal components of the standardized invariants of wrists."""
    weights: Floats
    bias: Floats

    def compute_logits(self, invariants: Floats) -> Floats:
        """Return one logit per row of ``invariants``; above 0 means a wrist."""
        return compute_linear_features(invariants, self.mean, self.std, self.modes) @ self.weights + self.bias


def compute_linear_features(invariants: Floats, mean: Floats, std: Floats, modes: Floats) -> Floats:
    """Return the standardized ``invariants``, followed by the norm of their residual outside ``modes``."""
    deviations = (invariants - mean) / std
    residual_norms = np.linalg.norm(deviations - deviations @ modes.T @ modes, axis=1)
    return np.column_stack([deviations, residual_norms])
