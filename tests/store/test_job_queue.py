import os
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
from sqlalchemy import event, func, select

from bodyrange.errors import BodyrangeError
from bodyrange.store import jobs
from bodyrange.store.context import WORKER_LOST_ERROR
from bodyrange.store.tables import CounterRow, Job, Priority


def submit_job(store, series_uid="1.2", source="pull", **options):
    with store.write_session() as session:
        return store.queue.submit(session, source, study_uid="1", series_uid=series_uid, **options).id


def get_due_ids(store):
    with store.read_session() as session:
        return [job_id for job_id, _ in jobs.list_due_jobs(session, 10)]


def test_jobs_are_ordered_by_priority_then_submission(any_store):
    backfill = submit_job(any_store, "1.1", priority=Priority.BACKFILL)
    first, second = submit_job(any_store, "1.2"), submit_job(any_store, "1.3")
    urgent = submit_job(any_store, "1.4", priority=Priority.URGENT)
    assert get_due_ids(any_store) == [urgent, first, second, backfill]
    assert submit_job(any_store, "1.1") == backfill
    assert get_due_ids(any_store) == [urgent, backfill, first, second]


def test_each_instance_postpones_debounced_job(any_store):
    def receive_instance():
        with any_store.write_session() as session:
            any_store.queue.submit_debounced(session, "1", "1.2")
            return session.scalars(select(Job).filter_by(state="queued")).one()

    any_store.configure(any_store.settings.model_copy(update={"quiet_s": 100}))
    first, second = receive_instance(), receive_instance()
    assert second.id == first.id and second.not_before > first.not_before
    assert get_due_ids(any_store) == [] and any_store.queue.claim(first.id, "a") is None

    assert submit_job(any_store, source="stored") == first.id, "a caller who needs it now ends the wait"
    receive_instance()
    assert any_store.queue.claim(first.id, "a")
    assert receive_instance().id != first.id, "a running job may have missed the latest instance"


def test_concurrent_claims_succeed_once(any_store):
    job_id = submit_job(any_store)
    with ThreadPoolExecutor(6) as pool:
        claims = list(pool.map(lambda name: any_store.queue.claim(job_id, name), "abcdef"))
    assert sum(claim is not None for claim in claims) == 1


def test_job_fails_after_max_attempts_excluding_clean_shutdown(any_store):
    job_id = submit_job(any_store)
    for name, error in [
        ("a", WORKER_LOST_ERROR),
        ("b", None),
        ("c", WORKER_LOST_ERROR),
        ("d", WORKER_LOST_ERROR),
    ]:
        assert any_store.queue.claim(job_id, name)
        any_store.worker_registry.unregister(name, error)
    job = any_store.queue.load_job(job_id)
    assert (job.state, job.error_code, job.attempts) == ("failed", "worker_lost", 3)


def test_heartbeat_timeout_revokes_claim(any_store):
    any_store.worker_registry.record_heartbeat("a")
    claimed = any_store.queue.claim(submit_job(any_store), "a")
    any_store.worker_registry.unregister_dead_workers()
    assert get_due_ids(any_store) == []

    for heartbeat in (any_store.settings.data_dir / "heartbeats").iterdir():
        os.utime(heartbeat, (0, 0))
    any_store.worker_registry.unregister_dead_workers()
    assert any_store.queue.claim(claimed.id, "b")
    with any_store.read_session() as session:
        assert jobs.get_job_if_still_claimed(session, claimed) is None


def test_full_queue_rejects_jobs_except_for_stored_series(any_store):
    any_store.configure(any_store.settings.model_copy(update={"max_queued_jobs": 1}))
    submit_job(any_store, "1.1")
    with pytest.raises(BodyrangeError, match="1 jobs are waiting"):
        submit_job(any_store, "1.2")
    assert submit_job(any_store, "1.2", source="stored") in get_due_ids(any_store)


def test_wait_returns_on_job_end_or_timeout(any_store):
    job_id = submit_job(any_store)
    assert any_store.queue.wait(job_id, 0.01).state == "queued"
    cancel = threading.Timer(0.05, any_store.deletion.delete_job, (job_id, "me"))
    cancel.start()
    assert any_store.queue.wait(job_id, 100).state == "cancelled"
    cancel.join()


def submit_upload(store):
    with store.spool.create_receive_directory() as directory:
        (directory / "0").write_bytes(b"scan")
        return store.queue.submit_upload(directory, {"0": None}, method="default", wrists=False)


def test_sync_upload_makes_files_and_job_durable(any_store, monkeypatch):
    job, synced, commits = submit_upload(any_store), set(), []
    monkeypatch.setattr(os, "fsync", lambda descriptor: synced.add(os.fstat(descriptor).st_ino))

    @event.listens_for(any_store.database.engine, "commit")
    def record_commit(connection):
        is_sqlite = connection.dialect.name == "sqlite"
        setting = connection.exec_driver_sql("PRAGMA synchronous" if is_sqlite else "SHOW synchronous_commit")
        commits.append(
            (setting.scalar() in (2, "on"), connection.scalar(select(func.count(CounterRow.kind))))
        )

    any_store.queue.sync_upload(job)
    directory = any_store.spool.uploads / job.id
    assert synced == {path.stat().st_ino for path in (*directory.iterdir(), directory, directory.parent)}
    assert commits == [(True, 1)]  # A commit that changes no row syncs nothing.


def test_upload_lost_in_power_failure_reports_cause(store):
    job = submit_upload(store)
    (store.spool.uploads / job.id / jobs.UPLOAD_NAMES_FILE).write_text("")
    with pytest.raises(BodyrangeError, match="Send it again"):
        store.queue.list_uploaded_files(job)
