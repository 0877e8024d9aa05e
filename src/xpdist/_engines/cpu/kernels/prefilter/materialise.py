"""A brief search through the screen: the k best estimates set the limit at once, so few pairs are scored."""

from __future__ import annotations

import math
from dataclasses import dataclass

from xpdist._engines.cpu.kernels.prefilter.bounds import Test, estimated
from xpdist._engines.cpu.kernels.prefilter.codes import (
    ENCODED_AT_ONCE,
    Table,
    code_products,
    code_shape,
    code_words,
    encode_queries,
    folds_in,
    has_norms,
    panel_at,
)
from xpdist._engines.cpu.kernels.printer import Printer
from xpdist._engines.cpu.kernels.program import Program
from xpdist._engines.cpu.kernels.search.candidates import write_list
from xpdist._engines.cpu.kernels.search.entries import ENTRY, entry_of, order_kernel, value_in
from xpdist._engines.cpu.kernels.search.materialise import ABREAST, MaterialiseCall
from xpdist._engines.cpu.kernels.search.selection import list_bits, row_pitch, selection_kernel
from xpdist._engines.cpu.kernels.single_pair import RowEvaluator
from xpdist._engines.cpu.kernels.tiles.loops import Band, joined
from xpdist._engines.cpu.kernels.tiles.microkernel import TileShape
from xpdist._ir.nodes import ROW_A, ROW_B, substitute
from xpdist._llvm.builder import Builder
from xpdist._llvm.native import CACHE_LINE, Kernel, cached
from xpdist._llvm.records import Fields
from xpdist._llvm.values import F32, I32, I64, Pointer, Size, Value, Variable

MAX_PREFILTER_BAND = 256
SCORED_AT_ONCE = 64
# A pair is one integer: the query's number in its band, above this many bits of index.
INDEX_BITS = 48


def list_pitch(k: Size) -> Size:
    """The room for a query's entries, after its cut and their count."""
    return k * 2 + 16


@cached
def prefiltered_materialise_kernel(program: Program, shape: TileShape, filtered: bool) -> Kernel:
    """As `materialise_kernel`, for one batch and a corpus whose codes are kept. It returns 1 if it gives up.

    Its scratch is for a band's estimates, for `selection_kernel`, for encoding the band, and for its lists.
    """
    builder, machine = Builder(program.machine, "estimating"), program.machine
    call = Fields(MaterialiseCall, builder.pointer())
    _, _, top, bottom, left, right, first_list = builder.integers(7)
    rows, workspace, codes, table, staging, lists = map(builder.pointer, (F32, ENTRY, I32, F32, I32, ENTRY))
    d, k, m, height = call["d"], call["k"], right - left, call["band_rows"]
    budget, select = builder.variable(m * 2), selection_kernel(machine, F32, filtered)
    with builder.loop(top, bottom, height) as first:
        with builder.when(call.pointer("given_up", I64).atomic_load().differs(0)):
            builder.early_return(builder.constant(1))
        band = Band(
            call.pointer("x", program.real) + first * d, (bottom - first).at_most(height), codes, table
        )
        part = _Part(Printer(program, call.end()), call, band, left, m, rows, lists)
        encode_queries(program, call.pointer("settings"), d, band, staging, part.pitch)
        part.estimate(shape)
        place = (first_list + first) * k
        values, indices = call.pointer("values", program.real) + place, call.pointer("indices", I64) + place
        builder.call(select, call.base, 0, first, band.count, left, m, k, rows, workspace, values, indices)
        part.score_rest(part.score_best(indices), budget)
        with builder.loop(0, band.count) as number:
            _, count, entries = _list(lists, number, k)
            builder.call(order_kernel(machine), entries, count[0], 0, k)
            write_list(entries, count[0], k, values + number * k, indices + number * k)
    return builder.finish()


