"""The outbox table: pending deliveries to the PACS, to route destinations and to the webhook."""

import time
import uuid
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

from sqlalchemy import ColumnElement, bindparam, case, delete, exists, false, func, insert, select, update
from sqlalchemy.orm import Session

from bodyrange.store.tables import Delivery, DeliveryItem, RoutingTask, StoredInstance

PACS_DESTINATION, WEBHOOK_DESTINATION, COMMITMENT_DESTINATION = "pacs", "webhook", "commitment"
"""The built-in destinations. ``commitment`` requests Storage Commitment for what the PACS accepted."""
PRIOR_SEARCH_DESTINATION = "prior-search"
"""The built-in destination that finds a series' priors for a route, and queues their deliveries."""
BUILT_IN_DESTINATIONS = (
    PACS_DESTINATION,
    WEBHOOK_DESTINATION,
    COMMITMENT_DESTINATION,
    PRIOR_SEARCH_DESTINATION,
)
HELD_MESSAGE = (
    "It is held, because its route or its destination's URL was changed or removed after it was queued. "
    "Retry it to send it to the destination's current URL, or give it up."
)
MAX_LISTED_REFUSALS = 20
"""The maximum number of refused instances that are listed for a series."""

# Built once, because they run for every instance.
_SELECT_PACS_DELIVERY = select(
    Delivery.id,
    Delivery.due_at,
    (Delivery.snapshot_at.is_not(None) & Delivery.snapshot_label.is_(None)).label("untagged"),
).filter_by(series_uid=bindparam("series_uid"), destination=PACS_DESTINATION, route="")
_UPDATE_DUE_AT = update(Delivery).where(Delivery.id == bindparam("delivery"))
_INSERT_ITEMS = insert(DeliveryItem)


@dataclass(frozen=True)
class Refusal:
    """An instance that the destination refused, and the reason."""

    sop_uid: str
    error: str


@dataclass(frozen=True)
class PendingDelivery:
    """The status of a delivery that is not complete."""

    destination: str
    route: str | None
    series_uid: str
    instances: int
    since: float
    error: str | None
    refused: list[Refusal] = field(default_factory=list)
    held: bool = False


def find_delivery(
    session: Session, series_uid: str, destination: str = PACS_DESTINATION, route: str = ""
) -> Delivery | None:
    """Return the delivery of a series to ``destination`` by ``route``, or None."""
    return session.scalar(
        select(Delivery).filter_by(series_uid=series_uid, destination=destination, route=route)
    )


def get_or_create_delivery(
    session: Session, series_uid: str, destination: str, route: str = "", **columns: Any
) -> Delivery:
    """Return the delivery of a series to ``destination`` by ``route``. ``columns`` apply only to a new one."""
    if (delivery := find_delivery(session, series_uid, destination, route)) is None:
        delivery = Delivery(series_uid=series_uid, destination=destination, route=route, **columns)
        session.add(delivery)
        session.flush()
    return delivery


def list_unsent_destinations(
    session: Session, series_uid: str, route: str, destinations: Sequence[str], *, resend: bool = False
) -> list[str]:
    """Return the ``destinations`` without a pending or, unless ``resend``, a completed delivery by ``route``."""
    is_sent = false() if resend else ~Delivery.is_abandoned
    query = select(Delivery.destination).filter_by(series_uid=series_uid, route=route)
    excluded_names = set(session.scalars(query.where(Delivery.due_at.is_not(None) | is_sent)))
    return [name for name in destinations if name not in excluded_names]


def schedule_route_check(session: Session, series_uid: str) -> None:
    """If a route has acted on the series, have its deliveries checked against the current label."""
    is_routed = session.scalar(
        select(Delivery.id).filter_by(series_uid=series_uid).where(Delivery.route != "").limit(1)
    )
    if is_routed and session.get(RoutingTask, series_uid) is None:
        session.add(RoutingTask(series_uid=series_uid, origin=None))
        session.flush()


