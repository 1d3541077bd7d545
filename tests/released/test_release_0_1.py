"""Data stored by release 0.1.0 opens without loss. ``0.1.0/make.py`` wrote it, with that release's responses."""

import json
import shutil
import zipfile
from io import BytesIO
from pathlib import Path

import pydicom
import pytest
from PIL import Image

from bodyrange.io import find_series
from bodyrange.labels.pipeline import label_series
from bodyrange.models.localization.bank import Bank
from bodyrange.models.wrists import WristDetector, find_wrists
from tests import limbs
from tests.fixtures.service import Service, wait_until

FIXTURE_DIRECTORY = Path(__file__).parent / "0.1.0"
RELEASED = json.loads((FIXTURE_DIRECTORY / "answers.json").read_text())
RECEIVED, UPLOADED = RELEASED["uids"]["received"], RELEASED["uids"]["uploaded"]
NO_EXPIRY = {"upload_expiry_s": 3e9, "job_expiry_s": 3e9}


def restore_service(directory, **settings):
    shutil.unpack_archive(FIXTURE_DIRECTORY / "data.zip", directory / "data")
    service = Service(directory, queue="threads", **NO_EXPIRY | settings)
    service.http.headers["Authorization"] = "Bearer released-admin-secret"
    return service


@pytest.fixture(scope="module")
def upgraded(tmp_path_factory):
    with restore_service(tmp_path_factory.mktemp("released")) as service:
        yield service


def drop_added_fields(old, new):
    """Return ``new`` without the fields that ``old`` lacks."""
    if isinstance(old, dict):
        return {name: drop_added_fields(value, new[name]) for name, value in old.items()}
    if isinstance(old, list):
        return [drop_added_fields(*pair) for pair in zip(old, new, strict=True)]
    return new


def retrieve_instances(service, series_uid, **query):
    response = service.http.get(f"/v1/series/{series_uid}/dicom", params=query).raise_for_status()
    with zipfile.ZipFile(BytesIO(response.content)) as archive:
        return [pydicom.dcmread(archive.open(name)) for name in archive.namelist()]


@pytest.mark.parametrize("path", RELEASED["answers"], ids=range(len(RELEASED["answers"])))
def test_labels_correction_job_and_prototype_are_unchanged(upgraded, path):
    old = RELEASED["answers"][path]
    assert drop_added_fields(old, upgraded.http.get(path).json()) == old


def test_the_tokens_keep_their_scopes(upgraded):
    reader = {"Authorization": "Bearer released-reader-secret"}
    assert upgraded.http.get("/v1/series", headers=reader).status_code == 200
    assert upgraded.http.get("/v1/audit", headers=reader).status_code == 403
    assert upgraded.http.get("/v1/series", headers={"Authorization": "Bearer nobody"}).status_code == 401


def test_series_can_be_searched_previewed_and_retrieved(upgraded):
    labels = upgraded.http.get("/v1/series?part=heart&coverage=complete").json()["series"]
    assert [label["series_uid"] for label in labels] == [RECEIVED]
    assert Image.open(BytesIO(upgraded.http.get(f"/v1/series/{UPLOADED}/preview.png").content)).width > 100
    assert [len(retrieve_instances(upgraded, uid)) for uid in (RECEIVED, UPLOADED)] == [12, 9]
    heart = retrieve_instances(upgraded, RECEIVED, part="heart")
    assert [dataset.ImagePositionPatient[2] for dataset in heart] == [355, 380, 405, 430]


def test_the_prototype_is_still_in_the_bank(upgraded, demo_zip):
    bank = upgraded.http.get("/v1/bank").json()
    assert bank["site_prototypes"] == 1
    [label] = upgraded.label(demo_zip)["series"]
    assert (label["status"], label["bank"]) == ("located", bank["id"])


def test_the_outbox_is_delivered(orthanc, tmp_path):
    with restore_service(tmp_path, forward_to=f"ORTHANC@127.0.0.1:{orthanc.dicom_port}") as service:
        wait_until(lambda: not service.http.get("/v1/outbox").json()["series"], "an empty outbox")
    forwarded = [pydicom.dcmread(BytesIO(data)) for data in orthanc.download_series(RECEIVED)]
    assert [dataset.BodyPartExamined for dataset in forwarded] == ["CHEST"] * 12


def test_a_file_name_in_a_warning_still_expires(tmp_path):
    assert "Doe John" in str(RELEASED["answers"][f"/v1/series/{UPLOADED}"])
    with restore_service(tmp_path, upload_expiry_s=1, workers=0) as service:
        wait_until(lambda: "Doe" not in service.http.get(f"/v1/series/{UPLOADED}").text, "the name to go")
        job = service.http.get(f"/v1/jobs/{RELEASED['job']}")
    assert "Doe" not in job.text
    assert job.json()["series"][0]["warnings"][0].startswith("A file is damaged and was left out: ")


def test_a_bank_of_format_1_labels(demo_directory):
    [series] = find_series([demo_directory]).series
    label = label_series(series, Bank.load(FIXTURE_DIRECTORY / "bank.npz")).label
    assert (label.bank, label.body_part.found) == ("a6620906", "CHESTABDPELVIS")
    assert (label.body_coordinates.bottom, label.body_coordinates.top) == pytest.approx(
        (-0.0774, 1.0929), abs=0.01
    )


def test_a_wrist_detector_of_format_1_finds_a_wrist():
    [wrist] = find_wrists(limbs.build_hand(), WristDetector.load(FIXTURE_DIRECTORY / "wrists.npz"))
    assert wrist.position_mm == pytest.approx((0, 0, 0), abs=10)
