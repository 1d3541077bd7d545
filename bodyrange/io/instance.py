"""The parsed header of a DICOM instance or volume file: identity, metadata, frames and pixel layout."""

import datetime
import re
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from functools import lru_cache
from typing import Any, NamedTuple

from numpy.typing import NDArray
lazy from pydicom import charset

from bodyrange.io.files import Compression, InputFile
from bodyrange.io.reasons import Reason, ReasonCode, get_reason_code
from bodyrange.io.volume_header import VolumeHeader
from bodyrange.label_warnings import LabelWarning
from bodyrange.limits import Limits

_MAX_TEXT_LENGTH = 256
"""Four times the DICOM maximum, which some writers exceed."""
_MAX_THICKNESS_MM = 1000
_MAX_KVP = 25_000
"""Megavoltage CT reaches several thousand."""
_MAX_PLAUSIBLE_AGE_YEARS = 115
_DATE_PATTERN = re.compile(r"([0-9]{4})[.-]?([0-9]{2})[.-]?([0-9]{2})")
_TIME_PATTERN = re.compile(r"([01][0-9]|2[0-3]):?([0-5][0-9])?:?([0-5][0-9])?")
_INTEGER_PATTERN = re.compile(r"[-+]?[0-9]{1,10}")
_COUNT_PATTERN = re.compile(r"[0-9]{1,6}")
_AGE_PATTERN = re.compile(r"([0-9]{1,3}) ?([DWMY])")
_AGE_UNITS_PER_YEAR = {"D": 365.25, "W": 52.18, "M": 12.0, "Y": 1.0}
_ESCAPE = "\x1b"


Vector = tuple[float, float, float]
ByteSpan = tuple[int, int]
"""An offset and a length in bytes."""

MAX_COORDINATE_MM, MIN_PIXEL_SPACING_MM = 1e7, 1e-3
"""A position or spacing outside these bounds is treated as invalid."""


class PatientInfo(NamedTuple):
    """Attributes that identify a patient; None where absent. Only ``id`` and ``sex`` are output."""

    id: str | None = None
    issuer: str | None = None
    birth_date: datetime.date | None = None
    sex: str | None = None
    name: str | None = None


class SeriesMetadata(NamedTuple):
    """Descriptive attributes of a series and its study; None where absent."""

    accession: str | None = None
    number: int | None = None
    description: str | None = None
    study_description: str | None = None
    date: datetime.date | None = None
    """SeriesDate, falling back to StudyDate and then AcquisitionDate."""
    study_datetime: datetime.datetime | None = None
    """Start of the study in the scanner's local time; midnight if only the date is known."""
    thickness_mm: float | None = None
    kernel: str | None = None
    declared_image_count: int = 0
    """The larger of ImagesInAcquisition and NumberOfSeriesRelatedInstances; 0 if both are absent."""
    modality: str | None = None
    manufacturer: str | None = None
    model: str | None = None
    station: str | None = None
    institution: str | None = None
    protocol: str | None = None
    image_type: tuple[str, ...] = ()
    kvp: float | None = None


UNKNOWN_PATIENT, EMPTY_SERIES_METADATA = PatientInfo(), SeriesMetadata()


def parse_patient_info(attributes: Mapping[str, Any], *, is_encoded: bool) -> PatientInfo:
    """Extract the patient's identifying attributes.

    Args:
        attributes: Header attributes by keyword.
        is_encoded: Whether text values are raw file bytes (as Latin-1) that must still be decoded
            with SpecificCharacterSet. False for DICOM JSON.
    """
    read_text = _make_text_reader(attributes, is_encoded)
    return PatientInfo(
        id=read_text("PatientID"),
        issuer=read_text("IssuerOfPatientID"),
        birth_date=_parse_date(attributes.get("PatientBirthDate")),
        sex=attributes.get("PatientSex", "").upper()[:1] or None,
        name=read_text("PatientName"),
    )


def parse_series_metadata(attributes: Mapping[str, Any], *, is_encoded: bool) -> SeriesMetadata:
    """Extract the series metadata. The parameters are those of ``parse_patient_info``."""
    read_text = _make_text_reader(attributes, is_encoded)
    study_date = _parse_date(attributes.get("StudyDate"))
    date = (
        _parse_date(attributes.get("SeriesDate"))
        or study_date
        or _parse_date(attributes.get("AcquisitionDate"))
    )
    number, image_type = attributes.get("SeriesNumber", ""), read_text("ImageType")
    counts = [attributes.get(name, "") for name in ("ImagesInAcquisition", "NumberOfSeriesRelatedInstances")]
    return SeriesMetadata(
        accession=read_text("AccessionNumber"),
        number=int(number) if _INTEGER_PATTERN.fullmatch(number) else None,
        description=read_text("SeriesDescription"),
        study_description=read_text("StudyDescription"),
        date=date,
        study_datetime=_parse_datetime(study_date or date, attributes.get("StudyTime", "")),
        thickness_mm=_parse_positive_number(attributes.get("SliceThickness", ""), _MAX_THICKNESS_MM),
        kernel=read_text("ConvolutionKernel"),
        declared_image_count=max(
            (int(count) for count in counts if _COUNT_PATTERN.fullmatch(count)), default=0
        ),
        modality=read_text("Modality"),
        manufacturer=read_text("Manufacturer"),
        model=read_text("ManufacturerModelName"),
        station=read_text("StationName"),
        institution=read_text("InstitutionName"),
        protocol=read_text("ProtocolName"),
        image_type=tuple(map(str.strip, image_type.split("\\"))) if image_type else (),
        kvp=_parse_positive_number(attributes.get("KVP", ""), _MAX_KVP),
    )


