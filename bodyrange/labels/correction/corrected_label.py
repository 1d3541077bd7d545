"""Computation of the corrected label from an estimated label and a ``Correction``.

Extents and ``*_mm`` levels use ascending z: the label's z multiplied by its direction, so that it
increases towards the head. Parts and landmarks that a correction does not affect stay unchanged.
"""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from bodyrange.errors import BodyrangeError
from bodyrange.label_warnings import SWAPPED_WARNING
from bodyrange.labels.correction.propagation import (
    DISC_LANDMARKS,
    LandmarkMove,
    apply_numbering_shifts,
    compute_disc_levels,
    compute_numbering_shifts,
    fit_mapping,
    interpolate_global_shift_mm,
    propagate_moves,
    update_mapping,
)
from bodyrange.labels.correction.validation import (
    IN_VIEW_TOLERANCE_MM,
    ORGAN_END_LANDMARKS,
    Correction,
    infer_direction,
    validate_distances,
    validate_landmarks,
)
from bodyrange.labels.extent import (
    build_landmarks,
    build_mapping_fields,
    build_mean_extent,
    build_parts,
    upgrade_anatomy,
)
from bodyrange.labels.schema import BodyPart, Box, Label, PartInView, Range
from bodyrange.models.anatomy import ALL_LEVELS, LANDMARKS, ORGANS, PARTS, REGIONS, TABLE_VERSION, VERTEBRAE
from bodyrange.models.localization.body_part import check_declared_body_part
from bodyrange.models.localization.extent import Extent, LateralCoverage

_OUT_OF_VIEW_MM = 2 * IN_VIEW_TOLERANCE_MM
"""A level this far outside the scan is unambiguously out of view."""
_MIN_MOVE_MM = 0.1
_TARGET_BY_TERM = {"HEART": "heart", "HIP": "hip"}

_MAX_RENUMBERING_MM = 85.0
"""Moving a vertebra or disc by less (about two levels) only renumbers the spine; organs do not move."""
_MAX_SPINE_SHIFT_MM = 15.0
"""A larger global shift invalidates the numbering of the detected vertebrae."""
_MAX_ORGAN_MOVE_MM = 150.0
"""Moving an organ's end by less changes that organ alone. No organ is further from its level, so a larger
move means that the whole scan was misplaced."""
_MAX_CONFIRMING_MOVE_MM = 60.0
"""Landmarks that are all set within this distance of an uncertain estimate confirm that estimate."""


