"""Send instances to a destination by STOW-RS or C-STORE, without writing to disk."""

import json
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from functools import partial
from io import BytesIO
from itertools import chain
from typing import Any, Self

from bodyrange.errors import BodyrangeError
from bodyrange.io import transcoding
from bodyrange.io.dicom_attributes import is_dicomweb_syntax
from bodyrange.io.dicom_index import Chunk
from bodyrange.io.dicom_json import JsonAttributes, get_json_key, get_json_value
from bodyrange.pacs.connection import Destination, NotSentError, ProtocolError, RateLimitedError
from bodyrange.pacs.dimse.association import (
    C_CANCEL_RQ,
    C_STORE_RQ,
    LITTLE_ENDIAN_SYNTAXES,
    RESPONSE_FLAG,
    STATUS_SUCCESS,
    WARNING_STATUSES,
    Association,
    Command,
    CommandValues,
)
from bodyrange.pacs.dimse.negotiation import open_association
from bodyrange.pacs.http_client import DicomWebSession
from bodyrange.pacs.multipart import Chunks, MessagePart, write_parts

MAX_INSTANCES_PER_SEND = 40
"""An instance can need 3 presentation contexts, and an association has at most 128."""
DUPLICATE_STATUSES = (0xB00E, 0x0111)
"""Azure's status for an instance that it already has, and the standard's Duplicate SOP Instance."""
_HTTP_CONFLICT = 409


@dataclass(frozen=True)
class OutgoingInstance:
    """An instance to send, whose content is read only when it is needed."""

    sop_uid: str
    sop_class_uid: str
    transfer_syntax: str
    read_chunks: Callable[[], Chunks]
    """Returns the chunks of the Part 10 file."""
    enrich: Callable[[Chunks], Iterator[Chunk]] = iter
    """Applied to the file after it has been transcoded to the destination's transfer syntax."""

    @classmethod
    def from_bytes(cls, file: bytes) -> Self:
        return cls(*transcoding.read_sop_identity(BytesIO(file)), lambda: [file])


@dataclass
class SendResult:
    """The outcome for each SOP Instance UID. An instance that appears in no field was not sent."""

    accepted: set[str] = field(default_factory=set)
    already_stored: set[str] = field(default_factory=set)
    """The destination already has an instance with this UID, and did not store the new one."""
    refused: dict[str, str] = field(default_factory=dict)
    """The reason for each refusal."""
    unacknowledged: set[str] = field(default_factory=set)
    """Sent without a response: the destination may or may not have stored them."""
    error: BodyrangeError | None = None
    """The error that ended the call early or left instances unanswered."""


class Sender:
    """Sends instances to one destination. Thread-safe. The caller must close it."""

    def __init__(self, destination: Destination) -> None:
        self.destination = destination
        self._session = None if destination.is_dimse else DicomWebSession(destination)

    def close(self) -> None:
        if self._session:
            self._session.close()

    def send(self, instances: Sequence[OutgoingInstance]) -> SendResult:
        """Send ``instances`` in one STOW-RS request or one association.

        There must be at most ``MAX_INSTANCES_PER_SEND``, with distinct UIDs. A failure of the
        destination is returned in ``SendResult.error``, not raised.
        """
        result = SendResult()
        try:
            if self._session:
                self._send_stow(self._session, instances, result)
            else:
                self._send_c_store(instances, result)
        except (NotSentError, RateLimitedError) as error:
            result.error, result.unacknowledged = error, set()
        except BodyrangeError as error:
            result.error = error
        return result

    def _send_stow(
        self, session: DicomWebSession, instances: Sequence[OutgoingInstance], result: SendResult
    ) -> None:
        def iter_parts() -> Iterator[MessagePart]:
            for instance in instances:
                try:
                    _, file = _open_for_sending(is_dicomweb_syntax, instance)
                except BodyrangeError as error:
                    result.refused[instance.sop_uid] = error.message
                    continue
                result.unacknowledged.add(instance.sop_uid)
                yield MessagePart("application/dicom", file)

        if (first_part := next(remaining_parts := iter_parts(), None)) is None:
            return
        content_type, body = write_parts("application/dicom", chain([first_part], remaining_parts))
        with session.post("/studies", content_type, body, allowed_statuses=[_HTTP_CONFLICT]) as response:
            stored, failed = _parse_stow_response(json.loads(response.read()))
        failed_uids = result.unacknowledged & failed.keys()
        for sop_uid in failed_uids:
            item = failed[sop_uid]
            self._record_status(
                result, sop_uid, get_json_value(item, "FailureReason"), str(item), is_stored=False
            )
        # In PS3.18, 409 means that no instance was stored. Google returns it if any instance failed, and
        # lists those.
        if response.status != _HTTP_CONFLICT or failed_uids:
            for sop_uid in result.unacknowledged & stored.keys():
                self._record_status(
                    result, sop_uid, get_json_value(stored[sop_uid], "WarningReason"), "", is_stored=True
                )
        if result.unacknowledged:
            prefix = f"{self.destination.name} answered {response.status}"
            raise BodyrangeError("pacs_error", f"{prefix}, but did not list the instance as stored.")

    def _send_c_store(self, instances: Sequence[OutgoingInstance], result: SendResult) -> None:
        with open_association(self.destination, list_storage_contexts(instances)) as association:
            for instance in instances:
                try:
                    context_id, data_set = prepare_c_store(association, instance)
                except BodyrangeError as error:
                    result.refused[instance.sop_uid] = error.message
                    continue
                result.unacknowledged.add(instance.sop_uid)
                response = send_c_store(association, context_id, instance.sop_uid, data_set)
                is_stored = response.status == STATUS_SUCCESS or response.status in WARNING_STATUSES
                self._record_status(
                    result,
                    instance.sop_uid,
                    response.status,
                    response.get_text("ErrorComment"),
                    is_stored=is_stored,
                )

    def _record_status(
        self, result: SendResult, sop_uid: str, status: object, comment: str, *, is_stored: bool
    ) -> None:
        """Record one instance's outcome. ``comment`` is not retained, because it may name the patient."""
        result.unacknowledged.remove(sop_uid)
        # Google reports a duplicate as a processing failure, identifiable only by its text.
        if status in DUPLICATE_STATUSES or (not is_stored and "already exists" in comment.lower()):
            result.already_stored.add(sop_uid)
        elif is_stored:
            result.accepted.add(sop_uid)
        else:
            code = f" ({status:04X})" if isinstance(status, int) else ""
            result.refused[sop_uid] = f"{self.destination.name} refused an instance{code}."


