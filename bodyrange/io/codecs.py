"""Decode one compressed frame in any of DICOM's still-image transfer syntaxes.

JPEG 2000 and HTJ2K (ITU-T T.800 annex A) can be decoded at reduced resolution: each reduction level
drops the finest wavelet level and about two thirds of the work. OpenJPEG decodes both, because the
faster ``htj2k_decode`` returns an image even for a corrupt codestream.
"""

import io
import math
import re
import struct
from typing import NamedTuple

import imagecodecs
import numpy as np
from numpy.typing import NDArray
lazy from PIL.Jpeg2KImagePlugin import Jpeg2KImageFile

from bodyrange.io.dicom_attributes import (
    DEFLATED_FRAME_COMPRESSION,
    ENCAPSULATED_UNCOMPRESSED,
    JPEG_XL_SIGNATURES,
    RLE_LOSSLESS,
)

_JPEG2000_SIGNATURE = b"\xff\x4f\xff\x51"
_CAP, _SIZ, _COD, _QCD, _TLM, _COM, _SOT, _SOD = 0x50, 0x51, 0x52, 0x5C, 0x55, 0x64, 0x90, 0x93
_LRCP, _RLCP, _RPCL = range(3)
_MAX_OUT_OF_RANGE_FRACTION = 0.01
_INVALID_JPEG2000_MARKER_PATTERN = re.compile(rb"\xff[\xa0-\xd8](?<!\xff\x91\x00\x04...)", re.DOTALL)
"""Byte pairs that packets never contain (T.800 A.1.3), except as an SOP packet number."""


_JPEG_FRAME_MARKERS = {0xC0, 0xC1, 0xC2, 0xC3, 0xC9, 0xCA, 0xCB, 0xF7}
_JPEG_LS_MARKER, _LOSSLESS_JPEG_MARKERS = 0xF7, (0xC3, 0xCB)
_INVALID_JPEG_MARKER_PATTERN = re.compile(rb"\xff[\x80-\xbf]")
_YCBCR_MARKER_PATTERN = re.compile(rb"JFIF\0|\xff\xee\0\x0eAdobe.{6}\x01", re.DOTALL)
_MAX_INVALID_MARKERS = 3
"""Tolerance for segment lengths and tables in the coded data that resemble an invalid marker."""


def decode_frame(
    data: bytes,
    syntax: str,
    shape: tuple[int, ...],
    dtype: np.dtype,
    reduction_levels: int,
    bits_stored: int,
    *,
    is_declared_rgb: bool = False,
) -> NDArray:
    """Decode one compressed frame.

    The codec is chosen from the codestream, because the declared syntax is often wrong. The image size
    is checked before decoding, because it determines the memory allocated. Codec exceptions propagate.

    Args:
        data: The frame's concatenated fragments.
        syntax: Declared transfer syntax UID.
        shape: Expected ``(rows, columns)`` or ``(rows, columns, samples)``.
        dtype: Type of the result.
        reduction_levels: Maximum number of times that a JPEG 2000 image may be halved in size.
        bits_stored: BitsStored of the image.
        is_declared_rgb: Whether PhotometricInterpretation is RGB. Lossy colour JPEG decodes to RGB.

    Returns:
        ``[row, column]`` or ``[row, column, sample]``.
    """
    value_count = math.prod(shape)
    if syntax == RLE_LOSSLESS:
        data = bytes(imagecodecs.dicomrle_decode(data, dtype, out=value_count * dtype.itemsize))
        planes = np.frombuffer(data, dtype, value_count).reshape(-1, *shape[:2])
        return np.moveaxis(planes, 0, -1).reshape(shape)
    if syntax == DEFLATED_FRAME_COMPRESSION:
        data = bytes(imagecodecs.deflate_decode(data, raw=True, out=value_count * dtype.itemsize))
    if syntax in (DEFLATED_FRAME_COMPRESSION, ENCAPSULATED_UNCOMPRESSED):
        return np.frombuffer(data, dtype, value_count).reshape(shape)
    if data.startswith(JPEG_XL_SIGNATURES):
        return _decode_jpeg_xl(data, shape).astype(dtype, copy=False)
    if b"\xff\xd9" not in data.rstrip(b"\0")[-128:]:  # Decoders silently fill in a truncated image.
        raise ValueError("the codestream is truncated")
    if data.startswith(b"\xff\xd8"):
        return _decode_jpeg(data, shape, is_declared_rgb).astype(dtype, copy=False)
    if (start := data.find(_JPEG2000_SIGNATURE, 0, 4096)) >= 0:  # Some writers wrap it in a JP2 file.
        _check_jpeg2000_shape(data := data[start:], shape)
        return decode_jpeg2000(data, dtype, reduction_levels, bits_stored)
    raise ValueError("the compressed frame has no known codestream signature")


