"""The generated functions that fill the slots of the hand-written kernels."""

from __future__ import annotations

import hashlib
from collections.abc import Sequence
from functools import lru_cache
from typing import Any

import triton.language as tl

from xpdist._engines.gpu.codegen.printer import Function, jit, tolerant
from xpdist._ir.graph import Graph
from xpdist._ir.nodes import ROW_A, ROW_B, THRESHOLD, Node, constant, node, passes, walk
from xpdist._ir.tiling import Side, Tiling, accumulator, row_scalar, row_vector


class Slots:
    """Generated functions and plain facts, which a kernel takes together as one constant."""

    def __init__(self, graph: Graph, **members: Any) -> None:
        self.dtype, self.packed = getattr(tl, graph.dtype), graph.packed
        described: list[Any] = [graph.dtype, graph.packed]
        for name, member in members.items():
            generated = isinstance(member, Function)
            described += [name, member.source(name) if generated else member]
            setattr(self, name, jit(name, member) if generated else tl.constexpr(member))
        self._digest = hashlib.sha256(repr(described).encode()).hexdigest()[:24]
        # Triton files compiled kernels under this, so it must change with any helper that a slot calls.
        helpers = (getattr(getattr(self, name), "cache_key", "") for name in members)
        self.cache_key = self._digest + "".join(helpers)

    def __repr__(self) -> str:
        return f"slots_{self._digest}"


def _tuple_of(names: Sequence[str]) -> str:
    return f"({', '.join(names)},)"


@lru_cache(maxsize=512)
def pair_functions(graph: Graph) -> Slots:
    """``result(a, b, d, parameters, WIDTH)``: the exact values of two columns of pointers to rows."""
    function = Function(graph, "a, b, d, parameters, WIDTH: tl.constexpr")
    rows = {ROW_A: "a", ROW_B: "b"}

    def spread(root: Node) -> str:
        return f"tl.broadcast_to({function.value(root)}, a.shape)"

    function.folds([graph.fast_path] if graph.recompute is None else [graph.fast_path, graph.recompute], rows)
    function.line(f"value = {spread(graph.fast_path)}")
    if graph.recompute is not None:
        function.line(f"doubt = {spread(graph.recompute)}")
        with function.block("if tl.max(doubt.to(tl.int32)) > 0:"):
            function.folds([graph.definition], rows)
            function.line(f"value = tl.where(doubt, {function.value(graph.definition)}, value)")
    function.line("return value")
    return Slots(graph, result=function)


@lru_cache(maxsize=1024)
def prologue_functions(graph: Graph, side: Side) -> Slots:
    """What is computed once a row. `folds` gives the tuple that `planes` and `store_stats` take."""
    roots = [*side.vectors, *side.scalars]
    needed = [fold for group in passes(roots) for fold in group]
    folds = Function(graph, "a, d, parameters, WIDTH: tl.constexpr")
    folds.folds(roots, {ROW_A: "a"})
    folds.line(f"return {_tuple_of(folds.values(needed or [constant(0.0)]))}")
    given = {fold: f"folds[{position}]" for position, fold in enumerate(needed)}

    planes = Function(graph, "a, at, inside, folds, parameters")
    planes.known = given | {ROW_A: planes.let("tl.load(a + at, inside, 0)")}
    shaped = [f"tl.broadcast_to({name}, {planes.known[ROW_A]}.shape)" for name in planes.values(side.vectors)]
    planes.line(f"return {_tuple_of(shaped or [planes.known[ROW_A]])}")

    stats = Function(graph, "stats, stride, folds, parameters")
    stats.known = dict(given)
    for position, name in enumerate(stats.values(side.scalars)):
        stats.line(f"tl.store(stats + {position} * stride, tl.broadcast_to({name}, stats.shape))")
    stats.line("return")
    facts = {"plane_count": len(side.vectors), "plain": side.vectors == (ROW_A,)}
    return Slots(graph, folds=folds, planes=planes, store_stats=stats, **facts)


@lru_cache(maxsize=1024)
def tile_functions(graph: Graph, tiling: Tiling, rough_finish: bool = False) -> Slots:
    """What is computed for a tile of pairs, whose totals are a tuple."""
    start = Function(graph, "ROWS: tl.constexpr, COLUMNS: tl.constexpr")
    firsts = ['float("-inf")' if fold.op == "max" else "0" for fold in tiling.accumulators]
    start.line(
        f"return {_tuple_of([f'tl.full((ROWS, COLUMNS), {first}, {start.dtype})' for first in firsts])}"
    )
    merge = Function(graph, "totals, others")
    merged = [combine(fold, f"totals[{i}]", f"others[{i}]") for i, fold in enumerate(tiling.accumulators)]
    merge.line(f"return {_tuple_of(merged)}")
    return Slots(
        graph,
        start=start,
        step=_step(graph, tiling),
        merge=merge,
        result=_finish(graph, tiling, tiling.value, rough_finish),
        doubt=_finish(graph, tiling, tiling.recompute or constant(False), False),
        a_hazard=_hazard(graph, tiling, "a"),
        b_hazard=_hazard(graph, tiling, "b"),
        has_doubt=tiling.recompute is not None,
        a_planes=len(tiling.a.vectors),
        b_planes=len(tiling.b.vectors),
        a_stats=len(tiling.a.scalars),
        b_stats=len(tiling.b.scalars),
        is_gap=tiling.geometry == "difference",
    )


