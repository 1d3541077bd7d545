"""Encode DICOM elements and file meta groups from raw bytes, without interpreting any value."""

import struct
from collections.abc import Iterator, Mapping

import numpy as np
from pydicom.datadict import dictionary_VR, private_dictionary_VR
from pydicom.valuerep import STR_VR

from bodyrange.io.dicom_attributes import PRIVATE_CREATOR, PRIVATE_ELEMENTS
from bodyrange.io.dicom_index import PARSE_ERRORS, DataSetIndex, ElementIndex
from bodyrange.io.dicom_parser import (
    ALL_VRS,
    ITEM_TAG,
    LONG_VRS,
    MAX_SEQUENCE_DEPTH,
    SEQUENCE_DELIMITER_TAG,
    UNDEFINED_LENGTH,
)

IMPLEMENTATION_CLASS_UID = "2.25.143209761858327404127353187624519032841"
SOP_CLASS_UID_TAG, SOP_INSTANCE_UID_TAG = 0x0008_0016, 0x0008_0018

_META_LENGTH, _META_VERSION, _META_CLASS, _META_INSTANCE = 0x0002_0000, 0x0002_0001, 0x0002_0002, 0x0002_0003
_META_SYNTAX, _META_IMPLEMENTATION = 0x0002_0010, 0x0002_0012
_PIXEL_REPRESENTATION = 0x0028_0103
_VRS_BY_WORD_BYTES = {2: "AT OW SS US", 4: "FL OF OL SL UL", 8: "FD OD OV SV UV"}
_WORD_BYTES = {vr: size for size, vrs in _VRS_BY_WORD_BYTES.items() for vr in vrs.split()}


def encode_element(
    tag: int, vr: str, value: bytes, *, is_explicit: bool = True, byte_order: str = "<"
) -> bytes:
    """Encode an element, padding ``value`` to even length as ``vr`` requires.

    ``is_explicit`` and ``byte_order`` apply to the element header only; ``value`` is not byte-swapped.
    """
    if len(value) % 2:
        value += b" " if vr in STR_VR and vr != "UI" else b"\0"
    return encode_element_header(tag, vr, len(value), is_explicit=is_explicit, byte_order=byte_order) + value


def encode_element_header(
    tag: int, vr: str, length: int, *, is_explicit: bool = True, byte_order: str = "<"
) -> bytes:
    """Encode ``tag``, ``vr`` (if ``is_explicit``) and ``length``. A VR too short for ``length`` becomes UN."""
    group, number, code = tag >> 16, tag & 0xFFFF, vr.encode("latin-1")
    if not is_explicit:
        return struct.pack(byte_order + "HHI", group, number, length)
    if code not in LONG_VRS and length <= 0xFFFF:
        return struct.pack(byte_order + "HH2sH", group, number, code, length)
    return struct.pack(byte_order + "HH2s2xI", group, number, code if code in LONG_VRS else b"UN", length)


def encode_item(content: bytes) -> bytes:
    """Encode a sequence item or a pixel data fragment."""
    return encode_element(ITEM_TAG, "", content, is_explicit=False)


SEQUENCE_DELIMITER = encode_element_header(SEQUENCE_DELIMITER_TAG, "", 0, is_explicit=False)


def encode_file_meta(
    sop_class_uid: str, sop_uid: str, syntax: str, other_elements: Mapping[int, bytes] = {}
) -> bytes:
    """Encode a preamble and file meta group (PS3.10 7.1).

    Args:
        sop_class_uid: Media Storage SOP Class UID.
        sop_uid: Media Storage SOP Instance UID.
        syntax: Transfer Syntax UID.
        other_elements: Encoded group 0002 elements to preserve, by tag.
    """
    uids = {_META_CLASS: sop_class_uid, _META_INSTANCE: sop_uid, _META_SYNTAX: syntax}
    elements = {
        _META_IMPLEMENTATION: encode_element(_META_IMPLEMENTATION, "UI", IMPLEMENTATION_CLASS_UID.encode()),
        **other_elements,
        _META_VERSION: encode_element(_META_VERSION, "OB", b"\0\1"),
        **{tag: encode_element(tag, "UI", uid[:64].encode("latin-1")) for tag, uid in uids.items()},
    }
    meta = b"".join(elements[tag] for tag in sorted(elements))
    return bytes(128) + b"DICM" + encode_element(_META_LENGTH, "UL", struct.pack("<I", len(meta))) + meta


