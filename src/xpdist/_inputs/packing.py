"""Packing and unpacking whole operands, by compiled kernels where they are large and on the host."""

from __future__ import annotations

import math
from typing import TYPE_CHECKING

from xpdist._base.arrays import Array, dtype_name, from_host, is_contiguous, is_symbolic, namespace, to_numpy
from xpdist._base.options import current_options
from xpdist._base.packing import BitOrder, pack, unpack
from xpdist._llvm import machine_for

if TYPE_CHECKING:
    from xpdist._llvm.machine import Machine

# Fewer bits than this take NumPy less time than starting a kernel.
LEAST_COMPILED = 2**18
_COMPILED = frozenset(
    ("bool", "float32", "float64", *(f"{sign}int{bits}" for sign in ("", "u") for bits in (8, 16, 32, 64)))
)


def _worth_compiling(array: Array, bits: int) -> Machine | None:
    worth_it = bits >= LEAST_COMPILED and dtype_name(array.dtype) in _COMPILED and is_contiguous(array)
    return machine_for(array, current_options().engine) if worth_it and not is_symbolic(array) else None


def packed(values: Array, bitorder: BitOrder) -> Array:
    """As contiguous bytes, with a set bit for each value that is not zero."""
    if (machine := _worth_compiling(values, math.prod(values.shape))) is None:
        return pack(values if dtype_name(values.dtype) == "bool" else values != 0, bitorder)
    from xpdist._inputs.packing_kernels import packed_bits

    threads = current_options().for_library(namespace(values)).cores
    return from_host(packed_bits(machine, to_numpy(values), bitorder == "big", threads), namespace(values))


def unpacked(bits: Array, n_bits: int, bitorder: BitOrder) -> Array:
    if (machine := _worth_compiling(bits, 8 * math.prod(bits.shape))) is None:
        return unpack(bits, n_bits, bitorder)
    from xpdist._inputs.packing_kernels import unpacked_bits

    threads = current_options().for_library(namespace(bits)).cores
    return from_host(
        unpacked_bits(machine, to_numpy(bits), n_bits, bitorder == "big", threads), namespace(bits)
    )
