"""Labelling of a series that contains several acquisitions.

Each acquisition is located separately, and the label is their union. The label uses the z of the
*reference* acquisition: the longest one that can be located. If the pixel data shows that another
acquisition's positions are shifted against it (for example, after the table was re-zeroed), that
acquisition gets a z offset.
"""

from collections.abc import Callable
from dataclasses import replace

import numpy as np

from bodyrange.errors import UnreadableSeriesError
from bodyrange.io.series import has_different_anatomy_at_one_position, is_same_anatomy
from bodyrange.io.stacks import MIN_ACQUISITION_SLICES, Slice, SliceStack, build_stack, split_acquisitions
from bodyrange.label_warnings import LabelWarning
from bodyrange.labels.extent import get_ascending_mapping
from bodyrange.labels.schema import Acquisition, BodyPart, Label, LabellingResult, PartInView, Range
lazy from bodyrange.io import Series

type AcquisitionLabeller = Callable[[Series], LabellingResult]
"""A function that labels a series whose slice stack is a single acquisition."""

_LENGTH_BIN_MM = 10.0
"""Lengths are rounded to this bin before sorting, so the first of similarly long acquisitions wins."""
_MIN_EXTENSION_MM = 2.0
"""Minimum distance past an end of the reference acquisition for a slice to extend it."""
_MIN_SHARED_LANDMARKS = 3
"""Minimum number of landmarks or vertebrae in both acquisitions to measure an offset from them."""
_SPINE_TOLERANCE_MM, _ORGAN_TOLERANCE_MM = 4.0, 15.0
"""Smaller offsets are attributed to estimation error or breathing, and the header positions are kept."""
_HALF_VERTEBRA_HEIGHT_MM = 15.0
_DATA_LOSS_CODES = ("damaged_file", "gaps")
_DUPLICATE_POSITION_REASON = (
    "Different images share one position, so their order is unknown. Check their ImagePositionPatient."
)


def label_acquisitions(series: Series, label_acquisition: AcquisitionLabeller) -> LabellingResult:
    """Split ``series`` into acquisitions, label each with ``label_acquisition``, and merge the results."""
    if series.stack is None or series.unsupported_reason:
        return label_acquisition(series)
    stacks = split_acquisitions(series.stack)
    if stacks and len(stacks) > 1:
        return _merge_acquisitions(series, stacks, label_acquisition)
    result = label_acquisition(series)
    if stacks is None and result.volume and has_different_anatomy_at_one_position(series, series.stack):
        return replace(result, label=_mark_slice_order_unknown(result.label))
    return result


def _merge_acquisitions(
    series: Series, stacks: list[SliceStack], label_acquisition: AcquisitionLabeller
) -> LabellingResult:
    """Label the union of ``stacks`` in the z of the reference acquisition."""
    reference_index, result, labels_by_index = _locate_acquisitions(series, stacks, label_acquisition)
    if result.label.status != "located":
        return result
    offsets_mm = [
        0.0
        if index == reference_index
        else _estimate_offset_mm(
            series, stack, labels_by_index.get(index), stacks[reference_index], result.label
        )
        for index, stack in enumerate(stacks)
    ]
    merged_stack = _merge_stacks(stacks, offsets_mm, reference_index)
    if len(merged_stack.slices) > len(stacks[reference_index].slices):
        merged_result = label_acquisition(replace(series, stack=merged_stack))
        if merged_result.label.status == "located":
            result = (
                replace(merged_result, label=_remove_gap_warnings(merged_result.label))
                if any(offsets_mm)
                else merged_result
            )
        else:
            offsets_mm = [0.0 if index == reference_index else None for index in range(len(stacks))]
    label = result.label
    for index, acquisition_label in labels_by_index.items():
        if (offset_mm := offsets_mm[index]) is not None and acquisition_label.status == "located":
            label = _merge_part_ranges(label, acquisition_label, offset_mm)
    return replace(result, label=_add_acquisitions(label, stacks, offsets_mm))


