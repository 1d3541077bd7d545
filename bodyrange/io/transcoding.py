"""Convert instances to a transfer syntax that the receiver accepts, changing as few bytes as possible.

Handles the pixel data of any image, monochrome or colour (PS3.5 section 8).
"""

import math
import os
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager, suppress
from io import BytesIO
from itertools import chain
from pathlib import Path
from typing import IO, NamedTuple

import numpy as np
import pydicom
from pydicom.uid import AllTransferSyntaxes

from bodyrange.errors import BodyrangeError
from bodyrange.io.codecs import decode_frame
from bodyrange.io.dicom_attributes import (
    DEFLATED_LITTLE_ENDIAN,
    EXPLICIT_VR_BIG_ENDIAN,
    EXPLICIT_VR_LITTLE_ENDIAN,
    IMPLICIT_VR_LITTLE_ENDIAN,
    JPEG_XL_SYNTAXES,
    LOSSY_JPEG_SYNTAXES,
    NATIVE_SYNTAXES,
    HeaderAttributes,
    can_decode_syntax,
    get_image_shape,
)
from bodyrange.io.dicom_index import (
    PARSE_ERRORS,
    Chunk,
    DataSetIndex,
    ElementIndex,
    build_element_index,
    find_data_set_offset,
    read_element_index,
)
from bodyrange.io.dicom_parser import FLOAT_PIXEL_DATA_TAGS, PIXEL_DATA_TAG, UNDEFINED_LENGTH, parse_header
from bodyrange.io.dicom_reader import group_fragments_by_frame
from bodyrange.io.dicom_writer import (
    SEQUENCE_DELIMITER,
    encode_element,
    encode_element_header,
    encode_file_meta,
    encode_item,
    encode_little_endian,
    get_sop_uids,
    repair_file_meta,
    swap_byte_order,
)
from bodyrange.io.files import TRUNCATED_REASON, InputFile, iter_chunks
from bodyrange.io.pixels import mask_unused_bits

_PHOTOMETRIC_TAG = 0x0028_0004
_PLANAR_CONFIGURATION_TAG = 0x0028_0006
_LOSSY_COMPRESSION_TAG = 0x0028_2110
_ICON_SEQUENCE_TAG = 0x0088_0200
_PADDING_TAG = 0xFFFC_FFFC
_OFFSET_TABLE_TAGS = (0x7FE0_0001, 0x7FE0_0002, 0x7FE0_0003)
_FLOAT_VRS = dict(zip(FLOAT_PIXEL_DATA_TAGS, ("OF", "OD"), strict=True))
_CODEC_COLOUR_SPACES = ("YBR_RCT", "YBR_ICT", "XYB")
_MAX_NATIVE_BYTES = 0xFFFF_FFFE


_FIRST_CHUNK_BYTES = 1 << 14
_IDENTIFYING_GROUP = 0x0008
_STORED_SYNTAX_HINT = "It can only be sent in its stored transfer syntax (transfer-syntax=* in DICOMweb)."


class SopIdentity(NamedTuple):
    """The UIDs and transfer syntax needed to send an instance."""

    sop_uid: str
    sop_class_uid: str
    syntax: str
    """The actual transfer syntax, which may differ from the declared one."""


class IndexedStream(Iterator[Chunk]):
    """An iterator over a file's chunks that carries its element index, so that it is parsed only once."""

    def __init__(self, chunks: Iterable[Chunk]) -> None:
        self.remaining_chunks = iter(chunks)
        self.element_index, self.prefix = read_element_index(self.remaining_chunks)
        """The index (None if the header is malformed), and the bytes consumed to build it."""
        self._chunks = chain([self.prefix], self.remaining_chunks)

    def __next__(self) -> Chunk:
        return next(self._chunks)

    @classmethod
    def from_chunks(cls, chunks: Iterable[Chunk]) -> IndexedStream:
        """Index ``chunks``, unless it is an ``IndexedStream`` already."""
        return chunks if isinstance(chunks, IndexedStream) else cls(chunks)

    @property
    def valid_index(self) -> ElementIndex:
        """An index that covers at least the UIDs. A receiver may still parse what is malformed after them."""
        if self.element_index and (self.element_index.header.locations or self.element_index.meta.locations):
            return self.element_index
        return _index_identifying_group([self.prefix])

    @property
    def identity(self) -> SopIdentity:
        return _get_sop_identity(self.valid_index)


@contextmanager
def translate_decoding_errors() -> Iterator[None]:
    """Convert any pydicom or codec exception to ``not_acceptable``, without quoting file content."""
    try:
        yield
    except BodyrangeError:
        raise
    except Exception as error:
        raise BodyrangeError(
            "not_acceptable", f"An instance cannot be decoded. {_STORED_SYNTAX_HINT}"
        ) from error


