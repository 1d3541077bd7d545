import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from bodyrange.models.anatomy import LANDMARKS
from bodyrange.models.localization.extent import CoordinateMapping
from bodyrange.models.localization.matching import Matcher
from bodyrange.models.localization.placement import find_landmarks, fit_placement
from bodyrange.models.localization.readout import SIDE_SCALES_MM, SlicePredictions, compute_target_votes

COORDINATES = np.array([landmark.coordinate for landmark in LANDMARKS.values()])


def make_ideal_predictions(z_mm, coordinates, landmarks_mm=0.0):
    """Return the predictions of error-free networks."""
    above_mm = z_mm[:, None] - landmarks_mm * np.ones(len(LANDMARKS))
    sides = np.tanh(above_mm[..., None] / SIDE_SCALES_MM).astype(np.float32)
    upright = np.tile(np.float32([1, 0, 0, 0]), (len(z_mm), 1))
    return SlicePredictions(
        z_mm, compute_target_votes(coordinates), upright, sides, *np.zeros((2, len(z_mm)), np.float32)
    )


@pytest.fixture(scope="module")
def matcher():
    """Short prototypes that together cover the body."""
    coordinates = [start + np.arange(70) * 4 / 522 for start in np.arange(-1.6, 1.2, 0.2)]
    return Matcher(
        [compute_target_votes(prototype_coordinates) for prototype_coordinates in coordinates], coordinates
    )


@given(st.integers(0, 999), st.integers(1, 60), st.integers(1, 60))
def test_best_match_minimizes_equation_19(seed, slices, prototype_slices):
    rng = np.random.default_rng(seed)
    scan, prototype = (rng.dirichlet([0.3] * 6, n).astype(np.float32) for n in (slices, prototype_slices))
    distances = 1 - np.sqrt(scan) @ np.sqrt(prototype).T
    min_overlap = min(0.8 * min(slices, prototype_slices), 120 / 4)
    matches_by_direction = Matcher([prototype], [np.arange(prototype_slices) / 100]).match(
        4.0 * np.arange(slices), scan
    )
    for matches, table in zip(matches_by_direction, (distances, distances[::-1]), strict=True):
        diagonals = [table.diagonal(shift) for shift in range(-slices, prototype_slices)]
        assert matches.distances[0] == pytest.approx(
            min(d.mean() for d in diagonals if len(d) >= min_overlap), abs=1e-5
        )


@given(
    st.floats(-1.4, 0.9),
    st.sampled_from([0, 40, 300]),
    st.sampled_from([0.7, 3.0, 10.0]),
    st.floats(-2000, 2000),
)
def test_placement_of_ideal_votes_is_exact_at_any_level_spacing_and_origin(
    matcher, bottom, length_mm, step_mm, origin_mm
):
    z_mm = np.arange(0, length_mm + 0.1, step_mm)
    truth = bottom + z_mm / 522
    placement = fit_placement(make_ideal_predictions(origin_mm + z_mm, truth), matcher)
    assert placement.direction == 1
    np.testing.assert_allclose(placement.fit.mapping.to_coordinate(origin_mm + z_mm), truth, atol=0.006)


@pytest.mark.parametrize("direction", [1, -1])
def test_placement_fits_atypical_leg_and_head_lengths(matcher, direction):
    z_mm = np.arange(0, 1700, 5.0)
    truth = np.interp(z_mm, [0, 940, 1510, 1700], [-1.6, -0.1, 1.1, 1.55])
    predictions = make_ideal_predictions(z_mm, truth)
    placement = fit_placement(predictions if direction > 0 else predictions.flip_z(), matcher)
    assert placement.direction == direction
    np.testing.assert_allclose(placement.fit.mapping.to_coordinate(z_mm), truth, atol=0.03)


def test_one_matching_prototype_outweighs_many_at_other_levels():
    coordinates = [start + np.arange(40) * 4 / 522 for start in (0.0, 0.01, 0.02, 0.03, 1.2)]
    z_mm = np.arange(0, 100, 4.0)
    placement = fit_placement(
        make_ideal_predictions(z_mm, 1.25 + z_mm / 522),
        Matcher([compute_target_votes(c) for c in coordinates], coordinates),
    )
    assert placement.fit.mapping.to_coordinate(0) == pytest.approx(1.25, abs=0.006)


def test_placement_ignores_outlier_votes(matcher):
    z_mm = np.arange(0, 300, 4.0)
    truth = 0.4 + z_mm / 522
    placement = fit_placement(make_ideal_predictions(z_mm, np.where(z_mm < 70, 1.4, truth)), matcher)
    np.testing.assert_allclose(placement.fit.mapping.to_coordinate(z_mm), truth, atol=0.006)


def test_find_landmarks_recovers_offset_from_mean_level():
    z_mm = np.arange(0, 522, 4.0)
    truth_mm = 522 * COORDINATES + 15
    levels = find_landmarks(
        CoordinateMapping(z_mm[[0, -1]], z_mm[[0, -1]] / 522),
        make_ideal_predictions(z_mm, z_mm / 522, truth_mm),
        10.0,
        LANDMARKS,
    )
    inside, far = (truth_mm > 40) & (truth_mm < 480), np.abs(truth_mm - 261) > 400
    np.testing.assert_allclose(levels.z_mm[inside], truth_mm[inside], atol=4)
    np.testing.assert_allclose(levels.z_mm[far], 522 * COORDINATES[far], atol=0.5)
