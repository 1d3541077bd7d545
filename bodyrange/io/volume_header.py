"""The header of a NIfTI, NRRD or MetaImage file: its voxel grid and the location of its voxel data."""

import math
import re
from dataclasses import dataclass
from itertools import product
from typing import Any, Literal

import numpy as np
from numpy.typing import ArrayLike, NDArray

from bodyrange.errors import BodyrangeError
from bodyrange.io.files import (
    READ_ERRORS,
    TRUNCATED_REASON,
    Compression,
    InputFile,
    describe_read_error,
    open_decompressed,
)
from bodyrange.label_warnings import LabelWarning

FormatName = Literal["NIfTI", "NRRD", "MetaImage"]
CropSlices = tuple[slice, slice, slice]

OFFSET_FROM_END = -1
"""Offset value which means that the voxel data occupies the last bytes of the file."""
VOXEL_TOLERANCE = 0.25
"""Positions that differ by less than this fraction of a voxel are treated as equal."""
_CHUNK_BYTES = 16 << 20
_MULTI_FILE_PATTERN = re.compile(r"LIST( +\w+)?|.*%[0-9]*d.*( +-?[0-9]+){2,4}")


@dataclass(frozen=True, eq=False)
class VoxelGrid:
    """Shape and position of a volume. As in ITK and nibabel, the first index varies fastest in a file."""

    shape: tuple[int, int, int]
    affine: NDArray[np.float64]
    """``[3, 4]``: maps voxel indices to mm in the DICOM patient coordinate system (LPS)."""
    alternative: VoxelGrid | None = None
    """The qform of a NIfTI header, if it contradicts the sform in ``affine``."""

    def __str__(self) -> str:
        shape, spacing, origin = (
            separator.join(f"{number + 0:.6g}" for number in np.round(numbers, 3))
            for separator, numbers in (
                (" × ", self.shape),
                (" × ", self.spacing_mm),
                (", ", self.affine[:, 3]),
            )
        )
        axes = "".join(
            ("LPS" if step[axis] > 0 else "RAI")[axis]
            for step in self.affine[:, :3].T
            for axis in [int(np.abs(step).argmax())]
        )
        text = f"{shape} voxels of {spacing} mm, axes {axes}, origin ({origin})"
        return f"{text} by its sform, and {self.alternative} by its qform" if self.alternative else text

    @property
    def spacing_mm(self) -> NDArray[np.float64]:
        return np.linalg.norm(self.affine[:, :3], axis=0)

    def to_position_mm(self, indices: ArrayLike) -> NDArray[np.float64]:
        """Convert ``indices`` ``[..., 3]`` to patient coordinates ``[..., 3]``."""
        return np.asarray(indices) @ self.affine[:, :3].T + self.affine[:, 3]

    def to_indices(self, positions_mm: ArrayLike) -> NDArray[np.float64]:
        """Convert patient coordinates ``[..., 3]`` to fractional indices ``[..., 3]``."""
        return (np.asarray(positions_mm) - self.affine[:, 3]) @ np.linalg.inv(self.affine[:, :3]).T

    @property
    def corners_mm(self) -> NDArray[np.float64]:
        """``[8, 3]``: the positions of the centres of the corner voxels."""
        return self.to_position_mm(list(product(*((0, size - 1) for size in self.shape))))

    def is_same_grid(self, other: VoxelGrid) -> bool:
        """Return whether every voxel has the same index and, within rounding, position in both grids."""
        max_distance_mm = np.linalg.norm(self.corners_mm - other.corners_mm, axis=1).max()
        return self.shape == other.shape and bool(max_distance_mm <= VOXEL_TOLERANCE * self.spacing_mm.min())

    def crop(self, crop_slices: CropSlices) -> VoxelGrid:
        """Return the grid of the voxels in ``crop_slices``."""
        first, second, third = (axis.stop - axis.start for axis in crop_slices)
        origin_mm = self.to_position_mm([axis.start for axis in crop_slices])
        return VoxelGrid((first, second, third), np.column_stack([self.affine[:, :3], origin_mm]))

    @property
    def is_placeholder(self) -> bool:
        """Whether this is the default geometry of a plain array: 1 mm spacing and origin 0."""
        return bool((self.spacing_mm == 1).all() and not self.affine[:, 3].any())

    @property
    def full_slices(self) -> CropSlices:
        first, second, third = (slice(0, size) for size in self.shape)
        return first, second, third

    def crop_to_z_range(self, bottom_mm: float, top_mm: float) -> CropSlices | None:
        """Select the slices whose centres lie between ``bottom_mm`` and ``top_mm``.

        If no centre does, select the nearest slice; return None if that is more than one step away.
        """
        axis = int(np.abs(self.affine[2, :3] / self.spacing_mm).argmax())
        middle, step_mm = (np.array(self.shape) - 1) / 2, self.affine[2, axis]
        z_mm = self.to_position_mm(middle)[2] + step_mm * (np.arange(self.shape[axis]) - middle[axis])
        outside_mm = np.maximum(bottom_mm - z_mm, z_mm - top_mm)
        if outside_mm.min() > abs(step_mm):
            return None
        inside = np.flatnonzero(outside_mm <= 0).tolist() or [int(outside_mm.argmin())]
        crop_slices = list(self.full_slices)
        crop_slices[axis] = slice(inside[0], inside[-1] + 1)
        return crop_slices[0], crop_slices[1], crop_slices[2]

    def crop_to_box(self, box_mm: NDArray[np.float64]) -> CropSlices | None:
        """Return the smallest crop that contains every voxel overlapping the box, or None if none does.

        ``box_mm`` is ``[3, 2]``: the minimum and maximum of x, y and z.
        """
        grid_corners_mm = self.to_position_mm(list(product(*((-0.5, n - 0.5) for n in self.shape))))
        min_mm = np.maximum(box_mm[:, 0], grid_corners_mm.min(axis=0))
        max_mm = np.minimum(box_mm[:, 1], grid_corners_mm.max(axis=0))
        if (min_mm > max_mm).any():
            return None
        corners_mm = np.array(list(product(*zip(min_mm, max_mm, strict=True))))
        indices = self.to_indices(corners_mm).T
        starts = np.maximum(np.floor(indices.min(axis=1) + 0.5), 0).astype(int).tolist()
        stops = np.minimum(np.floor(indices.max(axis=1) + 1.5), self.shape).astype(int).tolist()
        first, second, third = map(slice, starts, stops, strict=True)
        return (first, second, third) if all(np.less(starts, stops)) else None


