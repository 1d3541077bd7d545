"""Sort the frames of an MR series into stacks, in any plane and with any number of images at a position."""

from collections import defaultdict
from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray

from bodyrange.io.instance import Instance, MrFrame
from bodyrange.io.stacks import Slice, SliceStack, get_plane_key

_MAX_LATERAL_OFFSET_MM = 3.0
"""Parallel frames whose centres are further apart in plane belong to different stations or slabs."""
_MAX_STEP_FACTOR, _MAX_STEP_MM = 2.5, 40.0
"""A step that exceeds this multiple of the median step, or this distance, separates two slabs."""
_POSITION_TOLERANCE_MM = 0.15
"""Scanners round positions, so images of one slice may differ by this much."""
_MAX_STACKS = 64


def select_mr_frames(instances: Sequence[Instance]) -> list[tuple[Instance, MrFrame]]:
    """Return the MR frames of ``instances`` that show anatomy or, if there are none, all of them."""
    frames = [(instance, frame) for instance in instances for frame in instance.mr_frames]
    return [item for item in frames if not item[1].non_anatomical_type] or frames


def build_mr_stacks(frames: Sequence[tuple[Instance, MrFrame]]) -> tuple[SliceStack, ...]:
    """Group ``frames`` into slabs of parallel slices, those with the most positions first.

    Positions are distances along the normal. The images at one position are sorted by echo time, and
    then in the order of acquisition.
    """
    by_plane: dict[object, list[Slice]] = defaultdict(list)
    for instance, mr_frame in sorted(frames, key=_get_acquisition_order):
        by_plane[get_plane_key(mr_frame.frame.plane)].append(Slice(instance, mr_frame.frame))
    stacks = [stack for slices in by_plane.values() for stack in _split_parallel_slices(slices)]
    return tuple(sorted(stacks, key=lambda stack: -len(stack.get_distinct_indices()))[:_MAX_STACKS])


def _get_acquisition_order(item: tuple[Instance, MrFrame]) -> tuple[float, float, float, int, str]:
    instance, (frame, echo_time_ms, _) = item
    return echo_time_ms, instance.acquisition_number, instance.number, frame.number, instance.sop_uid or ""


def _split_parallel_slices(slices: list[Slice]) -> list[SliceStack]:
    plane = slices[0].frame.plane
    axes = np.array([plane.normal, plane.y_direction, plane.x_direction])
    centres_mm = np.array([frame.centre_mm for _, frame in slices]) @ axes.T
    stacks: list[SliceStack] = []
    remaining = np.arange(len(slices))
    while len(remaining) and len(stacks) < _MAX_STACKS:
        offsets_mm = np.linalg.norm(centres_mm[remaining, 1:] - centres_mm[remaining[0], 1:], axis=1)
        is_aligned = offsets_mm <= _MAX_LATERAL_OFFSET_MM
        aligned, remaining = remaining[is_aligned], remaining[~is_aligned]
        positions_mm = _snap_positions(centres_mm[aligned, 0])
        order = np.argsort(positions_mm, kind="stable")
        stack = SliceStack([slices[i] for i in aligned[order]], positions_mm[order], plane.is_axial)
        stacks += _split_at_gaps(stack)
    return stacks


def _snap_positions(positions_mm: NDArray[np.float64]) -> NDArray[np.float64]:
    """Give equal values to positions that differ only by rounding."""
    ascending = np.unique(positions_mm)
    levels_mm = ascending[np.diff(ascending, prepend=-np.inf) > _POSITION_TOLERANCE_MM]
    return levels_mm[levels_mm.searchsorted(positions_mm, "right") - 1]


def _split_at_gaps(stack: SliceStack) -> list[SliceStack]:
    distinct = stack.get_distinct_indices()
    if not len(steps_mm := np.diff(stack.positions_mm[distinct])):
        return [stack]
    max_step_mm = min(_MAX_STEP_FACTOR * np.quantile(steps_mm, 0.5, method="lower"), _MAX_STEP_MM)
    slabs = np.split(np.arange(len(stack.slices)), distinct[1:][steps_mm > max_step_mm])
    return [stack.select(indices.tolist()) for indices in slabs]
