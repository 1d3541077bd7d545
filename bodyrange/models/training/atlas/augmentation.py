"""Data augmentation for the atlas networks.

Geometric: samples a volume, its mask and its landmarks along randomly warped slices. Intensity:
simulates other scanners, protocols and body types on the low-resolution samples.
"""

from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from bodyrange.models.anatomy import ORGANS
from bodyrange.models.array_types import Doubles, Floats
from bodyrange.models.atlas.networks import ORGAN_PIXEL_MM, ORGAN_STEP_MM
from bodyrange.models.numerics.jit import compile_kernel
from bodyrange.models.training.atlas.subjects import Subject
from bodyrange.models.training.augmentation import sample_body_scale, simulate_metal_artefacts
from bodyrange.models.volume import AIR_HU, MAX_HU, PIXEL_MM

SLAB_SLICE_COUNT = 32
_OFF_AXIS_LANDMARKS = ("eyes", "hyoid", "clavicle", "symphysis_top", "ischium_bottom")
"""Landmarks that move by an unknown amount when the slices tilt."""

_HU_VALUES = np.arange(AIR_HU, MAX_HU + 1)


@dataclass(frozen=True)
class SamplingLattice:
    """Sample positions in voxel indices: point ``[k, i, j]`` is ``origins[k] + plane[i, j]``."""

    origins: Doubles
    """``[k, 3]``: z, y and x."""
    plane: Doubles
    """``[i, j, 3]``."""

    def sample_hu(self, hu: NDArray[np.int16]) -> Floats:
        """Sample ``hu`` trilinearly. Out-of-range y and x give air; out-of-range z is clamped."""
        out = np.empty((len(self.origins), *self.plane.shape[:2]), np.float32)
        _sample_trilinear(hu, *(np.ascontiguousarray(a, np.float32) for a in (self.origins, self.plane)), out)
        return out

    def sample_mask(self, mask: NDArray[np.uint8]) -> NDArray[np.uint8]:
        """Sample ``mask`` by nearest neighbour. Out-of-range y and x give 0; out-of-range z is clamped."""
        out = np.empty((len(self.origins), *self.plane.shape[:2]), np.uint8)
        _sample_nearest(mask, self.origins, np.ascontiguousarray(self.plane), out)
        return out


@compile_kernel
def _sample_trilinear(hu: NDArray[np.int16], origins: Floats, plane: Floats, out: Floats) -> None:
    depth, height, width = hu.shape
    flat, row_stride, slice_stride = hu.reshape(-1), np.uint64(width), np.uint64(height * width)
    one, max_z = np.uint64(1), np.float32(depth - 1)
    for k in range(len(origins)):
        for i in range(plane.shape[0]):
            for j in range(plane.shape[1]):
                y, x = origins[k, 1] + plane[i, j, 1], origins[k, 2] + plane[i, j, 2]
                if not (0 <= y < height - 1 and 0 <= x < width - 1):
                    out[k, i, j] = AIR_HU
                    continue
                z = min(max(origins[k, 0] + plane[i, j, 0], np.float32(0)), max_z)
                s, r, c = np.int32(z), np.int32(y), np.int32(x)
                dz, dy, dx = z - np.float32(s), y - np.float32(r), x - np.float32(c)
                offset, value, weight = (
                    np.uint64((s * height + r) * width + c),
                    np.float32(0),
                    np.float32(1) - dz,
                )
                for _ in range(2 if dz > 0 else 1):
                    a, b = np.float32(flat[offset]), np.float32(flat[offset + row_stride])
                    a += dx * (np.float32(flat[offset + one]) - a)
                    b += dx * (np.float32(flat[offset + row_stride + one]) - b)
                    value += weight * (a + dy * (b - a))
                    offset, weight = offset + slice_stride, dz
                out[k, i, j] = value


@compile_kernel
def _sample_nearest(
    mask: NDArray[np.uint8], origins: Doubles, plane: Doubles, out: NDArray[np.uint8]
) -> None:
    depth, height, width = mask.shape
    for k in range(len(origins)):
        for i in range(plane.shape[0]):
            for j in range(plane.shape[1]):
                z = min(max(round(origins[k, 0] + plane[i, j, 0]), 0), depth - 1)
                y, x = round(origins[k, 1] + plane[i, j, 1]), round(origins[k, 2] + plane[i, j, 2])
                out[k, i, j] = mask[z, y, x] if 0 <= y < height and 0 <= x < width else 0


