"""Validation and application of landmark corrections."""

import json

import numpy as np
import pytest
from hypothesis import assume, given, settings
from hypothesis import strategies as st

from bodyrange.errors import BodyrangeError
from bodyrange.labels.correction import Correction, apply_correction, list_plausibility_warnings
from bodyrange.labels.schema import BodyPart, Label, Range
from bodyrange.labels.selection import PartSelector
from bodyrange.models.anatomy import LANDMARKS, ORGANS, TRUNK_MM, VERTEBRAE


def correct_label(label, landmarks=None, **fields):
    return apply_correction(label, Correction(landmarks=landmarks or {}, **fields))


def make_uncertain_label(bottom, top):
    return Label(status="uncertain", z_mm=Range(bottom=bottom, top=top))


def make_located_label(bottom, top):
    """Return the label of an average body with its symphysis at z = 0, with boxes and vertebrae."""
    label = correct_label(make_uncertain_label(bottom, top), {"symphysis_top": 0}).model_dump()
    for name in label["parts"].keys() & ORGANS.keys():
        bounds = [label["landmarks"].get(end) for end in (ORGANS[name].bottom, ORGANS[name].top)]
        label["parts"][name]["box_mm"] = {
            "x": (-9, 9),
            "y": (-9, 9),
            "z": (bounds[0] or bottom, bounds[1] or top),
        }
    levels = {name: round(TRUNK_MM * landmark.coordinate, 1) for name, landmark in VERTEBRAE.items()}
    vertebrae = {name: (1.0, 50.0, z) for name, z in levels.items() if bottom <= z <= top}
    return Label(**label | {"vertebrae": vertebrae, "numbering": "unsure", "corrected": False})


UNCERTAIN, BODY, CHEST = (
    make_uncertain_label(-100, 850),
    make_located_label(-100, 850),
    make_located_label(330, 580),
)


def is_unchanged(label, estimate, *ignored_fields):
    ignored = {"corrected", *ignored_fields}
    return label.model_dump(exclude=ignored) == estimate.model_dump(exclude=ignored)


@pytest.mark.parametrize("name", [*CHEST.landmarks, "t12_l1"])
def test_confirming_landmark_leaves_label_unchanged(name):
    assert CHEST.parts["lungs"].coverage == "partial"
    estimate = CHEST if name in CHEST.landmarks else BODY
    label = correct_label(estimate, {name: estimate.landmarks[name]})
    assert label.corrected and is_unchanged(label, estimate)


def test_landmark_out_of_view_changes_only_body_coordinates():
    estimate = CHEST.model_copy(update={"landmarks": CHEST.landmarks | {"carina": 481.0}})
    label = correct_label(estimate, {"symphysis_top": -45})
    assert (label.landmarks, label.parts) == (estimate.landmarks, estimate.parts)
    assert label.body_coordinates.bottom > estimate.body_coordinates.bottom


@pytest.mark.parametrize("move_mm", [-90, -50, 20, 50])
def test_moving_organ_end_changes_only_that_organ(move_mm):
    z = BODY.landmarks["heart_bottom"] + move_mm
    label = correct_label(BODY, {"heart_bottom": z})
    heart = label.parts["heart"]
    assert (heart.z_mm.bottom, heart.box_mm.z[0]) == pytest.approx((z - 5, z))
    assert label.parts == BODY.parts | {"heart": heart}
    assert label.landmarks == BODY.landmarks | {"heart_bottom": z}
    assert is_unchanged(label, BODY, "parts", "landmarks", "over_ranging_mm")


def test_small_move_of_bony_landmark_moves_nearby_landmarks_without_losing_slices():
    label = correct_label(BODY, {"clavicle": BODY.landmarks["clavicle"] - 20})
    assert -10 <= label.landmarks["lung_top"] - BODY.landmarks["lung_top"] < 0
    assert label.parts["lungs"].z_mm.top >= BODY.parts["lungs"].z_mm.top
    assert (label.parts["bladder"], label.vertebrae) == (BODY.parts["bladder"], BODY.vertebrae)


def test_organ_end_far_from_its_level_moves_whole_scan():
    label = correct_label(BODY, {"heart_top": BODY.landmarks["heart_top"] + 200})
    assert label.landmarks["liver_top"] == pytest.approx(BODY.landmarks["liver_top"] + 200)


