"""The paper's histogram matching (section 5): rigid search by SAD, and dynamic time warping.

The paper's prototypes all span the trunk, whereas a bank's may be shorter. The overlap is
therefore measured on the shorter stack. If the best candidate leaves much of a long scan
uncovered, the next candidates that are consistent with it cover the rest.

Warping (section 5.2) operates on ``distances[i, j]`` between slice ``i`` of the scan and slice
``j`` of one prototype. A path starts at the lowest slice of either stack and ends at the highest
of either. Its steps are (1, 1), (1, 2) and (2, 1), and its cost is a mean in which every
traversed slice of either stack counts once.
"""

import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from bodyrange.models.array_types import Doubles, Floats, Indices
from bodyrange.models.numerics.jit import compile_kernel

MAX_STRETCH = 0.15
"""The fraction by which a path may shrink or enlarge the scan as a whole (equation 21)."""
_UNREACHABLE_COST = np.float32(1e30)

_MIN_OVERLAP = 0.8
_CURVATURE_SCALES = (1, 3, 9)
_CONSISTENCY_TOLERANCE = 0.1
"""The difference in body coordinate allowed between two matches, beyond that due to unknown scale."""
_MAX_REPORTED_MATCHES = 5

RankedPrototypes = list[tuple[int, float]]
"""Prototype indices with their mean slice distances, best candidate first."""


class Candidate(NamedTuple):
    """A local minimum of one prototype's objective function."""

    weight: float
    distance: float
    prototype: int
    offset: int
    """The prototype's slice index minus the scan's, at the lower end."""


def match_histograms(
    histograms: Floats,
    prototypes: Sequence[tuple[Floats, Doubles]],
    *,
    warp: bool,
) -> tuple[Doubles, RankedPrototypes]:
    """Match a scan against ``prototypes``. All stacks must have the same slice spacing.

    Args:
        histograms: The scan's slice descriptors, ``[n, M]``.
        prototypes: Each prototype's histograms and the body coordinates of its slices.
        warp: Whether to use dynamic time warping instead of rigid matching.

    Returns:
        The ascending body coordinate of each slice, and the best-matching prototypes.
    """
    distances = [compute_slice_distances(histograms, stack) for stack, _ in prototypes]
    return match_distances(distances, [coordinates for _, coordinates in prototypes], warp=warp)


def compute_slice_distances(scan: Floats, prototype: Floats) -> Floats:
    """Return ``[n, m]``: the sum of absolute differences between all pairs of slices (equation 17)."""
    if scan.shape[1] != prototype.shape[1]:
        raise ValueError(f"cannot compare histograms of {scan.shape[1]} and {prototype.shape[1]} bins")
    return _compute_sad(np.ascontiguousarray(scan, np.float32), np.ascontiguousarray(prototype, np.float32))


def match_distances(
    distances: Sequence[Floats], coordinates: Sequence[Doubles], *, warp: bool
) -> tuple[Doubles, RankedPrototypes]:
    """Like ``match_histograms``, from each prototype's ``compute_slice_distances`` and ``coordinates``.

    To match a segment of the scan, pass a range of the rows of each matrix in ``distances``.
    """
    ranked = sorted(
        (
            candidate
            for index, table in enumerate(distances)
            for candidate in find_candidates(table, index, warp=warp)
        ),
        reverse=True,
    )
    covered = np.zeros(len(distances[0]), bool)
    used: list[Candidate] = []
    knots: list[tuple[Indices, Doubles]] = []
    for candidate in ranked:
        table, prototype_coordinates = distances[candidate.prototype], coordinates[candidate.prototype]
        slices, prototype_slices = _get_slice_pairs(table, candidate.offset, warp=False).T
        if used and not (
            np.mean(covered[slices]) < _MIN_OVERLAP
            and _is_consistent(knots, slices, prototype_coordinates[prototype_slices])
        ):
            continue
        slices, prototype_slices = _get_slice_pairs(table, candidate.offset, warp=warp).T
        used.append(candidate)
        knots.append((slices, prototype_coordinates[prototype_slices]))
        covered[slices[0] : slices[-1] + 1] = True
        if covered.mean() >= _MIN_OVERLAP:
            break

    matches: dict[int, float] = {}
    for candidate in used + ranked:
        matches.setdefault(candidate.prototype, candidate.distance)
    best = coordinates[used[0].prototype]
    return _merge_matches(knots, len(covered), np.ptp(best) / max(1, len(best) - 1)), list(matches.items())[
        :_MAX_REPORTED_MATCHES
    ]


