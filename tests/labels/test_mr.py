"""The labelling of MR volumes."""

from dataclasses import replace

import numpy as np
import pytest
from scipy import ndimage

from bodyrange.labels.mr import label_mr_volumes
from bodyrange.labels.schema import BodyPart, Label
from bodyrange.models.anatomy import REGIONS, TRUNK_MM
from bodyrange.models.volume import OrientedVolume
from scripts.train_locator import load_mr_scans
from tests.mr_builders import make_mr_abdomen

BASE_LABEL = Label(status="unsupported", body_part=BodyPart(stated="KNEE"))


@pytest.fixture(scope="module")
def abdomen(demo_volume):
    """The synthetic torso's abdomen with a contrast like T1. The locator was not trained on it."""
    return make_mr_abdomen(demo_volume)


def test_abdomen_gets_mapping_regions_and_term(abdomen):
    label = label_mr_volumes(BASE_LABEL, [abdomen])
    assert (label.status, label.located_by) == ("located", "pixels")
    assert (label.body_part.found, label.body_part.agrees) == ("ABDOMEN", False)
    assert "abdomen" in label.parts and label.parts.keys() <= REGIONS.keys()
    for z_mm, coordinate in label.mapping:
        assert TRUNK_MM * coordinate == pytest.approx(z_mm, abs=30)


def test_label_is_independent_of_storage_order_scale_and_split(abdomen):
    expected = label_mr_volumes(BASE_LABEL, [abdomen]).mapping
    sagittal = OrientedVolume(1e-6 * abdomen.values.transpose(2, 0, 1), abdomen.affine[:, [2, 0, 1, 3]])
    shift = np.eye(4) + 20 * np.eye(4, k=3)
    halves = [
        replace(abdomen, values=abdomen.values[:20]),
        OrientedVolume(abdomen.values[20:], abdomen.affine @ shift),
    ]
    for volumes in ([sagittal], halves):
        np.testing.assert_allclose(label_mr_volumes(BASE_LABEL, volumes).mapping, expected, atol=0.005)


def iter_non_anatomical_volumes():
    rng, radii = np.random.default_rng(0), np.linalg.norm(np.indices((50, 50, 50)) - 25, axis=0)
    yield "zeros", np.zeros(radii.shape)
    yield "noise", rng.rayleigh(size=radii.shape)
    yield "smooth noise", np.abs(ndimage.gaussian_filter(rng.normal(size=radii.shape), 2))
    yield "sphere", (radii < 21) + rng.rayleigh(0.03, radii.shape)
    yield "one voxel", np.ones((1, 1, 1))


@pytest.mark.parametrize("values", [pytest.param(v, id=name) for name, v in iter_non_anatomical_volumes()])
def test_non_anatomical_volume_is_uncertain(values):
    label = label_mr_volumes(BASE_LABEL, [OrientedVolume(values, np.diag([4.0, 4, 4, 1]))])
    assert (label.status, label.body_part.agrees) == ("uncertain", None) and label.reason


def test_real_training_volumes_get_their_terms(shared):
    """A check of the whole path. These volumes are in the training set, so it measures no accuracy."""
    scans = [scan for scan in load_mr_scans(shared / "mr" / "labels.json") if scan.term in ("HEAD", "LSPINE")]
    labels = [label_mr_volumes(BASE_LABEL, [scan.volume]) for scan in scans]
    assert [label.body_part.found for label in labels] == [scan.term for scan in scans]
    assert {label.status for label in labels if label.body_part.found == "HEAD"} == {"located"}
