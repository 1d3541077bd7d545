"""Samplers of augmented training data: slabs for the organ network, tubes for the spine network."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray
from scipy.special import expit

from bodyrange.models.anatomy import LANDMARKS, ORGANS, TRUNK_MM, VERTEBRAE
from bodyrange.models.array_types import Doubles, Floats, Indices
from bodyrange.models.atlas import networks
from bodyrange.models.atlas.networks import (
    MAP_NAMES,
    ORGAN_COORDINATE_RANGE,
    ORGAN_PIXEL_MM,
    SPINE_PIXEL_MM,
    SPINE_STEP_MM,
    TUBE_X_MM,
    TUBE_Y_MM,
)
from bodyrange.models.atlas.upright_volume import apply_input_windows
from bodyrange.models.numerics.fixed_point import to_floats
from bodyrange.models.training.atlas.augmentation import (
    SLAB_SLICE_COUNT,
    Pose,
    SamplingLattice,
    add_arms,
    add_fat,
    simulate_scanner,
)
from bodyrange.models.training.atlas.subjects import MASK_LABELS, Subject
from bodyrange.models.training.augmentation import sample_body_scale
from bodyrange.models.volume import AIR_HU, PIXEL_MM

_LANDMARK_COORDINATES = np.array([landmark.coordinate for landmark in LANDMARKS.values()])
_LANDMARK_SPREADS = np.array([landmark.spread_mm for landmark in LANDMARKS.values()]) / TRUNK_MM
_MAP_BOUNDARIES = {
    name: (LANDMARKS[organ.bottom], LANDMARKS[organ.top]) for name, organ in ORGANS.items()
} | {"spine": (LANDMARKS["femoral_head_top"], LANDMARKS["dens_top"])}

TUBE_SLICE_COUNT = 40
_LAST_VERTEBRA_INDEX = len(VERTEBRAE) - 1


@dataclass(frozen=True)
class OrganSample:
    """One augmented slab with its targets. The fields are stacked into batches by name."""

    image: Floats
    levels: Floats
    mask: NDArray[np.uint8]
    valid: Floats
    """``[z, map]``: 1 where ``mask`` is reliable."""
    present: Floats
    """``[z, map]``: 1 where the slice contains the structure."""
    targets: Floats
    """``[z, output]``: the expected per-slice outputs."""
    weights: Floats
    """Loss weights of ``targets``."""


class OrganSampler:
    """Samples slabs, oversampling the body coordinates that few subjects cover."""

    def __init__(self, subjects: Sequence[Subject]) -> None:
        positions = [
            (subject, z_mm, float(coordinate))
            for subject in subjects
            for levels_mm in [np.arange(subject.scan.volume.z_mm[0], subject.scan.volume.z_mm[-1], 10)]
            for z_mm, coordinate in zip(levels_mm, subject.scan.compute_coordinates(levels_mm), strict=True)
            if ORGAN_COORDINATE_RANGE[0] < coordinate < ORGAN_COORDINATE_RANGE[1]
        ]
        coordinates = np.array([coordinate for *_, coordinate in positions])
        density = (np.abs(coordinates[:, None] - coordinates) < 0.05).sum(axis=1)
        importance = np.interp(
            coordinates,
            [-0.2, 0, 0.15, 0.22, 0.35, 0.7, 0.8, 1.15, 1.3],
            [0.5, 1.7, 1.5, 1, 1.5, 1.5, 1, 1, 0.6],
        )
        weights = (
            importance / np.sqrt(density) * [0.35 if subject.scan.limb else 1 for subject, *_ in positions]
        )
        self._positions, self._probabilities = positions, weights / weights.sum()

    def sample(self, shape: tuple[int, int], rng: np.random.Generator) -> OrganSample:
        """Sample one slab with the in-plane ``shape`` in pixels."""
        subject, z_mm, _ = self._positions[rng.choice(len(self._positions), p=self._probabilities)]
        scan, pose = subject.scan, Pose.sample(subject, z_mm, shape, rng)
        hu, mask = pose.lattice.sample_hu(scan.volume.hu), pose.lattice.sample_mask(subject.mask)
        landmarks, coordinates = pose.transform_landmarks(subject), scan.compute_coordinates(pose.z_mm)
        y, x = np.meshgrid(*(ORGAN_PIXEL_MM * (np.arange(n) - n / 2) for n in shape), indexing="ij")

        for name in _augment_organs(hu, mask, rng) if rng.random() < 0.3 else ():
            landmarks = {
                n: z for n, z in landmarks.items() if n not in (ORGANS[name].bottom, ORGANS[name].top)
            }
        if rng.random() < 0.1:
            add_fat(hu, int(rng.integers(2, 9)))
        if rng.random() < 0.15 and coordinates.mean() < 0.9:
            add_arms(hu, y, x, rng)
        contrast_gain = np.exp(rng.uniform(-1.2, 0.7) if rng.random() < 0.3 else rng.normal(0, 0.15))
        hu = simulate_scanner(hu, ORGAN_PIXEL_MM, contrast_gain, rng)
        is_narrow_field = rng.random() < 0.25
        if is_narrow_field:
            distance_outside_mm = _sample_distance_outside_field_mm(y, x, mask, rng)
            hu[:, distance_outside_mm > 0] = AIR_HU
            mask[:, distance_outside_mm > networks.BEYOND_FIELD_MM] = 0
        # Each output voxel covers 2 × 2 input pixels; take its label from a random one.
        mask = mask[:, rng.integers(2) :: 2, rng.integers(2) :: 2]

        noisy_coordinates = _add_coordinate_error(coordinates, 1.7 if is_narrow_field else 1, rng)
        valid, present = (
            _compute_validity(subject, coordinates),
            _compute_presence(mask, pose.z_mm, {} if is_narrow_field else landmarks),
        )
        targets, weights = _build_slice_targets(pose, landmarks, coordinates)
        slice_indices = _select_scanned_slices(pose.z_mm, scan.volume.z_mm, rng)
        hu = hu[slice_indices]
        if len(hu) > 8 and rng.random() < 0.06:
            hu, valid, weights = np.ascontiguousarray(hu[::-1, :, ::-1]), 0 * valid, 0 * weights
            targets[:, networks.UPSIDE_DOWN_OUTPUT], weights[:, networks.UPSIDE_DOWN_OUTPUT] = 1, 1.0
        arrays: list[NDArray] = [
            networks.encode_levels(noisy_coordinates),
            mask,
            valid,
            present,
            targets,
            weights,
        ]
        return OrganSample(
            to_floats(apply_input_windows(hu, SLAB_SLICE_COUNT), networks.FRACTION_BITS),
            *(_pad_to_slab(array[slice_indices]) for array in arrays),
        )


def _pad_to_slab(array: NDArray) -> NDArray:
    padded = np.zeros((SLAB_SLICE_COUNT, *array.shape[1:]), array.dtype)
    padded[: len(array)] = array
    return padded


def _select_scanned_slices(z_mm: Doubles, scan_z_mm: Doubles, rng: np.random.Generator) -> Indices:
    """Return the indices of ``z_mm`` inside the scan, or occasionally a short run of them."""
    indices = np.flatnonzero((z_mm >= scan_z_mm[0] - 2) & (z_mm <= scan_z_mm[-1] + 2))
    count = rng.integers(3, 24) if rng.random() < 0.12 else SLAB_SLICE_COUNT
    return indices[rng.integers(max(len(indices) - count, 0) + 1) :][:count]


def _add_coordinate_error(coordinates: Doubles, error_scale: float, rng: np.random.Generator) -> Doubles:
    """Perturb ``coordinates`` to simulate the error of rigid matching."""
    offset_mm = error_scale * rng.normal(0, 25 if rng.random() < 0.12 else 9)
    return coordinates + offset_mm / TRUNK_MM + rng.normal(0, 0.05) * (coordinates - coordinates.mean())


def _augment_organs(hu: Floats, mask: NDArray[np.uint8], rng: np.random.Generator) -> list[str]:
    """Shift organ densities, add lesions and occasionally remove an organ, in place.

    Returns:
        The removed organs, whose landmarks are no longer valid.
    """
    shifts = rng.normal(0, 18, len(MAP_NAMES) + 1).astype(np.float32)
    shifts[[0, MASK_LABELS["spine"], MASK_LABELS["brain"]]] = 0
    shifts[MASK_LABELS["bladder"]] += 300 * rng.random() * (rng.random() < 0.25)
    hu += shifts[mask] * (hu > -40)
    z, y, x = np.ogrid[: len(hu), : hu.shape[1], : hu.shape[2]]
    for name, density in (("liver", rng.uniform(10, 90)), ("lungs", rng.uniform(-200, 50))):
        organ = mask == MASK_LABELS[name]
        if rng.random() < 0.4 and len(voxel_indices := np.flatnonzero(organ)):
            lesion_centre = np.unravel_index(rng.choice(voxel_indices), hu.shape)
            squared_distances = sum(
                np.float32(axis - centre) ** 2 for axis, centre in zip((z, y, x), lesion_centre, strict=True)
            )
            hu[organ & (squared_distances < rng.uniform(3, 11) ** 2)] = density
    if rng.random() > 0.25:
        return []
    name = str(rng.choice(["kidneys", "kidneys", "spleen"]))
    removed = (mask == MASK_LABELS[name]) & (
        rng.choice([-1, 1]) * (x - hu.shape[2] / 2) > 0 if name == "kidneys" else True
    )
    mask[removed] = 0
    for axis in (1, 2):
        removed |= (
            (np.roll(removed, 1, axis) | np.roll(removed, -1, axis)) & (mask == 0) & (hu < 250) & (hu > -100)
        )
    hu[removed] = np.clip(np.roll(hu, -14, axis=1)[removed], -110, rng.uniform(-90, 40))
    return [name]


def _sample_distance_outside_field_mm(
    y: Doubles, x: Doubles, mask: NDArray[np.uint8], rng: np.random.Generator
) -> Doubles:
    """Return each pixel's distance outside a random field of view: spinal, cardiac or arbitrary."""
    field_type = str(rng.choice(["spine", "spine", "heart", "heart", "any", "any"]))
    width_mm = rng.uniform(*{"spine": (120, 210), "heart": (150, 260), "any": (180, 330)}[field_type])
    centre_mm = rng.normal(0, [25, 55])
    if field_type != "any" and np.any(footprint := (mask == MASK_LABELS[field_type]).any(axis=0)):
        centre_mm = rng.normal([y[footprint].mean(), x[footprint].mean()], 12)
    y, x = np.abs(y - centre_mm[0]), np.abs(x - centre_mm[1])
    return (np.maximum(y, x) if rng.random() < 0.45 else np.hypot(y, x)) - width_mm / 2


