"""Comparison of labels across series: the summary of a study, and the ranking of prior series."""

import datetime
from collections.abc import Iterable, Mapping, Sequence
from typing import Self

from pydantic import BaseModel, Field

from bodyrange.labels.extent import get_ascending_mapping, get_coordinate_overlap
from bodyrange.labels.frame_of_reference import is_localizer_label
from bodyrange.labels.schema import Coverage, Label, SeriesFacts
from bodyrange.labels.selection import PartSelector
from bodyrange.models.anatomy import LANDMARKS, TRUNK_MM
from bodyrange.models.array_types import Span
from bodyrange.models.localization.body_part import REGION_TERMS, choose_region_term

_MAX_COORDINATE_GAP = 0.05
"""Series closer than this, in body coordinates, count as contiguous: their bounds are estimates."""
_MEAN_LEVELS_MM = {name: TRUNK_MM * landmark.coordinate for name, landmark in LANDMARKS.items()}
_NEAR_COMPLETE_FRACTION = 0.9

_MIN_OVERLAP_MM = 20.0
"""Less overlap is within the labels' error. This also excludes single bolus-tracking slices."""
_OVERLAP_SATURATION = 0.9
"""More overlap does not raise the score, so a few millimetres cannot outweigh similarity and age."""
_SIMILARITY_WEIGHT = 0.4
_PENALTY_PER_YEAR = 0.005
_UNKNOWN_SIMILARITY = 0.5
"""The similarity of an attribute that only one of the two labels has."""


class StudyTerm(BaseModel):
    """The body part terms of a study."""

    found: str | None = Field(
        description="The DICOM term for the longest contiguous body range that the series cover."
    )
    site_term: str | None = Field(
        description="The site's term for `found`, if `BODYRANGE_TERMS` defines one."
    )
    terms: list[str] = Field(
        description="The term of every contiguous range, longest first, such as a head and a pelvis."
    )


class PartInStudy(BaseModel):
    """The series of a study that show one part."""

    coverage: Coverage = Field(description="The best coverage of any one series.")
    best: str = Field(description="The first of `series`.")
    series: list[str] = Field(description="The UIDs of the series that show the part, best first.")


class Study(BaseModel):
    """A summary of a study's labels. Only located series contribute to `body_part` and `parts`."""

    study_uid: str | None
    patient_id: str | None
    accession: str | None
    date: datetime.date | None = Field(description="The date of the earliest series.")
    body_part: StudyTerm
    parts: dict[str, PartInStudy]
    series: list[Label] = Field(description="Sorted by series number.")
    left_out: list[str] = Field(
        description="Excluded series with this study UID: those of another patient, and uploads."
    )

    @classmethod
    def from_labels(
        cls, labels: Sequence[Label], excluded_uids: list[str], site_terms: Mapping[str, str]
    ) -> Self:
        """Summarize the labels of one study.

        Args:
            labels: The label of each series; at least one.
            excluded_uids: Series that have the study's UID but are not part of the summary.
            site_terms: The site's BodyPartExamined values by standard term.
        """
        located = [label for label in labels if label.status == "located" and not is_localizer_label(label)]
        terms = _collect_study_terms([label for label in located if label.located_by == "pixels"])
        main_term = terms[0] if terms else None
        part_names = dict.fromkeys(name for label in located for name in label.parts)
        return cls(
            study_uid=labels[0].study_uid,
            patient_id=next(filter(None, (label.patient_id for label in labels)), None),
            accession=next(filter(None, (label.accession for label in labels)), None),
            date=min(filter(None, (label.series.date for label in labels)), default=None),
            body_part=StudyTerm(found=main_term, site_term=site_terms.get(main_term or ""), terms=terms),
            parts={name: _summarize_part(name, located) for name in part_names},
            series=sorted(labels, key=lambda label: (label.series.number is None, label.series.number)),
            left_out=excluded_uids,
        )


