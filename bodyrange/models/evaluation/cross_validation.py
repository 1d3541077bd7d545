"""Cross-validation by patient, on full scans and on segments of them."""

from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, field

import numpy as np

from bodyrange.errors import BodyrangeError
from bodyrange.models.anatomy import ORGANS
from bodyrange.models.array_types import Doubles
from bodyrange.models.evaluation.cuts import CutResult, evaluate_cut, iter_random_cuts
from bodyrange.models.evaluation.scenarios import (
    CONDITIONS,
    evaluate_case,
    generate_cases,
    generate_phantom_volume,
)
from bodyrange.models.labelled_scan import MASKED_ORGANS, LabelledScan
from bodyrange.models.localization.bank import Bank
from bodyrange.models.localization.estimate import Estimate, localize_volume
from bodyrange.models.paper.protocol import (
    MISSING_ESTIMATE_ERROR_MM,
    assign_folds,
    compute_paper_error_mm,
    iter_segments,
)
from bodyrange.models.training.bank_training import train_bank
from bodyrange.models.training.examples import ExampleSampler
from bodyrange.models.volume import PIXEL_MM, Volume, select_slice_indices

LARGE_ORGANS = ("lungs", "heart", "liver", "kidneys")
SMALL_ORGANS = ("spleen", "pancreas", "bladder", "thyroid")
_COMPLETE_TOLERANCE_MM = 3.0
_MIN_ORGAN_ML = 20.0

_PHANTOMS_PER_FOLD = 40


@dataclass(frozen=True)
class SegmentResult:
    """The result for one segment of a scan."""

    size_mm: int
    coordinate: float
    """The true body coordinate at the segment's centre."""
    error_mm: float
    """The error of the estimate, even if that is uncertain."""
    bound_mm: float
    is_located: bool


@dataclass(frozen=True)
class OrganRange:
    """An organ's true length, the length of the returned range, and whether that contains the organ."""

    true_mm: float
    returned_mm: float
    is_complete: bool


@dataclass
class FullScanMetrics:
    """Errors on uncropped scans: landmarks, organ ranges, boxes, vertebrae and contrast phase.

    Errors are absolute, in mm. A missing result counts as ``MISSING_ESTIMATE_ERROR_MM``, or as wrong.
    """

    landmarks: dict[str, list[float]] = field(default_factory=lambda: defaultdict(list))
    ranges: dict[str, list[OrganRange]] = field(default_factory=lambda: defaultdict(list))
    box_errors: dict[str, list[float]] = field(default_factory=lambda: defaultdict(list))
    vertebrae: list[float] = field(default_factory=list)
    numberings: list[tuple[bool, bool]] = field(default_factory=list)
    """For each scan: whether the vertebra numbering was reported as certain, and whether it was correct."""
    contrasts: list[tuple[str, str | None]] = field(default_factory=list)
    """For each scan: the true phase and the predicted phase."""

    def get_bound_errors(self, organs: Iterable[str]) -> list[float]:
        """Return the errors of the bottom and top landmarks of ``organs``."""
        names = [end for organ in organs for end in (ORGANS[organ].bottom, ORGANS[organ].top)]
        return [error for name in names for error in self.landmarks.get(name, [])]

    def add(self, scan: LabelledScan, estimate: Estimate) -> None:
        """Record the errors of ``estimate`` against the ground truth of ``scan``."""
        self._add_landmarks(scan, estimate)
        self._add_ranges(scan, estimate)
        findings = estimate.findings
        for name in ORGANS:
            if (truth_mm := _compute_mask_bounds_mm(scan, name)) is not None:
                box_mm = findings.boxes_mm.get(name)
                errors = (
                    np.full(4, MISSING_ESTIMATE_ERROR_MM)
                    if box_mm is None
                    else np.abs(box_mm[:2] - truth_mm).ravel()
                )
                self.box_errors[name] += errors.tolist()
        if errors_mm := [
            _compute_vertebra_error_mm(scan, name, findings.vertebrae_mm) for name in scan.vertebrae
        ]:
            self.vertebrae += errors_mm
            self.numberings.append((findings.is_numbering_certain, bool(np.quantile(errors_mm, 0.75) < 10)))
        if scan.contrast:
            self.contrasts.append((scan.contrast, findings.contrast))

    def _add_landmarks(self, scan: LabelledScan, estimate: Estimate) -> None:
        for name, z_mm in scan.landmarks.items():
            error_mm = MISSING_ESTIMATE_ERROR_MM
            if extent := estimate.extent:
                predicted_mm = np.clip(extent.direction * extent.levels_mm[name], *scan.volume.z_mm[[0, -1]])
                error_mm = abs(predicted_mm - z_mm)
            self.landmarks[name].append(error_mm)

    def _add_ranges(self, scan: LabelledScan, estimate: Estimate) -> None:
        extent, (bottom_mm, top_mm) = estimate.extent, scan.volume.z_mm[[0, -1]]
        for name, organ in ORGANS.items():
            has_bounds = organ.bottom in scan.landmarks, organ.top in scan.landmarks
            if all(has_bounds) or (any(has_bounds) and organ.top.removesuffix("_top") in scan.cut):
                low, high = scan.landmarks.get(organ.bottom, bottom_mm), scan.landmarks.get(organ.top, top_mm)
                start, stop = bottom_mm, top_mm  # An uncertain label returns the full scan.
                if extent and not estimate.uncertainty_reason:
                    start, stop = part.z_mm if (part := extent.get_visible_parts().get(name)) else (low, low)
                is_complete = start <= low + _COMPLETE_TOLERANCE_MM and high - _COMPLETE_TOLERANCE_MM <= stop
                self.ranges[name].append(OrganRange(high - low, stop - start, is_complete))


