"""An acknowledged image is deleted only on proof that the PACS has it."""

import os
from contextlib import ExitStack, closing
from types import SimpleNamespace

import pytest
from sqlalchemy import select

from bodyrange.archive.recovery import reconcile_spool
from bodyrange.archive.retention import InstancePurger
from bodyrange.archive.storage_commitment import CommitmentVerifier
from bodyrange.errors import BodyrangeError
from bodyrange.store import instances, ledger, outbox
from bodyrange.store.tables import AuditEntry
from tests import builders
from tests.archive.test_ingest import count_stored_files, upload_datasets
from tests.workers.outbox.driver import get_pending_deliveries, receive_instances
from tests.workers.outbox.stepped_gateway import SteppedGateway, Version

FIRST, NEIGHBOUR = Version(), Version(sop_number=2)
CHANGED = FIRST._replace(pixel_value=1)
FOREIGN = FIRST._replace(patient_id="B", pixel_value=1)
FOREIGN_SERIES = FOREIGN._replace(series_number=3)


@pytest.fixture
def new_gateway(faulty_pacs, tmp_path):
    faulty_pacs.is_searchable = True
    with ExitStack() as stack:
        yield lambda **settings: stack.enter_context(
            closing(SteppedGateway(tmp_path, faulty_pacs, **settings))
        )


@pytest.fixture
def gateway(new_gateway):
    return new_gateway()


def forward_versions(gateway, *versions):
    gateway.receive(*versions)
    gateway.drain()


def assert_only_copy(delete):
    with pytest.raises(BodyrangeError, match="force=true") as raised:
        delete(FIRST.series_uid, "operator")
    assert raised.value.code == "only_copy"


def test_restored_database_does_not_remove_later_series(gateway, faulty_pacs, caplog):
    backup, faulty_pacs.fault = gateway.back_up_database(), lambda _: "error"
    forward_versions(gateway, FIRST, NEIGHBOUR)
    gateway.restore_database(backup)
    assert gateway.list_disk_versions() == {FIRST, NEIGHBOUR} and "Ingested 2 instances" in caplog.text
    faulty_pacs.fault = lambda _: None
    gateway.drain()
    assert (gateway.list_pacs_versions(), gateway.list_disk_versions()) == ({FIRST, NEIGHBOUR}, set())


def test_restored_database_with_purged_files_accepts_resent_series(gateway):
    gateway.receive(FIRST)
    backup = gateway.back_up_database()
    gateway.drain()
    gateway.restore_database(backup)
    forward_versions(gateway, FIRST)
    assert not get_pending_deliveries(gateway.store) and not gateway.list_disk_versions()


def test_restored_ledger_does_not_release_version_overwritten_since_backup(gateway, faulty_pacs):
    faulty_pacs.overwrites = True
    gateway.receive(FIRST)
    gateway.step()
    backup = gateway.back_up_database()
    forward_versions(gateway, CHANGED)
    assert gateway.list_disk_versions() == {FIRST}
    gateway.restore_database(backup)
    gateway.drain()
    assert (gateway.list_pacs_versions(), gateway.list_disk_versions()) == ({CHANGED}, {FIRST})


def test_unknown_upload_is_quarantined_until_it_expires_and_never_forwarded(gateway):
    spool, backup = gateway.store.spool, gateway.back_up_database()
    upload_datasets(gateway.store, "job", [FIRST.to_dataset()])
    (spool.instances / "0123abcd.dcm").write_bytes(builders.to_bytes(NEIGHBOUR.to_dataset()))
    gateway.restore_database(backup)
    gateway.drain()
    assert (gateway.list_pacs_versions(), gateway.list_disk_versions()) == (set(), {FIRST, NEIGHBOUR})
    for path in spool.quarantine.iterdir():
        os.utime(path, (0, 0))
    reconcile_spool(gateway.store)
    assert gateway.list_disk_versions() == {NEIGHBOUR}