def _summarize_part(name: str, labels: Sequence[Label]) -> PartInStudy:
    candidates = rank_series([label for label in labels if name in label.parts], [name])
    uids = [str(label.series_uid) for label in candidates]
    return PartInStudy(coverage=candidates[0].parts[name].coverage, best=uids[0], series=uids)


def rank_series(labels: Sequence[Label], parts: Sequence[str] = ()) -> list[Label]:
    """Sort the ``labels`` of one study, best first, for showing all of ``parts``. The sort is stable.

    It prefers a series that is located by its pixels and is neither MR nor a projection, then complete coverage,
    near-maximal coverage, axial images, thin slices and a small field of view.
    Without ``parts``, coverage is the scan's length.
    """
    selectors = [PartSelector.parse(part) for part in parts]

    def get_length_mm(label: Label) -> float:
        if not selectors:
            return _get_scan_length_mm(label) if label.status == "located" else 0.0
        ranges_mm = filter(None, (selector.get_z_range_mm(label) for selector in selectors))
        return sum(top - bottom for bottom, top in ranges_mm)

    def count_incomplete_parts(label: Label) -> int:
        return sum(selector.get_coverage(label) != "complete" for selector in selectors) if selectors else 1

    max_length_mm = max(
        (get_length_mm(label) for label in labels if count_incomplete_parts(label)), default=0
    )

    def get_sort_key(label: Label) -> tuple[object, ...]:
        metadata, incomplete_count = label.series, count_incomplete_parts(label)
        return (
            label.status != "located",
            label.located_by != "pixels",
            metadata.modality == "MR",
            "projection" in label.warning_codes,
            incomplete_count,
            incomplete_count > 0 and get_length_mm(label) < _NEAR_COMPLETE_FRACTION * max_length_mm,
            metadata.plane not in ("axial", None),
            metadata.thickness_mm or float("inf"),
            metadata.field_of_view_mm or float("inf"),
        )

    return sorted(labels, key=get_sort_key)


def _collect_study_terms(labels: Sequence[Label]) -> list[str]:
    """Return one term per contiguous body range, longest first, followed by the terms of any arms."""
    sorted_labels = sorted((label for label in labels if label.body_coordinates), key=_get_coordinate_span)
    groups: list[list[Label]] = []
    for label in sorted_labels:
        if (
            groups
            and _get_coordinate_span(label)[0] <= _get_combined_span(groups[-1])[1] + _MAX_COORDINATE_GAP
        ):
            groups[-1].append(label)
        else:
            groups.append([label])
    groups.sort(key=lambda group: _get_span_length(_get_combined_span(group)), reverse=True)
    arm_terms = [label.body_part.found for label in labels if not label.body_coordinates]
    return list(dict.fromkeys(filter(None, [*map(_choose_group_term, groups), *arm_terms])))


def _choose_group_term(group: Sequence[Label]) -> str | None:
    """Return the term for a contiguous ``group`` of series.

    If a series covers nearly the full range, use its term, preferring a region term to that of a narrow
    field of view. Otherwise derive the term from the combined range.
    """
    group_span = _get_combined_span(group)
    dominant_labels = [
        label
        for label in group
        if _get_span_length(_get_coordinate_span(label))
        >= _NEAR_COMPLETE_FRACTION * _get_span_length(group_span)
    ]
    if dominant_labels:
        best = max(
            dominant_labels,
            key=lambda label: (
                label.body_part.found in REGION_TERMS,
                _get_span_length(_get_coordinate_span(label)),
            ),
        )
        return best.body_part.found
    terms = {label.body_part.found for label in group}
    if len(terms) == 1 and not terms & REGION_TERMS:
        return terms.pop()
    if all(str(term).endswith("SPINE") for term in terms):
        return "SPINE"
    return choose_region_term(_MEAN_LEVELS_MM, TRUNK_MM * group_span[0], TRUNK_MM * group_span[1])


def _get_coordinate_span(label: Label) -> Span:
    assert label.body_coordinates
    bounds = label.body_coordinates.bottom, label.body_coordinates.top
    return min(bounds), max(bounds)


