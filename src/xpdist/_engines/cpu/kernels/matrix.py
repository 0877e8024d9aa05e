"""Filling a part of a matrix, by tiles or pair by pair."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager
from enum import IntEnum

from xpdist._engines.cpu.jit.builder import Builder
from xpdist._engines.cpu.jit.native import CACHE_LINE, Kernel, cached
from xpdist._engines.cpu.jit.records import Fields, Record, record
from xpdist._engines.cpu.jit.values import I64, Pointer, Value
from xpdist._engines.cpu.kernels.panels import EVERYTHING, Panels, pack_kernel, transpose_kernel
from xpdist._engines.cpu.kernels.printer import Printer
from xpdist._engines.cpu.kernels.program import Program
from xpdist._engines.cpu.kernels.rows import score_kernel
from xpdist._engines.cpu.kernels.sweep import Band, Block, Strip, Sweep
from xpdist._engines.cpu.kernels.tile import Shape


@record
class Call(Record):
    """Every kernel here starts with the address of this, which the program's parameters follow."""

    x: int
    y: int
    out: int
    x_step: int
    """Elements from one batch to the next. For listed pairs, the address of the row numbers, or 0."""
    y_step: int
    layout: int
    n: int
    m: int
    d: int


class Layout(IntEnum):
    FULL = 0
    MIRRORED = 1
    """The diagonal and what is above it are computed, and copied below."""
    CONDENSED = 2


class _Part:
    """The arguments that both kernels start with: the call, and ranges of batches, rows and columns."""

    def __init__(self, builder: Builder, program: Program) -> None:
        self.builder, self.program = builder, program
        self._call = call = Fields(Call, builder.pointer())
        self._batches = builder.integers(2)
        self.top, self.bottom, self.left, self.right = builder.integers(4)
        self.layout, self.n, self.m, self.d = (call[name] for name in ("layout", "n", "m", "d"))
        self.parameters = call.end()
        self._condensed = self.layout.equals(Layout.CONDENSED)
        self.diagonal = self.layout.equals(Layout.FULL).select(EVERYTHING, self._condensed.select(1, 0))
        """Row i is computed from column ``i + diagonal``."""

    @contextmanager
    def each_batch(self) -> Iterator[tuple[Pointer, Pointer, Pointer]]:
        """Loops over x, y and out."""
        builder, call, stored = self.builder, self._call, self.program.stored
        size = self._condensed.select(self.n * (self.n - 1) >> 1, self.n * self.m)
        with builder.loop(*self._batches) as batch:
            x, y = (call.pointer(name, stored) + batch * call[f"{name}_step"] for name in "xy")
            yield x, y, call.pointer("out", self.program.real) + batch * size

    def row_start(self, row: Value) -> Value:
        """Where column 0 of the row is, or would be."""
        return row * self.m - self._condensed.select((row + 1) * (row + 2) >> 1, 0)

    def mirror(self, out: Pointer, left: Value, count: Value) -> None:
        with self.builder.when(self.layout.equals(Layout.MIRRORED)):
            source, target = out + (self.top * self.m + left), out + (left * self.m + self.top)
            extent = self.bottom - self.top, count, self.top - left
            transpose = transpose_kernel(self.program.machine, self.program.real)
            self.builder.call(transpose, source, self.m, target, self.m, *extent)


@cached
def pairwise_kernel(program: Program) -> Kernel:
    """For parts too small or too thin to be worth packing, and formulas with no tiling."""
    builder = Builder(program.machine, "pairwise")
    part, score = _Part(builder, program), score_kernel(program)
    d, height = part.d, part.bottom - part.top
    with part.each_batch() as (x, y, out):
        tall = part.layout.equals(Layout.FULL) & (height > part.right - part.left)
        with builder.when(tall), builder.loop(part.left, part.right) as column:
            pairs = x + part.top * d, d, None, y + column * d, 0, None
            builder.call(
                score, part.parameters, d, height, *pairs, out + (part.top * part.m + column), part.m
            )
        with builder.when(~tall), builder.loop(part.top, part.bottom) as row:
            first = part.left.at_least(row + part.diagonal)
            along = x + row * d, 0, None, y + first * d, d, None
            target = out + (part.row_start(row) + first)
            builder.call(score, part.parameters, d, part.right - first, *along, target, 1)
            with builder.when(part.layout.equals(Layout.MIRRORED)), builder.loop(first, part.right) as column:
                out[column * part.m + row] = out[row * part.m + column]
    return builder.finish()


@cached
def listed_kernel(program: Program) -> Kernel:
    """Takes the first of some listed pairs, and their number."""
    builder = Builder(program.machine, "listed")
    call, (first, count) = Fields(Call, builder.pointer()), builder.integers(2)

    def operand(name: str) -> tuple[Pointer, Value, Pointer]:
        numbers = call.pointer(f"{name}_step", I64)
        skipped = numbers.exists().select(first, 0)
        return (
            call.pointer(name, program.stored) + (first - skipped) * call["d"],
            call["d"],
            numbers + skipped,
        )

    out = call.pointer("out", program.real) + first
    builder.call(score_kernel(program), call.end(), call["d"], count, *operand("x"), *operand("y"), out, 1)
    return builder.finish()


@cached
def tiled_kernel(program: Program, shape: Shape) -> Kernel:
    """Also takes how many columns to pack at a time, and scratch for the band and for packing."""
    builder = Builder(program.machine, "tiled")
    part, block_columns = _Part(builder, program), builder.integer()
    planes, stats = builder.pointer(program.element), builder.pointer(program.real)
    panels, staging = builder.pointer(), builder.pointer()
    printer, d, layout = Printer(program, part.parameters), part.d, Panels(program, shape.width)
    with part.each_batch() as (x, y, out):
        band = Band(x + part.top * d, part.bottom - part.top, planes, stats)
        band.prepare(printer, d)
        with builder.loop(part.left, part.right, block_columns) as left:
            block = Block(y + left * d, d, (part.right - left).at_most(block_columns), panels)
            builder.call(pack_kernel(layout), part.parameters, d, block.count, block.rows, d, panels, staging)
            diagonal = part.top + part.diagonal - left
            with Sweep(printer, shape, layout, d, band, block).sites(diagonal) as site:
                corner = out + (left + site.column)
                # The result is rarely in the cache, and can be on its way while the tile is computed.
                with builder.loop(site.top, site.top + site.height) as row:
                    line = corner + part.row_start(part.top + row)
                    for column in range(0, shape.width + 1, CACHE_LINE // program.real.size):
                        (line + column).prefetch()
                with site.strips() as strip:
                    columns = strip.row + diagonal - strip.column, block.count - strip.column
                    _store(strip, shape, corner + part.row_start(part.top + strip.row), *columns)
            part.mirror(out, left, block.count)
    return builder.finish()


def _store(strip: Strip, shape: Shape, target: Pointer, start: Value, stop: Value) -> None:
    """Writes the columns of the strip from `start` to `stop`, either of which may lie outside it."""
    builder, lanes, values = target.builder, shape.lanes, strip.values()
    whole = (start <= 0) & (stop >= shape.width)
    with builder.when(whole):
        for vector, value in enumerate(values):
            target.store(vector * lanes, value)
    with builder.when(~whole):
        for vector, value in enumerate(values):
            before, until = (builder.first_lanes(edge - vector * lanes, lanes) for edge in (start, stop))
            target.store(vector * lanes, value, until & ~before)
    doubts = strip.doubts()
    with builder.when(doubts.differs(0), rarely=True):
        strip.repair(doubts & builder.first_bits(stop) & ~builder.first_bits(start), target)
