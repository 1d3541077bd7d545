"""Vertebra detection: trace the spine in the maps, run the spine network, and number the vertebrae.

The position along the spine is a continuous *count*: 0 at the centre of C2, 1 at the centre of
C3, and so on. Its fractional part is the *phase*. The Viterbi algorithm decodes the count of all
slices jointly.
"""

from dataclasses import dataclass
from functools import cache
from itertools import compress

import numpy as np
from scipy import ndimage
from scipy.special import expit, log_softmax, softmax

from bodyrange.models.anatomy import TRUNK_MM, VERTEBRAE
from bodyrange.models.array_types import Doubles, Floats, Indices
from bodyrange.models.atlas import networks
from bodyrange.models.atlas.networks import MAP_NAMES, SPINE_STEP_MM, TUBE_X_MM, TUBE_Y_MM, Layers
from bodyrange.models.atlas.organs import OrganMaps
from bodyrange.models.atlas.upright_volume import UprightVolume, apply_input_windows
from bodyrange.models.numerics.fixed_point import to_floats
from bodyrange.models.numerics.jit import compile_kernel

LAST_VERTEBRA_INDEX = len(VERTEBRAE) - 1
_STATES_PER_VERTEBRA = 24
_STATE_COUNTS = (
    np.arange(-_STATES_PER_VERTEBRA, (LAST_VERTEBRA_INDEX + 1) * _STATES_PER_VERTEBRA + 1)
    / _STATES_PER_VERTEBRA
)
_ON_SPINE = (_STATE_COUNTS > -0.6) & (_STATE_COUNTS < LAST_VERTEBRA_INDEX + 0.6)
_STATE_PHASES = np.array([np.cos(2 * np.pi * _STATE_COUNTS), np.sin(2 * np.pi * _STATE_COUNTS)], np.float32)
_OFF_SPINE_PHASE_SCORE = 0.7
"""Replaces the phase score above C2 and below S1, where the phase is undefined."""
_VERTEBRA_COORDINATES = np.array([vertebra.coordinate for vertebra in VERTEBRAE.values()])
_SPACINGS_MM = -TRUNK_MM * np.gradient(_VERTEBRA_COORDINATES)
_MAX_STATE_ADVANCE = 13
_LOG_ADVANCE_SPREAD = 0.35
"""The standard deviation of the logarithm of the count's advance per slice."""
_PHASE_WEIGHT, _CLASS_WEIGHT, _LEVEL_WEIGHT = 3.0, 0.3, 0.03
_LEVEL_SPREAD_MM, _MAX_DEVIATION = 15.0, 4.0
_NUMBERING_SHIFTS = np.arange(-2, 3)
_INDEPENDENT_SLICES = 5.0
_MIN_LOG_PROBABILITY = -5.0
"""Limits the evidence of one slice against a vertebra class."""

_SPINE_RANGE = (0.08, 1.38)
"""The range of body coordinates that can contain vertebrae."""
_MIN_SLICES = 3
_TUBE_EXTENSION_MM = 25.0
"""How far the tube extends past the mapped spine, to include the dens and the sacrum."""
_PEAK_RADIUS_VOXELS = 3
_MAX_GAP_MM = 20.0
_MAX_COUNT_OFFSET = 0.45
"""A slice belongs to a vertebra if its count is within this distance of the vertebra's index."""
_MAX_PHASE_CORRECTION = 0.08
_CERTAIN_PROBABILITY, _CERTAIN_PHASE_AGREEMENT = 0.9, 0.45


@dataclass(frozen=True)
class Spine:
    """The detected spine, in the coordinates of an ``UprightVolume``."""

    centreline: Doubles
    """``[slice, (z, y, x)]``, for the slices in which the maps show the spine."""
    vertebrae: dict[str, tuple[float, float, float]]
    """z, y and x of each centre in view, from the head down."""
    numbering_probability: float
    """The probability that the numbering is not offset as a whole."""
    phase_agreement: float
    """The lowest local agreement of predicted and decoded phase, at most 1. A miscount lowers it."""

    @property
    def is_numbering_certain(self) -> bool:
        return (
            self.numbering_probability > _CERTAIN_PROBABILITY
            and self.phase_agreement > _CERTAIN_PHASE_AGREEMENT
        )

    def interpolate_centre_mm(self, z_mm: Doubles) -> Doubles:
        """Return ``[z, (y, x)]``: the centreline at each of ``z_mm``."""
        return _interpolate_centreline(self.centreline, z_mm)


