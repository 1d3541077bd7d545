"""On-demand sends, which apply a route to series that are already labelled.

A run pages through a search, newest series first. Its cursor is stored, so it resumes after a restart.
"""

import time
import uuid
from collections import Counter
from collections.abc import Iterator
from typing import Literal, NamedTuple

from sqlalchemy import delete, func, select
from sqlalchemy.orm import Session

from bodyrange.archive.routes_file import RoutesFile
from bodyrange.archive.routing_rules import SEND_PRIORS, Route, SkipDecision
from bodyrange.archive.search import SearchPage, search_labels
from bodyrange.errors import BodyrangeError
from bodyrange.labels.filters import Filters
from bodyrange.labels.selection import FrameSelection
from bodyrange.settings import Settings
from bodyrange.store import outbox
from bodyrange.store.context import AppContext
from bodyrange.store.database import Database
from bodyrange.store.tables import Delivery, DeliveryItem, SendRun, SendRunState
from bodyrange.workers.outbox.routing import RoutingCandidate, choose_best_candidate

Outcome = Literal["queued", "already_sent", "not_best", "skipped", "no_match"]

_PAGE_SIZE = 25
_MAX_UNATTEMPTED_DELIVERIES = 50
"""The search pauses while this many of the run's deliveries are queued and have not failed."""


class PlannedSend(NamedTuple):
    """What a run does with one series."""

    candidate: RoutingCandidate
    outcome: Outcome
    selection: FrameSelection = FrameSelection({})
    destinations: tuple[str, ...] = ()


class SendRequest(NamedTuple):
    """A route, the filters that narrow it, and whether to repeat the deliveries that it has completed."""

    route: Route
    filters: Filters
    resend: bool

    def search_page(self, database: Database, limit: int, before: int | None) -> SearchPage:
        """Return a page of series that includes all that the request would send from its ID range."""
        can_search_by_route = not self.filters.criteria and self.route.uncertain == "skip"
        return search_labels(
            database, self.route.when if can_search_by_route else self.filters, limit, before
        )

    def plan_page(self, session: Session, page: SearchPage, settings: Settings) -> Iterator[PlannedSend]:
        """Yield the plan for each series of ``page``. It ignores ``route.sources``, and changes nothing."""
        for label in page.labels:
            yield self._plan_series(session, RoutingCandidate(session, str(label.series_uid), settings))

    def _plan_series(self, session: Session, candidate: RoutingCandidate) -> PlannedSend:
        route = self.route
        if (decision := candidate.evaluate_route(route)) is None:
            return PlannedSend(candidate, "no_match")
        if isinstance(decision, SkipDecision) or not candidate.is_stable:
            return PlannedSend(candidate, "skipped")
        series_uids = [candidate.series_uid]
        if route.per_study == "best":
            candidates = candidate.list_study_candidates()
            best = choose_best_candidate(
                route, candidates, lambda other: bool(other.label and self.filters.matches(other.label))
            )
            if best is not candidate:
                return PlannedSend(candidate, "not_best")
            series_uids = [other.series_uid for other in candidates]
        names = [outbox.PRIOR_SEARCH_DESTINATION] if route.send == SEND_PRIORS else route.to
        for series_uid in series_uids:
            names = outbox.list_unsent_destinations(
                session, series_uid, route.name, names, resend=self.resend
            )
        return PlannedSend(candidate, "queued" if names else "already_sent", decision, tuple(names))


def start_run(session: Session, request: SendRequest, settings: Settings) -> SendRun:
    """Store a new run, and delete the finished ones that are older than ``job_expiry_s``."""
    is_expired = SendRun.created_at < time.time() - settings.job_expiry_s
    session.execute(delete(SendRun).where(SendRun.state != "running", is_expired))
    run = SendRun(
        id=uuid.uuid4().hex,
        route=request.route.name,
        route_digest=request.route.digest,
        filters=request.filters.model_dump(mode="json", exclude_defaults=True),
        resend=request.resend,
    )
    session.add(run)
    session.flush()
    return run


def get_run(session: Session, run_id: str) -> SendRun:
    """Return the run ``run_id``. Raises ``not_found`` if there is none."""
    if (run := session.get(SendRun, run_id)) is None:
        raise BodyrangeError("not_found", "There is no send with this ID.")
    return run


def cancel_run(session: Session, run: SendRun) -> None:
    """End the search of ``run``, and abandon its deliveries that have not begun. No series is left half sent."""
    has_accepted_item = (
        select(DeliveryItem.id)
        .where(DeliveryItem.delivery_id == Delivery.id, DeliveryItem.state == "accepted")
        .exists()
    )
    pending = select(Delivery).filter_by(run_id=run.id).where(Delivery.due_at.is_not(None))
    # A leased delivery that has failed before is most likely failing again.
    is_idle = (Delivery.leased_until <= time.time()) | (Delivery.failures > 0)
    deliveries = session.scalars(pending.where(is_idle, ~has_accepted_item)).all()
    for delivery in deliveries:
        outbox.abandon_delivery(session, delivery)
        delivery.is_abandoned = delivery.accepted_at is None  # A cancelled resend still counts as sent.
    if run.state == "running" or deliveries:
        _end_search(run, "cancelled")


def advance_runs(context: AppContext, routes_file: RoutesFile) -> None:
    """Process one page of each running run. Any number of processes may call this."""
    with context.database.read_session() as session:
        unattempted_count = (
            select(func.count())
            .where(
                Delivery.run_id == SendRun.id,
                Delivery.due_at.is_not(None),
                Delivery.failures == 0,
                ~routes_file.config.build_held_condition(),
            )
            .scalar_subquery()
        )
        query = (
            select(SendRun).filter_by(state="running").where(unattempted_count < _MAX_UNATTEMPTED_DELIVERIES)
        )
        runs = session.scalars(query.order_by(SendRun.created_at)).all()
    for run in runs:
        _advance_run(context, routes_file, run)


def _advance_run(context: AppContext, routes_file: RoutesFile, run: SendRun) -> None:
    config = routes_file.config
    if (route := config.routes.get(run.route)) is None or route.digest != run.route_digest:
        with context.database.write_session() as session:
            _end_search(
                get_run(session, run.id), "failed", "The route was changed or removed during the send."
            )
        return
    request = SendRequest(route, Filters.parse(run.filters or {}), run.resend)
    page = request.search_page(context.database, _PAGE_SIZE, run.cursor)
    with context.database.write_session() as session:
        latest = get_run(session, run.id)
        if latest.state != "running" or latest.cursor != run.cursor:
            return
        counts = Counter(latest.counts)
        for plan in request.plan_page(session, page, context.settings):
            counts[plan.outcome] += 1
            if plan.outcome == "queued":
                plan.candidate.enqueue_match(config, route, plan.selection, plan.destinations, run_id=run.id)
        latest.counts, latest.cursor = dict(counts), page.before
        if page.before is None:
            _end_search(latest, "done")


def _end_search(run: SendRun, state: SendRunState, error: str | None = None) -> None:
    run.state, run.error, run.filters = state, error, None
