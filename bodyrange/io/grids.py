"""Relations between voxel grids: whether a mask belongs to a scan's grid, and transfer between grids."""

from itertools import product

import numpy as np
from numpy.typing import NDArray
lazy from scipy import ndimage

from bodyrange.errors import BodyrangeError
from bodyrange.io.volume_header import VOXEL_TOLERANCE, VoxelGrid

_MIN_OVERLAP_FRACTION = 0.9
"""On another grid, a mask must share this fraction of the smaller extent with its scan, along each axis."""


def register_grid(
    grid: VoxelGrid, scan_grid: VoxelGrid | None, name: str, *, has_axis_order: bool = True
) -> VoxelGrid:
    """Return the position of a mask or prediction in the coordinates of ``scan_grid.affine``.

    Args:
        grid: The grid in the header of the mask.
        scan_grid: The grid of its scan, or None if the scan's slices form no regular grid.
        name: Identifies the mask in the error message.
        has_axis_order: Whether the scan is an array, so that a mask without geometry can be matched to it
            by index. False for DICOM, which converters stack in different orders.

    Raises:
        BodyrangeError: ``bad_mask`` if the geometries contradict each other. The message gives both.
    """
    if scan_grid is None:
        if grid.is_placeholder:
            raise BodyrangeError("bad_mask", f"{name} has no geometry ({grid}), but its scan is DICOM.")
        return grid
    if has_axis_order and grid.shape == scan_grid.shape and (grid.is_placeholder or scan_grid.is_placeholder):
        return scan_grid
    if registered := _find_registration(grid, scan_grid):
        return registered
    raise BodyrangeError(
        "bad_mask", f"The geometry of {name} contradicts its scan's. It has {grid}. The scan has {scan_grid}."
    )


def _find_registration(grid: VoxelGrid, scan_grid: VoxelGrid) -> VoxelGrid | None:
    forms, scan_forms = ([form for form in (each, each.alternative) if form] for each in (grid, scan_grid))
    aligned_grids = [
        VoxelGrid(grid.shape, _compose(scan_grid.affine, index_map))
        for form, scan_form in product(forms, scan_forms)
        if (index_map := find_index_map(form, scan_form)) is not None
    ]
    orthogonal_grid = orthogonalize_grid(scan_grid)
    for aligned_grid in aligned_grids:
        if _has_same_extent(aligned_grid, scan_grid):
            return aligned_grid
    if grid.is_same_grid(orthogonal_grid):
        return grid
    # A mask with the scan's shape was drawn on its voxels, so any other position is an error in a header.
    if sorted(grid.shape) == sorted(scan_grid.shape) or grid.is_placeholder:
        return None
    # If only one of the two has contradicting forms, or the scan has none, the voxel lattice must match.
    is_ambiguous = len(forms) != len(scan_forms) or scan_grid.is_placeholder
    candidates = aligned_grids if is_ambiguous else [grid]
    candidates = [candidate for candidate in candidates if _is_nested(candidate, orthogonal_grid)]
    return candidates[0] if len(candidates) == 1 else None


def find_index_map(grid: VoxelGrid, reference: VoxelGrid) -> NDArray[np.float64] | None:
    """Return the integer ``[3, 4]`` map from indices of ``grid`` to indices of ``reference``.

    Returns None unless the grids differ only by axis order, axis direction and a shift of whole voxels.
    """
    index_map = _get_index_transform(grid, reference).round()
    aligned_grid = VoxelGrid(grid.shape, _compose(reference.affine, index_map))
    error = reference.to_indices(aligned_grid.corners_mm) - reference.to_indices(grid.corners_mm)
    is_permutation = np.array_equal(index_map[:, :3] @ index_map[:, :3].T, np.eye(3))
    return index_map if is_permutation and np.abs(error).max() <= VOXEL_TOLERANCE else None


def _get_index_transform(grid: VoxelGrid, reference: VoxelGrid) -> NDArray[np.float64]:
    """Return the ``[3, 4]`` affine from indices of ``grid`` to fractional indices of ``reference``."""
    steps = np.linalg.solve(reference.affine[:, :3], grid.affine[:, :3])
    return np.column_stack([steps, reference.to_indices(grid.affine[:, 3])])


