"""DICOM tables: the header attributes used for labelling, transfer syntaxes (PS3.5 annex A),
CT image checks, and bodyrange's private elements.
"""

import math
import re
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from bodyrange.io.instance import ByteSpan
from bodyrange.io.reasons import Reason, ReasonCode

HeaderAttributes = dict[str, Any]
"""Values by keyword: backslash-separated text, an int (US or SS), or a list of sequence items."""
Fragment = tuple[ByteSpan, bytes, bytes]
"""A pixel data fragment: its byte span, its first bytes and its last bytes."""

IMPLICIT_VR_LITTLE_ENDIAN = "1.2.840.10008.1.2"
EXPLICIT_VR_LITTLE_ENDIAN = "1.2.840.10008.1.2.1"
EXPLICIT_VR_BIG_ENDIAN = "1.2.840.10008.1.2.2"
DEFLATED_LITTLE_ENDIAN = "1.2.840.10008.1.2.1.99"
RLE_LOSSLESS = "1.2.840.10008.1.2.5"
NATIVE_SYNTAXES = (
    IMPLICIT_VR_LITTLE_ENDIAN,
    EXPLICIT_VR_LITTLE_ENDIAN,
    EXPLICIT_VR_BIG_ENDIAN,
    DEFLATED_LITTLE_ENDIAN,
)

TEXT_TAGS = {
    0x0002_0002: "MediaStorageSOPClassUID",
    0x0002_0010: "TransferSyntaxUID",
    0x0008_0005: "SpecificCharacterSet",
    0x0008_0008: "ImageType",
    0x0008_0016: "SOPClassUID",
    0x0008_0018: "SOPInstanceUID",
    0x0008_0020: "StudyDate",
    0x0008_0021: "SeriesDate",
    0x0008_0022: "AcquisitionDate",
    0x0008_0030: "StudyTime",
    0x0008_0050: "AccessionNumber",
    0x0008_0060: "Modality",
    0x0008_0070: "Manufacturer",
    0x0008_0080: "InstitutionName",
    0x0008_1010: "StationName",
    0x0008_1030: "StudyDescription",
    0x0008_103E: "SeriesDescription",
    0x0008_1090: "ManufacturerModelName",
    0x0008_9007: "FrameType",
    0x0008_9208: "ComplexImageComponent",
    0x0010_0010: "PatientName",
    0x0010_0020: "PatientID",
    0x0010_0021: "IssuerOfPatientID",
    0x0010_0030: "PatientBirthDate",
    0x0010_0040: "PatientSex",
    0x0010_1010: "PatientAge",
    0x0010_2210: "AnatomicalOrientationType",
    0x0018_0015: "BodyPartExamined",
    0x0018_0050: "SliceThickness",
    0x0018_0060: "KVP",
    0x0018_0081: "EchoTime",
    0x0018_0088: "SpacingBetweenSlices",
    0x0018_1030: "ProtocolName",
    0x0018_1210: "ConvolutionKernel",
    0x0020_000D: "StudyInstanceUID",
    0x0020_000E: "SeriesInstanceUID",
    0x0020_0011: "SeriesNumber",
    0x0020_0012: "AcquisitionNumber",
    0x0020_0013: "InstanceNumber",
    0x0020_0032: "ImagePositionPatient",
    0x0020_0037: "ImageOrientationPatient",
    0x0020_0052: "FrameOfReferenceUID",
    0x0020_1002: "ImagesInAcquisition",
    0x0020_1209: "NumberOfSeriesRelatedInstances",
    0x0028_0004: "PhotometricInterpretation",
    0x0028_0008: "NumberOfFrames",
    0x0028_0030: "PixelSpacing",
    0x0028_1052: "RescaleIntercept",
    0x0028_1053: "RescaleSlope",
    0x0028_1054: "RescaleType",
    0x3004_000C: "GridFrameOffsetVector",
}
SHORT_TAGS = {
    0x0028_0002: "SamplesPerPixel",
    0x0028_0010: "Rows",
    0x0028_0011: "Columns",
    0x0028_0100: "BitsAllocated",
    0x0028_0101: "BitsStored",
    0x0028_0103: "PixelRepresentation",
    0x0028_0120: "PixelPaddingValue",
    0x0028_0121: "PixelPaddingRangeLimit",
    0x0054_0081: "NumberOfSlices",
}
SEQUENCE_TAGS = {
    0x0018_9226: "MRImageFrameTypeSequence",
    0x0018_9314: "CTReconstructionSequence",
    0x0018_9325: "CTXRayDetailsSequence",
    0x0018_9329: "CTImageFrameTypeSequence",
    0x0020_9113: "PlanePositionSequence",
    0x0020_9116: "PlaneOrientationSequence",
    0x0028_3000: "ModalityLUTSequence",
    0x0028_9110: "PixelMeasuresSequence",
    0x0028_9145: "PixelValueTransformationSequence",
    0x0054_0022: "DetectorInformationSequence",
    0x5200_9229: "SharedFunctionalGroupsSequence",
    0x5200_9230: "PerFrameFunctionalGroupsSequence",
}


