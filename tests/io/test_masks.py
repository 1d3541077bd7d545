"""Training reads masks in the layouts of TotalSegmentator, nnU-Net and 3D Slicer."""

import json

import nibabel
import nrrd
import numpy as np
import pytest
from typer.testing import CliRunner

from bodyrange.app import demo
from bodyrange.app.cli import app
from bodyrange.errors import BodyrangeError
from bodyrange.io.masks import normalize_structure_name
from bodyrange.io.training_set import load_training_set
from bodyrange.models.localization.bank import Bank
from tests import builders

LANDMARK_Z_MM = {name: 5 * round(z / 5) for name, z in demo.LANDMARKS_MM.items()}
VERTEBRA_CENTRES_MM = {"T12": (0, 50, 305), "L1": (0, 44, 275), "L5": (0, 30, 135), "S1": (0, 40, 105)}


@pytest.fixture(scope="module")
def masks(demo_volume):
    """Box masks ``[x, y, z]`` with the extents of the demo's anatomy, by TotalSegmentator name."""
    x, y, z = np.ogrid[-191:192:2, -191:192:2, -35:571:5]

    def make_box(xs, ys, bottom, top):
        low, high = LANDMARK_Z_MM.get(bottom, bottom), LANDMARK_Z_MM.get(top, top)
        return (xs[0] <= x) & (x <= xs[1]) & (ys[0] <= y) & (y <= ys[1]) & (low <= z) & (z <= high)

    mask_by_name = {
        "liver": make_box((-130, -90), (-60, 40), "liver_bottom", "liver_top")
        | make_box((90, 94), (0, 4), 20, 25),
        "kidney_left": make_box((50, 80), (20, 60), "kidney_bottom", 280),
        "kidney_right": make_box((-80, -50), (20, 60), 200, "kidney_top"),
        "lung_upper_lobe_left": make_box((90, 120), (-40, 60), 400, "lung_top"),
        "lung_lower_lobe_left": make_box((90, 120), (-40, 60), "lung_bottom", 395),
        "urinary_bladder": make_box((-20, 20), (-20, 10), -99, 30),
        "trachea": make_box((-8, 8), (0, 14), 465, 999)
        | (make_box((-24, 24), (0, 14), 445, "carina") & (abs(x) > 4)),
        "aorta": make_box((30, 44), (20, 40), 300, "aortic_arch_top"),
        "stomach": make_box((50, 80), (-60, -20), 300, 350),
        "spleen": make_box((0, 0), (0, 0), 0, 0),
    }
    for side, sign in (("left", 1), ("right", -1)):
        pubis, ilium, head, shaft, femur = (
            sorted((sign * a, sign * b)) for a, b in ((2, 100), (90, 110), (14, 34), (34, 80), (120, 150))
        )
        mask_by_name[f"hip_{side}"] = make_box(pubis, (-60, -50), -99, 0) | make_box(
            ilium, (-60, -20), -20, "iliac_crest_top"
        )
        mask_by_name[f"femur_{side}"] = make_box(femur, (-20, 10), -99, "femoral_head_top")
        mask_by_name[f"clavicula_{side}"] = make_box(head, (-50, -36), 510, 530) | make_box(
            shaft, (-50, -40), 530, 545
        )
    for name, (_, back, level) in VERTEBRA_CENTRES_MM.items():
        body = (np.hypot(x, y - back) < 19) & (abs(z - level) <= 10)
        arch = make_box((-14, 14), (back + 14, back + 40), level - 10, level) & (
            np.hypot(x, y - back - 27) > 10
        )
        mask_by_name[f"vertebrae_{name}"] = (
            body | arch | make_box((-3, 3), (back + 38, back + 66), level - 15, level - 5)
        )
    return mask_by_name


def build_label_map(masks):
    values = np.zeros(next(iter(masks.values())).shape, np.uint8)
    for number, mask in enumerate(masks.values(), 1):
        values[mask] = number
    return values, dict(enumerate(masks, 1))


def save_mask(values, affine, path, extension=None):
    path.parent.mkdir(parents=True, exist_ok=True)
    image = nibabel.Nifti1Image(values.astype(np.uint8), affine).as_reoriented([[0, -1], [1, -1], [2, 1]])
    if extension:
        image.header.extensions.append(nibabel.nifti1.Nifti1Extension(0, extension.encode()))
    image.to_filename(path)


def write_binary_masks(masks, affine, directory):
    for name, mask in masks.items():
        save_mask(mask, affine, directory / "s1" / "segmentations" / f"{name}.nii")
    return "s1/ct.nii"


def write_label_map_with_table(masks, affine, directory):
    values, names = build_label_map(masks)
    rows = "".join(
        f'<Label Key="{key}" Alpha="1"><![CDATA[{name}]]></Label>\n' for key, name in names.items()
    )
    table = f'<?xml version="1.0"?> <CaretExtension><LabelTable>{rows}</LabelTable></CaretExtension>\n   '
    save_mask(values, affine, directory / "s1" / "segmentations.nii", table)
    return "s1/ct.nii"


def write_nnunet_masks(masks, affine, directory):
    values, names = build_label_map(masks)
    save_mask(values, affine, directory / "labelsTr" / "a_1.nii.gz")
    labels = {"background": 0} | {name: number for number, name in names.items()}
    (directory / "dataset.json").write_text(json.dumps({"labels": labels}))
    return "imagesTr/a_1_0000.nii"