@dataclass(frozen=True)
class Pose:
    """A random size, roll, tilt and warp of a subject's slab."""

    lattice: SamplingLattice
    z_mm: Doubles
    """Position of each slice in the subject's scan."""
    stature: float
    centre: Doubles
    bend: Doubles
    """Coefficients of y, x, y², x² and xy (in dm from ``centre``) for a slice's z offset in mm."""

    @classmethod
    def sample(cls, subject: Subject, z_mm: float, shape: tuple[int, int], rng: np.random.Generator) -> Pose:
        """Sample a pose for a slab of ``subject`` around ``z_mm``, with in-plane ``shape`` in pixels."""
        scan_z_mm, is_head = subject.scan.volume.z_mm, subject.scan.compute_coordinates(z_mm) > 1.25
        scale = sample_body_scale(rng, 0.06)
        stature, *stretch = scale * np.exp(rng.normal(0, 0.055, 3))
        offsets_mm = (np.arange(SLAB_SLICE_COUNT) - (SLAB_SLICE_COUNT - 1) / 2) * ORGAN_STEP_MM / stature
        margin_mm = min(offsets_mm[-1] - rng.uniform(0, 20), np.ptp(scan_z_mm) / 2)
        slice_z_mm = (
            np.clip(z_mm, scan_z_mm[0] + margin_mm, scan_z_mm[-1] - margin_mm)
            + offsets_mm
            + rng.uniform(-2, 2)
        )
        centre = subject.centres[np.abs(scan_z_mm - z_mm).argmin()]

        y, x = np.meshgrid(*(ORGAN_PIXEL_MM * (np.arange(n) - n / 2) for n in shape), indexing="ij")
        waves = rng.normal(0, 1 / 55, (2, 2, 2))
        y, x = (
            axis + sum(rng.normal(0, 4) * np.sin(a * y + b * x + rng.uniform(0, 7)) for a, b in axis_waves)
            for axis, axis_waves in zip((y, x), waves, strict=True)
        )
        roll = np.radians(rng.uniform(-40, 40) if rng.random() < 0.08 else rng.normal(0, 9 if is_head else 5))
        x = -x if rng.random() < (0.5 if is_head else 0.07) else x
        y, x = np.cos(roll) * y - np.sin(roll) * x, np.sin(roll) * y + np.cos(roll) * x
        y, x = y / stretch[0] + rng.normal(0, 14), x / stretch[1] + rng.normal(0, 10)
        bend = rng.normal(0, [22 if is_head else 6, 5, 3, 3, 3])
        step_mm = np.diff(scan_z_mm).mean()
        plane = np.stack([_compute_z_offset_mm(bend, y, x) / step_mm, y / PIXEL_MM, x / PIXEL_MM], axis=-1)
        centre_offsets = rng.normal(0, 3, 2) * np.sin(offsets_mm[:, None] / 60 + rng.uniform(0, 7, 2))
        origins = np.column_stack([(slice_z_mm - scan_z_mm[0]) / step_mm, centre + centre_offsets])
        return cls(SamplingLattice(origins, plane), slice_z_mm, stature, centre, bend)

    def transform_landmarks(self, subject: Subject) -> dict[str, float]:
        """Return the z in mm at which each of the subject's landmarks appears in the warped slices."""
        transformed = dict(subject.landmarks)
        if abs(self.bend[0]) > 8:
            transformed = {name: z for name, z in transformed.items() if name not in _OFF_AXIS_LANDMARKS}
        for name, points in subject.organ_points.items():
            bent_mm = points[:, 0] - _compute_z_offset_mm(
                self.bend, *(PIXEL_MM * (points[:, 1:] - self.centre)).T
            )
            for landmark_name, extreme in ((ORGANS[name].bottom, np.min), (ORGANS[name].top, np.max)):
                if landmark_name in transformed:
                    transformed[landmark_name] += extreme(bent_mm) - extreme(points[:, 0])
        return transformed


def _compute_z_offset_mm(bend: Doubles, y_mm: Doubles, x_mm: Doubles) -> Doubles:
    y, x = y_mm / 100, x_mm / 100
    return bend[0] * y + bend[1] * x + bend[2] * y * y + bend[3] * x * x + bend[4] * x * y


