"""Endpoints for routing rules: counts, explanations, deliveries and on-demand sends."""

from collections import Counter
from datetime import datetime
from typing import Annotated, Any, get_args
from urllib.parse import quote

from fastapi import APIRouter, Path, Query, Request, Response
from pydantic import BaseModel, Field
from sqlalchemy import select
from sqlalchemy.orm import Session

from bodyrange.app.http.dependencies import (
    PRINTABLE_PATTERN,
    DatabaseDep,
    LabelsPrincipalDep,
    PageLimit,
    PageOffset,
    RoutesFileDep,
    SeriesUid,
    SettingsDep,
    WritePrincipalDep,
    build_page_url,
    build_url,
    has_scope,
)
from bodyrange.archive.routes_file import RoutingConfig
from bodyrange.archive.search import search_labels
from bodyrange.errors import BodyrangeError
from bodyrange.labels.filters import Filters
from bodyrange.settings import Settings
from bodyrange.store.database import Database
from bodyrange.store.monitoring import (
    count_incidents,
    describe_search,
    list_incidents,
    record_audit_entry,
    write_audit_entry,
)
from bodyrange.store.tables import Delivery, Incident, Origin, SendRun, SendRunState
from bodyrange.workers.outbox import route_reports, send_runs
from bodyrange.workers.outbox.route_reports import (
    DeliveryCounts,
    DeliveryState,
    RouteDelivery,
    SeriesExplanation,
    SeriesSummary,
)
from bodyrange.workers.outbox.routing import send_skipped_series
from bodyrange.workers.outbox.send_runs import Outcome, SendRequest

router = APIRouter(prefix="/v1", tags=["Routes"])

_MAX_DRY_RUN_SERIES = 1000


RouteName = Annotated[
    str, Path(pattern=r"^[^\x00-\x1f]+$", description="The route's name.", examples=["thin lungs"])
]
RunId = Annotated[str, Path(pattern=PRINTABLE_PATTERN, description="The ID of an on-demand send.")]
Cursor = Annotated[int | None, Field(ge=0, lt=2**31, description="The cursor from `next`.")]


class RouteCounts(DeliveryCounts):
    name: str
    conditions: dict[str, Any] = Field(description="Its `when` table and its `sources`.")
    send: str
    to: list[str]
    skipped: int = Field(description="Series skipped because the match was uncertain, or came late.")
    contradicted: int = Field(description="Series that were routed on a label that has since changed.")


class RouteIncident(BaseModel):
    route: str
    series_uid: str
    reason: str
    at: datetime


class RouteList(BaseModel):
    routes: list[RouteCounts]
    skipped: list[RouteIncident]
    contradicted: list[RouteIncident]
    loaded_at: datetime = Field(description="When the routes in force were read.")
    error: str | None = Field(description="Why the current content of the routes file is not in force.")


@router.get("/routes")
def list_routes(
    database: DatabaseDep,
    routes_file: RoutesFileDep,
    _: LabelsPrincipalDep,
    limit: PageLimit = 100,
    offset: PageOffset = 0,
) -> RouteList:
    """List each route's counts, and the series that routes skipped or sent on a contradicted label."""
    config = routes_file.config
    with database.read_session() as session:
        incident_counts = count_incidents(session)
        routes = [
            RouteCounts(
                name=name,
                conditions=route.when.model_dump(exclude_defaults=True) | {"sources": route.sources},
                send=route.send,
                to=route.to,
                skipped=incident_counts.get(("skipped", name), 0),
                contradicted=incident_counts.get(("misrouted", name), 0),
                **dict(route_reports.count_deliveries(session, config, Delivery.route == name)),
            )
            for name, route in config.routes.items()
        ]
        fields = {
            "routes": routes,
            "skipped": list_incidents(session, ["skipped"], limit, offset),
            "contradicted": list_incidents(session, ["misrouted"], limit, offset),
            "loaded_at": routes_file.loaded_at,
            "error": routes_file.error,
        }
        return RouteList.model_validate(fields, from_attributes=True)


# Explanations and deliveries


class PagedFilters(Filters):
    limit: int = Field(100, ge=1, le=1000, description="The number of series to examine.")
    before: Cursor = None


class ExplanationList(BaseModel):
    series: list[SeriesExplanation]
    next: str | None = Field(description="The URL of the next page.")


