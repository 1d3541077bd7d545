"""Connection handling: long write locks, idle workers, incomplete headers and mapped ports."""

import socket
import time

import pytest
from redis import Redis

from bodyrange.workers.queue.processes import find_private_redis_url
from tests import builders

ADMIN_TOKEN, WRITER_TOKEN = "admin-secret-0123456789", "writer-secret-0123456789"


@pytest.fixture(scope="module")
def service(make_service, orthanc):
    tokens = f"ada:admin:{ADMIN_TOKEN},will:write:{WRITER_TOKEN}"
    settings = {"upload_timeout_s": 2, "worker_silence_s": 3, "pacs_url": orthanc.dicomweb_url}
    with make_service(tokens=tokens, **settings) as running:
        running.http.headers["Authorization"] = f"Bearer {ADMIN_TOKEN}"
        yield running


def test_idle_worker_survives_long_write_lock_without_reconnecting(service):
    redis = Redis.from_url(find_private_redis_url(service.data_dir))
    [worker] = service.http.get("/v1/status").json()["workers"]
    with service.open_store() as store, store.write_session():
        connections = redis.info("stats")["total_connections_received"]
        time.sleep(6)  # Twice worker_silence_s, and longer than RQ's dequeue timeout.
        assert service.http.get("/readyz").json()["workers"] == 1
    assert service.http.get("/v1/status").json()["workers"] == [worker]
    assert redis.info("stats")["total_connections_received"] == connections


def test_status_counts_queued_jobs(make_service, demo_zip):
    with make_service(queue="threads", workers=0) as idle:
        idle.submit(demo_zip)
        status = idle.http.get("/v1/status").json()
    assert (status["workers"], status["queue"]["waiting"], status["queue"]["running"]) == ([], 1, 0)
    assert status["disk"]["min_free_bytes"] == 1 << 20 < status["disk"]["free_bytes"]


def test_connection_with_incomplete_headers_is_closed(service):
    address = ("127.0.0.1", service.settings["port"])
    idle, partial, reused = (socket.create_connection(address, timeout=30) for _ in range(3))
    partial.sendall(b"GET /healthz HTTP/1.1\r\nHost: local")
    reused.sendall(b"HEAD /healthz HTTP/1.1\r\nHost: localhost\r\n\r\n")
    assert reused.recv(999).startswith(b"HTTP/1.1 200")
    reused.sendall(b"GET /hea")
    for connection in (idle, partial, reused):
        with connection:
            assert connection.recv(999) == b""


@pytest.mark.parametrize("host", ["localhost", "localhost:9000"])
def test_links_use_port_from_host_header(service, host):
    response = service.http.post("/v1/jobs", content=b"x", headers={"Host": host})
    assert response.headers["Location"].startswith(f"http://{host}/v1/jobs/")


def test_write_scope_submits_pull_but_cannot_read_results(service, orthanc, make_series):
    chest = make_series(every=6)
    orthanc.store_files(map(builders.to_bytes, chest))
    uid, writer = chest[0].SeriesInstanceUID, {"Authorization": f"Bearer {WRITER_TOKEN}"}
    job = service.http.post("/v1/jobs?wait=100", json={"series_uid": uid}, headers=writer).json()
    assert (job["state"], job["series"]) == ("done", [])
    assert service.get_job(job["id"])["series"][0]["body_part"]["found"] == "CHEST"
    assert service.http.post(f"/v1/series/{uid}/key-objects", headers=writer).status_code == 403
