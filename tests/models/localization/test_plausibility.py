from dataclasses import replace

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from bodyrange.models.anatomy import LANDMARKS, PARTS, TRUNK_MM, VERTEBRAE
from bodyrange.models.atlas.pipeline import AtlasFindings
from bodyrange.models.localization.extent import CoordinateMapping, Extent
from bodyrange.models.localization.plausibility import check_anatomy

ERROR_MM = 10.0
COORDINATES = np.array([0.3, 1.56])
MEAN = Extent.from_mapping(CoordinateMapping(TRUNK_MM * COORDINATES, COORDINATES), ERROR_MM)


def check_shifted(shifts_mm, **findings):
    levels_mm = {name: z + shifts_mm.get(name, 0) for name, z in MEAN.levels_mm.items()}
    return check_anatomy(replace(MEAN, levels_mm=levels_mm), AtlasFindings(**findings), ERROR_MM, 0)


def make_box(width_mm):
    return np.array([[0, width_mm], [0, width_mm / 2], [200, 380]])


def test_ordinary_variation_is_kept():
    checked = check_shifted({"liver_bottom": -70, "lung_top": 15}, boxes_mm={"liver": make_box(200)})
    assert checked.extent.levels_mm["liver_bottom"] == MEAN.levels_mm["liver_bottom"] - 70
    assert (list(checked.findings.boxes_mm), checked.uncertainty_reason) == (["liver"], None)


def test_liver_top_above_the_lungs_is_replaced_by_its_prior():
    checked = check_shifted({"liver_top": 400}, boxes_mm={"liver": make_box(200), "heart": make_box(120)})
    assert checked.extent.levels_mm == pytest.approx(MEAN.levels_mm)
    assert (list(checked.findings.boxes_mm), checked.uncertainty_reason) == (["heart"], None)


def test_range_still_contains_a_rejected_organ_end():
    spleen = check_shifted({"spleen_bottom": -120}).extent.get_visible_parts()["spleen"]
    assert spleen.z_mm[0] <= max(MEAN.levels_mm["spleen_bottom"] - 120, MEAN.mapping.z_mm[0]) + 1e-6


@pytest.mark.parametrize("width_mm", [20, 400])
def test_box_of_impossible_size_is_dropped(width_mm):
    assert not check_shifted({}, boxes_mm={"heart": make_box(width_mm)}).findings.boxes_mm


def test_vertebra_far_from_its_level_is_dropped_and_the_numbering_is_unsure():
    centres_mm = {name: np.array([0, 0, TRUNK_MM * VERTEBRAE["T4"].coordinate]) for name in ("T4", "L1")}
    findings = check_shifted({}, vertebrae_mm=centres_mm, is_numbering_certain=True).findings
    assert (list(findings.vertebrae_mm), findings.is_numbering_certain) == (["T4"], False)


def test_many_impossible_findings_make_the_result_uncertain():
    names = [name for name, landmark in LANDMARKS.items() if 0.4 < landmark.coordinate < 0.9]
    assert "impossible" in check_shifted(dict.fromkeys(names, 200)).uncertainty_reason


@given(st.dictionaries(st.sampled_from(list(LANDMARKS)), st.floats(-300, 300), min_size=5))
def test_any_landmarks_end_in_order_and_the_check_is_idempotent(shifts_mm):
    extent = check_shifted(shifts_mm).extent
    assert all(extent.levels_mm[part.bottom] < extent.levels_mm[part.top] for part in PARTS.values())
    assert extent.levels_mm["liver_top"] < extent.levels_mm["lung_top"]
    assert check_anatomy(extent, AtlasFindings(), ERROR_MM, 0).extent.levels_mm == extent.levels_mm