def validate_codestream(data: bytes, shape: tuple[int, int]) -> None:
    """Raise if the JPEG or JPEG 2000 frame ``data`` is visibly corrupt or not of ``shape``.

    Decoders return an image for most corrupt input, but valid coded data never contains certain markers.
    """
    if data.startswith(b"\xff\xd8"):
        invalid_markers = _INVALID_JPEG_MARKER_PATTERN.findall(data, _find_jpeg_frame_header(data, shape))
    elif data.startswith(_JPEG2000_SIGNATURE):
        _check_jpeg2000_shape(data, shape)
        invalid_markers = _INVALID_JPEG2000_MARKER_PATTERN.findall(_get_tile_data(data))
    else:
        return
    if len(invalid_markers) > _MAX_INVALID_MARKERS:
        raise ValueError("the codestream contains invalid markers")


def _check_jpeg2000_shape(codestream: bytes, shape: tuple[int, ...]) -> None:
    size = _SizSegment.from_codestream(codestream)
    _check_shape((size.bottom - size.top, size.right - size.left, size.components), shape)


def _check_shape(actual_shape: tuple[int, int, int], shape: tuple[int, ...]) -> None:
    if actual_shape != (*shape, 1)[:3]:
        raise ValueError(f"the codestream's shape {actual_shape} does not match the header's {shape}")


def _find_jpeg_frame_header(data: bytes, shape: tuple[int, ...]) -> int:
    """Return the offset of the JPEG frame header, after checking that it declares ``shape``."""
    offset = 2
    while (marker := data[offset + 1]) not in _JPEG_FRAME_MARKERS:
        offset += 1 if marker == 0xFF else 2 + int.from_bytes(data[offset + 2 : offset + 4])
    _check_shape(struct.unpack_from(">HHB", data, offset + 5), shape)
    return offset


def _decode_jpeg_xl(data: bytes, shape: tuple[int, ...]) -> NDArray:
    """Decode JPEG XL. With ``out``, the decoder rejects another size or depth before decoding."""
    try:
        return imagecodecs.jpegxl_decode(data, index=0, numthreads=1, out=np.empty(shape, np.uint16))
    except ValueError:
        return imagecodecs.jpegxl_decode(data, index=0, numthreads=1, out=np.empty(shape, np.uint8))


def _decode_jpeg(data: bytes, shape: tuple[int, ...], is_declared_rgb: bool) -> NDArray:
    offset = _find_jpeg_frame_header(data, shape)
    if data[offset + 1] == _JPEG_LS_MARKER:
        return imagecodecs.jpegls_decode(data)
    if len(shape) == 3:
        # libjpeg assumes YCbCr unless a marker declares otherwise.
        is_stored_as_rgb = data[offset + 1] in _LOSSLESS_JPEG_MARKERS or (
            is_declared_rgb and not _YCBCR_MARKER_PATTERN.search(data, 0, offset)
        )
        return imagecodecs.jpeg8_decode(
            data, colorspace="RGB" if is_stored_as_rgb else None, outcolorspace="RGB"
        )
    # No fallback to ljpeg_decode: a corrupt table crashes it.
    values = imagecodecs.jpeg8_decode(data)
    # libjpeg fills the rows missing from truncated data with mid-grey, which no CT slice ends with.
    grey = 1 << data[offset + 4] - 1
    if grey > 128 and (values[-1] == grey).all() and (values[0] != grey).all():
        raise ValueError("the codestream is truncated")
    return values


class _SizSegment(NamedTuple):
    """The JPEG 2000 SIZ marker segment, through the depth of its first component."""

    capabilities: int
    right: int
    bottom: int
    left: int
    top: int
    tile_width: int
    tile_height: int
    tile_left: int
    tile_top: int
    components: int
    depth: int

    @classmethod
    def from_codestream(cls, codestream: bytes) -> _SizSegment:
        return cls(*struct.unpack_from(">H8IHB", codestream, 6))

    @property
    def is_signed(self) -> bool:
        return self.depth > 127

    @property
    def bits(self) -> int:
        return (self.depth & 127) + 1


