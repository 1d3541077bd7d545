"""Batches of a delivery: which instances are sent next, with which tags, and recording of the outcome.

A delivery's tags come from a snapshot of the label, which is taken before the first slice is sent and
applies to all later slices.
"""

import time
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from sqlalchemy import ColumnElement, Select, func, select, true
from sqlalchemy.orm import Session, aliased

from bodyrange.archive import ownership
from bodyrange.errors import BodyrangeError
from bodyrange.io import InputFile, read_instance
from bodyrange.labels.enrichment import Enricher
from bodyrange.labels.schema import Label
from bodyrange.labels.selection import Z_TOLERANCE_MM
from bodyrange.pacs.sender import MAX_INSTANCES_PER_SEND
from bodyrange.settings import Settings
from bodyrange.store import labels, ledger, outbox
from bodyrange.store.leases import INITIAL_BACKOFF_S, compute_backoff_s
from bodyrange.store.monitoring import delete_incident, record_incident
from bodyrange.store.tables import (
    Answer,
    Delivery,
    DeliveryItem,
    ReceivedSeries,
    StoredInstance,
    UntaggedCode,
)
from bodyrange.workers.outbox.dispatcher import schedule_retry

MAX_BATCH_BYTES = 64 << 20
_BATCH_SHRINK_FACTOR = 4
"""After an entire request fails, the batch size is divided by this to isolate the offending instance."""
_COLLISION_BACKOFF_FACTOR = 64
"""Multiplies the retry delay after a UID collision, which usually needs an operator."""
_LATE_SLICES_REASON = (
    "Late slices were forwarded untagged, because no label confirmed the series' body part for them."
)
_ENRICHMENT_FAILED_REASON = "A header is malformed, or a transfer syntax is unknown, so no tag was added."
_ORIGINALS_PENDING_MESSAGE = "This subset is sent after the PACS has accepted the original instances."
_LABEL_WITHOUT_ANATOMY = Label(status="located")
"""Makes an ``Enricher`` write the description suffix and nothing about the anatomy."""


class BatchEntry(NamedTuple):
    """One instance in a batch."""

    item: DeliveryItem
    instance: StoredInstance | None
    """None if the instance must be retrieved from the PACS."""


@dataclass
class BatchOutcome:
    """The outcome of sending a batch, by item ID. An item that appears in no field was not attempted."""

    accepted: set[int] = field(default_factory=set)
    refused: dict[int, str] = field(default_factory=dict)
    collided: set[int] = field(default_factory=set)
    """The refused items whose UID the destination already has, possibly for a different image."""
    unacknowledged: set[int] = field(default_factory=set)
    """The items that were sent without a response, and so may have been stored."""
    error: str | None = None
    answered_at: float = field(default_factory=time.time)


def select_next_batch(
    session: Session, delivery: Delivery, settings: Settings, started_at: float
) -> list[BatchEntry]:
    """Return the next instances to send, ordered by failure count and then by time of receipt.

    If none is due, set ``delivery.due_at`` to when one will be, or to None if no item is pending,
    which completes the delivery. ``started_at`` is the start time of this process,
    before which waiting for the label does not count.
    """
    now = time.time()
    is_pending = DeliveryItem.delivery_id == delivery.id, DeliveryItem.state == "waiting"
    deferred_until = _get_deferral_deadline(session, delivery, settings.forward_wait_s, started_at)
    is_not_deferred = ~_is_waiting_for_label() if deferred_until else true()
    if pacs_delivery := _find_preceding_pacs_delivery(session, delivery, settings):
        is_not_deferred &= DeliveryItem.sop_uid.not_in(_select_waiting_uids(pacs_delivery))
    query = (
        select(DeliveryItem, StoredInstance)
        .outerjoin(StoredInstance)
        .where(*is_pending, is_not_deferred, DeliveryItem.due_at <= now)
    )
    query = query.order_by(DeliveryItem.is_returned_subset, DeliveryItem.failures, DeliveryItem.id).limit(
        delivery.batch_size or MAX_INSTANCES_PER_SEND
    )
    batch: dict[str, BatchEntry] = {}
    group_keys, size = set(), 0
    for item, instance in session.execute(query).all():
        group_keys.add(
            (item.error is None, item.is_returned_subset, instance and instance.conflict_patient_key)
        )
        # Responses are keyed by UID, so two versions of an instance cannot share a request. Neither can two
        # patients, nor new and previously refused instances, nor originals and a subset's copies.
        if item.sop_uid in batch or len(group_keys) > 1 or size > MAX_BATCH_BYTES:
            break
        batch[item.sop_uid] = BatchEntry(item, instance)
        size += instance.size if instance else 0
    if not batch:
        retry_at = session.scalar(select(func.min(DeliveryItem.due_at)).where(*is_pending, is_not_deferred))
        delivery.due_at = min(
            (timestamp for timestamp in (retry_at, deferred_until) if timestamp is not None), default=None
        )
        if pacs_delivery and session.scalar(
            select(DeliveryItem.id).where(*is_pending, ~is_not_deferred).limit(1)
        ):
            delay_s = min(max((pacs_delivery.due_at or now) - now, INITIAL_BACKOFF_S), settings.retry_s)
            delivery.due_at, delivery.error = now + delay_s, _ORIGINALS_PENDING_MESSAGE
    return list(batch.values())


