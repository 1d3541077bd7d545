"""Bank training: the vocabulary, the read-out ensemble, the prototypes and the calibration."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import replace
from itertools import chain, islice

import numpy as np

from bodyrange.errors import BodyrangeError
from bodyrange.models.anatomy import LANDMARKS, TRUNK_MM
from bodyrange.models.array_types import Floats, Indices
from bodyrange.models.features.config import FeatureConfig
from bodyrange.models.features.histogram_stack import describe_volume, sample_random_features
from bodyrange.models.features.vocabulary import Vocabulary
from bodyrange.models.labelled_scan import LabelledScan
from bodyrange.models.localization.bank import Bank, Prototype
from bodyrange.models.localization.confidence import Calibration, compute_expected_error_mm
from bodyrange.models.localization.matching import Matcher
from bodyrange.models.localization.placement import fit_placement
from bodyrange.models.localization.readout import (
    ARM_OUTPUT,
    LEVEL_OUTPUTS,
    ROTATION_OUTPUTS,
    SIDE_OUTPUTS,
    STATURE_OUTPUT,
    Readout,
    SlicePredictions,
    compute_slice_inputs,
    compute_softmax,
)
from bodyrange.models.numerics.jit import compile_kernel
from bodyrange.models.paper.protocol import assign_folds, compute_paper_error_mm, iter_segments
from bodyrange.models.training.examples import ExampleSampler, ReadoutExample, iter_unaugmented_examples

_HIDDEN_UNITS = 128
_BATCH_SIZE = 256
_LEARNING_RATE = 7e-3
_WEIGHT_DECAY = 0.05
_DROPOUT = 0.1
_SIDE_WEIGHT = 2.0
_STATURE_WEIGHT = 0.3

_ENSEMBLE_SIZE = 4
_AUGMENTED_SLICES_PER_SCAN = 1200
_EPOCHS = 10
_MIN_STEPS = 200
_LIMB_COORDINATES = {
    "hip": 0.0,
    "thigh": -0.42,
    "knee": -0.77,
    "lower leg": -1.1,
    "ankle": -1.48,
    "foot": -1.63,
}


def fit_ensemble_member(
    inputs: Floats, targets: Floats, row_indices: Indices, epochs: int, rng: np.random.Generator
) -> Readout:
    """Fit one multilayer perceptron of the read-out ensemble with Adam.

    Args:
        inputs: ``[slice, feature]``.
        targets: ``[slice, output]``. The loss ignores NaN.
        row_indices: The rows of ``inputs`` and ``targets`` to train on.
        epochs: Number of passes over those rows.
        rng: Generator for initialization, shuffling and dropout.
    """
    input_mean = inputs[row_indices[:: 1 + len(row_indices) // 4000]].mean(axis=0)
    sizes = (inputs.shape[1], _HIDDEN_UNITS, _HIDDEN_UNITS, targets.shape[1])
    gains = (0.05, (2 / _HIDDEN_UNITS) ** 0.5, 0.01)
    weights = [rng.normal(0, gain, sizes[i : i + 2]).astype(np.float32) for i, gain in enumerate(gains)]
    biases = [np.zeros(size, np.float32) for size in sizes[1:]]
    parameters = [array.reshape(-1) for array in weights + biases]
    moments = [np.zeros((2, len(array)), np.float32) for array in parameters]
    order = np.concatenate([rng.permutation(row_indices) for _ in range(epochs)])
    batches = np.array_split(order, -(-len(order) // _BATCH_SIZE))
    for step, batch in enumerate(batches, 1):
        batch_inputs = inputs[batch]
        batch_inputs -= input_mean
        learning_rate = _LEARNING_RATE * min(step / 50, 1) * (1 - (step - 1) / len(batches))
        for parameter, gradient, moment in zip(
            parameters,
            _compute_gradients(weights, biases, batch_inputs, targets[batch], rng),
            moments,
            strict=True,
        ):
            _apply_adam_step(
                parameter, gradient.reshape(-1), moment[0], moment[1], learning_rate, _WEIGHT_DECAY, step
            )
    second, third = (np.vstack([weights[i], biases[i]])[None] for i in (1, 2))
    return Readout(weights[0], biases[0] - input_mean @ weights[0], second, third)


def combine_ensemble(members: Sequence[Readout]) -> Readout:
    """Combine ``members`` into one ensemble, rounded to the float16 precision of the bank file."""
    arrays = (
        np.hstack([member.first for member in members]),
        np.hstack([member.first_bias for member in members]),
        np.vstack([member.second for member in members]),
        np.vstack([member.third for member in members]),
    )
    return Readout(*(array.astype(np.float16).astype(np.float32) for array in arrays))


def _compute_gradients(
    weights: list[Floats],
    biases: list[Floats],
    batch_inputs: Floats,
    targets: Floats,
    rng: np.random.Generator,
) -> list[Floats]:
    """Return the weight gradients, followed by the bias gradients.

    The loss is the mean cross-entropy, plus the squared error of the stature output.
    """
    activations, gates = [batch_inputs], []
    for weight, bias in zip(weights[:-1], biases[:-1], strict=True):
        sums = activations[-1] @ weight + bias
        dropout_mask = rng.random(sums.shape, np.float32) > _DROPOUT
        gates.append(((sums > 0) & dropout_mask) / np.float32(1 - _DROPOUT))
        activations.append(np.multiply(sums, gates[-1], dtype=np.float32))
    outputs = activations[-1] @ weights[-1] + biases[-1]
    predictions = [
        compute_softmax(outputs[:, LEVEL_OUTPUTS]),
        compute_softmax(outputs[:, ROTATION_OUTPUTS]),
        np.tanh(outputs[:, SIDE_OUTPUTS]),
        outputs[:, [STATURE_OUTPUT]],
        np.tanh(outputs[:, [ARM_OUTPUT]]),
    ]
    errors = np.hstack(predictions) - targets
    errors[np.isnan(errors)] = 0
    errors[:, SIDE_OUTPUTS] *= _SIDE_WEIGHT
    errors[:, STATURE_OUTPUT] *= _STATURE_WEIGHT
    deltas = [errors / np.float32(len(batch_inputs))]
    for weight, gate in zip(weights[:0:-1], gates[::-1], strict=True):
        deltas.insert(0, deltas[0] @ weight.T * gate)
    weight_gradients = [layer.T @ delta for layer, delta in zip(activations, deltas, strict=True)]
    return weight_gradients + [delta.sum(axis=0) for delta in deltas]


@compile_kernel
def _apply_adam_step(
    values: Floats,
    gradient: Floats,
    mean: Floats,
    square: Floats,
    learning_rate: float,
    weight_decay: float,
    step: int,
) -> None:
    """Update ``values`` and the moments ``mean`` and ``square`` in place, with decoupled weight decay."""
    step_size, decay_factor = (
        np.float32(learning_rate * np.sqrt(1 - 0.99**step) / (1 - 0.9**step)),
        np.float32(1 - learning_rate * weight_decay),
    )
    for i in range(len(values)):
        slope = gradient[i] + np.float32(1e-15)  # Prevents denormal moments for unused weights.
        mean[i] += np.float32(0.1) * (slope - mean[i])
        square[i] += np.float32(0.01) * (slope * slope - square[i])
        values[i] = decay_factor * values[i] - step_size * mean[i] / (np.sqrt(square[i]) + np.float32(1e-7))


def train_bank(
    scans: Sequence[LabelledScan],
    feature_config: FeatureConfig | None = None,
    *,
    vocabulary: Vocabulary | None = None,
    seed: int = 0,
    augmented_slices_per_scan: int = _AUGMENTED_SLICES_PER_SCAN,
    on_progress: Callable[[str], None] = lambda stage: None,
) -> Bank:
    """Train a bank, without an atlas.

    Each ensemble member holds out one fold of the patients, on which the error bounds and margins
    are calibrated. With fewer than four patients per fold, the default calibration is used.

    Args:
        scans: The training scans.
        feature_config: Defaults to the standard configuration with intensity windowing.
        vocabulary: The vocabulary of another bank with the same ``feature_config``, so that
            prototypes stored under that bank stay valid. By default a new one is clustered.
        seed: The same seed gives the same bank.
        augmented_slices_per_scan: Number of augmented slices to generate, on average, per scan.
        on_progress: Called with the name of each stage as it starts.

    Raises:
        BodyrangeError: ``bad_labels`` if no scan has body coordinates.
    """
    scans = [_assign_limb_coordinates(scan) for scan in scans]
    feature_config, rng = feature_config or FeatureConfig(windowed=True), np.random.default_rng(seed)
    localized_scans = [scan for scan in scans if scan.trunk_z]
    if not localized_scans:
        raise BodyrangeError(
            "bad_labels", "Training requires a scan with landmarks, or with pelvis_z and clavicle_z."
        )

    on_progress("Clustering visual words")
    augmented_examples = (
        ExampleSampler(scans).iter_examples(augmented_slices_per_scan * len(localized_scans), rng)
        if feature_config.is_planar
        else iter(())
    )
    initial_examples = [*iter_unaugmented_examples(localized_scans), *islice(augmented_examples, 1000)]
    if vocabulary is None:
        features = _sample_features(initial_examples, feature_config, rng)
        vocabulary = Vocabulary.fit(features, feature_config.words, seed, feature_config.component_count)

    on_progress("Describing varied copies of the slices")
    fold_by_patient = (
        assign_folds(scans, _ENSEMBLE_SIZE)
        if len({scan.patient for scan in localized_scans}) >= 4 * _ENSEMBLE_SIZE
        else {}
    )
    inputs, targets, example_folds = _build_training_arrays(
        chain(initial_examples, augmented_examples), feature_config, vocabulary, fold_by_patient
    )

    on_progress("Fitting the read-out")
    members = []
    for fold in range(_ENSEMBLE_SIZE):
        row_indices = np.flatnonzero(example_folds != fold)
        members.append(
            fit_ensemble_member(
                inputs, targets, row_indices, max(_EPOCHS, 256 * _MIN_STEPS // len(row_indices)), rng
            )
        )
    readout = combine_ensemble(members)

    on_progress("Calibrating")
    prototypes, held_out_readings = [], []
    for scan in localized_scans:
        stack = describe_volume(scan.volume, feature_config, vocabulary).select_patient_slices()
        scan_inputs = compute_slice_inputs(stack, feature_config.words)
        histograms, votes = (
            stack.compute_histograms(feature_config),
            readout.predict(stack.z_mm, scan_inputs).votes,
        )
        prototypes.append(
            Prototype.from_slices(
                scan.name, stack.z_mm, scan.compute_coordinates(stack.z_mm), histograms, votes
            )
        )
        if fold_by_patient:
            held_out_readings.append(members[fold_by_patient[scan.patient]].predict(stack.z_mm, scan_inputs))
    calibration = (
        _fit_calibration(localized_scans, held_out_readings, prototypes) if fold_by_patient else Calibration()
    )
    return Bank(feature_config, vocabulary, readout, tuple(prototypes), calibration)


def _assign_limb_coordinates(scan: LabelledScan) -> LabelledScan:
    """Give a leg scan without landmarks the approximate body coordinates of its ``limb``."""
    if scan.trunk_z or scan.limb not in _LIMB_COORDINATES:
        return scan
    pelvis_z = float(scan.volume.z_mm.mean()) - TRUNK_MM * _LIMB_COORDINATES[scan.limb]
    return replace(scan, trunk_z=(pelvis_z, pelvis_z + TRUNK_MM))


def _sample_features(
    examples: Sequence[ReadoutExample], feature_config: FeatureConfig, rng: np.random.Generator
) -> Floats:
    """Return the features of a random subset of the sample points (section 4.4)."""
    features_per_slice = 1 + 200 * max(feature_config.words, 100) // sum(
        len(example.slice_indices) for example in examples
    )
    return np.concatenate(
        [
            sample_random_features(
                example.volume,
                example.slice_indices,
                feature_config,
                features_per_slice * len(example.slice_indices),
                rng,
            )
            for example in examples
        ]
    )


def _build_training_arrays(
    examples: Iterable[ReadoutExample],
    feature_config: FeatureConfig,
    vocabulary: Vocabulary,
    fold_by_patient: dict[str, int],
) -> tuple[Floats, Floats, Indices]:
    """Return the inputs, targets and fold of each slice. No member holds out fold -1."""
    inputs, targets, example_folds = [], [], []
    for example in examples:
        stack = describe_volume(example.volume, feature_config, vocabulary, example.slice_indices)
        patient_mask = stack.has_patient()
        inputs.append(compute_slice_inputs(stack, feature_config.words)[patient_mask])
        targets.append(example.targets[patient_mask])
        example_folds += [fold_by_patient.get(example.patient or "", -1)] * len(inputs[-1])
    return np.concatenate(inputs), np.concatenate(targets), np.array(example_folds)


def _fit_calibration(
    scans: Sequence[LabelledScan],
    held_out_readings: Sequence[SlicePredictions],
    prototypes: Sequence[Prototype],
) -> Calibration:
    """Calibrate on held-out predictions, matching each scan only against other patients."""
    error_ratios, landmark_errors_mm = [], []
    for scan, readings in zip(scans, held_out_readings, strict=True):
        other_prototypes = [
            p for p, other in zip(prototypes, scans, strict=True) if other.patient != scan.patient
        ]
        matcher = Matcher([p.votes for p in other_prototypes], [p.coordinates for p in other_prototypes])
        for _, slice_indices in iter_segments(scan, readings.z_mm):
            placement, z_range_mm = (
                fit_placement(readings.select_slices(slice_indices), matcher),
                readings.z_mm[slice_indices][[0, -1]],
            )
            estimated = placement.fit.mapping.to_coordinate(placement.direction * z_range_mm)
            error_ratios.append(
                compute_paper_error_mm(scan, z_range_mm, estimated) / compute_expected_error_mm(placement)
            )
        full_placement = fit_placement(readings, matcher)
        truth_mm = np.array([scan.landmarks.get(name, np.nan) for name in LANDMARKS])
        landmark_errors_mm.append(
            full_placement.direction * full_placement.locate_landmarks(LANDMARKS).z_mm - truth_mm
        )
    return Calibration.fit(error_ratios, np.array(landmark_errors_mm))
