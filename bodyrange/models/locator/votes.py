"""The read-out of the locator: from the votes of all cells to a mapping, its support and its error."""

from dataclasses import dataclass

import numpy as np

from bodyrange.models.anatomy import TRUNK_MM
from bodyrange.models.array_types import Doubles, Span
from bodyrange.models.localization.extent import CoordinateMapping
from bodyrange.models.locator.network import ARM_CLASS, LEVELS, OBJECT_CLASS

_WINDOW_BY_LEVEL = (-0.35, -0.15), (0.15, 0.09)
"""Body coordinates, and the distance within which a vote supports them. Slices of a leg are more alike."""
_ARM_LEVELS = -0.35, 1.8
"""The levels beside which arms can lie. There, votes for an arm neither support nor oppose a mapping."""
_SIZES = np.exp(np.arange(-9, 4) * 0.08)
"""The candidate ratios of the body's length to the mean."""
_SIZE_PENALTY = 0.25
"""The support that a candidate loses per unit of the logarithm of its size."""
_LOG_SIZE_SPREAD, _VOTE_ERROR, _VOTE_CORRELATION_MM = 0.07, 0.025, 60.0
_MIN_ERROR_MM, _ERROR_PER_SPREAD = 14.0, 1.1
_TISSUE_QUANTILES = 0.02, 0.98


@dataclass(frozen=True)
class Votes:
    """The votes of a volume's cells, summed over each plane of equal z."""

    z_mm: Doubles
    classes: Doubles
    """``[z, class]``: the fraction of all tissue that lies in the plane and votes for the class."""
    tissue_cm3: float
    centre_offset_mm: tuple[float, float]
    """y and x of the centre of the field of view, relative to the vertebral bodies."""
    field_size_mm: tuple[float, float, float]
    """The extent of the field of view along z, y and x."""
    z_symmetry: float = 0.0
    """The correlation of the image with its mirror image about its centre of mass in z."""

    @property
    def arm_share(self) -> float:
        return float(self.classes[:, ARM_CLASS].sum())

    @property
    def object_share(self) -> float:
        return float(self.classes[:, OBJECT_CLASS].sum())

    @property
    def tissue_range_mm(self) -> Span:
        """The z range that contains nearly all of the tissue."""
        weights = self.classes.sum(axis=1)
        low, high = np.interp(_TISSUE_QUANTILES, np.cumsum(weights) - weights / 2, self.z_mm)
        return float(low), float(high)

    def fit_mapping(self, bottom_mm: float, top_mm: float) -> CoordinateMapping:
        """Return the line with the most support, with its knots at ``bottom_mm`` and ``top_mm``."""
        centre_mm = np.average(self.z_mm, weights=self.classes.sum(axis=1))
        offsets = (self.z_mm - centre_mm) / TRUNK_MM
        windowed = np.inner(self._level_votes, _compute_windows(LEVELS))
        lines = LEVELS[:, None, None] + offsets / _SIZES[:, None]
        scores = sum(np.interp(lines[..., row], LEVELS, votes, 0, 0) for row, votes in enumerate(windowed))
        scores = scores * (1 - _SIZE_PENALTY * np.abs(np.log(_SIZES)))
        level_index, size_index = np.unravel_index(scores.argmax(), scores.shape)
        line = np.array([LEVELS[level_index], 1 / _SIZES[size_index]])
        design_matrix = np.column_stack([np.ones(len(offsets)), offsets])
        independent_count = 1 + np.ptp(self.tissue_range_mm) / _VOTE_CORRELATION_MM
        for _ in range(3):
            votes = self._level_votes * _compute_windows(design_matrix @ line)
            votes *= independent_count / _VOTE_ERROR**2 / (votes.sum() + 1e-12)
            # The prior on the slope is heavy-tailed, so that the votes of a child's body can override it.
            prior = np.diag([1e-9, 1 / (_LOG_SIZE_SPREAD**2 + (line[1] - 1) ** 2 / 2)])
            line = np.linalg.solve(
                design_matrix.T * votes.sum(axis=1) @ design_matrix + prior,
                design_matrix.T @ votes @ LEVELS + prior @ (line[0], 1),
            ).clip([-np.inf, 1 / _SIZES[-1]], [np.inf, 1 / _SIZES[0]])
        z_mm = np.array([bottom_mm, top_mm])
        return CoordinateMapping(z_mm, line[0] + line[1] * (z_mm - centre_mm) / TRUNK_MM)

    def compute_support(self, mapping: CoordinateMapping) -> float:
        """Return the share of the votes that lie near the level that ``mapping`` assigns to them."""
        levels = mapping.to_coordinate(self.z_mm)
        is_at_arm_level = (levels > _ARM_LEVELS[0]) & (levels < _ARM_LEVELS[1])
        neutral_share = min(self.classes[is_at_arm_level, ARM_CLASS].sum(), 0.25)
        return float((self._level_votes * _compute_windows(levels)).sum() / (1 - neutral_share))

    def compute_error_bound_mm(self, mapping: CoordinateMapping) -> float:
        """Return the 90 % bound on the error of ``mapping``, from the spread of the votes around it."""
        levels = mapping.to_coordinate(self.z_mm)
        votes = self._level_votes * _compute_windows(levels, width_factor=2)
        variance = (votes * (LEVELS - levels[:, None]) ** 2).sum() / (votes.sum() + 1e-12)
        spread_mm = TRUNK_MM * np.sqrt(variance) / max(self.compute_support(mapping), 0.05) ** 0.5
        return float(max(_MIN_ERROR_MM, _ERROR_PER_SPREAD * spread_mm))

    @property
    def _level_votes(self) -> Doubles:
        return self.classes[:, : len(LEVELS)]


def _compute_windows(levels: Doubles, width_factor: float = 1) -> Doubles:
    """Return ``[level, class]``: 1 for the level classes near each of ``levels``, falling smoothly to 0."""
    widths = width_factor * np.interp(levels, *_WINDOW_BY_LEVEL)
    return 1 / (1 + ((LEVELS - levels[:, None]) / widths[:, None]) ** 8)
