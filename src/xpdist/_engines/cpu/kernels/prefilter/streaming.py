"""The screened scan: products of 8-bit codes rule out most pairs, and the rest are computed exactly."""

from __future__ import annotations

from dataclasses import dataclass

from xpdist._engines.cpu.kernels.prefilter.bounds import Test, estimated
from xpdist._engines.cpu.kernels.prefilter.codes import (
    ENCODED_AT_ONCE,
    Table,
    code_pack_kernel,
    code_panel_size,
    code_products,
    code_words,
    encode_queries,
    folds_in,
    panel_at,
)
from xpdist._engines.cpu.kernels.program import Program
from xpdist._engines.cpu.kernels.search.candidates import enqueue_kernel, rescore_kernel
from xpdist._engines.cpu.kernels.search.state import QUEUE_LENGTH, QUEUE_ROOM, Scan
from xpdist._engines.cpu.kernels.search.streaming import Packing
from xpdist._engines.cpu.kernels.tiles.loops import Band, Block, joined
from xpdist._engines.cpu.kernels.tiles.microkernel import TileShape
from xpdist._llvm.builder import Builder
from xpdist._llvm.native import Kernel, cached
from xpdist._llvm.values import F32, I32, I64, Pointer, Value

# The screen pays for as long as it lets no more than one in this many pairs through in vain.
BREAK_EVEN = 20
TALLEST = 8
"""No tile has more rows, so one vector holds a number for each."""


@cached
def prefiltered_stream_kernel(program: Program, shape: TileShape, both_ways: bool, twice: bool) -> Kernel:
    """Also takes the arguments of `Packing`, the settings of `encode_kernel`, and scratch for the queries.

    There is one batch. When the state's budget runs out it gives up, and returns the first column of the
    block that it was in, of which the queries from ``stopped_at`` remain. Otherwise it returns the end.
    """
    builder = Builder(program.machine, "screened_scan")
    scan = Scan(builder, program)
    packing, settings, state, d = Packing(scan), builder.pointer(), scan.state, scan.d
    codes, tables = builder.pointer(I32), builder.pointer(F32)
    with scan.each_batch() as (x, y):
        band = Band(x + scan.top * d, scan.bottom - scan.top, codes, tables)
        # Tables are read a vector at a time from any query.
        pitch = band.count.rounded_up(ENCODED_AT_ONCE) + ENCODED_AT_ONCE
        with packing.unless_held(band.rows):
            encode_queries(program, settings, d, band, packing.staging, pitch)
        with builder.loop(scan.left, scan.right, packing.columns) as left:
            block = packing.block(
                y, left, code_pack_kernel(program), settings, shape.width, code_panel_size(program, d)
            )
            with builder.loop(0, band.count, shape.height) as top:
                _Pass(scan, shape, settings, band, pitch, top, block, left, twice).run(both_ways)
                earned = (band.count - top).at_most(shape.height) * block.count // BREAK_EVEN
                state["budget"] = (state["budget"] + earned).at_most(state["max_budget"])
                with builder.when(state["budget"] < 0, rarely=True):
                    state["stopped_at"] = scan.bottom.at_most(scan.top + top + shape.height)
                    builder.early_return(left)
    return builder.finish(scan.right)


class _Survivors:
    """Words of pairs that passed, gathered with no branch."""

    def __init__(self, builder: Builder) -> None:
        self._words, self._places = builder.stack(I64, QUEUE_ROOM), builder.stack(I64, QUEUE_ROOM)
        self.count, self.pairs = builder.variable(0), builder.variable(0)

    def add(self, word: Value, column: Value, row: int, flipped: int) -> None:
        count = self.count.value
        self._words[count], self._places[count] = word, (column << 8) | (row << 1 | flipped)
        self.count.value = count + word.differs(0).to(I64)
        self.pairs.value += word.apply("ctpop")

    def read(self, number: Value) -> tuple[Value, Value, Value, Value]:
        """The arguments of that `add`."""
        place = self._places[number]
        return self._words[number], place >> 8, (place & 255) >> 1, place & 1


