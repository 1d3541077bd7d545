"""Data augmentation for the wrist detector: other poses, body types, scanners and backgrounds.

A view is a cube of voxels resampled around a position. Hard negatives are augmented in the same
way as wrists, so that augmentation artefacts do not reveal the class.
"""

from collections.abc import Sequence
from functools import cache

import numpy as np
from numpy.typing import NDArray
from scipy import ndimage
from scipy.spatial.transform import Rotation

from bodyrange.models.array_types import Doubles, Floats
from bodyrange.models.numerics.jit import compile_kernel
from bodyrange.models.volume import AIR_HU, MAX_HU, PIXEL_MM

VIEW_SIDE = 80
"""Side length of a view in voxels."""
VIEW_CENTRE_MM = PIXEL_MM * (VIEW_SIDE - 1) / 2
SKIN_HU = -400
FAT_HU = -100

_LATTICE_SIDE = 17  # Control points per side of the deformation lattice.

Hu = NDArray[np.int16]
Vector = Doubles


def sample_augmented_view(
    hu: Hu, position_mm: Vector, backgrounds: Sequence[Hu], rng: np.random.Generator
) -> Hu:
    """Return a randomly augmented view around ``position_mm``.

    Args:
        hu: The voxels of an isotropic grid.
        position_mm: The view's centre in grid coordinates (z, y, x).
        backgrounds: Grids from which to paste an adjacent body. May be empty.
        rng: Random generator.
    """
    is_voxel_aligned = rng.random() < 0.15  # No interpolation, so the view is as sharp as a real scan.
    if is_voxel_aligned:
        lattice_mm = PIXEL_MM * (np.floor(position_mm / PIXEL_MM) + 0.5) + _get_lattice_mm()
    else:
        lattice_mm = position_mm + _apply_random_scaling(
            _apply_random_flexion(
                _get_lattice_mm() @ _sample_rotation(rng), _estimate_long_axis(hu, position_mm), rng
            ),
            rng,
        )
    view = _sample_view(hu, lattice_mm, clamp_z=rng.random() < 0.6)
    view = _augment_tissue(view, rng)
    if backgrounds and rng.random() < 0.6:
        background = _sample_background_view(backgrounds[int(rng.integers(len(backgrounds)))], rng)
        view = np.where(
            view > SKIN_HU, np.maximum(view, np.minimum(background, FAT_HU)), np.maximum(view, background)
        )
    if rng.random() < 0.25:  # Simulate the edge of the scan or of its field of view.
        view[_upsample_lattice(_get_lattice_mm() @ _sample_rotation(rng)[0]) > rng.uniform(15, 50)] = AIR_HU
    if is_voxel_aligned:
        return view.astype(np.int16)
    sharpening_matrix = np.eye(VIEW_SIDE, dtype=np.float32) * 1.5 - 0.5 * _build_blur_matrix(0.8)
    view = _apply_along_all_axes(
        view, sharpening_matrix if rng.random() < 0.5 else _build_blur_matrix(rng.uniform(0.2, 0.8))
    )
    view += rng.standard_normal(view.shape, np.float32) * np.float32(rng.uniform(0, 35))
    return _simulate_thick_slices(view, rng.uniform(2, 5.5), rng)


def sample_rotated_view(hu: Hu, position_mm: Vector, slice_mm: float, rng: np.random.Generator) -> Hu:
    """Return a view around ``position_mm`` with only a random rotation and slices of ``slice_mm``."""
    return _simulate_thick_slices(
        _sample_view(hu, position_mm + _get_lattice_mm() @ _sample_rotation(rng), clamp_z=False),
        slice_mm,
        rng,
    )


def _sample_rotation(rng: np.random.Generator) -> Doubles:
    """Return a uniformly random rotation matrix, combined with a reflection half of the time."""
    return Rotation.random(rng=rng).as_matrix() * rng.choice([-1, 1])


@cache
def _get_lattice_mm() -> Doubles:
    steps = np.linspace(-VIEW_CENTRE_MM, VIEW_CENTRE_MM, _LATTICE_SIDE)
    return np.stack(np.meshgrid(steps, steps, steps, indexing="ij"), axis=-1)


def _estimate_long_axis(hu: Hu, position_mm: Vector) -> Vector:
    """Return the principal axis of the bone within 40 mm of ``position_mm``."""
    corner = np.maximum(np.round(position_mm / PIXEL_MM).astype(int) - 20, 0)
    neighbourhood = hu[tuple(slice(start, start + 41) for start in corner)]
    offsets_mm = (np.argwhere(neighbourhood > 200) + corner) * PIXEL_MM - position_mm
    offsets_mm = offsets_mm[np.linalg.norm(offsets_mm, axis=1) < 40]
    return np.linalg.eigh(offsets_mm.T @ offsets_mm)[1][:, -1]


def _apply_random_flexion(offsets_mm: Doubles, axis: Vector, rng: np.random.Generator) -> Doubles:
    """Flex a joint at the origin, and twist the limb about ``axis``."""
    hinge = np.cross(axis, rng.normal(size=3))
    hinge *= np.radians(rng.normal(0, 25)) / np.linalg.norm(hinge)
    along_mm = offsets_mm.reshape(-1, 3) @ axis
    rotation_vectors = np.outer(np.tanh(along_mm / 15) / 2, hinge) + np.outer(
        along_mm * rng.normal(0, 0.004), axis
    )
    return Rotation.from_rotvec(rotation_vectors).apply(offsets_mm.reshape(-1, 3)).reshape(offsets_mm.shape)


