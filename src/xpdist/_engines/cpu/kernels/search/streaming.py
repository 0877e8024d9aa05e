"""Direct scans, which compute the exact value of every pair that might be wanted."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass

from xpdist._engines.cpu.kernels.pair_groups import group_score_kernel
from xpdist._engines.cpu.kernels.printer import Printer
from xpdist._engines.cpu.kernels.program import Program
from xpdist._engines.cpu.kernels.search.candidates import accept_kernel, enqueue_kernel, rescore_kernel
from xpdist._engines.cpu.kernels.search.state import QUEUE_LENGTH, Scan, makes_the_cut
from xpdist._engines.cpu.kernels.tiles.loops import Band, Block, Site, Strip, Sweep, either, joined
from xpdist._engines.cpu.kernels.tiles.microkernel import TileShape
from xpdist._engines.cpu.kernels.tiles.panels import PanelLayout, pack_kernel
from xpdist._engines.cpu.kernels.tiles.popcount import by_count_kernel
from xpdist._engines.cpu.kernels.tiles.unpacked import Fetcher
from xpdist._engines.cpu.kernels.transpose import EVERYTHING
from xpdist._ir.nodes import LIMIT, ROW_A, node
from xpdist._ir.tiling import stat, total
from xpdist._llvm.builder import Builder
from xpdist._llvm.native import Kernel, cached
from xpdist._llvm.values import BOOL, I64, Pointer, Value, Variable

_BIT_COUNT = node("sum", ROW_A)


def has_popcount_bound(program: Program) -> bool:
    """Whether two rows' bit counts bound their value, which is best when one holds all of the other."""
    graph = program.graph
    if not (graph.packed and graph.monotone) or graph.tiling is None:
        return False
    counted = _BIT_COUNT in graph.tiling.a.stats and _BIT_COUNT in graph.tiling.b.stats
    return counted and graph.tiling.geometry == "product" and graph.tiling.doubt is None


def reach(printer: Printer, limit: Value) -> Value:
    """The total beyond which no pair is within `limit`. Every pair is within NaN, and nothing beyond it."""
    assert printer.program.graph.reach is not None
    return limit.is_nan().select(limit, printer([printer.program.graph.reach], {LIMIT: limit})[0])


@cached
def pairwise_stream_kernel(program: Program) -> Kernel:
    """For few queries, and formulas with no tiling. Also takes how many columns stay in the cache."""
    builder = Builder(program.machine, "pairwise_scan")
    scan, block_columns = Scan(builder, program), builder.integer()
    enqueue, rescore = enqueue_kernel(program.machine, program.real), rescore_kernel(program)
    values = builder.stack(program.real, 64)
    with scan.each_batch() as (x, y):
        with builder.loop(scan.left, scan.right, block_columns) as left:
            right = scan.right.at_most(left + block_columns)
            with builder.loop(scan.top, scan.bottom) as query, builder.loop(left, right, 64) as column:
                word, unmasked = builder.first_bits(right - column), scan.state["mask"].equals(0)
                # A mask may spare most pairs their scores. Without one, the limit spares most the queue.
                with builder.when(unmasked):
                    pairs = x + query * scan.d, 0, None, y + column * scan.step, scan.step, None
                    count, parameters = (right - column).at_most(64), scan.printer.parameters
                    builder.call(group_score_kernel(program), parameters, scan.d, count, *pairs, values, 1)
                    near = word & (~(values.load(0, 64) > scan.cuts()[0][query])).bitmask()
                    builder.call(enqueue, scan.state.base, query, column, near, 0, None, values)
                    builder.call(accept_kernel(program.machine, program.real), scan.state.base)
                with builder.when(~unmasked):
                    queued = builder.call(enqueue, scan.state.base, query, column, word, 0, None, None)
                    with builder.when(queued >= QUEUE_LENGTH):
                        builder.call(rescore, scan.state.base)
        builder.call(rescore, scan.state.base)
    return builder.finish()


