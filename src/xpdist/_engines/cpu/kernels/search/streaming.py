"""Streaming search without a prefilter: it computes each value and compares it with the query's threshold.

The few pairs that pass go to `candidates`, which tightens the thresholds as the search goes on.
"""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from itertools import cycle

from xpdist._engines.cpu import tuning
from xpdist._engines.cpu.kernels.pair_groups import group_score_kernel
from xpdist._engines.cpu.kernels.program import Program
from xpdist._engines.cpu.kernels.search.block_list import gather_kernel
from xpdist._engines.cpu.kernels.search.candidates import accept_kernel, enqueue_kernel, rescore_kernel
from xpdist._engines.cpu.kernels.search.state import QUEUE_LENGTH, StreamTask, beats_threshold
from xpdist._engines.cpu.kernels.single_pair import score_one
from xpdist._engines.cpu.kernels.tiles.loops import (
    CorpusBlock,
    QueryBand,
    TileGrid,
    TileRow,
    TileSite,
    either,
    joined,
)
from xpdist._engines.cpu.kernels.tiles.microkernel import (
    ByteCountStep,
    Microkernel,
    PackedTile,
    PopcountStep,
    TileShape,
)
from xpdist._engines.cpu.kernels.tiles.panels import (
    FOLDED_WORDS,
    PanelLayout,
    fold,
    pack_kernel,
    popcount_order_kernel,
)
from xpdist._engines.cpu.kernels.tiles.unpacked import Prefetcher
from xpdist._engines.cpu.kernels.transpose import NO_TRIANGLE
from xpdist._ir.nodes import ROW_A, node
from xpdist._ir.tiling import accumulator, row_scalar
from xpdist._llvm.builder import Builder
from xpdist._llvm.native import Kernel, cached
from xpdist._llvm.values import BOOL, I8, I32, I64, Integer, Pointer, Value, Variable

_POPCOUNT = node("sum", ROW_A)


def has_popcount_bound(program: Program) -> bool:
    """Returns whether popcounts bound a pair's value, which is best if one row contains the other."""
    graph = program.graph
    if not (graph.packed and graph.monotone) or graph.tiling is None:
        return False
    counted = _POPCOUNT in graph.tiling.a.scalars and _POPCOUNT in graph.tiling.b.scalars
    return counted and graph.tiling.geometry == "product" and graph.tiling.recompute is None


@cached
def pairwise_stream_kernel(program: Program, is_listed: bool) -> Kernel:
    """Serves few queries, and formulas with no tiling. It takes a `StreamTask` and the columns in a block."""
    builder = Builder(program.machine, "pairwise_stream")
    task, block_columns = StreamTask(builder, program, is_listed), builder.integer()
    enqueue, rescore = enqueue_kernel(program.machine, program.real), rescore_kernel(program)
    values, state = builder.stack(program.real, 64), task.state.base
    with task.each_batch() as (x, y):
        with builder.loop(task.left, task.right, block_columns) as left:
            right = task.right.at_most(left + block_columns)
            with builder.loop(0, task.members.count) as place, builder.loop(left, right, 64) as column:
                query = task.top + task.members.at(place)
                word, unmasked = builder.first_bits(right - column), task.state["mask"].equals(0)
                # Without a mask, pairs are scored before they are queued. With one, they are filtered first.
                with builder.when(unmasked):
                    is_ordered, numbers = task.row_numbers.exists(), task.row_numbers
                    rows = y + is_ordered.select(0, column * task.step)
                    numbers += is_ordered.select(column, 0)
                    pairs = x + query * task.d, 0, None, rows, task.step, numbers
                    count, parameters = (right - column).at_most(64), task.printer.parameters
                    builder.call(group_score_kernel(program), parameters, task.d, count, *pairs, values, 1)
                    near = word & (~(values.load(0, 64) > task.thresholds()[query])).bitmask()
                    builder.call(enqueue, state, query, column, near, 0, None, values)
                    builder.call(accept_kernel(program.machine, program.real), state)
                with builder.when(~unmasked):
                    queued = builder.call(enqueue, state, query, column, word, 0, None, None)
                    with builder.when(queued >= QUEUE_LENGTH):
                        builder.call(rescore, state)
        builder.call(rescore, state)
    return builder.finish()


