"""The locator's answer for one series: its mapping, whether it is reliable, and its term."""

from dataclasses import dataclass, replace
from math import hypot

import numpy as np

from bodyrange.models.anatomy import REGIONS
from bodyrange.models.localization.body_part import choose_spine_term
from bodyrange.models.localization.extent import CoordinateMapping, Extent, LateralCoverage
from bodyrange.models.locator.votes import Votes

_MIN_SUPPORT = {True: 0.65, False: 0.75}
"""For CT and for MR: the share of the votes that a reliable mapping needs."""
_HEAD_LEVEL, _MIN_HEAD_SUPPORT = 1.27, 0.92
"""A head needs more, because knees and round phantoms attract votes for it."""
_MAX_HEAD_SYMMETRY = 0.92
"""A spherical phantom resembles a head, but also its own mirror image."""
_MAX_OBJECT_SHARE = 0.1
_MIN_GUESS_SUPPORT = 0.25
_MIN_TISSUE_CM3 = 60.0
_SPINE_END_MARGIN = 0.08
"""In body coordinates: by how much a scan of one section of the spine usually extends past each end."""
_WIDE_FIELD_MM = 280.0


@dataclass(frozen=True)
class Location:
    """The best mapping for a series, according to its votes."""

    votes: Votes
    mapping: CoordinateMapping
    support: float
    error_mm: float
    uncertainty_reason: str | None
    """Why the mapping is unreliable; None if it is reliable."""

    @classmethod
    def from_votes(cls, votes: Votes, bottom_mm: float, top_mm: float, *, is_ct: bool) -> Location:
        """Fit the mapping of a series that extends from ``bottom_mm`` to ``top_mm`` in z."""
        mapping = votes.fit_mapping(bottom_mm, top_mm)
        support, reason = votes.compute_support(mapping), None
        is_head = mapping.coordinates.mean() > _HEAD_LEVEL
        is_round_object = is_head and votes.z_symmetry > _MAX_HEAD_SYMMETRY
        if votes.tissue_cm3 < _MIN_TISSUE_CM3:
            support, reason = 0.0, "The images show too little of a patient to be located."
        elif votes.object_share > _MAX_OBJECT_SHARE or votes.arm_share > 0.5 or is_round_object:
            reason = "The images show no level of a head, trunk or leg: this may be an arm, a phantom or an object."
        elif support < (_MIN_HEAD_SUPPORT if is_head else _MIN_SUPPORT[is_ct]):
            reason = "The parts of the volume give inconsistent positions in the body."
        return cls(votes, mapping, support, votes.compute_error_bound_mm(mapping), reason)

    @property
    def has_minimal_support(self) -> bool:
        """Whether the mapping is worth reporting as a guess."""
        return self.support >= _MIN_GUESS_SUPPORT

    @property
    def is_head(self) -> bool:
        return bool(self.mapping.coordinates.mean() > _HEAD_LEVEL)

    def build_extent(self) -> Extent:
        """Return the extent, with every landmark at its mean body coordinate."""
        _, depth_mm, width_mm = self.votes.field_size_mm
        is_narrow = width_mm < _WIDE_FIELD_MM or depth_mm < _WIDE_FIELD_MM / 1.5
        is_slab = min(depth_mm, width_mm) < _WIDE_FIELD_MM / 2.5
        truncated = REGIONS.keys() - (set() if is_slab else {"head", "neck"}) if is_narrow else set()
        coverage = LateralCoverage(truncated=frozenset(truncated), target=self.find_field_target())
        return replace(Extent.from_mapping(self.mapping, self.error_mm), coverage=coverage)

    def choose_term(self) -> str:
        """Return the BodyPartExamined term, judged by the levels that show tissue."""
        mapping = self.mapping.resize(*self.votes.tissue_range_mm)
        target, (bottom, top) = self.find_field_target(), mapping.coordinates[[0, -1]]
        if target == "spine":
            margin = min(_SPINE_END_MARGIN, (top - bottom) / 4)
            return choose_spine_term(bottom + margin, top - margin)
        term = target.upper() if target else Extent.from_mapping(mapping, self.error_mm).choose_term()
        # A sagittal stack of the head includes most of the neck.
        return "HEAD" if term == "HEADNECK" and self.is_head else term

    def find_field_target(self) -> str | None:
        """Return the structure that the field is planned on: spine, heart, breast, shoulder, hip or None."""
        level = self.mapping.to_coordinate(np.mean(self.votes.tissue_range_mm))
        (y_mm, x_mm), (_, depth_mm, width_mm) = self.votes.centre_offset_mm, self.votes.field_size_mm
        x_mm, is_wide = abs(x_mm), width_mm > _WIDE_FIELD_MM
        if 0.17 < level < 1.27 and x_mm < 35:
            is_sagittal = width_mm < 120 and y_mm > -65
            is_coronal = depth_mm < 100 and y_mm > -20
            is_axial = max(depth_mm, width_mm) < (215 if level > 1.06 else 265) and y_mm > -35
            if is_sagittal or is_coronal or is_axial:
                return "spine"
        if 0.6 < level < 0.95:
            if y_mm < -100:
                return "breast"
            is_on_heart = hypot(y_mm + 80, x_mm - 35) < 42 and 0.67 < level < 0.87
            if is_on_heart and min(self.votes.field_size_mm) < 200:
                return "heart"
        if 0.88 < level < 1.15 and x_mm > 85 and not is_wide:
            return "shoulder"
        return "hip" if -0.14 < level < 0.2 and x_mm > 55 and not is_wide else None
