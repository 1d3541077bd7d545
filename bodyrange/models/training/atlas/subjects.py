"""Preparation of labelled scans for atlas training.

Combines the organ masks into one label volume, and derives masks for the thyroid, brain and spine
from landmarks and intensities.
"""

from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray
from scipy import ndimage

from bodyrange.models.anatomy import ORGANS, VERTEBRAE
from bodyrange.models.array_types import Doubles
from bodyrange.models.atlas.networks import MAP_NAMES
from bodyrange.models.features.patient import GRID_STEP, compute_patient_mask
from bodyrange.models.labelled_scan import MASKED_ORGANS, LabelledScan
from bodyrange.models.volume import PIXEL_MM

MASK_LABELS = {name: number for number, name in enumerate(MAP_NAMES, 1)}
"""The value of each map in ``Subject.mask``."""
_SPINE_RADIUS_MM = 14.0
_MAX_THYROID_LENGTH_MM = 50.0
"""With one labelled boundary, the thyroid extends to the scan's edge if that is within this distance."""
_MAX_POINTS_PER_ORGAN = 1500
_OFTEN_UNMASKED = ("thyroid", "bladder", "pancreas", "brain", "lungs")

Mask = NDArray[np.uint8]


@dataclass(frozen=True)
class Subject:
    """A labelled scan with the masks and geometry that atlas training needs."""

    scan: LabelledScan
    mask: Mask
    unlabelled_maps: tuple[str, ...]
    """The maps that may be in view although ``mask`` lacks them."""
    landmarks: dict[str, float]
    """The scan's landmarks, plus the boundaries of the brain."""
    centres: Doubles
    """``[z, 2]``: y and x index of the body's centroid."""
    spine: Doubles
    """``[vertebra, 4]`` by increasing z: index into ``VERTEBRAE``, z in mm, y and x index."""
    organ_points: dict[str, Doubles]
    """A subsample of each organ's voxels: z in mm, y and x index."""

    @classmethod
    def from_scan(cls, scan: LabelledScan) -> Subject:
        """Build the label volume and the derived geometry of ``scan``."""
        spine, landmarks = _build_spine_table(scan), dict(scan.landmarks)
        mask = np.zeros(scan.volume.hu.shape, np.uint8)
        if scan.organs is not None:
            names = ["kidneys" if name.endswith("kidney") else name for name in MASKED_ORGANS.values()]
            mask = np.array([0, *map(MASK_LABELS.get, names)], np.uint8)[scan.organs]
        _trim_to_landmarks(mask, scan)
        if len(spine) and MASK_LABELS["thyroid"] not in mask:
            _draw_thyroid(mask, scan, spine)
        if MASK_LABELS["brain"] not in mask:
            landmarks = _draw_brain(mask, scan) | landmarks
        _draw_spine(mask, scan, spine)
        points = {name: _sample_voxels(mask, MASK_LABELS[name], scan.volume.z_mm) for name in ORGANS}
        points = {name: sample for name, sample in points.items() if len(sample)}
        possibly_unlabelled = MAP_NAMES if scan.organs is None else (*_OFTEN_UNMASKED, *scan.unmasked)
        unlabelled_maps = [name for name in possibly_unlabelled if name in ORGANS and name not in points]
        if not len(spine):
            unlabelled_maps.append("spine")
        return cls(scan, mask, tuple(unlabelled_maps), landmarks, _compute_body_centres(scan), spine, points)

    def interpolate_spine(self, z_mm: Doubles) -> Doubles:
        """Return ``[z, 2]``: the y and x index of the spine's centreline at ``z_mm``."""
        return _interpolate_centreline(self.spine, z_mm)


def _interpolate_centreline(spine: Doubles, z_mm: Doubles) -> Doubles:
    return np.column_stack([np.interp(z_mm, spine[:, 1], spine[:, axis]) for axis in (2, 3)])


def _build_spine_table(scan: LabelledScan) -> Doubles:
    rows = []
    for vertebra_index, name in enumerate(VERTEBRAE):
        if position := scan.vertebrae.get(name):
            corner = scan.volume.get_position_mm(position[2], 0, 0)
            rows.append([vertebra_index, position[2], *(scan.volume.axes @ (position - corner) / PIXEL_MM)])
    return np.array(rows[::-1]).reshape(-1, 4)


def _compute_body_centres(scan: LabelledScan) -> Doubles:
    patient_mask = (
        ndimage.uniform_filter1d(compute_patient_mask(scan.volume.hu).astype(float), 15, axis=0) + 1e-6
    )
    return GRID_STEP * np.array([ndimage.center_of_mass(image) for image in patient_mask])


