"""Instances whose UID the destination may already have. Its answer alone does not show which image it kept."""

import logging
from collections.abc import Sequence
from contextlib import suppress

from sqlalchemy import ColumnElement

from bodyrange.archive.instance_files import is_same_image
from bodyrange.archive.pacs_copies import CopyVerifier
from bodyrange.errors import BodyrangeError, PacsOutageError
from bodyrange.pacs import PacsClient
from bodyrange.pacs.sender import OutgoingInstance
from bodyrange.store import instances, ledger
from bodyrange.store.database import Database
from bodyrange.store.outbox import PACS_DESTINATION
from bodyrange.store.spool import Spool
from bodyrange.store.tables import Delivery, LedgerEntry
from bodyrange.workers.outbox.batches import BatchEntry, BatchOutcome

log = logging.getLogger(__name__)

_DIFFERENT_IMAGE_MESSAGE = (
    "The destination has another image under this SOP Instance UID, so the local copy is retained."
)
_NOT_COMPARABLE_MESSAGE = (
    "The destination has an instance under this SOP Instance UID that cannot be compared with the local "
    "copy, so the local copy is retained."
)
_NOT_PRESERVED_MESSAGE = "The instance would replace another version, which the PACS has not returned yet."
_MAX_PRESERVATION_ATTEMPTS = 8
"""Attempts to retrieve the PACS's version before the other is sent anyway, so that no image is withheld."""


class DuplicateResolver:
    """Decides which instances of a batch the destination has. ``client`` retrieves its copies, if it allows that."""

    def __init__(self, database: Database, spool: Spool, client: PacsClient) -> None:
        self._database, self._spool = database, spool
        self._verifier = CopyVerifier(database, spool, client)

    def preserve_other_versions(
        self, batch: Sequence[BatchEntry], outcome: BatchOutcome, *, has_pacs_url: bool
    ) -> None:
        """Store the PACS's images that ``batch`` may overwrite. Refuse the entries that must wait in ``outcome``.

        Without ``has_pacs_url`` the PACS is not expected to answer queries, so no entry waits.
        """
        if has_pacs_url and (ledger_entries := self._find_ledger_entries(batch)):
            self._verifier.record_existing_copies(list(ledger_entries.values()))
        contested, outage = self._find_ledger_entries(batch, ledger.has_other_version()), None
        for entry in batch:
            if (ledger_entry := contested.get(entry.item.id)) is None:
                continue
            try:
                if outage is None:  # Otherwise each retrieval would time out.
                    self._verifier.preserve_copies(ledger_entry)
            except PacsOutageError as error:
                outage = error
            except BodyrangeError as error:
                log.warning(
                    "The other version of %s cannot be retrieved. %s", entry.item.sop_uid, error.message
                )
            if outage and entry.item.failures < _MAX_PRESERVATION_ATTEMPTS and has_pacs_url:
                outcome.refused[entry.item.id] = f"{_NOT_PRESERVED_MESSAGE} {outage.message}"
            else:
                self._spool.mark_contested(entry.item.sop_uid)

    def has_original(self, delivery: Delivery, entry: BatchEntry) -> bool:
        """Return whether the PACS has the original of an instance from a served subset, which could overwrite it."""
        assert entry.instance is not None
        with suppress(BodyrangeError, OSError):
            file = instances.get_instance_file(self._spool, entry.instance).read_bytes()
            return self._has_same_image(delivery, entry, entry.item.sop_uid, file)
        return bool(self._find_ledger_entries([entry], ledger.is_accepted_by(PACS_DESTINATION)))

    def resolve_answers(
        self,
        delivery: Delivery,
        answered: Sequence[tuple[BatchEntry, OutgoingInstance]],
        outcome: BatchOutcome,
    ) -> None:
        """Correct ``outcome`` for the instances that were ``answered`` with success or with "already stored".

        The destination's copy is compared if it reported a duplicate that it has not accepted before, or if the
        PACS may have another version. A served instance that it lacks is refused, so that the outbox lists it.
        """
        batch, is_for_pacs = [entry for entry, _ in answered], delivery.destination == PACS_DESTINATION
        contested = self._find_ledger_entries(batch, ledger.has_other_version()) if is_for_pacs else {}
        duplicates = [entry for entry in batch if entry.item.id not in outcome.accepted]
        known_duplicates = self._find_ledger_entries(duplicates, ledger.is_accepted_by(delivery.destination))
        is_reachable = True
        for entry, outgoing in answered:
            item_id, is_same = entry.item.id, None
            if item_id not in contested and (item_id in outcome.accepted or item_id in known_duplicates):
                is_same = True
            elif is_reachable:
                try:
                    if item_id in contested:
                        is_same = contested[item_id].id in self._verifier.verify_versions(outgoing.sop_uid)
                    else:
                        file = b"".join(outgoing.read_chunks())
                        is_same = self._has_same_image(delivery, entry, outgoing.sop_uid, file)
                except (BodyrangeError, OSError) as error:
                    is_reachable = not isinstance(error, PacsOutageError)
            is_served = not (entry.instance and entry.instance.superseded)
            if is_same or (item_id in outcome.accepted and (is_same is None or not is_served)):
                outcome.accepted.add(item_id)
                continue
            outcome.accepted.discard(item_id)
            outcome.refused[item_id] = (
                _NOT_COMPARABLE_MESSAGE if is_same is None else _DIFFERENT_IMAGE_MESSAGE
            )
            outcome.collided.add(item_id)

    def _has_same_image(self, delivery: Delivery, entry: BatchEntry, sop_uid: str, file: bytes) -> bool:
        study_uid = entry.instance.study_uid if entry.instance else delivery.study_uid
        copy = self._verifier.retrieve_copy(study_uid or "", delivery.series_uid, sop_uid)
        return copy is not None and is_same_image(file, copy)

    def _find_ledger_entries(
        self, batch: Sequence[BatchEntry], *conditions: ColumnElement[bool]
    ) -> dict[int, LedgerEntry]:
        """Return the ledger entries of ``batch`` that meet the ``conditions``, by item ID."""
        if not (item_ids := {entry.item.instance_id: entry.item.id for entry in batch if entry.instance}):
            return {}
        with self._database.read_session() as session:
            entries = ledger.list_entries(session, LedgerEntry.instance_id.in_(item_ids), *conditions)
        return {item_ids[entry.instance_id]: entry for entry in entries}
