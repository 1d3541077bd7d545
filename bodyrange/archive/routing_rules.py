"""Routing rules, which select series by their labels and choose the images to send."""

import hashlib
import math
import re
from collections.abc import Iterator, Sequence
from functools import cached_property
from typing import Annotated, Any, Literal, NamedTuple, Self

from pydantic import (
    AliasChoices,
    BaseModel,
    BeforeValidator,
    ConfigDict,
    Field,
    field_validator,
    model_validator,
)

from bodyrange.errors import BodyrangeError
from bodyrange.io import dicom_attributes
from bodyrange.labels.filters import COVERAGES, Filters, TextFilter
from bodyrange.labels.schema import BodyPart, Label
from bodyrange.labels.selection import FrameSelection, PartSelector, select_frames
from bodyrange.labels.studies import rank_series
from bodyrange.store.labels import CurrentLabel
from bodyrange.store.tables import Origin

SEND_ALL, SEND_PRIORS = "all", "priors"
MIN_DEFAULT_AGE_YEARS = 12
"""A younger patient matches only a route that asks for children."""

_ADULT_AGE_YEARS = 18
_DIMSE_SENDER_PREFIX = "dicom:"
_PROJECTION_DESCRIPTION_PATTERN = re.compile(r"(?<![A-Z])(MIP|MINIP)(?![A-Z])", re.IGNORECASE)
"""Some scanners name a projection only in SeriesDescription."""
_THICKNESS_SIGNS = {"thinnest": 1, "thickest": -1}
_ENUMERATED_FILTERS = ("found", "modality", "image_type", "stated", "warning", "station")
"""Text filters that compare complete identifiers or codes, so a comma in a value is a mistyped list."""


def _coerce_to_list(value: Any) -> Any:
    return value if isinstance(value, list) else [value]


def _split_at_commas(value: Any) -> Any:
    """Convert ``"CT1, CT2"``, alone or in a list, to a list of its items."""
    return [
        item.strip() if isinstance(item, str) else item
        for text in _coerce_to_list(value)
        for item in (text.split(",") if isinstance(text, str) else [text])
    ]


def _parse_preference(value: Any) -> Any:
    if isinstance(value, dict):
        return Filters.parse(value)
    if not (isinstance(value, str) and value in _THICKNESS_SIGNS):
        raise ValueError('each preference must be "thinnest", "thickest" or a table of filters')
    return value


type OneOrMore[Item] = Annotated[list[Item], BeforeValidator(_coerce_to_list), Field(min_length=1)]
Preference = Annotated[str | Filters, BeforeValidator(_parse_preference)]


class RouteCondition(Filters):
    """The ``when`` table of a route: search filters and an optional list of senders."""

    sender: OneOrMore[TextFilter] | None = Field(
        None, validation_alias=AliasChoices("sender", "ae_title", "calling_ae_title")
    )
    """Calling AE titles, or the names of the tokens that send by STOW-RS."""

    @field_validator(
        "sender", *_ENUMERATED_FILTERS, *(f"not_{name}" for name in _ENUMERATED_FILTERS), mode="before"
    )
    @classmethod
    def _split_lists(cls, value: Any) -> Any:
        return _split_at_commas(value)


class ConditionResult(NamedTuple):
    """One condition of a route, evaluated for one series."""

    filter: str
    expected: Any
    actual: Any
    passed: bool
    is_anatomical: bool = False
    """Whether the result depends on the localization, and so is unreliable for an uncertain label."""


class SkipDecision(NamedTuple):
    """The decision to skip a series that might match a route, because its label is not reliable."""

    reason: str


