"""Response formats of WADO-RS: content negotiation (PS3.18 8.7), frames, and DICOM JSON metadata (annex F)."""

import math
import os
import re
from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass
from email.message import Message
from io import BytesIO
from typing import Any
from urllib.request import parse_http_list

from pydicom import Dataset, dcmread, uid
from pydicom.filereader import read_dataset
from pydicom.tag import BaseTag
from pydicom.valuerep import BYTES_VR

from bodyrange.errors import BodyrangeError
from bodyrange.io import transcoding
from bodyrange.io.dicom_attributes import (
    DEFLATED_LITTLE_ENDIAN,
    EXPLICIT_VR_BIG_ENDIAN,
    JPEG_XL_SYNTAXES,
    can_decode_syntax,
    is_dicomweb_syntax,
)
from bodyrange.io.dicom_index import read_element_index
from bodyrange.io.dicom_json import JsonAttributes, build_json_attributes, get_json_key
from bodyrange.io.dicom_parser import parse_header
from bodyrange.io.dicom_reader import HEADER_PREFIX_BYTES, group_fragments_by_frame
from bodyrange.io.transcoding import (
    decode_frame_bytes,
    encode_little_endian_header,
    read_native_frame,
    read_transfer_syntax,
    translate_decoding_errors,
)

DICOM_MEDIA_TYPE = "application/dicom"
ZIP_MEDIA_TYPE = "application/zip"
OCTET_STREAM_MEDIA_TYPE = "application/octet-stream"
DEFAULT_SYNTAX = uid.ExplicitVRLittleEndian

_SYNTAXES_BY_MEDIA_TYPE: dict[str, Sequence[str]] = {
    "image/jpeg": uid.JPEGTransferSyntaxes,
    "image/jls": uid.JPEGLSTransferSyntaxes,
    "image/jp2": [uid.JPEG2000Lossless, uid.JPEG2000],
    "image/jpx": [uid.JPEG2000MCLossless, uid.JPEG2000MC],
    "image/jphc": [uid.HTJ2KLossless, uid.HTJ2KLosslessRPCL, uid.HTJ2K],
    "image/jxl": sorted(JPEG_XL_SYNTAXES),
    "image/dicom-rle": uid.RLETransferSyntaxes,
}
FRAME_MEDIA_TYPES: dict[str, str] = {
    syntax: name for name, members in _SYNTAXES_BY_MEDIA_TYPE.items() for syntax in members
}

Part10Stream = Any
"""An open Part 10 file. The annotations of pydicom and tempfile have no common type for it."""

MAX_INLINE_BYTES = 1024
PIXEL_DATA_KEY = get_json_key("PixelData")


@dataclass(frozen=True)
class MediaRange:
    """One entry of an Accept header. For multipart/related, ``media_type`` is the type of the parts."""

    media_type: str
    is_multipart: bool
    syntax: str | None

    def matches(self, media_type: str) -> bool:
        main_type = media_type.split("/")[0]
        return self.media_type in (media_type, "*/*", f"{main_type}/*", f"{main_type}/")


