"""Kernels that reduce columns in float64 and skip NaN, a chunk of columns at a time."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator, Sequence
from typing import Literal, NamedTuple, TypeAlias

import numpy as np

from xpdist._base.options import current_options
from xpdist._base.spans import ceil_div
from xpdist._inputs.labels import HostArray
from xpdist._llvm.builder import Builder
from xpdist._llvm.machine import Machine
from xpdist._llvm.native import address, cached
from xpdist._llvm.parallel import share
from xpdist._llvm.values import F64, I64, Pointer, Value, Variable, lane_type_of
from xpdist._statistics.compiled import INCOMPLETE, OUT_OF_RANGE, Statistic

Order: TypeAlias = Literal["down", "across", "strided"]
"""Whether the values of a column lie next to each other, or those of a row, or neither."""

CHUNK = 256
# Rows are added up in runs, and runs in blocks, so that rounding errors hardly grow with their number.
RUN, BLOCK = 8, 512
CACHED_BYTES, BYTES_A_THREAD, BYTES_A_TASK = 2**18, 2**20, 2**24


class _Fold(NamedTuple):
    start: float
    merge: Callable[[Value, Value], Value]


_SUM = _Fold(0, Value.__add__)
_LEAST, _GREATEST = _Fold(math.inf, Value.at_most), _Fold(-math.inf, Value.at_least)
Terms = Callable[..., Sequence[Value]]
"""A term for each fold, from a value, its weight and what is known of its column."""


class _Chunk:
    """Emits the work on some neighbouring columns. Steps count bytes."""

    def __init__(
        self,
        x: Pointer,
        dtype: np.dtype[np.generic],
        order: Order,
        weights: Pointer | None,
        sizes: Sequence[Value],
    ) -> None:
        self.x, self.dtype, self.order, self.weights = x, dtype, order, weights
        self.count, self.width, self.row_step, self.column_step = sizes
        self.builder, self.lanes = x.builder, x.builder.machine.vector_bytes // F64.size
        self.flags = self.builder.variable(0)

    def array(self) -> Pointer:
        """With an entry for each column."""
        return self.builder.stack(F64, CHUNK)

    def compute(self, function: Terms, sources: Sequence[Pointer], targets: Sequence[Pointer]) -> None:
        """The entries of `targets` from those of `sources`, whose spare lanes repeat the first column."""
        for place, mask in self.builder.vectors(0, self.width, self.lanes):
            given = [source.load(place, self.lanes, mask) for source in sources]
            if mask is not None:
                given = [mask.select(own, source[0]) for own, source in zip(given, sources, strict=True)]
            for target, value in zip(targets, function(*given), strict=True):
                target.store(place, value.splat(self.lanes), mask)

    def flag(self, where: Value, flag: int) -> None:
        self.flags.value |= where.any().to(I64) * flag

    def totals(self, folds: Sequence[_Fold], terms: Terms, *known: Pointer) -> list[Pointer]:
        """One pass over the rows."""
        totals = [self.array() for _ in folds]

        def add(
            running: list[Variable], row: Value, column: Value, mask: Value | None, own: list[Value]
        ) -> None:
            lanes = running[0].value.lanes
            place = self.x + (row * self.row_step + column * self.column_step)
            (place + (2048 if self.order == "down" else self.row_step * (2 * RUN))).prefetch()
            value = place.cast(lane_type_of(self.dtype)).load(0, lanes, mask)
            value = (value.differs(0) if self.dtype.kind == "b" else value).to(
                F64, signed=self.dtype.kind == "i"
            )
            if self.order == "down" and mask is not None:
                value = mask.select(value, math.nan)
            kept, weight = ~value.is_nan(), self.builder.constant(1, F64, lanes)
            if self.weights is not None:
                given = self.weights.load(row, lanes, mask) if self.order == "down" else self.weights[row]
                weight = given.to(F64).splat(lanes)
                kept &= weight > 0
            for total, fold, term in zip(running, folds, terms(value, weight, *own), strict=True):
                # The least and the greatest skip NaN by themselves.
                merged = fold.merge(total.value, term)
                total.value = kept.select(merged, total.value) if fold is _SUM else merged

        (self._down if self.order == "down" else self._across)(folds, add, known, totals)
        return totals

    def _starts(self, folds: Sequence[_Fold], lanes: int) -> list[Variable]:
        return [Variable(self.builder.constant(fold.start, F64, lanes)) for fold in folds]

    def _down(
        self,
        folds: Sequence[_Fold],
        add: Callable[..., None],
        known: Sequence[Pointer],
        totals: list[Pointer],
    ) -> None:
        # With two vectors to each total, a step need not wait for the last.
        builder, lanes = self.builder, 2 * self.lanes
        with builder.loop(0, self.width) as column:
            overall, own = self._starts(folds, lanes), [array[column].splat(lanes) for array in known]
            with builder.loop(0, self.count, BLOCK) as first:
                running = self._starts(folds, lanes)
                last = self.count.at_most(first + BLOCK)
                for row, mask in builder.vectors(first, last, lanes):
                    add(running, row, column, mask, own)
                for fold, whole, part in zip(folds, overall, running, strict=True):
                    whole.value = fold.merge(whole.value, part.value)
            for fold, total, whole in zip(folds, totals, overall, strict=True):
                vector = whole.value
                while vector.lanes > 1:
                    vector = fold.merge(*vector.halves())
                total[column] = vector

    def _across(
        self,
        folds: Sequence[_Fold],
        add: Callable[..., None],
        known: Sequence[Pointer],
        totals: list[Pointer],
    ) -> None:
        builder, lanes = self.builder, self.lanes if self.order == "across" else 1
        blocks = [self.array() for _ in folds]

        def restart(arrays: list[Pointer], column: Value) -> None:
            for array, fold in zip(arrays, folds, strict=True):
                array.store(column, builder.constant(fold.start, F64, lanes))

        def merge(arrays: list[Pointer], column: Value, parts: list[Value]) -> None:
            for array, fold, part in zip(arrays, folds, parts, strict=True):
                array.store(column, fold.merge(array.load(column, lanes), part))

        def run(column: Value, mask: Value | None) -> None:
            running, own = self._starts(folds, lanes), [array.load(column, lanes, mask) for array in known]
            with builder.loop(top, self.count.at_most(top + RUN)) as row:
                add(running, row, column, mask, own)
            merge(blocks, column, [total.value for total in running])

        with builder.loop(0, self.width, lanes) as column:
            restart(totals, column)
            restart(blocks, column)
        with builder.loop(0, self.count, BLOCK) as first:
            with builder.loop(first, self.count.at_most(first + BLOCK), RUN) as top:
                for column, mask in builder.vectors(0, self.width, lanes):
                    run(column, mask)
            with builder.loop(0, self.width, lanes) as column:
                merge(totals, column, [array.load(column, lanes) for array in blocks])
                restart(blocks, column)


def _mean(chunk: _Chunk, out: Sequence[Pointer]) -> None:
    def mean(total: Value, weight: Value) -> list[Value]:
        chunk.flag(~(abs(total) < math.inf), OUT_OF_RANGE)
        return [total / weight]

    chunk.compute(mean, chunk.totals([_SUM, _SUM], lambda x, weight: [x * weight, weight]), out)


def _extremes(chunk: _Chunk, out: Sequence[Pointer]) -> None:
    ends = chunk.totals([_LEAST, _GREATEST], lambda x, _: [x, x])
    chunk.compute(lambda low, high: [(low > high).select(math.nan, end) for end in (low, high)], ends, out)


def _centres(chunk: _Chunk, centres: Pointer, sizes: Pointer) -> None:
    def centre(total: Value, size: Value, low: Value, high: Value) -> list[Value]:
        largest = (-low).at_least(high)
        chunk.flag((largest > 1e100) | ((largest > 0) & (largest < 1e-100)), OUT_OF_RANGE)
        chunk.flag(size < chunk.count.to(F64), INCOMPLETE)
        # Rounding may take a mean out of a narrow range, and a constant column must have no gaps.
        return [(total / size).at_least(low).at_most(high), size]

    totals = chunk.totals([_SUM, _SUM, _LEAST, _GREATEST], lambda x, one: [x, one, x, x])
    chunk.compute(centre, totals, [centres, sizes])


def _squared(chunk: _Chunk, out: Sequence[Pointer]) -> None:
    centres, drifts, averages, sizes = out
    _centres(chunk, centres, sizes)

    def finish(gaps: Value, squares: Value, size: Value) -> list[Value]:
        drift = gaps / size
        return [drift, ((squares - gaps * drift) / size).at_least(0)]

    totals = chunk.totals([_SUM, _SUM], lambda x, _, centre: [gap := x - centre, gap * gap], centres)
    chunk.compute(finish, [*totals, sizes], [drifts, averages])


def _absolute(chunk: _Chunk, out: Sequence[Pointer]) -> None:
    (centres, drifts, averages, sizes), shifts = out, chunk.array()
    _centres(chunk, centres, sizes)
    again = chunk.builder.variable(0)

    def finish(gaps: Value, magnitudes: Value, size: Value) -> list[Value]:
        # The deviation is off by at most the drift, which matters only far from 0.
        matters = abs(gaps) > 1e-13 * magnitudes
        again.value |= matters.bitmask()
        return [drift := gaps / size, magnitudes / size, matters.select(drift, 0)]

    totals = chunk.totals([_SUM, _SUM], lambda x, _, centre: [gap := x - centre, abs(gap)], centres)
    chunk.compute(finish, [*totals, sizes], [drifts, averages, shifts])
    with chunk.builder.when(again.value.differs(0), rarely=True):
        totals = chunk.totals([_SUM], lambda x, _, centre, shift: [abs(x - centre - shift)], centres, shifts)
        chunk.compute(lambda magnitudes, size: [magnitudes / size], [*totals, sizes], [averages])


_STATISTICS = {
    "mean": (_mean, 1),
    "extremes": (_extremes, 2),
    "squared": (_squared, 4),
    "absolute": (_absolute, 4),
}
"""What emits each, and how many rows of results it has."""


@cached
def _kernel(
    machine: Machine,
    statistic: Statistic,
    dtype: np.dtype[np.generic],
    order: Order,
    weighted: np.dtype[np.generic] | None,
) -> Callable[..., int]:
    builder, (emit, rows) = Builder(machine, "columns"), _STATISTICS[statistic]
    x, weights = builder.pointer(), builder.pointer(F64 if weighted is None else lane_type_of(weighted))
    out, (count, d, row_step, column_step, start, stop) = builder.pointer(F64), builder.integers(6)
    # Short columns are still in the cache for their second pass.
    step = (
        (builder.index(CACHED_BYTES // dtype.itemsize) // count).at_least(1).at_most(CHUNK)
        if order == "down"
        else CHUNK
    )
    flags = builder.variable(0)
    with builder.loop(start, stop, step) as first:
        sizes = count, (stop - first).at_most(step), row_step, column_step
        chunk = _Chunk(x + first * column_step, dtype, order, None if weighted is None else weights, sizes)
        emit(chunk, [out + (d * row + first) for row in range(rows)])
        flags.value |= chunk.flags.value
    return builder.finish(flags.value).run


def reduced(
    machine: Machine, statistic: Statistic, x: HostArray, weights: HostArray | None
) -> tuple[HostArray, int]:
    """The rows of results, and the flags of all columns. `x` is not empty, and `weights` are contiguous."""
    (count, d), steps, size = x.shape, x.strides, x.itemsize
    order: Order = "down" if steps[0] == size and count > 1 else "across" if steps[1] == size else "strided"
    run = _kernel(machine, statistic, x.dtype, order, None if weights is None else weights.dtype)
    out = np.empty((_STATISTICS[statistic][1], d))
    arguments = address(x), None if weights is None else address(weights), address(out), count, d, *steps
    if x.nbytes < 2 * BYTES_A_THREAD:
        return out, run(*arguments, 0, d)
    # Threads take whole columns, so that their number changes no result.
    team, multiple = (
        min(current_options().cores, x.nbytes // BYTES_A_THREAD),
        1 if order == "down" else 256 // size,
    )
    step = min(ceil_div(d, team), max(BYTES_A_TASK // (count * size), 1 if order == "down" else CHUNK))
    starts = range(0, d, ceil_div(step, multiple) * multiple)

    def work(drawn: Iterator[int]) -> list[int]:
        return [run(*arguments, start, min(start + starts.step, d)) for start in drawn]

    parts = share(work, starts, min(team, len(starts)))
    return out, int(np.bitwise_or.reduce([flags for part in parts for flags in part]))
