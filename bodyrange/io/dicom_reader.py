"""Convert a DICOM header to an ``Instance``: identity, frame geometry, pixel layout and damage checks."""

import math
import re
from dataclasses import replace
from functools import lru_cache
from pathlib import Path
from typing import BinaryIO

from bodyrange.errors import BodyrangeError
from bodyrange.io.dicom_attributes import (
    CT_SOP_CLASSES,
    DICOMDIR_SOP_CLASS,
    EXPLICIT_VR_BIG_ENDIAN,
    JPEG_XL_SIGNATURES,
    JPEG_XL_SYNTAXES,
    RLE_LOSSLESS,
    Fragment,
    HeaderAttributes,
    ParsedHeader,
    can_decode_syntax,
    get_image_shape,
    get_non_ct_reason,
    get_non_slice_reason,
    get_number,
    is_private_syntax,
    is_projection,
    parse_decimals,
)
from bodyrange.io.dicom_index import SharedElementCache
from bodyrange.io.dicom_parser import parse_header
from bodyrange.io.files import READ_ERRORS, TRUNCATED_REASON, InputFile, describe_read_error
from bodyrange.io.instance import (
    MAX_COORDINATE_MM,
    MIN_PIXEL_SPACING_MM,
    Frame,
    Instance,
    MrFrame,
    PixelLayout,
    Plane,
    Vector,
    parse_age_years,
    parse_patient_info,
    parse_series_metadata,
)
from bodyrange.io.intensity import PROJECTION_WARNING
from bodyrange.io.mr_attributes import describe_non_anatomical_frame, is_mr_slice
from bodyrange.io.patient_key import compute_patient_key
from bodyrange.io.reasons import Reason, ReasonCode
from bodyrange.io.z_span import compute_z_span
from bodyrange.limits import DEFAULT_LIMITS, Limits

_SUPINE_ORIENTATION = r"1\0\0\0\1\0"
_UNUSABLE_MR_REASON = Reason(
    ReasonCode.NOT_CT, "MR without a decodable greyscale slice of a person that states its position"
)


_JPEG_UID_ROOT = "1.2.840.10008.1.2.4."
_CODESTREAM_SIGNATURES = (b"\xff\xd8\xff", b"\xff\x4f\xff\x51", b"\0\0\0\x0cjP  ")


HEADER_PREFIX_BYTES = 16384
"""Size of the first read from a file, which covers most headers."""

_UID_PATTERN = re.compile(r"[0-9A-Za-z][0-9A-Za-z._-]*")
_DIGEST_PATTERN = re.compile(r"[0-9A-Fa-f-]{16,}|(?=[A-Za-z]*[0-9])[0-9A-Za-z]{20,}")
_MAX_UID_LENGTH = 64
_FALLBACK_SERIES_KEYWORDS = (
    "SeriesNumber",
    "SeriesDescription",
    "FrameOfReferenceUID",
    "Modality",
    "PatientName",
)
"""Attributes that distinguish series that have no SeriesInstanceUID."""
_NON_HEX_LETTER_PATTERN = re.compile("[G-Zg-z]")
_PER_SLICE_ATTRIBUTES = dict.fromkeys(
    ("SOPInstanceUID", "InstanceNumber", "AcquisitionNumber", "ImagePositionPatient")
)


def is_uid(text: str) -> bool:
    """Return whether ``text`` is acceptable as a UID in a path or URL.

    Anonymisers' digests, leading zeros and empty components are accepted. Other words are rejected, because
    UIDs appear in logs and the audit trail, which must not contain patient names.
    """
    if len(text) > _MAX_UID_LENGTH or not _UID_PATTERN.fullmatch(text):
        return False
    return not _NON_HEX_LETTER_PATTERN.search(text) or bool(_DIGEST_PATTERN.search(text))


def read_instance(source: InputFile | Path | bytes, limits: Limits = DEFAULT_LIMITS) -> Instance:
    """Read the header of the DICOM instance ``source``, of any SOP class.

    Raises:
        BodyrangeError: The file is damaged, is not DICOM, has an invalid UID or exceeds ``limits``.
    """
    file = InputFile.from_source(source)
    try:
        with file.open() as stream:
            instance = HeaderReader(limits).read(file, stream, stream.read(HEADER_PREFIX_BYTES))
    except READ_ERRORS as error:
        raise BodyrangeError("damaged", Reason.from_damage(describe_read_error(error))) from error
    if instance.damage:
        raise BodyrangeError("damaged", Reason.from_damage(instance.damage))
    return instance


