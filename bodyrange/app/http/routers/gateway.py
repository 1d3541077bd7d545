"""Endpoints for the gateway: key objects, outboxes, tag problems and UID conflicts."""

from collections import defaultdict
from contextlib import closing
from datetime import datetime
from typing import Annotated, Literal

from fastapi import APIRouter, Path, Query, Request, Response
from pydantic import BaseModel, Field
from pydicom import Dataset
from sqlalchemy.orm import Session

from bodyrange.app.http.dependencies import (
    PART_DESCRIPTION,
    PRINTABLE_PATTERN,
    AdminPrincipalDep,
    DatabaseDep,
    DeletionDep,
    Force,
    LabelsPrincipalDep,
    Margin,
    PageLimit,
    PageOffset,
    ReadPrincipalDep,
    RoutesFileDep,
    SeriesUid,
    SettingsDep,
    SpoolDep,
    WritePrincipalDep,
    run_with_label_retry,
)
from bodyrange.archive import custody, ownership
from bodyrange.archive.completeness import schedule_purge_check
from bodyrange.archive.key_objects import KeyObjectBuilder, encode_key_object
from bodyrange.archive.retrieval.encoding import DICOM_MEDIA_TYPE
from bodyrange.archive.retrieval.service import RetrievalService
from bodyrange.errors import BodyrangeError
from bodyrange.labels.selection import WRISTS_PART, PartSelector
from bodyrange.pacs.connection import Destination
from bodyrange.pacs.sender import OutgoingInstance, Sender
from bodyrange.store import labels, ledger, outbox
from bodyrange.store.monitoring import (
    count_incidents,
    get_latest_principal,
    list_incidents,
    record_audit_entry,
)
from bodyrange.store.tables import Incident, IncidentKind, ReceivedSeries, UntaggedCode

router = APIRouter(prefix="/v1", tags=["Hospital"])

_DESTINATION_DESCRIPTION = "`pacs`, `webhook`, `commitment`, `prior-search`, or a name from the routes file"
DestinationName = Annotated[
    str, Path(pattern=PRINTABLE_PATTERN, description=f"{_DESTINATION_DESCRIPTION}.", examples=["pacs"])
]
TagProblemKind = Literal["untagged", "contradicted"]


# Key Object Selection documents


class StoredDocument(BaseModel):
    part: str
    series_uid: str
    sop_uid: str


class StoredDocuments(BaseModel):
    study_uid: str
    documents: list[StoredDocument]


@router.get(
    "/series/{uid}/key-objects", response_class=Response, responses={200: {"content": {DICOM_MEDIA_TYPE: {}}}}
)
async def get_key_objects(
    uid: SeriesUid,
    part: Annotated[str, Query(description=PART_DESCRIPTION, examples=["heart"])],
    request: Request,
    database: DatabaseDep,
    principal: ReadPrincipalDep,
    margin_mm: Margin = 0,
) -> Response:
    """Get a Key Object Selection document that references the images of one part."""
    part_selector = PartSelector.parse(part, margin_mm)

    def build_document(retrieval: RetrievalService) -> bytes:
        builder = KeyObjectBuilder(retrieval, uid, needs_wrists=part_selector.needs_wrists)
        document = builder.build_document(part_selector)
        with database.write_session(uid) as session:
            record_audit_entry(session, principal, "retrieve", uid, f"key objects: {part_selector.name}")
        return encode_key_object(document)

    return Response(await run_with_label_retry(request, build_document), media_type=DICOM_MEDIA_TYPE)


@router.post("/series/{uid}/key-objects")
async def store_key_objects(
    uid: SeriesUid,
    request: Request,
    database: DatabaseDep,
    settings: SettingsDep,
    principal: WritePrincipalDep,
    _: ReadPrincipalDep,  # The response names the parts in view, so it needs both scopes.
    part: Annotated[
        list[str] | None, Query(max_length=20, description=f"{PART_DESCRIPTION} Default: all in view.")
    ] = None,
    margin_mm: Margin = 0,
) -> StoredDocuments:
    """Store a Key Object Selection document for each part in the PACS. The request is idempotent."""
    requested_parts = [PartSelector.parse(name, margin_mm) for name in dict.fromkeys(part or ())]
    pacs = Destination.from_pacs_settings(settings)

    def store_documents(retrieval: RetrievalService) -> StoredDocuments:
        builder = KeyObjectBuilder(retrieval, uid, needs_wrists=WRISTS_PART in (part or ()))
        parts = requested_parts or [PartSelector.parse(name, margin_mm) for name in builder.parts]
        documents = {part_selector.name: builder.build_document(part_selector) for part_selector in parts}
        with database.write_session(uid) as session:
            record_audit_entry(session, principal, "mark", uid, ", ".join(documents))
        return StoredDocuments(study_uid=builder.study_uid, documents=_send_documents(pacs, documents))

    return await run_with_label_retry(request, store_documents)


