import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from bodyrange.models.features.nsurf.haar import box_sums, haar_responses, integral_image


@pytest.mark.parametrize("n", [1, 2, 3, 4])
@given(seed=st.integers(0, 2**32))
def test_box_sums_equal_brute_force(n, seed):
    rng = np.random.default_rng(seed)
    image = rng.integers(-1000, 3000, rng.integers(1, 7, n), dtype=np.int16)
    lower, upper = np.sort(rng.integers(0, np.add(image.shape, 1), (2, 10, n)), axis=0)
    expected = [
        image[tuple(map(slice, low, high, strict=True))].sum() for low, high in zip(lower, upper, strict=True)
    ]
    assert box_sums(integral_image(image), lower, upper).tolist() == expected


@pytest.mark.parametrize("n", [1, 2, 3, 4])
@pytest.mark.parametrize("half", [1, 2])
def test_haar_response_is_upper_half_minus_lower_half(n, half):
    image = np.random.default_rng(n).integers(-1000, 3000, (7, 5, 6, 4)[:n])
    responses = haar_responses(image, half)
    assert responses.shape == (*np.subtract(image.shape, 2 * half - 1), n)
    for *corner, axis in np.ndindex(responses.shape):
        lower, upper = np.split(image[tuple(slice(i, i + 2 * half) for i in corner)], 2, axis)
        assert responses[*corner, axis] == upper.sum() - lower.sum()
