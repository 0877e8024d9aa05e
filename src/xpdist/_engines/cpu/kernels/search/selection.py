"""Selects a query's results from an array of all its values, with few branches that depend on them.

It finds a threshold a little above the k-th value, gathers the values within that, and sorts only those.
"""

from __future__ import annotations

import math

from xpdist._engines.cpu.kernels.search.entries import ENTRY, entry_of, write_top_k
from xpdist._engines.cpu.kernels.search.filters import FilterFields, QueryFilter
from xpdist._llvm.builder import Builder
from xpdist._llvm.machine import Machine
from xpdist._llvm.native import Kernel, cached
from xpdist._llvm.records import RecordView
from xpdist._llvm.values import BOOL, I64, LaneType, Pointer, Size, Value, Variable, integers

WORD = 64
# The positions of this many set bits are written at a time, even if the word has fewer, to save branches.
BITS_AT_ONCE = 3
# Up to this many values are ordered by counting, and a row of up to that many needs no threshold first.
MOST_RANKED, RANKED_ROW = 64, 32


def row_pitch(m: Size) -> Size:
    """Returns the room for a query's m values. An odd number of words avoids cache-set conflicts."""
    return (m + 2 * WORD - 1) & -WORD | WORD


def workspace_size(m: int) -> int:
    """Returns the bytes of `selection_kernel`'s workspace: an entry and a column for each value."""
    return row_pitch(m) * (ENTRY.size + I64.size)


@cached
def selection_kernel(machine: Machine, real: LaneType, filtered: bool, within: bool) -> Kernel:
    """Writes the results of `count` queries from number `first`, given their values in m columns from `left`.

    `bound` is k, or for a search `within` radii the address of all queries' radii, in which case each
    query's number of hits goes to `lengths`. The kernel overwrites the given values, and returns how many
    results it wrote. Unless it is `filtered`, it ignores the mask and the labels.
    """
    builder = Builder(machine, "selection")
    filters = RecordView(FilterFields, builder.pointer())
    batch, first, count, left, m, bound = builder.integers(6)
    rows, entries, values, indices, lengths = builder.pointers(real, ENTRY, real, I64, I64)
    pitch, written = row_pitch(m), builder.variable(0)
    columns = (entries + pitch).cast(I64)
    # Excluded values, and a word of padding after each row, become NaN. This is a loop of its own because
    # a vector load that spans recent smaller stores has to wait for them.
    with builder.loop(0, count) as number:
        row, query_filter = rows + number * pitch, QueryFilter(filters, batch, first + number)
        row[m], own = builder.constant(math.nan, real, WORD), query_filter.own_row - left
        row[((own >= 0) & (own < m)).select(own, m)] = math.nan
        if filtered:
            _apply_filters(query_filter, row, left, m)
    with builder.loop(0, count) as number:
        row, k = rows + number * pitch, m if within else bound
        out, found = (values + written.value, indices + written.value), builder.variable(0)
        if within:
            found.value = _gather(row, m, k, builder.at(bound, real)[first + number], columns).value
            lengths[number] = k = found.value
            is_whole = builder.constant(0, BOOL)
        else:
            # A very short row is ranked as it stands, unless NaN is among its k least values.
            numbers = (~row.load(0, RANKED_ROW).is_nan()).bitmask().apply("ctpop")
            is_whole, found.value = (m <= RANKED_ROW) & (numbers >= k), m
            with builder.when(~is_whole):
                found.value = _gather(row, m, k, _threshold(row, m, k, columns.cast(real)), columns).value
        is_few = (found.value >= k) & (found.value <= MOST_RANKED)
        with builder.when(is_few):
            _write_by_rank(row, is_whole, columns, found.value, k, left, *out)
        with builder.when(~is_few):
            with builder.loop(0, found.value) as place:
                entries[place] = entry_of(row[columns[place]], left + columns[place])
            # Allowed rows whose value really is NaN come last in a list that would otherwise be short.
            with builder.when(found.value < k, rarely=True):
                query_filter = QueryFilter(filters, batch, first + number)
                with builder.loop(0, m) as index, builder.when(row[index].is_nan() & (found.value < k)):
                    entries[found.value] = entry_of(row[index], left + index)
                    found.value += query_filter.allows(left + index).to(I64)
            write_top_k(entries, found.value, k, *out, found.value > 1)
        written.value += k
    return builder.finish(written.value)


@cached
def merge_top_k_kernel(machine: Machine, real: LaneType) -> Kernel:
    """Merges results of shape (parts, n, k) into (n, k). `entries` is scratch for one query's."""
    builder = Builder(machine, "merge_top_k")
    their_values, their_indices, entries, values, indices = builder.pointers(real, I64, ENTRY, real, I64)
    parts, n, k = builder.integers(3)
    with builder.loop(0, n * k, k) as first:
        found = builder.variable(0)
        with builder.loop(first, parts * n * k, n * k) as start, builder.loop(start, start + k) as place:
            entries[found.value] = entry_of(their_values[place], their_indices[place])
            found.value += (their_indices[place] >= 0).to(I64)
        write_top_k(entries, found.value, k, values + first, indices + first, found.value > 1)
    return builder.finish()


