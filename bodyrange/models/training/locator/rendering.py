"""Rendering of batches of examples, with their targets, in PyTorch and so on the GPU if there is one."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from bodyrange.models.locator import network
from bodyrange.models.locator.network import CELL_VOXELS, VOXEL_MM
from bodyrange.models.training.atlas.fitting import DEVICE
from bodyrange.models.training.locator.sources import BIN_COUNT, SOURCE_MM, Source, Tissue
from bodyrange.models.volume import AIR_HU

_WARP_MM = 4.5


@dataclass(frozen=True)
class RenderedBatch:
    """The network's input ``[example, z, y, x, 2]``, and its targets ``[example, z, y, x, ...]`` by cell."""

    channels: Tensor
    tissue_fractions: Tensor
    class_probabilities: Tensor
    offsets: Tensor
    """NaN where unknown."""


class Renderer:
    """Holds the sources on the device, and renders examples from them."""

    def __init__(self, sources: Sequence[Source]) -> None:
        self._codes = [
            torch.tensor(source.tissues.astype(np.int32) * BIN_COUNT + source.bins, device=DEVICE)
            for source in sources
        ]
        depth = max(len(source.profile) for source in sources)
        self._profiles = _to_tensor(
            [np.pad(source.profile, [(0, depth - len(source.profile)), (0, 0)], "edge") for source in sources]
        )
        self._shapes = _to_tensor([source.bins.shape for source in sources])
        self._level_spreads = _to_tensor([source.level_spread for source in sources])
        self._is_object = _to_tensor([source.kind == "object" for source in sources])
        tissues = np.arange(len(Tissue)).repeat(BIN_COUNT)[:, None]
        self._masks = _to_tensor(tissues >= [Tissue.BACKGROUND, Tissue.OTHER, Tissue.ARM])
        self._levels = _to_tensor(network.LEVELS)

    @torch.no_grad()
    def render_batch(self, examples: Mapping[str, Tensor]) -> RenderedBatch:
        """Render ``examples``, which has each field of ``Example`` with a leading batch axis."""
        shape, source_indices = examples["shape"][0].tolist(), examples["source_index"].tolist()
        batch = {name: values.to(DEVICE, non_blocking=True) for name, values in examples.items()}
        batch = {name: v.float() if v.is_floating_point() else v for name, v in batch.items()}
        count = len(source_indices)
        axes = [VOXEL_MM * (torch.arange(size, device=DEVICE) - (size - 1) / 2) for size in shape]
        in_field = _transform_grid(axes, batch["to_field"])
        positions = _transform_grid(axes, batch["to_source"]) + _per_example(batch["centre"])
        positions += _WARP_MM / SOURCE_MM * _make_noise(count, shape, 16, channels=3).movedim(1, -1)
        values, imaged, tissue, arm = self._sample_slices(source_indices, batch, positions, in_field[..., 0])
        is_imaged = (imaged > 0.5) & (in_field.abs() < _per_example(batch["half_size_mm"])).all(-1)
        values = values / imaged.clamp(min=0.5)
        is_ct = _per_example(batch["is_ct"])
        in_circle = torch.hypot(axes[1][:, None], axes[2]) < _per_example(batch["circle_radius_mm"])
        hu = torch.where(in_circle, _simulate_ct(values, axes), AIR_HU)
        magnitudes, visibility = _simulate_mr(values.clamp(min=0) * is_imaged, tissue, axes)
        image = torch.where(is_ct, network.encode_hu(hu), network.encode_magnitudes(magnitudes * is_imaged))
        channels = torch.stack([image * is_imaged, torch.where(is_ct, 1.0, -1.0) * is_imaged], -1)
        # Where a table hides the trunk around an arm, there is no tissue.
        tables = batch["table"][:, Tissue.OTHER].amax(-1)
        tissue = torch.where(_per_example(tables <= 0), arm, tissue)
        weights = is_imaged * torch.where(is_ct, in_circle, visibility)
        tissue_fractions, arm_fractions = (_average_cells(mask * weights) for mask in (tissue, arm))
        cell_positions = _average_cells(positions.movedim(-1, 1)).movedim(1, -1)
        arm_fractions = (arm_fractions / tissue_fractions.clamp(min=1e-3)).clamp(max=1)
        return RenderedBatch(
            channels, tissue_fractions, *self._build_targets(batch, cell_positions, arm_fractions)
        )

    def _sample_slices(
        self, source_indices: list[int], batch: Mapping[str, Tensor], positions: Tensor, depths_mm: Tensor
    ) -> Tensor:
        """Return the values and the three masks, interpolated between slices as a thick stack would be."""
        spacing_mm = batch["slice_spacing_mm"]
        fractions = (depths_mm / _per_example(spacing_mm) + 0.3) % 1
        step = (batch["to_field"][:, :, :1] * batch["to_source"]).sum(1) * spacing_mm[:, None]
        scales = 2 / (self._shapes[batch["source_index"]] - 1)
        step = _per_example(step * scales)
        below = positions * _per_example(scales) - 1 - fractions[..., None] * step
        grids = torch.cat([below, below + step], 1).flip(-1)
        tables = torch.cat([batch["table"].flatten(1)[..., None], self._masks.expand(len(grids), -1, -1)], -1)
        samples = [
            functional.grid_sample(
                functional.embedding(self._codes[source_index], table).movedim(-1, 0)[None],
                grid[None],
                padding_mode="border",
                align_corners=True,
            )
            for source_index, table, grid in zip(source_indices, tables, grids, strict=True)
        ]
        lower, upper = torch.cat(samples).chunk(2, 2)
        return torch.lerp(lower, upper, fractions[:, None]).movedim(1, 0)

    def _build_targets(
        self, batch: Mapping[str, Tensor], positions: Tensor, arm_fractions: Tensor
    ) -> tuple[Tensor, Tensor]:
        """Return the class probabilities and the offsets of the cells at the source indices ``positions``."""
        source_indices = batch["source_index"]
        rows = positions[..., 0].round().long().clamp(0, self._profiles.shape[1] - 1)
        profiles = self._profiles[_per_example(source_indices), rows]
        spreads = _per_example(self._level_spreads[source_indices])[..., None]
        levels = (-0.5 * ((profiles[..., :1].nan_to_num() - self._levels) / spreads) ** 2).softmax(-1)
        objects = _per_example(self._is_object[source_indices]).expand_as(arm_fractions)
        body = (1 - objects) * (1 - arm_fractions)
        upside_down = body * _per_example(batch["is_upside_down"])
        others = torch.stack([arm_fractions, objects, upside_down], -1)
        offsets = (positions[..., 1:] - profiles[..., 1:]) * SOURCE_MM / network.OFFSET_UNIT_MM
        offsets[..., 1] *= _per_example(batch["mirror_sign"])
        return torch.cat([levels * (body - upside_down)[..., None], others], -1), offsets