def find_spine(maps: OrganMaps, upright: UprightVolume, layers: Layers) -> Spine | None:
    """Detect and number the vertebrae, or return None if ``maps`` show too little of the spine.

    ``layers`` holds the weights of the spine network.
    """
    if (centreline := _find_centreline(maps, upright)) is None:
        return None
    scan_mm = upright.z_mm
    low_mm = max(centreline[0, 0] - _TUBE_EXTENSION_MM, scan_mm[0])
    high_mm = min(centreline[-1, 0] + _TUBE_EXTENSION_MM, scan_mm[-1])
    z_mm = np.arange(low_mm + (high_mm - low_mm) % SPINE_STEP_MM / 2, high_mm + 1e-6, SPINE_STEP_MM)
    centres_mm = _interpolate_centreline(centreline, z_mm)
    padding = -len(z_mm) % networks.SPINE_LENGTH_MULTIPLE
    tube = apply_input_windows(upright.sample_hu(z_mm, centres_mm, TUBE_Y_MM, TUBE_X_MM), len(z_mm) + padding)
    outputs = to_floats(networks.run_spine_network(layers, tube)[: len(z_mm), 0, 0], networks.FRACTION_BITS)
    centres_mm += networks.CENTRE_UNIT_MM * outputs[:, networks.CENTRE_OUTPUTS]
    counts, probability = decode_vertebra_counts(
        outputs[::-1], np.interp(z_mm, maps.z_mm, maps.coordinates)[::-1]
    )
    counts = counts[::-1]
    levels_mm = _compute_vertebra_levels_mm(z_mm, counts, outputs[:, networks.PHASE_OUTPUTS])
    gaps_mm = np.abs(levels_mm[:, None] - centreline[:, 0]).min(axis=1)
    in_view = (levels_mm >= scan_mm[0]) & (levels_mm <= scan_mm[-1]) & (gaps_mm < _MAX_GAP_MM)
    positions_mm = np.column_stack(
        [levels_mm, _interpolate_centreline(np.column_stack([z_mm, centres_mm]), levels_mm)]
    )
    vertebrae = dict(compress(zip(VERTEBRAE, map(tuple, positions_mm.tolist()), strict=True), in_view))
    return Spine(
        centreline,
        vertebrae,
        probability,
        _compute_phase_agreement(counts, outputs[:, networks.PHASE_OUTPUTS]),
    )


def _interpolate_centreline(centreline: Doubles, z_mm: Doubles) -> Doubles:
    return np.column_stack([np.interp(z_mm, centreline[:, 0], centreline[:, axis]) for axis in (1, 2)])


def _find_centreline(maps: OrganMaps, upright: UprightVolume) -> Doubles | None:
    """Return the smoothed centre of the spine map in each slice."""
    map_index = MAP_NAMES.index("spine")
    rows = np.flatnonzero(
        (maps.slice_max_logits[:, map_index] > 0)
        & (maps.coordinates > _SPINE_RANGE[0])
        & (maps.coordinates < _SPINE_RANGE[1])
    )
    if len(rows) < _MIN_SLICES:
        return None
    centres_mm = ndimage.gaussian_filter1d(_compute_map_centroids_mm(maps, rows), 1.2, axis=0, mode="nearest")
    centreline = np.column_stack([maps.z_mm[rows], centres_mm])
    centreline = centreline[upright.is_in_field(centreline[:, 1:])]
    return centreline if len(centreline) >= _MIN_SLICES else None