def _find_preceding_pacs_delivery(
    session: Session, delivery: Delivery, settings: Settings
) -> Delivery | None:
    """Return the series' pending delivery to the PACS, if ``delivery`` is a subset that must follow it.

    A route's destination may be the PACS, or pass its copies on to it. A PACS keeps the first
    SeriesDescription that it receives, which must not be the subset's.
    """
    if not (settings.forward_to and delivery.description_suffix):
        return None
    pacs_delivery = outbox.find_delivery(session, delivery.series_uid)
    return pacs_delivery if pacs_delivery and pacs_delivery.due_at is not None else None


def _select_waiting_uids(delivery: Delivery) -> Select[str]:
    item = aliased(DeliveryItem)
    return select(item.sop_uid).where(item.delivery_id == delivery.id, item.state == "waiting")


def _is_waiting_for_label() -> ColumnElement[bool]:
    return DeliveryItem.needs_label & DeliveryItem.error.is_(None)


def _get_deferral_deadline(
    session: Session, delivery: Delivery, wait_s: float, started_at: float
) -> float | None:
    """Return until when the slices of an unstable series are deferred; None if they are not.

    The deadline is ``wait_s`` after the oldest slice was queued, or after ``started_at`` if that is
    later. Otherwise a restart would forward the entire backlog untagged.
    """
    received_series = session.get(ReceivedSeries, delivery.series_uid)
    if (
        received_series is None
        or received_series.is_stable
        or (delivery.snapshot_at and not delivery.snapshot_label)
    ):
        return None
    query = select(func.min(DeliveryItem.queued_at)).filter_by(delivery_id=delivery.id, state="waiting")
    if (oldest := session.scalar(query.where(_is_waiting_for_label()))) is None:
        return None
    return deadline if (deadline := max(oldest, started_at) + wait_s) > time.time() else None


def record_batch_outcome(
    session: Session, delivery: Delivery, batch: Sequence[BatchEntry], outcome: BatchOutcome, retry_s: float
) -> None:
    """Update the items of ``batch`` and the ledger from ``outcome``, and schedule ``delivery``.

    ``retry_s`` is the maximum backoff delay.
    """
    now = time.time()
    answers: dict[int, Answer] = dict.fromkeys(outcome.refused, "refused")
    answers.update((item_id, "unanswered") for item_id in outcome.unacknowledged)
    answers.update((item_id, "accepted") for item_id in outcome.accepted)
    answers_by_instance = {
        instance.id: answers[item.id] for item, instance in batch if instance and item.id in answers
    }
    ledger.record_answers(session, delivery.destination, answers_by_instance, outcome.answered_at)
    for item in session.scalars(select(DeliveryItem).where(DeliveryItem.id.in_(answers))):
        error = outcome.refused.get(item.id)
        if item.id in outcome.accepted:
            item.state, item.accepted_at, item.failures, item.error = "accepted", now, 0, None
            continue
        if outcome.unacknowledged == {item.id}:
            error = outcome.error
        if error:
            backoff_factor = _COLLISION_BACKOFF_FACTOR if item.id in outcome.collided else 1
            item.error, item.due_at = error, now + backoff_factor * compute_backoff_s(item.failures, retry_s)
        if error or item.id in outcome.unacknowledged:
            item.failures += 1
    if outcome.accepted and delivery.route:
        accepted_count = (
            select(func.count())
            .select_from(DeliveryItem)
            .filter_by(delivery_id=delivery.id, state="accepted")
        )
        delivery.accepted_at, delivery.accepted_count = now, session.scalar(accepted_count)
    _schedule_delivery(session, delivery, outcome, retry_s)


