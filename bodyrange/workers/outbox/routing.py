"""Application of the routing rules to series with a final label."""

import time
from collections.abc import Callable, Collection, Sequence
from functools import cached_property
from typing import Any, get_args

from sqlalchemy import func, select
from sqlalchemy.orm import Session

from bodyrange.archive import ownership
from bodyrange.archive.completeness import get_default_stable_age_s
from bodyrange.archive.routes_file import RoutesFile, RoutingConfig, compute_delivery_digest
from bodyrange.archive.routing_rules import SEND_PRIORS, Route, SkipDecision, select_all_images
from bodyrange.archive.studies import summarize_study
from bodyrange.errors import BodyrangeError
from bodyrange.labels.schema import Label
from bodyrange.labels.selection import FrameSelection
from bodyrange.settings import Settings
from bodyrange.store import instances, labels, outbox
from bodyrange.store.context import AppContext
from bodyrange.store.monitoring import delete_incident, record_incident
from bodyrange.store.tables import (
    UNFINISHED_STATES,
    Delivery,
    DeliveryItem,
    Job,
    Origin,
    ReceivedSeries,
    RoutingTask,
    SeriesLabel,
)
from bodyrange.workers.outbox.batches import save_tag_snapshot
from bodyrange.workers.outbox.dispatcher import postpone_on_error

_MAX_TASKS_PER_POLL = 100
_NOT_STORED = SkipDecision("The series' instances are neither stored locally nor available from a PACS.")
_PACS_ORIGINS = frozenset(get_args(Origin)) - {"received", "upload"}
_STUDY_AGE_FACTOR = 3
"""The default ``study_quiet_s``, as a multiple of the stable age of a series."""
_STUDY_POLL_INTERVAL_S = 1.0
_MAX_CENTRE_SHIFT_MM = 10.0
"""A vertebra's centre that moves further has left the slice that was sent for it."""


