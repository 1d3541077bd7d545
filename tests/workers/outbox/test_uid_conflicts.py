"""UID conflicts between patients or between an upload and a modality, tested through a running service."""

import time
import zipfile
from contextlib import closing
from io import BytesIO

import pydicom
import pytest
from dicomweb_client import DICOMwebClient

from bodyrange.archive.retrieval.service import RetrievalService
from bodyrange.pacs.multipart import MessagePart, write_parts
from tests import builders
from tests.fixtures.faulty_pacs import FaultyPacs
from tests.fixtures.service import open_store, wait_until
from tests.workers.outbox.driver import get_body_parts, publish_test_label, receive_instances, wait_for_copies

FORWARD_QUIET_S = 2


@pytest.fixture(scope="module")
def pacs():
    with FaultyPacs() as running:
        yield running


@pytest.fixture(scope="module")
def service(make_service, pacs):
    """A service that only stores to its PACS, so that it serves only local instances."""
    with make_service(
        queue="threads", forward_to=pacs.address, quiet_s=0.1, retry_s=0.2, forward_quiet_s=FORWARD_QUIET_S
    ) as running:
        yield running


def send_stow(service, datasets):
    DICOMwebClient(f"{service.url}/dicomweb").store_instances(datasets)


def get_label(service, datasets):
    return service.http.get(f"/v1/series/{datasets[0].SeriesInstanceUID}").json()


def retrieve_series(service, datasets, **query):
    response = service.http.get(f"/v1/series/{datasets[0].SeriesInstanceUID}/dicom", params=query)
    with zipfile.ZipFile(BytesIO(response.raise_for_status().content)) as archive:
        return [pydicom.dcmread(archive.open(name)) for name in archive.namelist()]


def list_conflicts(service, datasets):
    listed = service.http.get("/v1/clashes").json()["series"]
    return [item for item in listed if item["series_uid"] == datasets[0].SeriesInstanceUID]


def make_conflicting_series(first, make_series, *keywords, **tags):
    uids = {keyword: first[0].get(keyword) for keyword in keywords}
    return make_series("pelvis", every=2, **{"PatientID": "B"} | uids | tags)


@pytest.mark.parametrize("no_ids", [False, True])
def test_conflicting_patient_is_forwarded_unmodified_and_listed_but_not_served(
    service, pacs, make_series, no_ids
):
    first = make_series(every=4, **{"PatientID": ""} if no_ids else {})
    names = {"PatientID": "", "PatientName": "Somebody^Else"} if no_ids else {}
    second = make_conflicting_series(first, make_series, "StudyInstanceUID", "SeriesInstanceUID", **names)
    second[0].SOPInstanceUID = first[0].SOPInstanceUID
    send_stow(service, first)
    send_stow(service, second)
    assert get_body_parts(wait_for_copies(pacs, first)) == {"CHEST"}
    assert [item.PixelData for item in wait_for_copies(pacs, second[1:])] == [
        item.PixelData for item in second[1:]
    ]
    assert not any((0x0071, 0x0010) in item for item in pacs.get_copies(second[1:]))
    assert get_label(service, first)["body_part"]["found"] == "CHEST"
    assert [item.PixelData for item in retrieve_series(service, first)] == [item.PixelData for item in first]
    (conflict,) = wait_until(lambda: [item for item in list_conflicts(service, first) if item["forwarded"]])
    assert conflict["instances"] == len(second)

    url = f"/v1/clashes/{first[0].SeriesInstanceUID}"
    assert service.http.delete(url).status_code == 409
    assert service.http.delete(url, params={"force": True}).status_code == 204
    assert first[0].SeriesInstanceUID in str(service.http.get("/v1/clashes").json()["versions"])
    assert not list_conflicts(service, first) and len(retrieve_series(service, first)) == len(first)


def test_conflicting_series_is_excluded_from_study(service, pacs, make_series):
    first = make_series(every=4)
    second = make_conflicting_series(first, make_series, "StudyInstanceUID")
    send_stow(service, first)
    send_stow(service, second)
    assert get_body_parts(wait_for_copies(pacs, second)) == {None} and list_conflicts(service, second)
    study = DICOMwebClient(f"{service.url}/dicomweb").retrieve_study(first[0].StudyInstanceUID)
    assert {item.PatientID for item in study} == {first[0].PatientID}


def test_delete_series_frees_uid_for_corrected_patient_id(service, pacs, make_series):
    first = make_series(every=4)
    second = make_conflicting_series(first, make_series, "StudyInstanceUID", "SeriesInstanceUID")
    send_stow(service, first)
    wait_for_copies(pacs, first)
    service.http.delete(f"/v1/series/{first[0].SeriesInstanceUID}?force=true").raise_for_status()
    send_stow(service, second)
    assert (
        get_body_parts(wait_for_copies(pacs, second)) == {"PELVIS"}
        and get_label(service, first)["patient_id"] == "B"
    )


