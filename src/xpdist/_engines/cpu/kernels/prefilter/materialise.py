"""Materialising top-k search through the prefilter, for a corpus whose codes have been packed.

It stores an estimate of every value, and scores the k best estimates exactly. The worst of those gives a
tight threshold at once, which few other pairs survive.
"""

from __future__ import annotations

import math
from dataclasses import dataclass

from xpdist._engines.cpu.kernels.prefilter.bounds import BoundTest, estimate_factor, estimated
from xpdist._engines.cpu.kernels.prefilter.codes import (
    ENCODED_AT_ONCE,
    CodeMetadata,
    CodePanels,
    QueryCodes,
    has_norms,
)
from xpdist._engines.cpu.kernels.prefilter.products import code_shape
from xpdist._engines.cpu.kernels.printer import Printer
from xpdist._engines.cpu.kernels.program import Program
from xpdist._engines.cpu.kernels.search.entries import (
    ENTRY,
    entry_of,
    partial_sort_kernel,
    value_in,
    write_top_k,
)
from xpdist._engines.cpu.kernels.search.materialise import MaterialiseCall
from xpdist._engines.cpu.kernels.search.selection import list_bits, row_pitch, selection_kernel
from xpdist._engines.cpu.kernels.single_pair import interleaved_score_kernel
from xpdist._engines.cpu.kernels.tiles.loops import CorpusBlock, joined
from xpdist._engines.cpu.kernels.tiles.microkernel import TileShape
from xpdist._llvm.builder import Builder
from xpdist._llvm.native import CACHE_LINE, Kernel, cached
from xpdist._llvm.records import RecordView
from xpdist._llvm.values import F32, I32, I64, Pointer, Size, Value, Variable

MAX_PREFILTER_BAND = 256
SCORED_AT_ONCE = 64
# A pair is one integer: the query's number in its band, above this many bits of corpus index.
INDEX_BITS = 48


def list_pitch(k: Size) -> Size:
    """Returns the entries of scratch that each query's `_TopList` takes."""
    return k * 2 + 16


class _TopList:
    """One query's threshold, which is the worst entry that it could still want, its count and its entries."""

    def __init__(self, lists: Pointer, query: Value, k: Value) -> None:
        self.threshold, self._k = lists + query * list_pitch(k), k
        self.count, self.entries = (self.threshold + 1).cast(I64), self.threshold + 2

    def add(self, entry: Value) -> None:
        builder, k, threshold, count = entry.builder, self._k, self.threshold, self.count
        before = count[0]
        threshold[0] = worst = (before < k).select(entry.at_least(threshold[0]), threshold[0])
        self.entries[before], count[0] = entry, before + (entry <= worst).to(I64)
        with builder.when(count[0] + 2 >= list_pitch(k), rarely=True):
            builder.call(partial_sort_kernel(builder.machine), self.entries, count[0], k - 1, k)
            threshold[0], count[0] = self.entries[k - 1], k


