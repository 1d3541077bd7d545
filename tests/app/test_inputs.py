"""Every input format gives the expected result through both the command line and HTTP."""

import hashlib
import io
import json
import pickle
import struct
import zipfile
from dataclasses import dataclass

import numpy as np
import pytest
from pydicom import uid
from typer.testing import CliRunner

from bodyrange.app import demo
from bodyrange.app.cli import app
from bodyrange.errors import BodyrangeError
from bodyrange.io import read_instance
from bodyrange.models.anatomy import TRUNK_MM
from tests import builders
from tests.builders import copy_instance, get_stored_values, set_stored_values, set_transfer_syntax, to_bytes
from tests.input_variants import (
    EQUIVALENT_VARIANTS,
    NON_IMAGE_FILES,
    build_disc_files,
    build_nifti_image,
    build_variant_files,
    encapsulate,
    set_raw_element,
)
from tests.research_formats import build_tar

TOLERANCE_MM = 4.0


@dataclass
class EntryPointResult:
    labels: list[dict]
    diagnostics: str
    """All output other than the labels: skipped files and errors."""
    failed: bool

    @property
    def label(self):
        (label,) = self.labels
        assert not self.failed, self.diagnostics
        return label


@pytest.fixture(scope="module")
def template(make_series):
    return pickle.dumps(make_series("chest", every=2))


@pytest.fixture
def series(template):
    """The reference series, with new UIDs."""
    datasets, series_uid = pickle.loads(template), uid.generate_uid()
    for number, dataset in enumerate(datasets):
        dataset.update({"SeriesInstanceUID": series_uid, "SOPInstanceUID": f"{series_uid[:50]}.{number}"})
    return datasets


def label_with_cli(path):
    result = CliRunner().invoke(app, ["label", "--json", str(path)])
    if not isinstance(result.exception, SystemExit | BodyrangeError | None):
        raise result.exception
    labels = [json.loads(line) for line in result.stdout.splitlines()]
    return EntryPointResult(labels, f"{result.stderr} {result.exception}", result.exit_code != 0)


