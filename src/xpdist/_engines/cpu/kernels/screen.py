"""The screened scan: products of 8-bit codes rule out most pairs, and the rest are computed exactly."""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from xpdist._engines.cpu.jit.builder import Builder
from xpdist._engines.cpu.jit.native import Kernel, cached
from xpdist._engines.cpu.jit.values import F32, F64, I32, I64, Pointer, Value
from xpdist._engines.cpu.kernels.candidates import enqueue_kernel, rescore_kernel
from xpdist._engines.cpu.kernels.codes import (
    GROUP,
    TABLE_FIELDS,
    ByteProducts,
    Table,
    code_pack_kernel,
    code_panel_size,
    code_words,
    encode_group,
    is_length,
    rounding,
)
from xpdist._engines.cpu.kernels.program import Program
from xpdist._engines.cpu.kernels.scan import Packing, reach
from xpdist._engines.cpu.kernels.state import QUEUE_LENGTH, Scan
from xpdist._engines.cpu.kernels.sweep import Block, joined
from xpdist._engines.cpu.kernels.tile import Shape, registers_after

# The screen pays for as long as it lets no more than one in this many pairs through in vain.
BREAK_EVEN = 20


class _Test(NamedTuple):
    """A query's factors for the table of another row. A pair is ruled out if they add up to over `most`."""

    product: Value
    error: Value
    size: Value
    most: Value

    @staticmethod
    def of(scan: Scan, zoom: Value, own: Table, limit: Value) -> _Test:
        slack, tiling = rounding(scan.d), scan.program.tiling
        if tiling.geometry == "product":
            bound = reach(scan.printer, limit).to(F32)
            return _Test(-own.scale, -own.size, -(own.error + 2 * slack * own.size), -bound)
        if is_length(tiling):
            least = float(np.finfo(scan.program.plan.dtype).smallest_normal)
            radius = ((limit.at_least(0) + least) * zoom).to(F32)
        else:
            radius = reach(scan.printer, limit).to(F32).at_least(0).sqrt()
        radius *= 1 + 2 * slack
        # The query's size has had the square of its error taken off, which leaves the cross term.
        most = radius.fma(radius + 2 * own.error, -own.size)
        return _Test(-2 * own.scale, -2 * (radius + own.error), own.size, most)

    def passes(self, scan: Scan, other: Table, product: Value) -> Value:
        size = other.size * self.size if scan.program.tiling.geometry == "product" else other.size
        return ~((product * other.scale).fma(self.product, other.error.fma(self.error, size)) > self.most)


class _Survivors:
    """Words of pairs that passed, gathered with no branch and dealt with several at a time."""

    def __init__(self, scan: Scan, shape: Shape) -> None:
        builder, room = scan.builder, QUEUE_LENGTH + 2 * shape.height
        self._scan, self._words, self._places = scan, builder.stack(I64, room), builder.stack(I64, room)
        self._count, self.pairs = builder.variable(0), builder.variable(0)

    def add(self, word: Value, column: Value, row: int, flipped: int) -> None:
        count = self._count.value
        self._words[count], self._places[count] = word, (column << 8) | (row << 1 | flipped)
        self._count.value = count + word.differs(0).to(I64)
        self.pairs.value += word.apply("ctpop")

    def settle(self, top: Value, right: Value) -> None:
        """Scores them, apart from those past the last query or column, and charges the useless ones."""
        scan, builder, state, program = self._scan, self._scan.builder, self._scan.state, self._scan.program
        enqueue = enqueue_kernel(program.machine, program.real)
        with builder.loop(0, self._count.value) as number:
            place = self._places[number]
            query, column = top + ((place & 255) >> 1), place >> 8
            word = (query < scan.bottom).select(self._words[number] & builder.first_bits(right - column), 0)
            queued = builder.call(enqueue, state.base, query, column, word, place & 1, None, None)
            with builder.when((queued >= QUEUE_LENGTH) | (number + 1).equals(self._count.value)):
                state["credit"] -= builder.call(rescore_kernel(program), state.base)
        self._count.value = self.pairs.value = builder.constant(0)