@dataclass(frozen=True)
class AcceptHeader:
    """A parsed Accept header."""

    media_ranges: tuple[MediaRange, ...]
    """In descending order of preference."""

    @classmethod
    def parse(cls, header: str) -> AcceptHeader:
        """Parse the value of an Accept header. An empty value accepts any type."""
        weighted_ranges = [_parse_media_range(entry) for entry in parse_http_list(header.strip() or "*/*")]
        ranked = sorted(weighted_ranges, key=lambda pair: (-pair[0], pair[1].media_type == "*/*"))
        return cls(tuple(media_range for weight, media_range in ranked if weight > 0))

    @property
    def accepts_multipart(self) -> bool:
        return any(
            media_range.is_multipart or media_range.media_type == "*/*" for media_range in self.media_ranges
        )

    def choose_format(self, *formats: tuple[str, bool]) -> tuple[str, bool]:
        """Return the client's preferred entry of ``formats``, each a pair (media type, is multipart).

        Raises:
            BodyrangeError: ``not_acceptable`` if the client accepts none.
        """
        for media_range in self.media_ranges:
            for media_type, is_multipart in formats:
                accepts_any = media_range.media_type == "*/*" and not media_range.is_multipart
                if accepts_any or (
                    media_range.is_multipart == is_multipart and media_range.matches(media_type)
                ):
                    return media_type, is_multipart
        names = (
            f'multipart/related; type="{name}"' if is_multipart else name for name, is_multipart in formats
        )
        raise BodyrangeError("not_acceptable", f"The Accept header must allow {' or '.join(names)}.")

    def choose_instance_syntax(self, stored_syntax: str) -> str:
        """Return the transfer syntax in which to send an instance: ``stored_syntax`` or the default."""
        for media_range in self._rank_media_ranges(stored_syntax):
            if media_range.matches(DICOM_MEDIA_TYPE) or media_range.matches(ZIP_MEDIA_TYPE):
                if media_range.syntax in ("*", stored_syntax) and is_dicomweb_syntax(stored_syntax):
                    return stored_syntax
                if media_range.syntax is None and stored_syntax in uid.MPEGTransferSyntaxes:
                    return stored_syntax  # Lossy and too large to decompress; PS3.18 8.7.3.4 allows this.
                if media_range.syntax in (None, "*", DEFAULT_SYNTAX):
                    return DEFAULT_SYNTAX
        raise _build_not_acceptable_error()

    def format_for_frames(self) -> str:
        """Format these preferences as an Accept header for frames, in a form that every PACS understands."""
        entries = []
        for media_range in self.media_ranges:
            media_type = (
                OCTET_STREAM_MEDIA_TYPE
                if media_range.matches(OCTET_STREAM_MEDIA_TYPE)
                else media_range.media_type
            )
            if media_type == OCTET_STREAM_MEDIA_TYPE or media_type in _SYNTAXES_BY_MEDIA_TYPE:
                syntax = f"; transfer-syntax={media_range.syntax}" if media_range.syntax else ""
                entries.append(f'multipart/related; type="{media_type}"{syntax}')
        if not entries:
            raise BodyrangeError(
                "not_acceptable",
                f'For frames, the Accept header must allow multipart/related; type="{OCTET_STREAM_MEDIA_TYPE}".',
            )
        return ", ".join(entries)

    def choose_frame_syntax(self, stored_syntax: str) -> str:
        """Return the transfer syntax in which to send frames: a compressed ``stored_syntax``, or the default."""
        for media_range in self._rank_media_ranges(stored_syntax):
            syntax, accepts_octets = media_range.syntax, media_range.matches(OCTET_STREAM_MEDIA_TYPE)
            if stored_syntax in FRAME_MEDIA_TYPES:
                accepts_stored_type = media_range.matches(FRAME_MEDIA_TYPES[stored_syntax])
                if syntax in ("*", stored_syntax) and (accepts_octets or accepts_stored_type):
                    return stored_syntax
                if syntax is None and media_range.media_type != "*/*" and accepts_stored_type:
                    return stored_syntax
            if accepts_octets and syntax in (None, "*", DEFAULT_SYNTAX):
                return DEFAULT_SYNTAX
        raise _build_not_acceptable_error()

    def _rank_media_ranges(self, stored_syntax: str) -> list[MediaRange]:
        """Order the media ranges. If ``stored_syntax`` cannot be decoded, those that accept it come first."""
        if can_decode_syntax(stored_syntax):
            return list(self.media_ranges)
        return sorted(
            self.media_ranges, key=lambda media_range: media_range.syntax not in ("*", stored_syntax)
        )


def format_frame_content_type(syntax: str) -> str:
    """Return the Content-Type of a frame in the transfer syntax ``syntax``."""
    return f"{FRAME_MEDIA_TYPES.get(syntax, OCTET_STREAM_MEDIA_TYPE)}; transfer-syntax={syntax}"


