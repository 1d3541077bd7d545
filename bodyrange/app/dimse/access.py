"""Access control for the listener: calling AEs, association negotiation, TLS and failure statuses."""

import logging
import ssl
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass

from bodyrange.errors import (
    BadQueryError,
    BodyrangeError,
    DatabaseUnavailableError,
    DiskFullError,
    QueueFullError,
    TooLargeError,
)
from bodyrange.io.dicom_attributes import rank_transfer_syntax
from bodyrange.labels.selection import PartSelector
from bodyrange.pacs.connection import Destination, ProtocolError, create_ssl_context
from bodyrange.pacs.dimse.association import (
    LITTLE_ENDIAN_SYNTAXES,
    PDU_ASSOCIATE_AC,
    PDU_ASSOCIATE_RJ,
    PDU_ASSOCIATE_RQ,
    STATUS_CANNOT_UNDERSTAND,
    STATUS_NOT_AUTHORIZED,
    STATUS_OUT_OF_RESOURCES,
    STATUS_PROCESSING_FAILURE,
    AcceptedContext,
    Association,
)
from bodyrange.pacs.dimse.commitment_scu import STORAGE_COMMITMENT_CLASS
from bodyrange.pacs.dimse.negotiation import (
    ABSTRACT_SYNTAX_NOT_SUPPORTED,
    CONTEXT_ACCEPTED,
    TRANSFER_SYNTAXES_NOT_SUPPORTED,
    AssociateParameters,
    PresentationContext,
    decode_associate_pdu,
    encode_associate_pdu,
)
from bodyrange.pacs.dimse.pool import is_storage_class
from bodyrange.pacs.reachability import VERIFICATION_CLASS
from bodyrange.settings import Settings
from bodyrange.store.storage_errors import translate_storage_error

log = logging.getLogger(__name__)

PART_AE_TITLE_PREFIX = "BR_"

_INFORMATION_MODELS = ("1.2.840.10008.5.1.4.1.2.1", "1.2.840.10008.5.1.4.1.2.2")
"""Patient Root and Study Root."""
FIND_CLASSES, MOVE_CLASSES, GET_CLASSES = (
    tuple(f"{model}.{service}" for model in _INFORMATION_MODELS) for service in (1, 2, 3)
)

SENDER_NOT_AUTHORIZED = STATUS_NOT_AUTHORIZED, "The calling AE title is not in BODYRANGE_DICOM_CALLERS."
"""The status and ErrorComment for a calling AE that may not store."""
_OUT_OF_RESOURCES_ERRORS = (TooLargeError, DiskFullError, DatabaseUnavailableError, QueueFullError)

# Result, Source and Reason of an A-ASSOCIATE-RJ (PS3.8 9.3.4).
_REJECT_CALLING_AE_TITLE = (1, 1, 3)
_REJECT_CALLED_AE_TITLE = (1, 1, 7)


@dataclass(frozen=True)
class CallingAE:
    """The requestor of an association, and its permissions."""

    ae_title: str
    called_ae_title: str
    part_selector: PartSelector | None
    """The body part that the called AE title selects, if any."""
    can_store: bool
    can_query: bool
    is_pacs: bool
    """The PACS may deliver C-MOVE sub-operations and Storage Commitment reports."""

    @property
    def principal(self) -> str:
        """The name in the audit trail."""
        return f"dicom:{self.ae_title}"


class AssociationRejectedError(Exception):
    """``codes`` are the Result, Source and Reason of the A-ASSOCIATE-RJ to send (PS3.8 9.3.4)."""

    def __init__(self, message: str, codes: tuple[int, int, int]) -> None:
        super().__init__(message)
        self.codes = codes