def _compute_map_centroids_mm(maps: OrganMaps, rows: Indices) -> Doubles:
    """Return ``[row, (y, x)]``: the spine map's centroid around the median peak of adjacent slices."""
    logits = maps.get_logits("spine", rows)
    _, height, width = logits.shape
    peaks = np.unravel_index(logits.reshape(len(rows), -1).argmax(axis=1), (height, width))
    offsets = np.arange(-_PEAK_RADIUS_VOXELS, _PEAK_RADIUS_VOXELS + 1)
    y, x = (ndimage.median_filter(peak, 5, mode="mirror")[:, None] + offsets for peak in peaks)
    y_inside, x_inside = y.clip(0, height - 1), x.clip(0, width - 1)
    weights = expit(logits[np.arange(len(rows))[:, None, None], y_inside[:, :, None], x_inside[:, None]]) ** 2
    weights = weights * (y == y_inside)[:, :, None] * (x == x_inside)[:, None] + 1e-12
    y_mm = np.average(maps.y_mm[y_inside], axis=1, weights=weights.sum(axis=2))
    x_mm = np.average(maps.x_mm[x_inside], axis=1, weights=weights.sum(axis=1))
    return np.column_stack([y_mm, x_mm])


def _compute_vertebra_levels_mm(z_mm: Doubles, counts: Doubles, phases: Floats) -> Doubles:
    """Return, for each vertebra, the z at which a line through its slices' counts crosses its index.

    The result is NaN for a vertebra without two slices of different counts.
    """
    offsets = counts - np.arange(len(VERTEBRAE))[:, None]
    is_member = np.abs(offsets) < _MAX_COUNT_OFFSET
    # The predicted phase is finer than the path's states.
    corrections = np.arctan2(phases[:, 1], phases[:, 0]) / (2 * np.pi) - counts
    exact = offsets + np.clip(
        corrections - np.rint(corrections), -_MAX_PHASE_CORRECTION, _MAX_PHASE_CORRECTION
    )
    first, last = is_member.argmax(axis=1), len(z_mm) - 1 - is_member[:, ::-1].argmax(axis=1)
    weights = np.where(is_member, 0.5 - np.abs(offsets), 0)
    with np.errstate(divide="ignore", invalid="ignore"):
        heights_mm = (z_mm[last] - z_mm[first]) / (counts[first] - counts[last])
        crossings_mm = np.where(is_member, z_mm + exact * heights_mm[:, None], 0)
        levels_mm = (weights * crossings_mm).sum(axis=1) / weights.sum(axis=1)
    return np.where(np.isfinite(levels_mm), levels_mm, np.nan)


def _compute_phase_agreement(counts: Doubles, phases: Floats) -> float:
    on_spine = (counts > -0.3) & (counts < len(VERTEBRAE) - 0.7)
    angles = 2 * np.pi * counts[on_spine]
    agreement = phases[on_spine, 0] * np.cos(angles) + phases[on_spine, 1] * np.sin(angles)
    return float(ndimage.uniform_filter1d(agreement, 7).min()) if on_spine.any() else 0.0


def decode_vertebra_counts(outputs: Floats, coordinates: Doubles) -> tuple[Doubles, float]:
    """Decode the continuous vertebra count of each slice.

    Args:
        outputs: The spine network's outputs ``[slice, output]``, ordered from the head down.
        coordinates: The body coordinate of each slice.

    Returns:
        The counts, and the probability that they are not offset by a whole number of vertebrae.
    """
    log_probabilities = np.maximum(
        log_softmax(outputs[:, networks.CLASS_OUTPUTS], axis=1), _MIN_LOG_PROBABILITY
    )
    scores = (_PHASE_WEIGHT * outputs[:, networks.PHASE_OUTPUTS]) @ _STATE_PHASES
    scores[:, ~_ON_SPINE] = _PHASE_WEIGHT * _OFF_SPINE_PHASE_SCORE
    scores += (_CLASS_WEIGHT * log_probabilities).take(_get_class_indices(_STATE_COUNTS), axis=1)
    deviations = _compute_level_deviations(coordinates[:, None], _STATE_COUNTS)
    scores -= _LEVEL_WEIGHT * np.minimum(deviations**2, _MAX_DEVIATION**2)
    counts = _STATE_COUNTS[_find_viterbi_path(scores, _get_transition_scores())]

    # The path determines the phase. All of its slices then vote for the integer offset of the numbering.
    inside = (counts > -1) & (counts < LAST_VERTEBRA_INDEX + 1)
    if not inside.any():
        return counts, 0.0
    shifted = counts[inside] + _NUMBERING_SHIFTS[:, None]
    votes = (
        log_probabilities[np.flatnonzero(inside), _get_class_indices(shifted)].sum(axis=1)
        / _INDEPENDENT_SLICES
    )
    votes /= np.sqrt(max(inside.sum() / (4 * _INDEPENDENT_SLICES), 1))
    probabilities = softmax(
        votes - 0.5 * _compute_level_deviations(coordinates[inside], shifted).mean(axis=1) ** 2
    )
    return np.where(inside, counts + _NUMBERING_SHIFTS[probabilities.argmax()], np.nan), float(
        probabilities.max()
    )


