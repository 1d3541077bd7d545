"""Association negotiation: A-ASSOCIATE PDUs (PS3.8 9.3.2, 9.3.3) and the requestor's side (7.1).

The PDUs are encoded here because a C-GET proposes over 100 presentation contexts, which take
pynetdicom as long to process as a body part's slices take to transfer.
"""

import struct
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from functools import cache
from importlib.metadata import version
from typing import NamedTuple

from bodyrange.io.dicom_writer import IMPLEMENTATION_CLASS_UID
from bodyrange.pacs.connection import (
    ConnectTimeoutError,
    Destination,
    NotSentError,
    ProtocolError,
    ReadTimeoutError,
    UnreachableError,
    open_connection,
)
from bodyrange.pacs.dimse.association import (
    MAX_PDU_BYTES,
    PDU_ASSOCIATE_AC,
    PDU_ASSOCIATE_RJ,
    PDU_ASSOCIATE_RQ,
    AcceptedContext,
    Association,
)

CONTEXT_ACCEPTED, ABSTRACT_SYNTAX_NOT_SUPPORTED, TRANSFER_SYNTAXES_NOT_SUPPORTED = 0, 3, 4

_FIXED_FIELDS = struct.Struct(">H2x16s16s32x")
"""Protocol-version, Called-AE-title and Calling-AE-title."""

# Item types (PS3.8 9.3.2, 9.3.3; PS3.7 D.3.3).
_APPLICATION_CONTEXT_ITEM = 0x10
_CONTEXT_RQ_ITEM = 0x20
_CONTEXT_AC_ITEM = 0x21
_ABSTRACT_SYNTAX_ITEM = 0x30
_TRANSFER_SYNTAX_ITEM = 0x40
_USER_INFORMATION_ITEM = 0x50
_MAXIMUM_LENGTH_ITEM = 0x51
_IMPLEMENTATION_CLASS_ITEM = 0x52
_ROLE_SELECTION_ITEM = 0x54
_IMPLEMENTATION_VERSION_ITEM = 0x55

_APPLICATION_CONTEXT_NAME = b"1.2.840.10008.3.1.1.1"
_MAX_UID_LENGTH = 64

ProposedContext = tuple[str, str | Sequence[str]]
"""An abstract syntax and one or more transfer syntaxes, of which the acceptor selects one."""

MAX_PRESENTATION_CONTEXTS = 128
_REJECTED_TRANSIENT = 2


class PresentationContext(NamedTuple):
    """A Presentation Context Item of an A-ASSOCIATE-RQ or A-ASSOCIATE-AC."""

    id: int
    abstract_syntax: str
    """Empty in a decoded A-ASSOCIATE-AC."""
    transfer_syntaxes: list[str]
    """In an A-ASSOCIATE-AC, only the accepted syntax."""
    result: int = CONTEXT_ACCEPTED


class RoleSelection(NamedTuple):
    """The requestor's roles for one SOP class (PS3.7 D.3.3.4)."""

    scu: bool
    scp: bool


@dataclass
class AssociateParameters:
    """The content of an A-ASSOCIATE-RQ or A-ASSOCIATE-AC."""

    called_ae_title: str
    calling_ae_title: str
    contexts: list[PresentationContext] = field(default_factory=list)
    roles: dict[str, RoleSelection] = field(default_factory=dict)
    """By SOP Class UID."""
    max_pdu_bytes: int = MAX_PDU_BYTES
    """The Maximum Length; 0 means unlimited."""


class AssociationLimitError(UnreachableError):
    """The destination rejected the association as transient, typically because it has too many."""


@contextmanager
def open_association(
    destination: Destination,
    scu_contexts: Sequence[ProposedContext],
    scp_contexts: Sequence[ProposedContext] = (),
) -> Iterator[Association]:
    """Request an association; release it after the block, or abort it if the block raises.

    The arguments are those of ``request_association``. A ``ProtocolError`` in the block is converted
    to a ``BodyrangeError``.
    """
    association = request_association(destination, scu_contexts, scp_contexts)
    with abort_on_error(association, destination):
        yield association
    association.release()


@contextmanager
def abort_on_error(association: Association, destination: Destination) -> Iterator[None]:
    """Abort ``association`` if the block raises, because a message may be partly sent or read.

    A ``ProtocolError`` is converted to a ``BodyrangeError`` that names ``destination``.
    """
    try:
        yield
    except BaseException as error:
        association.abort()
        if isinstance(error, ProtocolError):
            raise destination.translate_error(error) from error
        raise