def write_slicer_masks(masks, affine, directory):
    values, names = build_label_map(masks)
    header = {
        "space": "RAS",
        "space directions": affine[:3, :3].T,
        "space origin": affine[:3, 3],
        "encoding": "raw",
    }
    for number, name in names.items():
        header |= {f"Segment{number}_Name": name, f"Segment{number}_LabelValue": str(number)}
    (directory / "labelsTr").mkdir()
    nrrd.write(str(directory / "labelsTr" / "a.seg.nrrd"), values, header)
    return "imagesTr/a.nii"


def write_data_set(layout, masks, volume, directory):
    scan = directory / layout(masks, builders.make_nifti_image(volume).affine, directory)
    scan.parent.mkdir(exist_ok=True)
    builders.write_nifti(volume, scan)
    return directory


@pytest.mark.parametrize(
    "layout", [write_binary_masks, write_label_map_with_table, write_nnunet_masks, write_slicer_masks]
)
def test_landmarks_vertebrae_and_organs_are_derived_from_masks(layout, masks, demo_volume, tmp_path):
    (scan,) = load_training_set(write_data_set(layout, masks, demo_volume, tmp_path))
    organ_landmarks = [f"{organ}_{end}" for organ in ("liver", "kidney", "lung") for end in ("bottom", "top")]
    other_landmarks = [
        "symphysis_top",
        "femoral_head_top",
        "iliac_crest_top",
        "carina",
        "aortic_arch_top",
        "clavicle",
    ]
    expected = {name: LANDMARK_Z_MM[name] for name in organ_landmarks + other_landmarks} | {
        "bladder_top": 30,
        "t12_l1": 290,
        "l5_s1": 120,
    }
    assert scan.landmarks == pytest.approx(expected, abs=1.5)
    assert scan.vertebrae.keys() == VERTEBRA_CENTRES_MM.keys()
    assert all(
        scan.vertebrae[name] == pytest.approx(centre, abs=2) for name, centre in VERTEBRA_CENTRES_MM.items()
    )
    assert scan.cut == ("bladder",) and scan.trunk_z == pytest.approx((0, 520), abs=1.5)
    assert np.array_equal(scan.organs == 4, masks["kidney_left"].T)
    assert scan.unmasked == ("heart", "pancreas", "thyroid", "brain")


@pytest.mark.parametrize(
    "labels", [{"0": "background", "1": "Kidney", "2": "Tumor"}, {"kidney": [1, 2], "masses": [2]}]
)
def test_lesion_maps_to_organ_and_kidneys_are_split_by_side(labels, masks, demo_volume, tmp_path):
    write_data_set(
        write_nnunet_masks, {"a": masks["kidney_left"], "b": masks["kidney_right"]}, demo_volume, tmp_path
    )
    (tmp_path / "dataset.json").write_text(json.dumps({"labels": labels}))
    builders.write_nifti(demo_volume.select_slices(slice(3)), tmp_path / "imagesTr" / "bare_0000.nii")
    (scan,) = load_training_set(tmp_path, report=(messages := []).append)
    assert np.array_equal(scan.organs, 4 * masks["kidney_left"].T + 3 * masks["kidney_right"].T)
    assert len(messages) == 1 and "bare_0000.nii has no masks" in messages[0]


def test_mask_values_without_names_are_rejected(masks, demo_volume, tmp_path):
    write_data_set(write_nnunet_masks, {"liver": masks["liver"]}, demo_volume, tmp_path)
    (tmp_path / "dataset.json").unlink()
    entry = {"file": "imagesTr/a_1_0000.nii", "patient": "a", "masks": "labelsTr/a_1.nii.gz"}
    (labels := tmp_path / "labels.json").write_text(json.dumps({"scans": [entry]}))
    with pytest.raises(BodyrangeError, match="has no names for its label values"):
        load_training_set(labels)
    entry["landmarks"] = {"liver_top": 380}
    labels.write_text(json.dumps({"scans": [entry], "organs": {"1": "liver"}}))
    assert load_training_set(labels)[0].landmarks == {
        "liver_bottom": LANDMARK_Z_MM["liver_bottom"],
        "liver_top": 380,
    }


@pytest.mark.parametrize(
    "name",
    [
        "gall bladder",
        "thyroid_cartilage",
        "lung_vessels",
        "brainstem",
        "vertebrae_C1",
        "rib_left_1",
        "hip_implant",
    ],
)
def test_similar_structure_names_do_not_match(name):
    assert normalize_structure_name(name) is None


def test_train_and_evaluate_commands_accept_masks(masks, demo_volume, tmp_path):
    thinned = {name: mask[:, :, ::2] for name, mask in masks.items()}
    write_data_set(write_nnunet_masks, thinned, demo_volume.select_slices(slice(None, None, 2)), tmp_path)

    def run_command(*arguments):
        return CliRunner().invoke(app, list(map(str, arguments)), catch_exceptions=False).stdout

    run_command(
        "train", tmp_path, "--out", tmp_path / "bank.npz", "--copies", 0, "--words", 20, "--atlas-steps", 0
    )
    assert [prototype.name for prototype in Bank.load(tmp_path / "bank.npz").prototypes] == ["a_1"]
    tables = run_command("evaluate", tmp_path, "--bank", "shipped", "--no-conditions")
    (row,) = [line.split("|") for line in tables.splitlines() if line.startswith("| carina ")]
    assert float(row[3]) < 15
