"""The volumes that the models take, and the selection of CT slices along z (section 5)."""

from dataclasses import dataclass, field, replace
from itertools import product
from typing import Any

import numpy as np
from numpy.typing import ArrayLike, NDArray

from bodyrange.models.array_types import Doubles, Indices

PIXEL_MM = 2.0
AIR_HU = -1000
MAX_HU = 3000

STEP_MM = 4.0
_TARGET_STEP_COUNT = 48


def _make_axial_axes() -> Doubles:
    return np.array([[0.0, 1.0, 0.0], [1.0, 0.0, 0.0]])


@dataclass(frozen=True)
class Volume:
    """Slices with square pixels of ``PIXEL_MM``, at any spacing along z.

    Positions are in mm in the DICOM patient system: x to the left, y to the back, z to the head.
    """

    hu: NDArray[np.int16]
    """C-contiguous ``[z, y, x]``, from ``AIR_HU`` to ``MAX_HU``. Indices increase with the patient axes."""
    centres_mm: Doubles
    """``[z, 3]``: x, y and z of each slice's centre. z is strictly increasing."""
    axes: Doubles = field(default_factory=_make_axial_axes)
    """``[2, 3]``: the directions of the y and x indices, which leave the axial plane under gantry tilt."""

    @classmethod
    def from_axial_slices(cls, hu: NDArray[np.int16], z_mm: ArrayLike) -> Volume:
        """Build a volume of untilted slices that are centred on the z axis."""
        centres_mm = np.zeros((len(hu), 3))
        centres_mm[:, 2] = z_mm
        return cls(np.ascontiguousarray(hu, np.int16), centres_mm)

    @property
    def z_mm(self) -> Doubles:
        return self.centres_mm[:, 2]

    def select_slices(self, slices: slice | Indices) -> Volume:
        """Return the volume that consists of the given slices."""
        return replace(self, hu=np.ascontiguousarray(self.hu[slices]), centres_mm=self.centres_mm[slices])

    def get_position_mm(self, z_mm: ArrayLike, y: ArrayLike, x: ArrayLike) -> Doubles:
        """Return the patient position of pixel ``[y, x]`` on the slice that is centred at ``z_mm``.

        Positions between slices are interpolated. Each argument is a scalar, or a 1-D array for several
        points.
        """
        centre = np.array([np.interp(np.asarray(z_mm), self.z_mm, axis) for axis in self.centres_mm.T]).T
        offset = np.array([y, x]).T - (np.array(self.hu.shape[1:]) - 1) / 2
        return centre + PIXEL_MM * offset @ self.axes

    def to_oriented(self) -> OrientedVolume:
        """Return as many equally spaced slices over the same range, each a copy of the nearest one."""
        z_mm = np.linspace(self.z_mm[0], self.z_mm[-1], len(self.hu))
        first, last = (self.get_position_mm(z, 0, 0) for z in z_mm[[0, -1]])
        step = (last - first) / (len(z_mm) - 1) if len(z_mm) > 1 else (0, 0, STEP_MM)
        affine = np.vstack([np.column_stack([step, *PIXEL_MM * self.axes, first]), (0, 0, 0, 1)])
        return OrientedVolume(self.hu[_find_nearest_slices(self.z_mm, z_mm)], affine)


@dataclass(frozen=True)
class OrientedVolume:
    """Parallel, equally spaced slices in any plane and of any modality."""

    values: NDArray[Any]
    """``[slice, row, column]``: HU for CT, and magnitudes on any scale for MR."""
    affine: Doubles
    """``[4, 4]``: maps ``(slice, row, column, 1)`` to ``(x, y, z, 1)`` in mm in the DICOM patient system."""

    @property
    def corners_mm(self) -> Doubles:
        """``[8, 3]``: x, y and z of the centres of the corner voxels."""
        indices = np.array(list(product(*((0, count - 1) for count in self.values.shape))))
        return indices @ self.affine[:3, :3].T + self.affine[:3, 3]


def select_slice_indices(z_mm: Doubles, step_mm: float | None = STEP_MM) -> Indices:
    """Return indices into the ascending ``z_mm``: about one every ``step_mm``, including both ends.

    If ``step_mm`` is None, the step grows with the scan's length, up to the limit that the default
    method's accuracy allows.
    """
    step_mm = step_mm or min(max((z_mm[-1] - z_mm[0]) / _TARGET_STEP_COUNT, STEP_MM), 2 * STEP_MM)
    count = max(2, round((z_mm[-1] - z_mm[0]) / step_mm) + 1)
    return np.unique(_find_nearest_slices(z_mm, np.linspace(z_mm[0], z_mm[-1], count)))


def sample_uniform_levels(z_mm: Doubles) -> tuple[Doubles, Indices]:
    """Return positions ``STEP_MM`` apart from the lowest slice, and the nearest slice index for each."""
    levels_mm = np.arange(z_mm[0], z_mm[-1] + 1e-6, STEP_MM)
    return levels_mm, _find_nearest_slices(z_mm, levels_mm)


def _find_nearest_slices(z_mm: Doubles, levels_mm: Doubles) -> Indices:
    return np.interp(levels_mm, z_mm, np.arange(len(z_mm))).round().astype(np.intp)
