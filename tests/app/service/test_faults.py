"""Every acknowledged job finishes exactly once, even when processes are killed."""

import os
import signal

import psutil
import pytest

from bodyrange.store import jobs
from tests import builders
from tests.fixtures.service import wait_until


@pytest.fixture(scope="module")
def service(make_service, fault_injector):
    with make_service(env=fault_injector.env, worker_silence_s=4, stop_timeout_s=3, quiet_s=0) as running:
        yield running


@pytest.fixture(autouse=True)
def verify_jobs_and_spool(service, fault_injector):
    def get_done_count():
        return service.http.get("/metrics").text.partition('jobs_total{outcome="done"} ')[2].split()[0]

    before = float(get_done_count())
    expected = []
    yield expected
    fault_injector.release()
    assert [service.wait_for_job(job_id)["state"] for job_id in expected] == ["done"] * len(expected)
    assert float(get_done_count()) - before == len(expected)
    wait_until(
        lambda: all(file.parent.name == "instances" for file in service.list_spool_files()), "a clean spool"
    )


@pytest.fixture
def expected_jobs(verify_jobs_and_spool):
    """A list to which a test adds its job ids. Exactly these jobs must finish as done."""
    return verify_jobs_and_spool


def is_every_process_ended(processes):
    def has_ended(process):
        try:
            return not process.is_running() or process.status() == psutil.STATUS_ZOMBIE
        except psutil.NoSuchProcess:
            return True

    return all(map(has_ended, processes))


def test_job_is_retried_after_worker_is_killed(service, fault_injector, expected_jobs):
    expected_jobs.append(job_id := fault_injector.submit_paused_job(service))
    (orphan_file := next(service.data_dir.glob("spool-*/instances")) / "no-row.dcm").touch()
    os.kill(fault_injector.wait_for_decoder_pid(), signal.SIGKILL)
    fault_injector.release()
    job = service.wait_for_job(job_id)
    assert (job["attempts"], job["series"][0]["status"]) == (2, "located")
    quarantined_file = orphan_file.parent.with_name("quarantine") / orphan_file.name
    wait_until(quarantined_file.exists, "the file without a row to be quarantined")
    assert not orphan_file.exists()
    quarantined_file.unlink()


def test_jobs_finish_after_redis_is_killed(service, fault_injector, make_small_zip, expected_jobs):
    expected_jobs += [fault_injector.submit_paused_job(service), service.submit(make_small_zip())]
    [redis] = service.list_children("redis-server")
    redis.kill()
    expected_jobs.append(service.submit(make_small_zip()))
    wait_until(lambda: set(service.list_children("redis-server")) - {redis}, "another Redis")


def test_jobs_finish_after_api_is_killed_during_upload(
    service, fault_injector, make_small_zip, start_upload, expected_jobs
):
    expected_jobs += [fault_injector.submit_paused_job(service), service.submit(make_small_zip())]
    start_upload(service, "Content-Length: 999", b"half")
    wait_until(lambda: any(service.data_dir.glob("spool-*/incoming/*/*/0")), "the upload to begin")
    children = service.list_children()
    service.process.kill()
    service.process.wait()
    wait_until(lambda: is_every_process_ended(children), "the children to follow")
    fault_injector.release()
    service.start()


def test_stored_series_is_labelled_after_all_processes_are_killed(
    service, fault_injector, make_series, expected_jobs
):
    expected_jobs.append(fault_injector.submit_paused_job(service))
    datasets = make_series(every=6)
    with service.open_store() as store, store.spool.create_receive_directory() as directory:
        store.ingestor.ingest_files(builders.write_datasets(datasets, directory), "modality")
        service.kill()
        with store.read_session() as session:
            expected_jobs += [job_id for job_id, _ in jobs.list_due_jobs(session, 9)]
    fault_injector.release()
    service.start()
    wait_until(
        lambda: service.http.get(f"/v1/series/{datasets[0].SeriesInstanceUID}").is_success, "its label"
    )


def test_sigterm_requeues_unfinished_job_and_stops_children(service, fault_injector, expected_jobs):
    expected_jobs.append(job_id := fault_injector.submit_paused_job(service))
    children = service.list_children()
    assert service.stop() == 0 and is_every_process_ended(children)
    assert {file.parent.name for file in service.list_spool_files()} <= {"instances", job_id}
    fault_injector.release()
    service.start()
    assert service.wait_for_job(job_id)["attempts"] == 1


def test_sigterm_lets_short_job_finish(make_service, fault_injector):
    with make_service(env=fault_injector.env, stop_timeout_s=50, workers=2) as graceful_service:
        job_id = fault_injector.submit_paused_job(graceful_service)
        graceful_service.process.terminate()
        wait_until(lambda: len(graceful_service.list_workers()) == 1, "the idle worker to stop")
        fault_injector.release()
        assert graceful_service.process.wait(100) == 0
        with graceful_service.open_store() as store:
            assert store.queue.load_job(job_id).state == "done"


def test_client_disconnect_during_upload_leaves_no_files(service, start_upload):
    connection, _ = start_upload(service, "Content-Length: 9999999", bytes(3_000_000))
    wait_until(lambda: any(service.data_dir.glob("spool-*/incoming/*/*/0")), "the upload to begin")
    connection.close()


def test_queued_and_running_jobs_can_be_cancelled(service, fault_injector, make_small_zip, expected_jobs):
    datasets = fault_injector.make_jpeg_ls_series()
    cancelled = [fault_injector.submit_paused_job(service, datasets), service.submit(make_small_zip())]
    assert [service.get_job(job_id)["state"] for job_id in cancelled] == ["running", "queued"]
    assert [service.http.delete(f"/v1/jobs/{job_id}").json()["state"] for job_id in cancelled] == [
        "cancelled"
    ] * 2
    fault_injector.release()
    expected_jobs.append(service.label(make_small_zip())["id"])
    assert [service.get_job(job_id)["state"] for job_id in cancelled] == ["cancelled"] * 2
    assert service.http.get(f"/v1/series/{datasets[0].SeriesInstanceUID}").status_code == 404


def test_series_deleted_during_job_stays_deleted(service, fault_injector, expected_jobs):
    datasets, before = fault_injector.make_jpeg_ls_series(), set(service.list_spool_files())
    expected_jobs += [
        service.label(builders.make_zip(datasets))["id"],
        fault_injector.submit_paused_job(service, datasets),
    ]
    assert service.http.delete(url := f"/v1/series/{datasets[0].SeriesInstanceUID}").status_code == 204
    fault_injector.release()
    job = service.wait_for_job(expected_jobs[1])
    assert job["series"] == [] and "deleted during the job" in job["skipped"][0]["reason"]
    assert service.http.get(url).status_code == 404
    wait_until(lambda: set(service.list_spool_files()) <= before, "its pixels to go")
