"""The trained locator: its file, and its application to a volume."""

from collections.abc import Mapping, Sequence
from functools import cache
from pathlib import Path

import numpy as np
from scipy import special

from bodyrange.models.array_types import FixedArray, Floats
from bodyrange.models.atlas.convolution import FixedLayers
from bodyrange.models.atlas.networks import FRACTION_BITS
from bodyrange.models.locator import network
from bodyrange.models.locator.grid import PatientGrid, resample_to_grid
from bodyrange.models.locator.network import CELL_VOXELS, SHAPE_MULTIPLE, VOXEL_MM
from bodyrange.models.locator.votes import Votes
from bodyrange.models.numerics.fixed_point import to_fixed, to_floats
from bodyrange.models.numerics.serialization import pack_arrays, unpack_arrays
from bodyrange.models.volume import OrientedVolume

DEFAULT_LOCATOR_PATH = Path(__file__).parents[1] / "trained" / "locator.npz"
_FORMAT = "locator", 1
_VOXEL_BUDGET = 800_000
"""The input voxels of all passes together. A large volume gets fewer passes, and needs fewer."""
_MIN_MATTER = {True: 0.25, False: 0.4}
"""For CT and for MR: the encoded value above which a voxel is not cropped away as air."""


class Locator:
    """An ensemble of networks. Each pass uses the next network, and every second pass mirrors the input.

    Args:
        networks: The weights of each network by layer.
    """

    def __init__(self, networks: Sequence[Mapping[str, Floats]]) -> None:
        self.networks = networks
        self._layers = [FixedLayers(weights) for weights in networks]

    def save(self, path: Path) -> None:
        """Write the locator. Each kernel is stored in 8 bits, with one scale per output channel."""
        arrays: dict[str, np.ndarray] = {}
        for index, weights in enumerate(self.networks):
            for name, array in weights.items():
                if name.endswith(".bias"):
                    arrays[f"{index}/{name}"] = array
                    continue
                scales = np.abs(array).max(axis=(1, 2, 3, 4), keepdims=True) / 127 + np.float32(1e-12)
                arrays[f"{index}/{name}"] = np.rint(array / scales).astype(np.int8)
                arrays[f"{index}/{name}.scale"] = scales
        path.write_bytes(pack_arrays(*_FORMAT, arrays, compression_level=9))

    @classmethod
    def load(cls, path: Path) -> Locator:
        """Read a locator file.

        Raises:
            BodyrangeError: If ``path`` is damaged or has another format.
        """
        arrays = unpack_arrays(*_FORMAT, path.read_bytes(), str(path))
        networks: dict[str, dict[str, Floats]] = {}
        for key, array in arrays.items():
            if not key.endswith(".scale"):
                index, name = key.split("/")
                networks.setdefault(index, {})[name] = array * arrays.get(f"{key}.scale", np.float32(1))
        return cls(list(networks.values()))

    @staticmethod
    @cache
    def load_default() -> Locator:
        """Return the locator that ships with the package. It is loaded once per process."""
        return Locator.load(DEFAULT_LOCATOR_PATH)

    def collect_votes(self, volumes: Sequence[OrientedVolume], *, is_ct: bool) -> Votes:
        """Return the votes for the stacks of one series, which are in HU if ``is_ct`` and otherwise MR."""
        grid = resample_to_grid(volumes, VOXEL_MM)
        channels, corner = _encode_grid(grid, is_ct=is_ct)
        pass_count = int(np.clip(_VOXEL_BUDGET // channels[..., 0].size, 1, 2 * len(self._layers)))
        passes = [self._run_pass(index, channels) for index in range(pass_count)]
        weights, classes, offsets_mm = (np.mean(arrays, axis=0) for arrays in zip(*passes, strict=True))
        z, y, x = (
            start + CELL_VOXELS * np.arange(count) + (CELL_VOXELS - 1) / 2
            for start, count in zip(corner, weights.shape, strict=True)
        )
        centre = (np.array(grid.values.shape) - 1) / 2
        from_centre_mm = VOXEL_MM * np.stack(np.meshgrid(y - centre[1], x - centre[2], indexing="ij"), -1)
        # Cells far from the centre get less weight, because the offsets do not scale with the body's size.
        nearness = weights / (1 + (from_centre_mm**2).sum(-1) / 80**2)
        centre_y, centre_x = np.average(offsets_mm - from_centre_mm, (0, 1, 2), nearness)
        classes = classes.astype(float)
        return Votes(
            grid.origin_mm[0] + VOXEL_MM * z,
            classes / classes.sum(),
            float(weights.sum() * (CELL_VOXELS * VOXEL_MM / 10) ** 3),
            (float(centre_y), float(centre_x)),
            _measure_field_mm(grid),
            _measure_z_symmetry(channels[:, ::2, ::2, 0]),
        )

    def _run_pass(self, index: int, channels: FixedArray) -> tuple[Floats, Floats, Floats]:
        """Return each cell's tissue fraction, the weighted votes ``[z, class]`` and each cell's offsets."""
        step = -1 if (index + index // 2) % 2 else 1
        layers = self._layers[index % len(self._layers)]
        outputs = to_floats(network.run_locator_network(layers, channels[:, :, ::step]), FRACTION_BITS)
        outputs = outputs[:, :, ::step]
        weights = special.expit(outputs[..., network.TISSUE_OUTPUT]) + np.float32(1e-6)
        probabilities = special.softmax(outputs[..., network.CLASS_OUTPUTS], axis=-1)
        offsets_mm = outputs[..., network.OFFSET_OUTPUTS] * (1, step) * network.OFFSET_UNIT_MM
        return weights, np.einsum("zyx,zyxc->zc", weights, probabilities), offsets_mm


def _encode_grid(grid: PatientGrid, *, is_ct: bool) -> tuple[FixedArray, list[int]]:
    """Return the network's input, cropped to the matter, and the grid index of its first voxel."""
    if is_ct:
        image = network.encode_hu(grid.values) * grid.is_imaged
    else:
        image = network.encode_magnitudes((grid.values / (grid.values.max().clip(1e-30))).clip(0))
    is_matter, corner, shape = image > _MIN_MATTER[is_ct], [], []
    for axis, size in enumerate(image.shape):
        counts = is_matter.sum(axis=tuple({0, 1, 2} - {axis}))
        first, last = np.flatnonzero(counts >= 0.02 * counts.max())[[0, -1]]
        shape.append(-((first - last - 1) // SHAPE_MULTIPLE) * SHAPE_MULTIPLE)
        start = (first + last + 1 - shape[-1]) // 2
        corner.append(int(np.median([0, start, size - shape[-1]])))
    source = tuple(slice(max(start, 0), start + count) for start, count in zip(corner, shape, strict=True))
    image, channels = image[source], np.zeros((*shape, 2), np.int16)
    target = tuple(
        slice(max(-start, 0), max(-start, 0) + n) for start, n in zip(corner, image.shape, strict=True)
    )
    channels[..., 0][target] = to_fixed(image, FRACTION_BITS)
    channels[..., 1][target] = grid.is_imaged[source] * np.int16(2**FRACTION_BITS * (1 if is_ct else -1))
    return channels, corner


def _measure_field_mm(grid: PatientGrid) -> tuple[float, float, float]:
    """Return the longest run of imaged voxels along z, y and x."""
    z, y, x = (float(VOXEL_MM * grid.is_imaged.sum(axis).max()) for axis in range(3))
    return z, y, x


def _measure_z_symmetry(image: FixedArray) -> float:
    """Return ``Votes.z_symmetry``."""
    masses = np.square(image, dtype=float).sum(axis=(1, 2)) + 1e-9
    mirrored = round(2 * np.average(np.arange(len(image)), weights=masses)) - np.arange(len(image))
    rows = np.flatnonzero((mirrored >= 0) & (mirrored < len(image)))
    first, second = (image[indices] - image[rows].mean() for indices in (rows, mirrored[rows]))
    return float((first * second).sum() / (np.square(first).sum() + 1e-9))
