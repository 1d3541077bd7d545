"""The locator's training volumes, in which each voxel has a tissue and a quantized intensity.

A lookup table over these codes turns a volume into CT or into any MR contrast. Structures that MR shows
and CT hardly does (discs, spinal fluid, grey and white matter, prone breasts) are drawn by rule.
"""

from dataclasses import dataclass, replace
from enum import IntEnum, auto

import numpy as np
from numpy.typing import NDArray
from scipy import ndimage

from bodyrange.models.anatomy import LANDMARKS
from bodyrange.models.array_types import Doubles, Floats
from bodyrange.models.labelled_scan import LabelledMr
from bodyrange.models.locator.grid import resample_to_grid
from bodyrange.models.training.atlas.subjects import MASK_LABELS, Subject
from bodyrange.models.training.augmentation import synthesize_object
from bodyrange.models.volume import AIR_HU, PIXEL_MM

SOURCE_MM = 3.0
_BONE_BINS_HU = [180, 205, 230, 260, 300, 350, 400, 475, 550, 650, 800, 1000, 1250, 1500]
BIN_HU = np.array([*range(-1000, -200, 100), *range(-200, -120, 40), *range(-120, 180, 12), *_BONE_BINS_HU])
"""The HU of each intensity bin. Real MR uses the same number of bins for the root of its magnitude."""
BIN_COUNT = len(BIN_HU)

_IN_PLANE = ndimage.generate_binary_structure(2, 1)[None]
_SPINE_LEVELS = 0.2, 0.55, 0.9, 1.1, 1.25
_BODY_RADII_MM, _CANAL_OFFSETS_MM = (20, 18, 13, 9, 8), (25, 25, 21, 16, 15)
"""At ``_SPINE_LEVELS``: the radius of a vertebral body, and the distance from its centre to the canal's."""
_CONUS_LEVEL = 0.54
_ARM_LEVELS = {"down": (-0.35, 0.9), "up": (1.1, 2.0)}
_MIN_ARM_OFFSET_MM = {"down": 140.0, "up": 85.0}
_BREAST_LEVEL = 0.79

Mask = NDArray[np.bool_]


class Tissue(IntEnum):
    """The classes of voxels. ``OTHER`` takes its MR brightness from its HU alone."""

    NOT_IMAGED = 0
    BACKGROUND = auto()
    OTHER = auto()
    BONE = auto()
    JOINT = auto()
    DISC = auto()
    FLUID = auto()
    GREY_MATTER = auto()
    WHITE_MATTER = auto()
    GLAND = auto()
    LIVER = auto()
    SPLEEN = auto()
    KIDNEYS = auto()
    PANCREAS = auto()
    HEART = auto()
    BLADDER = auto()
    ARM = auto()
    ARM_BONE = auto()


@dataclass(frozen=True)
class Source:
    """One volume ``[z, y, x]`` in voxels of ``SOURCE_MM``. Its outermost voxels extend to infinity."""

    person: str
    kind: str
    """``ct``, ``mr``, ``breast`` (a CT with drawn prone breasts) or ``object``."""
    tissues: NDArray[np.uint8]
    bins: NDArray[np.uint8]
    profile: Doubles
    """``[z, 3]``: the body coordinate, and the y and x index of the spine. NaN where unknown."""
    level_spread: float = 0.02
    """The standard deviation of the body coordinates' error."""


def build_ct_source(subject: Subject) -> Source | None:
    """Return the source of a CT scan, or None if it has no body coordinates and is not of an arm."""
    scan = subject.scan
    is_arm = scan.limb is not None and "arm" in scan.limb
    if not scan.trunk_z and not is_arm:
        return None
    z_mm = np.arange(scan.volume.z_mm[0], scan.volume.z_mm[-1] + 1e-6, SOURCE_MM)
    indices = [np.interp(z_mm, scan.volume.z_mm, np.arange(len(scan.volume.z_mm)))]
    indices += [np.arange(0, count - 1, SOURCE_MM / PIXEL_MM) for count in scan.volume.hu.shape[1:]]
    hu = _interpolate_axes(scan.volume.hu, indices)
    organs = subject.mask[np.ix_(*(np.rint(axis).astype(int) for axis in indices))]
    profile = np.full((len(z_mm), 3), np.nan)
    if scan.trunk_z:
        profile[:, 0] = scan.compute_coordinates(z_mm)
    body = _find_body(hu)
    tissues = np.where(body, Tissue.OTHER, Tissue.BACKGROUND).astype(np.uint8)
    _draw_bones(tissues, hu, profile[:, 0])
    for tissue in Tissue:
        if tissue.name.lower() in MASK_LABELS:
            tissues[(organs == MASK_LABELS[tissue.name.lower()]) & (hu > -30)] = tissue
    _draw_brain(tissues, hu, organs == MASK_LABELS["brain"])
    if len(subject.spine):
        profile[:, 1:] = subject.interpolate_spine(z_mm) * PIXEL_MM / SOURCE_MM
        _draw_spine(tissues, hu, profile, z_mm, subject.spine[:, 1])
    arms = body if is_arm else _find_arms(hu, body, profile[:, 0], scan.arms)
    tissues[arms] = np.where(tissues[arms] == Tissue.BONE, Tissue.ARM_BONE, Tissue.ARM)
    return _add_border(Source(scan.patient, "ct", tissues, _quantize_hu(hu), profile))


