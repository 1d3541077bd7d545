"""The architectures of the organ network and the spine network.

Each is defined once against ``Layers``, which is implemented in fixed point for inference and in
PyTorch for training. Arrays are ``[z, y, x, channel]``, preceded by a batch axis in training.
"""

from typing import Any, Protocol

import numpy as np
from numpy.typing import ArrayLike

from bodyrange.models.anatomy import LANDMARKS, ORGANS, VERTEBRAE
from bodyrange.models.array_types import Floats

Array = Any
Shape = tuple[int, int, int]

FRACTION_BITS = 7
"""Fractional bits of the inputs and, in inference, of all activations, which stay within ±256."""

ORGAN_STEP_MM, ORGAN_PIXEL_MM = 5.0, 4.0
VOXEL_MM = 2 * ORGAN_PIXEL_MM
"""The organ network's maps have half the resolution of its input, in plane."""
ORGAN_SHAPE_MULTIPLE = (4, 8, 8)
"""The shape of the organ network's input must be a multiple of this."""
ORGAN_COORDINATE_RANGE = (-0.22, 1.66)
"""The range of body coordinates that the organ network covers."""
MAP_NAMES = (*ORGANS, "spine")
BEYOND_FIELD_MM = 14.0
"""The maps extend an organ this far outside the field of view, which reveals that it is truncated."""
SIDE_SCALE_MM = 3.0

# The layout of the organ network's per-slice logits.
SIDE_OUTPUTS = slice(0, len(LANDMARKS))
"""Logits that the slice lies above each landmark."""
UPSIDE_DOWN_OUTPUT = SIDE_OUTPUTS.stop

SPINE_STEP_MM, SPINE_PIXEL_MM = 4.0, 3.0
SPINE_LENGTH_MULTIPLE = 4
TUBE_Y_MM = SPINE_PIXEL_MM * (np.arange(32) - 11.5)
TUBE_X_MM = SPINE_PIXEL_MM * (np.arange(40) - 19.5)
"""Offsets from the centre of the vertebral body, which cover its arch and the necks of its ribs."""

# The layout of the spine network's per-slice outputs. The vertebra count is continuous: 0 at the centre of
# C2, 1 at the centre of C3.
CLASS_OUTPUTS = slice(0, len(VERTEBRAE) + 2)
"""Logits of the classes: above C2, each vertebra, below S1."""
PHASE_OUTPUTS = slice(CLASS_OUTPUTS.stop, CLASS_OUTPUTS.stop + 2)
"""The cosine and sine of 2π times the count."""
CENTRE_OUTPUTS = slice(PHASE_OUTPUTS.stop, PHASE_OUTPUTS.stop + 2)
"""The y and x offsets of the spine from the tube's centre, in units of ``CENTRE_UNIT_MM``."""
CENTRE_UNIT_MM = 5.0

_ENCODED_LEVELS = np.linspace(*ORGAN_COORDINATE_RANGE, 32)
_POINTWISE, _IN_PLANE, _ALONG_Z = (1, 1, 1), (1, 3, 3), (3, 1, 1)


class Layers(Protocol):
    """The operations that the networks consist of. ``name`` identifies a layer's weights."""

    def convolve(
        self,
        name: str,
        x: Array,
        channels: int,
        size: Shape,
        stride: Shape = _POINTWISE,
        *,
        relu: bool = True,
    ) -> Array:
        """Apply a convolution with a bias, padded with ``(size − stride + 1) // 2`` zeros.

        Unless ``channels`` is a multiple of 16, the result may have extra padding channels.
        """

    def upsample(self, name: str, x: Array, skip: Array, factor: Shape) -> Array:
        """Apply a transposed convolution onto the finer grid of ``skip``, add ``skip``, and apply ReLU."""

    def pool_plane_max(self, x: Array, divisor: int) -> Array:
        """Return each slice's maximum divided by ``divisor``, as ``[z, 1, 1, channel]``."""

    def concatenate(self, *arrays: Array) -> Array:
        """Concatenate ``arrays`` along the channel axis."""


def encode_levels(coordinates: ArrayLike) -> Floats:
    """Return ``[z, 1, 1, level]``: the soft one-hot encoding of ``coordinates`` for the organ network."""
    distances = (np.asarray(coordinates)[:, None] - _ENCODED_LEVELS) / (
        _ENCODED_LEVELS[1] - _ENCODED_LEVELS[0]
    )
    return np.maximum(1 - np.abs(distances) / 2, 0).astype(np.float32)[:, None, None]


