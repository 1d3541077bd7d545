"""Ownership of outbox leases, and the order in which deliveries are leased."""

import threading
import time

from sqlalchemy import update

from bodyrange.store import outbox
from bodyrange.store.tables import Delivery
from bodyrange.workers.outbox.dispatcher import THREADS_PER_DESTINATION, OutboxDispatcher, get_leased_delivery
from tests.fixtures.service import wait_until


def test_former_owner_can_neither_release_lease_nor_record_outcome(store):
    claims, resume_event, expires_at = [], threading.Event(), time.time() + 1000
    with store.write_session() as session:
        outbox.get_or_create_delivery(session, "1.2.3", "ai", due_at=0.0)

    def process_delivery(claim):
        claims.append(claim)
        return resume_event.wait()

    with OutboxDispatcher(store.database, "ai", process_delivery).run():
        wait_until(lambda: claims, "the claim")
        with store.write_session() as session:
            assert get_leased_delivery(session, claims[0])
            session.execute(update(Delivery).values(lease_owner="other process", leased_until=expires_at))
        resume_event.set()
    with store.read_session() as session:
        assert get_leased_delivery(session, claims[0]) is None
        assert outbox.find_delivery(session, "1.2.3", "ai").leased_until == expires_at


def test_bulk_deliveries_leave_one_thread_for_new_series(store):
    series_uids, resume_event = [], threading.Event()
    with store.write_session() as session:
        for number in range(10):
            outbox.get_or_create_delivery(session, f"1.{number}", "ai", due_at=0.0, run_id="run")

    def process_delivery(claim):
        series_uids.append(claim.series_uid)
        return resume_event.wait()

    with OutboxDispatcher(store.database, "ai", process_delivery).run():
        wait_until(lambda: len(series_uids) >= THREADS_PER_DESTINATION - 1, "the bulk deliveries")
        with store.write_session() as session:
            outbox.get_or_create_delivery(session, "2.0", "ai", due_at=time.time())
        wait_until(lambda: "2.0" in series_uids, "the new delivery")
        assert len(series_uids) == THREADS_PER_DESTINATION
        resume_event.set()
