"""Reports on routes, shared by the API and the command line: why a series matches, and what was delivered."""

import datetime
from collections.abc import Sequence
from typing import Any, Literal, Self

from pydantic import BaseModel, Field
from sqlalchemy import ColumnElement, case, func, select
from sqlalchemy.orm import Session

from bodyrange.archive.routes_file import RoutingConfig
from bodyrange.archive.routing_rules import SEND_PRIORS, ConditionResult, Route, SkipDecision
from bodyrange.errors import BodyrangeError
from bodyrange.labels.schema import Label
from bodyrange.labels.selection import FrameSelection
from bodyrange.settings import Settings
from bodyrange.store import outbox
from bodyrange.store.tables import Delivery, Incident, SeriesLabel
from bodyrange.workers.outbox.routing import RoutingCandidate, choose_best_candidate

DeliveryState = Literal["sent", "waiting", "held", "given_up"]

_IS_TRANSFER = Delivery.destination != outbox.PRIOR_SEARCH_DESTINATION


class SeriesSummary(BaseModel):
    """The fields by which a person recognizes a series."""

    series_uid: str
    study_uid: str | None = None
    accession: str | None = None
    date: datetime.date | None = None
    description: str | None = None

    @classmethod
    def from_label(cls, series_uid: str, label: Label | None, **fields: Any) -> Self:
        if label:
            fields |= label.model_dump(include={"study_uid", "accession"})
            fields |= label.series.model_dump(include={"date", "description"})
        return cls(series_uid=series_uid, **fields)


class RouteDelivery(SeriesSummary):
    """The transfer of one series to one destination."""

    id: int
    destination: str
    state: DeliveryState = Field(description="`sent` only if the destination has accepted every instance.")
    instances: int | None = Field(description="The number of instances that the destination has accepted.")
    queued_at: datetime.datetime
    accepted_at: datetime.datetime | None = Field(
        description="When the destination last accepted an instance."
    )
    error: str | None


class Condition(BaseModel):
    """One condition of a route. For a part, `actual` is its coverage, or null if it is out of view."""

    filter: str
    expected: Any
    actual: Any
    passed: bool


class RouteExplanation(BaseModel):
    """One route, evaluated for the current label of one series."""

    name: str
    matched: bool = Field(description="Whether the series meets every condition, and is not skipped.")
    instances: int = Field(0, description="The number of the series' instances that the route selects.")
    conditions: list[Condition]
    deliveries: list[RouteDelivery] = Field(description='With `send = "priors"`, those of its priors too.')
    skipped: str | None = Field(None, description="Why the route skips the series although it might match.")
    notes: list[str] = Field(
        description="What the route waits for, and what has been reported about its deliveries."
    )


class SeriesExplanation(SeriesSummary):
    """Every route, evaluated for one series."""

    routes: list[RouteExplanation]


class DeliveryCounts(BaseModel):
    """Numbers of series. A series with several destinations counts once."""

    sent: int = Field(description="Series that every destination has accepted.")
    waiting: int = Field(description="Series with a pending delivery, including the held ones.")
    held: int = Field(description="Series whose route or destination URL has changed since they were queued.")
    given_up: int = Field(description="Series with a delivery that was given up or cancelled.")


def count_deliveries(
    session: Session, config: RoutingConfig, condition: ColumnElement[bool]
) -> DeliveryCounts:
    """Count the series that have a delivery that meets ``condition``, by state."""
    is_pending = Delivery.due_at.is_not(None)
    subsets = (is_pending, is_pending & config.build_held_condition(), is_pending | Delivery.is_abandoned)
    query = select(
        func.count(Delivery.series_uid.distinct()),
        *(func.count(case((subset, Delivery.series_uid)).distinct()) for subset in subsets),
    )
    total, waiting, held, unsent = list(
        session.execute(query.where(condition, _IS_TRANSFER | is_pending)).one()
    )
    return DeliveryCounts(sent=total - unsent, waiting=waiting, held=held, given_up=unsent - waiting)


def build_state_expression(config: RoutingConfig) -> ColumnElement[DeliveryState]:
    """Return the ``DeliveryState`` of a ``Delivery`` in SQL."""
    return case(
        (Delivery.due_at.is_(None), case((Delivery.is_abandoned, "given_up"), else_="sent")),
        (config.build_held_condition(), "held"),
        else_="waiting",
    )


