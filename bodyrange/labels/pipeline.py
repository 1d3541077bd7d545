"""The labelling pipeline. Every entry point (HTTP, DIMSE, CLI, library) calls ``label_series``.

It locates each acquisition, adds the fields that come from the headers, and then downgrades the label
if the reader reported problems with the pixel values or the geometry.
"""

from dataclasses import replace
from datetime import UTC, datetime
from functools import partial
from pathlib import PurePosixPath
from typing import Any

import numpy as np

from bodyrange.concurrency import blas
from bodyrange.errors import UnsupportedSeriesError
from bodyrange.label_warnings import SWAPPED_WARNING, YOUNG_CHILD_WARNING, LabelWarning
from bodyrange.labels.acquisitions import label_acquisitions
from bodyrange.labels.extent import build_landmarks, build_mapping_fields, build_parts
from bodyrange.labels.mr import label_mr_volumes
from bodyrange.labels.schema import (
    MAX_AGE_YEARS,
    BodyPart,
    Box,
    Label,
    LabellingResult,
    Match,
    Method,
    PartInView,
    Patient,
    PlaneName,
    Range,
    SeriesFacts,
    Wrist,
)
from bodyrange.models.anatomy import REGIONS, TABLE_VERSION, TRUNK_MM
from bodyrange.models.atlas.pipeline import AtlasFindings
from bodyrange.models.features.patient import trim_blank_slices
from bodyrange.models.localization.bank import Bank
from bodyrange.models.localization.body_part import check_declared_body_part
from bodyrange.models.localization.estimate import (
    Estimate,
    choose_arm_term,
    is_arm_candidate,
)
from bodyrange.models.localization.extent import Extent
from bodyrange.models.locator.ct import localize_ct
from bodyrange.models.volume import PIXEL_MM, STEP_MM, Volume
lazy from bodyrange.io import Series
lazy from bodyrange.io.instance import Plane
lazy from bodyrange.models.wrists import PART_MARGIN_MM, WristDetection, WristDetector, find_wrists

_PROJECTION_SLAB_MM = 25.0
"""Typical slab thickness of a projection (MIP or similar). Few headers declare it."""
_DISQUALIFYING_WARNING_CODES = ("clipped", "scale")
"""Warnings that make a label ``uncertain``."""
_EXPLANATORY_WARNING_CODES = ("no_spacing", "projection", "clipped_mildly")
"""Warnings that become the ``reason`` of a label that is already ``uncertain``."""
_TRUNK_SCALE_RANGE = 0.87, 1.15
"""Minimum and maximum ratio of an adult's trunk length to the mean."""
_FIELD_OF_VIEW_RANGE_MM = 60, 900

_ADULT_AGE_YEARS, _MIN_VALIDATED_AGE_YEARS = 18, 12
_MIN_VALIDATED_BODY_SCALE = 0.77
"""Where the age is unknown, a smaller body is taken for a young child's."""


def label_series(
    series: Series,
    bank: Bank,
    *,
    method: Method = "default",
    wrists: bool = False,
    wrist_detector: WristDetector | None = None,
    threads: int | None = None,
) -> LabellingResult:
    """Read the required slices of ``series`` and label it.

    Args:
        series: The series to label. One that is neither a CT volume nor MR gets an ``unsupported`` label.
        bank: The prototypes to match against.
        method: The matching method.
        wrists: Whether to detect wrists and report them in the label.
        wrist_detector: A custom detector, or None for the shipped one.
        threads: Maximum number of threads for reading slices, or None for the default.

    Raises:
        BodyrangeError: If the pixel data cannot be read.
    """
    label_acquisition = partial(
        _label_acquisition,
        bank=bank,
        method=method,
        wrists=wrists,
        wrist_detector=wrist_detector,
        threads=threads,
    )
    with blas.limit_to_one_thread():
        if series.mr_stacks:
            result = _label_mr_series(series, _make_base_label(series, bank, method), threads)
        else:
            result = label_acquisitions(series, label_acquisition)
    label = result.label.model_copy(update=build_header_fields(series))
    return replace(result, label=_apply_input_warnings(label, series))


def _make_base_label(series: Series, bank: Bank, method: Method) -> Label:
    return Label(
        study_uid=series.study_uid,
        series_uid=series.series_uid,
        source=series.source,
        labelled_at=datetime.now(UTC).replace(microsecond=0),
        status="unsupported",
        body_part=BodyPart(stated=series.declared_body_part),
        method=method,
        bank=bank.id,
        anatomy=TABLE_VERSION,
    )


