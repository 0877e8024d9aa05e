"""Transposing within registers."""

from __future__ import annotations

from xpdist._engines.cpu.kernels.rows import listed
from xpdist._llvm.builder import Builder
from xpdist._llvm.machine import Machine
from xpdist._llvm.native import Kernel, cached
from xpdist._llvm.values import I64, Kind, Value


def transposed(square: list[Value]) -> list[Value]:
    """Swaps ever larger blocks across the diagonal, which keeps half of the shuffles within 128 bits.

    Vectors that are longer than their number hold several squares side by side.
    """
    lanes, square, size = square[0].lanes, list(square), 1
    while size < len(square):
        for row in (row for row in range(len(square)) if not row & size):
            upper, lower = square[row], square[row + size]
            square[row] = upper.shuffle(lower, (lanes + c - size if c & size else c for c in range(lanes)))
            square[row + size] = upper.shuffle(
                lower, (lanes + c if c & size else c + size for c in range(lanes))
            )
        size *= 2
    return square


@cached
def turning_kernel(machine: Machine, real: Kind) -> Kernel:
    """Writes `count` short rows as (features, lanes), for a number of features that is a multiple of 4.

    Takes the rows, their step and list as `score_kernel` does, the first of them, `count`, d and the target.
    """
    builder, group, lanes = Builder(machine, "turning"), 16 // real.size, machine.vector_bytes // real.size
    rows, step, numbers = builder.pointer(real), builder.integer(), builder.pointer(I64)
    (first, count, d), target = builder.integers(3), builder.pointer(real)
    with builder.when(numbers.exists() | (count < lanes)):
        with builder.loop(0, lanes) as lane:
            row = rows + listed(numbers, first + lane.at_most(count - 1)) * step
            with builder.loop(0, d) as feature:
                target[feature * lanes + lane] = row[feature]
        builder.leave(count)
    # Each row gives 128 bits at a time, as a short one has little more.
    with builder.loop(0, d, group) as feature:
        mask, row, parts = builder.first_lanes(d - feature, group), rows + (first * step + feature), []
        for _ in range(lanes):
            parts.append(row.load(0, group, mask))
            row += step
        while len(parts) > group:
            pairs = [(p, p + group) for p in range(len(parts)) if not p & group]
            parts = [parts[low].shuffle(parts[high], range(2 * parts[0].lanes)) for low, high in pairs]
        for place, vector in enumerate(transposed(parts)):
            target.store((feature + place) * lanes, vector)
    return builder.finish(count)