def _locate_acquisitions(
    series: Series, stacks: list[SliceStack], label_acquisition: AcquisitionLabeller
) -> tuple[int, LabellingResult, dict[int, Label]]:
    """Label each acquisition and choose the reference: the longest one that can be located.

    Stacks with too few slices, and repeats of the reference, are not labelled.

    Returns:
        The index of the reference in ``stacks``, its result, and the labels by stack index.
    """
    candidate_indices = [
        index for index, stack in enumerate(stacks) if len(stack.slices) >= MIN_ACQUISITION_SLICES
    ]
    candidate_indices.sort(key=lambda index: -round(np.ptp(stacks[index].positions_mm) / _LENGTH_BIN_MM))
    reference: tuple[int, LabellingResult] | None = None
    labels_by_index, read_errors = {}, []
    for index in candidate_indices:
        if reference and is_same_anatomy(series, stacks[index], stacks[reference[0]]):
            continue
        try:
            result = label_acquisition(replace(series, stack=stacks[index]))
        except UnreadableSeriesError as error:
            read_errors.append(error)
            continue
        labels_by_index[index] = result.label
        if reference is None or (result.label.status == "located" and reference[1].label.status != "located"):
            reference = index, result
    if reference is None:
        raise read_errors[0]
    return *reference, labels_by_index


def _estimate_offset_mm(
    series: Series,
    stack: SliceStack,
    label: Label | None,
    reference_stack: SliceStack,
    reference_label: Label,
) -> float | None:
    """Return the offset from the z of ``stack`` to the z of the reference, or None if it is unknown."""
    if (
        label
        and label.status == "located"
        and label.mapping
        and reference_label.mapping
        and label.direction == reference_label.direction
    ):
        offset_mm, tolerance_mm = _measure_offset_mm(label, reference_label)
        return round(offset_mm, 1) if abs(offset_mm) > tolerance_mm else 0.0
    return 0.0 if is_same_anatomy(series, stack, reference_stack) else None


def _measure_offset_mm(label: Label, reference_label: Label) -> tuple[float, float]:
    """Return the z offset between two located acquisitions and the tolerance of that measurement."""
    organ_offsets_mm = [
        reference_label.landmarks[name] - z
        for name, z in label.landmarks.items()
        if name in reference_label.landmarks
    ]
    spine_offsets_mm = [
        reference_label.vertebrae[name][2] - z
        for name, (_, _, z) in label.vertebrae.items()
        if name in reference_label.vertebrae
    ]
    if len(organ_offsets_mm) >= _MIN_SHARED_LANDMARKS:
        organ_offset_mm = float(np.median(organ_offsets_mm))
        # Ignore the spine if it disagrees with the organs: the vertebrae may be numbered differently.
        if (
            len(spine_offsets_mm) >= _MIN_SHARED_LANDMARKS
            and abs(np.median(spine_offsets_mm) - organ_offset_mm) < _HALF_VERTEBRA_HEIGHT_MM
        ):
            return float(np.median(spine_offsets_mm)), _SPINE_TOLERANCE_MM
        return organ_offset_mm, _ORGAN_TOLERANCE_MM
    mapping, reference_mapping = get_ascending_mapping(label), get_ascending_mapping(reference_label)
    low = max(mapping.coordinates[0], reference_mapping.coordinates[0])
    high = min(mapping.coordinates[-1], reference_mapping.coordinates[-1])
    middle_coordinate = (low + high) / 2
    offset_mm = reference_label.direction * float(
        reference_mapping.to_z_mm(middle_coordinate) - mapping.to_z_mm(middle_coordinate)
    )
    return offset_mm, max(_ORGAN_TOLERANCE_MM, (label.error_mm or 0) + (reference_label.error_mm or 0))


def _merge_stacks(
    stacks: list[SliceStack], offsets_mm: list[float | None], reference_index: int
) -> SliceStack:
    """Extend the reference stack at both ends with the shifted slices of the other stacks."""
    merged_stack = stacks[reference_index]
    for stack, offset_mm in zip(stacks, offsets_mm, strict=True):
        if offset_mm is not None:
            levels_mm = stack.positions_mm + offset_mm
            below = levels_mm < merged_stack.positions_mm[0] - _MIN_EXTENSION_MM
            above = levels_mm > merged_stack.positions_mm[-1] + _MIN_EXTENSION_MM
            added_slices = [
                _shift_slice(stack.slices[index], offset_mm) for index in np.flatnonzero(below | above)
            ]
            merged_stack = build_stack(merged_stack.slices + added_slices) if added_slices else merged_stack
    return merged_stack


