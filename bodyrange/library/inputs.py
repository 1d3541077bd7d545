"""Adapters for the input types of the library, and cropping that preserves the input type.

Every adapter has ``find_series``. Those for in-memory images also have ``grid`` and ``crop``.
"""

import os
import sys
from collections.abc import Callable, Sequence
from copy import deepcopy
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from bodyrange.errors import BodyrangeError
from bodyrange.io import DiscoveryResult, Instance, Series, find_series
from bodyrange.io.discovery import encode_dataset, find_series_in_datasets
from bodyrange.io.formats import nifti
from bodyrange.io.grids import orthogonalize_grid, register_grid, resample_nearest
from bodyrange.io.grouping import group_instances
from bodyrange.io.masks import read_mask, register_mask
from bodyrange.io.volume_header import CropSlices, VolumeHeader, VoxelGrid
from bodyrange.io.volume_reader import build_array_instance
from bodyrange.labels.cropping import (
    CropOptions,
    CropRegion,
    crop_dicom_series,
    extract_frames,
    get_crop_origin,
)
from bodyrange.labels.schema import Label
from bodyrange.labels.selection import compute_frame_positions, select_frames
from bodyrange.labels.voxel_crop import VoxelCrop, build_mask_image, find_voxel_crop, get_mask_slices
from bodyrange.limits import DEFAULT_LIMITS
lazy from bodyrange.io.transcoding import load_dataset

Spacing = Sequence[float]
_SPATIAL_DIMENSIONS = 3


class ArrayInput:
    """An array of Hounsfield units, ``[z, y, x]`` in the patient system, with voxel 0 at the origin."""

    def __init__(self, array: Any, spacing_mm: Spacing | None) -> None:
        self._array = array
        if spacing_mm is None:
            raise TypeError("An array requires spacing_mm=(z, y, x).")
        steps_mm = np.array(spacing_mm, np.float64)
        if steps_mm.shape != (_SPATIAL_DIMENSIONS,) or not (np.isfinite(steps_mm) & (steps_mm > 0)).all():
            raise ValueError(f"spacing_mm must be three positive numbers, (z, y, x), but is {spacing_mm!r}.")
        if np.ndim(array) != _SPATIAL_DIMENSIONS:
            raise ValueError(f"The array must be [z, y, x], but has shape {tuple(np.shape(array))}.")
        slice_count, rows, columns = np.shape(array)
        self.grid = VoxelGrid(
            (columns, rows, slice_count),
            np.column_stack([np.diag(steps_mm[::-1]), np.zeros(_SPATIAL_DIMENSIONS)]),
        )

    def find_series(self) -> DiscoveryResult:
        instance = build_array_instance(np.asarray(self._array).T, self.grid)
        # The spacing is explicit, so 1 mm needs no warning.
        return _group_instance(replace(instance, warnings=()))

    def crop(self, crop_slices: CropSlices) -> Any:
        cropped = self._array[crop_slices[::-1]]
        return cropped.copy() if isinstance(cropped, np.ndarray) else cropped


class NibabelInput:
    """A nibabel image."""

    def __init__(self, image: Any) -> None:
        self._image, self.path = image, image.get_filename()
        self._affine = image.header.get_best_affine() if image.affine is None else image.affine
        columns, rows, slice_count, *_ = [*map(int, image.shape), 1, 1]
        self.grid = nifti.build_nifti_grid((columns, rows, slice_count), self._affine, image.header)

    def find_series(self) -> DiscoveryResult:
        source, rescale = self._image.dataobj, (1.0, 0.0)
        # Read a file-backed proxy unscaled: nibabel's scaling would convert the full volume to float64.
        if hasattr(source, "get_unscaled"):
            source, rescale = source.get_unscaled(), (float(source.slope), float(source.inter))
        values = np.atleast_3d(np.asarray(source))
        return _group_instance(build_array_instance(values, self.grid, rescale))

    def read_values(self) -> NDArray:
        return np.atleast_3d(np.asarray(self._image.dataobj))

    def crop(self, crop_slices: CropSlices) -> Any:
        header, affine = self._image.header.copy(), self._affine.copy()
        affine[:, 3] = affine @ [*get_crop_origin(crop_slices), 1]
        if "sform_code" in header:
            is_from_header = np.allclose(self._affine, header.get_best_affine())
            nifti.shift_nifti_origin(header, get_crop_origin(crop_slices))
            affine = header.get_best_affine() if is_from_header else affine
        return type(self._image)(np.array(self._image.dataobj[crop_slices]), affine, header)


