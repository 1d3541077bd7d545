"""The read-out of votes: the mapping, its support, and the term."""

import numpy as np
import pytest

from bodyrange.models.anatomy import TRUNK_MM
from bodyrange.models.locator.location import Location
from bodyrange.models.locator.network import ARM_CLASS, CLASS_OUTPUTS, LEVELS, OBJECT_CLASS
from bodyrange.models.locator.votes import Votes


def make_classes(level, length_mm, size=1.0):
    z_mm = np.arange(-length_mm / 2, length_mm / 2 + 1, 16.0)
    classes = np.zeros((len(z_mm), CLASS_OUTPUTS.stop))
    classes[:, : len(LEVELS)] = np.exp(
        -0.5 * ((LEVELS - level - z_mm[:, None] / TRUNK_MM / size) / 0.025) ** 2
    )
    return z_mm, classes / classes.sum()


def locate(z_mm, classes, offset_mm=(-40, 0), field_mm=(200, 300, 380)):
    return Location.from_votes(Votes(z_mm, classes, 3000, offset_mm, field_mm), *z_mm[[0, -1]], is_ct=False)


@pytest.mark.parametrize("size", [0.55, 0.75, 1.0, 1.12])
def test_mapping_recovers_level_and_body_size(size):
    z_mm, classes = make_classes(0.5, 320, size)
    location = locate(z_mm, classes)
    assert location.uncertainty_reason is None
    np.testing.assert_allclose(location.mapping.coordinates, 0.5 + z_mm[[0, -1]] / TRUNK_MM / size, atol=0.02)


def test_split_votes_are_uncertain_and_not_averaged():
    z_mm, knee = make_classes(-0.77, 160)
    location = locate(z_mm, 0.52 * knee + 0.48 * make_classes(1.4, 160)[1])
    assert location.uncertainty_reason
    assert location.mapping.coordinates.mean() == pytest.approx(-0.77, abs=0.01)


def test_votes_in_reverse_order_are_uncertain():
    z_mm, classes = make_classes(0.5, 240)
    assert locate(z_mm, classes[::-1]).uncertainty_reason


@pytest.mark.parametrize("class_index", [ARM_CLASS, OBJECT_CLASS])
def test_majority_for_arm_or_object_is_uncertain(class_index):
    z_mm, classes = make_classes(0.5, 160)
    classes *= 0.4
    classes[:, class_index] = 0.6 / len(z_mm)
    assert "an arm, a phantom or an object" in locate(z_mm, classes).uncertainty_reason


@pytest.mark.parametrize(
    ("term", "level", "offset_mm", "field_mm"),
    [
        ("HEAD", 1.42, (0, 0), (150, 230, 200)),
        ("HEAD", 1.36, (0, 0), (240, 240, 60)),
        ("CSPINE", 1.14, (10, 0), (260, 260, 50)),
        ("CSPINE", 1.15, (10, 5), (110, 180, 180)),
        ("NECK", 1.15, (-20, 0), (140, 260, 260)),
        ("TSPINE", 0.82, (20, 0), (350, 350, 55)),
        ("LSPINE", 0.38, (25, 0), (300, 300, 55)),
        ("SHOULDER", 1.02, (-20, -150), (110, 160, 160)),
        ("BREAST", 0.78, (-160, 0), (170, 340, 340)),
        ("HEART", 0.75, (-80, 45), (200, 130, 130)),
        ("ABDOMEN", 0.53, (-45, 0), (240, 300, 380)),
        ("PELVIS", 0.02, (-10, 0), (180, 180, 70)),
        ("HIP", 0.02, (-30, 100), (160, 180, 180)),
        ("THIGH", -0.4, (0, 90), (250, 200, 200)),
        ("KNEE", -0.75, (0, 0), (160, 160, 100)),
    ],
)
def test_term_follows_level_and_field(term, level, offset_mm, field_mm):
    assert locate(*make_classes(level, field_mm[0]), offset_mm, field_mm).choose_term() == term
