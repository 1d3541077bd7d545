"""Atlas training on the synthetic torso, with thresholded masks."""

from dataclasses import replace

import numpy as np
import pytest

from bodyrange.app import demo
from bodyrange.models.anatomy import LANDMARKS
from bodyrange.models.atlas import networks
from bodyrange.models.labelled_scan import LabelledScan
from bodyrange.models.localization.bank import Bank
from bodyrange.models.localization.estimate import localize_volume
from bodyrange.models.training.atlas.pipeline import find_missing_atlas_requirement, train_atlas
from bodyrange.models.training.atlas.samplers import OrganSampler, SpineSampler
from bodyrange.models.training.atlas.subjects import MASK_LABELS, Subject


@pytest.fixture(scope="module")
def scan(demo_volume):
    """A scan with thresholded lungs, and vertebrae spaced evenly along the detected spine."""
    volume = demo_volume.select_slices(np.flatnonzero((demo_volume.z_mm > 250) & (demo_volume.z_mm < 570)))
    organs = np.zeros(volume.hu.shape, np.uint8)
    y, x = (size // 2 for size in organs.shape[1:])
    inner = np.s_[:, y - 35 : y + 35, x - 60 : x + 60]
    organs[inner] = 8 * ((volume.hu[inner] < -500) & (volume.hu[inner] > -950))
    detected_vertebrae = localize_volume(volume, Bank.load_default()).findings.vertebrae_mm
    positions_mm = np.array(list(detected_vertebrae.values()))
    positions_mm[:, 2] = np.linspace(*positions_mm[[0, -1], 2], len(detected_vertebrae))
    vertebrae = dict(zip(detected_vertebrae, map(tuple, positions_mm), strict=True))
    landmarks = {name: z for name, z in demo.LANDMARKS_MM.items() if z > 250}
    return LabelledScan("a", "a", volume, landmarks, (0.0, 522.0), organs=organs, vertebrae=vertebrae)


def test_organ_sample_mask_and_landmarks_align_with_image(scan):
    sampler, rng, lung_top = (
        OrganSampler([Subject.from_scan(scan)]),
        np.random.default_rng(0),
        list(LANDMARKS).index("lung_top"),
    )
    is_air, slice_offsets = [], []
    for sample in (sampler.sample((64, 80), rng) for _ in range(30)):
        lungs = (sample.mask == MASK_LABELS["lungs"]) & (sample.valid[:, :1, None] > 0)
        is_air += (sample.image[:, ::2, ::2, 1][lungs] < 0).tolist()
        above = sample.targets[:, lung_top] > 0.5
        if lungs.any() and above.any():
            slice_offsets.append(above.argmax() - np.flatnonzero(lungs.any(axis=(1, 2)))[-1])
    assert np.mean(is_air) > 0.85
    assert 0 <= np.median(slice_offsets) <= 2


def test_spine_sample_phase_decreases_along_z(scan):
    sampler, rng = SpineSampler([Subject.from_scan(scan)]), np.random.default_rng(0)
    for sample in (sampler.sample(rng) for _ in range(10)):
        phases = sample.targets[
            np.isfinite(sample.targets[:, networks.PHASE_OUTPUTS.start]), networks.PHASE_OUTPUTS
        ]
        steps = np.diff(np.unwrap(np.arctan2(phases[:, 1], phases[:, 0]))) / (2 * np.pi)
        assert -0.45 < steps.min() <= steps.max() < -0.07


def test_train_atlas_is_deterministic_reduces_loss_and_round_trips(scan):
    pytest.importorskip("torch")
    stages = []
    atlas = train_atlas([scan], steps=10, seed=1, on_progress=stages.append)
    # Fine-tuning increments the seed, so its first batch is the first batch above.
    train_atlas([scan], initial_atlas=atlas, steps=1, seed=0, on_progress=stages.append)
    losses = [float(stage.split()[-1]) for stage in stages if "organ" in stage]
    assert losses[-1] < losses[0]
    bank = replace(Bank.load_default(), atlas=atlas)
    loaded = Bank.from_bytes(bank.to_bytes())
    assert loaded.id == bank.id != Bank.load_default().id
    from_original, from_loaded = (
        train_atlas([scan], initial_atlas=start, steps=1).to_arrays() for start in (atlas, loaded.atlas)
    )
    assert all(np.array_equal(from_original[name], from_loaded[name]) for name in from_original)


def test_atlas_requires_masks_and_vertebrae(scan):
    assert "masks" in find_missing_atlas_requirement([replace(scan, organs=None)])
    assert "vertebrae" in find_missing_atlas_requirement([replace(scan, vertebrae={})])