class PanelSource:
    """Declares the arguments through which a streaming kernel gets its panels.

    They are the columns in a block, the panels of the whole corpus or null, scratch for one block's panels
    and for packing them, and an integer, at first 0, that records which queries have been prepared.
    """

    def __init__(self, task: StreamTask) -> None:
        self._task, self.columns = task, task.builder.integer()
        self._whole, self._scratch, self.staging, self._prepared = task.builder.pointers(I8, I8, I8, I64)

    @contextmanager
    def unless_prepared(self, queries: Pointer) -> Iterator[None]:
        """Skips the body if these queries are still in the scratch from the thread's last task."""
        with self._task.builder.when(self._prepared[0].differs(queries.address())):
            yield
            self._prepared[0] = queries.address()

    def block(
        self,
        y: Pointer,
        left: Value,
        pack: Kernel,
        given: Pointer,
        width: int,
        size: Value,
        *,
        in_panels: bool = False,
    ) -> CorpusBlock:
        """Returns the block from column `left`. `pack` takes `given`, and makes panels of `size` bytes.

        If all that the kernel reads of a block is `in_panels`, its rows are only valid for packing.
        """
        task, builder = self._task, self._task.builder
        rows, count = y + left * task.step, (task.right - left).at_most(self.columns)
        if task.is_listed:
            gathers, target = task.row_numbers.exists(), task.state.pointer("gathered", y.kind)
            with builder.when(gathers & ~self._whole.exists() if in_panels else gathers):
                source = y, task.d * y.kind.size, task.row_numbers + left
                builder.call(gather_kernel(builder.machine), count, *source, target)
            rows = gathers.select_pointer(target, rows)
        with builder.when(~self._whole.exists()):
            builder.call(pack, given, task.d, count, rows, task.step, self._scratch, self.staging)
        panels = self._whole.exists().select_pointer(self._whole + (left // width) * size, self._scratch)
        return CorpusBlock(rows, task.step, count, panels)


@cached
def tiled_stream_kernel(layout: PanelLayout, shape: TileShape, both_ways: bool, is_listed: bool) -> Kernel:
    """Takes a `StreamTask`, a `PanelSource`, and scratch for a `QueryBand`.

    The tile sums in the order of a single pair, so its values are final and ties cost nothing extra.
    With `both_ways` the columns are queries too, and each pair is a candidate for both of its rows.
    """
    program = layout.program
    builder = Builder(program.machine, "tiled_stream")
    task = StreamTask(builder, program, is_listed)
    source, printer, d, pack = PanelSource(task), task.printer, task.d, pack_kernel(layout)
    vectors, scalars, places = builder.pointers(program.element, program.real, I64)
    misses = builder.variable(0)
    with task.each_batch() as (x, y):
        order = places if layout.by_popcount else None
        band = QueryBand(
            x + task.top * d, task.bottom - task.top, vectors, scalars, order, chosen=task.members
        )
        with source.unless_prepared(band.rows):
            if layout.by_popcount:
                builder.call(popcount_order_kernel(program.machine), d, band.count, band.rows, d, places)
            band.run_prologue(printer, d)
        with builder.loop(task.left, task.right, source.columns) as left:
            block = source.block(y, left, pack, printer.parameters, shape.width, layout.size(d))
            thresholds = task.thresholds(), task.threshold_indices()
            following = (task.right - left - block.count).at_most(block.count)
            ahead = Prefetcher(block.rows + block.count * d, task.stride.equals(1).select(following * d, 0))
            with TileGrid(printer, shape, layout, d, band, block, ahead).sites(NO_TRIANGLE) as site:
                test = _TileTest(task, site, left + site.column, *thresholds, both_ways)
                with builder.when(test.is_needed(misses)), site.rows() as row:
                    test.find_candidates(row)
    return builder.finish()


@dataclass(frozen=True)
class _TileTest:
    """Compares the tile that starts at corpus column `column` with the thresholds of its queries."""

    task: StreamTask
    site: TileSite
    column: Value
    thresholds: Pointer
    threshold_indices: Pointer
    both_ways: bool

    def _query(self, row: Value) -> Value:
        places = self.site.grid.band.places
        return self.task.top + (row if places is None else places[row])

    def _vectors(self, array: Pointer, first: Integer) -> list[Value]:
        shape = self.site.shape
        return [array.load(first + lane, shape.lanes) for lane in range(0, shape.width, shape.lanes)]

    def is_needed(self, misses: Variable) -> Value:
        """Returns whether the tile must be computed. `misses` counts those since folds last spared one."""
        site, builder, layout = self.site, self.task.builder, self.site.grid.layout
        needed = Variable(self._passes_popcount_bound() if layout.by_popcount else builder.constant(1, BOOL))
        if layout.folded:
            scratch, words = (
                builder.stack(I32, (FOLDED_WORDS + 1) * site.shape.height),
                site.program.padded_length(site.grid.d),
            )
            with builder.when(site.column.equals(0)):
                for row, query in enumerate(site.queries):
                    fold(query, words, 1, scratch + row * (FOLDED_WORDS + 1))
            with builder.when(needed.value):
                misses.value += 1
                is_tried = (misses.value < tuning.FOLD_MISSES) | (misses.value % tuning.FOLD_MISSES).equals(0)
                with builder.when(is_tried):
                    needed.value = ~self._is_settled_by_folds(scratch)
                    misses.value = needed.value.select(misses.value, 0)
        return needed.value

    def _best(self, row: Value, vector: int, common: Value | int = 0, *folded: Value) -> Value:
        """Returns the value of rows that share `common` bits, and as many as they can beyond the `folded`."""
        site, tiling = self.site, self.task.program.tiling
        known = site.query_scalars(row) | site.corpus_scalars(vector)
        a, b = (known[row_scalar(side, getattr(tiling, side).scalars.index(_POPCOUNT))] for side in "ab")
        most = (b - folded[1]).at_most(a - folded[0]) + common if folded else b.at_most(a)
        return site.printer([tiling.value], known | {accumulator(): most})[0]

    def _is_settled_by_folds(self, own: Pointer) -> Value:
        """Scores the pairs that the folded bits leave in question one by one, unless they are too many."""
        site, builder, shape, real = self.site, self.task.builder, self.site.shape, self.task.program.real
        folds = (site.panel + site.grid.layout.folds_offset(site.grid.d)).cast(I32)
        queries = [own + row * (FOLDED_WORDS + 1) for row in range(shape.height)]
        step = PopcountStep() if builder.machine.counts_bits else ByteCountStep()
        kernel = Microkernel(step, shape, queries, folds, builder.constant(FOLDED_WORDS))
        tile, theirs = PackedTile(kernel, 1, None), self._vectors(folds, FOLDED_WORDS * shape.width)
        words, count = builder.stack(I64, 2 * shape.height), builder.variable(0)
        with builder.loop(0, site.height) as row:
            member, bits = (
                site.grid.band.members.at(site.top + row),
                own[row * (FOLDED_WORDS + 1) + FOLDED_WORDS],
            )
            best = [
                self._best(
                    member, vector, *(each.to(real) for each in (*tile.sums(row, vector), bits, other))
                )
                for vector, other in enumerate(theirs)
            ]
            for flipped, side in enumerate(self._thresholds(self._query(member))):
                word = joined([~(value > bound) for value, bound in zip(best, cycle(side))])
                words[2 * row + flipped] = word
                count.value += word.apply("ctpop")
        is_settled = count.value <= shape.height * shape.width // tuning.PAIRS_A_SURVIVOR
        with builder.when(is_settled & (count.value > 0), rarely=True), builder.loop(0, site.height) as row:
            query = self._query(site.grid.band.members.at(site.top + row))
            for flipped in range(1 + self.both_ways):
                self._submit(query, words[2 * row + flipped] & self._present(), flipped, None)
        return is_settled

    def _thresholds(self, query: Value) -> list[list[Value]]:
        """Returns the query's, and then those of the columns if they are queries too."""
        own = [self.thresholds[query]]
        return [own, self._vectors(self.thresholds, self.column)] if self.both_ways else [own]

    def _present(self) -> Value:
        site = self.site
        return self.task.builder.first_bits((site.grid.block.count - site.column).at_most(site.shape.width))

    def _passes_popcount_bound(self) -> Value:
        """Returns false if the popcounts alone rule out the whole tile."""
        site, builder = self.site, self.task.builder

        def possible(row: Value, vector: int) -> Value:
            return ~(self._best(row, vector) > self.thresholds[self._query(row)])

        passes = Variable(possible(site.top, 0).any())
        with builder.when(~passes.value), builder.loop(site.top, site.top + site.height) as row:
            passes.value |= either([possible(row, vector) for vector in range(site.shape.vectors)]).any()
        return passes.value

    def _is_near(self, row: TileRow, thresholds: list[list[Value]]) -> Value:
        """Tests the accumulators where possible, which saves the epilogue. Unflagged candidates all pass."""
        printer, program = self.task.printer, self.task.program
        if program.graph.surrogate_bound is None:
            sizes, bounds = row.values(), thresholds
        else:
            sizes = row.evaluate(accumulator())
            bounds = [[printer.surrogate_bound(each) for each in side] for side in thresholds]
        falling = program.graph.surrogate_bound is not None and program.tiling.geometry == "product"
        tests = [test for side in bounds for test in zip(sizes, cycle(side))]
        return either([~(size < bound if falling else size > bound) for size, bound in tests]).any()

    def find_candidates(self, row: TileRow) -> None:
        builder, site, lanes = self.task.builder, self.site, self.site.shape.lanes
        query = self._query(row.row)
        thresholds, flags, block, d = self._thresholds(query), row.flags(), site.grid.block, site.grid.d
        with builder.when(self._is_near(row, thresholds) | flags.differs(0), rarely=True):
            stored, places, present = builder.stack(site.program.real, 64), site.places(), self._present()
            for vector, value in enumerate(row.values()):
                stored[vector * lanes] = value
            if site.program.tiling.recompute is not None:
                with builder.each_bit(flags & present) as lane:
                    a, b = site.grid.band.rows + row.row * d, block.rows + (site.column + lane) * block.step
                    score_one(site.printer, d, a, b, stored + lane)
            values, wanted = self._vectors(stored, 0), []
            builder.fence("acquire")
            for vector, value in enumerate(values):
                # In an unsorted panel the first index is the least, so it can stand for all in a tie.
                column = self.column if places is None else self.column + places.load(vector * lanes, lanes)
                wins_tie = column * self.task.stride <= self.threshold_indices[query]
                wins_tie |= self.task.row_numbers.exists()
                wanted.append(beats_threshold(value, thresholds[0][0], wins_tie))
            self._submit(query, joined(wanted) & present, 0, stored)
            if self.both_ways:
                ties = (index >= query for index in self._vectors(self.threshold_indices, self.column))
                wanted = list(map(beats_threshold, values, thresholds[1], ties))
                self._submit(query, joined(wanted) & present, 1, stored)

    def _submit(self, query: Value, word: Value, flipped: int, values: Pointer | None) -> None:
        builder, state, program = self.task.builder, self.task.state.base, self.task.program
        with builder.when(word.differs(0)):
            enqueue = enqueue_kernel(program.machine, program.real)
            builder.call(enqueue, state, query, self.column, word, flipped, self.site.places(), values)
            builder.call(
                accept_kernel(program.machine, program.real) if values else rescore_kernel(program), state
            )