class HeaderReader:
    """Read consecutive headers. Caching halves the time for a slice of the previous file's series."""

    def __init__(self, limits: Limits) -> None:
        self._limits = limits
        self._last: tuple[ParsedHeader, Instance] | None = None
        self._last_prefix = b""
        self._element_cache: SharedElementCache | None = None

    def read(self, file: InputFile, stream: BinaryIO, prefix: bytes) -> Instance:
        """Read the header of ``file`` from ``stream``, from which ``prefix`` was already read.

        Damage is reported in ``Instance.damage`` instead of raised, so that the series can warn about it.
        """
        header = parse_header(
            stream,
            prefix,
            file.get_size(stream),
            self._element_cache.parsed_runs if self._element_cache else (),
        )
        instance = self._last and _derive_from_previous(file, header, *self._last)
        instance = instance or build_instance(file, header.attributes, self._limits, header)
        if not instance.damage and header.deflated_offset is None:
            self._update_cache(prefix, header, instance)
        return instance

    def _update_cache(self, prefix: bytes, header: ParsedHeader, instance: Instance) -> None:
        if not self._last or self._last[1].series_key != instance.series_key:
            self._element_cache = None
        elif not self._element_cache or header.has_cache_miss:
            self._element_cache = (
                self._element_cache or SharedElementCache.from_prefix(self._last_prefix)
            ).filter_by_prefix(prefix)
        self._last, self._last_prefix = (header, instance), prefix


def _derive_from_previous(
    file: InputFile, header: ParsedHeader, previous_header: ParsedHeader, previous: Instance
) -> Instance | None:
    """Fast path of ``build_instance`` for a slice that differs from ``previous`` only per slice.

    Returns None if anything other than ``_PER_SLICE_ATTRIBUTES`` differs, or if the file is damaged.
    """
    attributes = header.attributes
    is_similar = (
        attributes | _PER_SLICE_ATTRIBUTES == previous_header.attributes | _PER_SLICE_ATTRIBUTES
        and (header.syntax, header.has_float_pixels)
        == (previous_header.syntax, previous_header.has_float_pixels)
        and attributes.get("NumberOfFrames", "1") == "1"
        and "SharedFunctionalGroupsSequence" not in attributes
        and "PerFrameFunctionalGroupsSequence" not in attributes
    )
    if (
        not is_similar
        or not previous.frames
        or not previous.series_uid
        or header.damage
        or _get_undecodable_reason(header)
    ):
        return None
    (frame,), position_mm = previous.frames, _parse_position_mm(attributes)
    if not position_mm or _find_pixel_damage(header, 1, is_slice=True):
        return None
    return replace(
        previous,
        file=file,
        sop_uid=_get_uid(attributes, "SOPInstanceUID"),
        acquisition_number=get_number(attributes, "AcquisitionNumber", 0),
        number=get_number(attributes, "InstanceNumber", 0),
        frames=(frame._replace(centre_mm=_compute_centre_mm(position_mm, frame.plane)),),
        layout=_build_pixel_layout(header, 1),
        decompressed_bytes=header.decompressed_bytes,
    )


