"""Anatomical evidence that a series is only the first part of a longer scan."""

from collections.abc import Sequence
from math import inf
from typing import NamedTuple

import numpy as np

from bodyrange.labels.schema import Label
from bodyrange.models.array_types import Span


class Examination(NamedTuple):
    """The body coordinates between which each end of a routine examination lies."""

    caudal_end: Span
    cranial_end: Span


EXAMINATIONS = {
    "head or face": Examination((1.05, 1.33), (1.3, inf)),
    "neck": Examination((0.82, 1.1), (1.2, inf)),
    "heart": Examination((0.55, 0.7), (0.82, 1.0)),
    "chest, with or without the abdomen": Examination((0.15, 0.63), (1.0, inf)),
    "abdomen": Examination((0.12, 0.46), (0.66, 0.9)),
    "lumbar spine": Examination((0.05, 0.3), (0.45, 0.68)),
    "abdomen and pelvis": Examination((-inf, 0.03), (0.58, 0.85)),
    "pelvis": Examination((-inf, 0.03), (0.28, 0.5)),
    "hips or thighs": Examination((-inf, -0.15), (-inf, 0.2)),
    "trunk or whole body": Examination((-inf, 0.03), (1.0, inf)),
}
"""These end inside a neighbouring organ by design, as a chest scan ends inside the liver."""

_LANDMARKS_BY_PART = {
    "brain": ("brain_bottom", "brain_top"),
    "lungs": ("lung_bottom", "lung_top"),
    "liver": ("liver_bottom", "liver_top"),
    "pelvis": ("symphysis_top", "iliac_crest_top"),
}
"""The caudal and the cranial landmark of each part that scan ranges are planned around."""
_LATEST_SLICES_FRACTION = 0.1
_END_ZONE_FRACTION = 0.15


def find_truncated_part(label: Label, z_mm: Sequence[float]) -> str | None:
    """Return the part inside which a series stops, unless a routine examination has the series' extent.

    Only the end at which the latest slices arrived counts, and only a part whose opposite boundary is in view.

    Args:
        label: The label of the slices that have arrived.
        z_mm: The z of each slice, in order of arrival.
    """
    if label.status != "located" or label.body_coordinates is None:
        return None
    if not (direction := _infer_arrival_direction(z_mm) * label.direction):
        return None
    caudal, cranial = sorted((label.body_coordinates.bottom, label.body_coordinates.top))
    for (min_caudal, max_caudal), (min_cranial, max_cranial) in EXAMINATIONS.values():
        if min_caudal <= caudal <= max_caudal and min_cranial <= cranial <= max_cranial:
            return None
    for part, landmarks in _LANDMARKS_BY_PART.items():
        entry_landmark, exit_landmark = landmarks[::direction]
        if entry_landmark in label.landmarks and exit_landmark not in label.landmarks:
            return part
    return None


def _infer_arrival_direction(z_mm: Sequence[float]) -> int:
    """Return 1 if the latest slices are at the highest z, −1 if at the lowest, and 0 if at neither end."""
    if len(z_mm) < 2 or not (length_mm := np.ptp(z_mm)):
        return 0
    latest_z_mm = np.median(z_mm[-max(1, int(_LATEST_SLICES_FRACTION * len(z_mm))) :])
    fraction = (latest_z_mm - min(z_mm)) / length_mm
    return int(fraction >= 1 - _END_ZONE_FRACTION) - int(fraction <= _END_ZONE_FRACTION)
