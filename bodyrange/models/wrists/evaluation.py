"""Cross-validation of the wrist detector by patient, and its ROC plots.

Hard negatives and all thresholds come from the training fold only.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from pathlib import Path

import numpy as np
from matplotlib.figure import Figure
from numpy.typing import NDArray
from sklearn.metrics import roc_curve

from bodyrange.errors import BodyrangeError
from bodyrange.models.array_types import Doubles, Floats
from bodyrange.models.wrists import training
from bodyrange.models.wrists.augmentation import VIEW_CENTRE_MM, sample_augmented_view, sample_rotated_view
from bodyrange.models.wrists.detector import WristDetector, merge_candidates
from bodyrange.models.wrists.interest_points import (
    SINGLE_HISTOGRAM_LENGTH,
    compute_point_descriptors,
    find_interest_points,
)
from bodyrange.models.wrists.training import ON_WRIST_MM, InterestPointSet

PAPER_METHODS = ("one histogram", "pyramid", "pyramid, cascade")
DEFAULT_METHOD = "pyramid, cascade, bone check"
SLICE_THICKNESSES_MM = (2, 3, 4, 5)
AUGMENTED_VIEW_TYPE = "augmented"
"""The type of test view that is also flexed, scaled, noisy and next to another body."""

_MAX_FOLDS = 5

_COLOURS = ("tab:red", "tab:green", "tab:blue", "black")


@dataclass
class MethodScores:
    """One method's scores on held-out data. A missed wrist scores minus infinity."""

    positive_points: list[float] = field(default_factory=list)
    negative_points: list[float] = field(default_factory=list)
    """Scores of single interest points, as in the paper's figure 5."""
    wrists: list[float] = field(default_factory=list)
    """Score of the merged candidate on the wrist of each rotated view."""
    false_positives: list[float] = field(default_factory=list)
    """Scores of all other merged candidates in the scans."""


@dataclass
class WristResult:
    """The test results for one held-out wrist."""

    scan_name: str
    is_complete: bool
    error_mm: float | None
    """Distance to the nearest detection in the unaugmented scan; None if there is no detection."""
    detected: dict[str, list[bool]] = field(default_factory=dict)
    """By view type, whether the wrist was detected in each view."""


@dataclass
class WristEvaluation:
    """The results of a cross-validation, accumulated over all folds."""

    scan_count: int
    wrist_patient_count: int
    scores: dict[str, MethodScores]
    wrists: list[WristResult] = field(default_factory=list)
    false_positive_scans: list[str] = field(default_factory=list)
    """The scan name of each false positive at the detector's own threshold."""

    def compute_sensitivity(self, method: str, false_positives_per_scan: Doubles | float) -> Doubles:
        """Return the fraction of rotated views that ``method`` detects at ``false_positives_per_scan``."""
        scores = self.scores[method]
        false_scores = np.sort([*scores.false_positives, -np.inf])[::-1]
        allowed = np.minimum(
            np.multiply(false_positives_per_scan, self.scan_count).astype(int), len(false_scores) - 1
        )
        return 1 - np.searchsorted(np.sort(scores.wrists), false_scores[allowed], "right") / len(
            scores.wrists
        )


def evaluate_wrist_detector(
    point_sets: Sequence[InterestPointSet],
    view_count: int,
    pose_count: int,
    progress: training.ProgressWrapper = training.skip_progress,
) -> WristEvaluation:
    """Cross-validate the detector and the paper's three methods by patient.

    Args:
        point_sets: The grids of all scans.
        view_count: Augmented wrist views to train on in each fold.
        pose_count: Test views of each type per held-out wrist.
        progress: Reports the progress of long loops.

    Raises:
        BodyrangeError: ``bad_labels`` if fewer than two patients have a complete wrist.
    """
    with_wrists = sorted({point_set.patient for point_set in point_sets if point_set.complete_wrists_mm})
    if len(with_wrists) < 2:
        raise BodyrangeError(
            "bad_labels", "Cross-validation requires at least two patients with a complete wrist."
        )
    patients = with_wrists + sorted({point_set.patient for point_set in point_sets}.difference(with_wrists))
    fold_count = min(len(with_wrists), _MAX_FOLDS)
    scores = {method: MethodScores() for method in (*PAPER_METHODS, DEFAULT_METHOD)}
    evaluation = WristEvaluation(len({point_set.name for point_set in point_sets}), len(with_wrists), scores)
    for fold in range(fold_count):
        held_out = set(patients[fold::fold_count])
        evaluator = _FoldEvaluator(
            [point_set for point_set in point_sets if point_set.patient not in held_out], view_count, progress
        )
        test_sets = [point_set for point_set in point_sets if point_set.patient in held_out]
        for index in progress(range(len(test_sets)), f"Testing fold {fold + 1} of {fold_count}"):
            evaluator.evaluate(
                test_sets[index], [point_set.hu for point_set in test_sets], pose_count, evaluation
            )
    return evaluation


