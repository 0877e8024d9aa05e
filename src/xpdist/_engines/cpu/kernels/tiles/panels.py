"""Laying rows out as panels, in which the same feature of neighbouring rows is contiguous."""

from __future__ import annotations

from typing import NamedTuple

from xpdist._engines.cpu.kernels.pair_groups import prologue_kernel
from xpdist._engines.cpu.kernels.program import Program
from xpdist._engines.cpu.kernels.tiles.popcount import by_count_kernel
from xpdist._engines.cpu.kernels.transpose import EVERYTHING, transpose_kernel
from xpdist._llvm.builder import Builder
from xpdist._llvm.native import Kernel, cached
from xpdist._llvm.values import I64, Size


class PanelLayout(NamedTuple):
    """A panel is (planes, features, width) elements followed by (stats, width) reals."""

    program: Program
    width: int
    by_popcount: bool = False
    """The rows of each block are in the order of their bit counts, and a panel ends with their places."""
    unpacked: bool = False
    """The elements are (width, planes, features), and left out if the rows can stand for them."""

    def vectors_size(self, d: Size) -> Size:
        program = self.program
        return program.plane_length(d) * (len(program.tiling.b.planes) * self.width * program.element.size)

    def stats_offset(self, d: Size) -> Size:
        return self.vectors_size(d) * (not (self.unpacked and self.program.uses_rows(self.program.tiling.b)))

    def places_offset(self, d: Size) -> Size:
        return self.stats_offset(d) + len(self.program.tiling.b.stats) * self.width * self.program.real.size

    def size(self, d: Size) -> Size:
        return self.places_offset(d) + self.by_popcount * self.width * I64.size

    def staging_size(self, d: int, rows: int) -> int:
        planes = 0 if self.unpacked or self.program.uses_rows(self.program.tiling.b) else self.stats_offset(d)
        return planes + self.by_popcount * rows * 2 * I64.size


@cached
def pack_kernel(layout: PanelLayout) -> Kernel:
    """The panels of `count` rows that are `step` apart. Lanes past the last row keep whatever they held."""
    program, width, by_popcount, unpacked = layout
    builder, side = Builder(program.machine, "pack"), program.tiling.b
    parameters, d, count = builder.pointer(), builder.integer(), builder.integer()
    rows, step = builder.pointer(program.stored), builder.integer()
    panels, staging = builder.pointer(), builder.pointer()
    length, order = program.plane_length(d) * len(side.planes), (staging + layout.stats_offset(d)).cast(I64)
    if by_popcount:
        builder.call(by_count_kernel(program.machine), d, count, rows, step, order)
    with builder.loop(0, count, width) as first:
        panel = panels + (first // width) * layout.size(d)
        some, height = rows + first * step, (count - first).at_most(width)
        if by_popcount:
            with builder.loop(0, height) as lane:
                (panel + layout.places_offset(d)).cast(I64)[lane] = order[first + lane] - first
        if side.stats or not program.uses_rows(side):
            chosen = (rows, step, order + first) if by_popcount else (some, step, None)
            targets = panel if unpacked else staging, panel + layout.stats_offset(d)
            builder.call(prologue_kernel(program, side), parameters, d, height, *chosen, *targets, width)
        if not unpacked:
            source = (some, step) if program.uses_rows(side) else (staging, length)
            transpose = transpose_kernel(program.machine, program.element)
            builder.call(transpose, *source, panel, width, height, length, EVERYTHING)
    return builder.finish()
