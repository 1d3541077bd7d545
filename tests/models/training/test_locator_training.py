"""The locator's training data and training step, on the synthetic torso."""

import numpy as np
import pytest

from bodyrange.app import demo
from bodyrange.models.anatomy import TRUNK_MM
from bodyrange.models.atlas.convolution import FixedLayers
from bodyrange.models.atlas.networks import FRACTION_BITS
from bodyrange.models.labelled_scan import LabelledScan
from bodyrange.models.locator import network
from bodyrange.models.locator.model import Locator
from bodyrange.models.numerics.fixed_point import to_fixed, to_floats
from bodyrange.models.training.atlas.subjects import Subject
from bodyrange.models.training.locator.sampling import ExampleSampler
from bodyrange.models.training.locator.sources import build_ct_source

torch = pytest.importorskip("torch")

from bodyrange.models.training.atlas.fitting import DEVICE, TorchLayers, load_batches  # noqa: E402
from bodyrange.models.training.locator.fitting import LocatorTrainer  # noqa: E402
from bodyrange.models.training.locator.rendering import Renderer  # noqa: E402


@pytest.fixture(scope="module")
def source(demo_volume):
    volume = demo_volume.select_slices(np.flatnonzero((demo_volume.z_mm > 100) & (demo_volume.z_mm < 340)))
    return build_ct_source(
        Subject.from_scan(LabelledScan("a", "a", volume, demo.LANDMARKS_MM, (0.0, TRUNK_MM)))
    )


@pytest.fixture(scope="module")
def trained(source):
    """The losses and weights after one step, of a network with the person and one without."""
    trainer = LocatorTrainer([source], [set(), {"a", ""}], batch_voxels=1, seed=0)
    return trainer.run_step(0.0), trainer.get_weights()


def test_rendered_targets_rise_towards_head(source):
    sampler, renderer, slopes = ExampleSampler([source], 0), Renderer([source]), []
    for examples in load_batches(lambda rng: sampler.sample_batch(1, rng), 4, 0):
        batch = renderer.render_batch(examples)
        probabilities = batch.class_probabilities.cpu().numpy()
        assert batch.channels.isfinite().all()
        np.testing.assert_allclose(probabilities.sum(-1), 1, atol=1e-4)
        levels = probabilities[..., : len(network.LEVELS)] @ network.LEVELS
        slopes += np.diff(levels, axis=1)[batch.tissue_fractions[:, 1:].cpu().numpy() > 0.9].tolist()
    assert TRUNK_MM * np.median(slopes) == pytest.approx(network.CELL_VOXELS * network.VOXEL_MM, rel=0.3)


def test_excluded_person_contributes_no_loss(trained):
    losses, _ = trained
    assert losses[0] > 1 and losses[1] == 0


def test_saved_locator_matches_pytorch(trained, tmp_path):
    weights = trained[1][0]
    Locator([weights]).save(tmp_path / "locator.npz")
    layers = FixedLayers(Locator.load(tmp_path / "locator.npz").networks[0])
    channels = np.random.default_rng(0).random((16, 32, 16, 2), np.float32)
    expected = network.run_locator_network(
        TorchLayers(0, weights), torch.tensor(channels[None], device=DEVICE)
    )[0]
    actual = to_floats(network.run_locator_network(layers, to_fixed(channels, FRACTION_BITS)), FRACTION_BITS)
    np.testing.assert_allclose(actual[..., : expected.shape[-1]], expected.detach().cpu(), atol=0.03)
