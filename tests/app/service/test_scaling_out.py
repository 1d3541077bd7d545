"""Two APIs and two workers that share Redis, PostgreSQL and a spool, as on several machines."""

from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, closing, contextmanager

import psycopg

from bodyrange.settings import Settings
from bodyrange.store.database import Database
from tests.fixtures.service import BackgroundCommand, wait_until


@contextmanager
def simulate_database_outage(url):
    root, _, name = url.rpartition("/")
    with psycopg.connect(f"{root}/postgres", autocommit=True) as server:
        server.execute(f"ALTER DATABASE {name} ALLOW_CONNECTIONS false")
        server.execute(
            "SELECT pg_terminate_backend(pid, 9000) FROM pg_stat_activity WHERE datname = %s", [name]
        )
        yield
        server.execute(f"ALTER DATABASE {name} ALLOW_CONNECTIONS true")


def test_shared_jobs_and_labels_survive_machine_failure(
    make_service, make_postgresql_url, redis_url, fault_injector, make_small_zip, tmp_path
):
    shared_settings = {
        "data_dir": tmp_path / "data",
        "database_url": make_postgresql_url(),
        "redis_url": redis_url,
    }
    apis = first_api, second_api = [
        make_service(workers=0, worker_silence_s=4, **shared_settings) for _ in range(2)
    ]
    workers = [
        BackgroundCommand(["worker"], first_api.env | fault_injector.env, tmp_path / f"{n}.log")
        for n in range(2)
    ]
    with ExitStack() as stack:
        for command in (*apis, *workers):  # Concurrently, so that they race to create the tables.
            stack.callback(command.launch().stop)
        for api in apis:
            api.wait_until_up()
        wait_until(lambda: first_api.http.get("/readyz").json()["workers"] == 2, "both workers")

        with ThreadPoolExecutor(8) as clients:
            ids = list(
                clients.map(
                    lambda api, body: api.submit(body), apis * 6, [make_small_zip() for _ in range(12)]
                )
            )
        for job in map(second_api.wait_for_job, ids):
            [label] = job["series"]
            assert first_api.http.get(f"/v1/series/{label['series_uid']}").json() == label
        assert first_api.http.get(f"/v1/series/{label['series_uid']}/dicom?part=heart").status_code == 200
        assert 'jobs_total{outcome="done"} 12.0' in first_api.http.get("/metrics").text
        with (
            closing(Database(Settings(**shared_settings).effective_database_url)) as database,
            database.write_session("1.2.3"),
        ):
            assert first_api.http.get(f"/v1/series/{label['series_uid']}/preview.png").status_code == 200

        job_id = fault_injector.submit_paused_job(first_api)
        with simulate_database_outage(shared_settings["database_url"]):
            fault_injector.release()
            assert [first_api.http.get(path).status_code for path in ("/healthz", "/readyz")] == [200, 503]
            assert first_api.http.post("/v1/jobs", content=b"x").json()["code"] == "database_unavailable"
        assert first_api.wait_for_job(job_id)["state"] == "done"

        job_id = fault_injector.submit_paused_job(first_api)
        [busy_worker] = [
            worker
            for worker in workers
            if worker.list_workers()[0].pid == fault_injector.wait_for_decoder_pid()
        ]
        busy_worker.kill(), first_api.kill()
        fault_injector.release()
        job = second_api.wait_for_job(job_id)
        assert (job["state"], job["attempts"]) == ("done", 2)
    assert {
        command.process.returncode for command in (*apis, *workers) if command not in (busy_worker, first_api)
    } == {0}


def test_worker_joins_local_service_by_data_directory(make_service, make_small_zip, tmp_path):
    data_dir = tmp_path / ("too long for a socket's path, " * 4)
    with make_service(workers=0, data_dir=data_dir) as service:
        job_id = service.submit(make_small_zip())
        worker = BackgroundCommand(["worker", "--data-dir", data_dir], {}, tmp_path / "worker.log").launch()
        try:
            assert service.wait_for_job(job_id)["state"] == "done"
        finally:
            assert worker.stop() == 0
        assert service.http.get("/readyz").status_code == 503
