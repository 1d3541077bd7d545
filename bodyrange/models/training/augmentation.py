"""Data augmentation for the read-out network.

Simulates other bodies, poses, scanners and protocols from a real scan, synthesizes non-anatomical
objects, and extracts arm cross-sections from trunk scans (scans of an arm alone are rare).
"""

from dataclasses import dataclass, replace
from functools import cache

import numpy as np
from numpy.typing import NDArray
from scipy import ndimage

from bodyrange.models.array_types import Doubles, Floats
from bodyrange.models.features.patient import GRID_STEP, compute_patient_mask
from bodyrange.models.labelled_scan import LabelledScan
from bodyrange.models.numerics.jit import compile_kernel
from bodyrange.models.volume import AIR_HU, MAX_HU, PIXEL_MM, Volume, select_slice_indices

SliceArray = Floats
"""``[z, y, x]`` in HU."""

_ARM_HALF_WIDTH_PIXELS = 50
"""Distance from an arm's centre to the edge of its crop."""
_ARM_COORDINATE_RANGES = {"down": (-0.25, 0.85), "up": (1.15, 2.0)}
"""Body coordinates at which the arms are clear of the shoulders, by arm position."""
_MIN_ARM_OFFSET_MM = {"down": 150.0, "up": 85.0}
_ARM_AREA_RANGE_MM2 = (500, 7000)
_MIN_ARM_SLICES = 6

_CHILD_PROBABILITY, _CHILD_SCALE_RANGE = 0.06, (0.45, 0.75)
_EXTREME_SIZE_PROBABILITY, _EXTREME_SCALE_RANGE = 0.11, (0.7, 1.3)


@dataclass(frozen=True)
class AugmentationParams:
    """How a simulated scan differs from its source.

    The defaults change only the phase of the sampling grid.
    """

    scale: float = 1.0
    """In-plane magnification."""
    aspect: float = 1.0
    bulge: float = 0.0
    """Radial distortion. Above 0, the outer layers grow more than the core, as with obesity."""
    roll_degrees: float = 0.0
    """Rotation about the body's long axis."""
    tilt_degrees: tuple[float, float] = (0.0, 0.0)
    """Tilt of the slices' y and x axes out of the axial plane."""
    is_mirrored: bool = False
    thickness_mm: float = 0.0
    fat_mm: float = 0.0
    """Thickness of an added layer of subcutaneous fat."""
    contrast_gain: float = 1.0
    """Gain on the contrast enhancement of soft tissue."""
    bone_gain: float = 1.0
    offset_hu: float = 0.0
    sharpness: float = 0.0
    """Unsharp masking above 0, blur below."""
    noise_hu: float = 0.0
    has_metal: bool = False
    has_couch: bool = False
    """Whether to add a table, on any side, that is thick enough to be mistaken for the patient."""
    field_mm: float = np.inf
    """The diameter of the field of view."""
    is_square_field: bool = False
    """Whether the field of view is square instead of circular."""
    field_centre_mm: tuple[float, float] = (0.0, 0.0)
    """Offset (y, x) of the field of view from the body's centre."""


def sample_body_scale(rng: np.random.Generator, adult_spread: float) -> float:
    """Sample a body's magnification: mostly log-normal with σ = ``adult_spread``, or extreme, or a child's."""
    category = rng.random()
    if category < _CHILD_PROBABILITY:
        return rng.uniform(*_CHILD_SCALE_RANGE)
    if category < _CHILD_PROBABILITY + _EXTREME_SIZE_PROBABILITY:
        return rng.uniform(*_EXTREME_SCALE_RANGE)
    return float(np.exp(rng.normal(0, adult_spread)))


def crop_to_patient(volume: Volume) -> Volume:
    """Crop ``volume`` in-plane to a box centred on the patient, as ``reslice_augmented`` requires."""
    patient_mask = compute_patient_mask(volume.hu)
    hu = volume.hu
    for axis in (1, 2):
        counts = patient_mask.sum(axis=(0, 3 - axis))
        occupied_indices = GRID_STEP * np.flatnonzero(counts)
        centre = round(GRID_STEP * np.average(np.arange(len(counts)), weights=counts))
        half_width = max(centre - occupied_indices[0], occupied_indices[-1] - centre) + 2 * GRID_STEP
        padding = [(half_width, half_width) if a == axis else (0, 0) for a in range(3)]
        hu = np.pad(hu, padding, constant_values=AIR_HU).take(
            np.arange(centre, centre + 2 * half_width), axis
        )
    return Volume.from_axial_slices(hu, volume.z_mm)


