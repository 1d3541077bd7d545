"""Storage Commitment requests to the PACS, and the commitments to modalities that depend on them."""

import pytest

from bodyrange.archive.retention import InstancePurger
from bodyrange.archive.storage_commitment import CommitmentVerifier, record_commitment_report
from bodyrange.errors import BodyrangeError
from bodyrange.store import outbox
from tests.fixtures.service import wait_until
from tests.workers.outbox.driver import (
    count_spool_files,
    get_pending_deliveries,
    get_stored_uids,
    load_received_series,
    publish_test_label,
    receive_instances,
    wait_for_copies,
)


@pytest.fixture
def chest(make_series):
    return make_series(every=20)


@pytest.fixture
def new_committing_store(new_store, faulty_pacs, chest):
    def create_store():
        return new_store(
            pacs_url=None, forward_to=faulty_pacs.address, forward_commitment=True, forward_keep_s=0
        )

    receive_instances(store := create_store(), chest)
    publish_test_label(store, chest)
    return create_store


def get_confirmed_uids(store, datasets):
    references = [(dataset.SOPClassUID, dataset.SOPInstanceUID) for dataset in datasets]
    return CommitmentVerifier(store).confirm_instances(references)


def get_sop_uids(datasets):
    return {dataset.SOPInstanceUID for dataset in datasets}


def test_report_on_same_association_purges_files(new_committing_store, chest):
    with (store := new_committing_store()).run_gateway():
        wait_until(lambda: not count_spool_files(store), "an empty spool")
    assert get_confirmed_uids(store, chest) == get_sop_uids(chest) and not get_pending_deliveries(store, None)


def test_files_are_retained_until_report_and_failed_instance_is_resent(
    new_committing_store, faulty_pacs, chest
):
    faulty_pacs.reports_immediately = False
    with (store := new_committing_store()).run_gateway():
        wait_until(lambda: faulty_pacs.commitment_requests, "a request")
        wait_until(
            lambda: get_pending_deliveries(store, outbox.COMMITMENT_DESTINATION)[0].error,
            "it to be asked again",
        )
    assert (
        count_spool_files(store)
        == get_pending_deliveries(store, outbox.COMMITMENT_DESTINATION)[0].instances
        == len(chest)
    )
    assert not get_confirmed_uids(store, chest)

    lost, transaction_uid = (
        faulty_pacs.stored.pop(chest[0].SOPInstanceUID),
        faulty_pacs.commitment_requests[0].TransactionUID,
    )
    with store.write_session() as session:
        assert not record_commitment_report(session, "1.2.3.4", get_sop_uids(chest), [])
        assert record_commitment_report(
            session, transaction_uid, get_sop_uids(chest[1:]), [lost.SOPInstanceUID]
        )
        outbox.retry_deliveries(session, outbox.PACS_DESTINATION, None)
    assert get_confirmed_uids(store, chest) == get_sop_uids(chest[1:])
    with new_committing_store().run_gateway():
        wait_for_copies(faulty_pacs, chest)
        wait_until(
            lambda: get_stored_uids(store, chest) == [lost.SOPInstanceUID], "the committed files to go"
        )
        faulty_pacs.reports_immediately = True
        wait_until(lambda: not count_spool_files(store), "an empty spool")


def test_commitment_confirms_only_instances_in_pacs(new_store, make_orthanc, make_series, chest):
    with make_orthanc() as pacs:
        store = new_store(pacs_url=pacs.dicomweb_url, forward_keep_s=0)
        receive_instances(store, chest)
        publish_test_label(store, chest)
        assert not get_confirmed_uids(store, chest)
        with store.run_gateway():
            wait_until(lambda: not count_spool_files(store), "an empty spool")
        assert get_confirmed_uids(store, chest + make_series(every=30)) == get_sop_uids(chest)
        pacs.clear()
        assert not get_confirmed_uids(store, chest)


def test_retention_without_pacs_keeps_committed_instances(new_store, chest):
    store = new_store(pacs_url=None, forward_to=None, retention_s=1e-3)
    receive_instances(store, chest)
    assert get_confirmed_uids(store, chest[:1]) == get_sop_uids(chest[:1])
    publish_test_label(store, chest)
    with store.run_gateway():
        wait_until(lambda: load_received_series(store, chest).is_stable, "the series to settle")
    InstancePurger(store).purge_expired()
    assert get_stored_uids(store, chest) == [chest[0].SOPInstanceUID]


def test_commitment_with_dicomweb_pacs_is_rejected(new_store):
    with pytest.raises(BodyrangeError, match="dicom://"), new_store(forward_commitment=True).run_gateway():
        pass
