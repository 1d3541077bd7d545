"""Series filters, shared by search, statistics, routing rules and the command line.

``Filters`` validates the input and reduces it to a list of ``Criterion``. Each is evaluated here for one
label, and translated to SQL by ``archive.search``.
"""

import datetime
import operator
import re
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from operator import attrgetter
from typing import Annotated, Any, Literal, NamedTuple, Self, get_args

from pydantic import (
    AfterValidator,
    BaseModel,
    BeforeValidator,
    ConfigDict,
    Field,
    ValidationError,
    create_model,
    field_validator,
    model_validator,
)

from bodyrange.errors import BodyrangeError, describe_validation_error
from bodyrange.labels.schema import Coverage, Label, PlaneName, Status
from bodyrange.labels.selection import WRISTS_PART, PartSelector
from bodyrange.models.anatomy import VERTEBRAE

CONTRAST_PHASES = ("arterial", "venous", "late")
COVERAGES: tuple[Coverage, ...] = get_args(Coverage)
EMPTY_TAG = "none"
"""The value of the filter ``stated`` that matches an empty BodyPartExamined."""
MAX_FILTER_VALUES = 64
"""The maximum number of values of one filter. It keeps a query within SQLite's limits."""

_NEGATION_PREFIX = "not_"
_CONJUNCTIVE_FILTERS = ("part", "vertebra")
"""Filters of which every value must match."""
_LOCATION_FILTERS = ("part", "vertebra", "found", "agrees")
"""Filters that imply ``status=located``."""
_ANATOMY_FILTERS = (*_LOCATION_FILTERS, "status", "contrast")


def _set_default_timezone(timestamp: datetime.datetime) -> datetime.datetime:
    return timestamp if timestamp.tzinfo else timestamp.replace(tzinfo=datetime.UTC)


def _normalize_dicom_date(value: object) -> object:
    """Convert a DICOM date (20261231) to ISO format. Pydantic would parse it as a Unix time."""
    if not isinstance(value, str | int):
        return value
    return re.sub(r"^([0-9]{4})([0-9]{2})([0-9]{2})$", r"\1-\2-\3", str(value))


DateFilter = Annotated[datetime.date, BeforeValidator(_normalize_dicom_date)]
TextFilter = Annotated[str, Field(min_length=1, max_length=256, pattern=r"^[^\x00-\x1f]*$")]
TimestampFilter = Annotated[
    datetime.datetime, BeforeValidator(_normalize_dicom_date), AfterValidator(_set_default_timezone)
]
NonNegative = Annotated[float, Field(ge=0, allow_inf_nan=False)]
Count = Annotated[int, Field(ge=0, lt=2**31)]