def reslice_augmented(
    volume: Volume, z_mm: Doubles, params: AugmentationParams, rng: np.random.Generator
) -> SliceArray:
    """Resample ``volume`` at the positions ``z_mm`` with the geometric transforms in ``params``."""
    roll = np.radians(params.roll_degrees)
    rotation = np.array([[np.cos(roll), -np.sin(roll)], [np.sin(roll), np.cos(roll)]])
    tilt = np.radians(params.tilt_degrees)
    stretch = params.scale * np.array([params.aspect, 1 / params.aspect]) / np.cos(tilt)
    extent = (
        np.array(volume.hu.shape[1:]) * stretch * (1 + max(params.bulge, 0)) + 2 * params.fat_mm / PIXEL_MM
    )
    shape = np.hypot(*(rotation * extent[:, None])).astype(int) + rng.integers(2, 2 + 2 * GRID_STEP, 2)
    to_source = rotation / stretch[:, None] * np.array([1, -1 if params.is_mirrored else 1])
    depths_mm = np.array([-1, 0, 1]) * params.thickness_mm / 3 if params.thickness_mm else np.zeros(1)
    out = np.zeros((len(z_mm), *shape), np.float32)
    step_mm = np.diff(volume.z_mm).mean()
    for depth_mm in depths_mm:
        slice_indices = np.interp(z_mm + depth_mm, volume.z_mm, np.arange(len(volume.z_mm)))
        _add_warped_slices(
            volume.hu, slice_indices, to_source, np.tan(tilt) * PIXEL_MM / step_mm, params.bulge, out
        )
    out /= len(depths_mm)
    return out


