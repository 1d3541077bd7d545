"""Reading DICOM series from files and from PACS metadata."""

import gzip
import json
import subprocess
from pathlib import Path

import numpy as np
import pydicom
import pytest
from pydicom import uid

from bodyrange.errors import BodyrangeError
from bodyrange.io import InputFile, find_series, find_series_in_metadata, read_instance
from bodyrange.io.transcoding import load_dataset, transcode_instance
from tests import builders
from tests.input_variants import (
    EQUIVALENT_VARIANTS,
    build_nifti_image,
    convert_to_signed,
    encode_without_file_meta,
    resize_dataset,
    with_implicit_vr_declared_explicit,
)


def find_single_series(datasets):
    (series,) = find_series(
        [InputFile(str(n), data=builders.to_bytes(d)) for n, d in enumerate(datasets)]
    ).series
    return series


def test_demo_round_trips_through_directory_zip_and_nifti(demo_directory, demo_zip, demo_nifti, demo_volume):
    for path in (demo_directory, demo_zip, demo_nifti):
        (series,) = find_series([path]).series
        volume, warnings = series.read()
        assert (series.source, warnings) == (str(path), [])
        assert np.array_equal(volume.hu, demo_volume.hu)
        assert volume.centres_mm == pytest.approx(demo_volume.centres_mm)


def test_read_instance_returns_header_values(make_series):
    dataset = make_series(every=99, BodyPartExamined="LUNG", PatientAge="018M")[0]
    instance = read_instance(builders.to_bytes(dataset))
    assert (instance.sop_uid, instance.series_uid) == (dataset.SOPInstanceUID, dataset.SeriesInstanceUID)
    assert (instance.declared_body_part, instance.age_years, instance.z_mm) == ("LUNG", 1.5, (280.0,))
    assert read_instance(builders.to_bytes(builders.make_localizer(dataset))).z_range_mm is None


def test_reformat_z_range_covers_full_height(make_series):
    reformat = read_instance(builders.to_bytes(builders.make_reformats(make_series(every=29), stride=500)[0]))
    assert (reformat.is_axial, reformat.z_range_mm) == (False, pytest.approx((280, 570)))


@pytest.mark.parametrize("variant", ["gantry_tilt", "30_degree_rotation", "on_the_side"])
def test_reorientation_preserves_patient_coordinates(variant, make_series):
    datasets = make_series(every=99)
    EQUIVALENT_VARIANTS[variant](datasets)
    values = builders.get_stored_values(datasets[0])
    values[59:62, 99:102] = 4000
    builders.set_stored_values(datasets[0], values)
    x_direction, y_direction = np.reshape(datasets[0].ImageOrientationPatient, (2, 3))
    volume, _ = find_single_series(datasets).read()
    y, x = np.argwhere(volume.hu[0] > 2000).mean(0)
    expected = datasets[0].ImagePositionPatient + 2 * (60 * y_direction + 100 * x_direction)
    assert volume.get_position_mm(volume.z_mm[0], y, x) == pytest.approx(expected, abs=1)


@pytest.mark.parametrize("syntax", [uid.JPEG2000Lossless, uid.HTJ2KLossless])
@pytest.mark.parametrize("change", [convert_to_signed, lambda dataset: None], ids=["signed", "unsigned"])
def test_reduced_jpeg2000_is_close_to_full_resolution(syntax, change, make_series):
    (dataset,) = make_series(every=99)
    resize_dataset(dataset, 576, 576)
    change(dataset)
    full, _ = find_single_series([dataset]).read()
    reduced, _ = find_single_series([builders.set_transfer_syntax(dataset, syntax)]).read()
    assert 0 < np.abs(reduced.hu - full.hu).mean() < 10