class DeliveryList(BaseModel):
    deliveries: list[RouteDelivery]
    next: str | None = Field(description="The URL of the next page.")


@router.get("/series/{uid}/routes")
def explain_series(
    uid: SeriesUid,
    database: DatabaseDep,
    routes_file: RoutesFileDep,
    settings: SettingsDep,
    _: LabelsPrincipalDep,
) -> SeriesExplanation:
    """Explain each route for a series: its conditions with expected and actual values, and its deliveries."""
    with database.read_session() as session:
        return route_reports.explain_series(session, routes_file.config, uid, settings)


@router.get("/routes/explain")
def explain_matches(
    query: Annotated[PagedFilters, Query()],
    request: Request,
    database: DatabaseDep,
    routes_file: RoutesFileDep,
    settings: SettingsDep,
    _: LabelsPrincipalDep,
) -> ExplanationList:
    """Explain each route for the series that match the filters, such as `accession`."""
    page = search_labels(database, query, query.limit, query.before)
    with database.read_session() as session:
        series = [
            route_reports.explain_series(session, routes_file.config, str(label.series_uid), settings)
            for label in page.labels
        ]
    return ExplanationList(
        series=series, next=build_page_url(request, "/v1/routes/explain", "before", page.before)
    )


@router.get("/routes/{name:path}/deliveries")
def list_route_deliveries(
    name: RouteName,
    request: Request,
    database: DatabaseDep,
    routes_file: RoutesFileDep,
    _: LabelsPrincipalDep,
    state: DeliveryState | None = None,
    limit: PageLimit = 100,
    before: Annotated[Cursor, Query()] = None,
) -> DeliveryList:
    """List a route's deliveries, latest first. The route may have been removed since."""
    config, conditions = routes_file.config, [Delivery.route == name]
    with database.read_session() as session:
        if not session.scalar(select(Delivery.id).where(*conditions).limit(1)):
            config.get_route(name)
        conditions += [route_reports.build_state_expression(config) == state] if state else []
        conditions += [] if before is None else [Delivery.id < before]
        deliveries = route_reports.list_deliveries(session, config, *conditions, limit=limit + 1)
    cursor = deliveries[limit - 1].id if len(deliveries) > limit else None
    return DeliveryList(
        deliveries=deliveries[:limit],
        next=build_page_url(request, _build_route_path(name, "deliveries"), "before", cursor),
    )


def _build_route_path(name: str, action: str) -> str:
    return f"/v1/routes/{quote(name, safe='')}/{action}"


# On-demand sends


class SendQuery(PagedFilters):
    limit: int = Field(
        _MAX_DRY_RUN_SERIES,
        ge=1,
        le=_MAX_DRY_RUN_SERIES,
        description="The number of series that a dry run examines.",
    )
    dry_run: bool = Field(False, description="List the series that would be sent, and send nothing.")
    resend: bool = Field(False, description="Also send the series that the route has sent before.")


class PlannedSeries(SeriesSummary):
    source: Origin
    instances: int = Field(description="The number of its instances that the route selects.")


class DryRun(BaseModel):
    series: list[PlannedSeries] = Field(description="The series that would be sent, newest first.")
    examined: dict[Outcome, int] = Field(description="The number of examined series, by outcome.")
    next: str | None = Field(description="The URL of the next page, if series remain to be examined.")


class SendProgress(DeliveryCounts):
    id: str
    route: str
    state: SendRunState = Field(description="`running` until the search has ended and nothing is waiting.")
    error: str | None
    created_at: datetime
    examined: dict[Outcome, int] = Field(description="The number of examined series, by outcome.")


class SendList(BaseModel):
    sends: list[SendProgress]


