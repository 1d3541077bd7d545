import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from bodyrange.models.numerics.resampling import copy_centred, resample_slice, rotate_slice


def resample_reference(pixels, spacing_mm, slope, intercept):
    """Return the area-weighted mean of the pixels under each 2 mm cell."""
    hu = np.clip(pixels * slope + intercept, -1000, 3000)

    def compute_weights(count, mm):
        size = max(1, round(count * mm / 2))
        table = np.zeros((size, count))
        for cell, pixel in np.ndindex(table.shape):
            left, start = (cell - size / 2) * 2, (pixel - count / 2) * mm
            table[cell, pixel] = max(0, min(left + 2, start + mm) - max(left, start))
        return table / table.sum(1, keepdims=True)

    return compute_weights(hu.shape[0], spacing_mm[0]) @ hu @ compute_weights(hu.shape[1], spacing_mm[1]).T


sizes, spacings = st.integers(1, 90), st.floats(0.2, 6)


@given(
    st.tuples(sizes, sizes),
    st.tuples(spacings, spacings),
    st.sampled_from(["i2", "i2", "u2", ">i2", "f8"]),
    st.sampled_from([(1, -1200), (1, 0.5), (0.5, -1200), (-1, 4000), (1, -31000)]),
    st.tuples(st.sampled_from([1, -1]), st.sampled_from([1, -1])),
)
def test_resample_slice_matches_reference(shape, spacing_mm, dtype, rescale, steps):
    pixels = np.random.default_rng(0).integers(0, 6000, shape).astype(dtype)
    expected = resample_reference(pixels.astype(float), spacing_mm, *rescale)[:: steps[0], :: steps[1]]
    actual = resample_slice(pixels, spacing_mm, *rescale, steps=steps)
    assert actual.shape == expected.shape
    assert np.abs(actual - expected.round()).max() <= 1


@pytest.mark.parametrize("spacing_mm", [0.2, 0.45, 0.7, 0.98, 2, 3])
@pytest.mark.parametrize("hu", [-1000, 37, 3000])
def test_resample_slice_preserves_constant_value(hu, spacing_mm):
    assert np.unique(resample_slice(np.full((90, 130), hu, np.int16), (spacing_mm, spacing_mm))).tolist() == [
        hu
    ]


def test_resample_slice_at_target_spacing_is_identity():
    hu = np.arange(-1000, 3000, dtype=np.int16).reshape(40, 100)
    assert np.array_equal(resample_slice(hu, (2, 2)), hu)


def test_resample_slice_clips_non_finite_values():
    assert resample_slice(np.array([[np.nan, -np.inf, np.inf]]), (2, 2)).tolist() == [[-1000, -1000, 3000]]


def test_copy_centred_crops_and_pads_with_air():
    output_slice = np.zeros((1, 4), np.int16)
    copy_centred(output_slice, np.arange(6, dtype=np.int16).reshape(3, 2))
    assert output_slice.tolist() == [[-1000, 2, 3, -1000]]


def test_rotate_slice_moves_x_axis_by_angle():
    hu = np.full((21, 21), -1000, np.int16)
    hu[10, 18] = 1000
    rotated = rotate_slice(hu, np.pi / 4)
    y, x = np.subtract(np.unravel_index(rotated.argmax(), rotated.shape), (len(rotated) - 1) / 2)
    assert (y, x) == pytest.approx((8 / 2**0.5, 8 / 2**0.5), abs=0.7)
