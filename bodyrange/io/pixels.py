"""Read an instance's pixel values frame by frame, without loading the complete file into memory."""

import gzip
import io
from collections.abc import Callable, Iterator, Sequence
from functools import cache
from typing import Any, BinaryIO

import numpy as np
from numpy.typing import NDArray
lazy import pydicom

from bodyrange.io.dicom_attributes import RLE_LOSSLESS
from bodyrange.io.files import (
    READ_ERRORS,
    TRUNCATED_REASON,
    InputFile,
    describe_read_error,
    open_decompressed,
)
from bodyrange.io.instance import Frame, PixelLayout
from bodyrange.models.volume import AIR_HU
lazy from bodyrange.io.codecs import decode_frame, validate_codestream

_IMPOSSIBLE_HU = 31_000
_MAX_AIR_PADDING_HU = AIR_HU + 50
_BLOCK_FRAMES, _BLOCK_ROWS = 32, 8
"""Size of a copy block that fits in the CPU cache."""


def read_frames(
    file: InputFile,
    layout: PixelLayout,
    frames: Sequence[Frame],
    max_pixel_mm: float | None,
    *,
    is_hounsfield: bool = True,
) -> Iterator[NDArray | str | None]:
    """Yield the stored values of each frame, or a string that describes its damage.

    Args:
        file: The file that contains the pixel data.
        layout: Location and encoding of the pixel data.
        frames: The frames to read, in file order.
        max_pixel_mm: Largest acceptable pixel size, for codecs that can reduce the resolution. If None,
            compressed frames are only validated, and a valid frame yields None.
        is_hounsfield: Whether to repair signedness and padding by the range of Hounsfield units.
    """
    if layout.values is not None:
        yield from _iter_array_frames(layout.values, [frame.number for frame in frames])
        return
    completed_count = 0
    try:
        apply_lut = _load_modality_lut(file) if layout.has_modality_lut and is_hounsfield else None
        with file.open(read_all=True) as file_stream:
            stream: Any = file_stream
            if layout.compressed_offset is not None:
                stream = open_decompressed(file_stream, layout.compressed_offset, layout.compression)
            for frame in frames:
                values = _read_frame(stream, layout, frame, max_pixel_mm)
                if frame is frames[-1] and (
                    isinstance(file_stream, gzip.GzipFile) or stream is not file_stream
                ):
                    stream.read(1)  # Reading past the end verifies the checksum.
                if not isinstance(values, np.ndarray):
                    yield values
                elif apply_lut:
                    yield apply_lut(mask_unused_bits(values, layout.bits_stored))
                elif is_hounsfield:
                    yield _repair_stored_values(values, layout, frame)
                else:
                    yield mask_unused_bits(values, layout.bits_stored)
                completed_count += 1
    except READ_ERRORS as error:
        yield from [describe_read_error(error)] * (len(frames) - completed_count)


def mask_unused_bits(values: NDArray, bits_stored: int) -> NDArray:
    """Clear the bits above ``bits_stored`` (retired overlays or garbage) and sign-extend ``values``."""
    unused_bits = 8 * values.itemsize - bits_stored
    if unused_bits <= 0 or values.dtype.kind == "f":
        return values
    # Most images have no such bits set, and checking is faster than copying.
    if values.dtype.kind == "u":
        return values if values.max() < 1 << bits_stored else values & (1 << bits_stored) - 1
    half = 1 << bits_stored - 1
    return values if -half <= values.min() and values.max() < half else values << unused_bits >> unused_bits


def _iter_array_frames(values: NDArray, frame_indices: list[int]) -> Iterator[NDArray]:
    """Yield frames of an array, copied in blocks if the frame axis has the smallest stride."""
    if abs(values.strides[0]) >= max(map(abs, values.strides[1:])):
        yield from (values[frame_index] for frame_index in frame_indices)
        return
    for first in range(0, len(frame_indices), _BLOCK_FRAMES):
        batch = frame_indices[first : first + _BLOCK_FRAMES]
        block = np.empty((len(batch), *values.shape[1:]), values.dtype)
        for row in range(0, values.shape[1], _BLOCK_ROWS):
            block[:, row : row + _BLOCK_ROWS] = values[batch, row : row + _BLOCK_ROWS]
        yield from block


