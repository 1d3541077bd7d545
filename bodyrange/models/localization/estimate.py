"""The localization pipeline (figure 1): from a volume to its extent in the body."""

from dataclasses import dataclass, field, replace
from math import hypot

import numpy as np

from bodyrange.models.anatomy import LANDMARKS, TRUNK_MM
from bodyrange.models.array_types import Indices
from bodyrange.models.atlas.pipeline import Atlas, AtlasFindings, AtlasResult, build_findings
from bodyrange.models.atlas.upright_volume import UprightVolume
from bodyrange.models.features.histogram_stack import HistogramStack, describe_volume
from bodyrange.models.localization.bank import Bank
from bodyrange.models.localization.confidence import (
    MARGIN_DEVIATIONS,
    get_spacing_mismatch_reason,
    get_uncertainty_reason,
    has_minimal_support,
)
from bodyrange.models.localization.extent import CoordinateMapping, Extent
from bodyrange.models.localization.placement import Placement, fit_placement
from bodyrange.models.localization.plausibility import check_anatomy, find_junction_mm
from bodyrange.models.localization.readout import SlicePredictions
from bodyrange.models.localization.refinement import (
    adjust_mapping,
    estimate_lateral_coverage,
    refine_landmarks,
)
from bodyrange.models.paper.matching import match_histograms
from bodyrange.models.volume import STEP_MM, Volume, sample_uniform_levels, select_slice_indices

_MAX_REPORTED_MATCHES = 3
_UPRIGHT_THRESHOLD, _UPSIDE_DOWN_THRESHOLD = 0.25, 0.65
"""Thresholds on ``AtlasResult.upside_down_fraction``."""
_MIN_FLIP_LENGTH_MM = 60.0
_REMAPPED_ERROR_FACTOR = 0.8
"""A bank calibrates its error bound on the rigid match alone, whose error the atlas reduces."""
_AMBIGUOUS_DIRECTION_REASON = "It is not clear which end of the scan lies nearer to the head."

_MIN_ARM_FRACTION, _MIN_WRIST_SEARCH_FRACTION = 0.5, 0.1
"""The mean arm probabilities above which a scan is labelled as an arm, and searched for wrists."""
_MAX_ARMS_AREA_CM2 = 260
"""An upper bound on the cross-section of two arms."""
_MIN_ARM_LENGTH_MM = 20.0
_MIN_MUSCLE_FRACTION, _BONE_FRACTION_RANGE = 0.15, (0.015, 0.35)
"""As fractions of an arm's voxels."""
_MAX_WRIST_SCAN_MM = 260.0
"""A longer scan is of the forearm or the whole arm."""


@dataclass(frozen=True)
class Estimate:
    """The result of localizing one volume."""

    stack: HistogramStack
    uncertainty_reason: str | None
    """Why the estimate is unreliable; None if it is reliable."""
    extent: Extent | None = None
    """None if there is no patient."""
    error_mm: float | None = None
    matches: tuple[tuple[str, float], ...] = ()
    """The closest prototypes' names and distances."""
    has_minimal_support: bool = False
    quarter_turns: int = 0
    """The patient's in-plane rotation relative to the declared orientation, in units of 90°."""
    arm_fraction: float = 0.0
    """The mean probability that a slice shows an arm."""
    findings: AtlasFindings = field(default_factory=AtlasFindings)
    body_scale: float = 1.0
    """The size of the body relative to the mean adult, according to its cross-sections."""
    support: float = 0.0
    """The share of the slices' votes that support the rigid match."""
    has_suspect_positions: bool = False
    """Whether the anatomy contradicts the slice positions in the header."""