@pytest.mark.parametrize("patient_id", ["B", "SYNTHETIC"])
def test_upload_does_not_modify_received_series(service, pacs, make_series, patient_id):
    first = make_series(every=4)
    send_stow(service, first)
    wait_for_copies(pacs, first)
    before = get_label(service, first)
    uploaded = make_conflicting_series(
        first, make_series, "StudyInstanceUID", "SeriesInstanceUID", PatientID=patient_id
    )
    (result,) = service.label(builders.make_zip(uploaded))["series"]
    assert result["body_part"]["found"] == "PELVIS" and "only this job" in result["warnings"][-1]
    assert get_label(service, first) == before and len(retrieve_series(service, first)) == len(first)


def test_received_series_replaces_upload(service, pacs, make_series):
    chest = make_series(every=4)
    service.label(
        builders.make_zip(
            make_conflicting_series(chest, make_series, "StudyInstanceUID", "SeriesInstanceUID")
        )
    )
    send_stow(service, chest)
    assert get_body_parts(wait_for_copies(pacs, chest)) == {"CHEST"}
    assert [item.SOPInstanceUID for item in retrieve_series(service, chest)] == [
        item.SOPInstanceUID for item in chest
    ]


@pytest.mark.parametrize("entry_point", ["stow", "upload"])
def test_returned_subset_does_not_replace_original(service, pacs, make_series, entry_point):
    def send_datasets(datasets):
        return (
            send_stow(service, datasets)
            if entry_point == "stow"
            else service.label(builders.make_zip(datasets))
        )

    chest = make_series(every=4)
    send_datasets(chest)
    heart = retrieve_series(service, chest, part="heart")
    before = get_label(service, chest)
    send_datasets(heart)
    assert "heart only" in heart[0].SeriesDescription and get_label(service, chest) == before
    assert [item.SeriesDescription for item in retrieve_series(service, chest)] == [
        chest[0].SeriesDescription
    ] * len(chest)


def test_refused_instance_is_listed_and_can_be_abandoned_or_retried(service, pacs, make_series):
    chest = make_series(every=4, ImagesInAcquisition=99)
    series_uid, refused_uid = chest[0].SeriesInstanceUID, chest[2].SOPInstanceUID
    pacs.refusals[refused_uid] = 0xA900
    send_stow(service, chest)

    def list_outbox():
        rows = service.http.get("/v1/outbox").json()["series"]
        return [item for item in rows if item["series_uid"] == series_uid]

    wait_until(lambda: list_outbox()[0]["refused"], "the refusal")
    assert list_outbox()[0]["refused"] == [
        {"sop_uid": refused_uid, "error": "The PACS refused an instance (A900)."}
    ]
    problems = service.http.get("/v1/tags/problems", params={"kind": "untagged"}).json()
    assert (problems["series"][0]["series_uid"], problems["series"][0]["found"]) == (series_uid, "CHEST")
    metrics = service.http.get("/metrics").text
    assert f"bodyrange_untagged_series {problems['counts']['untagged']}.0" in metrics
    assert "bodyrange_outbox_refused_series 1.0" in metrics

    assert service.http.delete(f"/v1/outbox/pacs/{series_uid}").status_code == 204
    assert not list_outbox() and len(retrieve_series(service, chest)) == len(chest)
    assert service.http.delete(f"/v1/series/{series_uid}").status_code == 409
    pacs.refusals.clear()
    assert service.http.post("/v1/outbox/pacs/retry", params={"series_uid": series_uid}).status_code == 204
    wait_for_copies(pacs, chest)


def test_forwarding_waits_for_slow_stow_request(service, pacs, make_series):
    torso = make_series("torso", every=4)
    url = f"/v1/series/{torso[0].SeriesInstanceUID}"
    parts = [MessagePart("application/dicom", [builders.to_bytes(item)]) for item in torso[10:]]
    media_type, chunks = write_parts("application/dicom", parts)

    def stream_slowly():
        yield next(chunks)
        wait_until(lambda: service.http.get(url).is_success, "the first part's label")
        quiet_until = time.monotonic() + 2 * FORWARD_QUIET_S
        wait_until(lambda: time.monotonic() > quiet_until, "the usual wait to be over")
        yield from chunks

    send_stow(service, torso[:10])
    service.http.post(
        "/dicomweb/studies", content=stream_slowly(), headers={"Content-Type": media_type}
    ).raise_for_status()
    assert get_body_parts(wait_for_copies(pacs, torso)) == {"CHESTABDPELVIS"}


def test_conflicting_series_is_not_served_from_pacs(orthanc, make_series, tmp_path):
    first = make_series(every=12)
    second = make_conflicting_series(first, make_series, "StudyInstanceUID")
    with (
        open_store(tmp_path, pacs_url=orthanc.dicomweb_url) as store,
        closing(RetrievalService(store)) as retrieval,
    ):
        receive_instances(store, first)
        receive_instances(store, second)
        publish_test_label(store, first)
        orthanc.store_files(map(builders.to_bytes, first + second))
        assert [item.series_uid for item in retrieval.resolve_study(first[0].StudyInstanceUID, None)] == [
            first[0].SeriesInstanceUID
        ]
