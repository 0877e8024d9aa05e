"""The exact products of int8 codes, for a tile of queries against codes in panels or in rows."""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple, TypeAlias

from xpdist._engines.cpu.kernels.printer import SUM
from xpdist._engines.cpu.kernels.tiles.microkernel import InnerStep, Microkernel, TileShape
from xpdist._engines.stored_codes import PANEL_ROWS
from xpdist._llvm.builder import Builder
from xpdist._llvm.machine import LLVM_VERSION, Machine
from xpdist._llvm.native import CACHE_LINE
from xpdist._llvm.values import I8, I16, I32, Integer, Pointer, Value, Variable

# A kernel that reads eight-bit rows prefetches those that come this many bytes later.
PREFETCHED_BYTES = 2**11

Tile: TypeAlias = list[list[Value]]
"""A vector for each query and each vector of corpus rows."""


def has_int8_dot(machine: Machine) -> bool:
    return "avx2" in machine.features or machine.dots_bytes


def query_offset(machine: Machine) -> int:
    """Returns what is added to a query's code. ARM multiplies signed bytes, but x86 needs one side unsigned.

    Without VNNI, codes of 8 bits would saturate the products, so they have 7.
    """
    if not machine.is_x86:
        return 0
    return 128 if machine.dots_bytes else 64


def code_shape(machine: Machine) -> TileShape:
    """The accumulators of a tile fill three quarters of 32 registers, or half of 16."""
    lanes = machine.vector_bytes // 4
    return TileShape(6, 4, lanes) if machine.registers == 32 else TileShape(4, 2, lanes)


def _dot(total: Value, query: Value, signed: Value) -> Value:
    """Adds four products of bytes to each lane. The query's bytes include the `query_offset`."""
    builder, lanes = total.builder, total.lanes
    if not builder.machine.is_x86:
        return builder.intrinsic("aarch64.neon.sdot", I32, lanes, total, signed, query)
    if builder.machine.dots_bytes:
        # Older releases of LLVM take each four bytes as one word.
        operands = (codes.view(I8 if LLVM_VERSION >= 22 else I32) for codes in (query, signed))
        return builder.intrinsic(f"x86.avx512.vpdpbusd.{32 * lanes}", I32, lanes, total, *operands)
    avx512, avx2 = ("avx512.pmaddubs.w.512", "avx512.pmaddw.d.512"), ("avx2.pmadd.ub.sw", "avx2.pmadd.wd")
    multiply, widen = (f"x86.{name}" for name in (avx512 if lanes == 16 else avx2))
    pairs = builder.intrinsic(multiply, I16, 2 * lanes, query, signed)
    return total + builder.intrinsic(widen, I32, lanes, pairs, builder.constant(1, I16, 2 * lanes))


class _DotStep(InnerStep):
    """Each panel of a tile acts as one more row vector."""

    def __init__(self, first: Sequence[Value], panels: int) -> None:
        self._first, self.operands = first, (1, panels)

    def initial(self, builder: Builder, vector: int, lanes: int) -> list[Value]:
        return list(self._first[vector :: PANEL_ROWS // lanes])

    def add(self, running: Sequence[Variable], a: Sequence[Value], b: Sequence[Value]) -> None:
        for total, codes in zip(running, b, strict=True):
            total.value = _dot(total.value, a[0].view(I8), codes.view(I8))


class TransposedCodes(NamedTuple):
    """Panels that start with (words, rows) words of codes, and have `length` words for each row in all."""

    start: Pointer
    words: Value
    length: Value

    def at(self, column: Integer) -> TransposedCodes:
        return self._replace(start=self.start + self.length * column)

    def products(self, shape: TileShape, queries: Sequence[Pointer], first: Sequence[Value]) -> Tile:
        """Returns the products with the queries' codes, plus `first`, which is one row of a tile."""
        step, narrow = (
            _DotStep(first, shape.width // PANEL_ROWS),
            shape._replace(vectors=PANEL_ROWS // shape.lanes),
        )
        tile = Microkernel(step, narrow, queries, self.start, self.length).run(
            (0, self.words), narrow.vectors
        )
        return [[vector for panel in zip(*row, strict=True) for vector in panel] for row in tile]


class RowCodes(NamedTuple):
    """Rows of at least a vector of bytes, which are signed once `offset` is taken off.

    Each pair's lanes must be added up, which for a few queries takes less time than transposing the rows.
    """

    rows: Pointer
    step: Value
    number: Value
    d: Value
    offset: int

    def at(self, column: Integer) -> RowCodes:
        return self._replace(rows=self.rows + self.step * column, number=self.number - column)

    def products(self, shape: TileShape, queries: Sequence[Pointer], first: Sequence[Value]) -> Tile:
        # The more rows share a loop, the further reads stray from their order, which one query waits for.
        builder, lanes, together = self.d.builder, shape.lanes, len(queries)
        spilled = [builder.stack(I32, shape.width * lanes) for _ in queries]
        with builder.loop(0, shape.width, together) as column:
            rows = [
                self.rows + (column + turn).at_most(self.number - 1) * self.step for turn in range(together)
            ]
            for target, totals in zip(spilled, self._partials(queries, rows, lanes), strict=True):
                for turn, total in enumerate(totals):
                    target[(column + turn) * lanes] = total.value

        def merged(partials: Pointer, vector: int) -> Value:
            return SUM.merge_runs(
                [partials.load((vector * lanes + row) * lanes, lanes) for row in range(lanes)]
            )

        return [[merged(each, vector) + start for vector, start in enumerate(first)] for each in spilled]

    def _partials(
        self, queries: Sequence[Pointer], rows: Sequence[Pointer], lanes: int
    ) -> list[list[Variable]]:
        builder, d, size = self.d.builder, self.d, 4 * lanes
        totals = [[builder.variable(0, I32, lanes) for _ in rows] for _ in queries]
        for at, tail in builder.vectors(0, d, size):
            for line in range(0, len(rows) * size, CACHE_LINE):
                (rows[0] + (at * len(rows) + (PREFETCHED_BYTES + line))).prefetch()
            # A masked load of bytes is slow, so the last vector overlaps the one before it.
            place = at if tail is None else d - size
            codes = [query.cast(I8).load(place, size) for query in queries]
            if tail is not None:
                codes = [builder.first_lanes(at - place, size).select(0, code) for code in codes]
            for turn, row in enumerate(rows):
                signed = row.load(place, size) ^ -self.offset
                for own, code in zip(totals, codes, strict=True):
                    own[turn].value = _dot(own[turn].value, code, signed)
        return totals
