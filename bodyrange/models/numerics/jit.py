"""Numba compilation of kernels, and helpers for inner loops written as LLVM vector instructions.

The vector helpers are for the few loops that Numba compiles poorly. They are independent of the
processor: LLVM selects the instructions. Numba's cache is not invalidated by changes to this file.
"""

from collections.abc import Callable, Sequence
from contextlib import suppress
from typing import Any

import numba
from llvmlite import ir
from numba import extending, types
from numba.core import cgutils

INDEX, INT32, INT16 = ir.IntType(64), ir.IntType(32), ir.IntType(16)

# Typed as Any because Numba's annotation would require callers to pass the typing context, which Numba
# supplies.
intrinsic: Any = extending.intrinsic


def compile_kernel(function: Callable[..., Any]) -> Callable[..., Any]:
    """Compile ``function`` with Numba: GIL released, sums reassociable, and cached on disk.

    Numba caches next to the source file, or in the user's cache directory if the package is
    read-only. If neither is writable, as for a user without a home directory, each process
    recompiles.
    """
    fastmath_flags = {"reassoc", "contract", "arcp", "nsz"}
    compiled = numba.njit(nogil=True, fastmath=fastmath_flags, error_model="numpy")(function)
    with suppress(RuntimeError):
        compiled.enable_caching()
    return compiled


class VectorBuilder:
    """Emits vector operations with an LLVM ``builder``. Arrays are addressed by flat index."""

    def __init__(self, context: Any, builder: Any) -> None:
        self._context, self._builder = context, builder

    def unpack_arguments(self, value_types: Sequence[Any], values: Sequence[Any]) -> list[Any]:
        """Return an intrinsic's arguments, with arrays as structs and tuples as lists."""
        return [
            self._unpack_argument(value_type, value)
            for value_type, value in zip(value_types, values, strict=True)
        ]

    def load_scalar(self, array: Any, index: Any) -> Any:
        return self._builder.load(self._builder.gep(array.data, [index]))

    def load(self, value_type: Any, array: Any, index: Any) -> Any:
        return self._builder.load(self._get_address(value_type, array, index), align=2)

    def store(self, vector: Any, array: Any, index: Any) -> None:
        self._builder.store(vector, self._get_address(vector.type, array, index), align=2)

    def accumulate(self, total: Any, vector: Any) -> None:
        """Add ``vector`` to the running sum at the address ``total``."""
        self._builder.store(self._builder.add(self._builder.load(total), vector), total)

    def select_min(self, a: Any, b: Any) -> Any:
        return self._builder.select(self._builder.icmp_signed("<", a, b), a, b)

    def select_max(self, a: Any, b: Any) -> Any:
        return self._builder.select(self._builder.icmp_signed(">", a, b), a, b)

    def fill_lanes(self, number: Any, vector_type: Any) -> Any:
        """Return a vector of ``vector_type`` with ``number`` in every lane."""
        first = self._builder.insert_element(
            vector_type(None), self._builder.trunc(number, vector_type.element), INT32(0)
        )
        return self.shuffle(first, first, [0] * vector_type.count)

    def shuffle(self, left: Any, right: Any, lanes: Sequence[int]) -> Any:
        """Return the given ``lanes`` of the concatenation of ``left`` and ``right``."""
        return self._builder.shuffle_vector(left, right, ir.VectorType(INT32, len(lanes))(list(lanes)))

    def add_pairs(self, vector: Any) -> Any:
        """Return ``v[0] + v[1]``, ``v[2] + v[3]``, and so on."""
        even, odd = (self.shuffle(vector, vector, range(first, vector.type.count, 2)) for first in (0, 1))
        return self._builder.add(even, odd)

    def multiply_add_pairs(self, a: Any, b: Any) -> Any:
        """Return ``a[0] * b[0] + a[1] * b[1]``, and so on, widened from 16 to 32 bits (x86 ``pmaddwd``)."""
        wide = ir.VectorType(INT32, a.type.count)
        return self.add_pairs(self._builder.mul(self._builder.sext(a, wide), self._builder.sext(b, wide)))

    def _get_address(self, value_type: Any, array: Any, index: Any) -> Any:
        return self._builder.bitcast(self._builder.gep(array.data, [index]), value_type.as_pointer())

    def _unpack_argument(self, value_type: Any, value: Any) -> Any:
        if isinstance(value_type, types.Array):
            return self._context.make_array(value_type)(self._context, self._builder, value)
        if isinstance(value_type, types.Tuple | types.UniTuple):
            return self.unpack_arguments(value_type.types, cgutils.unpack_tuple(self._builder, value))
        return value
