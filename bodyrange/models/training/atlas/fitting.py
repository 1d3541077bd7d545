"""PyTorch layers, losses and training loops of the atlas networks."""

import os
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from math import prod
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional
from torch.utils.data import DataLoader, Dataset

from bodyrange.models.array_types import Floats
from bodyrange.models.atlas import networks
from bodyrange.models.atlas.networks import MAP_NAMES, Shape
from bodyrange.models.training.atlas.samplers import OrganSampler, SpineSampler
from bodyrange.models.training.atlas.subjects import Subject

_MOMENTUM = 0.93
_WEIGHT_DECAY = 0.04
_ADAM_RATE_FACTOR = 0.3
_NEWTON_SCHULZ_COEFFICIENTS = (3.4445, -4.775, 2.0315)

Weights = Mapping[str, Floats]
StepCallback = Callable[[int, float], None]
"""Called with the number and the loss of each step."""

_SLAB_SHAPES = ((64, 80), (64, 80), (56, 80), (56, 72), (72, 88))
_WARM_UP_STEPS = 60

DEVICE = torch.device("cuda" if torch.cuda.is_available() else "cpu")

Batch = dict[str, Tensor]


@dataclass(frozen=True)
class Schedule:
    """The hyperparameters of one network's training."""

    steps: int
    batch_size: int
    learning_rate: float
    """The peak learning rate."""
    seed: int
    """Seeds the initialization and the augmentation."""

    def compute_learning_rate(self, step: int) -> float:
        """Return the rate of the zero-based ``step``: a warm-up, a plateau, and a linear decay."""
        return self.learning_rate * min((step + 1) / _WARM_UP_STEPS, 1, 1.25 * (1 - step / self.steps))


