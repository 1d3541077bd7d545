"""The job lifecycle from POST /v1/jobs, through Redis and an RQ worker."""

import gzip
import json
import zipfile
from concurrent.futures import ThreadPoolExecutor

import pytest
import requests
from hypothesis import given
from hypothesis import strategies as st
from prometheus_client.parser import text_string_to_metric_families
from redis import Redis
from rq import Worker

from bodyrange.workers.queue.processes import find_private_redis_url
from tests import builders
from tests.fixtures.service import wait_until


def build_multipart_body(files, boundary="b0undary"):
    parts = [
        f"--{boundary}\r\nContent-Type: application/dicom\r\n\r\n".encode() + file + b"\r\n" for file in files
    ]
    return b"".join(parts) + f"--{boundary}--".encode()


def post_job(service, content=None, content_type=None, **options):
    headers = {"Content-Type": content_type} if content_type else {}
    return service.http.post("/v1/jobs", params={"wait": 100}, content=content, headers=headers, **options)


def parse_problem(response):
    assert response.headers["content-type"] == "application/problem+json"
    assert response.json()["status"] == response.status_code and response.json()["detail"]
    return response.status_code, response.json()["code"]


def test_job_is_accepted_and_completed_by_rq_worker(service, demo_zip):
    assert service.http.get("/readyz").json() == {"queue": "redis", "workers": 1}
    response = service.http.post("/v1/jobs", content=demo_zip.read_bytes())
    assert response.status_code == 202 and response.json()["state"] == "queued"
    assert response.headers["location"] == f"{service.url}/v1/jobs/{response.json()['id']}"

    job = service.wait_for_job(response.json()["id"])
    [label] = job["series"]
    assert (job["state"], job["error"], job["skipped"]) == ("done", None, [])
    assert (label["status"], label["source"]) == ("located", None)
    assert label["parts"]["heart"]["coverage"] == "complete"
    assert service.http.get(f"/v1/series/{label['series_uid']}").json() == label

    redis = Redis.from_url(find_private_redis_url(service.data_dir))
    wait_until(lambda: sum(worker.successful_job_count for worker in Worker.all(redis)), "RQ's own count")


@pytest.mark.parametrize(
    ("sample", "scan", "shift_mm"),
    [
        ("chest", "tcga-lusc-1", -267.25),
        ("abdomen", "colorectal-liver-metastases-1", -375),
        ("chest-jpeg2000", "weasis-demo-2", -122.44),
    ],
)
def test_real_scans_are_located_within_15_mm(service, shared, sample, scan, shift_mm):
    scans = json.loads((shared / "ct" / "labels.json").read_text())["scans"]
    [truth] = [entry for entry in scans if f"{scan}.nii" in entry["file"]]
    pelvis_mm, trunk_mm = truth["pelvis_z"] + shift_mm, truth["clavicle_z"] - truth["pelvis_z"]
    [label] = service.label(shared / "dicom" / f"{sample}.zip")["series"]
    for end, z_mm in label["z_mm"].items():
        assert pelvis_mm + label["body_coordinates"][end] * trunk_mm == pytest.approx(z_mm, abs=15)


def test_every_body_format_produces_same_label(service, make_series):
    datasets = make_series(every=4)
    files = [builders.to_bytes(dataset) for dataset in datasets]
    archive, body = builders.make_zip(datasets), build_multipart_body(files)
    responses = [
        post_job(service, archive, "application/zip"),
        post_job(service, archive, "application/x-www-form-urlencoded"),
        post_job(service, builders.make_zip(datasets, zipfile.ZIP_DEFLATED)),
        post_job(service, files={"file": ("series.zip", archive)}),
        post_job(service, files=[("files", ("same name", file)) for file in files]),
        post_job(service, body, 'multipart/related; type="application/dicom"; boundary="b0undary"'),
        post_job(
            service, b"A preamble.\r\n" + body + b"\r\nAn epilogue.", "Multipart/Related;Boundary=b0undary"
        ),
        post_job(
            service,
            (body[offset : offset + 999] for offset in range(0, len(body), 999)),
            "multipart/related; boundary=b0undary",
        ),
    ]
    assert [response.status_code for response in responses] == [200] * len(responses)
    labels = [label | {"labelled_at": None} for response in responses for label in response.json()["series"]]
    assert labels == [labels[0]] * len(responses)

    [enhanced] = post_job(
        service, builders.to_bytes(builders.make_enhanced_ct(datasets)), "application/dicom"
    ).json()["series"]
    assert enhanced["body_coordinates"] == responses[0].json()["series"][0]["body_coordinates"]


