"""What becomes of the pairs that a scan lets through: filters, exact values, and each query's list."""

from __future__ import annotations

import math

from xpdist._engines.cpu.kernels.program import Program
from xpdist._engines.cpu.kernels.search.entries import (
    ENTRY,
    entry_of,
    index_in,
    insert_in_order,
    order_kernel,
    value_in,
)
from xpdist._engines.cpu.kernels.search.filters import NO_DIAGONAL, Admission
from xpdist._engines.cpu.kernels.search.state import StreamState, makes_the_cut, operands
from xpdist._engines.cpu.kernels.single_pair import listed, score_kernel
from xpdist._llvm.builder import Builder
from xpdist._llvm.machine import Machine
from xpdist._llvm.native import Kernel, cached
from xpdist._llvm.records import Fields
from xpdist._llvm.values import BOOL, I64, LaneType, Pointer, Value, Variable

SHORT_LIST = 32


@cached
def enqueue_kernel(machine: Machine, real: LaneType) -> Kernel:
    """Queues the pairs of one query that the filters allow, and returns how many pairs the queue holds.

    Bit b of `word` stands for ``column + places[b]``, or with no places for ``column + b``, and has the
    value ``values[b]`` if there are values, 64 of them. If `flipped`, the columns are the queries.
    With a word of 0, `row` need not exist.
    """
    builder = Builder(machine, "enqueue")
    state, (row, column, word, flipped) = Fields(StreamState, builder.pointer()), builder.integers(4)
    places, values = builder.pointer(I64), builder.pointer(real)
    count, stride, bits = Variable(state["queued"]), state["stride"], Variable(word)
    # A mask that leaves few rows lets many through the scan, so they are dropped a word at a time.
    contiguous = (state["mask_row_step"] * stride).equals(1) & ~places.exists() & flipped.equals(0)
    with builder.when(contiguous & word.differs(0)):
        flags = Admission(state, state["batch"], row).flags() + column
        with builder.when(column + 64 <= state["mask_length"]):
            bits.value = word & flags.load(0, 64).differs(0).bitmask()
    # Of one query's values, only the k least can be of use, and one more in case its own row is among them.
    enough, unfiltered = (
        state["k"] + state["diagonal"].differs(NO_DIAGONAL).to(I64),
        state["mask"] | state["row_labels"],
    )
    crowded = (state["k"] > 0) & (word.apply("ctpop") > enough + 3)
    with builder.when(crowded & values.exists() & (flipped | unfiltered).equals(0)):
        bits.value = _least(values.load(0, 64), values, word, enough)
    with builder.each_bit(bits.value) as bit:
        other = column + listed(places, bit)
        query, index = flipped.equals(0).select(row, other), flipped.equals(0).select(other * stride, row)
        state.pointer("queued_queries", I64)[count.value] = query
        state.pointer("queued_indices", I64)[count.value] = index
        slot = state["batch"] * state["n"] + query
        (state.pointer("counts", I64) + slot * 2).prefetch()
        (state.pointer("entries", ENTRY) + slot * state["capacity"]).prefetch()
        with builder.when(values.exists()):
            state.pointer("queued_values", real)[count.value] = values[bit]
        count.value += Admission(state, state["batch"], query).allows(index).to(I64)
    state["queued"] = count.value
    return builder.finish(count.value)


def _least(vector: Value, values: Pointer, word: Value, count: Value) -> Value:
    """The bits of the `count` least values, with any that tie with them, by a quickselect on the word."""
    builder, kept, pivots = word.builder, Variable(word), Variable(word & (~vector.is_nan()).bitmask())
    with builder.when(count.equals(1)):
        pivots.value &= vector.equals(pivots.value.view(BOOL).select(vector, math.inf).least()).bitmask()
    with builder.repeat(lambda: pivots.value.differs(0)):
        pivot = values[pivots.value.lowest_bit()]
        below, up_to = (vector < pivot).bitmask(), (vector <= pivot).bitmask() & word
        suffices = up_to.apply("ctpop") >= count
        kept.value, pivots.value = (
            suffices.select(up_to, kept.value),
            pivots.value & suffices.select(below, ~up_to),
        )
    return kept.value


def write_list(entries: Pointer, count: Value, k: Value, values: Pointer, indices: Pointer) -> None:
    """The first k of `count` entries that are in order, padded if there are fewer."""
    with count.builder.loop(0, count.at_most(k)) as place:
        values[place], indices[place] = value_in(entries[place], values.kind), index_in(entries[place])
    with count.builder.loop(count, k) as place:
        values[place], indices[place] = math.nan, -1


