import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from bodyrange.models.anatomy import LANDMARKS, compute_body_coordinates, fit_trunk
from bodyrange.models.localization.extent import CoordinateMapping, Extent, LateralCoverage
from bodyrange.models.terms import TERMS

MEAN_LEVELS_MM = {name: 522 * landmark.coordinate for name, landmark in LANDMARKS.items()}


def make_extent(bottom, top, direction=1, **coverage):
    bounds = np.array([bottom, top])
    return Extent(
        direction,
        CoordinateMapping(522 * bounds, bounds),
        MEAN_LEVELS_MM,
        dict.fromkeys(LANDMARKS, 5.0),
        LateralCoverage(**coverage),
    )


@pytest.mark.parametrize(
    ("bottom", "top", "term"),
    [
        (1.27, 1.6, "HEAD"),
        (1.6, 1.6, "HEAD"),
        (0.98, 1.35, "NECK"),
        (0.9, 1.56, "HEADNECK"),
        (0.52, 1.1, "CHEST"),
        (0.85, 0.85, "CHEST"),
        (0.55, 1.6, "NECKCHEST"),
        (0.3, 0.75, "ABDOMEN"),
        (0.3, 1.1, "CHESTABDOMEN"),
        (-0.15, 0.75, "ABDOMENPELVIS"),
        (-0.15, 0.3, "PELVIS"),
        (-0.2, 1.1, "CHESTABDPELVIS"),
        (-0.3, 1.35, "NECKCHESTABDPELV"),
        (-0.3, 1.6, "WHOLEBODY"),
        (-1.7, 1.6, "WHOLEBODY"),
        (-1.6, 0.75, "ABDOMENPELVIS"),
        (-1.6, 0.35, "PELVIS"),
        (0.85, 1.5, "HEADNECK"),
        (1.087, 1.6, "HEADNECK"),
        (1.2, 1.6, "HEAD"),
        (0.365, 1.0, "CHESTABDOMEN"),
        (0.01, 0.742, "ABDOMENPELVIS"),
        (-1.7, -0.1, "LOWERLIMB"),
        (-0.7, -0.1, "THIGH"),
        (-0.9, -0.6, "KNEE"),
        (-1.4, -0.85, "LOWERLEG"),
        (-1.58, -1.32, "ANKLE"),
        (-1.7, -1.45, "FOOT"),
    ],
)
def test_term_follows_coordinate_range(bottom, top, term):
    assert make_extent(bottom, top).choose_term() == make_extent(bottom, top, -1).choose_term() == term


@pytest.mark.parametrize(
    ("bottom", "top", "term"),
    [
        (1.0, 1.33, "CSPINE"),
        (0.5, 1.12, "TSPINE"),
        (0.12, 0.63, "LSPINE"),
        (0.55, 1.3, "CTSPINE"),
        (0.15, 1.1, "TLSPINE"),
        (0.1, 1.3, "SPINE"),
        (1.27, 1.6, "HEAD"),
    ],
)
def test_term_for_spine_target_names_spine_sections(bottom, top, term):
    assert make_extent(bottom, top, target="spine").choose_term() == term


def test_routine_head_scan_has_complete_brain():
    assert make_extent(1.315, 1.53).get_visible_parts()["brain"].complete
    assert not make_extent(1.0, 1.45).get_visible_parts()["brain"].complete


def test_chest_scan_has_expected_complete_and_partial_parts():
    complete = {name: part.complete for name, part in make_extent(0.52, 1.1).get_visible_parts().items()}
    assert complete == dict.fromkeys(
        ("lungs", "lung_left", "lung_right", "heart", "chest", "spleen", "thyroid"), True
    ) | dict.fromkeys(
        ("liver", "pancreas", "kidneys", "kidney_left", "kidney_right", "neck", "abdomen"), False
    )


@given(st.floats(-1.8, 1.7), st.floats(0, 2), st.sampled_from([1, -1]))
def test_any_range_has_a_term_and_contains_its_parts(bottom, length, direction):
    extent = make_extent(bottom, bottom + length, direction)
    (low, _), *_, (high, _) = extent.get_knots()
    assert extent.choose_term() in TERMS
    assert extent.get_visible_parts()
    assert all(low <= part.z_mm[0] <= part.z_mm[1] <= high for part in extent.get_visible_parts().values())
    assert all(low <= z <= high for z in extent.get_visible_landmarks().values())


def test_fit_trunk_uses_visible_landmarks():
    chest = {name: MEAN_LEVELS_MM[name] - 100 for name in ("heart_bottom", "carina", "lung_top")}
    assert fit_trunk(chest) == pytest.approx((-100, 422))
    assert fit_trunk({"symphysis_top": 5, "carina": 0, "clavicle": 600}) == (5, 600)


def test_head_coordinates_follow_head_landmarks():
    actual = compute_body_coordinates([0, 600, 900], (0, 600), {"vertex": 900})
    np.testing.assert_allclose(actual, [0, 1, LANDMARKS["vertex"].coordinate])
