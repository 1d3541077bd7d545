import math

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from bodyrange.errors import BodyrangeError
from bodyrange.io import find_series
from bodyrange.labels.extent import upgrade_anatomy
from bodyrange.labels.schema import Label
from bodyrange.labels.selection import PartSelector, compute_frame_positions, list_parts_at, select_frames
from tests import builders

HEART = {"coverage": "complete", "z_mm": {"bottom": 20, "top": 40}}
LABEL = Label(status="located", mapping=[(0, 0.5), (50, 0.7), (100, 1.0)], parts={"heart": HEART})
SLICES = {f"1.{z}": [z] for z in range(0, 101, 10)}


def select_levels(text, label=LABEL, slices=SLICES, margin_mm=0):
    """Return the z of each slice that the selector ``text`` selects."""
    return [int(uid[2:]) for uid in select_frames(label, PartSelector.parse(text, margin_mm), slices).frames]


def test_part_selects_slices_and_sets_description_suffix():
    selection = select_frames(LABEL, PartSelector.parse("heart"), SLICES)
    assert selection.frames == {"1.20": (1,), "1.30": (1,), "1.40": (1,)}
    assert (selection.description_suffix, selection.warning) == ("[heart only, 3 of 11]", None)


def test_margin_extends_both_ends_and_full_series_has_no_suffix():
    assert select_levels("heart", margin_mm=10) == [10, 20, 30, 40, 50]
    assert select_frames(LABEL, PartSelector.parse("heart", 60), SLICES).description_suffix is None


def test_coordinate_range_interpolates_mapping():
    assert select_levels("0.62..0.85") == [30, 40, 50, 60, 70]
    assert select_levels("-1...55") == [0, 10]


def test_range_between_two_slices_selects_nearest():
    assert select_levels("0.51..0.512") == [0]


def test_coordinate_range_handles_swapped_head_and_feet():
    swapped = LABEL.model_copy(update={"mapping": [(0, 1.0), (50, 0.7), (100, 0.5)]})
    assert select_levels("0.62..0.85", swapped) == [30, 40, 50, 60, 70]
    assert select_levels("0.9..2", swapped) == [0, 10]


@pytest.mark.parametrize("text", ["liver", "1.1..1.2", "0..0.4"])
def test_part_out_of_view_selects_nothing(text):
    assert select_levels(text, margin_mm=500) == []


def test_all_phases_are_selected_and_localizer_is_excluded():
    phases = SLICES | {f"2.{z}": [z] for z in range(0, 101, 10)} | {"3.0": []}
    assert select_levels("heart", slices=phases) == [20, 30, 40, 20, 30, 40]


def test_slice_without_position_is_selected_if_range_has_gap():
    assert select_levels("heart", slices=SLICES | {"1.30": []}) == [20, 40, 30]
    assert select_levels("heart", slices=SLICES | {"1.80": []}) == [20, 30, 40]


def test_frame_numbers_are_one_based_in_stored_order():
    selection = select_frames(LABEL, PartSelector.parse("heart"), {"1": [50, 40, 30, 0], "2": [90, 80]})
    assert selection.frames == {"1": (2, 3)}


def test_frame_without_position_keeps_frame_numbers_aligned(make_series, tmp_path):
    slices = make_series(every=4)
    volume = builders.make_enhanced_ct(slices)
    del volume.PerFrameFunctionalGroupsSequence[1].PlanePositionSequence
    (series,) = find_series(builders.write_datasets([volume], tmp_path)).series
    assert compute_frame_positions(series, None) == [[dataset.ImagePositionPatient[2] for dataset in slices]]


def test_all_reformats_are_selected_despite_axial_reference_image(make_series, tmp_path):
    axial = make_series(every=4)
    reformats = [*builders.make_reformats(axial, stride=8), axial[0]]
    (series,) = find_series(builders.write_datasets(reformats, tmp_path)).series
    z_mm = dict(
        zip(
            (instance.sop_uid for instance in series.instances),
            compute_frame_positions(series, None),
            strict=True,
        )
    )
    assert len(select_frames(LABEL, PartSelector.parse("heart"), z_mm).frames) == len(reformats)


@pytest.mark.parametrize(
    ("label", "text", "expected_warning"),
    [
        (LABEL.model_copy(update={"status": "uncertain"}), "heart", "uncertain"),
        (Label(status="unsupported"), "0..1", "unsupported"),
        (None, "heart", "not labelled"),
        (LABEL, "wrists", "Wrist detection was not run"),
    ],
)
def test_unusable_label_selects_all_frames_with_warning(label, text, expected_warning):
    selection = select_frames(label, PartSelector.parse(text), SLICES | {"3.0": []})
    assert len(selection.frames) == 12 and selection.description_suffix is None
    assert expected_warning in selection.warning