def _compose(outer: NDArray[np.float64], inner: NDArray[np.float64]) -> NDArray[np.float64]:
    return outer @ np.vstack([inner, [0, 0, 0, 1]])


def _get_index_bounds(grid: VoxelGrid, reference: VoxelGrid) -> NDArray[np.float64]:
    """Return ``[2, 3]``: the minimum and maximum of the voxel centres of ``grid`` in ``reference``."""
    indices = reference.to_indices(grid.corners_mm)
    return np.array([indices.min(axis=0), indices.max(axis=0)])


def _has_same_extent(grid: VoxelGrid, reference: VoxelGrid) -> bool:
    bounds = _get_index_bounds(grid, reference).round()
    return not bounds[0].any() and np.array_equal(bounds[1] + 1, reference.shape)


def _is_nested(grid: VoxelGrid, reference: VoxelGrid) -> bool:
    """Return whether, along each axis, one of the grids contains nearly all of the other."""
    half_voxel = np.abs(_get_index_transform(grid, reference)[:, :3]).sum(axis=1) / 2
    low, high = _get_index_bounds(grid, reference) + 0.5 + np.outer([-1, 1], half_voxel)
    overlap = np.minimum(high, reference.shape) - np.maximum(low, 0)
    required_overlap = _MIN_OVERLAP_FRACTION * np.minimum(high - low, reference.shape) - half_voxel
    return bool((overlap > np.maximum(required_overlap, 0)).all())


def orthogonalize_grid(grid: VoxelGrid) -> VoxelGrid:
    """Return the smallest grid with perpendicular axes that contains ``grid``, keeping its slice planes.

    Gantry tilt shears a grid, and ITK rejects a NIfTI file with a sheared sform.
    """
    directions, triangular = np.linalg.qr(grid.affine[:, :3])
    unbounded = VoxelGrid(
        grid.shape, np.column_stack([directions * triangular.diagonal(), grid.affine[:, 3]])
    )
    low, high = _get_index_bounds(grid, unbounded).round().astype(int).tolist()
    first, second, third = (slice(start, last + 1) for start, last in zip(low, high, strict=True))
    return unbounded.crop((first, second, third))


def resample_nearest(values: NDArray, grid: VoxelGrid, target: VoxelGrid, fill_value: float = 0) -> NDArray:
    """Transfer ``values`` ``[*grid.shape, ...]`` to ``target`` by nearest neighbour, so no value changes.

    Voxels of ``target`` outside ``grid`` get ``fill_value``.
    """
    if grid.is_same_grid(target):
        return values
    resampled = np.full((*target.shape, *values.shape[3:]), fill_value, values.dtype.newbyteorder("="), "F")
    if (index_map := find_index_map(grid, target)) is not None:
        _copy_overlap(values, index_map.astype(int), resampled)
        return resampled
    transform = _get_index_transform(target, grid)
    for index in np.ndindex(values.shape[3:]):
        ndimage.affine_transform(
            values[..., *index],
            transform,
            output_shape=target.shape,
            output=resampled[..., *index],
            order=0,
            mode="grid-constant",
            cval=fill_value,
        )
    return resampled


def _copy_overlap(values: NDArray, index_map: NDArray[np.int_], output: NDArray) -> None:
    """Copy ``values`` into ``output`` at the indices that ``index_map`` gives, ignoring those outside it."""
    source_axes = np.abs(index_map[:, :3]).argmax(axis=1).tolist()
    values = values.transpose(*source_axes, *range(3, values.ndim))
    for axis, source_axis in enumerate(source_axes):
        start, size = index_map[axis, 3], values.shape[axis]
        if index_map[axis, source_axis] < 0:
            values, start = np.flip(values, axis), start - size + 1
        low, high = np.clip([start, start + size], 0, output.shape[axis])
        leading = (slice(None),) * axis
        output = output[*leading, low:high]
        values = values[*leading, max(low - start, 0) : max(high - start, 0)]
    output[...] = values