def test_crash_before_unlink_does_not_bring_deleted_series_back(gateway, monkeypatch):
    gateway.receive(FIRST)
    monkeypatch.setattr(gateway.store.spool, "delete_files", lambda _: None)
    gateway.store.deletion.delete_series(FIRST.series_uid, "operator", force=True)
    gateway.restart()
    assert not gateway.list_disk_versions()


@pytest.mark.parametrize("second", [CHANGED, FOREIGN_SERIES], ids=["changed pixels", "other series"])
def test_version_that_pacs_ignores_is_retained_listed_and_not_committed(gateway, faulty_pacs, second):
    forward_versions(gateway, FIRST)
    assert gateway.is_committed(FIRST) and not gateway.list_disk_versions()
    forward_versions(gateway, second)
    assert gateway.list_pacs_versions() == {FIRST} and second in gateway.list_disk_versions()
    assert not gateway.is_committed(second)
    ((refusal,),) = (delivery.refused for delivery in get_pending_deliveries(gateway.store))
    assert refusal.sop_uid == second.sop_uid and "another image" in refusal.error

    faulty_pacs.stored.clear()
    with gateway.store.write_session() as session:
        outbox.retry_deliveries(session, outbox.PACS_DESTINATION, None)
    gateway.drain()
    assert (gateway.list_pacs_versions(), gateway.list_disk_versions()) == ({second}, {FIRST})


@pytest.mark.parametrize("second", [CHANGED, FOREIGN_SERIES], ids=["changed pixels", "other series"])
def test_purged_version_is_retrieved_before_pacs_overwrites_it(gateway, faulty_pacs, second):
    faulty_pacs.overwrites = True
    forward_versions(gateway, FIRST)
    forward_versions(gateway, second)
    gateway.restart()
    gateway.drain()
    assert (gateway.list_pacs_versions(), gateway.list_disk_versions()) == ({second}, {FIRST})
    with gateway.store.read_session() as session:
        assert ledger.list_retained_series(session) == [
            ledger.RetainedSeries(FIRST.series_uid, FIRST.study_uid, 1)
        ]


def test_second_version_is_forwarded_and_retained_if_pacs_cannot_be_queried(new_gateway, faulty_pacs):
    gateway = new_gateway(pacs_url=None, forward_to=faulty_pacs.address)
    forward_versions(gateway, FIRST)
    forward_versions(gateway, CHANGED)
    assert len(faulty_pacs.requests) == 2 and gateway.list_disk_versions() == {CHANGED}
    assert_only_copy(gateway.store.deletion.delete_series)


@pytest.mark.parametrize(("existing", "retained"), [(FIRST, set()), (CHANGED, {FIRST, CHANGED})])
def test_image_that_reached_pacs_by_another_path_is_compared(gateway, faulty_pacs, existing, retained):
    faulty_pacs.store(existing.to_dataset())
    forward_versions(gateway, FIRST)
    assert gateway.list_disk_versions() == retained


def test_orthanc_keeps_first_version_so_second_is_retained(new_gateway, orthanc):
    gateway = new_gateway(pacs_url=orthanc.dicomweb_url)
    forward_versions(gateway, FIRST, NEIGHBOUR)
    forward_versions(gateway, CHANGED, NEIGHBOUR)
    assert CHANGED in gateway.list_disk_versions() and NEIGHBOUR not in gateway.list_disk_versions()
    assert gateway.is_committed(NEIGHBOUR) and not gateway.is_committed(CHANGED)
    orthanc.clear()


@pytest.mark.parametrize("is_abandoned", [False, True])
def test_delete_series_that_pacs_is_owed_needs_force(gateway, faulty_pacs, is_abandoned):
    store, faulty_pacs.refusals[FIRST.sop_uid] = gateway.store, 0xA700
    forward_versions(gateway, FIRST)
    if is_abandoned:
        with store.write_session() as session:
            assert outbox.abandon_deliveries(session, outbox.PACS_DESTINATION, FIRST.series_uid)
    assert_only_copy(store.deletion.delete_series)
    assert gateway.list_disk_versions() == {FIRST}
    store.deletion.delete_series(FIRST.series_uid, "operator", force=True)
    with store.read_session() as session:
        assert session.scalar(select(AuditEntry.principal).filter_by(action="force_delete")) == "operator"
        assert not ledger.list_entries(session) and not gateway.list_disk_versions()


