"""Selection of the instances and frames of a series that show a body part."""

import math
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import numpy as np

from bodyrange.errors import BodyrangeError
from bodyrange.io.stacks import GAP_FACTOR
from bodyrange.label_warnings import YOUNG_CHILD_WARNING
from bodyrange.labels.extent import (
    VERTEBRA_NAMES,
    get_certain_vertebra_ranges,
    get_vertebra_range,
    is_numbering_certain,
    upgrade_anatomy,
)
from bodyrange.labels.frame_of_reference import (
    BEYOND_REFERENCE_WARNING,
    MR_REFERENCE_WARNING,
    compute_dependent_span,
)
from bodyrange.labels.schema import Coverage, Label
from bodyrange.models.anatomy import PARTS, REGIONS
lazy from bodyrange.io import Instance, Series
lazy from bodyrange.io.stacks import split_acquisitions

WRISTS_PART = "wrists"
Z_TOLERANCE_MM = 0.06
"""A label's z is rounded to 0.1 mm. Ranges are widened by this, so they keep their end slices."""
UNKNOWN_Z_MM = 1e9
"""Sentinel z of a slice whose position is unknown. It exceeds any real z and is valid JSON."""

_NUMBER_PATTERN = r"(-?\d{1,3}(?:\.\d{1,6})?|-?\.\d{1,6})"
_COORDINATE_RANGE_REGEX = re.compile(rf"{_NUMBER_PATTERN}\.\.{_NUMBER_PATTERN}", re.ASCII)
_VERTEBRA_PATTERN = f"({'|'.join(VERTEBRA_NAMES)})"
_VERTEBRA_RANGE_REGEX = re.compile(rf"{_VERTEBRA_PATTERN}(?:\.\.{_VERTEBRA_PATTERN}|(\.cent(?:re|er)))?")
_MIN_ACQUISITION_IMAGES = 4
"""An unlocated acquisition with fewer images is treated as outliers that cannot contain a part."""


