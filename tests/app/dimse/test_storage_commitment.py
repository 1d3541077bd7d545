"""Storage Commitment SCP, with Orthanc and pynetdicom as the scanner.

A scanner deletes committed instances, so a false success loses data.
"""

import queue
from contextlib import contextmanager

import pytest
from pydicom import uid
from pynetdicom import AE, evt
from pynetdicom.sop_class import StorageCommitmentPushModel as PUSH
from sqlalchemy import func, select

from bodyrange.store.tables import CommitmentRequest, DeliveryItem, StoredInstance
from bodyrange.workers.queue.executors import run_workers_and_maintenance
from tests import builders
from tests.fixtures.dimse_pacs import create_dimse_orthanc
from tests.fixtures.service import TIMEOUT_S, find_free_port, open_store, wait_until

COMMITMENT_INSTANCE_UID = "1.2.840.10008.1.20.1.1"
FAST_SETTINGS = {"dicom_callers": "CT1", "quiet_s": 0.05, "retry_s": 0.2}


class Scanner:
    def __init__(self):
        self.port, self.reports = find_free_port(), queue.Queue()
        self._entity = AE("CT1")
        self._entity.add_requested_context(PUSH)
        self._entity.add_requested_context(uid.CTImageStorage)
        self._entity.add_supported_context(PUSH, scu_role=False, scp_role=True)
        self._handlers = [(evt.EVT_N_EVENT_REPORT, self._on_report)]

    def _on_report(self, event):
        information = event.event_information
        committed = {item.ReferencedSOPInstanceUID for item in information.get("ReferencedSOPSequence", [])}
        failed = {
            item.ReferencedSOPInstanceUID: item.FailureReason
            for item in information.get("FailedSOPSequence", [])
        }
        self.reports.put((information.TransactionUID, event.event_type, committed, failed))
        return 0, None

    @contextmanager
    def listen(self):
        server = self._entity.start_server(("127.0.0.1", self.port), False, evt_handlers=self._handlers)
        yield
        server.shutdown()

    @contextmanager
    def open_association(self, store):
        address = "127.0.0.1", store.settings.dicom_port
        association = self._entity.associate(*address, ae_title="BODYRANGE", evt_handlers=self._handlers)
        yield association
        association.release()

    def wait_for_report(self):
        return self.reports.get(timeout=TIMEOUT_S)


def request_commitment(association, sop_uids, transaction_uid="1.2.3"):
    items = [
        builders.make_item(ReferencedSOPClassUID=uid.CTImageStorage, ReferencedSOPInstanceUID=sop_uid)
        for sop_uid in sop_uids
    ]
    action_information = builders.make_item(TransactionUID=transaction_uid, ReferencedSOPSequence=items)
    return association.send_n_action(action_information, 1, PUSH, COMMITMENT_INSTANCE_UID)[0].Status


def store_and_request_commitment(association, images, *extra_uids):
    assert {association.send_c_store(image).Status for image in images} == {0}
    sop_uids = {image.SOPInstanceUID for image in images}
    assert request_commitment(association, [*sop_uids, *extra_uids]) == 0
    return sop_uids


def get_attempt_count(store):
    with store.read_session() as session:
        return session.scalar(select(func.max(CommitmentRequest.attempt_count)))


@pytest.fixture
def scanner():
    return Scanner()


@pytest.fixture
def images(make_series):
    """MR images, which are forwarded without waiting for a label."""
    return make_series(every=20, Modality="MR")


def test_without_pacs_stored_instances_are_committed_on_same_association(scanner, images, tmp_path):
    with open_store(tmp_path, dicom_port=find_free_port(), **FAST_SETTINGS) as store, store.run_gateway():
        with scanner.open_association(store) as association:
            assert request_commitment(association, []) == 0x0115
            sent = store_and_request_commitment(association, images, "1.9")
            assert scanner.wait_for_report() == ("1.2.3", 2, sent, {"1.9": 0x0112})
            wait_until(lambda: get_attempt_count(store) is None, "the request to be closed")
        with store.read_session() as session:
            assert set(session.scalars(select(StoredInstance.is_committed))) == {True}