def enqueue_for_pacs(
    session: Session, study_uid: str, series_uid: str, items: Sequence[dict[str, Any]], wait_s: float
) -> None:
    """Queue instances for forwarding to the PACS.

    Args:
        session: A write session.
        study_uid: The instances' study.
        series_uid: The instances' series.
        items: The ``DeliveryItem`` column values of each instance, without ``delivery_id``.
        wait_s: The maximum delay before the delivery is processed, if all items need the label.
    """
    connection = session.connection()
    if (row := connection.execute(_SELECT_PACS_DELIVERY, {"series_uid": series_uid}).first()) is None:
        get_or_create_delivery(session, series_uid, PACS_DESTINATION, study_uid=study_uid)
        row = connection.execute(_SELECT_PACS_DELIVERY, {"series_uid": series_uid}).one()
    connection.execute(_INSERT_ITEMS, [item | {"delivery_id": row.id} for item in items])
    may_wait = not row.untagged and all(item["needs_label"] for item in items)
    due_at = time.time() + (wait_s if may_wait else 0.0)
    if row.due_at is None or due_at < row.due_at:
        connection.execute(_UPDATE_DUE_AT, {"delivery": row.id, "due_at": due_at})


def requeue_resent_instance(session: Session, instance: StoredInstance) -> None:
    """Forward a stored instance again because it was resent: the sender may know that the PACS lost it."""
    delivered = (
        select(DeliveryItem)
        .join(Delivery)
        .where(Delivery.destination == PACS_DESTINATION, DeliveryItem.state != "waiting")
    )
    if item := session.scalar(delivered.where(DeliveryItem.instance_id == instance.id)):
        requeue_item(item)
        mark_deliveries_due(session, Delivery.id == item.delivery_id)


def requeue_item(item: DeliveryItem, error: str | None = None, delay_s: float = 0.0) -> None:
    """Return ``item`` to the ``waiting`` state with ``error``, due after ``delay_s``."""
    now = time.time()
    item.state, item.error, item.commitment_requested_at = "waiting", error, None
    item.queued_at, item.due_at = now, now + delay_s


def enqueue_webhook_event(session: Session, series_uid: str) -> None:
    """Queue a webhook event for the series' label, replacing any event that is not yet delivered."""
    delivery = get_or_create_delivery(session, series_uid, WEBHOOK_DESTINATION)
    delivery.message_id, delivery.due_at = uuid.uuid4().hex, time.time()


def mark_deliveries_due(session: Session, *conditions: ColumnElement[bool]) -> None:
    """Make the matching deliveries due now. Those already due keep their position in the queue."""
    now = time.time()
    due_at = case((Delivery.due_at < now, Delivery.due_at), else_=now)
    session.execute(update(Delivery).where(*conditions).values(due_at=due_at))


def is_instance_pending() -> ColumnElement[bool]:
    """Return a condition on ``StoredInstance``: some destination has not yet accepted it."""
    return exists().where(DeliveryItem.instance_id == StoredInstance.id, DeliveryItem.state == "waiting")