def apply_correction(estimate: Label, correction: Correction) -> Label:
    """Return the label that results from applying ``correction`` to the label ``estimate``.

    Raises:
        BodyrangeError: If the correction is invalid or anatomically impossible, or if the series is
            unsupported.
    """
    validate_landmarks(estimate, correction)
    direction = infer_direction(estimate, correction)
    validate_distances(correction.landmarks, direction)
    user_levels_mm = {name: direction * z for name, z in correction.landmarks.items()}
    label = upgrade_anatomy(estimate)
    if not _is_estimate_usable(label, user_levels_mm, direction):
        label = _rebuild_from_landmarks(label, user_levels_mm, direction)

    before = _rebuild_extent(label)
    detected_vertebrae = {name: (x, y, direction * z) for name, (x, y, z) in label.vertebrae.items()}
    from_mm = _get_estimated_levels(label, before)
    body_levels_mm = {
        name: z
        for name, z in user_levels_mm.items()
        if name not in ORGAN_END_LANDMARKS or abs(z - from_mm[name]) >= _MAX_ORGAN_MOVE_MM
    }
    moves = _collect_moves(before, from_mm, body_levels_mm, has_spine=bool(detected_vertebrae))

    shifts = compute_numbering_shifts(detected_vertebrae, user_levels_mm, from_mm)
    is_spine_invalid = any(
        abs(interpolate_global_shift_mm(moves, z)) > _MAX_SPINE_SHIFT_MM
        for _, _, z in detected_vertebrae.values()
    )
    vertebrae = (
        apply_numbering_shifts(detected_vertebrae, shifts, user_levels_mm)
        if detected_vertebrae and (shifts or not is_spine_invalid)
        else {}
    )
    discs_mm = {disc: from_mm[disc] for disc in DISC_LANDMARKS} if vertebrae else {}
    if any(shifts.values()):
        discs_mm = compute_disc_levels(vertebrae)

    after = propagate_moves(before, moves, discs_mm | user_levels_mm)
    fitted_names = [name for name in ALL_LEVELS if name in body_levels_mm or name in label.landmarks]
    to_mm = from_mm | after.levels_mm | user_levels_mm
    mapping = before.mapping
    if body_levels_mm:
        mapping = update_mapping(
            mapping,
            {name: from_mm[name] for name in fitted_names},
            {name: to_mm[name] for name in fitted_names},
            body_levels_mm,
        )
    change = _ExtentChange(
        label,
        user_levels_mm,
        before,
        _move_outside_scan(replace(after, mapping=mapping), correction.runs_off),
    )

    vertebrae = {name: (x, y, direction * z) for name, (x, y, z) in vertebrae.items() if change.is_in_view(z)}
    warnings = [warning for warning in label.warnings if warning.code != SWAPPED_WARNING.code]
    if direction < 0:
        warnings.append(SWAPPED_WARNING)
    parts = change.build_parts()
    if label.series.modality == "MR":  # Only the user can locate an organ in MR.
        parts = {
            name: part
            for name, part in parts.items()
            if name in REGIONS or not user_levels_mm.keys().isdisjoint((PARTS[name].bottom, PARTS[name].top))
        }
    fields = {
        "parts": parts,
        "landmarks": change.build_landmarks(vertebrae),
        "vertebrae": vertebrae,
        "numbering": ("sure" if shifts else label.numbering) if vertebrae else None,
        "warnings": warnings,
    }
    status_fields = {"status": "located", "reason": None, "error_mm": None, "corrected": True}
    return label.model_copy(update=_build_location_fields(change) | fields | status_fields)


def _is_estimate_usable(label: Label, user_levels_mm: dict[str, float], direction: int) -> bool:
    """Return whether the correction can start from ``label`` instead of from a body of mean proportions."""
    if not label.mapping or direction != label.direction:
        return False
    if label.status == "located":
        return True
    if not label.parts or not user_levels_mm:
        return False
    estimated_mm = _get_estimated_levels(label, _rebuild_extent(label))
    return all(abs(z - estimated_mm[name]) <= _MAX_CONFIRMING_MOVE_MM for name, z in user_levels_mm.items())


def _get_estimated_levels(label: Label, extent: Extent) -> dict[str, float]:
    """Return the ascending z of every landmark and vertebra. Undetected vertebrae follow the mapping."""
    mean_mm = {name: float(extent.mapping.to_z_mm(level.coordinate)) for name, level in VERTEBRAE.items()}
    detected_mm = {name: label.direction * z for name, (_, _, z) in label.vertebrae.items()}
    return mean_mm | extent.levels_mm | detected_mm


def _rebuild_from_landmarks(label: Label, user_levels_mm: dict[str, float], direction: int) -> Label:
    """Replace an unusable estimate with a body of mean proportions fitted to ``user_levels_mm``."""
    if not user_levels_mm:
        raise BodyrangeError("not_correctable", "To place this scan, set the level of at least one landmark.")
    assert label.z_mm
    z_range_mm = sorted((direction * label.z_mm.bottom, direction * label.z_mm.top))
    mapping_fields = build_mapping_fields(Extent(direction, fit_mapping(user_levels_mm, *z_range_mm), {}, {}))
    label = label.model_copy(update=mapping_fields | {"error_mm": None, "status": "located"})
    truncated_parts = frozenset(name for name, part in label.parts.items() if part.cut_sideways)
    extent = replace(build_mean_extent(label), coverage=LateralCoverage(truncated=truncated_parts))
    fields = {
        "body_part": _build_body_part(label, extent, extent.choose_term()),
        "parts": build_parts(extent) | label.wrist_parts,
        "landmarks": build_landmarks(extent),
        "vertebrae": {},
        "anatomy": TABLE_VERSION,
    }
    return label.model_copy(update=fields)


