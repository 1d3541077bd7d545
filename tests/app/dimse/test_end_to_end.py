"""End to end: storescu to bodyrange to Orthanc to a DICOMweb client."""

import json
import re
import subprocess
import zipfile
from io import BytesIO
from pathlib import Path

import pydicom
import pytest
from dicomweb_client import DICOMwebClient
from pydicom import uid

from bodyrange.app import demo
from bodyrange.models.anatomy import ORGAN_SIDES
from tests import builders
from tests.fixtures.service import find_free_port, wait_until


def read_documented_config(language):
    """Return the code block in ``language`` from the gateway guide's Orthanc example."""
    page = (Path(__file__).parents[3] / "docs/guides/gateway.md").read_text()
    return re.search(f"```{language}\n(.*?)```", page, re.DOTALL)[1]


@pytest.fixture(scope="module")
def orthanc(make_orthanc):
    config = {
        name: value
        for name, value in json.loads(read_documented_config("json")).items()
        if not name.endswith("Port")
    }
    with make_orthanc(**config) as running:
        yield running


@pytest.fixture(scope="module")
def service(make_service, orthanc):
    lines = (
        read_documented_config("ini")
        .replace("8042", str(orthanc.http_port))
        .replace("BODYRANGE_", "")
        .split()
    )
    settings = {name.lower(): value for name, value in (line.split("=") for line in lines)}
    timing_settings = {"quiet_s": 0.5, "forward_wait_s": 120, "forward_keep_s": 0, "retry_s": 0.2}
    with make_service(**settings | timing_settings | {"dicom_port": find_free_port()}) as running:
        yield running


def read_pacs_series(orthanc, series_uid):
    return [pydicom.dcmread(BytesIO(file)) for file in orthanc.download_series(series_uid)]


def wait_until_forwarded(service):
    wait_until(lambda: not service.http.get("/v1/outbox").json()["series"], "an empty outbox")


def load_real_chest(request, tmp_path):
    shared = request.getfixturevalue("shared")
    zipfile.ZipFile(shared / "dicom" / "chest.zip").extractall(tmp_path)
    scans = json.loads((shared / "ct" / "labels.json").read_text())
    (scan,) = (entry for entry in scans["scans"] if entry["patient"] == "tcga-lusc-1")
    return tmp_path, [scan["landmarks"][name] - 267.25 for name in ("heart_bottom", "heart_top")]


def load_demo_torso(request, _):
    return request.getfixturevalue("demo_directory"), [
        demo.LANDMARKS_MM[name] for name in ("heart_bottom", "heart_top")
    ]


@pytest.mark.parametrize("load_scan", [load_real_chest, load_demo_torso])
def test_stored_series_is_enriched_forwarded_and_served_by_part(
    service, orthanc, dcmtk, dicom_errors, load_scan, request, tmp_path
):
    directory, (bottom, top) = load_scan(request, tmp_path / "scan")
    paths = [path for path in directory.rglob("*") if path.is_file() and pydicom.misc.is_dicom(path)]
    sent = {item.SOPInstanceUID: item for item in map(pydicom.dcmread, paths)}
    first = pydicom.dcmread(paths[0])
    assert dcmtk("storescu", service.settings["dicom_port"], *paths).returncode == 0

    wait_until_forwarded(service)
    copies = read_pacs_series(orthanc, first.SeriesInstanceUID)
    assert len(copies) == len(sent)
    for item in copies:
        assert item.BodyPartExamined and item.AnatomicRegionSequence[0].CodingSchemeDesignator == "SCT"
        assert item.private_block(0x0071, "BODYRANGE 1")[0x10].VM == 1
        assert item.PixelData == sent[item.SOPInstanceUID].PixelData
    copies[0].save_as(tmp_path / "copy")
    assert dicom_errors(tmp_path / "copy") <= dicom_errors(paths[0])

    search_result = service.http.get("/v1/series", params={"part": "heart", "coverage": "complete"}).json()
    assert first.SeriesInstanceUID in [item["series_uid"] for item in search_result["series"]]

    wait_until(lambda: not service.list_spool_files(), "the spool to be purged")
    viewer = DICOMwebClient(f"{service.url}/parts/heart/dicomweb")
    served = {
        item.SOPInstanceUID
        for item in viewer.retrieve_series(first.StudyInstanceUID, first.SeriesInstanceUID)
    }
    heart = {name for name, item in sent.items() if bottom <= item.ImagePositionPatient[2] <= top}
    assert heart and heart <= served and len(served) <= 0.6 * len(sent)