def _list(lists: Pointer, number: Value, k: Value) -> tuple[Pointer, Pointer, Pointer]:
    """A query's cut, which is the worst entry that it could still want, its count, and its entries."""
    start = lists + number * list_pitch(k)
    return start, (start + 1).cast(I64), start + 2


@dataclass(frozen=True)
class _Part:
    """A band, whose planes are its codes and whose stats are its table, against m columns from `left`.

    An estimate of NaN marks a pair that is barred or has been scored.
    """

    printer: Printer
    call: Fields
    band: Band
    left: Value
    m: Value
    estimates: Pointer
    lists: Pointer

    @property
    def pitch(self) -> Value:
        return self.band.count.rounded_up(ENCODED_AT_ONCE)

    def _panel(self, column: Value) -> tuple[Pointer, Pointer]:
        return panel_at(self.printer.program, self.call.pointer("kept"), self.call["d"], self.left + column)

    def _line(self, number: Value, column: Value, width: int) -> Pointer:
        """A query's estimates for one panel. The processor cannot follow so many rows, so it is told."""
        line = self.estimates + (number * row_pitch(self.m) + column)
        for ahead in range(2 * width, 3 * width, CACHE_LINE // F32.size):
            (line + ahead).prefetch()
        return line

    def estimate(self, shape: TileShape) -> None:
        builder, program, band = self.printer.builder, self.printer.program, self.band
        words = code_words(self.call["d"])
        with builder.loop(0, self.m, shape.width) as column, builder.loop(0, band.count, shape.height) as top:
            panel, table = self._panel(column)
            numbers = [(top + row).at_most(band.count - 1) for row in range(shape.height)]
            tile = code_products(shape, [band.planes + number * words for number in numbers], panel, words)
            for number, products in zip(numbers, tile, strict=True):
                factor, line = (
                    Test.factor(program, band.stats[number]),
                    self._line(number, column, shape.width),
                )
                for lane, product in zip(range(0, shape.width, shape.lanes), products, strict=True):
                    estimate = estimated(
                        program, factor, Table.read(program, table, shape.width, lane, shape.lanes), product
                    )
                    line[lane] = (estimate < math.inf).select(estimate, math.inf)

    def _score(self, pairs: Pointer, count: Value) -> None:
        arguments = self.call.base, self.band.rows, self.band.stats, self.pitch, self.lists, pairs, count
        self.printer.builder.call(_scoring_kernel(self.printer.program), *arguments)

    def score_best(self, indices: Pointer) -> Pointer:
        """Starts the lists from the indices with the best estimates, and gives each query's `Test`."""
        builder, program, call, k = self.printer.builder, self.printer.program, self.call, self.call["k"]
        tests, found = builder.stack(F32, MAX_PREFILTER_BAND * len(Test._fields)), builder.variable(0)
        with builder.loop(0, self.band.count) as number:
            (cut, count, _), chosen = _list(self.lists, number, k), indices + number * k
            cut[0], count[0] = -(2**127), 0
            with builder.loop(0, k) as place, builder.when(chosen[place] >= 0):
                self.estimates[number * row_pitch(self.m) + chosen[place] - self.left] = math.nan
                indices[found.value] = chosen[place] | number << INDEX_BITS
                found.value += 1
        self._score(indices, found.value)
        with builder.loop(0, self.band.count) as number:
            cut = _list(self.lists, number, k)[0]
            own, limit = (
                Table.read(program, self.band.stats, self.pitch, number, 1),
                value_in(cut[0], program.real),
            )
            for field, factor in enumerate(
                Test.of(self.printer, call["d"], call.pointer("settings"), own, limit, has_norms(program))
            ):
                if factor is not None:
                    tests[MAX_PREFILTER_BAND * field + number] = factor
        return tests

    def score_rest(self, tests: Pointer, budget: Variable) -> None:
        """Goes panel by panel, so that the queries that want a row find it in the cache.

        Each pair earns the share of a tile's time that scoring one on its own would take to use up.
        """
        builder, program, band = self.printer.builder, self.printer.program, self.band
        _, _, lanes = shape = code_shape(program.machine)
        pairs, count, d = builder.stack(I64, SCORED_AT_ONCE + 128), builder.variable(0), self.call["d"]
        earned = band.count * shape.width * d // (d * 4 + 256) + 1
        with builder.loop(0, self.m, shape.width) as column:
            budget.value += earned
            table, starts = self._panel(column)[1], range(0, shape.width, lanes)
            with builder.loop(0, band.count) as number:
                test = Test.read(program, tests + number, MAX_PREFILTER_BAND, has_norms(program))
                line, masks = self._line(number, column, shape.width), []
                for lane in starts:
                    own, others = line.load(lane, lanes), Table.read(program, table, shape.width, lane, lanes)
                    masks.append(~own.is_nan() & test.passes(others, own))
                list_bits(joined(masks), (number << INDEX_BITS) + self.left + column, pairs, count)
                with builder.when(count.value >= SCORED_AT_ONCE, rarely=True):
                    budget.value -= count.value
                    with builder.when(budget.value < 0):
                        self.call.pointer("given_up", I64).atomic_add(1)
                        builder.early_return(builder.constant(1))
                    self._score(pairs, count.value)
                    count.value = builder.constant(0)
        self._score(pairs, count.value)


@cached
def _scoring_kernel(program: Program) -> Kernel:
    """Takes the call, a band's rows, table, pitch and lists, and some pairs to add to those."""
    builder, width = Builder(program.machine, "scoring"), code_shape(program.machine).width
    call, x, table = (
        Fields(MaterialiseCall, builder.pointer()),
        builder.pointer(program.real),
        builder.pointer(F32),
    )
    pitch, lists, pairs, count = (
        builder.integer(),
        builder.pointer(ENTRY),
        builder.pointer(I64),
        builder.integer(),
    )
    printer, d, k = Printer(program, call.end()), call["d"], call["k"]
    total = program.pair_fold

    def opened(place: Value) -> tuple[Value, Value, RowEvaluator]:
        number, index = pairs[place] >> INDEX_BITS, pairs[place] & ((1 << INDEX_BITS) - 1)
        pair = RowEvaluator(
            printer, {ROW_A: x + number * d, ROW_B: call.pointer("y", program.real) + index * d}, d
        )
        theirs = folds_in(program, panel_at(program, call.pointer("kept"), d, index & -width)[1], width)
        for position, fold in enumerate(program.row_reductions):
            pair.known[fold] = folds_in(program, table, pitch)[pitch * position + number]
            pair.known[substitute(fold, {ROW_A: ROW_B})] = theirs[width * position + index % width]
        return number, index, pair

    totals = builder.stack(program.real, SCORED_AT_ONCE)
    with builder.loop(0, count, SCORED_AT_ONCE) as first:
        last = count.at_most(first + SCORED_AT_ONCE)
        with builder.loop(first, last, ABREAST) as place:
            some = [opened((place + turn).at_most(last - 1))[2] for turn in range(ABREAST)]
            some[0].prepare([total], some[1:])
            for turn, pair in enumerate(some):
                totals[place - first + turn] = pair.known[total]
        with builder.loop(first, last) as place:
            number, index, pair = opened(place)
            pair.known[total] = totals[place - first]
            _add(*_list(lists, number, k), k, entry_of(pair.exact_value(), index))
    return builder.finish()


def _add(cut: Pointer, count: Pointer, entries: Pointer, k: Value, entry: Value) -> None:
    builder, before = k.builder, count[0]
    cut[0] = worst = (before < k).select(entry.at_least(cut[0]), cut[0])
    entries[before], count[0] = entry, before + (entry <= worst).to(I64)
    with builder.when(count[0] + 2 >= list_pitch(k), rarely=True):
        builder.call(order_kernel(builder.machine), entries, count[0], k - 1, k)
        cut[0], count[0] = entries[k - 1], k
