"""The z range of an instance that is not a CT slice, such as a PET image, an RT dose or a localizer."""

import math
from collections.abc import Sequence

import numpy as np

from bodyrange.io.dicom_attributes import HeaderAttributes, get_image_shape, get_number, parse_decimals
from bodyrange.io.instance import MAX_COORDINATE_MM

ZSpan = tuple[float, float]
"""The lowest and the highest z in mm. An axial frame counts by its centre, and any other by its full height."""

_MODALITIES = ("CT", "MR", "NM", "PT", "RTDOSE", "SEG")
_MIN_AXIAL_COSINE = math.sqrt(0.5)


def compute_z_span(frames: Sequence[HeaderAttributes], frame_count: int) -> ZSpan | None:
    """Return the z range of an instance, or None if its header does not state the position of every frame.

    Args:
        frames: The attributes of each frame, with its functional groups. One item if it has no per-frame groups.
        frame_count: NumberOfFrames.
    """
    attributes, depths_mm = frames[0], [0.0]
    if attributes.get("Modality") not in _MODALITIES:
        return None
    if len(frames) < frame_count:
        if len(frames) > 1:
            return None
        if attributes.get("Modality") == "NM":  # PS3.3 C.8.4.11: the position is the first detector's.
            frames = [attributes | (attributes.get("DetectorInformationSequence") or [{}])[0]]
        if not (depth_mm := _compute_depth_mm(attributes, frame_count)):
            return None
        depths_mm.append(depth_mm)
    z_mm: list[float] = []
    for frame in frames:
        if not (frame_z_mm := _compute_frame_z_mm(frame, depths_mm)):
            return None
        z_mm += frame_z_mm
    return (min(z_mm), max(z_mm)) if max(map(abs, z_mm)) <= MAX_COORDINATE_MM else None


def _compute_depth_mm(attributes: HeaderAttributes, frame_count: int) -> float | None:
    """Return the distance along the normal from the first to the last frame of an RT dose or an NM volume."""
    if "GridFrameOffsetVector" in attributes:
        # The parser truncates a long value, so the last offset that it returns may be incomplete.
        texts = attributes["GridFrameOffsetVector"].split("\\")
        offsets_mm = parse_decimals("\\".join(texts if len(texts) == frame_count else texts[:-1]))
        if len(offsets_mm) < 2:
            return None
        return (offsets_mm[-1] - offsets_mm[0]) * (frame_count - 1) / (len(offsets_mm) - 1)
    if "RECON" in attributes.get("ImageType", ""):  # Projections are not slices.
        slice_count = attributes.get("NumberOfSlices") or frame_count  # A gated volume repeats its slices.
        return get_number(attributes, "SpacingBetweenSlices", 0) * (slice_count - 1)
    return None


def _compute_frame_z_mm(frame: HeaderAttributes, depths_mm: Sequence[float]) -> list[float]:
    position_mm, cosines, spacing_mm = (
        parse_decimals(frame.get(keyword, ""))
        for keyword in ("ImagePositionPatient", "ImageOrientationPatient", "PixelSpacing")
    )
    if (len(position_mm), len(cosines), len(spacing_mm)) != (3, 6, 2):
        return []
    if not np.allclose([math.hypot(*cosines[:3]), math.hypot(*cosines[3:])], 1, atol=0.1):
        return []
    rows, columns = get_image_shape(frame)
    down_mm, across_mm = (rows - 1) * spacing_mm[0] * cosines[5], (columns - 1) * spacing_mm[1] * cosines[2]
    normal_z = cosines[0] * cosines[4] - cosines[1] * cosines[3]
    centre_mm = position_mm[2] + (down_mm + across_mm) / 2
    half_height_mm = 0.0 if abs(normal_z) >= _MIN_AXIAL_COSINE else (abs(down_mm) + abs(across_mm)) / 2
    return [centre_mm + depth * normal_z + sign * half_height_mm for depth in depths_mm for sign in (-1, 1)]
