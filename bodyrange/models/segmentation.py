"""Derivation of landmarks, vertebrae and organ masks from a segmentation.

The definitions are those with which the shipped bank's training scans were labelled.
"""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from functools import cached_property

import numpy as np
from numpy.typing import NDArray
from scipy import ndimage
lazy from scipy.spatial import KDTree

from bodyrange.models.anatomy import DISCS, ORGANS, VERTEBRAE
from bodyrange.models.array_types import Doubles, Indices
from bodyrange.models.labelled_scan import MASKED_ORGANS
from bodyrange.models.volume import PIXEL_MM, Volume

PAIRED_BONES = ("hip", "femur", "clavicle", "tibia")
STRUCTURES = (
    *MASKED_ORGANS.values(),
    "kidneys",
    *VERTEBRAE,
    *(f"{side}_{bone}" for bone in PAIRED_BONES for side in ("left", "right")),
    *("trachea", "aorta", "skull", "hyoid", "eyes"),
)
"""The label value of each is its index plus one. For organs that is the key of ``MASKED_ORGANS``."""
STRUCTURE_LABELS = {name: number for number, name in enumerate(STRUCTURES, 1)}

_MIN_COMPONENT_FRACTION = 0.05
"""A connected component smaller than this fraction of the largest is a segmentation error."""
_MIN_VOXELS = 8
_MAX_EDGE_FRACTION = 0.002
"""A structure with a larger fraction of its voxels on the image border is laterally truncated."""
_BOTH_LUNGS_MM, _AIRWAY_MM = 170.0, 18.0
_SYMPHYSIS_GAP_MM, _CLAVICLE_HEAD_MM = 14.0, 16.0
_MIDLINE_MM, _CORE_DEPTH_FRACTION = 12.0, 0.6
_BRONCHI_MM = 50.0


@dataclass(frozen=True)
class DerivedAnatomy:
    """The ground truth that a segmentation yields. The fields are those of ``LabelledScan``."""

    landmarks: dict[str, float]
    vertebrae: dict[str, tuple[float, float, float]]
    cut: tuple[str, ...]


@dataclass(frozen=True, eq=False)
class _Structure:
    """The voxels of one segmented structure."""

    volume: Volume
    indices: Indices
    """``[3, voxel]``: z, y and x."""

    @property
    def z_mm(self) -> Doubles:
        return self.volume.z_mm[self.indices[0]]

    @property
    def x_mm(self) -> Doubles:
        """Measured from the image border."""
        return PIXEL_MM * self.indices[2]

    @property
    def bottom_mm(self) -> float | None:
        """None if the structure reaches the end of the scan or is laterally truncated."""
        return None if self.indices[0].min() == 0 or self.is_laterally_truncated else float(self.z_mm.min())

    @property
    def top_mm(self) -> float | None:
        touches_last_slice = self.indices[0].max() == len(self.volume.hu) - 1
        return None if touches_last_slice or self.is_laterally_truncated else float(self.z_mm.max())

    @property
    def middle_mm(self) -> float | None:
        return None if self.bottom_mm is None or self.top_mm is None else float(self.z_mm.mean())

    @cached_property
    def is_laterally_truncated(self) -> bool:
        last = np.array(self.volume.hu.shape[1:])[:, None] - 1
        return bool(
            ((self.indices[1:] == 0) | (self.indices[1:] == last)).any(axis=0).mean() > _MAX_EDGE_FRACTION
        )

    def select_voxels(self, mask: NDArray[np.bool_]) -> _Structure | None:
        return _Structure(self.volume, self.indices[:, mask]) if mask.any() else None

    def to_mask(self) -> tuple[NDArray[np.bool_], tuple[Indices, ...]]:
        """Return a tight mask with a one-voxel empty border, and the voxels' indices in it."""
        inner = self.indices - self.indices.min(axis=1, keepdims=True) + 1
        mask = np.zeros(inner.max(axis=1) + 2, bool)
        mask[tuple(inner)] = True
        return mask, tuple(inner)


def build_organ_mask(volume: Volume, label_map: NDArray[np.uint8]) -> NDArray[np.uint8]:
    """Return ``LabelledScan.organs`` for ``label_map``.

    Kidneys that share one label are split into left and right at the body's midline.
    """
    organs = np.where(label_map <= len(MASKED_ORGANS), label_map, 0).astype(np.uint8)
    if (kidneys := label_map == STRUCTURE_LABELS["kidneys"]).any():
        midline_x = np.nonzero(volume.hu[kidneys.any(axis=(1, 2))] > -300)[2].mean()
        sides = np.where(
            np.arange(label_map.shape[2]) < midline_x,
            STRUCTURE_LABELS["right_kidney"],
            STRUCTURE_LABELS["left_kidney"],
        )
        organs[kidneys] = np.broadcast_to(sides, organs.shape)[kidneys]
    return organs