@dataclass
class ParsedHeader:
    """The parser's result: selected attributes and the location of the pixel data."""

    attributes: HeaderAttributes = field(default_factory=dict)
    syntax: str = IMPLICIT_VR_LITTLE_ENDIAN
    deflated_offset: int | None = None
    """Where the deflated data set starts, for the Deflated transfer syntax."""
    size: int | None = None
    """Length of the data that the offsets refer to, if known."""
    pixel_span: ByteSpan | None = None
    """Byte span of native (not encapsulated) pixel data."""
    has_float_pixels: bool = False
    fragments: list[Fragment] = field(default_factory=list)
    """Fragments of encapsulated pixel data, starting with the Basic Offset Table."""
    decompressed_bytes: int = 0
    """Decompressed size up to the end of the pixels, if the file is gzipped or deflated."""
    damage: str | None = None
    """The error that stopped the parser. ``attributes`` contains what was read before it."""
    has_cache_miss: bool = field(default=False, compare=False)
    """Whether a cached ``ElementRun`` given to the parser did not match this file."""


def parse_json_header(dataset: dict[str, Any]) -> HeaderAttributes:
    """Convert a DICOM JSON data set (PS3.18 annex F) to the attributes that the binary parser returns."""
    attributes: HeaderAttributes = {}
    for tag, keyword in (TEXT_TAGS | SHORT_TAGS | SEQUENCE_TAGS).items():
        if values := dataset.get(f"{tag:08X}", {}).get("Value"):
            if tag in SEQUENCE_TAGS:
                attributes[keyword] = [parse_json_header(item or {}) for item in values]
            elif tag in TEXT_TAGS:
                attributes[keyword] = "\\".join(map(format_json_value, values)).strip(" \0")
            elif isinstance(values[0], int):
                attributes[keyword] = values[0] & 0xFFFF
    return attributes


def format_json_value(value: object) -> str:
    """Return one DICOM JSON value as text. The component groups of a person name are joined by ``=``."""
    if isinstance(value, dict):
        groups = (value.get(group) or "" for group in ("Alphabetic", "Ideographic", "Phonetic"))
        return "=".join(groups).rstrip("=")
    return "" if value is None else str(value)


def get_image_shape(attributes: HeaderAttributes) -> tuple[int, int]:
    return attributes.get("Rows", 0), attributes.get("Columns", 0)


def parse_decimals(text: str) -> list[float]:
    """Parse a multi-valued decimal string; return [] if any value is invalid or not finite.

    A decimal comma, which some locales produce, is accepted.
    """
    try:
        values = [float(value) for value in text.replace(",", ".").split("\\")]
    except ValueError:
        return []
    return values if math.isfinite(sum(values)) else []


def get_number(attributes: HeaderAttributes, keyword: str, default: float) -> float:
    """Return the first numeric value of ``keyword``, or ``default`` if it is absent or invalid."""
    return (parse_decimals(attributes[keyword]) or [default])[0] if keyword in attributes else default


# Transfer syntaxes

_DICOM_UID_ROOT = "1.2.840.10008."


def _build_syntax_uids(*numbers: int) -> frozenset[str]:
    return frozenset(f"{_DICOM_UID_ROOT}1.2.4.{number}" for number in numbers)


ENCAPSULATED_UNCOMPRESSED, DEFLATED_FRAME_COMPRESSION = "1.2.840.10008.1.2.1.98", "1.2.840.10008.1.2.8.1"
LOSSY_JPEG_SYNTAXES = _build_syntax_uids(50, 51, 52, 53, 54, 55, 56)
JPEG_XL_SYNTAXES = _build_syntax_uids(110, 111, 112)
JPEG_XL_SIGNATURES = (b"\xff\x0a", b"\0\0\0\x0cJXL ")
"""Signatures of a raw codestream and of a container."""

_LOSSLESS_SYNTAXES = {*NATIVE_SYNTAXES, RLE_LOSSLESS, ENCAPSULATED_UNCOMPRESSED, DEFLATED_FRAME_COMPRESSION}
_LOSSLESS_SYNTAXES |= _build_syntax_uids(57, 58, 70, 80, 90, 92, 110, 201, 202)
_POSSIBLY_LOSSY_SYNTAXES = LOSSY_JPEG_SYNTAXES | _build_syntax_uids(81, 91, 93, 111, 112, 203)


def can_decode_syntax(syntax: str) -> bool:
    return syntax in _LOSSLESS_SYNTAXES or syntax in _POSSIBLY_LOSSY_SYNTAXES


