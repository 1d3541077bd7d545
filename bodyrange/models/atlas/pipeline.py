"""The atlas: runs both networks on a volume and converts their results to patient coordinates."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace
from functools import cached_property

import numpy as np
from scipy.special import expit

from bodyrange.models.array_types import Doubles, Floats, Span
from bodyrange.models.atlas import networks
from bodyrange.models.atlas.contrast import classify_contrast_phase
from bodyrange.models.atlas.convolution import FixedLayers
from bodyrange.models.atlas.organs import Organ, OrganMaps, compute_organ_maps, find_organs
from bodyrange.models.atlas.sides import split_paired_organs
from bodyrange.models.atlas.spine import Spine, decode_vertebra_counts, find_spine
from bodyrange.models.atlas.upright_volume import UprightVolume
from bodyrange.models.volume import Volume

_ARRAY_PREFIXES = ("atlas.organs.", "atlas.spine.")
_MIN_MIRROR_LIVER_ML = 150.0

_FACE_CENTRES = np.vstack([np.eye(3), -np.eye(3)]) / 2
"""The centres of the faces of a unit cube."""


@dataclass(frozen=True)
class AtlasResult:
    """The atlas's detections in one volume, in the coordinates of ``upright``."""

    upright: UprightVolume
    maps: OrganMaps
    organs: dict[str, Organ]
    sides: dict[str, Organ]
    """The detected sides of paired organs. Empty if left and right cannot be told apart."""
    spine: Spine | None
    contrast: str | None
    """One of ``CONTRAST_PHASES``; None if it is undetermined."""

    @property
    def upside_down_fraction(self) -> float:
        """The mean probability, over the slices, that head and feet are swapped."""
        return float(expit(self.maps.slice_outputs[:, networks.UPSIDE_DOWN_OUTPUT]).mean())


@dataclass(frozen=True)
class Atlas:
    """The weights of the organ network and the spine network."""

    organs: Mapping[str, Floats]
    spine: Mapping[str, Floats]

    def run(self, upright: UprightVolume, to_coordinate: Callable[[Doubles], Doubles]) -> AtlasResult | None:
        """Detect the organs, the spine and the contrast phase.

        Args:
            upright: The volume.
            to_coordinate: Maps z to the body coordinate, according to the rigid match.

        Returns:
            None if the volume has too few usable slices.
        """
        organ_layers, spine_layers = self._layers
        if (maps := compute_organ_maps(upright, to_coordinate, organ_layers)) is None:
            return None
        organs, spine = find_organs(maps, upright), find_spine(maps, upright, spine_layers)
        if not upright.is_mirrored and _is_mirrored(organs, spine):
            return self.run(replace(upright, is_mirrored=True), to_coordinate)
        # A liver on the left is either situs inversus or a mirrored header, and a header that swaps head
        # and feet may mirror too.
        has_known_sides = not upright.is_mirrored and (upright.direction > 0 or "liver" in organs)
        sides = split_paired_organs(organs, spine) if spine and has_known_sides else {}
        return AtlasResult(
            upright, maps, organs, sides, spine, classify_contrast_phase(upright, maps, organs, spine)
        )

    def warm_up(self) -> None:
        """Compile the kernels, or load them from their cache."""
        upright = UprightVolume(
            Volume.from_axial_slices(np.full((4, 8, 8), 50, np.int16), [0, 5, 10, 15]), 1, 0
        )
        self.run(upright, np.zeros_like)
        decode_vertebra_counts(np.zeros((2, networks.CENTRE_OUTPUTS.stop), np.float32), np.zeros(2))

    def to_arrays(self) -> dict[str, np.ndarray]:
        """Return the weights under the names that a bank file stores them by."""
        return {
            prefix + name: array.astype(np.float16)
            for prefix, weights in zip(_ARRAY_PREFIXES, (self.organs, self.spine), strict=True)
            for name, array in weights.items()
        }

    @classmethod
    def from_arrays(cls, arrays: Mapping[str, np.ndarray]) -> Atlas | None:
        """Return the atlas in a bank file's ``arrays``, or None if it has none."""
        organs, spine = (
            {
                name.removeprefix(prefix): arrays[name].astype(np.float32)
                for name in arrays
                if name.startswith(prefix)
            }
            for prefix in _ARRAY_PREFIXES
        )
        return cls(organs, spine) if organs else None

    @cached_property
    def _layers(self) -> tuple[FixedLayers, FixedLayers]:
        return FixedLayers(self.organs), FixedLayers(self.spine)


def _is_mirrored(organs: Mapping[str, Organ], spine: Spine | None) -> bool:
    """Return whether the liver lies on the left, where the network detects it less reliably."""
    liver = organs.get("liver")
    if not (liver and spine) or liver.volume_ml < _MIN_MIRROR_LIVER_ML or liver.is_truncated:
        return False
    return bool(np.mean(liver.x_mm) > np.median(spine.centreline[:, 2]) + 10)


@dataclass(frozen=True)
class AtlasFindings:
    """The atlas's contribution to a label, in the declared patient system."""

    boxes_mm: dict[str, Doubles] = field(default_factory=dict)
    """``[(x, y, z), (min, max)]``: the bounding box of each organ's visible part."""
    vertebrae_mm: dict[str, Doubles] = field(default_factory=dict)
    """x, y and z of each vertebral body's centre."""
    is_numbering_certain: bool = False
    contrast: str | None = None


def build_findings(atlas_result: AtlasResult, get_range_mm: Callable[[str], Span]) -> AtlasFindings:
    """Convert ``atlas_result`` to patient coordinates.

    The boxes' z bounds come from ``get_range_mm(part)``, which is more accurate than the maps.
    """
    upright = atlas_result.upright
    boxes_mm = {
        name: _compute_bounding_box(organ, upright, *get_range_mm(name))
        for name, organ in (atlas_result.organs | atlas_result.sides).items()
    }
    vertebrae = atlas_result.spine.vertebrae if atlas_result.spine else {}
    centres_mm = upright.to_patient_mm(np.reshape(list(vertebrae.values()), (-1, 3)))
    vertebrae_mm = dict(zip(vertebrae, centres_mm, strict=True))
    return AtlasFindings(
        boxes_mm,
        vertebrae_mm,
        atlas_result.spine is not None and atlas_result.spine.is_numbering_certain,
        atlas_result.contrast,
    )


def _compute_bounding_box(organ: Organ, upright: UprightVolume, bottom_mm: float, top_mm: float) -> Doubles:
    scan_mm = upright.z_mm
    z_range_mm = max(bottom_mm, scan_mm[0]), min(top_mm, scan_mm[-1])
    if organ.is_truncated or z_range_mm[1] - z_range_mm[0] < (organ.z_mm[1] - organ.z_mm[0]) / 2:
        z_range_mm = organ.z_mm
    # Under gantry tilt, the face centres bound a rounded organ more tightly than the corners do.
    lows_mm, highs_mm = np.array([z_range_mm, organ.y_mm, organ.x_mm]).T
    positions_mm = upright.to_patient_mm((lows_mm + highs_mm) / 2 + _FACE_CENTRES * (highs_mm - lows_mm))
    return np.array([positions_mm.min(axis=0), positions_mm.max(axis=0)]).T
