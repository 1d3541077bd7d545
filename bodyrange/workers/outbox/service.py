"""Start-up of the configured outbox dispatchers, and the gateway's periodic tasks."""

import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, closing, contextmanager
from functools import partial

from sqlalchemy import ColumnElement, select, true, update

from bodyrange.archive.completeness import StabilityMonitor
from bodyrange.archive.recovery import restore_contested_versions
from bodyrange.archive.retention import InstancePurger
from bodyrange.archive.retrieval.service import RetrievalService
from bodyrange.archive.routes_file import RoutesFile
from bodyrange.archive.storage_commitment import find_commitment_scp
from bodyrange.archive.study_owner import ConflictMonitor
from bodyrange.errors import BodyrangeError
from bodyrange.io.dicom_attributes import CT_SOP_CLASSES
from bodyrange.pacs import PacsClient
from bodyrange.pacs.connection import Destination
from bodyrange.pacs.http_client import HttpClient
from bodyrange.pacs.sender import Sender
from bodyrange.store import outbox
from bodyrange.store.context import AppContext
from bodyrange.store.database import Database
from bodyrange.store.spool import update_disk_reserve
from bodyrange.store.tables import Delivery, DeliveryItem, ReceivedSeries, StoredInstance
from bodyrange.workers.outbox.dispatcher import OUTBOX_POLL_INTERVAL_S, OutboxDispatcher, postpone_on_error
from bodyrange.workers.outbox.duplicates import DuplicateResolver
from bodyrange.workers.outbox.forwarder import Forwarder
from bodyrange.workers.outbox.notifications import (
    WEBHOOK_TIMEOUT_S,
    post_webhook_event,
    request_pacs_commitment,
)
from bodyrange.workers.outbox.prefetch import PriorPrefetcher
from bodyrange.workers.outbox.routing import Router
from bodyrange.workers.outbox.send_runs import advance_runs
from bodyrange.workers.runtime import run_periodically

_MAX_SERIES_PER_POLL = 100
_SLOW_POLL_INTERVAL_S = 60
_ROUTES_FILE_POLL_INTERVAL_S = 0.5
_SEND_RUN_POLL_INTERVAL_S = 0.25
_CONFLICT_POLL_INTERVAL_S = 5


@contextmanager
def run_outbox(context: AppContext, routes_file: RoutesFile) -> Iterator[None]:
    """Run forwarding, routing, Storage Commitment, the webhook and retention until the block ends."""
    database, spool, settings = context.database, context.spool, context.settings
    commitment_destination = find_commitment_scp(settings)
    if settings.forward_commitment and commitment_destination is None:
        message = (
            "BODYRANGE_FORWARD_COMMITMENT needs BODYRANGE_FORWARD_TO, and a dicom:// address for the PACS."
        )
        raise BodyrangeError("bad_setting", message)
    restore_contested_versions(context)
    purger = InstancePurger(context)
    spool.reclaim_space = purger.reclaim_space
    with ExitStack() as stack:
        pacs = None
        if settings.pacs_url:
            pacs = stack.enter_context(PacsClient(settings, spool.root))
            check_conflicts = ConflictMonitor(context, pacs).check_studies
            interval_s = min(settings.retry_s, _CONFLICT_POLL_INTERVAL_S)
            stack.enter_context(run_periodically("UID conflicts", check_conflicts, interval_s))

        if settings.forward_to:
            resume_forwarding(database)
            destination = Destination.from_forward_settings(settings)
            stack.enter_context(_run_forwarder(context, outbox.PACS_DESTINATION, destination, pacs))
        if commitment_destination:
            request_commitment = partial(request_pacs_commitment, database, commitment_destination, settings)
            stack.enter_context(
                OutboxDispatcher(database, outbox.COMMITMENT_DESTINATION, request_commitment).run()
            )
        if settings.routes:
            stack.enter_context(_run_routes(context, routes_file, pacs))
        # Runs even without routes: a task left by an earlier process would prevent purging its series' files.
        interval_s = OUTBOX_POLL_INTERVAL_S if settings.routes else _SLOW_POLL_INTERVAL_S
        stack.enter_context(
            run_periodically("routing", Router(context, routes_file).process_due_tasks, interval_s)
        )
        if settings.webhook_url:
            client = HttpClient(settings.webhook_url, None, WEBHOOK_TIMEOUT_S)
            post_event = partial(post_webhook_event, database, settings, client)
            stack.enter_context(OutboxDispatcher(database, outbox.WEBHOOK_DESTINATION, post_event).run())

        check_series = partial(process_due_series, context, StabilityMonitor(spool, settings), purger)
        stack.enter_context(run_periodically("received series", check_series, OUTBOX_POLL_INTERVAL_S))
        if settings.retention_s:
            interval_s = min(_SLOW_POLL_INTERVAL_S, settings.retention_s / 4)
            stack.enter_context(run_periodically("retention", purger.purge_expired, interval_s))
        yield


