"""DICOM associations (PS3.8 9.3) and the DIMSE messages that they carry (PS3.7 9.3, 10.3).

This replaces pynetdicom, whose reactor polls on two threads, queues a complete instance before
sending it, and applies its timeout to the whole transfer. Command sets are encoded here because
building a pydicom ``Dataset`` for one takes longer than receiving the instance that follows it.
"""

import socket
import struct
import time
from collections.abc import Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass
from functools import cache
from io import BytesIO
from itertools import chain
from typing import NamedTuple

from pydicom import Dataset
from pydicom.datadict import dictionary_VR
from pydicom.filebase import DicomBytesIO
from pydicom.filereader import read_dataset
from pydicom.filewriter import write_dataset
from pydicom.tag import Tag
from pydicom.uid import ExplicitVRLittleEndian, ImplicitVRLittleEndian

from bodyrange.io.dicom_index import Chunk
from bodyrange.io.dicom_writer import encode_file_meta
from bodyrange.pacs.connection import SEND_CHUNK_BYTES, ProtocolError, is_readable, translate_socket_errors
from bodyrange.pacs.multipart import Chunks

# CommandField values (PS3.7 E.1).
C_STORE_RQ = 0x0001
C_GET_RQ = 0x0010
C_FIND_RQ = 0x0020
C_MOVE_RQ = 0x0021
C_ECHO_RQ = 0x0030
N_EVENT_REPORT_RQ = 0x0100
N_ACTION_RQ = 0x0130
C_CANCEL_RQ = 0x0FFF
RESPONSE_FLAG = 0x8000
"""A response's CommandField is that of its request with this bit set."""
NO_DATA_SET = 0x0101
"""The CommandDataSetType of a message without a data set."""

# Status values (PS3.7 C, PS3.4 C.4).
STATUS_SUCCESS = 0x0000
STATUS_PROCESSING_FAILURE = 0x0110
STATUS_NOT_AUTHORIZED = 0x0124
STATUS_OUT_OF_RESOURCES = 0xA700
STATUS_MOVE_DESTINATION_UNKNOWN = 0xA801
STATUS_SUBOPERATIONS_WARNING = 0xB000
STATUS_CANNOT_UNDERSTAND = 0xC000
STATUS_CANCEL = 0xFE00
STATUS_PENDING = 0xFF00
PENDING_STATUSES = (STATUS_PENDING, 0xFF01)
WARNING_STATUSES = frozenset((0x0001, 0x0107, 0x0116, *range(0xB000, 0xC000)))
"""Warning statuses (PS3.7 C). After one of these, a C-STORE has stored its instance."""

CommandValues = Mapping[str, int | str | None]
"""Command elements by keyword. None and empty strings are not encoded."""

# PDU types (PS3.8 9.3).
PDU_ASSOCIATE_RQ = 0x01
PDU_ASSOCIATE_AC = 0x02
PDU_ASSOCIATE_RJ = 0x03
PDU_DATA_TF = 0x04
PDU_RELEASE_RQ = 0x05
PDU_RELEASE_RP = 0x06
PDU_ABORT = 0x07

MAX_PDU_BYTES = 1 << 20
_COMMAND_FLAG, _LAST_FRAGMENT_FLAG = 1, 2
_PDV_HEADER_BYTES = 6
_READ_AHEAD_BYTES = 8 << 10
"""Lets one read return many short messages, such as C-FIND responses."""
_TCP_QUICKACK = getattr(socket, "TCP_QUICKACK", None)
"""Without it, a peer that uses Nagle's algorithm waits 40 ms for each delayed ACK."""
_MIN_PROGRESS_BYTES = 16 << 10
"""Bytes of a message that must arrive within each timeout, so that a very slow peer times out."""

LITTLE_ENDIAN_SYNTAXES = (ExplicitVRLittleEndian, ImplicitVRLittleEndian)
"""The uncompressed transfer syntaxes to negotiate, in order of preference."""
_MAX_BUFFERED_DATA_SET_BYTES = 16 << 20


