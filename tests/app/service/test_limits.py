"""Each limit produces a clear error, in a service whose processes have little free memory."""

import gzip
import io
import resource
import shutil
import zipfile

import psutil
import pytest

from tests import builders
from tests.fixtures.service import wait_until

MB = 1 << 20
HEADROOM_BYTES = 200 * MB


@pytest.fixture(scope="module")
def service(make_service):
    with make_service(max_request_bytes="300MiB", max_instances=1100, upload_timeout_s=3) as running:
        processes = [psutil.Process(running.process.pid), *running.list_workers()]
        for process in processes:
            process.rlimit(resource.RLIMIT_DATA, (process.memory_info().data + HEADROOM_BYTES,) * 2)
        yield running
        assert running.list_workers() == processes[1:] and "Error" not in running.read_log()


def get_job_error(service, body):
    job = service.label(body)
    assert job["state"] == "failed"
    return job["error"]["code"], job["error"]["detail"]


def build_multipart_request(count):
    return {
        "content": b"--b\r\n\r\nx\r\n" * count + b"--b--",
        "headers": {"Content-Type": "multipart/related; boundary=b"},
    }


def test_oversized_content_length_is_rejected_before_body(service, start_upload):
    _, read_status = start_upload(service, f"Content-Length: {301 * MB}\r\nExpect: 100-continue")
    assert read_status() == 413


def test_chunked_body_is_rejected_at_size_limit(service):
    response = service.http.post("/v1/jobs", content=(bytes(MB) for _ in range(302)))
    assert (response.status_code, response.json()["code"]) == (413, "too_large")
    assert "BODYRANGE_MAX_REQUEST_BYTES" in response.json()["detail"] and not service.list_spool_files()


def test_oversized_json_body_is_rejected(service):
    response = service.http.post(
        "/v1/jobs", content=b" " * (2 * MB), headers={"Content-Type": "application/json"}
    )
    assert (response.status_code, response.json()["code"]) == (413, "too_large")


def test_stalled_upload_times_out(service, start_upload):
    _, read_status = start_upload(service, "Content-Length: 99", b"half")
    assert read_status() == 408 and not service.list_spool_files()


def test_max_instances_applies_to_multipart_and_zip(service, make_series):
    assert service.http.post("/v1/jobs", **build_multipart_request(1100)).status_code == 202
    response = service.http.post("/v1/jobs", **build_multipart_request(1101))
    assert (response.status_code, response.json()["code"]) == (413, "too_many_instances")
    [dataset] = make_series(every=99)
    builders.set_stored_values(dataset, builders.get_stored_values(dataset)[:2, :2].copy())
    files = dict.fromkeys(map(str, range(1101)), builders.to_bytes(dataset))
    assert get_job_error(service, builders.make_zip(files))[0] == "too_many_instances"


def test_zip_bomb_is_rejected(service):
    buffer = io.BytesIO()
    with (
        zipfile.ZipFile(buffer, "w", zipfile.ZIP_DEFLATED, compresslevel=1) as archive,
        archive.open("a", "w") as file,
    ):
        for _ in range(301):
            file.write(bytes(MB))
    assert get_job_error(service, buffer.getvalue())[0] == "too_large"


def test_gzip_bomb_after_valid_instance_is_rejected(service, make_series):
    padding = b"\xfc\xff\xfc\xffOB\0\0" + (400 * MB).to_bytes(4, "little")
    instance = gzip.compress(builders.to_bytes(make_series(every=99)[0]) + padding)
    assert (
        "bytes follow the pixel data" in get_job_error(service, instance + gzip.compress(bytes(MB)) * 400)[1]
    )
    wait_until(lambda: not service.list_spool_files(), "a clean spool")


@pytest.mark.parametrize(
    ("tags", "limit"), [({"Rows": 65535, "Columns": 65535}, "4096"), ({"PixelSpacing": [99, 99]}, "2000")]
)
def test_header_declaring_oversized_image_is_rejected(service, make_series, tags, limit):
    code, detail = get_job_error(service, builders.make_zip(make_series(every=20, **tags)))
    assert code == "too_large" and limit in detail.replace(",", "")


def test_series_over_max_length_is_rejected(service, make_series):
    datasets = make_series(every=20)
    for number, dataset in enumerate(datasets):
        dataset.ImagePositionPatient[2] = number * 1e6
    code, detail = get_job_error(service, builders.make_zip(datasets))
    assert code == "too_large" and "3000" in detail.replace(",", "")


def test_write_failure_returns_507_and_service_recovers(service, make_small_zip):
    api = psutil.Process(service.process.pid)
    original_limits = api.rlimit(resource.RLIMIT_FSIZE)
    api.rlimit(resource.RLIMIT_FSIZE, (20 * MB, original_limits[1]))
    response = service.http.post("/v1/jobs", content=bytes(30 * MB))
    api.rlimit(resource.RLIMIT_FSIZE, original_limits)
    assert (response.status_code, response.json()["code"]) == (
        507,
        "disk_full",
    ) and not service.list_spool_files()
    assert service.label(make_small_zip())["state"] == "done"


def test_upload_is_labelled_when_extraction_fails(service, make_series):
    [worker] = service.list_workers()
    original_limits = worker.rlimit(resource.RLIMIT_FSIZE)
    datasets = make_series(every=6)
    datasets[0].add_new("DataSetTrailingPadding", "OB", bytes(30 * MB))
    worker.rlimit(resource.RLIMIT_FSIZE, (20 * MB, original_limits[1]))
    files = {f"{number}.dcm": builders.to_bytes(dataset) for number, dataset in enumerate(datasets)}
    [label] = service.label(builders.make_zip(files | {"README": b"So the zip is not kept whole."}))["series"]
    worker.rlimit(resource.RLIMIT_FSIZE, original_limits)
    assert label["status"] == "located" and "disk is nearly full" in label["warnings"][-1]


def test_full_queue_returns_429_and_low_disk_returns_507(make_service, start_upload, tmp_path):
    reserve = shutil.disk_usage(tmp_path).free // 4
    with make_service(
        queue="threads", workers=0, max_queued_jobs=2, min_free_bytes=reserve, max_request_bytes="1EB"
    ) as service:
        _, read_status = start_upload(service, f"Content-Length: {int(reserve * 3.9)}")
        assert read_status() == 507

        first, _ = service.submit(b"1"), service.submit(b"2")
        response = service.http.post("/v1/jobs", content=b"3")
        assert (response.status_code, response.json()["code"], response.headers["retry-after"]) == (
            429,
            "queue_full",
            "10",
        )
        service.http.delete(f"/v1/jobs/{first}")
        assert service.http.post("/v1/jobs?wait=0.1", content=b"3").status_code == 202
        assert [service.http.get(path).status_code for path in ("/healthz", "/readyz")] == [200, 503]