def _schedule_delivery(session: Session, delivery: Delivery, outcome: BatchOutcome, retry_s: float) -> None:
    if len(outcome.unacknowledged) > 1:
        delivery.batch_size = max(1, len(outcome.unacknowledged) // _BATCH_SHRINK_FACTOR)
    elif outcome.accepted and delivery.batch_size:
        delivery.batch_size = size if (size := 2 * delivery.batch_size) < MAX_INSTANCES_PER_SEND else None
    unattempted = (
        select(DeliveryItem.id).filter_by(delivery_id=delivery.id, state="waiting", error=None).limit(1)
    )
    has_only_refusals = outcome.refused and not outcome.error
    if outcome.accepted or (has_only_refusals and session.scalar(unattempted)):
        delivery.due_at, delivery.failures, delivery.error = time.time(), 0, None
    else:
        schedule_retry(
            delivery, outcome.error or next(iter(outcome.refused.values()), "Nothing was sent."), retry_s
        )


def save_tag_snapshot(session: Session, delivery: Delivery, label: Label | None, settings: Settings) -> None:
    """Fix the tags of all copies in ``delivery`` to ``label``. With None, the copies are sent unmodified."""
    delivery.snapshot_at, delivery.snapshot_replace_body_part = time.time(), settings.replace_body_part
    delivery.snapshot_label = label.strip_identifiers() if label else None
    last_item_id = select(func.max(DeliveryItem.id)).filter_by(delivery_id=delivery.id)
    delivery.snapshot_last_item_id = session.scalar(last_item_id) or 0


def save_pacs_tag_snapshot(session: Session, delivery: Delivery, settings: Settings) -> None:
    """Take the tag snapshot of a delivery to the PACS.

    The label is used only if it is located and the series appears complete. Otherwise an ``untagged``
    incident is recorded.
    """
    received_series = session.get_one(ReceivedSeries, delivery.series_uid)
    current = ownership.find_owner_label(session, delivery.series_uid)
    label, reason = current.label if current else None, received_series.incomplete_reason
    code: UntaggedCode = "incomplete"
    if received_series.interruption:
        code, reason = "interrupted", received_series.interruption
    elif not received_series.is_stable:
        code = "not_stable"
        reason = "The series was not labelled, or still seemed unfinished, after BODYRANGE_FORWARD_WAIT_S."
    elif not reason and (label is None or label.status != "located"):
        code, reason = "not_located", f"The series' label is {label.status if label else 'missing'}."
    save_tag_snapshot(session, delivery, None if reason else label, settings)
    if reason:
        record_incident(session, delivery.series_uid, "untagged", reason, code=code)


def clear_tag_snapshot(session: Session, delivery: Delivery) -> None:
    """Discard the snapshot when nothing was delivered, so that a later label can still be used."""
    delivery.snapshot_at = delivery.snapshot_label = None
    delete_incident(session, delivery.series_uid, "untagged")


class BatchTagger:
    """Selects the enrichment for each instance of a batch.

    A slice gets the snapshot's body part term only while no later label or position contradicts it.
    """

    def __init__(
        self, session: Session, delivery: Delivery, batch: Sequence[BatchEntry], settings: Settings
    ) -> None:
        self._has_withheld_tags = False
        self._last_item_id, self._is_for_pacs = delivery.snapshot_last_item_id, not delivery.route
        self._label = delivery.snapshot_label
        self._current: labels.CurrentLabel | None = None
        if self._label:
            get_label = (
                labels.get_current_label if delivery.origin == "upload" else ownership.find_owner_label
            )
            self._current = get_label(session, delivery.series_uid)
        positions = self._current.instances if self._current else {}
        self.z_mm = {entry.item.sop_uid: positions.get(entry.item.sop_uid, []) for entry in batch}
        # A slice outside the range of the snapshot's label gets no body coordinate.
        self.z_mm = {uid: frames for uid, frames in self.z_mm.items() if self._is_in_label_range(frames)}
        self._enricher = Enricher(
            self._label,
            self.z_mm,
            replace=delivery.snapshot_replace_body_part,
            description_suffix=delivery.description_suffix,
            modified_at=delivery.snapshot_at,
            site_terms=settings.terms,
            fill_mr_tags=settings.fill_mr_tags,
        )
        self._suffix_enricher = Enricher(
            _LABEL_WITHOUT_ANATOMY if delivery.description_suffix else None,
            {},
            description_suffix=delivery.description_suffix,
            modified_at=delivery.snapshot_at,
        )
        """For instances that do not get the snapshot's tags. A subset's copies are still marked as such."""

    def get_enricher(self, entry: BatchEntry, file: InputFile | None) -> Enricher:
        """Return the enricher for ``entry``, whose stored file is ``file``. It may be one that changes nothing."""
        if self._label is None or (entry.instance and entry.instance.conflict_patient_key):
            return self._suffix_enricher
        if not self._is_snapshot_valid_for(entry.item, file):
            self._has_withheld_tags = True
            return self._suffix_enricher
        return self._enricher

    def record_missing_tags(self, session: Session, series_uid: str) -> None:
        """Record an ``untagged`` incident if an instance of the batch was sent without the snapshot's tags."""
        if self._has_withheld_tags:
            record_incident(session, series_uid, "untagged", _LATE_SLICES_REASON, code="late_instances")
        elif self._enricher.has_failed:
            record_incident(
                session, series_uid, "untagged", _ENRICHMENT_FAILED_REASON, code="enrichment_failed"
            )

    def _is_snapshot_valid_for(self, item: DeliveryItem, file: InputFile | None) -> bool:
        assert self._label is not None
        is_late = item.id > self._last_item_id
        if self._current and item.sop_uid in self._current.instances and (is_late or self._is_for_pacs):
            latest = self._current.label
            return latest.status == "located" and latest.body_part.found == self._label.body_part.found
        if not is_late:
            return True
        try:
            return file is not None and self._is_in_label_range(read_instance(file).z_mm)
        except BodyrangeError:
            return False

    def _is_in_label_range(self, z_mm: Sequence[float]) -> bool:
        if self._label is None:
            return False
        bounds = self._label.z_mm
        knots = [z for z, _ in self._label.mapping or ()] or ([bounds.bottom, bounds.top] if bounds else [])
        return all(knots and knots[0] - Z_TOLERANCE_MM <= z <= knots[-1] + Z_TOLERANCE_MM for z in z_mm)
