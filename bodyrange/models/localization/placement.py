"""Placement of a scan in the body, from its slice predictions.

``fit_placement`` matches the scan against the prototypes in both directions, fuses the matches
into a linear mapping, and refines that with the slices' votes. ``find_landmarks`` then locates
each landmark near its expected level.
"""

from dataclasses import dataclass

import numpy as np

from bodyrange.models.anatomy import LANDMARKS, TRUNK_MM, TRUNK_RANGE, TRUNK_SPREAD_MM, LandmarkTable
from bodyrange.models.array_types import Doubles, Floats, Indices
from bodyrange.models.localization.extent import CoordinateMapping
from bodyrange.models.localization.matching import Matcher, Matches
from bodyrange.models.localization.readout import SIDE_SCALES_MM, VOTE_LEVELS, SlicePredictions
from bodyrange.models.numerics.jit import compile_kernel
from bodyrange.models.numerics.posterior import compute_posterior_moments

_BREAKPOINTS = np.array([LANDMARKS["knee"].coordinate, *TRUNK_RANGE, LANDMARKS["dens_top"].coordinate])
_BREAKPOINT_SIGNS = np.sign(_BREAKPOINTS)
_SLOPE_SPREAD = TRUNK_SPREAD_MM / TRUNK_MM
_SLOPE_CHANGE_SPREAD = 0.12
_ADULT_LOG_STATURE_RANGE = 0.08
"""The typical deviation of an adult's log stature from the mean."""
_ADULT_STATURE_SHRINKAGE = 0.6
"""The fraction by which a log stature within that range is shrunk towards zero."""
_BEST_MATCH_COUNT = 5
_MAX_EXCESS_DISTANCE = 0.2
"""The best matches must be this close to the minimum distance: few prototypes may cover the level."""
_INLIER_OFFSET, _INLIER_SLOPE = 0.06, 0.15
"""Two matches agree if their offsets differ by less than ``_INLIER_OFFSET`` plus ``_INLIER_SLOPE`` times
the distance between their centres, in body coordinates."""
_WEIGHT_DISTANCE = 0.05
"""A match's weight falls by a factor of e for each such increase in its distance."""
_MATCH_SPREAD = 0.01
"""The standard deviation of the fused matches, in body coordinates."""
_HALF_WEIGHT_RESIDUAL = 0.06
"""The residual at which a slice's weight is halved."""
_VOTE_CORRELATION_MM = 70.0
"""The votes of slices this far apart count as independent."""
_VOTE_WINDOWS = (0.15, 0.08, 0.08)
"""For each refinement iteration: the distance from the mapping within which votes count."""
_MIN_VOTE_SPREAD = 0.012
_TOLERANCE_BY_COORDINATE = (-0.3, -0.1), (4.0, 1.0)
"""Body coordinates and their tolerance factors. Slices of a long bone's shaft are similar, so votes
in the legs may deviate more.
"""

_LANDMARK_SEARCH_RADIUS_MM = 90
_SIDE_CORRELATION_MM = 10.0
_CANDIDATE_SHIFTS_MM = np.arange(-_LANDMARK_SEARCH_RADIUS_MM, _LANDMARK_SEARCH_RADIUS_MM + 1.0)
_SIDE_PROFILES = np.tanh(
    np.outer(
        np.divide(-1, SIDE_SCALES_MM),
        np.arange(-2 * _LANDMARK_SEARCH_RADIUS_MM, 2 * _LANDMARK_SEARCH_RADIUS_MM + 1),
    ),
    dtype=np.float32,
)
"""``[scale, mm]``: the expected side output of a slice for a landmark that lies that far above it."""

_FLIP_EVIDENCE_MM = 25.0
"""A scan counts as upside down if that hypothesis is supported by this much more of its length."""


@dataclass(frozen=True)
class MappingFit:
    """A refined mapping with its quality measures."""

    mapping: CoordinateMapping
    support: float
    """The fraction of the slices' votes that lie near the level that the mapping assigns."""
    spread: float
    """The mapping's standard deviation at its ends, assuming calibrated votes."""
    tolerance_factor: float
    """The mean tolerance of the scan's levels, relative to the trunk."""


@dataclass(frozen=True)
class LandmarkLevels:
    """The z and standard deviation of every landmark of a table, whether in view or not."""

    z_mm: Doubles
    spreads_mm: Doubles


@dataclass(frozen=True)
class Placement:
    """A scan's fitted mapping. Every z is the scan's z times ``direction``, increasing towards the head."""

    direction: int
    predictions: SlicePredictions
    matches: Matches
    fit: MappingFit

    def locate_landmarks(self, table: LandmarkTable) -> LandmarkLevels:
        """Locate the landmarks of ``table``, which must be the one that the read-out was trained on."""
        return find_landmarks(self.fit.mapping, self.predictions, self.fit.spread * TRUNK_MM, table)