def request_association(
    destination: Destination,
    scu_contexts: Sequence[ProposedContext],
    scp_contexts: Sequence[ProposedContext] = (),
) -> Association:
    """Connect to ``destination`` and negotiate an association.

    Args:
        destination: A DIMSE destination. TLS is used if its URL is ``dicoms://``.
        scu_contexts: The presentation contexts to propose in the default role, SCU.
        scp_contexts: The presentation contexts to propose in the SCP role.

    Returns:
        The association. Its ``contexts`` are the accepted ones, and may be empty.

    Raises:
        NotSentError: The connection failed or the association was rejected.
    """
    _, host, port = destination.address
    try:
        association = Association(
            open_connection(host, port, destination.create_tls_context(), destination.timeout_s)
        )
    except ProtocolError as error:
        raise destination.translate_error(error) from error
    request = _build_associate_request(destination, scu_contexts, scp_contexts)
    try:
        association.send_pdu(PDU_ASSOCIATE_RQ, encode_associate_pdu(PDU_ASSOCIATE_RQ, request))
        pdu_type, body = association.read_pdu()
        if pdu_type == PDU_ASSOCIATE_RJ:
            raise _build_rejection_error(destination, body)
        if pdu_type != PDU_ASSOCIATE_AC:
            raise ProtocolError(f"Expected A-ASSOCIATE-AC, got PDU type {pdu_type:#04x}.")
        acceptance = decode_associate_pdu(PDU_ASSOCIATE_AC, bytes(body))
    except (ProtocolError, NotSentError) as error:
        association.abort()
        if isinstance(error, ProtocolError):
            error_type = ConnectTimeoutError if isinstance(error, ReadTimeoutError) else UnreachableError
            raise error_type(*destination.translate_error(error).args) from error
        raise
    association.peer_max_pdu_bytes = acceptance.max_pdu_bytes
    abstract_syntax_by_id = {context.id: context.abstract_syntax for context in request.contexts}
    for context in acceptance.contexts:
        if (
            context.result == CONTEXT_ACCEPTED
            and context.id in abstract_syntax_by_id
            and context.transfer_syntaxes
        ):
            association.contexts[context.id] = AcceptedContext(
                abstract_syntax_by_id[context.id], context.transfer_syntaxes[0]
            )
    return association


def _build_associate_request(
    destination: Destination, scu_contexts: Sequence[ProposedContext], scp_contexts: Sequence[ProposedContext]
) -> AssociateParameters:
    request = AssociateParameters(destination.address.ae_title, destination.calling_ae_title)
    for index, (abstract_syntax, syntaxes) in enumerate(
        [*scu_contexts, *scp_contexts][:MAX_PRESENTATION_CONTEXTS]
    ):
        transfer_syntaxes = [syntaxes] if isinstance(syntaxes, str) else list(syntaxes)
        request.contexts.append(PresentationContext(2 * index + 1, abstract_syntax, transfer_syntaxes))
        if index >= len(scu_contexts):
            request.roles[abstract_syntax] = RoleSelection(scu=False, scp=True)
    return request


def _build_rejection_error(destination: Destination, body: memoryview) -> NotSentError:
    if len(body) > 1 and body[1] == _REJECTED_TRANSIENT:
        return AssociationLimitError(
            "pacs_unavailable", f"{destination.name} rejected the association as transient: it is busy."
        )
    ae_titles = f"called {destination.address.ae_title}, calling {destination.calling_ae_title}"
    message = f"{destination.name} rejected the association: check both AE titles ({ae_titles})."
    return UnreachableError("pacs_unavailable", message)


