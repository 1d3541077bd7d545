"""Forwarding of MR with ``fill_mr_tags``."""

from pydicom import uid

from tests.workers.outbox.driver import get_body_parts, publish_test_label, receive_instances, wait_for_copies


def test_mr_without_body_part_waits_for_its_label_on_request(new_store, faulty_pacs, make_series):
    store, tags = new_store(fill_mr_tags=True), {"Modality": "MR", "SOPClassUID": uid.MRImageStorage}
    empty, stated = make_series(every=30, **tags), make_series(every=30, BodyPartExamined="KNEE", **tags)
    with store.run_gateway():
        receive_instances(store, empty + stated)
        assert get_body_parts(wait_for_copies(faulty_pacs, stated)) == {"KNEE"}
        publish_test_label(store, empty, series={"modality": "MR"})
        assert get_body_parts(wait_for_copies(faulty_pacs, empty)) == {"CHEST"}
