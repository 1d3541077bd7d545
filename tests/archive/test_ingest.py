"""Ingest of instances, precedence of labels, deletion and expiry."""

import gzip
import io

import pydicom
import pytest
from sqlalchemy import func, select, update

from bodyrange.archive import publishing
from bodyrange.archive.ingest import InstanceUids, register_upload
from bodyrange.archive.recovery import reconcile_spool
from bodyrange.errors import BodyrangeError
from bodyrange.io import InputFile, read_instance
from bodyrange.labels.schema import Label, Wrist
from bodyrange.store import instances, labels
from bodyrange.store.database import open_store
from bodyrange.store.tables import AuditEntry, Job, SeriesDetail, StoredInstance
from tests import builders


@pytest.fixture
def slices(make_series):
    return make_series(every=20)


def write_files(directory, items):
    files = [directory / str(index) for index in range(len(items))]
    for file, item in zip(files, items, strict=True):
        file.write_bytes(item if isinstance(item, bytes) else builders.to_bytes(item))
    return files


def ingest_items(store, *items, **options):
    with store.spool.create_receive_directory() as directory:
        results = store.ingestor.ingest_files(write_files(directory, items), "me", **options)
    return [result.error.code if result.error else result.outcome for result in results]


def upload_datasets(store, job_id, datasets):
    with store.spool.create_receive_directory() as directory, store.write_session() as session:
        uid = datasets[0].SeriesInstanceUID
        files = [
            (InputFile.from_source(file), InstanceUids.from_instance(read_instance(file), uid))
            for file in write_files(directory, datasets)
        ]
        return register_upload(session, store.spool, job_id, files, store.settings)


def save_test_label(store, datasets, source="upload", **fields):
    label = Label(series_uid=datasets[0].SeriesInstanceUID, status="uncertain", **fields)
    with store.write_session() as session:
        estimate = labels.NewLabel(label, {dataset.SOPInstanceUID: [0.0] for dataset in datasets}, b"s", b"v")
        return publishing.save_label(session, estimate, source, store.settings)


def load_current_label(store, datasets):
    with store.read_session() as session:
        return labels.get_current_label(session, datasets[0].SeriesInstanceUID)


def read_stored_files(store, datasets):
    with store.read_session() as session:
        rows = instances.get_stored_instances(session, datasets[0].SeriesInstanceUID)
    return [(store.spool.root / row.file).read_bytes() for row in rows]


def count_rows(store, table):
    with store.read_session() as session:
        return session.scalar(select(func.count()).select_from(table))


def count_stored_files(store):
    return len(list(store.spool.instances.iterdir()))


def test_ingest_stores_exact_bytes_and_queues_one_job_per_series(any_store, slices):
    slices[-1].Modality, slices[-1].SOPClassUID = "MR", pydicom.uid.MRImageStorage
    assert [ingest_items(any_store, dataset) for dataset in slices] == [["stored"]] * len(slices)
    assert read_stored_files(any_store, slices) == [builders.to_bytes(dataset) for dataset in slices]
    assert count_rows(any_store, Job) == 1


def test_ingest_same_instance_from_other_sender_is_duplicate(any_store, slices):
    ingest_items(any_store, slices[0])
    slices[0].file_meta.SourceApplicationEntityTitle = "ANOTHER"
    assert ingest_items(any_store, slices[0]) == ["duplicate"]
    assert count_stored_files(any_store) == 1


def test_ingest_changed_instance_is_served_and_old_version_retained(any_store, slices):
    ingest_items(any_store, *slices)
    save_test_label(any_store, slices)
    slices[0].PatientName = "Corrected"
    assert ingest_items(any_store, slices[0]) == ["replaced"]
    assert read_stored_files(any_store, slices)[-1] == builders.to_bytes(slices[0])
    assert count_stored_files(any_store) == len(slices) + 1
    with any_store.read_session() as session:
        assert session.scalars(select(AuditEntry.action)).all().count("replace") == 1
    assert not load_current_label(any_store, slices).contains_all([slices[0].SOPInstanceUID])
    assert load_current_label(any_store, slices).contains_all([slices[1].SOPInstanceUID])


@pytest.mark.filterwarnings("ignore:Invalid value")
def test_ingest_invalid_files_are_refused_individually(any_store, slices):
    valid = slices[0]
    without_series_uid = builders.copy_instance(valid, SeriesInstanceUID="")
    outcomes = ingest_items(
        any_store,
        valid,
        b"a letter",
        builders.to_bytes(slices[1])[:-999],
        builders.copy_instance(valid, SeriesInstanceUID="../../x"),
        without_series_uid,
    )
    assert outcomes == ["stored", "not_dicom", "damaged", "invalid_uid", "bad_uid"]
    assert ingest_items(any_store, slices[1], study_uid="1.2.3") == ["wrong_study"]
    assert count_stored_files(any_store) == 1


