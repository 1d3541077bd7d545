"""Training of the wrist detector: examples, hard negative mining, the cascade and the bone check."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, replace

import numpy as np
from numpy.typing import NDArray
from sklearn.ensemble import RandomForestClassifier
from sklearn.linear_model import LogisticRegression

from bodyrange.errors import BodyrangeError
from bodyrange.models.array_types import Doubles, Floats
from bodyrange.models.labelled_scan import LabelledScan
from bodyrange.models.volume import PIXEL_MM
from bodyrange.models.wrists.augmentation import VIEW_CENTRE_MM, sample_augmented_view
from bodyrange.models.wrists.bone_check import (
    BoneCheck,
    compute_linear_features,
    compute_shell_invariants,
    find_bone_centres,
)
from bodyrange.models.wrists.detector import Cascade, Forest, WristDetector, merge_candidates
from bodyrange.models.wrists.interest_points import (
    build_isotropic_grids,
    compute_point_descriptors,
    find_interest_points,
)

ON_WRIST_MM = 20.0
"""Points within this distance of the centre of a carpus are positives."""
OFF_WRIST_MM = 28.0
"""Points beyond this distance are negatives. Points between the two are not used for training."""

_CENTRED_MM = 13.0  # Maximum distance from the carpus of a positive for the bone check.
_MAX_POSITIONS_PER_VIEW = 3

Hu = NDArray[np.int16]
Positions = NDArray[np.floating]

STAGE_COUNT = 3
MAX_STAGE_MISS_RATE = 0.005
"""The out-of-bag fraction of wrist points that one stage may reject."""
MAX_STAGE_REJECTION_RATE = 0.3
"""The fraction of negatives that one stage may reject. Limited, because unseen wrists score lower."""
FALSE_POSITIVES_PER_SCAN = 0.05
"""The target of the bone check's threshold, on held-out patients."""

_MODE_COUNT = 100
_MIN_THRESHOLD_LOGIT = -3.0  # Lower bound, for training sets without hard negatives.
_NEGATIVES_PER_FOREST = 15_000

ProgressWrapper = Callable[[Iterable[int], str], Iterable[int]]
"""Wraps the steps of a long loop to report progress. The second argument names the loop."""


@dataclass(frozen=True)
class InterestPointSet:
    """One grid of a labelled scan, with its interest points and their features. In grid coordinates."""

    name: str
    patient: str
    hu: Hu
    wrists_mm: Doubles
    points_mm: Floats
    descriptors: Floats
    centres_mm: Floats
    invariants: Floats

    def compute_wrist_distances_mm(self, positions_mm: Positions) -> Doubles:
        """Return the distance from each of ``positions_mm`` to the nearest labelled wrist."""
        return np.linalg.norm(positions_mm[:, None] - self.wrists_mm, axis=2).min(axis=1, initial=np.inf)

    def is_complete(self, wrist_mm: Positions) -> bool:
        """Return whether the carpus at ``wrist_mm`` is entirely inside the grid."""
        return bool(min(*wrist_mm, *(np.array(self.hu.shape) - 1) * PIXEL_MM - wrist_mm) >= ON_WRIST_MM)

    @property
    def complete_wrists_mm(self) -> list[Doubles]:
        return list(filter(self.is_complete, self.wrists_mm))

    @property
    def negative_point_mask(self) -> NDArray[np.bool_]:
        return self.compute_wrist_distances_mm(self.points_mm) > OFF_WRIST_MM

    @property
    def negative_centre_mask(self) -> NDArray[np.bool_]:
        return self.compute_wrist_distances_mm(self.centres_mm) > OFF_WRIST_MM


@dataclass(frozen=True)
class WristExamples:
    """Feature rows of one class, for the cascade and for the bone check."""

    descriptors: Floats
    invariants: Floats
    patients: NDArray[np.str_]
    """The patient of each row of ``invariants``."""

    @classmethod
    def from_patient(cls, patient: str, descriptors: Floats, invariants: Floats) -> WristExamples:
        return cls(descriptors, invariants, np.full(len(invariants), patient))

    @classmethod
    def concatenate(cls, parts: Iterable[WristExamples]) -> WristExamples:
        columns = zip(*((part.descriptors, part.invariants, part.patients) for part in parts), strict=True)
        return cls(*map(np.concatenate, columns))


