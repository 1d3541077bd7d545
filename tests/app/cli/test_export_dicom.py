"""``enrich`` and ``extract`` on DICOM series."""

import zipfile

import pydicom
import pytest
from pydicom import uid
from typer.testing import CliRunner

from bodyrange.app import demo
from bodyrange.app.cli import app
from bodyrange.errors import BodyrangeError
from tests import builders


def run_cli(*arguments):
    return CliRunner().invoke(app, list(map(str, arguments)), catch_exceptions=False)


def read_files(directory):
    return {
        path.relative_to(directory): path.read_bytes()
        for path in directory.rglob("*")
        if path.is_file() and path.name != "manifest.csv"
    }


def read_datasets(directory):
    return [pydicom.dcmread(directory / name) for name in read_files(directory)]


def select_heart_slices(slices):
    low, high = demo.LANDMARKS_MM["heart_bottom"], demo.LANDMARKS_MM["heart_top"]
    return [dataset for dataset in slices if low <= dataset.ImagePositionPatient[2] <= high]


def test_enrich_copies_all_series_and_is_idempotent(make_series, tmp_path):
    chest, scan = make_series(every=2), make_series(every=30, Modality="PT")
    paths = builders.write_datasets([*chest, builders.make_localizer(chest[0]), *scan], tmp_path / "in")
    result = run_cli("enrich", tmp_path / "in", "--out", tmp_path / "once")
    assert result.exit_code == 0 and "unchanged (unsupported)" in result.stdout
    copies = read_datasets(tmp_path / "once" / chest[0].SeriesInstanceUID)
    assert [dataset.BodyPartExamined for dataset in copies] == ["CHEST"] * (len(chest) + 1)
    assert paths[-1].read_bytes() in read_files(tmp_path / "once").values()
    run_cli("enrich", tmp_path / "once", "--out", tmp_path / "twice")
    assert read_files(tmp_path / "twice") == read_files(tmp_path / "once")
    with pytest.raises(BodyrangeError, match="one of the inputs"):
        run_cli("enrich", tmp_path / "once", "--out", tmp_path / "once")


@pytest.mark.parametrize(("options", "written"), [((), "HEAD"), (("--replace",), "CHEST")])
def test_enrich_reports_contradicted_body_part(make_series, tmp_path, options, written):
    builders.write_datasets(make_series(every=3, BodyPartExamined="HEAD"), tmp_path / "in")
    result = run_cli("enrich", tmp_path / "in", "--out", tmp_path / "out", *options)
    assert "contradicts the stated HEAD" in result.stdout
    assert {dataset.BodyPartExamined for dataset in read_datasets(tmp_path / "out")} == {written}


def test_extract_copies_part_and_marks_description(demo_zip, demo_datasets, tmp_path):
    assert run_cli("extract", demo_zip, "--part", "heart", "--out", tmp_path / "heart").exit_code == 0
    heart = read_datasets(tmp_path / "heart")
    assert {dataset.SOPInstanceUID for dataset in heart} >= {
        dataset.SOPInstanceUID for dataset in select_heart_slices(demo_datasets)
    }
    assert len(heart) < 0.4 * len(demo_datasets)
    assert heart[0].SeriesDescription.endswith(f"[heart only, {len(heart)} of {len(demo_datasets)}]")
    run_cli("extract", demo_zip, "--part", "heart", "--margin-mm", 10, "--out", tmp_path / "more")
    assert len(read_files(tmp_path / "more")) == len(heart) + 4
    result = run_cli("extract", demo_zip, "--part", "1.4..1.5", "--out", tmp_path / "none")
    assert "does not show 1.4..1.5" in result.stdout and not read_files(tmp_path / "none")


@pytest.mark.parametrize("syntax", [uid.ImplicitVRLittleEndian, uid.JPEGLosslessSV1])
def test_extract_multi_frame_creates_new_instance(make_series, tmp_path, syntax):
    slices = make_series(every=2)
    original = builders.set_transfer_syntax(builders.make_enhanced_ct(slices), syntax)
    builders.write_datasets([original], tmp_path / "in")
    run_cli("extract", tmp_path / "in", "--part", "heart", "--out", tmp_path / "out")
    (extracted,) = read_datasets(tmp_path / "out")
    (extraction,) = extracted.FrameExtractionSequence
    assert extracted.SOPInstanceUID != original.SOPInstanceUID == extraction.MultiFrameSourceSOPInstanceUID
    selected = [slices[number - 1] for number in extraction.SimpleFrameList]
    assert all(dataset in selected for dataset in select_heart_slices(slices)) and len(
        selected
    ) == extracted.NumberOfFrames < len(slices)
    expected = builders.set_transfer_syntax(builders.make_enhanced_ct(selected), syntax)
    assert extracted.PerFrameFunctionalGroupsSequence == expected.PerFrameFunctionalGroupsSequence
    assert extracted.PixelData.endswith(expected.PixelData[8:])


def test_enrich_copies_all_slices_with_duplicate_uid(make_series, tmp_path):
    slices = make_series(every=3, SOPInstanceUID="1.2.3")
    builders.write_datasets(slices, tmp_path / "in")
    run_cli("enrich", tmp_path / "in", "--out", tmp_path / "out")
    assert len({dataset[0x00711010].value for dataset in read_datasets(tmp_path / "out")}) == len(slices)


def test_enrich_continues_after_errors_and_reports_them(make_series, demo_nifti, tmp_path):
    paths = builders.write_datasets(make_series(every=3), tmp_path / "in")
    paths[3].write_bytes(paths[3].read_bytes()[:5000])
    result = run_cli("enrich", tmp_path / "in", demo_nifti, "--out", tmp_path / "out")
    assert result.exit_code == 1 and len(read_files(tmp_path / "out")) == len(paths) - 1
    assert f"{paths[3]} is not copied" in result.stderr and "it is not DICOM" in result.stderr


@pytest.mark.parametrize("name", ["chest", "abdomen", "chest-jpeg2000", "head-tilted"])
def test_enrich_real_scans_preserves_pixels_and_validity(shared, dicom_errors, tmp_path, name):
    zipfile.ZipFile(shared / "dicom" / f"{name}.zip").extractall(tmp_path / "in")
    assert run_cli("enrich", tmp_path / "in", "--out", tmp_path / "out").exit_code == 0
    path = next(
        tmp_path / "in" / file for file, data in read_files(tmp_path / "in").items() if len(data) > 20_000
    )
    before = pydicom.dcmread(path)
    copy = tmp_path / "out" / before.SeriesInstanceUID / f"{before.SOPInstanceUID}.dcm"
    after = pydicom.dcmread(copy)
    assert after.AnatomicRegionSequence and after.PixelData == before.PixelData
    assert dicom_errors(copy) <= dicom_errors(path)