@dataclass(frozen=True)
class PartSelector:
    """A requested body part, range of vertebrae or range of body coordinates, with a margin."""

    name: str
    coordinates: tuple[float, float] | None = None
    margin_mm: float = 0.0
    vertebrae: tuple[str, str] | None = None
    """The most cranial and the most caudal vertebra."""
    centre_only: bool = False
    """Whether to select only the slice through the centre of the vertebra."""

    @classmethod
    def parse(cls, text: str, margin_mm: float = 0.0) -> PartSelector:
        """Parse a selector.

        Args:
            text: For example ``heart``, ``wrists``, ``L3``, ``T12..L5``, ``L3.centre`` or ``0.62..0.85``.
            margin_mm: Added at both ends of the z range.

        Raises:
            BodyrangeError: ``unknown_part`` or ``bad_margin``.
        """
        if not 0 <= margin_mm < math.inf:
            raise BodyrangeError(
                "bad_margin", f"The margin must be finite and at least 0 mm, but is {margin_mm} mm."
            )
        if text in PARTS or text == WRISTS_PART:
            return cls(text, None, margin_mm)
        if match := _VERTEBRA_RANGE_REGEX.fullmatch(text):
            first, last = sorted((match[1], match[2] or match[1]), key=VERTEBRA_NAMES.index)
            return cls(text, None, margin_mm, (first, last), bool(match[3]))
        if (match := _COORDINATE_RANGE_REGEX.fullmatch(text)) and float(match[1]) <= float(match[2]):
            return cls(text, (float(match[1]), float(match[2])), margin_mm)
        raise BodyrangeError(
            "unknown_part",
            f"{text[:40]!r} is not a part. Name one of {', '.join([*PARTS, WRISTS_PART])}; "
            "vertebrae from C2 to S1, such as L3, T12..L5 or L3.centre; "
            "or a rising range of body coordinates such as 0.62..0.85.",
        )

    @property
    def needs_wrists(self) -> bool:
        return self.name == WRISTS_PART

    def get_unsearched_reason(self, label: Label) -> str | None:
        """Return why ``label`` cannot tell whether the part is in view, or None if it can."""
        if label.series.modality == "MR":
            return "The ranges of parts are not validated in MR"
        if self.needs_wrists and label.wrists is None:
            return "Wrist detection was not run"
        is_unlisted_organ = self.name in PARTS and self.name not in REGIONS and self.name not in label.parts
        if is_unlisted_organ and YOUNG_CHILD_WARNING.code in label.warning_codes:
            return "Organs are not located in a young child"
        return None

    def get_z_range_mm(self, label: Label) -> tuple[float, float] | None:
        """Return the selected z range of a located series, with the margin, or None if it is out of view."""
        if (resolved := self._resolve_range(label)) is None:
            return None
        return min(resolved[0]) - self.margin_mm, max(resolved[0]) + self.margin_mm

    def get_coverage(self, label: Label) -> Coverage | None:
        """Return the coverage of the selected part in ``label``, or None if it is out of view."""
        if (resolved := self._resolve_range(label)) is None:
            return None
        return "complete" if resolved[1] else "partial"

    def get_numbering_warning(self, label: Label) -> str | None:
        """Return a warning if adjacent vertebrae are included because the numbering is uncertain."""
        if self.vertebrae is None or is_numbering_certain(label, *self.vertebrae):
            return None
        return f"The numbering of the vertebrae is unsure, so {self.name} comes with its neighbours."

    def format_description_suffix(
        self, selected_count: int, total_count: int, label: Label | None
    ) -> str | None:
        """Return the SeriesDescription suffix of a subset, such as ``[heart only, 24 of 61]``.

        The format is frozen: it is in files at the PACS, and the archive parses it. Returns None if
        ``selected_count`` is 0 or equals ``total_count``, or if ``label`` is None.
        """
        if label is None or not 0 < selected_count < total_count:
            return None
        items = [f"{self.name} only", f"{selected_count} of {total_count}", *self.list_qualifiers(label)]
        return f"[{', '.join(items)}]"

    def list_qualifiers(self, label: Label) -> list[str]:
        """Return ``partial`` if the part is truncated, and ``unsure`` if its numbering is uncertain."""
        if label.status != "located":
            return []
        qualifiers = ["partial"] if self.get_coverage(label) == "partial" else []
        if self.get_numbering_warning(label):
            qualifiers.append("unsure")
        return qualifiers

    def _resolve_range(self, label: Label) -> tuple[Sequence[float], bool] | None:
        """Return the z bounds without the margin and whether coverage is complete; None if out of view."""
        if self.vertebrae:
            vertebra_range = get_vertebra_range(label, *self.vertebrae, centre_only=self.centre_only)
            return (vertebra_range.z_mm, vertebra_range.is_complete) if vertebra_range else None
        if self.coordinates is None:
            part = label.parts.get(self.name) or upgrade_anatomy(label).parts.get(self.name)
            return ((part.z_mm.bottom, part.z_mm.top), part.coverage == "complete") if part else None
        if not label.mapping:  # An arm has no body coordinates.
            return None
        # Sort by body coordinate: z decreases along it if the header swaps head and feet.
        z_mm, coordinates = zip(*sorted(label.mapping, key=lambda knot: knot[1]), strict=True)
        low, high = self.coordinates
        if high < coordinates[0] or low > coordinates[-1]:
            return None
        is_complete = coordinates[0] <= low and high <= coordinates[-1]
        return np.interp(self.coordinates, coordinates, z_mm).tolist(), is_complete


@dataclass(frozen=True)
class FrameSelection:
    """The result of ``select_frames``."""

    frames: dict[str, tuple[int, ...]]
    """Selected 1-based frame numbers by SOP Instance UID. Empty if the part is out of view."""
    description_suffix: str | None = None
    """Suffix for SeriesDescription, if any instance is excluded."""
    warning: str | None = None
    """Why the selection contains more than the requested part."""