@router.post(
    "/routes/{name:path}/send",
    status_code=202,
    response_model=SendProgress | DryRun,
    responses={
        200: {"model": DryRun},
        204: {"description": "The skipped series `series_uid` is being sent."},
    },
)
def send_by_route(
    name: RouteName,
    query: Annotated[SendQuery, Query()],
    request: Request,
    response: Response,
    database: DatabaseDep,
    routes_file: RoutesFileDep,
    settings: SettingsDep,
    principal: WritePrincipalDep,
) -> SendProgress | DryRun | Response:
    """Apply a route to the labelled series that match the filters, or send one series that it skipped."""
    config = routes_file.config
    filters = Filters.parse(query.model_dump(include=set(Filters.model_fields), exclude_defaults=True))
    send_request = SendRequest(config.get_route(name), filters, query.resend)
    if query.dry_run:
        if not has_scope(request, "labels"):
            raise BodyrangeError("forbidden", "A dry run lists series, so it also needs the labels scope.")
        response.status_code = 200
        return _plan_send(send_request, query, request, database, settings, principal)
    if (query.limit, query.before) != (_MAX_DRY_RUN_SERIES, None):
        raise BodyrangeError(
            "bad_query", "limit and before apply only to a dry run. Narrow a send by filters."
        )
    is_single_series = len(filters.series_uid) == len(filters.criteria) == 1
    with database.write_session() as session:
        if is_single_series and session.get(Incident, (filters.series_uid[0], "skipped", name)) is not None:
            send_skipped_series(session, config, send_request.route, filters.series_uid[0], settings)
            record_audit_entry(session, principal, "route", filters.series_uid[0], name)
            return Response(status_code=204)
        run = send_runs.start_run(session, send_request, settings)
        record_audit_entry(session, principal, "route", None, f"{name}, send {run.id}")
        response.headers["Location"] = build_url(request, f"/v1/sends/{run.id}")
        return _build_progress(session, config, run)


def _plan_send(
    send_request: SendRequest,
    query: SendQuery,
    request: Request,
    database: Database,
    settings: Settings,
    principal: str,
) -> DryRun:
    """List the series that would be sent, and audit that as a search by ``principal``."""
    page = send_request.search_page(database, query.limit, query.before)
    series, counts = [], Counter(dict.fromkeys(get_args(Outcome), 0))
    patient_ids: list[str | None] = [*query.patient_id]
    with database.read_session() as session:
        for candidate, outcome, selection, _ in send_request.plan_page(session, page, settings):
            counts[outcome] += 1
            if outcome == "queued":
                fields = {"source": candidate.origin, "instances": len(selection.frames)}
                series.append(PlannedSeries.from_label(candidate.series_uid, candidate.label, **fields))
                patient_ids.append(candidate.label.patient_id if candidate.label else None)
    filter_names = query.model_dump(exclude_defaults=True).keys() & Filters.model_fields
    detail = describe_search(len(series), f"series for route {send_request.route.name}", filter_names)
    write_audit_entry(database, principal, "search", detail, patient_ids)
    next_url = build_page_url(
        request, _build_route_path(send_request.route.name, "send"), "before", page.before
    )
    return DryRun(series=series, examined=counts, next=next_url)


def _build_progress(session: Session, config: RoutingConfig, run: SendRun) -> SendProgress:
    counts = route_reports.count_deliveries(session, config, Delivery.run_id == run.id)
    fields = {"id": run.id, "route": run.route, "error": run.error, "created_at": run.created_at}
    state = "running" if run.state == "done" and counts.waiting else run.state
    examined = dict.fromkeys(get_args(Outcome), 0) | run.counts
    return SendProgress.model_validate(dict(counts) | fields | {"state": state, "examined": examined})


@router.get("/sends")
def list_sends(
    database: DatabaseDep, routes_file: RoutesFileDep, _: LabelsPrincipalDep, limit: PageLimit = 100
) -> SendList:
    """List the on-demand sends, latest first."""
    with database.read_session() as session:
        runs = session.scalars(select(SendRun).order_by(SendRun.created_at.desc()).limit(limit)).all()
        return SendList(sends=[_build_progress(session, routes_file.config, run) for run in runs])


@router.get("/sends/{id}")
def get_send(
    id: RunId, database: DatabaseDep, routes_file: RoutesFileDep, _: LabelsPrincipalDep
) -> SendProgress:
    """Get the progress of an on-demand send."""
    with database.read_session() as session:
        return _build_progress(session, routes_file.config, send_runs.get_run(session, id))


@router.delete("/sends/{id}")
def cancel_send(
    id: RunId, database: DatabaseDep, routes_file: RoutesFileDep, principal: WritePrincipalDep
) -> SendProgress:
    """Cancel an on-demand send. A series whose transfer has begun is completed."""
    with database.write_session() as session:
        send_runs.cancel_run(session, run := send_runs.get_run(session, id))
        record_audit_entry(session, principal, "cancel", None, f"{run.route}, send {run.id}")
        return _build_progress(session, routes_file.config, run)