def authorize_calling_ae(
    calling_ae_title: str, called_ae_title: str, ip_address: str, settings: Settings, *, is_pacs: bool
) -> CallingAE:
    """Determine the permissions of an association's requestor.

    Args:
        calling_ae_title: Matched, with ``ip_address``, against the allowed callers and readers.
        called_ae_title: The listener's AE title, or one that selects a part, such as ``BR_HEART``.
        ip_address: The requestor's address.
        settings: Supplies the allowed callers and readers and the listener's AE title.
        is_pacs: Whether the requestor is the configured PACS.

    Raises:
        AssociationRejectedError: The calling or the called AE title is not accepted.
    """
    can_store = any(pattern.matches(calling_ae_title, ip_address) for pattern in settings.dicom_callers)
    can_query = any(pattern.matches(calling_ae_title, ip_address) for pattern in settings.dicom_readers)
    if not (can_store or can_query or is_pacs):
        raise AssociationRejectedError(
            "it is not in BODYRANGE_DICOM_CALLERS or BODYRANGE_DICOM_READERS", _REJECT_CALLING_AE_TITLE
        )
    if called_ae_title == settings.dicom_ae_title.strip():
        return CallingAE(calling_ae_title, called_ae_title, None, can_store, can_query, is_pacs)
    if (part_selector := _parse_part_ae_title(called_ae_title)) is None:
        raise AssociationRejectedError(
            "it called neither BODYRANGE_DICOM_AE_TITLE nor a part, such as BR_HEART", _REJECT_CALLED_AE_TITLE
        )
    if not can_query:
        raise AssociationRejectedError(
            "it called a part, and is not in BODYRANGE_DICOM_READERS", _REJECT_CALLING_AE_TITLE
        )
    return CallingAE(
        calling_ae_title, called_ae_title, part_selector, can_store=False, can_query=True, is_pacs=False
    )


def _parse_part_ae_title(called_ae_title: str) -> PartSelector | None:
    """Parse the part in an AE title, ignoring case: many workstations allow only upper case."""
    if not called_ae_title.upper().startswith(PART_AE_TITLE_PREFIX):
        return None
    name = called_ae_title[len(PART_AE_TITLE_PREFIX) :]
    # For heart, T12..L5 and L3.centre.
    for spelling in (name.lower(), name.upper(), name.capitalize()):
        try:
            return PartSelector.parse(spelling)
        except BodyrangeError:
            continue
    return None


def build_peer_destinations(settings: Settings) -> dict[str, Destination]:
    """Return the destinations for C-MOVE and for Storage Commitment reports, by AE title."""
    peers = {}
    for url in settings.dicom_peers:
        peer = Destination(
            url=url,
            ca_file=settings.dicom_tls_ca_file,
            cert_file=settings.dicom_tls_cert_file,
            key_file=settings.dicom_tls_key_file,
            timeout_s=settings.upload_timeout_s,
            calling_ae_title=settings.dicom_ae_title,
        )
        ae_title = peer.address.ae_title
        peers[ae_title] = peer.model_copy(update={"name": ae_title})
    return peers


def create_server_tls_context(settings: Settings) -> ssl.SSLContext | None:
    """Create the listener's TLS context, or return None if no certificate is configured.

    It requires TLS 1.2 or later, as BCP 195 does (PS3.15 B.12).
    """
    client_ca_file = settings.dicom_tls_client_ca_file
    if settings.dicom_tls_cert_file is None:
        return None
    try:
        context = create_ssl_context(ssl.Purpose.CLIENT_AUTH, client_ca_file)
        context.load_cert_chain(settings.dicom_tls_cert_file, settings.dicom_tls_key_file)
    except ssl.SSLError:
        message = "The BODYRANGE_DICOM_TLS_… files must be PEM, and the key must be the certificate's."
        raise BodyrangeError("bad_setting", message) from None
    if client_ca_file:
        context.verify_mode = ssl.CERT_REQUIRED
    return context


def read_associate_request(association: Association) -> AssociateParameters:
    """Read the A-ASSOCIATE-RQ that must be the first PDU of a connection."""
    pdu_type, body = association.read_pdu()
    if pdu_type != PDU_ASSOCIATE_RQ:
        raise ProtocolError(f"Expected A-ASSOCIATE-RQ, got PDU type {pdu_type:#04x}.")
    return decode_associate_pdu(pdu_type, bytes(body))


def reject_association(association: Association, result: int, source: int, reason: int) -> None:
    """Send an A-ASSOCIATE-RJ with ``result``, ``source`` and ``reason`` (PS3.8 9.3.4)."""
    association.send_pdu(PDU_ASSOCIATE_RJ, bytes([0, result, source, reason]))