def test_forwarding_survives_kill_and_leaves_non_ct_unchanged(service, orthanc, make_series):
    chest = make_series(every=3)
    scan = make_series(every=30, Modality="MR", SOPClassUID=uid.MRImageStorage)
    files = [builders.to_bytes(item) for item in chest + scan]
    orthanc.stop()
    try:
        DICOMwebClient(f"{service.url}/dicomweb").store_instances(
            [pydicom.dcmread(BytesIO(item)) for item in files]
        )
        outbox = service.http.get("/v1/outbox").json()["series"]
        assert sorted(item["instances"] for item in outbox) == [len(scan), len(chest)]
        service.kill()
    finally:
        orthanc.start()
    wait_until_forwarded(service.start())
    assert sorted(orthanc.download_series(scan[0].SeriesInstanceUID)) == sorted(files[len(chest) :])
    assert [item.BodyPartExamined for item in read_pacs_series(orthanc, chest[0].SeriesInstanceUID)] == [
        "CHEST"
    ] * len(chest)


def list_image_references(document):
    return [item.ReferencedSOPSequence[0] for item in document.ContentSequence if item.ValueType == "IMAGE"]


def test_key_objects_reference_instances_in_pacs(
    service, orthanc, make_series, program, dicom_errors, tmp_path
):
    chest = make_series(every=2, SpecificCharacterSet="ISO_IR 100", PatientName="Müller^Jörg")
    orthanc.store_files(map(builders.to_bytes, chest))
    study_uid, series_uid = chest[0].StudyInstanceUID, chest[0].SeriesInstanceUID
    url = f"/v1/series/{series_uid}/key-objects"

    (path := tmp_path / "heart").write_bytes(
        service.http.get(url, params={"part": "heart"}).raise_for_status().content
    )
    document = pydicom.dcmread(path)
    assert dicom_errors(path) == set()
    report = subprocess.run([program("dsrdump", "dcmtk"), path], capture_output=True, check=True)
    assert b"heart, estimated by bodyrange" in report.stdout and b"E: " not in report.stderr
    assert (document.PatientName, document.StudyInstanceUID) == ("Müller^Jörg", study_uid)
    rows = DICOMwebClient(f"{service.url}/parts/heart/dicomweb").search_for_instances(study_uid, series_uid)
    referenced_uids = {item.ReferencedSOPInstanceUID for item in list_image_references(document)}
    assert referenced_uids == {row["00080018"]["Value"][0] for row in rows} and len(referenced_uids) < len(
        chest
    )

    stored = service.http.post(url).raise_for_status().json()
    assert stored == service.http.post(url).json()
    documents = {item["part"]: item for item in stored["documents"]}
    parts = service.http.get(f"/v1/series/{series_uid}").json()["parts"]
    assert documents.keys() == parts.keys() - ORGAN_SIDES.keys()
    assert read_pacs_series(orthanc, documents["heart"]["series_uid"]) == [document]

    for part, title in {"T6..T8": "T6..T8", "spleen": "spleen, partial, estimated"}.items():
        other = pydicom.dcmread(BytesIO(service.http.get(url, params={"part": part}).content))
        assert other.SeriesDescription.startswith(title) and 0 < len(list_image_references(other)) < len(
            chest
        )

    assert service.http.get(url, params={"part": "legs"}).json()["code"] == "part_not_found"
    assert service.http.post(url, params={"part": "stomach"}).json()["code"] == "unknown_part"
    assert service.http.get("/v1/series/1.2.3/key-objects", params={"part": "heart"}).status_code == 404


def test_key_objects_reference_frames_and_require_located_series(service, make_series):
    volume, scan = builders.make_enhanced_ct(make_series(every=2)), make_series(every=30, Modality="MR")
    service.label(builders.make_zip([volume, *scan]))
    response = service.http.get(
        f"/v1/series/{volume.SeriesInstanceUID}/key-objects", params={"part": "heart"}
    )
    (reference,) = list_image_references(pydicom.dcmread(BytesIO(response.content)))
    assert 1 < len(reference.ReferencedFrameNumber) < volume.NumberOfFrames
    response = service.http.get(
        f"/v1/series/{scan[0].SeriesInstanceUID}/key-objects", params={"part": "heart"}
    )
    assert (response.status_code, response.json()["code"]) == (409, "not_located")
