"""The networks' layers in fixed point, for fast inference without a deep-learning runtime."""

from collections.abc import Mapping, Sequence
from itertools import product
from math import prod

import numpy as np

from bodyrange.errors import BodyrangeError
from bodyrange.models.array_types import FixedArray, Floats
from bodyrange.models.atlas.networks import FRACTION_BITS, Shape
from bodyrange.models.numerics.fixed_point import LANES, FixedLinear, StridedGrid
from bodyrange.models.numerics.jit import compile_kernel

_UNIT_SHAPE: Shape = (1, 1, 1)


class FixedLayers:
    """Implements ``Layers`` for one fixed-point array ``[z, y, x, channel]``.

    Args:
        weights: Each layer's kernel ``[out, z, y, x, in]`` by name, and its bias as ``<name>.bias``.
    """

    def __init__(self, weights: Mapping[str, Floats]) -> None:
        names = [name for name in weights if not name.endswith(".bias")]
        self._shapes = {name: weights[name].shape for name in names}
        self._linear_layers = {
            name: _build_linear_layer(weights[name], weights[f"{name}.bias"]) for name in names
        }

    def convolve(
        self,
        name: str,
        x: FixedArray,
        channels: int,
        size: Shape,
        stride: Shape = _UNIT_SHAPE,
        *,
        relu: bool = True,
    ) -> FixedArray:
        padding = [(k - s + 1) // 2 for k, s in zip(size, stride, strict=True)]
        x, layer = _pad_with_zeros(x, padding, padding), self._get_layer(name, channels, *size, x.shape[3])
        depth, height, width = ((n - k) // s + 1 for n, k, s in zip(x.shape, size, stride, strict=False))
        out = np.empty((depth, height, width, layer.padded_output_count), np.int16)
        layer.multiply_grid(
            _get_grid_shape(out), _make_patch_grid(x, size, stride), _make_voxel_grid(out), relu=relu
        )
        return out

    def upsample(self, name: str, x: FixedArray, skip: FixedArray, factor: Shape) -> FixedArray:
        """Expand each voxel to a block of finer voxels. Their channels must be a multiple of ``LANES``."""
        padding = [
            n * multiple - skip_size
            for n, multiple, skip_size in zip(x.shape, factor, skip.shape, strict=False)
        ]
        addend = _pad_with_zeros(skip, (0, 0, 0), padding)
        out = np.empty_like(addend)
        groups = [
            offset + lane
            for offset in _compute_block_offsets(out, factor)
            for lane in range(0, out.shape[3], LANES)
        ]
        target = StridedGrid(out, _compute_strides(out, factor), np.array(groups))
        layer = self._get_layer(name, prod(factor) * skip.shape[3], *_UNIT_SHAPE, x.shape[3])
        layer.multiply_grid(_get_grid_shape(x), _make_voxel_grid(x), target, relu=True, addend=addend)
        return np.ascontiguousarray(out[: skip.shape[0], : skip.shape[1], : skip.shape[2]])

    def pool_plane_max(self, x: FixedArray, divisor: int) -> FixedArray:
        return (compute_plane_max(x)[:, None, None] + divisor // 2) // divisor

    def concatenate(self, *arrays: FixedArray) -> FixedArray:
        return np.concatenate(arrays, axis=-1)

    def _get_layer(self, name: str, *shape: int) -> FixedLinear:
        """Return the layer ``name``. Its shape is checked because the kernel has no bounds checks."""
        if self._shapes.get(name) != shape:
            raise BodyrangeError(
                "bad_bank", f"The bank's atlas has no layer '{name}' of shape {shape}. Retrain the atlas."
            )
        return self._linear_layers[name]


def compute_plane_max(x: FixedArray) -> FixedArray:
    """Return the maximum over y and x as ``[z, channel]``.

    The reduction takes two steps because NumPy is fast along contiguous rows and slow across a few
    channels.
    """
    return np.ascontiguousarray(x.max(axis=1).swapaxes(0, 1)).max(axis=0)


def _build_linear_layer(weights: Floats, biases: Floats) -> FixedLinear:
    """Build a layer whose inputs are one contiguous run for each z and y of the kernel."""
    outputs, depth, height, width, channels = weights.shape
    return FixedLinear(
        weights.reshape(outputs, depth * height, width * channels), biases, FRACTION_BITS, FRACTION_BITS
    )


def _get_grid_shape(x: FixedArray) -> Shape:
    return x.shape[0], x.shape[1], x.shape[2]


def _make_voxel_grid(x: FixedArray) -> StridedGrid:
    return StridedGrid(x, _compute_strides(x, _UNIT_SHAPE))


def _make_patch_grid(x: FixedArray, size: Shape, stride: Shape) -> StridedGrid:
    return StridedGrid(
        x, _compute_strides(x, stride), np.array(_compute_block_offsets(x, (size[0], size[1], 1)))
    )


def _compute_strides(x: FixedArray, stride: Shape) -> Shape:
    _, height, width, channels = x.shape
    return stride[0] * height * width * channels, stride[1] * width * channels, stride[2] * channels


def _compute_block_offsets(x: FixedArray, size: Shape) -> list[int]:
    """Return the offset of each voxel in a block of ``size``, relative to its first voxel."""
    plane, row, voxel = _compute_strides(x, _UNIT_SHAPE)
    return [k * plane + i * row + j * voxel for k, i, j in product(*map(range, size))]


def _pad_with_zeros(x: FixedArray, before: Sequence[int], after: Sequence[int]) -> FixedArray:
    if not any(before) and not any(after):
        return np.ascontiguousarray(x)
    out = np.empty((*map(sum, zip(before, x.shape, after, strict=False)), x.shape[3]), np.int16)
    rows, padded_rows = (array.reshape(*array.shape[:2], -1) for array in (np.ascontiguousarray(x), out))
    _copy_with_padding(rows, before[0], before[1], before[2] * x.shape[3], padded_rows)
    return out


@compile_kernel
def _copy_with_padding(rows: FixedArray, front: int, top: int, left: int, out: FixedArray) -> None:
    depth, height, length = rows.shape
    for k in range(out.shape[0]):
        for i in range(out.shape[1]):
            for n in range(out.shape[2]):
                out[k, i, n] = 0
            if front <= k < front + depth and top <= i < top + height:
                for n in range(length):
                    out[k, i, np.uint64(left + n)] = rows[np.uint64(k - front), np.uint64(i - top), n]
