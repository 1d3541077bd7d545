"""The locator's architecture, its input encoding and the layout of its output.

Every function accepts NumPy arrays for inference and batched PyTorch tensors for training.
"""

import numpy as np

from bodyrange.models.atlas.networks import Array, Layers

VOXEL_MM = 4.0
CELL_VOXELS = 4
"""The side of an output cell, in input voxels."""
SHAPE_MULTIPLE = 16

_LEVEL_STEP = 0.04
LEVELS = np.arange(-45, 43, dtype=np.float64) * _LEVEL_STEP
"""The body coordinate of each level class."""
ARM_CLASS, OBJECT_CLASS, UPSIDE_DOWN_CLASS = range(len(LEVELS), len(LEVELS) + 3)
CLASS_OUTPUTS = slice(0, UPSIDE_DOWN_CLASS + 1)
"""The logits of one softmax: each level, then the three classes that have none."""
TISSUE_OUTPUT = CLASS_OUTPUTS.stop
"""The logit of the fraction of a cell that shows tissue or an object."""
OFFSET_OUTPUTS = slice(TISSUE_OUTPUT + 1, TISSUE_OUTPUT + 3)
"""A cell's y and x relative to the vertebral bodies of an adult, in units of ``OFFSET_UNIT_MM``."""
OFFSET_UNIT_MM = 50.0

_POINTWISE, _CUBE, _HALVING = (1, 1, 1), (3, 3, 3), (2, 2, 2)
_SPATIAL_AXES = (-3, -2, -1)


def encode_hu(hu: Array) -> Array:
    """Map HU to about 0 to 2.5, with most of that range spent on soft tissue."""
    return (hu.clip(-1000, 1500) + 1000) / 2000 + (hu.clip(-200, 250) + 200) / 350


def compute_signal_level(magnitudes: Array) -> Array:
    """Return the magnitude-weighted mean of ``[..., z, y, x]``, which hardly depends on the amount of air."""
    total = magnitudes.sum(_SPATIAL_AXES, keepdims=True)
    return (magnitudes * magnitudes).sum(_SPATIAL_AXES, keepdims=True) / (total + 1e-20) + 1e-20


def encode_magnitudes(magnitudes: Array) -> Array:
    """Map non-negative MR magnitudes on any scale to about 0 to 2.5."""
    return (magnitudes / compute_signal_level(magnitudes)).clip(0, 6) ** 0.5


def fold_blocks(channels: Array) -> Array:
    """Rearrange ``[..., z, y, x, 2]`` into 16 channels at half the resolution."""
    *batch, depth, height, width, _ = channels.shape
    blocks = channels.reshape(*batch, depth // 2, 2, height // 2, 2, width // 2, 4)
    blocks = blocks.swapaxes(-5, -4).swapaxes(-3, -2).swapaxes(-4, -3)
    return blocks.reshape(*batch, depth // 2, height // 2, width // 2, 16)


def run_locator_network(net: Layers, channels: Array) -> Array:
    """Return the outputs of each cell.

    Args:
        net: The layer implementation, with the weights.
        channels: ``[z, y, x, 2]``: the encoded image, and 1 for CT or −1 for MR. Both are 0 in voxels that
            were not imaged. Each side is a multiple of ``SHAPE_MULTIPLE``.
    """
    cells = net.convolve(
        "middle", net.convolve("stem", fold_blocks(channels), 32, _CUBE, _HALVING), 32, _CUBE
    )
    coarse = net.convolve("coarse", net.convolve("to_coarse", cells, 64, _CUBE, _HALVING), 64, _CUBE)
    coarsest = net.convolve("whole", net.convolve("to_whole", coarse, 96, _CUBE, _HALVING), 96, _CUBE)
    coarse = net.convolve("coarse_again", net.upsample("from_whole", coarsest, coarse, _HALVING), 64, _CUBE)
    cells = net.upsample("from_coarse", coarse, net.convolve("skip", cells, 64, _POINTWISE), _HALVING)
    return net.convolve("cells_out", cells, OFFSET_OUTPUTS.stop, _POINTWISE, relu=False)
