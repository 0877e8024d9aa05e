"""Copies between square matrices and condensed ones for `squareform`, moving entries as integers.

Both kernels take the condensed matrices, the square ones, n, and a range of rows counted through all batches.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import NamedTuple

from xpdist._engines.cpu.kernels.transpose import transposed
from xpdist._llvm.builder import Builder
from xpdist._llvm.machine import Machine
from xpdist._llvm.native import Kernel, cached
from xpdist._llvm.values import BOOL, I64, LaneType, Pointer, Value, Variable

BAND = 64
"""This many rows are copied together, so that a column of them is several whole cache lines."""


class _SquareRows(NamedTuple):
    condensed: Pointer
    square: Pointer
    n: Value
    top: Value
    bottom: Value
    lanes: int

    def line(self, row: Value) -> Pointer:
        """Returns where column 0 of a condensed row would be."""
        return self.condensed + (row * self.n - ((row + 1) * (row + 2) >> 1))

    def copy_above(self, to_square: bool) -> None:
        with self.n.builder.loop(self.top, self.bottom) as row:
            ends = self.line(row) + (row + 1), self.square + (row * self.n + row + 1)
            source, target = ends if to_square else ends[::-1]
            for place, mask in row.builder.vectors(0, self.n - row - 1, self.lanes):
                target.store(place, source.load(place, self.lanes, mask), mask)

    def each_below(self, above: Callable[[Value], Pointer]) -> Iterator[tuple[Pointer, Value]]:
        """Yields the addresses below the diagonal with the values that mirror them, from rows `above` it."""
        builder, lanes, n = self.n.builder, self.lanes, self.n
        with builder.loop(0, self.bottom, lanes) as left, builder.loop(self.top, self.bottom, lanes) as top:
            whole = (left + lanes <= top) & (top + lanes <= self.bottom)
            with builder.when(whole):
                vectors = transposed([above(left + lane).load(top, lanes) for lane in range(lanes)])
                for lane, vector in enumerate(vectors):
                    yield self.square + ((top + lane) * n + left), vector
            with (
                builder.when(~whole),
                builder.loop(top.at_least(left), self.bottom.at_most(top + lanes)) as row,
                builder.loop(left, row.at_most(left + lanes)) as column,
            ):
                yield self.square + (row * n + column), above(column)[row]


@contextmanager
def _each_band(builder: Builder, kind: LaneType) -> Iterator[_SquareRows]:
    condensed, square, (n, first, last) = builder.pointer(kind), builder.pointer(kind), builder.integers(3)
    start = Variable(first)
    with builder.repeat(lambda: start.value < last):
        batch, top = start.value // n, start.value % n
        height = (n - top).at_most(last - start.value).at_most(BAND)
        matrices = condensed + batch * (n * (n - 1) >> 1), square + batch * n * n
        yield _SquareRows(*matrices, n, top, top + height, min(builder.machine.vector_bytes // kind.size, 8))
        start.value += height


@cached
def squaring_kernel(machine: Machine, kind: LaneType) -> Kernel:
    builder = Builder(machine, "squaring")
    with _each_band(builder, kind) as band:
        band.copy_above(to_square=True)
        with builder.loop(band.top, band.bottom) as row:
            band.square[row * band.n + row] = 0
        for place, value in band.each_below(band.line):
            place.store(0, value)
    return builder.finish()


@cached
def condensing_kernel(machine: Machine, kind: LaneType) -> Kernel:
    """Returns 1 if any entry differs from its mirror image."""
    builder = Builder(machine, "condensing")
    differs = builder.variable(0, BOOL)
    with _each_band(builder, kind) as band:
        band.copy_above(to_square=False)
        for place, value in band.each_below(lambda row: band.square + row * band.n):
            differs.value |= place.load(0, value.lanes).differs(value).any()
    return builder.finish(differs.value.to(I64))
