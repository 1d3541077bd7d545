"""The ``Label`` model and its components: the single definition of the result for a series.

Class and field names are public: they appear in the JSON output, in OpenAPI and in the database.
"""

import datetime
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Annotated, Any, Literal, Self

from pydantic import (
    BaseModel,
    ConfigDict,
    Field,
    PlainSerializer,
    PlainValidator,
    PrivateAttr,
    SerializationInfo,
    WithJsonSchema,
    computed_field,
)

from bodyrange.errors import BodyrangeError
from bodyrange.label_warnings import LabelWarning
from bodyrange.models.anatomy import ORGAN_SIDES, PARTS
from bodyrange.models.terms import TERMS
lazy from bodyrange.io.reasons import Reason, ReasonCode
lazy from bodyrange.models.features.histogram_stack import HistogramStack
lazy from bodyrange.models.localization.body_part import check_declared_body_part
lazy from bodyrange.models.volume import OrientedVolume, Volume

Status = Literal["located", "uncertain", "unsupported"]
LocatedBy = Literal["pixels", "frame_of_reference"]
Coverage = Literal["complete", "partial"]
Contrast = Literal["none", "arterial", "venous", "late"]
Numbering = Literal["sure", "unsure"]
Method = Literal["default", "paper", "dtw"]
PlaneName = Literal["axial", "coronal", "sagittal"]

MAX_AGE_YEARS = 90
"""Higher ages are rare enough to identify a patient."""

_STORAGE_CONTEXT = "stored"


def _parse_warning(value: Any) -> LabelWarning:
    """Parse a stored warning (a dict) or a warning from the public JSON (only its message)."""
    if isinstance(value, dict):
        return LabelWarning(**value)
    return value if isinstance(value, LabelWarning) else LabelWarning("other", str(value))


def _serialize_warning(warning: LabelWarning, info: SerializationInfo) -> Any:
    return vars(warning) if info.context == _STORAGE_CONTEXT else str(warning)


def _parse_reason(value: Any) -> str:
    """Parse a stored reason (a dict with a code) or a reason that is only text."""
    if isinstance(value, dict):
        return Reason(ReasonCode(value["code"]), value["text"])
    if not isinstance(value, str):
        raise ValueError(f"reason must be a string, not {type(value).__name__}")
    return value


def _serialize_reason(reason: str, info: SerializationInfo) -> Any:
    if info.context == _STORAGE_CONTEXT and isinstance(reason, Reason):
        return {"code": reason.code, "text": str(reason)}
    return str(reason)


_ReasonField = Annotated[
    str,
    PlainValidator(_parse_reason),
    PlainSerializer(_serialize_reason),
    WithJsonSchema({"type": "string"}),
]
_WarningField = Annotated[
    LabelWarning,
    PlainValidator(_parse_warning),
    PlainSerializer(_serialize_warning),
    WithJsonSchema({"type": "string"}),
]


class _FrozenModel(BaseModel):
    model_config = ConfigDict(frozen=True)


class Range(_FrozenModel):
    """Values at the slice with the lowest z and at the slice with the highest z."""

    bottom: float
    top: float


class BodyPart(_FrozenModel):
    """The detected body part, compared with the series' BodyPartExamined."""

    found: str | None = Field(None, description="The DICOM defined term for the detected body part.")
    stated: str | None = Field(None, description="The series' BodyPartExamined.")
    agrees: bool | None = Field(
        None,
        description="Whether the `stated` part makes up most of the scan or is mostly in view; null if "
        "unknown.",
    )
    in_view: bool | None = Field(
        None, description="Whether any of the `stated` part is in view; null if unknown."
    )
    site_term: str | None = Field(
        None, description="The site's term for `found`, if `BODYRANGE_TERMS` defines one."
    )

    @property
    def is_contradicted(self) -> bool:
        """Whether none of the declared part is in view. In release 0.1.0, ``agrees=False`` meant this."""
        return self.agrees is False and not self.in_view


class Box(_FrozenModel):
    """The minimum and maximum along each axis of the DICOM patient coordinate system."""

    x: tuple[float, float]
    y: tuple[float, float]
    z: tuple[float, float]