def _label_mr_series(series: Series, label: Label, threads: int | None) -> LabellingResult:
    """Complete the base ``label``. A series whose header says that it shows no anatomy is not located."""
    volumes, warnings = series.read_mr(threads)
    label = label.model_copy(update={"warnings": warnings})
    if not series.non_anatomical_type:
        return LabellingResult(label_mr_volumes(label, volumes), mr_volumes=volumes)
    z_mm = np.concatenate([volume.corners_mm[:, 2] for volume in volumes])
    changes = {
        "status": "uncertain",
        "reason": f"The series is {series.non_anatomical_type}, which is not located by its pixels.",
        "z_mm": _make_range_mm(z_mm.min(), z_mm.max()),
    }
    return LabellingResult(label.model_copy(update=changes), mr_volumes=volumes)


def _label_acquisition(
    series: Series,
    bank: Bank,
    method: Method,
    wrists: bool,
    wrist_detector: WristDetector | None,
    threads: int | None,
) -> LabellingResult:
    """Label the slice stack of ``series`` as a single acquisition."""
    label = _make_base_label(series, bank, method).model_copy(update={"wrists": [] if wrists else None})
    needs_full_resolution = wrists or not bank.feature_config.is_planar
    try:
        volume, warnings = series.read(PIXEL_MM if needs_full_resolution else STEP_MM, threads)
    except UnsupportedSeriesError as error:
        return LabellingResult(label.model_copy(update={"reason": error.message}))
    volume, trimming_warnings = _trim_volume(volume)
    estimate = localize_ct(volume, bank, method)
    detections: list[WristDetection] = []
    if wrists or is_arm_candidate(estimate):
        detections = find_wrists(
            volume if needs_full_resolution else series.read(PIXEL_MM, threads)[0], wrist_detector
        )
    if term := choose_arm_term(estimate, volume, has_wrist=bool(detections)):
        fields, estimate = _build_arm_fields(term, series.declared_body_part), Estimate(estimate.stack, None)
    else:
        fields = _build_estimate_fields(estimate, series.declared_body_part)
    label = label.model_copy(
        update={
            "status": "uncertain" if estimate.uncertainty_reason else "located",
            "reason": estimate.uncertainty_reason,
            "z_mm": _make_range_mm(*volume.z_mm[[0, -1]]),
            "error_mm": estimate.error_mm and round(estimate.error_mm, 1),
            "warnings": [*warnings, *trimming_warnings, *_collect_warnings(estimate, series.age_years)],
            "matches": [
                Match(prototype=name, distance=round(distance, 3)) for name, distance in estimate.matches
            ],
            **fields,
        }
    )
    if label.mapping and _is_young_child(estimate, series.age_years):
        label = _remove_unvalidated_findings(label)
    return LabellingResult(
        _add_wrists(label, volume, detections) if wrists else label, estimate.stack, volume
    )


def _trim_volume(volume: Volume) -> tuple[Volume, list[LabelWarning]]:
    """Remove the blank slices at the ends of ``volume``, with a warning if there are any."""
    trimmed = trim_blank_slices(volume)
    if len(trimmed.z_mm) == len(volume.z_mm):
        return volume, []
    length_mm = np.ptp(volume.z_mm) - np.ptp(trimmed.z_mm)
    message = f"{length_mm:.0f} mm at the ends of the scan show no patient, and are not part of its range."
    return trimmed, [LabelWarning("blank_slices", message)]


def _is_young_child(estimate: Estimate, age_years: float | None) -> bool:
    if age_years is None:
        return not estimate.uncertainty_reason and estimate.body_scale < _MIN_VALIDATED_BODY_SCALE
    return age_years < _MIN_VALIDATED_AGE_YEARS


def _remove_unvalidated_findings(label: Label) -> Label:
    """Return the label of a young child: it has regions and a term, but no organs and no sure numbering."""
    changes = {
        "parts": {name: part for name, part in label.parts.items() if name in REGIONS},
        "numbering": label.numbering and "unsure",
    }
    return label.model_copy(update=changes).with_warning(YOUNG_CHILD_WARNING)


def _build_arm_fields(term: str, declared_part: str | None) -> dict[str, Any]:
    """Return the label fields for an arm, which can lie at any level and so has no body coordinates."""
    return {
        "body_part": BodyPart(
            found=term, stated=declared_part, **check_declared_body_part(declared_part, term, None)
        )
    }


def _build_estimate_fields(estimate: Estimate, declared_part: str | None) -> dict[str, Any]:
    """Return the label fields that ``estimate`` supports: fewer, the less confident it is."""
    if not estimate.extent:
        return {}
    fields = _build_extent_fields(
        estimate.extent, declared_part, is_confident=not estimate.uncertainty_reason
    )
    if not estimate.has_minimal_support:
        return {name: fields[name] for name in ("body_coordinates", "mapping")}
    return (
        fields
        if estimate.uncertainty_reason
        else fields | _build_atlas_fields(estimate.findings, fields["parts"])
    )


