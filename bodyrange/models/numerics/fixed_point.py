"""Matrix products in 16-bit fixed point, which has twice the throughput of single precision.

A number with ``bits`` fractional bits is stored as the integer nearest to ``2**bits`` times its
value. The sums are exact, so the results are identical on every machine. The inner loop uses
LLVM vector types, because Numba's own loops would keep the accumulators in memory.
"""

from typing import Any, NamedTuple

import numpy as np
from llvmlite import ir
from numba import types
from numba.core import cgutils
from numpy.typing import NDArray

from bodyrange.models.array_types import FixedArray, Floats, Indices
from bodyrange.models.numerics.jit import INDEX, INT16, INT32, VectorBuilder, compile_kernel, intrinsic

Triple = tuple[int, int, int]

LANES, _BLOCK_POINTS = 16, 6
"""The outputs and points that are accumulated at once, which occupy 12 of AVX2's 16 registers."""

_SUM_VECTOR, _OUTPUT_VECTOR = ir.VectorType(INT32, LANES), ir.VectorType(INT16, LANES)
_PAIR_VECTOR = ir.VectorType(INT16, 2 * LANES)

_INT16_MAX = np.iinfo(np.int16).max
_MAX_SHIFT = 13
"""The maximum right shift from accumulator to output. The accumulator then has eight times the
range of an output, so outputs saturate instead of wrapping.
"""
_SINGLE_RUN = np.zeros(1, np.intp)
_NO_ADDEND = np.zeros(0, np.int16)


def to_fixed(values: Floats, bits: int) -> FixedArray:
    """Convert ``values`` to fixed point with ``bits`` fractional bits, rounding and saturating."""
    out = np.empty(values.shape, np.int16)
    _round_and_saturate(
        np.ascontiguousarray(values, np.float32).reshape(-1), np.float32(2**bits), out.reshape(-1)
    )
    return out


def to_floats(values: FixedArray, bits: int) -> Floats:
    """Convert fixed-point ``values`` with ``bits`` fractional bits to single precision."""
    return np.multiply(values, np.float32(2.0**-bits), dtype=np.float32)


class StridedGrid(NamedTuple):
    """The layout of a 3-D grid of points in a C-contiguous array.

    Offsets are in elements and are not bounds-checked.
    """

    array: FixedArray
    strides: Triple
    """The offset between adjacent points along each axis of the grid."""
    run_offsets: Indices | None = None
    """The offset from a point to each run of its inputs or group of its outputs; None if contiguous."""


