"""The patient comparison, on files and on DICOM JSON."""

import datetime
import hashlib
from io import BytesIO

import pytest

from bodyrange.io import PatientInfo, find_series, read_instance
from bodyrange.io.dicom_json import build_json_attributes
from bodyrange.io.patient_key import (
    compute_id_key,
    compute_json_patient_key,
    compute_patient_key,
    is_same_patient,
)
from tests import builders

BIRTH_DATE = datetime.date(1950, 6, 7)
PATIENT = PatientInfo("P1", "North", BIRTH_DATE, "F", "Doe^Jane")
DEMOGRAPHIC_CHANGES = [{"name": "Roe^Jane"}, {"birth_date": datetime.date(1951, 6, 7)}, {"sex": "M"}]


def compare_patients(first, second):
    return is_same_patient(compute_patient_key(first), compute_patient_key(second))


def test_real_id_compares_id_and_issuer_only():
    assert all(compare_patients(PATIENT, PATIENT._replace(**change)) for change in DEMOGRAPHIC_CHANGES)
    assert compare_patients(PATIENT, PATIENT._replace(issuer=None))
    assert not compare_patients(PATIENT, PATIENT._replace(issuer="South"))
    assert not compare_patients(PATIENT, PATIENT._replace(id="P2"))
    assert not compare_patients(PATIENT, PATIENT._replace(id=None))


@pytest.mark.parametrize("patient_id", [None, "UNKNOWN", "unknown", "0", "000000", "ANONYMOUS", "-"])
def test_placeholder_id_also_compares_name_birth_date_and_sex(patient_id):
    patient = PATIENT._replace(id=patient_id)
    assert compare_patients(patient, patient._replace(name="DOE^JANE^^^=", sex=None, birth_date=None))
    assert not any(compare_patients(patient, patient._replace(**change)) for change in DEMOGRAPHIC_CHANGES)


def test_text_reduced_to_latin_1_matches_only_its_original():
    patient = PATIENT._replace(id="UNKNOWN", name="Yamada^Tarou=山田^太郎")
    assert compare_patients(patient, patient._replace(name="Yamada^Tarou=^"))
    assert not compare_patients(patient, patient._replace(name="Yamada^Tarou=山多^太郎"))
    assert compare_patients(PatientInfo("Ж12"), PatientInfo("12"))
    assert not compare_patients(PatientInfo("Ж12"), PatientInfo("Д12"))


def test_keys_stored_by_earlier_releases_still_match():
    def hash_text(text):
        return hashlib.sha256(text.encode()).hexdigest()[:24]

    assert compute_patient_key(PATIENT) == f"{hash_text('P1')}/{hash_text('North')}"
    assert is_same_patient(compute_patient_key(PATIENT._replace(id="UNKNOWN")), hash_text("UNKNOWN"))
    empty_id_key = compute_patient_key(PATIENT._replace(id=None))
    assert is_same_patient(empty_id_key, "?" + hash_text("Doe^Jane 1950-06-07"))
    assert not is_same_patient(empty_id_key, "?" + hash_text("Roe^Jane 1950-06-07"))


@pytest.mark.parametrize("patient_id", ["", "UNKNOWN", "P10"])
def test_json_name_and_nul_padded_id_match_the_file(make_series, patient_id):
    dataset = make_series(every=60, PatientID=patient_id, SpecificCharacterSet="ISO_IR 192")[0]
    dataset.PatientName = "Yamada^Tarou=山田^太郎=やまだ^たろう"
    dataset.save_as(buffer := BytesIO())
    attributes = dataset.to_json_dict() | build_json_attributes(PatientID=f"{patient_id}\0")
    assert compute_json_patient_key(attributes) == compute_patient_key(
        read_instance(buffer.getvalue()).patient
    )


def test_search_result_without_name_states_only_the_id():
    assert compute_json_patient_key(build_json_attributes(PatientID="UNKNOWN")) == compute_id_key("UNKNOWN")
    assert compute_json_patient_key(build_json_attributes(PatientID=[])) is None


def test_two_placeholder_patients_under_one_series_uid_are_two_series(make_series, tmp_path):
    datasets = make_series(every=30, PatientID="UNKNOWN", PatientName="Doe^Jane")
    for dataset in datasets[::2]:
        dataset.PatientName = "Roe^John"
    discovery = find_series(builders.write_datasets(datasets, tmp_path))
    assert sorted(series.patient.name for series in discovery.series) == ["Doe^Jane", "Roe^John"]