def localize_volume(
    volume: Volume, bank: Bank, method: str = "default", fallback_atlas: Atlas | None = None
) -> Estimate:
    """Estimate which part of the body ``volume`` shows.

    Args:
        volume: The scan.
        bank: The trained model.
        method: ``default``, ``paper`` or ``dtw``. Only ``default`` refines the result with an atlas.
        fallback_atlas: The atlas to use if ``bank`` has none.
    """
    slices = select_slice_indices(volume.z_mm, None if method == "default" else STEP_MM)
    stack, predictions, quarter_turns = predict_upright_slices(volume, bank, slices)
    estimate = replace(localize_stack(stack, predictions, bank, method), quarter_turns=quarter_turns)
    estimate = _refine_with_atlas(volume, estimate, predictions, bank, method, fallback_atlas)
    return _check_junction(_enforce_plausibility(volume, estimate), predictions)


def refine_placed_estimate(volume: Volume, estimate: Estimate, atlas: Atlas | None) -> Estimate:
    """Add the atlas's findings to an estimate that does not come from the rigid match, and check them."""
    refined = _refine_estimate(volume, estimate, _run_atlas(volume, estimate, atlas), remap=True)
    return _enforce_plausibility(volume, refined)


def _enforce_plausibility(volume: Volume, estimate: Estimate) -> Estimate:
    """Drop the impossible findings of ``estimate``."""
    if not estimate.extent or estimate.error_mm is None:
        return estimate
    tilt = float(np.linalg.norm(volume.axes[:, 2]))
    checked = check_anatomy(estimate.extent, estimate.findings, estimate.error_mm, tilt)
    reason = estimate.uncertainty_reason or checked.uncertainty_reason
    return replace(estimate, extent=checked.extent, findings=checked.findings, uncertainty_reason=reason)


def _check_junction(estimate: Estimate, predictions: SlicePredictions) -> Estimate:
    """Make ``estimate`` uncertain if its slices jump to another level."""
    tissue = estimate.stack.tissue[estimate.stack.has_patient()]
    if not estimate.extent or (junction_mm := find_junction_mm(estimate.extent, predictions, tissue)) is None:
        return estimate
    reason = (
        f"The slices jump to another level of the body at z = {junction_mm:.0f} mm: "
        "the volume may join two acquisitions."
    )
    return replace(estimate, uncertainty_reason=reason, has_suspect_positions=True)


def _refine_with_atlas(
    volume: Volume,
    estimate: Estimate,
    predictions: SlicePredictions,
    bank: Bank,
    method: str,
    fallback_atlas: Atlas | None,
) -> Estimate:
    """Run the atlas, let it decide a doubtful direction, and refine ``estimate`` with its result."""
    if not estimate.extent or not estimate.has_minimal_support:
        return estimate
    atlas = (bank.atlas or fallback_atlas) if method == "default" else None
    atlas_result = _run_atlas(volume, estimate, atlas)
    if (
        atlas_result
        and atlas_result.upside_down_fraction > _UPRIGHT_THRESHOLD
        and np.ptp(atlas_result.maps.z_mm) > _MIN_FLIP_LENGTH_MM
    ):
        flipped = replace(
            localize_stack(estimate.stack, predictions, bank, method, -atlas_result.upright.direction),
            quarter_turns=estimate.quarter_turns,
        )
        flipped_result = _run_atlas(volume, flipped, atlas)
        if flipped_result and flipped_result.upside_down_fraction < min(
            _UPRIGHT_THRESHOLD, atlas_result.upside_down_fraction / 3
        ):
            estimate, atlas_result = flipped, flipped_result
        elif atlas_result.upright.direction < 0 or atlas_result.upside_down_fraction > _UPSIDE_DOWN_THRESHOLD:
            estimate = replace(
                estimate, uncertainty_reason=estimate.uncertainty_reason or _AMBIGUOUS_DIRECTION_REASON
            )
            atlas_result = None
    return _refine_estimate(volume, estimate, atlas_result, remap=not bank.has_own_coordinates)


def _run_atlas(volume: Volume, estimate: Estimate, atlas: Atlas | None) -> AtlasResult | None:
    assert estimate.extent
    upright = UprightVolume(volume, estimate.extent.direction, estimate.quarter_turns)
    return atlas.run(upright, estimate.extent.mapping.to_coordinate) if atlas else None