@pytest.mark.parametrize(("name", "move_mm"), [("carina", 5), ("liver_top", 50)])
def test_correction_that_confirms_uncertain_estimate_keeps_vertebrae_and_boxes(name, move_mm):
    body_part = BodyPart(found=BODY.body_part.found, stated="CHEST")
    estimate = BODY.model_copy(
        update={"status": "uncertain", "reason": "Low support.", "body_part": body_part}
    )
    label = correct_label(estimate, {name: BODY.landmarks[name] + move_mm})
    assert (label.status, label.reason, label.body_part.in_view) == ("located", None, True)
    assert (label.vertebrae, label.parts["bladder"]) == (BODY.vertebrae, BODY.parts["bladder"])


def test_correction_that_contradicts_uncertain_estimate_replaces_it():
    estimate = BODY.model_copy(update={"status": "uncertain"})
    label = correct_label(estimate, {"liver_top": BODY.landmarks["liver_top"] + 100})
    assert label.landmarks["carina"] == pytest.approx(BODY.landmarks["carina"] + 100, abs=1)
    assert label.vertebrae == {}


def test_large_move_shifts_all_landmarks():
    label = correct_label(CHEST, {"carina": CHEST.landmarks["carina"] + 100})
    assert label.landmarks["heart_top"] == pytest.approx(CHEST.landmarks["heart_top"] + 100)
    assert label.body_coordinates.top == pytest.approx(CHEST.body_coordinates.top - 100 / TRUNK_MM, abs=0.002)
    assert label.parts["lungs"].coverage == "partial" and "kidneys" in label.parts
    assert label.vertebrae == {}


def test_runs_off_makes_organ_partial():
    label = correct_label(CHEST, runs_off=["heart_bottom"])
    assert CHEST.parts["heart"].coverage == "complete"
    assert (label.parts["heart"].coverage, label.parts["heart"].z_mm.bottom) == ("partial", 330)
    assert CHEST.landmarks.keys() - label.landmarks.keys() == {"heart_bottom"}
    assert is_unchanged(label, CHEST, "parts", "landmarks", "over_ranging_mm")


def test_bound_set_in_view_completes_organ_unless_laterally_truncated():
    assert correct_label(CHEST, {"lung_bottom": 340}).parts["lungs"].coverage == "complete"
    parts = {"heart": CHEST.parts["heart"].model_copy(update={"coverage": "partial"})}
    label = correct_label(CHEST.model_copy(update={"parts": parts}), {"heart_top": 445})
    assert {name: part.coverage for name, part in label.parts.items()} == {"heart": "partial"}


def test_narrow_field_of_view_keeps_term_and_partial_coverage():
    cardiac = CHEST.model_copy(update={"body_part": BodyPart(found="HEART")})
    label = correct_label(cardiac, {"lung_bottom": 340})
    assert (label.body_part.found, label.parts["lungs"].coverage) == ("HEART", "partial")


@pytest.mark.parametrize(
    "landmarks", [{"L3": BODY.vertebrae["L2"][2]}, {"t12_l1": 323}], ids=["vertebra", "disc"]
)
def test_off_by_one_vertebra_renumbers_spine(landmarks):
    label = correct_label(BODY, landmarks)
    assert label.numbering == "sure"
    assert label.vertebrae["T5"] == BODY.vertebrae["T4"] and label.vertebrae["S1"] == BODY.vertebrae["L5"]
    assert label.landmarks["t12_l1"] == pytest.approx(323, abs=1)
    assert label.parts == BODY.parts
    assert PartSelector.parse("L3.centre").get_z_range_mm(label) == (BODY.vertebrae["L2"][2],) * 2


def test_vertebra_can_be_set_without_detected_spine():
    label = correct_label(UNCERTAIN, {"L3": 200})
    assert PartSelector.parse("L3.centre").get_z_range_mm(label) == (200, 200)
    assert PartSelector.parse("L4.centre").get_numbering_warning(label)


def test_reordered_nearby_landmarks_keep_direction():
    label = correct_label(BODY, {"iliac_crest_top": 166, "liver_bottom": 165})
    assert label.direction == 1 and label.warnings == []
    assert label.landmarks["heart_top"] == BODY.landmarks["heart_top"]
    assert correct_label(BODY, {"t12_l1": 300, "heart_bottom": 306}).landmarks["heart_bottom"] == 306


@pytest.mark.parametrize(
    "fields",
    [
        {"landmarks": {"heart_bottom": 440, "heart_top": 350}},
        {"landmarks": {"carina": 400}, "swapped": True},
    ],
)
def test_swapped_flag_or_reversed_distant_landmarks_flip_direction(fields):
    label = correct_label(CHEST, **fields)
    assert label.direction == -1 and "swaps head and feet" in label.warnings[0]
    assert label.landmarks["heart_top"] < label.landmarks["heart_bottom"]
    assert "head and feet change places" in list_plausibility_warnings(CHEST, Correction(**fields))[0]


