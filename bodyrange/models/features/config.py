"""The feature configuration of a bank, and the feature vectors that it defines (section 4.3)."""

from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from bodyrange.errors import BodyrangeError
from bodyrange.models.array_types import Doubles, Floats
from bodyrange.models.features import nsurf
from bodyrange.models.features.descriptors import HISTOGRAM_PIXELS, compute_upright_surf
from bodyrange.models.features.pyramid import compute_word_pyramid
from bodyrange.models.numerics.jit import compile_kernel
from bodyrange.models.volume import AIR_HU, MAX_HU, PIXEL_MM, Volume

_SURF_VARIANTS = {
    f"{dimensions}-surf-{bins}": (dimensions, bins) for dimensions in (2, 3) for bins in (2, 3, 4)
}
DESCRIPTORS = (*_SURF_VARIANTS, "hounsfield")
MAX_WORDS = 4096
MAX_COMPONENTS = 96
_WINDOW_HU = (-150, 250)
_DAMPING_HU, _WINDOWED_DAMPING_HU = 600.0, 1000.0
_HISTOGRAM_WEIGHT = 0.8
_SLAB_MM = 128.0
_PATTERN_RADIUS_VOXELS = 19
"""Exceeds the distance from a point to the farthest corner of a rotated 3-SURF pattern."""


@dataclass(frozen=True)
class FeatureConfig:
    """The parameters that the paper's Table 2 varies.

    The descriptor ``hounsfield`` is the paper's baseline. Its matching compares 1024-bin histograms
    of whole slices. Its visual words, which only the default method uses, are computed from the
    sample points' eight-bin histograms alone.

    The field names are stored in bank files and hashed into ``Bank.id``: do not rename them.
    """

    descriptor: str = "2-surf-4"
    orientation: str = "upright"
    words: int = 300
    levels: int = 2
    windowed: bool = False
    """Whether SURF is computed on the soft-tissue window. The paper uses the full range."""

    def __post_init__(self) -> None:
        orientations = nsurf.ORIENTATIONS if self.descriptor in _SURF_VARIANTS else ("upright",)
        for name, allowed in {
            "descriptor": DESCRIPTORS,
            "orientation": orientations,
            "levels": (1, 2),
        }.items():
            if (value := getattr(self, name)) not in allowed:
                choices = ", ".join(map(str, allowed))
                raise BodyrangeError("bad_recipe", f"{name} must be one of {choices}, not {value}.")
        if not 2 <= self.words <= MAX_WORDS:
            raise BodyrangeError("bad_recipe", f"words must be from 2 to {MAX_WORDS}, not {self.words}.")

    @property
    def is_planar(self) -> bool:
        """Whether a slice's features depend on that slice alone."""
        return not self.descriptor.startswith("3")

    @property
    def component_count(self) -> int:
        """The number of principal components in the nearest-word search; small for the fast descriptor."""
        return (16 if self.windowed else 24) if self._has_fast_kernel else MAX_COMPONENTS

    @property
    def batch_size(self) -> int:
        """Points per batch: in 2-D their features fit the CPU cache; in 3-D they amortise the slab's margin."""
        return 2000 if self.is_planar else 16000

    @property
    def _has_fast_kernel(self) -> bool:
        return (self.descriptor, self.orientation) == ("2-surf-4", "upright")

    def compute_histograms(self, words: NDArray[np.int16]) -> Floats:
        """Return the spatial pyramids ``[z, bin]`` of ``words[z, i, j]`` (section 4.5)."""
        return compute_word_pyramid(words, self.words, cells=self.levels)

    def compute_features(
        self, volume: Volume, points: NDArray[np.int64], histograms: NDArray[np.uint8]
    ) -> Floats:
        """Return ``[point, feature]``: each point's SURF descriptor followed by its Hounsfield histogram.

        Args:
            volume: The volume that is described.
            points: ``[point, (z, y, x)]`` indices into ``volume.hu``, in grid order.
            histograms: ``[point, bin]``, from ``compute_hounsfield_histograms``.
        """
        if self.descriptor not in _SURF_VARIANTS:
            return np.divide(histograms, HISTOGRAM_PIXELS, dtype=np.float32)
        window, damping = (
            (_WINDOW_HU, _WINDOWED_DAMPING_HU) if self.windowed else ((AIR_HU, MAX_HU), _DAMPING_HU)
        )
        if self._has_fast_kernel:
            return _assemble_features(compute_upright_surf(volume.hu, points, window), histograms, damping)

        n, bins = _SURF_VARIANTS[self.descriptor]
        descriptors = np.empty((len(points), 2 * n * bins**n), np.float32)
        groups = (
            points[:, 0]
            if self.is_planar
            else (volume.z_mm[points[:, 0]] - volume.z_mm[points[:1, 0]]) // _SLAB_MM
        )
        for group in np.unique(groups):
            group_points = points[groups == group]
            image, positions = (
                (volume.hu[group], group_points[:, 1:])
                if self.is_planar
                else _extract_isotropic_slab(volume, group_points)
            )
            image = image.clip(*window) if self.windowed else image
            descriptors[groups == group] = nsurf.describe(
                image, positions, bins=bins, orientation=self.orientation
            )
        return _assemble_features(
            descriptors,
            histograms,
            damping * _compute_descriptor_gain(n, bins) / _compute_descriptor_gain(2, 4),
        )