@lru_cache(maxsize=1024)
def needs_only_accumulator(tiling: Tiling) -> bool:
    """Whether the value depends on one total and on nothing else about the rows."""
    return len(tiling.accumulators) == 1 and not any(each.op == "row_scalar" for each in walk([tiling.value]))


def scales_with_rows(tiling: Tiling) -> bool:
    """Whether the value is the length of the plain gap, and so scales with the rows."""
    return tiling.is_length and tiling.weight is None


def combine(fold: Node, so_far: str, term: str) -> str:
    if fold.op == "max":
        return f"tl.maximum({so_far}, {term}, propagate_nan=tl.PropagateNan.ALL)"
    return f"{so_far} + {term}"


def _step(graph: Graph, tiling: Tiling) -> Function:
    """Adds one feature to the totals, from a tuple of its planes on each side."""
    function = Function(graph, "totals, a, b, feature, parameters", tolerant(tiling.accumulators))
    function.column = f"tl.full((1, 1), tl.load({{}} + feature), {function.dtype})"
    for name, side in (("a", tiling.a), ("b", tiling.b)):
        function.known |= {row_vector(name, i): f"{name}[{i}]" for i in range(len(side.vectors))}
    updated = [
        accumulate(function, fold, f"totals[{position}]", fold.args[0])
        for position, fold in enumerate(tiling.accumulators)
    ]
    function.line(f"return {_tuple_of(updated)}")
    return function


def accumulate(function: Function, fold: Node, so_far: str, term: Node) -> str:
    """The total with one more term, in the form that takes the fewest instructions."""
    if fold.op == "sum" and term.op == "mul":
        factors = (f"tl.broadcast_to({name}, {so_far}.shape)" for name in function.values(term.args))
        return f"tl.fma({', '.join(factors)}, {so_far})"
    if fold.op == "sum" and term.op == "real":
        return f"tl.where({function.value(term.args[0])}, {so_far} + 1, {so_far})"
    if fold.op == "sum" and term.op == "where" and term.args[2] is constant(0.0):
        added = accumulate(function, fold, so_far, _given(term.args[0], term.args[1]))
        return f"tl.where({function.value(term.args[0])}, {added}, {so_far})"
    return combine(fold, so_far, function.value(term))


def _given(condition: Node, term: Node) -> Node:
    """`term` where `condition` holds. Choosing the lesser of two is a minimum, once the first is not NaN."""
    numbers = condition.args if condition.op in ("lt", "le", "eq") else ()
    if term.op == "where" and term.args[0] is node("lt", *term.args[1:]) and term.args[1] in numbers:
        return node("minimum", *term.args[1:])
    return term


def _finish(graph: Graph, tiling: Tiling, root: Node, rough: bool) -> Function:
    """`root` from the totals, and from a tuple on each side in which the stats follow `SKIP` others."""
    arguments = "totals, a, b, SKIP: tl.constexpr, parameters"
    function = Function(graph, arguments, tolerant([root]) if rough else frozenset())
    # Counts are moderate, and a formula with a shortcut doubts the pairs whose values are not.
    function.moderate = rough and (graph.packed or tiling.recompute is not None)
    function.known = {
        accumulator(position): f"totals[{position}]" for position in range(len(tiling.accumulators))
    }
    for name, side in (("a", tiling.a), ("b", tiling.b)):
        function.known |= {row_scalar(name, i): f"{name}[SKIP + {i}]" for i in range(len(side.scalars))}
    function.line(f"return tl.broadcast_to({function.value(root)}, totals[0].shape)")
    return function


def _hazard(graph: Graph, tiling: Tiling, side: str) -> Function:
    """Whether any row of that side has a hazard. A tile without one on either side has no doubt."""
    function, doubt = Function(graph, "stats, SKIP: tl.constexpr, parameters"), tiling.recompute
    gate = doubt.args[1] if doubt is not None and doubt.op == "and" else None
    if gate is None or gate.op != "or" or [each.sides for each in gate.args] != [{"a"}, {"b"}]:
        function.line("return tl.full((), 1, tl.int32)")
        return function
    stats = (tiling.a if side == "a" else tiling.b).scalars
    function.known = {row_scalar(side, i): f"stats[SKIP + {i}]" for i in range(len(stats))}
    flags = function.value(gate.args["ab".index(side)])
    function.line(f"return tl.max(tl.max({flags}.to(tl.int32), 1), 0)")
    return function


@lru_cache(maxsize=512)
def surrogate_functions(graph: Graph) -> Slots:
    """``reach(limit, parameters)``, which is the limit itself if the graph has no `reach`."""
    function = Function(graph, "limit, parameters")
    function.known[THRESHOLD] = "limit"
    function.line(
        f"return tl.broadcast_to({function.value(graph.surrogate_bound or THRESHOLD)}, limit.shape)"
    )
    return Slots(graph, reach=function)
