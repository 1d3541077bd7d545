"""Tests of the atlas's compiled kernels against reference implementations."""

from itertools import pairwise, product

import numpy as np
import pytest
from numpy.lib.stride_tricks import sliding_window_view
from scipy import ndimage

from bodyrange.errors import BodyrangeError
from bodyrange.models.atlas import networks
from bodyrange.models.atlas.convolution import FixedLayers
from bodyrange.models.atlas.networks import FRACTION_BITS
from bodyrange.models.atlas.spine import _find_viterbi_path
from bodyrange.models.atlas.upright_volume import UprightVolume, apply_input_windows
from bodyrange.models.localization.bank import Bank
from bodyrange.models.numerics.fixed_point import to_fixed, to_floats
from bodyrange.models.training.atlas.augmentation import SamplingLattice
from bodyrange.models.volume import Volume


def make_random_array(*shape, seed=0):
    """Return random values that are exactly representable in fixed point."""
    return to_floats(to_fixed(np.random.default_rng(seed).normal(size=shape), FRACTION_BITS), FRACTION_BITS)


@pytest.mark.parametrize(
    ("size", "stride", "channels"),
    [
        ((3, 3, 3), (1, 1, 1), 32),
        ((3, 1, 1), (1, 1, 1), 48),
        ((1, 4, 4), (1, 2, 2), 16),
        ((1, 3, 3), (1, 2, 2), 7),
        ((2, 2, 2), (2, 2, 2), 19),
    ],
)
@pytest.mark.parametrize(("depth", "relu"), [(4, True), (4, False), (5, True)])
def test_convolve_matches_reference(size, stride, channels, depth, relu):
    x = make_random_array(depth, 7, 10, 5)
    weights = make_random_array(channels, *size, 5, seed=1)
    biases = make_random_array(channels, seed=2)
    padded = np.pad(x, [[(k - s + 1) // 2] * 2 for k, s in zip(size, stride, strict=True)] + [[0, 0]])
    windows = sliding_window_view(padded, size, (0, 1, 2))[:: stride[0], :: stride[1], :: stride[2]]
    expected = np.einsum("zyxcijk,oijkc->zyxo", windows, weights) + biases
    layers = FixedLayers({"a": weights, "a.bias": biases})
    actual = to_floats(
        layers.convolve("a", to_fixed(x, FRACTION_BITS), channels, size, stride, relu=relu), FRACTION_BITS
    )
    np.testing.assert_allclose(
        actual[..., :channels], np.maximum(expected, 0) if relu else expected, atol=1 / 2**FRACTION_BITS
    )


def test_upsample_onto_odd_grid_matches_reference():
    x = make_random_array(2, 3, 2, 5)
    skip = make_random_array(4, 5, 3, 16, seed=1)
    weights = make_random_array(8 * 16, 1, 1, 1, 5, seed=2)
    layers = FixedLayers({"a": weights, "a.bias": np.zeros(8 * 16, np.float32)})
    actual = to_floats(
        layers.upsample("a", to_fixed(x, FRACTION_BITS), to_fixed(skip, FRACTION_BITS), (2, 2, 2)),
        FRACTION_BITS,
    )
    assert actual.shape == skip.shape
    for z, y, column in np.ndindex(skip.shape[:3]):
        block = weights.reshape(2, 2, 2, 16, 5)[z % 2, y % 2, column % 2]
        expected = np.maximum(skip[z, y, column] + block @ x[z // 2, y // 2, column // 2], 0)
        np.testing.assert_allclose(actual[z, y, column], expected, atol=1 / 2**FRACTION_BITS)


@pytest.mark.parametrize("name", ["a", "missing"])
def test_missing_or_misshapen_weights_are_rejected(name):
    layers = FixedLayers({"a": make_random_array(16, 1, 3, 3, 8), "a.bias": make_random_array(16)})
    with pytest.raises(BodyrangeError, match=f"no layer '{name}' of shape"):
        layers.convolve(name, np.zeros((2, 4, 4, 2), np.int16), 16, (1, 3, 3))


def test_fixed_point_networks_match_pytorch():
    torch = pytest.importorskip("torch")
    from bodyrange.models.training.atlas.fitting import TorchLayers

    atlas = Bank.load_default().atlas
    image = make_random_array(8, 24, 40, 3)
    levels = networks.encode_levels(np.linspace(0, 1, 8))
    tensors = torch.tensor(image)[None], torch.tensor(levels)[None]
    fixed = to_fixed(image, FRACTION_BITS), to_fixed(levels, FRACTION_BITS)
    fixed_outputs = [*networks.run_organ_network(FixedLayers(atlas.organs), *fixed)]
    torch_outputs = [*networks.run_organ_network(TorchLayers(0, atlas.organs), *tensors)]
    fixed_outputs.append(networks.run_spine_network(FixedLayers(atlas.spine), fixed[0]))
    torch_outputs.append(networks.run_spine_network(TorchLayers(0, atlas.spine), tensors[0]))
    for actual, expected in zip(fixed_outputs, torch_outputs, strict=True):
        logits = to_floats(actual[..., : expected.shape[-1]], FRACTION_BITS)
        np.testing.assert_allclose(logits, expected[0].detach(), atol=0.15)


@pytest.mark.parametrize("quarter_turns", range(4))
@pytest.mark.parametrize(("direction", "mirrored"), [(1, False), (1, True), (-1, False)])
def test_sample_hu_matches_scipy_in_every_orientation(quarter_turns, direction, mirrored):
    rng = np.random.default_rng(quarter_turns)
    volume = Volume.from_axial_slices(rng.integers(0, 200, (4, 19, 16)).astype(np.int16), [0, 5, 10, 15])
    upright = UprightVolume(volume, direction, quarter_turns, mirrored)
    z_mm = rng.uniform(*upright.z_mm[[0, -1]], 3)
    y_mm = np.arange(-40, 40, 3.1)
    x_mm = np.arange(-42, 42, 2.7)
    origins_mm = rng.uniform(-3, 3, (3, 2))
    for z, (y, x), actual in zip(
        z_mm, origins_mm, upright.sample_hu(z_mm, origins_mm, y_mm, x_mm), strict=True
    ):
        positions_mm = np.array(list(product([z], y + y_mm, x + x_mm)))
        offsets_mm = upright.to_patient_mm(positions_mm) - volume.get_position_mm(0, 0, 0)
        indices = offsets_mm[:, ::-1] / [5, 2, 2]
        expected = ndimage.map_coordinates(volume.hu.astype(float), indices.T, order=1, cval=-1000)
        assert (expected > -1000).any()
        np.testing.assert_allclose(actual.ravel(), expected, atol=0.01)


def test_lattice_interpolation_is_air_outside_volume():
    rng = np.random.default_rng(0)
    hu = rng.integers(0, 200, (4, 9, 8)).astype(np.int16)
    lattice = SamplingLattice(rng.uniform(0, 3, (5, 3)), rng.uniform(-2, 7, (6, 7, 3)))
    z, y, x = np.moveaxis(lattice.origins[:, None, None] + lattice.plane, -1, 0)
    inside, z = (y >= 0) & (y < 8) & (x >= 0) & (x < 7), np.clip(z, 0, 3)
    expected = ndimage.map_coordinates(hu.astype(float), [z, y, x], order=1)
    np.testing.assert_allclose(lattice.sample_hu(hu), np.where(inside, expected, -1000), atol=0.01)
    nearest = ndimage.map_coordinates(hu, [z, y, x], order=0, mode="grid-constant")
    np.testing.assert_array_equal(lattice.sample_mask(hu.astype(np.uint8)), nearest)


def test_input_windows_distinguish_tissue_from_padding():
    image = apply_input_windows(np.arange(-1000, 3001, dtype=np.float32).reshape(1, 1, -1), slice_count=2)
    assert np.abs(image[0]).sum(axis=-1).min() > 0.5 * 2**FRACTION_BITS
    assert not image[1].any()


def test_viterbi_path_matches_exhaustive_search():
    scores, steps = make_random_array(4, 6), make_random_array(6, 3, seed=1)

    def score_path(path):
        return scores[range(4), path].sum() + sum(steps[to, to - start] for start, to in pairwise(path))

    paths = [path for path in product(range(6), repeat=4) if all(0 <= b - a < 3 for a, b in pairwise(path))]
    assert tuple(_find_viterbi_path(scores, steps.T.copy())) == max(paths, key=score_path)