def _compute_descriptor_gain(n: int, bins: int) -> float:
    """Return a descriptor's norm for a unit gradient: filter voxels × samples per bin × √(bin count)."""
    return 2**n * (20 / bins) ** n * bins ** (n / 2)


def _extract_isotropic_slab(volume: Volume, points: NDArray[np.int64]) -> tuple[Floats, Doubles]:
    """Return the slab around ``points``, interpolated to cubic voxels, and their positions in it."""
    levels = (volume.z_mm - volume.z_mm[0]) / PIXEL_MM
    positions = np.column_stack([levels[points[:, 0]], points[:, 1:]])
    first = np.maximum(positions.min(axis=0).astype(int) - _PATTERN_RADIUS_VOXELS, 0)
    stop = positions.max(axis=0).astype(int) + _PATTERN_RADIUS_VOXELS + 1
    hu = volume.hu[:, first[1] : stop[1], first[2] : stop[2]]
    slab = np.empty((stop[0] - first[0], *hu.shape[1:]), np.float32)
    for image, z_index in zip(
        slab, np.interp(np.arange(first[0], stop[0]), levels, np.arange(len(hu))), strict=True
    ):
        below, above = hu[int(z_index)], hu[int(np.ceil(z_index))]
        image[:] = below + np.float32(z_index % 1) * (above - below)
    return slab, positions - first


def _assemble_features(descriptors: Floats, histograms: NDArray[np.uint8], damping: float) -> Floats:
    """Concatenate the normalised ``descriptors`` and the weighted ``histograms``.

    ``damping`` is added to each norm, so that descriptors of homogeneous tissue, which contain only
    noise, stay short.
    """
    features = np.empty((len(descriptors), descriptors.shape[1] + histograms.shape[1]), np.float32)
    _normalize_features(descriptors, histograms, damping, features)
    return features


@compile_kernel
def _normalize_features(
    descriptors: Floats, histograms: NDArray[np.uint8], damping: float, features: Floats
) -> None:
    length = descriptors.shape[1]
    for p in range(len(descriptors)):
        squared_norm = np.float32(0)
        for i in range(length):
            squared_norm += descriptors[p, i] * descriptors[p, i]
        scale = np.float32(1) / (np.sqrt(squared_norm) + np.float32(damping))
        for i in range(length):
            features[p, i] = descriptors[p, i] * scale
        for i in range(histograms.shape[1]):
            features[p, np.uint64(length + i)] = histograms[p, i] * np.float32(
                _HISTOGRAM_WEIGHT / HISTOGRAM_PIXELS
            )
