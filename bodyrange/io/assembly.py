"""Assemble a slice stack into a ``Volume``: decode the required slices and replace damaged ones.

Axial frames are resampled to 2 mm pixels, rotated to the patient's orientation and centred on a
common grid. Coronal and sagittal reformats are resliced: each contributes one row to an axial slice.
"""

import math
from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from functools import lru_cache, partial
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from bodyrange.concurrency import MAX_THREADS, map_in_threads
from bodyrange.io.instance import Frame, Instance, Plane
from bodyrange.io.intensity import FrameSampler, detect_intensity_correction
from bodyrange.io.pixels import read_frames
from bodyrange.io.stacks import Slice, SliceStack
from bodyrange.label_warnings import LabelWarning
from bodyrange.models.numerics.resampling import (
    copy_centred,
    count_resampled_pixels,
    resample_slice,
    rotate_slice,
)
from bodyrange.models.volume import PIXEL_MM, Volume, select_slice_indices

_MAX_SIDE_PIXELS = 450
"""900 mm covers any scanner's bore and bounds the memory that a header can request."""
_MIN_ROTATION_RAD = math.radians(2)


_EVEN_STEP_TOLERANCE = 0.1
"""Steps are even if they differ by less than this fraction of their mean."""


InstanceLoader = Callable[[Instance], Instance]
"""Fetches an instance and returns it with its pixel data available locally."""
_FrameTransform = Callable[[NDArray, Frame], tuple[NDArray, Frame]]

_MAX_DECODED_PIXEL_MM = 1.15 * PIXEL_MM
"""Largest pixel size to decode at. Reduced-resolution JPEG 2000 is sharper than averaging to the same
size, which would change the features.
"""
FULL_RESOLUTION_MM = 1e-3
"""Pixel size that forces full resolution; a lower one would blur the edges of filled regions."""
_MAX_REFORMATS = 1024


class AssemblyResult(NamedTuple):
    """The result of ``assemble_volume``. ``volume`` is None if too few slices were readable."""

    volume: Volume | None
    stack: SliceStack
    """The stack without its damaged slices."""
    damage: dict[str, str]
    """Description of the damage, by file name."""
    warnings: Sequence[LabelWarning] = ()
    """Warnings about offsets, clipping and fill values."""


def assemble_volume(
    stack: SliceStack, step_mm: float | None, loader: InstanceLoader | None, threads: int | None
) -> AssemblyResult:
    """Assemble the volume, in a second pass if its values need an intensity correction.

    Args:
        stack: The slices to choose from.
        step_mm: Approximate distance between decoded slices; None chooses it from the scan's length.
        loader: Fetches instances whose pixels are remote; None for local files.
        threads: Number of decoding threads; None for one per core.
    """
    sampler = FrameSampler([stack.slices[i].frame for i in select_required_slices(stack, step_mm)])
    volume, stack, damage = _assemble_pass(
        stack, step_mm, StackDecoder(loader, threads, _MAX_DECODED_PIXEL_MM), sampler.record
    )
    correction = detect_intensity_correction(sampler)
    if volume and correction.is_required:
        del volume
        volume, stack, new_damage = _assemble_pass(
            stack, step_mm, StackDecoder(loader, threads, FULL_RESOLUTION_MM), correction.apply
        )
        damage |= new_damage
    return AssemblyResult(volume, stack, damage, correction.warnings)


def select_required_slices(stack: SliceStack, step_mm: float | None) -> list[int]:
    """Return the indices of the slices of ``stack`` to decode for ``step_mm``.

    Reformats become the rows of the axial slices, so nearly all of them are required.
    """
    distinct = stack.get_distinct_indices()
    if not stack.is_axial:
        step_mm = max(PIXEL_MM / 4, np.ptp(stack.positions_mm) / _MAX_REFORMATS)
    return distinct[select_slice_indices(stack.positions_mm[distinct], step_mm)].tolist()