def _apply_filters(query_filter: QueryFilter, row: Pointer, left: Value, m: Value) -> None:
    """Replaces by NaN the values that the mask or the labels exclude, in vectors if those are contiguous."""
    builder = m.builder
    lanes = builder.machine.vector_bytes // row.kind.size
    is_contiguous = query_filter.is_contiguous()
    with builder.when(is_contiguous), builder.loop(0, m, lanes) as index:
        passed = query_filter.passes(left + index, builder.first_lanes(m - index, lanes))
        row[index] = passed.select(row.load(index, lanes), math.nan)
    with builder.when(~is_contiguous), builder.loop(0, m) as index:
        row[index] = query_filter.passes(left + index).select(row[index], math.nan)


def _threshold(row: Pointer, m: Value, k: Value, minima: Pointer) -> Value:
    """Returns a value that at least k of the row's do not exceed, and usually few more. Failing that, inf.

    The values are dealt into about 2.5 k groups. The result is the least of a sample of the groups' minima
    that k of those minima do not exceed.
    """
    builder, real = m.builder, row.kind
    lanes = max(2 * builder.machine.vector_bytes // real.size, 16)
    groups = (k * 5 >> 1).at_most(m).rounded_up(lanes)
    least = builder.variable(math.inf, real, lanes)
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
        counts = builder.variable(0, integers(real.bits), lanes)
        with builder.loop(0, groups) as group:
            counts.value += (least.value >= minima[group]).to(counts.value.kind)
        least.value = (counts.value >= k.to(counts.value.kind)).select(least.value, math.inf)
    return least.value.least()


def _gather(row: Pointer, m: Value, k: Value, threshold: Value, columns: Pointer) -> Variable:
    """Lists the columns whose values are within the threshold, and counts them. After k, it skips ties."""
    builder, count, column = m.builder, m.builder.variable(0), m.builder.variable(0)
    with builder.repeat(lambda: (column.value < m) & (count.value < k)):
        list_bits((row.load(column.value, WORD) <= threshold).bitmask(), column.value, columns, count)
        column.value += WORD
    with builder.loop(column.value, m, WORD) as start:
        list_bits((row.load(start, WORD) < threshold).bitmask(), start, columns, count)
    return count


def _write_by_rank(
    row: Pointer, is_whole: Value, columns: Pointer, count: Value, k: Value, left: Value, *out: Pointer
) -> None:
    """Writes the k least values of `count` ascending columns, or of the first so many if it `is_whole`.

    Each value's place is the number of smaller ones, which takes no branch on the data.
    """
    builder, real, (values, indices) = count.builder, row.kind, out
    kind, lanes, gathered = integers(real.bits), 64 // real.size, builder.stack(real, MOST_RANKED)
    ranks, ties, order = (builder.stack(kind, size * MOST_RANKED) for size in (1, 1, 2))
    with builder.when(~is_whole), builder.loop(0, count) as place:
        gathered[place] = row[columns[place]]
    source = is_whole.select_pointer(row, gathered)
    with builder.loop(0, count, lanes) as first:
        some, smaller = source.load(first, lanes), builder.variable(0, kind, lanes)
        with builder.loop(0, count) as place:
            smaller.value += (some > source[place]).to(kind)
        ranks[first] = some.is_nan().select((count - 1).to(kind), smaller.value)
        ties[first] = builder.constant(0, kind, lanes)
    with builder.loop(0, count) as place:
        rank = ranks[place].to(I64)
        earlier = ties[rank]
        order[rank + earlier.to(I64)], ties[rank] = place.to(kind), earlier + 1
    with builder.loop(0, k) as place:
        chosen = order[place].to(I64)
        values[place], indices[place] = source[chosen], left + is_whole.select(chosen, columns[chosen])


def list_bits(bits: Value, column: Value, places: Pointer, count: Variable) -> None:
    """Appends `column` plus the position of each set bit, and may overwrite a few places after those."""
    builder, word, target = bits.builder, Variable(bits), Variable(count.value)
    count.value += bits.apply("ctpop")
    unfinished = builder.variable(1)
    with builder.repeat(lambda: unfinished.value.differs(0)):
        for step in range(BITS_AT_ONCE):
            places[target.value + step] = column + (word.value | -(2**63)).lowest_bit()
            word.value &= word.value - 1
        target.value, unfinished.value = target.value + BITS_AT_ONCE, word.value