class RoutingCandidate:
    """A series with the data that routes are evaluated against."""

    def __init__(self, session: Session, series_uid: str, settings: Settings) -> None:
        self.series_uid, self._session, self._settings = series_uid, session, settings
        received_series = session.get(ReceivedSeries, series_uid)
        current = labels.get_current_label(session, series_uid)
        is_upload = received_series is None and current is not None and current.source == "upload"
        self.current = current if is_upload else ownership.find_owner_label(session, series_uid)
        self.label = self.current.label if self.current else None
        self.task = session.get(RoutingTask, series_uid)
        inferred_origin: Origin = "received" if received_series else "upload" if is_upload else "pull"
        self.origin = (self.task and self.task.origin) or inferred_origin
        self.is_stable = received_series is None or received_series.is_stable
        self.sender = received_series.sender if received_series else None
        self.study_uid = (
            received_series.study_uid if received_series else self.label.study_uid if self.label else None
        )
        self._incomplete_reason = received_series.incomplete_reason if received_series else None

    @cached_property
    def _instance_ids(self) -> dict[str, int]:
        return {row.sop_uid: row.id for row in instances.get_stored_instances(self._session, self.series_uid)}

    def is_source_of(self, route: Route) -> bool:
        """Return whether ``route.sources`` includes the series. Only its task tells a pull from a backfill."""
        is_exact = self.origin not in _PACS_ORIGINS or (self.task and self.task.origin)
        return not ({self.origin} if is_exact else _PACS_ORIGINS).isdisjoint(route.sources)

    def evaluate_route(
        self, route: Route, *, assume_complete: bool = False
    ) -> FrameSelection | SkipDecision | None:
        """Return the route's selection, its reason to skip, or None if it does not match.

        It ignores ``route.sources`` and ``route.per_study``.
        """
        decision = route.select_images(
            self.current, self.sender, None if assume_complete else self._incomplete_reason
        )
        if (
            isinstance(decision, FrameSelection)
            and route.send != SEND_PRIORS
            and not self._is_available(decision)
        ):
            return _NOT_STORED
        return decision

    def select_complete_series(self) -> FrameSelection | None:
        """Select all instances, or return None if some can be neither read nor retrieved."""
        labelled_uids = select_all_images(self.current).frames if self.current else {}
        selection = FrameSelection(dict.fromkeys([*labelled_uids, *self._instance_ids], ()))
        return selection if selection.frames and self._is_available(selection) else None

    def _is_available(self, selection: FrameSelection) -> bool:
        is_in_pacs = self.origin != "upload" and bool(self._settings.pacs_url)
        return is_in_pacs or selection.frames.keys() <= self._instance_ids.keys()

    def list_deliveries(self, route: Route) -> Sequence[Delivery]:
        """Return the deliveries that ``route`` queued on matching this series. For ``priors``, that is the search."""
        query = select(Delivery).filter_by(series_uid=self.series_uid, route=route.name)
        is_search = Delivery.destination == outbox.PRIOR_SEARCH_DESTINATION
        return self._session.scalars(
            query.where(is_search if route.send == SEND_PRIORS else ~is_search)
        ).all()

    def list_study_candidates(self) -> list[RoutingCandidate]:
        """Return the labelled series of the same study and patient, including this one."""
        if not (self.label and self.study_uid):
            return [self]
        uids = [
            str(label.series_uid)
            for label in summarize_study(self._session, self.study_uid, self._settings).series
        ]
        if self.series_uid not in uids:
            return [self]
        return [
            self if uid == self.series_uid else RoutingCandidate(self._session, uid, self._settings)
            for uid in uids
        ]

    def enqueue_match(
        self,
        config: RoutingConfig,
        route: Route,
        selection: FrameSelection,
        names: Collection[str],
        **columns: Any,
    ) -> None:
        """Queue what ``route`` sends for this series: ``selection`` to the destinations ``names``, or its priors."""
        delete_incident(self._session, self.series_uid, "skipped", route.name)
        if route.send == SEND_PRIORS:
            self._restart_delivery(outbox.PRIOR_SEARCH_DESTINATION, route, columns)
        else:
            self.enqueue_instances(config, route, selection, names, **columns)

    def enqueue_instances(
        self,
        config: RoutingConfig,
        route: Route,
        selection: FrameSelection,
        names: Collection[str],
        **columns: Any,
    ) -> None:
        """Start a delivery of ``selection`` to each of the destinations ``names``, replacing any earlier one.

        ``columns`` are additional values of each ``Delivery``.
        """
        is_reliable = self.label and self.label.status == "located" and not self._incomplete_reason
        for name in names:
            digest = compute_delivery_digest(route, config.destinations[name])
            delivery = self._restart_delivery(name, route, {"route_digest": digest} | columns)
            delivery.description_suffix = selection.description_suffix
            for item in self._session.scalars(select(DeliveryItem).filter_by(delivery_id=delivery.id)).all():
                if item.sop_uid in selection.frames and not item.frames:
                    outbox.requeue_item(item)
                else:
                    self._session.delete(item)
            self.extend_delivery(delivery, selection)
            save_tag_snapshot(self._session, delivery, self.label if is_reliable else None, self._settings)

    def extend_delivery(self, delivery: Delivery, selection: FrameSelection) -> None:
        """Add the instances of ``selection`` that ``delivery`` does not have yet."""
        queued_uids = set(
            self._session.scalars(select(DeliveryItem.sop_uid).filter_by(delivery_id=delivery.id))
        )
        for sop_uid, frame_numbers in selection.frames.items():
            if sop_uid not in queued_uids:
                self._session.add(self._create_item(delivery, sop_uid, frame_numbers))
                delivery.due_at = delivery.due_at or time.time()
                delivery.description_suffix = delivery.description_suffix or selection.description_suffix
        self._session.flush()

    def _restart_delivery(self, destination: str, route: Route, columns: dict[str, Any]) -> Delivery:
        delivery = outbox.get_or_create_delivery(self._session, self.series_uid, destination, route.name)
        delivery.created_at = delivery.due_at = time.time()
        delivery.study_uid = delivery.trigger_study_uid = self.study_uid
        delivery.origin, delivery.is_abandoned, delivery.run_id = self.origin, False, None
        for name, value in columns.items():
            setattr(delivery, name, value)
        return delivery

    def _create_item(self, delivery: Delivery, sop_uid: str, frame_numbers: Sequence[int]) -> DeliveryItem:
        frames = self.current.instances.get(sop_uid, ()) if self.current else ()
        return DeliveryItem(
            delivery_id=delivery.id,
            instance_id=self._instance_ids.get(sop_uid),
            sop_uid=sop_uid,
            frames=list(frame_numbers) if 0 < len(frame_numbers) < len(frames) else None,
        )