def extract_point_sets(scan: LabelledScan) -> list[InterestPointSet]:
    """Return the interest points and features of each grid of ``scan``.

    Raises:
        BodyrangeError: ``bad_labels`` if a labelled wrist is outside the scan.
    """
    point_sets, is_covered = [], np.zeros(len(scan.wrists), bool)
    for grid in build_isotropic_grids(scan.volume):
        wrists_mm = grid.to_grid_coordinates(np.array(scan.wrists, float).reshape(-1, 3))
        inside = ((wrists_mm > -PIXEL_MM) & (wrists_mm < np.array(grid.hu.shape) * PIXEL_MM)).all(axis=1)
        is_covered |= inside
        points = find_interest_points(grid.hu)
        centres_mm = find_bone_centres(grid.hu, points.positions_mm)
        features = (
            points.positions_mm,
            compute_point_descriptors(points),
            centres_mm,
            compute_shell_invariants(grid.hu, centres_mm),
        )
        point_sets.append(InterestPointSet(scan.name, scan.patient, grid.hu, wrists_mm[inside], *features))
    if not is_covered.all():
        raise BodyrangeError(
            "bad_labels",
            f"The wrist at {list(scan.wrists[is_covered.argmin()])} lies outside {scan.name}. Give mm in DICOM's "
            "patient system, where x and y have the opposite sign to a NIfTI affine's.",
        )
    return point_sets


def collect_unaugmented_negatives(point_sets: Sequence[InterestPointSet]) -> WristExamples:
    return WristExamples.concatenate(
        WristExamples.from_patient(
            s.patient, s.descriptors[s.negative_point_mask], s.invariants[s.negative_centre_mask]
        )
        for s in point_sets
    )


def sample_view_examples(
    point_set: InterestPointSet,
    position_mm: Positions,
    backgrounds: Sequence[Hu],
    rng: np.random.Generator,
    *,
    is_wrist: bool,
) -> WristExamples:
    """Return the examples at the centre of one augmented view.

    Args:
        point_set: The source grid.
        position_mm: The view's centre in grid coordinates.
        backgrounds: Grids from which to paste an adjacent body.
        rng: Random generator.
        is_wrist: Whether ``position_mm`` is a wrist or a hard negative.
    """
    view = sample_augmented_view(point_set.hu, position_mm.astype(float), backgrounds, rng)
    points = find_interest_points(view)
    # A hard negative next to a wrist must not label that wrist's points as negatives.
    max_distance_mm = (
        _CENTRED_MM if is_wrist else point_set.compute_wrist_distances_mm(position_mm[None])[0] - ON_WRIST_MM
    )
    radius_mm = ON_WRIST_MM if is_wrist else min(ON_WRIST_MM, max_distance_mm)
    is_central = np.linalg.norm(points.positions_mm - VIEW_CENTRE_MM, axis=1) < radius_mm
    centres_mm = find_bone_centres(view, points.positions_mm[is_central])
    centres_mm = rng.permutation(
        centres_mm[np.linalg.norm(centres_mm - VIEW_CENTRE_MM, axis=1) < max_distance_mm]
    )
    invariants = compute_shell_invariants(view, centres_mm[:_MAX_POSITIONS_PER_VIEW])
    return WristExamples.from_patient(
        point_set.patient, compute_point_descriptors(points)[is_central], invariants
    )


def skip_progress(steps: Iterable[int], _name: str) -> Iterable[int]:
    return steps


def train_wrist_detector(
    point_sets: Sequence[InterestPointSet], view_count: int, progress: ProgressWrapper = skip_progress
) -> WristDetector:
    """Train on ``view_count`` augmented wrist views and twice as many hard negatives. Deterministic."""
    return fit_detector(point_sets, *generate_examples(point_sets, view_count, progress))


