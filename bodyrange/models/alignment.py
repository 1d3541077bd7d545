"""Registration of two scans along z: the rigid match of section 5.1, then a local warp.

Two scans of one patient share details that no prototype has. Each slice is therefore described
by its difference from the neighbouring slices, which also cancels the effects of contrast agent
and of the scanner. In this module z increases towards the head.
"""

from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from bodyrange.models.array_types import Doubles, Floats
from bodyrange.models.features.descriptors import HISTOGRAM_BINS
from bodyrange.models.features.histogram_stack import TISSUE_CELLS, HistogramStack
from bodyrange.models.features.pyramid import compute_word_pyramid

_TISSUE_START_BINS = (0, 2, 4, 7)
"""The first Hounsfield bin of air, fat, soft tissue (with or without contrast agent) and bone."""
_WORD_CELLS = 3
_TISSUE_WEIGHT, _BONE_WEIGHT, _WORD_WEIGHT = 1.0, 0.5, 2.0
_NEIGHBOURHOOD_MM = 20.0
_RIGID_STEP_MM, _RIGID_SEARCH_RADIUS_MM = 2.0, 60.0
_WARP_STEP_MM, _WARP_SEARCH_RADIUS_MM = 1.0, 30.0
_MIN_OVERLAP = 0.5
"""As a fraction of the slices that are expected to overlap."""
_MIN_SLICES = 4
_EVIDENCE_PER_MM = 2.0
"""Log-likelihood per millimetre of scan and per unit of similarity."""
_DRIFT_MM2_PER_MM = 0.2
"""Variance, per millimetre along z, of the random walk that models the shift between two scans."""
_PRIOR_PENALTY_PER_MM2 = 5e-5
"""Penalty on the squared distance from a slice's expected position, in units of similarity."""
_BASELINE_SIMILARITY, _BASELINE_SIMILARITY_WITHOUT_WORDS, _SAMPLING_NOISE = 0.09, 0.3, 0.25
"""The similarity of two different patients rarely exceeds the baseline plus ``_SAMPLING_NOISE`` divided by
the square root of the slice count. Similarity is the mean correlation of matched slices."""
_EXCESS_SIMILARITIES, _ERRORS_MM = (0.0, 0.06, 0.12, 0.45, 0.85), (20.0, 15.0, 6.0, 4.8, 0.5)
"""The expected error at each excess of similarity over that threshold. Breathing dominates it."""


@dataclass(frozen=True)
class Registration:
    """The correspondence between the slices of two scans."""

    z_mm: Doubles
    """Positions of the first scan's slices that the second scan also covers."""
    shifts_mm: Doubles
    """Offset from each of those positions to the corresponding position in the second scan."""
    error_mm: float
    """The 90th percentile of the mean registration error."""


def register_stacks(
    first: HistogramStack, second: HistogramStack, expected_mm: Doubles | None
) -> Registration | None:
    """Register ``first`` to ``second`` along z.

    Args:
        first: The scan whose slices are mapped.
        second: The scan that they are mapped to.
        expected_mm: The approximate z in ``second`` of each slice of ``first``, if known.

    Returns:
        None if the scans are no more similar than scans of different patients, or if they overlap
        in too few slices.
    """
    if min(len(first.z_mm), len(second.z_mm)) < _MIN_SLICES:
        return None
    comparison = _SliceComparator(first, second)
    shift_mm = _find_rigid_shift_mm(comparison, expected_mm)
    is_shared = comparison.is_in_second_scan(first.z_mm + shift_mm)
    if is_shared.sum() < _MIN_SLICES:
        return None

    z_mm = first.z_mm[is_shared]
    shifts_mm = shift_mm + np.arange(-_WARP_SEARCH_RADIUS_MM, _WARP_SEARCH_RADIUS_MM + 1, _WARP_STEP_MM)
    similarity = comparison.compute_similarity(shifts_mm, shift_mm)[is_shared]
    scores = similarity.copy()
    if expected_mm is not None:
        scores -= _PRIOR_PENALTY_PER_MM2 * (z_mm[:, None] + shifts_mm - expected_mm[is_shared, None]) ** 2
    posterior = _compute_shift_posterior(scores, z_mm, shifts_mm)

    threshold = _BASELINE_SIMILARITY if comparison.has_words else _BASELINE_SIMILARITY_WITHOUT_WORDS
    threshold += _SAMPLING_NOISE / np.sqrt(len(z_mm))
    if (excess_similarity := (posterior * similarity).sum(axis=1).mean() - threshold) < 0:
        return None
    return Registration(
        z_mm, posterior @ shifts_mm, float(np.interp(excess_similarity, _EXCESS_SIMILARITIES, _ERRORS_MM))
    )


