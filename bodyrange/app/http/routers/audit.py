"""The endpoint that searches the audit trail."""

from datetime import UTC, datetime
from typing import Annotated

from fastapi import APIRouter, Query, Request
from pydantic import BaseModel, ConfigDict, Field
from sqlalchemy import ColumnElement, or_, select
from sqlalchemy.orm import Session

from bodyrange.app.http.dependencies import PRINTABLE_PATTERN, AdminPrincipalDep, DatabaseDep, build_page_url
from bodyrange.io.patient_key import compute_id_key
from bodyrange.store.monitoring import compute_patient_digest, write_audit_entry
from bodyrange.store.tables import AuditEntry, SeriesIdentity, SeriesLabel

router = APIRouter(tags=["Operations"])

_TEXT_PATTERN = r"^[^\x00]{1,256}$"


class AuditQuery(BaseModel):
    model_config = ConfigDict(extra="forbid")

    who: str | None = Field(None, pattern=_TEXT_PATTERN, description="`oidc:` and `dicom:` may be omitted.")
    action: str | None = Field(None, pattern=PRINTABLE_PATTERN)
    address: str | None = Field(None, pattern=PRINTABLE_PATTERN)
    series_uid: str | None = Field(None, pattern=PRINTABLE_PATTERN)
    patient_id: str | None = Field(
        None, pattern=_TEXT_PATTERN, description="The exact PatientID, of any issuer."
    )
    since: datetime | None = Field(None, description="Inclusive. A time without an offset is UTC.")
    until: datetime | None = Field(None, description="Exclusive.")
    before: int = Field(2**31 - 1, ge=1, lt=2**31, description="Only entries with a lower id.")
    limit: int = Field(100, ge=1, le=1000)


class Action(BaseModel):
    model_config = ConfigDict(from_attributes=True)

    id: int
    at: datetime
    who: str = Field(
        validation_alias="principal",
        description="A token's name, `oidc:` and a user, `dicom:` and an AE title, or `local` without tokens.",
    )
    address: str | None = Field(description="The client's IP address.")
    action: str = Field(examples=["retrieve"])
    series_uid: str | None
    detail: str | None


class AuditPage(BaseModel):
    entries: list[Action]
    next: str | None = Field(description="The URL of the next older page.")


@router.get("/v1/audit")
def list_audit(
    request: Request,
    database: DatabaseDep,
    principal: AdminPrincipalDep,
    query: Annotated[AuditQuery, Query()],
) -> AuditPage:
    """List who signed in, searched, sent, retrieved, changed or deleted what, newest first."""
    with database.read_session() as session:
        statement = select(AuditEntry).where(*_build_conditions(session, query))
        rows = session.scalars(statement.order_by(AuditEntry.id.desc()).limit(query.limit + 1)).all()
    if query.patient_id:
        write_audit_entry(database, principal, "audit_search", None, [query.patient_id])
    cursor = rows[query.limit - 1].id if len(rows) > query.limit else None
    return AuditPage(
        entries=[Action.model_validate(row) for row in rows[: query.limit]],
        next=build_page_url(request, "/v1/audit", "before", cursor),
    )


def _build_conditions(session: Session, query: AuditQuery) -> list[ColumnElement[bool]]:
    conditions = [AuditEntry.id < query.before]
    for name in ("action", "address", "series_uid"):
        if value := getattr(query, name):
            conditions.append(getattr(AuditEntry, name) == value)
    if query.who:
        conditions.append(
            AuditEntry.principal.in_([prefix + query.who for prefix in ("", "oidc:", "dicom:")])
        )
    if query.since:
        conditions.append(AuditEntry.at >= _to_timestamp(query.since))
    if query.until:
        conditions.append(AuditEntry.at < _to_timestamp(query.until))
    if query.patient_id:
        has_digest = AuditEntry.patient_digests.contains(
            compute_patient_digest(session, compute_id_key(query.patient_id))
        )
        # An entry from before its series had a label, or from an earlier release, has no digest of its own.
        audited_series = select(AuditEntry.series_uid).where(has_digest).correlate(None)
        labelled_series = (
            select(SeriesLabel.series_uid)
            .join(SeriesIdentity)
            .where(SeriesIdentity.folded_id == query.patient_id.casefold())
            .where(SeriesIdentity.patient_id == query.patient_id)
        )
        conditions.append(or_(has_digest, AuditEntry.series_uid.in_(audited_series.union(labelled_series))))
    return conditions


def _to_timestamp(time: datetime) -> float:
    return time.replace(tzinfo=time.tzinfo or UTC).timestamp()
