"""Laying rows out as panels, in which the same feature of neighbouring rows is contiguous."""

from __future__ import annotations

from typing import NamedTuple

from xpdist._engines.cpu.kernels.counting import by_count_kernel
from xpdist._engines.cpu.kernels.groups import side_kernel
from xpdist._engines.cpu.kernels.program import Program
from xpdist._engines.cpu.kernels.turning import transposed
from xpdist._llvm.builder import Builder
from xpdist._llvm.machine import Machine
from xpdist._llvm.native import Kernel, cached
from xpdist._llvm.values import I64, Kind, Pointer, Size, Value, Variable, integers

EVERYTHING = -(2**62)
"""The `diagonal` that leaves nothing out."""


def transpose_kernel(machine: Machine, kind: Kind) -> Kernel:
    """``target[c * target_step + r] = source[r * source_step + c]`` wherever ``c > r + diagonal``."""
    return _transpose_kernel(machine, integers(kind.bits))


@cached
def _transpose_kernel(machine: Machine, kind: Kind) -> Kernel:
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
        corner, turned = target + (left * target_step + top), transposed(square)
        whole = height.equals(lanes) & width.equals(lanes) & (left >= top + lanes + diagonal)
        with builder.when(whole):
            line = corner
            for vector in turned:
                line.store(0, vector)
                line += target_step
        with builder.when(~whole):
            for place, vector in enumerate(turned):
                spilled.store(place * lanes, vector)
            with builder.loop(0, width) as column:
                above = builder.first_lanes(height.at_most(left + column - diagonal - top), lanes)
                corner.store(column * target_step, spilled.load(column * lanes, lanes), above)
    return builder.finish()


def _square(corner: Pointer, step: Value, height: Value, width: Value, lanes: int) -> list[Value]:
    """The last row stands in for those beyond `height`."""
    builder, whole = corner.builder, height.equals(lanes) & width.equals(lanes)
    square = [Variable(builder.constant(0, corner.kind, lanes)) for _ in range(lanes)]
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


class Panels(NamedTuple):
    """A panel is (planes, features, width) elements followed by (stats, width) reals."""

    program: Program
    width: int
    by_count: bool = False
    """The rows of each block are in the order of their bit counts, and a panel ends with their places."""
    straight: bool = False
    """The elements are (width, planes, features), and left out if the rows can stand for them."""

    def planes_size(self, d: Size) -> Size:
        program = self.program
        return program.plane_length(d) * (len(program.tiling.b.planes) * self.width * program.element.size)

    def stats_offset(self, d: Size) -> Size:
        return self.planes_size(d) * (not (self.straight and self.program.uses_rows(self.program.tiling.b)))

    def places_offset(self, d: Size) -> Size:
        return self.stats_offset(d) + len(self.program.tiling.b.stats) * self.width * self.program.real.size

    def size(self, d: Size) -> Size:
        return self.places_offset(d) + self.by_count * self.width * I64.size

    def staging_size(self, d: int, rows: int) -> int:
        planes = 0 if self.straight or self.program.uses_rows(self.program.tiling.b) else self.stats_offset(d)
        return planes + self.by_count * rows * 2 * I64.size


@cached
def pack_kernel(layout: Panels) -> Kernel:
    """The panels of `count` rows that are `step` apart. Lanes past the last row keep whatever they held."""
    program, width, by_count, straight = layout
    builder, side = Builder(program.machine, "pack"), program.tiling.b
    parameters, d, count = builder.pointer(), builder.integer(), builder.integer()
    rows, step = builder.pointer(program.stored), builder.integer()
    panels, staging = builder.pointer(), builder.pointer()
    length, order = program.plane_length(d) * len(side.planes), (staging + layout.stats_offset(d)).cast(I64)
    if by_count:
        builder.call(by_count_kernel(program.machine), d, count, rows, step, order)
    with builder.loop(0, count, width) as first:
        panel = panels + (first // width) * layout.size(d)
        some, height = rows + first * step, (count - first).at_most(width)
        if by_count:
            with builder.loop(0, height) as lane:
                (panel + layout.places_offset(d)).cast(I64)[lane] = order[first + lane] - first
        if side.stats or not program.uses_rows(side):
            chosen = (rows, step, order + first) if by_count else (some, step, None)
            targets = panel if straight else staging, panel + layout.stats_offset(d)
            builder.call(side_kernel(program, side), parameters, d, height, *chosen, *targets, width)
        if not straight:
            source = (some, step) if program.uses_rows(side) else (staging, length)
            transpose = transpose_kernel(program.machine, program.element)
            builder.call(transpose, *source, panel, width, height, length, EVERYTHING)
    return builder.finish()
