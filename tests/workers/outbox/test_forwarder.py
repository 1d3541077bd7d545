"""An in-process forwarder against Orthanc. The tests publish the labels, to control timing."""

import time
from contextlib import ExitStack, closing
from io import BytesIO

import pydicom
import pytest
from pydicom import uid
from pynetdicom import AE
from sqlalchemy import func, select, update

from bodyrange.archive.retrieval.federated_query import FederatedQuery
from bodyrange.archive.retrieval.local_query import QidoQuery
from bodyrange.archive.retrieval.service import RetrievalService
from bodyrange.store.tables import AuditEntry, Delivery
from tests import builders
from tests.fixtures.service import find_free_port, open_store, wait_until
from tests.workers.outbox.driver import (
    get_body_parts,
    get_pending_deliveries,
    get_stored_uids,
    load_received_series,
    publish_test_label,
    receive_instances,
)

PRIVATE_CLASS = "1.2.826.0.1.3680043.8.498.1"


@pytest.fixture(scope="module")
def pacs(make_orthanc):
    with make_orthanc(
        AcceptedTransferSyntaxes=[uid.ImplicitVRLittleEndian, uid.ExplicitVRLittleEndian]
    ) as server:
        yield server


@pytest.fixture(params=["stow", "c-store"])
def forward_settings(request, pacs):
    return {"forward_to": "dicomweb" if request.param == "stow" else f"ORTHANC@127.0.0.1:{pacs.dicom_port}"}


@pytest.fixture
def new_store(pacs, tmp_path):
    defaults = {"pacs_url": pacs.dicomweb_url, "forward_to": "dicomweb", "quiet_s": 0, "retry_s": 0.1}
    with ExitStack() as stack:
        yield lambda **overrides: stack.enter_context(
            open_store(tmp_path, **defaults | {"forward_wait_s": 999} | overrides)
        )


def wait_for_orthanc_copies(pacs, datasets):
    """Wait until the PACS has all of ``datasets``, and return its copies."""

    def get_copies():
        files = pacs.download_series(datasets[0].SeriesInstanceUID)
        copies = {item.SOPInstanceUID: item for item in map(pydicom.dcmread, map(BytesIO, files))}
        return len(copies) >= len(datasets) and [copies[item.SOPInstanceUID] for item in datasets]

    return wait_until(get_copies, "the PACS to have the series")


def test_series_is_forwarded_after_label_and_then_purged(new_store, forward_settings, pacs, make_series):
    store, chest = new_store(forward_keep_s=0, **forward_settings), make_series(every=8)
    with store.run_gateway():
        receive_instances(store, chest)
        assert [item.instances for item in get_pending_deliveries(store)] == [len(chest)]
        publish_test_label(store, chest)
        copies = wait_for_orthanc_copies(pacs, chest)
        assert get_body_parts(copies) == {"CHEST"}
        assert [item.PixelData for item in copies] == [item.PixelData for item in chest]
        wait_until(lambda: not any(store.spool.instances.iterdir()), "an empty spool")


def test_series_past_deadline_is_forwarded_entirely_untagged(new_store, pacs, make_series):
    store, chest = new_store(forward_wait_s=0.2, quiet_s=999), make_series(every=12)
    with store.run_gateway():
        receive_instances(store, chest[:3])
        wait_for_orthanc_copies(pacs, chest[:3])
        publish_test_label(store, chest)
        receive_instances(store, chest[3:])
        assert wait_for_orthanc_copies(pacs, chest) == [
            pydicom.dcmread(BytesIO(builders.to_bytes(item))) for item in chest
        ]


def test_pause_within_association_uses_label_of_complete_series(new_store, pacs, make_series):
    store, chest = new_store(dicom_port=(port := find_free_port()), dicom_callers="*"), make_series(every=12)
    (scanner := AE()).add_requested_context(uid.CTImageStorage, uid.ExplicitVRLittleEndian)

    with store.run_gateway():
        association = scanner.associate("127.0.0.1", port, ae_title="BODYRANGE")
        for part, body_part in ((chest[:2], "ABDOMEN"), (chest, "CHEST")):
            assert [association.send_c_store(item).Status for item in part] == [0] * len(part)
            publish_test_label(store, part, body_part)
            wait_until(
                lambda: load_received_series(store, chest).due_at > time.time() + 0.1,
                "the gateway to have looked",
            )
        association.release()
        assert get_body_parts(wait_for_orthanc_copies(pacs, chest)) == {"CHEST"}


def test_uncertain_label_is_not_written(new_store, pacs, make_series):
    store, chest = new_store(), make_series(every=20)
    with store.run_gateway():
        receive_instances(store, chest)
        publish_test_label(store, chest, status="uncertain")
        assert get_body_parts(wait_for_orthanc_copies(pacs, chest)) == {None}


def test_outage_and_restart_keep_instances_and_clear_tag_snapshot(
    new_store, forward_settings, pacs, make_series
):
    store, chest = new_store(forward_wait_s=0, forward_keep_s=0, **forward_settings), make_series(every=12)
    pacs.stop()
    try:
        with store.run_gateway():
            receive_instances(store, chest)
            wait_until(lambda: get_pending_deliveries(store)[0].error, "a failure")
        assert len(get_stored_uids(store, chest)) == len(chest)
        publish_test_label(store, chest)
    finally:
        pacs.start()
    with new_store(**forward_settings).run_gateway():
        assert get_body_parts(wait_for_orthanc_copies(pacs, chest)) == {"CHEST"}