def list_deliveries(
    session: Session, config: RoutingConfig, *conditions: ColumnElement[bool], limit: int | None = None
) -> list[RouteDelivery]:
    """Return up to ``limit`` route deliveries that meet ``conditions``, latest first."""
    query = select(Delivery, build_state_expression(config), SeriesLabel.label).where(
        _IS_TRANSFER, *conditions
    )
    query = query.outerjoin(SeriesLabel, SeriesLabel.series_uid == Delivery.series_uid)
    return [
        RouteDelivery.from_label(
            delivery.series_uid,
            label,
            id=delivery.id,
            destination=delivery.destination,
            state=state,
            instances=delivery.accepted_count,
            queued_at=delivery.created_at,
            accepted_at=delivery.accepted_at,
            error=outbox.HELD_MESSAGE if state == "held" else delivery.error,
        )
        for delivery, state, label in session.execute(query.order_by(Delivery.id.desc()).limit(limit))
    ]


def explain_series(
    session: Session, config: RoutingConfig, series_uid: str, settings: Settings
) -> SeriesExplanation:
    """Evaluate every route for a series, and list its deliveries, also those of routes that were removed.

    Raises:
        BodyrangeError: ``series_not_found`` if the series has neither been received nor labelled.
    """
    candidate = RoutingCandidate(session, series_uid, settings)
    if candidate.label is None and candidate.sender is None:
        raise BodyrangeError("series_not_found", "No series with this UID has been received or labelled.")
    explanations = [_explain_route(session, config, route, candidate) for route in config.routes.values()]
    is_of_series = Delivery.series_uid == series_uid
    removed_names = select(Delivery.route).where(is_of_series, Delivery.route.not_in(["", *config.routes]))
    explanations += [
        RouteExplanation(
            name=name,
            matched=False,
            conditions=[],
            deliveries=list_deliveries(session, config, is_of_series, Delivery.route == name),
            notes=["The routes file no longer has this route."],
        )
        for name in session.scalars(removed_names.distinct()).all()
    ]
    return SeriesExplanation.from_label(series_uid, candidate.label, routes=explanations)


def _explain_route(
    session: Session, config: RoutingConfig, route: Route, candidate: RoutingCandidate
) -> RouteExplanation:
    decision, is_source = candidate.evaluate_route(route), candidate.is_source_of(route)
    results = [ConditionResult("sources", route.sources, candidate.origin, is_source)]
    results += route.check_conditions(candidate.label, candidate.sender)
    is_selected = isinstance(decision, FrameSelection)
    if is_selected and route.per_study == "best" and candidate.is_stable:
        candidates = candidate.list_study_candidates()
        sent = [other for other in (candidate, *candidates) if other.list_deliveries(route)]
        best = (
            sent[0]
            if sent
            else choose_best_candidate(
                route, candidates, lambda other: other.is_source_of(route) or not is_source
            )
        )
        is_selected = best is candidate
        results.append(
            ConditionResult("per_study", best and best.series_uid, candidate.series_uid, is_selected)
        )
    skip_reason = decision.reason if isinstance(decision, SkipDecision) else None
    own_deliveries = candidate.list_deliveries(route)
    is_listed = Delivery.series_uid == candidate.series_uid
    if route.send == SEND_PRIORS and own_deliveries:
        is_listed |= Delivery.trigger_study_uid == candidate.study_uid
    return RouteExplanation(
        name=route.name,
        matched=is_selected and is_source,
        instances=len(decision.frames) if is_selected and isinstance(decision, FrameSelection) else 0,
        conditions=[Condition(**result._asdict()) for result in results],
        deliveries=list_deliveries(session, config, is_listed, Delivery.route == route.name),
        skipped=skip_reason,
        notes=[
            note
            for note in _list_notes(session, route, candidate, is_selected, own_deliveries)
            if note != skip_reason
        ],
    )


def _list_notes(
    session: Session,
    route: Route,
    candidate: RoutingCandidate,
    is_selected: bool,
    deliveries: Sequence[Delivery],
) -> list[str]:
    query = select(Incident.reason).filter_by(series_uid=candidate.series_uid, route=route.name)
    notes = list(session.scalars(query))
    if route.send == SEND_PRIORS:
        notes += [search.error for search in deliveries if search.error]
    if is_selected and not deliveries and (candidate.task or not candidate.is_stable):
        notes.append(
            f"The route acts once the {'study' if route.per_study == 'best' else 'series'} is stable."
        )
    return notes