def simulate_scanner(hu: Floats, pixel_mm: float, contrast_gain: float, rng: np.random.Generator) -> Floats:
    """Randomize bone density, metal artefacts, slice thickness, reconstruction kernel and noise.

    Args:
        hu: ``[z, y, x]`` samples.
        pixel_mm: In-plane spacing of ``hu``.
        contrast_gain: Gain on the contrast enhancement of soft tissue.
        rng: Random generator.
    """
    bone_gain, enhanced_hu = np.exp(rng.normal(0, 0.2)), 45 + 155 * contrast_gain
    lung_hu, fat_hu = -800 + rng.normal(0, 40), -100 + rng.normal(0, 10)
    output_hu = [
        AIR_HU,
        lung_hu,
        fat_hu,
        45 + rng.normal(0, 7),
        enhanced_hu,
        max(500 * bone_gain, enhanced_hu + 60),
        MAX_HU * bone_gain,
    ]
    lookup_table = np.interp(_HU_VALUES, [AIR_HU, -800, -100, 45, 200, 500, MAX_HU], output_hu).astype(
        np.float32
    )
    hu = lookup_table.take((hu - AIR_HU).astype(np.intp), mode="clip")
    if rng.random() < 0.1:
        first = rng.integers(-10, len(hu))
        affected_slices = hu[max(first, 0) : max(first + rng.integers(2, 30), 0)]
        y, x = (pixel_mm * (np.arange(size, dtype=np.float32) - size / 2) for size in hu.shape[1:])
        affected_slices += (
            rng.uniform(0.3, 1) * simulate_metal_artefacts(y[:, None], x, rng) * (affected_slices > -900)
        )
    if rng.random() < 0.5:
        hu[1:-1] += np.float32(rng.uniform(0, 0.25)) * (hu[:-2] + hu[2:] - 2 * hu[1:-1])
    if rng.random() < 0.1:  # Simulate twice the slice spacing.
        first = rng.integers(1, 3)
        hu[first:-1:2] = (hu[first - 1 : -2 : 2] + hu[first + 1 :: 2]) / 2
    if rng.random() < 0.5:
        neighbour_mean = (hu[:, :-2, 1:-1] + hu[:, 2:, 1:-1] + hu[:, 1:-1, :-2] + hu[:, 1:-1, 2:]) / 4
        hu[:, 1:-1, 1:-1] += np.float32(rng.uniform(-0.25, 0.6)) * (neighbour_mean - hu[:, 1:-1, 1:-1])
    if rng.random() < 0.5:
        hu += np.float32(np.exp(rng.uniform(2.3, 4.4))) * (rng.random(hu.shape, np.float32) - np.float32(0.5))
    return np.clip(hu, AIR_HU, MAX_HU, out=hu)


def add_arms(hu: Floats, y_mm: Doubles, x_mm: Doubles, rng: np.random.Generator) -> None:
    """Add a cylinder of fat, muscle and bone in the air on either side of the body, in place."""
    radius_mm, lateral_offset_mm, posterior_offset_mm = (
        rng.uniform(32, 50),
        rng.uniform(150, 205),
        rng.normal(20, 30),
    )
    distances = np.hypot(y_mm - posterior_offset_mm, np.abs(x_mm) - lateral_offset_mm) / radius_mm
    arms = np.interp(distances, [0.1, 0.2, 0.3, 0.7, 0.8, 0.95, 1.05], [100, 900, 50, 50, -100, -80, AIR_HU])
    np.copyto(hu, arms, "same_kind", (hu < -500) & (distances < 1.05) & (np.abs(x_mm) > 135))


def add_fat(hu: Floats, depth_pixels: int) -> None:
    """Add a fat layer of ``depth_pixels`` around the body's row-and-column convex hull, in place."""
    tissue = hu > -400
    cumulative_masks = [np.maximum.accumulate(tissue, axis) for axis in (1, 2)]
    cumulative_masks += [np.flip(np.maximum.accumulate(np.flip(tissue, axis), axis), axis) for axis in (1, 2)]
    body = np.logical_and.reduce(cumulative_masks)
    dilated = body.copy()
    for _ in range(depth_pixels):
        dilated[:, 1:] |= dilated[:, :-1]
        dilated[:, :-1] |= dilated[:, 1:]
        dilated[:, :, 1:] |= dilated[:, :, :-1]
        dilated[:, :, :-1] |= dilated[:, :, 1:]
    hu[dilated & ~body] = -100