@contextmanager
def _run_forwarder(
    context: AppContext,
    name: str,
    destination: Destination,
    pacs: PacsClient | None,
    build_condition: Callable[[], ColumnElement[bool]] = true,
) -> Iterator[None]:
    """Send the deliveries to the destination ``name`` that meet ``build_condition()``, until the block ends."""
    with ExitStack() as stack:
        client = pacs if name == outbox.PACS_DESTINATION else None
        client = client or stack.enter_context(PacsClient(context.settings, context.spool.root, destination))
        sender = stack.enter_context(closing(Sender(destination)))
        forwarder = Forwarder(
            sender, DuplicateResolver(context.database, context.spool, client), pacs, context
        )
        with OutboxDispatcher(context.database, name, forwarder.process_delivery, build_condition).run():
            yield


@contextmanager
def _run_routes(context: AppContext, routes_file: RoutesFile, pacs: PacsClient | None) -> Iterator[None]:
    """Run prefetching, on-demand sends, and one forwarder for each destination that the routes file has."""
    forwarders: dict[tuple[str, Destination], ExitStack] = {}

    def update_forwarders(destinations: set[tuple[str, Destination]]) -> None:
        for key in forwarders.keys() - destinations:
            forwarders.pop(key).close()
        for key in destinations - forwarders.keys():
            with ExitStack() as forwarder_stack:
                build_condition = partial(
                    lambda key: routes_file.config.build_authorized_condition(*key), key
                )
                forwarder_stack.enter_context(_run_forwarder(context, *key, pacs, build_condition))
                forwarders[key] = forwarder_stack.pop_all()

    def reload_routes() -> None:
        routes_file.reload_if_changed()
        update_forwarders(set(routes_file.config.destinations.items()))

    with ExitStack() as stack:
        stack.callback(update_forwarders, set())
        reload_routes()
        stack.enter_context(run_periodically("routes file", reload_routes, _ROUTES_FILE_POLL_INTERVAL_S))
        retrieval_service = stack.enter_context(closing(RetrievalService(context)))
        search_priors = PriorPrefetcher(context, retrieval_service, routes_file).process_delivery
        stack.enter_context(
            OutboxDispatcher(context.database, outbox.PRIOR_SEARCH_DESTINATION, search_priors).run()
        )
        advance = partial(advance_runs, context, routes_file)
        stack.enter_context(run_periodically("on-demand sends", advance, _SEND_RUN_POLL_INTERVAL_S))
        yield


def resume_forwarding(database: Database) -> None:
    """Queue instances that were received while forwarding was off, and reschedule under the current settings."""
    queued = select(DeliveryItem.id).join(Delivery).where(DeliveryItem.instance_id == StoredInstance.id)
    unqueued = (
        StoredInstance.upload.is_(None),
        ~queued.where(Delivery.destination == outbox.PACS_DESTINATION).exists(),
    )
    with database.read_session() as session:
        series_uids = session.scalars(select(StoredInstance.series_uid).where(*unqueued).distinct()).all()
    for series_uid in series_uids:
        with database.write_session(series_uid) as session:
            query = select(StoredInstance).filter_by(series_uid=series_uid).where(*unqueued)
            if stored_instances := session.scalars(query.order_by(StoredInstance.id)).all():
                items = [
                    {
                        "instance_id": row.id,
                        "sop_uid": row.sop_uid,
                        "sop_class_uid": row.sop_class_uid,
                        "needs_label": row.sop_class_uid in CT_SOP_CLASSES,
                    }
                    for row in stored_instances
                ]
                outbox.enqueue_for_pacs(session, stored_instances[0].study_uid, series_uid, items, 0.0)
    with database.write_session() as session:
        outbox.mark_deliveries_due(
            session, Delivery.destination == outbox.PACS_DESTINATION, Delivery.due_at.is_not(None)
        )
        has_stored_instances = ReceivedSeries.series_uid.in_(select(StoredInstance.series_uid))
        session.execute(update(ReceivedSeries).where(has_stored_instances).values(due_at=time.time()))


def process_due_series(
    context: AppContext, stability_monitor: StabilityMonitor, purger: InstancePurger
) -> None:
    """Advance each due received series: check whether it is stable or, if it is, purge its files.

    Each step is one transaction, so any number of processes may call this.
    """
    database, settings = context.database, context.settings
    update_disk_reserve(settings.data_dir)
    if purger.is_low_on_space():
        purger.reclaim_space()
    is_due = ReceivedSeries.due_at <= time.time()
    with database.read_session() as session:
        query = (
            select(ReceivedSeries.series_uid)
            .where(is_due)
            .order_by(ReceivedSeries.due_at)
            .limit(_MAX_SERIES_PER_POLL)
        )
        series_uids = session.scalars(query).all()
    for series_uid in series_uids:
        with (
            postpone_on_error(database, ReceivedSeries, series_uid, settings.retry_s),
            database.write_session(series_uid) as session,
        ):
            series = session.scalar(select(ReceivedSeries).filter_by(series_uid=series_uid).where(is_due))
            if series and series.is_stable:
                purger.purge_series(session, series)
            elif series:
                stability_monitor.check_series(session, series)
