"""Inputs that are easily misread, or rejected for the wrong cause."""

import json
import unicodedata
from itertools import permutations

import nibabel
import nrrd
import numpy as np
import pytest
import SimpleITK as sitk

from bodyrange.errors import BodyrangeError
from bodyrange.io import find_series
from bodyrange.io.discovery import find_series_in_datasets
from bodyrange.io.formats import VOLUME_FORMATS
from bodyrange.io.masks import read_header_names, read_mask
from bodyrange.io.nnunet import read_label_values
from bodyrange.io.reasons import ReasonCode
from bodyrange.io.training_set import load_training_set
from bodyrange.labels.pipeline import build_header_fields
from tests import builders
from tests.research_formats import build_itk_image


@pytest.fixture(scope="module")
def chest(demo_volume):
    return demo_volume.select_slices(slice(70, 90, 2))


def read_series(path):
    (series,) = find_series([path]).require_series()
    return series


def assert_reads_as(path, expected):
    actual, warnings = read_series(path).read(step_mm=2)
    assert np.array_equal(actual.hu, expected.hu) and not warnings
    assert np.allclose(actual.centres_mm, expected.centres_mm, atol=0.01)


@pytest.mark.parametrize("axes", list(permutations(range(3))))
@pytest.mark.parametrize(
    ("spacing_mm", "expected"),
    [((2, 2, 5), ("axial", 5, 24)), ((2, 2, 1), ("axial", 1, 24)), ((2, 5, 2), ("coronal", 5, 40))],
)
def test_slice_geometry_is_independent_of_axis_order(axes, spacing_mm, expected, tmp_path):
    image = nibabel.Nifti1Image(np.zeros((48, 40, 24), np.int16), np.diag([*spacing_mm, 1]))
    image.as_reoriented([[axis, 1] for axis in axes]).to_filename(tmp_path / "ct.nii")
    facts = build_header_fields(read_series(tmp_path / "ct.nii"))["series"]
    assert (facts.plane, facts.thickness_mm, facts.images, facts.field_of_view_mm) == (*expected, 96)


def test_qform_replaces_identity_sform_also_in_crops(chest, tmp_path):
    image = builders.make_nifti_image(chest)
    affine = image.affine.copy()
    image.set_qform(affine, "scanner")
    image.set_sform(np.eye(4), "aligned")
    image.to_filename(tmp_path / "ct.nii")
    assert_reads_as(tmp_path / "ct.nii", chest)
    header = read_mask(tmp_path / "ct.nii")
    values = header.read_stored_values()[:, :, :, 3:]
    VOLUME_FORMATS["NIfTI"].write_crop(header, values, (0, 0, 3), tmp_path / "crop.nii")
    assert_reads_as(tmp_path / "crop.nii", chest.select_slices(slice(3, None)))


@pytest.mark.parametrize("encoding", ["raw", "gzip", "bzip2"])
@pytest.mark.parametrize("form", ["NFC", "NFD"])
def test_detached_nrrd_with_accents_is_read_and_written(chest, encoding, form, tmp_path):
    affine = builders.make_nifti_image(chest).affine
    fields = {"space": "RAS", "space directions": affine[:3, :3].T, "space origin": affine[:3, 3]}
    fields |= {"encoding": encoding, "Segment0_Name": "NAME", "Segment0_LabelValue": "1"}
    nrrd.write(str(header := tmp_path / "NAME.nhdr"), chest.hu.T, fields, compression_level=1)
    header.write_text(header.read_text().replace("NAME", "Übersicht"))
    (data,) = tmp_path.glob("NAME.raw*")
    data.rename(data.with_name(unicodedata.normalize(form, data.name.replace("NAME", "Übersicht"))))
    assert_reads_as(header, chest)
    volume = read_mask(header)
    VOLUME_FORMATS["NRRD"].write_crop(volume, volume.read_stored_values(), (0, 0, 0), tmp_path / "é.nhdr")
    assert_reads_as(tmp_path / "é.nhdr", chest)
    assert read_header_names(read_mask(tmp_path / "é.nhdr")) == {1: "Übersicht"}


