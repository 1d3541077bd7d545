"""Convert a volume file or array to an ``Instance`` with one frame per index of its third axis."""

from collections.abc import Mapping
from dataclasses import replace
from pathlib import PureWindowsPath
from unicodedata import normalize

import numpy as np
from numpy.typing import NDArray

from bodyrange.io.files import TRUNCATED_REASON, InputFile
from bodyrange.io.formats import VOLUME_FORMATS
from bodyrange.io.instance import (
    MAX_COORDINATE_MM,
    MIN_PIXEL_SPACING_MM,
    Frame,
    Instance,
    MrFrame,
    PixelLayout,
    Plane,
)
from bodyrange.io.reasons import Reason, ReasonCode
from bodyrange.io.volume_header import OFFSET_FROM_END, FormatName, VolumeHeader, VoxelGrid
from bodyrange.label_warnings import LabelWarning
from bodyrange.limits import DEFAULT_LIMITS, Limits

_MAX_DATA_OFFSET = 256 << 20
_MAX_DETAIL_LENGTH = 100
_NO_GEOMETRY_REASON = "its header has no valid size or orientation"
NO_SPACING_WARNING = LabelWarning(
    "no_spacing",
    "The header gives a spacing of 1 × 1 × 1 mm and an origin of 0, as one does that has lost its geometry.",
)


