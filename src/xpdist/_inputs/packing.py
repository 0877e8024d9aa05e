"""Packing whole operands into bits, by a compiled kernel where they are large and on the host."""

from __future__ import annotations

import math

from xpdist._base.arrays import Array, dtype_name, from_host, is_contiguous, is_symbolic, namespace, to_numpy
from xpdist._base.options import current_options
from xpdist._base.packing import BitOrder, pack
from xpdist._llvm import machine_for

# Fewer bits than this take NumPy less time than starting a kernel.
LEAST_COMPILED = 2**18
_COMPILED = frozenset(
    ("bool", "float32", "float64", *(f"{sign}int{bits}" for sign in ("", "u") for bits in (8, 16, 32, 64)))
)


def packed(values: Array, bitorder: BitOrder) -> Array:
    """As contiguous bytes, with a set bit for each value that is not zero."""
    is_large = math.prod(values.shape) >= LEAST_COMPILED and not is_symbolic(values)
    suits = is_large and dtype_name(values.dtype) in _COMPILED and is_contiguous(values)
    if not suits or (machine := machine_for(values, current_options().engine)) is None:
        return pack(values if dtype_name(values.dtype) == "bool" else values != 0, bitorder)
    from xpdist._inputs.packing_kernels import packed_bits

    threads = current_options().for_library(namespace(values)).cores
    return from_host(packed_bits(machine, to_numpy(values), bitorder == "big", threads), namespace(values))
