"""Alignment of two labelled series: the z in one that shows the same body level as a z in the other."""

import math
from dataclasses import replace

import numpy as np
from numpy.typing import NDArray
from pydantic import BaseModel, Field

from bodyrange.errors import BodyrangeError
from bodyrange.labels.extent import get_ascending_mapping, get_coordinate_overlap
from bodyrange.labels.schema import Label
lazy from bodyrange.labels.schema import LabellingResult
lazy from bodyrange.models.alignment import register_stacks
lazy from bodyrange.models.features.histogram_stack import HistogramStack

_DEFAULT_ERROR_MM = 10.0
"""Used for a corrected label, whose ``error_mm`` is None."""
_ANATOMICAL_VARIATION_MM = 15.0
"""Variation of an organ's level at a fixed body coordinate."""


class Alignment(BaseModel, frozen=True):
    """A piecewise linear mapping from z in one series to z in another."""

    mapping: list[tuple[float, float]] = Field(
        description="[z in the first series, z in the second] knots across the overlap, sorted by the first."
    )
    error_mm: float = Field(description="A 90% bound on the mean error.")
    direct: bool = Field(
        description="False if registration failed, so that only the labels' body coordinates were matched."
    )

    def z_mm(self, z_mm: float) -> float:
        """Map ``z_mm`` of the first series to the second. Outside the overlap, return its nearest end."""
        return float(np.interp(z_mm, *np.array(self.mapping).T))


def align_series(first: LabellingResult, second: LabellingResult) -> Alignment:
    """Align two series using only their labels and feature stacks.

    The stacks are registered directly. If that fails, the labels' body coordinates are matched instead.

    Args:
        first: The series whose z is the input of the mapping.
        second: The series whose z is the output of the mapping.

    Raises:
        BodyrangeError: ``not_located`` if a series is not a CT volume; ``no_overlap`` if the two have no
            body level in common.
    """
    first_stack, second_stack = _get_ascending_stack(first, "first"), _get_ascending_stack(second, "second")
    first_patient_stack, second_patient_stack = (
        first_stack.select_patient_slices(),
        second_stack.select_patient_slices(),
    )
    has_coordinates = _has_body_coordinates(first.label) and _has_body_coordinates(second.label)
    if has_coordinates and get_coordinate_overlap(first.label, second.label) is None:
        raise _make_no_overlap_error(first.label, second.label)
    expected_mm = (
        _map_by_body_coordinates(first.label, second.label, first_patient_stack.z_mm)
        if has_coordinates
        else None
    )
    if registration := register_stacks(first_patient_stack, second_patient_stack, expected_mm):
        matched_mm = first_stack.z_mm + np.interp(first_stack.z_mm, registration.z_mm, registration.shifts_mm)
        error_mm = registration.error_mm
    elif has_coordinates:
        matched_mm = _map_by_body_coordinates(first.label, second.label, first_stack.z_mm)
        errors_mm = (result.label.error_mm or _DEFAULT_ERROR_MM for result in (first, second))
        error_mm = math.hypot(*errors_mm, _ANATOMICAL_VARIATION_MM)
    else:
        raise _make_no_overlap_error(first.label, second.label)

    knots = _clip_to_overlap(first_stack.z_mm, np.maximum.accumulate(matched_mm), second_stack.z_mm)
    if not len(knots):
        raise _make_no_overlap_error(first.label, second.label)
    knots = np.round(knots * [first.label.direction, second.label.direction], 1)
    _, sorted_indices = np.unique(knots[:, 0], return_index=True)
    return Alignment(
        mapping=knots[sorted_indices].tolist(), error_mm=round(error_mm, 1), direct=registration is not None
    )


def _has_body_coordinates(label: Label) -> bool:
    """Return whether ``label`` is located and has a mapping. An arm is located but has no mapping."""
    return label.status == "located" and bool(label.mapping)


def _get_ascending_stack(result: LabellingResult, ordinal: str) -> HistogramStack:
    """Return the feature stack of ``result`` with z increasing towards the head."""
    stack, direction = result.stack, result.label.direction
    if stack is None:
        raise BodyrangeError("not_located", f"The {ordinal} series is not a CT volume. {result.label.reason}")
    return replace(stack, z_mm=direction * stack.z_mm).select_slices(slice(None, None, direction))


def _map_by_body_coordinates(first: Label, second: Label, z_mm: NDArray[np.float64]) -> NDArray[np.float64]:
    """Map ``z_mm`` from ``first`` to ``second`` by body coordinate. Both z increase towards the head."""
    return get_ascending_mapping(second).to_z_mm(get_ascending_mapping(first).to_coordinate(z_mm))


def _clip_to_overlap(
    z_mm: NDArray[np.float64], matched_mm: NDArray[np.float64], second_z_mm: NDArray[np.float64]
) -> NDArray[np.float64]:
    """Return ``[knot, 2]``: the pairs inside ``second_z_mm``, plus one for each of its bounds reached."""
    bounds_mm = [bound_mm for bound_mm in second_z_mm[[0, -1]] if matched_mm[0] <= bound_mm <= matched_mm[-1]]
    pairs = [(np.interp(bound_mm, matched_mm, z_mm), bound_mm) for bound_mm in bounds_mm]
    pairs += [
        pair for pair in zip(z_mm, matched_mm, strict=True) if second_z_mm[0] < pair[1] < second_z_mm[-1]
    ]
    return np.array(pairs)


def _make_no_overlap_error(first: Label, second: Label) -> BodyrangeError:
    terms = [
        label.body_part.found if label.status == "located" else label.status for label in (first, second)
    ]
    return BodyrangeError(
        "no_overlap", f"The two series do not overlap: the first is {terms[0]}, and the second {terms[1]}."
    )
