"""A volume in the orientation that the networks expect: its field of view, sampling and windowing."""

from dataclasses import dataclass
from functools import cached_property

import numpy as np
from numpy.typing import ArrayLike, NDArray

from bodyrange.models.array_types import Doubles, FixedArray, Floats, Indices
from bodyrange.models.atlas.networks import FRACTION_BITS
from bodyrange.models.numerics.jit import compile_kernel
from bodyrange.models.volume import AIR_HU, PIXEL_MM, Volume

_MIN_FIELD_HU = -980
_MIN_TISSUE_HU = -930
"""Separates lung from air."""
_BORDER_PIXELS = 3
_FIELD_SAMPLE_SLICES = 24
_TRUNCATION_THRESHOLD = 0.3
_NARROW_FIELD_MM = 270.0
"""No adult's trunk fits in a field of view of this width."""

_QUARTER_TURN = np.array([[0, -1], [1, 0]])
_MUSCLE_HU = 10


@dataclass(frozen=True)
class FieldOfView:
    """The in-plane area that the scanner reconstructed. Outside it, the pixels are air or padding."""

    mask: NDArray[np.bool_]
    """``[y, x]``: the convex area in which at least one slice is denser than blank air."""
    border_tissue_fraction: float
    """The fraction of the mask's border that is tissue. It is high if the field truncates the body."""

    @classmethod
    def from_slices(cls, hu: NDArray[np.int16]) -> FieldOfView:
        """Estimate the field of view from a sample of the slices ``hu[z, y, x]``."""
        sampled = hu[:: 1 + len(hu) // _FIELD_SAMPLE_SLICES]
        mask = sampled.max(axis=0) > _MIN_FIELD_HU
        mask = _fill_rows(mask) & _fill_rows(np.ascontiguousarray(mask.T)).T
        inner = _erode_mask(mask, _BORDER_PIXELS - 1)
        border = np.flatnonzero(inner & ~_erode_mask(inner, 1))
        is_tissue = sampled.reshape(len(sampled), -1).take(border, axis=1) > _MIN_TISSUE_HU
        return cls(mask, np.count_nonzero(is_tissue) / max(is_tissue.size, 1))

    @property
    def is_truncating_body(self) -> bool:
        return self.border_tissue_fraction > _TRUNCATION_THRESHOLD

    @property
    def size_mm(self) -> Doubles:
        """The size along y and x. It is less than the image's if a small field was padded."""
        return PIXEL_MM * (np.ptp(self._corners, axis=0) + 1.0)

    @property
    def centre(self) -> Doubles:
        """The y and x index of the centre."""
        return self._corners.mean(axis=0)

    @cached_property
    def _corners(self) -> Indices:
        """``[(first, last), (y, x)]``: the bounds of the mask if it truncates the body, else of the image."""
        if not self.is_truncating_body:
            return np.array([(0, 0), np.subtract(self.mask.shape, 1)])
        return np.array([np.flatnonzero(self.mask.any(axis=axis))[[0, -1]] for axis in (1, 0)]).T

    def contains(self, indices: Doubles) -> NDArray[np.bool_]:
        """Return whether each of ``indices[..., (y, x)]`` lies in the field of view."""
        rounded, (height, width) = np.rint(indices).astype(np.intp), self.mask.shape
        y, x = rounded[..., 0], rounded[..., 1]
        in_image = (y >= 0) & (y < height) & (x >= 0) & (x < width)
        return in_image & self.mask.take(y * width + x, mode="clip")


@dataclass(frozen=True)
class UprightVolume:
    """A view of a volume as head-up and supine, regardless of its declared orientation.

    Its z is the volume's z times ``direction``. Its y increases towards the patient's back and its x
    towards the patient's left. All three are in mm.
    """

    volume: Volume
    direction: int
    quarter_turns: int
    is_mirrored: bool = False
    """Whether the header also swaps left and right."""

    @cached_property
    def field_of_view(self) -> FieldOfView:
        return FieldOfView.from_slices(self.volume.hu)

    @property
    def z_mm(self) -> Doubles:
        """The slice positions, ascending."""
        return (self.direction * self.volume.z_mm)[:: self.direction]

    @property
    def field_centre_mm(self) -> Doubles:
        return PIXEL_MM * self.field_of_view.centre @ self._rotation

    @property
    def field_size_mm(self) -> Doubles:
        return self.field_of_view.size_mm @ np.abs(self._rotation)

    @property
    def is_narrow(self) -> bool:
        """Whether the field of view is a targeted one, which cuts through the body."""
        return bool(self.field_size_mm[1] <= _NARROW_FIELD_MM and self.field_of_view.is_truncating_body)

    def is_in_field(self, positions_mm: ArrayLike) -> NDArray[np.bool_]:
        """Return whether each of ``positions_mm[..., (y, x)]`` lies in the field of view."""
        return self.field_of_view.contains(self._to_pixel_indices(positions_mm))

    def sample_tissue_positions_mm(self, bottom_mm: float, top_mm: float) -> Doubles:
        """Return ``[point, (y, x)]``: a coarse sample of the voxels denser than fat in the given z range."""
        rows = np.unique(self._to_slice_indices(np.linspace(bottom_mm, top_mm, 12)).round().astype(int))
        return 4 * PIXEL_MM * np.argwhere(self.volume.hu[rows, ::4, ::4] > _MUSCLE_HU)[:, 1:] @ self._rotation

    def sample_hu(self, z_mm: Doubles, origins_mm: ArrayLike, y_mm: Doubles, x_mm: Doubles) -> Floats:
        """Return ``[z, y, x]``: the HU interpolated on a grid.

        Args:
            z_mm: The position of each output slice.
            origins_mm: The grid's origin (y, x): one for all slices, or one per slice.
            y_mm: The rows' offsets from the origin.
            x_mm: The columns' offsets from the origin.
        """
        origins = self._to_pixel_indices(origins_mm) + np.zeros((len(z_mm), 1))
        is_transposed = self.quarter_turns % 2
        offsets_mm = (x_mm, y_mm) if is_transposed else (y_mm, x_mm)
        signs = self._rotation.sum(axis=1)
        y, x = (origins[:, axis, None] + signs[axis] / PIXEL_MM * offsets_mm[axis] for axis in (0, 1))
        hu = sample_grids(self.volume.hu, self._to_slice_indices(z_mm), y, x)
        return np.ascontiguousarray(hu.swapaxes(1, 2)) if is_transposed else hu

    def to_patient_mm(self, positions_mm: Doubles) -> Doubles:
        """Convert ``[point, (z, y, x)]`` to ``[point, (x, y, z)]`` in the declared patient system."""
        return self.volume.get_position_mm(
            self.direction * positions_mm[:, 0], *self._to_pixel_indices(positions_mm[:, 1:]).T
        )

    @cached_property
    def _rotation(self) -> NDArray[np.int64]:
        """The in-plane transform. Swapping head and feet is a rotation about y, so it also mirrors x."""
        sideways = -self.direction if self.is_mirrored else self.direction
        return np.linalg.matrix_power(_QUARTER_TURN, self.quarter_turns) * [1, sideways]

    def _to_pixel_indices(self, positions_mm: ArrayLike) -> Doubles:
        return np.asarray(positions_mm) @ self._rotation.T / PIXEL_MM

    def _to_slice_indices(self, z_mm: Doubles) -> Doubles:
        return np.interp(self.direction * z_mm, self.volume.z_mm, np.arange(len(self.volume.z_mm)))


def _fill_rows(mask: NDArray[np.bool_]) -> NDArray[np.bool_]:
    """Fill each row of ``mask`` between its first and last true pixel."""
    columns = np.arange(mask.shape[1], dtype=np.int16)
    first, last = columns[mask.argmax(axis=1)], columns[-1 - mask[:, ::-1].argmax(axis=1)]
    last[~mask.any(axis=1)] = -1
    return (first[:, None] <= columns) & (columns <= last[:, None])


def _erode_mask(mask: NDArray[np.bool_], distance: int) -> NDArray[np.bool_]:
    """Return the pixels whose four neighbours at ``distance`` lie in ``mask``."""
    inner = np.zeros_like(mask)
    inner[distance:-distance, distance:-distance] = (
        mask[: -2 * distance, distance:-distance]
        & mask[2 * distance :, distance:-distance]
        & mask[distance:-distance, : -2 * distance]
        & mask[distance:-distance, 2 * distance :]
    )
    return inner


def sample_grids(hu: NDArray[np.int16], z: Doubles, y: Doubles, x: Doubles) -> Floats:
    """Return ``[k, i, j]``: trilinear samples of ``hu`` at indices ``z[k]``, ``y[k, i]`` and ``x[k, j]``.

    ``z`` must lie within the volume. Samples outside it in y or x are air.
    """
    out = np.empty((len(z), y.shape[1], x.shape[1]), np.float32)
    indices = (np.ascontiguousarray(axis, np.float32) for axis in (z, y, x))
    buffers = (
        np.empty(hu.shape[2] + 1, np.float32),
        np.empty(x.shape[1], np.uint32),
        np.empty(x.shape[1], np.float32),
    )
    _interpolate_trilinear(hu, *indices, *buffers, out)
    return out


def apply_input_windows(hu: Floats, slice_count: int) -> FixedArray:
    """Return the networks' input ``[z, y, x, 3]``: the soft-tissue, air and bone windows of ``hu``.

    It is padded to ``slice_count`` slices with zeros, a value that no tissue produces.
    """
    out = np.empty((slice_count, *hu.shape[1:], 3), np.int16)
    out[len(hu) :] = 0
    _fill_windows(hu.reshape(-1), out.reshape(-1))
    return out


@compile_kernel
def _fill_windows(hu: Floats, out: FixedArray) -> None:
    zero, unit = np.float32(0), np.float32(2**FRACTION_BITS)
    for i in range(len(hu)):
        soft = min(max((hu[i] - np.float32(40)) / np.float32(100), np.float32(-1.7)), np.float32(2))
        air = min(hu[i] / np.float32(500) + np.float32(1), np.float32(0.6))
        bone = min(max(hu[i] / np.float32(300) - np.float32(0.5), zero), np.float32(3))
        out[3 * i] = np.int32(np.rint(unit * soft))
        out[3 * i + 1] = np.int32(np.rint(unit * air))
        out[3 * i + 2] = np.int32(np.rint(unit * bone))


@compile_kernel
def _interpolate_trilinear(
    hu: NDArray[np.int16],
    z: Floats,
    y: Floats,
    x: Floats,
    line: Floats,
    columns: NDArray[np.uint32],
    weights: Floats,
    out: Floats,
) -> None:
    """Blend four rows into ``line``, whose extra last pixel is air, and then sample ``line`` along x."""
    depth, height, width = hu.shape
    line[width] = AIR_HU
    for k in range(len(z)):
        first, stop = width, 0
        for j in range(len(columns)):
            if 0 <= x[k, j] < width - 1:
                column = int(x[k, j])
                columns[j], weights[j] = column, x[k, j] - column
                first, stop = min(first, column), max(stop, column + 2)
            else:
                columns[j], weights[j] = width - 1, 1
        line[width - 1] = AIR_HU
        below, dz = int(z[k]), z[k] - np.floor(z[k])
        above = min(below + 1, depth - 1)
        for i in range(y.shape[1]):
            if not 0 <= y[k, i] < height - 1:
                for j in range(len(columns)):
                    out[k, i, j] = AIR_HU
                continue
            row, dy = int(y[k, i]), y[k, i] - np.floor(y[k, i])
            for c in range(np.uint64(first), np.uint64(stop)):
                low, high = np.float32(hu[below, row, c]), np.float32(hu[above, row, c])
                low += dy * (np.float32(hu[below, row + 1, c]) - low)
                high += dy * (np.float32(hu[above, row + 1, c]) - high)
                line[c] = low + dz * (high - low)
            for j in range(len(columns)):
                left = line[columns[j]]
                out[k, i, j] = left + weights[j] * (line[columns[j] + np.uint32(1)] - left)