@dataclass(frozen=True)
class Command:
    """A received DIMSE command set, with the presentation context that it arrived on."""

    context_id: int
    transfer_syntax: str
    elements: dict[int, bytes]
    """The encoded values of group 0000, by element number."""

    @classmethod
    def decode(cls, context_id: int, transfer_syntax: str, encoded: bytes) -> Command:
        """Parse the command set ``encoded``, which is always Implicit VR Little Endian."""
        elements, offset = {}, 0
        while offset + 8 <= len(encoded):
            element_number, length = struct.unpack_from("<2xHL", encoded, offset)
            elements[element_number] = encoded[offset + 8 : offset + 8 + length]
            offset += 8 + length
        return cls(context_id, transfer_syntax, elements)

    def get_int(self, keyword: str) -> int | None:
        """Return the US value of element ``keyword``, or None if it is absent."""
        encoded = self.elements.get(_lookup_element(keyword)[0])
        return int.from_bytes(encoded[:2], "little") if encoded else None

    def get_text(self, keyword: str) -> str:
        """Return the text of element ``keyword`` without padding; empty if it is absent."""
        return self.elements.get(_lookup_element(keyword)[0], b"").decode("latin-1").strip("\0 ")

    @property
    def command_field(self) -> int | None:
        return self.get_int("CommandField")

    @property
    def status(self) -> int | None:
        return self.get_int("Status")

    @property
    def has_data_set(self) -> bool:
        return self.get_int("CommandDataSetType") != NO_DATA_SET

    def encode_file_meta(self) -> bytes:
        """Encode the preamble and File Meta Information (PS3.10 7.1) for a C-STORE's data set."""
        uids = self.get_text("AffectedSOPClassUID"), self.get_text("AffectedSOPInstanceUID")
        return encode_file_meta(*uids, self.transfer_syntax)


class AcceptedContext(NamedTuple):
    """An accepted presentation context."""

    abstract_syntax: str
    transfer_syntax: str


