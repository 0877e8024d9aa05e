"""Running a formula's tiling over a band of rows and a block of panels."""

from __future__ import annotations

import operator
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from functools import reduce
from typing import NamedTuple

from xpdist._engines.cpu.kernels.pair_groups import prologue_kernel
from xpdist._engines.cpu.kernels.printer import Fold, Printer
from xpdist._engines.cpu.kernels.program import Program
from xpdist._engines.cpu.kernels.single_pair import score_kernel
from xpdist._engines.cpu.kernels.tiles.microkernel import Step, Terms, Tile, TileShape
from xpdist._engines.cpu.kernels.tiles.panels import PanelLayout
from xpdist._engines.cpu.kernels.tiles.unpacked import Columns, Fetcher, StraightTile
from xpdist._ir.nodes import Node
from xpdist._ir.tiling import plane, stat, total
from xpdist._llvm.values import BOOL, I32, I64, Integer, Pointer, Value


class Ahead(NamedTuple):
    """Memory that a tile fetches while it computes, `step` bytes further with each feature."""

    start: Pointer
    step: Value


class FormulaTerms(Terms):
    def __init__(self, printer: Printer, ahead: Ahead | None = None) -> None:
        self._printer, self._ahead, tiling = printer, ahead, printer.program.tiling
        self.kind, self.folds = printer.program.element, [Fold.of(fold) for fold in tiling.totals]
        self.planes = len(tiling.a.planes), len(tiling.b.planes)
        self._one = printer.builder.opaque(1, self.kind) if printer.program.machine.has_fma else None

    def step_at(self, feature: Value) -> Step:
        if self._ahead is not None:
            (self._ahead.start + feature * self._ahead.step).prefetch()
        printer, folds = self._printer, self._printer.program.tiling.totals
        columns = {leaf: source[feature] for leaf, source in printer.columns(folds).items()}

        def step(totals: Sequence[Value], a: Sequence[Value], b: Sequence[Value]) -> list[Value]:
            known = (
                columns
                | {plane("a", i): v for i, v in enumerate(a)}
                | {plane("b", i): v for i, v in enumerate(b)}
            )
            return printer.advance(folds, totals, known, self._one)

        return step


class CommonBits(Terms):
    """The one total of a packed formula."""

    kind, folds, planes = I32, (Fold(),), (1, 1)

    def step_at(self, feature: Value) -> Step:
        return lambda totals, a, b: [totals[0] + (a[0] & b[0]).apply("ctpop")]


class CarriedBits(Terms):
    """The same where counting bits is slow, with each half of a row as a plane.

    Two words at a time go into a binary counter in each bit's place, and only its carries are counted.
    """

    kind, folds, planes = I32, (Fold(),), (2, 2)

    def starts(self, panel: Pointer, vector: int, lanes: int) -> list[Value]:
        return [panel.builder.constant(0, I32, lanes)] * 2

    def step_at(self, feature: Value) -> Step:
        def step(totals: Sequence[Value], a: Sequence[Value], b: Sequence[Value]) -> list[Value]:
            (ones, twos), first, second = totals, a[0] & b[0], a[1] & b[1]
            between = ones ^ first
            return [between ^ second, twos + ((ones & first) | (between & second)).apply("ctpop")]

        return step

    def finished(self, running: list[Value]) -> list[Value]:
        ones, twos = running
        return [ones.apply("ctpop") + (twos + twos)]


