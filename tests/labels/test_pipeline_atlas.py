"""The label fields that come from the atlas, on variations of the synthetic torso."""

from dataclasses import replace

import numpy as np
import pytest

from bodyrange.app import demo
from bodyrange.io import find_series
from bodyrange.labels.correction import Correction, apply_correction
from bodyrange.labels.pipeline import label_series
from bodyrange.models.anatomy import ORGAN_SIDES, ORGANS, TRUNK_MM, VERTEBRAE
from bodyrange.models.evaluation.scenarios import crop_to_circular_field
from bodyrange.models.localization.bank import Bank
from bodyrange.models.volume import Volume
from tests import builders, limbs


@pytest.fixture(scope="module")
def label_volume(tmp_path_factory):
    def write_and_label(volume, bank=None, **options):
        path = tmp_path_factory.mktemp("atlas") / "scan.nii"
        builders.write_nifti(volume, path)
        return label_series(find_series([path]).series[0], bank or Bank.load_default(), **options).label

    return write_and_label


@pytest.fixture(scope="module")
def torso(label_volume, demo_volume):
    return label_volume(demo_volume)


def to_pixel(volume, x_mm, y_mm):
    return (np.array([y_mm, x_mm]) - volume.get_position_mm(volume.z_mm[0], 0, 0)[1::-1]) / 2


def get_boxes(label):
    return {
        name: np.array([box.x, box.y, box.z]) for name, part in label.parts.items() if (box := part.box_mm)
    }


def test_organ_boxes_are_anatomically_ordered_and_inside_z_ranges(torso):
    boxes = get_boxes(torso)
    assert boxes.keys() == (ORGANS | ORGAN_SIDES).keys() - {"brain"}
    x, y = ({name: box[axis].mean() for name, box in boxes.items()} for axis in (0, 1))
    assert x["liver"] < -25 < 10 < x["heart"] < 60 < x["spleen"]
    assert y["heart"] < y["lungs"] < y["spleen"]
    for name, box in boxes.items():
        assert torso.parts[name].z_mm.bottom <= box[2, 0] < box[2, 1] <= torso.parts[name].z_mm.top


def test_vertebrae_are_near_mean_levels(torso):
    assert list(torso.vertebrae)[-18:] == list(VERTEBRAE)[-18:]
    for name, (x_mm, _, z_mm) in torso.vertebrae.items():
        assert (x_mm, z_mm) == pytest.approx((0, TRUNK_MM * VERTEBRAE[name].coordinate), abs=9)


@pytest.mark.parametrize("pose", ["prone", "on the side", "feet first"])
def test_positions_use_header_coordinate_system(label_volume, demo_volume, torso, pose):
    hu, z_mm = demo_volume.hu, demo_volume.z_mm
    volume, rotation = {
        "prone": (Volume.from_axial_slices(hu[:, ::-1, ::-1], z_mm), np.diag([-1, -1, 1])),
        "on the side": (
            Volume.from_axial_slices(np.rot90(hu, 1, (1, 2)), z_mm),
            np.array([[0, 1, 0], [-1, 0, 0], [0, 0, 1]]),
        ),
        "feet first": (Volume.from_axial_slices(hu[::-1, :, ::-1], -z_mm[::-1]), np.diag([-1, 1, -1])),
    }[pose]
    rotated_label = label_volume(volume)
    np.testing.assert_allclose(rotated_label.vertebrae["L3"], rotation @ torso.vertebrae["L3"], atol=4)
    np.testing.assert_allclose(
        get_boxes(rotated_label)["spleen"], np.sort(rotation @ get_boxes(torso)["spleen"]), atol=6
    )


@pytest.mark.parametrize("padded", [True, False])
def test_spine_field_of_view_makes_large_organs_partial(label_volume, demo_volume, padded):
    centre = to_pixel(demo_volume, 0, 35)
    field = crop_to_circular_field(demo_volume, (130, 560), centre, 160)
    y, x = centre.astype(int)
    label = label_volume(
        field
        if padded
        else Volume.from_axial_slices(field.hu[:, y - 40 : y + 40, x - 40 : x + 40], field.z_mm)
    )
    assert label.body_part.found == "TLSPINE"
    assert {label.parts[name].coverage for name in ("lungs", "liver", "chest", "abdomen")} == {"partial"}
    assert "L3" in label.vertebrae


