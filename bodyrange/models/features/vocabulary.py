"""Visual words (section 4.4): k-means centres in feature space, and the nearest-neighbour classifier."""

import hashlib
from dataclasses import dataclass
from functools import cached_property

import numpy as np
from numpy.typing import NDArray
lazy from sklearn.cluster import KMeans

from bodyrange.models.array_types import FixedArray, Floats
from bodyrange.models.numerics.fixed_point import LANES, FixedLinear, to_fixed
from bodyrange.models.numerics.jit import compile_kernel

_FRACTION_BITS = 14
"""Fractional bits of features, components and scores. A feature vector's norm is below 1.3."""
_BLOCK_SIZE = 480
"""The number of points whose scores fit the CPU cache."""


@dataclass(frozen=True)
class Vocabulary:
    """Visual words in the features' leading principal components, which is faster and as accurate."""

    axes: Floats
    """``[feature, component]``, orthonormal."""
    centres: Floats
    """``[word, component]``."""

    @classmethod
    def fit(cls, features: Floats, word_count: int, seed: int, component_count: int) -> Vocabulary:
        """Train a vocabulary with PCA and k-means.

        Args:
            features: ``[point, feature]``, a random subset of the training features.
            word_count: The number of clusters.
            seed: The seed of k-means.
            component_count: The number of principal components to keep.
        """
        axes = np.linalg.eigh(np.cov(features.T))[1][:, ::-1][:, :component_count].astype(
            np.float32, order="C"
        )
        clusters = KMeans(word_count, init="random", n_init=1, max_iter=25, random_state=seed).fit(
            features @ axes
        )
        return cls(axes, clusters.cluster_centers_.astype(np.float32))

    def classify(self, features: Floats) -> NDArray[np.int16]:
        """Return the word nearest to each row of ``features`` in the ℓ² norm."""
        words = np.empty(len(features), np.int16)
        components = self._projection.multiply_rows(to_fixed(features, _FRACTION_BITS))
        for start in range(0, len(features), _BLOCK_SIZE):
            block = slice(start, start + _BLOCK_SIZE)
            _find_row_argmax(self._scores.multiply_rows(components[block]), words[block])
        return words

    @cached_property
    def fingerprint(self) -> str:
        return hashlib.sha256(self.centres.tobytes()).hexdigest()[:12]

    @cached_property
    def _projection(self) -> FixedLinear:
        return FixedLinear(
            self.axes.T[:, None], np.zeros(self.axes.shape[1], np.float32), _FRACTION_BITS, _FRACTION_BITS
        )

    @cached_property
    def _scores(self) -> FixedLinear:
        """Computes ``centre · point − |centre|² / 2``, which is largest for the nearest centre.

        The last word is repeated up to a multiple of ``LANES``.
        """
        centres = np.pad(self.centres, [(0, -len(self.centres) % LANES), (0, 0)], mode="edge")
        biases = np.float32(-0.5) * (centres**2).sum(axis=1)
        return FixedLinear(centres[:, None], biases, _FRACTION_BITS, _FRACTION_BITS)


@compile_kernel
def _find_row_argmax(scores: FixedArray, words: NDArray[np.int16]) -> None:
    """Write each row's ``argmax``. Score and index are packed in one integer, so one maximum finds both."""
    for p in range(len(words)):
        best = np.int32(-(2**31))
        for word in range(np.uint32(scores.shape[1])):
            best = max(best, np.int32((scores[p, word] << 16) - word))
        words[p] = -best & 0xFFFF
