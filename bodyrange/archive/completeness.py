"""Tracking of received series, and the decision that a series is stable.

DICOM has no end-of-series signal. A series is stable once its association has ended, its sender has
been idle for the stable age (Orthanc's ``StableAge``) and labelling has finished. Its slices are then
forwarded; those of a series that is still unstable after ``forward_wait_s`` are forwarded untagged.
Signs of missing instances extend the wait and are recorded.
The anatomy is one such sign, unless a declared count or the study's next series shows completeness.
"""

import time
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
from sqlalchemy import Row, case, delete, func, select, update
from sqlalchemy.orm import Session

from bodyrange.archive import ownership, series_state
from bodyrange.io.stacks import GAP_FACTOR
from bodyrange.labels.selection import UNKNOWN_Z_MM
from bodyrange.labels.truncation import find_truncated_part
from bodyrange.settings import Settings
from bodyrange.store import instances, jobs, labels, outbox
from bodyrange.store.spool import Spool
from bodyrange.store.tables import Delivery, Incident, ReceivedSeries, RoutingTask, StoredInstance

_STABLE_AGE_FACTOR = 4.5
"""Stable age as a multiple of ``quiet_s``.

The default of 13.5 s exceeds the 12 s that scanners pause for, and still reaches the PACS within 20 s.
"""
_PAUSE_MARGIN_FACTOR = 1.125
"""Safety factor on a sender's longest pause."""
_PAUSE_HISTORY_SERIES_COUNT = 10

_TYPICAL_SPACING_QUANTILE = 0.75
"""The quantile of the slice spacings that counts as typical."""
_WIDE_GAP_MM = 20.0
"""Scanners change the spacing within a head scan, but by less than this."""
_MIN_LENGTH_MM = 25.0
"""A shorter range is not conclusive: the first slices of a chest scan look like an abdomen."""

_INCOMPLETE_AGE_FACTOR = 2
"""Multiple of the stable age to wait for a series that is expected to grow."""
_POLL_INTERVAL_RANGE_S = (0.2, 5.0)
"""Minimum and maximum interval between checks of a series that waits beyond the default stable age."""
_RESENT_REASON = "The series is now complete, but the slices that were forwarded earlier remain untagged."


def get_default_stable_age_s(settings: Settings) -> float:
    """Return how long a series must be idle to count as stable.

    If that would reach the forwarding deadline ``forward_wait_s``, half of the deadline is used instead.
    """
    stable_age_s = settings.forward_quiet_s
    if stable_age_s is None:
        stable_age_s = _STABLE_AGE_FACTOR * settings.quiet_s
    if settings.forward_to and stable_age_s >= settings.forward_wait_s:
        stable_age_s = settings.forward_wait_s / 2
    return stable_age_s


def _get_longest_pause_s(session: Session, sender: str) -> float:
    """Return the longest pause of ``sender`` within any of its recent series."""
    recent_pauses = (
        select(ReceivedSeries.max_pause_s.label("pause_s"))
        .filter_by(sender=sender)
        .order_by(ReceivedSeries.last_received_at.desc())
    )
    pauses = recent_pauses.limit(_PAUSE_HISTORY_SERIES_COUNT).subquery()
    return session.scalar(select(func.max(pauses.c.pause_s))) or 0.0


def record_instances_received(
    session: Session,
    previous_row: Row[*tuple[Any, ...]] | None,
    columns: dict[str, Any],
    *,
    receiving_process: str | None,
    has_slices: bool,
    is_continuation: bool,
    settings: Settings,
) -> None:
    """Record that instances of a series arrived, which makes the series unstable.

    Args:
        session: An open write transaction.
        previous_row: The series' row before these instances, or None for a new series.
        columns: The values to write, by column name.
        receiving_process: The process whose transfer is still open, if any.
        has_slices: Whether the instances include slices.
        is_continuation: The instances continue a transfer, so the preceding pause is typical of the sender.
        settings: Provides the default stable age.
    """
    now, default_age_s = time.time(), get_default_stable_age_s(settings)
    columns = columns | {"last_at": now, "due_at": now + default_age_s}
    if previous_row:
        pause_s = now - previous_row.last_received_at
        is_regular_pause = (
            is_continuation and not previous_row.interruption and not previous_row.receiving_process
        )
        if is_regular_pause and pause_s > previous_row.max_pause_s:
            columns["longest_pause_s"] = pause_s
        columns["stated_images"] = max(columns["stated_images"], previous_row.declared_image_count)
    else:
        columns["first_received_at"] = now
    series_state.record_instances(
        session,
        previous_row,
        columns,
        receiving_process=receiving_process,
        has_slices=has_slices,
        is_in_pacs=previous_row is None and labels.find_label_row(session, columns["series_uid"]) is not None,
    )


