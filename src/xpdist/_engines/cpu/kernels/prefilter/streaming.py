"""Streaming search through the prefilter: only the pairs that survive the bounds become candidates."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass

from xpdist._engines.cpu.kernels.prefilter.bounds import BoundTest, estimate_factor, estimated
from xpdist._engines.cpu.kernels.prefilter.codes import (
    ENCODED_AT_ONCE,
    CodeInfo,
    CodeMetadata,
    CodePanels,
    QueryCode,
    QueryCodes,
    code_pack_kernel,
    code_panel_size,
)
from xpdist._engines.cpu.kernels.prefilter.own_codes import has_own_codes
from xpdist._engines.cpu.kernels.prefilter.seeds import MOST_SEEDING_ROWS, Seeds
from xpdist._engines.cpu.kernels.program import Program
from xpdist._engines.cpu.kernels.search.candidates import accept_kernel, enqueue_kernel, queued_pairs
from xpdist._engines.cpu.kernels.search.state import QUEUE_LENGTH, QUEUE_ROOM, StreamTask
from xpdist._engines.cpu.kernels.search.streaming import PanelSource
from xpdist._engines.cpu.kernels.single_pair import interleaved_score_kernel
from xpdist._engines.cpu.kernels.tiles.loops import CorpusBlock, either, joined
from xpdist._engines.cpu.kernels.tiles.microkernel import TileShape
from xpdist._engines.stored_codes import PANEL_ROWS
from xpdist._llvm.builder import Builder
from xpdist._llvm.native import Kernel, cached
from xpdist._llvm.values import F32, I8, I32, I64, Pointer, Value

# The prefilter pays as long as no more than one in this many pairs survives in vain.
BREAK_EVEN = 20
# No tile has more queries than this, so one vector holds a number for each.
MAX_TILE_HEIGHT = 8


@cached
def prefiltered_stream_kernel(
    program: Program, shape: TileShape, both_ways: bool, twice: bool, is_listed: bool
) -> Kernel:
    """Takes a `StreamTask` of one batch, a `PanelSource`, the quantiser, and scratch for `QueryCodes`.

    It returns the column at which it stopped. That is the end, unless the budget ran out. It is then the
    start of a block that the queries from ``stopped_at`` on have not searched.
    """
    builder, pack = Builder(program.machine, "prefiltered_stream"), code_pack_kernel(program)
    task = StreamTask(builder, program, is_listed)
    source, state, d = PanelSource(task), task.state, task.d
    quantiser, codes, fields = builder.pointers(I8, I32, F32)
    reductions = builder.stack(program.real, 2 * len(program.row_reductions) * QUEUE_ROOM)
    with task.each_batch() as (x, y):
        rows, count = x + task.top * d, task.bottom - task.top
        # The metadata is padded, as it is read a vector at a time from any query.
        metadata = CodeMetadata(program, fields, count.rounded_up(ENCODED_AT_ONCE) + ENCODED_AT_ONCE)
        band = QueryCodes(rows, count, d, codes, metadata)
        with source.unless_prepared(rows):
            band.encode(quantiser, source.staging)
        with builder.loop(task.left, task.right, source.columns) as left:
            size, in_panels = code_panel_size(program, d), not has_own_codes(program)
            block = source.block(y, left, pack, quantiser, PANEL_ROWS, size, in_panels=in_panels)
            panels = CodePanels(program, block.panels, d).with_codes(
                shape, block, task.right - 1 - left, source.staging
            )
            with builder.loop(0, task.members.count, shape.height) as top:
                tile = _BlockPass(task, shape, quantiser, band, top, block, panels, left, both_ways, twice)
                tile.run(reductions)
                height = (task.members.count - top).at_most(shape.height)
                earned = height * block.count // BREAK_EVEN
                state["budget"] = (state["budget"] + earned).at_most(state["max_budget"])
                # Pairs stay queued until the block ends, as rows arrive sooner if several are fetched.
                with builder.when((state["budget"] < 0) | (top + height).equals(task.members.count)):
                    tile.drain(reductions)
                with builder.when(state["budget"] < 0, rarely=True):
                    state["stopped_at"] = task.top + top + height
                    builder.early_return(left)
    return builder.finish(task.right)


def _as_vector(scalars: Sequence[Value]) -> Value:
    """Returns a vector with a lane for each query of the tallest tile, whose first lanes are these."""
    vector = scalars[0].splat(MAX_TILE_HEIGHT)
    for lane, scalar in enumerate(scalars[1:], 1):
        order = [own + MAX_TILE_HEIGHT * (own == lane) for own in range(MAX_TILE_HEIGHT)]
        vector = vector.shuffle(scalar.splat(MAX_TILE_HEIGHT), order)
    return vector


class _Survivors:
    """Bitmasks of the pairs that passed the bounds, collected without a branch."""

    def __init__(self, builder: Builder) -> None:
        self._words, self._places = builder.stack(I64, QUEUE_ROOM), builder.stack(I64, QUEUE_ROOM)
        self.count, self.pairs = builder.variable(0), builder.variable(0)

    def add(self, word: Value, column: Value, row: int, flipped: int) -> None:
        count = self.count.value
        self._words[count], self._places[count] = word, (column << 8) | (row << 1 | flipped)
        self.count.value = count + word.differs(0).to(I64)
        self.pairs.value += word.apply("ctpop")

    def read(self, number: Value) -> tuple[Value, Value, Value, Value]:
        """Returns what was given to `add`."""
        place = self._places[number]
        return self._words[number], place >> 8, (place & 255) >> 1, place & 1


@dataclass(frozen=True)
class _BlockPass:
    """Runs one tile's height of the members, from place `top`, over the block from column `left`."""

    task: StreamTask
    shape: TileShape
    quantiser: Pointer
    band: QueryCodes
    top: Value
    block: CorpusBlock
    panels: CodePanels
    left: Value
    both_ways: bool
    twice: bool

    def run(self, reductions: Pointer) -> None:
        task, builder, band = self.task, self.task.builder, self.band
        queries = task.members.from_place(self.top, self.shape.height)
        codes = list(map(band.code, queries))
        thresholds, column = task.thresholds(), builder.variable(0)
        tests, end = builder.stack(F32, MAX_TILE_HEIGHT * len(BoundTest._fields)), self.block.count
        seeds = Seeds(builder, self.shape) if task.is_listed else None
        if seeds is not None:
            k, is_open = task.state["k"], either([thresholds[task.top + query].is_nan() for query in queries])
            with builder.when(is_open & (k > 0) & (k <= self.shape.width), rarely=True):
                self._score_seeds(queries, codes, seeds, reductions)
        with builder.repeat(lambda: column.value < end):
            if not task.is_listed:
                own = band.metadata.read(self.top, MAX_TILE_HEIGHT)
                test = self._test(own, thresholds.load(task.top + self.top, MAX_TILE_HEIGHT))
            else:
                fields = zip(*(band.metadata.read(query, 1) for query in queries), strict=True)
                scale, error, size, norm = fields
                own = CodeInfo(_as_vector(scale), _as_vector(error), _as_vector(size), None)
                own = own if norm[0] is None else own._replace(norm=_as_vector(norm))
                test = self._test(own, _as_vector([thresholds[task.top + query] for query in queries]))
            test.write(tests, MAX_TILE_HEIGHT)
            survivors = _Survivors(builder)
            # The inner loop holds no call, which would spill its registers to the stack.
            with builder.repeat(lambda: (column.value < end) & (survivors.pairs.value < QUEUE_LENGTH)):
                self._filter_tile(codes, column.value, tests, thresholds, survivors)
                column.value += self.shape.width
            self._score(survivors, seeds, reductions)
            with builder.when(column.value < end):
                self.drain(reductions)

    def _test(self, own: CodeInfo, thresholds: Value) -> BoundTest:
        return BoundTest.of(self.task.printer, self.task.d, self.quantiser, own, thresholds, self.twice)

    def _filter_tile(
        self,
        codes: list[QueryCode],
        column: Value,
        tests: Pointer,
        thresholds: Pointer,
        survivors: _Survivors,
    ) -> None:
        shape, program, panels = self.shape, self.task.program, self.panels.at(column)
        tile = panels.products(shape, codes)

        def passes(test: BoundTest, other: CodeInfo, product: Value) -> Value:
            return test.passes(other, estimated(program, test.factor, other, product))

        passed: list[list[list[Value]]] = [[[] for _ in range(1 + self.both_ways)] for _ in tile]
        for vector, lane in enumerate(range(0, shape.width, shape.lanes)):
            others = panels.read(lane, shape.lanes)
            if self.both_ways:
                their_test = self._test(others, thresholds.load(self.left + column + lane, shape.lanes))
            for row, products in enumerate(tile):
                test = BoundTest.read(program, tests + row, MAX_TILE_HEIGHT, self.twice)
                passed[row][0].append(passes(test, others, products[vector]))
                if self.both_ways:
                    ours = self.band.metadata._replace(start=self.band.metadata.start + self.top)
                    passed[row][1].append(passes(their_test, ours.read(row, 1), products[vector]))
        for row, ways in enumerate(passed):
            for flipped, masks in enumerate(ways):
                survivors.add(joined(masks), column, row, flipped)

    def _score_seeds(
        self, queries: list[Value], codes: list[QueryCode], seeds: Seeds, reductions: Pointer
    ) -> None:
        task, builder, shape, program = self.task, self.task.builder, self.shape, self.task.program
        start, stop = task.state["first_row"] - self.left, self.block.count.at_most(MOST_SEEDING_ROWS)
        seeds.start()
        with builder.loop(0, stop, shape.width) as column:
            panels = self.panels.at(column)
            tile = panels.products(shape, codes)
            for vector, lane in enumerate(range(0, shape.width, shape.lanes)):
                columns = builder.lane_numbers(shape.lanes) + (column + lane).to(I32)
                exists = (columns >= start.at_least(0).to(I32)) & (columns < stop.to(I32))
                others = panels.read(lane, shape.lanes)
                for row, (query, products) in enumerate(zip(queries, tile, strict=True)):
                    factor = estimate_factor(program, self.band.metadata.read(query, 1).scale)
                    estimates = estimated(program, factor, others, products[vector])
                    seeds.offer(row, lane, exists.select(estimates, math.inf), columns)
        places = builder.stack(I64, shape.width)
        with builder.loop(0, (task.members.count - self.top).at_most(shape.height)) as place:
            query, word = task.members.at(self.top + place), seeds.choose(place, task.state["k"])
            places[0] = seeds.columns(place).to(I64) - start
            self._enqueue(query, self.left + start, word, builder.constant(0), places, reductions)
            self.drain(reductions)

    def _score(self, survivors: _Survivors, seeds: Seeds | None, reductions: Pointer) -> None:
        """Queues the survivors that exist, unless they were seeds, and scores any full queue."""
        builder, members = self.task.builder, self.task.members
        with builder.loop(0, survivors.count.value) as number:
            word, column, row, flipped = survivors.read(number)
            word &= builder.first_bits((self.top + row < members.count).select(self.block.count - column, 0))
            if seeds is not None:
                word &= ~seeds.in_tile(row, column)
            (query,) = members.from_place(self.top + row, 1)
            queued = self._enqueue(query, self.left + column, word, flipped, None, reductions)
            with builder.when(queued >= QUEUE_LENGTH):
                self.drain(reductions)

    def _enqueue(
        self,
        row: Value,
        first: Value,
        word: Value,
        flipped: Value,
        places: Pointer | None,
        reductions: Pointer,
    ) -> Value:
        """Runs `enqueue_kernel` for a row of the band, and notes the `reductions` of each pair's rows."""
        task, builder, state, program = self.task, self.task.builder, self.task.state, self.task.program
        enqueue, before = enqueue_kernel(program.machine, program.real), state["queued"]
        queued = builder.call(enqueue, state.base, task.top + row, first, word, flipped, places, None)
        # The rows' own reductions are in their metadata, and spare scoring a pass over each row.
        if each := 2 * len(program.row_reductions):
            with builder.loop(before, queued) as place:
                column = state.pointer("queued_columns", I64)[place] - self.left
                self.band.metadata.copy_reductions(row, reductions + (place * each + flipped))
                self.panels.copy_reductions(column, reductions + (place * each + 1 - flipped))
        return queued

    def drain(self, reductions: Pointer) -> None:
        """Scores the queued pairs, and charges the rejected ones to the budget."""
        builder, state, program = self.task.builder, self.task.state, self.task.program
        builder.call(interleaved_score_kernel(program, False), *queued_pairs(state, program), reductions, 0)
        state["budget"] -= builder.call(accept_kernel(program.machine, program.real), state.base)
