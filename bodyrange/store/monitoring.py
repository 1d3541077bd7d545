"""Operational records: the audit trail, the counters behind ``/metrics``, and incidents.

The audit trail records who signed in, searched, sent, retrieved, changed or deleted what. Counters are
stored in SQL so that any API process can report the work of every worker. An incident marks a series
that was forwarded untagged, or with a tag that its label contradicts, or that a route skipped.
"""

import hmac
import logging
import secrets
import threading
import time
from collections.abc import Iterable, Mapping, Sequence
from functools import partial
from typing import NamedTuple

from cachetools import TTLCache
from sqlalchemy import String, bindparam, delete, func, select, text
from sqlalchemy.exc import SQLAlchemyError
from sqlalchemy.orm import Session

from bodyrange.io.patient_key import compute_id_key
from bodyrange.store.database import Database, run_before_commit
from bodyrange.store.tables import (
    AuditEntry,
    CounterRow,
    Incident,
    IncidentKind,
    ReceivedSeries,
    SeriesIdentity,
    SeriesLabel,
    UntaggedCode,
    client_address,
)

log = logging.getLogger(__name__)

SERVICE_PRINCIPAL = "bodyrange"
"""The principal of actions that the service takes on its own initiative."""

# Raw SQL: this runs for every instance, and building a statement takes longer than executing it.
_INSERT_RECEIVE_ENTRY = text("""
    INSERT INTO audit (at, who, address, action, series_uid, patient_digests)
    SELECT :at, :who, :address, 'receive', :series_uid, :digest
    WHERE 'receive' <> coalesce((
        SELECT action FROM audit WHERE series_uid = :series_uid
            AND action <> 'replace' AND (action <> 'receive' OR who = :who)
        ORDER BY id + 0 DESC LIMIT 1
    ), '')
""").bindparams(*(bindparam(name, type_=String) for name in ("who", "address", "series_uid", "digest")))
_SELECT_PATIENT_ID = (
    select(SeriesIdentity.patient_id)
    .join(SeriesLabel)
    .where(SeriesLabel.series_uid == bindparam("series_uid"))
)
MAX_FAILURES_PER_MINUTE = 10
"""Per address. Without a limit, a client that needs no credentials could fill the database."""
COUNTER_SHARD_COUNT = 64
"""Rows per counter. Sharding lets writers of different series avoid waiting for the same row lock."""
_UPSERT_COUNTER = text(
    "INSERT INTO counters (kind, name, shard, count, seconds) VALUES (:kind, :name, :shard, 1, :seconds) "
    "ON CONFLICT (kind, name, shard) "
    "DO UPDATE SET count = counters.count + 1, seconds = counters.seconds + :seconds"
)


def record_audit_entry(
    session: Session,
    principal: str,
    action: str,
    series_uid: str | None,
    detail: str | None = None,
    *,
    patient_keys: Iterable[str | None] = (),
    address: str | None = None,
) -> None:
    """Record that ``principal`` performed ``action``.

    Args:
        session: A write session.
        principal: The name of the client, or of the service.
        action: A verb, such as ``retrieve``.
        series_uid: The series concerned, if any.
        detail: It may contain body parts and UIDs, but never patient data.
        patient_keys: The patients concerned, besides that of the series' label. Only digests are stored.
        address: The client's IP address. The default is ``client_address``.
    """
    keys = set(patient_keys)
    if series_uid and (patient_id := session.scalar(_SELECT_PATIENT_ID, {"series_uid": series_uid})):
        keys.add(compute_id_key(patient_id))
    digests = {compute_patient_digest(session, key) for key in keys if key}
    entry = AuditEntry(principal=principal, action=action, series_uid=series_uid, detail=detail)
    entry.address, entry.patient_digests = address or client_address.get(), " ".join(sorted(digests)) or None
    session.add(entry)


def compute_patient_digest(session: Session, patient_key: str) -> str:
    """Return the HMAC of the part of ``patient_key`` that stands for the ID. Its key is not in the database."""
    id_digest = patient_key.partition("/")[0].partition("+")[0]
    return hmac.digest(session.info["audit_key"], id_digest.encode(), "sha256")[:8].hex()


def describe_search(result_count: int, noun: str, filter_names: Iterable[str]) -> str:
    """Return the ``detail`` of a search. It omits the filters' values, which can identify a patient."""
    names = ", ".join(sorted(filter_names))
    return f"{result_count} {noun}" + (f", by {names}" if names else "")


def write_audit_entry(
    database: Database, principal: str, action: str, detail: str | None, patient_ids: Iterable[str | None]
) -> None:
    """Audit an action that changes nothing, such as a search, in a transaction of its own."""
    keys = [compute_id_key(patient_id.strip(" \0")) for patient_id in set(patient_ids) if patient_id]
    with database.write_session(f"audit {principal}", durable=False) as session:
        record_audit_entry(session, principal, action, None, detail, patient_keys=keys)


