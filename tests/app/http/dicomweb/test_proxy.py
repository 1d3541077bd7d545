"""DICOMweb behaviour that is specific to proxying a PACS."""

import io
import json
import signal
import socket
import zipfile
from contextlib import ExitStack

import httpx
import pydicom
import pytest

from bodyrange.app.http.dicomweb import DICOMWEB_THREAD_COUNT
from bodyrange.archive.retrieval.encoding import read_json_metadata
from bodyrange.archive.retrieval.series_view import PREFETCH_MIN_STEPS
from bodyrange.io.dicom_json import get_json_value
from bodyrange.workers.queue.executors import run_worker_threads
from tests import builders
from tests.app.http.dicomweb.clients import build_path, create_client, get_uids, get_z_mm
from tests.fixtures.service import wait_until


@pytest.fixture(scope="module")
def chest(proxy, orthanc, make_series):
    """Labelled by a pull job, and large enough to be streamed."""
    datasets = make_series()
    orthanc.store_files(map(builders.to_bytes, datasets))
    job = proxy.http.post("/v1/jobs?wait=120", json={"study_uid": datasets[0].StudyInstanceUID}).json()
    assert job["state"] == "done", proxy.read_log()
    assert [(label["series_uid"], label["status"]) for label in job["series"]] == [
        (get_uids(datasets[0])[1], "located")
    ]
    return datasets


def test_pull_body_overrides_query_options(proxy, chest):
    body = {"study_uid": chest[0].StudyInstanceUID, "wrists": False}
    job = proxy.http.post("/v1/jobs?wait=120&wrists=true", json=body).json()
    assert [label["wrists"] for label in job["series"]] == [None]


def test_retrieve_fetches_only_returned_instances(proxy, chest, relay):
    relay.reset()
    served = create_client(proxy, "heart").retrieve_series(*get_uids(chest[0])[:2])
    assert sorted(relay.list_retrieved_uids()) == sorted(dataset.SOPInstanceUID for dataset in served)
    assert not [
        request_path
        for request_path in relay.paths
        if "metadata" in request_path or "/instances?limit" in request_path
    ]
    relay.reset()
    for dataset in served[:3]:
        create_client(proxy, "heart").retrieve_instance_frames(*get_uids(dataset), [1])
    assert len(relay.paths) == 3


@pytest.mark.parametrize("direction", [1, -1])
def test_sequential_retrieval_prefetches_next_instances(proxy, chest, relay, direction):
    heart = create_client(proxy, "heart")
    served = heart.retrieve_series(*get_uids(chest[0])[:2])[::direction]
    relay.reset()
    for number, dataset in enumerate(served):
        if number > PREFETCH_MIN_STEPS:
            wait_until(lambda: dataset.SOPInstanceUID in relay.list_retrieved_uids())  # noqa: B023
        assert heart.retrieve_instance(*get_uids(dataset)) == dataset
    assert sorted(relay.list_retrieved_uids()) == sorted(dataset.SOPInstanceUID for dataset in served)


def test_responses_contain_no_pacs_urls(proxy, chest):
    for suffix in ("/metadata", "/instances?includefield=all"):
        assert (
            "dicom-web" not in proxy.http.get(build_path(chest[0], "heart") + suffix).raise_for_status().text
        )


def test_study_merges_both_sources_and_prefers_pacs_copy(proxy, orthanc, make_series):
    duplicated, local_only = (
        make_series(every=10, SeriesDescription="ours"),
        make_series("pelvis", 10, SeriesDescription="new"),
    )
    for dataset in local_only:
        dataset.StudyInstanceUID = study_uid = duplicated[0].StudyInstanceUID
    create_client(proxy).store_instances(duplicated + local_only)
    for dataset in duplicated:
        dataset.SeriesDescription = "theirs"
    orthanc.store_files(map(builders.to_bytes, duplicated[:3]))
    expected = ["theirs"] * 3 + ["ours"] * (len(duplicated) - 3) + ["new"] * len(local_only)
    assert [
        dataset.SeriesDescription for dataset in create_client(proxy).retrieve_study(study_uid)
    ] == expected
    rows = create_client(proxy).search_for_instances(study_uid)
    assert sorted(get_json_value(row, "SeriesDescription") for row in rows) == sorted(expected)
    series = create_client(proxy).search_for_series(study_uid, limit=1, get_remaining=True)
    assert [get_json_value(row, "NumberOfSeriesRelatedInstances") for row in series] == [
        len(duplicated),
        len(local_only),
    ]
    (study,) = create_client(proxy).search_for_studies(search_filters={"StudyInstanceUID": study_uid})
    assert get_json_value(study, "NumberOfStudyRelatedInstances") == len(expected)