def test_metaimage_intensity_function_is_applied(chest, tmp_path):
    stored = ((chest.hu.astype(np.int32) + 1024) * 4).astype(np.uint16)
    sitk.WriteImage(build_itk_image(chest, stored), path := tmp_path / "ct.mhd")
    function = "ElementToIntensityFunctionSlope = 0.25\nElementToIntensityFunctionOffset = -1024\n"
    path.write_text(path.read_text().replace("ElementDataFile", f"{function}ElementDataFile"))
    assert_reads_as(path, chest)


@pytest.mark.parametrize("axis", ["z", "x"])
def test_radial_reformats_are_reported_as_not_parallel(make_series, axis):
    template, datasets = make_series(every=30)[0], []
    for angle in np.radians(range(0, 180, 10)):
        cos, sin = np.cos(angle), np.sin(angle)
        directions = np.array([[cos, sin, 0], [0, 0, -1]] if axis == "z" else [[1, 0, 0], [0, cos, sin]])
        datasets.append(builders.copy_instance(template))
        datasets[-1].ImageOrientationPatient = directions.ravel().round(6).tolist()
        datasets[-1].ImagePositionPatient = (-191 * directions.sum(axis=0)).round(3).tolist()
    (series,) = find_series_in_datasets(datasets).series
    assert series.unsupported_reason.code == ReasonCode.NOT_PARALLEL
    assert "not parallel" in series.unsupported_reason and "18 orientations" in series.unsupported_reason


@pytest.mark.parametrize(
    ("image_type", "is_supported"),
    [("MAT_SPECIFIC", False), ("EFF_ATOMIC_NUM", False), ("VMI", True), ("MAT_REMOVED", True)],
)
def test_material_maps_are_unsupported(make_series, image_type, is_supported):
    datasets = make_series(every=30, ImageType=["DERIVED", "PRIMARY", "AXIAL", image_type])
    reason = find_series_in_datasets(datasets).series[0].unsupported_reason
    assert reason is None if is_supported else f"material map (ImageType {image_type})" in reason


@pytest.mark.parametrize(
    ("entry", "top_level", "message"),
    [
        ({"landmark": {}, "Contrast": "late"}, {}, r"scans.0 .*unknown keys \['landmark', 'Contrast'\]"),
        ({}, {"organ": {}}, r"unknown keys \['organ'\]"),
        ({"arms": "Down"}, {}, "scans.0.arms"),
    ],
)
def test_labels_file_with_unknown_key_or_value_is_rejected(entry, top_level, message, tmp_path):
    labels = {"scans": [{"file": "ct.nii", "patient": "a", **entry}], **top_level}
    (tmp_path / "labels.json").write_text(json.dumps(labels))
    with pytest.raises(BodyrangeError, match=message):
        load_training_set(tmp_path / "labels.json")


def test_labels_file_may_have_byte_order_mark_credits_and_comments(chest, tmp_path):
    builders.write_nifti(chest, tmp_path / "ct.nii")
    entry = {"file": "ct.nii", "patient": "Müller", "credit": "A study", "_note": "Checked."}
    (tmp_path / "labels.json").write_text(json.dumps({"scans": [entry]}, ensure_ascii=False), "utf-8-sig")
    assert [scan.patient for scan in load_training_set(tmp_path / "labels.json")] == ["Müller"]


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ('{"labels": {\n"liver": 1,}}', "not valid JSON.*line 2"),
        ('{"labels": {"liver": Infinity}}', "'liver' must be a non-negative integer, but is Infinity"),
        ('{"labels": {"liver": [1, 2.5]}}', "but is 2.5"),
        ('{"label": {}}', 'no "labels" object'),
        ("[]", "a JSON object"),
    ],
)
def test_invalid_dataset_json_reports_cause(text, message, tmp_path):
    (tmp_path / "dataset.json").write_text(text)
    with pytest.raises(BodyrangeError, match=message):
        read_label_values(tmp_path / "dataset.json")
