"""The label fields that come from a series' headers."""

import datetime

import pytest

from bodyrange.io import InputFile, find_series, find_series_in_metadata
from bodyrange.labels.pipeline import build_header_fields
from bodyrange.labels.schema import Label, Patient
from tests import builders

TAGS = {
    "PatientID": "P100",
    "IssuerOfPatientID": "North",
    "PatientBirthDate": "19500607",
    "PatientSex": "F",
    "AccessionNumber": "A42",
    "StudyDate": "20270101",
    "StudyTime": "235930.5",
    "SeriesDate": "20270102",
    "SeriesNumber": 3,
    "SeriesDescription": "Thorax 1.0",
    "StudyDescription": "CT chest",
    "SliceThickness": 1.25,
    "ConvolutionKernel": ["Br40", "3"],
    "Manufacturer": "SIEMENS",
    "ManufacturerModelName": "SOMATOM Force",
    "StationName": "CT1",
    "InstitutionName": "North",
    "ProtocolName": "Thorax",
    "ImageType": ["ORIGINAL", "PRIMARY", "AXIAL"],
    "KVP": 120,
}


def read_series(datasets):
    [series] = find_series([InputFile.from_source(builders.to_bytes(dataset)) for dataset in datasets]).series
    return series


def test_header_fields_contain_patient_and_series_metadata(make_series):
    datasets = make_series(every=6, **TAGS)
    series = read_series(datasets)
    fields = build_header_fields(series)
    assert (fields["patient_id"], fields["accession"]) == ("P100", "A42")
    assert fields["series"].model_dump(mode="json") == {
        "number": 3,
        "description": "Thorax 1.0",
        "study_description": "CT chest",
        "date": "2027-01-02",
        "plane": "axial",
        "thickness_mm": 1.25,
        "kernel": "Br40\\3",
        "images": len(datasets),
        "field_of_view_mm": max(datasets[0].Rows, datasets[0].Columns) * datasets[0].PixelSpacing[0],
        "file_name": None,
        "modality": "CT",
        "manufacturer": "SIEMENS",
        "model": "SOMATOM Force",
        "station": "CT1",
        "institution": "North",
        "protocol": "Thorax",
        "image_type": ["ORIGINAL", "PRIMARY", "AXIAL"],
        "kvp": 120,
        "pixel_spacing_mm": list(datasets[0].PixelSpacing),
    }
    assert fields["patient"].model_dump() == {"age_years": 76, "sex": "F"}
    stripped = Label(status="located", **fields).strip_identifiers()
    assert (stripped.patient, stripped.series.station, stripped.series.institution) == (Patient(), None, None)
    assert series.patient[:4] == ("P100", "North", datetime.date(1950, 6, 7), "F")
    assert series.metadata.study_datetime == datetime.datetime(2027, 1, 1, 23, 59, 30)


@pytest.mark.parametrize(
    ("age", "birth_date", "expected"),
    [
        ("061Y", "", 61),
        ("097Y", "", 90),
        ("006M", "", 0),
        ("000Y", "20150101", 12),
        ("", "20150102", 11),
        ("", "19000101", None),
        ("", "20270101", None),
    ],
)
def test_age_is_in_completed_years_and_capped(make_series, age, birth_date, expected):
    datasets = make_series(every=60, PatientAge=age, PatientBirthDate=birth_date, StudyDate="20270101")
    assert build_header_fields(read_series(datasets))["patient"].age_years == expected


def test_located_by_follows_status():
    label = Label(status="located")
    assert (label.located_by, label.model_copy(update={"status": "uncertain"}).located_by) == ("pixels", None)
    transferred = label.model_copy(update={"located_by": "frame_of_reference"})
    assert Label.model_validate_json(transferred.to_stored_json()).located_by == "frame_of_reference"


@pytest.mark.parametrize(
    ("character_set", "text"),
    [
        ("ISO_IR 100", "Schädel nativ"),
        ("ISO_IR 192", "Żebra 胸部"),
        ("ISO_IR 144", "Грудная клетка"),
        ("GB18030", "胸部平扫"),
        (["", "ISO 2022 IR 87"], "胸部CT"),
    ],
)
def test_text_is_decoded_from_file_and_dicom_json(make_series, character_set, text):
    datasets = make_series(every=30, SpecificCharacterSet=character_set, SeriesDescription=text)
    assert read_series(datasets).metadata.description == text
    [json_series] = find_series_in_metadata(
        [dataset.to_json_dict() for dataset in datasets], lambda *_: b""
    ).series
    assert json_series.metadata.description == text


def test_header_fields_of_enhanced_ct_and_reformats(make_series):
    datasets = make_series(every=6, SliceThickness=2.5)
    enhanced = builders.make_enhanced_ct(datasets)
    enhanced.SharedFunctionalGroupsSequence[0].CTReconstructionSequence = [
        builders.make_item(ConvolutionKernel="FC18")
    ]
    metadata = build_header_fields(read_series([enhanced]))["series"]
    assert (metadata.images, metadata.thickness_mm, metadata.kernel) == (len(datasets), 2.5, "FC18")
    for plane in ("coronal", "sagittal"):
        reformats = builders.make_reformats(datasets, stride=10, sagittal=plane == "sagittal")
        metadata = build_header_fields(read_series(reformats))["series"]
        assert (metadata.plane, metadata.field_of_view_mm) == (plane, 2 * reformats[0].Columns)


def test_volume_file_reports_file_name_and_slice_spacing(demo_nifti, demo_volume):
    [series] = find_series([InputFile.from_source(demo_nifti)]).series
    metadata = build_header_fields(series)["series"]
    assert (metadata.file_name, metadata.images, metadata.date) == ("demo.nii", len(demo_volume.hu), None)
    assert metadata.thickness_mm == pytest.approx(demo_volume.z_mm[1] - demo_volume.z_mm[0])