@dataclass
class EvaluationResults:
    """The measurements of ``cross_validate``, by method and by simulated condition."""

    methods: dict[str, list[SegmentResult]] = field(default_factory=lambda: defaultdict(list))
    conditions: dict[str, list[SegmentResult]] = field(default_factory=lambda: defaultdict(list))
    cuts: dict[str, list[CutResult]] = field(default_factory=lambda: defaultdict(list))
    """The results for full scans and for random cuts of them."""
    full_scans: FullScanMetrics = field(default_factory=FullScanMetrics)
    full_scans_by_condition: dict[str, FullScanMetrics] = field(
        default_factory=lambda: defaultdict(FullScanMetrics)
    )
    outcomes: dict[str, list[str]] = field(default_factory=lambda: defaultdict(list))
    """For each category of test case, the outcomes: ``right``, ``uncertain`` or ``wrong``."""


def cross_validate(
    scans: Sequence[LabelledScan],
    fold_count: int = 5,
    *,
    max_folds: int | None = None,
    methods: Sequence[str] = ("default",),
    conditions: bool = False,
    make_bank: Callable[[Sequence[LabelledScan]], Bank] = train_bank,
    on_progress: Callable[[str], None] = lambda stage: None,
) -> EvaluationResults:
    """Cross-validate by patient. All parameters are trained within each training fold.

    Args:
        scans: The labelled scans.
        fold_count: The number of folds.
        max_folds: If given, only this many folds are evaluated.
        methods: The localization methods to evaluate on segments.
        conditions: Whether to evaluate each of ``CONDITIONS`` too.
        make_bank: Trains a bank on the scans of a training fold.
        on_progress: Called with a description of each stage.

    Raises:
        BodyrangeError: ``bad_labels``, if fewer than ``fold_count`` patients have landmarks.
    """
    patient_count = len({scan.patient for scan in scans if scan.trunk_z})
    if patient_count < fold_count:
        raise BodyrangeError(
            "bad_labels",
            f"{fold_count} folds need at least as many patients with landmarks; the scans include {patient_count}.",
        )
    patient_folds = assign_folds(scans, fold_count)
    results = EvaluationResults()
    rng = np.random.default_rng(0)
    for fold in range(fold_count)[:max_folds]:
        on_progress(f"Fold {fold + 1} of {fold_count}: training")
        bank = make_bank([scan for scan in scans if patient_folds[scan.patient] != fold])
        on_progress(f"Fold {fold + 1} of {fold_count}: labelling")
        held_out = [scan for scan in scans if patient_folds[scan.patient] == fold]
        simulator = ExampleSampler(held_out)
        for scan in held_out:
            for method in methods:
                results.methods[method] += _evaluate_segments(scan, bank, method)
            results.full_scans.add(scan, estimate := _localize_subsampled(scan.volume, bank))
            if scan.trunk_z:
                results.cuts["Whole scans"].append(evaluate_cut(scan, scan.volume, estimate))
                results.cuts["Random cuts, from 30 mm"] += [
                    evaluate_cut(scan, cut, _localize_subsampled(cut, bank))
                    for cut in iter_random_cuts(scan.volume, rng)
                ]
            if conditions and any(iter_segments(scan, scan.volume.z_mm)):
                for name, condition in CONDITIONS.items():
                    altered = condition.apply(scan, simulator, rng)
                    results.conditions[name] += _evaluate_segments(altered, bank)
                    results.full_scans_by_condition[name].add(
                        altered, _localize_subsampled(altered.volume, bank)
                    )
            for category, volume, expected in generate_cases(scan, rng):
                results.outcomes[category].append(evaluate_case(volume, bank, expected))
        for _ in range(_PHANTOMS_PER_FOLD):
            results.outcomes["Phantoms, objects and noise"].append(
                evaluate_case(generate_phantom_volume(rng), bank, None)
            )
    return results