def require_decodable_syntax(syntax: str) -> None:
    """Raise ``not_acceptable`` if no codec is available for ``syntax``."""
    if not can_decode_syntax(syntax):
        message = f"An instance is in a transfer syntax that cannot be decoded. {_STORED_SYNTAX_HINT}"
        raise BodyrangeError("not_acceptable", message)


def iter_file_chunks(file: IO[bytes]) -> Iterator[bytes]:
    """Yield the remainder of ``file``. The first chunk is small, because indexing copies it."""
    yield file.read(_FIRST_CHUNK_BYTES)
    yield from iter_chunks(file)


def read_sop_identity(file: IO[bytes]) -> SopIdentity:
    """Read the UIDs and transfer syntax of ``file``, then rewind it."""
    element_index = _index_identifying_group(iter_file_chunks(file))
    file.seek(0)
    return _get_sop_identity(element_index)


def read_transfer_syntax(file: IO[bytes]) -> str:
    return read_sop_identity(file).syntax


def prepare_for_sending(
    chunks: Iterable[Chunk], is_accepted: Callable[[str], bool], *, pad_values: bool = False
) -> tuple[str, Iterator[Chunk]]:
    """Return a transfer syntax and the instance as a valid Part 10 file in that syntax.

    The stored syntax is kept if accepted; otherwise Explicit or Implicit VR Little Endian is used. In
    the stored syntax the data set is unchanged, unless a strict parser would reject its encoding.

    Args:
        chunks: The stored file.
        is_accepted: Returns whether the receiver accepts a transfer syntax UID.
        pad_values: Also repair a data set that has a value of odd length, as DIMSE requires.

    Raises:
        BodyrangeError: The instance is damaged or cannot be converted. Raised before any chunk is
            returned, never during iteration.
    """
    stream = IndexedStream.from_chunks(chunks)
    if stream.element_index and _has_odd_fragment(stream.element_index):
        stream = IndexedStream([b"".join(stream)])
    element_index = stream.valid_index
    if not is_accepted(element_index.syntax):
        syntax = next(filter(is_accepted, (EXPLICIT_VR_LITTLE_ENDIAN, IMPLICIT_VR_LITTLE_ENDIAN)), None)
        if syntax is None:
            raise BodyrangeError(
                "not_acceptable",
                "The receiver accepts neither the stored transfer syntax nor "
                "Explicit or Implicit VR Little Endian.",
            )
        return syntax, iter([transcode_instance(b"".join(stream), syntax)])

    repaired_syntax = (
        EXPLICIT_VR_LITTLE_ENDIAN
        if element_index.syntax in (EXPLICIT_VR_BIG_ENDIAN, DEFLATED_LITTLE_ENDIAN)
        else element_index.syntax
    )
    needs_repair = _needs_repair(stream) or (pad_values and _has_odd_length(element_index))
    if needs_repair and can_decode_syntax(element_index.syntax) and is_accepted(repaired_syntax):
        stream = IndexedStream([b"".join(stream)])
        with suppress(BodyrangeError):
            return repaired_syntax, iter([transcode_instance(stream.prefix, repaired_syntax)])
    file_meta = repair_file_meta(element_index, element_index.syntax)
    if file_meta == stream.prefix[: element_index.meta.end]:
        return element_index.syntax, stream
    return element_index.syntax, chain(
        [file_meta + stream.prefix[element_index.meta.end :]], stream.remaining_chunks
    )


def strip_file_meta(chunks: Iterator[Chunk]) -> Iterator[Chunk]:
    """Remove the preamble and file meta group, which must lie within the first of ``chunks``."""
    first = bytes(next(chunks))
    return chain([memoryview(first)[find_data_set_offset(BytesIO(first)) :]], chunks)


def pad_data_set(data_set: Iterable[Chunk], syntax: str) -> Iterator[Chunk]:
    """Yield ``data_set`` and, if its length is odd, padding: a DIMSE fragment must be even (PS3.8 annex E).

    This covers the odd lengths that ``prepare_for_sending`` cannot find in the header, or cannot repair.
    """
    size = 0
    for chunk in data_set:
        size += len(chunk)
        yield chunk
    if size % 2:
        if syntax != DEFLATED_LITTLE_ENDIAN:
            is_explicit, byte_order = (
                syntax != IMPLICIT_VR_LITTLE_ENDIAN,
                "<>"[syntax == EXPLICIT_VR_BIG_ENDIAN],
            )
            yield encode_element_header(_PADDING_TAG, "OB", 1, is_explicit=is_explicit, byte_order=byte_order)
        yield b"\0"


