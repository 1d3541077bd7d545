"""Integral images, box sums and Haar filters in N dimensions (section 2.2.1)."""

import itertools

import numpy as np
from numpy.typing import ArrayLike, NDArray

from bodyrange.models.array_types import Doubles, Floats, Indices
from bodyrange.models.numerics.jit import compile_kernel


def integral_image(image: NDArray) -> Doubles:
    """Return the integral image (equation 3).

    Entry ``p`` is the sum of ``image[:p₁, …, :p_N]``, so each axis is one element longer.
    """
    integral = np.zeros(np.add(image.shape, 1))
    integral[(slice(1, None),) * image.ndim] = image
    for length, stride in zip(integral.shape, integral.strides, strict=True):
        _accumulate_strided(
            integral.reshape(-1, length * stride // integral.itemsize), stride // integral.itemsize
        )
    return integral


def box_sums(integral: Doubles, lower: ArrayLike, upper: ArrayLike) -> Doubles:
    """Return the sum of ``image[lower₁:upper₁, …]`` for each box (theorem 1).

    Args:
        integral: The result of ``integral_image(image)``.
        lower: ``[…, N]``, inclusive bounds.
        upper: ``[…, N]``, exclusive bounds.
    """
    corners, signs = _compute_corners(np.asarray(lower), np.asarray(upper))
    return integral[tuple(np.moveaxis(corners, -1, 0))] @ signs


def haar_responses(image: NDArray, half: int) -> Floats:
    """Return ``[…, N]``: each axis' Haar filter on each cube ``image[i₁:i₁ + 2·half, …]`` in ``image``.

    A response is the sum over the cube's upper half along that axis, minus the sum over its lower
    half.
    """
    integral = integral_image(image)
    steps = np.array(integral.strides) // integral.itemsize
    shift, origin = half * np.eye(image.ndim, dtype=np.intp), np.zeros((image.ndim,) * 2, np.intp)
    upper, signs = _compute_corners(origin + shift, origin + 2 * half)
    lower, _ = _compute_corners(origin, origin + 2 * half - shift)
    responses = np.empty((*np.subtract(image.shape, 2 * half - 1), image.ndim), np.float32)
    rows = np.indices(responses.shape[:-2]).reshape(image.ndim - 1, np.prod(responses.shape[:-2], dtype=int))
    _apply_filters(
        integral.ravel(),
        steps[:-1] @ rows,
        np.hstack([upper @ steps, lower @ steps]),
        np.hstack([signs, -signs]),
        responses.reshape(-1, *responses.shape[-2:]),
    )
    return responses


def _compute_corners(lower: Indices, upper: Indices) -> tuple[Indices, Doubles]:
    """Return the boxes' corners ``[…, 2^N, N]`` and the sign of each corner (equations 5 to 7)."""
    t = np.array(list(itertools.product((0, 1), repeat=lower.shape[-1])))
    return np.where(t, lower[..., None, :], upper[..., None, :]), (-1.0) ** t.sum(axis=1)


@compile_kernel
def _accumulate_strided(blocks: Doubles, step: int) -> None:
    """Compute in place the cumulative sums of every ``step``-th entry of each block."""
    for block in blocks:
        earlier, later = block[:-step], block[step:]
        for k in range(len(later)):
            later[k] += earlier[k]


@compile_kernel
def _apply_filters(
    integral: Doubles,
    rows: Indices,
    corners: Indices,
    signs: Doubles,
    responses: Floats,
) -> None:
    """Compute box sums one row at a time; along a row, each corner's index in ``integral`` grows by one."""
    total = np.empty(responses.shape[1])
    for row in range(len(rows)):
        for axis in range(len(corners)):
            total[:] = 0
            for corner in range(len(signs)):
                sign, start = signs[corner], np.uintp(rows[row] + corners[axis, corner])
                for x in range(len(total)):
                    total[x] += sign * integral[start + np.uintp(x)]
            for x in range(len(total)):
                responses[row, x, axis] = total[x]