def _send_documents(pacs: Destination, documents: dict[str, Dataset]) -> list[StoredDocument]:
    if not documents:
        return []
    with closing(Sender(pacs)) as sender:
        result = sender.send(
            [OutgoingInstance.from_bytes(encode_key_object(document)) for document in documents.values()]
        )
    if result.error:
        raise result.error
    accepted = result.accepted | result.already_stored  # A document's UID is derived from its content.
    if refused := [name for name, document in documents.items() if document.SOPInstanceUID not in accepted]:
        raise BodyrangeError("pacs_refused", f"The PACS refused the document for {', '.join(refused)}.")
    return [
        StoredDocument(part=name, series_uid=document.SeriesInstanceUID, sop_uid=document.SOPInstanceUID)
        for name, document in documents.items()
    ]


# Outboxes


class RefusedInstance(BaseModel):
    sop_uid: str
    error: str


class WaitingSeries(BaseModel):
    destination: str
    route: str | None
    series_uid: str
    instances: int = Field(description="The number of instances that the destination has not accepted.")
    since: datetime = Field(description="When the oldest pending instance arrived.")
    error: str | None = Field(description="The error of the latest attempt.")
    held: bool = Field(description="Whether it waits for an operator, because its route has changed.")
    refused: list[RefusedInstance] = Field(
        description=f"Up to {outbox.MAX_LISTED_REFUSALS} instances that the destination rejected."
    )


class Backlog(BaseModel):
    name: str
    series: int
    instances: int
    since: datetime
    error: str | None


class WaitingList(BaseModel):
    series: list[WaitingSeries]
    destinations: list[Backlog] = Field(description="Every destination with deliveries in this state.")


@router.get("/outbox")
def list_outbox(
    database: DatabaseDep,
    routes_file: RoutesFileDep,
    principal: LabelsPrincipalDep,
    destination: Annotated[
        str, Query(pattern=PRINTABLE_PATTERN, description=f"{_DESTINATION_DESCRIPTION}; or `all`.")
    ] = outbox.PACS_DESTINATION,
    state: Annotated[
        Literal["waiting", "given_up"], Query(description="Which deliveries to list.")
    ] = "waiting",
    limit: PageLimit = 100,
    offset: PageOffset = 0,
) -> WaitingList:
    """List the series that a destination has not fully accepted, longest wait first."""
    with database.read_session() as session:
        is_held = routes_file.config.build_held_condition() if state == "waiting" else None
        waiting = outbox.list_pending_deliveries(session, None, is_held, abandoned=state == "given_up")
    entries_by_destination = defaultdict(list)
    for entry in waiting:
        entries_by_destination[entry.destination].append(entry)
    backlogs = [
        Backlog(
            name=name,
            series=len(rows),
            instances=sum(entry.instances for entry in rows),
            since=rows[0].since,
            error=next((entry.error for entry in rows if entry.error), None),
        )
        for name, rows in entries_by_destination.items()
    ]
    listed = (waiting if destination == "all" else entries_by_destination[destination])[
        offset : offset + limit
    ]
    series = [WaitingSeries.model_validate(entry, from_attributes=True) for entry in listed]
    return WaitingList(series=series, destinations=backlogs)


@router.post("/outbox/{destination}/retry", name="retry", status_code=204)
def retry_deliveries(
    destination: DestinationName,
    database: DatabaseDep,
    routes_file: RoutesFileDep,
    principal: WritePrincipalDep,
    series_uid: Annotated[
        str | None, Query(pattern=PRINTABLE_PATTERN, description="Only this series.")
    ] = None,
) -> None:
    """Retry the destination's pending deliveries now, including held ones. With `series_uid`, also an abandoned one."""
    with database.write_session() as session:
        if not outbox.retry_deliveries(session, destination, series_uid) and series_uid:
            raise BodyrangeError("series_not_found", "This series was never queued for this destination.")
        routes_file.config.release_held_deliveries(session, destination, series_uid)
        record_audit_entry(session, principal, "retry", series_uid, destination)


@router.delete("/outbox/{destination}/{uid}", name="give_up", status_code=204)
def abandon_deliveries(
    destination: DestinationName, uid: SeriesUid, database: DatabaseDep, principal: AdminPrincipalDep
) -> None:
    """Abandon the series' delivery. Instances that the PACS has not accepted stay until the series is deleted."""
    with database.write_session(uid) as session:
        if not outbox.abandon_deliveries(session, destination, uid):
            raise BodyrangeError(
                "series_not_found", "This series has no pending delivery to this destination."
            )
        schedule_purge_check(session, uid)
        record_audit_entry(session, principal, "give_up", uid, destination)