class Association:
    """One association, as requestor or acceptor. Not thread-safe.

    The code that negotiates it sets ``contexts`` and ``peer_max_pdu_bytes``. Failures of the peer or
    the network raise ``ProtocolError``.
    """

    def __init__(self, connection: socket.socket) -> None:
        self.contexts: dict[int, AcceptedContext] = {}
        self.peer_max_pdu_bytes = 0
        """The peer's Maximum Length; 0 means unlimited."""
        self._connection = connection
        self._buffer = memoryview(b"")
        self._pdvs = self._iter_pdvs()
        self._message_id = 0
        self._reset_deadline()

    def find_context_id(self, abstract_syntax: str, transfer_syntax: str | None = None) -> int | None:
        """Return the ID of the first context for ``abstract_syntax``, or None if there is none.

        If ``transfer_syntax`` is given, the context must have that syntax.
        """
        for context_id, context in self.contexts.items():
            has_syntax = transfer_syntax in (None, context.transfer_syntax)
            if context.abstract_syntax == abstract_syntax and has_syntax:
                return context_id
        return None

    def iter_commands(self) -> Iterator[Command]:
        """Yield each received command until the peer releases the association."""
        return iter(self._read_command, None)

    def receive_command(self) -> Command:
        """Receive the next command. Raises ``ProtocolError`` if the peer releases the association."""
        if command := self._read_command():
            return command
        raise ProtocolError("The peer released the association before responding.")

    def iter_data_set(self, command: Command) -> Iterator[memoryview]:
        """Yield the fragments of the data set that follows ``command``."""
        self._reset_deadline()
        for context_id, flags, fragment in self._pdvs:
            if flags & _COMMAND_FLAG or context_id != command.context_id:
                break
            yielded_at = time.monotonic()
            yield fragment
            if flags & _LAST_FRAGMENT_FLAG:
                return
            # Exclude the consumer's time, such as disk writes.
            self._deadline += time.monotonic() - yielded_at
        raise ProtocolError("The data set ended without a last fragment.")

    def is_readable(self, timeout_s: float = 0.0) -> bool:
        """Return whether the peer has sent data or closed the connection, waiting up to ``timeout_s``."""
        return bool(self._buffer) or is_readable(self._connection, timeout_s)

    def send_request(
        self, context_id: int, command_field: int, data_set: Chunks | None = None, **values: int | str | None
    ) -> int:
        """Send a DIMSE request and return its MessageID.

        Args:
            context_id: The presentation context. Its abstract syntax is sent as AffectedSOPClassUID,
                unless ``values`` has a RequestedSOPClassUID.
            command_field: The request type, such as ``C_STORE_RQ``.
            data_set: The encoded data set, if any.
            **values: Further command elements, by keyword.
        """
        self._message_id = self._message_id % 0xFFFF + 1
        default_values: dict[str, int | str | None] = {
            "CommandField": command_field,
            "MessageID": self._message_id,
        }
        if "RequestedSOPClassUID" not in values:
            default_values["AffectedSOPClassUID"] = self.contexts[context_id].abstract_syntax
        if command_field in (C_STORE_RQ, C_GET_RQ, C_FIND_RQ, C_MOVE_RQ):
            default_values["Priority"] = 0
        self.send_message(context_id, default_values | values, data_set)
        return self._message_id

    def send_response(
        self,
        request: Command,
        status: int,
        comment: str = "",
        data_set: Chunks | None = None,
        **values: int | str | None,
    ) -> None:
        """Send a DIMSE response.

        Args:
            request: The request to respond to.
            status: The Status.
            comment: The ErrorComment, truncated to 64 characters.
            data_set: The encoded data set, if any.
            **values: Further command elements, by keyword.
        """
        default_values: dict[str, int | str | None] = {
            "AffectedSOPClassUID": request.get_text("AffectedSOPClassUID")
            or request.get_text("RequestedSOPClassUID"),
            "CommandField": (request.command_field or 0) | RESPONSE_FLAG,
            "MessageIDBeingRespondedTo": request.get_int("MessageID"),
            "Status": status,
            "ErrorComment": comment,
            "AffectedSOPInstanceUID": request.get_text("AffectedSOPInstanceUID")
            or request.get_text("RequestedSOPInstanceUID"),
        }
        self.send_message(request.context_id, default_values | values, data_set)

    def send_message(self, context_id: int, values: CommandValues, data_set: Chunks | None = None) -> None:
        """Send the command set ``values`` and then ``data_set``, on the context ``context_id``.

        If iterating ``data_set`` raises, the message is incomplete and the caller must abort.
        """
        command = encode_command_set({**values, "CommandDataSetType": NO_DATA_SET if data_set is None else 1})
        pdus = self._iter_data_pdus(context_id, _COMMAND_FLAG, [command])
        if data_set is not None:
            pdus = chain(pdus, self._iter_data_pdus(context_id, 0, data_set))
        pending: list[Chunk] = []
        pending_bytes = 0
        for header, fragment in pdus:
            pending += [header, fragment]
            pending_bytes += len(fragment)
            if pending_bytes >= SEND_CHUNK_BYTES:
                self._write(b"".join(pending))
                pending, pending_bytes = [], 0
        self._write(b"".join(pending))

    def release(self) -> None:
        """Release the association, as its requestor. Errors are ignored: no response is outstanding."""
        with suppress(ProtocolError):
            self.send_pdu(PDU_RELEASE_RQ, bytes(4))
            self.read_pdu()
        self._connection.close()

    def abort(self) -> None:
        """Send A-ABORT if that is possible without blocking, and close the connection."""
        with suppress(ProtocolError, OSError):
            self._connection.setblocking(False)
            self.send_pdu(PDU_ABORT, bytes(4))
        self._connection.close()

    def read_pdu(self) -> tuple[int, memoryview]:
        """Read one PDU, and return its type and the bytes after its length field."""
        pdu_type, length = struct.unpack(">BxL", self._read(6))
        if length > MAX_PDU_BYTES:
            raise ProtocolError(
                f"PDU length {length} exceeds the maximum of {MAX_PDU_BYTES} bytes (PDU type {pdu_type:#04x})."
            )
        return pdu_type, self._read(length)

    def send_pdu(self, pdu_type: int, body: bytes) -> None:
        self._write(struct.pack(">BxL", pdu_type, len(body)) + body)

    def _write(self, data: bytes | bytearray) -> None:
        with translate_socket_errors():
            self._connection.sendall(data)
        self._reset_deadline()

    def _iter_data_pdus(self, context_id: int, flags: int, chunks: Chunks) -> Iterator[tuple[bytes, Chunk]]:
        """Split a command set or data set into (PDU header, fragment) pairs of even length."""
        fragment_bytes = (
            max(2, min(self.peer_max_pdu_bytes or SEND_CHUNK_BYTES, SEND_CHUNK_BYTES) - _PDV_HEADER_BYTES)
            & ~1
        )
        header = _pack_data_header(fragment_bytes, context_id, flags)
        remainder = memoryview(b"")
        for chunk in chunks:
            remainder = memoryview(b"".join([remainder, chunk]))
            while len(remainder) > fragment_bytes:
                yield header, remainder[:fragment_bytes]
                remainder = remainder[fragment_bytes:]
        yield _pack_data_header(len(remainder), context_id, flags | _LAST_FRAGMENT_FLAG), remainder

    def _read_command(self) -> Command | None:
        self._reset_deadline()
        encoded = b""
        for context_id, flags, fragment in self._pdvs:
            if not flags & _COMMAND_FLAG or len(encoded := encoded + fragment) > MAX_PDU_BYTES:
                raise ProtocolError(f"Expected a command set of at most {MAX_PDU_BYTES} bytes.")
            if flags & _LAST_FRAGMENT_FLAG:
                return Command.decode(context_id, self.contexts[context_id].transfer_syntax, encoded)
        return None

    def _iter_pdvs(self) -> Iterator[tuple[int, int, memoryview]]:
        """Yield the context ID, message control header and fragment of each presentation data value."""
        while True:
            pdu_type, body = self.read_pdu()
            if pdu_type == PDU_RELEASE_RQ:
                return self.send_pdu(PDU_RELEASE_RP, bytes(4))
            if pdu_type != PDU_DATA_TF:
                raise ProtocolError(f"The peer aborted the association (PDU type {pdu_type:#04x}).")
            while body:
                end = 4 + int.from_bytes(body[:4], "big")
                if not _PDV_HEADER_BYTES <= end <= len(body) or body[4] not in self.contexts:
                    raise ProtocolError("A PDV has an invalid length or presentation context ID.")
                yield body[4], body[5], body[_PDV_HEADER_BYTES:end]
                body = body[end:]

    def _read(self, size: int) -> memoryview:
        if len(self._buffer) < size:
            self._fill_buffer(size)
        data, self._buffer = self._buffer[:size], self._buffer[size:]
        return data

    def _fill_buffer(self, size: int) -> None:
        """Receive until at least ``size`` bytes are buffered."""
        buffer, filled_bytes = memoryview(bytearray(size + _READ_AHEAD_BYTES)), len(self._buffer)
        buffer[:filled_bytes] = self._buffer
        with translate_socket_errors():
            while filled_bytes < size:
                if time.monotonic() > self._deadline:
                    raise TimeoutError
                if _TCP_QUICKACK:
                    self._connection.setsockopt(socket.IPPROTO_TCP, _TCP_QUICKACK, 1)
                if not (byte_count := self._connection.recv_into(buffer[filled_bytes:])):
                    raise ProtocolError("The peer closed the connection.")
                filled_bytes += byte_count
                self._received_bytes += byte_count
                if self._received_bytes >= _MIN_PROGRESS_BYTES:
                    self._reset_deadline()
        self._buffer = buffer[:filled_bytes]

    def _reset_deadline(self) -> None:
        self._received_bytes = 0
        self._deadline = time.monotonic() + (self._connection.gettimeout() or float("inf"))


