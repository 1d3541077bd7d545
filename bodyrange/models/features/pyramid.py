"""The spatial pyramid (section 4.5): histograms of a slice and of cells around its centroid."""

import numpy as np
from numpy.typing import NDArray

from bodyrange.models.array_types import Doubles, Floats
from bodyrange.models.features.descriptors import HISTOGRAM_BINS
from bodyrange.models.numerics.jit import compile_kernel

_SPAN_DEVIATIONS = 3.3
"""The cells of a level together cover this many standard deviations of the patient's sample points."""
_MIN_SPREAD = 0.5


def compute_word_pyramid(
    words: NDArray[np.int16], vocabulary_size: int, cells: int, *, soft: bool = False
) -> Floats:
    """Return the spatial pyramid of each slice, as ``[z, (1 + cells²) * vocabulary_size]``.

    Each level sums to 1, or to 0 on a slice without a patient.

    Args:
        words: ``[z, i, j]``: the visual word at each grid point, or −1 outside the patient.
        vocabulary_size: The number of visual words.
        cells: The number of cells along each axis. With 1, only the whole-slice level is returned.
        soft: Whether to distribute each word bilinearly over the four nearest cells.
    """
    inside = words >= 0
    positions = _compute_cell_positions(inside, cells)
    word_weights = np.divide(1, np.maximum(inside.sum(axis=(1, 2)), 1), dtype=np.float32)
    pyramid = np.zeros((len(words), 1 + cells * cells, vocabulary_size), np.float32)
    _count_words(words, positions if soft else np.floor(positions + 0.5), word_weights, cells, pyramid)
    histogram_count = 1 if cells == 1 else 1 + cells * cells
    return pyramid[:, :histogram_count].reshape(len(words), histogram_count * vocabulary_size)


def pool_tissue_histograms(inside: NDArray[np.bool_], histograms: NDArray[np.uint8], cells: int) -> Floats:
    """Pool the points' Hounsfield histograms bilinearly into ``[z, cells² * bins]``; rows sum to 1.

    Args:
        inside: ``[z, i, j]``: whether each grid point lies in the patient.
        histograms: ``[point, bin]`` for those points, in grid order.
        cells: The number of cells along each axis.
    """
    positions = _compute_cell_positions(inside, cells)
    rows = np.zeros((*inside.shape[:2], (cells + 1) * HISTOGRAM_BINS), np.float32)
    _pool_rows(inside, histograms, positions, rows)
    weights = np.maximum(
        1 - np.abs(positions[:, :1, : inside.shape[1]] - np.arange(cells, dtype=np.float32)[:, None]), 0
    )
    pooled = (weights @ rows[..., :-HISTOGRAM_BINS]).reshape(len(inside), cells * cells * HISTOGRAM_BINS)
    return pooled / np.maximum(pooled.sum(axis=1, keepdims=True), 1)


def compute_point_spreads(inside: NDArray[np.bool_]) -> Doubles:
    """Return ``[z, 2]``: the standard deviations of the sample points along y and x, in grid steps."""
    return _compute_moments(inside)[1]


def _compute_moments(inside: NDArray[np.bool_]) -> Doubles:
    """Return ``[(mean, standard deviation), z, (y, x)]`` of the sample points."""
    moments = np.empty((2, len(inside), 2))
    _fill_moments(inside, moments)
    return moments


def _compute_cell_positions(inside: NDArray[np.bool_], cells: int) -> Floats:
    """Return ``[z, (y, x), grid index]``: each row's and column's position; cell centres are integers."""
    means, deviations = _compute_moments(inside)[..., None]
    scales = cells / _SPAN_DEVIATIONS / np.maximum(deviations, _MIN_SPREAD)
    positions = (np.arange(max(inside.shape[1:])) - means) * scales + (cells - 1) / 2
    return np.minimum(np.maximum(positions, 0), cells - 1, dtype=np.float32)


@compile_kernel
def _fill_moments(inside: NDArray[np.bool_], moments: Doubles) -> None:
    for z in range(len(inside)):
        count = y = yy = x = xx = 0
        for i in range(inside.shape[1]):
            for j in range(inside.shape[2]):
                if inside[z, i, j]:
                    count, y, yy, x, xx = count + 1, y + i, yy + i * i, x + j, xx + j * j
        count = max(count, 1)
        moments[0, z, 0], moments[1, z, 0] = y / count, np.sqrt(count * yy - y * y) / count
        moments[0, z, 1], moments[1, z, 1] = x / count, np.sqrt(count * xx - x * x) / count


@compile_kernel
def _count_words(
    words: NDArray[np.int16], positions: Floats, word_weights: Floats, cells: int, out: Floats
) -> None:
    for z in range(len(words)):
        weight = word_weights[z]
        for i in range(words.shape[1]):
            row, y_fraction = int(positions[z, 0, i]), positions[z, 0, i] - np.floor(positions[z, 0, i])
            upper, lower = 1 + cells * row, 1 + cells * min(row + 1, cells - 1)
            for j in range(words.shape[2]):
                word = words[z, i, j]
                if word >= 0:
                    left = int(positions[z, 1, j])
                    x_fraction = positions[z, 1, j] - np.floor(positions[z, 1, j])
                    right = min(left + 1, cells - 1)
                    out[z, 0, word] += weight
                    out[z, upper + left, word] += (weight - weight * y_fraction) * (
                        np.float32(1) - x_fraction
                    )
                    out[z, upper + right, word] += (weight - weight * y_fraction) * x_fraction
                    out[z, lower + left, word] += weight * y_fraction * (np.float32(1) - x_fraction)
                    out[z, lower + right, word] += weight * y_fraction * x_fraction


@compile_kernel
def _pool_rows(
    inside: NDArray[np.bool_], histograms: NDArray[np.uint8], positions: Floats, rows: Floats
) -> None:
    """Distribute each point over two cells of its row. ``rows`` has one padding cell of zero weight."""
    point = 0
    for z in range(len(inside)):
        for i in range(inside.shape[1]):
            for j in range(inside.shape[2]):
                if inside[z, i, j]:
                    first = HISTOGRAM_BINS * int(positions[z, 1, j])
                    x_fraction = positions[z, 1, j] - np.floor(positions[z, 1, j])
                    for k in range(HISTOGRAM_BINS):
                        count = np.float32(histograms[point, k])
                        rows[z, i, np.uint64(first + k)] += count - x_fraction * count
                        rows[z, i, np.uint64(first + HISTOGRAM_BINS + k)] += x_fraction * count
                    point += 1
