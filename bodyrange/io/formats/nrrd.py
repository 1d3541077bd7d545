"""NRRD with attached or detached data, using pynrrd.

pynrrd parses headers and writes files. ``pixels`` reads the voxels, so that they can be streamed
slice by slice and from archives.
"""

import io
import math
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray
lazy import nrrd

from bodyrange.io.files import Compression, InputFile
from bodyrange.io.volume_header import (
    OFFSET_FROM_END,
    VolumeHeader,
    VoxelGrid,
    is_multi_file_name,
    make_orientation_warning,
)

_MAX_HEADER_BYTES = 1 << 20
_COMPRESSION_BY_ENCODING: dict[str, Compression] = {
    "gzip": "zlib",
    "gz": "zlib",
    "bzip2": "bzip2",
    "bz2": "bzip2",
}
_DATA_SUFFIX_BY_COMPRESSION: dict[Compression | None, str] = {"zlib": ".raw.gz", "bzip2": ".raw.bz2"}
_MM_PER_UNIT = {"m": 1000.0, "cm": 10.0, "um": 0.001, "micron": 0.001, "microns": 0.001}
_SIGNS_TO_LPS = {
    "right-anterior-superior": (-1, -1, 1),
    "ras": (-1, -1, 1),
    "rast": (-1, -1, 1),
    "left-anterior-superior": (1, -1, 1),
    "las": (1, -1, 1),
    "last": (1, -1, 1),
}
_DATA_LOCATION_FIELDS = ("data file", "datafile", "byte skip", "byteskip", "line skip", "lineskip")


def matches_signature(prefix: bytes) -> bool:
    return prefix.startswith(b"NRRD000")


def read_header(file: InputFile, prefix: bytes) -> VolumeHeader:
    header, length = load_nrrd_header(file)
    sizes, axes = header["sizes"].tolist(), _find_spatial_axes(header)
    encoding = header["encoding"].lower()
    data_name = header.get("data file", header.get("datafile"))
    skip = header.get("byte skip", header.get("byteskip", 0))
    if encoding != "raw" and encoding not in _COMPRESSION_BY_ENCODING:
        raise ValueError(f"its encoding is {encoding[:16]}: save it as raw or gzip")
    if header.get("line skip", header.get("lineskip")) or is_multi_file_name(data_name or ""):
        raise ValueError("its data is split over several files or uses line skip: save it as one .nrrd")

    data_offset = 0 if data_name else length
    # InputFile.open already decompresses a file that is gzipped from its first byte.
    is_compressed = encoding in _COMPRESSION_BY_ENCODING and not (
        data_name and _COMPRESSION_BY_ENCODING[encoding] == "zlib"
    )
    shape = (sizes[axes[0]], sizes[axes[1]], sizes[axes[2]])
    return VolumeHeader(
        "NRRD",
        file,
        file,
        VoxelGrid(shape, _build_affine(header, axes) * _get_lps_mm_scale(header)[:, None]),
        _get_dtype(header),
        offset=skip if is_compressed or skip == OFFSET_FROM_END else data_offset + skip,
        data_names=(data_name,) if data_name else (),
        compressed_offset=data_offset if is_compressed else None,
        compression=_COMPRESSION_BY_ENCODING.get(encoding, "zlib"),
        channel_count=math.prod(sizes[: axes[0]]),
        volume_count=math.prod(sizes[axes[2] + 1 :]),
        warnings=() if "space directions" in header else (make_orientation_warning("NRRD"),),
    )


