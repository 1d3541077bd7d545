"""Leasing and dispatch of due deliveries, with exponential backoff. Safe with any number of processes."""

import logging
import threading
import time
import uuid
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import NamedTuple

from sqlalchemy import ColumnElement, or_, select, true, update
from sqlalchemy.orm import Session

from bodyrange.store.database import Database
from bodyrange.store.leases import INITIAL_BACKOFF_S, acquire_leases, compute_backoff_s
from bodyrange.store.storage_errors import translate_storage_error
from bodyrange.store.tables import Delivery, ReceivedSeries, RoutingTask
from bodyrange.workers.runtime import run_periodically

log = logging.getLogger(__name__)

THREADS_PER_DESTINATION = 4
"""Each destination has its own threads, so that an unavailable one does not block the others."""
OUTBOX_POLL_INTERVAL_S = 0.1
LEASE_S = 6.0
"""The lease duration, after which another process takes over the deliveries of a dead one."""


class DeliveryClaim(NamedTuple):
    """A delivery that this process has leased."""

    delivery_id: int
    series_uid: str
    has_low_priority: bool
    """True for a retry, and for a delivery of an on-demand send or a backfill."""
    lease_owner: str


def get_leased_delivery(session: Session, claim: DeliveryClaim) -> Delivery | None:
    """Return the claimed delivery, or None if it was deleted or another dispatcher has leased it since."""
    delivery = session.get(Delivery, claim.delivery_id)
    return delivery if delivery and delivery.lease_owner == claim.lease_owner else None


@contextmanager
def postpone_on_error(
    database: Database, table: type[ReceivedSeries | RoutingTask], series_uid: str, delay_s: float
) -> Iterator[None]:
    """If the block raises, log the error and postpone the series' row of ``table`` by ``delay_s``.

    The caller continues with its other series. Open the block's transaction inside this one.
    """
    try:
        yield
    except Exception as error:
        if translate_storage_error(error):
            raise
        log.exception("Processing of the %s of series %s failed.", table.__name__, series_uid)
        with database.write_session(series_uid) as session:
            session.execute(
                update(table).filter_by(series_uid=series_uid).values(due_at=time.time() + delay_s)
            )


def schedule_retry(delivery: Delivery, error: str, retry_s: float) -> None:
    """Record ``error`` on ``delivery``, and postpone it by a backoff delay of at most ``retry_s``."""
    if error != delivery.error:
        log.warning(
            "Delivery of series %s to %s will be retried: %s",
            delivery.series_uid,
            delivery.destination,
            error,
        )
    delivery.due_at = time.time() + compute_backoff_s(delivery.failures, retry_s)
    delivery.failures, delivery.error = delivery.failures + 1, error


class OutboxDispatcher:
    """Leases one destination's due deliveries, and processes each on its own thread.

    Args:
        database: The database.
        destination: The destination's name in the outbox table.
        process_delivery: Performs one short step of a delivery and sets its ``due_at``. Returns False
            if the destination failed.
        build_condition: Returns a condition that a delivery must meet to be leased.
    """

    def __init__(
        self,
        database: Database,
        destination: str,
        process_delivery: Callable[[DeliveryClaim], bool],
        build_condition: Callable[[], ColumnElement[bool]] = true,
    ) -> None:
        self._build_condition, self._lease_owner = build_condition, uuid.uuid4().hex
        self._database, self._destination, self._process_delivery = database, destination, process_delivery
        self._active: dict[DeliveryClaim, threading.Thread] = {}
        self._finished: list[DeliveryClaim] = []
        self._wake_event = threading.Event()
        self._renewed_at = 0.0

    @contextmanager
    def run(self) -> Iterator[None]:
        """Dispatch deliveries until the block ends, then release their leases."""
        with run_periodically(
            f"outbox {self._destination}",
            self._dispatch,
            OUTBOX_POLL_INTERVAL_S,
            wake_event=self._wake_event,
        ):
            yield
        # Batches that are unfinished after 1 s are resent by the next lease holder, which is harmless.
        deadline = time.monotonic() + 1
        for thread in self._active.values():
            thread.join(max(0.0, deadline - time.monotonic()))
        self._set_leases(list(self._active), 0.0)

    def _dispatch(self) -> None:
        if finished := self._finished[:]:
            self._set_leases(finished, 0.0)
            del self._finished[: len(finished)]
            for claim in finished:
                del self._active[claim]
        if (now := time.time()) > self._renewed_at + LEASE_S / 3:
            self._set_leases(list(self._active), now + LEASE_S)
            self._renewed_at = now
        for claim in self._claim_due_deliveries():
            self._active[claim] = threading.Thread(target=self._process_claim, args=[claim], daemon=True)
            self._active[claim].start()

    def _claim_due_deliveries(self) -> list[DeliveryClaim]:
        """Lease due deliveries: new ones, then retries, then bulk. One thread is reserved for new ones."""
        now = time.time()
        is_due = Delivery.due_at <= now
        is_bulk = or_(Delivery.run_id.is_not(None), Delivery.origin == "backfill")
        query = select(Delivery.id, Delivery.series_uid, is_bulk | (Delivery.failures > 0))
        query = query.where(Delivery.destination == self._destination, self._build_condition())
        query = query.where(is_due, Delivery.leased_until <= now)
        query = query.where(Delivery.id.not_in([claim.delivery_id for claim in self._active]))
        query = query.order_by(is_bulk, Delivery.failures > 0, Delivery.due_at).limit(
            THREADS_PER_DESTINATION - len(self._active)
        )
        with self._database.read_session() as session:
            candidates = [DeliveryClaim(*row, self._lease_owner) for row in session.execute(query)]
        capacity = THREADS_PER_DESTINATION - 1 - sum(claim.has_low_priority for claim in self._active)
        low_priority_claims = [claim for claim in candidates if claim.has_low_priority][:capacity]
        candidates = [claim for claim in candidates if not claim.has_low_priority] + low_priority_claims
        if not candidates:
            return []
        with self._database.write_session(*(claim.series_uid for claim in candidates)) as session:
            is_candidate = Delivery.id.in_([claim.delivery_id for claim in candidates])
            leased_ids = acquire_leases(
                session, Delivery.id, Delivery.leased_until, LEASE_S, is_due, is_candidate
            )
            statement = update(Delivery).where(Delivery.id.in_(leased_ids))
            session.execute(statement.values(lease_owner=self._lease_owner))
        return [claim for claim in candidates if claim.delivery_id in leased_ids]

    def _process_claim(self, claim: DeliveryClaim) -> None:
        try:
            if not self._process_delivery(claim):
                # Limits the request rate to a failing peer, whatever the backlog.
                time.sleep(INITIAL_BACKOFF_S)
        except Exception as error:
            storage_error = translate_storage_error(error)
            message = "Delivery of series %s to %s failed. %s"
            log.error(
                message, claim.series_uid, self._destination, storage_error or "", exc_info=not storage_error
            )
            time.sleep(LEASE_S)
        finally:
            self._finished.append(claim)
            self._wake_event.set()

    def _set_leases(self, claims: list[DeliveryClaim], until: float) -> None:
        if claims:
            with self._database.write_session(*(claim.series_uid for claim in claims)) as session:
                statement = update(Delivery).filter_by(lease_owner=self._lease_owner)
                statement = statement.where(Delivery.id.in_([claim.delivery_id for claim in claims]))
                session.execute(statement.values(leased_until=until))