def encode_associate_pdu(pdu_type: int, parameters: AssociateParameters) -> bytes:
    """Encode ``parameters`` as the body of a PDU of ``pdu_type``, A-ASSOCIATE-RQ or -AC."""
    ae_titles = parameters.called_ae_title.ljust(16).encode(), parameters.calling_ae_title.ljust(16).encode()
    items = [
        _FIXED_FIELDS.pack(1, *ae_titles),
        _encode_item(_APPLICATION_CONTEXT_ITEM, _APPLICATION_CONTEXT_NAME),
    ]
    for context in parameters.contexts:
        context_header = bytes([context.id, 0, context.result, 0])
        syntaxes = b"".join(
            _encode_item(_TRANSFER_SYNTAX_ITEM, syntax.encode()) for syntax in context.transfer_syntaxes
        )
        if pdu_type == PDU_ASSOCIATE_AC:
            items.append(_encode_item(_CONTEXT_AC_ITEM, context_header + syntaxes))
        else:
            items.append(
                _encode_item(
                    _CONTEXT_RQ_ITEM,
                    context_header
                    + _encode_item(_ABSTRACT_SYNTAX_ITEM, context.abstract_syntax.encode())
                    + syntaxes,
                )
            )
    user_items = [
        _encode_item(_MAXIMUM_LENGTH_ITEM, parameters.max_pdu_bytes.to_bytes(4)),
        _encode_item(_IMPLEMENTATION_CLASS_ITEM, IMPLEMENTATION_CLASS_UID.encode()),
    ]
    for sop_class, role in parameters.roles.items():
        user_items.append(
            _encode_item(_ROLE_SELECTION_ITEM, len(sop_class).to_bytes(2) + sop_class.encode() + bytes(role))
        )
    user_items.append(_encode_item(_IMPLEMENTATION_VERSION_ITEM, _get_implementation_version_name()))
    return b"".join([*items, _encode_item(_USER_INFORMATION_ITEM, b"".join(user_items))])


def decode_associate_pdu(pdu_type: int, body: bytes) -> AssociateParameters:
    """Decode the ``body`` of a PDU of ``pdu_type``, A-ASSOCIATE-RQ or -AC.

    Unsupported items are ignored. So are the AE titles of an A-ASSOCIATE-AC, which need not be valid.
    """
    try:
        _, called_ae_title, calling_ae_title = _FIXED_FIELDS.unpack_from(body)
        ae_titles = (
            ("", "")
            if pdu_type == PDU_ASSOCIATE_AC
            else (_decode_ae_title(called_ae_title), _decode_ae_title(calling_ae_title))
        )
        parameters = AssociateParameters(*ae_titles, max_pdu_bytes=0)
        for item_type, content in _iter_items(body[_FIXED_FIELDS.size :]):
            if item_type in (_CONTEXT_RQ_ITEM, _CONTEXT_AC_ITEM):
                parameters.contexts.append(_decode_context(item_type, content))
            elif item_type == _USER_INFORMATION_ITEM:
                _read_user_information(content, parameters)
    except (struct.error, ValueError, IndexError) as error:
        raise ProtocolError("The A-ASSOCIATE PDU is malformed.") from error
    return parameters


def _decode_context(item_type: int, content: bytes) -> PresentationContext:
    result = content[2] if item_type == _CONTEXT_AC_ITEM else CONTEXT_ACCEPTED
    abstract_syntax, transfer_syntaxes = "", []
    for sub_item_type, name in _iter_items(content[4:]) if result == CONTEXT_ACCEPTED else ():
        if sub_item_type == _ABSTRACT_SYNTAX_ITEM:
            abstract_syntax = _decode_name(name)
        elif sub_item_type == _TRANSFER_SYNTAX_ITEM and (syntax := _decode_name(name)):
            transfer_syntaxes.append(syntax)
    return PresentationContext(content[0], abstract_syntax, transfer_syntaxes, result)


def _read_user_information(content: bytes, parameters: AssociateParameters) -> None:
    for sub_item_type, value in _iter_items(content):
        if sub_item_type == _MAXIMUM_LENGTH_ITEM:
            (parameters.max_pdu_bytes,) = struct.unpack(">L", value)
        elif sub_item_type == _ROLE_SELECTION_ITEM:
            parameters.roles[_decode_name(value[2:-2])] = RoleSelection(bool(value[-2]), bool(value[-1]))


def _iter_items(data: bytes) -> Iterator[tuple[int, bytes]]:
    offset = 0
    while offset < len(data):
        item_type, length = struct.unpack_from(">BxH", data, offset)
        offset += 4 + length
        if offset > len(data):
            raise ValueError("item length exceeds the enclosing item")
        yield item_type, data[offset - length : offset]


def _encode_item(item_type: int, content: bytes) -> bytes:
    return struct.pack(">BxH", item_type, len(content)) + content


def _decode_name(encoded: bytes) -> str:
    """Decode a UID or an AE title. It is validated because it can reach the log and the database."""
    text = encoded.strip(b"\0 ").decode("ascii")
    if len(text) > _MAX_UID_LENGTH or not text.isprintable() or "\\" in text:
        raise ValueError("invalid UID or AE title")
    return text


def _decode_ae_title(encoded: bytes) -> str:
    if not (ae_title := _decode_name(encoded)):
        raise ValueError("an empty AE title")
    return ae_title


@cache
def _get_implementation_version_name() -> bytes:
    return f"BODYRANGE_{version('bodyrange')}"[:16].encode()