@dataclass(frozen=True)
class _Pass:
    """One tile's worth of queries, from row `top` of the band, against the block from column `left`."""

    scan: Scan
    shape: TileShape
    settings: Pointer
    band: Band
    pitch: Value
    top: Value
    block: Block
    left: Value
    twice: bool
    """As in `Test.of`."""

    def run(self, both_ways: bool) -> None:
        program = self.scan.program
        scan, builder, band, words = self.scan, self.scan.builder, self.band, code_words(self.scan.d)
        codes = [
            band.planes + (self.top + row).at_most(band.count - 1) * words for row in range(self.shape.height)
        ]
        thresholds, column = scan.cuts()[0], builder.variable(0)
        tests = builder.stack(F32, TALLEST * len(Test._fields))
        with builder.repeat(lambda: column.value < self.block.count):
            own = Table.read(program, band.stats, self.pitch, self.top, TALLEST)
            for field, factors in enumerate(self._test(own, thresholds.load(scan.top + self.top, TALLEST))):
                if factors is not None:
                    tests[TALLEST * field] = factors
            survivors = _Survivors(builder)
            # The inner loop holds no call, which would put its registers on the stack.
            with builder.repeat(
                lambda: (column.value < self.block.count) & (survivors.pairs.value < QUEUE_LENGTH)
            ):
                self._screen(codes, column.value, tests, thresholds if both_ways else None, survivors)
                column.value += self.shape.width
            self._settle(survivors)

    def _test(self, own: Table, thresholds: Value) -> Test:
        return Test.of(self.scan.printer, self.scan.d, self.settings, own, thresholds, self.twice)

    def _panel(self, column: Value) -> tuple[Pointer, Pointer]:
        return panel_at(self.scan.program, self.block.panels, self.scan.d, column)

    def _screen(
        self,
        codes: list[Pointer],
        column: Value,
        tests: Pointer,
        thresholds: Pointer | None,
        survivors: _Survivors,
    ) -> None:
        """With `thresholds`, the columns are queries too."""
        scan, shape, program, (panel, table) = self.scan, self.shape, self.scan.program, self._panel(column)
        tile = code_products(shape, codes, panel, code_words(scan.d))

        def passes(test: Test, other: Table, product: Value) -> Value:
            return test.passes(other, estimated(program, test.product, other, product))

        passed: list[list[list[Value]]] = [[[] for _ in range(1 + (thresholds is not None))] for _ in tile]
        for vector, lane in enumerate(range(0, shape.width, shape.lanes)):
            others, theirs = Table.read(program, table, shape.width, lane, shape.lanes), None
            if thresholds is not None:
                theirs = self._test(others, thresholds.load(self.left + column + lane, shape.lanes))
            for row, products in enumerate(tile):
                passed[row][0].append(
                    passes(Test.read(program, tests + row, TALLEST, self.twice), others, products[vector])
                )
                if theirs is not None:
                    own = Table.read(program, self.band.stats + self.top, self.pitch, row, 1)
                    passed[row][1].append(passes(theirs, own, products[vector]))
        for row, ways in enumerate(passed):
            for flipped, masks in enumerate(ways):
                survivors.add(joined(masks), column, row, flipped)

    def _settle(self, survivors: _Survivors) -> None:
        """Scores them, apart from those past the last query or column, and charges the useless ones."""
        scan, builder, state, program = self.scan, self.scan.builder, self.scan.state, self.scan.program
        enqueue, informed = enqueue_kernel(program.machine, program.real), bool(program.row_reductions)
        state["queued_folds"] = builder.stack(
            program.real, 2 * len(program.row_reductions) * QUEUE_ROOM
        ).address()
        with builder.loop(0, survivors.count.value) as number:
            word, column, row, flipped = survivors.read(number)
            row, before = self.top + row, state["queued"]
            word = (row < self.band.count).select(word & builder.first_bits(self.block.count - column), 0)
            queued = builder.call(
                enqueue, state.base, scan.top + row, self.left + column, word, flipped, None, None
            )
            if informed:
                with builder.loop(before, queued) as place:
                    self._inform(place, row, column, flipped)
            with builder.when((queued >= QUEUE_LENGTH) | (number + 1).equals(survivors.count.value)):
                state["budget"] -= builder.call(rescore_kernel(program, informed), state.base)

    def _inform(self, place: Value, row: Value, column: Value, flipped: Value) -> None:
        """Copies the folds of the two rows of a queued pair from their tables."""
        state, program, width = self.scan.state, self.scan.program, self.shape.width
        query, index = (state.pointer(name, I64)[place] for name in ("queued_queries", "queued_indices"))
        lane = flipped.equals(0).select(index // self.scan.stride, query) - self.left - column
        target = state.pointer("queued_folds", program.real) + place * (2 * len(program.row_reductions))
        own, theirs = (
            folds_in(program, self.band.stats, self.pitch),
            folds_in(program, self._panel(column)[1], width),
        )
        for fold in range(len(program.row_reductions)):
            target[2 * fold + flipped] = own[self.pitch * fold + row]
            target[2 * fold + 1 - flipped] = theirs[width * fold + lane]
