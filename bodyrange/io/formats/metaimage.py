"""ITK MetaImage: ``Key = value`` lines with attached (.mha) or detached (.mhd) data.

The header is parsed here because existing libraries open any path that it names and cannot read
from archives.
"""

import math
import re
import zlib
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from bodyrange.io.files import InputFile
from bodyrange.io.volume_header import VolumeHeader, VoxelGrid, is_multi_file_name, make_orientation_warning

_MAX_HEADER_BYTES = 1 << 20
_FIRST_LINE = re.compile(rb"(\xef\xbb\xbf)?\s*(ObjectType|NDims|Comment|DimSize) *=")
_LAST_LINE = re.compile(rb"^ElementDataFile *=.*\n?", re.MULTILINE)
_DTYPES = {
    "MET_CHAR": "i1",
    "MET_UCHAR": "u1",
    "MET_SHORT": "i2",
    "MET_USHORT": "u2",
    "MET_INT": "i4",
    "MET_UINT": "u4",
    "MET_LONG": "i4",
    "MET_ULONG": "u4",
    "MET_LONG_LONG": "i8",
    "MET_ULONG_LONG": "u8",
    "MET_FLOAT": "f4",
    "MET_DOUBLE": "f8",
}
_SYNONYMS = {
    "Position": "Offset",
    "Origin": "Offset",
    "Orientation": "TransformMatrix",
    "Rotation": "TransformMatrix",
    "ElementByteOrderMSB": "BinaryDataByteOrderMSB",
}
_DATA_LOCATION_FIELDS = ("HeaderSize", "CompressedDataSize", "ElementDataFile")


def matches_signature(prefix: bytes) -> bool:
    return bool(_FIRST_LINE.match(prefix)) and b"DimSize" in prefix


def read_header(file: InputFile, prefix: bytes) -> VolumeHeader:
    header, length = _parse_fields(file)
    if len(sizes := header["DimSize"].split()) < 3:
        raise ValueError("it does not have three spatial axes")
    columns, rows, slice_count, *extra_sizes = map(int, sizes)
    data_name = header["ElementDataFile"]
    if is_multi_file_name(data_name) or not _is_true(header.get("BinaryData", "True")):
        raise ValueError("its data is split over several files or is not binary: save it as one .mha")
    is_attached, is_compressed = data_name.upper() == "LOCAL", _is_true(header.get("CompressedData", ""))
    data_offset = int(header.get("HeaderSize", 0)) or (length if is_attached else 0)
    byte_order = ">" if _is_true(header.get("BinaryDataByteOrderMSB", "")) else "<"
    return VolumeHeader(
        "MetaImage",
        file,
        file,
        VoxelGrid((columns, rows, slice_count), _build_affine(header)),
        np.dtype(byte_order + _DTYPES[header["ElementType"].removesuffix("_ARRAY")]),
        offset=0 if is_compressed else data_offset,
        data_names=() if is_attached else (data_name,),
        compressed_offset=max(data_offset, 0) if is_compressed else None,
        channel_count=int(header.get("ElementNumberOfChannels", 1)),
        volume_count=math.prod(extra_sizes),
        slope=float(header.get("ElementToIntensityFunctionSlope", 1)) or 1.0,
        intercept=float(header.get("ElementToIntensityFunctionOffset", 0)),
        warnings=() if "TransformMatrix" in header else (make_orientation_warning("MetaImage"),),
    )


def write_crop(volume: VolumeHeader, values: NDArray, corner: tuple[int, ...], path: Path) -> None:
    header, _ = _parse_fields(volume.header_file)
    sizes = header["DimSize"].split()
    origin = header.get("Offset", "0 " * len(sizes)).split()
    sizes[:3], origin[:3] = (
        map(str, values.shape[1:4]),
        map(repr, volume.grid.to_position_mm(corner).tolist()),
    )
    lines = {key: value for key, value in header.items() if key not in _DATA_LOCATION_FIELDS}
    lines |= {"DimSize": " ".join(sizes), "Offset": " ".join(origin)}
    data, data_path = values.tobytes("F"), path.with_suffix(".raw")
    if volume.compressed_offset is not None:
        data, data_path = zlib.compress(data, 1), path.with_suffix(".zraw")
        lines["CompressedDataSize"] = str(len(data))
    lines["ElementDataFile"] = data_path.name if volume.data_names else "LOCAL"
    text = "".join(f"{key} = {value}\n" for key, value in lines.items()).encode()
    path.write_bytes(text)
    with (data_path if volume.data_names else path).open("ab") as stream:
        stream.write(data)


def _parse_fields(file: InputFile) -> tuple[dict[str, str], int]:
    """Return the header fields by canonical key, and the header's length in bytes."""
    with file.open() as stream:
        prefix = stream.read(_MAX_HEADER_BYTES)
    if not (last_line := _LAST_LINE.search(prefix)):
        raise ValueError("it has no ElementDataFile")
    pairs = (
        line.split("=", 1)
        for line in prefix[: last_line.end()].decode("utf-8-sig", "replace").splitlines()
        if "=" in line
    )
    return {_SYNONYMS.get(key.strip(), key.strip()): value.strip() for key, value in pairs}, last_line.end()


def _build_affine(header: dict[str, str]) -> NDArray[np.float64]:
    """Build the affine from TransformMatrix (rows are LPS axes). As in ITK, AnatomicalOrientation is unused."""
    spacing = _parse_numbers(header.get("ElementSpacing") or header.get("ElementSize") or "1 1 1")[:3]
    matrix = _parse_numbers(header.get("TransformMatrix", "1 0 0 0 1 0 0 0 1"))
    axes = matrix.reshape(math.isqrt(len(matrix)), -1)[:3, :3]
    return np.column_stack([axes.T * spacing, _parse_numbers(header.get("Offset", "0 0 0"))[:3]])


def _parse_numbers(text: str) -> NDArray[np.float64]:
    return np.array(text.split(), np.float64)


def _is_true(text: str) -> bool:
    return text.lower() in ("true", "1")