class ItkInput:
    """A SimpleITK image. SimpleITK is not a dependency; the caller has already imported it."""

    def __init__(self, image: Any) -> None:
        self._image = image
        if (dimension := image.GetDimension()) < _SPATIAL_DIMENSIONS:
            raise ValueError(f"The image must have at least 3 dimensions, but has {dimension}.")
        steps_mm = np.reshape(image.GetDirection(), (dimension, dimension)) * image.GetSpacing()
        affine = np.column_stack(
            [steps_mm[:_SPATIAL_DIMENSIONS, :_SPATIAL_DIMENSIONS], image.GetOrigin()[:_SPATIAL_DIMENSIONS]]
        )
        self.grid = VoxelGrid(image.GetSize()[:_SPATIAL_DIMENSIONS], affine)

    def find_series(self) -> DiscoveryResult:
        if self._image.GetNumberOfComponentsPerPixel() > 1:
            raise ValueError("The image must have one component per voxel, in Hounsfield units.")
        values = sys.modules["SimpleITK"].GetArrayViewFromImage(self._image).T
        return _group_instance(build_array_instance(values, self.grid))

    def read_values(self) -> NDArray:
        """Return the voxels as ``[x, y, z]``, followed by the components of a vector image."""
        values = sys.modules["SimpleITK"].GetArrayFromImage(self._image)
        return np.swapaxes(values, 0, 2) if self._image.GetDimension() == _SPATIAL_DIMENSIONS else values.T

    def crop(self, crop_slices: CropSlices) -> Any:
        return self._image[crop_slices]


class DatasetsInput:
    """A sequence of pydicom datasets."""

    def __init__(self, datasets: Sequence[Any]) -> None:
        self.datasets = datasets

    def find_series(self) -> DiscoveryResult:
        return find_series_in_datasets(self.datasets)


class PathsInput:
    """Paths of files, directories or archives."""

    def __init__(self, paths: Sequence[Any]) -> None:
        self.paths = [Path(path).expanduser() for path in paths]

    def find_series(self) -> DiscoveryResult:
        return find_series(self.paths, limit_per_archive=True)


ImageInput = ArrayInput | NibabelInput | ItkInput


ScanInput = ImageInput | DatasetsInput | PathsInput


def wrap_input(scan: Any, spacing_mm: Spacing | None = None) -> ScanInput:
    """Return the adapter for ``scan``. ``spacing_mm`` is required for an array, and invalid otherwise."""
    is_image = _is_instance_of(scan, "nibabel.spatialimages", "SpatialImage") or _is_instance_of(
        scan, "SimpleITK", "Image"
    )
    is_dataset = _is_instance_of(scan, "pydicom", "Dataset")
    if not is_image and not is_dataset and hasattr(scan, "__array__"):
        return ArrayInput(scan, spacing_mm)
    if spacing_mm is not None:
        raise TypeError("spacing_mm is only allowed for an array; other inputs contain their spacing.")
    if is_image:
        return NibabelInput(scan) if hasattr(scan, "dataobj") else ItkInput(scan)
    is_single_item = is_dataset or isinstance(scan, str | os.PathLike) or not hasattr(scan, "__iter__")
    items = [scan] if is_single_item else list(scan)
    if all(isinstance(item, str | os.PathLike) for item in items):
        return PathsInput(items)
    if all(_is_instance_of(item, "pydicom", "Dataset") for item in items):
        return DatasetsInput(items)
    raise TypeError(
        f"A scan must be a path, a nibabel or SimpleITK image, pydicom datasets or an array, not {type(scan).__name__}."
    )


def get_single_series(discovery: DiscoveryResult) -> Series:
    """Return the only CT series in ``discovery``, ignoring localizers and reports.

    If there is no CT series, return the first series. Raises ``BodyrangeError`` if there are several, or
    no series at all.
    """
    all_series = discovery.require_series()
    series = [candidate for candidate in all_series if not candidate.unsupported_reason] or all_series[:1]
    if len(series) > 1:
        raise BodyrangeError(
            "several_series",
            f"There are {len(series)} series, such as {series[0].source} and {series[1].source}. "
            "Pass one of them, or use bodyrange.label_all.",
        )
    return series[0]


def _group_instance(instance: Instance) -> DiscoveryResult:
    return group_instances([instance], [], DEFAULT_LIMITS)


def _is_instance_of(value: object, module_name: str, class_name: str) -> bool:
    """Test ``isinstance`` without importing ``module_name``. If it is not loaded, nothing can match."""
    return module_name in sys.modules and isinstance(value, getattr(sys.modules[module_name], class_name))