def generate_examples(
    point_sets: Sequence[InterestPointSet], view_count: int, progress: ProgressWrapper
) -> tuple[WristExamples, WristExamples]:
    """Return the positive and the negative examples.

    Raises:
        BodyrangeError: ``bad_labels`` if there is no complete wrist, too little bone at the labelled
            positions, or fewer than two patients with bone.
    """
    wrists = [
        (point_set, position_mm) for point_set in point_sets for position_mm in point_set.complete_wrists_mm
    ]
    if not wrists:
        raise BodyrangeError("bad_labels", "No scan has an entry in 'wrists' that is completely in view.")
    rng, backgrounds = np.random.default_rng(0), [point_set.hu for point_set in point_sets]
    # Hands often touch each other.
    hands = [wrists[index % len(wrists)][0].hu for index in range(len(backgrounds) // 4)]
    sampled_wrists = (wrists[view % len(wrists)] for view in progress(range(view_count), "Varying wrists"))
    positives = WristExamples.concatenate(
        sample_view_examples(point_set, position_mm, backgrounds + hands, rng, is_wrist=True)
        for point_set, position_mm in sampled_wrists
    )
    negatives = collect_unaugmented_negatives(point_sets)
    if len(positives.invariants) < view_count / 4:
        raise BodyrangeError("bad_labels", "There is too little bone at the positions given in 'wrists'.")
    if len(set(negatives.patients)) < 2:
        raise BodyrangeError("bad_labels", "Training needs scans of at least two patients that show bone.")

    negative_positions = [
        (point_set, position_mm)
        for point_set in point_sets
        for position_mm in point_set.centres_mm[point_set.negative_centre_mask]
    ]
    ranked = np.argsort(
        -fit_bone_check(positives.invariants, negatives.invariants).compute_logits(negatives.invariants)
    )
    # Half of the views use the 1,000 hardest negatives.
    weights = (np.arange(len(ranked)) + 150.0) ** -1.3
    chosen = rng.choice(ranked, 2 * view_count, p=weights / weights.sum())
    hard_negatives = [
        sample_view_examples(*negative_positions[int(chosen[view])], backgrounds, rng, is_wrist=False)
        for view in progress(range(len(chosen)), "Varying look-alikes")
    ]
    return positives, WristExamples.concatenate([negatives, *hard_negatives])


def fit_detector(
    point_sets: Sequence[InterestPointSet], positives: WristExamples, negatives: WristExamples
) -> WristDetector:
    """Fit the cascade and the bone check, and set the threshold by cross-validation on ``point_sets``."""
    bone_check = fit_bone_check(positives.invariants, negatives.invariants)
    bone_check = replace(
        bone_check, bias=bone_check.bias - np.float32(_estimate_threshold(point_sets, positives, negatives))
    )
    return WristDetector(fit_cascade(positives.descriptors, negatives.descriptors), bone_check)


def fit_cascade(positives: Floats, negatives: Floats) -> Cascade:
    """Fit each stage on the descriptors that passed the previous stages."""
    forests, thresholds = [], []
    for stage in range(STAGE_COUNT):
        forest, positive_scores, negative_scores = fit_forest(positives, negatives, seed=stage)
        threshold = min(
            np.quantile(positive_scores, MAX_STAGE_MISS_RATE),
            np.quantile(negative_scores, MAX_STAGE_REJECTION_RATE),
        )
        forests.append(forest)
        thresholds.append(threshold)
        positives, negatives = (
            positives[positive_scores >= threshold],
            negatives[negative_scores >= threshold],
        )
    return Cascade(tuple(forests), np.array(thresholds, np.float32))


def fit_forest(positives: Floats, negatives: Floats, seed: int = 0) -> tuple[Forest, Floats, Floats]:
    """Return a forest, and the out-of-bag scores of ``positives`` and of ``negatives``."""
    chosen = np.random.default_rng(seed).permutation(len(negatives))[:_NEGATIVES_PER_FOREST]
    model = RandomForestClassifier(60, max_depth=12, min_samples_leaf=10, oob_score=True, random_state=seed)
    model.fit(*_stack_with_labels(positives, negatives[chosen]))
    forest, out_of_bag = convert_forest(model), model.oob_decision_function_[:, 1].astype(np.float32)
    negative_scores = forest.score(negatives)
    negative_scores[chosen] = out_of_bag[len(positives) :]
    return forest, out_of_bag[: len(positives)], negative_scores


def convert_forest(model: RandomForestClassifier) -> Forest:
    """Convert a scikit-learn forest to flat node arrays."""
    trees = [estimator.tree_ for estimator in model.estimators_]
    roots = np.cumsum([0] + [tree.node_count for tree in trees[:-1]], dtype=np.int32)
    features = [np.maximum(tree.feature, -1) for tree in trees]
    values = [np.where(tree.feature < 0, tree.value[:, 0, 1], tree.threshold) for tree in trees]
    rights = [tree.children_right + root for tree, root in zip(trees, roots, strict=True)]
    return Forest(
        roots,
        np.concatenate(features, dtype=np.int16),
        np.concatenate(values, dtype=np.float32),
        np.concatenate(rights, dtype=np.int32),
    )


def fit_bone_check(positives: Floats, negatives: Floats) -> BoneCheck:
    """Fit the bone check to the invariants ``positives`` and ``negatives``."""
    rows, classes = _stack_with_labels(positives, negatives)
    mean = positives.mean(axis=0)
    std = (positives.std(axis=0) + 0.05 * rows.std(axis=0) + 1e-6).astype(np.float32)
    # Fit the modes to half of the views, so that the weights are also fitted to held-out wrists.
    half = (positives[: len(positives) // 2] - mean) / std
    modes = np.linalg.svd(half, full_matrices=False).Vh[:_MODE_COUNT]
    rows = compute_linear_features(rows, mean, std, modes)
    feature_mean, scale = rows.mean(axis=0), rows.std(axis=0) + 1e-6
    scale[-1] = 0.8  # Scale up the residual, so that regularization barely affects its weight.
    rows -= feature_mean
    rows /= scale
    model = LogisticRegression(alpha=1 / 0.006, class_weight="balanced", max_iter=300).fit(rows, classes)
    weights = (model.coef_[0] / scale).astype(np.float32)
    return BoneCheck(
        mean, std, modes, weights, np.asarray(model.intercept_[0] - weights @ feature_mean, np.float32)
    )


def _estimate_threshold(
    point_sets: Sequence[InterestPointSet], positives: WristExamples, negatives: WristExamples
) -> float:
    """Return the logit that gives ``FALSE_POSITIVES_PER_SCAN`` on held-out patients."""
    patients, false_logits = np.unique(negatives.patients), [_MIN_THRESHOLD_LOGIT]
    for fold in range(folds := min(4, len(patients))):
        held_out = patients[fold::folds]
        bone_check = fit_bone_check(
            positives.invariants, negatives.invariants[~np.isin(negatives.patients, held_out)]
        )
        for point_set in (point_set for point_set in point_sets if point_set.patient in held_out):
            negative_mask = point_set.negative_centre_mask
            _, logits = merge_candidates(
                point_set.centres_mm[negative_mask],
                bone_check.compute_logits(point_set.invariants[negative_mask]),
                _MIN_THRESHOLD_LOGIT,
            )
            false_logits += list(logits)
    return float(
        np.sort(false_logits)[::-1][
            min(int(FALSE_POSITIVES_PER_SCAN * len(point_sets)), len(false_logits) - 1)
        ]
    )


def _stack_with_labels(positives: Floats, negatives: Floats) -> tuple[Floats, NDArray[np.bool_]]:
    return np.vstack([positives, negatives]), np.arange(len(positives) + len(negatives)) < len(positives)
