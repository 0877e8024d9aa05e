"""Picking a query's k best from all of its values, with few branches that depend on them."""

from __future__ import annotations

import math
import operator
from collections.abc import Callable

from xpdist._engines.cpu.kernels.search.candidates import write_list
from xpdist._engines.cpu.kernels.search.entries import ENTRY, entry_of, order_kernel
from xpdist._engines.cpu.kernels.search.filters import Admission, FilterFields
from xpdist._llvm.builder import Builder
from xpdist._llvm.machine import Machine
from xpdist._llvm.native import Kernel, cached
from xpdist._llvm.records import Fields
from xpdist._llvm.values import F64, I64, LaneType, Pointer, Size, Value, Variable, integers

WORD = 64
# The places of this many of a word's bits are written at a time, whether or not it has so many.
BITS_AT_ONCE = 3


def row_pitch(m: Size) -> Size:
    """The room for a query's m values. An odd number of words keeps rows apart in the cache."""
    return (m + 2 * WORD - 1) & -WORD | WORD


def workspace_size(m: int) -> int:
    """Bytes for an entry and a place, or else a minimum, for each value."""
    return row_pitch(m) * (ENTRY.size + I64.size)


@cached
def selection_kernel(machine: Machine, real: LaneType, filtered: bool) -> Kernel:
    """Writes the lists of `count` queries from number `first`, from their values in m columns from `left`.

    It spoils those values. Unless it is `filtered`, it heeds only the diagonal.
    """
    builder = Builder(machine, "selection")
    filters, (batch, first, count, left, m, k) = Fields(FilterFields, builder.pointer()), builder.integers(6)
    rows, entries, values, indices = (builder.pointer(kind) for kind in (real, ENTRY, real, I64))
    pitch = row_pitch(m)
    places = (entries + pitch).cast(I64)
    _strike_out(filters, filtered, batch, first, count, left, m, rows)
    with builder.loop(0, count) as number:
        row = rows + number * pitch
        found = builder.variable(_gather(row, m, k, _threshold(row, m, k, places.cast(real)), places))
        with builder.loop(0, found.value) as place:
            entries[place] = entry_of(row[places[place]], left + places[place])
        with builder.when(found.value < k, rarely=True):
            admission = Admission(filters, batch, first + number)
            with builder.loop(0, m) as index, builder.when(row[index].is_nan() & (found.value < k)):
                entries[found.value] = entry_of(row[index], left + index)
                found.value += admission.allows(left + index).to(I64)
        with builder.when(found.value > 1):
            builder.call(order_kernel(machine), entries, found.value, 0, k)
        write_list(entries, found.value, k, values + number * k, indices + number * k)
    return builder.finish()


@cached
def hits_kernel(machine: Machine, real: LaneType, filtered: bool) -> Kernel:
    """As `selection_kernel`, within a radius. It also writes the lists' lengths, and returns their sum."""
    builder = Builder(machine, "hits")
    filters, (batch, first, count, left, m, radius) = (
        Fields(FilterFields, builder.pointer()),
        builder.integers(6),
    )
    rows, entries, values, indices, lengths = (
        builder.pointer(kind) for kind in (real, ENTRY, real, I64, I64)
    )
    places, limit, done = (entries + row_pitch(m)).cast(I64), radius.view(F64).to(real), builder.variable(0)
    _strike_out(filters, filtered, batch, first, count, left, m, rows)
    with builder.loop(0, count) as number:
        row = rows + number * row_pitch(m)
        lengths[number] = found = _gather(row, m, m, limit, places)
        with builder.loop(0, found) as place:
            entries[place] = entry_of(row[places[place]], left + places[place])
        with builder.when(found > 1):
            builder.call(order_kernel(machine), entries, found, 0, found)
        write_list(entries, found, found, values + done.value, indices + done.value)
        done.value += found
    return builder.finish(done.value)


def _strike_out(
    filters: Fields,
    filtered: bool,
    batch: Value,
    first: Value,
    count: Value,
    left: Value,
    m: Value,
    rows: Pointer,
) -> None:
    """Makes NaN of the values that are not allowed, and of a word of them after each row.

    It is a loop of its own, since reading a vector across smaller stores has to wait for them.
    """
    builder = m.builder
    with builder.loop(0, count) as number:
        row, admission = rows + number * row_pitch(m), Admission(filters, batch, first + number)
        row[m], own = builder.constant(math.nan, rows.kind, WORD), admission.own_row - left
        row[((own >= 0) & (own < m)).select(own, m)] = math.nan
        if filtered:
            _bar(filters, admission, row, left, m)