def test_ingest_bare_and_gzipped_data_sets_are_stored_as_part_10(store, slices):
    bare = io.BytesIO()
    pydicom.dcmwrite(bare, pydicom.Dataset(dict(slices[0])), implicit_vr=True)
    assert ingest_items(store, bare.getvalue(), gzip.compress(builders.to_bytes(slices[1]))) == ["stored"] * 2
    stored_pixels = [pydicom.dcmread(io.BytesIO(data)).PixelData for data in read_stored_files(store, slices)]
    assert stored_pixels == [dataset.PixelData for dataset in slices[:2]]


def test_register_upload_of_received_series_is_rejected(any_store, slices):
    ingest_items(any_store, slices[0])
    assert not upload_datasets(any_store, "job", slices)
    assert read_stored_files(any_store, slices) == [builders.to_bytes(slices[0])]


def test_ingest_previously_uploaded_instance_does_not_expire(any_store, slices):
    upload_datasets(any_store, "job", slices)
    assert ingest_items(any_store, slices[0]) == ["stored"]
    with any_store.write_session() as session:
        session.execute(update(StoredInstance).where(StoredInstance.expires_at > 0).values(expires_at=1))
    save_test_label(any_store, slices)
    any_store.deletion.delete_expired()
    assert read_stored_files(any_store, slices) == [builders.to_bytes(slices[0])]
    assert count_stored_files(any_store) == 1 and load_current_label(any_store, slices)


def test_save_label_subset_replaces_current_only_if_pulled(any_store, slices):
    save_test_label(any_store, slices, reason="whole", wrists=[Wrist(position_mm=(1, 2, 3), score=1)])
    assert save_test_label(any_store, slices[:2], reason="subset").reason == "subset"
    assert save_test_label(any_store, slices, reason="paper", method="paper").reason == "paper"
    assert load_current_label(any_store, slices).label.reason == "whole"

    relabelled = save_test_label(any_store, slices, reason="again")
    assert load_current_label(any_store, slices).label == relabelled and len(relabelled.wrists) == 1
    save_test_label(any_store, slices[:2], "pull", reason="pulled")
    assert load_current_label(any_store, slices).label.reason == "pulled"
    assert load_current_label(any_store, slices).label.wrists is None


def test_save_label_upload_does_not_replace_pulled_label(store, slices):
    pulled = save_test_label(store, slices, "pull", reason="pulled")
    moved = labels.NewLabel(
        pulled.model_copy(update={"reason": "moved"}), {dataset.SOPInstanceUID: [9.0] for dataset in slices}
    )
    with store.write_session() as session:
        assert publishing.save_label(session, moved, "upload", store.settings).reason == "moved"
    assert load_current_label(store, slices).label == pulled


def test_delete_series_leaves_only_audit_trail(any_store, slices):
    ingest_items(any_store, *slices)
    save_test_label(any_store, slices)
    any_store.deletion.delete_series(slices[0].SeriesInstanceUID, "me")
    assert load_current_label(any_store, slices) is None
    assert [
        count_stored_files(any_store),
        *(count_rows(any_store, table) for table in (StoredInstance, SeriesDetail)),
    ] == [
        0,
        0,
        0,
    ]
    with any_store.read_session() as session:
        assert session.scalar(select(Job.state)) == "cancelled"
        actions = session.scalars(select(AuditEntry.action).order_by(AuditEntry.id)).all()
    assert actions == ["receive", "label", "delete"]
    with pytest.raises(BodyrangeError, match="no series with this UID"):
        any_store.deletion.delete_series(slices[0].SeriesInstanceUID, "me")


def test_delete_expired_removes_old_jobs(any_store):
    with any_store.write_session() as session:
        for number, finished_at in enumerate([1, None]):
            any_store.queue.submit(session, "pull", study_uid=str(number)).finished_at = finished_at
    any_store.deletion.delete_expired()
    assert count_rows(any_store, Job) == 1


def test_reconcile_spool_removes_only_unreferenced_files(any_store, slices):
    spool = any_store.spool
    ingest_items(any_store, slices[0])
    with spool.create_receive_directory() as directory:
        job = any_store.queue.submit_upload(directory, {}, method="default", wrists=False)
    orphans = [spool.instances / "x.dcm", spool.uploads / "x" / "0", spool.root / "incoming" / "x" / "0"]
    for file in orphans:
        file.parent.mkdir(exist_ok=True)
        file.touch()
    with (
        open_store(any_store.settings) as (_, other_spool),
        other_spool.create_receive_directory() as active_directory,
    ):
        reconcile_spool(any_store)
        spool.remove_abandoned()
        assert (
            active_directory.exists()
            and (spool.uploads / job.id).exists()
            and read_stored_files(any_store, slices)
        )
    assert not any(file.exists() for file in orphans)
