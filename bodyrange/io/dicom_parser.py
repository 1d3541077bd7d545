"""Parser for the DICOM binary encoding (PS3.5 section 7): reads a header or locates its elements.

pydicom creates an object for every element, which takes longer than labelling the slice. This
parser skips the elements that it does not need, so invalid values in them have no effect.
"""

import struct
from collections.abc import Sequence
from typing import Any, BinaryIO, NamedTuple

from bodyrange.errors import BodyrangeError
from bodyrange.io.dicom_attributes import (
    DEFLATED_LITTLE_ENDIAN,
    EXPLICIT_VR_BIG_ENDIAN,
    EXPLICIT_VR_LITTLE_ENDIAN,
    IMPLICIT_VR_LITTLE_ENDIAN,
    NATIVE_SYNTAXES,
    SEQUENCE_TAGS,
    SHORT_TAGS,
    TEXT_TAGS,
    HeaderAttributes,
    ParsedHeader,
)
from bodyrange.io.files import READ_ERRORS, TRUNCATED_REASON, InflatingReader, describe_read_error
from bodyrange.io.reasons import Reason, ReasonCode

_EMPTY_FILE_REASON = Reason(ReasonCode.UNRECOGNIZED_FILE, "an empty file")
_NOT_DICOM_REASON = Reason(ReasonCode.UNRECOGNIZED_FILE, "not DICOM or NIfTI")

ElementLocation = tuple[int, bytes, int, int]
"""An element's tag, the two bytes after it (its VR, if explicit), value offset and declared length."""
Encoding = tuple[str, bool]
"""The byte order in ``struct`` notation, and whether VRs are explicit."""

FLOAT_PIXEL_DATA_TAGS, PIXEL_DATA_TAG = (0x7FE0_0008, 0x7FE0_0009), 0x7FE0_0010
ITEM_TAG, _ITEM_DELIMITER_TAG, SEQUENCE_DELIMITER_TAG = 0xFFFE_E000, 0xFFFE_E00D, 0xFFFE_E0DD
_CONTROL_TAGS = {0x0002_0010, *FLOAT_PIXEL_DATA_TAGS, PIXEL_DATA_TAG, _ITEM_DELIMITER_TAG, 0}
"""Tags that affect how parsing continues."""
_PARSED_TAGS, _ALL_TAGS = {*TEXT_TAGS, *SHORT_TAGS, *SEQUENCE_TAGS, *_CONTROL_TAGS}, range(1 << 32)
UNDEFINED_LENGTH = 0xFFFF_FFFF
LONG_VRS = frozenset(b"OB OD OF OL OV OW SQ SV UC UN UR UT UV".split())
_SHORT_VRS = frozenset(b"AE AS AT CS DA DS DT FD FL IS LO LT PN SH SL SS ST TM UI UL US".split())
ALL_VRS = LONG_VRS | _SHORT_VRS
_UNPACKERS = {
    byte_order: [struct.Struct(byte_order + form).unpack_from for form in ("HH2sH", "I", "H")]
    for byte_order in "<>"
}
_LAST_TAG, _LAST_META_TAG = 0xFFFF_FFFF, 0x0002_FFFF

MAX_SEQUENCE_DEPTH = 32
"""Maximum nesting depth of sequences."""
_MAX_ELEMENTS = 3_000_000
_CHUNK_BYTES, _MAX_VALUE_BYTES = 8192, 1024
_MAX_INFLATED_HEADER_BYTES, _MAX_SCAN_BYTES, _MAX_TRAILER_BYTES = 256 << 20, 16 << 20, 1 << 20
_FRAGMENT_TAIL_BYTES = 128
"""Number of trailing bytes kept from each fragment, to detect truncation."""
_PADDED_DELIMITER = b"\0\xfe\xff\xdd\xe0"
"""pydicom writes a zero byte before the sequence delimiter if the fragments have odd length."""


class InvalidEncodingError(Exception):
    """The bytes are not valid DICOM encoding. Truncation raises ``EOFError`` instead."""


class ElementRun(NamedTuple):
    """Consecutive top-level elements that were already parsed in another file."""

    encoding: Encoding
    first_tag: int
    data: bytes
    attributes: HeaderAttributes


