"""Separation of the lungs and the kidneys into left and right."""

from collections.abc import Mapping

import numpy as np
from numpy.typing import NDArray

from bodyrange.models.anatomy import ORGAN_SIDES
from bodyrange.models.atlas.organs import Organ, OrganVoxels
from bodyrange.models.atlas.spine import Spine

_MAX_MIDLINE_OFFSET_MM = 48.0
_OFFSET_COST_PER_MM = 0.05
"""The cost of dividing a row away from the spine, in voxels of the organ that the division cuts."""
_MIN_SIDE_FRACTION = 0.03
"""A smaller fraction of the pair's volume is a fragment of the other side."""


def split_paired_organs(organs: Mapping[str, Organ], spine: Spine) -> dict[str, Organ]:
    """Return the detected sides of ``organs``, by their names in ``ORGAN_SIDES``."""
    sides = {}
    for pair in dict.fromkeys(side.organ for side in ORGAN_SIDES.values()):
        if not (organ := organs.get(pair)):
            continue
        midline_mm = float(spine.interpolate_centre_mm(np.array([np.mean(organ.z_mm)]))[0, 1])
        is_left = _find_left_half(organ.voxels, midline_mm)
        for name, side in ORGAN_SIDES.items():
            if side.organ == pair:
                half = organ.voxels.measure(is_left if side.x_sign > 0 else ~is_left)
                if half and half.volume_ml >= _MIN_SIDE_FRACTION * organ.volume_ml:
                    sides[name] = half
    return sides


def _find_left_half(voxels: OrganVoxels, midline_mm: float) -> NDArray[np.bool_]:
    """Return ``[y, x]``: the patient's left, divided in each row where the organ is thinnest near the spine."""
    x_mm = voxels.positions_mm[2]
    offsets_mm = np.abs(x_mm - midline_mm)
    if offsets_mm.min() > _MAX_MIDLINE_OFFSET_MM:
        return x_mm[None] > midline_mm
    costs = voxels.mask.sum(axis=0) + _OFFSET_COST_PER_MM * offsets_mm
    costs[:, offsets_mm > _MAX_MIDLINE_OFFSET_MM] = np.inf
    return x_mm > x_mm[costs.argmin(axis=1), None]