def build_mr_source(scan: LabelledMr) -> Source:
    """Return the source of a real MR volume."""
    grid = resample_to_grid([scan.volume], SOURCE_MM)
    roots = np.sqrt(np.clip(grid.values / np.quantile(grid.values[grid.is_imaged], 0.998), 0, 1))
    background, signal = np.quantile(roots[grid.is_imaged], [0.03, 0.9])
    is_bright = ndimage.uniform_filter(roots, 3) > min(
        background + 0.25 * (signal - background), 0.6 * signal
    )
    tissues = np.where(ndimage.binary_closing(is_bright, iterations=3), Tissue.OTHER, Tissue.BACKGROUND)
    tissues[is_bright] = Tissue.OTHER
    centre = (scan.volume.corners_mm.mean(axis=0)[::-1] - grid.origin_mm) / SOURCE_MM
    profile = np.empty((len(roots), 3))
    profile[:, 0] = scan.compute_coordinates(grid.origin_mm[0] + SOURCE_MM * np.arange(len(roots)))
    profile[:, 1:] = centre[1:] - np.array(scan.centre_offset_mm) / SOURCE_MM
    bins = np.rint(roots * (BIN_COUNT - 1)).astype(np.uint8)
    tissues = (tissues * grid.is_imaged).astype(np.uint8)
    return _add_border(Source(scan.person, "mr", tissues, bins, profile, scan.level_spread))


def synthesize_object_source(rng: np.random.Generator) -> Source:
    """Return a phantom or a texture: a drawn section, extruded or tapered along a random axis."""
    section = ndimage.zoom(synthesize_object(rng), rng.uniform(0.35, 0.67), order=1)
    length = int(rng.integers(20, 90))
    sizes = np.sqrt(1 - rng.choice([0, 0.5, 0.97]) * np.linspace(-1, 1, length) ** 2)
    centre = np.array(section.shape) / 2
    hu = np.array(
        [
            ndimage.affine_transform(section, [1 / size] * 2, centre * (1 - 1 / size), order=1, cval=AIR_HU)
            for size in sizes
        ]
    )
    if rng.random() < 0.25:
        hu += (
            (hu > -900)
            * rng.uniform(30, 400)
            * _make_smooth_noise(hu.shape, float(rng.choice([0, 1, 2, 4])), rng)
        )
    hu = np.pad(hu, [(int(rng.choice([0, 3])),), (2,), (2,)], constant_values=AIR_HU)
    hu = np.moveaxis(hu, 0, rng.choice([0, 0, 0, 1, 2]))
    tissues = np.where(hu > -900, Tissue.OTHER, Tissue.BACKGROUND).astype(np.uint8)
    return _add_border(Source("", "object", tissues, _quantize_hu(hu), np.full((len(hu), 3), np.nan)))


