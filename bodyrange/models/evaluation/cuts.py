"""The reliability of ``located`` and ``complete``, measured on random cuts of labelled scans."""

from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np

from bodyrange.models.anatomy import ORGANS, TRUNK_RANGE
from bodyrange.models.labelled_scan import LabelledScan
from bodyrange.models.localization.estimate import Estimate
from bodyrange.models.paper.protocol import compute_paper_error_mm
from bodyrange.models.volume import Volume

MAX_ERROR_MM = 50.0
"""A located scan with a larger error is wrong."""
_MAX_LEG_ERROR_MM = 200.0
"""Replaces ``MAX_ERROR_MM`` for a scan that is centred on the legs, whose true levels are rough."""
_MAX_MISSING_MM = 5.0
"""An organ that extends further beyond the scan is cut."""
_CUTS_PER_SCAN, _MIN_CUT_MM = 12, 30.0


@dataclass(frozen=True)
class CutResult:
    """The result for one scan or cut."""

    outcome: str
    """``right``, ``uncertain`` or ``wrong``."""
    is_complete_by_cut_organ: dict[str, bool]
    """For each organ that an end of the cut divides: whether it was reported as complete."""


def iter_random_cuts(volume: Volume, rng: np.random.Generator) -> Iterator[Volume]:
    """Yield runs of slices of ``volume`` at random positions, with log-uniform lengths."""
    z_mm = volume.z_mm
    if np.ptp(z_mm) > _MIN_CUT_MM:
        for length_mm in np.exp(rng.uniform(np.log(_MIN_CUT_MM), np.log(np.ptp(z_mm)), _CUTS_PER_SCAN)):
            bottom_mm = rng.uniform(z_mm[0], z_mm[-1] - length_mm)
            if len(slices := np.flatnonzero((z_mm >= bottom_mm) & (z_mm <= bottom_mm + length_mm))):
                yield volume.select_slices(slices)


def evaluate_cut(scan: LabelledScan, cut: Volume, estimate: Estimate) -> CutResult:
    """Compare ``estimate``, which is of the slices ``cut``, with the ground truth of ``scan``."""
    if estimate.uncertainty_reason or not (extent := estimate.extent):
        return CutResult("uncertain", {})
    bottom_mm, top_mm = z_range_mm = cut.z_mm[[0, -1]]
    error_mm = compute_paper_error_mm(scan, z_range_mm, np.array(extent.get_knots())[[0, -1], 1])
    is_leg = scan.compute_coordinates(z_range_mm.mean()) < TRUNK_RANGE[0]
    is_wrong = extent.direction < 0 or error_mm > (_MAX_LEG_ERROR_MM if is_leg else MAX_ERROR_MM)
    is_complete_by_organ = {}
    for name, organ in ORGANS.items():
        low, high = (scan.landmarks.get(end, np.nan) for end in (organ.bottom, organ.top))
        is_cut = bottom_mm - low > _MAX_MISSING_MM or high - top_mm > _MAX_MISSING_MM
        if is_cut and low < top_mm and high > bottom_mm:
            is_complete_by_organ[name] = extent.is_complete(name)
    return CutResult("wrong" if is_wrong else "right", is_complete_by_organ)
