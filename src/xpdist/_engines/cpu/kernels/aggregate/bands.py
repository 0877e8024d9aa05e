"""The outer loops of an aggregate: over bands of queries, blocks of the corpus, and the band's panels."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import NamedTuple

from xpdist._engines.cpu.kernels.aggregate.allowed import Allowed, allowed_kernel, span_of
from xpdist._engines.cpu.kernels.aggregate.call import AggregateCall, Strip, StripScratch
from xpdist._engines.cpu.kernels.aggregate.folds import Fold, clear_totals, fold_kernel, totals_of
from xpdist._engines.cpu.kernels.aggregate.strips import StripTiles, tiled_strip_kernel
from xpdist._engines.cpu.kernels.pair_groups import group_score_kernel
from xpdist._engines.cpu.kernels.printer import Printer
from xpdist._engines.cpu.kernels.program import Program
from xpdist._engines.cpu.kernels.tiles.fallback import UNKNOWN
from xpdist._engines.cpu.kernels.tiles.loops import QueryBand
from xpdist._engines.cpu.kernels.tiles.panels import pack_kernel
from xpdist._llvm.builder import Builder
from xpdist._llvm.native import Kernel, cached
from xpdist._llvm.records import RecordView
from xpdist._llvm.values import F64, I8, Integer, Pointer, Value, Variable


class Range(NamedTuple):
    start: Value
    stop: Value

    def within(self, other: Range) -> Range:
        return Range(self.start.at_least(other.start), self.stop.at_most(other.stop))


@cached
def aggregate_kernel(program: Program, tiles: StripTiles | None, fold: Fold) -> Kernel:
    """Reduces some bands with one part of the corpus, whose values come from `tiles` or else pair by pair.

    It takes an `AggregateCall`; a range of bands, which are numbered through all batches; the part's range of
    rows, its range of labels and its slot in the results; the range of those rows to do now; and scratch. A
    single band may be done in several calls with the same scratch, which meet at the edges of blocks.
    """
    builder = Builder(program.machine, "aggregate")
    call = RecordView(AggregateCall, builder.pointer())
    bands, part, labels = (Range(*builder.integers(2)) for _ in range(3))
    slot, rows = builder.integer(), Range(*builder.integers(2))
    scratch = _Scratch(*builder.pointers(program.real, F64, program.element, program.real, I8, I8))
    height = call["band_queries"]
    per_batch = (call["n"] + (height - 1)) // height
    with builder.loop(*bands) as number:
        top = number % per_batch * height
        queries = Range(top, call["n"].at_most(top + height))
        band = _Band(program, tiles, fold, call, scratch, labels, number // per_batch, queries)
        with builder.when(rows.start.equals(part.start)):
            band.start()
        with band.each_block(rows) as block:
            band.reduce(*block)
        with builder.when(rows.stop.equals(part.stop)):
            band.finish(slot)
    return builder.finish()


class _Scratch(NamedTuple):
    strip: Pointer
    totals: Pointer
    vectors: Pointer
    scalars: Pointer
    """These are the row vectors and row scalars of a block."""
    panels: Pointer
    staging: Pointer


@dataclass(frozen=True)
class _Band:
    """Emits the work on the `queries` of one batch, for the corpus rows that have some of the `labels`."""

    program: Program
    tiles: StripTiles | None
    fold: Fold
    call: RecordView
    scratch: _Scratch
    labels: Range
    batch: Value
    queries: Range

    def _row(self, operand: str, number: Value) -> Pointer:
        place = self.batch * self.call[f"{operand}_batch_step"] + number * self.call["d"]
        return self.call.pointer(operand, self.program.stored) + place

    def _totals(self, query: Value, label: Integer) -> Pointer:
        """Returns those of the panel that holds the query."""
        panel, (first, last) = (query - self.queries.start) // self.fold.width, self.labels
        size = totals_of(self.fold.op, self.call["columns"]) * self.fold.width
        return self.scratch.totals + (panel * (last - first) + (label - first)) * size

    def start(self) -> None:
        builder, call, (top, bottom), d = self.batch.builder, self.call, self.queries, self.call["d"]
        with builder.loop(top, bottom, self.fold.width) as query, builder.loop(*self.labels) as label:
            clear_totals(self.fold, call, self._totals(query, label))
        if self.tiles is not None:
            pack, out = pack_kernel(self.tiles.layout), (self.scratch.panels, self.scratch.staging)
            builder.call(pack, call.end(), d, bottom - top, self._row("x", top), d, *out)

    def finish(self, slot: Value) -> None:
        """Rounds the totals into the results."""
        builder, call, fold, real = self.batch.builder, self.call, self.fold, self.program.real
        size, first = totals_of(fold.op, call["columns"]), self.labels.start
        with builder.loop(*self.queries) as query:
            totals = self._totals(query, first) + query % fold.width
            row = (slot * call["batches"] + self.batch) * call["n"] + query
            for place, name in enumerate(fold.fields):
                if name == "sums" and fold.columns_at_once:
                    count, step, start = call["columns"], builder.constant(1), row * call["columns"]
                else:
                    count, step, start = self.labels.stop - first, size, row * call["labels"] + first
                out = call.pointer(name, real) + start
                with builder.loop(0, count) as column:
                    out[column] = totals[(column * step + place) * fold.width].to(real)

    def _reach(self, queries: Range) -> Range:
        """Returns the corpus rows that a range of queries may meet."""
        return Range(span_of(self.call, queries.start)[0], span_of(self.call, queries.stop - 1)[1])

    @contextmanager
    def each_block(self, rows: Range) -> Iterator[tuple[Range, Range]]:
        """Loops over the blocks that some of the band's queries meet, and yields those queries and rows.

        Blocks start at multiples of their size, so a query's sums do not depend on which band it is in.
        """
        builder, size, (top, bottom) = self.batch.builder, self.call["block_rows"], self.queries
        (start, stop), first, last = self._reach(self.queries).within(rows), Variable(top), Variable(top)

        def span(query: Variable) -> Range:
            return Range(*span_of(self.call, query.value.at_most(bottom - 1)))

        with builder.loop(start - start % size, stop, size) as edge:
            block = Range(edge, edge + size).within(rows)
            with builder.repeat(lambda: (first.value < bottom) & (span(first).stop <= block.start)):
                first.value += 1
            with builder.repeat(lambda: (last.value < bottom) & (span(last).start < block.stop)):
                last.value += 1
            queries = Range(first.value, last.value)
            with builder.when(queries.start < queries.stop):
                yield queries, self._reach(queries).within(block)

    def reduce(self, queries: Range, rows: Range) -> None:
        builder, call, program, width = self.batch.builder, self.call, self.program, self.fold.width
        scratch, base, guarded = self.scratch, call.base, builder.variable(UNKNOWN)
        block = QueryBand(
            self._row("y", rows.start), rows.stop - rows.start, scratch.vectors, scratch.scalars
        )
        if self.tiles is not None:
            block.run_prologue(Printer(program.unguarded, call.end()), call["d"])
        with builder.loop(queries.start & -width, queries.stop, width) as query:
            own = Range(query, query + width).within(queries)
            first, last = (row - rows.start for row in self._reach(own).within(rows))
            strip = Strip(self.batch, query, own.start - query, own.stop - query, rows.start, first, last)
            found = builder.constant(Allowed.ALL)
            if self.fold.is_filtered:
                allowed = allowed_kernel(program.machine, program.real, width)
                found = builder.call(allowed, base, *strip, StripScratch(scratch.strip, width).allowed)
            with builder.when(found.differs(Allowed.NONE) & (first < last)):
                if self.tiles is None:
                    self._fill_by_pairs(strip, block)
                else:
                    self._fill_by_tiles(self.tiles, strip, block, queries, guarded)
                fold = fold_kernel(program, self.fold)
                builder.call(fold, base, *strip, found, scratch.strip, self._totals(query, 0))

    def _fill_by_pairs(self, strip: Strip, block: QueryBand) -> None:
        builder, d, width = self.batch.builder, self.call["d"], self.fold.width
        with builder.loop(strip.first_lane, strip.last_lane) as lane:
            pairs = block.rows + strip.first * d, d, None, self._row("x", strip.query + lane), 0, None
            out = self.scratch.strip + (strip.first * width + lane), width
            score = group_score_kernel(self.program)
            builder.call(score, self.call.end(), d, strip.last - strip.first, *pairs, *out)

    def _fill_by_tiles(
        self, tiles: StripTiles, strip: Strip, block: QueryBand, queries: Range, guarded: Variable
    ) -> None:
        """Each panel prefetches its share of the rows that follow the block, unless the corpus ends there."""
        call, scratch, d, width = self.call, self.scratch, self.call["d"], self.fold.width
        size, first = block.count * d, queries.start & -width
        panels = (queries.stop - first + (width - 1)) // width
        end = call.pointer("y", block.rows.kind) + call["y_size"]
        following = ((block.rows + size * 2).address() <= end.address()).select(size, 0)
        ahead = block.rows + (following + (strip.query - first) // width * size // panels)
        panel = scratch.panels + (strip.query - self.queries.start) // width * tiles.layout.size(d)
        rows = block.rows, block.count, block.vectors, block.scalars
        rest = (
            self._row("x", strip.query),
            panel,
            ahead,
            scratch.strip,
            (panels + 255) // panels,
            guarded.value,
        )
        guarded.value = d.builder.call(tiled_strip_kernel(tiles), call.base, *strip, *rows, *rest)