def select_frames(
    label: Label | None, part_selector: PartSelector, z_mm: Mapping[str, Sequence[float]]
) -> FrameSelection:
    """Select the frames of a series that show a part.

    Frames at ``UNKNOWN_Z_MM`` are always included. An instance without z is excluded, with two exceptions:
    no instance has a z (a part spans all coronal or sagittal reformats), or a slice is missing from the
    part's range (that instance may be the missing slice). The centre of a vertebra, with certain numbering
    and no margin, is exactly one frame: of several phases, the first.

    Args:
        label: The label of the series. Unless it is ``located``, all frames are selected, with a warning.
        part_selector: The requested part.
        z_mm: The frame positions of every instance (see ``compute_frame_positions``) by SOP Instance UID.
    """
    all_frames = {uid: tuple(range(1, max(len(frames_z_mm), 1) + 1)) for uid, frames_z_mm in z_mm.items()}
    if label is None or label.status != "located":
        status = "not labelled" if label is None else label.status
        return FrameSelection(all_frames, warning=f"The series is {status}, so all of it is returned.")
    if reason := part_selector.get_unsearched_reason(label):
        return FrameSelection(all_frames, warning=f"{reason}, so the full series is returned.")
    if MR_REFERENCE_WARNING.code in label.warning_codes:
        return FrameSelection(all_frames, warning=MR_REFERENCE_WARNING)
    z_range_mm = part_selector.get_z_range_mm(label)
    if (
        BEYOND_REFERENCE_WARNING.code in label.warning_codes
        and part_selector.get_coverage(label) != "complete"
    ):
        warning = "The part may lie beyond the range that the series is located in, so all of it is returned."
        return FrameSelection(all_frames, warning=warning)
    if z_range_mm is None:
        return _select_unlocated_frames(label, z_mm)
    positions_mm = [z for frames_z_mm in z_mm.values() for z in frames_z_mm if z != UNKNOWN_Z_MM]
    if not positions_mm:
        return FrameSelection(all_frames, warning=part_selector.get_numbering_warning(label))
    bottom, top = _adjust_range_to_slices(positions_mm, *z_range_mm)
    if part_selector.centre_only and z_range_mm[0] == z_range_mm[1]:
        uid, number = next(
            (uid, number)
            for uid, frames_z_mm in z_mm.items()
            for number, z in enumerate(frames_z_mm, 1)
            if bottom <= z <= top
        )
        image_count = sum(map(len, all_frames.values()))
        return FrameSelection(
            {uid: (number,)},
            part_selector.format_description_suffix(1, image_count, label),
            part_selector.get_numbering_warning(label),
        )
    selected_frames = _select_frames_in_range(z_mm, bottom, top)
    if not all(z_mm.values()) and _has_missing_slice(positions_mm, *z_range_mm):
        selected_frames |= {uid: (1,) for uid, frames_z_mm in z_mm.items() if not frames_z_mm}
    return FrameSelection(
        selected_frames,
        part_selector.format_description_suffix(len(selected_frames), len(z_mm), label),
        part_selector.get_numbering_warning(label),
    )


def has_unlocated_frames(label: Label) -> bool:
    """Return whether the series has an acquisition of unknown position that could contain a part."""
    return any(
        acquisition.offset_mm is None and acquisition.images >= _MIN_ACQUISITION_IMAGES
        for acquisition in label.acquisitions
    )


def _select_unlocated_frames(label: Label, z_mm: Mapping[str, Sequence[float]]) -> FrameSelection:
    """Select the frames of unlocated acquisitions, which may contain a part that is otherwise out of view."""
    if has_unlocated_frames(label):
        warning = "The located images do not show the part, so those that could not be located are returned."
        return FrameSelection(_select_frames_in_range(z_mm, UNKNOWN_Z_MM, UNKNOWN_Z_MM), warning=warning)
    return FrameSelection({})


def _adjust_range_to_slices(positions_mm: Sequence[float], bottom: float, top: float) -> tuple[float, float]:
    """Widen the range by ``Z_TOLERANCE_MM``. If it contains no slice, return the range of the nearest."""
    if any(bottom - Z_TOLERANCE_MM <= z <= top + Z_TOLERANCE_MM for z in positions_mm):
        return bottom - Z_TOLERANCE_MM, top + Z_TOLERANCE_MM
    nearest = min(positions_mm, key=lambda z: (max(bottom - z, z - top), z))
    return nearest - Z_TOLERANCE_MM, nearest + Z_TOLERANCE_MM


def _select_frames_in_range(
    z_mm: Mapping[str, Sequence[float]], bottom: float, top: float
) -> dict[str, tuple[int, ...]]:
    """Return the frames between ``bottom`` and ``top``, and those at ``UNKNOWN_Z_MM``."""
    return {
        uid: frame_numbers
        for uid, frames_z_mm in z_mm.items()
        if (
            frame_numbers := tuple(
                number for number, z in enumerate(frames_z_mm, 1) if bottom <= z <= top or z == UNKNOWN_Z_MM
            )
        )
    }