def _get_class_indices(counts: Doubles) -> Indices:
    return np.clip(np.rint(counts), -1, LAST_VERTEBRA_INDEX + 1).astype(np.intp) + 1


def _compute_level_deviations(coordinates: Doubles, counts: Doubles) -> Floats:
    """Return the deviations of ``coordinates`` from the mean levels of ``counts``, in σ; 0 off the spine."""
    mean_coordinates = np.interp(counts, range(LAST_VERTEBRA_INDEX + 1), _VERTEBRA_COORDINATES)
    scales = TRUNK_MM / _LEVEL_SPREAD_MM * ((counts > -0.6) & (counts < LAST_VERTEBRA_INDEX + 0.6))
    return (coordinates.astype(np.float32) - mean_coordinates.astype(np.float32)) * scales.astype(np.float32)


@cache
def _get_transition_scores() -> Floats:
    """Return ``[advance, state]``: the log prior on spacing. Above C2 and below S1 the count is constant."""
    expected_advances = (
        _STATES_PER_VERTEBRA
        * networks.SPINE_STEP_MM
        / np.interp(_STATE_COUNTS, range(LAST_VERTEBRA_INDEX + 1), _SPACINGS_MM)
    )
    advances = np.maximum(np.arange(_MAX_STATE_ADVANCE + 1), 0.3)
    scores = -0.5 * (np.log(advances / expected_advances[:, None]) / _LOG_ADVANCE_SPREAD) ** 2
    scores[[0, -1], 0] = 0
    return np.ascontiguousarray(scores.T, np.float32)


def _find_viterbi_path(scores: Floats, transition_scores: Floats) -> Indices:
    """Return the most likely state for each row of ``scores[slice, state]``."""
    totals, path = np.empty_like(scores), np.empty(len(scores), np.intp)
    totals[0] = scores[0]
    _run_forward_pass(scores, transition_scores, np.full_like(scores[0], -np.inf), totals)
    path[-1] = totals[-1].argmax()
    _run_backtracking(totals, transition_scores, path)
    return path


@compile_kernel
def _run_forward_pass(scores: Floats, transition_scores: Floats, best: Floats, totals: Floats) -> None:
    slices, states = scores.shape
    for k in range(1, slices):
        for advance in range(len(transition_scores)):
            for start in range(states - advance):
                state = np.uint64(start + advance)
                best[state] = max(best[state], totals[k - 1, start] + transition_scores[advance, state])
        for j in range(states):
            totals[k, j], best[j] = best[j] + scores[k, j], -np.inf


@compile_kernel
def _run_backtracking(totals: Floats, transition_scores: Floats, path: Indices) -> None:
    for k in range(len(path) - 1, 0, -1):
        state, best = path[k], -np.inf
        path[k - 1] = state
        for advance in range(min(len(transition_scores), state + 1)):
            total = totals[k - 1, state - advance] + transition_scores[advance, state]
            if total > best:
                best, path[k - 1] = total, state - advance
