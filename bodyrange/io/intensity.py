"""Detect and correct HU offsets, clipping and fill values that were applied to a scan before input.

A few slices are sampled during decoding. The volume is assembled again from corrected values only
if the samples show an offset, a fill value or a clipping window.

Offsets, as left by a lost RescaleIntercept, are found in the histogram: in any CT of a body, air is
a sharp peak, and fat and muscle form a broad peak about 1,000 higher.
"""

from collections.abc import Sequence
from dataclasses import dataclass, field

import numpy as np
from numpy.typing import NDArray
lazy from scipy import ndimage

from bodyrange.io.instance import Frame
from bodyrange.label_warnings import LabelWarning
from bodyrange.models.volume import AIR_HU, MAX_HU

_ValueRange = tuple[float, float]
"""A half-open interval of values."""

_TISSUE_HU, _BELOW_FAT_HU, _ABOVE_MUSCLE_HU = (-130, 130), (-450, -190), (200, 460)
_FAT_HU, _TYPICAL_FAT_HU = (-150, -55), -100
_BIN_HU = 50
_MIN_AIR_FRACTION, _MIN_TISSUE_FRACTION, _MAX_BELOW_AIR_FRACTION = 0.015, 0.003, 0.02
"""Fractions of all values."""
_CONSTANT_FRACTION = 0.05
"""A single value with a larger fraction is padding or a clipping bound, not tissue."""
_MIN_TISSUE_WIDTH_HU = 60
_MIN_OFFSET_HU, _SMALL_OFFSET_HU = 75, 400
_PEAK_RATIO, _WEAK_PEAK_RATIO = 4.0, 2.0
"""Minimum ratios of the soft tissue count to the count in the ranges on either side of it."""
_ROUNDING_HU = 100
_BINARY_OFFSET_BIAS_HU = 8
"""Bias towards a multiple of 1024 over a multiple of 1000, which is less common."""


NON_CT_MIN_HU = -20
"""MR, PET and masks have no values below this."""
PROJECTION_WARNING = LabelWarning(
    "projection",
    "The slices are projections through thicker slabs (MIP or MinIP), which moves the ends of organs: "
    "the error and the margins are wider.",
)

_SAMPLE_PAIR_COUNT, _SAMPLE_SIDE = 6, 40
_MAX_AIR_HU, _LUNG_HU = -900, -850
_MIN_FILL_FRACTION = 0.005
"""Minimum fraction of a slice that a fill value must cover."""
_BORDER_DIVISOR = 8
"""A filled area must extend into the outer eighth of a slice."""
_MIN_FILL_AREA_MM2 = 300.0
_NEAR_HU, _MIN_FILL_PURITY = 20, 0.75
_MIN_FLOOR_FRACTION, _MIN_CEILING_FRACTION = 0.02, 0.002
"""Minimum fractions of the values at the lower and upper bounds of a clipping window."""
_OVERSHOOT_HU = 60
"""Resampling after clipping produces values up to this far outside the window."""
_HARMLESS_FLOOR_HU, _HARMLESS_CEILING_HU = -875, 350
_MAX_OUTLIER_FRACTION = 0.05
_MIN_BODY_HU = -300
_REPEATED_FRACTION_RANGE = 0.2, 0.95
"""Fraction of body pixels that a sliding projection repeats in the next slice. More is a duplicate."""