class FailureAuditor:
    """Audits failed sign-ins and denied requests, up to ``MAX_FAILURES_PER_MINUTE``. Thread-safe."""

    def __init__(self, database: Database) -> None:
        self._database, self._lock = database, threading.Lock()
        self._counts: TTLCache[tuple[str | None, str], list[int]] = TTLCache(10_000, 60)

    def record(self, principal: str, action: str, reason: str) -> None:
        """Audit the failure. If the database cannot be written, log it, so that it is still rejected."""
        with self._lock:
            # Incremented in place, because assigning an item would restart its minute.
            counter = self._counts.setdefault((client_address.get(), action), [0])
            count = counter[0] = counter[0] + 1
        if count > MAX_FAILURES_PER_MINUTE:
            return
        if count == MAX_FAILURES_PER_MINUTE:
            reason += "; this address's further failures in this minute are not listed"
        try:
            write_audit_entry(self._database, principal, action, reason, ())
        except SQLAlchemyError:
            log.warning("Cannot audit %s of %r at %s: %s.", action, principal, client_address.get(), reason)


def record_series_received(session: Session, principal: str, series_uid: str) -> None:
    """Record a ``receive`` entry, unless it would repeat the series' latest entry for ``principal``.

    All instances that one sender sends share an entry until another action affects the series.
    """
    session.flush()
    series = session.get(ReceivedSeries, series_uid)  # Usually loaded already.
    digest = compute_patient_digest(session, series.patient) if series and series.patient else None
    values = {"at": time.time(), "who": principal, "address": client_address.get()}
    session.connection().execute(_INSERT_RECEIVE_ENTRY, values | {"series_uid": series_uid, "digest": digest})


def get_latest_principal(session: Session, series_uid: str, action: str) -> str | None:
    """Return the principal who last performed ``action`` on the series, if any."""
    entries = select(AuditEntry.principal).filter_by(series_uid=series_uid, action=action)
    return session.scalar(entries.order_by(AuditEntry.at.desc()).limit(1))


def is_deleted_since(session: Session, series_uid: str, since: float) -> bool:
    """Return whether the series was deleted at or after the Unix time ``since``."""
    deletions = select(AuditEntry.id).filter_by(series_uid=series_uid, action="delete")
    return session.scalar(deletions.where(AuditEntry.at >= since).limit(1)) is not None


class CounterTotal(NamedTuple):
    """A counter's event count and total duration, summed over its shards."""

    kind: str
    name: str
    event_count: int
    seconds: float


def increment_counters(session: Session, kind: str, seconds: Mapping[str, float]) -> None:
    """Increment counters when the session's transaction commits.

    Args:
        session: A session from ``Database.write_session``.
        kind: The counter family, such as ``job`` or ``stage``.
        seconds: The duration to add, by counter name. Each named counter's count increases by one.
    """
    if "counter_increments" not in session.info:
        run_before_commit(session, partial(_flush_counters, session))
    session.info.setdefault("counter_increments", []).extend((kind, *item) for item in seconds.items())


def get_counter_totals(session: Session) -> list[CounterTotal]:
    """Return every counter, sorted by kind and name."""
    key = CounterRow.kind, CounterRow.name
    rows = (
        select(*key, func.sum(CounterRow.count), func.sum(CounterRow.seconds)).group_by(*key).order_by(*key)
    )
    return [
        CounterTotal(kind, name, int(count), seconds) for kind, name, count, seconds in session.execute(rows)
    ]


def _flush_counters(session: Session) -> None:
    """Write the pending increments in sorted order, so that transactions on one shard cannot deadlock."""
    shard = secrets.randbelow(COUNTER_SHARD_COUNT)
    rows = [
        {"kind": kind, "name": name, "shard": shard, "seconds": seconds}
        for kind, name, seconds in sorted(session.info["counter_increments"])
    ]
    if rows:
        session.execute(_UPSERT_COUNTER, rows)


def record_incident(
    session: Session,
    series_uid: str,
    kind: IncidentKind,
    reason: str,
    *,
    route: str = "",
    written_term: str | None = None,
    code: UntaggedCode | None = None,
) -> None:
    """Insert or update an incident. An existing incident keeps its original time.

    Args:
        session: A write session.
        series_uid: The affected series.
        kind: The type of incident.
        reason: The explanation shown to operators.
        route: The route that skipped the series; empty for tag incidents.
        written_term: The BodyPartExamined term that was sent to the PACS, if any.
        code: The cause of an ``untagged`` incident.
    """
    session.merge(
        Incident(
            series_uid=series_uid, kind=kind, route=route, reason=reason, written_term=written_term, code=code
        )
    )


def delete_incident(session: Session, series_uid: str, kind: IncidentKind, route: str = "") -> None:
    """Delete the series' incident of this ``kind`` and ``route``, if it exists."""
    session.execute(delete(Incident).filter_by(series_uid=series_uid, kind=kind, route=route))


def list_incidents(
    session: Session, kinds: Sequence[IncidentKind], limit: int, offset: int = 0
) -> Sequence[Incident]:
    """Return up to ``limit`` incidents of the given ``kinds`` from ``offset`` on, newest first."""
    query = select(Incident).where(Incident.kind.in_(kinds)).order_by(Incident.at.desc())
    return session.scalars(query.limit(limit).offset(offset)).all()


def count_incidents(session: Session) -> dict[tuple[str, str], int]:
    """Return the number of incidents by ``(kind, route)``."""
    query = select(Incident.kind, Incident.route, func.count()).group_by(Incident.kind, Incident.route)
    return {(kind, route): count for kind, route, count in session.execute(query)}