def _build_atlas_fields(atlas_result: AtlasFindings, parts: dict[str, PartInView]) -> dict[str, Any]:
    boxes = {
        name: Box(**dict(zip("xyz", box_mm.round(1).tolist(), strict=True)))
        for name, box_mm in atlas_result.boxes_mm.items()
    }
    vertebrae = {
        name: tuple(centre_mm.round(1).tolist()) for name, centre_mm in atlas_result.vertebrae_mm.items()
    }
    return {
        "parts": {name: part.model_copy(update={"box_mm": boxes.get(name)}) for name, part in parts.items()},
        "vertebrae": vertebrae,
        "numbering": None if not vertebrae else "sure" if atlas_result.is_numbering_certain else "unsure",
        "contrast": atlas_result.contrast,
    }


def _build_extent_fields(extent: Extent, declared_part: str | None, *, is_confident: bool) -> dict[str, Any]:
    fields = build_mapping_fields(extent)
    coordinate_range = fields["body_coordinates"].bottom, fields["body_coordinates"].top
    agreement = check_declared_body_part(
        declared_part if is_confident else None, extent.choose_term(), coordinate_range
    )
    return fields | {
        "body_part": BodyPart(found=extent.choose_term(), stated=declared_part, **agreement),
        "parts": build_parts(extent),
        "landmarks": build_landmarks(extent),
    }


def _add_wrists(label: Label, volume: Volume, detections: list[WristDetection]) -> Label:
    wrists = [
        Wrist(position_mm=np.round(detection.position_mm, 1).tolist(), score=round(detection.score, 3))
        for detection in detections
    ]
    parts = dict(label.parts)
    if levels_mm := [wrist.position_mm[2] for wrist in wrists]:
        full_range_mm = np.array([min(levels_mm) - PART_MARGIN_MM, max(levels_mm) + PART_MARGIN_MM])
        visible_range_mm = np.clip(full_range_mm, *volume.z_mm[[0, -1]])
        parts["wrists"] = PartInView(
            coverage="complete" if all(visible_range_mm == full_range_mm) else "partial",
            z_mm=_make_range_mm(*visible_range_mm),
        )
    return label.model_copy(update={"wrists": wrists, "parts": parts})


def _collect_warnings(estimate: Estimate, age_years: float | None) -> list[LabelWarning]:
    warnings = []
    if estimate.extent and estimate.extent.direction < 0:
        warnings.append(SWAPPED_WARNING)
    if estimate.quarter_turns:
        degrees = 180 if estimate.quarter_turns == 2 else 90
        warnings.append(
            LabelWarning(
                "turned",
                f"The patient lies turned by about {degrees}° from the orientation that the header states.",
            )
        )
    if age_years is not None and age_years < _ADULT_AGE_YEARS:
        warnings.append(
            LabelWarning(
                "child",
                "The patient is a child, but the bank is of adults: the estimate may be less accurate.",
            )
        )
    return warnings


def _make_range_mm(bottom: float, top: float) -> Range:
    return Range(bottom=round(float(bottom), 2), top=round(float(top), 2))


def build_header_fields(series: Series) -> dict[str, Any]:
    """Return the label fields that come from the headers: the patient's and ``series``."""
    metadata, stack = series.metadata, series.stack or next(iter(series.mr_stacks), None)
    plane, spacing_mm = None, None
    image_count = sum(max(1, len(instance.frames or instance.mr_frames)) for instance in series.instances)
    if stack and series.instances[0].is_dicom:
        plane, spacing_mm, _ = stack.get_slice_geometry()
    elif stack:
        plane, spacing_mm, image_count = stack.infer_slice_geometry()
    thickness_mm = metadata.thickness_mm or spacing_mm
    series_fields = SeriesFacts(
        number=metadata.number,
        description=metadata.description,
        study_description=metadata.study_description,
        date=metadata.date,
        plane=_get_plane_name(plane) if plane else None,
        thickness_mm=round(thickness_mm, 3) if thickness_mm else None,
        kernel=metadata.kernel,
        images=image_count,
        field_of_view_mm=round(_compute_field_of_view_mm(plane), 1) if plane else None,
        file_name=_get_volume_file_name(series),
        modality=metadata.modality,
        manufacturer=metadata.manufacturer,
        model=metadata.model,
        station=metadata.station,
        institution=metadata.institution,
        protocol=metadata.protocol,
        image_type=metadata.image_type or None,
        kvp=metadata.kvp,
        pixel_spacing_mm=(round(plane.spacing_mm[0], 4), round(plane.spacing_mm[1], 4)) if plane else None,
    )
    age_years = None if series.age_years is None else min(int(series.age_years), MAX_AGE_YEARS)
    return {
        "patient_id": series.patient.id,
        "accession": metadata.accession,
        "patient": Patient(age_years=age_years, sex=series.patient.sex),
        "series": series_fields,
    }