def _refine_estimate(
    volume: Volume, estimate: Estimate, atlas_result: AtlasResult | None, *, remap: bool
) -> Estimate:
    assert estimate.extent and estimate.error_mm
    upright = (
        atlas_result.upright
        if atlas_result
        else UprightVolume(volume, estimate.extent.direction, estimate.quarter_turns)
    )
    extent = replace(
        estimate.extent, coverage=estimate_lateral_coverage(upright, estimate.extent, atlas_result)
    )
    if not atlas_result:
        return replace(estimate, extent=extent)
    extent = refine_landmarks(extent, atlas_result)
    if remap:
        extent = adjust_mapping(extent, atlas_result, estimate.error_mm)
        estimate = replace(estimate, error_mm=_REMAPPED_ERROR_FACTOR * estimate.error_mm)
    return replace(estimate, extent=extent, findings=build_findings(atlas_result, extent.get_part_range_mm))


def predict_upright_slices(
    volume: Volume, bank: Bank, slices: Indices
) -> tuple[HistogramStack, SlicePredictions, int]:
    """Describe ``slices`` and predict their levels, undoing a predicted in-plane rotation.

    Returns:
        The histogram stack, the predictions, and the number of quarter turns that were undone.
    """
    stack = describe_volume(volume, bank.feature_config, bank.vocabulary, slices)
    predictions = bank.predict_slices(stack.select_patient_slices())
    if len(predictions.z_mm) and (quarter_turns := int(predictions.rotations.mean(axis=0).argmax())):
        rotated = replace(volume, hu=np.ascontiguousarray(np.rot90(volume.hu, -quarter_turns, (1, 2))))
        rotated_stack = describe_volume(rotated, bank.feature_config, bank.vocabulary, slices)
        rotated_predictions = bank.predict_slices(rotated_stack.select_patient_slices())
        min_probability = max(0.5, float(predictions.rotations[:, 0].mean()))
        if len(rotated_predictions.z_mm) and rotated_predictions.rotations[:, 0].mean() > min_probability:
            return rotated_stack, rotated_predictions, quarter_turns
    return stack, predictions, 0


def localize_stack(
    stack: HistogramStack,
    predictions: SlicePredictions,
    bank: Bank,
    method: str = "default",
    direction: int | None = None,
) -> Estimate:
    """Estimate the extent from a histogram stack, without the atlas.

    Args:
        stack: The described slices.
        predictions: The predictions for those slices that show a patient.
        bank: The trained model.
        method: ``default``, ``paper`` or ``dtw``.
        direction: 1 or −1 if it is known whether z increases towards the head.
    """
    if not len(predictions.z_mm):
        return Estimate(stack, "No patient was found in the slices.")
    placement = fit_placement(predictions, bank.matcher, direction)
    error_mm = bank.calibration.compute_error_bound_mm(placement)
    if method == "default":
        mapping = placement.fit.mapping
        closest = list(zip(placement.matches.prototypes, placement.matches.distances, strict=True))
    else:
        mapping, closest = _match_with_paper_method(
            stack.select_patient_slices(), placement, bank, warp=method == "dtw"
        )
        differences = np.abs(mapping.coordinates - placement.fit.mapping.to_coordinate(mapping.z_mm))[[0, -1]]
        error_mm = float(np.hypot(error_mm, 1.2 * TRUNK_MM * differences.mean()))
    mean_levels_mm = mapping.to_z_mm([landmark.coordinate for landmark in LANDMARKS.values()])
    levels_mm = dict(zip(LANDMARKS, mean_levels_mm.tolist(), strict=True))
    spreads_mm = {name: hypot(landmark.spread_mm, error_mm / 2) for name, landmark in LANDMARKS.items()}
    if method == "default":
        levels = placement.locate_landmarks(bank.landmarks)
        deviations_mm = bank.calibration.compute_landmark_deviations_mm(placement, levels)
        levels_mm |= zip(bank.landmarks, levels.z_mm.tolist(), strict=True)
        spreads_mm |= zip(bank.landmarks, deviations_mm.tolist(), strict=True)
    extent = Extent(
        placement.direction,
        mapping.resize(*np.sort(placement.direction * stack.z_mm[[0, -1]])),
        levels_mm,
        {name: MARGIN_DEVIATIONS * spread_mm for name, spread_mm in spreads_mm.items()},
    )
    matches = tuple(
        (bank.prototypes[index].name, float(distance)) for index, distance in closest[:_MAX_REPORTED_MATCHES]
    )
    reason = get_uncertainty_reason(placement, error_mm)
    return Estimate(
        stack,
        reason,
        extent,
        error_mm,
        matches,
        has_minimal_support(placement),
        arm_fraction=float(predictions.arm_probabilities.mean()),
        body_scale=float(np.exp(predictions.log_statures.mean())),
        support=placement.fit.support,
        has_suspect_positions=bool(reason and get_spacing_mismatch_reason(placement.predictions)),
    )


