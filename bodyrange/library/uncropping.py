"""The implementation of ``bodyrange.uncrop``: a prediction on a crop, back on the grid of the full scan."""

import sys
from dataclasses import replace
from typing import Any

import numpy as np
from numpy.typing import NDArray

from bodyrange.errors import BadMaskError, BodyrangeError
from bodyrange.io.formats.nifti import build_nifti_image
from bodyrange.io.grids import find_index_map, register_grid, resample_nearest
from bodyrange.io.masks import read_mask
from bodyrange.io.volume_header import VoxelGrid
from bodyrange.labels.voxel_crop import list_voxel_sources
from bodyrange.library.inputs import (
    ArrayInput,
    DatasetsInput,
    ItkInput,
    NibabelInput,
    PathsInput,
    get_single_series,
    wrap_input,
)


def place_prediction(prediction: Any, reference: Any, series_uid: str | None, fill_value: float) -> Any:
    """Return ``prediction`` on the grid of ``reference``; see ``bodyrange.uncrop``."""
    if any(isinstance(image, np.ndarray) for image in (prediction, reference)):
        raise TypeError(
            "prediction and reference must be images or paths, because an array has no position. "
            "Wrap a predicted array with its crop's geometry: nibabel.Nifti1Image(array, crop.affine)."
        )
    wrapped = wrap_input(prediction)
    source = read_mask(wrapped.paths[0]) if isinstance(wrapped, PathsInput) else wrapped
    if isinstance(source, ArrayInput | DatasetsInput):
        raise TypeError("prediction must be a path, or a nibabel or SimpleITK image.")
    grid, target = _register_prediction(source.grid, _list_reference_grids(reference, series_uid))
    if isinstance(source, ItkInput):
        return _build_itk_image(resample_nearest(source.read_values(), grid, target, fill_value), target)
    return build_nifti_image(resample_nearest(source.read_values(), grid, target, fill_value), target)


def _list_reference_grids(reference: Any, series_uid: str | None) -> list[VoxelGrid]:
    """Return the grid of ``reference``, or that of each regular acquisition if it is DICOM."""
    wrapped = wrap_input(reference)
    if isinstance(wrapped, NibabelInput | ItkInput):
        return [wrapped.grid]
    discovery = wrapped.find_series()
    matching_series = [series for series in discovery.series if series_uid in (None, series.series_uid)]
    if series_uid and not matching_series:
        raise BodyrangeError("series_not_found", f"reference contains no series with the UID {series_uid}.")
    series = get_single_series(replace(discovery, series=matching_series))
    if series.instances and (grids := [source.grid for source in list_voxel_sources(series) if source]):
        return sorted(grids, key=lambda grid: -grid.shape[2])
    raise BodyrangeError("unsupported", f"The slices of {series.source} do not lie on one regular grid.")


def _register_prediction(grid: VoxelGrid, reference_grids: list[VoxelGrid]) -> tuple[VoxelGrid, VoxelGrid]:
    """Return the registered ``grid``, and the first of ``reference_grids`` that it can be a crop of."""
    errors = []
    for reference_grid in reference_grids:
        try:
            registered = register_grid(grid, reference_grid, "the prediction")
        except BadMaskError as error:
            errors.append(error.message)
            continue
        has_same_steps = np.allclose(registered.affine[:, :3], reference_grid.affine[:, :3], atol=1e-3)
        if not has_same_steps or find_index_map(registered, reference_grid) is not None:
            return registered, reference_grid
        errors.append(
            "The prediction is not of a crop of this scan, because its voxels lie between the scan's. "
            f"It has {grid}. The scan has {reference_grid}."
        )
    raise BodyrangeError("bad_mask", errors[0])


def _build_itk_image(values: NDArray, grid: VoxelGrid) -> Any:
    image = sys.modules["SimpleITK"].GetImageFromArray(np.swapaxes(values, 0, 2), isVector=values.ndim > 3)
    image.SetSpacing(grid.spacing_mm.tolist())
    image.SetOrigin(grid.affine[:, 3].tolist())
    image.SetDirection((grid.affine[:, :3] / grid.spacing_mm).ravel().tolist())
    return image