def _localize_subsampled(volume: Volume, bank: Bank, method: str = "default") -> Estimate:
    """Localize ``volume`` from only the slices that the labelling pipeline would read."""
    return localize_volume(volume.select_slices(select_slice_indices(volume.z_mm)), bank, method)


def _evaluate_segments(scan: LabelledScan, bank: Bank, method: str = "default") -> Iterator[SegmentResult]:
    for size_mm, rows in iter_segments(scan, scan.volume.z_mm):
        estimate = _localize_subsampled(scan.volume.select_slices(rows), bank, method)
        z_range_mm = scan.volume.z_mm[rows][[0, -1]]
        error_mm = MISSING_ESTIMATE_ERROR_MM
        if estimate.extent:
            error_mm = compute_paper_error_mm(
                scan, z_range_mm, np.array(estimate.extent.get_knots())[[0, -1], 1]
            )
        middle = float(scan.compute_coordinates(z_range_mm.mean()))
        yield SegmentResult(
            size_mm, middle, error_mm, estimate.error_mm or np.inf, not estimate.uncertainty_reason
        )


def _compute_vertebra_error_mm(scan: LabelledScan, name: str, predicted_mm: dict[str, Doubles]) -> float:
    """Return the error in z. For an undetected vertebra it is the capped distance to the scan's nearer end."""
    z_mm = scan.vertebrae[name][2]
    if name in predicted_mm:
        return abs(predicted_mm[name][2] - z_mm)
    return min(np.abs(scan.volume.z_mm[[0, -1]] - z_mm).min(), MISSING_ESTIMATE_ERROR_MM)


def _compute_mask_bounds_mm(scan: LabelledScan, organ: str) -> Doubles | None:
    """Return ``[(x, y), (min, max)]`` of the organ's mask, or None if too little of it is in view."""
    if scan.organs is None or len(scan.volume.z_mm) < 2:
        return None
    mask = np.isin(
        scan.organs, [number for number, name in MASKED_ORGANS.items() if organ.removesuffix("s") in name]
    )
    if mask.sum() * PIXEL_MM**2 * np.diff(scan.volume.z_mm).mean() < 1000 * _MIN_ORGAN_ML:
        return None
    y, x = (np.flatnonzero(mask.any(axis=(0, axis)))[[0, -1]] for axis in (2, 1))
    return scan.volume.get_position_mm(scan.volume.z_mm[0], y, x)[:, :2].T