class TorchLayers:
    """The network layers in PyTorch. Weights, ``[out, z, y, x, in]``, are created on first use."""

    def __init__(self, seed: int, weights: Mapping[str, Floats]) -> None:
        self._generator = torch.Generator().manual_seed(seed)
        self.weights = {
            name: torch.tensor(array, device=DEVICE, requires_grad=True) for name, array in weights.items()
        }

    def to_arrays(self) -> dict[str, Floats]:
        """Return the weights, rounded to the float16 precision of the bank file."""
        return {name: weight.detach().half().float().cpu().numpy() for name, weight in self.weights.items()}

    def convolve(
        self,
        name: str,
        x: Tensor,
        channels: int,
        size: Shape,
        stride: Shape = (1, 1, 1),
        *,
        relu: bool = True,
    ) -> Tensor:
        weight, bias = self._get_or_create_weights(
            name, (channels, *size, x.shape[-1]), gain=2.0 if relu else 0.1
        )
        padding = [(k - s + 1) // 2 for k, s in zip(size, stride, strict=True)]
        if size == (1, 1, 1):
            x = functional.linear(x, weight.flatten(1), bias)
        elif size[1:] == (1, 1):  # conv3d is slow for this kernel shape.
            taps = functional.pad(x, [0] * 6 + [padding[0]] * 2).unfold(1, size[0], stride[0])
            x = functional.linear(taps.transpose(-1, -2).flatten(-2), weight.flatten(1), bias)
        else:
            x = functional.conv3d(x.movedim(-1, 1), weight.movedim(-1, 1), bias, stride, padding)
            x = x.movedim(1, -1)
        return x.relu() if relu else x

    def upsample(self, name: str, x: Tensor, skip: Tensor, factor: Shape) -> Tensor:
        channels = skip.shape[-1]
        weight, bias = self._get_or_create_weights(
            name, (prod(factor) * channels, 1, 1, 1, x.shape[-1]), gain=0.5
        )
        blocks = functional.linear(x, weight.flatten(1), bias).unflatten(-1, (*factor, channels))
        finer = blocks.permute(0, 1, 4, 2, 5, 3, 6, 7).flatten(5, 6).flatten(3, 4).flatten(1, 2)
        if finer.shape != skip.shape:
            finer = finer[:, :, : skip.shape[2], : skip.shape[3]]
        return (finer + skip).relu_()

    def pool_plane_max(self, x: Tensor, divisor: int) -> Tensor:
        slices = x.flatten(0, 1).movedim(-1, 1)
        return functional.max_pool2d(slices, slices.shape[2:]).reshape(*x.shape[:2], 1, 1, -1) / divisor

    def concatenate(self, *arrays: Tensor) -> Tensor:
        return torch.cat(arrays, -1)

    def _get_or_create_weights(self, name: str, shape: tuple[int, ...], gain: float) -> tuple[Tensor, Tensor]:
        if name not in self.weights:
            std = (gain / prod(shape[1:])) ** 0.5
            self.weights[name] = (
                (std * torch.randn(shape, generator=self._generator)).to(DEVICE).requires_grad_()
            )
            bias = -4.0 if name == "maps_out" else 0.0  # Most voxels are background.
            self.weights[f"{name}.bias"] = torch.full(shape[:1], bias, device=DEVICE, requires_grad=True)
        return self.weights[name], self.weights[f"{name}.bias"]


class Optimiser:
    """Muon (Jordan et al., 2024) for the hidden weights, and Adam for the biases and output layers.

    Muon's updates are orthogonal matrices, so the networks need no normalisation layers.
    """

    def __init__(self, weights: Mapping[str, Tensor]) -> None:
        hidden = [name for name in weights if not name.endswith((".bias", "_out"))]
        self._hidden = [(weights[name], torch.zeros_like(weights[name])) for name in hidden]
        self._parameters = list(weights.values())
        self._adam = torch.optim.Adam(
            [w for name, w in weights.items() if name not in hidden], betas=(0.9, 0.99)
        )

    @torch.no_grad()
    def update_weights(self, learning_rate: float) -> None:
        """Apply the accumulated gradients, and clear them."""
        torch.nn.utils.clip_grad_norm_(self._parameters, 2.0)
        self._adam.param_groups[0]["lr"] = _ADAM_RATE_FACTOR * learning_rate
        self._adam.step()
        for weight, velocity in self._hidden:
            assert weight.grad is not None
            velocity.lerp_(weight.grad, 1 - _MOMENTUM)
            direction = _compute_orthogonal_factor(weight.grad.lerp(velocity, _MOMENTUM).flatten(1))
            weight.mul_(1 - learning_rate * _WEIGHT_DECAY).sub_(
                direction.reshape(weight.shape), alpha=learning_rate
            )
        for weight in self._parameters:
            weight.grad = None


def _compute_orthogonal_factor(matrix: Tensor) -> Tensor:
    """Map the singular values of ``matrix`` to about 1 by Newton-Schulz iteration."""
    if matrix.shape[0] > matrix.shape[1]:
        return _compute_orthogonal_factor(matrix.T).T
    a, b, c = _NEWTON_SCHULZ_COEFFICIENTS
    matrix = matrix / (matrix.norm() + 1e-12)
    for _ in range(4):
        gram = matrix @ matrix.T
        matrix = torch.addmm(matrix, torch.addmm(gram, gram, gram, beta=b, alpha=c), matrix, beta=a)
    return matrix


def fit_organ_network(
    subjects: Sequence[Subject], initial_weights: Weights, schedule: Schedule, on_step: StepCallback
) -> dict[str, Floats]:
    """Train the organ network and return its weights.

    Args:
        subjects: The training data.
        initial_weights: Weights to continue from. Missing layers are initialized randomly.
        schedule: The hyperparameters.
        on_step: Called after each step.
    """
    sampler = OrganSampler(subjects)

    def sample_examples(rng: np.random.Generator) -> list[Any]:
        shape = _SLAB_SHAPES[rng.integers(len(_SLAB_SHAPES))]
        return [sampler.sample(shape, rng) for _ in range(schedule.batch_size)]

    def compute_loss(layers: TorchLayers, batch: Batch) -> Tensor:
        maps, slices = networks.run_organ_network(layers, batch["image"], batch["levels"])
        slice_losses = functional.binary_cross_entropy_with_logits(
            slices[:, :, 0, 0], batch["targets"], batch["weights"], reduction="none"
        )
        return _compute_segmentation_loss(layers, maps, batch) + slice_losses.sum(-1).mean()

    return _run_training_loop(compute_loss, sample_examples, initial_weights, schedule, on_step)


def fit_spine_network(
    subjects: Sequence[Subject], initial_weights: Weights, schedule: Schedule, on_step: StepCallback
) -> dict[str, Floats]:
    """Train the spine network and return its weights. Parameters are as in ``fit_organ_network``."""
    sampler = SpineSampler(subjects)

    def sample_examples(rng: np.random.Generator) -> list[Any]:
        return [sampler.sample(rng) for _ in range(schedule.batch_size)]

    def compute_loss(layers: TorchLayers, batch: Batch) -> Tensor:
        predictions = networks.run_spine_network(layers, batch["image"])[:, :, 0, 0]
        valid, targets = batch["targets"].isfinite(), batch["targets"].nan_to_num()
        name_losses = -(
            targets[..., networks.CLASS_OUTPUTS] * predictions[..., networks.CLASS_OUTPUTS].log_softmax(-1)
        ).sum(-1)
        errors = valid * functional.smooth_l1_loss(predictions, targets, reduction="none", beta=0.5)
        return (
            0.5 * name_losses
            + errors[..., networks.PHASE_OUTPUTS].sum(-1)
            + 0.3 * errors[..., networks.CENTRE_OUTPUTS].sum(-1)
        ).mean()

    return _run_training_loop(compute_loss, sample_examples, initial_weights, schedule, on_step)


def _run_training_loop(
    compute_loss: Callable[[TorchLayers, Batch], Tensor],
    sample_examples: Callable[[np.random.Generator], Sequence[Any]],
    initial_weights: Weights,
    schedule: Schedule,
    on_step: StepCallback,
) -> dict[str, Floats]:
    torch.set_flush_denormal(True)
    layers, optimiser = TorchLayers(schedule.seed, initial_weights), None
    for step, batch in enumerate(load_batches(sample_examples, schedule.steps, schedule.seed)):
        loss_value = compute_loss(layers, {name: tensor.to(DEVICE) for name, tensor in batch.items()})
        loss_value.backward()
        optimiser = optimiser or Optimiser(layers.weights)
        optimiser.update_weights(schedule.compute_learning_rate(step))
        on_step(step + 1, loss_value.item())
    torch.set_flush_denormal(False)
    return layers.to_arrays()


@dataclass(frozen=True)
class _BatchDataset(Dataset[Batch]):
    """One batch per step. Each has its own generator, so the result is independent of the worker count."""

    sample_examples: Callable[[np.random.Generator], Sequence[Any]]
    steps: int
    seed: int

    def __len__(self) -> int:
        return self.steps

    def __getitem__(self, index: int) -> Batch:
        examples = self.sample_examples(np.random.default_rng([self.seed, index]))
        return {
            name: torch.from_numpy(np.stack([getattr(example, name) for example in examples]))
            for name in vars(examples[0])
        }


def load_batches(
    sample_examples: Callable[[np.random.Generator], Sequence[Any]], steps: int, seed: int
) -> Iterable[Batch]:
    """Return one batch per step: the stacked fields of the dataclasses that ``sample_examples`` returns.

    With a GPU the sampling is the bottleneck, so forked workers run it.
    """
    dataset = _BatchDataset(sample_examples, steps, seed)
    if DEVICE.type != "cuda" or os.name != "posix":
        return DataLoader(dataset, batch_size=None)
    worker_count = max((os.process_cpu_count() or 1) - 1, 1)
    return DataLoader(
        dataset, batch_size=None, num_workers=worker_count, pin_memory=True, multiprocessing_context="fork"
    )


def _compute_segmentation_loss(layers: TorchLayers, maps: Tensor, batch: Mapping[str, Tensor]) -> Tensor:
    """Sum the voxel cross-entropy, the Dice loss and the cross-entropy of per-slice presence."""
    valid, logits = batch["valid"], maps.flatten(2, 3)
    targets = functional.embedding(
        batch["mask"].flatten(2).long(), torch.eye(len(MAP_NAMES) + 1, device=DEVICE)[:, 1:].contiguous()
    )
    entropies = functional.binary_cross_entropy_with_logits(logits, targets, reduction="none").mean(2)
    probabilities = logits.sigmoid()
    intersection, predicted_size, true_size = (
        (values.sum(2) * valid).sum((0, 1)) for values in (probabilities * targets, probabilities, targets)
    )
    dice = ((1 - 2 * intersection / (predicted_size + true_size + 1)) * (true_size > 8)).sum()
    max_logits = layers.pool_plane_max(maps, 1)[:, :, 0, 0]
    presence = functional.binary_cross_entropy_with_logits(
        max_logits, batch["present"], valid, reduction="none"
    )
    return (6 * entropies * valid + 0.15 * presence).sum(-1).mean() + 0.25 * dice