def crop_scan(scan: ScanInput, series: Series, label: Label, options: CropOptions, region: CropRegion) -> Any:
    """Crop ``scan`` to ``region``.

    Args:
        scan: The input. The result has the same type; paths give a nibabel image or pydicom datasets.
        series: The series that was read from ``scan``.
        label: The label of ``series``.
        options: The requested part and margin.
        region: The result of ``options.get_region(label)``.
    """
    if isinstance(scan, DatasetsInput):
        return _crop_datasets(
            series, label, options, region, lambda instance: scan.datasets[int(instance.file.name)]
        )
    if not isinstance(scan, PathsInput):
        return scan.crop(_get_crop_slices(region, scan.grid, options))
    if volume := series.instances[0].volume_header:
        return VoxelCrop(volume, _get_crop_slices(region, volume.grid, options), region).build_image()
    return _crop_datasets(series, label, options, region, lambda instance: load_dataset(instance.file))


def crop_mask(mask: Any, scan: ScanInput, series: Series, label: Label, region: CropRegion) -> Any:
    """Crop ``mask`` to ``region``.

    Args:
        mask: An image, a path, or an array indexed like the scan: ``[z, y, x]`` for an array or a SimpleITK
            image, otherwise ``[x, y, z]``.
        scan: The scan that the mask belongs to.
        series: The series that was read from ``scan``.
        label: The label of ``series``.
        region: The region to keep.
    """
    crop = None if isinstance(scan, ImageInput) else find_voxel_crop(series, label, region)
    grid = scan.grid if isinstance(scan, ImageInput) else crop.source.grid if crop else None
    region, is_dicom = crop.region if crop else region, series.instances[0].is_dicom
    if isinstance(mask, np.ndarray):
        is_zyx = isinstance(scan, ArrayInput | ItkInput)
        if is_dicom or grid is None or mask.shape != (grid.shape[::-1] if is_zyx else grid.shape):
            raise BodyrangeError(
                "bad_mask", f"An array mask must have the shape of its scan, but has shape {mask.shape}."
            )
        crop_slices = get_mask_slices(region, grid, "The mask")
        mask = mask[crop_slices[::-1] if is_zyx else crop_slices].copy()
        return resample_nearest(mask, crop.grid, crop.nifti_grid) if crop else mask
    mask_input = wrap_input(mask)
    if isinstance(scan, ArrayInput) or isinstance(mask_input, DatasetsInput):
        raise TypeError(
            "A mask must be an array or, unless the scan is an array, a path or a nibabel or SimpleITK image."
        )
    if not isinstance(mask_input, PathsInput):
        mask_grid = register_grid(mask_input.grid, grid, "the mask", has_axis_order=not is_dicom)
        return mask_input.crop(get_mask_slices(region, mask_grid, "The mask"))
    mask = read_mask(mask_input.paths[0])
    mask_grid = register_mask(mask, series, grid)
    # A SEG omits its empty slices, so it is placed on the grid of the scan.
    target = grid if grid and not isinstance(mask, VolumeHeader) else mask_grid
    target = target.crop(get_mask_slices(region, target, mask.name))
    return build_mask_image(mask, mask_grid, orthogonalize_grid(target) if crop else target)


def _get_crop_slices(region: CropRegion, grid: VoxelGrid, options: CropOptions) -> CropSlices:
    if crop_slices := region.get_slices(grid):
        return crop_slices
    raise BodyrangeError(
        "part_not_found", f"According to the label, {options.part_selector.name} is outside this scan."
    )


def _crop_datasets(
    series: Series,
    label: Label,
    options: CropOptions,
    region: CropRegion,
    get_dataset: Callable[[Instance], Any],
) -> list[Any]:
    if region.box_mm is not None:
        return list(
            crop_dicom_series(
                series,
                region.box_mm,
                options.part_selector.name,
                lambda instance: encode_dataset(get_dataset(instance)),
            )
        )
    z_mm = {
        str(index): frames_z_mm for index, frames_z_mm in enumerate(compute_frame_positions(series, label))
    }
    datasets = []
    for index, frame_numbers in select_frames(label, options.part_selector, z_mm).frames.items():
        dataset = get_dataset(series.instances[int(index)])
        if len(frame_numbers) < len(z_mm[index]):
            extract_frames(dataset := deepcopy(dataset), frame_numbers)
        datasets.append(dataset)
    return datasets
