"""Ordering packed rows by how many bits they have, so that a tile's rows can be ruled out together."""

from __future__ import annotations

from xpdist._engines.cpu.kernels.printer import Fold
from xpdist._llvm.builder import Builder, each_vector
from xpdist._llvm.machine import Machine
from xpdist._llvm.native import Kernel, cached
from xpdist._llvm.values import I64, Value, Variable

BUCKETS = 512


@cached
def by_count_kernel(machine: Machine) -> Kernel:
    """Writes the places of `count` rows, from the fewest bits to the most, with as many again to spare."""
    builder, size = Builder(machine, "by_popcount"), machine.vector_bytes
    d, count, rows, step = builder.integer(), builder.integer(), builder.pointer(), builder.integer()
    places = builder.pointer(I64)
    counts, starts, most = places + count, builder.stack(I64, BUCKETS + 1), builder.variable(0)
    with builder.loop(0, count) as number:
        row, bits = rows + number * step, Variable(builder.constant(0, I64, size // 8))

        def add(place: Value, mask: Value | None) -> None:
            bits.value += row.load(place, size, mask).view(I64).apply("ctpop")

        each_vector(0, d, size, add)
        counts[number] = found = Fold().across(bits.value)
        most.value = most.value.at_least(found)
    shift = builder.variable(0)
    with builder.repeat(lambda: (most.value >> shift.value) >= BUCKETS):
        shift.value += 1
    with builder.loop(0, BUCKETS + 1) as bucket:
        starts[bucket] = 0
    with builder.loop(0, count) as number:
        starts[(counts[number] >> shift.value) + 1] += 1
    with builder.loop(0, most.value >> shift.value) as bucket:
        starts[bucket + 1] += starts[bucket]
    with builder.loop(0, count) as number:
        bucket = counts[number] >> shift.value
        places[starts[bucket]] = number
        starts[bucket] += 1
    return builder.finish()