@cached
def screened_scan_kernel(program: Program, shape: Shape, both_ways: bool) -> Kernel:
    """Also takes the arguments of `Packing`, the settings of `encode_kernel`, and scratch for the queries.

    There is one batch. When the state's credit runs out it gives up, and returns the first column of the
    block that it was in, of which the queries from ``stopped_at`` remain. Otherwise it returns the end.
    """
    builder = Builder(program.machine, "screened_scan")
    scan = Scan(builder, program)
    packing, settings, codes, tables = (
        Packing(scan),
        builder.pointer(),
        builder.pointer(I32),
        builder.pointer(F32),
    )
    state, d, count = scan.state, scan.d, scan.bottom - scan.top
    # Tables are read a vector at a time from any query.
    pitch, survivors = count.rounded_up(GROUP) + GROUP, _Survivors(scan, shape)
    zoom = settings.cast(F64)[3].to(program.real)
    with scan.each_batch() as (x, y):
        with packing.unless_held(x + scan.top * d), builder.loop(0, count, GROUP) as first:
            rows = d, (count - first).at_most(GROUP), x + (scan.top + first) * d, d
            target = codes + first * code_words(d), tables + first, pitch
            encode_group(program, "a", settings, rows, packing.staging, target)
        with builder.loop(scan.left, scan.right, packing.columns) as left:
            size = code_panel_size(program.machine, d)
            block = packing.block(y, left, code_pack_kernel(program), settings, shape.width, size)
            with builder.loop(0, count, shape.height) as top:
                queries = [
                    codes + (top + row).at_most(count - 1) * code_words(d) for row in range(shape.height)
                ]
                _Queries(scan, shape, scan.top + top, queries, tables + top, pitch, zoom).sweep(
                    block, left, survivors, both_ways
                )
                earned = (count - top).at_most(shape.height) * block.count // BREAK_EVEN
                state["credit"] = (state["credit"] + earned).at_most(state["most_credit"])
                with builder.when(state["credit"] < 0, rarely=True):
                    state["stopped_at"] = scan.bottom.at_most(scan.top + top + shape.height)
                    builder.leave(left)
    return builder.finish(scan.right)


class _Queries:
    """As many queries as a tile has rows, from number `top`."""

    def __init__(
        self,
        scan: Scan,
        shape: Shape,
        top: Value,
        codes: Sequence[Pointer],
        tables: Pointer,
        pitch: Value,
        zoom: Value,
    ) -> None:
        self._scan, self._shape, self._top, self._codes = scan, shape, top, codes
        self._tables, self._pitch, self._limits = tables, pitch, scan.cuts()[0]
        self._zoom = zoom
        self._tests = scan.builder.stack(F32, 8 * len(_Test._fields))

    def _update_tests(self) -> None:
        own = Table.read(self._tables, self._pitch, 0, 8)
        for field, factors in enumerate(
            _Test.of(self._scan, self._zoom, own, self._limits.load(self._top, 8))
        ):
            self._tests[8 * field] = factors

    def sweep(self, block: Block, left: Value, survivors: _Survivors, both_ways: bool) -> None:
        scan, shape, builder = self._scan, self._shape, self._scan.builder
        words, column = code_words(scan.d), builder.variable(0)
        with builder.repeat(lambda: column.value < block.count):
            self._update_tests()
            # The inner loop holds no call, which would put its registers on the stack.
            with builder.repeat(
                lambda: (column.value < block.count) & (survivors.pairs.value < QUEUE_LENGTH)
            ):
                panel = block.panels.cast(I32) + column.value * (words + TABLE_FIELDS)
                self._screen(panel, words, left + column.value, survivors, both_ways)
                column.value += shape.width
            survivors.settle(self._top, left + block.count)

    def _screen(
        self, panel: Pointer, words: Value, column: Value, survivors: _Survivors, both_ways: bool
    ) -> None:
        scan, shape, lanes = self._scan, self._shape, self._shape.lanes
        tables = panel + words * shape.width
        tile = registers_after(
            ByteProducts(tables + 3 * shape.width), shape, self._codes, panel, words, (0, words)
        )
        passed: list[list[list[Value]]] = [[[] for _ in range(1 + both_ways)] for _ in tile]
        for vector in range(shape.vectors):
            others = Table.read(tables.cast(F32), shape.width, vector * lanes, lanes)
            theirs = (
                _Test.of(scan, self._zoom, others, self._limits.load(column + vector * lanes, lanes))
                if both_ways
                else None
            )
            for row, totals in enumerate(tile):
                product = totals[vector][0].to(F32)
                test = _Test(*(self._tests[8 * field + row] for field in range(len(_Test._fields))))
                passed[row][0].append(test.passes(scan, others, product))
                if theirs is not None:
                    passed[row][1].append(
                        theirs.passes(scan, Table.read(self._tables, self._pitch, row, 1), product)
                    )
        for row, ways in enumerate(passed):
            for flipped, masks in enumerate(ways):
                survivors.add(joined(masks), column, row, flipped)