def _get_combined_span(labels: Sequence[Label]) -> Span:
    return min(_get_coordinate_span(label)[0] for label in labels), max(
        _get_coordinate_span(label)[1] for label in labels
    )


def _get_span_length(span: Span) -> float:
    return span[1] - span[0]


class Prior(Label):
    """The label of an earlier series, with its overlap and similarity to the current one."""

    overlap: float = Field(
        description="The fraction of the current series' length that this series also covers."
    )
    overlap_mm: float
    likeness: float = Field(
        description="Similarity from 0 to 1 in plane, slice thickness, field of view, contrast and kernel."
    )


def rank_priors(label: Label, candidates: Iterable[Label]) -> list[Prior]:
    """Return the ``candidates`` that overlap the located ``label``, best first. The sort is stable."""
    length_mm, priors = _get_scan_length_mm(label), []
    for candidate in candidates:
        is_usable = candidate.status == "located" and not is_localizer_label(candidate)
        overlap_mm = _compute_overlap_mm(label, candidate) if is_usable else None
        if overlap_mm is not None and overlap_mm >= min(_MIN_OVERLAP_MM, length_mm / 2):
            metrics = {
                "overlap": round(min(1.0, overlap_mm / length_mm), 2) if length_mm else 1.0,
                "overlap_mm": round(overlap_mm, 1),
                "likeness": round(_compute_similarity(label, candidate), 2),
            }
            priors.append(Prior(**dict(candidate), **metrics))

    def get_sort_key(prior: Prior) -> tuple[bool, float]:
        # A volume file that was not declared as MR has no modality, and is CT.
        is_same_modality = (prior.series.modality or "CT") == (label.series.modality or "CT")
        is_comparable = is_same_modality and prior.located_by == label.located_by
        return not is_comparable, -_score_prior(label, prior)

    return sorted(priors, key=get_sort_key)


def _get_scan_length_mm(label: Label) -> float:
    return label.z_mm.top - label.z_mm.bottom if label.z_mm else 0.0


def _compute_overlap_mm(label: Label, other: Label) -> float | None:
    """Return the overlap in the z of ``label``. Two arms have no mapping and count as fully overlapping."""
    if not label.mapping and not other.mapping:
        return min(_get_scan_length_mm(label), _get_scan_length_mm(other))
    if (overlap := get_coordinate_overlap(label, other)) is None:
        return None
    bottom_mm, top_mm = get_ascending_mapping(label).to_z_mm(overlap)
    return float(top_mm - bottom_mm)


def _compute_similarity(label: Label, other: Label) -> float:
    metadata, other_metadata = label.series, other.series
    weighted = (
        (3, _compare_categories(metadata.plane, other_metadata.plane)),
        (2, _compare_categories(label.contrast, other.contrast)),
        (2, _compare_sizes(metadata.thickness_mm, other_metadata.thickness_mm)),
        (2, _compare_sizes(metadata.field_of_view_mm, other_metadata.field_of_view_mm)),
        (1, _compare_categories(metadata.kernel, other_metadata.kernel)),
    )
    return sum(weight * similarity for weight, similarity in weighted) / sum(weight for weight, _ in weighted)


def _compare_categories(first: str | None, second: str | None) -> float:
    if first == second:
        return 1.0
    return 0.0 if first and second else _UNKNOWN_SIMILARITY


def _compare_sizes(first: float | None, second: float | None) -> float:
    return min(first, second) / max(first, second) if first and second else _UNKNOWN_SIMILARITY


def _score_prior(label: Label, prior: Prior) -> float:
    overlap = min(1.0, prior.overlap / _OVERLAP_SATURATION)
    years = _get_time_between(label.series, prior.series) / datetime.timedelta(days=365)
    return overlap * (1 - _SIMILARITY_WEIGHT * (1 - prior.likeness)) - _PENALTY_PER_YEAR * years


def _get_time_between(later: SeriesFacts, earlier: SeriesFacts) -> datetime.timedelta:
    return later.date - earlier.date if later.date and earlier.date else datetime.timedelta()
