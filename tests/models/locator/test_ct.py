"""The locator's review of the rigid match, with the shipped models."""

from dataclasses import replace

import numpy as np
import pytest

from bodyrange.models.anatomy import TRUNK_MM
from bodyrange.models.evaluation.scenarios import crop_to_circular_field, generate_phantom_volume
from bodyrange.models.localization.bank import Bank
from bodyrange.models.localization.estimate import choose_arm_term, localize_volume
from bodyrange.models.locator.ct import localize_ct
from bodyrange.models.locator.model import Locator
from bodyrange.models.volume import PIXEL_MM


class ShiftedLocator:
    """The shipped locator, with its votes moved ``shift`` level classes towards the head."""

    def __init__(self, shift):
        self.shift, self.call_count = shift, 0

    def collect_votes(self, volumes, *, is_ct):
        self.call_count += 1
        votes = Locator.load_default().collect_votes(volumes, is_ct=is_ct)
        return replace(votes, classes=np.roll(votes.classes, self.shift, axis=1))


def crop_field(volume, z_mm, y_mm, x_mm, width_mm=160):
    centre = np.array(volume.hu.shape[1:]) / 2 + np.array([y_mm, x_mm]) / PIXEL_MM
    return crop_to_circular_field(volume, (z_mm - 80, z_mm + 80), centre, width_mm)


def test_ordinary_scan_is_left_to_rigid_match(demo_volume):
    locator, bank = ShiftedLocator(8), Bank.load_default()
    estimate = localize_ct(demo_volume, bank, locator=locator)
    assert locator.call_count == 0
    assert estimate.extent.get_knots() == localize_volume(demo_volume, bank).extent.get_knots()


@pytest.mark.parametrize(
    ("z_mm", "y_mm", "x_mm"),
    [(400, 0, 120), (420, -20, 20)],
    ids=["chest wall", "heart"],
)
def test_targeted_field_is_located(demo_volume, z_mm, y_mm, x_mm):
    volume = crop_field(demo_volume, z_mm, y_mm, x_mm)
    estimate = localize_ct(volume, Bank.load_default())
    assert (estimate.uncertainty_reason, estimate.extent.direction) == (None, 1)
    assert choose_arm_term(estimate, volume, has_wrist=False) is None
    assert TRUNK_MM * estimate.extent.mapping.to_coordinate(z_mm) == pytest.approx(z_mm, abs=35)


@pytest.mark.parametrize(("z_mm", "y_mm", "x_mm"), [(20, 40, 90), (130, 0, -100), (250, 50, 0)])
def test_difficult_field_is_never_located_wrongly(demo_volume, z_mm, y_mm, x_mm):
    volume = crop_field(demo_volume, z_mm, y_mm, x_mm)
    estimate = localize_ct(volume, Bank.load_default())
    assert choose_arm_term(estimate, volume, has_wrist=False) is None
    error_mm = abs(TRUNK_MM * estimate.extent.mapping.to_coordinate(z_mm) - z_mm)
    assert estimate.uncertainty_reason or (error_mm < 50 and estimate.extent.direction == 1)


def test_disagreement_with_rigid_match_is_uncertain(demo_volume):
    volume, bank = crop_field(demo_volume, 400, 0, 0, width_mm=240), Bank.load_default()
    assert localize_volume(volume, bank).uncertainty_reason is None
    assert "different positions" in localize_ct(volume, bank, locator=ShiftedLocator(8)).uncertainty_reason


def test_drawn_phantoms_are_neither_located_nor_arms():
    rng = np.random.default_rng(1)
    for _ in range(12):
        volume = generate_phantom_volume(rng)
        estimate = localize_ct(volume, Bank.load_default())
        assert estimate.uncertainty_reason
        assert choose_arm_term(estimate, volume, has_wrist=False) is None
