"""A synthetic forearm and hand, and a reference implementation of the scale space."""

import numpy as np
from scipy import ndimage

from bodyrange.models.volume import AIR_HU, PIXEL_MM, Volume
from bodyrange.models.wrists.interest_points import BONE_WINDOW_HU, MIN_CONTRAST, OCTAVES

# Capsules as (start, end, radius), in mm from the carpus. Axes: along the limb, out of the palm, towards the
# thumb.
LONG_BONES = [
    ((-110, 0, 10), (-35, 0, 9), 7),
    ((-35, 0, 9), (-24, 0, 10), 11),
    ((-110, 0, -14), (-25, -1, -16), 6),
    *(((19, -2, 0.55 * side), (72, 3, side), 4.5) for side in (-32, -12, 7, 27)),
    ((14, 9, 24), (48, 24, 44), 5),
]
CARPALS = [
    (-6, 2, 13),
    (-8, 0, 0),
    (-5, 0, -13),
    (-4, 10, -15),
    (7, 6, 20),
    (8, -2, 10),
    (6, -2, -1),
    (7, 0, -12),
]
SOFT_TISSUE = [
    *(((-110, 1, side), (-10, 2, side), 21) for side in (-9, 7)),
    *(((0, 4, 0.5 * side), (72, 6, side), 16) for side in (-30, -10, 10, 27)),
    ((5, 11, 16), (48, 24, 44), 15),
]


def build_hand(rotation=None, slice_mm=2.0, side_mm=150, has_carpus=True):
    """Build a volume with the carpus at the origin. ``rotation`` is a matrix on z, y and x."""
    across = np.arange(-side_mm / 2, side_mm / 2 + 1, PIXEL_MM, np.float32)
    z_mm = np.arange(-side_mm / 2, side_mm / 2 + 1, slice_mm, np.float32)
    positions = np.stack(np.meshgrid(z_mm, across, across, indexing="ij"), axis=-1)
    positions = positions if rotation is None else positions @ np.float32(rotation)
    depth = np.max([_compute_depth_mm(positions, *rod) for rod in SOFT_TISSUE], axis=0)
    hu = np.interp(depth, [-1, 1], [AIR_HU, 40])
    inside = positions[depth > 0]
    bone = np.interp(
        np.max([_compute_depth_mm(inside, *rod) for rod in LONG_BONES], 0), [-1, 1.5, 5], [0, 950, 50]
    )
    if has_carpus:
        depths = [
            _compute_depth_mm(inside, np.add(centre, (-1.5, 0, 0)), np.add(centre, (1.5, 0, 0)), 6.5)
            for centre in CARPALS
        ]
        bone = np.maximum(bone, np.interp(np.max(depths, axis=0), [-1, 1.5, 4], [0, 480, 280]))
    # Constant tissue would be read as padding.
    hu[depth > 0] += bone + np.random.default_rng(0).normal(0, 5, len(bone))
    return Volume.from_axial_slices(hu, z_mm)


def _compute_depth_mm(positions, start, end, radius):
    along, offsets = np.float32(np.subtract(end, start)), positions - np.float32(start)
    offsets -= np.clip(offsets @ along / (along @ along), 0, 1)[..., None] * along
    return radius - np.sqrt(np.einsum("...i,...i", offsets, offsets))


def find_reference_extrema(hu):
    """Return one row per extremum: z, y and x in voxels of its octave, and the scale index."""
    base = np.clip(
        (hu.astype(np.float32) - BONE_WINDOW_HU[0]) / (BONE_WINDOW_HU[1] - BONE_WINDOW_HU[0]), 0, 1
    )
    extrema = []
    for octave in range(OCTAVES):
        sigmas = np.sqrt(4 ** (np.arange(6) / 3) - (1.0 if octave else 0.25))
        gaussians = [ndimage.gaussian_filter(base, sigma, mode="constant", truncate=3.5) for sigma in sigmas]
        differences = -np.diff(gaussians, axis=0)
        bright = (differences == ndimage.maximum_filter(differences, 3)) & (differences > MIN_CONTRAST)
        dark = (differences == ndimage.minimum_filter(differences, 3)) & (differences < -MIN_CONTRAST)
        extrema += [(z, y, x, 3 * octave + level) for level, z, y, x in np.argwhere((bright | dark)[1:4])]
        base = gaussians[3][::2, ::2, ::2]
    return np.array(extrema).reshape(-1, 4)
