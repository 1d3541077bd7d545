"""Contrast phase classification, on the synthetic torso with modified blood and organ densities."""

from dataclasses import replace

import numpy as np
import pytest

from bodyrange.models.localization.bank import Bank
from bodyrange.models.localization.estimate import localize_volume


@pytest.fixture(scope="module")
def findings(demo_volume):
    return localize_volume(demo_volume, Bank.load_default()).findings


def set_densities(volume, findings, aorta_hu, organs_hu=45):
    hu = np.where((volume.hu > 20) & (volume.hu < 150), organs_hu, volume.hu).astype(np.int16)
    spine = np.array(list(findings.vertebrae_mm.values()))[::-1]
    y, x = (2 * (np.arange(size) - (size - 1) / 2) for size in hu.shape[1:])
    for image, z_mm in zip(hu, volume.z_mm, strict=True):
        if 190 < z_mm < 490:
            x_mm, y_mm = (np.interp(z_mm, spine[:, 2], spine[:, axis]) for axis in (0, 1))
            image[np.hypot(y[:, None] - y_mm + 28, x - x_mm - 16) < 13] = aorta_hu
    return replace(volume, hu=hu)


@pytest.mark.parametrize(
    ("aorta_hu", "organs_hu", "phase"),
    [(45, 45, "none"), (71, 45, None), (150, 100, "venous"), (150, 45, None), (330, 45, "arterial")],
)
def test_phase_follows_aorta_and_kidney_density(demo_volume, findings, aorta_hu, organs_hu, phase):
    volume = set_densities(demo_volume, findings, aorta_hu, organs_hu)
    assert localize_volume(volume, Bank.load_default()).findings.contrast == phase


def test_dense_object_in_last_slices_of_unenhanced_pelvis_is_not_contrast(demo_volume, findings):
    volume = set_densities(demo_volume, findings, 150)
    pelvis = volume.select_slices(np.flatnonzero(volume.z_mm <= 235))
    assert localize_volume(pelvis, Bank.load_default()).findings.contrast == "none"