def schedule_stability_check(session: Session, series_uid: str) -> None:
    """If the series is unstable, have ``process_due_series`` check its stability at the next poll."""
    _mark_due(session, series_uid, is_stable=False)


def schedule_purge_check(session: Session, series_uid: str) -> None:
    """If the series is stable, have ``process_due_series`` try to purge its files at the next poll."""
    _mark_due(session, series_uid, is_stable=True)


def _mark_due(session: Session, series_uid: str, *, is_stable: bool) -> None:
    now = time.time()
    due_at = case((ReceivedSeries.due_at < now, ReceivedSeries.due_at), else_=now)
    session.execute(
        update(ReceivedSeries).filter_by(series_uid=series_uid, is_stable=is_stable).values(due_at=due_at)
    )


def delete_received_series(session: Session, series_uid: str) -> None:
    """Cancel the deliveries of a deleted series and remove its tracking rows, which frees its UID."""
    outbox.delete_deliveries(session, series_uid)
    for table in (ReceivedSeries, RoutingTask, Incident):
        session.execute(delete(table).filter_by(series_uid=series_uid))


class IncompleteReason(NamedTuple):
    """Why a series may be incomplete."""

    message: str
    expects_more: bool
    """Whether more instances are likely enough to justify a longer wait."""


def detect_incompleteness(
    z_mm: Mapping[str, Sequence[float]], instance_numbers: Sequence[float], declared_image_count: int
) -> IncompleteReason | None:
    """Return why a series may be incomplete, or None if nothing indicates that.

    Args:
        z_mm: The z position of each frame, by SOP Instance UID.
        instance_numbers: The InstanceNumber of each slice; 0 if absent.
        declared_image_count: The largest image count that the headers declare.
    """
    image_count = _count_images(z_mm)
    if image_count < declared_image_count:
        return IncompleteReason(
            f"The headers declare {declared_image_count} images, but {image_count} were received.", True
        )
    positions_mm = [z for frames in z_mm.values() for z in frames if z != UNKNOWN_Z_MM]
    if not positions_mm:  # Each reformatted image spans the full z range of the series.
        return None
    unique_positions_mm = np.unique(np.round(positions_mm, 1))
    if gap_mm := _find_gap_mm(np.diff(unique_positions_mm), _has_number_gap(instance_numbers)):
        return IncompleteReason(f"The slices have a gap of {gap_mm:.0f} mm.", True)
    is_monitoring_scan = len(unique_positions_mm) == 1 and len(positions_mm) > 1
    length_mm = unique_positions_mm[-1] - unique_positions_mm[0]
    if length_mm < _MIN_LENGTH_MM and not is_monitoring_scan:
        return IncompleteReason(
            f"The slices span only {length_mm:.0f} mm, and may be the start of a longer scan.", False
        )
    return None


def _count_images(z_mm: Mapping[str, Sequence[float]]) -> int:
    return sum(max(len(frames), 1) for frames in z_mm.values())


def _find_gap_mm(spacings_mm: np.ndarray, has_number_gap: bool) -> float:
    if len(spacings_mm) < 2:
        return 0.0
    typical_mm = np.quantile(spacings_mm, _TYPICAL_SPACING_QUANTILE, method="lower")
    widest_mm = float(spacings_mm.max())
    is_gap = widest_mm > GAP_FACTOR * typical_mm and (has_number_gap or widest_mm > typical_mm + _WIDE_GAP_MM)
    return widest_mm if is_gap else 0.0


def _has_number_gap(instance_numbers: Sequence[float]) -> bool:
    """Return whether ``instance_numbers`` allow for a missing slice. They often start above 1."""
    steps = np.diff(np.unique(instance_numbers))
    return not len(steps) or bool(steps.max() > steps.min())