def _get_plane_name(plane: Plane) -> PlaneName:
    if plane.is_axial:
        return "axial"
    return "coronal" if abs(plane.normal[1]) >= abs(plane.normal[0]) else "sagittal"


def _compute_field_of_view_mm(plane: Plane) -> float:
    """Return the longer side of an axial image, or the side of a reformat that is perpendicular to z."""
    height_mm, width_mm = (count * mm for count, mm in zip(plane.shape, plane.spacing_mm, strict=True))
    if plane.is_axial:
        return max(height_mm, width_mm)
    return height_mm if abs(plane.x_direction[2]) > abs(plane.y_direction[2]) else width_mm


def _get_volume_file_name(series: Series) -> str | None:
    """Return the file name if ``series`` is a single non-DICOM volume file, otherwise None."""
    if len(series.instances) != 1 or series.instances[0].is_dicom:
        return None
    path = PurePosixPath(series.instances[0].file.name)
    # Unnamed inputs have placeholder names without a suffix, such as "upload".
    return path.name if path.suffix else None


def _apply_input_warnings(label: Label, series: Series) -> Label:
    """Downgrade ``label`` according to the reader's warnings, and report the root cause as its reason."""
    warnings_by_code = {warning.code: warning for warning in label.warnings}
    if "projection" in warnings_by_code:
        label = _add_projection_margins(label)
    reasons: list[str] = [
        warnings_by_code[code] for code in _DISQUALIFYING_WARNING_CODES if code in warnings_by_code
    ]
    if label.status == "located" and "no_spacing" in warnings_by_code and not _has_plausible_scale(label):
        reasons.append(warnings_by_code["no_spacing"])
    if label.status == "uncertain":
        reasons += [warnings_by_code[code] for code in _EXPLANATORY_WARNING_CODES if code in warnings_by_code]
        reasons = reasons or _check_field_of_view(label)
    if reasons:
        body_part_changes: dict[str, None] = {"agrees": None, "in_view": None}
        if "no_spacing" in warnings_by_code and not label.mapping:
            # Arms are recognised by size, so a trunk with too small a spacing looks like one.
            body_part_changes["found"] = None
        changes = {
            "status": "uncertain",
            "reason": " ".join(reasons),
            "warnings": [warning for warning in label.warnings if warning not in reasons],
            "body_part": label.body_part.model_copy(update=body_part_changes),
            "contrast": None,
        }
        return label.model_copy(update=changes)
    if (
        label.status == "uncertain"
        and series.stack
        and series.stack.slices[0].frame.plane.spacing_mm == (1, 1)
    ):
        spacing_hint = "The pixel spacing is exactly 1 mm, as in a header that has lost it."
        return label.model_copy(update={"reason": f"{label.reason} {spacing_hint}"})
    return label


def _add_projection_margins(label: Label) -> Label:
    """Widen the part ranges and ``error_mm`` by the slab thickness.

    A projection shows bright organs beyond their bounds and hides the bounds of dark ones.
    """
    if not label.z_mm or label.error_mm is None:
        return label
    parts = {}
    for name, part in label.parts.items():
        bottom = max(part.z_mm.bottom - _PROJECTION_SLAB_MM, label.z_mm.bottom)
        top = min(part.z_mm.top + _PROJECTION_SLAB_MM, label.z_mm.top)
        parts[name] = part.model_copy(update={"z_mm": Range(bottom=round(bottom, 2), top=round(top, 2))})
    changes = {
        "error_mm": round(label.error_mm + _PROJECTION_SLAB_MM, 1),
        "parts": parts,
        "numbering": label.numbering and "unsure",
        "contrast": None,
    }
    return label.model_copy(update=changes)


def _has_plausible_scale(label: Label) -> bool:
    """Return whether the scan's length in z is consistent with the anatomy that it covers."""
    if not label.z_mm or not (coordinate_range := label.body_coordinates):
        return False
    expected_length_mm = abs(coordinate_range.top - coordinate_range.bottom) * TRUNK_MM
    return (
        _TRUNK_SCALE_RANGE[0] * expected_length_mm
        < label.z_mm.top - label.z_mm.bottom
        < _TRUNK_SCALE_RANGE[1] * expected_length_mm
    )


def _check_field_of_view(label: Label) -> list[str]:
    """Return a reason if the field of view is implausible, otherwise an empty list."""
    field_mm = label.series.field_of_view_mm
    if not field_mm or _FIELD_OF_VIEW_RANGE_MM[0] < field_mm < _FIELD_OF_VIEW_RANGE_MM[1]:
        return []
    return [f"By the pixel spacing in the header, the images are {field_mm:.0f} mm wide: check its units."]