def get_sop_uids(element_index: ElementIndex) -> tuple[str, str]:
    """Return the SOP Class UID and SOP Instance UID, falling back to the file meta group."""
    header, meta = element_index.header, element_index.meta
    sop_class_uid = header.get_text(SOP_CLASS_UID_TAG) or meta.get_text(_META_CLASS)
    return sop_class_uid, header.get_text(SOP_INSTANCE_UID_TAG) or meta.get_text(_META_INSTANCE)


def repair_file_meta(element_index: ElementIndex, syntax: str) -> bytes:
    """Return the file's preamble and file meta group if valid for ``syntax``, otherwise corrected ones.

    Converters and anonymisers omit them, write them in implicit VR, or leave a stale syntax or UID.
    """
    meta = element_index.meta
    declared = meta.get_text(_META_CLASS), meta.get_text(_META_INSTANCE), meta.get_text(_META_SYNTAX)
    actual_uids = get_sop_uids(element_index)
    expected_prefix = b"DICM" + encode_element(_META_LENGTH, "UL", struct.pack("<i", meta.end - 144))
    if declared == (*actual_uids, syntax) and meta.data[128:144] == expected_prefix:
        return meta.data[: meta.end]
    other_elements = {
        tag: encoded for tag, encoded in encode_little_endian(meta, is_explicit=True) if tag >> 16 == 2
    }
    return encode_file_meta(*actual_uids, syntax, other_elements)


def encode_little_endian(
    elements: DataSetIndex, *, is_explicit: bool, is_signed: bool = False, depth: int = 0
) -> Iterator[tuple[int, bytes]]:
    """Yield each element as its tag and its little-endian encoding.

    Text keeps its bytes. A value that does not fit its VR becomes UN.

    Args:
        elements: The data set or item to encode.
        is_explicit: Whether to write explicit VRs.
        is_signed: PixelRepresentation of the enclosing data set, which resolves "US or SS".
        depth: Current sequence nesting depth.
    """
    if any(location[0] == _PIXEL_REPRESENTATION for location in elements.locations):
        # get_text strips a zero value as padding.
        is_signed = bool(elements.get_text(_PIXEL_REPRESENTATION))
    for index, (tag, _, _, length) in enumerate(elements.locations):
        if tag & 0xFFFF == 0:
            continue  # Group lengths are retired and would be wrong after re-encoding.
        declared_vr, value = elements.get_vr(index), elements.get_value(index)
        vr = declared_vr or _look_up_vr(elements, tag, is_signed)
        if length == UNDEFINED_LENGTH and tag >> 16 == 0x7FE0:  # Encapsulated pixel data of an icon.
            yield (
                tag,
                encode_element_header(tag, "OB", UNDEFINED_LENGTH, is_explicit=is_explicit)
                + value
                + SEQUENCE_DELIMITER,
            )
            continue
        if (vr == "SQ" or length == UNDEFINED_LENGTH) and depth < MAX_SEQUENCE_DEPTH:
            try:
                items = [
                    encode_little_endian(item, is_explicit=is_explicit, is_signed=is_signed, depth=depth + 1)
                    for item in elements.iter_items(index)
                ]
                vr, value = "SQ", b"".join(encode_item(b"".join(data for _, data in item)) for item in items)
            except PARSE_ERRORS:
                vr = "UN"
        elif vr == "SQ" or vr.encode("latin-1") not in ALL_VRS or len(value) % _WORD_BYTES.get(vr, 1):
            vr = "UN"
        elif elements.byte_order == ">" and vr in _WORD_BYTES:
            value = swap_byte_order(value, _WORD_BYTES[vr])
        yield tag, encode_element(tag, vr, value, is_explicit=is_explicit)


def swap_byte_order(value: bytes, word_bytes: int) -> bytes:
    """Reverse each ``word_bytes``-byte word of ``value``. A trailing partial word is unchanged."""
    words = np.frombuffer(value, f"u{word_bytes}", len(value) // word_bytes)
    return words.byteswap().tobytes() + value[words.nbytes :]


def _look_up_vr(elements: DataSetIndex, tag: int, is_signed: bool) -> str:
    """Look up the VR of an implicit VR element in the data dictionaries (PS3.5 6.2.2 and A.1)."""
    is_private, number = tag >> 16 & 1, tag & 0xFFFF
    try:
        if not is_private:
            vr = dictionary_VR(tag)
        elif number < 0x100:
            vr = "LO"
        elif (creator := elements.get_text(tag - number + (number >> 8))) == PRIVATE_CREATOR:
            vr = PRIVATE_ELEMENTS[number & 0xFF].vr
        else:
            vr = private_dictionary_VR(tag, creator)
    except KeyError:
        return "UN"
    if vr == "US or SS":
        return "SS" if is_signed else "US"
    return "OW" if "OW" in vr else vr