def test_wrists_are_selected_after_detection():
    assert select_levels("wrists", LABEL.model_copy(update={"wrists": []})) == []
    label = Label(status="located", wrists=[{"position_mm": (0, 0, 30), "score": 1}], parts={"wrists": HEART})
    assert select_levels("wrists", label) == [20, 30, 40]


@pytest.mark.parametrize("text", ["", "Heart", "stomach", "0.8..0.6", "nan..1", "0..inf", "0.5", "0..1\n"])
def test_unknown_part_error_lists_choices(text):
    with pytest.raises(BodyrangeError, match="Name one of lungs, heart"):
        PartSelector.parse(text)


@pytest.mark.parametrize("margin_mm", [-1, math.nan, math.inf])
def test_invalid_margin_is_rejected(margin_mm):
    with pytest.raises(BodyrangeError, match="margin"):
        PartSelector.parse("heart", margin_mm)


@given(st.integers(0, 1200), st.integers(0, 400), st.floats(0, 50))
def test_every_slice_in_range_is_selected(low, length, margin_mm):
    low, high = low / 1000, (low + length) / 1000
    inside = [z for (z,) in SLICES.values() if low <= np.interp(z, *zip(*LABEL.mapping, strict=True)) <= high]
    assert (
        set(inside)
        <= set(select_levels(f"{low}..{high}"))
        <= set(select_levels(f"{low}..{high}", margin_mm=margin_mm))
    )


SPINE = Label(
    status="located",
    anatomy=2,
    mapping=[(0, 0.3), (200, 0.68)],
    vertebrae={name: (0, 0, z) for name, z in {"T12": 155, "L1": 125, "L2": 90, "L3": 55, "L4": 18}.items()},
    numbering="sure",
)
SPINE_SLICES = {f"1.{z}": [z] for z in range(0, 201, 10)}


def test_vertebra_range_extends_from_disc_to_disc():
    assert select_levels("L3", SPINE, SPINE_SLICES) == [40, 50, 60, 70]
    assert (
        select_levels("L1..L3", SPINE, SPINE_SLICES)
        == select_levels("L3..L1", SPINE, SPINE_SLICES)
        == list(range(40, 141, 10))
    )
    assert select_levels("C3", SPINE, SPINE_SLICES) == select_levels("L5.centre", SPINE, SPINE_SLICES) == []
    coverages = [PartSelector.parse(text).get_coverage(SPINE) for text in ("L3", "T12..L5", "T2")]
    assert coverages == ["complete", "partial", None]


def test_centre_between_two_slices_selects_one():
    selection = select_frames(SPINE, PartSelector.parse("L3.centre"), SPINE_SLICES)
    assert (list(selection.frames), selection.warning) == (["1.50"], None)
    assert selection.description_suffix == "[L3.centre only, 1 of 21]"


def test_unsure_centre_includes_adjacent_vertebrae_with_warning():
    unsure = SPINE.model_copy(update={"numbering": "unsure"})
    selection = select_frames(unsure, PartSelector.parse("L2.centre"), SPINE_SLICES)
    assert {"1.50", "1.90", "1.120"} <= selection.frames.keys()
    assert "numbering of the vertebrae is unsure" in selection.warning
    assert selection.description_suffix == "[L2.centre only, 11 of 21, unsure]"
    assert list_parts_at(SPINE, [90]) == ["L2"] and list_parts_at(unsure, [90]) == []


def test_anatomy_v1_label_gets_estimated_parts_and_vertebrae():
    v1_label = Label(status="located", mapping=[(0, 0.35), (200, 0.733)], parts={"heart": HEART})
    assert set(range(90, 171, 10)) <= set(select_levels("spleen", v1_label, SPINE_SLICES))
    assert upgrade_anatomy(v1_label).parts.keys() == {"heart", "spleen", "pancreas"}
    assert 30 in select_levels("L3.centre", v1_label, SPINE_SLICES) and PartSelector.parse(
        "L3.centre"
    ).get_numbering_warning(v1_label)
    assert select_levels("brain", v1_label, SPINE_SLICES) == []


@pytest.mark.parametrize("text", ["heart", "L3", "L3.centre", "0..1"])
def test_arm_selects_nothing(text):
    assert select_levels(text, Label(status="located", anatomy=2)) == []


def test_truncated_part_is_marked_partial_in_suffix():
    label = Label(status="located", mapping=LABEL.mapping, parts={"heart": HEART | {"coverage": "partial"}})
    assert (
        select_frames(label, PartSelector.parse("heart"), SLICES).description_suffix
        == "[heart only, 3 of 11, partial]"
    )
    assert (
        select_frames(label, PartSelector.parse("0.85..1.2"), SLICES).description_suffix
        == "[0.85..1.2 only, 3 of 11, partial]"
    )


def test_damaged_slice_in_one_of_two_phases_is_selected():
    phases = SLICES | {f"2.{z}": [z] for z in range(0, 101, 10)} | {"2.30": []}
    assert select_levels("heart", slices=phases).count(30) == 2
