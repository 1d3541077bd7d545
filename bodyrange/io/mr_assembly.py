"""Decode one echo, phase or b-value of each stack of an MR series into an ``OrientedVolume``."""

from collections.abc import Sequence
from dataclasses import dataclass, field

import numpy as np
from numpy.typing import NDArray

from bodyrange.io.assembly import FULL_RESOLUTION_MM, InstanceLoader, StackDecoder
from bodyrange.io.instance import Frame
from bodyrange.io.stacks import SliceStack
from bodyrange.models.volume import PIXEL_MM, STEP_MM, OrientedVolume

_MAX_COMPARED_IMAGES = 12
"""The number of images at one position whose brightness is compared."""
_MIN_BRIGHTNESS_GAIN = 1.25
"""A later image replaces the first one only if it is brighter by this factor, as b = 0 is than b = 500."""
_BACKGROUND_PERCENTILE = 5


def assemble_mr_volumes(
    stacks: Sequence[SliceStack], loader: InstanceLoader | None, threads: int | None
) -> tuple[list[OrientedVolume], dict[str, str]]:
    """Return a volume for each readable stack, and a description of the damage by file name.

    The parameters ``loader`` and ``threads`` are those of ``assemble_volume``.
    """
    reader = _SliceReader(StackDecoder(loader, threads, FULL_RESOLUTION_MM, is_hounsfield=False))
    volumes = [volume for stack in stacks if (volume := _assemble_stack(stack, reader))]
    return volumes, reader.damage


@dataclass
class _SliceReader:
    decoder: StackDecoder
    damage: dict[str, str] = field(default_factory=dict)

    def read_images(self, stack: SliceStack, indices: Sequence[int]) -> dict[int, NDArray[np.float32]]:
        """Return the binned and rescaled values of the undamaged slices among ``indices``."""
        images: dict[int, NDArray[np.float32]] = {}

        def store_image(index: int, values: NDArray, frame: Frame) -> None:
            (rows, columns), (height, width) = _get_bin_shape(frame), values.shape
            values = np.nan_to_num(
                values[: height - height % rows, : width - width % columns], False, 0, 0, 0
            )
            lines = values.reshape(height // rows, rows, -1).mean(axis=1, dtype=np.float32)
            binned = np.mean([lines[:, offset::columns] for offset in range(columns)], axis=0)
            images[index] = np.float32(frame.slope) * binned + np.float32(frame.intercept)

        failed = self.decoder.decode(stack, list(indices), store_image)
        self.damage |= {stack.slices[index].instance.file.name: reason for index, reason in failed.items()}
        return images


def _get_bin_shape(frame: Frame) -> tuple[int, int]:
    """Return the number of rows and columns that are averaged into a pixel of at most about ``PIXEL_MM``."""
    axes = zip(frame.plane.shape, frame.plane.spacing_mm, strict=True)
    rows, columns = (min(max(1, int(PIXEL_MM / spacing_mm + 0.1)), size) for size, spacing_mm in axes)
    return rows, columns


def _assemble_stack(stack: SliceStack, reader: _SliceReader) -> OrientedVolume | None:
    """Return equally spaced slices, each a copy of the nearest undamaged one; None if all are damaged."""
    starts = stack.get_distinct_indices()
    counts, positions_mm = np.diff(starts, append=len(stack.slices)), stack.positions_mm[starts]
    indices = starts + np.minimum(_choose_image_offset(stack, starts, counts, reader), counts - 1)
    step_mm = float(np.median(np.diff(positions_mm))) if len(starts) > 1 else STEP_MM
    step_mm *= max(1, int(PIXEL_MM / step_mm + 0.1))
    levels_mm = np.linspace(positions_mm[0], positions_mm[-1], round(np.ptp(positions_mm) / step_mm) + 1)

    def find_nearest(candidates: NDArray[np.intp]) -> list[int]:
        fractions = np.interp(levels_mm, stack.positions_mm[candidates], np.arange(len(candidates)))
        return list(candidates[fractions.round().astype(int)].tolist())

    if not (images := reader.read_images(stack, sorted(set(find_nearest(indices))))):
        return None
    values = np.array([images[index] for index in find_nearest(np.array(sorted(images)))])
    if values.min() < 0:  # Standardized intensities have a negative background.
        values -= min(0, np.percentile(values[:, ::4, ::4], _BACKGROUND_PERCENTILE))
    return OrientedVolume(values, _compute_affine(stack, len(levels_mm)))


def _choose_image_offset(
    stack: SliceStack, starts: NDArray[np.intp], counts: NDArray[np.intp], reader: _SliceReader
) -> int:
    """Return which of the images at each position to decode: the first, unless another is much brighter.

    That finds the lowest b-value, which each vendor states in another private attribute and some store last.
    """
    if counts.max() == 1:
        return 0
    complete = np.flatnonzero(counts == counts.max())
    start = starts[complete[len(complete) // 2]]
    offsets = np.unique(np.linspace(0, counts.max() - 1, _MAX_COMPARED_IMAGES).round().astype(int))
    images = reader.read_images(stack, (start + offsets).tolist())
    means = {index - start: float(images[index].mean()) for index in sorted(images)}
    min_mean = max(means.values(), default=0) / _MIN_BRIGHTNESS_GAIN
    return next((int(offset) for offset, mean in means.items() if mean >= min_mean), 0)


def _compute_affine(stack: SliceStack, slice_count: int) -> NDArray[np.float64]:
    (instance, first), (_, last) = stack.slices[0], stack.slices[-1]
    plane, bin_shape = first.plane, np.array(_get_bin_shape(first))
    pixel_steps_mm = np.array([plane.y_direction, plane.x_direction]).T * plane.spacing_mm
    origin_mm = np.subtract(first.centre_mm, plane.half_diagonal_mm) + pixel_steps_mm @ (bin_shape - 1) / 2
    if slice_count > 1:
        slice_step_mm = np.subtract(last.centre_mm, first.centre_mm) / (slice_count - 1)
    else:
        slice_step_mm = np.multiply(plane.normal, instance.metadata.thickness_mm or STEP_MM)
    return np.vstack([np.column_stack([slice_step_mm, pixel_steps_mm * bin_shape, origin_mm]), (0, 0, 0, 1)])
