import numpy as np
from hypothesis import given
from hypothesis import strategies as st

from bodyrange.models.numerics.fixed_point import FixedLinear, to_fixed, to_floats


@given(st.integers(0, 999), st.integers(0, 20), st.integers(1, 70), st.integers(1, 40), st.booleans())
def test_multiply_rows_matches_numpy(seed, points, inputs, outputs, relu):
    rng = np.random.default_rng(seed)
    x = rng.normal(size=(points, inputs))
    weights = rng.normal(size=(outputs, inputs))
    biases = rng.normal(size=outputs)
    actual = FixedLinear(weights[:, None], biases, 10, 8).multiply_rows(to_fixed(x, 10), relu=relu)
    expected = x @ weights.T + biases
    np.testing.assert_allclose(
        to_floats(actual[:, :outputs], 8), expected.clip(0 if relu else None), atol=0.02
    )
    assert not actual[:, outputs:].any()


def test_out_of_range_values_saturate():
    assert to_floats(to_fixed(np.array([-1e6, 1e6]), 7), 7).round().tolist() == [-256, 256]
    layer = FixedLinear(np.array([[[3.0, 3.0]], [[-3.0, -3.0]]]), np.zeros(2), 7, 7)
    actual = layer.multiply_rows(to_fixed(np.array([[250, 250]]), 7))
    assert to_floats(actual[0, :2], 7).round().tolist() == [256, -256]
