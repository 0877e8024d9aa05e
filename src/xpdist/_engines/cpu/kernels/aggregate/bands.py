"""The outer loops of an aggregate: over bands of queries, blocks of the corpus, and the band's panels."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager

from xpdist._engines.cpu.kernels.aggregate.allowed import Allowed, allowed_kernel, span_of
from xpdist._engines.cpu.kernels.aggregate.call import AggregateCall, Strip
from xpdist._engines.cpu.kernels.aggregate.folds import Fold, clear_totals, fold_kernel, write_totals
from xpdist._engines.cpu.kernels.aggregate.strips import tiled_strip_kernel
from xpdist._engines.cpu.kernels.pair_groups import group_score_kernel
from xpdist._engines.cpu.kernels.printer import Printer
from xpdist._engines.cpu.kernels.program import Program
from xpdist._engines.cpu.kernels.tiles.loops import QueryBand
from xpdist._engines.cpu.kernels.tiles.microkernel import TileShape
from xpdist._engines.cpu.kernels.tiles.panels import PanelLayout, pack_kernel
from xpdist._llvm.builder import Builder
from xpdist._llvm.native import Kernel, cached
from xpdist._llvm.records import RecordView
from xpdist._llvm.values import F64, I8, Value, Variable


@cached
def aggregate_kernel(program: Program, shape: TileShape | None, fold: Fold) -> Kernel:
    """Reduces some bands with one part of the corpus, by tiles of that `shape` or else pair by pair.

    It takes an `AggregateCall`; a range of bands, which are numbered through all batches; the part's range of
    rows, its range of labels and its slot in the results; the range of those rows to do now; and scratch. A
    single band may be done in several calls with the same scratch, which meet at the edges of blocks.
    """
    builder = Builder(program.machine, "aggregate")
    task = _Task(builder, program, shape, fold)
    per_batch = (task.call["n"] + (task.call["band_queries"] - 1)) // task.call["band_queries"]
    with builder.loop(*task.bands) as number:
        task.reduce_band(number // per_batch, number % per_batch * task.call["band_queries"])
    return builder.finish()


class _Task:
    """Declares the arguments of `aggregate_kernel`, and emits its work on a band."""

    def __init__(self, builder: Builder, program: Program, shape: TileShape | None, fold: Fold) -> None:
        self.builder, self.program, self.shape, self.fold, real = builder, program, shape, fold, program.real
        self.call = call = RecordView(AggregateCall, builder.pointer())
        self.bands, self.part, self.labels = (builder.integers(2) for _ in range(3))
        self.slot, self.rows = builder.integer(), builder.integers(2)
        self.scores, self.totals = builder.pointers(real, F64)
        self.vectors, self.scalars, self.panels, self.staging = builder.pointers(
            program.element, real, I8, I8
        )
        # A strip is followed by room for which of its pairs are allowed, and then by the fallback's guards.
        self.allowed, self.guards = (self.scores + call["block_rows"] * (fold.width * i) for i in (1, 2))
        self.d, self.label_size = call["d"], fold.totals(call["columns"]) * fold.width
        self.panel_totals = (self.labels[1] - self.labels[0]) * self.label_size

    def reduce_band(self, batch: Value, top: Value) -> None:
        builder, call, fold, program, d = self.builder, self.call, self.fold, self.program, self.d
        x, y = (call.pointer(name, program.stored) + batch * call[f"{name}_batch_step"] for name in "xy")
        self.x, self.y, self.batch, self.top = x, y, batch, top
        bottom = call["n"].at_most(top + call["band_queries"])
        with builder.when(self.rows[0].equals(self.part[0])):
            panels = (bottom - top + (fold.width - 1)) // fold.width
            clear_totals(fold, call, self.totals, panels * (self.labels[1] - self.labels[0]))
            if self.shape is not None:
                pack = pack_kernel(PanelLayout(program.unguarded, fold.width))
                builder.call(pack, call.end(), d, bottom - top, x + top * d, d, self.panels, self.staging)
        with self._each_block(bottom) as (queries, rows):
            self._reduce_block(queries, rows)
        with builder.when(self.rows[1].equals(self.part[1])), builder.loop(0, bottom - top) as place:
            totals = self.totals + (place // fold.width * self.panel_totals + place % fold.width)
            out = {name: call.pointer(name, program.real) for name in fold.fields}
            query = (self.slot * call["batches"] + batch) * call["n"] + top + place
            write_totals(fold, call, totals, out, query, self.labels)

    def _reach(self, queries: list[Value], rows: list[Value]) -> list[Value]:
        """Cuts a range of corpus rows down to the spans of a range of queries."""
        start, stop = span_of(self.call, queries[0])[0], span_of(self.call, queries[1] - 1)[1]
        return [rows[0].at_least(start), rows[1].at_most(stop)]

    @contextmanager
    def _each_block(self, bottom: Value) -> Iterator[tuple[list[Value], list[Value]]]:
        """Loops over the blocks that some of the band's queries meet, and yields those queries and rows.

        Blocks start at multiples of their size, so a query's sums do not depend on which band it is in.
        """
        builder, call, size = self.builder, self.call, self.call["block_rows"]
        (start, stop), first, last = (
            self._reach([self.top, bottom], self.rows),
            Variable(self.top),
            Variable(self.top),
        )

        def span(query: Variable) -> list[Value]:
            return span_of(call, query.value.at_most(bottom - 1))

        with builder.loop(start - start % size, stop, size) as edge:
            rows = [edge.at_least(start), stop.at_most(edge + size)]
            with builder.repeat(lambda: (first.value < bottom) & (span(first)[1] <= rows[0])):
                first.value += 1
            with builder.repeat(lambda: (last.value < bottom) & (span(last)[0] < rows[1])):
                last.value += 1
            queries = [first.value, last.value]
            with builder.when(queries[0] < queries[1]):
                yield queries, self._reach(queries, rows)

    def _reduce_block(self, queries: list[Value], rows: list[Value]) -> None:
        builder, call, program, fold, width = (
            self.builder,
            self.call,
            self.program,
            self.fold,
            self.fold.width,
        )
        block = QueryBand(self.y + rows[0] * self.d, rows[1] - rows[0], self.vectors, self.scalars)
        if self.shape is not None:
            block.run_prologue(Printer(program.unguarded, call.end()), self.d)
        with builder.loop(queries[0] & -width, queries[1], width) as query:
            own = [queries[0].at_least(query), queries[1].at_most(query + width)]
            first, last = (row - rows[0] for row in self._reach(own, rows))
            strip = Strip(self.batch, query, own[0] - query, own[1] - query, rows[0], first, last)
            found = builder.constant(Allowed.ALL)
            if fold.is_filtered:
                found = builder.call(
                    allowed_kernel(program.machine, program.real, width), call.base, *strip, self.allowed
                )
            with builder.when(found.differs(Allowed.NONE) & (first < last)):
                self._fill(strip, block, queries)
                allowed = builder.at(found.equals(Allowed.SOME).select(self.allowed.address(), 0), I8)
                totals = (query - self.top) // width * self.panel_totals - self.labels[0] * self.label_size
                builder.call(
                    fold_kernel(program, fold), call.base, *strip, self.scores, allowed, self.totals + totals
                )

    def _fill(self, strip: Strip, block: QueryBand, queries: list[Value]) -> None:
        builder, call, program, d, width = self.builder, self.call, self.program, self.d, self.fold.width
        x = self.x + strip.query * d
        if self.shape is None:
            with builder.loop(strip.first_lane, strip.last_lane) as lane:
                pairs = block.rows + strip.first * d, d, None, x + lane * d, 0, None
                out = self.scores + (strip.first * width + lane)
                builder.call(
                    group_score_kernel(program), call.end(), d, strip.last - strip.first, *pairs, out, width
                )
            return
        # Each panel prefetches its share of the rows that follow the block, unless the corpus ends there.
        size, first = block.count * d, queries[0] & -width
        panels, following = (queries[1] - first + (width - 1)) // width, block.rows + size
        has_more = (following + size).address() <= (
            call.pointer("y", program.stored) + call["y_size"]
        ).address()
        ahead = (
            has_more.select_pointer(following, block.rows) + (strip.query - first) // width * size // panels
        )
        layout = PanelLayout(program.unguarded, width)
        panel = self.panels + (strip.query - self.top) // width * layout.size(d)
        given = block.rows, x, ahead, block.count, (panels + 255) // panels, self.vectors, self.scalars, panel
        builder.call(
            tiled_strip_kernel(program, self.shape), call.base, *strip, *given, self.guards, self.scores
        )
