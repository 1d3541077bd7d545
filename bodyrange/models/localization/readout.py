"""Per-slice predictions: an ensemble of small networks, and a site-specific ridge regression."""

from dataclasses import dataclass, fields, replace
from functools import cached_property

import numpy as np
from numpy.typing import NDArray

from bodyrange.models.anatomy import LANDMARKS
from bodyrange.models.array_types import Doubles, Floats, Indices
from bodyrange.models.features.histogram_stack import HistogramStack
from bodyrange.models.features.pyramid import compute_point_spreads, compute_word_pyramid
from bodyrange.models.numerics.fixed_point import FixedLinear, to_fixed, to_floats

LEVEL_STEP = 0.025
VOTE_LEVELS = np.arange(-68, 69) * LEVEL_STEP
"""The body coordinates that a slice can vote for."""
SIDE_SCALES_MM = (14.0, 45.0)
"""The scales at which the networks predict on which side of a landmark a slice lies."""

# The layout of a network's outputs: the levels and "no level" (an arm or an object), quarter turns, landmark
# sides, stature and "arm".
LEVEL_OUTPUTS = slice(0, len(VOTE_LEVELS) + 1)
ROTATION_OUTPUTS = slice(LEVEL_OUTPUTS.stop, LEVEL_OUTPUTS.stop + 4)
SIDE_OUTPUTS = slice(ROTATION_OUTPUTS.stop, -2)
STATURE_OUTPUT, ARM_OUTPUT = -2, -1
OUTPUT_COUNT = ROTATION_OUTPUTS.stop + len(LANDMARKS) * len(SIDE_SCALES_MM) + 2
"""Of a newly trained network. An older bank has fewer landmarks, and so fewer outputs."""
STATURE_UNIT = 0.1
_INPUT_BITS, _HIDDEN_BITS = 12, 8
"""Fractional bits, which allow inputs up to 8 and hidden values up to 128."""

_RIDGE_PENALTY = 1.0
_SITE_WEIGHT = 4.0


@dataclass(frozen=True)
class SlicePredictions:
    """The read-out's outputs, with one row for each slice that shows a patient."""

    z_mm: Doubles
    votes: Floats
    """``[z, level]``: probabilities of ``VOTE_LEVELS``. The remainder to 1 is that of "no level"."""
    rotations: Floats
    """``[z, 4]``: probabilities that the patient is rotated by 0 to 3 quarter turns (``numpy.rot90``)."""
    sides: Floats
    """``[z, landmark, scale]``: estimates of ``tanh((z − landmark z) / SIDE_SCALES_MM)`` near a landmark."""
    log_statures: Floats
    """Estimates of the logarithm of the trunk length divided by its population mean."""
    arm_probabilities: Floats
    """Probabilities that the slice shows an arm."""

    def select_slices(self, slices: slice | Indices | NDArray[np.bool_]) -> SlicePredictions:
        """Return the predictions for the given slices."""
        return SlicePredictions(*(getattr(self, field.name)[slices] for field in fields(self)))

    def flip_z(self) -> SlicePredictions:
        """Return the same slices with the z axis reversed."""
        return replace(self.select_slices(slice(None, None, -1)), z_mm=-self.z_mm[::-1])