def list_pending_deliveries(
    session: Session,
    destination: str | None = PACS_DESTINATION,
    is_held: ColumnElement[bool] | None = None,
    *,
    abandoned: bool = False,
) -> list[PendingDelivery]:
    """Return the pending deliveries to ``destination`` (None for all), oldest first.

    Those that meet the condition ``is_held`` are marked as held. With ``abandoned``, the deliveries that
    were given up are returned instead.
    """
    item_state = "given_up" if abandoned else "waiting"
    conditions = [
        Delivery.is_abandoned.is_(True) if abandoned else Delivery.due_at.is_not(None),
        *([Delivery.destination == destination] if destination else []),
    ]
    unsent = (
        select(DeliveryItem.delivery_id).join(Delivery).where(*conditions, DeliveryItem.state == item_state)
    )
    count_query = unsent.add_columns(func.count(), func.min(DeliveryItem.queued_at)).group_by(
        DeliveryItem.delivery_id
    )
    counts = {delivery_id: (count, since) for delivery_id, count, since in session.execute(count_query)}
    refusals_by_delivery = defaultdict(list)
    refusal_query = unsent.add_columns(DeliveryItem.sop_uid, DeliveryItem.error).where(
        DeliveryItem.error.is_not(None)
    )
    for delivery_id, sop_uid, error in session.execute(refusal_query.order_by(DeliveryItem.id)):
        refusals_by_delivery[delivery_id].append(Refusal(sop_uid, error))

    deliveries = []
    for row, held in session.execute(
        select(Delivery, false() if is_held is None else is_held).where(*conditions)
    ).all():
        if row.id in counts or row.destination in (
            WEBHOOK_DESTINATION,
            COMMITMENT_DESTINATION,
            PRIOR_SEARCH_DESTINATION,
        ):
            count, since = counts.get(row.id, (0, row.created_at))
            if row.destination == COMMITMENT_DESTINATION:
                count = _count_accepted_items(session, row.series_uid)
            refusals = refusals_by_delivery[row.id][:MAX_LISTED_REFUSALS]
            error = HELD_MESSAGE if held else row.error or (refusals[0].error if refusals else None)
            deliveries.append(
                PendingDelivery(
                    row.destination, row.route or None, row.series_uid, count, since, error, refusals, held
                )
            )
    return sorted(deliveries, key=lambda delivery: delivery.since)


def _count_accepted_items(session: Session, series_uid: str) -> int:
    """Count the series' instances that the PACS has accepted but not committed to."""
    query = select(func.count(DeliveryItem.id)).join(Delivery).where(DeliveryItem.state == "accepted")
    return session.scalar(query.filter_by(series_uid=series_uid, destination=PACS_DESTINATION)) or 0


def retry_deliveries(session: Session, destination: str, series_uid: str | None) -> int:
    """Make the pending deliveries to ``destination`` due now, and return their number.

    With a ``series_uid``, only that series is retried, including its abandoned items.
    """
    delivery_ids = select(Delivery.id).filter_by(destination=destination)
    delivery_ids = (
        delivery_ids.filter_by(series_uid=series_uid)
        if series_uid
        else delivery_ids.where(Delivery.due_at.is_not(None))
    )
    states = ("waiting", "given_up") if series_uid else ("waiting",)
    update_items = update(DeliveryItem).where(
        DeliveryItem.delivery_id.in_(delivery_ids), DeliveryItem.state.in_(states)
    )
    session.execute(update_items.values(state="waiting", due_at=0.0))
    update_deliveries = (
        update(Delivery)
        .where(Delivery.id.in_(delivery_ids))
        .values(due_at=time.time(), failures=0, is_abandoned=False)
    )
    return len(session.scalars(update_deliveries.returning(Delivery.id)).all())


def abandon_deliveries(session: Session, destination: str, series_uid: str) -> int:
    """Stop retrying the series' pending deliveries to ``destination``, and return their number."""
    query = select(Delivery).filter_by(destination=destination, series_uid=series_uid)
    for delivery in (deliveries := session.scalars(query.where(Delivery.due_at.is_not(None))).all()):
        abandon_delivery(session, delivery)
    return len(deliveries)


def abandon_delivery(session: Session, delivery: Delivery) -> None:
    """Stop retrying ``delivery``, and keep its items so that an operator can retry it."""
    session.execute(
        update(DeliveryItem).filter_by(delivery_id=delivery.id, state="waiting").values(state="given_up")
    )
    delivery.due_at, delivery.error, delivery.is_abandoned = None, None, True
    if delivery.destination == WEBHOOK_DESTINATION:
        session.delete(delivery)


def delete_deliveries(session: Session, series_uid: str) -> None:
    """Delete the series' deliveries to all destinations."""
    session.execute(delete(Delivery).filter_by(series_uid=series_uid))
