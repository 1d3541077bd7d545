"""The descriptors of a sample point: upright SURF and a Hounsfield histogram (section 4.3).

Upright 2-SURF-4 at scale 1 (section 2.1, equation 1) is the fast special case of N-SURF. The
grid's spacing equals the width of a bin and the Gaussian is separable. Each cell of 5×5 pixels is
therefore summed once for each of its 16 positions in a pattern, and all descriptors reuse the sums.
"""

import numpy as np
from numpy.typing import NDArray

from bodyrange.models.array_types import Floats
from bodyrange.models.features.patient import GRID_STEP
from bodyrange.models.numerics.jit import compile_kernel
from bodyrange.models.volume import AIR_HU, MAX_HU

SURF_LENGTH = 64
_VECTOR_WIDTH = 16
"""Rows are processed in multiples of this many pixels."""
_GAUSSIAN_WEIGHTS = np.exp(-0.5 * ((np.arange(20) - 9.5) / 10) ** 2).astype(np.float32).reshape(4, GRID_STEP)

Window = tuple[int, int]

EDGES_HU = (-800, -400, -150, -30, 25, 90, 220)
HISTOGRAM_BINS = len(EDGES_HU) + 1
HISTOGRAM_PIXELS = (2 * GRID_STEP) ** 2
"""The sum of each histogram."""

_BIN_BY_VALUE = np.digitize(np.arange(2**16).astype(np.int16), EDGES_HU).astype(np.uint64)
_PACKED_HISTOGRAM_BY_VALUE = np.uint64(1) << np.uint64(8) * _BIN_BY_VALUE
"""The histogram of one pixel, indexed by its 16 bits. Each bin is one byte of an integer, so one
addition merges two histograms.
"""
_PACKED_AIR, _TWO, _UNSIGNED_GRID_STEP = np.uint64(1), np.uint64(2), np.uint64(GRID_STEP)


def compute_upright_surf(
    hu: NDArray[np.int16], points: NDArray[np.int64], window_hu: Window = (AIR_HU, MAX_HU)
) -> Floats:
    """Return the upright 2-SURF-4 descriptors ``[point, 64]``, not normalised.

    The layout is ``[bin y, bin x, (Σ c_y, Σ c_x, Σ |c_y|, Σ |c_x|)]``.

    Args:
        hu: ``[z, y, x]``. Edge pixels repeat outside the slice.
        points: The output of ``list_sample_points``.
        window_hu: The range that ``hu`` is clipped to.
    """
    descriptors = np.empty((len(points), SURF_LENGTH), np.float32)
    width = hu.shape[2] + 4 * GRID_STEP + _VECTOR_WIDTH
    rows = np.empty((GRID_STEP + 1, width + 1), np.float32)
    haar = np.empty((GRID_STEP, 4 * width), np.float32)
    sums = np.empty((4, 4, 4 * width), np.float32)
    _fill_surf_descriptors(hu, points, window_hu, rows, haar, sums, descriptors)
    return descriptors


