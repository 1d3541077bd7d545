"""Forwarding of instances to the PACS or a route's destination, one batch of one series at a time."""

import time
from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from io import BytesIO

from sqlalchemy import delete
from sqlalchemy.orm import Session

from bodyrange.archive import ownership
from bodyrange.archive.completeness import schedule_purge_check
from bodyrange.archive.study_owner import reconcile_study
from bodyrange.errors import BodyrangeError
from bodyrange.io import InputFile, transcoding
from bodyrange.io.patient_key import is_same_patient, read_patient_key
from bodyrange.labels.cropping import extract_frames
from bodyrange.pacs import PacsClient
from bodyrange.pacs.caching import LockedTTLCache
from bodyrange.pacs.connection import RateLimitedError
from bodyrange.pacs.sender import OutgoingInstance, Sender, SendResult
from bodyrange.store import instances, outbox
from bodyrange.store.context import AppContext
from bodyrange.store.monitoring import record_audit_entry
from bodyrange.store.tables import Delivery, DeliveryItem
from bodyrange.workers.outbox import batches
from bodyrange.workers.outbox.batches import (
    BatchEntry,
    BatchOutcome,
    BatchTagger,
    clear_tag_snapshot,
    save_pacs_tag_snapshot,
)
from bodyrange.workers.outbox.dispatcher import DeliveryClaim, get_leased_delivery
from bodyrange.workers.outbox.duplicates import DuplicateResolver

_MAX_RETRY_AFTER_S = 600.0