def compute_objective(distances: Floats, *, warp: bool) -> tuple[Indices, Doubles]:
    """Return the offsets with enough overlap and the mean distance at each (equation 19, or warped)."""
    (n, m), overlap = distances.shape, _compute_min_overlap(distances)
    offsets = np.arange(overlap - n, m - overlap + 1)
    return offsets, compute_warp_costs(distances, offsets, overlap) if warp else _compute_rigid_costs(
        distances, offsets
    )


def find_candidates(distances: Floats, prototype: int, *, warp: bool) -> list[Candidate]:
    """Return the local minima of the objective function of the prototype with index ``prototype``.

    Rigid candidates are weighted by equation 20, and warped ones by their cost alone.
    """
    offsets, costs = compute_objective(distances, warp=warp)
    return [
        Candidate((0 if warp else 2 * curvature) - costs[k], float(costs[k]), prototype, int(offsets[k]))
        for k, curvature in _find_local_minima(costs)
    ]


def _compute_min_overlap(distances: Floats) -> int:
    return math.ceil(_MIN_OVERLAP * min(distances.shape))


def _get_slice_pairs(distances: Floats, offset: int, *, warp: bool) -> Indices:
    """Return ``[k, 2]``: the slice indices in the scan and in the prototype that a candidate pairs."""
    if warp:
        return find_warp_path(distances, offset, _compute_min_overlap(distances))
    slices = np.arange(max(0, -offset), min(len(distances), distances.shape[1] - offset))
    return np.stack([slices, slices + offset], axis=1)


def _is_consistent(
    knots: list[tuple[Indices, Doubles]],
    slices: Indices,
    coordinates: Doubles,
) -> bool:
    """Return whether a match lies where the best match, ``knots[0]``, predicts it."""
    step = np.ptp(coordinates) / max(1, int(np.ptp(slices)))
    expected = (slices.mean() - knots[0][0].mean()) * step
    actual = coordinates.mean() - knots[0][1].mean()
    return bool(abs(actual - expected) < _CONSISTENCY_TOLERANCE + MAX_STRETCH * abs(expected))


def _merge_matches(knots: list[tuple[Indices, Doubles]], count: int, step: float) -> Doubles:
    """Fit one line through all matches and add each match's residuals from its own line.

    ``step`` is the slope that is used for a match of a single slice.
    """
    all_slices, residuals = np.arange(count), np.zeros(count)

    def fit_line(slices: Indices, coordinates: Doubles) -> Doubles:
        slope = np.polyfit(slices, coordinates, 1)[0] if np.ptp(slices) else step
        return coordinates.mean() + slope * (all_slices - slices.mean())

    for slices, coordinates in reversed(knots):
        inside = all_slices[slices[0] : slices[-1] + 1]
        residuals[inside] = np.interp(inside, slices, coordinates) - fit_line(slices, coordinates)[inside]
    return np.sort(fit_line(*map(np.concatenate, zip(*knots, strict=True))) + residuals)


@compile_kernel
def _compute_sad(scan: Floats, prototype: Floats) -> Floats:
    distances = np.empty((len(scan), len(prototype)), np.float32)
    for i in range(len(scan)):
        for j in range(len(prototype)):
            total = np.float32(0)
            for k in range(scan.shape[1]):
                total += abs(scan[i, k] - prototype[j, k])
            distances[i, j] = total
    return distances


@compile_kernel
def _compute_rigid_costs(distances: Floats, offsets: Indices) -> Doubles:
    costs = np.zeros(len(offsets))
    for k, offset in enumerate(offsets):
        first, stop = max(0, -offset), min(len(distances), distances.shape[1] - offset)
        for i in range(first, stop):
            costs[k] += distances[i, i + offset]
        costs[k] /= stop - first
    return costs


