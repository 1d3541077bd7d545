"""Sort the frames of a series into a slice stack by position, and split a stack into acquisitions.

An acquisition is one pass of the table along the patient. AcquisitionNumber alone does not identify
it: some scanners increment it on every rotation, and others not even between contrast phases.
"""

from collections import Counter, defaultdict
from collections.abc import Iterable
from dataclasses import dataclass
from itertools import pairwise
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from bodyrange.io.dicom_attributes import CT_SOP_CLASSES
from bodyrange.io.instance import Frame, Instance, Plane

SAME_POSITION_MM = 0.02
"""Slices at most this far apart are treated as having the same position."""
_MIN_REFORMAT_DEPTH_MM, _MIN_REFORMAT_COUNT = 40.0, 5
_MIN_RADIAL_ORIENTATIONS = 5
_MIN_SLICE_SPACING_RATIO = 1.25
"""An array axis is the slice axis if its spacing exceeds this multiple of the other two."""
GAP_FACTOR = 1.6
"""A step above this multiple of the typical one is a gap: one missing slice doubles the step."""
_GAP_NEIGHBOUR_COUNT = 5
"""Number of steps on either side that determine the typical step."""
_GAP_MULTIPLES, _GAP_MULTIPLE_TOLERANCE = (2, 3, 4), 0.02
_AXIAL_WEIGHT, _MAX_REFERENCE_IMAGES = 10, 3


MIN_ACQUISITION_SLICES = 4
"""A shorter acquisition is an outlier, such as one image with a wrong position."""

_MIN_ORDERED_FRACTION = 0.8
"""Minimum fraction of slices in full-length acquisitions for the numbering to be trusted."""
_MIN_LINEAR_FRACTION, _LINEAR_TOLERANCE = 0.8, 0.4
"""Minimum fraction of steps that the numbering must predict, within this fraction of the typical step."""
_MAX_ACQUISITIONS = 200
_TYPICAL_STEP_QUANTILE = 0.6
"""Above the median, because half of the steps between two interleaved phases may be near zero."""
_EVEN_STEP_TOLERANCE = 0.1
"""Steps are even if they differ by less than this fraction of the typical step."""
_MAX_STEP_FACTOR, _MAX_STEP_MM = 2.5, 12.0
"""A step that exceeds both this multiple of the typical step and this distance is a discontinuity."""


class Slice(NamedTuple):
    """One frame and the instance that contains it."""

    instance: Instance
    frame: Frame


class SliceGeometry(NamedTuple):
    """The images of a stack, as a label describes them."""

    plane: Plane
    spacing_mm: float | None
    """The median distance between slices; None if there is only one position."""
    image_count: int