def write_crop(volume: VolumeHeader, values: NDArray, corner: tuple[int, ...], path: Path) -> None:
    header, _ = load_nrrd_header(volume.header_file)
    sizes, axes = header["sizes"].tolist(), _find_spatial_axes(header)
    affine = _build_affine(header, axes)
    if "space directions" not in header:  # A space origin requires space directions.
        directions = np.full((len(sizes), 3), np.nan)
        directions[axes] = affine[:, :3].T
        header |= {"space": "left-posterior-superior", "space directions": directions}
    origin = affine @ [*corner, 1]
    header["space origin"] = np.append(origin, header.get("space origin", [])[3:])
    for axis, size in zip(axes, values.shape[1:4], strict=True):
        sizes[axis] = size
    # 3D Slicer stores each segment's extent in voxel indices, and recomputes it if it is missing.
    outdated = {*_DATA_LOCATION_FIELDS, "spacings", "axis mins", "axis maxs"}
    fields = {
        key: value for key, value in header.items() if key not in outdated and not key.endswith("_Extent")
    }
    text, data = _encode_file(values.reshape(sizes, order="F"), fields)
    if volume.data_names:
        suffix = _DATA_SUFFIX_BY_COMPRESSION.get(_COMPRESSION_BY_ENCODING.get(header["encoding"]), ".raw")
        (data_path := path.with_suffix(suffix)).write_bytes(data)
        text, data = f"{text}data file: {data_path.name}\n", b""
    path.write_bytes(f"{text}\n".encode() + data)


def _encode_file(values: NDArray, fields: dict[str, Any]) -> tuple[str, bytes]:
    """Return the header lines and the encoded data.

    pynrrd writes only ASCII, so fields with other characters, such as segment names, are appended here.
    """
    unicode_fields = {key: value for key, value in fields.items() if not f"{key}{value}".isascii()}
    ascii_fields = {key: value for key, value in fields.items() if key not in unicode_fields}
    nrrd.write(buffer := io.BytesIO(), values, ascii_fields, compression_level=1)
    header, _, data = buffer.getvalue().partition(b"\n\n")
    lines = [f"{key}:={value}\n" for key, value in unicode_fields.items() if isinstance(value, str)]
    return f"{header.decode()}\n{''.join(lines)}", data


def load_nrrd_header(file: InputFile) -> tuple[dict[str, Any], int]:
    """Return pynrrd's header fields and the header's length in bytes."""
    with file.open() as stream:
        prefix = io.BytesIO(stream.read(_MAX_HEADER_BYTES))
    # Given bytes, pynrrd drops every non-ASCII character.
    return nrrd.read_header(line.decode(errors="replace") for line in prefix), prefix.tell()


def _find_spatial_axes(header: dict[str, Any]) -> list[int]:
    """Return the three spatial axes. Other axes are lists, colours or time."""
    if "space directions" in header:
        is_spatial = np.nan_to_num(np.array(header["space directions"], float)[:, :3]).any(axis=1)
        axes = np.flatnonzero(is_spatial).tolist()
    else:
        kinds = header.get("kinds", ["domain"] * len(header["sizes"]))
        axes = [axis for axis, kind in enumerate(kinds) if kind in ("domain", "space", "???", "none")][:3]
    if len(axes) != 3 or axes[2] - axes[0] != 2:
        raise ValueError("it does not have three spatial axes that are consecutive")
    return axes


def _build_affine(header: dict[str, Any], axes: list[int]) -> NDArray[np.float64]:
    """Return the ``[3, 4]`` affine in the file's own space and units."""
    if "space directions" in header:
        steps = np.array(header["space directions"], float)[axes, :3].T
    else:
        steps = np.diag(np.nan_to_num(header.get("spacings", np.ones(len(header["sizes"])))[axes], nan=1.0))
    return np.column_stack([steps, header.get("space origin", np.zeros(3))[:3]])


def _get_lps_mm_scale(header: dict[str, Any]) -> NDArray[np.float64]:
    """Return per-axis factors to LPS mm. As in ITK, a space without patient axes is treated as LPS."""
    space = header.get("space", "").lower().removesuffix("-time")
    unit, *_ = header.get("space units") or ["mm"]
    return np.array(_SIGNS_TO_LPS.get(space, (1, 1, 1))) * _MM_PER_UNIT.get(unit, 1.0)


def _get_dtype(header: dict[str, Any]) -> np.dtype:
    """Determine the dtype by reading one dummy voxel, since pynrrd has no public lookup for it."""
    fields = {"type": header["type"], "endian": header.get("endian", "little"), "encoding": "raw"}
    return nrrd.read_data(fields | {"dimension": 1, "sizes": np.ones(1, int)}, io.BytesIO(bytes(8))).dtype
