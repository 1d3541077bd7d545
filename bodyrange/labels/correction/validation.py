"""The ``Correction`` model and its plausibility checks.

Anatomically impossible corrections are rejected. Improbable ones are accepted with warnings.
"""

import hashlib
import math
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from itertools import combinations

from pydantic import BaseModel, Field, FiniteFloat

from bodyrange.errors import BodyrangeError
from bodyrange.labels.schema import Label
from bodyrange.models.anatomy import ALL_LEVELS, LANDMARKS, ORGANS, PARTS, TRUNK_MM, VERTEBRAE

ORGAN_END_LANDMARKS = [end for organ in ORGANS.values() for end in (organ.bottom, organ.top)]
IN_VIEW_TOLERANCE_MM = 3.0
"""A landmark within this distance of the scan counts as in view."""

_MAX_DISTANCE_FROM_SCAN_MM = 1000
"""Landmarks may be set far outside the scan, because a scan of a limb may contain none."""
_MIN_BODY_SCALE, _MAX_BODY_SCALE = 1 / 8, 2.0
"""Scale factors on adult distances that cover a newborn and the tallest patient."""
_STATURE_RELATIVE_SIGMA = 0.06
_IMPROBABLE_SIGMAS, _REVERSED_SIGMAS, _IMPOSSIBLE_SIGMAS = 3.0, 4.3, 6.0
_MIN_REVERSED_DISTANCE_MM = 40.0
_MAX_WARNINGS = 3
_PART_BOUNDS = {(part.bottom, part.top) for part in PARTS.values()}


class Correction(BaseModel, frozen=True, from_attributes=True):
    """A user's correction of a label."""

    landmarks: dict[str, FiniteFloat] = Field(
        {},
        description="The patient z of each landmark or vertebra centre that a user has set. Setting a "
        "vertebra on the centre of an adjacent one renumbers the entire spine.",
        examples=[{"carina": -58.0}],
    )
    runs_off: list[str] = Field(
        [], description="The organ bounds that lie outside the scan, such as `lung_bottom`."
    )
    swapped: bool | None = Field(
        None,
        description="Whether the head is at the lowest z. If null, the estimated direction is kept, unless "
        "distant landmarks are set in reverse order.",
    )

    def compute_fingerprint(self) -> str:
        """Return a short hash that is equal for equivalent corrections."""
        canonical_form = (sorted(self.landmarks.items()), sorted(self.runs_off), self.swapped)
        return hashlib.sha256(repr(canonical_form).encode()).hexdigest()[:12]


@dataclass(frozen=True)
class _LandmarkPair:
    """Two landmarks set by a user."""

    lower: str
    upper: str
    """The landmark whose mean position is closer to the head."""
    distance_mm: float
    """Signed distance from ``lower`` to ``upper`` as set; positive in the normal order."""

    @property
    def mean_distance_mm(self) -> float:
        return TRUNK_MM * (ALL_LEVELS[self.upper].coordinate - ALL_LEVELS[self.lower].coordinate)

    @property
    def spread_mm(self) -> float:
        return math.hypot(ALL_LEVELS[self.lower].spread_mm, ALL_LEVELS[self.upper].spread_mm)

    @property
    def z_score(self) -> float:
        return abs(self.distance_mm - self.mean_distance_mm) / math.hypot(
            self.spread_mm, _STATURE_RELATIVE_SIGMA * self.mean_distance_mm
        )

    @property
    def is_reversed(self) -> bool:
        """Whether the landmarks are far apart and in an order that implies swapped head and feet."""
        is_improbable = self.mean_distance_mm - self.distance_mm > _REVERSED_SIGMAS * self.spread_mm
        return is_improbable and min(self.mean_distance_mm, -self.distance_mm) > _MIN_REVERSED_DISTANCE_MM

    @property
    def is_possible(self) -> bool:
        tolerance_mm = _IMPOSSIBLE_SIGMAS * self.spread_mm
        min_distance_mm = _MIN_BODY_SCALE * self.mean_distance_mm
        has_fixed_order = (self.lower, self.upper) in _PART_BOUNDS or {
            self.lower,
            self.upper,
        } <= VERTEBRAE.keys()
        if not has_fixed_order:
            min_distance_mm = min(min_distance_mm, self.mean_distance_mm - tolerance_mm)
        return min_distance_mm <= self.distance_mm <= _MAX_BODY_SCALE * self.mean_distance_mm + tolerance_mm

    def __str__(self) -> str:
        side = "below" if self.distance_mm < 0 else "above"
        return (
            f"{self.upper} would lie {abs(self.distance_mm):.0f} mm {side} {self.lower}, "
            f"but in an adult it lies about {self.mean_distance_mm:.0f} mm above it."
        )