def _match_with_paper_method(
    stack: HistogramStack, placement: Placement, bank: Bank, *, warp: bool
) -> tuple[CoordinateMapping, list[tuple[int, float]]]:
    """Match as in section 5. The paper never rejects or flips a scan, so ``placement`` decides both."""
    levels_mm, rows = sample_uniform_levels(placement.predictions.z_mm)
    histograms = stack.compute_histograms(bank.feature_config)[:: placement.direction][rows]
    prototypes = [(prototype.histograms, prototype.coordinates) for prototype in bank.prototypes]
    coordinates, closest = match_histograms(histograms, prototypes, warp=warp)
    knots = np.unique(np.append(np.arange(0, len(rows), 5 if warp else 25), len(rows) - 1))
    return CoordinateMapping(levels_mm[knots], coordinates[knots]), closest


def is_arm_candidate(estimate: Estimate) -> bool:
    """Return whether to search for wrists. Hands resemble feet, and forearms resemble lower legs."""
    if not estimate.extent:
        return False
    is_thin = np.median((estimate.stack.words >= 0).sum(axis=(1, 2))) < _MAX_ARMS_AREA_CM2
    is_below_knee = estimate.extent.mapping.coordinates[-1] < LANDMARKS["knee"].coordinate
    return bool(
        estimate.arm_fraction > _MIN_WRIST_SEARCH_FRACTION
        or (is_thin and (is_below_knee or estimate.uncertainty_reason))
    )


def choose_arm_term(estimate: Estimate, volume: Volume, *, has_wrist: bool) -> str | None:
    """Return WRIST or UPPERLIMB if the scan shows only an arm, and None otherwise.

    An arm can lie at any level, so the rigid match cannot localize it.

    Args:
        estimate: The result of ``localize_volume`` for ``volume``.
        volume: The scan.
        has_wrist: Whether the wrist detector found a wrist.
    """
    # One false wrist detection in an ankle must not override slices that agree on a leg.
    if (
        has_wrist
        and is_arm_candidate(estimate)
        and (estimate.uncertainty_reason or estimate.arm_fraction > _MIN_WRIST_SEARCH_FRACTION)
    ):
        return "WRIST" if np.ptp(estimate.stack.z_mm) < _MAX_WRIST_SCAN_MM else "UPPERLIMB"
    return "UPPERLIMB" if estimate.arm_fraction > _MIN_ARM_FRACTION and _has_arm_composition(volume) else None


def _has_arm_composition(volume: Volume) -> bool:
    """Check the length and the muscle and bone fractions: a few slices of a rod can resemble an arm."""
    hu = volume.hu[:, ::2, ::2]
    matter = hu[hu > -500]
    muscle, bone = ((matter > 10) & (matter < 100)).mean(), (matter > 250).mean()
    return bool(
        np.ptp(volume.z_mm) >= _MIN_ARM_LENGTH_MM
        and muscle > _MIN_MUSCLE_FRACTION
        and _BONE_FRACTION_RANGE[0] < bone < _BONE_FRACTION_RANGE[1]
    )