class _SliceComparator:
    """Computes slice similarities from the Gram matrices of two scans' features."""

    def __init__(self, first: HistogramStack, second: HistogramStack) -> None:
        self.first_mm, self.second_mm = first.z_mm, second.z_mm
        self.has_words = first.vocabulary == second.vocabulary
        cells = np.vstack([first.tissue, second.tissue]).reshape(-1, TISSUE_CELLS**2, HISTOGRAM_BINS)
        tissues = np.add.reduceat(cells, _TISSUE_START_BINS, axis=2)
        features = [(_TISSUE_WEIGHT, tissues), (_BONE_WEIGHT, tissues[..., -1])]
        if self.has_words:
            vocabulary_size = int(max(first.words.max(), second.words.max())) + 1
            pyramids = [
                compute_word_pyramid(stack.words, vocabulary_size, _WORD_CELLS, soft=True)
                for stack in (first, second)
            ]
            features.append((_WORD_WEIGHT, np.vstack(pyramids)[:, vocabulary_size:]))
        total_weight = sum(weight for weight, _ in features)
        self._gram_matrices = [
            (weight / total_weight, _compute_gram_matrix(histograms)) for weight, histograms in features
        ]

    def is_in_second_scan(self, z_mm: Doubles) -> NDArray[np.bool_]:
        """Return whether each of ``z_mm`` lies within the second scan's z range."""
        return _is_within_scan(z_mm, self.second_mm)

    def compute_similarity(self, shifts_mm: Doubles, nominal_shift_mm: float | None) -> Doubles:
        """Return ``[slice, shift]``: each slice's correlation with the second scan at each shift.

        The second scan is interpolated between its slices. If ``nominal_shift_mm`` is given, the local
        means include only the slices that both scans cover at that shift.
        """
        first_count = len(self.first_mm)
        first_usable, second_usable = np.ones(first_count, bool), np.ones(len(self.second_mm), bool)
        if nominal_shift_mm is not None:
            first_usable = self.is_in_second_scan(self.first_mm + nominal_shift_mm)
            second_usable = _is_within_scan(self.second_mm - nominal_shift_mm, self.first_mm)
        first_filter = _build_high_pass_matrix(self.first_mm, first_usable)
        second_filter = _build_high_pass_matrix(self.second_mm, second_usable)

        indices = np.interp(self.first_mm[:, None] + shifts_mm, self.second_mm, range(len(self.second_mm)))
        below = np.minimum(indices.astype(np.intp), len(self.second_mm) - 2)
        upper_weights = indices - below
        lower_weights = 1 - (indices - below)
        rows = np.arange(first_count)[:, None]
        similarity = np.zeros(indices.shape)
        for weight, gram in self._gram_matrices:
            cross_products = first_filter @ gram[:first_count, first_count:] @ second_filter.T
            first_norms = ((first_filter @ gram[:first_count, :first_count]) * first_filter).sum(axis=1)
            second_products = second_filter @ gram[first_count:, first_count:] @ second_filter.T
            squares, pairs = second_products.diagonal(), second_products.diagonal(1)
            second_norms = (
                lower_weights**2 * squares[below]
                + 2 * lower_weights * upper_weights * pairs[below]
                + upper_weights**2 * squares[below + 1]
            )
            product = (
                lower_weights * cross_products[rows, below] + upper_weights * cross_products[rows, below + 1]
            )
            similarity += weight * product / np.sqrt(np.abs(first_norms[:, None] * second_norms) + 1e-12)
        return similarity


