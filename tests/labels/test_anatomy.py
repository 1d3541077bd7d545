"""Labels of cut, padded, joined and tilted real scans are anatomically possible."""

from dataclasses import replace

import numpy as np
import pytest
from scipy import ndimage

from bodyrange.io import find_series
from bodyrange.labels.cropping import CropOptions
from bodyrange.labels.pipeline import label_series
from bodyrange.labels.selection import PartSelector, select_frames
from bodyrange.models.anatomy import LANDMARKS, ORGAN_SIDES, ORGANS, REGIONS, TRUNK_MM, VERTEBRAE
from bodyrange.models.atlas import networks
from bodyrange.models.evaluation.scenarios import crop_to_circular_field
from bodyrange.models.localization.bank import Bank
from bodyrange.models.localization.body_part import check_declared_body_part
from bodyrange.models.localization.estimate import localize_volume
from bodyrange.models.volume import AIR_HU, Volume, select_slice_indices
from tests import builders

ABDOMEN, CHEST, HEAD_TO_THIGHS = "hcc-tace-seg-3", "lidc-idri-1", "cptac-luad-1"
CUT_TOLERANCE_MM = 10


@pytest.fixture(scope="module")
def scans(load_shared_scans):
    return {scan.patient: scan for scan in load_shared_scans({ABDOMEN, CHEST, HEAD_TO_THIGHS})}


@pytest.fixture(scope="module")
def label_volume(tmp_path_factory):
    path = tmp_path_factory.mktemp("anatomy") / "scan.nii"

    def write_and_label(volume):
        builders.write_nifti(volume, path)
        return label_series(find_series([path]).series[0], Bank.load_default()).label

    return write_and_label


def cut_volume(volume, bottom_mm, top_mm):
    return volume.select_slices(np.flatnonzero((volume.z_mm >= bottom_mm) & (volume.z_mm <= top_mm)))


def append_slices(volume, hu):
    steps_mm = np.diff(volume.centres_mm, axis=0).mean(axis=0) * np.arange(1, len(hu) + 1)[:, None]
    centres_mm = np.vstack([volume.centres_mm, volume.centres_mm[-1] + steps_mm])
    return replace(volume, hu=np.concatenate([volume.hu, hu]), centres_mm=centres_mm)


def assert_possible(label):
    knots_mm, knots = np.transpose(label.mapping)
    levels_mm = label.landmarks | {name: centre[2] for name, centre in label.vertebrae.items()}
    for name, z_mm in levels_mm.items():
        mean = (LANDMARKS | VERTEBRAE)[name]
        deviation_mm = TRUNK_MM * abs(np.interp(z_mm, knots_mm, knots) - mean.coordinate)
        assert deviation_mm < 5 * np.hypot(mean.spread_mm, label.error_mm / 2), name
    for order in (
        VERTEBRAE,
        ("vertex", "dens_top", "lung_top", "carina", "liver_top", "l5_s1", "symphysis_top"),
    ):
        z_mm = [levels_mm[name] for name in order if name in levels_mm]
        assert z_mm == sorted(z_mm, reverse=True)
    for name, part in label.parts.items():
        assert label.z_mm.bottom <= part.z_mm.bottom <= part.z_mm.top <= label.z_mm.top
        if part.box_mm:
            assert part.z_mm.bottom - 3 <= np.mean(part.box_mm.z) <= part.z_mm.top + 3, name
    assert check_declared_body_part(label.body_part.found, None, knots[[0, -1]])["in_view"]