class _FoldEvaluator:
    """The four methods, trained on one fold."""

    def __init__(
        self, point_sets: Sequence[InterestPointSet], view_count: int, progress: training.ProgressWrapper
    ) -> None:
        positives, negatives = training.generate_examples(point_sets, view_count, progress)
        self.detector: WristDetector = training.fit_detector(point_sets, positives, negatives)
        self.forests = [
            training.fit_forest(positives.descriptors[:, :end], negatives.descriptors[:, :end])[0]
            for end in (SINGLE_HISTOGRAM_LENGTH, None)
        ]
        self.rng = np.random.default_rng(1)

    def evaluate(
        self,
        point_set: InterestPointSet,
        backgrounds: list[NDArray[np.int16]],
        pose_count: int,
        evaluation: WristEvaluation,
    ) -> None:
        """Add the scores of one held-out grid to ``evaluation``."""
        for method, scores in self._score_points(point_set.descriptors):
            evaluation.scores[method].negative_points += list(scores[point_set.negative_point_mask])
            positions_mm, scores = merge_candidates(point_set.points_mm, scores)
            evaluation.scores[method].false_positives += list(
                scores[point_set.compute_wrist_distances_mm(positions_mm) > ON_WRIST_MM]
            )
        positions_mm, logits = merge_candidates(*self.detector.find_candidates(point_set.hu))
        false_logits = logits[point_set.compute_wrist_distances_mm(positions_mm) > ON_WRIST_MM]
        evaluation.scores[DEFAULT_METHOD].false_positives += list(false_logits)
        evaluation.false_positive_scans += [point_set.name] * int(np.count_nonzero(false_logits >= 0))

        for wrist_mm in point_set.wrists_mm:
            errors_mm = np.linalg.norm(positions_mm[logits >= 0] - wrist_mm, axis=1).tolist()
            wrist = WristResult(point_set.name, point_set.is_complete(wrist_mm), min(errors_mm, default=None))
            evaluation.wrists.append(wrist)
            if not wrist.is_complete:
                continue
            for slice_mm in SLICE_THICKNESSES_MM:
                rotated_views = (
                    sample_rotated_view(point_set.hu, wrist_mm, slice_mm, self.rng) for _ in range(pose_count)
                )
                wrist.detected[f"{slice_mm} mm"] = [
                    self._evaluate_view(view, evaluation) for view in rotated_views
                ]
            augmented_views = (
                sample_augmented_view(point_set.hu, wrist_mm, backgrounds, self.rng)
                for _ in range(pose_count)
            )
            wrist.detected[AUGMENTED_VIEW_TYPE] = [
                _get_centre_score(*self.detector.find_candidates(view)) >= 0 for view in augmented_views
            ]

    def _evaluate_view(self, view: NDArray[np.int16], evaluation: WristEvaluation) -> bool:
        points = find_interest_points(view)
        on_wrist = np.linalg.norm(points.positions_mm - VIEW_CENTRE_MM, axis=1) <= ON_WRIST_MM
        for method, scores in self._score_points(compute_point_descriptors(points)):
            evaluation.scores[method].positive_points += list(scores[on_wrist])
            evaluation.scores[method].wrists.append(_get_centre_score(points.positions_mm, scores))
        logit = _get_centre_score(*self.detector.find_candidates(view))
        evaluation.scores[DEFAULT_METHOD].wrists.append(logit)
        return logit >= 0

    def _score_points(self, descriptors: Floats) -> Iterator[tuple[str, Floats]]:
        scores = [forest.score(descriptors) for forest in self.forests]
        return zip(PAPER_METHODS, [*scores, self.detector.cascade.score(descriptors)], strict=True)


def _get_centre_score(positions_mm: Floats, scores: Floats) -> float:
    """Return the score of the merged candidate at the centre of a view, or minus infinity."""
    positions_mm, scores = merge_candidates(positions_mm, scores)
    return float(
        scores[np.linalg.norm(positions_mm - VIEW_CENTRE_MM, axis=1) <= ON_WRIST_MM].max(initial=-np.inf)
    )


def compute_point_roc(scores: MethodScores) -> tuple[Doubles, Doubles]:
    """Return the false and true positive rates of single interest points."""
    classes = [True] * len(scores.positive_points) + [False] * len(scores.negative_points)
    return roc_curve(classes, scores.positive_points + scores.negative_points)[:2]


def plot_wrist_curves(evaluation: WristEvaluation, path: Path) -> None:
    """Write a PNG of the interest point ROC (the paper's figure 5) and the wrist FROC to ``path``."""
    figure = Figure(figsize=(10, 4.4), layout="constrained")
    point_axes, wrist_axes = figure.subplots(1, 2)
    false_positives_per_scan = np.geomspace(0.01, 30, 300)
    for (method, scores), colour in zip(evaluation.scores.items(), _COLOURS, strict=True):
        if method in PAPER_METHODS:
            point_axes.plot(*compute_point_roc(scores), color=colour)
        wrist_axes.semilogx(
            false_positives_per_scan,
            evaluation.compute_sensitivity(method, false_positives_per_scan),
            color=colour,
            label=method,
        )
    point_axes.set(title="Interest points", xlabel="False positive rate", ylabel="True positive rate")
    wrist_axes.set(
        title="Wrists", xlabel="False wrists per scan", ylabel="Found within 20 mm", ylim=(-0.05, 1.05)
    )
    for axes in (point_axes, wrist_axes):
        axes.grid(alpha=0.3)
    figure.legend(loc="outside lower center", ncols=4, frameon=False)
    complete_count = sum(wrist.is_complete for wrist in evaluation.wrists)
    figure.suptitle(
        f"Turned views of {complete_count} real wrists of {evaluation.wrist_patient_count} people; "
        f"{evaluation.scan_count} scans"
    )
    figure.savefig(path, dpi=100, format="png")