def test_improbable_correction_is_accepted_with_warning():
    correction = Correction(landmarks={"carina": 500, "clavicle": 490})
    assert apply_correction(CHEST, correction).landmarks["clavicle"] == 490
    assert list_plausibility_warnings(CHEST, correction) == [
        "clavicle would lie 10 mm below carina, but in an adult it lies about 56 mm above it."
    ]
    assert list_plausibility_warnings(CHEST, Correction(landmarks={"carina": 470, "clavicle": 520})) == []


@pytest.mark.parametrize(
    ("fields", "message"),
    [
        ({"landmarks": {"elbow": 3}}, "no landmark elbow"),
        ({}, "at least one"),
        ({"runs_off": ["carina"]}, "not an organ bound"),
        ({"landmarks": {"lung_top": 5}, "runs_off": ["lung_top"]}, "cannot be in both"),
        ({"landmarks": {"carina": 1e300}}, "far from the scan"),
        (
            {"landmarks": {"heart_top": 400, "heart_bottom": 399}},
            "heart_top would lie 1 mm above heart_bottom",
        ),
        ({"landmarks": {"carina": 300, "aortic_arch_top": 600}}, "about 39 mm above it"),
        ({"landmarks": {"L3": 210, "L4": 215}}, "L3 would lie 5 mm below L4"),
        ({"landmarks": {"l5_s1": 120, "lung_top": 540, "heart_bottom": 450, "heart_top": 350}}, "heart_top"),
    ],
)
def test_impossible_correction_is_rejected(fields, message):
    with pytest.raises(BodyrangeError, match=message):
        correct_label(BODY, **fields)


@pytest.mark.parametrize("trunk_mm", [170, 680, -522], ids=["newborn", "tall", "swapped"])
def test_extreme_body_sizes_are_accepted(trunk_mm):
    landmarks = {
        name: trunk_mm * landmark.coordinate
        for name, landmark in LANDMARKS.items()
        if landmark.coordinate > -0.1
    }
    z_mm, coordinates = zip(*correct_label(UNCERTAIN, landmarks).mapping, strict=True)
    assert np.interp(0, z_mm, coordinates) == pytest.approx(0, abs=0.001)
    assert np.interp(trunk_mm / 10, z_mm, coordinates) == pytest.approx(0.1, abs=0.001)


@settings(max_examples=100)
@given(
    st.sampled_from([UNCERTAIN, BODY]),
    st.dictionaries(
        st.sampled_from([*LANDMARKS, *VERTEBRAE][2:]), st.integers(-120, 120), min_size=1, max_size=4
    ),
)
def test_accepted_correction_gives_valid_label(label, moves_mm):
    landmarks = {
        name: float(np.clip(get_levels(BODY)[name] + mm, -100, 850).round()) for name, mm in moves_mm.items()
    }
    try:
        corrected = correct_label(label, landmarks)
    except BodyrangeError:
        assume(False)
    assert Label.model_validate_json(corrected.model_dump_json()) == corrected
    assert landmarks.items() <= get_levels(corrected).items()
    steps = np.diff(corrected.mapping, axis=0)
    assert (steps[:, 0] >= 0).all()
    assert (steps[:, 1] * steps[:, 1].sum() >= 0).all()
    assert all(-100 <= part.z_mm.bottom < part.z_mm.top <= 850 for part in corrected.parts.values())


def get_levels(label):
    return label.landmarks | {name: z for name, (_, _, z) in label.vertebrae.items()}


def test_ground_truth_landmarks_are_accepted_and_preserved(shared):
    scans = json.loads((shared / "ct" / "labels.json").read_text())["scans"]
    for scan in scans:
        name = scan["file"]
        truth = scan.get("landmarks", {}) | {
            vertebra: z for vertebra, (_, _, z) in scan.get("vertebrae", {}).items()
        }
        if not scan.get("landmarks"):
            continue
        bottom, top = scan["z_mm"]
        average = make_located_label(bottom - scan["pelvis_z"], top - scan["pelvis_z"])
        for estimate, shift in ((make_uncertain_label(bottom, top), 0), (average, -scan["pelvis_z"])):
            landmarks = {landmark: z + shift for landmark, z in truth.items()}
            label = correct_label(estimate, landmarks)
            assert label.direction == 1, name
            assert landmarks.items() <= get_levels(label).items(), name