def choose_best_candidate(
    route: Route, candidates: Sequence[RoutingCandidate], is_eligible: Callable[[RoutingCandidate], bool]
) -> RoutingCandidate | None:
    """Return the best of a study's eligible ``candidates`` that match ``route``. One that was sent wins a tie."""
    matches = [
        candidate
        for candidate in sorted(candidates, key=lambda candidate: not candidate.list_deliveries(route))
        if candidate.is_stable
        and is_eligible(candidate)
        and isinstance(candidate.evaluate_route(route), FrameSelection)
    ]
    if not matches:
        return None
    best_label = route.choose_best_label([candidate.label for candidate in matches if candidate.label])
    return next(candidate for candidate in matches if candidate.label is best_label)


def send_skipped_series(
    session: Session, config: RoutingConfig, route: Route, series_uid: str, settings: Settings
) -> None:
    """Override the decision of ``route`` to skip a series. Unless its match is certain, all of it is sent.

    Raises:
        BodyrangeError: ``series_not_found`` if its instances are unavailable.
    """
    candidate = RoutingCandidate(session, series_uid, settings)
    decision = candidate.evaluate_route(route)
    selection = decision if isinstance(decision, FrameSelection) else candidate.select_complete_series()
    if selection is None:
        raise BodyrangeError("series_not_found", _NOT_STORED.reason)
    for name in route.to:
        digest = compute_delivery_digest(None, config.destinations[name])
        candidate.enqueue_match(config, route, selection, [name], route_digest=digest)


class Router:
    """Processes the routing tasks. Any number of processes may run one."""

    def __init__(self, context: AppContext, routes_file: RoutesFile) -> None:
        self._database, self._settings, self._routes_file = context.database, context.settings, routes_file
        self._started_at = time.time()

    def process_due_tasks(self) -> None:
        """Apply the routes to the series of each due task. A task is deleted unless it waits for its study."""
        database, config = self._database, self._routes_file.config
        with database.read_session() as session:
            query = select(RoutingTask.series_uid).where(RoutingTask.due_at <= time.time())
            series_uids = session.scalars(query.order_by(RoutingTask.due_at).limit(_MAX_TASKS_PER_POLL)).all()
        writes_other_series = any(route.per_study == "best" for route in config.routes.values())
        for series_uid in series_uids:
            with (
                postpone_on_error(database, RoutingTask, series_uid, self._settings.retry_s),
                database.write_session(*([] if writes_other_series else [series_uid])) as session,
            ):
                candidate = RoutingCandidate(session, series_uid, self._settings)
                if candidate.task is None:
                    continue
                # An unstable series gets a new task when it becomes stable.
                routes = config.routes.values() if candidate.is_stable else ()
                due_times = [self._apply_route(session, config, route, candidate) for route in routes]
                if due_at := min(filter(None, due_times), default=None):
                    candidate.task.due_at = due_at
                else:
                    session.delete(candidate.task)

    def _apply_route(
        self, session: Session, config: RoutingConfig, route: Route, candidate: RoutingCandidate
    ) -> float | None:
        """Queue what ``route`` selects, or record why it skips the series. Return when to try again, if at all."""
        deliveries = candidate.list_deliveries(route)
        if deliveries and route.send != SEND_PRIORS:
            _check_deliveries(session, config, route, candidate, deliveries)
        if not (candidate.task and candidate.task.origin and candidate.is_source_of(route)):
            return None
        if deliveries:
            self._add_late_instances(route, candidate, deliveries)
            return None
        decision = candidate.evaluate_route(route)
        if isinstance(decision, SkipDecision):
            record_incident(session, candidate.series_uid, "skipped", decision.reason, route=route.name)
            return None
        delete_incident(session, candidate.series_uid, "skipped", route.name)
        if decision and route.per_study == "best":
            if (due_at := self._get_study_due_at(session, route, candidate)) > time.time():
                return due_at
            _send_best_series(session, config, route, candidate)
        elif decision:
            candidate.enqueue_match(config, route, decision, route.to)
        return None

    def _add_late_instances(
        self, route: Route, candidate: RoutingCandidate, deliveries: Sequence[Delivery]
    ) -> None:
        """Let a received or followed series' late slices be sent too, while the record of the sent items exists."""
        if route.send == SEND_PRIORS or (route.part_selector and route.part_selector.centre_only):
            return
        if isinstance(selection := candidate.evaluate_route(route, assume_complete=True), FrameSelection):
            for delivery in deliveries:
                is_recent = time.time() < delivery.created_at + self._settings.job_expiry_s
                if (
                    is_recent
                    and candidate.origin == delivery.origin
                    and delivery.origin in ("received", "follow")
                ):
                    candidate.extend_delivery(delivery, selection)

    def _get_study_due_at(self, session: Session, route: Route, candidate: RoutingCandidate) -> float:
        """Return the earliest time at which the study can be stable. Downtime does not count as idle time."""
        if (study_uid := candidate.study_uid) is None:
            return 0.0
        is_in_study = ReceivedSeries.study_uid == study_uid
        unstable_series = select(ReceivedSeries.series_uid).where(is_in_study, ~ReceivedSeries.is_stable)
        unfinished_jobs = select(Job.id).where(Job.study_uid == study_uid, Job.state.in_(UNFINISHED_STATES))
        if session.scalar(unstable_series.limit(1)) or session.scalar(unfinished_jobs.limit(1)):
            return time.time() + _STUDY_POLL_INTERVAL_S
        idle_since = max(
            self._started_at,
            session.scalar(select(func.max(ReceivedSeries.last_received_at)).where(is_in_study)) or 0.0,
            session.scalar(
                select(func.max(SeriesLabel.labelled_at)).where(SeriesLabel.study_uid == study_uid)
            )
            or 0.0,
        )
        if route.study_quiet_s is not None:
            return idle_since + route.study_quiet_s
        stable_age_s = get_default_stable_age_s(self._settings)
        if candidate.origin == "follow":  # The study's next series needs two polls to be seen as stable.
            stable_age_s = max(
                stable_age_s, self._settings.pacs_poll_s or 0, self._settings.pacs_stable_s or 0
            )
        return idle_since + _STUDY_AGE_FACTOR * stable_age_s


