import numpy as np
import pytest

from bodyrange.models.features.pyramid import compute_word_pyramid, pool_tissue_histograms
from bodyrange.models.features.vocabulary import Vocabulary


def make_random_words(seed):
    rng = np.random.default_rng(seed)
    return np.where(rng.random((2, 17, 23)) < 0.6, rng.integers(0, 8, (2, 17, 23)), -1).astype(np.int16)


def compute_reference_weights(positions, cells, soft):
    cell_positions = np.clip(
        (positions - positions.mean()) / positions.std() * cells / 3.3 + (cells - 1) / 2, 0, cells - 1
    )
    distances = np.abs(cell_positions[:, None] - np.arange(cells))
    return np.maximum(1 - distances, 0) if soft else distances < 0.5


@pytest.mark.parametrize(("cells", "soft"), [(2, False), (3, False), (3, True)])
@pytest.mark.parametrize("seed", range(3))
def test_word_pyramid_matches_reference(seed, cells, soft):
    words = make_random_words(seed)
    for grid, actual in zip(words, compute_word_pyramid(words, 8, cells, soft=soft), strict=True):
        rows, columns = (
            compute_reference_weights(positions, cells, soft) for positions in np.nonzero(grid >= 0)
        )
        one_hot = np.eye(8)[grid[grid >= 0]]
        expected = np.concatenate(
            [one_hot.sum(0), np.einsum("pi,pj,pw->ijw", rows, columns, one_hot).ravel()]
        )
        np.testing.assert_allclose(actual, expected / len(one_hot), atol=1e-6)


def test_word_pyramid_is_translation_invariant():
    words = make_random_words(0)
    moved = np.pad(words, ((0, 0), (9, 0), (0, 4)), constant_values=-1)
    np.testing.assert_allclose(
        compute_word_pyramid(moved, 8, 3, soft=True), compute_word_pyramid(words, 8, 3, soft=True), atol=1e-6
    )


def test_tissue_pooling_matches_soft_word_pyramid():
    words = make_random_words(1)
    one_hot = np.eye(8, dtype=np.uint8)[words[words >= 0]]
    np.testing.assert_allclose(
        pool_tissue_histograms(words >= 0, one_hot, 4),
        compute_word_pyramid(words, 8, 4, soft=True)[:, 8:],
        atol=1e-6,
    )


@pytest.mark.parametrize(("words", "components"), [(2, 12), (20, 7), (300, 12)])
def test_vocabulary_classify_returns_nearest_word(words, components):
    features = np.random.default_rng(0).normal(0, 0.25, (1300, 12)).astype(np.float32)
    vocabulary = Vocabulary.fit(features, words, seed=0, component_count=components)
    distances = np.linalg.norm(features[:, None] - vocabulary.centres @ vocabulary.axes.T, axis=2)
    chosen = distances[np.arange(len(features)), vocabulary.classify(features)]
    np.testing.assert_allclose(chosen, distances.min(axis=1), atol=1e-3)
