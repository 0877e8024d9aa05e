"""Packs corpus rows into the panels that tiles read, in which one feature of all rows is contiguous."""

from __future__ import annotations

from typing import NamedTuple

from xpdist._engines.cpu.kernels.pair_groups import prologue_kernel
from xpdist._engines.cpu.kernels.printer import SUM
from xpdist._engines.cpu.kernels.program import Program
from xpdist._engines.cpu.kernels.transpose import NO_TRIANGLE, transpose_kernel
from xpdist._ir.nodes import ROW_A
from xpdist._ir.tiling import Side
from xpdist._llvm.builder import Builder
from xpdist._llvm.machine import Machine
from xpdist._llvm.native import Kernel, cached
from xpdist._llvm.values import I8, I32, I64, Pointer, Size, Value

POPCOUNT_BUCKETS = 512
# A row of packed bits is folded into so many 32-bit words. With its popcount, a fold takes one word more.
FOLDED_WORDS = 8


class PanelLayout(NamedTuple):
    """A panel of `width` rows holds (row vectors, features, width) and then (row scalars, width)."""

    program: Program
    width: int
    by_popcount: bool = False
    """The rows of each block are sorted by their bit counts, and a panel ends with their original places."""
    unpacked: bool = False
    """The row vectors are not transposed, and are left out if the input rows serve as they are."""
    folded: bool = False
    """A panel of packed bits ends with the `fold` of its rows."""

    @property
    def in_place(self) -> bool:
        """Whether tiles read the input rows, which an unpacked one can do even if they are compact."""
        return self.unpacked and self.program.tiling.b.vectors == (ROW_A,)

    def vectors_size(self, d: Size) -> Size:
        program = self.program
        return program.padded_length(d) * (len(program.tiling.b.vectors) * self.width * program.element.size)

    def scalars_offset(self, d: Size) -> Size:
        return self.vectors_size(d) * (not self.in_place)

    def places_offset(self, d: Size) -> Size:
        scalars = len(self.program.tiling.b.scalars) * self.width
        return self.scalars_offset(d) + scalars * self.program.real.size

    def folds_offset(self, d: Size) -> Size:
        return self.places_offset(d) + self.by_popcount * self.width * I64.size

    def size(self, d: Size) -> Size:
        return self.folds_offset(d) + self.folded * (FOLDED_WORDS + 1) * self.width * I32.size

    def staging_size(self, d: int, rows: int) -> int:
        """Returns the bytes of scratch that `pack_kernel` needs for a block of so many rows."""
        is_staged = not (self.unpacked or self.program.uses_rows(self.program.tiling.b))
        return is_staged * self.scalars_offset(d) + self.by_popcount * rows * 2 * I64.size


@cached
def pack_kernel(layout: PanelLayout) -> Kernel:
    """Packs `count` rows that are `step` apart. Lanes past the last row keep whatever they held."""
    program, width, side = layout.program, layout.width, layout.program.tiling.b
    builder = Builder(program.machine, "pack")
    parameters, (d, count) = builder.pointer(), builder.integers(2)
    rows, step = builder.pointer(program.stored), builder.integer()
    panels, staging = builder.pointers(I8, I8)
    length = program.padded_length(d) * len(side.vectors)
    side = Side((), side.scalars) if layout.in_place else side
    order = (staging + layout.scalars_offset(d)).cast(I64)
    if layout.by_popcount:
        builder.call(popcount_order_kernel(program.machine), d, count, rows, step, order)
    with builder.loop(0, count, width) as first:
        panel = panels + (first // width) * layout.size(d)
        some, height = rows + first * step, (count - first).at_most(width)
        if layout.by_popcount:
            with builder.loop(0, height) as lane:
                (panel + layout.places_offset(d)).cast(I64)[lane] = order[first + lane] - first
        if program.needs_prologue(side):
            chosen = (rows, step, order + first) if layout.by_popcount else (some, step, None)
            targets = panel if layout.unpacked else staging, panel + layout.scalars_offset(d)
            builder.call(prologue_kernel(program, side), parameters, d, height, *chosen, *targets, width)
        if not layout.unpacked:
            source = (some, step) if program.uses_rows(side) else (staging, length)
            transpose = transpose_kernel(program.machine, program.element)
            builder.call(transpose, *source, panel, width, height, length, NO_TRIANGLE)
        if layout.folded:
            fold(panel.cast(I32), length, width, (panel + layout.folds_offset(d)).cast(I32))
    return builder.finish()


def fold(words: Pointer, length: Value, width: int, target: Pointer) -> None:
    """Joins the (length, width) words of some rows by OR into `FOLDED_WORDS` each, and counts their bits."""
    builder, count = words.builder, words.builder.variable(0, I32, width)
    with builder.loop(0, FOLDED_WORDS) as first:
        bits = builder.variable(0, I32, width)
        with builder.loop(first, length, FOLDED_WORDS) as word:
            bits.value |= words.load(word * width, width)
        target[first * width] = bits.value
        count.value += bits.value.apply("ctpop")
    target[FOLDED_WORDS * width] = count.value


@cached
def popcount_order_kernel(machine: Machine) -> Kernel:
    """Orders rows of packed bits roughly by popcount, with a counting sort, so a tile's rows are alike.

    The order goes to `places`, which needs room for twice `count` integers.
    """
    builder, size = Builder(machine, "popcount_order"), machine.vector_bytes
    (d, count), rows, step = builder.integers(2), builder.pointer(), builder.integer()
    places = builder.pointer(I64)
    counts, starts, most = places + count, builder.stack(I64, POPCOUNT_BUCKETS + 1), builder.variable(0)
    with builder.loop(0, count) as number:
        row, bits = rows + number * step, builder.variable(0, I64, size // 8)
        for at, mask in builder.vectors(0, d, size):
            bits.value += row.load(at, size, mask).view(I64).apply("ctpop")
        counts[number] = found = SUM.merge_lanes(bits.value)
        most.value = most.value.at_least(found)
    shift = builder.variable(0)
    with builder.repeat(lambda: (most.value >> shift.value) >= POPCOUNT_BUCKETS):
        shift.value += 1
    with builder.loop(0, POPCOUNT_BUCKETS + 1) as bucket:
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