def parse_age_years(attributes: Mapping[str, Any]) -> float | None:
    """Return PatientAge in years or, failing that, the age on StudyDate. Return None if neither is valid.

    Anonymisers write an age of 000Y, and a birth date that is the study date or in 1900.
    """
    if (age := _AGE_PATTERN.fullmatch(attributes.get("PatientAge", ""))) and int(age[1]):
        return int(age[1]) / _AGE_UNITS_PER_YEAR[age[2]]
    birth, study = (_parse_date(attributes.get(keyword)) for keyword in ("PatientBirthDate", "StudyDate"))
    if not birth or not study:
        return None
    age_years = study.year - birth.year + (study.month - birth.month + (study.day - birth.day) / 31) / 12
    return age_years if 0 < age_years < _MAX_PLAUSIBLE_AGE_YEARS else None


def _make_text_reader(attributes: Mapping[str, Any], is_encoded: bool) -> Callable[[str], str | None]:
    character_set = attributes.get("SpecificCharacterSet", "") if is_encoded else None
    return lambda keyword: _decode_text(attributes.get(keyword, ""), character_set)


@lru_cache(maxsize=64)
def _decode_text(value: str, character_set: str | None) -> str | None:
    if character_set and (_ESCAPE in value or not value.isascii()):
        encodings = charset.convert_encodings([name.strip() for name in character_set.split("\\")])
        value = charset.decode_bytes(value.encode("latin-1"), encodings, charset.TEXT_VR_DELIMS)
    printable = (character if character.isprintable() else " " for character in value[:_MAX_TEXT_LENGTH])
    return "".join(printable).strip() or None


@lru_cache(maxsize=64)
def _parse_date(text: str | None) -> datetime.date | None:
    if not (match := _DATE_PATTERN.fullmatch(text or "")):
        return None
    try:
        return datetime.date(*map(int, match.groups()))
    except ValueError:  # Anonymisers write 00000000.
        return None


@lru_cache(maxsize=64)
def _parse_datetime(date: datetime.date | None, time: str) -> datetime.datetime | None:
    if date is None:
        return None
    match = _TIME_PATTERN.match(time)
    hour, minute, second = map(int, match.groups("0")) if match else (0, 0, 0)
    return datetime.datetime.combine(date, datetime.time(hour, minute, second))


def _parse_positive_number(text: str, maximum: float) -> float | None:
    try:
        value = float(text.replace(",", "."))
    except ValueError:
        return None
    return value if 0 < value < maximum else None


class Plane(NamedTuple):
    """The pixel grid of a frame, in the DICOM patient coordinate system (LPS)."""

    shape: tuple[int, int]
    """Rows and columns."""
    spacing_mm: tuple[float, float]
    """Spacing between rows and between columns."""
    y_direction: Vector
    """Unit vector of increasing row index (the second half of ImageOrientationPatient)."""
    x_direction: Vector
    """Unit vector of increasing column index (the first half of ImageOrientationPatient)."""

    @property
    def normal(self) -> Vector:
        (a, b, c), (d, e, f) = self.x_direction, self.y_direction
        return (b * f - c * e, c * d - a * f, a * e - b * d)

    @property
    def is_axial(self) -> bool:
        """Whether the normal is closer to the z axis than either in-plane direction is."""
        return abs(self.normal[2]) >= max(abs(self.y_direction[2]), abs(self.x_direction[2]))

    @property
    def half_diagonal_mm(self) -> Vector:
        """Vector from the centre of the first pixel to the centre of the frame."""
        height = (self.shape[0] - 1) / 2 * self.spacing_mm[0]
        width = (self.shape[1] - 1) / 2 * self.spacing_mm[1]
        (a, b, c), (d, e, f) = self.y_direction, self.x_direction
        return height * a + width * d, height * b + width * e, height * c + width * f

    def check_size(self, limits: Limits) -> None:
        """Raise ``BodyrangeError`` if a side of the frame exceeds ``limits``."""
        for axis, direction in enumerate((self.y_direction, self.x_direction)):
            side_mm = self.shape[axis] * self.spacing_mm[axis]
            limits.check_side(side_mm, along_the_body=abs(direction[2]) > 0.9)