def test_refused_instance_is_retained_and_does_not_block_others(new_store, pacs, make_series):
    address = f"ORTHANC@127.0.0.1:{pacs.dicom_port}"
    store, chest = new_store(forward_to=address, forward_wait_s=0, forward_keep_s=0), make_series(every=12)
    chest[0].SOPClassUID = chest[0].file_meta.MediaStorageSOPClassUID = PRIVATE_CLASS
    receive_instances(store, chest)
    with store.run_gateway():
        wait_for_orthanc_copies(pacs, chest[1:])
        wait_until(lambda: get_pending_deliveries(store)[0].error, "the refusal")
    assert [item.instances for item in get_pending_deliveries(store)] == [
        1
    ] and "SOP class" in get_pending_deliveries(store)[0].error
    with new_store(forward_wait_s=0).run_gateway():  # STOW-RS accepts any SOP class.
        wait_for_orthanc_copies(pacs, chest)
        wait_until(lambda: not get_pending_deliveries(store), "an empty outbox")


def test_c_store_transcodes_unsupported_transfer_syntax(new_store, pacs, make_series):
    store, chest = new_store(forward_to=f"ORTHANC@127.0.0.1:{pacs.dicom_port}"), make_series(every=20)
    pixels = [item.PixelData for item in chest]
    syntaxes = [uid.JPEGLosslessSV1, uid.JPEG2000Lossless, uid.ExplicitVRBigEndian]
    receive_instances(store, list(map(builders.set_transfer_syntax, chest, syntaxes, strict=False)))
    publish_test_label(store, chest)
    with store.run_gateway():
        copies = wait_for_orthanc_copies(pacs, chest)
    assert [item.PixelData for item in copies] == pixels and get_body_parts(copies) == {"CHEST"}


def test_resent_instance_is_forwarded_again(new_store, pacs, make_series):
    store, chest = new_store(forward_wait_s=0), make_series(every=20)
    with store.run_gateway():
        for _ in range(2):
            pacs.clear()
            receive_instances(store, chest)
            wait_for_orthanc_copies(pacs, chest)
            wait_until(lambda: not get_pending_deliveries(store), "an empty outbox")


def test_two_versions_of_instance_are_forwarded_and_retained(new_store, pacs, make_series):
    store, chest = new_store(forward_keep_s=0), make_series(every=20)
    receive_instances(store, chest)
    chest[0].ImageComments = "second version"
    receive_instances(store, chest[:1])
    publish_test_label(store, chest)
    with store.run_gateway():
        wait_until(lambda: len(list(store.spool.instances.iterdir())) == 2, "all but the twins to go")
    assert get_stored_uids(store, chest) == [chest[0].SOPInstanceUID] and not get_pending_deliveries(store)


def test_series_received_with_forwarding_off_is_forwarded_unless_deleted(new_store, pacs, make_series):
    retained, deleted = make_series(every=20), make_series(every=20)
    receive_instances(new_store(forward_to=None), retained)
    receive_instances(store := new_store(forward_wait_s=0), deleted)
    store.deletion.delete_series(deleted[0].SeriesInstanceUID, "test", force=True)
    with store.run_gateway():
        wait_for_orthanc_copies(pacs, retained)
    with store.read_session() as session:
        assert session.scalars(select(Delivery.series_uid)).all() == [retained[0].SeriesInstanceUID]


def test_lease_of_dead_process_expires(new_store, pacs, make_series):
    store, chest = new_store(forward_wait_s=0), make_series(every=20)
    receive_instances(store, chest)
    with store.write_session() as session:
        session.execute(update(Delivery).values(leased_until=(until := time.time() + 0.5)))
    with store.run_gateway():
        wait_for_orthanc_copies(pacs, chest)
    assert time.time() > until


@pytest.mark.parametrize("database", ["sqlite", "postgresql"])
def test_concurrent_forwarders_send_each_instance_once(new_store, pacs, make_series, request, database):
    url = request.getfixturevalue("make_postgresql_url")() if database == "postgresql" else None
    stores, series = (
        [new_store(database_url=url) for _ in range(3)],
        [make_series(every=20) for _ in range(6)],
    )
    with ExitStack() as stack:
        for store in stores:
            stack.enter_context(store.run_gateway())
        for store, chest in zip(stores * 2, series, strict=True):
            receive_instances(store, chest)
            publish_test_label(store, chest)
        wait_until(lambda: not get_pending_deliveries(stores[0]), "an empty outbox")
    assert all(get_body_parts(wait_for_orthanc_copies(pacs, chest)) == {"CHEST"} for chest in series)
    with stores[0].read_session() as session:
        assert session.scalar(select(func.count()).where(AuditEntry.action == "forward")) == len(series)


def test_partly_forwarded_series_is_served_complete(new_store, pacs, make_series):
    store, datasets = new_store(), make_series(every=20)
    receive_instances(store, datasets)
    publish_test_label(store, datasets)
    pacs.store_files(map(builders.to_bytes, datasets[:2]))
    with closing(RetrievalService(store)) as retrieval:
        instances, series = (
            FederatedQuery(retrieval, QidoQuery(level, datasets[0].StudyInstanceUID), None, "").fetch_page()
            for level in ("instances", "series")
        )
    assert [len(instances)] == series[0]["00201209"]["Value"] == [len(datasets)]
