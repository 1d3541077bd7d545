"""``extract`` on cohorts: NIfTI conversion, filters, the manifest, resuming, nnU-Net and DICOM SEG."""

import csv
import json

import nibabel
import numpy as np
import pytest
import SimpleITK as sitk
from typer.testing import CliRunner

import bodyrange
from bodyrange.app.cli import app
from bodyrange.errors import BodyrangeError
from bodyrange.io.masks import read_header_names, read_mask
from bodyrange.io.training_set import load_training_set
from tests import builders
from tests.research_formats import build_itk_image, write_seg


def run_extract(*arguments):
    return CliRunner().invoke(app, ["extract", *map(str, arguments)], catch_exceptions=False)


def read_manifest(directory):
    with (directory / "manifest.csv").open(encoding="utf-8", newline="") as file:
        return list(csv.DictReader(file))


def get_slices(row):
    return tuple(
        slice(start := int(row[f"offset_{axis}"]), start + int(row[f"size_{axis}"])) for axis in "ijk"
    )


def read_voxels(path):
    return np.asarray(nibabel.load(path).dataobj)


def stack_hu(datasets):
    return np.array([builders.get_hu_values(dataset) for dataset in datasets])


@pytest.fixture(scope="module")
def abdomen(demo_volume):
    return demo_volume.select_slices(slice(33, 90, 2))


@pytest.fixture
def datasets(make_series):
    return make_series("abdomen", every=2)


def test_dicom_cohort_becomes_nifti_with_manifest_and_resumes(make_series, tmp_path):
    study = {"StudyInstanceUID": "1.2.3", "PatientID": "=1"}
    thin, thick = (make_series("torso", every, SliceThickness=5 * every, **study) for every in (2, 3))
    pelvis, scout = make_series("pelvis", every=2), [builders.make_localizer(make_series(every=40)[0])]
    for name, series in {"a": thick, "b": thin, "c": pelvis, "d": scout}.items():
        builders.write_datasets(series, tmp_path / name)
    (tmp_path / "notes.txt").write_text("Not an image.")
    out = tmp_path / "out"
    arguments = tmp_path, "--part", "liver", "--part", "kidneys", "--format", "nifti", "--out", out
    arguments += "--coverage", "complete", "--per-study", "best"
    assert run_extract(*arguments).exit_code == 0
    rows = {(row["source"].rpartition("/")[2], row["part"]): row for row in read_manifest(out)}
    assert len(rows) == 9 and len(list(out.glob("*.nii.gz"))) == 2
    assert thin[0].SeriesInstanceUID in rows["a", "liver"]["reason"]
    assert "does not show liver" in rows["c", "liver"]["reason"]
    assert "localizer" in rows["0001.dcm", "liver"]["reason"]
    assert rows["notes.txt", ""]["outcome"] == "excluded"
    original = sitk.ReadImage(sorted(map(str, (tmp_path / "b").iterdir())))
    for part in ("liver", "kidneys"):
        row = rows["b", part]
        assert (row["outcome"], row["coverage"], row["patient_id"]) == ("cropped", "complete", "'=1")
        assert row["version"] == bodyrange.__version__ and row["source_size_k"] == str(len(thin))
        cropped, expected = sitk.ReadImage(out / row["output"]), original[get_slices(row)]
        assert np.array_equal(sitk.GetArrayFromImage(cropped), sitk.GetArrayFromImage(expected))
        assert cropped.GetOrigin() == expected.GetOrigin() and cropped.GetSpacing() == expected.GetSpacing()

    liver, kidneys = (out / rows["b", part]["output"] for part in ("liver", "kidneys"))
    liver_inode = liver.stat().st_ino
    kidneys.unlink()
    with (out / "manifest.csv").open("a") as file:
        file.write("a row,that was cut")
    result = run_extract(*arguments)
    assert "7 of them are from an earlier run" in result.stderr
    assert kidneys.exists() and liver.stat().st_ino == liver_inode
    assert sorted(map(str, read_manifest(out))) == sorted(map(str, rows.values()))


