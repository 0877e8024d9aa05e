"""The loops round the microkernel: they cover a band of queries and a block of corpus rows with tiles.

A `TileGrid` yields each `TileSite`, which computes its tile and yields each `TileRow` for the epilogue.
"""

from __future__ import annotations

import operator
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from functools import reduce

from xpdist._engines.cpu.kernels.pair_groups import prologue_kernel
from xpdist._engines.cpu.kernels.printer import Printer
from xpdist._engines.cpu.kernels.program import Program
from xpdist._engines.cpu.kernels.tiles.microkernel import (
    CarrySaveStep,
    FormulaStep,
    InnerStep,
    Microkernel,
    PackedTile,
    PopcountStep,
    TileShape,
    UnrolledTile,
)
from xpdist._engines.cpu.kernels.tiles.panels import PanelLayout
from xpdist._engines.cpu.kernels.tiles.unpacked import Prefetcher, UnpackedTile
from xpdist._ir.nodes import Node
from xpdist._ir.tiling import accumulator, row_scalar
from xpdist._llvm.values import BOOL, I64, Integer, Pointer, Value


def shape_for(program: Program, columns: int, most_vectors: int = 4) -> TileShape:
    """Returns the largest tile that fits in the registers, or a narrow one if there are few columns."""
    tiling, registers = program.tiling, program.machine.registers
    sums, loads = len(tiling.accumulators), len(tiling.b.vectors)
    if program.graph.packed and not program.machine.counts_bits:
        return TileShape(registers // 8, 1 if columns <= program.lanes else 2, program.lanes)
    if program.term_cost > 24:
        # Long terms keep the processor busy by themselves, and each copy takes time to compile.
        return TileShape(2, 1 if columns <= program.lanes else 2, program.lanes)
    vectors = most_vectors if registers == 32 and sums * loads == 1 else 2
    if columns <= vectors * program.lanes // 2:
        vectors = 1
    spare = registers - vectors * loads - len(tiling.a.vectors) - 2 - program.term_cost // 3
    return TileShape(min(max(spare // (vectors * sums), 1), 8), vectors, program.lanes)


@dataclass(frozen=True)
class Members:
    """The queries of a band that meet a block: those with these `numbers`, or else the first `count`."""

    count: Value
    numbers: Pointer | None = None

    def at(self, place: Value) -> Value:
        return place if self.numbers is None else self.numbers[place]

    def from_place(self, top: Value, height: int) -> list[Value]:
        """Returns the queries of a tile. Its spare rows repeat the last query."""
        return [self.at((top + row).at_most(self.count - 1)) for row in range(height)]


@dataclass(frozen=True)
class QueryBand:
    """Consecutive queries, with their row vectors and row scalars as `prologue_kernel` lays them out."""

    rows: Pointer
    count: Value
    vectors: Pointer
    scalars: Pointer
    places: Pointer | None = None
    """The query that each row vector and scalar belongs to, if they are sorted by popcount."""
    chosen: Members | None = field(default=None, kw_only=True)

    @property
    def members(self) -> Members:
        return self.chosen or Members(self.count)

    def run_prologue(self, printer: Printer, d: Value) -> None:
        program, side = printer.program.for_queries, printer.program.tiling.a
        if program.needs_prologue(side):
            arguments = d, self.count, self.rows, d, self.places, self.vectors, self.scalars, self.count
            printer.builder.call(prologue_kernel(program, side), printer.parameters, *arguments)


def band_bytes(program: Program, d: int) -> tuple[int, int]:
    """Returns the bytes that the row vectors and the row scalars of one query take."""
    side = program.tiling.a
    elements = 0 if program.for_queries.uses_rows(side) else len(side.vectors) * program.padded_length(d)
    return elements * program.element.size, len(side.scalars) * program.real.size


@dataclass(frozen=True)
class CorpusBlock:
    """Corpus rows that are `step` apart, with their panels."""

    rows: Pointer
    step: Value
    count: Value
    panels: Pointer


@dataclass(frozen=True)
class TileGrid:
    printer: Printer
    shape: TileShape
    layout: PanelLayout
    d: Value
    band: QueryBand
    block: CorpusBlock
    prefetcher: Prefetcher | None = None
    """Only unpacked tiles use this."""

    @property
    def registers(self) -> TileShape:
        """The shape of an unpacked tile, which holds one corpus row where a packed one holds a vector."""
        lanes = self.shape.lanes
        return self.shape._replace(vectors=min(shape_for(self.printer.program, 4 * lanes).vectors, lanes))

    @contextmanager
    def sites(self, diagonal: Integer, rows: tuple[Value, Value] | None = None) -> Iterator[TileSite]:
        """Loops over the tiles. It skips most of those whose columns are all below ``row + diagonal``.

        Given a range of the band's `rows`, it covers only those.
        """
        builder, program, band, shape = self.printer.builder, self.printer.program, self.band, self.shape
        vectors = band.rows if program.for_queries.uses_rows(program.tiling.a) else band.vectors
        length = program.padded_length(self.d) * len(program.tiling.a.vectors)
        if self.prefetcher is not None and self.layout.unpacked:
            self.prefetcher.spread_over(self.registers, band.members.count, self.block.count, self.d)
        start, stop = rows or (0, band.members.count)
        with builder.loop(start, stop, shape.height) as top:
            queries = [vectors + query * length for query in band.members.from_place(top, shape.height)]
            first = (top + diagonal).at_least(0) & -shape.width
            with builder.loop(first, self.block.count, shape.width) as column:
                yield TileSite(self, queries, top, column)

    def unrolled_site(self, features: int, top: Value, bottom: Value) -> TileSite:
        """Returns one tile for a range of the band's rows with the first panel. It needs no `compute`."""
        program, band = self.printer.program, self.band
        vectors = band.rows if program.for_queries.uses_rows(program.tiling.a) else band.vectors
        site = TileSite(self, (), top, top.builder.constant(0))
        step, panel = FormulaStep(self.printer, None), self.block.panels.cast(program.element)
        queries = vectors + top * (features * len(program.tiling.a.vectors))
        site.height, site.tile = bottom - top, UnrolledTile(step, self.shape, queries, panel, features)
        return site


class TileSite:
    """The tile that starts at row `top` of the band and column `column` of the block."""

    tile: PackedTile | UnpackedTile | UnrolledTile

    def __init__(self, grid: TileGrid, queries: Sequence[Pointer], top: Value, column: Value) -> None:
        self.grid, self.queries, self.top, self.column = grid, queries, top, column
        self.printer, self.program, self.shape = grid.printer, grid.printer.program, grid.shape
        self.height = (grid.band.members.count - top).at_most(grid.shape.height)
        self.panel = grid.block.panels + (column // grid.shape.width) * grid.layout.size(grid.d)

    def places(self) -> Pointer | None:
        """Returns the offset of each lane's row from `column`, if the block is sorted by popcount."""
        layout = self.grid.layout
        return (self.panel + layout.places_offset(self.grid.d)).cast(I64) if layout.by_popcount else None

    def query_scalars(self, row: Value) -> dict[Node, Value]:
        band, count = self.grid.band, len(self.program.tiling.a.scalars)
        return {row_scalar("a", s): band.scalars[band.count * s + row] for s in range(count)}

    def corpus_scalars(self, vector: Integer) -> dict[Node, Value]:
        shape, count = self.shape, len(self.program.tiling.b.scalars)
        at = (self.panel + self.grid.layout.scalars_offset(self.grid.d)).cast(self.program.real)
        return {
            row_scalar("b", s): at.load(s * shape.width + vector * shape.lanes, shape.lanes)
            for s in range(count)
        }

    def compute(
        self,
        partials: int,
        span: tuple[Value, Value] | None = None,
        prefetch: tuple[Pointer, Value] | None = None,
    ) -> None:
        """Runs the tile's feature reductions. `PackedTile` and `FormulaStep` explain the arguments."""
        grid, program, printer = self.grid, self.program, self.printer
        panel, length = self.panel.cast(program.element), program.padded_length(grid.d)
        if grid.layout.unpacked:
            assert grid.prefetcher is not None
            block, side = grid.block, program.tiling.b
            count = (block.count - self.column).at_most(self.shape.width)
            if grid.layout.in_place:
                rows = block.rows + self.column * block.step, block.step, count
            else:
                rows = panel, grid.d * len(side.vectors), count
            self.tile = UnpackedTile(printer, grid.registers, grid.d, self.queries, rows, grid.prefetcher)
            return
        if not program.graph.packed:
            step: InnerStep = FormulaStep(printer, prefetch)
        elif program.machine.counts_bits:
            step = PopcountStep()
        else:
            step, length = CarrySaveStep(), length >> 1
        self.tile = PackedTile(Microkernel(step, self.shape, self.queries, panel, length), partials, span)

    def reduced(self, row: Value, vector: Integer) -> dict[Node, Value]:
        """Returns the accumulators that `compute` left for one query and one vector of corpus rows."""
        sums = self.tile.sums(row, vector)
        return {accumulator(i): value.to(self.program.real) for i, value in enumerate(sums)}

    @contextmanager
    def rows(self) -> Iterator[TileRow]:
        """Computes the tile in the summation order of a single pair, and loops over its queries."""
        self.compute(self.program.partials)
        theirs = [self.corpus_scalars(vector) for vector in range(self.shape.vectors)]
        panel_is_guarded = self._guard(1, theirs)
        with self.printer.builder.loop(0, self.height) as row:
            query = self.grid.band.members.at(self.top + row)
            own = self.query_scalars(query)
            known = [own | scalars | self.reduced(row, vector) for vector, scalars in enumerate(theirs)]
            yield TileRow(self, query, known, panel_is_guarded | self._guard(0, [own]))

    def _guard(self, side: int, scalars: Sequence[dict[Node, Value]]) -> Value:
        """Evaluates one side's overflow guard. Without a guard, any pair may need recomputing."""
        flag = self.program.tiling.recompute
        # A guarded flag has the form ``flag & (guard(a) | guard(b))``.
        guards = flag.args[1].args if flag and flag.op == "and" and flag.args[1].op == "or" else ()
        if [guard.sides for guard in guards] != [{"a"}, {"b"}]:
            return self.printer.builder.constant(1, BOOL)
        return either([self.printer([guards[side]], known)[0] for known in scalars]).any()


@dataclass(frozen=True)
class TileRow:
    """The epilogue for one query of a computed tile. `row` counts from the start of the band."""

    site: TileSite
    row: Value
    known: list[dict[Node, Value]]
    """The accumulators and row scalars, for each vector of corpus rows."""
    is_guarded: Value

    def evaluate(self, root: Node) -> list[Value]:
        return [self.site.printer([root], leaves)[0].splat(self.site.shape.lanes) for leaves in self.known]

    def values(self) -> list[Value]:
        """Returns the fast values, vector by vector. They are wrong where `flags` says so."""
        return self.evaluate(self.site.program.tiling.value)

    def flags(self) -> Value:
        """Returns the recompute flags, with one bit for each column."""
        builder, flag = self.site.printer.builder, self.site.program.tiling.recompute
        word = builder.variable(0)
        if flag is not None:
            with builder.when(self.is_guarded):
                word.value = joined(self.evaluate(flag))
        return word.value


def either(masks: Sequence[Value]) -> Value:
    return reduce(operator.or_, masks)


def joined(masks: Sequence[Value]) -> Value:
    """Packs 1, 2 or 4 vector masks into the bits of one word."""
    while len(masks) > 1:
        masks = [a.shuffle(b, range(2 * a.lanes)) for a, b in zip(masks[::2], masks[1::2], strict=True)]
    return masks[0].bitmask()
