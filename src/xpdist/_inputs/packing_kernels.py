"""A CPU kernel that packs contiguous rows of values eight to a byte."""

from __future__ import annotations

import numpy as np

from xpdist._base.arrays import Array
from xpdist._base.spans import ceil_div
from xpdist._llvm.builder import Builder
from xpdist._llvm.machine import Machine
from xpdist._llvm.native import Kernel, address, cached
from xpdist._llvm.parallel import copy_in_parts
from xpdist._llvm.values import I8, LaneType, Value, lane_type_of

WORD = 64


@cached
def packing_kernel(machine: Machine, kind: LaneType, big: bool) -> Kernel:
    """Its arguments are the values, the bytes, the length of a row and the number of rows."""
    builder = Builder(machine, "packing")
    values, packed, (d, count) = builder.pointer(kind), builder.pointer(), builder.integers(2)
    size = (d + 7) >> 3
    with builder.loop(0, count) as row, builder.loop(0, d, WORD) as place:
        source, target, left = values + (row * d + place), packed + (row * size + (place >> 3)), d - place

        def pack_word(value_mask: Value | None, byte_mask: Value | None) -> None:
            lanes, own = source.load(0, WORD, value_mask), builder.first_bits(left)
            if big:
                lanes = lanes.shuffle(lanes, [lane ^ 7 for lane in range(WORD)])
                whole = builder.first_bits(left & -8)
                own = whole | ((own ^ whole) << (-left & 7))
            target.store(0, (lanes.differs(0).bitmask() & own).view(I8), byte_mask)

        # A row's last word reaches into the next row, which is written later. Only the very last needs masks.
        inside = row * d + place + WORD <= count * d
        with builder.when(inside):
            (source + 2048 // kind.size).prefetch()
            pack_word(None, None)
        with builder.when(~inside, rarely=True):
            pack_word(builder.first_lanes(left, WORD), builder.first_lanes((left + 7) >> 3, 8))
    return builder.finish()


def packed_bits(machine: Machine, values: Array, big: bool, threads: int) -> Array:
    """Packs contiguous booleans, integers or floats of the kernels' own types."""
    kernel, d = packing_kernel(machine, lane_type_of(values.dtype), big), values.shape[-1]
    bits, count = np.empty((*values.shape[:-1], ceil_div(d, 8)), np.uint8), values.size // d

    def run(start: int, stop: int) -> None:
        places = address(values) + start * d * values.itemsize, address(bits) + start * bits.shape[-1]
        kernel.run(*places, d, stop - start)

    copy_in_parts(run, count, values.nbytes, threads, 1)
    return bits
