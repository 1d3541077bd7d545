"""The random parameters of training examples: the source, its pose, the field of view and the contrast."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from scipy.spatial.transform import Rotation

from bodyrange.models.array_types import Doubles
from bodyrange.models.atlas.networks import Shape
from bodyrange.models.locator.network import VOXEL_MM
from bodyrange.models.training.locator.contrasts import (
    sample_ct_table,
    sample_real_mr_table,
    sample_synthetic_mr_table,
)
from bodyrange.models.training.locator.sources import SOURCE_MM, Source, Tissue
from bodyrange.models.volume import AIR_HU

_SHAPE_WEIGHTS = {
    (48, 48, 48): 3.0,
    (32, 48, 48): 2.0,
    (64, 64, 64): 2.5,
    (48, 80, 96): 2.0,
    (16, 48, 48): 1.0,
    (16, 80, 96): 0.7,
    (80, 64, 16): 1.6,
    (48, 48, 32): 1.2,
    (80, 32, 96): 0.9,
    (48, 16, 48): 0.5,
}
_MAX_BATCH_SIZE = 72
_POOL_WEIGHTS = {"ct": 0.68, "mr": 0.16, "breast": 0.04, "arm": 0.06, "object": 0.06}
_CT_FRACTION = 0.36
_LEVEL_DENSITY = (
    (-1.6, -1.0, -0.77, -0.55, -0.2, 0.0, 0.3, 0.9, 1.15, 1.5),
    (2, 3, 8, 3, 5, 13, 11, 11, 15, 11),
)
"""Body coordinates, and the relative frequency with which a field is centred on them."""
_POINTS_PER_SLICE = 12
_CHILD_FRACTION, _UPSIDE_DOWN_FRACTION = 0.12, 0.03


@dataclass(frozen=True)
class Example:
    """The parameters from which one example is rendered. Vectors are z, y, x."""

    shape: Shape
    source_index: int
    table: Doubles
    """``[tissue, bin]``: HU or MR magnitudes."""
    is_ct: bool
    is_upside_down: bool
    mirror_sign: float
    centre: Doubles
    """The source index at the centre of the grid."""
    to_source: Doubles
    """``[3, 3]``: multiplies a row vector in mm on the grid to give source indices."""
    to_field: Doubles
    """``[3, 3]``: the same for the axes of the field of view, of which the first is the slice normal."""
    half_size_mm: Doubles
    slice_spacing_mm: float
    circle_radius_mm: float
    """A CT shows air beyond this distance from the z axis."""


@dataclass(frozen=True)
class _Pool:
    points: Doubles
    """``[point, 4]``: a source index, and the z, y and x index of a voxel in it."""
    cumulative_weights: Doubles


class ExampleSampler:
    """Draws examples, so that levels and regions of which few scans exist occur as often as the others."""

    def __init__(self, sources: Sequence[Source], seed: int) -> None:
        self._sources, rng = sources, np.random.default_rng(seed)
        points: dict[str, list[Doubles]] = {name: [] for name in _POOL_WEIGHTS}
        for index, source in enumerate(sources):
            is_arm = source.tissues >= Tissue.ARM
            points[source.kind].append(_sample_points(index, _find_field_centres(source) & ~is_arm, rng))
            if source.kind == "ct":
                points["arm"].append(_sample_points(index, is_arm, rng))
        stacked = {name: np.concatenate([np.empty((0, 4)), *arrays]) for name, arrays in points.items()}
        self._pools = {
            name: _Pool(rows, np.cumsum(self._weigh_points(name, rows)))
            for name, rows in stacked.items()
            if len(rows)
        }

    def sample_batch(self, voxel_count: int, rng: np.random.Generator) -> list[Example]:
        """Return examples of one shape, which have about ``voxel_count`` voxels together."""
        shape = _choose_key(_SHAPE_WEIGHTS, rng)
        count = int(np.clip(voxel_count // np.prod(shape), 1, _MAX_BATCH_SIZE))
        return [self._sample_example(shape, rng) for _ in range(count)]

    def _weigh_points(self, pool_name: str, points: Doubles) -> Doubles:
        indices = points[:, 0].astype(int)
        if pool_name == "ct":
            levels = np.array([self._sources[int(index)].profile[int(z), 0] for index, z, _, _ in points])
            _, bins, counts = np.unique(np.rint(levels / 0.05), return_inverse=True, return_counts=True)
            return np.interp(levels, *_LEVEL_DENSITY) / (counts[bins] + 40)
        weights = 1 / np.bincount(indices)[indices]
        if pool_name == "mr":
            sections = {
                index: round(self._sources[index].profile[:, 0].mean() / 0.3) for index in set(indices)
            }
            section_counts = Counter(sections.values())
            weights /= np.array([section_counts[sections[index]] for index in indices]) ** 0.7
        return weights

    def _sample_example(self, shape: Shape, rng: np.random.Generator) -> Example:
        pool_name = _choose_key({name: _POOL_WEIGHTS[name] for name in self._pools}, rng)
        pool = self._pools[pool_name]
        point = pool.points[
            np.searchsorted(pool.cumulative_weights, rng.random() * pool.cumulative_weights[-1])
        ]
        source = self._sources[int(point[0])]
        is_ct = source.kind not in ("mr", "breast") and rng.random() < _CT_FRACTION * (
            1.3 - 0.9 * _is_slab(shape)
        )
        is_upside_down = rng.random() < (0.5 if pool_name == "arm" else _UPSIDE_DOWN_FRACTION)
        mirror_sign = float(rng.choice([-1, 1]))
        rotation = _sample_pose(pool_name, source.profile[int(point[1]), 0], rng, is_ct=is_ct)
        signs = np.array([-1, 1, -mirror_sign] if is_upside_down else [1, 1, mirror_sign])
        to_field, half_size_mm = _sample_field(shape, rng, is_ct=is_ct, is_acquired=source.kind == "mr")
        return Example(
            shape,
            int(point[0]),
            _sample_table(pool_name, rng, is_ct=is_ct),
            is_ct,
            is_upside_down,
            mirror_sign,
            _aim_field(source, point[1:], shape, rng) if pool_name == "ct" else point[1:],
            signs[:, None] * rotation / _sample_scales(rng) / SOURCE_MM,
            to_field,
            half_size_mm,
            float(rng.choice([3.0, rng.uniform(3, 6), rng.uniform(3, 10 if source.kind != "mr" else 6)])),
            half_size_mm[1:].max() if is_ct and rng.random() < 0.6 else 1000.0,
        )


def _choose_key[Key](weights: dict[Key, float], rng: np.random.Generator) -> Key:
    cumulative = np.cumsum(list(weights.values()))
    return list(weights)[np.searchsorted(cumulative, rng.random() * cumulative[-1])]


def _is_slab(shape: Shape) -> bool:
    """Return whether ``shape`` is that of a sagittal or coronal stack."""
    return min(shape[1:]) <= 32


def _find_field_centres(source: Source) -> np.ndarray:
    """Return the voxels on which a field may be centred."""
    if source.kind == "breast":
        return source.tissues == Tissue.GLAND
    is_tissue = source.tissues > Tissue.BACKGROUND
    if source.kind != "mr":
        return is_tissue
    offsets = np.ogrid[tuple(slice(-1, 1, count * 1j) for count in is_tissue.shape)]
    is_central = sum(offset**2 for offset in offsets) < 0.45**2
    return is_central & (source.tissues != Tissue.NOT_IMAGED)


def _sample_points(source_index: int, mask: np.ndarray, rng: np.random.Generator) -> Doubles:
    rows = [np.empty((0, 4))]
    for z in np.flatnonzero(mask.sum(axis=(1, 2)) > 30):
        chosen = rng.choice(np.argwhere(mask[z]), _POINTS_PER_SLICE)
        rows.append(np.column_stack([np.full((len(chosen), 2), (source_index, z)), chosen]))
    return np.concatenate(rows)


def _aim_field(source: Source, point: Doubles, shape: Shape, rng: np.random.Generator) -> Doubles:
    """Return the centre of a field at the level of ``point``: on it, on the spine or on the whole body."""
    row, choice = int(point[0]), rng.random()
    level, *spine = source.profile[row]
    if level > 0.1 and np.isfinite(spine[0]) and choice < (0.65 if shape[2] == 16 else 0.22):
        return np.array([row, *(spine + rng.normal([3, 0], [5, 2]))])
    if choice > (0.15 if shape[2] > 64 else 0.7):
        centroid = np.argwhere(source.tissues[row, ::2, ::2] > Tissue.BACKGROUND).mean(axis=0) * 2
        return np.array([row, *(centroid + rng.normal(0, 5, 2))])
    return point


def _sample_pose(pool_name: str, level: float, rng: np.random.Generator, *, is_ct: bool) -> Doubles:
    """Return a rotation. Heads nod, and limbs turn, more than trunks do."""
    spreads = (20, 8, 12) if level < -0.3 else (9, 6, 13) if level > 1.15 else (7, 5, 6)
    degrees = rng.normal(0, spreads)
    if pool_name in ("arm", "object") or (is_ct and rng.random() < 0.04):
        degrees[0] = rng.uniform(-180, 180)
    return Rotation.from_rotvec(degrees, degrees=True).as_matrix()


def _sample_scales(rng: np.random.Generator) -> Doubles:
    """Return the magnification along z, y and x, of an adult or a child."""
    size = rng.uniform(0.5, 0.88) if rng.random() < _CHILD_FRACTION else np.exp(rng.normal(0, 0.05))
    return size * np.exp(rng.normal(0, [0.04, 0.06, 0.05]) + rng.normal(0, 0.04) * np.array([0, 1, 1]))


def _sample_field(
    shape: Shape, rng: np.random.Generator, *, is_ct: bool, is_acquired: bool
) -> tuple[Doubles, Doubles]:
    """Return ``Example.to_field`` and ``Example.half_size_mm``."""
    grid_mm = VOXEL_MM * np.array(shape)
    size_mm = np.maximum(grid_mm + rng.uniform(-72, 16, 3), 8)
    normal = 0 if is_ct else int(np.argmin(grid_mm + rng.uniform(0, 20, 3)))
    rotation = Rotation.from_rotvec(rng.normal(0, rng.choice([0, 4, 4, 12]), 3), degrees=True)
    if is_ct:
        rotation = Rotation.from_rotvec([0, 0, rng.choice([0, 0, 0, rng.normal(0, 10)])], degrees=True)
        size_mm[1:] *= rng.choice([1, rng.uniform(0.7, 1)])
    elif is_acquired and rng.random() < 0.5:
        size_mm *= 2
    elif min(shape) >= 48 and rng.random() < 0.35:
        size_mm[normal] = rng.uniform(30, 130)
        rotation = Rotation.random(rng=rng) if rng.random() < 0.5 else rotation
    order = np.roll(range(3), -normal)
    return rotation.as_matrix()[:, order], size_mm[order] / 2


def _sample_table(pool_name: str, rng: np.random.Generator, *, is_ct: bool) -> Doubles:
    if is_ct:
        table = sample_ct_table(rng)
    else:
        table = sample_real_mr_table(rng) if pool_name == "mr" else sample_synthetic_mr_table(rng)
    if pool_name == "arm" and rng.random() < 0.7:
        table[: Tissue.ARM] = AIR_HU if is_ct else 0
    table[Tissue.NOT_IMAGED] = 0
    return table