def test_metadata_series_fetches_only_required_instances(make_series):
    datasets = {dataset.SOPInstanceUID: dataset for dataset in make_series("abdomen", every=2)}
    metadata = [json.loads(d.to_json(100, lambda _: "bulk")) for d in datasets.values()]
    fetched = []

    def fetch(instance):
        fetched.append(instance.sop_uid)
        return builders.to_bytes(datasets[instance.sop_uid])

    (series,) = find_series_in_metadata(metadata, fetch).series
    volume, _ = series.read(50)
    assert np.array_equal(volume.hu, find_single_series(datasets.values()).read(50)[0].hu)
    assert sorted(datasets[uid].ImagePositionPatient[2] for uid in fetched) == pytest.approx(volume.z_mm)
    assert len(fetched) == 6


def test_fetched_image_larger_than_metadata_is_excluded(make_series):
    datasets = {dataset.SOPInstanceUID: dataset for dataset in make_series(every=20)}
    metadata = [dataset.to_json_dict(100, lambda _: "bulk") for dataset in datasets.values()]
    oversized = list(datasets.values())[1]
    builders.set_stored_values(
        oversized, np.tile(builders.get_stored_values(oversized).reshape(oversized.Rows, -1), (2, 2))
    )
    (series,) = find_series_in_metadata(
        metadata, lambda instance: builders.to_bytes(datasets[instance.sop_uid])
    ).series
    assert "does not match its metadata" in series.read()[1][0]


def test_pacs_error_propagates_instead_of_marking_damage(make_series):
    def fetch(_):
        raise BodyrangeError("pacs_unreachable", "The PACS is down.")

    metadata = [dataset.to_json_dict(100, lambda _: "bulk") for dataset in make_series(every=20)]
    with pytest.raises(BodyrangeError, match="PACS is down"):
        find_series_in_metadata(metadata, fetch).series[0].read()


@pytest.mark.parametrize(
    "damage", [lambda data: data[:-50_000], lambda data: data[:-900] + b"x" + data[-899:]]
)
def test_truncated_or_corrupt_gzipped_volume_is_rejected(damage, make_series):
    data = damage(gzip.compress(build_nifti_image(make_series(every=10)).to_bytes(), 0))
    with pytest.raises(BodyrangeError, match="cannot be read"):
        find_series([data]).series[0].read()


def test_undecodable_slice_is_replaced_by_other_phase(make_series):
    datasets = make_series(every=20)
    later = builders.copy_instance(datasets[1], AcquisitionNumber=2)
    builders.set_transfer_syntax(datasets[1], uid.JPEGLSLossless).Rows = 191
    volume, warnings = find_single_series([*datasets, later]).read()
    assert volume.z_mm.tolist() == [280, 380, 480]
    assert [warning[:12] for warning in warnings] == ["1 is damaged"]


@pytest.mark.parametrize(
    "syntax",
    [
        uid.ImplicitVRLittleEndian,
        uid.ExplicitVRBigEndian,
        uid.DeflatedExplicitVRLittleEndian,
        *builders.ENCODERS,
    ],
)
def test_every_syntax_transcodes_to_explicit_little_endian(syntax, make_series):
    original = builders.make_enhanced_ct(make_series(every=30))
    values = builders.get_stored_values(original)
    result = load_dataset(
        transcode_instance(builders.to_bytes(builders.set_transfer_syntax(original, syntax)))
    )
    is_lossy = syntax in (uid.JPEGExtended12Bit, uid.JPEG2000)
    assert result.file_meta.TransferSyntaxUID == uid.ExplicitVRLittleEndian
    assert result.SOPInstanceUID == original.SOPInstanceUID
    assert np.abs(result.pixel_array - values.astype(int)).mean() <= (10 if is_lossy else 0)


@pytest.mark.parametrize(
    "command",
    [
        "dcmcjpeg +e1 +fs 4",
        "dcmcjpeg +el",
        "dcmcjpls",
        "dcmcrle",
        "dcmconv +tb -e",
        "dcmconv +td +g",
        "dcmconv +ti -F",
    ],
)
def test_dcmtk_output_gives_same_volume(command, make_series, program, tmp_path):
    datasets = make_series(every=30)
    convert_to_signed(datasets[0])
    convert_to_signed(datasets[1])
    (path,) = builders.write_datasets([builders.make_enhanced_ct(datasets)], tmp_path)
    name, *options = command.split()
    subprocess.run([program(name, "dcmtk"), *options, path, tmp_path / "converted"], check=True)
    volume, _ = find_series([tmp_path / "converted"]).series[0].read()
    assert np.array_equal(volume.hu, find_single_series(datasets).read()[0].hu)