def parse_header(
    stream: BinaryIO, prefix: bytes, size: int | None, cached_runs: Sequence[ElementRun] = ()
) -> ParsedHeader:
    """Parse a file up to its pixel data. The preamble and file meta group are optional.

    Args:
        stream: The file's content, positioned after ``prefix``.
        prefix: The bytes already read from ``stream``.
        size: Length of the content, or None if unknown.
        cached_runs: Element runs expected in the file, in tag order. They affect only speed.

    Returns:
        The header. Parse errors are reported in its ``damage`` field.

    Raises:
        BodyrangeError: The file is not DICOM (``not_dicom``).
    """
    parser = ElementParser(stream, prefix, size)
    if not parser.position and not _is_data_set_start(prefix):
        raise BodyrangeError("not_dicom", _NOT_DICOM_REASON if prefix else _EMPTY_FILE_REASON)
    try:
        parser.parse_file(cached_runs)
    except (InvalidEncodingError, *READ_ERRORS) as error:
        parser.header.damage = describe_read_error(error)
    header = parser.header
    if header.size is None:
        header.decompressed_bytes = sum(
            header.pixel_span or [min(parser.base + parser.position, _MAX_INFLATED_HEADER_BYTES)]
        )
    return header


def _is_data_set_start(prefix: bytes) -> bool:
    if len(prefix) < 16 or prefix[:2] not in (b"\x02\x00", b"\x08\x00", b"\x00\x08", b"\x00\x00"):
        return False
    is_implicit = int.from_bytes(prefix[4:8], "little") < 256 and b"1.2.840.10008." in prefix
    return is_implicit or prefix[4:6] in ALL_VRS