def test_changed_options_or_input_are_not_resumed(abdomen, tmp_path):
    scan, out = builders.write_nifti(abdomen, tmp_path / "ct.nii"), tmp_path / "out"
    shapes = set()
    for margin_mm, volume in ((0, None), (10, None), (10, abdomen.select_slices(slice(10, None)))):
        if volume:
            builders.write_nifti(volume, scan)
        run_extract(scan, "--part", "liver", "--margin-mm", margin_mm, "--out", out)
        (row,) = read_manifest(out)
        shapes.add(read_voxels(out / row["output"]).shape)
    assert len(shapes) == 3
    result = run_extract(scan, "--part", "liver", "--where", "min_images=99", "--out", out)
    assert "1 crops from a run with other options" in result.stderr
    assert "min_images=99 does not match: the value is 19" in read_manifest(out)[1]["reason"]


def test_foreign_manifest_is_not_overwritten(tmp_path):
    (tmp_path / "manifest.csv").write_text("id,path\n1,a\n")
    with pytest.raises(BodyrangeError, match="not a UTF-8 manifest"):
        run_extract(tmp_path, "--part", "liver", "--out", tmp_path)
    assert (tmp_path / "manifest.csv").read_text() == "id,path\n1,a\n"


def test_series_with_missing_slice_is_not_converted_and_phases_are_not_mixed(make_series, datasets, tmp_path):
    builders.write_datasets(datasets[:15] + datasets[16:], tmp_path / "in" / "a")
    first = make_series("abdomen", every=2)
    second = [builders.copy_instance(item, AcquisitionNumber=7, RescaleIntercept=-1020) for item in first]
    builders.write_datasets(first + second, tmp_path / "in" / "b")
    run_extract(tmp_path / "in", "--part", "liver", "--format", "nifti", "--out", out := tmp_path / "out")
    gap, phases = read_manifest(out)
    assert gap["outcome"] == "excluded" and "lacks 1 of the crop's" in gap["reason"]
    assert "one of the series' 2 acquisitions" in phases["reason"]
    assert np.array_equal(read_voxels(out / phases["output"]), stack_hu(first).T[get_slices(phases)])


def test_mask_with_scan_qform_gets_same_voxels_and_other_origin_fails(abdomen, tmp_path):
    scan = builders.make_nifti_image(abdomen)
    qform, shift = scan.affine.copy(), np.outer([20, -10, 60, 0], [0, 0, 0, 1])
    scan.set_qform(qform, "scanner")
    scan.set_sform(qform + shift, "aligned")
    scan.to_filename(tmp_path / "ct.nii")
    for name, affine in {"same": qform, "other": qform - shift}.items():
        nibabel.Nifti1Image((abdomen.hu.T > 50).astype(np.uint8), affine).to_filename(
            tmp_path / f"{name}.nii"
        )
    arguments = tmp_path / "ct.nii", "--part", "liver", "--mask"
    assert run_extract(*arguments, tmp_path / "same.nii", "--out", tmp_path / "a").exit_code == 0
    assert np.array_equal(
        read_voxels(tmp_path / "a/same_liver.nii"), read_voxels(tmp_path / "a/ct_liver.nii") > 50
    )
    result = run_extract(*arguments, tmp_path / "other.nii", "--out", tmp_path / "b")
    assert result.exit_code == 1 and all(word in result.stderr for word in ("other.nii", "sform", "qform"))
    assert [path.name for path in (tmp_path / "b").iterdir()] == ["manifest.csv"]
    entry = {"file": "ct.nii", "patient": "a", "masks": "other.nii"}
    (tmp_path / "labels.json").write_text(json.dumps({"scans": [entry], "organs": {"1": "liver"}}))
    with pytest.raises(BodyrangeError, match="contradicts its scan's"):
        load_training_set(tmp_path / "labels.json")