def _sample_voxels(mask: Mask, mask_label: int, z_mm: Doubles) -> Doubles:
    z, y, x = np.nonzero(mask[:, ::2, ::2] == mask_label)
    return np.column_stack([z_mm[z], 2 * y, 2 * x])[:: 1 + len(z) // _MAX_POINTS_PER_ORGAN]


def _trim_to_landmarks(mask: Mask, scan: LabelledScan) -> None:
    """Clear each organ beyond its landmarks, which are more exact and exclude the trachea from the lungs."""
    for name, organ in ORGANS.items():
        low, high = scan.landmarks.get(organ.bottom, -np.inf), scan.landmarks.get(organ.top, np.inf)
        for image, z_mm in zip(mask, scan.volume.z_mm, strict=True):
            if not low - 1.5 <= z_mm <= high + 1.5:
                image[image == MASK_LABELS[name]] = 0


def _compute_offsets_mm(mask: Mask, centre: Doubles) -> tuple[Doubles, Doubles]:
    y, x = np.ogrid[: mask.shape[1], : mask.shape[2]]
    return PIXEL_MM * (y - centre[0]), PIXEL_MM * (x - centre[1])


def _draw_spine(mask: Mask, scan: LabelledScan, spine: Doubles) -> None:
    """Draw a cylinder through the vertebrae. It ends at C2 and S1, or else one vertebra further."""
    if not len(spine):
        return
    low = spine[0, 1] - (15 if spine[0, 0] == len(VERTEBRAE) - 1 else 45)
    high = spine[-1, 1] + (15 if spine[-1, 0] == 0 else 45)
    for image, z_mm, centre in zip(
        mask, scan.volume.z_mm, _interpolate_centreline(spine, scan.volume.z_mm), strict=True
    ):
        if low <= z_mm <= high:
            image[np.hypot(*_compute_offsets_mm(mask, centre)) < _SPINE_RADIUS_MM] = MASK_LABELS["spine"]


def _draw_thyroid(mask: Mask, scan: LabelledScan, spine: Doubles) -> None:
    """Label the dense tissue in an ellipse around the trachea, between the thyroid's landmarks."""
    z_mm = scan.volume.z_mm
    bottom, top = scan.landmarks.get("thyroid_bottom"), scan.landmarks.get("thyroid_top")
    low, high = z_mm[0] if bottom is None else bottom, z_mm[-1] if top is None else top
    if None in (bottom, top) and high - low > _MAX_THYROID_LENGTH_MM:
        return
    slice_indices = np.flatnonzero((z_mm >= low - 1) & (z_mm <= high + 1))
    for slice_index, centre in zip(
        slice_indices, _interpolate_centreline(spine, z_mm[slice_indices]), strict=True
    ):
        hu, (y, x) = scan.volume.hu[slice_index], _compute_offsets_mm(mask, centre)
        airway = (hu < -500) & (np.abs(x) < 16) & (y < -12) & (y > -55)
        components, count = ndimage.label(airway)
        if count:
            trachea = components == np.bincount(components[airway]).argmax()
            y, x = _compute_offsets_mm(mask, np.array(ndimage.center_of_mass(trachea)))
            is_not_posterior = (np.abs(x) > 8) | (y < 0)
            ellipse = np.hypot((y + 1) / 17, x / 25) < 1
            mask[slice_index][ellipse & is_not_posterior & (hu > 30) & (hu < 280)] = MASK_LABELS["thyroid"]


def _draw_brain(mask: Mask, scan: LabelledScan) -> dict[str, float]:
    """Label the largest soft-tissue component above the dens, and return its boundaries in view."""
    z_mm, dens_mm = scan.volume.z_mm, scan.landmarks.get("dens_top", np.inf)
    slice_indices = np.flatnonzero(z_mm > dens_mm + 4)
    if len(slice_indices) < 2 or z_mm[-1] < dens_mm + 35:
        return {}
    hu, spacing_mm = scan.volume.hu[slice_indices], (np.diff(z_mm).mean(), PIXEL_MM, PIXEL_MM)
    soft = (ndimage.uniform_filter(hu, (1, 3, 3)) > -25) & (hu < 110)
    components, count = ndimage.label(ndimage.distance_transform_edt(soft, spacing_mm) > 9)
    if not count:
        return {}
    core = components == np.bincount(components[components > 0]).argmax()
    brain = soft & (ndimage.distance_transform_edt(~core, spacing_mm) < 11)
    mask[slice_indices] = np.where(brain, MASK_LABELS["brain"], mask[slice_indices])
    brain_z_mm = z_mm[slice_indices][brain.any(axis=(1, 2))]
    boundaries = {"brain_bottom": brain_z_mm[0], "brain_top": brain_z_mm[-1]}
    return {name: float(z) for name, z in boundaries.items() if z < z_mm[-1]}