class FilterFields(BaseModel):
    """The filters, each a tuple of the values that were given. ``Filters`` adds their negations."""

    part: tuple[TextFilter, ...] = Field(
        (),
        description="Series that show any of a part, such as `liver`, `L3`, `T12..L5` or `0.62..0.85`.",
        examples=[["heart"]],
    )
    coverage: tuple[Coverage, ...] = Field((), description="The required coverage of every `part`.")
    vertebra: tuple[TextFilter, ...] = Field(
        (),
        description="Series with this vertebra's centre in view. If no spine was detected, it is estimated "
        "from the label's mapping.",
        examples=[["L3"]],
    )
    contrast: tuple[Literal["none", "arterial", "venous", "late", "enhanced"], ...] = Field(
        (), description="The contrast phase. `enhanced` matches any of the three phases."
    )
    status: tuple[Status, ...] = Field(
        (),
        description="Defaults to `located` if `agrees`, `found`, `vertebra` or a `part` other than wrists "
        "is set or negated; otherwise to any status.",
    )
    found: tuple[TextFilter, ...] = Field(
        (), description="The term for the detected body part, such as `CHEST`.", examples=[["CHEST"]]
    )
    agrees: tuple[bool, ...] = Field((), description="`false` finds series whose BodyPartExamined is wrong.")
    q: tuple[TextFilter, ...] = Field(
        (),
        description="A complete patient ID, accession number, UID or date, or a substring of a description "
        "or file name.",
    )
    study_uid: tuple[TextFilter, ...] = ()
    series_uid: tuple[TextFilter, ...] = ()
    patient_id: tuple[TextFilter, ...] = ()
    accession: tuple[TextFilter, ...] = Field((), description="Exact match.")
    date: tuple[DateFilter, ...] = Field((), description="On this day.")
    date_from: tuple[DateFilter, ...] = Field((), description="On this day or later.")
    date_to: tuple[DateFilter, ...] = Field((), description="On this day or earlier.")
    description: tuple[TextFilter, ...] = Field(
        (), description="A case-insensitive substring of the series or study description."
    )
    file_name: tuple[TextFilter, ...] = Field(
        (), description="A case-insensitive substring of a volume's file name."
    )
    plane: tuple[PlaneName, ...] = Field(
        (), description="The image plane; the nearest one for oblique images."
    )
    min_thickness_mm: tuple[NonNegative, ...] = ()
    max_thickness_mm: tuple[NonNegative, ...] = Field((), description="Limits on the slice thickness.")
    kernel: tuple[TextFilter, ...] = Field(
        (), description="A case-insensitive substring of ConvolutionKernel."
    )
    min_images: tuple[Count, ...] = ()
    max_images: tuple[Count, ...] = Field((), description="Limits on the number of images or frames.")
    min_field_of_view_mm: tuple[NonNegative, ...] = ()
    max_field_of_view_mm: tuple[NonNegative, ...] = Field(
        (), description="Limits on the image width perpendicular to z."
    )
    labelled_from: tuple[TimestampFilter, ...] = ()
    labelled_to: tuple[TimestampFilter, ...] = Field(
        (),
        description="Limits on the time of labelling, such as `2027-01-02T09:30:00Z`. The default time zone"
        " is UTC.",
    )
    bank: tuple[TextFilter, ...] = Field((), description="The ID of the bank that the label was made with.")
    corrected: tuple[bool, ...] = Field((), description="Whether a user has corrected the label.")
    modality: tuple[TextFilter, ...] = Field((), description="Modality, such as `CT`, in any case.")
    manufacturer: tuple[TextFilter, ...] = ()
    model: tuple[TextFilter, ...] = ()
    protocol: tuple[TextFilter, ...] = Field((), description="A case-insensitive substring of that field.")
    station: tuple[TextFilter, ...] = Field((), description="The complete StationName, in any case.")
    image_type: tuple[TextFilter, ...] = Field(
        (), description="One of the values of ImageType, such as `DERIVED`, in any case."
    )
    stated: tuple[TextFilter, ...] = Field(
        (), description="The series' BodyPartExamined, in any case. `none` matches an empty tag."
    )
    warning: tuple[TextFilter, ...] = Field((), description="One of `warning_codes`, such as `gaps`.")
    min_age_years: tuple[NonNegative, ...] = ()
    max_age_years: tuple[NonNegative, ...] = Field(
        (), description="Limits on the patient's age in completed years. Ages over 89 count as 90."
    )
    sex: tuple[Annotated[Literal["F", "M", "O"], BeforeValidator(lambda value: str(value).upper())], ...] = (
        Field((), description="PatientSex: `F`, `M` or `O`.")
    )


FILTER_NAMES = tuple(FilterFields.model_fields)
_NEGATED_FIELD_DEFINITIONS: dict[str, Any] = {
    _NEGATION_PREFIX + name: (field.annotation, Field((), description=f"Excludes what `{name}` matches."))
    for name, field in FilterFields.model_fields.items()
}
_NegatedFields: Any = create_model("_NegatedFields", **_NEGATED_FIELD_DEFINITIONS)


@dataclass(frozen=True)
class Criterion:
    """One test of a label: the filter ``name`` matches any of ``values`` or, if negated, none of them."""

    name: str
    values: tuple[Any, ...]
    is_negated: bool = False
    coverages: tuple[Coverage, ...] = COVERAGES
    """The accepted coverages. Only a ``part`` criterion, which has exactly one value, uses them."""

    @property
    def filter_name(self) -> str:
        """The name as a user writes it, such as ``not_station``."""
        return _NEGATION_PREFIX + self.name if self.is_negated else self.name

    @property
    def is_anatomical(self) -> bool:
        """Whether the result depends on the localization, and not only on the headers."""
        return self.name in _ANATOMY_FILTERS

    def get_actual(self, label: Label) -> Any:
        """Return the value of ``label`` that is tested. For ``part``, it is that part's coverage or None."""
        if self.name != "part":
            return _LABEL_TESTS[self.name].get_actual(label)
        selector = PartSelector.parse(self.values[0])
        if selector.vertebrae and selector.centre_only:
            return "complete" if selector.vertebrae[0] in list_visible_vertebrae(label) else None
        return selector.get_coverage(label)

    def matches(self, label: Label) -> bool:
        actual = self.get_actual(label)
        if self.name == "part":
            return (actual in self.coverages) != self.is_negated
        compare = _LABEL_TESTS[self.name].compare
        return (
            actual is not None and any(compare(value, actual) for value in self.values)
        ) != self.is_negated


