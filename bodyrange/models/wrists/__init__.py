"""Wrist detection after Gao et al., "Saliency-based rotation invariant descriptor for wrist detection"."""

from bodyrange.models.volume import PIXEL_MM
from bodyrange.models.wrists.detector import WristDetection, WristDetector, find_wrists, warm_up_wrist_kernels

STEP_MM = PIXEL_MM
"""The slice spacing at which to read a volume for wrist detection."""
PART_MARGIN_MM = 50.0
"""How far the part ``wrists`` extends beyond the centre of a carpus."""

__all__ = [
    "PART_MARGIN_MM",
    "STEP_MM",
    "WristDetection",
    "WristDetector",
    "find_wrists",
    "warm_up_wrist_kernels",
]