def build_instance(
    file: InputFile, attributes: HeaderAttributes, limits: Limits, header: ParsedHeader | None = None
) -> Instance:
    """Build an ``Instance`` from header attributes.

    Args:
        file: The file that the attributes describe.
        attributes: Header attributes by keyword.
        limits: Limits on image size and frame count.
        header: The parser's result; None for PACS metadata, whose pixels are fetched later.

    Raises:
        BodyrangeError: The file is a DICOMDIR, has an invalid UID or exceeds ``limits``.
    """
    if "SOPClassUID" not in attributes and "MediaStorageSOPClassUID" in attributes:
        attributes["SOPClassUID"] = attributes["MediaStorageSOPClassUID"]
    if attributes.get("SOPClassUID") == DICOMDIR_SOP_CLASS:
        raise BodyrangeError("not_dicom", "a DICOMDIR: an index of other files")
    study_uid, series_uid = (
        _get_uid(attributes, "StudyInstanceUID"),
        _get_uid(attributes, "SeriesInstanceUID"),
    )
    patient = parse_patient_info(attributes, is_encoded=header is not None)
    # Keys are compared for equality here, so an issuer that only some instances state must not count.
    patient_key = compute_patient_key(patient._replace(issuer=None))
    series_key: tuple[object, ...] = (patient_key, study_uid, series_uid)
    if not series_uid:
        series_key += (*map(attributes.get, _FALLBACK_SERIES_KEYWORDS), file.directory)

    unusable_reason, damage = get_non_ct_reason(attributes), header.damage if header else None
    if header and series_uid and is_private_syntax(header.syntax):
        # A private transfer syntax may use any encoding, so a parse error is not damage.
        damage = None
    if header and not damage:
        unusable_reason = unusable_reason or _get_undecodable_reason(header)
    frames: tuple[Frame, ...] = ()
    layout, frame_count = None, int(max(1, get_number(attributes, "NumberOfFrames", 1)))
    if not unusable_reason:
        limits.check_image(get_image_shape(attributes), frame_count)
        frames, unusable_reason = _build_frames(attributes, frame_count, limits)
    if header and not damage:
        damage = _find_pixel_damage(header, frame_count, is_slice=bool(frames))
    warnings = (PROJECTION_WARNING,) if frames and is_projection(attributes) else ()
    mr_frames: tuple[MrFrame, ...] = ()
    if attributes.get("Modality", "").upper() == "MR":
        mr_frames = () if damage else _build_mr_frames(attributes, frame_count, limits, header)
        unusable_reason = unusable_reason if mr_frames else _UNUSABLE_MR_REASON
    if header and (frames or mr_frames) and not damage:
        layout = _build_pixel_layout(header, frame_count)
    return Instance(
        file,
        sop_uid=_get_uid(attributes, "SOPInstanceUID"),
        sop_class_uid=_get_uid(attributes, "SOPClassUID"),
        series_uid=series_uid,
        study_uid=study_uid,
        transfer_syntax=header.syntax if header else None,
        modality=_get_code_string(attributes, "Modality"),
        declared_body_part=_get_code_string(attributes, "BodyPartExamined"),
        age_years=parse_age_years(attributes),
        patient=patient,
        metadata=parse_series_metadata(
            _get_first_frame_attributes(attributes), is_encoded=header is not None
        ),
        acquisition_number=get_number(attributes, "AcquisitionNumber", 0),
        number=get_number(attributes, "InstanceNumber", 0),
        frame_of_reference=attributes.get("FrameOfReferenceUID"),
        z_span_mm=None
        if frames
        else compute_z_span(_list_frame_attributes(attributes, frame_count), frame_count),
        series_key=() if damage and not series_uid else series_key,
        frames=frames,
        mr_frames=mr_frames,
        layout=layout,
        decompressed_bytes=header.decompressed_bytes if header else 0,
        unusable_reason=unusable_reason,
        damage=damage,
        warnings=warnings,
    )


def _get_code_string(attributes: HeaderAttributes, keyword: str) -> str | None:
    return "".join(filter(str.isprintable, attributes.get(keyword, "")[:64])) or None


def _get_uid(attributes: HeaderAttributes, keyword: str) -> str | None:
    uid = attributes.get(keyword)
    if uid and not is_uid(uid):
        raise BodyrangeError("invalid_uid", f"its {keyword} is not a UID")
    return uid or None


def _build_frames(
    attributes: HeaderAttributes, frame_count: int, limits: Limits
) -> tuple[tuple[Frame, ...], Reason | None]:
    """Return the frames that are CT slices and, if there are none, the reason."""
    if frame_count > 1 and not attributes.get("PerFrameFunctionalGroupsSequence"):
        return (), Reason(ReasonCode.NO_GEOMETRY, "a multi-frame image without a position for each frame")
    results = [
        get_non_slice_reason(frame) or _build_frame(number, frame, limits)
        for number, frame in enumerate(_list_frame_attributes(attributes, frame_count))
    ]
    frames = tuple(frame for frame in results if isinstance(frame, Frame))
    return frames, None if frames else next(result for result in results if isinstance(result, Reason))


def _build_mr_frames(
    attributes: HeaderAttributes, frame_count: int, limits: Limits, header: ParsedHeader | None
) -> tuple[MrFrame, ...]:
    """Return the frames that are decodable MR slices.

    An image that is too large or cannot be decoded has none. It is no error, because it can still be forwarded.
    """
    frame_attributes = _list_frame_attributes(attributes, frame_count)
    if not is_mr_slice(attributes) or len(frame_attributes) < frame_count:
        return ()
    if header and (_get_undecodable_reason(header) or _find_pixel_damage(header, frame_count, is_slice=True)):
        return ()
    try:
        limits.check_image(get_image_shape(attributes), frame_count)
        return tuple(
            MrFrame(frame, get_number(item, "EchoTime", 0), describe_non_anatomical_frame(item))
            for number, item in enumerate(frame_attributes)
            if isinstance(frame := _build_frame(number, item, limits), Frame)
        )
    except BodyrangeError:
        return ()


