"""Filling a part of a matrix, by tiles or pair by pair."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager
from enum import IntEnum
from functools import partial

from xpdist._engines.cpu.jit.builder import Builder
from xpdist._engines.cpu.jit.native import CACHE_LINE, Kernel, cached
from xpdist._engines.cpu.jit.records import Fields, Record, record
from xpdist._engines.cpu.jit.values import I32, I64, Index, Pointer, Value, Variable, integers
from xpdist._engines.cpu.kernels.panels import EVERYTHING, Panels, pack_kernel, transpose_kernel
from xpdist._engines.cpu.kernels.printer import Printer
from xpdist._engines.cpu.kernels.program import Program
from xpdist._engines.cpu.kernels.repairs import Repairs
from xpdist._engines.cpu.kernels.rows import score_kernel
from xpdist._engines.cpu.kernels.sweep import Band, Block, Site, Sweep, either
from xpdist._engines.cpu.kernels.tile import Shape
from xpdist._graph.nodes import Node
from xpdist._graph.tiling import total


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

    @contextmanager
    def each_line(self, out: Pointer, first: Value, count: Value) -> Iterator[tuple[Value, Pointer]]:
        """Loops over some rows, counted from 0, and their starts."""
        shrinking = self._condensed.select(1, 0)
        start, length = Variable(self.row_start(first)), Variable(self.m - shrinking * (first + 2))
        with self.builder.loop(0, count) as row:
            yield row, out + start.value
            start.value, length.value = start.value + length.value, length.value - shrinking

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
    """Also takes how many columns to pack at a time, and scratch for the band, packing and hazards."""
    builder, tiled = Builder(program.machine, "tiled"), program.unguarded
    part, block_columns = _Part(builder, program), builder.integer()
    planes, stats = builder.pointer(program.element), builder.pointer(program.real)
    panels, staging, hazards = builder.pointer(), builder.pointer(), builder.pointer(program.real)
    printer, d, layout = Printer(tiled, part.parameters), part.d, Panels(tiled, shape.width)
    with part.each_batch() as (x, y, out):
        band = Band(x + part.top * d, part.bottom - part.top, planes, stats)
        band.prepare(printer, d)
        repairs = Repairs(program, part.parameters, d, band, hazards)
        with builder.loop(part.left, part.right, block_columns) as left:
            block = Block(y + left * d, d, (part.right - left).at_most(block_columns), panels)
            builder.call(pack_kernel(layout), part.parameters, d, block.count, block.rows, d, panels, staging)
            repairs.start(block)
            diagonal = part.top + part.diagonal - left
            with Sweep(printer, shape, layout, d, band, block).sites(diagonal) as site:
                _fill_tile(part, site, out + (left + site.column), site.top + diagonal - site.column, repairs)
            part.mirror(out, left, block.count)
    return builder.finish()


def _fill_tile(part: _Part, site: Site, corner: Pointer, start: Value, repairs: Repairs) -> None:
    """Row r of the tile is written from column ``start + r``. `corner` is above it, in row 0 of out."""
    printer, shape, builder = site.sweep.printer, site.sweep.shape, part.builder
    program, lanes, stop = (
        printer.program,
        shape.lanes,
        (site.sweep.block.count - site.column).at_most(shape.width),
    )
    rows = partial(part.each_line, corner, part.top + site.top, site.height)
    # The result is rarely in the cache, and can be on its way while the tile is computed.
    with builder.when(stop > lanes), rows() as (_, line):
        for ahead in range(0, shape.width + 1, CACHE_LINE // program.real.size):
            (line + ahead).prefetch()
    span = start.at_least(0).at_most(stop) // lanes, (stop + (lanes - 1)) // lanes
    tile, doubt = site.tile(span=span), program.tiling.doubt

    def finished(row: Value, vector: Index, stats: dict[Node, Value]) -> list[Value]:
        """The values, and where they are in doubt if they ever are."""
        totals = {total(t): value.to(program.real) for t, value in enumerate(tile.totals(row, vector))}
        roots = [program.tiling.value] if doubt is None else [program.tiling.value, doubt]
        return [value.spread(lanes) for value in printer(roots, stats | totals)]

    done = Variable((start + shape.height <= 1) & stop.equals(shape.width))
    with builder.when(done.value):
        others = [site.column_stats(vector) for vector in range(shape.vectors)]
        doubts = Variable(builder.constant(0, integers(lanes)))
        with rows() as (row, line):
            own, masks = site.row_stats(site.top + row), []
            for place, stats in enumerate(others):
                line[place * lanes], *mask = finished(row, place, own | stats)
                masks += mask
            if masks:
                doubts.value |= either(masks).view(integers(lanes))
        done.value = ~(doubts.value.differs(0) & repairs.are_possible())
    with builder.when(~done.value), builder.loop(*span) as vector:
        column, stats = vector * lanes, site.column_stats(vector)
        present, skipped = builder.first_lanes(stop - column, lanes), (start - column).at_least(-shape.height)
        with rows() as (row, line):
            values, *masks = finished(row, vector, site.row_stats(site.top + row) | stats)
            wanted = present & (builder.lane_numbers(lanes) >= (skipped + row).to(I32))
            line.store(column, values, wanted)
            if masks:
                repairs.make(masks[0] & wanted, site.top + row, site.column + column, line + column)
