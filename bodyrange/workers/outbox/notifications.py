"""Deliveries that carry no instances: webhook events, and Storage Commitment requests to the PACS."""

import hmac
import json
import time
import uuid
from contextlib import closing
from typing import Any

from sqlalchemy import select
from sqlalchemy.orm import Session

from bodyrange.archive.storage_commitment import record_commitment_report
from bodyrange.errors import BodyrangeError
from bodyrange.pacs.connection import Destination, ProtocolError
from bodyrange.pacs.dimse.commitment_scu import CommitmentResult, request_commitment
from bodyrange.pacs.http_client import HttpClient
from bodyrange.settings import Settings
from bodyrange.store import labels, outbox
from bodyrange.store.database import Database
from bodyrange.store.tables import Delivery, DeliveryItem, ReceivedSeries
from bodyrange.workers.outbox.dispatcher import DeliveryClaim, schedule_retry

_MIN_REPORT_WAIT_FACTOR, _MAX_REPORT_WAIT_FACTOR = 4, 240
"""In units of ``retry_s``: by default 1 minute to 1 hour. Some archives report only after writing to tape."""
_NO_REPORT_MESSAGE = (
    "The PACS has not sent a Storage Commitment report. Check that it is configured with this service's "
    "AE title and BODYRANGE_DICOM_PORT."
)
WEBHOOK_TIMEOUT_S = 10


def request_pacs_commitment(
    database: Database, pacs: Destination, settings: Settings, claim: DeliveryClaim
) -> bool:
    """Request Storage Commitment for the claimed series' accepted instances, and schedule the next request.

    Requests repeat until the PACS has reported on every instance. Each has a new transaction UID under
    the delivery's root, so a report on any of them is accepted. Returns False if the request failed.
    """
    with database.write_session(claim.series_uid) as session:
        if (delivery := session.get(Delivery, claim.delivery_id)) is None:
            return True
        accepted = (
            select(DeliveryItem)
            .join(Delivery)
            .filter_by(series_uid=claim.series_uid, destination=outbox.PACS_DESTINATION)
        )
        if not (items := session.scalars(accepted.where(DeliveryItem.state == "accepted")).all()):
            delivery.due_at, delivery.failures, delivery.error = None, 0, None
            return True
        now = time.time()
        waited_s = now - min(item.commitment_requested_at or now for item in items)
        for item in items:
            item.commitment_requested_at = item.commitment_requested_at or now
        delivery.message_id = delivery.message_id or f"2.25.{uuid.uuid4().int}"
        wait_s = max(waited_s, _MIN_REPORT_WAIT_FACTOR * settings.retry_s)
        delivery.due_at = now + min(wait_s, _MAX_REPORT_WAIT_FACTOR * settings.retry_s)

    def on_report(report: CommitmentResult) -> bool:
        with database.write_session(claim.series_uid) as session:
            return record_commitment_report(session, *report)

    error = None
    try:
        instances = {(item.sop_class_uid or "", item.sop_uid) for item in items}
        request_commitment(pacs, f"{delivery.message_id}.{int(now * 1000)}", sorted(instances), on_report)
    except BodyrangeError as request_error:
        error = request_error.message
    with database.write_session(claim.series_uid) as session:
        if (latest := session.get(Delivery, claim.delivery_id)) and latest.due_at is not None:
            if error:
                schedule_retry(latest, error, _MIN_REPORT_WAIT_FACTOR * settings.retry_s)
            else:
                latest.failures, latest.error = 0, _NO_REPORT_MESSAGE if waited_s else None
    return error is None


def post_webhook_event(
    database: Database, settings: Settings, client: HttpClient, claim: DeliveryClaim
) -> bool:
    """Post the claimed series' label, and return False if the webhook does not respond with 2xx.

    The current label is read for each attempt, so a retry never delivers an older label after a newer one.
    """
    with database.read_session() as session:
        if (delivery := session.get(Delivery, claim.delivery_id)) is None:
            return True
        event = _build_event(session, delivery, settings)
    error = _post_signed(settings, client, json.dumps(event).encode()) if event else None
    with database.write_session(claim.series_uid) as session:
        if (latest := session.get(Delivery, claim.delivery_id)) and error:
            schedule_retry(latest, error, settings.retry_s)
        elif latest and latest.message_id == delivery.message_id:
            session.delete(latest)
    return error is None


def _build_event(session: Session, delivery: Delivery, settings: Settings) -> dict[str, Any] | None:
    if (series := labels.find_label_row(session, delivery.series_uid)) is None:
        return None
    label = series.label
    if not settings.webhook_identity:
        label = label.strip_identifiers()
    event = {"id": delivery.message_id, "type": "series.labelled"}
    state: dict[str, Any] = {"final": True, "incomplete": None, "source": series.source, "sender": None}
    if series.source != "upload" and (received_series := session.get(ReceivedSeries, delivery.series_uid)):
        incomplete_reason = received_series.incomplete_reason if received_series.is_stable else None
        state = {
            "final": received_series.is_stable and not incomplete_reason,
            "incomplete": incomplete_reason,
            "source": "stored",
            "sender": received_series.sender,
        }
    return event | state | {"label": label.model_dump(mode="json")}


def _post_signed(settings: Settings, client: HttpClient, body: bytes) -> str | None:
    """Post ``body`` with its HMAC signature. Returns an error message, or None on success."""
    secret, now = settings.webhook_secret, int(time.time())
    assert secret
    digest = hmac.digest(secret.get_secret_value().encode(), b"%d.%s" % (now, body), "sha256").hex()
    headers = {
        "Content-Type": "application/json",
        "Bodyrange-Timestamp": str(now),
        "Bodyrange-Signature": f"sha256={digest}",
    }
    try:
        with closing(client.post("", headers, body)) as response:
            return None if response.is_success else f"The webhook responded with HTTP {response.status}."
    except ProtocolError as error:
        return f"The webhook cannot be reached: {str(error).removesuffix('.')}."
