"""Handles the candidates of a streaming search, which are the pairs that might beat a query's threshold.

`enqueue_kernel` filters and queues them, `rescore_kernel` computes their values if those are not known, and
`accept_kernel` adds them to the lists. After the search, the `write_*` kernels turn the lists into arrays.
"""

from __future__ import annotations

import math

from xpdist._engines.cpu.kernels.program import Program
from xpdist._engines.cpu.kernels.search.entries import (
    ENTRY,
    entry_of,
    index_in,
    insert_in_order,
    partial_sort_kernel,
    value_in,
    write_top_k,
)
from xpdist._engines.cpu.kernels.search.filters import NO_DIAGONAL, QueryFilter
from xpdist._engines.cpu.kernels.search.state import StreamState, beats_threshold, operands
from xpdist._engines.cpu.kernels.single_pair import listed, score_kernel
from xpdist._llvm.builder import Builder
from xpdist._llvm.machine import Machine
from xpdist._llvm.native import Kernel, cached
from xpdist._llvm.records import RecordView
from xpdist._llvm.values import BOOL, I64, Integer, LaneType, Pointer, Value, Variable, integers

# A list for up to this many neighbours is kept sorted. A longer one fills up and is then cut back to k.
SHORT_LIST = 32


@cached
def enqueue_kernel(machine: Machine, real: LaneType) -> Kernel:
    """Queues the pairs of one query that the filters allow, and returns how many pairs the queue holds.

    Bit b of `word` stands for column ``column + places[b]``, or ``column + b`` if `places` is null. `values`
    is null or holds 64 values, one for each bit. If `flipped`, the columns are the queries and `row` is the
    candidate. With a word of 0, `row` need not exist.
    """
    builder = Builder(machine, "enqueue")
    state, (row, column, word, flipped) = RecordView(StreamState, builder.pointer()), builder.integers(4)
    places, values = builder.pointers(I64, real)
    word &= ~builder.first_bits(state["first_row"] - column)
    count, stride, bits = Variable(state["queued"]), state["stride"], Variable(word)
    # A selective mask keeps the threshold loose and the candidates many, so it is applied a word at a time.
    contiguous = (state["mask_row_step"] * stride).equals(1) & ~places.exists() & flipped.equals(0)
    with builder.when(contiguous & state["row_numbers"].equals(0) & word.differs(0)):
        flags = QueryFilter(state, state["batch"], row).mask_row() + column
        with builder.when(column + 64 <= state["mask_length"]):
            bits.value = word & flags.load(0, 64).differs(0).bitmask()
    # Only the k least of these values can be of use, and one more in case the query's own row is among them.
    enough = state["k"] + state["diagonal"].differs(NO_DIAGONAL).to(I64)
    filters = state["mask"] | state["row_labels"]
    crowded = (state["k"] > 0) & (word.apply("ctpop") > enough + 3)
    with builder.when(crowded & values.exists() & (flipped | filters).equals(0)):
        bits.value = among_least(values.load(0, 64), values, word, enough)
    with builder.each_bit(bits.value) as bit:
        other = column + listed(places, bit)
        number = listed(state.pointer("row_numbers", I64), other) * stride
        query, index = flipped.equals(0).select(row, other), flipped.equals(0).select(number, row)
        state.pointer("queued_columns", I64)[count.value] = other
        state.pointer("queued_queries", I64)[count.value] = query
        state.pointer("queued_indices", I64)[count.value] = index
        slot = state["batch"] * state["n"] + query
        (state.pointer("counts", I64) + slot * 2).prefetch()
        (state.pointer("entries", ENTRY) + slot * state["capacity"]).prefetch()
        with builder.when(values.exists()):
            state.pointer("queued_values", real)[count.value] = values[bit]
        count.value += QueryFilter(state, state["batch"], query).allows(index).to(I64)
    state["queued"] = count.value
    return builder.finish(count.value)


def among_least(vector: Value, values: Pointer, word: Value, count: Value) -> Value:
    """Keeps the bits of the `count` least values and of their ties, by a quickselect on the bitmask."""
    builder, kept, pivots = word.builder, Variable(word), Variable(word & (~vector.is_nan()).bitmask())
    with builder.when(count.equals(1)):
        numbers = pivots.value.to(integers(vector.lanes)).view(BOOL)
        pivots.value &= vector.equals(numbers.select(vector, math.inf).least()).bitmask()
    with builder.repeat(lambda: pivots.value.differs(0)):
        pivot = values[pivots.value.lowest_bit()]
        below, up_to = (vector < pivot).bitmask(), (vector <= pivot).bitmask() & word
        suffices = up_to.apply("ctpop") >= count
        kept.value = suffices.select(up_to, kept.value)
        pivots.value &= suffices.select(below, ~up_to)
    return kept.value


