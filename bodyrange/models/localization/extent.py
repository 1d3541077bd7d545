"""The extent of a localized scan: its body coordinates, landmarks, parts and BodyPartExamined term."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from math import hypot

import numpy as np
from numpy.typing import ArrayLike

from bodyrange.models.anatomy import ALL_LEVELS, LANDMARKS, ORGANS, PARTS, REGIONS, TRUNK_MM
from bodyrange.models.array_types import Doubles, Span
from bodyrange.models.localization.body_part import choose_leg_term, choose_region_term, choose_spine_term

_MARGIN_DEVIATIONS = 2.0
_TOLERANCE_MM = 3.0
_TOLERANCES_BY_PART_MM = {"brain": 15.0, "pancreas": -10.0}
"""How far a complete part may extend beyond the scan, where that differs from ``_TOLERANCE_MM``.

A routine head CT is planned from skull base to vertex, and may omit one slice at either end. The ends of
the pancreas are so uncertain that the scan must extend beyond them.
"""


@dataclass(frozen=True)
class CoordinateMapping:
    """A piecewise linear map from z to the body coordinate, with knots in ascending z.

    Outside the knots it extrapolates with the mean trunk length.
    """

    z_mm: Doubles
    coordinates: Doubles

    @classmethod
    def from_knots(cls, knots: Sequence[tuple[float, float]], direction: int) -> CoordinateMapping:
        """Build from a label's ``knots``. z is multiplied by ``direction`` to increase towards the head."""
        z_mm, coordinates = np.array(knots[::direction]).T
        return cls(direction * z_mm, coordinates)

    def to_coordinate(self, z_mm: ArrayLike) -> Doubles:
        """Return the body coordinate at each of ``z_mm``."""
        return _interpolate_with_extrapolation(z_mm, self.z_mm, self.coordinates, 1 / TRUNK_MM)

    def to_z_mm(self, coordinates: ArrayLike) -> Doubles:
        """Return the z of each of ``coordinates``. The mapping must be increasing."""
        return _interpolate_with_extrapolation(coordinates, self.coordinates, self.z_mm, TRUNK_MM)

    def resize(self, bottom_mm: float, top_mm: float) -> CoordinateMapping:
        """Return the same function with its outer knots at ``bottom_mm`` and ``top_mm``."""
        inner = self.z_mm[(self.z_mm > bottom_mm + 1) & (self.z_mm < top_mm - 1)]
        z_mm = np.array([bottom_mm, *inner, top_mm])
        return CoordinateMapping(z_mm, self.to_coordinate(z_mm))


def _interpolate_with_extrapolation(
    x: ArrayLike, knots: Doubles, values: Doubles, outer_slope: float
) -> Doubles:
    x = np.asarray(x, np.float64)
    return np.interp(x, knots, values) + outer_slope * (x - np.minimum(np.maximum(x, knots[0]), knots[-1]))


def compute_default_margin_mm(name: str, error_mm: float | None) -> float:
    """Return the margin for landmark or vertebra ``name``, assumed to be at its mean body coordinate."""
    return _MARGIN_DEVIATIONS * hypot(ALL_LEVELS[name].spread_mm, (error_mm or 0) / 2)


@dataclass(frozen=True)
class LateralCoverage:
    """The in-plane coverage of the body parts. By default the field of view contains the whole body."""

    detected: frozenset[str] = frozenset()
    """The organs that the atlas detected."""
    truncated: frozenset[str] = frozenset()
    """The parts that extend beyond the field of view."""
    absent: frozenset[str] = frozenset()
    """The parts that lie entirely outside the field of view."""
    target: str | None = None
    """The structure that a narrow field of view is centred on: ``heart``, ``spine``, ``hip`` or ``shoulder``."""


@dataclass(frozen=True)
class SideBounds:
    """The bottom and top of one of a pair of organs, and their margins."""

    levels_mm: Span
    margins_mm: Span


@dataclass(frozen=True)
class PartInView:
    """The coverage of one organ or region."""

    complete: bool
    z_mm: Span
    """The range to retrieve, including margins and clipped to the scan."""


