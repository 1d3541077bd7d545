"""Adaptation of a bank to a site, by adding the site's corrected scans as prototypes."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace

import numpy as np

from bodyrange.errors import BodyrangeError
from bodyrange.models.anatomy import TRUNK_MM, compute_body_coordinates, fit_trunk
from bodyrange.models.array_types import Doubles
from bodyrange.models.features.histogram_stack import HistogramStack
from bodyrange.models.localization.bank import Bank, Prototype
from bodyrange.models.localization.estimate import localize_stack
from bodyrange.models.localization.readout import SiteRegression, compute_target_votes

_FOLD_COUNT = 5


@dataclass(frozen=True)
class TrainingExample:
    """The histogram stack of a corrected series, with its known landmarks."""

    name: str
    stack: HistogramStack
    landmarks: Mapping[str, float]
    """z in mm of at least one landmark or vertebra."""
    direction: int = 1
    """-1 if the header has head and feet swapped, otherwise 1."""
    organ_ends: tuple[str, ...] = ()
    """The keys of ``landmarks`` that are confirmed organ boundaries."""

    def to_upright(self) -> tuple[HistogramStack, Doubles]:
        """Return the slices that contain the patient, from feet to head, and their body coordinates."""
        direction = self.direction
        stack = self.stack.select_patient_slices().select_slices(slice(None, None, direction))
        stack = replace(stack, z_mm=direction * stack.z_mm)
        landmarks = {name: direction * z for name, z in self.landmarks.items()}
        return stack, compute_body_coordinates(stack.z_mm, fit_trunk(landmarks), landmarks)


@dataclass(frozen=True)
class AccuracyMetrics:
    """A bank's accuracy on training examples. Errors are means over the located ones, or None."""

    located_count: int
    error_mm: float | None
    """The paper's error measure over the full scan, scaled to a body of average size."""
    organ_ends_mm: float | None


def adapt_bank(bank: Bank, examples: Sequence[TrainingExample]) -> Bank:
    """Return ``bank`` with a prototype added for each of ``examples``.

    Adaptation is not incremental: pass the bank as trained, and all of the site's examples.

    Raises:
        BodyrangeError: ``other_vocabulary`` if an example was described with another vocabulary;
            ``no_landmarks`` if it has no landmark or no slice that contains a patient.
    """
    if not examples:
        return bank
    site_prototypes = tuple(_build_prototype(bank, example) for example in examples)
    prototypes = bank.prototypes + site_prototypes
    coordinates = np.concatenate([prototype.coordinates for prototype in prototypes])
    trained_slice_count = sum(len(prototype.coordinates) for prototype in bank.prototypes)
    is_site_slice = np.arange(len(coordinates)) >= trained_slice_count
    site_votes = SiteRegression.fit(
        np.concatenate([p.histograms for p in prototypes]), coordinates, is_site_slice
    )
    return replace(bank, prototypes=prototypes, site_regression=site_votes)


def evaluate_adaptation(
    bank: Bank, examples: Sequence[TrainingExample]
) -> tuple[AccuracyMetrics, AccuracyMetrics]:
    """Return the accuracy on ``examples`` before adaptation, and after it by cross-validation."""
    fold_banks = [
        adapt_bank(bank, [example for index, example in enumerate(examples) if index % _FOLD_COUNT != fold])
        for fold in range(min(_FOLD_COUNT, len(examples)))
    ]
    before = measure_accuracy([(bank, example) for example in examples])
    return before, measure_accuracy(
        [(fold_banks[index % _FOLD_COUNT], example) for index, example in enumerate(examples)]
    )


def measure_accuracy(cases: Sequence[tuple[Bank, TrainingExample]]) -> AccuracyMetrics:
    """Measure the mean errors over ``cases``, localizing each example with its paired bank."""
    errors_mm, organ_ends_mm = [], []
    for bank, example in cases:
        stack, true_coordinates = example.to_upright()
        estimate = localize_stack(stack, bank.predict_slices(stack), bank)
        if estimate.uncertainty_reason or not (extent := estimate.extent):
            continue
        knots = extent.get_knots()
        errors_mm.append(TRUNK_MM * np.abs(true_coordinates[[0, -1]] - (knots[0][1], knots[-1][1])).mean())
        for landmark_name in example.organ_ends:
            estimated_mm = extent.direction * extent.levels_mm[landmark_name]
            organ_ends_mm.append(abs(estimated_mm - example.direction * example.landmarks[landmark_name]))
    return AccuracyMetrics(len(errors_mm), _compute_mean_mm(errors_mm), _compute_mean_mm(organ_ends_mm))


def _compute_mean_mm(errors_mm: Sequence[float]) -> float | None:
    return round(float(np.mean(errors_mm)), 1) if errors_mm else None


def _build_prototype(bank: Bank, example: TrainingExample) -> Prototype:
    if example.stack.vocabulary != bank.vocabulary.fingerprint:
        raise BodyrangeError(
            "other_vocabulary", f"{example.name} was described with another bank: send it again."
        )
    if not example.landmarks or not example.stack.has_patient().any():
        raise BodyrangeError("no_landmarks", f"{example.name} needs a patient and at least one landmark.")
    stack, coordinates = example.to_upright()
    histograms = stack.compute_histograms(bank.feature_config)
    return Prototype.from_slices(
        example.name, stack.z_mm, coordinates, histograms, compute_target_votes(coordinates)
    )
