"""Every copy of an upload's patient identifiers is removed together with its instances."""

import sqlite3
import time
from contextlib import closing
from types import SimpleNamespace

import pytest

from bodyrange.archive import search
from bodyrange.labels.filters import Filters
from bodyrange.store import jobs
from bodyrange.workers.queue.executors import run_worker_threads
from tests import builders
from tests.fixtures.service import TIMEOUT_S, open_store, wait_until

IDENTIFYING_ATTRIBUTES = {
    "PatientID": "secret-id",
    "AccessionNumber": "secret-number",
    "SeriesDescription": "secret series",
    "StudyDescription": "secret study",
    "StudyDate": "19870605",
    "SeriesDate": "19870605",
    "PatientBirthDate": "19320403",
}


@pytest.fixture
def store(tmp_path):
    with open_store(tmp_path, upload_expiry_s=1000) as opened, run_worker_threads(1, opened):
        yield opened


@pytest.fixture
def expire_after(store, monkeypatch):
    def run_expiry(seconds):
        later = time.time() + seconds
        with monkeypatch.context() as patch:
            patch.setattr("bodyrange.archive.retention.time", SimpleNamespace(time=lambda: later))
            store.deletion.delete_expired()

    return run_expiry


@pytest.fixture
def slices(make_series):
    return make_series(every=12, **IDENTIFYING_ATTRIBUTES)


def wait_for_job(store, job):
    assert store.queue.wait(job.id, TIMEOUT_S).state == "done"
    wait_until(lambda: not (store.spool.uploads / job.id).exists(), "the upload's folder to go")
    with store.read_session() as session:
        return job.id, jobs.get_job_labels(session, job.id)


def upload_file(store, content, name="upload.zip"):
    with store.spool.create_receive_directory() as directory:
        (directory / "1").write_bytes(content)
        return wait_for_job(
            store, store.queue.submit_upload(directory, {"1": name}, method="default", wrists=False)
        )


def relabel_series(store, datasets):
    uids = {"study_uid": datasets[0].StudyInstanceUID, "series_uid": datasets[0].SeriesInstanceUID}
    with store.write_session() as session:
        job = store.queue.submit(session, "stored", **uids)
    return wait_for_job(store, job)


def find_labels(store, **filters):
    return search.search_labels(store.database, Filters(**filters), 10).labels


def find_identifier_traces(store):
    """Return the identifiers that occur in any file of the data directory or in a dump of the database."""
    files = [
        path for path in store.settings.data_dir.rglob("*") if path.is_file() and "-shm" not in path.name
    ]
    content = b"".join(path.read_bytes() for path in files)
    with closing(sqlite3.connect(store.database.engine.url.database)) as connection:
        content += "".join(connection.iterdump()).encode()
    return [
        identifier
        for identifier in ("secret", "1987-06-05", "19870605", "1932-04-03", "19320403")
        if identifier.encode() in content
    ]


def test_upload_identity_expires_with_instances(store, slices, demo_volume, expire_after):
    upload_file(store, builders.make_zip(slices))
    relabel_series(store, slices)
    upload_file(
        store,
        builders.make_nifti_image(demo_volume.select_slices(slice(60, 120, 12))).to_bytes(),
        "secret.nii",
    )
    expire_after(900)
    assert (
        len(find_labels(store, q="secret")) == 2
        and len(find_labels(store, patient_id="secret-id", date="1987-06-05")) == 1
    )

    expire_after(1100)
    assert find_identifier_traces(store) == [] and find_labels(store, date_from="1900-01-01") == []
    assert [label.series.plane for label in find_labels(store)] == ["axial", "axial"]


def test_delete_job_or_series_removes_all_identifiers(store, slices):
    job_id, _ = upload_file(store, builders.make_zip(slices))
    assert "secret" in find_identifier_traces(store)
    store.deletion.delete_job(job_id, "me")
    assert find_identifier_traces(store) == [] and len(find_labels(store)) == 1

    upload_file(store, builders.make_zip(slices))
    assert len(find_labels(store, accession="secret-number")) == 1
    store.deletion.delete_series(slices[0].SeriesInstanceUID, "me")
    assert find_identifier_traces(store) == []


def test_delete_one_uploaded_series_other_still_expires(store, slices, make_series, expire_after):
    job_id, _ = upload_file(
        store, builders.make_zip(slices + make_series(every=12, **IDENTIFYING_ATTRIBUTES))
    )
    store.deletion.delete_series(slices[0].SeriesInstanceUID, "me")
    with store.read_session() as session:
        assert [label.patient_id for label in jobs.get_job_labels(session, job_id)] == ["secret-id"]
    expire_after(1100)
    assert find_identifier_traces(store) == []


def test_received_series_retains_identity_until_deleted(store, slices, expire_after):
    with store.spool.create_receive_directory() as directory:
        store.ingestor.ingest_files(builders.write_datasets(slices, directory), "CT1")
    relabel_series(store, slices)
    job_id, _ = upload_file(store, builders.make_zip(slices))
    expire_after(1100)
    assert [label.accession for label in find_labels(store, patient_id="secret-id")] == ["secret-number"]
    with store.read_session() as session:
        assert jobs.get_job_labels(session, job_id)[0].patient_id is None
    store.deletion.delete_series(slices[0].SeriesInstanceUID, "me")
    assert find_identifier_traces(store) == []