def _assemble_pass(
    stack: SliceStack, step_mm: float | None, decoder: StackDecoder, prepare: _FrameTransform
) -> tuple[Volume | None, SliceStack, dict[str, str]]:
    """Decode and resample. A damaged slice is replaced in another round that decodes only new slices."""
    reslicer = None if stack.is_axial else _Reslicer(stack.slices[0].frame.plane, step_mm)
    builder = reslicer or _AxialBuilder()
    resampled: dict[int, NDArray[np.int16]] = {}  # Keyed by id() of the slice.
    damage: dict[str, str] = {}

    def store_slice(outputs: dict[int, NDArray[np.int16]], index: int, values: NDArray, frame: Frame) -> None:
        builder.resample_into(outputs[index], *prepare(values, frame))

    while stack.slices and stack.is_volume:
        indices = select_required_slices(stack, step_mm)
        frames = [stack.slices[i].frame for i in indices]
        images = builder.allocate(frames)
        outputs = dict(zip(indices, images, strict=True))
        missing = [i for i in indices if id(stack.slices[i]) not in resampled]
        for i in outputs.keys() - missing:
            copy_centred(outputs[i], resampled.pop(id(stack.slices[i])))
        resampled.clear()
        failed = decoder.decode(stack, missing, partial(store_slice, outputs))
        if not damage:
            failed |= decoder.validate_remaining(stack, indices)
        if failed:
            damage |= {stack.slices[i].instance.file.name: reason for i, reason in failed.items()}
            resampled = {id(stack.slices[i]): output_slice for i, output_slice in outputs.items()}
            stack = stack.exclude(_expand_failures(stack, failed))
        # Only DICOM is trimmed: a volume file keeps its extent, regardless of its axis order.
        elif not (reslicer and stack.slices[0].instance.sop_class_uid and reslicer.trim()):
            return builder.build_volume(images, frames), stack, damage
    return None, stack, damage


def _expand_failures(stack: SliceStack, failed: Iterable[int]) -> set[int]:
    """Add all frames of each unreadable file to ``failed``. Only a codec error affects a single frame."""
    instances = (stack.slices[i].instance for i in failed)
    truncated_ids = {id(instance) for instance in instances if not instance.is_encapsulated}
    return {*failed, *(i for i, (instance, _) in enumerate(stack.slices) if id(instance) in truncated_ids)}


@dataclass(frozen=True)
class StackDecoder:
    """Decode slices on threads. Methods return an error description per failed slice, by stack index."""

    loader: InstanceLoader | None
    threads: int | None
    max_pixel_mm: float
    """Largest acceptable pixel size, for codecs that can reduce the resolution."""
    is_hounsfield: bool = True

    def decode(
        self, stack: SliceStack, indices: list[int], consume: Callable[[int, NDArray, Frame], None] | None
    ) -> dict[int, str]:
        """Pass the values of each slice in ``indices`` to ``consume``; if that is None, only validate them."""
        files: dict[int, dict[int, Slice]] = defaultdict(dict)
        for index in sorted(indices, key=lambda i: stack.slices[i].frame.number):
            files[id(stack.slices[index].instance)][index] = stack.slices[index]
        threads = self._choose_thread_count(stack)
        results = map_in_threads(partial(self._decode_file, consume), list(files.values()), threads)
        return {index: reason for failed in results for index, reason in failed.items()}

    def validate_remaining(self, stack: SliceStack, indices: list[int]) -> dict[int, str]:
        """Validate the compressed slices not in ``indices``, unless they would have to be fetched."""
        if self.loader:
            return {}
        compressed = {i for i, (instance, _) in enumerate(stack.slices) if instance.is_encapsulated}
        return self.decode(stack, sorted(compressed.difference(indices)), None)

    def _choose_thread_count(self, stack: SliceStack) -> int | None:
        if self.loader and any(instance.file.path is None for instance, _ in stack.slices):
            return MAX_THREADS  # Fetching is network-bound.
        instance = stack.slices[0].instance
        is_zipped = instance.file.member and instance.file.member.compress_type
        # Uncompressed pixels are read faster than threads can switch the GIL.
        return self.threads if is_zipped or instance.decompressed_bytes or instance.is_encapsulated else 1

    def _decode_file(
        self, consume: Callable[[int, NDArray, Frame], None] | None, slices: dict[int, Slice]
    ) -> dict[int, str]:
        instance, frames = next(iter(slices.values())).instance, [frame for _, frame in slices.values()]
        if self.loader:
            expected, instance = instance, self.loader(instance)
            if _get_frame_shapes(instance) != _get_frame_shapes(expected) or not instance.layout:
                return dict.fromkeys(slices, instance.damage or "it does not match its metadata")
        assert instance.layout
        failed = {}
        results = read_frames(
            instance.file,
            instance.layout,
            frames,
            self.max_pixel_mm if consume else None,
            is_hounsfield=self.is_hounsfield,
        )
        for index, frame, values in zip(slices, frames, results, strict=True):
            if isinstance(values, str):
                failed[index] = values
            elif consume and values is not None:
                consume(index, values, frame)
        return failed