def _parse_media_range(entry: str) -> tuple[float, MediaRange]:
    header = Message()
    header["Content-Type"] = entry
    media_type = header.get_content_type()
    is_multipart = media_type in ("multipart/related", "multipart/*")
    if is_multipart:
        media_type = str(header.get_param("type", "*/*")).lower()
    # Orthanc's viewers put the transfer syntax inside the quoted `type` parameter.
    syntax = re.search(r'transfer-syntax="?([\d.*]+)', entry, re.IGNORECASE)
    weight = str(header.get_param("q", "1"))
    if not re.fullmatch(r"[01](\.\d*)?|\.\d+", weight):
        raise BodyrangeError(
            "bad_accept", f"The weight q={weight[:20]!r} in the Accept header must be between 0 and 1."
        )
    media_type = media_type.split(";")[0].strip().replace("image/x-", "image/")
    return float(weight), MediaRange(media_type, is_multipart, syntax[1] if syntax else None)


def _build_not_acceptable_error() -> BodyrangeError:
    return BodyrangeError(
        "not_acceptable",
        f"The Accept header must allow transfer-syntax=* (as stored) or {DEFAULT_SYNTAX}.",
    )


def transcode_to_default_syntax(file: Part10Stream) -> BytesIO:
    """Return the instance in Explicit VR Little Endian, with the same SOP Instance UID."""
    return BytesIO(transcoding.transcode_instance(file.read()))


def iter_encoded_frames(
    file: Part10Stream, frame_numbers: Sequence[int] | None, syntax: str
) -> Iterator[bytes]:
    """Yield frames of an instance.

    Args:
        file: The instance.
        frame_numbers: One-based frame numbers, or None for all frames.
        syntax: If it is the stored transfer syntax, frames are returned as stored; otherwise uncompressed.
    """
    if read_transfer_syntax(file) in (EXPLICIT_VR_BIG_ENDIAN, DEFLATED_LITTLE_ENDIAN):
        file = transcode_to_default_syntax(file)
    with translate_decoding_errors():
        size = file.seek(0, os.SEEK_END)
        file.seek(0)
        header = parse_header(file, file.read(HEADER_PREFIX_BYTES), size)
        if header.syntax != syntax:
            transcoding.require_decodable_syntax(header.syntax)
        image_attributes = header.attributes
        frame_count = (
            (int(image_attributes.get("NumberOfFrames", 1)) or 1) if "Rows" in image_attributes else 0
        )
        fragments = group_fragments_by_frame(header, frame_count)
    check_frame_numbers(frame_numbers or [1], frame_count)
    for frame_number in frame_numbers or range(1, frame_count + 1):
        with translate_decoding_errors():
            if header.pixel_span:
                file.seek(header.pixel_span[0])
                frame = read_native_frame(file, frame_number - 1, image_attributes)
                if file.tell() > sum(header.pixel_span):
                    raise ValueError(f"PixelData ends before frame {frame_number} is complete")
            elif len(fragments) == frame_count:
                frame = b"".join(_read_at(file, *span) for span, _, _ in fragments[frame_number - 1])
                frame = (
                    frame
                    if syntax == header.syntax
                    else decode_frame_bytes(frame, header.syntax, image_attributes)
                )
            else:
                raise ValueError(
                    f"PixelData has {len(fragments)} frames, but NumberOfFrames is {frame_count}"
                )
        yield frame


def _read_at(file: Part10Stream, offset: int, size: int) -> bytes:
    file.seek(offset)
    return file.read(size)


def check_frame_numbers(frame_numbers: Sequence[int], frame_count: int) -> None:
    """Raise ``frame_not_found`` if one of ``frame_numbers`` exceeds ``frame_count``."""
    if max(frame_numbers) > frame_count:
        raise BodyrangeError(
            "frame_not_found", f"There is no frame {max(frame_numbers)}: the instance has {frame_count}."
        )