def shape_for(program: Program, columns: int, most_vectors: int = 4) -> TileShape:
    """The largest tile whose totals and operands fit in registers, or a narrow one for few columns."""
    tiling, registers = program.tiling, program.machine.registers
    totals, planes = len(tiling.totals), len(tiling.b.planes)
    if program.graph.packed and not program.machine.counts_bits:
        return TileShape(registers // 8, 1 if columns <= program.lanes else 2, program.lanes)
    if program.term_cost > 24:
        # Long terms keep the processor busy by themselves, and each copy takes time to compile.
        return TileShape(2, 1 if columns <= program.lanes else 2, program.lanes)
    vectors = most_vectors if registers == 32 and totals * planes == 1 else 2
    if columns <= vectors * program.lanes // 2:
        vectors = 1
    spare = registers - vectors * planes - len(tiling.a.planes) - 2 - program.term_cost // 3
    return TileShape(min(max(spare // (vectors * totals), 1), 8), vectors, program.lanes)


@dataclass(frozen=True)
class Band:
    """Consecutive rows of x, with their planes and stats as `prologue_kernel` lays them out."""

    rows: Pointer
    count: Value
    planes: Pointer
    stats: Pointer
    places: Pointer | None = None
    """The order of the planes and stats, if it is not that of the rows."""

    def prepare(self, printer: Printer, d: Value) -> None:
        program, side = printer.program, printer.program.tiling.a
        if side.stats or not program.uses_rows(side):
            arguments = d, self.count, self.rows, d, self.places, self.planes, self.stats, self.count
            printer.builder.call(prologue_kernel(program, side), printer.parameters, *arguments)


def band_bytes(program: Program, d: int) -> tuple[int, int]:
    """What the planes and the stats of one row of a band take."""
    side = program.tiling.a
    planes = 0 if program.uses_rows(side) else len(side.planes) * program.plane_length(d)
    return planes * program.element.size, len(side.stats) * program.real.size


@dataclass(frozen=True)
class Block:
    """Rows of y that are `step` apart, with their panels."""

    rows: Pointer
    step: Value
    count: Value
    panels: Pointer


@dataclass(frozen=True)
class Sweep:
    printer: Printer
    shape: TileShape
    layout: PanelLayout
    d: Value
    band: Band
    block: Block
    fetcher: Fetcher | None = None
    """What unpacked tiles fetch meanwhile."""

    @property
    def registers(self) -> TileShape:
        """Those of a unpacked tile, which has a column where another has a vector of them."""
        lanes = self.shape.lanes
        return self.shape._replace(vectors=min(shape_for(self.printer.program, 4 * lanes).vectors, lanes))

    @contextmanager
    def sites(self, diagonal: Integer) -> Iterator[Site]:
        """Loops over the tiles, except some of those in which all columns are below ``row + diagonal``."""
        builder, program, band, shape = self.printer.builder, self.printer.program, self.band, self.shape
        planes = band.rows if program.uses_rows(program.tiling.a) else band.planes
        length = program.plane_length(self.d) * len(program.tiling.a.planes)
        if self.fetcher is not None and self.layout.unpacked:
            self.fetcher.spread(self.registers, band.count, self.block.count, self.d)
        with builder.loop(0, band.count, shape.height) as top:
            rows = [planes + (top + row).at_most(band.count - 1) * length for row in range(shape.height)]
            first = (top + diagonal).at_least(0) & -shape.width
            with builder.loop(first, self.block.count, shape.width) as column:
                yield Site(self, rows, top, column)


class Site:
    """Where a tile lies: from row `top` of the band and column `column` of the block."""

    def __init__(self, sweep: Sweep, rows: Sequence[Pointer], top: Value, column: Value) -> None:
        self.sweep, self._rows, self.top, self.column = sweep, rows, top, column
        self.height = (sweep.band.count - top).at_most(sweep.shape.height)
        self._panel = sweep.block.panels + (column // sweep.shape.width) * sweep.layout.size(sweep.d)

    def places(self) -> Pointer | None:
        """How far each lane's row is from `column`, if the block is not in its own order."""
        layout = self.sweep.layout
        return (self._panel + layout.places_offset(self.sweep.d)).cast(I64) if layout.by_popcount else None

    def row_stats(self, row: Value) -> dict[Node, Value]:
        band, count = self.sweep.band, len(self.sweep.printer.program.tiling.a.stats)
        return {stat("a", s): band.stats[band.count * s + row] for s in range(count)}

    def column_stats(self, vector: Integer) -> dict[Node, Value]:
        shape, program = self.sweep.shape, self.sweep.printer.program
        stats = (self._panel + self.sweep.layout.stats_offset(self.sweep.d)).cast(program.real)
        starts = (s * shape.width + vector * shape.lanes for s in range(len(program.tiling.b.stats)))
        return {stat("b", s): stats.load(start, shape.lanes) for s, start in enumerate(starts)}

    def tile(
        self, partials: int = 1, span: tuple[Value, Value] | None = None, ahead: Ahead | None = None
    ) -> Tile:
        printer, shape, program = self.sweep.printer, self.sweep.shape, self.sweep.printer.program
        panel, length = self._panel.cast(program.element), program.plane_length(self.sweep.d)
        if not program.graph.packed:
            return Tile(FormulaTerms(printer, ahead), shape, self._rows, panel, length, partials, span)
        if program.machine.counts_bits:
            return Tile(CommonBits(), shape, self._rows, panel, length, span=span)
        return Tile(CarriedBits(), shape, self._rows, panel, length >> 1, span=span)

    def _straight_tile(self) -> StraightTile:
        sweep, program, block = self.sweep, self.sweep.printer.program, self.sweep.block
        assert sweep.fetcher is not None
        count, side = (block.count - self.column).at_most(sweep.shape.width), program.tiling.b
        if program.uses_rows(side):
            columns = Columns(block.rows + self.column * block.step, block.step, count)
        else:
            columns = Columns(self._panel.cast(program.real), sweep.d * len(side.planes), count)
        return StraightTile(sweep.printer, sweep.registers, sweep.d, self._rows, columns, sweep.fetcher)

    @contextmanager
    def strips(self, partials: int = 1) -> Iterator[Strip]:
        """Computes the tile, and loops over its rows."""
        printer, shape, program = self.sweep.printer, self.sweep.shape, self.sweep.printer.program
        tile = self._straight_tile() if self.sweep.layout.unpacked else self.tile(partials)
        column_stats = [self.column_stats(vector) for vector in range(shape.vectors)]
        risky_panel = self._risky(1, column_stats)
        with printer.builder.loop(0, self.height) as row:
            own = self.row_stats(self.top + row)
            known = [
                own | others | {total(t): v.to(program.real) for t, v in enumerate(tile.totals(row, vector))}
                for vector, others in enumerate(column_stats)
            ]
            yield Strip(self.sweep, self.top + row, self.column, known, risky_panel | self._risky(0, [own]))

    def _risky(self, side: int, stats: Sequence[dict[Node, Value]]) -> Value:
        printer = self.sweep.printer
        hazards = _hazards(printer.program.tiling.doubt)
        if hazards is None:
            return printer.builder.constant(1, BOOL)
        return either([printer([hazards[side]], known)[0] for known in stats]).any()


def _hazards(doubt: Node | None) -> tuple[Node, Node] | None:
    """Conditions on row a and on row b, if there can be no doubt without one of them."""
    if doubt is None or doubt.op != "and" or doubt.args[1].op != "or":
        return None
    a, b = doubt.args[1].args
    return (a, b) if a.sides == {"a"} and b.sides == {"b"} else None


class Strip:
    """One row of a finished tile."""

    def __init__(
        self, sweep: Sweep, row: Value, column: Value, known: list[dict[Node, Value]], risky: Value
    ) -> None:
        self._sweep, self.row, self.column, self._known, self._risky = sweep, row, column, known, risky
        self.totals = [leaves[total()] for leaves in known]
        """The first total, vector by vector."""

    def _vectors(self, root: Node) -> list[Value]:
        return [
            self._sweep.printer([root], leaves)[0].splat(self._sweep.shape.lanes) for leaves in self._known
        ]

    def values(self) -> list[Value]:
        """Vector by vector, and not to be trusted where in doubt."""
        return self._vectors(self._sweep.printer.program.tiling.value)

    def doubts(self) -> Value:
        """A bit for each column."""
        builder, doubt = self._sweep.printer.builder, self._sweep.printer.program.tiling.doubt
        word = builder.variable(0)
        if doubt is not None:
            with builder.when(self._risky):
                word.value = joined(self._vectors(doubt))
        return word.value

    def repair(self, doubts: Value, values: Pointer) -> None:
        """Overwrites the values in doubt with the exact ones."""
        sweep, printer, block = self._sweep, self._sweep.printer, self._sweep.block
        if printer.program.tiling.doubt is None:
            return
        with printer.builder.each_bit(doubts) as lane:
            a, b = sweep.band.rows + self.row * sweep.d, block.rows + (self.column + lane) * block.step
            arguments = printer.parameters, sweep.d, 1, a, 0, None, b, 0, None, values + lane, 0
            printer.builder.call(score_kernel(printer.program), *arguments)


def either(masks: Sequence[Value]) -> Value:
    return reduce(operator.or_, masks)


def joined(masks: Sequence[Value]) -> Value:
    """Vectors of booleans, of which there are 1, 2 or 4, as the bits of one word."""
    while len(masks) > 1:
        masks = [
            low.shuffle(high, range(2 * low.lanes)) for low, high in zip(masks[::2], masks[1::2], strict=True)
        ]
    return masks[0].bitmask()