def transcode_instance(data: bytes, syntax: str = EXPLICIT_VR_LITTLE_ENDIAN) -> bytes:
    """Re-encode the file ``data`` in ``syntax``, keeping its SOP Instance UID.

    ``syntax`` is Explicit or Implicit VR Little Endian, or the file's own compressed syntax, in which
    case the frames are copied unchanged.
    """
    with translate_decoding_errors():
        element_index, is_explicit = build_element_index(data), syntax != IMPLICIT_VR_LITTLE_ENDIAN
        require_decodable_syntax(element_index.syntax)
        header = encode_little_endian_header(
            element_index, is_explicit=is_explicit, is_decoded=syntax in NATIVE_SYNTAXES
        )
        chunks = [repair_file_meta(element_index, syntax), header]
        if element_index.pixel_location:
            pixels = PixelData(data, element_index)
            if syntax in NATIVE_SYNTAXES:
                chunks.append(pixels.encode_native_element(is_explicit=is_explicit))
            else:
                pixel_header = encode_element_header(PIXEL_DATA_TAG, "OB", UNDEFINED_LENGTH)
                chunks += [pixel_header, *map(encode_item, pixels.get_fragments()), SEQUENCE_DELIMITER]
            trailing_elements = encode_little_endian(
                element_index.header.index_trailing_elements(pixels.end), is_explicit=is_explicit
            )
            chunks += [encoded for _, encoded in trailing_elements]
        return b"".join(chunks)


def load_dataset(source: InputFile | Path | bytes) -> pydicom.Dataset:
    """Read an instance as a data set that pydicom can write: in its compressed syntax or little endian.

    If the pixels cannot be decoded, the file is read without conversion.
    """
    data = InputFile.from_source(source).read_bytes()
    with translate_decoding_errors():
        stored_syntax = build_element_index(data).syntax
        is_writable = stored_syntax in AllTransferSyntaxes and stored_syntax not in (
            EXPLICIT_VR_BIG_ENDIAN,
            DEFLATED_LITTLE_ENDIAN,
        )
        with suppress(BodyrangeError):
            data = transcode_instance(data, stored_syntax if is_writable else EXPLICIT_VR_LITTLE_ENDIAN)
        return pydicom.dcmread(BytesIO(data), force=True)


def _needs_repair(stream: IndexedStream) -> bool:
    """Return whether a strict parser would reject the file.

    If it has an odd-length fragment, ``stream.prefix`` must contain the complete file.
    """
    if (element_index := stream.element_index) is None:
        return False
    if (
        element_index.is_encapsulated
        and element_index.pixel_location
        and element_index.pixel_location[3] != UNDEFINED_LENGTH
    ):
        return True
    if _has_odd_fragment(element_index) and len(stream.prefix) % 2 == 0:
        return True  # The writer added a padding byte after the last fragment.
    try:
        return not element_index.header.is_conformant(
            is_compressed=element_index.syntax not in NATIVE_SYNTAXES
        )
    except PARSE_ERRORS:
        return True


def _has_odd_length(element_index: ElementIndex) -> bool:
    """Return whether a top-level element up to the pixel data, or the first fragment, has odd length."""
    header, pixels = element_index.header, element_index.pixel_location
    offsets = map(header.get_start_offset, range(len(header.locations) + 1))
    has_odd_pixels = bool(pixels and pixels[3] != UNDEFINED_LENGTH and pixels[3] % 2)
    return (
        any((offset - header.start) % 2 for offset in offsets)
        or has_odd_pixels
        or _has_odd_fragment(element_index)
    )


def _has_odd_fragment(element_index: ElementIndex) -> bool:
    """Return whether the first fragment after the Basic Offset Table has odd length."""
    if not (element_index.pixel_location and element_index.is_encapsulated):
        return False
    data, table_offset = element_index.header.data, element_index.pixel_location[2]
    fragment_offset = table_offset + 8 + int.from_bytes(data[table_offset + 4 : table_offset + 8], "little")
    return int.from_bytes(data[fragment_offset + 4 : fragment_offset + 8], "little") % 2 == 1


def _index_identifying_group(chunks: Iterable[Chunk]) -> ElementIndex:
    """Index a file through group 0008, which contains its SOP UIDs."""
    element_index, _ = read_element_index(iter(chunks), _IDENTIFYING_GROUP)
    if element_index is None or not (element_index.header.locations or element_index.meta.locations):
        raise BodyrangeError("damaged", "An instance is damaged, or is not DICOM.")
    return element_index