def read_volume_instance(
    file: InputFile,
    format_name: FormatName,
    prefix: bytes,
    sibling_files: Mapping[str, InputFile],
    limits: Limits,
) -> Instance:
    """Read the header of a volume file. An invalid header is reported in ``Instance.damage``.

    Args:
        file: The header file.
        format_name: The result of ``detect_volume_format``.
        prefix: The first bytes of ``file``.
        sibling_files: Files by name, searched for a separate data file before the header's directory.
        limits: Size limits; exceeding one raises ``BodyrangeError``.
    """
    base_instance = Instance(file, series_key=(file.name, file.path))
    try:
        volume = VOLUME_FORMATS[format_name].read_header(file, prefix)
    except Exception as error:  # The libraries raise various exception types for an invalid header.
        return replace(
            base_instance,
            damage=f"its {format_name} header cannot be used ({str(error)[:_MAX_DETAIL_LENGTH]})",
        )
    instance = replace(
        base_instance, warnings=(*_make_volume_count_warnings(volume.volume_count), *volume.warnings)
    )
    if min(*volume.grid.shape, volume.volume_count, volume.channel_count, volume.dtype.itemsize) < 1:
        return replace(base_instance, damage=_NO_GEOMETRY_REASON)
    if volume.channel_count > 1:
        instance = replace(
            instance,
            unusable_reason=Reason(
                ReasonCode.NOT_HOUNSFIELD, "a volume with several values for each voxel, not Hounsfield units"
            ),
        )
    else:
        instance = _add_frames(instance, volume.grid, volume.dtype, (volume.slope, volume.intercept), limits)
    if instance.damage:
        return instance
    limits.check_bytes(volume_bytes := volume.data_bytes // volume.volume_count)
    located = _locate_data(volume, sibling_files)
    if isinstance(located, str):
        return replace(base_instance, damage=located)
    volume, is_compressed = located
    layout = PixelLayout(
        format_name,
        volume.grid.shape[1::-1],
        volume.dtype.str,
        8 * volume.dtype.itemsize,
        volume.offset,
        compressed_offset=volume.compressed_offset,
        compression=volume.compression,
    )
    return replace(
        instance,
        file=replace(volume.data_file, name=file.name),
        layout=layout,
        volume_header=volume,
        decompressed_bytes=volume_bytes if is_compressed else 0,
    )


def build_array_instance(
    values: NDArray, grid: VoxelGrid, rescale: tuple[float, float] = (1.0, 0.0)
) -> Instance:
    """Build an instance from ``values``, indexed like ``grid``, with ``rescale`` as (slope, intercept).

    Axes after the third index further volumes, of which only the first is used.
    """
    first_volume = values
    while first_volume.ndim > len(grid.shape):
        first_volume = first_volume[..., 0]
    warnings = _make_volume_count_warnings(values.size // max(first_volume.size, 1))
    layout = PixelLayout(
        "array", grid.shape[1::-1], values.dtype.str, 8 * values.itemsize, values=first_volume.T
    )
    base_instance = Instance(
        InputFile("the image"), series_key=("the image",), layout=layout, warnings=warnings
    )
    return _add_frames(base_instance, grid, values.dtype, rescale, DEFAULT_LIMITS)


def _make_volume_count_warnings(count: int) -> tuple[LabelWarning, ...]:
    if count < 2:
        return ()
    return (LabelWarning("several_volumes", f"The file holds {count} volumes; the first was labelled."),)


def _add_frames(
    base_instance: Instance, grid: VoxelGrid, dtype: np.dtype, rescale: tuple[float, float], limits: Limits
) -> Instance:
    """Add one frame per index of the grid's third axis, or the reason why the volume is unusable."""
    (columns, rows, slice_count), affine, steps_mm = grid.shape, grid.affine, grid.spacing_mm
    is_valid = np.isfinite(affine).all() and abs(affine).max() < MAX_COORDINATE_MM
    if not is_valid or steps_mm[:2].min() <= MIN_PIXEL_SPACING_MM or min(grid.shape) < 1:
        return replace(base_instance, damage=_NO_GEOMETRY_REASON)
    if dtype.kind not in "iuf":
        return replace(
            base_instance,
            unusable_reason=Reason(
                ReasonCode.NOT_HOUNSFIELD, "a colour, complex or binary volume, not Hounsfield units"
            ),
        )

    x_direction, y_direction = (affine[:, :2] / steps_mm[:2]).T.tolist()
    plane = Plane(
        (rows, columns), (float(steps_mm[1]), float(steps_mm[0])), tuple(y_direction), tuple(x_direction)
    )
    if np.linalg.norm(plane.normal) < 0.5:
        return replace(base_instance, damage=_NO_GEOMETRY_REASON)
    _check_size(plane, slice_count, limits)
    centres_mm = affine[:, 3] + plane.half_diagonal_mm + np.arange(slice_count)[:, None] * affine[:, 2]
    frames = tuple(Frame(n, tuple(centre), plane, *rescale) for n, centre in enumerate(centres_mm.tolist()))
    warnings = (
        (*base_instance.warnings, NO_SPACING_WARNING) if grid.is_placeholder else base_instance.warnings
    )
    if dtype.itemsize == 1 and rescale[0] == 1:
        reason = Reason(ReasonCode.NOT_HOUNSFIELD, "an 8-bit volume, not Hounsfield units")
        mr_frames = tuple(map(MrFrame, frames))
        return replace(base_instance, mr_frames=mr_frames, unusable_reason=reason, warnings=warnings)
    return replace(base_instance, frames=frames, warnings=warnings)


def _locate_data(
    volume: VolumeHeader, sibling_files: Mapping[str, InputFile]
) -> tuple[VolumeHeader, bool] | str:
    """Resolve the data file and offset. Return the header and whether it is compressed, or an error."""
    data_file = _find_data_file(volume, sibling_files) if volume.data_names else volume.header_file
    if data_file is None:
        return f"its data file {volume.data_names[0][:_MAX_DETAIL_LENGTH]} is not in the header's directory"
    with data_file.open() as stream:
        size = data_file.get_size(stream) if volume.compressed_offset is None else None
    offset = volume.offset
    if offset == OFFSET_FROM_END:
        offset = 0 if size is None else size - volume.data_bytes
    if offset > _MAX_DATA_OFFSET:
        return f"the voxel data offset {offset:,} exceeds the maximum of {_MAX_DATA_OFFSET:,}"
    if offset < 0 or (size is not None and offset + volume.data_bytes // volume.volume_count > size):
        return TRUNCATED_REASON
    return replace(volume, data_file=data_file, offset=offset), size is None


def _find_data_file(volume: VolumeHeader, sibling_files: Mapping[str, InputFile]) -> InputFile | None:
    """Find the separate data file. Of a path outside the header's directory, only the base name is used."""
    header = volume.header_file
    directory, slash, base_name = header.name.rpartition("/")
    disk_path = header.path if header.path and not header.member and header.path.name == base_name else None
    # macOS decomposes the accents in file names, but not in the header's text.
    forms = (normalize(form, name) for name in volume.data_names for form in ("NFC", "NFD"))
    for declared_path in map(PureWindowsPath, dict.fromkeys([*volume.data_names, *forms])):
        relative_name = (
            declared_path.name
            if declared_path.anchor or ".." in declared_path.parts
            else declared_path.as_posix()
        )
        if (name := directory + slash + relative_name) in sibling_files:
            return sibling_files[name]
        if disk_path and (disk_path.parent / relative_name).is_file():
            return InputFile(name, disk_path.parent / relative_name)
    return None


def _check_size(plane: Plane, slice_count: int, limits: Limits) -> None:
    """Apply ``limits`` to the axial slices, whichever file axis they are stacked along."""
    rows, columns = plane.shape
    if plane.is_axial:
        limits.check_image((rows, columns), slice_count)
    elif abs(plane.y_direction[2]) > abs(plane.x_direction[2]):
        limits.check_image((slice_count, columns), rows)
    else:
        limits.check_image((slice_count, rows), columns)
    plane.check_size(limits)