@pytest.fixture
def label_via_entry_points(service, tmp_path):
    """A function that yields two results: from the CLI (a directory) and from HTTP (a zip)."""

    def label_files(files):
        files = build_variant_files(lambda value: value, files)
        for name, data in files.items():
            (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
            (tmp_path / name).write_bytes(data)
        yield label_with_cli(tmp_path)
        job = service.label(builders.make_zip(files) if len(files) > 1 else next(iter(files.values())))
        yield EntryPointResult(
            job["series"], json.dumps([job["skipped"], job["error"]]), job["state"] != "done"
        )

    return label_files


@pytest.fixture(scope="module")
def reference_label(template, tmp_path_factory):
    directory = tmp_path_factory.mktemp("clean")
    builders.write_datasets(pickle.loads(template), directory)
    label = label_with_cli(directory).label
    assert label["status"] == "located"
    return label


def assert_same_label(label, expected, tolerance_mm=TOLERANCE_MM):
    assert (label["status"], label["reason"]) == ("located", None)
    assert label["z_mm"] == pytest.approx(expected["z_mm"], abs=0.5)
    assert label["body_coordinates"] == pytest.approx(
        expected["body_coordinates"], abs=tolerance_mm / TRUNK_MM
    )


@pytest.mark.parametrize("form", sorted(EQUIVALENT_VARIANTS))
def test_equivalent_form_gives_reference_label(form, series, label_via_entry_points, reference_label):
    for result in label_via_entry_points(build_variant_files(EQUIVALENT_VARIANTS[form], series)):
        assert_same_label(result.label, reference_label)
        assert [warning for warning in result.label["warnings"] if "UIDs" not in warning] == []


def test_non_image_files_on_disc_are_listed_as_skipped(series, label_via_entry_points, reference_label):
    for result in label_via_entry_points(build_disc_files(series)):
        assert_same_label(result.label, reference_label)
        assert all(name in result.diagnostics for name in NON_IMAGE_FILES)


def test_variable_slice_spacing_gives_reference_label(make_series, label_via_entry_points, reference_label):
    fine = make_series("chest")
    for result in label_via_entry_points(fine[:30] + fine[30::4]):
        assert_same_label(result.label, reference_label)
        assert result.label["warnings"] == []


@pytest.mark.parametrize("missing", [[7], [4, 9, 10, 20], range(10, 18)])
def test_missing_slices_give_warning(missing, series, label_via_entry_points, reference_label):
    for result in label_via_entry_points(
        [dataset for index, dataset in enumerate(series) if index not in missing]
    ):
        assert_same_label(result.label, reference_label)
        assert "Slices are missing" in result.label["warnings"][0]


def test_non_slice_instances_are_skipped(series, label_via_entry_points, reference_label):
    top = series[-1]
    distant_position = {"ImagePositionPatient": [0, 0, 900]}
    others = {
        "localizer": builders.make_localizer(top),
        "unmarked": copy_instance(top, ImageOrientationPatient=[0, 1, 0, 0, 0, -1]),
        "dose": copy_instance(top, ImageType=["DERIVED", "SECONDARY", "SCREEN SAVE"], **distant_position),
        "capture": copy_instance(top, SOPClassUID=uid.SecondaryCaptureImageStorage, **distant_position),
        "nowhere": copy_instance(top, ImagePositionPatient=None),
    }
    for result in label_via_entry_points(
        build_variant_files(list, series) | {name: to_bytes(other) for name, other in others.items()}
    ):
        assert_same_label(result.label, reference_label)
        assert all(name in result.diagnostics for name in others)


@pytest.mark.parametrize("shared_uid", [False, None, "2.25.1"])
def test_series_and_patients_are_never_mixed(
    shared_uid, series, make_series, label_via_entry_points, reference_label
):
    other = make_series("pelvis", every=2, PatientID="OTHER", StudyInstanceUID=series[0].StudyInstanceUID)
    for dataset in series + other if shared_uid is not False else ():
        dataset.SeriesInstanceUID = shared_uid
    for result in label_via_entry_points(series + other):
        pelvis, chest = sorted(result.labels, key=lambda label: label["z_mm"]["top"])
        assert_same_label(chest, reference_label)
        assert pelvis["body_part"]["found"] == "PELVIS"


@pytest.mark.parametrize("count", [1, 3])
def test_few_slices_give_larger_error(count, series, label_via_entry_points, reference_label):
    for result in label_via_entry_points(series[14 : 14 + count]):
        label = result.label
        assert label["error_mm"] > reference_label["error_mm"]
        assert (
            label["status"] == "uncertain" or abs(label["body_coordinates"]["bottom"] * TRUNK_MM - 420) < 30
        )


def test_swapped_head_and_feet_gives_reversed_label(series, label_via_entry_points, reference_label):
    for dataset in series:
        dataset.ImagePositionPatient[2] *= -1
    for result in label_via_entry_points(series):
        coordinate_range = result.label["body_coordinates"]
        reversed_fields = {
            "z_mm": reference_label["z_mm"],
            "body_coordinates": {"bottom": coordinate_range["top"], "top": coordinate_range["bottom"]},
        }
        assert_same_label(result.label | reversed_fields, reference_label)
        assert "head and feet" in result.label["warnings"][0]


@pytest.mark.parametrize("quarter_turns", [1, 2])
def test_rotated_patient_gives_reference_label(
    quarter_turns, series, label_via_entry_points, reference_label
):
    for dataset in series:
        set_stored_values(dataset, np.rot90(get_stored_values(dataset), quarter_turns))
    for result in label_via_entry_points(series):
        assert_same_label(result.label, reference_label)


def _remove_pixel_data(dataset):
    del dataset.PixelData, dataset.Rows, dataset.Columns


UNSUPPORTED = {
    "MR": {"Modality": "MR", "SOPClassUID": uid.MRImageStorage, "ImageType": ["ORIGINAL", "MOSAIC"]},
    "PET": {"Modality": "PT", "SOPClassUID": uid.PositronEmissionTomographyImageStorage},
    "radiograph": {"Modality": "DX", "SOPClassUID": uid.DigitalXRayImageStorageForPresentation},
    "structured report": {"Modality": "SR", "SOPClassUID": uid.XRayRadiationDoseSRStorage},
    "RT structure set": {"Modality": "RTSTRUCT", "SOPClassUID": uid.RTStructureSetStorage},
    "localizer": {"ImageType": ["ORIGINAL", "PRIMARY", "LOCALIZER"]},
    "8-bit": {"BitsAllocated": 8, "BitsStored": 8, "HighBit": 7},
    "colour": {"SamplesPerPixel": 3, "PhotometricInterpretation": "RGB", "Rows": 64},
    "RescaleType 'MGML'": {"RescaleType": "MGML"},
    "Hounsfield": {"RescaleIntercept": 0, "RescaleSlope": 0.001},
    "coronal": {"ImageOrientationPatient": [1, 0, 0, 0, 0, -1]},
    "position": {"ImagePositionPatient": None},
}


@pytest.mark.parametrize("cause", UNSUPPORTED)
def test_non_ct_volume_is_unsupported_with_reason(cause, series, label_via_entry_points):
    frame_uid = uid.generate_uid()  # Otherwise a CT of an earlier test would locate the series.
    for dataset in series[:2]:
        dataset.update(UNSUPPORTED[cause] | {"FrameOfReferenceUID": frame_uid})
        if dataset.Modality in ("SR", "RTSTRUCT"):
            _remove_pixel_data(dataset)
    for result in label_via_entry_points(series[:2]):
        label = result.label
        assert (label["status"], label["body_coordinates"], label["parts"]) == ("unsupported", None, {})
        assert cause in label["reason"]


def _make_phantom(phantom_type):
    y, x = np.indices((192, 192)) - 96
    noise = np.random.default_rng(0).normal(0, 1, (30, 192, 192))
    box = np.where((abs(y) < 50) & (abs(x) < 70), np.where(np.hypot(y, x - 20) < 15, 1200, 120), -1000)
    shapes = {
        "water": np.where(np.hypot(y, x) < 60, 0, -1000),
        "air": -1000,
        "noise": noise * 400,
        "object": box,
    }
    return np.clip(shapes[phantom_type] + 8 * noise, -1000, 3000).astype(np.int16)


@pytest.mark.parametrize("phantom_type", ["water", "air", "noise", "object"])
def test_phantoms_are_not_located(phantom_type, demo_volume, label_via_entry_points):
    for result in label_via_entry_points(
        demo.build_datasets(demo_volume.from_axial_slices(_make_phantom(phantom_type), np.arange(30) * 5.0))
    ):
        assert result.label["status"] == "uncertain"


def _truncate_codestream(dataset, syntax, fill=b""):
    frame = bytes(builders.ENCODERS[syntax](get_stored_values(dataset), 12))
    half = len(frame) // 4 * 2
    set_transfer_syntax(dataset, syntax).PixelData = encapsulate([frame[:half] + fill * half])
    return to_bytes(dataset)


CORRUPTIONS = {
    "cut in its pixels": lambda dataset: to_bytes(dataset)[:-5000],
    "cut in its header": lambda dataset: to_bytes(dataset)[:400],
    "cut deflated": lambda dataset: to_bytes(
        set_transfer_syntax(dataset, uid.DeflatedExplicitVRLittleEndian)
    )[:-5000],
    "cut JPEG Lossless": lambda dataset: _truncate_codestream(dataset, uid.JPEGLosslessSV1),
    "zeroed JPEG Lossless": lambda dataset: _truncate_codestream(dataset, uid.JPEGLosslessSV1, b"\0"),
    "cut JPEG 2000": lambda dataset: _truncate_codestream(dataset, uid.JPEG2000Lossless),
    "cut RLE": lambda dataset: _truncate_codestream(dataset, uid.RLELossless),
    "of another size": lambda dataset: to_bytes(
        copy_instance(set_transfer_syntax(dataset, uid.JPEGLSLossless), Rows=100)
    ),
}


@pytest.mark.parametrize("damage", CORRUPTIONS)
def test_damaged_instance_is_reported_and_series_is_labelled(
    damage, series, label_via_entry_points, reference_label
):
    damaged = series.pop(12)
    for result in label_via_entry_points(
        build_variant_files(list, series) | {"broken.dcm": CORRUPTIONS[damage](damaged)}
    ):
        assert_same_label(result.label, reference_label)
        assert "broken.dcm" in result.label["warnings"][0]


@pytest.mark.parametrize("damage", sorted(CORRUPTIONS.keys() - {"cut RLE", "of another size"}))
def test_truncation_is_detected_without_decoding(damage, series):
    with pytest.raises(BodyrangeError, match="damaged"):
        read_instance(CORRUPTIONS[damage](series[0]))


def _encode_with_tags(dataset, **tags):
    return to_bytes(copy_instance(dataset, **tags))


def _encode_with_series_uid(dataset, value):
    set_raw_element(dataset, 0x0020_000E, "UI", value)
    return to_bytes(dataset)


def _make_oversized_nifti(series):
    data = bytearray(build_nifti_image(series[:2]).to_bytes())
    data[42:48] = struct.pack("<3h", 30000, 30000, 30000)
    return bytes(data)


REJECTED_INPUTS = {
    "member path with '..'": lambda series: builders.make_zip({"../up.dcm": to_bytes(series[0])}),
    "incomplete zip": lambda series: builders.make_zip(series[:2])[:-300],
    "not a UID": lambda series: _encode_with_series_uid(series[0], b"../../../x"),
    "4096 a side": lambda series: _encode_with_tags(series[0], Rows=65535, Columns=65535),
    "frames": lambda series: _encode_with_tags(series[0], NumberOfFrames=2_000_000_000),
    "2000 mm": lambda series: _encode_with_tags(series[0], PixelSpacing=[900, 900]),
    "3000 mm": lambda series: builders.make_zip(
        [series[0], copy_instance(series[0], ImagePositionPatient=[0, 0, 9e4])]
    ),
    "30000": _make_oversized_nifti,
    "is truncated": lambda series: to_bytes(series[0])[:-10],
    "not DICOM": lambda series: b"Dear colleague,",
}


@pytest.mark.parametrize("cause", REJECTED_INPUTS)
def test_rejected_input_reports_cause(cause, series, label_via_entry_points):
    for result in label_via_entry_points({"upload": REJECTED_INPUTS[cause](series)}):
        assert result.failed or result.labels[0]["status"] == "unsupported"
        assert cause in result.diagnostics + str(result.labels)
        assert all(label["status"] == "unsupported" for label in result.labels)


def _convert_to_nifti(series, change=lambda values: values, affine=None):
    image = build_nifti_image(series)
    values = change(np.asarray(image.dataobj))
    return {"ct.nii": type(image)(values, image.affine if affine is None else affine).to_bytes()}


def _replace_uids(series, keywords, make_uid):
    for dataset in series:
        for keyword in keywords:
            set_raw_element(
                dataset, dataset[keyword].tag, "UI", make_uid(dataset[keyword].value).ljust(64, "\0").encode()
            )
    return series


REPAIRABLE_INPUTS = {
    "offset": lambda series: _convert_to_nifti(series, lambda values: values + 1024),
    "filled with 0": lambda series: _convert_to_nifti(
        series, lambda values: np.where(np.indices(values.shape)[1] < 20, 0, values)
    ),
    "series UID": lambda series: _replace_uids(series, ["SeriesInstanceUID"], lambda _: uid.generate_uid()),
}


@pytest.mark.parametrize("cause", REPAIRABLE_INPUTS)
def test_repairable_input_gives_reference_label_and_warning(
    cause, series, label_via_entry_points, reference_label
):
    for result in label_via_entry_points(REPAIRABLE_INPUTS[cause](series)):
        assert_same_label(result.label, reference_label)
        (warning,) = result.label["warnings"]
        assert cause in warning


@pytest.mark.parametrize(
    ("cause", "change"),
    [
        ("clipped", {"change": lambda values: values.clip(-160, 240)}),
        ("not to be Hounsfield", {"change": lambda values: values * 10}),
        ("spacing", {"affine": np.eye(4)}),
        ("spacing", {"affine": np.diag([-2, -2, 2.5, 1])}),
        ("spacing", {"affine": np.diag([-2, -2, 25, 1])}),
        ("spacing", {"affine": np.diag([-0.2, -0.2, 1, 1])}),
    ],
)
def test_unrepairable_input_is_uncertain_with_reason(cause, change, series, label_via_entry_points):
    for result in label_via_entry_points(_convert_to_nifti(series, **change)):
        assert result.label["status"] == "uncertain"
        assert cause in result.label["reason"] and "phantom" not in result.label["reason"]


def test_projection_has_larger_error_and_margins(series, label_via_entry_points, reference_label):
    for dataset in series:
        dataset.ImageType = ["DERIVED", "SECONDARY", "AXIAL", "MIP"]
    for result in label_via_entry_points(series):
        assert result.label["error_mm"] > reference_label["error_mm"] + 20
        assert (
            result.label["parts"]["heart"]["z_mm"]["top"]
            > reference_label["parts"]["heart"]["z_mm"]["top"] + 20
        )


@pytest.mark.filterwarnings("ignore:Invalid value for VR UI")
def test_upload_with_hash_digests_as_uids_is_stored(series, service):
    keywords = ["StudyInstanceUID", "SeriesInstanceUID", "SOPInstanceUID"]
    _replace_uids(series, keywords, lambda old: hashlib.sha256(old.encode()).hexdigest())
    (label,) = service.label(builders.make_zip(series))["series"]
    assert (label["status"], label["warnings"], len(label["series_uid"])) == ("located", [], 64)
    response = service.http.get(f"/v1/series/{label['series_uid']}/dicom")
    assert len(zipfile.ZipFile(io.BytesIO(response.content)).namelist()) == len(series)


def test_corrupt_archive_does_not_fail_other_files_in_job(series, service, reference_label):
    files = {
        "half.zip": builders.make_zip(series[:3])[:-500],
        "a.tgz": build_tar(build_variant_files(list, series), "gz"),
    }
    job = service.http.post("/v1/jobs?wait=60", files=[("file", item) for item in files.items()]).json()
    assert_same_label(job["series"][0], reference_label)
    assert [(entry["file"], "incomplete zip" in entry["reason"]) for entry in job["skipped"]] == [
        ("half.zip", True)
    ]