class StabilityMonitor:
    """Marks received series as stable.

    Idle time counts only from construction, at process start, because senders could not connect earlier.
    """

    def __init__(self, spool: Spool, settings: Settings) -> None:
        self._spool, self._settings = spool, settings
        self._started_at = time.time()

    def check_series(self, session: Session, received_series: ReceivedSeries) -> None:
        """Mark ``received_series`` as stable, or set its ``due_at`` to the time of the next check."""
        now, idle_since = time.time(), max(received_series.last_received_at, self._started_at)
        overdue_s = now - idle_since - get_default_stable_age_s(self._settings)
        if overdue_s < 0:
            received_series.due_at = now - overdue_s
            return
        min_interval_s, max_interval_s = _POLL_INTERVAL_RANGE_S
        next_poll_at = now + min(max(min_interval_s, overdue_s / 4), max_interval_s)
        if self._is_association_open(session, received_series) or jobs.is_being_labelled(
            session, received_series.series_uid
        ):
            received_series.due_at = next_poll_at
            return
        stable_age_s, incomplete_reason = self._assess_series(session, received_series)
        if now < idle_since + stable_age_s:
            received_series.due_at = min(idle_since + stable_age_s, next_poll_at)
            return
        series_state.mark_stable(session, received_series.series_uid, incomplete_reason)
        if not (incomplete_reason or received_series.interruption):
            # A resend has completed the series, but the PACS keeps the untagged copies that it already has.
            session.execute(
                update(Incident)
                .filter_by(series_uid=received_series.series_uid)
                .where(Incident.code.in_(("interrupted", "incomplete")))
                .values(code="resent", reason=_RESENT_REASON)
            )
        outbox.mark_deliveries_due(
            session,
            Delivery.series_uid == received_series.series_uid,
            Delivery.destination == outbox.PACS_DESTINATION,
        )
        if self._settings.routes:
            session.merge(RoutingTask(series_uid=received_series.series_uid, origin="received", due_at=0.0))
        if self._settings.webhook_url and labels.find_label_row(session, received_series.series_uid):
            outbox.enqueue_webhook_event(session, received_series.series_uid)

    def _assess_series(self, session: Session, received_series: ReceivedSeries) -> tuple[float, str | None]:
        """Return the idle time after which a labelled series is stable, and why it may then be incomplete."""
        default_age_s = get_default_stable_age_s(self._settings)
        max_age_s = max(default_age_s, self._settings.forward_wait_s)
        pause_s = _get_longest_pause_s(session, received_series.sender)
        sender_age_s = min(max(default_age_s, _PAUSE_MARGIN_FACTOR * pause_s), max_age_s)
        current_label = ownership.find_owner_label(session, received_series.series_uid)
        stored_instances = instances.get_stored_instances(session, received_series.series_uid)
        if reason := _find_incomplete_reason(received_series, current_label, stored_instances):
            return sender_age_s * (_INCOMPLETE_AGE_FACTOR if reason.expects_more else 1), reason.message
        assert current_label is not None
        if _count_images(current_label.instances) == received_series.declared_image_count:
            return default_age_s, None
        if _has_next_series(session, received_series):
            return sender_age_s if pause_s <= max_age_s else default_age_s, None
        if pause_s > max_age_s:
            return (
                max_age_s,
                f"Its sender has paused for {pause_s:.0f} s within a series, which exceeds BODYRANGE_FORWARD_WAIT_S.",
            )
        # A multi-frame instance arrives whole, so only single slices show where a transfer has stopped.
        frames = (current_label.instances[row.sop_uid] for row in stored_instances)
        z_mm = [z[0] for z in frames if len(z) == 1 and z[0] != UNKNOWN_Z_MM]
        if part := find_truncated_part(current_label.label, z_mm):
            return max_age_s, f"The slices stop inside the {part}, where no routine examination ends."
        return sender_age_s, None

    def _is_association_open(self, session: Session, received_series: ReceivedSeries) -> bool:
        """Return whether an association is still sending the series.

        An association whose process has exited, or that exceeded every timeout, is recorded as interrupted.
        """
        if received_series.receiving_process is None:
            return False
        timeout_s = max(self._settings.forward_wait_s, 2 * self._settings.upload_timeout_s)
        if (
            self._spool.is_process_running(received_series.receiving_process)
            and time.time() < received_series.last_received_at + timeout_s
        ):
            return True
        interruption = "The association that sent the series never ended."
        series_state.end_transfer(session, [received_series.series_uid], interruption)
        return False


def _has_next_series(session: Session, received_series: ReceivedSeries) -> bool:
    """Return whether the sender began another series of the study after this one's latest instance."""
    query = select(ReceivedSeries.series_uid).filter_by(
        study_uid=received_series.study_uid, sender=received_series.sender
    )
    query = query.where(
        ReceivedSeries.series_uid != received_series.series_uid,
        ReceivedSeries.first_received_at > received_series.last_received_at,
    )
    return session.scalar(query.limit(1)) is not None


def _find_incomplete_reason(
    received_series: ReceivedSeries,
    current_label: labels.CurrentLabel | None,
    stored_instances: Sequence[StoredInstance],
) -> IncompleteReason | None:
    if received_series.interruption:
        return IncompleteReason(received_series.interruption, True)
    if current_label is None:
        return IncompleteReason("The series could not be labelled.", False)
    if not current_label.contains_all(row.sop_uid for row in stored_instances):
        return IncompleteReason(
            "The label does not cover all instances: some arrived after others were purged.", False
        )
    instance_numbers = [row.number for row in stored_instances if current_label.instances[row.sop_uid]]
    return detect_incompleteness(
        current_label.instances, instance_numbers, received_series.declared_image_count
    )