def is_private_syntax(syntax: str) -> bool:
    return not syntax.startswith(_DICOM_UID_ROOT)


def is_dicomweb_syntax(syntax: str) -> bool:
    """Return whether DICOMweb permits the transfer syntax (PS3.18 8.7.3)."""
    return syntax not in (IMPLICIT_VR_LITTLE_ENDIAN, EXPLICIT_VR_BIG_ENDIAN)


def rank_transfer_syntax(syntax: str) -> int:
    """Rank a transfer syntax for receiving images; lower is better.

    0: lossless. 1: lossless, but not permitted in DICOMweb. 2: private, so the image cannot be labelled.
    3: possibly lossy, which may discard detail permanently. 4: any other.
    """
    if syntax in _LOSSLESS_SYNTAXES:
        return 0 if is_dicomweb_syntax(syntax) else 1
    if is_private_syntax(syntax):
        return 2
    return 3 if syntax in _POSSIBLY_LOSSY_SYNTAXES else 4


# CT image checks

DICOMDIR_SOP_CLASS = "1.2.840.10008.1.3.10"
_STORAGE_UID_ROOT = "1.2.840.10008.5.1.4.1.1."
CT_SOP_CLASSES = {_STORAGE_UID_ROOT + "2", _STORAGE_UID_ROOT + "2.1", _STORAGE_UID_ROOT + "2.2"}
_SOP_CLASS_DESCRIPTIONS = {
    "1": "a radiograph",
    "4": "an MR image",
    "11": "a presentation state",
    "66": "raw data, a registration or a segmentation",
    "88": "a structured report (SR)",
    "104": "an encapsulated document",
    "128": "a PET image",
    "130": "a PET image",
    "481": "an RT object",
}
_DOCUMENT_SOP_CLASS_FAMILIES = ("11", "88", "104")
_DOCUMENT_MODALITIES = ("SR", "KO", "PR")
_LOCALIZER_PATTERN = re.compile("LOCALIZER|SCOUT|TOPOGRAM|SURVIEW", re.IGNORECASE)
_SCREEN_CAPTURE_PATTERN = re.compile(
    "SCREEN SAVE|DOSE_?(INFO|REPORT)|CT_SOM5 PROT|REF_SURVIEW", re.IGNORECASE
)
_MATERIAL_MAP_PATTERN = re.compile(
    "MAT_(SPECIFIC|FRACTIONAL|VALUE_BASED)|EFF_ATOMIC_NUM|ELECTRON_DENSITY", re.IGNORECASE
)
"""Multi-energy values of ImageType, except VMI, MAT_REMOVED and MAT_MODIFIED, which show normal anatomy."""
_PROJECTION_PATTERN = re.compile(r"(?<![A-Z])(MIP|MIN_?IP|MAX_?IP|M(AX|IN)IMUM)(?![A-Z])", re.IGNORECASE)
_NON_HU_UNITS_PATTERN = re.compile(
    r"^(OD|ED|EDW|PCT|PERCENT.*|RED|RHO|SPR|SUV.*|BQML|CNTS|GY|MG_?(ML|CC|CM3)|Z_?EFF|EFF.* ?Z|.*ATOMIC.*)$|[/%]"
)
"""RescaleType values of PS3.3 C.11.1.1.2 except HU and US, and vendors' concentrations or ratios."""
_MODALITY_DESCRIPTIONS = {
    "MR": "an MR image",
    "PT": "a PET image (PT)",
    "NM": "a nuclear medicine image (NM)",
    "CR": "a radiograph (CR)",
    "DX": "a radiograph (DX)",
    "MG": "a mammogram (MG)",
    "XA": "an X-ray angiogram (XA)",
    "US": "an ultrasound image (US)",
    "SR": "a structured report (SR)",
    "KO": "a key object selection (KO)",
    "PR": "a presentation state (PR)",
    "SEG": "a segmentation (SEG)",
    "RTSTRUCT": "an RT structure set (RTSTRUCT)",
    "RTDOSE": "an RT dose (RTDOSE)",
    "RTPLAN": "an RT plan (RTPLAN)",
    "RTIMAGE": "an RT image (RTIMAGE)",
}