def test_cardiac_field_of_view_has_complete_heart(label_volume, demo_volume):
    label = label_volume(crop_to_circular_field(demo_volume, (330, 460), to_pixel(demo_volume, 22, -28), 190))
    assert label.body_part.found == "HEART"
    assert (label.parts["heart"].coverage, label.parts["lungs"].coverage) == ("complete", "partial")


def test_half_field_of_view_omits_spleen_and_makes_paired_organs_partial(label_volume, demo_volume):
    right = demo_volume.hu[:, :, : int(to_pixel(demo_volume, 28, 0)[1])]
    label = label_volume(Volume.from_axial_slices(right, demo_volume.z_mm))
    assert "spleen" not in label.parts
    assert label.parts["kidneys"].coverage == label.parts["lungs"].coverage == "partial"


@pytest.mark.parametrize("swapped", [None, True])
def test_laterally_truncated_organ_stays_partial_after_correction(label_volume, demo_volume, swapped):
    upper = demo_volume.select_slices(np.flatnonzero(demo_volume.z_mm >= 310))
    right = Volume.from_axial_slices(upper.hu[:, :, : int(to_pixel(upper, 95, 0)[1])], upper.z_mm)
    landmarks = {"lung_bottom": 555, "lung_top": 325} if swapped else {"lung_bottom": 325}
    for volume, coverage in ((upper, "complete"), (right, "partial")):
        estimate = label_volume(volume)
        assert (estimate.body_part.found, estimate.parts["lungs"].coverage) == ("CHEST", "partial")
        lungs = apply_correction(estimate, Correction(landmarks=landmarks, swapped=swapped)).parts["lungs"]
        assert (lungs.coverage, lungs.cut_sideways) == (coverage, volume is right)


def test_hip_field_of_view_is_labelled_hip(label_volume, demo_volume):
    assert (
        label_volume(
            crop_to_circular_field(demo_volume, (-35, 110), to_pixel(demo_volume, 90, 0), 190)
        ).body_part.found
        == "HIP"
    )


def test_splenectomy_keeps_spleen_z_range(label_volume, demo_volume, torso):
    box, hu = get_boxes(torso)["spleen"], demo_volume.hu.copy()
    (top, left), (bottom, right) = (to_pixel(demo_volume, *corner).astype(int) for corner in box[:2].T)
    rows = np.flatnonzero((demo_volume.z_mm > box[2, 0] - 10) & (demo_volume.z_mm < box[2, 1] + 10))
    spleen_voxels = hu[rows[0] : rows[-1], top - 8 : bottom + 3, left - 3 : right + 3]
    np.minimum(spleen_voxels, -90, out=spleen_voxels)
    spleen = label_volume(replace(demo_volume, hu=hu)).parts["spleen"]
    assert spleen.z_mm.bottom < box[2, 0] + 10
    assert spleen.z_mm.top > box[2, 1] - 10


def test_scan_ending_inside_organ_gives_partial_coverage(label_volume, demo_volume):
    label = label_volume(
        demo_volume.select_slices(np.flatnonzero((demo_volume.z_mm >= 240) & (demo_volume.z_mm <= 460)))
    )
    assert [label.parts[name].coverage for name in ("heart", "liver", "kidneys")] == [
        "complete",
        *["partial"] * 2,
    ]
    assert label.parts["liver"].box_mm.z[0] == 240
    assert not {"bladder", "thyroid", "brain"} & label.parts.keys()


def test_bank_without_atlas_uses_shipped_atlas(label_volume, demo_volume, torso):
    assert label_volume(demo_volume, replace(Bank.load_default(), atlas=None)).vertebrae == torso.vertebrae


def test_paper_method_skips_atlas(label_volume, demo_volume):
    label = label_volume(demo_volume, method="paper")
    assert (label.vertebrae, label.numbering, label.contrast, get_boxes(label)) == ({}, None, None, {})
    assert (
        label.parts["spleen"].z_mm.bottom < demo.LANDMARKS_MM["kidney_top"] < label.parts["spleen"].z_mm.top
    )


def test_wrist_is_located_without_body_coordinates(label_volume):
    label = label_volume(limbs.build_hand())
    assert (label.status, label.body_part.found) == ("located", "WRIST")
    assert (label.body_coordinates, label.mapping, label.parts, label.landmarks) == (None, None, {}, {})
