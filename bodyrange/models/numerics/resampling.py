"""Conversion of stored pixels to Hounsfield units on a ``PIXEL_MM`` grid (section 5).

Every slice of a scan is resampled, so the means are computed in 16-bit fixed point, vertically
first. They are within 1 HU of the exact values.
"""

from functools import lru_cache
from typing import Any

import numpy as np
from llvmlite import ir
from numba import types
from numba.core import cgutils
from numpy.typing import NDArray
lazy from scipy.ndimage import rotate

from bodyrange.models.array_types import Floats
from bodyrange.models.numerics.jit import INDEX, INT16, INT32, VectorBuilder, compile_kernel, intrinsic
from bodyrange.models.volume import AIR_HU, MAX_HU, PIXEL_MM

_Taps = tuple[NDArray[np.uint32], NDArray[np.uint16]]
"""Along one axis: the index of each output's first input, and the weights of its inputs."""

_VALUE_BITS = 4
"""Fractional bits of a value measured from air, which then just fits in 16 bits."""
_ROW_BITS, _COLUMN_BITS = 16, 14
"""Fractional bits of the weights."""
_STRIP_WIDTH = 64
"""The number of columns that are summed at a time."""
_TAPS, _LANES = 4, 8
"""The horizontal pass weights ``_TAPS`` inputs at a time for each of ``_LANES`` outputs."""
_MAX_INTERCEPT = 20_000
"""Up to this rescale intercept, the stored values of air and of metal fit in int16."""


def resample_slice(
    pixels: NDArray,
    spacing_mm: tuple[float, float],
    slope: float = 1.0,
    intercept: float = 0.0,
    shift: float = 0.0,
    steps: tuple[int, int] = (1, 1),
) -> NDArray[np.int16]:
    """Return the mean HU over each cell of a ``PIXEL_MM`` grid that is centred on the image.

    Values are clipped before averaging, so that padding counts as air and metal does not spread.

    Args:
        pixels: The stored values, ``[y, x]``.
        spacing_mm: The pixel spacing along y and x.
        slope: The rescale slope.
        intercept: The rescale intercept.
        shift: The offset in pixels, along both axes, from the array's centre to the grid's centre.
        steps: 1 or -1 for y and x; -1 reverses the axis.
    """
    if pixels.dtype != np.int16 or slope != 1 or intercept % 1 or abs(intercept) > _MAX_INTERCEPT:
        rescaled = np.empty(pixels.shape, np.int16)
        _rescale_to_hu(
            _flatten_read_only(pixels, np.float32), np.float32(slope), np.float32(intercept), rescaled.ravel()
        )
        pixels, intercept = rescaled, 0
    (height, width), (dy_mm, dx_mm) = pixels.shape, spacing_mm
    rows = _compute_row_taps(height, dy_mm, shift, steps[0])
    columns = _compute_column_taps(width, dx_mm, shift, steps[1])
    if width < _STRIP_WIDTH:
        pixels = np.pad(pixels, ((0, 0), (0, _STRIP_WIDTH - width)))
    shape = count_resampled_pixels(height, dy_mm), count_resampled_pixels(width, dx_mm)
    hu = np.empty(shape[0] * shape[1] + _LANES, np.int16)
    line = np.empty(pixels.shape[1] + len(columns[1]) * _TAPS, np.uint16)
    air = AIR_HU - int(intercept)
    _compute_cell_means(
        _flatten_read_only(pixels, np.int16), pixels.shape[1], air, *rows, *columns, line, hu, shape[1]
    )
    return hu[:-_LANES].reshape(shape)


def count_resampled_pixels(pixel_count: int, spacing_mm: float) -> int:
    """Return the length after ``resample_slice`` of an axis of ``pixel_count`` pixels."""
    return max(1, round(pixel_count * spacing_mm / PIXEL_MM))


def rotate_slice(hu: NDArray[np.int16], angle: float) -> NDArray[np.int16]:
    """Undo the rotation of a slice whose x index points ``angle`` radians from patient x towards y."""
    return rotate(hu, -np.degrees(angle), order=1, mode="grid-constant", cval=AIR_HU)


