import functools
import itertools

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from bodyrange.models.features.descriptors import compute_upright_surf
from bodyrange.models.features.nsurf import describe
from bodyrange.models.features.nsurf.orientation import compute_rotations
from bodyrange.models.features.patient import list_sample_points


def compute_reference_descriptor(image, point, bins, scale, orientation):
    """Sections 2.2.2 and 3, with every Haar filter summed pixel by pixel."""
    n, half = image.ndim, max(1, round(scale))

    def compute_gradients(offsets):
        pixels, total = np.floor(point + scale * offsets).astype(int), 0.0
        for step in itertools.product(range(1 - half, half + 1), repeat=n):
            values = image[tuple(np.clip(pixels + step, 0, np.subtract(image.shape, 1)).T)]
            total += np.outer(values, np.where(np.array(step) > 0, 1.0, -1.0))
        return total

    pattern, rotation = np.indices((20,) * n).reshape(n, -1).T - 9.5, np.eye(n)
    if orientation != "upright":
        ball = compute_gradients(pattern[np.linalg.norm(pattern, axis=1) <= 6])
        rotation = compute_rotations(np.ascontiguousarray(ball.T[None], np.float32), orientation)[0]
    c = compute_gradients(pattern @ rotation.T) @ rotation * np.exp(-(pattern**2).sum(axis=1) / 200)[:, None]
    vectors = []
    for bin_index in np.ndindex((bins,) * n):
        low = np.array(bin_index) * 20 / bins - 10
        inside = np.minimum(pattern + 0.5, low + 20 / bins) - np.maximum(pattern - 0.5, low)
        vectors.append(inside.clip(0).prod(axis=1) @ np.hstack([c, abs(c)]))
    return np.concatenate(vectors)


def compute_relative_error(a, b):
    return np.linalg.norm(a - b) / np.linalg.norm(b)


@pytest.mark.parametrize("orientation", ["upright", "r1", "r2"])
@pytest.mark.parametrize(
    ("n", "bins", "scale"),
    [(1, 7, 1), (2, 4, 1), (2, 3, 2.3), (2, 1, 0.4), (3, 2, 1.5), (3, 3, 1), (4, 2, 1)],
)
def test_describe_matches_reference(n, bins, scale, orientation):
    rng = np.random.default_rng(n)
    image = rng.normal(size=(21, 30, 17, 12)[:n])
    points = np.vstack([rng.uniform(0, image.shape), np.zeros(n)])[: 1 if n == 4 else 2]
    actual = describe(image, points, bins=bins, scale=scale, orientation=orientation)
    assert actual.shape == (len(points), 2 * n * bins**n)
    for point, descriptor in zip(points, actual, strict=True):
        # In single precision, a few of the thousands of samples are rounded to the adjacent pixel.
        assert (
            compute_relative_error(
                descriptor, compute_reference_descriptor(image, point, bins, scale, orientation)
            )
            < 1e-3
        )


@given(seed=st.integers(0, 2**32), height=st.integers(1, 60), width=st.integers(1, 60))
def test_upright_surf_matches_nsurf(seed, height, width):
    rng = np.random.default_rng(seed)
    hu = rng.integers(-1000, 3000, (2, height, width), dtype=np.int16)
    points = list_sample_points(rng.random(hu[:, ::5, ::5].shape) < 0.6)
    expected = np.vstack([describe(hu[z], points[points[:, 0] == z, 1:]) for z in range(2)])
    np.testing.assert_allclose(compute_upright_surf(hu, points), expected, rtol=1e-4, atol=0.1)


@pytest.mark.parametrize("orientation", ["r1", "r2"])
@pytest.mark.parametrize(("n", "images"), [(2, 9), (3, 5), (4, 1)])
def test_oriented_descriptor_is_rotation_invariant(n, images, orientation):
    rng = np.random.default_rng(0)
    grid = np.indices((33,) * n, np.float32).reshape(n, -1) - 16
    at_centre = functools.partial(describe, points=[[16] * n], bins=2)
    changes = []
    for _ in range(images):
        waves, phases = rng.normal(0, 0.15, (8, n)), rng.uniform(0, 6, (8, 1))
        rotation = np.linalg.qr(rng.normal(size=(n, n))).Q
        rotation[0] *= np.linalg.det(rotation)
        pair = [
            np.sin((w @ grid + phases).astype("f4")).sum(0).reshape((33,) * n)
            for w in (waves, waves @ rotation)
        ]
        changes.append(
            [
                compute_relative_error(*(at_centre(image, orientation=o) for image in pair))
                for o in (orientation, "upright")
            ]
        )
    invariant, upright = np.median(changes, axis=0)
    assert invariant < 0.06
    assert upright > 0.3


def test_descriptor_is_independent_of_other_points():
    rng = np.random.default_rng(0)
    image, points = rng.integers(0, 99, (50, 60, 70)), rng.uniform(0, 50, (200, 3))
    batched = describe(image, points, orientation="r2")
    individual = np.vstack([describe(image, [point], orientation="r2") for point in points[::40]])
    np.testing.assert_allclose(batched[::40], individual, rtol=1e-4, atol=0.01)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"points": [[1, 2, 3]]}, r"must be \[P, N\]"),
        ({"points": [[-1, 2]]}, "must lie in the image"),
        ({"points": [[np.nan, 2]]}, "must lie in the image"),
        ({"image": np.full((9, 9), np.nan)}, "must be finite"),
        ({"bins": 0}, "bins must be from 1 to 20"),
        ({"scale": 0}, "scale must be positive"),
        ({"orientation": "r3"}, "orientation must be one of"),
    ],
)
def test_describe_invalid_argument_raises_value_error(change, message):
    with pytest.raises(ValueError, match=message):
        describe(**{"image": np.zeros((9, 9)), "points": [[1, 2]]} | change)