def _apply_random_scaling(offsets_mm: Doubles, rng: np.random.Generator) -> Doubles:
    """Apply a random scale, a linear distortion and a smooth warp that keep the origin fixed."""
    stretch = np.eye(3) + rng.normal(0, 0.06, (3, 3))
    waves, phases = rng.normal(0, 0.04, (3, 6)), rng.uniform(0, 2 * np.pi, 6)
    ripple_mm = (np.sin(offsets_mm @ waves + phases) - np.sin(phases)) @ rng.normal(0, 1.0, (6, 3))
    return offsets_mm @ stretch / rng.uniform(0.85, 1.25) + ripple_mm


def _augment_tissue(view: Floats, rng: np.random.Generator) -> Floats:
    """Randomize the bone density, and sometimes add a layer of fat."""
    input_hu = np.array([AIR_HU, -200, 60, 300, 800, MAX_HU])
    gain = np.exp(rng.uniform(-0.55, 0.4))
    spongy, soft = 240 * gain * rng.uniform(0.75, 1.2), rng.uniform(40, 80)
    output_hu = [AIR_HU, -200, soft, soft + spongy, soft + 740 * gain, MAX_HU]
    lookup_table = np.interp(np.arange(AIR_HU, MAX_HU + 1), input_hu, output_hu).astype(np.float32)
    view = lookup_table.take((view - AIR_HU).astype(np.intp), mode="clip")
    if rng.random() < 0.4:
        blurred_mask = _apply_along_all_axes(
            (view > SKIN_HU).astype(np.float32), _build_blur_matrix(rng.uniform(1, 4))
        )
        view = np.maximum(view, AIR_HU + (FAT_HU - AIR_HU) * np.clip((blurred_mask - 0.1) * 10, 0, 1))
    return view


def _sample_background_view(background: Hu, rng: np.random.Generator) -> Floats:
    """Sample a view centred just outside the skin of ``background``, where a hand could rest."""
    z = rng.integers(len(background))
    angle = rng.uniform(0, 2 * np.pi)
    outward = np.array([np.sin(angle), np.cos(angle)])
    tissue_mm = np.argwhere(ndimage.minimum_filter(background[z], 5) > SKIN_HU) * PIXEL_MM
    if not len(tissue_mm):
        return np.full((VIEW_SIDE,) * 3, AIR_HU, np.float32)
    position_mm = np.array(
        [z * PIXEL_MM, *tissue_mm[np.argmax(tissue_mm @ outward)] + outward * rng.uniform(15, 45)]
    )
    return _sample_view(background, position_mm + _get_lattice_mm() @ _sample_rotation(rng), clamp_z=True)


def _simulate_thick_slices(view: Floats, slice_mm: float, rng: np.random.Generator) -> Hu:
    """Average ``view`` into slices of ``slice_mm``, and interpolate back to isotropic voxels."""
    step = slice_mm / PIXEL_MM
    distances = np.abs(
        np.arange(-rng.uniform(0, step), VIEW_SIDE + step, step)[:, None] - np.arange(VIEW_SIDE)
    )
    profile = np.clip(step / 2 + 0.5 - distances, 1e-9, 1)
    slicing = np.maximum(1 - distances.T / step, 0) @ (profile / profile.sum(axis=1, keepdims=True))
    return np.clip(np.tensordot(slicing.astype(np.float32), view, 1), AIR_HU, MAX_HU).astype(np.int16)


def _build_blur_matrix(sigma: float) -> Floats:
    return ndimage.gaussian_filter1d(np.eye(VIEW_SIDE, dtype=np.float32), sigma, axis=0)


def _apply_along_all_axes(cube: Floats, matrix: Floats) -> Floats:
    for _ in range(3):
        cube = np.tensordot(cube, matrix, (0, 1))
    return cube


def _upsample_lattice(lattice_values: Doubles) -> Floats:
    """Interpolate values on the lattice to every voxel of a view."""
    ramps = np.maximum(
        1 - np.abs(np.linspace(0, _LATTICE_SIDE - 1, VIEW_SIDE)[:, None] - np.arange(_LATTICE_SIDE)), 0
    )
    return _apply_along_all_axes(lattice_values.astype(np.float32), ramps.astype(np.float32))


def _sample_view(hu: Hu, lattice_mm: Doubles, *, clamp_z: bool) -> Floats:
    """Resample ``hu`` at ``lattice_mm``. Outside the grid is air; ``clamp_z`` repeats the end slices."""
    z, y, x = (_upsample_lattice(lattice_mm[..., axis] / PIXEL_MM).ravel() for axis in range(3))
    if clamp_z:
        z = np.clip(z, 0, len(hu) - 1.001)
    view = np.full(VIEW_SIDE**3, AIR_HU, np.float32)
    _sample_trilinear(hu, z, y, x, view)
    return view.reshape(VIEW_SIDE, VIEW_SIDE, VIEW_SIDE)


@compile_kernel
def _sample_trilinear(hu: Hu, zs: Floats, ys: Floats, xs: Floats, out: Floats) -> None:
    depth, height, width = hu.shape
    for i in range(len(out)):
        if 0 <= zs[i] < depth - 1 and 0 <= ys[i] < height - 1 and 0 <= xs[i] < width - 1:
            z, y, x = int(zs[i]), int(ys[i]), int(xs[i])
            u, v, w = zs[i] - z, ys[i] - y, xs[i] - x
            total = 0.0
            for dz in range(2):
                for dy in range(2):
                    line = (1 - w) * hu[z + dz, y + dy, x] + w * hu[z + dz, y + dy, x + 1]
                    total += (u if dz else 1 - u) * (v if dy else 1 - v) * line
            out[i] = total