def add_prone_breasts(source: Source, rng: np.random.Generator) -> Source | None:
    """Return ``source`` with two pendulous breasts drawn on it, or None if it does not show the chest."""
    levels = source.profile[:, 0]
    if not (levels[0] < _BREAST_LEVEL - 0.12 and levels[-1] > _BREAST_LEVEL + 0.12):
        return None
    if np.isnan(source.profile).any():
        return None
    padding = [(0, 0), (40, 0), (0, 0)]
    tissues = np.pad(source.tissues, padding, constant_values=Tissue.BACKGROUND)
    tissues[[0, -1]] = Tissue.NOT_IMAGED
    bins, profile = np.pad(source.bins, padding), source.profile + np.array([0, 40, 0])
    row = int(np.searchsorted(levels, _BREAST_LEVEL + rng.uniform(-0.03, 0.03)))
    radii = rng.uniform([45, 45, 35], [85, 130, 65]) / SOURCE_MM
    lateral, density = rng.uniform(75, 105) / SOURCE_MM, rng.uniform(0.2, 1.0)
    texture = _make_smooth_noise(tissues.shape, rng.uniform(0.7, 2), rng)
    z, y, x = np.ogrid[tuple(map(slice, tissues.shape))]
    for column in np.rint(profile[row, 2] + np.array([-lateral, lateral])).astype(int):
        skin = np.argmax(tissues[row, :, column] > Tissue.BACKGROUND) + 6
        distances = np.sqrt(
            ((z - row) / radii[0]) ** 2
            + (np.minimum(y - skin, 0) / radii[1]) ** 2
            + ((x - column) / radii[2]) ** 2
        )
        is_breast = (tissues == Tissue.BACKGROUND) & (y < skin + 12) & (distances < 1)
        is_gland = is_breast & (distances < 0.85) & (y < skin) & (distances + 0.25 * texture < density)
        tissues[is_breast], bins[is_breast] = Tissue.OTHER, _quantize_hu(np.array(-100))
        tissues[is_gland], bins[is_gland] = Tissue.GLAND, _quantize_hu(np.array(30))
    return replace(source, kind="breast", tissues=tissues, bins=bins, profile=profile)


def _quantize_hu(hu: NDArray) -> NDArray[np.uint8]:
    return np.searchsorted((BIN_HU[1:] + BIN_HU[:-1]) / 2, hu).astype(np.uint8)


def _make_smooth_noise(shape: tuple[int, ...], sigma: float, rng: np.random.Generator) -> Floats:
    noise = ndimage.gaussian_filter(rng.standard_normal(shape, np.float32), sigma)
    return noise / noise.std()


def _interpolate_axes(array: NDArray, indices: list[Doubles]) -> Floats:
    """Interpolate ``array`` linearly at the fractional ``indices`` of each axis."""
    for axis, positions in enumerate(indices):
        lower = positions.astype(int)
        fractions = (positions - lower).astype(np.float32).reshape(-1, *[1] * (array.ndim - 1 - axis))
        upper = array.take(lower + 1, axis, mode="clip")
        array = (1 - fractions) * array.take(lower, axis) + fractions * upper
    return array


def _add_border(source: Source) -> Source:
    """Pad by one voxel: with background where the body ends inside the image, and otherwise as not imaged."""
    tissues = np.pad(source.tissues, 1, constant_values=Tissue.BACKGROUND)
    for axis in range(3):
        for end in (0, -1):
            is_cut = (source.tissues.take(end, axis) > Tissue.BACKGROUND).mean() > 0.02
            if is_cut or source.kind == "mr" or (axis == 0 and source.kind == "ct"):
                np.moveaxis(tissues, axis, 0)[end] = Tissue.NOT_IMAGED
    profile = np.pad(source.profile, [(1, 1), (0, 0)], "edge") + np.array([0, 1, 1])
    return replace(source, tissues=tissues, bins=np.pad(source.bins, 1, "edge"), profile=profile)


def _find_holes(mask: Mask, max_area_mm2: float) -> Mask:
    """Return the regions outside ``mask`` that are smaller than ``max_area_mm2`` within their slice."""
    components, _ = ndimage.label(~mask, np.pad(_IN_PLANE, [(1, 1), (0, 0), (0, 0)]))
    return ~mask & (np.bincount(components.ravel()) * SOURCE_MM**2 < max_area_mm2)[components]


def _find_body(hu: Floats) -> Mask:
    """Return the patient, with the lungs and without the couch."""
    solid = ndimage.binary_opening(hu > -300, _IN_PLANE, iterations=2)
    filled = np.array([ndimage.binary_fill_holes(image) for image in solid])
    return filled | (ndimage.binary_dilation(filled, _IN_PLANE, iterations=2) & (hu > -700))


