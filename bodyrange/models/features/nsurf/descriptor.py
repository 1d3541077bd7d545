"""The N-dimensional descriptor (section 2.2.2)."""

import functools
import math

import numpy as np
from numpy.typing import ArrayLike, NDArray

from bodyrange.models.array_types import Doubles, Floats, Indices
from bodyrange.models.features.nsurf.haar import haar_responses
from bodyrange.models.features.nsurf.orientation import ORIENTATIONS, RADIUS, compute_rotations
from bodyrange.models.numerics.jit import compile_kernel

SAMPLES = 20
SIGMA = 10
_OFFSETS = np.arange(SAMPLES) - (SAMPLES - 1) / 2
_BATCH_VALUES = 2**19


def describe(
    image: ArrayLike,
    points: ArrayLike,
    *,
    bins: int = 4,
    scale: float = 1.0,
    orientation: str = "upright",
) -> Floats:
    """Compute the N-SURF descriptors of ``points`` in ``image``.

    Twenty samples per axis are centred on each point and rotated to its orientation. Each takes the
    nearest Haar filters of size ``2·round(scale)``, weighted by a Gaussian of σ = 10·``scale``. A
    sample that straddles two bins is split between them. Time and memory grow with the bounding box
    of all points, so describe distant points of a large image in separate calls.

    Args:
        image: An N-dimensional array with equal spacing on all axes. Edge values repeat outside it.
        points: ``[P, N]`` indices into ``image``, not necessarily integers.
        bins: The number of bins per axis, from 1 to 20.
        scale: The distance between samples, in pixels.
        orientation: ``upright``, or the rotation-invariant ``r1`` or ``r2``.

    Returns:
        ``[P, 2·N·bins^N]``, not normalised (equations 9 and 10). Each row is the flattened array
        ``[bin along axis 0, …, bin along axis N − 1, (Σc per axis, then Σ|c| per axis)]``.

    Raises:
        ValueError: If an argument is out of range, or ``image`` is not finite around the points.
    """
    image, points = np.asarray(image), np.asarray(points, np.float64)
    _validate_arguments(image, points, bins, scale, orientation)
    n = image.ndim
    descriptors = np.empty((len(points), 2 * n * bins**n), np.float32)
    if not len(points):
        return descriptors

    radius = math.ceil(_OFFSETS[-1] * scale * (1 if orientation == "upright" else math.sqrt(n))) + 1
    pixels = np.floor(points).astype(np.intp)
    first = pixels.min(axis=0)
    field = _compute_gradients(image, first - radius, pixels.max(axis=0) + radius, max(1, round(scale)))
    steps = tuple(np.int32(stride // field.itemsize) for stride in field.strides[:-1])
    # Each point reads a cube of the field that begins at `starts` and contains the point at `centres`.
    starts, centres = (pixels - first) @ np.array(steps), (points - pixels + radius).astype(np.float32)

    weights, plane, ball = _build_sampling_pattern(n, bins, scale)
    batch_size = max(1, _BATCH_VALUES // (2 * n * bins * plane.shape[1]))
    for batch_start in range(0, len(points), batch_size):
        batch_slice = slice(batch_start, batch_start + batch_size)
        field_arguments = field.ravel(), steps, starts[batch_slice], centres[batch_slice]
        if orientation == "upright":
            axes = np.tile(np.eye(n), (len(starts[batch_slice]), 1, 1))
        else:
            axes = compute_rotations(_sample_gradients(*field_arguments, ball), orientation)
        sums = _sum_planes(*field_arguments, np.ascontiguousarray(axes, np.float32), plane, scale, weights)
        for axis in range(1, n):
            rest = SAMPLES ** (n - 1 - axis)
            sums = (
                weights @ sums.reshape(-1, SAMPLES, rest)
                if rest > 1
                else sums.reshape(-1, SAMPLES) @ weights.T
            )
        descriptors[batch_slice] = sums.reshape(len(axes), 2 * n, -1).swapaxes(1, 2).reshape(len(axes), -1)
    return descriptors


def _validate_arguments(image: NDArray, points: Doubles, bins: int, scale: float, orientation: str) -> None:
    if image.ndim == 0 or points.ndim != 2 or points.shape[1] != image.ndim:
        raise ValueError(f"points in an image of shape {image.shape} must be [P, N], not {points.shape}")
    if not np.all((points >= 0) & (points <= image.shape)) or not image.size:
        raise ValueError(f"every point must lie in the image, whose shape is {image.shape}")
    if not 1 <= bins <= SAMPLES:
        raise ValueError(f"bins must be from 1 to {SAMPLES}, not {bins}")
    if not 0 < scale < math.inf:
        raise ValueError(f"scale must be positive and finite, not {scale}")
    if orientation not in ORIENTATIONS:
        raise ValueError(f"orientation must be one of {ORIENTATIONS}, not {orientation!r}")


def _compute_gradients(image: NDArray, low: Indices, high: Indices, half: int) -> Floats:
    """Return ``[…, N]``: Haar responses between pixels ``i`` and ``i + 1``, for ``low ≤ i ≤ high``."""
    low, stop = low - half + 1, high + half + 1
    window = image[tuple(map(slice, np.maximum(low, 0), stop, strict=True))]
    if window.dtype.kind == "f" and not np.isfinite(window).all():
        raise ValueError("the image must be finite around the points")
    padding = np.maximum(0, np.stack([-low, stop - image.shape], axis=1))
    return haar_responses(np.pad(window, padding, mode="edge"), half)


@functools.lru_cache(8)
def _build_sampling_pattern(n: int, bins: int, scale: float) -> tuple[Floats, ...]:
    """Return the weights ``[bin, sample]`` along one axis, and the offsets of one plane and of the ball."""
    edges = np.linspace(-SAMPLES / 2, SAMPLES / 2, bins + 1)[:, None]
    overlaps = np.diff(np.clip(edges, _OFFSETS - 0.5, _OFFSETS + 0.5), axis=0)
    weights = overlaps * np.exp(-(_OFFSETS**2) / (2 * SIGMA**2))
    samples = _OFFSETS[np.indices((SAMPLES,) * n).reshape(n, -1)]
    plane, ball = samples[1:, : SAMPLES ** (n - 1)], samples[:, np.linalg.norm(samples, axis=0) <= RADIUS]
    return tuple(np.ascontiguousarray(table, np.float32) for table in (weights, scale * plane, scale * ball))


@compile_kernel
def _gather_gradients(
    cube: Floats,
    steps: tuple[int, ...],
    centre: Floats,
    offsets: Floats,
    indices: NDArray[np.uint32],
    gradients: Floats,
) -> None:
    """Fill ``gradients`` from ``centre + offsets``. ``steps`` is a tuple, so N is a compile-time constant."""
    for j in range(len(indices)):
        index = np.int32(0)
        for a in range(len(steps)):
            index = np.int32(index + steps[a] * np.int32(centre[a] + offsets[a, j]))
        indices[j] = index
    for j in range(len(indices)):
        start = np.uintp(indices[j])
        for a in range(len(steps)):
            gradients[a, j] = cube[start + np.uintp(a)]


@compile_kernel
def _sample_gradients(
    field: Floats,
    steps: tuple[int, ...],
    starts: Indices,
    centres: Floats,
    offsets: Floats,
) -> Floats:
    gradients = np.empty((len(starts), len(steps), offsets.shape[1]), np.float32)
    indices = np.empty(offsets.shape[1], np.uint32)
    for p in range(len(starts)):
        _gather_gradients(field[starts[p] :], steps, centres[p], offsets, indices, gradients[p])
    return gradients


@compile_kernel
def _sum_planes(
    field: Floats,
    steps: tuple[int, ...],
    starts: Indices,
    centres: Floats,
    axes: Floats,
    plane: Floats,
    scale: float,
    weights: Floats,
) -> Floats:
    """Return ``[P, 2N, bins, 20^(N−1)]``: c and |c| in each point's axes, binned along the first axis."""
    n, size = len(steps), plane.shape[1]
    sums = np.zeros((len(starts), 2 * n, len(weights), size), np.float32)
    offsets, gradients = np.empty((n, size), np.float32), np.empty((n, size), np.float32)
    centre, axis, indices = np.empty(n, np.float32), np.empty(n, np.float32), np.empty(size, np.uint32)
    for p in range(len(starts)):
        cube = field[starts[p] :]
        offsets[:] = 0
        for a in range(n):
            for k in range(1, n):
                for j in range(size):
                    offsets[a, j] += axes[p, a, k] * plane[k - 1, j]
        for i in range(SAMPLES):
            for a in range(n):
                centre[a] = centres[p, a] + axes[p, a, 0] * scale * _OFFSETS[i]
            _gather_gradients(cube, steps, centre, offsets, indices, gradients)
            for b in range(len(weights)):
                if weights[b, i] > 0:
                    for k in range(n):
                        for a in range(n):
                            axis[a] = weights[b, i] * axes[p, a, k]
                        signed, absolute = sums[p, k, b], sums[p, n + k, b]
                        for j in range(size):
                            c = np.float32(0)
                            for a in range(len(steps)):
                                c += axis[a] * gradients[a, j]
                            signed[j] += c
                            absolute[j] += abs(c)
    return sums
