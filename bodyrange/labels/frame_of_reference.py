"""Location of a PET, NM, RT dose, segmentation, localizer or spectral map by another series of its study.

Series with one FrameOfReferenceUID share their coordinates. So a *dependent* series, whose pixels cannot be
located, takes the mapping of a *reference* series that was located by its pixels. MR series are both: they
vote on each other's labels.
"""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from itertools import combinations
from typing import Any, Self

import numpy as np

from bodyrange.io.dicom_attributes import is_localizer
from bodyrange.io.patient_key import compute_patient_key, is_same_patient
from bodyrange.io.reasons import ReasonCode, get_reason_code
from bodyrange.label_warnings import LabelWarning
from bodyrange.labels.extent import (
    build_mapping_fields,
    build_parts,
    get_ascending_mapping,
    upgrade_anatomy,
)
from bodyrange.labels.schema import BodyPart, Label, PartInView, Range
from bodyrange.models.anatomy import PARTS, REGIONS, TRUNK_MM
from bodyrange.models.localization.body_part import REGION_TERMS, check_declared_body_part
from bodyrange.models.localization.extent import Extent
lazy from bodyrange.io import Series
lazy from bodyrange.io.z_span import ZSpan

REACH_MM = 50.0
"""How far beyond the ends of the reference its mapping is extrapolated."""
_MAX_DISAGREEMENT_MM, _MAX_DISAGREEMENT_PER_MM = 40.0, 0.25
"""Two references agree within their error bounds, plus this length and this fraction of their distance."""
_TOLERANCE_MM = 3.0
_LENGTH_BIN_MM = 20.0
"""References whose overlaps differ by less are ranked by their other properties."""

_DEPENDENT_REASON_CODES = (ReasonCode.NOT_CT, ReasonCode.NOT_HOUNSFIELD, ReasonCode.LOCALIZER)
_SUSPECT_POSITION_CODES = {"swapped", "no_spacing", "no_orientation", "series_uid_per_slice", "clash"}
_STANDARD_UID_ROOT = "1.2.840.10008."
_OUTVOTED_REASON = "Other MR series of the study with the same frame of reference place this one elsewhere."

BEYOND_REFERENCE_WARNING = LabelWarning(
    "beyond_reference",
    f"The series extends over {REACH_MM:g} mm beyond the series that locates it. "
    "Its mapping and parts cover only the range that they share.",
)
MR_REFERENCE_WARNING = LabelWarning(
    "mr_reference", "The series is located by an MR series, so a request for a part returns all of it."
)


@dataclass(frozen=True)
class FrameMember:
    """One series in a frame of reference."""

    label: Label
    patient_key: str | None
    """None if the series' identifiers have expired."""
    z_span_mm: ZSpan | None
    """The series' z range if it is a dependent series, otherwise None."""

    @classmethod
    def from_series(cls, series: Series, label: Label) -> Self:
        return cls(label, compute_patient_key(series.patient), compute_dependent_span(series, label))


def get_frame_uid(series: Series) -> str | None:
    """Return the FrameOfReferenceUID that all instances of ``series`` state, unless it is a placeholder."""
    instances = [instance for instance in series.instances if instance.frames] or series.instances
    uids = {instance.frame_of_reference for instance in instances}
    if len(uids) != 1 or not (uid := uids.pop()) or not series.study_uid:
        return None
    is_placeholder = (
        uid == series.study_uid or uid.startswith(_STANDARD_UID_ROOT) or len(set(uid) - {"."}) < 2
    )
    return None if is_placeholder else uid


def compute_dependent_span(series: Series, label: Label | None = None) -> ZSpan | None:
    """Return the z range of ``series`` if other series may change its ``label``, otherwise None."""
    if label and label.z_mm and _is_mr_voter(label):
        return label.z_mm.bottom, label.z_mm.top
    if series.stack or get_reason_code(series.unsupported_reason) not in _DEPENDENT_REASON_CODES:
        return None
    spans_mm = [instance.z_span_mm for instance in series.instances if instance.z_span_mm]
    if not spans_mm or len(spans_mm) < len(series.instances):
        return None
    bottom, top = min(span[0] for span in spans_mm), max(span[1] for span in spans_mm)
    # An anonymiser or a converter may give every slice the same position.
    return (bottom, top) if bottom < top or len(spans_mm) == 1 else None


def is_localizer_label(label: Label) -> bool:
    """Return whether ``label`` is of a CT localizer, which shows its parts only in projection."""
    return label.series.modality == "CT" and is_localizer("\\".join(label.series.image_type or ()))


