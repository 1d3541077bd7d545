"""Storage Commitment Push Model SCU (PS3.4 J.3): send the N-ACTION and receive the report."""

from collections.abc import Callable, Iterable
from typing import NamedTuple

from pydicom import Dataset

from bodyrange.errors import BodyrangeError
from bodyrange.pacs.connection import Destination, ProtocolError
from bodyrange.pacs.dimse.association import (
    LITTLE_ENDIAN_SYNTAXES,
    N_ACTION_RQ,
    N_EVENT_REPORT_RQ,
    STATUS_PROCESSING_FAILURE,
    STATUS_SUCCESS,
    Association,
    Command,
    encode_data_set,
    receive_data_set,
)
from bodyrange.pacs.dimse.negotiation import open_association

STORAGE_COMMITMENT_CLASS, STORAGE_COMMITMENT_INSTANCE = "1.2.840.10008.1.20.1", "1.2.840.10008.1.20.1.1"
_REQUEST_ACTION_TYPE = 1
_REPORT_WAIT_S = 1.0
"""Time to wait for a report on the same association. Most PACS open a new one to the listener."""


class CommitmentResult(NamedTuple):
    """The SOP Instance UIDs that an N-EVENT-REPORT lists as committed and as failed."""

    transaction_uid: str
    committed: list[str]
    failed: list[str]


def request_commitment(
    destination: Destination,
    transaction_uid: str,
    instances: Iterable[tuple[str, str]],
    record_report: Callable[[CommitmentResult], bool],
) -> None:
    """Request Storage Commitment from ``destination``.

    Args:
        destination: A DIMSE destination.
        transaction_uid: Identifies the request in the report.
        instances: (SOP Class UID, SOP Instance UID) pairs.
        record_report: Called if the report arrives on the same association. Returns whether the
            transaction is known.
    """
    action_information = Dataset()
    action_information.TransactionUID = transaction_uid
    action_information.ReferencedSOPSequence = [build_sop_reference(*uids) for uids in instances]
    with open_association(destination, [(STORAGE_COMMITMENT_CLASS, LITTLE_ENDIAN_SYNTAXES)]) as association:
        if (context_id := association.find_context_id(STORAGE_COMMITMENT_CLASS)) is None:
            raise BodyrangeError("pacs_refused", f"{destination.name} does not offer Storage Commitment.")
        association.send_request(
            context_id,
            N_ACTION_RQ,
            [encode_data_set(action_information, association.contexts[context_id].transfer_syntax)],
            RequestedSOPClassUID=STORAGE_COMMITMENT_CLASS,
            RequestedSOPInstanceUID=STORAGE_COMMITMENT_INSTANCE,
            ActionTypeID=_REQUEST_ACTION_TYPE,
        )
        has_report = False
        while (response := association.receive_command()).command_field == N_EVENT_REPORT_RQ:
            has_report = handle_commitment_report(association, response, record_report)
        if response.status != STATUS_SUCCESS:
            message = (
                f"{destination.name} refused the request for Storage Commitment ({response.status or 0:04X})."
            )
            raise BodyrangeError("pacs_refused", message)
        receive_data_set(association, response)
        if not has_report and association.is_readable(_REPORT_WAIT_S):
            command = next(association.iter_commands(), None)
            if command and command.command_field == N_EVENT_REPORT_RQ:
                handle_commitment_report(association, command, record_report)


def handle_commitment_report(
    association: Association, command: Command, record_report: Callable[[CommitmentResult], bool]
) -> bool:
    """Receive the N-EVENT-REPORT ``command``, pass it to ``record_report``, and then respond.

    Returns the result of ``record_report``: whether the transaction is known.
    """
    dataset = receive_data_set(association, command)
    try:
        committed, failed = (
            [str(item.ReferencedSOPInstanceUID) for item in dataset.get(name) or []]
            for name in ("ReferencedSOPSequence", "FailedSOPSequence")
        )
        report = CommitmentResult(str(dataset.TransactionUID), committed, failed)
    except Exception as error:  # pydicom raises many exception types.
        raise ProtocolError("The Storage Commitment report is malformed.") from error
    is_known = record_report(report)
    status = STATUS_SUCCESS if is_known else STATUS_PROCESSING_FAILURE
    association.send_response(command, status, EventTypeID=command.get_int("EventTypeID"))
    return is_known


def build_sop_reference(sop_class_uid: str, sop_uid: str) -> Dataset:
    """Build an item of a ReferencedSOPSequence or FailedSOPSequence."""
    item = Dataset()
    item.ReferencedSOPClassUID, item.ReferencedSOPInstanceUID = sop_class_uid, sop_uid
    return item
