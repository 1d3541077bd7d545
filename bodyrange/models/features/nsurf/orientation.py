"""The canonical orientation that makes a descriptor rotation invariant (section 3)."""

import numpy as np

from bodyrange.models.array_types import Doubles, Floats
from bodyrange.models.numerics.jit import compile_kernel

ORIENTATIONS = ("upright", "r1", "r2")
RADIUS = 6
"""The radius of the ball whose gradients determine the orientation, in units of the scale."""


def compute_rotations(gradients: Floats, variant: str) -> Doubles:
    """Return ``[P, N, N]``: a proper rotation for each point, with the new axes as columns.

    Args:
        gradients: ``[P, N, G]``: G gradients around each of P points.
        variant: ``r1`` uses the gradients' principal axes (equations 11 to 13). ``r2`` uses the mean
            gradient, and then the principal axes of its orthogonal complement (equation 14).
    """
    identity = np.eye(gradients.shape[1])
    mean, covariance, strongest = _compute_moments(gradients)
    references = np.repeat(mean[:, :, None], len(identity), axis=2)
    if variant == "r2":
        # After projection the mean is an eigenvector of the covariance. Giving it the largest eigenvalue
        # sorts it first, and the solver keeps the other axes orthogonal to it even if the gradients do not
        # determine them.
        along = _normalize_trace(mean[:, :, None] * mean[:, None, :])
        covariance = (identity - along) @ _normalize_trace(covariance) @ (identity - along) + 2 * along
        references[:, :, 1:] = strongest[:, :, None]
    axes = np.linalg.eigh(covariance).eigenvectors[:, :, ::-1]
    axes = np.where(np.einsum("pak,pak->pk", axes, references)[:, None, :] < 0, -axes, axes)
    axes[:, :, -1] *= np.sign(np.linalg.det(axes))[:, None]
    return axes


def _normalize_trace(matrices: Doubles) -> Doubles:
    trace = np.einsum("paa->p", matrices)
    return matrices / np.where(trace > 0, trace, 1)[:, None, None]


@compile_kernel
def _compute_moments(gradients: Floats) -> tuple[Doubles, ...]:
    """Return each point's mean gradient, covariance (up to a factor), and ``c_r`` of equation 14."""
    points, dimensions, count = gradients.shape
    mean, strongest = np.zeros((points, dimensions)), np.zeros((points, dimensions))
    covariance, squared = np.zeros((points, dimensions, dimensions)), np.empty(count)
    for p in range(points):
        squared[:] = 0
        for a in range(dimensions):
            total = 0.0
            for i in range(count):
                total += gradients[p, a, i]
                squared[i] += np.float64(gradients[p, a, i]) ** 2
            mean[p, a] = total / count
        for a in range(dimensions):
            total = 0.0
            for i in range(count):
                total += gradients[p, a, i] * squared[i]
            strongest[p, a] = total
            for b in range(a + 1):
                total = 0.0
                for i in range(count):
                    total += (gradients[p, a, i] - mean[p, a]) * (gradients[p, b, i] - mean[p, b])
                covariance[p, a, b] = covariance[p, b, a] = total
    return mean, covariance, strongest