def get_non_ct_reason(attributes: HeaderAttributes) -> Reason | None:
    """Describe the instance if its modality, SOP class, image type or pixel format rules out CT slices."""
    modality, sop_class = attributes.get("Modality", "").upper(), attributes.get("SOPClassUID", "")
    family = (
        sop_class.removeprefix(_STORAGE_UID_ROOT).split(".")[0]
        if sop_class.startswith(_STORAGE_UID_ROOT)
        else ""
    )
    if description := _MODALITY_DESCRIPTIONS.get(modality) or _SOP_CLASS_DESCRIPTIONS.get(family):
        is_document = (
            modality in _DOCUMENT_MODALITIES
            if modality in _MODALITY_DESCRIPTIONS
            else family in _DOCUMENT_SOP_CLASS_FAMILIES
        )
        return Reason(ReasonCode.DOCUMENT if is_document else ReasonCode.NOT_CT, f"{description}, not CT")
    if modality != "CT" and sop_class not in CT_SOP_CLASSES:
        return Reason(
            ReasonCode.NOT_CT,
            f"of modality {modality[:16]!r}, not CT" if modality else "of no stated modality",
        )
    if not attributes.get("Rows") or not attributes.get("Columns"):
        return Reason(ReasonCode.NO_IMAGE, "a CT object without an image")
    if reason := _get_image_type_reason(attributes.get("ImageType", "")):
        return reason
    photometric = attributes.get("PhotometricInterpretation", "MONOCHROME2")
    if attributes.get("SamplesPerPixel", 1) != 1 or photometric.startswith(("PALETTE", "RGB", "YBR")):
        return Reason(ReasonCode.NOT_HOUNSFIELD, "a colour image, not Hounsfield units")
    if (bits := min(attributes.get("BitsAllocated", 16), attributes.get("BitsStored") or 16)) <= 8:
        return Reason(
            ReasonCode.NOT_HOUNSFIELD, f"{'an' if bits == 8 else 'a'} {bits}-bit image, not Hounsfield units"
        )
    if attributes.get("AnatomicalOrientationType") == "QUADRUPED":
        return Reason(ReasonCode.ANIMAL, "a scan of an animal (AnatomicalOrientationType QUADRUPED)")
    return None


def get_non_slice_reason(frame: HeaderAttributes) -> Reason | None:
    """Describe a CT frame if it is a localizer, a screen capture or not in Hounsfield units."""
    if reason := _get_image_type_reason(frame.get("FrameType", "")):
        return reason
    units = frame.get("RescaleType", "HU").upper()
    if _NON_HU_UNITS_PATTERN.search(units) and not units.startswith(("HU", "HOUNSFIELD", "N/A")):
        return Reason(ReasonCode.NOT_HOUNSFIELD, f"not in Hounsfield units (RescaleType {units[:16]!r})")
    return None


def is_projection(attributes: HeaderAttributes) -> bool:
    """Return whether ImageType declares a maximum or minimum intensity projection."""
    return bool(_PROJECTION_PATTERN.search(attributes.get("ImageType", "")))


def is_localizer(image_type: str) -> bool:
    """Return whether the ImageType value ``image_type`` declares a localizer."""
    return bool(_LOCALIZER_PATTERN.search(image_type))


def _get_image_type_reason(image_type: str) -> Reason | None:
    if _SCREEN_CAPTURE_PATTERN.search(image_type):
        return Reason(ReasonCode.SCREEN_CAPTURE, "a dose screen or screen capture, not a CT slice")
    if is_localizer(image_type):
        return Reason(ReasonCode.LOCALIZER, "a localizer, not a CT slice")
    if match := _MATERIAL_MAP_PATTERN.search(image_type):
        return Reason(
            ReasonCode.NOT_HOUNSFIELD,
            f"a multi-energy material map (ImageType {match[0]}), not Hounsfield units",
        )
    return None


# Private elements

PRIVATE_GROUP = 0x0071
PRIVATE_CREATOR = "BODYRANGE 1"
BODY_PART_FOUND_ELEMENT = 0x01
BODY_PART_CONTRADICTED_ELEMENT = 0x02
ERROR_MM_ELEMENT = 0x03
BANK_ELEMENT = 0x04
COORDINATES_ELEMENT = 0x10
PARTS_ELEMENT = 0x11


class PrivateElement(NamedTuple):
    """Dictionary entry of one private element."""

    vr: str
    multiplicity: str
    keyword: str


PRIVATE_ELEMENTS = {
    BODY_PART_FOUND_ELEMENT: PrivateElement("CS", "1", "BodyPartFound"),
    BODY_PART_CONTRADICTED_ELEMENT: PrivateElement("LO", "1", "BodyPartContradicted"),
    ERROR_MM_ELEMENT: PrivateElement("DS", "1", "BodyRangeError"),
    BANK_ELEMENT: PrivateElement("LO", "1", "BodyRangeBank"),
    COORDINATES_ELEMENT: PrivateElement("DS", "1-n", "BodyCoordinate"),
    PARTS_ELEMENT: PrivateElement("CS", "1-n", "BodyPartsShown"),
}
"""Private elements by number: the source for enrichment, its docs and the exported dictionaries.

An element's number, VR and meaning must not change while ``PRIVATE_CREATOR`` is unchanged.
"""