class Filters(_NegatedFields, FilterFields):
    """A series must match every filter that is set.

    A filter with several values matches any of them, except ``part`` and ``vertebra``, which must all be in
    view. ``not_NAME`` matches a series that matches none of its values. A null label field matches no filter
    on that field, and so every negated one. Unknown filter names are rejected, because ignoring one would
    select unintended series.
    """

    model_config = ConfigDict(extra="forbid", frozen=True, coerce_numbers_to_str=True)

    @classmethod
    def parse(cls, values: Mapping[str, Any]) -> Self:
        """Validate ``values``, each one value or a list, from a routes file or the command line.

        Raises:
            BodyrangeError: If a filter is unknown or invalid. The message names the filter and the cause.
        """
        try:
            return cls.model_validate(values)
        except ValidationError as error:
            _, message = describe_validation_error(error, cls, "filter")
            raise BodyrangeError("bad_query", message) from None

    @field_validator(*FILTER_NAMES, *_NEGATED_FIELD_DEFINITIONS, mode="before")
    @classmethod
    def _coerce_to_sequence(cls, value: object) -> object:
        if isinstance(value, list) and not 0 < len(value) <= MAX_FILTER_VALUES:
            raise ValueError(f"it takes 1 to {MAX_FILTER_VALUES} values, but has {len(value)}")
        return value if isinstance(value, list | tuple) else (value,)

    @model_validator(mode="after")
    def _validate_part_filters(self) -> Self:
        selectors = [PartSelector.parse(part) for part in (*self.part, *self.get_excluded("part"))][
            : len(self.part)
        ]
        if not selectors and (self.coverage or self.get_excluded("coverage")):
            raise BodyrangeError("bad_query", "The filter coverage requires the filter part.")
        if "complete" not in self._accepted_coverages and any(item.centre_only for item in selectors):
            raise BodyrangeError(
                "bad_query", "coverage=partial is invalid for a vertebra's centre, which is one slice."
            )
        for name in (*self.vertebra, *self.get_excluded("vertebra")):
            if name not in VERTEBRAE:
                raise BodyrangeError("unknown_part", f"{name[:40]!r} is not a vertebra from C2 to S1.")
        return self

    def get_excluded(self, name: str) -> tuple[Any, ...]:
        """Return the values of the negation of the filter ``name``."""
        return getattr(self, _NEGATION_PREFIX + name)

    @property
    def _accepted_coverages(self) -> tuple[Coverage, ...]:
        requested = self.coverage or COVERAGES
        return tuple(
            item for item in COVERAGES if item in requested and item not in self.get_excluded("coverage")
        )

    @property
    def required_parts(self) -> tuple[str, ...]:
        """The parts and vertebrae that must be in view, for ``studies.rank_series``."""
        return (*self.part, *self.vertebra)

    @property
    def needs_wrists(self) -> bool:
        """Whether the labels must be computed with wrist detection."""
        return WRISTS_PART in (*self.part, *self.get_excluded("part"))

    @property
    def criteria(self) -> list[Criterion]:
        """The tests that a label must all pass, including the ``status=located`` that anatomy filters imply.

        Wrist detection is independent of localization, and an isolated arm may be ``uncertain``, so
        ``part=wrists`` matches any status.
        """
        criteria = []
        for name in (name for name in FILTER_NAMES if name != "coverage"):
            for prefix, coverages in (("", self._accepted_coverages), (_NEGATION_PREFIX, COVERAGES)):
                values = getattr(self, prefix + name)
                groups = [(value,) for value in values] if name in _CONJUNCTIVE_FILTERS else [values]
                criteria += [Criterion(name, group, bool(prefix), coverages) for group in groups if group]
        needs_location = any(
            item.name in _LOCATION_FILTERS and item.values != (WRISTS_PART,) for item in criteria
        )
        if needs_location and not self.status and not self.get_excluded("status"):
            criteria.append(Criterion("status", ("located",)))
        return criteria

    def matches(self, label: Label) -> bool:
        """Return whether ``label`` matches every filter. ``archive.search`` has the SQL equivalent."""
        return all(criterion.matches(label) for criterion in self.criteria)

    def matches_metadata(self, label: Label) -> bool:
        """Return whether ``label`` matches the non-anatomy filters, which apply to uncertain series too."""
        return all(criterion.matches(label) for criterion in self.criteria if not criterion.is_anatomical)