def _get_sop_identity(element_index: ElementIndex) -> SopIdentity:
    sop_class_uid, sop_uid = get_sop_uids(element_index)
    return SopIdentity(sop_uid, sop_class_uid, element_index.syntax)


def _get_decoded_photometric(syntax: str, photometric: str) -> str:
    """Return the PhotometricInterpretation of a colour image after decoding."""
    converts_to_rgb = syntax in LOSSY_JPEG_SYNTAXES or syntax in JPEG_XL_SYNTAXES
    if photometric in _CODEC_COLOUR_SPACES or (converts_to_rgb and photometric.startswith("YBR")):
        return "RGB"
    # Codecs upsample the chroma.
    return "YBR_FULL" if photometric == "YBR_FULL_422" else photometric


def decode_frame_bytes(data: bytes, syntax: str, attributes: HeaderAttributes) -> bytes:
    """Decode the frame ``data``, compressed in ``syntax`` and described by ``attributes``, to native bytes."""
    bits_allocated = attributes.get("BitsAllocated", 16)
    dtype = np.dtype(f"<{'i' if attributes.get('PixelRepresentation') else 'u'}{bits_allocated // 8}")
    bits, is_rgb = (
        attributes.get("BitsStored") or bits_allocated,
        attributes.get("PhotometricInterpretation") == "RGB",
    )
    values = decode_frame(data, syntax, _get_frame_shape(attributes), dtype, 0, bits, is_declared_rgb=is_rgb)
    return mask_unused_bits(values, bits).tobytes()


def read_native_frame(file: IO[bytes], index: int, attributes: HeaderAttributes) -> bytes:
    """Read frame ``index`` of native pixel data described by ``attributes``.

    ``file`` must be positioned at the start of the pixel data value.
    """
    bits = math.prod(_get_frame_shape(attributes)) * attributes.get("BitsAllocated", 16)
    if attributes.get("PhotometricInterpretation") == "YBR_FULL_422":
        bits = bits * 2 // 3
    first_byte, skipped_bits = divmod(index * bits, 8)
    file.seek(first_byte, os.SEEK_CUR)
    if 8 * len(data := file.read(math.ceil((skipped_bits + bits) / 8))) < skipped_bits + bits:
        raise EOFError(TRUNCATED_REASON)
    if bits % 8 == 0:
        return data
    # Frames of a 1-bit image are packed without padding to a byte boundary.
    pixels = np.unpackbits(np.frombuffer(data, np.uint8), bitorder="little")
    return np.packbits(pixels[skipped_bits : skipped_bits + bits], bitorder="little").tobytes()