def _get_frame_shapes(instance: Instance) -> list[tuple[int, int]]:
    return [frame.plane.shape for frame in instance.frames or (item.frame for item in instance.mr_frames)]


class _AxialBuilder:
    """Build a volume from axial frames, one output slice for each. ``_Reslicer`` handles other planes."""

    def allocate(self, frames: Sequence[Frame]) -> NDArray[np.int16]:
        """Allocate an uninitialized ``[frame, y, x]`` array that is large enough for every frame."""
        heights, widths = zip(
            *(_compute_reorientation(plane).shape for plane in {frame.plane for frame in frames}), strict=True
        )
        return np.empty(
            (len(frames), min(max(heights), _MAX_SIDE_PIXELS), min(max(widths), _MAX_SIDE_PIXELS)), np.int16
        )

    def resample_into(self, output_slice: NDArray[np.int16], values: NDArray, frame: Frame) -> None:
        """Resample and reorient ``values`` into ``output_slice``.

        ``values`` may have a reduced resolution; each is then centred on the first pixel that it covers.
        """
        orientation, (dy_mm, dx_mm) = _compute_reorientation(frame.plane), frame.plane.spacing_mm
        scale = frame.plane.shape[0] // len(values)
        spacing_mm, shift = (scale * dy_mm, scale * dx_mm), (1 - 1 / scale) / 2
        hu = resample_slice(values, spacing_mm, frame.slope, frame.intercept, shift, orientation.steps)
        if orientation.is_transposed:
            hu = hu.T
        if orientation.angle:
            hu = rotate_slice(hu, orientation.angle)
        copy_centred(output_slice, hu)

    def build_volume(self, hu: NDArray[np.int16], frames: Sequence[Frame]) -> Volume:
        """Build the volume from the slices ``hu`` that ``frames`` were resampled into."""
        centres_mm = np.array([frame.centre_mm for frame in frames], np.float64)
        return Volume(hu, centres_mm, _compute_reorientation(frames[len(frames) // 2].plane).axes)


class _Reorientation(NamedTuple):
    """The operations that align a plane's indices with the patient's y and x axes, in field order."""

    steps: tuple[int, int]
    """Row and column strides; -1 reverses the axis."""
    is_transposed: bool
    angle: float
    axes: NDArray[np.float64]
    """Directions of the y and x indices after reorientation."""
    shape: tuple[int, int]
    """Shape after reorientation, in 2 mm pixels."""


@lru_cache(maxsize=64)
def _compute_reorientation(plane: Plane) -> _Reorientation:
    y_axis, x_axis = np.array(plane.y_direction), np.array(plane.x_direction)
    height, width = map(count_resampled_pixels, plane.shape, plane.spacing_mm, strict=True)
    is_transposed = bool(abs(y_axis[0]) + abs(x_axis[1]) > abs(x_axis[0]) + abs(y_axis[1]))
    if is_transposed:
        y_axis, x_axis, height, width = x_axis, y_axis, width, height
    y_step, x_step = (1 if y_axis[1] >= 0 else -1), (1 if x_axis[0] >= 0 else -1)
    y_axis, x_axis = y_axis * y_step, x_axis * x_step
    angle = math.atan2(x_axis[1] - y_axis[0], x_axis[0] + y_axis[1])
    if abs(angle) <= _MIN_ROTATION_RAD:
        angle = 0.0
    cos, sin = math.cos(angle), math.sin(angle)
    return _Reorientation(
        steps=(x_step, y_step) if is_transposed else (y_step, x_step),
        is_transposed=is_transposed,
        angle=angle,
        axes=np.array([[cos, sin], [-sin, cos]]) @ [y_axis, x_axis],
        shape=(round(height * abs(cos) + width * abs(sin)), round(width * abs(cos) + height * abs(sin))),
    )


class _Reslicer:
    """Build axial slices from coronal or sagittal reformats, keeping only their lines at the required z."""

    def __init__(self, plane: Plane, step_mm: float | None) -> None:
        self._is_transposed = abs(plane.x_direction[2]) > abs(plane.y_direction[2])
        if self._is_transposed:
            plane = Plane(plane.shape[::-1], plane.spacing_mm[::-1], plane.x_direction, plane.y_direction)
        self._plane, self._step_mm = plane, step_mm
        self._has_content = np.zeros(plane.shape[0], bool)
        self._choose_lines(0, plane.shape[0] - 1)

    def allocate(self, frames: Sequence[Frame]) -> NDArray[np.int16]:
        """Allocate an uninitialized ``[frame, z, pixel]`` array."""
        width = count_resampled_pixels(self._plane.shape[1], self._plane.spacing_mm[1])
        return np.empty((len(frames), len(self._lines), min(width, _MAX_SIDE_PIXELS)), np.int16)

    def resample_into(self, output_slice: NDArray[np.int16], values: NDArray, frame: Frame) -> None:
        values = values.T if self._is_transposed else values
        self._has_content[(values != values[:, :1]).any(1)] = True
        spacing_mm = PIXEL_MM, self._plane.spacing_mm[1]
        hu = resample_slice(values[self._lines], spacing_mm, frame.slope, frame.intercept)
        copy_centred(output_slice, hu)

    def trim(self) -> bool:
        """Exclude the blank lines that pad a reformat beyond the scan. Return True if any were selected.

        The caller must then resample all frames again.
        """
        filled = np.flatnonzero(self._has_content)
        if not len(filled) or (filled[0] <= self._lines.min() and filled[-1] >= self._lines.max()):
            return False
        self._choose_lines(filled[0], filled[-1])
        return True

    def build_volume(self, lines: NDArray[np.int16], frames: Sequence[Frame]) -> Volume:
        centres_mm = np.array([frame.centre_mm for frame in frames])
        first, last = centres_mm[0], centres_mm[-1]
        depth_mm = float(np.linalg.norm(last - first))
        direction = (last - first) / depth_mm
        rows = _select_evenly_spaced((centres_mm - first) @ direction)
        spacing_mm = depth_mm / (len(rows) - 1), PIXEL_MM
        plane = Plane(
            (len(rows), lines.shape[2]), spacing_mm, tuple(direction.tolist()), self._plane.x_direction
        )
        axial_frames = [Frame(0, tuple(centre), plane) for centre in (first + last) / 2 + self._offsets_mm]
        builder = _AxialBuilder()
        hu = builder.allocate(axial_frames)
        for z, frame in enumerate(axial_frames):
            builder.resample_into(hu[z], lines[rows, z], frame)
        return builder.build_volume(hu, axial_frames)

    def _choose_lines(self, first: int, last: int) -> None:
        plane = self._plane
        lines = np.arange(first, last + 1)[:: 1 if plane.y_direction[2] > 0 else -1]
        offsets_mm = np.outer((lines - (plane.shape[0] - 1) / 2) * plane.spacing_mm[0], plane.y_direction)
        selected = select_slice_indices(offsets_mm[:, 2], self._step_mm)
        self._lines, self._offsets_mm = lines[selected], offsets_mm[selected]


def _select_evenly_spaced(positions_mm: NDArray[np.float64]) -> NDArray[np.intp]:
    """Return the index of the nearest position at even steps from ``positions_mm[0]`` (0) to the last."""
    count, steps_mm = len(positions_mm), np.diff(positions_mm)
    if np.ptp(steps_mm) >= _EVEN_STEP_TOLERANCE * steps_mm.mean():
        count = round(positions_mm[-1] / max(steps_mm.min(), PIXEL_MM / 2)) + 1
    target_mm = np.linspace(0, positions_mm[-1], count)
    return np.interp(target_mm, positions_mm, range(len(positions_mm))).round().astype(np.intp)
