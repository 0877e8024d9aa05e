"""Running a formula's tiling over a band of rows and a block of panels."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from functools import reduce
from typing import NamedTuple

from xpdist._engines.cpu.jit.values import BOOL, Index, Pointer, Value
from xpdist._engines.cpu.kernels.panels import panel_bytes, stats_offset
from xpdist._engines.cpu.kernels.printer import Fold, Printer
from xpdist._engines.cpu.kernels.program import Program
from xpdist._engines.cpu.kernels.rows import common_bits, score_kernel, side_kernel
from xpdist._engines.cpu.kernels.tile import Shape, Step, Terms, Tile
from xpdist._graph.nodes import Node
from xpdist._graph.tiling import plane, stat, total


class FormulaTerms(Terms):
    def __init__(self, printer: Printer) -> None:
        self._printer, tiling = printer, printer.program.tiling
        self.kind, self.folds = printer.program.element, [Fold.of(fold) for fold in tiling.totals]
        self.planes = len(tiling.a.planes), len(tiling.b.planes)

    def step_at(self, feature: Value) -> Step:
        printer, folds = self._printer, self._printer.program.tiling.totals
        columns = {leaf: source[feature] for leaf, source in printer.columns(folds).items()}

        def step(totals: Sequence[Value], a: Sequence[Value], b: Sequence[Value]) -> list[Value]:
            known = (
                columns
                | {plane("a", i): v for i, v in enumerate(a)}
                | {plane("b", i): v for i, v in enumerate(b)}
            )
            if self.kind.real:
                return printer.advance(folds, totals, known)
            terms = (common_bits(fold.args[0], known).apply("ctpop") for fold in folds)
            return [so_far + term for so_far, term in zip(totals, terms, strict=True)]

        return step


def shape_for(program: Program, columns: int) -> Shape:
    """The largest tile whose totals and operands fit in registers, or a narrow one for few columns."""
    tiling, registers = program.tiling, program.machine.registers
    totals, planes = len(tiling.totals), len(tiling.b.planes)
    if program.term_cost > 24:
        # Long terms keep the processor busy by themselves, and each copy takes time to compile.
        return Shape(2, 1 if columns <= program.lanes else 2, program.lanes)
    vectors = 4 if registers == 32 and totals * planes == 1 else 2
    if columns <= vectors * program.lanes // 2:
        vectors = 1
    spare = registers - vectors * planes - len(tiling.a.planes) - 2 - program.term_cost // 3
    return Shape(min(max(spare // (vectors * totals), 1), 8), vectors, program.lanes)


class Band(NamedTuple):
    """Consecutive rows of x, with their planes and stats as `side_kernel` lays them out."""

    rows: Pointer
    count: Value
    planes: Pointer
    stats: Pointer

    def prepare(self, printer: Printer, d: Value) -> None:
        program, side = printer.program, printer.program.tiling.a
        if side.stats or not program.uses_rows(side):
            arguments = d, self.count, self.rows, d, self.planes, self.stats, self.count
            printer.builder.call(side_kernel(program, side), printer.parameters, *arguments)


def band_bytes(program: Program, d: int) -> tuple[int, int]:
    """What the planes and the stats of one row of a band take."""
    side = program.tiling.a
    planes = 0 if program.uses_rows(side) else len(side.planes) * program.plane_length(d)
    assert isinstance(planes, int)
    return planes * program.element.size, len(side.stats) * program.real.size


class Block(NamedTuple):
    """Rows of y that are `step` apart, with their panels."""

    rows: Pointer
    step: Value
    count: Value
    panels: Pointer


class Strip:
    """One row of a finished tile: row `row` of the band against the panel from column `column` of the block."""

    def __init__(
        self, sweep: Sweep, row: Value, column: Value, known: list[dict[Node, Value]], risky: Value
    ) -> None:
        self._sweep, self.row, self.column, self._known, self._risky = sweep, row, column, known, risky
        self.totals = [leaves[total()] for leaves in known]
        """The first total, vector by vector."""

    def values(self) -> list[Value]:
        """Vector by vector, and not to be trusted where in doubt."""
        printer, lanes = self._sweep.printer, self._sweep.shape.lanes
        return [printer([printer.program.tiling.value], leaves)[0].spread(lanes) for leaves in self._known]

    def doubts(self) -> Value:
        """A bit for each column."""
        printer, doubt = self._sweep.printer, self._sweep.printer.program.tiling.doubt
        word = printer.builder.variable(0)
        if doubt is not None:
            with printer.builder.when(self._risky):
                lanes = self._sweep.shape.lanes
                word.value = joined([printer([doubt], leaves)[0].spread(lanes) for leaves in self._known])
        return word.value

    def repair(self, doubts: Value, values: Pointer) -> None:
        """Overwrites the values in doubt with the exact ones."""
        sweep, printer = self._sweep, self._sweep.printer
        if printer.program.tiling.doubt is None:
            return
        with printer.builder.when(doubts.differs(0), rarely=True), printer.builder.each_bit(doubts) as lane:
            a, b = (
                sweep.band.rows + self.row * sweep.d,
                sweep.block.rows + (self.column + lane) * sweep.block.step,
            )
            pair = a, 0, None, b, 0, None
            printer.builder.call(
                score_kernel(printer.program), printer.parameters, sweep.d, 1, *pair, values + lane, 0
            )


def joined(masks: Sequence[Value]) -> Value:
    """Vectors of booleans as the bits of one word."""
    return reduce(Value.__or__, (mask.word() << place * mask.lanes for place, mask in enumerate(masks)))


def _hazards(doubt: Node | None) -> tuple[Node, Node] | None:
    """Conditions on row a and on row b, if there can be no doubt without one of them."""
    if doubt is None or doubt.op != "and" or doubt.args[1].op != "or":
        return None
    a, b = doubt.args[1].args
    return (a, b) if (a.sides, b.sides) == ({"a"}, {"b"}) else None


class Sweep(NamedTuple):
    printer: Printer
    shape: Shape
    strands: int
    d: Value
    band: Band
    block: Block

    @contextmanager
    def strips(self, diagonal: Index) -> Iterator[Strip]:
        """Loops over every strip, except some of those in which all columns are below ``row + diagonal``."""
        printer, shape, strands, d, band, block = self
        builder, program, tiling = printer.builder, printer.program, printer.program.tiling
        length = builder.index(program.plane_length(d))
        planes = band.rows if program.uses_rows(tiling.a) else band.planes
        with builder.loop(0, band.count, shape.height) as top:
            numbers = [(top + row).at_most(band.count - 1) for row in range(shape.height)]
            rows = [planes + number * length * len(tiling.a.planes) for number in numbers]
            with builder.loop(
                (top + diagonal).at_least(0) & -shape.width, block.count, shape.width
            ) as column:
                panel = block.panels + (column // shape.width) * panel_bytes(program, shape.width, d)
                tile = Tile(FormulaTerms(printer), shape, rows, panel.cast(program.element), length, strands)
                stats = (panel + stats_offset(program, shape.width, d)).cast(program.real)
                panel_stats = [self._panel_stats(stats, vector) for vector in range(shape.vectors)]
                risky_panel = self._risky(1, panel_stats)
                with builder.loop(0, (band.count - top).at_most(shape.height)) as row:
                    own = {
                        stat("a", s): band.stats[band.count * s + top + row]
                        for s in range(len(tiling.a.stats))
                    }
                    known = [
                        own
                        | others
                        | {total(t): v.to(program.real) for t, v in enumerate(tile.totals(row, vector))}
                        for vector, others in enumerate(panel_stats)
                    ]
                    yield Strip(self, top + row, column, known, risky_panel | self._risky(0, [own]))

    def _panel_stats(self, stats: Pointer, vector: int) -> dict[Node, Value]:
        shape, count = self.shape, len(self.printer.program.tiling.b.stats)
        return {
            stat("b", s): stats.load(s * shape.width + vector * shape.lanes, shape.lanes)
            for s in range(count)
        }

    def _risky(self, side: int, stats: Sequence[dict[Node, Value]]) -> Value:
        hazards = _hazards(self.printer.program.tiling.doubt)
        if hazards is None:
            return self.printer.builder.constant(1, BOOL)
        return reduce(Value.__or__, (self.printer([hazards[side]], known)[0] for known in stats)).any()