def _compute_gram_matrix(histograms: Floats) -> Floats:
    """Return the dot products of all pairs of slices' square-rooted histograms.

    The mean is subtracted first to limit the rounding error in single precision.
    """
    roots = np.sqrt(histograms).reshape(len(histograms), -1)
    roots -= roots.mean(axis=0)
    return roots @ roots.T


def _build_high_pass_matrix(z_mm: Doubles, usable: NDArray[np.bool_]) -> Floats:
    """Return the matrix that subtracts from each slice the local mean of the ``usable`` slices."""
    gaussian = np.exp(-0.5 * ((z_mm[:, None] - z_mm) / _NEIGHBOURHOOD_MM) ** 2)
    weights = np.maximum(gaussian * usable, 1e-9)
    return (np.eye(len(z_mm)) - weights / weights.sum(axis=1, keepdims=True)).astype(np.float32)


def _is_within_scan(z_mm: Doubles, slices_mm: Doubles) -> NDArray[np.bool_]:
    return (slices_mm[0] - _WARP_STEP_MM <= z_mm) & (z_mm <= slices_mm[-1] + _WARP_STEP_MM)


def _find_rigid_shift_mm(comparison: _SliceComparator, expected_mm: Doubles | None) -> float:
    """Return the shift with the highest mean similarity over the overlap (equation 19).

    The search is limited to the neighbourhood of ``expected_mm`` if that overlaps the second scan.
    """
    first_mm, second_mm = comparison.first_mm, comparison.second_mm
    nominal_shift_mm = None
    min_shift_mm = second_mm[0] - first_mm[-1]
    max_shift_mm = second_mm[-1] - first_mm[0]
    if expected_mm is not None and (is_shared := comparison.is_in_second_scan(expected_mm)).any():
        nominal_shift_mm = float(np.median((expected_mm - first_mm)[is_shared]))
        min_shift_mm = nominal_shift_mm - _RIGID_SEARCH_RADIUS_MM
        max_shift_mm = nominal_shift_mm + _RIGID_SEARCH_RADIUS_MM
    shifts_mm = np.arange(min_shift_mm, max_shift_mm + 1, _RIGID_STEP_MM)
    overlaps = comparison.is_in_second_scan(first_mm[:, None] + shifts_mm)
    counts = overlaps.sum(axis=0)
    expected_count = counts.max() if nominal_shift_mm is None else counts[len(counts) // 2]
    means = (comparison.compute_similarity(shifts_mm, nominal_shift_mm) * overlaps).sum(axis=0) / np.maximum(
        counts, 1
    )
    return float(shifts_mm[np.where(counts >= _MIN_OVERLAP * expected_count, means, -1).argmax()])


def _compute_shift_posterior(scores: Doubles, z_mm: Doubles, shifts_mm: Doubles) -> Doubles:
    """Return ``[slice, shift]``: the probability of each shift, modelled as a random walk along z.

    This is the forward-backward algorithm. Unlike the best path of section 5.2, the posterior mean
    resolves shifts finer than one step.
    """
    weights = _EVIDENCE_PER_MM * np.gradient(z_mm)[:, None]
    evidence = np.exp(weights * (scores - scores.max(axis=1, keepdims=True))) + 1e-12
    variance = _DRIFT_MM2_PER_MM * np.diff(z_mm).mean()
    transitions = np.exp(-((shifts_mm[:, None] - shifts_mm) ** 2) / (2 * variance)) + 1e-30
    forward, backward = np.ones_like(evidence), np.ones_like(evidence)
    for i in range(1, len(z_mm)):
        forward_message, backward_message = forward[i - 1] * evidence[i - 1], backward[-i] * evidence[-i]
        forward[i] = transitions @ forward_message / forward_message.sum()
        backward[-i - 1] = transitions @ backward_message / backward_message.sum()
    posterior = forward * evidence * backward
    return posterior / posterior.sum(axis=1, keepdims=True)
