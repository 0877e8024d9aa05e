"""Laying rows out as panels, in which the same feature of neighbouring rows is contiguous."""

from __future__ import annotations

from xpdist._engines.cpu.jit.builder import Builder
from xpdist._engines.cpu.jit.machine import Machine
from xpdist._engines.cpu.jit.native import Kernel, cached
from xpdist._engines.cpu.jit.values import Index, Kind, Value, integers
from xpdist._engines.cpu.kernels.program import Program
from xpdist._engines.cpu.kernels.rows import side_kernel

EVERYTHING = -(2**62)
"""The `diagonal` that leaves nothing out."""


def _transposed(square: list[Value]) -> list[Value]:
    """Swaps ever larger blocks across the diagonal, which keeps half of the shuffles within 128 bits."""
    lanes, square, size = len(square), list(square), 1
    while size < lanes:
        for row in (row for row in range(lanes) if not row & size):
            upper, lower = square[row], square[row + size]
            square[row] = upper.shuffle(lower, (lanes + c - size if c & size else c for c in range(lanes)))
            square[row + size] = upper.shuffle(
                lower, (lanes + c if c & size else c + size for c in range(lanes))
            )
        size *= 2
    return square


def transpose_kernel(machine: Machine, kind: Kind) -> Kernel:
    """``target[c * target_step + r] = source[r * source_step + c]`` wherever ``c > r + diagonal``."""
    return _transpose_kernel(machine, integers(kind.bits))


@cached
def _transpose_kernel(machine: Machine, kind: Kind) -> Kernel:
    builder, lanes = Builder(machine, "transpose"), machine.vector_bytes // kind.size
    source, source_step = builder.pointer(kind), builder.integer()
    target, target_step = builder.pointer(kind), builder.integer()
    rows, columns, diagonal = builder.integers(3)
    with builder.loop(0, columns, lanes) as left, builder.loop(0, rows, lanes) as top:
        whole = (top + lanes <= rows) & (left + lanes <= columns) & (left >= top + lanes + diagonal)
        with builder.when(whole):
            corner, square = source + (top * source_step + left), []
            for _ in range(lanes):
                square.append(corner.load(0, lanes))
                corner += source_step
            corner = target + (left * target_step + top)
            for vector in _transposed(square):
                corner.store(0, vector)
                corner += target_step
        with (
            builder.when(~whole),
            builder.loop(left.at_least(top + diagonal + 1), columns.at_most(left + lanes)) as column,
            builder.loop(top, rows.at_most(top + lanes).at_most(column - diagonal)) as row,
        ):
            target[column * target_step + row] = source[row * source_step + column]
    return builder.finish()


def panel_bytes(program: Program, width: int, d: Index) -> Index:
    """A panel is (planes, features, width) elements followed by (stats, width) reals."""
    return stats_offset(program, width, d) + len(program.tiling.b.stats) * width * program.real.size


def stats_offset(program: Program, width: int, d: Index) -> Index:
    return program.plane_length(d) * (len(program.tiling.b.planes) * width * program.element.size)


@cached
def pack_kernel(program: Program, width: int) -> Kernel:
    """The panels of `count` rows that are `step` apart. `staging` has room for one panel.

    Lanes past the last row keep whatever they held.
    """
    builder, side = Builder(program.machine, "pack"), program.tiling.b
    parameters, d, count = builder.pointer(), builder.integer(), builder.integer()
    rows, step = builder.pointer(program.stored), builder.integer()
    panels, staging = builder.pointer(), builder.pointer()
    length = program.plane_length(d) * len(side.planes)
    transpose = transpose_kernel(program.machine, program.element)
    with builder.loop(0, count, width) as first:
        panel = panels + (first // width) * panel_bytes(program, width, d)
        some, height = rows + first * step, (count - first).at_most(width)
        if side.stats or not program.uses_rows(side):
            stats = panel + stats_offset(program, width, d)
            builder.call(side_kernel(program, side), parameters, d, height, some, step, staging, stats, width)
        source = (some, step) if program.uses_rows(side) else (staging, length)
        builder.call(transpose, *source, panel, width, height, length, EVERYTHING)
    return builder.finish()
