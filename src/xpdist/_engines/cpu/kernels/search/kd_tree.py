"""Builds and searches a k-d tree with bounding boxes, for rows of few features.

Level 0 holds the rows, ordered by repeated median splits. Each further level holds a box round every
`FAN_OUT` items of the level below. Items are stored in groups of `FAN_OUT`, with one in each vector lane.
"""

from __future__ import annotations

import math

from xpdist._engines.cpu.kernels.printer import SUM
from xpdist._engines.cpu.kernels.program import Program
from xpdist._engines.cpu.kernels.search.candidates import accept_kernel, enqueue_kernel, rescore_kernel
from xpdist._engines.cpu.kernels.search.entries import ENTRY, entry_of, index_in, partial_sort_kernel
from xpdist._engines.cpu.kernels.search.filters import QueryFilter
from xpdist._engines.cpu.kernels.search.state import StreamTask
from xpdist._engines.cpu.kernels.single_pair import RowEvaluator
from xpdist._ir.nodes import ROW_A, node
from xpdist._ir.tiling import row_vector
from xpdist._llvm.builder import Builder
from xpdist._llvm.machine import Machine
from xpdist._llvm.native import Kernel, cached
from xpdist._llvm.values import I64, LaneType, Pointer, Value, Variable, integers

FAN_OUT = 16
MAX_LEVELS = 16
# The costs of testing a group and of scoring a rejected candidate, in the units of `Program.work`.
GROUP_WORK, PAIR_WORK = 2**12, 2**12

_ABS_DIFFERENCES = [node("abs", node("sub", row_vector(a), row_vector(b))) for a, b in ("ab", "ba")]


def supports_kd_tree(program: Program) -> bool:
    """Returns whether the value grows with each difference, so no row beats its box's nearest point."""
    graph, tiling = program.graph, program.graph.tiling
    if tiling is None or graph.surrogate_bound is None or graph.packed or program.partials > 1:
        return False
    on_rows = tiling.a.vectors == tiling.b.vectors == (ROW_A,) and len(tiling.accumulators) == 1
    grows = tiling.geometry == "difference" or tiling.accumulators[0].args[0] in _ABS_DIFFERENCES
    return graph.monotone and on_rows and grows and not program.row_reductions