def _collect_moves(
    before: Extent, from_mm: dict[str, float], user_levels_mm: dict[str, float], *, has_spine: bool
) -> list[LandmarkMove]:
    """Return the moves to propagate, sorted by level. Moves that only renumber the spine are excluded."""
    moves = []
    for name, to_mm in user_levels_mm.items():
        is_spine_landmark = name in VERTEBRAE or name in DISC_LANDMARKS
        if not (has_spine and is_spine_landmark and abs(to_mm - from_mm[name]) < _MAX_RENUMBERING_MM):
            moves.append(LandmarkMove.from_levels(name, from_mm[name], to_mm, before.mapping))
    return sorted(moves, key=lambda move: move.from_mm)


def _move_outside_scan(extent: Extent, landmark_names: list[str]) -> Extent:
    """Return ``extent`` with the organ bounds in ``landmark_names`` placed outside the scan."""
    bottom, top = extent.mapping.z_mm[[0, -1]].tolist()
    levels_mm = dict(extent.levels_mm)
    for organ in ORGANS.values():
        if organ.bottom in landmark_names:
            levels_mm[organ.bottom] = min(levels_mm[organ.bottom], bottom - _OUT_OF_VIEW_MM)
        if organ.top in landmark_names:
            levels_mm[organ.top] = max(levels_mm[organ.top], top + _OUT_OF_VIEW_MM)
    return replace(extent, levels_mm=levels_mm)


def _build_location_fields(change: _ExtentChange) -> dict[str, Any]:
    """Return the corrected mapping and body part. The term changes only if the regions in view change."""
    label, before, after = change.label, change.before, change.after
    if after.mapping is before.mapping and label.status == "located":
        return {}
    term = label.body_part.found if after.choose_term() == before.choose_term() else after.choose_term()
    return build_mapping_fields(after) | {"body_part": _build_body_part(label, after, term)}


def _build_body_part(label: Label, extent: Extent, term: str | None) -> BodyPart:
    declared_part = label.body_part.stated
    low, high = extent.mapping.coordinates[[0, -1]].tolist()
    return BodyPart(
        found=term, stated=declared_part, **check_declared_body_part(declared_part, term, (low, high))
    )


def _rebuild_extent(label: Label) -> Extent:
    """Reconstruct the extent that ``label`` was built from, as far as its fields allow."""
    mean_extent = build_mean_extent(label)
    bottom, top = mean_extent.mapping.z_mm[[0, -1]].tolist()
    visible_levels_mm = {
        name: label.direction * z for name, z in label.landmarks.items() if name in LANDMARKS
    }
    levels_mm, margins_mm = mean_extent.levels_mm | visible_levels_mm, dict(mean_extent.margins_mm)
    for name in label.parts.keys() & ORGANS.keys():
        bounds, z_mm = ORGANS[name], label.parts[name].z_mm
        start, stop = sorted((label.direction * z_mm.bottom, label.direction * z_mm.top))
        if bounds.bottom not in visible_levels_mm:
            levels_mm[bounds.bottom] = min(levels_mm[bounds.bottom], start - _OUT_OF_VIEW_MM)
        elif start > bottom:
            margins_mm[bounds.bottom] = visible_levels_mm[bounds.bottom] - start
        if bounds.top not in visible_levels_mm:
            levels_mm[bounds.top] = max(levels_mm[bounds.top], stop + _OUT_OF_VIEW_MM)
        elif stop < top:
            margins_mm[bounds.top] = stop - visible_levels_mm[bounds.top]
    extent = replace(mean_extent, levels_mm=levels_mm, margins_mm=margins_mm)
    return replace(extent, coverage=_infer_field_of_view(label, extent))