def test_report_waits_for_pacs_and_scanner_across_restarts(scanner, images, make_orthanc, tmp_path):
    pacs = make_orthanc()
    settings = FAST_SETTINGS | {
        "dicom_port": find_free_port(),
        "dicom_peers": f"CT1@127.0.0.1:{scanner.port}",
    }
    settings |= {"pacs_url": pacs.dicomweb_url, "forward_to": "dicomweb"}
    with scanner.listen(), open_store(tmp_path, **settings) as store, store.run_gateway():
        with scanner.open_association(store) as association:
            sent = store_and_request_commitment(association, images)
        wait_until(lambda: get_attempt_count(store) >= 2, "the request to be checked")
    assert scanner.reports.empty()

    with pacs, open_store(tmp_path, **settings) as store, store.run_gateway():
        wait_until(
            lambda: len(pacs.download_series(images[0].SeriesInstanceUID)) == len(images),
            "the PACS to have them",
        )
        previous_count = get_attempt_count(store)
        wait_until(
            lambda: get_attempt_count(store) >= previous_count + 2, "retries while the scanner is offline"
        )
        with scanner.listen():
            assert scanner.wait_for_report() == ("1.2.3", 1, sent, {})
            wait_until(lambda: get_attempt_count(store) is None, "the request to be closed")


def test_unforwarded_instances_fail_after_commitment_timeout(scanner, images, tmp_path):
    settings = {"forward_to": f"OFF@127.0.0.1:{find_free_port()}", "dicom_commitment_wait_s": 0.5}
    with (
        open_store(tmp_path, dicom_port=find_free_port(), **FAST_SETTINGS, **settings) as store,
        store.run_gateway(),
    ):
        with scanner.open_association(store) as association:
            sent = store_and_request_commitment(association, images)
        with scanner.open_association(store):  # The report is delivered on the scanner's next association.
            assert scanner.wait_for_report() == ("1.2.3", 2, set(), dict.fromkeys(sent, 0x0110))


def test_orthanc_receives_report_after_dimse_pacs_commits(images, make_orthanc, tmp_path):
    port = find_free_port()
    modalities = {"DicomModalities": {"us": ["BODYRANGE", "127.0.0.1", port]}}
    with (
        create_dimse_orthanc(make_orthanc, port, {"AllowFind": False}) as pacs,
        make_orthanc(DicomAet="CT1", **modalities) as scanner,
    ):
        settings = {"dicom_peers": f"CT1@127.0.0.1:{scanner.dicom_port}", "forward_to": pacs.dicom_url}
        with open_store(tmp_path, dicom_port=port, **FAST_SETTINGS, **settings) as store, store.run_gateway():
            scanner.store_files(map(builders.to_bytes, images))
            store_request = {"Resources": scanner.rest.get("/series").json(), "StorageCommitment": True}
            sent = scanner.rest.post("/modalities/us/store", json=store_request).raise_for_status().json()
            path = f"/storage-commitment/{sent['StorageCommitmentTransactionUID']}"
            wait_until(lambda: scanner.rest.get(path).json()["Status"] != "Pending", "the report")
        report = scanner.rest.get(path).json()
        assert (report["Status"], len(report["Success"])) == ("Success", len(images))
        assert len(pacs.download_series(images[0].SeriesInstanceUID)) == len(images)


def test_local_copy_is_purged_after_pacs_commitment_report(scanner, images, make_orthanc, tmp_path):
    def count_stored_instances():
        with store.read_session() as session:
            return session.scalar(select(func.count(StoredInstance.id)))

    settings = {
        "dicom_port": (port := find_free_port()),
        "forward_commitment": True,
        "queue": "threads",
        "workers": 1,
        "forward_keep_s": 0,
    }
    with (
        create_dimse_orthanc(make_orthanc, port) as pacs,
        open_store(tmp_path, forward_to=pacs.dicom_url, **FAST_SETTINGS, **settings) as store,
        store.run_gateway(),
        run_workers_and_maintenance(store),
    ):
        with scanner.open_association(store) as association:
            assert {association.send_c_store(image).Status for image in images} == {0}
        wait_until(lambda: count_stored_instances() == 0, "the local copy to be purged")
        with store.read_session() as session:
            assert set(session.scalars(select(DeliveryItem.state))) == {"committed"}