@pytest.mark.parametrize("seed", range(24))
def test_random_cut_has_possible_anatomy_and_no_cut_organ_is_complete(scans, label_volume, seed):
    rng, scan = np.random.default_rng(seed), list(scans.values())[seed % len(scans)]
    length_mm = rng.uniform(40, min(np.ptp(scan.volume.z_mm), 450))
    bottom_mm = rng.uniform(scan.volume.z_mm[0], scan.volume.z_mm[-1] - length_mm)
    label = label_volume(cut_volume(scan.volume, bottom_mm, bottom_mm + length_mm))
    assert label.status == "located"
    assert_possible(label)
    for name, organ in ORGANS.items():
        if name in label.parts and label.parts[name].coverage == "complete":
            assert scan.landmarks.get(organ.bottom, np.inf) > label.z_mm.bottom - CUT_TOLERANCE_MM, name
            assert scan.landmarks.get(organ.top, -np.inf) < label.z_mm.top + CUT_TOLERANCE_MM, name


@pytest.mark.parametrize("fill_hu", [AIR_HU, 0])
def test_blank_slices_are_not_part_of_the_range(scans, label_volume, fill_hu):
    volume = scans[ABDOMEN].volume
    clean, padded = map(label_volume, (volume, append_slices(volume, np.full_like(volume.hu[:40], fill_hu))))
    assert padded.z_mm.top == pytest.approx(clean.z_mm.top, abs=5)
    assert (padded.body_part.found, padded.warning_codes[-1]) == ("ABDOMEN", "blank_slices")
    assert {padded.parts[name].coverage for name in ("lungs", "heart")} == {"partial"}


def test_air_above_the_head_is_part_of_the_range(load_shared_scans, label_volume):
    head = next(scan for scan in load_shared_scans({"acrin-flt-breast-1"}) if "vertex" in scan.landmarks)
    label = label_volume(head.volume)
    assert label.z_mm.top == pytest.approx(head.volume.z_mm[-1], abs=0.1)
    assert (label.parts["head"].coverage, label.warning_codes) == ("complete", [])


@pytest.mark.parametrize("appended", [slice(0, 15), slice(20, 70), slice(60, 20, -1)])
def test_appended_phase_is_uncertain(scans, label_volume, appended):
    volume = scans[ABDOMEN].volume
    label = label_volume(append_slices(volume, volume.hu[appended]))
    assert label.status == "uncertain"
    assert "may join two acquisitions" in label.reason


def test_liver_detection_in_the_head_is_ignored(scans, monkeypatch):
    """The organ network is made to mistake the brain for a liver that is larger than the real one."""

    def run_with_false_liver(*arguments):
        maps, slices = run_organ_network(*arguments)
        liver, brain = map(networks.MAP_NAMES.index, ("liver", "brain"))
        maps[..., liver] = np.maximum(maps[..., liver], maps[..., brain])
        return maps, slices

    run_organ_network, scan = networks.run_organ_network, scans[HEAD_TO_THIGHS]
    monkeypatch.setattr(networks, "run_organ_network", run_with_false_liver)
    volume = cut_volume(scan.volume, scan.landmarks["liver_top"] - 15, np.inf)
    extent = localize_volume(
        volume.select_slices(select_slice_indices(volume.z_mm)), Bank.load_default()
    ).extent
    assert extent.choose_term() in ("HEADNECK", "NECKCHEST")
    assert not extent.is_complete("liver")
    assert extent.levels_mm["liver_top"] == pytest.approx(scan.landmarks["liver_top"], abs=15)


def test_steep_oblique_slices_have_no_complete_organ(scans):
    volume, angle = scans[ABDOMEN].volume, np.radians(40)
    isotropic = ndimage.zoom(volume.hu, (np.diff(volume.z_mm).mean() / 2, 1, 1), order=0)
    hu = ndimage.rotate(isotropic, np.degrees(angle), (0, 1), reshape=False, order=0, cval=AIR_HU)[::2]
    tilted = replace(
        Volume.from_axial_slices(hu, 4 * np.cos(angle) * np.arange(len(hu))),
        axes=np.array([[0, np.cos(angle), np.sin(angle)], [1, 0, 0]]),
    )
    estimate = localize_volume(tilted, Bank.load_default())
    parts = estimate.extent.get_visible_parts()
    assert "kidneys" in parts
    assert not any(part.complete for part in parts.values())
    assert (estimate.findings.boxes_mm, estimate.findings.contrast) == ({}, None)