def _infer_field_of_view(label: Label, extent: Extent) -> LateralCoverage:
    """Infer which parts the field of view truncates. They stay partial wherever their bounds are set."""
    term = label.body_part.found or ""
    target = "spine" if term.endswith("SPINE") else _TARGET_BY_TERM.get(term)
    bottom, top = extent.mapping.z_mm[[0, -1]].tolist()
    truncated_parts = set()
    for name, bounds in PARTS.items():
        part = label.parts.get(name)
        if part and part.coverage == "complete":
            continue
        low, high = extent.levels_mm[bounds.bottom], extent.levels_mm[bounds.top]
        has_both_bounds_in_view = bottom + _OUT_OF_VIEW_MM < low and high < top - _OUT_OF_VIEW_MM
        has_other_target = target not in (None, name)
        if has_other_target or (part and (part.cut_sideways or has_both_bounds_in_view)):
            truncated_parts.add(name)
    return LateralCoverage(truncated=frozenset(truncated_parts), target=target)


@dataclass(frozen=True)
class _ExtentChange:
    """An estimated label, the levels that a user set, and the extent before and after the correction."""

    label: Label
    user_levels_mm: Mapping[str, float]
    before: Extent
    after: Extent

    def is_in_view(self, z_mm: float) -> bool:
        bottom, top = self.before.mapping.z_mm[[0, -1]]
        return bool(bottom - IN_VIEW_TOLERANCE_MM <= z_mm <= top + IN_VIEW_TOLERANCE_MM)

    def build_landmarks(self, vertebrae: Mapping[str, object]) -> dict[str, float]:
        """Return the corrected ``landmarks`` field.

        It includes any vertebra set by the user that is not in ``vertebrae``, because its x and y are unknown.
        """
        levels_mm = {}
        for name, z_mm in self.after.get_visible_landmarks().items():
            came_into_view = self._has_moved(name) and not self.is_in_view(self.before.levels_mm[name])
            if name in self.label.landmarks or came_into_view:
                levels_mm[name] = round(z_mm, 1) if self._has_moved(name) else self.label.landmarks[name]
        for name, z_mm in self.user_levels_mm.items():
            if self.is_in_view(z_mm) and name not in vertebrae:
                levels_mm[name] = self.label.direction * z_mm
        return {name: levels_mm[name] for name in ALL_LEVELS if name in levels_mm}

    def build_parts(self) -> dict[str, PartInView]:
        """Return the corrected ``parts`` field."""
        parts_before, parts_after, parts = build_parts(self.before), build_parts(self.after), {}
        for name, bounds in PARTS.items():
            old, new = self.label.parts.get(name), parts_after.get(name)
            is_set_by_user = bounds.bottom in self.user_levels_mm or bounds.top in self.user_levels_mm
            if not self._has_moved(bounds.bottom) and not self._has_moved(bounds.top):
                new = old
            elif old and new:
                new = self._move_part(name, old, new)
            elif name in parts_before and not is_set_by_user:
                # Its level was scanned but it was not detected: it is outside the field of view.
                new = None
            if new:
                parts[name] = new
        return parts | self.label.wrist_parts

    def _move_part(self, name: str, old: PartInView, new: PartInView) -> PartInView:
        lower, upper = (PARTS[name].bottom, PARTS[name].top)[:: self.label.direction]
        bottom = (new if self._has_moved(lower) else old).z_mm.bottom
        top = (new if self._has_moved(upper) else old).z_mm.top
        changes = {
            "coverage": new.coverage,
            "z_mm": Range(bottom=bottom, top=top) if bottom < top else new.z_mm,
            "box_mm": old.box_mm and self._move_box(old.box_mm, lower, upper),
        }
        return old.model_copy(update=changes)

    def _move_box(self, box: Box, lower: str, upper: str) -> Box | None:
        """Return ``box`` with its new z bounds; None if they miss the old ones, which invalidates x and y."""
        bottom, top = box.z
        low = self._clip_to_scan(lower) if self._has_moved(lower) else bottom
        high = self._clip_to_scan(upper) if self._has_moved(upper) else top
        return box.model_copy(update={"z": (low, high)}) if max(low, bottom) < min(high, top) else None

    def _clip_to_scan(self, name: str) -> float:
        z_mm = np.clip(self.after.levels_mm[name], *self.before.mapping.z_mm[[0, -1]])
        return round(self.label.direction * float(z_mm), 1)

    def _has_moved(self, name: str) -> bool:
        return abs(self.after.levels_mm[name] - self.before.levels_mm[name]) >= _MIN_MOVE_MM
