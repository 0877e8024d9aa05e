"""A tree of boxes over rows of few features: building it, and scanning only the leaves within reach.

Level 0 holds the rows, in an order in which each aligned run of a power of two is compact. Each further
level holds a box around every `FAN_OUT` items of the last.
"""

from __future__ import annotations

import math

from xpdist._engines.cpu.kernels.printer import Fold
from xpdist._engines.cpu.kernels.program import Program
from xpdist._engines.cpu.kernels.search.candidates import accept_kernel, enqueue_kernel, rescore_kernel
from xpdist._engines.cpu.kernels.search.entries import ENTRY, entry_of, index_in, order_kernel
from xpdist._engines.cpu.kernels.search.filters import Admission
from xpdist._engines.cpu.kernels.search.state import Scan
from xpdist._engines.cpu.kernels.search.streaming import reach
from xpdist._engines.cpu.kernels.single_pair import RowEvaluator
from xpdist._ir.nodes import ROW_A, node
from xpdist._ir.tiling import plane
from xpdist._llvm.builder import Builder
from xpdist._llvm.machine import Machine
from xpdist._llvm.native import Kernel, cached
from xpdist._llvm.values import I64, LaneType, Pointer, Value, Variable, integers

FAN_OUT = 16
MOST_LEVELS = 16
# In the units of `Program.work`: testing a group, and scoring a pair.
GROUP_WORK, PAIR_WORK = 2**12, 2**12

_GAPS = [node("abs", node("sub", plane(first), plane(second))) for first, second in ("ab", "ba")]


def supports_kd_tree(program: Program) -> bool:
    """Whether a total grows with each feature's gap, so that no row of a box beats its nearest point."""
    graph, tiling = program.graph, program.graph.tiling
    if tiling is None or graph.reach is None or graph.packed or program.partials > 1:
        return False
    on_rows = tiling.a.planes == tiling.b.planes == (ROW_A,) and len(tiling.totals) == 1
    on_rows = on_rows and not program.row_reductions
    return graph.monotone and on_rows and (tiling.geometry == "gap" or tiling.totals[0].args[0] in _GAPS)