@dataclass(frozen=True)
class Extent:
    """The position of a scan in the body.

    In the fields, z is the scan's z times ``direction``, and so increases towards the head. The
    methods return the scan's own z.
    """

    direction: int
    """−1 if the header swaps head and feet, otherwise 1."""
    mapping: CoordinateMapping
    """Has knots at both ends of the scan."""
    levels_mm: dict[str, float]
    """The z of every landmark, whether in view or not."""
    margins_mm: dict[str, float]
    coverage: LateralCoverage = LateralCoverage()
    sides: dict[str, SideBounds] = field(default_factory=dict)
    """The sides of paired organs that have their own bounds. Any other has those of its pair."""

    @classmethod
    def from_mapping(cls, mapping: CoordinateMapping, error_mm: float | None, direction: int = 1) -> Extent:
        """Return the extent that has every landmark at its mean body coordinate."""
        return cls(
            direction,
            mapping,
            {name: float(mapping.to_z_mm(landmark.coordinate)) for name, landmark in LANDMARKS.items()},
            {name: compute_default_margin_mm(name, error_mm) for name in LANDMARKS},
        )

    def get_knots(self) -> list[tuple[float, float]]:
        """Return the mapping as ``(z, body coordinate)`` pairs in ascending z."""
        z_mm = self.direction * self.mapping.z_mm
        return list(zip(z_mm.tolist(), self.mapping.coordinates.tolist(), strict=True))[:: self.direction]

    def get_visible_landmarks(self) -> dict[str, float]:
        """Return the z of each landmark in view, clipped to the scan."""
        bottom, top = self._z_range_mm
        absent_organs = ORGANS.keys() & self.coverage.absent
        outside_field = {end for name in absent_organs for end in (ORGANS[name].bottom, ORGANS[name].top)}
        in_view = {
            name: z
            for name, z in self.levels_mm.items()
            if bottom - _TOLERANCE_MM <= z <= top + _TOLERANCE_MM and name not in outside_field
        }
        return {name: self.direction * min(max(z, bottom), top) for name, z in in_view.items()}

    def get_visible_parts(self) -> dict[str, PartInView]:
        """Return the organs and regions in view.

        An organ is included if the scan comes within half its margin, because omitting it would exclude
        its slices from retrieval.
        """
        bottom, top = self._z_range_mm
        parts = {}
        for name, part in PARTS.items():
            low, high = self.get_part_range_mm(name)
            # The feet and the scalp lie beyond the last landmarks.
            start = -np.inf if part.bottom == "ankle" else low
            stop = np.inf if part.top == "vertex" else high
            bottom_margin_mm, top_margin_mm = (
                self.sides[name].margins_mm
                if name in self.sides
                else (self.margins_mm[part.bottom], self.margins_mm[part.top])
            )
            margin_fraction = 0.0 if name in REGIONS else 0.5
            is_in_range = (
                start - margin_fraction * bottom_margin_mm <= top
                and bottom <= stop + margin_fraction * top_margin_mm
            )
            if name in self.coverage.detected or (is_in_range and name not in self.coverage.absent):
                bounds = np.clip([start - bottom_margin_mm, stop + top_margin_mm], bottom, top)
                start, stop = sorted((self.direction * bounds).tolist())
                parts[name] = PartInView(self.is_complete(name), (start, stop))
        return parts

    def is_complete(self, part: str) -> bool:
        """Return whether all of ``part`` is in view."""
        (bottom, top), (low, high) = self._z_range_mm, self.get_part_range_mm(part)
        tolerance_mm = _TOLERANCES_BY_PART_MM.get(part, _TOLERANCE_MM)
        is_in_range = bottom - tolerance_mm <= low and high <= top + tolerance_mm
        return is_in_range and part not in self.coverage.truncated

    def get_part_range_mm(self, part: str) -> Span:
        """Return the bottom and top of ``part`` without margins, in the z of the fields."""
        if part in self.sides:
            return self.sides[part].levels_mm
        return self.levels_mm[PARTS[part].bottom], self.levels_mm[PARTS[part].top]

    def choose_term(self) -> str:
        """Return the BodyPartExamined term that a radiology department would assign to the scan."""
        term = choose_region_term(self.levels_mm, *self._z_range_mm)
        if self.coverage.target == "spine" and term != "HEAD":
            return choose_spine_term(*self.mapping.coordinates[[0, -1]])
        if self.coverage.target in ("heart", "hip", "shoulder"):
            return self.coverage.target.upper()
        return choose_leg_term(self.levels_mm, *self._z_range_mm) if term == "LOWERLIMB" else term

    @property
    def _z_range_mm(self) -> Span:
        return float(self.mapping.z_mm[0]), float(self.mapping.z_mm[-1])