def _widest(y: Pointer, d: Value, entries: Pointer, count: Value) -> Value:
    """Returns the feature in which a sample of the rows is most spread out."""
    builder, step = y.builder, (count // FAN_OUT).at_least(1)
    best, widest = builder.variable(0), builder.variable(0, y.kind)
    with builder.loop(0, d) as feature:
        low, high = (builder.variable(start, y.kind) for start in (math.inf, -math.inf))
        with builder.loop(0, count, step) as place:
            value = y[index_in(entries[place]) * d + feature]
            low.value, high.value = low.value.at_most(value), high.value.at_least(value)
        spread = high.value - low.value
        best.value = (spread > widest.value).select(feature, best.value)
        widest.value = widest.value.at_least(spread)
    return best.value


@cached
def split_kernel(machine: Machine, real: LaneType) -> Kernel:
    """Splits the runs of entries from `first` to `last` at their medians, from `largest` to `smallest`."""
    builder = Builder(machine, "split")
    y, entries = builder.pointers(real, ENTRY)
    d, first, last, largest, smallest = builder.integers(5)
    size = Variable(largest)
    with builder.repeat(lambda: size.value > smallest):
        half = size.value >> 1
        with builder.loop(first, last - half, size.value) as start:
            run, count = entries + start, (last - start).at_most(size.value)
            feature = _widest(y, d, run, count)
            with builder.loop(0, count) as place:
                index = index_in(run[place])
                run[place] = entry_of(y[index * d + feature], index)
            builder.call(partial_sort_kernel(machine), run, count, half - 1, half)
        size.value = half
    return builder.finish()


@cached
def leaves_kernel(machine: Machine, real: LaneType) -> Kernel:
    """Writes the rows of the entries from `first` to `last` as (groups, d, FAN_OUT), and their indices."""
    builder = Builder(machine, "leaves")
    y, entries, leaves, indices = builder.pointers(real, ENTRY, real, I64)
    d, first, last = builder.integers(3)
    with builder.loop(first, last) as place:
        indices[place] = index = index_in(entries[place])
        with builder.loop(0, d) as feature:
            leaves[((place // FAN_OUT) * d + feature) * FAN_OUT + place % FAN_OUT] = y[index * d + feature]
    return builder.finish()


@cached
def bounding_box_kernel(machine: Machine, real: LaneType) -> Kernel:
    """Writes boxes (groups, 2, d, FAN_OUT) round `count` items with 1 (rows) or 2 (boxes) `corners`.

    NaN is ignored: such a row ranks last, and a query that could still want it rules out no box.
    """
    builder = Builder(machine, "bounding_box")
    items, boxes, (d, count, corners) = builder.pointer(real), builder.pointer(real), builder.integers(3)
    with builder.loop(0, (count + FAN_OUT - 1) // FAN_OUT) as group, builder.loop(0, d) as feature:
        lows = items + (group * corners * d + feature) * FAN_OUT
        low, high = (builder.variable(start, real) for start in (math.inf, -math.inf))
        with builder.loop(0, (count - group * FAN_OUT).at_most(FAN_OUT)) as lane:
            low.value = low.value.at_most(lows[lane])
            high.value = high.value.at_least(lows[(corners - 1) * d * FAN_OUT + lane])
        box = boxes + (((group // FAN_OUT) * 2 * d + feature) * FAN_OUT + group % FAN_OUT)
        box[0], box[d * FAN_OUT] = low.value, high.value
    return builder.finish()


def _accumulated(task: StreamTask, query: Pointer, lows: Pointer, highs: Pointer | None) -> Value:
    """Returns the accumulator between the query and a group's rows, or else its boxes' nearest points."""
    printer, reductions = task.printer, task.program.tiling.accumulators
    running = printer.accumulators(reductions, FAN_OUT)
    with task.builder.loop(0, task.d) as feature:
        own, other = query[feature].splat(FAN_OUT), lows.load(feature * FAN_OUT, FAN_OUT)
        if highs is not None:
            other = own.at_least(other).at_most(highs.load(feature * FAN_OUT, FAN_OUT))
        known = {
            leaf: at[feature].splat(FAN_OUT) for leaf, at in printer.feature_parameters(reductions).items()
        }
        printer.accumulate(reductions, running, known | {row_vector("a"): own, row_vector("b"): other})
    return running[0].value


def _lower_bound(sums: Value) -> Value:
    """An accumulator that is not finite proves nothing, so it counts as 0."""
    return (sums < math.inf).select(sums, 0)


def _among_least(values: Pointer, wanted: Value, k: Value) -> Value:
    """Marks the wanted values of a leaf that fewer than k others are less than. The rest become NaN."""
    values[0] = vector = wanted.select(values.load(0, FAN_OUT), math.nan)
    kind = integers(values.kind.bits)
    ranks = SUM.merge_vectors([(vector > values[lane]).to(kind) for lane in range(FAN_OUT)])
    return ranks < k.at_most(FAN_OUT).to(kind)


def _search_leaf(task: StreamTask, query: Value, sums: Value, indices: Pointer, present: Value) -> None:
    """Queues a leaf's candidates. Their accumulators give their exact values, unless any is flagged."""
    builder, state, program = task.builder, task.state, task.program
    beyond = _lower_bound(sums) > task.printer.surrogate_bound(task.thresholds()[query])
    others = indices.load(0, FAN_OUT).differs(QueryFilter(state, state["batch"], query).own_row)
    wanted = present & others & ~beyond
    with builder.when((word := wanted.bitmask()).differs(0)):
        pair, values = RowEvaluator(task.printer, {}, task.d), builder.stack(program.real, 64)
        pair.known[program.pair_reduction] = sums
        values[0], *flags = pair.values(program.value_and_flag)
        exact = (flags[0].bitmask() & word if flags else builder.constant(0)).equals(0)
        given = builder.at(exact.select(values.address(), 0), program.real)
        bits, unfiltered = Variable(word), (state["mask"] | state["row_labels"]).equals(0)
        with builder.when(exact & unfiltered & (state["k"] > 0) & (word.apply("ctpop") > state["k"])):
            bits.value = word & _among_least(values, wanted, state["k"]).bitmask()
        enqueue = enqueue_kernel(program.machine, program.real)
        builder.call(enqueue, state.base, query, 0, bits.value, 0, indices, given)
        kernels = accept_kernel(program.machine, program.real), rescore_kernel(program)
        for kernel, condition in zip(kernels, (exact, ~exact), strict=True):
            with builder.when(condition):
                state["budget"] -= builder.call(kernel, state.base) * PAIR_WORK


@cached
def tree_search_kernel(program: Program) -> Kernel:
    """Searches one batch depth first, nearest box first. It takes a `StreamTask`, the tree and `earned`.

    The tree is its top level, the rows' indices, and each level's address and number of items. Each query
    adds `earned` to the budget. If that runs out, the kernel returns the first query that is left.
    """
    builder, real = Builder(program.machine, "tree_search"), program.real
    task = StreamTask(builder, program)
    top, (indices, levels), earned = builder.integer(), builder.pointers(I64, I64), builder.integer()
    state, d = task.state, task.d
    # Each level has one open group, with a key for each of its boxes. A key is the bits of the box's lower
    # bound, which is never negative, with its lane in the lowest of them.
    key, visited = integers(real.bits), (1 << (real.bits - 1)) - 1
    groups, waiting = builder.stack(I64, MAX_LEVELS), builder.stack(key, MAX_LEVELS * FAN_OUT)
    with task.each_batch() as (x, _), builder.loop(task.top, task.bottom) as query:
        with builder.when(state["budget"] < 0):
            builder.early_return(query)
        state["budget"] = (state["budget"] + earned).at_most(state["max_budget"])
        row, level, chosen = x + query * d, Variable(top), builder.variable(0)
        with builder.repeat(lambda: level.value <= top):
            here, group = level.value, chosen.value
            with builder.when(group >= 0):
                state["budget"] -= GROUP_WORK
                items = builder.at(levels[2 * here], real)
                present = builder.first_lanes(levels[2 * here + 1] - group * FAN_OUT, FAN_OUT)
                with builder.when(here > 0):
                    lows = items + group * d * (2 * FAN_OUT)
                    groups[here] = group
                    bits = _lower_bound(_accumulated(task, row, lows, lows + d * FAN_OUT)).bits()
                    keys = (bits & -FAN_OUT) | builder.lane_numbers(FAN_OUT).to(key)
                    waiting[here * FAN_OUT] = present.select(keys, visited)
                with builder.when(here.equals(0)):
                    sums = _accumulated(task, row, items + group * d * FAN_OUT, None)
                    _search_leaf(task, query, sums, indices + group * FAN_OUT, present)
            here = here.at_least(1)
            keys = waiting.load(here * FAN_OUT, FAN_OUT)
            best = keys.least()
            waiting[here * FAN_OUT] = keys.equals(best).select(visited, keys)
            lane, nearest = (best & (FAN_OUT - 1)).to(I64), (best & -FAN_OUT).view(real)
            descends = (best < visited) & ~(nearest > task.printer.surrogate_bound(task.thresholds()[query]))
            level.value = here + descends.select(-1, 1)
            chosen.value = descends.select(groups[here] * FAN_OUT + lane, -1)
    return builder.finish(task.bottom)
