"""The locator's loss and training loop."""

from collections.abc import Collection, Sequence
from functools import partial

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from bodyrange.models.array_types import Floats
from bodyrange.models.locator import network
from bodyrange.models.training.atlas.fitting import DEVICE, Optimiser, TorchLayers, load_batches
from bodyrange.models.training.locator.rendering import RenderedBatch, Renderer
from bodyrange.models.training.locator.sampling import ExampleSampler
from bodyrange.models.training.locator.sources import Source, add_prone_breasts, synthesize_object_source

_LEARNING_RATE = 0.012
_MAX_STEPS = 2**31 - 1
_WARM_UP_FRACTION = 0.02
_OBJECTS_PER_SOURCE = 2
_OFFSET_LOSS_WEIGHT = 0.4


class LocatorTrainer:
    """Trains several networks on the same batches, which cost as much to render as to learn from.

    Args:
        sources: The CT and MR sources. Objects and prone breasts are added to them.
        excluded_persons: For each network, the persons whose examples it ignores.
        batch_voxels: The number of input voxels in a batch.
        seed: Seeds the initialization and the augmentation.
    """

    def __init__(
        self,
        sources: Sequence[Source],
        excluded_persons: Sequence[Collection[str]],
        batch_voxels: int,
        seed: int,
    ) -> None:
        rng = np.random.default_rng(seed)
        torch.manual_seed(seed)
        sources = [
            *sources,
            *filter(None, (add_prone_breasts(source, rng) for source in sources if source.kind == "ct")),
            *(synthesize_object_source(rng) for _ in range(_OBJECTS_PER_SOURCE * len(sources))),
        ]
        sample_examples = partial(ExampleSampler(sources, seed).sample_batch, batch_voxels)
        self._batches = iter(load_batches(sample_examples, _MAX_STEPS, seed))
        self._renderer = Renderer(sources)
        self._is_included = torch.tensor(
            [[source.person not in persons for source in sources] for persons in excluded_persons],
            device=DEVICE,
        )
        self._networks = [TorchLayers(seed + index, {}) for index in range(len(excluded_persons))]
        self._optimisers: dict[int, Optimiser] = {}

    def run_step(self, progress: float) -> Tensor:
        """Train each network on one batch, and return the losses. ``progress`` runs from 0 to 1."""
        examples = next(self._batches)
        batch, losses = self._renderer.render_batch(examples), []
        is_included = self._is_included[:, examples["source_index"].to(DEVICE, non_blocking=True)]
        learning_rate = _LEARNING_RATE * min(0.05 + progress / _WARM_UP_FRACTION, 1, 1.4 * (1 - progress))
        for index, layers in enumerate(self._networks):
            with torch.autocast(DEVICE.type, torch.bfloat16, enabled=DEVICE.type == "cuda"):
                outputs = network.run_locator_network(layers, batch.channels)
            loss = (_compute_losses(outputs.float(), batch) * is_included[index]).mean()
            loss.backward()
            if index not in self._optimisers:
                self._optimisers[index] = Optimiser(layers.weights)
            self._optimisers[index].update_weights(learning_rate)
            losses.append(loss.detach())
        return torch.stack(losses)

    def get_weights(self) -> list[dict[str, Floats]]:
        """Return each network's weights by layer."""
        return [layers.to_arrays() for layers in self._networks]


def _compute_losses(outputs: Tensor, batch: RenderedBatch) -> Tensor:
    """Return the loss of each example. A cell's class and offsets count as far as it shows tissue."""
    targets = batch.class_probabilities
    entropies = -(targets * outputs[..., network.CLASS_OUTPUTS].log_softmax(-1)).sum(-1)
    errors = functional.smooth_l1_loss(
        outputs[..., network.OFFSET_OUTPUTS], batch.offsets.nan_to_num(), reduction="none", beta=0.2
    )
    errors = (errors * batch.offsets.isfinite()).sum(-1) * targets[..., : len(network.LEVELS)].sum(-1)
    weights = batch.tissue_fractions.flatten(1)
    tissue_losses = functional.binary_cross_entropy_with_logits(
        outputs[..., network.TISSUE_OUTPUT].flatten(1), weights, reduction="none"
    )
    cell_losses = (entropies + _OFFSET_LOSS_WEIGHT * errors).flatten(1)
    return (cell_losses * weights).sum(1) / (weights.sum(1) + 10) + tissue_losses.mean(1)