def compute_hounsfield_histograms(hu: NDArray[np.int16], points: NDArray[np.int64]) -> NDArray[np.uint8]:
    """Return ``[point, bin]``: counts in the 10×10 pixels of ``hu`` around each of ``points``.

    ``points`` is the output of ``list_sample_points``. Pixels outside the slice count as air.
    """
    packed = np.empty(len(points), np.uint64)
    shape = [size // GRID_STEP + 2 for size in hu.shape[1:]]
    _fill_histograms(
        hu.view(np.uint16),
        points,
        _PACKED_HISTOGRAM_BY_VALUE,
        np.empty(shape, np.uint64),
        np.full(shape, -1),
        packed,
    )
    return packed.view(np.uint8).reshape(-1, HISTOGRAM_BINS)


@compile_kernel
def _fill_surf_descriptors(
    hu: NDArray[np.int16],
    points: NDArray[np.int64],
    window_hu: Window,
    rows: Floats,
    haar: Floats,
    sums: Floats,
    out: Floats,
) -> None:
    """Process each slice in bands of five rows, with the ``sums`` of the last four in a ring buffer."""
    stop = top = left = width = loaded_bands = 0
    for p in range(len(points)):
        z = points[p, 0]
        if p == stop:
            left = right = points[p, 2]
            while stop < len(points) and points[stop, 0] == z:
                left, right, stop = min(left, points[stop, 2]), max(right, points[stop, 2]), stop + 1
            width = -((left - right - 4 * GRID_STEP) // _VECTOR_WIDTH) * _VECTOR_WIDTH
            top, left, loaded_bands = points[p, 1] - 2 * GRID_STEP, left - 2 * GRID_STEP, 0
        band, x = (points[p, 1] - top) // GRID_STEP - 2, points[p, 2] - left - 2 * GRID_STEP
        while loaded_bands < band + 4:
            _load_rows(hu, z, top + GRID_STEP * loaded_bands, left, width + 1, window_hu, rows)
            _sum_columns(rows, width, haar, sums[loaded_bands & 3])
            loaded_bands += 1
        for bin_y in range(4):
            ring_index = np.uint64((band + bin_y) & 3)
            for bin_x in range(4):
                first = 4 * (x + GRID_STEP * bin_x)
                for channel in range(4):
                    total = np.float32(0)
                    for c in range(GRID_STEP):
                        total += (
                            _GAUSSIAN_WEIGHTS[bin_x, c]
                            * sums[ring_index, bin_y, np.uint64(first + 4 * c + channel)]
                        )
                    out[p, 16 * bin_y + 4 * bin_x + channel] = total


@compile_kernel
def _load_rows(
    hu: NDArray[np.int16], z: int, y: int, left: int, count: int, window_hu: Window, rows: Floats
) -> None:
    """Copy ``count`` columns of the rows from ``y`` on, clipped to the window, and repeat the image's edges."""
    _, height, width = hu.shape
    start, stop = max(0, -left), min(count, width - left)
    low, high = np.float32(window_hu[0]), np.float32(window_hu[1])
    for r in range(len(rows)):
        source = min(max(y + r, 0), height - 1)
        for x in range(stop - start):
            rows[r, np.uint64(start + x)] = min(
                max(np.float32(hu[z, source, np.uint64(left + start + x)]), low), high
            )
        for x in range(start):
            rows[r, x] = rows[r, start]
        for x in range(stop, count):
            rows[r, x] = rows[r, stop - 1]


@compile_kernel
def _sum_columns(rows: Floats, width: int, haar: Floats, columns: Floats) -> None:
    """Set ``columns[bin y, x * 4 + channel]`` to the weighted column sums of five rows' Haar responses."""
    for r in range(GRID_STEP):
        upper, lower, out = rows[r], rows[r + 1], haar[r]
        for x in range(width):
            diagonal, antidiagonal = lower[x + 1] - upper[x], lower[x] - upper[x + 1]
            out[4 * x], out[4 * x + 1] = diagonal + antidiagonal, diagonal - antidiagonal
            out[4 * x + 2], out[4 * x + 3] = abs(diagonal + antidiagonal), abs(diagonal - antidiagonal)
    for bin_y in range(4):
        for i in range(4 * width):
            total = np.float32(0)
            for r in range(GRID_STEP):
                total += _GAUSSIAN_WEIGHTS[bin_y, r] * haar[r, i]
            columns[bin_y, i] = total


@compile_kernel
def _fill_histograms(
    hu: NDArray[np.uint16],
    points: NDArray[np.int64],
    pixel_histograms: NDArray[np.uint64],
    cells: NDArray[np.uint64],
    slice_of_cell: NDArray[np.int64],
    packed: NDArray[np.uint64],
) -> None:
    """Sum the histograms of the four grid cells around each point. Each cell is counted on first use."""
    _, height, width = hu.shape
    for p in range(len(points)):
        z, total = points[p, 0], np.uint64(0)
        row = np.uint64(points[p, 1]) // _UNSIGNED_GRID_STEP
        column = np.uint64(points[p, 2]) // _UNSIGNED_GRID_STEP
        for i in range(row, row + _TWO):
            for j in range(column, column + _TWO):
                if slice_of_cell[i, j] != z:
                    top = np.int64(i * _UNSIGNED_GRID_STEP) - GRID_STEP
                    left = np.int64(j * _UNSIGNED_GRID_STEP) - GRID_STEP
                    counts = np.uint64(0)
                    if 0 <= top <= height - GRID_STEP and 0 <= left <= width - GRID_STEP:
                        for y in range(GRID_STEP):
                            for x in range(GRID_STEP):
                                counts += pixel_histograms[
                                    hu[np.uint64(z), np.uint64(top + y), np.uint64(left + x)]
                                ]
                    else:
                        for y in range(top, top + GRID_STEP):
                            for x in range(left, left + GRID_STEP):
                                inside = 0 <= y < height and 0 <= x < width
                                counts += pixel_histograms[hu[z, y, x]] if inside else _PACKED_AIR
                    cells[i, j], slice_of_cell[i, j] = counts, z
                total += cells[i, j]
        packed[p] = total