def copy_centred(output_slice: NDArray[np.int16], hu: NDArray[np.int16]) -> None:
    """Copy ``hu`` to the centre of ``output_slice``, cropping it or padding it with air."""
    if output_slice.shape == hu.shape:
        output_slice[:] = hu
        return
    output_slice[:] = AIR_HU
    common = np.minimum(output_slice.shape, hu.shape)
    target_region, source_region = (
        tuple(slice((n - k) // 2, (n - k) // 2 + k) for n, k in zip(image.shape, common, strict=True))
        for image in (output_slice, hu)
    )
    output_slice[target_region] = hu[source_region]


def warm_up_resampling() -> None:
    """Compile the kernels, or load them from the cache."""
    for dtype in (np.int16, np.float32):
        resample_slice(np.zeros((2, 2), dtype), (1.0, 1.0))


def _flatten_read_only(pixels: NDArray, dtype: type) -> NDArray:
    view: NDArray = np.ascontiguousarray(pixels, dtype).reshape(-1)
    # Numba would compile a second specialisation for a writeable array.
    view.flags.writeable = False
    return view


def _compute_taps(pixel_count: int, spacing_mm: float, shift: float, step: int, weight_sum: int) -> _Taps:
    """Return the taps with weights as ``[output, tap]``. Each row sums to exactly ``weight_sum``."""
    size, width = count_resampled_pixels(pixel_count, spacing_mm), PIXEL_MM / spacing_mm
    edges = np.clip(pixel_count / 2 + shift + (np.arange(size + 1) - size / 2) * width, 0, pixel_count)
    low, high = edges[:-1, None][::step], edges[1:, None][::step]
    count = (np.ceil(high) - np.floor(low)).max()
    first = np.minimum(np.floor(low), pixel_count - count)  # No tap lies outside the image.
    borders = first + np.arange(count + 1)
    covered = np.clip((borders - low) / (high - low), 0, 1)
    return first.ravel().astype(np.uint32), np.diff(np.rint(weight_sum * covered)).astype(np.uint16)


@lru_cache(maxsize=32)
def _compute_row_taps(pixel_count: int, spacing_mm: float, shift: float, step: int) -> _Taps:
    return _compute_taps(pixel_count, spacing_mm, shift, step, (1 << _ROW_BITS) - 1)


@lru_cache(maxsize=32)
def _compute_column_taps(pixel_count: int, spacing_mm: float, shift: float, step: int) -> _Taps:
    """Return the taps with weights as ``[group, output, tap]``, zero-padded to ``_LANES`` and ``_TAPS``."""
    first, weights = _compute_taps(pixel_count, spacing_mm, shift, step, 1 << _COLUMN_BITS)
    output_padding, tap_padding = -weights.shape[0] % _LANES, -weights.shape[1] % _TAPS
    weights = np.pad(weights, ((0, output_padding), (0, tap_padding)))
    grouped = weights.reshape(len(weights), -1, _TAPS).swapaxes(0, 1)
    return np.pad(first, (0, output_padding)), np.ascontiguousarray(grouped)


@compile_kernel
def _rescale_to_hu(stored: Floats, slope: np.float32, intercept: np.float32, hu: NDArray[np.int16]) -> None:
    air, max_hu = np.float32(AIR_HU), np.float32(MAX_HU)
    for i in range(hu.shape[0]):
        value = stored[i] * slope + intercept
        value = value if value > air else air  # NaN becomes air.
        hu[i] = np.int32(np.rint(value if value < max_hu else max_hu))


@compile_kernel
def _compute_cell_means(
    stored: NDArray[np.int16],
    width: int,
    air: int,
    first_row: NDArray[np.uint32],
    row_weights: NDArray[np.uint16],
    first_column: NDArray[np.uint32],
    column_weights: NDArray[np.uint16],
    line: NDArray[np.uint16],
    hu: NDArray[np.int16],
    hu_width: int,
) -> None:
    """Resample the flat image ``stored`` into the flat image ``hu``.

    ``air`` is the stored value of air. The last vector of each output row overruns into the next row.
    """
    taps, groups = row_weights.shape[1], column_weights.shape[0]
    for y in range(first_row.shape[0]):
        for strip in range(0, width, _STRIP_WIDTH):
            x = strip if strip + _STRIP_WIDTH < width else width - _STRIP_WIDTH
            _sum_rows(stored, row_weights, line, first_row[y] * width, width, y * taps, taps, x, air)
        for x in range(0, hu_width, _LANES):
            _sum_columns(line, first_column, column_weights, hu, groups, y * hu_width, x)


@intrinsic
def _sum_rows(
    _: Any, stored: Any, weights: Any, line: Any, top: Any, width: Any, row: Any, taps: Any, x: Any, air: Any
) -> Any:
    """Set ``line[x + i]`` to the sum of ``weights[row + tap] * (stored[top + tap * width + x + i] - air)``."""

    def emit_body(context: Any, builder: Any, signature: Any, arguments: Any) -> None:
        vectors = VectorBuilder(context, builder)
        stored, weights, line, top, width, row, taps, x, air = vectors.unpack_arguments(
            signature.args, arguments
        )
        short, wide = ir.VectorType(INT16, _STRIP_WIDTH), ir.VectorType(INT32, _STRIP_WIDTH)
        low = vectors.fill_lanes(air, short)
        high = builder.add(low, short(MAX_HU - AIR_HU))
        rounding_bias = builder.lshr(taps, INDEX(1))  # Each product is rounded down.
        total = cgutils.alloca_once_value(builder, vectors.fill_lanes(rounding_bias, short))
        with cgutils.for_range(builder, taps) as tap:
            index = builder.add(builder.add(top, x), builder.mul(tap.index, width))
            values = vectors.select_min(vectors.select_max(vectors.load(short, stored, index), low), high)
            values = builder.shl(builder.sub(values, low), short(_VALUE_BITS))
            weight = vectors.fill_lanes(vectors.load_scalar(weights, builder.add(row, tap.index)), short)
            products = builder.mul(builder.zext(values, wide), builder.zext(weight, wide))
            vectors.accumulate(total, builder.trunc(builder.lshr(products, wide(_ROW_BITS)), short))
        # Halved because the processor's multiply-add is signed.
        halves = builder.lshr(builder.load(total), short(1))
        vectors.store(halves, line, x)

    return types.void(stored, weights, line, *[types.intp] * 6), emit_body


@intrinsic
def _sum_columns(_: Any, line: Any, first: Any, weights: Any, hu: Any, groups: Any, row: Any, x: Any) -> Any:
    """Set ``hu[row + x + i]`` to air plus the sum of ``weights[tap] * line[first[x + i] + tap]``."""

    def emit_body(context: Any, builder: Any, signature: Any, arguments: Any) -> None:
        vectors = VectorBuilder(context, builder)
        line, first, weights, hu, groups, row, x = vectors.unpack_arguments(signature.args, arguments)
        sums, bits = ir.VectorType(INT32, _LANES), _VALUE_BITS - 1 + _COLUMN_BITS
        total = cgutils.alloca_once_value(builder, sums((AIR_HU << bits) + (1 << bits - 1)))
        with cgutils.for_range(builder, groups) as group:
            skipped = builder.mul(group.index, INDEX(_TAPS))
            starts = (
                builder.zext(vectors.load_scalar(first, builder.add(x, INDEX(n))), INDEX)
                for n in range(_LANES)
            )
            runs = [
                vectors.load(ir.VectorType(INT16, _TAPS), line, builder.add(index, skipped))
                for index in starts
            ]
            while len(runs) > 1:
                pairs = zip(runs[::2], runs[1::2], strict=True)
                runs = [vectors.shuffle(left, right, range(2 * left.type.count)) for left, right in pairs]
            index = builder.add(builder.mul(skipped, first.nitems), builder.mul(x, INDEX(_TAPS)))
            terms = vectors.multiply_add_pairs(runs[0], vectors.load(runs[0].type, weights, index))
            vectors.accumulate(total, vectors.add_pairs(terms))
        means = vectors.select_min(builder.ashr(builder.load(total), sums(bits)), sums(MAX_HU))
        vectors.store(builder.trunc(means, ir.VectorType(INT16, _LANES)), hu, builder.add(row, x))

    return types.void(line, first, weights, hu, *[types.intp] * 3), emit_body
