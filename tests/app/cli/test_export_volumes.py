"""``extract`` crops volumes and masks in their own formats. ITK is the reference for geometry."""

import nibabel
import nrrd
import numpy as np
import pytest
import SimpleITK as sitk
from typer.testing import CliRunner

from bodyrange.app import demo
from bodyrange.app.cli import app
from tests import builders
from tests.research_formats import build_itk_image


def run_extract(*arguments, part="heart"):
    return CliRunner().invoke(app, ["extract", "--part", part, *map(str, arguments)], catch_exceptions=False)


def list_files(directory):
    return sorted(
        str(path.relative_to(directory))
        for path in directory.rglob("*")
        if path.is_file() and path.name != "manifest.csv"
    )


def assert_is_crop_of(path, original):
    cropped = sitk.ReadImage(path)
    assert (
        cropped.GetPixelID() == original.GetPixelID()
        and 0 < cropped.GetNumberOfPixels() < original.GetNumberOfPixels() / 1.5
    )
    resampled = sitk.Resample(original, cropped, interpolator=sitk.sitkNearestNeighbor)
    assert np.array_equal(sitk.GetArrayFromImage(cropped), sitk.GetArrayFromImage(resampled))
    return cropped


@pytest.fixture(scope="module")
def chest(demo_volume):
    return demo_volume.select_slices(slice(62, None, 2))


@pytest.fixture(scope="module")
def bones(chest):
    return build_itk_image(chest, (chest.hu > 200).astype(np.uint8))


@pytest.mark.parametrize("compressed", [False, True])
@pytest.mark.parametrize("suffix", [".nii.gz", ".hdr", ".nrrd", ".nhdr", ".mha", ".mhd"])
def test_extract_crops_volume_and_mask_in_source_format(chest, bones, suffix, compressed, tmp_path):
    original, mask = (sitk.DICOMOrient(image, "ARI") for image in (build_itk_image(chest), bones))
    sitk.WriteImage(original, tmp_path / f"ct{suffix}", compressed)
    sitk.WriteImage(mask, tmp_path / f"bones{suffix}", compressed)
    inputs = list_files(tmp_path)
    result = run_extract(
        tmp_path / f"ct{suffix}", "--mask", tmp_path / f"bones{suffix}", "--out", tmp_path / "out"
    )
    assert result.exit_code == 0
    assert list_files(tmp_path / "out") == [name.replace(".", "_heart.", 1) for name in inputs]
    cropped = assert_is_crop_of(tmp_path / "out" / f"ct_heart{suffix}", original)
    cropped_mask = assert_is_crop_of(tmp_path / "out" / f"bones_heart{suffix}", mask)
    assert np.array_equal(sitk.GetArrayFromImage(cropped_mask), sitk.GetArrayFromImage(cropped) > 200)
    top, bottom = (cropped.TransformIndexToPhysicalPoint((0, 0, k))[2] for k in (0, cropped.GetDepth()))
    assert bottom < demo.LANDMARKS_MM["heart_bottom"] and top + 10 > demo.LANDMARKS_MM["heart_top"]


def test_extract_nifti_preserves_scaling_forms_extensions_and_volumes(chest, tmp_path):
    affine = builders.make_nifti_image(chest).affine
    image = nibabel.Nifti2Image(np.stack([chest.hu.T + 0.25] * 2, axis=-1), affine, dtype=np.int16)
    image.set_qform(affine, "scanner")
    image.header.extensions.append(nibabel.nifti1.Nifti1Extension("comment", b"mine"))
    image.to_filename(tmp_path / "ct.nii")
    run_extract(tmp_path / "ct.nii", "--slices", "--out", tmp_path / "out")
    original, cropped = nibabel.load(tmp_path / "ct.nii"), nibabel.load(tmp_path / "out" / "ct_heart.nii")
    first = round((cropped.affine[2, 3] - affine[2, 3]) / 10)
    assert first > 0 and np.array_equal(
        cropped.dataobj, original.dataobj[:, :, first : first + cropped.shape[2]]
    )
    assert np.allclose(cropped.get_qform(), cropped.get_sform()) and cropped.header["qform_code"] == 1
    assert cropped.header.extensions[0].content == b"mine" and isinstance(cropped, nibabel.Nifti2Image)