def _draw_bones(tissues: NDArray[np.uint8], hu: Floats, levels: Doubles) -> None:
    """Label dense tissue with the marrow that it encloses, and the cartilage and fluid of the leg joints."""
    is_body = tissues == Tissue.OTHER
    bone, is_leg = ndimage.binary_closing(hu > 170, _IN_PLANE), levels < -0.15
    # The cortex near the knee and the ankle is too thin to reach that threshold.
    bone[is_leg] = ndimage.binary_closing(hu[is_leg] > 115, _IN_PLANE, iterations=2)
    bone |= np.where(is_leg[:, None, None], _find_holes(bone, 4500), _find_holes(bone, 900))
    joints = [LANDMARKS[name].coordinate for name in ("ankle", "knee")]
    is_near_joint = np.abs(levels[:, None] - joints).min(axis=1) < 0.06
    tissues[ndimage.binary_dilation(bone) & is_body & is_near_joint[:, None, None] & (hu > 0)] = Tissue.JOINT
    tissues[bone & is_body & (hu > -200)] = Tissue.BONE


def _draw_brain(tissues: NDArray[np.uint8], hu: Floats, brain: Mask) -> None:
    """Divide the brain into fluid, grey and white matter by depth, with noise in place of the gyri."""
    if not brain.any():
        return
    depths_mm = ndimage.distance_transform_edt(brain, SOURCE_MM)[brain]
    depths_mm += 5 * _make_smooth_noise(hu.shape, 1.0, np.random.default_rng(0))[brain]
    is_fluid = (depths_mm < 3) | (ndimage.uniform_filter(hu, 3)[brain] < np.median(hu[brain]) - 14)
    tissues[brain] = np.select(
        [is_fluid, depths_mm < 13], [Tissue.FLUID, Tissue.GREY_MATTER], Tissue.WHITE_MATTER
    )


def _draw_spine(
    tissues: NDArray[np.uint8], hu: Floats, profile: Doubles, z_mm: Doubles, vertebrae_mm: Doubles
) -> None:
    """Draw the vertebral bodies, the discs, and the canal with its fluid and cord."""
    y_mm, x_mm = (SOURCE_MM * index for index in np.ogrid[: hu.shape[1], : hu.shape[2]])
    slopes = np.gradient(ndimage.gaussian_filter1d(SOURCE_MM * profile[:, 1], 5), z_mm)
    for row in np.flatnonzero((z_mm > vertebrae_mm[0] - 15) & (z_mm < vertebrae_mm[-1] + 45)):
        level, image = profile[row, 0], tissues[row]
        y, x = y_mm - SOURCE_MM * profile[row, 1], x_mm - SOURCE_MM * profile[row, 2]
        radius_mm = np.interp(level, _SPINE_LEVELS, _BODY_RADII_MM)
        if z_mm[row] < vertebrae_mm[-1] + 8:
            # A disc is perpendicular to the centreline, midway between two vertebrae.
            counts = np.interp(z_mm[row] + slopes[row] * y, vertebrae_mm, np.arange(len(vertebrae_mm)))
            is_column = (np.hypot(y, x / 1.2) < radius_mm) & (hu[row] > 20)
            image[is_column] = Tissue.BONE
            image[is_column & (np.abs(counts % 1 - 0.5) < 0.14) & (hu[row] < 400)] = Tissue.DISC
        distances_mm = np.hypot(y - np.interp(level, _SPINE_LEVELS, _CANAL_OFFSETS_MM), x / 1.25)
        is_soft = (hu[row] > -40) & (hu[row] < 150) & (image != Tissue.DISC)
        image[is_soft & (distances_mm < 8.5)] = Tissue.FLUID
        if level > _CONUS_LEVEL:
            image[is_soft & (distances_mm < 4)] = Tissue.WHITE_MATTER


def _find_arms(hu: Floats, body: Mask, levels: Doubles, position: str) -> Mask:
    """Return the lateral structures with a bone that come apart from the trunk when it is eroded."""
    arms = np.zeros_like(body)
    low, high = _ARM_LEVELS.get(position, (0, 0))
    for row in np.flatnonzero((levels > low) & (levels < high) & body.any(axis=(1, 2))):
        depths_mm = ndimage.distance_transform_edt(body[row], SOURCE_MM)
        midline = np.nonzero(body[row])[1].mean()
        for depth_mm in (0, 9, 18, 27, 33):
            components, _ = ndimage.label(depths_mm > depth_mm)
            for index, (_, columns) in enumerate(ndimage.find_objects(components), 1):
                offset_mm = SOURCE_MM * abs((columns.start + columns.stop) / 2 - midline)
                if offset_mm < _MIN_ARM_OFFSET_MM[position] or (core := components == index)[arms[row]].any():
                    continue
                arm = body[row] & (ndimage.distance_transform_edt(~core, SOURCE_MM) < depth_mm + 6)
                if hu[row][arm].max() > 250:
                    arms[row] |= arm
    return arms
