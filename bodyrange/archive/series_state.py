"""The state machine of a received series. No other module writes its state.

``completeness`` decides when a series is stable, and ``retention`` when its files are purged. Both
record their decisions here. ``ReceivedSeries.due_at`` is a timer and not part of the state.
"""

import time
from collections.abc import Mapping, Sequence
from enum import Enum, StrEnum, auto
from typing import Any, NamedTuple

from sqlalchemy import Row, bindparam, insert, select, update
from sqlalchemy.orm import Session

from bodyrange.store.tables import STABLE_STATES, ReceivedSeries


class SeriesState(StrEnum):
    """The values of ``ReceivedSeries.state``."""

    RECEIVING = auto()
    """An association or request that may continue the series is open in ``receiving_process``."""
    IDLE = auto()
    """No transfer is open. The series waits for the stable age and for its label."""
    COMPLETE = auto()
    """Stable, with a final label."""
    INCOMPLETE = auto()
    """Stable, but instances may be missing, for ``incomplete_reason``."""


class SeriesEvent(Enum):
    """What changes the state of a received series."""

    INSTANCES_RECEIVED = auto()
    TRANSFER_EXTENDED = auto()
    TRANSFER_ENDED = auto()
    FOUND_COMPLETE = auto()
    FOUND_INCOMPLETE = auto()
    RELABELLING_QUEUED = auto()


class Transition(NamedTuple):
    """The states in which an event applies, and the state that it leads to."""

    sources: tuple[SeriesState, ...]
    target: SeriesState


_UNSTABLE_STATES = SeriesState.RECEIVING, SeriesState.IDLE
_STABLE_STATES = tuple(map(SeriesState, STABLE_STATES))

TRANSITIONS = {
    SeriesEvent.INSTANCES_RECEIVED: Transition(tuple(SeriesState), SeriesState.RECEIVING),
    SeriesEvent.TRANSFER_EXTENDED: Transition(_UNSTABLE_STATES, SeriesState.RECEIVING),
    SeriesEvent.TRANSFER_ENDED: Transition(_UNSTABLE_STATES, SeriesState.IDLE),
    SeriesEvent.FOUND_COMPLETE: Transition((SeriesState.IDLE,), SeriesState.COMPLETE),
    SeriesEvent.FOUND_INCOMPLETE: Transition((SeriesState.IDLE,), SeriesState.INCOMPLETE),
    SeriesEvent.RELABELLING_QUEUED: Transition(_STABLE_STATES, SeriesState.IDLE),
}
"""An event is ignored in any other state than its sources, because another process may have acted first."""

# Prebuilt: these run for every instance, and building a statement takes longer than executing it.
# INSERT and UPDATE bypass the ORM, so their parameters are column names ("last_at"), not attribute names.
_SELECT_SERIES = select(
    *(column.label(name) for name, column in ReceivedSeries.__mapper__.columns.items()),
    ReceivedSeries.is_stable.label("is_stable"),
).where(ReceivedSeries.series_uid == bindparam("uid"))
_INSERT_SERIES = insert(ReceivedSeries)
_UPDATE_SERIES = update(ReceivedSeries).where(ReceivedSeries.series_uid == bindparam("uid"))


def find_received_series(session: Session, series_uid: str) -> Row[*tuple[Any, ...]] | None:
    """Return a read-only row with the attributes of ``ReceivedSeries``, which is faster than an ORM object."""
    return session.connection().execute(_SELECT_SERIES, {"uid": series_uid}).first()


def record_instances(
    session: Session,
    previous_row: Row[*tuple[Any, ...]] | None,
    columns: Mapping[str, Any],
    *,
    receiving_process: str | None,
    has_slices: bool,
    is_in_pacs: bool = False,
) -> None:
    """Apply ``INSTANCES_RECEIVED`` and, without a ``receiving_process``, also ``TRANSFER_ENDED``.

    Args:
        session: An open write transaction.
        previous_row: The result of ``find_received_series`` before these instances.
        columns: The values other than the state, by column name.
        receiving_process: The process whose transfer is still open, if any.
        has_slices: Whether the instances include slices, which resume an interrupted transfer.
        is_in_pacs: For a new series, whether the PACS already has instances of it.
    """
    event = SeriesEvent.INSTANCES_RECEIVED if receiving_process else SeriesEvent.TRANSFER_ENDED
    is_purged = previous_row.is_purged if previous_row else is_in_pacs
    values = {**columns, "state": TRANSITIONS[event].target, "open_in": receiving_process}
    values |= {"released": is_purged, "late": is_purged} | ({"interruption": None} if has_slices else {})
    if previous_row is None:
        session.connection().execute(_INSERT_SERIES, values)
    else:
        session.connection().execute(_UPDATE_SERIES, values | {"uid": previous_row.series_uid})


def create_series(session: Session, series_uid: str, study_uid: str) -> ReceivedSeries:
    """Add an idle series that is due now, for instances that were stored as a UID conflict until now."""
    now = time.time()
    series = ReceivedSeries(series_uid=series_uid, study_uid=study_uid, sender="", state=SeriesState.IDLE)
    series.last_received_at = series.due_at = now
    session.add(series)
    return series


def extend_transfer(session: Session, series_uid: str, receiving_process: str) -> None:
    """Keep an unstable series open while ``receiving_process`` reads a request that may continue it."""
    _apply_event(session, [series_uid], SeriesEvent.TRANSFER_EXTENDED, receiving_process=receiving_process)


def end_transfer(session: Session, series_uids: Sequence[str], interruption: str | None) -> None:
    """Record that no association is sending ``series_uids`` any more, and the ``interruption``, if any."""
    _apply_event(session, series_uids, SeriesEvent.TRANSFER_ENDED, receiving_process=None)
    if interruption:
        record_interruption(session, series_uids, interruption)


def record_interruption(session: Session, series_uids: Sequence[str], interruption: str) -> None:
    """Record why the unstable ones of ``series_uids`` may lack instances. A series' next slice clears it."""
    conditions = ReceivedSeries.series_uid.in_(series_uids), ~ReceivedSeries.is_stable
    session.execute(update(ReceivedSeries).where(*conditions).values(interruption=interruption))


def mark_stable(session: Session, series_uid: str, incomplete_reason: str | None) -> None:
    """Make an idle series complete or, with an ``incomplete_reason``, incomplete. It is then due."""
    event = SeriesEvent.FOUND_INCOMPLETE if incomplete_reason else SeriesEvent.FOUND_COMPLETE
    _apply_event(session, [series_uid], event, incomplete_reason=incomplete_reason, due_at=time.time())


def reopen_series(session: Session, series_uid: str) -> None:
    """Make a stable series idle and due, because a job that relabels it was queued."""
    _apply_event(session, [series_uid], SeriesEvent.RELABELLING_QUEUED, due_at=time.time())


def mark_purged(series: ReceivedSeries) -> None:
    """Record that some instances of ``series`` exist only in the PACS, so that later ones count as late."""
    series.is_purged = True


def consume_late_flag(series: ReceivedSeries) -> bool:
    """Return whether ``series`` received instances after a purge since the previous call."""
    has_late_instances, series.has_late_instances = series.has_late_instances, False
    return has_late_instances


def _apply_event(session: Session, series_uids: Sequence[str], event: SeriesEvent, **values: Any) -> None:
    sources, target = TRANSITIONS[event]
    conditions = ReceivedSeries.series_uid.in_(series_uids), ReceivedSeries.state.in_(sources)
    session.execute(update(ReceivedSeries).where(*conditions).values(state=target, **values))