def fit_placement(predictions: SlicePredictions, matcher: Matcher, direction: int | None = None) -> Placement:
    """Match, fuse and refine.

    Args:
        predictions: The predictions for at least one slice.
        matcher: The bank's prototypes.
        direction: 1 or −1 if it is known whether z increases towards the head; otherwise inferred.
    """
    as_declared, upside_down = matcher.match(predictions.z_mm, predictions.votes)
    if direction == -1:
        return _build_placement(-1, predictions.flip_z(), upside_down)
    placement = _build_placement(1, predictions, as_declared)
    length_mm = np.ptp(predictions.z_mm)
    if direction is None and (1 - placement.fit.support) * length_mm > _FLIP_EVIDENCE_MM:
        flipped = _build_placement(-1, predictions.flip_z(), upside_down)
        if (flipped.fit.support - placement.fit.support) * length_mm > _FLIP_EVIDENCE_MM:
            return flipped
    return placement


def _build_placement(direction: int, predictions: SlicePredictions, matches: Matches) -> Placement:
    return Placement(
        direction, predictions, matches, refine_mapping(fuse_matches(matches, predictions.z_mm), predictions)
    )


def fuse_matches(matches: Matches, z_mm: Doubles) -> CoordinateMapping:
    """Fit one line over ``z_mm`` through the ``matches`` that agree with the median of the best five."""
    middles_mm, coordinates = matches.z_mm.mean(axis=1), matches.coordinates.mean(axis=1)
    offsets = coordinates - middles_mm / TRUNK_MM
    best = offsets[matches.distances <= matches.distances[0] + _MAX_EXCESS_DISTANCE][:_BEST_MATCH_COUNT]
    median_index = np.argsort(best)[(len(best) - 1) // 2]
    separations = np.abs(middles_mm - middles_mm[median_index]) / TRUNK_MM
    is_inlier = np.abs(offsets - offsets[median_index]) < _INLIER_OFFSET + _INLIER_SLOPE * separations
    weights = np.exp(
        (matches.distances[is_inlier][0] - matches.distances[is_inlier]) / _WEIGHT_DISTANCE
    ).repeat(2)
    centre_mm = np.average(matches.z_mm[is_inlier].ravel(), weights=weights)
    design_matrix = np.column_stack(
        [np.ones(len(weights)), (matches.z_mm[is_inlier].ravel() - centre_mm) / TRUNK_MM]
    )
    line, _ = _solve_least_squares(
        design_matrix, matches.coordinates[is_inlier].ravel(), weights / weights.sum() / _MATCH_SPREAD**2
    )
    return CoordinateMapping(z_mm[[0, -1]], line[0] + line[1] * (z_mm[[0, -1]] - centre_mm) / TRUNK_MM)


def refine_mapping(mapping: CoordinateMapping, predictions: SlicePredictions) -> MappingFit:
    """Fit ``mapping`` to the nearby votes: linear in the trunk, with breakpoints in the legs and head."""
    z_mm = predictions.z_mm
    slice_weights = np.minimum(np.gradient(z_mm) / _VOTE_CORRELATION_MM, 1) if len(z_mm) > 1 else np.ones(1)
    slice_weights /= min(slice_weights.sum(), 1)
    slope = prior_slope = _compute_prior_slope(float(predictions.log_statures.mean()))
    for window in _VOTE_WINDOWS:
        expected = mapping.to_coordinate(z_mm)
        offsets = VOTE_LEVELS - expected[:, None]
        tolerance = np.interp(expected, _TOLERANCE_BY_COORDINATE[0], _TOLERANCE_BY_COORDINATE[1])
        windowed_votes = predictions.votes / (
            1 + np.square(np.square(np.square(offsets / (window * tolerance[:, None]))))
        )
        support = windowed_votes.sum(axis=1) + 1e-9
        residuals = (windowed_votes * offsets).sum(axis=1) / support
        variances = (
            (windowed_votes * offsets**2).sum(axis=1) / support
            - residuals**2
            + (_MIN_VOTE_SPREAD * tolerance) ** 2
        )
        breakpoints_mm = mapping.to_z_mm(_BREAKPOINTS)
        knots_mm = np.array(
            [z_mm[0], *breakpoints_mm[(breakpoints_mm > z_mm[0]) & (breakpoints_mm < z_mm[-1])], z_mm[-1]]
        )
        design_matrix, knot_design_matrix = (
            _build_design_matrix(levels_mm, z_mm, breakpoints_mm) for levels_mm in (z_mm, knots_mm)
        )
        weights = (
            slice_weights
            * (support + 1e-3)
            / variances
            / (1 + (residuals / _HALF_WEIGHT_RESIDUAL / tolerance) ** 2)
        )
        # The prior is heavy-tailed, so that strong evidence of an atypical body size overrides it.
        slope_spread = np.sqrt(_SLOPE_SPREAD**2 + ((prior_slope - 1) ** 2 + (slope - prior_slope) ** 2) / 4)
        solution, covariance = _solve_least_squares(
            design_matrix, expected + residuals, weights, prior_slope, slope_spread
        )
        slope = solution[1]
        mapping = CoordinateMapping(knots_mm, np.maximum.accumulate(knot_design_matrix @ solution))
    end_rows = knot_design_matrix[[0, -1]]
    spread = np.sqrt((end_rows @ covariance * end_rows).sum(axis=1)).mean()
    return MappingFit(mapping, float(support.mean()), float(spread), float(tolerance.mean()))


def _compute_prior_slope(log_stature: float) -> float:
    """Return the prior mean of the slope.

    An adult's cross-section barely predicts the trunk length, so only an extreme stature counts fully.
    """
    return float(
        np.exp(
            _ADULT_STATURE_SHRINKAGE
            * _ADULT_LOG_STATURE_RANGE
            * np.tanh(log_stature / _ADULT_LOG_STATURE_RANGE)
            - log_stature
        )
    )


def _build_design_matrix(levels_mm: Doubles, z_mm: Doubles, breakpoints_mm: Doubles) -> Doubles:
    """Return ``[level, term]``: a constant, the slope, and a slope change outward of each breakpoint."""
    beyond_mm = _BREAKPOINT_SIGNS * np.maximum(_BREAKPOINT_SIGNS * (levels_mm[:, None] - breakpoints_mm), 0)
    return np.column_stack([np.full(len(levels_mm), TRUNK_MM), levels_mm - z_mm.mean(), beyond_mm]) / TRUNK_MM


def _solve_least_squares(
    design_matrix: Doubles,
    values: Doubles,
    weights: Doubles,
    slope: float = 1.0,
    slope_spread: float = _SLOPE_SPREAD,
) -> tuple[Doubles, Doubles]:
    """Return the weighted least-squares solution and its covariance, with priors on all slope terms."""
    precision = np.array([0, slope_spread**-2] + [_SLOPE_CHANGE_SPREAD**-2] * (design_matrix.shape[1] - 2))
    covariance = np.linalg.inv(design_matrix.T * weights @ design_matrix + np.diag(precision))
    prior = precision * slope * (np.arange(len(precision)) == 1)
    return covariance @ (design_matrix.T * weights @ values + prior), covariance


def find_landmarks(
    mapping: CoordinateMapping, predictions: SlicePredictions, mapping_spread_mm: float, table: LandmarkTable
) -> LandmarkLevels:
    """Return each landmark's posterior, from the side of it on which each slice is predicted to lie.

    Args:
        mapping: Gives the prior mean of each landmark's z.
        predictions: The slices' predictions.
        mapping_spread_mm: The standard deviation of ``mapping``, which widens the prior.
        table: The landmarks that the read-out was trained on.
    """
    z_mm = predictions.z_mm
    weights = (
        np.minimum(np.gradient(z_mm), 10) if len(z_mm) > 1 else np.full(1, 10.0)
    ) / _SIDE_CORRELATION_MM
    expected_mm = mapping.to_z_mm([landmark.coordinate for landmark in table.values()])
    priors_mm = np.hypot([landmark.spread_mm for landmark in table.values()], mapping_spread_mm)
    above_mm = np.rint(z_mm[:, None] - expected_mm).astype(np.intp)
    costs = (0.5 * (_CANDIDATE_SHIFTS_MM / priors_mm[:, None]) ** 2).astype(np.float32)
    _add_side_residuals(
        above_mm, weights.astype(np.float32), np.ascontiguousarray(predictions.sides), _SIDE_PROFILES, costs
    )
    shifts_mm, spreads_mm = compute_posterior_moments(-costs, _CANDIDATE_SHIFTS_MM)
    return LandmarkLevels(expected_mm + shifts_mm, spreads_mm)


@compile_kernel
def _add_side_residuals(
    above_mm: Indices, weights: Floats, sides: Floats, profiles: Floats, costs: Floats
) -> None:
    """Add to ``costs[landmark, candidate]`` the squared residuals of the slices in the search radius."""
    for i in range(len(weights)):
        for k in range(len(costs)):
            if abs(above_mm[i, k]) <= _LANDMARK_SEARCH_RADIUS_MM:
                first = _LANDMARK_SEARCH_RADIUS_MM - above_mm[i, k]
                for scale in range(len(profiles)):
                    side, weight = sides[i, k, scale], weights[i]
                    for candidate in range(costs.shape[1]):
                        residual = profiles[scale, np.uint64(first + candidate)] - side
                        costs[k, candidate] += weight * residual * residual