class Route(BaseModel):
    """One ``[[route]]`` table. The field names are the keys of the routes file."""

    model_config = ConfigDict(extra="forbid", frozen=True)

    name: TextFilter
    when: RouteCondition = RouteCondition()
    send: TextFilter
    """A part name, ``all`` or ``priors``."""
    margin_mm: float = Field(0, ge=0, allow_inf_nan=False)
    max_priors: int = Field(2, ge=1)
    to: OneOrMore[TextFilter]
    sources: OneOrMore[Origin] = ["received"]
    uncertain: Literal["skip", "send"] = "skip"
    include: OneOrMore[Literal["projections", "children"]] = []
    per_study: Literal["all", "best"] = "all"
    prefer: OneOrMore[Preference] = []
    study_quiet_s: float | None = Field(None, ge=0, allow_inf_nan=False)

    @model_validator(mode="after")
    def _validate_dependent_keys(self) -> Self:
        if self.send not in (SEND_ALL, SEND_PRIORS):
            PartSelector.parse(self.send)
        for key, is_applicable, requirement in (
            ("max_priors", self.send == SEND_PRIORS, 'send = "priors"'),
            ("prefer", self.per_study == "best", 'per_study = "best"'),
            ("study_quiet_s", self.per_study == "best", 'per_study = "best"'),
        ):
            if key in self.model_fields_set and not is_applicable:
                raise BodyrangeError("bad_routes", f"The key {key} requires {requirement}.")
        return self

    @property
    def part_selector(self) -> PartSelector | None:
        return None if self.send in (SEND_ALL, SEND_PRIORS) else PartSelector.parse(self.send, self.margin_mm)

    @cached_property
    def digest(self) -> str:
        """Identifies the keys that decide which images of a series are sent."""
        definition = self.model_dump_json(exclude_defaults=True, exclude={"to", "sources", "study_quiet_s"})
        return hashlib.sha256(definition.encode()).hexdigest()[:32]

    def check_conditions(self, label: Label | None, sender: str | None) -> list[ConditionResult]:
        """Evaluate the stated and the default conditions. Without a ``label``, only ``sender`` can be tested."""
        results = []
        if senders := self.when.sender:
            sender = sender and sender.removeprefix(_DIMSE_SENDER_PREFIX)
            results.append(ConditionResult("sender", _unwrap_single(senders), sender, sender in senders))
        if label:
            label = self._get_routed_label(label)
            results += [*self._check_filters(label), *self._check_defaults(label), *self._check_send(label)]
        return results

    def accepts_prior(self, label: Label) -> bool:
        """Return whether a prior meets the conditions on modality and projections. No others apply to it."""
        names = ("modality", "not_modality", "projection")
        return all(result.passed for result in self.check_conditions(label, None) if result.filter in names)

    def _get_routed_label(self, label: Label) -> Label:
        """Return ``label``, as ``unsupported`` for a CT localizer or spectral map unless ``image_type`` is set.

        Their modality is CT, so a route that expects CT volumes would otherwise match them.
        """
        if label.located_by != "frame_of_reference" or label.series.modality != "CT" or self.when.image_type:
            return label
        fields = ("body_coordinates", "mapping", "parts", "landmarks", "vertebrae")
        changes = {name: Label.model_fields[name].default for name in fields}
        return label.model_copy(
            update=changes | {"status": "unsupported", "body_part": BodyPart(stated=label.body_part.stated)}
        )

    def _check_filters(self, label: Label) -> Iterator[ConditionResult]:
        for criterion in self.when.criteria:
            expected, actual, passed = (
                _unwrap_single(criterion.values),
                criterion.get_actual(label),
                criterion.matches(label),
            )
            if criterion.filter_name == "part" and criterion.coverages != COVERAGES:
                yield ConditionResult("part", expected, actual, actual is not None, True)
                yield ConditionResult("coverage", _unwrap_single(criterion.coverages), actual, passed, True)
            else:
                yield ConditionResult(
                    criterion.filter_name, expected, actual, passed, criterion.is_anatomical
                )

    def _check_defaults(self, label: Label) -> Iterator[ConditionResult]:
        """Yield the conditions that exclude other modalities, projections and children unless asked for."""
        when, modality, age_years = self.when, label.series.modality, label.patient.age_years
        if not any(criterion.name == "modality" for criterion in when.criteria):
            # A volume file and a label of release 0.2.0 state no modality, and are supported only as CT.
            is_ct = modality == "CT" if modality else label.status != "unsupported"
            yield ConditionResult("modality", "CT", modality, is_ct)
        if not self._includes_projections():
            is_projection = "projection" in label.warning_codes or bool(
                _PROJECTION_DESCRIPTION_PATTERN.search(label.series.description or "")
            )
            yield ConditionResult("projection", False, is_projection, not is_projection)
        if not self._includes_children():
            is_child = (
                "child" in label.warning_codes if age_years is None else age_years < MIN_DEFAULT_AGE_YEARS
            )
            yield ConditionResult("min_age_years", MIN_DEFAULT_AGE_YEARS, age_years, not is_child)

    def _includes_projections(self) -> bool:
        when = self.when
        return (
            "projections" in self.include
            or "projection" in when.warning
            or dicom_attributes.is_projection({"ImageType": " ".join(when.image_type)})
            or any(map(_PROJECTION_DESCRIPTION_PATTERN.search, when.description))
        )

    def _includes_children(self) -> bool:
        when = self.when
        return (
            "children" in self.include
            or "child" in when.warning
            or any(criterion.name == "min_age_years" for criterion in when.criteria)
            or any(age_years <= _ADULT_AGE_YEARS for age_years in when.max_age_years)
        )

    def _check_send(self, label: Label) -> Iterator[ConditionResult]:
        if (part_selector := self.part_selector) is None:
            return
        if part_selector.centre_only and self.when.plane != ("axial",):
            yield ConditionResult("plane", "axial", label.series.plane, label.series.plane in ("axial", None))
        yield ConditionResult(
            "send", self.send, coverage := part_selector.get_coverage(label), coverage is not None, True
        )

    def select_images(
        self, current_label: CurrentLabel | None, sender: str | None, incomplete_reason: str | None
    ) -> FrameSelection | SkipDecision | None:
        """Decide which images of a series this route sends. For ``priors``, it selects all of the series' own.

        Args:
            current_label: The series' label, or None if labelling failed.
            sender: The principal that sent the series, if it was received.
            incomplete_reason: Why the series may be incomplete, if it may.

        Returns:
            The images to send, a ``SkipDecision``, or None if the route does not match.
        """
        results = self.check_conditions(current_label.label if current_label else None, sender)
        if not all(result.passed for result in results if not result.is_anatomical):
            return None
        if current_label is None:
            return SkipDecision("The series could not be labelled.")
        label, when = self._get_routed_label(current_label.label), self.when
        if label.status == "uncertain" and when.status != ("unsupported",):
            if self.uncertain == "send" or ("uncertain" in when.status and when.matches(label)):
                return select_all_images(current_label)
            return SkipDecision(f"The label is uncertain. {label.reason or ''}".strip())
        if label.status != "located":
            return select_all_images(current_label) if self.send == SEND_ALL and when.matches(label) else None
        if incomplete_reason and self.uncertain == "skip":  # The missing instances may show the part.
            return SkipDecision(f"The series may be incomplete. {incomplete_reason}")
        return self._select_part(current_label) if when.matches(label) else None

    def _select_part(self, current_label: CurrentLabel) -> FrameSelection | SkipDecision | None:
        if (part_selector := self.part_selector) is None:
            return select_all_images(current_label)
        if part_selector.centre_only and not any(current_label.instances.values()):
            return None
        if not (
            selection := select_frames(current_label.label, part_selector, current_label.instances)
        ).frames:
            return None
        return (
            SkipDecision(selection.warning) if selection.warning and self.uncertain == "skip" else selection
        )

    def choose_best_label(self, labels: Sequence[Label]) -> Label:
        """Return the best of a study's matching ``labels``: by ``prefer``, then by ``rank_series``, then the first."""
        parts = dict.fromkeys([*self.when.required_parts, *([self.send] if self.part_selector else [])])

        def get_sort_key(label: Label) -> list[float]:
            return [label.status != "located", *(_score_preference(item, label) for item in self.prefer)]

        return min(rank_series(labels, list(parts)), key=get_sort_key)


def _score_preference(preference: str | Filters, label: Label) -> float:
    """Return a value that is lower for a label that meets ``preference`` better."""
    if isinstance(preference, Filters):
        return not preference.matches(label)
    thickness_mm = label.series.thickness_mm
    return _THICKNESS_SIGNS[preference] * thickness_mm if thickness_mm else math.inf


def _unwrap_single(values: Sequence[Any]) -> Any:
    return values[0] if len(values) == 1 else list(values)


def select_all_images(current_label: CurrentLabel) -> FrameSelection:
    """Select every frame of every instance that ``current_label`` covers."""
    return FrameSelection(select_frames(None, PartSelector(SEND_ALL), current_label.instances).frames)
