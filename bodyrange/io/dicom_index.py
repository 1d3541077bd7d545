"""Byte offsets of the elements of an encoded instance, and a cache of elements shared by slices.

The index lets callers replace some elements while preserving the bytes of all others.
"""

import struct
import zlib
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass
from io import BytesIO
from itertools import pairwise
from typing import IO, Self

from bodyrange.io.dicom_attributes import DEFLATED_LITTLE_ENDIAN, NATIVE_SYNTAXES, HeaderAttributes
from bodyrange.io.dicom_parser import (
    ALL_VRS,
    FLOAT_PIXEL_DATA_TAGS,
    LONG_VRS,
    MAX_SEQUENCE_DEPTH,
    PIXEL_DATA_TAG,
    UNDEFINED_LENGTH,
    ElementLocation,
    ElementParser,
    ElementRun,
    Encoding,
    InvalidEncodingError,
)
from bodyrange.io.files import TRUNCATED_REASON, check_inflated_size

Chunk = bytes | memoryview

PARSE_ERRORS = (InvalidEncodingError, EOFError, zlib.error, struct.error)
"""Exceptions raised while indexing. ``EOFError`` means that the data ends inside an element."""

_FILE_META_READ_BYTES = 1024
_ITEM_TAG_BYTES = b"\xfe\xff\x00\xe0"
_DELIMITER_BYTES, _PREAMBLE_BYTES = 8, 132


_RawRun = list[tuple[int, bytes]]
"""Consecutive top-level elements, each as its tag and its complete encoded bytes."""


@dataclass(frozen=True)
class DataSetIndex:
    """Locations of the consecutive elements of one data set or sequence item in ``data[start:end]``."""

    data: bytes
    byte_order: str
    """``<`` or ``>``, as in ``struct``."""
    is_explicit: bool
    locations: list[ElementLocation]
    start: int
    end: int

    def get_vr(self, index: int) -> str | None:
        """Return the explicit VR of element ``index``, or None if it has none."""
        vr = self.locations[index][1]
        return vr.decode("latin-1") if self.is_explicit and b"AA" <= vr <= b"ZZ" else None

    def get_start_offset(self, index: int) -> int:
        """Return the offset of element ``index``, or ``end`` if ``index`` is one past the last element."""
        if index == len(self.locations):
            return self.end
        _, vr, offset, _ = self.locations[index]
        return offset - (12 if self.is_explicit and vr in LONG_VRS else 8)

    def get_value(self, index: int) -> bytes:
        """Return the value bytes of element ``index``; for a sequence, its items without the delimiter."""
        return self.data[slice(*self._get_value_span(index))]

    def get_text(self, tag: int) -> str:
        """Return the value of ``tag`` as text without padding, or "" if it is absent."""
        for index, location in enumerate(self.locations):
            if location[0] == tag:
                return self.get_value(index).strip(b"\0 ").decode("latin-1")
        return ""

    def iter_items(self, index: int) -> Iterator[DataSetIndex]:
        """Yield an index of each item of the sequence element ``index``."""
        start, end = self._get_value_span(index)
        byte_order = "<" if self.get_vr(index) == "UN" else self.byte_order  # PS3.5 6.2.2
        parser = _create_parser(self.data, start)
        while (
            parser.base + parser.position < end and (size := parser.read_item_length(byte_order)) is not None
        ):
            is_explicit = self.is_explicit and parser.peek(6)[4:] in ALL_VRS
            item_start, locations = parser.base + parser.position, list[ElementLocation]()
            parser.parse_data_set(
                {},
                byte_order,
                is_explicit,
                end if size == UNDEFINED_LENGTH else item_start + size,
                1,
                locations=locations,
            )
            end_offset = parser.base + parser.position
            if end_offset > end or size not in (UNDEFINED_LENGTH, end_offset - item_start):
                raise InvalidEncodingError("a sequence item does not match its declared length")
            item_end = end_offset - _DELIMITER_BYTES if size == UNDEFINED_LENGTH else end_offset
            yield DataSetIndex(self.data, byte_order, is_explicit, locations, item_start, item_end)

    def is_conformant(self, *, is_compressed: bool, depth: int = 0) -> bool:
        """Return whether a strict parser can read the elements.

        In explicit VR, every VR must be valid, and an icon may be encapsulated only if the file
        ``is_compressed``. Sequences are checked recursively; ``depth`` is the current nesting depth.
        """
        if not self.is_explicit:
            return depth == 0 or not self.locations
        for index, (tag, vr, _, length) in enumerate(self.locations):
            if vr not in ALL_VRS or (
                tag == PIXEL_DATA_TAG and length == UNDEFINED_LENGTH and not is_compressed
            ):
                return False
            if vr == b"SQ" and depth < MAX_SEQUENCE_DEPTH:
                for item in self.iter_items(index):
                    if not item.is_conformant(is_compressed=is_compressed, depth=depth + 1):
                        return False
        return True

    def index_trailing_elements(self, start: int) -> DataSetIndex:
        """Index the complete elements after the pixel data, from offset ``start``.

        Trailing bytes that are not elements, such as zero padding, are ignored.
        """
        locations: list[ElementLocation] = []
        try:
            _create_parser(self.data, start).parse_data_set(
                {}, self.byte_order, self.is_explicit, len(self.data), 1, locations=locations
            )
            has_error = False
        except PARSE_ERRORS:
            has_error = True
        trailing = DataSetIndex(
            self.data, self.byte_order, self.is_explicit, locations, start, len(self.data)
        )
        complete_count, last_tag = 0, PIXEL_DATA_TAG
        for tag, _, offset, length in locations:
            is_truncated = (
                has_error and complete_count == len(locations) - 1
                if length == UNDEFINED_LENGTH
                else offset + length > len(self.data)
            )
            if is_truncated or tag <= last_tag or tag >> 16 >= 0xFFFE:
                break
            complete_count, last_tag = complete_count + 1, tag
        return DataSetIndex(
            self.data,
            self.byte_order,
            self.is_explicit,
            locations[:complete_count],
            start,
            trailing.get_start_offset(complete_count),
        )

    def _get_value_span(self, index: int) -> tuple[int, int]:
        _, _, offset, length = self.locations[index]
        return offset, self.get_start_offset(
            index + 1
        ) - _DELIMITER_BYTES if length == UNDEFINED_LENGTH else offset + length