class Packing:
    """The arguments with which a scan comes by its panels, and by its prepared queries.

    They are: how many columns a block has, the panels of the whole corpus or null, and scratch for a
    block, for packing it, and for one integer that starts as 0.
    """

    def __init__(self, scan: Scan) -> None:
        self._scan, builder = scan, scan.builder
        self.columns, self._kept = builder.integer(), builder.pointer()
        self._panels, self.staging, self._held = builder.pointer(), builder.pointer(), builder.pointer(I64)

    @contextmanager
    def unless_held(self, queries: Pointer) -> Iterator[None]:
        """Skips preparing queries that are still in the scratch from the last call."""
        with self._scan.builder.when(self._held[0].differs(queries.address())):
            yield
            self._held[0] = queries.address()

    def block(
        self, y: Pointer, left: Value, pack: Kernel, settings: Pointer, width: int, size: Value
    ) -> Block:
        """The block from column `left`, in panels of `size` bytes that `pack` makes with its `settings`."""
        scan, builder = self._scan, self._scan.builder
        rows, count = y + left * scan.step, (scan.right - left).at_most(self.columns)
        with builder.when(~self._kept.exists()):
            builder.call(pack, settings, scan.d, count, rows, scan.step, self._panels, self.staging)
        start = self._kept.exists().select(
            (self._kept + (left // width) * size).address(), self._panels.address()
        )
        return Block(rows, scan.step, count, builder.at(start, self._panels.kind))


@cached
def tiled_stream_kernel(layout: PanelLayout, shape: TileShape, both_ways: bool) -> Kernel:
    """Also takes the arguments of `Packing`, and scratch for the band's planes, stats and places.

    The tile sums in the order of a single pair, so its values are final and ties cost nothing extra.
    With `both_ways` the columns are queries too, and each pair is offered to both of its rows.
    """
    program = layout.program
    builder = Builder(program.machine, "tiled_scan")
    scan = Scan(builder, program)
    packing, printer, d = Packing(scan), scan.printer, scan.d
    planes, stats, places = (builder.pointer(kind) for kind in (program.element, program.real, I64))
    with scan.each_batch() as (x, y):
        band = Band(
            x + scan.top * d, scan.bottom - scan.top, planes, stats, places if layout.by_popcount else None
        )
        with packing.unless_held(band.rows):
            if layout.by_popcount:
                builder.call(by_count_kernel(program.machine), d, band.count, band.rows, d, places)
            band.prepare(printer, d)
        with builder.loop(scan.left, scan.right, packing.columns) as left:
            block = packing.block(
                y, left, pack_kernel(layout), printer.parameters, shape.width, layout.size(d)
            )
            cuts, following = scan.cuts(), (scan.right - left - block.count).at_most(block.count)
            fetcher = Fetcher(block.rows + block.count * d, scan.stride.equals(1).select(following * d, 0))
            with Sweep(printer, shape, layout, d, band, block, fetcher).sites(EVERYTHING) as site:
                judge = _Judge(scan, site, left + site.column, *cuts, both_ways)
                with builder.when(judge.is_promising()), site.strips(program.partials) as strip:
                    judge.offer(strip)
    return builder.finish()


@dataclass(frozen=True)
class _Judge:
    """Holds one tile against the thresholds of its queries."""

    scan: Scan
    site: Site
    column: Value
    thresholds: Pointer
    threshold_indices: Pointer
    both_ways: bool

    def _query(self, row: Value) -> Value:
        places = self.site.sweep.band.places
        return self.scan.top + (row if places is None else places[row])

    def _of_columns(self, array: Pointer) -> list[Value]:
        shape = self.site.sweep.shape
        return [
            array.load(self.column + vector * shape.lanes, shape.lanes) for vector in range(shape.vectors)
        ]

    def is_promising(self) -> Value:
        """False if the bit counts rule out the whole tile."""
        site, printer, builder = self.site, self.scan.printer, self.scan.builder
        if not site.sweep.layout.by_popcount:
            return builder.constant(1, BOOL)
        tiling = printer.program.tiling
        a, b = stat("a", tiling.a.stats.index(_BIT_COUNT)), stat("b", tiling.b.stats.index(_BIT_COUNT))

        def possible(row: Value, vector: int) -> Value:
            known = site.row_stats(row) | site.column_stats(vector)
            (best,) = printer([tiling.value], known | {total(): known[b].at_most(known[a])})
            return ~(best > self.thresholds[self._query(row)])

        promising = Variable(possible(site.top, 0).any())
        with builder.when(~promising.value), builder.loop(site.top, site.top + site.height) as row:
            promising.value |= either([possible(row, v) for v in range(site.sweep.shape.vectors)]).any()
        return promising.value

    def _is_near(self, strip: Strip, thresholds: list[list[Value]]) -> Value:
        """A quick test that every wanted pair passes, unless it is in doubt."""
        printer, program = self.scan.printer, self.scan.program
        if program.graph.reach is None:
            sizes, bounds = strip.values(), thresholds
        else:
            sizes, bounds = strip.totals, [[reach(printer, limit) for limit in side] for side in thresholds]
        falling = program.graph.reach is not None and program.tiling.geometry == "product"
        tests = (zip(sizes, side * (len(sizes) // len(side)), strict=True) for side in bounds)
        return either(
            [~(size < bound if falling else size > bound) for test in tests for size, bound in test]
        ).any()

    def offer(self, strip: Strip) -> None:
        builder, shape, query = self.scan.builder, self.site.sweep.shape, self._query(strip.row)
        limit, doubts = self.thresholds[query], strip.doubts()
        thresholds = [[limit], self._of_columns(self.thresholds)] if self.both_ways else [[limit]]
        with builder.when(self._is_near(strip, thresholds) | doubts.differs(0), rarely=True):
            present = builder.first_bits((self.site.sweep.block.count - strip.column).at_most(shape.width))
            stored, places = builder.stack(self.scan.program.real, 64), self.site.places()
            for vector, value in enumerate(strip.values()):
                stored[vector * shape.lanes] = value
            strip.repair(doubts & present, stored)
            values = [stored.load(vector * shape.lanes, shape.lanes) for vector in range(shape.vectors)]
            builder.fence("acquire")
            wanted = []
            for vector, value in enumerate(values):
                # Without places, the panel's first index stands for all of them.
                column = (
                    self.column
                    if places is None
                    else self.column + places.load(vector * shape.lanes, shape.lanes)
                )
                wanted.append(
                    makes_the_cut(value, limit, column * self.scan.stride <= self.threshold_indices[query])
                )
            self._hand_over(query, joined(wanted) & present, 0, stored)
            if self.both_ways:
                early = (last >= query for last in self._of_columns(self.threshold_indices))
                self._hand_over(
                    query, joined(list(map(makes_the_cut, values, thresholds[1], early))) & present, 1, stored
                )

    def _hand_over(self, query: Value, word: Value, flipped: int, values: Pointer) -> None:
        builder, state, program = self.scan.builder, self.scan.state.base, self.scan.program
        with builder.when(word.differs(0)):
            enqueue = enqueue_kernel(program.machine, program.real)
            builder.call(enqueue, state, query, self.column, word, flipped, self.site.places(), values)
            builder.call(accept_kernel(program.machine, program.real), state)