def locate_by_frame(dependent: FrameMember, members: Sequence[FrameMember]) -> Label:
    """Return the label of ``dependent``, located by the best reference among ``members`` if there is one.

    Args:
        dependent: The series to locate, with the label from its own pixels.
        members: Every known series with the same FrameOfReferenceUID, in any study.
    """
    label, span_mm = dependent.label, dependent.z_span_mm
    if not (label.status == "unsupported" or _is_mr_voter(label)) or not (span_mm and dependent.patient_key):
        return label
    references = [
        member.label
        for member in members
        if member.label.study_uid == label.study_uid
        and member.patient_key
        and _is_reference(member.label)
        # An MR and a CT come from different scanners, whatever their UIDs say.
        and (label.series.modality != "MR" or member.label.series.modality == "MR")
    ]
    if not references or _is_uid_reused(dependent.patient_key, members):
        return label
    if label.status == "located":
        return label if _has_majority(label, references) else _mark_outvoted(label)
    if label.status == "uncertain":
        references = [reference for reference in references if _has_majority(reference, references)]
    overlapping = [reference for reference in references if _compute_overlap_mm(reference, span_mm) >= 0]
    # The guess of an uncertain MR series must not contradict the references either.
    mapped_labels = [*references, label] if label.mapping else references
    if not overlapping or not all(do_mappings_agree(*pair) for pair in combinations(mapped_labels, 2)):
        return label
    reference = max(overlapping, key=lambda reference: _rank_reference(reference, span_mm))
    return label.model_copy(update=_build_fields(label, upgrade_anatomy(reference), span_mm))


def do_mappings_agree(first: Label, second: Label) -> bool:
    """Return whether two labels in one frame of reference describe the same position of the patient."""
    mappings = [get_ascending_mapping(label) for label in (first, second)]
    centres_mm = [float(mapping.z_mm[[0, -1]].mean()) for mapping in mappings]
    coordinates = [float(mapping.to_coordinate(np.mean(centres_mm))) for mapping in mappings]
    tolerance_mm = _MAX_DISAGREEMENT_MM + _MAX_DISAGREEMENT_PER_MM * np.ptp(centres_mm)
    error_mm = np.hypot(first.error_mm or 0, second.error_mm or 0)
    return first.corrected != second.corrected or bool(
        TRUNK_MM * np.ptp(coordinates) <= tolerance_mm + error_mm
    )


def _is_mr_voter(label: Label) -> bool:
    """Return whether ``label`` comes from MR pixels, whose positions are not suspect."""
    return (
        label.series.modality == "MR"
        and label.status != "unsupported"
        and not label.corrected
        and _SUSPECT_POSITION_CODES.isdisjoint(label.warning_codes)
    )


def _has_majority(label: Label, references: Sequence[Label]) -> bool:
    return 2 * sum(do_mappings_agree(label, reference) for reference in references) > len(references)


def _mark_outvoted(label: Label) -> Label:
    body_part = label.body_part.model_copy(update={"agrees": None, "in_view": None})
    return label.model_copy(
        update={"status": "uncertain", "reason": _OUTVOTED_REASON, "body_part": body_part}
    )


def _is_reference(label: Label) -> bool:
    return (
        label.located_by == "pixels"
        and bool(label.mapping)
        and not label.acquisitions
        and _SUSPECT_POSITION_CODES.isdisjoint(label.warning_codes)
    )


def _is_uid_reused(patient_key: str, members: Sequence[FrameMember]) -> bool:
    """Return whether another patient, or scans in several studies, have the UID, as after anonymisation.

    A dependent series in another study proves nothing: radiotherapy objects reuse the planning CT's UID.
    """
    scanned_study_uids = {member.label.study_uid for member in members if member.label.located_by == "pixels"}
    return len(scanned_study_uids) > 1 or not all(
        is_same_patient(patient_key, member.patient_key) for member in members if member.patient_key
    )


def _get_mapped_span(label: Label) -> ZSpan:
    assert label.mapping
    return label.mapping[0][0], label.mapping[-1][0]


def _compute_overlap_mm(reference: Label, span_mm: ZSpan) -> float:
    bottom, top = _get_mapped_span(reference)
    return min(top, span_mm[1]) - max(bottom, span_mm[0])