def encode_command_set(values: CommandValues) -> bytes:
    """Encode ``values`` as a command set, including its CommandGroupLength."""
    elements = {
        _lookup_element(keyword): value for keyword, value in values.items() if value not in (None, "")
    }
    body = b""
    for element_number, vr in sorted(elements):
        value = _encode_command_value(elements[element_number, vr] or 0, vr)
        body += struct.pack("<2xHL", element_number, len(value)) + value
    return struct.pack("<4xLL", 4, len(body)) + body


def _encode_command_value(value: int | str, vr: str) -> bytes:
    if isinstance(value, int):
        return struct.pack("<H", min(value, 0xFFFF))
    text = value.replace("\\", "/").encode("ascii", "replace")[:64]
    return text + (b"\0" if vr == "UI" else b" ") * (len(text) % 2)


@cache
def _lookup_element(keyword: str) -> tuple[int, str]:
    """Return the element number and the VR of the command element ``keyword``."""
    return Tag(keyword).element, dictionary_VR(keyword)


def _pack_data_header(fragment_bytes: int, context_id: int, flags: int) -> bytes:
    """Pack the P-DATA-TF and PDV headers of a PDU that has one fragment."""
    return struct.pack(
        ">BxLLBB", PDU_DATA_TF, fragment_bytes + _PDV_HEADER_BYTES, fragment_bytes + 2, context_id, flags
    )


def receive_encoded_data_set(association: Association, command: Command) -> bytes:
    """Receive the small data set that follows ``command``; empty if the command has none."""
    encoded = bytearray()
    for fragment in association.iter_data_set(command) if command.has_data_set else ():
        encoded += fragment
        if len(encoded) > _MAX_BUFFERED_DATA_SET_BYTES:
            raise ProtocolError(f"The data set exceeds {_MAX_BUFFERED_DATA_SET_BYTES} bytes.")
    return bytes(encoded)


def receive_data_set(association: Association, command: Command) -> Dataset:
    """Receive the small data set that follows ``command``. pydicom decodes its values lazily."""
    encoded = receive_encoded_data_set(association, command)
    try:
        return read_dataset(BytesIO(encoded), command.transfer_syntax == ImplicitVRLittleEndian, True)
    except Exception as error:  # pydicom raises many exception types.
        raise ProtocolError("The data set is malformed.") from error


def set_character_set(dataset: Dataset) -> None:
    """Set the SpecificCharacterSet of ``dataset`` if its text is not ASCII.

    Latin-1 is preferred to UTF-8, which older systems do not support.
    """
    text = "".join(str(element.value) for element in dataset.iterall() if element.VR != "SQ")
    if not text.isascii():
        dataset.SpecificCharacterSet = "ISO_IR 100" if max(text) <= "\xff" else "ISO_IR 192"


def encode_data_set(dataset: Dataset, transfer_syntax: str) -> bytes:
    """Encode ``dataset`` in ``transfer_syntax``, one of ``LITTLE_ENDIAN_SYNTAXES``."""
    stream = DicomBytesIO()
    stream.is_little_endian, stream.is_implicit_VR = True, transfer_syntax == ImplicitVRLittleEndian
    write_dataset(stream, dataset)
    return stream.getvalue()
