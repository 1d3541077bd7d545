"""Moments of a discrete posterior distribution."""

import numpy as np
from numpy.typing import NDArray

from bodyrange.models.array_types import Doubles

_MIN_LOG_PROBABILITY = -30.0
"""Smaller values would produce denormal numbers, which are slow."""


def compute_posterior_moments(
    log_probabilities: NDArray[np.floating], candidates: Doubles
) -> tuple[Doubles, Doubles]:
    """Return the mean and the standard deviation of each row's distribution.

    Args:
        log_probabilities: ``[row, candidate]``, not necessarily normalised.
        candidates: The value of each column.
    """
    relative = log_probabilities - log_probabilities.max(axis=1, keepdims=True)
    probabilities = np.exp(np.maximum(relative, _MIN_LOG_PROBABILITY), dtype=np.float32)
    total, first_moment, second_moment = (
        np.array([candidates**0, candidates, candidates**2]) @ probabilities.T
    )
    means = first_moment / total
    return means, np.sqrt(np.maximum(second_moment / total - means**2, 0))