def _insert(state: RecordView, real: LaneType, slot: Value, entry: Value) -> None:
    """Adds an entry to a query's locked list, and tightens its threshold whenever the k-th is known."""
    builder, tally, k = slot.builder, state.pointer("counts", I64) + slot * 2, state["k"]
    entries, in_order = state.pointer("entries", ENTRY) + slot * state["capacity"], k <= SHORT_LIST
    before, count = tally[0], tally[0] + 1
    entries[before], tally[0] = entry, count
    with builder.when(in_order):
        insert_in_order(entries, before, entry)
    with builder.when(count >= in_order.select(k, state["capacity"])):
        with builder.when(~in_order):
            builder.call(partial_sort_kernel(builder.machine), entries, count, k - 1, k)
        tally[0], state.pointer("threshold_indices", I64)[slot] = k, index_in(entries[k - 1])
        builder.fence("release")
        state.pointer("thresholds", real)[slot] = value_in(entries[k - 1], real)


def list_capacity(k: int, m: int) -> int:
    return k + 1 if k <= SHORT_LIST else min(2 * k, max(m, k) + 1)


@cached
def accept_kernel(machine: Machine, real: LaneType) -> Kernel:
    """Moves queued pairs that have their values into the lists, and returns how many were rejected."""
    builder = Builder(machine, "accept")
    state = RecordView(StreamState, builder.pointer())
    rejected, first = Variable(state["queued"]), state["batch"] * state["n"]
    locks, locked = state.pointer("counts", I64) + 1, builder.variable(-1)

    def unlock() -> None:
        with builder.when(locked.value >= 0):
            builder.release(locks + locked.value * 2)

    with builder.loop(0, state["queued"]) as place:
        slot = first + state.pointer("queued_queries", I64)[place]
        index = state.pointer("queued_indices", I64)[place]
        value = state.pointer("queued_values", real)[place]
        threshold = state.pointer("thresholds", real)[slot]
        builder.fence("acquire")
        wins_tie = index <= state.pointer("threshold_indices", I64)[slot]
        with builder.when(beats_threshold(value, threshold, wins_tie)):
            rejected.value -= 1
            with builder.when(state["k"] > 0):
                # Locking is slow, and a query's pairs often come together.
                with builder.when(slot.differs(locked.value) & state["is_shared"].differs(0)):
                    unlock()
                    builder.acquire(locks + slot * 2)
                    locked.value = slot
                _insert(state, real, slot, entry_of(value, index))
            with builder.when(state["k"].equals(0)):
                with builder.when(state["hits"] < state["capacity"]):
                    entry = entry_of(value, (slot << state["query_shift"]) | index)
                    state.pointer("entries", ENTRY)[state["hits"]] = entry
                state["hits"] += 1
    unlock()
    state["queued"] = builder.constant(0)
    return builder.finish(rejected.value)


def queued_pairs(state: RecordView, program: Program) -> list[Pointer | Integer]:
    """Returns the queue as the arguments of a `PairList`."""
    (x, y), d = operands(state, program), state["d"]
    pairs = x, d, state.pointer("queued_queries"), y, d, state.pointer("queued_indices")
    return [state.pointer("parameters"), d, state["queued"], *pairs, state.pointer("queued_values"), 1]


@cached
def rescore_kernel(program: Program) -> Kernel:
    """Computes the exact values of the queued pairs, and then runs `accept_kernel`."""
    builder = Builder(program.machine, "rescore")
    state = RecordView(StreamState, builder.pointer())
    builder.call(score_kernel(program), *queued_pairs(state, program))
    return builder.finish(builder.call(accept_kernel(program.machine, program.real), state.base))


@cached
def write_top_k_kernel(machine: Machine, real: LaneType) -> Kernel:
    """Writes the results of the queries from `first` to `last` of a top-k search."""
    builder = Builder(machine, "write_top_k")
    (lists, counts), (k, capacity, first, last) = builder.pointers(ENTRY, I64), builder.integers(4)
    values, indices = builder.pointers(real, I64)
    with builder.loop(first, last) as slot:
        entries, found = lists + slot * capacity, counts[slot * 2]
        write_top_k(entries, found, k, values + slot * k, indices + slot * k, k > SHORT_LIST)
    return builder.finish()


@cached
def bucket_hits_kernel(machine: Machine) -> Kernel:
    """Runs one pass of a counting sort of hits by query. With a null `target` it only counts them."""
    builder = Builder(machine, "bucket_hits")
    hits, (count, query_shift) = builder.pointer(ENTRY), builder.integers(2)
    places, target = builder.pointers(I64, ENTRY)
    with builder.loop(0, count) as number:
        query = index_in(hits[number]) >> query_shift
        with builder.when(target.exists()):
            target[places[query]] = hits[number]
        places[query] += 1
    return builder.finish()


@cached
def write_hits_kernel(machine: Machine, real: LaneType) -> Kernel:
    """Sorts the bucketed hits of a range of queries, and writes their values and indices."""
    builder = Builder(machine, "write_hits")
    (hits, offsets), (first, last, query_shift) = builder.pointers(ENTRY, I64), builder.integers(3)
    values, indices = builder.pointers(real, I64)
    with builder.loop(first, last) as query:
        start, stop = offsets[query], offsets[query + 1]
        builder.call(partial_sort_kernel(machine), hits + start, stop - start, 0, stop - start)
        with builder.loop(start, stop) as place:
            values[place] = value_in(hits[place], real)
            indices[place] = index_in(hits[place]) - (query << query_shift)
    return builder.finish()