@dataclass(frozen=True)
class Readout:
    """An ensemble of perceptrons with two hidden layers, whose outputs are averaged.

    The field names are array names in bank files: do not rename them.
    """

    first: Floats
    """``[input, member * hidden]``, so that one matrix product computes all members."""
    first_bias: Floats
    second: Floats
    """``[member, hidden + 1, hidden]``; the last row is the bias."""
    third: Floats
    """``[member, hidden + 1, output]``, likewise."""

    def compute_outputs(self, inputs: Floats) -> Floats:
        """Return the raw outputs ``[member, slice, output]`` for ``inputs[slice, input]``."""
        fixed = self._first_layer.multiply_rows(to_fixed(inputs, _INPUT_BITS), relu=True)
        hidden = to_floats(fixed[:, : len(self.first_bias)], _HIDDEN_BITS)
        hidden = hidden.reshape(len(inputs), len(self.second), self.second.shape[1] - 1).transpose(1, 0, 2)
        hidden = np.maximum(hidden @ self.second[:, :-1] + self.second[:, -1:], 0)
        return hidden @ self.third[:, :-1] + self.third[:, -1:]

    def predict(self, z_mm: Doubles, inputs: Floats) -> SlicePredictions:
        """Return the averaged predictions for the slices at ``z_mm``, from ``compute_slice_inputs``."""
        outputs = self.compute_outputs(inputs)
        sides = np.tanh(outputs[..., SIDE_OUTPUTS]).mean(axis=0, dtype=np.float32)
        arm_scores = np.tanh(outputs[..., ARM_OUTPUT]).mean(axis=0, dtype=np.float32)
        return SlicePredictions(
            z_mm,
            compute_softmax(outputs[..., LEVEL_OUTPUTS]).mean(axis=0)[:, :-1],
            compute_softmax(outputs[..., ROTATION_OUTPUTS]).mean(axis=0),
            sides.reshape(len(inputs), sides.shape[1] // len(SIDE_SCALES_MM), len(SIDE_SCALES_MM)),
            STATURE_UNIT * outputs[..., STATURE_OUTPUT].mean(axis=0),
            np.divide(1 + arm_scores, 2, dtype=np.float32),
        )

    @cached_property
    def _first_layer(self) -> FixedLinear:
        """The first layer has nearly all the weights, so only it runs in fixed point."""
        return FixedLinear(self.first.T[:, None], self.first_bias, _INPUT_BITS, _HIDDEN_BITS)

    def with_constant_arm_output(self) -> Readout:
        """Return the networks with a constant "not an arm" output appended, which format 1 lacks."""
        arm_weights = np.zeros_like(self.third[..., :1])
        arm_weights[:, -1] = -10
        return replace(self, third=np.concatenate([self.third, arm_weights], axis=-1))


def compute_slice_inputs(stack: HistogramStack, vocabulary_size: int) -> Floats:
    """Return ``[z, input]``: square roots of the word pyramid and tissue cells, then the patient's size."""
    inside = stack.words >= 0
    sizes = np.log1p(np.column_stack([compute_point_spreads(inside), np.sqrt(inside.sum(axis=(1, 2)))])) / 2
    histograms = np.hstack(
        [compute_word_pyramid(stack.words, vocabulary_size, 3, soft=True), 4 * stack.tissue]
    )
    return np.hstack([np.sqrt(histograms), sizes], dtype=np.float32)


def compute_target_votes(coordinates: Doubles, width: float = 0.018) -> Floats:
    """Return ``[slice, level]``: normalised Gaussians of σ = ``width`` around each of ``coordinates``."""
    widths = np.where(coordinates < -0.2, 0.04, width)[:, None]  # Leg coordinates are imprecise.
    gaussians = np.exp(
        -0.5 * ((VOTE_LEVELS - np.clip(coordinates, VOTE_LEVELS[0], VOTE_LEVELS[-1])[:, None]) / widths) ** 2
    )
    return (gaussians / gaussians.sum(axis=1, keepdims=True)).astype(np.float32)


def compute_softmax(logits: Floats) -> Floats:
    # The lower bound prevents denormal numbers, which would slow down all later stages.
    powers = np.exp(np.maximum(logits - logits.max(axis=-1, keepdims=True), -25))
    return powers / powers.sum(axis=-1, keepdims=True)


@dataclass(frozen=True)
class SiteRegression:
    """Ridge regression from a slice's histograms to a similarity-weighted vote of all prototype slices.

    It has a closed-form solution, so a site can add its own prototypes in seconds.
    """

    weights: Floats
    """``[bin, level + 1]``. The last output is the fraction of the vote due to the site's own slices."""

    @classmethod
    def fit(cls, histograms: Floats, coordinates: Doubles, from_site: NDArray[np.bool_]) -> SiteRegression:
        """Fit the regression to all prototype slices.

        Args:
            histograms: ``[slice, bin]``.
            coordinates: The body coordinate of each slice.
            from_site: Whether each slice belongs to one of the site's prototypes.
        """
        targets = compute_target_votes(coordinates, width=0.03)
        density = targets @ targets.sum(axis=0)
        importance = np.where(from_site, _SITE_WEIGHT, 1) * np.sqrt(density.mean() / density)
        scale = np.sqrt(importance, dtype=np.float32)[:, None]
        roots = np.sqrt(histograms) * scale
        gram = roots.T @ roots + _RIDGE_PENALTY * np.eye(roots.shape[1])
        return cls(
            np.linalg.solve(gram, roots.T @ (np.column_stack([targets, from_site]) * scale)).astype(
                np.float32
            )
        )

    def blend(self, predictions: SlicePredictions, histograms: Floats) -> SlicePredictions:
        """Blend the regression's votes into ``predictions``, where ``histograms`` resemble the site's."""
        outputs = np.maximum(np.sqrt(histograms) @ self.weights, 0)
        votes = outputs[:, :-1] ** 3
        votes /= votes.sum(axis=1, keepdims=True) + 1e-12
        site_weight = np.clip(2 * outputs[:, -1:] - 0.4, 0, 0.9)
        upright = np.eye(4, dtype=np.float32)[0]
        return replace(
            predictions,
            votes=(1 - site_weight) * predictions.votes + site_weight * votes,
            rotations=(1 - site_weight) * predictions.rotations + site_weight * upright,
        )
