"""Helpers that act as the modality and the worker of an in-process gateway, so that tests control timing."""

from sqlalchemy import select, update

from bodyrange.archive import publishing
from bodyrange.io import PatientInfo
from bodyrange.labels.schema import Label
from bodyrange.store import instances, labels, outbox
from bodyrange.store.monitoring import list_incidents
from bodyrange.store.tables import Job, ReceivedSeries
from tests import builders
from tests.fixtures.service import wait_until


def receive_instances(store, datasets, principal="test"):
    with store.spool.create_receive_directory() as directory:
        results = store.ingestor.ingest_files(builders.write_datasets(datasets, directory), principal)
    assert not any(result.error for result in results)
    return [result.outcome for result in results]


def publish_test_label(
    store, datasets, found="CHEST", status="located", source="stored", multiframe=None, **fields
):
    """Publish a label as the series' job would. ``datasets`` may be the frames of the instance ``multiframe``."""
    z_mm = {dataset.SOPInstanceUID: [float(dataset.ImagePositionPatient[2])] for dataset in datasets}
    mapping = [(min(z_mm.values())[0], 0.5), (max(z_mm.values())[0], 1.0)]
    if multiframe:
        z_mm = {multiframe.SOPInstanceUID: [z for (z,) in z_mm.values()]}
    uids = {"study_uid": datasets[0].StudyInstanceUID, "series_uid": datasets[0].SeriesInstanceUID}
    patient = PatientInfo(datasets[0].PatientID)
    label = Label(
        status=status, mapping=mapping, body_part={"found": found}, patient_id=patient.id, **uids | fields
    )
    with store.write_session() as session:
        session.execute(update(Job).filter_by(source=source, **uids).values(state="done"))
        publishing.save_label(session, labels.NewLabel(label, z_mm, patient=patient), source, store.settings)


def wait_for_copies(pacs, datasets):
    return wait_until(lambda: pacs.get_copies(datasets), "the destination to have the series")


def get_body_parts(copies):
    return {dataset.get("BodyPartExamined") for dataset in copies}


def get_pending_deliveries(store, destination=outbox.PACS_DESTINATION):
    with store.read_session() as session:
        return outbox.list_pending_deliveries(session, destination)


def get_stored_uids(store, datasets):
    with store.read_session() as session:
        return [row.sop_uid for row in instances.get_stored_instances(session, datasets[0].SeriesInstanceUID)]


def load_received_series(store, datasets):
    with store.read_session() as session:
        return session.scalar(select(ReceivedSeries).filter_by(series_uid=datasets[0].SeriesInstanceUID))


def get_incident_reasons(store, kind):
    with store.read_session() as session:
        return [incident.reason for incident in list_incidents(session, [kind], 100)]


def count_spool_files(store):
    return len(list(store.spool.instances.iterdir()))