def add_limb_pair(
    body: SliceArray, limb: SliceArray, rng: np.random.Generator, *, without_body: bool = False
) -> SliceArray:
    """Paste ``limb`` and its mirror image on either side of ``body``.

    With ``without_body``, the result contains only the two limbs, next to each other.
    """
    occupied_columns = [np.flatnonzero((image > -300).any(axis=(0, 1))) for image in (body, limb)]
    if not (len(occupied_columns[0]) and len(occupied_columns[1])):
        return body
    limb = limb[:, :, occupied_columns[1][0] : occupied_columns[1][-1] + 1]
    gap = int(rng.integers(-4, 16))
    body_half_width = 0 if without_body else int(np.abs(occupied_columns[0] - body.shape[2] / 2).max())
    height = max(body.shape[1], limb.shape[1] + 40)
    width = max(body.shape[2], 2 * (body_half_width + max(gap, 0) + limb.shape[2] + GRID_STEP))
    out = np.full((len(body), height, width), AIR_HU, np.float32)
    top = (height - limb.shape[1]) // 2 + int(rng.integers(-20, 21))
    placements = [
        (limb, top, width // 2 + body_half_width + gap),
        (limb[:, :, ::-1], top, width // 2 - body_half_width - gap - limb.shape[2]),
    ]
    if not without_body:
        placements.append((body, (height - body.shape[1]) // 2, (width - body.shape[2]) // 2))
    for image, y, x in placements:
        window = out[:, y : y + image.shape[1], x : x + image.shape[2]]
        np.maximum(window, image, out=window)
    return out


def simulate_acquisition(
    hu: SliceArray, params: AugmentationParams, rng: np.random.Generator
) -> NDArray[np.int16]:
    """Apply the intensity, noise and field-of-view effects in ``params``. Overwrites ``hu``."""
    y, x = (PIXEL_MM * (np.arange(size, dtype=np.float32) - size / 2) for size in hu.shape[1:])
    y = y[:, None]
    if params.fat_mm:
        _add_fat(hu, params.fat_mm)
    if params.has_couch:
        _add_couch(np.rot90(hu, rng.choice([0, 0, 0, 0, 1, 2, 2, 3]), (1, 2)), rng)
    if params.contrast_gain != 1 or params.bone_gain != 1 or params.offset_hu:
        enhanced_hu = 45 + 155 * params.contrast_gain
        input_hu = [AIR_HU, -200, 45, 200, 500, MAX_HU]
        output_hu = [
            AIR_HU,
            -200,
            45,
            enhanced_hu,
            max(500 * params.bone_gain, enhanced_hu + 60),
            MAX_HU * params.bone_gain,
        ]
        lookup_table = (
            np.interp(np.arange(AIR_HU, MAX_HU + 1), input_hu, output_hu).astype(np.float32)
            + params.offset_hu
        )
        hu = lookup_table.take((hu - AIR_HU).astype(np.intp), mode="clip")
    if params.has_metal:
        hu += simulate_metal_artefacts(y, x, rng) * (hu > -900)
    if params.sharpness:
        inner = hu[:, 1:-1, 1:-1]
        neighbour_mean = (hu[:, :-2, 1:-1] + hu[:, 2:, 1:-1] + hu[:, 1:-1, :-2] + hu[:, 1:-1, 2:]) / 4
        inner += np.float32(params.sharpness) * (inner - neighbour_mean)
    if params.noise_hu:
        for image, start in zip(hu, rng.integers(0, 1 << 20, len(hu)), strict=True):
            image += np.float32(params.noise_hu) * _get_noise_buffer()[start : start + image.size].reshape(
                image.shape
            )
    y, x = y - params.field_centre_mm[0], x - params.field_centre_mm[1]
    rows, columns = np.abs(y[:, 0]) < params.field_mm / 2, np.abs(x) < params.field_mm / 2
    if params.is_square_field and rows.any() and columns.any():
        hu = hu[:, rows][:, :, columns]
    elif np.isfinite(params.field_mm):
        hu[:, np.hypot(y, x) > params.field_mm / 2] = AIR_HU
    return np.clip(hu, AIR_HU, MAX_HU).astype(np.int16)


@cache
def _get_noise_buffer() -> Floats:
    return np.random.default_rng(0).standard_normal(1 << 21, np.float32)


def _add_couch(hu: SliceArray, rng: np.random.Generator) -> None:
    """Add a table top below the last row of the body, in place."""
    occupied_rows = np.flatnonzero((hu > -300).any(axis=(0, 2)))
    if len(occupied_rows):
        slab = hu[:, max(occupied_rows[-1] - rng.integers(0, 4), 0) :][:, : rng.integers(2, 14)]
        np.maximum(slab, rng.uniform(-500, 300), out=slab)


def _add_fat(hu: SliceArray, depth_mm: float) -> None:
    """Add a fat layer of ``depth_mm`` around the body, in place. Computed at half resolution."""
    for image in hu:
        body = ndimage.binary_opening(ndimage.binary_fill_holes(image[::2, ::2] > -300), iterations=2)
        if body.any():
            outside_mm = 2 * PIXEL_MM * (ndimage.distance_transform_edt(~body) - 3 * body)
            outside_mm = ndimage.uniform_filter(outside_mm.repeat(2, 0).repeat(2, 1), 3)
            outside_mm = outside_mm[: len(image), : image.shape[1]]
            layer = np.interp(outside_mm, [depth_mm - 3, depth_mm - 1, depth_mm + 2], [-105, -40, AIR_HU])
            layer_mask = (outside_mm > -9) & (outside_mm < depth_mm + 2)
            image[layer_mask] = layer[layer_mask]


def simulate_metal_artefacts(y: SliceArray, x: SliceArray, rng: np.random.Generator) -> SliceArray:
    """Return the HU to add for one or two implants and their streak artefacts.

    ``y`` (a column vector) and ``x`` are pixel coordinates in mm from the image centre.
    """
    artefact_hu = np.zeros((len(y), len(x)), np.float32)
    for _ in range(rng.integers(1, 3)):
        dy, dx = y - np.float32(rng.normal(0, 0.3 * y.max())), x - np.float32(rng.normal(0, 0.35 * x.max()))
        radius_mm, distance_mm = rng.uniform(4, 16), np.hypot(dy, dx)
        angles = np.linspace(-np.pi, np.pi, 121)
        streaks = np.interp(np.arctan2(dy, dx), angles, np.tile(rng.normal(0, 350, 60), 3)[:121])
        artefact_hu += np.where(
            distance_mm < radius_mm, 4000, streaks * radius_mm / (distance_mm + radius_mm)
        )
    return artefact_hu


@compile_kernel
def _add_warped_slices(
    hu: NDArray[np.int16],
    slice_indices: Doubles,
    to_source: Doubles,
    slope: Doubles,
    bulge: float,
    out: SliceArray,
) -> None:
    """Add to ``out`` bilinear samples from the source slices nearest to each tilted plane."""
    depth, height, width = hu.shape
    for k in range(len(slice_indices)):
        for i in range(out.shape[1]):
            for j in range(out.shape[2]):
                v, u = i - out.shape[1] / 2, j - out.shape[2] / 2
                y, x = to_source[0, 0] * v + to_source[0, 1] * u, to_source[1, 0] * v + to_source[1, 1] * u
                shrink = 1 - bulge * min(4 * (y * y / height**2 + x * x / width**2), 1.0) / (1 + bulge)
                z = int(min(max(slice_indices[k] + slope[0] * y + slope[1] * x + 0.5, 0), depth - 1))
                y, x = y * shrink + height / 2, x * shrink + width / 2
                value = float(AIR_HU)
                if 0 <= y < height - 1 and 0 <= x < width - 1:
                    r, c, s = np.uint32(y), np.uint32(x), np.uint32(z)
                    upper = hu[s, r, c] + (x - c) * (hu[s, r, c + 1] - hu[s, r, c])
                    lower = hu[s, r + 1, c] + (x - c) * (hu[s, r + 1, c + 1] - hu[s, r + 1, c])
                    value = upper + (y - r) * (lower - upper)
                out[k, i, j] += value


def synthesize_object(rng: np.random.Generator) -> Floats:
    """Return one ``[y, x]`` slice in HU: a round or square phantom with inserts, or a random texture."""
    size = int(rng.integers(60, 230))
    y, x = np.ogrid[-1 : 1 : size * 1j, -1 : 1 : size * 1j]

    def make_superellipse(centre: Doubles, radius: float) -> NDArray[np.bool_]:
        power, aspect = rng.choice([2, 2, 2, 4, 30]), rng.choice([1, rng.uniform(0.5, 1)])
        return (
            np.abs((y - centre[0]) / radius / aspect) ** power + np.abs((x - centre[1]) / radius) ** power < 1
        )

    def sample_material_hu() -> float:
        values = [0, 0, rng.uniform(-120, 150), rng.uniform(-120, 150), rng.uniform(-1000, 1500)]
        return float(rng.choice(values))

    radius = rng.uniform(0.5, 1.0)
    object_mask = make_superellipse(np.zeros(2), radius)
    hu = np.full((size, size), sample_material_hu(), np.float32)
    if rng.random() < 0.3:
        hu[~ndimage.binary_erosion(object_mask, iterations=int(rng.integers(1, 6)))] = rng.uniform(80, 1200)
    for _ in range(rng.choice([0, 0, 1, 2, 4, 8, 20])):
        hu[make_superellipse(rng.uniform(-0.6, 0.6, 2) * radius, rng.uniform(0.03, 0.4) * radius)] = (
            sample_material_hu()
        )
    if rng.random() < 0.3:
        texture = ndimage.gaussian_filter(rng.standard_normal(hu.shape), rng.choice([0, 0, 1, 2, 5, 10]))
        hu += texture / texture.std() * np.exp(rng.uniform(np.log(20), np.log(1000)))
        object_mask |= rng.random() < 0.5
    hu[~object_mask] = AIR_HU
    return ndimage.gaussian_filter(hu, 0.5)


def extract_arm_scans(scan: LabelledScan) -> list[LabelledScan]:
    """Extract the arm cross-sections of a trunk scan.

    Returns:
        Two scans, one with the surrounding tissue and one without, or an empty list if there are too
        few cross-sections.
    """
    if scan.arms not in _ARM_COORDINATE_RANGES or not scan.trunk_z:
        return []
    slice_indices, (low, high) = select_slice_indices(scan.volume.z_mm, 8), _ARM_COORDINATE_RANGES[scan.arms]
    coordinates = scan.compute_coordinates(scan.volume.z_mm[slice_indices])
    images = scan.volume.hu[slice_indices[(coordinates > low) & (coordinates < high)]]
    arms = np.array([arm for image in images for arm in _find_arms(image, _MIN_ARM_OFFSET_MM[scan.arms])])
    if len(arms) < _MIN_ARM_SLICES:
        return []
    arm = LabelledScan(scan.name, scan.patient, scan.volume, limb="forearm")
    return [
        replace(arm, volume=Volume.from_axial_slices(arms[:, variant], 8.0 * np.arange(len(arms))))
        for variant in (0, 1)
    ]


def _find_arms(image: NDArray[np.int16], min_offset_mm: float) -> list[list[NDArray[np.int16]]]:
    """Find connected components of muscle that contain bone and are far from the midline."""
    image = np.pad(image, _ARM_HALF_WIDTH_PIXELS, constant_values=AIR_HU)
    tissue_mask = ndimage.binary_opening(image > -25, iterations=2)
    components, count = ndimage.label(tissue_mask)
    midline_x, arms = ndimage.center_of_mass(image > -300)[1] if count else 0, []
    for component_id, (rows, columns) in enumerate(ndimage.find_objects(components), 1):
        y, x = (rows.start + rows.stop) // 2, (columns.start + columns.stop) // 2
        crop = np.s_[
            y - _ARM_HALF_WIDTH_PIXELS : y + _ARM_HALF_WIDTH_PIXELS,
            x - _ARM_HALF_WIDTH_PIXELS : x + _ARM_HALF_WIDTH_PIXELS,
        ]
        hu, component = image[crop], components[crop] == component_id
        is_lateral = PIXEL_MM * abs(x - midline_x) > min_offset_mm
        if (
            is_lateral
            and _ARM_AREA_RANGE_MM2[0] < PIXEL_MM**2 * component.sum() < _ARM_AREA_RANGE_MM2[1]
            and hu[component].max() > 350
        ):
            distances = ndimage.distance_transform_edt(~component)
            arm_mask = (distances < 10) & (
                distances < ndimage.distance_transform_edt(component | ~tissue_mask[crop])
            )
            arms.append([hu, np.where(arm_mask, hu, AIR_HU)])
    return arms