def derive_anatomy(volume: Volume, label_map: NDArray[np.uint8]) -> DerivedAnatomy:
    """Derive landmarks and vertebrae from a segmentation.

    An organ's end that lies outside the scan yields no landmark.

    Args:
        volume: The segmented volume.
        label_map: The values of ``STRUCTURE_LABELS`` on the volume's grid.
    """
    structures = dict(_iter_structures(volume, label_map))
    levels_mm: dict[str, float | None] = {}
    truncated_organs = []
    for name, organ in ORGANS.items():
        if structure := _get_organ(name, structures):
            levels_mm |= {organ.bottom: structure.bottom_mm, organ.top: structure.top_mm}
            if not structure.is_laterally_truncated and None in (structure.bottom_mm, structure.top_mm):
                truncated_organs.append(organ.top.removesuffix("_top"))
    centres = {
        name: _find_vertebral_body_centre(structures[name]) for name in VERTEBRAE if name in structures
    }
    vertebrae = {name: centre for name, centre in centres.items() if centre}
    for disc, (upper, lower) in DISCS.items():
        if upper in vertebrae and lower in vertebrae:
            levels_mm[disc] = (vertebrae[upper][2] + vertebrae[lower][2]) / 2
    levels_mm |= (
        _derive_pelvic_landmarks(structures)
        | _derive_chest_landmarks(structures)
        | _derive_head_and_leg_landmarks(structures)
    )
    landmarks = {name: round(z, 1) for name, z in levels_mm.items() if z is not None}
    return DerivedAnatomy(landmarks, vertebrae, tuple(truncated_organs))


def _iter_structures(volume: Volume, label_map: NDArray[np.uint8]) -> Iterator[tuple[str, _Structure]]:
    for number, box in enumerate(ndimage.find_objects(label_map), 1):
        if box is None:
            continue
        components, _ = ndimage.label(label_map[box] == number, np.ones((3, 3, 3)))
        sizes = np.bincount(components.ravel())
        sizes[0] = 0
        indices = np.array(
            np.nonzero((sizes >= max(_MIN_COMPONENT_FRACTION * sizes.max(), _MIN_VOXELS))[components])
        )
        if indices.size:
            yield STRUCTURES[number - 1], _Structure(volume, indices + [[axis.start] for axis in box])


def _get_organ(name: str, structures: Mapping[str, _Structure]) -> _Structure | None:
    names = ("kidneys", "left_kidney", "right_kidney") if name == "kidneys" else (name,)
    if not (
        parts := [structures[structure_name] for structure_name in names if structure_name in structures]
    ):
        return None
    structure = _Structure(parts[0].volume, np.hstack([part.indices for part in parts]))
    # Some lung masks include the trachea.
    if name == "lungs" and np.ptp(structure.x_mm) > _BOTH_LUNGS_MM:
        top = structure.select_voxels(structure.indices[0] == structure.indices[0].max())
        assert top
        middle_mm = (structure.x_mm.min() + structure.x_mm.max()) / 2
        if np.abs(top.x_mm - middle_mm).mean() < _AIRWAY_MM:
            return structure.select_voxels(np.abs(structure.x_mm - top.x_mm.mean()) > _AIRWAY_MM)
    return structure


def _find_vertebral_body_centre(vertebra: _Structure) -> tuple[float, float, float] | None:
    """Return the centre of the vertebral body, which is the thickest part of the mask in the midline.

    The mask also includes the arch and the processes.
    """
    volume = vertebra.volume
    mask, inner = vertebra.to_mask()
    spacing_mm = (float(np.median(np.diff(volume.z_mm))) if len(volume.hu) > 1 else 1.0, PIXEL_MM, PIXEL_MM)
    depth_mm = ndimage.distance_transform_edt(mask, spacing_mm)
    midline = np.abs(vertebra.x_mm - np.median(vertebra.x_mm)) <= _MIDLINE_MM
    if not midline.any():
        return None
    deepest_mm = depth_mm[inner][midline].max()
    cores, _ = ndimage.label(depth_mm >= _CORE_DEPTH_FRACTION * deepest_mm)
    core = cores == np.bincount(cores[inner][midline], minlength=2)[1:].argmax() + 1
    body = vertebra.select_voxels(
        ndimage.distance_transform_edt(~core, spacing_mm)[inner] <= _CORE_DEPTH_FRACTION * deepest_mm
    )
    if body is None or body.middle_mm is None:
        return None
    x, y, z = volume.get_position_mm(body.middle_mm, *body.indices[1:].mean(axis=1)).round(1).tolist()
    return x, y, z


