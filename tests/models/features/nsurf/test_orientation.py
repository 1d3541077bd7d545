import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from bodyrange.models.features.nsurf.orientation import compute_rotations


def compute_reference_rotation(gradients, variant):
    """Section 3, for ``gradients[G, N]`` in general position."""
    mean = gradients.mean(axis=0)
    axes, reference, basis = [], mean, np.eye(len(mean))
    if variant == "r2":
        axes = [mean / np.linalg.norm(mean)]
        reference = sum(c * (c @ c) for c in gradients)
        basis = np.linalg.svd([mean]).Vh[1:]
    _, vectors = np.linalg.eigh(np.atleast_2d(np.cov(basis @ gradients.T)))
    axes += [-u if u @ reference < 0 else u for u in vectors.T[::-1] @ basis]
    if np.linalg.det(axes) < 0:
        axes[-1] = -axes[-1]
    return np.transpose(axes)


@pytest.mark.parametrize("variant", ["r1", "r2"])
@given(n=st.integers(2, 5), seed=st.integers(0, 2**32))
def test_compute_rotations_matches_reference(variant, n, seed):
    gradients = np.random.default_rng(seed).normal(0.3, np.arange(1, n + 1), (60, n)).astype(np.float32)
    actual = compute_rotations(gradients.T[None].copy(), variant)[0]
    np.testing.assert_allclose(
        actual, compute_reference_rotation(gradients.astype(float), variant), atol=1e-5
    )


@pytest.mark.parametrize("variant", ["r1", "r2"])
@given(n=st.integers(1, 5), seed=st.integers(0, 2**32), size=st.sampled_from([1e-30, 1, 1e30]))
def test_degenerate_gradients_give_proper_rotation(variant, n, seed, size):
    noise = np.random.default_rng(seed).normal(size=(n, 8))
    flat, constant, parallel = 0 * noise, noise[:, :1] + 0 * noise, noise[:, :1] * noise[0]
    no_mean = np.hstack([noise[:, :4], -noise[:, :4]])
    gradients = (size * np.array([noise, flat, constant, parallel, no_mean])).astype(np.float32)
    for rotation in compute_rotations(gradients, variant):
        np.testing.assert_allclose(rotation.T @ rotation, np.eye(n), atol=1e-9)
        assert np.linalg.det(rotation) == pytest.approx(1)


def test_r2_first_axis_follows_constant_gradient():
    gradients = np.tile(np.float32([[2], [-3], [6]]), (1, 1, 30))
    np.testing.assert_allclose(compute_rotations(gradients, "r2")[0, :, 0], np.array([2, -3, 6]) / 7)