def _compute_validity(subject: Subject, coordinates: Doubles) -> Floats:
    valid = np.ones((SLAB_SLICE_COUNT, len(MAP_NAMES)), np.float32)
    for name in subject.unlabelled_maps:
        bottom, top = _MAP_BOUNDARIES[name]
        low = bottom.coordinate - 2.5 * bottom.spread_mm / TRUNK_MM
        valid[:, MAP_NAMES.index(name)] = (coordinates < low) | (
            coordinates > top.coordinate + 2.5 * top.spread_mm / TRUNK_MM
        )
    return valid


def _compute_presence(mask: NDArray[np.uint8], z_mm: Doubles, landmarks: dict[str, float]) -> Floats:
    """Return ``[z, map]`` presence, extended to the landmarks because masks often miss an organ's tip."""
    present = np.array(
        [np.bincount(image.ravel(), minlength=len(MAP_NAMES) + 1)[1:] > 0 for image in mask], np.float32
    )
    for column, organ in zip(present.T, ORGANS.values(), strict=False):
        if column.any():
            low, high = landmarks.get(organ.bottom, np.nan), landmarks.get(organ.top, np.nan)
            first, last = z_mm[column > 0][[0, -1]]
            column[((z_mm >= low) & (z_mm < first)) | ((z_mm <= high) & (z_mm > last))] = 1
    return present