def _read_frame(
    stream: BinaryIO, layout: PixelLayout, frame: Frame, max_pixel_mm: float | None
) -> NDArray | str | None:
    dtype, (rows, columns) = np.dtype(layout.dtype), layout.shape
    if not layout.fragments:
        size = rows * columns * dtype.itemsize
        data = _read_span(stream, layout.offset + frame.number * size, size)
        return np.frombuffer(data, dtype).reshape(rows, columns).astype(dtype.newbyteorder("="), copy=False)

    spans = layout.fragments[frame.number]
    if sum(size for _, size in spans) > 4 * rows * columns * dtype.itemsize + (1 << 20):
        return "the compressed frame exceeds 4 times its uncompressed size"
    data = b"".join(_read_span(stream, *span) for span in spans)
    # Reduced resolution would blend bright padding into its neighbours and prevent its detection.
    needs_full_resolution = (
        _has_bright_padding(layout, frame) or layout.has_modality_lut or not frame.plane.is_axial
    )
    reduction_levels = (
        0
        if needs_full_resolution or not max_pixel_mm
        else max(0, int(np.log2(max_pixel_mm / max(frame.plane.spacing_mm))))
    )
    try:
        validate_codestream(data, layout.shape)
        # RLE can be validated only by decoding, which is fast.
        if not max_pixel_mm and layout.syntax != RLE_LOSSLESS:
            return None
        values = decode_frame(data, layout.syntax, layout.shape, dtype, reduction_levels, layout.bits_stored)
        return values if max_pixel_mm else None
    except Exception as error:  # Each codec raises its own exception types.
        return f"its pixels cannot be decoded: {error}"


def _load_modality_lut(file: InputFile) -> Callable[[NDArray], NDArray | str]:
    """Return a function that applies the file's Modality LUT.

    LUT entries are unsigned, so writers either wrap negative values around or add an offset.
    """

    @cache
    def read_dataset() -> pydicom.Dataset:
        return pydicom.dcmread(io.BytesIO(file.read_bytes()), force=True, stop_before_pixels=True)

    def apply_lut(values: NDArray) -> NDArray | str:
        try:
            mapped = pydicom.pixels.apply_modality_lut(values.astype(np.int32), read_dataset())
        except Exception as error:  # pydicom raises various exception types for an invalid LUT.
            return f"its Modality LUT cannot be applied: {error}"
        return mapped.astype(np.uint16).view(np.int16)

    return apply_lut


def _read_span(stream: BinaryIO, offset: int, size: int) -> bytes:
    stream.seek(offset)
    if len(data := stream.read(size)) < size:
        raise EOFError(TRUNCATED_REASON)
    return data


def _has_bright_padding(layout: PixelLayout, frame: Frame) -> bool:
    return any(value * frame.slope + frame.intercept > _MAX_AIR_PADDING_HU for value in layout.padding or ())


def _repair_stored_values(values: NDArray, layout: PixelLayout, frame: Frame) -> NDArray:
    """Fix wrong signedness and bright padding, so that the rescale gives HU. Keeps int16 if possible."""
    # Without a negative intercept, unsigned values cannot reach air, so a set top bit is a sign bit.
    if values.dtype == np.uint16 and layout.bits_stored < 16 and frame.intercept >= 0:
        values = values.view(np.int16) if values.max() >= 0x8000 else values
    values = mask_unused_bits(values, layout.bits_stored)
    if layout.padding and _has_bright_padding(layout, frame):
        # Tissue may also have the padding value, so only runs from the left and right edges are padding.
        padded = (values >= layout.padding[0]) & (values <= layout.padding[1])
        outside = (
            np.logical_and.accumulate(padded, 1) | np.logical_and.accumulate(padded[:, ::-1], 1)[:, ::-1]
        )
        return np.where(outside, np.float32((AIR_HU - frame.intercept) / frame.slope), values)
    # If the top bit would mean an impossible density, it is an undeclared sign bit.
    if values.dtype == np.uint16 and (
        layout.bits_stored < 16 or 0x8000 * frame.slope + frame.intercept > _IMPOSSIBLE_HU
    ):
        return values.view(np.int16)
    return values