def test_volume_upload_gets_generated_uid_and_is_not_stored(service, demo_nifti):
    before = set(service.list_spool_files())
    [label] = service.label(gzip.compress(demo_nifti.read_bytes(), 1))["series"]
    assert label["status"] == "located" and label["series_uid"].startswith("2.25.")
    assert service.http.get(f"/v1/series/{label['series_uid']}").json() == label
    wait_until(lambda: set(service.list_spool_files()) <= before, "the upload to go")


def test_skipped_files_use_client_names_and_other_series_are_labelled(service, make_series):
    files = [("f", (f"ct/{n}", builders.to_bytes(dataset))) for n, dataset in enumerate(make_series(every=6))]
    truncated = builders.to_bytes(make_series(every=99)[0])[:-500]
    job = post_job(
        service, files=[*files, ("f", ("../Übersicht.txt", b"text")), ("f", ("b/cut", truncated))]
    ).json()
    assert [label["status"] for label in job["series"]] == ["located"]
    assert {"../Übersicht.txt", "b/cut"} <= {skipped["file"] for skipped in job["skipped"]}
    assert str(service.data_dir) not in json.dumps(job)


def test_subset_or_other_method_does_not_replace_current_label(service, make_series):
    datasets = make_series(every=3)
    [complete] = service.label(builders.make_zip(datasets))["series"]
    [subset] = service.label(builders.make_zip(datasets[:9]))["series"]
    [paper] = service.label(builders.make_zip(datasets), method="paper")["series"]
    assert subset["z_mm"]["top"] < complete["z_mm"]["top"] and paper["method"] == "paper"
    assert service.http.get(f"/v1/series/{complete['series_uid']}").json() == complete


def test_options_are_read_from_query_or_form(service, make_small_zip):
    form = {"files": {"file": make_small_zip()}, "data": {"method": "dtw", "wrists": "true"}}
    for job in (service.label(make_small_zip(), method="dtw", wrists=True), post_job(service, **form).json()):
        assert (job["series"][0]["method"], job["series"][0]["wrists"], job["skipped"]) == ("dtw", [], [])
    assert parse_problem(post_job(service, files={"file": b"x"}, data={"method": "best"})) == (
        422,
        "invalid_request",
    )


def test_instances_with_duplicate_uid_are_labelled_but_not_stored(service, make_small_zip):
    [label] = service.label(make_small_zip(SOPInstanceUID="1.2.3"))["series"]
    assert label["status"] == "located" and "not kept for retrieval" in label["warnings"][-1]


def test_two_patients_under_one_series_uid_are_never_mixed(service, make_series):
    first = make_series(every=6, PatientID="1")
    second = make_series(
        "pelvis", 6, PatientID="2", **{k: first[0].get(k) for k in ("StudyInstanceUID", "SeriesInstanceUID")}
    )
    labels = service.label(builders.make_zip(first + second))["series"]
    assert [("heart" in label["parts"], len(label["warnings"])) for label in labels] == [
        (True, 1),
        (False, 1),
    ]
    assert service.http.get(f"/v1/series/{first[0].SeriesInstanceUID}/dicom").status_code == 404


def test_concurrent_uploads_of_same_series_are_stored_once(service, make_series):
    datasets, before = make_series(every=6), set(service.list_spool_files())
    with ThreadPoolExecutor(4) as clients:
        jobs = list(clients.map(service.label, [builders.make_zip(datasets)] * 4))
    labels = [label | {"labelled_at": None} for job in jobs for label in job["series"]]
    assert len({job["id"] for job in jobs}) == 4 and labels == [labels[0]] * 4
    wait_until(lambda: len(set(service.list_spool_files()) - before) == 1, "one copy of the zip")


@pytest.mark.parametrize(
    ("body", "code"),
    [
        (b"not a scan", "no_series"),
        (b"PK\x03\x04 and no more", "bad_zip"),
        (builders.make_zip({"../outside": b"x"}), "unsafe_zip"),
    ],
    ids=["text", "cut zip", "zip that names ../"],
)
def test_unreadable_upload_fails_job_with_error_code(service, body, code):
    job = post_job(service, body).json()
    assert (job["state"], job["series"], job["error"]["code"], job["attempts"]) == ("failed", [], code, 1)


@given(data=st.data())
def test_corrupt_file_never_causes_internal_error(service, make_series, data):
    damaged = bytearray(builders.to_bytes(make_series(every=99, seed=1)[0]))
    for offset, byte in data.draw(
        st.lists(st.tuples(st.integers(128, 1200), st.integers(0, 255)), max_size=6)
    ):
        damaged[offset] = byte
    job = service.label(bytes(damaged))
    assert job["state"] == "done" or job["error"]["code"] not in ("internal_error", "worker_lost")


