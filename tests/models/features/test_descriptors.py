import numpy as np
from hypothesis import given
from hypothesis import strategies as st

from bodyrange.models.features.descriptors import (
    EDGES_HU,
    compute_hounsfield_histograms,
    compute_upright_surf,
)
from bodyrange.models.features.patient import list_sample_points


@st.composite
def generate_images_and_points(draw):
    rng = np.random.default_rng(draw(st.integers(0, 999)))
    hu = rng.integers(-1000, 400, (2, draw(st.integers(1, 50)), draw(st.integers(1, 50))), np.int16)
    return hu, list_sample_points(rng.random(hu[:, ::5, ::5].shape) < 0.15)


def compute_reference_surf(image, y, x):
    """Equation 1, one sample at a time."""
    padded = np.pad(image.astype(float), 11, mode="edge")
    bins = np.zeros((4, 4, 4))
    for i, j in np.ndindex(20, 20):
        window = padded[y + 1 + i :, x + 1 + j :][:2, :2]
        weight = np.exp(-((i - 9.5) ** 2 + (j - 9.5) ** 2) / (2 * 10**2))
        haar = weight * np.array([window[1].sum() - window[0].sum(), window[:, 1].sum() - window[:, 0].sum()])
        bins[i // 5, j // 5] += [*haar, *np.abs(haar)]
    return bins.ravel()


@given(generate_images_and_points())
def test_upright_surf_matches_reference(case):
    hu, points = case
    expected = np.reshape([compute_reference_surf(hu[z], y, x) for z, y, x in points], (-1, 64))
    np.testing.assert_allclose(compute_upright_surf(hu, points), expected, atol=0.1)
    assert np.array_equal(
        compute_upright_surf(hu, points, (-150, 250)), compute_upright_surf(hu.clip(-150, 250), points)
    )


@given(generate_images_and_points())
def test_hounsfield_histograms_match_numpy(case):
    hu, points = case
    padded = np.pad(hu, ((0, 0), (5, 5), (5, 5)), constant_values=-1000)
    expected = [
        np.histogram(padded[z, y : y + 10, x : x + 10], [-2000, *EDGES_HU, 4000])[0] for z, y, x in points
    ]
    assert np.array_equal(compute_hounsfield_histograms(hu, points), np.reshape(expected, (-1, 8)))
