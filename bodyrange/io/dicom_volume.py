"""A DICOM series as one regular voxel grid at full resolution, for conversion to a volume file."""

from collections import defaultdict
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from bodyrange.errors import BodyrangeError
from bodyrange.io.instance import Frame
from bodyrange.io.pixels import read_frames
from bodyrange.io.stacks import Slice, SliceStack
from bodyrange.io.volume_header import CropSlices, VoxelGrid, rescale_values

_MAX_POSITION_ERROR = 0.2
"""Largest distance of a corner pixel from its grid position, in voxels. Headers round their positions."""
_MAX_UPSAMPLING = 8
"""Bounds the slice count of a resampled series, as a multiple of the count at its mean spacing."""
_FULL_RESOLUTION_MM = 1e-3


@dataclass(frozen=True, eq=False)
class DicomVolume:
    """The slices of one acquisition, indexed ``[column, row, slice]``. Slices may be missing."""

    grid: VoxelGrid
    slices: dict[int, Slice]
    """By index along the third axis."""
    is_resampled: bool = False
    """Whether the slice spacing varies, so that each index has the nearest slice instead of its own."""

    @classmethod
    def from_stack(cls, stack: SliceStack) -> DicomVolume | None:
        """Return the volume, or None unless the slices are parallel, equal in size and on one line."""
        (first_instance, first_frame), positions_mm = stack.slices[0], stack.positions_mm
        if len(stack.get_distinct_indices()) < len(stack.slices):
            return None
        if any(frame.plane.shape != first_frame.plane.shape for _, frame in stack.slices):
            return None
        first_grid = make_frame_grid(first_frame, first_instance.metadata.thickness_mm or 1.0)
        if len(stack.slices) == 1:
            return cls(first_grid, {0: stack.slices[0]})
        corners_mm = np.array([make_frame_grid(frame, 1.0).corners_mm for _, frame in stack.slices])

        def make_grid(slice_count: int) -> VoxelGrid:
            affine = first_grid.affine.copy()
            affine[:, 2] = (corners_mm[-1, 0] - corners_mm[0, 0]) / (slice_count - 1)
            return VoxelGrid((*first_grid.shape[:2], slice_count), affine)

        steps_mm = np.diff(positions_mm)
        indices = np.cumsum([0, *np.maximum(np.round(steps_mm / np.median(steps_mm)), 1)]).astype(int)
        grid = make_grid(int(indices[-1]) + 1)
        corners = grid.to_indices(corners_mm)
        errors = np.abs(corners - corners[0] - np.outer(indices, [0, 0, 1])[:, None])
        is_on_grid = errors.max() <= _MAX_POSITION_ERROR
        has_gaps = bool(stack.describe_gaps())
        if is_on_grid and (has_gaps or grid.shape[2] == len(stack.slices)):
            return cls(grid, dict(zip(indices.tolist(), stack.slices, strict=True)))
        is_parallel = np.ptp(corners[..., 2], axis=1).max() <= _MAX_POSITION_ERROR
        if has_gaps or not is_parallel or errors[..., :2].max() > _MAX_POSITION_ERROR:
            return None
        # The smallest step is often a single short one, where two spacings meet.
        step_mm = max(np.sort(steps_mm)[:2].max(), steps_mm.mean() / _MAX_UPSAMPLING)
        slice_count = round(np.ptp(positions_mm) / step_mm) + 1
        levels_mm = np.linspace(positions_mm[0], positions_mm[-1], slice_count)
        nearest = np.interp(levels_mm, positions_mm, range(len(positions_mm))).round().astype(int)
        slices = dict(enumerate(stack.slices[index] for index in nearest))
        return cls(make_grid(slice_count), slices, is_resampled=True)

    def describe_missing_slices(self, crop_slices: CropSlices) -> str | None:
        """Return a message if the series lacks any slice in ``crop_slices``, otherwise None."""
        indices = range(crop_slices[2].start, crop_slices[2].stop)
        if not (missing_count := sum(index not in self.slices for index in indices)):
            return None
        return (
            f"The series lacks {missing_count} of the crop's {len(indices)} slices at a spacing of "
            f"{self.grid.spacing_mm[2]:.3g} mm, and a NIfTI file cannot represent a gap."
        )

    def read_values(self, crop_slices: CropSlices) -> NDArray:
        """Decode the rescaled values in ``crop_slices``, of which no slice may be missing.

        They are int16 if that is lossless, otherwise float32. Raises ``damaged`` if decoding fails.
        """
        columns, rows, slice_range = crop_slices
        indices = range(slice_range.start, slice_range.stop)
        indices_by_file: dict[int, list[int]] = defaultdict(list)
        for index in sorted(indices, key=lambda index: self.slices[index].frame.number):
            indices_by_file[id(self.slices[index].instance)].append(index)
        images = {}
        for file_indices in indices_by_file.values():
            instance = self.slices[file_indices[0]].instance
            assert instance.layout
            frames = [self.slices[index].frame for index in file_indices]
            decoded = read_frames(instance.file, instance.layout, frames, _FULL_RESOLUTION_MM)
            for index, frame, values in zip(file_indices, frames, decoded, strict=True):
                if not isinstance(values, np.ndarray):
                    raise BodyrangeError("damaged", f"{instance.file.name} is damaged: {values}.")
                images[index] = rescale_values(values[rows, columns], frame.slope, frame.intercept)
        return np.array([images[index] for index in indices]).T


def make_frame_grid(frame: Frame, step_mm: float) -> VoxelGrid:
    """Return the grid of ``frame`` as one slice with a thickness of ``step_mm``."""
    plane = frame.plane
    (rows, columns), (row_mm, column_mm) = plane.shape, plane.spacing_mm
    steps_mm = np.array([plane.x_direction, plane.y_direction, plane.normal]).T * [column_mm, row_mm, step_mm]
    origin_mm = np.subtract(frame.centre_mm, plane.half_diagonal_mm)
    return VoxelGrid((columns, rows, 1), np.column_stack([steps_mm, origin_mm]))
