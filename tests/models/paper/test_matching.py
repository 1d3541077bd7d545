from itertools import pairwise

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from bodyrange.models.paper.matching import (
    compute_objective,
    compute_slice_distances,
    compute_warp_costs,
    find_candidates,
    find_warp_path,
    match_histograms,
)

STEP = 1 / 130
rigid_and_warped = pytest.mark.parametrize("warp", [False, True])
given_shapes = given(n=st.integers(1, 30), m=st.integers(1, 40), seed=st.integers(0, 2**32))


def make_histograms(coordinates):
    """Return histograms that vary smoothly with ``coordinates`` and never repeat."""
    gaussians = np.exp(-(((np.asarray(coordinates)[:, None] - np.linspace(-1, 2, 90)) / 0.05) ** 2))
    return (gaussians / gaussians.sum(axis=1, keepdims=True)).astype(np.float32)


def make_prototype(bottom, top, coordinate_offset=0.0):
    coordinates = np.arange(bottom, top, STEP)
    return make_histograms(coordinates), coordinates + coordinate_offset


@given_shapes
def test_distances_and_candidates_follow_equations_17_to_20(n, m, seed):
    scan, other = np.split(np.random.default_rng(seed).random((n + m, 37), np.float32), [n])
    d = compute_slice_distances(scan, other)
    np.testing.assert_allclose(d, np.abs(scan[:, None] - other).sum(axis=2), rtol=1e-5)

    f = {z: d.diagonal(z).mean(dtype=float) for z in range(-n, m) if 5 * len(d.diagonal(z)) >= 4 * min(n, m)}
    offsets, costs = compute_objective(d, warp=False)
    assert dict(zip(offsets, costs, strict=True)) == pytest.approx(f)

    curvature = 0
    for scale in (1, 3, 9):
        g = np.zeros(2 * scale + 1)
        g[::scale] = 1 / 8, -2 / 8, 1 / 8
        curvature += np.convolve(np.pad(costs, scale, "edge"), g, "valid")
    minima = [z for z in f if f.get(z - 1, np.inf) > f[z] < f.get(z + 1, np.inf)]
    weights = {z: 2 * curvature[z - offsets[0]] - f[z] for z in minima}
    assert {
        candidate.offset: candidate.weight for candidate in find_candidates(d, 0, warp=False)
    } == pytest.approx(weights)


@rigid_and_warped
@given_shapes
def test_coordinates_increase_for_random_histograms(warp, n, m, seed):
    rng = np.random.default_rng(seed)
    prototypes = [(rng.random((m + 1, 5), np.float32), STEP * (np.arange(m + 1) + k)) for k in (0, 4, 9, 20)]
    coordinates, _ = match_histograms(rng.random((3 * n, 5), np.float32), prototypes, warp=warp)
    assert len(coordinates) == 3 * n
    assert np.all(np.diff(coordinates) > 0)


@rigid_and_warped
@pytest.mark.parametrize("slices", [1, 2, 12, 60])
def test_segment_matches_covering_prototype(warp, slices):
    truth = 0.5 + STEP * np.arange(slices)
    coordinates, matches = match_histograms(
        make_histograms(truth), [make_prototype(-0.3, 0.3), make_prototype(0.4, 1.1)], warp=warp
    )
    np.testing.assert_allclose(coordinates, truth, atol=STEP)
    assert [index for index, _ in matches] == [1, 0]
    assert matches[0][1] < 0.1 < matches[1][1]


@rigid_and_warped
def test_short_prototypes_jointly_recover_scale_of_long_scan(warp):
    truth = np.arange(-0.1, 1.5, STEP / 1.1)
    prototypes = [make_prototype(bottom, bottom + 0.25) for bottom in np.arange(-0.1, 1.3, 0.15)]
    np.testing.assert_allclose(
        match_histograms(make_histograms(truth), prototypes, warp=warp)[0], truth, atol=2 * STEP
    )


@rigid_and_warped
def test_match_inconsistent_with_best_is_excluded(warp):
    truth = np.arange(0, 1, STEP)
    histograms, misplaced = make_prototype(0.7, 1, coordinate_offset=-1.5)
    prototypes = [make_prototype(0, 0.5), (histograms + np.float32(0.01), misplaced)]
    np.testing.assert_allclose(
        match_histograms(make_histograms(truth), prototypes, warp=warp)[0], truth, atol=STEP
    )


def test_only_warping_fits_nonlinear_coordinates():
    truth = np.interp(np.arange(80), [0, 40, 79], [0.3, 0.3 + 52 * STEP, 0.3 + 82 * STEP])
    rigid, warped = (
        match_histograms(make_histograms(truth), [make_prototype(0, 1.2)], warp=warp)[0]
        for warp in (False, True)
    )
    assert np.abs(warped - truth).max() < 1.5 * STEP < 4 * STEP < np.abs(rigid - truth).max()


def test_slice_distances_reject_mismatched_bin_counts():
    with pytest.raises(ValueError, match="of 5 and 4 bins"):
        compute_slice_distances(np.zeros((2, 5)), np.zeros((2, 4)))


def compute_path_cost(d, pairs):
    """Return the mean over all traversed slices. A skipped slice is compared with the step's end."""
    total = 2 * d[pairs[0]]
    for (i0, j0), (i, j) in pairwise(pairs):
        total += 2 * d[i, j] if i - i0 == j - j0 else 2 * d[i0 + 1, j0 + 1] + d[i, j]
    return total / (np.ptp(pairs, axis=0).sum() + 2)


def iter_all_paths(d, pairs, overlap):
    (i, j), (height, span) = pairs[-1], np.ptp(pairs, axis=0)
    if i >= d.shape[0] or j >= d.shape[1]:
        return
    is_at_end = i == d.shape[0] - 1 or j == d.shape[1] - 1
    if (
        is_at_end
        and min(height, span) + 1 >= overlap
        and (height == span or abs(span - height) < 0.15 * height)
    ):
        yield pairs
    for step in ((1, 1), (1, 2), (2, 1)):
        yield from iter_all_paths(d, [*pairs, (i + step[0], j + step[1])], overlap)


@given(n=st.integers(1, 10), m=st.integers(1, 11), seed=st.integers(0, 2**32))
def test_warp_cost_and_path_match_exhaustive_search(n, m, seed):
    d = np.random.default_rng(seed).random((n, m), np.float32)
    overlap = max(1, min(n, m) - 2)
    offsets = np.arange(overlap - n, m - overlap + 1)
    for offset, actual in zip(offsets.tolist(), compute_warp_costs(d, offsets, overlap), strict=True):
        paths = list(iter_all_paths(d, [(max(0, -offset), max(0, offset))], overlap))
        assert actual == pytest.approx(min(compute_path_cost(d, pairs) for pairs in paths), rel=1e-5)
        pairs = list(map(tuple, find_warp_path(d, offset, overlap)))
        assert pairs in paths
        assert compute_path_cost(d, pairs) == pytest.approx(actual, rel=1e-5)


@pytest.mark.parametrize(("stretch", "span"), [(0.7, 43), (0.9, 45), (1.1, 55), (1.4, 57)])
def test_warp_path_stretch_is_limited_to_15_percent(stretch, span):
    d = np.abs(stretch * np.arange(51)[:, None] - np.arange(90)).astype(np.float32)
    assert find_warp_path(d, 0, 41)[-1].tolist() == [50, span]