def _shift_slice(image: Slice, offset_mm: float) -> Slice:
    x, y, z = image.frame.centre_mm
    return Slice(image.instance, image.frame._replace(centre_mm=(x, y, z + offset_mm)))


def _remove_gap_warnings(label: Label) -> Label:
    """Remove the ``gaps`` warning, since an error in an estimated offset can look like a gap."""
    return label.model_copy(
        update={"warnings": [warning for warning in label.warnings if warning.code != "gaps"]}
    )


def _merge_part_ranges(label: Label, acquisition_label: Label, offset_mm: float) -> Label:
    """Extend each part of ``label`` to include its range in ``acquisition_label``, plus ``offset_mm``."""
    parts = dict(label.parts)
    for name, part in acquisition_label.parts.items():
        bottom, top = round(part.z_mm.bottom + offset_mm, 2), round(part.z_mm.top + offset_mm, 2)
        if existing_part := parts.get(name):
            z_mm = Range(bottom=min(bottom, existing_part.z_mm.bottom), top=max(top, existing_part.z_mm.top))
            parts[name] = existing_part.model_copy(update={"z_mm": z_mm})
        else:
            parts[name] = PartInView(
                coverage="partial", z_mm=Range(bottom=bottom, top=top), cut_sideways=part.cut_sideways
            )
    data_loss_warnings = [
        warning
        for warning in acquisition_label.warnings
        if warning.code in _DATA_LOSS_CODES and warning not in label.warnings
    ]
    return label.model_copy(update={"parts": parts, "warnings": [*label.warnings, *data_loss_warnings]})


def _add_acquisitions(label: Label, stacks: list[SliceStack], offsets_mm: list[float | None]) -> Label:
    """Add the ``acquisitions`` field and its warnings to ``label``, unless every offset is 0."""
    if all(offset_mm == 0 for offset_mm in offsets_mm):
        return label
    acquisitions = [
        Acquisition(
            images=len(stack.slices),
            z_mm=Range(
                bottom=round(float(stack.positions_mm[0]), 2), top=round(float(stack.positions_mm[-1]), 2)
            ),
            offset_mm=offset_mm,
        )
        for stack, offset_mm in zip(stacks, offsets_mm, strict=True)
    ]
    if shifted := [acquisition for acquisition in acquisitions if acquisition.offset_mm]:
        image_count = sum(acquisition.images for acquisition in shifted)
        max_offset_mm = max(abs(acquisition.offset_mm or 0) for acquisition in shifted)
        message = (
            f"The positions of {image_count} images are shifted by {max_offset_mm:.0f} mm against the longest "
            "acquisition, whose z the label gives. A part takes its slices from all acquisitions."
        )
        label = label.with_warning(LabelWarning("shifted_acquisition", message))
    if image_count := sum(
        acquisition.images for acquisition in acquisitions if acquisition.offset_mm is None
    ):
        message = f"{image_count} images have an unknown position, so every part includes them."
        if image_count == 1:
            message = "One image has an unknown position, so every part includes it."
        label = label.with_warning(LabelWarning("unplaced_images", message))
    return label.model_copy(update={"acquisitions": acquisitions})


def _mark_slice_order_unknown(label: Label) -> Label:
    """Mark ``label`` as ``uncertain`` and drop its estimates, which used an arbitrary slice order."""
    retained_fields = {
        "study_uid",
        "series_uid",
        "source",
        "labelled_at",
        "z_mm",
        "warnings",
        "method",
        "bank",
        "anatomy",
    }
    return Label(
        **{name: getattr(label, name) for name in retained_fields},
        status="uncertain",
        reason=_DUPLICATE_POSITION_REASON,
        body_part=BodyPart(stated=label.body_part.stated),
        wrists=None if label.wrists is None else [],
    )