class PartInView(_FrozenModel):
    """An organ or region that the series shows."""

    coverage: Coverage = Field(
        description="`complete` if the entire part is in view, in x and y too; otherwise `partial`."
    )
    z_mm: Range = Field(
        description="The z range to retrieve, including a safety margin and clipped to the scan."
    )
    box_mm: Box | None = Field(
        None,
        description="The `{x, y, z}` bounding box of the visible organ, without a margin; null if it was "
        "not detected.",
    )
    cut_sideways: bool = Field(
        False, description="Whether the part extends beyond the field of view in x or y."
    )


class Wrist(_FrozenModel):
    """A detected wrist."""

    position_mm: tuple[float, float, float] = Field(description="x, y and z in DICOM's patient system.")
    score: float


class Acquisition(_FrozenModel):
    """One continuous pass of the table, or one isolated image."""

    images: int
    z_mm: Range = Field(description="The z range according to the headers.")
    offset_mm: float | None = Field(
        description="The offset from the z in its headers to the label's z; null if unknown."
    )


class Match(_FrozenModel):
    """A prototype of the bank and its distance from the series."""

    prototype: str
    distance: float


class Patient(_FrozenModel):
    """The patient's age and sex from the headers. Missing attributes are null."""

    age_years: int | None = Field(
        None,
        description="Completed years, from PatientAge or else from the birth date. Ages over 89 are given "
        "as 90.",
    )
    sex: str | None = Field(None, description="PatientSex: `F`, `M` or `O`.")


class SeriesFacts(_FrozenModel):
    """Series metadata from the headers. Missing attributes are null."""

    number: int | None = None
    description: str | None = None
    study_description: str | None = Field(
        None, description="SeriesNumber, SeriesDescription and StudyDescription."
    )
    date: datetime.date | None = Field(
        None, description="The series date, or the study date if it is missing."
    )
    plane: PlaneName | None = Field(None, description="The image plane; the nearest one for oblique images.")
    thickness_mm: float | None = Field(
        None, description="SliceThickness, or the slice spacing if it is missing."
    )
    kernel: str | None = Field(None, description="ConvolutionKernel.")
    images: int | None = Field(None, description="The number of images, counting each frame as one.")
    field_of_view_mm: float | None = Field(None, description="The image width perpendicular to z.")
    file_name: str | None = Field(None, description="The file name, for a volume file only.")
    modality: str | None = Field(None, description="Modality, such as `CT`.")
    manufacturer: str | None = None
    model: str | None = Field(None, description="Manufacturer and ManufacturerModelName.")
    station: str | None = None
    institution: str | None = Field(None, description="StationName and InstitutionName.")
    protocol: str | None = Field(None, description="ProtocolName.")
    image_type: tuple[str, ...] | None = Field(None, description="The values of ImageType.")
    kvp: float | None = Field(None, description="The peak tube voltage in kV.")
    pixel_spacing_mm: tuple[float, float] | None = Field(
        None, description="The spacing between rows and between columns."
    )


@dataclass(frozen=True)
class PreviewRenderer:
    """Holds the function that renders a label in a notebook, and excludes it from label equality."""

    render: Callable[[Label], bytes | None] | None = field(default=None, compare=False)