def _send_best_series(
    session: Session, config: RoutingConfig, route: Route, candidate: RoutingCandidate
) -> None:
    """Send the best series of the candidate's study or, if another was sent, report that the candidate is better."""
    candidates = candidate.list_study_candidates()
    sent = [other for other in candidates if other.list_deliveries(route)]
    best = choose_best_candidate(route, candidates, lambda other: other in sent or other.is_source_of(route))
    if sent and best is candidate:
        reason = f"It is a better match than series {sent[0].series_uid}, but came after that one was sent."
        record_incident(session, candidate.series_uid, "skipped", reason, route=route.name)
    elif not sent and best and isinstance(selection := best.evaluate_route(route), FrameSelection):
        best.enqueue_match(config, route, selection, route.to)


def _check_deliveries(
    session: Session,
    config: RoutingConfig,
    route: Route,
    candidate: RoutingCandidate,
    deliveries: Sequence[Delivery],
) -> None:
    """Report if the series' label contradicts the one that ``route`` acted on, and stop sending a mismatch.

    A delivery that an operator approved, or that another definition of the route queued, is not checked.
    """
    digests = {compute_delivery_digest(route, config.destinations[name]) for name in route.to}
    deliveries = [delivery for delivery in deliveries if delivery.route_digest in digests]
    if not deliveries or candidate.label is None or candidate.label.status != "located":
        return
    if candidate.evaluate_route(route, assume_complete=True) is None:
        results = route.check_conditions(candidate.label, candidate.sender)
        names = ", ".join(dict.fromkeys(result.filter for result in results if not result.passed))
        reason: str | None = (
            f"The label has changed, and no longer meets the route's condition on {names or 'send'}."
        )
        for delivery in deliveries:
            if delivery.due_at is not None:
                outbox.abandon_delivery(session, delivery)
    else:
        reason = _describe_label_change(route, deliveries[0].snapshot_label, candidate.label)
    if reason:
        record_incident(session, candidate.series_uid, "misrouted", reason, route=route.name)
    else:
        delete_incident(session, candidate.series_uid, "misrouted", route.name)


def _describe_label_change(route: Route, sent_label: Label | None, label: Label) -> str | None:
    """Return how the copies that were sent under ``sent_label`` are wrong according to ``label``, if they are."""
    if sent_label is None:
        return None
    if sent_label.body_part.found != label.body_part.found:
        return f"The series was sent as {sent_label.body_part.found}, but its label is now {label.body_part.found}."
    if (selector := route.part_selector) and selector.centre_only:
        sent_range_mm, range_mm = selector.get_z_range_mm(sent_label), selector.get_z_range_mm(label)
        if (
            sent_range_mm
            and range_mm
            and (shift_mm := abs(sum(range_mm) - sum(sent_range_mm)) / 2) > _MAX_CENTRE_SHIFT_MM
        ):
            return f"{route.send} is now {shift_mm:.0f} mm from the slice that was sent."
    return None