def list_storage_contexts(instances: Sequence[OutgoingInstance]) -> list[tuple[str, str]]:
    """List the (SOP class, transfer syntax) pairs to propose: as stored, and uncompressed."""
    contexts = set()
    for instance in instances:
        contexts |= {
            (instance.sop_class_uid, syntax) for syntax in (instance.transfer_syntax, *LITTLE_ENDIAN_SYNTAXES)
        }
    return sorted(contexts)


def prepare_c_store(association: Association, instance: OutgoingInstance) -> tuple[int, Chunks]:
    """Return the presentation context ID and the data set for a C-STORE of ``instance``.

    The stored transfer syntax is used if ``association`` has it, and otherwise an uncompressed one.
    """
    find_context_id = partial(association.find_context_id, instance.sop_class_uid)
    if not any(map(find_context_id, (instance.transfer_syntax, *LITTLE_ENDIAN_SYNTAXES))):
        message = "No presentation context was accepted for the instance's SOP class and transfer syntax."
        raise BodyrangeError("pacs_refused", message)
    syntax, file = _open_for_sending(
        lambda syntax: find_context_id(syntax) is not None, instance, pad_values=True
    )
    return find_context_id(syntax) or 0, transcoding.pad_data_set(transcoding.strip_file_meta(file), syntax)


def send_c_store(
    association: Association,
    context_id: int,
    sop_uid: str,
    data_set: Chunks,
    on_cancel: Callable[[Command], None] | None = None,
    move_originator: CommandValues | None = None,
) -> Command:
    """Send one C-STORE request and return its validated response.

    Args:
        association: Must be aborted if ``data_set`` raises, because the message is then incomplete.
        context_id: From ``prepare_c_store``.
        sop_uid: The AffectedSOPInstanceUID.
        data_set: From ``prepare_c_store``.
        on_cancel: For a C-GET sub-operation: called with each C-CANCEL that precedes the response.
        move_originator: For a C-MOVE sub-operation: the MoveOriginator command elements.
    """
    values = {**(move_originator or {}), "AffectedSOPInstanceUID": sop_uid}
    association.send_request(context_id, C_STORE_RQ, data_set, **values)
    while (response := association.receive_command()).command_field == C_CANCEL_RQ and on_cancel:
        on_cancel(response)
    if response.command_field != C_STORE_RQ | RESPONSE_FLAG:
        raise ProtocolError(
            f"Expected a C-STORE response, got CommandField {response.command_field or 0:04X}."
        )
    if response.get_text("AffectedSOPInstanceUID") not in ("", sop_uid):
        raise BodyrangeError("pacs_error", "The C-STORE response is for another instance than the request.")
    return response


def _open_for_sending(
    is_syntax_accepted: Callable[[str], bool], instance: OutgoingInstance, *, pad_values: bool = False
) -> tuple[str, Iterator[Chunk]]:
    """Return the transfer syntax and chunks to send. Fails early, before a message is started."""
    try:
        syntax, file = transcoding.prepare_for_sending(
            instance.read_chunks(), is_syntax_accepted, pad_values=pad_values
        )
        return syntax, instance.enrich(file)
    except OSError as error:
        raise BodyrangeError("damaged", f"The instance's file cannot be read: {error.strerror}.") from error


def _parse_stow_response(response: Any) -> tuple[dict[str, JsonAttributes], dict[str, JsonAttributes]]:
    """Return the items for the stored and the failed instances, by SOP Instance UID (PS3.18 I.1)."""
    response = response[0] if isinstance(response, list) and response else response
    try:
        stored, failed = (
            {
                get_json_value(item, "ReferencedSOPInstanceUID"): item
                for item in response.get(get_json_key(name), {}).get("Value") or []
            }
            for name in ("ReferencedSOPSequence", "FailedSOPSequence")
        )
    except (AttributeError, TypeError, LookupError) as error:
        raise ValueError("not a store response") from error
    return stored, failed