def _build_slice_targets(
    pose: Pose, landmarks: dict[str, float], coordinates: Doubles
) -> tuple[Floats, Floats]:
    targets, weights = np.zeros((2, SLAB_SLICE_COUNT, networks.UPSIDE_DOWN_OUTPUT + 1), np.float32)
    above_mm = pose.stature * (
        pose.z_mm[:, None] - np.array([landmarks.get(name, np.nan) for name in LANDMARKS])
    )
    # For an unlabelled landmark, only slices far from its mean coordinate have a known side.
    deviations = (coordinates[:, None] - _LANDMARK_COORDINATES) / (_LANDMARK_SPREADS + 0.005)
    unlabelled = np.isnan(above_mm)
    targets[:, networks.SIDE_OUTPUTS] = np.where(
        unlabelled, deviations > 0, expit(above_mm / networks.SIDE_SCALE_MM)
    )
    weights[:, networks.SIDE_OUTPUTS] = np.where(
        unlabelled, 0.03 * (np.abs(deviations) > 3), 0.03 + 0.3 * np.exp(-np.abs(above_mm) / 30)
    ) * (np.abs(coordinates[:, None] - _LANDMARK_COORDINATES) < 0.3)
    weights[:, networks.UPSIDE_DOWN_OUTPUT] = 0.15
    return targets, weights


