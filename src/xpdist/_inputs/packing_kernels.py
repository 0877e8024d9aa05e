"""Between contiguous rows of values and the same rows packed eight to a byte."""

from __future__ import annotations

from collections.abc import Callable

import numpy as np

from xpdist._base.arrays import Array
from xpdist._base.spans import ceil_div
from xpdist._llvm.builder import Builder
from xpdist._llvm.machine import Machine
from xpdist._llvm.native import Kernel, address, cached
from xpdist._llvm.parallel import parallel_map, sharing
from xpdist._llvm.values import BOOL, I8, LaneType, Pointer, Value, lane_type_of

WORD = 64

Move = Callable[[Pointer, Pointer, Value, tuple[Value | None, Value | None]], None]
"""Takes a word's values, its bytes, how many values its row has left, and masks for the first two."""


def _kernel(builder: Builder, kind: LaneType, move: Move) -> Kernel:
    """It takes the values, the bytes, the length of a row and the number of rows.

    A row's last word reaches into the next row, which is written later, so only the very last need masks.
    """
    values, packed, (d, count) = builder.pointer(kind), builder.pointer(), builder.integers(2)
    size = (d + 7) >> 3
    with builder.loop(0, count) as row, builder.loop(0, d, WORD) as place:
        ends, left = (values + (row * d + place), packed + (row * size + (place >> 3))), d - place
        inside = row * d + place + WORD <= count * d
        with builder.when(inside):
            (ends[0] + 2048 // kind.size).prefetch()
            move(*ends, left, (None, None))
        with builder.when(~inside, rarely=True):
            move(*ends, left, (builder.first_lanes(left, WORD), builder.first_lanes((left + 7) >> 3, 8)))
    return builder.finish()


def _in_bit_order(lanes: Value, big: bool) -> Value:
    return lanes.shuffle(lanes, [lane ^ 7 for lane in range(WORD)]) if big else lanes


@cached
def packing_kernel(machine: Machine, kind: LaneType, big: bool) -> Kernel:
    builder = Builder(machine, "packing")

    def move(values: Pointer, packed: Pointer, left: Value, masks: tuple[Value | None, Value | None]) -> None:
        word = _in_bit_order(values.load(0, WORD, masks[0]), big).differs(0).bitmask()
        own = builder.first_bits(left)
        if big:
            whole = builder.first_bits(left & -8)
            own = whole | ((own ^ whole) << (-left & 7))
        packed.store(0, (word & own).view(I8), masks[1])

    return _kernel(builder, kind, move)


@cached
def unpacking_kernel(machine: Machine, big: bool) -> Kernel:
    builder = Builder(machine, "unpacking")

    def move(values: Pointer, packed: Pointer, left: Value, masks: tuple[Value | None, Value | None]) -> None:
        values.store(0, _in_bit_order(packed.load(0, 8, masks[1]).view(BOOL).to(I8), big), masks[0])

    return _kernel(builder, I8, move)


def _by_rows(kernel: Kernel, values: Array, bits: Array, threads: int) -> None:
    d = values.shape[-1]
    count, ends = values.size // d, (address(values), address(bits))
    step, threads = sharing(count, values.nbytes, threads, 1)

    def run(start: int) -> None:
        places = ends[0] + start * d * values.itemsize, ends[1] + start * bits.shape[-1]
        kernel.run(*places, d, min(step, count - start))

    parallel_map(run, range(0, count, step), threads)


def packed_bits(machine: Machine, values: Array, big: bool, threads: int) -> Array:
    """From contiguous booleans, integers or floats of the kernels' own types."""
    bits = np.empty((*values.shape[:-1], ceil_div(values.shape[-1], 8)), np.uint8)
    _by_rows(packing_kernel(machine, lane_type_of(values.dtype), big), values, bits, threads)
    return bits


def unpacked_bits(machine: Machine, bits: Array, n_bits: int, big: bool, threads: int) -> Array:
    values = np.empty((*bits.shape[:-1], n_bits), bool)
    _by_rows(unpacking_kernel(machine, big), values, bits, threads)
    return values
