"""The pipeline with the shipped bank, on the synthetic torso, on phantoms and on real scans."""

import json
from dataclasses import replace

import numpy as np
import pytest

from bodyrange.app import demo
from bodyrange.io import find_series
from bodyrange.io.reasons import ReasonCode
from bodyrange.labels.pipeline import label_series
from bodyrange.labels.schema import Label
from bodyrange.models.localization.bank import Bank
from bodyrange.models.localization.estimate import localize_volume
from bodyrange.models.volume import Volume
from tests import builders


def label_path(path, **options):
    (series,) = find_series([path]).series
    return label_series(series, Bank.load_default(), **options).label


def get_body_range_mm(label):
    return 522 * np.array([label.body_coordinates.bottom, label.body_coordinates.top])


@pytest.fixture(scope="module")
def torso(demo_directory):
    return label_path(demo_directory)


def test_torso_is_located_and_ranges_contain_organs(torso):
    assert (torso.status, torso.body_part.found, torso.warnings) == ("located", "CHESTABDPELVIS", [])
    np.testing.assert_allclose(get_body_range_mm(torso), [torso.z_mm.bottom, torso.z_mm.top], atol=15)
    for part_name, name in {"lungs": "lung", "heart": "heart", "liver": "liver", "kidneys": "kidney"}.items():
        part = torso.parts[part_name]
        assert part.coverage == "complete"
        assert (
            part.z_mm.bottom
            < demo.LANDMARKS_MM[f"{name}_bottom"]
            < demo.LANDMARKS_MM[f"{name}_top"]
            < part.z_mm.top
        )
    assert "head" not in torso.parts


@pytest.mark.parametrize("method", ["paper", "dtw"])
def test_paper_methods_locate_torso(demo_directory, method):
    label = label_path(demo_directory, method=method)
    assert label.method == method
    np.testing.assert_allclose(get_body_range_mm(label), [label.z_mm.bottom, label.z_mm.top], atol=40)


@pytest.mark.parametrize("quarter_turns", [1, 2, 3])
def test_rotated_patient_gets_same_label_and_warning(demo_volume, torso, tmp_path, quarter_turns):
    rotated = replace(demo_volume, hu=np.ascontiguousarray(np.rot90(demo_volume.hu, quarter_turns, (1, 2))))
    label = label_path(builders.write_nifti(rotated, tmp_path / "turned.nii"))
    np.testing.assert_allclose(get_body_range_mm(label), get_body_range_mm(torso), atol=4)
    assert "turned" in label.warnings[0]


def test_swapped_head_and_feet_is_located_with_warning(demo_volume, torso, tmp_path):
    label = label_path(
        builders.write_nifti(
            Volume.from_axial_slices(demo_volume.hu[::-1], -demo_volume.z_mm[::-1]), tmp_path / "s.nii"
        )
    )
    np.testing.assert_allclose(get_body_range_mm(label), get_body_range_mm(torso)[::-1], atol=2)
    assert "swaps head and feet" in label.warnings[0]
    assert label.parts["heart"].z_mm.top == pytest.approx(-torso.parts["heart"].z_mm.bottom, abs=2)


def test_child_gets_warning_and_wrong_body_part_disagrees(make_series, tmp_path):
    builders.write_datasets(make_series("chest", PatientAge="009Y", BodyPartExamined="HEAD"), tmp_path)
    label = label_path(tmp_path)
    assert (label.body_part.found, label.body_part.agrees) == ("CHEST", False)
    assert "bank is of adults" in label.warnings[0]