@dataclass(frozen=True)
class ElementIndex:
    """Index of a file's elements up to its pixel data."""

    syntax: str
    """The actual transfer syntax, which may differ from the declared one."""
    meta: DataSetIndex
    header: DataSetIndex
    """The top-level elements before the pixel data. For a deflated file, ``header.data`` is inflated."""
    pixel_location: ElementLocation | None

    @property
    def is_encapsulated(self) -> bool:
        """Whether the pixel data consists of fragments, even if it wrongly has a defined length."""
        if self.pixel_location is None or self.syntax in NATIVE_SYNTAXES:
            return False
        _, _, offset, length = self.pixel_location
        return length == UNDEFINED_LENGTH or self.header.data.startswith(_ITEM_TAG_BYTES, offset)


def build_element_index(data: bytes, last_group: int = 0xFFFF) -> ElementIndex:
    """Index ``data``, a file or its prefix, up to the pixel data or the end of ``last_group``.

    The preamble and file meta group are optional. Raises one of ``PARSE_ERRORS``, or ``too_large``.
    """
    if len(data) < _PREAMBLE_BYTES:
        raise EOFError(TRUNCATED_REASON)
    parser, locations = ElementParser(BytesIO(), data, len(data)), list[ElementLocation]()
    start, is_explicit = parser.position, parser.peek(6)[4:] in ALL_VRS
    declared_syntax = parser.parse_file_meta(locations)
    meta = DataSetIndex(data, "<", is_explicit, locations, start, parser.base + parser.position)
    start, locations = meta.end, []
    if declared_syntax == DEFLATED_LITTLE_ENDIAN:
        check_inflated_size(BytesIO(data[start:]), len(data) - start)
        data, start = zlib.decompressobj(-zlib.MAX_WBITS).decompress(data[start:]), 0
    parser = _create_parser(data, start)
    byte_order, is_explicit = parser.detect_encoding(declared_syntax)
    parser.parse_data_set(
        {}, byte_order, is_explicit, last_tag=last_group << 16 | 0xFFFF, locations=locations
    )
    header = DataSetIndex(data, byte_order, is_explicit, locations, start, parser.base + parser.position)
    if not locations or locations[-1][0] not in (PIXEL_DATA_TAG, *FLOAT_PIXEL_DATA_TAGS):
        return ElementIndex(parser.header.syntax, meta, header, None)
    before_pixels = DataSetIndex(
        data, byte_order, is_explicit, locations[:-1], start, header.get_start_offset(len(locations) - 1)
    )
    return ElementIndex(parser.header.syntax, meta, before_pixels, locations[-1])