@dataclass(frozen=True)
class SliceStack:
    """Parallel slices sorted by position: z if they are axial, otherwise distance along their normal."""

    slices: list[Slice]
    positions_mm: NDArray[np.float64]
    is_axial: bool

    def get_distinct_indices(self) -> NDArray[np.intp]:
        """Return the index of the first slice at each position; the others are later phases or duplicates."""
        is_first = np.ones(len(self.positions_mm), bool)
        is_first[1:] = self.positions_mm[1:] - self.positions_mm[:-1] > SAME_POSITION_MM
        return is_first.nonzero()[0]

    def select(self, indices: list[int]) -> SliceStack:
        return SliceStack([self.slices[i] for i in indices], self.positions_mm[indices], self.is_axial)

    def exclude(self, indices: Iterable[int]) -> SliceStack:
        return self.select(np.delete(np.arange(len(self.slices)), list(indices)).tolist())

    @property
    def is_volume(self) -> bool:
        """Whether it can be labelled: any axial stack, or enough reformats to reslice axially."""
        return self.is_axial or bool(
            len(self.get_distinct_indices()) >= _MIN_REFORMAT_COUNT
            and np.ptp(self.positions_mm) >= _MIN_REFORMAT_DEPTH_MM
        )

    def get_slice_geometry(self) -> SliceGeometry:
        """Describe the slices as they are stored."""
        steps_mm = np.diff(self.positions_mm[self.get_distinct_indices()])
        spacing_mm = float(np.median(steps_mm)) if len(steps_mm) else None
        return SliceGeometry(self.slices[len(self.slices) // 2].frame.plane, spacing_mm, len(self.slices))

    def infer_slice_geometry(self) -> SliceGeometry:
        """Describe the slices of an array, whose axis order says nothing about how it was reconstructed.

        They are stacked along the axis with a clearly larger spacing than the others, or else along z.
        """
        stored = self.get_slice_geometry()
        if stored.spacing_mm is None:
            return stored
        plane = stored.plane
        sizes, steps_mm = (*plane.shape, stored.image_count), (*plane.spacing_mm, stored.spacing_mm)
        directions = plane.y_direction, plane.x_direction, plane.normal
        *_, middle, axis = np.argsort(steps_mm).tolist()
        if steps_mm[axis] <= _MIN_SLICE_SPACING_RATIO * steps_mm[middle]:
            axis = int(np.abs(directions)[:, 2].argmax())
        y, x = (other for other in range(3) if other != axis)
        plane = Plane((sizes[y], sizes[x]), (steps_mm[y], steps_mm[x]), directions[y], directions[x])
        return SliceGeometry(plane, steps_mm[axis], sizes[axis])

    def describe_gaps(self) -> str | None:
        """Return a warning message if slices are missing, otherwise None."""
        distinct = self.get_distinct_indices()
        positions_mm = self.positions_mm[distinct]
        steps_mm = np.diff(positions_mm)
        gaps = _find_gaps(positions_mm, [self.slices[i].instance.acquisition_number for i in distinct])
        if not gaps:
            return None
        widest = max(gaps, key=steps_mm.__getitem__)
        location_text = f" above z = {positions_mm[widest]:.1f} mm" if self.is_axial else ""
        count_text = "a gap of" if len(gaps) == 1 else f"{len(gaps)} gaps, the widest of"
        return f"Slices are missing: the series has {count_text} {steps_mm[widest]:.1f} mm{location_text}."


def _find_gaps(positions_mm: NDArray[np.float64], acquisition_numbers: list[float]) -> list[int]:
    """Return the indices of the steps that are gaps.

    A gap is much larger than the typical step on both sides, so a change of spacing is not one. Where
    gaps are frequent, a step within one acquisition that is a multiple of its neighbours also counts.
    """
    steps_mm = np.diff(positions_mm)
    min_step_mm = steps_mm.min(initial=np.inf)
    # Positions rounded to whole mm make the steps between thin slices uneven.
    rounding_mm = 1.0 if min_step_mm < 2 and (positions_mm == positions_mm.round()).all() else 0.0
    gaps = []
    for i in np.flatnonzero(steps_mm > GAP_FACTOR * min_step_mm + rounding_mm).tolist():
        below, above = (
            steps_mm[max(0, i - _GAP_NEIGHBOUR_COUNT) : i],
            steps_mm[i + 1 : i + 1 + _GAP_NEIGHBOUR_COUNT],
        )
        sides = [side for side in (below, above) if len(side)]
        # Use the second largest, which is robust to another gap and to interleaved phases.
        typical_step_mm = max(np.sort(side)[-2:][0] for side in sides)
        step_ratio = steps_mm[i] / max(side.min() for side in sides)
        is_multiple = (
            round(step_ratio) in _GAP_MULTIPLES
            and abs(step_ratio - round(step_ratio)) < _GAP_MULTIPLE_TOLERANCE
        )
        if steps_mm[i] > GAP_FACTOR * typical_step_mm + rounding_mm or (
            is_multiple and acquisition_numbers[i] == acquisition_numbers[i + 1] and not rounding_mm
        ):
            gaps.append(i)
    return gaps


def build_main_stack(instances: list[Instance]) -> SliceStack | None:
    """Return the stack of parallel frames with the most distinct positions, preferring axial ones."""
    by_plane: dict[Plane, list[Slice]] = defaultdict(list)
    # Screen captures in a CT series may contain a copy of a slice's position.
    ct_instances = [
        instance for instance in instances if instance.frames and instance.sop_class_uid in CT_SOP_CLASSES
    ]
    for instance in ct_instances or instances:
        for frame in instance.frames:
            by_plane[frame.plane].append(Slice(instance, frame))
    groups: dict[object, list[Slice]] = defaultdict(list)
    for plane, slices in by_plane.items():
        groups["axial" if plane.is_axial else get_plane_key(plane)] += slices
    stacks = [build_stack(slices) for slices in groups.values()]
    return max(stacks, key=_score_stack, default=None)


def count_radial_planes(instances: list[Instance], stack: SliceStack) -> int:
    """Return the number of orientations if the frames rotate about one axis, otherwise 0.

    ``stack`` is their main stack. Angled groups of slices along the spine form a long one, and do not count.
    """
    planes = {frame.plane for instance in instances for frame in instance.frames}
    orientation_count = len({tuple(round(cosine, 2) for cosine in plane.normal) for plane in planes})
    is_flat = np.ptp(stack.positions_mm) < _MIN_REFORMAT_DEPTH_MM or not stack.is_volume
    return orientation_count if is_flat and orientation_count >= _MIN_RADIAL_ORIENTATIONS else 0


def _score_stack(stack: SliceStack) -> int:
    """Score a stack. Axial slices are preferred, unless they are a few reference images among reformats."""
    is_preferred = stack.is_axial and len(stack.slices) > _MAX_REFERENCE_IMAGES
    return len(stack.get_distinct_indices()) * (_AXIAL_WEIGHT if is_preferred else 1)


def get_plane_key(plane: Plane) -> tuple[object, ...]:
    """Return a key that is equal for planes that differ only by rounding."""
    return plane.shape, *(
        round(value, 2) for value in (*plane.spacing_mm, *plane.y_direction, *plane.x_direction)
    )


def build_stack(slices: list[Slice]) -> SliceStack:
    """Sort parallel ``slices`` by position."""
    plane = slices[0].frame.plane
    direction = (0.0, 0.0, 1.0) if plane.is_axial else plane.normal
    positions_mm = np.array([frame.centre_mm for _, frame in slices]) @ direction
    # At equal positions the first acquisition comes first, regardless of file order.
    rounded = (positions_mm / SAME_POSITION_MM).round().tolist()
    order = sorted(
        range(len(slices)),
        key=lambda i: (rounded[i], slices[i].instance.acquisition_number, slices[i].instance.sop_uid or ""),
    )
    return SliceStack([slices[i] for i in order], positions_mm[order], plane.is_axial)


class _NumberedSlice(NamedTuple):
    stack_index: int
    position_mm: float
    frame_of_reference: str
    acquisition_number: float
    instance_number: float
    frame_index: int

    @property
    def sort_key(self) -> tuple[str, float, float, int, float]:
        return (
            self.frame_of_reference,
            self.acquisition_number,
            self.instance_number,
            self.frame_index,
            self.position_mm,
        )


def split_acquisitions(stack: SliceStack) -> list[SliceStack] | None:
    """Split ``stack`` into its acquisitions, in acquisition order.

    Returns None if the slices cannot be separated: they share one position, or they are phases that
    neither AcquisitionNumber nor InstanceNumber distinguishes.
    """
    if not stack.is_axial:
        return [stack]
    steps_mm = np.diff(stack.positions_mm[stack.get_distinct_indices()])
    if not len(steps_mm):
        return [stack] if len(stack.slices) == 1 else None
    typical_step_mm = float(np.sort(steps_mm)[int(_TYPICAL_STEP_QUANTILE * (len(steps_mm) - 1))])
    has_unique_positions = len(steps_mm) == len(stack.slices) - 1
    acquisitions = (
        _assign_to_acquisitions(_sort_by_numbering(stack, use_numbers=True), typical_step_mm)
        if _is_numbered(stack)
        else None
    )
    is_even = has_unique_positions and np.ptp(steps_mm) < _EVEN_STEP_TOLERANCE * typical_step_mm
    # Without repeated positions, the numbering is the only evidence for a split. Shuffled numbers can form
    # monotonic runs by chance, but not runs in which the position is linear in the number.
    if (
        acquisitions
        and has_unique_positions
        and _compute_linear_fraction(acquisitions, typical_step_mm) < (1 if is_even else _MIN_LINEAR_FRACTION)
    ):
        acquisitions = None
    if acquisitions is None and not _has_repeated_positions(stack):
        acquisitions = _assign_to_acquisitions(_sort_by_numbering(stack, use_numbers=False), typical_step_mm)
    if acquisitions is None:
        return [stack] if has_unique_positions else None
    if is_even and sum(len(acquisition) >= MIN_ACQUISITION_SLICES for acquisition in acquisitions) == 1:
        return [stack]  # An outlier that fits the even spacing is only misnumbered.
    if is_even and _is_interleaved(acquisitions, typical_step_mm):
        return [stack]
    return [stack.select(sorted(image.stack_index for image in acquisition)) for acquisition in acquisitions]


def _compute_linear_fraction(acquisitions: list[list[_NumberedSlice]], typical_step_mm: float) -> float:
    """Return the fraction of steps that the previous step and the numbering predict."""
    is_predicted = []
    for acquisition in acquisitions:
        steps = [
            (second.position_mm - first.position_mm, _get_number_step(first, second) or 1)
            for first, second in pairwise(acquisition)
        ]
        is_predicted += [
            abs(step_mm - previous_mm * number_step / previous_number_step)
            < _LINEAR_TOLERANCE * typical_step_mm
            for (previous_mm, previous_number_step), (step_mm, number_step) in pairwise(steps)
        ]
    return sum(is_predicted) / max(len(is_predicted), 1)


def _is_interleaved(acquisitions: list[list[_NumberedSlice]], typical_step_mm: float) -> bool:
    """Return whether these are one acquisition whose frames alternate between multi-frame files."""
    if not all(any(image.frame_index for image in acquisition) for acquisition in acquisitions):
        return False
    images = [image for acquisition in acquisitions for image in acquisition]
    if len({(image.frame_of_reference, image.acquisition_number) for image in images}) > 1:
        return False
    bounds_mm = [
        sorted((acquisition[0].position_mm, acquisition[-1].position_mm)) for acquisition in acquisitions
    ]
    return bool(np.ptp(bounds_mm, axis=0).max() < len(acquisitions) * typical_step_mm)


def _sort_by_numbering(stack: SliceStack, *, use_numbers: bool) -> list[_NumberedSlice]:
    images = [
        _NumberedSlice(
            index,
            position_mm,
            instance.frame_of_reference or "",
            instance.acquisition_number,
            instance.number if use_numbers else 0,
            frame.number if use_numbers else 0,
        )
        for index, ((instance, frame), position_mm) in enumerate(
            zip(stack.slices, stack.positions_mm.tolist(), strict=True)
        )
    ]
    return sorted(images, key=lambda image: image.sort_key)


def _is_numbered(stack: SliceStack) -> bool:
    return (
        len({(instance.number, frame.number) for instance, frame in stack.slices}) >= MIN_ACQUISITION_SLICES
    )


def _has_repeated_positions(stack: SliceStack) -> bool:
    """Return whether many positions occur more than once under one AcquisitionNumber."""
    position_counts = Counter(
        (instance.frame_of_reference, instance.acquisition_number, round(position_mm / SAME_POSITION_MM))
        for (instance, _), position_mm in zip(stack.slices, stack.positions_mm.tolist(), strict=True)
    )
    return len(position_counts) < _MIN_ORDERED_FRACTION * len(stack.slices)


def _assign_to_acquisitions(
    images: list[_NumberedSlice], typical_step_mm: float
) -> list[list[_NumberedSlice]] | None:
    """Greedily append each image to the acquisition that it continues best, or start a new one.

    Returns None if the result is too fragmented or irregular to be trusted.
    """
    acquisitions: list[list[_NumberedSlice]] = []
    for image in images:
        costs_mm = [
            _compute_continuation_cost_mm(acquisition, image, typical_step_mm) for acquisition in acquisitions
        ]
        if (min_cost_mm := min(costs_mm, default=np.inf)) < np.inf:
            acquisitions[costs_mm.index(min_cost_mm)].append(image)
        elif len(acquisitions) < _MAX_ACQUISITIONS:
            acquisitions.append([image])
        else:
            return None
    ordered_count = sum(
        len(acquisition) for acquisition in acquisitions if len(acquisition) >= MIN_ACQUISITION_SLICES
    )
    irregular_count = sum(map(_has_irregular_numbering, acquisitions))
    return (
        acquisitions if ordered_count >= _MIN_ORDERED_FRACTION * len(images) and not irregular_count else None
    )


def _compute_continuation_cost_mm(
    acquisition: list[_NumberedSlice], image: _NumberedSlice, typical_step_mm: float
) -> float:
    """Return the cost of appending ``image`` to ``acquisition``; infinite if it cannot follow."""
    last = acquisition[-1]
    step_mm = image.position_mm - last.position_mm
    is_reversal = step_mm * (last.position_mm - acquisition[0].position_mm) < 0
    if abs(step_mm) <= SAME_POSITION_MM or is_reversal or image.frame_of_reference != last.frame_of_reference:
        return np.inf
    number_step = _get_number_step(last, image)
    is_other_acquisition = image.acquisition_number != last.acquisition_number
    if image.instance_number and not number_step and not is_other_acquisition:
        return np.inf  # Two phases that are both numbered from 1.
    max_step_mm = max(_MAX_STEP_FACTOR * typical_step_mm, _MAX_STEP_MM)
    if abs(step_mm) > max_step_mm:
        # Missing slices leave a matching gap in the numbering.
        has_missing_slices = (
            number_step > 1 and abs(abs(step_mm) - number_step * typical_step_mm) <= max_step_mm
        )
        return abs(step_mm) + max_step_mm if has_missing_slices else np.inf
    cost_mm = typical_step_mm / 2
    if len(acquisition) > 1:
        cost_mm = abs(step_mm - (last.position_mm - acquisition[-2].position_mm))
        cost_mm += typical_step_mm * (number_step != _get_number_step(acquisition[-2], last))
    return cost_mm + max_step_mm * is_other_acquisition


def _get_number_step(first: _NumberedSlice, second: _NumberedSlice) -> float:
    """Return the increase in InstanceNumber or, if that is zero, in frame index."""
    return (second.instance_number - first.instance_number) or (second.frame_index - first.frame_index)


def _has_irregular_numbering(acquisition: list[_NumberedSlice]) -> bool:
    """Detect an acquisition formed by chance from shuffled numbers, which has uneven number steps."""
    number_steps = np.diff([image.instance_number + image.frame_index for image in acquisition])
    if len(number_steps) < MIN_ACQUISITION_SLICES - 1:
        return False
    return max(Counter(number_steps.tolist()).values()) < len(number_steps) / 3