def _widest(y: Pointer, d: Value, entries: Pointer, count: Value) -> Value:
    """The feature in which a sample of the rows is most spread out."""
    builder, step = y.builder, (count // FAN_OUT).at_least(1)
    best, widest = builder.variable(0), Variable(builder.constant(0, y.kind))
    with builder.loop(0, d) as feature:
        low, high = (Variable(builder.constant(start, y.kind)) for start in (math.inf, -math.inf))
        with builder.loop(0, count, step) as place:
            value = y[index_in(entries[place]) * d + feature]
            low.value, high.value = low.value.at_most(value), high.value.at_least(value)
        spread = high.value - low.value
        best.value, widest.value = (
            (spread > widest.value).select(feature, best.value),
            widest.value.at_least(spread),
        )
    return best.value


@cached
def split_kernel(machine: Machine, real: LaneType) -> Kernel:
    """Splits each run of `size` entries from `first` to `last` into halves, down to runs of `smallest`."""
    builder = Builder(machine, "halving")
    y, entries = builder.pointer(real), builder.pointer(ENTRY)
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
            builder.call(order_kernel(machine), run, count, half - 1, half)
        size.value = half
    return builder.finish()


@cached
def leaves_kernel(machine: Machine, real: LaneType) -> Kernel:
    """Writes the rows of the entries from `first` to `last` as (groups, d, FAN_OUT), and their indices."""
    builder = Builder(machine, "leaves")
    y, entries, leaves, indices = (builder.pointer(kind) for kind in (real, ENTRY, real, I64))
    d, first, last = builder.integers(3)
    with builder.loop(first, last) as place:
        indices[place] = index = index_in(entries[place])
        with builder.loop(0, d) as feature:
            leaves[((place // FAN_OUT) * d + feature) * FAN_OUT + place % FAN_OUT] = y[index * d + feature]
    return builder.finish()


@cached
def bounding_box_kernel(machine: Machine, real: LaneType) -> Kernel:
    """Writes boxes (groups, 2, d, FAN_OUT) around `count` items, whose groups have 1 or 2 `corners`.

    NaN is left out: such a row ranks last, and a query that could still want it rules out no box.
    """
    builder = Builder(machine, "enclosing")
    items, boxes, (d, count, corners) = builder.pointer(real), builder.pointer(real), builder.integers(3)
    with builder.loop(0, (count + FAN_OUT - 1) // FAN_OUT) as group, builder.loop(0, d) as feature:
        lows = items + (group * corners * d + feature) * FAN_OUT
        low, high = (Variable(builder.constant(start, real)) for start in (math.inf, -math.inf))
        with builder.loop(0, (count - group * FAN_OUT).at_most(FAN_OUT)) as lane:
            low.value = low.value.at_most(lows[lane])
            high.value = high.value.at_least(lows[(corners - 1) * d * FAN_OUT + lane])
        box = boxes + (((group // FAN_OUT) * 2 * d + feature) * FAN_OUT + group % FAN_OUT)
        box[0], box[d * FAN_OUT] = low.value, high.value
    return builder.finish()


def _totals(scan: Scan, query: Pointer, lows: Pointer, highs: Pointer | None) -> Value:
    """Of the query with a group's rows, or its boxes' nearest points, summed as a single pair is."""
    builder, printer, folds = scan.builder, scan.printer, scan.program.tiling.totals
    running = Variable(builder.constant(Fold.of(folds[0]).start, scan.program.real, FAN_OUT))
    with builder.loop(0, scan.d) as feature:
        own, other = query[feature].splat(FAN_OUT), lows.load(feature * FAN_OUT, FAN_OUT)
        if highs is not None:
            other = own.at_least(other).at_most(highs.load(feature * FAN_OUT, FAN_OUT))
        weights = {leaf: column[feature].splat(FAN_OUT) for leaf, column in printer.columns(folds).items()}
        known = weights | {plane("a"): own, plane("b"): other}
        (running.value,) = printer.advance(folds, [running.value], known)
    return running.value


def _proven(totals: Value) -> Value:
    """A total that is not finite proves nothing, and becomes 0."""
    return (totals < math.inf).select(totals, 0)


def _among_least(values: Pointer, wanted: Value, k: Value) -> Value:
    """Whether fewer than k of a leaf's wanted values are less than each. The others become NaN."""
    values[0] = vector = wanted.select(values.load(0, FAN_OUT), math.nan)
    kind = integers(values.kind.bits)
    return Fold().among([(vector > values[lane]).to(kind) for lane in range(FAN_OUT)]) < k.at_most(
        FAN_OUT
    ).to(kind)


def _offer_leaf(scan: Scan, query: Value, totals: Value, indices: Pointer, present: Value) -> None:
    """The totals give the rows' exact values, unless one of those is in doubt."""
    builder, state, program, graph = scan.builder, scan.state, scan.program, scan.program.graph
    beyond = _proven(totals) > reach(scan.printer, scan.cuts()[0][query])
    others = indices.load(0, FAN_OUT).differs(Admission(state, state["batch"], query).own_row)
    wanted = present & others & ~beyond
    with builder.when((word := wanted.bitmask()).differs(0)):
        pair, values = RowEvaluator(scan.printer, {}, scan.d), builder.stack(program.real, 64)
        pair.known[program.pair_fold] = totals
        values[0], *doubt = pair.values([graph.quick] if graph.doubt is None else [graph.quick, graph.doubt])
        sure = (doubt[0].bitmask() & word if doubt else builder.constant(0)).equals(0)
        given = builder.at(sure.select(values.address(), 0), program.real)
        bits, unfiltered = Variable(word), (state["mask"] | state["row_labels"]).equals(0)
        with builder.when(sure & unfiltered & (state["k"] > 0) & (word.apply("ctpop") > state["k"])):
            bits.value = word & _among_least(values, wanted, state["k"]).bitmask()
        enqueue = enqueue_kernel(program.machine, program.real)
        builder.call(enqueue, state.base, query, 0, bits.value, 0, indices, given)
        settle = accept_kernel(program.machine, program.real), rescore_kernel(program)
        for kernel, condition in zip(settle, (sure, ~sure), strict=True):
            with builder.when(condition):
                state["budget"] -= builder.call(kernel, state.base) * PAIR_WORK


@cached
def tree_search_kernel(program: Program) -> Kernel:
    """Scans whole rows of one batch, nearest box first. Also takes the tree, and the budget a query earns.

    The tree is its top level, the rows' indices, and each level's address and number of items. When the
    state's budget has run out it gives up, and returns the first query that is left.
    """
    builder, real = Builder(program.machine, "boxed_scan"), program.real
    scan = Scan(builder, program)
    top, indices, levels, earned = (
        builder.integer(),
        builder.pointer(I64),
        builder.pointer(I64),
        builder.integer(),
    )
    state, d = scan.state, scan.d
    # For each level, the group that is open, and for each of its boxes the bits of its total, which is never
    # negative, with its lane in the lowest of them.
    key, visited = integers(real.bits), (1 << (real.bits - 1)) - 1
    groups, waiting = builder.stack(I64, MOST_LEVELS), builder.stack(key, MOST_LEVELS * FAN_OUT)
    with scan.each_batch() as (x, _), builder.loop(scan.top, scan.bottom) as query:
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
                    bits = _proven(_totals(scan, row, lows, lows + d * FAN_OUT)).bits()
                    keys = (bits & -FAN_OUT) | builder.lane_numbers(FAN_OUT).to(key)
                    waiting[here * FAN_OUT] = present.select(keys, visited)
                with builder.when(here.equals(0)):
                    leaf = _totals(scan, row, items + group * d * FAN_OUT, None)
                    _offer_leaf(scan, query, leaf, indices + group * FAN_OUT, present)
            here = here.at_least(1)
            keys = waiting.load(here * FAN_OUT, FAN_OUT)
            best = keys.least()
            waiting[here * FAN_OUT] = keys.equals(best).select(visited, keys)
            lane, nearest = (best & (FAN_OUT - 1)).to(I64), (best & -FAN_OUT).view(real)
            descends = (best < visited) & ~(nearest > reach(scan.printer, scan.cuts()[0][query]))
            level.value = here + descends.select(-1, 1)
            chosen.value = descends.select(groups[here] * FAN_OUT + lane, -1)
    return builder.finish(scan.bottom)