def read_json_metadata(file: Part10Stream, tags: Collection[str] | None = None) -> JsonAttributes:
    """Read the DICOM JSON attributes of an instance as it is sent by default, that is, decompressed.

    ``tags`` restricts the attributes. Each BulkDataURI is left empty for ``add_bulk_data_uris`` to set.
    """
    dataset = _read_header_dataset(file, None if tags is None else [int(tag, 16) for tag in tags])
    metadata = _convert_dataset_to_json(dataset)
    if "SpecificCharacterSet" in dataset:
        # The JSON model is always UTF-8.
        metadata |= build_json_attributes(SpecificCharacterSet="ISO_IR 192")
    if tags is None and "BitsStored" in dataset:
        metadata[PIXEL_DATA_KEY] = {"vr": "OW", "BulkDataURI": ""}
    return metadata


def add_bulk_data_uris(metadata: JsonAttributes, url: str) -> JsonAttributes:
    """Return ``metadata`` with each BulkDataURI set to ``url`` plus the path that ``read_bulk_data`` takes."""
    changed = {}
    for tag, element in metadata.items():
        if "BulkDataURI" in element:
            changed[tag] = element | {"BulkDataURI": f"{url}/{tag}"}
        elif element.get("vr") == "SQ" and (items := element.get("Value")):
            linked_items = [
                add_bulk_data_uris(item or {}, f"{url}/{tag}/{index}") for index, item in enumerate(items)
            ]
            changed[tag] = element | {"Value": linked_items}
    return metadata | changed


def read_bulk_data(file: Part10Stream, path: str) -> bytes:
    """Read one uncompressed value. ``path`` alternates tags and item indices: ``00880200/0/7FE00010``.

    Raises:
        BodyrangeError: ``bulk_data_not_found`` if ``path`` names no binary value.
    """
    segments = path.upper().split("/")
    dataset = (
        _read_header_dataset(file, None)
        if segments[0] < PIXEL_DATA_KEY
        else dcmread(transcode_to_default_syntax(file))
    )
    try:
        for tag, index in zip(segments[:-1:2], segments[1::2], strict=True):
            dataset = dataset[int(tag, 16)].value[int(index)]
        element = dataset.get_item(int(segments[-1], 16))
        if isinstance(element.value, bytes) and dataset[element.tag].VR != "SQ":
            return element.value
    except AttributeError, LookupError, OverflowError, TypeError, ValueError:
        pass
    raise BodyrangeError(
        "bulk_data_not_found", "There is no such value at this path. Use a BulkDataURI of the metadata."
    )


def _read_header_dataset(file: Part10Stream, tags: list[int] | None) -> Dataset:
    with transcoding.translate_decoding_errors():
        element_index, _ = read_element_index(transcoding.iter_file_chunks(file))
        assert element_index is not None
        header = encode_little_endian_header(
            element_index, is_explicit=True, is_decoded=can_decode_syntax(element_index.syntax)
        )
        return read_dataset(BytesIO(header), False, True, specific_tags=tags)


def _convert_dataset_to_json(dataset: Dataset) -> JsonAttributes:
    metadata = {}
    for tag in sorted(dataset.keys()):
        if tag.element:  # The JSON model excludes group lengths.
            try:
                metadata[tag.json_key] = _convert_element_to_json(dataset, tag)
            except Exception:  # pydicom raises many types for an invalid value. Keep the rest.
                metadata[tag.json_key] = {"vr": "UN"}
    return metadata


def _convert_element_to_json(dataset: Dataset, tag: BaseTag) -> dict[str, Any]:
    element = dataset[tag]
    if element.VR == "SQ" and element.value:
        return {"vr": "SQ", "Value": [_convert_dataset_to_json(item) for item in element.value]}
    if element.VR in BYTES_VR and len(element.value or b"") > MAX_INLINE_BYTES:
        return {"vr": element.VR, "BulkDataURI": ""}
    if element.is_empty:
        return {"vr": element.VR}
    encoded = element.to_json_dict(None, MAX_INLINE_BYTES)
    if element.VR in ("DS", "FD", "FL"):  # JSON has no NaN.
        encoded["Value"] = [
            number if number is None or math.isfinite(number) else None for number in encoded["Value"]
        ]
    return encoded
