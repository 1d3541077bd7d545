"""The paper's evaluation protocol (section 6): folds by patient, segments of five sizes, and error."""

from collections.abc import Iterator, Sequence

import numpy as np
from numpy.typing import ArrayLike

from bodyrange.models.anatomy import TRUNK_RANGE
from bodyrange.models.array_types import Doubles
from bodyrange.models.labelled_scan import LabelledScan

SEGMENT_SIZES_MM = (44, 86, 140, 206, 427)
MISSING_ESTIMATE_ERROR_MM = 50.0
_MIN_TRUNK_MM = 160.0
_MAX_SEGMENTS_PER_SIZE = 10


def assign_folds(scans: Sequence[LabelledScan], fold_count: int) -> dict[str, int]:
    """Return each patient's fold index.

    Patients are sorted by mean level and assigned round-robin, so that every fold covers every level.
    """
    levels = {
        scan.patient: scan.compute_coordinates(scan.volume.z_mm).mean() if scan.trunk_z else -9.0
        for scan in scans
    }
    return {
        patient: rank % fold_count
        for rank, patient in enumerate(sorted(levels, key=lambda p: (levels[p], p)))
    }


def iter_segments(scan: LabelledScan, z_mm: Doubles) -> Iterator[tuple[int, slice]]:
    """Yield each segment's nominal size in mm and its slice of ``z_mm``.

    There are up to ten segments per size, evenly spread over the trunk of ``scan``.
    """
    if not scan.trunk_z:
        return
    coordinates = scan.compute_coordinates(z_mm)
    trunk_mm = z_mm[(coordinates >= TRUNK_RANGE[0]) & (coordinates <= TRUNK_RANGE[1])]
    if not len(trunk_mm) or (length_mm := trunk_mm[-1] - trunk_mm[0]) < _MIN_TRUNK_MM:
        return
    for size_mm in SEGMENT_SIZES_MM:
        if length_mm >= 0.85 * size_mm:
            slack_mm = max(length_mm - size_mm, 0)
            count = min(_MAX_SEGMENTS_PER_SIZE, 1 + round(slack_mm / size_mm * 2))
            for start_mm in trunk_mm[0] + np.linspace(0, slack_mm, count):
                first = np.abs(z_mm - start_mm).argmin()
                last = np.abs(z_mm - min(start_mm + size_mm, trunk_mm[-1])).argmin()
                yield size_mm, slice(int(first), int(last) + 1)


def compute_paper_error_mm(scan: LabelledScan, z_range_mm: ArrayLike, estimated: ArrayLike) -> float:
    """Return the error of equation 22.

    Args:
        scan: The scan that contains the segment.
        z_range_mm: The z of the segment's two ends.
        estimated: The estimated body coordinates of those ends.
    """
    assert scan.trunk_z is not None
    errors = np.abs(scan.compute_coordinates(z_range_mm) - np.asarray(estimated))
    return float(errors.mean() * (scan.trunk_z[1] - scan.trunk_z[0]))
