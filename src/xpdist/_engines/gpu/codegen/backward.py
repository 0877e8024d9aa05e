"""The generated functions that fill the slots of the backward kernels."""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Sequence
from functools import lru_cache

from xpdist._engines.gpu.codegen.forward import Slots
from xpdist._engines.gpu.codegen.printer import Function, tolerant
from xpdist._ir.graph import Graph
from xpdist._ir.nodes import ROW_A, ROW_B, Node, walk
from xpdist._ir.tiled_vjp import (
    OTHER,
    TiledVJP,
    accumulated,
    coefficient,
    feature_param,
    signed_branches,
    summed,
)
from xpdist._ir.tiling import row_scalar, row_vector
from xpdist._ir.vjp import VJP, Derivative


def _tuple_of(names: Iterable[str]) -> str:
    # Triton cannot pass an empty tuple.
    return f"({', '.join(names) or 'tl.zeros((1, 1), tl.int32)'},)"


def _features(function: Function, roots: Sequence[Node], rows: Mapping[Node, str], first: str) -> list[str]:
    """The roots for the features from `first`, whose folds are known."""
    function.line(f"at = {first} + tl.arange(0, WIDTH)[None, :]")
    function.line("inside = at < d")
    for row in walk(roots, function.known):
        if row in rows:
            function.known[row] = function.let(f"tl.load({rows[row]} + at, inside, 0)")
    like = next(iter(rows.values()))
    return [f"tl.broadcast_to({name}, ({like}.shape[0], WIDTH))" for name in function.values(roots)]


@lru_cache(maxsize=512)
def vjp_functions(graph: Graph, pull: VJP) -> Slots:
    """`add_pairs` adds the pairs of two columns of pointers to `sums`, for the features from `first`."""
    function, rows = (
        Function(graph, "sums, a, b, seed, first, d, parameters, WIDTH: tl.constexpr"),
        {ROW_A: "a", ROW_B: "b"},
    )
    places = range(len(pull.targets))
    function.folds(pull.fast_path if pull.recompute is None else [*pull.fast_path, pull.recompute], rows)
    doubt = (
        None if pull.recompute is None else function.let(f"{function.value(pull.recompute)} & (seed != 0)")
    )
    narrow = {each: name for each, name in function.known.items() if not each.wide}
    for place, slope in enumerate(_features(function, pull.fast_path, rows, "first")):
        function.line(f"slope{place} = {slope}")
    if doubt is not None:
        function.known = narrow
        with function.block(f"if tl.max({doubt}.to(tl.int32)) > 0:"):
            function.folds(pull.fallback, rows)
            for place, slope in enumerate(_features(function, pull.fallback, rows, "first")):
                function.line(f"slope{place} = tl.where({doubt}, {slope}, slope{place})")
    added = (
        f"sums[{p}] + tl.sum(tl.where(seed != 0, slope{p} * seed, 0), 0)[None, :].to(tl.float64)"
        for p in places
    )
    function.line(f"return {_tuple_of(added)}")
    start = Function(graph, "WIDTH: tl.constexpr")
    start.line(f"return {_tuple_of('tl.zeros((1, WIDTH), tl.float64)' for _ in places)}")
    return Slots(graph, start=start, add_pairs=function, targets=len(places), is_a=pull.side == "a")