def _list_frame_attributes(attributes: HeaderAttributes, frame_count: int) -> list[HeaderAttributes]:
    """List the attributes of each frame with its functional groups; one item if there are no per-frame groups."""
    shared = attributes | _flatten_functional_groups(attributes.get("SharedFunctionalGroupsSequence", [])[:1])
    per_frame = attributes.get("PerFrameFunctionalGroupsSequence", [])[:frame_count]
    return [shared | _flatten_functional_groups([groups]) for groups in per_frame or [{}]]


def _get_first_frame_attributes(attributes: HeaderAttributes) -> HeaderAttributes:
    """Add the first frame's functional groups, where an enhanced image stores thickness and kernel."""
    shared = attributes.get("SharedFunctionalGroupsSequence", [])[:1]
    first = attributes.get("PerFrameFunctionalGroupsSequence", [])[:1]
    return attributes | _flatten_functional_groups(shared + first)


def _flatten_functional_groups(items: list[HeaderAttributes]) -> HeaderAttributes:
    """Return the attributes nested in functional group ``items`` as top-level attributes."""
    macros = [macro for item in items for macro in item.values() if isinstance(macro, list) and macro]
    return {keyword: value for macro in macros for keyword, value in macro[0].items()}


def _build_frame(number: int, attributes: HeaderAttributes, limits: Limits) -> Frame | Reason:
    """Return the frame, or the reason why its geometry is unusable."""
    if not (position_mm := _parse_position_mm(attributes)):
        return Reason(ReasonCode.NO_GEOMETRY, "an image without a position (ImagePositionPatient)")
    orientation, spacing = attributes.get("ImageOrientationPatient", ""), attributes.get("PixelSpacing", "")
    if not orientation and "AXIAL" in attributes.get("ImageType", ""):
        orientation = _SUPINE_ORIENTATION  # The model detects any other patient orientation.
    plane = _parse_plane(get_image_shape(attributes), orientation, spacing, limits)
    if isinstance(plane, Reason):
        return plane
    slope, intercept = (
        get_number(attributes, "RescaleSlope", 1) or 1,
        get_number(attributes, "RescaleIntercept", 0),
    )
    if attributes.get("ModalityLUTSequence"):  # A Modality LUT replaces the rescale.
        slope, intercept = 1, 0
    return Frame(number, _compute_centre_mm(position_mm, plane), plane, slope, intercept)


def _parse_position_mm(attributes: HeaderAttributes) -> list[float] | None:
    position_mm = parse_decimals(attributes.get("ImagePositionPatient", ""))
    return position_mm if len(position_mm) == 3 and max(map(abs, position_mm)) <= MAX_COORDINATE_MM else None


def _compute_centre_mm(position_mm: list[float], plane: Plane) -> Vector:
    x, y, z = plane.half_diagonal_mm
    return position_mm[0] + x, position_mm[1] + y, position_mm[2] + z


