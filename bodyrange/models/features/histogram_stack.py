"""The histogram stack (figure 1): the per-slice description of a volume."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from bodyrange.models.array_types import Doubles, Floats, Indices
from bodyrange.models.features.config import FeatureConfig
from bodyrange.models.features.descriptors import compute_hounsfield_histograms
from bodyrange.models.features.patient import (
    GRID_STEP,
    MIN_PATIENT_POINTS,
    compute_patient_mask,
    list_sample_points,
)
from bodyrange.models.features.pyramid import pool_tissue_histograms
from bodyrange.models.features.vocabulary import Vocabulary
from bodyrange.models.numerics.serialization import (
    pack_arrays,
    quantize_fractions,
    restore_fractions,
    unpack_arrays,
)
from bodyrange.models.volume import Volume, select_slice_indices

TISSUE_CELLS = 8
_TISSUE_WEIGHT = 3


@dataclass(frozen=True)
class HistogramStack:
    """The visual words and tissue histograms of a volume's slices.

    Any spatial pyramid can be computed from it, but no image finer than 10 mm. The field names are
    stored by ``to_bytes``: do not rename them.
    """

    z_mm: Doubles
    """The slice positions, ascending."""
    words: NDArray[np.int16]
    """``[z, i, j]``: the visual word at each grid point, and −1 outside the patient."""
    tissue: Floats
    """``[z, TISSUE_CELLS² * 8]``: the Hounsfield histograms, pooled at a finer level of the pyramid."""
    vocabulary: str = ""
    """The fingerprint of the vocabulary that the words belong to."""
    intensities: Floats | None = None
    """``[z, 1024]``: the histogram of the patient's pixels. Only with the ``hounsfield`` descriptor."""

    def select_slices(self, slices: slice | Indices | NDArray[np.bool_]) -> HistogramStack:
        """Return the stack that consists of the given slices."""
        words = np.ascontiguousarray(self.words[slices])
        intensities = None if self.intensities is None else self.intensities[slices]
        return HistogramStack(self.z_mm[slices], words, self.tissue[slices], self.vocabulary, intensities)

    def compute_histograms(self, feature_config: FeatureConfig) -> Floats:
        """Return the paper's slice descriptors ``[z, bin]``.

        With a windowed descriptor the tissue cells are appended, to restore the clipped intensities.
        """
        if self.intensities is not None:
            return self.intensities
        pyramid = feature_config.compute_histograms(self.words)
        return np.hstack([pyramid, _TISSUE_WEIGHT * self.tissue]) if feature_config.windowed else pyramid

    def has_patient(self) -> NDArray[np.bool_]:
        """Return whether each slice has enough sample points inside the patient."""
        return np.count_nonzero(self.words >= 0, axis=(1, 2)) >= MIN_PATIENT_POINTS

    def select_patient_slices(self) -> HistogramStack:
        """Return the stack without the slices that lack a patient."""
        return self.select_slices(self.has_patient())

    def to_bytes(self) -> bytes:
        """Serialize the stack. Storing values along z, where they vary least, saves a quarter of the size."""
        arrays = {name: value for name, value in vars(self).items() if value is not None}
        arrays["words"] = np.asfortranarray(self.words)
        arrays["tissue"] = np.asfortranarray(quantize_fractions(self.tissue))
        return pack_arrays("stack", 1, arrays, compression_level=4)

    @classmethod
    def from_bytes(cls, data: bytes) -> HistogramStack:
        """Deserialize the output of ``to_bytes``."""
        arrays = unpack_arrays("stack", 1, data)
        words = np.ascontiguousarray(arrays["words"])
        tissue = restore_fractions(np.ascontiguousarray(arrays["tissue"]))
        return cls(arrays["z_mm"], words, tissue, str(arrays["vocabulary"]), arrays.get("intensities"))


def describe_volume(
    volume: Volume, feature_config: FeatureConfig, vocabulary: Vocabulary, slices: Indices | None = None
) -> HistogramStack:
    """Compute the histogram stack of ``volume`` (sections 4.1 to 4.4).

    Args:
        volume: The volume to describe.
        feature_config: The descriptor's parameters.
        vocabulary: The visual words, trained with the same ``feature_config``.
        slices: The indices of the slices to describe; by default ``select_slice_indices``.
    """
    return describe_with_vocabularies(volume, feature_config, [vocabulary], slices)[0]


def describe_with_vocabularies(
    volume: Volume,
    feature_config: FeatureConfig,
    vocabularies: Sequence[Vocabulary],
    slices: Indices | None = None,
) -> list[HistogramStack]:
    """Like ``describe_volume`` for each of ``vocabularies``, computing the features only once."""
    slices = select_slice_indices(volume.z_mm) if slices is None else slices
    inside, points, histograms = sample_patient_grid(volume, slices)
    point_words = np.empty((len(vocabularies), len(points)), np.int16)
    for start in range(0, len(points), feature_config.batch_size):
        batch = slice(start, start + feature_config.batch_size)
        features = feature_config.compute_features(volume, points[batch], histograms[batch])
        point_words[:, batch] = [vocabulary.classify(features) for vocabulary in vocabularies]
    tissue = pool_tissue_histograms(inside, histograms, TISSUE_CELLS)
    intensities = (
        _compute_intensity_histograms(volume, slices, inside)
        if feature_config.descriptor == "hounsfield"
        else None
    )
    stacks = []
    for vocabulary, vocabulary_words in zip(vocabularies, point_words, strict=True):
        words = np.full(inside.shape, -1, np.int16)
        words[inside] = vocabulary_words
        stacks.append(HistogramStack(volume.z_mm[slices], words, tissue, vocabulary.fingerprint, intensities))
    return stacks


def sample_random_features(
    volume: Volume, slices: Indices, feature_config: FeatureConfig, count: int, rng: np.random.Generator
) -> Floats:
    """Return the features of up to ``count`` random points of ``slices``, to train a vocabulary (4.4)."""
    _, points, histograms = sample_patient_grid(volume, slices)
    selected = np.sort(rng.permutation(len(points))[:count])
    return feature_config.compute_features(volume, points[selected], histograms[selected])


def sample_patient_grid(
    volume: Volume, slices: Indices
) -> tuple[NDArray[np.bool_], NDArray[np.int64], NDArray[np.uint8]]:
    """Return the patient mask of ``slices``, its points as volume indices, and their HU histograms."""
    inside = compute_patient_mask(volume.hu, slices)
    points = list_sample_points(inside)
    points[:, 0] = slices[points[:, 0]]
    return inside, points, compute_hounsfield_histograms(volume.hu, points)


def _compute_intensity_histograms(volume: Volume, slices: Indices, inside: NDArray[np.bool_]) -> Floats:
    """Return section 6's baseline: bins of 4 HU from −1024, over the pixels around the patient's points."""
    nearest = [
        np.minimum((np.arange(n) + GRID_STEP // 2) // GRID_STEP, (n - 1) // GRID_STEP)
        for n in volume.hu.shape[1:]
    ]
    counts = np.zeros((len(slices), 1024), np.float32)
    for row, z, grid in zip(counts, slices, inside, strict=True):
        row[:] = np.bincount((volume.hu[z][grid[nearest[0]][:, nearest[1]]] + 1024) // 4, minlength=1024)
    counts /= np.maximum(counts.sum(axis=1, keepdims=True), 1)
    return counts