def run_organ_network(net: Layers, image: Array, levels: Array) -> tuple[Array, Array]:
    """Run the U-Net.

    Args:
        net: The layer implementation, with the weights.
        image: The output of ``apply_input_windows``.
        levels: The output of ``encode_levels``.

    Returns:
        The logits of ``MAP_NAMES``, and the per-slice logits.
    """
    fine = net.convolve("stem", image, 16, (1, 4, 4), (1, 2, 2))
    fine = net.convolve("fine", fine, 16, _IN_PLANE)
    middle = net.convolve("to_middle", fine, 32, (2, 2, 2), (2, 2, 2))
    middle = middle + net.convolve("levels", levels, 32, (2, 1, 1), (2, 1, 1), relu=False)
    middle = _convolve_factorized(net, "middle", middle, 32)
    coarse = net.convolve("to_coarse", middle, 64, (2, 2, 2), (2, 2, 2))
    coarse = _convolve_factorized(net, "coarse", coarse, 64)
    coarsest = net.convolve("to_whole", coarse, 80, _IN_PLANE, (1, 2, 2))
    coarsest = _convolve_factorized(net, "whole", coarsest, 80)
    coarse = _convolve_factorized(
        net, "coarse_again", net.upsample("from_whole", coarsest, coarse, (1, 2, 2)), 64
    )
    middle = _convolve_factorized(
        net, "middle_again", net.upsample("from_coarse", coarse, middle, (2, 2, 2)), 32
    )
    fine = net.upsample("from_middle", middle, fine, (2, 2, 2))
    maps = net.convolve("maps_out", fine, len(MAP_NAMES), _POINTWISE, relu=False)

    # Maxima are large and all positive: without the divisor they would deactivate the following ReLUs.
    pairs = net.convolve(
        "pairs", net.pool_plane_max(net.convolve("marks", middle, 48, _POINTWISE), 16), 96, _ALONG_Z
    )
    pairs = net.upsample("fours", net.pool_plane_max(coarse, 16), pairs, (2, 1, 1))
    max_logits = net.pool_plane_max(maps, 4)[..., : len(MAP_NAMES)]
    slices = net.convolve("slices", net.concatenate(max_logits, levels), 96, (5, 1, 1))
    slices = net.convolve("slices_again", net.upsample("from_pairs", pairs, slices, (2, 1, 1)), 96, (5, 1, 1))
    return maps, net.convolve("slices_out", slices, UPSIDE_DOWN_OUTPUT + 1, _ALONG_Z, relu=False)


def run_spine_network(net: Layers, tube: Array) -> Array:
    """Return the per-slice outputs for ``tube``, a straightened crop around the spine.

    The body coordinate is not an input, so the predicted classes are independent evidence.
    """
    x = net.convolve("stem", tube, 16, (1, 4, 4), (1, 2, 2))
    x = net.convolve("to_middle", x, 32, (3, 2, 2), (1, 2, 2))
    x = net.convolve("middle", x, 32, _IN_PLANE)
    x = net.convolve("to_coarse", x, 48, (3, 2, 2), (1, 2, 2))
    x = _convolve_factorized(net, "coarse", x, 48)
    slices = net.convolve(
        "slices", net.pool_plane_max(net.convolve("marks", x, 96, _IN_PLANE), 1), 96, _ALONG_Z
    )
    pairs = net.convolve("pairs", slices, 96, (4, 1, 1), (2, 1, 1))
    fours = net.convolve("fours", net.convolve("to_fours", pairs, 96, (4, 1, 1), (2, 1, 1)), 96, _ALONG_Z)
    pairs = net.convolve("pairs_again", net.upsample("from_fours", fours, pairs, (2, 1, 1)), 96, _ALONG_Z)
    slices = net.convolve("slices_again", net.upsample("from_pairs", pairs, slices, (2, 1, 1)), 96, _ALONG_Z)
    return net.convolve("slices_out", slices, CENTRE_OUTPUTS.stop, _POINTWISE, relu=False)


def _convolve_factorized(net: Layers, name: str, x: Array, channels: int) -> Array:
    """Apply a 3×3×3 convolution as one in plane and one along z, which costs less than half as much."""
    return net.convolve(
        name, net.convolve(f"{name}_in_plane", x, channels, _IN_PLANE, relu=False), channels, _ALONG_Z
    )