@cached
def prefiltered_materialise_kernel(program: Program, shape: TileShape, filtered: bool) -> Kernel:
    """Takes the ranges of `materialise_kernel`, for one batch. It returns 1 if too many pairs survive.

    Its scratch is for a band's estimates, `selection_kernel`, `QueryCodes` and their staging, and the lists.
    """
    builder, machine = Builder(program.machine, "prefiltered_materialise"), program.machine
    call = RecordView(MaterialiseCall, builder.pointer())
    _, _, top, bottom, left, right, first_list = builder.integers(7)
    rows, workspace, codes, fields, staging, lists = builder.pointers(F32, ENTRY, I32, F32, I32, ENTRY)
    d, k, m, height = call["d"], call["k"], right - left, call["band_rows"]
    budget, select = builder.variable(m * 2), selection_kernel(machine, F32, filtered, False)
    with builder.loop(top, bottom, height) as first:
        with builder.when(call.pointer("gave_up", I64).atomic_load().differs(0)):
            builder.early_return(builder.constant(1))
        x, count = call.pointer("x", program.for_queries.stored) + first * d, (bottom - first).at_most(height)
        metadata = CodeMetadata(program, fields, count.rounded_up(ENCODED_AT_ONCE))
        band = QueryCodes(x, count, d, codes, metadata)
        search = _BandSearch(Printer(program, call.end()), call, band, left, m, rows, lists)
        band.encode(call.pointer("quantiser"), staging)
        search.estimate(shape, staging)
        place = (first_list + first) * k
        values, indices = call.pointer("values", program.real) + place, call.pointer("indices", I64) + place
        builder.call(select, call.base, 0, first, count, left, m, k, rows, workspace, values, indices, None)
        search.score_rest(search.score_best(indices), budget)
        with builder.loop(0, count) as query:
            own, out = _TopList(lists, query, k), (values + query * k, indices + query * k)
            write_top_k(own.entries, own.count[0], k, *out, own.count[0] > 1)
    return builder.finish()