class FrameSampler:
    """Collect coarse, rescaled samples of a few pairs of adjacent frames during decoding."""

    def __init__(self, frames: Sequence[Frame]) -> None:
        first_indices = {int((n + 0.5) * len(frames) / _SAMPLE_PAIR_COUNT) for n in range(_SAMPLE_PAIR_COUNT)}
        self._pairs = [[id(frame) for frame in frames[first : first + 2]] for first in sorted(first_indices)]
        self._sampled_ids = {key for pair in self._pairs for key in pair}
        self._samples: dict[int, NDArray[np.float32]] = {}

    def record(self, values: NDArray, frame: Frame) -> tuple[NDArray, Frame]:
        """Sample ``values`` if ``frame`` was selected, and return both arguments unchanged."""
        if id(frame) in self._sampled_ids:
            rows, columns = (max(1, side // _SAMPLE_SIDE) for side in values.shape)
            self._samples[id(frame)] = _apply_rescale(values[::rows, ::columns], frame)
        return values, frame

    def get_pairs(self) -> list[list[NDArray[np.float32]]]:
        pairs = ([self._samples[key] for key in pair if key in self._samples] for pair in self._pairs)
        return [pair for pair in pairs if pair]


@dataclass(frozen=True)
class IntensityCorrection:
    """The detected modifications of a scan's values, and the warnings that report them."""

    offset: float = 0.0
    floor_hu: float | None = None
    """Lower bound of the clipping window. Clipped pixels become air, or lung if inside the body."""
    fills_hu: tuple[float, ...] = ()
    """Constant values that replaced air or regions masked by an anonymiser."""
    warnings: list[LabelWarning] = field(default_factory=list)

    @property
    def is_required(self) -> bool:
        return bool(self.offset or self.fills_hu or self.floor_hu is not None)

    def apply(self, values: NDArray, frame: Frame) -> tuple[NDArray, Frame]:
        """Return the corrected ``values`` in Hounsfield units, and ``frame`` with an identity rescale."""
        hu = _apply_rescale(values, frame) - np.float32(self.offset)
        for fill_hu in self.fills_hu:
            hu[_select_large_regions(hu == np.float32(fill_hu), frame)] = AIR_HU
        if self.floor_hu is not None:
            floor = hu <= self.floor_hu
            hu[floor] = min(self.floor_hu, _LUNG_HU)
            hu[_select_border_regions(floor)] = AIR_HU
        return hu, frame._replace(slope=1.0, intercept=0.0)


def detect_intensity_correction(sampler: FrameSampler) -> IntensityCorrection:
    """Detect an offset, clipping, fill values and sliding projections in the sampled frames."""
    pairs = sampler.get_pairs()
    samples = [sample.ravel() for pair in pairs for sample in pair]
    values = np.concatenate(samples) if samples else np.empty(0, np.float32)
    values = values[np.isfinite(values)]
    if len(values) < _SAMPLE_SIDE**2 // 4:
        return IntensityCorrection()
    histogram, warnings = _Histogram(values), []
    detected_offset = _find_offset(histogram)
    if offset := detected_offset or 0.0:
        histogram = _Histogram(values - np.float32(offset))
        pairs = [[sample - np.float32(offset) for sample in pair] for pair in pairs]
        warnings.append(_make_offset_warning(offset))
    if histogram.values[0] >= NON_CT_MIN_HU:
        return IntensityCorrection()
    if (
        detected_offset is None
        and 1 - histogram.compute_fraction((2 * AIR_HU, MAX_HU), exclude_constants=False)
        > _MAX_OUTLIER_FRACTION
    ):
        warnings += _make_scale_warnings(histogram)
    floor_hu, ceiling_hu = _find_floor_hu(histogram), _find_ceiling_hu(histogram)
    fills_hu = tuple(sorted(_find_fill_values([pair[0] for pair in pairs]) - {floor_hu, ceiling_hu}))
    if ceiling_hu is not None and ceiling_hu >= _HARMLESS_CEILING_HU:
        ceiling_hu = None
    if floor_hu is not None or ceiling_hu is not None:
        warnings.append(_make_clipping_warning(floor_hu, ceiling_hu))
    warnings += [
        LabelWarning("fill", f"Areas that are filled with {fill:.0f} HU were taken for air.")
        for fill in fills_hu
    ]
    if _is_sliding_projection(pairs, fills_hu, ceiling_hu):
        warnings.append(PROJECTION_WARNING)
    return IntensityCorrection(offset, floor_hu, fills_hu, warnings)


def _apply_rescale(values: NDArray, frame: Frame) -> NDArray[np.float32]:
    with np.errstate(over="ignore", invalid="ignore"):
        return values.astype(np.float32) * np.float32(frame.slope) + np.float32(frame.intercept)


def _find_fill_values(samples: Sequence[NDArray[np.float32]]) -> set[float]:
    """Return the values above air that cover part of a slice's border without any noise."""
    fills = set()
    for sample in samples:
        is_constant_in_row = (sample[:, :-2] == sample[:, 1:-1]) & (sample[:, 2:] == sample[:, 1:-1])
        inner = sample[1:, 1:-1]
        rows, columns = (side // _BORDER_DIVISOR for side in sample.shape)
        border = inner > _MAX_AIR_HU
        border[rows : -rows or None, columns : -columns or None] = False
        flat = border & is_constant_in_row[1:] & is_constant_in_row[:-1] & (inner == sample[:-1, 1:-1])
        min_count = max(_MIN_FILL_FRACTION * sample.size, 4)
        if np.count_nonzero(flat) >= min_count:
            values, counts = np.unique(inner[flat], return_counts=True)
            for value in values[counts >= min_count].tolist():
                # In tissue that is merely smooth, neighbouring values are about equally frequent.
                near = np.abs(inner[border] - value) < _NEAR_HU
                if np.count_nonzero(inner[border] == value) > _MIN_FILL_PURITY * np.count_nonzero(near):
                    fills.add(value)
    return fills


def _select_large_regions(filled: NDArray[np.bool_], frame: Frame) -> NDArray[np.bool_]:
    """Keep only large connected regions, because tissue has the fill value only in isolated pixels."""
    areas, _ = ndimage.label(filled)
    pixel_mm2 = np.prod(frame.plane.spacing_mm) * np.prod(frame.plane.shape) / filled.size
    large = np.bincount(areas.ravel()) * pixel_mm2 >= _MIN_FILL_AREA_MM2
    large[0] = False
    return large[areas]


def _select_border_regions(dark: NDArray[np.bool_]) -> NDArray[np.bool_]:
    """Return the connected regions of ``dark`` that touch the edge of the slice."""
    areas, _ = ndimage.label(np.pad(dark, 1, constant_values=True))
    return areas[1:-1, 1:-1] == areas[0, 0]


def _find_floor_hu(histogram: _Histogram) -> float | None:
    """Return the value above air to which all lower values were clipped, or None."""
    above_air = histogram.select((_MAX_AIR_HU - 50, np.inf), exclude_constants=False)
    if not len(above_air):
        return None
    floor = float(above_air[int(_MIN_FLOOR_FRACTION / 2 * len(above_air))])
    clipped_count = np.count_nonzero(above_air == floor)
    is_lower_bound = above_air[0] >= floor - _OVERSHOOT_HU and clipped_count > _MIN_FLOOR_FRACTION * len(
        above_air
    )
    is_peak = clipped_count > len(histogram.select((0.01, _NEAR_HU), floor, exclude_constants=False))
    return floor if is_lower_bound and is_peak and _MAX_AIR_HU <= floor < NON_CT_MIN_HU else None


def _find_ceiling_hu(histogram: _Histogram) -> float | None:
    """Return the value to which higher values were clipped. Unlike a fill, it has tissue just below it."""
    values = histogram.values
    ceiling = float(values[int((1 - _MIN_CEILING_FRACTION / 2) * len(values))])
    if ceiling <= _MAX_AIR_HU or values[-1] > ceiling + _OVERSHOOT_HU:
        return None
    below = len(histogram.select((-_NEAR_HU, 0), ceiling, exclude_constants=False))
    clipped_count = len(histogram.select((0, 0.01), ceiling, exclude_constants=False))
    return ceiling if below and clipped_count > max(below, _MIN_CEILING_FRACTION * len(values)) else None


def _is_sliding_projection(
    pairs: Sequence[Sequence[NDArray[np.float32]]], fills_hu: Sequence[float], ceiling_hu: float | None
) -> bool:
    """Detect a sliding MIP or MinIP: overlapping slabs often share their extreme voxel; noise does not."""
    differences = []
    for first, *others in pairs:
        if others and others[0].shape == first.shape:
            body = (
                (first > _MIN_BODY_HU)
                & (first < (ceiling_hu or _HARMLESS_CEILING_HU))
                & (first != first.min())
            )
            for fill_hu in fills_hu:
                body &= first != fill_hu
            differences_hu = np.abs(first[body] - others[0][body])
            if np.count_nonzero(differences_hu) > (1 - _REPEATED_FRACTION_RANGE[1]) * len(differences_hu):
                differences.append(differences_hu)
    if len(differences) < 2:
        return False
    differences_hu = np.concatenate(differences)
    repeated = np.count_nonzero(differences_hu == 0)
    if repeated < _REPEATED_FRACTION_RANGE[0] * len(differences_hu):
        return False
    # Smoothed and rounded values also repeat, but differ by one quantization step even more often.
    step = max(float(np.nanmin(differences_hu[differences_hu != 0])), 1.0)
    return bool(repeated > 2 * np.count_nonzero((differences_hu > 0) & (differences_hu < 1.5 * step)))


def _make_offset_warning(offset: float) -> LabelWarning:
    side, correction = ("above", "subtracted") if offset > 0 else ("below", "added")
    return LabelWarning(
        "offset",
        f"The values have an offset: they lie {abs(offset):g} {side} Hounsfield units. That was {correction}.",
    )


def _make_scale_warnings(histogram: _Histogram) -> list[LabelWarning]:
    non_constant = histogram.non_constant_values
    if (
        not len(non_constant)
        or 1 - len(histogram.select((2 * AIR_HU, MAX_HU))) / len(non_constant) < _MAX_OUTLIER_FRACTION
    ):
        return []
    text = f"The values run from {non_constant[0]:.0f} to {non_constant[-1]:.0f}, and seem not to be Hounsfield units."
    return [LabelWarning("scale", f"{text} They may have been multiplied or shifted.")]


def _make_clipping_warning(floor_hu: float | None, ceiling_hu: float | None) -> LabelWarning:
    lost_ranges = [f"below {floor_hu:.0f} HU"] if floor_hu is not None else []
    lost_ranges += [f"above {ceiling_hu:.0f} HU"] if ceiling_hu is not None else []
    is_mild = ceiling_hu is None and floor_hu is not None and floor_hu <= _HARMLESS_FLOOR_HU
    return LabelWarning(
        "clipped_mildly" if is_mild else "clipped",
        f"The values are clipped to a window, and the clipping has lost all that lay {' or '.join(lost_ranges)}.",
    )


class _Histogram:
    """A sorted sample of finite values, with range queries."""

    def __init__(self, values: NDArray) -> None:
        self.values = np.sort(values)
        # A constant is a value that repeats at least run_length times in sorted order.
        run_length = max(1, int(_CONSTANT_FRACTION * len(values)))
        samples = self.values[:: max(1, run_length // 8)]
        constants = np.unique(samples[8:][samples[8:] == samples[:-8]])
        self.non_constant_values = (
            self.values[~np.isin(self.values, constants)] if len(constants) else self.values
        )

    def select(
        self, value_range: _ValueRange, offset: float = 0.0, *, exclude_constants: bool = True
    ) -> NDArray:
        """Return the values in ``value_range`` shifted by ``offset``."""
        values = self.non_constant_values if exclude_constants else self.values
        start, stop = values.searchsorted(np.array(value_range, values.dtype) + values.dtype.type(offset))
        return values[start:stop]

    def compute_fraction(
        self, value_range: _ValueRange, offset: float = 0.0, *, exclude_constants: bool = True
    ) -> float:
        return len(self.select(value_range, offset, exclude_constants=exclude_constants)) / len(self.values)


def _find_offset(histogram: _Histogram) -> float | None:
    """Return the offset added to the HU values: 0 if none, or None if no offset explains the histogram.

    The highest fitting offset is chosen, because air above padding resembles tissue above air.
    """
    samples = histogram.values[:: max(1, int(_MIN_AIR_FRACTION * len(histogram.values)))] // _BIN_HU
    centres = (np.unique(samples[1:][samples[1:] == samples[:-1]])[::-1] + 0.5) * _BIN_HU
    is_hu_plausible = _has_tissue_peak(histogram, 0.0, _WEAK_PEAK_RATIO)
    candidates = []
    for centre in centres.tolist():
        if is_hu_plausible and centre < AIR_HU + _MIN_OFFSET_HU:
            break
        if _has_tissue_peak(histogram, centre - AIR_HU, _WEAK_PEAK_RATIO):
            air = histogram.select((-1.5 * _BIN_HU, 1.5 * _BIN_HU), centre, exclude_constants=False)
            if _is_air_peak(histogram, air):
                candidates.append(air)
    if not candidates:
        return 0.0 if is_hu_plausible else None
    # Lungs and cushions are slightly above air, but have fewer values.
    highest = [air for air in candidates if air[0] > candidates[0][0] - _SMALL_OFFSET_HU]
    return _refine_offset(histogram, max(highest, key=len))


def _has_tissue_peak(histogram: _Histogram, offset: float, min_ratio: float) -> bool:
    flank_fraction = max(
        histogram.compute_fraction(_BELOW_FAT_HU, offset),
        histogram.compute_fraction(_ABOVE_MUSCLE_HU, offset),
    )
    return histogram.compute_fraction(_TISSUE_HU, offset) > max(
        min_ratio * flank_fraction, _MIN_TISSUE_FRACTION
    )


def _is_air_peak(histogram: _Histogram, air: NDArray) -> bool:
    """Return whether the sorted values ``air`` are the air peak of a scan with an offset."""
    offset = _get_quantile(air, 0.5) - AIR_HU
    if abs(offset) < _MIN_OFFSET_HU or not _has_tissue_peak(histogram, offset, _PEAK_RATIO):
        return False
    tissue = histogram.select(_TISSUE_HU, offset)
    # Lungs and slightly clipped air resemble a small offset, but do not shift the tissue peak.
    if abs(offset) < _SMALL_OFFSET_HU and len(tissue) < 1.3 * len(histogram.select(_TISSUE_HU)):
        return False
    return (
        _get_quantile(tissue, 0.95) - _get_quantile(tissue, 0.05) >= _MIN_TISSUE_WIDTH_HU
        and histogram.compute_fraction((-np.inf, AIR_HU - 3 * _BIN_HU), offset) < _MAX_BELOW_AIR_FRACTION
    )


def _refine_offset(histogram: _Histogram, air: NDArray) -> float:
    """Refine the offset using fat, as air may have been -1000 or -1024, and round it to a common value."""
    offset = _get_quantile(air, 0.5) - AIR_HU
    fat = histogram.select(_FAT_HU, offset)
    if len(fat) > 0.1 * len(histogram.select(_TISSUE_HU, offset)):
        offset = (offset + 2 * (_get_quantile(fat, 0.5) - _TYPICAL_FAT_HU)) / 3
    binary, decimal = (step * round(offset / step) for step in (1024, 1000))
    nearest = binary if abs(binary - offset) - _BINARY_OFFSET_BIAS_HU <= abs(decimal - offset) else decimal
    return float(nearest if nearest and abs(nearest - offset) <= _ROUNDING_HU else round(offset, -1))


def _get_quantile(sorted_values: NDArray, fraction: float) -> float:
    return float(sorted_values[int(fraction * len(sorted_values))])