def test_delete_series_without_pacs_needs_force_only_if_committed(any_store):
    receive_instances(any_store, [dataset := FIRST.to_dataset()])
    any_store.deletion.delete_series(FIRST.series_uid, "operator")
    receive_instances(any_store, [dataset])
    assert CommitmentVerifier(any_store).confirm_instances([(dataset.SOPClassUID, FIRST.sop_uid)])
    assert_only_copy(any_store.deletion.delete_series)


def test_deleting_conflict_does_not_release_overwritten_image(gateway, faulty_pacs):
    faulty_pacs.overwrites = True
    gateway.receive(FIRST, NEIGHBOUR, FOREIGN)
    assert_only_copy(gateway.store.deletion.delete_conflict)
    gateway.drain()
    gateway.store.deletion.delete_conflict(FIRST.series_uid, "operator")
    gateway.drain()
    assert (gateway.list_pacs_versions(), gateway.list_disk_versions()) == ({FOREIGN, NEIGHBOUR}, {FIRST})


@pytest.mark.parametrize("fault", ["error", "abort"])
def test_duplicate_status_after_failed_request_is_not_delivery(new_gateway, faulty_pacs, fault):
    gateway = new_gateway(**{"pacs_url": None, "forward_to": faulty_pacs.address} if fault == "abort" else {})
    faulty_pacs.store(CHANGED.to_dataset())
    faults, faulty_pacs.duplicate_status, faulty_pacs.is_searchable = [fault], 0x0111, False
    faulty_pacs.fault = lambda _: faults and faults.pop()
    forward_versions(gateway, FIRST)
    assert gateway.list_disk_versions() == {FIRST} and get_pending_deliveries(gateway.store)[0].refused


def test_deleting_job_keeps_images_of_second_upload(any_store):
    upload_datasets(any_store, "first", [FIRST.to_dataset(), NEIGHBOUR.to_dataset()])
    upload_datasets(any_store, "second", [FIRST.to_dataset()])
    for job_id, expected_count in [("first", 1), ("second", 0)]:
        with any_store.write_session() as session:
            instances.release_upload(any_store.spool, session, job_id)
        assert count_stored_files(any_store) == expected_count


def test_delivered_files_are_purged_before_intake_is_refused(new_gateway, monkeypatch):
    gateway = new_gateway(min_free_bytes=1 << 30)
    spool, store = gateway.store.spool, gateway.store
    spool.reclaim_space = InstancePurger(store).reclaim_space
    monkeypatch.setattr(
        "shutil.disk_usage",
        lambda _: SimpleNamespace(free=(1 << 30) + 1500 - 1000 * count_stored_files(store)),
    )
    gateway.receive(FIRST)
    for _ in range(3):
        gateway.step()
    assert gateway.list_disk_versions() == {FIRST}
    spool.check_free_space(1000)
    assert not gateway.list_disk_versions()


@pytest.mark.parametrize("overwrites", [False, True])
def test_foreign_image_under_shared_uid_does_not_break_retrieval(gateway, faulty_pacs, overwrites):
    faulty_pacs.overwrites = overwrites
    forward_versions(gateway, FIRST, NEIGHBOUR)
    forward_versions(gateway, FOREIGN)
    assert sorted(gateway.retrieve_study(FIRST.study_uid)) == [FIRST, NEIGHBOUR]


def test_patient_id_corrected_in_pacs_does_not_break_retrieval(gateway, faulty_pacs):
    forward_versions(gateway, FIRST, NEIGHBOUR)
    for dataset in faulty_pacs.stored.values():
        dataset.PatientID = "B"
    corrected = [version._replace(patient_id="B") for version in (FIRST, NEIGHBOUR)]
    forward_versions(gateway, corrected[0])
    assert sorted(gateway.retrieve_study(FIRST.study_uid)) == corrected
    gateway.drain()
    assert not gateway.list_disk_versions()