def _to_tensor(values: object) -> Tensor:
    return torch.tensor(np.array(values, np.float32), device=DEVICE)


def _per_example(values: Tensor) -> Tensor:
    """Insert the three spatial axes after the batch axis."""
    return values[:, None, None, None]


def _transform_grid(axes: Sequence[Tensor], matrices: Tensor) -> Tensor:
    """Return ``[example, z, y, x, column]``: each grid position times its example's matrix."""
    z, y, x = (_per_example(matrices[:, axis]) for axis in range(3))
    return axes[0][:, None, None, None] * z + axes[1][:, None, None] * y + axes[2][:, None] * x


def _average_cells(voxels: Tensor) -> Tensor:
    return functional.avg_pool3d(voxels, CELL_VOXELS)


def _make_noise(count: int, shape: Sequence[int], period: int, channels: int = 1) -> Tensor:
    """Return ``[example, channel, z, y, x]``: noise with independent values ``period`` voxels apart."""
    coarse = torch.randn(count, channels, *(size // period + 2 for size in shape), device=DEVICE)
    return functional.interpolate(coarse, tuple(shape), mode="trilinear", align_corners=True)


def _sample_uniform(count: int, low: float, high: float, probability: float = 1.0) -> Tensor:
    """Return ``[example, 1, 1, 1]``: uniform values, of which only a fraction is not zero."""
    values, choices = torch.rand(2, count, 1, 1, 1, device=DEVICE)
    return (low + (high - low) * values) * (choices < probability)


def _make_ramp(count: int, axes: Sequence[Tensor], *spreads: float) -> Tensor:
    """Return the distance in mm along a random direction, whose z, y and x have the given spreads."""
    directions = torch.stack([spread * torch.randn(count, 1, device=DEVICE) for spread in spreads], 1)
    return _transform_grid(axes, functional.normalize(directions))[..., 0]


def _simulate_ct(hu: Tensor, axes: Sequence[Tensor]) -> Tensor:
    """Add noise, masses, and the shading and wrong scale of a cone-beam scan."""
    count, shape = len(hu), hu.shape[1:]
    is_cone_beam = _sample_uniform(count, 1, 1, 0.2)
    cupping = (1 - (axes[1][:, None] ** 2 + axes[2] ** 2) / 130**2).clamp(min=-0.5)
    shading = (
        _sample_uniform(count, -0.2, 0.08) * cupping
        + _sample_uniform(count, -0.1, 0.1)
        + 0.04 * _make_noise(count, shape, 10)[:, 0]
    )
    masses = (_make_noise(count, shape, 8)[:, 0] > 1.2) & (hu.abs() < 120)
    hu = hu + masses * _sample_uniform(count, -60, 100, 0.3)
    hu = hu + (hu - AIR_HU) * shading * is_cone_beam + _sample_uniform(count, -15, 15)
    return hu + _sample_uniform(count, 0, 5.5) ** 2 * torch.randn_like(hu)


def _simulate_mr(values: Tensor, tissue: Tensor, axes: Sequence[Tensor]) -> tuple[Tensor, Tensor]:
    """Add texture, masses, coil sensitivity, a saturation band, ghosts and noise.

    Returns:
        The magnitudes, and a weight from 0 to 1 that is low where the coil receives little signal.
    """
    count, shape = len(values), values.shape[1:]
    is_mass = (_make_noise(count, shape, 8)[:, 0] > _sample_uniform(count, 0.9, 1.8)) & (tissue > 0.9)
    mass_values = _sample_uniform(count, 0.2, 1.6) * network.compute_signal_level(values)
    values = torch.lerp(values, mass_values, is_mass * _sample_uniform(count, 0.5, 1, 0.4) * (values > 0.05))
    log_gains = sum(
        _sample_uniform(count, 0, amplitude) * _make_noise(count, shape, period)[:, 0]
        for period, amplitude in ((2, 0.2), (5, 0.2), (24, 0.5))
    )
    ramp_mm = _make_ramp(count, axes, 0.3, 1.0, 0.4)
    log_gains = log_gains + (ramp_mm * _sample_uniform(count, 0, 1 / 70, 0.45)).clamp(max=1.2)
    # A local coil receives nothing beyond its ends. A saturation band has a sharp edge.
    coverage = 1 / (1 + (axes[0][:, None, None] * _sample_uniform(count, 1 / 170, 1 / 75, 0.35)) ** 6)
    edge_mm = _make_ramp(count, axes, 0.2, 1.0, 0.15) - _sample_uniform(count, 25, 90)
    coverage = coverage * (1 - _sample_uniform(count, 0.7, 1, 0.15) * torch.sigmoid(edge_mm / 4))
    values = values * log_gains.exp() * coverage
    values = values + _sample_uniform(count, 0, 0.12, 0.2) * values.roll(shape[1] // 3, 2)
    level = network.compute_signal_level(values)
    floor = level * _sample_uniform(count, 0, 0.65) ** 3
    noise = level * _sample_uniform(count, 0.1, 0.42) ** 3 * torch.randn_like(values)
    return (torch.hypot(values, floor) + noise).abs(), (3 * coverage).clamp(max=1)