@lru_cache(maxsize=64)
def _parse_plane(shape: tuple[int, int], orientation: str, spacing: str, limits: Limits) -> Plane | Reason:
    """Return the plane, or the reason why it is invalid. Cached, as most slices of a series share one."""
    cosines, spacing_mm = parse_decimals(orientation), parse_decimals(spacing)
    if len(spacing_mm) not in (1, 2) or min(spacing_mm) < MIN_PIXEL_SPACING_MM:
        return Reason(ReasonCode.NO_GEOMETRY, "an image without a pixel size (PixelSpacing)")
    lengths = math.hypot(*cosines[:3]), math.hypot(*cosines[3:])
    if len(cosines) == 6 and all(0.5 < length < 2 for length in lengths):
        a, b, c, d, e, f = (cosine / lengths[i // 3] for i, cosine in enumerate(cosines))
        plane = Plane(shape, (spacing_mm[0], spacing_mm[-1]), (d, e, f), (a, b, c))
        if math.hypot(*plane.normal) > 0.9:
            plane.check_size(limits)
            return plane
    return Reason(ReasonCode.NO_GEOMETRY, "an image without an orientation (ImageOrientationPatient)")


def _build_pixel_layout(header: ParsedHeader, frame_count: int) -> PixelLayout:
    attributes = header.attributes
    bits_allocated, is_signed = (
        attributes.get("BitsAllocated", 16),
        attributes.get("PixelRepresentation") == 1,
    )
    byte_order = ">" if header.syntax == EXPLICIT_VR_BIG_ENDIAN else "<"
    bits = min(attributes.get("BitsStored") or bits_allocated, bits_allocated)
    padding = None
    if (value := attributes.get("PixelPaddingValue")) is not None:
        sign = is_signed << (min(bits, 16) - 1)
        bounds = value, attributes.get("PixelPaddingRangeLimit", value)
        low, high = sorted((bound % (1 << bits) ^ sign) - sign for bound in bounds)
        padding = (low, high)
    return PixelLayout(
        header.syntax,
        get_image_shape(attributes),
        f"{byte_order}{'f' if header.has_float_pixels else 'i' if is_signed else 'u'}{bits_allocated // 8}",
        bits,
        offset=header.pixel_span[0] if header.pixel_span else 0,
        fragments=tuple(
            tuple(span for span, _, _ in frame) for frame in group_fragments_by_frame(header, frame_count)
        ),
        compressed_offset=header.deflated_offset,
        padding=padding,
        has_modality_lut=bool(attributes.get("ModalityLUTSequence")),
    )


def _get_undecodable_reason(header: ParsedHeader) -> Reason | None:
    """Return a reason if no available codec can decode the pixel data."""
    is_decodable = can_decode_syntax(header.syntax)
    if header.syntax in JPEG_XL_SYNTAXES:
        is_decodable = any(first.startswith(JPEG_XL_SIGNATURES) for _, first, _ in header.fragments[1:2])
    if is_decodable:
        return None
    return Reason(ReasonCode.UNDECODABLE, "in a transfer syntax that bodyrange cannot decode")


def _find_pixel_damage(header: ParsedHeader, frame_count: int, is_slice: bool) -> str | None:
    """Describe damage to the pixel data that is detectable without decoding, or return None.

    Every object must be as long as it declares. Only a slice (``is_slice``) must also be decodable.
    """
    attributes = header.attributes
    if is_private_syntax(header.syntax):
        return None
    if not header.pixel_span and not header.fragments:
        are_pixels_optional = not is_slice and attributes.get("SOPClassUID") not in CT_SOP_CLASSES
        are_pixels_optional |= not can_decode_syntax(header.syntax)  # JPIP only references its pixel data.
        return None if are_pixels_optional and "SOPInstanceUID" in attributes else "it has no pixel data"
    if header.pixel_span and header.size is not None and sum(header.pixel_span) > header.size:
        return TRUNCATED_REASON
    if not is_slice:
        return None
    if (bits := attributes.get("BitsAllocated", 16)) not in (
        (32, 64) if header.has_float_pixels else (8, 16, 32)
    ):
        return f"BitsAllocated is {bits}"
    if header.pixel_span:
        is_too_short = header.pixel_span[1] < frame_count * math.prod(get_image_shape(attributes)) * bits // 8
        return "PixelData is shorter than Rows, Columns and NumberOfFrames require" if is_too_short else None
    if len(frame_groups := group_fragments_by_frame(header, frame_count)) < frame_count:
        return f"PixelData has fewer frames than NumberOfFrames ({frame_count})"
    return next(filter(None, (_find_frame_damage(header.syntax, frame) for frame in frame_groups)), None)


def _find_frame_damage(syntax: str, fragments: list[Fragment]) -> str | None:
    first, last = fragments[0][1], b"".join(last for _, _, last in fragments[-2:])
    if syntax == RLE_LOSSLESS:
        last_segment = int.from_bytes(first[8:12], "little")
        is_truncated = last_segment >= sum(size for (_, size), _, _ in fragments)
    elif not syntax.startswith(_JPEG_UID_ROOT) or syntax in JPEG_XL_SYNTAXES:
        return None
    elif not first.startswith(_CODESTREAM_SIGNATURES):
        return "the compressed frame has no known codestream signature"
    else:
        is_truncated = b"\xff\xd9" not in last
    return "the compressed frame is truncated" if is_truncated else None


def group_fragments_by_frame(header: ParsedHeader, frame_count: int) -> list[list[Fragment]]:
    """Group the fragments of ``header`` into up to ``frame_count`` frames by their signatures.

    The Basic Offset Table is ignored, because it is often empty or wrong.
    """
    fragments = header.fragments[1:]
    if frame_count == 1 or not fragments:
        return [fragments] if fragments else []
    if len(fragments) == frame_count:
        return [[fragment] for fragment in fragments]
    signatures = JPEG_XL_SIGNATURES if header.syntax in JPEG_XL_SYNTAXES else _CODESTREAM_SIGNATURES
    groups: list[list[Fragment]] = []
    for fragment in fragments:
        if not groups or fragment[1].startswith(signatures):
            groups.append([])
        groups[-1].append(fragment)
    return groups