class FixedLinear:
    """A linear layer in fixed point, with weights rearranged for the vector kernel.

    Each point's inputs are stored as contiguous runs of equal length: one run for a matrix product,
    several for a convolution.

    Args:
        weights: ``[output, run, input]``.
        biases: One per output.
        input_bits: The fractional bits of the inputs.
        output_bits: The fractional bits of the outputs.
    """

    def __init__(self, weights: Floats, biases: Floats, input_bits: int, output_bits: int) -> None:
        self.output_count, run_count, self._run_length = weights.shape
        max_weight_bits = int(np.log2(_INT16_MAX / max(np.abs(weights).max(), 1e-6)))
        self._shift = min(input_bits + max_weight_bits - output_bits, _MAX_SHIFT)
        sum_bits, padding = output_bits + self._shift, -self.output_count % LANES
        self.padded_output_count = self.output_count + padding
        """``output_count`` rounded up to a multiple of ``LANES``."""
        padded = np.pad(
            to_fixed(weights, sum_bits - input_bits), [(0, padding), (0, 0), (0, self._run_length % 2)]
        )
        pairs = padded.reshape(self.padded_output_count // LANES, LANES, run_count, -1, 2)
        self._weights = np.ascontiguousarray(pairs.transpose(0, 2, 3, 1, 4))
        half = 2**self._shift // 2  # Makes the shift round to nearest.
        self._biases = np.pad(np.rint(biases * 2.0**sum_bits + half).astype(np.int32), (0, padding))
        self._groups = np.arange(0, self.padded_output_count, LANES)

    def multiply_rows(self, x: FixedArray, *, relu: bool = False) -> FixedArray:
        """Return ``[point, padded output]`` for ``x[point, input]``. Surplus inputs are ignored."""
        if x.shape[1] < self._run_length:
            raise ValueError(f"x must have at least {self._run_length} columns, not {x.shape[1]}")
        out = np.empty((len(x), self.padded_output_count), np.int16)
        self.multiply_grid(
            (1, 1, len(x)),
            StridedGrid(x, (0, 0, x.shape[1])),
            StridedGrid(out, (0, 0, self.padded_output_count)),
            relu=relu,
        )
        return out

    def multiply_grid(
        self,
        grid_shape: Triple,
        source: StridedGrid,
        target: StridedGrid,
        *,
        relu: bool,
        addend: FixedArray = _NO_ADDEND,
    ) -> None:
        """Compute the outputs of a grid of points.

        Args:
            grid_shape: The number of points along each axis.
            source: The layout of the inputs.
            target: The layout of the outputs, whose array is written in place.
            relu: Whether to clip negative outputs to zero.
            addend: An array with the layout of ``target.array``, which is added before clipping.
        """
        flat = source.array.reshape(-1)
        if self._run_length % 2:  # Inputs are read in pairs.
            flat = np.append(flat, np.int16(0))
        runs = _SINGLE_RUN if source.run_offsets is None else source.run_offsets
        groups = self._groups if target.run_offsets is None else target.run_offsets
        _multiply_grid(
            grid_shape,
            (flat, source.strides, runs),
            (self._weights, self._biases, self._shift, 0 if relu else -_INT16_MAX),
            (target.array.reshape(-1), target.strides, groups, addend.reshape(-1)),
            np.empty(2 * _BLOCK_POINTS, np.intp),
        )


@compile_kernel
def _round_and_saturate(values: Floats, scale: np.float32, out: FixedArray) -> None:
    for i in range(len(values)):
        out[i] = np.int32(
            min(max(np.rint(values[i] * scale), np.float32(-_INT16_MAX)), np.float32(_INT16_MAX))
        )


@compile_kernel
def _multiply_grid(
    grid_shape: Triple,
    source: tuple[FixedArray, Triple, Indices],
    layer: tuple[FixedArray, NDArray[np.int32], int, int],
    target: tuple[FixedArray, Triple, Indices, FixedArray],
    block: Indices,
) -> None:
    """The kernel of ``FixedLinear.multiply_grid``. The last point is repeated to fill the last block.

    ``block`` is a buffer for the source offsets and then the target offsets of one block of points.
    """
    source_strides, target_strides, groups = source[1], target[1], target[2]
    remaining, k, i, j = grid_shape[0] * grid_shape[1] * grid_shape[2], 0, 0, 0
    while remaining:
        for point in range(_BLOCK_POINTS):
            if remaining:
                source_offset = k * source_strides[0] + i * source_strides[1] + j * source_strides[2]
                target_offset = k * target_strides[0] + i * target_strides[1] + j * target_strides[2]
                remaining, j = remaining - 1, j + 1
                if j == grid_shape[2]:
                    i, j = i + 1, 0
                    if i == grid_shape[1]:
                        k, i = k + 1, 0
            block[point], block[_BLOCK_POINTS + point] = source_offset, target_offset
        for group in range(len(groups)):
            _sum_block(source, layer, target, block, group)


@intrinsic
def _sum_block(_: Any, source: Any, layer: Any, target: Any, block: Any, group: Any) -> Any:
    """Compute one group of outputs for one block of points."""

    def emit_body(context: Any, builder: Any, signature: Any, arguments: Any) -> None:
        vectors = VectorBuilder(context, builder)
        source, layer, target, block, group = vectors.unpack_arguments(signature.args, arguments)
        source_offsets = [vectors.load_scalar(block, INDEX(point)) for point in range(_BLOCK_POINTS)]
        sums = _emit_sums(vectors, builder, source, layer, source_offsets, group)
        target_offsets = [
            vectors.load_scalar(block, INDEX(_BLOCK_POINTS + point)) for point in range(_BLOCK_POINTS)
        ]
        _emit_outputs(vectors, builder, sums, layer, target, target_offsets, group)

    return types.void(source, layer, target, block, group), emit_body


def _emit_sums(
    vectors: VectorBuilder, builder: Any, source: Any, layer: Any, source_offsets: Any, group: Any
) -> list[Any]:
    """Emit the accumulation loop.

    The weights are ``[group, run, pair, lane, 2]``, so that one instruction multiplies a pair of
    inputs with all lanes.
    """
    (x, _, runs), (weights, biases, _, _) = source, layer
    pairs = builder.extract_value(weights.shape, 2)
    bias = vectors.load(_SUM_VECTOR, biases, builder.mul(group, INDEX(LANES)))
    sums = [cgutils.alloca_once_value(builder, bias) for _ in source_offsets]
    with cgutils.for_range(builder, runs.nitems) as run:
        first_pair = builder.mul(builder.add(builder.mul(group, runs.nitems), run.index), pairs)
        offsets = [builder.add(start, vectors.load_scalar(runs, run.index)) for start in source_offsets]
        with cgutils.for_range(builder, pairs) as pair:
            index = builder.mul(builder.add(first_pair, pair.index), INDEX(2 * LANES))
            weight = vectors.load(_PAIR_VECTOR, weights, index)
            for total, offset in zip(sums, offsets, strict=True):
                inputs = vectors.load(INT32, x, builder.add(offset, builder.mul(pair.index, INDEX(2))))
                broadcast_inputs = builder.bitcast(vectors.fill_lanes(inputs, _SUM_VECTOR), _PAIR_VECTOR)
                vectors.accumulate(total, vectors.multiply_add_pairs(broadcast_inputs, weight))
    return [builder.load(total) for total in sums]


def _emit_outputs(
    vectors: VectorBuilder, builder: Any, sums: Any, layer: Any, target: Any, target_offsets: Any, group: Any
) -> None:
    """Emit the epilogue: shift the sums, add ``addend`` unless empty, and clip to ``min_output``..int16."""
    (_, _, shift, min_output), (out, _, groups, addend) = layer, target
    indices = [
        builder.add(target_offset, vectors.load_scalar(groups, group)) for target_offset in target_offsets
    ]
    shifted = [builder.ashr(total, vectors.fill_lanes(shift, _SUM_VECTOR)) for total in sums]

    def store_outputs(totals: list[Any]) -> None:
        for total, index in zip(totals, indices, strict=True):
            saturated = vectors.select_min(
                vectors.select_max(total, _SUM_VECTOR(-(2**15))), _SUM_VECTOR(2**15 - 1)
            )
            vectors.store(
                vectors.select_max(
                    builder.trunc(saturated, _OUTPUT_VECTOR), vectors.fill_lanes(min_output, _OUTPUT_VECTOR)
                ),
                out,
                index,
            )

    with builder.if_else(cgutils.is_true(builder, addend.nitems)) as (adding, otherwise):
        with adding:
            addends = [
                builder.sext(vectors.load(_OUTPUT_VECTOR, addend, index), _SUM_VECTOR) for index in indices
            ]
            store_outputs([builder.add(*pair) for pair in zip(shifted, addends, strict=True)])
        with otherwise:
            store_outputs(shifted)