class Label(_FrozenModel):
    """The body region that one series shows. z is the DICOM patient z at the centre of a slice."""

    study_uid: str | None = None
    series_uid: str | None = Field(None, description="The UIDs from the headers.")
    source: str | None = Field(None, description="The path that was labelled; null in the service.")
    patient_id: str | None = None
    accession: str | None = Field(
        None,
        description="From the headers. For an upload, patient ID and accession number expire with the pixel"
        " data.",
    )
    labelled_at: datetime.datetime | None = Field(
        None, description="In UTC. A correction does not change it."
    )
    patient: Patient = Field(Patient(), description="The patient's age and sex, from the headers.")
    series: SeriesFacts = Field(SeriesFacts(), description="Series metadata from the headers.")
    status: Status = Field(
        description="`located`; `uncertain`: a best estimate that is never written into tags or used to "
        "exclude slices; or `unsupported`: neither a CT volume in Hounsfield units nor MR."
    )
    located_by: LocatedBy | None = Field(
        None,
        description="`pixels`, or `frame_of_reference` if the range comes from another series of the "
        "study. Null unless the series is `located`.",
    )
    reason: _ReasonField | None = Field(None, description="Why the series is uncertain or unsupported.")
    z_mm: Range | None = Field(None, description="z at the centres of the lowest and the highest slice.")
    body_coordinates: Range | None = Field(
        None,
        description="The body coordinates of those two slices: 0 is the top of the pubic symphysis, 1 the "
        "medial clavicle heads. `bottom` is the larger if the header swaps head and feet. Null "
        "for an arm, which can lie at any level.",
    )
    mapping: list[tuple[float, float]] | None = Field(
        None,
        description="`[z, body coordinate]` knots of a piecewise linear mapping, sorted by z. Null for an "
        "arm.",
    )
    error_mm: float | None = Field(
        None,
        description="A 90% bound on the mean error at the two ends of the scan. Null after a correction.",
    )
    body_part: BodyPart = Field(
        BodyPart(), description="The detected term, compared with the series' BodyPartExamined."
    )
    parts: dict[str, PartInView] = Field({}, description="Each organ and region in view, by name.")
    landmarks: dict[str, float] = Field({}, description="z of each landmark in view.")
    vertebrae: dict[str, tuple[float, float, float]] = Field(
        {}, description="`[x, y, z]` of the centre of each vertebral body in view, from C2 to S1."
    )
    numbering: Numbering | None = Field(
        None,
        description="`sure`, or `unsure` if the vertebra numbering may be off by one; null without "
        "vertebrae.",
    )
    contrast: Contrast | None = Field(
        None, description="The phase of intravenous contrast; null if it is uncertain."
    )
    wrists: list[Wrist] | None = Field(
        None, description="`{position_mm, score}` of each wrist. Null unless wrist detection was requested."
    )
    acquisitions: list[Acquisition] = Field(
        [], description="Empty unless the header positions of some images are shifted or unusable."
    )
    warnings: list[_WarningField] = Field(
        [], description="Messages about missing slices, damaged files and similar problems."
    )
    matches: list[Match] = Field([], description="`{prototype, distance}` of the closest prototypes.")
    method: Method = Field("default", description="The matching method.")
    bank: str | None = Field(None, description="The ID of the bank that was used.")
    anatomy: int = Field(
        1,
        description="The version of the anatomy table. Version 1 has four organs and no vertebrae, and "
        "version 2 no left or right parts.",
    )
    corrected: bool = Field(False, description="Whether a user has corrected the landmarks.")

    @computed_field(description="The code of each of `warnings`, in the same order.")  # type: ignore[prop-decorator]
    @property
    def warning_codes(self) -> list[str]:
        return [warning.code for warning in self.warnings]

    @computed_field(description="The scan length below and above each complete part.")  # type: ignore[prop-decorator]
    @property
    def over_ranging_mm(self) -> dict[str, Range]:
        if self.status != "located" or self.z_mm is None:
            return {}
        return {
            name: Range(
                bottom=round(max(0.0, min(bounds_mm) - self.z_mm.bottom), 1),
                top=round(max(0.0, self.z_mm.top - max(bounds_mm)), 1),
            )
            for name, part in self.parts.items()
            if part.coverage == "complete" and (bounds_mm := self._get_part_bounds_mm(name))
        }

    def _get_part_bounds_mm(self, name: str) -> tuple[float, float] | None:
        """Return the best estimate of the z bounds of part ``name``, without a margin."""
        part, box = PARTS.get(name), self.parts[name].box_mm
        if part and {part.bottom, part.top} <= self.landmarks.keys() and not (box and name in ORGAN_SIDES):
            return self.landmarks[part.bottom], self.landmarks[part.top]
        return box.z if box else None

    _preview_renderer: PreviewRenderer = PrivateAttr(default_factory=PreviewRenderer)

    def model_post_init(self, context: Any) -> None:
        self._normalize_located_by()

    def model_copy(self, *, update: Mapping[str, Any] | None = None, deep: bool = False) -> Self:
        label = super().model_copy(update=update, deep=deep)
        label._normalize_located_by()
        return label

    def _normalize_located_by(self) -> None:
        """Keep ``located_by`` consistent with ``status``. It defaults to ``pixels``."""
        vars(self)["located_by"] = (self.located_by or "pixels") if self.status == "located" else None

    def _repr_png_(self) -> bytes | None:
        return self._preview_renderer.render(self) if self._preview_renderer.render else None

    def with_preview(self, render: Callable[[Label], bytes | None]) -> Label:
        """Return a copy that a notebook displays as the PNG returned by ``render``."""
        label = self.model_copy()
        label._preview_renderer = PreviewRenderer(render)
        return label

    def to_stored_json(self) -> str:
        """Serialize for the database, with the codes of the reason and warnings, and no computed fields."""
        return self.model_dump_json(context=_STORAGE_CONTEXT, exclude={"over_ranging_mm", "warning_codes"})

    def with_warning(self, warning: LabelWarning) -> Label:
        return self.model_copy(update={"warnings": [*self.warnings, warning]})

    def strip_file_names(self) -> Label:
        """Return a copy whose warnings contain no file names."""
        return self.model_copy(
            update={"warnings": [warning.without_file_name() for warning in self.warnings]}
        )

    def strip_identifiers(self) -> Label:
        """Return a copy without the fields that could identify a patient, except the UIDs."""
        cleared = dict.fromkeys(
            ("description", "study_description", "date", "file_name", "station", "institution")
        )
        changes = {"source": None, "patient_id": None, "accession": None, "patient": Patient()}
        return self.strip_file_names().model_copy(
            update=changes | {"series": self.series.model_copy(update=cleared)}
        )

    @property
    def reason_code(self) -> ReasonCode | None:
        """Why a series is ``unsupported``. It is stored, but is not in the public JSON."""
        return self.reason.code if isinstance(self.reason, Reason) else None

    @property
    def direction(self) -> int:
        """1 if z increases towards the head; −1 if the header swaps head and feet."""
        coordinate_range = self.body_coordinates
        return -1 if coordinate_range and coordinate_range.bottom > coordinate_range.top else 1

    @property
    def unsided_parts(self) -> dict[str, PartInView]:
        """``parts`` without the sides of paired organs, for overviews that already show each pair."""
        return {name: part for name, part in self.parts.items() if name not in ORGAN_SIDES}

    @property
    def wrist_parts(self) -> dict[str, PartInView]:
        """The ``wrists`` entry of ``parts``, if any. It is the only one not derived from landmarks."""
        return {name: part for name, part in self.parts.items() if name == "wrists"}