def _has_missing_slice(z_mm: Sequence[float], bottom: float, top: float) -> bool:
    """Return whether the range has a gap, or a level with fewer phases than both adjacent levels."""
    levels, phase_counts = np.unique(np.round(z_mm, 2), return_counts=True)
    steps = np.diff(levels)
    steps_in_range = steps[(levels[1:] > bottom) & (levels[:-1] < top)]
    sparse_levels = levels[1:-1][
        (phase_counts[1:-1] < phase_counts[:-2]) & (phase_counts[1:-1] < phase_counts[2:])
    ]
    has_gap = len(steps_in_range) and steps_in_range.max() > GAP_FACTOR * np.median(steps)
    return bool(has_gap or ((bottom <= sparse_levels) & (sparse_levels <= top)).any())


def get_body_coordinates(label: Label, z_mm: Sequence[float]) -> list[float]:
    """Return the body coordinate at each of ``z_mm``, or an empty list if any is unknown."""
    if not label.mapping or UNKNOWN_Z_MM in z_mm:
        return []
    knots_mm, knots = zip(*label.mapping, strict=True)
    return list(np.interp(z_mm, knots_mm, knots).tolist())


def list_parts_at(label: Label, z_mm: Sequence[float]) -> list[str]:
    """Return the parts at any of ``z_mm``, followed by the vertebrae whose numbering is certain."""
    spans = {name: (part.z_mm.bottom, part.z_mm.top) for name, part in label.parts.items()}
    spans |= get_certain_vertebra_ranges(label)
    return [
        name
        for name, (bottom, top) in spans.items()
        if any(bottom - Z_TOLERANCE_MM <= z <= top + Z_TOLERANCE_MM for z in z_mm)
    ]


def compute_frame_positions(series: Series, label: Label | None) -> list[list[float]]:
    """Return, for each instance of ``series``, the z of each frame in the z of ``label``.

    A slice of unknown position gets ``UNKNOWN_Z_MM``. An instance that has no single z gets an empty list:
    a localizer, or any instance of a coronal or sagittal series, including its axial reference image.
    """
    if compute_dependent_span(series):  # Only a single axial frame has a span without a height.
        spans_mm = (instance.z_span_mm or (0, 1) for instance in series.instances)
        positions_mm = [[bottom] if bottom == top else [] for bottom, top in spans_mm]
        return positions_mm if all(positions_mm) else [[] for _ in series.instances]
    if series.stack is None or not series.stack.is_axial:
        return [[] for _ in series.instances]
    offsets_mm = _get_frame_offsets_mm(series, label) if label and label.acquisitions else {}
    return [_compute_instance_positions(instance, offsets_mm) for instance in series.instances]


def _get_frame_offsets_mm(series: Series, label: Label) -> dict[tuple[int, int], float | None]:
    """Return the acquisition offset of each frame, keyed by ``(id(instance), frame.number)``."""
    assert series.stack
    return {
        (id(instance), frame.number): acquisition.offset_mm
        for stack, acquisition in zip(split_acquisitions(series.stack) or [], label.acquisitions, strict=True)
        for instance, frame in stack.slices
    }


def _compute_instance_positions(
    instance: Instance, offsets_mm: Mapping[tuple[int, int], float | None]
) -> list[float]:
    """Return the z of each frame of ``instance``, in frame number order.

    A frame that is not a slice, such as a localizer, gets an interpolated z so that indices stay aligned.
    """
    if instance.lacks_geometry:
        return [UNKNOWN_Z_MM]
    if not instance.is_axial:
        return []
    frame_numbers, z_mm = [frame.number for frame in instance.frames], []
    for number, z in zip(frame_numbers, instance.z_mm, strict=True):
        offset_mm = offsets_mm.get((id(instance), number), 0.0)
        z_mm.append(UNKNOWN_Z_MM if offset_mm is None else z + offset_mm)
    if not frame_numbers or len(frame_numbers) > frame_numbers[-1]:
        return z_mm
    all_numbers = range(frame_numbers[-1] + 1)
    is_adjacent_to_unknown = np.interp(all_numbers, frame_numbers, [z == UNKNOWN_Z_MM for z in z_mm]) > 0
    return np.where(
        is_adjacent_to_unknown, UNKNOWN_Z_MM, np.interp(all_numbers, frame_numbers, z_mm)
    ).tolist()
