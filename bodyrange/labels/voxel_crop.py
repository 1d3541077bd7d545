"""A crop region applied to the voxel grid of a series, and to the masks of that series."""

from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from bodyrange.errors import BodyrangeError
from bodyrange.io import Series
from bodyrange.io.dicom_volume import DicomVolume
from bodyrange.io.formats.nifti import build_nifti_image
from bodyrange.io.grids import orthogonalize_grid, resample_nearest
from bodyrange.io.masks import Mask, add_header_names, read_header_names
from bodyrange.io.stacks import split_acquisitions
from bodyrange.io.volume_header import CropSlices, VolumeHeader, VoxelGrid
from bodyrange.labels.cropping import CropRegion
from bodyrange.labels.schema import Label
from bodyrange.models.volume import AIR_HU

_LENGTH_BIN_MM = 10.0
"""Lengths are rounded to this before comparison, so that the first of similar acquisitions is chosen."""


@dataclass(frozen=True, eq=False)
class VoxelCrop:
    """The voxels of a volume file, or of one acquisition of a DICOM series, that a region selects."""

    source: VolumeHeader | DicomVolume
    slices: CropSlices
    region: CropRegion
    """The region in the coordinates of ``source``."""
    acquisition_count: int = 1
    is_truncated: bool = False
    """Whether other acquisitions of the series contain more of the region."""

    @property
    def grid(self) -> VoxelGrid:
        return self.source.grid.crop(self.slices)

    @property
    def nifti_grid(self) -> VoxelGrid:
        """The grid of the crop as a NIfTI image. It differs from ``grid`` only if that is sheared."""
        return orthogonalize_grid(self.grid)

    @property
    def is_sheared(self) -> bool:
        return self.nifti_grid.shape != self.grid.shape

    @property
    def is_resampled(self) -> bool:
        return isinstance(self.source, DicomVolume) and self.source.is_resampled

    def build_image(self) -> Any:
        """Read the voxels into a nibabel image on ``nifti_grid``."""
        values = self.source.read_values(self.slices)
        fill_value = AIR_HU if values.min() < 0 else 0
        return build_nifti_image(
            resample_nearest(values, self.grid, self.nifti_grid, fill_value), self.nifti_grid
        )


def list_voxel_sources(series: Series) -> list[VolumeHeader | DicomVolume | None]:
    """Return the volume file of ``series``, or each of its acquisitions: None for an irregular one."""
    if header := series.instances[0].volume_header:
        return [header]
    stacks = split_acquisitions(series.stack) if series.stack else None
    return [DicomVolume.from_stack(stack) for stack in stacks or []]


def find_voxel_crop(series: Series, label: Label | None, region: CropRegion) -> VoxelCrop | None:
    """Apply ``region`` to the acquisition of ``series`` that contains most of it, or else to the longest.

    Returns None if no regular grid of the series intersects the region.
    """
    sources = list_voxel_sources(series)
    offsets_mm = [item.offset_mm for item in label.acquisitions] if label else []
    crops = []
    for source, offset_mm in zip(sources, offsets_mm or [0.0] * len(sources), strict=True):
        if source and offset_mm is not None:
            shifted = region.shift_z(-offset_mm)
            if crop_slices := shifted.get_slices(source.grid):
                crops.append(VoxelCrop(source, crop_slices, shifted, len(sources)))
    if len(sources) == 1 or not crops:
        return crops[0] if crops else None
    best = max(crops, key=lambda crop: (_get_binned_length(crop.grid), _get_binned_length(crop.source.grid)))
    region_length_mm = region.z_mm[1] - region.z_mm[0] if region.z_mm else 0.0
    scan_length_mm = label.z_mm.top - label.z_mm.bottom if label and label.z_mm else 0.0
    is_at_end = best.slices[2].start == 0 or best.slices[2].stop == best.source.grid.shape[2]
    missing_mm = min(region_length_mm, scan_length_mm) - np.ptp(best.grid.corners_mm[:, 2])
    tolerance_mm = _LENGTH_BIN_MM + best.grid.spacing_mm[2]
    return replace(best, is_truncated=is_at_end and missing_mm > tolerance_mm)


def _get_binned_length(grid: VoxelGrid) -> int:
    return round(np.ptp(grid.corners_mm[:, 2]) / _LENGTH_BIN_MM)


def get_mask_slices(region: CropRegion, mask_grid: VoxelGrid, mask_name: str) -> CropSlices:
    """Return the slices of ``region`` in a registered ``mask_grid``; raise ``bad_mask`` if there are none."""
    if crop_slices := region.get_slices(mask_grid):
        return crop_slices
    raise BodyrangeError(
        "bad_mask", f"{mask_name} does not intersect the part. Check that its geometry matches the scan's."
    )


def build_mask_image(mask: Mask, mask_grid: VoxelGrid, target: VoxelGrid) -> Any:
    """Read ``mask``, whose registered grid is ``mask_grid``, into a nibabel image on ``target``."""
    image = build_nifti_image(resample_nearest(mask.read_values(), mask_grid, target), target)
    if names := read_header_names(mask):
        add_header_names(image, names)
    return image