def _insert(state: Fields, real: LaneType, slot: Value, entry: Value) -> None:
    """Adds to a query's locked list, and tightens its cut whenever the k-th entry is known.

    A short list is kept in order. A long one is left to fill, and then cut back to its k best.
    """
    builder, tally, k = slot.builder, state.pointer("counts", I64) + slot * 2, state["k"]
    entries, in_order = state.pointer("entries", ENTRY) + slot * state["capacity"], k <= SHORT_LIST
    before, count = tally[0], tally[0] + 1
    entries[before], tally[0] = entry, count
    with builder.when(in_order):
        insert_in_order(entries, before, entry)
    with builder.when(count >= in_order.select(k, state["capacity"])):
        with builder.when(~in_order):
            builder.call(order_kernel(builder.machine), entries, count, k - 1, k)
        tally[0], state.pointer("threshold_indices", I64)[slot] = k, index_in(entries[k - 1])
        builder.fence("release")
        state.pointer("thresholds", real)[slot] = value_in(entries[k - 1], real)


def list_capacity(k: int, m: int) -> int:
    return k + 1 if k <= SHORT_LIST else min(2 * k, max(m, k) + 1)


@cached
def accept_kernel(machine: Machine, real: LaneType) -> Kernel:
    """Empties a queue that has its values, and returns how many of its pairs were of no use."""
    builder = Builder(machine, "accept")
    state = Fields(StreamState, builder.pointer())
    useless, first = Variable(state["queued"]), state["batch"] * state["n"]
    locks, locked = state.pointer("counts", I64) + 1, builder.variable(-1)

    def unlock() -> None:
        with builder.when(locked.value >= 0):
            builder.release(locks + locked.value * 2)

    with builder.loop(0, state["queued"]) as place:
        slot = first + state.pointer("queued_queries", I64)[place]
        index, value = (
            state.pointer("queued_indices", I64)[place],
            state.pointer("queued_values", real)[place],
        )
        limit = state.pointer("thresholds", real)[slot]
        builder.fence("acquire")
        with builder.when(
            makes_the_cut(value, limit, index <= state.pointer("threshold_indices", I64)[slot])
        ):
            useless.value -= 1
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
    return builder.finish(useless.value)


@cached
def rescore_kernel(program: Program, informed: bool = False) -> Kernel:
    """As `accept_kernel`, for a queue with no values yet. `informed` is as in `score_kernel`."""
    builder = Builder(program.machine, "rescore")
    state = Fields(StreamState, builder.pointer())
    (x, y), d = operands(state, program), state["d"]
    pairs = x, d, state.pointer("queued_queries"), y, d, state.pointer("queued_indices")
    arguments = state.pointer("parameters"), d, state["queued"], *pairs, state.pointer("queued_values"), 1
    if informed:
        builder.call(score_kernel(program, informed), *arguments, state.pointer("queued_folds"))
    else:
        builder.call(score_kernel(program), *arguments)
    return builder.finish(builder.call(accept_kernel(program.machine, program.real), state.base))


@cached
def write_top_k_kernel(machine: Machine, real: LaneType) -> Kernel:
    """Writes the k best entries of a range of lists, and pads those that have fewer."""
    builder = Builder(machine, "nearest")
    lists, counts, (k, capacity, first, last) = (
        builder.pointer(ENTRY),
        builder.pointer(I64),
        builder.integers(4),
    )
    values, indices = builder.pointer(real), builder.pointer(I64)
    with builder.loop(first, last) as slot:
        entries, found = lists + slot * capacity, counts[slot * 2]
        with builder.when(k > SHORT_LIST):
            builder.call(order_kernel(machine), entries, found, 0, k)
        write_list(entries, found, k, values + slot * k, indices + slot * k)
    return builder.finish()


@cached
def bucket_hits_kernel(machine: Machine) -> Kernel:
    """Advances ``places[query]`` for each of `count` hits, and if there is a target moves the hit there."""
    builder = Builder(machine, "group")
    hits, (count, query_shift) = builder.pointer(ENTRY), builder.integers(2)
    places, target = builder.pointer(I64), builder.pointer(ENTRY)
    with builder.loop(0, count) as number:
        query = index_in(hits[number]) >> query_shift
        with builder.when(target.exists()):
            target[places[query]] = hits[number]
        places[query] += 1
    return builder.finish()


@cached
def write_hits_kernel(machine: Machine, real: LaneType) -> Kernel:
    """Sorts the grouped hits of a range of queries, and writes their values and indices."""
    builder = Builder(machine, "within")
    hits, offsets, (first, last, query_shift) = (
        builder.pointer(ENTRY),
        builder.pointer(I64),
        builder.integers(3),
    )
    values, indices = builder.pointer(real), builder.pointer(I64)
    with builder.loop(first, last) as query:
        start, stop = offsets[query], offsets[query + 1]
        builder.call(order_kernel(machine), hits + start, stop - start, 0, stop - start)
        with builder.loop(start, stop) as place:
            values[place] = value_in(hits[place], real)
            indices[place] = index_in(hits[place]) - (query << query_shift)
    return builder.finish()