@dataclass(frozen=True, eq=False)
class VolumeHeader:
    """Geometry, data type and data location of a volume file."""

    format: FormatName
    header_file: InputFile
    data_file: InputFile
    """The file that contains the voxel data: ``header_file``, unless ``data_names`` is set."""
    grid: VoxelGrid
    dtype: np.dtype
    offset: int
    """Offset of the first voxel; if compressed, in decompressed bytes from ``compressed_offset``."""
    data_names: tuple[str, ...] = ()
    """Candidate names of the data file, if it is separate from the header."""
    compressed_offset: int | None = None
    compression: Compression = "zlib"
    channel_count: int = 1
    """Number of interleaved values per voxel."""
    volume_count: int = 1
    """Number of consecutive volumes in the file."""
    slope: float = 1.0
    intercept: float = 0.0
    warnings: tuple[LabelWarning, ...] = ()

    @property
    def name(self) -> str:
        return self.header_file.name

    @property
    def data_bytes(self) -> int:
        """Uncompressed size of all voxel data."""
        return self.channel_count * math.prod(self.grid.shape) * self.volume_count * self.dtype.itemsize

    def read_stored_values(self) -> NDArray:
        """Read all voxels as ``[channel, *grid.shape, volume]``, without applying slope or intercept."""
        data = bytearray()
        try:
            with self.data_file.open() as file_stream:
                stream: Any = file_stream
                if self.compressed_offset is not None:
                    stream = open_decompressed(file_stream, self.compressed_offset, self.compression)
                stream.seek(self.offset)
                while len(data) < self.data_bytes:
                    if not (chunk := stream.read(min(self.data_bytes - len(data), _CHUNK_BYTES))):
                        raise EOFError(TRUNCATED_REASON)
                    data += chunk
                stream.read(1)  # Reading past the end verifies the checksum.
        except READ_ERRORS as error:
            raise BodyrangeError(
                "damaged", f"{self.data_file.name} is damaged: {describe_read_error(error)}"
            ) from error
        shape = (self.channel_count, *self.grid.shape, self.volume_count)
        return np.frombuffer(data, self.dtype).reshape(shape, order="F")

    def read_values(self, crop_slices: CropSlices | None = None) -> NDArray:
        """Read the rescaled voxels in ``crop_slices``. Volumes and channels, if several, are the last axes."""
        values = np.moveaxis(self.read_stored_values()[:, *(crop_slices or self.grid.full_slices)], 0, -1)
        values = values.squeeze(tuple(axis for axis in (3, 4) if values.shape[axis] == 1))
        if (self.slope, self.intercept) == (1, 0):
            return values.copy("F") if crop_slices else values  # A view would retain the full volume.
        return rescale_values(values, self.slope, self.intercept)


def rescale_values(values: NDArray, slope: float, intercept: float) -> NDArray:
    """Apply ``slope`` and ``intercept``. The result is int16 if that is lossless, otherwise float32."""
    rescaled = values.astype(np.float32) * np.float32(slope) + np.float32(intercept)
    with np.errstate(invalid="ignore"):
        integers = rescaled.astype(np.int16)
    return integers if np.array_equal(integers, rescaled) else rescaled


def is_multi_file_name(data_name: str) -> bool:
    """Return whether an NRRD or MetaImage data file name denotes a list or a numbered pattern."""
    return bool(_MULTI_FILE_PATTERN.fullmatch(data_name))


def make_orientation_warning(format_name: FormatName) -> LabelWarning:
    return LabelWarning(
        "no_orientation",
        f"The {format_name} header states no orientation; its third axis was taken to point to the head.",
    )
