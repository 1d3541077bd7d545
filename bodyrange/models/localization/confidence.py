"""The reliability of a placement: its error bound, landmark margins and reasons for uncertainty."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from bodyrange.models.anatomy import LANDMARKS, TRUNK_MM
from bodyrange.models.array_types import Doubles
from bodyrange.models.localization.placement import LandmarkLevels, Placement
from bodyrange.models.localization.readout import VOTE_LEVELS, SlicePredictions

_MAX_SPACING_SLICES, _MIN_SPACING_SLICES = 40, 8
_MIN_SPACING_LEVEL = -0.15
"""Excludes the legs, whose adjacent slices are too similar to measure a spacing."""
_MIN_PEAK_VOTE = 0.15
_MIN_SPAN_MM = 130.0
_INLIER_TOLERANCE, _MIN_INLIER_FRACTION = 0.08, 0.75
"""As fractions of the span and of the slice count, respectively."""
_PLAUSIBLE_SPACING_FACTORS = 0.62, 1.55
"""The range of normal variation in body length, after correcting for the in-plane size."""
_CHILD_STATURE, _MAX_CHILD_SPACING_FACTOR = -0.2, 2.2
"""A small child is shorter than the read-out predicts from the width of the body."""

MARGIN_DEVIATIONS = 2.0
_TYPICAL_POSTERIOR_MM = 9.0
_TYPICAL_BOUND_MM = 15.0
_MAX_BOUND_MM = 45.0
_MIN_SUPPORT = 0.5
_MAX_ERROR_MM = 2000.0
_SPREADS_MM = np.array([landmark.spread_mm for landmark in LANDMARKS.values()])


@dataclass(frozen=True)
class Calibration:
    """Error statistics measured on held-out patients. The defaults apply if there are too few.

    The field names are stored in bank files and hashed into ``Bank.id``: do not rename them.
    """

    error_factor: float = 1.5
    landmark_errors_mm: Sequence[float] = tuple(_SPREADS_MM.tolist())
    """The root mean square error of each landmark."""

    @classmethod
    def fit(cls, error_ratios: Sequence[float], landmark_errors_mm: Doubles) -> Calibration:
        """Estimate the calibration from held-out errors.

        Args:
            error_ratios: Each segment's error divided by its ``compute_expected_error_mm``.
            landmark_errors_mm: ``[scan, landmark]``; NaN where a landmark is not in view.
        """
        # Regularises rare landmarks.
        squares = np.vstack([landmark_errors_mm, _SPREADS_MM, _SPREADS_MM]) ** 2
        factor = float(np.quantile(error_ratios, 0.9)) if len(error_ratios) >= 30 else cls.error_factor
        return cls(round(factor, 3), tuple(np.sqrt(np.nanmean(squares, axis=0)).round(1).tolist()))

    def compute_error_bound_mm(self, placement: Placement) -> float:
        """Return the 90th percentile of the paper's error measure for ``placement``."""
        return min(self.error_factor * compute_expected_error_mm(placement), _MAX_ERROR_MM)

    def compute_landmark_deviations_mm(self, placement: Placement, levels: LandmarkLevels) -> Doubles:
        """Return each landmark's standard deviation.

        The calibrated error is increased where the landmark's posterior in ``levels``, or the error bound
        of ``placement``, is wider than typical.
        """
        landmark_variance = np.maximum(levels.spreads_mm**2 - _TYPICAL_POSTERIOR_MM**2, 0)
        placement_variance = (
            max(
                self.compute_error_bound_mm(placement) / placement.fit.tolerance_factor - _TYPICAL_BOUND_MM, 0
            )
            ** 2
            / 4
        )
        return np.sqrt(np.square(self.landmark_errors_mm) + landmark_variance + placement_variance)


def compute_expected_error_mm(placement: Placement) -> float:
    """Return the uncalibrated error, which grows with vote spread, low support and atypical stature."""
    fit, stature = placement.fit, float(placement.predictions.log_statures.mean())
    return float(TRUNK_MM * fit.spread * np.exp(2 * abs(stature)) / max(fit.support, 0.01) ** 2)


def has_minimal_support(placement: Placement) -> bool:
    """Return whether enough votes support ``placement`` to report a body part, even as uncertain.

    Without this threshold a hand could be reported as a neck.
    """
    return placement.fit.support >= _MIN_SUPPORT / 2


def get_uncertainty_reason(placement: Placement, error_mm: float) -> str | None:
    """Return why ``placement``, whose error bound is ``error_mm``, is unreliable; None if it is reliable."""
    if placement.predictions.votes.sum(axis=1).mean() < 0.5:
        return "The slices look like no level of a head, trunk or leg: this may be an arm, a phantom or an object."
    if reason := get_spacing_mismatch_reason(placement.predictions):
        return reason
    if placement.fit.support < _MIN_SUPPORT:
        return "The slices give inconsistent positions in the body."
    if error_mm > _MAX_BOUND_MM * placement.fit.tolerance_factor:
        return f"The position could be off by {error_mm:.0f} mm."
    return None


def estimate_spacing_factor(predictions: SlicePredictions) -> float | None:
    """Return the slice spacing that the anatomy implies, divided by the declared spacing.

    Each slice's level is predicted from its own pixels, so the votes measure the spacing
    independently of the header. Returns None if they span too short a range or are not collinear.
    """
    sampled = np.unique(np.linspace(0, len(predictions.z_mm) - 1, _MAX_SPACING_SLICES).astype(int))
    votes = predictions.votes[sampled]
    levels = VOTE_LEVELS[votes.argmax(axis=1)]
    is_confident = (votes.max(axis=1) > _MIN_PEAK_VOTE) & (levels > _MIN_SPACING_LEVEL)
    if is_confident.sum() < max(_MIN_SPACING_SLICES, len(sampled) / 2):
        return None
    z_mm = predictions.z_mm[sampled][is_confident]
    predicted_mm = levels[is_confident] * TRUNK_MM * np.exp(predictions.log_statures.mean())
    # Theil-Sen estimator, over pairs that lie half the scan apart.
    half = len(z_mm) // 2
    slope = float(np.median((predicted_mm[half:] - predicted_mm[:-half]) / (z_mm[half:] - z_mm[:-half])))
    residuals_mm = predicted_mm - slope * z_mm
    span_mm = abs(slope) * np.ptp(z_mm)
    is_inlier = np.abs(residuals_mm - np.median(residuals_mm)) < _INLIER_TOLERANCE * span_mm
    if is_inlier.mean() < _MIN_INLIER_FRACTION or span_mm < _MIN_SPAN_MM:
        return None
    return abs(slope)


def get_spacing_mismatch_reason(predictions: SlicePredictions) -> str | None:
    """Return why the declared slice positions are implausible, or None if they are plausible."""
    factor = estimate_spacing_factor(predictions)
    max_factor = (
        _MAX_CHILD_SPACING_FACTOR
        if predictions.log_statures.mean() < _CHILD_STATURE
        else _PLAUSIBLE_SPACING_FACTORS[1]
    )
    if factor is None or _PLAUSIBLE_SPACING_FACTORS[0] < factor < max_factor:
        return None
    comparison = (
        f"{factor:.1f} times as far apart" if factor > 1 else f"{1 / factor:.1f} times as close together"
    )
    return (
        f"The slice spacing in the header seems wrong: by their anatomy, the slices lie about {comparison}."
    )