@dataclass(frozen=True)
class _BandSearch:
    """Searches m columns from `left`. An estimate of NaN marks a pair that is excluded or already scored."""

    printer: Printer
    call: RecordView
    band: QueryCodes
    left: Value
    m: Value
    estimates: Pointer
    lists: Pointer

    def _panels(self, column: Value) -> CodePanels:
        whole = CodePanels(self.printer.program, self.call.pointer("panels"), self.call["d"])
        return whole.at(self.left + column)

    def _line(self, query: Value, column: Value, width: int) -> Pointer:
        """Returns a query's estimates for one panel. The hardware cannot prefetch so many rows at once."""
        line = self.estimates + (query * row_pitch(self.m) + column)
        for ahead in range(2 * width, 3 * width, CACHE_LINE // F32.size):
            (line + ahead).prefetch()
        return line

    def estimate(self, shape: TileShape, staging: Pointer) -> None:
        builder, program, band = self.printer.builder, self.printer.program, self.band
        with builder.loop(0, self.m, shape.width) as column:
            rows = self.call.pointer("y", program.stored) + (self.left + column) * band.d
            panels = self._panels(column)
            block = CorpusBlock(rows, band.d, (self.m - column).at_most(shape.width), panels.start)
            panels = panels.with_codes(shape, block, self.m - 1 - column, staging)
            with builder.loop(0, band.count, shape.height) as top:
                queries = [(top + row).at_most(band.count - 1) for row in range(shape.height)]
                self._store_estimates(shape, panels, queries, column)

    def _store_estimates(
        self, shape: TileShape, panels: CodePanels, queries: list[Value], column: Value
    ) -> None:
        program, band = self.printer.program, self.band
        tile = panels.products(shape, list(map(band.code, queries)))
        for query, products in zip(queries, tile, strict=True):
            factor = estimate_factor(program, band.metadata.start[query])
            line = self._line(query, column, shape.width)
            for lane, product in zip(range(0, shape.width, shape.lanes), products, strict=True):
                estimate = estimated(program, factor, panels.read(lane, shape.lanes), product)
                line[lane] = (estimate < math.inf).select(estimate, math.inf)

    def _score(self, pairs: Pointer, count: Value) -> None:
        program, fields, pitch = self.band.metadata
        arguments = self.call.base, self.band.rows, fields, self.lists, pairs, pitch, count
        self.printer.builder.call(_add_pairs_kernel(program), *arguments)

    def score_best(self, indices: Pointer) -> Pointer:
        """Starts the lists from the `indices` of the best estimates, and returns the queries' bound tests."""
        builder, program, call, k = self.printer.builder, self.printer.program, self.call, self.call["k"]
        tests, found = builder.stack(F32, MAX_PREFILTER_BAND * len(BoundTest._fields)), builder.variable(0)
        with builder.loop(0, self.band.count) as query:
            own, chosen = _TopList(self.lists, query, k), indices + query * k
            own.threshold[0], own.count[0] = -(2**127), 0
            with builder.loop(0, k) as place, builder.when(chosen[place] >= 0):
                self.estimates[query * row_pitch(self.m) + chosen[place] - self.left] = math.nan
                indices[found.value] = chosen[place] | query << INDEX_BITS
                found.value += 1
        self._score(indices, found.value)
        with builder.loop(0, self.band.count) as query:
            threshold = value_in(_TopList(self.lists, query, k).threshold[0], program.real)
            info, quantiser = self.band.metadata.read(query, 1), call.pointer("quantiser")
            test = BoundTest.of(self.printer, call["d"], quantiser, info, threshold, has_norms(program))
            test.write(tests + query, MAX_PREFILTER_BAND)
        return tests

    def score_rest(self, tests: Pointer, budget: Variable) -> None:
        """Scores the survivors panel by panel, so that the queries that want a row find it in the cache.

        Each panel adds to the budget as many single pairs as would take the time of its exact tiles.
        """
        builder, program, band = self.printer.builder, self.printer.program, self.band
        shape, d = code_shape(program.machine), self.call["d"]
        pairs, count = builder.stack(I64, SCORED_AT_ONCE + 128), builder.variable(0)
        earned = band.count * shape.width * d // (d * 4 + 256) + 1
        with builder.loop(0, self.m, shape.width) as column:
            budget.value += earned
            panels = self._panels(column)
            with builder.loop(0, band.count) as query:
                test = BoundTest.read(program, tests + query, MAX_PREFILTER_BAND, has_norms(program))
                line, masks = self._line(query, column, shape.width), []
                for lane in range(0, shape.width, shape.lanes):
                    estimates, others = line.load(lane, shape.lanes), panels.read(lane, shape.lanes)
                    masks.append(~estimates.is_nan() & test.passes(others, estimates))
                list_bits(joined(masks), (query << INDEX_BITS) + self.left + column, pairs, count)
                with builder.when(count.value >= SCORED_AT_ONCE, rarely=True):
                    budget.value -= count.value
                    with builder.when(budget.value < 0):
                        self.call.pointer("gave_up", I64).atomic_add(1)
                        builder.early_return(builder.constant(1))
                    self._score(pairs, count.value)
                    count.value = builder.constant(0)
        self._score(pairs, count.value)


@cached
def _add_pairs_kernel(program: Program) -> Kernel:
    """Scores `count` pairs of a band exactly, and adds them to their queries' lists."""
    builder = Builder(program.machine, "add_pairs")
    call, real = RecordView(MaterialiseCall, builder.pointer()), program.real
    (x, fields, lists, pairs), (pitch, count) = builder.pointers(real, F32, ENTRY, I64), builder.integers(2)
    queries, indices, values = (builder.stack(kind, SCORED_AT_ONCE) for kind in (I64, I64, real))
    d, k, each = call["d"], call["k"], 2 * len(program.row_reductions)
    reductions = builder.stack(real, each * SCORED_AT_ONCE)
    with builder.loop(0, count, SCORED_AT_ONCE) as first:
        some = (count - first).at_most(SCORED_AT_ONCE)
        with builder.loop(0, some) as place:
            queries[place] = query = pairs[first + place] >> INDEX_BITS
            indices[place] = index = pairs[first + place] & ((1 << INDEX_BITS) - 1)
            CodeMetadata(program, fields, pitch).copy_reductions(query, reductions + place * each)
            CodePanels(program, call.pointer("panels"), d).copy_reductions(
                index, reductions + (place * each + 1)
            )
        listed = call.end(), d, some, x, d, queries, call.pointer("y"), d, indices, values, 1
        builder.call(interleaved_score_kernel(program, False), *listed, reductions, 0)
        with builder.loop(0, some) as place:
            _TopList(lists, queries[place], k).add(entry_of(values[place], indices[place]))
    return builder.finish()