@dataclass(frozen=True)
class SpineSample:
    """One augmented tube along the spine, with its targets."""

    image: Floats
    targets: Floats
    """``[z, output]``, with NaN for outputs that the loss ignores."""


class SpineSampler:
    """Samples tubes along the spine, oversampling the vertebrae that few subjects contain."""

    def __init__(self, subjects: Sequence[Subject]) -> None:
        self._positions = [
            (subject, row) for subject in subjects if len(subject.spine) > 1 for row in subject.spine
        ]
        vertebra_indices = np.array([row[0] for _, row in self._positions], int)
        weights = np.bincount(vertebra_indices)[vertebra_indices] ** -0.6
        self._probabilities = weights / weights.sum()

    def sample(self, rng: np.random.Generator) -> SpineSample:
        """Sample one tube around a random vertebra."""
        subject, (_, centre_mm, *_) = self._positions[rng.choice(len(self._positions), p=self._probabilities)]
        scan_z_mm = subject.scan.volume.z_mm
        scale = sample_body_scale(rng, 0.07)
        stature, *stretch = scale * np.exp(rng.normal(0, 0.07, 3))
        steps_mm = (
            SPINE_STEP_MM / stature * (1 + 0.08 * np.sin(np.arange(TUBE_SLICE_COUNT) / 6 + rng.uniform(0, 7)))
        )
        z_mm = centre_mm + rng.uniform(-25, 25) + np.cumsum(steps_mm) - steps_mm.sum() / 2
        z_mm = z_mm[(z_mm >= scan_z_mm[0] - 1) & (z_mm <= scan_z_mm[-1] + 1)]
        if rng.random() < 0.12:
            count = int(rng.integers(5, 24))
            z_mm = z_mm[rng.integers(max(len(z_mm) - count, 0) + 1) :][:count]

        roll = np.radians(rng.uniform(-40, 40) if rng.random() < 0.08 else rng.normal(0, 7))
        rotation = np.array([[np.cos(roll), -np.sin(roll)], [np.sin(roll), np.cos(roll)]])
        to_source = rotation / np.array(stretch)[:, None] * [1, rng.choice([-1, 1])] / PIXEL_MM
        offsets_mm = rng.normal(0, 2.5, 2) + rng.normal(0, 3, 2) * np.sin(
            z_mm[:, None] / 30 + rng.uniform(0, 7, 2)
        )
        y, x = np.meshgrid(TUBE_Y_MM, TUBE_X_MM, indexing="ij")
        step_mm = np.diff(scan_z_mm).mean()
        z_offsets = (rng.normal(0, 0.13) * y + rng.normal(0, 0.08) * x) / step_mm
        plane = np.dstack([z_offsets, np.dstack([y, x]) @ to_source.T])
        origins = np.column_stack(
            [(z_mm - scan_z_mm[0]) / step_mm, subject.interpolate_spine(z_mm) - offsets_mm @ to_source.T]
        )
        hu = SamplingLattice(origins, plane).sample_hu(subject.scan.volume.hu)
        hu = simulate_scanner(hu, SPINE_PIXEL_MM, np.exp(rng.uniform(-0.8, 0.6)), rng)
        # A cardiac field of view ends within the spine, a spinal one next to it.
        if rng.random() < 0.15:
            radius_mm = rng.uniform(70, 120)
            hu[:, np.hypot(y + radius_mm - rng.uniform(5, 90), x - rng.normal(0, 15)) > radius_mm] = AIR_HU

        targets = np.full((TUBE_SLICE_COUNT, networks.CENTRE_OUTPUTS.stop), np.nan, np.float32)
        vertebra_indices = _interpolate_vertebra_indices(subject, z_mm)
        on_spine = ((vertebra_indices > -0.6) & (vertebra_indices < _LAST_VERTEBRA_INDEX + 0.6))[:, None]
        soft_labels = np.exp(
            -0.5
            * (
                (
                    np.clip(vertebra_indices, -1, _LAST_VERTEBRA_INDEX + 1)[:, None]
                    - np.arange(-1, _LAST_VERTEBRA_INDEX + 2)
                )
                / 0.35
            )
            ** 2
        )
        targets[: len(z_mm), networks.CLASS_OUTPUTS] = soft_labels / soft_labels.sum(axis=1, keepdims=True)
        phases = np.column_stack([np.cos(2 * np.pi * vertebra_indices), np.sin(2 * np.pi * vertebra_indices)])
        targets[: len(z_mm), networks.PHASE_OUTPUTS] = np.where(on_spine, phases, np.nan)
        in_labelled_range = ((z_mm > subject.spine[0, 1] - 4) & (z_mm < subject.spine[-1, 1] + 4))[:, None]
        targets[: len(z_mm), networks.CENTRE_OUTPUTS] = np.where(
            in_labelled_range, offsets_mm / networks.CENTRE_UNIT_MM, np.nan
        )
        return SpineSample(
            to_floats(apply_input_windows(hu, TUBE_SLICE_COUNT), networks.FRACTION_BITS), targets
        )


def _interpolate_vertebra_indices(subject: Subject, z_mm: np.ndarray) -> np.ndarray:
    """Return the fractional vertebra index at ``z_mm``.

    Extrapolates linearly past the labelled vertebrae; NaN beyond 0.8 vertebrae, unless the spine ends.
    """
    vertebra_indices, levels_mm = subject.spine[:, 0], subject.spine[:, 1]
    slopes = np.diff(vertebra_indices)[[0, -1]] / np.diff(levels_mm)[[0, -1]]
    below, above = (
        slopes[0] * np.minimum(z_mm - levels_mm[0], 0),
        slopes[1] * np.maximum(z_mm - levels_mm[-1], 0),
    )
    is_unreliable = ((below > 0.8) & (vertebra_indices[0] < _LAST_VERTEBRA_INDEX)) | (
        (above < -0.8) & (vertebra_indices[-1] > 0)
    )
    return np.where(is_unreliable, np.nan, np.interp(z_mm, levels_mm, vertebra_indices) + below + above)