@lru_cache(maxsize=512)
def tiled_vjp_functions(derivative: Derivative, pull: VJP) -> Slots:
    """What tiles compute for a pull, whose pushes and sums are tuples, and `finish` for each row."""
    graph, tiled = derivative.graph, pull.tiled
    assert tiled is not None
    own, other = (getattr(derivative, side) for side in (pull.side, OTHER[pull.side]))
    roots = [*tiled.coefficients, *tiled.sums]
    weigh = Function(graph, "sums, inputs, own, other, parameters", tolerant(roots))
    weigh.known = {leaf: f"inputs[{place}]" for place, leaf in enumerate(derivative.inputs)}
    for name, side, argument in ((pull.side, own, "own"), (OTHER[pull.side], other, "other")):
        weigh.known |= {row_scalar(name, place): f"{argument}[{place}]" for place in range(len(side.scalars))}
    sums = _tuple_of(f"sums[{place}] + {name}" for place, name in enumerate(weigh.values(tiled.sums)))
    weigh.line(f"return {_tuple_of(weigh.values(tiled.coefficients))}, {sums}")
    return Slots(
        graph,
        no_pushes=_zeros(graph, len(tiled.accumulations)),
        no_sums=_zeros(graph, len(tiled.sums)),
        weigh=weigh,
        step=_step(derivative, pull.side, tiled),
        finish=_finish(graph, tiled),
        pushes=len(tiled.accumulations),
        sums=len(tiled.sums),
        inputs=len(derivative.inputs),
        columns=len(graph.feature_params),
        own_planes=len(own.vectors),
        other_planes=len(other.vectors),
        own_stats=len(own.scalars),
        other_stats=len(other.scalars),
        is_a=pull.side == "a",
        is_gap=tiled.geometry == "difference",
    )


def _zeros(graph: Graph, count: int) -> Function:
    function = Function(graph, "zeros")
    function.line(f"return {_tuple_of(['zeros'] * count)}")
    return function


def _step(derivative: Derivative, side: str, tiled: TiledVJP) -> Function:
    """Adds one row of the other operand to the pushes."""
    graph = derivative.graph
    function = Function(
        graph, "pushes, coefficients, own, other, columns, parameters", tolerant(tiled.accumulations)
    )
    function.known = {
        coefficient(place): f"coefficients[{place}]" for place in range(len(tiled.coefficients))
    }
    function.known |= {
        feature_param(name): f"columns[{place}]" for place, name in enumerate(graph.feature_params)
    }
    for name, argument in ((side, "own"), (OTHER[side], "other")):
        count = len(getattr(derivative, name).vectors)
        function.known |= {row_vector(name, place): f"{argument}[{place}]" for place in range(count)}
    updated = [
        _accumulate(function, f"pushes[{place}]", push) for place, push in enumerate(tiled.accumulations)
    ]
    function.line(f"return {_tuple_of(updated)}")
    return function


def _accumulate(function: Function, so_far: str, term: Node, sign: int = 1) -> str:
    """The sum with one more term, in the form that takes the fewest instructions."""
    if term.op == "neg":
        return _accumulate(function, so_far, term.args[0], -sign)
    if (branches := signed_branches(term)) is not None:
        for condition, branch in branches:
            added = _accumulate(function, so_far, branch, sign)
            so_far = function.let(f"tl.where({function.value(condition)}, {added}, {so_far})")
        return so_far
    if term.op == "mul":
        left, right = (f"tl.broadcast_to({name}, {so_far}.shape)" for name in function.values(term.args))
        return f"tl.fma({left}{'' if sign > 0 else ' * -1'}, {right}, {so_far})"
    return f"{so_far} {'+' if sign > 0 else '-'} {function.value(term)}"


def _finish(graph: Graph, tiled: TiledVJP) -> Function:
    """Writes a row's gradients from its `record` of pushes and sums, and tells whether any is not finite."""
    function = Function(graph, "row, record, room, out, out_stride, d, parameters, WIDTH: tl.constexpr")
    rows = {ROW_A: "row"} | {
        accumulated(p): function.let(f"record + {p} * room") for p in range(len(tiled.accumulations))
    }
    for place in range(len(tiled.sums)):
        function.known[summed(place)] = function.let(
            f"tl.load(record + {len(tiled.accumulations)} * room + {place})"
        )
    function.folds(tiled.epilogue, rows)
    function.line("spoiled = tl.zeros((1, WIDTH), tl.int32)")
    with function.block("for first in range(0, d, WIDTH):"):
        for place, value in enumerate(_features(function, tiled.epilogue, rows, "first")):
            function.line(f"tl.store(out + {place} * out_stride + at, {value}, inside)")
            function.line(f'spoiled |= (inside & ~(tl.abs({value}) < float("inf"))).to(tl.int32)')
    function.line("return tl.max(spoiled) > 0")
    return function