# Dataclasses evaluate their annotations, but not the value of a type alias. This keeps the Numba import lazy.
type _Stack = HistogramStack


@dataclass(frozen=True)
class LabellingResult:
    """A label with the feature stack and the volume that it was computed from, where available."""

    label: Label
    stack: _Stack | None = None
    volume: Volume | None = None
    mr_volumes: Sequence[OrientedVolume] = ()


def validate_site_terms(site_terms: Mapping[str, str]) -> None:
    """Raise ``BodyrangeError`` if a key of ``site_terms`` is not a known BodyPartExamined term."""
    if unknown_terms := sorted(site_terms.keys() - TERMS.keys()):
        message = f"BODYRANGE_TERMS: {unknown_terms[0]} is not a known term. Valid terms: {', '.join(TERMS)}."
        raise BodyrangeError("bad_setting", message)


def apply_site_terms(label: Label, site_terms: Mapping[str, str]) -> Label:
    """Return ``label`` with ``body_part.site_term`` set.

    If the declared BodyPartExamined is a site-specific term, it is translated to the standard terms to
    compute ``agrees`` and ``in_view``.

    Args:
        label: The label to translate.
        site_terms: The site's BodyPartExamined values by standard term (``BODYRANGE_TERMS``).
    """
    body_part, coordinate_range = label.body_part, label.body_coordinates
    changes: dict[str, object] = {"site_term": site_terms.get(body_part.found or "")}
    standard_terms = [
        standard_term
        for standard_term, site_term in site_terms.items()
        if site_term == (body_part.stated or "").strip().upper()
    ]
    if standard_terms and body_part.agrees is None and label.status == "located":
        declared_part = body_part.found if body_part.found in standard_terms else " ".join(standard_terms)
        changes |= check_declared_body_part(
            declared_part,
            body_part.found,
            (coordinate_range.bottom, coordinate_range.top) if coordinate_range else None,
        )
    return label.model_copy(update={"body_part": body_part.model_copy(update=changes)})