class Frame(NamedTuple):
    """Position, pixel grid and rescale of one frame."""

    number: int
    """Zero-based index of the frame in the pixel data."""
    centre_mm: Vector
    plane: Plane
    slope: float = 1.0
    intercept: float = 0.0


class MrFrame(NamedTuple):
    """One frame of an MR image."""

    frame: Frame
    echo_time_ms: float = 0.0
    non_anatomical_type: str | None = None
    """What the header declares the frame to be, such as "a parameter map", unless it shows anatomy."""


@dataclass(frozen=True, slots=True)
class PixelLayout:
    """Location and encoding of the frames in a file."""

    syntax: str
    shape: tuple[int, int]
    dtype: str
    """NumPy type string of one stored value, including its byte order."""
    bits_stored: int
    offset: int = 0
    """Offset of the first frame, for native pixel data."""
    fragments: tuple[tuple[ByteSpan, ...], ...] = ()
    """Fragments of each frame, for encapsulated pixel data."""
    compressed_offset: int | None = None
    """Where the compressed stream starts, if any. ``offset`` then counts decompressed bytes from there."""
    padding: tuple[float, float] | None = None
    """Range of stored values that mark pixels outside the field of view."""
    compression: Compression = "deflate"
    has_modality_lut: bool = False
    """Whether a Modality LUT, instead of the rescale, converts stored values to Hounsfield units."""
    values: NDArray | None = field(default=None, compare=False, repr=False)
    """``[frame, row, column]``, for an in-memory array that has no file."""


@dataclass(frozen=True, slots=True)
class Instance:
    """The header of one DICOM instance or volume file. Pixels are read separately, using ``layout``."""

    file: InputFile
    sop_uid: str | None = None
    sop_class_uid: str | None = None
    series_uid: str | None = None
    study_uid: str | None = None
    transfer_syntax: str | None = None
    modality: str | None = None
    declared_body_part: str | None = None
    age_years: float | None = None
    patient: PatientInfo = UNKNOWN_PATIENT
    metadata: SeriesMetadata = EMPTY_SERIES_METADATA
    acquisition_number: float = 0
    number: float = 0
    frame_of_reference: str | None = None
    z_span_mm: tuple[float, float] | None = None
    """The z range of an instance that has no ``frames``, if its header states one; see ``io.z_span``."""
    series_key: tuple[object, ...] = ()
    """Equal for all instances of one series of one patient; empty if damage hides the series."""
    frames: tuple[Frame, ...] = ()
    """The frames that are CT slices."""
    mr_frames: tuple[MrFrame, ...] = ()
    """The slices of an MR image, or of an 8-bit volume file, which may be declared to be MR."""
    layout: PixelLayout | None = None
    volume_header: VolumeHeader | None = None
    decompressed_bytes: int = 0
    """Decompressed size up to the end of the pixels if the file is gzipped or deflated, otherwise 0."""
    unusable_reason: Reason | None = None
    """Why the instance is not a usable CT slice, such as "an MR image, not CT"."""
    damage: str | None = None
    """Description of the damage, or None if the file is intact."""
    warnings: tuple[LabelWarning, ...] = ()

    @property
    def is_dicom(self) -> bool:
        """False for a volume file or an array."""
        return bool(self.transfer_syntax or self.sop_uid or self.sop_class_uid)

    @property
    def z_mm(self) -> tuple[float, ...]:
        """The z coordinate of the centre of each frame."""
        return tuple(frame.centre_mm[2] for frame in self.frames)

    @property
    def is_axial(self) -> bool:
        return all(frame.plane.is_axial for frame in self.frames)

    @property
    def is_encapsulated(self) -> bool:
        """Whether the pixel data is available locally and compressed by an image codec."""
        return bool(self.layout and self.layout.fragments)

    @property
    def lacks_geometry(self) -> bool:
        """Whether it is a CT image that is unusable only for lack of position, orientation or spacing."""
        return get_reason_code(self.unusable_reason) == ReasonCode.NO_GEOMETRY

    @property
    def z_range_mm(self) -> tuple[float, float] | None:
        """The z range covered: centres of axial frames, and the full height of other frames."""
        z_values_mm = []
        for frame in self.frames:
            half_height_mm = 0.0 if frame.plane.is_axial else _compute_half_height_mm(frame.plane)
            z_values_mm += [frame.centre_mm[2] - half_height_mm, frame.centre_mm[2] + half_height_mm]
        return (min(z_values_mm), max(z_values_mm)) if z_values_mm else None


def _compute_half_height_mm(plane: Plane) -> float:
    axes = zip(plane.shape, plane.spacing_mm, (plane.y_direction, plane.x_direction), strict=True)
    return sum((n - 1) / 2 * mm * abs(direction[2]) for n, mm, direction in axes)