@cached
def merge_top_k_kernel(machine: Machine, real: LaneType) -> Kernel:
    """Takes lists (parts, n, k) as values and indices, room for a query's entries, and the lists to fill."""
    builder = Builder(machine, "merging")
    their_values, their_indices, entries, values, indices = (
        builder.pointer(kind) for kind in (real, I64, ENTRY, real, I64)
    )
    parts, n, k = builder.integers(3)
    with builder.loop(0, n * k, k) as first:
        found = builder.variable(0)
        with builder.loop(first, parts * n * k, n * k) as start, builder.loop(start, start + k) as place:
            entries[found.value] = entry_of(their_values[place], their_indices[place])
            found.value += (their_indices[place] >= 0).to(I64)
        builder.call(order_kernel(machine), entries, found.value, 0, k)
        write_list(entries, found.value, k, values + first, indices + first)
    return builder.finish()


def _bar(filters: Fields, admission: Admission, row: Pointer, left: Value, m: Value) -> None:
    """Makes NaN of the values that the mask or the labels leave out."""
    builder = m.builder
    lanes = builder.machine.vector_bytes // row.kind.size
    mask, labels = (
        filters[name].equals(0) | filters[step].equals(1)
        for name, step in (("mask", "mask_row_step"), ("row_labels", "row_labels_step"))
    )
    with builder.when(mask & labels), builder.loop(0, m, lanes) as index:
        passed = admission.passes(left + index, builder.first_lanes(m - index, lanes))
        row[index] = passed.select(row.load(index, lanes), math.nan)
    with builder.when(~(mask & labels)), builder.loop(0, m) as index:
        row[index] = admission.passes(left + index).select(row[index], math.nan)


def _threshold(row: Pointer, m: Value, k: Value, minima: Pointer) -> Value:
    """A value that at least k of the row's do not exceed, and usually few more. Failing that, inf.

    The values are dealt into some 2.5 k groups, and it is the least of a sample of their minima that k
    of those do not exceed.
    """
    builder, real = m.builder, row.kind
    lanes = max(2 * builder.machine.vector_bytes // real.size, 16)
    groups = (k * 5 >> 1).at_most(m).rounded_up(lanes)
    least = Variable(builder.constant(math.inf, real, lanes))
    with builder.loop(0, groups, lanes) as group:
        least.value = builder.constant(math.inf, real, lanes)
        with builder.loop(group, m, groups) as column:
            least.value = least.value.at_most(row.load(column, lanes))
        minima[group] = least.value
    with builder.when(k > 1):
        with builder.when(groups > lanes):
            sample = builder.stack(real, lanes)
            with builder.loop(0, lanes) as lane:
                sample[lane] = minima[lane * (groups // lanes)]
            least.value = sample.load(0, lanes)
        counts = Variable(builder.constant(0, integers(real.bits), lanes))
        with builder.loop(0, groups) as group:
            counts.value += (least.value >= minima[group]).to(counts.value.kind)
        least.value = (counts.value >= k.to(counts.value.kind)).select(least.value, math.inf)
    return least.value.least()


def _gather(row: Pointer, m: Value, k: Value, threshold: Value, places: Pointer) -> Value:
    """Lists the places of the values within the threshold, and counts them. Past k, ties are of no use."""
    builder = m.builder
    count, column = builder.variable(0), builder.variable(0)

    def take(compare: Callable[[Value, Value], Value]) -> None:
        list_bits(compare(row.load(column.value, WORD), threshold).bitmask(), column.value, places, count)
        column.value += WORD

    with builder.repeat(lambda: (column.value < m) & (count.value < k)):
        take(operator.le)
    with builder.repeat(lambda: column.value < m):
        take(operator.lt)
    return count.value


def list_bits(bits: Value, column: Value, places: Pointer, count: Variable) -> None:
    """Appends the columns of the set bits, and may write over a few places after them."""
    builder, word, target = bits.builder, Variable(bits), Variable(count.value)
    count.value += bits.apply("ctpop")
    unfinished = builder.variable(1)
    with builder.repeat(lambda: unfinished.value.differs(0)):
        for step in range(BITS_AT_ONCE):
            places[target.value + step] = column + (word.value | -(2**63)).lowest_bit()
            word.value &= word.value - 1
        target.value, unfinished.value = target.value + BITS_AT_ONCE, word.value