@compile_kernel
def _find_local_minima(costs: Doubles) -> list[tuple[int, float]]:
    """Return each local minimum with equation 20's sum for g₀ = [1, −2, 1] / 8. Edge values repeat."""
    minima, last = [], len(costs) - 1
    for k in range(len(costs)):
        if (k == 0 or costs[k] < costs[k - 1]) and (k == last or costs[k] <= costs[k + 1]):
            curvature = 0.0
            for scale in _CURVATURE_SCALES:
                curvature += costs[max(0, k - scale)] - 2 * costs[k] + costs[min(last, k + scale)]
            minima.append((k, curvature / 8))
    return minima


def compute_warp_costs(distances: Floats, offsets: Indices, overlap: int) -> Doubles:
    """Return the minimum cost of a path that starts at each offset ``j − i`` and spans ``overlap`` slices."""
    return _compute_warp_costs(distances, offsets, overlap)


def find_warp_path(distances: Floats, offset: int, overlap: int) -> Indices:
    """Return ``[k, 2]``: the strictly increasing pairs ``(i, j)`` of the best path from ``offset``."""
    start = max(0, -offset), max(0, offset)
    sums = _allocate_cost_table(distances)
    _, i, j = _fill_cost_table(distances, *start, overlap, sums)
    pairs = [(i, j)]
    while (i, j) != start:
        steps = {
            (i - 1, j - 1): sums[i + 1, j + 1] + distances[i, j],
            (i - 1, j - 2): sums[i + 1, j] + 2 * distances[i, j - 1],
            (i - 2, j - 1): sums[i, j + 1] + 2 * distances[i - 1, j],
        }
        i, j = min(steps, key=steps.__getitem__)
        pairs.append((i, j))
    return np.array(pairs[::-1])


@compile_kernel
def _allocate_cost_table(distances: Floats) -> Floats:
    """Return a table whose entry ``[i + 2, j + 2]`` will be the minimum sum of a path to ``(i, j)``."""
    return np.full((distances.shape[0] + 2, distances.shape[1] + 2), _UNREACHABLE_COST, np.float32)


@compile_kernel
def _fill_cost_table(
    distances: Floats, i0: int, j0: int, overlap: int, sums: Floats
) -> tuple[float, int, int]:
    """Fill ``sums`` for all paths from ``(i0, j0)``, and return the best end's cost and indices."""
    n, m = distances.shape
    two = np.float32(2)
    last = min(n - 1, i0 + int((m - 1 - j0) / (1 - MAX_STRETCH)))
    sums[i0 : last + 3, j0 : j0 + 2 * (last - i0) + 3] = _UNREACHABLE_COST
    sums[i0 + 2, j0 + 2] = two * distances[i0, j0]
    for i in range(i0 + 1, last + 1):
        low, high = j0 + (i - i0 + 1) // 2, min(m, j0 + 2 * (i - i0) + 1)
        current, left, below = distances[i, low:high], distances[i, low - 1 :], distances[i - 1, low:]
        diagonal, wide, tall = sums[i + 1, low + 1 :], sums[i + 1, low:], sums[i, low + 1 :]
        row = sums[i + 2, low + 2 :]
        for k in range(len(current)):
            non_diagonal = min(wide[k] + two * left[k], tall[k] + two * below[k])
            row[k] = min(diagonal[k] + current[k], non_diagonal) + current[k]

    best = (np.inf, i0, j0)
    for i in range(i0, last + 1):
        for j in range(j0 if i == n - 1 else m - 1, m):
            height, span = i - i0, j - j0
            allowed = height == span or abs(span - height) < MAX_STRETCH * height
            if allowed and min(height, span) + 1 >= overlap:
                cost = sums[i + 2, j + 2] / (height + span + 2)
                if cost < best[0]:
                    best = (cost, i, j)
    return best


@compile_kernel
def _compute_warp_costs(distances: Floats, offsets: Indices, overlap: int) -> Doubles:
    sums = _allocate_cost_table(distances)
    costs = np.empty(len(offsets))
    for k, offset in enumerate(offsets):
        costs[k] = _fill_cost_table(distances, max(0, -offset), max(0, offset), overlap, sums)[0]
    return costs
