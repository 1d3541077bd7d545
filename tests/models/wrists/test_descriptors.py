import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy.spatial.transform import Rotation

from bodyrange.models.wrists.bone_check import INVARIANT_COUNT, compute_shell_invariants, find_bone_centres
from bodyrange.models.wrists.interest_points import (
    DESCRIPTOR_RADIUS_MM,
    SCALES_MM,
    InterestPoints,
    compute_point_descriptors,
    find_interest_points,
)
from tests import limbs

CENTRE_MM = np.full((1, 3), 75, np.float32)


@pytest.fixture(scope="module")
def hands():
    return [limbs.build_hand(rotation).hu for rotation in Rotation.random(3, rng=0).as_matrix()]


@given(seed=st.integers(0, 1000), count=st.integers(0, 30))
def test_descriptor_is_scale_and_three_histograms(seed, count):
    rng = np.random.default_rng(seed)
    positions, scales = rng.uniform(0, 80, (count, 3)).astype(np.float32), rng.integers(0, 12, count)
    descriptors = compute_point_descriptors(InterestPoints(positions, scales, np.ones(count, np.float32)))
    assert descriptors.shape == (count, 1 + 144 + 36 + 9)
    for index, row in enumerate(descriptors):
        others = np.arange(count) != index
        pairs = scales[others], np.linalg.norm(positions[others] - positions[index], axis=1)
        limits = (0, 12), (0, DESCRIPTOR_RADIUS_MM)
        pyramid = [np.histogram2d(*pairs, bins, limits)[0].ravel() for bins in (12, 6, 3)]
        assert row == pytest.approx([SCALES_MM[scales[index]], *np.concatenate(pyramid)])


def test_descriptor_is_approximately_rotation_invariant():
    """Render twelve spheres in each pose. The tolerance is relative to a different layout."""

    def describe_centre(layout, rotation):
        rng = np.random.default_rng(layout)
        directions = np.array(
            [np.roll([0, a, b * 1.618], k) for a in (-1, 1) for b in (-1, 1) for k in range(3)]
        )
        centres = np.vstack([[0, 0, 0], directions / 1.902 * rng.choice([42.5, 47.5, 52.5], (12, 1))])
        positions = np.moveaxis(np.indices((68, 68, 68), np.float32), 0, -1) * 2 - 66.3
        depths = [
            radius - np.linalg.norm(positions - np.float32(centre), axis=-1)
            for centre, radius in zip(
                rotation.apply(centres), [7.6, *rng.choice([6.0, 7.6, 9.6], 12)], strict=True
            )
        ]
        points = find_interest_points(np.interp(np.max(depths, axis=0), [-1, 1], [80, 400]).astype(np.int16))
        return compute_point_descriptors(points)[np.linalg.norm(points.positions_mm - 66.3, axis=1).argmin()]

    upright = describe_centre(0, Rotation.identity())
    other_layout_distance = np.abs(describe_centre(1, Rotation.identity()) - upright).sum()
    for rotation in Rotation.random(2, rng=1):
        assert np.abs(describe_centre(0, rotation) - upright).sum() < other_layout_distance / 4


def test_shell_invariants_are_rotation_and_reflection_invariant(hands):
    first, *rotated = (compute_shell_invariants(hu, CENTRE_MM)[0] for hu in hands)
    assert first.shape == (INVARIANT_COUNT,)
    off_centre_distance = np.linalg.norm(compute_shell_invariants(hands[0], CENTRE_MM + 15)[0] - first)
    assert max(np.linalg.norm(other - first) for other in rotated) < off_centre_distance / 2
    assert compute_shell_invariants(hands[0][::-1], CENTRE_MM)[0] == pytest.approx(first, abs=1e-3)


def test_first_invariants_are_shell_means():
    means = compute_shell_invariants(np.full((76,) * 3, 160, np.int16), CENTRE_MM)[0, :30].reshape(5, 6)
    np.testing.assert_allclose(means.T, [[1, 0.5, 80 / 720, 0, 0]] * 6, atol=1e-4)


def test_find_bone_centres_converges_to_carpus_centre(hands):
    positions = CENTRE_MM + np.float32([[9, 0, 0], [0, -9, 0], [0, 0, 9]])
    centres_mm = find_bone_centres(hands[0], positions)
    assert np.linalg.norm(centres_mm - CENTRE_MM, axis=1).max() < 6
    assert len(find_bone_centres(hands[0], np.vstack([positions, positions]))) == len(centres_mm)