class ElementParser:
    """A buffered cursor over a DICOM stream.

    ``data`` buffers the stream from offset ``base``; the next element starts at ``data[position]``.
    """

    def __init__(self, stream: Any, prefix: bytes, size: int | None) -> None:
        self.stream, self.data, self.base = stream, prefix, 0
        self.position = 132 if prefix[128:132] == b"DICM" else 4 if prefix[:4] == b"DICM" else 0
        self.header, self.element_count = ParsedHeader(size=size), 0
        self.max_offset = _MAX_INFLATED_HEADER_BYTES if size is None else size

    def parse_file(self, cached_runs: Sequence[ElementRun]) -> None:
        """Parse the file meta group and the data set into ``header``."""
        header = self.header
        if (declared_syntax := self.parse_file_meta()) == DEFLATED_LITTLE_ENDIAN:
            header.deflated_offset, header.size = self.base + self.position, None
            self.stream.seek(header.deflated_offset)
            self.stream, self.data, self.base, self.position = InflatingReader(self.stream), b"", 0, 0
            self.max_offset = _MAX_INFLATED_HEADER_BYTES
        self.parse_top_level(self.detect_encoding(declared_syntax), cached_runs)
        if header.pixel_span and header.size is None and header.pixel_span[1] < _MAX_SCAN_BYTES:
            # A compressed file's length is known only after inflating it.
            self.position += header.pixel_span[1] - 1
            if len(trailer := self.peek(_MAX_TRAILER_BYTES)) == _MAX_TRAILER_BYTES:
                raise InvalidEncodingError(f"over {_MAX_TRAILER_BYTES:,} bytes follow the pixel data")
            if not trailer:
                raise EOFError(TRUNCATED_REASON)

    def parse_top_level(self, encoding: Encoding, cached_runs: Sequence[ElementRun]) -> None:
        """Parse the top-level data set, skipping each of ``cached_runs`` whose bytes match."""
        attributes = self.header.attributes
        for run in cached_runs if cached_runs and cached_runs[0].encoding == encoding else ():
            if self.parse_data_set(attributes, *encoding, last_tag=run.first_tag - 1):
                return
            if self.data.startswith(run.data, self.position):
                attributes.update(run.attributes)
                self.position += len(run.data)
            else:
                self.header.has_cache_miss = True
        self.parse_data_set(attributes, *encoding)

    def parse_file_meta(self, locations: list[ElementLocation] | None = None) -> str | None:
        """Parse group 0002, if present, and return the declared transfer syntax."""
        is_explicit = self.peek(6)[4:] in ALL_VRS
        self.parse_data_set(
            self.header.attributes, "<", is_explicit, last_tag=_LAST_META_TAG, locations=locations
        )
        return self.header.attributes.get("TransferSyntaxUID")

    def detect_encoding(self, declared_syntax: str | None) -> Encoding:
        """Detect the encoding of the data set at the current position, and set ``header.syntax``."""
        # The bytes override the declared syntax, which converters often leave wrong.
        first = self.peek(6)
        is_explicit = first[4:] in ALL_VRS
        byte_order = ">" if is_explicit and first[1] > first[0] == 0 else "<"
        detected_syntax = (
            EXPLICIT_VR_BIG_ENDIAN
            if byte_order == ">"
            else EXPLICIT_VR_LITTLE_ENDIAN
            if is_explicit
            else IMPLICIT_VR_LITTLE_ENDIAN
        )
        self.header.syntax = (
            detected_syntax
            if declared_syntax is None
            or declared_syntax
            in (IMPLICIT_VR_LITTLE_ENDIAN, EXPLICIT_VR_LITTLE_ENDIAN, EXPLICIT_VR_BIG_ENDIAN)
            else declared_syntax
        )
        return byte_order, is_explicit

    def peek(self, count: int) -> bytes:
        """Return the next ``count`` bytes without advancing; fewer only at the end of the stream."""
        if self.position + count > len(self.data):
            offset = self.base + self.position
            if offset > self.max_offset:
                raise (
                    EOFError(TRUNCATED_REASON)
                    if self.header.size
                    else InvalidEncodingError(f"the header is too long (over {self.max_offset:,} bytes)")
                )
            if self.position > len(self.data):
                self.stream.seek(offset)
            self.data = self.data[self.position :] + self.stream.read(max(count, _CHUNK_BYTES))
            self.base, self.position = offset, 0
        return self.data[self.position : self.position + count]

    def parse_data_set(
        self,
        attributes: HeaderAttributes,
        byte_order: str,
        is_explicit: bool,
        end: float = float("inf"),
        depth: int = 0,
        last_tag: int = _LAST_TAG,
        locations: list[ElementLocation] | None = None,
    ) -> bool:
        """Parse the elements of a data set or sequence item.

        Args:
            attributes: Receives the values of the tags in the tag tables.
            byte_order: ``<`` or ``>``.
            is_explicit: Whether VRs are explicit.
            end: Stream offset at which to stop.
            depth: Sequence nesting depth. At 0, parsing stops at the pixel data.
            last_tag: Parsing stops before any higher tag.
            locations: If given, receives the location of every element, and values are skipped.

        Returns:
            True if parsing reached the top-level pixel data or the end of the stream.
        """
        parsed_tags = _PARSED_TAGS if locations is None else _ALL_TAGS
        unpack_element, unpack_long, unpack_short = _UNPACKERS[byte_order]
        data, position, stop, last_safe_position, count = (
            self.data,
            self.position,
            end - self.base,
            len(self.data) - 12,
            0,
        )
        while position < stop:
            if position > last_safe_position:
                self.position = position
                self.count_elements(count)
                available = len(self.peek(12))
                if available == 0 and depth == 0:
                    return True
                data, position, stop, last_safe_position, count = (
                    self.data,
                    self.position,
                    end - self.base,
                    len(self.data) - 12,
                    0,
                )
                if available < 8 or (
                    available < 12 and is_explicit and data[position + 4 : position + 6] in LONG_VRS
                ):
                    raise EOFError(TRUNCATED_REASON)
            group, number, vr, length = unpack_element(data, position)
            if (tag := group << 16 | number) > last_tag:
                break
            count += 1
            position += 8
            if is_explicit and vr in LONG_VRS:
                (length,) = unpack_long(data, position)
                position += 4
            # Some writers use implicit VR for one element.
            elif not (is_explicit and b"AA" <= vr <= b"ZZ"):
                (length,) = unpack_long(data, position - 4)
            if tag not in parsed_tags and length != UNDEFINED_LENGTH:
                position += length
                continue
            if locations is not None and tag != _ITEM_DELIMITER_TAG:
                locations.append((tag, vr, self.base + position, length))
                if tag not in _CONTROL_TAGS and length != UNDEFINED_LENGTH:
                    position += length
                    continue
            self.position = position
            if tag == _ITEM_DELIMITER_TAG and depth:
                break
            if tag in SEQUENCE_TAGS or (length == UNDEFINED_LENGTH and (tag != PIXEL_DATA_TAG or depth)):
                is_unknown_vr = (
                    is_explicit and vr == b"UN"
                )  # PS3.5 6.2.2: its items are implicit VR little endian.
                items = self.parse_sequence(
                    "<" if is_unknown_vr else byte_order, is_explicit, length, depth + 1, tag
                )
                if tag in SEQUENCE_TAGS:
                    attributes[SEQUENCE_TAGS[tag]] = items
            elif tag == PIXEL_DATA_TAG or tag in FLOAT_PIXEL_DATA_TAGS:
                if depth == 0:
                    if locations is None:
                        self.parse_pixel_data(length, tag in FLOAT_PIXEL_DATA_TAGS)
                    return True
                self.position += length
            elif tag == 0 and length == 0:
                raise InvalidEncodingError("the header contains zeros in place of an element")
            else:
                value_length = length if length < _MAX_VALUE_BYTES else _MAX_VALUE_BYTES
                if len(value := self.peek(value_length)) < value_length:
                    raise EOFError(TRUNCATED_REASON)
                if tag in TEXT_TAGS and (text := value.decode("latin-1").strip(" \0")):
                    attributes[TEXT_TAGS[tag]] = text
                elif tag in SHORT_TAGS and length >= 2:
                    (attributes[SHORT_TAGS[tag]],) = unpack_short(value)
                self.position += length
            data, position, stop, last_safe_position = (
                self.data,
                self.position,
                end - self.base,
                len(self.data) - 12,
            )
        self.position = position
        self.count_elements(count)
        return False

    def parse_sequence(
        self, byte_order: str, is_explicit: bool, length: int, depth: int, tag: int
    ) -> list[HeaderAttributes]:
        """Parse the items of the sequence ``tag``. Defined-length items of unneeded sequences are skipped."""
        if depth > MAX_SEQUENCE_DEPTH:
            raise InvalidEncodingError(f"sequences are nested too deeply (over {MAX_SEQUENCE_DEPTH} levels)")
        items: list[HeaderAttributes] = []
        end = float("inf") if length == UNDEFINED_LENGTH else self.base + self.position + length
        while self.base + self.position < end and (size := self.read_item_length(byte_order)) is not None:
            if tag not in SEQUENCE_TAGS and size != UNDEFINED_LENGTH:
                self.position += size
                continue
            items.append({})
            item_end = float("inf") if size == UNDEFINED_LENGTH else self.base + self.position + size
            self.parse_data_set(
                items[-1], byte_order, is_explicit and self.peek(6)[4:] in ALL_VRS, item_end, depth
            )
        return items

    def read_item_length(self, byte_order: str) -> int | None:
        """Consume an item header and return the item's length, or None at the sequence delimiter."""
        self.count_elements(3)
        if len(item_header := self.peek(8)) < 8:
            raise EOFError(TRUNCATED_REASON)
        group, number, length = struct.unpack(byte_order + "HHI", item_header)
        self.position += 8
        if group << 16 | number not in (ITEM_TAG, SEQUENCE_DELIMITER_TAG):
            raise InvalidEncodingError("a sequence is malformed")
        return length if group << 16 | number == ITEM_TAG else None

    def parse_pixel_data(self, length: int, is_float: bool) -> None:
        """Record the span of native pixel data, or the fragments of encapsulated pixel data, in ``header``."""
        # Some writers give encapsulated pixel data a defined length.
        is_encapsulated = self.header.syntax not in NATIVE_SYNTAXES and self.peek(4) == b"\xfe\xff\x00\xe0"
        if length != UNDEFINED_LENGTH and not is_encapsulated:
            self.header.pixel_span, self.header.has_float_pixels = (
                (self.base + self.position, length),
                is_float,
            )
            return
        # The file may end after its last fragment; a missing delimiter loses no pixels.
        end = self.base + self.position + (float("inf") if length == UNDEFINED_LENGTH else length)
        while (
            self.base + self.position < end
            and self.peek(1)
            and (size := self.read_item_length("<")) is not None
        ):
            span, first, tail = (
                (self.base + self.position, size),
                self.peek(min(size, 12)),
                min(size, _FRAGMENT_TAIL_BYTES),
            )
            self.position += size - tail
            if len(last := self.peek(tail)) < tail:
                raise EOFError(TRUNCATED_REASON)
            self.position += tail
            if not any(last) and size > _FRAGMENT_TAIL_BYTES and self.header.deflated_offset is None:
                last = self.read_unpadded_tail(*span)
            self.count_elements(10)
            self.header.fragments.append((span, first, last))
            if self.peek(len(_PADDED_DELIMITER)) == _PADDED_DELIMITER:
                return

    def read_unpadded_tail(self, offset: int, size: int) -> bytes:
        """Return the last bytes before the trailing zeros of a padded or partly overwritten fragment."""
        scan_bytes = min(size, _MAX_SCAN_BYTES)
        self.stream.seek(offset + size - scan_bytes)
        last = self.stream.read(scan_bytes).rstrip(b"\0")[-_FRAGMENT_TAIL_BYTES:]
        self.data, self.base, self.position = b"", offset + size, 0
        self.count_elements(100)
        return last

    def count_elements(self, count: int) -> None:
        """Add ``count`` to the element total, which bounds the parsing time of a malformed file."""
        self.element_count += count
        if self.element_count > _MAX_ELEMENTS:
            raise InvalidEncodingError(f"the header is too long (over {_MAX_ELEMENTS:,} elements)")
