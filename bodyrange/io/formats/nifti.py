"""NIfTI-1 and NIfTI-2, as a single file or a header and image pair, using nibabel."""

import io
import math
import re
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray
lazy from nibabel import nifti1, nifti2
lazy from nibabel.openers import ImageOpener
lazy from nibabel.spatialimages import HeaderDataError

from bodyrange.io.files import InputFile
from bodyrange.io.volume_header import VolumeHeader, VoxelGrid, make_orientation_warning

_MM_PER_UNIT = {1: 1000.0, 3: 0.001}
_RAS_TO_LPS = np.array([[-1.0], [-1.0], [1.0]])
_MAX_EXTENSION_BYTES = 16 << 20
_SINGLE_FILE_MAGICS, _PAIR_MAGICS = (b"n+1\0", b"n+2\0"), (b"ni1\0", b"ni2\0")
_PAIR_SUFFIX = re.compile(r"\.hdr(\.gz)?$", re.IGNORECASE)


def matches_signature(prefix: bytes) -> bool:
    return _find_magic(prefix) is not None


def read_header(file: InputFile, prefix: bytes) -> VolumeHeader:
    header_class = _get_header_class(prefix)
    header = _normalize_qfac(header_class(prefix[: header_class.sizeof_hdr], check=False))
    columns, rows, slice_count, *extra_sizes = (*map(int, header.get_data_shape()), 1, 1)
    with np.errstate(invalid="ignore"):
        grid = build_nifti_grid((columns, rows, slice_count), header.get_best_affine(), header)
    slope, intercept = header.get_slope_inter()
    offset = max(int(header["vox_offset"]), header_class.single_vox_offset if header_class.is_single else 0)
    stem = _PAIR_SUFFIX.sub("", file.name.rpartition("/")[2])
    return VolumeHeader(
        "NIfTI",
        file,
        file,
        grid,
        header.get_data_dtype(),
        offset,
        data_names=() if header_class.is_single else (f"{stem}.img", f"{stem}.img.gz", f"{stem}.IMG"),
        volume_count=math.prod(extra_sizes),
        slope=float(slope or 1),
        intercept=float(intercept or 0),
        warnings=() if header["sform_code"] or header["qform_code"] else (make_orientation_warning("NIfTI"),),
    )


def build_nifti_grid(shape: tuple[int, int, int], affine: NDArray, header: Any) -> VoxelGrid:
    """Build a grid of ``shape`` from nibabel's ``affine``, which is RAS and in the units of ``header``.

    nibabel prefers the sform. A qform that differs replaces an identity sform, and is otherwise kept as
    ``alternative``, because ITK may use it.
    """
    units = int(header["xyzt_units"]) & 7 if "xyzt_units" in header else 0
    scale = _RAS_TO_LPS * _MM_PER_UNIT.get(units, 1.0)
    grid = VoxelGrid(shape, affine[:3] * scale)
    if (qform := _get_qform(header)) is None or not np.allclose(affine, header.get_best_affine(), atol=1e-3):
        return grid  # If they differ, the caller has replaced the affine of an in-memory image.
    qform_grid = VoxelGrid(shape, qform[:3] * scale)
    if qform_grid.is_placeholder or grid.is_same_grid(qform_grid):
        return grid
    return qform_grid if grid.is_placeholder else replace(grid, alternative=qform_grid)


def _get_qform(header: Any) -> NDArray[np.float64] | None:
    """Return the qform, or None if it is unset or invalid."""
    if header.get("qform_code"):
        with suppress(ValueError, HeaderDataError):
            if np.isfinite(qform := header.get_qform()).all() and np.linalg.det(qform):
                return qform
    return None


def build_nifti_image(values: NDArray, grid: VoxelGrid) -> Any:
    """Build a nibabel image of ``values`` ``[x, y, z, ...]``, with ``grid`` as both sform and qform."""
    affine = np.vstack([grid.affine * _RAS_TO_LPS, [0, 0, 0, 1]])
    image = nifti1.Nifti1Image(values, affine, dtype=values.dtype)
    # ITK prefers an sform with this code to the less precise quaternion.
    image.set_sform(affine, "scanner")
    image.set_qform(affine, "scanner")
    image.header.set_xyzt_units("mm")
    return image


def write_crop(volume: VolumeHeader, values: NDArray, corner: tuple[int, ...], path: Path) -> None:
    header = load_nifti_header(volume)
    shift_nifti_origin(header, corner)
    header.set_data_shape((*values.shape[1:4], *header.get_data_shape()[3:]))
    header["vox_offset"] = 0  # nibabel computes it.
    with ImageOpener(str(path), "wb") as stream:
        header.write_to(stream)
        if header.is_single:
            stream.write(values.tobytes("F"))
    if not header.is_single:
        with ImageOpener(str(path.with_name(_PAIR_SUFFIX.sub(r".img\1", path.name))), "wb") as stream:
            stream.write(values.tobytes("F"))


def load_nifti_header(volume: VolumeHeader) -> Any:
    """Load the complete nibabel header, including extensions."""
    with volume.header_file.open() as stream:
        data = stream.read(_MAX_EXTENSION_BYTES if volume.data_names else volume.offset)
    return _normalize_qfac(_get_header_class(data).from_fileobj(io.BytesIO(data), check=False))


def shift_nifti_origin(header: Any, corner: tuple[int, ...]) -> None:
    """Move the origin of ``header`` to the voxel ``corner``, in both the sform and the qform."""
    if not header["sform_code"] and not header["qform_code"]:
        # Otherwise the origin depends on the shape.
        header.set_sform(header.get_best_affine(), "aligned")
    qform = _get_qform(header)
    if qform is not None and _is_placeholder(header.get_best_affine()):
        header.set_sform(qform)  # A shifted identity would be read as valid geometry.
    elif qform is not None and _is_placeholder(qform):
        header["qform_code"], qform = 0, None
    if header["sform_code"]:
        for row in ("srow_x", "srow_y", "srow_z"):
            header[row][3] = header[row].astype(np.float64) @ [*corner, 1]
    if qform is not None:
        header["qoffset_x"], header["qoffset_y"], header["qoffset_z"] = qform[:3] @ [*corner, 1]


def _is_placeholder(affine: NDArray[np.float64]) -> bool:
    return VoxelGrid((1, 1, 1), affine[:3]).is_placeholder


def _find_magic(prefix: bytes) -> bytes | None:
    nifti1_magic, nifti2_magic = prefix[344:348], prefix[4:8]
    if nifti1_magic in (_SINGLE_FILE_MAGICS[0], _PAIR_MAGICS[0]):
        return nifti1_magic
    return nifti2_magic if nifti2_magic in (_SINGLE_FILE_MAGICS[1], _PAIR_MAGICS[1]) else None


def _get_header_class(prefix: bytes) -> Any:
    classes = nifti1.Nifti1Header, nifti2.Nifti2Header, nifti1.Nifti1PairHeader, nifti2.Nifti2PairHeader
    return dict(zip(_SINGLE_FILE_MAGICS + _PAIR_MAGICS, classes, strict=True))[_find_magic(prefix) or b""]


def _normalize_qfac(header: Any) -> Any:
    # Some writers leave 0, which means 1.
    header["pixdim"][0] = -1 if header["pixdim"][0] < 0 else 1
    return header
