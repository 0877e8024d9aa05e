"""Compiled kernels that reduce columns in float64 and skip NaN, a chunk of columns at a time."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, Literal, NamedTuple, TypeAlias

import numpy as np

from xpdist._base.arrays import Array, contiguous, to_numpy
from xpdist._base.options import Options
from xpdist._base.spans import ceil_div
from xpdist._inputs.labels import HostArray
from xpdist._llvm.builder import Builder
from xpdist._llvm.machine import Machine
from xpdist._llvm.native import address, cached
from xpdist._llvm.parallel import BYTES_A_THREAD, parallel_map
from xpdist._llvm.values import F64, Pointer, Value, Variable, lane_type_of

Order: TypeAlias = Literal["F", "C", "strided"]
"""Whether the values of a column are contiguous, or those of a row, or neither."""
Terms: TypeAlias = Callable[..., Sequence[Value]]
"""Gives a term for each accumulator, from a value, its weight and the parameters of its column."""
Arrays: TypeAlias = Sequence[Pointer]
"""Arrays that have an entry for each column of a chunk."""

CHUNK = 256
# Rows are added up in runs, and runs in blocks, so that rounding errors hardly grow with their number.
RUN, BLOCK = 8, 512
CACHED_BYTES, BYTES_A_TASK = 2**18, 2**24


class _Accumulator(NamedTuple):
    start: float
    merge: Callable[[Value, Value], Value]


Accumulators: TypeAlias = Sequence[_Accumulator]
_SUM = _Accumulator(0, Value.__add__)
_MIN, _MAX = _Accumulator(math.inf, Value.at_most), _Accumulator(-math.inf, Value.at_least)


class _Chunk:
    """Emits the work on some neighbouring columns. Steps count bytes."""

    def __init__(self, x: Pointer, dtype: Any, order: Order, weights: Pointer | None, *sizes: Value) -> None:
        self.x, self.dtype, self.order, self.weights = x, dtype, order, weights
        self.count, self.width, self.row_step, self.column_step = sizes
        self.builder, self.lanes = x.builder, x.builder.machine.vector_bytes // F64.size
        self.out_of_range = self.builder.variable(0)

    def array(self) -> Pointer:
        return self.builder.stack(F64, CHUNK)

    def compute(self, function: Terms, sources: Arrays, targets: Arrays) -> None:
        """Maps `function` over the columns. Spare lanes repeat the first column, so they raise no flag."""
        for place, mask in self.builder.vectors(0, self.width, self.lanes):
            given = [source.load(place, self.lanes, mask) for source in sources]
            if mask is not None:
                given = [mask.select(own, source[0]) for own, source in zip(given, sources, strict=True)]
            for target, value in zip(targets, function(*given), strict=True):
                target.store(place, value.splat(self.lanes), mask)

    def totals(self, kinds: Accumulators, terms: Terms, *parameters: Pointer) -> list[Pointer]:
        """Accumulates the `terms` of each column in one pass over the rows."""
        builder, down, totals = self.builder, self.order == "F", [self.array() for _ in kinds]
        # Down a column, two vectors to each accumulator let a step start before the last has ended.
        lanes = {"F": 2 * self.lanes, "C": self.lanes, "strided": 1}[self.order]

        def add(running: list[Variable], row: Value, column: Value, mask: Value | None) -> None:
            place = self.x + (row * self.row_step + column * self.column_step)
            (place + (2048 if down else self.row_step * (2 * RUN))).prefetch()
            value = place.cast(lane_type_of(self.dtype)).load(0, lanes, mask)
            value = value.differs(0) if self.dtype.kind == "b" else value
            value = value.to(F64, signed=self.dtype.kind == "i")
            if down and mask is not None:
                value = mask.select(value, math.nan)
            kept, weight = ~value.is_nan(), builder.constant(1, F64, lanes)
            if self.weights is not None:
                given = self.weights.load(row, lanes, mask) if down else self.weights[row]
                weight = given.to(F64).splat(lanes)
                kept &= weight > 0
            own = [at[column].splat(lanes) if down else at.load(column, lanes, mask) for at in parameters]
            for total, kind, term in zip(running, kinds, terms(value, weight, *own), strict=True):
                # The minimum and the maximum skip NaN by themselves.
                merged = kind.merge(total.value, term)
                total.value = kept.select(merged, total.value) if kind is _SUM else merged

        (self._down if down else self._across)(kinds, add, totals, lanes)
        return totals

    def _fresh(self, kinds: Accumulators, lanes: int) -> list[Variable]:
        return [Variable(self.builder.constant(kind.start, F64, lanes)) for kind in kinds]

    def _down(self, kinds: Accumulators, add: Callable[..., None], totals: Arrays, lanes: int) -> None:
        """Emits a pass in which a vector holds consecutive rows of one column."""
        with self.builder.loop(0, self.width) as column:
            overall = self._fresh(kinds, lanes)
            with self.builder.loop(0, self.count, BLOCK) as first:
                running, last = self._fresh(kinds, lanes), self.count.at_most(first + BLOCK)
                for row, mask in self.builder.vectors(first, last, lanes):
                    add(running, row, column, mask)
                for kind, whole, part in zip(kinds, overall, running, strict=True):
                    whole.value = kind.merge(whole.value, part.value)
            for kind, total, whole in zip(kinds, totals, overall, strict=True):
                total[column] = whole.value.across_lanes(kind.merge)

    def _across(self, kinds: Accumulators, add: Callable[..., None], totals: Arrays, lanes: int) -> None:
        """Emits a pass in which a vector holds neighbouring columns of one row."""
        builder, blocks = self.builder, [self.array() for _ in kinds]

        def restart(arrays: Arrays, column: Value) -> None:
            for array, kind in zip(arrays, kinds, strict=True):
                array.store(column, builder.constant(kind.start, F64, lanes))

        def merge(arrays: Arrays, column: Value, parts: list[Value]) -> None:
            for array, kind, part in zip(arrays, kinds, parts, strict=True):
                array.store(column, kind.merge(array.load(column, lanes), part))

        with builder.loop(0, self.width, lanes) as column:
            restart(totals, column)
            restart(blocks, column)
        with builder.loop(0, self.count, BLOCK) as first:
            with builder.loop(first, self.count.at_most(first + BLOCK), RUN) as top:
                for column, mask in builder.vectors(0, self.width, lanes):
                    running = self._fresh(kinds, lanes)
                    with builder.loop(top, self.count.at_most(top + RUN)) as row:
                        add(running, row, column, mask)
                    merge(blocks, column, [total.value for total in running])
            with builder.loop(0, self.width, lanes) as column:
                merge(totals, column, [array.load(column, lanes) for array in blocks])
                restart(blocks, column)


def _mean(chunk: _Chunk, out: Arrays) -> None:
    def mean(total: Value, weight: Value) -> list[Value]:
        chunk.out_of_range.value |= (~(abs(total) < math.inf)).bitmask()
        return [total / weight]

    chunk.compute(mean, chunk.totals([_SUM, _SUM], lambda x, weight: [x * weight, weight]), out)


def _extremes(chunk: _Chunk, out: Arrays) -> None:
    ends = chunk.totals([_MIN, _MAX], lambda x, _: [x, x])
    chunk.compute(lambda low, high: [(low > high).select(math.nan, end) for end in (low, high)], ends, out)


def _centres(chunk: _Chunk, centres: Pointer, sizes: Pointer, limit: float) -> None:
    """Emits the mean and the count. A column is out of range if its size is beyond `limit` or its inverse."""

    def centre(total: Value, size: Value, low: Value, high: Value) -> list[Value]:
        largest = (-low).at_least(high)
        chunk.out_of_range.value |= ((largest > limit) | ((largest > 0) & (largest < 1 / limit))).bitmask()
        # Rounding may take a mean out of a narrow range, but a constant column must have no spread.
        return [(total / size).at_least(low).at_most(high), size]

    totals = chunk.totals([_SUM, _SUM, _MIN, _MAX], lambda x, one: [x, one, x, x])
    chunk.compute(centre, totals, [centres, sizes])


def _skew(chunk: _Chunk, out: Arrays) -> None:
    """Emits the second and third moments about the mean, and the count."""

    def terms(x: Value, _: Value, centre: Value) -> list[Value]:
        return [difference := x - centre, square := difference * difference, square * difference]

    def finish(first: Value, second: Value, third: Value, size: Value) -> list[Value]:
        shift, squares = first / size, second / size
        return [squares - shift * shift, third / size - shift * (squares * 3 - shift * shift * 2)]

    _centres(chunk, centres := chunk.array(), out[2], 1e60)
    chunk.compute(finish, [*chunk.totals([_SUM] * 3, terms, centres), out[2]], out[:2])


def _spread(chunk: _Chunk, out: Arrays, absolute: bool) -> None:
    """Emits the first four fields of a `Spread`."""
    (centres, corrections, averages, sizes), shifts, again = out, chunk.array(), chunk.builder.variable(0)

    def terms(x: Value, _: Value, centre: Value) -> list[Value]:
        return [difference := x - centre, abs(difference) if absolute else difference * difference]

    def finish(differences: Value, magnitudes: Value, size: Value) -> list[Value]:
        correction = differences / size
        if not absolute:
            return [correction, ((magnitudes - differences * correction) / size).at_least(0)]
        # An absolute deviation is off by at most the correction, which matters only far from 0.
        matters = abs(differences) > 1e-13 * magnitudes
        again.value |= matters.bitmask()
        return [correction, magnitudes / size, matters.select(correction, 0)]

    _centres(chunk, centres, sizes, 1e100)
    totals = chunk.totals([_SUM, _SUM], terms, centres)
    chunk.compute(finish, [*totals, sizes], [corrections, averages, shifts][: 2 + absolute])
    if absolute:
        with chunk.builder.when(again.value.differs(0), rarely=True):
            totals = chunk.totals([_SUM], lambda x, _, near, shift: [abs(x - near - shift)], centres, shifts)
            chunk.compute(lambda magnitudes, size: [magnitudes / size], [*totals, sizes], [averages])


_STATISTICS: dict[str, tuple[Callable[[_Chunk, Arrays], None], int]] = {
    "mean": (_mean, 1),
    "extremes": (_extremes, 2),
    "skew": (_skew, 3),
    "squared": (partial(_spread, absolute=False), 4),
    "absolute": (partial(_spread, absolute=True), 4),
}
"""The function that emits each statistic, and how many rows of results it has."""


@cached
def _kernel(machine: Machine, statistic: str, dtype: Any, order: Order, weighted: Any) -> Callable[..., int]:
    """`weighted` is the dtype of the weights, or None. The kernel returns 0 if all values are in range."""
    builder, (emit, rows) = Builder(machine, "columns"), _STATISTICS[statistic]
    x, weights = builder.pointer(), builder.pointer(F64 if weighted is None else lane_type_of(weighted))
    out, (count, d, row_step, column_step, start, stop) = builder.pointer(F64), builder.integers(6)
    # A chunk of contiguous columns is narrow enough to be still in the cache for its second pass.
    fitting = (builder.index(CACHED_BYTES // dtype.itemsize) // count).at_least(1).at_most(CHUNK)
    step, out_of_range = fitting if order == "F" else CHUNK, builder.variable(0)
    with builder.loop(start, stop, step) as first:
        sizes = count, (stop - first).at_most(step), row_step, column_step
        chunk = _Chunk(x + first * column_step, dtype, order, None if weighted is None else weights, *sizes)
        emit(chunk, [out + (d * row + first) for row in range(rows)])
        out_of_range.value |= chunk.out_of_range.value
    return builder.finish(out_of_range.value).run


def reduce_columns(
    machine: Machine, statistic: str, x: HostArray, weights: Array | None, options: Options
) -> HostArray | None:
    """The rows of results for `x`, which is not empty, or None if a sum or a square might be out of range."""
    (count, d), steps, size = x.shape, x.strides, x.itemsize
    order: Order = "F" if steps[0] == size and count > 1 else "C" if steps[1] == size else "strided"
    weights = None if weights is None else contiguous(to_numpy(weights))
    run = _kernel(machine, statistic, x.dtype, order, None if weights is None else weights.dtype)
    out = np.empty((_STATISTICS[statistic][1], d))
    arguments = address(x), None if weights is None else address(weights), address(out), count, d, *steps
    if x.nbytes < 2 * BYTES_A_THREAD:
        return None if run(*arguments, 0, d) else out
    # Threads take whole columns, so that their number changes no result.
    threads = min(options.cores, x.nbytes // BYTES_A_THREAD)
    least, multiple = (1, 1) if order == "F" else (CHUNK, 256 // size)
    most = min(ceil_div(d, threads), max(BYTES_A_TASK // (count * size), least))
    starts = range(0, d, ceil_div(most, multiple) * multiple)
    failed = parallel_map(lambda start: run(*arguments, start, min(start + starts.step, d)), starts, threads)
    return None if any(failed) else out