def test_invalid_requests_are_rejected_and_leave_no_files(service):
    before, body = set(service.list_spool_files()), build_multipart_body([b"x" * 99])
    assert parse_problem(post_job(service, b"")) == (400, "empty_body")
    assert parse_problem(post_job(service, body[:-20], "multipart/related; boundary=b0undary")) == (
        400,
        "body_incomplete",
    )
    assert parse_problem(post_job(service, body, "multipart/related")) == (400, "bad_multipart")
    assert parse_problem(post_job(service, b"--b\r\nno colon\r\n\r\n", "multipart/related; boundary=b")) == (
        400,
        "bad_multipart",
    )
    assert parse_problem(post_job(service, b"--b--\r\n", "multipart/related; boundary=b")) == (
        400,
        "empty_body",
    )
    assert parse_problem(post_job(service, b"{", "application/json")) == (422, "invalid_request")
    assert parse_problem(post_job(service, json={})) == (422, "invalid_request")
    assert parse_problem(post_job(service, json={"study_uid": "../x"})) == (422, "invalid_request")
    assert parse_problem(post_job(service, json={"study_uid": "1.2", "pacs_url": service.url})) == (
        422,
        "invalid_request",
    )
    assert parse_problem(post_job(service, json={"study_uid": "1.2"})) == (409, "no_pacs")
    for query in ("wait=-1", "wait=nan", "method=best", "wrists=maybe"):
        assert parse_problem(service.http.post(f"/v1/jobs?{query}", content=b"x")) == (422, "invalid_request")
    assert parse_problem(service.http.get("/v1/jobs/none")) == (404, "job_not_found")
    assert parse_problem(service.http.get("/v1/series/1.2.3")) == (404, "series_not_found")
    assert parse_problem(service.http.get("/nowhere")) == (404, "not_found")
    assert parse_problem(service.http.put("/v1/jobs")) == (405, "method_not_allowed")
    assert set(service.list_spool_files()) <= before


def test_delete_series_removes_pixels_preview_and_label(service, make_small_zip):
    before = set(service.list_spool_files())
    job = service.label(make_small_zip(PatientName="Gone^Soon"))
    url = f"/v1/series/{job['series'][0]['series_uid']}"
    views = [url, f"{url}/preview.png", f"{url}/dicom"]
    assert [service.http.get(view).status_code for view in views] == [200] * 3
    assert service.http.get("/dicomweb/studies", params={"PatientName": "Gone^Soon"}).status_code == 200

    assert service.http.delete(url).status_code == 204
    assert [service.http.get(view).status_code for view in views] == [404] * 3
    assert service.get_job(job["id"])["series"] == [] and set(service.list_spool_files()) <= before
    assert not any(b"Gone^Soon" in file.read_bytes() for file in service.data_dir.glob("*.sqlite*"))
    assert parse_problem(service.http.delete(url)) == (404, "series_not_found")


def test_links_restore_port_omitted_by_dicomweb_client(service):
    def get_location(**headers):
        headers |= {"Host": "localhost", "User-Agent": requests.utils.default_user_agent()}
        return service.http.post("/v1/jobs?wait=100", content=b"x", headers=headers).headers["location"]

    assert get_location().startswith(f"http://localhost:{service.settings['port']}/v1/")
    assert get_location(Forwarded="for=127.0.0.1").startswith("http://localhost/v1/")


def test_delete_finished_job_removes_upload_but_not_label(service, make_small_zip):
    job = service.label(make_small_zip())
    assert service.http.delete(f"/v1/jobs/{job['id']}").status_code == 204
    url = f"/v1/series/{job['series'][0]['series_uid']}"
    statuses = [service.http.get(view).status_code for view in (f"/v1/jobs/{job['id']}", f"{url}/dicom", url)]
    assert statuses == [404, 410, 200]


def test_metrics_count_outcomes_and_time_stages(service, make_small_zip):
    def read_metrics():
        families = text_string_to_metric_families(service.http.get("/metrics").text)
        return {
            (sample.name, *sample.labels.values()): sample.value
            for family in families
            for sample in family.samples
        }

    service.label(make_small_zip())
    before = read_metrics()
    service.label(make_small_zip()), service.label(b"text")
    deltas = {key: value - before[key] for key, value in read_metrics().items()}
    assert [deltas["bodyrange_jobs_total", outcome] for outcome in ("done", "failed", "cancelled")] == [
        1,
        1,
        0,
    ]
    assert (
        deltas["bodyrange_labels_total", "located"] == deltas["bodyrange_stage_seconds_count", "label"] == 1
    )
    assert deltas["bodyrange_stage_seconds_sum", "label"] > 0
    assert (before["bodyrange_queue_depth",], before["bodyrange_workers",]) == (0, 1)