def _rank_reference(reference: Label, span_mm: ZSpan) -> tuple[Any, ...]:
    return (
        reference.series.modality != "MR",
        reference.corrected,
        round(_compute_overlap_mm(reference, span_mm) / _LENGTH_BIN_MM),
        "projection" not in reference.warning_codes,
        -(reference.error_mm or 0),
        reference.series_uid or "",
    )


def _build_fields(label: Label, reference: Label, span_mm: ZSpan) -> dict[str, Any]:
    """Return the fields that the dependent series ``label``, with the z range ``span_mm``, gets from ``reference``."""
    reference_bottom, reference_top = _get_mapped_span(reference)
    bottom, top = max(span_mm[0], reference_bottom - REACH_MM), min(span_mm[1], reference_top + REACH_MM)
    extent = Extent.from_mapping(get_ascending_mapping(reference).resize(bottom, top), reference.error_mm)
    known_levels_mm = {name: z for name, z in reference.landmarks.items() if name in extent.levels_mm}
    extent = replace(extent, levels_mm=extent.levels_mm | known_levels_mm)
    parts, warnings = _build_parts(reference, extent), list(label.warnings)
    if reference.series.modality == "MR":
        parts = {name: part for name, part in parts.items() if name in REGIONS or name in reference.parts}
        warnings.append(MR_REFERENCE_WARNING)
    declared_part = label.body_part.stated
    if (bottom, top) == span_mm:
        term, (low, high) = extent.choose_term(), extent.mapping.coordinates[[0, -1]].tolist()
        if label.series.modality == "MR" and reference.body_part.found not in REGION_TERMS:
            term = reference.body_part.found or term  # Such as LSPINE, which the levels alone do not imply.
        agreement = check_declared_body_part(declared_part, term, (low, high))
        body_part = BodyPart(found=term, stated=declared_part, **agreement)
    else:  # The term would describe only a part of the series.
        body_part = BodyPart(stated=declared_part)
        warnings.append(BEYOND_REFERENCE_WARNING)
    vertebrae = {name: centre for name, centre in reference.vertebrae.items() if bottom <= centre[2] <= top}
    return build_mapping_fields(extent) | {
        "status": "located",
        "located_by": "frame_of_reference",
        "reason": None,
        "z_mm": Range(bottom=round(span_mm[0], 2), top=round(span_mm[1], 2)),
        "error_mm": reference.error_mm,
        "body_part": body_part,
        "parts": parts,
        "landmarks": {name: z for name, z in reference.landmarks.items() if bottom <= z <= top},
        "vertebrae": vertebrae,
        "numbering": reference.numbering if vertebrae else None,
        "wrists": reference.wrists and [w for w in reference.wrists if bottom <= w.position_mm[2] <= top],
        "warnings": warnings,
    }


def _build_parts(reference: Label, extent: Extent) -> dict[str, PartInView]:
    """Return the reference's parts within ``extent``, and estimates from the mapping for any others there.

    The reference may lack a part only because its field of view is narrower or shorter.
    """
    estimates = build_parts(extent)
    bottom, top = extent.mapping.z_mm[[0, -1]].round(2).tolist()
    reference_bottom, reference_top = _get_mapped_span(reference)
    parts = {
        name: part.model_copy(update={"coverage": "partial"})
        for name, part in estimates.items()
        if name not in reference.parts
    }
    for name, part in reference.parts.items():
        low, high = part.z_mm.bottom, part.z_mm.top
        if estimate := estimates.get(name):  # A part that reaches an end of the reference may continue.
            low = min(low, estimate.z_mm.bottom) if low <= reference_bottom + _TOLERANCE_MM else low
            high = max(high, estimate.z_mm.top) if high >= reference_top - _TOLERANCE_MM else high
        if low > top or high < bottom:
            continue
        is_inside = bottom - _TOLERANCE_MM <= part.z_mm.bottom and part.z_mm.top <= top + _TOLERANCE_MM
        is_complete = part.coverage == "complete" and (
            is_inside or bool(estimate and estimate.coverage == "complete")
        )
        box = part.box_mm
        if box and (z_mm := (max(box.z[0], bottom), min(box.z[1], top))) != box.z:
            box = box.model_copy(update={"z": z_mm}) if z_mm[0] < z_mm[1] else None
        changes = {"z_mm": Range(bottom=max(low, bottom), top=min(high, top)), "box_mm": box}
        parts[name] = part.model_copy(update=changes | {"coverage": "complete" if is_complete else "partial"})
    return {name: parts[name] for name in (*PARTS, *reference.parts) if name in parts}