def test_colour_jpeg_lossless_is_decompressed(program, tmp_path):
    original = pydicom.examples.rgb_color
    subprocess.run([program("dcmcjpeg", "dcmtk"), original.filename, tmp_path / "jpeg"], check=True)
    dataset = load_dataset(transcode_instance((tmp_path / "jpeg").read_bytes()))
    assert np.array_equal(dataset.pixel_array, original.pixel_array)


@pytest.mark.filterwarnings("ignore:Expected explicit VR")
def test_implicit_vr_declared_explicit_round_trips(make_series):
    (original,) = make_series(every=99)
    dataset = load_dataset(with_implicit_vr_declared_explicit([original])["0"])
    assert load_dataset(builders.to_bytes(dataset)).PixelData == original.PixelData


def test_load_dataset_adds_missing_file_meta(make_series):
    dataset = load_dataset(encode_without_file_meta(make_series(every=99)[0], uid.ImplicitVRLittleEndian))
    assert read_instance(builders.to_bytes(dataset)).transfer_syntax == uid.ImplicitVRLittleEndian


@pytest.mark.filterwarnings("ignore")
def test_headers_match_pydicom_on_its_test_files():
    compared = 0
    for path in sorted(Path(pydicom.data.__path__[0], "test_files").glob("*.dcm")):
        expected = pydicom.dcmread(path, force=True)
        try:
            instance = read_instance(path)
        except BodyrangeError as error:
            assert "truncated" in path.name or not expected.get("SOPInstanceUID"), (path.name, error)
            continue
        assert instance.sop_uid == (expected.get("SOPInstanceUID") or None)
        assert instance.modality == (expected.get("Modality") or None)
        compared += 1
    assert compared > 50


@pytest.mark.parametrize(
    ("sample", "nifti_name", "offset_mm"),
    [("chest", "tcga-lusc-1", -267.25), ("chest-jpeg2000", "weasis-demo-2", -122.44)],
)
def test_real_dicom_matches_its_nifti_conversion(sample, nifti_name, offset_mm, shared):
    paths = shared / "dicom" / f"{sample}.zip", shared / "ct" / f"{nifti_name}.nii.gz"
    dicom, nifti = (find_series([path]).series[0].read(step_mm=500)[0] for path in paths)
    assert dicom.z_mm[0] == pytest.approx(nifti.z_mm[0] + offset_mm, abs=0.01)
    assert (abs(dicom.hu[0]) < 200).sum() == pytest.approx((abs(nifti.hu[0]) < 200).sum(), rel=0.03)


def test_exam_summary_with_localizer_is_classified_as_screen_capture(make_series):
    series = find_single_series(make_series(every=99, ImageType=["DERIVED", "SECONDARY", "REF_SURVIEW"]))
    assert "dose screen" in series.unsupported_reason


def test_blank_padding_rows_of_reformat_are_trimmed(make_series):
    reformats = builders.make_reformats(make_series(every=4), stride=8)
    expected, _ = find_single_series(reformats).read()
    for dataset in reformats:
        builders.set_stored_values(dataset, np.pad(builders.get_stored_values(dataset), ((7, 3), (0, 0))))
        shift_mm = 7 * dataset.PixelSpacing[0] * np.array(dataset.ImageOrientationPatient[3:])
        dataset.ImagePositionPatient = (dataset.ImagePositionPatient - shift_mm).tolist()
    padded, _ = find_single_series(reformats).read()
    assert padded.z_mm == pytest.approx(expected.z_mm)
    assert np.array_equal(padded.hu, expected.hu)