def list_visible_vertebrae(label: Label) -> list[str]:
    """Return the detected vertebrae or, if there are none, those that the mapping predicts in view."""
    if label.vertebrae or not label.mapping:
        return list(label.vertebrae)
    low, high = sorted(label.mapping[end][1] for end in (0, -1))
    return [name for name, vertebra in VERTEBRAE.items() if low <= vertebra.coordinate <= high]


def list_contrast_phases(contrast: str) -> tuple[str, ...]:
    """Return the label values that the filter value ``contrast`` matches."""
    return CONTRAST_PHASES if contrast == "enhanced" else (contrast,)


def _get_free_text_fields(label: Label) -> dict[str, Any]:
    identifiers = label.model_dump(include={"study_uid", "series_uid", "patient_id", "accession"})
    return identifiers | label.series.model_dump(
        include={"date", "description", "study_description", "file_name"}
    )


def _matches_free_text(text: str, fields: dict[str, Any]) -> bool:
    with suppress(ValueError):
        if fields["date"] == datetime.date.fromisoformat(text):
            return True
    return (
        text in (fields["study_uid"], fields["series_uid"])
        or _equals_any(text, [fields["patient_id"], fields["accession"]])
        or _is_substring_of_any(
            text, [fields["description"], fields["study_description"], fields["file_name"]]
        )
    )


def _list_folded_texts(texts: str | Sequence[str | None]) -> list[str]:
    return [text.casefold() for text in ([texts] if isinstance(texts, str) else texts) if text]


def _equals_any(expected: str, texts: str | Sequence[str | None]) -> bool:
    return expected.casefold() in _list_folded_texts(texts)


def _is_substring_of_any(substring: str, texts: str | Sequence[str | None]) -> bool:
    return any(substring.casefold() in text for text in _list_folded_texts(texts))


class _LabelTest(NamedTuple):
    get_actual: Callable[[Label], Any]
    compare: Callable[[Any, Any], bool] = operator.eq
    """Called with one value of the filter and the label's value, which is not None."""


def _build_range_tests(minimum_name: str, maximum_name: str, attribute: str) -> dict[str, _LabelTest]:
    return {
        minimum_name: _LabelTest(attrgetter(attribute), operator.le),
        maximum_name: _LabelTest(attrgetter(attribute), operator.ge),
    }


_LABEL_TESTS = {
    **{
        name: _LabelTest(attrgetter(name))
        for name in ("status", "study_uid", "series_uid", "patient_id", "accession", "bank", "corrected")
    },
    **{name: _LabelTest(attrgetter(f"body_part.{name}")) for name in ("found", "agrees")},
    **{name: _LabelTest(attrgetter(f"series.{name}")) for name in ("date", "plane")},
    **{
        name: _LabelTest(attrgetter(f"series.{name}"), _equals_any)
        for name in ("modality", "station", "image_type")
    },
    **{
        name: _LabelTest(attrgetter(f"series.{name}"), _is_substring_of_any)
        for name in ("file_name", "kernel", "manufacturer", "model", "protocol")
    },
    **_build_range_tests("date_from", "date_to", "series.date"),
    **_build_range_tests("labelled_from", "labelled_to", "labelled_at"),
    **_build_range_tests("min_thickness_mm", "max_thickness_mm", "series.thickness_mm"),
    **_build_range_tests("min_images", "max_images", "series.images"),
    **_build_range_tests("min_field_of_view_mm", "max_field_of_view_mm", "series.field_of_view_mm"),
    **_build_range_tests("min_age_years", "max_age_years", "patient.age_years"),
    "sex": _LabelTest(attrgetter("patient.sex")),
    "vertebra": _LabelTest(list_visible_vertebrae, _equals_any),
    "contrast": _LabelTest(attrgetter("contrast"), lambda value, phase: phase in list_contrast_phases(value)),
    "stated": _LabelTest(lambda label: label.body_part.stated or EMPTY_TAG, _equals_any),
    "warning": _LabelTest(attrgetter("warning_codes"), _equals_any),
    "description": _LabelTest(
        attrgetter("series.description", "series.study_description"), _is_substring_of_any
    ),
    "q": _LabelTest(_get_free_text_fields, _matches_free_text),
}
"""How each filter, except ``part`` and ``coverage``, tests a label."""