def _get_paired_bones(structures: Mapping[str, _Structure], bone: str) -> list[_Structure]:
    return [structures[name] for name in (f"left_{bone}", f"right_{bone}") if name in structures]


def _compute_bilateral_mean(levels_mm: list[float | None]) -> float | None:
    """Return the mean of both sides' levels, or None if one lies outside the scan."""
    valid_levels = [level for level in levels_mm if level is not None]
    return float(np.mean(valid_levels)) if valid_levels and len(valid_levels) == len(levels_mm) else None


def _derive_pelvic_landmarks(structures: Mapping[str, _Structure]) -> dict[str, float | None]:
    hips = _get_paired_bones(structures, "hip")
    levels_mm = {
        "iliac_crest_top": _compute_bilateral_mean([hip.top_mm for hip in hips]),
        "ischium_bottom": _compute_bilateral_mean([hip.bottom_mm for hip in hips]),
        "femoral_head_top": _compute_bilateral_mean(
            [femur.top_mm for femur in _get_paired_bones(structures, "femur")]
        ),
    }
    if len(hips) > 1:  # The hip bones meet only at the symphysis.
        left, right = (np.column_stack([hip.z_mm, PIXEL_MM * hip.indices[1], hip.x_mm]) for hip in hips)
        gaps_mm, _ = KDTree(right).query(left, distance_upper_bound=_SYMPHYSIS_GAP_MM)
        if symphysis := hips[0].select_voxels(np.isfinite(gaps_mm)):
            levels_mm["symphysis_top"] = symphysis.top_mm
    return levels_mm


def _derive_chest_landmarks(structures: Mapping[str, _Structure]) -> dict[str, float | None]:
    levels_mm: dict[str, float | None] = {}
    if len(clavicles := _get_paired_bones(structures, "clavicle")) > 1:
        middle_mm = np.mean([clavicle.x_mm.mean() for clavicle in clavicles])
        outward_mm = [np.abs(clavicle.x_mm - middle_mm) for clavicle in clavicles]
        heads = [
            clavicle.select_voxels(distances_mm <= distances_mm.min() + _CLAVICLE_HEAD_MM)
            for clavicle, distances_mm in zip(clavicles, outward_mm, strict=True)
        ]
        levels_mm["clavicle"] = _compute_bilateral_mean([head.middle_mm if head else None for head in heads])
    if trachea := structures.get("trachea"):
        levels_mm["carina"] = _find_carina_mm(trachea)
        # Unless the aorta reaches the trachea's level, its top is only where the annotation ends.
        if (aorta := structures.get("aorta")) and aorta.z_mm.max() > trachea.z_mm.min():
            levels_mm["aortic_arch_top"] = aorta.top_mm
    return levels_mm


def _find_carina_mm(trachea: _Structure) -> float | None:
    """Return the z of the highest slice with two bronchi."""
    mask, _ = trachea.to_mask()
    levels_mm = trachea.volume.z_mm[trachea.indices[0].min() :][: len(mask) - 2]
    bifurcated_mm = [
        float(z_mm)
        for z_mm, image in zip(levels_mm, mask[1:-1], strict=True)
        if z_mm < levels_mm[0] + _BRONCHI_MM and ndimage.label(image, np.ones((3, 3)))[1] > 1
    ]
    return max(bifurcated_mm) if bifurcated_mm and max(bifurcated_mm) < levels_mm[-1] else None


def _derive_head_and_leg_landmarks(structures: Mapping[str, _Structure]) -> dict[str, float | None]:
    levels_mm = {name: structures[name].middle_mm for name in ("hyoid", "eyes") if name in structures}
    tops = {"dens_top": "C2", "vertex": "skull"}
    levels_mm |= {landmark: structures[name].top_mm for landmark, name in tops.items() if name in structures}
    return levels_mm | {
        "knee": _compute_bilateral_mean([tibia.top_mm for tibia in _get_paired_bones(structures, "tibia")])
    }