def test_extract_layered_segmentation_preserves_segment_names(chest, tmp_path):
    affine = builders.make_nifti_image(chest).affine
    builders.write_nifti(chest, tmp_path / "ct.nii")
    header = {"space": "RAS", "space origin": affine[:3, 3], "kinds": ["list"] + ["domain"] * 3}
    header |= {"space directions": np.vstack([[np.nan] * 3, affine[:3, :3].T]), "Segment0_Name": "bones"}
    layers = np.array([chest.hu.T > 200, chest.hu.T < -500], np.uint8)
    nrrd.write(str(tmp_path / "a.seg.nrrd"), layers, header, compression_level=1)
    run_extract(tmp_path / "ct.nii", "--mask", tmp_path / "a.seg.nrrd", "--out", tmp_path / "out")
    values, header = nrrd.read(str(tmp_path / "out" / "a_heart.seg.nrrd"))
    cropped = nibabel.load(tmp_path / "out" / "ct_heart.nii")
    assert np.array_equal(values[1], cropped.get_fdata() < -500) and header["Segment0_Name"] == "bones"
    assert np.allclose(header["space origin"], cropped.affine[:3, 3])


@pytest.mark.parametrize(
    ("scan", "mask", "option", "cropped_mask"),
    [
        ("images/{}.nii", "labels/{}.nii", "labels", "labels/{}_heart.nii"),
        ("{}/ct.nii", "{}/segmentations/rib.nii", "segmentations", "{}/segmentations_heart/rib.nii"),
    ],
    ids=["by name", "TotalSegmentator"],
)
def test_extract_data_set_pairs_each_scan_with_its_masks(
    chest, bones, scan, mask, option, cropped_mask, tmp_path, monkeypatch
):
    (tmp_path / "in").mkdir()
    monkeypatch.chdir(tmp_path / "in")
    masks = {"s1": bones, "s2": 2 * bones}
    for case in masks:
        for name, image in ((scan, build_itk_image(chest)), (mask, masks[case])):
            (path := tmp_path / "in" / name.format(case)).parent.mkdir(parents=True, exist_ok=True)
            sitk.WriteImage(image, path)
    scans = "images" if option == "labels" else "."
    assert run_extract(scans, "--mask", option, "--out", tmp_path / "out").exit_code == 0
    assert len(list_files(tmp_path / "out")) == 4
    for case, original in masks.items():
        assert_is_crop_of(tmp_path / "out" / cropped_mask.format(case), original)


def test_extract_uncertain_volume_is_copied_uncropped_with_warning(chest, tmp_path):
    sitk.WriteImage(build_itk_image(chest, chest.hu.clip(-160, 240)), tmp_path / "ct.mha")
    result = run_extract(tmp_path / "ct.mha", "--out", tmp_path / "out")
    assert "not cropped" in result.stdout and "clipped" in result.stdout
    assert sitk.Hash(sitk.ReadImage(tmp_path / "out" / "ct_heart.mha")) == sitk.Hash(
        sitk.ReadImage(tmp_path / "ct.mha")
    )


def test_extract_absent_part_writes_nothing_and_misaligned_mask_fails(chest, bones, tmp_path):
    builders.write_nifti(chest, tmp_path / "ct.nii")
    result = run_extract(tmp_path / "ct.nii", "--out", tmp_path / "out", part="legs")
    assert "does not show legs" in result.stdout and not list_files(tmp_path / "out")
    (misaligned := sitk.Image(bones)).SetOrigin((0, 0, -900))
    sitk.WriteImage(misaligned, tmp_path / "far.nii")
    result = run_extract(tmp_path / "ct.nii", "--mask", tmp_path / "far.nii", "--out", tmp_path / "out")
    assert result.exit_code == 1 and "origin (0, 0, -900)" in result.stderr
