"""Classification of the intravenous contrast phase from the density of the blood and the organs."""

from collections.abc import Mapping
from dataclasses import dataclass

import numpy as np
from scipy import ndimage

from bodyrange.models.array_types import Doubles
from bodyrange.models.atlas.organs import Organ, OrganMaps
from bodyrange.models.atlas.spine import Spine
from bodyrange.models.atlas.upright_volume import UprightVolume


@dataclass(frozen=True)
class _Vessel:
    """A vessel's search region: a range of body coordinates, and offsets from the spine's centre."""

    levels: tuple[float, float]
    y_mm: tuple[float, float]
    x_mm: tuple[float, float]
    bone_radius_mm: float
    """Points within this distance of the spine's centre are excluded as bone."""
    pixel_mm: float
    """The sampling step: a third of the vessel's minimum width."""
    resembles_marrow: bool = True
    """Whether the vessel is as narrow as the marrow of the surrounding bones."""


_VESSELS = (
    _Vessel((0.38, 0.92), (-56, 14), (-16, 50), 25, 4.0, resembles_marrow=False),  # The descending aorta
    # The aortic bifurcation and the vena cava
    _Vessel((0.24, 0.38), (-50, -8), (-34, 34), 24, 2.5),
    _Vessel((1.12, 1.25), (-24, 12), (-56, 56), 31, 2.0),  # Carotid arteries and jugular veins
)
_MIN_SLICES, _RELIABLE_SLICE_COUNT, _MAX_SLICES = 5, 10, 24
"""With fewer than ``_RELIABLE_SLICE_COUNT`` slices, a loop of bowel may be mistaken for the vessel."""
_SCORE_SATURATION_HU = 200.0
"""Above this density a patch is no more likely to be blood."""
_DEVIATION_WEIGHT = 4.0
_CORTEX_HU = 60.0
"""An adjacent pixel that is this much denser than a patch indicates cortical bone."""
_MIN_ORGAN_ML = 25.0
_UNENHANCED_HU, _ENHANCED_HU = 68.0, 74.0
"""Unenhanced blood has 30 to 55 HU. Between these two thresholds the phase is undetermined."""
_UNENHANCED_KIDNEYS_HU, _ENHANCED_KIDNEYS_HU = 55.0, 70.0
_UNENHANCED_BRAIN_HU = 70.0
"""An upper bound on the densest voxels of an unenhanced brain."""
_MAX_HEART_TO_VESSEL_RATIO = 1.5
"""If the heart is denser than the detected vessel by this factor, the vessel is not an artery."""
_DEFAULT_LIVER_HU = 90.0
_ARTERIAL_EXCESS_HU, _LIVER_WEIGHT = 120.0, 0.75
"""In the arterial phase, blood exceeds the weighted liver density by ``_ARTERIAL_EXCESS_HU``."""
_LATE_HU, _WASHOUT_HU, _LATE_KIDNEY_RATIO = 100.0, 140.0, 1.22
"""In the late phase the kidneys are denser than blood below ``_LATE_HU``, or denser by
``_LATE_KIDNEY_RATIO`` than blood below ``_WASHOUT_HU``."""


def classify_contrast_phase(
    upright: UprightVolume, maps: OrganMaps, organs: Mapping[str, Organ], spine: Spine | None
) -> str | None:
    """Return one of ``CONTRAST_PHASES``, or None if the phase cannot be determined.

    The density of an organ that is not in view is NaN, for which every comparison is false.
    """
    liver_hu, kidneys_hu = _measure_organ_hu(organs, "liver", 0.5), _measure_organ_hu(organs, "kidneys", 0.7)
    blood_hu = _measure_blood_hu(upright, maps, spine) if spine else np.nan
    heart_hu = _measure_organ_hu(organs, "heart", 0.7)
    if np.isnan(blood_hu) or heart_hu > _MAX_HEART_TO_VESSEL_RATIO * max(blood_hu, _ENHANCED_HU):
        blood_hu = heart_hu  # A cardiac field of view may exclude the aorta.
    if np.isnan(blood_hu):
        return "none" if _measure_organ_hu(organs, "brain", 0.995) < _UNENHANCED_BRAIN_HU else None
    if blood_hu < _ENHANCED_HU:
        return "late" if kidneys_hu > _ENHANCED_KIDNEYS_HU else "none" if blood_hu < _UNENHANCED_HU else None
    if blood_hu - _LIVER_WEIGHT * np.nan_to_num(liver_hu, nan=_DEFAULT_LIVER_HU) > _ARTERIAL_EXCESS_HU:
        return "arterial"
    if kidneys_hu < _UNENHANCED_KIDNEYS_HU:  # In any later phase the kidneys would be enhanced.
        return None
    is_washed_out = blood_hu < _LATE_HU and kidneys_hu > blood_hu
    return (
        "late"
        if is_washed_out or (blood_hu < _WASHOUT_HU and kidneys_hu > _LATE_KIDNEY_RATIO * blood_hu)
        else "venous"
    )


def _measure_organ_hu(organs: Mapping[str, Organ], name: str, quantile: float) -> float:
    if name not in organs or organs[name].volume_ml <= _MIN_ORGAN_ML:
        return np.nan
    hu = np.sort(organs[name].hu)
    return float(hu[round(quantile * (len(hu) - 1))])


def _measure_blood_hu(upright: UprightVolume, maps: OrganMaps, spine: Spine) -> float:
    """Return the density in the first vessel with enough slices in view, or else the one with the most."""
    coordinates = np.interp(spine.centreline[:, 0], maps.z_mm, maps.coordinates)
    centrelines = {
        vessel: spine.centreline[(coordinates > vessel.levels[0]) & (coordinates < vessel.levels[1])]
        for vessel in _VESSELS
    }
    for vessel in sorted(
        centrelines, key=lambda candidate: -min(len(centrelines[candidate]), _RELIABLE_SLICE_COUNT)
    ):
        centreline = centrelines[vessel]
        if (
            len(centreline) >= _MIN_SLICES
            and (vessel_hu := _measure_vessel_hu(upright, centreline, vessel)) > 0
        ):
            return vessel_hu
    return np.nan


def _measure_vessel_hu(upright: UprightVolume, centreline: Doubles, vessel: _Vessel) -> float:
    """Return the median over the slices of the densest homogeneous patch next to ``centreline``."""
    centreline = centreline[:: 1 + len(centreline) // _MAX_SLICES]
    y_mm, x_mm = (np.arange(*span, vessel.pixel_mm) for span in (vessel.y_mm, vessel.x_mm))
    hu = upright.sample_hu(centreline[:, 0], centreline[:, 1:], y_mm, x_mm)
    means = ndimage.uniform_filter(hu, (1, 3, 3))
    deviations = np.sqrt(np.maximum(ndimage.uniform_filter(hu**2, (1, 3, 3)) - means**2, 0))
    # Marrow is homogeneous too, but is surrounded by denser bone.
    cortex_penalty = (
        np.maximum(ndimage.maximum_filter(hu, (1, 5, 5)) - means - _CORTEX_HU, 0) * vessel.resembles_marrow
    )
    outside_bone = np.hypot(y_mm[:, None], x_mm) > vessel.bone_radius_mm
    best = (np.minimum(means, _SCORE_SATURATION_HU) - _DEVIATION_WEIGHT * deviations - cortex_penalty)[
        :, outside_bone
    ].argmax(axis=1)
    return float(np.median(means[:, outside_bone][np.arange(len(centreline)), best]))
