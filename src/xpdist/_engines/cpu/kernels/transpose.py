"""Transposes rows, so that a vector holds the same feature of several rows. Panels are packed this way."""

from __future__ import annotations

from xpdist._engines.cpu.kernels.single_pair import listed
from xpdist._llvm.builder import Builder
from xpdist._llvm.machine import Machine
from xpdist._llvm.native import Kernel, cached
from xpdist._llvm.values import I64, LaneType, Pointer, Value, integers

NO_TRIANGLE = -(2**62)
"""A `diagonal` so low that no entry lies below it, which selects the whole rectangle."""


def transposed(square: list[Value]) -> list[Value]:
    """Transposes in registers by swapping ever larger blocks, so half of the shuffles stay within 128 bits.

    Vectors that are longer than their number hold several squares side by side.
    """
    lanes, square, size = square[0].lanes, list(square), 1
    while size < len(square):
        for row in (row for row in range(len(square)) if not row & size):
            upper, lower = square[row], square[row + size]
            order = [lanes + c - size if c & size else c for c in range(lanes)]
            square[row] = upper.shuffle(lower, order)
            square[row + size] = upper.shuffle(lower, [lane + size for lane in order])
        size *= 2
    return square


@cached
def short_rows_kernel(machine: Machine, real: LaneType) -> Kernel:
    """Transposes `count` short rows of a `RowList`, from number `first`, into a (features, lanes) `target`.

    The target must have room for `d` rounded up to a multiple of 4.
    """
    builder, group, lanes = Builder(machine, "short_rows"), 16 // real.size, machine.vector_bytes // real.size
    rows, step, numbers = builder.pointer(real), builder.integer(), builder.pointer(I64)
    (first, count, d), target = builder.integers(3), builder.pointer(real)
    with builder.when(numbers.exists() | (count < lanes)):
        with builder.loop(0, lanes) as lane:
            row = rows + listed(numbers, first + lane.at_most(count - 1)) * step
            with builder.loop(0, d) as feature:
                target[feature * lanes + lane] = row[feature]
        builder.early_return(count)
    # Each row is loaded 128 bits at a time, as a short row holds little more.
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


def transpose_kernel(machine: Machine, kind: LaneType) -> Kernel:
    """Sets ``target[c * target_step + r] = source[r * source_step + c]`` wherever ``c > r + diagonal``."""
    return _transpose_kernel(machine, integers(kind.bits))


@cached
def _transpose_kernel(machine: Machine, kind: LaneType) -> Kernel:
    builder, lanes = Builder(machine, "transpose"), machine.vector_bytes // kind.size
    source, source_step = builder.pointer(kind), builder.integer()
    target, target_step = builder.pointer(kind), builder.integer()
    rows, columns, diagonal = builder.integers(3)
    spilled = builder.stack(kind, lanes * lanes)
    with (
        builder.loop(0, columns, lanes) as left,
        builder.loop(0, rows.at_most(left + lanes - 1 - diagonal), lanes) as top,
    ):
        height, width = (rows - top).at_most(lanes), (columns - left).at_most(lanes)
        square = _square(source + (top * source_step + left), source_step, height, width, lanes)
        corner, vectors = target + (left * target_step + top), transposed(square)
        whole = height.equals(lanes) & width.equals(lanes) & (left >= top + lanes + diagonal)
        with builder.when(whole):
            line = corner
            for vector in vectors:
                line.store(0, vector)
                line += target_step
        with builder.when(~whole):
            for place, vector in enumerate(vectors):
                spilled.store(place * lanes, vector)
            with builder.loop(0, width) as column:
                above = builder.first_lanes(height.at_most(left + column - diagonal - top), lanes)
                corner.store(column * target_step, spilled.load(column * lanes, lanes), above)
    return builder.finish()


def _square(corner: Pointer, step: Value, height: Value, width: Value, lanes: int) -> list[Value]:
    """Loads a square of `lanes` vectors. Rows beyond `height` repeat the last one."""
    builder, whole = corner.builder, height.equals(lanes) & width.equals(lanes)
    square = [builder.variable(0, corner.kind, lanes) for _ in range(lanes)]
    with builder.when(whole):
        line = corner
        for vector in square:
            vector.value = line.load(0, lanes)
            (line + 4 * lanes).prefetch()
            line += step
    with builder.when(~whole):
        line, mask = corner, builder.first_lanes(width, lanes)
        for row, vector in enumerate(square, 1):
            vector.value = line.load(0, lanes, mask)
            line += (height > row).select(step, 0)
    return [vector.value for vector in square]