def decode_jpeg2000(data: bytes, dtype: np.dtype, reduction_levels: int, bits_stored: int) -> NDArray:
    """Decode the codestream ``data`` to ``dtype``, halving its size up to ``reduction_levels`` times.

    The full resolution is returned if a reduced image would not fit the range of ``bits_stored``.
    """
    size = _SizSegment.from_codestream(data)
    if size.is_signed != (dtype.kind == "i"):
        # Signedness differs, so values wrap around; only full resolution allows unwrapping them.
        values = imagecodecs.jpeg2k_decode(data).astype(dtype)
        unused_bits = 8 * dtype.itemsize - size.bits
        return values << unused_bits >> unused_bits if not size.is_signed and size.bits > 12 else values
    segments = _parse_main_header(data)
    reduction_levels = min(reduction_levels, segments[_COD][5]) if 8 < size.bits <= 16 else 0
    while any(length % (1 << reduction_levels) for length in size[1:9]):
        reduction_levels -= 1
    if reduction_levels:
        values = _decode_reduced(data, size, segments, reduction_levels)
        # Wavelet ringing slightly exceeds the BitsStored range. More means invalid high bits were mixed in.
        low = -size.is_signed << bits_stored - 1
        high = low + (1 << bits_stored) - 1
        if np.mean((values < low) | (values > high)) < _MAX_OUT_OF_RANGE_FRACTION:
            return values.astype(np.int32).clip(low, high).astype(dtype)
    return imagecodecs.jpeg2k_decode(data).astype(dtype, copy=False)


def _get_tile_data(data: bytes) -> bytes:
    """Return the data after the main header, checking that no tile-part is truncated."""
    tile_parts, offset = _parse_main_header(data)[_SOT], 0
    while tile_parts[offset : offset + 2] == bytes([0xFF, _SOT]) and (
        length := int.from_bytes(tile_parts[offset + 6 : offset + 10])
    ):
        offset += length
    if offset > len(tile_parts):
        raise ValueError("the codestream is truncated")
    return tile_parts


def _parse_main_header(data: bytes) -> dict[int, bytes]:
    """Return each segment's content by marker; the entry for ``_SOT`` contains all tile-parts."""
    segments, offset = {}, 2
    while (marker := data[offset + 1]) != _SOT:
        end = offset + 2 + max(2, int.from_bytes(data[offset + 2 : offset + 4]))
        segments[marker], offset = data[offset + 4 : end], end
    return segments | {_SOT: data[offset:]}


def _decode_reduced(
    data: bytes, size: _SizSegment, segments: dict[int, bytes], reduction_levels: int
) -> NDArray:
    _, progression_order, layers = struct.unpack_from(">BBH", segments[_COD])
    is_resolution_ordered = progression_order in (_RLCP, _RPCL) or (
        progression_order == _LRCP and layers == 1
    )
    has_basic_segments = (
        segments.keys() <= {_CAP, _SIZ, _COD, _QCD, _TLM, _COM, _SOT} and segments[_SOT][13] == _SOD
    )
    if is_resolution_ordered and has_basic_segments:
        return imagecodecs.jpeg2k_decode(_drop_fine_levels(size, segments, reduction_levels))

    # Pillow can reduce any codestream, but holds the GIL and scales values to 16 bits.
    image = Jpeg2KImageFile(io.BytesIO(data))
    image.reduce = reduction_levels
    image.load()
    return (np.asarray(image).astype(np.int32) >> (16 - size.bits)) - (size.is_signed << (size.bits - 1))


def _drop_fine_levels(size: _SizSegment, segments: dict[int, bytes], reduction_levels: int) -> bytes:
    """Rewrite the main header to declare a smaller image, so the decoder skips the finer packets.

    Pillow's ``reduce`` is nearly as fast on one thread but holds the GIL; on two threads this is
    2.1 times as fast.
    """
    coding, steps = bytearray(segments[_COD]), segments[_QCD]
    coding[5] -= reduction_levels
    bytes_per_band = {0: 1, 1: 0, 2: 2}[steps[0] & 31]  # None, scalar derived or scalar expounded.
    header = {
        _SIZ: struct.pack(">H8I", size[0], *(length >> reduction_levels for length in size[1:9]))
        + segments[_SIZ][34:],
        **({_CAP: segments[_CAP]} if _CAP in segments else {}),
        _COD: bytes(coding[: 11 + coding[5]]),  # Includes one precinct size per level, if present.
        _QCD: steps[: len(steps) - 3 * reduction_levels * bytes_per_band],
    }
    encoded_segments = (
        struct.pack(">BBH", 0xFF, marker, len(content) + 2) + content for marker, content in header.items()
    )
    return b"".join([_JPEG2000_SIGNATURE[:2], *encoded_segments, segments[_SOT]])
