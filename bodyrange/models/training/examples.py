"""Training examples for the read-out network: augmented slices and their targets.

Targets are ``[slice, output]`` arrays, with NaN for outputs that the loss ignores.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace

import numpy as np
from numpy.typing import NDArray

from bodyrange.models.anatomy import LANDMARKS, TRUNK_MM, TRUNK_RANGE
from bodyrange.models.array_types import Doubles, Floats, Indices
from bodyrange.models.labelled_scan import LabelledScan
from bodyrange.models.localization import readout
from bodyrange.models.training.augmentation import (
    AugmentationParams,
    SliceArray,
    add_limb_pair,
    crop_to_patient,
    extract_arm_scans,
    reslice_augmented,
    sample_body_scale,
    simulate_acquisition,
    synthesize_object,
)
from bodyrange.models.volume import PIXEL_MM, Volume, select_slice_indices

_MAX_LANDMARK_DISTANCE_MM = 120.0

_SLICES_PER_EXAMPLE = 6
_ARM_LIMBS = ("upper arm", "forearm", "hand")
_FEET_COORDINATE = -1.5
_NARROW_FIELD_PROBABILITY = 0.22
_OBJECT_THRESHOLD, _ARM_THRESHOLD, _LEG_THRESHOLD = 0.025, 0.06, 0.075
"""Cumulative probabilities of synthetic objects, arms, and legs scaled down to resemble arms."""


def build_rotation_targets(quarter_turns: int, slice_count: int) -> Floats:
    """Build targets for slices rotated by ``quarter_turns``, with no target for the body coordinate."""
    targets = np.full((slice_count, readout.OUTPUT_COUNT), np.nan, np.float32)
    targets[:, readout.ROTATION_OUTPUTS] = np.eye(4)[quarter_turns]
    targets[:, readout.ARM_OUTPUT] = -1
    return targets


def build_non_body_targets(slice_count: int, *, is_arm: bool) -> Floats:
    """Build targets for slices that have no body coordinate: an arm or a non-anatomical object."""
    targets = build_rotation_targets(0, slice_count)
    targets[:, readout.ARM_OUTPUT] = 1 if is_arm else -1
    targets[:, readout.LEVEL_OUTPUTS] = np.arange(len(readout.VOTE_LEVELS) + 1) == len(readout.VOTE_LEVELS)
    return targets


def build_body_targets(scan: LabelledScan, z_mm: Doubles, scale: float = 1.0) -> Floats:
    """Build targets for the slices of ``scan`` at ``z_mm``, magnified by ``scale``."""
    assert scan.trunk_z is not None
    targets = build_rotation_targets(0, len(z_mm))
    targets[:, readout.LEVEL_OUTPUTS] = np.pad(
        readout.compute_target_votes(scan.compute_coordinates(z_mm)), ((0, 0), (0, 1))
    )
    above_mm = z_mm[:, None] - np.array([scan.landmarks.get(name, np.nan) for name in LANDMARKS])
    above_mm[np.abs(above_mm) > _MAX_LANDMARK_DISTANCE_MM] = np.nan
    targets[:, readout.SIDE_OUTPUTS] = np.tanh(above_mm[..., None] / readout.SIDE_SCALES_MM).reshape(
        len(z_mm), -1
    )
    stature = np.log(scale * (scan.trunk_z[1] - scan.trunk_z[0]) / TRUNK_MM)
    targets[:, readout.STATURE_OUTPUT] = stature / readout.STATURE_UNIT
    return targets


@dataclass(frozen=True)
class ReadoutExample:
    """A few slices with the same augmentation, and their targets."""

    volume: Volume
    slice_indices: Indices
    """The slices of ``volume`` to train on."""
    patient: str | None
    """None for a synthetic object."""
    targets: Floats
    """``[slice, output]``: the expected read-out outputs."""

    @classmethod
    def from_slices(cls, hu: NDArray[np.int16], patient: str | None, targets: Floats) -> ReadoutExample:
        """Build an example from independent, non-adjacent slices."""
        slice_indices = np.arange(len(hu))
        return cls(Volume.from_axial_slices(hu, slice_indices), slice_indices, patient, targets)


def iter_unaugmented_examples(scans: Sequence[LabelledScan]) -> Iterator[ReadoutExample]:
    """Yield one example per scan, without augmentation."""
    for scan in scans:
        slice_indices = select_slice_indices(scan.volume.z_mm)
        yield ReadoutExample(
            scan.volume,
            slice_indices,
            scan.patient,
            build_body_targets(scan, scan.volume.z_mm[slice_indices]),
        )


class ExampleSampler:
    """Samples augmented examples, oversampling the body coordinates that few scans cover."""

    def __init__(self, scans: Sequence[LabelledScan]) -> None:
        usable = [scan for scan in scans if scan.trunk_z or scan.limb in _ARM_LIMBS]
        self._scans = [replace(scan, volume=crop_to_patient(scan.volume)) for scan in usable]
        self._body_scans = [scan for scan in self._scans if scan.trunk_z]
        self._limb_scans = [
            s for s in self._scans if s.limb and (not s.trunk_z or _get_slice_coordinates(s).max() < -0.3)
        ]
        self._arm_scans = [scan for scan in self._limb_scans if scan.limb in _ARM_LIMBS]
        self._arm_scans += [arm for scan in usable for arm in extract_arm_scans(scan)]
        levels = [np.floor(_get_slice_coordinates(scan) / 0.05) for scan in self._body_scans]
        covered = np.concatenate([np.unique(level) for level in levels])
        self._slice_weights = [
            np.gradient(scan.volume.z_mm)
            / np.sqrt((level[:, None] == covered).sum(1))
            * np.select([level < -6, level >= 26], [0.5, 1.8], 1)
            for scan, level in zip(self._body_scans, levels, strict=True)
        ]

    def iter_examples(self, slice_count: int, rng: np.random.Generator) -> Iterator[ReadoutExample]:
        """Yield examples with about ``slice_count`` slices in total."""
        scan_weights = np.array([weights.sum() for weights in self._slice_weights])
        for _ in range(slice_count // _SLICES_PER_EXAMPLE):
            params, type_sample = _sample_augmentation_params(rng), rng.random()
            if type_sample < _OBJECT_THRESHOLD:
                images = [synthesize_object(rng)[None] for _ in range(_SLICES_PER_EXAMPLE)]
                params, slice_targets = replace(params, fat_mm=0), build_non_body_targets(1, is_arm=False)
                yield from (
                    ReadoutExample.from_slices(simulate_acquisition(hu, params, rng), None, slice_targets)
                    for hu in images
                )
            elif type_sample < _LEG_THRESHOLD and (
                limbs := self._arm_scans if type_sample < _ARM_THRESHOLD else self._limb_scans
            ):
                limb, params = (
                    limbs[rng.integers(len(limbs))],
                    replace(params, fat_mm=0, field_centre_mm=(0, 0)),
                )
                hu = simulate_acquisition(
                    _simulate_arm_slices(limb, _SLICES_PER_EXAMPLE, rng),
                    replace(params, field_mm=rng.uniform(110, 260)),
                    rng,
                )
                yield ReadoutExample.from_slices(
                    hu, limb.patient, build_non_body_targets(_SLICES_PER_EXAMPLE, is_arm=True)
                )
            else:
                index = rng.choice(len(scan_weights), p=scan_weights / scan_weights.sum())
                z_mm = rng.choice(
                    self._body_scans[index].volume.z_mm,
                    _SLICES_PER_EXAMPLE,
                    p=self._slice_weights[index] / scan_weights[index],
                )
                yield self._build_body_example(self._body_scans[index], z_mm, params, rng)

    def sample_arms(self, slice_count: int, rng: np.random.Generator) -> SliceArray:
        """Sample arm cross-sections to paste next to a body. They have no pixels if there are no limbs."""
        if not self._limb_scans:
            return np.zeros((slice_count, 0, 0), np.float32)
        return _simulate_arm_slices(self._limb_scans[rng.integers(len(self._limb_scans))], slice_count, rng)

    def _build_body_example(
        self, scan: LabelledScan, z_mm: Doubles, params: AugmentationParams, rng: np.random.Generator
    ) -> ReadoutExample:
        # Heads are scanned at any tilt.
        if scan.compute_coordinates(z_mm).max() > 1.3 and rng.random() < 0.6:
            z_mm = rng.choice(scan.volume.z_mm[_get_slice_coordinates(scan) > 1.15], _SLICES_PER_EXAMPLE)
            params = replace(
                params, tilt_degrees=(rng.normal(0, 14), rng.normal(0, 5)), field_mm=rng.uniform(200, 300)
            )
            params = replace(
                params,
                field_centre_mm=(-15, 0),
                fat_mm=0,
                scale=params.scale**0.6,
                bone_gain=rng.uniform(0.8, 1.6),
            )
        elif scan.compute_coordinates(z_mm).mean() < _FEET_COORDINATE:  # Feet have any orientation.
            params = replace(
                params, tilt_degrees=(rng.normal(0, 15), rng.normal(0, 5)), roll_degrees=rng.normal(0, 20)
            )
        elif rng.random() < _NARROW_FIELD_PROBABILITY and not scan.limb:
            z_mm = np.clip(rng.normal(z_mm[0], 30, _SLICES_PER_EXAMPLE), *scan.volume.z_mm[[0, -1]])
            params = _reduce_field_of_view(params, scan, z_mm[0], rng)
        if scan.limb:
            params = replace(
                params,
                scale=max(params.scale, 0.9),
                field_mm=max(params.field_mm, 220),
                field_centre_mm=(0, 0),
            )
        hu = reslice_augmented(scan.volume, z_mm, params, rng)
        coordinates = scan.compute_coordinates(z_mm)
        if scan.limb and _is_single_limb(hu) and coordinates.max() < TRUNK_RANGE[0] and rng.random() < 0.55:
            hu = add_limb_pair(hu, hu, rng, without_body=True)
        elif (
            coordinates.max() > TRUNK_RANGE[0]
            and not scan.limb
            and scan.arms != "down"
            and rng.random() < 0.25
        ):
            hu = add_limb_pair(hu, self.sample_arms(_SLICES_PER_EXAMPLE, rng), rng)
        quarter_turns = int(rng.integers(1, 4)) if rng.random() < 0.1 and not scan.limb else 0
        slice_targets = (
            build_rotation_targets(quarter_turns, _SLICES_PER_EXAMPLE)
            if quarter_turns
            else build_body_targets(scan, z_mm, params.scale)
        )
        return ReadoutExample.from_slices(
            np.rot90(simulate_acquisition(hu, params, rng), quarter_turns, (1, 2)),
            scan.patient,
            slice_targets,
        )


def _get_slice_coordinates(scan: LabelledScan) -> Doubles:
    return scan.compute_coordinates(scan.volume.z_mm)


def _is_single_limb(hu: SliceArray) -> bool:
    """Return whether the tissue in ``hu`` is too narrow to be both legs."""
    return bool(PIXEL_MM * np.count_nonzero((hu > -300).any(axis=(0, 1))) < 260)


def _reduce_field_of_view(
    params: AugmentationParams, scan: LabelledScan, z_mm: float, rng: np.random.Generator
) -> AugmentationParams:
    """Choose a small field of view, as used for reconstructions of the spine, heart, hips and legs."""
    coordinate = scan.compute_coordinates(z_mm)
    if coordinate < 0.25 and rng.random() < 0.7:
        field_mm, centre_mm = rng.uniform(150, 240), (0.0, float(rng.choice([-90.0, 90.0])))
    elif 0.55 < coordinate < 1.0 and rng.random() < 0.5:
        field_mm, centre_mm = rng.uniform(150, 250), (-20.0, -15.0 if params.is_mirrored else 15.0)
    else:
        posterior_offset_mm = float(np.interp(coordinate, [0.35, 0.6, 0.95, 1.1], [25, 50, 45, 0]))
        field_mm, centre_mm = rng.uniform(120, 210), (posterior_offset_mm, 0.0)
    return replace(params, field_mm=field_mm, field_centre_mm=tuple(rng.normal(centre_mm, (18, 10))))


def _simulate_arm_slices(limb: LabelledScan, slice_count: int, rng: np.random.Generator) -> SliceArray:
    """Sample slices of ``limb``. Arm scans are rare, so legs are scaled down to stand in for them."""
    scale = rng.uniform(0.8, 1.25) if limb.limb in _ARM_LIMBS else rng.uniform(0.5, 0.72)
    params = AugmentationParams(scale=scale, roll_degrees=rng.uniform(0, 360), is_mirrored=rng.random() < 0.5)
    return reslice_augmented(limb.volume, np.sort(rng.choice(limb.volume.z_mm, slice_count)), params, rng)


def _sample_augmentation_params(rng: np.random.Generator) -> AugmentationParams:
    def sample_or_default(probability: float, low: float, high: float, default: float = 0.0) -> float:
        return rng.uniform(low, high) if rng.random() < probability else default

    return AugmentationParams(
        scale=sample_body_scale(rng, 0.08),
        aspect=np.exp(rng.normal(0, 0.04)),
        bulge=rng.uniform(-0.12, 0.18),
        roll_degrees=sample_or_default(0.1, -45, 45, rng.normal(0, 5)),
        tilt_degrees=(rng.normal(0, 4), rng.normal(0, 2)),
        is_mirrored=rng.random() < 0.3,
        thickness_mm=sample_or_default(0.12, 5, 12),
        fat_mm=sample_or_default(0.1, 8, 35),
        contrast_gain=np.exp(sample_or_default(0.6, -1.0, 0.7)),
        bone_gain=rng.uniform(0.75, 1.3),
        offset_hu=rng.normal(0, 7),
        sharpness=sample_or_default(0.8, -0.6, 1.3),
        noise_hu=np.exp(sample_or_default(0.6, 1.2, 3.7)),
        has_metal=rng.random() < 0.06,
        has_couch=rng.random() < 0.12,
        field_mm=sample_or_default(0.2, 200, 420, np.inf),
        is_square_field=rng.random() < 0.35,
        field_centre_mm=(rng.normal(10, 30), rng.normal(5, 15)),
    )
