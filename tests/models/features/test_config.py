import numpy as np
import pytest

from bodyrange.errors import BodyrangeError
from bodyrange.models.features import nsurf
from bodyrange.models.features.config import FeatureConfig
from bodyrange.models.features.histogram_stack import (
    HistogramStack,
    describe_volume,
    describe_with_vocabularies,
    sample_patient_grid,
)
from bodyrange.models.features.vocabulary import Vocabulary
from bodyrange.models.volume import Volume


def compute_features(feature_config, volume, slices):
    _, points, histograms = sample_patient_grid(volume, np.array(slices))
    return points, feature_config.compute_features(volume, points, histograms)


def normalize_rows(rows):
    return rows / np.linalg.norm(rows, axis=1, keepdims=True)


@pytest.fixture(scope="module")
def noise_volume():
    return Volume.from_axial_slices(
        np.random.default_rng(0).integers(-500, 500, (90, 16, 21)), 2.0 * np.arange(90)
    )


@pytest.mark.parametrize("orientation", nsurf.ORIENTATIONS)
@pytest.mark.parametrize(("n", "bins"), [(2, 3), (2, 4), (3, 2), (3, 3), (3, 4)])
def test_features_match_nsurf_of_full_volume(noise_volume, n, bins, orientation):
    points, actual = compute_features(
        FeatureConfig(f"{n}-surf-{bins}", orientation), noise_volume, [0, 40, 89]
    )
    inputs = [
        (noise_volume.hu[point[0]], point[1:]) if n == 2 else (noise_volume.hu, point)
        for point in points[::7]
    ]
    expected = np.vstack(
        [nsurf.describe(image, [position], bins=bins, orientation=orientation) for image, position in inputs]
    )
    assert actual.shape == (len(points), 2 * n * bins**n + 8)
    np.testing.assert_allclose(normalize_rows(actual[::7, :-8]), normalize_rows(expected), atol=1e-5)


@pytest.mark.parametrize("descriptor", ["2-surf-4", "2-surf-3", "3-surf-2"])
def test_windowed_descriptor_equals_descriptor_of_clipped_volume(noise_volume, descriptor):
    _, actual = compute_features(FeatureConfig(descriptor, windowed=True), noise_volume, [9])
    _, expected = compute_features(
        FeatureConfig(descriptor),
        Volume.from_axial_slices(noise_volume.hu.clip(-150, 250), noise_volume.z_mm),
        [9],
    )
    np.testing.assert_allclose(normalize_rows(actual[:, :-8]), normalize_rows(expected[:, :-8]), atol=1e-5)


def test_3_surf_is_independent_of_slice_spacing():
    def make_ramp_volume(z_mm):
        return Volume.from_axial_slices(3 * z_mm[:, None, None] + 4 * np.arange(20) + np.zeros((20, 1)), z_mm)

    uneven = np.array([0.0, 5, 15, 16, 40, 47, 70, 90])
    _, actual = compute_features(FeatureConfig("3-surf-3"), make_ramp_volume(uneven), [4])
    np.testing.assert_allclose(
        actual,
        compute_features(FeatureConfig("3-surf-3"), make_ramp_volume(np.arange(91.0)), [40])[1],
        atol=1e-5,
    )


@pytest.mark.parametrize(("levels", "cells"), [(1, 1), (2, 5)])
def test_describe_with_vocabularies_matches_describe_volume(noise_volume, levels, cells):
    feature_config = FeatureConfig("2-surf-2", "r1", words=7, levels=levels)
    training_features = compute_features(feature_config, noise_volume, range(20))[1]
    vocabularies = [
        Vocabulary.fit(training_features, 7, seed, feature_config.component_count) for seed in range(2)
    ]
    first, second = describe_with_vocabularies(noise_volume, feature_config, vocabularies)
    assert np.array_equal(second.words, describe_volume(noise_volume, feature_config, vocabularies[1]).words)
    assert not np.array_equal(first.words, second.words)
    assert first.compute_histograms(feature_config).shape[1] == 7 * cells


def test_hounsfield_baseline_counts_every_patient_pixel():
    hu = np.full((2, 60, 60), -1000)
    hu[0, 8:48, 8:48] = 40
    hu[0, 21:24, 21:24] = 3000  # between the grid's points
    volume, feature_config = Volume.from_axial_slices(hu, [0, 4]), FeatureConfig("hounsfield", words=2)
    stack = describe_volume(
        volume, feature_config, Vocabulary.fit(compute_features(feature_config, volume, [0])[1], 2, 0, 8)
    )
    expected = np.zeros((2, 1024))
    expected[0, [266, 1006]] = 1 - 9 / 1600, 9 / 1600
    np.testing.assert_allclose(
        HistogramStack.from_bytes(stack.to_bytes()).compute_histograms(feature_config), expected, atol=1e-6
    )
    assert len(stack.select_patient_slices().compute_histograms(feature_config)) == 1


@pytest.mark.parametrize(
    ("choice", "message"),
    [
        ({"descriptor": "sift"}, "descriptor must be one of 2-surf-2, .* not sift"),
        ({"orientation": "r3"}, "orientation must be one of upright, r1, r2, not r3"),
        ({"descriptor": "hounsfield", "orientation": "r1"}, "must be one of upright, not r1"),
        ({"levels": 3}, "levels must be one of 1, 2, not 3"),
        ({"words": 40_000}, "words must be from 2 to 4096"),
    ],
)
def test_invalid_feature_config_error_lists_allowed_values(choice, message):
    with pytest.raises(BodyrangeError, match=message):
        FeatureConfig(**choice)