@pytest.mark.parametrize("patient", [ABDOMEN, CHEST])
def test_sides_are_separate_and_span_their_pair(scans, label_volume, patient):
    parts, pair = label_volume(scans[patient].volume).parts, "kidneys" if patient == ABDOMEN else "lungs"
    left, right = (parts[name] for name, side in ORGAN_SIDES.items() if side.organ == pair)
    assert left.coverage == right.coverage == "complete"
    assert np.mean(right.box_mm.x) + 100 < np.mean(left.box_mm.x)
    assert (right.box_mm.x[0], left.box_mm.x[1]) == parts[pair].box_mm.x
    assert min(left.box_mm.z[0], right.box_mm.z[0]) == pytest.approx(parts[pair].box_mm.z[0], abs=1)


def test_kidney_boxes_match_their_masks(scans, label_volume):
    scan = scans[ABDOMEN]
    parts = label_volume(scan.volume).parts
    for name, mask_value in (("kidney_right", 3), ("kidney_left", 4)):
        z, y, x = np.nonzero(scan.organs == mask_value)
        positions_mm = scan.volume.get_position_mm(scan.volume.z_mm[z], y, x)
        expected_mm = np.column_stack([positions_mm.min(axis=0), positions_mm.max(axis=0)])
        box = parts[name].box_mm
        np.testing.assert_allclose([box.x, box.y, box.z], expected_mm, atol=12)


def test_mirrored_scan_gives_each_side_the_range_of_its_pair(scans, label_volume):
    volume = scans[ABDOMEN].volume
    parts = label_volume(replace(volume, hu=np.ascontiguousarray(volume.hu[:, :, ::-1]))).parts
    assert (
        parts["kidney_left"] == parts["kidney_right"] == parts["kidneys"].model_copy(update={"box_mm": None})
    )


def test_narrow_field_on_a_shoulder_is_shoulder(scans, label_volume):
    scan = scans[HEAD_TO_THIGHS]
    volume, position_mm = scan.volume, np.array(scan.vertebrae["T1"])
    centre = volume.axes @ (position_mm - volume.get_position_mm(position_mm[2], 0, 0)) / 2 - (0, 65)
    label = label_volume(crop_to_circular_field(volume, position_mm[2] + np.array([-90, 50]), centre, 200))
    assert label.body_part.found == "SHOULDER"


@pytest.mark.parametrize(("age", "is_young"), [("005Y", True), ("011Y", True), ("012Y", False)])
def test_young_child_has_regions_and_loses_no_slice_by_organ(make_series, tmp_path, age, is_young):
    builders.write_datasets(make_series("chest", PatientAge=age), tmp_path)
    label = label_series(find_series([tmp_path]).series[0], Bank.load_default()).label
    assert label.status == "located"
    assert (label.parts.keys() <= REGIONS.keys()) == is_young
    z_mm = {str(index): [z] for index, z in enumerate(np.linspace(label.z_mm.bottom, label.z_mm.top, 30))}
    for part in ("heart", "brain", "kidney_left"):
        assert (len(select_frames(label, PartSelector.parse(part), z_mm).frames) == len(z_mm)) == is_young
    region = CropOptions.parse("heart", use_box=True, margin_mm=None).get_region(label)
    assert (region.z_mm is None) == is_young


def test_child_sized_body_of_unknown_age_has_no_organs(scans, label_volume):
    volume = scans[CHEST].volume
    hu = ndimage.zoom(volume.hu, (1, 0.66, 0.66), order=1)
    label = label_volume(Volume.from_axial_slices(hu, 0.66 * volume.z_mm))
    assert (label.body_part.found, label.warning_codes) == ("CHEST", ["young_child"])
    assert label.parts.keys() <= REGIONS.keys()
    assert label.numbering == "unsure"