# Tag problems and UID conflicts


class TagProblem(BaseModel):
    series_uid: str
    kind: TagProblemKind
    code: UntaggedCode | None = Field(description="Why the series is untagged.")
    reason: str
    written: str | None = Field(description="The BodyPartExamined that was sent to the PACS.")
    found: str | None = Field(description="The term in the series' current label.")
    sender: str | None
    at: datetime


class TagProblems(BaseModel):
    counts: dict[TagProblemKind, int]
    series: list[TagProblem]


class Clash(BaseModel):
    series_uid: str
    study_uid: str
    instances: int
    since: datetime
    sender: str | None
    forwarded: bool = Field(description="Whether the PACS has accepted all of the instances.")
    owner: custody.SeriesHeader | None = Field(
        description="The patient who had the series or study UID first."
    )
    other: custody.SeriesHeader | None = Field(description="The patient of these instances.")


class Clashes(BaseModel):
    series: list[Clash]
    versions: list[ledger.RetainedSeries] = Field(
        description="Series with instances that stay on disk, because the PACS may have kept another version."
    )


@router.get("/tags/problems")
def list_tag_problems(
    database: DatabaseDep,
    principal: LabelsPrincipalDep,
    kind: TagProblemKind | None = None,
    limit: PageLimit = 100,
    offset: PageOffset = 0,
) -> TagProblems:
    """List CT series forwarded untagged, or with a term that their label contradicts, latest first."""
    problem_kinds: tuple[TagProblemKind, ...] = ("untagged", "contradicted")
    with database.read_session() as session:
        counts = count_incidents(session)
        rows = list_incidents(session, [kind] if kind else problem_kinds, limit, offset)
        return TagProblems(
            counts={problem_kind: counts.get((problem_kind, ""), 0) for problem_kind in problem_kinds},
            series=[_build_tag_problem(session, row) for row in rows],
        )


@router.delete("/series/{uid}/problems/{kind}", status_code=204)
def dismiss_problem(
    uid: SeriesUid,
    kind: IncidentKind,
    database: DatabaseDep,
    principal: AdminPrincipalDep,
    route: Annotated[
        str, Query(pattern=r"^[^\x00-\x1f]*$", description="For `skipped` and `misrouted`, the route's name.")
    ] = "",
) -> None:
    """Remove a tag problem or a route's problem from the lists, once an operator has dealt with it."""
    with database.write_session(uid) as session:
        if (incident := session.get(Incident, (uid, kind, route))) is None:
            raise BodyrangeError("not_found", "The series has no problem of this kind and route.")
        session.delete(incident)
        record_audit_entry(session, principal, "dismiss", uid, f"{kind} {route}".strip())


@router.get("/clashes")
def list_clashes(
    database: DatabaseDep,
    spool: SpoolDep,
    principal: LabelsPrincipalDep,
    limit: PageLimit = 100,
    offset: PageOffset = 0,
) -> Clashes:
    """List instances that were received under another patient's series or study UID, latest first."""
    clashes = []
    with database.read_session() as session:
        for conflict in ownership.list_conflicts(session, offset + limit)[offset:]:
            owner, other = custody.get_conflict_headers(
                session, spool, conflict.series_uid, conflict.study_uid
            )
            sender = get_latest_principal(session, conflict.series_uid, "clash")
            clashes.append(Clash(**vars(conflict), sender=sender, owner=owner, other=other))
        return Clashes(series=clashes, versions=ledger.list_retained_series(session, offset + limit)[offset:])


@router.delete("/clashes/{uid}", status_code=204)
def remove_clash(
    uid: SeriesUid, deletion: DeletionDep, principal: AdminPrincipalDep, force: Force = False
) -> None:
    """Delete the local copies of the other patient's instances. The series itself is unchanged."""
    deletion.delete_conflict(uid, principal, force=force)


def _build_tag_problem(session: Session, incident: Incident) -> TagProblem:
    row = labels.find_label_row(session, incident.series_uid)
    received_series = session.get(ReceivedSeries, incident.series_uid)
    label = row.label if row else None
    return TagProblem(
        series_uid=incident.series_uid,
        kind=incident.kind,
        code=incident.code,
        reason=incident.reason,
        written=incident.written_term,
        found=label.body_part.found if label and label.status == "located" else None,
        sender=received_series.sender if received_series else None,
        at=incident.at,
    )
