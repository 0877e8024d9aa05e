"""Printing the device functions of the kernels that compute gradients."""

from __future__ import annotations

from functools import lru_cache

from xpdist._engines.gpu.codegen.forward import scalars_of, vectors_of
from xpdist._engines.gpu.codegen.printer import ROWS, DeviceFunctions, TritonPrinter, approximable, tuple_of
from xpdist._ir import tiled_vjp
from xpdist._ir.graph import Graph
from xpdist._ir.nodes import ROW_A, Node
from xpdist._ir.vjp import VJP, Derivative


@lru_cache(maxsize=512)
def vjp_functions(graph: Graph, vjp: VJP) -> DeviceFunctions:
    """Prints `add_pairs`, which adds some pairs' gradients to `sums`, for the features from `first` on."""
    code = TritonPrinter(graph, "sums, a, b, cotangent, first, d, params, WIDTH: tl.constexpr")
    targets, shape = range(len(vjp.targets)), "(a.shape[0], WIDTH)"
    code.reduce(vjp.fast_path if vjp.recompute is None else [*vjp.fast_path, vjp.recompute])
    if vjp.recompute is not None:
        code.line(f"flagged = {code.value(vjp.recompute)} & (cotangent != 0)")
    per_pair = {each: name for each, name in code.known.items() if not each.wide}
    code.load_rows(vjp.fast_path, ROWS, "first")
    for i, slope in enumerate(code.values(vjp.fast_path, shape)):
        code.line(f"slope{i} = {slope}")
    if vjp.recompute is not None:
        code.known = per_pair
        with code.block("if tl.max(flagged.to(tl.int32)) > 0:"):
            code.reduce(vjp.fallback)
            code.load_rows(vjp.fallback, ROWS, "first")
            for i, slope in enumerate(code.values(vjp.fallback, shape)):
                code.line(f"slope{i} = tl.where(flagged, {slope}, slope{i})")
    added = "sums[{0}] + tl.sum(tl.where(cotangent != 0, slope{0} * cotangent, 0), 0)[None, :].to(tl.float64)"
    code.returning(tuple_of(map(added.format, targets)))
    start = TritonPrinter(graph, "WIDTH: tl.constexpr")
    start.returning(tuple_of("tl.zeros((1, WIDTH), tl.float64)" for _ in targets))
    return DeviceFunctions(graph, start=start, add_pairs=code, n_targets=len(targets), is_a=vjp.side == "a")


@lru_cache(maxsize=512)
def tiled_vjp_functions(derivative: Derivative, vjp: VJP) -> DeviceFunctions:
    """Prints the work of a tiled VJP: `coefficients` for a pair, `step` for its features, and `epilogue`."""
    graph, tiled, other_name = derivative.graph, vjp.tiled, tiled_vjp.OTHER[vjp.side]
    assert tiled is not None
    own, other = getattr(derivative, vjp.side), getattr(derivative, other_name)
    empty = f"{tuple_of('vector' for _ in tiled.accumulations)}, {tuple_of('scalar' for _ in tiled.sums)}"

    fast_math = approximable([*tiled.coefficients, *tiled.sums])
    pair = TritonPrinter(graph, "sums, inputs, own, other, params", fast_math)
    pair.bind("inputs", derivative.inputs)
    pair.bind("own", scalars_of(vjp.side, own))
    pair.bind("other", scalars_of(other_name, other))
    sums = tuple_of(f"sums[{i}] + {term}" for i, term in enumerate(pair.values(tiled.sums)))

    fast_math = approximable(tiled.accumulations)
    step = TritonPrinter(graph, "acc, coefficients, own, other, feature_params, params", fast_math)
    step.bind("coefficients", map(tiled_vjp.coefficient, range(len(tiled.coefficients))))
    step.bind("feature_params", map(tiled_vjp.feature_param, graph.feature_params))
    step.bind("own", vectors_of(vjp.side, own))
    step.bind("other", vectors_of(other_name, other))
    acc = tuple_of(_add_signed(step, f"acc[{i}]", term) for i, term in enumerate(tiled.accumulations))
    return DeviceFunctions(
        graph,
        start=TritonPrinter(graph, "vector, scalar").returning(empty),
        coefficients=pair.returning(f"{tuple_of(pair.values(tiled.coefficients))}, {sums}"),
        step=step.returning(acc),
        epilogue=_epilogue(graph, tiled),
        n_vectors=len(tiled.accumulations),
        n_sums=len(tiled.sums),
        n_inputs=len(derivative.inputs),
        n_feature_params=len(graph.feature_params),
        own_vectors=len(own.vectors),
        other_vectors=len(other.vectors),
        own_scalars=len(own.scalars),
        other_scalars=len(other.scalars),
        is_a=vjp.side == "a",
        is_difference=tiled.geometry == "difference",
    )


def _add_signed(code: TritonPrinter, acc: str, term: Node, sign: int = 1) -> str:
    """Returns ``acc + sign * term``, in the form that takes the fewest instructions."""
    if term.op == "neg":
        return _add_signed(code, acc, term.args[0], -sign)
    if (branches := tiled_vjp.signed_branches(term)) is not None:
        for condition, branch in branches:
            added = _add_signed(code, acc, branch, sign)
            acc = code.let(f"tl.where({code.value(condition)}, {added}, {acc})")
        return acc
    if term.op == "mul":
        left, right = code.values(term.args, f"{acc}.shape")
        return f"tl.fma({left}{'' if sign > 0 else ' * -1'}, {right}, {acc})"
    return f"{acc} {'+' if sign > 0 else '-'} {code.value(term)}"


def _epilogue(graph: Graph, tiled: tiled_vjp.TiledVJP) -> TritonPrinter:
    """The function stores a row's gradients from its `partial` sums, and tells whether any is not finite."""
    code = TritonPrinter(graph, "row, partial, stride, out, out_stride, d, params, WIDTH: tl.constexpr")
    count, rows = len(tiled.accumulations), {ROW_A: "row"}
    rows |= {tiled_vjp.accumulated(i): code.let(f"partial + {i} * stride") for i in range(count)}
    for i in range(len(tiled.sums)):
        code.known[tiled_vjp.summed(i)] = code.let(f"tl.load(partial + {count} * stride + {i})")
    code.reduce(tiled.epilogue, rows)
    code.line("flagged = tl.zeros((1, WIDTH), tl.int32)")
    with code.block("for first in range(0, d, WIDTH):"):
        code.load_rows(tiled.epilogue, rows, "first")
        for i, value in enumerate(code.values(tiled.epilogue, "(1, WIDTH)")):
            code.line(f"tl.store(out + {i} * out_stride + at, {value}, inside)")
            code.line(f'flagged |= (inside & ~(tl.abs({value}) < float("inf"))).to(tl.int32)')
    return code.returning("tl.max(flagged) > 0")