def test_part_split_across_pacs_and_store_is_complete(proxy, orthanc, make_series):
    def get_heart_positions(datasets):
        return [
            get_z_mm(dataset)
            for dataset in create_client(proxy, "heart").retrieve_series(*get_uids(datasets[0])[:2])
        ]

    orthanc.store_files(map(builders.to_bytes, complete := make_series(every=3)))
    expected, split = get_heart_positions(complete), make_series(every=3)
    split_index = [get_z_mm(dataset) for dataset in split].index(expected[len(expected) // 2])
    orthanc.store_files(map(builders.to_bytes, split[:split_index]))
    create_client(proxy).store_instances(split[split_index:])
    assert get_heart_positions(split) == expected and len(expected) < len(split)


def test_upload_label_is_not_applied_to_pacs_series(proxy, orthanc, make_series):
    chest, pelvis = make_series(every=3), make_series("pelvis", 2)
    for forged, real in zip(pelvis, chest, strict=False):
        forged.StudyInstanceUID, forged.SeriesInstanceUID, forged.SOPInstanceUID = get_uids(real)
    orthanc.store_files(map(builders.to_bytes, chest := chest[: len(pelvis)]))
    proxy.label(
        builders.make_zip({f"{n}.dcm": builders.to_bytes(dataset) for n, dataset in enumerate(pelvis)})
    )
    assert len(create_client(proxy, "heart").search_for_series(get_uids(chest[0])[0])) == 1
    served = create_client(proxy, "heart").retrieve_series(*get_uids(chest[0])[:2])
    assert served and {dataset.PixelData for dataset in served} < {dataset.PixelData for dataset in chest}


@pytest.mark.parametrize("same_instances", [False, True])
def test_conflicting_patient_instances_are_never_served(proxy, orthanc, make_series, same_instances):
    first, second = make_series(every=6, PatientID="A"), make_series("pelvis", 6, PatientID="B")
    for conflicting, original in zip(second, first, strict=False):
        conflicting.StudyInstanceUID, conflicting.SeriesInstanceUID = get_uids(original)[:2]
        conflicting.SOPInstanceUID = original.SOPInstanceUID if same_instances else conflicting.SOPInstanceUID
    for datasets in (first, second):
        create_client(proxy).store_instances(datasets)
        orthanc.store_files(map(builders.to_bytes, datasets))  # Simulate forwarding by the gateway.
    series = get_uids(first[0])[:2]
    assert [dataset.PixelData for dataset in create_client(proxy).retrieve_series(*series)] == [
        dataset.PixelData for dataset in first
    ]
    for rows in (
        create_client(proxy).retrieve_series_metadata(*series),
        create_client(proxy).search_for_instances(*series),
    ):
        assert [get_json_value(row, "PatientID") for row in rows] == ["A"] * len(first)


def test_uid_conflict_invalidates_cached_series_view(proxy, orthanc, make_series):
    orthanc.store_files(map(builders.to_bytes, first := make_series(every=10, PatientID="FIRST")))
    assert create_client(proxy).retrieve_instance(*get_uids(first[0])).PatientID == "FIRST"
    (conflicting := builders.copy_instance(first[0], PatientID="SECOND")).SOPInstanceUID = first[
        0
    ].SOPInstanceUID
    create_client(proxy).store_instances([conflicting])
    (replaced,) = orthanc.rest.post("/tools/lookup", content=first[0].SOPInstanceUID).json()
    orthanc.rest.delete(replaced["Path"]).raise_for_status()
    orthanc.store_files([builders.to_bytes(conflicting)])  # Simulate a PACS that overwrites duplicates.
    response = proxy.http.get(build_path(first[0], depth=3))
    assert response.status_code == 404 and b"SECOND" not in response.content


def test_foreign_instance_under_shared_uid_omits_only_that_instance(proxy, orthanc, make_series):
    orthanc.store_files(map(builders.to_bytes, first := make_series(every=30, PatientID="ONE")))
    assert len(create_client(proxy).retrieve_series(*get_uids(first[0])[:2])) == len(first)
    (conflicting := builders.copy_instance(first[0], PatientID="TWO")).SOPInstanceUID = first[
        0
    ].SOPInstanceUID
    create_client(proxy).store_instances([conflicting])
    orthanc.store_files([builders.to_bytes(conflicting)])  # Simulate forwarding by the gateway.
    for _ in range(2):
        served = create_client(proxy).retrieve_series(*get_uids(first[0])[:2])
        assert sorted(map(get_uids, served)) == sorted(map(get_uids, first[1:]))
        assert "two patients' images" in proxy.http.get(build_path(first[0])).headers["Warning"]
        proxy.http.delete(f"/v1/clashes/{first[0].SeriesInstanceUID}", params={"force": True})


def test_patient_id_corrected_in_pacs_updates_label(proxy, orthanc, make_series):
    orthanc.store_files(map(builders.to_bytes, datasets := make_series(every=6, PatientID="WRONG")))
    before = create_client(proxy, "heart").retrieve_series(*get_uids(datasets[0])[:2])
    (patient,) = orthanc.rest.post("/tools/lookup", content="WRONG").json()
    orthanc.rest.delete(patient["Path"]).raise_for_status()
    for dataset in datasets:
        dataset.PatientID = "RIGHT"
    orthanc.store_files(map(builders.to_bytes, datasets))
    assert (
        len(create_client(proxy, "heart").retrieve_series(*get_uids(datasets[0])[:2]))
        == len(before)
        < len(datasets)
    )
    assert proxy.http.get(f"/v1/series/{get_uids(datasets[0])[1]}").json()["patient_id"] == "RIGHT"


def test_failed_series_is_relabelled_only_after_change(proxy, orthanc, make_series):
    def count_failed_jobs():
        for _ in range(3):
            assert (
                "not labelled"
                in proxy.http.get(build_path(corrupt[0], "heart") + "/metadata").headers["Warning"]
            )
        jobs = proxy.http.get("/v1/jobs", params={"state": "failed"}).json()["jobs"]
        return sum(job["series_uid"] == corrupt[0].SeriesInstanceUID for job in jobs)

    corrupt = make_series(every=30, PixelData=bytes(100))
    orthanc.store_files([builders.to_bytes(corrupt[0])])
    assert count_failed_jobs() == 1
    orthanc.store_files([builders.to_bytes(corrupt[1])])
    assert count_failed_jobs() == 2


def test_search_labelled_study_sends_one_pacs_request(proxy, chest, relay):
    for _ in range(2):
        relay.reset()
        (row,) = create_client(proxy, "heart").search_for_series(chest[0].StudyInstanceUID)
    assert len(relay.paths) == 1 and 0 < get_json_value(row, "NumberOfSeriesRelatedInstances") < len(chest)


def test_requests_waiting_for_label_do_not_block_others(make_service, orthanc, make_series):
    labelled, unlabelled = make_series(every=6), make_series(every=30)
    orthanc.store_files(map(builders.to_bytes, labelled + unlabelled))
    with (
        make_service(queue="threads", workers=0, pacs_url=orthanc.dicomweb_url, label_wait_s=600) as service,
        service.open_store() as store,
        ExitStack() as connections,
    ):
        with run_worker_threads(1, store):
            expected = service.http.get(build_path(labelled[0], "heart") + "/metadata").json()
        for _ in range(DICOMWEB_THREAD_COUNT + 6):
            connection = connections.enter_context(
                socket.create_connection(("127.0.0.1", service.settings["port"]))
            )
            connection.sendall(
                f"GET {build_path(unlabelled[0], 'heart')} HTTP/1.1\r\nHost: localhost\r\n\r\n".encode()
            )
        wait_until(lambda: service.http.get("/v1/status").json()["queue"]["waiting"] == 1)
        assert service.http.get(build_path(labelled[0], "heart") + "/metadata").json() == expected
        assert len(expected) < len(labelled)
        connections.close()
    assert "Traceback" not in service.read_log()


def test_replaced_pacs_instance_is_detected(proxy, orthanc, make_series):
    datasets = make_series(every=3)
    orthanc.store_files(map(builders.to_bytes, datasets))
    served = create_client(proxy, "heart").retrieve_series(*get_uids(datasets[0])[:2])
    (outside,) = orthanc.rest.post("/tools/lookup", content=datasets[-4].SOPInstanceUID).json()
    orthanc.rest.delete(outside["Path"]).raise_for_status()
    orthanc.store_files([builders.to_bytes(added := builders.copy_instance(served[2]))])
    rows = create_client(proxy, "heart").search_for_instances(*get_uids(added)[:2])
    assert added.SOPInstanceUID in [get_json_value(row, "SOPInstanceUID") for row in rows]
    assert len(rows) == len(served) + 1 < len(datasets)


def test_truncated_pacs_search_omits_no_instance(proxy, chest, relay):
    def list_instance_uids():
        heart, series = create_client(proxy, "heart"), get_uids(chest[0])[:2]
        rows = heart.search_for_instances(*series), heart.retrieve_series_metadata(*series)
        return [sorted(get_json_value(row, "SOPInstanceUID") for row in result) for result in rows]

    def truncate_results(request_path, status, body):
        if "/instances?" in request_path:
            body = json.dumps(json.loads(body)[:5] if "offset=0" in request_path else []).encode()
        return status, body

    expected, relay.modify_response = list_instance_uids(), truncate_results
    assert list_instance_uids() == expected


@pytest.mark.parametrize(
    "error_response", [(500, b""), (404, b""), (200, b"--")], ids=["failing", "gone", "cut short"]
)
def test_failed_retrieval_never_appears_complete(proxy, chest, relay, error_response):
    def fail_instance(instance):
        relay.modify_response = lambda request_path, *response: (
            error_response if instance.SOPInstanceUID in request_path else response
        )

    for url in (build_path(chest[0]), f"/v1/series/{chest[0].SeriesInstanceUID}/dicom"):
        fail_instance(chest[0])
        assert proxy.http.get(url).status_code == 502
        fail_instance(chest[-1])
        with pytest.raises(httpx.RemoteProtocolError, match="incomplete"):
            proxy.http.get(url)
    assert proxy.http.get(build_path(chest[0]) + "/metadata").status_code == 502


def test_failed_pull_returns_502_instead_of_complete_series(proxy, orthanc, relay, make_series):
    orthanc.store_files(map(builders.to_bytes, datasets := make_series(every=10)))
    relay.modify_response = lambda request_path, *response: (
        (500, b"") if request_path.endswith("/metadata") else response
    )
    assert proxy.http.get(build_path(datasets[0], "heart")).status_code == 502


def test_pacs_timeout_returns_504_and_outage_returns_502(make_service, make_orthanc):
    searches = ("/dicomweb/studies", "/parts/heart/dicomweb/studies/1.2/series/1.3", "/v1/series/1.3/dicom")
    with (
        make_orthanc() as pacs,
        make_service(queue="threads", workers=0, pacs_url=pacs.dicomweb_url, pacs_timeout_s=0.3) as service,
    ):
        pacs.process.send_signal(signal.SIGSTOP)
        assert [service.http.get(url).json()["status"] for url in searches] == [504] * 3
        pacs.stop()
        assert [service.http.get(url).json()["status"] for url in searches] == [502] * 3
        pacs.start()
        wait_until(lambda: [service.http.get(url).status_code for url in searches] == [204, 404, 404])


def test_label_timeout_serves_complete_series(make_service, orthanc, make_series):
    orthanc.store_files(map(builders.to_bytes, datasets := make_series("pelvis", 10)))
    with make_service(queue="threads", workers=0, pacs_url=orthanc.dicomweb_url, label_wait_s=0.1) as service:
        response = service.http.get(build_path(datasets[0], "heart") + "/metadata")
    assert len(response.json()) == len(datasets)
    assert "not labelled" in response.headers["Warning"]


def test_real_chest_scan_serves_heart_and_matches_orthanc_metadata(proxy, orthanc, shared):
    with zipfile.ZipFile(shared / "dicom" / "chest.zip") as archive:
        files = [archive.read(name) for name in archive.namelist()]
    orthanc.store_files(files)
    datasets = [pydicom.dcmread(io.BytesIO(file)) for file in files]
    scans = json.loads((shared / "ct" / "labels.json").read_text())["scans"]
    (truth,) = (scan["landmarks"] for scan in scans if scan["patient"] == "tcga-lusc-1")
    heart = {
        get_uids(dataset)
        for dataset in datasets
        if truth["heart_bottom"] <= get_z_mm(dataset) + 267.25 <= truth["heart_top"]
    }
    served = create_client(proxy, "heart").retrieve_series(*get_uids(datasets[0])[:2])
    assert heart <= set(map(get_uids, served))
    assert len(served) <= 0.6 * len(datasets)

    (orthanc_metadata,) = httpx.get(
        orthanc.url + build_path(datasets[0], depth=3).replace("dicomweb", "dicom-web") + "/metadata"
    ).json()
    local_metadata = read_json_metadata(io.BytesIO(files[0]))
    public = [
        tag for tag in orthanc_metadata if int(tag[:4], 16) % 2 == 0 and tag not in ("00080005", "7FE00010")
    ]
    assert {tag: local_metadata[tag] for tag in public} == {tag: orthanc_metadata[tag] for tag in public}