def infer_direction(label: Label, correction: Correction) -> int:
    """Return 1 if z increases towards the head after ``correction`` of ``label``, otherwise −1."""
    if correction.swapped is not None:
        return -1 if correction.swapped else 1
    reversed_count = sum(
        pair.is_reversed for pair in _iter_landmark_pairs(correction.landmarks, label.direction)
    )
    consistent_count = sum(
        pair.is_reversed for pair in _iter_landmark_pairs(correction.landmarks, -label.direction)
    )
    return -label.direction if reversed_count > consistent_count else label.direction


def validate_landmarks(label: Label, correction: Correction) -> None:
    """Raise ``BodyrangeError`` unless ``correction`` has known landmarks near the scan of ``label``."""
    if unknown_names := sorted(correction.landmarks.keys() - ALL_LEVELS.keys()):
        raise BodyrangeError(
            "unknown_landmark",
            f"There is no landmark {unknown_names[0][:40]}. Use {', '.join(LANDMARKS)}, or a vertebra from C2 to S1.",
        )
    if unknown_names := sorted(set(correction.runs_off) - set(ORGAN_END_LANDMARKS)):
        raise BodyrangeError(
            "unknown_landmark",
            f"{unknown_names[0][:40]} is not an organ bound. Use {', '.join(ORGAN_END_LANDMARKS)}.",
        )
    if label.z_mm is None or not (correction.landmarks or correction.runs_off):
        raise BodyrangeError(
            "not_correctable", "A correction needs a CT or MR volume and at least one landmark."
        )
    bottom, top = label.z_mm.bottom, label.z_mm.top
    for name, z_mm in correction.landmarks.items():
        if not bottom - _MAX_DISTANCE_FROM_SCAN_MM <= z_mm <= top + _MAX_DISTANCE_FROM_SCAN_MM:
            message = f"{name} is too far from the scan, whose z range is {bottom} to {top} mm."
            raise BodyrangeError("bad_landmarks", message)
        if name in correction.runs_off:
            raise BodyrangeError("bad_landmarks", f"{name} cannot be in both landmarks and runs_off.")


def validate_distances(landmarks: Mapping[str, float], direction: int) -> None:
    """Raise ``BodyrangeError`` if a distance between two landmarks is impossible for any body size.

    Nearby landmarks may be in either order, unless they bound one part or are both vertebrae.

    Args:
        landmarks: Patient z by landmark name.
        direction: 1 if z increases towards the head, otherwise −1.
    """
    for pair in _iter_landmark_pairs(landmarks, direction):
        if not pair.is_possible:
            is_crossed = pair.distance_mm <= 0 and (pair.lower, pair.upper) in _PART_BOUNDS
            raise BodyrangeError(
                "landmarks_crossed" if is_crossed else "bad_landmarks", f"{pair} Check both."
            )


def list_plausibility_warnings(label: Label, correction: Correction) -> list[str]:
    """Describe what is improbable about ``correction`` of ``label``, most improbable first."""
    direction = infer_direction(label, correction)
    messages = []
    if direction != label.direction:
        messages.append("This turns the patient round, so that head and feet change places.")
    pairs = sorted(_iter_landmark_pairs(correction.landmarks, direction), key=lambda pair: -pair.z_score)
    reported_names: set[str] = set()
    for pair in pairs:
        if pair.z_score > _IMPROBABLE_SIGMAS and reported_names.isdisjoint((pair.lower, pair.upper)):
            reported_names |= {pair.lower, pair.upper}
            messages.append(str(pair))
    return messages[:_MAX_WARNINGS]


def _iter_landmark_pairs(landmarks: Mapping[str, float], direction: int) -> Iterator[_LandmarkPair]:
    for lower, upper in combinations(sorted(landmarks, key=lambda name: ALL_LEVELS[name].coordinate), 2):
        yield _LandmarkPair(lower, upper, direction * (landmarks[upper] - landmarks[lower]))