@pytest.mark.parametrize(("suffix", "output_format"), [(".nii", "source"), (".mha", "nifti")])
def test_nnunet_dataset_keeps_its_layout(demo_volume, abdomen, suffix, output_format, tmp_path):
    root, out = tmp_path / "Dataset001_Test", tmp_path / "Dataset002_Liver"
    for name, volume in {"a": abdomen, "b": demo_volume.select_slices(slice(0, 24, 2))}.items():
        mask = (volume.hu > 50).astype(np.uint8)
        files = {f"imagesTr/{name}_0000": 7 * mask, f"imagesTr/{name}_0001": None, f"labelsTr/{name}": mask}
        for path, values in files.items():
            (root / path).parent.mkdir(parents=True, exist_ok=True)
            sitk.WriteImage(build_itk_image(volume, values), root / f"{path}{suffix}")
    description = {"channel_names": {"0": "PET", "1": "CT"}, "labels": {"background": 0, "liver": 1}}
    (root / "dataset.json").write_text(json.dumps(description | {"numTraining": 2, "file_ending": suffix}))
    assert run_extract(root, "--part", "liver", "--format", output_format, "--out", out).exit_code == 0
    suffix = ".nii.gz" if output_format == "nifti" else suffix
    paths = sorted(out.glob("*/*"))
    names = ["imagesTr/a_0000", "imagesTr/a_0001", "labelsTr/a"]
    assert paths == [out / f"{name}{suffix}" for name in names]
    pet, ct, mask = map(read_voxels, paths)
    assert ct.size < abdomen.hu.size / 2 and np.array_equal(mask, ct > 50) and np.array_equal(pet, 7 * mask)
    assert json.loads((out / "dataset.json").read_text()) == description | {
        "numTraining": 1,
        "file_ending": suffix,
    }


@pytest.mark.parametrize("segmentation_type", ["BINARY", "FRACTIONAL"])
def test_seg_is_cropped_with_its_scan_and_trained_on(datasets, segmentation_type, tmp_path):
    liver, lesion = np.zeros((2, len(datasets), 192, 192), bool)
    liver[10:22, 70:110, 40:80], lesion[14:16, 80:90, 50:55] = True, True
    masks = {"Segment_1": liver, "Tumör": lesion}
    write_seg(datasets, masks, tmp_path / "in" / "seg.dcm", segmentation_type)
    builders.write_datasets(datasets, tmp_path / "in" / "ct")
    out = tmp_path / "out"
    arguments = tmp_path / "in", "--mask", tmp_path / "in", "--part", "liver", "--out", out
    assert run_extract(*arguments, "--format", "nifti").exit_code == 0
    (row,) = (row for row in read_manifest(out) if row["output"])
    assert np.array_equal(read_voxels(out / row["masks"]), (liver.astype(int) + lesion).T[get_slices(row)])
    assert np.array_equal(nibabel.load(out / row["masks"]).affine, nibabel.load(out / row["output"]).affine)
    assert read_header_names(read_mask(out / row["masks"])) == {1: "Segment_1", 2: "Tumör"}
    (scan,) = load_training_set(tmp_path / "in")
    assert np.array_equal(scan.organs == 1, liver) and scan.landmarks["liver_top"] == pytest.approx(
        350, abs=6
    )


def test_box_does_not_copy_seg_and_seg_of_other_series_fails(make_series, datasets, tmp_path):
    mask = np.ones((len(datasets), 192, 192), bool)
    write_seg(make_series("abdomen", every=2), {"liver": mask}, seg := tmp_path / "in" / "seg.dcm")
    builders.write_datasets(datasets, tmp_path / "in" / "ct")
    assert run_extract(tmp_path / "in", "--part", "liver", "--box", "--out", tmp_path / "a").exit_code == 0
    assert sorted(row["outcome"] for row in read_manifest(tmp_path / "a")) == ["cropped", "excluded"]
    result = run_extract(tmp_path / "in" / "ct", "--mask", seg, "--part", "liver", "--out", tmp_path / "b")
    assert result.exit_code == 1 and "is a segmentation of the series" in result.stderr
