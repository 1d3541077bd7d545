"""Exhaustive rigid matching (section 5.1, equation 19) with the learned slice distance.

A slice is embedded as the square root of its votes. The distance between two slices is one minus
the dot product of their embeddings.
"""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from bodyrange.models.array_types import Doubles, Floats, Indices
from bodyrange.models.numerics.jit import compile_kernel
from bodyrange.models.volume import STEP_MM

_MIN_OVERLAP = 0.8
_SUFFICIENT_OVERLAP_MM = 120.0
_SHORTLIST_SIZE = 32
_NO_MATCH_DISTANCE = 2.0
"""Exceeds any real distance."""


@dataclass(frozen=True)
class Matches:
    """Each shortlisted prototype's best rigid match, the closest first."""

    prototypes: Indices
    distances: Doubles
    z_mm: Doubles
    """``[match, 2]``: the bounds of the overlap, in the scan."""
    coordinates: Doubles
    """``[match, 2]``: the prototype's body coordinates at those bounds."""


class Matcher:
    """Matches scans against prototypes whose slices are ``STEP_MM`` apart.

    Args:
        votes: Each prototype's votes, ``[slice, level]``.
        coordinates: Each prototype's body coordinates, ``[slice]``.
    """

    def __init__(self, votes: Sequence[Floats], coordinates: Sequence[Doubles]) -> None:
        self._embeddings = [np.sqrt(stack) for stack in votes]
        self._coordinates = np.concatenate(coordinates)
        self._lengths = np.array([len(stack) for stack in votes])
        self._start_indices = np.cumsum(self._lengths) - self._lengths
        self._coverage = np.array([embedding.max(axis=0) for embedding in self._embeddings])

    def match(self, z_mm: Doubles, votes: Floats) -> tuple[Matches, Matches]:
        """Return the matches of the scan as declared, and of the scan upside down (at ``-z_mm``).

        Only the prototypes that best cover the scan's ``votes`` are searched, so the time does not grow
        with the size of the bank.
        """
        shortlist = np.argsort(-self._coverage @ votes.sum(axis=0), kind="stable")[:_SHORTLIST_SIZE]
        products = np.sqrt(votes) @ np.concatenate([self._embeddings[index] for index in shortlist]).T
        return self._find_best_shifts(shortlist, products, z_mm), self._find_best_shifts(
            shortlist, products, -z_mm
        )

    def _find_best_shifts(self, shortlist: Indices, products: Floats, z_mm: Doubles) -> Matches:
        steps, lengths = np.rint((z_mm - z_mm.min()) / STEP_MM).astype(np.intp), self._lengths[shortlist]
        objective, last = _compute_objective(products, steps, lengths), steps.max()
        best = objective[:, 1:-1].argmin(axis=1)
        below, minimum, above = np.take_along_axis(objective, best[:, None] + np.arange(3), 1).T.astype(float)
        curvature = below + above - 2 * minimum
        is_convex = (np.maximum(below, above) < _NO_MATCH_DISTANCE) & (curvature > 0)
        vertex = np.divide(below - above, 2 * curvature, out=np.zeros(len(best)), where=is_convex)

        shifts = best - last
        bounds = np.array([np.maximum(-shifts, 0), np.minimum(last, lengths - 1 - shifts)])
        bounds_mm = z_mm.min() + (bounds - vertex) * STEP_MM
        coordinates = self._coordinates[self._start_indices[shortlist] + bounds + shifts]
        distances = np.maximum(minimum, 0)  # Stored votes are rounded.
        order = np.argsort(distances, kind="stable")
        return Matches(shortlist[order], distances[order], bounds_mm.T[order], coordinates.T[order])


def _compute_objective(products: Floats, steps: Indices, lengths: Indices) -> Floats:
    """Return equation 19 as ``[prototype, 1 + shift]``.

    Slice ``i`` is paired with the prototype's slice ``steps[i] + shift − steps.max()``. The first and
    last columns, and shifts with too little overlap, are ``_NO_MATCH_DISTANCE``.
    """
    last = steps.max()
    sums, counts = np.zeros((2, len(lengths), last + lengths.max() + 2), np.float32)
    _sum_diagonals(products, 1 + last - steps, lengths, sums, counts)
    min_fractions = np.minimum(
        _MIN_OVERLAP, _SUFFICIENT_OVERLAP_MM / (STEP_MM * np.minimum(lengths, last + 1))
    )
    has_overlap = counts >= (min_fractions * counts.max(axis=1))[:, None]
    return np.where(has_overlap, 1 - sums / np.maximum(counts, 1), _NO_MATCH_DISTANCE)


@compile_kernel
def _sum_diagonals(
    products: Floats, offsets: Indices, lengths: Indices, sums: Floats, counts: Floats
) -> None:
    first = 0
    for p in range(len(lengths)):
        for i in range(len(offsets)):
            offset = offsets[i]
            for j in range(lengths[p]):
                sums[p, np.uint64(offset + j)] += products[i, np.uint64(first + j)]
                counts[p, np.uint64(offset + j)] += np.float32(1)
        first += lengths[p]