def read_element_index(
    chunks: Iterator[Chunk], last_group: int = 0xFFFF
) -> tuple[ElementIndex | None, bytes]:
    """Index a streamed file up to ``last_group``, consuming little more than the header from ``chunks``.

    Returns:
        The index (None if the header is malformed) and the bytes consumed.
    """
    prefix = b""
    while True:
        new_data = _read_more_than(chunks, len(prefix))
        prefix += new_data
        try:
            index = build_element_index(prefix, last_group)
        except PARSE_ERRORS as error:
            if new_data and isinstance(error, EOFError):
                continue
            return None, prefix
        end_offset = (
            index.pixel_location[2] + len(_ITEM_TAG_BYTES) if index.pixel_location else index.header.end
        )
        if not new_data or end_offset < len(index.header.data):
            return index, prefix


def find_data_set_offset(stream: IO[bytes]) -> int:
    """Return the offset after the preamble and file meta group, or 0 if they are malformed.

    ``stream`` must be at the start of the file. The group is parsed, as its declared length may be stale.
    """
    parser = ElementParser(stream, stream.read(_FILE_META_READ_BYTES), None)
    try:
        parser.parse_file_meta()
    except PARSE_ERRORS:
        return 0
    return parser.base + parser.position


def _read_more_than(chunks: Iterator[Chunk], size: int) -> bytes:
    """Read more than ``size`` bytes, if available. Doubling the prefix keeps re-parsing linear."""
    consumed = []
    for chunk in chunks:
        consumed.append(chunk)
        if (size := size - len(chunk)) < 0:
            break
    return b"".join(consumed)


def _create_parser(data: bytes, offset: int) -> ElementParser:
    parser = ElementParser(BytesIO(), data, len(data))
    parser.position = offset
    return parser


class SharedElementCache:
    """Element runs that the slices of a series have in common, so that they are parsed only once.

    Of about 100 elements, about 8 differ between slices. A stale entry costs only time: the parser
    uses a run only where the bytes match exactly.
    """

    def __init__(self, encoding: Encoding, runs: list[_RawRun]) -> None:
        self._encoding, self._runs = encoding, runs
        self.parsed_runs = [parsed_run for run in runs if (parsed_run := _parse_run(run, encoding))]

    @classmethod
    def from_prefix(cls, prefix: bytes) -> Self:
        """Cache every complete element before the pixel data in the ``prefix`` of a valid file."""
        parser, locations = ElementParser(BytesIO(), prefix, len(prefix)), list[ElementLocation]()
        encoding = "<", True
        with suppress(*PARSE_ERRORS):
            encoding = parser.detect_encoding(parser.parse_file_meta())
            parser.parse_data_set({}, *encoding, locations=locations)
        index = DataSetIndex(prefix, *encoding, locations, 0, len(prefix))
        spans = pairwise(map(index.get_start_offset, range(len(locations))))
        run = [
            (location[0], prefix[begin:end]) for location, (begin, end) in zip(locations, spans, strict=False)
        ]
        return cls(encoding, [run] if run else [])

    def filter_by_prefix(self, prefix: bytes) -> SharedElementCache:
        """Return a cache of only the elements that also occur in ``prefix``, split into unbroken runs."""
        runs: list[_RawRun] = []
        offset = 0
        for run in self._runs:
            for index, (tag, data) in enumerate(run):
                if (match_offset := prefix.find(data, offset)) < 0:
                    continue
                if not (runs and index and match_offset == offset and runs[-1][-1] == run[index - 1]):
                    runs.append([])
                runs[-1].append((tag, data))
                offset = match_offset + len(data)
        return SharedElementCache(self._encoding, runs)


def _parse_run(run: _RawRun, encoding: Encoding) -> ElementRun | None:
    """Parse ``run``; return None unless it consists of complete elements that parse in isolation."""
    data = b"".join(element for _, element in run)
    attributes: HeaderAttributes = {}
    parser = ElementParser(BytesIO(), data, len(data))
    parser.position = 0
    try:
        parser.parse_data_set(attributes, *encoding, end=len(data))
    except PARSE_ERRORS:
        return None
    return (
        ElementRun(encoding, run[0][0], data, attributes)
        if parser.base + parser.position == len(data)
        else None
    )
