"""Sorts search results. An *entry* is a value and an index in one 128-bit integer.

Entries compare as results are ordered: by value with NaN last, and then by index.
"""

from __future__ import annotations

import math

from xpdist._llvm.builder import Builder
from xpdist._llvm.machine import Machine
from xpdist._llvm.native import Kernel, cached
from xpdist._llvm.values import F64, I64, I128, LaneType, Pointer, Value, Variable

ENTRY = I128
MAX_INT64 = 2**63 - 1
# A short run is sorted by 64-bit keys: most of the value, then part of the index, then the place in the run.
PLACE_BITS, INDEX_BITS = 6, 23


def _ordered_bits(bits: Value) -> Value:
    """Maps the bits of a float to an integer of the same order. It is its own inverse."""
    return bits ^ (bits >> 63).logical_shift_right(1)


def entry_of(value: Value, index: Value) -> Value:
    """Packs an entry. -0.0 must tie with 0.0, so its sign is kept in the bit below the index."""
    bits, unsigned_zero = value.to(F64).bits(), (value.to(F64) + 0.0).bits()
    key = value.is_nan().select(MAX_INT64, _ordered_bits(unsigned_zero))
    tail = (index << 1) | (value.equals(0) & (bits < 0)).to(I64)
    return (key.to(ENTRY) << 64) | tail.to(ENTRY, signed=False)


def value_in(entry: Value, real: LaneType) -> Value:
    return (_ordered_bits((entry >> 64).to(I64)) | (entry.to(I64) << 63)).view(F64).to(real)


def index_in(entry: Value) -> Value:
    return entry.to(I64) >> 1


@cached
def partial_sort_kernel(machine: Machine) -> Kernel:
    """Rearranges `count` distinct entries so that those from `first` to `last` are as if all were sorted.

    The smaller ones end up before them. It is a quicksort that skips partitions outside that range.
    """
    builder = Builder(machine, "partial_sort")
    entries, (count, first, last) = builder.pointer(ENTRY), builder.integers(3)
    pending, depth, random = builder.stack(I64, 2 * 66), builder.variable(2), builder.variable(1)
    pending[0], pending[1] = 0, count
    short_run = min(machine.vector_bytes, 1 << PLACE_BITS)
    with builder.repeat(lambda: depth.value > 0):
        depth.value -= 2
        low, high = pending[depth.value], pending[depth.value + 1]
        with builder.when((high > first) & (low < last)):
            with builder.when(high - low <= short_run):
                _sort_by_rank(entries + low, high - low)
            with builder.when(high - low > short_run):
                middle = _partition(entries, low, high, _pivot(entries, low, high, random))
                # Taking the shorter part next keeps the stack shallow.
                lower_next = middle - low < high - middle
                below, above = (depth.value + side.select(2, 0) for side in (lower_next, ~lower_next))
                pending[below], pending[below + 1] = low, middle
                pending[above], pending[above + 1] = middle + 1, high
                depth.value += 4
    return builder.finish()


def write_top_k(
    entries: Pointer, count: Value, k: Value, values: Pointer, indices: Pointer, is_unsorted: Value
) -> None:
    """Writes the k least of `count` entries in order, and pads with NaN and -1 if there are fewer."""
    builder = count.builder
    with builder.when(is_unsorted):
        builder.call(partial_sort_kernel(builder.machine), entries, count, 0, k)
    with builder.loop(0, count.at_most(k)) as place:
        values[place], indices[place] = value_in(entries[place], values.kind), index_in(entries[place])
    with builder.loop(count, k) as place:
        values[place], indices[place] = math.nan, -1


def insert_in_order(entries: Pointer, count: Value, entry: Value) -> None:
    place = Variable(count)
    with count.builder.repeat(lambda: (place.value > 0) & (entry < entries[(place.value - 1).at_least(0)])):
        entries[place.value] = entries[place.value - 1]
        place.value -= 1
    entries[place.value] = entry


def _sort_by_rank(entries: Pointer, count: Value) -> None:
    """Sorts by counting the smaller keys of each entry, which takes no branch on the data.

    A key holds all of a float32 but only most of a float64, so an insertion sort then mends any disorder.
    """
    builder, most = entries.builder, 1 << PLACE_BITS
    lanes, copies = builder.machine.vector_bytes // 4, builder.stack(ENTRY, most)
    keys, ranks = builder.stack(I64, most), builder.stack(I64, most)
    with builder.loop(0, count) as place:
        copies[place] = entry = entries[place]
        index = index_in(entry) & ((1 << INDEX_BITS) - 1)
        value = (entry >> 64).to(I64) & -(1 << (INDEX_BITS + PLACE_BITS))
        keys[place] = value | (index << PLACE_BITS) | place
    with builder.loop(0, count, lanes) as first:
        some, smaller = keys.load(first, lanes), builder.variable(0, I64, lanes)
        with builder.loop(0, count) as place:
            smaller.value += (some > keys[place]).to(I64)
        ranks[first] = smaller.value
    with builder.loop(0, count) as place:
        entries[ranks[place]] = copies[place]
    with builder.loop(1, count) as place, builder.when(entries[place] < entries[place - 1], rarely=True):
        insert_in_order(entries, place, entries[place])


def _pivot(entries: Pointer, low: Value, high: Value, random: Variable) -> Value:
    """Returns the place of the median of three random entries, so that no order of the input is slow."""
    places = []
    for _ in range(3):
        random.value = random.value * 6364136223846793005 + 1442695040888963407
        scaled = random.value.to(I128, signed=False) * (high - low).to(I128, signed=False)
        places.append(low + (scaled >> 64).to(I64))
    a, b, c = (entries[place] for place in places)
    return (a < b).equals(b < c).select(places[1], (a < b).equals(a < c).select(places[2], places[0]))


def _partition(entries: Pointer, low: Value, high: Value, chosen: Value) -> Value:
    """Partitions round the chosen entry, by the branchless Lomuto scheme, and returns its new place."""
    pivot, boundary = entries[chosen], Variable(low)
    entries[chosen] = entries[high - 1]
    with entries.builder.loop(low, high - 1) as place:
        entry = entries[place]
        entries[place] = entries[boundary.value]
        entries[boundary.value] = entry
        boundary.value += (entry < pivot).to(I64)
    entries[high - 1] = entries[boundary.value]
    entries[boundary.value] = pivot
    return boundary.value