def iter_phantoms():
    rng = np.random.default_rng(0)
    z, y, x = np.ogrid[-60:61:5, -200:200:2, -200:200:2]
    radius, air = np.hypot(y, x) + 0 * z, np.full((25, 200, 200), -1000)
    yield "air", air
    yield "noise", rng.integers(-1000, 1000, air.shape)
    yield "water without edges", rng.normal(0, 10, air.shape)
    for size in (30, 80, 160):
        yield f"water {size}", np.where(radius < size, 0, air) + rng.normal(0, 8, air.shape)
    yield "shell", np.select([np.hypot(radius, z) < 75, np.hypot(radius, z) < 82], [30, 1100], air)
    yield (
        "lungs and a rod",
        np.select(
            [
                np.hypot(y - 70, x) + 0 * z < 18,
                np.hypot(y / 1.4, abs(x) - 75) + 0 * z < 50,
                np.hypot(y * 1.4, x) + 0 * z < 165,
            ],
            [600, -850, 30],
            air,
        ),
    )


@pytest.mark.parametrize("hu", [pytest.param(hu, id=name) for name, hu in iter_phantoms()])
def test_phantoms_are_not_located_or_named(hu):
    estimate = localize_volume(
        Volume.from_axial_slices(np.maximum(hu, -1000), 5.0 * np.arange(len(hu))), Bank.load_default()
    )
    assert estimate.uncertainty_reason
    assert not estimate.has_minimal_support


def test_repeated_identical_slice_is_not_located(demo_volume):
    assert localize_volume(
        Volume.from_axial_slices(demo_volume.hu[[90] * 40], 5.0 * np.arange(40)), Bank.load_default()
    ).uncertainty_reason


def test_single_slice_has_larger_error_than_full_volume(demo_volume, torso):
    assert (
        localize_volume(demo_volume.select_slices(slice(60, 61)), Bank.load_default()).error_mm
        > torso.error_mm
    )


@pytest.mark.parametrize(
    ("name", "scan", "shift_mm", "term"),
    [
        ("chest", "tcga-lusc-1", -267.25, "CHEST"),
        ("abdomen", "colorectal-liver-metastases-1", -375, "ABDOMEN"),
        ("chest-jpeg2000", "weasis-demo-2", -122.44, "CHEST"),
    ],
)
def test_real_series_match_ground_truth(shared, name, scan, shift_mm, term):
    scans = json.loads((shared / "ct" / "labels.json").read_text())["scans"]
    truth = next(entry for entry in scans if entry["file"] == f"{scan}.nii.gz")
    label = label_path(shared / "dicom" / f"{name}.zip")
    z_mm = np.array([label.z_mm.bottom, label.z_mm.top]) - shift_mm
    assert (label.status, label.body_part.found) == ("located", term)
    expected = (z_mm - truth["pelvis_z"]) / (truth["clavicle_z"] - truth["pelvis_z"])
    np.testing.assert_allclose(get_body_range_mm(label), 522 * expected, atol=15)


def test_real_tilted_head_is_labelled_head(shared):
    label = label_path(shared / "dicom" / "head-tilted.zip")
    assert (label.status, label.body_part.found) == ("located", "HEAD")


def test_clipped_scan_is_uncertain_and_has_no_agreement(demo_volume, tmp_path):
    chest = demo_volume.select_slices(slice(60, None, 2))
    datasets = demo.build_datasets(replace(chest, hu=chest.hu.clip(-160, 240)))
    for dataset in datasets:
        dataset.BodyPartExamined = "HEAD"
    builders.write_datasets(datasets, tmp_path)
    label = label_path(tmp_path)
    assert (label.status, label.body_part.found) == ("uncertain", "CHEST")
    assert (label.body_part.agrees, label.body_part.in_view) == (None, None)


def test_trunk_without_spacing_is_not_labelled_arm(shared):
    label = label_path(shared / "faults" / "identity-affine.zip")
    assert (label.status, label.body_part.found) == ("uncertain", None) and "spacing" in label.reason


def test_reason_code_is_stored_but_not_public(make_series, tmp_path):
    builders.write_datasets([builders.make_localizer(make_series(every=100)[0])], tmp_path)
    label = label_path(tmp_path)
    stored_label = Label.model_validate_json(label.to_stored_json())
    assert label.reason_code == stored_label.reason_code == ReasonCode.LOCALIZER
    assert json.loads(stored_label.model_dump_json())["reason"] == str(label.reason)