class PixelData:
    """The pixel data of a complete in-memory file. Codec exceptions propagate."""

    def __init__(self, data: bytes, element_index: ElementIndex) -> None:
        assert element_index.pixel_location
        self._header = header = parse_header(BytesIO(data), data, len(data))
        self._data, self._attributes = element_index.header.data, header.attributes
        self._tag, self._declared_vr, start, length = element_index.pixel_location
        self.end = start + length
        """Offset in ``element_index.header.data`` at which the pixel data ends."""
        if length == UNDEFINED_LENGTH and header.fragments:
            end_offset = sum(header.fragments[-1][0])
            # Skip the padding after odd-length fragments.
            end_offset += self._data.startswith(b"\0", end_offset)
            self.end = min(end_offset + len(SEQUENCE_DELIMITER), len(self._data))
        if self.end > len(self._data) or (header.fragments and header.damage):
            raise EOFError(TRUNCATED_REASON)
        self._frame_count = (
            int(float(self._attributes.get("NumberOfFrames", 1)) or 1) if header.fragments else 0
        )

    def get_fragments(self) -> list[bytes]:
        """Return the fragments of encapsulated pixel data, starting with the Basic Offset Table."""
        if not self._header.fragments:
            raise ValueError("the pixels are not encapsulated")
        return [self._data[offset : offset + size] for (offset, size), _, _ in self._header.fragments]

    def encode_native_element(self, *, is_explicit: bool) -> bytes:
        """Encode the pixel data as an uncompressed little-endian element."""
        vr = _FLOAT_VRS.get(self._tag) or ("OW" if self._attributes.get("BitsAllocated", 16) > 8 else "OB")
        return encode_element(self._tag, vr, self._decode_to_native(), is_explicit=is_explicit)

    def _decode_to_native(self) -> bytes:
        header, attributes = self._header, self._attributes
        bits_allocated = attributes.get("BitsAllocated", 16)
        if header.pixel_span:
            value = self._data[header.pixel_span[0] : self.end]
            if (
                header.syntax not in NATIVE_SYNTAXES
                and 8 * len(value) < math.prod(_get_frame_shape(attributes)) * bits_allocated
            ):
                raise ValueError("the pixels are neither encapsulated nor native")
            word_bytes = max(bits_allocated // 8, 2 if self._declared_vr == b"OW" else 1)
            return swap_byte_order(value, word_bytes) if header.syntax == EXPLICIT_VR_BIG_ENDIAN else value
        frames = group_fragments_by_frame(header, self._frame_count)
        if (
            len(frames) != self._frame_count
            or self._frame_count * math.prod(_get_frame_shape(attributes)) * bits_allocated
            > 8 * _MAX_NATIVE_BYTES
        ):
            raise ValueError("the frame count differs from NumberOfFrames, or PixelData would exceed 4 GiB")
        encoded_frames = (
            b"".join(self._data[offset : offset + size] for (offset, size), _, _ in frame) for frame in frames
        )
        return b"".join(decode_frame_bytes(frame, header.syntax, attributes) for frame in encoded_frames)


def encode_little_endian_header(element_index: ElementIndex, *, is_explicit: bool, is_decoded: bool) -> bytes:
    """Encode the elements before the pixel data in little endian, without the file meta group.

    Args:
        element_index: Index of the file.
        is_explicit: Whether to write explicit VRs.
        is_decoded: Describe the pixel data as it is after decompression instead of as stored.
    """
    encoded = dict(encode_little_endian(element_index.header, is_explicit=is_explicit))
    for index, location in enumerate(element_index.header.locations):
        if (
            is_decoded
            and location[0] == _ICON_SEQUENCE_TAG
            and _has_compressed_icon(element_index.header, index)
        ):
            encoded[_ICON_SEQUENCE_TAG] = _decode_icon_sequence(element_index, index, is_explicit=is_explicit)
    if is_decoded and element_index.is_encapsulated:
        for tag in _OFFSET_TABLE_TAGS:
            encoded.pop(tag, None)
        for tag, (vr, value) in _get_decoded_attributes(element_index).items():
            encoded[tag] = encode_element(tag, vr, value, is_explicit=is_explicit)
    return b"".join(encoded[tag] for tag in sorted(encoded) if tag >> 16 > 2)


def _decode_icon_sequence(element_index: ElementIndex, index: int, *, is_explicit: bool) -> bytes:
    """Decompress IconImageSequence, which may be compressed only if the image is. Drop invalid icons."""
    items = []
    for icon in element_index.header.iter_items(index):
        file = encode_file_meta("", "", element_index.syntax) + icon.data[icon.start : icon.end]
        with suppress(Exception):  # Each codec raises its own exception types.
            icon_index = build_element_index(file)
            header = encode_little_endian_header(icon_index, is_explicit=is_explicit, is_decoded=True)
            items.append(
                encode_item(
                    header + PixelData(file, icon_index).encode_native_element(is_explicit=is_explicit)
                )
            )
    return (
        encode_element(_ICON_SEQUENCE_TAG, "SQ", b"".join(items), is_explicit=is_explicit) if items else b""
    )


def _has_compressed_icon(header: DataSetIndex, index: int) -> bool:
    with suppress(*PARSE_ERRORS):
        locations = (location for icon in header.iter_items(index) for location in icon.locations)
        return any((tag, length) == (PIXEL_DATA_TAG, UNDEFINED_LENGTH) for tag, _, _, length in locations)
    return False


def _get_decoded_attributes(element_index: ElementIndex) -> dict[int, tuple[str, bytes]]:
    """Return the VR and value of each attribute that decompression changes, by tag."""
    header, changes = element_index.header, {}
    if (photometric := header.get_text(_PHOTOMETRIC_TAG)).startswith(("RGB", "YBR", "XYB")):
        changes[_PHOTOMETRIC_TAG] = (
            "CS",
            _get_decoded_photometric(element_index.syntax, photometric).encode(),
        )
        changes[_PLANAR_CONFIGURATION_TAG] = ("US", bytes(2))
    if element_index.syntax in LOSSY_JPEG_SYNTAXES and not header.get_text(_LOSSY_COMPRESSION_TAG):
        # The transfer syntax no longer shows the loss (PS3.3 C.7.6.1.1.5).
        changes[_LOSSY_COMPRESSION_TAG] = ("CS", b"01")
    return changes


def _get_frame_shape(attributes: HeaderAttributes) -> tuple[int, ...]:
    samples = attributes.get("SamplesPerPixel", 1)
    return get_image_shape(attributes) if samples == 1 else (*get_image_shape(attributes), samples)