def accept_association(association: Association, request: AssociateParameters, calling_ae: CallingAE) -> None:
    """Send the A-ASSOCIATE-AC for ``request``, and record the accepted contexts in ``association``.

    A context is accepted, with its proposed roles, if ``calling_ae`` may use its service.
    """
    acceptance = AssociateParameters(request.called_ae_title, request.calling_ae_title)
    for proposed in request.contexts:
        role = request.roles.get(proposed.abstract_syntax)
        negotiated = _negotiate_context(proposed, calling_ae, has_scp_role=bool(role and role.scp))
        acceptance.contexts.append(negotiated)
        if negotiated.result == CONTEXT_ACCEPTED:
            association.contexts[proposed.id] = AcceptedContext(
                proposed.abstract_syntax, negotiated.transfer_syntaxes[0]
            )
            if role:
                acceptance.roles[proposed.abstract_syntax] = role
    association.peer_max_pdu_bytes = request.max_pdu_bytes
    association.send_pdu(PDU_ASSOCIATE_AC, encode_associate_pdu(PDU_ASSOCIATE_AC, acceptance))


def _negotiate_context(
    proposed: PresentationContext, calling_ae: CallingAE, *, has_scp_role: bool
) -> PresentationContext:
    abstract_syntax, proposed_syntaxes = proposed.abstract_syntax, proposed.transfer_syntaxes
    if is_storage_class(abstract_syntax):
        is_for_get = has_scp_role and calling_ae.can_query
        is_allowed = is_for_get or calling_ae.can_store or calling_ae.is_pacs
        syntax = (
            _select_get_syntax(proposed_syntaxes)
            if is_for_get
            else min(proposed_syntaxes, key=rank_transfer_syntax, default=None)
        )
    else:
        is_allowed = (
            abstract_syntax == VERIFICATION_CLASS
            or (abstract_syntax in (*FIND_CLASSES, *GET_CLASSES, *MOVE_CLASSES) and calling_ae.can_query)
            or (abstract_syntax == STORAGE_COMMITMENT_CLASS and (calling_ae.can_store or calling_ae.is_pacs))
        )
        syntax = next(
            (candidate for candidate in LITTLE_ENDIAN_SYNTAXES if candidate in proposed_syntaxes), None
        )
        if abstract_syntax == VERIFICATION_CLASS:  # C-ECHO has no data set, so any syntax works.
            syntax = syntax or next(iter(proposed_syntaxes), None)
    if abstract_syntax and is_allowed and syntax:
        return proposed._replace(transfer_syntaxes=[syntax])
    result = (
        TRANSFER_SYNTAXES_NOT_SUPPORTED if abstract_syntax and is_allowed else ABSTRACT_SYNTAX_NOT_SUPPORTED
    )
    return proposed._replace(transfer_syntaxes=[LITTLE_ENDIAN_SYNTAXES[-1]], result=result)


def _select_get_syntax(proposed_syntaxes: Sequence[str]) -> str | None:
    """Select a syntax for C-GET, preferring uncompressed: the server decompresses but never compresses."""
    ranked = (*LITTLE_ENDIAN_SYNTAXES, *sorted(proposed_syntaxes, key=rank_transfer_syntax))
    return next((candidate for candidate in ranked if candidate in proposed_syntaxes), None)


def report_failure(error: Exception, operation: str) -> tuple[int, str]:
    """Log that ``operation`` failed with ``error``, and return the DIMSE status and ErrorComment.

    Neither the log nor the comment contains a path or a value from a file.
    """
    known_error = error if isinstance(error, BodyrangeError) else translate_storage_error(error)
    if known_error is None:
        log.error("%s failed.", operation, exc_info=error)
        return STATUS_PROCESSING_FAILURE, ""
    contains_query_value = isinstance(known_error, BadQueryError)
    log.warning("%s was refused: %s", operation, known_error.code if contains_query_value else known_error)
    if isinstance(known_error, _OUT_OF_RESOURCES_ERRORS):
        return STATUS_OUT_OF_RESOURCES, known_error.message
    return STATUS_CANNOT_UNDERSTAND, known_error.message


@contextmanager
def skip_on_storage_error() -> Iterator[None]:
    """Suppress database and disk errors in bookkeeping that must not prevent the DIMSE response."""
    try:
        yield
    except Exception as error:
        if translate_storage_error(error) is None:
            raise