class Forwarder:
    """Processes the deliveries to one destination.

    ``sender`` and ``duplicate_resolver`` connect to the destination. ``pacs`` is the source of instances
    that are not stored locally.
    """

    def __init__(
        self,
        sender: Sender,
        duplicate_resolver: DuplicateResolver,
        pacs: PacsClient | None,
        context: AppContext,
    ) -> None:
        self._sender, self._duplicate_resolver, self._pacs = sender, duplicate_resolver, pacs
        self._database, self._spool = context.database, context.spool
        self._context, self._settings = context, context.settings
        self._reconciled_studies: LockedTTLCache[bool] = LockedTTLCache()
        self._started_at, self._not_before = time.time(), 0.0

    def process_delivery(self, claim: DeliveryClaim) -> bool:
        """Send the next batch of the claimed delivery. Returns False if the request failed."""
        with self._database.write_session(claim.series_uid) as session:
            if (delivery := get_leased_delivery(session, claim)) is None:
                return True
            if time.time() < self._not_before:
                delivery.due_at = self._not_before
                return True
            if not (batch := batches.select_next_batch(session, delivery, self._settings, self._started_at)):
                _handle_idle_delivery(session, delivery)
                return True
            # Commit before sending, so that after a crash it is known which tags the destination may have received.
            if is_new_snapshot := delivery.snapshot_at is None and any(map(_needs_tags, batch)):
                save_pacs_tag_snapshot(session, delivery, self._settings)
            tagger = BatchTagger(session, delivery, batch, self._settings)

        if self._reconcile_study(delivery, batch):
            return True

        outcome = self._send_batch(delivery, batch, tagger)
        with self._database.write_session(claim.series_uid) as session:
            if latest := get_leased_delivery(session, claim):
                self._record_outcome(session, latest, batch, outcome)
                if is_new_snapshot and not (outcome.accepted or outcome.unacknowledged):
                    clear_tag_snapshot(session, latest)
                if outcome.accepted and not latest.route:
                    tagger.record_missing_tags(session, latest.series_uid)
        return outcome.error is None

    def _reconcile_study(self, delivery: Delivery, batch: Sequence[BatchEntry]) -> bool:
        """Apply the PACS's answer for the study before the batch can change that answer.

        Returns whether the batch's UID conflict was a corrected PatientID, in which case it must not be sent yet.
        """
        instance = batch[0].instance
        if delivery.route or not (instance and self._pacs):
            return False
        if not instance.conflict_patient_key and self._reconciled_studies.get(instance.study_uid):
            return False
        self._reconciled_studies.put(instance.study_uid, True)
        return delivery.series_uid in reconcile_study(self._context, self._pacs, instance.study_uid)

    def _send_batch(
        self, delivery: Delivery, batch: Sequence[BatchEntry], tagger: BatchTagger
    ) -> BatchOutcome:
        outcome, outgoing, entries_by_uid = BatchOutcome(), [], {}
        if delivery.destination == outbox.PACS_DESTINATION:
            self._duplicate_resolver.preserve_other_versions(batch, outcome, has_pacs_url=bool(self._pacs))
        for entry in batch:
            if entry.item.id in outcome.refused:
                continue
            if entry.item.is_returned_subset and self._duplicate_resolver.has_original(delivery, entry):
                outcome.accepted.add(entry.item.id)
                continue
            try:
                outgoing.append(self._prepare_instance(delivery, entry, tagger))
                entries_by_uid[outgoing[-1].sop_uid] = entry
            except BodyrangeError as error:
                outcome.refused[entry.item.id] = error.message
                if entry.instance is None:
                    break  # The PACS may be down, and each remaining retrieval would time out.
        result = self._sender.send(outgoing) if outgoing else SendResult()
        outcome.answered_at = time.time()
        if isinstance(result.error, RateLimitedError):
            self._not_before = time.time() + min(result.error.retry_after_s, _MAX_RETRY_AFTER_S)
        outcome.error = result.error.message if result.error else None
        outcome.unacknowledged = {entries_by_uid[uid].item.id for uid in result.unacknowledged}
        outcome.refused |= {entries_by_uid[uid].item.id: reason for uid, reason in result.refused.items()}
        outcome.accepted |= {entries_by_uid[uid].item.id for uid in result.accepted}
        answered_uids = result.accepted | result.already_stored
        answered = [
            (entries_by_uid[sent.sop_uid], sent) for sent in outgoing if sent.sop_uid in answered_uids
        ]
        self._duplicate_resolver.resolve_answers(delivery, answered, outcome)
        return outcome

    def _prepare_instance(
        self, delivery: Delivery, entry: BatchEntry, tagger: BatchTagger
    ) -> OutgoingInstance:
        item, instance = entry.item, entry.instance
        stored_file = instances.get_instance_file(self._spool, instance) if instance else None
        enricher = tagger.get_enricher(entry, stored_file)
        if instance and stored_file and not item.frames:
            read_chunks = partial(enricher.enrich_file, stored_file)
            return OutgoingInstance(
                instance.sop_uid, instance.sop_class_uid, instance.transfer_syntax, read_chunks
            )
        source: InputFile | bytes = stored_file or self._fetch_from_pacs(delivery, item.sop_uid)
        if item.frames:
            extract_frames(dataset := transcoding.load_dataset(source), item.frames)
            if z_mm := tagger.z_mm.get(item.sop_uid):
                tagger.z_mm[dataset.SOPInstanceUID] = [z_mm[number - 1] for number in item.frames]
            dataset.save_as(buffer := BytesIO())
            source = buffer.getvalue()
        assert isinstance(source, bytes)
        return replace(
            OutgoingInstance.from_bytes(source), read_chunks=partial(enricher.enrich_stream, [source])
        )

    def _fetch_from_pacs(self, delivery: Delivery, sop_uid: str) -> bytes:
        if self._pacs is None or delivery.study_uid is None or delivery.origin == "upload":
            raise BodyrangeError("instance_not_found", "The instance is no longer stored.")
        with self._pacs.retrieve_instance(delivery.study_uid, delivery.series_uid, sop_uid) as file:
            patient_key, data = read_patient_key(file), file.read()
        with self._database.read_session() as session:
            owner = ownership.find_owner(session, delivery.series_uid)
        if owner and not is_same_patient(owner.patient_key, patient_key):
            raise BodyrangeError("instance_not_found", "The PACS has another patient's image under this UID.")
        return data

    def _record_outcome(
        self, session: Session, delivery: Delivery, batch: Sequence[BatchEntry], outcome: BatchOutcome
    ) -> None:
        batches.record_batch_outcome(session, delivery, batch, outcome, self._settings.retry_s)
        if outcome.accepted:
            route_suffix = f" to {delivery.destination} by {delivery.route}" if delivery.route else ""
            detail = f"{len(outcome.accepted)} instances{route_suffix}"
            record_audit_entry(session, "gateway", "forward", delivery.series_uid, detail)
            self._context.traffic.record("forwarded", delivery.destination, len(outcome.accepted))
        # No instance was accepted: schedule the purge of those accepted in earlier batches.
        elif outcome.refused and not outcome.error:
            schedule_purge_check(session, delivery.series_uid)


def _handle_idle_delivery(session: Session, delivery: Delivery) -> None:
    """Schedule a purge check, and delete the accepted items of a complete delivery.

    A received series keeps its items, because more instances may follow.
    """
    schedule_purge_check(session, delivery.series_uid)
    if delivery.due_at is None and delivery.origin != "received":
        session.execute(delete(DeliveryItem).filter_by(delivery_id=delivery.id, state="accepted"))


def _needs_tags(entry: BatchEntry) -> bool:
    return (
        entry.item.needs_label and entry.instance is not None and entry.instance.conflict_patient_key is None
    )
